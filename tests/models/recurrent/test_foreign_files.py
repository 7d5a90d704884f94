"""Files that fastai's, Flair's and gensim's own classes wrote: see the scripts in `foreign`."""

import gzip
import json
import os
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import snugfit
from snugfit.data.batch import Batch
from snugfit.models.network import EpochPosition
from snugfit.models.recurrent.body import DropoutRates
from snugfit.models.recurrent.classifier import Classifier, ClassifierNetwork
from snugfit.models.recurrent.config import load_weights
from snugfit.models.recurrent.embeddings.pooled_vectors import PooledVectors
from snugfit.models.recurrent.embeddings.stack import open_embedding
from snugfit.models.recurrent.fastai_files import read_fastai
from snugfit.models.recurrent.language import LanguageModel, LanguageNetwork
from tests import tiny

FOREIGN = Path(__file__).with_name("foreign")
FLAIR = json.loads((FOREIGN / "flair/expected.json").read_text())
UNCHANGED = {"max_steps": 1, "schedule": "linear", "warmup": 1, "valid_size": 0}


def close(found, expected, tolerance=1e-4):
    return np.abs(np.asarray(found) - np.asarray(expected)).max() < tolerance


def embedded(path, sentences=FLAIR["sentences"]):
    embedding = open_embedding(str(path))
    embedding.load(torch.device("cpu"))
    vectors = np.empty((sum(map(len, sentences)), embedding.width), np.float32)
    embedding.embed(sentences, vectors)
    return vectors


@pytest.mark.parametrize("name", ["awd_lstm", "multifit"])
@torch.no_grad()
def test_a_fastai_language_model_gives_its_logits(name):
    expected = json.loads((FOREIGN / name / "expected.json").read_text())
    config, tensors, _ = read_fastai(FOREIGN / name)
    tensors["head.weight"] = tensors["body.embedding.weight"]
    load_weights(model := LanguageModel(config, DropoutRates()), tensors, name, new_head=False)
    network, blocks = LanguageNetwork(model, config, None), []
    for block, ids in enumerate(np.split(np.array(expected["ids"]), 2, axis=1)):
        batch = Batch(
            list(ids), positions=[np.arange(6)] * 2, extras={"streams": [(0, block), (1, block)]}
        )
        network.begin_batch(batch, EpochPosition())
        blocks.append(model.head(network(batch).hidden).view(2, 6, -1))
    assert close(torch.cat(blocks, dim=1), expected["logits"])


@torch.no_grad()
def test_a_classifier_gives_fastais_logits():
    expected = json.loads((FOREIGN / "awd_lstm/expected.json").read_text())
    config, tensors, _ = read_fastai(FOREIGN / "awd_lstm")
    config, positions = (
        replace(config, labels=tiny.LABELS),
        {"0.0": 0, "0.2": 2, "1.0": 4, "1.2": 6},
    )
    for key, values in expected["head"].items():
        tensors[f"head.{positions[key[:3]]}{key[3:]}"] = torch.tensor(values)
    load_weights(model := Classifier(config, DropoutRates()), tensors, "fastai", new_head=False)
    logits = ClassifierNetwork(model, config, None)(Batch(list(np.array(expected["long"]))))
    assert close(logits, expected["classes"])


def test_known_words_keep_their_rows_in_a_new_vocabulary(tmp_path):
    _, old, old_words = read_fastai(FOREIGN / "awd_lstm")
    texts = np.random.default_rng(0).choice([*old_words[8:], "7"], size=(200, 9))
    rows = [{"text": " ".join(words)} for words in texts]
    snugfit.train(rows, model=FOREIGN / "awd_lstm", task="lm", out=tmp_path, **UNCHANGED)
    new, words = (
        tiny.weights(tmp_path),
        json.loads((tmp_path / "vocabulary.json").read_text())["words"],
    )
    known = [word for word in words if word[0] == "\u2581" and word[1:] in old_words]
    assert len(known) > 10
    for key in ("body.embedding.weight", "head.bias"):
        for word in known:
            assert torch.equal(new[key][words.index(word)], old[key][old_words.index(word[1:])])
        assert close(new[key][words.index("7")], old[key].mean(0))


@pytest.mark.parametrize("more", [{}, {"vocabulary_size": 60}])
def test_multifit_keeps_its_subwords_unless_asked(tmp_path, more):
    snugfit.train(tiny.records(), model=FOREIGN / "multifit", out=tmp_path, **UNCHANGED, **more)
    same = (tmp_path / "spm.model").read_bytes() == (FOREIGN / "multifit/spm.model").read_bytes()
    assert same == (not more)
    assert snugfit.load(tmp_path).predict(["w1 w2"])[0].label in tiny.LABELS


@pytest.mark.parametrize("name", ["forward", "backward"])
def test_a_flair_model_gives_its_vectors_before_and_after_snugfit_saves_it(name, tmp_path):
    file = FOREIGN / f"flair/{name}.pt"
    assert close(embedded(file), FLAIR[name])
    snugfit.train(tiny.records(), model=file, task="lm", out=tmp_path, **UNCHANGED)
    assert close(embedded(tmp_path), FLAIR[name])


@pytest.mark.parametrize("capitalised", [False, True])
@pytest.mark.parametrize("mode", ["min", "max", "mean"])
def test_pooling_matches_flair(mode, capitalised):
    pool, vectors = (
        PooledVectors(mode, capitalised, None, trains=True),
        np.float32(FLAIR["forward"]),
    )
    pool.update(FLAIR["sentences"], vectors)
    pool.read(FLAIR["sentences"], vectors, pooled := np.empty_like(vectors), in_table=True)
    assert close(pooled, FLAIR[f"{mode} {capitalised}"])


GLOVE = "the 0 .25 .5\nKöln .75 1 1.25\n## 1.5 1.75 2\n0a 2.25 2.5 2.75\n"
VECTOR_FILES = {
    "glove.txt": GLOVE.encode(),
    "windows.txt": GLOVE.replace("\n", "\r\n").encode("utf-8-sig"),
    "fasttext.vec": ("4 3\n" + GLOVE.replace("\n", " \n")).encode(),
    "spaces.txt": (GLOVE + "\n. . . 1 1 1\n\xa0 2 2 2\nthe 9 9 9").encode(),
    "packed.vec.gz": gzip.compress(("4 3\n" + GLOVE).encode()),
}


@pytest.mark.parametrize(
    "name", [*VECTOR_FILES, "inside.kv", "old.kv", "apart.kv", "word2vec.bin", "word2vec.txt"]
)
def test_word_vectors_in_every_format(name, tmp_path):
    if name in VECTOR_FILES:
        (tmp_path / name).write_bytes(VECTOR_FILES[name])
    path = (tmp_path if name in VECTOR_FILES else FOREIGN / "flair") / name
    vectors = embedded(path, [["The", "Köln", "42", "7A", "köln"]])
    assert close(vectors, [*np.arange(12).reshape(4, 3) / 4, [0, 0, 0]])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"a 1 2\nb 1\n", "line 2: expected a word and 2 numbers"),
        (b"3 2\na 1 2\nb 1 x\n", "line 3"),
        (b"a 1 nan\n", "line 1"),
        (b"3 2\na 1 2\n", "cut short"),
        (b"", "no word vectors"),
        (b"just some words\n", "line 1"),
        (GLOVE.encode("utf-16"), "UTF-16"),
        ((793712314).to_bytes(4, "little"), ".vec file"),
        (pickle.dumps([1]), "damaged"),
    ],
)
def test_bad_word_vectors_are_explained(content, cause, tmp_path):
    (tmp_path / "vectors.txt").write_bytes(content)
    with pytest.raises(snugfit.InputError, match=cause):
        open_embedding(str(tmp_path / "vectors.txt"))


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("name", ["lm.pth", "old.pth", "itos.pkl", "flair.pt", "vectors.kv"])
def test_code_in_a_pickle_is_refused_by_name_and_not_run(name, tmp_path):
    folder = shutil.copytree(FOREIGN / "awd_lstm", tmp_path / "model")
    content, path = {"model": MakesAFolder(tmp_path / "ran")}, folder / name.replace("old", "lm")
    if name.endswith((".pkl", ".kv")):
        path.write_bytes(pickle.dumps(content))
    else:
        torch.save(content, path, _use_new_zipfile_serialization=name != "old.pth")
    with pytest.raises(snugfit.InputError, match=r"\.mkdir, which snugfit does not load"):
        open_embedding(str(path)) if name.endswith((".pt", ".kv")) else read_fastai(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_torchscript_program_is_refused(tmp_path):
    torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)).save(str(tmp_path / "script.pt"))
    with pytest.raises(snugfit.InputError, match="TorchScript"):
        open_embedding(str(tmp_path / "script.pt"))
