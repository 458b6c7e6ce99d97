"""Whether a model keeps packed sequences apart."""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import TYPE_CHECKING, Unpack

from tokenway.batching.collate.collator import Collator
from tokenway.batching.collate.models.choice import choose_packing, first_positions, unpacked_remedy
from tokenway.batching.collate.models.known import known_model
from tokenway.batching.collate.models.packing import MASK_WAYS, PLAIN_WAYS, Packing
from tokenway.batching.collate.models.probe import Probe, Verdict
from tokenway.batching.collate.options import SETTINGS, LayoutName, Settings, ShapeOptions
from tokenway.core.errors import DataError, check_choice, check_options
from tokenway.rows.kinds import KINDS
from tokenway.rows.located import Form
from tokenway.rows.schema import Schema

if TYPE_CHECKING:
    from torch import nn


@dataclasses.dataclass(frozen=True)
class Isolation:
    """True if the model keeps packed sequences apart.

    Attributes:
        leak: the most that an output moved when other sequences were changed, over the largest output.
        drift: the most that an output differs from the same sequence's on its own, over the largest output.
        advice: what was found, and what to do. Any other way of batching that it names was tried on this model.
    """

    is_isolated: bool
    leak: float
    drift: float
    advice: str

    def __bool__(self) -> bool:
        return self.is_isolated

    def __str__(self) -> str:
        return self.advice


def check_isolation(
    model: nn.Module, *, pad_id: int | None = None, layout: LayoutName = "flat", **options: Unpack[ShapeOptions]
) -> Isolation:
    """Check that a model keeps packed examples from attending to each other.

    It runs a few packed batches through `model`, and sees whether each sequence gets the outputs that it gets alone.

    The batches are those of `collate` with `model=model` and these `options`: give those that you train with, such as
    `kind="tagging"` for an encoder. One sequence is longer than any window of the model's, unless `length` is less. The
    model's weights and training mode are left as they were.
    """
    check_options(options, [*SETTINGS, "kind", "extras", "align", "position"])
    check_choice("layout", layout, ("flat", "padded"))
    kind = options.get("kind") or ("text" if options.get("mlm_probability") else "chat")
    check_choice("kind", kind, KINDS)
    settings: dict[str, object] = {name: value for name, value in options.items() if name in SETTINGS}
    settings |= {"pad_id": pad_id, "layout": layout}
    # Which tokens would be masked doesn't matter here.
    schema = Schema(kind, dict(KINDS[kind].fields), mask_id=0, vocab_size=2, special_ids=(0,))
    form = Form(is_packed=True, has_packs=True)
    unnamed = Collator(schema, form, settings | {"position_offset": options.get("position_offset") or 0})
    assert unnamed.packing
    probe = Probe(model, options.get("length"))
    try:
        named = Collator(schema, form, settings | {"model": model})
    except DataError as refusal:
        return _check(model, probe, unnamed, f"Packs are refused: {refusal.cause}.")
    result = _check(model, probe, named)
    if result and not probe.packed(unnamed.packing, is_flat=unnamed.layout.is_flat).is_right:
        advice = "Packed sequences are kept apart, but only if the batches are made with model= or a store's record."
        return dataclasses.replace(result, advice=advice)
    return result


def require_isolation(model: nn.Module, collator: Collator, longest: int | None = None) -> None:
    """Raises unless `model` keeps apart the sequences in this collator's batches, of at most `longest` tokens each."""
    if collator.has_edges and collator.packing:
        result = _check(model, Probe(model, longest), collator)
        if not result:
            raise DataError("packs would train this model wrongly", result.advice)


def _check(model: nn.Module, probe: Probe, collator: Collator, refusal: str = "") -> Isolation:
    packing, is_flat = collator.packing, collator.layout.is_flat
    assert packing
    verdict = probe.packed(packing, is_flat=is_flat)
    if verdict.is_right and not refusal:
        return Isolation(True, verdict.leak, verdict.drift, "Packed sequences are kept apart.")
    advice = f"{refusal or _finding(verdict)} {_tried_remedy(model, probe, packing, is_flat)}"
    return Isolation(False, verdict.leak, verdict.drift, advice)


def _finding(verdict: Verdict) -> str:
    if math.isnan(verdict.leak):
        return f"The model can't take a packed batch ({verdict.error or 'it gives NaN'})."
    if not verdict.is_apart:
        return "Packed sequences see one another."
    return "Packed sequences are kept apart, but give other outputs than alone."


def _tried_remedy(model: nn.Module, probe: Probe, used: Packing, is_flat: bool) -> str:
    """The options under which the model is right, or else what to do without packs."""
    known = known_model(model)
    assert known.facts
    for offset, way in itertools.product(first_positions(used, known.facts), PLAIN_WAYS + MASK_WAYS):
        settings = Settings(packing=way, position_offset=offset)
        packing = choose_packing(settings, known, is_causal=used.is_causal, is_packed=True, needs_mask=False)
        if probe.packed(packing, is_flat=is_flat).is_right:
            return f"It is right with model=model, packing={way!r}, position_offset={offset}."
    return unpacked_remedy(probe.padded(known.facts.pad_id or 0).is_right)
