"""The alerts block."""

from llmflow.config.section import Section


class MailSettings(Section):
    """Its part of the top level."""
