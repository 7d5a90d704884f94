"""A BiLSTM-CRF tagger: new, over the embeddings that the user names, or from its folder."""

import shutil
from pathlib import Path
from typing import Any

import torch

from snugfit.data.chain import Chain
from snugfit.data.encoders.spelling import WholeWords
from snugfit.data.encoders.tokens import Tokens
from snugfit.disk import flush, stores_folder
from snugfit.errors import InputError
from snugfit.models.embeddings.pool import POOL_FILE, Pool
from snugfit.models.embeddings.stack import LEFT_FREE_BYTES, Stack, open_embedding
from snugfit.models.network import EMBEDDINGS_FOLDER, Network, Setup, Shortcuts
from snugfit.models.recurrent.config import Config, Tensors
from snugfit.models.recurrent.recipes import TAGGER
from snugfit.models.recurrent.source import RecurrentSource
from snugfit.models.recurrent.tagger import Tagger, TaggerNetwork
from snugfit.models.source import Corpus
from snugfit.recipe import Recipe
from snugfit.units import show_size


class TaggerSource(RecurrentSource):
    own_options = ("hidden_size", "layers", "embeddings", "pool", "pool_capitalised")
    has_crf = True

    def __init__(self, name: str, config: Config | None, files_from: Path | None) -> None:
        own = config or Config(name, "tag", [])
        super().__init__(name, own, is_new=config is None, own_run=files_from is not None)
        self._files_from = files_from or Path(name)

    def take_on(self, task: str) -> None:
        if task != "tag":
            raise InputError(f"bilstm-crf models tag words, and cannot do --task {task}.")

    @property
    def usual_recipe(self) -> Recipe:
        return TAGGER

    def follow(self, recipe: Recipe) -> None:
        config = self._config
        config.sizes = self._sizes(recipe)
        if self._saved:
            pooling = {"pool": config.pool, "pool_capitalised": config.pool_capitalised}
            self._refuse_changes(recipe, embeddings=(), **pooling)
            own = self._files_from / EMBEDDINGS_FOLDER
            if not own.is_dir():
                raise InputError(f"{own} is missing. Copy the model's whole folder.")
            names = [str(own / str(number)) for number in range(config.embeddings)]
        else:
            names, config.embeddings = list(recipe.embeddings), len(recipe.embeddings)
            config.pool, config.pool_capitalised = recipe.pool, recipe.pool_capitalised
        if not names:
            raise InputError(
                "bilstm-crf needs --embeddings: a file of word vectors, a character model (from "
                "Flair, or from --model char-lstm) or a transformer. Repeat it to stack several."
            )
        self._stack = stack = Stack(list(map(open_embedding, names)))
        if config.pool and not stack.context_width:
            raise InputError("--pool needs a character model or a transformer in --embeddings.")
        config.input_size = stack.width + stack.context_width * bool(config.pool)

    def tokens(self, max_length: int, corpus: Corpus | None = None) -> Tokens:
        return WholeWords(max_length)

    def disk_warning(self, tokens: int) -> str | None:
        needed, folder = 2 * tokens * self._stack.context_width, stores_folder()
        room = max(shutil.disk_usage(folder).free - LEFT_FREE_BYTES, 0)
        if needed <= min(room, LEFT_FREE_BYTES):
            return None
        short = f", where {show_size(room)} can be spared. The rest is computed in every epoch"
        return (
            f"The frozen embeddings of these words take {show_size(needed)} in {folder}"
            f"{short if needed > room else ''}."
        )

    @property
    def own_files(self) -> list[str]:
        return [EMBEDDINGS_FOLDER] + [POOL_FILE] * bool(self._config.pool)

    def _relabelled(self, tensors: Tensors, new: Tensors, kept_rows: dict[int, int]) -> Tensors:
        """The head scores the chain's states, of which each kind of span has up to four."""
        assert self._saved
        chain, saved = Chain(self.labels), Chain(self._saved.labels)
        states = chain.states_shared_with(saved, kept_rows)
        ours, theirs = torch.tensor([*states, -1]), torch.tensor([*states.values(), -1])
        for key in ("head.weight", "head.bias"):
            new[key][ours[:-1]] = tensors[key][theirs[:-1]]
        moves = "head.transitions"
        new[moves][ours[:, None], ours] = tensors[moves][theirs[:, None], theirs]
        return {key: new[key] for key in ("head.weight", "head.bias", moves)}

    def save_fixed_files(self, folder: Path) -> None:
        for number, embedding in enumerate(self._stack.embeddings):
            own = folder / EMBEDDINGS_FOLDER / str(number)
            shutil.rmtree(own, ignore_errors=True)
            own.mkdir(parents=True)
            embedding.save(own)
            for file in filter(Path.is_file, own.iterdir()):
                flush(file)

    def loading_bytes(self, weight_bytes: int) -> int:
        return super().loading_bytes(weight_bytes - self._stack.weight_bytes)

    def load(
        self, device: torch.device, dtype: torch.dtype, setup: Setup, shortcuts: Shortcuts
    ) -> Network:
        # New weights follow from the seed, whatever loading the embeddings draws.
        with torch.random.fork_rng([]):
            self._stack.load(device, stores=setup.recipe is not None)
        return super().load(device, dtype, setup, shortcuts)

    def _model(self, recipe: Recipe | None) -> torch.nn.Module:
        return Tagger(self.config, recipe.dropout if recipe else None)

    def _network(self, model: Any, setup: Setup, *, hollow: bool) -> Network:
        config, pool = self.config, None
        if config.pool and not hollow:
            saved = Path(self.name, POOL_FILE) if self._saved else None
            pool = Pool(config.pool, config.pool_capitalised, saved, learns=bool(setup.recipe))
        return TaggerNetwork(model, config, setup, self._stack, pool)
