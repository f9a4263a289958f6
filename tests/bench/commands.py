"""A researcher's commands from start to exit, in ms: the median of nine, by a login on the gateway's socket."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from llmflow.cluster.programs import own_user
from tests.support.processes import GatewayProcess
from tests.support.sites import site


def run():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        configuration = site("http://127.0.0.1:1", extra='listen_socket = "s"\nslurm { source = "commands" }')
        with GatewayProcess(folder, configuration) as gateway:
            gateway.admin("POST", "/admin/users", json={"name": own_user()})
            gateway.admin("PUT", f"/admin/users/{own_user()}/roles", json={"role": "member", "team": "a-nlp"})
            Path(folder, "client.toml").write_text(f'url = "{gateway.url}"\nuser = "x"\nsocket = "{folder}/s"')
            environment = os.environ | {"LLMFLOW_CLIENT": f"{folder}/client.toml"}
            for line in ("key create --team a-nlp", "key list", "usage", "models", "--help"):
                times = []
                for _ in range(9):
                    started_at, program = time.perf_counter(), Path(sys.executable).with_name("llmflow")
                    subprocess.run([program, *line.split()], env=environment, capture_output=True, check=True)
                    times.append(time.perf_counter() - started_at)
                yield {"command": f"llmflow {line}", "ms": round(statistics.median(times) * 1000)}
