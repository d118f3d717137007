"""A kernel that lets the next one start at once, and writes its tensor only 20 ms later."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, globaltimer


@triton.jit
def late_fill(data, count, value):
    gdc_launch_dependents()
    until = globaltimer() + 20_000_000
    while globaltimer() < until:
        pass
    for start in range(0, count, 1024):
        places = start + tl.arange(0, 1024)
        tl.store(data + places, value, mask=places < count)


def fill_late(tensor, value):
    late_fill[(1,)](tensor, tensor.numel(), value)
