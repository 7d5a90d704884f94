"""The gradient of one of the Trainer's updates: by our shortcut, or through its `training_step`."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
import transformers

from snugfit.errors import InputError
from snugfit.integrations import stock_code, user_model
from snugfit.integrations.guarded_model import GuardedModel
from snugfit.integrations.model_call import ITEMS, ItemCount
from snugfit.integrations.model_loss import ModelLoss
from snugfit.integrations.patched_model import PatchedModel
from snugfit.integrations.step_gradients import Restart
from snugfit.system import internals


class TrainerUpdate:
    def __init__(
        self, model: torch.nn.Module, ram: str | int | None, vram: str | int | None
    ) -> None:
        self.guarded = GuardedModel(model, ram, vram)
        self.model_loss, self.patched_model = ModelLoss(self.guarded), PatchedModel(self.guarded)

    def backward(
        self, trainer: Any, step: Callable[..., Any], batches: Sequence[Any], items: Any
    ) -> torch.Tensor:
        """Leave the batches' gradient in `.grad`, and return their loss. `step` is for one."""
        gradients = self.guarded.gradients
        prepare = self._shortcut if _is_stock(trainer, step) else self._through_training_step
        with (
            prepare(trainer, step, batches, items) as attempt,
            gradients.step(),
            self.guarded.contexts.running(),
        ):
            while True:
                gradients.start()
                with suppress(Restart):
                    return attempt()

    @contextmanager
    def _shortcut(
        self, trainer: Any, step: Callable[..., Any], batches: Sequence[Any], items: Any
    ) -> Iterator[Callable[[], torch.Tensor]]:
        """What the stock `training_step` and `compute_loss` do: backward of the model's loss."""
        self.guarded.model.train()
        getattr(trainer.optimizer, "train", lambda: None)()
        batches = [internals.prepare_inputs(trainer, batch) for batch in batches]
        scale = user_model.loss_scale(trainer.accelerator.scaler, self.guarded.device)
        items = float(items) if items is not None and trainer.model_accepts_loss_kwargs else None

        def attempt() -> torch.Tensor:
            with trainer.accelerator.autocast():
                return self.model_loss.backward(batches, scale, items)

        yield attempt

    @contextmanager
    def _through_training_step(
        self, trainer: Any, step: Callable[..., Any], batches: Sequence[Any], items: Any
    ) -> Iterator[Callable[[], torch.Tensor]]:
        """The Trainer's methods run on whole batches. Only the model's forward is split."""
        accelerator, patched_model = trainer.accelerator, self.patched_model
        stock_backward, trainer.current_gradient_accumulation_steps = (
            accelerator.backward,
            len(batches),
        )
        weights = None if stock_code.is_library_code(step) else self._weight_sums()

        def backward(loss: torch.Tensor, **options: Any) -> None:
            patched_model.backward(functools.partial(stock_backward, loss, **options))

        def attempt() -> torch.Tensor:
            attributes, losses = dict(vars(trainer)), []
            try:
                for number, batch in enumerate(batches, 1):
                    accelerator.sync_gradients = number == len(batches)
                    with patched_model.patched():
                        losses.append(step(self.guarded.model, _copy_of(batch), items))
            except Restart:
                self._refuse_changed_weights(weights)
                # A counter that the user's code keeps on the Trainer must count each batch once.
                vars(trainer).clear()
                vars(trainer).update(attributes)
                raise
            return torch.stack(losses).sum(0)

        with ExitStack() as stack:
            stack.enter_context(user_model.replaced(accelerator, "backward", backward))
            stack.enter_context(self._dividing_once(trainer, len(batches)))
            if hasattr(trainer, name := "maybe_activation_offload_context"):
                # TRL's. The plan decides where activations are kept.
                stack.enter_context(user_model.replaced(trainer, name, nullcontext()))
            yield attempt

    @contextmanager
    def _dividing_once(self, trainer: Any, batches: int) -> Iterator[None]:
        """Have the accumulated loss divided exactly once: by the items, or by the batches.

        The stock Trainer assumes that a model which takes `**kwargs` divides by the items. BERT
        does not, so its gradient would grow with the number of batches.
        """
        compute_loss, accepts = trainer.compute_loss, trainer.model_accepts_loss_kwargs
        is_scaled = getattr(trainer, "loss_is_scaled_for_ga", None)
        is_open = is_scaled is None and not _mentions_accumulation(trainer)
        self.patched_model.accumulated_batches = batches if is_open else 1
        self.patched_model.items_divisor = batches if is_scaled is False else 1

        @functools.wraps(compute_loss)
        def observed(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get(ITEMS) is None or not torch.is_grad_enabled():
                return compute_loss(*args, **kwargs)
            kwargs[ITEMS] = ItemCount.of(kwargs[ITEMS], self.guarded.device)
            ItemCount.was_read, trainer.model_accepts_loss_kwargs = False, accepts
            loss = compute_loss(*args, **kwargs)
            trainer.model_accepts_loss_kwargs = accepts and ItemCount.was_read
            return loss

        try:
            with user_model.replaced(
                trainer, "compute_loss", observed if is_open else compute_loss
            ):
                yield
        finally:
            trainer.model_accepts_loss_kwargs = accepts
            self.patched_model.accumulated_batches = self.patched_model.items_divisor = 1

    @torch.no_grad()
    def _weight_sums(self) -> torch.Tensor:
        trained = user_model.trained_parameters(self.guarded.model, None)
        return torch.stack([weight.sum(dtype=torch.float32) for weight in trained]).nan_to_num()

    def _refuse_changed_weights(self, sums: torch.Tensor | None) -> None:
        if sums is not None and not torch.equal(sums, self._weight_sums()):
            raise InputError(
                "training_step had changed the weights when snugfit had to start the update "
                "again, as it does if memory runs short. Restore the weights in a `finally` block."
            )


def _is_stock(trainer: Any, step: Callable[..., Any]) -> bool:
    """Whether all that the shortcut would skip is transformers' own, on the instance too."""
    methods = step, trainer.compute_loss, internals.context_parallel_method(trainer)
    contexts = trainer.compute_loss_context_manager, trainer.autocast_smart_context_manager
    settings = trainer.compute_loss_func, trainer.label_smoother
    return (
        all(stock_code.is_method_of(transformers.Trainer, m) for m in (*methods, *contexts))
        and stock_code.is_library_code(trainer.accelerator.backward)
        and all(s is None for s in (*settings, getattr(trainer, "loss_is_scaled_for_ga", None)))
    )


def _mentions_accumulation(trainer: Any) -> bool:
    """Whether the user's `compute_loss` reads the number of batches, so as to divide by it."""
    methods = (vars(owner).get("compute_loss") for owner in (trainer, *type(trainer).__mro__))
    functions = [inspect.unwrap(m) for m in methods if m and not stock_code.is_library_code(m)]
    names = (name for f in functions if hasattr(f, "__code__") for name in f.__code__.co_names)
    return any(name.endswith("gradient_accumulation_steps") for name in names)


def _copy_of(batch: Any) -> Any:
    """The user's code may change it, and then have to run on it again."""
    batch = copy.copy(batch)
    if isinstance(batch, MutableMapping):
        batch.update({key: v.clone() for key, v in batch.items() if torch.is_tensor(v)})
    return batch
