"""How a checkpoint's tensors become a model's, and how the model's are saved in that same form.

transformers knows the new names, and what to stack, split or transpose. Its rules are followed here
without the values, so that neither direction needs a whole tensor in memory.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from snugfit.engine.regions import FileRegion, OpenFile
from snugfit.models.huggingface.assembled import AssembledTensor, Assembly
from snugfit.models.huggingface.weight_files import (
    FileTensor,
    MemoryTensor,
    SavedTensor,
    TensorToSave,
    as_it_is,
    read_whole,
    safetensors_writer,
)
from snugfit.system import internals

# A conversion that needs values holds its inputs, its outputs and one step between them, in fp32.
_BYTES_TO_CONVERT = 3 * 4


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What saving must know of the checkpoint that a model came from."""

    keys: Mapping[str, str] = field(default_factory=dict)
    """The checkpoint's key of each of the model's tensors that was at most renamed."""
    assemblies: Mapping[str, Assembly] = field(default_factory=dict)
    """Those that were stacked, split or transposed."""
    converted_whole: tuple[tuple[tuple[str, ...], tuple[str, ...]], ...] = ()
    """For each conversion that needs values: the checkpoint's keys, and the model's."""
    shapes: Mapping[str, torch.Size] = field(default_factory=dict)
    """Of the checkpoint's tensors that either kind was made from."""
    repeats_tied: bool = False
    """Whether a tied tensor that the checkpoint held twice is saved twice."""
    carried: Mapping[str, SavedTensor] = field(default_factory=dict)
    """The checkpoint's tensors that the model does not use, which are saved as they are."""
    extra_bytes: int = 0
    """What those and the repeats add to a saved model."""

    @staticmethod
    def of(model: Any) -> "Layout":
        return vars(model).get("checkpoint_layout") or Layout()

    def attach(self, model: Any) -> None:
        vars(model)["checkpoint_layout"] = self

    def without_open_files(self) -> "Layout":
        """With the carried tensors copied to a temporary file."""
        if not self.carried:
            return self
        file, offset, copies = OpenFile(), 0, {}
        for key, saved in self.carried.items():
            copies[key] = FileTensor(saved.shape, saved.dtype, FileRegion(file, offset))
            for part in as_it_is(saved).parts():
                file.write(offset, part)
                offset += part.nbytes
        return replace(self, carried=copies)

    def write(self, model: Any, path: Path, tensors: Mapping[str, TensorToSave]) -> None:
        """`tensors` are under the model's keys."""
        made_from = {name: assembly.keys for name, assembly in self.assemblies.items()}
        made_from |= {name: list(keys) for keys, names in self.converted_whole for name in names}
        plain = {key: as_it_is(saved) for key, saved in self.carried.items()}
        plain |= {self.keys.get(n, n): t for n, t in tensors.items() if n not in made_from}
        header = {key: (tensor.shape, tensor.dtype) for key, tensor in plain.items()}
        for name, keys in made_from.items():
            for key in keys:
                _, dtype = header.get(key, (None, tensors[name].dtype))
                header[key] = self.shapes[key], torch.promote_types(dtype, tensors[name].dtype)
        with safetensors_writer(path, header) as writer:
            for key, tensor in plain.items():
                writer.write_parts(key, tensor.parts())
            for name, assembly in self.assemblies.items():
                for key, start, values in assembly.scatter(tensors[name].parts()):
                    writer.write(key, start, values)
            for originals, names in self.converted_whole:
                state = {name: _whole(tensors[name]) for name in names}
                reverted = internals.revert_weight_conversion(model, state)
                for key in originals:
                    writer.write(key, 0, _under_key(reverted, key).reshape(self.shapes[key]))


def _whole(tensor: TensorToSave) -> torch.Tensor:
    # A part may lie in a buffer that the next one reuses.
    parts = [part.reshape(-1).to("cpu", copy=True) for part in tensor.parts()]
    return torch.cat(parts).view(tensor.shape)


def _under_key(reverted: Mapping[str, torch.Tensor], key: str) -> torch.Tensor:
    """One of the two keys may lack the base model's prefix."""
    return next(t for k, t in reverted.items() if k.endswith(key) or key.endswith(k))


class Checkpoint:
    """A checkpoint's tensors, as a model on the meta device would take them. Nothing is read."""

    def __init__(self, model: Any, files: Mapping[str, SavedTensor]) -> None:
        self._model, self._files = model, files
        self._rules = internals.WeightRules(model)
        self.tensors: dict[str, SavedTensor] = {}
        """Under the model's keys, but for those that `converted_whole` gives."""
        self.unused: dict[str, str] = {}
        """The keys that have no place in the model, and what transformers renames them to."""
        self._saved_keys: dict[str, str] = {}
        self._keys: dict[str, str] = {}
        self._assemblies: dict[str, Assembly] = {}
        self._whole: dict[str, dict[str, str]] = {}
        groups: dict[str, dict[str, str]] = {}
        for key in self._rules.in_order(files):
            name, pattern = self._rules.rename(key)
            if name not in self._rules.names:
                self.unused[key] = name
                continue
            self._saved_keys[key] = self._with_models_prefix(key, name)
            if pattern:
                groups.setdefault(name, {})[key] = pattern
            elif name not in self.tensors:
                self.tensors[name], self._keys[name] = files[key], self._saved_keys[key]
        for name, patterns in groups.items():
            self._assemble(name, patterns)

    def _with_models_prefix(self, key: str, name: str) -> str:
        """Other tools expect `bert.` in a classifier's keys, and not in a bare encoder's."""
        prefix = f"{self._model.base_model_prefix}."
        if name == self._rules.rename(key, adjust_prefix=False)[0]:
            return key
        other = prefix + key if name.startswith(prefix) else key.removeprefix(prefix)
        return other if self._rules.rename(other)[0] == name else key

    def _assemble(self, name: str, patterns: dict[str, str]) -> None:
        files = {self._saved_keys[key]: self._files[key] for key in patterns}
        try:
            made = self._convert(
                name, patterns, lambda k: Assembly.of(self._saved_keys[k], self._files[k].shape)
            )
        except (AttributeError, TypeError):
            self._whole[name] = patterns
            return
        self._assemblies |= made
        self.tensors |= {key: AssembledTensor(assembly, files) for key, assembly in made.items()}

    def _convert(
        self, name: str, patterns: dict[str, str], value: Callable[[str], Any]
    ) -> dict[str, Any]:
        return self._rules.convert(name, [(k, p, value(k)) for k, p in patterns.items()])

    @property
    def whole_bytes(self) -> int:
        """The RAM for the conversions that need values. Their results all wait to be placed."""
        sizes = [sum(self._files[k].shape.numel() for k in keys) for keys in self._whole.values()]
        return 4 * sum(sizes) + _BYTES_TO_CONVERT * max(sizes, default=0)

    @functools.cached_property
    def converted_whole(self) -> list[dict[str, torch.Tensor]]:
        return [
            self._convert(name, patterns, lambda key: read_whole(self._files[key]))
            for name, patterns in self._whole.items()
        ]

    def extra_bytes(self, carried: list[str]) -> int:
        tied = self._model.all_tied_weights_keys.keys() & self.tensors.keys()
        sizes = [4 * self.tensors[name].shape.numel() for name in tied]
        files = map(self._files.__getitem__, carried)
        return sum(sizes) + sum(saved.shape.numel() * saved.dtype.itemsize for saved in files)

    def layout(self, carried: list[str]) -> Layout:
        self._rules.keep_for_saving()
        whole = zip(self._whole.values(), self.converted_whole, strict=True)
        renamed = set(self._keys.values())
        return Layout(
            keys=self._keys,
            assemblies=self._assemblies,
            converted_whole=tuple(
                (tuple(map(self._saved_keys.__getitem__, keys)), tuple(made))
                for keys, made in whole
            ),
            shapes={
                s: self._files[k].shape for k, s in self._saved_keys.items() if s not in renamed
            },
            # torch's own format lists a tied tensor under all its keys, and stores it once.
            repeats_tied=not any(isinstance(t, MemoryTensor) for t in self._files.values()),
            carried={key: self._files[key] for key in carried},
            extra_bytes=self.extra_bytes(carried),
        )
