"""Flair's embedding: a character language model's state at the space after each word."""

from pathlib import Path

import numpy as np
import torch

from snugfit.data.encoders.characters import Characters
from snugfit.engine.tensors import to_device
from snugfit.errors import InputError
from snugfit.models.recurrent.body import Body, DropoutRates
from snugfit.models.recurrent.cells import Lstm
from snugfit.models.recurrent.config import load_weights, save_model
from snugfit.models.recurrent.embeddings.embedding import FrozenEmbedding, Sentences, model_digest
from snugfit.models.recurrent.text_spec import TextModel
from snugfit.models.recurrent.vocabulary import save_vocabulary
from snugfit.system.units import MIB


class CharacterEmbedding(FrozenEmbedding):
    def __init__(self, source: TextModel) -> None:
        if source.family != "char-lstm" or not source.vocabulary or not source.saved:
            raise InputError(
                f"--embeddings {source.name} must be word vectors, a transformer, or a character "
                "model that is already trained."
            )
        self._source, self._config, self._vocabulary = source, source.saved, source.vocabulary
        self._tokenizer = Characters(source.vocabulary, 2**30)
        self.width = self._config.output_size
        with torch.device("meta"):
            weights = sum(parameter.nbytes for parameter in self._model().parameters())
        # The weights count twice because of oneDNN's packed copies. The last term is `_gates`.
        self.weight_bytes = 2 * weights + 16 * self._config.sizes[0] * self._config.vocabulary_size
        self.working_bytes = max(weights, 8 * MIB + 512 * 32 * sum(self._config.sizes))

    def _model(self) -> torch.nn.ModuleDict:
        return torch.nn.ModuleDict({"body": Body(self._config, DropoutRates())})

    def load(self, device: torch.device) -> None:
        self._module = self._model().requires_grad_(False).eval()
        load_weights(self._module, self._source.read_tensors(), self._source.name, new_head=False)
        self.identity = model_digest(self._module, self._config, self._vocabulary)
        body = self._module.to(device)["body"]
        assert isinstance(body, Body)
        self._body, self._cells = body, [cell for cell in body.cells if isinstance(cell, Lstm)]
        body.prepare_step()
        # The first layer's input term depends only on the character: [vocabulary, 4 * size].
        self._gates = self._cells[0].project_input(body.embedding.weight)

    def save(self, folder: Path) -> None:
        save_model(folder, self._config, self._module.state_dict())
        save_vocabulary(self._vocabulary, folder)

    def embed(self, sentences: Sentences, out: np.ndarray) -> None:
        """Keeps only the current state, so activation memory does not grow with a word's length."""
        stride, prefix = -1 if self._config.backward else 1, self._tokenizer.before
        texts = [" ".join(words)[::stride] + " " for words in sentences]
        order = np.argsort([-len(text) for text in texts], kind="stable")
        rows = [np.array(prefix + self._tokenizer.encode([texts[i]])[0], np.int32) for i in order]
        lengths, ids = np.array([len(row) for row in rows]), np.concatenate(rows)
        starts = np.cumsum(lengths) - lengths
        # For each word: the time step and the row at which the model reads the space after it.
        ends = (np.cumsum([len(w) + 1 for w in words[::stride]])[::stride] for words in sentences)
        step_of_word = np.concatenate(list(ends)) + len(prefix) - 1
        row_of_word = np.repeat(np.argsort(order), [len(words) for words in sentences])
        by_step = np.argsort(step_of_word, kind="stable")
        state, done = self._body.initial_state(len(rows)), 0
        for step in range(lengths[0]):
            active_rows = np.count_nonzero(lengths > step)
            output = self._time_step(ids[starts[:active_rows] + step], state)
            words = by_step[done : np.searchsorted(step_of_word, step, "right", by_step)]
            if len(words):
                vectors, project = output[row_of_word[words]], self._body.projection
                out[words] = (project(vectors) if project else vectors).cpu().numpy()
                done += len(words)

    def _time_step(self, ids: np.ndarray, state: list[list[torch.Tensor]]) -> torch.Tensor:
        gates = self._gates.index_select(0, to_device(self._gates.device, ids))
        for layer, (cell, hx) in enumerate(zip(self._cells, state, strict=True)):
            hx[:] = [part[: len(ids)] for part in hx]
            cell.time_step(cell.project_input(state[layer - 1][0]) if layer else gates, hx, hx)
        return state[-1][0]
