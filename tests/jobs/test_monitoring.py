"""What programs read from the command line: JSON, and Prometheus's text."""

import json
import tomllib
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from ctxunits.jobs.cli import app
from tests.jobs.shop import Shop, at, run

AWKWARD = 'a "b" \\n\n{c="d"} 搜索'
NOON = at(5, 12).isoformat()
PRICES = {
    "type": "expect_column_values_to_be_between",
    "kwargs": {"column": "price", "max_value": 2, "mostly": 0.9},
    "severity": "warn",
}


def invoke(*words):
    return CliRunner().invoke(app, [*map(str, words)])


def strict(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def answer(*words):
    return strict(invoke(*words, "--json").stdout)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Two days with a warning, one with no logs, and one that is stopped."""
    quality = {"min_requests": 4, "expectations": [PRICES], "checks": {"volume": {"block": 0.5}}}
    shop = Shop(tmp_path_factory.mktemp("shop"), quality=quality).trade(1, 2, 4)
    shop.settings["sources"]["shown"]["domain"] = AWKWARD
    shop.click_jam(2)
    shop.click_jam(2)
    for source, rows in {"shown": 2, "clicks": 1}.items():
        file = shop.folder / source / "2026-03-04.csv"
        file.write_text("".join(file.read_text().splitlines(keepends=True)[: 1 + rows]))
    shop.built = answer("build", shop.save(), "--as-of", NOON)
    return shop


def test_the_version_is_the_project_s():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert invoke("--version").stdout == f"ctxunits {project['version']}\n"


def test_a_build_that_stops_a_day_tells_the_rest_too(shop):
    built = shop.built
    assert built["published"] == ["2026-03-01", "2026-03-02"]
    assert "25% of the usual number" in built["stopped"]["2026-03-04"]
    assert (built["error"]["exit_code"], built["rejected"]) == (3, {"duplicate": 1})
    assert "on price fails in 8 of 8 rows" in str(built["warnings"]["2026-03-02"])
    again = answer("build", shop.file, "--day", "2026-03-02", "--dry-run", "--as-of", NOON)
    assert (again["unchanged"], again["dry_run"], again["error"]) == (["2026-03-02"], True, None)


def test_status_gives_each_day_s_rows_and_checks(shop):
    days = answer("status", shop.file, "--as-of", NOON)["days"]
    assert [(day["state"], day["verdict"], day["age_seconds"] / 3600) for day in days] == [
        ("published", "warned", 84),
        ("published", "warned", 60),
        ("missing", None, 36),
        ("stopped", "stopped", 12),
    ]
    assert days[1]["rows"]["clicks"] == {"read": 6, "kept": 5, "duplicate": 1}
    checks = {one["check"]: one for one in days[3]["checks"]}
    volume = [checks["volume"][key] for key in ("result", "value", "usual", "relative_to")]
    assert volume == ["block", 0.25, 1, 4]
    assert checks["volume"]["limits"] == {"warn": {"min": 0.7}, "block": {"min": 0.5}}
    assert answer("status", shop.file, "--as-of", NOON, "--last", 2)["days"] == days[2:]


def test_prometheus_reads_the_gauges_and_a_log_s_text_stays_text(shop):
    text = invoke("status", shop.file, "--prometheus", "--as-of", NOON).stdout
    samples = [one for family in text_string_to_metric_families(text) for one in family.samples]
    assert len({(one.name, *sorted(one.labels.items())) for one in samples}) == len(samples)

    def values(name, day, **labels):
        wanted = {"lake": shop.config.output, "day": f"2026-03-0{day}", **labels}.items()
        named = (one for one in samples if one.name == f"ctxunits_{name}")
        return [one.value for one in named if wanted <= one.labels.items()]

    assert [values("day_state", day, state="stopped") for day in (2, 3, 4)] == [[0], [0], [1]]
    assert values("day_age_seconds", 3) == [36 * 3600]
    assert values("rows", 2, source="clicks", reason="duplicate") == [1]
    assert [sum(values("rows", 2, source="clicks"))] == values("rows_read", 2, source="clicks")
    assert values("check_value", 2, check="list_length", subject=AWKWARD) == [1]
    assert values("check_value", 4, check="volume") == [0.25]
    assert values("check_result", 4, check="volume") == [2]
    assert values("check_limit", 4, check="volume", severity="block", bound="min") == [0.5]
    assert values("check_result", 2, check="expectations.0", subject="price") == [1]


def test_status_says_so_if_there_is_no_day_yet(tmp_path):
    printed = invoke("status", Shop(tmp_path).trade(2).save(), "--as-of", "2026-02-01").stdout
    assert printed.startswith("There is no day yet")


def test_check_gives_its_findings(tmp_path):
    shop = Shop(tmp_path).trade(1)
    file = tmp_path / "shown/2026-03-01.csv"
    file.write_text(file.read_text().replace(",3,", ",inf,", 1))
    found = answer("check", shop.save())
    assert (found["join_rates"], found["domains"]) == ({"clicks": 1}, ["search"])
    assert (found["sources"]["shown"]["read"], len(found["sources"]["shown"]["rows"])) == (8, 3)
    assert (found["heads"]["click"]["trainable"], found["error"]) == (True, None)
    assert [item["item_id"] for item in found["unit"]["items"]] == ["tea", "jam"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["check", "none.yaml"], "none.yaml"),
        (["status", "none.yaml"], "none.yaml"),
        (["status", "none.yaml", "--prometheus"], "either it or --json"),
        (["status"], "CONFIG"),
        (["build", "none.yaml", "--to", "2026-03-01"], "give --from"),
        (["build", "none.yaml", "--day", "yesterday"], "'yesterday' is not a day; write it as in"),
        (["status", "none.yaml", "--as-of", "now"], "'now' is not a time; write it as in"),
        (["build", "none.yaml", "--dya"], "--dya"),
    ],
)
def test_a_failure_is_json_too(words, cause):
    error = answer(*words)["error"]
    assert (cause in error["message"], error["exit_code"]) == (True, 2)


NOISY_AND_BROKEN = """
import subprocess, ctxunits.jobs.config as config
def load_config(file):
    print("from a library")
    subprocess.run(["echo", "from a child"])
    raise KeyError("unforeseen")
config.load_config = load_config
"""


@pytest.mark.slow
def test_a_process_prints_only_the_json_and_exits_as_it_would_without(shop):
    stopped = run("build", shop.file, "--as-of", NOON, "--json")
    assert (stopped.returncode, strict(stopped.stdout)["error"]["exit_code"]) == (3, 3)
    assert "error: 2026-03-04 was stopped" in stopped.stderr
    broken = run("check", shop.file, "--json", before=NOISY_AND_BROKEN)
    assert strict(broken.stdout) == {"error": {"message": "KeyError('unforeseen')", "exit_code": 1}}
    assert (broken.returncode, "from a library\nfrom a child" in broken.stderr) == (1, True)
