"""Fetching from the Hugging Face Hub or a folder, with errors that a user can act on."""

import json
import os
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers
from huggingface_hub import is_offline_mode
from huggingface_hub.errors import RemoteEntryNotFoundError
from safetensors import SafetensorError
from transformers.utils import logging

from snugfit.errors import InputError
from snugfit.records.run_files import start_of
from snugfit.system.disk import is_full_disk


@contextmanager
def quiet() -> Iterator[None]:
    """Hold back transformers' reports, such as the one on a new head, but not download bars."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


@contextmanager
def loading_from(name: str) -> Iterator[None]:
    try:
        with quiet():
            yield
    except (SafetensorError, pickle.UnpicklingError) as error:
        raise InputError(
            f"The weights of {name} are damaged, or hold more than tensors. "
            "Download or copy the model again."
        ) from error
    except (OSError, ValueError, ImportError) as error:
        if isinstance(error, InputError) or is_full_disk(error):
            raise
        cause = str(error).strip().partition("\n")[0]
        if os.path.isdir(name):
            raise InputError(f"Cannot load the model in the folder {name}: {cause}") from error
        if is_offline_mode():
            raise InputError(
                f"Cannot load the model {name}. It is not a folder here, nor whole in the cache, "
                "and HF_HUB_OFFLINE (or TRANSFORMERS_OFFLINE) forbids downloading it.\n"
                "Unset that variable for one run, or name a folder that holds the model."
            ) from error
        raise InputError(
            f"Cannot load the model {name}. It is not a folder here, and the Hugging Face Hub did "
            f"not give it: {cause}\nCheck its spelling (such as distilbert/distilroberta-base), "
            "the network and, for a private model, `hf auth login`."
        ) from error


def find(model: str, name: str) -> Path | None:
    path = Path(model, name) if os.path.isdir(model) else _download(model, name)
    return path if path and path.is_file() else None


def _download(model: str, name: str) -> Path | None:
    """None if the model has no such file. A failed download raises, since it proves nothing."""
    try:
        return Path(huggingface_hub.hf_hub_download(model, name))
    except RemoteEntryNotFoundError:
        return None
    except OSError as error:
        # A mirror may answer 404 without the Hub's own error code.
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        # Offline, the cache may still know that the file does not exist.
        if status != 404 and huggingface_hub.try_to_load_from_cache(model, name) is None:
            raise
        return None


def read_json(model: str, name: str) -> Any:
    """None if the model has no such file."""
    return json.loads(path.read_bytes()) if (path := find(model, name)) else None


def truncation_side(model: str) -> str:
    """That of its tokenizer, which is slow to load."""
    if side := (read_json(model, "tokenizer_config.json") or {}).get("truncation_side"):
        return side
    # This file's settings come before its vocabulary.
    start = start_of(path) if (path := find(model, "tokenizer.json")) else b""
    return "left" if re.search(rb'"truncation":\s*\{[^}]*"Left"', start) else "right"


def load_tokenizer(name: str, **arguments: Any) -> Any:
    with loading_from(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, **arguments, trust_remote_code=False
        )
    # Given no files, transformers builds a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_tokens)):
        raise InputError(f"{name} has no tokenizer files. Save the tokenizer beside the model.")
    return tokenizer
