"""Records from a Parquet file, through the optional pyarrow."""

from pathlib import Path
from typing import IO

from pocketmind.dataset.read.json_stream import Rows
from pocketmind.dataset.read.problems import MAX_RECORD_CHARS, too_large
from pocketmind.dataset.read.turns import without_nulls
from pocketmind.errors import InputError, import_extra


def read_parquet(path: Path, file: IO[bytes]) -> Rows:
    """Rows stand in for lines. Only a few are in memory at once, however large a row group is."""
    arrow = import_extra("pyarrow", f"Reading {path}")
    parquet = import_extra("pyarrow.parquet", f"Reading {path}")
    number = 0
    try:
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        for group in map(table.metadata.row_group, range(table.num_row_groups)):
            packed = sum(group.column(i).total_compressed_size for i in range(group.num_columns))
            # Its values cannot be measured before they are unpacked. Real text packs about threefold.
            if group.total_byte_size > 4 * MAX_RECORD_CHARS * (
                1 if group.total_byte_size > 100 * packed else group.num_rows
            ):
                yield 1, too_large(skippable=False)
        for batch in table.iter_batches(batch_size=64, use_threads=False):
            for row in batch.to_pylist():
                number += 1
                oversized = batch.nbytes > MAX_RECORD_CHARS and len(str(row)) > MAX_RECORD_CHARS
                yield number, too_large() if oversized else without_nulls(row)
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"{path}: this Parquet file is damaged or cut short, like an incomplete download "
            f"({str(error).strip()[:200]}). Download or copy it again."
        ) from error
