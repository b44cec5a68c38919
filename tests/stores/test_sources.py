"""Logs on each store: how they are listed, and what a failure says."""

import socket
import traceback

import deltalake
import pyarrow as pa
import pytest

from ctxunits.jobs.status import status
from ctxunits.model.loader import ShardLoader
from ctxunits.pipelines.shards.filesystem import Filesystem
from ctxunits.pipelines.sources import find_files, missing_sources
from ctxunits.pipelines.sources.files import modified_time, open_file
from ctxunits.schemas.errors import AccessDenied, ConfigError, InputError, StoreError
from tests.jobs.shop import Shop, march
from tests.pipelines.sources.reading import ROW, T, config_of, read
from tests.stores.conftest import OBJECT_STORES, on

pytestmark = pytest.mark.slow

CSV = f"{','.join(ROW)}\nr,u,a,{T}\n".encode()


def test_a_files_url_keeps_its_scheme_host_and_account(store):
    for name in ("a b.csv", "_SUCCESS", "hour=1_$folder$", "hour=1/é.csv", "c.csv._COPYING_"):
        store.put(f"logs/dt=2026-03-02/{name}", CSV if name.endswith(".csv") else b"")
    store.put("logs/dt=2026-03-02_$folder$", b"")
    folder = f"{store.url}/logs/dt=2026-03-02"
    for pattern in ("logs", "logs/dt={day}/", "logs/dt=2026-03-0?/**"):
        files = find_files(config_of(f"{store.url}/{pattern}"), "log")
        assert [file.path for file in files] == [f"{folder}/a b.csv", f"{folder}/hour=1/é.csv"]
    scheme, _, rest = folder.partition(":")
    assert read(f"{scheme.upper()}:{rest}/a b.csv")["item_id"] == ["a"]
    assert modified_time(files[0].path) == modified_time(files[0].path) > T
    daily = config_of(f"{store.url}/logs/dt={{day}}")
    assert missing_sources(daily, march(3)) == [f"{store.url}/logs/dt=2026-03-03"]


@on(*OBJECT_STORES)
def test_an_empty_object_that_marks_a_folder_is_no_log(store):
    store.put("logs/eu/web/a.csv", CSV)
    store.put("logs/eu", b"")
    assert read(f"{store.url}/logs")["item_id"] == ["a"]


@on(*OBJECT_STORES)
def test_a_bucket_that_is_not_there_is_not_taken_for_late_logs(store):
    assert find_files(config_of(f"{store.url}/logs/dt={{day}}"), "log") == []
    mistyped = store.url.replace("://b", "://x")
    with pytest.raises(InputError, match=r"the bucket .*://x.* does not exist"):
        find_files(config_of(f"{mistyped}/logs/dt={{day}}"), "log")


def test_a_file_of_the_same_size_is_read_anew_once_it_has_changed(store):
    config, versions = config_of(f"{store.url}/a.csv"), set()
    for item in "ab":
        store.put("a.csv", CSV.replace(b",a,", f",{item},".encode()))
        versions |= {file.version for file in find_files(config, "log")}
        assert read(f"{store.url}/a.csv")["item_id"] == [item]
    assert len(versions) == 2


def test_a_file_that_is_replaced_while_it_is_read_is_not_blended(store):
    def read_in_halves():
        with open_file(f"{store.url}/a.csv") as stream:
            stream.read(4)
            store.put("a.csv", b"new: new")
            stream.read(4)

    store.put("a.csv", b"old: old")
    with pytest.raises(InputError, match=r"a\.csv: it changed while it was read"):
        read_in_halves()


def test_a_range_past_the_end_is_empty(store):
    store.put("a", b"abc")
    files = Filesystem(f"{store.url}/a")
    assert [files.read(files.root, start, 9) for start in (1, 5)] == [b"bc", b""]


@on("s3")
def test_a_failure_is_not_taken_for_the_end_of_a_file(store):
    store.put("part-416.csv", b"abc")
    files = Filesystem(f"{store.url}/part-416.csv")
    store.front.fault = lambda request: (400, "") if request.headers["Range"] else None
    with pytest.raises(StoreError, match="cannot be read"):
        files.read(files.root, 1, 3)


@on(*OBJECT_STORES)
def test_a_refusal_is_not_taken_for_an_empty_folder(store, impatient):
    store.put("logs/2026-03-01.csv", CSV)
    config = config_of(f"{store.url}/logs/{{day}}.csv")
    denial = "<Error><Code>AccessDenied</Code><Message>Denied</Message></Error>"
    store.front.fault = lambda _: (403, denial)
    with pytest.raises(AccessDenied, match="logs: cannot be listed"):
        find_files(config, "log")
    store.front.fault = lambda _: "hang up"
    with pytest.raises(StoreError, match=r"/logs/\{day\}\.csv: cannot be"):
        find_files(config, "log")


def test_a_refused_connection_is_one_line(s3_server, tmp_path, monkeypatch, impatient):
    import s3fs

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setattr(s3fs.S3FileSystem, "cachable", False)
        with pytest.raises(StoreError, match=r"^s3://b/lake/.*Could not connect.*$"):
            status(Shop(tmp_path, output="s3://b/lake").config)


@on(*OBJECT_STORES)
def test_no_error_repeats_a_credential(store, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_CLIENT_SECRET", secret := "-".join(["hunter"] * 2))
    quoted = f"at https://127.0.0.1/x?sv=1&amp;sig={secret[:6]} with {secret}"
    store.front.fault = lambda _: (400, f"<Error><Code>X</Code><Message>{quoted}</Message></Error>")
    with pytest.raises(StoreError, match=r"\*\*\*") as raised:
        Filesystem(store.url).find(Filesystem(f"{store.url}/logs").root)
    assert secret[:6] not in "".join(traceback.format_exception(raised.value))


@on("azure")
def test_a_connection_string_does_not_lead_to_another_account(store):
    with pytest.raises(ConfigError, match="for another account"):
        Filesystem(store.url.replace("@dummy.", "@other."))


def test_the_loader_refuses_a_secret_too():
    with pytest.raises(ConfigError, match="no password") as raised:
        ShardLoader("memory://lake?sig=hunter2")
    assert "hunter2" not in str(raised.value)


def test_a_missing_client_names_its_extra(monkeypatch):
    def missing(*_, **__):
        raise ImportError

    monkeypatch.setattr("fsspec.url_to_fs", missing)
    with pytest.raises(ConfigError, match=r"gs://b: .*install ctxunits\[gcs\]"):
        Filesystem("gs://b/lake")


@on("s3", "azure")
def test_a_delta_table_is_read_with_the_same_variables(store):
    rows = pa.Table.from_pylist([ROW, ROW | {"sku": "gone"}])
    deltalake.write_deltalake(url := f"{store.url}/table", rows)
    deltalake.DeltaTable(url).delete("sku = 'gone'")
    assert read(url)["item_id"] == [ROW["sku"]]


@on("s3")
def test_a_delta_tables_error_gives_its_deepest_cause(store, monkeypatch):
    deltalake.write_deltalake(url := f"{store.url}/table", pa.Table.from_pylist([ROW]))
    monkeypatch.delenv("AWS_ALLOW_HTTP")
    with pytest.raises(InputError, match=r"\A[^\n\x1b]+: URL scheme is not allowed\Z"):
        read(url)
