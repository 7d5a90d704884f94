"""A user's stock model on our own fast paths: no padding, and the chunked vocabulary loss."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F

from snugfit.data.batch import Batch
from snugfit.engine.monitor import is_out_of_memory
from snugfit.engine.tensors import to_device
from snugfit.integrations import user_model
from snugfit.integrations.guarded_model import GuardedModel
from snugfit.integrations.model_call import ITEMS, loss_of, required
from snugfit.integrations.proofs import is_close
from snugfit.integrations.user_batch import IGNORED
from snugfit.models import head as heads
from snugfit.models.huggingface.network import TransformerNetwork
from snugfit.models.huggingface.stock_forward import Padding
from snugfit.models.lm_head import ChunkedLogits
from snugfit.models.network import FastPaths

_HEADS = {
    "ForSequenceClassification": heads.SINGLE_LABEL,
    "ForTokenClassification": heads.TOKEN_LABELS,
    "ForMaskedLM": heads.MASKED_LM,
    "ForCausalLM": heads.CAUSAL_LM,
    "LMHeadModel": heads.CAUSAL_LM,
    "ForConditionalGeneration": heads.SEQ2SEQ_LM,
    "MTModel": heads.SEQ2SEQ_LM,
}
_NEEDED = {"input_ids", "labels"}


class StockNetwork:
    """The model's layers are ours only inside `swapped`. Outside it, the model is untouched."""

    def __init__(self, model: Any, head: heads.Head, sample: np.ndarray) -> None:
        self._model, self._head = model, head
        self.divides_by_items = False
        """Whether the model divides its summed loss by `num_items_in_batch`, if it is given."""
        self._stock_classes = {module: type(module) for module in model.modules()}
        try:
            with user_model.in_eval_mode(model):
                self.network = TransformerNetwork(model, head, sample, None, FastPaths())
                self.network.verify_fast_paths(len(sample))
            self._our_classes = {module: type(module) for module in model.modules()}
        finally:
            _set_classes(self._stock_classes)

    @classmethod
    def proved(cls, guarded: GuardedModel, batch: Mapping[str, Any]) -> Self | None:
        """None unless our loss equals the model's own on two tiny rows."""
        model = user_model.without_peft(guarded.model)
        head = next(
            (head for end, head in _HEADS.items() if type(model).__name__.endswith(end)), None
        )
        in_fp32 = all(parameter.dtype == torch.float32 for parameter in model.parameters())
        if not (head and in_fp32):
            return None
        mask = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
        row = int(mask.sum(1).argmax())
        try:
            with guarded.contexts.checking(), user_model.in_full_precision(model, guarded.device):
                found = cls(model, head, batch["input_ids"][row][mask[row]].cpu().numpy())
                # Our network gives each row its result alone, which such a model's batch does not.
                if found.network.padding is not Padding.RIGHT:
                    return None
                return found if found._matches_stock_loss(guarded, batch["labels"][:1]) else None
        except (
            AttributeError,
            LookupError,
            RuntimeError,
            TypeError,
            ValueError,
            MemoryError,
        ) as error:
            if is_out_of_memory(error):
                guarded.budget.release()
            return None

    def _matches_stock_loss(self, guarded: GuardedModel, row_label: torch.Tensor) -> bool:
        device, (ids,) = self.network.device, self.network.dummy_rows([7])
        inputs = {"input_ids": torch.tensor(ids, device=device).repeat(2, 1)}
        labels = inputs["input_ids"] % (
            2**62 if self._head.is_lm else self._model.config.num_labels
        )
        labels[0, -2:] = IGNORED
        inputs["labels"] = labels if self._head.per_token else torch.cat([row_label] * 2).to(device)
        expected, rows = required(loss_of(guarded.model(**inputs))), self.rows_of(inputs)
        parameters = inspect.signature(self._model.forward).parameters.values()
        if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters):
            by_many = required(loss_of(guarded.model(**inputs, **{ITEMS: 1000})))
            self.divides_by_items = bool(by_many < expected / 2)
        with self.swapped():
            assert rows
            outputs, count = self.network(rows), sum(np.size(row) for row in rows.targets)
            if isinstance(outputs, ChunkedLogits):
                found = outputs.predict(self._targets(rows))[:, 0].sum()
            else:
                found = self._summed_loss(outputs, rows)
        return is_close(found / count, expected, guarded.contexts.products.tolerance(1e-4))

    @property
    def is_usable(self) -> bool:
        unchanged = list(self._model.modules()) == list(self._stock_classes)
        return unchanged and self._model.dtype == torch.float32

    @contextmanager
    def swapped(self) -> Iterator[None]:
        _set_classes(self._our_classes)
        device = self.network.device.type
        enabled = torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if enabled else torch.float32
        self.network.weights.multiply_in(dtype, self.network.lm_head)
        try:
            yield
        finally:
            _set_classes(self._stock_classes)
        # Softmax cancels a key's bias, so a classifier's last layer skips it. Its gradient of zero
        # must still count as written, or the optimizer would not decay it.
        for name, parameter in self._model.named_parameters():
            if name.endswith(("key.bias", "k_lin.bias")) and parameter.grad is not None:
                parameter.grad.add_(0)

    def rows_of(self, batch: Mapping[str, Any]) -> Batch | None:
        """None if the batch has anything but rows that are padded on the right, with labels."""
        known = {*_NEEDED, "attention_mask"}
        if hasattr(getattr(self._model.base_model, "embeddings", None), "token_type_embeddings"):
            known.add("token_type_ids")
        if "decoder_input_ids" in batch and self._is_shifted(batch):
            known.add("decoder_input_ids")
        if not (_NEEDED <= batch.keys() <= known and all(map(torch.is_tensor, batch.values()))):
            return None
        if batch["input_ids"].ndim != 2:
            return None
        arrays = {key: tensor.cpu().numpy() for key, tensor in batch.items()}
        mask, labels = (
            arrays.get("attention_mask", np.ones_like(arrays["input_ids"])),
            arrays["labels"],
        )
        lengths = mask.sum(1).astype(np.int64)
        if not lengths.all() or not np.array_equal(
            mask, np.arange(mask.shape[1]) < lengths[:, None]
        ):
            return None
        ids, type_ids = (
            [row[:n] for row, n in zip(arrays.get(key, ()), lengths, strict=False)]
            for key in ("input_ids", "token_type_ids")
        )
        if not self._head.per_token:
            return Batch(ids, type_ids, targets=list(labels.reshape(len(ids), -1)))
        is_causal = self._head == heads.CAUSAL_LM
        if labels.ndim != 2 or labels.dtype.kind != "i":
            return None
        positions = [np.flatnonzero(row != IGNORED) for row in labels[:, is_causal:]]
        targets = [row[at] for row, at in zip(labels[:, is_causal:], positions, strict=True)]
        if self._head == heads.SEQ2SEQ_LM:
            if any(not len(at) or at[-1] >= len(at) for at in positions):
                return None
            sources = {"source_length": list(lengths[:, None])}
            return Batch([*map(np.append, ids, targets)], (), positions, targets, sources)
        on_padding = any(at.max(initial=0) >= n for at, n in zip(positions, lengths, strict=True))
        return None if on_padding else Batch(ids, type_ids, positions, targets)

    def _is_shifted(self, batch: Mapping[str, Any]) -> bool:
        shift = getattr(self._model, "prepare_decoder_input_ids_from_labels", None)
        return bool(
            shift and torch.equal(shift(labels=batch["labels"]), batch["decoder_input_ids"])
        )

    def dummy_batch(self, like: Batch, lengths: list[int]) -> Batch:
        ids = self.network.dummy_rows(lengths)
        if not self._head.per_token:
            return Batch(ids, targets=[like.targets[0]] * len(ids))
        positions, extras = [np.arange(len(row)) for row in ids], {}
        if self._head == heads.SEQ2SEQ_LM:
            # A target token costs more than a source token, unless the decoder is the shallower.
            ids, extras = (
                [np.append(row, row[-1]) for row in ids],
                {"source_length": [np.ones(1, int)] * len(ids)},
            )
        return Batch(ids, (), positions, [0 * row for row in positions], extras)

    def backward(self, rows: Batch, checkpointing: bool, scale: float) -> torch.Tensor:
        """Backpropagate `scale` times the summed loss, and return the summed loss."""
        outputs = self.network(rows, checkpointing=checkpointing)
        with torch.autocast(self.network.device.type, enabled=False):
            if isinstance(outputs, ChunkedLogits):
                # A probe's scale is 0, and its loss is not read.
                weight = to_device(outputs.device, np.array(scale), torch.float32)
                return outputs.backward(self._targets(rows), weight) / (scale or 1)
            loss = self._summed_loss(outputs, rows)
            (loss * scale).backward()
        return loss.detach()

    def _targets(self, rows: Batch, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return to_device(self.network.device, np.concatenate(rows.targets), dtype)

    def _summed_loss(self, logits: torch.Tensor, rows: Batch) -> torch.Tensor:
        problem = None if self._head.per_token else self._model.config.problem_type
        if problem not in ("regression", "multi_label_classification"):
            return F.cross_entropy(logits, self._targets(rows), reduction="sum")
        loss = F.mse_loss if problem == "regression" else F.binary_cross_entropy_with_logits
        targets = self._targets(rows, logits.dtype).view_as(logits)
        return loss(logits, targets, reduction="sum")


def _set_classes(classes: Mapping[torch.nn.Module, type]) -> None:
    for module, module_class in classes.items():
        module.__class__ = module_class
