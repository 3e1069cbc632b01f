"""The secrets that no key gives away, but their own form does, or the command that they are given to."""

import re

_WORD = r"""(?![{$])[^\s"'\\]+"""  # `{password}` and `$PASSWORD` only name one.
_OPTIONS = r"(?:[^\n|;&]{0,200}? )?"

# Each pattern keeps its first group and hides the rest. It runs only on a text that has its mark, which is quick to
# find: every launch reads a megabyte of code.
_PATTERNS = {
    # Hugging Face, GitHub, GitLab, Slack, OpenAI, Anthropic, W&B and Google mark their tokens.
    **{mark: rf"()\b{mark}[A-Za-z0-9]{{32,}}" for mark in ("hf_", "gho_", "ghp_", "ghs_", "ghu_")},
    "github_pat_": r"()\bgithub_pat_[\w-]{20,}",
    "glpat-": r"()\bglpat-[\w-]{20,}",
    "xox": r"()\bxox[abp]-[\w-]{20,}",
    "sk-": r"()\bsk-(?:[A-Za-z0-9]{32,}|(?:proj|ant)-[\w-]{20,})",
    "wandb_v1_": r"()\bwandb_v1_[\w-]{20,}",
    "AIza": r"()\bAIza[\w-]{35,}",
    ".eyJ": r"()(?<![\w-])eyJ[\w-]++\.eyJ[\w-]++\.[\w-]{16,}",  # A JSON Web Token.
    "PRIVATE KEY-----": r"(BEGIN [A-Z ]{0,20}PRIVATE KEY-----)(?:[A-Za-z0-9+/=\s]|\\n){16,}",
    "Bearer ": r"(\bBearer )[\w.+/=-]{20,}",
    # Whoever knows the address of a webhook can post to it.
    "hooks.slack.com/": r"(hooks\.slack\.com/\w+/)[\w/]{20,}",
    "/api/webhooks/": r"(/api/webhooks/\d+/)[\w-]{20,}",
    "telegram.org/bot": r"(telegram\.org/bot)\d+:[\w-]{20,}",
    # In most commands, `-p` and `-u` are harmless.
    "wandb login ": rf"(wandb login {_OPTIONS})[\w-]{{40,}}",
    "curl ": rf"""(\bcurl {_OPTIONS}(?:-u|--user) ?["']?[\w.@-]+:){_WORD}""",
    "sshpass ": rf"""(\bsshpass -p ?["']?){_WORD}""",
    "mysql": rf"""(\bmysql(?:dump)? {_OPTIONS}-p["']?){_WORD}""",
    "docker login ": rf"""(\bdocker login {_OPTIONS}-p ["']?){_WORD}""",
}
_FORMS = [(mark, re.compile(pattern)) for mark, pattern in _PATTERNS.items()]
_ANY_MARK = re.compile("|".join(map(re.escape, _PATTERNS)))
_SHORT = 100  # Up to this length, one search for all marks is quicker than one for each.


def hide_known_forms(text: str, hidden: str) -> str:
    if len(text) <= _SHORT and _ANY_MARK.search(text) is None:
        return text
    for mark, form in _FORMS:
        if mark in text:
            text = form.sub(rf"\g<1>{hidden}", text)
    return text
