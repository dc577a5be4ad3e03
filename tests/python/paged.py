"""Random sequences for paged and packed attention, the calls that serve parts of them, and FP64's answers."""

import dataclasses
import itertools
from typing import NamedTuple

import torch

import kmint

UNWRITTEN = 77.0


@dataclasses.dataclass(frozen=True)
class Layer:
    heads: int
    key_heads: int
    width: int
    value_width: int = 0  # zero for the keys' width
    dtype: torch.dtype = torch.bfloat16
    cache_dtype: torch.dtype | None = None
    window: int | None = None
    softcap: float | None = None
    sinks: torch.dtype | None = None
    tail: int = 0  # the query's columns that go in `query_tail`
    scale: float | None = None


class Span(NamedTuple):
    """A request: these tokens of a sequence are its queries."""

    sequence: int
    first: int
    end: int


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32).to(device, non_blocking=True)


def nans(shape, like):
    """All ones are a NaN in every dtype of a cache."""
    *outer, last = shape
    bytes_ = torch.full((*outer, last * like.element_size()), 255, dtype=torch.uint8, device=like.device)
    return bytes_.view(like.dtype)


def as_integers(x):
    return x.view(torch.int16 if x.element_size() == 2 else torch.uint8)


def laid_out(x, layout):
    """A copy with NaN in its gaps. The last two layouts have rows that are not aligned."""
    width = x.shape[-1]
    if layout == "heads first":
        copy = nans((*x.transpose(-2, -3).shape[:-1], 2 * width), x).transpose(-2, -3)[..., width:]
    elif layout == "shifted":
        copy = nans((*x.shape[:-1], width + 3), x)[..., 1:-2]
    elif layout == "spread":
        copy = nans((*x.shape[:-1], 2 * width), x)[..., ::2]
    else:
        return x
    as_integers(copy).copy_(as_integers(x))
    return copy


class Sequences:
    def __init__(self, layer, lengths, device):
        self.layer, self.lengths, self.device = layer, lengths, device
        self.is_latent = layer.width > 256
        self.value_width = layer.value_width or layer.width

        def draw(heads, width, dtype, deviation):
            return [(deviation * torch.randn(n, heads, width, device=device)).to(dtype) for n in lengths]

        cache_dtype = layer.cache_dtype or layer.dtype
        self.queries = draw(layer.heads, layer.width, layer.dtype, 2)  # a few keys get much of the weight
        self.keys = draw(layer.key_heads, layer.width, cache_dtype, 3 if layer.cache_dtype else 1)
        self.values = draw(layer.key_heads, self.value_width, cache_dtype, 1)
        if self.is_latent:
            self.values = [keys[..., : self.value_width] for keys in self.keys]
        self.sinks = layer.sinks and (3 + 3 * torch.randn(layer.heads, device=device)).to(layer.sinks)
        self.scales = {}
        if layer.cache_dtype:
            self.scales["key_scale"] = torch.tensor(0.3, device=device)
            self.scales["value_scale"] = torch.tensor([1.7], device=device)
        self.options = {"window": layer.window, "softcap": layer.softcap, "scale": layer.scale}

    def whole(self):
        return [Span(i, 0, length) for i, length in enumerate(self.lengths)]

    def arguments(self, spans, page_size=16, layout=None, heads=None, context=0):
        """Those of `paged_attention`. Pages are shuffled, and shared by the requests of a sequence. Slots
        that no query sees hold NaN, and the table's unused entries are out of range."""
        layer, heads = self.layer, slice(*(heads or (0, self.layer.heads)))
        group = layer.heads // layer.key_heads
        key_heads = slice(heads.start // group, (heads.stop - 1) // group + 1)
        counts = [-(-length // page_size) for length in self.lengths]
        pages = torch.randperm(sum(counts) + 1, device=self.device)[1:].split(counts)
        table = ints(1 << 30, self.device).repeat(len(counts), max(*counts, context // page_size))
        caches = [
            nans((sum(counts) + 1, page_size, *x[0][:, key_heads].shape[1:]), x[0])
            for x in (self.keys, self.values)
        ]
        for i in {span.sequence for span in spans}:
            own = [span for span in spans if span.sequence == i]
            end = max(span.end for span in own)
            first = max(min(span.first for span in own) + 1 - (layer.window or end + 1), 0)
            used = slice(first // page_size, -(-end // page_size))
            table[i, used] = pages[i][used].int()
            at = torch.arange(first, max(first, end), device=self.device)
            for cache, rows in zip(caches, (self.keys[i], self.values[i]), strict=True):
                as_integers(cache)[pages[i][at // page_size], at % page_size] = as_integers(rows)[
                    at, key_heads
                ]
        keys, values = (laid_out(cache, layout) for cache in caches)

        query = torch.cat([self.queries[i][first:end, heads] for i, first, end in spans])
        counts = [span.end - span.first for span in spans]
        out = query.new_full((*query.shape[:2], self.value_width), UNWRITTEN)
        return {
            "query": laid_out(query[..., : layer.width - layer.tail], layout),
            "query_tail": laid_out(query[..., -layer.tail :].clone(), layout) if layer.tail else None,
            "key_cache": keys,
            "value_cache": keys[..., : self.value_width] if self.is_latent else values,
            "page_table": table[ints([span.sequence for span in spans], self.device)],
            "query_starts": ints([0, *itertools.accumulate(counts)], self.device),
            "lengths": ints([span.end for span in spans], self.device),
            "max_queries": max(counts),
            "sinks": None if self.sinks is None else self.sinks[heads],
            "out": laid_out(out, layout),
            **self.scales,
            **self.options,
        }

    def paged(self, spans, **placement):
        return kmint.paged_attention(**self.arguments(spans, **placement))

    def packed(self, layout=None):
        query, key, value = (laid_out(torch.cat(x), layout) for x in (self.queries, self.keys, self.values))
        value = key[..., : self.value_width] if self.is_latent else value
        starts = ints([0, *itertools.accumulate(self.lengths)], self.device)
        options = {"max_length": max(self.lengths), "sinks": self.sinks, **self.options}
        return kmint.varlen_attention(query, key, value, starts, **options)

    def rows_of(self, spans, of_whole):
        """The part of a result for all the sequences that belongs to these requests."""
        starts = [0, *itertools.accumulate(self.lengths)]
        return torch.cat([of_whole[starts[i] + first : starts[i] + end] for i, first, end in spans])

    def exact(self, spans):
        """The outputs, and the same weighted sums of the values' magnitudes."""
        key_scale, value_scale = (self.scales.get(name, 1) for name in ("key_scale", "value_scale"))
        parts = []
        for i, first, end in spans:
            keys, values = (
                self.keys[i][:end].double() * key_scale,
                self.values[i][:end].double() * value_scale,
            )
            both = torch.cat([values, values.abs()], -1)
            parts.append(attend(self.queries[i][first:end].double(), keys, both, self.sinks, **self.options))
        return torch.cat(parts).chunk(2, -1)


def attend(query, key, value, sinks=None, *, window=None, softcap=None, scale=None):
    """One sequence in plain PyTorch. The queries are its last tokens."""
    grouped = query.unflatten(1, (key.shape[1], -1))
    logits = torch.einsum("qhgd,khd->hgqk", grouped, key) * (scale or query.shape[-1] ** -0.5)
    logits = (logits / softcap).tanh() * softcap if softcap else logits
    at = torch.arange(len(key), device=key.device)
    distance = at[len(key) - len(query) :, None] - at
    logits = logits.where((distance >= 0) & (distance < (window or len(key))), -torch.inf)
    largest = logits.detach().amax(-1, keepdim=True)
    weights = (logits - largest).exp()
    total = weights.sum(-1, keepdim=True)
    if sinks is not None:
        total = total + (sinks.to(query.dtype).view(key.shape[1], -1, 1, 1) - largest).exp()
    return torch.einsum("hgqk,khd->qhgd", weights / total, value).flatten(1, 2)


def _runs(numbers):
    """As "0-3, 7", with the first few runs only."""
    groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in group] for _, group in groups]
    texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(texts[:8]) + (f" ... {texts[-1]} ({len(runs)} runs)" if len(runs) > 8 else "")


def describe(wrong, found, wanted, spans):
    """Says where a result is wrong, and by how much."""
    tokens = [(span.sequence, at) for span in spans for at in range(span.first, span.end)]
    rows = wrong.flatten(1).any(1).nonzero().flatten().tolist()
    places = [
        f"{_runs(sorted({at for _, at in own}))} of sequence {sequence}"
        for sequence, own in itertools.groupby(sorted(tokens[row] for row in rows), lambda token: token[0])
    ]
    heads, columns = (_runs(wrong.any(0).any(axis).nonzero().flatten().tolist()) for axis in (1, 0))
    x, y = found[wrong].double(), wanted[wrong].double()
    row, head, column = wrong.nonzero()[0].tolist()
    return (
        f"{len(x)} of {wrong.numel()} elements, in {len(rows)} of {len(tokens)} tokens, are wrong by up to "
        f"{(x - y).nan_to_num(0).abs().max():.3g} ({x.isnan().sum()} NaN, {(x == 0).sum()} zero, "
        f"{(x == UNWRITTEN).sum()} unwritten); tokens {'; '.join(places)}; heads {heads}; columns {columns}; "
        f"first token {tokens[row][1]}, head {head}, column {column}: {x[0]:.6g} for {y[0]:.6g}"
    )


class Findings:
    """Checks several calls, so that one failure shows which kernels share a fault. It waits for the GPU only
    at the end, as each wait is slow where processes share one."""

    def __init__(self):
        self.checks = []

    def compare(self, name, wrong, found, wanted, spans):
        self.checks.append((name, wrong.any(), lambda: describe(wrong, found, wanted, spans)))

    def same_bits(self, name, found, wanted, spans):
        self.compare(name, (as_integers(found) != as_integers(wanted)) | found.isnan(), found, wanted, spans)

    def accurate(self, name, found, exact, magnitudes, spans, typical=True):
        """The weights and the output are each rounded once. That bounds every error, and the typical one."""
        error, unit = (found - exact).abs(), torch.finfo(found.dtype).eps / 2
        bound = unit * (exact.abs() + magnitudes) + 1e-4 * (1 + magnitudes)
        self.compare(name, ~(error <= bound), found, exact, spans)
        if typical:
            ratio = error.norm() / (exact.to(found.dtype) - exact).norm()
            self.checks.append(
                (f"{name}, typically", ratio > 2, lambda: f"{ratio:.2f} times rounding's error")
            )

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        if error:
            return
        outcomes = list(
            zip(self.checks, torch.stack([check[1] for check in self.checks]).tolist(), strict=True)
        )
        failures = [f"{name}: {explain()}" for (name, _, explain), failed in outcomes if failed]
        passes = ", ".join(name for (name, _, _), failed in outcomes if not failed)
        assert not failures, "\n".join([*failures, f"passed: {passes or 'nothing'}"])
