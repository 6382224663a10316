import pytest

from shardmesh.cli.train import sample
from tests.cli import support


@pytest.fixture(autouse=True)
def quick_and_contained(monkeypatch, tmp_path_factory):
    """A whole sample takes longer than these tests' training, and their tokens stay out of the user's cache."""
    monkeypatch.setattr(sample, "SAMPLE_BYTES", 2)
    monkeypatch.setattr(sample, "SAMPLE_TOKENS", 3)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return support.save_chat_model(tmp_path_factory.mktemp("chat model"))


@pytest.fixture
def chats(tmp_path):
    return support.write_rows(tmp_path / "my [chats].jsonl", [{"messages": chat} for chat in support.CHATS])
