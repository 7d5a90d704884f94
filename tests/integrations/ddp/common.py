"""Rows, models, and the oracle: the stock model in float64, on all the processes' rows at once."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from tests import oracle, tiny

RATE = 0.02
COLLATORS = {
    "classify": transformers.DataCollatorWithPadding,
    "tag": transformers.DataCollatorForTokenClassification,
}
tokenizer = functools.cache(tiny.tokenizer)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def is_last():
    return dist.get_rank() == dist.get_world_size() - 1


def collator(kind):
    return COLLATORS.get(kind, transformers.DataCollatorForSeq2Seq)(tokenizer())


def features(kind, count):
    """Of 1 to 24 words, so no two processes have as many tokens."""
    rows = tiny.rows_for(kind, count, longest=24)
    batches = (oracle.stock_batch(kind, [row], tokenizer(), 0) for row in rows)
    return [{key: values[0].tolist() for key, values in batch.items()} for batch in batches]


def model_for(family, kind, **changes):
    model = tiny.model(family, tiny.auto_class(kind), **changes)
    for module in model.modules():
        for name in ("p", "dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)
    return model.train()


def weights_of(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters()}


def stock_loss(model, batch):
    return model(**batch).loss


class Oracle:
    def __init__(self, model):
        self.start, self.model, self.losses = weights_of(model), copy.deepcopy(model).double(), []

    def train(self, batches, loss_of=stock_loss):
        """With SGD, since Adam would hide a gradient that is some times too long."""
        optimizer = torch.optim.SGD(self.model.parameters(), RATE)
        for batch in batches:
            optimizer.zero_grad()
            (loss := loss_of(self.model, batch)).backward()
            optimizer.step()
            self.losses.append(loss.item())
        return self

    def check(self, model):
        found, everyones = weights_of(model), [None] * dist.get_world_size()
        dist.all_gather_object(everyones, found)
        assert all(tiny.same_bits(found, theirs) for theirs in everyones)
        assert tiny.update_error(found, weights_of(self.model), self.start) < 1e-4


class Reductions(TorchDispatchMode):
    """The size of each all-reduce. It also sees those that DDP makes from C++."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d" and "reduce" in func.name():
            self.sizes.append(sum(tensor.numel() for tensor in args[0]))
        return func(*args, **(kwargs or {}))


class WithBranches(torch.nn.Module):
    """`rare` is reached only by rows whose first number is above 5, and `unused` by none."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.common, self.rare, self.unused = (torch.nn.Linear(4, 3) for _ in range(3))

    def forward(self, numbers, labels=None):
        logits = self.common(numbers := numbers.to(self.common.weight.dtype))
        if (is_rare := numbers[:, :1] > 5).any():
            logits = logits + is_rare * self.rare(numbers)
        loss = None if labels is None else torch.nn.functional.cross_entropy(logits, labels)
        return {"loss": loss, "logits": logits}


def rows_with_branches(count):
    """Only the first row is rare."""
    numbers = torch.randn(count, 4, generator=torch.Generator().manual_seed(0))
    numbers[0, 0] = 6
    return [{"numbers": row, "labels": number % 3} for number, row in enumerate(numbers)]
