"""Requests made from the OpenAPI document, valid and not, never get a 5xx."""

import os
import subprocess
import sys

from tests.support.processes import GatewayProcess
from tests.support.sites import site


def test_schemathesis_finds_no_server_error(tmp_path):
    with GatewayProcess(tmp_path, site("http://127.0.0.1:1")) as gateway:
        (tmp_path / "schemathesis.toml").write_text('headers = { Authorization = "Bearer ${KEY}" }\n')
        options = ["--checks=not_a_server_error", "--seed=1", f"--max-examples={os.environ.get('FUZZ_EXAMPLES', 8)}"]
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{gateway.admin_url}/openapi.json", *options]
        environment = {"KEY": (gateway.state_dir / "master.key").read_text().strip(), "NO_PROXY": "127.0.0.1"}
        done = subprocess.run(
            [*command, "--phases=coverage,fuzzing"], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-5000:] + done.stderr + gateway.log[-3000:]
        assert "Traceback" not in gateway.log
        assert gateway.admin("GET", "/admin/users").json()["users"]  # so it did get in
