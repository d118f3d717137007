"""The walker of benchmarks/kernel_cost.py, on kernels whose counts and results are known."""

import random
import struct
from types import SimpleNamespace

import pytest
import torch

from benchmarks.machine_code import walk
from benchmarks.machine_code.kernels import read_kernels
from benchmarks.machine_code.tools import CannotCount, output_of
from tests.emulator.tables import REPOSITORY
from tests.kernels import toolkit

KINDS = ["state", "headers", "counters", "packets", "data", "peer", "host"]
AT = {kind: (index + 1) << 32 for index, kind in enumerate(KINDS)}
REGIONS = [walk.Region(kind, address, 1 << 20) for kind, address in AT.items()]


@pytest.fixture
def by_hand(tmp_path):
    """Makes a launch of instructions, with `@@name` for a label and R2 for a region's address."""

    def launch(text, threads=32, blocks=1, region="state"):
        lines, labels = [], {}
        for line in f"LDC.64 R2, c[0x0][0x210]; {text}".replace("\n", ";").split(";"):
            if line.strip().endswith(":"):
                labels["@@" + line.strip()[:-1]] = hex(16 * len(lines))
            elif line.strip():
                lines.append(line.split())
        listing = tmp_path / f"listing {len(list(tmp_path.iterdir()))}"
        listing.write_text("\n".join(" ".join(labels.get(w, w) for w in line) for line in lines))
        kernel = SimpleNamespace(listing=listing)
        return walk.Launch(kernel, blocks, threads, struct.pack("Q", AT[region]), REGIONS)

    return launch


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    toolkit.cuobjdump("--version")
    cubin = tmp_path_factory.mktemp("walked") / "walked.cubin"
    source = REPOSITORY / "tests/kernels/walked.cu"
    output_of(toolkit.find_nvcc(), "-arch=sm_90", "-cubin", "--fmad=false", "-o", cubin, source)
    return read_kernels(cubin)


def results_of(kernel, parameters, words, threads=1, blocks=1):
    launch = walk.Launch(
        kernel, blocks, threads, struct.pack("Q", AT["state"]) + parameters, REGIONS
    )
    peeks = [f"peek {AT['state'] + 8 * word}" for word in range(words)]
    return [word for (word,) in walk.ask(launch, [], f"walk {walk.ALL_BLOCKS}", *peeks)[blocks:]]


def test_a_loop_counts_each_round_and_what_a_predicate_turns_off(by_hand):
    launch = by_hand("""
        MOV R0, RZ
        again:
        VIADD R0, R0, 0x1
        ISETP.GE.AND P0, PT, R0, 0x3e8, PT
        @P0 MEMBAR.SC.SYS
        @!P0 BRA @@again
        EXIT""")
    assert walk.count(launch) == [walk.Counts(0, 0, 2 + 1000 * 4 + 1, 0, 1, 0)]
    assert walk.trace(launch, [], 0, 5)[2:7] == [[2, 1], [3, 1], [4, 0], [5, 1], [2, 1]]


def test_the_longest_thread_counts_and_not_the_sum_of_a_warps_paths(by_hand):
    launch = by_hand(
        """
        S2R R0, SR_TID.X
        S2R R1, SR_CTAID.X
        IMAD R0, R1, 0x40, R0
        ISETP.EQ.AND P0, PT, R0, 0x65, PT
        BSSY B0, @@after
        @P0 BRA @@longer
        NOP; BRA @@join
        longer:
        NOP; NOP; NOP; NOP
        join:
        BSYNC B0
        after:
        BRA.DIV 0xffffffff, @@longer
        EXIT""",
        threads=64,
        blocks=2,
    )
    assert [counts[:3] for counts in walk.count(launch)] == [(0, 0, 12), (1, 37, 14)]


HANDS_OVER = """
    S2R R0, SR_TID.X
    ISETP.GE.AND P0, PT, R0, 0x20, PT
    {clear}
    @P0 BRA @@writer
    {wait}
    LDS R4, [RZ+0x400]
    again:
    VIADD R4, R4, 0xffffffff
    ISETP.NE.AND P1, PT, R4, RZ, PT
    @P1 BRA @@again
    EXIT
    writer:
    MOV R4, 0xa
    STS [RZ+0x400], R4
    {signal}
    EXIT"""


def test_a_warp_finds_what_another_wrote_before_their_barrier(by_hand):
    text = HANDS_OVER.format(clear="", wait="BAR.SYNC 0x1, 0x40", signal="BAR.ARV 0x1, 0x40")
    assert walk.count(by_hand(text, threads=64)) == [walk.Counts(0, 0, 6 + 10 * 3 + 1, 1, 0, 0)]


def test_a_poll_for_another_warp_counts_once(by_hand):
    poll = "poll:; LDS R4, [RZ+0x400]; ISETP.EQ.AND P1, PT, R4, RZ, PT; @P1 BRA @@poll"
    launch = by_hand(
        HANDS_OVER.format(clear="STS [RZ+0x400], RZ", wait=poll, signal=""), threads=64
    )
    assert walk.count(launch)[0].instructions == 9 + 10 * 3 + 1
    assert len(walk.trace(launch, [], 0, 0)) == 9 + 10 * 3 + 1


AWAITS_A_WORD = """
    poll:
    LDG.E.64.STRONG.SYS R4, desc[UR4][R2.64]
    LOP3.LUT P0, RZ, R5, 0x1, RZ, 0xc0, !PT
    @!P0 BRA @@poll
    EXIT"""


@pytest.mark.parametrize("region", ["counters", "packets"])
def test_a_poll_for_a_peer_succeeds_at_once(by_hand, region):
    assert walk.count(by_hand(AWAITS_A_WORD, region=region))[0].instructions == 5


def test_a_header_is_what_a_peer_has_sent(by_hand):
    waits = by_hand(AWAITS_A_WORD, region="headers")
    sends = by_hand("MOV R5, 0x1; STG.E.64 desc[UR4][R2.64], R4; EXIT", region="headers")
    assert walk.count(waits, [sends])[0].instructions == 5
    with pytest.raises(CannotCount, match="waits for ever"):
        walk.count(waits)


@pytest.mark.parametrize(
    ("text", "region", "error"),
    [
        ("FROB R0, R1", "state", "unknown instruction, at 0x10 FROB R0, R1"),
        ("IADD3.SAT R0, R1, R2, RZ", "state", "unknown instruction: modifier SAT"),
        ("MOV R0, R1, 0x3", "state", "unknown instruction: operand 0x3"),
        ("MOV R0, R1.H1", "state", "unknown instruction: suffix H1"),
        ("S2R R0, SR_VIRTUALSMID", "state", "unknown instruction"),
        ("LDS R0, [RZ]; ISETP.NE.AND P0, PT, R0, RZ, PT; @P0 EXIT", "state", "nothing has written"),
        ("LDC R0, c[0x0][0x300]; LDS R0, [R0]", "state", "the address depends on memory"),
        ("LDG.E R0, desc[UR4][R4.64]", "state", "nothing lies at 0x0"),
        ("LDG.E.64 R0, desc[UR4][R2.64+0x4]", "data", "misaligned"),
        ("LDG.E R0, desc[UR4][R2.64]", "peer", "a load from a peer's workspace"),
        ("STG.E desc[UR4][R2.64], RZ", "host", "as after a failure"),
        ("BAR.SYNC 0x0, 0x40", "state", "waits for ever"),
    ],
)
def test_nothing_is_guessed(by_hand, text, region, error):
    with pytest.raises(CannotCount, match=error):
        walk.count(by_hand(f"{text}; EXIT", region=region))


def integer_results(a, b):
    def signed(value, bits=64):
        return value - (value >> bits - 1 << bits)

    def divide(n, d):
        return abs(n) // abs(d) * (1 if (n < 0) == (d < 0) else -1)

    x, y = a % 2**32, b % 2**32
    sa, sb, sx, sy = signed(a), signed(b), signed(x, 32), signed(y, 32)
    both = struct.pack("II", x, y)
    results = [a + b, a - b, a * b, a * b >> 64, a // b, a % b, divide(sa, sb), x // y]
    results += [sx - divide(sx, sy) * sy, a << (y & 63), a >> (y & 63), sa >> (y & 63)]
    results += [(a << 4) + b, min(sa, sb), max(x, y), (a < b) | (sa <= sb) << 1 | (sx > sy) << 2]
    results += [(a & ~b) ^ (b >> 7)]
    results += [a.bit_count() | (64 - b.bit_length()) << 8 | (a & -a).bit_length() << 16]
    results += [int.from_bytes(bytes(both[index] for index in (0, 5, 2, 7)), "little")]
    return [result % 2**64 for result in results]


def test_integers_come_out_as_in_python(compiled):
    chance = random.Random(0)
    pairs = [(2**64 - 40, 2**64 - 3), (2**32 - 16, 3), (0, 1), (2**63 - 7, 2**63 + 1)]
    pairs += [(chance.getrandbits(64), chance.getrandbits(bits) | 1) for bits in range(4, 65, 5)]
    for a, b in pairs:
        wanted = [word for thread in range(32) for word in integer_results(a + thread, b)]
        found = results_of(compiled["arithmetic"], struct.pack("QQ", a, b), len(wanted), 32)
        assert found == wanted, (a, b)


@pytest.mark.parametrize("numbers", [(1.7, -0.3), (-4e-6, 3.1), (7e4, 1e-3)])
def test_floats_come_out_as_in_torch(compiled, numbers):
    a, b = torch.tensor(numbers)
    wanted = [a + b, a * b, a / b, a.abs().sqrt(), a.double() * b.double(), a if a < b else -b]
    wanted += [a.half(), b.half() + b.half(), b.bfloat16()]
    found = results_of(compiled["floats"], struct.pack("ff", *numbers), len(wanted))
    assert found == [each.float().view(torch.int32).item() % 2**32 for each in wanted]


def test_threads_and_blocks_work_together(compiled):
    assert results_of(compiled["block_sum"], b"", 1, threads=96, blocks=3) == [3 * sum(range(96))]


def test_a_compiled_loop_has_its_barriers_fences_and_reads(compiled):
    kernel = compiled["rounds"]

    def counts(rounds):
        parameters = struct.pack("QQi", AT["state"], AT["host"], rounds)
        return walk.count(walk.Launch(kernel, 1, 64, parameters, REGIONS))[0]

    assert counts(7)[3:] == (14, 7, 7)
    # The loop runs from the target of the one branch that leads back to that branch.
    (length,) = [
        index - int(text.split()[-1], 16) // 16 + 1
        for index, text in enumerate(kernel.instructions)
        if " BRA " in text and int(text.split()[-1], 16) // 16 < index
    ]
    assert counts(1007).instructions - counts(7).instructions == 1000 * length
