from llmflow.config.loading import parse_settings
from llmflow.reports.chargeback import cost_center

ORG = """
org "a" {
  cost_center = "ORG"
  lab "genomics" { cost_center = "LAB" }
  team "alone" {}
  team "wet" {
    lab = "genomics"
    project "p" { cost_center = "PROJECT" }
  }
}
"""


def test_a_lab_stands_between_its_teams_and_their_organisation(tmp_path):
    settings = parse_settings(ORG, tmp_path / "g.hcl")
    places = [("alone", None), ("wet", None), ("wet", "p/below")]
    assert [cost_center(settings, "a", *place) for place in places] == ["ORG", "LAB", "PROJECT"]
