"""tokenway verify"""

from __future__ import annotations

import tokenway
from tokenway.cli.options import StorePath
from tokenway.cli.terminal import plural, visible


def verify(store: StorePath) -> None:
    """Check every byte of a store, and name a damaged file."""
    opened = tokenway.Store.open(store)
    tokenway.verify(opened)
    print(visible(f"{store} is sound: {plural(len(opened), 'row')}."))
