"""Builds an experiment's lakes and runs its comparison. It resumes if it is stopped.

python -m benchmarks.models {shop,cafes,ranklens,kuairand,curves} [--only ENTRY ...] [--out FOLDER]
"""

import argparse
import os
from pathlib import Path

import yaml

from benchmarks.models.ceiling import ceiling
from benchmarks.models.lakes import PRESETS, WORLDS, build_curves, build_public, build_simulated
from ctxunits.jobs.compare import compare
from ctxunits.model.comparison import as_markdown

ENTRY_FILES = {
    **dict.fromkeys(WORLDS, ("models", "ablations")),
    **dict.fromkeys(PRESETS, ("models",)),
    "curves": ("curves",),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=ENTRY_FILES)
    parser.add_argument("--only", nargs="+", metavar="ENTRY", help="some of the entries")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--ceiling", action="store_true", help="run Bayes' rule, and no model")
    parser.add_argument("--out", type=Path, default=Path("runs/experiments"))
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    options = parser.parse_args()
    name = options.experiment

    entries = {}
    for file in ENTRY_FILES[name]:
        entries |= yaml.safe_load(Path(__file__).with_name(f"{file}.yaml").read_bytes())["entries"]
    if unknown := set(options.only or ()) - entries.keys():
        parser.error(f"no entry is named {min(unknown)!r}; choose from {', '.join(entries)}")
    if options.ceiling and name not in WORLDS:
        parser.error(f"only {' and '.join(WORLDS)} have a ceiling")
    if name in PRESETS and "CTXUNITS_DATA" not in os.environ:
        parser.error(f"set CTXUNITS_DATA to the folder that holds {name}/")

    if name in WORLDS:
        folder = build_simulated(options.out / name, WORLDS[name])
    else:
        folder = build_public(name, options.out) if name in PRESETS else build_curves(options.out)
    if options.ceiling:
        print(f"Bayes' rule reaches a test AUC of {ceiling(folder, WORLDS[name]):.4f}")
        return
    chosen = {entry: entries[entry] for entry in options.only or entries}
    file = folder / "compare.yaml"
    text = yaml.safe_dump({"seeds": options.seeds, "entries": chosen}, sort_keys=False)
    file.write_text(text, encoding="utf-8")
    print(as_markdown(compare(file, options.out / f"{name}-results", workers=options.workers)))


if __name__ == "__main__":
    main()
