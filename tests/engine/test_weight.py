"""Every kind of weight answers the same calls with the same numbers."""

import pytest
import torch

from snugfit.engine.regions import new_regions
from snugfit.engine.stored import StoredGradient, StoredWeight
from snugfit.engine.streamer import Streamer, row_tiles
from snugfit.engine.weight import ResidentWeight, weight_of

pytestmark = pytest.mark.usefixtures("small_tiles")
CPU = torch.device("cpu")
# Whole numbers below 256 are exact in bf16.
VALUES = torch.arange(60.0 * 32).remainder(251).view(60, 32)


def parameter_of(kind):
    parameter = torch.nn.Parameter(VALUES.clone())
    if kind in ("device", "disk"):
        streamer = Streamer(CPU, VALUES.numel(), 4)
        values, gradient = new_regions(kind, [VALUES.nbytes] * 2, CPU)
        stored = StoredWeight(VALUES.shape, torch.float32, values, kind, streamer)
        stored.fill(lambda start, stop: VALUES.view(-1)[start:stop])
        stored.attach(parameter)
        stored.gradient = StoredGradient(VALUES.shape, gradient, streamer)
    else:
        parameter.grad = torch.zeros_like(VALUES)
    if kind == "half copy":
        weight_of(parameter).half_copy = VALUES.bfloat16()
    return parameter


@pytest.fixture(params=["resident", "half copy", "device", "disk"])
def weight(request):
    return weight_of(parameter_of(request.param))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tiles_parts_and_rows_hold_the_values(weight, dtype):
    for tiles in (weight.tiles(dtype), weight.small_tiles(dtype, torch.empty(24, 32, dtype=dtype))):
        found = torch.full_like(VALUES, torch.nan)
        for rows, tile in tiles:
            assert tile.dtype == dtype
            found[rows] = tile
        assert torch.equal(found, VALUES)
    spans = [rows for rows, _ in weight.small_tiles(dtype)]
    assert spans == row_tiles(VALUES.shape, CPU) and len(spans) == 3
    parts = [part.flatten().clone() for part in weight.parts(100)]
    assert torch.equal(torch.cat(parts), VALUES.flatten())
    ids = torch.tensor([[59, 0], [7, 59]])
    assert torch.equal(weight.look_up(ids), VALUES[ids])


def test_rows_and_spans_add_to_one_gradient(weight):
    rows, expected = torch.tensor([3, 59, 3]), VALUES.clone()
    for span in weight.gradient_spans():
        with weight.adding_to_gradient(span) as gradient:
            gradient += VALUES[span]
    weight.index_add_to_gradient(rows, VALUES[:3])
    expected.index_add_(0, rows, VALUES[:3])
    for span in row_tiles(VALUES.shape, CPU):
        with weight.adding_to_gradient(span) as gradient:
            assert torch.equal(gradient, expected[span])


def test_a_matrix_at_hand_is_given_without_a_copy():
    weight = weight_of(parameter := parameter_of("half copy"))
    assert weight.whole(torch.float32).data_ptr() == parameter.data_ptr()
    ((_, tile),) = weight.tiles(torch.bfloat16)
    assert tile is weight.whole(torch.bfloat16) is weight.half_copy
    assert weight.whole(torch.float16) is None
    assert weight_of(parameter_of("disk")).whole(torch.float32) is None


def test_a_gradient_of_some_rows_leaves_nothing_on_the_parameter_once_freed():
    parameter = parameter_of("resident")
    ResidentWeight(parameter).gradient = gradient = torch.zeros(2, 32)
    weight_of(parameter).index_add_to_gradient(torch.tensor([1]), VALUES[:1])
    assert parameter.grad is None and torch.equal(gradient[1], VALUES[0])
    ResidentWeight(parameter).gradient = None
    assert not vars(parameter)
