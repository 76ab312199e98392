"""The calls around a wait for a CUDA event, which are recorded here in place of CUDA's own."""

import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

import traincore
from traincore._compat import cuda


@pytest.fixture
def thread(monkeypatch):
    """The thread's device and capture mode, and what they were at each question to an event."""
    now = SimpleNamespace(device=None, mode=0, is_capturing=False, is_done=False, asked_with=[])

    class Event:
        def __init__(self, blocking):
            pass

        def record(self, stream):
            pass

        def query(self):
            now.asked_with.append((now.device, now.mode))
            return now.is_done

        synchronize = query

    @contextmanager
    def guard(device):
        before, now.device = now.device, device
        yield
        now.device = before

    def exchange(pointer):
        now.mode, pointer._obj.value = pointer._obj.value, now.mode

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "device", guard)
    monkeypatch.setattr(torch.cuda, "set_device", id)
    monkeypatch.setattr(torch.cuda, "current_stream", id)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: now.is_capturing)
    driver = SimpleNamespace(cuThreadExchangeStreamCaptureMode=exchange)
    monkeypatch.setattr(cuda, "_driver", lambda: driver)
    return now


def test_an_event_is_asked_on_its_device_in_relaxed_mode_and_only_until_it_is_done(thread):
    copy = cuda.CudaCopy(source := torch.ones(1))
    assert not copy.is_done()
    copy.synchronize()
    assert copy.is_done()
    assert thread.asked_with == [(source.device, 2)] * 2
    assert (thread.device, thread.mode) == (None, 0)


def test_a_dropped_copy_is_freed_by_the_next_and_not_during_a_capture(thread):
    memory = weakref.ref(cuda.CudaCopy(torch.ones(1)).tensor)
    thread.is_capturing = True
    with pytest.raises(traincore.LogError):
        cuda.CudaCopy(torch.ones(1))
    assert memory() is not None
    thread.is_capturing = False
    cuda.CudaCopy(torch.ones(1))
    assert memory() is None


def test_a_value_is_refused_while_a_graph_is_captured(thread):
    thread.is_capturing = True
    with pytest.raises(traincore.LogError, match="after the replay"):
        cuda.CudaCopy(torch.ones(1))


@pytest.mark.gpu
@pytest.mark.skipif(torch.version.hip is not None, reason="needs NVIDIA's driver")
def test_the_driver_exchanges_the_capture_mode():
    with cuda._from_any_thread(torch.ones(1, device="cuda").device):
        assert cuda._exchange_capture_mode(2) == 2
    assert cuda._exchange_capture_mode(0) == 0
    assert (cuda._exchange_capture_mode(1), cuda._exchange_capture_mode(0)) == (0, 1)
