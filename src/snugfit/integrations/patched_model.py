"""A model whose forward splits every batch, for code that calls it as it always did."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F

from snugfit.errors import InputError
from snugfit.integrations import user_model
from snugfit.integrations.cached_call import CachedCall, PaddingUsed
from snugfit.integrations.guarded_model import GuardedModel
from snugfit.integrations.joined_outputs import OutputNeeded
from snugfit.integrations.model_loss import ModelLoss
from snugfit.integrations.step_gradients import Restart
from snugfit.integrations.user_batch import UserBatch
from snugfit.integrations.work_planner import Work

T = TypeVar("T")


class PatchedModel:
    def __init__(self, guarded: GuardedModel, model_loss: ModelLoss) -> None:
        self._guarded, self._model_loss = guarded, model_loss
        self._calls: list[CachedCall] = []
        self._needs_large = {True: False, False: False}
        """Whether the code has read a large output, with gradients and without."""
        self._may_trim = True

    def run(self, code: Callable[[], T], *, needs_outputs: bool = False) -> T:
        """Run code that calls the model. It runs again if it reads an output that was left out."""
        model, training = self._guarded.model, torch.is_grad_enabled()
        originals = {n: getattr(model, n) for n in ("forward", "generate") if hasattr(model, n)}

        @contextmanager
        def unsplit() -> Iterator[None]:
            with ExitStack() as stack:
                for name, method in originals.items():
                    stack.enter_context(user_model.replaced(model, name, method))
                yield

        def forward(*args: Any, **inputs: Any) -> Any:
            _, *names = inspect.signature(type(model).forward).parameters
            inputs = dict(zip(names, args, strict=False)) | inputs
            with unsplit():
                return self._forward(inputs, needs_outputs or self._needs_large[training])

        def generate(*args: Any, **inputs: Any) -> Any:
            with unsplit():
                return self._generate(dict(zip(["inputs"], args, strict=False)) | inputs)

        while True:
            self._calls = []
            try:
                with ExitStack() as stack:
                    for name, method in zip(originals, (forward, generate), strict=False):
                        stack.enter_context(user_model.replaced(model, name, method))
                    return code()
            except OutputNeeded:
                self._needs_large[training] = True

    def backward(self, loss: torch.Tensor) -> None:
        """Of a loss that the last `run` computed."""
        calls, self._calls = self._calls, []
        if not calls:
            raise InputError(
                "compute_loss never called the model itself, so there is no batch to split. Call "
                "model(**inputs) and not one of its parts, or use snugfit.Guard with encode=."
            )
        self._guarded.gradients.backward(loss)
        try:
            while calls:
                calls.pop().backward()
        except PaddingUsed:
            self._may_trim = False
            raise Restart from None
        self._guarded.gradients.has_finished_batch = True

    def _forward(self, inputs: dict[str, Any], needs_large: bool) -> Any:
        model, items = self._guarded.model, inputs.pop("num_items_in_batch", None)
        inputs = {key: value for key, value in inputs.items() if value is not None}
        has_loss = inputs.get("return_loss") or any(
            "label" in k or k.endswith("_positions") for k in inputs
        )
        # Only a gradient can show that padding is read, so an evaluation trims less.
        may_trim = self._may_trim and (torch.is_grad_enabled() or "labels" in inputs)
        rows, weights = self._model_loss.rows(inputs, may_trim=may_trim), None
        if has_loss:
            counts = self._model_loss.denominator.counts(rows)
            weights = counts / max(float(counts.sum() if items is None else items), 1)
        call = CachedCall(
            *(self._guarded, rows, lambda tensors: model(**tensors), ("forward", *inputs)),
            can_shorten=True,
            loss_weights=weights,
            leave_out_large=not needs_large,
        )
        self._calls += [call] if torch.is_grad_enabled() else []
        return call.outputs

    @torch.no_grad()
    def _generate(self, inputs: dict[str, Any]) -> torch.Tensor:
        model: Any = self._guarded.model
        inputs = {k: v for k, v in inputs.items() if k != "labels"}
        rows = UserBatch(inputs, self._guarded.device, may_trim=False)

        def generate(tensors: Any, checkpointing: bool = False) -> torch.Tensor:
            ids = model.generate(**{"use_cache": True} | tensors)
            if not isinstance(ids, torch.Tensor) or len(ids) != len(
                next(filter(torch.is_tensor, tensors.values()))
            ):
                raise InputError("generate must return one sequence of token ids for each row.")
            return ids

        runner = self._guarded.planner.runner(rows, Work("generate", rows.probing(generate), False))
        for attempt in runner.attempts(rows.lengths):
            with attempt:
                parts = [generate(rows.trimmed(micro_batch)) for micro_batch in attempt]
        width, config = max(ids.shape[1] for ids in parts), model.generation_config
        filler = np.ravel(
            config.eos_token_id if config.pad_token_id is None else config.pad_token_id
        )[0]
        # Rows without a mask keep their order.
        return torch.cat([F.pad(ids, (0, width - ids.shape[1]), value=filler) for ids in parts])
