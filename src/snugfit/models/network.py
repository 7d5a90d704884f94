"""What the training loop and the tasks ask of any model family."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import torch

from snugfit.data.batches import Batch, Rows
from snugfit.errors import InputError
from snugfit.memory.pieces import Layout
from snugfit.memory.plan import HalfPrecision
from snugfit.recipe import Recipe

if TYPE_CHECKING:
    from snugfit.models.vocabulary import VocabularyHead

Kind = Literal["classify", "multi-label", "regress", "tag", "masked", "causal"]
"""What a model's head gives. `--task` and the data settle it."""
PER_TOKEN = ("tag", "masked", "causal")
TASK_OF_KIND = {"multi-label": "classify", "masked": "lm", "causal": "lm"} | {
    kind: kind for kind in ("classify", "regress", "tag")
}
ADAPTER_FOLDER = "adapter"
EMBEDDINGS_FOLDER = "snugfit-embeddings"
CARRIED_FILE = "carried.safetensors"
Allocate = Callable[[torch.Size, torch.dtype], torch.Tensor]


@dataclass(eq=False)
class Weight:
    """A tensor that trains."""

    name: str
    parameter: torch.nn.Parameter
    depth: int = 0
    """How many layers below the head it lies."""
    active_rows: torch.Tensor | None = None
    """For an embedding table, the only rows that can have a gradient."""
    gradient: torch.Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the part that needs a gradient and moments."""
        shape = tuple(self.parameter.shape)
        return shape if self.active_rows is None else (len(self.active_rows), *shape[1:])

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def decays(self) -> bool:
        return self.parameter.ndim > 1

    def accumulate_in(self, buffer: torch.Tensor) -> None:
        self.gradient = buffer.view(self.shape)
        if self.active_rows is None:
            self.parameter.grad = self.gradient


def freeze(depths: Iterable[tuple[torch.nn.Parameter, int]], what: str | None) -> None:
    """Carry out `--freeze` on parameters and their depths."""
    if what is None:
        return
    parameters = list(depths)
    layers = max(depth for _, depth in parameters) - 1
    frozen = {"embeddings": 0, "all": layers}[what] if not what.isdecimal() else int(what)
    if frozen > layers:
        raise InputError(f"--freeze {what} is more than the model's {layers} layers.")
    for parameter, depth in parameters:
        parameter.requires_grad_(depth <= layers - frozen)


@dataclass(frozen=True)
class Setup:
    """What a network is for. Without a recipe it only predicts."""

    sample: np.ndarray
    """A row of at least three ids."""
    max_length: int
    recipe: Recipe | None = None
    active_ids: np.ndarray | None = None
    """All that are in the training rows."""


class Shortcuts(NamedTuple):
    """Each is taken only where it gives what the model's own forward does."""

    packed: bool = True
    chunked: bool = True


class Turn(NamedTuple):
    """Where a batch stands in the run."""

    opens_epoch: bool = False
    coming: Iterable[Batch] = ()
    """The epoch's later batches."""


class Network(ABC):
    module: torch.nn.Module
    device: torch.device
    dtype = torch.float32
    """Of matrix products."""
    weights: list[Weight]
    packed: bool
    can_recompute: bool
    head: "VocabularyHead | None" = None
    embedding_bytes = 0
    """What frozen embeddings work in, which probes do not see."""

    @property
    def layout(self) -> Layout:
        return Layout(padded=not self.packed)

    @property
    def shortcuts(self) -> Shortcuts:
        return Shortcuts()

    def begin(self, batch: Batch, turn: Turn) -> None:
        """Do what a batch's pieces share. It is safe to repeat, and nothing lasts till `commit`."""

    def commit(self) -> None:
        """With the update: keep what else the batch has taught. It is safe to repeat."""

    @abstractmethod
    def __call__(self, batch: Batch, *, recompute: bool = False) -> Any:
        """The outputs of rows that come longest first: fp32 logits, or what stands for them."""

    def generate(self, prompts: Rows, most: int, stops: Sequence[int]) -> list[np.ndarray]:
        """The likeliest next tokens, one after another, up to one of `stops`.

        Raises FloatingPointError if the logits are not finite.
        """
        raise NotImplementedError

    @abstractmethod
    def made_up_rows(self, lengths: Sequence[int]) -> list[np.ndarray]:
        """Rows that this network can train on, for probes."""

    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.module.parameters(), *self.module.buffers()))

    def half_precision_needs(self) -> HalfPrecision:
        return HalfPrecision()

    def keep_half_copies(self, allocate: Allocate) -> None:
        """Cast each matrix once a step, and not for every product."""

    def in_fp32(self) -> AbstractContextManager[None]:
        """For rows that overflow in fp16."""
        return nullcontext()

    def running(self, *, generating: bool = False) -> AbstractContextManager[Any]:
        """What a micro-batch's forward and backward passes must run inside."""
        return nullcontext()

    def weights_changed(self) -> None:
        """Renew whatever was derived from them."""

    @abstractmethod
    def save(self, folder: Path) -> None: ...

    def carried_on(self) -> list[torch.Tensor]:
        """What this step's rows pass to the next step's. It is zero for rows that did not run."""
        return []

    def save_carried(self, checkpoint: Path) -> None:
        """What passes from step to step, and is no part of the model."""

    def load_carried(self, checkpoint: Path) -> None:
        """The reverse of `save_carried`."""


class Coupled(Network):
    """One whose head, in training, must see all of a batch's rows at once."""

    @abstractmethod
    def encode(self, batch: Batch, kept_tokens: int) -> torch.Tensor:
        """A vector for each row. Its way back replays all but `kept_tokens` of the tokens."""

    @abstractmethod
    def join(self, encoded: torch.Tensor) -> torch.Tensor: ...

    def __call__(self, batch: Batch, *, recompute: bool = False) -> torch.Tensor:
        return self.join(self.encode(batch, 0))
