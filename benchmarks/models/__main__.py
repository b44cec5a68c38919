"""Builds an experiment's lakes and runs its comparison. It resumes if it is stopped.

python -m benchmarks.models {ranklens,kuairand,simulated,curves} --out FOLDER
"""

import argparse
import os
import shutil
from pathlib import Path

from benchmarks.models.lakes import PRESETS, build_public, build_simulated
from ctxunits.jobs.compare import compare
from ctxunits.model.comparison import as_markdown


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=[*PRESETS, "simulated", "curves"])
    parser.add_argument("--out", type=Path, default=Path("runs/experiments"))
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    options = parser.parse_args()
    name, folder = options.experiment, options.out

    if name not in PRESETS:
        for shop, best in build_simulated(folder).items():
            print(f"{shop}: the best possible AUC is {best:.4f}")
    elif "CTXUNITS_DATA" in os.environ:
        build_public(name, folder)
    else:
        parser.error(f"set CTXUNITS_DATA to the folder that holds {name}/")
    file = shutil.copy(Path(__file__).with_name(f"{name}.yaml"), folder)
    print(as_markdown(compare(file, folder / f"{name}-results", workers=options.workers)))


if __name__ == "__main__":
    main()
