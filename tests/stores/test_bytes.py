"""A build fetches at most one and a half times the bytes that it needs, as the server counts."""

import gzip
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctxunits.pipelines.lake.files import Lake
from ctxunits.pipelines.shards.filesystem import Filesystem
from ctxunits.pipelines.sources import remote_files
from ctxunits.pipelines.sources.formats.parquet import read_parquet
from tests.jobs.shop import COLUMNS, Shop
from tests.pipelines.sources.reading import T, read
from tests.stores.conftest import OBJECT_STORES, on

pytestmark = pytest.mark.slow

MOST = 1.5
GROUP = 92_000
"""Numbers that fill 0.7 MB, which is the share of each of 32 readers of 22 MB."""


def shown(rows, unread=0):
    """Exposures of one day, whose four columns stand among others that nothing reads."""
    random = np.random.default_rng(0)
    request = np.arange(rows) // 5
    wanted = {
        "req": request.astype(str),
        "uid": (request % 997).astype(str),
        "sku": random.integers(2**40, size=rows).astype(str),
        "ts": T + request,
    }
    columns = {}
    for name, values in wanted.items():
        columns |= {name: values} | {f"{name}{n}": random.random(rows) for n in range(unread // 4)}
    return pa.table(columns)


def as_parquet(table, **options):
    pq.write_table(table, sink := pa.BufferOutputStream(), **options)
    return sink.getvalue().to_pybytes()


def needed_of(data, columns, groups=None):
    """The bytes of a Parquet file's footer, and of these columns in these row groups."""
    footer = pq.read_metadata(pa.BufferReader(data))
    groups = map(footer.row_group, groups or range(footer.num_row_groups))
    chunks = (group.column(at) for group in groups for at in range(group.num_columns))
    wanted = (chunk for chunk in chunks if chunk.path_in_schema in columns)
    return footer.serialized_size + sum(chunk.total_compressed_size for chunk in wanted)


def check(store, part, needed):
    fetched = sum(size for path, size in store.front.fetched.items() if part in path)
    print(f"{store.kind}, {part}: fetched {fetched:,} for {needed:,}, {fetched / needed:.2f}×")
    assert needed / 2 < fetched <= MOST * needed


@pytest.fixture
def store(store):
    store.front.fetched.clear()
    return store


@on(*OBJECT_STORES)
@pytest.mark.parametrize("group", [200, 20_000])
def test_of_a_wide_file_only_the_mapped_columns_are_fetched(store, group):
    rows = min(20_000, 10 * group) * 2
    store.put("wide.parquet", data := as_parquet(shown(rows, unread=40), row_group_size=group))
    assert len(read(f"{store.url}/wide.parquet").rows) == rows
    check(store, "wide.parquet", needed_of(data, COLUMNS.values()))


@on("s3")
def test_neighbouring_columns_come_in_one_request(store):
    store.put("narrow.parquet", as_parquet(shown(20_000), row_group_size=500))
    before = store.front.counts["requests"]
    batches = read_parquet(f"{store.url}/narrow.parquet", list, 2**20)
    assert sum(batch.frame.height for batch in batches) == 20_000
    assert store.front.counts["requests"] - before <= 5


@on("s3")
@pytest.mark.parametrize("name", ["a.csv", "lines.csv", "a.csv.gz", "a.jsonl"])
def test_text_is_fetched_once_though_it_is_looked_at_first(store, name):
    frame = pl.DataFrame(shown(20_000)).with_columns(note=pl.lit("a\nb" if "lines" in name else ""))
    data = (frame.write_ndjson() if name.endswith("jsonl") else frame.write_csv()).encode()
    store.put(name, data := gzip.compress(data) if name.endswith(".gz") else data)
    assert len(read(f"{store.url}/{name}").rows) == 20_000
    check(store, name, len(data))


@on("s3")
@pytest.mark.parametrize("readers", ["threads, each of all", "processes, each of a share"])
def test_many_readers_of_one_file(store, readers):
    lake = Lake(f"{store.url}/lake")
    table = pa.table({"a": np.random.default_rng(0).random(8 * GROUP)})
    path, size = lake.write_parquet("snapshots", table, row_group_size=GROUP, use_dictionary=False)

    def read_groups(groups):
        with lake.open_parquet(path) as parquet:
            return parquet.read_row_groups(groups, use_threads=False)

    if readers.startswith("threads"):
        with ThreadPoolExecutor(8) as pool:
            assert all(part == table for part in pool.map(read_groups, [range(8)] * 8))
    else:
        for group in range(8):
            remote_files._newest.clear()  # A process has a cache of its own.
            assert read_groups([group]) == table.slice(group * GROUP, GROUP)
    check(store, path, size)


@on("s3")
def test_a_whole_build_and_a_later_one_that_packs_from_the_lake(store, tmp_path):
    data = as_parquet(shown(20_000, unread=40), row_group_size=5000)
    items = pl.DataFrame({"sku": shown(20_000)["sku"], "price": np.arange(20_000.0)}).write_csv()
    store.put("logs/2026-03-01.parquet", data)
    store.put("logs/items.csv", items.encode())
    logs = {"role": "exposures", "path": f"{store.url}/logs/{{day}}.parquet", "columns": COLUMNS}
    table = {"role": "items", "path": f"{store.url}/logs/items.csv", "static": ["price"]}
    sources = {"shown": logs | {"labels": {"click": "ts % 7 = 0"}}}
    sources["items"] = table | {"columns": {"item_id": "sku"}}
    shop = Shop(tmp_path, output=f"{store.url}/lake", sources=sources)

    def stored(*folders):
        lake = Lake(shop.config.output)
        return {path: entry.size for f in folders for path, entry in lake.find(f).items()}

    shop.build(buckets=8)
    logged = needed_of(data, COLUMNS.values()) + len(items)
    # Each shard is read back once, to be checked.
    check(store, "", logged + sum(stored("snapshots", "shards").values()))

    before = stored("shards")
    shop.settings["history"] = {"max_units": 3}
    remote_files._newest.clear()
    store.front.fetched.clear()
    assert shop.build(buckets=8).published
    read = stored("units", "counts", "records", "shards")
    check(store, "", sum(size for path, size in read.items() if path not in before))


def test_any_reads_give_the_files_bytes_as_caches_come_and_go(monkeypatch):
    monkeypatch.setattr(remote_files, "_KEPT_BYTES", 3000)
    monkeypatch.setattr(remote_files, "_REQUEST_BYTES", 100)
    random, files = np.random.default_rng(0), Filesystem("memory://any-reads/a")
    files.write(files.root, data := random.bytes(2000))

    def read_about(seed):
        random = np.random.default_rng(seed)
        file = remote_files.RemoteFile(files, files.root, in_order=seed % 2)
        for start, size, other in random.integers(0, [2100, 300, 2000], (200, 3)).tolist():
            file.fetch([(other, other + 40), (other + 45, other + 90), (start, start + 1)])
            file.seek(start)
            assert file.read(size) == data[start : start + size]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(read_about, range(4)))
    files.remove(files.root)


def test_a_read_looks_at_few_of_the_ranges_that_are_kept():
    compared = []

    class Watched(int):
        def __lt__(self, other):
            compared.append(other)
            return int(self) < other

        def __gt__(self, other):
            compared.append(other)
            return int(self) > other

    files = Filesystem("memory://many-ranges/a")
    files.write(files.root, data := np.random.default_rng(0).bytes(10_000))
    file = remote_files.RemoteFile(files, files.root)
    file.fetch((start, start + 1) for start in range(0, len(data), 10))
    assert file.read_range(Watched(5_000), Watched(5_001)) == data[5_000:5_001]
    assert 0 < len(compared) < 100
    files.remove(files.root)
