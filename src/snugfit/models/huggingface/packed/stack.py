"""A transformer in three parts, `embed`, `block` and `head`, over the stock model's own layers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from snugfit.data.batch import Batch
from snugfit.models.fused import Kernels, kernels_for
from snugfit.models.head import Head
from snugfit.models.huggingface.packed.attention import Attention
from snugfit.models.huggingface.packed.batch import PackedBatch, starts_of
from snugfit.models.huggingface.packed.varlen import AttentionKind


@dataclass
class Context:
    """What the blocks share in one pass over one micro-batch."""

    batch: PackedBatch
    source: "tuple[torch.Tensor, Attention] | None" = None
    """For a decoder that attends to an encoder: that one's output and its rows."""
    positional: Any = None
    """What the blocks need to know of positions, such as rotary embeddings."""
    attend: Attention = field(init=False)

    def __post_init__(self) -> None:
        self.attend = Attention(self.batch)

    @property
    def kernels(self) -> Kernels:
        return kernels_for(self.batch.ids.device, self.batch.dtype)


class Stack(ABC):
    """Hidden states are [tokens, hidden]."""

    settings: ClassVar[tuple[str, ...] | None]
    """Those of the config that it honours, besides the common ones in `settings.py`. None if it
    runs the stock model's own forward, which honours them all."""
    layers: Sequence[Any]
    kinds: list[AttentionKind]
    """What each layer that has attention asks of it."""
    mixers: Sequence[torch.nn.Module] = ()
    """Layers that mix tokens in another way."""
    needs_groups = False
    """Whether it has mixers, or attention that no variable-length kernel does."""
    is_separable = True
    """Whether its three parts can run on their own, and on part of a row."""
    reads_values = False
    """As experts do, to count their tokens. No CUDA graph can replay that."""
    has_stock_products = False
    """Whether its blocks multiply matrices outside our layers, as a router does."""
    needs_every_token = False
    """Whether the loss depends on tokens that the head does not read, as a router's loss does."""

    def __init__(self, model: Any, head: Head) -> None:
        self.model, self.head_spec = model, head

    @property
    @abstractmethod
    def attention_dropout(self) -> float:
        """The rate while training."""

    @property
    def trains_pooling(self) -> bool:
        """Whether `pool` has a weight that trains."""
        return False

    def last_product(self, number: int) -> torch.nn.Module | None:
        """A layer whose result is only added to the block's, so that no gradient depends on it."""
        return None

    # On the host.

    def position_ids(self, batch: Batch) -> np.ndarray:
        lengths = batch.lengths
        return np.arange(lengths.sum()) - np.repeat(starts_of(lengths), lengths)

    def pooled_tokens(self, batch: Batch) -> np.ndarray | None:
        """The token of each row that a classifier reads, or None if it reads them all."""
        return starts_of(batch.lengths)

    # On the device.

    @abstractmethod
    def embed(self, context: Context) -> torch.Tensor: ...

    def add_positions(self, hidden: torch.Tensor, context: Context) -> None:
        """Set `context.positional`. Only the dtype and the device of `hidden` matter."""

    @abstractmethod
    def block(self, number: int, hidden: torch.Tensor, context: Context) -> torch.Tensor:
        """The last one returns only the batch's `outputs`, and skips what it can of the others."""

    def pool(self, hidden: torch.Tensor, context: Context) -> torch.Tensor:
        """The head's input. For a classifier, what the parts of a row give adds up to the row's."""
        return hidden

    @abstractmethod
    def head(self, hidden: torch.Tensor, context: Context) -> torch.Tensor:
        """The logits, or for a language model the input of its LM head."""

    def __call__(self, context: Context, *, checkpointing: bool) -> torch.Tensor:
        hidden = self.embed(context)
        self.add_positions(hidden, context)
        for number in range(len(self.layers)):
            if checkpointing:
                hidden = checkpoint(self.block, number, hidden, context, use_reentrant=False)
            else:
                hidden = self.block(number, hidden, context)
        return self.head(self.pool(hidden, context), context)

    def _only_outputs(
        self, number: int, context: Context, *tensors: torch.Tensor
    ) -> Sequence[torch.Tensor]:
        """After the last block's attention, no token needs any other."""
        if number < len(self.layers) - 1 or (outputs := context.batch.outputs) is None:
            return tensors
        return [tensor.index_select(0, outputs) for tensor in tensors]
