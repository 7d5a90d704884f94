"""Finding a chat template: in a file, or in any of the places where a model may keep it."""

import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import is_offline_mode
from transformers.utils.hub import list_repo_templates

from snugfit.errors import InputError
from snugfit.models.huggingface.hub import find, loading_from, read_json

Template = str | dict[str, str]
"""Some models have several, by name: `default`, and `tool_use` for chats that have tools."""

_MORE_TEMPLATES = "additional_chat_templates"
_FILE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".json", ".txt")
_MISUSE = "--chat-template takes a Jinja file, or a model whose template to take."


def read_template(source: str) -> Template:
    """What `--chat-template` names."""
    path = Path(source).expanduser()
    if path.is_file():
        template = _in_file(path)
    elif not path.is_dir() and (path.suffix in _FILE_SUFFIXES or path.is_absolute()):
        raise InputError(f"{source} does not exist. {_MISUSE}")
    elif "{{" in source or "{%" in source:
        raise InputError(f"{_MISUSE} Save this text as a file, and name that.")
    else:
        with loading_from(source):
            template = of_model(str(path) if path.is_dir() else source)
    texts = template if isinstance(template, dict) else {"default": template}
    if not all(isinstance(text, str) and text.strip() for text in texts.values()):
        raise InputError(f"{source} holds no chat template. {_MISUSE}")
    if "default" not in texts:
        raise InputError(f"{source} has several chat templates, and none is named default.")
    return texts if len(texts) > 1 else texts["default"]


def _in_file(path: Path) -> Any:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return _in_settings(json.loads(text)) if path.suffix == ".json" else text
    except ValueError as error:
        raise InputError(f"Cannot read {path}: {error}. {_MISUSE}") from error


def _in_settings(settings: Any) -> Any:
    template = settings.get("chat_template") if isinstance(settings, dict) else None
    if isinstance(template, list):
        named = (one for one in template if isinstance(one, dict))
        return {one.get("name"): one.get("template") for one in named}
    return template


def of_model(model: str) -> Any:
    """As its tokenizer would find it, or else its processor. None if it has none."""
    if os.path.isdir(model):
        names = [file.name for file in Path(model, _MORE_TEMPLATES).glob("*.jinja")]
    else:
        names = list_repo_templates(model, local_files_only=is_offline_mode())
    stems = (name.removesuffix(".jinja") for name in names)
    files = {stem: f"{_MORE_TEMPLATES}/{stem}.jinja" for stem in stems}
    paths = {name: find(model, file) for name, file in files.items()}
    paths["default"] = find(model, "chat_template.jinja")
    texts = {name: path.read_text(encoding="utf-8") for name, path in paths.items() if path}
    return texts or _in_settings(read_json(model, "tokenizer_config.json")) or of_processor(model)


def of_processor(model: str) -> Any:
    """Models that also read images used to keep it where no tokenizer looks."""
    files = ("chat_template.json", "processor_config.json")
    with loading_from(model):
        return next(filter(None, (_in_settings(read_json(model, name)) for name in files)), None)


def refuse_changed(source: str, run_folder: str) -> None:
    """A run goes on with the copy that it saved, so it does not matter if `source` has gone."""
    try:
        now = read_template(source)
    except InputError:
        return
    if now != read_template(run_folder):
        raise InputError(
            f"{run_folder} holds another run: the chat template in {source} has changed.\n"
            "Put back the one that the run saved in its chat_template.jinja, name another --out, "
            "or start afresh with --overwrite."
        )
