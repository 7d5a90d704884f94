"""Reading the column of --weight."""

import pytest

import snugfit
from snugfit.config.options import ReadOptions
from snugfit.data.encoders.corpus import BlockEncoder
from snugfit.data.encoders.hub_tokenizer import HubTokenizer
from snugfit.data.reader import Reader
from snugfit.data.row import Row
from tests import tiny


def with_weights(*weights, kind="classify", name="w"):
    rows = tiny.rows_for(kind, len(weights), longest=5)
    return [row | {name: weight} for row, weight in zip(rows, weights, strict=True)]


def weights_of(data, weight="w", valid_column=None, **options):
    reader = Reader(data, ReadOptions(**options), weight=weight, valid_column=valid_column)
    return [row.weight for row in reader]


def test_a_weight_of_0_leaves_its_row_out():
    assert weights_of(with_weights(2, "0,5", 0, True, "1e-3")) == [2, 0.5, 1, 1e-3]
    with pytest.raises(snugfit.InputError, match=r"no row to learn from.\n.*weight of 0"):
        weights_of(with_weights(0, 0.0, "0"))


@pytest.mark.parametrize("cell", [-1, float("nan"), float("inf"), 1e20, "heavy", "", None, [1]])
def test_any_other_cell_stops_the_run_or_is_skipped_on_request(cell):
    with pytest.raises(snugfit.InputError, match=r"row 2 has a weight that is not.*\n.*--weight"):
        weights_of(with_weights(1, cell, 2))
    assert weights_of(with_weights(1, cell, 2), max_skipped=0.5) == [1, 2]


def test_rows_that_are_marked_for_validation_need_no_weight():
    rows = [row | {"held": n > 0} for n, row in enumerate(with_weights(2, 0, None))]
    assert weights_of(rows, valid_column="held") == [2, 1, 1]


def test_the_column_may_be_nested_or_numbered_and_is_never_taken_for_the_label():
    assert weights_of(with_weights({"w": 2}, {"w": 3}, name="meta"), "meta.w") == [2, 3]
    found = snugfit.check([(2, "a good film", "x"), (2, "a bad film", "x")] * 2, weight=0)
    assert (found.labels, found.examples[0]["weight"], found.unused) == ({"x": 4}, 2, [])
    with pytest.raises(snugfit.InputError, match="no column 'v' for --weight"):
        weights_of(with_weights(1, 2), "v")


def test_an_unread_weight_names_the_option_if_the_task_has_it():
    with pytest.raises(snugfit.InputError, match="To read it, give --weight sample_weight"):
        snugfit.check(with_weights(1, 2, 3, name="sample_weight"))
    rows = with_weights(1, 2, 3, kind="embed", name="weight")
    with pytest.raises(snugfit.InputError, match=r"not used.\nTo leave it out"):
        snugfit.check(rows)
    with pytest.raises(snugfit.InputError, match="--weight does not apply to --task embed"):
        snugfit.check(rows, weight="weight")


@pytest.mark.parametrize("field", ["weight", "mix_source"])
def test_a_block_of_plain_text_has_one_weight_and_one_source(field):
    encoder = BlockEncoder(HubTokenizer(tiny.tokenizer(), 64), None)
    rows = [Row(0, n, f"w{n}", **{field: value}) for n, value in enumerate([1, 1, 2, 1])]
    blocks = encoder.encode(rows) + encoder.finish()
    words = [tiny.tokenizer().decode(block.ids, skip_special_tokens=True) for block in blocks]
    assert words == ["w0 w1", "w2", "w3"]
    assert [getattr(block.row, field) for block in blocks] == [1, 2, 1]


def test_a_question_in_squads_nested_layout_may_have_a_weight():
    answers = [{"text": "b", "answer_start": 2}]
    questions = [{"question": f"what is {n}", "weight": n, "answers": answers} for n in (2, 3)]
    data = [{"paragraphs": [{"context": "a b c", "qas": questions}]}]
    with pytest.raises(snugfit.InputError, match="give --weight weight"):
        snugfit.check(data)
    assert [row["weight"] for row in snugfit.check(data, weight="weight").examples] == [2, 3]


def test_a_point_beside_decimal_commas_may_separate_thousands():
    with pytest.raises(snugfit.InputError, match=r"row 2 has a weight that.*'1\.500'"):
        weights_of(with_weights("0,5", "1.500"))
