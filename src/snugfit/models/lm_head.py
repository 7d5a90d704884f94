"""A language model's last layer and its loss, a chunk of tokens at a time.

The logits of a whole micro-batch can outweigh the rest of the model. Here they live in one lasting
buffer, and each chunk's gradient is taken while its logits are there, so nothing is computed twice.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from snugfit.engine.devices import device_of
from snugfit.engine.profile import LogitChunks
from snugfit.engine.streamer import row_tiles
from snugfit.engine.weight import Tiles, weight_of
from snugfit.models.fused import kernels_for
from snugfit.models.layers import Linear

_CHUNK_NUMEL = 2**24
_MAX_CHUNK_TOKENS = 1024


def token_predictions(log_probabilities: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """[tokens, 4]: the loss, whether the top id is the target, that id and its log-probability."""
    best, guesses = log_probabilities.max(1)
    losses = -log_probabilities.gather(1, targets[:, None])[:, 0]
    return torch.stack([losses, guesses == targets, guesses, best], dim=1)


class Capping(NamedTuple):
    """What a model does to its last layer's result: `cap * tanh(scale * logits / cap)`."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return (logits / self.cap).tanh() * self.cap if self.cap else logits

    def in_place(self, logits: torch.Tensor) -> torch.Tensor:
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def slopes(self, capped: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor | None:
        """Of each result, if they differ. `backward_` takes them."""
        if not self.cap:
            return None
        return torch.square(capped, out=out).mul_(-self.scale / self.cap**2).add_(self.scale)

    def backward_(self, grad: torch.Tensor, slopes: torch.Tensor | None) -> torch.Tensor:
        return self.in_place(grad) if slopes is None else grad.mul_(slopes)


NO_CAPPING = Capping()


class ChunkedLMHead:
    def __init__(
        self,
        layer: Linear,
        constant_bias: torch.Tensor | None = None,
        capping: Capping = NO_CAPPING,
    ) -> None:
        self.layer, self._constant_bias, self.capping = layer, constant_bias, capping
        self.skips_weight_gradient = False
        """For the memory probes, whose gradient then is never written to and takes no RAM."""
        self._half_dtype: torch.dtype | None = None
        self._half: _HalfProducts | None
        self.resize(min(max(1, _CHUNK_NUMEL // len(layer.weight)), _MAX_CHUNK_TOKENS))

    def resize(self, chunk_tokens: int) -> None:
        weight, dtype = self.layer.weight, self._half_dtype
        # Free the old buffers first.
        self._logits = self._slopes = weight.new_empty(0)
        self._half, self.chunk_tokens = None, chunk_tokens
        self._logits = weight.new_empty(chunk_tokens, len(weight))
        self._slopes = weight.new_empty(chunk_tokens, len(weight) * bool(self.capping.cap))
        if dtype:
            self._half = _HalfProducts(self.layer, chunk_tokens, dtype)

    def multiply_in(self, dtype: torch.dtype) -> None:
        self._half_dtype = dtype
        self._half = _HalfProducts(self.layer, self.chunk_tokens, dtype)

    def chunk_sizes(self) -> LogitChunks:
        """A CPU is no faster with larger chunks, since its products are bound by arithmetic."""
        grows = device_of(self._logits.device).launches_kernels
        token_bytes = self._logits[0].nbytes + self._slopes[0].nbytes
        token_bytes += self._half.token_bytes if self._half else 0
        return LogitChunks(self.chunk_tokens, _MAX_CHUNK_TOKENS * grows, token_bytes)

    @property
    def nbytes(self) -> int:
        return self._logits.nbytes + self._slopes.nbytes + (self._half.nbytes if self._half else 0)

    @property
    def dtype(self) -> torch.dtype:
        return self.layer.half_dtype or self.layer.weight.dtype

    def logits(self, hidden: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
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
            if self.layer.has_lora_table:
                with torch.no_grad():
                    self.layer.lora_table.add_to_logits(logits, hidden[span])
            if self.layer.has_token_rows:
                with torch.no_grad():
                    self.layer.token_rows.replace_logits(logits, hidden[span])
            for bias in (self.layer.bias, self._constant_bias):
                if bias is not None:
                    logits += bias.detach()
            yield span, self.capping.in_place(logits)

    def slopes(self, logits: torch.Tensor) -> torch.Tensor | None:
        return self.capping.slopes(logits, out=self._slopes[: len(logits)])

    def _multiply(self, hidden: torch.Tensor, *, out: torch.Tensor) -> None:
        for words, tile in weight_of(self.layer.weight).tiles(hidden.dtype):
            size = device_of(tile.device).product_columns or len(tile)
            for part, logits in zip(tile.split(size), out[:, words].split(size, 1), strict=True):
                torch.mm(hidden, part.T, out=logits)

    def backward(self, grad_logits: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        """Add a chunk's gradient to the layer's, and return that of `hidden`."""
        bias = self.layer.bias
        if bias is not None and bias.requires_grad and bias.grad is not None:
            bias.grad.add_(grad_logits.sum(0))
        if self.layer.has_lora_table:
            from_adapter = self.layer.lora_table.backward(grad_logits, hidden)
            return from_adapter.add_(self._backward_of_product(grad_logits, hidden))
        if not self.layer.has_token_rows:
            return self._backward_of_product(grad_logits, hidden)
        from_rows = self.layer.token_rows.take_gradient(grad_logits, hidden)
        return from_rows.add_(self._backward_of_product(grad_logits, hidden))

    def _backward_of_product(self, grad_logits: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        weight = self.layer.weight
        trains = weight.requires_grad and not self.skips_weight_gradient
        if self._half and self.layer.half_dtype:
            return self._half.backward(grad_logits, hidden, trains=trains)
        grad_hidden = torch.zeros_like(hidden)
        for words, tile in weight_of(weight).tiles(hidden.dtype):
            grad_hidden.addmm_(grad_logits[:, words], tile)
            if trains:
                with weight_of(weight).adding_to_gradient(words) as grad_weight:
                    grad_weight.addmm_(grad_logits[:, words].T, hidden)
        return grad_hidden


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
        self.token_bytes = size * dtype.itemsize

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
        self, grad_logits: torch.Tensor, hidden: torch.Tensor, *, trains: bool
    ) -> torch.Tensor:
        rows, tokens = self._products.padded(hidden), len(hidden)
        grad_hidden, product_buffer = grad_logits.new_zeros(rows.shape), torch.empty_like(rows)
        for words, tile in self._tiles():
            grad_tile = self._logits_buffer(len(rows), len(tile))
            grad_tile[:tokens] = grad_logits[:, words]
            if tokens < len(grad_tile):
                grad_tile[tokens:].zero_()
            grad_hidden += self._products.matmul(grad_tile, tile, out=product_buffer)
            if trains:
                product = self._products.matmul(grad_tile.T, rows, out=self._matrix[: len(tile)])
                with weight_of(self._layer.weight).adding_to_gradient(words) as grad_weight:
                    grad_weight.add_(product)
        return grad_hidden[:tokens]


class LazyLogits(ABC):
    """Stands for logits that are never computed all at once."""

    @abstractmethod
    def predict(self, targets: torch.Tensor) -> torch.Tensor:
        """As `token_predictions`."""

    @abstractmethod
    def backward(
        self, targets: torch.Tensor, weights: torch.Tensor, smoothing: float = 0.0
    ) -> torch.Tensor:
        """Backpropagate the tokens' weighted cross-entropy, and return its sum.

        `weights` is one number for all the tokens, or one for each.
        """


@dataclass(frozen=True)
class ChunkedLogits(LazyLogits):
    """Of one micro-batch."""

    hidden: torch.Tensor
    head: ChunkedLMHead
    penalty: torch.Tensor | None = None
    """A regulariser that is added to the summed loss for the gradient, but not reported."""

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    def _detached(self) -> torch.Tensor:
        return self.hidden.detach().to(self.head.dtype)

    def _log_probabilities(self) -> Iterator[tuple[slice, torch.Tensor]]:
        for span, logits in self.head.logits(self._detached()):
            yield span, torch.log_softmax(logits, 1, out=logits)

    def predict(self, targets: torch.Tensor) -> torch.Tensor:
        chunks = self._log_probabilities()
        return torch.cat([token_predictions(chunk, targets[span]) for span, chunk in chunks])

    def backward(
        self, targets: torch.Tensor, weights: torch.Tensor, smoothing: float = 0.0
    ) -> torch.Tensor:
        hidden, grad_hidden = self._detached(), torch.empty_like(self.hidden)
        cross_entropy_ = kernels_for(self.device, self.head.dtype).cross_entropy_
        loss = self.head.layer.weight.new_zeros(())
        by_token = weights.to(loss.dtype).expand(len(targets)).contiguous()
        for span, logits in self.head.logits(hidden):
            slopes = self.head.slopes(logits)
            # The logits become their own gradient.
            loss += (
                cross_entropy_(logits, targets[span], by_token[span], smoothing) @ by_token[span]
            )
            grad_hidden[span] = self.head.backward(
                self.head.capping.backward_(logits, slopes), hidden[span]
            )
        if self.penalty is not None and self.penalty.requires_grad:
            torch.autograd.backward([self.hidden, self.penalty], [grad_hidden, weights])
        elif self.hidden.requires_grad:
            self.hidden.backward(grad_hidden)
        return loss
