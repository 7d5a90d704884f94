"""A language model's last layer and its loss, a chunk of tokens at a time.

The logits of a whole micro-batch can outweigh the rest of the model. Here they live in one lasting
buffer, and each chunk's gradient is taken while its logits are there, so nothing is computed twice.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from snugfit.engine.devices import device_of
from snugfit.engine.streamer import row_tiles
from snugfit.engine.weight import Tiles, weight_of
from snugfit.models.layers import Linear

_CHUNK_NUMEL = 2**24
_MAX_CHUNK_TOKENS = 1024
# Probabilities below e^-50 change no sum, and as subnormal numbers they would slow a CPU greatly.
_MIN_LOG_PROBABILITY = -50.0


def token_predictions(log_probabilities: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """[tokens, 4]: the loss, whether the top id is the target, that id and its log-probability."""
    best, guesses = log_probabilities.max(1)
    losses = -log_probabilities.gather(1, targets[:, None])[:, 0]
    return torch.stack([losses, guesses == targets, guesses, best], dim=1)


class ChunkedLMHead:
    def __init__(self, layer: Linear, constant_bias: torch.Tensor | None = None) -> None:
        self.layer, self._constant_bias = layer, constant_bias
        vocab_size = len(layer.weight)
        tokens = min(max(1, _CHUNK_NUMEL // vocab_size), _MAX_CHUNK_TOKENS)
        self.chunk_tokens, self._logits = tokens, layer.weight.new_empty(tokens, vocab_size)
        self._half: _HalfProducts | None = None

    def multiply_in(self, dtype: torch.dtype) -> None:
        self._half = _HalfProducts(self.layer, len(self._logits), dtype)

    @property
    def nbytes(self) -> int:
        return self._logits.nbytes + (self._half.nbytes if self._half else 0)

    @property
    def dtype(self) -> torch.dtype:
        return self.layer.half_dtype or self.layer.weight.dtype

    def log_probabilities(self, hidden: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
        """Each chunk of tokens and its [tokens, vocabulary] result, which the next overwrites."""
        half = self._half if self.layer.half_dtype else None
        chunks = -(-len(hidden) // len(self._logits))
        # Chunks of equal size multiply fastest, unless each of them would have to be padded.
        size = half.chunk_tokens if half else -(-len(hidden) // max(chunks, 1))
        for start in range(0, len(hidden), max(size, 1)):
            span = slice(start, min(start + size, len(hidden)))
            logits = self._logits[: span.stop - start]
            if half:
                half.forward(hidden[span], out=logits)
            else:
                self._multiply(hidden[span], out=logits)
            for bias in (self.layer.bias, self._constant_bias):
                if bias is not None:
                    logits += bias.detach()
            yield span, torch.log_softmax(logits, 1, out=logits)

    def _multiply(self, hidden: torch.Tensor, *, out: torch.Tensor) -> None:
        for words, tile in weight_of(self.layer.weight).tiles(hidden.dtype):
            size = device_of(tile.device).product_columns or len(tile)
            for part, logits in zip(tile.split(size), out[:, words].split(size, 1), strict=True):
                torch.mm(hidden, part.T, out=logits)

    def backward(
        self, grad_logits: torch.Tensor, hidden: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """Add `scale` times a chunk's gradient to the layer's, and return that of `hidden`."""
        weight, bias = self.layer.weight, self.layer.bias
        if bias is not None and bias.requires_grad and bias.grad is not None:
            bias.grad.add_(grad_logits.sum(0), alpha=scale)
        trains = weight.requires_grad and bool(scale)
        if self._half and self.layer.half_dtype:
            return self._half.backward(grad_logits, hidden, scale, trains=trains)
        grad_hidden = torch.zeros_like(hidden)
        for words, tile in weight_of(self.layer.weight).tiles(hidden.dtype):
            grad_hidden.addmm_(grad_logits[:, words], tile)
            if trains:
                with weight_of(weight).adding_to_gradient(words) as grad_weight:
                    grad_weight.addmm_(grad_logits[:, words].T, hidden, alpha=scale)
        return grad_hidden.mul_(scale)


class _HalfProducts:
    """The head's products in half precision, for one tile of the vocabulary at a time.

    So neither the logits, the weight's gradient nor the weight itself is ever needed whole in
    half precision. Each tile goes through buffers that last.
    """

    def __init__(self, layer: Linear, max_tokens: int, dtype: torch.dtype) -> None:
        self._layer, weight = layer, layer.weight
        self._products = device_of(weight.device).products(dtype)
        self.chunk_tokens = self._products.chunk_tokens(max_tokens)
        size = row_tiles(weight.shape, weight.device)[0].stop
        tokens = self._products.padded_tokens(self.chunk_tokens)
        self._logits = weight.new_empty(tokens * size, dtype=dtype)
        self._matrix = weight.new_empty(size, weight.shape[1], dtype=dtype)
        self.nbytes = self._logits.nbytes + self._matrix.nbytes

    def _tiles(self) -> Tiles:
        return weight_of(self._layer.weight).small_tiles(self._matrix.dtype, self._matrix)

    def _logits_buffer(self, tokens: int, words: int) -> torch.Tensor:
        return self._logits[: tokens * words].view(tokens, words)

    def forward(self, hidden: torch.Tensor, *, out: torch.Tensor) -> None:
        rows = self._products.padded(hidden)
        for words, tile in self._tiles():
            logits = self._logits_buffer(len(rows), len(tile))
            out[:, words] = self._products.matmul(rows, tile.T, out=logits)[: len(hidden)]

    def backward(
        self, grad_logits: torch.Tensor, hidden: torch.Tensor, scale: float, *, trains: bool
    ) -> torch.Tensor:
        rows, tokens = self._products.padded(hidden), len(hidden)
        grad_hidden, product_buffer = grad_logits.new_zeros(rows.shape), torch.empty_like(rows)
        for words, tile in self._tiles():
            scaled = self._logits_buffer(len(rows), len(tile))
            torch.mul(grad_logits[:, words], scale, out=scaled[:tokens])
            scaled[tokens:].zero_()
            grad_hidden += self._products.matmul(scaled, tile, out=product_buffer)
            if trains:
                product = self._products.matmul(scaled.T, rows, out=self._matrix[: len(tile)])
                with weight_of(self._layer.weight).adding_to_gradient(words) as grad_weight:
                    grad_weight.add_(product)
        return grad_hidden[:tokens]


@dataclass(frozen=True)
class ChunkedLogits:
    """Stands for logits that are never computed all at once: the hidden states and the head."""

    hidden: torch.Tensor
    head: ChunkedLMHead
    penalty: torch.Tensor | None = None
    """A regulariser that is added to the summed loss for the gradient, but not reported."""

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    def _detached(self) -> torch.Tensor:
        return self.hidden.detach().to(self.head.dtype)

    def predict(self, targets: torch.Tensor) -> torch.Tensor:
        chunks = self.head.log_probabilities(self._detached())
        return torch.cat(
            [token_predictions(log_probs, targets[span]) for span, log_probs in chunks]
        )

    def log_probabilities(self) -> torch.Tensor:
        """All at once, so only for a few tokens."""
        return torch.cat(
            [log_probs.clone() for _, log_probs in self.head.log_probabilities(self._detached())]
        )

    def backward(
        self,
        targets: torch.Tensor,
        smoothing: float,
        scale: float,
        weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Backpropagate `scale` times the summed cross-entropy. Returns that sum, unscaled.

        Each token's gradient is also multiplied by its entry in `weights`.
        """
        hidden, grad_hidden = self._detached(), torch.empty_like(self.hidden)
        loss = self.head.layer.weight.new_zeros(())
        for span, log_probs in self.head.log_probabilities(hidden):
            at_targets = torch.arange(len(log_probs), device=self.device), targets[span]
            loss -= (1 - smoothing) * log_probs[at_targets].sum()
            if smoothing:
                loss -= smoothing * log_probs.mean(1).sum()
            grad_logits = log_probs.clamp_(min=_MIN_LOG_PROBABILITY).exp_()
            grad_logits[at_targets] -= 1 - smoothing
            if smoothing:
                grad_logits -= smoothing / log_probs.shape[1]
            if weights is not None:
                grad_logits *= weights[span, None]
            grad_hidden[span] = self.head.backward(grad_logits, hidden[span], scale)
        if self.penalty is not None and self.penalty.requires_grad:
            torch.autograd.backward(
                [self.hidden, self.penalty], [grad_hidden, loss.new_full((), scale)]
            )
        elif self.hidden.requires_grad:
            self.hidden.backward(grad_hidden)
        return loss
