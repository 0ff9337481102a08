import pickle

import pytest

from ggufkit.text import chat


class Unconfined:
    """A substitute for `Confined` that calls the function in this process, with no limits."""

    def __init__(self, function, reserve_seconds):
        self.function = function

    def start_call(self, *arguments, memory, seconds):
        self.arguments = pickle.dumps(arguments)

    def result(self):
        return self.function(*pickle.loads(self.arguments))

    def close(self):
        pass


@pytest.fixture
def unconfined(monkeypatch):
    """Run chat templates in the test's process, since starting another takes most of the time."""
    monkeypatch.setattr(chat, "Confined", Unconfined)
