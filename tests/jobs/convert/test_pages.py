import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokenway.core.errors import DataError
from tokenway.core.ragged import Ragged
from tokenway.jobs.convert.pages import Column, write_numbers

LENGTHS = {
    "single values": [1] * 9,
    "empty lists": [0, 3, 0, 0, 1, 700, 0],
    "nothing but empty lists": [0, 0],
    "each size of varint": [2, 63, 64, 65, 66, 8191, 8192, 8193, 8194, 2**20 + 1],
}


def written(path, columns, chunks, metadata):
    with path.open("wb") as file:
        write_numbers(file, columns, chunks, metadata)
    return pq.read_table(path)


@pytest.mark.parametrize("lengths", LENGTHS.values(), ids=LENGTHS)
@pytest.mark.parametrize(
    ("own", "stored"),
    [("uint16", "int32"), ("uint16", "int64"), ("int8", "int32"), ("int64",) * 2, ("float32",) * 2, ("float64",) * 2],
)
def test_a_file_reads_back_as_arrows_own_does(tmp_path, lengths, own, stored):
    values = np.random.default_rng(0).integers(-100, 100, sum(lengths)).astype(own)
    lists = Ragged.from_lengths(values, lengths)
    numbers = Ragged(np.arange(len(lists)).astype(own), np.arange(len(lists) + 1))
    columns = [Column("ids", np.dtype(stored), True), Column("größe", np.dtype(stored), False)]
    table = written(tmp_path / "own", columns, [{"ids": lists, "größe": numbers}] * 2, {"é": "ü" * 200})

    ids = pa.ListArray.from_arrays(lists.offsets.astype(np.int32), values.astype(stored))
    pq.write_table(
        pa.concat_tables([pa.table({"ids": ids, "größe": numbers.values.astype(stored)})] * 2), tmp_path / "a"
    )
    assert table.equals(pq.read_table(tmp_path / "a"))
    assert pq.ParquetFile(tmp_path / "own").schema.equals(pq.ParquetFile(tmp_path / "a").schema)
    assert table.schema.metadata == {"é".encode(): "ü".encode() * 200}


@pytest.mark.parametrize("count", [14, 15, 16, 130])
def test_many_columns_and_row_groups(tmp_path, count):
    columns = [Column(f"c{number}", np.dtype("int32"), True) for number in range(min(count, 16))]
    chunks = [{column.name: Ragged.from_rows([[n], [0] * 9], np.uint16) for column in columns} for n in range(count)]
    expected = [row for n in range(count) for row in ([n], [0] * 9)]
    assert written(tmp_path / "own", columns, chunks, {}).to_pydict() == {column.name: expected for column in columns}


def test_ids_of_16_bits_take_little_more_than_two_bytes(tmp_path):
    ids = Ragged.from_lengths(np.random.default_rng(0).integers(0, 2**16, 2_000_000, np.uint16), [1000] * 2000)
    written(tmp_path / "own", [Column("ids", np.dtype("int32"), True)], [{"ids": ids}], {})
    assert (tmp_path / "own").stat().st_size < 1.1 * ids.values.nbytes


def test_a_value_that_does_not_fit_is_refused(tmp_path):
    with pytest.raises(DataError, match="does not fit int32"):
        written(
            tmp_path / "own", [Column("ids", np.dtype("int32"), True)], [{"ids": Ragged.from_rows([[2**31]], "i8")}], {}
        )
