"""LoRA and DoRA on a linear layer whose matrix may be streamed or quantised."""

import functools
from typing import Any

import torch

from snugfit.engine.weight import weight_of
from snugfit.models.dropout import dropout
from snugfit.models.layers import Linear, swap_layers
from snugfit.models.lora_update import LoraSettings, LowRankUpdate

_LEAST_SQUARED_NORM = 1e-24


class LoraLinear(torch.nn.Linear, LowRankUpdate):
    """It goes in front of a layer's class, so the layer keeps its name and its parameters."""

    transposed = False
    settings: LoraSettings
    # Checkpoints find optimizer state by name, and have peft's: `lora_A.default.weight`.
    lora_A: Any
    lora_B: Any

    @classmethod
    def attach(cls, layer: Any, settings: LoraSettings) -> None:
        swap_layers(layer)
        is_transposed = getattr(layer, "transposed", False)
        outputs, inputs = layer.weight.shape[:: -1 if is_transposed else 1]
        stock: type = type(layer)
        layer.__class__, layer.settings = _in_front_of(stock, cls), settings
        layer.transposed = is_transposed
        down = Linear(inputs, settings.rank, bias=False, device=layer.weight.device)
        up = Linear(settings.rank, outputs, bias=False, device=layer.weight.device)
        # peft also draws twice, so a seed gives the adapter that it gives there.
        down.reset_parameters()
        torch.nn.init.zeros_(up.weight)
        layer.lora_A, layer.lora_B = (torch.nn.ModuleDict({"default": m}) for m in (down, up))

    @property
    def factors(self) -> tuple[torch.Tensor, torch.Tensor]:
        """A and B, detached. The update is `scaling * B @ A`."""
        return self.lora_A.default.weight.detach(), self.lora_B.default.weight.detach()

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not self.enabled:
            return super().forward(input)
        return self._adapted(input, dropout(input, self.settings.dropout, self.training))

    def _frozen(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input)

    def _adapted(self, input: torch.Tensor, dropped: torch.Tensor) -> torch.Tensor:
        # Activation checkpointing stops recomputing at the last tensor that backward needs. The
        # frozen product saves none, so in this order a block's last one is not computed twice.
        update = self.lora_B.default(self.lora_A.default(dropped))
        return self._frozen(input).add_(update, alpha=self.settings.scaling)

    def merged(self, rows: slice, tile: torch.Tensor) -> torch.Tensor:
        down, up = self.factors
        left, right = (down.T, up.T) if self.transposed else (up, down)
        return torch.addmm(tile, left[rows], right, alpha=self.settings.scaling)


class DoraLinear(LoraLinear):
    """Each output's weights, with the update in them, are scaled to a length that trains.

    Their norms are constants for the gradient, and are computed once after each update.
    """

    lora_magnitude_vector: torch.nn.Parameter
    lora_inverse_norms: torch.Tensor
    needs_own_product, skips_forward = True, False
    _has_stale_norms = False

    @classmethod
    def attach(cls, layer: Any, settings: LoraSettings) -> None:
        super().attach(layer, settings)
        ones = layer.weight.new_ones(len(layer.lora_B.default.weight))
        layer.lora_magnitude_vector = torch.nn.Parameter(ones)
        layer.register_buffer("lora_inverse_norms", ones.clone(), persistent=False)

    def _adapted(self, input: torch.Tensor, dropped: torch.Tensor) -> torch.Tensor:
        if self._has_stale_norms and not self.skips_forward:
            self.compute_norms()
        update, scaling = self.lora_B.default(self.lora_A.default(dropped)), self.settings.scaling
        output = scaled = self._frozen(input).add_(update, alpha=scaling)
        if self.training and self.settings.dropout:
            scaled = self._frozen(dropped).add_(update, alpha=scaling)
        if self.bias is not None:
            scaled = scaled - self.bias.to(scaled.dtype)
        # In half precision the scale itself would round to 1.
        change = self.lora_magnitude_vector * self.lora_inverse_norms - 1
        with torch.autocast(input.device.type, enabled=False):
            return torch.addcmul(output, scaled, change.to(output.dtype))

    def after_update(self) -> None:
        """An offloaded matrix waits for its next product, when a block-major pass holds it."""
        if weight_of(self.weight).place == "device":
            self.compute_norms()
        else:
            self._has_stale_norms = True

    @torch.no_grad()
    def compute_norms(self) -> None:
        """From |w + u|² = |w|² + 2 w·u + |u|², which needs no tile of the update."""
        (down, up), scaling = self.factors, self.settings.scaling
        with torch.autocast(up.device.type, enabled=False):
            squares, crossed = up.new_zeros(len(up)), up @ (down @ down.T) * scaling
            for rows, tile in weight_of(self.weight).tiles(up.dtype):
                outputs, inputs = (slice(None), rows) if self.transposed else (rows, slice(None))
                tile = tile.T if self.transposed else tile
                squares[outputs] += torch.linalg.vector_norm(tile, dim=1).square()
                crossed[outputs].addmm_(tile, down[:, inputs].T, alpha=2)
            squares += (crossed * up).sum(1) * scaling
        # In place, since a CUDA graph reads this address.
        torch.rsqrt(squares.clamp_(min=_LEAST_SQUARED_NORM), out=self.lora_inverse_norms)
        self._has_stale_norms = False

    def merged(self, rows: slice, tile: torch.Tensor) -> torch.Tensor:
        assert not self._has_stale_norms
        scales = self.lora_magnitude_vector.detach() * self.lora_inverse_norms
        return super().merged(rows, tile).mul_(scales if self.transposed else scales[rows, None])


def dora_layers(model: torch.nn.Module) -> list[DoraLinear]:
    return [layer for layer in model.modules() if isinstance(layer, DoraLinear)]


@functools.cache
def _in_front_of(stock: type, adapter: type) -> type:
    return type(stock.__name__, (adapter, stock), {})
