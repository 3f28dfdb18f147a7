import warnings

import pytest

from tests.server.helpers import serving


@pytest.fixture(autouse=True)
def allow_text_completions():
    """The client calls OpenAI's own /v1/completions deprecated."""
    warnings.filterwarnings("ignore", "deprecated", DeprecationWarning)


@pytest.fixture(scope="session")
def server(tiny):
    with serving(tiny) as served:
        yield served


@pytest.fixture
def held(tiny):
    """A server of this test's own, which runs no pass until the test lets it."""
    with serving(tiny) as served:
        served.valve.n_allowed = 0
        yield served
