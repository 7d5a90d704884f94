"""A language model's last layer and its loss, a chunk of tokens at a time.

The logits of a whole micro-batch can outweigh the rest of the model. Here they live in one lasting
buffer, and each chunk's gradient is taken while its logits are there, so nothing is computed twice.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from snugfit.engine import onednn
from snugfit.models.layers import Linear

_CHUNK_NUMBERS = 2**24
_MOST_CHUNK_TOKENS = 1024
# Shares below e^-50 change no sum, and as subnormal numbers they would slow a CPU many times over.
_LEAST_LOG_SHARE = -50.0
# A GPU takes larger slices of the weight, since each costs it several kernel launches.
_SLICE_NUMBERS_CPU, _SLICE_NUMBERS_GPU = 2**21, 2**24


def token_predictions(log_probabilities: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """For each token: its loss, whether it was guessed, the guess, and the guess's log share."""
    best, guesses = log_probabilities.max(1)
    losses = -log_probabilities.gather(1, targets[:, None])[:, 0]
    return torch.stack([losses, guesses == targets, guesses, best], dim=1)


class ChunkedLMHead:
    def __init__(self, layer: Linear) -> None:
        self.layer = layer
        words = len(layer.weight)
        tokens = min(max(1, _CHUNK_NUMBERS // words), _MOST_CHUNK_TOKENS)
        self._logits = layer.weight.new_empty(tokens, words)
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
        """Chunks of the tokens, each valid until the next."""
        half = self._half if self.layer.half_dtype else None
        chunks = -(-len(hidden) // len(self._logits))
        # Even chunks multiply fastest, unless each would have to be padded.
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

    def send_back(
        self, of_logits: torch.Tensor, hidden: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """Add `scale` times a chunk's gradient to the layer's, and return that of `hidden`."""
        weight, bias = self.layer.weight, self.layer.bias
        if bias is not None and bias.requires_grad and bias.grad is not None:
            bias.grad.add_(of_logits.sum(0), alpha=scale)
        total = weight.grad if weight.requires_grad and scale else None
        if self._half and self.layer.half_dtype:
            return self._half.backward(of_logits, hidden, scale, total)
        if total is not None:
            total.addmm_(of_logits.T, hidden, alpha=scale)
        return (of_logits @ weight.detach()).mul_(scale)


class _HalfProducts:
    """The head's products in half precision, for a slice of the vocabulary at a time.

    So neither the logits, the weight's gradient nor the weight itself is ever needed whole in
    half precision. Each slice goes through buffers that last.
    """

    def __init__(self, layer: Linear, most_tokens: int, dtype: torch.dtype) -> None:
        self._layer, (words, width), on_cpu = layer, layer.weight.shape, layer.weight.is_cpu
        self.chunk_tokens = most_tokens // 64 * 64 if on_cpu and most_tokens > 64 else most_tokens
        size = max(1, (_SLICE_NUMBERS_CPU if on_cpu else _SLICE_NUMBERS_GPU) // width // 64) * 64
        self._slices = [slice(start, min(start + size, words)) for start in range(0, words, size)]
        size, tokens = min(size, words), onednn.rounded(self.chunk_tokens)
        self._logits = layer.weight.new_empty(tokens * size, dtype=dtype)
        self._matrix = layer.weight.new_empty(size, width, dtype=dtype)
        self.nbytes = self._logits.nbytes + self._matrix.nbytes

    def _buffers(self, words: slice, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Room for a slice's logits, and its rows of the weight."""
        size, layer = words.stop - words.start, self._layer
        logits = self._logits[: tokens * size].view(tokens, size)
        if layer.cast is not None:
            return logits, layer.cast[words]
        return logits, self._matrix[:size].copy_(layer.weight.detach()[words])

    def forward(self, hidden: torch.Tensor, *, out: torch.Tensor) -> None:
        rows = onednn.padded(hidden)
        for words in self._slices:
            logits, matrix = self._buffers(words, len(rows))
            out[:, words] = onednn.matmul(rows, matrix.T, out=logits)[: len(hidden)]

    def backward(
        self,
        of_logits: torch.Tensor,
        hidden: torch.Tensor,
        scale: float,
        weight_gradient: torch.Tensor | None,
    ) -> torch.Tensor:
        rows, tokens = onednn.padded(hidden), len(hidden)
        of_hidden, share = of_logits.new_zeros(rows.shape), torch.empty_like(rows)
        for words in self._slices:
            scaled, matrix = self._buffers(words, len(rows))
            torch.mul(of_logits[:, words], scale, out=scaled[:tokens])
            scaled[tokens:].zero_()
            of_hidden += onednn.matmul(scaled, matrix, out=share)
            if weight_gradient is not None:
                product = onednn.matmul(scaled.T, rows, out=self._matrix[: len(matrix)])
                weight_gradient[words].add_(product)
        return of_hidden[:tokens]


@dataclass(frozen=True)
class ChunkedLogits:
    """Logits that are never made all at once: the hidden states, and the head that would."""

    hidden: torch.Tensor
    head: ChunkedLMHead
    penalty: torch.Tensor | None = None
    """Learnt beside the summed loss, but not reported with it."""

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    def _plain(self) -> torch.Tensor:
        return self.hidden.detach().to(self.head.dtype)

    def predict(self, targets: torch.Tensor) -> torch.Tensor:
        chunks = self.head.log_probabilities(self._plain())
        return torch.cat(
            [token_predictions(probabilities, targets[span]) for span, probabilities in chunks]
        )

    def log_probabilities(self) -> torch.Tensor:
        """For a few tokens only."""
        return torch.cat(
            [
                probabilities.clone()
                for _, probabilities in self.head.log_probabilities(self._plain())
            ]
        )

    def backward(self, targets: torch.Tensor, smoothing: float, scale: float) -> torch.Tensor:
        """Send back `scale` times the gradient of the summed cross-entropy, and return the sum."""
        hidden, of_hidden = self._plain(), torch.empty_like(self.hidden)
        loss = self.head.layer.weight.new_zeros(())
        for span, probabilities in self.head.log_probabilities(hidden):
            own = torch.arange(len(probabilities), device=self.device), targets[span]
            loss -= (1 - smoothing) * probabilities[own].sum()
            if smoothing:
                loss -= smoothing * probabilities.mean(1).sum()
            of_logits = probabilities.clamp_(min=_LEAST_LOG_SHARE).exp_()
            of_logits[own] -= 1 - smoothing
            if smoothing:
                of_logits -= smoothing / probabilities.shape[1]
            of_hidden[span] = self.head.send_back(of_logits, hidden[span], scale)
        if self.penalty is not None and self.penalty.requires_grad:
            torch.autograd.backward(
                [self.hidden, self.penalty], [of_hidden, loss.new_full((), scale)]
            )
        elif self.hidden.requires_grad:
            self.hidden.backward(of_hidden)
        return loss
