"""A model on the Hub or in a folder, as far as its config and its tokenizer describe it."""

import copy
import functools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import transformers

from snugfit.config.options import flag
from snugfit.config.recipe import LORA_OPTIONS, USUAL_TARGET_LENGTH, Recipe
from snugfit.data.encoders.hub_tokenizer import HubTokenizer
from snugfit.data.encoders.tokenizer import Tokenizer
from snugfit.errors import InputError
from snugfit.models import head as heads
from snugfit.models.head import Head
from snugfit.models.huggingface import (
    cross_encoder,
    generation_settings,
    mean_pooling,
    template_files,
)
from snugfit.models.huggingface.adapter import Adapter
from snugfit.models.huggingface.added_tokens import AddedTokens
from snugfit.models.huggingface.configs import length_limit, set_dropout
from snugfit.models.huggingface.families import family_of
from snugfit.models.huggingface.frozen_format import FrozenFormat
from snugfit.models.huggingface.heads import (
    architecture_of,
    head_of_checkpoint,
    saved_head,
    with_labels,
)
from snugfit.models.huggingface.hub import load_tokenizer, loading_from, truncation_side
from snugfit.models.huggingface.new_head import FITTED_MARK, last_layer
from snugfit.models.huggingface.new_tokens import NewTokens, config_with_rows, find_new_tokens
from snugfit.models.huggingface.quantized.encoding import Quantization
from snugfit.models.huggingface.quantized.methods import take_quantization
from snugfit.models.huggingface.sentence_files import (
    files_of,
    makes_vectors,
    pools_by_mean,
    read_modules,
    read_settings,
    transformer_folder,
)
from snugfit.models.huggingface.spec import HuggingFaceSpec, meta_model
from snugfit.models.huggingface.suitability import refuse_unsuited
from snugfit.models.huggingface.tokenizer_files import tokenizer_files
from snugfit.models.huggingface.wrappers import is_wrapper, processor_files, refuse_inner_towers
from snugfit.models.sentences import SentenceSettings
from snugfit.models.spec import BaseModel, Corpus, TrainingSetup
from snugfit.records.run_files import ADAPTER_FOLDER

_LENGTH_IF_UNLIMITED = 512
_TARGET_LENGTH = 1024


def _cuts_rows(head: Head) -> bool:
    """Whether a long row is cut at the tokenizer's own side. Other tasks split it."""
    return head.type in ("SequenceClassification", "Embedding", "Seq2SeqLM")


@dataclass(frozen=True, kw_only=True)
class HuggingFaceModel(BaseModel):
    options = ("lora", *LORA_OPTIONS)
    supports_half_precision = supports_binary_head = True

    saved_head: Head
    config: Any
    folder: str
    """The name, or the subfolder in which an embedding model keeps its transformer."""
    tokenizer_from: str
    sentences_from: str
    dense_from: str
    """The weights of Dense modules train, so a resumed run has them in its checkpoint."""
    adapter: Adapter | None
    """If the name is that of an adapter's folder."""
    adapters_from: Path | None
    is_resumed: bool
    new_tokens: NewTokens | None = None
    quantization: Quantization | None

    @classmethod
    def open(
        cls, name: str, run_folder: Path | None = None, adapters_from: Path | None = None
    ) -> Self:
        folder, modules = name, None
        with suppress(OSError, ValueError, LookupError, TypeError):
            # If this cannot be found out, --task embed will say so. Other tasks do not care.
            folder = transformer_folder(name, modules := read_modules(name))
        with loading_from(name):
            if adapter := Adapter.open(Path(folder)):
                config: Any = adapter.model_config()
            else:
                config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        quantization = take_quantization(config, name)
        head = saved_head(config)
        tokenizer_from = str(run_folder or (adapter.tokenizer_folder() if adapter else folder))
        sentences_from = tokenizer_from if run_folder or folder == name else name
        # BERT has a causal class too, but only a model that was configured as a decoder can use it.
        is_decoder = head == heads.CAUSAL_LM or getattr(config, "is_decoder", False)
        # Many embedding models still name the class of the language model that they came from.
        is_bare = head.has_labels and architecture_of(config).endswith("Model")
        if is_bare or (head in (heads.MASKED_LM, heads.CAUSAL_LM) and not adapter):
            with suppress(OSError, ValueError, LookupError, TypeError):
                modules = modules if sentences_from == name else read_modules(sentences_from)
                head = heads.EMBEDDING if makes_vectors(modules) else head
        if head.is_regression and not config.problem_type:
            is_reranker = cross_encoder.named_activation(tokenizer_from, config)
            head = heads.RELEVANCE.with_labels(head.labels) if is_reranker else head
        return cls(
            name=name,
            family=config.model_type,
            saved_head=head,
            resumed_head=head_of_checkpoint(adapters_from) if adapters_from else None,
            is_encoder=type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not is_decoder,
            config=config,
            is_encoder_decoder=config.is_encoder_decoder,
            folder=folder,
            tokenizer_from=tokenizer_from,
            sentences_from=sentences_from,
            dense_from=str(adapters_from or name) if run_folder else sentences_from,
            adapter=adapter,
            quantization=quantization,
            adapters_from=adapters_from,
            is_resumed=bool(run_folder),
        )

    @property
    def base_name(self) -> str:
        return self.adapter.base_name if self.adapter else self.folder

    def check_head(self, head: Head, task: str) -> None:
        refuse_unsuited(self, self.config, head, task)

    @property
    def sentence_settings(self) -> SentenceSettings:
        return self._sentence_settings

    @functools.cached_property
    def _sentence_settings(self) -> SentenceSettings:
        with loading_from(self.sentences_from):
            settings = read_settings(self.sentences_from, self.config)
        return replace(settings, dense_from=self.dense_from)

    @property
    def score_activation(self) -> str:
        # This refuses a reranker whose scores come from modules of its own.
        cross_encoder.files_of(self.tokenizer_from)
        if not self.learnt_labels(heads.RELEVANCE):
            return cross_encoder.DEFAULT_ACTIVATION
        return cross_encoder.activation(self.tokenizer_from, self.config)

    def config_for(self, head: Head) -> Any:
        """A copy. An embedding model's own files may change some of its settings."""
        config = copy.deepcopy(self.config)
        if head.type != "SequenceClassification":
            mean_pooling.remove_layer(config)
            vars(config).pop(FITTED_MARK, None)
        if head == heads.EMBEDDING:
            config.update(dict(self.sentence_settings.config_arguments))
        return config

    def learnt_labels(self, head: Head) -> tuple[str, ...]:
        # A config has the two default labels even if the model has no head at all.
        architecture, labels = architecture_of(self.config), super().learnt_labels(head)
        named = labels != ("LABEL_0", "LABEL_1")
        has_head = architecture.endswith("Classification") or (named and not architecture)
        return labels if has_head else ()

    @property
    def _head_in_files(self) -> Head | None:
        """None if the files are known to hold no head for labels."""
        architecture = architecture_of(self.config)
        is_other = not architecture.endswith(("Classification", "MultipleChoice"))
        return None if is_other and hasattr(transformers, architecture) else self.saved_head

    def why_no_head_fit(self, head: Head) -> str | None:
        saved = self._head_in_files
        if saved and head.can_start_from(saved) and head.rows_from(saved.labels):
            return f"to {self.name}, which keeps its trained head"
        config = with_labels(self._padded_config(head, 0), head.labels, head.problem_type)
        return None if last_layer(meta_model(head, config)) else super().why_no_head_fit(head)

    def with_head_fit(self, recipe: Recipe) -> Recipe:
        saved = self.saved_head
        if saved.type == "SequenceClassification" and self.learnt_labels(saved):
            return replace(recipe, fit_head=True, keeps_hidden_layer=True)
        # A model that was not trained to pool says most in its mean too.
        by_mean = saved != heads.EMBEDDING or pools_by_mean(self.sentences_from)
        by_mean &= mean_pooling.is_possible(self.config, lora=bool(recipe.lora))
        return replace(recipe, fit_head=True, mean_pooling=by_mean)

    def default_recipe(self, head: Head) -> Recipe:
        recipe = family_of(self.family).recipe
        if head == heads.SEQ2SEQ_LM:
            length = min(self._positions or _TARGET_LENGTH, _TARGET_LENGTH)
            lr, beams = family_of(self.family).seq2seq_lr, self._generation_config.num_beams or 1
            recipe = replace(recipe, lr=lr, max_target_length=length, beams=beams)
        elif head == heads.CAUSAL_LM and (beams := self._generation_config.num_beams or 1) > 1:
            recipe = replace(recipe, beams=beams)
        if _cuts_rows(head) and self._truncation_side(head) == "left":
            recipe = replace(recipe, long="end")
        if self.quantization and self.quantization.is_nf4:
            recipe = replace(recipe, quantize="nf4")
        if not self.adapter:
            return recipe
        settings = self.adapter.settings
        dropout = settings.get("lora_dropout") or 0.0
        dora, rslora = bool(settings.get("use_dora")), bool(settings.get("use_rslora"))
        recipe = replace(recipe, dora=dora, rslora=rslora)
        return replace(
            recipe, lora=settings["r"], lora_alpha=settings["lora_alpha"], lora_dropout=dropout
        )

    def _truncation_side(self, head: Head) -> str:
        if head == heads.EMBEDDING and (side := self.sentence_settings.truncation_side):
            return side
        with suppress(OSError, ValueError):
            return truncation_side(self.tokenizer_from)
        # Loading the tokenizer will say what is wrong.
        return "right"

    @property
    def _positions(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @functools.cached_property
    def _generation_config(self) -> Any:
        adapter = str(self.adapter.folder) if self.adapter else None
        return generation_settings.read(self.config, self.base_name, adapter)

    @property
    def max_new_tokens(self) -> int:
        length = generation_settings.max_new_tokens(self._generation_config) or USUAL_TARGET_LENGTH
        return min(length, self._positions or length)

    def check_generation(self) -> None:
        generation_settings.refuse_unlisted(self._generation_config, self.name)

    def check_recipe(self, recipe: Recipe) -> None:
        refuse_inner_towers(self.config, self.name)
        if getattr(self.config, "expert_capacity", None) is not None:
            raise InputError(
                f"{self.name} is a {self.family} model, whose experts are separate layers with an "
                "expert_capacity. snugfit trains only experts that are stacked in one tensor. "
                "Choose another model, or train this one with snugfit.Trainer."
            )
        if (length := recipe.max_target_length) and length > (self._positions or length):
            raise InputError(
                f"--max-target-length {length} is more than the {self._positions} that "
                f"{self.name} takes."
            )
        if self.quantization and recipe.quantize and not self.quantization.is_nf4:
            raise InputError(f"{self.name} is quantised already. Leave --quantize out.")
        if self.quantization and not recipe.lora:
            raise InputError(
                f"{self.name} is quantised, so only adapters can train. Add --lora 16."
            )
        if not self.adapter:
            return
        saved = self.default_recipe(self.saved_head)
        for name in ("lora", "lora_alpha", "lora_modules", "dora", "rslora", "freeze"):
            if getattr(recipe, name) != getattr(saved, name):
                raise InputError(
                    f"{self.name} is an adapter of rank {saved.lora}, and training goes on with "
                    f"that adapter as it is. Leave {flag(name)} out, or start from a merged model."
                )

    def with_chat_template(self, source: str) -> Self:
        if self.is_resumed:
            template_files.refuse_changed(source, self.tokenizer_from)
            return self
        return replace(self, chat_template=template_files.read_template(source))

    def with_new_tokens(self, head: Head, texts: Sequence[str], *, may_be_known: bool) -> Self:
        tokenizer = load_tokenizer(self.tokenizer_from)
        new = find_new_tokens(tokenizer, texts, self.name, may_be_known=may_be_known)
        config = config_with_rows(self.config, new.rows, functools.partial(meta_model, head))
        return replace(self, new_tokens=new, config=config)

    def tokenizer(
        self, head: Head, recipe: Recipe, max_length: int | None, corpus: Corpus | None = None
    ) -> HubTokenizer:
        sentences = self.sentence_settings if head == heads.EMBEDDING else None
        arguments = dict(sentences.tokenizer_arguments if sentences else {})
        if sentences and sentences.truncation_side:
            arguments["truncation_side"] = sentences.truncation_side
        tokenizer = load_tokenizer(self.tokenizer_from, **arguments)
        if self.chat_template:
            # A `response_template` says how to parse what the old one wrote.
            tokenizer.chat_template, tokenizer.response_template = self.chat_template, None
        elif not tokenizer.chat_template and is_wrapper(self.config):
            tokenizer.chat_template = template_files.of_processor(self.tokenizer_from)
        if self.new_tokens:
            self.new_tokens.add_to(tokenizer)
        # Decoders come without a padding token, and their classifiers need one.
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        config = self._padded_config(head, tokenizer.pad_token_id or 0)
        limit = length_limit(config, head, tokenizer, sentences.max_length if sentences else None)
        if max_length and limit and max_length > limit:
            raise InputError(
                f"--max-length {max_length} is more than the {limit} that {self.name} takes."
            )
        if head.is_relevance and not max_length:
            saved = cross_encoder.saved_length(self.tokenizer_from)
            max_length = min(filter(None, (saved, limit)), default=None)
        if sentences and not max_length:
            max_length = min(filter(None, (sentences.max_length, limit)), default=None)
            for name in ("query_length", "document_length"):
                if (getattr(sentences, name) or 0) > (max_length or _LENGTH_IF_UNLIMITED):
                    raise InputError(
                        f"The {name} of {self.name} is more than its length for other texts. "
                        "Give one limit for them all with --max-length."
                    )
        return HubTokenizer(tokenizer, max_length or limit or _LENGTH_IF_UNLIMITED, limit)

    def _padded_config(self, head: Head, pad_token_id: int) -> Any:
        """A decoder's padding token is often its end token, whose embedding must go on training.

        transformers gives no gradient to the row of `pad_token_id`, so it is set only if needed.
        """
        config, is_decoder = self.config_for(head), not (self.is_encoder or self.is_encoder_decoder)
        padding = None if is_decoder and head.type != "SequenceClassification" else pad_token_id
        for part in (config.get_text_config(), config):
            if getattr(part, "pad_token_id", None) is None:
                part.pad_token_id = padding
            padding = part.pad_token_id
        return config

    def _prepare_pooling(self, config: Any, recipe: Recipe) -> None:
        if recipe.lora and mean_pooling.has_layer(self.config) > mean_pooling.has_layer(config):
            raise InputError(
                f"The last layer of {self.name} pools a row's tokens, and an adapter cannot take "
                "it away. Leave --lora out, or start from the model that it was trained from."
            )
        if recipe.fit_head:
            setattr(config, FITTED_MARK, True)
        if recipe.fit_head and not (recipe.lora or recipe.keeps_hidden_layer):
            mean_pooling.set_pooling(config, by_mean=recipe.mean_pooling)

    def spec(
        self, head: Head, tokenizer: Tokenizer, training: TrainingSetup | None
    ) -> HuggingFaceSpec:
        assert isinstance(tokenizer, HubTokenizer)
        config, files = self._padded_config(head, tokenizer.empty_id), {}
        sentences = self.sentence_settings if head == heads.EMBEDDING else None
        generates = head in (heads.CAUSAL_LM, heads.SEQ2SEQ_LM)
        generation_config = copy.deepcopy(self._generation_config) if generates else None
        if generates and training:
            if training.examples:
                self.check_generation()
            generation_settings.adapt(generation_config, config, training)
        if training:
            stock = tokenizer.tokenizer
            if _cuts_rows(head) and training.recipe.long != "end":
                # So that the saved tokenizer cuts a long text as training did.
                stock.truncation_side = "right"
                stock.init_kwargs.pop("truncation_side", None)
            if head == heads.RELEVANCE:
                # CrossEncoder takes its length from the tokenizer.
                stock.model_max_length = tokenizer.max_length
                cross_encoder.set_activation(config, self.score_activation)
            cuts_start = training.recipe.long == "end"
            files = tokenizer_files(tokenizer.tokenizer, self.tokenizer_from, cuts_start=cuts_start)
            files |= processor_files(config, self.base_name, stock.chat_template)
            if head.type == "SequenceClassification" and self.learnt_labels(head):
                length = tokenizer.max_length if head == heads.RELEVANCE else None
                files |= cross_encoder.files_of(self.tokenizer_from, length)
            if sentences:
                prompt = training.recipe.prompt_name or sentences.default_prompt_name
                to_save = replace(
                    sentences.limited_to(tokenizer.max_length), default_prompt_name=prompt
                )
                files |= files_of(to_save)
            if head.has_labels:
                config = with_labels(config, head.labels, head.problem_type)
            elif head == heads.SPANS:
                config = with_labels(config, ("start", "end"))
            if training.recipe.dropout is not None:
                set_dropout(config, training.recipe.dropout)
            self._prepare_pooling(config, training.recipe)
        quantize = bool(training and training.recipe.quantize)
        frozen_format = FrozenFormat.expected(config.dtype, self.quantization, quantize=quantize)
        resumed = Adapter.open(self.adapters_from / ADAPTER_FOLDER) if self.adapters_from else None
        added = None
        if training and training.recipe.lora and not resumed:
            added = AddedTokens.of(tokenizer.tokenizer, training.active_ids)
        return HuggingFaceSpec(
            name=self.folder,
            head=head,
            training=training,
            config=config,
            generation_config=generation_config,
            saved_head=self._head_in_files,
            pooling_in_files=mean_pooling.has_layer(self.config),
            sample=tokenizer.sample,
            max_length=tokenizer.max_length,
            files=files,
            sentence_settings=sentences,
            adapter=self.adapter,
            resumed_adapter=resumed,
            frozen_format=frozen_format,
            added_tokens=added,
            new_tokens=self.new_tokens,
        )
