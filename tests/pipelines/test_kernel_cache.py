"""Kernels where neither the package nor a home can be written to."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ctxunits

pytestmark = pytest.mark.slow

HASH_AN_ID = """
import pyarrow as pa
from ctxunits.pipelines.shards import hashing
print(hashing.__file__, *hashing.hash_ids(pa.array(["ann"])))
"""


@pytest.fixture
def run(tmp_path):
    """Runs code on a copy of the package. Files stand in the caches' way, which stops root too."""
    package = tmp_path / "installed" / "ctxunits"
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(ctxunits.__file__).parent, package, ignore=ignored)
    for module in list(package.rglob("__init__.py")):
        module.with_name("__pycache__").touch()
    (tmp_path / "home").touch()
    (tmp_path / "tmp").mkdir()
    places = {"PYTHONPATH": package.parent, "HOME": tmp_path / "home", "TMPDIR": tmp_path / "tmp"}

    def run(code, **more):
        command = [sys.executable, "-c", code]
        return subprocess.check_output(command, env=places | more, cwd=tmp_path, text=True)

    return run


def test_kernels_run_and_are_kept_in_a_private_folder(run, tmp_path):
    import xxhash

    module, value = run("import numba" + HASH_AN_ID).split()
    assert Path(module).is_relative_to(tmp_path)
    assert int(value) % 2**64 == xxhash.xxh64_intdigest(b"ann", 42)
    [folder] = (tmp_path / "tmp").iterdir()
    assert folder.stat().st_mode & 0o777 == 0o700
    assert list(folder.rglob("hashing.*.nbi"))


def test_the_folder_that_is_chosen(run, tmp_path):
    def chosen(**environment):
        code = "import os, ctxunits.pipelines; print(os.getenv('NUMBA_CACHE_DIR', ''))"
        return run(code, **environment).strip()

    shared = tmp_path / "tmp" / f"ctxunits-kernels-{os.getuid()}"
    assert chosen(HOME=tmp_path) == ""
    assert chosen(NUMBA_CACHE_DIR=tmp_path / "own") == str(tmp_path / "own")
    assert chosen(NUMBA_CACHE_DIR=tmp_path / "home" / "own") == chosen() == str(shared)

    shared.chmod(0o777)
    assert chosen().startswith(f"{shared}-")
    assert list(shared.parent.iterdir()) == [shared]
