"""Describes what each rank does, has a driver run it, and checks what came of it."""

import dataclasses
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from tests.emulator import reference, tables
from tests.emulator.builds import Driver

FOREVER = 2**64 - 1
# Times are virtual. This is far longer than any call takes.
SECOND = 10**9
TIMEOUT_NS = SECOND // 10
# Between two buffers of a heap lie their guards, and room to misalign them.
_HEAP_GAP = 768


@dataclass(frozen=True)
class Call:
    count: int
    algorithm: str = "auto"
    dtype: str = "float32"
    op: str = "SUM"
    max_sms: int = 0
    collective: str = "all_reduce"
    root: int = 0
    protocol: str = field(default="slot", compare=False)  # a hint, which no header holds


class Piece(NamedTuple):
    buffer: int
    offset: int
    bytes: int


# A call's input or output. A list has a piece for each rank.
Side = Piece | list[Piece] | None


@dataclass
class Part:
    """One rank's part in one call. Buffers are known by their numbers."""

    rank: int
    call: Call
    number: int  # of its kernel arguments
    values: torch.Tensor
    factor: float
    input: int
    output: int
    factor_buffer: int | None


@dataclass(frozen=True)
class Fault:
    kind: str
    sequence: int
    ranks: set[int]
    calls: list[Call]


@dataclass
class Outcome:
    before: list[bytes]
    after: list[bytes]
    faults: list[Fault | None]
    plans: list[dict]
    finish_order: list[int]  # the rank of each grid
    traces: list[dict]  # what the calls have left in each rank's memory; see driver/output.cpp
    stores: list[int]  # of flags and packets, by each rank
    bulk_bytes: list[int]  # stored by each rank's bulk copies
    multicasts: list[int]  # each rank's accesses through the switch

    def is_exact(self, number: int) -> bool:
        """Whether that call must combine in rank order and round once."""
        return tables.ROUNDS_ONCE.get(self.plans[number]["algorithm"], False)

    def verdicts(self) -> list[tuple | None]:
        return [fault and (fault.kind, fault.sequence, fault.ranks) for fault in self.faults]

    def blame(self, ranks: Iterable[int]) -> list[tuple | None]:
        return [(fault := self.faults[rank]) and (fault.kind, fault.ranks) for rank in ranks]

    def planned(self, key: str) -> set:
        return {plan[key] for plan in self.plans}

    def traced(self, key: str) -> set:
        return {trace[key] for trace in self.traces}

    def result(self, part: Part) -> torch.Tensor:
        return reference.from_bytes(self.after[part.output], part.values.dtype)

    def is_untouched(self, part: Part) -> bool:
        return all(self.before[at] == self.after[at] for at in (part.input, part.output))

    def assert_reduced(self, parts: list[Part]) -> None:
        first = parts[0]
        exact = self.is_exact(first.number)
        inputs, factors = [part.values for part in parts], [part.factor for part in parts]
        try:
            reference.assert_reduced(self.result(first), inputs, first.call.op, factors, exact)
            for part in parts:
                if self.after[part.output] != self.after[first.output]:
                    raise AssertionError(f"wrong result: rank {part.rank} differs from rank 0")
                if part.input != part.output and self.after[part.input] != self.before[part.input]:
                    raise AssertionError(f"rank {part.rank}'s input has changed")
        except AssertionError as error:
            raise AssertionError(f"{error}, in {first.call}") from None


class Scenario:
    """The defaults make a few kilobytes go round every slot of every block several times."""

    def __init__(
        self,
        driver: Driver,
        ranks: int,
        seed: int = 0,
        *,
        blocks: int = 2,
        threads: int | None = None,
        slot_bytes: int = 256,
        bytes_per_block: int = 1024,
        chunk_bytes_hint: int = 0,
        calls_before: int = 0,
        steps_before: int = 0,
        packet_link_bytes: int = 0,
        piece_bytes: int = 0,  # of the staging for the switch, without which there is none
        switch_reaches_heaps: bool = True,
        has_words: bool = True,
        os_threads: bool = False,
    ) -> None:
        self.ranks = ranks
        self.outside = ranks  # a host that is no rank's
        self.timeouts_ns = [FOREVER] * ranks
        self.random = np.random.default_rng([seed, ranks])
        self.checks: list[Callable[[Outcome], None]] = []  # further ones for run() to make
        self._driver = driver
        self._lines: list[str] = []
        self._buffers: list[bytes] = []
        self._heap_ends = [_HEAP_GAP] * ranks
        self._calls = 0
        self._expected: list[list[Part]] = []
        threads = threads or driver.warp * (2 + seed % 2)
        shape = (ranks, blocks, threads, slot_bytes, bytes_per_block, chunk_bytes_hint)
        ages = (calls_before, steps_before)
        switch = (4 * blocks * ranks * piece_bytes, int(switch_reaches_heaps), int(has_words))
        self._add("group", seed, int(os_threads), *shape, *ages, packet_link_bytes, *switch)

    def all_reduce(
        self,
        call: Call,
        inputs: Sequence[torch.Tensor] | None = None,
        misalignments: Sequence[int] | None = None,
        **options: object,
    ) -> list[Part]:
        """Has every rank make the call, and run() check the result."""
        parts = [
            self.launch(
                rank,
                call,
                values=inputs and inputs[rank],
                misalignment=misalignments[rank] if misalignments else 0,
                **options,
            )
            for rank in range(self.ranks)
        ]
        self._expected.append(parts)
        return parts

    def launch(self, rank: int, call: Call, **options: object) -> Part:
        part = self.capture(rank, call, **options)
        self.act(rank, "launch", part.number)
        return part

    def capture(
        self,
        rank: int,
        call: Call,
        values: torch.Tensor | None = None,
        misalignment: int = 0,
        output_misalignment: int | None = None,  # for a call that is not in place
        factor_in_memory: bool = False,
    ) -> Part:
        """Makes a call's kernel arguments, and launches nothing."""
        if values is None:
            values = reference.draw_input(self.random, call.dtype, call.op, call.count)
        data = reference.to_bytes(values)
        source = output = self.buffer(rank, data, misalignment)
        if output_misalignment is not None:
            output = self.buffer(rank, self.random.bytes(len(data)), output_misalignment)
        factor = self.draw_factor(call)
        held = self.buffer(rank, struct.pack("d", factor)) if factor_in_memory else None
        sides = Piece(source, 0, len(data)), Piece(output, 0, len(data))
        number = self.arguments(rank, call, *sides, factor, held)
        return Part(rank, call, number, values, factor, source, output, held)

    def arguments(
        self,
        rank: int,
        call: Call,
        input: Side,
        output: Side,
        factor: float,
        factor_buffer: int | None = None,
    ) -> int:
        """Returns the number by which to launch them."""
        self._add(
            "call",
            rank,
            tables.COLLECTIVES.index(call.collective),
            tables.DTYPES.index(call.dtype),
            tables.OPS.index(call.op),
            ["auto", *tables.ALGORITHMS, "nvls"].index(call.algorithm) - 1,
            call.max_sms,
            call.count,
            call.root,
            *((factor, -1) if factor_buffer is None else (1, factor_buffer)),
            self.timeouts_ns[rank],
            call.protocol,
            *_words_of(input),
            *_words_of(output),
        )
        self._calls += 1
        return self._calls - 1

    def fuse(
        self, compression: int, fusion: int, shape: int, eps: float, pieces: list[Piece]
    ) -> None:
        """Adds to the last arguments what CallSpec has for a compressed or fused call."""
        self._add("fused", compression, fusion, shape, eps, *_words_of(pieces))

    def replay(self, graph: list[Part]) -> None:
        """Launches captured arguments on new values, and has run() check the result."""
        self._expected.append([self._replay(part) for part in graph])

    def act(self, host: int, verb: str, first: int, second: int = 0) -> None:
        """Adds one of the actions of driver/main.cpp to what a host does."""
        self._add("host", host, verb, first, second)

    def run(self, may_fail: bool = False) -> Outcome:
        """Raises AssertionError for anything but right results and, with `may_fail`, faults."""
        printed, after = self._driver.run("\n".join(self._lines), self._buffers)
        where = f"({self._driver.name}: {self._lines[0]})"
        if printed["report"]:
            raise AssertionError(f"{printed['report']}\n{where}")
        faults = [fault and _read_fault(**fault) for fault in printed["faults"]]
        keys = ("plans", "finish_order", "traces", "stores", "bulk_bytes", "multicasts")
        outcome = Outcome(self._buffers, after, faults, *(printed[key] for key in keys))
        try:
            if any(faults) and not may_fail:
                raise AssertionError(f"a call failed: {faults}")
            if not may_fail and any(outcome.traced("holds_packets")):
                raise AssertionError("a packet was left behind")
            for parts in self._expected:
                outcome.assert_reduced(parts)
            for check in self.checks:
                check(outcome)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{where}") from None
        return outcome

    def _replay(self, part: Part) -> Part:
        rank, call = part.rank, part.call
        values = reference.draw_input(self.random, call.dtype, call.op, call.count)
        kept = self.buffer(rank, reference.to_bytes(values))
        self.act(rank, "copy", kept, part.input)
        factor = part.factor
        if part.factor_buffer is not None:
            factor = self.draw_factor(call)
            self.act(rank, "copy", self.buffer(rank, struct.pack("d", factor)), part.factor_buffer)
        self.act(rank, "launch", part.number)
        self.act(rank, "copy", part.output, kept)
        return dataclasses.replace(part, values=values, factor=factor, input=kept, output=kept)

    def draw_factor(self, call: Call) -> float:
        if call.op != "PREMUL_SUM":
            return 1.0
        return float(self.random.uniform(0.5, 2) * self.random.choice([-1, 1]))

    def buffer(self, rank: int, data: bytes, misalignment: int = 0, shared: bool = False) -> int:
        """With `shared` it lies in the rank's heap."""
        self._add("buffer", rank, len(data), misalignment, self._heap_ends[rank] if shared else -1)
        if shared:
            self._heap_ends[rank] += -(-len(data) // 256) * 256 + _HEAP_GAP
        self._buffers.append(data)
        return len(self._buffers) - 1

    def wire(
        self,
        rings: Iterable[Sequence[int]] = (),
        trees: Iterable[Sequence[int]] = (),
        order: Sequence[int] = (),
        detours: Iterable[tuple[int, int]] = (),
    ) -> None:
        """As in csrc/cuda/group.h."""
        rows = {"ring": rings, "tree": trees, "order": [order] if order else [], "detour": detours}
        for item, of_item in rows.items():
            for row in of_item:
                self._add(item, *row)

    def level_heaps(self) -> None:
        """Ranks that go on to make the same buffers then have them at the same places."""
        self._heap_ends = [max(self._heap_ends)] * self.ranks

    def _add(self, *words: object) -> None:
        self._lines.append(" ".join(map(str, words)))


def _words_of(side: Side) -> list[int]:
    pieces = side if isinstance(side, list) else [side] if side else []
    return [int(isinstance(side, list)), len(pieces), *(word for piece in pieces for word in piece)]


def ranks_in(bits: int) -> set[int]:
    return {rank for rank in range(bits.bit_length()) if bits >> rank & 1}


def _read_fault(kind: str, sequence: int, ranks: int, calls: list[dict]) -> Fault:
    return Fault(kind, sequence, ranks_in(ranks), [Call(**call) for call in calls])
