"""The native tables, for tests to be parametrised by. test_results.py checks them."""

import re
from pathlib import Path

import torch

REPOSITORY = Path(__file__).resolve().parents[2]


def _read_algorithms() -> dict[str, bool]:
    directory = REPOSITORY / "csrc/algorithms"
    headers = "".join(path.read_text() for path in directory.glob("*.h"))
    rows = re.search(r"using Algorithms =\s+AlgorithmTable<(.*?)>", headers, re.DOTALL)[1]
    pattern = r'struct {} {{.*?kName = "(\w+)".*?kPartials = Partials::(\w+)'
    found = (re.search(pattern.format(row), headers, re.DOTALL) for row in re.findall(r"\w+", rows))
    return {match[1]: match[2] == "kNone" for match in found}


ROUNDS_ONCE = _read_algorithms()
ALGORITHMS = list(ROUNDS_ONCE)
ALGORITHMS_OF = {
    "all_reduce": ALGORITHMS,
    "barrier": ALGORITHMS,
    "broadcast": ["one_shot", "ring"],
    "reduce": ["one_shot", "two_shot", "ring"],
    "reduce_scatter": ["one_shot"],
    "all_gather": ["one_shot"],
    "gather": ["one_shot"],
    "scatter": ["one_shot"],
    "all_to_all": ["one_shot"],
}
COLLECTIVES = list(ALGORITHMS_OF)
PACKET_ALGORITHMS = [algorithm for algorithm in ALGORITHMS if algorithm != "halving_doubling"]
SWITCHED = ["all_reduce", "reduce_scatter", "all_gather"]
# The three sums share one for their common calls, and one for the others. The remaining reductions
# share one, and two only copy.
SLOT_KERNELS = 5
OPS = ["SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "PREMUL_SUM"]

FLOATS = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
COMPLEX_PARTS = {"complex128": "float64", "complex64": "float32", "complex32": "float16"}
INTEGERS = ["int64", "int32", "int16", "int8", "uint8"]
DTYPES = [*FLOATS, *COMPLEX_PARTS, *INTEGERS, "bool"]


def ops_for(dtype: str) -> list[str]:
    if dtype in COMPLEX_PARTS:
        return ["SUM", "AVG", "PREMUL_SUM"]
    if dtype in FLOATS:
        return ["SUM", "AVG", "PRODUCT", "MIN", "MAX", "PREMUL_SUM"]
    return [op for op in OPS if op != "PREMUL_SUM" and (op, dtype) != ("AVG", "bool")]


def scalar_of(dtype: str) -> torch.dtype:
    """Tests hold a complex tensor as twice as many floats, since it is only ever summed."""
    return getattr(torch, COMPLEX_PARTS.get(dtype, dtype))


def bytes_of(dtype: str) -> int:
    return getattr(torch, dtype).itemsize
