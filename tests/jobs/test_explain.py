import json
import shutil
from collections import Counter

import pytest
from typer.testing import CliRunner

from ctxunits.jobs.build import build
from ctxunits.jobs.cli import app
from ctxunits.jobs.config import load_config
from ctxunits.jobs.explain import describe, explain
from ctxunits.jobs.forget import forget
from ctxunits.schemas.errors import InputError
from tests.jobs.market import Market
from tests.jobs.shop import COLUMNS, Shop, at, march
from tests.reference.devices import linked_case

pytestmark = pytest.mark.slow


@pytest.fixture
def market(tmp_path):
    market = Market(tmp_path).show(at(1, 10), "r", "phone").show(at(1, 10, 5), "r", "phone")
    market.click(at(1, 9, 50), "r", "phone").click(at(1, 10, 6), "r", "phone")
    market.click(at(1, 10, 7), "r", "phone").click(at(1, 10, 8), "r", "phone", item="egg")
    market.click(at(1, 10, 9), "typo", "phone", item="jam").click(at(1, 10, 36), "r", "phone")
    market.order(at(1, 11), None, "ann").log_in(at(1, 12), "phone", "ann")
    market.order(at(1, 13), None, "ann").order(at(1, 13, 1), None, "ann", item="jam")
    market.show(at(1, 14), "next", "phone").click(at(1, 14, 1), None, "phone")
    return market.show(at(1, 10), "bo's", None, "bo").click(at(1, 10, 1), "bo's", None, "bo")


def test_each_nearby_action_is_told_why_it_matched_or_not(market):
    found = explain(market.config, "r")
    assert [(fate.outcome, fate.why) for fate in found.actions] == [
        ("outside window", "it comes 10m before the item was shown, and only 1m is allowed"),
        ("matched", "by request id, 1m after the item was shown, within its window of 30m"),
        ("duplicate", "an earlier click on this item counts instead"),
        ("orphan action", "its item was not in the list"),
        ("orphan action", "its request_id is typo, and the list's is r"),
        ("outside window", "it comes 31m after the item was shown, past its window of 30m"),
        ("outside window", "it comes 1h before the device's login"),
        (
            "matched",
            "by user, who logged in on phone, 2h53m after the item's click, "
            "within its window of 2d",
        ),
        ("orphan action", "it counts only after a click, and the item has none"),
        (
            "matched elsewhere",
            "it went to request next: by user, 1m after the item was shown, "
            "within its window of 30m",
        ),
    ]
    assert [(fate.item_id, fate.outcome) for fate in found.set_aside] == [
        ("jam", "duplicate"),
        ("tea", "duplicate"),
    ]
    assert not (market.folder / "lake").exists()


def test_the_command_shows_rows_with_their_files_and_compares_with_the_lake(market):
    market.build()
    text = CliRunner().invoke(app, ["explain", str(market.file), "--request", " r"]).stdout
    assert f"shown (exposures): {market.folder}/shown/2026-03-01.csv\n    row 1: " in text
    assert "A unit of user phone in default, at 2026-03-01 10:00:00" in text
    assert "click known from 2026-03-01 10:06:00; order known from 2026-03-01 13:01:00" in text
    assert text.endswith("The lake has the same.\n")

    market.click(at(1, 10, 10), "r", "phone", item="jam")
    assert "The lake was built from other rows" in describe(explain(market.config, "r", march(1)))
    for name in market.rows:
        shutil.rmtree(market.folder / name)
    text = describe(explain(market.config, "r"))
    assert "no longer have a row" in text
    assert "A unit of user phone" in text


def test_a_forgotten_users_request_makes_no_unit(market):
    market.build()
    forget(market.config, "ann")
    found = explain(market.config, "r")
    assert not found.units
    assert not found.stored
    text = describe(found)
    assert "row on tea by a forgotten user at" in text
    assert "No action is nearby" not in text


def test_a_row_is_shown_as_its_file_has_it_and_a_filtered_one_is_named(tmp_path):
    source = {"role": "exposures", "path": "log.jsonl", "explode": "sku", "where": "NOT bot"}
    shop = Shop(tmp_path, sources={"lists": source | {"columns": COLUMNS}}, features={})
    row = {"uid": "a\x1b[2J", "ts": "2026-03-01T10:00:00Z", "sku": ["tea", None]}
    rows = [row | {"req": name, "bot": name == "bot's"} for name in ("q", "r", "bot's")]
    (tmp_path / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    found = explain(shop.config, "r")
    assert [(row.number, row.fields["sku"]) for row in found.rows] == [(2, ["tea", None])]
    assert [fate.outcome for fate in found.set_aside] == ["no item"]
    assert "\x1b" not in describe(found)
    with pytest.raises(InputError, match=r"log.jsonl: .* sources.lists.where leaves out its rows"):
        explain(shop.config, "bot's")
    with pytest.raises(InputError, match="no log has a row of the request s"):
        explain(shop.config, "s")


def test_it_makes_the_units_that_a_build_does_of_awkward_logs(tmp_path):
    case = linked_case(2, visits=25)
    config = load_config(case.write(tmp_path, order=2))
    build(config, as_of=case.as_of_time)
    shown = Counter(str(row["req"]).strip() for row in case.records["shown"] if row["req"])
    for request in [name for name, _ in shown.most_common() if name not in ("", "n/a")][:4]:
        found = explain(config, request, as_of=case.as_of_time)
        assert describe(found).endswith("The lake has the same.")
        labels = sum(
            item[f"action_{action}"] is not None
            for unit in found.units
            for item in unit["items"]
            for action in ("click", "buy")
        )
        assert labels == sum(fate.outcome == "matched" for fate in found.actions)
