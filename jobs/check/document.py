"""The findings of `check`, as values for JSON. A field that `Findings` gains is there by itself."""

from typing import Any

from ctxunits.jobs.check.findings import Findings
from ctxunits.jobs.check.terminal import ROWS_SHOWN


def document_of(found: Findings) -> dict[str, Any]:
    fields = {name: value for name, value in vars(found).items() if name != "config"}
    return fields | {
        "sources": {
            name: vars(source) | {"rows": source.rows.head(ROWS_SHOWN).to_dicts()}
            for name, source in found.sources.items()
        },
        "aucs": [
            {"feature": feature, "label": label, "auc": auc}
            for (feature, label), auc in found.aucs.items()
        ],
        "domains": sorted(found.domains),
        "warnings": found.warnings,
    }
