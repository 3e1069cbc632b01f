"""Whether a value is a secret, judged by the words of its key and, where those leave it open, by its shape."""

import enum
import re
from functools import lru_cache
from typing import Any


class Hide(enum.IntEnum):
    """Which values under a key are secrets. Each level includes the ones before it."""

    NOTHING = 0  # `eos_token`, `sort_key`, `password_file`
    RANDOM = 1  # `deploy_key` may be a credential, and `cond_stage_key` is "caption".
    ALL_BUT_WORDS = 2  # `ngrok_token` is a credential, and `pooling_token` is "mean".
    TEXT = 3  # `token` and `secret_bits` may also be small numbers.
    EVERYTHING = 4  # `PGPASSWORD`, `apiKey`


_MAX_KEY = 200  # Only the end of a longer key counts, which bounds the work of the patterns below.

# These patterns read a key in lower case, with `_` wherever its spelling parts two words.
_ISSUER = (
    r"(?:api|access|secret|private|auth|session|refresh|bearer|security|account|client|master|license|subscription"
    r"|encryption|signing|huggingface|hugging_face|hub|gitlab|wandb|comet|neptune|openai|open_ai|anthropic|azure|slack"
    r"|(?<![a-z])(?:hf|gh|app|aws|ssh|jwt))"
)
_CREDENTIAL = re.compile(
    r"(?:passwords?|passwd|passphrases?|(?<![a-z])pass_(?:word|phrase)s?|credentials?|authori[sz]ation)(?!less)"
    rf"|secrets?(?!ar|e|i[ov])|{_ISSUER}_?(?:keys?|tokens?|pat)(?![a-z])"
)
_LAST_WORD_CREDENTIAL = re.compile(
    r"(?:(?<![a-z])(?:o?auth|basicauth|creds|cookies?|bearer|jwt|webhook(?:_url)?|alert_url)"
    r"|(?:db|pg|sql|ssh|ftp|smtp|mail|redis|mongo|proxy|user|admin|root)_?(?:pass|pwd?))$"
)
_ENDS_IN_NOUN = re.compile(r"(?:^|_)(?:([a-z]+?)_?)??(tokens?|keys?|(?<![a-z])(?:pass|pw))$")
# `api_key_prod` is an API key, and `api_key_file` says where one is.
_VARIANT = re.compile(
    r"(?<=[a-z])(?:_?(?:value|string|str|prod|production|staging|dev|test|old|new|backup|read|write)|_[a-z]|_r[ow])$"
)
_ABOUT = re.compile(
    r"_(?:file|filename|path|dir|name|env|var|url|uri|endpoint|provider|type|mode|format|field|column|policy"
    r"|len|length|size|dim|count|limit|budget|rate|weight|scale|timeout|ttl|expiry)s?$"
)
_AMOUNT = re.compile(r"(?:max|num|total|min_|n_).*tokens")
_SWITCH = re.compile(r"(?:use|no|has|is|ask|skip|with|without|need|needs|require|enable|disable|num)_")
_OF_A_VOCABULARY = re.compile(
    r"bos|eos|sos|eot|eod|pad|padding|unk|unknown|sep|cls|class|mask|blank|start|end|stop|special|additionalspecial|added|max|per"
    r"|prefix|suffix|image|video|audio|placeholder|delimiter|separator|input|output|prompt"
)
_OF_A_TABLE = re.compile(
    r"sort|cache|primary|foreign|partition|group|index|public|object|hash|hashing|rng|prng|random|run|state|dict"
    r"|input|output|target|label|image|text|data|dataset|metric|monitor|ignore|mon|tur|hoc|don|hot"
)

_NO_VALUE = re.compile(r"|true|false|none|null", re.IGNORECASE)
_MARKER = re.compile(r"<[^\s'\"]{1,40}>|\[[A-Z\d_/, ]{0,40}\]")  # <pad>, [CLS]
_SMALL_NUMBER = re.compile(r"[-+]?(?:\d{1,6}|\d{0,6}\.\d+)(?:e[-+]?\d+)?")  # A token's id has up to six digits.
_WORD = re.compile(r"\W{0,4}(?:[A-Za-z][a-z]{0,9}|[A-Z]{1,5})?\W{0,4}")
_LONG_RUN = re.compile(r"[\w+/-]{16,}")
_CHANGE_OF_KIND = re.compile(r"[a-z](?=[A-Z\d])|[A-Z](?=\d)|\d(?=[A-Za-z])")


def what_to_hide(key: str) -> Hide:
    """`key` may be a flag or a dotted path. All that lies under a secret part of a path is secret too."""
    return _judge_path(key[-_MAX_KEY:])


@lru_cache(maxsize=4096)
def _judge_path(key: str) -> Hide:
    parts = key.split(".")
    if parts[-1].lower() == "key":  # Alone it says little: `wandb.key`, `sort.key`.
        parts[-2:] = ["_".join(parts[-2:])]
    return max(_judge(part) for part in parts)


def _judge(key: str) -> Hide:
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key)
    name = _VARIANT.sub("", "_".join(re.findall(r"[a-z]+", parted.lower())))
    if _AMOUNT.fullmatch(name):
        return Hide.NOTHING
    hide = _judge_words(name)
    if _SWITCH.match(name):  # `--use-auth-token` takes no value, but `use_auth_token="hf_…"` does.
        return min(hide, Hide.RANDOM)
    return hide


def _judge_words(name: str) -> Hide:
    if _LAST_WORD_CREDENTIAL.search(name):
        return Hide.EVERYTHING
    if _ABOUT.search(name):
        return Hide.NOTHING
    ends = [match.end() for match in _CREDENTIAL.finditer(name)]
    if len(name) in ends:
        return Hide.EVERYTHING
    if ends or name in ("token", "pass", "pw") or name.endswith("pwd"):
        return Hide.TEXT
    match = _ENDS_IN_NOUN.search(name)
    if match is None:
        return Hide.NOTHING
    qualifier, noun = match.groups("")
    if noun.startswith("token") and _OF_A_VOCABULARY.fullmatch(qualifier):
        return Hide.NOTHING
    if noun.startswith("key") and _OF_A_TABLE.fullmatch(qualifier):
        return Hide.NOTHING
    if noun in ("tokens", "key", "keys"):
        return Hide.RANDOM
    return Hide.ALL_BUT_WORDS


def is_secret(value: Any, hide: Hide) -> bool:
    """Whether one value is a secret under a key of that level. A switch or an unset value never is."""
    if hide is Hide.NOTHING:
        return False
    if isinstance(value, int) and value.bit_length() > 64:
        return hide > Hide.RANDOM  # `str` refuses the longest numbers.
    text = str(value)
    if _NO_VALUE.fullmatch(text):
        return False
    if hide is Hide.EVERYTHING:
        return True
    if hide is Hide.RANDOM:
        return looks_random(text)
    if _MARKER.fullmatch(text) or _SMALL_NUMBER.fullmatch(text):
        return False
    if text.startswith("/") and not any(looks_random(part) for part in text.split("/")):
        return False  # PWD is the working folder.
    return hide is Hide.TEXT or not _WORD.fullmatch(text)


def is_unmistakable(secret: str, hide: Hide) -> bool:
    """Whether a secret could be nothing else where it turns up again. The password `postgres` is also a user's name."""
    if len(secret) < 7 or secret.startswith(("/", "~", "${")):
        return False
    if looks_random(secret):
        return True
    is_mixed = bool(re.search(r"\d", secret) and re.search(r"[A-Za-z]", secret))
    return hide is Hide.EVERYTHING and (is_mixed or len(secret) >= 16)


def looks_random(text: str) -> bool:
    """Whether it holds a long run of characters that keeps changing between cases and digits, as names do not."""
    return any(len(_CHANGE_OF_KIND.findall(run)) >= 5 for run in _LONG_RUN.findall(text))
