"""A language model's last layer and its loss for a whole step, a tile of the vocabulary at a time.

The first pass over the tiles finds each token's softmax denominator, and the second its gradient.
So the matrix is read twice, however many tokens there are, for one more product than
`ChunkedLogits` needs.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch

from snugfit.engine.activation_store import ActivationStore, Slot
from snugfit.engine.devices import device_of
from snugfit.engine.streamer import row_tiles
from snugfit.engine.weight import Tiles, weight_of
from snugfit.models.fused.plain import shifted_exp_
from snugfit.models.layers import Linear
from snugfit.models.lm_head import ChunkedLMHead, LazyLogits


class _Softmax(NamedTuple):
    """One number for each token."""

    best: torch.Tensor
    """Its largest logit, which is taken off the others."""
    guesses: torch.Tensor
    denominators: torch.Tensor
    of_targets: torch.Tensor
    """The logit of its target."""
    sums: torch.Tensor
    """Of its logits, for label smoothing."""


def _tokens_at_once(layer: Linear, words: int) -> int:
    return max(1, device_of(layer.weight.device).tile_numel // words)


def workspace(head: ChunkedLMHead) -> Callable[[int], int]:
    """The bytes that `TiledLogits` takes for a moment, by the tokens of a chunk."""
    layer, copies = head.layer, 3 if head.capping.cap else 2
    words, width = row_tiles(layer.weight.shape, layer.weight.device)[0].stop, layer.weight.shape[1]
    most, is_half = _tokens_at_once(layer, words), bool(layer.half_dtype)

    def nbytes(tokens: int) -> int:
        logits = words * min(most, tokens)
        # Half precision adds the logits in that form, a cast tile, and that tile's gradient.
        return 4 * copies * logits + 4 * (logits + words * width) * is_half + 24 * width * tokens

    return nbytes


class TiledLogits(LazyLogits):
    """`backward` leaves the gradient of `hidden` in `gradients`."""

    def __init__(
        self,
        head: ChunkedLMHead,
        store: ActivationStore,
        hidden: Sequence[Slot],
        gradients: Sequence[Slot],
        before_chunk: Callable[[], None],
    ) -> None:
        """There is a slot for each chunk that has outputs."""
        layer, self._capping = head.layer, head.capping
        self._layer, self._store, self._hidden, self._gradients = layer, store, hidden, gradients
        self._before_chunk, self.device = before_chunk, layer.weight.device
        self._dtype = layer.half_dtype or layer.weight.dtype
        self._products = device_of(self.device).products(self._dtype)
        self._known: _Softmax | None = None

    def _tiles(self) -> Tiles:
        tiles = weight_of(self._layer.weight).small_tiles(self._dtype)
        return self._layer.token_rows.put_into(tiles) if self._layer.has_token_rows else tiles

    def _chunks(self, words: int) -> Iterator[list[tuple[slice, torch.Tensor]]]:
        """Each chunk in parts whose logits fit: a part's span of all the tokens, and its states."""
        start, size = 0, self._products.chunk_tokens(_tokens_at_once(self._layer, words))
        for hidden in self._store.read_each(self._hidden):
            self._before_chunk()
            parts = []
            for part in hidden.to(self._dtype).split(size):
                parts.append((slice(start, start := start + len(part)), part))
            yield parts

    def _logits(self, hidden: torch.Tensor, words: slice, tile: torch.Tensor) -> torch.Tensor:
        products, bias = self._products, self._layer.bias
        logits = products.matmul(products.padded(hidden), tile.T)[: len(hidden)]
        logits = logits.to(self._layer.weight.dtype)
        if self._layer.has_lora_table:
            self._layer.lora_table.add_to_logits(logits, hidden, words)
        return self._capping.in_place(logits if bias is None else logits.add_(bias[words]))

    @torch.no_grad()
    def _first_pass(self, targets: torch.Tensor) -> _Softmax:
        if self._known:
            return self._known
        best, *others = self._layer.weight.new_zeros(4, len(targets))
        found = _Softmax(best.fill_(-torch.inf), torch.zeros_like(targets), *others)
        for words, tile in self._tiles():
            for span, hidden in (part for parts in self._chunks(len(tile)) for part in parts):
                best, guesses, denominators, of_targets, sums = (each[span] for each in found)
                logits = self._logits(hidden, words, tile)
                columns, is_inside = _columns(targets[span], words)
                of_targets += logits.gather(1, columns).where(is_inside, 0)[:, 0]
                sums += logits.sum(1)
                tile_best, tile_guesses = logits.max(1)
                guesses.copy_(torch.where(tile_best > best, tile_guesses + words.start, guesses))
                new_best = torch.maximum(best, tile_best)
                denominators.mul_((best - new_best).exp_()).add_(
                    shifted_exp_(logits, new_best).sum(1)
                )
                best.copy_(new_best)
        self._known = found
        return found

    def predict(self, targets: torch.Tensor) -> torch.Tensor:
        best, guesses, denominators, of_targets, _ = self._first_pass(targets)
        surprise = denominators.log()
        return torch.stack(
            [best - of_targets + surprise, guesses == targets, guesses, -surprise], 1
        )

    @torch.no_grad()
    def backward(
        self, targets: torch.Tensor, weights: torch.Tensor, smoothing: float = 0.0
    ) -> torch.Tensor:
        softmax, weight = self._first_pass(targets), self._layer.weight
        weights, size = weights.to(weight.dtype).expand(len(targets)), len(weight)
        for words, tile in self._tiles():
            adding = weight_of(weight).adding_to_gradient if weight.requires_grad else None
            with adding(words) if adding else nullcontext() as grad_tile:
                for slot, parts in zip(self._gradients, self._chunks(len(tile)), strict=True):
                    of_parts = []
                    for span, hidden in parts:
                        slopes = self._capping.slopes(grad := self._logits(hidden, words, tile))
                        shifted_exp_(grad, softmax.best[span])
                        grad.mul_((weights[span] / softmax.denominators[span])[:, None])
                        if smoothing:
                            grad.sub_(weights[span, None], alpha=smoothing / size)
                        columns, is_inside = _columns(targets[span], words)
                        pull = weights[span, None] * (smoothing - 1) * is_inside
                        self._capping.backward_(grad.scatter_add_(1, columns, pull), slopes)
                        of_parts.append(self._backward(grad, hidden, words, tile, grad_tile))
                    slot.add(torch.cat(of_parts) if len(of_parts) > 1 else of_parts[0])
        aimed_at = torch.lerp(softmax.of_targets, softmax.sums / size, smoothing)
        return ((softmax.best - aimed_at + softmax.denominators.log()) * weights).sum()

    def _backward(
        self,
        grad_logits: torch.Tensor,
        hidden: torch.Tensor,
        words: slice,
        tile: torch.Tensor,
        grad_tile: torch.Tensor | None,
    ) -> torch.Tensor:
        """Add to the layer's gradients, and return that of `hidden`."""
        layer, products = self._layer, self._products
        if layer.bias is not None and layer.bias.requires_grad and layer.bias.grad is not None:
            layer.bias.grad[words] += grad_logits.sum(0)
        if layer.has_token_rows:
            layer.token_rows.add_gradient(grad_logits, hidden, words)
        padded = products.padded(grad_logits.to(self._dtype))
        if grad_tile is not None:
            products.add_product(grad_tile, padded.T, products.padded(hidden))
        grad_hidden = products.matmul(padded, tile)[: len(hidden)]
        if layer.has_lora_table:
            return layer.lora_table.backward(grad_logits, hidden, words).add_(grad_hidden)
        return grad_hidden


def _columns(targets: torch.Tensor, words: slice) -> tuple[torch.Tensor, torch.Tensor]:
    """[tokens, 1] each: a target's column in a tile's logits, and whether it is in the tile."""
    columns = targets[:, None] - words.start
    inside = columns.clamp(0, words.stop - words.start - 1)
    return inside, inside == columns
