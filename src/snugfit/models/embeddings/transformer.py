"""A frozen transformer's last layer, at each word's first token."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from snugfit.data.encoders.windows import Windows
from snugfit.data.encoders.words import WordEncoder
from snugfit.data.roles import Row
from snugfit.disk import share_weight_files
from snugfit.errors import InputError
from snugfit.memory.devices import Cpu
from snugfit.memory.pieces import Layout, Rung, split
from snugfit.models.embeddings.embedding import Embedding, Sentences, digest_of
from snugfit.models.hub import loading_from, quiet
from snugfit.models.transformer.pretrained import Pretrained

_MOST_TOKENS = 512


class TransformerStates(Embedding):
    def __init__(self, name: str) -> None:
        self._source = source = Pretrained(name)
        if source.config.is_encoder_decoder:
            raise InputError(f"--embeddings {name} is an encoder and a decoder. Choose an encoder.")
        self._tokens = tokens = source.tokens(
            min(source.length_limit() or _MOST_TOKENS, _MOST_TOKENS)
        )
        self._encoder = WordEncoder(tokens)
        self._windows = Windows(tokens.max_length, len(tokens.before), len(tokens.after))
        with loading_from(name), torch.device("meta"):
            empty = transformers.AutoModel.from_config(source.config, trust_remote_code=False)
        self.width = source.config.hidden_size
        self.weight_bytes = 4 * empty.num_parameters()
        scores = getattr(source.config, "num_attention_heads", 1) * _MOST_TOKENS
        self.working_bytes = 4 * _MOST_TOKENS * (24 * self.width + 3 * scores)

    def load(self, device: torch.device) -> None:
        model = self._source.stock_model(transformers.AutoModel, torch.device("cpu"), new_head=True)
        self.identity = digest_of(model, self._tokens.identity())
        self._model: Any = model.requires_grad_(False).eval().to(device)

    def save(self, folder: Path) -> None:
        with quiet():
            self._model.save_pretrained(folder)
            self._tokens.tokenizer.save_pretrained(folder)
        share_weight_files(folder)

    def embed(self, sentences: Sentences, out: np.ndarray) -> None:
        examples = self._encoder.encode([Row(0, 0, words=words) for words in sentences])
        windows = [
            window
            for example in examples
            for window in self._windows.over(np.array(example.ids), np.array(example.places))
        ]
        edges = np.cumsum([0, *(len(places) for _, places, _ in windows)])
        lengths = np.array([len(ids) for ids, _, _ in windows])
        for piece in split(lengths, Rung(_MOST_TOKENS), Layout(padded=True), Cpu()):
            rows = {"input_ids": [windows[row][0].tolist() for row in piece.rows]}
            with quiet():
                inputs = self._tokens.tokenizer.pad(
                    rows, return_attention_mask=True, padding_side="right", return_tensors="pt"
                )
            hidden = self._model(**inputs.to(self._model.device), return_dict=True)[0].cpu().numpy()
            for row, own in zip(piece.rows, hidden, strict=True):
                out[edges[row] : edges[row + 1]] = own[windows[row][1]]
