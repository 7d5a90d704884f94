"""Lets a stopped `predict` move to another folder, for both the writer and the test."""

import hashlib
import os
from types import SimpleNamespace
from unittest import mock

from snugfit.data.store import digest_of_files


def as_if_unmoved(folder):
    """A job's fingerprint covers its files' paths and its weights' times, which a copy changes."""
    for file in folder.rglob("*.safetensors"):
        os.utime(file, ns=(10**18, 10**18))

    class Digest:
        def __init__(self, data=b""):
            self._digest = hashlib.sha256()
            self.hexdigest = self._digest.hexdigest
            self.update(data)

        def update(self, data):
            self._digest.update(bytes(data).replace(os.fsencode(folder.resolve()), b"HERE"))

    moved = SimpleNamespace(sha256=Digest, file_digest=hashlib.file_digest)
    # This also runs with the releases' code, which defined the function in another module.
    return mock.patch(f"{digest_of_files.__module__}.hashlib", moved)
