"""The settings of the reports."""

from llmflow.config.section import Section


class ReportingSettings(Section):
    """Its part of the top level."""
