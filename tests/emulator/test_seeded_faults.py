"""Each check fails when the bug that it is for is put in, and says what it saw."""

import re
from collections.abc import Callable
from functools import partial

import pytest

from tests.emulator import (
    collectives,
    test_direct,
    test_failures,
    test_nvls,
    test_packets,
    test_words,
)
from tests.emulator import seeded_faults as faults
from tests.emulator.builds import Driver
from tests.emulator.collectives import PLAIN, SHARED, Form
from tests.emulator.scenario import SECOND, Call, Scenario
from tests.emulator.tables import ALGORITHMS

SEEDS = range(10)


def many_rounds(scenario: Scenario, algorithm: str) -> None:
    scenario.all_reduce(Call(3001, algorithm))


def unaligned(scenario: Scenario, algorithm: str) -> None:
    scenario.all_reduce(Call(64, algorithm), misalignments=[0, 4, 0])


def replays(scenario: Scenario, algorithm: str) -> None:
    graph = [
        scenario.capture(rank, Call(9, algorithm, op="PREMUL_SUM"), factor_in_memory=True)
        for rank in range(3)
    ]
    for _ in range(6):
        scenario.replay(graph)


def parts(scenario: Scenario, _: str) -> None:
    collectives.make(scenario, Call(1001, collective="reduce_scatter"))


def slow_root(scenario: Scenario, _: str) -> None:
    scenario.act(0, "sleep", SECOND // 1000)
    for _ in range(4):
        collectives.make(scenario, Call(9, "one_shot", collective="reduce"))


def short_reduces(scenario: Scenario, _: str) -> None:
    for _ in range(6):
        collectives.make(scenario, Call(9, "one_shot", collective="reduce"))


def two_shots(scenario: Scenario, _: str) -> None:
    many_rounds(scenario, "two_shot")


def one_hop_replays(scenario: Scenario, _: str) -> None:
    replays(scenario, "one_shot")


def weighted(scenario: Scenario, _: str) -> None:
    scenario.all_reduce(Call(500, "halving_doubling", op="PREMUL_SUM"))


def replaying(call: Call, form: Form | Callable[[int], Form] = PLAIN) -> Callable:
    def fill(scenario: Scenario, _: str) -> None:
        graph = collectives.capture(scenario, call, form)
        for _ in range(6 if call.count < 2000 else 1):
            collectives.replay(scenario, graph)

    return fill


direct = replaying(Call(600, "two_shot"), SHARED)
partly_shared = replaying(Call(600, "two_shot"), lambda rank: Form(shared=rank > 0))
packets = replaying(Call(200, "one_shot", protocol="packet"))
ring_of_packets = replaying(Call(200, "ring", op="PREMUL_SUM", protocol="packet"))
# The switch has room for the packets of the first, and not for those of the second.
words = replaying(Call(60, "one_shot", protocol="packet"))
more_words = replaying(Call(100, "one_shot", op="PREMUL_SUM", protocol="packet"))
in_bulk = replaying(Call(6000, "two_shot", protocol="bulk"))
staged = replaying(Call(1000, "nvls"))
in_place = replaying(Call(600, "nvls"), SHARED)
shifted = replaying(Call(600, "nvls"), Form(shared=True, shifted=True))
FILLS = {
    "slots": [
        many_rounds,
        unaligned,
        replays,
        parts,
        slow_root,
        short_reduces,
        one_hop_replays,
        weighted,
    ],
    "direct": [direct, partly_shared, two_shots],
    "bulk": [in_bulk],
    "packets": [packets, ring_of_packets],
    "words": [words, more_words],
    "nvls": [staged, in_place, shifted],
}


def reports(driver: Driver, fill: Callable, algorithm: str = "ring", seeds=SEEDS) -> list[str]:
    """What went wrong with each seed, or an empty string."""
    found = []
    slot_bytes = 4096 if fill is in_bulk else 256
    for seed in seeds:
        room = {"slot_bytes": slot_bytes, "packet_link_bytes": 4096, "piece_bytes": 128}
        scenario = Scenario(driver, 3, seed, has_words=fill in FILLS["words"], **room)
        fill(scenario, algorithm)
        try:
            scenario.run()
            found.append("")
        except AssertionError as error:
            found.append(str(error))
    return found


def count(pattern: str, found: list[str]) -> int:
    return sum(bool(re.search(pattern, report, re.DOTALL)) for report in found)


@pytest.mark.parametrize("tsan", [False, True], ids=["plain", "tsan"])
@pytest.mark.parametrize("protocol", FILLS)
def test_without_a_fault_nothing_is_reported(builds, protocol, tsan):
    driver = builds.faulty_driver(faults.SeededFault("intact", protocol=protocol), tsan)
    for fill in FILLS[protocol]:
        assert reports(driver, fill, seeds=range(3)) == [""] * 3


def test_a_patch_that_no_longer_applies_is_an_error(tmp_path):
    (tmp_path / "a.h").write_text("one two")
    fault = faults.SeededFault(
        "old", faults.Patch("a.h", "one", "1"), faults.Patch("a.h", "3", "4")
    )
    with pytest.raises(LookupError, match="there 0 times"), fault.applied(tmp_path):
        pass
    assert (tmp_path / "a.h").read_text() == "one two"


@pytest.mark.parametrize(
    "fault",
    [
        faults.RELAXED_STORE,
        faults.RELAXED_LOAD,
        faults.RELAXED_LOOK,
        faults.RELAXED_CREDIT,
        faults.NO_BARRIER_AFTER_DATA,
        faults.NO_CREDIT_WAIT,
    ],
    ids=lambda fault: fault.name,
)
def test_missing_order_is_a_race(builds, fault):
    driver = builds.faulty_driver(fault, tsan=True)
    for algorithm in ("two_shot", "tree"):
        found = reports(driver, many_rounds, algorithm, range(1))
        assert count(r"ThreadSanitizer: data race.*#0 [^\n]*(read|write)_pack", found) == 1, found


@pytest.mark.parametrize(
    ("fault", "fill"),
    [
        (faults.OFFER_RELAXED, direct),
        (faults.DIRECT_END_RELAXED, direct),
        (faults.NO_BARRIER_AFTER_DIRECT_DATA, direct),
        (faults.WEIGHT_READ_EARLY, ring_of_packets),
        (faults.SWITCH_FLAG_RELAXED, staged),
        (faults.SIGNAL_BEFORE_THE_TEAM, staged),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_missing_order_in_another_protocol_is_a_race(builds, fault, fill):
    found = reports(builds.faulty_driver(fault, tsan=True), fill, seeds=range(2))
    assert count("ThreadSanitizer: data race", found) == 2, found


@pytest.mark.parametrize(
    ("fault", "fill"),
    [
        (faults.DIRECT_ENDS_EARLY, direct),
        (faults.PAIR_TAKEN_AS_ATOMIC, packets),
        (faults.ONE_PACKET_BUFFER, packets),
        (faults.ONE_WORD_BUFFER, words),
        (faults.ONE_WRITER_AWAITED, more_words),
        (faults.SWITCH_BEFORE_FILL, staged),
        (faults.DRAIN_BEFORE_SWITCH, staged),
        (faults.IN_PLACE_ENDS_EARLY, in_place),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_missing_wait_shows_under_most_seeds(builds, fault, fill):
    found = reports(builds.faulty_driver(fault), fill)
    assert count("wrong result|left behind|^deadlock", found) > len(SEEDS) // 2, found


@pytest.mark.parametrize(
    ("fault", "test"),
    [
        (
            faults.PEERS_TAKEN_AS_LIVE,
            partial(
                test_words.test_nothing_is_multicast_once_a_peer_is_lost,
                algorithm="one_shot",
                has_sent=False,
            ),
        ),
        (faults.LOST_OFFER_TAKEN, test_direct.test_a_rank_that_has_given_up_keeps_its_tensor),
        (faults.OTHER_TEAM_NOT_AWAITED, test_nvls.stall_while_both_teams_wait),
        (faults.LONG_WAIT_UNTOLD, test_nvls.test_after_any_long_wait_all_ranks_look_who_has_died),
        (faults.PACKET_WAIT_REMEMBERED, test_packets.test_a_wait_that_is_over_misleads_no_one),
        (
            faults.WORD_WAIT_REMEMBERED,
            partial(test_words.test_a_wait_that_is_over_misleads_no_one, switch={}),
        ),
        (
            faults.WORKERS_NOT_TOLD,
            partial(
                test_words.test_a_mismatch_changes_no_tensor,
                collective="all_reduce",
                algorithm="one_shot",
            ),
        ),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_the_test_of_a_rare_failure_can_fail(builds, fault, test):
    # A mismatch is asserted with its calls as the message.
    with pytest.raises(AssertionError, match=r"(?m)^(assert|\[Call)"):
        test(builds.faulty_driver(fault))


@pytest.mark.parametrize(
    ("fault", "flag"),
    [(faults.HELD_SLOT_TAKEN_AS_SURE, "credit"), (faults.WAIT_BEFORE_HEADERS, "data flag")],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_wait_before_the_headers_hides_a_mismatch(builds, fault, flag):
    with pytest.raises(AssertionError, match=rf"(?s)^deadlock.*polls the {flag}"):
        test_failures.test_a_mismatch_in_a_chain_leaves_no_rank_waiting(builds.faulty_driver(fault))


def test_a_relaxed_flag_goes_unseen_without_thread_sanitizer(builds):
    assert reports(builds.faulty_driver(faults.RELAXED_STORE), many_rounds) == [""] * len(SEEDS)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_no_data_wait(builds, algorithm):
    found = reports(builds.faulty_driver(faults.NO_DATA_WAIT), many_rounds, algorithm)
    assert count("wrong result", found) == len(SEEDS), found


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_no_barrier_after_data(builds, algorithm):
    found = reports(builds.faulty_driver(faults.NO_BARRIER_AFTER_DATA), many_rounds, algorithm)
    assert count("wrong result", found) == len(SEEDS), found


# In one_shot, each rank's wait for data already keeps its peers from running ahead.
@pytest.mark.parametrize("algorithm", ["two_shot", "ring", "tree"])
def test_no_credit_wait(builds, algorithm):
    found = reports(builds.faulty_driver(faults.NO_CREDIT_WAIT), many_rounds, algorithm)
    assert count("wrong result", found) == sum(map(bool, found)) >= len(SEEDS) // 2, found


def test_a_deadlock_says_who_waits_for_what(builds):
    found = reports(builds.faulty_driver(faults.NO_CREDIT_SENT), many_rounds)
    pattern = (
        r"^deadlock\n.*rank 0 block 1 thread (7|11) polls the credit from rank 1, which holds 0\n"
        r".*rank 0 block 1 has 3 of 4 threads at barrier 15\n"
    )
    assert count(pattern, found) == len(SEEDS), found


@pytest.mark.parametrize(
    ("fault", "fill", "pattern"),
    [
        (faults.TAIL_STORES_ONE_MORE, many_rounds, "guard was overwritten: byte 12004 .* of 12004"),
        (faults.TAIL_STORES_ONE_LESS, many_rounds, "wrong result in 1 of 3001 .* element 3000"),
        (
            faults.TAIL_AS_A_PACK,
            many_rounds,
            "loads 16 bytes out of bounds: byte 12000 .* of 12004",
        ),
        (faults.ALIGNMENT_IGNORED, unaligned, "^rank 1 .* loads 16 bytes misaligned"),
        (
            faults.WRONG_BARRIER_COUNT,
            many_rounds,
            r"at barrier 15: it expects \d+ threads, and others",
        ),
        (faults.SHARED_MEMORY_ASSUMED_ZERO, many_rounds, "^deadlock"),
        (faults.NO_BARRIER_BEFORE_DATA, many_rounds, "far from any buffer|wrong result"),
        (faults.EVERY_BLOCK_SENDS_ONE_SHARE, parts, "wrong result"),
        (faults.SENDER_IGNORES_HEADERS, slow_root, "^deadlock.*rank 0 .* polls the header"),
        (faults.HELD_CREDIT_FORGOTTEN, one_hop_replays, "^deadlock.*polls the credit"),
        (faults.FIRST_STEP_HOLDS, short_reduces, "^deadlock.*polls the credit"),
        (faults.WORKERS_LEAVE_EARLY, two_shots, "^deadlock.*threads at barrier 0"),
        (faults.PARTIALS_WEIGHED_AGAIN, weighted, "wrong result"),
        (faults.DECLINING_IGNORED, partly_shared, "out of bounds|^deadlock"),
        (faults.ONLY_ONE_THREAD_WAITS, in_bulk, "8 bytes before await_earlier_kernels"),
        (faults.LATER_KERNELS_START_AT_ONCE, in_bulk, "waits after .* let_later_kernels_start"),
        (faults.BULK_LOAD_NOT_AWAITED, in_bulk, "wrong result"),
        (faults.BUFFER_REUSED_EARLY, in_bulk, "wrong result"),
        (faults.BULK_STORES_NOT_AWAITED, in_bulk, "wrong result"),
        (faults.NO_FENCE_BEFORE_BULK, in_bulk, "no proxy fence since the last barrier"),
        (faults.NO_FENCE_AFTER_BULK, in_bulk, "no proxy fence since its last bulk copy"),
        (faults.PACKETS_NOT_CLEARED, packets, "a packet was left behind"),
        (faults.WORDS_NOT_CLEARED, words, "a packet was left behind"),
        (faults.WORD_LOADED_BEFORE_THE_WAIT, words, "loads 4 bytes before await_earlier_kernels"),
        (faults.WORD_STORED_PLAINLY_TO_MULTICAST, words, "stores 8 bytes at a multicast address"),
        (faults.TOO_FEW_BUFFERS, staged, "wrong result"),
        (faults.PLACES_NOT_COMPARED, shifted, "has the switch reach 16 bytes out of bounds"),
        (faults.PLAIN_STORE_TO_MULTICAST, staged, "stores 16 bytes at a multicast address"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_broken_rule_is_named(builds, fault, fill, pattern):
    found = reports(builds.faulty_driver(fault), fill)
    assert count(pattern, found) == len(SEEDS), found


def test_a_load_just_past_the_tail_races_with_the_guard(builds):
    driver = builds.faulty_driver(faults.TAIL_LOADS_ONE_MORE, tsan=True)
    found = reports(driver, many_rounds, seeds=range(2))
    assert count(r"data race.*load_units.*memset", found) == 2, found


def test_a_counter_on_the_host_breaks_replays_and_nothing_else(builds):
    driver = builds.faulty_driver(faults.COUNTER_ON_THE_HOST)

    def eager(scenario: Scenario, algorithm: str) -> None:
        for _ in range(6):
            scenario.all_reduce(Call(9, algorithm, op="PREMUL_SUM"), factor_in_memory=True)

    assert reports(driver, eager, "one_shot") == [""] * len(SEEDS)
    # A replay takes the header of the one before for its own, and with it a stale factor.
    found = reports(driver, replays, "one_shot")
    assert count("wrong result", found) == len(SEEDS), found
