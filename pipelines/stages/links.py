"""Links from devices to users, and whose each row is that names only its device.

A device is an anonymous id. A frame of links has `device`, the hash of the id that the device's own
units stand under; the `time` from which the link is known; and the `user_id`.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date

import polars as pl

from ctxunits.pipelines.shards.hashing import hash_id
from ctxunits.pipelines.stages.days import days_of
from ctxunits.pipelines.stages.rows import Rows, hashes_of, with_user_hash
from ctxunits.pipelines.stages.screening import drop_forgotten, drop_strays
from ctxunits.pipelines.stages.spool import spooled, unspooled
from ctxunits.schemas.config import Config
from ctxunits.schemas.tables import BY_DEVICE, LINKS

NO_LINKS = pl.DataFrame(schema=pl.Schema(LINKS))
FORGOTTEN_USER = " forgotten"
"""Stands in a link for any user who was forgotten. No logged id begins with a space."""

_EVER = -(2**62)


def runs_of(links: pl.DataFrame, *apart: pl.Expr) -> pl.DataFrame:
    """Returns the links in order, without those that only repeat their device's last.

    Of links at one time, the last by user counts. The first of each group `apart` always stays.
    """
    links = links.unique().sort("device", "time", "user_id")
    keys = (pl.col("device"), pl.col("user_id"), *apart)
    return links.filter(pl.any_horizontal(key.ne_missing(key.shift()) for key in keys))


def links_by_day(links: pl.DataFrame, timezone: str) -> pl.DataFrame:
    """Returns what the lake keeps of these links, with each one's `day`."""
    return runs_of(links.with_columns(days_of(links["time"], timezone)), pl.col("day"))


def first_links(links: pl.DataFrame) -> pl.DataFrame:
    """Returns each device's login: the link that ends the time in which its rows are its own."""
    ordered = links.sort("device", "time", "user_id", descending=[False, False, True])
    return ordered.unique("device", keep="first", maintain_order=True)


def without_forgotten(links: pl.DataFrame, user_hashes: Collection[int]) -> pl.DataFrame:
    """Returns the links with `FORGOTTEN_USER` in the place of each of these users."""
    is_theirs = pl.Series(hashes_of(links["user_id"])).is_in(list(user_hashes))
    return links.with_columns(
        user_id=pl.when(is_theirs).then(pl.lit(FORGOTTEN_USER)).otherwise("user_id")
    )


def with_stand_in(user_hashes: frozenset[int], config: Config) -> frozenset[int]:
    """Returns the hashes of forgotten users, with that of `FORGOTTEN_USER` if links can name it."""
    is_needed = user_hashes and config.has_links
    return user_hashes | {hash_id(FORGOTTEN_USER)} if is_needed else user_hashes


def with_owners(rows: pl.DataFrame, links: pl.DataFrame) -> pl.DataFrame:
    """Gives each row that names only its device to the user last linked to it before then."""
    if BY_DEVICE not in rows.columns:
        return rows
    asked = pl.DataFrame({"device": hashes_of(rows["user_id"]), "time": rows["time"]})
    asked = asked.with_row_index().filter(rows[BY_DEVICE]).drop_nulls().sort("time")
    found = asked.join_asof(
        links.sort("time", "user_id"),
        on="time",
        by="device",
        allow_exact_matches=False,
        check_sortedness=False,
    ).drop_nulls("user_id")
    places = pl.repeat(None, len(rows), dtype=pl.UInt32, eager=True)
    places.scatter(found["index"], pl.int_range(len(found), dtype=pl.UInt32, eager=True))
    owner = pl.coalesce(found["user_id"].gather(places), "user_id")
    return rows.with_columns(user_id=owner).drop(BY_DEVICE)


def as_links(part: pl.DataFrame) -> pl.DataFrame:
    """Returns the `links` of some `Rows` as a frame of links."""
    return part.select(device="user_hash", time="time", user_id="user_id")


@dataclass(frozen=True)
class AssignOwners:
    """The stage that settles whose the rows of a bucket's devices are.

    Among the `links` that it gives back, the `first` are the logins of devices that still have rows
    of their own here, and the others are for the lake to keep.
    """

    config: Config
    stored: Callable[[pl.Series], pl.DataFrame] | None = None
    """Gives these devices' links from the days whose logs are not read."""
    strays: Mapping[int, Collection[date]] | None = None
    forgotten: frozenset[int] = frozenset()

    def __call__(self, pieces: Iterable[Rows]) -> Iterator[Rows]:
        zone = self.config.timezone
        with spooled(pieces) as rows:
            believed = (drop_strays(Rows(links=f), self.strays or {}, zone) for f in rows["links"])
            logged = pl.concat(as_links(piece.links) for piece in believed)
            logged = links_by_day(without_forgotten(logged, self.forgotten), zone).drop("day")
            marked = (f for spool in rows.values() for f in spool if BY_DEVICE in f.columns)
            keys = (f["user_hash"].filter(f[BY_DEVICE]).unique() for f in marked)
            devices = pl.concat([NO_LINKS["device"], *keys]).unique()
            stored = self.stored(devices) if self.stored else NO_LINKS
            links = pl.concat([logged, without_forgotten(stored, self.forgotten)])
            links = links.filter(pl.col("device").is_in(devices.implode()))
            # What a device did before its login is forgotten with that user.
            is_gone = pl.col("user_id") == FORGOTTEN_USER
            logins = first_links(links)
            gone = logins.filter(is_gone).with_columns(time=pl.lit(_EVER, pl.Int64))
            links = runs_of(pl.concat([links, gone]))

            kept = [
                logged.with_columns(first=False),
                logins.filter(~is_gone).with_columns(first=True),
            ]
            rows["links"] = rows["links"].like(Rows.of_links(frame).links for frame in kept)
            for piece in unspooled(rows):
                owned = keyed_by_owners(piece, links)
                yield drop_forgotten(owned, self.forgotten, ("actions", "events"))


def keyed_by_owners(rows: Rows, links: pl.DataFrame) -> Rows:
    return Rows(**{name: _owned(name, part, links) for name, part in rows.parts.items()})


def _owned(part: str, rows: pl.DataFrame, links: pl.DataFrame) -> pl.DataFrame:
    if BY_DEVICE not in rows.columns:
        return rows
    if part == "listed":
        # A row that takes its time from its request takes its user from there too.
        is_open = pl.col(BY_DEVICE).fill_null(False) & pl.col("time").is_null()
        rows = rows.with_columns(pl.when(~is_open).then("user_id"))
    return with_user_hash(with_owners(rows, links))
