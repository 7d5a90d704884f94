"""Reading the character language models that Flair saves."""

from pathlib import Path

from snugfit.data.encoders.vocabulary import Vocabulary
from snugfit.errors import InputError
from snugfit.models.recurrent.config import Config, Tensors
from snugfit.models.recurrent.pickles import read_torch, reading_weights

_LSTM_KEYS = {
    "weight_ih": "input_weight",
    "weight_hh": "weight",
    "bias_ih": "input_bias",
    "bias_hh": "bias",
}
_MODULE_NAMES = {"encoder": "body.embedding", "proj": "body.projection", "decoder": "head"}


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
        state_dict, tensors = saved["state_dict"], {}
        for key, values in state_dict.items():
            if (part := key.split(".")[0]) in _MODULE_NAMES:
                tensors[key.replace(part, _MODULE_NAMES[part])] = values
        for layer in range(saved["nlayers"]):
            for part, our_name in _LSTM_KEYS.items():
                tensors[f"body.layers.{layer}.{our_name}"] = state_dict[f"rnn.{part}_l{layer}"]
        characters = [item.decode() for item in saved["dictionary"].state["idx2item"]]
        config = Config(
            family="char-lstm",
            kind="causal",
            sizes=[int(saved["hidden_size"])] * saved["nlayers"],
            input_size=int(saved["embedding_size"]),
            vocabulary_size=len(characters),
            projection=saved["nout"] and int(saved["nout"]),
            backward=not saved["is_forward_lm"],
        )
        return config, tensors, Vocabulary(characters, saved.get("document_delimiter", "\n") + "")
