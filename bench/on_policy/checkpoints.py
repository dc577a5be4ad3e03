"""Writes a small checkpoint with random weights: `python checkpoints.py FAMILY FOLDER`."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 32768
_COMMON = {
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 131072,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_SLIDING = {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"]}
_LLAMA_3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_LINEAR = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
_GEMMA_3 = {"sliding_attention": {"rope_type": "default", "rope_theta": 1e4}, "full_attention": _LINEAR}
FAMILIES = {
    "llama": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **_LLAMA_3}},
    "mistral": {"sliding_window": None, "rope_parameters": _LINEAR},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {
        "num_experts": 32,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 256,
        "norm_topk_prob": True,
    },
    "mixtral": {"intermediate_size": 512},
    # The square root of this hidden size, which scales the embeddings, is not exact in BF16.
    "gemma3_text": _SLIDING
    | {"hidden_size": 1152, "query_pre_attn_scalar": 168, "rope_parameters": _GEMMA_3},
    "gpt_oss": _SLIDING
    | {"intermediate_size": 512, "num_local_experts": 8, "head_dim": 64, "swiglu_limit": 7.0},
}


@torch.no_grad()
def write(family: str, folder: Path) -> None:
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        config = AutoConfig.for_model(family, **_COMMON | FAMILIES[family])
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) * (0.1 if parameter.dim() == 1 else 0.02)
    if config.tie_word_embeddings:  # or else each token would predict itself, with a probability of 1
        model.get_input_embeddings().weight /= 4
    model.save_pretrained(folder)
    saved = folder / "config.json"  # transformers renames some fields that SGLang reads
    saved.write_text(json.dumps(FAMILIES[family] | json.loads(saved.read_text())))


if __name__ == "__main__":
    write(sys.argv[1], Path(sys.argv[2]))
