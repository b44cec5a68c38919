"""Examples from shards by `docs/shard-format.md` alone: stock WebDataset and nothing of ours."""

import io
import json
from collections import defaultdict
from itertools import islice
from operator import itemgetter

import pyarrow.parquet as pq
import webdataset
from xxhash import xxh64_intdigest

_BITS = 2**64


def decode_day(lake, day):
    """The day's examples, in the form that `dump` gives."""
    pointer = json.loads((lake / f"days/{day}.json").read_text())
    manifest = _manifest(lake, pointer["shard_set"])
    if manifest["kind"] == "layer":
        groups = [_joined(lake, manifest, day)]
    else:
        groups = [units for _, units in _blocks(lake, manifest)]
    for units in groups:
        timelines = defaultdict(list)
        for unit in units:
            timelines[unit["user_id"]].append(unit)
        timelines[None] = []
        for target in (unit for unit in units if unit["day"] == day):
            yield from _examples(target, timelines[target["user_id"]], manifest)


def _manifest(lake, name):
    return json.loads((lake / "shards" / name / "manifest.json").read_text())


def _joined(lake, layer, day):
    pieces = []
    for link in layer["history"]:
        for entry, units in _blocks(lake, _manifest(lake, link["shard_set"])):
            own = units[entry["repeated"] :]
            pieces += [unit | {"day": None} for unit in own if unit["time"] < link["until"]]
    pieces += [unit for _, units in _blocks(lake, layer) for unit in units]

    def order(unit):
        least = min(row["item_id"] for row in unit["shown"])
        lead = min(0, *(row["time"] - unit["time"] for row in unit["shown"]))
        return unit["known"], lead, unit["domain"], unit["request_id"] or "", least, unit["time"]

    return sorted(pieces, key=order)


def _blocks(lake, manifest):
    for shard in manifest["shards"]:
        samples = webdataset.WebDataset(str(lake / shard["path"]), shardshuffle=False)
        for entry, sample in zip(shard["blocks"], samples, strict=True):
            units, items, catalog = (
                pq.read_table(io.BytesIO(sample[f"{name}.parquet"]), use_threads=False).to_pylist()
                for name in ("units", "items", "catalog")
            )
            remaining = iter(items)
            for unit in units:
                rows = [
                    row | catalog[row["entry"]] | {"time": unit["time"] + row["time"]}
                    for row in islice(remaining, unit["rows"])
                ]
                unit["known"] += unit["time"]
                unit["shown"] = [row for row in rows if not row.get("candidate")]
                unit["pool"] = [row for row in rows if row.get("candidate")]
            yield entry, units


def _examples(target, timeline, manifest):
    rules, actions, now = manifest["rules"], manifest["schema"]["actions"], target["time"]

    def taken(row, before=float("inf")):
        waits = {name: row.get(f"action.{name}") for name in actions}
        return [
            name for name, wait in waits.items() if wait is not None and row["time"] + wait < before
        ]

    known = [unit for unit in timeline if now - rules["lookback_ms"] <= unit["known"] < now]
    for domain, cap in rules["domain_caps"].items():
        over = {id(unit) for unit in [unit for unit in known if unit["domain"] == domain][:-cap]}
        known = [unit for unit in known if id(unit) not in over]
    history = [
        {
            "request_id": unit["request_id"],
            "domain": unit["domain"],
            "time": min(row["time"] for row in unit["shown"]),
            "items": [
                {
                    "item_id": row["item_id"],
                    "position": row["position"],
                    "feedback": taken(row, now),
                }
                for row in unit["shown"]
                if row["time"] < now
            ],
        }
        for unit in known[max(len(known) - rules["max_units"], 0) :]
    ]

    def candidate(item_id):
        row = next((row for row in target["shown"] if row["item_id"] == item_id), None)
        is_open = (bool(row) and not row["closed"] >> bit & 1 for bit in range(len(actions)))
        return {
            "item_id": item_id,
            "exposed": bool(row),
            "position": row and row["position"],
            "labels": taken(row) if row else [],
            "masked": [name for name, flag in zip(actions, is_open, strict=True) if flag],
        }

    request = _hash(target["request_id"])
    key = _mix(_mix(_mix(_hash(target["domain"]), _hash(target["user_id"])), request), now)
    parts = []
    for page in _pages(target["pool"] or target["shown"], rules["page_pause_ms"]):
        ids = sorted((row["item_id"] for row in page), key=lambda item: _mix(request, _hash(item)))
        count = -(-len(ids) // rules["max_candidates"])
        parts += [ids[part::count] for part in range(count)]
    for number, ids in enumerate(parts):
        yield {name: target[name] for name in ("request_id", "user_id", "domain", "time")} | {
            "example_id": _mix(key, number),
            "target": [*map(candidate, ids)],
            "history": history,
        }


def _pages(rows, pause):
    pages = []
    for row in sorted(rows, key=itemgetter("time")):
        if not pages or row["time"] - pages[-1][-1]["time"] > pause:
            pages.append([])
        pages[-1].append(row)
    return pages


def _hash(text):
    return 0 if text is None else xxh64_intdigest(text.encode(), 42)


def _mix(first, second):
    state = (first * 0x9E3779B97F4A7C15 + second) % _BITS
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % _BITS
    state = (state ^ state >> 27) * 0x94D049BB133111EB % _BITS
    state ^= state >> 31
    return state - _BITS if state >= _BITS // 2 else state
