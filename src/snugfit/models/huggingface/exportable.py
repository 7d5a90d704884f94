"""A stock model as a function of padded tensors alone, which is what an ONNX graph can hold."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from snugfit.data.encoders.tokenizer import SAMPLE
from snugfit.errors import InputError
from snugfit.models.head import EMBEDDING, SPANS
from snugfit.models.huggingface.base_model import HuggingFaceModel
from snugfit.models.huggingface.dense import DenseModules
from snugfit.models.huggingface.hub import loading_from
from snugfit.models.huggingface.pretrained import open_pretrained
from snugfit.models.huggingface.spec import meta_model
from snugfit.models.huggingface.stock_forward import Padding
from snugfit.models.huggingface.trials import padding_of
from snugfit.models.huggingface.weight_files import find_weight_files, open_tensors


class Exportable(torch.nn.Module):
    def __init__(self, base: HuggingFaceModel, tokenizer: Any) -> None:
        super().__init__()
        self._head, self.per_token = base.saved_head, base.saved_head.per_token
        self._sentences = base.sentence_settings if self._head == EMBEDDING else None
        if (
            self._sentences
            and not self._sentences.include_prompt
            and any(self._sentences.prompts.values())
        ):
            raise InputError(
                f"{base.name} leaves its prompt out of the pooling, which cannot be exported."
            )
        model = meta_model(self._head, base.config_for(self._head))
        if any(name.endswith(".experts") for name, _ in model.named_modules()):
            raise InputError(
                f"{base.name} is a mixture of experts. Its router chooses what runs for each "
                "token, which one ONNX graph cannot. Serve it with transformers or snugfit.load."
            )
        with loading_from(base.name):
            loaded = open_pretrained(model, open_tensors(find_weight_files(base.folder)))
        if missing := [key for key in loaded.missing if not (self._sentences and "pooler" in key)]:
            raise InputError(
                f"{base.name} has no weights for {min(missing)}. Train it first: snugfit train."
            )
        self.model = loaded.in_ram()
        self.model.config.use_cache = self.model.config.get_text_config().use_cache = False
        if sentences := self._sentences:
            self.dense = DenseModules(sentences.dense)
            self.dense.load(sentences.dense_from, self.model.device)
        sample = np.array(tokenizer(SAMPLE)["input_ids"])
        self.padding = padding_of(self.model.eval(), self._head, sample, tokenizer.model_max_length)
        side = "left" if self.padding is Padding.LEFT else "right"
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = side
        names = ("input_ids", "attention_mask", "token_type_ids")
        self.inputs = [name for name in names if name in tokenizer("a", "b")]
        by_head = {SPANS: ["start_logits", "end_logits"], EMBEDDING: ["sentence_embedding"]}
        self.outputs = by_head.get(self._head, ["logits"])
        self.activation = base.score_activation if self._head.is_relevance else None
        self.eval()

    def about(self) -> dict[str, Any]:
        about: dict[str, Any] = {"inputs": self.inputs, "outputs": self.outputs}
        about["padding"] = self.padding.name.lower()
        if sentences := self._sentences:
            about |= {"prompts": dict(sentences.prompts), "lower_case": sentences.lower_case}
            about["default_prompt_name"] = sentences.default_prompt_name
            for name in ("similarity", "normalize", "query_length", "document_length"):
                about[name] = getattr(sentences, name)
        if self.activation:
            about["activation"] = self.activation.lower()
        labels = list(self._head.labels)
        if self._head.is_binary:
            return about | {"labels": labels[1:], "binary_labels": labels}
        return about | {"labels": labels}

    def forward(self, tensors: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        inputs = dict(zip(self.inputs, tensors, strict=True))
        output = self.model(**inputs, return_dict=True)
        if not (settings := self._sentences):
            return tuple(output[name] for name in self.outputs)
        hidden, mask = output.last_hidden_state, inputs["attention_mask"]
        vectors = torch.cat([_pool(hidden, mask, mode) for mode in settings.pooling_modes], dim=1)
        vectors = self.dense(vectors)
        return (
            (F.normalize(vectors) if settings.normalize else vectors)[:, : settings.truncate_dim],
        )


def _pool(hidden: torch.Tensor, mask: torch.Tensor, mode: str) -> torch.Tensor:
    """Rows are padded on the right."""
    weights = mask[..., None].to(hidden.dtype)
    if mode == "cls":
        return hidden[:, 0]
    if mode == "max":
        return hidden.masked_fill(weights == 0, torch.finfo(hidden.dtype).min).amax(1)
    if mode == "lasttoken":
        weights = weights * (weights.cumsum(1) == weights.sum(1, keepdim=True))
    if mode == "weightedmean":
        weights = weights * weights.cumsum(1)
    total = weights.sum(1)
    return (hidden * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
