"""The simulator keeps the rules of CUDA that the other `gpu` tests rely on."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import snugfit
from snugfit.engine.devices import Cuda, find_device
from snugfit.system.units import MIB
from tests import tiny
from tests.simulated_gpu.operations import Operations

pytestmark = pytest.mark.gpu


@pytest.fixture
def allocate(simulator):
    return lambda size: torch.empty(size, dtype=torch.uint8, device=simulator.device)


@pytest.mark.parametrize(
    ("size", "allocated", "reserved"),
    [
        (1, 512, 2 * MIB),
        (MIB, MIB, 2 * MIB),
        (MIB + 1, MIB + 512, 20 * MIB),
        (10 * MIB, 10 * MIB, 10 * MIB),
        (10 * MIB + 1, 10 * MIB + 512, 12 * MIB),
        (11 * MIB, 12 * MIB, 12 * MIB),
    ],
)
def test_blocks_and_segments_are_rounded_up(allocate, size, allocated, reserved):
    allocate(size)
    assert torch.cuda.max_memory_allocated() == allocated
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (0, reserved)


def test_the_smallest_free_block_is_taken_and_neighbours_merge(allocate):
    blocks = [allocate(size * MIB) for size in (6, 2, 4, 8)]
    first, third = blocks[0].data_ptr(), blocks[2].data_ptr()
    del blocks[2], blocks[0]
    assert allocate(3 * MIB).data_ptr() == third
    del blocks[0]
    assert allocate(12 * MIB).data_ptr() == first
    assert torch.cuda.max_memory_reserved() == 20 * MIB


def test_only_wholly_free_segments_are_released(allocate):
    _kept = allocate(2 * MIB)
    allocate(30 * MIB)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 20 * MIB
    free, total = torch.cuda.mem_get_info()
    assert total - free == 320 * MIB


@pytest.mark.parametrize("limit", ["capacity", "fraction"])
def test_the_cache_is_released_before_memory_runs_out(simulator, allocate, limit):
    if limit == "capacity":
        simulator.memory.capacity = simulator.memory.context + 65 * MIB
    else:
        torch.cuda.set_per_process_memory_fraction(65 * MIB / simulator.memory.capacity)
    allocate(40 * MIB)
    _kept = allocate(50 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
        allocate(2 * MIB)


def test_only_scalars_and_indices_may_stay_on_the_cpu(simulator):
    here, there = torch.ones(3, 3), torch.ones(3, 3, device=simulator.device)
    assert (there * torch.tensor(2.0))[torch.tensor([0, 1])].sum() == 12
    for mixed in (
        lambda: there + here,
        lambda: there @ here,
        lambda: torch.cat([there, here]),
        lambda: F.embedding(torch.tensor([0]), there),
        lambda: F.scaled_dot_product_attention(there, there, there, here),
    ):
        with pytest.raises(RuntimeError, match="device"):
            mixed()


def test_a_copy_blocks_unless_it_is_pinned_and_non_blocking(simulator):
    device, copies, pageable = simulator.device, simulator.copies, torch.ones(4)
    there = pageable.pin_memory().to(device, non_blocking=True)
    torch.cuda.cudart().cudaHostRegister(pageable.data_ptr(), pageable.nbytes, 0)
    pageable[2:].copy_(there[2:], non_blocking=True)
    torch.cuda.cudart().cudaHostUnregister(pageable.data_ptr())
    assert (copies.blocking_to_device, copies.blocking_to_host) == (0, 0)
    assert (copies.bytes_to_device, copies.bytes_to_host) == (16, 8)

    pageable.to(device, non_blocking=True), pageable.pin_memory().to(device)
    there.cpu(), there.sum().item(), there[there > 0]
    assert (copies.blocking_to_device, copies.blocking_to_host) == (2, 3)


def test_the_next_kernel_reports_a_failure_to_pin_once(simulator):
    here, there = torch.ones(4), torch.ones(4, device=simulator.device)
    simulator.host_register_fails = True
    assert torch.cuda.cudart().cudaHostRegister(here.data_ptr(), here.nbytes, 0) == 2
    with pytest.raises(torch.AcceleratorError, match="CUDA error: out of memory"):
        there.sum()
    assert there.sum() == 4


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_multiplies_in_half_precision_and_normalizes_in_fp32(simulator, half):
    there = torch.full((2, 2), 200.0, device=simulator.device)
    with torch.autocast(simulator.device.type, half):
        product = there @ there
        assert (product.dtype, product.softmax(-1).dtype) == (half, torch.float32)
    assert product.isinf().all() == (half == torch.float16)


def test_checkpointing_repeats_dropout_from_the_devices_own_random_state(simulator):
    def layer(x):
        return F.scaled_dot_product_attention(x, x, F.dropout(x), dropout_p=0.5)

    def gradient(run):
        torch.cuda.manual_seed(0)
        return torch.autograd.grad(run(there).sum(), there)[0]

    there = torch.randn(1, 2, 8, 8, device=simulator.device, requires_grad=True)
    host_state = torch.get_rng_state()
    expected = gradient(layer)
    assert torch.equal(gradient(lambda x: checkpoint(layer, x, use_reentrant=False)), expected)
    assert not torch.equal(layer(there), layer(there))
    assert torch.equal(torch.get_rng_state(), host_state)


def test_rms_norm_is_one_kernel_each_way(simulator):
    here = [torch.randn(shape, requires_grad=True) for shape in ((2, 3, 8), (8,))]
    there = [tensor.detach().to(simulator.device).requires_grad_() for tensor in here]
    with Operations() as operations:
        for inputs, weight in (here, there):
            output = F.rms_norm(inputs, [8], weight)
            output.backward(output.detach())
    assert operations.counts == {"_fused_rms_norm": 1, "_fused_rms_norm_backward": 1}
    for expected, found in zip(here, there, strict=True):
        assert torch.allclose(found.grad.cpu(), expected.grad, atol=1e-5)


def test_each_call_of_an_lstm_keeps_a_copy_of_its_weights(simulator):
    here, inputs = torch.nn.LSTM(64, 64), torch.randn(2, 1, 64)
    there = copy.deepcopy(here).to(simulator.device)
    before = torch.cuda.memory_allocated()
    outputs = [there(inputs.to(simulator.device))[0] for _ in range(3)]
    weights = sum(weight.nbytes for weight in here.parameters())
    assert (torch.cuda.memory_allocated() - before) // weights == 3
    outputs[0].sum().backward()
    here(inputs)[0].sum().backward()
    assert torch.allclose(there.weight_hh_l0.grad.cpu(), here.weight_hh_l0.grad, atol=1e-6)


def test_snugfit_takes_it_for_cuda(simulator):
    for name in (None, "cuda", "cuda:0"):
        assert type(find_device(name)) is Cuda and find_device(name).torch == simulator.device
    best = {"turing": "fp16", "ampere": "bf16"}[simulator.architecture]
    assert find_device(None).best_precision() == best
    model = tiny.model("roberta", tiny.auto_class("classify")).to(simulator.device)
    snugfit.Guard(model, vram="1GiB")


def test_the_command_runs_on_it_in_a_child_process(simulator, write_csv, tmp_path):
    options = "--model", "awd-lstm", "--hidden-size", 16, "--max-steps", 1, "--vram", "1GiB"
    rows = write_csv(tiny.records())
    done = simulator.run_command("train", rows, "--out", "model", *options, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
