"""What the command line and the gateway agree on when a Slurm login stands in for a key."""

import hashlib

MUNGE, PEER = "Munge", "Peer"  # schemes of the Authorization header
CREDENTIAL_LIFE = 120  # seconds, which is also how far two nodes' clocks may differ


def purpose(method: str, target: str, body: bytes) -> bytes:
    """A credential's payload, so that it is good for this one request to llmflow, and for nothing else."""
    return b"llmflow-1 " + hashlib.sha256(f"{method} {target}\n".encode() + body).hexdigest().encode()
