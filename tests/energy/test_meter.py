from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmflow.energy.dcgm import COUNTER, Sample, parse_samples
from llmflow.energy.meter import Instance, Meter, Watched

A, B, JOB = Instance("a", "gpu", "e0"), Instance("b", "gpu", "e0"), Instance("a", "gpu", "job-7", 7)
BOOT, STEP = 5 * 10**9, 15_000
ROUND = 300 * STEP  # millijoules at 300 W
NOON = 1_800_000_000


def run(values, watched=lambda _: [Watched(A, {"n1": None}, True)], wall=lambda n: NOON + 15 * n, idle_watts=0, gpus=1):
    """`values` are what each GPU's counter shows in each round, or None if the exporter does not answer."""
    meter = Meter()
    for number, value in enumerate(values):
        shown = {index: Sample(f"GPU-{index}", value, False) for index in range(gpus)}
        samples = {} if value is None else {"n1": shown, "alias": shown}
        meter.take(watched(number), samples, number * STEP, wall(number), idle_watts)
    return meter


def total(meter, *fields, instance=None):
    cells = [cell for cell in meter.cells.values() if instance in (None, cell.instance)]
    return sum(getattr(cell, field) for cell in cells for field in fields or ("active_mj", "idle_mj"))


def steady(rounds, start=BOOT):
    return [start + number * ROUND for number in range(rounds)]


def test_the_exporters_lines():
    labels = 'pci_bus_id="00000000:31:00.0",device="nvidia0",modelName="NVIDIA H100 80GB HBM3"'
    text = f"""# HELP {COUNTER} Total energy consumption since boot (in mJ).
# TYPE {COUNTER} counter
{COUNTER}{{gpu="0",UUID="GPU-a",{labels},Hostname="n1",hpc_job="7"}} 9007199254740993
{COUNTER}{{gpu="0",UUID="GPU-a",{labels},Hostname="n1",hpc_job="a "b}} 1"}} 9007199254740993
{COUNTER}{{gpu="1",uuid="GPU-b",{labels},GPU_I_PROFILE="1g.10gb",GPU_I_ID="9"}} 4.5e+09 1800000000000
DCGM_FI_DEV_POWER_USAGE{{gpu="2",UUID="GPU-c"}} 40.979000
{COUNTER}{{gpu="3",UUID="GPU-d"}} NaN
{COUNTER}{{gpu="4",UUID="GPU-e"}} -5
{COUNTER}{{gpu="5",UUID="GPU-f"}} 9223372036854775794
{COUNTER}{{gpu="6",UUID="GPU-g"}} 123"""
    assert parse_samples(text) == {0: Sample("GPU-a", 2**53 + 1, False), 1: Sample("GPU-b", 4_500_000_000, True)}


def test_a_reading_counts_once_the_next_confirms_it():
    meter = run(steady(10))
    assert (total(meter), total(meter, "measured_ms"), total(meter, "watched_ms")) == (8 * ROUND, 8 * STEP, 9 * STEP)


wrong = st.one_of(st.none(), st.integers(0, 2**62), st.integers(BOOT - 10**8, BOOT + 10**9))


@given(st.lists(st.integers(1, 1000 * STEP), min_size=8, max_size=20), wrong, st.data())
def test_one_wrong_or_missing_reading_changes_nothing(draws, value, data):
    true = list(accumulate(draws, initial=BOOT))
    place = data.draw(st.integers(2, len(true) - 5))
    meter = run([*true[:place], value, *true[place + 1 :]])
    assert total(meter) == true[-2] - true[0] or (value in true[place:] and total(meter) <= true[-1] - true[0])
    assert meter.resets == 0


@pytest.mark.parametrize("value", [0, 2**60, BOOT + 20 * ROUND])
@pytest.mark.parametrize("place", [0, 1, 8, 9])
def test_a_wrong_reading_at_either_end_bills_nothing_false(place, value):
    values = steady(10)
    values[place] = value
    meter = run(values)
    assert total(meter) == 300 * total(meter, "measured_ms") >= 6 * ROUND


def test_a_reset_leaves_its_moment_unknown():
    meter = run(steady(5) + steady(5, start=1000))
    assert (total(meter), total(meter, "measured_ms"), meter.resets) == (6 * ROUND, 6 * STEP, 1)


def test_an_exporter_that_repeats_itself_is_not_idle_and_one_that_is_stuck_is_unknown():
    slow = run([value for value in steady(12)[::2] for _ in range(2)])
    assert total(slow) == 300 * total(slow, "measured_ms") == 8 * ROUND
    assert total(run([BOOT] * 10), "measured_ms") == 0


def test_a_gap_is_spread_over_its_quarter_hours_unless_it_is_too_long():
    def with_gap(rounds):
        return run([value if not 3 < n < rounds else None for n, value in enumerate(steady(rounds + 3))])

    assert [cell.active_mj for cell in with_gap(180).cells.values()] == [60 * ROUND] * 3 + [ROUND]
    assert total(with_gap(300)) == 3 * ROUND


@pytest.mark.parametrize("step", [-86400, 3600])
def test_a_step_of_the_clock_makes_no_energy(step):
    meter = run(steady(10), wall=lambda number: NOON + 15 * number + step * (number > 4), idle_watts=100)
    assert (total(meter, "active_mj"), total(meter, "idle_mj")) == (8 * 200 * STEP, 8 * 100 * STEP)
    assert (len(meter.cells), total(meter, "watched_ms")) == (2, 9 * STEP)


def test_only_an_instances_own_gpus_count_and_one_that_is_missing_lowers_the_coverage():
    meter = run(steady(10), lambda _: [Watched(JOB, {"n1": [1, 2], "down": [0, 1]}, False)], gpus=8)
    assert (total(meter, "idle_mj"), total(meter, "active_mj")) == (2 * 8 * ROUND, 0)
    assert total(meter, "measured_ms") == 8 * STEP / 2


def test_a_job_pays_only_while_it_holds_the_gpu():
    meter = run(steady(30), lambda number: [Watched(JOB, {"n1": [0]}, True)] * (10 <= number < 20))
    assert total(meter) == 8 * ROUND


def test_a_jobs_slice_of_a_partitioned_gpu_is_unknown():
    meter = Meter()
    for number, value in enumerate(steady(5)):
        meter.take([Watched(JOB, {"n1": [0]}, True)], {"n1": {0: Sample("GPU-0", value, True)}}, number * STEP, NOON, 0)
    assert (total(meter), total(meter, "measured_ms"), total(meter, "watched_ms")) == (0, 0, 4 * STEP)


@given(st.lists(st.tuples(st.integers(1, 10**7), st.booleans(), st.booleans()), min_size=3), st.integers(0, 400))
def test_a_gpu_that_two_models_share_counts_once(rounds, idle_watts):
    def watched(number):
        return [Watched(A, {"n1": None}, rounds[number][1]), Watched(B, {"alias": [0]}, rounds[number][2])]

    values = list(accumulate(drawn for drawn, _, _ in rounds))
    meter = run(values, watched, idle_watts=idle_watts)
    assert total(meter) == sum(meter.millijoules.values()) == values[-2] - values[0]
    if not any(busy for _, _, busy in rounds):
        assert total(meter, "active_mj", instance=B) == 0
