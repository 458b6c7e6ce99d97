"""One rank's slice of the vocabulary, and its exchanges with the other ranks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tokenway.core.errors import DataError, check_int, import_extra, strict_options
from tokenway.sampling.arrays import MAX_VOCABULARY, Tensorlike, is_tensor, namespace

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup


def refuse_rare_cuts(has_rare_cuts: bool) -> None:
    if has_rare_cuts:
        cause = "a shard can't apply top_n_sigma, typical_p, epsilon_cutoff, eta_cutoff or XTC"
        raise DataError(cause, "Leave them out, or gather the logits and call without the shard.")


class VocabShard:
    """Lets `sample` and `Sampler` draw from logits whose vocabulary is split over ranks.

    It describes this rank's columns of the logits. Every rank of the group builds one, together.

    The slices follow one another in rank order. Every rank then gets the token that one device would draw from the
    whole row, with the seeds of the group's first rank, and sends data whose size doesn't depend on the vocabulary's.

    Args:
        width: the number of columns that this rank holds, with any padding. Ranks may differ.
        vocab_size: the number of real tokens. Columns past it are padding, and may hold anything. By default, none is.
        group: a torch.distributed process group; by default, the world.

    Attributes:
        start: the token id of this rank's first column.
    """

    @strict_options
    def __init__(self, width: int, *, vocab_size: int | None = None, group: ProcessGroup | None = None) -> None:
        distributed = import_extra("torch", "torch", "VocabShard").distributed
        if not distributed.is_available() or not distributed.is_initialized():
            raise DataError("there is no process group", "Call torch.distributed.init_process_group first.")
        if (rank := distributed.get_rank(group)) < 0:
            raise DataError("this process is not in the group", "Give the group that shares this rank's vocabulary.")
        # Exchanged before they are checked, so that all ranks raise and none is left waiting.
        given: list[tuple[object, object]] = [(None, None)] * distributed.get_world_size(group)
        distributed.all_gather_object(given, (width, vocab_size), group)
        widths = [check_int(f"the width on rank {number}", pair[0], 1) for number, pair in enumerate(given)]
        total = check_int("the sum of the widths", sum(widths), 1, MAX_VOCABULARY)
        if any(pair[1] != vocab_size for pair in given):
            raise DataError(f"the ranks' vocab_size are {[pair[1] for pair in given]}", "Give the same on every rank.")
        self.vocab_size = total if vocab_size is None else check_int("vocab_size", vocab_size, 1, total)
        self.start, self.width = sum(widths[:rank]), widths[rank]
        self._group, self._ranks = group, len(widths)

    def checked_size(self, logits: Tensorlike) -> int:
        """The size of the vocabulary that these logits are a slice of."""
        if not is_tensor(logits) or logits.shape[1] != self.width:
            cause = f"logits is a {type(logits).__name__} of shape {tuple(logits.shape)}"
            raise DataError(cause, f"Give a torch tensor with this rank's {self.width} columns.")
        return self.vocab_size

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """Over the ranks, in place."""
        namespace(values).distributed.all_reduce(values, group=self._group)
        return values

    def gather(self, values: torch.Tensor) -> torch.Tensor:
        """Every rank's `[B, n]`, as `[B, ranks, n]`."""
        parts = [values.new_empty(values.shape) for _ in range(self._ranks)]
        namespace(values).distributed.all_gather(parts, values.contiguous(), self._group)
        return namespace(values).stack(parts, 1)

    def __deepcopy__(self, memo: object) -> VocabShard:
        return self  # It never changes, and a process group can't be copied.
