"""A format is its reader, and nothing else needs to know of it."""

import polars as pl

from ctxunits.jobs.config import load_config
from ctxunits.jobs.init import init
from ctxunits.pipelines.sources import READERS
from ctxunits.pipelines.sources.batches import RawBatch
from ctxunits.pipelines.sources.formats.base import FormatReader
from tests.pipelines.sources.reading import ROW, T, read


class Feather(FormatReader):
    title, suffixes = "Feather", (".feather",)

    def read(self, file, layout, values):
        yield RawBatch(pl.read_ipc(file.path))

    def sample(self, file):
        return pl.read_ipc(file.path).to_dicts()


def test_a_registered_reader_serves_init_and_reading(tmp_path, monkeypatch):
    monkeypatch.setitem(READERS, "feather", Feather())
    pl.DataFrame([ROW]).write_ipc(path := tmp_path / "shown.feather")
    source = load_config(init([path], out=tmp_path / "pipeline.yaml")).sources["shown"]
    rows = read(path, columns=source.columns).rows
    assert rows.select("request_id", "user_id", "item_id", "time").rows() == [("r1", "ann", "a", T)]
