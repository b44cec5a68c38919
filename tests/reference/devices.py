"""Gives awkward logs their devices, with logins on the edge of every rule about them."""

from bisect import bisect_right
from random import Random

from tests.reference.awkward import DAY, HOUR, MINUTE, USERS, awkward_case
from tests.reference.rows import as_text

_LOGS = ("shown", "scored", "clicks", "buys", "orders")
SHARED = ["42", "family pc"]


def linked_case(seed, visits=40):
    """Each user goes through some devices, and logs in on each at about the time of some row."""
    case, random = awkward_case(seed, visits), Random(f"{seed} devices")
    rows = [row for name in _LOGS for row in case.records[name] if row["ts"]]
    devices, logins = {}, []
    for user in USERS:
        times = sorted({row["ts"] for row in rows if as_text(row["uid"]) == user}) or [0]
        starts = sorted({0, *random.choices(times, k=3)})
        devices[user] = starts, []
        for number, start in enumerate(starts):
            name = random.choice([f"{user}'s {number}"] * 4 + SHARED)
            soon = [time for time in times if time >= start][: random.choice([4, 10, 30])]
            login = random.choice(soon) + random.choice([0, 0, 1, MINUTE, HOUR, DAY, DAY + 1])
            devices[user][1].append((name, login))
            if login > DAY + 1 and random.random() < 0.6:
                logins.append({"uid": user, "dev": name, "ts": login})

    def on_device(row):
        user, time = as_text(row["uid"]), row["ts"]
        if user not in devices or not time:
            return row | {"dev": random.choice([None, None, "", "n/a"])}
        starts, own = devices[user]
        place, draw = bisect_right(starts, time) - 1, Random(f"{seed} {user} {time}").random()
        device, login = own[max(place - (draw < 0.1), 0)]
        if draw > 0.85:
            return row | {"dev": None}
        return row | {"dev": device} | ({"uid": None} if time < login or draw < 0.4 else {})

    for name in _LOGS:
        case.records[name] = list(map(on_device, case.records[name]))
        case.config["sources"][name]["columns"]["anonymous_id"] = "dev"
    columns = {"user_id": "uid", "anonymous_id": "dev", "time": "ts"}
    case.config["sources"]["logins"] = {"role": "links", "path": "logins", "columns": columns}
    case.records["logins"] = logins
    return case
