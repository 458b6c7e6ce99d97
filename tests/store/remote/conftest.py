import pytest

from benchmarks.cold import write_documents


@pytest.fixture(scope="package")
def texts(tmp_path_factory):
    """Three shards of 360 KB, each of 22 pieces."""
    return write_documents(tmp_path_factory.mktemp("texts") / "store", shards=3, rows=300)


@pytest.fixture
def url(s3, texts):
    return s3.upload(texts.path, "texts")
