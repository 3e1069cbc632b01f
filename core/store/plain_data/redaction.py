"""Taking credentials out of whatever is about to be stored or printed.

Every function here takes time linear in the size of its input, and changes nothing when it is applied again.
"""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from milepost.core.store.plain_data.secret_forms import hide_known_forms
from milepost.core.store.plain_data.secret_keys import Hide, is_secret, is_unmistakable, looks_random, what_to_hide

HIDDEN = "***"
ALERT_VARIABLE = "MILEPOST_ALERT_URL"

_AFTER_SCHEME = re.compile(r"(?<=://)\S+")
# Up to the last @, since people paste passwords without escaping them. A quote that closes a string ends the search.
_USER = re.compile(r"""(?:[^/:'"\[]*+:(?!\d+(?:[/,?#]|$))(?:[^'"]|['"](?![,:;)\]}]))*|[^/?#'"]+)@""")
_OPTION = re.compile(
    r"((?:[?&;,:#=][\w-]{0,40}(?:password|secret|token|signature|credential|api[_-]?key)|[?&;](?:sig|key|pwd))"
    r"""(?:[=:]|%3A))[^&'"]+""",
    re.IGNORECASE,
)
# In code only a literal can be a secret: `key="…"`, `"key": "…"`, `key: str = "…"` or `environ["KEY"] = "…"`.
_LITERAL = re.compile(r"""(?<![\w-])([\w-]++)(?:["']\]?|: str)? ?[=:] ?(["'])([^\s"'\\{}]++)(?=\2)""")
# Every launch reads a megabyte of code, and to find the few lines that may hold a literal is much quicker.
_FROM_A_LITERAL = re.compile(r"""([=:] ?["'].*)""")
# Or a default: `getenv("KEY", "…")` or `add_argument("--key", type=str, default="…")`.
_DEFAULT = re.compile(
    r"""\(\s*+(?:["']-\w["'],\s*+)?["']([\w-]++)["'],\s*+(?:[^()]{0,200}?default=)?(["'])([^\s"'\\{}]++)(?=\2)"""
)
# Or a word of a command within a string: `--key …`.
_AFTER_FLAG = re.compile(r"""--(?<![\w-]--)([\w-]++)([ =])(?!-)([^\s"'\\{}$]++)""")

_NAME = re.compile(r"[\w.-]+")
_FLAG = re.compile(r"--|--?[A-Za-z][\w.-]*")
_ASSIGNMENT = re.compile(r"([+~]{0,2}[\w.@/-]++) *=(?!=)(.*)", re.DOTALL)  # Hydra writes +key=, ~key= and group@key=.
_MORE_SETTINGS = re.compile(r"\s--?[A-Za-z]|[\s;][\w.]+=")

# A key in running text, and what leads from it to its value.
_KEY = re.compile(
    r"""(?<![\w.-])(?P<key>[\w.-]++)(?:
        (?P<quote>\\?["'])?(?:,\ ?["']value["'])?[ \t]*+(?P<sign>=(?!=)|:(?![:/]))[ \t]*+  # key=…   "key": …
        | (?P<comma>["'],\ ?)(?=["'\d])                                                    # '--key', '…'
        | (?P<space>[ \t]++(?:\\\n[ \t]*+)?)                                               # --key …
    )""",
    re.VERBOSE,
)
_QUOTED = re.compile(r"""b?(\\?["'])((?:(?!\1)(?:\\.|[^\n]))*+)""")
# A value without quotes ends with the string, call or list around it, or where the next setting begins.
_END = r"""["')\]}]{1,8}(?:[\s,;]|$)|["'],|,[\s"']|[,;&][\w.-]+="""
_BARE_WORD = re.compile(rf"(?:(?!{_END})\S)*+")
_BARE_PHRASE = re.compile(rf"(?:(?!{_END}|\ -|\ [\w.-]+:)[^\r\n])*+")  # As in `Authorization: Basic …`.
_BRACKET = re.compile(r"""[\[({]|[\])}]|"(?:\\.|[^"\\])*+"?|'(?:\\.|[^'\\])*+'?""")
_GLANCE = 100  # How much of a value decides whether it is a secret.

_MAX_REMEMBERED = 1000
_MAX_CACHED = 100
_NOT_TEXT = frozenset({int, float, bool, type(None)})
# The secrets that this process was given, longest first. A script prints them where no key gives them away.
_remembered: tuple[str, ...] = ()


def redact(text: str) -> str:
    """`text` without the credentials in its URLs and its unmistakable secrets. Source code stays valid."""
    if len(text) <= _MAX_CACHED:
        return _redact_short(text, _remembered)
    return _redact_literals(_redact_by_value(text))


@lru_cache(maxsize=4096)
def _redact_short(text: str, remembered: tuple[str, ...]) -> str:
    """Thousands of configs have the same keys. `remembered` is only part of the cache's key, as below."""
    return _redact_literals(_redact_by_value(text))


def redact_source(content: bytes) -> bytes:
    """As `redact`, for a file of code. A process that opens many runs searches each file once."""
    return _redact_source(content, _remembered)


@lru_cache(maxsize=2048)
def _redact_source(content: bytes, remembered: tuple[str, ...]) -> bytes:
    """`remembered` is only part of the cache's key: a new secret may stand in a file that was searched before."""
    return redact(content.decode("latin-1")).encode("latin-1")  # Latin-1 keeps every other byte.


def redact_text(text: str) -> str:
    """As `redact`, and also without what follows a secret key: in a shell command, a header, JSON, YAML or a repr."""
    return _redact_text(text, [])


def redact_argument(argument: str) -> str:
    """One word of a command line without secrets. All that follows `api_key=` is its value, spaces included."""
    return _redact_argument(argument, [])


def redact_command(words: Sequence[str]) -> list[str]:
    """A command line without secrets, also where a flag such as `--password` has its value in the next word."""
    return _redact_list(words, "", Hide.NOTHING, [])


def redact_data(value: Any) -> Any:
    """Plain data without secrets. Dicts and lists keep their shape."""
    return _redact_value(value, "", Hide.NOTHING, [])


def remember_secrets(value: Any) -> None:
    """From now on hide the secrets of `value`, of the command line and of the environment wherever they turn up."""
    global _remembered
    found = list(_secrets_of_process(tuple(sys.argv), tuple(os.environ.items())))
    _redact_value(value, "", Hide.NOTHING, found)
    secrets = list(dict.fromkeys([*_remembered, *found]))[:_MAX_REMEMBERED]
    _remembered = tuple(sorted(secrets, key=len, reverse=True))


@lru_cache(maxsize=1)
def _secrets_of_process(arguments: Sequence[str], environment: Iterable[tuple[str, str]]) -> list[str]:
    found: list[str] = []
    variables = dict(environment)
    _redact_value([arguments, variables], "", Hide.NOTHING, found)
    # Whoever knows such a URL can send to it. Its token may be its host, its path or an option.
    for url in re.split(r"[\s,;]+(?=\w+://)", variables.get(ALERT_VARIABLE, "").strip()):
        if "://" in url:
            found += [url, *(part for part in re.split(r"[/:@?&=#]", url) if looks_random(part))]
    return found


def _redact_by_value(text: str) -> str:
    for secret in _remembered:
        text = text.replace(secret, HIDDEN)
    text = hide_known_forms(text, HIDDEN)
    if "://" in text:
        text = _AFTER_SCHEME.sub(_redact_urls, text)
    return text


def _redact_urls(word: re.Match[str]) -> str:
    # One at a time, or each URL of a long list would search all the others for an @.
    urls = map(_without_user, word[0].split("://"))
    return _OPTION.sub(rf"\g<1>{HIDDEN}", "://".join(urls))


def _without_user(url: str) -> str:
    user = _USER.match(url)
    if user is None:
        return url
    return f"{HIDDEN}@{url[user.end() :]}"


def _redact_literals(text: str) -> str:
    if "--" in text:
        text = _AFTER_FLAG.sub(_redact_literal, text)
    if "'" not in text and '"' not in text:
        return text
    pieces = _FROM_A_LITERAL.split(text)
    for number in range(1, len(pieces), 2):
        earlier, newline, start = pieces[number - 1].rpartition("\n")
        pieces[number - 1 : number + 1] = earlier + newline, _LITERAL.sub(_redact_literal, start + pieces[number])
    return _DEFAULT.sub(_redact_literal, "".join(pieces))


def _redact_literal(match: re.Match[str]) -> str:
    key, _, value = match.groups()
    hide = what_to_hide(key)
    if is_secret(value, hide) and is_unmistakable(value, hide):
        return match[0].removesuffix(value) + HIDDEN
    return match[0]


def _note(secret: Any, hide: Hide, found: list[str]) -> None:
    if isinstance(secret, str) and HIDDEN not in secret and is_unmistakable(secret, hide):
        found.append(re.sub(r"^(?:Bearer|Basic|Token) (?=\S{7})", "", secret))


def _redact_value(value: Any, key: str, hide: Hide, found: list[str]) -> Any:
    """`hide` is what the keys above `value` ask for, and `key` is the nearest of them."""
    if isinstance(value, dict):
        return _redact_dict(value, key, hide, found)
    if isinstance(value, list | tuple):
        return _redact_list(value, key, hide, found)
    if hide and is_secret(value, hide):
        # By its own key, since a group of credentials also holds a region or a user's name.
        _note(value, what_to_hide(key), found)
        return HIDDEN
    if isinstance(value, str):
        if len(value) <= _MAX_CACHED and _is_harmless(value, _remembered):
            return value
        return _redact_argument(value, found)
    return value


@lru_cache(maxsize=4096)
def _is_harmless(text: str, remembered: tuple[str, ...]) -> bool:
    """Thousands of configs have the same values. `remembered` is only part of the cache's key."""
    return _redact_argument(text, []) == text


@lru_cache(maxsize=4096)
def _is_harmless_key(key: str, remembered: tuple[str, ...]) -> bool:
    """Whether a key holds no secret, and says nothing about its value, whatever stands beside or above it."""
    return key.lower() not in ("key", "value") and not what_to_hide(key) and redact(key) == key


def _redact_dict(values: dict[Any, Any], parent: str, hide: Hide, found: list[str]) -> dict[Any, Any]:
    redacted = {}
    for key, item in values.items():
        if not hide and type(key) is str and len(key) <= _MAX_CACHED and _is_harmless_key(key, _remembered):
            if type(item) not in _NOT_TEXT:
                item = _redact_value(item, key, hide, found)
            redacted[key] = item
            continue
        meaning = str(key)
        if meaning.lower() == "value":  # {"name": "HF_TOKEN", "value": …}
            meaning = _name_among(values) or meaning
        elif meaning.lower() == "key":
            meaning = f"{parent}.key"
        level = max(hide, what_to_hide(meaning))
        if key == "_target_":  # A callback may be called `auth`, and a resume must find its class.
            level = Hide.NOTHING
        shown = redact(key) if isinstance(key, str) else key
        redacted[shown] = _redact_value(item, meaning, level, found)
    return redacted


def _name_among(values: dict[Any, Any]) -> str | None:
    lowered = {str(key).lower(): item for key, item in values.items()}
    name = lowered.get("name", lowered.get("key"))
    return name if isinstance(name, str) else None


def _redact_list(items: Sequence[Any], key: str, hide: Hide, found: list[str]) -> list[Any]:
    if _is_secret_pair(items):
        return [_redact_value(items[0], key, hide, found), _redact_value(items[1], items[0], Hide.EVERYTHING, found)]
    redacted = []
    flag = ""
    for item in items:
        if _is_flag(item):
            redacted.append(_redact_value(item, key, hide, found))
            flag = "" if "=" in item else item
        elif flag:
            redacted.append(_redact_value(item, flag, max(hide, what_to_hide(flag)), found))
            if not re.search(r"[^s]s$", flag):  # `--api-keys` takes all words up to the next flag.
                flag = ""
        else:
            redacted.append(_redact_value(item, key, hide, found))
    return redacted


def _is_flag(word: Any) -> bool:
    if not isinstance(word, str):
        return False
    name = word.partition("=")[0]
    return _FLAG.fullmatch(name) is not None and not looks_random(name)  # A token may begin with a dash.


def _is_secret_pair(items: Sequence[Any]) -> bool:
    """Whether this is a name and its value, as in a list of headers. ["token", "label"] are two columns."""
    if len(items) != 2 or not isinstance(items[0], str) or not _NAME.fullmatch(items[0]) or _is_flag(items[0]):
        return False
    hide = what_to_hide(items[0])
    if hide is not Hide.EVERYTHING:
        hide = min(hide, Hide.RANDOM)
    return is_secret(items[1], hide)


def _redact_argument(argument: str, found: list[str]) -> str:
    assignment = _ASSIGNMENT.fullmatch(argument)
    if assignment is not None:
        key, value = assignment.groups()
        hide = what_to_hide(key)
        # `PGPASSWORD=x psql -h db` is a whole command, whose other words are worth keeping.
        is_one_value = not _MORE_SETTINGS.search(value)
        value = value.strip("'\" ")
        if is_one_value and not value.startswith(HIDDEN) and is_secret(value, hide):
            _note(value, hide, found)
            return f"{redact(key)}={HIDDEN}"
    return _redact_text(argument, found)


def _redact_text(text: str, found: list[str]) -> str:
    text = _redact_by_value(text)
    pieces = []
    copied = 0
    for lead in _KEY.finditer(text):
        if lead.start() < copied:
            continue
        hide = _level_after(lead)
        if hide is Hide.NOTHING:
            continue
        # Only a glance at first, or each key of a long line would read on to its end.
        start, end = _value_span(lead, lead.end() + _GLANCE)
        value = text[start:end]
        if lead["sign"] == ":" and start == lead.end() and not value.startswith(("[", "(", "{")):
            value = value.partition(" ")[0]  # `token: 5 of 10`
        if value.startswith(HIDDEN) or not is_secret(value, hide) or (not lead["sign"] and _is_flag(value)):
            continue
        start, end = _value_span(lead, len(text))
        _note(text[start:end], hide, found)
        quote = ""
        if start == lead.end():
            quote = lead["quote"] or ""  # JSON stays JSON when a number or a list goes.
        pieces += [text[copied:start], quote, HIDDEN, quote]
        copied = end
    return _redact_literals("".join([*pieces, text[copied:]]))


def _level_after(lead: re.Match[str]) -> Hide:
    key = lead["key"]
    if lead["sign"] == ":" and lead.string.endswith(("/", "@"), 0, lead.start()):
        return Hide.NOTHING  # A host and its port.
    if lead["sign"] or key.startswith("-"):
        return what_to_hide(key)
    if lead["comma"]:
        return min(what_to_hide(key), Hide.RANDOM)
    if key == "Bearer":
        return Hide.RANDOM
    return Hide.NOTHING


def _value_span(lead: re.Match[str], limit: int) -> tuple[int, int]:
    """Where the value after a key lies, without its quotes."""
    text = lead.string
    start = lead.end()
    quoted = _QUOTED.match(text, start, limit)
    if quoted is not None:
        return quoted.span(2)
    if text.startswith(("[", "(", "{"), start):
        return start, _closing_bracket(text, start, limit)
    pattern = _BARE_PHRASE if lead["sign"] == ":" else _BARE_WORD
    bare = pattern.match(text, start, limit)
    assert bare is not None  # Both patterns match the empty text.
    return bare.span()


def _closing_bracket(text: str, start: int, limit: int) -> int:
    depth = 0
    for piece in _BRACKET.finditer(text, start, limit):
        if piece[0] in ("[", "(", "{"):
            depth += 1
        elif piece[0] in ("]", ")", "}"):
            depth -= 1
        if depth == 0:
            return piece.end()
    return min(limit, len(text) - text.endswith("\n"))
