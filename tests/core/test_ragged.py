import numpy as np
import pytest

from tokenway.core.ragged import Ragged


@pytest.mark.parametrize("longest", [5, 5000])
@pytest.mark.parametrize(("prefix", "suffix"), [([7, 8], []), ([], [9]), ([-100], [9, 9])])
def test_short_and_long_rows_are_wrapped_alike(longest, prefix, suffix):
    rows = [list(range(length)) for length in (0, longest, 1, 0, longest - 1)]
    wrapped = Ragged.from_rows(rows, np.int32).wrap(prefix, suffix)
    assert wrapped.tolist() == [[*prefix, *row, *suffix] for row in rows]
    assert wrapped.values.dtype == np.int32
