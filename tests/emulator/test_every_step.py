"""What holds under every protocol: the records, the shown wait, and whom a failure names."""

from dataclasses import dataclass, replace

import pytest

from tests.emulator import collectives
from tests.emulator.builds import Driver
from tests.emulator.collectives import PLAIN, SHARED, Form, call_of
from tests.emulator.scenario import SECOND, TIMEOUT_NS, Call, Scenario, ranks_in
from tests.emulator.tables import ALGORITHMS, PACKET_ALGORITHMS, SWITCHED

RANKS = 3
# A header for each of two peers, and a record.
FIRST_STORES = 2 * 5 + 5


@dataclass(frozen=True)
class Way:
    call: Call
    form: Form = PLAIN

    def __str__(self) -> str:
        call = self.call
        return f"{call.collective}-{call.algorithm}-{call.protocol}" + "-shared" * self.form.shared

    def scenario(self, driver: Driver, seed: int, **options: int) -> Scenario:
        return Scenario(driver, RANKS, seed, packet_link_bytes=2048, piece_bytes=128, **options)

    def launch(self, scenario: Scenario) -> None:
        for member in collectives.capture(scenario, self.call, self.form):
            member.launch()


WAYS = [
    *(Way(Call(200, algorithm)) for algorithm in ALGORITHMS),
    *(Way(call_of(name, "one_shot", 130)) for name in ("reduce_scatter", "all_to_all", "gather")),
    Way(call_of("broadcast", "ring", 330)),
    *(Way(Call(4, algorithm, protocol="packet")) for algorithm in PACKET_ALGORITHMS),
    Way(call_of("all_gather", "one_shot", 4, protocol="packet")),
    *(Way(call_of(name, "auto", 200), SHARED) for name in ("all_reduce", "all_to_all")),
    *(Way(call_of(name, "nvls", 100)) for name in SWITCHED),
    Way(Call(100, "nvls"), SHARED),
]

every_way = pytest.mark.parametrize("way", WAYS, ids=str)


@every_way
@pytest.mark.parametrize("kind", ["peer_lost", "timeout"])
def test_a_rank_dies_or_stalls_after_each_of_its_stores(builds, way, kind):
    driver = builds.driver(warp=4)
    whole = way.scenario(driver, 0, blocks=1)
    way.launch(whole)
    stores = whole.run().stores
    assert min(stores) > FIRST_STORES
    for count in [0, 1, 7, *range(FIRST_STORES - 1, max(stores) + 1)]:
        # The ranks take turns, among those that store so often.
        victims = [rank for rank in range(RANKS) if stores[rank] >= count]
        victim = victims[(count + (kind == "timeout")) % len(victims)]
        others = [rank for rank in range(RANKS) if rank != victim]
        scenario = way.scenario(driver, count, blocks=1)
        if kind == "timeout":
            scenario.timeouts_ns = [TIMEOUT_NS] * RANKS
        # Otherwise the victim could make both calls before anyone counts its stores.
        scenario.act(victim, "sleep", SECOND // 10_000)
        for _ in range(2):
            way.launch(scenario)
        scenario.act(scenario.outside, "await_stores", victim, count)
        scenario.act(scenario.outside, "halt", victim)
        for rank in others if kind == "peer_lost" else []:
            scenario.act(scenario.outside, "tell_gone", rank, victim)
        assert scenario.run(may_fail=True).blame(others) == [(kind, {victim})] * 2, count


@every_way
def test_a_rank_that_leaves_after_its_last_call_fails_no_one(builds, way):
    for seed in range(4):
        scenario = way.scenario(builds.driver(warp=4), seed)
        collectives.make(scenario, way.call, way.form)
        for rank in range(RANKS):
            for peer in set(range(RANKS)) - {rank}:
                scenario.act(rank, "tell_gone", peer, rank)
        assert not any(scenario.run().faults)


@every_way
def test_records_and_the_shown_wait_name_the_late_rank(driver, way):
    # The last two records wrap round.
    before, late_ns = 2**32 - 2, 3 * TIMEOUT_NS
    scenario = way.scenario(driver, 1, calls_before=before, steps_before=before)
    graph = collectives.capture(scenario, way.call, way.form)
    for turn in range(3):
        if turn == 1:
            scenario.act(1, "sleep", late_ns)
        collectives.replay(scenario, graph)
    for rank, trace in enumerate(scenario.run().traces):
        records = sorted(trace["records"], key=lambda record: record["number"])
        assert [record["number"] - before for record in records] == [1, 2, 3]
        assert [Call(**record["call"]) for record in records] == [way.call] * 3
        waits = [record["met_ns"] - record["started_ns"] for record in records]
        assert min(waits) >= 0
        assert [wait > 0.9 * late_ns for wait in waits] == [False, rank != 1, False]

        wait = trace["wait"]
        assert (wait is None) == (rank == 1)
        if wait:
            shown = wait["sequence"], ranks_in(wait["ranks"]), wait["for_headers"]
            assert shown == (before + 2, {1}, 1) and Call(**wait["call"]) == way.call
            assert TIMEOUT_NS // 2 <= wait["waited_ns"] <= late_ns * 1.1


@every_way
def test_a_wait_in_the_middle_of_a_call_is_shown_too(builds, way):
    # Rank 0 is the root, and so may only receive.
    victim = int(way.call.collective == "gather")

    def shown(stores: int) -> list[tuple]:
        scenario = way.scenario(builds.driver(warp=4), 0, blocks=1)
        scenario.act(victim, "sleep", SECOND // 1000)
        scenario.act(scenario.outside, "await_stores", victim, stores)
        scenario.act(scenario.outside, "pause", victim, SECOND)
        collectives.make(scenario, replace(way.call, count=8 * way.call.count), way.form)
        waits = [trace["wait"] for trace in scenario.run().traces if trace["wait"]]
        return [(ranks_in(wait["ranks"]), wait["for_headers"]) for wait in waits]

    # Packets leave beside the headers, so it takes more stores until those are out.
    assert any(({victim}, 0) in shown(stores) for stores in range(FIRST_STORES, 80, 2))
