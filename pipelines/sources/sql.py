"""Finds the fields that an SQL expression reads, and how it uses each."""

import itertools

import sqlglot
from sqlglot import exp

from ctxunits.pipelines.sources.expressions import Expression, NotSqlError, Path, Use

_NOT_ROW_WISE = (
    *(exp.AggFunc, exp.Window, exp.Query, exp.Star, exp.Explode, exp.Unnest, exp.Rand),
    *(exp.CurrentDate, exp.CurrentTime, exp.CurrentTimestamp),
)
_ARITHMETIC = (
    *(exp.Add, exp.Sub, exp.Mul, exp.Div, exp.IntDiv, exp.Mod, exp.Pow, exp.Neg, exp.Abs),
    *(exp.Round, exp.Floor, exp.Ceil, exp.Ln, exp.Log, exp.Exp, exp.Sqrt, exp.Sign),
    *(exp.BitwiseAnd, exp.BitwiseOr, exp.Greatest, exp.Least),
)
_OF_TEXT = (
    *(exp.Like, exp.ILike, exp.RegexpLike, exp.Lower, exp.Upper, exp.Trim, exp.Length, exp.Split),
    *(exp.SplitPart, exp.Substring, exp.Left, exp.Right, exp.Replace, exp.StartsWith, exp.EndsWith),
)
_JOINING = (exp.DPipe, exp.Concat, exp.ConcatWs)
_OF_LISTS = (exp.Transform, exp.ArrayFilter, exp.ArraySize, exp.Bracket)
_EQUALITIES = (exp.EQ, exp.NEQ, exp.In, exp.NullSafeEQ, exp.NullSafeNEQ)
_ORDERINGS = (exp.GT, exp.GTE, exp.LT, exp.LTE, exp.Between)
_CHOICES = (exp.Paren, exp.Coalesce, exp.Nullif, exp.Case, exp.If)
_WITH_FALLBACK: dict[Use, Use] = {"flag": "flag or null", "bit": "equal"}


def analyse(text: str, use: Use) -> Expression:
    """Returns the fields with their uses, and the SQL with `_0`, `_1`, ... in their places."""
    if text.startswith("@"):
        raise NotSqlError("it is not SQL")  # The dialect would read it as an absolute value.
    try:
        tree = sqlglot.parse_one(text, dialect="duckdb")
    except (sqlglot.errors.SqlglotError, RecursionError):
        raise NotSqlError("it is not SQL") from None
    for node in tree.walk():
        if isinstance(node, _NOT_ROW_WISE) or (node.key, node.name.lower()) == ("anonymous", "now"):
            raise ValueError(f"it must depend on one row only, which {node.sql()} does not")
        if isinstance(node, exp.Alias | exp.Parameter | exp.Placeholder):
            raise NotSqlError("it is not SQL")
    fields: list[tuple[Path, Use]] = []
    columns: list[tuple[Path, exp.Expr]] = []
    edits: list[tuple[int, int, str]] = []
    for column in tree.find_all(exp.Column):
        whole: exp.Expr = column
        parts = list(column.parts)
        while isinstance(whole.parent, exp.Dot) and whole.arg_key == "this":
            whole = whole.parent
            parts.append(whole.expression)
        path = tuple(part.name for part in parts)
        if whole is tree:
            return Expression.of_field(path)
        edits.append((parts[0].meta["start"], parts[-1].meta["end"] + 1, f"_{len(fields)}"))
        fields.append((path, _use_of(whole, use)))
        columns.append((path, column))
    for literal in tree.find_all(exp.Literal):
        # In NULLIF(user, 0) the number stands for an id, and ids are compared as text.
        number = literal.parent if isinstance(literal.parent, exp.Neg) else literal
        chosen = isinstance(number.parent, exp.Nullif | exp.Coalesce | exp.ArrayContains)
        if chosen and literal.is_number and _use_of(number, use) == "text":
            start, end = literal.meta["start"], literal.meta["end"] + 1
            start = start if number is literal else text.rindex("-", 0, start)
            edits.append((start, end, f"'{number.sql()}'"))
    for before, token in itertools.pairwise(sqlglot.tokenize(text, dialect="duckdb")):
        # CAST(seconds AS INT) * 1000 would wrap around in 32 bits.
        if token.token_type == sqlglot.TokenType.INT and before.text.upper() in ("AS", "::"):
            edits.append((token.start, token.end + 1, "BIGINT"))
    for start, end, replacement in sorted(edits, reverse=True):
        text = f"{text[:start]}{replacement}{text[end:]}"
    needed = tuple(path for path, column in columns if not column.find_ancestor(exp.Coalesce))

    def paths_in(node: exp.Expr) -> tuple[Path, ...]:
        return tuple(path for path, column in columns if any(column is n for n in node.walk()))

    choices = tuple(
        tuple(map(paths_in, _arguments(choice)))
        for choice in tree.find_all(exp.Coalesce)
        if not choice.find_ancestor(exp.Coalesce)
    )
    return Expression(tuple(fields), text, needed, choices)


def _arguments(node: exp.Expr) -> list[exp.Expr]:
    """Returns the values that a COALESCE chooses from, with those of any COALESCE inside it."""
    if not isinstance(node, exp.Coalesce):
        return [node]
    return [inner for one in (node.this, *node.expressions) for inner in _arguments(one.unnest())]


def _use_of(node: exp.Expr, result: Use) -> Use:
    parent, first = node.parent, node.arg_key == "this"
    if parent is None:
        return result
    if isinstance(parent, exp.Case) and first:
        return _compared_with([branch.this for branch in parent.args["ifs"]], "equal")
    if isinstance(parent, exp.And | exp.Or | exp.Not) or (isinstance(parent, exp.If) and first):
        return "flag"
    if isinstance(parent, _CHOICES):
        use = _use_of(parent, result)
        beside = _compared_with(list(parent.iter_expressions()), "number")
        is_pair = isinstance(parent, exp.Nullif | exp.Coalesce)
        if is_pair and any(other.is_string for other in parent.iter_expressions()):
            return "text"
        if is_pair and use == "any" and parent.find(exp.Literal):
            use = beside
        if isinstance(parent, exp.Coalesce) and node is not (parent.expressions or [node])[-1]:
            return _WITH_FALLBACK.get(use, use)
        return use
    if isinstance(parent, _ARITHMETIC):
        return "number"
    if isinstance(parent, _JOINING) or (isinstance(parent, _OF_TEXT) and first):
        return "text"
    if isinstance(parent, exp.Any):
        return "ids"
    if isinstance(parent, exp.ArrayContains):
        return "ids" if first else "text"
    if isinstance(parent, _OF_LISTS) and first:
        return "list"
    if isinstance(parent, exp.Cast):
        if parent.to.is_type(*exp.DataType.NUMERIC_TYPES):
            return "number"
        if parent.to.is_type(*exp.DataType.TEXT_TYPES):
            return "text"
        return "flag" if parent.to.is_type("boolean") else "any"
    if isinstance(parent, (*_EQUALITIES, *_ORDERINGS, exp.Is)):
        others: list[exp.Expr] = [other for other in parent.iter_expressions() if other is not node]
        if isinstance(parent, exp.Is):
            return "flag" if isinstance(parent.expression, exp.Boolean) else "any"
        if isinstance(parent, _EQUALITIES):
            is_bit = all(other.is_number and other.sql() in ("0", "1") for other in others)
            return _compared_with(others, "bit" if is_bit else "equal")
        use = _compared_with(others, "number")
        return "ordered" if use == "text" and not any(o.is_string for o in others) else use
    return "any"


def _compared_with(others: list[exp.Expr], numeric: Use) -> Use:
    for other in (other.unnest() for other in others):
        if isinstance(other, exp.Boolean | exp.Predicate | exp.Connector):
            return "flag"
        is_cast = isinstance(other, exp.Cast) and other.to.is_type(*exp.DataType.NUMERIC_TYPES)
        if (
            other.is_number
            or is_cast
            or isinstance(other, (*_ARITHMETIC, exp.Length, exp.ArraySize))
        ):
            return numeric
    return "text"
