import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from milepost.core.store.plain_data.redaction import redact, redact_command, redact_data, redact_text

RANDOM = "9f3b1c7e5a2d4e6f8a0b"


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
        "mkdir -p out && docker run -u me:me -p 80:80 image && curl -u me:$PASSWORD host",
        f'add_argument("--revision", default="{RANDOM}")',
        "load(name,token=token)  # see https://host/docs",
    ],
)
def test_text_without_credentials_is_left_alone(text):
    assert redact(text) == text


@pytest.mark.parametrize(
    "code",
    [
        'os.system("curl -s -u bob:{} https://host/a")',
        'os.system("mysql -u root -p{} db")',
        'os.system("sshpass -p {} scp a b:")',
        'os.system("docker login -u bob -p {}")',
        'os.system("wandb login --relogin {}")',
        'os.system("huggingface-cli login --token {}")',
        'post("https://hooks.slack.com/services/{}")',
        'post("https://discord.com/api/webhooks/123/{}")',
        'headers = dict(Authorization="Bearer {}")',
        'os.environ.setdefault("WANDB_API_KEY", "{}")',
        'parser.add_argument(\n    "-k",\n    "--api-key",\n    type=str,\n    default="{}",\n)',
        'pem = """-----BEGIN RSA PRIVATE KEY-----{}-----END RSA PRIVATE KEY-----"""',
    ],
)
def test_code_loses_a_secret_that_its_surroundings_give_away(code):
    assert redact(code.format(2 * RANDOM)) == redact(code.format("***")) == code.format("***")


def test_tokens_are_known_by_their_form():
    tokens = [f"AIza{2 * RANDOM}", f"wandb_v1_{RANDOM}", f"eyJ{RANDOM}.eyJ{RANDOM}.{RANDOM}"]
    assert [redact(f"Client({token!r})") for token in tokens] == ["Client('***')"] * 3


def spellings(name):
    words = name.split("_")
    camel = words[0] + "".join(word.title() for word in words[1:])
    yield from (name, name.upper(), "-".join(words), camel, camel[0].upper() + camel[1:])
    yield from ("".join(words), "".join(words).upper(), f"{name}2", f"{name}_prod", f"db.{name}")


def test_secret_keys_are_known_however_they_are_spelt():
    names = """password passwords pg_password smtp_passwd key_passphrase db_pass db_pwd client_secret secrets api_key
        api_keys x_api_key n8n_api_key secret_key aws_secret_access_key private_key wandb_key access_token hf_token
        hub_token push_to_hub_token github_pat token auth authorization credentials cookie"""
    keys = [key for name in names.split() for key in spellings(name)]
    keys += ["APIKey", "APIkey", "HFToken", "api.key", "aws_access_key_id", "secret_key_base", "ngrok_token", "pwd"]
    for value in ("s3cr3t", 20240229, b"s3cr3t"):
        assert [key for key in keys if redact_data({key: value}) != {key: "***"}] == []


def test_harmless_keys_keep_whatever_they_hold():
    names = """tokenizer tokenizer_name hf_tokenizer max_tokens max_new_tokens eos_token pad_token mask_token
        eos_token_id token_dropout token_type additional_special_tokens num_key_value_heads sort_key cache_key
        keyword monkey author secretary bypass passes"""
    keys = [key for name in names.split() for key in spellings(name)]
    keys += ["password_file", "apiKeyEnv", "secret_name", "max_api_tokens", "pass_at_k", "key_padding_mask"]
    for value in (RANDOM, 2_000_000):
        assert [key for key in keys if redact_data({key: value}) != {key: value}] == []


@pytest.mark.parametrize(
    "config",
    [
        {"use_auth_token": True, "token": False, "api_key": None, "password": "", "hf_token": "None"},
        {"token": "<s>", "image_break_token": "[IMG_BREAK]", "pooling_token": "mean", "space_token": " "},
        {"token": 50256, "secret_bits": 48, "loss/token": 0.25, "train_tokens": 10**12, "low_pass": 8000},
        {"cond_stage_key": "caption", "key": "val/top1_acc_ema", "PWD": "/home/me", "columns": ["token", "label"]},
        {"argv": ["--use-auth-token", "train.txt", "--token", "--lr", "1", "--password", "-v", "--hf-token=false"]},
        {"command": "fetch --token --split train --max-tokens 5", "url": "http://auth:8080/x", "rule": "token == 1"},
        {"auth": {"_target_": "probes.Auth", "enabled": True}},
    ],
)
def test_settings_that_only_sound_secret_are_kept(config):
    assert redact_data(config) == config


@pytest.mark.parametrize(
    "shape",
    [
        {"a": [{"b": {"apiKey": "X"}}], "credentials": {"user": "X", "keys": ["X", "X"], "verify": True}},
        {"wandb": {"key": "X"}, "token": {"github": "X"}},
        {
            "argv": [
                "a.py",
                "--api-key",
                "X",
                "--lr",
                "1",
                "--hf-token=X",
                "-password",
                "X",
                "--api-keys",
                "X",
                "X",
                "-v",
            ]
        },
        {"env": ["PGPASSWORD=X", "PGUSER=me"], "overrides": ["+db.password=X", "++secrets.wandb=X", "lr=1"]},
        {"headers": [["Authorization", "X"], ["Accept", "json"]], "env": [{"name": "HF_TOKEN", "value": "X"}]},
        {"argv": ["curl", "-H", "X-Api-Key:X", "--json", '{"db": {"password": "X"}, "n": 1}', "--env=HF_TOKEN=X"]},
        "PGPASSWORD=X psql -h db && fetch --token 'X' --api-key \\\n  X --split train",
        'curl -H \'Authorization: X\' -d "{\\"apiKey\\": \\"X\\", \\"n\\": 1}" host',
        "Server=db;Password=X;Database=lab",
        "Client(host='db', password='X', token=X, retries=3)",
        "['--password', 'X', {'name': 'HF_TOKEN', 'value': 'X'}, {'api_key': b'X'}]",
        "db:\n  password: X\n  host: db\n",
    ],
)
def test_secrets_are_found_wherever_they_are_nested(shape):
    def filled(secret):
        return eval(repr(shape).replace("X-", "x-").replace("X", secret))

    assert redact_data(filled("s3cr3t")) == redact_data(filled("***")) == filled("***")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("Authorization: Basic bWU6cHc=", "Authorization: ***"),
        ("password: two words, lr: 1", "password: ***, lr: 1"),
        (r"Db(password='it\'s, b)', port=1)", "Db(password='***', port=1)"),
        ("Args(api_keys=['a', 'b]'], lr=1)", "Args(api_keys=***, lr=1)"),
        ('{"password": 1234, "secrets": {"a": [1]}, "n": 1}', '{"password": "***", "secrets": "***", "n": 1}'),
        (f"sent Bearer {RANDOM}, deploy_key={RANDOM}", "sent Bearer ***, deploy_key=***"),
        (f"login('hf_{RANDOM * 2}')", "login('***')"),
        ("step 3 loss/token: 0.25 tokens: 4096 forward pass: 12.5 ms", None),
    ],
)
def test_values_in_text_end_where_they_should(text, shown):
    assert redact_text(text) == (shown or text)


def test_source_code_loses_only_literal_secrets():
    code = """
    api_key: str = "X"
    os.environ["WANDB_API_KEY"] = 'X'
    wandb.login(key="X")
    db = {"password": "X", "user": "alice2024", "auth": "basic"}
    connect(password=password, token=os.environ["HF_TOKEN"], secret=f"{name}-2024")
    """
    assert redact(code.replace("X", RANDOM)) == code.replace("X", "***")


def test_a_word_of_a_command_line_is_one_value():
    words = ["--password=two words", "--token", f"-{RANDOM}", "--token", "--password", "a b", "x"]
    assert redact_command(words) == ["--password=***", "--token", "***", "--token", "--password", "***", "x"]


PIECES = ["password", "--token", "a_key", "x", RANDOM, "***", "a://", *"=: ,;'\"[]{}()\\\n@-"]


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.lists(st.lists(st.sampled_from(PIECES)).map("".join), max_size=3))
def test_redacting_twice_changes_nothing(words):
    once = redact_command(words)
    assert redact_command(once) == once


def test_long_lines_do_not_hang():
    # Work that grew with the square of the length would take hours here.
    script = """if True:
        from milepost.core.store.plain_data.redaction import redact, redact_data
        for piece in ("a://b:c,", ":", "a", "1", "?a", "'"):
            redact("a://b:" + piece * 300_000)
        for piece in ("a_key=", "a_key=[", "password='", " ", ")", "aB", ";a", "\\\\"):
            text = piece * (200_000 // len(piece))
            redact_data({text: [text, f"x password={text}", f"password: {text}"], "a_token": text})
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
