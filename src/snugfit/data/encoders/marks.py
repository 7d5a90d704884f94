"""ULMFiT's preprocessing: lower case, with special tokens for capitals and repetitions."""

import regex

UNKNOWN, PADDING, START, FIELD = "xxunk", "xxpad", "xxbos", "xxfld"
MARKS = (START, FIELD, "xxup", "xxmaj", "xxrep", "xxwrep")

_MAX_REPEATS = 1000
_REPEATED_CHARACTER = regex.compile(r"(\S)\1{2,}+")
_REPEATED_WORD = regex.compile(r"(?<!\S)(\w++)(?:\s++\1\b){2,}+")
_CAPITALISED = regex.compile(r"(?<!\w)\p{Lu}\w++")


def marked(text: str) -> str:
    text = _REPEATED_CHARACTER.sub(lambda m: f" xxrep {len(m[0])} {m[1]} ", text)
    text = _REPEATED_WORD.sub(lambda m: f" xxwrep {len(m[0].split())} {m[1]} ", text)
    text = _CAPITALISED.sub(lambda m: f" {'xxup' if m[0].isupper() else 'xxmaj'} {m[0]}", text)
    return " ".join(text.lower().split())


def unmarked(text: str) -> str:
    """Undo `marked`. Spacing and capitals inside a word are not restored."""

    def repeated(found: regex.Match[str], between: str) -> str:
        return between.join([found[2]] * min(int(found[1]), _MAX_REPEATS))

    text = regex.sub(r"xxup (\w+)", lambda m: m[1].upper(), text)
    text = regex.sub(r"xxmaj (\w+)", lambda m: m[1].capitalize(), text)
    text = regex.sub(r"xxwrep ([0-9]{1,9}) (\w+)", lambda m: repeated(m, " "), text)
    text = regex.sub(r" ?xxrep ([0-9]{1,9}) (\S)", lambda m: repeated(m, ""), text)
    return regex.sub(rf" ?(?:{'|'.join([UNKNOWN, PADDING, *MARKS])})\b", "", text)
