"""Takes the place of the `vllm` command in a job: the simulator, behind the middleware that it is told to load."""

import argparse
import os
import pkgutil
import sys
from functools import partial

import trio

from llmflow.simulator.server import Simulator, SimulatorOptions
from llmflow.wire.asgi import call_asgi
from llmflow.wire.calls import ServerOptions
from llmflow.wire.server import Server, open_listener
from llmflow.wire.watch import Watch


async def serve(given):
    options = SimulatorOptions(given.served_model_name, given.max_num_seqs, step=0.01, key=os.environ["VLLM_API_KEY"])
    simulator, watch = Simulator(options), Watch()
    app = pkgutil.resolve_name(given.middleware)(simulator)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(watch.run)
        nursery.start_soon(simulator.run_engine)
        await Server(partial(call_asgi, app), watch, ServerOptions()).serve(open_listener(given.host, given.port))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for flag, kind in {
        "host": str,
        "port": int,
        "served-model-name": str,
        "max-num-seqs": int,
        "middleware": str,
    }.items():
        parser.add_argument(f"--{flag}", type=kind, required=True)
    if "missing-weights" in sys.argv:
        sys.exit("There are no such weights.")
    trio.run(serve, parser.parse_known_args()[0])
