"""`snugfit export`: a trained model as an ONNX file, which is checked before it is kept."""

import contextlib
import importlib.util
import io
import json
import logging
import os
import re
import shlex
import shutil
import warnings
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snugfit.data.encoders.hub_tokenizer import HubTokenizer
from snugfit.data.encoders.tokenizer import SAMPLE
from snugfit.engine.budget import Budget
from snugfit.engine.devices import Cpu
from snugfit.errors import InputError
from snugfit.inference.loader import report_overruns
from snugfit.models.huggingface.base_model import HuggingFaceModel
from snugfit.models.huggingface.cross_encoder import set_activation
from snugfit.models.huggingface.exportable import Exportable
from snugfit.models.huggingface.sparse_attention import longest_dense_row
from snugfit.models.huggingface.spec import meta_model
from snugfit.models.registry import model_name, open_model
from snugfit.records.events import Listener, Notice
from snugfit.records.export_files import (
    DESCRIPTION,
    EXPORT_VERSION,
    GRAPH,
    graph_files,
    run_to_store,
)
from snugfit.records.results import Export
from snugfit.records.run_files import read_record, stored_recipe
from snugfit.system.disk import read_json, real_path, rename, writing_to
from snugfit.system.locks import FOLDER_LOCK, locked_folder
from snugfit.system.units import MIB
from snugfit.tasks.registry import task_of_kind, task_of_model

_DRAFT = ".snugfit-draft"
_PACKAGES = ("onnx", "onnxruntime", "onnxscript")
# The model, its graph, and the copies that are made to save it, to quantise it and to run it.
_COPIES, _LIBRARY_BYTES = 6, 320 * MIB
_TOLERANCE, _INT8_TOLERANCE = 1e-3, 0.5
_LARGEST_FILE = 1800 * MIB


def export(
    folder: str, out: Path, listener: Listener, *, to: str, int8: bool, overwrite: bool, ram: Any
) -> Export:
    if to != "onnx":
        raise InputError(f"--to takes onnx, not {to!r}. The manual says how to make a GGUF file.")
    if not all(map(importlib.util.find_spec, _PACKAGES)):
        raise InputError('Exporting needs more packages: pip install "snugfit[onnx]"')
    if not os.path.isdir(real_path(out).parent):
        raise InputError(f"--out {out} must be a folder, in a folder that exists.")
    with locked_folder(out):
        _earlier_export(out, overwrite=overwrite)
        return _export(folder, out, listener, int8=int8, overwrite=overwrite, ram=ram)


def _export(
    folder: str, out: Path, listener: Listener, *, int8: bool, overwrite: bool, ram: Any
) -> Export:
    budget, base = Budget(Cpu(), ram=ram, vram=None), _open(folder)
    record, head = read_record(Path(base.name)), base.saved_head
    recipe = stored_recipe(record) if record else base.default_recipe(head)
    tokens = base.tokenizer(head, recipe, recipe.max_length if record else None)
    if tokens.max_length > (dense := longest_dense_row(base.config_for(head))):
        raise InputError(
            f"{folder} changes to block_sparse attention above {dense} tokens, which one ONNX "
            f"graph cannot. Train it with --max-length {dense}, or with attention_type set to "
            "original_full in its config.json."
        )
    size = sum(parameter.nbytes for parameter in meta_model(head, base.config).parameters())
    budget.require(_COPIES * size + _LIBRARY_BYTES, "Exporting")
    model = Exportable(base, tokens.tokenizer)

    with writing_to(out), _scratch_in(out) as scratch:
        (draft := Path(scratch, "folder")).mkdir()
        fp32 = Path(scratch, GRAPH) if int8 else draft / GRAPH
        _write(model, tokens, fp32, is_large=size > _LARGEST_FILE)
        error = _checked_error(model, tokens, fp32, _TOLERANCE)
        if int8:
            _quantise(fp32, draft / GRAPH, is_large=size > _LARGEST_FILE)
            error = _checked_error(model, tokens, draft / GRAPH, _INT8_TOLERANCE)
            listener(
                Notice(
                    f"int8 changes the outputs, here by up to {error:.0%}. To see what that "
                    f"costs on your own rows: snugfit evaluate {shlex.quote(str(out))} FILE"
                )
            )
        tokens.tokenizer.model_max_length = tokens.max_length
        tokens.tokenizer.save_pretrained(draft)
        if model.activation:
            # It may have been in a file of its own, which the export lacks.
            set_activation(base.config, model.activation)
        base.config.save_pretrained(draft)
        threshold: Any = record and (record["scores"].get("threshold") or recipe.threshold)
        about = {
            "made_by": "snugfit",
            "format_version": EXPORT_VERSION,
            "int8": int8,
        } | model.about()
        about |= {
            "max_length": tokens.max_length,
            "threshold": None if threshold in (None, "auto") else float(threshold),
        }
        task = task_of_kind(record["kind"], base) if record else task_of_model(base)
        usual = task.default_max_length(tokens.max_length, has_answers=False)
        length = {} if record else {"max_length": usual}
        about["run"] = run_to_store(task.kind, asdict(recipe) | length, record)
        about["files"] = sorted([DESCRIPTION, *(file.name for file in draft.iterdir())])
        (draft / DESCRIPTION).write_text(json.dumps(about, indent=2), encoding="utf-8")
        size = sum(file.stat().st_size for file in graph_files(draft))
        _move_in(draft, out, _earlier_export(out, overwrite=overwrite))
    report_overruns(budget, listener)
    return Export(out=out, size_bytes=size, inputs=model.inputs, outputs=model.outputs, error=error)


def _open(folder: str) -> HuggingFaceModel:
    base = open_model(model_name(folder))
    if not isinstance(base, HuggingFaceModel) or base.saved_head.is_lm:
        raise InputError(
            f"{folder} is {'a language' if isinstance(base, HuggingFaceModel) else 'a recurrent'} "
            "model. Only transformers that classify, regress, tag, answer questions or "
            "embed can be exported."
        )
    if base.adapter or base.quantization:
        raise InputError(
            f"{folder} is an adapter or is in 4 bits. Export a merged model, trained "
            "without --no-merge."
        )
    return base


def _earlier_export(out: Path, *, overwrite: bool) -> set[str]:
    """Its files. Only an export is ever replaced, and only if nothing has been added to it."""
    present = {file.name for file in out.iterdir()} - {FOLDER_LOCK, _DRAFT}
    if not present <= set(read_json(out / DESCRIPTION).get("files") or ()):
        raise InputError(f"{out} holds files that are not an export's. Name another --out.")
    if GRAPH in present and not overwrite:
        raise InputError(f"{out} holds an earlier export. Add --overwrite to replace it.")
    return present


@contextlib.contextmanager
def _scratch_in(out: Path) -> Iterator[Path]:
    """Inside `out`, which may be a link or a mount. The next export removes what a kill leaves."""
    scratch = out / _DRAFT
    for leftover in (scratch, *filter(_is_abandoned, out.parent.glob(".export-????????"))):
        shutil.rmtree(leftover, ignore_errors=True)
    scratch.mkdir()
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _is_abandoned(scratch: Path) -> bool:
    """Earlier releases worked in such a folder beside `out`."""
    names = [file.name for file in scratch.glob("*")]
    return "folder" in names and all(re.match(rf"folder$|{GRAPH}", name) for name in names)


def _move_in(draft: Path, out: Path, earlier: set[str]) -> None:
    """At any moment DESCRIPTION lists what is there, and GRAPH is there only with all the rest."""

    def order(name: str) -> tuple[bool, bool]:
        return name == GRAPH, name != DESCRIPTION

    for name in sorted(earlier, key=order, reverse=True):
        (out / name).unlink()
    for name in sorted((file.name for file in draft.iterdir()), key=order):
        rename(draft / name, out / name)


def _batch(model: Exportable, tokens: HubTokenizer, lengths: list[int]) -> dict[str, torch.Tensor]:
    words = SAMPLE.split()
    texts = [" ".join(np.resize(np.roll(words, row), n)) for row, n in enumerate(lengths)]
    seconds = [text[::-1] for text in texts] if "token_type_ids" in model.inputs else None
    encoded = tokens.tokenizer(
        texts,
        seconds,
        padding=True,
        truncation=True,
        max_length=tokens.max_length,
        return_tensors="pt",
    )
    return {name: encoded[name] for name in model.inputs}


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _write(model: Exportable, tokens: HubTokenizer, path: Path, *, is_large: bool) -> None:
    example = tuple(_batch(model, tokens, [5, 3]).values())
    try:
        with _quiet():
            program = torch.onnx.export(
                *(model, (example,)),
                input_names=model.inputs,
                output_names=model.outputs,
                dynamic_shapes=(tuple({0: "batch", 1: "sequence"} for _ in example),),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"torch cannot export this model to ONNX: {cause}") from error
    assert program is not None
    # torch notes each node's stack trace, which shows the paths on this computer.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    program.save(path, external_data=is_large)


def _quantise(source: Path, target: Path, *, is_large: bool) -> None:
    import onnx
    from onnxruntime.quantization import QuantType, quantize_dynamic

    graph = onnx.load(source)
    # The exporter's notes on shapes no longer hold once the quantiser has transposed a matrix.
    del graph.graph.value_info[:]
    with _quiet():
        # Without VNNI, an x86 CPU's 8-bit products saturate unless the weights keep to 7 bits.
        quantize_dynamic(
            *(graph, target),
            nodes_to_exclude=_diagonal_products(graph),
            per_channel=True,
            reduce_range=True,
            weight_type=QuantType.QInt8,
            use_external_data_format=is_large,
        )


def _diagonal_products(model: Any) -> list[str]:
    """A fitted head and its pooling pass on differences between vectors that 8 bits would lose."""
    from onnx.numpy_helper import to_array

    def is_diagonal(matrix: np.ndarray) -> bool:
        return bool(np.count_nonzero(matrix) == np.count_nonzero(matrix.diagonal()) == len(matrix))

    squares = (t for t in model.graph.initializer if len(t.dims) == 2 and t.dims[0] == t.dims[1])
    names = {tensor.name for tensor in squares if is_diagonal(to_array(tensor))}
    nodes = [node.name for node in model.graph.node if names.intersection(node.input)]
    # The quantiser first turns each Gemm into a MatMul, and renames it.
    return nodes + [f"{name}_MatMul" for name in nodes]


def _checked_error(model: Exportable, tokens: HubTokenizer, path: Path, tolerance: float) -> float:
    """At other batch sizes and lengths than those that the graph was traced with."""
    import onnxruntime

    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    errors = []
    for lengths in ([1], [17, 9, 2], [min(tokens.max_length, 512)], [4] * 7):
        batch = _batch(model, tokens, lengths)
        with torch.no_grad():
            expected = model(tuple(batch.values()))
        found = session.run(None, {name: tensor.numpy() for name, tensor in batch.items()})
        for ours, theirs in zip(found, expected, strict=True):
            real = batch["attention_mask"].bool().numpy() if model.per_token else slice(None)
            wrong, whole = (
                np.linalg.norm(values[real]) for values in (ours - theirs.numpy(), theirs.numpy())
            )
            # Logits near 0 say little, so their size counts as at least 1.
            errors.append(float(wrong / max(float(whole), 1.0)))
    if not (error := float(np.max(errors))) <= tolerance:
        remedy = " Export it without --int8." * (tolerance > _TOLERANCE)
        raise InputError(
            f"The exported model's outputs are off by {error:.1%}, so it was not kept.{remedy}"
        )
    return error
