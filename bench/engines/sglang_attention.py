"""Times SGLang's deterministic Triton decode attention on its own grid and on kmint's, and compares the bits.

python sglang_attention.py
"""

import json
from unittest import mock

import timing
import torch
from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd

from kmint.engines.sglang import SGLANG, attention

# Heads, KV heads, and the widths of keys and of values.
LAYERS = {"llama": (32, 8, 128, 128), "deepseek": (16, 1, 576, 512)}
CONTEXT, SPLIT_KEYS = 65536, 256


def batches() -> dict[str, torch.Tensor]:
    """Each batch's lengths."""
    generator = torch.Generator().manual_seed(0)
    chats = torch.empty(128).log_normal_(6.2, 1, generator=generator).long() + 1  # a median of 500
    short = torch.full((128,), 35)
    return {
        "1 of 35": short[:1],
        "1 of 32768": torch.tensor([32768]),
        "32 log-normal": chats[:32],
        "128 of 35": short,
        "128 of 1024": torch.full((128,), 1024),
        "128 log-normal": chats,
        "1 of 32768, 127 of 35": torch.cat([torch.tensor([32768]), short[1:]]),
    }


def measure(layer: str, lengths: torch.Tensor) -> dict[str, object]:
    """The microseconds of one layer's attention, on each grid."""
    heads, kv_heads, width, value_width = LAYERS[layer]
    lengths, most, is_mla = lengths.cuda(), CONTEXT // SPLIT_KEYS, width != value_width
    starts = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    splits, slots = (-(-lengths // SPLIT_KEYS)).int(), torch.arange(int(starts[-1]), device="cuda")
    query = torch.randn(len(lengths), heads, width, device="cuda", dtype=torch.bfloat16)
    keys = query.new_empty(len(slots), kv_heads, width).normal_()
    values = keys[..., :value_width] if is_mla else torch.randn_like(keys)
    parts = torch.empty(len(lengths), heads, most, value_width, device="cuda")
    logs = parts.new_empty(parts.shape[:3])

    def timed(dealt: bool) -> tuple[float, torch.Tensor]:
        out = query.new_empty(len(lengths), heads, value_width)
        operands = query, keys, values, out, starts, slots, parts.fill_(torch.nan), logs, splits, most
        options = {"has_mla": is_mla, "use_pdl": True, "enable_lean": False, "stop_at_request_splits": True}
        graph = torch.cuda.CUDAGraph()
        with mock.patch.object(attention, "_taken", dealt):
            decode_attention_fwd(*operands, width**-0.5, 1.0, 1.0, **options)
            with torch.cuda.graph(graph):
                decode_attention_fwd(*operands, width**-0.5, 1.0, 1.0, **options)
        return round(timing.replay_microseconds(graph), 1), out

    (theirs, expected), (ours, found) = timed(dealt=False), timed(dealt=True)
    return {"sglang": theirs, "kmint": ours, "bit_equal": found.equal(expected)}


def main() -> None:
    turns = timing.Turns()
    SGLANG.install_one(attention._first_stage)
    cases = [(layer, name, lengths) for layer in LAYERS for name, lengths in batches().items()]
    for layer, _, lengths in cases:
        measure(layer, lengths)  # compiles
    with turns.alone():
        for layer, name, lengths in cases:
            print(json.dumps({"layer": layer, "batch": name, **measure(layer, lengths)}), flush=True)


if __name__ == "__main__":
    main()
