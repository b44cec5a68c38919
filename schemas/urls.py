"""Keeps the secrets that a URL can hold out of records, reports, bundles and messages."""

import os
import re

WHY_NONE = (
    "since records, reports and messages repeat it; the store's own variables give credentials"
)

_SECRET = re.compile(
    r"""
      \b(?:hdfs|webhdfs|viewfs)://[^/:]*:(?!\d+/).*@    # a password, but no port before `a@b.csv`
    | (?<!hdfs)(?<!viewfs)://[^/:\[]*:.*@               # a password, even one with a slash
    | \bhttps?://(?:[^/]*@|.*\?.)                       # a token in place of a user, or any query
    | ://.*\?(?:[^/]*&)?(?!versionid=)[a-z][\w.%-]*=    # a query, which `0?/hour=1` is not
    | ;(?:AccountKey|SharedAccessSignature)=            # Azure's connection string
    """,
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
_IN_TEXT = re.compile(
    r"(?<=://)[^\s/:]*:(?!\d+/)\S*(?=@)"
    r"|(?:(?<=\?)[\w.%&-]+|(?<=;)(?:AccountKey|SharedAccessSignature))=[^\s'\")]*",
    re.IGNORECASE,
)
_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE)_.*(_KEY|SECRET|TOKEN|CONNECTION_STRING)")
_SHORTEST_SECRET = 8


def refuse_secret(url: str) -> None:
    """Raises ValueError, which does not repeat the URL, if it holds a password or a signature."""
    if _SECRET.search(url):
        raise ValueError(f"a URL may hold no password or signature, {WHY_NONE}")


def without_secrets(text: str) -> str:
    """Returns a library's message without the credentials that it may quote from a request."""
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.fullmatch(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "***")
    return _IN_TEXT.sub("***", text)


def with_lower_scheme(url: str) -> str:
    """Returns the URL with its scheme in lower case, which is the only one that clients know."""
    return re.sub(r"^[\w+.-]+://", lambda scheme: scheme[0].lower(), url)
