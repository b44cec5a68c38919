"""`store` is an empty bucket on each kind of store in turn."""

import asyncio
import uuid
from dataclasses import dataclass

import pyarrow.fs
import pytest
from fsspec.implementations.arrow import HadoopFileSystem
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

from ctxunits.pipelines.shards.filesystem import Filesystem
from tests.conftest import unavailable
from tests.stores import servers

OBJECT_STORES = ["s3", "gcs", "azure"]


@dataclass
class Store:
    kind: str
    url: str
    front: servers.Front | None = None

    def put(self, path, data):
        files = Filesystem(f"{self.url}/{path}")
        files.write(files.root, data)


@pytest.fixture(scope="session")
def gcs_server():
    with servers.gcs_server() as front:
        yield front


@pytest.fixture(scope="session")
def azure_server():
    if not servers.AZURITE.exists():
        unavailable("Azurite is not installed; run `make azurite`")
    with servers.azure_server() as front:
        yield front


@pytest.fixture
def hdfs(tmp_path, monkeypatch):
    """fsspec's client for HDFS, with a folder for each host in place of libhdfs and a cluster."""

    def connect(host, port, **_):
        (folder := tmp_path / f"{host}-{port}").mkdir(exist_ok=True)
        return pyarrow.fs.PyFileSystem(_Cluster(folder))

    monkeypatch.setattr(pyarrow.fs, "HadoopFileSystem", connect)
    HadoopFileSystem.clear_instance_cache()
    return "hdfs://127.0.0.1:8020/data"


class _Cluster(pyarrow.fs.FSSpecHandler):
    def __init__(self, folder):
        super().__init__(DirFileSystem(str(folder), LocalFileSystem()))

    @staticmethod
    def _create_file_info(path, info):
        return pyarrow.fs.FSSpecHandler._create_file_info(f"/{path.lstrip('/')}", info)


@pytest.fixture(params=[*OBJECT_STORES, "hdfs"])
def store(request):
    if request.param == "hdfs":
        yield Store("hdfs", request.getfixturevalue("hdfs"))
        return
    front, bucket = request.getfixturevalue(f"{request.param}_server"), f"b{uuid.uuid4().hex[:12]}"
    url = {
        "s3": f"s3a://{bucket}",
        "gcs": f"gs://{bucket}",
        "azure": f"abfss://{bucket}@{servers.ACCOUNT}.dfs.core.windows.net",
    }[request.param]
    Filesystem(url).client.mkdir(bucket)
    yield Store(request.param, url, front)
    front.fault = None


@pytest.fixture
def impatient(monkeypatch):
    """The clients retry as often as ever, but do not wait in between."""
    sleep = asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda _, *rest: sleep(0, *rest))
    monkeypatch.setattr("ctxunits.pipelines.shards.filesystem._CREATE_PAUSES", (0.01,) * 4)


def on(*kinds):
    """Runs a test on these stores only."""
    return pytest.mark.parametrize("store", kinds, indirect=True)
