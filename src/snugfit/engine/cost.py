"""The cost model: predicts a micro-batch's activation memory from four tiny batches.

Between any two layers, both the bytes held and the bytes allocated are a linear function of the
number of rows, the number of tokens and the sum of the squared row lengths. That is four
coefficients with the constant, so four probes determine them. The probes count tensors and do not
read the process's size, so they give the same result on every run.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from snugfit.engine.devices import device_of
from snugfit.engine.monitor import between_layers
from snugfit.system import internals

Lengths = Sequence[int] | np.ndarray
_FIXED, _ROWS, _TOKENS, _SQUARES = range(4)
_PRODUCTS = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_)


class _Block:
    """An allocation counts as held for as long as its block is referred to."""


class AllocationCounter(internals.TorchDispatchMode):
    """Counts the tensor memory that operations allocate, between calls of `mark`."""

    def __init__(self, seen_products: set[Any] | None = None) -> None:
        """Give `seen_products` if all weights are zero. Products of a seen shape are skipped."""
        super().__init__()
        self._seen_products = seen_products
        self._blocks: dict[int, _Block] = {}
        self._live, self._paused = 0, False
        self.held = [0]
        self.allocated = [0]

    def mark(self) -> None:
        self.held.append(self._live)
        self.allocated.append(0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._skipped(func, args, kwargs or {})
        result = func(*args, **(kwargs or {})) if result is None else result
        known = _storages((*args, *(kwargs or {}).values()))
        for address, storage in _storages([result]).items():
            if address not in known and not self._paused:
                self._live += storage.nbytes()
                self.allocated[-1] += storage.nbytes()
                self._blocks[address] = block = _Block()
                weakref.finalize(block, self._free, storage.nbytes())
                weakref.finalize(storage, self._blocks.pop, address, None)
        return result

    def dropping_activations(self) -> AbstractContextManager[Any]:
        """Count what autograd saves, but free it and give the backward pass zeros in its place.

        A large model's probes then need the memory of one layer, and not that of all of them.
        """
        if self._seen_products is None:
            return nullcontext()

        def pack(tensor: torch.Tensor) -> Any:
            block = self._blocks.get(tensor.untyped_storage().data_ptr())
            if block is None or not tensor.is_floating_point():
                return tensor.detach()
            return block, tensor.shape, tensor.stride(), tensor.dtype, tensor.device

        def unpack(packed: Any) -> torch.Tensor:
            if isinstance(packed, torch.Tensor):
                return packed
            _, shape, stride, dtype, device = packed
            self._paused = True
            try:
                return torch.empty_strided(shape, stride, dtype=dtype, device=device).fill_(0)
            finally:
                self._paused = False

        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)

    def _skipped(self, func: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
        if self._seen_products is None or func.overloadpacket not in _PRODUCTS:
            return None
        left, right = args[-2:]
        shape = (func, *sorted([*left.shape, right.shape[1]])[1:])
        # Run each shape once, so that BLAS allocates its buffers before the plan is made. The
        # plan counts compiled kernels separately.
        products = device_of(left.device).products(left.dtype)
        if shape not in self._seen_products and not products.compiles_kernels:
            self._seen_products.add(shape)
            return None
        if func.overloadpacket is torch.ops.aten.addmm_:
            return args[0]
        return (
            kwargs["out"].zero_() if "out" in kwargs else left.new_zeros(len(left), right.shape[1])
        )

    def _free(self, size: int) -> None:
        self._live -= size


def _storages(values: Sequence[Any]) -> dict[int, torch.UntypedStorage]:
    """torch's own `tree_leaves` would take half of the probes' time."""
    found: dict[int, torch.UntypedStorage] = {}
    for value in values:
        if isinstance(value, list | tuple):
            found |= _storages(value)
        elif isinstance(value, torch.Tensor) and value.layout == torch.strided:
            storage = value.untyped_storage()
            found[storage.data_ptr()] = storage
    return found


def _features(lengths: Lengths, padded: bool) -> np.ndarray:
    sizes = np.asarray(lengths, dtype=np.float64)
    if padded:
        sizes = np.full_like(sizes, sizes.max())
    return np.array([1, len(sizes), sizes.sum(), sizes @ sizes])


@dataclass(frozen=True)
class Cost:
    held: np.ndarray
    """Coefficients of the features, a row for each interval between two layers."""
    allocated: np.ndarray
    padded: bool
    row_multiple: int = 1
    """Each row's length counts as the next multiple of this."""

    def _features(self, lengths: Lengths) -> np.ndarray:
        multiples = np.ceil(np.asarray(lengths) / self.row_multiple)
        return _features(multiples * self.row_multiple, self.padded)

    def headroom(self, lengths: Lengths) -> int:
        """The most that is allocated between two layers."""
        return int((self.allocated @ self._features(lengths)).max())

    def retained(self, lengths: Lengths) -> int:
        """The most that is held from one layer to the next."""
        return int((self.held @ self._features(lengths)).max())

    def peak(self, lengths: Lengths) -> int:
        return self.retained(lengths) + self.headroom(lengths)

    def at_least(self, other: "Cost") -> "Cost":
        """A bound for any mix of two kinds of row."""

        def larger(first: np.ndarray, second: np.ndarray) -> np.ndarray:
            # If they run through different layers, their intervals cannot be matched up.
            return np.maximum(first, second if len(first) == len(second) else second.max(0))

        held, allocated = larger(self.held, other.held), larger(self.allocated, other.allocated)
        return replace(self, held=held, allocated=allocated)

    def holding_less(self, per_token: int) -> "Cost":
        held = self.held.copy()
        held[:, _TOKENS] = (held[:, _TOKENS] - per_token).clip(min=0)
        return replace(self, held=held)

    def in_multiples_of(self, length: int) -> "Cost":
        """For a model that pays a short row's cost again for every so many of a row's tokens."""
        held, allocated = self.held.copy(), self.allocated.copy()
        for coefficients in (held, allocated):
            coefficients[:, _TOKENS] += coefficients[:, _ROWS].clip(min=0) / length
            coefficients[:, _ROWS] = 0
        return replace(self, held=held, allocated=allocated, row_multiple=length)

    def with_workspace(
        self, size: int, *, per_row: int = 0, per_token: int = 0, per_pair: int = 0
    ) -> "Cost":
        """Add bytes that any layer may take for a moment, and that the probes could not see."""
        return replace(
            self, allocated=self.allocated + np.array([size, per_row, per_token, per_pair])
        )


def probe_lengths(max_length: int, device: torch.device) -> list[list[int]]:
    """The row lengths of four tiny batches. They are unequal, so that padding is measured too."""
    # GPU kernels round lengths up, which would bend the fit of shorter ones.
    unit = max(2, min(4 if device_of(device).is_host else 32, max_length // 3))
    return [[n * unit] * k + [n * unit - 1] * k for n, k in ((1, 1), (2, 1), (3, 1), (1, 2))]


def fit_cost(
    model: torch.nn.Module,
    work: Callable[[list[int]], object],
    probes: list[list[int]],
    *,
    padded: bool,
    seen_products: set[Any] | None = None,
) -> Cost:
    """`work` runs `model` on rows of the given lengths.

    Fewer than four probes fit fewer features, and the cost then holds up to their length.
    `seen_products` is for a model whose weights are all zero: see AllocationCounter.
    """
    if not device_of(next(model.parameters()).device).is_host:
        # A GPU's first run tries kernels out and allocates lasting buffers, unlike later ones.
        with AllocationCounter(seen_products) as counter, counter.dropping_activations():
            work(probes[0])
    counters = []
    for probe in probes:
        # Inside a caller's autocast, only the first probe would pay for casting the weights.
        torch.clear_autocast_cache()
        counter = AllocationCounter(seen_products)
        with counter, counter.dropping_activations(), between_layers(model, counter.mark):
            work(probe)
        counters.append(counter)
    fitted = [_TOKENS, _FIXED, _ROWS, _SQUARES][: len(probes)]
    features = np.stack([_features(probe, padded)[fitted] for probe in probes])

    def solve(traces: list[list[int]]) -> np.ndarray:
        if len({len(trace) for trace in traces}) > 1:
            traces = [[max(trace)] for trace in traces]
        coefficients = np.zeros((len(traces[0]), 4))
        coefficients[:, fitted] = np.linalg.solve(features, np.array(traces, float)).T.round(3)
        coefficients[:, _TOKENS:] = coefficients[:, _TOKENS:].clip(min=0)
        return coefficients

    return Cost(solve([c.held for c in counters]), solve([c.allocated for c in counters]), padded)
