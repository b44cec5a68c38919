from pathlib import Path

import nbformat
import pytest
from nbclient import execute
from traitlets.config import Config

pytestmark = pytest.mark.slow

NOTEBOOKS = sorted(Path(__file__).parents[2].glob("notebooks/*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_the_notebook_runs_and_draws_its_pictures(path, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    # With TCP, Jupyter chooses ports some time before it binds them, and may lose one.
    sockets = Config(KernelManager={"transport": "ipc", "ip": "kernel"})
    monkeypatch.chdir(tmp_path)
    notebook = nbformat.read(path, as_version=4)
    execute(notebook, config=sockets, timeout=600, startup_timeout=600, iopub_timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
