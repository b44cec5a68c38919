import os
import tempfile
from datetime import date
from pathlib import Path

import fsspec
import pytest

from ctxunits.pipelines.sources import find_files, missing_sources, verify_columns
from ctxunits.pipelines.sources.listing import list_files
from ctxunits.schemas.errors import AccessDenied, ConfigError, InputError
from tests.pipelines.sources.reading import T, config_of, read

CSV = f"req,uid,sku,ts\nr,u,a,{T}\n"
SECOND = date(2026, 3, 2)


def names(config, days=None):
    return [Path(file.path).name for file in find_files(config, "log", days)]


@pytest.mark.parametrize(
    ("pattern", "file"),
    [
        ("{day}.csv", "{day}.csv"),
        ("dt={day}", "dt={day}/hour=1/a.csv"),
        ("*/log_{day}_*.csv", "eu/log_{day}_2020-01-01.csv"),
        ("**/{day}/*.csv", "eu/web/{day}/a.csv"),
    ],
)
def test_day_narrows_the_scan(write, tmp_path, pattern, file):
    paths = [write(file.format(day=f"2026-03-0{day}"), CSV) for day in (1, 2, 3)]
    config = config_of(tmp_path / pattern)
    assert [found.day.day for found in find_files(config, "log")] == [1, 2, 3]
    assert [found.path for found in find_files(config, "log", [SECOND])] == [str(paths[1])]
    assert missing_sources(config, SECOND) == []
    assert len(missing_sources(config, date(2026, 3, 9))) == 1


def test_a_table_keeps_its_earlier_snapshots(write, tmp_path):
    for day in (1, 2, 3):
        write(f"2026-03-0{day}.csv", CSV)
    config = config_of(tmp_path / "{day}.csv", role="items", columns={"item_id": "sku"})
    assert names(config, [SECOND]) == ["2026-03-01.csv", "2026-03-02.csv"]


@pytest.mark.parametrize("glob", ["", "*", "**"])
def test_markers_and_unfinished_output_are_passed_over(write, tmp_path, glob):
    for name in ("a.csv", "_SUCCESS", ".a.csv.crc", "_temporary/0/b.csv", "README.md"):
        write(f"logs [old]/{name}", CSV)
    assert names(config_of(tmp_path / "logs [old]" / glob)) == ["a.csv"]


def test_linked_files_and_folders_are_followed(write, tmp_path):
    real = write("real/a.csv", CSV)
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs" / "b.csv").symlink_to(real)
    (tmp_path / "logs" / "more").symlink_to(real.parent)
    assert names(config_of(tmp_path / "logs")) == ["b.csv", "a.csv"]
    assert names(config_of(tmp_path / "logs" / "*" / "*.csv")) == ["a.csv"]
    assert names(config_of(tmp_path / "logs" / "more" / "*.csv")) == ["a.csv"]


@pytest.mark.parametrize("pattern", ["", "*", "*/eu/a.csv", "**/*.csv", "b", "b/eu/*.csv"])
def test_a_folder_that_may_not_be_read_is_not_taken_for_empty(pattern):
    def list_without(*folders):
        for folder in folders:
            (logs / folder).chmod(0)
        user = os.geteuid()
        os.seteuid(user or 65534)  # Root may read any folder.
        try:
            return list_files(f"{logs}/{pattern}")
        finally:
            os.seteuid(user)

    with tempfile.TemporaryDirectory() as name:  # Only its owner may enter `tmp_path`.
        (logs := Path(name)).chmod(0o755)
        for folder in ("a/eu", "b/eu", "_temporary", "lost+found"):
            (logs / folder).mkdir(parents=True)
        (logs / "b/eu/a.csv").touch()
        assert list(list_files(f"{logs}/{pattern}")) == [f"{logs}/b/eu/a.csv"]
        assert list(list_without("_temporary", "lost+found")) == [f"{logs}/b/eu/a.csv"]
        with pytest.raises(AccessDenied, match="b/eu: cannot be listed"):
            list_without("b/eu")


def test_a_changed_file_has_another_version(write):
    config = config_of(write("a.csv", CSV))
    before = find_files(config, "log")
    write("a.csv", CSV + CSV)
    assert find_files(config, "log") != before


def test_wrong_paths_name_the_key(write, tmp_path):
    with pytest.raises(ConfigError, match=r"sources\.log\.path: no file matches"):
        names(config_of(tmp_path / "none.csv"))
    with pytest.raises(ConfigError, match=r"sources\.log\.format: .*log\.dat"):
        names(config_of(write("log.dat", CSV)))
    assert read(tmp_path / "log.dat", format="csv")["item_id"] == ["a"]


@pytest.mark.parametrize("name", ["log.txt", "log.TXT.gz"])
def test_a_txt_file_is_a_table(write, name):
    assert read(write(name, CSV.replace(",", "\t")))["item_id"] == ["a"]


def test_urls_go_through_fsspec(write, tmp_path):
    store = fsspec.filesystem("memory")
    store.pipe("/test-urls/2026-03-02/a.csv.gz", write("a.csv.gz", CSV).read_bytes())
    parquet = write("b.parquet", [{"req": "r", "uid": "u", "sku": "b", "ts": T}])
    store.pipe("/test-urls/2026-03-02/b.parquet", parquet.read_bytes())
    assert read("memory://test-urls/{day}")["item_id"] == ["a", "b"]
    assert {f.day for f in find_files(config_of("memory://test-urls/{day}"), "log")} == {SECOND}
    store.rm("/test-urls", recursive=True)


@pytest.mark.s3
def test_logs_on_s3(write, s3):
    store = fsspec.filesystem("s3")
    records = [{"req": "r", "uid": "u", "sku": "a", "ts": T}]
    for name in ("a.csv.gz", "b.jsonl", "c.parquet"):
        store.pipe(f"{s3}/logs/dt=2026-03-02/{name}", write(name, records).read_bytes())
    store.pipe(f"{s3}/logs/dt=2026-03-02/_SUCCESS", b"")
    config = config_of(f"{s3}/logs/dt={{day}}")
    assert read(f"{s3}/logs/dt={{day}}")["item_id"] == ["a"] * 3
    before = find_files(config, "log", [SECOND])
    store.pipe(f"{s3}/logs/dt=2026-03-02/b.jsonl", write("b.jsonl", records).read_bytes().upper())
    assert len(set(find_files(config, "log", [SECOND])) - set(before)) == 1
    assert missing_sources(config, date(2026, 3, 3)) == [f"{s3}/logs/dt=2026-03-03"]


def test_one_broken_file_does_not_fail_the_whole_source(write, tmp_path):
    write("2026-03-01.csv", CSV)
    write("2026-03-02.csv", "half,a,hea")
    config = config_of(tmp_path / "{day}.csv")
    verify_columns(config)
    with pytest.raises(InputError, match=r"2026-03-02\.csv has no column req"):
        read(tmp_path / "{day}.csv")
