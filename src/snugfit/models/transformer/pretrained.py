"""A model on the Hub or in a folder: its configuration, its tokenizer and its weights."""

import copy
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import transformers

from snugfit.errors import InputError
from snugfit.memory import host
from snugfit.models.hub import loading_from, quiet
from snugfit.models.network import TASK_OF_KIND, Kind, Setup, Shortcuts, freeze
from snugfit.models.transformer.families import family_of
from snugfit.models.transformer.network import Allocate, TransformerNetwork
from snugfit.models.transformer.weights import depths_of

_COPY_NUMBERS = 2**21
_HEADS = {"tag": "TokenClassification", "masked": "MaskedLM", "causal": "CausalLM"}
_PROBLEMS = {
    "classify": "single_label_classification",
    "multi-label": "multi_label_classification",
    "regress": "regression",
}


class Pretrained:
    def __init__(self, name: str, *, adapters_from: Path | None = None) -> None:
        """`adapters_from` is the checkpoint of a LoRA run that started from this model."""
        self.name, self._adapters_from = name, adapters_from
        with loading_from(name):
            self.config: Any = transformers.AutoConfig.from_pretrained(
                name, trust_remote_code=False
            )
        self._stored_in_half = self.config.dtype in (torch.float16, torch.bfloat16)
        self.usual_recipe = family_of(self.config.model_type).recipe
        self.kind = self._saved_kind()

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
        """Settle the head for `task`. A classifier becomes multi-label in `set_labels`."""
        # BERT has a causal class too, which only a model that was made a decoder can use.
        decoder = self.kind == "causal" or getattr(self.config, "is_decoder", False)
        masked = type(self.config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not decoder
        self.kind = ("masked" if masked else "causal") if task == "lm" else cast(Kind, task)
        self.check_kind()

    def check_kind(self) -> None:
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

    def set_dropout(self, rate: float) -> None:
        for name, value in self.config.to_dict().items():
            is_rate = name.endswith(("dropout", "dropout_prob", "dropout_rate", "pdrop"))
            if is_rate and isinstance(value, int | float) and not isinstance(value, bool):
                setattr(self.config, name, rate)

    def agree_on_padding(self, tokenizer: Any) -> None:
        """Decoders come without a padding token, and their classifiers need one."""
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        if getattr(self.config, "pad_token_id", None) is None:
            self.config.pad_token_id = tokenizer.pad_token_id or 0

    def length_limit(self, tokenizer: Any) -> int | None:
        limits = [tokenizer.model_max_length]
        if positions := getattr(self.config, "max_position_embeddings", None):
            embeddings = getattr(self._empty_model().base_model, "embeddings", None)
            padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
            limits.append(positions if padding is None else positions - padding - 1)
        # A tokenizer without a limit gives 1e30, and XLNet gives -1.
        return min((int(limit) for limit in limits if 0 < limit < 1e9), default=None)

    def loading_bytes(self, weight_bytes: int) -> int:
        """What is held beside the weights while they are read."""
        converting = weight_bytes // 2 if self._stored_in_half else 0
        return converting if host.CAN_DISCARD else weight_bytes

    def _empty_model(self) -> Any:
        with quiet(), torch.device("meta"):
            config = copy.deepcopy(self.config)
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
        """A network that allocates as the real one does, but whose weights take no room.

        All its weights are views of one block of zeros, and all its gradients of another. So a
        job is planned, or refused, before a weight is read.
        """
        model = self._empty_model()
        self._ready_to_train(model, setup)

        def views_of_one_block(sizes: Iterable[int]) -> Allocate:
            # numpy's zeros are not resident until they are written to.
            zeros = np.zeros(max(sizes, default=0), dtype=np.float32)
            block = functools.cache(lambda: torch.from_numpy(zeros).to(device))
            return lambda shape, kind: block().view(kind)[: shape.numel()].view(shape)

        weights = views_of_one_block(parameter.numel() for parameter in model.parameters())
        for parameter in model.parameters():
            hollow = torch.nn.Parameter(
                weights(parameter.shape, torch.float32), parameter.requires_grad
            )
            torch.utils.swap_tensors(parameter, hollow)
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.zeros_like(buffer, device=device))
        network = TransformerNetwork(model, self.kind, setup, shortcuts)
        matrices = (m.weight.numel() for m in model.modules() if isinstance(m, torch.nn.Linear))
        network.multiply_in(dtype, views_of_one_block(matrices))
        gradients = views_of_one_block(weight.size for weight in network.weights)
        for weight in network.weights:
            weight.accumulate_in(gradients(torch.Size(weight.shape), torch.float32))
        return network

    def load(
        self, device: torch.device, dtype: torch.dtype, setup: Setup, shortcuts: Shortcuts
    ) -> TransformerNetwork:
        """The real network, without the shortcuts that fail to match the stock forward."""
        with loading_from(self.name):
            model, report = self._auto.from_pretrained(
                self.name,
                config=copy.deepcopy(self.config),
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                trust_remote_code=False,
            )
        self._check_complete(model, report, setup)
        for parameter in model.parameters():
            _take_off_file(parameter, device)
        self._ready_to_train(model.to(device), setup)
        network = TransformerNetwork(model, self.kind, setup, shortcuts)
        network.prove_shortcuts(setup.max_length)
        network.multiply_in(
            dtype, lambda shape, kind: torch.empty(shape, dtype=kind, device=device)
        )
        return network

    def _check_complete(self, model: Any, report: dict[str, Any], setup: Setup) -> None:
        """transformers fills in missing weights at random, which is right only for a new head."""
        missing = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        # Under LoRA a language model's head does not train, so it cannot be new.
        if setup.recipe and not (setup.recipe.lora and self.kind in ("masked", "causal")):
            body = model.base_model_prefix + "."
            missing = {key for key in missing if key.startswith(body) and "pooler" not in key}
        if missing:
            remedy = (
                "Check the model's files." if setup.recipe else "Train it first: snugfit train."
            )
            raise InputError(f"{self.name} has no weights that fit {min(missing)}. {remedy}")


def _take_off_file(parameter: torch.nn.Parameter, device: torch.device) -> None:
    """Copy a weight out of its mapped file, without ever holding the model twice.

    The file can then be replaced, and the weight's alignment, which can change a matrix
    product's rounding, no longer depends on the file that it came from.
    """
    source = parameter.detach().contiguous()
    target = torch.empty_like(source, device=device)
    parts = (tensor.view(-1).split(_COPY_NUMBERS) for tensor in (source, target))
    for old, new in zip(*parts, strict=True):
        new.copy_(old)
        host.discard(old.data_ptr(), old.nbytes)
    parameter.data = target
