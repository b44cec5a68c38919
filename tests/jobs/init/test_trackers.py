"""Events in each tracker's published layout, which `init` must recognise."""

import json

import pytest

from ctxunits.jobs.check import check
from ctxunits.jobs.config import load_config
from ctxunits.jobs.init import write_config
from ctxunits.schemas.errors import InputError
from tests.jobs.init.shop import CLICKS, ORDERS, ROWS, VISITS, iso, write

IGLU = "iglu:com.snowplowanalytics.snowplow"
COLUMN = "com_snowplowanalytics_snowplow_ecommerce"


def events():
    """Each has its visit, kind, time, and items with their places."""
    for v in VISITS:
        places = {item: place for place, item in enumerate(v.items, 1)}
        yield v, "page", v.time - 900, []
        yield v, "list", v.time, list(places.items())
        yield from ((v, "click", v.time + 4000, [(item, places[item])]) for item in v.clicked)
        if v.bought:
            yield v, "order", v.time + 3_600_000, [(item, None) for item in v.bought]


def login(visit, kind):
    """Every buyer has signed in, but only some of them before the list."""
    return f"u{visit.user}" if kind == "order" or visit.user % 2 else None


def ga4(number=str):
    """BigQuery writes 64-bit numbers to JSON as text."""
    names = {
        "page": "page_view",
        "list": "view_item_list",
        "click": "select_item",
        "order": "purchase",
    }
    for v, kind, time, items in events():
        yield {
            "event_date": iso(time)[:10].replace("-", ""),
            "event_timestamp": number(time * 1000),
            "event_name": names[kind],
            "event_params": [
                {
                    "key": "ga_session_id",
                    "value": {"string_value": None, "int_value": number(v.time // 1000)},
                },
                {"key": "search_term", "value": {"string_value": "red shoes", "int_value": None}},
            ],
            "user_id": login(v, kind),
            "user_pseudo_id": f"{v.user}.1700000000",
            "device": {"category": "mobile"},
            "items": [
                {
                    "item_id": str(item),
                    "item_category": f"c{item % 5}",
                    "price": item / 8,
                    "item_list_name": "Search results" if place else "(not set)",
                    "item_list_index": str(place - 1) if place else "(not set)",
                }
                for item, place in items
            ],
        }


def segment():
    names = {"list": "Product List Viewed", "click": "Product Clicked", "order": "Order Completed"}
    for number, (v, kind, time, items) in enumerate(events()):
        products = [{"product_id": str(i), "price": i / 8, "position": at} for i, at in items]
        properties = products[0] if kind == "click" else {"list_id": "deals", "products": products}
        track = {"type": "track", "event": names.get(kind), "properties": properties}
        shared = {"messageId": f"m{number}", "anonymousId": f"a{v.user}", "timestamp": iso(time)}
        shared["userId"] = login(v, kind)
        yield shared | ({"type": "page"} if kind == "page" else track)


def algolia():
    types = {"list": "view", "click": "click", "order": "conversion"}
    for v, kind, time, items in (event for event in events() if event[1] in types):
        event = {"eventType": types[kind], "eventName": kind, "index": "shop", "timestamp": time}
        event |= {"userToken": f"t{v.user}", "objectIDs": [str(item) for item, _ in items]}
        extra = {
            "click": {"queryID": v.request, "positions": [items[0][1]]},
            "order": {"eventSubtype": "purchase"},
        }
        event |= {"authenticatedUserToken": user} if (user := login(v, kind)) else {}
        yield event | extra.get(kind, {})


def snowplow():
    """As a warehouse, or the analytics SDK, has them."""
    types = {"list": "list_view", "click": "list_click", "order": "transaction"}
    for number, (v, kind, time, items) in enumerate(events()):
        products = [{"id": str(i), "price": i / 8, "position": at} for i, at in items]
        yield {
            "event_id": f"e{number}",
            "domain_userid": f"d{v.user}",
            "user_id": login(v, kind),
            "collector_tstamp": iso(time + 700),
            "derived_tstamp": iso(time),
            f"unstruct_event_{COLUMN}_snowplow_ecommerce_action_1": {"type": types[kind]}
            if items
            else None,
            f"contexts_{COLUMN}_product_1": products or None,
        }


def snowplow_stream():
    for event in snowplow():
        identity, device, user, collected, derived, action, products = event.values()
        entities = [{"schema": f"{IGLU}/web_page/jsonschema/1-0-0", "data": {"id": identity}}]
        entities += [
            {"schema": f"{IGLU}.ecommerce/product/jsonschema/1-0-0", "data": one}
            for one in products or ()
        ]
        inner = {
            "schema": f"{IGLU}.ecommerce/snowplow_ecommerce_action/jsonschema/1-0-2",
            "data": action,
        }
        cells = {
            1: "shop",
            2: "web",
            4: collected[:23].replace("T", " "),
            7: identity,
            13: user or "",
            16: device,
            53: json.dumps({"schema": f"{IGLU}/contexts/jsonschema/1-0-1", "data": entities}),
            59: json.dumps({"schema": f"{IGLU}/unstruct_event/jsonschema/1-0-0", "data": inner})
            if action
            else "",
            78: "Mozilla/5.0 (X11; Linux; rv:1) (KHTML, like Gecko)",
            125: derived.removesuffix("+00:00").replace("T", " "),
        }
        yield "\t".join(cells.get(number, "") for number in range(1, 132)) + "\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "name", "rows"),
    [
        ("ga4", "events_20260301.json", ga4),
        ("ga4", "events.parquet", lambda: ga4(int)),
        ("ga4", "events.csv", lambda: ga4(int)),
        ("segment", "events.jsonl", segment),
        ("algolia", "events.jsonl", algolia),
        ("snowplow", "events.parquet", snowplow),
        ("snowplow", "enriched.tsv", snowplow_stream),
    ],
)
def test_a_tracker_is_recognised_and_read(tmp_path, preset, name, rows):
    write(tmp_path / "logs" / name, "".join(rows()) if name.endswith(".tsv") else list(rows()))
    write(tmp_path / "logs" / "staff.csv", "name,desk\nann,1\n")
    written = write_config([tmp_path / "logs"], None, tmp_path / "pipeline.yaml", False)
    assert written.preset == preset
    assert "staff.csv, which is in another layout" in written.path.read_text()
    found = check(load_config(written.path))
    shown = found.sources["lists"].rows
    assert shown.select("time", "position", "item_id").rows() == [
        (v.time, place, str(item)) for v, place, item in ROWS
    ]
    assert found.positives == {"click": len(CLICKS), "order": len(ORDERS)}
    assert (found.mistakes, found.empty_features) == ((), ())
    assert preset == "algolia" or shown["feature_price"][0] == ROWS[0][2] / 8


def test_a_preset_refuses_logs_of_another_layout(tmp_path):
    write(tmp_path / "a.csv", "name,desk\nann,1\n")
    with pytest.raises(InputError, match="no file there has the fields of ga4"):
        write_config([tmp_path], "ga4", tmp_path / "pipeline.yaml", False)
