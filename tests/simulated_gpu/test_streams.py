"""Memory that two streams use without a wait between them is an error, and with one it is not."""

import contextlib

import pytest
import torch

pytestmark = pytest.mark.gpu


@pytest.fixture
def side(simulator):
    return torch.cuda.Stream()


@pytest.fixture
def ones(simulator):
    tensor = torch.ones(2, 4, device=simulator.device)
    torch.cuda.synchronize()
    return tensor


def race(message="", unless=False):
    if unless:
        return contextlib.nullcontext()
    return pytest.raises(RuntimeError, match=f"Race between streams: .*{message}")


@pytest.mark.parametrize("first", ["sum", "zero_"])
@pytest.mark.parametrize("second", ["sum", "zero_"])
def test_only_two_reads_may_overlap(ones, side, first, second):
    with torch.cuda.stream(side):
        getattr(ones, first)()
    with race("default stream .* stream 1", unless=first == second == "sum"):
        getattr(ones, second)()


def through_a_third_stream(side):
    third = torch.cuda.Stream()
    third.wait_stream(side)
    torch.cuda.current_stream().wait_stream(third)


def through_an_event(side):
    event = torch.cuda.Event()
    event.record(side)
    event.wait()


WAITS = {
    "stream": lambda side: torch.cuda.current_stream().wait_stream(side),
    "third stream": through_a_third_stream,
    "event": through_an_event,
    "host for stream": lambda side: side.synchronize(),
    "host for event": lambda side: side.record_event().synchronize(),
    "host for device": lambda side: torch.cuda.synchronize(),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_covers_only_the_work_before_it(ones, side, wait):
    with torch.cuda.stream(side):
        ones[0].zero_()
    WAITS[wait](side)
    with torch.cuda.stream(side):
        ones[1].zero_()
    assert ones[0].sum() == 0
    with race("may still be writing"):
        ones[1].sum()


def test_streams_may_write_different_columns(ones, side):
    with torch.cuda.stream(side):
        ones[:, :2].zero_()
    ones[:, 2:].zero_()
    with race():
        ones[:, 1:].zero_()


@pytest.mark.parametrize("recorded", [False, True])
def test_a_freed_block_that_another_stream_uses_needs_record_stream(ones, side, recorded):
    lent = ones.clone()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        lent.sum()
    if recorded:
        lent.record_stream(side)
    del lent
    with race("record_stream", unless=recorded):
        ones.clone()


def test_a_block_serves_only_the_stream_that_allocated_it(ones, side):
    freed = torch.empty_like(ones).data_ptr()
    with torch.cuda.stream(side):
        assert torch.empty_like(ones).data_ptr() != freed
    assert torch.empty_like(ones).data_ptr() == freed


def test_backward_runs_on_its_forwards_stream(ones, side):
    seen = []
    with torch.cuda.stream(side):
        doubled = ones.requires_grad_() * 2
        doubled.register_hook(lambda _: seen.append(torch.cuda.current_stream().stream_id))
    torch.cuda.current_stream().wait_stream(side)
    doubled.sum().backward()
    assert seen == [side.stream_id] and ones.grad.sum() == 16


def test_a_replay_uses_memory_on_the_stream_that_launches_it(ones, side):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ones.add_(1)
    with torch.cuda.stream(side):
        graph.replay()
    with race():
        ones.sum()


@pytest.mark.parametrize(
    "read", [torch.sum, torch.clone, torch.Tensor.tolist, lambda pinned: pinned[0, 0].item()]
)
def test_the_host_must_wait_before_it_reads_a_download(ones, read):
    pinned = torch.zeros(2, 4).pin_memory().copy_(ones, non_blocking=True)
    with race("on the host reads pinned memory"):
        read(pinned)
    torch.cuda.current_stream().synchronize()
    read(pinned)


def test_the_host_must_wait_before_it_changes_an_upload(ones):
    pinned = torch.zeros(2, 4).pin_memory()
    ones.copy_(pinned, non_blocking=True)
    assert pinned.sum() == 0
    with race("on the host writes pinned memory"):
        pinned.fill_(1)
    pinned.numpy()[0] = 1
    with race("the host changed 32 bytes"):
        torch.cuda.synchronize()
    pinned.fill_(2)


def test_a_block_from_pin_memory_may_be_dropped_before_its_copy_ends(ones):
    for value in range(3):
        ones.copy_(torch.full((2, 4), float(value)).pin_memory(), non_blocking=True)
    assert ones.sum() == 16
