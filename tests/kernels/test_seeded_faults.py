"""Each rule on instructions is broken by the bug that it is for, and no other rule is."""

from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from tests.emulator import seeded_faults as faults
from tests.kernels import listings, rules, toolkit

# The smallest kernel of each protocol, since nvcc takes seconds for each.
ONE_KERNEL = """
#include "cuda/device/bulk_mover.h"
#include "cuda/device/norm_epilogue.h"
#include "cuda/device/packet_channel.h"
#include "cuda/device/slot_kernel.h"
#include "cuda/device/switch_rounds.h"
#include "cuda/device/word_kernel.h"
using namespace pc;
using namespace pc::gpu;
using Smallest = Program<OneShot, Pattern::kAllReduce>;
auto kernel() {{ return &{}; }}
"""
KERNELS = {
    "slots": "slot_kernel<Smallest, BlockMover<Float32Sum>>",
    "bulk": "slot_kernel<Program<OneShot, Pattern::kBroadcast>, BulkMover>",
    "packets": "kernel_of_packets<Smallest, Float32Sum>",
    "norm": "word_kernel<Collective::kAllReduce, OneShot, 2, Float32Sum, WordNormArgs, "
    "NormEpilogue<Float32Sum>>",
    "words": "word_kernel<Collective::kAllReduce, OneShot, 2, Float32Sum, WordArgs>",
    "nvls": "switch_kernel<BFloat16Sum>",
}
SCOPE = {"flags have system scope"}
PACKS = {"data moves in packs"}
WORD = {"a packet is one strong word"}
READ_ONLY = {"no load is read-only"}

# What each breaks in the PTX, and in the SASS.
BROKEN = {
    faults.NO_FAULT: (set(), set()),
    faults.RELAXED_STORE: ({"each step releases"}, set()),
    faults.RELAXED_LOAD: ({"each step acquires"}, set()),
    faults.GPU_SCOPE_STORE: (SCOPE, SCOPE | {"a release has its fence"}),
    faults.GPU_SCOPE_LOAD: (SCOPE, SCOPE),
    faults.NARROW_PACK_LOAD: (PACKS, PACKS),
    faults.CACHED_PACK_LOAD: (READ_ONLY | PACKS, READ_ONLY | PACKS),
    faults.TRAP_ON_FAILURE: ({"nothing traps"}, {"nothing traps"}),
    faults.TOO_FEW_REGISTERS: (set(), {"nothing spills"}),
    faults.BULK_STORES_NOT_AWAITED: ({"bulk copies are fenced and awaited"}, set()),
    faults.COUNTER_READ_BEFORE_THE_WAIT: (set(), {rules.WAITS_FIRST}),
    faults.ONLY_ONE_THREAD_WAITS: (set(), {rules.WAITS_FIRST}),
    faults.WORD_RELEASED: ({"only a failure is ordered"}, set()),
    faults.WORD_LOADED_BEFORE_THE_WAIT: (set(), {rules.WAITS_FIRST}),
    faults.WEAK_PACKET_LOAD: (WORD | PACKS, set()),
    faults.SPLIT_PACKET_STORE: (WORD, set()),
    faults.SWITCH_FLAG_RELAXED: ({"each step releases"}, set()),
    faults.NO_ALIAS_FENCE: ({"each signal fences the aliases"}, set()),
    faults.ROW_COUNT_RELAXED: (SCOPE | {"a row's count is ordered"}, SCOPE),
    faults.MESSAGES_NOT_FENCED: ({"a fence parts a link's messages"}, set()),
    faults.NARROW_ACCUMULATOR: ({"the switch adds in float32"}, set()),
}


def broken_by(fault: faults.SeededFault, root) -> tuple[set[str], set[str]]:
    source = faults.copy_sources(root) / "one_kernel.cu"
    if fault.protocol == "messages":
        source = root / "csrc/cuda/device/messages.cu"
    else:
        source.write_text(ONE_KERNEL.format(KERNELS[fault.protocol]))
    architecture = 90 if fault.protocol in ("nvls", "words", "bulk") else 80
    with fault.applied(root):
        binary = toolkit.compile_kernels(source, root, [architecture], root / "one_kernel.fatbin")
    sass = listings.read_sass(binary, architecture)
    in_ptx, in_sass = set(), set()
    for name, ptx in listings.read_ptx(binary).items():
        in_ptx |= rules.broken_in_ptx(name, ptx)
        in_sass |= rules.broken_in_sass(sass[name], ptx, architecture)
    assert sass
    return in_ptx, in_sass


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory) -> dict[faults.SeededFault, Future]:
    with ThreadPoolExecutor(2) as pool:
        return {
            fault: pool.submit(broken_by, fault, tmp_path_factory.mktemp(fault.name))
            for fault in BROKEN
        }


@pytest.mark.parametrize("fault", BROKEN, ids=lambda fault: fault.name)
def test_a_fault_breaks_its_rule(verdicts, fault):
    assert verdicts[fault].result() == BROKEN[fault]
