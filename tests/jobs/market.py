"""A shop whose visitors may be anonymous. A test tells it what happens, row by row."""

from collections import defaultdict

import polars as pl

from tests.jobs.shop import Shop

WHO = {"user_id": "uid", "anonymous_id": "dev", "time": "ts"}


class Market(Shop):
    """Each list has tea and jam, and it is the tea that people click and order."""

    def __init__(self, folder, **settings):
        item, listed = WHO | {"item_id": "sku"}, WHO | {"item_id": "sku", "request_id": "req"}
        acted = {"role": "actions", "complete": True}
        sources = {
            "shown": {"role": "exposures", "columns": listed},
            "clicks": acted | {"action": "click", "columns": listed},
            "orders": acted | {"action": "order", "columns": item},
            "logins": {"role": "links", "columns": WHO},
        }
        defaults = {
            "sources": {name: s | {"path": f"{name}/{{day}}.csv"} for name, s in sources.items()},
            "actions": {"click": {"window": "30m"}, "order": {"window": "2d", "after": "click"}},
            "features": {},
        }
        super().__init__(folder, **defaults | settings)
        self.rows = defaultdict(list)

    def log(self, source, time, device, user, **fields):
        row = {"uid": user, "dev": device, "ts": time.isoformat(), **fields}
        self.rows[source].append(row)
        path = self.folder / source / f"{time.date()}.csv"
        path.parent.mkdir(exist_ok=True)
        is_new = not path.exists()
        with path.open("a") as file:
            pl.DataFrame([row]).write_csv(file, include_header=is_new)
        return self

    def show(self, time, request, device, user=None):
        for item in ("tea", "jam"):
            self.log("shown", time, device, user, req=request, sku=item)
        return self

    def click(self, time, request, device, user=None, item="tea"):
        return self.log("clicks", time, device, user, req=request, sku=item)

    def order(self, time, device, user=None, item="tea"):
        return self.log("orders", time, device, user, sku=item)

    def log_in(self, time, device, user):
        return self.log("logins", time, device, user)

    def seen(self):
        """By request: its user, the labels of its tea, and the requests in its history."""
        return {
            example["request_id"]: (
                example["user_id"],
                next(item["labels"] for item in example["target"] if item["item_id"] == "tea"),
                [unit["request_id"] for unit in example["history"]],
            )
            for example in self.examples()
        }
