import subprocess
import sys

import pytest

from milepost.core.store.redaction import redact, redact_argument, redact_command, redact_data


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("mongodb://me:pw@a:1,b:2/lab?authSource=admin", "mongodb://***@a:1,b:2/lab?authSource=admin"),
        ("mongodb://me:p@s/s:w@host/lab", "mongodb://***@host/lab"),
        ("mongodb://me:it's@host", "mongodb://***@host"),
        ("mongodb://me:1234@[::1]:1/lab", "mongodb://***@[::1]:1/lab"),
        ("redis://:pw@host", "redis://***@host"),
        ("https://ghp_abc@git.example/a.git", "https://***@git.example/a.git"),
        ("git+https://me@mail.example:pw@git.example/a.git", "git+https://***@git.example/a.git"),
        ("['s3://a:pw@x','s3://b:pw@y','me@z']", "['s3://***@x','s3://***@y','me@z']"),
        ("a://h/?tlsCertificateKeyFilePassword=pw&w=1", "a://h/?tlsCertificateKeyFilePassword=***&w=1"),
        ("a://h/?authMechanismProperties=AWS_SESSION_TOKEN:pw", "a://h/?authMechanismProperties=AWS_SESSION_TOKEN:***"),
        ("a://h/o?X-Amz-Security-Token=pw&X-Amz-Signature=pw", "a://h/o?X-Amz-Security-Token=***&X-Amz-Signature=***"),
        ("https://h/blob?sv=1&sig=pw and more", "https://h/blob?sv=1&sig=*** and more"),
    ],
)
def test_credentials_are_taken_out_of_urls(text, shown):
    assert redact(text) == redact(shown) == shown


@pytest.mark.parametrize(
    "text",
    [
        "https://git.example/a.git@v1",
        "http://host:8080/@me",
        "http://[::1]:8080/@me",
        "https://host?mail=me@example.org",
        "git@git.example:a/b.git",
        "load(name,token=token)  # see https://host/docs",
    ],
)
def test_text_without_credentials_is_left_alone(text):
    assert redact(text) == text


def test_values_under_secret_names_are_hidden():
    assert redact_argument("--wandb.api_key=abc") == "--wandb.api_key=***"
    assert redact_command(["a.py", "--password", "abc", "--lr", "1"]) == ["a.py", "--password", "***", "--lr", "1"]
    data = {"db": [{"password": "x"}], "github_token": "x", "pad_token": "<pad>"}
    assert redact_data(data) == {"db": [{"password": "***"}], "github_token": "***", "pad_token": "<pad>"}


def test_long_lines_do_not_hang():
    # Work that grew with the square of the length would take hours here.
    script = (
        "from milepost.core.store.redaction import redact\n"
        "for piece in ('a://b:c,', ':', 'a', '1', '?a', \"'\"): redact('a://b:' + piece * 300_000)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
