"""Rewrites lists and dicts as JSON, where Python, pandas or NumPy has printed them."""

import ast
import json
import re

_WORDS = {"True": "true", "False": "false", "inf": '"inf"', "-inf": '"-inf"'}
_WORDS |= dict.fromkeys(("None", "nan", "NaT", "<NA>"), "null")
_TOKEN = re.compile(
    r"""(?P<text>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
    r"|(?P<word>\b(?:True|False|None|nan|NaT)\b|<NA>|-?\binf\b)"
    r"|(?P<wrapper>\b(?:array|Decimal|Timestamp|np\.\w+)\(|(?:,\s*(?:dtype|tz)=[^(),]+)?\))"
    r"|(?P<gap>(?<=\})\s+(?=\{))"
    r"|(?P<dot>(?<=\d)\.(?!\d))"
)


def as_json(printed: str) -> str:
    """Returns text such as `[{'id': 7, 'ad': None}]` as JSON. Other text stays no JSON."""
    return _TOKEN.sub(_translate, printed)


def _translate(token: re.Match[str]) -> str:
    if token["text"] is None:
        # NumPy parts the entries of an array by spaces alone, and writes 1.0 as `1.`.
        return "," if token["gap"] else _WORDS.get(token[0], "")
    if "\\" not in token[0]:
        return '"{}"'.format(token[0][1:-1].replace('"', '\\"'))
    try:
        return json.dumps(ast.literal_eval(token[0]))
    except (SyntaxError, ValueError):
        return token[0]
