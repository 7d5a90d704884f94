"""Whether a chat template suits a tokenizer that it was not written for."""

import shlex

from snugfit.data.encoders.chat_template import ChatTemplate
from snugfit.data.encoders.hub_tokenizer import HubTokenizer
from snugfit.errors import InputError, listing


def check_template_fits(tokens: HubTokenizer, source: str) -> None:
    """A marker may be spelt with several tokens, as Zephyr's are, unless it ends an answer.

    transformers' `generate` and most servers stop only at a single token.
    """
    template = ChatTemplate(tokens.tokenizer, source)
    markers = list(dict.fromkeys([*template.markers, *template.stop_tokens]))
    ids = dict(zip(markers, tokens.encode_full(markers), strict=True))
    unknown = [m for m in markers if tokens.unknown_id in ids[m] and m != template.eos]
    split = [marker for marker in markers if len(ids[marker]) != 1]
    if stops := [stop for stop in template.stop_tokens if stop in split + unknown]:
        cause = (
            f"ends an answer with {listing(stops)}, which is not one token of this model's, so "
            "the trained model would not stop there"
        )
    elif unknown:
        cause = f"writes {listing(unknown)}, which this model's tokenizer cannot spell"
    elif not template.stop_tokens:
        raise InputError(
            "The chat template marks no end of an answer, and this model has no end-of-text token, "
            "so it would never stop. Choose a template that has such a marker."
        )
    else:
        return
    needed = ",".join(marker for marker in markers if marker in split + unknown)
    raise InputError(f"The chat template {cause}. Add --add-tokens {shlex.quote(needed)}.")
