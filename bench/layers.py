"""RMSNorm beside a copy of the same bytes, and the fused gate beside cuBLAS followed by one SiLU-mul kernel.

    python bench/layers.py norm|gate [results.csv]

Every call follows a plain kernel, whose time counts.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import harness
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

import kmint

NORM_ROWS, NORM_COLUMNS = (1, 16, 64, 256, 1024, 4096), (4096, 7168)
GATE_TOKENS = 4096
# (2I, K) of Llama-3.1-8B, Llama-3.3-70B at tp 8, and Gemma-3-27B.
GATE_LAYERS = (28672, 4096), (7168, 8192), (43008, 5376)
COPY_BLOCK = 2048


def random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, block: tl.constexpr) -> None:
    at = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(target + at, tl.load(source + at))


def norm_row(rows: int, columns: int) -> dict[str, object]:
    """Each contender reads the first two of four matrices, and writes the other two."""
    weight = random(columns)
    contenders: dict[str, harness.Contender] = {
        "kernel": lambda m: _copy[(2 * rows * columns // COPY_BLOCK,)](m, m[2], COPY_BLOCK),
        "memcpy": lambda m: m[2:].copy_(m[:2]),
        "kmint": lambda m: kmint.rms_norm(m[0], weight, 1e-5, residual=m[1], out=m[2], residual_out=m[3]),
    }
    times = harness.measure(contenders, random(4, rows, columns), after_plain=True)
    copy = min(times["kernel"], times["memcpy"])
    return {
        "rows": rows,
        "columns": columns,
        "copy_us": f"{copy:.2f}",
        "goal_us": f"{1.15 * copy + 1:.2f}",
        "kmint_us": f"{times['kmint']:.2f}",
    }


def gate_row(n: int, k: int) -> dict[str, object]:
    x = random(GATE_TOKENS, k) * k**-0.5
    contenders: dict[str, harness.Contender] = {
        "cublas": lambda weight: kmint.act_and_mul(functional.linear(x, weight)),
        "kmint_unfused": lambda weight: kmint.act_and_mul(kmint.linear(x, weight)),
        "kmint": lambda weight: kmint.linear(x, weight, act_and_mul="silu"),
    }
    times = harness.measure(contenders, random(n, k), after_plain=True)
    return {
        "n": n,
        "k": k,
        **{f"{name}_us": f"{time:.1f}" for name, time in times.items()},
        "speedup": f"{times['cublas'] / times['kmint']:.3f}",
    }


SETS: dict[str, Iterator[dict[str, object]]] = {
    "norm": (norm_row(rows, columns) for columns in NORM_COLUMNS for rows in NORM_ROWS),
    "gate": (gate_row(*layer) for layer in GATE_LAYERS),
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in SETS:
        sys.exit(__doc__)
    torch.manual_seed(0)
    harness.write_csv(Path(sys.argv[2] if len(sys.argv) > 2 else f"{sys.argv[1]}.csv"), SETS[sys.argv[1]])
