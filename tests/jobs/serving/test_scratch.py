import shutil
import tempfile

from ctxunits.jobs.server.scratch import scratch_folder


def test_a_server_removes_a_killed_ones_folder_and_leaves_a_running_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with scratch_folder() as running:
        (running / "bundle.pt2").touch()
        shutil.copytree(running.parent, f"{running.parent}-killed")
        with scratch_folder() as new:
            assert list(tmp_path.rglob("*.pt2")) == [running / "bundle.pt2"]
            assert set(tmp_path.iterdir()) == {running.parent, new.parent}
    assert list(tmp_path.iterdir()) == []
