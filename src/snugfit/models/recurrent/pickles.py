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


class Inert:
    """Stands for an object of another library, and only holds what it was saved with."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": collections.OrderedDict,
    "collections.defaultdict": lambda *factory: {},
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_parameter": lambda values, *rest: values,
    # How protocol 2 spells bytes.
    "_codecs.encode": lambda text, encoding: text.encode("latin-1"),
}
_NUMPY = ("multiarray._reconstruct", "multiarray.scalar", "numeric._frombuffer")
_PLAIN = ("int", "long", "bytes", "object", "set", "frozenset")
_INERT = {
    *(f"{module}.{n}" for module in ("builtins", "__builtin__") for n in _PLAIN),
    "copy_reg._reconstructor",
    *(
        "numpy.ndarray",
        "numpy.dtype",
        *(f"numpy.{c}.{n}" for c in ("core", "_core") for n in _NUMPY),
    ),
    *("flair.data.Dictionary", "fastcore.foundation.L"),
    *(
        f"gensim.models.keyedvectors.{name}"
        for name in ("KeyedVectors", "Word2VecKeyedVectors", "EuclideanKeyedVectors", "Vocab")
    ),
    "gensim.models.word2vec.Vocab",
}


class _Refused(pickle.UnpicklingError):
    pass


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Each is made anew, since a pickle can set the attributes of whatever it is given.
        if function := _FUNCTIONS.get(full := f"{module}.{name}"):
            return lambda *arguments: function(*arguments)
        if full in _INERT:
            return type(name, (Inert,), {})
        raise _Refused(full)


def _load(file: Any, **how: Any) -> Any:
    return _Unpickler(file, **how).load()


@contextmanager
def reading_weights(path: Path) -> Iterator[None]:
    """Whatever goes wrong with a foreign file's content is the file's fault."""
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
        raise InputError(
            f"{path} is damaged, or is not the kind of file that its place calls for "
            f"({type(error).__name__}: {str(error)[:200]})."
        ) from error


def is_torch_file(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(32)
    magic = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
    return start.startswith(b"PK\x03\x04") or magic in start


def read_pickle(path: Path) -> Any:
    with path.open("rb") as file:
        # Python 2's strings hold arrays' bytes too.
        return _load(file, encoding="latin-1")


def read_torch(path: Path) -> Any:
    zipped = zipfile.is_zipfile(path)
    if not is_torch_file(path) or (not zipped and tarfile.is_tarfile(path)):
        raise InputError(f"{path} is not a file of weights that torch saved.")
    if zipped:
        with zipfile.ZipFile(path) as archive:
            # torch would hand it to its script loader, past any unpickler.
            if any(name.lower().endswith("constants.pkl") for name in archive.namelist()):
                raise _Refused("TorchScript program")
    module = types.SimpleNamespace(__name__=__name__, Unpickler=_Unpickler, load=_load)
    return torch.load(path, map_location="cpu", pickle_module=module, weights_only=False)


def as_floats(array: Inert) -> np.ndarray:
    """A pickled numpy array of floating-point numbers."""
    if array.state:
        _, shape, kind, by_columns, content = array.state
    else:
        content, kind, shape, order = array.arguments
        by_columns = order == "F"
    width = {"f2": "f2", "f4": "f4", "f8": "f8"}[kind.arguments[0]]
    content = content.encode("latin-1") if isinstance(content, str) else content
    flat = np.frombuffer(content, (">" if kind.state[1] == ">" else "<") + width, math.prod(shape))
    return flat.reshape(shape, order="F" if by_columns else "C")
