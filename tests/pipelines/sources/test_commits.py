import json
from pathlib import Path

import fsspec
import pyarrow as pa
import pytest
from deltalake import write_deltalake

from ctxunits.schemas.errors import InputError
from tests.pipelines.sources.reading import ROW, read


@pytest.fixture(params=["disk", "store"])
def place(request, tmp_path):
    """Gives the path or URL under which what the test has written can be read."""
    store = fsspec.filesystem("memory")

    def place(pattern):
        if request.param == "disk":
            return f"{tmp_path}/{pattern}"
        for path in filter(Path.is_file, tmp_path.rglob("*")):
            store.pipe(f"/test-commits/{path.relative_to(tmp_path)}", path.read_bytes())
        return f"memory://test-commits/{pattern}"

    yield place
    if store.exists("/test-commits"):
        store.rm("/test-commits", recursive=True)


@pytest.mark.parametrize(
    "pattern", ["t/dt=2026-03-01", "t/dt={day}", "t/*/*.parquet", "*/dt=*", "**/*.parquet", None]
)
def test_no_path_reaches_into_a_delta_table(tmp_path, place, pattern):
    table = pa.Table.from_pylist([{**ROW, "dt": "2026-03-01"}])
    write_deltalake(tmp_path / "t", table, partition_by=["dt"])
    one_file = next(tmp_path.rglob("*.parquet")).relative_to(tmp_path)
    with pytest.raises(InputError, match=r"reaches into the Delta table \S+/t,"):
        read(place(pattern or one_file))


@pytest.mark.parametrize("pattern", ["s", "s/dt={day}", "s/dt=2026-03-01", "*/*/*/*.csv"])
def test_only_what_a_spark_stream_committed_is_read(write, place, pattern):
    def log(batch, **actions):
        entries = (
            json.dumps({"path": f"s3a://old/s/dt=2026-03-01/new%20york/{name}.csv", "action": what})
            for name, what in actions.items()
        )
        write(f"s/_spark_metadata/{batch}", "\n".join(["v1", *entries]))

    for name in "abcdef":
        write(f"s/dt=2026-03-01/new york/{name}.csv", [{**ROW, "sku": name}])
    write("s/dt=2026-03-01/oslo/a.csv", [{**ROW, "sku": "elsewhere"}])
    log(8, f="add")
    log("9.compact", a="add", b="add")
    log(10, c="add", b="delete")
    log(".11.tmp", d="add")
    assert read(place(pattern))["item_id"] == ["a", "c"]


def test_a_ruined_stream_log_is_named(write):
    write("s/_spark_metadata/0", 'v1\n{"path": "fi')
    with pytest.raises(InputError, match="_spark_metadata/0 is not the log"):
        read(write("s/a.csv", [ROW]).parent)
