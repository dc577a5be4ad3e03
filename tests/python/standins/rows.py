"""Stand-ins for selection and the row reductions."""

import numpy as np
from standin import stands_in, store, wide


def _log_softmax(rows):
    shifted = rows - rows.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _best(input, k):
    return input.detach().sort(dim=-1, descending=True, stable=True).indices[..., :k]


@stands_in
def argmax(input, indices, **_):
    store(indices, _best(input, 1).numpy())


@stands_in
def topk(input, values, indices, **_):
    best = _best(input, indices.shape[-1]).numpy()
    store(indices, best)
    store(values, np.take_along_axis(wide(input), best, -1))


@stands_in
def softmax_topk(input, values, indices, temperature=None, log_probabilities=False, **_):
    best = _best(input, indices.shape[-1]).numpy()
    given = 1 if temperature is None else wide(temperature).reshape(*input.shape[:-1], 1)
    logs = np.take_along_axis(_log_softmax(wide(input) / np.where(given <= 0, 1, given)), best, -1)
    logs = np.where(given <= 0, np.where(np.arange(best.shape[-1]) == 0, 0, -np.inf), logs)
    store(indices, best)
    store(values, logs if log_probabilities else np.exp(logs))


@stands_in
def log_softmax(input, out, **_):
    store(out, _log_softmax(wide(input)))


@stands_in
def softmax(input, out, **_):
    store(out, np.exp(_log_softmax(wide(input))))
