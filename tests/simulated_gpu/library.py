"""The simulator's C++ half: built on first use, then loaded with ctypes."""

import ctypes
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from filelock import FileLock

ROOT = Path(__file__).parents[2]
SOURCES = Path(__file__).with_name("extension")


class Memory(ctypes.Structure):
    """In bytes, but for `fraction`. `context` is what the driver holds outside the allocator."""

    _fields_ = (
        ("capacity", ctypes.c_int64),
        ("context", ctypes.c_int64),
        ("fraction", ctypes.c_double),
        ("allocated", ctypes.c_int64),
        ("reserved", ctypes.c_int64),
        ("max_allocated", ctypes.c_int64),
        ("max_reserved", ctypes.c_int64),
    )


class Copies(ctypes.Structure):
    """Between host and device. `item()` and `nonzero()` each count as one blocking copy."""

    _fields_ = (
        ("blocking_to_device", ctypes.c_int64),
        ("blocking_to_host", ctypes.c_int64),
        ("bytes_to_device", ctypes.c_int64),
        ("bytes_to_host", ctypes.c_int64),
    )


def _compiler():
    return shlex.split(os.environ.get("CXX") or "c++")


def why_unavailable():
    if sys.platform != "linux":
        return "the simulated GPU builds only on Linux"
    if not shutil.which(_compiler()[0]):
        return f"the simulated GPU needs a C++ compiler, and {_compiler()[0]} was not found"
    return None


def build():
    """The path of the shared library, which is compiled once for each source and torch."""
    folder = Path(torch.__file__).parent
    command = [
        *_compiler(),
        *("-std=c++20", "-shared", "-fPIC", "-fvisibility-inlines-hidden"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *("-isystem", str(folder / "include"), str(SOURCES / "extension.cpp")),
        *(f"-L{folder / 'lib'}", f"-Wl,-rpath,{folder / 'lib'}", "-ltorch_cpu", "-lc10"),
    ]
    sources = [path.read_bytes() for path in sorted(SOURCES.iterdir())]
    key = hashlib.sha256(repr((torch.__version__, command, sources)).encode()).hexdigest()
    built = ROOT / "build" / "simulated_gpu" / f"{key[:16]}.so"
    built.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(built.with_suffix(".lock")):
        if not built.exists():
            # Under another name, so that an interrupted build is not taken for a whole one.
            draft = built.with_suffix(".draft")
            done = subprocess.run([*command, "-o", draft], capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(f"The simulated GPU did not compile:\n{done.stderr}")
            draft.replace(built)
    return built


def load():
    library = ctypes.CDLL(build())
    library.gpu_memory.restype = ctypes.POINTER(Memory)
    library.gpu_copies.restype = ctypes.POINTER(Copies)
    library.gpu_last_error.restype = ctypes.POINTER(ctypes.c_int)
    library.gpu_waits.restype = ctypes.POINTER(ctypes.c_int64)
    library.gpu_is_capturing.restype = ctypes.c_bool
    library.gpu_pin.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    library.gpu_unpin.argtypes = (ctypes.c_void_p,)
    library.gpu_unpin.restype = ctypes.c_bool
    return library
