"""Times selection and large products on part of a GPU, beside PyTorch and cuBLAS on the same part.

Each size of green context is used in two ways: made current, and by its stream alone, as SGLang does.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import harness
import torch

import kmint

VOCABULARY = 129280
PRODUCTS = ((4096, 4096, 4096), (2048, 6144, 4096), (8192, 4096, 14336))  # M, N, K
SELECTIONS: dict[str, tuple[harness.Contender, harness.Contender]] = {
    "argmax": (kmint.argmax, lambda logits: logits.argmax(-1)),
    "softmax_top8": (lambda logits: kmint.softmax_topk(logits, 8), lambda logits: logits.softmax(-1).topk(8)),
    "log_softmax": (kmint.log_softmax, lambda logits: logits.log_softmax(-1)),
}


def compare(
    case: str, ours: harness.Contender, peer: harness.Contender, operand: torch.Tensor, stream: torch.Stream
) -> dict[str, object]:
    times = harness.measure({"kmint": ours, "peer": peer}, operand, after_plain=True, stream=stream)
    ratio = times["peer"] / times["kmint"]
    return {
        "case": case,
        **{f"{name}_us": round(us, 2) for name, us in times.items()},
        "ratio": round(ratio, 2),
    }


def cases(stream: torch.Stream) -> Iterator[dict[str, object]]:
    for m, n, k in PRODUCTS:
        x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
        weight = torch.randn(n, k, device="cuda", dtype=torch.bfloat16)
        yield compare(
            f"{m}x{n}x{k}", lambda w, x=x: kmint.linear(x, w), lambda w, x=x: x @ w.T, weight, stream
        )
    for rows in (1, 4):
        logits = torch.randn(rows, VOCABULARY, device="cuda")
        for name, (ours, peer) in SELECTIONS.items():
            yield compare(f"{name} of {rows}", ours, peer, logits, stream)


def measurements(sizes: list[int]) -> Iterator[dict[str, object]]:
    for sms in sizes:
        context = torch.cuda.GreenContext.create(sms, 0)
        stream = context.Stream()
        yield from ({"sms": sms, "use": "stream", **row} for row in cases(stream))
        context.set_context()
        yield from ({"sms": sms, "use": "current", **row} for row in cases(stream))
        context.pop_context()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sms", type=int, nargs="+", default=[104, 32])
    parser.add_argument("--output", type=Path, default=Path("green_contexts.csv"))
    arguments = parser.parse_args()
    harness.write_csv(arguments.output, measurements(arguments.sms))


if __name__ == "__main__":
    main()
