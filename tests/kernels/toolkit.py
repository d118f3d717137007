"""Finds CUDA's tools, and compiles kernels as CMakeLists.txt does."""

import os
import re
import shutil
from pathlib import Path

import pytest

from benchmarks.machine_code.tools import MissingTool, output_of


def find_nvcc() -> str:
    """The one that setup.py would use. Skips the test without one."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    named = os.environ.get("CUDACXX") or (home and f"{home}/bin/nvcc")
    nvcc = shutil.which(named or "nvcc") or (not named and shutil.which("/usr/local/cuda/bin/nvcc"))
    return nvcc or pytest.skip("nvcc was not found")


def cuobjdump(*arguments: object) -> str:
    """Skips the test without cuobjdump, or without the nvdisasm that it runs."""
    try:
        return output_of("cuobjdump", *arguments)
    except MissingTool as missing:
        pytest.skip(str(missing))


def sources_in(variable: str) -> set[str]:
    """The names of the files in one of the build's lists."""
    lists = (Path(__file__).parents[2] / "cmake/sources.cmake").read_text()
    paths = re.search(rf"pc_sources\({variable}\s([^)]*)\)", lists)[1].split()
    return {Path(path).name for path in paths}


def sources_apart_on_120() -> set[str]:
    """Those whose code for sm_120 is made from the PTX of compute_120."""
    return sources_in("PC_WORD_KERNEL_SOURCES") | sources_in("PC_RARE_KERNEL_SOURCES")


def compile_kernels(source: Path, root: Path, architectures: list[int], binary: Path) -> Path:
    """The binary holds SASS for each architecture, and the PTX from which the last was made."""
    shares_ptx = source.name in sources_in("PC_RARE_KERNEL_SOURCES") and min(architectures) < 90
    made_from = {sm: 80 if sm < 90 or shares_ptx else 90 for sm in architectures}
    if 120 in made_from and source.name in sources_apart_on_120():
        made_from[120] = 120
    ptx = made_from[max(architectures)]
    targets = [f"-gencode=arch=compute_{virtual},code=sm_{sm}" for sm, virtual in made_from.items()]
    targets.append(f"-gencode=arch=compute_{ptx},code=compute_{ptx}")
    flags = ["-std=c++17", "-O3", "-DNDEBUG", "--fmad=false", f"-I{root}/csrc"]
    output_of(find_nvcc(), *flags, *targets, "-fatbin", "-o", binary, source)
    return binary


def knows(architecture: int) -> bool:
    return f"sm_{architecture}" in output_of(find_nvcc(), "--list-gpu-code").split()


def assemble(module: str, kernels: list[str], architecture: int, binary: Path) -> Path:
    """Makes the machine code of some kernels from the text of their PTX, as a build would."""
    source = binary.with_suffix(".ptx")
    source.write_text(module)
    flags = ["--fmad=false", f"-arch=sm_{architecture}"]
    flags += [f"-Xptxas=--entry={kernel}" for kernel in kernels]
    output_of(find_nvcc(), *flags, "-cubin", "-o", binary, source)
    return binary
