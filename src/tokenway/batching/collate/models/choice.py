"""Choosing how to pack for a model: by the caller's word, by the table of types, or by trying."""

from __future__ import annotations

import dataclasses
import functools
import itertools

from tokenway.batching.collate.models.known import KnownModel
from tokenway.batching.collate.models.packing import MASK_WAYS, PLAIN_WAYS, Packing
from tokenway.batching.collate.models.probe import Probe
from tokenway.batching.collate.models.table import ANY, Entry, read_table
from tokenway.batching.collate.options import Settings, Way
from tokenway.core.errors import DataError
from tokenway.rows.model import ModelFacts

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_PLAIN_LAYERS = _ATTENTION_LAYERS | {"mlp", "moe"}  # The last two look at one token at a time.


def choose_packing(
    settings: Settings, model: KnownModel, *, is_causal: bool, is_packed: bool, needs_mask: bool
) -> Packing:
    """Raises where no inputs would give each sequence the outputs that it gets alone.

    Args:
        is_causal: by the rows' kind. A model that the caller names may say otherwise.
        is_packed: sequences share lines. Otherwise only the mask and the first position are in question.
        needs_mask: the rows' positions can't show where sequences begin.
    """
    has_mask = True if needs_mask and settings.mask_4d is None else settings.mask_4d
    allowed = {True: MASK_WAYS, False: PLAIN_WAYS, None: PLAIN_WAYS + MASK_WAYS}[has_mask]
    facts, entry = model.facts, None
    if facts:
        entry = _entry(facts, is_causal)
        if not entry and (other := _entry(facts, not is_causal)):
            if model.is_given:
                entry, is_causal = other, not is_causal
            elif is_packed and not (is_causal or settings.mlm_probability or settings.packing):
                cause = f"the store's tokenizer is that of a {facts.type} model, which is causal, and tags may not be"
                raise DataError(cause, "Give model=, or packing='mask' for an encoder.")
            else:  # The tokenizer was borrowed.
                facts = None
    packing = _fitted(facts, entry, is_causal)
    if settings.position_offset is not None:
        packing = dataclasses.replace(packing, position_offset=settings.position_offset)

    if settings.packing and (is_packed or has_mask):
        if settings.packing not in allowed:
            cause = (
                f"packing={settings.packing!r} has no mask, and these rows need one for their prefix or own positions"
            )
            raise DataError(cause, "Choose a way with a mask. If your model makes its own, add mask_4d=False.")
        return dataclasses.replace(packing, way=settings.packing)
    if not is_packed and not (has_mask and packing.window):
        return dataclasses.replace(packing, way="mask" if has_mask else "positions")
    if not facts:
        if not is_causal and settings.mask_4d is None and settings.position_offset is None:
            cause = "no model is known for these packs, and encoders differ in their first position and their masks"
            raise DataError(cause, "Give model=: the model, its config or its name. Or say how to pack, with packing=.")
        return dataclasses.replace(packing, way=_safest(is_causal, has_mask))
    if not entry:
        return _probed(model, packing, allowed, settings.position_offset is None)
    ways = [way for way in _listed_ways(facts, entry, model.attention, has_mask) if way in allowed]
    if not ways:
        raise _refusal(model, entry, settings, has_mask)
    # Encoders share tokenizers widely, and a mask is right for far more of them than positions are.
    return dataclasses.replace(packing, way=ways[0] if is_causal else ways[-1])


def first_positions(packing: Packing, facts: ModelFacts) -> list[int]:
    """Those that are worth trying, from its own on."""
    after_pad = [] if facts.pad_id is None else [facts.pad_id + 1]
    return list(dict.fromkeys([packing.position_offset, 0, *after_pad, 2]))


def unpacked_remedy(can_pad: bool) -> str:
    if can_pad:
        return "Don't pack: use padded batches with group_by_length=True."
    return "Don't pack, and use batch_size=1, since padding changes its outputs too."


def _entry(facts: ModelFacts, is_causal: bool) -> Entry | None:
    """None also if the config has a kind of layer, or a language model inside it, that was not tried."""
    entries = read_table().causal if is_causal else read_table().masked
    entry = None if is_causal and facts.is_bidirectional else entries.get(facts.type)
    if entry and facts.text_type and entry.text_type not in (None, facts.text_type):
        if not (inner := entries.get(facts.text_type)):
            return None
        # The outer model must pass on what the inner one needs, which is known only where it was tried.
        shared = [way for way in inner.ways[ANY] if way in entry.ways[ANY]]
        if inner.ways[ANY] and not shared:
            return None
        entry = inner.with_ways(shared)
    return entry if entry and set(facts.layers) <= {*entry.layers, *_PLAIN_LAYERS} else None


def _fitted(facts: ModelFacts | None, entry: Entry | None, is_causal: bool) -> Packing:
    """All but the way. What the config leaves out is the type's default."""
    if not facts:
        return Packing("positions", is_causal)
    if not entry:
        return Packing("positions", is_causal, facts.window or 0, facts.dtype)
    window = entry.window if facts.window is None or entry.window is None else facts.window
    pad_id = entry.pad_id if facts.pad_id is None else facts.pad_id
    offset = (pad_id or 0) + 1 if entry.first_position == "pad" else entry.first_position
    return Packing("positions", is_causal, window or 0, facts.dtype, offset)


def _safest(is_causal: bool, has_mask: bool | None) -> Way:
    """For an unknown model. With `seq_idx`, most layers that would leak raise an error instead."""
    if is_causal:
        return "mask+seq_idx" if has_mask else "seq_idx"
    return "positions" if has_mask is False else "mask"


def _listed_ways(facts: ModelFacts, entry: Entry, attention: str, has_mask: bool | None) -> list[Way]:
    """Those that are right with every switch that is on, with the plain ones first."""
    found = []
    for ways in [entry.switches[name] for name in facts.switches if name in entry.switches] or [entry.ways]:
        if attention == ANY and has_mask is False:  # The caller has flash attention in mind.
            found.append({way for own in ways.values() for way in own})
        else:
            found.append(set(ways.get(attention, ways[ANY])))
    right = set.intersection(*found)
    if entry.window is not None and set(facts.layers) >= _ATTENTION_LAYERS > set(entry.layers):
        right -= {"mask"}  # It would give every layer the window.
    return [way for way in PLAIN_WAYS + MASK_WAYS if way in right]


@functools.lru_cache(maxsize=16)
def _probed(model: KnownModel, packing: Packing, allowed: tuple[Way, ...], may_move: bool) -> Packing:
    assert model.facts
    live = model.live() if model.live else None
    if live is None:
        cause = f"it is not known how to keep packed examples apart in this {model.facts.type} model"
        remedy = "Give the model itself as model=, so that it is tried, or say how with packing=. Or don't pack."
        raise DataError(cause + _source(model), remedy)
    probe = Probe(live)
    offsets = first_positions(packing, model.facts) if may_move else [packing.position_offset]
    for is_causal, offset, way in itertools.product((packing.is_causal, not packing.is_causal), offsets, allowed):
        candidate = dataclasses.replace(packing, way=way, is_causal=is_causal, position_offset=offset)
        if probe.packed(candidate).is_right:
            return candidate
    cause = f"no inputs that were tried keep packed examples apart in this {model.facts.type} model (model=)"
    raise DataError(cause, unpacked_remedy(probe.padded(model.facts.pad_id or 0).is_right))


def _refusal(model: KnownModel, entry: Entry, settings: Settings, has_mask: bool | None) -> DataError:
    facts = model.facts
    assert facts
    remedies = [unpacked_remedy(entry.can_pad)]
    others = [name for name in entry.ways if name != ANY and _listed_ways(facts, entry, name, has_mask)]
    if settings.mask_4d is not None and _listed_ways(facts, entry, model.attention, None):
        remedies = ["Leave out mask_4d."]
    elif others:
        remedies.append(f"Or give, as model=, one that is loaded with attn_implementation={others[0]!r}.")
    cause = f"this {facts.type} model would give these batches' examples other outputs than they get alone"
    return DataError(cause + _source(model), " ".join([*remedies, "To train another model, name it with model=."]))


def _source(model: KnownModel) -> str:
    return "" if model.is_given else " (the store's tokenizer came with it)"
