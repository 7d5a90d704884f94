"""The gradient of one of the Trainer's updates: by our shortcut, or through its `training_step`."""

import copy
import functools
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import transformers

from snugfit.errors import InputError
from snugfit.integrations import stock_code, user_model
from snugfit.integrations.guarded_model import GuardedModel
from snugfit.integrations.model_call import ITEMS, ItemCount
from snugfit.integrations.model_loss import ModelLoss
from snugfit.integrations.patched_model import PatchedModel
from snugfit.integrations.replicas import Replicas
from snugfit.system import internals

_PROCESS_COUNTS = "num_processes", "world_size"


class TrainerUpdate:
    def __init__(
        self,
        model: torch.nn.Module,
        ram: str | int | None,
        vram: str | int | None,
        replicas: Replicas,
    ) -> None:
        self.guarded = GuardedModel(model, ram, vram, replicas)
        self.model_loss, self.patched_model = ModelLoss(self.guarded), PatchedModel(self.guarded)

    def backward(
        self, trainer: Any, step: Callable[..., Any], batches: Sequence[Any], items: Any
    ) -> torch.Tensor:
        """Leave the batches' gradient in `.grad`, and return their loss. `step` is for one."""
        prepare = self._shortcut if _is_stock(trainer, step) else self._through_training_step
        with prepare(trainer, step, batches, items) as attempt, self.guarded.contexts.running():
            return self.guarded.gradients.compute(attempt)

    @contextmanager
    def _items_of_one_process(self, trainer: Any, items: Any) -> Iterator[Any]:
        """`num_items_in_batch` as the mean over the processes, where the Trainer has their sum.

        The stock `compute_loss` multiplies by their number to make up for that sum, but the user's
        often does not.
        """
        if items is None or not self._divides_items(trainer):
            yield items
            return
        with user_model.replaced(trainer.args, "average_tokens_across_devices", False):
            yield items / self.guarded.replicas.size

    @contextmanager
    def evaluating(self, trainer: Any) -> Iterator[None]:
        """`prediction_step` counts the items itself, so they are divided in `compute_loss`."""
        compute_loss = trainer.compute_loss

        @functools.wraps(compute_loss)
        def of_one_process(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get(ITEMS) is None or self.guarded.replicas.size == 1:
                return compute_loss(*args, **kwargs)
            with (
                self._items_of_one_process(trainer, kwargs[ITEMS]) as items,
                self._watching_items(trainer, items) as watched,
            ):
                return compute_loss(*args, **kwargs | {ITEMS: watched})

        with user_model.replaced(trainer, "compute_loss", of_one_process):
            yield

    @contextmanager
    def _watching_items(self, trainer: Any, items: Any) -> Iterator[ItemCount]:
        """Around `compute_loss`. A loss that has not read the items is not multiplied either.

        Where the items are still all the processes' sum, the stock method multiplies the loss by
        `num_processes // get_tp_size()`.
        """
        ItemCount.was_read, size = False, self.guarded.replicas.size
        with user_model.replaced(trainer, "get_tp_size", lambda: 1 if ItemCount.was_read else size):
            yield ItemCount.of(items, self.guarded.device)

    def _divides_items(self, trainer: Any) -> bool:
        """Not if the user's code reads the number of processes, and so may multiply by it."""
        return (
            self.guarded.replicas.size > 1
            and trainer.args.average_tokens_across_devices
            and not _mentions(trainer, ("compute_loss", "training_step"), _PROCESS_COUNTS)
        )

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
        across_processes = trainer.args.average_tokens_across_devices
        if items and across_processes:
            items /= self.guarded.replicas.size

        def attempt() -> torch.Tensor:
            with trainer.accelerator.autocast():
                return self.model_loss.backward(
                    batches, scale, items, across_processes=across_processes
                )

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

        attributes: dict[str, Any] = {}

        def attempt() -> torch.Tensor:
            if attributes:
                self._refuse_changed_weights(weights)
                # A counter that the user's code keeps on the Trainer must count each batch once.
                vars(trainer).clear()
                vars(trainer).update(attributes)
            attributes.update(vars(trainer))
            losses = []
            for number, batch in enumerate(batches, 1):
                accelerator.sync_gradients = number == len(batches)
                with patched_model.patched():
                    losses.append(step(self.guarded.model, _copy_of(batch), items))
            return torch.stack(losses).sum(0)

        with ExitStack() as stack:
            stack.enter_context(user_model.replaced(accelerator, "backward", backward))
            stack.enter_context(self._dividing_once(trainer, len(batches)))
            items = stack.enter_context(self._items_of_one_process(trainer, items))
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
        is_open = is_scaled is None and not _mentions(
            trainer, ["compute_loss"], ("gradient_accumulation_steps",)
        )
        processes = self.guarded.replicas.size if trainer.args.average_tokens_across_devices else 1
        counted = batches if self._divides_items(trainer) else batches * processes
        self.patched_model.batches_in_items = counted if is_open and batches * processes > 1 else 0
        self.patched_model.items_divisor = batches if is_scaled is False else 1

        @functools.wraps(compute_loss)
        def observed(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get(ITEMS) is None or not torch.is_grad_enabled():
                return compute_loss(*args, **kwargs)
            trainer.model_accepts_loss_kwargs = accepts
            with self._watching_items(trainer, kwargs[ITEMS]) as watched:
                loss = compute_loss(*args, **kwargs | {ITEMS: watched})
            trainer.model_accepts_loss_kwargs = accepts and ItemCount.was_read
            return loss

        try:
            with user_model.replaced(
                trainer, "compute_loss", observed if is_open else compute_loss
            ):
                yield
        finally:
            trainer.model_accepts_loss_kwargs = accepts
            self.patched_model.batches_in_items, self.patched_model.items_divisor = 0, 1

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


def _mentions(trainer: Any, methods: Sequence[str], endings: tuple[str, ...]) -> bool:
    """Whether the user's methods read a name with one of these endings, so as to scale by it."""
    return any(name.endswith(endings) for name in stock_code.names_read_by(trainer, methods))


def _copy_of(batch: Any) -> Any:
    """The user's code may change it, and then have to run on it again."""
    batch = copy.copy(batch)
    if isinstance(batch, MutableMapping):
        batch.update({key: v.clone() for key, v in batch.items() if torch.is_tensor(v)})
    return batch
