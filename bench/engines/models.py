"""The models of the engine benchmarks: a few layers of each, with random weights.

`python models.py FOLDER` writes each one's config.json, for `kmint plan` and `kmint pack`.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch

_COMMON = {"hidden_act": "silu", "torch_dtype": "bfloat16", "tie_word_embeddings": False}
_BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}

_LLAMA = _COMMON | {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 8,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "max_position_embeddings": 8192,
}
_QWEN = _COMMON | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_hidden_layers": 4,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000.0,
    "max_position_embeddings": 8192,
}
_ROUTERS = [f"model.layers.{layer}.mlp.gate" for layer in range(4)]
# What one of eight tensor-parallel ranks holds: an eighth of the heads, the MLPs' widths and the vocabulary.
_DEEPSEEK = _COMMON | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "num_hidden_layers": 4,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "hidden_size": 7168,
    "intermediate_size": 18432 // 8,
    "moe_intermediate_size": 2048 // 8,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_attention_heads": 128 // 8,
    "num_key_value_heads": 128 // 8,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "vocab_size": 129280 // 8,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32,
        "beta_slow": 1,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
    "max_position_embeddings": 163840,
    "quantization_config": _BLOCK_FP8,
}

MODELS = {
    "llama": _LLAMA,  # Llama-3.1-8B
    "qwen": _QWEN,  # Qwen3-30B-A3B
    "qwen-fp8": _QWEN
    | {"quantization_config": _BLOCK_FP8 | {"modules_to_not_convert": ["lm_head", *_ROUTERS]}},
    "deepseek": _DEEPSEEK,  # DeepSeek-V3
    # Not timed. It runs the layers that have one scale per tensor.
    "llama-fp8": _LLAMA
    | {"num_hidden_layers": 2, "quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}},
}


def write_config(model: str, parent: str | None = None) -> str:
    """Returns a folder that holds the model's config.json."""
    folder = Path(parent or tempfile.mkdtemp(), model)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(MODELS[model], indent=1))
    return str(folder)


@torch.no_grad()
def randomize(model: torch.nn.Module) -> None:
    """Weights of a trained model's size. The engines' dummy ones are so small that nothing would round."""
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if name.endswith("input_scale"):
            parameter.fill_(1 / 32)
        elif "scale" in name:
            parameter.uniform_(0.015 / 100, 0.025 / 100)
        elif parameter.dtype == torch.float8_e4m3fn:
            for matrix in parameter if parameter.dim() == 3 else [parameter]:
                matrix.copy_(torch.empty_like(matrix, dtype=torch.bfloat16).normal_(0, 100).clamp_(-448, 448))
        elif parameter.dim() == 1:
            parameter.normal_(0 if "bias" in name else 1, 0.001 if "bias" in name else 0.1)
        else:
            # If attention's output outweighed the embedding, all tokens would choose the same experts.
            parameter.normal_(0, 1 if "embed" in name else 0.02)


def prompts(count: int, length: int) -> list[list[int]]:
    """Random tokens. A prompt is the same whatever the count."""
    generators = (torch.Generator().manual_seed(length * 1000 + index) for index in range(count))
    return [torch.randint(10, 10000, (length,), generator=generator).tolist() for generator in generators]


if __name__ == "__main__":
    for name in MODELS:
        print(write_config(name, sys.argv[1]))
