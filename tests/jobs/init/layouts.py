"""Small logs in the layout of each preset. Each writer returns how many items it showed."""

import json
import random
from datetime import UTC, datetime

import polars as pl

START = 1_600_000_000  # seconds
LISTS, SHOWN = 120, 4


def requests():
    """Each has its id, user, time in seconds, items, and the item that was clicked."""
    draw = random.Random(0)
    for request in range(1, LISTS + 1):
        items = draw.sample(range(1, 21), SHOWN)
        yield request, request % 9, START + request * 2400, items, min(items)


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def metarank(folder):
    events = [
        {
            "event": "item",
            "item": str(item),
            "timestamp": str(START * 1000),
            "fields": [{"name": "price", "value": item / 2}, {"name": "tags", "value": ["a", "b"]}],
        }
        for item in range(1, 21)
    ]
    for request, user, time, items, clicked in requests():
        shared = {"user": f"u{user}", "timestamp": str(time * 1000)}
        query = [{"name": "query", "value": "red shoes"}]
        shown = [{"id": str(item)} for item in items]
        events.append(
            {"event": "ranking", "id": request, "items": shown, "fields": query, **shared}
        )
        click = {"ranking": request, "item": str(clicked), "type": "click"}
        events.append({"event": "interaction", **click, **shared})
    write_lines(folder / "events.jsonl", map(json.dumps, events))
    return LISTS * SHOWN


def kuairand(folder):
    header = "user_id,video_id,time_ms,is_click,is_like,long_view,play_time_ms,duration_ms,tab"
    rows = (
        f"{user},{item},{time * 1000 + place},{int(item == clicked)},0,0,{item * 99},9000,1"
        for _, user, time, items, clicked in requests()
        for place, item in enumerate(items)
    )
    write_lines(folder / "log_standard_1_pure.csv", [header, *rows])
    return LISTS * SHOWN


def ubi(folder):
    records = []
    for request, user, time, items, clicked in requests():
        stamp = datetime.fromtimestamp(time, UTC).isoformat()
        shared = {"query_id": f"q{request}", "client_id": f"c{user}", "user_query": "耳机"}
        hits = {"query_response_hit_ids": items} if request % 2 else {}
        records += [{"index": {"_index": "ubi_queries"}}, {**shared, **hits, "timestamp": stamp}]
        for action, item in [*(("impression", item) for item in items), ("click", clicked)]:
            about = {"object": {"object_id": item}, "position": {"ordinal": items.index(item)}}
            event = {"action_name": action, "timestamp": time * 1000, "event_attributes": about}
            records.append(shared | event)
    write_lines(folder / "ubi.ndjson", map(json.dumps, records))
    return LISTS * SHOWN


def ebnerd(folder):
    reader = {"device_type": 1, "is_sso_user": True, "is_subscriber": False, "gender": 0, "age": 40}
    rows = [
        {
            "impression_id": request,
            "user_id": user,
            "impression_time": datetime.fromtimestamp(time, UTC).replace(tzinfo=None),
            "article_id": 3 if request % 2 else None,
            "article_ids_inview": items,
            "article_ids_clicked": [clicked],
            **reader,
        }
        for request, user, time, items, clicked in requests()
    ]
    (folder / "train").mkdir()
    pl.DataFrame(rows).write_parquet(folder / "train" / "behaviors.parquet")
    history = {
        "user_id": 1,
        "article_id_fixed": [1, 2],
        "impression_time_fixed": [datetime(2020, 9, 1), datetime(2020, 9, 2)],
        "read_time_fixed": [13.0, 2.0],
        "scroll_percentage_fixed": [None, 79.0],
    }
    pl.DataFrame([history]).write_parquet(folder / "train" / "history.parquet")
    article = {"category": 4, "subcategory": [1], "article_type": "default", "premium": False}
    articles = [
        {"article_id": item, "title": "Nyt fra København", "sentiment_score": 0.5, **article}
        for item in range(1, 21)
    ]
    pl.DataFrame(articles).write_parquet(folder / "articles.parquet")
    return LISTS * SHOWN


def mind(folder):
    rows = []
    for request, user, time, items, clicked in requests():
        at = datetime.fromtimestamp(time, UTC)
        stamp = f"{at.month}/{at.day}/{at.year} {at.hour % 12 or 12}:{at:%M:%S %p}"
        shown = " ".join(f"N{item}-{int(item == clicked)}" for item in items)
        rows.append(f"{request}\tU{user}\t{stamp}\t{'N1 N2' if user else ''}\t{shown}")
    write_lines(folder / "behaviors.tsv", rows)
    news = (f'N{item}\tsport\tgolf\t"Half a quote {item}\t\turl\t[]\t[]' for item in range(1, 21))
    write_lines(folder / "news.tsv", news)
    return LISTS * SHOWN


def taac(folder):
    rows = [
        {
            "user_id": user,
            "item_id": item,
            "timestamp": time + place,
            "label_time": time + 90,
            "label_type": 2 if item == clicked else 1,
            "item_int_feats_5": item % 3,
            "item_int_feats_11": [1, item],
            "user_int_feats_1": user % 2,
            "user_int_feats_62": [4, 5],
            "user_dense_feats_62": [0.5, 2.0],
            "user_dense_feats_61": [0.1, 0.2, 0.3],
            "domain_a_seq_38": [7, 8, 9] if user else None,
            "domain_a_seq_39": [START - 5, START - 5, START - 9] if user else None,
            "domain_a_seq_40": [1, 1, 2] if user else None,
            "domain_d_seq_17": [3],
            "domain_d_seq_26": [START - 99],
        }
        for _, user, time, items, clicked in requests()
        for place, item in enumerate(items)
    ]
    pl.DataFrame(rows).write_parquet(folder / "samples.parquet")
    return LISTS * SHOWN
