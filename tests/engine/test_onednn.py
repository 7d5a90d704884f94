"""In half precision, a CPU run gives oneDNN no more shapes than its plan has room for."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import snugfit
from snugfit.engine import onednn
from snugfit.engine.devices import Cpu
from snugfit.engine.microbatch import MemorySettings
from snugfit.system import internals
from tests import oracle, tiny

aten = torch.ops.aten
PRODUCTS = {aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm, aten.baddbmm_}
WIDE = {"hidden_size": 64, "intermediate_size": 128}


class Kernels(TorchDispatchMode):
    """Records what oneDNN would compile, whether or not this CPU can run it."""

    def __init__(self):
        super().__init__()
        self.compiled, self.slow = set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        operation, on = func.overloadpacket, torch.backends.mkldnn.enabled
        half = operation in PRODUCTS and args[-1].dtype in onednn.HALF
        if (half or operation in (aten.gelu, aten.gelu_backward)) and not onednn._probing.get():
            key = operation, *((side.shape, side.stride()[-1] == 1) for side in args[-2:])
            if on:
                self.compiled.add((*key, (kwargs or {}).get("alpha")))
            elif half and args[-2].numel():
                self.slow.add(key)
        if func is internals.cpu_flash_attention_backward and args[0].dtype in onednn.HALF:
            self.slow.add(operation)
        return func(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def as_if_supported(monkeypatch):
    monkeypatch.setattr(onednn, "is_supported", lambda dtype: True)


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 10_000))
def test_rounding_pads_little_and_every_size_is_counted(tokens):
    size = onednn.rounded(tokens)
    assert tokens <= size <= max(tokens + 63, tokens * 1.125) and onednn.rounded(size) == size
    sizes = set(map(onednn.rounded, range(1, tokens + 1)))
    assert onednn.count_kernels(1, tokens, training=False) == len(sizes)


@pytest.mark.parametrize(
    ("kind", "family", "changes"),
    [
        ("classify", "roberta", {}),
        ("classify", "deberta-v2", {}),
        ("tag", "modernbert", {}),
        ("masked", "bert", {}),
        ("answers", "llama", {"lora": 4}),
    ],
    ids=str,
)
def test_a_run_compiles_no_more_kernels_than_were_planned(
    model_folder, force_settings, tmp_path, kind, family, changes
):
    force_settings(MemorySettings(128))
    pooler = {"pooler_hidden_size": 64} if family == "deberta-v2" else {}
    options = {"model": model_folder(family, kind, **WIDE, **pooler), **tiny.options_for(kind)}
    options |= changes | {"precision": "bf16", "device": "cpu", "batch_size": 8, "max_steps": 12}
    with Kernels() as kernels:
        snugfit.train(tiny.rows_for(kind, 100), out=tmp_path, **options)
    planned = json.loads((tmp_path / "run.json").read_text())["plan"]["memory"]["kernels"]
    assert 0 < len(kernels.compiled) <= planned // onednn.KERNEL_BYTES <= 80
    assert not kernels.slow


def test_long_rows_add_only_a_few_shapes_of_attention(model_folder, force_settings, tmp_path):
    force_settings(MemorySettings(32))
    model = model_folder("bert", max_position_embeddings=320, num_attention_heads=1, **WIDE)
    tokenizer = tiny.tokenizer(types=True)
    tokenizer.model_max_length = 320
    tokenizer.save_pretrained(model)
    rows = [{"text": "w1 " * n, "label": tiny.LABELS[n % 3]} for n in range(260, 318, 5)]
    options = oracle.RECIPE | {"precision": "bf16", "dropout": 0.1, "max_steps": 1}
    with Kernels() as kernels:
        snugfit.train(rows, model=model, out=tmp_path, **options)
    attention = [key for key in kernels.compiled if key[0] is aten.baddbmm_]
    assert {key[1][0][1] for key in attention} == {288, 320}
    assert len(attention) <= onednn.count_kernels(1, 0, training=True, longest_row=320)


def test_generation_compiles_few_kernels(model_folder):
    folder = model_folder("llama", "causal", **WIDE)
    model = snugfit.load(folder, precision="bf16", device="cpu", max_new_tokens=12)
    with Kernels() as kernels:
        for count in range(1, 8):
            model.predict([row["text"] for row in tiny.records(count, seed=count, longest=16)])
    shapes = onednn.count_wide_shapes(tiny.model("llama", tiny.auto_class("causal"), **WIDE))
    assert 0 < len(kernels.compiled) <= onednn.count_kernels(shapes, 128, training=False)
    assert not kernels.slow


def test_guard_rounds_a_users_products_and_keeps_their_gradient(monkeypatch):
    monkeypatch.setattr(Cpu, "max_micro_batch_tokens", 128)
    model = tiny.model("mpnet", initializer_range=0.05, **WIDE)
    guard = snugfit.Guard(model)
    batches = [oracle.padded(tiny.records(9, seed=seed)) for seed in range(8)]
    with Kernels() as kernels, torch.autocast("cpu", torch.bfloat16):
        for batch in batches:
            guard.backward(batch)
    shapes = onednn.count_wide_shapes(model)
    assert 0 < len(kernels.compiled) <= onednn.count_kernels(shapes, 256, training=True)
    assert not kernels.slow
    found = oracle.gradients(model)
    model.zero_grad()
    model(**batches[-1]).loss.backward()
    assert tiny.relative_error(found, oracle.gradients(model)) < 0.02


@pytest.mark.parametrize(("kind", "family"), [("masked", "bert"), ("causal", "gpt2")])
def test_casting_the_weights_for_each_product_changes_no_bit(
    model_folder, force_settings, monkeypatch, tmp_path, kind, family
):
    """And a head in several slices gives the stock model's update."""
    monkeypatch.setattr("snugfit.engine.devices.Cpu.tile_numel", 64 * 64)
    rows = tiny.rows_for(kind, 40)
    folder = model_folder(family, kind, hidden_size=64, initializer_range=0.05)
    changes = {"optimizer": "sgd", "lr": 0.1, "clip": 0.1}
    options = oracle.RECIPE | tiny.options_for(kind) | changes | {"precision": "bf16"}
    for kept in (True, False):
        force_settings(MemorySettings(100, half_copies=kept))
        snugfit.train(rows, model=folder, out=tmp_path / str(kept), **options)
    found = tiny.weights(tmp_path / "False")
    assert tiny.same_bits(found, tiny.weights(tmp_path / "True"))
    expected = oracle.plain_loop(folder, rows, tmp_path / "plain", kind, **changes)
    assert tiny.update_error(found, expected, tiny.weights(folder)) < 0.02


@pytest.mark.parametrize("masked", [False, True])
def test_attention_in_half_precision_has_the_gradient_of_fp32(masked):
    torch.manual_seed(0)
    inputs = [torch.randn(2, 9, 3, 8).transpose(1, 2).bfloat16().requires_grad_() for _ in range(3)]
    mask = torch.randn(2, 1, 1, 9).bfloat16() if masked else None
    options = {"attn_mask": mask, "dropout_p": 0.0, "is_causal": not masked, "scale": 0.5}
    with Kernels() as kernels:
        output = onednn.WIDE_PRODUCTS.attention(*inputs, **options)
        found = torch.autograd.grad(output.square().sum(), inputs)
    options["attn_mask"] = mask if mask is None else mask.float()
    output = torch.nn.functional.scaled_dot_product_attention(
        *(x.float() for x in inputs), **options
    )
    expected = torch.autograd.grad(output.square().sum(), inputs)
    assert tiny.relative_error(dict(enumerate(found)), dict(enumerate(expected))) < 0.02
    assert not kernels.slow
