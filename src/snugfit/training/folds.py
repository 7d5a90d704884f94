"""`snugfit train`: one run, or with `--folds` an ordinary run for each fold in its own folder."""

import heapq
import json
import statistics
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from snugfit.config.options import BudgetOptions, ReadOptions, TrainOptions, UseOptions
from snugfit.config.user_code import NO_CODE, UserCode
from snugfit.data.sources import paths_in
from snugfit.errors import InputError, listing
from snugfit.inference.predictor import Predictor
from snugfit.records.events import Listener, Notice
from snugfit.records.results import Run
from snugfit.records.run_files import FOLDS, OUT_OF_FOLD, read_record
from snugfit.reporting.predictions import write_json_lines
from snugfit.system import launch
from snugfit.system.disk import replacing, write_json, writing_to
from snugfit.training import holdout, setup
from snugfit.training.folder import RunFolder
from snugfit.training.job import with_full_names
from snugfit.training.resume import command_to_store
from snugfit.training.run import run_folder, train_once
from snugfit.training.signals import StopRequest

FORMAT_VERSION = 1


def train(
    data: Any,
    options: TrainOptions,
    listener: Listener,
    stop: StopRequest,
    code: UserCode = NO_CODE,
) -> Run:
    options = with_full_names(options)
    out = run_folder(options.out, options.model, options.embeddings).path
    stored = None if options.overwrite or read_record(out) else _read_summary(out)
    if options.fold or not (options.folds or stored):
        return train_once(data, options, listener, stop, code)
    if launch.processes() > 1:
        raise InputError(
            "Under torchrun, train each fold by itself: add --fold N and another --out."
        )
    if stored:
        options = options.updated(**TrainOptions.of(stored["options"]).given() | options.given())
        data = stored["data"] if data is None else data
    elif not options.overwrite:
        _refuse_foreign(out)
    # Every fold reads the rows again, and to `predict` a list of strings would be texts.
    data = paths_in(data) or (list(data) if isinstance(data, Iterator) else data)
    return _CrossValidation(data, options, listener, code, out).run(stop, is_new=not stored)


def _read_summary(out: Path) -> dict[str, Any] | None:
    try:
        summary = json.loads((out / FOLDS).read_bytes())
    except (OSError, ValueError):
        return None
    if not isinstance(summary, dict) or summary.get("made_by") != "snugfit":
        return None
    if summary["format_version"] > FORMAT_VERSION:
        raise InputError(f"{out} was written by a newer snugfit. Upgrade snugfit to open it.")
    return summary


def _refuse_foreign(out: Path) -> None:
    if out.is_file() or (content := sorted(file.name for file in out.glob("[!.]*"))):
        what = "is a file" if out.is_file() else f"holds something else: {listing(content, 4)}"
        raise InputError(f"{out} {what}.\nName another --out, or add --overwrite.")


class _CrossValidation:
    def __init__(
        self, data: Any, options: TrainOptions, listener: Listener, code: UserCode, out: Path
    ) -> None:
        self._data, self._options, self._code, self._out = data, options, code, out
        self._listener, self._notices = listener, set[str]()
        with ExitStack() as stack:
            job = setup.prepare(data, options, stack, self._listen, code=code).job
            store, self._steps = job.train.store, job.steps
            self._folds, self._indices = holdout.folds_of(store, job.recipe), store.row_indices()
            targets = job.rows["sources"][0]["columns"].get("label", [])
        self._target_columns = [targets] if isinstance(targets, str) else targets

    def _listen(self, event: Any) -> None:
        """Every fold would repeat the same warnings."""
        if isinstance(event, Notice):
            if event.message in self._notices or "already finished" in event.message:
                return
            self._notices.add(event.message)
        self._listener(event)

    def _folder(self, fold: int) -> Path:
        return self._out / f"fold-{fold}"

    def run(self, stop: StopRequest, *, is_new: bool) -> Run:
        count, runs = int(self._folds.max()), list[Run]()
        if is_new:
            self._remove_earlier()
            self._write_summary(self._result(runs, count))
        for fold in range(1, count + 1):
            options = self._options.updated(fold=fold, out=str(self._folder(fold)), overwrite=None)
            was_finished = (read_record(self._folder(fold)) or {}).get("finished")
            runs.append(train_once(self._data, options, self._listen, stop, self._code))
            if not runs[-1].finished:
                break
            self._predict(fold)
            if stop.due and not was_finished:
                break
        if (result := self._result(runs, count)).finished:
            self._join_predictions(count)
        self._write_summary(result)
        return result

    def _remove_earlier(self) -> None:
        """An earlier cross-validation's folds must not be taken for this one's."""
        ours = _read_summary(self._out)
        if found := [
            name for name in (FOLDS, OUT_OF_FOLD) if (self._out / name).exists() and not ours
        ]:
            raise InputError(f"{self._out} holds your own {listing(found)}. Name another --out.")
        with writing_to(self._out):
            self._out.mkdir(parents=True, exist_ok=True)
            for path in filter(read_record, self._out.glob("fold-*")):
                with (folder := RunFolder(path)).locked(overwrite=True):
                    (path / OUT_OF_FOLD).unlink(missing_ok=True)
                    folder.clear()
            (self._out / OUT_OF_FOLD).unlink(missing_ok=True)

    def _predict(self, fold: int) -> None:
        if (path := self._folder(fold) / OUT_OF_FOLD).exists():
            return
        given = self._options.given(BudgetOptions) | self._options.given(ReadOptions)
        # The rows to predict are picked from the whole file, so it must not be sampled again.
        options = UseOptions(**given).updated(max_rows=None)
        predictor = Predictor(str(self._folder(fold)), options, self._listen)
        held = self._indices[self._folds == fold]
        answers = predictor.predict(self._data, self._target_columns, only=held)
        lines = (
            replace(answer, kept={"row": number, "fold": fold} | answer.kept)
            for number, answer in zip(held.tolist(), answers, strict=True)
        )
        with (
            writing_to(self._out),
            replacing(path) as draft,
            draft.open("w", encoding="utf-8") as file,
        ):
            write_json_lines(lines, file, predictor.task.prediction_keys)

    def _join_predictions(self, count: int) -> None:
        paths = [self._folder(fold) / OUT_OF_FOLD for fold in range(1, count + 1)]
        with (
            writing_to(self._out),
            replacing(self._out / OUT_OF_FOLD) as draft,
            ExitStack() as stack,
        ):
            files = [stack.enter_context(path.open("rb")) for path in paths]
            with draft.open("wb") as joined:
                joined.writelines(heapq.merge(*files, key=lambda line: json.loads(line)["row"]))

    def _result(self, runs: list[Run], count: int) -> Run:
        done = [run for run in runs if run.finished]
        names = done[0].scores if done else ()
        by_fold = {
            n: [score for run in done if (score := run.scores.get(n)) is not None] for n in names
        }
        return Run(
            out=self._out,
            finished=len(done) == count,
            step=sum(run.step for run in runs),
            steps=sum(run.steps for run in runs) + self._steps * (count - len(runs)),
            best_step=None,
            scores={
                n: statistics.fmean(scores) if scores else None for n, scores in by_fold.items()
            },
            spread={
                n: statistics.stdev(scores) if scores[1:] else None for n, scores in by_fold.items()
            },
            seconds=sum(run.seconds for run in runs),
            peak_ram_bytes=max((run.peak_ram_bytes for run in runs), default=0),
            peak_vram_bytes=max((run.peak_vram_bytes or 0 for run in runs), default=0) or None,
            recoveries=sum(run.recoveries for run in runs),
            folds=done,
        )

    def _write_summary(self, run: Run) -> None:
        summary = {"made_by": "snugfit", "format_version": FORMAT_VERSION, "finished": run.finished}
        summary |= {
            "scores": run.scores,
            "spread": run.spread,
            "folds": [fold.scores for fold in run.folds],
        }
        command = command_to_store(self._data, self._options.given())
        with writing_to(self._out):
            write_json(self._out / FOLDS, summary | command)
