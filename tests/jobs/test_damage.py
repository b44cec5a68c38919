"""Damage is found, and mended if it can be. Files that are not the lake's are left alone."""

import os
import shutil
from copy import deepcopy
from pathlib import Path

import pytest

from ctxunits.jobs.clean import clean
from ctxunits.jobs.compact import compact
from ctxunits.jobs.forget import forget
from ctxunits.jobs.status import status
from ctxunits.jobs.verify import verify
from ctxunits.pipelines.shards.snapshot import Snapshot
from ctxunits.schemas.errors import ConfigError, InputError
from tests.jobs.shop import Shop, at, derived_inputs, march, run

pytestmark = pytest.mark.slow

FROM_UNITS = [
    "counts/2026-03-01/*",
    "records/2026-03-01.json",
    "days/2026-03-01.json",
    "shards/*/manifest.json",
    "shards/*/*.tar",
    "units/_delta_log/*1.json",
    "inventory.json",
]
FROM_LOGS = ["units/day=2026-03-01/*", "rejected/2026-03-01/*", "snapshots/*"]


def rot(path):
    """Flips a bit, and leaves the file's time as it was."""
    was, data = path.stat(), bytearray(path.read_bytes())
    data[len(data) // 2 if path.suffix != ".json" else -1] ^= 4
    path.write_bytes(data)
    os.utime(path, ns=(was.st_atime_ns, was.st_mtime_ns))


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    shop = Shop(tmp_path_factory.mktemp("sound"), lake={"freeze_after": "1d"}).trade(1, 2, 3, 4)
    table = {"role": "items", "path": "items.csv", "columns": {"item_id": "sku"}}
    shop.settings["sources"]["items"] = table | {"static": ["brand"]}
    shop.settings["features"]["item"]["brand"] = "categorical"
    (shop.folder / "items.csv").write_text("sku,brand\ntea,leaf\n")
    shop.write("clicks", 1, [{"req": "?", "uid": "ed", "sku": "tea", "ts": at(1, 9)}], append=True)
    shop.build()
    return shop


@pytest.fixture
def shop(sound, tmp_path):
    copy = Shop(sound.folder, **sound.settings | {"output": str(tmp_path / "lake")})
    shutil.copytree(sound.folder / "lake", tmp_path / "lake")
    return copy


def inputs(shop):
    return shop.examples(), derived_inputs(Snapshot.open(shop.config.output))


def without_logs(shop):
    """Those of the first two days expire."""
    shop.settings = deepcopy(shop.settings)
    for name in ("shown", "clicks"):
        recent = Path(shop.config.output).with_name(name)
        shutil.copytree(shop.folder / name, recent, ignore=shutil.ignore_patterns("*[12].csv"))
        shop.settings["sources"][name]["path"] = f"{recent}/{{day}}.csv"


@pytest.mark.parametrize("harm", [rot, truncate, Path.unlink])
@pytest.mark.parametrize("pattern", FROM_UNITS + FROM_LOGS)
def test_damage_is_named_and_then_made_again(shop, pattern, harm):
    right, lake = inputs(shop), Path(shop.config.output)
    harm(victim := min(lake.glob(pattern)))
    faults = verify(shop.config)
    is_untold = harm is Path.unlink and pattern == "inventory.json"
    assert bool(faults) != is_untold
    assert is_untold or "_delta_log" in pattern or str(victim) in faults[0]
    status(shop.config)
    if pattern in FROM_UNITS:
        without_logs(shop)
    shop.build()
    assert (inputs(shop), verify(shop.config), len(shop.units())) == (right, [], 16)
    assert shop.build().built == {}


def test_a_file_that_is_written_to_is_mended_with_no_verify(shop):
    right = inputs(shop)
    rot(victim := min(Path(shop.config.output).glob("shards/*/*.tar")))
    victim.touch()
    shop.build()
    assert inputs(shop) == right


def test_units_that_rot_are_made_again_when_they_are_next_read(shop):
    rot(min(Path(shop.config.output).glob("units/day=2026-03-01/*")))
    shop.settings["history"] = {"max_units": 2}
    assert list(shop.build().built) == [march(1)]
    assert shop.examples() == shop.afresh()


def test_units_that_nothing_can_give_again_are_named_until_they_are_given_up(shop):
    (victim := min(Path(shop.config.output).glob("units/day=2026-03-01/*"))).unlink()
    without_logs(shop)
    for command in ("verify", "build"):
        done = run(command, shop.save())
        assert (done.returncode, victim.name in done.stdout + done.stderr) == (2, True)
        assert "Traceback" not in done.stderr
    assert shop.build([march(1)], allow_loss=True, refresh=True).withdrawn == [march(1)]
    assert run("verify", shop.file).returncode == 0


def test_forget_on_a_lake_with_lost_units_is_finished_by_the_build_that_mends_them(shop):
    min(Path(shop.config.output).glob("units/day=2026-03-01/*")).unlink()
    with pytest.raises(InputError, match="run `ctxunits build`"):
        forget(shop.config, "ann")
    shop.build()
    assert {example["user_id"] for example in shop.examples()} == {"bo", "cy", "di"}


def test_the_list_of_forgotten_users_cannot_vanish_unnoticed(shop):
    forget(shop.config, "ann")
    Path(shop.config.output, "forgotten.json").unlink()
    with pytest.raises(InputError, match=r"forgotten\.json: missing"):
        shop.build(rebuild=True)


def test_clean_waits_while_it_cannot_tell_what_is_in_use(shop):
    truncate(Path(shop.config.output, "days/2026-03-01.json"))
    with pytest.raises(InputError, match=r"days/2026-03-01\.json: damaged"):
        clean(shop.config, 0)


OWN = ["units/notes.txt", "shards/export/part.tar", "days/notes.json", "reports/sales.html"]


def test_a_users_files_inside_the_lake_are_left_alone(shop):
    lake = Path(shop.config.output)
    [shard_set] = lake.glob("shards/*")
    mine = [lake / name for name in (*OWN, "units/day=2026-03-01/a.parquet", "records/a.json")]
    for path in (mine := [*mine, shard_set / "notes.tar"]):
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    shop.build(rebuild=True)
    compact(shop.config)
    forget(shop.config, "ann")
    clean(shop.config, 0)
    assert {path.read_text() for path in mine} == {"mine"}
    assert (len(shop.examples()), verify(shop.config)) == (12, [])


@pytest.mark.parametrize("name", [*OWN, "reports/index.html", "inventory.json", "counts"])
def test_a_folder_with_other_things_under_the_lakes_names_is_no_new_output(name, tmp_path):
    shop, mine = Shop(tmp_path).trade(1), tmp_path / "lake" / name
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    with pytest.raises(ConfigError, match=f"{name}: the folder is no lake yet"):
        shop.build()
    mine.rename(tmp_path / "lake" / "readme.txt")
    assert shop.build().published == [march(1)]
