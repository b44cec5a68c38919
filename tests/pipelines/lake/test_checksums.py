from random import Random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctxunits.pipelines.lake.files import Lake
from ctxunits.schemas.errors import DamagedFile


@pytest.mark.parametrize("rows", [0, 50, 200_000])
def test_no_flipped_bit_or_cut_passes_and_other_readers_see_a_plain_file(rows, tmp_path):
    lake, random = Lake(str(tmp_path)), Random(rows)
    table = pa.table({name: np.random.default_rng(0).random(rows) for name in "ab"})
    path, size = lake.write_parquet("snapshots", table, row_group_size=30_000)
    assert pq.read_table(tmp_path / path) == lake.read_parquet([path], table.schema) == table
    sound = (tmp_path / path).read_bytes()
    for place in [*random.sample(range(size), 20), *range(size - 40, size)]:
        flipped = (
            sound[:place] + bytes([sound[place] ^ 1 << random.randrange(8)]) + sound[place + 1 :]
        )
        for data in (flipped, sound[:place]):
            (tmp_path / path).write_bytes(data)
            with pytest.raises(DamagedFile, match=path):
                lake.check_parquet(path)


def test_part_of_a_large_file_is_read_and_checked_alone(tmp_path, monkeypatch):
    lake, fetched = Lake(str(tmp_path)), []
    table = pa.table({"a": np.random.default_rng(0).random(1_000_000)})
    path, size = lake.write_parquet("snapshots", table, row_group_size=50_000, use_dictionary=False)
    with (tmp_path / path).open("r+b") as file:
        file.seek(100)
        file.write(b"damage")
    read = lake.store.read
    monkeypatch.setattr(lake.store, "read", lambda *at: fetched.append(at[2] - at[1]) or read(*at))
    with lake.open_parquet(path) as parquet:
        assert parquet.read_row_group(5) == table[250_000:300_000]
    assert sum(fetched) < size / 3
    with pytest.raises(DamagedFile, match="checksum"), lake.open_parquet(path) as parquet:
        parquet.read_row_group(0)


def test_no_flipped_bit_of_a_json_file_passes(tmp_path):
    lake = Lake(str(tmp_path))
    lake.write_json("tables.json", {"rows": 1500})
    sound = lake.read("tables.json")
    for place in range(len(sound)):
        data = bytearray(sound)
        data[place] ^= 1
        lake.store.write("tables.json", data)
        with pytest.raises(Exception, match=r"tables\.json: (damaged|format version)"):
            lake.read_json("tables.json", dict)
