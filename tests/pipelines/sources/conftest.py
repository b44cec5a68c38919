import csv
import gzip
import io
import json

import polars as pl
import pytest


@pytest.fixture
def write(tmp_path):
    """Writes text, bytes, a frame or a list of records, in the format that the name ends with."""

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".parquet") and not isinstance(content, bytes):
            pl.DataFrame(content, infer_schema_length=None).write_parquet(path)
            return path
        if isinstance(content, list) and ".csv" in name:
            text = io.StringIO()
            writer = csv.DictWriter(text, list(content[0]))
            writer.writeheader()
            writer.writerows(content)
            content = text.getvalue()
        elif isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        data = content.encode() if isinstance(content, str) else content
        path.write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return path

    return write
