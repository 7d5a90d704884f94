"""What users call a model."""

import os
from pathlib import Path

from snugfit.options import NEW_MODELS


def model_name(name: str) -> str:
    """A folder's or file's full path, which still holds when a run is resumed from elsewhere.

    A folder that is named as a family is written with a path, such as ./qrnn.
    """
    path = os.path.expanduser(name)
    return str(Path(path).resolve()) if name not in NEW_MODELS and os.path.exists(path) else name
