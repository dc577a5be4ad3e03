"""A graph-captured decode step through Llama-3.1-8B's 32 layers, on kmint and on stock PyTorch.

    python bench/decode_step.py [results.csv]

Norms, activations and residuals are PyTorch's in every contender. Attention is left out: the queries stand in
for its output. The step ends with lm_head and each row's four likeliest tokens. The weights are random, and
take 15 GB.
"""

import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import harness
import torch
from torch import Tensor
from torch.nn import functional

import kmint

LAYERS, HIDDEN, QKV, INTERMEDIATE, VOCABULARY = 32, 4096, 6144, 14336, 128256
BATCHES = (1, 16, 64)
REPLAYS = 21

Linear = Callable[[Tensor, Tensor], Tensor]
Select = Callable[[Tensor, int], tuple[Tensor, Tensor]]


def stock_select(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    return torch.softmax(logits, -1, dtype=torch.float32).topk(k)


CONTENDERS: dict[str, tuple[Linear, Select]] = {
    "pytorch": (functional.linear, stock_select),
    "kmint_linear_only": (kmint.linear, stock_select),
    "kmint": (kmint.linear, kmint.softmax_topk),
}


def random(rows: int, columns: int) -> Tensor:
    return torch.empty(rows, columns, device="cuda", dtype=torch.bfloat16).normal_(std=columns**-0.5)


class Model:
    def __init__(self) -> None:
        shapes = (QKV, HIDDEN), (HIDDEN, HIDDEN), (2 * INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)
        self.layers = [[random(*shape) for shape in shapes] for _ in range(LAYERS)]
        self.lm_head = random(VOCABULARY, HIDDEN)
        self.gain = torch.ones(HIDDEN, device="cuda", dtype=torch.bfloat16)

    def norm(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, (HIDDEN,), self.gain, 1e-5)

    def step(self, x: Tensor, linear: Linear, select: Select) -> tuple[Tensor, Tensor]:
        for qkv, o, gate_up, down in self.layers:
            x = x + linear(linear(self.norm(x), qkv)[:, :HIDDEN], o)
            gate, up = linear(self.norm(x), gate_up).chunk(2, -1)
            x = x + linear(functional.silu(gate) * up, down)
        return select(linear(self.norm(x), self.lm_head), 4)


def milliseconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()  # keeps the GPU busy while the host queues the timed one
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def rows(model: Model) -> Iterator[dict[str, object]]:
    for batch in BATCHES:
        x = random(batch, HIDDEN)
        graphs = {name: torch.cuda.CUDAGraph() for name in CONTENDERS}
        probabilities = {}
        for name, graph in graphs.items():
            model.step(x, *CONTENDERS[name])
            with torch.cuda.graph(graph):
                probabilities[name] = model.step(x, *CONTENDERS[name])[0]
        times: dict[str, list[float]] = {name: [] for name in graphs}
        for replay in range(REPLAYS):
            for name in list(graphs)[:: -1 if replay % 2 else 1]:
                times[name].append(milliseconds(graphs[name]))
        # BF16's rounding compounds over the layers, so this only guards against timing a wrong answer.
        torch.testing.assert_close(probabilities["kmint"], probabilities["pytorch"], rtol=0.25, atol=0)
        median = {name: statistics.median(replays) for name, replays in times.items()}
        yield {
            "batch": batch,
            **{f"{name}_ms": f"{value:.3f}" for name, value in median.items()},
            "speedup": f"{median['pytorch'] / median['kmint']:.3f}",
        }


if __name__ == "__main__":
    torch.manual_seed(0)
    harness.write_csv(Path(sys.argv[1] if len(sys.argv) > 1 else "decode_step.csv"), rows(Model()))
