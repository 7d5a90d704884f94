"""A model on the Hub or in a folder, as far as its config and its tokenizer describe it."""

import copy
import functools
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
import transformers

from snugfit.config.options import flag
from snugfit.config.recipe import Recipe
from snugfit.data.encoders.hub_tokenizer import HubTokenizer
from snugfit.data.encoders.tokenizer import Tokenizer
from snugfit.errors import InputError
from snugfit.models import head as heads
from snugfit.models.head import Head
from snugfit.models.huggingface import generation_settings, nf4
from snugfit.models.huggingface.adapter import Adapter
from snugfit.models.huggingface.added_tokens import AddedTokens
from snugfit.models.huggingface.cross_encoder import cross_encoder_files
from snugfit.models.huggingface.dropped_weights import refuse_towers
from snugfit.models.huggingface.families import family_of
from snugfit.models.huggingface.heads import (
    architecture_of,
    head_of_checkpoint,
    saved_head,
    with_labels,
)
from snugfit.models.huggingface.hub import load_tokenizer, loading_from
from snugfit.models.huggingface.matrices import FrozenFormat
from snugfit.models.huggingface.sentence_files import files_of, has_sentence_files, read_settings
from snugfit.models.huggingface.spec import HuggingFaceSpec, auto_class, meta_model
from snugfit.models.huggingface.tokenizer_files import tokenizer_files
from snugfit.models.sentences import SentenceSettings
from snugfit.models.spec import BaseModel, Corpus, TrainingSetup
from snugfit.records.run_files import ADAPTER_FOLDER
from snugfit.system import internals

_LENGTH_IF_UNLIMITED = 512
_TARGET_LENGTH = 256
_EXAMPLES = {
    "MaskedLM": "distilbert/distilgpt2",
    "CausalLM": "distilbert/distilgpt2",
    "Seq2SeqLM": "google-t5/t5-small",
    "Embedding": "sentence-transformers/all-MiniLM-L6-v2",
}


@dataclass(frozen=True, kw_only=True)
class HuggingFaceModel(BaseModel):
    options = ("lora", "lora_alpha", "lora_dropout", "lora_modules", "quantize")
    supports_half_precision = supports_binary_head = True

    saved_head: Head
    config: Any
    tokenizer_from: str
    adapter: Adapter | None
    """If the name is that of an adapter's folder."""
    adapters_from: Path | None
    unquantized: tuple[str, ...] | None
    """None unless the model is in NF4. Then it names the modules that are not."""

    @classmethod
    def open(
        cls, name: str, run_folder: Path | None = None, adapters_from: Path | None = None
    ) -> Self:
        with loading_from(name):
            if adapter := Adapter.open(Path(name)):
                config: Any = adapter.model_config()
            else:
                config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if (unquantized := nf4.unquantized_modules(config, name)) is not None:
            # snugfit keeps the 4-bit matrices itself, and transformers must not.
            del config.quantization_config
        head = saved_head(config)
        tokenizer_from = str(run_folder or (adapter.tokenizer_folder() if adapter else name))
        is_bare = head.has_labels and architecture_of(config).endswith("Model")
        with suppress(OSError, ValueError):
            # If this cannot be found out, --task embed will say so. Other tasks do not care.
            head = heads.EMBEDDING if is_bare and has_sentence_files(tokenizer_from) else head
        # BERT has a causal class too, but only a model that was configured as a decoder can use it.
        is_decoder = head == heads.CAUSAL_LM or getattr(config, "is_decoder", False)
        return cls(
            name=name,
            family=config.model_type,
            saved_head=head,
            resumed_head=head_of_checkpoint(adapters_from) if adapters_from else None,
            is_encoder=type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not is_decoder,
            config=config,
            is_encoder_decoder=config.is_encoder_decoder,
            tokenizer_from=tokenizer_from,
            adapter=adapter,
            unquantized=unquantized,
            adapters_from=adapters_from,
        )

    @property
    def base_name(self) -> str:
        return self.adapter.base_name if self.adapter else self.name

    def check_head(self, head: Head, task: str) -> None:
        unsuited = {
            "MaskedLM": self.is_encoder_decoder,
            "CausalLM": self.is_encoder_decoder,
            "Embedding": self.is_encoder_decoder,
            # A decoder would have to choose an answer's start before it has read on.
            "QuestionAnswering": not self.is_encoder,
        }
        if unsuited.get(head.type) or not internals.has_model_for(auto_class(head), self.config):
            example = _EXAMPLES.get(head.type, "distilbert/distilroberta-base")
            other = ", or give --task seq2seq" if self.is_encoder_decoder else ""
            raise InputError(
                f"{self.name} is a {self.family} model, which cannot do --task {task}. "
                f"Choose one that can, such as {example}{other}."
            )

    @property
    def sentence_settings(self) -> SentenceSettings:
        return self._sentence_settings

    @functools.cached_property
    def _sentence_settings(self) -> SentenceSettings:
        is_decoder = architecture_of(self.config).endswith("ForCausalLM")
        with loading_from(self.tokenizer_from):
            return read_settings(
                self.tokenizer_from, self.config.hidden_size, is_decoder=is_decoder
            )

    def learnt_labels(self, head: Head) -> tuple[str, ...]:
        # A config has the two default labels even if the model has no head at all.
        architecture, labels = architecture_of(self.config), super().learnt_labels(head)
        named = labels != ("LABEL_0", "LABEL_1")
        has_head = architecture.endswith("Classification") or (named and not architecture)
        return labels if has_head else ()

    def default_recipe(self, head: Head) -> Recipe:
        recipe = family_of(self.family).recipe
        if head == heads.SEQ2SEQ_LM:
            length = min(self._positions or _TARGET_LENGTH, _TARGET_LENGTH)
            lr, beams = family_of(self.family).seq2seq_lr, self._generation_config.num_beams or 1
            recipe = replace(recipe, lr=lr, max_target_length=length, beams=beams)
        elif head == heads.CAUSAL_LM and (beams := self._generation_config.num_beams or 1) > 1:
            recipe = replace(recipe, beams=beams)
        if self.unquantized is not None:
            recipe = replace(recipe, quantize="nf4")
        if not self.adapter:
            return recipe
        settings = self.adapter.settings
        dropout = settings.get("lora_dropout") or 0.0
        return replace(
            recipe, lora=settings["r"], lora_alpha=settings["lora_alpha"], lora_dropout=dropout
        )

    @property
    def _positions(self) -> int | None:
        return getattr(self.config, "max_position_embeddings", None)

    @functools.cached_property
    def _generation_config(self) -> Any:
        adapter = str(self.adapter.folder) if self.adapter else None
        return generation_settings.read(self.config, self.base_name, adapter)

    @property
    def max_new_tokens(self) -> int | None:
        length = generation_settings.max_new_tokens(self._generation_config)
        return length and min(length, self._positions or length)

    def check_generation(self) -> None:
        generation_settings.refuse_unlisted(self._generation_config, self.name)

    def check_recipe(self, recipe: Recipe) -> None:
        refuse_towers(self.config, self.name)
        if (length := recipe.max_target_length) and length > (self._positions or length):
            raise InputError(
                f"--max-target-length {length} is more than the {self._positions} that "
                f"{self.name} takes."
            )
        if self.unquantized is not None and not recipe.lora:
            raise InputError(
                f"{self.name} is quantised, so only adapters can train. Add --lora 16."
            )
        saved = self.default_recipe(self.saved_head)
        for name in ("lora", "lora_alpha", "lora_modules", "freeze") if self.adapter else ():
            if getattr(recipe, name) != getattr(saved, name):
                raise InputError(
                    f"{self.name} is an adapter of rank {saved.lora}, and training goes on with "
                    f"that adapter as it is. Leave {flag(name)} out, or start from a merged model."
                )

    def tokenizer(
        self, head: Head, recipe: Recipe, max_length: int | None, corpus: Corpus | None = None
    ) -> HubTokenizer:
        tokenizer = load_tokenizer(self.tokenizer_from)
        # Decoders come without a padding token, and their classifiers need one.
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        limit = self._length_limit(head, tokenizer)
        if max_length and limit and max_length > limit:
            raise InputError(
                f"--max-length {max_length} is more than the {limit} that {self.name} takes."
            )
        if head == heads.EMBEDDING and (saved_length := self.sentence_settings.max_length):
            max_length = max_length or min(saved_length, limit or saved_length)
        return HubTokenizer(tokenizer, max_length or limit or _LENGTH_IF_UNLIMITED, limit)

    def _length_limit(self, head: Head, tokenizer: Any) -> int | None:
        limits = [tokenizer.model_max_length]
        if positions := self._positions:
            # RoBERTa's positions start after its padding id, so it reads fewer than it has.
            model = meta_model(head, self._config_for(tokenizer))
            embeddings = getattr(model.base_model, "embeddings", None)
            padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
            limits.append(positions if padding is None else positions - padding - 1)
        # A tokenizer without a limit gives 1e30, and XLNet gives -1.
        return min((int(limit) for limit in limits if 0 < limit < 1e9), default=None)

    def _config_for(self, tokenizer: Any) -> Any:
        config = copy.deepcopy(self.config)
        if getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = tokenizer.pad_token_id or 0
        return config

    def spec(
        self, head: Head, tokenizer: Tokenizer, training: TrainingSetup | None
    ) -> HuggingFaceSpec:
        assert isinstance(tokenizer, HubTokenizer)
        config, files = self._config_for(tokenizer.tokenizer), {}
        sentences = self.sentence_settings if head == heads.EMBEDDING else None
        generates = head in (heads.CAUSAL_LM, heads.SEQ2SEQ_LM)
        generation_config = copy.deepcopy(self._generation_config) if generates else None
        if generates and training:
            if training.examples:
                self.check_generation()
            generation_settings.adapt(generation_config, config, training)
        if training:
            cuts_start = training.recipe.long == "end"
            files = tokenizer_files(tokenizer.tokenizer, self.tokenizer_from, cuts_start=cuts_start)
            if head.type == "SequenceClassification" and self.learnt_labels(head):
                files |= cross_encoder_files(self.tokenizer_from)
            if sentences:
                prompt = training.recipe.prompt_name or sentences.default_prompt_name
                to_save = replace(
                    sentences, max_length=tokenizer.max_length, default_prompt_name=prompt
                )
                files |= files_of(to_save)
            if head.has_labels:
                config = with_labels(config, head.labels, head.problem_type)
            elif head == heads.SPANS:
                config = with_labels(config, ("start", "end"))
            if training.recipe.dropout is not None:
                _set_dropout(config, training.recipe.dropout)
        architecture = architecture_of(config)
        headless = hasattr(transformers, architecture) and not architecture.endswith(
            ("Classification", "MultipleChoice")
        )
        quantize = training and training.recipe.quantize and self.unquantized is None
        # `with_files` corrects this if the config is wrong about its files.
        stored = config.dtype if config.dtype in (torch.float16, torch.bfloat16) else torch.float32
        frozen_format = FrozenFormat(dtype=stored, unquantized=() if quantize else self.unquantized)
        resumed = Adapter.open(self.adapters_from / ADAPTER_FOLDER) if self.adapters_from else None
        added = None
        if training and training.recipe.lora and not resumed:
            added = AddedTokens.of(tokenizer.tokenizer, training.active_ids)
        return HuggingFaceSpec(
            name=self.name,
            head=head,
            training=training,
            config=config,
            generation_config=generation_config,
            saved_head=None if headless else self.saved_head,
            sample=tokenizer.sample,
            max_length=tokenizer.max_length,
            files=files,
            sentence_settings=sentences,
            adapter=self.adapter,
            resumed_adapter=resumed,
            frozen_format=frozen_format,
            added_tokens=added,
        )


def _set_dropout(config: Any, rate: float) -> None:
    for name, value in config.to_dict().items():
        is_rate = name.endswith(("dropout", "dropout_prob", "dropout_rate", "pdrop"))
        if is_rate and isinstance(value, int | float) and not isinstance(value, bool):
            setattr(config, name, rate)
