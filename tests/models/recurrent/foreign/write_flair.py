"""Write tiny models with Flair's and gensim's own classes, and what they give."""

import json
import os
from pathlib import Path

import numpy as np
import torch
from flair.data import Dictionary, Sentence
from flair.embeddings import FlairEmbeddings, PooledFlairEmbeddings
from flair.models import LanguageModel
from gensim.models import KeyedVectors

SENTENCES = [["Wo", "ist", "Köln", "?"], ["w1"], ["Köln", "ist", "€" * 30, "Köln", "w2", "ist"]]
MODELS = {
    "forward": {"is_forward_lm": True, "nlayers": 1},
    "backward": {"is_forward_lm": False, "nlayers": 2, "nout": 5},
}


def vectors(embeddings):
    embeddings.embed(sentences := [Sentence(words) for words in SENTENCES])
    names = embeddings.get_names()[:1]
    return [token.get_embedding(names).tolist() for sentence in sentences for token in sentence]


def main():
    torch.manual_seed(0)
    (folder := Path(__file__).with_name("flair")).mkdir(exist_ok=True)
    dictionary, expected = Dictionary(), {"sentences": SENTENCES}
    for character in "\n WKöolnistw0123456789":
        dictionary.add_item(character)
    for name, settings in MODELS.items():
        model = LanguageModel(dictionary, hidden_size=8, embedding_size=4, **settings)
        for parameter in model.parameters():
            parameter.data.uniform_(-1, 1)
        model.save(path := folder / f"{name}.pt")
        expected[name] = vectors(FlairEmbeddings(str(path)))
    for how in ("min", "max", "mean"):
        for capitalised in (False, True):
            pooled = PooledFlairEmbeddings(str(folder / "forward.pt"), how, capitalised)
            expected[f"{how} {capitalised}"] = vectors(pooled)
    (folder / "expected.json").write_text(json.dumps(expected))

    # gensim stores the path that it is given.
    os.chdir(folder)
    keyed = KeyedVectors(3)
    keyed.add_vectors(["the", "Köln", "##", "0a"], np.arange(12).reshape(4, 3) / 4)
    keyed.save("inside.kv")
    keyed.save("old.kv", pickle_protocol=2)
    keyed.save("apart.kv", separately=["vectors"])
    keyed.save_word2vec_format("word2vec.bin", binary=True)
    keyed.save_word2vec_format("word2vec.txt")


if __name__ == "__main__":
    main()
