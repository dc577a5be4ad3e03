"""The stand-in for the sampler, which draws with the NumPy function of docs/sampling.md."""

import re
from pathlib import Path

import numpy as np
from standin import stands_in, store, wide

_EXAMPLES = re.findall(
    r"^```python\n(.*?)^```",
    (Path(__file__).parents[3] / "docs/sampling.md").read_text(),
    re.DOTALL | re.MULTILINE,
)
_NAMES = {}
exec(_EXAMPLES[-1], _NAMES)
documented_draw = _NAMES["draw"]

FILTER_ORDERS = ("sequential", "joint", "min_p_first")


def filtered(row, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, filter_order="sequential"):
    """The distribution that a row is drawn from, by a sort in FP64 and one filter after another."""
    order = np.argsort(-row, kind="stable")
    whole = np.exp((row[order] - row.max()) / temperature)
    left = whole.copy()
    if top_k > 0:
        left[top_k:] = 0
    if filter_order == "min_p_first":
        left[whole < min_p] = 0
    if top_p < 1:
        shares = whole / whole.sum() if filter_order == "joint" else left / left.sum()
        left[np.searchsorted(shares.cumsum(), top_p) + 1 :] = 0
    left[whole < min_p] = 0
    return (left / left.sum())[np.argsort(order)]


@stands_in
def sample(logits, seeds, positions, tokens, log_probabilities, filter_order, log_probability_kind, **others):
    given = {name: others.get(name) for name in ("temperature", "top_k", "top_p", "min_p")}
    drawn, logs = [], []
    for i, row in enumerate(wide(logits).reshape(-1, logits.shape[-1])):
        settings = {name: value.flatten()[i].item() for name, value in given.items() if value is not None}
        settings["filter_order"] = FILTER_ORDERS[filter_order]
        token = documented_draw(row, seeds.flatten()[i].item(), positions.flatten()[i].item(), **settings)
        temperature = settings.get("temperature", 1)
        kind = log_probability_kind if temperature > 0 else 1
        drawn.append(token)
        logs.append(np.log(filtered(row, **({"temperature": temperature}, {}, settings)[kind])[token]))
    store(tokens, drawn)
    store(log_probabilities, logs)
