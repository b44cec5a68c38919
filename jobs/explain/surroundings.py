"""Gathers the rows that bear on a request, through a build's own shuffles."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date

import polars as pl

from ctxunits.jobs.steps.read_logs import Logs
from ctxunits.jobs.steps.sizing import choose_unit_buckets
from ctxunits.jobs.steps.units import with_users_settled
from ctxunits.pipelines.stages.rows import PARTS, Rows
from ctxunits.pipelines.stages.spool import spooled, unspooled


def rows_around(logs: Logs, request: str, named: pl.DataFrame, days: list[date]) -> Rows:
    """Returns all the rows near these days of each user that has to do with the request.

    `named` are the canonical rows that name it. The rows of a device and of the user who logged in
    on it come together, so some may be there twice: as they are, and as lent.
    """
    work, index, records = logs.work, logs.index, logs.work.contents.records
    # No record has the links of an earlier file that was never read.
    earlier = [day for _, day in index.named if day and day < min(days) and work.config.has_links]
    unread = index.unread([*earlier, *days])
    logs.scan([scan for scan in unread if not work.config.sources[scan.source].is_table])
    if (rows := logs.rows_near(days)) is None:
        return Rows()
    buckets = choose_unit_buckets(rows.size, len(days), work.engine)
    ids = (named[key].drop_nulls().unique().to_list() for key in ("user_id", "item_id"))
    task = _Gather(request, *ids)
    found = with_users_settled(work, index, rows, records.links(max(days)), days, buckets)
    return Rows.concat(found.reduce(buckets, task))


@dataclass(frozen=True)
class _Gather:
    request: str
    users: Sequence[str]
    items: Sequence[str]

    def __call__(self, _: int, pieces: Iterable[Rows]) -> Rows:
        is_near = pl.col("user_id").is_in(self.users) & pl.col("item_id").is_in(self.items)
        is_wanted = (pl.col("request_id") == self.request) | is_near
        with spooled(pieces) as rows:
            keys = pl.concat(f.filter(is_wanted)["user_hash"] for p in PARTS for f in rows[p])
            is_theirs = pl.col("user_hash").is_in(keys.unique().implode())
            return Rows.concat(
                Rows(**{part: piece.parts[part].filter(is_theirs) for part in PARTS})
                for piece in unspooled(rows)
            )
