"""Checkpoints. Each is a folder that appears whole or not at all, and is a stock model too."""

import itertools
import json
import shutil
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from snugfit.engine.parameters import ParameterStore
from snugfit.engine.slices import aligned
from snugfit.errors import InputError
from snugfit.models.network import Network
from snugfit.records.run_files import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    CARRIED_STATE,
    CHECKPOINT_FOLDER,
    CHECKPOINT_STATE,
    OPTIMIZER_STATE,
)
from snugfit.system.disk import flush, link_or_copy, rename, writing_to
from snugfit.training.progress import Progress

# Version 2 added the best validation's review, 3 the index of the optimizer state, and 4 the
# scores before training, the temperature and a sketch of the best weights' outputs.
FORMAT_VERSION = 4
_MODEL_FILES = ("config.json", "model.safetensors")


class Checkpoints:
    def __init__(self, out: Path) -> None:
        self._out, self._folder = out, out / CHECKPOINT_FOLDER

    def latest(self) -> Path | None:
        return max(self._folder.glob("step-*"), default=None)

    def save(self, network: Network, store: ParameterStore, progress: Progress) -> Path:
        final = self._folder / f"step-{progress.step:010}-{progress.validated_step:010}"
        if not final.exists():
            with writing_to(self._out):
                draft = self._fresh_draft()
                try:
                    network.saver.save(draft)
                    network.save_carried_state(draft)
                    index = store.state.save(draft / OPTIMIZER_STATE)
                    state = {
                        "format_version": FORMAT_VERSION,
                        "progress": asdict(progress),
                        "optimizer_state": index,
                        "sizes": {name: (draft / name).stat().st_size for name in _files(draft)},
                    }
                    (draft / CHECKPOINT_STATE).write_text(json.dumps(state), encoding="utf-8")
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
            state = json.loads((checkpoint / CHECKPOINT_STATE).read_text(encoding="utf-8"))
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
        self, checkpoint: Path, network: Network, store: ParameterStore, *, same_rows: bool
    ) -> None:
        """Everything but the weights, which the network was loaded with.

        An embedding table has state only for the tokens in the training rows. Unless the run still
        has the `same_rows`, those tokens are not known, and the table's state starts from zero.
        """
        network.load_carried_state(checkpoint)
        state = json.loads((checkpoint / CHECKPOINT_STATE).read_text(encoding="utf-8"))
        path = checkpoint / OPTIMIZER_STATE
        index = state.get("optimizer_state") or _index_before_version_3(path, store)
        tables = [name for name, weight in store.weights.items() if weight.active_rows is not None]
        store.state.load(path, index, skip=() if same_rows else tables)

    def publish(self, source: Path, *, durable: bool = True) -> None:
        """Make the model in `source` the one in the run's folder."""
        with writing_to(self._out):
            # A folder is either an adapter or a whole model, so the other's files must go.
            is_adapter = (source / ADAPTER_CONFIG).exists()
            for name in _MODEL_FILES if is_adapter else ():
                (self._out / name).unlink(missing_ok=True)
            for name in _files(source):
                if name not in (OPTIMIZER_STATE, CHECKPOINT_STATE, CARRIED_STATE):
                    (self._out / name).parent.mkdir(exist_ok=True)
                    link_or_copy(source / name, self._out / name, durable=durable)
            for name in () if is_adapter else ADAPTER_FILES:
                (self._out / name).unlink(missing_ok=True)

    def publish_saved(self, save: Callable[[Path], object], *, durable: bool = True) -> None:
        """Publish the model that `save` writes into a folder."""
        with writing_to(self._out):
            draft = self._fresh_draft()
            try:
                save(draft)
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


def _index_before_version_3(path: Path, store: ParameterStore) -> dict[str, Any]:
    """Those files hold the matrices and then the vectors, each starting at a multiple of 16."""
    weights = sorted(store.weights.values(), key=lambda weight: not weight.decays)
    size = aligned(path.stat().st_size // (4 * max(store.state.arrays, 1)))
    # Only an embedding table's size can have changed, so it is whatever the others leave.
    table_size = size - sum(aligned(w.size) for w in weights if w.active_rows is None)
    sizes = (aligned(w.size) if w.active_rows is None else table_size for w in weights)
    offsets = itertools.accumulate(sizes, initial=0)
    return {"size": size, "offsets": {w.name: n for w, n in zip(weights, offsets, strict=False)}}


def _files(folder: Path) -> list[str]:
    return [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
