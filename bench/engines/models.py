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
    "max_position_embeddings": 40960,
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
    "max_position_embeddings": 40960,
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
_INT4 = {"bits": 4, "group_size": 128}
_AWQ = {"quantization_config": _INT4 | {"quant_method": "awq", "zero_point": True}}
_GPTQ = {"quantization_config": _INT4 | {"quant_method": "gptq", "sym": True, "desc_act": False}}
_UNCONVERTED = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
_MXFP4 = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": _UNCONVERTED}}
_GPT_OSS = _COMMON | {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "num_hidden_layers": 4,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "vocab_size": 201088,
}

MODELS = {
    "llama": _LLAMA,  # Llama-3.1-8B
    "qwen": _QWEN,  # Qwen3-30B-A3B
    "qwen-fp8": _QWEN
    | {"quantization_config": _BLOCK_FP8 | {"modules_to_not_convert": ["lm_head", *_ROUTERS]}},
    "deepseek": _DEEPSEEK,  # DeepSeek-V3
    "llama-awq": _LLAMA | _AWQ,
    "qwen-gptq": _QWEN | _GPTQ,
    "gpt-oss": _GPT_OSS | _MXFP4,  # gpt-oss-20b
}

# The checks start many servers at once, so their models are small. Most share their layers' shapes.
_SMALL = _COMMON | {
    "num_hidden_layers": 4,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "vocab_size": 32768,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
_WINDOWS = {"sliding_window": 200, "layer_types": ["sliding_attention", "full_attention"] * 2}
_DRAFT = _LLAMA | _SMALL | {"num_hidden_layers": 1}
_SMALL_GPT_OSS = (
    _GPT_OSS | _SMALL | _WINDOWS | {"head_dim": 64, "intermediate_size": 512, "num_local_experts": 8}
)
_SMALL_DEEPSEEK = (
    _DEEPSEEK
    | {name: _SMALL[name] for name in ("hidden_size", "intermediate_size", "vocab_size")}
    | {"n_routed_experts": 32, "num_experts_per_tok": 4, "n_group": 4, "topk_group": 2}
)
_NVFP4 = {
    "quant_method": "modelopt",
    "quant_algo": "NVFP4",
    "group_size": 16,
    "ignore": ["lm_head", *_ROUTERS],
}

SMALL_MODELS = {
    "small-llama": _LLAMA | _SMALL,
    "small-llama-fp8": _LLAMA
    | _SMALL
    | {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}},
    "small-eagle": _DRAFT | {"architectures": ["LlamaForCausalLMEagle"]},
    "small-eagle3": _DRAFT
    | {"architectures": ["LlamaForCausalLMEagle3"], "num_key_value_heads": 8, "draft_vocab_size": None}
    | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}},
    "small-qwen": _QWEN | _SMALL | _EXPERTS,
    "small-deepseek": _SMALL_DEEPSEEK,
    "small-gemma": _SMALL
    | _WINDOWS
    | {"architectures": ["Gemma3ForCausalLM"], "model_type": "gemma3_text", "tie_word_embeddings": True}
    | {"hidden_act": "gelu_pytorch_tanh", "query_pre_attn_scalar": 168},
    "small-gpt-oss": _SMALL_GPT_OSS,
    "small-awq": _LLAMA | _SMALL | _AWQ,
    "small-gptq": _QWEN | _SMALL | _EXPERTS | _GPTQ,
    "small-mxfp4": _SMALL_GPT_OSS | _MXFP4 | {"hidden_size": 960, "intermediate_size": 480},
    "small-nvfp4": _QWEN | _SMALL | _EXPERTS | {"quantization_config": _NVFP4},
    "small-deepseek-mxfp4": _SMALL_DEEPSEEK
    | {"quantization_config": _BLOCK_FP8 | {"routed_experts_quant_method": "mxfp4"}},
    "small-hybrid": _SMALL
    | _EXPERTS
    | {"architectures": ["Qwen3_5MoeForCausalLM"], "model_type": "qwen3_5_moe_text"}
    | {"full_attention_interval": 4, "linear_num_key_heads": 4, "linear_num_value_heads": 8}
    | {
        "shared_expert_intermediate_size": 256,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7},
    },
}


def write_config(model: str, parent: str | None = None, layers: int | None = None) -> str:
    """Returns a folder that holds the model's config.json."""
    folder = Path(parent or tempfile.mkdtemp(), model)
    folder.mkdir(parents=True, exist_ok=True)
    config = (MODELS | SMALL_MODELS)[model] | ({"num_hidden_layers": layers} if layers else {})
    if "layer_types" in config:
        config["layer_types"] = config["layer_types"][: config["num_hidden_layers"]]
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    return str(folder)


def _imitate_target(draft: torch.nn.Module) -> None:
    """Makes an EAGLE draft pass on its token's embedding, which decides about half of the target's tokens."""
    inner = draft.model
    width = inner.fc.out_features
    first_half = torch.eye(width, 2 * width, device=inner.fc.weight.device)
    inner.fc.weight.mul_(0.02)
    if type(draft).__name__ == "LlamaForCausalLMEagle":
        inner.fc.weight.add_(first_half)
    else:  # EAGLE-3 sees the embedding only through attention, so each head attends to its own token
        attention = inner.layers[0].self_attn
        attention.qkv_proj.weight.copy_(torch.cat([2 * first_half, 2 * first_half, first_half]))
        attention.o_proj.weight.copy_(first_half[:, :width])


@torch.no_grad()
def randomize(model: torch.nn.Module) -> None:
    """Weights of a trained model's size. The engines' dummy ones are so small that nothing would round."""
    torch.manual_seed(0)
    is_tied = model.config.tie_word_embeddings
    for name, parameter in model.named_parameters():
        if parameter.dtype in (
            torch.uint8,
            torch.int8,
            torch.float8_e8m0fnu,
        ):  # FP4's codes, MXFP4's exponents
            parameter.view(torch.uint8).random_(*(119, 121) if "scale" in name else (0, 256))
        elif parameter.dtype == torch.float8_e4m3fn and "scale" in name:  # NVFP4's, of groups
            parameter.copy_(torch.empty_like(parameter, dtype=torch.float32).uniform_(16, 48))
        elif name.endswith("scale_2"):  # and its global ones, which Marlin needs alike within a fused layer
            parameter.fill_(0.0002)
        elif parameter.dtype == torch.int32:  # INT4's codes and zero points
            parameter.random_(-(2**31), 2**31)
        elif name.endswith("scales"):
            parameter.uniform_(0.002, 0.004)
        elif name.endswith(("input_scale", ".k_scale", ".v_scale")):
            parameter.fill_(1 / 16 if name.endswith("v_scale") else 1 / 32)
        elif "scale" in name:
            parameter.uniform_(0.015 / 100, 0.025 / 100)
        elif parameter.dtype == torch.float8_e4m3fn:
            for matrix in parameter if parameter.dim() == 3 else [parameter]:
                matrix.copy_(torch.empty_like(matrix, dtype=torch.bfloat16).normal_(0, 100).clamp_(-448, 448))
        elif parameter.dim() == 1:
            parameter.normal_(0 if "bias" in name else 1, 0.001 if "bias" in name else 0.05)
        else:
            # If attention's output outweighed the embedding, all tokens would choose the same experts.
            parameter.normal_(0, 1 if "embed" in name and not is_tied else 0.02)
        if (
            parameter.dtype == torch.uint8
            and model.config.model_type == "gpt_oss"
            and name.endswith("w2_weight")
        ):
            parameter[..., model.config.intermediate_size // 2 :] = 0  # the engine's padding
    if "Eagle" in type(model).__name__:
        _imitate_target(model)


def prompts(count: int, length: int) -> list[list[int]]:
    """Random tokens. A prompt is the same whatever the count."""
    generators = (torch.Generator().manual_seed(length * 1000 + index) for index in range(count))
    return [torch.randint(10, 10000, (length,), generator=generator).tolist() for generator in generators]


if __name__ == "__main__":
    for name in MODELS | SMALL_MODELS:
        print(write_config(name, sys.argv[1]))
