import contextlib

import pytest

from tests.server.servers import Process, Scripted
from tests.server.tiny_models import RECIPES, bundle_of


@pytest.fixture(scope="session")
def server():
    """The real process, with a model for each task. Its users are long, and are in the group "server"."""
    with contextlib.closing(Process(*map(bundle_of, RECIPES), "--device", "cpu", "--max-body", 1)) as started:
        yield started
        assert "Traceback" not in started.log


@pytest.fixture
def start():
    """Makes a server with a scripted runner, from ServerOptions' fields."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(contextlib.closing(Scripted(**options)))


@pytest.fixture(scope="session")
def shared_scripted():
    with contextlib.closing(Scripted()) as started:
        yield started


@pytest.fixture
def scripted(shared_scripted):
    shared_scripted.runner.say("")
    return shared_scripted
