"""Times selection, sampling and log_softmax on FP32 logits, beside the read floor and PyTorch.

Writes one CSV row per case and op. The logits are standard normal, which is a flat distribution: a top-p of
0.9 keeps half the row. kmint is also timed on peaked, ascending, constant and heavily tied rows.
"""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import harness
import torch

import kmint

ROWS = (1, 8, 64, 256)
COLUMNS = (32000, 129280, 262144)
TEMPERATURE = 0.8


@dataclass
class Op:
    ours: harness.Contender
    pytorch: harness.Contender


def softmax_topk(k: int) -> Op:
    def pytorch(logits: torch.Tensor) -> object:
        probabilities = torch.softmax(logits, -1)
        return probabilities.max(-1) if k == 1 else probabilities.topk(k)

    return Op(lambda logits: kmint.softmax_topk(logits, k), pytorch)


@functools.lru_cache(typed=True)
def per_row(value: float, rows: int) -> torch.Tensor:
    return torch.full((rows,), value, device="cuda")


@functools.cache
def seeds(rows: int) -> torch.Tensor:
    return torch.arange(rows, device="cuda")


def sample(top_k: int, top_p: float) -> Op:
    def ours(logits: torch.Tensor) -> object:
        rows = len(logits)
        return kmint.sample(
            logits,
            seeds(rows),
            seeds(rows),
            temperature=per_row(TEMPERATURE, rows),
            top_k=per_row(top_k, rows),
            top_p=per_row(top_p, rows),
        )

    def pytorch(logits: torch.Tensor) -> object:
        values, indices = logits.topk(top_k) if top_k else logits.sort(descending=True)
        probabilities = torch.softmax(values / TEMPERATURE, -1)
        probabilities *= probabilities.cumsum(-1) - probabilities < top_p
        return indices.gather(
            -1, (probabilities / torch.empty_like(values).exponential_()).argmax(-1, keepdim=True)
        )

    return Op(ours, pytorch)


OPS = {
    "argmax": Op(kmint.argmax, lambda logits: logits.argmax(-1)),
    "softmax_top1": softmax_topk(1),
    "softmax_top8": softmax_topk(8),
    "softmax_top64": softmax_topk(64),
    "top2048": Op(lambda logits: kmint.topk(logits, 2048), lambda logits: logits.topk(2048)),
    "log_softmax": Op(kmint.log_softmax, lambda logits: logits.log_softmax(-1)),
    "sample_top50_p90": sample(50, 0.9),
    "sample_p90": sample(0, 0.9),
}

OTHER_ROWS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "peaked": lambda logits: (4 * logits).bfloat16().float(),  # widened from BF16, as a model's are
    "ascending": lambda logits: logits.sort(-1).values,
    "constant": torch.ones_like,
    "tied": lambda logits: logits.round().clamp(-1, 1),
}


def check(logits: torch.Tensor) -> None:
    """A time counts only for the right answer."""
    order = logits.sort(dim=-1, descending=True, stable=True).indices
    exact = logits.double().log_softmax(-1)
    torch.testing.assert_close(kmint.argmax(logits), order[:, 0])
    torch.testing.assert_close(kmint.log_softmax(logits).double(), exact, rtol=0, atol=1e-5)
    for k in (1, 8, 64, 2048):
        probabilities, indices = kmint.softmax_topk(logits, k)
        torch.testing.assert_close(indices, order[:, :k])
        torch.testing.assert_close(probabilities.double(), exact.gather(-1, indices).exp(), rtol=1e-5, atol=0)
    tempered = (logits.double() / TEMPERATURE).log_softmax(-1)
    for top_k in (50, 0):
        tokens, logs = cast("tuple[torch.Tensor, torch.Tensor]", sample(top_k, 0.9).ours(logits))
        torch.testing.assert_close(
            logs.double(), tempered.gather(-1, tokens[:, None])[:, 0], rtol=0, atol=1e-5
        )
        best = order[:, : top_k or None]
        shares = tempered.gather(-1, best).softmax(-1)
        torch.testing.assert_close(
            (shares.cumsum(-1) - shares)[best == tokens[:, None]].clamp(min=0.9),
            torch.full_like(shares[:, 0], 0.9),
            rtol=0,
            atol=1e-6,
        )


def measure(rows: int, columns: int, names: Sequence[str], after_plain: bool) -> Iterator[dict[str, object]]:
    logits = torch.randn(rows, columns, device="cuda")
    ours = {name: OPS[name].ours for name in names}
    peers = {f"pytorch {name}": OPS[name].pytorch for name in names}
    check(logits)
    times = harness.measure({"floor": harness.read_floor, **ours, **peers}, logits, after_plain=after_plain)
    other_times = {}
    for kind, make in OTHER_ROWS.items():
        other = make(logits)
        check(other)
        other_times[kind] = harness.measure(ours, other, after_plain=after_plain)
    for name in names:
        microseconds = {
            "floor": times["floor"],
            "kmint": times[name],
            "pytorch": times[f"pytorch {name}"],
            **{kind: of_kind[name] for kind, of_kind in other_times.items()},
        }
        yield {"op": name, "rows": rows, "columns": columns} | {
            key: f"{time:.2f}" for key, time in microseconds.items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path, help="the file to write; times are in microseconds")
    parser.add_argument("--after-plain", action="store_true", help="run a tiny kernel before every call")
    parser.add_argument(
        "--ops", nargs="+", choices=OPS, default=list(OPS), help="the ops to time; all by default"
    )
    options = parser.parse_args()
    torch.manual_seed(0)
    cases = itertools.product(COLUMNS, ROWS)
    harness.write_csv(
        options.csv,
        (row for columns, rows in cases for row in measure(rows, columns, options.ops, options.after_plain)),
    )


if __name__ == "__main__":
    main()
