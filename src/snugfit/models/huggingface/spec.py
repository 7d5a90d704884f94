"""Loading a Hugging Face model with the head that a task needs."""

import copy
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import transformers

from snugfit.engine import host
from snugfit.engine.monitor import between_layers
from snugfit.engine.shared_weights import UNSHARED, SharedWeights
from snugfit.engine.weight import weight_of
from snugfit.errors import InputError
from snugfit.models.experts import matrices_in
from snugfit.models.head import CAUSAL_LM, EMBEDDING, Head
from snugfit.models.huggingface import lora, mean_pooling
from snugfit.models.huggingface.adapter import MERGE_IT, Adapter
from snugfit.models.huggingface.added_tokens import AddedTokens
from snugfit.models.huggingface.dropped_weights import keys_to_carry, refuse_misread
from snugfit.models.huggingface.embedding_network import EmbeddingNetwork
from snugfit.models.huggingface.frozen_format import FrozenFormat
from snugfit.models.huggingface.grown_tables import GrownTable, with_new_rows
from snugfit.models.huggingface.heads import (
    keep_outputs_in_fp32,
    label_axes,
    relabel,
    with_labels,
)
from snugfit.models.huggingface.hub import loading_from, quiet
from snugfit.models.huggingface.layout import Checkpoint, Layout
from snugfit.models.huggingface.matrices import find_matrices
from snugfit.models.huggingface.network import TransformerNetwork
from snugfit.models.huggingface.new_head import FITTED_MARK, hidden_layer, switch_off_dropout
from snugfit.models.huggingface.new_tokens import NewTokens
from snugfit.models.huggingface.pretrained import (
    Pretrained,
    is_matrix,
    open_pretrained,
    untie,
    untied_in_files,
    usually_untied,
)
from snugfit.models.huggingface.quantized.methods import decoded
from snugfit.models.huggingface.stock_forward import longest_to_batch
from snugfit.models.huggingface.token_rows import add_token_rows
from snugfit.models.huggingface.trained_weights import depths_of
from snugfit.models.huggingface.weight_files import (
    SavedTensor,
    find_weight_files,
    is_read_whole,
    open_tensors,
    read_whole,
)
from snugfit.models.huggingface.weights import TransformerWeights
from snugfit.models.huggingface.wrappers import generating_class, remove_towers
from snugfit.models.meta import give_zero_gradients, give_zero_weights, shared_zeros
from snugfit.models.network import FastPaths, freeze
from snugfit.models.sentences import SentenceSettings
from snugfit.models.spec import ModelSpec
from snugfit.records.run_files import ADAPTER_MODEL_CONFIG, CHECKPOINT_FOLDER
from snugfit.system.disk import replacing
from snugfit.system.units import MIB

# A tile or two, on their way from the file's dtype to another.
_LOADING_BYTES = 24 * MIB


def auto_class(head: Head, config: Any) -> Any:
    if head == CAUSAL_LM and (of_wrapper := generating_class(config)):
        return of_wrapper
    return getattr(transformers, "AutoModel" if head == EMBEDDING else f"AutoModelFor{head.type}")


def meta_model(head: Head, config: Any) -> Any:
    with quiet(), torch.device("meta"):
        build, config = auto_class(head, config).from_config, copy.deepcopy(config)
        try:
            model = build(config, dtype=torch.float32, trust_remote_code=False)
        except ImportError as error:
            # Gemma 3n's vision tower is timm's, and is built before it is removed.
            cause = " ".join(str(error).split())
            raise InputError(f"A {config.model_type} model needs a package: {cause}") from error
    with quiet():
        remove_towers(model)
    return model


def _refuse_missing(loaded: Pretrained, name: str, *, new_head: bool) -> None:
    """Only a `new_head` may be missing from the files."""
    model, missing = loaded.model, loaded.missing
    if new_head:
        body = "" if model.base_model is model else model.base_model_prefix + "."
        missing = {key for key in missing if key.startswith(body) and "pooler" not in key}
    if missing:
        remedy = "Check the model's files." if new_head else "Train it first: snugfit train."
        raise InputError(f"{name} has no weights that fit {min(missing)}. {remedy}")


def load_without_head(meta_model: Any, name: str) -> Any:
    """All of it in RAM, in fp32."""
    with loading_from(name):
        loaded = open_pretrained(meta_model, decoded(open_tensors(find_weight_files(name)), None))
    _refuse_missing(loaded, name, new_head=True)
    return loaded.in_ram()


@dataclass(frozen=True, kw_only=True)
class HuggingFaceSpec(ModelSpec):
    config: Any
    generation_config: Any
    """None unless the head generates text."""
    saved_head: Head | None
    """None if the files are known to hold no head for labels."""
    pooling_in_files: bool = False
    """Whether they hold a layer that pools. The config says whether this model has one."""
    sample: np.ndarray
    """The token ids of some text, with its special tokens."""
    max_length: int
    files: Mapping[str, bytes]
    """Those that training never changes."""
    sentence_settings: SentenceSettings | None
    adapter: Adapter | None
    """The LoRA adapter that `--model` names."""
    resumed_adapter: Adapter | None
    frozen_format: FrozenFormat
    added_tokens: AddedTokens | None = None
    """For a LoRA run that is new. One that is resumed trains the rows that its adapter has."""
    new_tokens: NewTokens | None = None
    untrained_tokens: tuple[int, ...] = ()
    whole_file_bytes: int = 0
    """The RAM for weights that cannot be read a part at a time."""
    carried_bytes: int = 0
    """Of the checkpoint's tensors that are saved beside the model's own."""
    untied: frozenset[str] | None = None
    """The matrices that the config wrongly calls tied, if the files contradict the usual guess."""
    places: Mapping[str, str] = field(default_factory=dict)
    half_copies: bool = False
    shared: SharedWeights = field(default_factory=SharedWeights)

    @property
    def _weights_from(self) -> str:
        return self.adapter.base_name if self.adapter else self.name

    @property
    def fixed_files(self) -> list[str]:
        return list(self.files)

    def save_fixed_files(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            with replacing(folder / name) as draft:
                draft.write_bytes(content)

    def with_files(self) -> Self:
        with loading_from(self._weights_from):
            files = find_weight_files(self._weights_from)
            whole = sum(file.stat().st_size for file in files if is_read_whole(file))
            model, untied = meta_model(self.head, self.config), None
            # Opening reads a file only in torch's oldest format, which no quantised model has.
            is_quantized = self.frozen_format.quantization and not self.frozen_format.quantizes
            saved = self._open(files) if is_quantized or not whole else {}
            checkpoint = Checkpoint(model, saved)
            tensors = checkpoint.tensors
            if tensors and (in_files := untied_in_files(model, tensors)) != usually_untied(model):
                untied = in_files
        matrices = [t for t in tensors.values() if is_matrix(t)]
        whole += checkpoint.whole_bytes
        tokens = self._untrained_tokens(model, matrices)
        # A run replaces its own checkpoints, which Windows forbids while they are open.
        lasting = files[0].suffix == ".safetensors" and CHECKPOINT_FOLDER not in files[0].parts
        found = self.frozen_format.with_files(saved.values(), checkpoint, lasting=lasting)
        facts: dict[str, Any] = {"frozen_format": found, "whole_file_bytes": whole}
        facts |= {"untied": untied, "untrained_tokens": tokens}
        facts["carried_bytes"] = checkpoint.extra_bytes(keys_to_carry(model, checkpoint.unused))
        is_same = all(getattr(self, name) == value for name, value in facts.items())
        return self if is_same else replace(self, **facts)

    def _untrained_tokens(self, model: Any, matrices: list[SavedTensor]) -> tuple[int, ...]:
        if not self.added_tokens:
            return ()
        shape = model.get_input_embeddings().weight.shape
        std = getattr(self.config.get_text_config(), "initializer_range", None) or 0.02
        ids = self.added_tokens.untrained((m for m in matrices if m.shape == shape), std)
        # An id beyond the table is refused when the network is built.
        new = {row for m in matrices if isinstance(m, GrownTable) for row in m.new_rows}
        new.update(self.new_tokens.spellings if self.new_tokens else ())
        return tuple(sorted({*new, *(token for token in ids if token < shape[0])}))

    def _open(self, files: list[Path]) -> dict[str, SavedTensor]:
        tensors = decoded(open_tensors(files), self.frozen_format.quantization)
        if mean_pooling.has_layer(self.config) != self.pooling_in_files:
            tensors = mean_pooling.tensors_for(self.config, tensors)
        new = self.new_tokens
        # An adapter may have rows for tokens that its base model lacks.
        if new or (self.adapter and self.adapter.settings.get("trainable_token_indices")):
            model = meta_model(self.head, self.config)
            tensors = with_new_rows(model, tensors, new.spellings if new else {})
        return tensors

    def with_places(
        self, places: Mapping[str, str], *, half_copies: bool, shared: SharedWeights = UNSHARED
    ) -> Self:
        return replace(self, places=places, half_copies=half_copies, shared=shared)

    def loading_bytes(self, weight_bytes: int) -> int:
        return self.whole_file_bytes + min(weight_bytes, _LOADING_BYTES)

    def build_without_weights(
        self, device: torch.device, dtype: torch.dtype, fast_paths: FastPaths
    ) -> TransformerNetwork:
        if quantization := self.frozen_format.quantization:
            quantization.import_library()
        model = meta_model(self.head, self.config)
        Layout(extra_bytes=self.carried_bytes).attach(model)
        untie(model, usually_untied(model) if self.untied is None else self.untied)
        self._prepare(model)
        matrices = find_matrices(model, self.frozen_format, training=bool(self.training))
        give_zero_weights(model, device, [matrix.parameter for matrix in matrices])
        weights = TransformerWeights(model, device, self.frozen_format)
        network = self._network(model, fast_paths, weights)
        if matrices:
            weights.find_streamable(matrices, network.trace_stock_forward)
        weights.multiply_in(dtype, network.lm_head)
        plain = (weight for module in model.modules() for weight in matrices_in(module))
        sizes = [weight.numel() for weight in plain if weight_of(weight).is_resident]
        weights.keep_half_copies(shared_zeros(sizes, device))
        give_zero_gradients(network)
        return network

    def build(
        self, device: torch.device, dtype: torch.dtype, fast_paths: FastPaths
    ) -> TransformerNetwork:
        self._check_resumed_base()
        model, sources, new_weights, _ = self._load()
        self._prepare(model)
        matrices = find_matrices(model, self.frozen_format, training=bool(self.training))
        streamable = [matrix for matrix in matrices if matrix.name in self.places]
        weights = TransformerWeights(model, device, self.frozen_format, streamable)
        upcast = self.half_copies and dtype == torch.float32 and not self.training
        weights.load(sources, self.places, self.shared, upcast=upcast)
        if adapter := self.resumed_adapter or self.adapter:
            with loading_from(str(adapter.folder)):
                lora.restore(model, adapter, heads=adapter is self.resumed_adapter)
        elif self.training and self.training.recipe.lora:
            lora.start(model)
        # No monitor watches these trial passes, and freed tiles would pile up in the heap.
        uses_tiles = not all(weight_of(matrix.parameter).is_resident for matrix in streamable)
        with between_layers(model, host.trim) if uses_tiles else nullcontext():
            network = self._network(model, fast_paths, weights)
            network.verify_fast_paths(self.max_length)
        weights.multiply_in(dtype, network.lm_head)
        if isinstance(network, EmbeddingNetwork):
            network.load_dense()
        # A head that reads the pooler is new whenever the pooler is.
        network.knows_task = all("pooler" in name for name in new_weights)
        return network

    def _check_resumed_base(self) -> None:
        """If `--model` was an unfinished run's adapter, it may have become a merged model since."""
        resumed = self.resumed_adapter
        is_recent = resumed and (resumed.folder / ADAPTER_MODEL_CONFIG).exists()
        if resumed and is_recent and resumed.base_name != self._weights_from:
            raise InputError(
                f"This run's adapter belongs to {resumed.base_name}, but {self.name} is now "
                "another model. Train on from the adapter: give the run's folder as --model, with "
                "another --out."
            )

    def _network(
        self, model: Any, fast_paths: FastPaths, weights: TransformerWeights
    ) -> TransformerNetwork:
        if self.max_length > longest_to_batch(model.config):
            fast_paths = fast_paths._replace(packed=False)
        arguments = model, self.head, self.sample, self.training, fast_paths, weights
        if self.sentence_settings:
            return EmbeddingNetwork(self.sentence_settings, *arguments)
        return TransformerNetwork(*arguments)

    def _load(self) -> Pretrained:
        """The model on the CPU, with its large matrices still in their files."""
        head, saved, training, name = self.head, self.saved_head, self.training, self._weights_from
        reusable = head.can_start_from(saved)
        relabelled = head.has_labels and head != saved
        # Load a head as it was saved, or transformers would reuse its rows by position.
        config = (
            with_labels(self.config, saved.labels or head.labels, saved.problem_type)
            if saved and relabelled
            else self.config
        )
        with loading_from(name):
            tensors = self._open(find_weight_files(name))
            loaded = open_pretrained(meta_model(head, config), tensors)
            if self.adapter:
                self._take_from_adapter(loaded, self.adapter)
        # Under LoRA a language model's head is frozen, so it cannot be new.
        new_head = bool(training and not (training.recipe.lora and head.is_lm))
        # An embedding model never runs its pooler, which many checkpoints lack.
        _refuse_missing(loaded, self.name, new_head=new_head or head == EMBEDDING)
        model, sources, missing, unexpected = loaded
        if training and not self.resumed_adapter:
            refuse_misread(model, unexpected, name)
        if training and not self.frozen_format.read_from_checkpoint:
            Layout.of(model).without_open_files().attach(model)
        if saved and relabelled:
            rows = head.rows_from(saved.labels) if reusable else {}
            axes = label_axes(*(meta_model(head, with_labels(config, ls)) for ls in ("ab", "abc")))
            for parameter in set(map(model.get_parameter, axes)) & sources.keys():
                parameter.data = read_whole(sources.pop(parameter))
            relabel(model, axes, head, rows)
            if len(rows) < self.config.num_labels:
                missing.update(axes)
        if self.generation_config:
            model.generation_config = self.generation_config
        return loaded

    def _take_from_adapter(self, loaded: Pretrained, adapter: Adapter) -> None:
        """Its whole weights, unless they are another task's head."""
        model = loaded.model
        whole, body = adapter.whole_weights(), model.base_model_prefix + "."
        is_same_lm = self.head.is_lm and self.saved_head == self.head
        # Only a head for labels is saved again with the adapter. Anything else would be lost.
        for name in whole:
            if is_same_lm or (name.startswith(body) and "pooler" not in name):
                raise InputError(
                    f"The adapter in {adapter.folder} also replaces {name}. {MERGE_IT}"
                )
        for name, parameter in model.named_parameters():
            if name in whole and whole[name].shape == parameter.shape:
                parameter.data = read_whole(whole.pop(name))
                loaded.sources.pop(parameter, None)
                loaded.missing.discard(name)
        if whole and not self.training:
            raise InputError(
                f"The adapter in {adapter.folder} has a head that does not fit "
                f"{adapter.base_name}: see {min(whole)}. {MERGE_IT}"
            )

    def _prepare(self, model: Any) -> None:
        """Freeze layers, set dropout and add adapters."""
        recipe = self.training.recipe if self.training else None
        if not self.head.is_lm:
            keep_outputs_in_fp32(model)
        if recipe:
            freeze(depths_of(model), recipe.freeze)
            if getattr(model.config, FITTED_MARK, False):
                switch_off_dropout(model)
            # Some heads have a dropout rate that their config does not name.
            for module in model.modules() if recipe.dropout is not None else ():
                if isinstance(module, torch.nn.Dropout):
                    module.p = float(recipe.dropout or 0)
            mean_pooling.freeze_layer(model)
        if self.adapter or (recipe and recipe.lora):
            saved = self.resumed_adapter or self.adapter
            with loading_from(self.name):
                lora.add_adapters(model, self.head, self._weights_from, recipe, saved)
                add_token_rows(model, self.untrained_tokens, saved)
            lora.check_token_rows(model)
        is_new = recipe and recipe.fit_head and not recipe.keeps_hidden_layer
        if is_new and (hidden := hidden_layer(model)):
            # It only standardises. Adam's steps on its zeros would soon undo that.
            hidden.requires_grad_(False)
