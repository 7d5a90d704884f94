"""`--add-tokens`. The oracles are transformers' own resizing, and peft."""

import peft
import pytest
import torch
import transformers
from tokenizers import normalizers

import snugfit
from snugfit.engine.microbatch import MemorySettings
from snugfit.models.huggingface.grown_tables import GrownTable
from snugfit.models.huggingface.new_tokens import find_new_tokens
from snugfit.models.huggingface.weight_files import MemoryTensor
from tests import families, oracle, tiny
from tests.sampling import exhaustive

NEW = ["w7 w8", "<a,b>", "unused"]
IDS = torch.tensor([[0, 9, 201, 21, 200, 202, 2]])
CPU = {"device": "cpu", "precision": "fp32"}
SGD = {"optimizer": "sgd", "lr": 0.1, "clip": 0, "weight_decay": 0, "schedule": "constant"}
JOB = oracle.RECIPE | SGD | {"max_steps": 2, "warmup": 0, "add_tokens": NEW}
TIED, SPARE = {"tie_word_embeddings": True}, {"vocab_size": 208}


def using_them(kind, column="text"):
    rows = tiny.rows_for(kind, 12, longest=6)
    return [row | {column: f"{row[column]} {NEW[n % 2]} w9"} for n, row in enumerate(rows)]


def resized(model):
    """As the manual says to."""
    if len(model.get_input_embeddings().weight) < 203:
        model.resize_token_embeddings(203)
    return model


def tables(model):
    return {n: p for n, p in model.named_parameters() if p.ndim == 2 and len(p) >= 200}


@pytest.mark.checks_folder
@pytest.mark.parametrize(
    ("family", "changes", "lora"),
    [
        ("llama", {}, None),
        *exhaustive(
            ("llama", {}, 2),
            *(
                (family, changes, lora)
                for family, changes in [
                    *(("llama", TIED), ("llama", SPARE), ("phi3", {})),
                    *(("gemma3", {}), ("gemma4", {}), ("gemma3n_text", {})),
                ]
                for lora in (None, 2)
            ),
        ),
    ],
)
def test_the_new_rows_get_the_stock_update(
    tmp_path, small_tiles, force_settings, family, changes, lora
):
    # Gemma 3n changes some matrices in place. They are far too small to stream in a real model.
    force_settings(MemorySettings(64, offloaded=0 if family == "gemma3n_text" else 10**6))
    base, rows = families.save(family, tmp_path / "base", **changes), using_them("causal")
    job = JOB | tiny.options_for("causal") | {"model": base, "lora": lora}
    out = tmp_path / "out"
    assert not snugfit.train(rows, out=out, time_limit=0, **job).finished
    with pytest.raises(snugfit.InputError, match="this command has --add-tokens"):
        snugfit.train(rows, out=out, **job | {"add_tokens": NEW[:2]})
    assert snugfit.train(rows, out=out, **job).finished
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert tokenizer.convert_tokens_to_ids(NEW) == [200, 201, 202]

    model = resized(families.load(family, base))
    for table in tables(model).values():
        stored = table.data[: changes.get("vocab_size", 200)]
        table.data[200:203] = torch.stack([stored[[11, 12]].mean(0), *[stored.mean(0)] * 2])
    start = {name: value.clone() for name, value in model.state_dict().items()}
    if lora:
        # With a rate this small the adapter is still as it starts.
        first = snugfit.train(rows, out=tmp_path / "start", **job | {"lr": 1e-30, "max_steps": 1})
        model = peft.PeftModel.from_pretrained(model, first.out / "adapter", is_trainable=True)
    optimizer = torch.optim.SGD(model.parameters(), SGD["lr"])
    for step in range(2):
        model(**oracle.stock_batch("causal", rows, tokenizer, step)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    saved, logits = families.load(family, out), model(input_ids=IDS).logits
    assert torch.allclose(saved(input_ids=IDS).logits, logits, atol=2e-3)
    if not lora:
        assert tiny.update_error(saved.state_dict(), model.state_dict(), start) < 1e-3
        return
    for name, table in tables(saved).items():
        moved = (table - start[name]).abs().amax(1).gt(1e-6).nonzero().flatten().tolist()
        assert moved in ([200, 201], [200, 201, 202])
    apart = peft.PeftModel.from_pretrained(resized(families.load(family, base)), out / "adapter")
    assert torch.allclose(apart(input_ids=IDS).logits, logits, atol=2e-3)
    losses = [snugfit.evaluate(place, rows, **CPU).loss for place in (out, out / "adapter")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize(
    ("family", "kind", "column"),
    [
        *(("t5", "seq2seq", "target"), ("marian", "seq2seq", "target")),
        *(("bert", "masked", "text"), ("roberta", "masked", "text"), ("electra", "masked", "text")),
        *(("roberta", "classify", "text"), ("bert", "embed", "anchor"), ("gpt2", "causal", "text")),
    ],
)
def test_every_kind_of_head_grows(model_folder, tmp_path, family, kind, column, lora):
    base = model_folder(
        family, kind, **{"tie_word_embeddings": False} if family == "electra" else {}
    )
    job = JOB | tiny.options_for(kind) | {"lora": lora}
    out = snugfit.train(using_them(kind, column), model=base, out=tmp_path, **job).out
    saved, report = tiny.auto_class(kind).from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    table = saved.get_input_embeddings().weight
    assert len(table) == 203 and not torch.allclose(table[201], table[202])
    if lora:
        inputs = {"input_ids": IDS} | ({"decoder_input_ids": IDS} if kind == "seq2seq" else {})
        stock = resized(tiny.auto_class(kind).from_pretrained(base))
        apart = peft.PeftModel.from_pretrained(stock, out / "adapter")
        assert torch.allclose(saved(**inputs)[0], apart(**inputs)[0], atol=1e-4)


@pytest.mark.exhaustive
def test_an_adapter_trains_on_with_more_tokens(model_folder, tmp_path):
    job, rows = JOB | tiny.options_for("causal") | {"no_merge": True}, using_them("causal")
    base, out = model_folder("llama", "causal"), tmp_path / "first"
    snugfit.train(rows, model=base, out=out, lora=2, **job)
    job |= {"add_tokens": ["more"], "lr": 1e-30}
    second = snugfit.train(rows, model=out, out=tmp_path / "second", **job).out
    before, after = (
        peft.AutoPeftModelForCausalLM.from_pretrained(folder)(input_ids=IDS).logits
        for folder in (out, second)
    )
    assert after.shape[-1] == 204 and torch.allclose(after[..., :203], before, atol=1e-5)
    assert len(list(snugfit.load(second, max_new_tokens=2).predict(["w1 more"]))) == 1


@pytest.mark.exhaustive
def test_a_preference_models_reference_gets_them_too(model_folder, tmp_path):
    rows, base = using_them("preference", "chosen"), model_folder("llama", "preference")
    job = {name: value for name, value in JOB.items() if name != "valid_size"}
    run = snugfit.train(rows, valid=rows, model=base, out=tmp_path, **job)
    assert snugfit.evaluate(tmp_path, rows, **CPU).loss == pytest.approx(run.scores["loss"], 1e-4)


@pytest.mark.exhaustive
def test_far_moved_rows_do_not_hide_that_half_precision_would_lose_the_adapters(tmp_path):
    # Adam's rate for new rows follows the size of the table's numbers.
    model = tiny.model("llama", tiny.auto_class("causal"), initializer_range=0.02)
    model.get_input_embeddings().weight.data *= 1000
    model.bfloat16().save_pretrained(base := tmp_path / "base")
    tiny.tokenizer().save_pretrained(base)
    job = tiny.options_for("causal") | {"lora": 2, "lr": 3e-3, "max_steps": 3, "valid_size": 0}
    run = snugfit.train(
        using_them("causal"), model=base, out=tmp_path / "out", add_tokens=NEW, **job
    )
    assert tiny.weights(run.out)["lm_head.weight"].dtype == torch.float32


def test_any_part_of_a_grown_table_can_be_read():
    stored = torch.randn(5, 3)
    table = GrownTable(MemoryTensor(stored), 7, {4: [0, 1], 6: [2]})
    rows = [*stored[:4], stored[:2].mean(0), stored.mean(0), stored[2]]
    for start in range(21):
        for stop in range(start + 1, 22):
            assert torch.allclose(table.read(start, stop), torch.cat(rows)[start:stop], atol=1e-6)


def test_a_token_that_the_tokenizer_takes_for_another_is_refused():
    for texts, cause in [(["W5"], "with the id 9"), (["New", "new"], "an id of its own")]:
        tokenizer = tiny.tokenizer()
        tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
        with pytest.raises(snugfit.InputError, match=cause):
            find_new_tokens(tokenizer, texts, "model", may_be_known=False)


def test_tokens_that_cannot_be_added_are_refused(model_folder, write_csv, command, tmp_path):
    data, model = write_csv(tiny.records(12)), model_folder()
    for arguments, cause in [
        (["--add-tokens", "new", "--add-tokens", "other,w5"], "has the token 'w5', with the id 9"),
        (["--add-tokens", "a,,b"], "an empty token"),
        (["--add-tokens", "a, b,a"], "'a' twice"),
        (["--add-tokens", "a", "--freeze", "embeddings"], "--freeze would keep"),
        (["--add-tokens", "a", "--model", "awd-lstm"], "does not apply to awd-lstm models"),
    ]:
        arguments += [] if "--model" in arguments else ["--model", model]
        outcome = command("train", data, "--out", tmp_path / "out", *arguments)
        assert outcome.status == 2 and cause in outcome.err
