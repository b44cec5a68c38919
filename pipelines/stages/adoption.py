"""What a device did before its login, as the user who logged in comes to know it.

The device's units stay its own. Its rows are also lent to the user's bucket, where the user's
actions find them, and where the units of the last day become copies in the user's timeline. A lent
row has the user's `user_hash`, and beside it the `device`, its `login` time and the `heir`.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import numpy as np
import polars as pl
import polars.selectors as cs
import pyarrow as pa

from ctxunits.pipelines.stages.days import ADOPTION, longest_window, reach_back
from ctxunits.pipelines.stages.links import as_links
from ctxunits.pipelines.stages.matching import RIVAL, VIA, match_actions
from ctxunits.pipelines.stages.nesting import conform
from ctxunits.pipelines.stages.rows import OF_USERS, Rows, hashes_of, stack
from ctxunits.pipelines.stages.spool import spooled, unspooled
from ctxunits.pipelines.stages.units import Units, form_units
from ctxunits.schemas.config import Config
from ctxunits.schemas.tables import ADOPTED, FEATURE, WEIGHTS

_LOAN = ("device", "login", "heir")


def loans_of(logins: pl.DataFrame) -> pl.DataFrame:
    """Returns for each of these first links the columns of a lent row, with its `user_hash`."""
    loans = logins.select("device", login="time", heir="user_id")
    loans = loans.with_columns(user_hash=hashes_of(loans["heir"]))
    return loans.filter(pl.col("device") != pl.col("user_hash"))


def lend_pieces(
    pieces: Iterable[Rows], config: Config, forgotten: Collection[int] = ()
) -> Iterator[Rows]:
    """Adds, for each device that has a login, its rows from shortly before then as lent rows."""
    with spooled(pieces) as rows:
        links = stack(list(rows["links"]))
        is_first = links.get_column("first", default=pl.repeat(False, len(links), eager=True))
        loans = loans_of(as_links(links.filter(is_first)))
        loans = loans.filter(~pl.col("device").is_in(list(forgotten)))
        rows["links"] = rows["links"].like([links.filter(~is_first).drop("first", strict=False)])
        is_recent = pl.col("time") >= pl.col("login") - reach_back(config)
        for part in OF_USERS if len(loans) else ():
            lent = rows[part].like(_lent(frame, loans).filter(is_recent) for frame in rows[part])
            for frame in lent:
                rows[part].add(frame)
        yield from unspooled(rows)


def follow_pieces(pieces: Iterable[Rows], config: Config) -> Iterator[Rows]:
    """Keys to a device the actions of its user that answer its lists, and lends them back."""
    with spooled(pieces) as rows:
        found = [loans_in(frame) for frame in rows["listed"] if "device" in frame.columns]
        loans = stack(found).unique() if found else pl.DataFrame()
        if loans.is_empty():
            yield from unspooled(rows)
            return
        ahead = longest_window(config) + config.matching.early_action
        spans = loans.group_by("user_hash").agg(
            first=pl.min("login") - reach_back(config), last=pl.max("login") + ahead
        )

        def is_near(frame: pl.DataFrame) -> pl.Series:
            timed = frame.select("user_hash", "time")
            timed = timed.join(spans, "user_hash", "left", maintain_order="left")
            return timed["time"].is_between(timed["first"], timed["last"]).fill_null(False)

        plain = ~cs.starts_with(FEATURE, WEIGHTS)
        listed = stack([frame.select(plain).filter(is_near(frame)) for frame in rows["listed"]])
        near, rest = [], rows["actions"].like()
        for frame in rows["actions"]:
            near.append(frame.filter(flags := is_near(frame)))
            rest.add(frame.filter(~flags))
        actions = stack(near)
        before = returned(actions)
        after = follow_links(form_units(returned(listed), config)[0], before, loans, config)
        has_moved = after["user_hash"] != before["user_hash"]
        moved = after.filter(has_moved)
        rest.add(actions.with_columns(after["tier"]).filter(~has_moved), moved, _lent(moved, loans))
        yield from unspooled(rows | {"actions": rest})


def follow_links(
    lists: Units, actions: pl.DataFrame, loans: pl.DataFrame, config: Config
) -> pl.DataFrame:
    """Returns the actions, with those that a list of their user's device wins keyed by that device.

    From its login on, a device's lists rival the user's own. So each action is matched once as it
    is, and once in the name of each such device that was shown its item.
    """
    owners = lists.units.select(pl.col("user_id").alias(VIA), device="user_hash")
    shown = owners[lists.unit_of("items")].with_columns(lists.items["item_id"]).unique()
    shown = shown.join(loans, "device").rename({"heir": "user_id"})
    actions = actions.with_row_index(RIVAL)
    waited = pl.col("time") - pl.col("login")
    rivals = (
        actions.filter(~pl.col("other_user").fill_null(False))
        .join(shown, ["user_hash", "user_id", "item_id"])
        .filter(waited.is_between(0, reach_back(config)))
        .with_columns(user_hash="device", other_user=True)
        .drop("device", "login")
    )
    if rivals.is_empty():
        return actions.drop(RIVAL)
    lost = match_actions(lists, stack([actions, rivals]), config).unmatched
    won = rivals.join(lost, [RIVAL, "user_hash"], "anti")
    tiers = lost.group_by(RIVAL).agg(pl.max("tier").cast(pl.Int8))
    others = actions.join(won, RIVAL, "anti").update(tiers, RIVAL)
    return stack([others, won]).sort(RIVAL).drop(RIVAL)


def split_lent(rows: Rows) -> tuple[Rows, Rows]:
    """Parts a bucket's own rows from its links and its lent rows, which their devices key again."""
    own, lent = {}, {}
    is_lent = pl.col("device").is_not_null()
    for name in (name for name in OF_USERS if "device" in rows.parts[name].columns):
        own[name] = rows.parts[name].filter(~is_lent).drop(_LOAN)
        lent[name] = rows.parts[name].filter(is_lent).with_columns(user_hash="device")
    return replace(rows, links=Rows().links, **own), Rows(links=rows.links, **lent)


def loans_in(rows: pl.DataFrame) -> pl.DataFrame:
    """Returns the loans under which some of these rows were lent."""
    logins = rows.select("device", time="login", user_id="heir").drop_nulls().unique()
    return loans_of(logins)


def login_times(devices: pl.Series, times: pl.Series, loans: pl.DataFrame) -> pl.Series:
    """Returns for each of some devices' units the login that adopts it, or null if none does."""
    login = devices.replace_strict(loans["device"], loans["login"], default=None).cast(pl.Int64)
    return pl.select(pl.when((login - times).is_between(0, ADOPTION)).then(login)).to_series()


def adopt(units: pa.Table, loans: pl.DataFrame) -> pa.Table:
    """Returns the users' copies of those of these units, as the table has them, that are adopted.

    A copy dates from the login, so it lies in that day's files and no earlier day changes. Its
    items keep their times.
    """
    logins = login_times(pl.Series(units["user_hash"]), pl.Series(units["time"]), loans)
    units = units.filter(logins.is_not_null().to_arrow())
    keys = pl.DataFrame({"device": units["user_hash"]})
    loan = keys.join(loans, "device", "left", maintain_order="left")
    changes = {
        ADOPTED: units["user_id"],
        "user_id": loan["heir"].to_arrow(),
        "user_hash": loan["user_hash"].to_arrow(),
        "time": loan["login"].to_arrow(),
        "known": np.maximum(loan["login"].to_numpy(), units["known"].to_numpy()),
        "target": pa.repeat(False, len(units)),
    }
    kept = {name: units[name] for name in units.column_names if name != "candidates"}
    return conform(pa.table(kept | changes), units.schema)


def _lent(rows: pl.DataFrame, loans: pl.DataFrame) -> pl.DataFrame:
    """Returns those of the rows that these devices key, as lent to their users."""
    return rows.rename({"user_hash": "device"}).join(loans, "device")


def returned(rows: pl.DataFrame) -> pl.DataFrame:
    """Returns the rows, with those that were lent keyed by their devices again."""
    if "device" not in rows.columns:
        return rows
    return rows.with_columns(user_hash=pl.coalesce("device", "user_hash")).drop(_LOAN)
