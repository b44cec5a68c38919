"""The files that `export`, `score` and `dump` write."""

import os
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ctxunits.schemas.errors import InputError


def output_file(out: str | os.PathLike[str]) -> Path:
    """Returns the path, with its folder made, once sure before long work that it is writable."""
    out = Path(out)
    if out.is_dir():
        raise InputError(f"{out}: it is a folder; name the file to write")
    if out.parts[0].endswith(":"):
        raise InputError(f"{out}: it is a URL; name a local file")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise InputError(f"{out}: cannot be written: {error.strerror}") from None
    return out


def write_tables(tables: Iterable[pa.Table], out: Path) -> int:
    """Writes the tables as one Parquet file, whole or not at all, and returns its rows."""
    rows = 0
    try:
        with tempfile.TemporaryDirectory(prefix=".", dir=out.parent) as scratch:
            draft = Path(scratch, out.name)
            with ExitStack() as stack:
                sink, writer = stack.enter_context(draft.open("wb")), None
                for table in tables:
                    writer = writer or stack.enter_context(
                        pq.ParquetWriter(sink, table.schema, compression="zstd")
                    )
                    writer.write_table(table)
                    rows += len(table)
            if not rows:
                raise InputError(f"{out}: not written, as there is no request")
            draft.replace(out)
    except OSError as error:
        raise InputError(f"{out}: cannot be written: {error.strerror or error}") from None
    return rows
