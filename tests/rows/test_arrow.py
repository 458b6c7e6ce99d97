import subprocess
import sys

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokenway.core.errors import RowError
from tokenway.rows.arrow import depth_of, numbers_of, text_of, to_arrow

NESTED = [[[1, 2], [3, 4]], [], [[5, 6]], [[7, 8], [9, 10], [11, 12]]]


def sliced_and_chunked(values, arrow_type):
    whole = pa.array([values[-1], *values, values[0]], arrow_type)
    return [whole[1:-1], pa.chunked_array([whole[1:3], whole[:0], whole[3:-1]])]


@pytest.mark.parametrize("outer", [pa.list_, pa.large_list])
@pytest.mark.parametrize("inner", [pa.list_(pa.int16()), pa.list_(pa.int16(), 2)])
def test_nested_lists_go_flat_and_back(outer, inner):
    for column in sliced_and_chunked(NESTED, outer(inner)):
        field, rows = numbers_of(column, "a")
        assert (depth_of(column.type), field.dtype, field.align, field.shape) == (2, "int16", "list", (2,))
        assert rows.tolist() == [[1, 2, 3, 4], [], [5, 6], [7, 8, 9, 10, 11, 12]]
        assert to_arrow(field, rows).to_pylist() == NESTED


@pytest.mark.parametrize("arrow_type", [pa.string(), pa.large_string(), pa.dictionary(pa.int8(), pa.string())])
def test_text_goes_to_bytes_and_back(arrow_type):
    texts = ["é", "", "bc", "é"]
    for column in sliced_and_chunked(texts, arrow_type):
        assert to_arrow(*text_of(column, "a")).to_pylist() == texts


def test_booleans_halves_empty_lists_and_a_datasets_arrays():
    features = datasets.Features(a=datasets.Array2D((None, 2), "float32"))
    arrays = datasets.Dataset.from_dict({"a": [[[1, 2]], [[3, 4], [5, 6]]]}, features).data["a"]
    for column, dtype, expected in [
        (pa.array([[True, False], []]), "uint8", [[1, 0], []]),
        (pa.array(np.array([0.5, 2], np.float16)), "float32", [[0.5], [2]]),
        (pa.array([[], []]), "int64", [[], []]),
        (arrays, "float32", [[1, 2], [3, 4, 5, 6]]),
    ]:
        field, rows = numbers_of(column, "a")
        assert depth_of(column.type) is not None and (field.dtype, rows.tolist()) == (dtype, expected)
    assert depth_of(pa.list_(pa.string())) is None


@pytest.mark.parametrize(
    ("bad", "cause"), [(None, "null"), ([None], "null"), ([[1, None]], "null"), ([[1, 2], [3]], "inner list of 1")]
)
def test_a_null_or_an_uneven_list_names_its_row(bad, cause):
    with pytest.raises(RowError, match=f"item 2: a .*{cause}"):
        numbers_of(pa.array([*NESTED[:2], bad, *NESTED[2:]]), "a")


def test_a_tables_ids_are_prepared_without_importing_pandas_or_numba(tmp_path):
    pq.write_table(
        pa.table({"input_ids": [[5, 6, 7]], "completion_mask": [[False, True, True]]}), tmp_path / "a.parquet"
    )
    code = """import sys, tokenway as tw
store = tw.prepare("a.parquet", "store", sys.argv[1])
assert store[0]["labels"].tolist() == tw.Store.open("a.parquet")[0]["labels"].tolist() == [-100, 6, 7]
assert not {"pandas", "numba"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", code, "openai-community/gpt2"], cwd=tmp_path, check=True)
