"""Writes the small lake of today's format: `python -m tests.jobs.lakes.make [links]`.

With `links` it writes the one whose logs have anonymous ids. Run each once for each new format
version, and leave the lakes of released versions as they are.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import fsspec

from ctxunits.jobs.forget import forget
from ctxunits.schemas.tables import FORMAT_VERSION
from tests.jobs.market import Market
from tests.jobs.shop import Shop, at, days


def shop_of(folder, kind=Shop):
    """Its logs are in memory, so that the lake names no path of the machine that made it."""
    shop = kind(folder, lake={"freeze_after": 0})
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


def built_shop(folder):
    shop = shop_of(folder)
    deliver(shop, 1, 2)
    for day in days(1, 2):  # A base, and a layer upon it.
        shop.build([day], as_of=at(5))
    return shop


def built_market(folder):
    """Ann adopts a list of her laptop. Bo logs in on the tablet after Cy, and is forgotten."""
    market = shop_of(folder, Market)
    market.show(at(1, 22), "before", "laptop").click(at(1, 22, 1), "before", "laptop")
    market.log_in(at(2, 9), "laptop", "ann").order(at(2, 9, 5), None, "ann")
    market.show(at(2, 10), "after", "laptop").show(at(2, 11), "cy's", "tablet", "cy")
    deliver(market.log_in(at(2, 12), "tablet", "bo"))
    forget(market.config, "bo")
    for day in days(1, 2):
        market.build([day], as_of=at(6))
    return market


if __name__ == "__main__":
    prefix, built = ("links_", built_market) if sys.argv[1:] == ["links"] else ("", built_shop)
    target = Path(__file__).with_name(f"{prefix}v{FORMAT_VERSION}")
    with tempfile.TemporaryDirectory() as folder:
        shop = built(folder)
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(shop.config.output, target, ignore=shutil.ignore_patterns("reports", ".*"))
        created = next(target.glob("units/_delta_log/*0.json"))
        created.write_text(created.read_text().replace(folder, ""))
        lines = (json.dumps(example) + "\n" for example in shop.examples())
        (target / "examples.jsonl").write_text("".join(lines))
