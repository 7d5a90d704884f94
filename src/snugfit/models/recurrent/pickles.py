"""Reading pickled weights through an allow-list. No code that a file names is ever run."""

import collections
import math
import pickle
import tarfile
import types
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snugfit.engine.monitor import is_out_of_memory
from snugfit.errors import InputError, SnugfitError
from snugfit.system import internals


class Placeholder:
    """Replaces another library's object. It only stores the pickled arguments and state."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": collections.OrderedDict,
    "collections.defaultdict": lambda *factory: {},
    "torch._utils._rebuild_tensor_v2": internals.rebuild_tensor,
    "torch._utils._rebuild_parameter": lambda values, *rest: values,
    # Pickle protocol 2 stores bytes as a call of this function.
    "_codecs.encode": lambda text, encoding: text.encode("latin-1"),
}
_NUMPY = ("multiarray._reconstruct", "multiarray.scalar", "numeric._frombuffer")
_BUILTINS = ("int", "long", "bytes", "object", "set", "frozenset")
_GENSIM = ("KeyedVectors", "Word2VecKeyedVectors", "EuclideanKeyedVectors", "Vocab")
_PLACEHOLDERS = {
    *(f"{module}.{name}" for module in ("builtins", "__builtin__") for name in _BUILTINS),
    *(f"numpy.{core}.{name}" for core in ("core", "_core") for name in _NUMPY),
    *(f"gensim.models.keyedvectors.{name}" for name in _GENSIM),
    *("copy_reg._reconstructor", "numpy.ndarray", "numpy.dtype"),
    *("flair.data.Dictionary", "fastcore.foundation.L", "gensim.models.word2vec.Vocab"),
}


class _Refused(pickle.UnpicklingError):
    pass


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Return a fresh wrapper or class: a pickle can set attributes on whatever it is given.
        if function := _FUNCTIONS.get(full_name := f"{module}.{name}"):
            return lambda *arguments: function(*arguments)
        if full_name in _PLACEHOLDERS:
            return type(name, (Placeholder,), {})
        raise _Refused(full_name)


def _load(file: Any, **options: Any) -> Any:
    return _Unpickler(file, **options).load()


@contextmanager
def reading_weights(path: Path) -> Iterator[None]:
    """Report any error while reading `path` as an InputError, except running out of memory."""
    try:
        yield
    except _Refused as refused:
        raise InputError(
            f"{path} holds a {str(refused)[:100]}, which snugfit does not load, since that could "
            "run code. Save the weights alone."
        ) from None
    except SnugfitError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    except Exception as error:
        if is_out_of_memory(error):
            raise
        cause = f"{type(error).__name__}: {str(error)[:200]}"
        raise InputError(f"{path} is damaged, or is the wrong kind of file ({cause}).") from error


def is_torch_file(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(32)
    magic = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
    return start.startswith(b"PK\x03\x04") or magic in start


def read_pickle(path: Path) -> Any:
    with path.open("rb") as file:
        # Python 2 pickled array data as strings, and only latin-1 preserves every byte.
        return _load(file, encoding="latin-1")


def read_torch(path: Path) -> Any:
    zipped = zipfile.is_zipfile(path)
    if not is_torch_file(path) or (not zipped and tarfile.is_tarfile(path)):
        raise InputError(f"{path} is not a file of weights that torch saved.")
    if zipped:
        with zipfile.ZipFile(path) as archive:
            # torch.load would pass such a file to torch.jit.load, which bypasses the allow-list.
            if any(name.lower().endswith("constants.pkl") for name in archive.namelist()):
                raise _Refused("TorchScript program")
    module = types.SimpleNamespace(__name__=__name__, Unpickler=_Unpickler, load=_load)
    return torch.load(path, map_location="cpu", pickle_module=module, weights_only=False)


def as_floats(array: Placeholder) -> np.ndarray:
    """Rebuild a pickled numpy array of floats from its placeholder."""
    if array.state:
        _, shape, dtype, is_fortran, content = array.state
    else:
        content, dtype, shape, order = array.arguments
        is_fortran = order == "F"
    width = {"f2": "f2", "f4": "f4", "f8": "f8"}[dtype.arguments[0]]
    content = content.encode("latin-1") if isinstance(content, str) else content
    byte_order = ">" if dtype.state[1] == ">" else "<"
    flat = np.frombuffer(content, byte_order + width, math.prod(shape))
    return flat.reshape(shape, order="F" if is_fortran else "C")
