"""Fills `${NAME}` into a config's paths, and keeps secrets out of them."""

import os
import re

from ctxunits.schemas.urls import WHY_NONE, refuse_secret

_TOKEN = re.compile(r"\$\$\{|\$\{|[{}]|[^${}]+|\$")
_REFERENCE = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)(?::-(.*))?", re.DOTALL)
_SECRET_NAME = re.compile(
    r"(?i)(^|_)(secret|token|password|passwd|sas|signature|(secret|access|account|api)_?key)$"
)


def resolve(path: str) -> str:
    """Returns a path with its variables filled in. The ValueError for a bad one shows no value."""
    filled = _expand(path)
    refuse_secret(filled)
    return filled


def literal(path: str) -> str:
    """Returns what a config must say for a path whose own name may hold `${`."""
    return path.replace("${", "$${")


def _expand(text: str) -> str:
    pieces, reference, depth = [], "", 0
    for token in _TOKEN.findall(text):
        if depth:
            depth += token.endswith("{") - (token == "}")
            if depth:
                reference += token
            else:
                pieces.append(_value(reference))
        elif token == "${":
            reference, depth = "", 1
        else:
            pieces.append("${" if token == "$${" else token)
    if depth:
        raise ValueError("a ${ is never closed; write $${ if it is part of a name")
    return "".join(pieces)


def _value(reference: str) -> str:
    if not (found := _REFERENCE.fullmatch(reference)):
        raise ValueError("write a variable as ${NAME} or ${NAME:-default}")
    name, default = found.groups()
    if _SECRET_NAME.search(name):
        raise ValueError(f"{name} is named like a secret, and a path may hold none, {WHY_NONE}")
    # An empty value would turn `${ROOT}/logs` into a folder at the top of the disk.
    if value := os.environ.get(name):
        return value
    if default is None:
        state = "empty" if name in os.environ else "not set"
        raise ValueError(f"the variable {name} is {state}; set it, or write ${{{name}:-default}}")
    return _expand(default)
