"""Which family a `--model` belongs to."""

import os
from pathlib import Path

from snugfit.models.recurrent.config import read_config
from snugfit.models.recurrent.fastai_files import holds_fastai_weights
from snugfit.models.recurrent.reader_source import ReaderSource
from snugfit.models.recurrent.tagger_source import TaggerSource
from snugfit.models.source import Source
from snugfit.options import NEW_MODELS


def open_model(
    name: str, *, files_from: Path | None = None, adapters_from: Path | None = None
) -> Source:
    """For a run that is resumed, `files_from` is its folder, which has the fixed files."""
    path = Path(name)
    config = None if name in NEW_MODELS else read_config(path)
    if (config.family if config else name) == "bilstm-crf":
        return TaggerSource(name, config, files_from)
    if config or name in NEW_MODELS or os.path.isfile(path) or holds_fastai_weights(path):
        return ReaderSource(name, config, files_from)
    # Late, since transformers adds to the budget.
    from snugfit.models.transformer.pretrained import Pretrained

    return Pretrained(name, files_from=files_from, adapters_from=adapters_from)
