"""Checkpoints. Each is a folder that appears whole or not at all, and is a stock model too."""

import json
import os
import shutil
from dataclasses import asdict
from pathlib import Path

from snugfit.disk import flush, rename, replacing, writing_to
from snugfit.errors import InputError
from snugfit.models.network import CARRIED_FILE, Network
from snugfit.training.optimizer import Optimizer
from snugfit.training.progress import Progress

# Version 1 is version 2 without the best validation's review.
FORMAT_VERSION = 2
FOLDER = "snugfit-checkpoint"
_MOMENTS, STATE = "moments.bin", "state.json"


class Checkpoints:
    def __init__(self, out: Path) -> None:
        self._out, self._folder = out, out / FOLDER

    def latest(self) -> Path | None:
        return max(self._folder.glob("step-*"), default=None)

    def save(self, network: Network, optimizer: Optimizer, progress: Progress) -> Path:
        final = self._folder / f"step-{progress.step:010}-{progress.validated_step:010}"
        if not final.exists():
            with writing_to(self._out):
                draft = self._fresh_draft()
                try:
                    network.save(draft)
                    network.save_carried(draft)
                    optimizer.save_moments(draft / _MOMENTS)
                    state = {
                        "format_version": FORMAT_VERSION,
                        "progress": asdict(progress),
                        "sizes": {name: (draft / name).stat().st_size for name in _files(draft)},
                    }
                    (draft / STATE).write_text(json.dumps(state), encoding="utf-8")
                    for name in _files(draft):
                        flush(draft / name)
                    rename(draft, final)
                finally:
                    shutil.rmtree(draft, ignore_errors=True)
        for older in set(filter(Path.is_dir, self._folder.iterdir())) - {final}:
            shutil.rmtree(older, ignore_errors=True)
        return final

    def progress(self, checkpoint: Path) -> Progress:
        try:
            state = json.loads((checkpoint / STATE).read_text(encoding="utf-8"))
            if state["format_version"] > FORMAT_VERSION:
                raise InputError("it was written by a newer snugfit")
            for name, size in state["sizes"].items():
                if (checkpoint / name).stat().st_size != size:
                    raise InputError(f"{name} is cut short")
            return Progress(**state["progress"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"Cannot resume from {checkpoint}: {error}.\n"
                f"Copy the folder again, or train on from the weights in {self._out}: give it as "
                "--model, with another --out."
            ) from error

    def restore(
        self, checkpoint: Path, network: Network, optimizer: Optimizer, *, same_rows: bool
    ) -> None:
        """All but the weights, which the network was loaded with."""
        network.load_carried(checkpoint)
        optimizer.load_moments(checkpoint / _MOMENTS, same_rows=same_rows)

    def publish(self, source: Path, *, durable: bool = True) -> None:
        """Make the model in `source` the one in the run's folder."""
        with writing_to(self._out):
            for name in _files(source):
                if name not in (_MOMENTS, STATE, CARRIED_FILE):
                    (self._out / name).parent.mkdir(exist_ok=True)
                    _link_or_copy(source / name, self._out / name, durable)

    def publish_network(self, network: Network, *, durable: bool = True) -> None:
        with writing_to(self._out):
            draft = self._fresh_draft()
            try:
                network.save(draft)
                self.publish(draft, durable=durable)
            finally:
                shutil.rmtree(draft, ignore_errors=True)

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _fresh_draft(self) -> Path:
        draft = self._folder / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        return draft


def _files(folder: Path) -> list[str]:
    return [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]


def _link_or_copy(source: Path, target: Path, durable: bool) -> None:
    with replacing(target, durable=durable) as draft:
        try:
            os.link(source, draft)
        except OSError:
            # Memory sticks and cloud drives have no hard links.
            shutil.copyfile(source, draft)
