"""A folder that holds a LoRA adapter in peft's format, and names the model that it belongs to."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import transformers

from snugfit.errors import InputError, listing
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
PEFT_VERSION = "0.22.0"
"""The release of peft whose files snugfit's are like."""
# Earlier releases swapped the sides of some experts' factors, which a square matrix would hide.
_EXPERTS_SINCE = (0, 20)
MERGE_IT = "Merge it into its model with peft's merge_and_unload(), and name the merged folder."
_SUPPORTED = {
    *("r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "fan_in_fan_out", "task_type", "base_model_name_or_path"),
    *("peft_version", "auto_mapping", "inference_mode", "runtime_config"),
    *("trainable_token_indices", "use_dora", "target_parameters"),
    *("ensure_weight_tying", "target_modules_to_tie"),
    # These matter only to a variant or an initialisation that another setting switches on.
    *("megatron_core", "qalora_group_size", "loftq_config", "eva_config"),
}
# The other initialisations have changed the base model's weights.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


def _is_supported(name: str, value: Any) -> bool:
    """peft writes a setting for each variant of LoRA that it has, so any other must be off."""
    match name:
        case "peft_type":
            return value == "LORA"
        case "init_lora_weights":
            return value in _PLAIN_INITIALISATIONS
        case "bias":
            return value == "none"
        case "revision":
            return value in (None, "main")
    return name in _SUPPORTED or value in (None, False, [])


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
        given = ({"peft_type": None} | settings).items()
        if unknown := [name for name, value in given if not _is_supported(name, value)]:
            raise InputError(
                f"The adapter in {folder} is not LoRA or DoRA on a model's main revision: see "
                f"{listing(unknown)} in its {ADAPTER_CONFIG}. {MERGE_IT}"
            )
        version = tuple(map(int, re.findall(r"\d+", str(settings.get("peft_version")))))
        if settings.get("target_parameters") and version < _EXPERTS_SINCE:
            raise InputError(
                f"The adapter in {folder} has target_parameters from a peft before 0.20, which "
                f"laid them out differently. Use the peft that wrote it. {MERGE_IT}"
            )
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
