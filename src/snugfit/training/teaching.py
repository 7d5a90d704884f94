"""The teacher's one pass over the rows. It is over, and the teacher gone, before the student loads.

The outputs are cached, and reach the loss through `Split.computed`, as a reference model's do.
"""

import itertools
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from snugfit.config.options import UseOptions
from snugfit.data.batch import EVAL_BATCH_TOKENS, Batch
from snugfit.data.encoders.coverage import Coverage
from snugfit.data.encoders.encoder import Encoder, chunks
from snugfit.data.reader import Reader
from snugfit.data.row import Row
from snugfit.data.splits import Split
from snugfit.data.teacher_outputs import TeacherOutputs
from snugfit.engine.budget import Budget
from snugfit.engine.footprint import Footprint
from snugfit.engine.microbatch import MemorySettings
from snugfit.engine.plan import Plan
from snugfit.engine.planner import Planner
from snugfit.engine.processes import ProcessGroup
from snugfit.errors import InputError, Interrupted
from snugfit.inference.trained_model import TrainedModel
from snugfit.models.model_files import checksums
from snugfit.records.events import Listener, Notice, Reading
from snugfit.system import launch
from snugfit.system.units import MIB
from snugfit.tasks.distilling import STUDENTS
from snugfit.training.signals import StopRequest
from snugfit.training.teacher import Teacher

# What the process keeps of a teacher that is gone: code that it loaded, and gaps in the heap.
_LEFT_BEHIND = 32 * MIB
_NUMBERS_AT_ONCE, _ROWS_AT_ONCE, _ROWS_TO_TIME = 2**19, 512, 32
# For each character as it is tokenized, and for each of the outputs' numbers with its copies.
_CHARACTER_BYTES, _NUMBER_BYTES = 64, 16
_SECONDS_BETWEEN_SAVES = 30


@dataclass(frozen=True)
class _OutputsOfSplit:
    read: Callable[[Iterable[int]], list[np.ndarray]]
    rows: np.ndarray

    def __getitem__(self, indices: np.ndarray) -> list[np.ndarray]:
        return self.read(self.rows[indices])


class Teaching:
    def __init__(self, teacher: Teacher, splits: list[tuple[Reader, Split]]) -> None:
        """The training rows come first. Row n of each reader is row n of its split's store."""
        self.teacher, student = teacher, STUDENTS[teacher.task]
        self.width = student.width(teacher.base)
        files = {
            reader: TeacherOutputs(reader.read_ahead(), student.outputs_of, self.width)
            for reader in dict(splits)
        }
        self._files = list(files.items())
        self._splits = [(split, files[reader]) for reader, split in splits]
        assert all(len(split.store) == len(outputs) for split, outputs in self._splits)

    def open(self, budget: Budget, precision: str, listener: Listener) -> "TeacherPass":
        """The result holds the teacher, so it must be dropped before the student is loaded."""
        name = self.teacher.name
        # Left to itself, a teacher takes the best precision that keeps its answers.
        is_left = precision == budget.device.best_precision()
        is_left |= not self.teacher.base.supports_half_precision
        options = UseOptions.of({"precision": None if is_left else precision})
        model = TrainedModel(name, options, budget, listener, load=False)
        return TeacherPass(self, model, self._files, budget, listener)

    def hand_over(self, *, stand_ins: bool = False) -> None:
        """From now on, each batch has the teacher's outputs. `stand_ins` are for a forecast."""
        for split, outputs in self._splits:
            read = outputs.stand_ins if stand_ins else outputs.read
            split.computed["teacher"] = _OutputsOfSplit(read, split.rows)

    def batch_bytes(self, batch_size: int) -> int:
        """The RAM for the outputs of a training or a validation batch, and the targets of them."""
        train, _ = self._splits[0]
        rows = max(batch_size, _ROWS_AT_ONCE * (len(self._splits) > 1))
        tokens = max(EVAL_BATCH_TOKENS, int(np.sort(train.lengths)[-batch_size:].sum()))
        most = max(outputs.most_in(rows) for _, outputs in self._files)
        return _NUMBER_BYTES * self.width * min(most, tokens)


class TeacherPass:
    def __init__(
        self,
        teaching: Teaching,
        model: TrainedModel,
        files: list[tuple[Reader, TeacherOutputs]],
        budget: Budget,
        listener: Listener,
    ) -> None:
        self._model, self._files, self._budget, self._listener = model, files, budget, listener
        self._name, self._width = teaching.teacher.name, teaching.width
        self._student = STUDENTS[teaching.teacher.task]
        self._task = self._student.as_teacher(model.task)
        self._encoder: Encoder = model.task.encoder(
            model.tokenizer, model.base, model.recipe, has_answers=False
        )
        self._locate(self._identity())

    def _identity(self) -> str:
        """The encoder's covers the tokenizer, the length limit and any prompt."""
        return repr((checksums(self._name), self._encoder.identity(), self._model.precision))

    def _locate(self, identity: str) -> None:
        for _, outputs in self._files:
            outputs.locate(identity)

    @property
    def is_done(self) -> bool:
        return all(outputs.rows_done() == len(outputs) for _, outputs in self._files)

    def plan_before(self, student: Plan) -> Plan:
        """One plan for both. The student gets less, since some RAM stays taken after a teacher."""
        plan, device = self._model.plan(), self._budget.device
        # oneDNN's kernels cannot be freed. Their number must not depend on the budget, or the
        # least budget that works would.
        largest = MemorySettings(plan.needs.layout.size_factor * device.max_micro_batch_tokens)
        kernels = Footprint(plan.needs, self._budget).lasting(largest).get("kernels", 0)
        needs = replace(
            student.needs, bookkeeping=student.needs.bookkeeping + _LEFT_BEHIND + kernels
        )
        return one_after_the_other(plan, Planner(needs, self._budget).plan())

    def seconds(self) -> float:
        """How long the rest of the pass would take, from timing a few rows."""
        rows = next(self._chunks(self._files[0][0].read_ahead(), _ROWS_TO_TIME))
        self._outputs(rows[:1])
        began = time.perf_counter()
        self._outputs(rows)
        per_character = (time.perf_counter() - began) / sum(row.size for row in rows)
        left = (o.characters * (1 - o.rows_done() / len(o)) for _, o in self._files)
        return per_character * sum(left)

    def run(self, stop: StopRequest, group: ProcessGroup) -> None:
        """On each machine one process does the work. The others wait, and then find the cache."""
        if not (launch.local_rank() or self.is_done):
            with closing(self._compute()) as events:
                for event in events:
                    self._listener(event)
                    if stop.due and event.fraction != 1:
                        raise Interrupted(
                            f"Stopped after the teacher had answered {event.rows:,} rows. The "
                            "same command goes on from there."
                        )
        # Another device may have chosen another precision for the teacher.
        self._locate(group.all_gather(self._identity())[group.rank - launch.local_rank()])

    def _compute(self) -> Generator[Reading, None, None]:
        self._model.load()
        # Only now has a teacher on the Hub been downloaded.
        self._locate(self._identity())
        total = sum(len(outputs) for _, outputs in self._files)
        self._listener(Notice(f"The teacher answers {total:,} rows first. Its outputs are cached."))
        before = 0
        for reader, outputs in self._files:
            for done in self._compute_file(reader, outputs):
                yield Reading(before + done, (before + done) / total)
            before += len(outputs)

    def _compute_file(self, reader: Reader, outputs: TeacherOutputs) -> Iterator[int]:
        coverage = Coverage(self._encoder.tokenizer, reader.place)
        for _ in coverage.sampling(reader.read_ahead()):
            pass
        if refusal := coverage.refusal():
            raise InputError(f"--teacher {self._name} cannot read {reader.name}: {refusal}")
        for warning in coverage.warnings():
            self._listener(Notice(f"The teacher, on {reader.name}: {warning}"))
        saved_at = time.monotonic()
        with outputs.writing() as writer:
            # A stopped pass ended at a chunk's end, so the chunks are those of an unbroken one.
            for rows in self._chunks(itertools.islice(reader.read_ahead(), writer.rows_done, None)):
                writer.add(self._outputs(rows), len(rows))
                if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                    writer.save()
                    saved_at = time.monotonic()
                yield writer.rows_done

    def _chunks(self, rows: Iterable[Row], most: int = _ROWS_AT_ONCE) -> Iterator[list[Row]]:
        for chunk in chunks(rows, most):
            numbers = self._width * np.cumsum([self._student.outputs_of(row) for row in chunk])
            parts = zip((numbers // _NUMBERS_AT_ONCE).tolist(), chunk, strict=True)
            for _, part in itertools.groupby(parts, lambda pair: pair[0]):
                yield [row for _, row in part]

    def _outputs(self, rows: list[Row]) -> np.ndarray:
        budget, task = self._budget, self._task
        numbers = self._width * self._student.outputs_of(longest := max(rows, key=lambda r: r.size))
        if (size := _CHARACTER_BYTES * longest.size + _NUMBER_BYTES * numbers) > 8 * MIB:
            # The teacher's plan was made for rows of ordinary length.
            budget.require(size, "The teacher's work on a long row")
        inputs = task.without_targets(Batch.of(self._encoder.encode(rows)))
        with budget.device.limited_to(budget.compute.limit):
            return self._model.predict_batch(task, inputs)[:, : self._width]


def one_after_the_other(teacher: Plan, student: Plan) -> Plan:
    """The student's plan, with the peaks and the least budgets that cover the teacher's too."""
    return replace(
        student,
        fits=student.fits and teacher.fits,
        peaks={pool: max(peak, teacher.peaks[pool]) for pool, peak in student.peaks.items()},
        minimums={pool: max(n, teacher.minimums[pool]) for pool, n in student.minimums.items()},
        memory=teacher.memory if student.fits and not teacher.fits else student.memory,
    )
