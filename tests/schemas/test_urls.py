import pytest

from ctxunits.jobs.config import parse_config
from ctxunits.schemas.errors import ConfigError
from ctxunits.schemas.urls import refuse_secret, without_secrets


@pytest.mark.parametrize(
    "url",
    [
        "s3://b/x?X-Amz-Signature=hunter2",
        "gs://b/x?versionId=1&X-Goog-Signature=hunter2",
        "abfss://c@a.dfs.core.windows.net/x?sv=1&sig=hunter2",
        "HTTPS://host/x?hunter2",
        "S3://key:hun/ter2@b/x",
        "s3a://key:12/hunter2@b/x",
        "hdfs://ann:hunter2@host:8020/x",
        "simplecache::s3://key:hunter2@b/x",
        "DefaultEndpointsProtocol=https;AccountName=a;AccountKey=hunter2",
    ],
)
def test_a_secret_is_refused(url):
    with pytest.raises(ValueError, match="no password or signature") as raised:
        refuse_secret(url)
    assert "ter2" not in str(raised.value)


@pytest.mark.parametrize(
    "url",
    [
        "abfss://c@a.dfs.core.windows.net/logs/10:00/a@b.csv",
        "hdfs://ann@host:8020/user/ann@corp/logs",
        "s3://b/dt=2026-03-0?/hour=1/team=r&d=yes",
        "s3://b/{day:%Y%m%d}/a@b.csv",
        "https://host:8443/a.csv",
        "/logs/AccountKey=7/a.csv",
    ],
)
def test_an_account_a_port_or_a_glob_is_no_secret(url):
    refuse_secret(url)
    assert without_secrets(f"{url}: gone") == f"{url}: gone"


def test_a_path_of_the_wrong_shape_is_not_repeated_with_its_secret():
    with pytest.raises(ConfigError, match="output") as raised:
        parse_config({"output": {"url": "s3://key:hunter2@b/x?sig=hunter2"}, "sources": {}})
    assert "hunter2" not in str(raised.value)
