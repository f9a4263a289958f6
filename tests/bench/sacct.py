"""Reading a month of a million jobs from sacct's file."""

import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime
from multiprocessing import get_context
from pathlib import Path

from llmflow.cluster.accounting.sacct import FIELDS
from llmflow.cluster.accounting.usage import read_slurm_usage
from llmflow.config.loading import parse_settings

JOBS, PARTNERS, ACCOUNTS, NODES = 1_000_000, 12, 500, 1000
START, END = datetime(2026, 12, 1, tzinfo=UTC), datetime(2027, 1, 1, tzinfo=UTC)


def write_jobs(path, steps):
    """Returns their GPU-seconds and joules."""
    chance, gpu_seconds, joules = random.Random(1), 0, 0
    with path.open("w") as file:
        print(FIELDS.replace(",", "|"), file=file)
        for number in range(1, JOBS + 1):
            start, length = int(START.timestamp()) + chance.randrange(30 * 86400), chance.randrange(1, 7200)
            account, gpus, node = chance.randrange(ACCOUNTS), chance.randrange(5), chance.randrange(NODES)
            energy = length * chance.randrange(300, 900)
            times = "|".join(time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(one)) for one in (start, start + length))
            nodes = f"n[{node:04}-{node + 3:04}]" if number % 10 == 0 else f"n{node:04}"
            tres = f"billing=8,cpu=8,energy={energy},gres/gpu:h100={gpus},gres/gpu={gpus},mem=64G,node=1"
            for job in (number, *(f"{number}.{step}" for step in steps)):
                file.write(
                    f"{job}|{job}|lab{account}|u{account}-{number % 4}|{times}|{length}|{tres}|{energy}|{nodes}\n"
                )
            gpu_seconds, joules = gpu_seconds + gpus * length, joules + energy
    return gpu_seconds, joules


def read(path):
    orgs = "".join(f'org "o{number}" {{}}\n' for number in range(PARTNERS))
    accounts = ", ".join(f'lab{number} = "o{number % PARTNERS}"' for number in range(ACCOUNTS))
    settings = parse_settings(f"{orgs}slurm {{\naccounts = {{ {accounts} }}\n}}\n", path)
    started_at = time.process_time()
    partners = read_slurm_usage(settings, None, START, END, UTC, sacct=path).partners.values()
    totals = sum(one.gpu_seconds for one in partners), sum(one.joules for one in partners)
    return totals, time.process_time() - started_at, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def run():
    for steps in ((), ("batch", "0")):
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as child:
            path = Path(folder) / "sacct.txt"
            expected = write_jobs(path, steps)
            totals, seconds, megabytes = child.submit(read, path).result()
            assert totals == expected
            yield {
                "lines": JOBS * (1 + len(steps)),
                "file, MB": path.stat().st_size >> 20,
                "CPU seconds": round(seconds, 1),
                "peak memory, MB": round(megabytes),
            }
