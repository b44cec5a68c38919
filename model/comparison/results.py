"""A comparison as a Markdown table, a CSV file and a plot."""

import csv
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from ctxunits.model.comparison.summary import METRICS, Estimate, Row


def write_tables(rows: Sequence[Row], out: Path) -> None:
    """Writes `comparison.md`, `comparison.csv` and `comparison.png`."""
    (out / "comparison.md").write_text(as_markdown(rows), encoding="utf-8")
    with (out / "comparison.csv").open("w", newline="", encoding="utf-8") as file:
        records = [_record(row) for row in rows]
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)
    _plot(rows).savefig(out / "comparison.png", dpi=150)


def as_markdown(rows: Sequence[Row]) -> str:
    differences = (f"Δ {heading}" for heading in METRICS.values())
    table = [["", *METRICS.values(), *differences, "parameters", "MFLOPs/candidate", "tokens/s"]]
    for row in rows:
        table.append([
            row.name,
            *(_written(value, "") for value in row.metrics.values()),
            *(_written(value, "+") for value in row.differences.values()),
            f"{row.dense_parameters:,}" if row.dense_parameters else "-",
            f"{row.flops_per_candidate / 1e6:,.2f}" if row.flops_per_candidate else "-",
            f"{row.tokens_per_second:,.0f}" if row.tokens_per_second else "-",
        ])  # fmt: skip
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, cells, widths))} |\n" for cells in table)


def _written(value: Estimate | None, sign: str) -> str:
    if value is None:
        return "-"
    return f"{value.mean:{sign}.4f}" + ("" if value.margin is None else f" ± {value.margin:.4f}")


def _record(row: Row) -> dict[str, object]:
    record: dict[str, object] = {"name": row.name, "seeds": row.seeds}
    for suffix, estimates in (("", row.metrics), ("_difference", row.differences)):
        for metric, value in estimates.items():
            record[f"{metric}{suffix}"], record[f"{metric}{suffix}_margin"] = value or (None, None)
    costs = "dense_parameters", "flops_per_candidate", "tokens_per_second"
    return record | {name: getattr(row, name) for name in costs}


def _plot(rows: Sequence[Row]) -> Figure:
    figure = Figure(figsize=(11, 1.2 + 0.3 * len(rows)), layout="constrained")
    panels = figure.subplots(1, len(METRICS), sharey=True)
    for panel, (metric, heading) in zip(panels, METRICS.items(), strict=True):
        for place, row in enumerate(rows):
            if value := row.metrics[metric]:
                panel.errorbar(value.mean, place, xerr=value.margin, fmt="o", color="C0", capsize=3)
        if reference := rows[0].metrics[metric]:
            panel.axvline(reference.mean, color="grey", linewidth=0.8, linestyle="--")
        panel.set_title(heading)
        panel.locator_params(axis="x", nbins=5)
    panels[0].set_yticks(range(len(rows)), [row.name for row in rows])
    panels[0].invert_yaxis()
    figure.supxlabel(f"Mean and 95% interval over {rows[0].seeds} seeds", fontsize="medium")
    return figure
