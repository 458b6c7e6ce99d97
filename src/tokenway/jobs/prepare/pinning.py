"""Keeping a store's tokenizer as it was, so that no rerun or append changes an id."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tokenway.jobs.prepare.collect import ChangedError
from tokenway.jobs.prepare.rerun import check_same
from tokenway.jobs.prepare.settings import fingerprints
from tokenway.store.native.manifest import Manifest
from tokenway.text.tokenizer.files import TOKENIZER
from tokenway.text.tokenizer.overrides import with_legacy_followed
from tokenway.text.tokenizer.tokenizer import Tokenizer, TokenizerSource

if TYPE_CHECKING:
    from tokenway.store.store import Store


def commit_in(base: Manifest, source: TokenizerSource) -> str | None:
    """The commit at which the store took this model from the hub, if it did."""
    return base.tokenizer.get("commit") if base.tokenizer["name"] == source else None


def as_in(store: Store, tokenizer: Tokenizer) -> Tokenizer:
    """The caller's tokenizer, if it gives the store's ids."""
    options = store.manifest.options
    if options.get("tokenizer", tokenizer.fingerprint) != tokenizer.fingerprint:
        stored = store.tokenizer_files  # The first release did not follow `legacy`, so its stores still don't.
        if TOKENIZER in stored and with_legacy_followed(stored)[TOKENIZER] == tokenizer.files[TOKENIZER]:
            tokenizer = Tokenizer(tokenizer.files | {TOKENIZER: stored[TOKENIZER]}, tokenizer.name)
    try:
        check_same(options, fingerprints(tokenizer), store.path)
    except ChangedError as error:
        error.remedy += f" To go on with the store's own, give --tokenizer {store.tokenizer_path}"
        raise
    return tokenizer
