"""Reads the energy counters of a node's GPUs from NVIDIA's dcgm-exporter.

Its lines (internal/pkg/rendermetrics/render_metrics.go) are NAME{gpu="0",UUID="GPU-...",...} VALUE. One GPU has a line
for each of its MIG instances, and for each job if the exporter maps jobs, all with the whole GPU's counter.
"""

import re
from typing import NamedTuple
from urllib.parse import urlsplit

import httpx
import trio

COUNTER = "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION"
MAX_BYTES = 8 << 20
TIMEOUT = 5
_BLANK = 0x7FFF_FFFF_FFFF_FFF0  # from here up, DCGM's values say why there is none

# The exporter escapes nothing in a label, so a strict parser would lose a node to one odd job name.
_SAMPLE = re.compile(
    rf"\n{COUNTER}\{{(.{{0,8192}})\}} ([0-9]{{1,20}}(?:\.[0-9]{{1,20}})?(?:[eE]\+?[0-9]{{1,2}})?)(?=\s)"
)
_INDEX = re.compile(r'(?:^|,)gpu="([0-9]{1,4})"')
_UUID = re.compile(r'(?:^|,)(?:UUID|uuid)="([^"]{1,100})"')


class ExporterError(Exception):
    """Why there is no reading."""


class Sample(NamedTuple):
    uuid: str
    millijoules: int
    partitioned: bool  # by MIG


def parse_samples(text: str) -> dict[int, Sample]:
    """By the GPU's index. A last line with no end is cut short, and is left out."""
    samples: dict[int, Sample] = {}
    for labels, value in _SAMPLE.findall("\n" + text):
        index, uuid = _INDEX.search(labels), _UUID.search(labels)
        millijoules = int(value) if value.isdecimal() else int(float(value))
        if index and uuid and millijoules < _BLANK:
            samples.setdefault(int(index[1]), Sample(uuid[1], millijoules, 'GPU_I_ID="' in labels))
    return samples


async def scrape(client: httpx.AsyncClient, url: str) -> dict[int, Sample]:
    body = bytearray()
    try:
        with trio.move_on_after(TIMEOUT) as scope:
            address = url if urlsplit(url).path else f"{url}/metrics"
            async with client.stream("GET", address, headers={"accept-encoding": "identity"}) as response:
                if response.status_code != 200:
                    raise ExporterError(f"it answers {response.status_code}")
                async for piece in response.aiter_raw():
                    body += piece
                    if len(body) > MAX_BYTES:
                        scope.cancel()  # which closes httpx's generators, as leaving the loop would not
    except httpx.HTTPError as error:
        raise ExporterError(f"it cannot be reached ({error or type(error).__name__})") from None
    if len(body) > MAX_BYTES:
        raise ExporterError(f"its answer is over {MAX_BYTES >> 20} MiB")
    if scope.cancelled_caught:
        raise ExporterError(f"it did not answer in {TIMEOUT} s")
    if samples := parse_samples(body.decode(errors="replace")):
        return samples
    raise ExporterError(f"it does not give {COUNTER}; add that to its counters file")
