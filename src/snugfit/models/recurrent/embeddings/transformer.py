"""A frozen transformer's last layer, at each word's first token."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from snugfit.config.recipe import Recipe
from snugfit.data.encoders.windows import Windows
from snugfit.data.encoders.words import WordEncoder
from snugfit.data.row import Row
from snugfit.engine.devices import Cpu
from snugfit.engine.microbatch import MemorySettings, split
from snugfit.engine.profile import RowLayout
from snugfit.errors import InputError
from snugfit.models.head import EMBEDDING, TOKEN_LABELS
from snugfit.models.huggingface.base_model import HuggingFaceModel
from snugfit.models.huggingface.hub import loading_from, quiet
from snugfit.models.huggingface.spec import load_without_head
from snugfit.models.huggingface.stock_forward import Padding
from snugfit.models.huggingface.trials import padding_of
from snugfit.models.recurrent.embeddings.embedding import FrozenEmbedding, Sentences, model_digest
from snugfit.system.disk import share_weight_files

_MAX_TOKENS = 512


class TransformerEmbedding(FrozenEmbedding):
    def __init__(self, name: str) -> None:
        self._source = source = HuggingFaceModel.open(name)
        if source.config.is_encoder_decoder:
            raise InputError(f"--embeddings {name} is an encoder and a decoder. Choose an encoder.")
        if source.adapter or source.quantization:
            raise InputError(
                f"--embeddings {name} is an adapter or is quantised. Name a whole model."
            )
        tokens = source.tokenizer(source.saved_head, Recipe(), None)
        self._tokens = tokens = tokens.limited_to(min(tokens.max_length, _MAX_TOKENS))
        self._encoder = WordEncoder(tokens)
        self._windows = Windows(tokens.max_length, len(tokens.before), len(tokens.after))
        config = source.config_for(TOKEN_LABELS)
        with loading_from(name), torch.device("meta"):
            meta_model = transformers.AutoModel.from_config(config, trust_remote_code=False)
        self._meta_model, self.width = meta_model, source.config.get_text_config().hidden_size
        self.weight_bytes = 4 * meta_model.num_parameters()
        scores = getattr(source.config, "num_attention_heads", 1) * _MAX_TOKENS
        self.working_bytes = 4 * _MAX_TOKENS * (24 * self.width + 3 * scores)

    def load(self, device: torch.device) -> None:
        source = self._source
        model = load_without_head(self._meta_model, source.folder)
        self.identity = model_digest(model, self._tokens.identity())
        self._model: Any = model.requires_grad_(False).eval().to(device)
        padding = padding_of(self._model, EMBEDDING, self._tokens.sample, self._tokens.max_length)
        # A model that sees its padding gets one window at a time.
        self._settings = MemorySettings(_MAX_TOKENS if padding is Padding.RIGHT else 1)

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
            for window in self._windows.over(np.array(example.ids), np.array(example.positions))
        ]
        offsets = np.cumsum([0, *(len(positions) for _, positions, _ in windows)])
        lengths = np.array([len(ids) for ids, _, _ in windows])
        for micro_batch in split(lengths, self._settings, RowLayout(padded=True), Cpu()):
            rows = {"input_ids": [windows[row][0].tolist() for row in micro_batch.rows]}
            with quiet():
                inputs = self._tokens.tokenizer.pad(
                    rows, return_attention_mask=True, padding_side="right", return_tensors="pt"
                )
            hidden = self._model(**inputs.to(self._model.device), return_dict=True)[0].cpu().numpy()
            for row, states in zip(micro_batch.rows, hidden, strict=True):
                out[offsets[row] : offsets[row + 1]] = states[windows[row][1]]
