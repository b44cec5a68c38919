import os
import subprocess
import sys

import pytest

from ctxunits.pipelines.quality.validator import Validator, shared_validator
from ctxunits.schemas.errors import CtxunitsError

pytestmark = pytest.mark.slow

NO_NETWORK = """
import pathlib, sys

log = pathlib.Path(__file__).with_name("network.log")
log.write_text("watching")

def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        log.write_text(f"{event} {arguments}")
        raise OSError("no network")

sys.addaudithook(refuse)
"""


def test_it_uses_no_network_and_loads_statistics_when_asked(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(NO_NETWORK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    even = {"values": ["a", "b"], "weights": [0.5, 0.5]}
    divergence = {
        "type": "expect_column_kl_divergence_to_be_less_than",
        "kwargs": {"column": "x", "partition_object": even, "threshold": 0.1},
        "meta": {},
    }
    validator = Validator()
    passed = [
        validator.validate("x", {"x": list(x)}, [divergence])["success"] for x in ("ab", "aaab")
    ]
    assert passed == [True, False]
    assert (tmp_path / "network.log").read_text() == "watching"


class Fatal:
    """The process that receives it ends."""

    def __reduce__(self):
        return os._exit, (1,)


def test_a_worker_that_died_is_an_error_and_is_replaced():
    with pytest.raises(CtxunitsError, match="Great Expectations could not run"):
        shared_validator().validate("x", Fatal(), [])
    assert shared_validator().validate("x", {"x": [1]}, [])["success"]


UNGUARDED = """
import multiprocessing, os
from ctxunits.pipelines.quality.validator import shared_validator

def validate():
    print(shared_validator().validate("x", dict(x=[1]), [])["success"], flush=True)

def in_child(daemon):
    child = multiprocessing.get_context("fork").Process(target=validate, daemon=daemon)
    child.start()
    child.join()

print("started", flush=True)
"""


@pytest.mark.parametrize(
    "call",
    ["validate()", "in_child(False)", "in_child(True)", "validate(); os.kill(os.getpid(), 9)"],
)
def test_a_script_with_no_guard_runs_once_and_leaves_no_process(tmp_path, call):
    """The output ends only when the worker, which shares it, has ended too."""
    (tmp_path / "script.py").write_text(UNGUARDED + call)
    command = [sys.executable, tmp_path / "script.py"]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert ran.stdout.split() == ["started", "True"], ran.stderr
