"""The fluids block."""

from llmflow.config.section import Section


class EnergySettings(Section):
    """Its part of the top level."""
