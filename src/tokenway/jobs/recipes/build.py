"""Preparing what a recipe lists, and mixing it."""

from __future__ import annotations

import io
import os
import re
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tokenway.core.errors import DataError, check_int, strict_options
from tokenway.core.files.locations import Location, Locator, PathOrUrl
from tokenway.core.files.urls import StorageOptions
from tokenway.core.ragged import Array
from tokenway.jobs.curate.decontaminate import decontaminate
from tokenway.jobs.curate.dedup import dedup
from tokenway.jobs.recipes.folder import Folder
from tokenway.jobs.recipes.recipe import Call, Recipe, Source, read_recipe
from tokenway.jobs.terminal import plural, visible
from tokenway.store.store import Store
from tokenway.views.concat import concat
from tokenway.views.inputs import as_view
from tokenway.views.mix import Mix, mix
from tokenway.views.pack import pack
from tokenway.views.subset import split, subset
from tokenway.views.view import View
from tokenway.views.windows import windows

_CURATING_RULES = 2  # Raise it when dedup or decontaminate would find other rows, so that saved results are not used.


@strict_options
def build(
    recipe: PathOrUrl,
    *,
    prepare: bool = True,
    workers: int | None = None,
    ray: str | None = None,
    cache: str | os.PathLike[str] | None = None,
    cache_bytes: int | None = None,
    storage_options: StorageOptions | None = None,
    progress: bool = True,
    quiet: bool = False,
) -> Mix:
    """Prepare the sources that a YAML recipe lists, and give their mix, with the sources in the file's order.

    docs/recipes.md has the keys.

    A store that is missing is prepared, and one whose inputs, options or functions have changed is prepared again. A
    store that this recipe did not make is never replaced.

    Args:
        prepare: False opens the stores of an earlier build, and reads no input and writes nothing. It refuses a store
            whose entry in the recipe has changed since.
        workers, ray, progress, quiet: as in `prepare`.
        cache, cache_bytes, storage_options: as in `Store.open`, for every URL.
    """
    job = {"workers": workers, "ray": ray, "progress": progress, "quiet": quiet} if prepare else None
    return built(recipe, job, {"cache": cache, "cache_bytes": cache_bytes}, storage_options).mix


class Built(NamedTuple):
    """A recipe's mix, its sources' names, and a line for each step that left something out."""

    mix: Mix
    names: list[str]
    left_out: list[str]


def built(
    file: PathOrUrl, job: Mapping[str, Any] | None, caching: Mapping[str, Any], storage_options: StorageOptions | None
) -> Built:
    """`job` has the options for `prepare`, or is None to prepare nothing; `caching` has those for `Store.open`."""
    locator = Locator(storage_options)  # Each URL that it gives carries those options along.
    recipe = read_recipe(locator("recipe", file, "Give the path of a YAML file."), locator)
    builder = _Builder(recipe, job, caching)
    views = list(map(builder.view, recipe.sources))
    with recipe.mix.placing_errors():
        try:
            mixed = mix(views, **recipe.mix.options)
        except DataError as error:
            raise _with_names(error, [source.name for source in recipe.sources]) from None
    return Built(mixed, [source.name for source in recipe.sources], builder.left_out)


class _Builder:
    def __init__(self, recipe: Recipe, job: Mapping[str, Any] | None, caching: Mapping[str, Any]) -> None:
        self._folder, self._caching, self._is_quiet = Folder(recipe, job, self._say), caching, not job or job["quiet"]
        self.left_out: list[str] = []
        self._held_out: dict[str, View] = {}
        for source in recipe.held_out:
            self._held_out[source.name] = self.view(source)

    def view(self, source: Source) -> View:
        view = self._rows(source)
        for call in source.views:
            with call.placing_errors():
                try:
                    new, remark = self._applied(call, view)
                except DataError as error:
                    raise error.at(source.name) from None
            dropped, cut, tokens = np.subtract(new.losses, view.losses).tolist()
            if dropped or cut or tokens or call.name in ("dedup", "decontaminate"):
                rows = plural(dropped, "row") + (f" and cut {cut:,}" if cut else "")
                self.left_out.append(f"{source.name}: {call.name} left out {rows}, {plural(tokens, 'token')}.{remark}")
            view = new
        return view

    def _rows(self, source: Source) -> View:
        parts, call = list(map(self.view, source.parts)), source.origin
        with call.placing_errors():
            if parts:
                try:
                    return concat(parts)
                except DataError as error:
                    raise _with_names(error, [part.name for part in source.parts]) from None
            if call.name == "open":
                return as_view(Store.open(**call.options, **self._caching))
            store = Store.open(self._folder.store_of(source), **self._caching)
        if filtered := store.manifest.recognised.get("filtered"):
            self.left_out.append(f"{source.name}: where left out {plural(filtered, 'record')}.")
        if rejected := store.manifest.counts["rejected"]:
            self.left_out.append(f"{source.name}: prepare rejected {plural(rejected, 'record')}.")
        return as_view(store)

    def _applied(self, call: Call, view: View) -> tuple[View, str]:
        """The next view, and a remark on it."""
        options = dict(call.options)
        match call.name:
            case "pack":
                return pack(view, **options), ""
            case "windows":
                return windows(view, **options), ""
            case "split":
                number, parts = options.pop("part"), split(view, **options)
                return parts[check_int("part", number, 0, len(parts) - 1)], ""
            case "subset" if "mask" in options:
                return subset(view, _read_mask(options["mask"])), ""
            case "subset":
                return subset(view, slice(options.get("start"), options.get("stop")), seed=options.get("seed")), ""
        against = [self._held_out[name] for name in options.pop("against", ())]
        identity = [_CURATING_RULES, call.name, options, [one.fingerprint for one in (view, *against)]]
        rows, remark = self._folder.curated(identity, lambda: _left_out(view, against, options))
        is_kept = np.ones(len(view), np.bool_)
        is_kept[rows] = False
        return subset(view, is_kept), remark

    def _say(self, line: str) -> None:
        if not self._is_quiet:
            print(visible(line), file=sys.stderr)


def _left_out(view: View, against: list[View], options: Mapping[str, Any]) -> tuple[Array, str]:
    if not against:
        return dedup(view).left_out, ""
    clean, remark = decontaminate(view, against, **options), ""
    if clean.too_short:
        remark += f" Too short to match except as a whole row: {plural(clean.too_short, 'held-out row')}."
    if clean.common:
        remark += f" Taken for boilerplate: {plural(len(clean.common), 'passage')}."
    return clean.left_out, remark


def _read_mask(file: Location) -> Array:
    remedy = "Save one boolean for each row with numpy.save."
    try:
        mask = np.lib.format.read_array(io.BytesIO(file.read_bytes()), allow_pickle=False)
    except (OSError, ValueError) as error:
        raise DataError(f"mask can't be read ({error})", remedy) from None
    if mask.dtype != np.bool_:
        raise DataError(f"mask holds {mask.dtype} values", remedy)
    return mask


def _with_names(error: DataError, names: list[str]) -> DataError:
    """A recipe's sources have names where Python's have numbers."""
    cause, place = (
        re.sub(r"source (\d+)", lambda found: names[int(found[1])], text) for text in (error.cause, error.place)
    )
    return DataError(cause, error.remedy, place)
