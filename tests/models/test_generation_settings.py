"""A model's generation settings are applied as the stock `generate` does, or refused by name."""

import json
import shutil

import pytest
import transformers

import snugfit
from snugfit.config.recipe import Recipe
from snugfit.models.huggingface import generation_settings
from snugfit.models.spec import TrainingSetup
from tests import tiny
from tests.sampling import exhaustive

ROWS = tiny.rows_for("seq2seq", 6, longest=9)
QUICK = {"max_steps": 1, "precision": "fp32", "max_target_length": 12, "task": "seq2seq"}


@pytest.fixture
def with_settings(model_folder, tmp_path):
    def copy(family, kind, settings, file="generation_config.json"):
        folder = shutil.copytree(model_folder(family, kind), tmp_path / "base")
        if file == "config.json":
            (folder / "generation_config.json").unlink()
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | settings))
        return folder

    return copy


def stock_texts(folder, kind, prompts, **how):
    model, tokenizer = tiny.auto_class(kind).from_pretrained(folder), tiny.tokenizer()
    inputs = (tokenizer(text, return_tensors="pt")["input_ids"] for text in prompts)
    if kind == "causal":
        new = (model.generate(ids[:, :-1], **how)[0, ids.shape[1] - 1 :] for ids in inputs)
    else:
        new = (model.generate(ids, **how)[0] for ids in inputs)
    return [tokenizer.decode(ids, skip_special_tokens=True) for ids in new]


def written(folder, rows, **how):
    answers = snugfit.load(folder, precision="fp32", **how).predict(rows)
    return [answer.completion.strip() for answer in answers]


@pytest.mark.parametrize("own", [{}, *exhaustive([{"lora": 2, "no_merge": True}])], ids=str)
def test_settings_in_config_json_are_saved_and_the_folder_writes_what_predict_does(
    with_settings, tmp_path, own
):
    kept = {"num_beams": 3, "no_repeat_ngram_size": 2, "forced_bos_token_id": 0}
    outdated = {"min_length": 56, "max_length": 100, "length_penalty": 2.0}
    outdated |= {"do_sample": True, "temperature": 5.0, "num_return_sequences": 2}
    pipeline = {"task_specific_params": {"summarization": {"min_length": 56}}}
    base = with_settings("bart deep", "seq2seq", kept | outdated | pipeline, "config.json")
    snugfit.train(ROWS, model=base, out=(out := tmp_path / "out"), valid_size=0, **QUICK | own)
    saved = json.loads((out / "generation_config.json").read_text())
    assert saved.items() >= (kept | {"max_new_tokens": 12}).items()
    assert not saved.keys() & outdated.keys()
    if not own:
        assert "min_length" not in (out / "config.json").read_text()
        # Without the run's record, as after an upload of the model alone.
        (out / "run.json").unlink()
        assert written(out, ROWS) == stock_texts(out, "seq2seq", [row["source"] for row in ROWS])


def test_a_language_model_neither_samples_nor_counts_its_padding(with_settings):
    # Every text wants to end at once, so `min_length` alone decides how long it gets.
    settings = {"min_length": 8, "sequence_bias": [[[2], 50.0]], "do_sample": True}
    base = with_settings("gpt2", "causal", settings | {"return_dict_in_generate": True})
    prompts = ["w1", "w2 w3 w4 w5", "w6 w7 w8 w9 w10 w11"]
    greedy = {"do_sample": False, "return_dict_in_generate": False, "max_new_tokens": 9}
    expected = stock_texts(base, "causal", prompts, **greedy)
    assert written(base, prompts, max_new_tokens=9) == expected and all(expected[1:])


def test_a_setting_that_only_transformers_knows_is_refused(with_settings, tmp_path, monkeypatch):
    base = with_settings("t5", "seq2seq", {"made_up": 3, "_from_model_config": False})
    # While transformers does not know it either, it changes nothing and is kept.
    snugfit.train(ROWS, model=base, out=tmp_path / "kept", valid_size=0, **QUICK)
    assert json.loads((tmp_path / "kept/generation_config.json").read_text())["made_up"] == 3

    stock = transformers.GenerationConfig.__init__

    def of_a_later_release(self, made_up=None, **others):
        self.made_up = made_up
        stock(self, **others)

    monkeypatch.setattr(transformers.GenerationConfig, "__init__", of_a_later_release)
    with pytest.raises(snugfit.InputError, match="cannot apply: 'made_up'"):
        snugfit.train(ROWS, model=base, out=tmp_path / "out", **QUICK)
    with pytest.raises(snugfit.InputError, match="cannot apply: 'made_up'"):
        written(base, ROWS)


def test_a_causal_model_writes_with_its_own_beams(with_settings):
    base, prompts = with_settings("gpt2", "causal", {"num_beams": 3}), ["w1 w2", "w5 w6 w7 w8 w9"]
    expected = stock_texts(base, "causal", prompts, max_new_tokens=8)
    assert expected != stock_texts(base, "causal", prompts, max_new_tokens=8, num_beams=1)
    assert written(base, prompts, max_new_tokens=8) == expected


def test_the_defaults_that_old_configs_spell_out_are_allowed():
    old = {"num_beam_groups": 1, "diversity_penalty": 0.0, "max_length": 20, "top_k": 50}
    settings = transformers.GenerationConfig(**old)
    assert generation_settings.not_applied(settings) == ["top_k"]
    assert generation_settings.max_new_tokens(settings) is None


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"min_length": 5, "length_penalty": 2.0}, {"min_length": 4, "length_penalty": 2.0}),
        ({"min_new_tokens": 5}, {"min_new_tokens": 3}),
        ({"min_new_tokens": 6, "length_penalty": 2.0}, {}),
        ({"max_length": 4, "length_penalty": 0.6}, {}),
        ({"no_repeat_ngram_size": 1}, {}),
        ({"no_repeat_ngram_size": 2}, {"no_repeat_ngram_size": 2}),
        ({"encoder_no_repeat_ngram_size": 2, "forced_bos_token_id": 9}, {}),
        ({"bad_words_ids": [[5, 6], [6, 9]]}, {"bad_words_ids": [[6, 9]]}),
        ({"suppress_tokens": [7, 9]}, {"suppress_tokens": [9]}),
        ({"begin_suppress_tokens": [0, 7]}, {"begin_suppress_tokens": [7]}),
    ],
    ids=str,
)
def test_no_setting_forbids_the_targets(given, expected):
    targets = [[0, 5, 6, 2], [0, 5, 6, 5, 6, 2], [0, 5, 7, 5, 8, 2]]
    recipe = Recipe(beams=2, max_target_length=9)
    training = TrainingSetup(recipe, [], examples=lambda: [([5, 6], ids) for ids in targets])
    settings = transformers.GenerationConfig(num_beams=2, **given)
    generation_settings.adapt(settings, None, training)
    assert {name: value for name in given if (value := getattr(settings, name))} == expected
