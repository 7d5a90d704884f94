"""A loaded model, as the training loop and the tasks see it whatever its family."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from snugfit.data.batch import Batch, Rows
from snugfit.engine.profile import HalfPrecision, Offloadable, RowLayout
from snugfit.engine.slices import Weight
from snugfit.engine.strategies import Encoded
from snugfit.errors import InputError
from snugfit.models.lm_head import ChunkedLMHead
from snugfit.models.sampling import Decoding

Allocate = Callable[[torch.Size, torch.dtype], torch.Tensor]


def freeze(depths: dict[torch.nn.Parameter, int], what: str | None) -> None:
    """Carry out `--freeze`. The head has depth 0, the top layer 1, and the embeddings the most."""
    if what is None:
        return
    layers = max(depths.values()) - 1
    frozen = {"embeddings": 0, "all": layers}[what] if not what.isdecimal() else int(what)
    if frozen > layers:
        raise InputError(f"--freeze {what} is more than the model's {layers} layers.")
    for parameter, depth in depths.items():
        parameter.requires_grad_(depth <= layers - frozen)


class FastPaths(NamedTuple):
    """Each is used only where it gives the same outputs as the model's own forward."""

    packed: bool = True
    """Rows lie end to end, without padding."""
    chunked_logits: bool = True
    """A language model's logits are computed for a few tokens at a time."""


class EpochPosition(NamedTuple):
    is_first: bool = False
    """Whether the batch is the first of its epoch."""
    upcoming: Iterable[Batch] = ()
    """The epoch's later batches."""


class Network(ABC):
    """A step calls `begin_batch`, the network on each micro-batch, the update, and `commit`."""

    module: torch.nn.Module
    device: torch.device
    dtype = torch.float32
    """Of matrix products."""
    weights: list[Weight]
    """The parameters that are trained."""
    layout: RowLayout
    supports_checkpointing = False
    lm_head: ChunkedLMHead | None = None
    embedding_bytes = 0
    """The working memory of frozen embeddings, which the probes do not see."""

    @property
    def fast_paths(self) -> FastPaths:
        return FastPaths()

    def begin_batch(self, batch: Batch, position: EpochPosition) -> None:
        """Prepare what all micro-batches share, such as a dropout mask. It may be repeated."""

    @abstractmethod
    def __call__(self, batch: Batch, *, checkpointing: bool = False) -> Any:
        """The outputs for rows that are sorted longest first: usually logits, in fp32."""

    def commit(self) -> None:
        """Keep what the batch changed besides the weights, such as BatchNorm's statistics.

        Until this call, a step can be abandoned and redone. The call may be repeated.
        """

    def generate(self, prompts: Rows, decoding: Decoding) -> list[np.ndarray]:
        """Raises FloatingPointError if the logits are not finite."""
        raise NotImplementedError

    @abstractmethod
    def dummy_rows(self, lengths: Sequence[int]) -> list[np.ndarray]:
        """Rows of token ids that this network can train on, for the memory probes."""

    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.module.parameters(), *self.module.buffers()))

    def offloadable(self) -> list[Offloadable]:
        """The matrices that can leave the device. Ask this of a network without weights."""
        return []

    def streaming_bytes(self) -> tuple[int, int]:
        """The buffers that stored matrices always need, and those that offloading adds."""
        return 0, 0

    def bytes_to_offload(self) -> int:
        """What `offload` would move."""
        return 0

    def offload(self, place: str) -> None:
        """Move every offloadable matrix that is still on the device to `ram` or `disk`."""

    def half_precision_needs(self) -> HalfPrecision:
        return HalfPrecision()

    def keep_half_copies(self, allocate: Allocate) -> None:
        """From now on, cast each matrix once a step and not for every product."""

    def weights_changed(self) -> None:
        """Refresh whatever is derived from the weights, such as those copies."""

    def in_fp32(self) -> AbstractContextManager[None]:
        """For rows that overflow in fp16."""
        return nullcontext()

    def running(self, *, generating: bool = False) -> AbstractContextManager[Any]:
        """The context that a micro-batch's forward and backward passes must run in."""
        return nullcontext()

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    def saved_bytes(self, *, merged: bool = False) -> int:
        """About what `save` or `save_merged` writes."""
        return self.weight_bytes()

    def load_adapter(self, folder: Path) -> None:
        """With LoRA, `save` writes only the adapter. This reads it back."""
        raise NotImplementedError

    def save_merged(self, folder: Path) -> None:
        """With LoRA, write a stock model that has the adapter merged into it."""
        raise NotImplementedError

    def carried_state(self) -> list[torch.Tensor]:
        """State that this step passes to the next. It is zero for rows that another process ran."""
        return []

    def save_carried_state(self, checkpoint: Path) -> None:
        """A checkpoint needs that state, but the finished model does not."""

    def load_carried_state(self, checkpoint: Path) -> None:
        """The reverse of `save_carried_state`."""


class CoupledNetwork(Network):
    """Its head must see a whole batch at once, so it is trained by gradient caching."""

    @abstractmethod
    def encode(self, batch: Batch, retained_tokens: int) -> Encoded:
        """The body. It may keep the activations of up to `retained_tokens` tokens."""

    @abstractmethod
    def head(self, vectors: torch.Tensor) -> torch.Tensor: ...

    def __call__(self, batch: Batch, *, checkpointing: bool = False) -> torch.Tensor:
        vectors, backward = self.encode(batch, 0)
        if backward:
            vectors.requires_grad_().register_hook(backward)
        return self.head(vectors)
