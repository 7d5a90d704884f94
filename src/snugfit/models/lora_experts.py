"""LoRA on the routed experts of a mixture. Each expert has factors of its own."""

from collections.abc import Sequence
from typing import Any

import torch

from snugfit.engine.weight import weight_of
from snugfit.models.dropout import dropout
from snugfit.models.lora_update import LoraSettings, LowRankUpdate


class ExpertsLora(LowRankUpdate):
    """For one 3-D weight. Its factors are 3-D parameters of the same module, and stream as it does.

    A is [experts, rank, width] and B is [experts, height, rank]. An expert's update is
    `scaling * B @ A`, or the transpose of that if the stock class says `is_transposed`.
    """

    def __init__(self, layer: Any, name: str, settings: LoraSettings) -> None:
        # Llama 4's experts are [in, out] without saying so. peft's B is then on the input's side.
        self._starts_with_b = not layer.is_routed
        weight, is_transposed = getattr(layer, name), layer.is_transposed and layer.is_routed
        experts, height, width = weight.shape
        height, width = (width, height) if is_transposed else (height, width)
        self.settings, self._is_transposed, self._rows = settings, is_transposed, weight.shape[1]
        self.seed = int(torch.randint(2**62, (), device="cpu"))
        """For A's first values, which are drawn once it is in its place."""
        # One number stands for all, since together they may not fit in RAM.
        self.a, self.b = (
            torch.nn.Parameter(weight.new_zeros(()).expand(experts, *shape))
            for shape in ((settings.rank, width), (height, settings.rank))
        )
        layer.register_parameter(f"lora_A_{name}", self.a)
        layer.register_parameter(f"lora_B_{name}", self.b)

    def __call__(self, layer: Any, tokens: torch.Tensor, counts: Sequence[int]) -> torch.Tensor:
        """What is to be added to the frozen product, for tokens that are sorted by expert."""
        first, second = (self.b, self.a) if self._starts_with_b else (self.a, self.b)
        tokens = dropout(tokens, self.settings.dropout, layer.training)
        narrow = layer.multiply(tokens, first, None, counts, self._starts_with_b)
        narrow = narrow * self.settings.scaling
        return layer.multiply(narrow, second, None, counts, self._starts_with_b)

    def merged(self, rows: slice, tile: torch.Tensor) -> torch.Tensor:
        # Reading a factor may overwrite the buffer that the tile is in.
        merged, (expert, first) = tile.clone(), divmod(rows.start, self._rows)
        a, b = matrix_of(self.a, expert), matrix_of(self.b, expert)
        left, right = (a.T, b.T) if self._is_transposed else (b, a)
        return merged.addmm_(left[first:][: len(tile)], right, alpha=self.settings.scaling)


def matrix_of(factor: torch.Tensor, expert: int) -> torch.Tensor:
    return torch.cat(
        [tile.clone() for _, tile in weight_of(factor).of_expert(expert, torch.float32)]
    )
