"""When a call cannot succeed, every block leaves and the record says why.

A block that stays is reported as a deadlock by Scenario.run().
"""

import dataclasses
import itertools

import pytest

from tests.emulator.scenario import FOREVER, SECOND, TIMEOUT_NS, Call, Outcome, Scenario
from tests.emulator.tables import ALGORITHMS

every_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)

# A rank of four stores more flags than this in a call of LONG_COUNT floats, whatever the algorithm.
STORES_IN_A_LONG_CALL = 100
LONG_COUNT = 6000


def assert_mismatch(scenario: Scenario, calls: list[Call], before: Call | None = None) -> Outcome:
    scenario.all_reduce(before or Call(700, "ring"))
    parts = [scenario.launch(rank, call) for rank, call in enumerate(calls)]
    # These were queued before the host could know, and must do nothing although they match.
    parts += [
        scenario.launch(rank, Call(count)) for count in (900, 3) for rank in range(len(calls))
    ]
    outcome = scenario.run(may_fail=True)
    assert outcome.verdicts() == [("mismatch", 2, set())] * len(calls)
    assert [fault.calls for fault in outcome.faults] == [calls] * len(calls)
    assert all(outcome.is_untouched(part) for part in parts)
    return outcome


@every_algorithm
@pytest.mark.parametrize(
    "change",
    [
        {"count": 1999},
        {"count": 0},
        {"count": 9000},
        {"dtype": "int32"},
        {"op": "AVG"},
        {"max_sms": 1},
        {"collective": "barrier"},
    ],
    ids=str,
)
def test_a_mismatch_changes_no_tensor(driver, algorithm, change):
    for seed in driver.seeds(4):
        calls = [Call(2000, algorithm)] * 4
        calls[seed] = dataclasses.replace(calls[seed], **change)
        assert_mismatch(Scenario(driver, 4, seed, blocks=3), calls)


@pytest.mark.parametrize(("usual", "odd"), list(itertools.permutations(ALGORITHMS, 2)))
def test_ranks_ask_for_different_algorithms(driver, usual, odd):
    for seed in driver.seeds(5):
        calls = [Call(3000, odd if rank == seed else usual) for rank in range(5)]
        assert_mismatch(Scenario(driver, 5, seed), calls)


def test_sizes_lead_to_different_algorithms_and_grids(driver):
    for seed in driver.seeds(20):
        scenario = Scenario(driver, 4, seed, blocks=4)
        calls = [Call(int(count)) for count in scenario.random.permutation([0, 10, 300, 9000])]
        plans = assert_mismatch(scenario, calls).plans[4:8]
        assert len({plan["algorithm"] for plan in plans}) > 1
        assert len({plan["blocks"] for plan in plans}) > 1


def test_a_mismatch_in_a_chain_leaves_no_rank_waiting(driver):
    """Rank 1 still holds a credit that rank 0 could use, and passes nothing on to rank 2."""
    calls = [Call(count, "ring", collective="reduce", root=2) for count in (3000, 2000, 2000)]
    for seed in driver.seeds(3):
        assert_mismatch(Scenario(driver, 3, seed, blocks=1), calls, before=Call(9, "one_shot"))


def test_a_mismatch_in_the_largest_block(real_warp_driver):
    scenario = Scenario(real_warp_driver, 2, threads=512, blocks=1, slot_bytes=4096)
    assert_mismatch(scenario, [Call(5000, "tree"), Call(5001, "tree")])


@every_algorithm
@pytest.mark.parametrize("count", [0, 1, 3000])
@pytest.mark.parametrize("absent", [{2}, {0, 3}], ids=str)
def test_absent_ranks_time_out(driver, algorithm, count, absent):
    for seed in driver.seeds(3):
        scenario = Scenario(driver, 4, seed)
        scenario.timeouts_ns = [TIMEOUT_NS, (1 + 4 * seed) * TIMEOUT_NS, TIMEOUT_NS, TIMEOUT_NS]
        scenario.all_reduce(Call(500, algorithm))
        present = sorted(set(range(4)) - absent)
        parts = [scenario.launch(rank, Call(count, algorithm)) for rank in present * 2]
        outcome = scenario.run(may_fail=True)
        expected = [("timeout", 2, absent) if rank in present else None for rank in range(4)]
        assert outcome.verdicts() == expected
        assert all(outcome.is_untouched(part) for part in parts)


@every_algorithm
def test_a_late_rank_within_the_deadline_is_no_failure(driver, algorithm):
    scenario = Scenario(driver, 3)
    scenario.timeouts_ns = [TIMEOUT_NS] * 3
    for late in (0, 1, 2, 0):
        scenario.act(late, "sleep", TIMEOUT_NS * 9 // 10)
        scenario.all_reduce(Call(1000, algorithm))
    assert not any(scenario.run().faults)


@every_algorithm
def test_a_rank_that_comes_too_late_learns_that_it_was_the_cause(driver, algorithm):
    for seed in driver.seeds(3):
        scenario = Scenario(driver, 3, seed)
        scenario.timeouts_ns = [TIMEOUT_NS, TIMEOUT_NS, FOREVER]
        scenario.act(2, "sleep", 10 * TIMEOUT_NS)
        for rank in range(3):
            scenario.launch(rank, Call(LONG_COUNT, algorithm))
        assert scenario.run(may_fail=True).verdicts() == [("timeout", 1, {2})] * 3


def interrupted(driver, algorithm: str, seed: int, timeout_ns: int = FOREVER):
    """Four ranks make calls, and the outside host wakes at some point of the victim's first."""
    scenario = Scenario(driver, 4, seed)
    scenario.timeouts_ns = [timeout_ns] * 4
    victim = seed % 4
    for count, rank in itertools.product((LONG_COUNT, 10), range(4)):
        scenario.launch(rank, Call(count, algorithm))
    stores = scenario.random.integers(STORES_IN_A_LONG_CALL) if seed % 3 != 2 else seed % 13
    scenario.act(scenario.outside, "await_stores", victim, stores)
    return scenario, victim, [rank for rank in range(4) if rank != victim]


@every_algorithm
def test_a_rank_dies_in_the_middle_of_a_call(driver, algorithm):
    for seed in driver.seeds(24):
        scenario, victim, others = interrupted(driver, algorithm, seed)
        scenario.act(scenario.outside, "halt", victim)
        for rank in others:
            scenario.act(scenario.outside, "sleep", scenario.random.integers(SECOND // 100))
            scenario.act(scenario.outside, "tell_gone", rank, victim)
        assert scenario.run(may_fail=True).blame(others) == [("peer_lost", {victim})] * 3


@every_algorithm
def test_a_rank_stalls_in_the_middle_of_a_call(driver, algorithm):
    """Most ranks then wait for one that only waits in its turn."""
    for seed in driver.seeds(24):
        scenario, victim, others = interrupted(driver, algorithm, seed, TIMEOUT_NS)
        scenario.act(scenario.outside, "halt", victim)
        assert scenario.run(may_fail=True).blame(others) == [("timeout", {victim})] * 3, seed


@every_algorithm
def test_a_rank_that_leaves_after_its_last_call_fails_no_one(driver, algorithm):
    for seed in driver.seeds(40):
        scenario = Scenario(driver, 3, seed)
        scenario.all_reduce(Call(900, algorithm))
        for rank, peer in itertools.permutations(range(3), 2):
            scenario.act(rank, "tell_gone", peer, rank)
        assert not any(scenario.run().faults)


def test_a_rank_that_has_done_its_part_may_leave_while_others_wait(driver):
    """Rank 1 has sent its header and gone. Rank 0 is kept waiting by rank 2 alone."""
    scenario = Scenario(driver, 3)
    scenario.act(scenario.outside, "tell_gone", 0, 1)
    scenario.act(0, "sleep", SECOND // 10)
    scenario.act(2, "sleep", SECOND)
    scenario.all_reduce(Call(0))
    assert not any(scenario.run().faults)


@every_algorithm
def test_an_abort_ends_a_wait_for_an_absent_rank(driver, algorithm):
    for seed in driver.seeds(4):
        scenario = Scenario(driver, 4, seed)
        parts = [scenario.launch(rank, Call(3000, algorithm)) for rank in (0, 1, 2) * 2]
        for rank in range(3):
            scenario.act(scenario.outside, "sleep", seed * SECOND // 100)
            scenario.act(scenario.outside, "abort", rank)
        outcome = scenario.run(may_fail=True)
        assert outcome.verdicts() == [*(("aborted", 1, {rank}) for rank in range(3)), None]
        assert all(outcome.is_untouched(part) for part in parts)


@every_algorithm
def test_peers_blame_a_rank_that_aborts_in_the_middle_of_a_call(driver, algorithm):
    for seed in driver.seeds(24):
        scenario, victim, others = interrupted(driver, algorithm, seed)
        scenario.act(scenario.outside, "abort", victim)
        # An abort only ends a wait, so there has to be a long one.
        scenario.act(others[0], "sleep", SECOND)
        for rank in range(4):
            scenario.launch(rank, Call(LONG_COUNT, algorithm))
        outcome = scenario.run(may_fail=True)
        assert outcome.blame([victim]) == [("aborted", {victim})]
        assert outcome.blame(others) == [("peer_lost", {victim})] * 3


def test_the_largest_block_leaves_together(real_warp_driver):
    scenario = Scenario(real_warp_driver, 2, threads=512, blocks=1)
    for rank in range(2):
        scenario.launch(rank, Call(LONG_COUNT, "ring"))
    scenario.act(scenario.outside, "await_stores", 1, 10)
    scenario.act(scenario.outside, "halt", 1)
    scenario.act(scenario.outside, "abort", 0)
    assert scenario.run(may_fail=True).verdicts()[0] == ("aborted", 1, {0})
