"""A folder that holds a LoRA adapter in peft's format, and names the model that it belongs to."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import transformers

from snugfit.errors import InputError
from snugfit.models.huggingface.weight_files import SavedTensor, open_tensors
from snugfit.records.run_files import (
    ADAPTER_CONFIG,
    ADAPTER_FOLDER,
    ADAPTER_MODEL_CONFIG,
    ADAPTER_WEIGHTS,
    holds_a_run,
)

KEY_PREFIX = "base_model.model."
"""In peft's files, every key starts with this."""
TOKEN_ROWS_SUFFIX = ".token_adapter.trainable_tokens_delta"
TASK_TYPES = {
    "CausalLM": "CAUSAL_LM",
    "SequenceClassification": "SEQ_CLS",
    "TokenClassification": "TOKEN_CLS",
    "QuestionAnswering": "QUESTION_ANS",
    "Seq2SeqLM": "SEQ_2_SEQ_LM",
    "Embedding": "FEATURE_EXTRACTION",
}
MERGE_IT = "Merge it into its model with peft's merge_and_unload(), and name the merged folder."
# These compute more than B·A, or have changed the base model's weights.
_UNSUPPORTED = (
    *("use_dora", "lora_bias", "layer_replication", "target_parameters", "use_qalora"),
    "alora_invocation_tokens",
)
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class Adapter:
    folder: Path
    settings: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> Self | None:
        """None if the folder holds no adapter."""
        if not (folder / ADAPTER_CONFIG).is_file():
            return None
        settings = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        plain = settings.get("init_lora_weights", True) in _PLAIN_INITIALISATIONS
        plain = plain and settings.get("bias", "none") == "none"
        if settings.get("peft_type") != "LORA" or any(map(settings.get, _UNSUPPORTED)) or not plain:
            raise InputError(f"The adapter in {folder} is not plain LoRA. {MERGE_IT}")
        if not settings.get("base_model_name_or_path"):
            raise InputError(f"{folder / ADAPTER_CONFIG} does not name its base model.")
        return cls(folder, settings)

    @property
    def base_name(self) -> str:
        return self.settings["base_model_name_or_path"]

    @property
    def _is_in_a_run(self) -> bool:
        return self.folder.name == ADAPTER_FOLDER and holds_a_run(self.folder.parent)

    def tensors(self) -> dict[str, SavedTensor]:
        """By their names in the model."""
        paths = (self.folder / name for name in (ADAPTER_WEIGHTS, "adapter_model.bin"))
        path = next((path for path in paths if path.exists()), self.folder / ADAPTER_WEIGHTS)
        return {key.removeprefix(KEY_PREFIX): saved for key, saved in open_tensors([path]).items()}

    def whole_weights(self) -> dict[str, SavedTensor]:
        """Those that replace the base model's, such as a classifier's head."""
        return {
            key: saved
            for key, saved in self.tensors().items()
            if ".lora_" not in key and not key.endswith(TOKEN_ROWS_SUFFIX)
        }

    def model_config(self) -> Any:
        """peft does not store a head's labels, so snugfit saves the model's config beside it."""
        saved = self.folder / ADAPTER_MODEL_CONFIG
        if not saved.is_file() and self._is_in_a_run:
            # The first release did not, but it always had the merged model one level up.
            saved = self.folder.parent / "config.json"
        name = str(saved) if saved.is_file() else self.base_name
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        heads = {task: head for head, task in TASK_TYPES.items()}
        if saved.is_file() or not (head := heads.get(self.settings.get("task_type") or "")):
            return config
        names = {"Seq2SeqLM": "ConditionalGeneration", "Embedding": "Model"}
        config.architectures = [f"AdaptedFor{names.get(head, head)}"]
        sizes = [t.shape[0] for t in self.whole_weights().values() if len(t.shape) == 2]
        if head.endswith("Classification") and sizes and min(sizes) != config.num_labels:
            config.num_labels = min(sizes)
        return config

    def tokenizer_folder(self) -> str:
        """In a run's folder, the tokenizer lies one level above `adapter/`."""
        folders = [self.folder, self.folder.parent] if self._is_in_a_run else [self.folder]
        found = (folder for folder in folders if (folder / "tokenizer_config.json").is_file())
        return str(next(found, self.base_name))
