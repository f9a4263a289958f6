"""A site on real Slurm, set up as the manual says: `llmflow init`, one edit to the template, `llmflow serve`."""

import os
import re
import shutil
import ssl
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from tests.support.gateways import HELLO
from tests.support.processes import free_port, running, wait_until


class Site:
    def __init__(self, folder):
        self.lab = Path(os.environ["LAB_DIR"])
        self.scratch, self.folder = folder, folder / "llmflow"
        self.config = self.folder / "gateway.hcl"
        self.environment = {
            "PATH": f"{self.folder}/bin:{self.lab}/venv/bin:/usr/bin:/bin",
            "SLURM_CONF": os.environ["SLURM_CONF"],
            "LLMFLOW_CLIENT": str(self.folder / "client.toml"),
        }

    def run(self, user, line, check=True, **variables):
        home = self.scratch / user
        if not home.exists():
            home.mkdir()
            shutil.chown(home, user)
        environment = self.environment | {"HOME": str(home)} | variables
        options = {"user": user, "group": user, "extra_groups": [], "cwd": home, "env": environment}
        done = subprocess.run(["bash", "-c", line], capture_output=True, text=True, timeout=300, **options)
        assert not (check and done.returncode), f"{line}\n{done.stdout}{done.stderr}\n{self.log}"
        return done.stdout.strip() if check else done

    @property
    def log(self):
        return "".join(path.read_text() for path in [*self.scratch.glob("*.log"), *self.folder.glob("logs/*")])

    def edit(self, name, pattern, replacement):
        text, count = re.subn(pattern, replacement, (self.folder / name).read_text())
        assert count, pattern
        (self.folder / name).write_text(text)

    @contextmanager
    def edited(self, name, *changes):
        before = (self.folder / name).read_text()
        for change in changes:
            self.edit(name, *change)
        try:
            yield
        finally:
            (self.folder / name).write_text(before)

    def client(self, key):
        trust = ssl.create_default_context(cafile=self.folder / "ca.pem")
        return httpx.Client(base_url=self.url, headers={"x-api-key": key}, verify=trust, trust_env=False, timeout=60)

    def chat(self, key):
        with self.client(key) as client:
            return client.post("/v1/chat/completions", json={"model": "m", "messages": HELLO})

    def jobs(self):
        return self.run("root", "squeue -h -u svc_llm -t PD,R -o %i").split()


@pytest.fixture(scope="module", params=["rest", "commands"])
def site(request):
    with tempfile.TemporaryDirectory(dir=os.environ["LAB_DIR"]) as folder:
        site, port = Site(Path(folder)), free_port()
        site.scratch.chmod(0o755)
        site.url, site.source = f"https://127.0.0.1:{port}", request.param
        rest = f"--slurmrestd {os.environ['SLURMRESTD_URL']}" if request.param == "rest" else ""
        site.run(
            "root", f"llmflow init {site.folder} --model m --gpus 2 --port {port} --state-dir {folder}/state {rest}"
        )

        vllm = site.scratch / "vllm"
        vllm.write_text(f"#!{site.lab}/venv/bin/python\n{Path(__file__).with_name('vllm_stand_in.py').read_text()}")
        vllm.chmod(0o755)
        site.edit("vllm.sbatch", "# Put vllm on PATH.*", f"PATH={folder}:$PATH")
        # So that the tests wait less, and share nothing with a gateway that is installed on this machine.
        site.edit("gateway.hcl", 'work_dir   = "logs"', 'work_dir = "logs"\ninterval = "1s"')
        site.edit("gateway.hcl", '127.0.0.1:\\d+(?="\nstate_dir)', "127.0.0.1:0")
        for name in ("gateway.hcl", "client.toml"):
            site.edit(name, "/run/llmflow", str(site.folder))

        options = {"user": "svc_llm", "group": "svc_llm", "extra_groups": [], "env": site.environment, "cwd": "/"}
        with (
            (site.scratch / "gateway.log").open("w") as log,
            running(["llmflow", "serve", "-c", site.config], stderr=log, **options) as site.process,
        ):
            wait_until(lambda: site.process.poll() is not None or "accounts have changed" in site.log)
            site.run("svc_llm", f"llmflow scale -c {site.config} m 1 --wait")
            yield site
        site.run("root", "squeue -h -o %A | xargs -r scancel")
        wait_until(lambda: not site.run("root", "squeue -h"))
