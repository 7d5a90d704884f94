"""`--task preference` against TRL's DPOTrainer."""

import json
import shutil
import weakref

import datasets
import pytest
import torch
import transformers
import trl
from tokenizers.processors import TemplateProcessing

import snugfit
from snugfit.models.huggingface.network import TransformerNetwork
from snugfit.training.learner import Learner
from tests import oracle, tiny

TEXTS = tiny.rows_for("preference", 40)
CHATS = [
    {
        "prompt": [
            {"role": "system", "content": "w90"},
            {"role": "user", "content": row["prompt"]},
        ],
        **{
            key: [{"role": "assistant", "content": row[key].strip()}]
            for key in ("chosen", "rejected")
        },
    }
    for row in TEXTS
]
WHOLE_CHATS = [{key: row["prompt"] + row[key] for key in ("chosen", "rejected")} for row in CHATS]
TEMPLATE = (
    "{% for turn in messages %}{{ 'w191' if turn.role == 'assistant' else 'w190' }} "
    "{{ turn.content }} </s> {% endfor %}{{ 'w191 ' if add_generation_prompt }}"
)


@pytest.fixture
def base(model_folder, tmp_path):
    def copy(family="llama", template=None):
        shutil.copytree(model_folder(family, "causal"), tmp_path / "base")
        # As a causal model's tokenizer, it must not end every text.
        tokenizer = tiny.tokenizer()
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 0)]
        )
        tokenizer.save_pretrained(tmp_path / "base")
        if template:
            (tmp_path / "base/chat_template.jinja").write_text(template)
        return tmp_path / "base"

    return copy


def dpo_trainer(model, folder, rows, tmp_path, **settings):
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder).to(model.dtype)
    config = trl.DPOConfig(
        tmp_path / "trl",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        **settings,
    )
    return trl.DPOTrainer(
        model,
        reference,
        config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
    )


def trl_loss(folder, rows, tmp_path, **settings):
    """Their tokenizing, collator, reference model and loss."""
    made = []

    def loss(model, own, step):
        made[:] = made or [dpo_trainer(model, folder, rows, tmp_path, **settings)]
        (trainer,) = made
        features = [trainer.train_dataset[rows.index(row)] for row in own]
        return trainer.compute_loss(model, trainer.data_collator(features))

    return loss


@pytest.mark.parametrize(
    ("family", "rows", "settings", "changes"),
    [
        ("llama", TEXTS, "whole", {}),
        ("llama", CHATS, "streamed", {"beta": 0.5}),
        ("gpt2", WHOLE_CHATS, "recomputed", {}),
        ("gpt_neox", TEXTS, "small micro-batches", {"max_length": 44}),
    ],
    ids=["texts", "chats", "whole chats", "padded and cut"],
)
def test_the_update_is_trls(trained, base, tmp_path, family, rows, settings, changes):
    folder = base(family, None if rows is TEXTS else TEMPLATE)
    found = trained(folder, rows, settings, **changes)
    loss = trl_loss(folder, rows, tmp_path, **changes)
    expected = oracle.plain_loop(folder, rows, tmp_path / "plain", "causal", loss=loss)
    assert tiny.update_error(found, expected, tiny.weights(folder)) < 1e-3


@pytest.mark.parametrize("lora", [None, 4])
def test_scores_are_trls_and_evaluate_holds_one_model_at_a_time(base, tmp_path, monkeypatch, lora):
    folder, out, valid = base(), tmp_path / "out", tiny.rows_for("preference", 12, seed=1)
    options = {"max_steps": 3, "lr": 1e-3, "lora": lora, "precision": "fp32"}
    run = snugfit.train(TEXTS, model=folder, out=out, valid=valid, **options)
    stock = transformers.AutoModelForCausalLM.from_pretrained(out)
    trainer = dpo_trainer(stock, folder, valid, tmp_path)
    with torch.no_grad():
        loss = trainer.compute_loss(
            stock.eval(), trainer.data_collator(list(trainer.train_dataset))
        )
    logged = trainer._metrics["eval"]
    expected = {
        "loss": float(loss),
        "accuracy": logged["rewards/accuracies"][0],
        "margin": logged["rewards/margins"][0],
    }
    assert run.scores == pytest.approx(expected, abs=1e-4)

    alive, counts, verify = weakref.WeakSet(), [], TransformerNetwork.verify_fast_paths

    def counted(network, length):
        alive.add(network.module)
        counts.append(len(alive))
        verify(network, length)

    monkeypatch.setattr(TransformerNetwork, "verify_fast_paths", counted)
    scores = vars(snugfit.evaluate(out, valid, precision="fp32"))
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert counts == [1, 1, 1]

    folder.rename(tmp_path / "moved")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(snugfit.InputError, match="--reference"):
        snugfit.evaluate(out, valid)
    moved = snugfit.evaluate(out, valid, reference=tmp_path / "moved", precision="fp32")
    assert moved.margin == scores["margin"]
    (answer,) = snugfit.load(out, max_new_tokens=4, precision="fp32").predict(valid[:1])
    ids = torch.tensor([[0, *tiny.tokenizer().convert_tokens_to_ids(valid[0]["prompt"].split())]])
    written = stock.generate(ids, max_new_tokens=4, do_sample=False)[0, ids.shape[1] :]
    assert answer.completion.strip() == tiny.tokenizer().decode(written, skip_special_tokens=True)


def test_the_reference_is_computed_once_however_the_run_is_stopped(base, tmp_path, monkeypatch):
    monkeypatch.setattr("snugfit.training.reference._ROWS_AT_ONCE", 16)
    options = oracle.RECIPE | {"model": base(), "max_steps": 4}
    snugfit.train(TEXTS, out=tmp_path / "whole", **options)
    out, scored, predict = tmp_path / "out", [], Learner.predict

    def counted(learner, batch):
        scored.append(len(batch.ids))
        return predict(learner, batch)

    monkeypatch.setattr(Learner, "predict", counted)
    steps = [snugfit.train(TEXTS, out=out, time_limit="0s", **options).step for _ in range(4)]
    assert steps == [0, 0, 1, 2]

    stored = (out / "snugfit-checkpoint/reference.npz").rename(tmp_path / "kept")
    with pytest.raises(snugfit.InputError, match="damaged or missing"):
        snugfit.train(TEXTS, out=out, **options)
    stored.rename(out / "snugfit-checkpoint/reference.npz")
    assert snugfit.train(TEXTS, out=out, **options).finished
    assert scored == [16, 16, 8]
    assert tiny.same_bits(tiny.weights(out), tiny.weights(tmp_path / "whole"))
    first = json.loads((out / "metrics.jsonl").read_text().splitlines()[0])
    assert first["loss"] == pytest.approx(0.693147, abs=1e-5)
