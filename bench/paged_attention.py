"""Times paged attention beside FlashAttention-3 (FA3), after a plain kernel, and compares their errors.

It writes a CSV row for each contender in each case. bench/paged_attention_report.py summarises them.
"""

import argparse
import functools
import importlib
import itertools
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType

import attention
import harness
import torch
from attention_cases import Case, fixed_cases, random_cases
from torch import Tensor

import kmint

CONTEXT = 40960  # the width of a page table, as in an engine's graph. Both contenders' heuristics read it
RUN = 64  # a request's tokens lie in shuffled runs of this many slots
LATENT_WIDTH = 512
CHECKED_QUERIES, CHECKED_REQUESTS = 32, 4
DENSE_CASES = "causal", "long decoding alone"

Attend = Callable[[Tensor, Tensor, Tensor], object]
"""Writes a problem's `out`, given the query and the two caches."""


def ints(values: Iterable[int]) -> Tensor:
    return torch.tensor(list(values), dtype=torch.int32, device="cuda")


class Problem:
    """A case's tensors. The query and the caches are views of one operand, which the harness copies."""

    def __init__(self, case: Case, cache_dtype: torch.dtype = torch.bfloat16) -> None:
        self.case, self.layer, self.cache_dtype = case, case.layer, cache_dtype
        queries, lengths = case.batch
        self.tokens, self.scale = queries * len(lengths), self.layer.width**-0.5
        self.starts, self.lengths = ints(range(0, self.tokens + 1, queries)), ints(lengths)

        # As in an engine, runs that a window has passed have no memory.
        first_keys = (self.lengths - queries + 1 - (self.layer.window or CONTEXT)).view(-1, 1)
        run_starts = torch.arange(0, CONTEXT, RUN, device="cuda")
        used = (run_starts + RUN > first_keys) & (run_starts < self.lengths.view(-1, 1))
        count = int(used.sum())
        runs = torch.zeros_like(used, dtype=torch.int64).masked_scatter(
            used, torch.randperm(count, device="cuda")
        )
        self.slots = (runs.unsqueeze(2) * RUN + torch.arange(RUN, device="cuda")).flatten(1)
        self.table = (self.slots[:, :: case.page_size] // case.page_size).int().contiguous()

        parts = 1 if self.layer.is_latent else 2
        self.cache_shape = parts, count * RUN // case.page_size, case.page_size, *self.layer[1:3]
        draw = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)
        query, cache = draw(self.tokens, self.layer.heads, self.layer.width), draw(self.cache_shape)
        self.operand = torch.cat([query.flatten(), cache.to(cache_dtype).flatten().view(torch.bfloat16)])
        self.out = query.new_empty(*query.shape[:2], min(self.layer.width, LATENT_WIDTH))
        self.sinks = draw(self.layer.heads) if self.layer.has_sinks else None

    def views(self, operand: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        size = self.tokens * self.layer.heads * self.layer.width
        cache = operand[size:].view(self.cache_dtype).view(self.cache_shape)
        return operand[:size].view(self.tokens, self.layer.heads, -1), cache[0], cache[-1, ..., :LATENT_WIDTH]

    def walk(self, attend: Attend) -> harness.Walk:
        return [functools.partial(attend, *self.views(copy)) for copy in harness.copies_of(self.operand)]

    @functools.cached_property
    def exact(self) -> Tensor:
        """In FP64, for the last queries of the first requests."""
        query, *caches = self.views(self.operand)
        queries, lengths = self.case.batch
        checked = query.unflatten(0, (-1, queries))[:CHECKED_REQUESTS, -CHECKED_QUERIES:].double()
        results = []
        for own, slots, length in zip(checked, self.slots, lengths, strict=False):
            keys, values = (cache.flatten(0, 1).bfloat16()[slots[:length]].double() for cache in caches)
            logits = torch.einsum("qhgd,khd->hgqk", own.unflatten(1, (keys.shape[1], -1)), keys) * self.scale
            at = torch.arange(length, device="cuda")
            distance = at[-len(own) :, None] - at
            logits = logits.where((distance >= 0) & (distance < (self.layer.window or length)), -torch.inf)
            total = logits.logsumexp(-1, keepdim=True)
            if self.sinks is not None:
                total = total.logaddexp(self.sinks.double().view(*total.shape[:2], 1, 1))
            results.append(torch.einsum("hgqk,khd->qhgd", (logits - total).exp(), values).flatten(1, 2))
        return torch.stack(results)

    def error(self, attend: Attend) -> float:
        """The root mean square of the error, over that of the result."""
        self.out.fill_(torch.nan)
        attend(*self.views(self.operand))
        found = self.out.unflatten(0, (-1, self.case.batch.queries))[:CHECKED_REQUESTS, -CHECKED_QUERIES:]
        return float((found - self.exact).norm() / self.exact.norm())


def ours(problem: Problem) -> Attend:
    requests = problem.table, problem.starts, problem.lengths
    options = {"max_queries": problem.case.batch.queries, "scale": problem.scale, "out": problem.out}
    options |= {"window": problem.layer.window, "sinks": problem.sinks}
    if problem.cache_dtype != torch.bfloat16:
        options["key_scale"], options["value_scale"] = torch.ones(2, device="cuda")
    return lambda *operands: kmint.paged_attention(*operands, *requests, **options)


def fa3(module: ModuleType, problem: Problem, splits: int, scheduled: bool) -> Attend:
    """With `splits` of 0 it chooses its own. A schedule is made ahead and is not timed, as in an engine."""
    layer, queries = problem.layer, problem.case.batch.queries
    options = {"cache_seqlens": problem.lengths, "cu_seqlens_q": problem.starts, "causal": True}
    options |= {"num_splits": splits, "window_size": (layer.window - 1, 0) if layer.window else (-1, -1)}
    if scheduled:
        width = layer.width - LATENT_WIDTH if layer.is_latent else layer.width
        sizes = len(problem.lengths), queries, CONTEXT, layer.heads, layer.key_heads, width
        options["scheduler_metadata"] = module.get_scheduler_metadata(
            *sizes, headdim_v=problem.out.shape[2], page_size=problem.case.page_size, **options
        )
    options |= {"page_table": problem.table, "max_seqlen_q": queries, "softmax_scale": problem.scale}
    attend = functools.partial(
        module.flash_attn_with_kvcache, sinks=problem.sinks, out=problem.out, **options
    )
    if not layer.is_latent:
        return attend
    return lambda q, k, v: attend(q[..., LATENT_WIDTH:], k[..., LATENT_WIDTH:], v, qv=q[..., :LATENT_WIDTH])


def contenders(case: Case, peer: ModuleType) -> list[tuple[str, Problem, Attend]]:
    """Those of one name are settings of one contender, and the fastest counts."""
    problem = Problem(case)
    if case.set_name == "fp8":
        narrow = Problem(case, torch.float8_e4m3fn)
        return [("kmint", narrow, ours(narrow)), ("kmint in BF16", problem, ours(problem))]
    splits = [("FA3", 0)]
    if case.set_name.endswith("prefill"):
        splits.append(("FA3", 1))
    elif case.set_name in ("decode", "random-decode"):
        splits.append(("FA3 with one split", 1))
    entered = [("kmint", problem, ours(problem))]
    for (name, count), scheduled in itertools.product(splits, (True, False)):
        try:
            attend = fa3(peer, problem, count, scheduled)
            attend(*problem.views(problem.operand))  # so that the check sees a schedule that has been used
            if not problem.error(attend) < 0.02:
                raise RuntimeError("the result is wrong")
            entered.append((name, problem, attend))
        except RuntimeError as error:
            print(f"{case[:3]}: FA3 is left out with {count=} and {scheduled=}: {error}", file=sys.stderr)
    return entered


def row(names: tuple[object, ...], contender: str, microseconds: float, error: str = "") -> dict[str, object]:
    case = dict(zip(("set", "layer", "batch", "page_size"), names, strict=True))
    return case | {"contender": contender, "microseconds": round(microseconds, 2), "error": error}


def paged_rows(case: Case, peer: ModuleType) -> Iterator[dict[str, object]]:
    if torch.cuda.memory_reserved() > torch.cuda.get_device_properties().total_memory / 3:
        torch.cuda.empty_cache()  # frees the pools of earlier graphs, which cannot happen during a capture
    entered = contenders(case, peer)
    walks = {str(i): problem.walk(attend) for i, (_, problem, attend) in enumerate(entered)}
    times = list(harness.measure_walks(walks, after_plain=True).values())
    for name in dict.fromkeys(name for name, _, _ in entered):
        best = min((i for i in range(len(entered)) if entered[i][0] == name), key=times.__getitem__)
        _, problem, attend = entered[best]
        yield row((*case[:3], case.page_size), name, times[best], f"{problem.error(attend):.3e}")


def rows(peer: ModuleType, seed: int | None, only: str) -> Iterator[dict[str, object]]:
    for case in [*fixed_cases(), *([] if seed is None else random_cases(seed))]:
        if re.search(only, ",".join(map(str, (*case[:3], case.page_size)))):
            yield from paged_rows(case, peer)
    for name in DENSE_CASES:
        if re.search(only, f"dense,llama,{name},"):
            times = attention.measure(attention.CASES[name])
            yield row(("dense", "llama", name, ""), "kmint", times["kmint"])
            yield row(("dense", "llama", name, ""), "cuDNN", times["cudnn"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path)
    parser.add_argument(
        "--only", default="", help="a regular expression to find in SET,LAYER,BATCH,PAGE_SIZE"
    )
    parser.add_argument("--seed", type=int, help="adds cases that are drawn from this seed")
    parser.add_argument("--peer", default="sgl_kernel.flash_attn", help="the module of SGLang's build of FA3")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    harness.write_csv(
        arguments.csv, rows(importlib.import_module(arguments.peer), arguments.seed, arguments.only)
    )


if __name__ == "__main__":
    main()
