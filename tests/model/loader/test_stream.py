import shutil
import threading
import weakref
from itertools import islice

import pytest
import s3fs

from ctxunits.model.loader import ShardLoader
from ctxunits.pipelines.shards.gather import Gatherer
from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.schemas.errors import InputError
from tests.pipelines.shards.made import make_units, publish, to_timelines

TIMELINES = to_timelines(make_units(0, users=24))


def ids(batches):
    return [batch.example_ids.tolist() for batch in batches]


def test_memory_holds_a_few_windows_however_many_there_are(tmp_path, monkeypatch):
    publish(tmp_path, TIMELINES, block_bytes=7_000)
    alive, decoded, fetched = weakref.WeakSet(), [], []
    make, fetch = Gatherer.__init__, Snapshot.fetch

    def watch(gatherer, *arguments):
        make(gatherer, *arguments)
        alive.add(gatherer)
        decoded.append(True)

    monkeypatch.setattr(Gatherer, "__init__", watch)
    monkeypatch.setattr(Snapshot, "fetch", lambda s, block: fetched.append(True) or fetch(s, block))
    loader = ShardLoader(tmp_path, max_tokens=200, lanes=2, window_blocks=1)
    held = [(len(alive), len(fetched) - len(decoded)) for _ in loader]
    assert len(decoded) == len(loader.snapshot.blocks()) > 30
    assert max(windows for windows, _ in held) <= 2 + 3  # A lane's each, and the batches ahead.
    assert 0 < max(waiting for _, waiting in held) <= 2 + 3


def test_a_window_in_memory_does_not_outlive_its_files_for_long(tmp_path):
    manifest = publish(tmp_path, TIMELINES)
    batches = iter(ShardLoader(tmp_path, max_tokens=1, lanes=1))
    next(batches)
    shutil.rmtree(tmp_path / "shards" / manifest.name)
    with pytest.raises(InputError, match="forget"):
        list(islice(batches, 40))


def test_leaving_a_pass_early_stops_its_threads(tmp_path):
    publish(tmp_path, TIMELINES, block_bytes=100_000)
    before = set(threading.enumerate())
    next(iter(ShardLoader(tmp_path, max_tokens=200, threads=3)))
    for thread in set(threading.enumerate()) - before:
        thread.join(300)
        assert not thread.is_alive()


@pytest.mark.s3
@pytest.mark.parametrize("cause", ["missing", "cut early", "cut short", "damaged"])
def test_a_bad_shard_on_s3_is_named(s3, cause):
    [shard] = publish(s3, TIMELINES, block_bytes=150_000).shards
    files, url = s3fs.S3FileSystem(), f"{s3}/{shard.path}"
    stored = files.cat_file(url)
    if cause == "missing":
        files.rm_file(url)
    else:
        kept = {"cut early": shard.blocks[1].index.offset}.get(cause, len(stored) - 2000)
        files.pipe_file(url, stored[:kept] + b"x" * 2000 * (cause == "damaged"))
    with pytest.raises(InputError, match=f"{url}: {cause.replace('early', 'short')}"):
        list(ShardLoader(s3))
