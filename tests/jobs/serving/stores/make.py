"""Writes the small history store of today's format: `python -m tests.jobs.serving.stores.make`.

It is of the lake `links_v2`. Run it once for each new format version, and leave the stores of
released versions as they are.
"""

import shutil
import sqlite3
import tempfile
from pathlib import Path

from ctxunits.pipelines.history_store.entries import FORMAT_VERSION
from tests.jobs.lakes import make as lakes
from tests.jobs.market import Market
from tests.jobs.serving.stored import worker_on
from tests.jobs.shop import at

_ROW = {"req": "live", "dev": "watch", "sku": "tea"}
EVENTS = {
    "shown": [_ROW | {"ts": str(at(3, 9))}],
    "clicks": [_ROW | {"dev": None, "ts": str(at(3, 9, 1))}],
    "logins": [{"uid": "ann", "dev": "watch", "ts": str(at(3, 9, 2))}],
}


def config_in(folder):
    shutil.copytree(Path(lakes.__file__).with_name("links_v2"), folder / "lake")
    return lakes.shop_of(folder, Market).config


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        live = worker_on(Path(scratch, "store"), config_in(Path(scratch)))
        for key in live.add(EVENTS).unfolded:
            live.fold(key)
        file = Path(__file__).with_name(f"v{FORMAT_VERSION}.sqlite")
        sqlite3.connect(Path(scratch, "store")).execute("VACUUM INTO ?", (str(file),))
