"""How much disk space a run needs, and how much it writes."""

from dataclasses import dataclass
from pathlib import Path

from snugfit.engine.plan import Plan
from snugfit.system.disk import cache_folder, require_space
from snugfit.system.units import MIB, show_size
from snugfit.training.job import Job

_WEARING_BYTES = 10**12


@dataclass(frozen=True)
class DiskUse:
    job: Job
    plan: Plan
    model: int
    """The bytes of the model as a checkpoint has it. With LoRA, that is the adapter."""
    merged: int
    """Of the merged model that a LoRA run writes at its end, if that has to be in fp32."""
    processes: int

    @property
    def checkpoint(self) -> int:
        return self.model + self.processes * self.plan.needs.optimizer_state

    @property
    def space(self) -> int:
        """An old checkpoint is removed only once the new one is whole."""
        return self.plan.cache_bytes + self.model + 2 * self.checkpoint + self.merged

    @property
    def written(self) -> int:
        """With a checkpoint for each validation. Those that fall due by the clock are not known."""
        job = self.job
        every = job.recipe.valid_every or job.recipe.steps_per_epoch(len(job.train))
        # A calibrated model is written apart from its checkpoint, and not linked to it.
        each = self.checkpoint + self.model * job.recipe.calibrate
        checkpoints = (job.steps - 1) // every * each if job.valid else 0
        once = self.plan.cache_bytes + 2 * self.model + self.merged
        return job.steps * self.plan.written_per_step + checkpoints + once

    def require_space(self, out: Path | None) -> None:
        """For what the run needs to finish. A short one may never need a checkpoint."""
        sizes = {cache_folder(): self.plan.cache_bytes}
        if out:
            sizes[out] = sizes.get(out, 0) + 2 * self.model + self.merged
        require_space(sizes)

    def wear_warning(self) -> str | None:
        if self.job.steps * self.plan.written_per_step <= _WEARING_BYTES:
            return None
        lora = "" if self.job.recipe.lora else " --lora 16 would write far less."
        return (
            f"This run will write about {self.written / 1e12:.1f} TB to disk, "
            f"{show_size(self.plan.written_per_step)} in each step, and SSDs wear out after some "
            f"hundreds of TB. With --ram {self.plan.ram_without_writes // MIB}MiB, a step writes "
            f"nothing.{lora}"
        )
