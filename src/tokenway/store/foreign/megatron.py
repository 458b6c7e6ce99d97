"""Megatron's pair. A row is a sequence, as in its `IndexedDataset`."""

from __future__ import annotations

import numpy as np

from tokenway.store.columns.column import Column
from tokenway.store.columns.readers import Sharded
from tokenway.store.foreign.contents import ForeignContents, scalars, schema_of
from tokenway.store.foreign.request import Request

# Extra fields: each row's document, unless each row is one; and its mode, where the index has modes.
DOCUMENT, MODE = "document_index", "sequence_mode"


def open_pair(request: Request, column: Column) -> ForeignContents:
    readers = readers_of(column, Sharded.of([column]))
    return ForeignContents(request.path, "megatron", schema_of("text", readers), readers)


def readers_of(column: Column, ids: Sharded) -> dict[str, Sharded]:
    readers, documents = {"input_ids": ids}, column.documents
    if documents is not None and (len(documents) != len(column) + 1 or (documents[1:] == documents[:-1]).any()):
        readers[DOCUMENT] = scalars(np.repeat(np.arange(len(documents) - 1), np.diff(documents)), column.index_file)
    if column.modes is not None:
        readers[MODE] = scalars(column.modes, column.index_file)
    return readers
