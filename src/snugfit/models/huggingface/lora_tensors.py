"""The adapters' tensors, under the keys and in the layouts that peft's files have."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from snugfit.engine.stored import StoredWeight
from snugfit.engine.weight import weight_of
from snugfit.models.experts import Experts
from snugfit.models.huggingface.weight_files import (
    SavedTensor,
    TensorToSave,
    read_into,
    read_whole,
    to_save,
)
from snugfit.models.lora_experts import ExpertsLora, matrix_of
from snugfit.models.lora_linear import DoraLinear, LoraLinear

_PART_NUMEL = 2**21


class PeftTensor(NamedTuple):
    to_save: TensorToSave
    restore: Callable[[SavedTensor], object]


def in_same_layout(parameter: torch.Tensor) -> PeftTensor:
    return PeftTensor(to_save(parameter), lambda saved: read_into(parameter.detach(), saved))


def _transposed(parameter: torch.Tensor) -> PeftTensor:
    values = parameter.detach().T
    saving = TensorToSave(values.shape, values.dtype, lambda: values)
    return PeftTensor(saving, lambda saved: values.copy_(read_whole(saved)))


def peft_tensors(model: Any) -> dict[str, PeftTensor]:
    return {
        f"{name}.{key}": tensor
        for name, layer in model.named_modules()
        for key, tensor in _tensors_of(layer)
    }


def _tensors_of(layer: Any) -> Iterator[tuple[str, PeftTensor]]:
    if isinstance(layer, LoraLinear):
        yield "lora_A.weight", in_same_layout(layer.lora_A.default.weight)
        yield "lora_B.weight", in_same_layout(layer.lora_B.default.weight)
    if isinstance(layer, DoraLinear):
        yield "lora_magnitude_vector", in_same_layout(layer.lora_magnitude_vector)
    if (table := getattr(layer, "lora_table", None)) and isinstance(layer, torch.nn.Embedding):
        yield "lora_embedding_A", _transposed(table.rows)
        yield "lora_embedding_B", _transposed(table.basis)
    elif table:
        yield "lora_A.weight", in_same_layout(table.basis)
        yield "lora_B.weight", in_same_layout(table.rows)
    if isinstance(layer, Experts):
        # peft wraps the module once for each weight, so the first is the innermost.
        for depth, adapter in enumerate(reversed([*layer.adapters.values()])):
            yield "base_layer." * depth + "lora_A.weight", _experts_a(adapter.a)
            yield "base_layer." * depth + "lora_B.weight", _experts_b(adapter.b)


def _experts_a(factor: torch.Tensor) -> PeftTensor:
    """peft has [experts × rank, width], in our order."""
    experts, rank, width = factor.shape

    def restore(saved: SavedTensor) -> None:
        size = rank * width
        _write(factor, (saved.read(size * n, size * (n + 1)) for n in range(experts)))

    shape = torch.Size([experts * rank, width])
    return PeftTensor(to_save(factor)._replace(shape=shape), restore)


def _experts_b(factor: torch.Tensor) -> PeftTensor:
    """peft has [height, rank × experts]: the transpose of our [experts, height × rank]."""
    experts, height, rank = factor.shape

    def our_rows() -> Iterator[torch.Tensor]:
        return (matrix_of(factor, expert).cpu() for expert in range(experts))

    def restore(saved: SavedTensor) -> None:
        def their_rows() -> Iterator[torch.Tensor]:
            total, step = saved.shape.numel(), max(1, _PART_NUMEL // experts) * experts
            return (saved.read(n, min(n + step, total)) for n in range(0, total, step))

        _write(factor, _transpose(their_rows, height * rank, experts))

    parts = functools.partial(_transpose, our_rows, experts, height * rank)
    shape = torch.Size([height, rank * experts])
    return PeftTensor(TensorToSave(shape, factor.dtype, parts), restore)


def _transpose(
    read: Callable[[], Iterable[torch.Tensor]], rows: int, columns: int
) -> Iterator[torch.Tensor]:
    """In parts of whole rows, as `read` gives the matrix. Each part reads all of it."""
    for first in range(0, columns, step := max(1, _PART_NUMEL // rows)):
        part, done = torch.empty(min(step, columns - first), rows), 0
        for values in read():
            values = values.view(-1, columns)[:, first : first + step]
            part[:, done : (done := done + len(values))] = values.T
        yield part


def _write(factor: torch.Tensor, parts: Iterable[torch.Tensor]) -> None:
    """All its values in order, wherever it is."""
    weight, done = weight_of(factor), 0
    for part in parts:
        part = part.float().view(-1, factor.shape[-1])
        rows = slice(done, done := done + len(part))
        if isinstance(weight, StoredWeight):
            weight.write(rows, part)
        else:
            factor.detach().view(-1, factor.shape[-1])[rows] = part


def draw_experts_factor(adapter: ExpertsLora) -> None:
    """A as a new linear layer has it. The values do not depend on its place or the device."""
    random, (experts, *shape) = torch.Generator().manual_seed(adapter.seed), adapter.a.shape
    bound = shape[1] ** -0.5
    drawn = (torch.empty(shape).uniform_(-bound, bound, generator=random) for _ in range(experts))
    _write(adapter.a, drawn)
