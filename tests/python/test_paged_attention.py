"""Paged and packed attention: accuracy, and one set of bits for a token in every phase."""

import dataclasses
import itertools
import random

import pytest
import torch
from checks import randn, same_bits
from paged import UNWRITTEN, Findings, Layer, Sequences, Span, as_integers, attend, ints

import kmint

BF16, F16, E4M3, E5M2 = torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2

LAYERS = {
    "llama": Layer(8, 2, 128),
    "ungrouped": Layer(3, 3, 128),
    "groups_of_7_f16": Layer(14, 2, 128, dtype=F16),
    "group_of_48": Layer(48, 1, 64),
    "gpt_oss": Layer(16, 2, 64, window=128, sinks=BF16),
    "window_700": Layer(4, 2, 128, window=700, sinks=torch.float32),
    "window_3": Layer(4, 1, 128, window=3),
    "heads_of_256": Layer(4, 2, 256),
    "gemma_2": Layer(4, 2, 256, window=1024, softcap=4.0, scale=0.1),
    "softcap_f16": Layer(4, 1, 64, dtype=F16, softcap=30.0, sinks=F16),
    "fp8": Layer(8, 2, 128, cache_dtype=E4M3),
    "fp8_e5m2_f16": Layer(4, 2, 64, dtype=F16, cache_dtype=E5M2, window=600, softcap=8.0, sinks=BF16),
    "mla": Layer(16, 1, 576, 512, tail=64, scale=0.07),
    "mla_fp8": Layer(5, 1, 576, 512, cache_dtype=E4M3),
    "mla_unabsorbed": Layer(2, 2, 192, 128, tail=64),
    "heads_of_80": Layer(6, 2, 80),
    "heads_of_72_and_200": Layer(2, 1, 72, 200, dtype=F16),
    "odd_widths": Layer(4, 2, 21, 35, window=513, tail=5),
}
# The stand-in says nothing about kernels, so a few small layers are enough to check the Python around them.
ON_CPU = ("gpt_oss", "fp8_e5m2_f16", "mla", "odd_widths")


def draw(layer, device):
    """The first sequence has several segments, and the others end on either side of a block."""
    if device == "cuda":
        return Sequences(layer, [1700, 1, 127, 641], device)
    return Sequences(dataclasses.replace(layer, window=layer.window and 9), [40, 1, 7, 17], device)


@pytest.fixture(
    params=[pytest.param(name, marks=[] if name in ON_CPU else [pytest.mark.gpu]) for name in LAYERS]
)
def data(request, device):
    return draw(LAYERS[request.param], device)


def steps(data, queries, count):
    """Requests of a few queries, which end at the edge of a block, a segment or a window, or anywhere."""
    length, window = data.lengths[0], data.layer.window or 0
    edges = [edge + shift for edge in (0, 512, 1024, 128, 64, window, window + 512) for shift in (1, 0, 2)]
    ends = [
        length,
        *(end for end in edges if 0 < end <= length),
        *random.Random(0).choices(range(1, length), k=count),
    ]
    return [Span(0, max(end - queries, 0), end) for end in ends[:count]]


def phases(data):
    """Requests that between them take every kind of tile, split and whole."""
    length = data.lengths[0]
    cuts = sorted({0, length, *random.Random(1).sample(range(length), 9)})
    chunks = [Span(0, *pair) for pair in itertools.pairwise(cuts)]
    return {
        "one decode": steps(data, 1, 1),
        "a few decodes": steps(data, 1, 24),
        "every token decoded": [Span(0, at, at + 1) for at in range(length)],
        "verifying 4": steps(data, 4, 24),
        "verifying 16": steps(data, 16, 5),
        "one short chunk": [Span(0, length - length // 11, length)],
        "chunks": chunks,
        "mixed": [*steps(data, 1, 20), data.whole()[3], Span(2, 0, 0), *steps(data, 3, 20), *chunks[-2:]],
    }


def test_accuracy(data):
    whole = data.whole()
    exact = data.exact(whole)
    with Findings() as findings:
        findings.accurate("unaligned prefill", data.paged(whole, layout="shifted"), *exact, whole)
        findings.accurate("prefill", data.paged(whole), *exact, whole)
        for name, spans in phases(data).items():
            findings.accurate(name, data.paged(spans), *(data.rows_of(spans, x) for x in exact), spans)


def test_every_phase_has_the_bits_of_a_prefill(data):
    whole = data.paged(data.whole())
    with Findings() as findings:
        for name, spans in phases(data).items():
            findings.same_bits(name, data.paged(spans), data.rows_of(spans, whole), spans)
        spans = phases(data)["one short chunk"]
        found = data.paged(spans, layout="shifted")
        findings.same_bits("an unaligned chunk", found, data.rows_of(spans, whole), spans)
        spans = phases(data)["mixed"]
        for max_queries in (0, 1):
            found = kmint.paged_attention(**data.arguments(spans) | {"max_queries": max_queries})
            findings.same_bits(f"max_queries={max_queries}", found, data.rows_of(spans, whole), spans)
        if not data.layer.cache_dtype:
            findings.same_bits("packed", data.packed(), whole, data.whole())
            findings.same_bits("packed and unaligned", data.packed("shifted"), whole, data.whole())


def test_pages_layouts_and_shares_of_heads_change_no_bit(data):
    heads, group = data.layer.heads, data.layer.heads // data.layer.key_heads
    placements = [
        *({"page_size": size} for size in (1, 7, 64, 2000)),
        {"context": 1 << 17},
        *({"layout": layout} for layout in ("heads first", "shifted", "spread")),
        *({"heads": share} for share in ((heads - group, heads), (0, (group + 1) // 2), (heads - 1, heads))),
    ]
    with Findings() as findings:
        for name, spans in {"prefill": data.whole(), "decode": steps(data, 1, 24)}.items():
            plain = data.paged(spans)
            for placement in placements:
                wanted = plain[:, slice(*placement.get("heads", (0, heads)))]
                findings.same_bits(f"{name} {placement}", data.paged(spans, **placement), wanted, spans)


@pytest.mark.parametrize("part", ["keys", "values"])
def test_nan_reaches_only_the_queries_that_see_it(data, part):
    """Every call here has NaN in its unused slots. This one also has it in a key of the request itself."""
    whole, length = data.paged(data.whole()), data.lengths[0]
    poisoned = length * 9 // 20
    as_integers(getattr(data, part)[0])[poisoned] = 255 if data.layer.cache_dtype else -1
    window = data.layer.window or length
    near = [
        end + shift for end in (poisoned, poisoned + window) for shift in range(-2, 5) if end + 5 < length
    ]
    calls = {
        "prefill": data.whole()[:1],
        "chunk": [Span(0, poisoned * 9 // 10, poisoned + 9)],
        "verifying": [Span(0, end - 4, end) for end in near],
        "decode": [Span(0, end - 1, end) for end in near],
    }
    with Findings() as findings:
        for (name, spans), layout in itertools.product(calls.items(), (None, "shifted")):
            at = ints([at for span in spans for at in range(span.first, span.end)], data.device)
            sees = ((at >= poisoned) & (at < poisoned + window)).view(-1, 1, 1)
            found, wanted = data.paged(spans, layout=layout), data.rows_of(spans, whole)
            wrong = torch.where(sees, ~found.isnan(), as_integers(found) != as_integers(wanted))
            label = f"{name}, {layout or 'aligned'}, NaN at {poisoned}"
            findings.compare(label, wrong, found, wanted.where(~sees, torch.nan), spans)


@pytest.mark.gpu
@pytest.mark.parametrize("scale", [1e-18, 800.0, 1e12])
def test_extreme_scales(scale):
    data = draw(Layer(8, 2, 128, scale=scale), "cuda")
    data.queries, data.keys = (
        [x.round() for x in part] for part in (data.queries, data.keys)
    )  # exact scores
    spans, whole = steps(data, 2, 24), data.paged(data.whole())
    with Findings() as findings:
        findings.accurate("prefill", whole, *data.exact(data.whole()), data.whole(), typical=False)
        findings.same_bits("verifying", data.paged(spans), data.rows_of(spans, whole), spans)
        findings.same_bits("unaligned", data.paged(data.whole(), layout="shifted"), whole, data.whole())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "mla"])
def test_a_long_context(name):
    data = Sequences(LAYERS[name], [40000], "cuda")
    last = [Span(0, 39996, 40000)]
    found = data.paged(last)
    with Findings() as findings:
        findings.accurate("verifying", found, *data.exact(last), last)
        findings.same_bits("decode", data.paged([Span(0, 39999, 40000)]), found[-1:], [Span(0, 39999, 40000)])
        for queries in (100, 3000):
            findings.same_bits(
                f"chunk of {queries}", data.paged([Span(0, 40000 - queries, 40000)])[-4:], found, last
            )


@pytest.mark.gpu
def test_requests_beyond_the_workspace_stay_whole():
    data = Sequences(Layer(64, 8, 256), [2000], "cuda")
    spans = [Span(0, end - 16, end) for end in range(1600, 2000, 8)]  # their segments would take 200 MB
    with Findings() as findings:
        findings.same_bits(
            "verifying", data.paged(spans), data.rows_of(spans, data.paged(data.whole())), spans
        )


@pytest.mark.gpu
@pytest.mark.parametrize("shortest", [1600, 600])  # only the first batch is even enough to stay unsplit
def test_decodes_that_fill_the_gpu(shortest):
    data = Sequences(LAYERS["llama"], [1700], "cuda")
    spans = [Span(0, end - 1, end) for end in [*range(shortest, shortest + 60), *range(1695, 1700)]]
    with Findings() as findings:
        findings.same_bits("decode", data.paged(spans), data.rows_of(spans, data.paged(data.whole())), spans)


@pytest.mark.gpu
def test_a_cache_beyond_4_gib():
    data = draw(LAYERS["llama"], "cuda")
    with Findings() as findings:
        for name, spans in {"prefill": data.whole(), "decode": steps(data, 1, 24)}.items():
            arguments = data.arguments(spans)
            keys, values = arguments["key_cache"], arguments["value_cache"]
            pool = keys.new_empty(len(keys), (5 << 30) // keys.nbytes, *keys.shape[1:])
            arguments |= {"key_cache": pool[:, 0].copy_(keys), "value_cache": pool[:, 1].copy_(values)}
            findings.same_bits(name, kmint.paged_attention(**arguments), data.paged(spans), spans)


@pytest.mark.parametrize("layout", [None, "shifted"])
@pytest.mark.parametrize("max_queries", [2, 40])
@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_bad_starts_lengths_and_pages_are_clamped(device, name, max_queries, layout):
    layer, width = LAYERS[name], 80 if device == "cuda" else 3
    data = Sequences(layer, [16 * width], device)
    arguments = data.arguments([Span(0, 0, 16 * width)] * 6, layout=layout) | {"max_queries": max_queries}
    for cache in (arguments["key_cache"], arguments["value_cache"]):
        cache.nan_to_num_(0.5)
    table, pages = arguments["page_table"], len(arguments["key_cache"])
    bad_table = table.clone()
    bad_table[:, -3:] = ints([-1, pages, -(2**31)], device)
    table[:, -3:] = pages - 1

    def run(table, starts, lengths):
        out = arguments["out"].fill_(UNWRITTEN)
        changes = {
            "page_table": table,
            "query_starts": ints(starts, device),
            "lengths": ints(lengths, device),
        }
        kmint.paged_attention(**arguments | changes | {"query": arguments["query"][1:11], "out": out[1:11]})
        return out[:12].clone()

    most = 16 * width
    found = run(bad_table, [-7, 2, 4, 6, 8, 2**31 - 1, -(2**31)], [2**31 - 1, -(2**31), 1, most + 1, most, 5])
    assert same_bits(found, run(table, [0, 2, 4, 6, 8, 10, 10], [most, 0, 1, most, most, 5]))
    assert (found[[0, 11]] == UNWRITTEN).all()
    assert (found[3:6] == 0).all(), "these queries see no key"
    assert (found[[1, 2, 6, 7, 8, 9, 10]].abs().amax(-1) < 10).all()
    assert (found[[1, 2, 6, 7, 8, 9, 10]].abs().amax(-1) > 0).all()


@pytest.mark.parametrize("queries", [1, 20])
def test_empty_calls_and_padding(device, queries):
    data = draw(LAYERS["llama"], device)
    end = data.lengths[0]
    spans = [Span(0, end - queries, end)]
    wanted = data.paged(spans)
    empty = [Span(1, 0, 0)] * 70 + [Span(0, end, end)]
    arguments = data.arguments([*empty, *spans, *empty])
    padded = torch.cat([arguments["query"], torch.full_like(arguments["query"], torch.nan)])
    out = kmint.paged_attention(**arguments | {"query": padded, "out": torch.full_like(padded, UNWRITTEN)})
    assert same_bits(out[:queries], wanted)
    assert (out[queries:] == UNWRITTEN).all()

    arguments = data.arguments(spans) | {"out": None}
    for without_keys in (
        {"page_table": arguments["page_table"][:, :0]},
        {name: arguments[name][:0] for name in ("key_cache", "value_cache")},
        {name: arguments[name][:, :0] for name in ("key_cache", "value_cache")},
    ):
        assert (kmint.paged_attention(**arguments | without_keys) == 0).all()
    assert kmint.paged_attention(**arguments | {"query": arguments["query"][:0]}).shape == (0, 8, 128)


def test_strided_indices_and_sinks(device):
    data = draw(LAYERS["gpt_oss"], device)
    for spans in (data.whole(), steps(data, 1, 9)):
        arguments = data.arguments(spans)
        for name in ("page_table", "query_starts", "lengths", "sinks"):
            arguments[name] = torch.stack([arguments[name], -arguments[name]], -1)[..., 0]
        assert same_bits(kmint.paged_attention(**arguments), data.paged(spans))


@pytest.mark.gpu
@pytest.mark.parametrize("max_queries", [4, 300])
def test_one_graph_serves_every_batch(max_queries):
    data = draw(LAYERS["llama"], "cuda")
    whole, pool = data.paged(data.whole()), data.arguments(data.whole(), context=8192)
    batch, tokens = 32, 512
    static = pool | {
        "query": pool["query"].new_zeros(tokens, 8, 128),
        "page_table": pool["page_table"][[0] * batch],
        "query_starts": ints([0] * (batch + 1), "cuda"),
        "lengths": ints([0] * batch, "cuda"),
        "max_queries": max_queries,
        "out": None,
    }
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = [kmint.paged_attention(**static) for _ in range(3)]  # these share a workspace
    batches = [steps(data, 1, 1), steps(data, 4, 32), [*steps(data, 1, 9), Span(0, 1500 - max_queries, 1500)]]
    with Findings() as findings:
        for index, spans in enumerate(batches * 2):
            own = data.arguments(spans + [Span(0, 0, 0)] * (batch - len(spans)))
            for name in ("query", "query_starts", "lengths"):
                static[name][: len(own[name])] = own[name]
            graph.replay()
            wanted = data.rows_of(spans, whole)
            for out in outs:
                findings.same_bits(f"replay {index}", out[: len(wanted)], wanted, spans)


@pytest.mark.parametrize(
    "layer",
    [
        Layer(4, 2, 64),
        Layer(4, 1, 64, window=20, sinks=torch.float32),
        Layer(4, 1, 64, dtype=F16, window=33, softcap=3.0, sinks=F16, scale=0.2),
        Layer(2, 1, 576, 512),
    ],
    ids=["plain", "window_and_sinks", "softcap", "mla"],
)
def test_gradients(device, layer):
    data = Sequences(layer, [70, 0, 1, 45], device)
    grad = randn(device, 120, layer.heads, data.value_width, dtype=layer.dtype)
    starts = [0, 70, 70, 71, 116]  # four tokens of padding follow
    inputs = [torch.cat([*x, x[0][:4] * torch.nan]) for x in (data.queries, data.keys, data.values)]
    inputs = inputs[: 2 if data.is_latent else 3] + ([] if data.sinks is None else [data.sinks])

    def operands(query, key, *rest):
        rest = [key[..., : data.value_width]] if data.is_latent else rest
        return query, key, rest[0], rest[1] if len(rest) > 1 else None

    leaves = [x.clone().requires_grad_() for x in inputs]
    *tensors, sinks = operands(*leaves)
    out = kmint.varlen_attention(*tensors, ints(starts, device), max_length=70, sinks=sinks, **data.options)
    assert same_bits(out[:116], data.paged(data.whole()))
    assert (out[116:] == 0).all()

    wide = [x.double().requires_grad_() for x in inputs]
    *tensors, sinks = operands(*wide)
    spans = [slice(*pair) for pair in itertools.pairwise(starts) if pair[0] < pair[1]]
    exact = torch.cat([attend(*(x[span] for x in tensors), sinks, **data.options) for span in spans])
    wanted = torch.autograd.grad(exact, wide, grad[:116].double())
    for x, y in zip(torch.autograd.grad(out, leaves, grad), wanted, strict=True):
        assert (x - y).norm() <= 2 * torch.finfo(layer.dtype).eps * y.norm()


@pytest.mark.parametrize("name", ["gpt_oss", "mla"])
def test_one_compiled_graph_serves_every_length(device, name):
    torch._dynamo.reset()
    backend = "inductor" if (device, name) == ("cuda", "mla") else "aot_eager"
    compiled = torch.compile(kmint.paged_attention, fullgraph=True, dynamic=True, backend=backend)
    data = draw(LAYERS[name], device)
    for spans in (steps(data, 3, 9), steps(data, 5, 11)):
        arguments = data.arguments(spans, page_size=6) | {"out": None}
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert same_bits(compiled(**arguments), data.paged(spans))


def test_a_compiled_training_step(device):
    def step(x, sinks, starts):
        return kmint.varlen_attention(x, x, x, starts, max_length=len(x), window=9, sinks=sinks)

    torch._dynamo.reset()
    inputs = [randn(device, 30, 4, 64).requires_grad_(), randn(device, 4).requires_grad_()]
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    found, wanted = (function(*inputs, ints([0, 11, 30], device)) for function in (compiled, step))
    assert same_bits(found, wanted)
    grads = (torch.autograd.grad(out, inputs, inputs[0].detach()) for out in (found, wanted))
    torch.testing.assert_close(*grads, rtol=0.02, atol=0.05)


def test_refusals(device):
    data = Sequences(LAYERS["mla"], [5], device)
    good = data.arguments(data.whole())
    for changes, error, message in [
        ({"window": 0}, ValueError, "window is 0; it counts the query's own key"),
        ({"scale": 0.0}, ValueError, "scale is 0.0"),
        ({"lengths": good["lengths"].long()}, NotImplementedError, "lengths is i64; it must be i32"),
        (
            {"value_cache": good["value_cache"].clone()},
            NotImplementedError,
            "a view of the first 512 columns",
        ),
    ]:
        with pytest.raises(error, match=message):
            kmint.paged_attention(**good | changes)
    x, starts = randn(device, 5, 2, 64).requires_grad_(), good["query_starts"]
    with pytest.raises(ValueError, match="out= cannot be differentiated"):
        kmint.varlen_attention(x, x, x, starts, max_length=5, out=torch.empty_like(x))
    with pytest.raises(ValueError, match="max_length is 0"):
        kmint.varlen_attention(x, x, x, starts, max_length=0)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a device-side assertion would end the other tests")
def test_a_backward_pass_refuses_too_small_a_max_length(device):
    x = randn(device, 5, 2, 64).requires_grad_()
    out = kmint.varlen_attention(x, x, x, ints([0, 5], device), max_length=4)
    with pytest.raises(RuntimeError, match="longer than max_length"):
        out.sum().backward()
