"""Stand-ins for paged and packed attention. A query is computed alone, so its bits ignore the batch."""

import numpy as np
from standin import stands_in, store, wide


def _attend(q, k, v, window=None, scale=None, softcap=None, sinks=None, log_sums=None, **_):
    """The queries, `[queries, heads, width]`, are the last tokens of the keys."""
    queries, heads, width = q.shape
    out = np.zeros((queries, k.shape[1], heads // k.shape[1], v.shape[2]))
    sink = -np.inf if sinks is None else wide(sinks).reshape(*out.shape[1:3], 1)
    k, v = np.ascontiguousarray(k.transpose(1, 2, 0)), np.ascontiguousarray(v.transpose(1, 0, 2))
    for i in range(max(queries - v.shape[1], 0), queries):
        end = v.shape[1] - queries + i + 1
        seen = slice(max(end - (window or end), 0), end)
        logits = q[i].reshape(*out.shape[1:3], width) @ k[..., seen] * (scale or width**-0.5)
        logits = softcap * np.tanh(logits / softcap) if softcap else logits
        largest = np.maximum(logits.max(-1, keepdims=True), sink)
        weights = np.exp(logits - largest)
        total = weights.sum(-1, keepdims=True) + np.exp(sink - largest)
        out[i] = weights @ v[:, seen] / total
        if log_sums is not None:
            store(log_sums[:, i], largest + np.log(total))
    return out


def _requests(starts, tokens):
    bounds = [min(max(start, 0), tokens) for start in starts.tolist()]
    return [(i, slice(*bounds[i : i + 2])) for i in range(len(bounds) - 1) if bounds[i] < bounds[i + 1]]


@stands_in
def paged_attention(query, key_cache, value_cache, page_table, query_starts, lengths, out, **options):
    tail = options.get("query_tail")
    q = wide(query) if tail is None else np.concatenate([wide(query), wide(tail)], -1)
    pages, page_size = key_cache.shape[:2]
    scales = [options.get(name) for name in ("key_scale", "value_scale")]
    for request, rows in _requests(query_starts, len(q)):
        at = np.arange(min(max(int(lengths[request]), 0), page_table.shape[1] * page_size if pages else 0))
        page = page_table[request].numpy()[at // page_size]
        page = np.where((page >= 0) & (page < pages), page, pages - 1)
        k, v = (
            wide(cache[page, at % page_size]) * (1 if scale is None else scale.item())
            for cache, scale in zip((key_cache, value_cache), scales, strict=True)
        )
        store(out[rows], _attend(q[rows], k, v, **options))


@stands_in
def varlen_attention(query, key, value, starts, out, log_sums=None, **options):
    for _, rows in _requests(starts, len(query)):
        options["log_sums"] = None if log_sums is None else log_sums[:, rows]
        store(out[rows], _attend(wide(query[rows]), wide(key[rows]), wide(value[rows]), **options))
