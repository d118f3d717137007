"""Describes a simulated machine, and makes it the one that this process's pycollectives uses."""

import importlib.util
import sys
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from tests.simulated import cupy, runtime

IPC_KINDS = ("descriptor", "legacy")


class Gpu(NamedTuple):
    sms: int = 2
    capability: int = 90
    shares_by_descriptor: bool = True
    has_stream_words: bool = True
    runs_old_ptx: bool = False  # as do the rare kernels of a build that includes sm_80


class State(IntEnum):
    """All but ABSENT are reported as peer access."""

    WORKS = 0
    ABSENT = 1
    DROPS_WRITES = 2
    MISPLACES_DATA = 3
    DROPS_PACKETS = 4


class Link(NamedTuple):
    from_gpu: int
    to_gpu: int
    state: State
    kinds: tuple[str, ...] = IPC_KINDS


@dataclass(frozen=True)
class Machine:
    """A GPU is a place in `gpus`, and a device is a process's own index for one."""

    gpus: tuple[Gpu, ...]
    links: tuple[Link, ...] = ()  # those that do not work
    visible: dict[int, tuple[int, ...]] = field(default_factory=dict)  # by process; else all
    driver_version: int | None = None  # else the toolkit's
    driver_lacks: tuple[str, ...] = ()  # functions

    @classmethod
    def of(cls, count, ipc="descriptor", sms=2, **fields):
        return cls((Gpu(sms, shares_by_descriptor=ipc == "descriptor"),) * count, **fields)


def install(extension, machine, directory, process):
    """Must come before pycollectives is imported. All processes share `directory`."""
    assert "pycollectives" not in sys.modules
    library = runtime.load(extension)
    driver = machine.driver_version
    library.simSetMachine(
        str(directory).encode(), library.simToolkitVersion() if driver is None else driver
    )
    for gpu in machine.gpus:
        library.simAddGpu(gpu.capability, gpu.sms, gpu.shares_by_descriptor)
        if not gpu.has_stream_words:
            library.simDenyStreamWords()
        if gpu.runs_old_ptx:
            library.simRunOldPtx()
    for function in machine.driver_lacks:
        library.simDenyFunction(function.encode())
    for gpu in machine.visible.get(process, range(len(machine.gpus))):
        library.simShowGpu(gpu)
    set_links(library, machine.links)
    sys.meta_path.insert(0, _Finder(extension))
    sys.modules["cupy"] = cupy


def set_links(library, links):
    for link in links:
        for kind in link.kinds:
            library.simSetLink(link.from_gpu, link.to_gpu, IPC_KINDS.index(kind), link.state)


@dataclass
class _Finder:
    extension: str

    def find_spec(self, name, path=None, target=None):
        if name == "pycollectives._native":
            return importlib.util.spec_from_file_location(name, self.extension)
        return None
