"""Fixtures. Tests that need outside data skip by name without it, and fail under --require-data."""

import itertools
import json
import logging
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import simdrt
from simdrt.codegen.targets import host_targets
from simdrt.formats import FORMATS
from simdrt.formats.inputs import INPUT_FORMS
from simdrt.generation import speculation
from simdrt.generation.drafting import DraftModel
from simdrt.generation.sampler import SAMPLE_KERNEL
from simdrt.generation.speculation import Speculator
from simdrt.kernels.cache_formats import CACHE_FORMATS
from simdrt.kernels.embed import embed
from simdrt.kernels.epilogues import combine
from simdrt.kernels.launch import MAX_ROWS, Launch
from simdrt.kernels.matmul import matmul
from simdrt.kernels.packing import pack_kernel
from simdrt.kernels.prepare import prepare
from simdrt.kernels.rope import rope
from simdrt.kernels.tuning import matmul_tile
from simdrt.loaders.downloads import hub_model
from simdrt.loaders.sources import DEFAULT_MODEL
from simdrt.runtime import linker
from simdrt.runtime.kernel import Kernel
from simdrt.runtime.team import TEAM_KERNEL
from tests.builders import TinyLlama

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


def pytest_addoption(parser):
    parser.addoption("--require-data", action="store_true", help="fail where test data is missing")


def missing(request, what):
    (pytest.fail if request.config.getoption("--require-data") else pytest.skip)(f"needs {what}")


def pytest_configure(config):
    """One empty kernel cache for all workers. Set SIMDRT_CACHE_DIR to keep kernels between runs."""
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    os.environ.pop("SIMDRT_TARGET", None)
    os.environ["SIMDRT_TUNING_FILE"] = os.path.join(folder.name, "tuning.json")
    os.environ.setdefault("SIMDRT_CACHE_DIR", folder.name)


def pytest_sessionstart(session):
    """Before a parallel run, compiles the common kernels in one batch a target.

    One at a time, as the tests ask for them, each would pay for starting a compiler.
    """
    if session.config.getoption("numprocesses", None):
        for target in host_targets():
            linker.load_kernels(common_kernels(target), target)


def common_kernels(target):
    yield from (TEAM_KERNEL, SAMPLE_KERNEL, Kernel(combine))
    yield from (Kernel(prepare, (form,)) for form in INPUT_FORMS)
    yield from (Kernel(rope, (name,)) for name in CACHE_FORMATS)
    for name, format in FORMATS.items():
        yield Kernel(embed, (name,))
        if format.pack:
            yield pack_kernel(format, np.dtype(np.float32))
        for max_rows, n_matrices in itertools.product([1, 2, MAX_ROWS], [1, 2, 3, 4]):
            launch = Launch(target, 1, max_rows)
            yield Kernel(matmul, (name, *matmul_tile(launch, format, n_matrices)))


@pytest.fixture(autouse=True)
def restore_logging():
    """The command sets up logging for its process, which here is ours."""
    yield
    logging.getLogger("simdrt").handlers = []
    logging.getLogger("simdrt").setLevel(logging.NOTSET)


@pytest.fixture
def eager(monkeypatch):
    """Speculation as on a large model, where further rows are cheap, whatever the clock says."""
    monkeypatch.setattr(speculation, "MIN_PASS_SECONDS", 0)
    monkeypatch.setattr(speculation, "PRIOR_ROW_COST", 0.01)
    monkeypatch.setattr(Speculator, "learn", lambda *_: None)
    monkeypatch.setattr(DraftModel, "cost", lambda *_: 0.001)

    def prepare(model):
        monkeypatch.setattr(model._loaded, "speculator", Speculator())
        return model

    return prepare


@pytest.fixture(scope="session", params=host_targets(), ids=lambda target: target.name)
def target(request):
    return request.param


@pytest.fixture(scope="session")
def llama2c_data(request):
    if not (SHARED_DATA / "llama2c").is_dir():
        missing(request, "../shared/data/llama2c (stories260K and llama2.c's tokenizers)")
    return SHARED_DATA / "llama2c"


@pytest.fixture(scope="session")
def gguf_vocabularies(request):
    if not (SHARED_DATA / "gguf-vocab").is_dir():
        missing(request, "../shared/data/gguf-vocab (llama.cpp's vocabularies and test vectors)")
    return SHARED_DATA / "gguf-vocab"


@pytest.fixture(scope="session")
def llama2c_expected(llama2c_data):
    return json.loads((llama2c_data / "expected.json").read_text("utf-8"))


@pytest.fixture(scope="session")
def stories(llama2c_data):
    return simdrt.load(llama2c_data / "stories260K.bin", progress=False)


@pytest.fixture(scope="session")
def smollm2_folder(request):
    try:
        return hub_model(DEFAULT_MODEL, progress=False)
    except simdrt.SimdrtError as error:
        return missing(request, f"{DEFAULT_MODEL}: {error}")


@pytest.fixture(scope="session")
def tiny_path(tmp_path_factory):
    """A llama2.c checkpoint of `TinyLlama()`, with its tokenizer beside it."""
    return TinyLlama().save_llama2c(tmp_path_factory.mktemp("tiny") / "tiny.bin")


@pytest.fixture(scope="session")
def tiny(tiny_path):
    return simdrt.load(tiny_path, progress=False)


@pytest.fixture(scope="session")
def python():
    """Runs Python in a new process. The time limit only turns a hang into a failure."""

    def run(*args, env=None, **options):
        command, env = [sys.executable, *map(str, args)], os.environ | (env or {})
        return subprocess.run(
            command, env=env, capture_output=True, encoding="utf-8", timeout=300, **options
        )

    return run
