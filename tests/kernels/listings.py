"""Reads each kernel's instructions out of a binary."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from tests.kernels.toolkit import cuobjdump

# Its address, predicate, opcode and operands.
_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/ +(@!?\w+ +)?([A-Z][\w.]*) *([^;]*);")


class Opcodes(Counter):
    def matching(self, pattern: str) -> int:
        return sum(count for opcode, count in self.items() if re.fullmatch(pattern, opcode))


@dataclass
class Ptx:
    name: str
    body: Opcodes
    callees: dict[str, Opcodes]  # all that are not inlined
    target: int  # 90 for compute_90
    module: str = field(repr=False)  # the text of its file

    @property
    def whole(self) -> Opcodes:
        return Opcodes(sum(self.callees.values(), self.body))


@dataclass
class Sass:
    whole: Opcodes
    resources: dict[str, int]
    before_the_wait: Opcodes  # all that a thread can reach before it waits for earlier kernels


def read_ptx(binary: Path) -> dict[str, Ptx]:
    """By mangled name. A barrier's number is made part of its opcode."""
    kernels = {}
    for module in re.findall(
        r"^\.version .*?(?=^Fatbin |\Z)", cuobjdump("-ptx", binary), re.M | re.S
    ):
        whole, target = module, int(re.search(r"\.target sm_(\d+)", module)[1])
        module = re.sub(r"//.*|\.loc\s.*", "", module)  # -lineinfo adds the .loc lines
        module = re.sub(r"\bbarrier\.red\.or\.pred \w+, (\d+),", r"barrier.\1 ", module)
        functions = {}
        for text in re.split(r"^(?=(?:\.visible |\.weak )?\.(?:entry|func))", module, flags=re.M)[
            1:
        ]:
            functions[re.search(r"_Z\w+", text)[0]] = text  # a definition follows its declaration
        for name, text in functions.items():
            if ".entry" in text:
                callees = {
                    callee: _ptx_opcodes(functions[callee]) for callee in _reach(name, functions)
                }
                kernels[name] = Ptx(name, _ptx_opcodes(text), callees, target, whole)
    return kernels


def read_sass(binary: Path, architecture: int) -> dict[str, Sass]:
    only = ("-arch", f"sm_{architecture}")
    usage = dict(re.findall(r"Function (\w+):\s+(.*)", cuobjdump("-res-usage", *only, binary)))
    kernels = {}
    for text in cuobjdump("-sass", *only, binary).split("Function : ")[1:]:
        name = text.split(maxsplit=1)[0]
        code = _INSTRUCTION.findall(text)
        resources = {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", usage[name])}
        kernels[name] = Sass(Opcodes(each[2] for each in code), resources, _before_the_wait(code))
    return kernels


def _before_the_wait(code: list[tuple[str, ...]]) -> Opcodes:
    """Follows every branch from the kernel's entry, and stops at ACQBULK, which is the wait."""
    places = {int(each[0], 16): place for place, each in enumerate(code)}
    reached, left = set(), [0]
    while left:
        place = left.pop()
        if place in reached or place == len(code):
            continue
        _, predicate, opcode, operands = code[place]
        if opcode == "ACQBULK" and not predicate:
            continue
        reached.add(place)
        if opcode.startswith("BRA"):
            left.append(places[int(operands.split()[-1], 16)])
        if predicate or opcode not in ("BRA", "EXIT") or "," in operands:
            left.append(place + 1)
    return Opcodes(code[place][2] for place in reached)


def _ptx_opcodes(text: str) -> Opcodes:
    return Opcodes(re.findall(r"(?<=[;{}:])\s*(?:@!?%?\w+\s+)?([a-z][\w.]*(?:::[\w.]+)*)", text))


def _reach(name: str, functions: dict[str, str]) -> set[str]:
    called = set(re.findall(r"\bcall[^;]*?(_Z\w+)", functions[name]))
    return called.union(*(_reach(callee, functions) for callee in called))
