"""A language model's last layer and its loss, a chunk of tokens at a time.

The logits of a whole piece can outweigh the rest of the model. Here they live in one lasting
buffer, and each chunk's gradient is taken while its logits are there, so nothing is computed twice.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from snugfit.models.layers import Linear

_CHUNK_NUMBERS = 2**24
_MOST_CHUNK_TOKENS = 1024
# Shares below e^-50 change no sum, and as subnormal numbers they would slow a CPU many times over.
_LEAST_LOG_SHARE = -50.0
_WORDS_AT_ONCE = 4096


def readings_of(log_shares: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """For each token: its loss, whether it was guessed, the guess, and the guess's log share."""
    best, guesses = log_shares.max(1)
    losses = -log_shares.gather(1, targets[:, None])[:, 0]
    return torch.stack([losses, guesses == targets, guesses, best], dim=1)


class VocabularyHead:
    def __init__(self, layer: Linear) -> None:
        self.layer = layer
        words = len(layer.weight)
        tokens = min(max(1, _CHUNK_NUMBERS // words), _MOST_CHUNK_TOKENS)
        self._logits = layer.weight.new_empty(tokens, words)
        self._cast = self._logits

    def multiply_in(self, dtype: torch.dtype) -> None:
        self._cast = torch.empty_like(self._logits, dtype=dtype)

    @property
    def nbytes(self) -> int:
        return self._logits.nbytes + (self._cast.nbytes if self._cast is not self._logits else 0)

    @property
    def matrix(self) -> torch.Tensor:
        return self.layer.weight.detach() if self.layer.cast is None else self.layer.cast

    def log_shares(self, hidden: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
        """Even chunks of the tokens, each valid until the next."""
        chunks = -(-len(hidden) // len(self._logits))
        for number in range(chunks):
            span = slice(number * len(hidden) // chunks, (number + 1) * len(hidden) // chunks)
            size = span.stop - span.start
            logits = torch.mm(hidden[span], self.matrix.T, out=self._cast[:size])
            if self._cast is not self._logits:
                logits = self._logits[:size].copy_(logits)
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
        total = weight.grad if weight.requires_grad else None
        if self._cast is self._logits:
            if total is not None and scale:
                total.addmm_(of_logits.T, hidden, alpha=scale)
            return (of_logits @ self.matrix).mul_(scale)
        of_logits = torch.mul(of_logits, scale, out=self._cast[: len(hidden)])
        if total is not None:
            parts = total.split(_WORDS_AT_ONCE), of_logits.split(_WORDS_AT_ONCE, dim=1)
            for rows, columns in zip(*parts, strict=True):
                rows.add_(columns.T @ hidden)
        return of_logits @ self.matrix


@dataclass(frozen=True)
class Deferred:
    """Logits that are never made all at once: the hidden states, and the head that would."""

    hidden: torch.Tensor
    head: VocabularyHead
    penalty: torch.Tensor | None = None
    """Learnt beside the summed loss, but not reported with it."""

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    def _plain(self) -> torch.Tensor:
        return self.hidden.detach().to(self.head.matrix.dtype)

    def read(self, targets: torch.Tensor) -> torch.Tensor:
        chunks = self.head.log_shares(self._plain())
        return torch.cat([readings_of(shares, targets[span]) for span, shares in chunks])

    def log_shares(self) -> torch.Tensor:
        """For a few tokens only."""
        return torch.cat([shares.clone() for _, shares in self.head.log_shares(self._plain())])

    def backward(self, targets: torch.Tensor, smoothing: float, scale: float) -> torch.Tensor:
        """Send back `scale` times the gradient of the summed cross-entropy, and return the sum."""
        hidden, of_hidden = self._plain(), torch.empty_like(self.hidden)
        loss = self.head.layer.weight.new_zeros(())
        for span, shares in self.head.log_shares(hidden):
            own = torch.arange(len(shares), device=self.device), targets[span]
            loss -= (1 - smoothing) * shares[own].sum()
            if smoothing:
                loss -= smoothing * shares.mean(1).sum()
            of_logits = shares.clamp_(min=_LEAST_LOG_SHARE).exp_()
            of_logits[own] -= 1 - smoothing
            if smoothing:
                of_logits -= smoothing / shares.shape[1]
            of_hidden[span] = self.head.send_back(of_logits, hidden[span], scale)
        if self.penalty is not None and self.penalty.requires_grad:
            torch.autograd.backward(
                [self.hidden, self.penalty], [of_hidden, loss.new_full((), scale)]
            )
        elif self.hidden.requires_grad:
            self.hidden.backward(of_hidden)
        return loss
