"""A small model on a GPU waits for kernel launches, so a step must not make many."""

import pytest

from benchmarks import operations
from tests import oracle, tiny

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("kind", "family", "dropouts"),
    [
        ("classify", "roberta", ("hidden_dropout_prob", "attention_probs_dropout_prob")),
        ("tag", "distilbert", ("dropout", "attention_dropout")),
        ("masked", "bert", ("hidden_dropout_prob", "attention_probs_dropout_prob")),
    ],
)
def test_a_whole_step_launches_no_more_than_the_stock_forward_and_backward(
    simulator, model_folder, kind, family, dropouts
):
    changes = dict.fromkeys(dropouts, 0.1) | {"num_hidden_layers": 6}
    rows, folder = tiny.rows_for(kind, 32), model_folder(family, kind, **changes)
    steps = operations.of_steps(rows, model=folder, max_steps=1, **tiny.options_for(kind))
    model = tiny.model(family, tiny.auto_class(kind), **changes)
    batch = oracle.stock_batch(kind, rows, tiny.tokenizer(), 0)
    assert 200 < steps[0] <= operations.of_stock_model(model, batch)
