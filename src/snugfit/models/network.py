"""A loaded model, as the training loop and the tasks see it whatever its family."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from snugfit.data.batch import Batch, Rows
from snugfit.engine.buckets import Bucket
from snugfit.engine.microbatch import MemorySettings
from snugfit.engine.profile import BlockSizes, RowLayout
from snugfit.engine.transfer import move
from snugfit.errors import InputError
from snugfit.models.lm_head import ChunkedLMHead
from snugfit.models.router_loss import Routers
from snugfit.models.sampling import Decoding
from snugfit.models.saver import Saver
from snugfit.models.weights import NetworkWeights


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


class BlockPass(ABC):
    """Some micro-batches on their way through a model, one block at a time."""

    @abstractmethod
    def forward(self) -> None:
        """Up to the head."""

    @abstractmethod
    def outputs(self) -> Iterator[tuple[slice, Any]]:
        """Some of the micro-batches, and their outputs as `Network.forward` would give them.

        To train, backpropagate the loss of each before asking for the next.
        """

    @abstractmethod
    def backward(self) -> None:
        """From the head to the embeddings."""


class BlockMajor(ABC):
    """A network's way to run block by block."""

    @abstractmethod
    def open(
        self,
        micro_batches: Sequence[Batch],
        settings: MemorySettings,
        *,
        seed: int | None = None,
        before_chunk: Callable[[], None] = lambda: None,
    ) -> AbstractContextManager[BlockPass]:
        """Each micro-batch must have outputs."""

    @abstractmethod
    def sizes(self) -> BlockSizes: ...


class LinearHead(ABC):
    """A new head for labels or scores, seen as a linear model of one vector for each row."""

    width: int
    outputs: int
    has_bias: bool

    @abstractmethod
    def giving_vectors(self) -> AbstractContextManager[None]:
        """In this context, the network's outputs are the head's inputs."""

    @abstractmethod
    def pass_on(self, vectors: torch.Tensor, deviations: torch.Tensor) -> torch.Tensor:
        """Set any hidden layer to standardise such vectors, and return the last layer's inputs.

        They are a new tensor.
        """

    @abstractmethod
    def assign(self, weight: torch.Tensor, bias: torch.Tensor) -> None:
        """Set the last layer."""


class Network(ABC):
    """A step calls `begin_batch`, the network on each micro-batch, the update, and `commit`."""

    module: torch.nn.Module
    device: torch.device
    weights: NetworkWeights
    saver: Saver
    layout: RowLayout
    supports_checkpointing = False
    knows_task = False
    """Whether it was loaded with a trained value for every weight that its outputs depend on."""
    lm_head: ChunkedLMHead | None = None
    linear_head: LinearHead | None = None
    """If its recipe has `fit_head`."""
    block_major: BlockMajor | None = None
    routers: Routers | None = None
    """If it is a mixture of experts whose config asks for their load-balancing loss."""
    embedding_bytes = 0
    """The working memory of frozen embeddings, which the probes do not see."""

    @property
    def fast_paths(self) -> FastPaths:
        return FastPaths()

    def begin_batch(self, batch: Batch, position: EpochPosition) -> None:
        """Prepare what all micro-batches share, such as a dropout mask. It may be repeated."""

    def prepare(self, batch: Batch, bucket: Bucket | None = None) -> Any:
        """On the host: all that `forward` needs of rows that are sorted longest first.

        They may have been padded to a `bucket`. By default the batch itself is passed on, for a
        network whose order of work depends on the rows.
        """
        return batch

    @abstractmethod
    def forward(self, inputs: Any, /, *, checkpointing: bool = False) -> Any:
        """On the device, to which the inputs have been moved. It usually gives logits, in fp32."""

    def __call__(self, batch: Batch, *, checkpointing: bool = False) -> Any:
        return self.forward(move(self.prepare(batch), self.device), checkpointing=checkpointing)

    @property
    def can_be_replayed(self) -> bool:
        """Whether a bucket decides every shape in `forward`."""
        return False

    def has_varlen_attention(self, longest: int) -> bool:
        """Whether attention takes rows of up to this length without padding them."""
        return False

    def has_window_masks(self, longest: int, *, generating: bool) -> bool:
        """Whether rows this long need a mask for a sliding window. The probes' are too short."""
        return False

    def attention_workspace(self, longest: int) -> tuple[int, int]:
        """The bytes for each row and each token that a kernel takes out of the probes' sight."""
        return 0, 0

    def commit(self) -> None:
        """Keep what the batch changed besides the weights, such as BatchNorm's statistics.

        Until this call, a step can be abandoned and redone. The call may be repeated.
        """

    def generate(self, prompts: Rows, decoding: Decoding) -> list[np.ndarray]:
        """Raises FloatingPointError if the logits are not finite."""
        raise NotImplementedError

    def generate_by_blocks(
        self,
        prompt: np.ndarray,
        decoding: Decoding,
        settings: MemorySettings,
        before_chunk: Callable[[], None],
    ) -> np.ndarray:
        """As `generate`, for a network that has `block_major`. The prompt's keys are stored."""
        raise NotImplementedError

    def work_of(self, lengths: np.ndarray) -> float:
        """A number that the time for these rows is about proportional to."""
        return float(lengths.sum())

    @abstractmethod
    def dummy_rows(self, lengths: Sequence[int]) -> list[np.ndarray]:
        """Rows of token ids that this network can train on, for the memory probes."""

    def abridged(self) -> AbstractContextManager[None]:
        """For a quick trial whose numbers do not matter: it may leave out blocks in the middle."""
        return nullcontext()

    def running(self, *, generating: bool = False) -> AbstractContextManager[Any]:
        """The context that a micro-batch's forward and backward passes must run in."""
        return nullcontext()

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
    def encode(self, batch: Batch, retained_tokens: int) -> torch.Tensor:
        """A vector for each row. For its backward pass, the body keeps the activations of up to
        `retained_tokens` tokens, and computes the others again."""

    @abstractmethod
    def head(self, vectors: torch.Tensor) -> torch.Tensor: ...

    def forward(self, batch: Batch, *, checkpointing: bool = False) -> torch.Tensor:
        return self.head(self.encode(batch, 0))
