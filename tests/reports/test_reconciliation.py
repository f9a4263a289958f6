from decimal import Decimal

import pytest
from msgspec.structs import astuple

from llmflow.errors import Refusal
from tests.support.reporting import HOUR, KWH, PARTNERS, used

SERVED = """
slurm { source = "commands" }
pool "gpu" {}
model "m" {
  pool = "gpu"
  cost {
    input_per_mtok  = 1
    output_per_mtok = 4
  }
  slurm {
    accounts   = ["serving"]
    partitions = ["gpu"]
  }
}
"""
SACCT = b"""JobIDRaw|Account|Start|End|NodeList|AllocTRES|ConsumedEnergyRaw
1|a|2026-02-28T23:00:00|2026-03-01T01:00:00|n1|gres/gpu=2,node=1|7200000
2|serving|2026-03-09T23:00:00|2026-03-10T10:00:00|n2|gres/gpu=8,node=1|72000000
3|serving|2026-03-12T00:00:00|2026-03-12T01:00:00|n2|gres/gpu=8,node=1|3600000
4|b|2026-03-31T10:00:00|2026-03-31T15:00:00|n1|gres/gpu=1,node=1|10800000
"""


@pytest.fixture
def served(books):
    books.configure(PARTNERS + SERVED)
    books.instance(job=2, hours=10)
    books.energy(15 * KWH, job=2)
    tokens = {"prompt_tokens": 8 * 10**6, "completion_tokens": 10**6, "cost_nano": 12 * 10**9}
    books.store(used("a", 30, instance="job-2", discarded_gpu_us=5 * HOUR, **tokens))
    return books


def test_batch_work_stands_beside_inference_without_the_services_jobs(served):
    partners = served.report(sacct=SACCT).partners
    assert [(one.name, one.slurm_gpu_hours, one.slurm_kwh) for one in partners] == [
        ("a", 2, 1),
        ("b", 5, 3),
        ("c", 0, 0),
    ]


def test_what_slurm_charged_is_accounted_for_and_prices_would_recover_it(served):
    found = served.report(sacct=SACCT).reconciliation
    assert list(map(astuple, [*found.models, found.total])) == [
        ("m", 88, 30, 5, 45, 8, 1, 20, 15, -0.25),
        (None, 8, 0, 0, 0, 8, 0, None, None, None),
        (None, 96, 30, 5, 45, 16, 1, 20, 15, -0.25),
    ]
    assert list(map(astuple, found.suggested_prices)) == [("m", 12, 96, 8, 8, 32)]


def test_a_model_without_prices_gets_one_for_every_token(served):
    served.configure(PARTNERS + SERVED.replace("= 1", "= 0").replace("= 4", "= 0"))
    [price] = served.report(sacct=SACCT).reconciliation.suggested_prices
    assert price.input_per_mtok == price.output_per_mtok == Decimal("10.666667")


def test_requests_on_a_fixed_instance_are_not_set_against_slurms_jobs(served):
    served.instance(job=None, hours=10)
    served.store(used("a", 7, instance="e0"))
    assert served.report(sacct=SACCT).reconciliation.total.occupied_gpu_hours == 30
    served.connection.execute("DELETE FROM usage_records")
    assert served.report(sacct=SACCT).reconciliation.total.occupied_gpu_hours is None


def test_a_file_that_misses_most_of_the_month_is_not_compared(served):
    lines = SACCT.splitlines(keepends=True)
    report = served.report(sacct=lines[0] + lines[2])
    found = report.reconciliation
    assert (found.total.starting_gpu_hours, found.total.kwh_difference, found.suggested_prices) == (None, None, [])
    assert "partial_period" in [note.code for note in report.notes]


def test_a_file_that_is_not_saccts_is_refused(served):
    with pytest.RaisesGroup(pytest.RaisesExc(Refusal, match="sacct"), allow_unwrapped=True):
        served.report(sacct=b"nothing of the kind\n")
