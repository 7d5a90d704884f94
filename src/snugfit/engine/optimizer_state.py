"""The optimizer's state, on the device, in RAM or on disk, and its file in a checkpoint."""

import tempfile
from collections.abc import Collection
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from snugfit.engine.slices import SliceLayout
from snugfit.engine.storage import DeviceStorage, FileStorage, PinnedStorage, Storage
from snugfit.system.disk import cache_folder, writing_to


class OptimizerState:
    def __init__(self, layout: SliceLayout, staging: torch.Tensor, place: str) -> None:
        self._layout, self._staging, self.arrays = layout, staging, len(staging)
        self._cache = cache_folder()
        self._storage = self._new_storage(place)

    def read(self, span: slice) -> torch.Tensor:
        return self._storage.read(span)

    def write(self, span: slice, values: torch.Tensor) -> None:
        # A copy-on-write file system can fill up even under a file that is already written.
        with writing_to(self._cache):
            self._storage.write(span, values)

    def _new_storage(self, place: str) -> Storage:
        size = self._layout.size
        if place != "disk":
            return (DeviceStorage if place == "device" else PinnedStorage)(size, self._staging)
        with writing_to(self._cache):
            # The file has no name, so a killed run leaves nothing behind. It is written in full, so
            # a full disk shows now and not in the middle of an update.
            file = tempfile.TemporaryFile(dir=self._cache)  # noqa: SIM115
            storage, zeros = FileStorage(size, file, self._staging), self._staging.zero_()
            for part in self._layout.slices_with_state:
                storage.write(part.span, zeros[:, : part.span.stop - part.span.start])
        return storage

    def _copy_to(self, target: Storage) -> None:
        for part in self._layout.slices_with_state:
            target.write(part.span, self._storage.read(part.span))

    def move(self, place: str) -> None:
        self._copy_to(moved := self._new_storage(place))
        self._storage.close()
        self._storage = moved

    def save(self, path: Path) -> dict[str, Any]:
        """Returns the index that `load` needs.

        In the file, array `a` of a weight starts at element `a * size + offsets[name]`.
        """
        with closing(FileStorage(self._layout.size, path.open("wb"), self._staging)) as file:
            self._copy_to(file)
        return {"size": self._layout.size, "offsets": self._layout.offsets}

    def load(self, path: Path, index: dict[str, Any], *, skip: Collection[str] = ()) -> None:
        """The weights named in `skip` keep the state that they have."""
        with closing(FileStorage(index["size"], path.open("rb"), self._staging)) as file:
            for part in self._layout.slices_with_state:
                for weight, within, _ in part.segments:
                    if weight.name not in skip:
                        saved = index["offsets"][weight.name]
                        live = self._layout.offsets[weight.name]
                        values = file.read(slice(saved + within.start, saved + within.stop))
                        self._storage.write(slice(live + within.start, live + within.stop), values)

    def close(self) -> None:
        self._storage.close()
