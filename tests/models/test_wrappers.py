"""A checkpoint is saved with all its tensors: towers, experts, and layers that nothing runs."""

import copy
import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import snugfit
from snugfit.engine.regions import OpenFile
from snugfit.models.huggingface.wrappers import processor_files
from snugfit.models.network import FastPaths
from tests import families, oracle, tiny
from tests.sampling import exhaustive

ROWS = tiny.rows_for("causal", 8, longest=12)
IDS = torch.tensor([[0, 9, 13, 15, 14, 7, 2]])
OPTIONS = oracle.RECIPE | tiny.options_for("causal") | {"max_steps": 2, "warmup": 0, "lr": 0.01}
IN_FP32 = {"device": "cpu", "precision": "fp32"}
UNUSED = "mtp.fc.weight", "model.layers.61.mlp.experts.0.up_proj.weight"


def is_carried(key):
    return key in UNUSED or any(word in key for word in ("vis", "multi_modal"))


def saved_base(family, folder):
    families.save(family, folder, torch.bfloat16)
    unused = {key: torch.randn(3, 5).half() for key in UNUSED}
    save_file(tiny.weights(folder) | unused, folder / "model.safetensors")
    (folder / "preprocessor_config.json").write_text('{"image_processor_type": "Any"}')
    return folder


@pytest.mark.checks_folder
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("gemma3", 4),
        ("qwen3_5_moe", 0),
        *exhaustive(("gemma3", 0), ("qwen3_5_moe", 4)),
        *exhaustive(
            *(
                (family, lora)
                for family in (*families.WRAPPERS, "mixtral", "gpt_oss", "nemotron_h")
                for lora in (0, 4)
                if family not in ("gemma3", "qwen3_5_moe")
            )
        ),
    ],
)
def test_the_saved_folder_is_whole(tmp_path, force_settings, family, lora):
    base, out = saved_base(family, tmp_path / "base"), tmp_path / "out"
    force_settings(oracle.STREAMED)
    snugfit.train(ROWS, model=base, out=out, **OPTIONS, **{"lora": lora} if lora else {})
    before, after = tiny.weights(base), tiny.weights(out)
    assert {k: t.shape for k, t in after.items()} == {k: t.shape for k, t in before.items()}
    for key in filter(is_carried, before):
        assert after[key].dtype == before[key].dtype and torch.equal(after[key], before[key])
    if family in families.WRAPPERS:
        name = "preprocessor_config.json"
        assert (out / name).read_bytes() == (base / name).read_bytes()

    start, found = families.load(family, base), families.load(family, out)(IDS).logits
    untrained = start(IDS).logits
    assert (found - untrained).norm() > 0.01 * untrained.norm()
    if lora:
        adapted = peft.PeftModel.from_pretrained(start, out / "adapter")
        assert not any(is_carried(n) and "lora_" in n for n, _ in adapted.named_parameters())
        assert (found - adapted(IDS).logits).norm() < 0.1 * (found - untrained).norm()


def test_a_wrapper_is_loaded_without_its_towers(tmp_path, monkeypatch):
    spec, files = tiny.spec(families.save("llama4", tmp_path)), tiny.weights(tmp_path)
    read, counts = OpenFile.read, []
    monkeypatch.setattr(OpenFile, "read", lambda *a: counts.append(a[2].nbytes) or read(*a))
    spec.build(torch.device("cpu"), torch.float32, FastPaths())
    assert sum(counts) == sum(t.nbytes for key, t in files.items() if not is_carried(key))


@pytest.mark.exhaustive
@pytest.mark.parametrize("lora", [{}, {"lora": 4}], ids=str)
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5_moe", "llama4"])
def test_a_run_resumes_and_predicts(tmp_path, family, lora):
    base = saved_base(family, tmp_path / "base")
    options = OPTIONS | lora | {"model": base, "max_steps": 3, "dropout": 0.1}
    whole = snugfit.train(ROWS, out=tmp_path / "whole", **options).out
    out = tmp_path / "out"
    runs = [snugfit.train(ROWS, out=out, time_limit=0, **options) for _ in range(3)]
    assert [run.finished for run in runs] == [False, False, True]
    assert tiny.same_bits(tiny.weights(out), tiny.weights(whole))
    assert json.loads((out / "run.json").read_text())["recipe"]["max_length"] != 512

    tokenizer, stock = transformers.AutoTokenizer.from_pretrained(out), families.load(family, out)
    prompts, expected = ["w1 w2", "w5 w7 w9"], []
    for inputs in (tokenizer(prompt).input_ids for prompt in prompts):
        ids = torch.tensor([inputs[:-1] if inputs[-1] == tokenizer.eos_token_id else inputs])
        written = stock.generate(ids, max_new_tokens=4)[0, ids.shape[1] :]
        expected.append(tokenizer.decode(written, skip_special_tokens=True).strip())
    found = snugfit.load(out, **IN_FP32, max_new_tokens=4).predict(prompts)
    assert [each.completion.strip() for each in found] == expected
    snugfit.train(ROWS, out=out, overwrite=True, **options)


@pytest.mark.checks_folder
@pytest.mark.exhaustive
@pytest.mark.parametrize("lora", [{}, {"lora": 4}], ids=str)
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "mixtral"])
def test_classifying(tmp_path, family, lora):
    base, out, rows = (
        saved_base(family, tmp_path / "base"),
        tmp_path / "out",
        tiny.records(12, longest=12),
    )
    snugfit.train(rows, model=base, out=out, **oracle.RECIPE | lora)
    before, after = tiny.weights(base), tiny.weights(out)
    assert after.keys() == before.keys() - {"lm_head.weight"} | {"score.weight"}
    stock = tiny.auto_class("classify").from_pretrained(out)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    inputs = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
    labels = torch.tensor([stock.config.label2id[row["label"]] for row in rows])
    expected = torch.nn.functional.cross_entropy(stock(**inputs).logits, labels).item()
    assert snugfit.evaluate(out, rows, **IN_FP32).loss == pytest.approx(expected, rel=1e-4)
    if family == "gemma3":
        assert snugfit.export(out, tmp_path / "onnx").error < 1e-4
    elif family == "mixtral":
        with pytest.raises(snugfit.InputError, match="is a mixture of experts"):
            snugfit.export(out, tmp_path / "onnx")


@pytest.mark.parametrize(
    ("family", "task", "cause"),
    [
        ("mistral3", "classify", "mistral3 model, which cannot do --task classify"),
        ("paligemma", "lm", "use_bidirectional_attention"),
        *exhaustive(("blip", "lm", "does not run on text alone")),
    ],
)
def test_a_wrapper_that_cannot_do_the_task_is_refused(tmp_path, family, task, cause):
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    rows = tiny.rows_for("classify" if task == "classify" else "causal", 6)
    with pytest.raises(snugfit.InputError, match=cause):
        snugfit.train(rows, task=task, model=tmp_path, out=tmp_path / "out", valid_size=0)


def t5gemma(family):
    text = families.config("gemma3_text").to_diff_dict() | {"attn_logit_softcapping": None}
    text = {
        key: value for key, value in text.items() if key not in ("model_type", "rope_parameters")
    }
    vision = families.WRAPPERS["gemma3"][1]
    wrapper = {"text_config": text, "vision_config": vision, "mm_tokens_per_image": 4}
    sides = {"encoder": wrapper if family == "t5gemma2" else text, "decoder": text}
    sides |= {"vocab_size": text["vocab_size"]} if family == "t5gemma" else {}
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(sides))
    torch.manual_seed(0)
    return tiny.auto_class("seq2seq").from_config(config)


def loss_row_by_row(model, rows, step):
    """In float64, eager attention gives NaN for a padded token that sees only padding."""
    batches = [oracle.stock_batch("seq2seq", [row], tiny.tokenizer(), step, 0) for row in rows]
    counts = [batch["labels"].numel() for batch in batches]
    losses = (model(**batch).loss * n for batch, n in zip(batches, counts, strict=True))
    return sum(losses) / sum(counts)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("family", ["t5gemma", "t5gemma2"])
def test_t5gemma_trains_as_in_a_plain_loop(tmp_path, force_settings, family):
    t5gemma(family).save_pretrained(base := tmp_path / "base")
    tiny.tokenizer().save_pretrained(base)
    rows, sgd = (
        tiny.rows_for("seq2seq", 24),
        {"optimizer": "sgd", "lr": 0.1, "max_steps": 3, "clip": 0.01},
    )
    force_settings(oracle.STREAMED)
    options = oracle.RECIPE | tiny.options_for("seq2seq") | sgd
    out = snugfit.train(rows, model=base, out=tmp_path / "out", **options).out
    expected = oracle.plain_loop(
        base, rows, tmp_path / "plain", "seq2seq", loss=loss_row_by_row, **sgd
    )
    assert tiny.update_error(tiny.weights(out), expected, tiny.weights(base)) < 1e-3

    sources, tokenizer = [row["source"] for row in rows[:4]], tiny.tokenizer()
    stock = tiny.auto_class("seq2seq").from_pretrained(out)
    written = (stock.generate(**tokenizer(text, return_tensors="pt"))[0] for text in sources)
    texts = [tokenizer.decode(ids, skip_special_tokens=True) for ids in written]
    assert [each.completion for each in snugfit.load(out, **IN_FP32).predict(sources)] == texts


@pytest.mark.parametrize("family", ["switch_transformers", "nllb-moe"])
def test_experts_with_a_capacity_are_refused_by_name(tmp_path, family):
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    with pytest.raises(snugfit.InputError, match=f"{family} model.*expert_capacity"):
        snugfit.train(tiny.rows_for("seq2seq", 4), model=tmp_path, out=tmp_path / "out")


def test_a_processors_old_template_is_kept_unless_the_run_has_another(tmp_path):
    config = families.config("mistral3")
    (tmp_path / "chat_template.json").write_text('{"chat_template": "with images"}')
    (tmp_path / "chat_template.jinja").write_text("text")
    assert processor_files(config, str(tmp_path), "text").keys() == {"chat_template.json"}
    assert not processor_files(config, str(tmp_path), "another")


@pytest.mark.exhaustive
def test_a_wrapper_that_gives_only_logits_cannot_embed(tmp_path):
    base = families.save("llama4", tmp_path / "base")
    with pytest.raises(snugfit.InputError, match=r"llama4 model .* cannot do --task embed"):
        snugfit.train(tiny.rows_for("embed", 12), model=base, out=tmp_path / "out", **oracle.RECIPE)
