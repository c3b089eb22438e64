"""A tokenizer as plain data, from any form in which users have one.

Workers get this in place of the user's object, so they need neither transformers nor the hub.
"""

import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from feedline.core.errors import UsageError
from feedline.core.nested import is_instance

_DEFINITION, _TEMPLATE = "tokenizer.json", "chat_template.jinja"
_SETTINGS = ("special_tokens_map.json", "tokenizer_config.json")  # The later one prevails.


@dataclass(frozen=True, repr=False)
class Tokenizer:
    """All that decides a text's tokens."""

    definition: bytes  # As in tokenizer.json, but with no truncation and no padding.
    template: str | None = None
    names: tuple[tuple[str, str], ...] = ()  # Such as ("eos_token", "</s>").


# The hundreds of parts of a mix then hold one copy, and send one to the workers.
_shared = functools.lru_cache(maxsize=8)(Tokenizer)


def tokenizer_of(given: Any) -> Tokenizer:
    """Of an object of tokenizers or transformers, a name on the hub, a folder or a file."""
    try:
        import tokenizers  # noqa: F401
    except ImportError:
        raise UsageError("tokenize needs tokenizers. Run: pip install 'feedline[text]'") from None
    if isinstance(given, str | os.PathLike):
        return _from_file(_located(given))
    if is_instance(given, "tokenizers", "CompiledTokenizer"):
        return _described(given.__reduce__()[1][0], {}, "The tokenizer")  # It has no to_str.
    backend, settings = given, {}
    if hasattr(given, "backend_tokenizer"):
        backend = given.backend_tokenizer
        settings = {**given.special_tokens_map, "chat_template": given.chat_template}
    if not hasattr(backend, "to_str"):
        raise UsageError(
            f"tokenize got a {type(given).__name__}, which it cannot run. Pass "
            "a tokenizer of tokenizers, a fast one of transformers, a model's name, or the path "
            "of a tokenizer.json. Call any other tokenizer in map."
        )
    try:
        definition = backend.to_str()
    except Exception as error:  # The library raises no narrower type.
        raise UsageError(f"The tokenizer cannot be copied ({error}). Call it in map.") from None
    return _described(definition, settings, "The tokenizer")


def _located(given: str | os.PathLike[str]) -> Path:
    if not (path := Path(given).expanduser()).exists():
        if not isinstance(given, str) or given.endswith(".json") or given.startswith(tuple("./~")):
            raise UsageError(f"The tokenizer {os.fspath(given)!r} does not exist. Check the path.")
        path = _downloaded(given)
    if path.is_dir() and not (path := path / _DEFINITION).exists():
        raise UsageError(
            f"{os.fspath(given)!r} has no {_DEFINITION}. Pass what "
            "transformers.AutoTokenizer.from_pretrained makes of it."
        )
    return path


@functools.cache
def _downloaded(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        folder = Path(hf_hub_download(name, _DEFINITION)).parent  # It is named after the commit.
        for file in _TEMPLATE, *_SETTINGS:
            _download_if_there(name, file, folder.name)
    except Exception as error:  # The hub's, its HTTP client's, or the disk's.
        raise UsageError(
            f"The tokenizer {name!r} is not a file or a folder, and cannot be fetched from the "
            f"Hugging Face hub: {str(error).strip()}\nCheck the name, and log in if the model is "
            "gated."
        ) from None
    return folder


def _download_if_there(name: str, file: str, commit: str) -> None:
    """A fault of the network must not pass for a missing file, or ranks would get other tokens."""
    import huggingface_hub as hub

    if hub.try_to_load_from_cache(name, file, revision=commit) or hub.constants.HF_HUB_OFFLINE:
        return
    try:
        hub.hf_hub_download(name, file, revision=commit)
    except Exception as error:
        replies = (getattr(each, "response", None) for each in (error, error.__cause__))
        if not any(getattr(reply, "status_code", None) == 404 for reply in replies):
            raise


def _from_file(path: Path) -> Tokenizer:
    settings: dict[str, Any] = {}
    if path.name == _DEFINITION:  # What lies beside a file of another name may not be its own.
        for beside in filter(Path.exists, map(path.with_name, _SETTINGS)):
            settings |= _parsed(beside.read_bytes(), str(beside))
        if (template := path.with_name(_TEMPLATE)).exists():
            settings["chat_template"] = template.read_text("utf-8-sig")
    return _described(path.read_bytes(), settings, str(path))


def _parsed(text: str | bytes, name: str) -> dict[str, Any]:
    data = text.encode() if isinstance(text, str) else text
    try:
        return msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UsageError(
            f"{name} is not a tokenizer's JSON ({error}): it starts with {data[:40]!r}. Pass a "
            f"{_DEFINITION}, or what transformers.AutoTokenizer.from_pretrained makes of the model."
        ) from None


@functools.lru_cache(maxsize=4)
def _definition(text: str | bytes, name: str) -> bytes:
    definition = _parsed(text, name)
    if not isinstance(model := definition.get("model"), dict):
        raise UsageError(f"{name} defines no tokenizer. Pass a {_DEFINITION}, or its folder.")
    if model.get("dropout"):
        raise UsageError(
            f"{name} has dropout={model['dropout']}, whose draws cannot be seeded, so no run could "
            "be repeated or resumed. Set its model's dropout to None."
        )
    return msgspec.json.encode(definition | {"truncation": None, "padding": None})


def _described(text: str | bytes, settings: dict[str, Any], name: str) -> Tokenizer:
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}
    names = {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }
    return _shared(
        _definition(text, name),
        template.get("default") if isinstance(template, dict) else template,
        tuple(sorted(names.items())),
    )
