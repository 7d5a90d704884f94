"""How an embedding model makes one vector of a text, as sentence-transformers describes it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from snugfit.data.encoders.matches import Prompts
from snugfit.errors import InputError, did_you_mean, listing


@dataclass(frozen=True, kw_only=True)
class DenseSettings:
    folder: str
    """Inside the model's. The other fields are the keys of the config.json there."""
    in_features: int
    out_features: int
    bias: bool = True
    activation_function: str = "torch.nn.modules.activation.Tanh"
    use_residual: bool = False


@dataclass(frozen=True, kw_only=True)
class SentenceSettings:
    hidden_size: int
    pooling_modes: tuple[str, ...] = ("mean",)
    """The vectors of several modes are joined."""
    include_prompt: bool = True
    """Whether a prompt's tokens are pooled too."""
    dense: tuple[DenseSettings, ...] = ()
    """These project the pooled vector, one after another."""
    dense_from: str = ""
    """The model that has their weights."""
    normalize: bool = False
    truncate_dim: int | None = None
    lower_case: bool = False
    max_length: int | None = None
    query_length: int | None = None
    """A query is cut to this many tokens, and a document to `document_length`."""
    document_length: int | None = None
    truncation_side: str | None = None
    """If it is not the tokenizer's own."""
    tokenizer_arguments: Mapping[str, Any] = field(default_factory=dict)
    config_arguments: Mapping[str, Any] = field(default_factory=dict)
    """Settings that replace those of the model's config."""
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    similarity: str = "cosine"

    @property
    def width(self) -> int:
        pooled = self.hidden_size * len(self.pooling_modes)
        return self.dense[-1].out_features if self.dense else pooled

    @property
    def document_prompt(self) -> str:
        return next(filter(None, map(self.prompts.get, ("document", "passage", "corpus"))), "")

    def limited_to(self, max_length: int) -> Self:
        query, document = (
            length and min(length, max_length)
            for length in (self.query_length, self.document_length)
        )
        return replace(self, max_length=max_length, query_length=query, document_length=document)

    def chosen_prompts(self, name: str | None) -> Prompts:
        """As `encode_query`, `encode_document` and `encode` choose them."""
        prompts = {"query": "", "document": ""} | dict(self.prompts)
        if (name := name or self.default_prompt_name) and name not in prompts:
            raise InputError(
                f"--prompt-name {name} is not one of the model's: {listing(prompts)}."
                + did_you_mean(name, prompts)
            )
        prompts["document"] = self.document_prompt
        default = prompts[name] if name else ""
        query, document = prompts["query"], prompts["document"]
        return Prompts(query, document, default) if query or document else Prompts(*[default] * 3)
