"""Host time of one eager call from Python, beside torch.mm's.

    python bench/python_host_time.py [results.csv]

The problems are tiny and no round fills the launch queue, so the GPU never holds the host back.
"""

import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import harness
import torch

import kmint

CALLS = 200
ROUNDS = 31


def contenders() -> dict[str, Callable[[], object]]:
    x, weight, out = torch.randn(3, 128, 128, device="cuda", dtype=torch.bfloat16)
    b, bias, stack = weight.T, weight[0], torch.stack([x, x])
    codes, one = stack.to(torch.float8_e4m3fn), torch.ones((), device="cuda")
    columns = codes.mT
    return {
        "torch.mm": lambda: torch.mm(x, b),
        "kmint.matmul": lambda: kmint.matmul(x, b),
        "kmint.linear": lambda: kmint.linear(x, weight),
        "kmint.linear (3-D, bias)": lambda: kmint.linear(stack, weight, bias),
        "kmint.bmm": lambda: kmint.bmm(stack, stack),
        "kmint.bmm_fp8": lambda: kmint.bmm_fp8(codes, columns, one, one, torch.bfloat16),
        "kmint.quantize_fp8": lambda: kmint.quantize_fp8(x),
        "kmint.rms_norm": lambda: kmint.rms_norm(x, bias, 1e-5),
        "kmint.act_and_mul": lambda: kmint.act_and_mul(x),
        "kmint.argmax": lambda: kmint.argmax(x),
        "kmint.topk": lambda: kmint.topk(x, 4),
        "kmint.softmax_topk": lambda: kmint.softmax_topk(x, 4),
        "kmint.log_softmax": lambda: kmint.log_softmax(x),
        "torch.mm (out=)": lambda: torch.mm(x, b, out=out),
        "kmint.matmul (out=)": lambda: kmint.matmul(x, b, out=out),
    }


def main() -> None:
    calls = contenders()
    plain = calls["torch.mm"]
    x = torch.randn(128, 128, device="cuda", dtype=torch.bfloat16)
    weight = torch.nn.Parameter(x.clone())
    calls["torch.mm (autograd)"] = lambda: torch.mm(x, weight)
    calls["kmint.matmul (autograd)"] = lambda: kmint.matmul(x, weight)

    times: dict[str, list[float]] = {}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            times.setdefault(name, []).append(harness.host_microseconds(call, CALLS))
        with kmint.batch_invariant():
            times.setdefault("torch.mm (batch-invariant mode)", []).append(
                harness.host_microseconds(plain, CALLS)
            )
    rows = ({"call": name, "us": f"{statistics.median(rounds):.2f}"} for name, rounds in times.items())
    harness.write_csv(Path(sys.argv[1] if len(sys.argv) > 1 else "python_host_time.csv"), rows)


if __name__ == "__main__":
    main()
