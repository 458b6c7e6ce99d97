"""What the kernels load and store, counted in Triton's interpreter."""

import collections
import contextlib
from unittest import mock

import numpy as np
from triton.runtime.interpreter import interpreter_builder

from tokenway.sampling.backends.triton import backend
from tokenway.sampling.backends.triton.blocks import Scanned


class Traffic:
    """The loads of logits and of list entries by each program, and the bytes that all programs load and store."""

    def __init__(self):
        self.loads, self.bytes, self.launches = collections.Counter(), 0, []
        self._watched = []

    @property
    def most_loads(self):
        return max(self.loads.values())

    def note_launch(self, kernel, arguments):
        self.launches.append(kernel.fn.__name__)
        scans = [one for one in arguments if isinstance(one, Scanned)]
        self._watched = [one.untyped_storage() for scan in scans for one in (scan.logits, scan.token_list)]

    def note_access(self, pointers, mask, *, is_load):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        self.bytes += addresses.size * max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        if (
            is_load
            and addresses.size
            and any(0 <= int(addresses[0]) - s.data_ptr() < s.nbytes() for s in self._watched)
        ):
            self.loads[len(self.launches), interpreter_builder.grid_idx] += addresses.size


@contextlib.contextmanager
def counting():
    traffic = Traffic()
    launch, load, store = (
        backend.launch,
        interpreter_builder.create_masked_load,
        interpreter_builder.create_masked_store,
    )

    def launching(kernel, beside, grid, warps, *arguments):
        traffic.note_launch(kernel, arguments)
        launch(kernel, beside, grid, warps, *arguments)

    def loading(pointers, mask, *rest):
        traffic.note_access(pointers, mask, is_load=True)
        return load(pointers, mask, *rest)

    def storing(pointers, values, mask, *rest):
        traffic.note_access(pointers, mask, is_load=False)
        return store(pointers, values, mask, *rest)

    with (
        mock.patch.object(backend, "launch", launching),
        mock.patch.multiple(interpreter_builder, create_masked_load=loading, create_masked_store=storing),
    ):
        yield traffic
