"""Reading the character language models that Flair saves."""

from pathlib import Path

from snugfit.data.encoders.vocabulary import Vocabulary
from snugfit.errors import InputError
from snugfit.models.recurrent.config import Config, Tensors
from snugfit.models.recurrent.pickles import read_torch, reading_weights

_LAYER = {
    "weight_ih": "input_weight",
    "weight_hh": "weight",
    "bias_ih": "input_bias",
    "bias_hh": "bias",
}
_AROUND = {"encoder": "body.embedding", "proj": "body.projection", "decoder": "head"}


def read_flair(path: Path) -> tuple[Config, Tensors, Vocabulary]:
    with reading_weights(path):
        saved = read_torch(path)
        if not isinstance(saved, dict) or not {"dictionary", "is_forward_lm"} <= saved.keys():
            raise InputError(
                f"{path} is not a character language model that Flair saved. For fastai's weights, "
                "name their folder."
            )
        if saved.get("recurrent_type", "lstm").lower() != "lstm":
            raise InputError(f"{path} is a {saved['recurrent_type']} model. Only LSTMs are read.")
        theirs, tensors = saved["state_dict"], {}
        for key, values in theirs.items():
            if (part := key.split(".")[0]) in _AROUND:
                tensors[key.replace(part, _AROUND[part])] = values
        for number in range(saved["nlayers"]):
            for part, own in _LAYER.items():
                tensors[f"body.layers.{number}.{own}"] = theirs[f"rnn.{part}_l{number}"]
        characters = [item.decode() for item in saved["dictionary"].state["idx2item"]]
        config = Config(
            *("char-lstm", "causal", [int(saved["hidden_size"])] * saved["nlayers"]),
            input_size=int(saved["embedding_size"]),
            vocabulary_size=len(characters),
            projection=saved["nout"] and int(saved["nout"]),
            backward=not saved["is_forward_lm"],
        )
        return config, tensors, Vocabulary(characters, saved.get("document_delimiter", "\n") + "")
