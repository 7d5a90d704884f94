"""`snugfit.Trainer`, and the mixin that does the same for any subclass of transformers' Trainer."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
from transformers.trainer_pt_utils import find_batch_size

from snugfit.engine import mapped
from snugfit.errors import InputError
from snugfit.integrations import stock_code, user_model, wrappers
from snugfit.integrations.replicas import Replicas, Restart
from snugfit.integrations.stored_predictions import StoredPredictions
from snugfit.integrations.trainer_update import TrainerUpdate
from snugfit.system.units import MIB, parse_size

if TYPE_CHECKING:
    _Base: Any
else:
    _Base = object

# Beside a loaded optimizer's state there must be room for a micro-batch, which is not known yet.
_ROOM_FOR_ACTIVATIONS = 256 * MIB


class TrainerMixin(_Base):  # type: ignore[misc]
    """List it first: `class Trainer(snugfit.TrainerMixin, Seq2SeqTrainer): pass`."""

    gather_function: Callable[..., Any]

    def __init__(
        self, *args: Any, ram: str | int | None = None, vram: str | int | None = None, **kwargs: Any
    ) -> None:
        self._snugfit_budget = {"ram": ram, "vram": vram}
        for name, size in self._snugfit_budget.items():
            if size is not None:
                parse_size(size, total=0, option=name)
        self._snugfit_engine: TrainerUpdate | None = None
        self._snugfit_is_updating = False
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
    def _snugfit(self) -> TrainerUpdate:
        """Made late, since `model_init` and `train` may replace the model and the optimizer."""
        if not self._snugfit_engine or self._snugfit_engine.guarded.model is not self.model:
            self._snugfit_engine = None
            self._snugfit_engine = TrainerUpdate(
                self.model, replicas=self._snugfit_replicas, **self._snugfit_budget
            )
        self._snugfit_engine.guarded.memory.use_optimizer(wrappers.plain_optimizer(self.optimizer))
        return self._snugfit_engine

    @functools.cached_property
    def _snugfit_replicas(self) -> Replicas:
        return Replicas(distributed=self.args.world_size > 1, timeout=self.args.ddp_timeout)

    @contextmanager
    def _snugfit_together(self, work: str) -> Iterator[None]:
        with self._snugfit_replicas.together():
            yield
            # A process that fails after the Trainer's last collective is heard here.
            self._snugfit_replicas.gather(f"the end of {work}", None)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        self._snugfit_batches = []
        return super().get_batch_samples(*args, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        prepare = functools.partial(self._snugfit_prepare, self.accelerator.prepare_model)
        with (
            self._snugfit_together("training"),
            user_model.replaced(self.accelerator, "prepare_model", prepare),
            self._snugfit_around("training_step", self._snugfit_step),
        ):
            return super().train(*args, **kwargs)

    def _snugfit_prepare(
        self,
        prepare: Callable[..., Any],
        model: Any,
        device_placement: bool | None = None,
        evaluation_mode: bool = False,
    ) -> Any:
        """Without DDP, whose buckets would be an idle second copy of the gradients."""
        if model is not self.model or evaluation_mode or self.args.world_size == 1:
            return prepare(model, device_placement, evaluation_mode)
        prepare(model, device_placement, evaluation_mode=True)
        buffers = [] if self.args.ddp_broadcast_buffers is False else model.buffers()
        trained = user_model.trained_parameters(model, self.optimizer)
        tensors = list(dict.fromkeys([*model.parameters(), *trained, *buffers]))
        self._snugfit.guarded.replicas.copy_from_first(tensors)
        return model

    def _snugfit_around(self, name: str, wrapper: Callable[..., Any]) -> Any:
        """A subclass's or an instance's method comes before the mixin's, and may never call it."""
        method = getattr(self, name)
        if getattr(method, "__func__", None) is getattr(TrainerMixin, name):
            return nullcontext()
        return user_model.replaced(self, name, functools.partial(wrapper, method))

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._snugfit_is_updating:
            return super().training_step(*args, **kwargs)
        return self._snugfit_step(super().training_step, *args, **kwargs)

    def _snugfit_step(
        self, step: Callable[..., Any], model: Any, inputs: Any, num_items_in_batch: Any = None
    ) -> torch.Tensor:
        """An update's batches all run at its last one, so that recovery can start them again."""
        self._snugfit_batches.append(inputs)
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        batches, self._snugfit_batches, update = self._snugfit_batches, [], self._snugfit
        with user_model.replaced(self, "_snugfit_is_updating", True):
            return update.backward(self, step, batches, num_items_in_batch)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._snugfit_predict(super().prediction_step, *args, **kwargs)

    def _snugfit_predict(
        self,
        step: Callable[..., Any],
        model: Any,
        inputs: Any,
        prediction_loss_only: bool,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        engine, generates = self._snugfit, getattr(self.args, "predict_with_generate", False)
        how = {
            "needs_outputs": not (prediction_loss_only or generates),
            "trims_padding": all(map(stock_code.is_library_code, (step, self.compute_loss))),
        }
        with torch.no_grad(), engine.guarded.contexts.running(), engine.evaluating(self):
            while True:
                with (
                    suppress(Restart),
                    engine.guarded.replicas.attempt(),
                    engine.patched_model.patched(**how),
                ):
                    return step(model, copy.copy(inputs), prediction_loss_only, *args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if self.args.world_size > 1 and self.gather_function == self.accelerator.gather:
            # Seq2SeqTrainer's choice keeps the repeated rows that fill the processes' last batches.
            self.gather_function = self.accelerator.gather_for_metrics
        with (
            self._snugfit_together("an evaluation"),
            mapped.evicting(),
            closing(StoredPredictions(self._snugfit_replicas)) as stored,
            self._snugfit_around("prediction_step", self._snugfit_predict),
        ):
            # In these modes the user has chosen how predictions are kept.
            as_objects = self.args.eval_use_gather_object and self.args.world_size > 1
            if self.args.batch_eval_metrics or not self.args.eval_do_concat_batches or as_objects:
                return super().evaluation_loop(*args, **kwargs)
            with self._snugfit_storing(stored):
                output = super().evaluation_loop(*args, **kwargs)
            return output._replace(predictions=stored.joined())

    @contextmanager
    def _snugfit_storing(self, stored: StoredPredictions) -> Iterator[None]:
        """The Trainer's loop then pads, gathers and keeps only a placeholder for the logits."""
        preprocess, compute_metrics = self.preprocess_logits_for_metrics, self.compute_metrics
        step, device = self.prediction_step, self.accelerator.device

        def storing_step(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
            rows = real = find_batch_size(inputs) or self.args.eval_batch_size
            loss, logits, labels = step(model, inputs, *args, **kwargs)
            if logits is None:
                return loss, None, labels
            if self.args.world_size > 1:
                real = len(self.gather_function(torch.zeros(rows, device=device)))
            stored.add(preprocess(logits, labels) if preprocess else logits, rows, real)
            return loss, torch.zeros(1, device=device), labels

        def with_predictions(found: Any) -> Any:
            others = {"inputs": found.inputs, "losses": found.losses}
            return compute_metrics(
                transformers.EvalPrediction(stored.joined(), found.label_ids, **others)
            )

        with (
            user_model.replaced(self, "prediction_step", storing_step),
            user_model.replaced(self, "preprocess_logits_for_metrics", None),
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
    kind = trainer.accelerator.distributed_type.value
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    is_wrapped = wrappers.plain_model(trainer.model) is not trainer.model
    reasons = {
        "deepspeed": args.deepspeed and in_backward,
        "fsdp": args.fsdp and in_backward,
        f"accelerate's {kind}": kind not in ("NO", "MULTI_CPU", "MULTI_GPU")
        and "is not plain data parallelism on CPUs or NVIDIA GPUs",
        "parallelism_config": parallelism
        and parallelism.total_size > parallelism.dp_replicate_size
        and "divides the model or its rows among processes",
        "auto_find_batch_size": args.auto_find_batch_size
        and args.world_size > 1
        and "would start one process's run again without the others",
        "A model with weights that DDP ignores": args.world_size > 1
        and wrappers.ignored_weights(trainer.model)
        and "would have them averaged",
        f"A model in {type(trainer.model).__name__}": is_wrapped
        and "would be saved with its wrapper. Give the Trainer the plain model",
        f"optim={optimizer}": ("lomo" in optimizer or "layerwise" in optimizer) and in_backward,
        "Training on several GPUs in one process": args.n_gpu > 1
        and "uses DataParallel. Start the script with torchrun, or choose one GPU with "
        "CUDA_VISIBLE_DEVICES=0",
        "torch_compile": args.torch_compile and "hides the layers, between which memory is checked",
    }
    for name, reason in reasons.items():
        if reason:
            raise InputError(f"snugfit.Trainer cannot keep this run exact. {name} {reason}.")
