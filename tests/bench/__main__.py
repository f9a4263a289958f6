"""Runs the benchmarks. Each prints a table, and stops at the first wrong answer."""

import argparse
import importlib

from llmflow.service import raise_open_file_limit
from llmflow.tables import as_table

PARTS = [
    "speed",
    "bodies",
    "ledger",
    "admin",
    "audit",
    "commands",
    "polls",
    "report",
    "sacct",
    "energy",
    "guarantee",
    "shares",
    "decisions",
    "affinity",
    "vllm",
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}, or all (default: speed)")
    wanted = parser.parse_args().parts or ["speed"]
    if unknown := set(wanted) - {*PARTS, "all"}:
        parser.error(f"there is no part {unknown.pop()}")
    raise_open_file_limit()
    for name in PARTS if "all" in wanted else wanted:
        part = importlib.import_module(f"tests.bench.{name}")
        print(part.__doc__.partition("\n")[0], flush=True)
        rows = list(part.run())
        print(as_table(list(rows[0]), rows), flush=True)
