"""A chat's weight says how many times it counts in its batch's loss."""

import pytest
import torch.nn.functional as F
import transformers

import snugfit
from tests import oracle, tiny


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], ids=["cpu", "graphs"]
)
def test_the_update_is_that_of_the_stock_models_weighted_loss(
    model_folder, force_settings, tmp_path, device
):
    folder = model_folder("llama", "causal")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = [
        row | {"completion": row["completion"] + " w111" * (n % 3)} | weight
        for n, row in enumerate(tiny.rows_for("answers", 24, longest=12))
        for weight in [({}, {"weight": 3}, {"weight": 0.25}, {"weight": 0})[n % 4]]
    ]

    def loss(model, batch_rows, step):
        batch = oracle.stock_batch("answers", batch_rows, tokenizer, step)
        labels = batch.pop("labels")[:, 1:]
        terms = F.cross_entropy(model(**batch).logits[:, :-1].mT, labels, reduction="none")
        weights = terms.new_tensor([row.get("weight", 1) for row in batch_rows])[:, None]
        return (terms * weights).sum() / ((labels != -100) * weights).sum()

    kept = [row for row in rows if row.get("weight") != 0]
    expected = oracle.plain_loop(folder, kept, tmp_path / "plain", "answers", loss=loss)
    force_settings(oracle.SETTINGS["small micro-batches"])
    options = oracle.RECIPE | {"device": device}
    snugfit.train(rows, task="lm", model=folder, out=tmp_path / "out", **options)
    assert tiny.update_error(tiny.weights(tmp_path / "out"), expected, tiny.weights(folder)) < 1e-3


def test_a_weight_that_is_no_number_stops_the_run(model_folder, tmp_path):
    rows = [row | {"weight": "5 kg"} for row in tiny.rows_for("answers", 4)]
    with pytest.raises(snugfit.InputError, match=r"row 1 has a weight that.*--ignore"):
        snugfit.train(rows, task="lm", model=model_folder("llama", "causal"), out=tmp_path / "out")
