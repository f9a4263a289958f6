from datetime import UTC, datetime

import pytest

from llmflow.cluster.accounting.usage import read_slurm_usage
from llmflow.config.loading import parse_settings
from llmflow.config.mirror import Mirror, SlurmAccount

PARENTS = {
    "root": "",
    "univ_a": "root",
    "inst_b": "root",
    "svc_llm": "root",
    "a_physics": "univ_a",
    "a_lattice": "a_physics",
    "a_biology": "univ_a",
    "a_biology_shared_instruments": "a_biology",
    "b_robotics": "inst_b",
}


@pytest.fixture
def read(tmp_path):
    """The captures' cluster in December, with its tree known unless `tree` is false."""

    def read(
        sacct=None,
        sreport=None,
        period=("2026-12-01", "2027-01-01"),
        zone=UTC,
        tree=True,
        orgs='org "univ_a" {}\norg "inst_b" {}',
        cluster="",
        jobs='accounts = ["svc_llm"]',
    ):
        text = f"""
        {orgs}
        slurm {{
          source = "commands"
          {cluster}
        }}
        pool "gpu" {{}}
        model "m" {{
          pool = "gpu"
          slurm {{
            partitions = ["gpu"]
            {jobs}
          }}
        }}
        """
        mirror = Mirror({name: SlurmAccount(parent, 1) for name, parent in PARENTS.items()}) if tree else None
        start, end = (datetime.fromisoformat(edge).replace(tzinfo=zone) for edge in period)
        files = (one.encode() if isinstance(one, str) else one for one in (sacct, sreport))
        return read_slurm_usage(parse_settings(text, tmp_path / "gateway.hcl"), mirror, start, end, zone, *files)

    return read
