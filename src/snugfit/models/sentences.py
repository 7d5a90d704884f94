"""How an embedding model makes one vector of a text, as sentence-transformers describes it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from snugfit.data.encoders.matches import Prompts
from snugfit.errors import InputError, did_you_mean, listing


@dataclass(frozen=True, kw_only=True)
class SentenceSettings:
    hidden_size: int
    pooling_modes: tuple[str, ...] = ("mean",)
    """The vectors of several modes are joined."""
    include_prompt: bool = True
    """Whether a prompt's tokens are pooled too."""
    normalize: bool = False
    truncate_dim: int | None = None
    lower_case: bool = False
    max_length: int | None = None
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    similarity: str = "cosine"

    @property
    def width(self) -> int:
        return self.hidden_size * len(self.pooling_modes)

    def chosen_prompts(self, name: str | None) -> Prompts:
        """As `encode_query`, `encode_document` and `encode` choose them."""
        prompts = {"query": "", "document": ""} | dict(self.prompts)
        if (name := name or self.default_prompt_name) and name not in prompts:
            raise InputError(
                f"--prompt-name {name} is not one of the model's: {listing(prompts)}."
                + did_you_mean(name, prompts)
            )
        documents = filter(None, map(prompts.get, ("document", "passage", "corpus")))
        default = prompts[name] if name else ""
        query, document = prompts["query"], next(documents, "")
        return Prompts(query, document, default) if query or document else Prompts(*[default] * 3)
