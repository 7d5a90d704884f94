"""`snugfit.Trainer`, and the mixin that does the same for any subclass of transformers' Trainer."""

import copy
import functools
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from snugfit.engine import mapped
from snugfit.errors import InputError
from snugfit.integrations import user_model
from snugfit.integrations.guarded_model import GuardedModel
from snugfit.integrations.model_loss import ModelLoss
from snugfit.integrations.patched_model import PatchedModel
from snugfit.integrations.step_gradients import Restart
from snugfit.integrations.stored_predictions import StoredPredictions
from snugfit.system import internals
from snugfit.system.units import MIB, parse_size

if TYPE_CHECKING:
    _Base: Any
else:
    _Base = object

_IN_COMPUTE_LOSS = (
    "Compute it from the logits in an overridden compute_loss, which gets the whole batch's."
)
# Beside a loaded optimizer's state there must be room for a micro-batch, which is not known yet.
_ROOM_FOR_ACTIVATIONS = 256 * MIB


class _Count(torch.Tensor):
    """`num_items_in_batch`, which notes whether a loss has read it."""

    was_read = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        cls.was_read = True
        return internals.call_without_subclass(func, *args, **(kwargs or {}))


class _Engine:
    def __init__(self, model: torch.nn.Module, budget: dict[str, Any]) -> None:
        self.guarded = GuardedModel(model, **budget)
        self.model_loss = ModelLoss(self.guarded, _IN_COMPUTE_LOSS)
        self.patched_model = PatchedModel(self.guarded, self.model_loss)


class TrainerMixin(_Base):  # type: ignore[misc]
    """List it first: `class Trainer(snugfit.TrainerMixin, Seq2SeqTrainer): pass`."""

    def __init__(
        self, *args: Any, ram: str | int | None = None, vram: str | int | None = None, **kwargs: Any
    ) -> None:
        self._snugfit_budget = {"ram": ram, "vram": vram}
        for name, size in self._snugfit_budget.items():
            if size is not None:
                parse_size(size, total=0, option=name)
        self._snugfit_engine: _Engine | None = None
        self._snugfit_batches: list[Any] = []
        super().__init__(*args, **kwargs)
        _refuse_unsupported(self)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__mro__.index(TrainerMixin) > (*cls.__mro__, transformers.Trainer).index(
            transformers.Trainer
        ):
            raise InputError(f"List snugfit.TrainerMixin first among {cls.__name__}'s bases.")

    @property
    def _snugfit(self) -> _Engine:
        """Made late, since `model_init` and `train` may replace the model and the optimizer."""
        if not self._snugfit_engine or self._snugfit_engine.guarded.model is not self.model:
            self._snugfit_engine = None
            self._snugfit_engine = _Engine(self.model, self._snugfit_budget)
        self._snugfit_engine.guarded.memory.use_optimizer(
            getattr(self.optimizer, "optimizer", self.optimizer)
        )
        return self._snugfit_engine

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self._snugfit_batches = []
        return super().get_batch_samples(*args, **kwargs)

    def training_step(
        self, model: Any, inputs: Any, num_items_in_batch: Any = None
    ) -> torch.Tensor:
        """An update's batches all run at its last one, so that recovery can start them again."""
        self._snugfit_batches.append(internals.prepare_inputs(self, inputs))
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        batches, self._snugfit_batches, engine = self._snugfit_batches, [], self._snugfit
        model.train()
        getattr(self.optimizer, "train", lambda: None)()
        scale = user_model.loss_scale(self.accelerator.scaler, engine.guarded.device)
        is_stock = type(self).compute_loss is transformers.Trainer.compute_loss
        plain = is_stock and self.compute_loss_func is None and self.label_smoother is None
        with engine.guarded.gradients.step(), engine.guarded.contexts.running():
            while True:
                engine.guarded.gradients.start()
                with suppress(Restart):
                    if plain:
                        with self.accelerator.autocast():
                            return engine.model_loss.backward(batches, scale, num_items_in_batch)
                    losses = [
                        self._snugfit_backward(batch, len(batches), num_items_in_batch, scale)
                        for batch in batches
                    ]
                    return torch.stack(losses).sum()

    def _snugfit_backward(
        self, inputs: Any, batches: int, items: Any, scale: float
    ) -> torch.Tensor:
        """`compute_loss` runs once, on the whole batch. Only the model's forward is split."""
        count = None if items is None else torch.as_tensor(items).as_subclass(_Count)

        def compute() -> torch.Tensor:
            _Count.was_read = False
            with self.compute_loss_context_manager():
                return self.compute_loss(self.model, copy.copy(inputs), num_items_in_batch=count)

        patched_model = self._snugfit.patched_model
        loss = patched_model.run(compute)
        # A loss that has not divided by the whole update's count is the mean over one batch.
        if (is_divided := getattr(self, "loss_is_scaled_for_ga", None)) is None:
            is_divided = _Count.was_read or self.compute_loss_func is not None
        loss = loss if is_divided else loss / batches
        patched_model.backward(loss * scale)
        return loss.detach()

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        step, engine = super().prediction_step, self._snugfit

        def predict() -> Any:
            return step(model, copy.copy(inputs), prediction_loss_only, *args, **kwargs)

        generates = getattr(self.args, "predict_with_generate", False)
        with torch.no_grad(), engine.guarded.contexts.running():
            return engine.patched_model.run(
                predict, needs_outputs=not (prediction_loss_only or generates)
            )

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with mapped.evicting(), closing(StoredPredictions()) as stored:
            # In these two modes the user has chosen how predictions are kept.
            if self.args.batch_eval_metrics or not self.args.eval_do_concat_batches:
                return super().evaluation_loop(*args, **kwargs)
            with self._snugfit_storing(stored):
                output = super().evaluation_loop(*args, **kwargs)
            return output._replace(predictions=stored.joined())

    @contextmanager
    def _snugfit_storing(self, stored: StoredPredictions) -> Iterator[None]:
        """The Trainer's loop then collects only a placeholder for each batch's logits."""
        preprocess, compute_metrics = self.preprocess_logits_for_metrics, self.compute_metrics

        def store(logits: Any, labels: Any) -> torch.Tensor:
            stored.add(preprocess(logits, labels) if preprocess else logits)
            return torch.zeros(1)

        def with_predictions(found: Any) -> Any:
            others = {"inputs": found.inputs, "losses": found.losses}
            return compute_metrics(
                transformers.EvalPrediction(stored.joined(), found.label_ids, **others)
            )

        with (
            user_model.replaced(self, "preprocess_logits_for_metrics", store),
            user_model.replaced(self, "compute_metrics", compute_metrics and with_predictions),
        ):
            yield

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._snugfit.guarded.budget.release()
        with mapped.evicting():
            super()._save_checkpoint(*args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        memory = self._snugfit.guarded.memory
        files = [Path(checkpoint or "", name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)]
        if checkpoint and all(file.is_file() for file in files):
            gradients = sum(p.nbytes for p in self.model.parameters() if p.requires_grad)
            if state := memory.offload_state_unless_it_fits(gradients + _ROOM_FOR_ACTIVATIONS):
                load = functools.partial(torch.load, map_location="cpu", weights_only=True)
                state.load(load(files[0], mmap=True))
                self.lr_scheduler.load_state_dict(load(files[1]))
                return
        super()._load_optimizer_and_scheduler(checkpoint)


class Trainer(TrainerMixin, transformers.Trainer):
    """A `transformers.Trainer` that keeps inside `ram=` and `vram=`, with the same update."""


def _refuse_unsupported(trainer: Any) -> None:
    args, optimizer = trainer.args, str(getattr(trainer.args.optim, "value", trainer.args.optim))
    in_backward = "updates or reduces gradients inside backward, which cannot be done again"
    reasons = {
        "deepspeed": args.deepspeed and in_backward,
        "fsdp": args.fsdp and in_backward,
        "Training in several processes": args.world_size > 1 and in_backward,
        f"optim={optimizer}": ("lomo" in optimizer or "layerwise" in optimizer) and in_backward,
        "Training on several GPUs": args.n_gpu > 1
        and "uses DataParallel. Choose one GPU with CUDA_VISIBLE_DEVICES=0",
        "torch_compile": args.torch_compile and "hides the layers, between which memory is checked",
        "neftune_noise_alpha": args.neftune_noise_alpha
        and "scales its noise by the padded length, which splitting changes",
        "An overridden training_step": type(trainer).training_step is not TrainerMixin.training_step
        and "runs backward by itself. Override compute_loss, or use a callback",
    }
    for name, reason in reasons.items():
        if reason:
            raise InputError(f"snugfit.Trainer cannot keep this run exact. {name} {reason}.")
