import pyarrow as pa
import pytest
from deltalake import write_deltalake

from ctxunits.schemas.errors import InputError
from tests.pipelines.sources.reading import COLUMNS, FORMATS, NESTED, ROW, T, items, read

OTHERS = {key: value for key, value in ROW.items() if key != "sku"}
RENAMED = COLUMNS | {"item_id": "COALESCE(sku, product)"}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("sql", ["COALESCE(sku, product)", "LOWER(IFNULL(product, sku))"])
def test_a_file_needs_one_of_the_names(write, name, sql):
    folder = write(f"logs/1{name}", [ROW]).parent
    columns = COLUMNS | {"item_id": sql}
    assert read(folder, columns=columns)["item_id"] == ["a"]
    write(f"logs/2{name}", [{**OTHERS, "product": 7}])
    assert read(folder, columns=columns)["item_id"] == ["a", "7"]


@pytest.mark.parametrize("name", FORMATS)
def test_neither_name_is_an_error(write, name):
    with pytest.raises(InputError, match=r"columns\.item_id: .* has no column sku"):
        read(write(name, [OTHERS]), columns=RENAMED)


@pytest.mark.parametrize("name", FORMATS)
def test_a_constant_stands_in_for_a_column_that_some_file_has(write, name):
    folder = write(f"logs/1{name}", [ROW]).parent
    where = "NOT COALESCE(is_bot, false)"
    with pytest.raises(InputError, match="has no column is_bot"):
        read(folder, where=where)
    write(f"logs/2{name}", [{**ROW, "sku": "b", "is_bot": True}])
    assert read(folder, where=where)["item_id"] == ["a"]


@pytest.mark.parametrize("name", NESTED)
def test_a_member_and_its_struct_may_be_renamed(write, name):
    for at, field in enumerate([{"item": {"sku": "a"}}, {"item": {"id": 2}}, {"ad": {"id": "c"}}]):
        folder = write(f"logs/{at}{name}", [OTHERS | field]).parent
    columns = COLUMNS | {"item_id": "COALESCE(item.sku, item.id, ad.id)"}
    assert read(folder, columns=columns)["item_id"] == ["a", "2", "c"]


@pytest.mark.parametrize("name", NESTED)
def test_so_may_a_list(write, name):
    write(f"logs/1{name}", [{**OTHERS, "hits": [{"id": "a"}, {"id": "b"}], "tags": ["x"]}])
    path = write(f"logs/2{name}", [{**OTHERS, "ads": [{"id": "c"}], "words": ["y", "z"]}])
    columns = COLUMNS | {"item_id": "COALESCE(hits.id, ads.id)", "tags": "COALESCE(tags, words)"}
    result = read(path.parent, items(tags="ids"), explode=["hits", "ads"], columns=columns)
    assert result.rows.select("item_id", "position", "feature_tags").rows() == [
        ("a", 1, ["x"]),
        ("b", 2, ["x"]),
        ("c", 1, ["y", "z"]),
    ]


def test_a_time_may_change_its_name_and_type_in_a_delta_table(tmp_path):
    stamp = pa.array([T + 5], pa.timestamp("ms", "UTC")).cast(pa.timestamp("us", "UTC"))
    later = pa.table({"req": ["r2"], "uid": ["bo"], "product": ["b"], "at": stamp})
    write_deltalake(tmp_path, pa.Table.from_pylist([ROW]))
    write_deltalake(tmp_path, later, mode="append", schema_mode="merge")
    result = read(tmp_path, columns=RENAMED | {"time": 'COALESCE(ts, "at")'})
    assert sorted(result.rows.select("item_id", "time").rows()) == [("a", T), ("b", T + 5)]
