"""What names suggest. A hint settles what the rows leave open, and never overrules them."""

import re

from ctxunits.pipelines.sources.layout import fold

FEW = 40
"""Fewer rows than this show too little to speak against a name."""

_ID = "(id|ids|key|uuid|no|number|token)"
_KEYS = {
    "request_id": f"(request|req|ranking|query|search|list|slate|impression){_ID}|req|ranking",
    "user_id": f"(user|customer|member|person|visitor|client|account){_ID}?|uid",
    "anonymous_id": f"(anonymous|anon|device|cookie|browser){_ID}",
    "item_id": f"(item|product|sku|article|video|doc|listing|ad|content|object|movie)s?{_ID}?",
    "time": r"@?(event)?(timestamp|time|ts|datetime)(ms)?",
    "position": "position|pos|rank|slot|ordinal",
    "domain": "domain|surface|scene|scenario|placement",
    "kind": "(event|action)(type|name)?|type|kind",
    "label": "label|y|target",
    "session": r"(session|visit(?!or))\w*",
    "place": r"\w*(country|region|city|destination|site|page|category|campaign|store)(id)?",
    "version": r"updated\w*|snapshot\w*|valid\w*|timestamp|ts|dt",
}
_ACTIONS = {
    "click": "click|tap|select",
    "cart": "cart|basket",
    "order": "order|purchase|buy|bought|conver(t|sion)|transaction",
    "like": "like|favou?rite",
}
# What may be run together with an action's word, as in `isclick`, `addtocart` and `clickstream`.
_BEFORE = r"(is|has|was|did|n|num|add(ed)?(to)?|item|product|user|\w+(?=click|purchase))?"
_AFTER = "(p?e?d|s)?(log|stream|event|through|thru|item|line|time|date|at|count|cnt|flag|data)?s?"
_NO_ACTION = {"pre", "back", "sort", "can", "eligible", "no", "not", "un", "dis"}
"""Beside one of these words, as in `pre_order`, an action's word does not record that action."""
_OUTCOMES = re.compile(
    r"dwell|watch|(play|read|stay)time|scroll|viewed|revenue|label|^next|score|relevan|rating|"
    r"page(no|num|number)?$|offset|position|rank$|shown|impress|^c[tv]r|c[tv]r$|views|sold|"
    + "|".join(_ACTIONS.values())
)
_STATIC = re.compile(
    r"(item|product|user|main|sub)?(categor(y|ies)|brand|title|description|genres?|author|artist"
    r"|director|actors|publisher|manufacturer|colou?r|size|material|language|gender|sex"
    r"|(birth|release)year|year)(id|name)?"
)


def suggests(name: str, key: str) -> bool:
    """Whether a field, by the end of its path, is named as this key usually is."""
    parts = name.split(".")
    return any(re.fullmatch(_KEYS[key], fold("".join(parts[-n:]))) for n in (1, 2))


def action_named(name: str) -> str | None:
    """Returns the usual word for the action that a column, a file or a kind of event names."""
    words = [word.strip("0123456789") for word in words_of(name.rsplit(".", 1)[-1])]
    if re.match("un|dis|remove|cancel|view|.*buybox", _last(name)) or _NO_ACTION & {*words}:
        return None
    for action, stems in _ACTIONS.items():
        if any(re.fullmatch(f"{_BEFORE}({stems}){_AFTER}", fold(word)) for word in words):
            return action
    return None


def words_of(name: str) -> list[str]:
    """Returns a name's words in lower case. `addToCart` and `Add to cart` have the same."""
    return re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def names_showing(name: str) -> bool:
    return bool(re.search("impress|shown?$|expos|^views?$|display|served", _last(name)))


def names_candidates(name: str) -> bool:
    return bool(re.search("candidate|scored|retriev", _last(name)))


def names_logins(name: str) -> bool:
    return bool(re.search("log.?in|sign.?in|identif|alias", _last(name)))


def names_code(name: str) -> bool:
    return bool(re.search("(id|type|code|category|brand|zip|group|class|gender)s?$", _last(name)))


def names_text(name: str) -> bool:
    return bool(re.search("query|title|keyword|search|description|text|^q$", _last(name)))


def is_static(name: str) -> bool:
    """Whether a table's feature is named like one that never changes. One export cannot show it."""
    return bool(_STATIC.fullmatch(_last(name)))


def doubt_about(name: str) -> str | None:
    """Returns why a field of this name should not be an input until someone has looked at it."""
    if _OUTCOMES.search(_last(name)):
        return "may result from showing the item, or reveal its position"
    if re.search("^(ip|ipaddress|email|phone|useragent|url)$|session", _last(name)):
        return "seems to identify a visit or a person"
    return None


def _last(name: str) -> str:
    return fold(name.rsplit(".", 1)[-1])
