"""The audit log: a hash chain in PostgreSQL, signed at checkpoints and anchored in an export."""
