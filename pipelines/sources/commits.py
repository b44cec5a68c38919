"""Finds the files that lie in a folder but are not part of it, by their writer's own log."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from urllib.parse import unquote

from ctxunits.pipelines.shards.filesystem import Filesystem
from ctxunits.pipelines.sources.formats import READERS

_STREAM = "_spark_metadata"
_TABLE_LOGS = {one.log_folder: one for one in READERS.values() if one.log_folder}
_MARKED = re.compile(rf"(.*/(?:{'|'.join([*_TABLE_LOGS, _STREAM])}))/")
_BATCH = re.compile(r".*/(\d+)(\.compact)?")


def uncommitted(
    filesystem: Filesystem, files: list[str], base: str, below: Collection[str] | None
) -> set[str]:
    """Returns those of the files that a Spark stream wrote and did not commit.

    Raises ValueError for a file inside a table. `below` is all that lies under `base`, if that
    has been listed.
    """
    holders = defaultdict(list)
    for name in files:
        for folder in _folders_above(name):
            holders[folder].append(name)
    logs = {found[1] for found in map(_MARKED.match, below or ()) if found}

    def has_log(folder: str, log: str) -> bool:
        if below is not None and len(folder) >= len(base):
            return f"{folder}/{log}" in logs
        return filesystem.look_for(f"{folder}/{log}") is not None

    left_out = set()
    for folder, names in holders.items():
        for log, reader in _TABLE_LOGS.items():
            if (
                any(name.endswith(".parquet") for name in names)
                and has_log(folder, log)
                and any(map(reader.is_log, filesystem.files_in(f"{folder}/{log}")))
            ):
                raise ValueError(
                    f"it reaches into the {reader.title} table {folder}, whose files hold deleted "
                    "rows too; name the table's folder, and choose rows with `where`"
                )
        if has_log(folder, _STREAM):
            committed = _committed(filesystem, f"{folder}/{_STREAM}")
            # The log names each file by a URL, which the folder may since have been copied from.
            depths = {name[len(folder) :].count("/") for name in names}
            tails = {"/".join(path.split("/")[-depth:]) for path in committed for depth in depths}
            left_out |= {name for name in names if name[len(folder) + 1 :] not in tails}
    return left_out


def _folders_above(name: str) -> Iterator[str]:
    while name := name.rpartition("/")[0]:
        yield name


def _committed(filesystem: Filesystem, log: str) -> set[str]:
    """Returns the files in a stream's log: its last compacted batch, and the batches after that."""
    batches = sorted(
        filter(None, map(_BATCH.fullmatch, filesystem.find(log))), key=lambda found: int(found[1])
    )
    start = max((at for at, batch in enumerate(batches) if batch[2]), default=0)
    actions = {}
    for batch in batches[start:]:
        try:
            lines = filesystem.read(batch[0]).splitlines()[1:]  # The first is the version.
            for entry in map(json.loads, filter(None, lines)):
                actions[unquote(entry["path"])] = entry.get("action")
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{batch[0]} is not the log of a Spark stream") from None
    return {path for path, action in actions.items() if action != "delete"}
