from pathlib import Path

import pytest

from llmflow.config.loading import MAX_FILE_BYTES, load_settings, parse_settings
from llmflow.config.sharing import Arena, account_tree, arenas
from llmflow.errors import OperatorError
from tests.support.sites import model, site

URL = "http://127.0.0.1:8000"


def parse(text, folder=Path("/etc/llmflow")):
    return parse_settings(text, folder / "g.hcl")


def problems(text, folder=Path()):
    with pytest.raises(OperatorError) as raised:
        parse(text, folder)
    return str(raised.value).splitlines()


def test_defaults_keep_it_on_loopback():
    settings = parse("")
    assert settings.listen.is_loopback
    assert settings.admin_listen.is_loopback
    assert (settings.cache_isolation, settings.limits.max_body_bytes) == ("org", 32 << 20)


def test_lists_every_mistake_with_its_place_and_the_nearest_name():
    text = """\
lisen = "127.0.0.1:80"
org "a" { share = "half" }
pool "gpu" { capacity = 8 }
model "m" {
  pool = "gpus"
  upstream "e" { base_ulr = "http://x" }
}
limits { idle_timeout = 30 }
"""
    assert problems(text) == [
        'g.hcl:1:1: Unknown attribute "lisen". Did you mean "listen"?',
        "g.hcl:2:19: share must be a number, without quotes.",
        'g.hcl:5:10: There is no pool "gpus". Did you mean "gpu"?',
        'g.hcl:6:18: Unknown attribute "base_ulr". Did you mean "base_url"?',
        'g.hcl:8:25: idle_timeout must be one line of text in double quotes, such as "30s", "1h30m" or "7d".',
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('org "a" { share = 0.7 }\norg "b" { share = 0.4 }', "add up to 1.1"),
        ('org "a" { share = 26 }', "less than or equal to 1"),
        ('org "a" {}\norg "a" {}', "already given on line 1"),
        ('org "a" {\nteam "t" {}\n}\norg "b" {\nteam "t" {}\n}', "Team names are global"),
        ('org "a/b" {}', "The name"),
        ("org {}", "one name"),
        ("limits = 1", "is a block"),
        ("retries = 1", "belongs in limits"),
        ('cache_isolation = "teams"', 'Did you mean "team"'),
        ('listen = "8080"', "host and a port"),
        ('listen = ":80"\nadmin_listen = ":80"', "port of its own"),
        ('pool "p" { shares = { x = 1 } }', 'no org "x"'),
        ('pool "p" {}\nmodel "m" { pool = "p" }', "no instance"),
        (site(URL, capacity=0), "no slots"),
        (site("ftp://x"), "http or https"),
        (site(URL, settings='extra_fields = ["priority"]'), "change its priority"),
        (site(URL, settings='aliases = ["m"]'), "already names a model"),
        (site(URL).replace("cost {", 'cost {\nunit = "EUR"'), "need their date"),
        ('tls {\ncert_file = "a"\nkey_file = "b"\n}', "PEM"),
    ],
)
def test_explains_one_mistake_once(text, words):
    [problem] = problems(text)
    assert words in problem


def test_secrets_come_only_from_files_and_are_never_shown(tmp_path):
    secret = "s3cret" * 6
    pasted = [f'master_key = "{secret}"', f'master_key_file = "{secret}"', site(f"http://me:{secret}@x")]
    for text in pasted:
        [problem] = problems(text)
        assert "file" in problem
        assert secret not in problem
    (tmp_path / "key").touch(0o600)
    (tmp_path / "key").write_bytes(f"\ufeff{secret}\r\n".encode())
    settings = parse('master_key_file = "key"', tmp_path)
    assert settings.master_key_file.value == secret
    assert secret not in repr(settings)
    (tmp_path / "key").write_text("short")
    assert "at least 32" in problems('master_key_file = "key"', tmp_path)[0]


def test_reads_values_as_people_write_them():
    settings = parse(site(f"{URL}/v1/", extra='state_dir = "state"\nfairshare { half_life = "1d 12h" }'))
    assert settings.model["m"].upstream["e0"].base_url == URL
    assert (settings.state_dir, settings.fairshare.half_life) == (Path("/etc/llmflow/state"), 36 * 3600)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("  ", "\t").strip().encode(),
        lambda text: text.replace("\n", "  \n\n").encode(),
        lambda text: f"# Zürich\n// and\n/* more */\n{text}".encode(),
    ],
)
def test_a_file_means_the_same_however_it_was_saved(tmp_path, save):
    (tmp_path / "g.hcl").write_bytes(save(site(URL)))
    assert load_settings(tmp_path / "g.hcl") == parse(site(URL), tmp_path)


@pytest.mark.parametrize(
    ("content", "words"),
    [("a = 1".encode("utf-16"), "Save it as UTF-8"), (b"#" * (MAX_FILE_BYTES + 1), "larger")],
    ids=["UTF-16", "huge"],
)
def test_an_unreadable_file_says_why(tmp_path, content, words):
    (tmp_path / "g.hcl").write_bytes(content)
    with pytest.raises(OperatorError, match=words):
        load_settings(tmp_path / "g.hcl")


def test_models_share_their_pool_unless_their_instances_declare_a_capacity():
    settings = parse(site(URL, extra=model("n", URL) + model("own", URL, upstream="capacity = 4")))
    assert arenas(settings) == {Arena("gpu", None): ["m", "n"], Arena("gpu", "own"): ["own"]}
    assert repr(account_tree(settings).find(None, "a-nlp", "parsing")) == "a/a-nlp/parsing"
