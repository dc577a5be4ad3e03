"""Times argmax, softmax-top-k and log_softmax on FP32 logits, beside the read floor and PyTorch.

Writes one CSV row per case and op, with kmint's time on ascending, constant and heavily tied rows too.
"""

import argparse
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import harness
import torch

import kmint

ROWS = (1, 8, 64, 256)
COLUMNS = (32000, 129280, 262144)


@dataclass
class Op:
    ours: harness.Contender
    pytorch: harness.Contender
    floors: float  # the goal is this many read floors and `slack` microseconds
    slack: float


def softmax_topk(k: int, floors: float, slack: float) -> Op:
    def pytorch(logits: torch.Tensor) -> object:
        probabilities = torch.softmax(logits, -1)
        return probabilities.max(-1) if k == 1 else probabilities.topk(k)

    return Op(lambda logits: kmint.softmax_topk(logits, k), pytorch, floors, slack)


OPS = {
    "argmax": Op(kmint.argmax, lambda logits: logits.argmax(-1), 1.1, 2.5),
    "softmax_top1": softmax_topk(1, 1.1, 2.5),
    "softmax_top8": softmax_topk(8, 1.3, 5),
    "softmax_top64": softmax_topk(64, 2, 12),
    "log_softmax": Op(kmint.log_softmax, lambda logits: logits.log_softmax(-1), 2.5, 4),
}


def hard_rows(logits: torch.Tensor) -> dict[str, torch.Tensor]:
    return {
        "ascending": logits.sort(-1).values,
        "constant": torch.ones_like(logits),
        "tied": logits.round().clamp(-1, 1),
    }


def check(logits: torch.Tensor) -> None:
    """A time counts only for the right answer."""
    order = logits.sort(dim=-1, descending=True, stable=True).indices
    exact = logits.double().log_softmax(-1)
    torch.testing.assert_close(kmint.argmax(logits), order[:, 0])
    torch.testing.assert_close(kmint.log_softmax(logits).double(), exact, rtol=0, atol=1e-5)
    for k in (1, 8, 64):
        probabilities, indices = kmint.softmax_topk(logits, k)
        torch.testing.assert_close(indices, order[:, :k])
        torch.testing.assert_close(probabilities.double(), exact.gather(-1, indices).exp(), rtol=1e-5, atol=0)


def measure(rows: int, columns: int, after_plain: bool) -> Iterator[dict[str, object]]:
    logits = torch.randn(rows, columns, device="cuda")
    ours = {name: op.ours for name, op in OPS.items()}
    peers = {f"pytorch {name}": op.pytorch for name, op in OPS.items()}
    check(logits)
    times = harness.measure({"floor": harness.read_floor, **ours, **peers}, logits, after_plain=after_plain)
    hard_times = {}
    for kind, hard in hard_rows(logits).items():
        check(hard)
        hard_times[kind] = harness.measure(ours, hard, after_plain=after_plain)
    for name, op in OPS.items():
        microseconds = {
            "floor": times["floor"],
            "goal": op.floors * times["floor"] + op.slack,
            "kmint": times[name],
            "pytorch": times[f"pytorch {name}"],
            **{kind: of_kind[name] for kind, of_kind in hard_times.items()},
        }
        yield {"op": name, "rows": rows, "columns": columns} | {
            key: f"{time:.2f}" for key, time in microseconds.items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path, help="the file to write; times are in microseconds")
    parser.add_argument("--after-plain", action="store_true", help="run a tiny kernel before every call")
    options = parser.parse_args()
    torch.manual_seed(0)
    cases = itertools.product(COLUMNS, ROWS)
    harness.write_csv(
        options.csv, (row for columns, rows in cases for row in measure(rows, columns, options.after_plain))
    )


if __name__ == "__main__":
    main()
