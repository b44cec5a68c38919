"""Reads one source the way a build does, and checks the ledger's balance each time."""

from dataclasses import dataclass

import polars as pl

from ctxunits.jobs.config import parse_config
from ctxunits.pipelines.sources import SourceReader, find_files, verify_columns

T = 1_772_359_200_000  # 2026-03-01T10:00:00Z
COLUMNS = {"request_id": "req", "user_id": "uid", "item_id": "sku", "time": "ts"}
ROW = {"req": "r1", "uid": "ann", "sku": "a", "ts": T}
FORMATS = ["log.parquet", "log.jsonl", "log.csv"]
NESTED = ["log.parquet", "log.jsonl"]


@dataclass
class Result:
    rows: pl.DataFrame
    rejected: pl.DataFrame
    filtered: list

    def __getitem__(self, column):
        return self.rows[column].to_list()

    @property
    def reasons(self):
        return sorted(self.rejected["reason"])


def config_of(path, top=None, **source):
    written = {"role": "exposures", "path": str(path), "columns": COLUMNS, **source}
    sources = {"log": written}
    if written["role"] != "exposures":
        # Every config needs exposures. These have yet to arrive.
        sources["shown"] = {"role": "exposures", "path": "/none/{day}.csv", "columns": COLUMNS}
    return parse_config({"sources": sources, **(top or {})})


def read(path, top=None, batch_values=2**20, **source):
    config = config_of(path, top, **source)
    verify_columns(config)
    reader = SourceReader(config, "log")
    batches = [m for file in find_files(config, "log") for m in reader.read(file, batch_values)]
    for mapped in batches:
        assert mapped.read == len(mapped.rows) + len(mapped.rejected) + len(mapped.filtered)
    return Result(
        pl.concat([mapped.rows for mapped in batches], how="diagonal"),
        pl.concat([mapped.rejected for mapped in batches]),
        [time for mapped in batches for time in mapped.filtered],
    )


def items(**features):
    return {"features": {"item": features}}
