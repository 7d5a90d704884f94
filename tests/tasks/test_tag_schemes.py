"""A tagger is scored on a file in any tag scheme, or of spans."""

import pytest
import torch
import transformers

import snugfit
from snugfit.data.spans import Scheme
from tests import tiny

SPANS = [(0, 1, "X"), (1, 4, "X"), (5, 7, "Y")]
SCHEMES = {
    "BIO": "B-X B-X I-X I-X O B-Y I-Y",
    "IOB1": "I-X B-X I-X I-X O I-Y I-Y",
    "BIOES": "S-X B-X I-X E-X O B-Y E-Y",
    "BILOU": "U-X B-X I-X L-X O B-Y L-Y",
    "BMES": "S-X B-X M-X E-X O B-Y E-Y",
    "IO": "I-X I-X I-X I-X O I-Y I-Y",
    "plain": "X X X X O Y Y",
}


@pytest.mark.parametrize("name", SCHEMES)
def test_spans_become_the_tags_of_each_scheme_and_back(name):
    tags = SCHEMES[name].split()
    scheme = Scheme(labels := sorted(set(tags)))
    found = scheme.tags(SPANS, 7)
    assert [labels[tag] for tag in found] == tags
    joined = [(0, 4, "X"), SPANS[2]]
    assert list(scheme.spans(found)) == (joined if name in ("IO", "plain") else SPANS)


@pytest.mark.parametrize("name", ["IO", "BIOES"])
def test_a_model_is_scored_on_a_file_in_another_scheme(tmp_path, name):
    tags, words = SCHEMES[name].split(), tiny.WORDS[:7]
    labels, auto = sorted(set(tags)), transformers.AutoModelForTokenClassification
    model = tiny.model("bert", auto, id2label=dict(enumerate(labels)))
    ids = tiny.tokenizer()(" ".join(words), return_tensors="pt")["input_ids"]
    wanted = torch.tensor([labels.index(tag) for tag in tags])
    with torch.no_grad():
        # A head that gives exactly these tags.
        hidden = model.bert(ids).last_hidden_state[0, 1:-1]
        model.classifier.weight.copy_((hidden.pinverse() @ (3 * torch.eye(len(labels))[wanted])).T)
        model.classifier.bias.zero_()
        loss = torch.nn.functional.cross_entropy(model(ids).logits[0, 1:-1], wanted).item()
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)

    loaded = snugfit.load(tmp_path, precision="fp32")
    spans = [[3 * start, 3 * stop - 1, label] for start, stop, label in SPANS]
    files = [{"words": words, "tags": SCHEMES[other].split()} for other in ("IOB1", "BILOU")]
    for row in [{"text": " ".join(words), "spans": spans}, *files]:
        scores = loaded.evaluate([row])
        assert (scores.accuracy, scores.loss) == (1, pytest.approx(loss, rel=1e-3))
        # IO cannot keep the two spans that touch apart, so it finds one of three, and a wrong one.
        assert scores.span_f1 == pytest.approx(2 / 5 if name == "IO" else 1)
    with pytest.raises(snugfit.InputError, match="does not know the label 'B-Z'"):
        loaded.evaluate([{"words": words[:2], "tags": ["B-X", "B-Z"]}])
