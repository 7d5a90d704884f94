"""LoRA's options, its folders, and NF4. peft and bitsandbytes are the oracles."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import snugfit
from snugfit.engine.microbatch import MemorySettings
from tests import oracle, tiny

IDS = torch.tensor([[0, 9, 13, 21, 2]])
TEXT = "w5 w9 w17"
CPU = {"device": "cpu", "precision": "fp32"}
STREAMED = MemorySettings(64, checkpoint_from=0, offloaded=10**6)
PEFT_CLASSES = {
    "classify": peft.AutoPeftModelForSequenceClassification,
    "tag": peft.AutoPeftModelForTokenClassification,
    "causal": peft.AutoPeftModelForCausalLM,
    "masked": peft.AutoPeftModel,
}


@pytest.fixture
def train(tmp_path):
    def run(folder, kind, out="out", **changes):
        options = oracle.RECIPE | tiny.options_for(kind) | {"lora": 4, "lr": 0.02} | changes
        return snugfit.train(tiny.rows_for(kind, 40), model=folder, out=tmp_path / out, **options)

    return run


def adapter_of(folder):
    return load_file(folder / "adapter/adapter_model.safetensors")


def scores(folder):
    (answer,) = snugfit.load(folder, **CPU).predict([TEXT])
    return [answer.scores[label] for label in tiny.LABELS]


def stock_scores(model):
    return pytest.approx(model.eval()(input_ids=IDS).logits.softmax(1)[0].tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "family", "base"),
    [
        ("classify", "bert", "masked"),
        ("classify", "distilbert", "masked"),
        ("classify", "llama", "causal"),
        ("tag", "roberta", "masked"),
        ("causal", "gpt2", "causal"),
        ("masked", "bert", "masked"),
    ],
)
def test_peft_loads_the_adapter_by_itself(train, model_folder, kind, family, base):
    out = train(model_folder(family, base), kind).out
    labels = {"num_labels": 3} if kind in ("classify", "tag") else {}
    apart = PEFT_CLASSES[kind].from_pretrained(out / "adapter", **labels).eval()
    merged = tiny.auto_class(kind).from_pretrained(out)
    assert torch.allclose(merged(IDS).logits, apart(input_ids=IDS).logits, atol=1e-4)
    assert not (out / "adapter_config.json").exists()


def test_checkpoints_hold_only_the_adapter_and_a_large_update_keeps_the_bases_dtype(
    train, small_tiles, force_settings, tmp_path
):
    base = tiny.model("llama", tiny.auto_class("causal"), tie_word_embeddings=True).bfloat16()
    base.save_pretrained(tmp_path / "base", max_shard_size="10KB")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    force_settings(STREAMED)
    out = train(tmp_path / "base", "causal", time_limit=0).out
    assert {file.name for file in out.rglob("*.safetensors")} == {"adapter_model.safetensors"}
    assert snugfit.load(out, max_new_tokens=2, **CPU).predict([TEXT])[0].completion is not None

    assert train(tmp_path / "base", "causal").finished
    expected = peft.PeftModel.from_pretrained(base.float(), out / "adapter").merge_and_unload()
    expected.bfloat16().save_pretrained(tmp_path / "expected")
    found, expected = tiny.weights(out), tiny.weights(tmp_path / "expected")
    assert {tensor.dtype for tensor in found.values()} == {torch.bfloat16}
    assert tiny.relative_error(found, expected) < 1e-4
    assert transformers.AutoConfig.from_pretrained(out).dtype == torch.bfloat16


@pytest.mark.checks_folder
def test_the_best_adapter_is_merged_and_not_the_last(train, model_folder, monkeypatch):
    # The first loss is that before training.
    losses = iter([4.0, 2.0, 1.0, 3.0])
    monkeypatch.setattr(
        "snugfit.training.validation._scored", lambda *given: ({"loss": next(losses)}, {})
    )
    options = {"valid_size": 10, "valid_every": 2, "metric": "loss", "schedule": "constant"}
    best = train(model_folder(), "classify", **options)
    losses = iter([4.0, 2.0, 1.0])
    shorter = train(model_folder(), "classify", "shorter", max_steps=4, **options)
    assert best.best_step == 4 and tiny.same_bits(adapter_of(best.out), adapter_of(shorter.out))
    assert tiny.same_bits(tiny.weights(best.out), tiny.weights(shorter.out))


def test_an_unmerged_folder_predicts_and_trains_on(train, model_folder, tmp_path):
    base = model_folder("bert", "masked")
    merged, apart = train(base, "classify").out, train(base, "classify", "apart", no_merge=True).out
    assert not (apart / "model.safetensors").exists()
    expected = stock_scores(tiny.auto_class("classify").from_pretrained(merged))
    assert scores(apart) == scores(merged / "adapter") == expected
    card = (apart / "README.md").read_text()
    assert "library_name: peft" in card and "snugfit.load(" in card and "pipeline(" not in card

    # The first step's learning rate is 0.
    again = train(apart, "classify", "again", lora=None, max_steps=1).out
    assert tiny.same_bits(adapter_of(again), adapter_of(apart)) and scores(again) == expected
    settings = json.loads((again / "adapter/adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == str(base)
    with pytest.raises(snugfit.InputError, match=r"adapter of rank 4.*Leave --lora out"):
        train(apart, "classify", "other", lora=8)
    assert train(base, "classify", "apart", lora=None, overwrite=True).finished
    assert not list(apart.glob("adapte*"))


def written_by_peft(base, folder, **settings):
    model = tiny.auto_class("classify").from_pretrained(base, num_labels=3)
    config = peft.LoraConfig(r=2, task_type="SEQ_CLS", init_lora_weights=False, **settings)
    (model := peft.get_peft_model(model, config)).save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "use_dora": True},
        {"target_modules": "all-linear"},
        {"layers_to_transform": [1]},
    ],
    ids=str,
)
def test_an_adapter_that_peft_wrote_predicts(model_folder, tmp_path, settings):
    model = written_by_peft(model_folder("roberta", "masked"), tmp_path, **settings)
    assert scores(tmp_path) == stock_scores(model)


@pytest.mark.parametrize(
    "settings", [{"lora_bias": True}, {"bias": "all"}, {"modules_to_save": ["LayerNorm"]}], ids=str
)
def test_an_adapter_that_is_more_than_lora_is_refused(model_folder, tmp_path, settings):
    written_by_peft(model_folder("roberta", "masked"), tmp_path, **settings)
    with pytest.raises(snugfit.InputError, match="merge_and_unload"):
        snugfit.load(tmp_path)


def test_an_adapter_as_the_first_release_saved_it_keeps_its_own_labels(model_folder, tmp_path):
    rows = [row for row in tiny.records() if row["label"] != "bird"]
    options = oracle.RECIPE | {"lora": 2, "labels": ["cat", "dog"]}
    out = snugfit.train(rows, model=model_folder(), out=tmp_path / "out", **options).out
    (out / "adapter/adapted_model_config.json").unlink()
    config = peft.LoraConfig.from_pretrained(out / "adapter")
    config.task_type = None
    config.save_pretrained(out / "adapter")
    found, expected = (snugfit.load(f, **CPU).predict([TEXT])[0] for f in (out / "adapter", out))
    assert found.scores == pytest.approx(expected.scores, abs=1e-4)
    with pytest.raises(snugfit.InputError, match="head that does not fit"):
        snugfit.load(shutil.copytree(out / "adapter", tmp_path / "alone"))


def test_an_adapters_base_is_neither_overwritten_nor_mistaken(train, model_folder, tmp_path):
    base = shutil.copytree(model_folder(), tmp_path / "base")
    first = train(base, "classify", "first", time_limit=0).out
    with pytest.raises(snugfit.InputError, match="adapter of the model in"):
        train(first, "classify", "base", overwrite=True)
    assert (base / "model.safetensors").exists()
    train(first, "classify", "second", time_limit=0)
    assert train(base, "classify", "first").finished
    with pytest.raises(snugfit.InputError, match="is now another model"):
        train(first, "classify", "second")


def test_modules_and_dropout_can_be_chosen(train, model_folder):
    folder, options = model_folder("llama", "causal"), {"lora_modules": "q_proj,mlp.up_proj"}
    plain = adapter_of(train(folder, "causal", **options).out)
    assert {key.split(".")[-3] for key in plain} == {"q_proj", "up_proj"}
    out = train(folder, "causal", "dropped", lora_dropout=0.5, **options).out
    assert tiny.relative_error(adapter_of(out), plain) > 0.01
    assert peft.LoraConfig.from_pretrained(out / "adapter").lora_dropout == 0.5
    with pytest.raises(snugfit.InputError, match=r"query matches no linear layer.*q_proj"):
        train(folder, "causal", "wrong", lora_modules="query")


@pytest.mark.parametrize(
    "option",
    [{"quantize": "nf4"}, {"no_merge": True}, {"lora_dropout": 0.1}, {"dora": True}],
    ids=str,
)
def test_its_options_need_lora(train, model_folder, option):
    with pytest.raises(snugfit.InputError, match="needs --lora"):
        train(model_folder(), "classify", lora=None, **option)


def in_nf4(folder, **more):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **more)
    auto = transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, quantization_config=config, device_map="cpu")


@pytest.mark.parametrize(
    ("source", "settings"),
    [("plain", MemorySettings(64)), ("plain", STREAMED), ("4-bit", STREAMED)],
    ids=["resident", "streamed", "4-bit checkpoint"],
)
def test_nf4_is_pefts_with_bitsandbytes(
    train, model_folder, small_tiles, force_settings, tmp_path, source, settings
):
    force_settings(settings)
    folder = model_folder("llama", "causal", hidden_size=64, intermediate_size=128)
    model = in_nf4(folder, bnb_4bit_use_double_quant=source == "4-bit")
    options = {"quantize": "nf4", "optimizer": "sgd", "lr": 0.5, "clip": 0, "weight_decay": 0}
    if source == "4-bit":
        folder = shutil.copytree(folder, tmp_path / "4-bit")
        model.save_pretrained(folder)
        del options["quantize"]
        with pytest.raises(snugfit.InputError, match="Add --lora"):
            train(folder, "causal", lora=None)
    start = train(folder, "causal", "start", max_steps=1, **options).out
    out = train(folder, "causal", max_steps=3, warmup=0, schedule="constant", **options).out

    model = peft.PeftModel.from_pretrained(model, start / "adapter", is_trainable=True).train()
    optimizer, rows = torch.optim.SGD(model.parameters(), 0.5), tiny.rows_for("causal", 40)
    for step in range(3):
        batch = [rows[n] for n in oracle.Order(40, 12, seed=0).indices(step)]
        model(**oracle.stock_batch("causal", batch, tiny.tokenizer(), step)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    assert tiny.update_error(adapter_of(out), expected, adapter_of(start)) < 1e-3

    # The merged model and the adapter's folder both compute what was trained.
    merged = transformers.AutoModelForCausalLM.from_pretrained(out)
    assert torch.allclose(merged(IDS).logits, model(input_ids=IDS).logits, atol=1e-3)
    losses = [snugfit.evaluate(place, rows, **CPU).loss for place in (out, out / "adapter")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
