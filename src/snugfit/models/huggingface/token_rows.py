"""The rows of added tokens in a LoRA adapter, as peft's `trainable_token_indices` stores them.

peft's own layer copies the whole matrix for every product, so it could not stream one.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from snugfit.errors import InputError
from snugfit.models.huggingface.adapter import MERGE_IT, TOKEN_ROWS_SUFFIX, Adapter
from snugfit.models.huggingface.weight_files import SavedTensor, read_whole
from snugfit.models.token_rows import TokenRows


class Table(NamedTuple):
    name: str
    matrix: torch.nn.Parameter
    rows: TokenRows


def token_tables(model: Any) -> dict[torch.Tensor, Any]:
    """The matrices that have a row for each token, each with a layer that holds it.

    They are the input embeddings, an LM head that is not tied, and Gemma's per-layer embeddings.
    """
    layers = [model.get_output_embeddings(), model.get_input_embeddings()]
    layers += [m for name, m in model.named_modules() if name.endswith("embed_tokens_per_layer")]
    return {m.weight: m for m in layers if isinstance(m, torch.nn.Linear | torch.nn.Embedding)}


def tables_of(model: Any) -> Iterator[Table]:
    """Those that have rows which train."""
    layers = token_tables(model).values()
    for name, layer in model.named_modules():
        if layer in layers and hasattr(layer, "token_rows"):
            yield Table(name, layer.weight, layer.token_rows)


def add_token_rows(model: Any, ids: Sequence[int], adapter: Adapter | None) -> None:
    """For `ids`, and for the tokens that the adapter has rows for."""
    saved = _saved_rows(model, adapter) if adapter else {}
    for matrix in token_tables(model):
        inside = (token for token in ids if token < len(matrix))
        if all_ids := {*inside, *(saved[matrix][0] if matrix in saved else ())}:
            rows = TokenRows(matrix, sorted(all_ids))
            for layer in [m for m in model.modules() if getattr(m, "weight", None) is matrix]:
                layer.token_rows, layer.has_token_rows = rows, True


@torch.no_grad()
def load_token_rows(model: Any, adapter: Adapter | None) -> None:
    """From the adapter, or else from the matrix, which must have been loaded."""
    saved = _saved_rows(model, adapter) if adapter else {}
    for _, matrix, rows in tables_of(model):
        rows.start_from(matrix)
        if matrix in saved:
            ids, values = saved[matrix]
            rows.values[list(map(rows.id_list.index, ids))] = read_whole(values).to(rows.values)


def rows_to_save(model: Any) -> dict[str, tuple[list[int], torch.Tensor]]:
    """The ids and their values, by the name of the layer that peft is to put them in."""
    tables = list(tables_of(model))
    if len(tables) < 2:
        return {name: (rows.id_list, rows.values.detach()) for name, _, rows in tables}
    saved = {}
    for name, layer in model.named_modules():
        if rows := getattr(layer, "token_rows", None):
            order = list(range(len(rows.id_list)))
            # Flan-T5's config says that its head is tied. peft believes that, and ties whatever
            # has the same list of ids, so the head's list repeats one.
            if layer is model.get_output_embeddings():
                if layer.weight is model.get_input_embeddings().weight:
                    continue
                order += [0] if getattr(model.config, "tie_word_embeddings", False) else []
            saved[name] = [rows.id_list[n] for n in order], rows.values.detach()[order]
    return saved


def _saved_rows(model: Any, adapter: Adapter) -> dict[torch.Tensor, tuple[list[int], SavedTensor]]:
    indices, modules = adapter.settings.get("trainable_token_indices"), dict(model.named_modules())
    found: dict[torch.Tensor, tuple[list[int], SavedTensor]] = {}
    for key, values in adapter.tensors().items():
        name = key.removesuffix(TOKEN_ROWS_SUFFIX)
        # A language model's adapter may go on as a classifier's, which has no LM head.
        is_other_head = name not in modules and not name.startswith(model.base_model_prefix)
        if name == key or (is_other_head and model.get_output_embeddings() is None):
            continue
        by_name = indices if isinstance(indices, dict) else {"": indices or []}
        ids = next((ids for ending, ids in by_name.items() if name.endswith(ending)), [])
        matrix: Any = getattr(modules.get(name), "weight", None)
        fits = matrix in token_tables(model) and values.shape == (len(ids), matrix.shape[1])
        if fits and max(ids) < len(matrix):
            # Layers that share a matrix share its rows too.
            first_ids, first = found.setdefault(matrix, (ids, values))
            if first_ids == ids and torch.equal(read_whole(first), read_whole(values)):
                continue
        raise InputError(
            f"The adapter in {adapter.folder} has rows of {name} that do not fit "
            f"{adapter.base_name}. {MERGE_IT}"
        )
    return found
