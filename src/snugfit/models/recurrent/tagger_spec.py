"""A BiLSTM-CRF tagger: a new one over the embeddings that the user names, or a saved one."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

from snugfit.config.recipe import Recipe
from snugfit.data.chain import Chain
from snugfit.data.encoders.spelling import WholeWords
from snugfit.data.encoders.tokenizer import Tokenizer
from snugfit.errors import InputError
from snugfit.models.head import TOKEN_LABELS, Head
from snugfit.models.network import FastPaths, Network
from snugfit.models.recurrent.config import Config, Tensors
from snugfit.models.recurrent.embeddings.pooled_vectors import PooledVectors
from snugfit.models.recurrent.embeddings.stack import (
    MIN_FREE_DISK_BYTES,
    StackedEmbeddings,
    open_embedding,
)
from snugfit.models.recurrent.recipes import TAGGER
from snugfit.models.recurrent.spec import RecurrentModel, RecurrentSpec
from snugfit.models.recurrent.tagger import Tagger, TaggerNetwork
from snugfit.models.spec import Corpus, TrainingSetup
from snugfit.records.run_files import EMBEDDINGS_FOLDER, POOLED_VECTORS
from snugfit.system.disk import flush, stores_folder
from snugfit.system.units import show_size


@dataclass(frozen=True, kw_only=True)
class TaggerModel(RecurrentModel):
    options = ("hidden_size", "layers", "embeddings", "pool", "pool_capitalised")
    has_crf = True

    @classmethod
    def open(cls, name: str, config: Config | None, run_folder: Path | None) -> Self:
        head = config.head if config else None
        family = "bilstm-crf"
        return cls(name=name, family=family, saved_head=head, saved=config, run_folder=run_folder)

    def check_head(self, head: Head, task: str) -> None:
        if head.type != TOKEN_LABELS.type:
            raise InputError(f"bilstm-crf models tag words, and cannot do --task {task}.")

    def default_recipe(self, head: Head) -> Recipe:
        return TAGGER

    def check_recipe(self, recipe: Recipe) -> None:
        super().check_recipe(recipe)
        if not self.saved and not recipe.embeddings:
            raise InputError(
                "bilstm-crf needs --embeddings: a file of word vectors, a character model (from "
                "Flair, or from --model char-lstm) or a transformer. Repeat it to stack several."
            )

    def _fixed_options(self) -> dict[str, Any]:
        if not self.saved:
            return {}
        pooling = {"pool": self.saved.pool, "pool_capitalised": self.saved.pool_capitalised}
        return super()._fixed_options() | pooling | {"embeddings": ()}

    def tokenizer(
        self, head: Head, recipe: Recipe, max_length: int | None, corpus: Corpus | None = None
    ) -> Tokenizer:
        return WholeWords(max_length or recipe.max_length)

    def spec(
        self, head: Head, tokenizer: Tokenizer, training: TrainingSetup | None
    ) -> "TaggerSpec":
        recipe = training.recipe if training else TAGGER
        if config := self.saved:
            folder = (self.run_folder or Path(self.name)) / EMBEDDINGS_FOLDER
            if not folder.is_dir():
                raise InputError(f"{folder} is missing. Copy the model's whole folder.")
            names = [str(folder / str(index)) for index in range(config.embeddings)]
        else:
            names = list(recipe.embeddings)
            config = Config(self.family, "tag", self._new_sizes(recipe), embeddings=len(names))
            config = replace(config, pool=recipe.pool, pool_capitalised=recipe.pool_capitalised)
        stack = StackedEmbeddings(list(map(open_embedding, names)))
        if config.pool and not stack.contextual_width:
            raise InputError("--pool needs a character model or a transformer in --embeddings.")
        width = stack.width + stack.contextual_width * bool(config.pool)
        config = replace(config.with_head(head), input_size=width)
        return TaggerSpec(
            name=self.name, head=head, training=training, base=self, config=config, stack=stack
        )


@dataclass(frozen=True, kw_only=True)
class TaggerSpec(RecurrentSpec):
    stack: StackedEmbeddings

    @property
    def fixed_files(self) -> list[str]:
        return [EMBEDDINGS_FOLDER] + [POOLED_VECTORS] * bool(self.config.pool)

    def save_fixed_files(self, folder: Path) -> None:
        for index, embedding in enumerate(self.stack.embeddings):
            target = folder / EMBEDDINGS_FOLDER / str(index)
            shutil.rmtree(target, ignore_errors=True)
            target.mkdir(parents=True)
            embedding.save(target)
            for file in filter(Path.is_file, target.iterdir()):
                flush(file)

    def disk_warning(self, tokens: int) -> str | None:
        needed, folder = 2 * tokens * self.stack.contextual_width, stores_folder()
        available = max(shutil.disk_usage(folder).free - MIN_FREE_DISK_BYTES, 0)
        if needed <= min(available, MIN_FREE_DISK_BYTES):
            return None
        shortfall = f", but only {show_size(available)} fit. The rest is computed in every epoch"
        return (
            f"The frozen embeddings of these words take {show_size(needed)} in {folder}"
            f"{shortfall if needed > available else ''}."
        )

    def loading_bytes(self, weight_bytes: int) -> int:
        return super().loading_bytes(weight_bytes - self.stack.weight_bytes)

    def build(self, device: torch.device, dtype: torch.dtype, fast_paths: FastPaths) -> Network:
        # Loading may consume random numbers, which must not change the tagger's initial weights.
        with torch.random.fork_rng([]):
            self.stack.load(device, use_cache=self.training is not None)
        return super().build(device, dtype, fast_paths)

    def _module(self) -> torch.nn.Module:
        return Tagger(self.config, self.training.recipe.dropout if self.training else None)

    def _network(self, module: Any, *, has_weights: bool) -> Network:
        config, pool = self.config, None
        if config.pool and has_weights:
            saved = Path(self.name, POOLED_VECTORS) if self.base.saved else None
            trains = self.training is not None
            pool = PooledVectors(config.pool, config.pool_capitalised, saved, trains=trains)
        return TaggerNetwork(module, config, self.training, self.stack, pool)

    def _relabelled(self, saved: Tensors, new: Tensors, kept_rows: dict[int, int]) -> Tensors:
        """The head has a row per CRF state, not per label. Index -1 is the start and end state."""
        assert self.base.saved
        old_chain = Chain(self.base.saved.labels)
        states = Chain(self.config.labels).states_shared_with(old_chain, kept_rows)
        new_ids, old_ids = torch.tensor([*states, -1]), torch.tensor([*states.values(), -1])
        for key in ("head.weight", "head.bias"):
            new[key][new_ids[:-1]] = saved[key][old_ids[:-1]]
        key = "head.transitions"
        new[key][new_ids[:, None], new_ids] = saved[key][old_ids[:, None], old_ids]
        return {key: new[key] for key in ("head.weight", "head.bias", key)}
