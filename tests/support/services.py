"""Real Vault and real MinIO, as `scripts/services` installs them: on loopback, over TLS, and calling nobody."""

import json
import os
import secrets
import ssl
from contextlib import contextmanager
from pathlib import Path

import boto3
import httpx
from botocore.config import Config

from tests.support.processes import ROOT, free_port, running, wait_until

PROGRAMS = Path(os.environ.get("LLMFLOW_SERVICES", ROOT / ".lab/services"), "bin")


def private_file(path, text):
    path.touch(0o600)
    path.write_text(text)
    return path


@contextmanager
def _serving(command, variables, folder, health_url, authority):
    log = folder / "server.log"

    def is_ready():
        assert process.poll() is None, log.read_text()[-3000:]
        try:
            return httpx.get(
                health_url, verify=ssl.create_default_context(cafile=authority), trust_env=False
            ).is_success
        except (httpx.HTTPError, OSError):
            return False

    environment = {"HOME": str(folder), "PATH": os.defpath, **variables}
    with log.open("w") as output, running(command, env=environment, stdout=output, stderr=output) as process:
        wait_until(is_ready)
        yield


class RealVault:
    """A development server. `root` is a client with the root token."""

    def __init__(self, folder):
        self.folder = folder
        self.address = f"127.0.0.1:{free_port()}"
        self.authority = folder / "vault-ca.pem"

    @contextmanager
    def serving(self):
        token, url = secrets.token_hex(16), f"https://{self.address}/v1/"
        command = [PROGRAMS / "vault", "server", "-dev-tls", f"-dev-tls-cert-dir={self.folder}", "-dev-no-store-token"]
        variables = {"VAULT_DEV_ROOT_TOKEN_ID": token, "VAULT_DEV_LISTEN_ADDRESS": self.address}
        with _serving(
            command, variables | {"CHECKPOINT_DISABLE": "1"}, self.folder, f"{url}sys/health", self.authority
        ):
            trust = ssl.create_default_context(cafile=self.authority)
            with httpx.Client(base_url=url, headers={"x-vault-token": token}, verify=trust, trust_env=False) as root:
                self.root = root
                wait_until(lambda: root.get("secret/config").is_success)  # the mount comes last
                yield self

    def put(self, path, **fields):
        self.root.post(f"secret/data/{path}", json={"data": fields}).raise_for_status()

    def get(self, path):
        return self.root.get(f"secret/data/{path}").raise_for_status().json()["data"]["data"]

    def block(self, token_file, rights):
        """A vault block whose token has just those capabilities, by path under the mount "secret"."""
        name = secrets.token_hex(4)
        rules = {"path": {f"secret/data/{path}": {"capabilities": some} for path, some in rights.items()}}
        self.root.put(f"sys/policies/acl/{name}", json={"policy": json.dumps(rules)}).raise_for_status()
        made = self.root.post("auth/token/create", json={"policies": [name]}).raise_for_status()
        private_file(token_file, made.json()["auth"]["client_token"])
        attributes = f'address = "https://{self.address}"\ntoken_file = "{token_file}"\nca_file = "{self.authority}"'
        return f"vault {{\n{attributes}\n}}\n"


class RealMinio:
    """It can be stopped and started again. `root` is a client with every right."""

    def __init__(self, folder, certificates):
        self.folder, self.authority = folder, certificates.authority
        self.address = f"127.0.0.1:{free_port()}"
        self.user, self.password = "llmflow", secrets.token_hex(16)
        key, marker, chain = certificates.pem.read_text().partition("-----BEGIN CERTIFICATE")
        private_file(folder / "private.key", key)
        private_file(folder / "public.crt", marker + chain)
        self.root = boto3.Session(self.user, self.password, region_name="us-east-1").client(
            "s3",
            endpoint_url=f"https://{self.address}",
            verify=str(self.authority),
            config=Config(proxies={}, defaults_mode="standard", s3={"addressing_style": "path"}),
        )

    def serving(self):
        command = [PROGRAMS / "minio", "server", "--address", self.address, "--certs-dir", self.folder]
        variables = {"MINIO_ROOT_USER": self.user, "MINIO_ROOT_PASSWORD": self.password}
        variables |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off", "MINIO_CI_CD": "1"}
        health_url = f"https://{self.address}/minio/health/cluster"
        return _serving([*command, self.folder / "data"], variables, self.folder, health_url, self.authority)

    def block(self, bucket, *more, access=None, secret=None):
        """An export "archive". Its keys are in files, unless references are given."""
        access = access or private_file(self.folder / "access", self.user)
        secret = secret or private_file(self.folder / "secret", self.password)
        place = f'endpoint = "https://{self.address}"\nbucket = "{bucket}"\nca_file = "{self.authority}"'
        keys = f'access_key_file = "{access}"\nsecret_key_file = "{secret}"'
        return "\n".join(['export "archive" {', 'kind = "s3"', "path_style = true", place, keys, *more, "}\n"])

    def new_bucket(self, locked=True):
        name = f"bucket-{secrets.token_hex(4)}"
        self.root.create_bucket(Bucket=name, ObjectLockEnabledForBucket=locked)
        return name
