"""Which MongoDB database is meant, read from a URL or from the forms of Sacred's `-m`."""

import re
from dataclasses import dataclass
from urllib.parse import unquote

from milepost.core.errors import UsageError
from milepost.core.store.plain_data.redaction import HIDDEN, redact

DEFAULT_DATABASE = "sacred"
_URL = re.compile(
    r"(?P<scheme>mongodb(?:\+srv)?)://(?:(?P<user>[^@/?]*)@)?(?P<hosts>[^@/?]*)"
    r"(?:/(?P<database>[^@?]*))?(?:\?(?P<options>[^@]*))?"
)
_HOST = re.compile(r"(?:\[[0-9A-Fa-f:.]+\]|[\w.-]+)(?::(?P<port>[0-9]{1,5}))?|%2[Ff][\w.%-]+\.sock")
_SACRED = re.compile(r"(?:(?P<host>[\w.-]+:[0-9]+)(?::(?=.)|$))?(?P<database>[A-Za-z_][^.:!@/]*)?(?P<rest>[.!][^@/]*)?")
_USER = re.compile(r"(?:[^:%]|%[0-9A-Fa-f]{2})+(?::(?:[^:%]|%[0-9A-Fa-f]{2})*)?")
_FORMS = "Write mongodb://[user:password@]host[:port]/database, host:port:database, host:port or a database's name."


@dataclass(frozen=True, repr=False)
class Address:
    """A database. Only `url` holds credentials and options, and only the driver may see it."""

    url: str
    server: str
    database: str

    def __str__(self) -> str:
        return f"{self.server}/{self.database}"

    def __repr__(self) -> str:
        return f"Address({str(self)!r})"

    @property
    def has_hidden_parts(self) -> bool:
        return "@" in self.url or "?" in self.url

    def scrub(self, text: str) -> str:
        """`text`, which the driver or the server wrote, without this address's password."""
        password = self.url.partition("://")[2].rpartition("@")[0].partition(":")[2]
        for secret in {password, unquote(password)} - {""}:
            text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", HIDDEN, text)
        return redact(text)


def is_mongo_url(text: object) -> bool:
    return isinstance(text, str) and text.lstrip().lower().startswith(("mongodb://", "mongodb+srv://"))


def parse_address(text: str) -> Address:
    """Check the form of an address without contacting anything."""
    if not isinstance(text, str) or not text.strip():
        raise _malformed("it is empty or not text")
    text = text.strip()
    if "://" in text:
        return _parse_url(text)
    match = _SACRED.fullmatch(text)
    if not match:
        raise _malformed("it has none of the known forms")
    if match["rest"]:
        raise _malformed(
            "Sacred's .collection, :id and !priority cannot be honoured, because runs always go to the "
            "collection `runs` and find their own id again when they resume"
        )
    return _parse_url(f"mongodb://{match['host'] or 'localhost:27017'}/{match['database'] or ''}")


def _parse_url(text: str) -> Address:
    if not text.startswith(("mongodb://", "mongodb+srv://")):
        raise _malformed("a URL starts with mongodb:// or mongodb+srv://")
    match = _URL.fullmatch(text)
    if not match or (match["user"] is not None and not _USER.fullmatch(match["user"])):
        raise _malformed("in a user name, password or option, write @ : / ? % as %40 %3A %2F %3F %25")
    for host in match["hosts"].split(","):
        found = _HOST.fullmatch(host)
        if not found or not 0 < int(found["port"] or 1) < 65536:
            raise _malformed("a host is a name or an IP address, with an optional port from 1 to 65535")
    if match["scheme"] == "mongodb+srv" and re.search("[:,]", match["hosts"]):
        raise _malformed("mongodb+srv:// takes one host name and no port")
    database = unquote(match["database"] or DEFAULT_DATABASE)
    if not database.isprintable() or re.search(r'[/\\. "$]', database) or len(database.encode()) > 63:
        raise _malformed('a database name has at most 63 bytes, and no space or any of / \\ . " $')
    if match["options"] and not all("=" in option for option in re.split("[&;]", match["options"])):
        raise _malformed("options are written ?key=value&key=value")
    return Address(text, f"{match['scheme']}://{match['hosts']}", database)


def _malformed(reason: str) -> UsageError:
    # The address is never repeated: in a malformed one there is no telling which part is the password.
    return UsageError(f"the MongoDB address cannot be used: {reason}. {_FORMS}")
