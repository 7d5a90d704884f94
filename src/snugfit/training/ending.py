"""What a run writes once training is over: the report and, if it finished, the card and record."""

from dataclasses import dataclass
from typing import Any

from snugfit.data.splits import Split
from snugfit.engine.budget import Budget
from snugfit.errors import BudgetError
from snugfit.inference.loader import report_overruns
from snugfit.records.events import Listener, Notice
from snugfit.records.run_files import CARDS, REPORT, Record
from snugfit.reporting.card import model_card
from snugfit.reporting.report import report_page
from snugfit.tasks.review import with_texts
from snugfit.tasks.task import Task
from snugfit.training.folder import RunFolder
from snugfit.training.folder_check import FolderCheck


@dataclass(frozen=True)
class Ending:
    """It must not refer to the trained network, whose memory the check of the folder needs."""

    record: Record
    task: Task
    review: dict[str, Any]
    valid: Split | None
    budget: Budget
    check: FolderCheck | None
    """None for a run that stopped early."""

    def write(self, folder: RunFolder, listener: Listener) -> Record:
        """Returns the record as it is now stored."""
        budget, task, record = self.budget, self.task, self.record
        budget.release()
        if self.check:
            try:
                with budget.device.limited_to(budget.compute.limit):
                    self.check.run(folder.path, budget)
            except BudgetError as error:
                listener(Notice(f"The saved model could not be checked. {error}"))
            record = record | self._peaks()
        review = with_texts(self.review, self.valid) if self.valid else self.review
        page = report_page(record, folder.logged(), review, type(task), task.labels)
        if not folder.write_report(page):
            listener(Notice(f"No report was written, since {REPORT} there is not a run's."))
        if self.check:
            record = record | self._peaks()
            if not folder.write_card(model_card(record, type(task))):
                listener(Notice(f"No model card was written, since {' and '.join(CARDS)} exist."))
            folder.write_record(record)
            folder.checkpoints.remove()
        report_overruns(budget, listener)
        return record

    def _peaks(self) -> Record:
        budget = self.budget
        return {"peak_ram_bytes": budget.peak_ram_in_all(), "peak_vram_bytes": budget.peak_vram()}
