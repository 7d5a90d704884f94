"""Which family a `--model` belongs to."""

import os
from pathlib import Path

from snugfit.config.options import NEW_MODELS
from snugfit.errors import InputError
from snugfit.models.recurrent.config import read_config
from snugfit.models.recurrent.fastai_files import holds_fastai_weights
from snugfit.models.recurrent.tagger_spec import TaggerModel
from snugfit.models.recurrent.text_spec import TextModel
from snugfit.models.spec import BaseModel
from snugfit.records.export_files import holds_an_export


def model_name(name: str) -> str:
    """A path is made absolute, so that it still holds when a run is resumed from another folder.

    A folder that has a family's name must be written as a path, such as ./qrnn.
    """
    path = os.path.expanduser(name)
    return str(Path(path).resolve()) if name not in NEW_MODELS and os.path.exists(path) else name


def open_model(
    name: str, *, run_folder: Path | None = None, adapters_from: Path | None = None
) -> BaseModel:
    """For a resumed run, `run_folder` has the files that its checkpoints lack.

    `adapters_from` is the checkpoint of a LoRA run that started from this model.
    """
    path = Path(name)
    if holds_an_export(path):
        raise InputError(
            f"{name} is an export, which can only predict and be evaluated. Name the model that "
            "it was made from."
        )
    if path.suffix == ".onnx" and os.path.isfile(path):
        raise InputError(f"{name} is only a graph. Name a folder that snugfit export wrote.")
    config = None if name in NEW_MODELS else read_config(path)
    if (config.family if config else name) == "bilstm-crf":
        return TaggerModel.open(name, config, run_folder)
    if config or name in NEW_MODELS or os.path.isfile(path) or holds_fastai_weights(path):
        return TextModel.open(name, config, run_folder)
    # Imported late, since transformers takes memory that a recurrent model need not pay for.
    from snugfit.models.huggingface.base_model import HuggingFaceModel

    return HuggingFaceModel.open(name, run_folder, adapters_from)
