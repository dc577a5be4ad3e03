"""Builds models with the real SGLang on PyTorch's meta device, and shows them to the plug-in.

It is a program, because the plug-in changes SGLang and PyTorch for the rest of the process:

    python architectures.py OUTPUT.json [FOLDER]...

It surveys the config in each folder, and each of SGLang's architectures with its default config in
`transformers`, or else with Llama's. A model that SGLang itself cannot build is left out of the output.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import absent
import torch
import transformers
from transformers.models.auto import modeling_auto

import kmint
from kmint.engines import sglang as plug_in
from kmint.engines.startup import checked_choice

ABSENT = """IPython aiohttp blake3 compressed_tensors dill einops fastapi gguf jsonschema meteorjson openai
    openai_harmony orjson partial_json_parser pybase64 pydantic requests sentencepiece setproctitle sgl_kernel
    soundfile starlette tvm_ffi uvicorn uvloop vllm xgrammar zmq zstandard"""
LAYERS = 4  # enough for a hybrid model to have each kind of layer
# SGLang reads these, which published configs have and the defaults lack.
USUAL_FIELDS = {"full_attention_interval": 4, "in_chans": 3, "first_k_dense_replace": 1, "moe_layer_freq": 1}
USUAL_FIELDS |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "hidden_act": "silu"}
OWN_FIELDS = {
    "deepseek_v2": {"num_experts_per_tok": 6, "topk_method": "greedy", "scoring_func": "softmax"},
    "gemma2": {"hidden_act": "gelu_pytorch_tanh"},
    "gpt_oss": {"swiglu_limit": 7.0},
    "minimax_m2": {"rotary_dim": 64},
}


def start_sglang(folder):
    from sglang.srt.distributed import bootstrap
    from sglang.srt.layers.moe import initialize_moe_config
    from sglang.srt.layers.rotary_embedding import factory
    from sglang.srt.platforms import current_platform
    from sglang.srt.runtime_context import SpawnRanks, publish
    from sglang.srt.server_args import ServerArgs

    transformers.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    arguments = ServerArgs(
        model_path=folder, device="cpu", attention_backend="fa3", enable_deterministic_inference=True
    )
    arguments.resolve_once()
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
    initialize_moe_config()
    bootstrap._init_parallel_groups(
        backend="gloo", dist_init_method=f"file://{folder}/group", server_args=arguments, gpu_id=0
    )
    factory.get_rope_cpu = lambda *options: factory.get_rope(*options[:-1])  # as on a GPU
    current_platform.get_device = lambda index: "meta"


def shortened(config):
    """The config, and those nested in it, with the usual fields and no more than LAYERS layers."""
    if not isinstance(config, dict) or "model_type" not in config:
        return config
    result = USUAL_FIELDS | {name: shortened(value) for name, value in config.items()}
    result |= OWN_FIELDS.get(config["model_type"], {})
    for name in "num_hidden_layers", "depth":
        count = config.get(name)
        if isinstance(count, int) and count > LAYERS and not config.get("per_layer_config"):
            lists = (key for key, value in config.items() if isinstance(value, list) and len(value) == count)
            result |= {key: config[key][:LAYERS] for key in lists} | {name: LAYERS}
    return result


def default_configs(parent):
    """Yields the folder of each one."""
    from sglang.srt.models.registry import ModelRegistry

    kinds = (
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    )
    kind_of = {name: kind for kind, name in kinds.items()}
    for name in sorted(ModelRegistry.models):
        kind = kind_of.get(name, "llama")
        config = transformers.AutoConfig.for_model(kind, architectures=[name]).to_json_string(use_diff=False)
        (parent / name).mkdir()
        (parent / name / "config.json").write_text(json.dumps(shortened(json.loads(config))))
        yield parent / name


def build(folder):
    """What the plug-in reads of a `ModelRunner`."""
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.layers.quantization.kv_cache import BaseKVCacheMethod
    from sglang.srt.model_loader import loader
    from sglang.srt.runtime_context import get_model

    config, load_config = ModelConfig(str(folder), dtype="bfloat16"), LoadConfig(load_format="dummy")
    with (
        get_model().override(shared_experts=loader.resolve_model_shared_experts(config, load_config)),
        mock.patch.object(loader, "initialize_dummy_weights"),
        # A meta tensor has no values.
        mock.patch.multiple(torch.Tensor, item=lambda _: 1, __bool__=lambda _: True),
        mock.patch.object(BaseKVCacheMethod, "process_weights_after_loading"),
    ):
        meta = SimpleNamespace(device="meta")
        model = loader.DummyModelLoader(load_config).load_model(model_config=config, device_config=meta)
    return SimpleNamespace(
        model=model,
        model_config=config,
        is_draft_worker="Eagle" in type(model).__name__,
        draft_attention_backend=None,
        kv_cache_dtype=config.dtype,
        kv_cache_dtype_str="auto",
    )


def survey(runner, choice):
    def short_table(width, _, *settings, **options):
        return kmint.rotary_table(width, 1, *settings, **options)

    with (
        mock.patch.object(torch.cuda, "get_device_capability", return_value=(9, 0)),
        mock.patch("kmint.engines.rotary.rotary_table", short_table),
    ):
        found = plug_in.plug_in(runner, choice)
    operators = sorted(kmint.batch_invariant_ops())
    return {"taken": found.taken, "left": found.left, "entries": found.entries, "operators": operators}


def main(output, *folders):
    os.environ.update(HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo", SGLANG_HOST_IP="127.0.0.1")
    absent.pretend_installed(ABSENT.split())
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        start_sglang(scratch)
        choice = checked_choice(plug_in.SGLANG, "all")
        for folder in *map(Path, folders), *default_configs(Path(scratch)):
            try:
                runner = build(folder)
            except Exception as error:
                print(f"SGLang cannot build {folder.name}: {error!r}")
            else:
                results[folder.name] = survey(runner, choice)
    Path(output).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
