"""A folder that `snugfit export` wrote: a model's config and tokenizer, and a graph for weights."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from snugfit.models.head import EMBEDDING
from snugfit.models.huggingface.base_model import HuggingFaceModel
from snugfit.models.sentences import SentenceSettings
from snugfit.records.export_files import read_description, run_to_store
from snugfit.records.run_files import Record

_SENTENCE_KEYS = (
    *("prompts", "default_prompt_name", "lower_case", "similarity"),
    *("normalize", "query_length", "document_length"),
)


@dataclass(frozen=True, kw_only=True)
class ExportedModel(HuggingFaceModel):
    about: dict[str, Any]
    """Its snugfit-export.json."""
    width: int = 0
    """Of the graph's vectors, which it has already pooled, projected and cut."""

    @classmethod
    def of_folder(cls, name: str) -> Self:
        about = read_description(Path(name))
        model = cls(**vars(HuggingFaceModel.open(name)), about=about)
        # The config alone does not show that a model pools.
        embeds = about["outputs"] == ["sentence_embedding"]
        return replace(model, saved_head=EMBEDDING) if embeds else model

    @property
    def sentence_settings(self) -> SentenceSettings:
        stored = {name: self.about[name] for name in _SENTENCE_KEYS if name in self.about}
        return SentenceSettings(hidden_size=self.width, **stored)

    def record(self, usual_kind: str) -> Record:
        """In place of run.json. Before version 3, an export kept only a length and a threshold."""
        about, threshold = self.about, self.about["threshold"]
        recipe = asdict(self.default_recipe(self.saved_head))
        recipe |= {"max_length": about["max_length"], "threshold": threshold and str(threshold)}
        run = about.get("run") or run_to_store(usual_kind, recipe, None)
        return run | {"scores": {"threshold": threshold}}
