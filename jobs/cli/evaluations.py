"""Prints the tables of `train` and `evaluate`."""

from collections.abc import Iterable, Sequence
from typing import Any

Report = dict[str, Any]

LISTED_COLUMNS = 5
"""Of a family of derived numbers, the table lists this many. `--json` has them all."""

LOG_WIDTH = 200
"""A file or a pipe has no edge, so each row stays on one line there."""


def print_parts(metrics: dict[str, Any]) -> None:
    """Prints a finished run's metrics on its held-out parts."""
    test = metrics["test"]
    _print_reports(
        {"valid": metrics["valid"], "test": test}
        | {"test, without position": test["without_position"]}
        | _by_action(test, "test, ")
    )


def print_evaluation(report: Report) -> None:
    _print_reports(
        {"all": report, "without position": report["without_position"]}
        | {f"domain {name}": part for name, part in report["by_domain"].items()}
        | {f"history {name}": part for name, part in report["by_history"].items()}
        | _by_action(report, "action ")
    )
    if "against" in report:
        _print_differences(report)
    if "importance" in report:
        _print_importance(report["importance"])


def _by_action(report: Report, prefix: str) -> dict[str, Report]:
    actions = report["by_action"]
    return {
        prefix + name + " (overlaps training)" * part.get("overlaps_training", False): part
        for name, part in actions.items()
        if len(actions) > 1
    }


def _print_reports(reports: dict[str, Report]) -> None:
    from ctxunits.model.training.reports import HEADINGS, figure

    rows = (
        [name, f"{report['rows']:,}", *(figure(report.get(key)) for key in HEADINGS)]
        for name, report in reports.items()
    )
    _print_table(["", "rows", *HEADINGS.values()], rows)


def _print_differences(report: Report) -> None:
    from ctxunits.model.training.reports import HEADINGS, figure

    against, rows = report["against"], []
    for action, differences in against["by_action"].items():
        both = report["by_action"][action], against["other"]["by_action"][action]
        for key, heading in HEADINGS.items():
            found = differences[key] or {}
            change, low, high = (_signed(found.get(end)) for end in ("difference", "low", "high"))
            values = (figure(part[key]) for part in both)
            rows.append([f"{action} {heading}", *values, change, f"{low} to {high}"])
    print(f"\nAgainst {against['other']['checkpoint']}, resampling {against['users']:,} users:")
    _print_table(["", "this run", "the other", "difference", "95% interval"], rows)
    if against["dropped"]:
        print(f"This run does not predict {', '.join(against['dropped'])} as the other does.")
    print("This run is no worse." if against["no_worse"] else "This run may be worse.")


def _print_importance(features: list[dict[str, Any]]) -> None:
    rows = (
        [indent + entry["feature"], _signed(entry["logloss"]), _signed(entry["auc"])]
        for feature in features
        for indent, entries in (("", [feature]), ("  ", feature["columns"][:LISTED_COLUMNS]))
        for entry in entries
    )
    print()
    _print_table(["When shuffled", "Δ log loss", "Δ AUC"], rows)


def _signed(value: float | None) -> str:
    return "-" if value is None else f"{value:+.4f}"


def _print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    numbers = (Column(heading, justify="right", no_wrap=True) for heading in headings[1:])
    table = Table(Column(headings[0], overflow="fold"), *numbers, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, emoji=False)
    if not console.is_terminal:
        console.width = LOG_WIDTH
    console.print(table)
