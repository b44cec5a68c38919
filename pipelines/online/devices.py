"""A user's devices in a timeline: their links, and the lists that the user's actions may answer.

For a while after a login, a timeline also holds the device's own units. The user's copies of them
are made anew whenever rows come, so a late click reaches both.
"""

from collections.abc import Iterable, Mapping
from typing import Protocol

import numpy as np
import polars as pl
import pyarrow as pa

from ctxunits.pipelines.stages.adoption import follow_links, loans_of
from ctxunits.pipelines.stages.links import NO_LINKS, as_links, first_links
from ctxunits.pipelines.stages.logins import follow_logins
from ctxunits.pipelines.stages.matching import showings
from ctxunits.pipelines.stages.rows import hashes_of, links_in, stack
from ctxunits.pipelines.stages.units import Units
from ctxunits.schemas.config import Config
from ctxunits.schemas.tables import ADOPTED


class DeviceStore(Protocol):
    """What a lake knows of devices."""

    def links_of(self, devices: pl.Series) -> pl.DataFrame:
        """Returns the links of the devices that have these hashes."""

    def device_units(self, logins: Mapping[str, int], time: int | None) -> list[pa.Table]:
        """Returns the own units of each of these devices whose login is recent."""


def devices_in(rows: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """Returns the `anonymous_id` and the `device` hash of each device in these canonical rows."""
    named = (frame["anonymous_id"] for frame in rows if "anonymous_id" in frame.columns)
    ids = pl.concat([pl.Series("anonymous_id", dtype=pl.String), *named]).drop_nulls().unique()
    return ids.to_frame().with_columns(device=hashes_of(ids))


def known_links(rows: list[pl.DataFrame], store: DeviceStore | None) -> pl.DataFrame:
    """Returns the links that these canonical rows state, and the stored ones of their devices."""
    stored = store.links_of(devices_in(rows)["device"]) if store else NO_LINKS
    return pl.concat([stored, *(as_links(links_in(frame)) for frame in rows)])


def loans_to(user_id: str, links: pl.DataFrame) -> pl.DataFrame:
    """Returns the loans of the devices on which this user was the first to log in."""
    return loans_of(first_links(links)).filter(heir=user_id)


def split_copies(
    units: pa.Table, user_id: str, loans: pl.DataFrame
) -> tuple[pa.Table, pa.Table, pl.DataFrame]:
    """Returns the units that rows may continue, the copies that are final, and the other loans.

    A copy is final once the timeline no longer holds its device's units.
    """
    ids = pl.DataFrame(units.select(["user_id", "user_hash", "time", ADOPTED]))
    sources = pl.Series(hashes_of(ids[ADOPTED]))
    is_copy = ids[ADOPTED].is_not_null()
    is_final = is_copy & ~sources.is_in(ids["user_hash"].implode())
    loans = loans.filter(~pl.col("device").is_in(sources.filter(is_final).implode()))
    # A link that came late can show that a device's unit was somebody's already.
    login = ids["user_hash"].replace_strict(loans["device"], loans["login"], default=None)
    is_held = (ids["user_id"] == user_id) | (ids["time"] <= login.cast(pl.Int64)).fill_null(False)
    return units.filter((is_held & ~is_copy).to_arrow()), units.filter(is_final.to_arrow()), loans


def key_actions(
    lists: Units,
    actions: pl.DataFrame,
    *,
    user_id: str,
    stored: pa.Table,
    loans: pl.DataFrame,
    config: Config,
) -> pl.DataFrame:
    """Keys each action by the user or by one of their devices, as a build's shuffles would.

    One that names nobody and fits no list is the user's. Another user's is then left out.
    """
    keys = ["user_hash", "request_id"]
    asked = stack([pl.DataFrame(stored.select(keys)), lists.units.select(keys)]).unique()
    own = actions.join(asked.with_columns(has_own=True), keys, "left", maintain_order="left")
    is_loose = own["has_own"].is_null() & own["request_id"].is_not_null()
    shown = showings(lists, np.arange(len(lists.items)))
    followed, others = follow_logins(shown, actions.filter(is_loose), config)
    followed = followed.with_columns(other_user=pl.col("user_id").is_not_null())
    user = int(hashes_of(pl.Series([user_id]))[0])
    is_named = pl.col("user_id").is_not_null()
    others = stack([actions.filter(~is_loose), others]).with_columns(
        pl.when(is_named).then("user_hash").otherwise(user).alias("user_hash")
    )
    others = others.filter(pl.col("user_hash").is_in([user, *loans["device"]]))
    return follow_links(lists, stack([followed, others]), loans, config)
