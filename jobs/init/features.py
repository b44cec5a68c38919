"""Drafts a feature for each column that no key or label takes."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from ctxunits.jobs.check.leaks import identifies, tallies
from ctxunits.jobs.init import hints
from ctxunits.jobs.init.clocks import times_in
from ctxunits.jobs.init.keys import Keys
from ctxunits.jobs.init.outcomes import may_be_an_action, why_an_outcome, why_in_doubt
from ctxunits.jobs.init.profiling import Field
from ctxunits.jobs.init.views import Column, Mask
from ctxunits.schemas.config.features import Features
from ctxunits.schemas.config.sources import ROLE_COLUMNS

_OWNERS = {"item": "item", "context": "request", "user": "user"}


@dataclass
class DraftFeature:
    name: str
    column: Column
    scope: str
    kind: str
    evidence: str
    is_outcome: bool = False
    is_left_out: bool = False

    @property
    def declaration(self) -> str:
        if self.kind == "vector":
            outcome = ", outcome: true" * self.is_outcome
            return f"{{kind: vector, width: {self.column.field.width}{outcome}}}"
        return f"{{kind: {self.kind}, outcome: true}}" if self.is_outcome else self.kind

    def withhold(self, evidence: str, as_outcome: bool = False) -> None:
        """Keeps it out of the targets' inputs. Only an item's feature can be an outcome."""
        self.evidence, self.is_outcome = evidence, as_outcome and self.scope == "item"
        self.is_left_out = not self.is_outcome


def kind_of(field: Field, is_list: bool) -> str:
    if is_list:
        return "vector" if field.is_fractional and (field.width or 0) > 1 else "ids"
    if field.numbers is not None:
        is_code = set(field.numbers.unique().head(3)) <= {0, 1} or hints.names_code(field.name)
        return "categorical" if is_code and not field.is_fractional else "numeric"
    return "text" if hints.names_text(field.name) else "categorical"


def features_in(
    keys: Keys, taken: list[Column], labels: dict[str, Mask], scope: str | None = None
) -> list[DraftFeature]:
    """Returns the features of exposures with these labels, or of a table of this `scope`."""
    times = {time.columns[0] for time in times_in(keys.view)}
    taken = [*taken, *keys.columns.values(), *(keys.time.columns if keys.time else ())]
    features: dict[str, DraftFeature] = {}
    for column in keys.view.columns:
        if column in taken or (column.is_list and not column.field.is_list):
            continue
        name = column.field.plain_name
        while name in features or not _is_free(name):
            name = f"logged_{name}"
        kind = _kind_in_rows(column)
        where, evidence = (
            (scope, f"it describes the {_OWNERS[scope]}") if scope else _scope_of(column, keys)
        )
        feature = features[name] = DraftFeature(name, column, where, kind, evidence)
        if column in times and (not column.is_whole or not scope):
            feature.withhold("seems to be a time")
        elif whom := _whom_it_identifies(column, kind, keys):
            feature.withhold(f"it is unique to {whom}")
        elif why := why_an_outcome(column, keys, labels) if labels else None:
            feature.withhold(why, as_outcome=not column.is_borrowed)
        elif doubt := hints.doubt_about(column.name) or why_in_doubt(column, keys, labels):
            feature.withhold(doubt)
        elif not scope and may_be_an_action(column, keys):
            feature.withhold("it is set in few rows, and may record what the user did")
    return list(features.values())


def withhold_outcomes(
    features: list[DraftFeature], requests: Keys, shown: Keys, labels: dict[str, Mask]
) -> None:
    """Leaves out those features of a log of requests that tell what came of their lists."""
    places = requests.rows.select("request_id").with_row_index().unique("request_id")
    rows = shown.rows["request_id"].replace_strict(
        places["request_id"], places["index"], default=None
    )
    for feature in (one for one in features if not one.column.is_borrowed):
        lent = replace(feature.column, values=feature.column.values.gather(rows), is_borrowed=True)
        if why := why_an_outcome(lent, shown, labels):
            feature.withhold(why)


def withhold_tallies(
    features: list[DraftFeature], table: Keys, shown: Keys, labels: dict[str, Mask]
) -> None:
    """Leaves out those features of a table that count a label, such as the units ever sold."""
    ((key, ids),) = table.columns.items()
    if not ids.is_unique:
        return  # A table with versions says what each count was at the time.
    places = table.rows.select(key).with_row_index().drop_nulls().unique(key)
    rows = shown.rows[key].replace_strict(places[key], places["index"], default=None)
    for feature in features:
        if (numbers := feature.column.numbers) is None:
            continue
        for name, label in labels.items():
            if tallies(numbers.gather(rows), pl.Series(label), shown.rows[key]):
                feature.withhold(f"it goes with {name} like a count of it")
                break


def _kind_in_rows(column: Column) -> str:
    if column.is_prose and column.distinct > 100 and not column.is_list:
        return "text"
    if column.numbers is not None and column.is_whole and column.values.count() >= hints.FEW:
        # Quantities spread widely, but serial ids are large and close together.
        low, high = np.quantile(column.numbers.drop_nulls().cast(pl.Float64), (0.1, 0.9))
        if 100_000 <= low < high < 1.1 * low:
            return "categorical"
    return kind_of(column.field, column.is_list)


def _scope_of(column: Column, keys: Keys) -> tuple[str, str]:
    view, pairs = keys.view, keys.pairs
    if view.is_exploded(column):
        return "item", "each entry of a list has its own"
    if column.follows_from(keys.columns.get("user_id"), keys.lists):
        return "user", "it stays the same for a user"
    if (
        view.explode
        or column.is_borrowed
        or (keys.list_length >= 1.5 and column.sameness(pairs) > 0.98)
    ):
        return "context", "it is the same within a list"
    if column.follows_from(keys.columns.get("item_id")):
        return "item", "it stays the same for an item"
    return "item", "each row has its own"


def _whom_it_identifies(column: Column, kind: str, keys: Keys) -> str | None:
    if not column.may_be_key or kind == "text" or column.values.count() < hints.FEW:
        return None
    if column.numbers is not None and kind != "categorical" and column.id_likeness < 0.75:
        # A quantity may differ for each user, but only a session's number also has many for one.
        user = keys.columns.get("user_id")
        is_session = (
            user and column.distinct > 2 * user.distinct and _is_part_of(column, user, keys)
        )
        return "a user" if is_session else None
    owners = {"a request": keys.columns.get("request_id"), "a user": keys.columns.get("user_id")}
    for whom, key in owners.items():
        if key and (identifies(column.values, key.values) or _is_part_of(column, key, keys)):
            return whom
    if column.is_unique:
        return "a row"
    has_own = keys.list_length > 1.5 and column.distinct > 0.9 * len(keys.view) / keys.list_length
    return "a request" if has_own and column.sameness(keys.pairs) > 0.98 else None


def _is_part_of(column: Column, key: Column, keys: Keys) -> bool:
    """Whether each of its values belongs to one of the key's, as a session does to a user."""
    is_finer = column.distinct >= max(key.distinct * column.coverage, 20)
    return is_finer and key.follows_from(column, keys.lists)


def _is_free(name: str) -> bool:
    try:
        Features.model_validate({"item": {name: "numeric"}})
    except ValueError:
        return False
    return not any(name in columns for columns in ROLE_COLUMNS.values())
