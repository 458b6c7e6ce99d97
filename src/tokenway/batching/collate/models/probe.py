"""Trying packed batches on a model. The table of types, `check_isolation` and types outside the table all use this."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tokenway.batching.collate.layout import Layout
from tokenway.batching.collate.models.packing import Packing
from tokenway.batching.collate.options import Settings
from tokenway.core.errors import DataError, brief, import_extra
from tokenway.core.ragged import Array
from tokenway.rows.batch import Batch
from tokenway.rows.model import settings_of

if TYPE_CHECKING:
    from torch import Tensor, nn

# Settings that count tokens, and make a model treat the tokens beyond that count differently.
REACHES = re.compile(r"(?<!max_)window|local_attention|chunk_(size|length)|index_topk$|indexer_budget|floor")
_OUTPUTS_KEPT = 256  # Of each token's logits. A leak moves them all.
_LEAST_LEAK, _LEAST_DRIFT = 1e-5, 2e-4


class Verdict(NamedTuple):
    """What one batch showed. Both figures are shares of the largest output, and NaN if the model raised `error`.

    Attributes:
        leak: the most that a sequence's outputs moved when the other sequences were changed.
        drift: the most that any sequence's outputs differ from those that it gets alone.
        rounding: the relative precision of the model's arithmetic.
    """

    leak: float
    drift: float
    rounding: float = 0.0
    error: str = ""

    @property
    def is_apart(self) -> bool:
        # Batches of one shape round alike, so this test can be far stricter than that of the drift.
        return self.leak <= max(2 * self.rounding, _LEAST_LEAK)

    @property
    def is_right(self) -> bool:
        return self.is_apart and self.drift <= max(16 * self.rounding, _LEAST_DRIFT)


class Probe:
    """Three random examples, one of them longer than any window of the model's, and their outputs alone.

    The model's weights and training mode are left as they were. No example is longer than `longest`.
    """

    def __init__(self, model: nn.Module, longest: int | None = None) -> None:
        self._torch = torch = import_extra("torch", "torch", "Probing a model")
        if not isinstance(model, torch.nn.Module) or (weight := next(model.parameters(), None)) is None:
            raise DataError(f"model is {brief(model)}", "Give a torch model that takes input_ids and returns logits.")
        self._model, self._device = model, weight.device
        outer = settings_of(config_of(model))
        config = settings_of(outer.get("text_config")) or outer
        tables = [module.num_embeddings for module in model.modules() if isinstance(module, torch.nn.Embedding)]
        vocabulary = config.get("vocab_size")
        ids = ordinary_ids(vocabulary if isinstance(vocabulary, int) else next(iter(tables), 16), {**outer, **config})
        lengths = np.minimum([9, _reach(config) + 11, 8], longest or 2**31)
        random = np.random.RandomState(0)
        self.examples = [random.choice(ids, length) for length in lengths]
        if isinstance(mask_id := config.get("mask_token_id"), int):  # ESM scales a line by its share of these.
            self.examples[0][0] = mask_id
        self._changed = [random.choice(ids, lengths[0]), self.examples[1], random.choice(ids, lengths[2])]
        # An accelerator may multiply float32 with float16's precision.
        self._rounding = 0.0 if self._device.type == "cpu" else torch.finfo(torch.float16).eps
        try:
            with self._measuring_precision():
                self.alone = [self.outputs(Batch(input_ids=example[None])) for example in self.examples]
        except Exception as error:
            cause = f"the model can't be run on one example, to try packs on it ({type(error).__name__}: {error})"
            raise DataError(cause, "Give one that is on its device, and takes input_ids alone.") from error

    def packed(self, packing: Packing, *, is_flat: bool = True) -> Verdict:
        """Tries the examples and some padding: in one line, or in two."""
        layout = Layout(Settings(layout="flat" if is_flat else "padded", pad_to_multiple_of=4), has_packs=True)
        layout.position_offset = packing.position_offset
        placement = layout.place(np.array([len(example) for example in self.examples]), np.array([0, 2, 3]))
        batches = []
        for examples in (self.examples, self._changed):
            ids, positions = np.full((2, *placement.shape), examples[1][0])
            for start, example in zip(placement.starts, examples, strict=True):
                ids.flat[start : start + len(example)] = example
            layout.write_positions(placement, positions.reshape(-1))
            batch: Batch = Batch(input_ids=ids, position_ids=positions)
            if packing.has_mask:
                packing.add_mask(batch, "attention_mask", placement)
            packing.add_boundaries(batch, layout, placement)
            batches.append(batch)
        return self.judge(batches, placement.starts.tolist())

    def padded(self, pad_id: int) -> Verdict:
        """Tries the examples in a line each, padded on the right."""
        lengths = np.array([len(example) for example in self.examples])
        width = int(lengths.max())
        is_real = np.arange(width) < lengths[:, None]
        ids = np.full(is_real.shape, pad_id)
        ids[is_real] = np.concatenate(self.examples)
        batch: Batch = Batch(input_ids=ids, attention_mask=is_real.astype(np.int64))
        return self.judge([batch], range(0, ids.size, width))

    def judge(self, batches: Sequence[Batch], starts: Sequence[int]) -> Verdict:
        """The first batch has `examples` at `starts`, in its lines laid end to end. The last keeps the middle one."""
        places = [slice(start, start + len(example)) for start, example in zip(starts, self.examples, strict=True)]
        try:
            outputs = [self.outputs(batch) for batch in batches]
            drifts = [(outputs[0][place] - alone).abs().max() for place, alone in zip(places, self.alone, strict=True)]
        except self._torch.OutOfMemoryError:
            raise
        except Exception as error:  # Models refuse inputs with errors of every class.
            return Verdict(np.nan, np.nan, error=f"{type(error).__name__}: {error}")
        scale = max(alone.abs().max() for alone in self.alone)
        leak = (outputs[0][places[1]] - outputs[-1][places[1]]).abs().max()
        return Verdict(float(leak / scale), float(self._torch.stack(drifts).max() / scale), self._rounding)

    def outputs(self, batch: Batch) -> Tensor:
        """`[tokens, n]`, in float32."""
        modes = {module: module.training for module in self._model.modules()}
        try:
            self._model.eval()
            with self._torch.no_grad():
                result = self._model(**batch.to(self._device))
        finally:
            for module, mode in modes.items():
                module.training = mode
        values = result if isinstance(result, self._torch.Tensor) else result[0]
        return values[..., :_OUTPUTS_KEPT].flatten(0, 1).to(self._torch.float32, copy=True)

    @contextlib.contextmanager
    def _measuring_precision(self) -> Iterator[None]:
        """The weights' dtype doesn't show it, since a trainer may have wrapped the model in autocast."""

        def note(module: nn.Module, inputs: object, output: object) -> None:
            if isinstance(output, self._torch.Tensor) and output.is_floating_point():
                self._rounding = max(self._rounding, self._torch.finfo(output.dtype).eps)

        with contextlib.ExitStack() as hooks:
            for module in self._model.modules():
                if next(module.children(), None) is None:
                    hooks.enter_context(module.register_forward_hook(note))
            yield


def config_of(model: nn.Module) -> object:
    """The config of a model, or of the one inside a wrapper. None if there is none."""
    configs = (vars(module).get("config") for module in model.modules())
    return next((config for config in configs if hasattr(config, "model_type")), None)


def ordinary_ids(vocabulary: int, config: Mapping[str, object]) -> Array:
    """Without those that stand for padding or a picture."""
    special = [value for name, value in config.items() if name.endswith(("_id", "_index")) and isinstance(value, int)]
    return np.setdiff1d(np.arange(min(vocabulary, 1000)), special)


def _reach(config: Mapping[str, object]) -> int:
    """The longest window that an example can outgrow."""
    limit = config.get("max_position_embeddings")
    most = limit - 32 if isinstance(limit, int) and limit > 0 else 2**31
    reaches = [value for name, value in config.items() if type(value) is int and REACHES.search(name)]
    return max((reach for reach in reaches if 0 < reach < most), default=0)
