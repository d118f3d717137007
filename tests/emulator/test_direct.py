"""Calls on tensors that peers can reach. Such a call takes no step through a slot."""

import pytest

from tests.emulator import collectives
from tests.emulator.collectives import PLAIN, SHARED, Form, Member, call_of, draw_splits, make
from tests.emulator.scenario import FOREVER, SECOND, TIMEOUT_NS, Call, Scenario
from tests.emulator.tables import ALGORITHMS, ALGORITHMS_OF, bytes_of
from tests.emulator.test_results import KERNEL_CASES

COLLECTIVES = [collective for collective in ALGORITHMS_OF if collective != "barrier"]
FORMS = [
    SHARED,
    Form(shared=True, shifted=True),
    Form(shared=True, shifted=True, lists=True),
    Form(shared=True, in_place=True),
]

every_collective = pytest.mark.parametrize("collective", COLLECTIVES)


def test_every_rank_count(driver_and_ranks):
    driver, ranks = driver_and_ranks
    scenario = Scenario(driver, ranks, seed=ranks, blocks=1 if ranks > 8 else 2)
    for index, collective in enumerate(COLLECTIVES):
        for count in (300, 4, 0):
            call = call_of(collective, "auto", count, index % ranks, op="PREMUL_SUM")
            make(scenario, call, FORMS[(index + ranks) % len(FORMS)])
    assert scenario.run().traced("slot_steps") == {0}


@every_collective
def test_every_kernel_with_each_rank_in_a_form_of_its_own(driver, collective):
    scenario = Scenario(driver, 3, blocks=3)
    for turn, (dtype, op) in enumerate(KERNEL_CASES):
        for size in (16, 400, 3088):
            call = call_of(
                collective, "auto", size // bytes_of(dtype), turn % 3, dtype=dtype, op=op
            )
            make(scenario, call, lambda rank, turn=turn: FORMS[(rank + turn) % len(FORMS)])
    outcome = scenario.run()
    assert outcome.traced("slot_steps") == {0} and outcome.planned("blocks") >= {1, 3}


@pytest.mark.parametrize("ranks", [2, 3, 6])
def test_uneven_splits(driver, ranks):
    for seed in driver.seeds(4):
        scenario = Scenario(driver, ranks, seed, blocks=4)
        lone = [[0] * ranks for _ in range(ranks)]
        lone[0][-1] = 3000
        for turn, splits in enumerate([lone, *(draw_splits(scenario, 2500, 4) for _ in range(3))]):
            call = Call(0, collective="all_to_all")
            graph = collectives.capture(scenario, call, FORMS[turn], splits)
            for _ in range(2):
                collectives.replay(scenario, graph)
        outcome = scenario.run()
        assert outcome.traced("slot_steps") == {0} and len(outcome.planned("blocks")) > 1


@every_collective
def test_one_rank_that_cannot_offer_sends_all_through_slots(driver, collective):
    for seed in driver.seeds(3):
        scenario = Scenario(driver, 3, seed)
        # Only a rank that sends has anything to offer.
        root = (seed + 1) % 3 if collective == "gather" else seed
        call = call_of(collective, "auto", 600, root)
        make(scenario, call, lambda rank, seed=seed: PLAIN if rank == seed else SHARED)
        outcome = scenario.run()
        assert [plan["offers"] for plan in outcome.plans] == [rank != seed for rank in range(3)]
        assert 0 not in outcome.traced("slot_steps")


@every_collective
def test_a_tensor_that_is_not_whole_packs_is_not_offered(driver, collective):
    scenario = Scenario(driver, 3)
    make(scenario, call_of(collective, "auto", 601), SHARED)
    assert 0 not in scenario.run().traced("slot_steps")


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_algorithm_that_was_asked_for_is_kept(builds, algorithm):
    scenario = Scenario(builds.driver(warp=4), 3)
    make(scenario, Call(600, algorithm), SHARED)
    assert (scenario.run().traced("slot_steps") == {0}) == (algorithm == "two_shot")


@every_collective
def test_a_tensor_is_free_as_soon_as_the_call_has_ended(driver, collective):
    """A replay rewrites it at once."""
    for seed in driver.seeds(3):
        scenario = Scenario(driver, 3, seed)
        graph = collectives.capture(scenario, call_of(collective, "auto", 600, seed), SHARED)
        for _ in range(5):
            collectives.replay(scenario, graph)
        assert scenario.run().traced("slot_steps") == {0}


@every_collective
def test_a_mismatch_changes_no_tensor(driver, collective):
    calls = [
        call_of(collective, "auto", 600, dtype=dtype) for dtype in ("float32", "int32", "int32")
    ]
    outcome = collectives.assert_mismatch(Scenario(driver, 3), calls, SHARED)
    assert all(plan["offers"] for plan in outcome.plans[3:])


def test_a_rank_that_has_given_up_keeps_its_tensor(driver):
    """Its offer is still there when the late rank comes."""
    scenario = Scenario(driver, 3)
    scenario.timeouts_ns = [TIMEOUT_NS, TIMEOUT_NS, FOREVER]
    scenario.act(2, "sleep", SECOND)
    members = [Member(scenario, rank, Call(600, "two_shot"), SHARED).launch() for rank in range(3)]
    outcome = scenario.run(may_fail=True)
    assert outcome.verdicts() == [("timeout", 1, {2})] * 3
    assert all(member.is_untouched(outcome) for member in members)


@pytest.mark.parametrize(("threads", "ranks"), [(64, 16), (512, 2)])
def test_real_warps(builds, threads, ranks):
    scenario = Scenario(builds.driver(32), ranks, threads=threads, blocks=1)
    for collective in ("all_reduce", "reduce_scatter", "all_to_all"):
        make(scenario, call_of(collective, "auto", threads * 33), SHARED)
    assert scenario.run().traced("slot_steps") == {0}


def test_a_declined_offer_keeps_its_wait_in_the_record(builds):
    scenario = Scenario(builds.driver(warp=4), 2)
    scenario.act(1, "sleep", TIMEOUT_NS)
    make(scenario, Call(300), lambda rank: Form(shared=rank == 0))
    ((record,), _) = (trace["records"] for trace in scenario.run().traces)
    assert record["met_ns"] - record["started_ns"] > 0.9 * TIMEOUT_NS
