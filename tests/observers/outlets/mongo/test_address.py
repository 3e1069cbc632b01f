import subprocess
import sys

import pytest

from milepost.core.errors import UsageError
from milepost.observers.outlets.mongo.address import is_mongo_url, parse_address


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("lab", "mongodb://localhost:27017/lab"),
        ("db.example:1234", "mongodb://db.example:1234/sacred"),
        ("10.0.0.1:1234:lab", "mongodb://10.0.0.1:1234/lab"),
        ("mongodb://[::1]:1234", "mongodb://[::1]:1234/sacred"),
        ("mongodb://me:hunter%402@a:1,b:2/lab?authSource=admin", "mongodb://a:1,b:2/lab"),
        (
            "mongodb+srv://me:hunter2@cluster.example/?tlsCertificateKeyFilePassword=hunter",
            "mongodb+srv://cluster.example/sacred",
        ),
    ],
)
def test_each_form_is_read_and_shown_without_credentials(text, shown):
    address = parse_address(text)
    assert str(address) == shown
    assert "hunter" not in repr(address)
    assert is_mongo_url(text) == text.startswith("mongodb")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("http://me:hunter@host/db", "starts with mongodb"),
        ("mongodb://me:hunter@2@host/db", "%40"),
        ("mongodb://me:12/hunter@host/db", "%2F"),
        ("mongodb://me:hunter/db", "port"),
        ("mongodb://host:99999/db", "port"),
        ("mongodb://me:hunter@host/a.b", "database name"),
        ("mongodb+srv://me:hunter@host:1/db", "no port"),
        ("me:hunter@host:1:db", "known forms"),
        ("host:1:db.other:7", "cannot be honoured"),
        ("db!5", "cannot be honoured"),
    ],
)
def test_malformed_address_names_the_cause_and_no_credential(text, cause):
    with pytest.raises(UsageError, match=cause) as caught:
        parse_address(text)
    assert "hunter" not in str(caught.value)


def test_the_driver_is_imported_on_use_and_torch_never():
    script = (
        "import sys, milepost.observers.outlets.mongo.mirror; assert 'pymongo' not in sys.modules\n"
        "import milepost.observers.outlets.mongo.sync, milepost.analysis.reading.mongo\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
