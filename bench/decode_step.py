"""A graph-captured decode step through Llama-3.1-8B's 32 layers and lm_head, on kmint and on cuBLAS.

    python bench/decode_step.py [results.csv]

The baseline is what an engine runs: cuBLAS, with one fused, dependent kernel for add-and-norm and one for
SiLU-mul. Those two are kmint's own. In every contender, a plain kernel that copies the queries stands in
for attention. The weights are random, and take 15 GB.
"""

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
EPSILON = 1e-5

Linear = Callable[[Tensor, Tensor], Tensor]

# Each contender's plain product, and its product with the gate.
CONTENDERS: dict[str, tuple[Linear, Linear]] = {
    "cublas": (functional.linear, lambda x, weight: kmint.act_and_mul(functional.linear(x, weight))),
    "kmint_unfused": (kmint.linear, lambda x, weight: kmint.act_and_mul(kmint.linear(x, weight))),
    "kmint": (kmint.linear, lambda x, weight: kmint.linear(x, weight, act_and_mul="silu")),
}


def random(rows: int, columns: int) -> Tensor:
    return torch.empty(rows, columns, device="cuda", dtype=torch.bfloat16).normal_(std=columns**-0.5)


def gain() -> Tensor:
    return 1 + random(1, HIDDEN)[0]


class Model:
    def __init__(self) -> None:
        shapes = (QKV, HIDDEN), (HIDDEN, HIDDEN), (2 * INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)
        self.layers = [[*(random(*shape) for shape in shapes), gain(), gain()] for _ in range(LAYERS)]
        self.first_gain, self.lm_head = gain(), random(VOCABULARY, HIDDEN)

    def step(self, residual: Tensor, linear: Linear, gated: Linear) -> Tensor:
        x = kmint.rms_norm(residual, self.first_gain, EPSILON)
        for qkv, o, gate_up, down, mlp_gain, next_gain in self.layers:
            attended = linear(x, qkv)[:, :HIDDEN] * 1  # clone() would be no kernel at batch 1, but a memcpy
            x, residual = kmint.rms_norm(linear(attended, o), mlp_gain, EPSILON, residual=residual)
            x, residual = kmint.rms_norm(
                linear(gated(x, gate_up), down), next_gain, EPSILON, residual=residual
            )
        return linear(x, self.lm_head)


def rows(model: Model) -> Iterator[dict[str, object]]:
    for batch in BATCHES:
        x = random(batch, HIDDEN)
        graphs = {name: torch.cuda.CUDAGraph() for name in CONTENDERS}
        logits = {}
        for name, graph in graphs.items():
            model.step(x, *CONTENDERS[name])
            with torch.cuda.graph(graph):
                logits[name] = model.step(x, *CONTENDERS[name])
        median = {name: time / 1e3 for name, time in harness.measure_graphs(graphs).items()}
        assert torch.equal(logits["kmint"], logits["kmint_unfused"])
        # BF16's rounding compounds over the layers, so this only guards against timing a wrong answer.
        assert (logits["kmint"] - logits["cublas"]).norm() < 0.1 * logits["cublas"].norm()
        yield {
            "batch": batch,
            **{f"{name}_ms": f"{value:.3f}" for name, value in median.items()},
            "speedup": f"{median['cublas'] / median['kmint']:.3f}",
        }


if __name__ == "__main__":
    torch.manual_seed(0)
    harness.write_csv(Path(sys.argv[1] if len(sys.argv) > 1 else "decode_step.csv"), rows(Model()))
