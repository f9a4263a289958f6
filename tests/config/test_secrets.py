"""Secrets in files, in systemd's credentials and in a scripted Vault. tests/services has the real one."""

import json
import os
import struct
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from llmflow.config import secret_files
from llmflow.config.loading import parse_settings
from llmflow.config.vault import MAX_ANSWER_BYTES, Reference, Vault, VaultError, VaultUnavailable, parse_reference
from llmflow.errors import OperatorError

SECRET = "s3cret" * 6
FIELD = Reference("secret", "llmflow", "master")
TWO_FIELDS = 'master_key_file = "vault:secret/llmflow#master"\nmetrics_token_file = "vault:secret/llmflow#metrics"'


@pytest.fixture
def key(tmp_path):
    (tmp_path / "key").touch(0o600)
    (tmp_path / "key").write_text(SECRET)
    return tmp_path / "key"


@pytest.fixture
def parse(tmp_path):
    return lambda text: parse_settings(text, tmp_path / "g.hcl")


@pytest.fixture
def server(key):
    """Gives its `answers` in turn, and keeps the `requests`."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            server.requests.append((self.command, self.path, self.headers, json.loads(body or "null")))
            status, document = server.answers.pop(0)
            self.send_response_only(status)
            self.send_header("location", "/elsewhere")
            self.end_headers()
            self.wfile.write(json.dumps(document).encode())

        do_GET = do_PATCH = do_POST = answer  # noqa: N815

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answers, server.requests = [], []
        address = f"http://127.0.0.1:{server.server_port}"
        server.block = f'vault {{\naddress = "{address}"\ntoken_file = "key"\nnamespace = "hpc"\n}}\n'
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def problem(parse, text):
    with pytest.raises(OperatorError) as raised:
        parse(text)
    assert SECRET not in str(raised.value)
    return str(raised.value)


def in_group(monkeypatch, name, members):
    """Puts every file in that group. The only user with a group of their own is the files' owner, "svc"."""
    users = {"svc": SimpleNamespace(pw_name="svc", pw_uid=os.geteuid(), pw_gid=os.getegid())}
    monkeypatch.setattr(secret_files.grp, "getgrgid", lambda _: SimpleNamespace(gr_name=name, gr_mem=members))
    monkeypatch.setattr(secret_files.pwd, "getpwnam", users.__getitem__)


@pytest.mark.parametrize(
    ("mode", "group", "members", "accepted"),
    [
        (0o400, "staff", ["bob"], True),
        (0o640, "svc", [], True),
        (0o640, "svc", ["bob"], False),
        (0o640, "staff", [], False),
        (0o620, "staff", [], False),
        (0o604, "svc", [], False),
    ],
)
def test_a_file_that_others_can_read_is_refused(parse, key, monkeypatch, mode, group, members, accepted):
    in_group(monkeypatch, group, members)
    key.chmod(mode)
    if accepted:
        assert parse('master_key_file = "key"').master_key_file.value == SECRET
    else:
        assert problem(parse, 'master_key_file = "key"').endswith(f"Run: chmod 600 {key}")


def test_a_tls_key_that_others_can_read_is_refused(parse, key, certificates):
    key.write_bytes(certificates.pem.read_bytes())
    key.chmod(0o644)
    assert "3:12: key_file names a file that other" in problem(parse, 'tls {\ncert_file = "key"\nkey_file = "key"\n}')


def test_a_systemd_credential_may_have_an_acl_for_one_user_only(parse, key, monkeypatch, tmp_path):
    def grant(*uids):
        entries = [(0x01, 4, 0), *((0x02, 4, uid) for uid in uids), (0x04, 0, 0), (0x10, 4, 0), (0x20, 0, 0)]
        acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
        try:
            os.setxattr(key, "system.posix_acl_access", acl)
        except OSError:
            key.chmod(0o440)  # this file system has no ACLs
            monkeypatch.setattr(os, "getxattr", lambda *_: acl)

    in_group(monkeypatch, "staff", ["bob"])
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    service_user = os.geteuid() or 990
    grant(service_user)
    assert key.stat().st_mode & 0o777 == 0o440
    assert parse('master_key_file = "credential:key"').master_key_file.value == SECRET
    grant(service_user, service_user + 1)
    assert "other users" in problem(parse, 'master_key_file = "credential:key"')


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('master_key_file = "credential:absent"', "LoadCredential="),
        ('master_key_file = "credential:../key"', "must give the name"),
        ('master_key_file = "vault:secret/llmflow#master"', "takes a valid block"),
        ('vault {\naddress = "https://v"\ntoken_file = "vault:a/b#c"\n}', "cannot be in Vault"),
        ('vault {\naddress = "http://vault.example.org"\ntoken_file = "key"\n}', "must use https"),
        ('key_rotation { vault_prefix = "secret/keys" }', "Add a vault block"),
    ],
)
def test_a_wrong_reference_says_what_to_do(parse, key, monkeypatch, text, words):
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(key.parent))
    assert words in problem(parse, text)


@pytest.mark.parametrize("text", ["vault:kv/a/b.c#key", "vault:kv/..a#.key?version=12"])
def test_a_reference_has_one_spelling(text):
    assert str(parse_reference(text)) == text


@pytest.mark.parametrize(
    "text",
    [
        "kv#f",
        "kv/a",
        "kv/a#",
        "kv/../sys#f",
        "kv/a/..#f",
        "../a#f",
        "kv/./a#f",
        "kv//a#f",
        "kv/a/#f",
        "kv/%2e%2e#f",
        "kv/a?x#f",
        "kv/é#f",
        "kv/a#f\n",
        "kv/a#f?version=0",
        "kv/a#f/g",
    ],
)
def test_a_reference_cannot_leave_its_path(text):
    with pytest.raises(ValueError, match="MOUNT/PATH#FIELD"):
        parse_reference(f"vault:{text}")


def test_a_prefix_counts_in_whole_segments():
    reference = parse_reference("vault:kv/keys/lab-nlp/bot#key")
    prefixes = ["kv/keys/lab-nlp", "kv/keys/", "kv/keys/lab", "kv/keys/lab-nlp/bot"]
    assert [reference.is_under(prefix) for prefix in prefixes] == [True, True, False, False]


def test_fields_of_one_secret_take_one_read(parse, server):
    server.answers = [(200, {"data": {"data": {"master": SECRET, "metrics": "scraper"}}})]
    settings = parse(server.block + TWO_FIELDS)
    assert (settings.master_key_file.value, settings.metrics_token_file.value) == (SECRET, "scraper")
    [(_, path, headers, _)] = server.requests
    assert (path, headers["x-vault-token"], headers["x-vault-namespace"]) == ("/v1/secret/data/llmflow", SECRET, "hpc")


def test_a_vault_that_is_down_is_asked_once(parse, server):
    server.answers = [(503, {"errors": ["Vault is sealed"]})]
    assert problem(parse, server.block + TWO_FIELDS).count("Vault is sealed") == 2
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((307, {}), "Redirects are not followed"),
        ((200, ["junk"]), "KV version 2"),
        ((200, {"data": {"data": {"master": 7}}}), 'no text field "master"'),
        ((200, "x" * MAX_ANSWER_BYTES), "does not end"),
    ],
    ids=["redirect", "junk", "number", "huge"],
)
def test_a_strange_answer_is_explained(parse, server, answer, words):
    server.answers = [answer]
    with pytest.raises(VaultError, match=words):
        Vault(parse(server.block).vault).read(FIELD)
    assert len(server.requests) == 1


def test_a_write_that_loses_the_race_to_create_patches_instead(parse, server):
    server.answers = [(404, {}), (400, {"errors": ["check-and-set mismatch"]}), (200, {"data": {"version": 2}})]
    Vault(parse(server.block).vault).write_field(FIELD, "new")
    change = {"data": {"master": "new"}}
    sent = [(method, body) for method, _, _, body in server.requests]
    assert sent == [("PATCH", change), ("POST", change | {"options": {"cas": 0}}), ("PATCH", change)]


def test_a_failed_write_never_quotes_the_value(parse, server):
    server.answers = [(500, {"errors": [f"cannot store {SECRET}"]})]
    with pytest.raises(VaultUnavailable) as raised:
        Vault(parse(server.block).vault).write_field(FIELD, SECRET)
    assert SECRET not in str(raised.value)
