"""The form in which a model's frozen matrices are kept. Whatever trains is in fp32."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from snugfit.models.huggingface.layout import Checkpoint
from snugfit.models.huggingface.pretrained import is_matrix
from snugfit.models.huggingface.quantized.bnb import NF4, BitsAndBytes
from snugfit.models.huggingface.quantized.encoding import Encoding, Quantization, QuantizedTensor
from snugfit.models.huggingface.quantized.stored import EncodedRows
from snugfit.models.huggingface.weight_files import SavedTensor


def _half_or_fp32(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    found = set(dtypes)
    return found.pop() if found in ({torch.float16}, {torch.bfloat16}) else torch.float32


@dataclass(frozen=True, kw_only=True)
class FrozenFormat:
    dtype: torch.dtype = torch.float32
    """Of the matrices that are not kept quantised."""
    merged_dtype: torch.dtype = torch.float32
    """The narrowest that holds all the checkpoint's matrices, once they are decoded."""
    quantization: Quantization | None = None
    quantizes: bool = False
    """Whether the checkpoint is plain, and its matrices are quantised as they load."""
    encodings: Mapping[str, Encoding] | None = None
    """Those that a quantised checkpoint has, by parameter name, once its files have been seen."""
    read_from_checkpoint: bool = True
    """Whether one that is on disk is read from the checkpoint, and not from a copy."""

    @classmethod
    def expected(cls, dtype: Any, quantization: Quantization | None, *, quantize: bool) -> Self:
        """From the config's `dtype`. `with_files` corrects it if the config is wrong."""
        # gpt-oss's config names no dtype, and nobody publishes the rest of such a model in fp32.
        dtype = _half_or_fp32([dtype or (torch.bfloat16 if quantization else torch.float32)])
        if quantize and not quantization:
            return cls(dtype=dtype, merged_dtype=dtype, quantization=NF4, quantizes=True)
        return cls(dtype=dtype, merged_dtype=dtype, quantization=quantization)

    def with_files(
        self, files: Collection[SavedTensor], checkpoint: Checkpoint, *, lasting: bool
    ) -> Self:
        tensors = checkpoint.tensors
        matrices = {name: saved for name, saved in tensors.items() if is_matrix(saved)}
        quantized = [saved for saved in files if isinstance(saved, QuantizedTensor)]
        rows = {name: EncodedRows.of(saved) for name, saved in matrices.items() if quantized}
        encodings = {name: found.encoding for name, found in rows.items() if found}
        plain = [saved.dtype for name, saved in matrices.items() if name not in encodings]
        # What transformers converts whole is not among `tensors`, and must not be rounded either.
        plain += [saved.dtype for saved in quantized if checkpoint.whole_bytes]
        # The config that is saved beside an adapter also says whether `--quantize` was given.
        quantizes = isinstance(self.quantization, BitsAndBytes) and not quantized
        return replace(
            self,
            dtype=_half_or_fp32(plain),
            merged_dtype=_half_or_fp32(saved.dtype for saved in (*matrices.values(), *quantized)),
            quantizes=quantizes,
            encodings=encodings if self.quantization and not quantizes else None,
            read_from_checkpoint=lasting,
        )

    def encoding_of(self, name: str, shape: torch.Size, in_block: bool) -> Encoding | None:
        if self.encodings is not None:
            return self.encodings.get(name)
        if not (self.quantization and in_block):
            return None
        return self.quantization.expected(name.rpartition(".")[0], shape)

    def stays_in_files(self, encoding: Encoding | None) -> bool:
        """Whether a matrix that is streamed from disk needs no copy there."""
        if encoding and self.quantization:
            is_quick = self.quantization.is_quick_to_read and not self.quantizes
            return self.read_from_checkpoint and is_quick
        return self.read_from_checkpoint

    @property
    def quantization_config(self) -> dict[str, Any] | None:
        return dict(self.quantization.settings) if self.quantization else None
