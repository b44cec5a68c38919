"""The whole of `ctxunits train`, one epoch on long histories, against an earlier release.

python -m benchmarks.training FOLDER [--release COMMIT] [--seeds 0 1 2]

Each side builds its own lake of the same logs, and trains with its own defaults. First each trains
on a few requests, untimed, so that its Numba kernels are compiled.
"""

import argparse
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import yaml

from ctxunits.pipelines.simulator import Simulation, simulate

LOGS = {
    "few": Simulation(days=3, requests=50, users=5),
    "long": Simulation(requests=800, users=30, max_units=256),
}
FOLDERS = "schemas", "pipelines", "model", "jobs"


def unpack_release(commit: str, folder: Path) -> Path:
    """Lays the commit's package out as it installs. Returns the folder to import it from."""
    if not folder.exists():
        archive = subprocess.check_output(["git", "archive", commit, "src", *FOLDERS])
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder / "ctxunits")
        shutil.copy(folder / "ctxunits/src/ctxunits/__init__.py", folder / "ctxunits")
    return folder.resolve()


def command(package: Path | None, folder: Path, *arguments: str) -> float:
    """Runs `ctxunits` of that package, or the installed one, and returns its seconds."""
    program = "from ctxunits.jobs.cli import main; main()"
    environment = os.environ | ({"PYTHONPATH": str(package)} if package else {})
    began = time.perf_counter()
    with (folder / "log.txt").open("a") as log:
        options = {"cwd": folder, "env": environment, "stdout": log, "stderr": log}
        subprocess.run([sys.executable, "-c", program, *arguments], check=True, **options)
    return time.perf_counter() - began


def prepare(package: Path | None, folder: Path) -> None:
    for name, simulation in LOGS.items():
        if not (folder / name).exists():
            file = simulate(folder / name, simulation).config
            if package:  # Release 0.1.0 takes every table to be static, and has no such key.
                config = yaml.safe_load(file.read_bytes())
                del config["sources"]["users"]["static"]
                file.write_text(yaml.safe_dump(config, sort_keys=False), encoding="utf-8")
            command(package, folder / name, "build", "pipeline.yaml")
    train(package, folder / "few", seed=0)


def train(package: Path | None, folder: Path, seed: int) -> tuple[float, float, float]:
    """Returns the seconds, and the validation and test AUC."""
    shutil.rmtree(folder / "run", ignore_errors=True)
    options = "--out", "run", "--epochs", "1", "--seed", str(seed)
    seconds = command(package, folder, "train", "pipeline.yaml", *options)
    metrics = json.loads((folder / "run" / "metrics.json").read_bytes())
    return seconds, metrics["valid"]["auc"], metrics["test"]["auc"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--release", default="e531233", help="by default, that of 0.1.0")
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    options = parser.parse_args()
    release = unpack_release(options.release, options.folder / f"package-{options.release}")
    sides = {options.release: release, "installed": None}
    for name, package in sides.items():
        prepare(package, options.folder / name)
    for seed in options.seeds:
        for name, package in sides.items():
            seconds, valid, test = train(package, options.folder / name / "long", seed)
            print(
                f"seed {seed}  {name:10} {seconds:6.1f} s  AUC {valid:.4f}, {test:.4f}", flush=True
            )


if __name__ == "__main__":
    main()
