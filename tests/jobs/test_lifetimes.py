"""Whatever happens to the logs, and wherever a job dies, a lake ends as one backfill would."""

import shutil
import threading
from contextlib import contextmanager, suppress
from math import inf
from random import Random

import numpy as np
import pytest

from ctxunits.jobs.build import StoppedDays
from ctxunits.jobs.clean import clean
from ctxunits.jobs.compact import compact
from ctxunits.jobs.forget import forget
from ctxunits.jobs.verify import verify
from ctxunits.model.loader import ShardLoader
from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.lake.records import ForgottenUsers
from ctxunits.pipelines.lake.units_table import UnitsTable
from ctxunits.pipelines.shards.hashing import hash_id
from ctxunits.pipelines.shards.store import ShardStore
from tests.jobs.shop import Shop, at, days, march

pytestmark = pytest.mark.slow

DAYS = 7
USERS = [f"user{number}" for number in range(6)]


class Death(BaseException):
    pass


@contextmanager
def dying_after(limit):
    """Counts every write, removal and commit. Past the limit, none happens any more."""
    done, lock = [], threading.Lock()

    def counted(write):
        def hooked(*arguments):
            with lock:
                if len(done) >= limit:
                    raise Death
                done.append(write)
            return write(*arguments)

        return hooked

    remove_one = counted(Lake.remove)
    with pytest.MonkeyPatch.context() as patch, suppress(Death, StoppedDays):
        patch.setattr(ShardStore, "write", counted(ShardStore.write))
        patch.setattr(UnitsTable, "replace_days", counted(UnitsTable.replace_days))
        patch.setattr(Lake, "remove", lambda lake, paths: [remove_one(lake, [p]) for p in paths])
        yield done


def all_inputs(config):
    def plain(array):
        return np.nan_to_num(array.numpy(), nan=-1).tolist()

    batches = (batch.map(plain) for batch in ShardLoader(config.output, max_tokens=1, threads=0))
    return {batch.example_ids[0]: batch for batch in batches}


class Life:
    """`rows` holds what each file of the logs has had, whether or not it has expired since."""

    def __init__(self, folder, seed):
        self.random, self.shop = Random(seed), Shop(folder / "nightly")
        self.rows, self.forgotten = {}, set()
        self.first_open = 1
        """Earlier days have expired, or keep an old meaning, so their logs stay as they are."""
        self.arrive()

    def open_days(self):
        return [day for source, day in self.rows if source == "shown" and day >= self.first_open]

    def save(self, source, day):
        self.shop.write(source, day, self.rows[source, day])

    def attempt(self, job):
        """Runs a job. One time in three it is undone, and run again to die at one of its writes."""
        lake, backup = self.shop.folder / "lake", self.shop.folder / "backup"
        is_fatal = self.random.random() < 1 / 3
        lake.mkdir(exist_ok=True)
        if is_fatal:
            shutil.copytree(lake, backup)
        with dying_after(inf) as writes:
            job()
        if is_fatal:
            shutil.rmtree(lake)
            backup.rename(lake)
            with dying_after(self.random.randint(0, len(writes))):
                job()
        # Each published day is whole at any moment.
        assert not self.shop.sets() or self.shop.examples()

    def arrive(self):
        waiting = [day for day in range(1, DAYS + 1) if ("shown", day) not in self.rows]
        for day in self.random.sample(waiting[:2], min(1, len(waiting))):
            self.rows["shown", day], self.rows["clicks", day] = [], []
            for number, user in enumerate(2 * USERS):
                time = at(day, self.random.choice([0, 9, 9, 23]), 59 - number, 30)
                for place, item in enumerate(self.random.sample("abcde", 2), 1):
                    ids = {"req": f"{day}-{number}", "uid": user, "sku": item, "ts": time}
                    self.rows["shown", day].append(ids | {"pos": place, "price": place + day})
            self.save("shown", day)
            self.click(day, 8)

    def click(self, day=None, clicks=1):
        day = day or self.random.choice(self.open_days())
        for row in self.random.sample(self.rows["shown", day], clicks):
            late = row["ts"] + (at(1, 0, 1) - at(1))
            self.rows["clicks", day].append(
                {k: row[k] for k in ("req", "uid", "sku")} | {"ts": late}
            )
        self.save("clicks", day)

    def correct(self):
        day = self.random.choice(self.open_days())
        self.random.choice(self.rows["shown", day])["price"] += 100
        self.save("shown", day)

    def shrink(self):
        day = self.random.choice(self.open_days())
        self.shop.build()
        requests = len(self.shop.examples(march(day)))
        self.shop.write("shown", day, self.rows["shown", day][:-8])
        self.attempt(self.shop.build)
        assert len(self.shop.examples(march(day))) == requests
        if len(self.rows["shown", day]) > 16 and self.random.random() < 0.5:
            del self.rows["shown", day][-8:]
            self.shop.build([march(day)], allow_loss=True)
        else:
            self.save("shown", day)

    def can_close(self):
        return all(
            ("shown", day) in self.rows for day in range(self.first_open, self.first_open + 3)
        )

    def expire(self):
        if self.can_close():
            self.shop.build()
            for day in range(1, self.first_open + 1):
                for path in self.shop.folder.glob(f"*/{march(day)}.csv"):
                    path.unlink()
            self.first_open += 1

    def change_window(self):
        """Every click comes within either window, so a backfill can stand for both."""
        if self.can_close():
            self.shop.build()
            self.first_open += 1
            self.shop.settings["actions"]["click"]["window"] = f"{30 + self.first_open}m"
            self.attempt(lambda: self.shop.build(since=march(self.first_open), rebuild=True))
            self.shop.build(since=march(self.first_open), rebuild=True)

    def change_history(self):
        self.shop.settings["history"] = {"max_units": self.random.choice([2, 5, 256])}
        self.shop.build()

    def build(self):
        first = self.random.randint(1, DAYS)
        asked = self.random.choice([None, [march(first)], days(first, min(first + 2, DAYS))])
        options = {"refresh": self.random.random() < 0.3, "buckets": self.random.randint(1, 2)}
        self.attempt(lambda: self.shop.build(asked, **options))

    def compact(self):
        self.attempt(lambda: compact(self.shop.config))

    def clean(self):
        self.attempt(lambda: clean(self.shop.config, 0))

    def forget(self):
        user = self.random.choice(USERS[:2])
        self.attempt(lambda: forget(self.shop.config, user))
        if hash_id(user) in ForgottenUsers.load(Lake(self.shop.config.output)).user_hashes:
            self.forgotten.add(user)

    def backfill(self, folder):
        fresh = Shop(folder, **self.shop.settings)
        for (source, day), rows in self.rows.items():
            fresh.write(source, day, rows)
        for user in self.forgotten:
            forget(fresh.config, user)
        fresh.build()
        return fresh


@pytest.mark.parametrize("seed", range(4))
def test_a_lakes_life_ends_where_one_backfill_does(seed, tmp_path):
    life = Life(tmp_path, seed)
    events = [life.click, life.correct, life.shrink, life.expire, life.change_window]
    events += [life.change_history, life.compact, life.clean, life.forget]
    for _ in range(DAYS):
        life.arrive()
        for event in life.random.sample(
            [life.build, life.build, *life.random.sample(events, 3)], 5
        ):
            event()
    life.shop.build()
    clean(life.shop.config, 0)

    shop, fresh = life.shop, life.backfill(tmp_path / "fresh")
    assert shop.examples() == fresh.examples()
    assert all_inputs(shop.config) == all_inputs(fresh.config)
    assert sorted(shop.units()["request_id"]) == sorted(fresh.units()["request_id"])
    assert (verify(shop.config), shop.build().built) == ([], {})
