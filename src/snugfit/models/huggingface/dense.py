"""The Dense modules of a sentence-transformers model, which project its pooled vectors.

They are no part of the transformer, and each keeps its weights in a folder of its own.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import torch

from snugfit.errors import InputError, listing
from snugfit.models.huggingface.hub import loading_from
from snugfit.models.huggingface.weight_files import (
    find_file,
    open_tensors,
    read_whole,
    to_save,
    write_safetensors,
)
from snugfit.models.saver import Saver
from snugfit.models.sentences import DenseSettings
from snugfit.records.run_files import DENSE_WEIGHTS, dense_folder

_CLASSES = (
    *(torch.nn.Identity, torch.nn.Tanh, torch.nn.ReLU, torch.nn.GELU, torch.nn.SiLU),
    *(torch.nn.Sigmoid, torch.nn.LeakyReLU, torch.nn.ELU, torch.nn.Softplus, torch.nn.Mish),
)
ACTIVATIONS = {
    f"{package}.{cls.__name__}": cls for cls in _CLASSES for package in (cls.__module__, "torch.nn")
}
"""A model's file names its activation. Importing that name could run any code."""


class _Dense(torch.nn.Module):
    """Its parameters have the names that the files give them."""

    def __init__(self, settings: DenseSettings) -> None:
        super().__init__()
        sizes, self._adds_input = (
            (settings.in_features, settings.out_features),
            settings.use_residual,
        )
        self.linear = torch.nn.Linear(*sizes, bias=settings.bias, device="meta")
        self.activation = ACTIVATIONS[settings.activation_function]()
        self.residual: torch.nn.Module = torch.nn.Identity()
        if settings.use_residual and sizes[0] != sizes[1]:
            self.residual = torch.nn.Linear(*sizes, bias=False, device="meta")

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        projected = self.activation(self.linear(vectors))
        return projected + self.residual(vectors) if self._adds_input else projected


class DenseModules(torch.nn.Sequential):
    """They are made on the meta device."""

    def __init__(self, settings: Sequence[DenseSettings]) -> None:
        super().__init__(*map(_Dense, settings))
        self._folders = [one.folder for one in settings]

    def load(self, model: str, device: torch.device) -> None:
        for module, folder in zip(self, self._folders, strict=True):
            with loading_from(model):
                names = (str(Path(folder, name).as_posix()) for name in DENSE_WEIGHTS)
                if not (path := next(filter(None, (find_file(model, n) for n in names)), None)):
                    raise OSError(f"It has no {DENSE_WEIGHTS[0]} in {folder}.")
                saved = open_tensors([path])
            parameters = dict(module.named_parameters())
            shapes = [{(key, t.shape) for key, t in side.items()} for side in (saved, parameters)]
            if unfit := sorted({key for key, _ in shapes[0] ^ shapes[1]}):
                raise InputError(
                    f"The weights in {folder} of {model} do not fit the config.json beside them: "
                    f"see {listing(unfit)}. Download or copy the model again."
                )
            for key, parameter in parameters.items():
                values = torch.nn.Parameter(read_whole(saved[key], device), parameter.requires_grad)
                torch.utils.swap_tensors(parameter, values)

    def save(self, model_folder: Path) -> None:
        for number, module in enumerate(self):
            (folder := model_folder / dense_folder(number)).mkdir(exist_ok=True)
            tensors = {key: to_save(parameter) for key, parameter in module.named_parameters()}
            write_safetensors(folder / DENSE_WEIGHTS[0], tensors)


class SaverWithDense(Saver):
    def __init__(self, transformer: Saver, dense: DenseModules) -> None:
        self._transformer, self._dense = transformer, dense

    def save(self, folder: Path) -> None:
        self._transformer.save(folder)
        self._dense.save(folder)

    def saved_bytes(self, *, merged: bool = False) -> int:
        dense = sum(parameter.nbytes for parameter in self._dense.parameters())
        return self._transformer.saved_bytes(merged=merged) + dense

    def load_adapter(self, folder: Path) -> None:
        self._transformer.load_adapter(folder)

    def without_adapter(self) -> AbstractContextManager[None]:
        return self._transformer.without_adapter()

    def save_merged(self, folder: Path) -> None:
        self._transformer.save_merged(folder)
        self._dense.save(folder)
