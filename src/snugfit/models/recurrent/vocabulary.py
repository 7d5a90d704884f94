"""The files that hold a recurrent model's subwords or characters."""

import json
from pathlib import Path

from snugfit.data.encoders.vocabulary import Vocabulary
from snugfit.models.recurrent.pickles import reading_weights
from snugfit.records.run_files import SENTENCEPIECE, VOCABULARY
from snugfit.system.disk import replacing, write_json


def read_vocabulary(folder: Path, family: str) -> Vocabulary:
    with reading_weights(folder / VOCABULARY):
        stored = json.loads((folder / VOCABULARY).read_text(encoding="utf-8"))
        model = None if family == "char-lstm" else (folder / SENTENCEPIECE).read_bytes()
        return Vocabulary(stored["words"], stored["opening"], model)


def save_vocabulary(vocabulary: Vocabulary, folder: Path) -> None:
    write_json(folder / VOCABULARY, {"opening": vocabulary.opening, "words": vocabulary.words})
    if vocabulary.sentencepiece:
        with replacing(folder / SENTENCEPIECE) as draft:
            draft.write_bytes(vocabulary.sentencepiece)
