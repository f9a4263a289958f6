"""The simulator as a process of its own, on loopback."""

import argparse

import trio

from llmflow.service import raise_open_file_limit
from llmflow.simulator.server import SimulatorOptions, open_simulator


async def serve(options, port):
    async with open_simulator(options, port):
        await trio.sleep_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--model", default="bench")
    parser.add_argument("--slots", type=int, default=64)
    parser.add_argument("--kv-tokens", type=int, default=1 << 20)
    parser.add_argument("--step", type=float, default=0.02)
    given = vars(parser.parse_args())
    port = given.pop("port")
    raise_open_file_limit()
    trio.run(serve, SimulatorOptions(**given), port)
