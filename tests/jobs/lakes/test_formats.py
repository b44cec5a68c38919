"""A lake of each format version stays readable, and can be built upon."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest

from ctxunits.jobs.compact import compact
from ctxunits.jobs.forget import forget
from ctxunits.jobs.monitoring import figures
from ctxunits.jobs.report import report
from ctxunits.jobs.status import status
from ctxunits.jobs.verify import verify
from ctxunits.model.loader import ShardLoader
from ctxunits.pipelines.shards.store import ShardStore
from ctxunits.schemas.errors import InputError
from tests.jobs.lakes.make import deliver, shop_of
from tests.jobs.market import Market
from tests.jobs.shop import at, days, march


@pytest.fixture(params=sorted(path.name for path in Path(__file__).parent.glob("v*")))
def shop(request, tmp_path):
    shutil.copytree(Path(__file__).with_name(request.param), tmp_path / "lake")
    return shop_of(tmp_path)


def test_an_old_lake_serves_its_examples_and_takes_new_days(shop):
    lines = (shop.folder / "lake" / "examples.jsonl").read_text().splitlines()
    assert shop.examples() == list(map(json.loads, lines))
    deliver(shop, 3)
    assert shop.build().published == [march(3)]
    assert [day.state for day in status(shop.config)] == ["frozen", "frozen", "published"]
    assert {len(example["history"]) for example in shop.examples(march(3))} == {2}
    assert compact(shop.config) == days(1, 3)


def test_an_old_day_has_a_page_and_its_checks(shop):
    page = Path(report(shop.config, march(2))).read_text()
    assert "2026-03-02: passed" in page
    assert "&lt;&nbsp;1980" in page
    checks = {one.check: one for one in figures(shop.config)[1].checks}
    assert (checks["requests"].value, checks["requests"].limits) == (4, {"block": {"min": 1}})


def test_one_epoch_reads_old_sets_beside_new_layers(shop):
    for day in (3, 4):
        deliver(shop, day)
        shop.build()
    lake = shop.config.output
    assert ShardStore(lake).manifest(shop.sets()[march(4)]).kind == "layer"
    loaded = [int(key) for batch in ShardLoader(lake) for key in batch.example_ids]
    assert sorted(loaded) == [example["example_id"] for example in shop.examples()]
    assert Counter(len(example["history"]) for example in shop.examples()) == dict.fromkeys(
        range(4), 4
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(p.name for p in Path(__file__).parent.glob("links_v*")))
def test_an_old_lakes_links_still_say_whose_a_device_is(name, tmp_path):
    shutil.copytree(Path(__file__).with_name(name), tmp_path / "lake")
    market = shop_of(tmp_path, Market)
    lines = (tmp_path / "lake" / "examples.jsonl").read_text().splitlines()
    assert market.examples() == list(map(json.loads, lines))
    assert verify(market.config) == []
    deliver(market.show(at(20, 9), "ann's", "laptop").show(at(20, 10), "bo's", "tablet"))
    assert market.build().published == [march(20)]
    assert market.seen() == {
        "before": ("laptop", ["click", "order"], []),
        "after": ("ann", [], ["before"]),
        "cy's": ("cy", [], []),
        "ann's": ("ann", [], ["before", "after"]),
    }
    forget(market.config, "ann")
    assert list(market.seen()) == ["cy's"]


@pytest.mark.parametrize("path", ["records/2026-03-01.json", "units/_delta_log/*0.json"])
def test_a_newer_format_is_refused_by_name(shop, path):
    [file] = (shop.folder / "lake").glob(path)
    text = re.sub(r'(format_version": |formatVersion":")\d+', r"\g<1>999", file.read_text())
    file.write_text(text)
    with pytest.raises(InputError, match=rf"{path.split('/')[0]}.*: format version 999"):
        shop.build()
