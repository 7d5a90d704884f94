"""A model whose forward splits every batch, for code that calls it as it always did."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from snugfit.errors import InputError
from snugfit.integrations import generation, stock_code, user_model
from snugfit.integrations.cached_call import CachedCall, PaddingUsed, WholeCall
from snugfit.integrations.guarded_model import GuardedModel
from snugfit.integrations.joined_outputs import OutputNeeded, WholeBatchNeeded
from snugfit.integrations.model_call import ITEMS, ItemCount
from snugfit.integrations.replicas import Restart
from snugfit.integrations.splitting import Splitting


class PatchedModel:
    def __init__(self, guarded: GuardedModel) -> None:
        self._guarded, model = guarded, guarded.model
        # Not `model(...)`: the hooks on the model itself run once, around the patched forward.
        self._splitting = Splitting(
            guarded, lambda **inputs: model.forward(**inputs), needs_outputs=True
        )
        self._originals: dict[str, Any] = {}
        self._calls: list[CachedCall | WholeCall] = []
        """Those that a backward pass may still reach."""
        self._is_in_backward, self._may_trim = False, True
        self._needs_large: set[bool] = set()
        """Whether gradients were enabled for the code that has read a large output."""
        self._needs_whole: set[bool] = set()
        """The same, for an output that cannot be joined."""
        self._was_called = False
        self.batches_in_items = 0
        """How many batches `num_items_in_batch` counts the labels of.

        If set, a model's mean loss is weighted by its batch's share of those labels.
        """
        self.items_divisor = 1
        """The model gets `num_items_in_batch` divided by this."""

    @contextmanager
    def patched(
        self, *, needs_outputs: bool = False, trims_padding: bool = False
    ) -> Iterator[None]:
        """It raises `Restart` if the code in it has read an output that was left out.

        A gradient shows whether padding is read. Calls without one trim it if `trims_padding`.
        """
        model, training = self._guarded.model, torch.is_grad_enabled()
        methods: dict[str, Callable[..., Any]] = {
            "forward": functools.partial(self._forward, training, needs_outputs, trims_padding),
            "generate": functools.partial(generation.generate, self._guarded),
        }
        originals = {name: getattr(model, name) for name in methods if hasattr(model, name)}

        def splitting(name: str) -> Callable[..., Any]:
            @functools.wraps(originals[name])
            def method(*args: Any, **inputs: Any) -> Any:
                with self._unpatched():
                    return methods[name](self._named(name, args) | inputs)

            return method

        earlier, self._was_called = (self._originals, self._calls), False
        self._originals, self._calls = self._originals or originals, []
        try:
            with _replacing(model, {name: splitting(name) for name in originals}):
                yield
        except OutputNeeded:
            self._needs_large.add(training)
            raise Restart from None
        except WholeBatchNeeded:
            self._needs_whole.add(training)
            raise Restart from None
        finally:
            self._originals, self._calls = earlier

    def _unpatched(self) -> Any:
        return _replacing(self._guarded.model, self._originals)

    def _named(self, method: str, args: tuple[Any, ...]) -> dict[str, Any]:
        """peft's general wrapper hands its positional arguments on to the model in it."""
        if method == "generate" or not args:
            return dict(zip(["inputs", "generation_config"][: len(args)], args, strict=True))
        for model in (self._guarded.model, user_model.without_peft(self._guarded.model)):
            _, *parameters = inspect.signature(type(model).forward).parameters.values()
            names = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
            if len(args) <= len(names):
                return dict(zip(names, args, strict=False))
        raise InputError("Give the model its inputs by name, as in model(**inputs).")

    def backward(self, backward: Callable[[], object]) -> None:
        """Run a loss's `backward`, and then that of each call that it has reached."""
        if not self._was_called:
            raise InputError(
                "The loss never called the model itself, so there is no batch to split. Call "
                "model(**inputs) and not one of its parts, or use snugfit.Guard with encode=."
            )
        self._is_in_backward = True
        try:
            whole = [call for call in self._calls if isinstance(call, WholeCall)]
            with self._unpatched():
                with whole[-1].in_backward() if whole else nullcontext():
                    backward()
                for call in self._calls[::-1]:
                    if isinstance(call, CachedCall) and call.is_reached:
                        self._calls.remove(call)
                        call.backward()
        except PaddingUsed:
            self._may_trim = False
            raise Restart from None
        finally:
            self._is_in_backward = False
        self._guarded.gradients.has_finished_batch = True

    def _check_backward(self, gradient: torch.Tensor) -> None:
        if not self._is_in_backward:
            raise InputError(
                "In training_step, call self.accelerator.backward(loss) and not loss.backward(). "
                "snugfit runs the micro-batches' backward passes there."
            )

    def _forward(
        self, training: bool, needs_outputs: bool, trims_padding: bool, inputs: dict[str, Any]
    ) -> Any:
        guarded, has_gradients = self._guarded, torch.is_grad_enabled()
        if has_gradients:
            user_model.refuse_inputs_with_gradients(inputs.values())
        was_read, given = ItemCount.was_read, inputs.pop(ITEMS, None)
        items = None if given is None else float(given) / self.items_divisor
        ItemCount.was_read, code = False, stock_code.code_of(guarded.model)
        has_labels = inputs.get("labels") is not None
        may_trim = self._may_trim and (has_gradients or (trims_padding and has_labels))
        rows = self._splitting.rows(inputs, code, items, may_trim=may_trim)
        if training in self._needs_whole:
            why = "an output without an entry for each row is read"
            call = self._splitting.whole(rows, items, why)
        else:
            call = self._splitting.call(rows, code, items)
        kind = "forward", *inputs
        running: CachedCall | WholeCall
        if call.is_whole:
            running = WholeCall(guarded, call.rows, call.unsplit, kind)
            outputs = running.forward()
        else:
            leave_out = not (needs_outputs or training in self._needs_large)
            running = CachedCall(
                guarded, call.rows, call, kind, can_shorten=True, leave_out_large=leave_out
            )
            running.on_gradient(self._check_backward)
            sums = running.outputs.sums
            is_plain_mean = not ItemCount.was_read and not user_model.is_causal_lm(guarded.model)
            if (
                items
                and self.batches_in_items
                and "loss" in sums
                and is_plain_mean
                and self._splitting.is_mean_over_labels(rows, code, items)
            ):
                sums["loss"] = sums["loss"] * (call.counts.sum() * self.batches_in_items / items)
            outputs = call.completed(running.outputs)
        ItemCount.was_read |= was_read
        self._calls += [running] if has_gradients else []
        self._was_called = True
        return outputs


@contextmanager
def _replacing(model: torch.nn.Module, methods: dict[str, Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for name, method in methods.items():
            stack.enter_context(user_model.replaced(model, name, method))
        yield
