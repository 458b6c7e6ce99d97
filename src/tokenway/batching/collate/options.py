"""The collator's options: as a caller gives them, and checked."""

from __future__ import annotations

import dataclasses
import numbers
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, Protocol, TypeAlias, TypedDict, get_args

from tokenway.core.errors import DataError, brief, check_choice, check_int, check_options
from tokenway.rows.kinds import KindName
from tokenway.rows.overflow import RULES, Rule
from tokenway.rows.reading.settle import Alignments

if TYPE_CHECKING:
    from torch import nn

LayoutName = Literal["padded", "flat", "megatron"]
Way = Literal["positions", "seq_idx", "axes", "axes+seq_idx", "mask", "layer_masks", "mask+seq_idx"]


class ModelConfig(Protocol):
    """A config of transformers."""

    @property
    def model_type(self) -> str: ...


ModelSource: TypeAlias = "nn.Module | ModelConfig | Mapping[str, object] | str | os.PathLike[str]"


class ShapeOptions(TypedDict, total=False):
    """What shapes a batch. None means the default.

    Attributes:
        kind: of a list's rows, if their fields don't settle it: `stepwise` looks like `tagging`, and `sentences` like
            `text` or `prefix_lm`.
        extras: fields to keep from the model. One with a value for each token stays beside its tokens.
        align: for a per-token field, `input` if it describes the token that is read, so that it never shifts, or
            `target` if it shifts with the labels. `list` says that a list's field is not per-token.
        padding_side: `left` also gives `position_ids`, since a model would count from the padding.
        pad_to_multiple_of: round the width up to a multiple of this.
        length: every row is this wide. A flat batch has this much for each row.
        buckets: the width is the least of these that holds the longest row.
        overflow: the rule for a row over `length` or the largest bucket.
        total_length: the fixed width of a flat batch.
        max_sequences: repeat the last boundary until there are this many sequences, so that their shape is fixed too.
        packing: what to send with packs, whatever the model. `positions` restart and come with their boundaries,
            `seq_idx` adds each token's sequence, and `axes` gives positions as `[4, B, L]`. `mask` is one 4-D mask,
            and `layer_masks` a dict with one for full attention and one for the sliding window.
        mask_4d: give `attention_mask` as `[B, 1, L, L]`. By default only for packs that need it.
        position_offset: the first position. By default the model's: RoBERTa's is its pad id plus one.
        packed: in the `megatron` layout, give one line and its `cu_seqlens`. By default only for packs.
        cp_size, cp_rank: in the `megatron` layout, give this context-parallel rank's slice.
        completion_mask: give trl's `completion_mask` in place of `labels`.
        dense_spans: give spans as float32 `labels`, `[B, types, L, L]`. `span_types` is by default the store's count.
        group_size: give FlagEmbedding's `queries` and `passages`, with this many passages for each query: its
            positive, and negatives that are drawn by `seed`.
        num_choices: every row has this many choices, with copies for those that it lacks. By default the batch's most.
        mlm_probability: mask this share of the tokens, by `seed`. `mask_id` and `vocab_size` are by default the
            store's.
        special_ids: the tokens that are never masked, by default the store's. `truncate` keeps them in a list's rows.
        pad_values: for the other fields, by name; by default 0.
    """

    kind: KindName | None
    extras: Collection[str]
    align: Alignments | None
    padding_side: Literal["right", "left"] | None
    pad_to_multiple_of: int | None
    length: int | None
    buckets: Sequence[int] | None
    overflow: Rule | None
    total_length: int | None
    max_sequences: int | None
    packing: Way | None
    mask_4d: bool | None
    position_offset: int | None
    packed: bool | None
    cp_size: int | None
    cp_rank: int | None
    completion_mask: bool | None
    dense_spans: bool | None
    span_types: int | None
    group_size: int | None
    num_choices: int | None
    mlm_probability: float | None
    mask_id: int | None
    vocab_size: int | None
    special_ids: Sequence[int] | None
    pad_values: Mapping[str, float] | None


class BatchOptions(ShapeOptions, total=False):
    """What `collate` and `Loader` both take: `ShapeOptions`, and the model.

    Attributes:
        model: the model that the batches are for, its config, or its name or folder. Packs get what it needs to keep
            their examples apart, or are refused. By default the model that the store's tokenizer came with.
    """

    model: ModelSource | None


class CollateOptions(BatchOptions, total=False):
    """`BatchOptions`, and what a loader would know by itself.

    Attributes:
        seed: of masking, and of drawing negatives.
        position: the first row's place in the run, which also seeds those. By default all the batch's ids do.
    """

    seed: int | None
    position: int | None


_RANGES = {
    **dict.fromkeys(("pad_id", "seed", "position_offset", "cp_rank"), (0, 2**63 - 1)),
    **dict.fromkeys(("pad_to_multiple_of", "length", "total_length", "max_sequences"), (1, 2**31 - 1)),
    **dict.fromkeys(("cp_size", "span_types", "num_choices"), (1, 2**31 - 1)),
    "group_size": (2, 2**31 - 1),
}
_LAYOUTS_OF = {
    "total_length": ("flat", "megatron"),
    "packed": ("megatron",),
    "cp_size": ("megatron",),
    "padding_side": ("padded",),
    "completion_mask": ("padded", "flat"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The options that shape a batch, with their defaults."""

    layout: str | None = None
    pad_id: int | None = None
    padding_side: str = "right"
    pad_to_multiple_of: int = 1
    length: int | None = None
    buckets: Sequence[int] = ()
    overflow: str = "error"
    total_length: int | None = None
    max_sequences: int | None = None
    model: object = None
    packing: Way | None = None
    mask_4d: bool | None = None
    position_offset: int | None = None
    packed: bool | None = None
    cp_size: int = 1
    cp_rank: int = 0
    completion_mask: bool = False
    dense_spans: bool = False
    span_types: int | None = None
    group_size: int | None = None
    num_choices: int | None = None
    mlm_probability: float = 0.0
    mask_id: int | None = None
    vocab_size: int | None = None
    special_ids: Sequence[int] | None = None
    seed: int = 0
    pad_values: Mapping[str, float] = dataclasses.field(default_factory=dict)
    return_tensors: str = "np"

    @classmethod
    def checked(cls, given: Mapping[str, object], default_layout: str) -> Settings:
        """None means the default."""
        check_options(given, SETTINGS)
        values = {"layout": default_layout} | {name: value for name, value in given.items() if value is not None}
        for name in values.keys() & _RANGES.keys():
            values[name] = check_int(name, values[name], *_RANGES[name])
        if not isinstance(buckets := values.get("buckets", ()), Iterable):
            raise DataError(f"buckets is {brief(buckets)}", "Give a list of whole numbers.")
        values["buckets"] = sorted(check_int("a bucket", width, 1, 2**31 - 1) for width in buckets)
        settings = cls(**values)  # type: ignore[arg-type]  # Checked just below.
        settings._check()
        return settings

    @property
    def widths(self) -> Sequence[int]:
        """The widths allowed, ascending; none if any is."""
        return [self.length] if self.length else self.buckets

    def _check(self) -> None:
        check_choice("layout", self.layout, get_args(LayoutName))
        check_choice("padding_side", self.padding_side, ("right", "left"))
        check_choice("overflow", self.overflow, RULES)
        check_choice("return_tensors", self.return_tensors, ("np", "pt"))
        if self.packing is not None:
            check_choice("packing", self.packing, get_args(Way))
            if self.mask_4d not in (None, "mask" in self.packing):
                raise DataError(f"packing={self.packing!r} contradicts mask_4d={self.mask_4d}", "Give one of them.")
        check_int("cp_rank", self.cp_rank, 0, self.cp_size - 1)
        if not isinstance(self.mlm_probability, numbers.Real) or not 0 <= self.mlm_probability <= 1:
            raise DataError(f"mlm_probability is {brief(self.mlm_probability)}", "Give a number from 0 to 1.")
        pads = self.pad_values
        if not isinstance(pads, Mapping) or not all(hasattr(value, "__float__") for value in pads.values()):
            raise DataError(f"pad_values is {brief(pads)}", "Give a dict from fields to numbers.")
        if self.length and self.buckets:
            raise DataError("both length and buckets are given", "Give one of them.")
        for name, layouts in _LAYOUTS_OF.items():
            if self.layout not in layouts and getattr(self, name) != getattr(Settings, name):
                raise DataError(f"the {self.layout} layout has no use for {name}", f"Use layout={layouts[0]!r}.")


SETTINGS = tuple(field.name for field in dataclasses.fields(Settings))
