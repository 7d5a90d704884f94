"""Whether half precision would round away what a model has learnt.

A bf16 number has 8 significant bits. Adding less than about 0.3% to a weight that came from a bf16
checkpoint, and rounding the sum, therefore gives that same weight back.
"""

import math
from collections.abc import Iterable
from pathlib import Path

import torch

from snugfit.models.huggingface.hub import loading_from
from snugfit.models.huggingface.weight_files import open_tensors

SAMPLED_NUMEL = 2**15
"""Of each matrix."""
_MOST_ERROR = 0.03
_MOST_LOST = 0.05
_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}


def keeps_update(dtype: torch.dtype, samples: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> bool:
    """Whether rounding errs by little, beside the update. A sample is values before and after."""
    error = update = 0.0
    for before, after in samples:
        error += float((after.to(dtype).float() - after).square().sum())
        update += float((after - before).square().sum())
    return error <= _MOST_ERROR**2 * update


def would_lose_update(folder: Path, dtype: torch.dtype) -> bool:
    """Whether the folder's fp32 matrices lie just beside numbers that `dtype` can hold.

    That is the mark of a small update to a checkpoint in half precision. Take a weight's place
    between two such numbers as an angle. Its cosine is near 1 if rounding would undo the update,
    and averages 0 over weights that have moved further, or have always been in fp32.
    """
    if not (file := folder / "model.safetensors").is_file():
        return False
    with loading_from(str(folder)):
        tensors = open_tensors([file]).values()
    steps, total, count = 2 ** _DROPPED_BITS[dtype], 0.0, 0
    for saved in tensors:
        if saved.dtype == torch.float32 and len(saved.shape) in (2, 3):
            values = saved.read(0, min(saved.shape.numel(), SAMPLED_NUMEL))
            places = values.view(torch.int32) % steps
            # A weight that `dtype` holds exactly, such as a frozen one, has nothing to lose.
            places = places[places != 0]
            total += float((places * (2 * math.pi / steps)).cos().sum())
            count += len(places)
    # The second term is beyond what chance gives.
    return total > _MOST_LOST * count + 3 * math.sqrt(count)
