"""Following a run's events to write its folder: the log, checkpoints, the model and the record."""

import functools
import importlib.metadata
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from snugfit.errors import DiskError
from snugfit.records.events import Listener, Notice, Stepped, Validated, log_line
from snugfit.records.run_files import ADAPTER_FOLDER, Record
from snugfit.system.disk import writing_to
from snugfit.system.units import show_size
from snugfit.system.version import VERSION
from snugfit.training.advice import advice
from snugfit.training.calibration import check_head, head_divided
from snugfit.training.ending import Ending
from snugfit.training.folder import RunFolder
from snugfit.training.folder_check import FolderCheck, rows_to_compare, sketch_of_outputs
from snugfit.training.learner import Learner
from snugfit.training.ownership import LORA_FILES
from snugfit.training.progress import Progress
from snugfit.training.setup import Planned

T = TypeVar("T")

_LIBRARIES = ("torch", "transformers", "tokenizers", "safetensors", "numpy")


def run_record(
    planned: Planned,
    learner: Learner,
    progress: Progress,
    command: dict[str, Any],
    *,
    finished: bool,
) -> Record:
    """The content of run.json. `command` holds the data's paths and the options."""
    job, budget = planned.job, planned.budget
    return command | {
        "finished": finished,
        "task": job.task.name,
        "kind": job.task.kind,
        "family": job.base.family,
        "recipe": asdict(job.recipe),
        "plan": asdict(planned.forecast()),
        "rows": job.rows,
        "own_code": job.code.described(),
        "step": progress.step,
        "steps": job.steps,
        "best_step": progress.best_step,
        "scores": progress.calibrated_scores or progress.best_scores,
        "baseline": job.baseline,
        "temperature": progress.temperature,
        "scores_uncalibrated": progress.best_scores if progress.temperature else None,
        "advice": None,
        "scores_before": progress.scores_before or None,
        "keeps_best": progress.keeps_best,
        "seconds": progress.seconds,
        "processes": learner.group.size,
        "recoveries": learner.runner.recoveries,
        "peak_ram_bytes": budget.peak_ram_in_all(),
        "peak_vram_bytes": budget.peak_vram(),
        "versions": {"snugfit": VERSION}
        | {name: importlib.metadata.version(name) for name in _LIBRARIES},
    }


class Checkpointer:
    """With several processes, only rank 0 has one."""

    def __init__(
        self,
        folder: RunFolder,
        planned: Planned,
        learner: Learner,
        progress: Progress,
        record: Callable[..., Record],
        seconds_between: float,
        listener: Listener,
    ) -> None:
        """`record(finished=...)` describes the run as it stands."""
        self._folder, self._learner, self._progress = folder, learner, progress
        self._record, self._seconds_between, self._listener = record, seconds_between, listener
        self._planned, self._job, self._saved_at = planned, learner.job, time.monotonic()
        self._rows_to_compare = rows_to_compare(self._job, cuts=bool(learner.network.block_major))

    def begin(self, checkpoint: Path | None, *, is_new: bool, rows_corrected: bool) -> None:
        folder, spec = self._folder, self._job.spec
        if is_new and self._job.recipe.calibrate:
            given = self._learner.network, self._job, self._rows_to_compare
            self._learner.runner.retry_on_oom(lambda: check_head(*given))
        if is_new:
            files = [*spec.fixed_files, *LORA_FILES * bool(self._job.recipe.lora)]
            folder.clear(files)
        # The record must describe the rows that the checkpoint's optimizer state belongs to. If the
        # rows are now read differently, it therefore waits for the next checkpoint.
        if not (checkpoint and rows_corrected):
            folder.write_record(self._record(finished=False))
        if not folder.rewind_log(self._progress.log_bytes):
            self._warn("metrics.jsonl was cut short, so it lacks some of the earlier steps.")
        if checkpoint:
            self._publish_if_best(checkpoint)
        else:
            with writing_to(folder.path):
                spec.save_fixed_files(folder.path)
            # Saving the untrained model shows that saving works, and makes the folder loadable from
            # the start. Nothing has been learnt yet, so there is no need to wait for the disk.
            self._publish(self._learner.network.saver.save, durable=False)
            self._check_disk_space()
        self._saved_at = time.monotonic()

    def _check_disk_space(self) -> None:
        path = self._folder.path
        needed, free = 2 * self._planned.disk.checkpoint, shutil.disk_usage(path).free
        if free < needed:
            sizes = f"{show_size(needed)} in {path}, which has {show_size(free)} free"
            self._warn(f"Checkpoints may need {sizes}.")

    def log(self, event: Stepped | Validated) -> None:
        self._folder.log(log_line(event))
        if isinstance(event, Validated) and event.best:
            self._progress.best_outputs = self._sketch_of_outputs()

    def _sketch_of_outputs(self) -> list[float]:
        given = self._learner.network, self._job.spec.head, self._rows_to_compare
        return self._learner.runner.retry_on_oom(
            lambda: self._calibrated(lambda: sketch_of_outputs(*given))
        )

    def save_if_due(self, event: Stepped | Validated) -> None:
        is_best = isinstance(event, Validated) and event.best
        if is_best or time.monotonic() - self._saved_at >= self._seconds_between:
            self.save()

    def save(self) -> Record:
        learner, progress, checkpoints = self._learner, self._progress, self._folder.checkpoints
        learner.check_weights(progress.step)
        progress.log_bytes = self._folder.flushed_log_bytes()
        progress.recoveries = learner.runner.recoveries
        self._publish_if_best(
            self._saving(lambda: checkpoints.save(learner.network, learner.store, progress))
        )
        self._folder.write_record(record := self._record(finished=False))
        self._saved_at = time.monotonic()
        return record

    def stop(self) -> Ending:
        return self._ending(self.save(), None)

    def finish(self) -> Ending:
        """Save the model to keep. The run is not finished until its folder has been checked."""
        folder, progress, network = self._folder, self._progress, self._learner.network
        try:
            if progress.best_step in (None, progress.step):
                self._learner.check_weights(progress.step)
                self._publish(network.saver.save)
            elif self._planned.merges:
                # The last adapter is about to be replaced by the best one.
                self.save()
                network.saver.load_adapter(folder.path / ADAPTER_FOLDER)
            if self._planned.merges:
                self._publish(network.saver.save_merged)
        except DiskError:
            # Perhaps a program only has the old files open. A checkpoint then keeps the work.
            with suppress(DiskError):
                self.save()
            raise
        record = self._record(finished=True)
        record["advice"] = advice(record, self._job, folder.logged())
        return self._ending(record, self._folder_check())

    def _folder_check(self) -> FolderCheck:
        job, progress, network = self._job, self._progress, self._learner.network
        expected, without_adapter = progress.best_outputs, None
        if not expected and (self._planned.merges or progress.best_step in (None, progress.step)):
            expected = self._sketch_of_outputs()
        if self._planned.merges:
            with network.saver.without_adapter():
                without_adapter = self._sketch_of_outputs()
        return FolderCheck(
            head=job.spec.head,
            tokenizer=job.tokenizer,
            fixed_files=job.spec.fixed_files,
            fast_paths=network.fast_paths,
            rows=self._rows_to_compare,
            expected=expected,
            without_adapter=without_adapter,
        )

    def _ending(self, record: Record, check: FolderCheck | None) -> Ending:
        review, valid = self._progress.best_review, self._job.valid
        return Ending(record, self._job.task, review, valid, self._planned.budget, check)

    def _publish_if_best(self, checkpoint: Path) -> None:
        if self._progress.best_step not in (None, self._progress.step):
            return
        if self._progress.temperature:
            self._publish(self._learner.network.saver.save)
        else:
            self._folder.checkpoints.publish(checkpoint)

    def _publish(self, save: Callable[[Path], None], *, durable: bool = True) -> None:
        publish = functools.partial(self._folder.checkpoints.publish_saved, save, durable=durable)
        self._saving(lambda: self._calibrated(publish))

    def _calibrated(self, use: Callable[[], T]) -> T:
        """Retry outside this call: waiting for memory saves a checkpoint, with the plain head."""
        progress = self._progress
        # An earlier step's adapter is read back from the folder, with its head divided already.
        temperature = progress.temperature if progress.best_step == progress.step else None
        with head_divided(self._learner.network, self._job, temperature or 1):
            return use()

    def _saving(self, save: Callable[[], T]) -> T:
        runner = self._learner.runner
        if not runner.budget.device.is_host:
            runner.budget.device.release()
        return runner.retry_on_oom(save)

    def _warn(self, message: str) -> None:
        self._listener(Notice(message))
