"""The serialized examples of a TFDS split, read from its files without TensorFlow."""

import importlib.util
import itertools
import struct
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING

import google_crc32c
import pyarrow.parquet as pq

from labeldp_jax.errors import DataError

if TYPE_CHECKING:
    from tensorflow_datasets.core import DatasetInfo

_CHECKSUM = struct.Struct("<I")
_LENGTH = struct.Struct("<Q")
_PARQUET_BATCH = 256  # Rows.


def _checked(file: IO[bytes], size: int) -> bytes:
    """Reads `size` bytes of a TFRecord file, and verifies the masked CRC-32C behind them."""
    content, stored = file.read(size), file.read(_CHECKSUM.size)
    crc = google_crc32c.value(content)
    masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32
    if stored != _CHECKSUM.pack(masked):
        raise ValueError("a record is cut off or fails its checksum")
    return content


def _tfrecords(file: IO[bytes]) -> Iterator[bytes]:
    """Yields a TFRecord file's records, and raises if asked for more than it has."""
    while True:
        (size,) = _LENGTH.unpack(_checked(file, _LENGTH.size))
        yield _checked(file, size)


def _parquet_records(file: IO[bytes]) -> Iterator[bytes]:
    """Yields a Parquet file's records. TFDS's own reader of them ignores a split's slice."""
    for batch in pq.ParquetFile(file).iter_batches(_PARQUET_BATCH):
        yield from batch.column(0).to_pylist()


_READERS = {"tfrecord": _tfrecords, "parquet": _parquet_records}


def _array_records(info: "DatasetInfo", split: str) -> Iterator[bytes]:
    from tensorflow_datasets.core.data_sources import array_record

    if importlib.util.find_spec("array_record") is None:
        raise DataError(
            f"tfds:{info.name} is in the format array_record, and the package of that name "
            "is not installed; TFDS brings it only on Linux. Install it, or prepare the data "
            "set in another TFDS_DATA_DIR with the file format tfrecord or parquet."
        )
    source = array_record.ArrayRecordDataSource(info, split).data_source
    return (source[row] for row in range(len(source)))


def read(info: "DatasetInfo", split: str) -> Iterator[bytes]:
    """Yields the examples of a split such as "train[:10%]", in the order of their files."""
    import tensorflow_datasets as tfds

    file_format = info.file_format.value if info.file_format else "tfrecord"
    if file_format == "array_record":
        yield from _array_records(info, split)
        return
    if file_format not in _READERS:
        raise DataError(
            f"tfds:{info.name} is in the format {file_format}, which only TensorFlow reads. "
            "Prepare it in another TFDS_DATA_DIR with the file format tfrecord."
        )
    for part in info.splits[split].file_instructions:
        with tfds.core.Path(part.filename).open("rb") as file:
            records = _READERS[file_format](file)
            yield from itertools.islice(records, part.skip, part.skip + part.take)
