"""Keeps a trainer's tokenizer, which is saved with the model, in step with the one that made the rows."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

from tokenway.core.errors import DataError
from tokenway.store.identity import TOKENIZER, template_digest
from tokenway.store.store import Store
from tokenway.text.tokenizer.definition import read_definition
from tokenway.text.tokenizer.engines.exact import ExactEngine
from tokenway.views.view import View

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin


class TrainerTokenizer:
    """A trainer's `processing_class`, which may be None."""

    def __init__(self, processor: PreTrainedTokenizerBase | ProcessorMixin | None) -> None:
        self._processor = processor
        self._tokenizer = getattr(processor, "tokenizer", processor)
        self._checked: set[str | None] = set()

    def check_ids(self, rows: View) -> None:
        """Another tokenizer's ids may well be in range, and mean other text. The trainer's may have more tokens."""
        # A tokenizer that is not built on `tokenizers` may spell the same token differently.
        if self._tokenizer is None or not hasattr(self._tokenizer, "backend_tokenizer"):
            return
        for store in _with_tokenizers(rows):
            if store.vocabulary_digest in self._checked:
                continue
            pipeline = read_definition(store.tokenizer_files).pipeline
            stored = ExactEngine(pipeline).backend.get_vocab()
            if differing := stored.items() - self._tokenizer.get_vocab().items():
                token, number = min(differing, key=lambda item: item[1])
                cause = f"the trainer's tokenizer is not the one that made it: id {number} should be {token!r}"
                remedy = "Prepare it with the model's tokenizer; or if it was, give that as processing_class."
                raise DataError(cause, remedy, str(store.path))
            self._checked.add(store.vocabulary_digest)

    def take_template(self, rows: View) -> None:
        """The saved model must be prompted as it was trained. A mix of several templates changes nothing."""
        stores = {store.template_digest: store for store in _with_tokenizers(rows) if store.template_digest}
        if len(stores) != 1 or self._processor is None or self._tokenizer is None:
            return
        ((digest, store),) = stores.items()
        if digest != template_digest(store.tokenizer_files, store.path):  # `convert` may have added another.
            return
        templates = read_definition(store.tokenizer_files).templates
        used = templates["default"] if list(templates) == ["default"] else templates
        if getattr(self._processor, "chat_template", None) not in (None, used):
            warnings.warn(f"The model will be saved with the chat template of {store.path}, not its own.", stacklevel=2)
        self._processor.chat_template = self._tokenizer.chat_template = used


def _with_tokenizers(rows: View) -> list[Store]:
    stores = [store for store in rows.stores or () if isinstance(store, Store)]
    return [store for store in stores if TOKENIZER in store.tokenizer_files and store.vocabulary_digest]
