"""Guesses what a field is for, from its name and its first values."""

import re

from ctxunits.jobs.init.profiling import Field
from ctxunits.pipelines.sources.layout import fold
from ctxunits.pipelines.sources.times import Clock
from ctxunits.pipelines.sources.values import AmbiguousError

_ID = "(id|ids|key|uuid|no|number)"
# For each canonical column, the names that it goes by, the likeliest first.
_NAMES = {
    "request_id": (
        f"(request|req|ranking|query|search|list|serp|auction|pageview|slate){_ID}",
        f"request|req|ranking|rid|qid|pvid|impression{_ID}",
    ),
    "user_id": (
        f"user{_ID}?|uid",
        f"(customer|member|account|viewer|shopper|visitor|client|cust|buyer){_ID}?",
    ),
    "item_id": (
        f"items?{_ID}?|skus?|iid",
        f"(product|article|video|doc|document|listing|ad|content|object|movie|song|post)s?{_ID}",
        "products?|articles?|videos?|docs?|asin|results|hits",
    ),
    "time": (
        "@?timestamp|time|ts|datetime|eventtime",
        r"\w*(timestamp|timems|tsms|epoch(ms)?)|(created|shown|clicked|ordered|updated|served)at|when",
        r"(?!\w*(play|watch|read|dwell|stay|view|run|load|response))\w+time",
        "date|day|dt",
        r"\w+(?<!candi)(?<!up)date",
    ),
    "position": ("position|pos|rank|slot|ordinal", r"\w*(position|rank)s?"),
    "domain": ("domain|surface|scene|scenario|placement",),
}
_ACTIONS = {
    "click": r"click|tap",
    "cart": r"cart|basket",
    "order": r"order|purchase|buy|bought|conver|sale|transaction",
    "like": r"like|favou?rite",
}
_OUTCOMES = re.compile(
    r"dwell|watch|playtime|readtime|stay|scroll|viewed|longview|seen|visible|revenue|rated|label|"
    r"^next|score|relevan|page(no|num|number)?$|offset|pos(ition)?$|rank$|shown|expos|impress|"
    r"^c[tv]r|c[tv]r$|views|sold|rating|^(y|target)$|^action|^event(type|name)?$|"
    + "|".join(_ACTIONS.values())
)
_CODES = re.compile(r"(id|type|code|category|brand|zip|tab|group|class|gender|device)s?$")
_PROSE = re.compile(r"query|title|keyword|search|description|headline|text|^q$")
_STATIC = re.compile(
    r"(item|product|user|main|sub)?(categor(y|ies)|brand|title|description|genres?|author|artist"
    r"|director|actors|publisher|manufacturer|colou?r|size|material|language|gender|sex"
    r"|(birth|release)year|year)(id|name)?"
)
_PRIVATE = re.compile(r"^(ip|ipaddress|email|phone|useragent|url|id|uuid|index)$|session|eventid")


def last_name(field: Field) -> str:
    return fold(field.name.rsplit(".", 1)[-1])


def guess_columns(fields: dict[str, Field]) -> dict[str, Field]:
    """Returns the field that seems to hold each canonical column."""
    columns: dict[str, Field] = {}
    for key, patterns in _NAMES.items():
        free = [field for field in fields.values() if field not in columns.values()]
        matches = (
            field
            for pattern in patterns
            for field in free
            if re.fullmatch(pattern, last_name(field))
            or re.fullmatch(pattern, fold("".join(field.name.split(".")[-2:])))
        )
        if found := next(matches, None):
            columns[key] = found
    return columns


def guess_action(name: str) -> str | None:
    return next(
        (action for action, words in _ACTIONS.items() if re.search(words, fold(name))), None
    )


def guess_label(field: Field) -> str | None:
    """Returns the action that a column beside an exposure seems to record."""
    name = last_name(field)
    action = "click" if name in ("label", "y", "target") else guess_action(name)
    return action if action and is_flag(field) else None


def is_flag(field: Field) -> bool:
    return field.numbers is not None and set(field.numbers.unique()) <= {0, 1}


def guess_kind(field: Field, exploded: bool = False) -> str:
    """Returns the field's kind, as `features` spells it. An `exploded` list has its entries'."""
    name = last_name(field)
    if field.is_list and not exploded:
        is_vector = field.is_fractional and field.width
        return f"{{kind: vector, width: {field.width}}}" if is_vector else "ids"
    if field.numbers is not None:
        is_code = is_flag(field) or _CODES.search(name)
        return "categorical" if is_code and not field.is_fractional else "numeric"
    return "text" if _PROSE.search(name) else "categorical"


def is_static(name: str) -> bool:
    """Whether a table's feature is named like one that is fixed when its item or user is made."""
    return bool(_STATIC.fullmatch(name.replace("_", "")))


def doubt_about(field: Field) -> str | None:
    """Returns why a field should not be a feature until someone has looked at it."""
    name = last_name(field)
    if _OUTCOMES.search(name):
        return "may result from showing the item, or reveal its position"
    if _PRIVATE.search(name):
        return "seems to identify a row, a visit or a person"
    if field.text.str.contains(r"^\d{4}-\d\d-\d\d").all():
        return "seems to be a time"
    return None


def guess_time_format(field: Field) -> str | None:
    """Returns the field's `time_format`: None if it needs none, "" if its values do not tell."""
    try:
        Clock("UTC").read(field.text)
    except AmbiguousError:
        forms = (
            date.replace("/", mark) + clock
            for date in ("%d/%m/%Y", "%m/%d/%Y", "%Y/%m/%d")
            for mark in ("/", "-", "")
            for clock in (" %H:%M:%S%.f", " %H:%M", " %I:%M:%S %p", " %I:%M %p", "%H%M%S", "")
        )
        fitting = [
            form
            for form in forms
            if not Clock("UTC", form).read(field.text, strict=False).has_nulls()
        ]
        return fitting[0] if len(fitting) == 1 else ""
    return None
