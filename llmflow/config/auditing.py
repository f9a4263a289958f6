"""The audit, export, vault and key_rotation blocks."""

from llmflow.config.section import Section


class AuditingSettings(Section):
    """Its part of the top level."""
