"""A program: prints, as JSON, whether a Llama's logits for a prompt depend on the batch around it."""

import json

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import kmint

# Llama-3.1-8B's configuration, with 2 of its 32 layers.
CONFIG = LlamaConfig(
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=2,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=128256,
    max_position_embeddings=131072,
    rms_norm_eps=1e-5,
    rope_parameters={
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
)
TOKENS = 37


def differences(model, prompts):
    """The first prompt's logits alone, and the fraction of them that differ at the end of each batch."""
    alone = model(prompts[:1]).logits[0]
    changed = {}
    for batch in (2, 7, 64):
        among = model(prompts[:batch].flip(0)).logits[-1]
        changed[batch] = int((among.view(torch.int16) != alone.view(torch.int16)).sum()) / alone.numel()
    return alone.float(), changed


def main():
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16)
        prompts = torch.randint(CONFIG.vocab_size, (64, TOKENS))
    with torch.no_grad():
        stock_logits, stock = differences(model.eval(), prompts)
        with kmint.batch_invariant():
            logits, invariant = differences(model, prompts)
    error = float((logits - stock_logits).norm() / stock_logits.norm())
    print(json.dumps({"stock": stock, "kmint": invariant, "relative_error": error, "stats": kmint.stats()}))


if __name__ == "__main__":
    main()
