"""A model on the Hub or in a folder: its configuration, its tokenizer and its weights."""

import copy
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import transformers

from snugfit.errors import InputError
from snugfit.memory import host
from snugfit.models.hub import loading_from, quiet
from snugfit.models.transformer.families import family_of
from snugfit.models.transformer.network import Allocate, TransformerNetwork

_COPY_NUMBERS = 2**21


class Pretrained:
    def __init__(self, name: str) -> None:
        self.name = name
        with loading_from(name):
            self.config: Any = transformers.AutoConfig.from_pretrained(
                name, trust_remote_code=False
            )
        self._stored_in_half = self.config.dtype in (torch.float16, torch.bfloat16)
        self._auto = transformers.AutoModelForSequenceClassification
        if type(self.config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            raise InputError(
                f"{name} is a {self.config.model_type} model, which cannot classify text. "
                "Choose a text model, such as distilbert/distilroberta-base."
            )
        self.usual_recipe = family_of(self.config.model_type).recipe

    @property
    def labels(self) -> list[str]:
        return [str(self.config.id2label[number]) for number in range(self.config.num_labels)]

    def set_labels(self, labels: list[str]) -> None:
        self.config.id2label = dict(enumerate(labels))
        self.config.label2id = {label: number for number, label in enumerate(labels)}
        self.config.problem_type = "single_label_classification"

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

    def stand_in(self, device: torch.device, dtype: torch.dtype, **how: Any) -> TransformerNetwork:
        """A network that allocates as the real one does, but whose weights take no room.

        All its weights are views of one block of zeros, and all its gradients of another. So a
        job is planned, or refused, before a weight is read.
        """
        model = self._empty_model()

        def views_of_one_block(sizes: Iterable[int]) -> Allocate:
            # numpy's zeros are not resident until they are written to.
            zeros = np.zeros(max(sizes, default=0), dtype=np.float32)
            block = functools.cache(lambda: torch.from_numpy(zeros).to(device))
            return lambda shape, kind: block().view(kind)[: shape.numel()].view(shape)

        weights = views_of_one_block(parameter.numel() for parameter in model.parameters())
        for parameter in model.parameters():
            hollow = torch.nn.Parameter(weights(parameter.shape, torch.float32))
            torch.utils.swap_tensors(parameter, hollow)
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.zeros_like(buffer, device=device))
        network = TransformerNetwork(model, **how)
        matrices = (m.weight.numel() for m in model.modules() if isinstance(m, torch.nn.Linear))
        network.multiply_in(dtype, views_of_one_block(matrices))
        gradients = views_of_one_block(weight.size for weight in network.weights)
        for weight in network.weights:
            weight.accumulate_in(gradients(torch.Size(weight.shape), torch.float32))
        return network

    def load(
        self, device: torch.device, dtype: torch.dtype, *, max_length: int, **how: Any
    ) -> TransformerNetwork:
        """The real network. It is not packed if packing fails to match the stock forward."""
        with loading_from(self.name):
            model, report = self._auto.from_pretrained(
                self.name,
                config=copy.deepcopy(self.config),
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                trust_remote_code=False,
            )
        self._check_complete(model, report, training=how["active_ids"] is not None)
        for parameter in model.parameters():
            _take_off_file(parameter, device)
        network = TransformerNetwork(model.to(device), **how)
        network.packed = network.packed and network.packing_is_exact(max_length)
        network.multiply_in(
            dtype, lambda shape, kind: torch.empty(shape, dtype=kind, device=device)
        )
        return network

    def _check_complete(self, model: Any, report: dict[str, Any], *, training: bool) -> None:
        """transformers fills in missing weights at random, which is right only for a new head."""
        missing = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        if training:
            body = model.base_model_prefix + "."
            missing = {key for key in missing if key.startswith(body) and "pooler" not in key}
        if missing:
            remedy = "Check the model's files." if training else "Train it first: snugfit train."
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
