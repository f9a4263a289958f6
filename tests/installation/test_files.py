import os
import socket
import ssl
import subprocess

import pytest

from llmflow.cli.client_file import read_client_file
from llmflow.cluster.programs import own_user
from llmflow.config.loading import load_settings
from llmflow.config.values import Address
from llmflow.errors import OperatorError
from llmflow.installation import files, survey
from tests.support.processes import LLMFLOW, free_port, running

SINFO = "cpu*|(null)|128|infinite\nh100|gpu:h100:8(S:0-1),shard:16|96+|12:00:00\n"


@pytest.fixture
def choices(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "settings_of", lambda *_: {"ClusterName": "alps", "SlurmctldHost[0]": "ctl(127.0.0.1)"})
    monkeypatch.setattr(survey, "run", lambda *_: SINFO)
    monkeypatch.setattr(files, "RUN_DIR", tmp_path / "run")
    found, listen = survey.survey_cluster(), Address("127.0.0.1", free_port())
    folders = (tmp_path / "llama", tmp_path / "state")
    choices = files.Choices(
        *folders, own_user(), "llm", found.for_engines(None), "q", "Qwen/Q", 2, 32, "localhost", listen, None, None
    )
    files.write_site(choices, files.site_files(choices, found))
    return choices


def test_the_files_fit_the_cluster_and_keep_no_example_value(choices):
    texts = {path.name: path.read_text() for path in choices.folder.iterdir() if path.is_file()}
    for expected in (
        "--partition=h100",
        "--time=12:00:00",
        "--gres=gpu:2",
        "serve Qwen/Q ",
        f"{choices.folder}/engine.sh",
    ):
        assert expected in texts["vllm.sbatch"]
    assert "--partition=cpu" in texts["scrontab"]
    for example in ("svc_llm", "/shared/", "/opt/llmflow", "10.0.0.2", "meta-llama", "scale llama"):
        assert not [name for name, text in texts.items() if example in text]
    for name in texts:
        if name.endswith((".sh", ".sbatch")):
            subprocess.run(["bash", "-n", choices.folder / name], check=True)
    assert {name for name in texts if not (choices.folder / name).stat().st_mode & 0o044} == {"key.pem", "vllm.key"}
    assert load_settings(choices.folder / "gateway.hcl").model["q"].slurm.partitions == ["h100"]


def test_it_overwrites_nothing(choices):
    with pytest.raises(OperatorError, match="nothing was written"):
        files.write_site(choices, {"new": files.File(""), "vllm.key": files.File("")})
    assert not (choices.folder / "new").exists()


def test_the_gateway_serves_on_systemds_socket_with_a_certificate_that_strict_clients_accept(choices, tmp_path):
    config = choices.folder / "gateway.hcl"
    config.write_text(config.read_text().replace(f":{choices.listen.port + 1}", ":0"))
    trust = ssl.create_default_context(cafile=read_client_file(choices.folder / "client.toml").ca_file)
    trust.verify_flags |= ssl.VERIFY_X509_STRICT
    with socket.create_server(choices.listen) as held, socket.create_connection(choices.listen, 60) as early:
        activate = f'exec 3<&{held.fileno()}; LISTEN_PID=$$ LISTEN_FDS=1 exec "$@"'
        command = ["bash", "-c", activate, "-", *LLMFLOW, "serve", "-c", config]
        no_slurm = os.environ | {"SLURM_CONF": os.devnull}
        with (
            running(command, pass_fds=[held.fileno()], env=no_slurm, stderr=subprocess.DEVNULL),
            trust.wrap_socket(early, server_hostname="localhost") as secure,
        ):
            secure.sendall(b"GET /healthz HTTP/1.0\r\n\r\n")
            assert secure.recv(12) == b"HTTP/1.1 200"
