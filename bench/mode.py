"""Every operator that batch-invariant mode routes, and two convolutional models, beside stock PyTorch.

    python bench/mode.py [--seed N] [--only NAME...] [results.csv]

Shapes are drawn from the seed, after a few fixed awkward ones. A time is the median of five runs of
back-to-back calls by the wall clock, so it is the host's time or the GPU's, whichever is longer. The two
contenders take turns. Memory is the operands and the peak of one call. `--warm` leaves PyTorch out, and only
fills the cache.
"""

import argparse
import functools
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import harness
import torch
from torch import Tensor
from torch.nn import functional

import kmint

BF16, F32 = torch.bfloat16, torch.float32
CHANNELS_LAST = "channels last"  # as a note, it sets the layout of the operands
DRAWS = 8  # for each operator; half are small and half large
WARM_CALLS = 20  # enough for the mode to record a call, and replay it from then on
ROUNDS = 5
RUN_SECONDS = 0.002


class Case(NamedTuple):
    function: Callable[..., object]
    shapes: list[tuple[int, ...]]
    dtype: torch.dtype
    note: str = ""


REDUCTIONS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "var": torch.var,
    "norm": lambda x, dim: torch.linalg.vector_norm(x, dim=dim),
    "cumsum": torch.cumsum,
    "softmax": torch.softmax,
    "log_softmax": torch.log_softmax,
}
AWKWARD = {
    "cumsum": [((1 << 24,), 0)],
    "log_softmax": [((8, 21, 512, 512), 1)],
    **{name: [((1 << 20, 16), 0)] for name in ("sum", "norm", "var")},
}


def size(draw: random.Random, least: int, most: int, multiple: int = 1) -> int:
    """Uniform in its logarithm."""
    return max(1, round(least * (most / least) ** draw.random() / multiple)) * multiple


def reductions(name: str, draw: random.Random) -> Iterator[Case]:
    drawn = []
    for index in range(2 * DRAWS):
        elements = size(draw, *((1 << 8, 1 << 16), (1 << 22, 1 << 26))[index % 2])
        shares = [draw.random() + 0.15 for _ in range(draw.randint(1, 4))]
        shape = tuple(max(2, round(elements ** (share / sum(shares)))) for share in shares)
        drawn.append((shape, draw.randrange(len(shape))))
    for shape, dim in AWKWARD.get(name, []) + drawn:
        function = functools.partial(REDUCTIONS[name], dim=dim)
        yield Case(function, [shape], draw.choice([BF16, F32]), f"dim {dim}")


def layer(name: str, draw: random.Random, large: bool) -> Case:
    rows = size(draw, *((1024, 16384) if large else (1, 64)))
    k, n = size(draw, 256, 8192, 64), size(draw, 256, 8192, 64)
    dtype = BF16 if large else draw.choice([BF16, F32])
    batch, tokens = size(draw, 2, 64), size(draw, *((512, 2048) if large else (8, 128)), 8)
    if name == "grouped_mm":
        ends = torch.arange(1, 9, dtype=torch.int32, device="cuda") * rows
        return Case(
            lambda x, w: torch._grouped_mm(x, w.mT, ends), [(8 * rows, k // 4), (8, n // 4, k // 4)], BF16
        )
    if name == "scaled_mm":
        one = torch.ones((), device="cuda")
        product = functools.partial(torch._scaled_mm, scale_a=one, scale_b=one, out_dtype=BF16)
        return Case(lambda x, w: product(x, w.T), [(rows, k), (n, k)], torch.float8_e4m3fn)
    if name == "convolution":
        channels, side, taps = size(draw, 32, 512, 32), size(draw, 7, 64), draw.choice([1, 3])
        shapes = [(64 if large else 1, channels, side, side), (size(draw, 32, 512, 32), channels, taps, taps)]
        convolve = functools.partial(functional.conv2d, padding=taps // 2)
        return Case(convolve, shapes, BF16, draw.choice(["", CHANNELS_LAST]))
    attention = functools.partial(functional.scaled_dot_product_attention, is_causal=True)
    return {
        "mm": Case(torch.mm, [(rows, k), (k, n)], dtype),
        "linear": Case(functional.linear, [(rows, k), (n, k), (n,)], dtype),
        "bmm": Case(torch.bmm, [(batch, tokens, 128), (batch, 128, tokens)], dtype),
        "attention": Case(attention, [(batch // 8 + 1, 16, tokens, draw.choice([64, 128]))] * 3, BF16),
        "layer_norm": Case(lambda x, w: functional.layer_norm(x, (k,), w, w), [(rows, k), (k,)], dtype),
        "rms_norm": Case(lambda x, w: functional.rms_norm(x, (k,), w), [(rows, k), (k,)], dtype),
    }[name]


LAYERS = [
    "mm",
    "linear",
    "bmm",
    "grouped_mm",
    "scaled_mm",
    "convolution",
    "attention",
    "layer_norm",
    "rms_norm",
]
AWKWARD_LAYERS = {
    "mm": [Case(torch.dot, [(1 << 22,)] * 2, F32, "dot")],
    "bmm": [Case(torch.bmm, [(65536, 4, 4)] * 2, dtype) for dtype in (BF16, F32)],
    "linear": [Case(functional.linear, [(1 << 20, 3), (3, 3)], dtype) for dtype in (BF16, F32)],
}


def models(name: str) -> Iterator[Case]:
    from transformers import AutoConfig, AutoModel

    whisper_small = {
        "d_model": 768,
        "encoder_layers": 12,
        "encoder_attention_heads": 12,
        "encoder_ffn_dim": 3072,
    }
    config = AutoConfig.for_model(
        name, **(whisper_small | {"decoder_layers": 0} if name == "whisper" else {})
    )
    with torch.device("cuda"):
        model = AutoModel.from_config(config, dtype=BF16).cuda().eval()
    if name == "whisper":
        yield Case(model.encoder, [(16, 80, 3000)], BF16, "Whisper-small's encoder")
    else:
        yield Case(model, [(64, 3, 224, 224)], BF16, "ResNet-50")
        yield Case(model.to(memory_format=torch.channels_last), [(64, 3, 224, 224)], BF16, CHANNELS_LAST)


MODELS = ["resnet", "whisper"]


def cases(name: str, seed: int) -> Iterator[Case]:
    draw = random.Random(f"{name} {seed}")
    if name in MODELS:
        yield from models(name)
    elif name in REDUCTIONS:
        yield from reductions(name, draw)
    else:
        yield from AWKWARD_LAYERS.get(name, [])
        yield from (layer(name, draw, large=index % 2 == 1) for index in range(DRAWS))


def seconds(work: Callable[[], object], calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def prepare(work: Callable[[], object], invariant: bool) -> tuple[int, int]:
    """How many calls make a run, and the bytes that one allocates."""
    with kmint.batch_invariant(invariant):
        seconds(work, WARM_CALLS if invariant else 2)
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        once = seconds(work, 2)
        return math.ceil(RUN_SECONDS / once), torch.cuda.max_memory_allocated() - before


def microseconds(work: Callable[[], object], calls: int, invariant: bool) -> float:
    with kmint.batch_invariant(invariant):
        seconds(work, math.ceil(calls / 8))
        return 1e6 * seconds(work, calls)


def compare(name: str, case: Case, warm: bool) -> dict[str, object]:
    operands = [torch.randn(shape, device="cuda").to(case.dtype) for shape in case.shapes]
    if case.note == CHANNELS_LAST:
        operands = [x.contiguous(memory_format=torch.channels_last) for x in operands]
    work, contenders = functools.partial(case.function, *operands), (True,) if warm else (True, False)
    calls, peaks = zip(*(prepare(work, invariant) for invariant in contenders), strict=True)
    rounds = [
        [microseconds(work, *run) for run in zip(calls, contenders, strict=True)] for _ in range(ROUNDS)
    ]
    times = [statistics.median(runs) for runs in zip(*rounds, strict=True)]
    memories = [peak + sum(x.nbytes for x in operands) for peak in peaks]
    return {
        "op": name,
        "shapes": " ".join("x".join(map(str, shape)) for shape in case.shapes),
        "dtype": str(case.dtype).removeprefix("torch."),
        "note": case.note,
        "pytorch_us": round(times[-1], 1),
        "kmint_us": round(times[0], 1),
        "time_ratio": round(times[0] / times[-1], 3),
        "memory_ratio": round(memories[0] / memories[-1], 2),
    }


@torch.no_grad()
def main() -> None:
    names = [*REDUCTIONS, *LAYERS, *MODELS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=Path("mode.csv"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--warm", action="store_true")
    options = parser.parse_args()
    ratios: dict[str, list[float]] = {name: [] for name in options.only}

    def rows() -> Iterator[dict[str, object]]:
        for name in options.only:
            for case in cases(name, options.seed):
                row = compare(name, case, options.warm)
                ratios[name].append(row["time_ratio"])
                yield row

    harness.write_csv(options.results, rows())
    ratios["all operators"] = [ratio for name in ratios if name not in MODELS for ratio in ratios[name]]
    for name, found in ratios.items():
        if found:
            print(f"{name}: geometric mean {statistics.geometric_mean(found):.2f}, worst {max(found):.2f}")


if __name__ == "__main__":
    main()
