"""The kernels that send and receive. driver/messages.cpp says what they are given."""

import pytest

from tests.emulator.seeded_faults import NO_FAULT, Patch, SeededFault

MODES = ["streams", "batch", "mixed"]
LANES = 2
MESSAGES = 11
IN_SLOTS, IN_PACKETS = 3, 4  # the indices of two of them
ALL_WELL = {"wrong": 0, "untouched": 0, "intact": 1, "faults": []}

_PACKETS = "csrc/cuda/device/lane_packets.h"
NO_BARRIER_BETWEEN_MESSAGES = SeededFault(
    "no_barrier_between_messages",
    Patch("csrc/cuda/device/messages.cu", "(!is_first) {\n      device.any(false);", "(true) {"),
)
ONE_PACKET_BUFFER = SeededFault(
    "one_buffer_for_messages", Patch(_PACKETS, "call.guard.sequence()", "0")
)
PACKETS_NOT_CLEARED = SeededFault("message_not_cleared", Patch(_PACKETS, "from.clear();", ""))
TAKEN_DESPITE_A_MISMATCH = SeededFault(
    "message_taken_despite_a_mismatch", Patch(_PACKETS, " && !call.failed", "")
)


@pytest.fixture(params=["plain", "tsan"])
def driver(request, builds):
    return builds._make("messages", 4, request.param == "tsan", NO_FAULT)


def expect_all_to_arrive(driver, mode):
    for seed in driver.seeds(10):
        assert driver._call(seed, mode, "none", 0) == ALL_WELL, seed


def expect_a_failure(driver, mode, fault, index, kind, ranks):
    faults = [[rank, kind] for rank in ranks for _ in range(LANES)]
    for seed in driver.seeds(3):
        outcome = driver._call(seed, mode, fault, index)
        assert outcome == {**ALL_WELL, "untouched": MESSAGES - index, "faults": faults}, seed


@pytest.mark.parametrize("mode", MODES)
def test_every_message_arrives(driver, mode):
    expect_all_to_arrive(driver, mode)


@pytest.mark.parametrize("index", [IN_SLOTS, IN_PACKETS])
@pytest.mark.parametrize(
    ("mode", "fault", "kind", "ranks"),
    [
        ("streams", "tag", "mismatch", [0, 1]),
        ("batch", "size", "mismatch", [0, 1]),
        ("streams", "size", "mismatch", [0, 1]),
        ("mixed", "dtype", "mismatch", [0, 1]),
        ("batch", "late", "timeout", [1]),
    ],
)
def test_a_failure_stops_its_own_link_before_a_tensor_changes(
    driver, mode, fault, index, kind, ranks
):
    expect_a_failure(driver, mode, fault, index, kind, ranks)


def test_the_wait_for_packets_that_never_follow_their_header_is_bounded(driver):
    outcome = driver._call(0, "streams", "lost", MESSAGES - 1)
    assert outcome == {**ALL_WELL, "untouched": 1, "faults": [[1, "timeout"]]}


def test_a_dropped_barrier_between_messages_is_caught(builds):
    driver = builds._make("messages", 4, True, NO_BARRIER_BETWEEN_MESSAGES)
    with pytest.raises(AssertionError, match=r"data race|barrier"):
        driver._call(0, "batch", "none", 0)


@pytest.mark.parametrize("fault", [ONE_PACKET_BUFFER, PACKETS_NOT_CLEARED], ids=lambda f: f.name)
def test_a_fault_in_the_packet_buffers_is_caught(builds, fault):
    driver = builds._make("messages", 4, False, fault)
    with pytest.raises(AssertionError, match=r"wrong|deadlock"):
        expect_all_to_arrive(driver, "streams")


def test_packets_taken_despite_a_mismatch_are_caught(builds):
    driver = builds._make("messages", 4, False, TAKEN_DESPITE_A_MISMATCH)
    with pytest.raises(AssertionError, match="untouched"):
        expect_a_failure(driver, "streams", "tag", IN_PACKETS, "mismatch", [0, 1])
