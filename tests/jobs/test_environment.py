import json

import pytest

from ctxunits.jobs.config import parse_config, stored_config
from ctxunits.jobs.environment import literal
from ctxunits.schemas.errors import ConfigError
from tests.jobs.shop import COLUMNS


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    monkeypatch.delenv("UNSET", raising=False)
    for name, value in {"ROOT": "s3://prod", "EMPTY": "", "ODD": "${ROOT}"}.items():
        monkeypatch.setenv(name, value)


def config_of(path, top=None, **keys):
    source = {"role": "exposures", "path": path, "columns": COLUMNS, **keys}
    return parse_config({"sources": {"log": source}, **(top or {})}, "/etc/p.yaml")


@pytest.mark.parametrize(
    ("written", "path"),
    [
        ("${ROOT}/{day}", "s3://prod/{day}"),
        ("${ROOT:-dev}/a", "s3://prod/a"),
        ("${UNSET:-dev}/a", "/etc/dev/a"),
        ("${EMPTY:-dev}/a${UNSET:-}", "/etc/dev/a"),
        ("${UNSET:-/l/{day:%Y%m%d}.csv}", "/l/{day:%Y%m%d}.csv"),
        ("${UNSET:-${ROOT}/old}/a", "s3://prod/old/a"),
        ("/${ODD}", "/${ROOT}"),
        (literal("/${ROOT}/$ROOT/_$folder$"), "/${ROOT}/$ROOT/_$folder$"),
        ("abfss://logs@account.dfs.core.windows.net/a", None),
        ("hdfs://namenode:8020/user/ann@example.com/a", None),
        ("s3://b/part-?/dt={day}", None),
    ],
)
def test_variables_are_filled_into_paths(written, path):
    assert config_of([written]).sources["log"].path == (path or written,)


def test_only_paths_take_variables():
    top = {"output": "${ROOT}/lake", "airflow": {"runs": "${UNSET:-runs}"}}
    config = config_of("a.csv", top, marker="${ROOT}/done", domain="${ROOT}")
    assert (config.output, config.airflow.runs) == ("s3://prod/lake", "runs")
    assert (config.sources["log"].marker, config.sources["log"].domain) == (
        "s3://prod/done",
        "${ROOT}",
    )


@pytest.mark.parametrize(
    ("written", "problem"),
    [
        ("${UNSET}/a", "UNSET is not set"),
        ("${EMPTY}/a", "EMPTY is empty"),
        ("${ROOT/a", "never closed"),
        ("${ROOT:dev}", r"as \$\{NAME\} or"),
        ("https://host/${API_TOKEN}/a.csv", "named like a secret"),
    ],
)
def test_a_bad_variable_names_its_key(written, problem):
    with pytest.raises(ConfigError, match=rf"^/etc/p.yaml: sources\.log\.path: .*{problem}"):
        config_of(written)


@pytest.mark.parametrize(
    "url",
    [
        "s3://key:hunter2@b/x",
        "s3://key:12/hunter2@b/x",
        "s3://b/x?X-Amz-Signature=hunter2",
        "abfs://c/x?sv=1&sig=hunter2",
        "HTTPS://host/x?a=hunter2",
        "https://hunter2@host/x",
        "webhdfs://ann:hunter2@host:9870/x",
    ],
)
def test_a_secret_is_refused_and_not_repeated(monkeypatch, url):
    monkeypatch.setenv("LOGS", url)
    for path, top in (("${LOGS}", {}), (url, {}), ("a.csv", {"output": "${LOGS}"})):
        with pytest.raises(ConfigError, match="no password or signature") as raised:
            config_of(path, top)
        assert "hunter2" not in str(raised.value)


def test_what_a_run_keeps_loads_with_no_variable(monkeypatch):
    submit = {"spark_submit": ["spark-submit", "--conf", "key=hunter2"]}
    config = config_of(["${ROOT}/a", "/${ODD}"], {"airflow": submit}, first_day="2026-03-01")
    kept = json.dumps(config.model_dump(mode="json"))
    monkeypatch.delenv("ROOT")
    assert stored_config(json.loads(kept), "pipeline.json").sources == config.sources
    assert "hunter2" not in kept
