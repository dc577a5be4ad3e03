"""How the Python benchmarks time their work. A kernel is a CUDA graph, whose operand is not in L2."""

import csv
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import torch
import triton
import triton.language as tl

MOST_COPIES = 256
REPLAYS = 11
# A graph repeats its walk towards this length, so that its own launch hardly counts.
GRAPH_MICROSECONDS = 1000
MOST_CALLS = 400
READ_BLOCK = 2048

Contender = Callable[[torch.Tensor], object]
"""Queues one call that reads the given copy of the large operand."""

Walk = Sequence[Callable[[], object]]
"""Calls that between them read more than twice the L2 cache."""


@triton.jit
def _read(data: tl.tensor, count: tl.tensor, block: tl.constexpr) -> None:
    words = data.to(tl.pointer_type(tl.int32))
    at = tl.program_id(0) * block + tl.arange(0, block)
    seen = tl.load(words + at, mask=at < count, other=0)
    tl.store(words + at, seen, mask=seen == 0x7FC1A5A5)  # keeps the loads: random data all but never matches


def read_floor(operand: torch.Tensor) -> None:
    """The contender that only reads a packed operand once, with 16-byte loads."""
    words = operand.nbytes // 64 * 16  # Triton widens loads only where the count is a multiple of 16
    _read[(triton.cdiv(words, READ_BLOCK),)](operand, words, READ_BLOCK)


def _span(tensor: torch.Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def count_of_copies(operand: torch.Tensor) -> int:
    """Enough to exceed twice the L2 cache."""
    l2_bytes: int = torch.cuda.get_device_properties(operand.device).L2_cache_size
    return min(2 * l2_bytes // operand.nbytes + 1, MOST_COPIES)


def copies_of(operand: torch.Tensor) -> Sequence[torch.Tensor]:
    """That many copies, each with the operand's strides and alignment."""
    count = count_of_copies(operand)
    step = 256 // operand.element_size()
    offset = int(operand.storage_offset()) % step
    span = _span(operand)
    pool = operand.new_empty(count, math.ceil((offset + span) / step) * step)
    pool[:, offset : offset + span] = operand.as_strided((span,), (1,))
    return pool.as_strided((count, *operand.shape), (pool.stride(0), *operand.stride()), offset).unbind()


def _timed(work: Callable[[], object]) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    work()
    end.record()
    return start, end


def _microseconds(start: torch.cuda.Event, end: torch.cuda.Event) -> float:
    end.synchronize()
    return 1e3 * start.elapsed_time(end)


class _Entrant:
    """A contender's graph, which repeats its walk."""

    def __init__(self, walk: Walk, after_plain: bool) -> None:
        self.walk = walk
        self.counter = torch.zeros(1, device="cuda")
        walk[0]()  # compiles, loads and allocates workspaces
        self._capture(1, after_plain)
        self.graph.replay()
        walks = math.ceil(GRAPH_MICROSECONDS / _microseconds(*_timed(self.graph.replay)))
        walks = min(walks, MOST_CALLS // len(walk))
        if walks > 1:
            self._capture(walks, after_plain)

    def _capture(self, walks: int, after_plain: bool) -> None:
        self.calls = walks * len(self.walk)
        self.graph = torch.cuda.CUDAGraph()
        self.graph.capture_begin()
        for call in [*self.walk] * walks:
            if after_plain:
                self.counter.add_(1)
            call()
        self.graph.capture_end()


@functools.cache
def _own_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def measure(
    contenders: Mapping[str, Contender],
    operand: torch.Tensor,
    *,
    after_plain: bool = False,
    stream: torch.cuda.Stream | None = None,
) -> dict[str, float]:
    """As `measure_walks`. Each contender has its own copies, so it cannot find what a rival left in L2."""
    walks = {
        name: [functools.partial(call, copy) for copy in copies_of(operand)]
        for name, call in contenders.items()
    }
    return measure_walks(walks, after_plain=after_plain, stream=stream)


def measure_walks(
    walks: Mapping[str, Walk], *, after_plain: bool = False, stream: torch.cuda.Stream | None = None
) -> dict[str, float]:
    """Each contender's microseconds per call: the median of interleaved replays.

    With `after_plain`, a tiny ordinary kernel precedes every call, and its time counts.
    """
    torch.cuda.synchronize()
    with torch.cuda.stream(stream or _own_stream()):
        entrants = {name: _Entrant(walk, after_plain) for name, walk in walks.items()}
        times = measure_graphs({name: entrant.graph for name, entrant in entrants.items()})
    return {name: times[name] / entrant.calls for name, entrant in entrants.items()}


def measure_graphs(graphs: Mapping[str, torch.cuda.CUDAGraph]) -> dict[str, float]:
    """Each graph's microseconds: the median of interleaved replays."""
    for graph in graphs.values():
        graph.replay()  # uploads the graph, and lets the host get ahead of the GPU
    events: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in graphs}
    for replay in range(REPLAYS):
        # A contender inherits the clock speed that the one before it left, so the order changes.
        for name in list(graphs)[:: -1 if replay % 2 else 1]:
            events[name].append(_timed(graphs[name].replay))
    return {name: statistics.median(_microseconds(*pair) for pair in events[name]) for name in graphs}


def host_microseconds(work: Callable[[], object], calls: int = 1, *, until_done: bool = False) -> float:
    """The host's time per call, from an idle GPU. With `until_done`, that includes waiting for the GPU."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    if until_done:
        torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - start) / calls


def write_csv(path: Path, rows: Iterable[Mapping[str, object]]) -> None:
    """Writes and prints rows as they come, with the GPU's name in front. All have the first one's keys."""
    with path.open("w", newline="", buffering=1) as file:
        writer = csv.writer(file, lineterminator="\n")
        for index, row in enumerate(rows):
            if index == 0:
                writer.writerow(["gpu", *row])
            writer.writerow([torch.cuda.get_device_name(), *row.values()])
            print(*row.values(), flush=True)
