"""Which parts of a chat the model sees and is trained on, as `check --model` shows them."""

import json

import datasets
import pytest
import transformers

import snugfit
from snugfit.errors import InputError
from tests import oracle, tiny
from tests.data.test_encoders import byte_tokenizer

TURN = "{{ '<|start|>' + m.role + '\\n' + BODY + '<|end|>\\n' }}"
PROMPT = "{% if add_generation_prompt %}{{ '<|start|>assistant\\n' }}{% endif %}"


def chatml(body="m.content", before=""):
    return before + "{% for m in messages %}" + TURN.replace("BODY", body) + "{% endfor %}" + PROMPT


CALLS = chatml(
    "m.content + (m.tool_calls or []) | map(attribute='function') | map('tojson') | join",
    "{{ tools | tojson if tools else '' }}",
)


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


FOUR = turns("Any soup?", "Only leek.", "And bread?", "Rye.")


@pytest.fixture
def folder(tmp_path):
    def save(template=None, eos="<|stop|>", special=()):
        tokenizer = byte_tokenizer()
        tokenizer.add_special_tokens({"eos_token": eos, "additional_special_tokens": [*special]})
        tokenizer.chat_template = template or chatml()
        tokenizer.save_pretrained(tmp_path / "model")
        ids = dict.fromkeys(
            ("eos_token_id", "bos_token_id", "pad_token_id"), tokenizer.eos_token_id
        )
        sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 512} | ids
        tiny.model("llama", tiny.auto_class("causal"), **sizes).save_pretrained(tmp_path / "model")
        return tmp_path / "model"

    return save


def seen(model, *rows, **options):
    findings = snugfit.check(list(rows), model=model, task="lm", **options)
    first = findings.examples[0]
    return first["rendered"], first["trained"], " ".join(findings.problems)


def test_a_last_turn_that_ends_with_another_token(folder):
    end = "(eos_token if loop.last and m.role == 'assistant' else '<|end|>\\n')"
    template = chatml().replace("'<|end|>\\n'", end)
    assert seen(folder(template), {"messages": FOUR})[1] == ["Only leek.<|end|>", "Rye.<|stop|>"]


def test_a_system_prompt_that_moves_to_the_last_question(folder):
    template = (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
        "{{ messages[0].content + ' ' if loop.last and messages[0].role == 'system' else '' }}"
        "{{ m.content }}[/INST]{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
    )
    row = {"messages": [{"role": "system", "content": "Be brief."}, *FOUR]}
    _, trained, problems = seen(folder(template), row)
    assert trained == ["Only leek.<|stop|>", "Rye.<|stop|>"]
    assert "system text the chat template leaves out" in problems


def test_an_answer_that_repeats_the_question_or_holds_a_stop_token(folder):
    row = {"messages": turns("Say: yes<|end|>", "yes<|end|> yes", "yes", "yes")}
    assert seen(folder(), row)[1] == ["yes<|end|> yes<|end|>\n", "yes<|end|>\n"]


def test_a_template_that_never_ends_an_answer_gets_the_end_of_text_token(folder):
    template = "{% for m in messages %}### {{ m.role }}: {{ m.content }}\n{% endfor %}"
    template += "{% if add_generation_prompt %}### assistant:{% endif %}"
    _, trained, problems = seen(folder(template), {"messages": FOUR})
    assert trained == [" Only leek.<|stop|>", " Rye.<|stop|>"] and "was added" in problems


def test_a_template_that_hides_the_text_is_refused_by_name(folder):
    with pytest.raises(InputError, match=r"chat template of .*model leaves out the text"):
        seen(folder(chatml("m.content | length | string")), {"messages": FOUR})


@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": 0.0}, {"train": False}], ids=str)
def test_a_turn_of_weight_0_is_only_context(folder, mark):
    rendered, trained, _ = seen(folder(), {"messages": [FOUR[0], FOUR[1] | mark, *FOUR[2:]]})
    assert "Only leek." in rendered and trained == ["Rye.<|end|>\n"]


def test_reasoning_reaches_the_template_or_is_reported_as_dropped(folder):
    row = {"messages": [FOUR[0], FOUR[1] | {"reasoning_content": "See the pot."}]}
    template = chatml("(m.reasoning_content or '') + m.content")
    assert seen(folder(template), row)[1:] == (["See the pot.Only leek.<|end|>\n"], "")
    assert "reasoning the chat template leaves out" in seen(folder(), row)[2]


def test_system_history_and_input_columns_make_the_prompt(folder):
    row = {"instruction": "And bread?", "input": "Menu", "output": "Rye.", "system": "Be brief."}
    rendered, trained, problems = seen(folder(), row | {"history": [["Any soup?", "Only leek."]]})
    order = ["system\nBe brief.", "Any soup?", "Only leek.", "And bread?\n\nMenu", "Rye."]
    assert sorted(order, key=rendered.index) == order
    assert (trained, problems) == (["Rye.<|end|>\n"], "")


def test_a_system_column_that_first_comes_after_the_sample_is_read(folder):
    rows = [{"messages": turns(f"q{n}", "a")} for n in range(1001)]
    rows.append({"messages": FOUR, "system": "Be brief."})
    last = snugfit.check(rows, show=1002).examples[-1]
    assert last["messages"][0] == {"role": "system", "content": "Be brief."}


def test_a_context_beside_a_chat_goes_below_its_first_question(folder):
    row = {"messages": FOUR, "prompt": "Any soup?", "context": "The kitchen shuts at nine."}
    rendered, _, problems = seen(folder(), row, text_pair="context")
    assert "Any soup?\n\nThe kitchen shuts at nine." in rendered and not problems


OPENAI_CALL = {"id": "1", "function": {"name": "stock", "arguments": '{"dish": "soup"}'}}
SHAREGPT_CALL = json.dumps({"name": "stock", "arguments": {"dish": "soup"}})


@pytest.mark.parametrize(
    ("call", "reply"),
    [
        ({"role": "assistant", "content": None, "tool_calls": [OPENAI_CALL]}, {"role": "tool"}),
        ({"role": "assistant", "function_call": OPENAI_CALL["function"]}, {"role": "function"}),
        ({"from": "function_call", "value": SHAREGPT_CALL}, {"from": "observation"}),
    ],
    ids=["OpenAI", "OpenAI's first form", "ShareGPT"],
)
def test_a_tool_call_is_trained_on_and_its_reply_is_not(folder, call, reply):
    messages = [FOUR[0], call, reply | {"content": "3 bowls"}, FOUR[1] | {"tool_calls": []}]
    row = {"messages": messages, "tools": '[{"name": "stock", "description": "Counts."}]'}
    rendered, trained, problems = seen(folder(CALLS), row)
    assert trained == [f"{SHAREGPT_CALL}<|end|>\n", "Only leek.<|end|>\n"]
    assert "Counts." in rendered and "3 bowls" in rendered and not problems
    assert "cannot write" in seen(folder(), {"messages": FOUR, "tools": None}, row)[2]


def test_the_nulls_that_arrow_adds_are_not_trained_on(folder):
    def row(**arguments):
        call = {"function": {"name": "stock", "arguments": arguments}}
        return {"messages": [FOUR[0], {"role": "assistant", "content": "", "tool_calls": [call]}]}

    data = datasets.Dataset.from_list([row(dish="soup"), row(shelf="top")])
    (trained,) = snugfit.check(data, model=folder(CALLS), task="lm").examples[0]["trained"]
    assert trained == f"{SHAREGPT_CALL}<|end|>\n"


def test_rows_whose_answer_is_truncated_away_are_skipped(folder, tmp_path, caplog):
    rows = [{"messages": turns("Soup? " * (1 + 40 * (n % 2)), "Leek.")} for n in range(8)]
    options = oracle.RECIPE | {"max_length": 64, "batch_size": 1, "max_steps": 8}
    snugfit.train(rows, model=folder(), out=tmp_path / "out", **options)
    log = [json.loads(line) for line in (tmp_path / "out/metrics.jsonl").read_text().splitlines()]
    assert all(line["loss"] > 0 for line in log)
    assert "Skipped 4 rows, each of which has no answer within --max-length 64" in caplog.text


@pytest.mark.parametrize("stop", ["<|end|>", "<done>"], ids=["one token", "several"])
def test_a_base_model_that_is_taught_a_template_stops(folder, tmp_path, stop):
    rows, out = [{"messages": turns("Soup?", "Leek.")}] * 8, tmp_path / "out"
    options = oracle.RECIPE | {"lr": 0.01, "max_steps": 50, "batch_size": 2, "weight_decay": 0}
    snugfit.train(rows, model=folder(chatml().replace("<|end|>", stop)), out=out, **options)
    model = snugfit.load(out, device="cpu", max_new_tokens=24)
    for chats in ([turns("Soup?")], turns("Soup?"), ["Soup?"]):
        assert [answer.completion for answer in model.predict(chats)] == ["Leek."]
    if stop == "<|end|>":
        stock = transformers.pipeline("text-generation", str(out), device="cpu")
        (answer,) = stock(turns("Soup?"), max_new_tokens=24, do_sample=False)
        assert answer["generated_text"][-1]["content"] == "Leek."


def test_check_marks_what_the_loss_covers(folder, command, tmp_path):
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": FOUR}))
    shown = command("check", tmp_path / "chat.jsonl", "--model", folder()).out
    assert "assistant\n  ⟦Only leek.<|end|>\n  ⟧<|start|>user" in shown
