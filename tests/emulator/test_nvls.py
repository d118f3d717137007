"""Reduction in the switch, through the staging and on the tensors themselves."""

from dataclasses import replace

import pytest
import torch

from tests.emulator import collectives
from tests.emulator.collectives import FORMS, PLAIN, SHARED, Form, call_of, make
from tests.emulator.scenario import FOREVER, SECOND, TIMEOUT_NS, Call, Outcome, Scenario
from tests.emulator.tables import SWITCHED, bytes_of

DTYPES = ["float32", "float16", "bfloat16"]

every_collective = pytest.mark.parametrize("collective", SWITCHED)


def assert_switched(outcome: Outcome, staged: bool) -> None:
    assert outcome.planned("algorithm") == {"nvls"}
    assert outcome.traced("staged") == {staged}


@pytest.mark.parametrize("form", [PLAIN, SHARED], ids=["staged", "in_place"])
def test_every_rank_count(driver_and_ranks, form):
    driver, ranks = driver_and_ranks
    blocks = 1 if ranks > 8 else 2
    scenario = Scenario(driver, ranks, seed=ranks, blocks=blocks, piece_bytes=128)
    for collective in SWITCHED:
        # The first takes each block round its buffers.
        pieces = ranks if collective == "all_reduce" else 1
        for count in (blocks * 5 * 32 * pieces + 4, 4, 0):
            make(scenario, call_of(collective, "nvls", count), form)
    assert_switched(scenario.run(), staged=form == PLAIN)


@every_collective
def test_sizes_dtypes_ops_forms_and_grids(driver, collective):
    # A pack, a row, a line, a tile, a piece, a round, a lap of the buffers, more blocks.
    edges = [2, 16, 64, 128, 512, 1024, 1920, 7680, 25000]
    scenario = Scenario(driver, 3, blocks=3, piece_bytes=640)
    for turn, size in enumerate(edge + d for edge in edges for d in (-2, 0, 2)):
        dtype, op = DTYPES[(turn + turn // 3) % 3], ["SUM", "AVG", "PREMUL_SUM"][turn // 2 % 3]
        count = size // bytes_of(dtype)
        call = call_of(collective, "nvls", count, dtype=dtype, op=op, max_sms=turn % 4)
        make(scenario, call, lambda rank, turn=turn: [*FORMS, SHARED][(rank + turn) % 5])
    outcome = scenario.run()
    assert_switched(outcome, staged=True)
    assert outcome.planned("blocks") == {1, 2, 3}
    assert all(plan["blocks"] <= (at // 3 % 4 or 3) for at, plan in enumerate(outcome.plans))


@every_collective
@pytest.mark.parametrize("form", [PLAIN, SHARED, replace(SHARED, in_place=True)], ids=str)
def test_replays_among_other_calls(driver, collective, form):
    for seed in driver.seeds(3):
        scenario = Scenario(driver, 3, seed, piece_bytes=128)
        graphs = [
            collectives.capture(scenario, call_of(kind, "nvls", count, dtype=DTYPES[seed]), form)
            for kind, count in ((collective, 1200), (SWITCHED[seed], 8))
        ]
        for turn in range(8):
            scenario.act((seed + turn) % 3, "sleep", SECOND // 10_000)
            collectives.replay(scenario, graphs[turn % 3 == 2])
        assert_switched(scenario.run(), staged=not form.shared)


@every_collective
@pytest.mark.parametrize(
    ("form", "count", "op", "reaches_heaps"),
    [
        (Form(shared=True, shifted=True), 400, "SUM", True),
        (lambda rank: Form(shared=rank != 1), 400, "SUM", True),
        (SHARED, 401, "SUM", True),
        (SHARED, 400, "SUM", False),
        (Form(shared=True, lists=True), 400, "AVG", True),
    ],
    ids=["other_places", "an_ordinary_rank", "no_whole_packs", "heaps_unbound", "weights_or_lists"],
)
def test_what_cannot_be_done_in_place_is_staged(driver, collective, form, count, op, reaches_heaps):
    scenario = Scenario(driver, 3, piece_bytes=128, switch_reaches_heaps=reaches_heaps)
    make(scenario, call_of(collective, "nvls", count, op=op), form)
    assert_switched(scenario.run(), staged=True)


@pytest.mark.parametrize("warps", [4, 5, 8, 16])
def test_teams_of_several_warps(driver, warps):
    scenario = Scenario(driver, 3, warps, blocks=1, threads=warps * driver.warp, piece_bytes=2176)
    for turn, collective in enumerate(SWITCHED):
        # Six rounds, whose tiles do not come out even among the warps.
        count = 3000 * (3 if collective == "all_reduce" else 1)
        make(scenario, call_of(collective, "nvls", count + 1), FORMS[turn + warps % 2])
        make(scenario, call_of(collective, "nvls", count), SHARED)
    assert_switched(scenario.run(), staged=True)


def ordinary_on(rank: int):
    return lambda each: Form(shared=each != rank)


def test_a_rank_that_offers_keeps_up_with_the_larger_grids_of_the_others(driver):
    """It launches four blocks, and they seven. Any call must then find all counters right."""
    for seed in driver.seeds(3):
        scenario = Scenario(driver, 3, seed, blocks=7, bytes_per_block=128, piece_bytes=128)
        for turn, collective in enumerate(SWITCHED):
            for form in (ordinary_on((seed + turn) % 3), SHARED, Form(shared=True, shifted=True)):
                make(scenario, call_of(collective, "nvls", 1120), form)
            scenario.all_reduce(Call(1120, ["nvls", "two_shot"][turn % 2]))
        assert scenario.run().planned("blocks") == {7}


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_average_does_not_overflow(builds, dtype):
    scenario = Scenario(builds.driver(warp=4), 4, piece_bytes=128)
    largest = torch.full([99], torch.finfo(getattr(torch, dtype)).max, dtype=getattr(torch, dtype))
    call = Call(99, "nvls", dtype, "AVG")
    parts = [scenario.launch(rank, call, values=largest) for rank in range(4)]
    assert torch.equal(scenario.run().result(parts[0]), largest)


def test_a_factor_in_memory_is_read_at_each_replay(driver):
    scenario = Scenario(driver, 3, piece_bytes=128)
    call = Call(500, "nvls", op="PREMUL_SUM")
    graph = [scenario.capture(rank, call, factor_in_memory=True) for rank in range(3)]
    for _ in range(3):
        scenario.replay(graph)
    assert_switched(scenario.run(), staged=True)


@every_collective
@pytest.mark.parametrize("form", [PLAIN, SHARED], ids=["staged", "in_place"])
def test_a_mismatch_changes_no_tensor(driver, collective, form):
    usual = call_of(collective, "nvls", 900)
    others = [
        replace(usual, count=896),
        replace(usual, algorithm="one_shot"),
        replace(usual, count=0),
    ]
    for seed in driver.seeds(3):
        calls = [others[seed] if rank == seed else usual for rank in range(3)]
        collectives.assert_mismatch(Scenario(driver, 3, seed, piece_bytes=128), calls, form)


@pytest.mark.parametrize("form", [PLAIN, SHARED], ids=["staged", "in_place"])
@pytest.mark.parametrize("dies", [False, True], ids=["timeout", "peer_lost"])
def test_a_rank_that_comes_too_late_does_not_use_the_switch(driver, form, dies):
    """Its peers have said that their data is ready, and may have unbound it since."""
    scenario = Scenario(driver, 3, piece_bytes=128)
    if dies:
        scenario.act(scenario.outside, "sleep", TIMEOUT_NS)
        scenario.act(scenario.outside, "halt", 0)
        scenario.act(scenario.outside, "tell_gone", 2, 0)
    else:
        scenario.timeouts_ns = [TIMEOUT_NS, TIMEOUT_NS, FOREVER]
    scenario.act(2, "sleep", SECOND)
    call = call_of("reduce_scatter", "nvls", 20)
    members = [member.launch() for member in collectives.capture(scenario, call, form)]
    outcome = scenario.run(may_fail=True)
    assert outcome.blame([1, 2]) == [("peer_lost", {0}) if dies else ("timeout", {2})] * 2
    assert members[2].is_untouched(outcome)


def test_after_any_long_wait_all_ranks_look_who_has_died(driver):
    """Rank 0 has said that it is ready, and dies too soon to have told anyone of a long wait."""
    scenario = Scenario(driver, 3, piece_bytes=128, blocks=1)
    for rank in (1, 2):
        scenario.act(rank, "sleep", rank * TIMEOUT_NS)
    scenario.act(scenario.outside, "sleep", 200_000)
    scenario.act(scenario.outside, "halt", 0)
    for rank in (1, 2):
        scenario.act(scenario.outside, "tell_gone", rank, 0)
    call = call_of("reduce_scatter", "nvls", 20)
    members = [member.launch() for member in collectives.capture(scenario, call, PLAIN)]
    outcome = scenario.run(may_fail=True)
    assert outcome.blame([1, 2]) == [("peer_lost", {0})] * 2
    assert members[1].is_untouched(outcome) and members[2].is_untouched(outcome)


def blame_for_stalls(driver, form, blocks: int, count: int, stride: int) -> None:
    def launched(seed: int) -> Scenario:
        scenario = Scenario(driver, 3, seed, blocks=blocks, bytes_per_block=128, piece_bytes=128)
        scenario.timeouts_ns = [TIMEOUT_NS] * 3
        for member in collectives.capture(scenario, Call(count, "nvls"), form) * 2:
            member.launch()
        return scenario

    for stores in range(16, min(launched(0).run().stores) // 2, stride):
        scenario, victim = launched(stores), stores % 3
        scenario.act(scenario.outside, "await_stores", victim, stores)
        scenario.act(scenario.outside, "halt", victim)
        others = [rank for rank in range(3) if rank != victim]
        blame = scenario.run(may_fail=True).blame(others)
        assert blame == [("timeout", {victim})] * 2


def stall_while_both_teams_wait(driver) -> None:
    blame_for_stalls(driver, PLAIN, blocks=1, count=960, stride=1)


def test_a_stall_is_blamed_on_its_rank_while_both_teams_wait(builds):
    stall_while_both_teams_wait(builds.driver(warp=4))


def test_a_stall_is_blamed_on_its_rank_while_the_grids_differ(builds):
    blame_for_stalls(builds.driver(warp=4), ordinary_on(1), blocks=6, count=1152, stride=4)


@pytest.mark.parametrize(("threads", "ranks"), [(64, 16), (512, 2)])
@pytest.mark.parametrize("form", [PLAIN, SHARED], ids=["staged", "in_place"])
def test_real_warps(builds, threads, ranks, form):
    piece_bytes = threads * 64 + 1000
    scenario = Scenario(
        builds.driver(32), ranks, threads=threads, blocks=1, piece_bytes=piece_bytes
    )
    for collective in SWITCHED:
        make(scenario, call_of(collective, "nvls", threads * 36), form)
    assert_switched(scenario.run(), staged=form == PLAIN)
