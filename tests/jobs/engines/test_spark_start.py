"""What the user is told where Spark cannot be used."""

import sys
from types import SimpleNamespace

import pytest

from ctxunits.jobs.engines.spark_versions import supported_release
from ctxunits.schemas.errors import ConfigError
from tests.jobs.shop import Shop, run


@pytest.mark.parametrize(
    ("version", "release"),
    [("3.5.0", (3, 5)), ("3.5.1-amzn-0", (3, 5)), ("3.10.2", (3, 10)), ("4.0.0.dev2", (4, 0))],
)
def test_versions_as_vendors_write_them(version, release):
    assert supported_release(version) == release


def test_an_old_pyspark_gets_one_line(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyspark", SimpleNamespace(__version__="3.3.2"))
    with pytest.raises(
        ConfigError, match=r"^[^\n]*needs Spark 3\.5 or later, and this is 3\.3\.2$"
    ):
        Shop(tmp_path).trade(1).build(engine="spark")


@pytest.mark.slow
def test_an_old_server_gets_the_same_line(tmp_path):
    from ctxunits.jobs.engines.spark import SparkEngine

    with pytest.raises(ConfigError, match=r"needs Spark 3\.5 or later, and this is 3\.4\.1$"):
        Shop(tmp_path).trade(1).build(engine=SparkEngine(SimpleNamespace(version="3.4.1")))


@pytest.mark.slow
def test_a_wrong_connect_address_gets_one_line_without_its_token(tmp_path):
    file = Shop(tmp_path).trade(1).save()
    done = run("build", file, "--engine=spark", "--master=sc://127.0.0.1:1/path;token=hush")
    assert done.stderr.splitlines()[-1].startswith("error: --engine spark: no session with Spark")
    assert "hush" not in done.stderr + done.stdout
    assert "Traceback" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("key", ["spark.executor.pyspark.memory", "spark.executor.memoryOverhead"])
def test_a_limit_on_the_workers_address_space_is_warned_of(key, caplog):
    from ctxunits.jobs.engines.spark import SparkEngine

    conf = SimpleNamespace(get={key: "4g"}.get, set=lambda *_: None)
    assert SparkEngine(SimpleNamespace(version="4.2.0", conf=conf)).session
    assert ("use spark.executor.memoryOverhead" in caplog.text) == ("pyspark" in key)
