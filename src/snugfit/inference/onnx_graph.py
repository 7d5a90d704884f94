"""Running an exported model in onnxruntime, inside a budget."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snugfit.config.options import UseOptions
from snugfit.data.batch import Batch
from snugfit.engine import host
from snugfit.engine.budget import Budget
from snugfit.engine.transfer import move
from snugfit.errors import BudgetError, InputError
from snugfit.models.huggingface.exported import ExportedModel
from snugfit.records.export_files import GRAPH, graph_files
from snugfit.system.units import MIB
from snugfit.tasks.task import Task

# While it loads, onnxruntime holds the weights as the file has them and as its kernels take them.
_LOADING_COPIES, _SESSION_BYTES = 2.2, 32 * MIB
# How many fp32 tensors of each shape a layer holds at once, at most.
_HIDDEN_STATES, _MLP_STATES, _SCORE_MATRICES = 16, 6, 8
_PLANNED_LENGTH = 512


def check_options(model: ExportedModel, options: UseOptions) -> None:
    if options.device not in (None, "cpu"):
        raise InputError(f"{model.name} is an export, which runs on the CPU. Leave --device out.")
    exported_in = "int8" if model.about["int8"] else "fp32"
    if options.precision not in (None, "auto", exported_in):
        raise InputError(f"{model.name} was exported in {exported_in}. Leave --precision out.")
    if not importlib.util.find_spec("onnxruntime"):
        raise InputError('Running an export needs more packages: pip install "snugfit[onnx]"')


class OnnxGraph:
    """Each row runs alone and unpadded.

    An int8 graph scales its activations by the largest in the batch, padding included, so in a
    batch a row's answer would depend on its neighbours.
    """

    def __init__(self, model: ExportedModel, budget: Budget, max_length: int, spare: int) -> None:
        """`spare` bytes must be left for the caller's own work."""
        import onnxruntime

        self._model, self._budget, path = model, budget, Path(model.name, GRAPH)
        size = sum(file.stat().st_size for file in graph_files(path.parent))
        # The rows are not known yet. One that is longer than this is checked when it comes.
        self._checked_length = min(max_length, _PLANNED_LENGTH)
        running = size + self._activation_bytes(self._checked_length) + spare
        most = _SESSION_BYTES + max(int(_LOADING_COPIES * size), running)
        budget.require(most, f"Running {model.name}")

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        # A pattern is planned for each length. The arena stays on: without it the heap fragments,
        # and rows of 512 tokens took over three times the memory.
        options.enable_mem_pattern = False
        with self._explaining_failure():
            self._session = onnxruntime.InferenceSession(
                str(path), options, providers=["CPUExecutionProvider"]
            )
        host.trim()
        self._inputs = [graph_input.name for graph_input in self._session.get_inputs()]

    @property
    def width(self) -> int:
        """The last dimension of the first output, or 0 if it follows the row's length."""
        size = self._session.get_outputs()[0].shape[-1]
        return size if isinstance(size, int) else 0

    def _activation_bytes(self, length: int) -> int:
        config = self._model.config.get_text_config()
        hidden, heads = config.hidden_size, getattr(config, "num_attention_heads", 0)
        inner = getattr(config, "intermediate_size", None) or 4 * hidden
        for_each_token = _HIDDEN_STATES * hidden + _MLP_STATES * int(np.max(inner))
        return 4 * length * (for_each_token + _SCORE_MATRICES * int(np.max(heads)) * length)

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # onnxruntime's errors have no base class of their own.
            if not type(error).__module__.startswith("onnxruntime"):
                raise
            cause = str(error).strip().partition("\n")[0]
            if "bad_alloc" in cause or "bad allocation" in cause:
                raise BudgetError("Memory ran out. Close other programs, and try again.") from None
            raise InputError(
                f"onnxruntime cannot run {Path(self._model.name, GRAPH)}: {cause}\n"
                "If the file is damaged, export the model again."
            ) from error

    def predict_batch(self, task: Task, batch: Batch) -> np.ndarray:
        """As `forward.predict_batch`."""
        if (longest := int(batch.lengths.max(initial=0))) > self._checked_length:
            self._budget.require(self._activation_bytes(longest), f"A row of {longest:,} tokens")
            self._checked_length = longest
        found = []
        for index in np.flatnonzero(task.output_counts(batch)):
            row = batch.take(np.array([index]))
            targets = move(task.prediction_targets(row), torch.device("cpu"))
            found.append(task.predict(torch.from_numpy(self._outputs(row)), targets).numpy())
        predictions = np.concatenate(found or [np.empty((0, 0))])
        if not np.isfinite(predictions).all():
            raise FloatingPointError
        return predictions

    def _outputs(self, row: Batch) -> np.ndarray:
        """As `Network.forward` gives them."""
        ids = np.asarray(row.ids[0], dtype=np.int64)
        has_types = row.type_ids and len(row.type_ids[0])
        arrays: dict[str, Any] = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        arrays["token_type_ids"] = row.type_ids[0] if has_types else np.zeros_like(ids)
        feed = {name: arrays[name].astype(np.int64)[None] for name in self._inputs}
        with self._explaining_failure():
            outputs = self._session.run(None, feed)
        # An answer's start and end are two outputs of the graph.
        joined = np.stack(outputs, axis=-1) if len(outputs) > 1 else outputs[0]
        return joined[0, row.positions[0]] if self._model.saved_head.per_token else joined
