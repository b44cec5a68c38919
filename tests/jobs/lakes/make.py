"""Writes the small lake of today's format: `python -m tests.jobs.lakes.make`.

Run it once for each new format version, and leave the lakes of released versions as they are.
"""

import json
import shutil
import tempfile
from pathlib import Path

import fsspec

from ctxunits.schemas.tables import FORMAT_VERSION
from tests.jobs.shop import Shop, at, days


def shop_of(folder):
    """Its logs are in memory, so that the lake names no path of the machine that made it."""
    shop = Shop(folder, lake={"freeze_after": 0})
    for source in shop.settings["sources"].values():
        source["path"] = f"memory://logs/{source['path']}"
    return shop


def deliver(shop, *days):
    """Only these days' logs are there."""
    memory = fsspec.filesystem("memory")
    if memory.exists("/logs"):
        memory.rm("/logs", recursive=True)
    for path in shop.trade(*days).folder.glob("*/*.csv"):
        memory.pipe(f"/logs/{path.parent.name}/{path.name}", path.read_bytes())


if __name__ == "__main__":
    target = Path(__file__).with_name(f"v{FORMAT_VERSION}")
    with tempfile.TemporaryDirectory() as folder:
        shop = shop_of(folder)
        deliver(shop, 1, 2)
        for day in days(1, 2):  # A base, and a layer upon it.
            shop.build([day], as_of=at(5))
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(shop.config.output, target, ignore=shutil.ignore_patterns("reports", ".*"))
        created = next(target.glob("units/_delta_log/*0.json"))
        created.write_text(created.read_text().replace(folder, ""))
        lines = (json.dumps(example) + "\n" for example in shop.examples())
        (target / "examples.jsonl").write_text("".join(lines))
