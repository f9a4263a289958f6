import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from llmflow.config.loading import parse_settings
from llmflow.config.vault import Vault, VaultError, VaultUnavailable, parse_reference
from llmflow.errors import OperatorError

pytestmark = pytest.mark.services


@pytest.fixture
def parse(vault, tmp_path):
    block = vault.block(tmp_path / "token", {"llmflow/*": ["read"], "keys/*": ["create", "patch"]})
    return lambda text="", edit=str: parse_settings(edit(block) + text, tmp_path / "g.hcl")


def test_attributes_are_read_from_the_newest_version_or_a_named_one(vault, parse):
    vault.put("llmflow/main", master="old" * 11)
    vault.put("llmflow/main", master="new" * 11)
    reference = "vault:secret/llmflow/main#master"
    settings = parse(f'master_key_file = "{reference}"\nmetrics_token_file = "{reference}?version=1"')
    assert (settings.master_key_file.value, settings.metrics_token_file.value) == ("new" * 11, "old" * 11)


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        ("llmflow/absent#f", "404.*Check the path"),
        ("llmflow/other#g", 'no text field "g"'),
        ("private#f", "403.*let its policy read secret/data/private"),
    ],
)
def test_a_reference_that_fails_says_why(vault, parse, reference, words):
    vault.put("llmflow/other", f="value")
    with pytest.raises(OperatorError, match=words):
        parse(f'metrics_token_file = "vault:secret/{reference}"')


def test_an_unknown_certificate_is_refused(parse):
    client = Vault(parse(edit=lambda block: re.sub("ca_file.*", "", block)).vault)
    with pytest.raises(VaultUnavailable, match="CERTIFICATE_VERIFY_FAILED"):
        client.read(parse_reference("vault:secret/llmflow/main#master"))


def test_writers_create_a_secret_and_keep_each_others_fields(vault, parse):
    client, fields = Vault(parse().vault), {f"f{number}": f"v{number}" for number in range(8)}

    def write(field):
        client.write_field(parse_reference(f"vault:secret/keys/lab/bots#{field}"), fields[field])

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(write, fields))
    fields["f0"] = "rotated"
    write("f0")
    assert vault.get("keys/lab/bots") == fields


def test_a_deleted_secret_is_written_again_by_a_token_that_may_update(vault, parse, tmp_path):
    client, reference = Vault(parse().vault), parse_reference("vault:secret/keys/deleted#key")
    vault.put("keys/deleted", key="old")
    vault.root.delete("secret/data/keys/deleted").raise_for_status()
    with pytest.raises(VaultError, match=r"403.*update"):
        client.write_field(reference, "new")
    vault.block(tmp_path / "token", {"keys/*": ["create", "patch", "update"]})  # as an agent replaces the token
    client.write_field(reference, "new")
    assert vault.get("keys/deleted") == {"key": "new"}
