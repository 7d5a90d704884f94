"""Every kernel gives the stock modules' values and gradients.

Triton's interpreter runs the real kernels on a CPU. Triton is not among the development packages,
because torch imports it where it is installed, which adds to every run's memory. To include it:

    pip install --no-deps --target /tmp/triton triton
    PYTHONPATH=/tmp/triton pytest tests/models/test_fused.py
"""

import functools
import importlib.util
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from transformers.models.llama import modeling_llama as llama

from snugfit.engine.cost import AllocationCounter
from snugfit.engine.devices import find_device
from snugfit.models import fused
from snugfit.models.fused import choose_kernels, kernels_for, plain

CPU = torch.device("cpu")
NAMES = ("rms_norm", "rotate", "swiglu", "cross_entropy_")
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
# Triton reads this when it is imported, so the interpreted cases need a process of their own.
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
PLACES = (
    ["interpreter"]
    if INTERPRETING
    else ["cpu", pytest.param("cuda", marks=pytest.mark.gpu, id="gpu")]
)

needs_triton = pytest.mark.skipif(
    INTERPRETING or not importlib.util.find_spec("triton"), reason="needs Triton"
)


@pytest.fixture(params=list(TOLERANCES), ids=["fp32", "fp16", "bf16"])
def dtype(request):
    return request.param


@pytest.fixture(params=PLACES)
def device(request):
    return find_device("cuda").torch if request.param == "cuda" else CPU


@pytest.fixture
def kernels(device, dtype):
    torch.manual_seed(0)
    return interpreted_kernels(dtype) if INTERPRETING else kernels_for(device, dtype)


@functools.cache
def interpreted_kernels(dtype):
    kernels = choose_kernels(fused._cuda_kernels(dtype), CPU, dtype)
    assert kernels.fused == NAMES
    return kernels


def assert_close(found, expected, dtype):
    error = (found.cpu().double() - expected.double()).norm()
    assert found.shape == expected.shape
    assert error <= TOLERANCES[dtype] * expected.double().norm()


def assert_matches_stock(function, stock, inputs, device, dtype):
    """Both return a tuple. `stock` runs in fp32, and `function` as a checkpointed layer does."""
    given = [part.to(device, copy=True).requires_grad_() for part in inputs]
    exact = [part.to(torch.float32, copy=True).requires_grad_() for part in inputs]
    with torch.autocast(device.type, dtype, enabled=device.type == "cpu" and dtype.itemsize == 2):
        found = checkpoint(function, *given, use_reentrant=False)
    expected = stock(*exact)
    assert {part.dtype for part in found} == {dtype}
    upstream = [torch.randn(part.shape).to(dtype) for part in expected]
    shared = [part.to(device, copy=True) for part in upstream]
    found += torch.autograd.grad(found, given, shared)
    expected += torch.autograd.grad(expected, exact, [part.float() for part in upstream])
    for pair in zip(found, expected, strict=True):
        assert_close(*pair, dtype)
    for after, before in zip(given + shared, inputs + upstream, strict=True):
        assert torch.equal(after.cpu(), before)


@pytest.mark.parametrize("per_head", [False, True])
def test_rms_norm_matches_the_stock_module(kernels, device, dtype, per_head):
    joined = torch.randn(7, 5, 48).to(dtype) if per_head else torch.randn(7, 48)
    module = llama.LlamaRMSNorm(48, eps=0.01)

    def function(joined, weight):
        return (kernels.rms_norm(joined[:, :3] if per_head else joined, weight, 0.01),)

    def stock(joined, weight):
        hidden = joined[:, :3] if per_head else joined
        return (torch.func.functional_call(module, {"weight": weight}, hidden),)

    assert_matches_stock(function, stock, [joined, torch.randn(48)], device, dtype)


@pytest.mark.parametrize(("tokens", "heads", "kv_heads", "size"), [(6, 9, 3, 12), (1, 1, 1, 256)])
def test_rotate_matches_the_stock_function(kernels, device, dtype, tokens, heads, kv_heads, size):
    embedding = llama.LlamaRotaryEmbedding(llama.LlamaConfig(head_dim=size))
    cos, sin = embedding(torch.zeros(1), torch.randint(1, 500, (1, tokens)))
    split = [heads, kv_heads, kv_heads]

    def function(joined):
        return kernels.rotate(*joined.split(split, 1)[:2], cos.to(device), sin.to(device))

    def stock(joined):
        return llama.apply_rotary_pos_emb(*joined.split(split, 1)[:2], cos[0], sin[0])

    joined = torch.randn(tokens, sum(split), size).to(dtype)
    assert_matches_stock(function, stock, [joined], device, dtype)


@pytest.mark.parametrize("size", [7, 2100])
def test_swiglu_matches_the_stock_activation(kernels, device, dtype, size):
    def function(joined):
        return (kernels.swiglu(*joined.chunk(2, 1)),)

    def stock(joined):
        return (llama.ACT2FN["silu"](joined[:, :size]) * joined[:, size:],)

    assert_matches_stock(function, stock, [5 * torch.randn(3, 2 * size).to(dtype)], device, dtype)


def test_a_gradient_that_repeats_one_number_is_read_rightly(kernels, device, dtype):
    """The gradient of a sum has strides of zero."""

    def gradient(functions, heads):
        cos, sin = torch.linspace(-1, 1, 48).view(2, 1, 3, 8).to(heads.device)
        query, key = functions["rotate"](heads.requires_grad_(), heads, cos, sin)
        total = query.sum() + functions["swiglu"](key[:, 0], heads[:, 1]).sum()
        return torch.autograd.grad(total, heads)[0]

    heads = torch.randn(3, 2, 8).to(dtype)
    expected = gradient(plain.functions(torch.float32), heads.float())
    assert_close(gradient(vars(kernels), heads.to(device)), expected, dtype)


@pytest.mark.parametrize(("vocab_size", "smoothing"), [(11, 0.2), (50257, 0), (9000, 0.1)])
def test_cross_entropy_matches_torch(kernels, device, dtype, vocab_size, smoothing):
    dtype = dtype if "cross_entropy_" in kernels.fused else torch.float32
    logits = 4 * torch.randn(5, vocab_size).to(dtype)
    if not smoothing:
        logits[1, :5000] = -torch.inf
    targets = torch.tensor([0, vocab_size - 1, 3, 7, vocab_size // 2])
    weights = torch.tensor([32768, 1, 0, -20, 0.5])
    exact = logits.double().requires_grad_()
    expected = F.cross_entropy(exact, targets, reduction="none", label_smoothing=smoothing)
    expected.backward(weights.double())

    logits, targets, weights = logits.to(device), targets.to(device), weights.to(device)
    with AllocationCounter() as counter:
        losses = kernels.cross_entropy_(logits, targets, weights, smoothing)
    assert losses.dtype == torch.float32
    assert_close(losses, expected, torch.float32)
    for found, gradient in zip(logits, exact.grad, strict=True):
        assert_close(found, gradient, dtype)
    assert INTERPRETING or counter.allocated[0] < 1000


def test_the_loss_scale_keeps_small_probabilities_from_underflowing(kernels, device, dtype):
    logits = torch.tensor([[0.0, -20.0]], device=device)
    logits = logits.to(dtype) if "cross_entropy_" in kernels.fused else logits
    targets, weights = torch.tensor([0], device=device), torch.tensor([65536.0], device=device)
    kernels.cross_entropy_(logits, targets, weights, 0.0)
    assert float(logits[0, 1]) == pytest.approx(65536 * 2.0612e-9, rel=0.01)


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_an_overflow_in_the_logits_reaches_the_gradient(kernels, device, value):
    logits = torch.tensor([[1.0, value, 2.0]], device=device)
    targets, weights = torch.tensor([0], device=device), torch.ones(1, device=device)
    assert not kernels.cross_entropy_(logits, targets, weights, 0.0).isfinite().any()
    assert not logits.isfinite().all()


def test_shapes_that_do_not_match_are_refused(kernels, device):
    heads, angles = torch.ones(3, 2, 8, device=device), torch.ones(1, 3, 4, device=device)
    with pytest.raises((ValueError, RuntimeError), match=r"shape|size"):
        kernels.rotate(heads, heads, angles, angles)
    with pytest.raises((ValueError, RuntimeError), match=r"shape|size"):
        kernels.swiglu(heads[:, 0], angles[0])


def test_the_probes_count_a_result(kernels, device, dtype):
    gate = torch.ones(4, 64, device=device, dtype=dtype, requires_grad=True)
    with AllocationCounter(set()) as counter, counter.dropping_activations():
        result = kernels.swiglu(gate, gate)
        counter.mark()
        result.sum().backward()
    assert counter.held[1] >= result.nbytes
    assert counter.allocated[1] >= 2 * gate.nbytes


def test_the_plain_gradient_has_no_subnormal_number():
    logits = torch.tensor([[0.0, -95.0]])
    plain.cross_entropy_(logits, torch.tensor([0]), torch.tensor([1e-6]), 0.0)
    assert logits[0, 1] > torch.finfo(torch.float32).tiny


def exact_kernels(dtype):
    """Stand-ins for fused kernels, which compute in fp32 and round once."""

    def rms_norm(hidden, weight, eps):
        return plain.rms_norm(hidden.float(), weight, eps, dtype=dtype)

    def rotate(query, key, cos, sin):
        return [part.to(dtype) for part in plain.rotate(query.float(), key.float(), cos, sin)]

    def swiglu(gate, up):
        return plain.swiglu(gate.float(), up.float()).to(dtype)

    def cross_entropy_(logits, *rest):
        losses = plain.cross_entropy_(full := logits.float(), *rest)
        logits.copy_(full)
        return losses

    return {function.__name__: function for function in (rms_norm, rotate, swiglu, cross_entropy_)}


def overwriting_its_gradient(right, gate, up):
    def hook(gradient):
        kept = gradient.clone()
        gradient.zero_()
        return kept

    result = right(gate, up)
    result.register_hook(hook)
    return result


FAULTS = {
    "no eps": ("rms_norm", lambda right, hidden, weight, eps: right(hidden, weight, 0.0)),
    "another dtype": ("rms_norm", lambda right, *given: right(*given).double()),
    "turns back": ("rotate", lambda right, query, key, cos, sin: right(query, key, cos, -sin)),
    "raises": ("rotate", lambda right, *given: 1 / 0),
    "half the gradient": ("swiglu", lambda right, gate, up: right(gate, (up + up.detach()) / 2)),
    "not a number": ("swiglu", lambda right, *given: right(*given) * torch.nan),
    "in place": ("swiglu", overwriting_its_gradient),
    "no smoothing": ("cross_entropy_", lambda right, *given: right(*given[:3], 0.0)),
    "no gradient": ("cross_entropy_", lambda right, logits, *rest: right(logits.clone(), *rest)),
    "weighs padding": (
        "cross_entropy_",
        lambda right, logits, ids, weights, rate: right(logits, ids, weights.clamp(min=1), rate),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_trial_drops_a_wrong_kernel_and_keeps_the_others(fault, dtype):
    (name, wrong), candidates = FAULTS[fault], exact_kernels(dtype)
    candidates[name] = functools.partial(wrong, candidates[name])
    kernels = choose_kernels(candidates, CPU, dtype)
    assert set(kernels.fused) == set(NAMES) - {name}
    assert getattr(kernels, name) is not candidates[name]
    assert ("cross_entropy_" in kernels.fused) == (name != "cross_entropy_")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_trial_works_without_gradients_and_leaves_the_random_state(mode):
    state = torch.get_rng_state()
    with mode(), torch.autocast("cpu", torch.bfloat16):
        assert choose_kernels(exact_kernels(torch.bfloat16), CPU, torch.bfloat16).fused == NAMES
    assert torch.equal(torch.get_rng_state(), state)


def test_running_out_of_memory_in_a_trial_is_raised():
    def swiglu(gate, up):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    with pytest.raises(torch.OutOfMemoryError):
        choose_kernels({"swiglu": swiglu}, CPU, torch.float32)


@pytest.mark.filterwarnings("error:Mismatch dtype")
def test_without_triton_only_torchs_norm_is_fused(dtype, monkeypatch):
    monkeypatch.setitem(sys.modules, "snugfit.models.fused.triton_functions", None)
    monkeypatch.delattr(fused, "triton_functions", raising=False)
    assert choose_kernels(fused._cuda_kernels(dtype), CPU, dtype).fused == ("rms_norm",)


def test_a_cpu_looks_for_no_fused_kernel(monkeypatch):
    monkeypatch.delattr(fused, "_cuda_kernels")
    assert kernels_for.__wrapped__(CPU, torch.float32).fused == ()


@needs_triton
def test_the_triton_kernels_pass_these_tests_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "interpreter and not pass"]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:]


@needs_triton
@pytest.mark.parametrize(
    ("capability", "dtype"), [(75, torch.float16), (75, torch.float32), (90, torch.bfloat16)]
)
def test_the_triton_kernels_compile(capability, dtype, monkeypatch, tmp_path):
    """Each launch is compiled for that GPU with the arguments that it has, and is not run."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    from snugfit.models.fused import triton_functions

    compiled = {}

    def compile_only(kernel, grid, *arguments, num_warps=4, **constants):
        types = [*map(mangle_type, arguments), *["constexpr"] * len(constants)]
        signature = dict(zip(kernel.arg_names, types, strict=True))
        source = triton.compiler.ASTSource(kernel, signature, constants)
        options = {"num_warps": num_warps, "enable_fp_fusion": True}
        binary = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        compiled[binary.name] = binary.asm["cubin"]

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton_functions, "_launch", compile_only)
    step(triton_functions, *step_inputs(CPU, dtype))
    assert set(compiled) == {"rotate", "swiglu_forward", "swiglu_backward", "cross_entropy"}
    assert all(compiled.values())


def step_inputs(device, dtype):
    heads = torch.randn(16, 4, 64, device=device).to(dtype).requires_grad_()
    angles = torch.randn(1, 16, 64, device=device)
    return heads, angles, torch.randint(128, (16,), device=device), torch.rand(16, device=device)


def step(kernels, heads, angles, targets, weights):
    query, key = kernels.rotate(*heads.chunk(2, 1), angles.cos(), angles.sin())
    logits = kernels.swiglu(query.flatten(1), key.flatten(1))
    grad_logits = logits.detach().clone()
    losses = kernels.cross_entropy_(grad_logits, targets, weights, 0.1)
    return losses, torch.autograd.grad(logits, heads, grad_logits)[0]


@needs_triton
@pytest.mark.gpu
@pytest.mark.real_gpu
def test_a_real_gpu_fuses_everything_and_replays_it(dtype):
    if dtype == torch.bfloat16 and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bf16")
    device = find_device("cuda").torch
    kernels, inputs = kernels_for(device, dtype), step_inputs(device, dtype)
    assert kernels.fused == NAMES
    weight = torch.rand(64, device=device)

    def normalised_step(heads, *rest):
        heads = heads.detach().requires_grad_()
        normalised = kernels.rms_norm(heads, weight, 1e-6)
        losses, gradient = step(kernels, normalised, *rest)
        return losses, torch.autograd.grad(normalised, heads, gradient)[0]

    normalised_step(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = normalised_step(*inputs)
    for static, fresh in zip(inputs, step_inputs(device, dtype), strict=True):
        static.detach().copy_(fresh.detach())
    graph.replay()
    torch.testing.assert_close(replayed, normalised_step(*inputs))
