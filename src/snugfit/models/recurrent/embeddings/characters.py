"""A character language model's state at the space that it reads after each word."""

from pathlib import Path

import numpy as np
import torch

from snugfit.data.encoders.characters import Characters
from snugfit.engine.tensors import to_device
from snugfit.errors import InputError
from snugfit.models.recurrent.body import Body, DropoutRates
from snugfit.models.recurrent.cells import Lstm
from snugfit.models.recurrent.config import fill, save_model
from snugfit.models.recurrent.embeddings.embedding import FrozenEmbedding, Sentences, digest_of
from snugfit.models.recurrent.text_spec import TextModel
from snugfit.models.recurrent.vocabulary import save_vocabulary
from snugfit.units import MIB


class CharacterStates(FrozenEmbedding):
    def __init__(self, source: TextModel) -> None:
        if source.family != "char-lstm" or not source.vocabulary or not source.saved:
            raise InputError(
                f"--embeddings {source.name} must be word vectors, a transformer, or a character "
                "model that is already trained."
            )
        self._source, self._config, self._vocabulary = source, source.saved, source.vocabulary
        self._tokens, self.width = Characters(source.vocabulary, 2**30), self._config.output_size
        with torch.device("meta"):
            weights = sum(parameter.nbytes for parameter in self._model().parameters())
        # Their matrices are held a second time, packed.
        self.weight_bytes = 2 * weights + 16 * self._config.sizes[0] * self._config.vocabulary_size
        self.working_bytes = max(weights, 8 * MIB + 512 * 32 * sum(self._config.sizes))

    def _model(self) -> torch.nn.ModuleDict:
        return torch.nn.ModuleDict({"body": Body(self._config, DropoutRates())})

    def load(self, device: torch.device) -> None:
        self._module = self._model().requires_grad_(False).eval()
        fill(self._module, self._source.read_tensors(), self._source.name, new_head=False)
        self.identity = digest_of(self._module, self._config, self._vocabulary)
        body = self._module.to(device)["body"]
        assert isinstance(body, Body)
        self._body, self._cells = body, [cell for cell in body.cells if isinstance(cell, Lstm)]
        body.draw()
        # The first layer's share of the gates depends on the character alone.
        self._gates = self._cells[0].from_inputs(body.embedding.weight)

    def save(self, folder: Path) -> None:
        save_model(folder, self._config, self._module.state_dict())
        save_vocabulary(self._vocabulary, folder)

    def embed(self, sentences: Sentences, out: np.ndarray) -> None:
        """Only the running state is held, so a word of any length takes no more room."""
        way, opening = -1 if self._config.backward else 1, self._tokens.before
        texts = [" ".join(words)[::way] + " " for words in sentences]
        order = np.argsort([-len(text) for text in texts], kind="stable")
        rows = [np.array(opening + self._tokens.encode([texts[row]])[0], np.int32) for row in order]
        lengths, ids = np.array([len(row) for row in rows]), np.concatenate(rows)
        starts = np.cumsum(lengths) - lengths

        ends = (np.cumsum([len(word) + 1 for word in words[::way]])[::way] for words in sentences)
        tick_of_word = np.concatenate(list(ends)) + len(opening) - 1
        row_of_word = np.repeat(np.argsort(order), [len(words) for words in sentences])
        by_tick = np.argsort(tick_of_word, kind="stable")
        state, done = self._body.first_state(len(rows)), 0
        for tick in range(lengths[0]):
            running = np.count_nonzero(lengths > tick)
            output = self._read(ids[starts[:running] + tick], state)
            words = by_tick[done : np.searchsorted(tick_of_word, tick, "right", by_tick)]
            if len(words):
                vectors, narrow = output[row_of_word[words]], self._body.projection
                out[words] = (narrow(vectors) if narrow else vectors).cpu().numpy()
                done += len(words)

    def _read(self, ids: np.ndarray, state: list[list[torch.Tensor]]) -> torch.Tensor:
        gates = self._gates.index_select(0, to_device(self._gates.device, ids))
        for number, (cell, own) in enumerate(zip(self._cells, state, strict=True)):
            own[:] = [part[: len(ids)] for part in own]
            cell.tick(cell.from_inputs(state[number - 1][0]) if number else gates, own, *own)
        return state[-1][0]
