"""The run that a folder already holds, and whether a command may resume it."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from snugfit.config.options import TrainOptions, flag
from snugfit.config.recipe import Recipe
from snugfit.config.user_code import UserCode
from snugfit.data.schema import Target
from snugfit.engine.devices import find_device
from snugfit.engine.microbatch import MemorySettings
from snugfit.errors import InputError, listing
from snugfit.models.model_files import changed_files, check_adapted_model, checksums
from snugfit.models.registry import open_model
from snugfit.models.spec import BaseModel
from snugfit.records.run_files import Record, stored_recipe
from snugfit.system import launch
from snugfit.tasks.registry import task_of_kind
from snugfit.training.folder import RunFolder
from snugfit.training.job import Job


@dataclass(frozen=True)
class StoredRun:
    folder: RunFolder
    record: Record

    @property
    def finished(self) -> bool:
        return self.record["finished"]

    @property
    def recipe(self) -> Recipe:
        return stored_recipe(self.record)

    @functools.cached_property
    def checkpoint(self) -> Path | None:
        return None if self.finished else self.folder.checkpoints.latest()

    @property
    def memory_settings(self) -> MemorySettings:
        """A process takes its predecessor's, if there are as many processes as before."""
        plans = self.record["plan"].get("by_device", ())
        plan = plans[launch.rank()] if len(plans) == launch.processes() else self.record["plan"]
        return MemorySettings(
            micro_batch_tokens=plan["piece_tokens"],
            checkpoint_from=plan["recompute_from"],
            optimizer_state=plan["moments"],
            retained_tokens=plan.get("kept_tokens", 0),
            half_copies=plan.get("half_copies", True),
            offloaded=plan.get("offloaded_matrices", 0),
            on_disk=plan.get("matrices_on_disk", 0),
            block_major=plan.get("block_major", False),
        )

    @property
    def skipped_label_lists(self) -> bool:
        """The first release skipped rows with lists of labels. Its runs must again, to resume."""
        task = task_of_kind(self.record["kind"])
        one_label = task.schema.target is Target.LABELS and not task.several_labels
        return one_label and bool(self.record["rows"]["skipped"])

    def open_model(self, options: TrainOptions) -> BaseModel:
        weights, run_folder = (
            self.folder.path if self.finished else self.checkpoint,
            self.folder.path,
        )
        if weights is None:
            return open_model(str(options.model))
        if self.recipe.lora:
            # A LoRA run resumes from the model that it started with, and the checkpoint's adapter.
            return open_model(str(options.model), run_folder=run_folder, adapters_from=weights)
        return open_model(str(weights), run_folder=run_folder)

    def resumed_options(self, options: TrainOptions) -> TrainOptions:
        """The given options over the stored ones. They may change the budget but not the result."""
        record, given = self.record, options.given()
        precision = record["plan"]["precision"]
        fixed = asdict(self.recipe) | {"model": record["options"]["model"]}
        stored = TrainOptions.of(record["options"]).given()
        fixed |= {"task": record["task"], "precision": precision, "labels": stored.get("labels")}
        fixed["candidates"] = stored.get("candidates")
        if given.get("precision") == "auto":
            del given["precision"]
        changes = [
            f"{flag(name)} {given[name]} (it was {'not given' if was is None else was})"
            for name, was in fixed.items()
            if given.get(name, was) != was
        ]
        if changes:
            raise self._refusal(f"this command has {', '.join(changes)}")
        resumed = options.updated(**stored | given | {"precision": precision})
        return on_this_machine(resumed, options)

    def check_model(self) -> None:
        """Refuse to go on if the files of `--model` are not those that the run started from."""
        name, before = self.record["options"]["model"], self.record.get("model_files")
        if before and (changed := changed_files(before, checksums(name))):
            raise InputError(
                f"The run in {self.folder.path} builds on {name}, which is now another model: "
                f"{listing(changed, 4)} changed.\n"
                "Put that model back as it was, or start afresh with --overwrite."
            )

    def check_teacher(self, name: str, files: Mapping[str, str]) -> None:
        if changed := changed_files(self.record.get("teacher_files", files), files):
            raise InputError(
                f"The run in {self.folder.path} learns from {name}, which is now another model: "
                f"{listing(changed, 4)} changed.\n"
                "Put that teacher back as it was, or start afresh with --overwrite."
            )

    def check_code(self, code: UserCode) -> str | None:
        """Refuse to resume without the user's functions. Returns a notice if one looks new."""
        before, now = self.record.get("own_code", {}), code.described()
        if not self.finished and (missing := code.missing_from(before)):
            raise InputError(
                f"The run in {self.folder.path} was started with Python functions, which are not "
                f"stored. To resume, call snugfit.train and give them again: {', '.join(missing)}."
            )
        if now["loss_fn"] and not before.get("loss_fn"):
            raise self._refusal("it was started without loss_fn")
        if now["loss_fn"] and now["loss_fn"] != before["loss_fn"]:
            return (
                f"The run was started with the loss_fn {before['loss_fn']}, not {now['loss_fn']}."
            )
        return None

    def check_rows(self, rows: dict[str, Any], reading: Mapping[str, Any]) -> str | None:
        """Refuse other data. Returns a notice if a fix in snugfit explains the difference.

        `reading` holds the `ReadOptions` that the rows were read with.
        """
        old = self.record["rows"]
        if rows["digests"] == old["digests"]:
            if "held_out" in old and old["held_out"] != rows["held_out"]:
                raise self._refusal("its validation rows have changed")
            if old.get("search_digest", "") != rows["search_digest"]:
                raise self._refusal("its corpus, or the judgments that validate it, have changed")
            if [one["rows"] for one in old.get("mix", ())] != [one["rows"] for one in rows["mix"]]:
                raise self._refusal("its files are divided differently among the shares of --mix")
            if old.get("negatives") != rows["negatives"]:
                raise self._refusal("the passages to mine hard negatives from have changed")
            return None
        before = TrainOptions.of(self.record["options"])
        names = sorted(reading.keys() - {"seed", "max_length"})
        changed = [flag(name) for name in names if reading[name] != getattr(before, name)]
        if not changed and _is_corrected(old, rows, lambda: self._cuts_otherwise(before, rows)):
            return (
                "This version of snugfit corrects how some of this run's rows are read, and the "
                f"run goes on with the corrected ones ({old['train']:,} training rows, now "
                f"{rows['train']:,}). Earlier steps are not redone, and rows that they trained on "
                "may now validate. For a clean result, train again in another --out."
            )
        which = "training" if rows["digests"][0] != old["digests"][0] else "validation"
        counts = (
            f"{n['train']:,} training and {n['valid']:,} validation rows" for n in (old, rows)
        )
        cause = f", and {', '.join(changed)} differs" if changed else ""
        raise self._refusal(f"its {which} data has changed ({', now '.join(counts)}{cause})")

    def _cuts_otherwise(self, options: TrainOptions, rows: dict[str, Any]) -> bool:
        """Version 3 corrected where an embedding model's long texts are cut."""
        if self.record["task"] != "embed" or self.record["rows"].get("reading", 1) >= 3:
            return False
        settings, cut_before = (
            self.open_model(options).sentence_settings,
            self.record["rows"]["cut"],
        )
        if rows["cut"] and (settings.query_length or settings.document_length):
            return rows["cut"] >= cut_before
        has_prompt = any(settings.chosen_prompts(self.recipe.prompt_name))
        return self.recipe.long == "end" and has_prompt and 0 < rows["cut"] == cut_before

    def _refusal(self, difference: str) -> InputError:
        return InputError(
            f"{self.folder.path} holds another run: {difference}.\n"
            "Resume it as it was, name another --out, or start afresh with --overwrite."
        )


def on_this_machine(resumed: TrainOptions, given: TrainOptions) -> TrainOptions:
    """Forget a stored `--device` that cannot be had here, or with the processes that now run."""
    try:
        find_device(resumed.device)
    except InputError:
        return resumed.updated(device=given.device)
    return resumed


def checked_model(options: TrainOptions, job: Job, stored: StoredRun | None) -> Record:
    """For run.json: the checksums of `--model`, if anything will read that model again.

    Call it once the model is loaded, since a model on the Hub is only then downloaded.
    """
    recipe = job.recipe
    # Any other checkpoint holds the whole model, with its frozen weights.
    reads_model = not (stored and stored.checkpoint) or recipe.lora
    if stored and (before := stored.record.get("model_files")):
        if reads_model:
            stored.check_model()
        return {"model_files": before}
    check_adapted_model(str(options.model))
    is_read_again = recipe.lora or recipe.hard_negatives or recipe.folds or job.task.needs_reference
    return {"model_files": checksums(str(options.model)) if reads_model and is_read_again else {}}


def checked_teacher(job: Job, stored: StoredRun | None) -> Record:
    """As `checked_model`, for `--teacher`."""
    if not (name := job.recipe.teacher):
        return {}
    files = checksums(name)
    if stored:
        stored.check_teacher(name, files)
    return {"teacher_files": files}


def _is_corrected(
    old: dict[str, Any], new: dict[str, Any], cuts_otherwise: Callable[[], bool]
) -> bool:
    """A run stores no digest of its files, so this judges by the rows.

    The files must have as many as before, and something must show that they are read differently.
    """
    if (version := old.get("reading", 1)) == new["reading"]:
        return False
    before, now = (rows["train"] + rows["valid"] + rows["skipped"] for rows in (old, new))
    if now != before:
        # A row with a list of positives gives a pair for each.
        return new["read"] + new["skipped"] == before < now
    # Version 2 corrected how chats are read, which the record does not show.
    is_old_chat = version == 1 and new["answers"]
    is_read_otherwise = new["skipped"] != old["skipped"] or _columns(new) != _columns(old)
    return is_old_chat or is_read_otherwise or cuts_otherwise()


def _columns(rows: dict[str, Any]) -> list[dict[str, Any]]:
    return [one.get("columns", {}) | one.get("prompt_columns", {}) for one in rows["sources"]]
