"""The kernels of compressed and fused calls."""

import re
from dataclasses import dataclass, replace

import pytest
import torch

from tests import cases as plain
from tests.emulator import fused
from tests.emulator import seeded_faults as faults
from tests.emulator.scenario import TIMEOUT_NS, Call, Scenario
from tests.fused import cases
from tests.fused.cases import MODES, Coalesced, Compressed, Normed

ROOMY = {"blocks": 5, "bytes_per_block": 512, "packet_link_bytes": 2**17}


@pytest.fixture(params=["plain", "tsan"])
def driver(request, builds):
    return builds.fused_driver(tsan=request.param == "tsan")


@pytest.fixture
def quick_driver(builds):
    return builds.fused_driver()


def run_all(driver, ranks, chosen, seed=0, shape=None, detours=(), **options):
    """One after another, with a plain call now and then. ThreadSanitizer gets some of them."""
    scenario = Scenario(driver, ranks, seed, **(shape or {}))
    scenario.wire(detours=detours)
    for index, case in enumerate(chosen[:: 3 if driver.tsan and len(chosen) > 20 else 1]):
        fused.make(scenario, case, **options)
        if index % 8 == 0:
            scenario.all_reduce(Call(300, "two_shot"))
    return scenario.run()


def compressing(chosen):
    return [c for c in chosen if c.mode != "bfloat16" or c.dtype in ("float32", "float64")]


def test_compressed_cases(driver):
    run_all(driver, 3, compressing(cases.compression_cases(largest=3001)))


@pytest.mark.parametrize("ranks", [2, 9])
def test_compressed_tails_on_other_groups(quick_driver, ranks):
    chosen = [
        Compressed(mode, dtype, "AVG", 203, "two_shot", "offset")
        for mode in MODES
        for dtype in ("float32", "float16", "float64")
    ]
    chosen += [replace(case, algorithm="one_shot", scatters=True) for case in chosen[::2]]
    run_all(quick_driver, ranks, compressing(chosen), ranks, {"slot_bytes": 1024})


@dataclass(frozen=True)
class EveryRounding(Compressed):
    """Finite floats of every magnitude, with ties and their neighbours, and -0 from the peer."""

    def input(self, rank, part=0):
        draw = torch.Generator().manual_seed(0)
        shape = (self.count // 32, 32)
        powers = torch.arange(shape[0])[:, None] % 255 - torch.randint(16, shape, generator=draw)
        bits = powers.clamp(min=0) << 23 | torch.randint(128, shape, generator=draw) << 16
        bits = (bits + torch.randint(-1, 2, shape, generator=draw)).clamp(min=0)
        signs = torch.randint(2, shape, generator=draw) * 2 - 1
        return (bits.int().view(torch.float32) * signs * (rank == 0)).view(-1)


def test_finite_values_round_as_the_formats_say(quick_driver):
    chosen = [EveryRounding(mode, count=32 * 1020, algorithm="one_shot") for mode in MODES]
    run_all(quick_driver, 2, chosen, shape={"slot_bytes": 8192})


def test_coalesced_cases(driver):
    """The bindings cut a longer list than a kernel takes."""
    chosen = cases.coalesced_cases(largest=1501)
    if driver.tsan:  # it has only the sums
        chosen = [case for case in chosen if case.dtype in ("float32", "bfloat16")]
        chosen = [case for case in chosen if case.op in ("SUM", "AVG")]
    run_all(driver, 3, [replace(case, counts=case.counts[:512]) for case in chosen])


@pytest.mark.parametrize("seed", range(3))
def test_coalesced_lists_of_any_sizes(quick_driver, seed):
    draw = torch.Generator().manual_seed(seed)
    chosen = []
    for dtype, op in (("float16", "PREMUL_SUM"), ("float32", "SUM"), ("int16", "MIN")):
        for algorithm in plain.algorithms():
            counts = (700 ** torch.rand(9, generator=draw)).int().tolist()
            chosen.append(Coalesced((*counts, 64, 64), dtype, op, algorithm))
    run_all(quick_driver, (2, 4, 7)[seed], chosen, seed, {**ROOMY, "slot_bytes": 256 << seed})


def norm_cases():
    """The longest row has more strips than a warp has lanes, and the most rows fill two batches."""
    chosen = [case for case in cases.norm_cases(most_rows=2) if case.shape != (1, 8192)]
    more = [Normed((1, 4100), "float16", weight_dtype="float32"), Normed((700, 3), "float32")]
    return chosen + more


@pytest.mark.parametrize("protocol", ["slot", "packet"])
def test_norm_cases(driver, protocol):
    options = {"protocol": protocol, "unaligned": protocol == "slot", "launches": 2}
    chosen = [case for case in norm_cases() if case.shape != (7, 1000) or not driver.tsan]
    outcome = run_all(driver, 3, chosen, shape=ROOMY, **options)
    assert outcome.planned("protocol") == {"slot", protocol}


@pytest.mark.parametrize("ranks", [2, 4, 8, 9])
def test_small_norms_on_other_groups(quick_driver, ranks):
    """Blocks have parts of a row, whole rows, or both. Nine ranks are too many for packets."""
    chosen = [
        Normed(shape, algorithm=algorithm, weight_dtype=weight_dtype)
        for shape, weight_dtype in [((1, 520), "float32"), ((4, 128), None), ((23, 41), None)]
        for algorithm in ("one_shot", "two_shot")
    ]
    outcome = run_all(quick_driver, ranks, chosen, ranks, ROOMY, protocol="packet")
    assert ("packet" in outcome.planned("protocol")) == (ranks <= 8)


@pytest.mark.parametrize(("dtype", "width"), [("float32", 1300), ("bfloat16", 333)])
def test_a_row_has_the_same_bits_in_any_batch_and_plan(quick_driver, dtype, width):
    case, rows = Normed((6, width), dtype), []
    for seed, (batch, blocks, warps) in enumerate([(6, 1, 2), (2, 5, 7), (3, 2, 3), (2, 3, 16)]):
        shape = {**ROOMY, "blocks": blocks, "threads": warps * quick_driver.warp}
        scenario = Scenario(quick_driver, 3, seed, **shape)
        found = fused.make(
            scenario,
            replace(case, algorithm=("one_shot", "two_shot")[seed // 2]),
            protocol=("slot", "packet")[seed % 2],
            unaligned=seed == 2,
            first_rows=batch,
        )
        scenario.run()
        rows.append(found[0][: len(found[0]) // batch * 2])
    assert len(set(rows)) == 1


def test_through_host_memory(quick_driver):
    chosen = [Compressed("int8", algorithm="ring"), Coalesced((5, 700, 33)), Normed((3, 300))]
    run_all(quick_driver, 3, chosen, detours=[(0, 2)])


# Each is a call, one that differs from it and has as many bytes, and their options.
PAIRS = [
    (Compressed("int8"), Compressed("float8_e4m3"), {}),
    (Coalesced((400, 600)), Coalesced((600, 400)), {}),
    (Normed((2, 600)), Normed((3, 400)), {"protocol": "slot"}),
    (Normed((2, 600)), Normed((3, 400)), {"protocol": "packet"}),
]


@pytest.mark.parametrize(("case", "other", "options"), PAIRS)
@pytest.mark.parametrize("kind", ["mismatch", "timeout"])
def test_a_failed_call_and_the_next_write_nothing(quick_driver, case, other, options, kind):
    scenario = Scenario(quick_driver, 3, **ROOMY)
    scenario.timeouts_ns = [TIMEOUT_NS] * 3
    made = [case, case, other] if kind == "mismatch" else [case, case]
    for rank, own in enumerate(made):
        for each in (own, case):
            scenario.act(rank, "launch", fused.prepare(each, scenario, rank, **options)[0])
    outcome = scenario.run(may_fail=True)
    assert [fault.kind for fault in outcome.faults[: len(made)]] == [kind] * len(made)
    assert outcome.after == outcome.before


@pytest.mark.parametrize("protocol", ["slot", "packet"])
def test_a_row_is_whole_or_not_normalised_when_a_peer_dies(quick_driver, protocol):
    def run(stores):
        scenario = Scenario(quick_driver, 2, stores or 0, **ROOMY)
        scenario.timeouts_ns = [TIMEOUT_NS] * 2
        case = Normed((1, 512), "float32", "two_shot")
        members = [fused.prepare(case, scenario, rank, protocol, first_rows=1) for rank in (0, 1)]
        for rank, (number, _) in enumerate(members):
            scenario.act(rank, "launch", number)
        if stores:
            scenario.act(scenario.outside, "await_stores", 1, stores)
            scenario.act(scenario.outside, "halt", 1)
        outcome = scenario.run(may_fail=True)
        return outcome, members[0][1](outcome)

    whole, right = run(None)
    untouched = torch.ones(512).numpy().tobytes()
    runs = [run(whole.stores[1] * tenths // 10) for tenths in range(1, 10)]
    assert any(outcome.faults[0] for outcome, _ in runs)
    for outcome, normed in runs:
        assert normed == (untouched if outcome.faults[0] else right)


def failures(driver):
    found = []
    for seed in driver.seeds(3):
        scenario = Scenario(driver, 2, seed, **ROOMY)
        for rows in (2, 3):
            fused.make(scenario, Normed((rows, 200), "float32", "one_shot"), protocol="packet")
        try:
            scenario.run()
        except AssertionError as error:
            found.append(str(error))
    return found


@pytest.mark.parametrize(
    ("fault", "tsan", "symptom"),
    [
        (faults.ROW_COUNT_KEPT, False, "not (close|equal)"),
        (faults.NO_BARRIER_AFTER_SQUARES, True, "data race"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_seeded_fault_in_the_norm_is_caught(builds, fault, tsan, symptom):
    assert failures(builds.fused_driver(tsan)) == []
    found = failures(builds.faulty_driver(fault, tsan))
    assert found and all(re.search(symptom, report) for report in found)
