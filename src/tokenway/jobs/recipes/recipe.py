"""What a recipe says. The whole file is checked before any work starts."""

from __future__ import annotations

import contextlib
import inspect
import re
import sys
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from tokenway.core.errors import DataError, brief, suggest
from tokenway.core.files.checksums import digest
from tokenway.core.files.locations import Location, Locator, is_url
from tokenway.core.files.urls import Url
from tokenway.jobs.prepare.prepare import prepare
from tokenway.jobs.recipes.document import Entry, parse
from tokenway.store.store import Store
from tokenway.text.templates.built_in import BUILT_IN
from tokenway.views.mix import mix
from tokenway.views.pack import pack
from tokenway.views.subset import split
from tokenway.views.windows import windows

Types = Mapping[str, object]

_MOST_BYTES = 16 << 20
_NAME = re.compile(r"\w[\w.-]*")  # It names a folder.
_NOT_ZERO = ("length", "max_length", "multiple_of", "n", "size")


def _options_of(function: Callable[..., object], *but_not: str) -> dict[str, object]:
    """The types of those that have a default, so that a recipe takes every option that Python does."""
    parameters = inspect.signature(function).parameters.values()
    wanted = {
        one.name: one.annotation for one in parameters if one.default is not one.empty and one.name not in but_not
    }
    names = vars(sys.modules[function.__module__]) | {"Store": Store}
    return typing.get_type_hints(SimpleNamespace(__annotations__=wanted), names)


# How and where a job runs is the caller's choice, and no credential belongs in a recipe.
_PREPARE = _options_of(prepare, "append", "overwrite", "workers", "ray", "progress", "quiet", "storage_options")
_OPEN = _options_of(Store.open, "cache", "cache_bytes", "storage_options")
_FOR_LISTS = ("kind", "extras", "align")
_MIX = _options_of(mix, "weights", "phases", *_FOR_LISTS)
_VIEWS: dict[str, Types] = {
    "dedup": {},
    "decontaminate": {"against": str | Sequence[str], "n": int},
    "subset": {"mask": str, "start": int, "stop": int, "seed": int},
    "split": _options_of(split, *_FOR_LISTS) | {"shares": int | float | Sequence[float], "part": int},
    "pack": _options_of(pack, *_FOR_LISTS),
    "windows": _options_of(windows, *_FOR_LISTS),
}
_ORIGINS = {"inputs": ("prepare",), "store": ("open",), "concat": ()}  # Each with the keys that go only with it.


class Call(NamedTuple):
    """A function's name and its options, with the lines that they stand on."""

    name: str
    options: dict[str, Any]
    place: str
    places: dict[str, str]

    @contextlib.contextmanager
    def placing_errors(self) -> Iterator[None]:
        """A refusal gets the line of the option that it begins with, or else the call's."""
        try:
            yield
        except DataError as error:
            raise error.at(self.places.get(error.cause.split()[0].rstrip(","), self.place)) from error.__cause__


class Source(NamedTuple):
    """Where some rows come from, and the views that they pass through.

    Attributes:
        origin: `prepare`, `open`, or the `concat` of `parts`.
        settings: a digest of what `prepare` is given, as it is written, so that it is the same on every machine.
    """

    name: str
    origin: Call
    views: list[Call]
    parts: Sequence[Source] = ()
    settings: str = ""


class Recipe(NamedTuple):
    """`name` is its file's, and `out` the folder of its stores."""

    name: str
    out: Location
    sources: list[Source]
    held_out: list[Source]
    mix: Call


def read_recipe(file: Location, locator: Locator) -> Recipe:
    try:
        with file.open("rb") as stream:
            contents = stream.read(_MOST_BYTES + 1)
    except OSError as error:
        raise DataError(f"the recipe can't be read: {error.strerror}", "Give a YAML file.", str(file)) from None
    if len(contents) > _MOST_BYTES:
        raise DataError("this file is too large to be a recipe", "Give a YAML file.", str(file))
    try:
        return _Reader(file, locator, parse(contents, str(file))).recipe()
    except RecursionError:
        raise DataError("a value holds itself, or is nested too deeply", "Write it out.", str(file)) from None


class _Reader:
    def __init__(self, file: Location, locator: Locator, root: Entry) -> None:
        self._file, self._locator, self._root = file, locator, root
        self._folder = file.parent if isinstance(file, Url) else file.parent.resolve()
        self._top = root.mapping(["tokenizer", "out", "prepare", "held_out", "sources", "views", "phases", *_MIX])
        self._defaults = self._top["prepare"].mapping(_PREPARE) if "prepare" in self._top else {}
        self._names: dict[str, int] = {}
        self._held_out: list[str] = []  # Those read so far, which is all that a view may name.

    def recipe(self) -> Recipe:
        top, held_out = self._top, []
        self._call("prepare", self._root, self._defaults, _PREPARE)  # Even those that every source overrides.
        for entry in top["held_out"].mapping().values() if "held_out" in top else ():
            held_out.append(self._source(entry))
            self._held_out.append(entry.name)
        entries = _named(_required(self._root, top, "sources"))
        shared, sources = self._views(top.get("views")), [self._source(entry, "weight") for entry in entries]
        sources = [source._replace(views=source.views + shared) for source in sources]
        mixing = self._call("mix", top["sources"], {name: top[name] for name in _MIX if name in top}, _MIX)
        mixing.options.update(self._weights(entries))
        out = self._path(top["out"]) if "out" in top else self._folder / f"{self._file.stem}-stores"
        return Recipe(self._file.name, out, sources, held_out, mixing)

    def _source(self, entry: Entry, *more_keys: str) -> Source:
        name = entry.name
        if not _NAME.fullmatch(name):
            raise entry.refusal(f"a source is named {brief(name)}", "Use letters, digits, _, - and full stops.")
        if name.casefold() in self._names:
            raise entry.refusal(f"the name {name!r} is on line {self._names[name.casefold()]} too", "Rename one.")
        self._names[name.casefold()] = entry.line
        keys = entry.mapping([*_ORIGINS, "prepare", "open", "views", *more_keys, *_PREPARE])
        if misplaced := [key for key in keys if key in _PREPARE]:
            remedy = f"Put it under prepare, as in `prepare: {{{misplaced[0]}: ...}}`, or for a store under open."
            raise keys[misplaced[0]].refusal(f"{name} has no key {misplaced[0]!r}", remedy)
        origins = [key for key in _ORIGINS if key in keys]
        if len(origins) != 1:
            cause = f"{name} has {' and '.join(origins) or 'no rows'}"
            raise entry.refusal(cause, "Give it one of inputs (files to prepare), store and concat.")
        if stray := [key for key in ("prepare", "open") if key in keys and key not in _ORIGINS[origins[0]]]:
            raise keys[stray[0]].refusal(f"{stray[0]} does not go with {origins[0]}", "Leave it out.")
        views = self._views(keys.get("views"))
        if "concat" in keys:
            parts = [self._source(part) for part in _named(keys["concat"])]
            return Source(name, self._call("concat", entry, {}, {}), views, parts)
        if "store" in keys:
            call = self._call("open", keys["store"], keys["open"].mapping(_OPEN) if "open" in keys else {}, _OPEN)
            call.options["path"] = self._path(keys["store"])
            return Source(name, call, views)
        call, settings = self._preparing(entry, keys)
        return Source(name, call, views, settings=settings)

    def _preparing(self, entry: Entry, keys: Mapping[str, Entry]) -> tuple[Call, str]:
        given = self._defaults | (keys["prepare"].mapping(_PREPARE) if "prepare" in keys else {})
        call, tokenizer = self._call("prepare", entry, given, _PREPARE), _required(self._root, self._top, "tokenizer")
        options, inputs = call.options, keys["inputs"].items()
        if not inputs:
            raise keys["inputs"].refusal("inputs is empty", "Give files, folders or globs.")
        for name in ("separator", "step_separator"):  # As the command takes them.
            if options.get(name):
                options[name] = options[name].replace(r"\n", "\n")
        settings = digest([tokenizer.read(str), [one.read(str) for one in inputs], sorted(options.items())])
        options |= {"inputs": [self._path(one) for one in inputs], "tokenizer": self._tokenizer(tokenizer)}
        options |= {name: self._function(given[name]) for name in ("where", "map") if options.get(name) is not None}
        if isinstance(options.get("classes"), str):
            options["classes"] = self._path(given["classes"])
        if options.get("chat_template") not in (None, *BUILT_IN):
            if re.search("{[{%]", options["chat_template"]):
                raise given["chat_template"].refusal("chat_template is Jinja code", "Put it in a file, and name that.")
            options["chat_template"] = str(self._local_path(given["chat_template"]))
        return call, settings

    def _views(self, entry: Entry | None) -> list[Call]:
        calls = []
        for item in entry.items() if entry else ():
            if item.is_scalar:
                name, view, given = item.read(str), item, {}
                if name not in _VIEWS:
                    raise item.refusal(f"there is no view {brief(name)}", suggest(name, _VIEWS))
            else:
                (name, view), *others = item.mapping(_VIEWS).items() or [("", item)]
                if others or not name:
                    raise item.refusal("an item of views must be one view", "Start each view with a dash of its own.")
                given = {} if view.is_empty else view.mapping(_VIEWS[name])
            call = self._call(name, view, given, _VIEWS[name])
            if name == "decontaminate":
                call.options["against"] = self._against(view, given.get("against"))
            elif name == "split":
                _required(view, given, "part")
            elif name == "subset" and ("mask" in given) == bool(given.keys() - {"mask"}):
                raise view.refusal("subset needs a mask, or else start or stop", "Give one of the two.")
            elif "mask" in given:
                call.options["mask"] = self._path(given["mask"])
            calls.append(call)
        return calls

    def _against(self, view: Entry, against: Entry | None) -> list[str]:
        names = [item.read(str) for item in against.items()] if against else list(self._held_out)
        if not names or not self._held_out:
            raise view.refusal("there is nothing to decontaminate against", "List the held-out data under held_out.")
        if unknown := [name for name in names if name not in self._held_out]:
            raise (against or view).refusal(f"held_out has no {unknown[0]!r}", suggest(unknown[0], self._held_out))
        return names

    def _weights(self, sources: list[Entry]) -> dict[str, object]:
        """`weights` or `phases`, as `mix` takes them."""
        weights = {source.name: keys["weight"] for source in sources if "weight" in (keys := source.mapping())}
        names = [source.name for source in sources]
        if "phases" not in self._top:
            if weights and (lacking := [source for source in sources if source.name not in weights]):
                raise lacking[0].refusal(f"{lacking[0].name} has no weight", "Give one to every source, or to none.")
            return {"weights": _in_order(sources[0], weights, names)} if weights else {}
        if clash := self._top.get("size") or next(iter(weights.values()), None):
            raise clash.refusal(f"each phase has its own {clash.name}", "Leave this one out.")
        phases, named = [], set[str]()
        for phase in self._top["phases"].items():
            keys = phase.mapping(["size", "weights"])
            size, weights = (
                _value(_required(phase, keys, "size"), int),
                _required(phase, keys, "weights").mapping(names),
            )
            phases.append((size, _in_order(keys["weights"], weights, names)))
            named |= weights.keys()
        if unused := [source for source in sources if source.name not in named]:
            raise unused[0].refusal(f"no phase names {unused[0].name}", "Give it a weight in one, if only 0.")
        return {"phases": phases}

    def _call(self, name: str, entry: Entry, given: Mapping[str, Entry], types: Types) -> Call:
        options = {key: _value(value, types[key]) for key, value in given.items()}
        return Call(name, options, entry.place, {key: value.place for key, value in given.items()})

    def _path(self, entry: Entry) -> Location:
        """A relative one starts at the recipe's folder, in a bucket too."""
        if not (text := entry.read(str)) or "\0" in text:
            raise entry.refusal(f"{entry.name} is {brief(text)}", "Give a path or a URL.")
        try:
            path = self._locator(entry.name, text)
        except DataError as error:
            raise error.at(entry.place) from None
        if isinstance(path, Url) or path.is_absolute():
            return path
        found = self._folder
        for part in path.parts:
            found = found.parent if part == ".." else found / part
        return found

    def _local_path(self, entry: Entry) -> Path:
        if isinstance(path := self._path(entry), Url):
            raise entry.refusal(f"{entry.name} is at a URL", "Download it, and give its whole path.")
        return path

    def _tokenizer(self, entry: Entry) -> str | Location:
        """A path, if there is one of that name; otherwise a model on the hub."""
        name, path = entry.read(str), self._path(entry)
        if is_url(name) or name.startswith((".", "/", "~")) or path.exists():
            return path
        if Path(name).exists():
            cause = f"{brief(name)} is in the current folder, and not beside the recipe"
            raise entry.refusal(cause, "Give its path from the recipe's folder.")
        return name

    def _function(self, entry: Entry) -> str:
        """Only a file of Python that this machine holds, apart from the recipe."""
        if not re.fullmatch(r".*\.py:\w+", entry.read(str)):
            remedy = "A recipe holds no code. Put the function in a file, and name it as in filters.py:is_long."
            raise entry.refusal(f"{entry.name} is {brief(entry.read(str))}", remedy)
        reference = str(self._local_path(entry))
        file = Path(reference.rpartition(":")[0])
        if not file.is_file():
            raise entry.refusal(f"there is no file {file}", "Give its path from the recipe's folder.")
        if isinstance(self._file, Path) and file.samefile(self._file):
            raise entry.refusal(f"{entry.name} names the recipe itself", "Put the function in a file of its own.")
        return reference


def _value(entry: Entry, wanted: object) -> Any:
    value = entry.read(wanted)
    if entry.name in _NOT_ZERO and value == 0:
        raise entry.refusal(f"{entry.name} is 0", "Give a whole number of at least 1.")
    return value


def _required(owner: Entry, keys: Mapping[str, Entry], name: str) -> Entry:
    if name not in keys:
        raise owner.refusal(f"{owner.name} has no {name}", "Add that key.")
    return keys[name]


def _named(entry: Entry) -> list[Entry]:
    if not (sources := list(entry.mapping().values())):
        raise entry.refusal(f"{entry.name} is empty", "Give at least one source, under its name.")
    return sources


def _in_order(owner: Entry, weights: Mapping[str, Entry], names: Sequence[str]) -> list[float]:
    """A source that is not named has none."""
    numbers = [weights[name].read(float) if name in weights else 0.0 for name in names]
    if not any(numbers):
        raise owner.refusal("every weight is 0", "Give some source a weight above 0.")
    return numbers
