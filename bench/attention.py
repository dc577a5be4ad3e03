"""Times attention beside PyTorch's fastest kernel for each case, and writes one CSV row per case."""

import argparse
import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import harness
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import kmint

BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


@dataclass
class Case:
    batch: int
    queries: int
    keys: int
    mask: str | None = None
    heads: int = 32
    key_heads: int = 8
    size: int = 128
    dtype: torch.dtype = torch.bfloat16
    backward: bool = False


# Where there is a mask, `transformers` repeats the keys and values for each query head.
CASES = {
    "causal": Case(1, 4096, 4096),
    "padded prompts": Case(8, 3000, 3000, "padding", key_heads=32),
    "padded decoding": Case(8, 1, 3000, "padding", key_heads=32),
    "decoding": Case(8, 1, 3000),
    "decoding alone": Case(1, 1, 3000),
    "long decoding alone": Case(1, 1, 32768),
    "short prompt": Case(1, 150, 150),
    "window of 1024": Case(1, 4096, 4096, "window", key_heads=32),
    "packing": Case(1, 4096, 4096, "packing", key_heads=32),
    "bias": Case(1, 2048, 2048, "bias", key_heads=32),
    "causal, heads of 64": Case(1, 4096, 4096, size=64),
    "causal, heads of 256": Case(1, 4096, 4096, heads=16, size=256),
    "causal, FP32": Case(1, 2048, 2048, key_heads=32, dtype=torch.float32),
    "causal, with backward": Case(1, 4096, 4096, backward=True),
}


def mask_of(case: Case) -> Tensor | None:
    key = torch.arange(case.keys, device="cuda")
    query = key[-case.queries :].view(1, 1, -1, 1)
    causal = key <= query
    match case.mask:
        case "padding":
            return causal & (key >= 13 * torch.arange(case.batch, device="cuda").view(-1, 1, 1, 1))
        case "window":
            return causal & (key > query - 1024)
        case "packing":
            return causal & (key // 333 == query // 333)
        case "bias":
            return torch.randn(1, case.heads, case.queries, case.keys, device="cuda", dtype=case.dtype)
    return None


def measure(case: Case) -> dict[str, float]:
    options = {"device": "cuda", "dtype": case.dtype}
    query = torch.randn(case.batch, case.queries, case.heads, case.size, **options).transpose(1, 2)
    cache = torch.randn(2, case.batch, case.key_heads, case.keys, case.size, **options)
    mask = mask_of(case)
    causal = mask is None and case.queries > 1

    def run(attend: Callable[[Tensor, Tensor, Tensor], Tensor], cache: Tensor) -> Tensor:
        inputs = [x.detach().requires_grad_(case.backward) for x in (query, *cache)]
        result = attend(*inputs)
        if case.backward:
            torch.autograd.grad(result, inputs, query)
        return result.detach()

    def ours(cache: Tensor) -> Tensor:
        return run(functools.partial(kmint.attention, mask=mask, causal=causal), cache)

    stock = functools.partial(scaled_dot_product_attention, attn_mask=mask, is_causal=causal, enable_gqa=True)
    contenders: dict[str, harness.Contender] = {"kmint": ours}
    for name, backend in BACKENDS.items():

        def peer(cache: Tensor, backend: SDPBackend = backend) -> Tensor:
            with sdpa_kernel(backend):
                return run(stock, cache)

        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                expected = peer(cache)
        except RuntimeError:  # this backend does not take the case
            continue
        # The last queries see keys in every case. cuDNN does not give zeros for those that see none.
        torch.testing.assert_close(ours(cache)[:, :, -99:], expected[:, :, -99:], rtol=0.02, atol=0.02)
        contenders[name] = peer
    return harness.measure(contenders, cache, after_plain=True)


def rows(names: list[str]) -> Iterator[dict[str, object]]:
    for name in names:
        times = measure(CASES[name])
        ours = times.pop("kmint")
        best = min(times, key=times.__getitem__)
        yield {
            "case": name,
            "kmint_us": round(ours, 1),
            "pytorch_us": round(times[best], 1),
            "backend": best,
            "speedup": round(times[best] / ours, 2),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    harness.write_csv(arguments.csv, rows(arguments.cases))


if __name__ == "__main__":
    main()
