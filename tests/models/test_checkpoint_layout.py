"""Checkpoints whose tensors transformers stacks, splits or transposes as it loads them."""

import json
import random

import pytest
import torch
from safetensors.torch import save_file
from transformers import conversion_mapping
from transformers.core_model_loading import Chunk, Interleave, Transpose, WeightConverter

from snugfit.config.recipe import Recipe
from snugfit.engine.weight import weight_of
from snugfit.models.huggingface.assembled import AssembledTensor, Assembly
from snugfit.models.huggingface.weight_files import MemoryTensor
from snugfit.models.network import FastPaths
from tests import families, tiny
from tests.sampling import exhaustive

CPU = torch.device("cpu"), torch.float32, FastPaths()
CONVERSIONS = {
    "experts": lambda a, b, c, d: torch.cat([torch.stack([a, b]), torch.stack([c, d])], dim=1),
    "columns": lambda *parts: torch.cat(parts, dim=-1),
    "transposed": lambda *parts: torch.transpose(torch.stack(parts), 1, 2).contiguous(),
    "interleaved": lambda *parts: torch.stack(parts, dim=2),
    "chunk": lambda *parts: torch.chunk(torch.cat(parts, dim=1), 3, dim=1)[1],
    "split": lambda *parts: torch.split(torch.stack(parts), [2, 3], dim=1)[1],
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_any_range_is_read_and_saved_where_torch_puts_it(monkeypatch, name):
    monkeypatch.setattr("snugfit.models.huggingface.assembled.PART_NUMEL", 16)
    files = dict(zip("abcd", torch.arange(140.0).view(4, 5, 7), strict=True))
    expected = CONVERSIONS[name](*files.values())
    assembly = CONVERSIONS[name](*(Assembly.of(key, t.shape) for key, t in files.items()))
    saved = AssembledTensor(assembly, {key: MemoryTensor(t) for key, t in files.items()})
    assert saved.shape == expected.shape
    flat, draw = expected.flatten(), random.Random(0)
    for _ in range(30):
        start, stop = sorted(draw.sample(range(len(flat) + 1), 2))
        assert torch.equal(saved.read(start, stop), flat[start:stop])
    runs = list(assembly.scatter(flat.split(11)))
    assert sum(values.numel() for *_, values in runs) == len(flat)
    for key, start, values in runs:
        assert torch.equal(values.flatten(), files[key].flatten()[start:][: values.numel()])


def on_disk(spec):
    matrices = spec.build_without_weights(*CPU).weights.offloadable()
    return spec.with_places({matrix.name: "disk" for matrix in matrices}, half_copies=False)


def assert_same_as_stock(network, stock):
    for name, parameter in network.module.named_parameters():
        values = torch.cat([part.flatten().clone() for part in weight_of(parameter).parts(99)])
        assert torch.equal(values, stock.get_parameter(name).flatten()), name


@pytest.mark.usefixtures("small_tiles")
def test_frozen_experts_stay_in_the_checkpoint(tmp_path, monkeypatch):
    # With 11 experts, the order of their keys as text is not that of their numbers.
    base = families.save("qwen3_moe", tmp_path, torch.bfloat16, num_experts=11)
    spec = on_disk(tiny.spec(base).with_files())
    monkeypatch.setattr("snugfit.engine.regions.OpenFile.write", None)
    network = spec.build(*CPU)
    experts = network.module.model.layers[0].mlp.experts
    assert weight_of(experts.gate_up_proj).place == "disk" and not spec.whole_file_bytes
    assert_same_as_stock(network, families.load("qwen3_moe", base))


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(
    ("operations", "is_lazy"),
    [
        ([Transpose(), Chunk()], True),
        ([Interleave(), Chunk()], False),
        *exhaustive(([Chunk()], True)),
    ],
    ids=str,
)
def test_a_fused_tensor_is_saved_as_it_came(tmp_path, monkeypatch, operations, is_lazy):
    base, tensors = families.save("llama", tmp_path / "base"), tiny.weights
    state = tensors(base)
    for mlp in ("model.layers.0.mlp.", "model.layers.1.mlp."):
        fused = torch.cat([state.pop(f"{mlp}{name}_proj.weight") for name in ("gate", "up")])
        is_transposed = isinstance(operations[0], Transpose)
        state[f"{mlp}fused.weight"] = fused.T.contiguous() if is_transposed else fused
    save_file(state, base / "model.safetensors")
    rule = "mlp.fused.weight", ["mlp.gate_proj.weight", "mlp.up_proj.weight"], operations
    stock_rules = conversion_mapping.get_checkpoint_conversion_mapping
    monkeypatch.setattr(
        conversion_mapping,
        "get_checkpoint_conversion_mapping",
        lambda name: [WeightConverter(*rule)] if name == "llama" else stock_rules(name),
    )
    spec = on_disk(tiny.spec(base, Recipe()).with_files())
    assert (spec.whole_file_bytes == 0) == is_lazy
    network = spec.build(*CPU)
    assert_same_as_stock(network, families.load("llama", base))
    network.saver.save(tmp_path)
    assert tiny.same_bits(tensors(tmp_path), state)


def test_a_tied_head_that_the_checkpoint_repeats_is_saved_again(tmp_path):
    base = families.save("llama", tmp_path / "base", tie_word_embeddings=True)
    state = tiny.weights(base)
    state["lm_head.weight"] = state["model.embed_tokens.weight"].clone()
    save_file(state, base / "model.safetensors")
    network = tiny.spec(base, Recipe()).with_files().build(*CPU)
    network.saver.save(tmp_path)
    assert tiny.same_bits(tiny.weights(tmp_path), state)
    assert network.saver.saved_bytes() == sum(tensor.nbytes for tensor in state.values())


def test_a_plan_needs_no_weights(tmp_path, command, write_csv):
    families.config("qwen3_5_moe").save_pretrained(base := tmp_path / "base")
    tiny.qwen2_tokenizer().save_pretrained(base)
    job = write_csv(tiny.rows_for("answers", 4, longest=4)), "--task", "lm", "--model", base
    planned = command("plan", *job, "--device", "cpu", "--json")
    forecast = json.loads(planned.out)
    assert planned.status == 0 and forecast["fits"] and forecast["seconds"] is None
    assert 0 < forecast["min_ram_bytes"] <= forecast["ram_bytes"]
