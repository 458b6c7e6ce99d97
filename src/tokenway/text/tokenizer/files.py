"""Finding the files that define a tokenizer, as `{file name: contents}`."""

from __future__ import annotations

import json
import os
import posixpath
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import orjson
import tokenizers

from tokenway.core.errors import DataError, brief, check_path, import_extra
from tokenway.core.files.locations import PathOrUrl, locate
from tokenway.core.files.mirror import mirrored
from tokenway.core.files.urls import Url
from tokenway.text.tokenizer import hub

TOKENIZER = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
TEMPLATE = "chat_template.jinja"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
GENERATION_CONFIG = "generation_config.json"
MODEL_CONFIG = "config.json"
_NAMES = (TOKENIZER, SETTINGS, SPECIAL_TOKENS, TEMPLATE, TOOL_TEMPLATE, GENERATION_CONFIG, MODEL_CONFIG)
_TEKKEN = "tekken.json"
_OLDER_VOCABULARIES = ("vocab.txt", "vocab.json", "*.model")
_SOURCES = "Give a Hugging Face model name, a folder, a tokenizer.json or a transformers tokenizer."
_RESTORE = "Restore the file, or download it again."
_CONVERTING = f"Converting a tokenizer that has no {TOKENIZER}"

Files = dict[str, bytes]


class TransformersTokenizer(Protocol):
    """What is read of a tokenizer of transformers. All of it is public there."""

    @property
    def name_or_path(self) -> str: ...
    @property
    def backend_tokenizer(self) -> tokenizers.Tokenizer: ...
    @property
    def special_tokens_map(self) -> Mapping[str, object]: ...
    @property
    def chat_template(self) -> object: ...
    @property
    def model_max_length(self) -> int: ...


class Found(NamedTuple):
    """A tokenizer's files, and what is known of where they came from.

    Attributes:
        commit: of the hub's repository.
        may_lack_stops: the hub can't be reached, and its cache does not show whether there is a generation config.
    """

    files: Files
    commit: str | None = None
    may_lack_stops: bool = False


def find_files(source: PathOrUrl | TransformersTokenizer, revision: str | None = None, subfolder: str = "") -> Found:
    if not isinstance(source, str | os.PathLike | Url):
        if not hasattr(source, "backend_tokenizer"):
            raise DataError(f"{brief(source)} is not a tokenizer", _SOURCES)
        configs = _configs_of(source.name_or_path, revision, subfolder)
        # The object's word on its special tokens is final, whatever ids the model's config has.
        return configs._replace(
            files=configs.files | _from_transformers(source, ("bos_token", "eos_token", "pad_token"))
        )
    path = locate("the tokenizer", source)
    if isinstance(path, Url):
        return _from_url(path, revision, subfolder)
    if not path.exists():
        return _from_hub(str(source), revision, subfolder)
    if revision is not None:
        raise DataError("this is a path, and only a model on the hub has revisions", "Leave out revision (--revision).")
    path /= subfolder
    if path.is_file():
        is_tekken = path.name.startswith("tekken")
        return Found(_read_folder(path.parent) | (_from_tekken(path) if is_tekken else {TOKENIZER: path.read_bytes()}))
    files = _read_folder(path)
    if TOKENIZER in files:
        return Found(files)
    if (path / _TEKKEN).is_file():
        return Found(files | _from_tekken(path / _TEKKEN))
    if not any(any(path.glob(pattern)) for pattern in _OLDER_VOCABULARIES):
        remedy = "Save it there with the tokenizer's save_pretrained, or name a model or folder that has it."
        raise DataError(f"the folder {path} holds no tokenizer", remedy)
    return Found(files | _from_vocabulary(path))


def parse_file(files: Files, name: str) -> dict[str, Any]:
    """A JSON file's object; empty where there is no such file."""
    text = files.get(name, b"{}")
    try:
        # Mamba's configs hold Infinity, which only Python's own parser takes.
        parsed = json.loads(text.decode(errors="replace")) if name == MODEL_CONFIG else orjson.loads(text)
    except json.JSONDecodeError as error:
        raise DataError(f"this is not valid JSON: {error.msg}", _RESTORE, f"{name}:{error.lineno}") from None
    if not isinstance(parsed, dict):
        raise DataError("this is not a JSON object", _RESTORE, name)
    return parsed


def model_config(name: str) -> dict[str, Any]:
    """The config.json of a model on the hub or in a folder, or that file itself; empty where there is none."""
    path = check_path("the model", name)
    if not path.exists():
        if not hub.is_model_name(name):
            raise DataError("there is no such file or folder", "Give a Hugging Face model name, or a model's folder.")
        path = hub.snapshot(name, None, [MODEL_CONFIG])
    file = path / MODEL_CONFIG if path.is_dir() else path
    return parse_file({MODEL_CONFIG: file.read_bytes()} if file.is_file() else {}, MODEL_CONFIG)


def _read_folder(folder: Path) -> Files:
    return {name: (folder / name).read_bytes() for name in _NAMES if (folder / name).is_file()}


def _from_url(url: Url, revision: str | None, subfolder: str) -> Found:
    def is_read(name: str) -> bool:
        return name == url.name or name.endswith((".json", ".jinja", ".txt", ".model"))

    with mirrored(url, is_read, has_siblings=url.is_file()) as mirror:
        if not mirror.path.exists():
            raise DataError("there is no such file or folder", _SOURCES)
        return find_files(mirror.path, revision, subfolder)


def _from_hub(name: str, revision: str | None, subfolder: str) -> Found:
    if not hub.is_model_name(name):
        raise DataError("there is no such file or folder", _SOURCES)
    found = _fetch(name, revision, subfolder)
    if TOKENIZER in found.files:
        return found
    paths = [posixpath.join(subfolder, file) for file in (*_NAMES, _TEKKEN)]
    tekken = hub.snapshot(name, found.commit, paths) / subfolder / _TEKKEN
    converted = _from_tekken(tekken) if tekken.is_file() else _from_vocabulary(name, found.commit, subfolder)
    return found._replace(files=found.files | converted)


def _fetch(name: str, revision: str | None, subfolder: str) -> Found:
    root = hub.snapshot(name, revision, [posixpath.join(subfolder, file) for file in _NAMES])
    files, stops = _read_folder(root / subfolder), posixpath.join(subfolder, GENERATION_CONFIG)
    is_sure = GENERATION_CONFIG in files or hub.is_known_to_lack(name, root.name, stops)
    return Found(files, root.name, may_lack_stops=not is_sure)


def _configs_of(name: str, revision: str | None, subfolder: str) -> Found:
    """A tokenizer object does not hold its model's type and stop tokens, but knows where it came from."""
    found = Found({})
    if name and Path(name).is_dir():
        found = Found(_read_folder(Path(name, subfolder)))
    elif hub.is_model_name(name):
        try:
            found = _fetch(name, revision, subfolder)
        except hub.UnreachableError:
            return Found({}, may_lack_stops=True)
        except DataError:  # The name may be that of a folder which is gone.
            if revision is not None:
                raise
    config = {file: data for file, data in found.files.items() if file in (GENERATION_CONFIG, MODEL_CONFIG)}
    return Found(config, may_lack_stops=found.may_lack_stops)


def _from_vocabulary(source: str | Path, commit: str | None = None, subfolder: str = "") -> Files:
    loader = import_extra("transformers", "torch", _CONVERTING).AutoTokenizer
    try:
        converted = loader.from_pretrained(source, revision=commit, subfolder=subfolder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise DataError(f"it has no {TOKENIZER}, and transformers can't convert it: {error}", _SOURCES) from None
    return _from_transformers(converted)


def _from_tekken(path: Path) -> Files:
    import_extra("transformers", "torch", _CONVERTING)
    from transformers.integrations.mistral import convert_tekken_tokenizer

    try:
        converted = convert_tekken_tokenizer(str(path))
    except ImportError:
        raise DataError(f"this {_TEKKEN} lists no special tokens", "Run: pip install mistral-common") from None
    except (KeyError, TypeError, ValueError) as error:
        raise DataError(f"transformers can't convert {path.name}: {error!r}", _RESTORE) from None
    converted.add_bos_token = True  # Mistral's own library starts each text with it.
    return _from_transformers(converted)


def _from_transformers(tokenizer: TransformersTokenizer, roles: tuple[str, ...] = ()) -> Files:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise DataError(f"{type(tokenizer).__name__} is not backed by the tokenizers library", _SOURCES)
    settings = {**dict.fromkeys(roles), **tokenizer.special_tokens_map, "chat_template": tokenizer.chat_template}
    if tokenizer.model_max_length < 2**31:
        settings["model_max_length"] = tokenizer.model_max_length
    return {TOKENIZER: tokenizer.backend_tokenizer.to_str().encode(), SETTINGS: orjson.dumps(settings)}
