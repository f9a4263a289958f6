"""The commands that need no running gateway."""

import subprocess
import sys

import pytest
from click.testing import CliRunner

from llmflow.cli import main
from tests.support.sites import site


@pytest.fixture
def run(tmp_path):
    (tmp_path / "g.hcl").write_text(site("http://127.0.0.1:1", extra='state_dir = "state"'))
    return lambda line: CliRunner().invoke(main, [*line.split(), "-c", str(tmp_path / "g.hcl")])


def table(result):
    assert result.exit_code == 0, result.output
    names, _, *rows = (line.split() for line in result.stdout.split("\n\n")[1].splitlines())
    return {row[0]: dict(zip(names[1:], map(float, row[1:]), strict=True)) for row in rows}


def test_check_config_exits_with_1_on_a_mistake_and_creates_nothing(run, tmp_path):
    assert run("check-config").stdout.endswith("is valid: 2 organisations, 1 pool, 1 model.\n")
    assert not (tmp_path / "state").exists()
    (tmp_path / "g.hcl").write_text("\nlisten = 1")
    result = run("check-config")
    assert (result.exit_code, result.stderr.partition(" ")[0]) == (1, f"{tmp_path}/g.hcl:2:10:")


def test_simulate_shows_what_other_shares_would_do(run):
    assert table(run("simulate"))["a"]["SlotTime%"] == pytest.approx(81.25, abs=1)
    assert table(run("simulate --share a=50% --share b=.5"))["a"]["SlotTime%"] == pytest.approx(50, abs=1)
    late = table(run("simulate --load a-nlp=500 --load b-chem=10@5"))
    assert (late["b/b-chem"]["WaitP99(s)"], late["b/b-chem"]["MeanSlots"]) == (0, 10)
    assert late["a/a-nlp"]["Reclaimed"] >= 10


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("simulate --share a=0.9", "add up to"),
        ("simulate --load a-npl=1", 'Did you mean "a-nlp"'),
        ("simulate --load a", "lab=100"),
        ("simulate --minutes 9999999", "Lower --minutes"),
        ("share", "No gateway is running"),
        ("key list", "No gateway is running"),
        ("key revoke llmf-secret", "not the key itself"),
        ("export", "No gateway has run"),
        ("export --from yesterday", "such as 2027-01-31"),
    ],
)
def test_a_mistake_gets_one_line_with_the_remedy(run, line, words):
    result = run(line)
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert words in result.stderr


def test_help_loads_no_heavy_library():
    program = "import sys, llmflow.cli as c; c.main(['-h'], standalone_mode=False); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "simulate" in loaded
    assert not {"trio", "psycopg", "pydantic", "httpx"} & set(loaded)
