import json
from functools import partial

import pytest
import trio
from click.testing import CliRunner

from llmflow.audit.events import Event
from llmflow.cli import main
from tests.support.audit_logs import anchored, cut_after, edit


@pytest.fixture
def run(log, tmp_path):
    for count in (3, 2):
        trio.run(log.write, count)
    (tmp_path / "g.hcl").write_text(f'state_dir = "state"\nstore {{ dsn_file = "dsn" }}\n{anchored()}')
    return lambda line: CliRunner().invoke(main, ["audit", *line.split(), "-c", str(tmp_path / "g.hcl")])


def test_verify_passes_an_intact_log_with_the_right_key_only(run):
    result = run(f"verify --public-key {run('pubkey').stdout} --parsable2")
    assert (result.exit_code, result.stderr, result.stdout.splitlines()[1]) == (0, "", "intact|1|5|5|2|0|5")
    result = run(f"verify --public-key {'0' * 64} --json")
    assert (result.exit_code, json.loads(result.stdout)["signed"]) == (1, 0)


def test_verify_names_an_edited_entry(run, log):
    log.tamper(edit(2))
    result = run("verify")
    assert (result.exit_code, result.stderr.partition(",")[0]) == (1, "Entry 2 was changed")
    assert "FAILED" in result.stdout


def test_a_cut_tail_needs_an_anchor_and_verify_says_so(run, log, tmp_path):
    log.tamper(cut_after(3))
    kept = max(tmp_path.glob("archive/audit/checkpoints/*"))
    for option in ("", "--anchor export", f"--anchor file:{kept}"):
        result = run(f"verify {option}")
        assert (result.exit_code, "tail was cut" in result.stderr) == (1, True)
    result = run("verify --anchor none")
    assert (result.exit_code, "No anchor was checked" in result.stderr) == (0, True)


def test_an_emptied_export_fails_when_it_is_asked_for(run, tmp_path):
    (tmp_path / "archive/audit").rename(tmp_path / "elsewhere")
    result = run("verify --anchor export")
    assert (result.exit_code, result.stderr) == (1, 'The export "archive" holds no checkpoint.\n')


def test_list_shows_the_latest_or_pages_from_a_number(run):
    def listed(options):
        return [entry["seq"] for entry in json.loads(run(f"list --json {options}").stdout)]

    assert (listed("--limit 2"), listed("--from 2 --limit 2"), listed(f"--from {10**30}")) == ([4, 5], [2, 3], [])
    assert (listed("--actor alice --kind admin"), listed("--actor bob")) == ([1, 2, 3, 4, 5], [])


@pytest.mark.parametrize("style", ["", "--parsable2"])
def test_what_a_caller_wrote_cannot_forge_a_line(run, log, style):
    log.audit.note(Event("auth", "login", "eve\n7|root\x1b[2J"))
    trio.run(log.audit.flush)
    row = run(f"list --kind auth {style}").stdout.splitlines()[-1]
    assert r"eve\n7" in row
    assert row.isprintable()


def test_keygen_makes_a_private_key_and_replaces_nothing(tmp_path):
    invoke = partial(CliRunner().invoke, main)
    made = invoke(["audit", "keygen", "-o", str(tmp_path / "seed")])
    assert invoke(["audit", "keygen", "-o", str(tmp_path / "seed")]).exit_code == 1
    (tmp_path / "g.hcl").write_text('audit { signing_key_file = "seed" }')
    assert invoke(["audit", "pubkey", "-c", str(tmp_path / "g.hcl")]).stdout == made.stdout
    assert (tmp_path / "seed").read_text().strip() not in made.output


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("verify --public-key abc", "audit pubkey"),
        ("verify --anchor s3", "export, file:PATH or none"),
        ("verify --anchor file:/dev/null", "not a signed checkpoint"),
        ("list --kind admn", 'Did you mean "admin"'),
    ],
)
def test_a_mistake_gets_one_line_with_the_remedy(run, line, words):
    result = run(line)
    assert (result.exit_code, result.stderr.count("\n"), words in result.stderr) == (1, 1, True)
