import json
import time
import uuid
from pathlib import Path

import jsonschema
import polars as pl
import pytest
import yaml

from ctxunits.jobs.cli import main
from ctxunits.jobs.config import load_config
from ctxunits.jobs.init import hints, init, write_config
from ctxunits.pipelines.sources import SourceReader, find_files, verify_columns
from ctxunits.schemas.errors import ConfigError, InputError

SHOWN = """\
Search log
Request ID;Customer;Product ID;Shown At;Rank;Query;Price;Dwell Time
r1;ann;a;13/03/2021 10:00:00;0;tea;1,5;3
r1;ann;b;13/03/2021 10:00:00;1;tea;2,5;0
r2;bo;a;14/03/2021 11:00:00;0;milk;1,5;7
"""


@pytest.fixture
def draft(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def draft(files):
        for name, content in files.items():
            path = tmp_path / "logs" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, str):
                path.write_text(content)
            elif name.endswith(".parquet"):
                pl.DataFrame(content).write_parquet(path)
            else:
                path.write_text("\n".join(map(json.dumps, content)))
        return load_config(init(["logs"]))

    return draft


def rows_of(config, name):
    verify_columns(config)
    reader = SourceReader(config, name)
    return pl.concat(
        [mapped.rows for file in find_files(config, name) for mapped in reader.read(file)],
        how="diagonal",
    )


@pytest.mark.parametrize("title", ["", "Export of March, week 2, draft\n"])
def test_commas_in_the_rows_do_not_hide_the_separator(draft, title):
    rows = "".join(f"r;u;{item};2021-03-13;1,5;red, warm, soft\n" for item in "ab")
    config = draft({"search.csv": f"{title}req;uid;sku;ts;price;title\n{rows}"})
    assert rows_of(config, "search")["feature_price"].to_list() == [1.5, 1.5]


def test_three_csv_files(draft, tmp_path):
    config = draft(
        {
            "search.csv": SHOWN,
            "clicks.csv": "request_id,product_id,timestamp\nr1,a,2021-03-13T10:00:05Z\n",
            "products.csv": "id,Brand,created_at,ip\na,acme,2020-01-01,x\nb,zed,2020-01-02,y\n",
        }
    )
    roles = {name: source.role for name, source in config.sources.items()}
    assert roles == {"search": "exposures", "clicks": "actions", "products": "items"}
    assert rows_of(config, "search").row(1) == (
        "r1",
        "ann",
        "b",
        "search",
        1615629600000,
        2,
        2.5,
        "tea",
    )
    assert (set(config.features.item), set(config.features.context)) == (
        {"price", "brand"},
        {"query"},
    )
    assert config.sources["clicks"].complete
    text = (tmp_path / "pipeline.yaml").read_text()
    assert "# dwell_time: numeric  # may result from showing the item" in text
    assert "path: logs/search.csv" in text
    schema = json.loads((tmp_path / "pipeline.schema.json").read_text())
    jsonschema.validate(yaml.safe_load(text), schema)


def test_an_outcome_is_no_feature_in_any_source(draft):
    config = draft(
        {
            "shown.csv": "req,sku,ts\nr,a,1615629600\n",
            "candidates.csv": "req,sku,ts,was_shown,clicked,price\nr,a,1615629600,1,1,2.5\n",
            "queries.csv": "req,ts,query,num_clicks\nr,1615629600,tea,1\n",
            "products.csv": "sku,brand,ctr,units_sold\na,acme,0.5,7\n",
        }
    )
    assert set(config.features.declared) == {"price", "query", "brand"}


def test_a_shops_other_logs_are_not_taken_for_lists(draft):
    config = draft(
        {
            "search.csv": SHOWN,
            "feedback.csv": "req,sku,ts,action\nr1,a,1615629605,click\n",
            "reviews.csv": "uid,sku,ts\nann,a,1615629900\n",
            "orders.csv": "uid,sku,order_date\nann,a,2021-03-13\n",
        }
    )
    verify_columns(config)
    roles = {name: source.role for name, source in config.sources.items()}
    assert roles == {
        "search": "exposures",
        "click": "actions",
        "orders": "actions",
        "reviews": "events",
    }


@pytest.mark.parametrize("name", ["label", "y", "Target"])
def test_a_plain_label_is_taken_for_the_click(draft, name):
    config = draft({"train.csv": f"req,sku,ts,{name},rating\nr,a,1615629600,1,4\n"})
    assert (config.sources["train"].labels, config.features.declared) == ({"click": name}, {})


def test_a_log_that_still_grows_is_not_complete(draft):
    clicks = f"request_id,sku,ts\nr1,a,{int(time.time())}\n"
    assert not draft({"search.csv": SHOWN, "clicks.csv": clicks}).sources["clicks"].complete


def test_dates_that_read_two_ways_are_left_to_the_user(draft, tmp_path):
    config = draft({"search.csv": SHOWN.replace("13/", "01/").replace("14/", "02/")})
    assert "# time_format:" in (tmp_path / "pipeline.yaml").read_text()
    with pytest.raises(InputError, match="set time_format"):
        rows_of(config, "search")


def test_daily_partitions_with_a_row_per_list(draft):
    row = {"req": 1, "uid": 2, "ts": 1615629600, "skus": [5, 6], "clicked": [0, 1], "tags": ["a"]}
    config = draft({f"feed/dt=2021-03-1{day}/part-{day}.parquet": [row] for day in (3, 4)})
    assert config.sources["feed"].path[0].endswith("feed/dt={day}/*.parquet")
    rows = rows_of(config, "feed").select("item_id", "position", "label_click", "feature_tags")
    assert rows.rows() == [("5", 1, False, ["a"]), ("6", 2, True, ["a"])] * 2


def test_one_file_with_many_kinds_of_event(draft):
    shared = {"user": {"id": 7}, "ts": 1615629600, "request_id": "r"}
    items = [{"id": "a", "price": 1.5}, {"id": "b", "price": 2}]
    events = [
        {"type": "impression", "items": items},
        {"type": "click", "item": "b"},
        {"type": "ping"},
    ]
    config = draft({"events.jsonl": [shared | event for event in events]})
    shown = rows_of(config, "impression").select("user_id", "item_id", "feature_price")
    assert shown.rows() == [("7", "a", 1.5), ("7", "b", 2)]
    assert rows_of(config, "click").select("item_id", "action").rows() == [("b", "click")]


def test_odd_column_names_stay_names(draft):
    names = ["a: b", "#c", "it's", "{d}", "no", "e\nf"]
    row = {"req": 1, "sku": 1, "ts": 1615629600} | dict.fromkeys(names, "x")
    config = draft({"shown.parquet": [row]})
    assert rows_of(config, "shown").select("^feature_.*$").row(0) == ("x",) * len(names)


def test_what_cannot_be_guessed_is_marked(draft):
    config = draft({"shown.csv": "req,thing,ts\nr,a,1615629600\n"})
    with pytest.raises(InputError, match=r"columns\.item_id: .* no column FILL_IN"):
        verify_columns(config)


def test_the_command_exits_with_2_only_if_something_is_missing(draft, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["ctxunits", "init", "logs", "--force"])
    for item, code in (("sku", 0), ("thing", 2)):
        Path("pipeline.yaml").unlink(missing_ok=True)
        draft({"shown.csv": f"req,{item},ts,click\nr,a,1615629600,1\n"})
        with pytest.raises(SystemExit) as stopped:
            main()
        assert stopped.value.code == code
        said = capsys.readouterr()
        assert ("columns.item_id: no column" in said.err) == bool(code)
        assert ("go over them" in said.out) != bool(code)


@pytest.mark.parametrize("ts", ["2021-03-13 10:00:00", "2021-03-13T10:00:00Z", "1615629600"])
def test_times_that_name_no_zone_are_remarked_on(tmp_path, ts):
    (tmp_path / "shown.csv").write_text(f"req,sku,ts,click\nr,a,{ts},1\n")
    written = write_config([tmp_path / "shown.csv"], None, tmp_path / "p.yaml", False)
    assert any("name no zone" in remark for remark in written.remarks) == (" " in ts)


def test_actions_are_named_by_whole_words():
    named = {
        "click": ["is_click", "isClicked", "clickstream", "Product Clicked", "tapped", "clicks2"],
        "cart": ["addToCart", "addtocart", "ADD_TO_BASKET"],
        "order": ["orders", "OrderCompleted", "e.purchased", "conversion", "is_converted"],
        None: ["is_cartoon", "preorder", "is_pre_order", "border", "clickable", "tape", "likely"],
    }
    for action, names in named.items():
        assert {name: hints.action_named(name) for name in names} == dict.fromkeys(names, action)


@pytest.mark.parametrize(
    "name",
    ["shown.{n}.csv", "shown-{uuid}.csv", "shown/part-0-{uuid}.c00{n}.csv", "{n}/shown.csv"],
)
def test_files_that_differ_by_a_serial_are_one_log(draft, name):
    names = [name.format(n=n, uuid=uuid.uuid5(uuid.NAMESPACE_OID, str(n))) for n in range(3)]
    config = draft(dict.fromkeys(names, "req,sku,ts,click\nr,a,1615629600,1\n"))
    assert (list(config.sources), len(find_files(config, "shown"))) == (["shown"], 3)


def test_it_overwrites_nothing_unasked(draft):
    draft({"search.csv": SHOWN})
    with pytest.raises(ConfigError, match="--force"):
        init(["logs"])
    assert list(load_config(init(["."], force=True)).sources) == ["search"]


def test_wrong_arguments(tmp_path):
    with pytest.raises(InputError, match="no Parquet, CSV or JSON Lines"):
        init([tmp_path], out=tmp_path / "p.yaml")
    with pytest.raises(ConfigError, match="--preset"):
        init([tmp_path], "movielens", tmp_path / "p.yaml")


@pytest.mark.parametrize(
    ("written", "mark", "prices"),
    [(("19,99", "2.500"), ",", [19.99, 2500]), (("19.99", "2,500"), ".", [19.99, 2500])],
)
def test_the_decimal_mark_is_written_down(draft, written, mark, prices):
    rows = "".join(f"r;u;{at};2021-03-13;{price}\n" for at, price in enumerate(written))
    config = draft({"search.csv": f"req;uid;sku;ts;price\n{rows}"})
    assert config.sources["search"].csv.decimal == mark
    assert rows_of(config, "search")["feature_price"].to_list() == prices


def test_so_is_sparks_escape(draft):
    config = draft({"search.csv": 'req,uid,sku,ts,query\nr,u,a,2021-03-13,"27\\" monitor"\n'})
    assert rows_of(config, "search")["feature_query"].to_list() == ['27" monitor']


def test_impressions_may_name_neither_user_nor_request(draft):
    config = draft({"impressions.csv": "sku,ts,click\na,2021-03-13,1\nb,2021-03-13,0\n"})
    assert rows_of(config, "impressions")["label_click"].to_list() == [True, False]
