"""`snugfit train`: one run, or with `--folds` an ordinary run for each fold in its own folder."""

import functools
import heapq
import json
import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from snugfit.config.options import BudgetOptions, ReadOptions, TrainOptions, UseOptions
from snugfit.config.user_code import UserCode
from snugfit.data.schema import Target
from snugfit.engine.processes import ProcessGroup
from snugfit.errors import InputError, listing
from snugfit.inference.predictor import Predictor
from snugfit.records.events import Listener, Notice
from snugfit.records.results import Prediction, Run
from snugfit.records.run_files import (
    FOLDS,
    FOLDS_VERSION,
    OUT_OF_FOLD,
    holds_a_run,
    read_folds,
    read_record,
)
from snugfit.reporting.predictions import kept_name, write_json_lines
from snugfit.system.disk import replacing, write_json, writing_to
from snugfit.system.locks import locked_folder
from snugfit.training import holdout, setup
from snugfit.training.command import command_to_store, stored_data, with_files
from snugfit.training.folder import RunFolder
from snugfit.training.job import with_full_names
from snugfit.training.memory_needs import training_refusal
from snugfit.training.resume import StoredRun, on_this_machine
from snugfit.training.run import train_once
from snugfit.training.signals import StopRequest


def train(
    data: Any,
    options: TrainOptions,
    listener: Listener,
    stop: StopRequest,
    code: UserCode,
    group: ProcessGroup,
) -> Run:
    """Only rank 0 of the group writes to the folder."""
    options = with_full_names(options)
    folder = RunFolder.named(options.out)

    def stored_summary() -> dict[str, Any] | None:
        return group.from_main(lambda: _stored_summary(folder.path, options))

    earlier = summary = stored_summary()
    if not earlier and not options.overwrite:
        earlier = group.from_main(lambda: read_record(folder.path))
    data, options = with_files(data, options, earlier)
    folder.refuse_to_replace_inputs(data, options)
    if options.fold or not (options.folds or summary):
        return train_once(data, options, listener, stop, code, group)
    with locked_folder(folder.path) if group.is_main else nullcontext():
        if stored := stored_summary():
            given = TrainOptions.of(stored["options"]).given() | options.given()
            if stored["format_version"] == 1:
                # The folds that have yet to start must have the finished ones' split and recipe.
                given |= {"split_by_row": True, "fit_head": False}
            options = on_this_machine(options.updated(**given), options)
            data = stored_data(stored) if data is None else data
        elif not options.overwrite and (content := group.from_main(folder.content)):
            raise InputError(
                f"{folder.path} holds something else: {listing(content, 4)}.\n"
                "Name another --out, or add --overwrite."
            )
        # Every fold reads the rows again.
        data = list(data) if isinstance(data, Iterator) else data
        folds = _CrossValidation(data, options, listener, code, folder, group)
        return folds.run(stop, is_new=not stored)


def _stored_summary(out: Path, options: TrainOptions) -> dict[str, Any] | None:
    """Of the cross-validation that this command resumes, if it does."""
    return None if options.overwrite else read_folds(out, even_if_older=bool(options.folds))


def _with_place(answer: Prediction, place: dict[str, int]) -> Prediction:
    """A target's column may itself be called "row" or "fold"."""
    kept = {kept_name(name, list(place), answer.kept): cell for name, cell in answer.kept.items()}
    return replace(answer, kept=place | kept)


class _CrossValidation:
    def __init__(
        self,
        data: Any,
        options: TrainOptions,
        listener: Listener,
        code: UserCode,
        out: RunFolder,
        group: ProcessGroup,
    ) -> None:
        self._data, self._options, self._code, self._group = data, options, code, group
        self._run_folder, self._out = out, out.path
        self._listener, self._notices = listener, set[str]()
        with ExitStack() as stack:
            prepared = setup.prepare(data, options, stack, self._listen, group=group, code=code)
            store, self._steps = (job := prepared.job).store, job.steps
            self._folds, self._indices = holdout.folds_of(store, job.recipe), store.row_indices()
            columns = job.rows["sources"][0]["columns"]
            if options.overwrite and group.from_main(out.content):
                # An earlier run is removed only for a job that fits.
                planned = setup.plan_and_load(prepared, self._listen)
                if planned.network is None:
                    raise training_refusal(job, planned.plan)
        targets = columns.get("label", [])
        self._target_columns = [targets] if isinstance(targets, str) else targets
        self._lacks_prompts = job.task.schema.target is Target.PREFERENCE and "text" not in columns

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
        group = self._group
        if is_new and group.is_main:
            self._run_folder.clear_for_folds()
            self._write_summary(self._result(runs, count))
        for fold in range(1, count + 1):
            overwrite, was_finished = group.from_main(functools.partial(self._state_of, fold))
            options = self._options.updated(
                fold=fold, out=str(self._folder(fold)), overwrite=overwrite
            )
            runs.append(train_once(self._data, options, self._listen, stop, self._code, group))
            if not group.from_main(lambda: runs[-1].finished):
                break
            if group.is_main:
                self._predict(fold)
            if group.sum(stop.due) and not was_finished:
                break
        result = self._result(runs, count)
        if group.is_main:
            if result.finished:
                self._join_predictions(count)
            self._write_summary(result)
        return result

    def _state_of(self, fold: int) -> tuple[bool | None, bool]:
        """The fold's `overwrite` option, and whether it is finished."""
        path = self._folder(fold)
        # Whatever else a new fold's folder holds, --overwrite was given to write beside it.
        overwrite = None if holds_a_run(path) else True
        if overwrite and fold > 1 and (first := read_record(self._folder(1))):
            StoredRun(self._run_folder, first).check_model()
        return overwrite, bool((read_record(path) or {}).get("finished"))

    def _predict(self, fold: int) -> None:
        if (path := self._folder(fold) / OUT_OF_FOLD).exists():
            return
        given = self._options.given(BudgetOptions) | self._options.given(ReadOptions)
        # The rows to predict are picked from the whole file, so it must not be sampled again.
        options = UseOptions(**given).updated(max_rows=None, chat_template=None)
        predictor = Predictor(str(self._folder(fold)), options, self._listen)
        held = np.unique(self._indices[self._folds == fold])
        if self._lacks_prompts:
            answers = predictor.complete_prompts(self._data, held)
        else:
            answers = predictor.predict(self._data, self._target_columns, only=held)
        lines = (
            _with_place(answer, {"row": number, "fold": fold})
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
        by_fold = _by_name([run.scores for run in done])
        poor = [run.advice for run in done if run.advice]
        return Run(
            out=self._out,
            finished=len(done) == count,
            step=sum(run.step for run in runs),
            steps=sum(run.steps for run in runs) + self._steps * (count - len(runs)),
            best_step=None,
            scores=_means(by_fold),
            scores_before=_means_of([run.scores_before for run in done]),
            baseline=_means_of([run.baseline for run in done]) or {},
            scores_uncalibrated=_means_of([run.scores_uncalibrated for run in done]),
            advice=f"{len(poor)} of {count} folds are poor. In the first: {poor[0]}"
            if poor
            else None,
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
        summary = {"made_by": "snugfit", "format_version": FOLDS_VERSION, "finished": run.finished}
        summary |= {
            "scores": run.scores,
            "scores_before": run.scores_before,
            "baseline": run.baseline,
            "scores_uncalibrated": run.scores_uncalibrated,
            "advice": run.advice,
            "spread": run.spread,
            "folds": [fold.scores for fold in run.folds],
        }
        command = command_to_store(self._data, self._options.given())
        with writing_to(self._out):
            write_json(self._out / FOLDS, summary | command)


def _by_name(folds: list[dict[str, float | None]]) -> dict[str, list[float]]:
    """Each score's values in the folds where it is defined."""
    names = folds[0] if folds else ()
    return {n: [score for fold in folds if (score := fold.get(n)) is not None] for n in names}


def _means(by_name: dict[str, list[float]]) -> dict[str, float | None]:
    return {name: statistics.fmean(scores) if scores else None for name, scores in by_name.items()}


def _means_of(folds: Sequence[dict[str, float | None] | None]) -> dict[str, float | None] | None:
    """None unless every fold has such scores."""
    return _means(_by_name(list(filter(None, folds)))) if folds and all(folds) else None
