"""A trained model's tokenizer as files, which take far less RAM than the tokenizer itself."""

import json
import tempfile
from pathlib import Path
from typing import Any

from snugfit.models.huggingface.hub import loading_from
from snugfit.models.huggingface.weight_files import find_file
from snugfit.system.disk import cache_folder, writing_to

# transformers saves only tokenizer.json, but llama.cpp's converter and others read these.
_VOCABULARIES = {
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model"),
    *("vocab.txt", "vocab.json", "merges.txt"),
}
_SPECIAL_TOKENS, _ADDED_TOKENS = "special_tokens_map.json", "added_tokens.json"


def tokenizer_files(tokenizer: Any, source: str, *, cuts_start: bool) -> dict[str, bytes]:
    """`source` is the model that the tokenizer was loaded from."""
    if cuts_start:
        tokenizer.init_kwargs["truncation_side"] = tokenizer.truncation_side = "left"
    with writing_to(cache := cache_folder()), tempfile.TemporaryDirectory(dir=cache) as folder:
        tokenizer.save_pretrained(folder)
        saved = filter(Path.is_file, Path(folder).rglob("*"))
        files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in saved}
    # Gemma's class does not list the tokenizer.model that its checkpoints have.
    names = _VOCABULARIES & {"tokenizer.model", *tokenizer.vocab_files_names.values()}
    with loading_from(source):
        found = {name: find_file(source, name) for name in sorted({*names, _SPECIAL_TOKENS})}
        others = {name: path.read_bytes() for name, path in found.items() if path}
    others = {
        name: content for name, content in others.items() if _agrees(tokenizer, name, content)
    }
    if "vocab.json" not in others:
        others.pop("merges.txt", None)
    # A vocabulary file lacks the tokens that were added after it was made.
    added = {t: n for t, n in tokenizer.get_added_vocab().items() if n >= tokenizer.vocab_size}
    if added and others.keys() & _VOCABULARIES:
        others[_ADDED_TOKENS] = json.dumps(added, indent=2).encode()
    return others | files


def _agrees(tokenizer: Any, name: str, content: bytes) -> bool:
    """A file may be left over from before the tokenizer was changed. Binary ones are trusted."""
    try:
        if name == "vocab.txt":
            tokens = content.decode().removesuffix("\n").split("\n")
            ids = ((token.removesuffix("\r"), number) for number, token in enumerate(tokens))
        elif name == "vocab.json":
            ids = json.loads(content).items()
        elif name == _SPECIAL_TOKENS:
            named = ((key, token) for key, token in json.loads(content).items() if token)
            return all(_is_special(tokenizer, key, token) for key, token in named)
        else:
            return True
        return all(tokenizer.convert_tokens_to_ids(token) == number for token, number in ids)
    except (ValueError, AttributeError, KeyError, TypeError):
        return False


def _is_special(tokenizer: Any, role: str, token: Any) -> bool:
    tokens = token if isinstance(token, list) else [token]
    texts = {each if isinstance(each, str) else each["content"] for each in tokens}
    known = tokenizer.all_special_tokens if tokens is token else [getattr(tokenizer, role, None)]
    return texts <= set(known)
