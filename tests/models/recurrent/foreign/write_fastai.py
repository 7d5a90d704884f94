"""Write tiny models with fastai's own classes, and what they give. Run it with fastai installed.

fastai 2 writes an AWD-LSTM. fastai 1 writes a QRNN, laid out as a MultiFiT folder.
"""

import io
import json
import pickle
from pathlib import Path

import fastai
import sentencepiece
import torch

MARKS = ["xxunk", "xxpad", "xxbos", "xxfld", "xxmaj", "xxup", "xxrep", "xxwrep"]
WORDS = [start + vowel + end for start in "bcd" for vowel in "aeiou" for end in "nt"]
SIZES = {"emb_sz": 6, "n_hid": 10, "n_layers": 3}


def awd_lstm(folder):
    from fastai.learner import save_model
    from fastai.optimizer import Adam
    from fastai.text.models.awdlstm import AWD_LSTM, awd_lstm_lm_config
    from fastai.text.models.core import get_language_model, get_text_classifier

    words = [*MARKS, ",", *WORDS]
    model = stirred(get_language_model(AWD_LSTM, len(words), awd_lstm_lm_config | SIZES))
    save_model(folder / "lm.pth", model, Adam(model.parameters(), 1e-3))
    classifier = get_text_classifier(AWD_LSTM, len(words), 3, seq_len=70, config=SIZES)
    classifier = stirred(classifier)
    classifier[0].module.load_state_dict(model[0].state_dict())
    ids = torch.randint(2, len(words), (2, 160))
    head = {key: values.tolist() for key, values in classifier[1].layers.state_dict().items()}
    return (
        model,
        words,
        {"long": ids.tolist(), "head": head, "classes": classifier(ids)[0].tolist()},
    )


def multifit(folder):
    from fastai.text.learner import get_language_model
    from fastai.text.models.awd_lstm import AWD_LSTM, awd_lstm_lm_config

    splitter = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([" ".join(WORDS[n:]) for n in range(30)]),
        model_writer=splitter,
        vocab_size=40,
        hard_vocab_limit=False,
        user_defined_symbols=["\u2581" + mark for mark in MARKS],
        unk_id=len(MARKS),
        bos_id=-1,
        eos_id=-1,
    )
    (folder / "spm.model").write_bytes(splitter.getvalue())
    opened = sentencepiece.SentencePieceProcessor(model_proto=splitter.getvalue())
    words = opened.id_to_piece(list(range(len(opened))))
    config = awd_lstm_lm_config | SIZES | {"qrnn": True}
    model = stirred(get_language_model(AWD_LSTM, len(words), config))
    torch.save(
        {"model": model.state_dict()}, folder / "lm_best.pth", _use_new_zipfile_serialization=False
    )
    return model, words, {}


def stirred(model):
    for name, values in model.state_dict().items():
        if values.is_floating_point():
            values.uniform_(0.5 if "running_var" in name else -1, 1)
    model.eval().reset()
    return model


def main():
    torch.manual_seed(0)
    write = multifit if fastai.__version__.startswith("1.") else awd_lstm
    (folder := Path(__file__).with_name(write.__name__)).mkdir(exist_ok=True)
    model, words, expected = write(folder)
    (folder / "itos.pkl").write_bytes(pickle.dumps(words))
    ids = torch.randint(2, len(words), (2, 12))
    # In two blocks, so that the carried state shows.
    logits = torch.cat([model(block)[0] for block in ids.chunk(2, dim=1)], dim=1)
    expected |= {"ids": ids.tolist(), "logits": logits.tolist()}
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    with torch.no_grad():
        main()
