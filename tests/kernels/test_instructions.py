"""What the emulator cannot see: the scope of each flag, the width of each access, and spills."""

import importlib.util
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.emulator.tables import REPOSITORY, SLOT_KERNELS
from tests.kernels import listings, rules, toolkit

ARCHITECTURES = [80, 90]
# Packets have one for each sum's common calls, one for the others, and one that copies. Messages
# and bulk copies have one each.
KERNELS = SLOT_KERNELS + 5 + 2
# One compresses, three coalesce, and the norm has one for slots and one for each sum of packets.
FUSED_KERNELS = 1 + 3 + 1 + 3
# The switch has one for each sum, and one that copies.
HOPPER_KERNELS = 3 + 1
HOPPER_SOURCES = ["nvls"]


def usable_extension() -> Path | None:
    """The built extension, if it is as new as the device code and holds all that is checked."""
    spec = importlib.util.find_spec("pycollectives._native")
    if spec is None:
        return None
    extension = Path(spec.origin)
    parts = ["core/*.h", "algorithms/*", "channels/*", "cuda/*.h", "cuda/device/*", "cuda/*/*.cu"]
    sources = [path for part in parts for path in (REPOSITORY / "csrc").glob(part)]
    if extension.stat().st_mtime < max(path.stat().st_mtime for path in sources):
        return None
    try:
        held = toolkit.cuobjdump("-lelf", "-lptx", extension)
    except RuntimeError:  # it was built without CUDA
        return None
    wanted = [".ptx", *(f"sm_{architecture}.cubin" for architecture in ARCHITECTURES)]
    return extension if all(name in held for name in wanted) else None


@pytest.fixture(scope="module")
def binaries(tmp_path_factory) -> list[Path]:
    if extension := usable_extension():
        return [extension]
    toolkit.cuobjdump("--version")  # skips before the long compilation, not after
    directory = tmp_path_factory.mktemp("kernels")
    with ThreadPoolExecutor(2) as pool:
        jobs = [
            pool.submit(
                toolkit.compile_kernels,
                source,
                REPOSITORY,
                [90] if source.stem in HOPPER_SOURCES else ARCHITECTURES,
                directory / f"{source.stem}.fatbin",
            )
            for source in sorted(REPOSITORY.glob("csrc/cuda/*/*.cu"))
        ]
    return [job.result() for job in jobs]


@pytest.fixture(scope="module")
def ptx(binaries) -> dict[str, listings.Ptx]:
    return {name: code for binary in binaries for name, code in listings.read_ptx(binary).items()}


def is_no_channel(name: str) -> bool:
    """Most rules are not for the gate, or for the kernels of copy_engine."""
    return "engine_" in name or "stream_gate" in name


def test_ptx(ptx):
    broken = {
        name: rules.broken_in_ptx(name, code)
        for name, code in ptx.items()
        if not is_no_channel(name)
    }
    assert len(broken) == KERNELS + FUSED_KERNELS + HOPPER_KERNELS
    assert {name: found for name, found in broken.items() if found} == {}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_sass(binaries, ptx, architecture):
    kernels = {
        name: code
        for binary in binaries
        for name, code in listings.read_sass(binary, architecture).items()
    }
    assert len(kernels) == len(ptx) - HOPPER_KERNELS * (architecture < 90)
    broken = {name: rules.broken_in_sass(code, ptx[name]) for name, code in kernels.items()}
    for name in filter(is_no_channel, broken):
        broken[name] &= {"flags have system scope", "nothing spills", "nothing traps"}
    assert {name: found for name, found in broken.items() if found} == {}
    in_bulk = [name for name, code in kernels.items() if code.whole.matching(r"UBLKCP\..*")]
    assert len(in_bulk) == (architecture >= 90)
