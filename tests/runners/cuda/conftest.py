import pytest

from benchmarks import tape
from hf_specsample.runners.cuda import capture, pool


@pytest.fixture
def tapes(monkeypatch):
    """Graphs are on, with tapes in their place. Gives those recorded so far, each with a count of its replays."""
    made = []

    class Counted(tape.Tape):
        replays = 0

        def __init__(self, *args):
            super().__init__(*args)
            made.append(self)

        def __call__(self):
            self.replays += 1
            return super().__call__()

    monkeypatch.delenv(capture.SWITCH, raising=False)
    monkeypatch.setattr(pool, "_PATIENCE", 0)
    monkeypatch.setattr(tape, "Tape", Counted)
    with tape.taped():
        yield made
