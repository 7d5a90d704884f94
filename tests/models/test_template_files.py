"""`--chat-template`, and the places where a model keeps its template."""

import json

import pytest
import transformers

import snugfit
from snugfit.models.huggingface.template_files import read_template
from tests import families, tiny

CHATML = (
    "{% for m in messages %}<|im_start|> w{{ m.role | length }} {{ m.content }} <|im_end|> "
    "{% endfor %}{% if add_generation_prompt %}<|im_start|> w9 {% endif %}"
)
MARKERS = ["<|im_start|>", "<|im_end|>"]
QUESTION = [{"role": "user", "content": "w20 w21"}]
CHATS = [{"messages": [*QUESTION, {"role": "assistant", "content": "w30 w31"}]}] * 4


@pytest.fixture
def template(tmp_path):
    (tmp_path / "chatml.jinja").write_text(CHATML)
    return tmp_path / "chatml.jinja"


@pytest.mark.parametrize("lora", [None, pytest.param(4, marks=pytest.mark.exhaustive)])
def test_the_saved_model_has_the_template_and_stops(model_folder, template, tmp_path, lora):
    job = {"model": model_folder("llama", "causal"), "out": (out := tmp_path / "out"), "lora": lora}
    job |= {"chat_template": template, "max_steps": 30, "lr": 2e-2, "valid_size": 0}
    with pytest.raises(snugfit.InputError, match=r"Add --add-tokens '<\|im_start\|>,<\|im_end\|>'"):
        snugfit.train(CHATS, **job)
    assert not snugfit.train(CHATS, add_tokens=MARKERS, time_limit=0, **job).finished
    template.write_text(CHATML + " ")
    with pytest.raises(snugfit.InputError, match=r"template in .*chatml.jinja has changed"):
        snugfit.train(CHATS, out=out)
    template.unlink()
    assert snugfit.train(CHATS, out=out).finished

    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert tokenizer.chat_template == CHATML
    prompt = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(out)
    written = model.generate(**prompt, max_new_tokens=9)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(written) == "w30 w31 <|im_end|>"
    assert tokenizer.decode(written, skip_special_tokens=True) == "w30 w31"
    (answer,) = snugfit.load(out).predict(["w20 w21"])
    assert answer.completion == "w30 w31"
    assert str(tmp_path) not in (out / "README.md").read_text()


def test_check_shows_the_template_or_names_the_option(model_folder, template):
    model = model_folder("llama", "causal")
    assert any("--chat-template" in line for line in snugfit.check(CHATS, model=model).problems)
    found = snugfit.check(CHATS, model=model, chat_template=template, add_tokens=MARKERS)
    assert found.examples[0]["trained"] == ["w30 w31 <|im_end|>"]
    with pytest.raises(snugfit.InputError, match="rows that are chats"):
        snugfit.check([{"text": "w1"}], task="lm", model=model, chat_template=template)


@pytest.mark.exhaustive
def test_evaluate_and_predict_take_it_as_if_it_were_the_models_own(tmp_path, template):
    template.write_text(CHATML.replace("<|im_start|>", "<s>").replace("<|im_end|>", "</s>"))
    bare, own = (families.save("llama", tmp_path / name) for name in ("bare", "own"))
    (own / "chat_template.jinja").write_text(template.read_text())

    def results(folder, **options):
        model = snugfit.load(folder, max_new_tokens=5, **options)
        return model.evaluate(CHATS).loss, [a.completion for a in model.predict(["w20 w21"])]

    expected = results(own)
    assert results(bare, chat_template=template) == results(bare, chat_template=own) == expected
    assert results(bare)[0] != expected[0]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["chat_template.json", "chat_template.jinja"])
def test_a_wrappers_template_is_found_beside_its_processor(tmp_path, name):
    base, text = families.save("gemma3", tmp_path / "base"), CHATML.replace("<|im_end|>", "</s>")
    (base / name).write_text(text if "jinja" in name else json.dumps({"chat_template": text}))
    out = snugfit.train(CHATS, model=base, out=tmp_path / "out", max_steps=1, valid_size=0).out
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == text


def test_a_model_on_the_hub_is_read_from_its_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    files = {"refs/main": (commit := "a" * 40), f"snapshots/{commit}/chat_template.jinja": CHATML}
    for name, content in files.items():
        (path := tmp_path / "models--me--chat" / name).parent.mkdir(parents=True)
        path.write_text(content)
    assert read_template("me/chat") == CHATML


def test_each_place_of_a_template_is_read(tmp_path):
    with pytest.raises(snugfit.InputError, match="holds no chat template"):
        read_template(str(tmp_path))
    for name, cause in [("lost.jinja", "does not exist"), (CHATML, "Save this text as a file")]:
        with pytest.raises(snugfit.InputError, match=cause):
            read_template(name)
    for name in ("processor_config.json", "chat_template.json", "tokenizer_config.json"):
        (tmp_path / name).write_text(json.dumps({"chat_template": name}))
        assert read_template(str(tmp_path)) == read_template(str(tmp_path / name)) == name
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = {"default": CHATML, "tool_use": "{{ tools }}"}
    tokenizer.save_pretrained(tmp_path)
    assert read_template(str(tmp_path)) == tokenizer.chat_template
