"""A language model's last layer and its loss, a chunk of tokens at a time.

The logits of a whole micro-batch can outweigh the rest of the model. Here they live in one lasting
buffer, and each chunk's gradient is taken while its logits are there, so nothing is computed twice.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from snugfit.engine import onednn
from snugfit.models.layers import Linear

_CHUNK_NUMEL = 2**24
_MAX_CHUNK_TOKENS = 1024
# Probabilities below e^-50 change no sum, and as subnormal numbers they would slow a CPU greatly.
_MIN_LOG_PROBABILITY = -50.0
# A GPU takes larger slices of the weight, since each costs it several kernel launches.
_SLICE_NUMEL_CPU, _SLICE_NUMEL_GPU = 2**21, 2**24


def token_predictions(log_probabilities: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """[tokens, 4]: the loss, whether the top id is the target, that id and its log-probability."""
    best, guesses = log_probabilities.max(1)
    losses = -log_probabilities.gather(1, targets[:, None])[:, 0]
    return torch.stack([losses, guesses == targets, guesses, best], dim=1)


class ChunkedLMHead:
    def __init__(self, layer: Linear) -> None:
        self.layer = layer
        vocab_size = len(layer.weight)
        tokens = min(max(1, _CHUNK_NUMEL // vocab_size), _MAX_CHUNK_TOKENS)
        self._logits = layer.weight.new_empty(tokens, vocab_size)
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
        # Chunks of equal size multiply fastest, unless oneDNN would have to pad each of them.
        size = half.chunk_tokens if half else -(-len(hidden) // max(chunks, 1))
        for start in range(0, len(hidden), max(size, 1)):
            span = slice(start, min(start + size, len(hidden)))
            logits = self._logits[: span.stop - start]
            if half:
                half.forward(hidden[span], out=logits)
            else:
                torch.mm(hidden[span], self.layer.weight.detach().T, out=logits)
            if self.layer.bias is not None:
                logits += self.layer.bias.detach()
            yield span, torch.log_softmax(logits, 1, out=logits)

    def backward(
        self, grad_logits: torch.Tensor, hidden: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """Add `scale` times a chunk's gradient to the layer's, and return that of `hidden`."""
        weight, bias = self.layer.weight, self.layer.bias
        if bias is not None and bias.requires_grad and bias.grad is not None:
            bias.grad.add_(grad_logits.sum(0), alpha=scale)
        grad_weight = weight.grad if weight.requires_grad and scale else None
        if self._half and self.layer.half_dtype:
            return self._half.backward(grad_logits, hidden, scale, grad_weight)
        if grad_weight is not None:
            grad_weight.addmm_(grad_logits.T, hidden, alpha=scale)
        return (grad_logits @ weight.detach()).mul_(scale)


class _HalfProducts:
    """The head's products in half precision, for a slice of the vocabulary at a time.

    So neither the logits, the weight's gradient nor the weight itself is ever needed whole in
    half precision. Each slice goes through buffers that last.
    """

    def __init__(self, layer: Linear, max_tokens: int, dtype: torch.dtype) -> None:
        self._layer, (words, width), on_cpu = layer, layer.weight.shape, layer.weight.is_cpu
        self.chunk_tokens = max_tokens // 64 * 64 if on_cpu and max_tokens > 64 else max_tokens
        size = max(1, (_SLICE_NUMEL_CPU if on_cpu else _SLICE_NUMEL_GPU) // width // 64) * 64
        self._slices = [slice(start, min(start + size, words)) for start in range(0, words, size)]
        size, tokens = min(size, words), onednn.rounded(self.chunk_tokens)
        self._logits = layer.weight.new_empty(tokens * size, dtype=dtype)
        self._matrix = layer.weight.new_empty(size, width, dtype=dtype)
        self.nbytes = self._logits.nbytes + self._matrix.nbytes

    def _buffers(self, words: slice, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
        """A buffer for the logits of these words, and their rows of the weight."""
        size, layer = words.stop - words.start, self._layer
        logits = self._logits[: tokens * size].view(tokens, size)
        if layer.half_copy is not None:
            return logits, layer.half_copy[words]
        return logits, self._matrix[:size].copy_(layer.weight.detach()[words])

    def forward(self, hidden: torch.Tensor, *, out: torch.Tensor) -> None:
        rows = onednn.padded(hidden)
        for words in self._slices:
            logits, matrix = self._buffers(words, len(rows))
            out[:, words] = onednn.matmul(rows, matrix.T, out=logits)[: len(hidden)]

    def backward(
        self,
        grad_logits: torch.Tensor,
        hidden: torch.Tensor,
        scale: float,
        grad_weight: torch.Tensor | None,
    ) -> torch.Tensor:
        rows, tokens = onednn.padded(hidden), len(hidden)
        grad_hidden, product_buffer = grad_logits.new_zeros(rows.shape), torch.empty_like(rows)
        for words in self._slices:
            scaled, matrix = self._buffers(words, len(rows))
            torch.mul(grad_logits[:, words], scale, out=scaled[:tokens])
            scaled[tokens:].zero_()
            grad_hidden += onednn.matmul(scaled, matrix, out=product_buffer)
            if grad_weight is not None:
                product = onednn.matmul(scaled.T, rows, out=self._matrix[: len(matrix)])
                grad_weight[words].add_(product)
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

    def backward(self, targets: torch.Tensor, smoothing: float, scale: float) -> torch.Tensor:
        """Backpropagate `scale` times the gradient of the summed cross-entropy, and return it."""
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
            grad_hidden[span] = self.head.backward(grad_logits, hidden[span], scale)
        if self.penalty is not None and self.penalty.requires_grad:
            torch.autograd.backward(
                [self.hidden, self.penalty], [grad_hidden, loss.new_full((), scale)]
            )
        elif self.hidden.requires_grad:
            self.hidden.backward(grad_hidden)
        return loss
