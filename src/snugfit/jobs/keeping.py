"""Consuming the loop's events: the log, checkpoints, the published model and the record."""

import importlib.metadata
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from snugfit.disk import writing_to
from snugfit.errors import DiskError, InputError
from snugfit.events import Listener, Notice, Stepped, Validated, log_line
from snugfit.jobs.fitting import Fitted, report_overruns
from snugfit.jobs.preparing import Job
from snugfit.jobs.resuming import stored_recipe
from snugfit.memory.runner import ShortageError
from snugfit.models.network import TASK_OF_KIND
from snugfit.reporting.card import model_card
from snugfit.reporting.report import report_page
from snugfit.results import REPORT
from snugfit.training.folder import RunFolder, read_record
from snugfit.training.learner import Learner
from snugfit.training.loop import train_steps
from snugfit.training.ownership import CARDS, LORA_FILES
from snugfit.training.progress import Progress
from snugfit.training.stopping import Interrupted, Stop
from snugfit.units import show_size

T = TypeVar("T")

_LIBRARIES = ("snugfit", "torch", "transformers", "tokenizers", "safetensors", "numpy")


def _earlier_card(folder: RunFolder) -> str | None:
    with suppress(InputError):
        if (record := read_record(folder.path)) and record["finished"]:
            return model_card(record | {"recipe": asdict(stored_recipe(record))})
    return None


class Keeper:
    def __init__(
        self,
        folder: RunFolder,
        job: Job,
        fitted: Fitted,
        learner: Learner,
        progress: Progress,
        about: dict[str, Any],
    ) -> None:
        self._folder, self._job, self._fitted, self._learner = folder, job, fitted, learner
        self._progress, self._about = progress, about
        self._listener: Listener = lambda event: None
        learner.runner.recoveries += progress.recoveries

    def begin(
        self, checkpoint: Path | None, listener: Listener, *, afresh: bool, corrected: bool
    ) -> None:
        folder, demand, job = self._folder, self._fitted.demand, self._job
        self._listener = listener
        if afresh:
            own_files = [*job.model.own_files, *LORA_FILES * bool(job.recipe.lora)]
            folder.clear(own_files, _earlier_card(folder))
        # The record must describe the rows that the checkpoint's optimizer state was kept for.
        # With corrected rows, it therefore waits for the next checkpoint.
        if not (checkpoint and corrected):
            self._write_record(finished=False)
        if not folder.rewind_log(self._progress.log_bytes):
            listener(Notice("metrics.jsonl was cut short, so it lacks some of the earlier steps."))
        if checkpoint:
            self._publish_if_best(checkpoint)
            return
        with writing_to(folder.path):
            self._job.model.save_fixed_files(folder.path)
        # This rehearses saving, and makes the folder load from the start. Nothing is learnt yet,
        # so there is no need to wait for the disk.
        network = self._learner.network
        self._persist(lambda: folder.checkpoints.publish_network(network, durable=False))
        needed, free = 2 * (demand.weights + demand.moments), shutil.disk_usage(folder.path).free
        if free < needed:
            sizes = f"{show_size(needed)} in {folder.path}, which has {show_size(free)} free"
            listener(Notice(f"Checkpoints may need {sizes}."))

    def follow(self, checkpoint_seconds: float, listener: Listener, stop: Stop) -> dict[str, Any]:
        # When memory is short, a kill is at its most likely.
        self._learner.runner.before_waiting = self._checkpoint
        try:
            with self._learner.team.together():
                self._consume(checkpoint_seconds, listener, stop)
                return self._finish()
        except Interrupted:
            return self._stop()
        except ShortageError:
            self._stop()
            raise
        finally:
            report_overruns(self._fitted.budget, listener)

    def _consume(self, checkpoint_seconds: float, listener: Listener, stop: Stop) -> None:
        job, progress, saved_at = self._job, self._progress, time.monotonic()
        for event in train_steps(self._learner, job.train, job.valid, progress):
            self._log(event)
            listener(event)
            report_overruns(self._fitted.budget, listener)
            if progress.step >= job.steps or progress.out_of_patience(job.recipe):
                continue
            if stop.due:
                raise Interrupted
            best = isinstance(event, Validated) and event.best
            if best or time.monotonic() - saved_at >= checkpoint_seconds:
                self._checkpoint()
                saved_at = time.monotonic()

    def _finish(self) -> dict[str, Any]:
        progress = self._progress
        if progress.best_step in (None, progress.step):
            self._learner.check_weights(progress.step)
            network = self._learner.network
            try:
                self._persist(lambda: self._folder.checkpoints.publish_network(network))
            except DiskError:
                # If a program only holds the old files, a checkpoint keeps what was learnt.
                with suppress(DiskError):
                    self._checkpoint()
                raise
        self._report(self._record(finished=True))
        record = self._write_record(finished=True)
        self._folder.checkpoints.remove()
        return record

    def _stop(self) -> dict[str, Any]:
        self._report(record := self._checkpoint())
        return record

    def _report(self, record: dict[str, Any]) -> None:
        review, valid = self._progress.best_review, self._job.valid
        self._fitted.budget.release()
        if valid and (mistakes := review.get("mistakes")):
            rows = valid.rows[[own["row"] for own in mistakes]].tolist()
            texts = valid.store.excerpts(rows)
            quoted = [own | {"text": texts[row]} for own, row in zip(mistakes, rows, strict=True)]
            review = review | {"mistakes": quoted}
        page = report_page(record, self._folder.logged(), review, self._job.task.labels)
        if not self._folder.write_report(page):
            self._listener(Notice(f"No report was written, since {REPORT} there is not a run's."))

    def _persist(self, save: Callable[[], T]) -> T:
        if (device := self._fitted.budget.device).torch.type != "cpu":
            device.release()
        return self._learner.runner.persist(save)

    def _log(self, event: Stepped | Validated) -> None:
        self._folder.log(log_line(event))

    def _checkpoint(self) -> dict[str, Any]:
        learner, progress, checkpoints = self._learner, self._progress, self._folder.checkpoints
        learner.check_weights(progress.step)
        progress.log_bytes = self._folder.flushed_log_bytes()
        progress.recoveries = learner.runner.recoveries
        saved = self._persist(
            lambda: checkpoints.save(learner.network, learner.optimizer, progress)
        )
        self._publish_if_best(saved)
        return self._write_record(finished=False)

    def _publish_if_best(self, checkpoint: Path) -> None:
        if self._progress.best_step in (None, self._progress.step):
            self._folder.checkpoints.publish(checkpoint)

    def _write_record(self, *, finished: bool) -> dict[str, Any]:
        record = self._record(finished=finished)
        if finished and not self._folder.write_card(model_card(record)):
            self._listener(Notice(f"No model card was written, since {' and '.join(CARDS)} exist."))
        self._folder.write_record(record)
        return record

    def _record(self, *, finished: bool) -> dict[str, Any]:
        job, progress, budget = self._job, self._progress, self._fitted.budget
        return self._about | {
            "finished": finished,
            "task": TASK_OF_KIND[job.model.kind],
            "kind": job.model.kind,
            "family": job.model.family,
            "recipe": asdict(job.recipe),
            "plan": asdict(self._fitted.forecast(job.steps)),
            "rows": job.rows,
            "step": progress.step,
            "steps": job.steps,
            "best_step": progress.best_step,
            "scores": progress.best_scores,
            "seconds": progress.seconds,
            "processes": self._learner.team.size,
            "recoveries": self._learner.runner.recoveries,
            "peak_ram_bytes": budget.peak_ram(),
            "peak_vram_bytes": budget.peak_vram(),
            "versions": {name: importlib.metadata.version(name) for name in _LIBRARIES},
        }


class Follower(Keeper):
    """For each process but the first, which leave the folder to that one."""

    def begin(
        self, checkpoint: Path | None, listener: Listener, *, afresh: bool, corrected: bool
    ) -> None:
        pass

    def _log(self, event: Stepped | Validated) -> None:
        pass

    def _report(self, record: dict[str, Any]) -> None:
        pass

    def _checkpoint(self) -> dict[str, Any]:
        return self._record(finished=False)

    def _finish(self) -> dict[str, Any]:
        return self._record(finished=True)
