import pytest

from tests.support.slurmrestd import open_slurmrestd


@pytest.fixture
def slurm(tmp_path, request):
    with open_slurmrestd(*[request.param] if hasattr(request, "param") else []) as slurm:
        (tmp_path / "slurm.jwt").touch(0o600)
        (tmp_path / "slurm.jwt").write_text(f"SLURM_JWT={slurm.token}\n")
        yield slurm


@pytest.fixture
def cluster_site(slurm, monkeypatch):
    """A configuration whose model "m" comes from the jobs of `slurm`, of which there are none yet."""
    slurm.jobs.clear()
    monkeypatch.setattr("llmflow.cluster.fleet.TICK", 0.02)
    monkeypatch.setattr("llmflow.cluster.supervisor.PAUSE_AFTER_A_BUG", 1000)
    return lambda jobs="", cluster="", extra="": (
        f"""
        slurm {{
          url = "{slurm.url}"
          token_file = "slurm.jwt"
          {cluster}
        }}
        health {{ interval = "100ms" }}
        pool "gpu" {{}}
        model "m" {{
          pool = "gpu"
          slurm {{
            accounts = ["svc_llm"]
            partitions = ["gpu"]
            interval = "30ms"
            {jobs}
          }}
        }}
        {extra}
        """
    )
