"""The simulated runtime from Python: its CUDA functions, and the controls that tests use.

It tells calls of the *library*, pycollectives, from those of the *application*, made through here.
"""

import ctypes
import os
from collections import Counter

NOT_READY = 600
LONGEST_QUEUE = 1024  # as in runtime/launch.cpp
FIRST_HANDLE = 0x1000  # as in runtime/streams.cpp

_library = None


class CudaError(Exception):
    def __init__(self, function, code):
        super().__init__(function, code)
        self.code = code


def load(extension):
    global _library
    _library = ctypes.CDLL(os.fspath(extension))
    for name in (
        "simContexts",
        "simInjectedInto",
        "simResources",
        "simTakeLog",
        "simTakeViolations",
    ):
        getattr(_library, name).restype = ctypes.c_char_p
    return _library


def call(function, *arguments):
    """Calls CUDA as the application. An integer is passed as a whole register."""
    arguments = [ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments]
    _library.simActAsApplication(True)
    code = getattr(_library, function)(*arguments)
    _library.simActAsApplication(False)
    if code:
        raise CudaError(function, code)


def ask(function, *arguments):
    """Calls a function whose first argument is its result."""
    result = ctypes.c_uint64()
    call(function, ctypes.byref(result), *arguments)
    return result.value


def is_done(query, handle):
    try:
        call(query, handle)
    except CudaError as error:
        if error.code != NOT_READY:
            raise
        return False
    return True


def take_calls(caller="library"):
    """The functions called since this was last asked, by one caller or, with None, by both."""
    entries = (line.split() for line in _lines(_library.simTakeLog()))
    return [function for by, function in entries if caller in (by, None)]


def take_violations():
    """What a driver would have refused, or what would have been undefined behaviour."""
    return _lines(_library.simTakeViolations())


def resources():
    """How many of each kind the library holds."""
    return Counter(_lines(_library.simResources()))


def inject(function="", nth=1, lasting=False):
    """Fails the library's nth next call of `function`, or of any. With nth=0, none."""
    _library.simInject(function.encode(), nth, lasting)


def injected_into():
    return _library.simInjectedInto().decode()


def gpus_with_a_context():
    return [int(gpu) for gpu in _lines(_library.simContexts())]


def current_gpu():
    return gpu if (gpu := _library.simCurrentGpu()) >= 0 else None


def grids_started():
    return _library.simGridsStarted()


def grids_running():
    return _library.simGridsRunning()


def grids_at_their_waits():
    """Those that have started while the kernel before them still runs."""
    return _library.simGridsAtTheirWaits()


def take_launch_counts():
    """Of all launches, of the dependent ones, and of those in the remote memory domain."""
    counts = (ctypes.c_int * 3)()
    _library.simTakeLaunchCounts(counts)
    return tuple(counts)


def take_largest_grid():
    return _library.simTakeLargestGrid()


def load_a_kernel(calling=ctypes.CDLL):
    """As a first launch does, it waits for all running kernels. PyDLL keeps the GIL meanwhile."""
    attributes, kernel = ctypes.create_string_buffer(1024), ctypes.create_string_buffer(1)
    assert calling(_library._name).cudaFuncGetAttributes(attributes, kernel) == 0


def hold(stream):
    """Keeps the stream's later work from starting until end_holds()."""
    call("simHold", stream.ptr)


def hold_at(function, nth):
    """The same from the nth next cudaLaunchKernel, or cudaMemcpyAsync in or out of a batch."""
    _library.simHoldAt(function.encode(), nth)


def launch_function(function, stream):
    """Queues a kernel for which `function` stands in. The result must be kept until it has run."""
    kernel = ctypes.CFUNCTYPE(ctypes.c_bool)(lambda: function() or True)
    call("simLaunchFunction", b"a function", kernel, None, 0, stream.ptr)
    return kernel


def end_holds():
    _library.simEndHolds()


def settle():
    """Returns once all work that can start has started, and all copies among it have ended."""
    _library.simSettle()


def skip_time(seconds):
    _library.simSkipTime(seconds)


def _lines(text):
    return text.decode().splitlines()
