"""Times an engine's CUDA graph and its kernels, while other engines that share the GPU wait."""

import contextlib
import fcntl
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

import torch
from torch.profiler import ProfilerActivity, profile

sys.path.append(str(Path(__file__).parents[1]))
import harness


def _shared_lock(name: str) -> TextIO:
    file = Path(tempfile.gettempdir(), f"kmint-bench-engines.{name}").open("w")  # noqa: SIM115
    fcntl.flock(file, fcntl.LOCK_SH)
    return file


class Turns:
    """Runs may start side by side, since loading takes far longer than timing."""

    def __init__(self) -> None:
        self._file, self._unfinished = _shared_lock("lock"), _shared_lock("unfinished")

    def wait_for_the_others(self) -> None:
        """Call it last. A process that frees its GPU memory would disturb the runs that are still timing."""
        fcntl.flock(self._unfinished, fcntl.LOCK_EX)
        fcntl.flock(self._unfinished, fcntl.LOCK_UN)

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Begins once no other run is loading or timing."""
        torch.cuda.synchronize()
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            yield
            torch.cuda.synchronize()
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)


def graph_of(step: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """The graph that `step` replays last. Its inputs stay those of that step."""
    replay, replayed = torch.cuda.CUDAGraph.replay, []

    def noted(graph: torch.cuda.CUDAGraph) -> None:
        replayed.append(graph)
        replay(graph)

    torch.cuda.CUDAGraph.replay = noted
    try:
        step()
    finally:
        torch.cuda.CUDAGraph.replay = replay
    return replayed[-1]


def replay_microseconds(graph: torch.cuda.CUDAGraph) -> float:
    return harness.measure_graphs({"step": graph})["step"]


def kernel_microseconds(step: Callable[[], object]) -> dict[str, float]:
    """Each kernel's part of the time for which a step keeps the GPU busy, largest first.

    A dependent launch starts before the kernel that it waits for has ended, so an overlap counts for the
    kernel that ends first.
    """
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        step()
        torch.cuda.synchronize()
    on_device = (event for event in profiler.events() if event.device_type.name == "CUDA")
    times: Counter[str] = Counter()
    covered = 0.0
    for end, start, name in sorted((e.time_range.end, e.time_range.start, e.name) for e in on_device):
        times[name[:100]] += end - max(start, covered)
        covered = end
    return {name: round(time, 1) for name, time in times.most_common()}
