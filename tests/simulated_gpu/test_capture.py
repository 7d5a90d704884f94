"""A simulated CUDA graph records and replays as a real one does, and refuses the same things."""

import pytest
import torch
import torch.nn.functional as F

from snugfit.system.units import MIB
from tests.simulated_gpu.operations import Operations

pytestmark = pytest.mark.gpu


def capture(work, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool):
        result = work()
    return graph, result


@pytest.fixture
def ones(simulator):
    return torch.ones(4, device=simulator.device)


def test_capture_computes_nothing_and_a_replay_uses_the_same_memory(ones):
    graph, total = capture(lambda: ones.add_(1).sum())
    assert ones.tolist() == [1] * 4 and total.isnan()
    ones.fill_(4)
    graph.replay()
    assert ones.tolist() == [5] * 4 and total == 20


def test_a_replay_keeps_the_numbers_and_cpu_scalars_that_were_recorded(ones):
    rate, scalar = [2.0], torch.tensor(3.0)
    graph, product = capture(lambda: ones * rate[0] * scalar)
    rate[0] = 5.0
    scalar.fill_(7)
    graph.replay()
    assert product.tolist() == [6] * 4


def test_a_replay_copies_what_pinned_memory_holds_by_then(ones):
    pinned = torch.zeros(4).pin_memory()
    graph, _ = capture(lambda: ones.copy_(pinned, non_blocking=True))
    pinned.fill_(3)
    graph.replay()
    assert ones.tolist() == [3] * 4


REFUSED = {
    "item": lambda x: x.sum().item(),
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "pageable copy": lambda x: x.copy_(torch.ones(4), non_blocking=True),
    "blocking copy": lambda x: x.copy_(torch.ones(4).pin_memory()),
    "new tensor": lambda x: torch.tensor(1.0, device=x.device),
    "list of indices": lambda x: x[[0, 1]],
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "unique": lambda x: x.unique(),
    "repeat_interleave": lambda x: x.repeat_interleave(x.long()),
    "device wait": lambda x: torch.cuda.synchronize(),
    "stream wait": lambda x: torch.cuda.current_stream().synchronize(),
    "get_rng_state": lambda x: torch.cuda.get_rng_state(),
    "manual_seed": lambda x: torch.cuda.manual_seed(0),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_a_refusal_invalidates_the_capture(ones, fault):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
            REFUSED[fault](ones)
        for later in (ones.sum, graph.capture_end):
            with pytest.raises(RuntimeError, match="previous error during capture"):
                later()
        assert not torch.cuda.is_current_stream_capturing()
    with pytest.raises(RuntimeError, match="without a preceding successful capture"):
        graph.replay()


@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
def test_the_default_stream_cannot_be_captured_nor_join_a_capture(ones):
    with pytest.raises(RuntimeError, match="non-default stream"):
        torch.cuda.CUDAGraph().capture_begin()
    # This keeps alive the node that adds up the gradient, which belongs to the default stream.
    _earlier_loss = ones.requires_grad_().sum()
    with pytest.raises(RuntimeError, match="previous error") as caught:
        capture(lambda: ones.square().sum().backward())
    assert "default stream" in str(caught.value.__context__)


def test_a_stream_that_joins_a_capture_must_be_waited_for(ones):
    def fork():
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            ones.add_(1)

    with pytest.raises(RuntimeError, match="unjoined"):
        capture(fork)


def test_a_failed_capture_breaks_the_generator_until_one_ends_well(ones):
    with pytest.raises(RuntimeError):
        capture(ones.tolist)
    with pytest.raises(RuntimeError, match="Offset increment outside graph capture"):
        F.dropout(ones)
    capture(ones.sum)
    assert F.dropout(ones).max() <= 2


def test_a_failed_capture_keeps_its_pool_until_that_is_released_by_hand(ones):
    pool = torch.cuda.graph_pool_handle()
    with pytest.raises(RuntimeError):
        capture(lambda: ones.new_empty(5 * MIB).sum().item(), pool)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 24 * MIB
    torch._C._cuda_releasePool(0, pool)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 2 * MIB


def test_a_replayed_step_matches_an_eager_one_that_is_seeded_alike(simulator):
    device, simulator.capability = simulator.device, (8, 0)
    layers = [torch.nn.Embedding(9, 16), torch.nn.BatchNorm1d(16), torch.nn.Linear(16, 16)]
    model = torch.nn.Sequential(*layers, torch.nn.Dropout()).to(device)
    lstm, norm = torch.nn.LSTM(16, 16).to(device), torch.nn.RMSNorm(16).to(device)
    weights = [*model.parameters(), *lstm.parameters(), *norm.parameters()]
    ids, edges = torch.arange(6, device=device), torch.tensor([0, 2, 6]).int().to(device)

    def step():
        with torch.autocast(device.type, torch.float16, cache_enabled=False):
            x = norm(lstm(model(ids + 1)[:, None])[0].float()).half().view(6, 2, 8)
            x = torch.ops.aten._flash_attention_forward(x, x, x, edges, edges, 4, 4, 0.5, 0, 0)[0]
            x = F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
            loss = F.cross_entropy(x.flatten(1)[ids], ids // (ids + 1))
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, weights)])

    torch.cuda.manual_seed(0)
    graph, replayed = capture(step)
    assert model[1].running_var.eq(1).all()
    results = [(graph.replay(), replayed.clone())[1] for _ in range(2)]
    torch.cuda.manual_seed(0)
    assert all(torch.equal(result, step()) for result in results)
    assert not torch.equal(*results)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_a_fused_update_reads_its_rate_and_scale_from_the_device(ones, kind):
    rate, scale, step = ones[0].clone(), ones[0] * 4, ones[0].clone()
    gradient, states = ones * 8, [[ones * 0], [ones * 0]]
    common = {"lr": rate, "weight_decay": 0, "maximize": False, "grad_scale": scale}

    def update():
        if kind is torch.optim.AdamW:
            options = {"beta1": 0.9, "beta2": 0.9, "eps": 0, "amsgrad": False}
            torch._fused_adamw_([ones], [gradient], *states, [], [step], **options, **common)
        else:
            options = {"momentum": 0, "dampening": 0, "nesterov": False, "is_first_step": False}
            torch._fused_sgd_([ones], [gradient], [], **options, **common)

    graph, _ = capture(update)
    rate.fill_(0.25)
    graph.replay()
    assert ones.tolist() == pytest.approx([0.75 if kind is torch.optim.AdamW else 0.5] * 4)


def test_a_freed_input_is_stale(simulator):
    held = [torch.ones(5 * MIB, device=simulator.device)]
    graph, first = capture(lambda: held[0][0].clone())
    held.clear()
    torch.full([5 * MIB], 7.0, device=simulator.device)
    graph.replay()
    assert first == 7
    torch.cuda.empty_cache()
    with pytest.raises(RuntimeError, match="illegal memory access"):
        graph.replay()


def test_graphs_share_a_private_pool_that_outlives_the_cache(simulator):
    def allocate():
        torch.empty(30 * MIB, dtype=torch.uint8, device=simulator.device)

    pool = torch.cuda.graph_pool_handle()
    graphs = [capture(allocate, pool)[0] for _ in range(2)]
    assert torch.cuda.memory_reserved() == 30 * MIB
    allocate()
    assert torch.cuda.memory_reserved() == 60 * MIB
    for reserved in (30 * MIB, 0):
        graphs.pop().reset()
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() == reserved
    with pytest.raises(RuntimeError, match="cannot be used again"):
        capture(allocate, pool)


def test_the_cache_cannot_make_room_during_capture(simulator):
    torch.cuda.set_per_process_memory_fraction(50 * MIB / simulator.memory.capacity)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.empty(30 * MIB, dtype=torch.uint8, device=simulator.device)
        graph.capture_begin()
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(30 * MIB, dtype=torch.uint8, device=simulator.device)
        graph.capture_end()


def test_a_replay_costs_three_calls_and_every_wait_counts(simulator, ones):
    graph, total = capture(lambda: ones.exp().mul(2).sum())
    simulator.reset_copies()
    with Operations() as operations:
        graph.replay()
    assert (operations.counts.total(), simulator.waits) == (3, 0)
    stream = torch.cuda.current_stream()
    total.item(), stream.synchronize(), stream.record_event().synchronize()
    torch.cuda.synchronize()
    assert (simulator.waits, simulator.copies.blocking_to_host) == (4, 1)
