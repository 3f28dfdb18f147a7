import functools

import pytest

import simdrt
from tests.pictures.builders import save_seeing


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: save_seeing(tmp_path_factory.mktemp("seeing"), name))


@pytest.fixture(scope="session")
def smol(folder_of):
    return simdrt.load(folder_of("smolvlm"), progress=False)
