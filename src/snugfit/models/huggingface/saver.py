"""Saving a transformer as a stock model, or as an adapter that peft loads."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from snugfit.models.huggingface import lora, lora_merge
from snugfit.models.huggingface.adapter import Adapter
from snugfit.models.huggingface.hub import quiet
from snugfit.models.huggingface.layout import Layout
from snugfit.models.huggingface.pretrained import save_pretrained
from snugfit.models.huggingface.weights import TransformerWeights
from snugfit.models.saver import Saver


class TransformerSaver(Saver):
    def __init__(self, model: Any, weights: TransformerWeights) -> None:
        self._model, self._weights, self._format = model, weights, weights.frozen_format
        self._has_adapter = hasattr(model, "adapter_config")

    def save(self, folder: Path) -> None:
        with quiet():
            if not self._has_adapter:
                save_pretrained(self._model, folder, self._model.state_dict(keep_vars=True))
                return
            lora.save_adapter(self._model, folder, self._format.quantization_config)

    def saved_bytes(self, *, merged: bool = False) -> int:
        if self._has_adapter and not merged:
            return sum(4 * weight.size for weight in self._weights.trained)
        # Whether a merged model can be in half precision is known only after training.
        numel = sum(parameter.numel() for parameter in self._model.parameters())
        return 4 * numel + Layout.of(self._model).extra_bytes

    def load_adapter(self, folder: Path) -> None:
        adapter = Adapter.open(folder)
        assert adapter
        lora.restore(self._model, adapter, heads=True)

    def without_adapter(self) -> AbstractContextManager[None]:
        return lora.disabled(self._model)

    def save_merged(self, folder: Path) -> None:
        with quiet():
            lora_merge.save_merged(self._model, folder, self._format.merged_dtype)
