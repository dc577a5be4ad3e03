"""Times kmint's matrix products beside cuBLAS and, where it is installed, DeepGEMM, and measures their error.

Writes one CSV row per case and contender; gemm_report.py turns the file into a summary and a plot.
"""

import argparse
import functools
import importlib
import importlib.util
import multiprocessing
import statistics
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import harness
import torch
from cublaslt import BmmFp8
from gemm_cases import Case, case_sets

import kmint

BLOCK = 128
FP64_EXPONENT = 0x7FF << 52
LONG_MICROSECONDS = 50
MLA_ROPE = 64  # DeepSeek keeps this many rotary columns after those of its queries and their products

deep_gemm = importlib.import_module("deep_gemm") if importlib.util.find_spec("deep_gemm") else None


@dataclass
class Entry:
    """A contender, and the scales that it applies to each element of a and of the weight."""

    call: harness.Contender
    scales: tuple[torch.Tensor | float, torch.Tensor | float] = (1.0, 1.0)


@dataclass
class Product:
    """out = a @ weight.mT, each with a batch in front."""

    a: torch.Tensor
    weight: torch.Tensor
    out: torch.Tensor
    entries: dict[str, Entry] = field(default_factory=dict)


def operands(case: Case) -> Product:
    """Normal values, laid out as the case's kind asks."""
    dtypes = {"f32": torch.float32, "fp8": torch.float8_e4m3fn, "block": torch.float8_e4m3fn}
    dtype = dtypes.get(case.kind, torch.bfloat16)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda").to(dtype)

    out_dtype = torch.float32 if case.kind == "f32" else torch.bfloat16
    if case.kind == "mla":
        rope = MLA_ROPE if case.n > case.k else 0
        a = normal(case.m, case.batch, case.k + rope)[..., : case.k].transpose(0, 1)
        out = a.new_empty(case.m, case.batch, case.n + rope)[..., : case.n].transpose(0, 1)
        return Product(a, normal(case.batch, case.n, case.k), out)
    if case.kind == "odd_a":
        a, weight = normal(case.batch, case.m, case.k), normal(case.batch, case.k, case.n).mT
        return Product(a, weight, a.new_empty(case.batch, case.m, case.n))
    skipped = 1 if case.kind == "unaligned" else 0  # makes both the address and the row stride odd
    a, weight = (normal(case.batch, rows, skipped + case.k)[..., skipped:] for rows in (case.m, case.n))
    return Product(a, weight, a.new_empty(case.batch, case.m, case.n, dtype=out_dtype))


def random_scales(*shape: int) -> torch.Tensor:
    return torch.rand(shape, device="cuda") + 0.5


def deepgemm_entries(entry: Entry) -> Iterator[tuple[str, Entry]]:
    """Without its dependent launch, which costs time after a plain kernel, and with it."""

    def call(pdl: bool, weight: torch.Tensor) -> None:
        assert deep_gemm
        deep_gemm.set_pdl(pdl)
        entry.call(weight)

    for name, pdl in (("deepgemm", False), ("deepgemm_pdl", True)):
        yield name, Entry(functools.partial(call, pdl), entry.scales)


def float_entries(case: Case, product: Product) -> Iterator[tuple[str, Entry]]:
    if case.kind in ("mla", "odd_a"):
        yield "kmint", Entry(lambda weight: kmint.bmm(product.a, weight.mT, out=product.out))
        yield "cublas", Entry(lambda weight: torch.bmm(product.a, weight.mT, out=product.out))
        return
    a, out = product.a[0], product.out[0]
    yield "kmint", Entry(lambda weight: kmint.matmul(a, weight[0].T, out=out))
    yield "cublas", Entry(lambda weight: torch.mm(a, weight[0].T, out=out))
    if deep_gemm and case.kind == "bf16":
        yield from deepgemm_entries(
            Entry(lambda weight: deep_gemm.bf16_gemm_nt(a, weight[0], out, compiled_dims="nk"))
        )


def block_entries(case: Case, product: Product) -> Iterator[tuple[str, Entry]]:
    a, out = product.a, product.out
    # Column-major with aligned columns, which DeepGEMM takes without a copy.
    a_scale = random_scales(case.k // BLOCK, -(-case.m // 4) * 4).T[: case.m]
    b_scale = random_scales(-(-case.n // BLOCK), case.k // BLOCK)
    spread = (
        a_scale.repeat_interleave(BLOCK, 1),
        b_scale.repeat_interleave(BLOCK, 0)[: case.n].repeat_interleave(BLOCK, 1),
    )
    yield "kmint", Entry(lambda weight: kmint.bmm_fp8(a, weight.mT, a_scale, b_scale, out.dtype, out), spread)
    if deep_gemm:

        def call(weight: torch.Tensor) -> None:
            deep_gemm.fp8_gemm_nt((a[0], a_scale), (weight[0], b_scale), out[0], compiled_dims="nk")

        yield from deepgemm_entries(Entry(call, spread))


def fp8_entries(case: Case, product: Product) -> Iterator[tuple[str, Entry]]:
    a, out = product.a, product.out
    scales = random_scales(), random_scales()
    if case.kind == "block":
        yield from block_entries(case, product)
    else:
        yield "kmint", Entry(lambda weight: kmint.bmm_fp8(a, weight.mT, *scales, out.dtype, out), scales)
    for name, fast in (("cublas", False), ("cublas_fast", True)):
        yield name, Entry(BmmFp8(a, product.weight, scales, out, fast_accumulation=fast), scales)


def prepare(case: Case) -> Product:
    torch.manual_seed(0)
    product = operands(case)
    product.entries.update((fp8_entries if product.a.element_size() == 1 else float_entries)(case, product))
    return product


def error(product: Product, entry: Entry) -> str:
    """The least c for which every element is within c * sum(|a * b|) of FP64, plus the output's rounding."""
    product.out.fill_(torch.nan)
    entry.call(product.weight)
    a, b = product.a.double() * entry.scales[0], (product.weight.double() * entry.scales[1]).mT
    found = product.out.double()
    binade = (found.view(torch.int64) & FP64_EXPONENT).view(torch.float64)
    rounding = binade.mul_(torch.finfo(product.out.dtype).eps / 2)
    excess = found.sub_(a @ b).abs_().sub_(rounding).div_(a.abs() @ b.abs())
    return f"{excess.max().clamp(min=0).item():.2e}"


def steady_times(contenders: dict[str, harness.Contender], weight: torch.Tensor) -> dict[str, float]:
    """After a plain kernel. A long product drifts at the power limit, so it gets the median of three runs."""
    runs = [harness.measure(contenders, weight, after_plain=True)]
    if runs[0]["kmint"] > LONG_MICROSECONDS:
        runs += [harness.measure(contenders, weight, after_plain=True) for _ in range(2)]
    return {name: statistics.median(run[name] for run in runs) for name in contenders}


def run_case(case: Case) -> Iterator[dict[str, object]]:
    product = prepare(case)
    contenders = {name: entry.call for name, entry in product.entries.items()}
    if case.m <= 64 and case.kind not in ("unaligned", "odd_a"):
        contenders["read"] = harness.read_floor
    back_to_back = harness.measure(contenders, product.weight)
    after_plain = steady_times(contenders, product.weight)

    normal = {name: error(product, entry) for name, entry in product.entries.items()}
    same_sign = {}
    if product.a.element_size() == 1:
        for tensor in (product.a, product.weight):
            tensor.view(torch.uint8).bitwise_and_(0x7F)
        same_sign = {name: error(product, entry) for name, entry in product.entries.items()}
    for name in contenders:
        yield {
            "batch": case.batch,
            "m": case.m,
            "n": case.n,
            "k": case.k,
            "contender": name,
            "back_to_back": f"{back_to_back[name]:.2f}",
            "after_plain": f"{after_plain[name]:.2f}",
            "error_normal": normal.get(name, ""),
            "error_same_sign": same_sign.get(name, ""),
        }


def compile_case(case: Case) -> None:
    product = prepare(case)
    for entry in product.entries.values():
        entry.call(product.weight)
    harness.read_floor(product.weight.contiguous())
    torch.cuda.synchronize()


def main() -> None:
    names = list(case_sets(0))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=names, default=names)
    parser.add_argument("--seed", type=int, default=0, help="draws the random layers")
    parser.add_argument("--csv", type=Path, default=Path("gemm.csv"))
    parser.add_argument(
        "--compile", type=int, metavar="N", help="only fill the kernel caches, in N processes"
    )
    options = parser.parse_args()
    cases = [(name, case) for name in options.sets for case in case_sets(options.seed)[name]]
    if options.compile:
        with ProcessPoolExecutor(options.compile, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(compile_case, [case for _, case in cases]))
        return
    harness.write_csv(options.csv, ({"set": name, **row} for name, case in cases for row in run_case(case)))


if __name__ == "__main__":
    main()
