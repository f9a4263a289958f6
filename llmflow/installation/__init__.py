"""Setting llmflow up on a cluster, and checking an installation."""
