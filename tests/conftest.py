"""Fixtures that several parts share: public data, the worked example, Spark and an S3 server."""

import gc
import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from copy import deepcopy
from pathlib import Path

import pytest

from ctxunits.pipelines.quality.validator import Validator
from tests.stores import servers

MARKERS_OF_FIXTURES = {"java": "spark", "s3_server": "s3", "redis_server": "slow"}
SLOWEST_FIRST = ("serving", "airflow", "spark", "real_data", "kernels", "slow")


def pytest_itemcollected(item):
    """Marks a test by what its fixtures need, so that `make quick` never starts a server."""
    for fixture in MARKERS_OF_FIXTURES.keys() & item.fixturenames:
        item.add_marker(MARKERS_OF_FIXTURES[fixture])


def pytest_collection_modifyitems(items):
    """Puts the files with the longest tests first, so that parallel workers end together."""
    markers = {item.path: set() for item in items}
    for item in items:
        markers[item.path].update(marker.name for marker in item.iter_markers())
    items.sort(key=lambda item: [name not in markers[item.path] for name in SLOWEST_FIRST])
    gc.freeze()  # Or every full collection goes through all the libraries that were imported.


def pytest_sessionfinish():
    gc.unfreeze()  # Triton's bindings would report all that is frozen at the exit as leaked.


def unavailable(reason):
    """Skips the test. In CI everything must be there, so it fails."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(autouse=True)
def seeded():
    """What a test draws from torch does not depend on which tests ran before it."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def equal_checks_are_validated_once():
    """Great Expectations takes half of a small build's time, and many tests build equal days."""
    validate, results = Validator.validate, {}

    def remembering(validator, name, table, expectations, list_rows=False):
        if not (list_rows and isinstance(table, dict)):
            return validate(validator, name, table, expectations, list_rows)
        if (key := repr((name, table, expectations))) not in results:
            results[key] = validate(validator, name, table, expectations, list_rows)
        return deepcopy(results[key])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Validator, "validate", remembering)
        yield


@pytest.fixture(scope="session")
def data():
    """The folder of public logs."""
    folder = os.environ.get("CTXUNITS_DATA")
    if not folder or not Path(folder).is_dir():
        unavailable("CTXUNITS_DATA names no folder of public logs")
    return Path(folder).resolve()


@pytest.fixture
def worked(tmp_path):
    """A copy of the worked example's folder, which a test may change."""
    return shutil.copytree(Path(__file__).with_name("worked"), tmp_path / "worked")


@pytest.fixture(scope="session")
def java():
    from ctxunits.jobs.engines.spark_session import LIGHT_JVM

    if not shutil.which("java") and not os.environ.get("JAVA_HOME"):
        unavailable("Spark needs Java")
    # No JVM of a test, be it a launcher or an executor, lives long enough to repay optimising.
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", JAVA_TOOL_OPTIONS=LIGHT_JVM)


@pytest.fixture(scope="session")
def spark(java, request):
    """A local session. While it is active, `engine="spark"` uses it. A failed task is retried.

    With CTXUNITS_SPARK=connect, it is a session of Spark Connect.
    """
    from ctxunits.jobs.engines.spark_session import session_builder, start_session

    if os.environ.get("CTXUNITS_SPARK") == "connect":
        session = start_session(None, request.getfixturevalue("connect_server"))
    else:
        session = session_builder("local[2,2]").getOrCreate()
    yield session
    session.stop()


@pytest.fixture(scope="session")
def connect_server(java, tmp_path_factory):
    """The address of a Spark Connect server on loopback."""
    import pyspark

    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    home, log = Path(pyspark.__file__).parent, tmp_path_factory.mktemp("connect") / "log"
    command = [home / "bin/spark-submit", "--master=local[2,2]", "--conf=spark.ui.enabled=false"]
    command += ["--class=org.apache.spark.sql.connect.service.SparkConnectServer"]
    for name, value in {"address": "127.0.0.1", "port": port}.items():
        command += [f"--conf=spark.connect.grpc.binding.{name}={value}"]
    if pyspark.__version__.startswith("3."):
        command += [f"--packages=org.apache.spark:spark-connect_2.12:{pyspark.__version__}"]
    environment = os.environ | {"SPARK_HOME": str(home), "PYSPARK_PYTHON": sys.executable}
    with log.open("w") as output:
        server = subprocess.Popen(
            [*command, "spark-internal"],
            env=environment,
            cwd=log.parent,
            stdout=output,
            stderr=output,
        )
    try:
        while "Spark Connect server started" not in log.read_text():
            if server.poll() is not None and "unresolved dependency" in log.read_text():
                pytest.skip("Spark Connect's jars could not be fetched from Maven")
            assert server.poll() is None, log.read_text()[-3000:]
            time.sleep(0.2)
        yield f"sc://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait()


@pytest.fixture(scope="session")
def s3_server():
    """The front of an S3 server on loopback. This process and its children are pointed at it."""
    with servers.s3_server() as front:
        yield front


@pytest.fixture
def s3(s3_server):
    """The URL of a new, empty bucket."""
    import s3fs

    s3fs.S3FileSystem.clear_instance_cache()
    bucket = f"test-{uuid.uuid4().hex[:12]}"
    s3fs.S3FileSystem().mkdir(bucket)
    return f"s3://{bucket}"


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    """The URL of a real Redis or Valkey on loopback, which needs the password in that URL."""
    if not (program := shutil.which("valkey-server") or shutil.which("redis-server")):
        unavailable("neither valkey-server nor redis-server is installed")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    options = ["--bind", "127.0.0.1", "--port", str(port), "--requirepass", "dummy-password"]
    with subprocess.Popen(
        [program, *options, "--save", ""],
        cwd=tmp_path_factory.mktemp("redis"),
        stdout=subprocess.PIPE,
    ) as server:
        assert any(b"Ready to accept connections" in line for line in server.stdout)
        yield f"redis://:dummy-password@127.0.0.1:{port}/0"
        server.terminate()


@pytest.fixture
def redis_url(redis_server):
    """The same, emptied."""
    import redis

    with redis.Redis.from_url(redis_server) as client:
        client.flushall()
    return redis_server
