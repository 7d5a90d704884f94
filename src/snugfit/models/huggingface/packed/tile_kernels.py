"""Attention of one chunk's queries to one chunk's keys, which is one tile of a row's scores.

The forward pass gives the tile's own softmax and its log-sum-exp, by which tiles are joined. The
backward pass is given the joined output and log-sum-exp, and so finds the tile's exact share of
the gradient. Queries are [tokens, heads, size], and log-sum-exps [heads, tokens].
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from snugfit.engine.devices import DTYPES, Cpu, device_of
from snugfit.engine.monitor import is_out_of_memory
from snugfit.models.fused.plain import shifted_exp_
from snugfit.models.huggingface.packed.varlen import AttentionKind, repeat_keys
from snugfit.system import internals

Gradients = tuple[Tensor, Tensor, Tensor]


class Tile(NamedTuple):
    kind: AttentionKind
    queries: range
    """Their positions in the row."""
    keys: range
    dropout: float = 0.0
    seed: int = 0

    def seen_by(self, queries: range) -> range:
        """The keys that any of these queries sees."""
        window, start, stop = self.kind.window, self.keys.start, self.keys.stop
        if window is not None:
            start, stop = max(start, queries.start - window), min(stop, queries.stop + window)
        return range(start, min(stop, queries.stop) if self.kind.causal else stop)

    @property
    def is_diagonal(self) -> bool:
        """Whether causality hides some keys. Chunks do not overlap, so it is the chunk's own."""
        return self.kind.causal and self.keys[-1] > self.queries[0]

    @property
    def is_cut_by_window(self) -> bool:
        furthest = max(self.queries[-1] - self.keys[0], self.keys[-1] - self.queries[0])
        return self.kind.window is not None and furthest > self.kind.window


def _score_numel(device: torch.device) -> int:
    """The most scores that the plain kernel holds at a time."""
    return device_of(device).tile_numel // 4


def workspace_bytes(device: torch.device, kind: AttentionKind, tokens: int) -> int:
    """For the scores, their gradient, dropout's factors, two products, and a cap's slopes."""
    return (5 + bool(kind.softcap)) * 4 * min(_score_numel(device), kind.heads * tokens**2)


class PlainKernel:
    """Matrix products in full precision, on any device and with any window or dropout."""

    def _parts(
        self, query: Tensor, key: Tensor, tile: Tile
    ) -> Iterator[tuple[slice, slice, Tensor, Tensor | float, Tensor | float]]:
        """For a few queries at a time: the keys they see, their scores, dropout's factors, and
        each score's slope by its product."""
        kind, device = tile.kind, query.device
        size = max(1, _score_numel(device) // (kind.heads * len(tile.keys)))
        random = torch.Generator(device).manual_seed(tile.seed) if tile.dropout else None
        for start in range(0, len(tile.queries), size):
            queries = tile.queries[start : start + size]
            if not (keys := tile.seen_by(queries)):
                continue
            own = slice(start, start + size)
            seen = slice(keys.start - tile.keys.start, keys.stop - tile.keys.start)
            slopes: Tensor | float = kind.size**-0.5
            scores = (query[:, own] @ key[:, seen].mT).mul_(slopes)
            if kind.softcap:
                slopes = scores.div_(kind.softcap).tanh_().square().neg_().add_(1).mul_(slopes)
                scores.mul_(kind.softcap)
            if tile.is_diagonal or tile.is_cut_by_window:
                places = (torch.arange(r.start, r.stop, device=device) for r in (queries, keys))
                behind = next(places)[:, None] - next(places)
                window = len(tile.queries) + len(tile.keys) if kind.window is None else kind.window
                hidden = (behind > window) | (behind < (0 if kind.causal else -window))
                # Not -inf: a query may see no key of this tile, and must not become NaN.
                scores.masked_fill_(hidden, torch.finfo(scores.dtype).min / 2)
            factors: Tensor | float = 1.0
            if random:
                draws = torch.rand(scores.shape, generator=random, device=device)
                factors = draws.ge_(tile.dropout).div_(1 - tile.dropout)
            yield own, seen, scores, factors, slopes

    def forward(self, query: Tensor, key: Tensor, value: Tensor, tile: Tile) -> list[Tensor]:
        query, key, value = _by_head(query, *(repeat_keys(t, tile.kind) for t in (key, value)))
        output, logsumexp = torch.zeros_like(query), query.new_full(query.shape[:2], -torch.inf)
        for own, seen, scores, factors, _ in self._parts(query, key, tile):
            best = scores.amax(-1, keepdim=True)
            totals = shifted_exp_(scores, best[..., 0]).sum(-1, keepdim=True)
            output[:, own] = (scores.mul_(factors) @ value[:, seen]).div_(totals)
            logsumexp[:, own] = (best + totals.log())[..., 0]
        return [output.transpose(0, 1), logsumexp]

    def backward(self, saved: list[Tensor], tile: Tile) -> Gradients:
        """`saved` is the output's gradient, query, key, value, output and log-sum-exp."""
        grad, query, key, value, output, logsumexp = saved
        key, value = repeat_keys(key, tile.kind), repeat_keys(value, tile.kind)
        grad, query, key, value, output = _by_head(grad, query, key, value, output)
        grad_query, grad_key, grad_value = map(torch.zeros_like, (query, key, value))
        for own, seen, scores, factors, slopes in self._parts(query, key, tile):
            weights = shifted_exp_(scores, logsumexp[:, own])
            grad_value[:, seen] += (weights * factors).mT @ grad[:, own]
            # Softmax's gradient is p·(g − Σp·g), and over the whole row Σp·g is grad·output.
            mean = (grad[:, own] * output[:, own]).sum(-1, keepdim=True)
            grad_scores = (grad[:, own] @ value[:, seen].mT).mul_(factors).sub_(mean)
            grad_scores.mul_(weights).mul_(slopes)
            grad_query[:, own] = grad_scores @ key[:, seen]
            grad_key[:, seen] += grad_scores.mT @ query[:, own]
        of_keys = (_ungrouped(t.transpose(0, 1), tile.kind) for t in (grad_key, grad_value))
        return grad_query.transpose(0, 1), next(of_keys), next(of_keys)


def _by_head(*tensors: Tensor) -> list[Tensor]:
    return [t.transpose(0, 1).to(torch.promote_types(t.dtype, torch.float32)) for t in tensors]


def _ungrouped(gradient: Tensor, kind: AttentionKind) -> Tensor:
    """The gradient of keys from that of their repeats."""
    return gradient.unflatten(1, (kind.key_heads, -1)).sum(2)


@functools.cache
def _native_dtype() -> torch.dtype:
    return DTYPES[Cpu().best_precision()]


class _CpuFlash(PlainKernel):
    def _batched(self, tensors: list[Tensor]) -> list[Tensor]:
        # Half precision that the CPU has no instructions for is far slower than fp32.
        if tensors[0].dtype.itemsize == 2 and tensors[0].dtype != _native_dtype():
            tensors = [tensor.float() for tensor in tensors]
        return [tensor.transpose(0, 1)[None] for tensor in tensors]

    def forward(self, query: Tensor, key: Tensor, value: Tensor, tile: Tile) -> list[Tensor]:
        inputs = self._batched([query, key, value])
        output, logsumexp = internals.cpu_flash_attention(*inputs, 0.0, tile.is_diagonal)
        return [output[0].transpose(0, 1), logsumexp[0]]

    def backward(self, saved: list[Tensor], tile: Tile) -> Gradients:
        # In half precision this pass would need oneDNN, which keeps a kernel for every shape.
        inputs = *(tensor[None] for tensor in _by_head(*saved[:-1])), saved[-1][None]
        found = internals.cpu_flash_attention_backward(*inputs, 0.0, tile.is_diagonal)
        grad_query, grad_key, grad_value = (gradient[0].transpose(0, 1) for gradient in found)
        return grad_query, grad_key, grad_value


def _bounds(tile: Tile, device: torch.device) -> tuple[Tensor, Tensor, int, int]:
    """The tile as one row for a variable-length kernel."""
    queries, keys = len(tile.queries), len(tile.keys)
    edges = (torch.arange(0, n + 1, n, dtype=torch.int32, device=device) for n in (queries, keys))
    return next(edges), next(edges), queries, keys


class _Flash(PlainKernel):
    def forward(self, query: Tensor, key: Tensor, value: Tensor, tile: Tile) -> list[Tensor]:
        bounds = _bounds(tile, query.device)
        found = internals.flash_attention(query, key, value, *bounds, 0.0, tile.is_diagonal, False)
        return [*found[:2]]

    def backward(self, saved: list[Tensor], tile: Tile) -> Gradients:
        bounds, no_seed = _bounds(tile, saved[0].device), saved[0].new_empty(2, dtype=torch.uint64)
        return internals.flash_attention_backward(
            *saved, *bounds, 0.0, tile.is_diagonal, no_seed, no_seed[0]
        )


class _Efficient(PlainKernel):
    def forward(self, query: Tensor, key: Tensor, value: Tensor, tile: Tile) -> list[Tensor]:
        key, value = repeat_keys(key, tile.kind), repeat_keys(value, tile.kind)
        output, logsumexp, *_ = internals.efficient_attention(
            *(query[None], key[None], value[None], None, *_bounds(tile, query.device)),
            *(0.0, int(tile.is_diagonal), True),
        )
        return [output[0], logsumexp[0, :, : len(query)]]

    def backward(self, saved: list[Tensor], tile: Tile) -> Gradients:
        (grad, query, key, value, output, logsumexp), kind = saved, tile.kind
        key, value = repeat_keys(key, kind), repeat_keys(value, kind)
        # The kernel reads the log-sum-exp of 32 queries at a time.
        logsumexp = F.pad(logsumexp, (0, -len(query) % 32), value=torch.inf)
        no_seed = query.new_empty((), dtype=torch.int64)
        grad_query, grad_key, grad_value, _ = internals.efficient_attention_backward(
            *(grad[None], query[None], key[None], value[None], None, output[None]),
            *(*_bounds(tile, query.device), logsumexp[None], 0.0, no_seed, no_seed),
            *(int(tile.is_diagonal), False),
        )
        return grad_query[0], _ungrouped(grad_key[0], kind), _ungrouped(grad_value[0], kind)


_PLAIN = PlainKernel()


def kernel_for(tile: Tile, query: Tensor) -> PlainKernel:
    """A fused kernel cannot cap scores, place a window, or draw a mask that can be repeated."""
    if tile.dropout or tile.is_cut_by_window or tile.kind.softcap:
        return _PLAIN
    return fastest_kernel(query.device, query.dtype, tile.kind._replace(window=None))


@functools.cache
def fastest_kernel(device: torch.device, dtype: torch.dtype, kind: AttentionKind) -> PlainKernel:
    """torch's fused kernels are private, so each must first agree with the plain one."""
    kernels: list[PlainKernel] = [_CpuFlash()] if device_of(device).is_host else []
    kernels += [_Flash(), _Efficient()] if device_of(device).has_varlen_kernels else []
    tiles = [Tile(kind, range(70, 140), keys) for keys in (range(70, 140), range(3, 70))]
    for kernel in kernels:
        try:
            with internals.trial_context(device), torch.no_grad():
                if all(_passes_trial(kernel, tile, device, dtype) for tile in tiles):
                    return kernel
        except (RuntimeError, TypeError, AttributeError) as error:
            if is_out_of_memory(error):
                raise
    return _PLAIN


def _passes_trial(
    kernel: PlainKernel, tile: Tile, device: torch.device, dtype: torch.dtype
) -> bool:
    random, kind = torch.Generator().manual_seed(0), tile.kind
    grad, query, joined, key, value = (
        torch.randn(len(tokens), heads, kind.size, generator=random).to(device, dtype)
        for tokens, heads in [(tile.queries, kind.heads)] * 3 + [(tile.keys, kind.key_heads)] * 2
    )
    key, value = torch.stack([key, value], 1).unbind(1)
    expected = _PLAIN.forward(query, key, value, tile)
    # As if other tiles had added to the output and the log-sum-exp.
    saved = [grad, query, key, value, joined, expected[1] + 0.5]
    found = [*kernel.forward(query, key, value, tile), *kernel.backward(saved, tile)]
    expected += _PLAIN.backward(saved, tile)
    tolerance = max(4 * torch.finfo(dtype).eps, 2e-3)
    return all(
        ours.shape == right.shape and (ours - right).norm() <= tolerance * right.norm()
        for ours, right in zip(found, expected, strict=True)
    )
