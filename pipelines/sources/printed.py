"""Rewrites lists and dicts as JSON, where Python, pandas or NumPy has printed them."""

import ast
import json
import re
from functools import partial

_WORDS = {"True": "true", "False": "false", "inf": '"inf"', "-inf": '"-inf"'}
_WORDS |= {"np.True_": "true", "np.False_": "false"}
_WORDS |= dict.fromkeys(("None", "nan", "NaT", "<NA>"), "null")
_TOKEN = re.compile(
    r"""(?P<text>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
    r"|(?P<word>\b(?:True|False|np\.True_|np\.False_|None|nan|NaT)\b|<NA>|-?\binf\b)"
    r"|\bdatetime\.date(?:time)?\((?P<moment>\d{1,4}(?:, \d{1,6}){2,6})"
    r"(?P<utc>, tzinfo=(?:datetime\.timezone\.utc|<UTC>|zoneinfo\.ZoneInfo\(key='UTC'\)))?\)"
    r"|(?P<opening>\b(?:array|Decimal|Timestamp|np\.\w+)\(|\()"
    r"|(?P<closing>(?:,\s*(?:dtype|tz)=[^(),]+|,)?\))"
    r"|(?P<key>(?:(?<=\{)|(?<=, ))-?\d+(?=:))"
    r"|(?P<gap>(?<=\})\s+(?=\{))"
    r"|(?P<dot>(?<=\d)\.(?!\d))"
)


def as_json(printed: str) -> str:
    """Returns text such as `[{'id': 7, 'ad': None}]` as JSON. Other text stays no JSON."""
    return _TOKEN.sub(partial(_translate, []), printed)


def _translate(closers: list[str], token: re.Match[str]) -> str:
    """Returns one token as JSON. `closers` has what ends each bracket that is still open."""
    if token["text"]:
        return _as_string(token[0])
    if token["opening"]:
        # A tuple becomes a list, and a call such as `array(...)` its argument.
        closers.append("]" if token[0] == "(" else "")
        return "[" if token[0] == "(" else ""
    if token["closing"]:
        return closers.pop() if closers else token[0]
    if token["moment"]:
        year, month, day, *time = map(int, token["moment"].split(", "))
        hour, minute, second, micro = [*time, 0, 0, 0, 0][:4]
        clock = f"T{hour:02}:{minute:02}:{second:02}.{micro:06}" if time else ""
        zone = "Z" if token["utc"] else ""
        return f'"{year:04}-{month:02}-{day:02}{clock}{zone}"'
    if token["key"]:
        return f'"{token[0]}"'
    # NumPy parts the entries of an array by spaces alone, and writes 1.0 as `1.`.
    return "," if token["gap"] else _WORDS.get(token[0], "")


def _as_string(quoted: str) -> str:
    if "\\" not in quoted:
        return '"{}"'.format(quoted[1:-1].replace('"', '\\"'))
    try:
        return json.dumps(ast.literal_eval(quoted))
    except (SyntaxError, ValueError):
        return quoted
