import re

import pytest

from llmflow.config.loading import parse_settings
from llmflow.config.vault import parse_reference
from tests.docs import reference
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLES = [text for page in PAGES for text in re.findall(r"(?s)```hcl\n(.*?)```", page.read_text())]


@pytest.mark.parametrize("name", reference.PAGES)
def test_the_reference_is_what_scripts_reference_writes(name):
    assert (reference.FOLDER / name).read_text() == reference.render(name)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_every_example_configuration_loads(example, tmp_path, certificates):
    (tmp_path / "secret").touch(0o600)
    (tmp_path / "secret").write_text("5" * 64)
    for reference_text in re.findall(r'"(vault:[^"]*)"', example):
        parse_reference(reference_text)
    example = re.sub(r'(_file\s*= )"[^"]*\.pem"', rf'\1"{certificates.pem}"', example)
    example = re.sub(r'(_file\s*= )"[^"]*(?<!\.pem)"', r'\1"secret"', example)
    assert parse_settings(example, tmp_path / "example.hcl").model_fields_set
