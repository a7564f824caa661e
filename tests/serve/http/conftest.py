import contextlib
import uuid

import openai
import pytest

from serve.http.server import serve_in_thread
from serve.http.settings import ServerSettings
from tests.serve.http.support import MODEL, PATIENCE, Http, Script, start_engine


@pytest.fixture(scope="session")
def engine(tiny):
    with start_engine(tiny) as engine:
        yield engine


@pytest.fixture(scope="session")
def http(engine):
    with serve_in_thread(engine, ServerSettings(port=0, names=(MODEL, "org/alias"))) as url:
        yield Http(url)


@pytest.fixture(scope="session")
def client(http):
    with openai.OpenAI(base_url=f"{http.url}/v1", api_key="EMPTY", max_retries=0, timeout=PATIENCE) as client:
        yield client


@pytest.fixture
def start(engine):
    """Starts another server, by default on the shared engine."""
    with contextlib.ExitStack() as servers:

        def start(engine=engine, **settings):
            settings = ServerSettings(port=0, names=(MODEL,), **settings)
            return Http(servers.enter_context(serve_in_thread(engine, settings)))

        yield start


@pytest.fixture
def say(engine, monkeypatch):
    script = Script(engine)
    monkeypatch.setattr(engine.chat, "grammar", script.grammar)
    yield script.say
    assert not script.replies


@pytest.fixture
def salt():
    return uuid.uuid4().hex
