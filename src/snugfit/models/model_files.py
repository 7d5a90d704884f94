"""The files that a model is made of, and their checksums, which show whether it has changed."""

import hashlib
import os
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from snugfit.config.options import NEW_MODELS
from snugfit.errors import InputError, listing
from snugfit.records.export_files import DESCRIPTION, graph_files, holds_an_export
from snugfit.records.run_files import ADAPTER_CONFIG, ADAPTER_FOLDER, holds_a_run, read_record
from snugfit.system.disk import build_once, read_json, stores_folder, write_json

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pth")
_SETTINGS = (
    *("config.json", "*_config.json", "config_sentence_transformers.json", "modules.json"),
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json", "chat_template.*"),
    "additional_chat_templates/*.jinja",
    *("vocab.txt", "*vocab.json", "merges.txt", "bpe.codes", "*.model", "*.spm", "vocabulary.json"),
    *("*.index.json", "itos.pkl", "pooled.sqlite", "[0-9]_*/*.*", "snugfit-embeddings/*/*"),
)
_REMEMBERED_FROM_BYTES = 2**26


def local_path(name: str) -> Path | None:
    """A model's folder or file. For a name on the Hub, what has been downloaded of it."""
    if name in NEW_MODELS:
        return None
    if os.path.exists(path := os.path.expanduser(name)):
        return Path(path)
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):
        if isinstance(config := try_to_load_from_cache(name, "config.json"), str):
            return Path(config).parent
    return None


def adapted_model(name: str) -> str | None:
    """The name of the base model, if this one is an adapter."""
    return read_json(Path(name, ADAPTER_CONFIG)).get("base_model_name_or_path")


def is_setting(name: str) -> bool:
    """Whether a file of this name in a model's folder would be read as part of the model."""
    return any(fnmatch(name, pattern) for pattern in _SETTINGS)


def model_files(name: str) -> dict[str, Path]:
    """By their names in the model's folder. An adapter's include its base model's."""
    if (path := local_path(name)) is None:
        return {}
    if not path.is_dir():
        return {path.name: path}
    files = _weights(path) | _settings(path)
    if holds_an_export(path):
        files |= _named(path, [path / DESCRIPTION, *graph_files(path)])
    if path.name == ADAPTER_FOLDER and holds_a_run(path.parent):
        files = _settings(path.parent) | files
    if (base := adapted_model(str(path))) and (base_path := local_path(base)):
        files = _weights(base_path) | _settings(base_path) | files
    return files


def lacks_weights(name: str) -> bool:
    """Whether it is a folder that has a transformer's config, and no file of weights."""
    if "model_type" not in read_json(Path(name, "config.json")):
        return False
    return not any(file.suffix in _WEIGHT_SUFFIXES for file in Path(name).iterdir())


def _weights(folder: Path) -> dict[str, Path]:
    """Those that are loaded, where a folder has them in several formats."""
    for name in _ADAPTER_WEIGHTS if (folder / ADAPTER_CONFIG).exists() else _WEIGHTS:
        shards = read_json(folder / f"{name}.index.json").get("weight_map") or {}
        for names in ([name], shards.values()):
            if found := _named(folder, (folder / shard for shard in set(names))):
                return found
    return _named(folder, folder.glob("*.pth"))


def _settings(folder: Path) -> dict[str, Path]:
    return _named(folder, (file for pattern in _SETTINGS for file in folder.glob(pattern)))


def _named(folder: Path, files: Iterable[Path]) -> dict[str, Path]:
    return {
        os.path.relpath(file, folder).replace(os.sep, "/"): file for file in files if file.is_file()
    }


def checksums(name: str) -> dict[str, str]:
    """They depend only on the files' content, so a copy of the model has the same."""
    return {key: _checksum(file) for key, file in sorted(model_files(name).items())}


def changed_files(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Only weights count as added or missing, since the Hub's cache holds what was asked for."""
    names = before.keys() & now.keys()
    weights = (name for name in (*before, *now) if name.endswith(_WEIGHT_SUFFIXES))
    # Only --task embed asks for those of Dense modules.
    names |= {name for name in weights if "_Dense/" not in name}
    return sorted(name for name in names if before.get(name) != now.get(name))


def check_adapted_model(name: str) -> None:
    """Refuse a run's adapter if its base model's weights are not those that it was trained over.

    Call it once the model is loaded, since a model on the Hub is only then downloaded.
    """
    if not (base := adapted_model(name)):
        return
    folder = Path(name)
    record = read_record(folder.parent if folder.name == ADAPTER_FOLDER else folder) or {}
    if before := record.get("model_files"):
        changed = changed_files(before, checksums(base))
        weights = (file for file in changed if file.endswith(_WEIGHT_SUFFIXES))
        if changed := [file for file in weights if file not in _ADAPTER_WEIGHTS]:
            raise InputError(
                f"The adapter {name} was trained over {base}, whose weights have changed since: "
                f"{listing(changed, 4)}. Put that model back as it was."
            )


def _checksum(file: Path) -> str:
    """A large file is read once. The cache then has its checksum until the file is written to."""
    status = file.stat()
    if status.st_size < _REMEMBERED_FROM_BYTES:
        return _crc(file)
    version = (file.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    folder = stores_folder() / f"checksum-{hashlib.sha256(repr(version).encode()).hexdigest()[:32]}"
    build_once(folder, lambda draft: write_json(draft / "checksum.json", {"crc": _crc(file)}))
    return read_json(folder / "checksum.json").get("crc") or _crc(file)


def _crc(file: Path) -> str:
    """Several times faster than SHA-256 on older CPUs, and no change here is meant to be hidden."""
    crc = 0
    with file.open("rb") as content:
        while part := content.read(2**18):
            crc = zlib.crc32(part, crc)
        return f"{content.tell()}-{crc:08x}"
