import pytest


@pytest.fixture(autouse=True)
def _quick_ticks(monkeypatch):
    monkeypatch.setattr("traincore._sinks.dispatcher.TICK", 0.02)
