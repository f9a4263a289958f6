"""The commands of the admin API, against a running gateway."""

import json
import shlex

import click
import pytest
from click.testing import CliRunner

from llmflow.cli import main
from tests.support.processes import GatewayProcess
from tests.support.sites import site


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with GatewayProcess(tmp_path_factory.mktemp("gateway"), site("http://127.0.0.1:1")) as gateway:
        yield gateway


def test_an_admin_delegates_to_another_who_works_with_a_token(gateway, tmp_path):
    def run(line, status=0, **env):
        result = CliRunner().invoke(main, shlex.split(line), env=env or {"LLMFLOW_CONFIG": str(gateway.config)})
        assert result.exit_code == status, result.output
        return result.stdout if status == 0 else result.stderr

    run("user create maria@example.org")
    assert "maria@example.org|org_admin|a|||proxy_admin" in run("role grant maria@example.org org_admin --org a -P")
    (tmp_path / "token").touch(0o600)
    (tmp_path / "token").write_text(run("user token create maria@example.org"))
    maria = {"LLMFLOW_TOKEN_FILE": str(tmp_path / "token"), "LLMFLOW_ADMIN_URL": gateway.admin_url}
    assert json.loads(run("whoami --json", **maria))["user"] == "maria@example.org"
    for path in ("a/new", "a/new/p", "a/new/p/q"):
        run(f"account create {path}", **maria)
    run("account limit a/new/p/q --models m --allow 10.0.0.1/8", **maria)
    assert run("account allowlists -P", **maria).splitlines()[1:] == ["project|new/p/q|10.0.0.0/8"]
    key = json.loads(run("key create --team new --expires 2999-01-01 --tags x,y --json", **maria))
    assert (key["expires_at"], key["tags"]) == ("2999-01-01T00:00:00Z", ["x", "y"])
    assert (
        run(f"key update {key['id']} --expires never --class batch -P", **maria).splitlines()[1]
        == f"{key['id']}||batch|||x,y||"
    )
    assert run(f"key rotate {key['id']} --grace 1h", **maria).strip() != key["key"]
    assert "key_rotation block" in run(f"key schedule {key['id']} --every 30d", 1, **maria)
    assert run("report --kind chargeback", **maria).startswith("month,org,cost_center")
    assert "You may not" in run("account disable b/b-chem", 1, **maria)
    assert 'not of "b"' in run("account disable b/new", 1)
    run("account disable a/new/p/q", **maria)
    assert "a|new|p/q|1.000000|api|m|yes" in run("account list -P", **maria)
    assert "org_admin" in run("user list") + run("role list")
    run("user disable maria@example.org")
    assert "maria@example.org|\n" in run("user enable maria@example.org -P")
    (tmp_path / "token").write_text(run("user token create maria@example.org"))
    run("role revoke maria@example.org org_admin --org a")
    [token] = json.loads(run("user token list maria@example.org --json"))
    run(f"user token revoke maria@example.org {token['id']}")
    assert "neither" in run("whoami", 1, **maria)


def test_every_command_has_an_example_and_completes():
    def leaves(command):
        context = click.Context(command)
        if not isinstance(command, click.Group):
            return [command]
        return [leaf for name in command.list_commands(context) for leaf in leaves(command.get_command(context, name))]

    assert [command.name for command in leaves(main) if "llmflow " not in command.help] == ["demo"]
    assert "_LLMFLOW_COMPLETE" in CliRunner().invoke(main, ["completion", "zsh"]).stdout
    words = {"_LLMFLOW_COMPLETE": "bash_complete", "COMP_WORDS": "llmflow role grant maria org", "COMP_CWORD": "4"}
    assert "org_admin" in CliRunner().invoke(main, prog_name="llmflow", env=words).stdout
