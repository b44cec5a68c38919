"""The links of each day, which the lake keeps since they outlast the logs that stated them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple

import numpy as np
import polars as pl
from pydantic import BaseModel, ConfigDict

from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.units_table import ALL_HASHES
from ctxunits.pipelines.shards.examples import mix_each
from ctxunits.pipelines.stages.grouping import ints
from ctxunits.pipelines.stages.links import NO_LINKS, runs_of, without_forgotten
from ctxunits.pipelines.stages.rows import hashes_of
from ctxunits.schemas.tables import LINKS


class LinksFile(NamedTuple):
    path: str
    devices: tuple[int, int] = ALL_HASHES
    """Its least and greatest `device`."""
    stamp: int = 0
    """The sum of its links' hashes, so that stamps add up however the links were divided."""


class DayLinks(BaseModel):
    model_config = ConfigDict(frozen=True)

    files: tuple[LinksFile, ...] = ()
    earlier: int = 0
    """The stamp of all earlier days' links, as they were when the day's units were made."""


def stamp_of(files: Iterable[LinksFile]) -> int:
    return sum(file.stamp for file in files) % 2**64


def write_links(lake: Lake, day: date, links: pl.DataFrame) -> LinksFile:
    """Writes some of one day's links, which are in order of device."""
    devices = ints(links["device"])
    keys = mix_each(mix_each(devices, ints(links["time"])), hashes_of(links["user_id"]))
    path, _ = lake.write_parquet(f"links/{day}", links.select(LINKS.names).to_arrow().cast(LINKS))
    return LinksFile(path, (int(devices[0]), int(devices[-1])), int(keys.view(np.uint64).sum()))


def erase_from_links(lake: Lake, user_hashes: frozenset[int], path: str) -> None:
    """Takes the users' ids out of a file. Their links stay, or others would get their rows."""
    links = _read(lake, path)
    if not (erased := without_forgotten(links, user_hashes)).equals(links):
        lake.replace_parquet(path, erased.to_arrow().cast(LINKS))


@dataclass(frozen=True)
class StoredLinks:
    """The links in some of a lake's files. It can be sent to tasks."""

    lake: Lake
    files: Sequence[LinksFile]

    def of_devices(self, devices: pl.Series) -> pl.DataFrame:
        if devices.is_empty():
            return NO_LINKS
        low, high = int(ints(devices).min()), int(ints(devices).max())
        near = (f for f in self.files if f.devices[0] <= high and low <= f.devices[1])
        return self._where(near, pl.col("device").is_in(devices.implode()))

    def of_users(self, user_hashes: Iterable[int]) -> pl.DataFrame:
        """Returns all the links of each device that one of these users has been linked to."""
        hashed = pl.col("user_id").map_batches(lambda ids: pl.Series(hashes_of(ids)), pl.Int64)
        return self.of_devices(self._where(self.files, hashed.is_in(list(user_hashes)))["device"])

    def all(self) -> pl.DataFrame:
        return self._where(self.files, pl.lit(True))

    def _where(self, files: Iterable[LinksFile], is_wanted: pl.Expr) -> pl.DataFrame:
        """Reads the days in order and drops repeats as it goes: each day repeats its devices."""
        folded, newer, rows = NO_LINKS, [], 0
        for file in sorted(files):
            newer.append(_read(self.lake, file.path).filter(is_wanted))
            if (rows := rows + len(newer[-1])) > len(folded):
                folded, newer, rows = runs_of(pl.concat([folded, *newer])), [], 0
        return runs_of(pl.concat([folded, *newer]))


def _read(lake: Lake, path: str) -> pl.DataFrame:
    return pl.DataFrame(lake.read_parquet([path], LINKS))
