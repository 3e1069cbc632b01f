"""Taking credentials out of whatever is about to be stored or printed."""

import re
from collections.abc import Sequence
from typing import Any

HIDDEN = "***"
_SECRET_WORD = (
    r"(?:[\w.-]*[_.-])?(?:password|passwd|secret|api_?key|(?:access|secret)_key"
    r"|(?:auth|access|session|refresh|bearer|hf|hub|api|github|gitlab)_token)"
)
_SECRET_KEY = re.compile(rf"{_SECRET_WORD}|token", re.IGNORECASE)
_AFTER_SCHEME = re.compile(r"(?<=://)\S+")
# Up to the last @, since people paste passwords without escaping them. A quote that closes a string ends the search.
_USER = re.compile(r"""(?:[^/:'"\[]*+:(?!\d+(?:[/,?#]|$))(?:[^'"]|['"](?![,:;)\]}]))*|[^/?#'"]+)@""")
_OPTION = re.compile(
    r"((?:[?&;,:#=][\w-]{0,40}(?:password|secret|token|signature|credential|api[_-]?key)|[?&;](?:sig|key|pwd))"
    r"""(?:[=:]|%3A))[^&'"]+""",
    re.IGNORECASE,
)


def redact(text: str) -> str:
    """`text` without the credentials of any URL in it. The time taken is linear in its length."""
    return _AFTER_SCHEME.sub(_redact_urls, text) if "://" in text else text


def _redact_urls(word: re.Match[str]) -> str:
    # One at a time, or each URL of a long list would search all the others for an @.
    urls = (f"{HIDDEN}@{url[user.end() :]}" if (user := _USER.match(url)) else url for url in word[0].split("://"))
    return _OPTION.sub(rf"\g<1>{HIDDEN}", "://".join(urls))


def redact_argument(argument: str) -> str:
    """A command-line word without credentials, be they in a URL or the value of `api_key=…` and the like."""
    key, equals, _ = argument.partition("=")
    return f"{key}={HIDDEN}" if equals and _is_secret(key.lstrip("-")) else redact(argument)


def redact_command(words: Sequence[str]) -> list[str]:
    """A command line without credentials, also where a flag such as `--password` has its value in the next word."""
    return [
        HIDDEN if flag.startswith("-") and _is_secret(flag.lstrip("-")) else redact_argument(word)
        for flag, word in zip(["", *words], words, strict=False)
    ]


def redact_data(value: Any) -> Any:
    """Plain data without credentials in URLs, and without the text under keys that name a secret."""
    if isinstance(value, dict):
        return {
            key: HIDDEN if isinstance(item, str) and item and _is_secret(str(key)) else redact_data(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [redact_data(item) for item in value]
    return redact_argument(value) if isinstance(value, str) else value


def _is_secret(key: str) -> bool:
    return len(key) < 200 and _SECRET_KEY.fullmatch(key) is not None
