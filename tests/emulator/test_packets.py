"""Packets outside the kernels of small calls. Scenario.run() also checks that none is left."""

import pytest

from tests.emulator import collectives
from tests.emulator.collectives import ALL_KINDS, FORMS, SHARED, Member, call_of, make
from tests.emulator.scenario import SECOND, TIMEOUT_NS, Call, Outcome, Scenario
from tests.emulator.tables import PACKET_ALGORITHMS, bytes_of

KINDS = [kind for kind in ALL_KINDS if kind[1] in PACKET_ALGORITHMS and kind[0] != "all_to_all"]
ROOM = {"packet_link_bytes": 16384, "has_words": False}

every_kind = pytest.mark.parametrize(("collective", "algorithm"), KINDS)


def packets_of(*arguments: object, **fields: object) -> Call:
    return call_of(*arguments, protocol="packet", **fields)


def assert_only_packets(outcome: Outcome) -> None:
    assert outcome.planned("protocol") == {"packet"} and outcome.traced("slot_steps") == {0}


def test_every_rank_count(driver_and_ranks):
    driver, ranks = driver_and_ranks
    scenario = Scenario(driver, ranks, seed=ranks, blocks=1 if ranks > 8 else 2, **ROOM)
    for index, (collective, algorithm) in enumerate(KINDS):
        # All-reduce has a chunk of 32 floats for every rank, and then for only some.
        for count in (32 * ranks - 3, 33) if collective == "all_reduce" else (37,):
            call = packets_of(collective, algorithm, count, index % ranks, op="PREMUL_SUM")
            make(scenario, call, FORMS[(ranks + index) % len(FORMS)])
    assert_only_packets(scenario.run())


@every_kind
def test_sizes_dtypes_forms_and_grids(driver, collective, algorithm):
    cases = [("float32", "SUM"), ("float16", "AVG"), ("bfloat16", "PREMUL_SUM")]
    # Nothing, a packet, a pair, a pack, a row, a line, a block's stride, a round, more blocks.
    edges = [2, 4, 8, 16, 64, 128, 192, 384, 512, 1536]
    scenario = Scenario(driver, 3, blocks=3, threads=12, **ROOM)
    for turn, size in enumerate(edge + d for edge in edges for d in (-2, 0, 2)):
        dtype, op = cases[(turn + turn // 3) % 3]
        call = packets_of(
            collective, algorithm, size // bytes_of(dtype), turn % 3, dtype=dtype, op=op
        )
        make(scenario, call, lambda rank, turn=turn: [*FORMS, SHARED][(rank + turn) % 5])
    outcome = scenario.run()
    assert_only_packets(outcome)
    assert outcome.planned("blocks") >= {1, 3}


@pytest.mark.parametrize("algorithm", PACKET_ALGORITHMS)
def test_calls_fill_the_buffer_and_then_take_slots(driver, algorithm):
    scenario = Scenario(driver, 2, blocks=1, packet_link_bytes=2048, has_words=False)
    for count in (256, 256, 257, 256, 255):
        make(scenario, packets_of("all_reduce", algorithm, count))
    protocols = [plan["protocol"] for plan in scenario.run().plans[::2]]
    assert protocols == ["packet", "packet", "slot", "packet", "packet"]


@pytest.mark.parametrize(("threads", "ranks"), [(64, 9), (96, 3), (512, 2)])
def test_real_warps(builds, threads, ranks):
    scenario = Scenario(
        builds.driver(32),
        ranks,
        threads=threads,
        blocks=1,
        packet_link_bytes=32768,
        has_words=False,
    )
    for kind in KINDS[1 :: 4 if ranks > 8 else 1]:
        make(scenario, packets_of(*kind, 4 * threads + 35, root=1))
    assert_only_packets(scenario.run())


@every_kind
def test_a_sender_that_runs_ahead_overwrites_nothing(driver, collective, algorithm):
    for seed in driver.seeds(3):
        scenario = Scenario(driver, 3, seed, **ROOM)
        graph = collectives.capture(scenario, packets_of(collective, algorithm, 70))
        for turn in range(8):
            scenario.act((seed + turn // 2) % 3, "sleep", SECOND // 10_000)
            collectives.replay(scenario, graph)
        assert_only_packets(scenario.run())


@every_kind
def test_a_mismatch_changes_no_tensor(driver, collective, algorithm):
    usual = packets_of(collective, algorithm, 100)
    # The last is too large for packets.
    for seed, count in enumerate([99, 0, 9000][2 * driver.tsan :]):
        calls = [usual] * 3
        calls[seed] = packets_of(collective, algorithm, count)
        outcome = collectives.assert_mismatch(Scenario(driver, 3, seed, **ROOM), calls)
        assert [plan["protocol"] for plan in outcome.plans[3:6]].count("slot") == (count == 9000)


def test_a_wait_that_is_over_misleads_no_one(driver):
    """A packet's word is cleared, and then holds again what it held while its reader waited."""
    scenario = Scenario(driver, 3, blocks=1, **ROOM)
    # Rank 2 waits for long for the packet that rank 1 passes on.
    scenario.act(scenario.outside, "await_stores", 1, 16)
    scenario.act(scenario.outside, "pause", 1, TIMEOUT_NS // 2)
    make(scenario, packets_of("reduce", "ring", 4, root=2))
    # Only rank 0 makes the next call, and waits for both.
    scenario.timeouts_ns[0] = TIMEOUT_NS
    Member(scenario, 0, Call(1, protocol="packet")).launch()
    outcome = scenario.run(may_fail=True)
    assert outcome.verdicts()[0] == ("timeout", 2, {1, 2})
