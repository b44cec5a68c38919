"""The names that the lake gives its files. Whatever else its folder holds is never touched.

units/                  the Delta table
records/DAY.json        how the day's units in that table were built
stopped/DAY.json        a later attempt that was stopped
days/, shards/          pointers and shard sets
rejected/, counts/      rows set aside, and item statistics, by day
links/                  which device became which user's, by day
snapshots/              copies of item and user tables
reports/                the quality pages
"""

import re
from datetime import date

CHECKED = "checked.json"
"""Lists the damaged files, and those that nothing else names. It dates the last check."""
FORGOTTEN = "forgotten.json"
INVENTORY = "inventory.json"
TABLES = "tables.json"
DOCUMENTS = (CHECKED, FORGOTTEN, INVENTORY, TABLES)

UNITS, LOG = "units", "units/_delta_log"
COMMITTED, STOPPED = "records", "stopped"
FOLDERS = (
    UNITS,
    COMMITTED,
    STOPPED,
    "days",
    "shards",
    "rejected",
    "counts",
    "links",
    "snapshots",
    "reports",
)

WITH_CHECKSUMS = ".sums.parquet"
"""Ends the name of a data file. Those of format 1 have no checksums, and end in `.parquet`."""

_DAY, _UNIQUE = r"\d{4}-\d\d-\d\d", "[0-9a-f]{32}"
DATA = re.compile(
    rf"(units/day={_DAY}|(counts|rejected|links)/({_DAY}|undated|tables)|snapshots)"
    rf"/{_UNIQUE}(\.sums)?\.parquet"
)
OF_SET = re.compile(
    rf"shards/(\d{{8}}T\d{{6}}-[0-9a-f]{{12}})/({_UNIQUE}\.tar|manifest\.json|replaced)"
)
OF_DAY = re.compile(rf"({COMMITTED}|{STOPPED}|days)/({_DAY})\.json")
DELTA_LOG = re.compile(r"units/_delta_log/(\d{20}\.[\w.-]+|_last_checkpoint)")
HALF_WRITTEN = re.compile(rf"(.*/)?\.{_UNIQUE}\.partial")
_OTHER = re.compile(rf"reports/({_DAY}|index)\.html|locks/\d{{12}}")


def is_own(path: str) -> bool:
    """Whether the lake could have given a file this name."""
    patterns = (DATA, OF_SET, OF_DAY, DELTA_LOG, HALF_WRITTEN, _OTHER)
    return path in DOCUMENTS or any(pattern.fullmatch(path) for pattern in patterns)


def day_path(folder: str, day: date) -> str:
    return f"{folder}/{day}.json"


def page_path(name: date | str) -> str:
    return f"reports/{name}.html"


def manifest_path(shard_set: str) -> str:
    return f"shards/{shard_set}/manifest.json"
