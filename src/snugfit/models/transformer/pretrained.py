"""A model on the Hub or in a folder: its configuration, its tokenizer and its weights."""

import copy
import functools
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
import transformers

from snugfit.data.encoders.hub_tokens import HubTokens
from snugfit.data.labels import match_labels
from snugfit.disk import cache_folder, replacing, writing_to
from snugfit.errors import InputError
from snugfit.memory import host
from snugfit.memory.devices import reserve
from snugfit.models.hollow import lend_gradients, lend_weights, views_of_one_block
from snugfit.models.hub import load_tokenizer, loading_from, quiet
from snugfit.models.network import TASK_OF_KIND, Kind, Setup, Shortcuts, freeze
from snugfit.models.source import Corpus, Source
from snugfit.models.transformer.families import family_of
from snugfit.models.transformer.heads import label_axes, relabel
from snugfit.models.transformer.network import TransformerNetwork
from snugfit.models.transformer.weights import depths_of, take_off_file
from snugfit.recipe import Recipe

_HEADS = {"tag": "TokenClassification", "masked": "MaskedLM", "causal": "CausalLM"}
_PROBLEMS = {
    "classify": "single_label_classification",
    "multi-label": "multi_label_classification",
    "regress": "regression",
}


class Pretrained(Source):
    own_options = ("lora", "lora_alpha")
    takes_half_precision = True

    def __init__(
        self, name: str, *, files_from: Path | None = None, adapters_from: Path | None = None
    ) -> None:
        """`adapters_from` is the checkpoint of a LoRA run that started from this model."""
        self.name, self._adapters_from = name, adapters_from
        self._files_from = str(files_from or name)
        self._tokenizer_files: dict[str, bytes] = {}
        with loading_from(name):
            self.config: Any = transformers.AutoConfig.from_pretrained(
                name, trust_remote_code=False
            )
        self._stored_in_half = self.config.dtype in (torch.float16, torch.bfloat16)
        self.family, self.kind = self.config.model_type, self._saved_kind()
        self._saved = self.kind, self.labels, self.config.problem_type
        self._stops: list[int] = []

    @property
    def usual_recipe(self) -> Recipe:
        return replace(family_of(self.family).recipe, max_length=self.length_limit() or 512)

    def _saved_kind(self) -> Kind:
        architecture = (self.config.architectures or [""])[0]
        if architecture.endswith("ForTokenClassification"):
            return "tag"
        if architecture.endswith("ForMaskedLM"):
            return "masked"
        if architecture.endswith(("ForCausalLM", "LMHeadModel")):
            return "causal"
        if self.config.problem_type == _PROBLEMS["multi-label"]:
            return "multi-label"
        return "regress" if self.config.num_labels == 1 else "classify"

    def take_on(self, task: str) -> None:
        # BERT has a causal class too, which only a model that was made a decoder can use.
        decoder = self.kind == "causal" or getattr(self.config, "is_decoder", False)
        masked = type(self.config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not decoder
        self.kind = ("masked" if masked else "causal") if task == "lm" else cast(Kind, task)
        self.check_trained()

    def check_trained(self) -> None:
        task = TASK_OF_KIND[self.kind]
        in_halves = task == "lm" and self.config.is_encoder_decoder
        if in_halves or type(self.config) not in self._auto._model_mapping:
            example = "distilbert/distilgpt2" if task == "lm" else "distilbert/distilroberta-base"
            raise InputError(
                f"{self.name} is a {self.config.model_type} model, which cannot do --task {task}. "
                f"Choose one that can, such as {example}."
            )

    @property
    def _auto(self) -> Any:
        return getattr(
            transformers, f"AutoModelFor{_HEADS.get(self.kind, 'SequenceClassification')}"
        )

    @property
    def labels(self) -> list[str]:
        return [str(self.config.id2label[number]) for number in range(self.config.num_labels)]

    def set_labels(self, labels: list[str], *, several: bool = False) -> None:
        self.kind = "multi-label" if several else self.kind
        self.config.id2label = dict(enumerate(labels))
        self.config.label2id = {label: number for number, label in enumerate(labels)}
        self.config.problem_type = _PROBLEMS.get(self.kind)

    @property
    def head_labels(self) -> list[str]:
        kind, labels, _ = self._saved
        # A config has two labels even if the model has no head. If it does not name its class,
        # only loading tells, and the head is kept all the same.
        architecture = (self.config.architectures or [""])[0]
        named = labels != ["LABEL_0", "LABEL_1"]
        has_head = architecture.endswith("Classification") or (named and not architecture)
        return labels if has_head and TASK_OF_KIND[kind] == TASK_OF_KIND[self.kind] else []

    def _kept_rows(self) -> dict[int, int]:
        kind, labels, _ = self._saved
        if TASK_OF_KIND[kind] != TASK_OF_KIND[self.kind]:
            return {}
        return {0: 0} if kind == "regress" else match_labels(labels, self.labels)

    def stop_at(self, ids: Sequence[int]) -> None:
        self._stops = list(ids)

    def follow(self, recipe: Recipe) -> None:
        if recipe.dropout is None:
            return
        for name, value in self.config.to_dict().items():
            is_rate = name.endswith(("dropout", "dropout_prob", "dropout_rate", "pdrop"))
            if is_rate and isinstance(value, int | float) and not isinstance(value, bool):
                setattr(self.config, name, recipe.dropout)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        tokenizer = load_tokenizer(self._files_from)
        # Decoders come without a padding token, and their classifiers need one.
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        if getattr(self.config, "pad_token_id", None) is None:
            self.config.pad_token_id = tokenizer.pad_token_id or 0
        return tokenizer

    @property
    def chats(self) -> bool:
        return bool(self._tokenizer.chat_template)

    def tokens(self, max_length: int, corpus: Corpus | None = None) -> HubTokens:
        return HubTokens(self._tokenizer, max_length)

    def put_tokens_away(self, recipe: Recipe) -> None:
        tokenizer = vars(self).pop("_tokenizer")
        if recipe.long == "end":
            tokenizer.init_kwargs["truncation_side"] = tokenizer.truncation_side = "left"
        with writing_to(cache := cache_folder()), tempfile.TemporaryDirectory(dir=cache) as folder:
            tokenizer.save_pretrained(folder)
            files = filter(Path.is_file, Path(folder).iterdir())
            self._tokenizer_files = {file.name: file.read_bytes() for file in files}

    @property
    def own_files(self) -> list[str]:
        return list(self._tokenizer_files)

    def save_fixed_files(self, folder: Path) -> None:
        for name, content in self._tokenizer_files.items():
            with replacing(folder / name) as draft:
                draft.write_bytes(content)

    def length_limit(self) -> int | None:
        return self._length_limit

    @functools.cached_property
    def _length_limit(self) -> int | None:
        limits = [self._tokenizer.model_max_length]
        if positions := getattr(self.config, "max_position_embeddings", None):
            embeddings = getattr(self._empty_model().base_model, "embeddings", None)
            padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
            limits.append(positions if padding is None else positions - padding - 1)
        # A tokenizer without a limit gives 1e30, and XLNet gives -1.
        return min((int(limit) for limit in limits if 0 < limit < 1e9), default=None)

    def loading_bytes(self, weight_bytes: int) -> int:
        converting = weight_bytes // 2 if self._stored_in_half else 0
        return converting if host.CAN_DISCARD else weight_bytes

    def _config_with(self, labels: Sequence[str] | None) -> Any:
        config = copy.deepcopy(self.config)
        if labels is not None:
            config.problem_type, config.id2label = None, dict(enumerate(labels))
            config.label2id = {label: number for number, label in enumerate(labels)}
        return config

    def _empty_model(self, labels: Sequence[str] | None = None) -> Any:
        with quiet(), torch.device("meta"):
            config = self._config_with(labels)
            return self._auto.from_config(config, dtype=torch.float32, trust_remote_code=False)

    def _ready_to_train(self, model: Any, setup: Setup) -> None:
        if not setup.recipe:
            return
        freeze(depths_of(model).items(), setup.recipe.freeze)
        # Some heads have a rate that their configuration does not name.
        for module in model.modules() if setup.recipe.dropout is not None else ():
            if isinstance(module, torch.nn.Dropout):
                module.p = float(setup.recipe.dropout or 0)
        if setup.recipe.lora:
            # Late, since peft adds to every budget.
            from snugfit.models.transformer import lora

            lora.add_adapters(model, setup.recipe, self.kind, self.name)
            if self._adapters_from and model.device.type != "meta":
                lora.restore(model, self._adapters_from)

    def stand_in(
        self, device: torch.device, dtype: torch.dtype, setup: Setup, shortcuts: Shortcuts
    ) -> TransformerNetwork:
        model = self._empty_model()
        self._ready_to_train(model, setup)
        lend_weights(model, device)
        network = TransformerNetwork(model, self.kind, setup, shortcuts)
        matrices = (m.weight.numel() for m in model.modules() if isinstance(m, torch.nn.Linear))
        network.multiply_in(dtype)
        network.keep_half_copies(views_of_one_block(matrices, device))
        lend_gradients(network)
        return network

    def load(
        self, device: torch.device, dtype: torch.dtype, setup: Setup, shortcuts: Shortcuts
    ) -> TransformerNetwork:
        # Under LoRA a language model's head does not train, so it cannot be new.
        frozen = setup.recipe and setup.recipe.lora and self.kind in ("masked", "causal")
        model = self.stock_model(self._auto, device, new_head=bool(setup.recipe and not frozen))
        self._ready_to_train(model, setup)
        network = TransformerNetwork(model, self.kind, setup, shortcuts)
        network.prove_shortcuts(setup.max_length)
        network.multiply_in(dtype)
        return network

    def stock_model(self, auto: Any, device: torch.device, *, new_head: bool) -> Any:
        kind, saved_labels, _ = self._saved
        labelled = auto is self._auto and self.kind not in ("masked", "causal")
        same_head = TASK_OF_KIND[kind] == TASK_OF_KIND[self.kind] and saved_labels == self.labels
        architecture = (self.config.architectures or [""])[0]
        headless = hasattr(transformers, architecture) and not architecture.endswith(
            ("Classification", "MultipleChoice")
        )
        relabels = labelled and not same_head and not headless
        with loading_from(self.name):
            model, report = auto.from_pretrained(
                self.name,
                config=self._config_with(saved_labels if relabels else None),
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                # By default, a model on a GPU would download kernels from the Hub and run them.
                use_kernels=False,
                trust_remote_code=False,
            )
        # transformers fills in missing weights at random, which is right only for a new head.
        missing = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        if relabels:
            axes = label_axes(self._empty_model("ab"), self._empty_model("abc"))
            relabel(model, axes, self.config, self._kept_rows())
        if self._stops:
            own = model.generation_config.eos_token_id
            own = [own] if isinstance(own, int) else own or []
            if not set(self._stops) <= set(own):
                model.generation_config.eos_token_id = list(dict.fromkeys([*own, *self._stops]))
                # Or else transformers would derive it from config.json again as it saves.
                model.generation_config._from_model_config = False
        if new_head:
            body = "" if model.base_model is model else model.base_model_prefix + "."
            missing = {key for key in missing if key.startswith(body) and "pooler" not in key}
        if missing:
            remedy = "Check the model's files." if new_head else "Train it first: snugfit train."
            raise InputError(f"{self.name} has no weights that fit {min(missing)}. {remedy}")
        reserve(device, (parameter.nbytes for parameter in model.parameters()))
        take_off_file(model, device)
        return model.to(device)
