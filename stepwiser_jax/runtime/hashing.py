"""Hashes that are the same in every process and release. Stored runs depend on them."""

import hashlib
import json


def fingerprint(*parts: object) -> str:
    """16 hex digits that identify the JSON values `parts`."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def seed_of(*parts: object) -> int:
    """A 64-bit seed, which gives each named thing a random stream of its own."""
    return int(fingerprint(*parts), 16)
