"""A patched model against the unpatched one in FP64, and against itself however it is run.

bench/on_policy/agreement.py compares it with an engine.
"""

import copy

import pytest
import torch
import transformers
from checks import randn, same_bits
from mode import families

import kmint
from kmint.models import layers, ranks

VOCABULARY = 256
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SLIDING = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA_3 | {"rope_theta": 5e5, "original_max_position_embeddings": 64}},
    "mistral": {"sliding_window": 20},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
    },
    "mixtral": {"num_local_experts": 2},
    "gemma3_text": SLIDING,
    "gpt_oss": SLIDING | {"num_local_experts": 4, "max_position_embeddings": 131072},
}


def build(family, device, dtype=torch.bfloat16, **fields):
    """Every token takes every expert, so that no rounding can change a choice."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        family,
        **sizes | FAMILIES.get(family, {}) | fields,
        head_dim=64,
        num_hidden_layers=2,
        vocab_size=VOCABULARY,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=None,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * (0.1 if parameter.dim() == 1 else 0.05)
    return model


def prompts_around(tokens, device):
    lengths = tokens + 11, tokens, 7, tokens + 21
    return [torch.randint(2, VOCABULARY, (length,), device=device) for length in lengths]


@pytest.mark.parametrize("family", FAMILIES)
def test_no_bit_depends_on_padding_packing_or_a_cache(device, family):
    model = kmint.patch_model(build(family, device))
    for tokens in (30, 3000) if device == "cuda" else (23,):
        prompts = prompts_around(tokens, device)
        with kmint.batch_invariant():
            shares = families.shares_that_differ(model, prompts)
        assert shares == dict.fromkeys(shares, 0.0), f"at {tokens} tokens"
    with torch.no_grad():  # no positions are given
        logits = model(**families.padded(prompts, "left")).logits[1, -tokens:]
    assert same_bits(logits, families.alone(model, prompts[1]))


def logits_and_gradient(model, batch):
    logits = model.train()(**batch, use_cache=False).logits
    loss = logits.double().log_softmax(-1)[..., 5].mul(batch["attention_mask"]).mean()
    gradient = torch.cat([x.flatten() for x in torch.autograd.grad(loss, list(model.parameters()))])
    return logits.detach()[batch["attention_mask"].bool()], gradient


@pytest.mark.parametrize(
    ("family", "tp", "ep"),
    [*((family, 1, 1) for family in FAMILIES), ("qwen3_moe", 4, 2), ("gpt_oss", 4, 2), ("qwen2", 2, 1)],
)
def test_logits_and_gradients_are_as_near_to_fp64_as_the_stock_models(device, family, tp, ep):
    stock, batch = build(family, device), families.padded(prompts_around(30, device), "right")
    wide = copy.deepcopy(stock).double()
    wide.set_experts_implementation("eager")
    patched = kmint.patch_model(copy.deepcopy(stock), tp=tp, ep=ep)
    results = (logits_and_gradient(model, batch) for model in (patched, stock, wide))
    for ours, theirs, exact in zip(*results, strict=True):
        assert (ours - exact).norm() < 1.25 * (theirs - exact).norm()


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma3_text", "gpt_oss"])
def test_master_weights_under_autocast_and_checkpointing(device, family):
    master = kmint.patch_model(build(family, device, torch.float32))
    served, batch = copy.deepcopy(master).bfloat16(), families.padded(prompts_around(9, device), "left")
    wanted = logits_and_gradient(served, batch)
    master.gradient_checkpointing_enable()
    with torch.autocast(device, torch.bfloat16):
        found = logits_and_gradient(master, batch)
    assert same_bits(found[0], wanted[0])
    assert found[1].dtype == torch.float32
    assert (found[1] - wanted[1]).norm() < 0.01 * found[1].norm()


def test_training_follows_the_stock_models_loss(device):
    stock = build("llama", device, torch.float32).train()
    tokens = torch.randint(2, 50, (2, 24), device=device)

    def losses(model):
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        for _ in range(8):
            with torch.autocast(device, torch.bfloat16):
                loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    ours, theirs = list(losses(kmint.patch_model(copy.deepcopy(stock)))), list(losses(stock))
    assert ours == pytest.approx(theirs, abs=0.05)
    assert ours[-1] < ours[0] - 2


@pytest.mark.gpu
def test_deterministic_algorithms_make_gradients_repeatable():
    model = kmint.patch_model(build("qwen3_moe", "cuda"))
    batch = families.padded(prompts_around(1500, "cuda"), "left")
    torch.use_deterministic_algorithms(True)
    try:
        with kmint.batch_invariant():
            first, second = (logits_and_gradient(model, batch)[1] for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert first.isfinite().all()
    assert same_bits(first, second)


def test_parameters_and_checkpoints_stay_as_they_are(device, tmp_path):
    model, (prompt, *_) = build("mixtral", device), prompts_around(5, device)
    before = dict(model.state_dict(keep_vars=True))
    model.save_pretrained(tmp_path / "stock")
    kmint.patch_model(model)
    logits = families.alone(model, prompt)
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before)
    assert all(after[name] is before[name] for name in before)
    model.save_pretrained(tmp_path / "patched")
    for file in (tmp_path / "stock").iterdir():
        assert file.read_bytes() == (tmp_path / "patched" / file.name).read_bytes()
    model.lm_head.weight.data *= 2
    assert same_bits(families.alone(model, prompt), logits * 2)


class Adapter(torch.nn.Module):
    """A low-rank adapter, which wraps its layer as PEFT's do."""

    def __init__(self, layer):
        super().__init__()
        self.base_layer, self.in_features = layer, layer.in_features
        self.down = torch.nn.Parameter(randn(layer.weight.device, layer.in_features, 8))
        self.up = torch.nn.Parameter(layer.weight.new_zeros(8, layer.out_features))

    def forward(self, x):
        return self.base_layer(x) + x @ self.down @ self.up


def test_an_adapter_trains_on_a_frozen_model(device):
    model, (prompt, *_) = build("llama", device).requires_grad_(False), prompts_around(5, device)
    wanted = families.alone(kmint.patch_model(copy.deepcopy(model), tp=2), prompt)
    mlp = model.model.layers[0].mlp
    mlp.gate_proj, mlp.down_proj = Adapter(mlp.gate_proj), Adapter(mlp.down_proj)
    logits = kmint.patch_model(model, tp=2)(prompt[None]).logits[0]
    assert same_bits(logits, wanted)
    logits[:, 5].sum().backward()
    assert mlp.gate_proj.up.grad.any()
    assert mlp.down_proj.up.grad.any()


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_data_parallel_wrappers(device, tmp_path, monkeypatch, wrapper):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = kmint.patch_model(build("qwen3_moe", device, torch.float32)).train()
    served, tokens = copy.deepcopy(model).bfloat16(), prompts_around(30, device)[0][None]
    wanted = served(tokens, labels=tokens)
    wanted.loss.backward()
    for library in "GLOO", "NCCL":
        monkeypatch.setenv(f"{library}_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group(
        "nccl" if device == "cuda" else "gloo", f"file://{tmp_path}/ranks", rank=0, world_size=1
    )
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(model) if wrapper == "DDP" else model
        for module in [*model.model.layers, model] if wrapper == "FSDP2" else []:
            fully_shard(
                module,
                mesh=init_device_mesh(device, (1,)),
                mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32),
            )
        with torch.autocast(device, torch.bfloat16, enabled=wrapper == "DDP"):
            found = wrapped(tokens, labels=tokens)
        found.loss.backward()
        assert same_bits(found.logits, wanted.logits)
        for ours, theirs in zip(model.parameters(), served.parameters(), strict=True):
            grad = ours.grad.full_tensor() if wrapper == "FSDP2" else ours.grad
            assert (grad - theirs.grad).norm() < 0.02 * grad.norm()
    finally:
        torch.distributed.destroy_process_group()


def test_ranks_round_their_parts_and_add_them_in_order(device):
    x, weight = torch.ones(1, 32, device=device).bfloat16(), torch.zeros(1, 32, device=device).bfloat16()
    # The exact parts are 2^24, 1, -2^24 and 257. In this order FP32 loses the 1, and BF16 rounds 257.
    weight[0, [0, 8, 16, 24, 25]] = weight.new_tensor([2**24, 1, -(2**24), 256, 1])
    assert ranks.linear_on_ranks(x, weight, None, 4).item() == 256
    weight[0, 24:26] = 0
    assert ranks.linear_on_ranks(x, weight, None, 4).item() == 0
    assert ranks.linear_on_ranks(x * 0, weight, x[0, :1], 4).item() == 1


def test_the_rotary_table_grows_and_survives_inference_mode(device, monkeypatch):
    monkeypatch.setattr(layers, "_SHORTEST_TABLE", 4)
    model, (prompt, *_) = kmint.patch_model(build("qwen2", device)), prompts_around(5, device)
    with torch.inference_mode():
        short, long = families.alone(model, prompt[:3]), families.alone(model, prompt)
    assert same_bits(short, long[:3])
    model(prompt[None], labels=prompt[None]).loss.backward()


@pytest.mark.parametrize(
    ("family", "fields", "options", "error", "message"),
    [
        ("gemma2", {}, {}, NotImplementedError, "Gemma2ForCausalLM, of type 'gemma2'"),
        ("qwen3", {"hidden_act": "relu"}, {}, NotImplementedError, "activation is 'relu'"),
        (
            "qwen3",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
            {},
            NotImplementedError,
            "dynamic",
        ),
        ("llama", {}, {"tp": 3}, ValueError, "tp is 3; it must divide the model's 4 attention heads"),
        ("mixtral", {}, {"ep": 2}, ValueError, "ep must divide tp"),
        ("mixtral", {}, {"tp": 4, "ep": 4}, ValueError, "the model's 2 experts"),
    ],
)
def test_a_model_that_is_refused_stays_untouched(family, fields, options, error, message):
    model = build(family, "cpu", **fields)
    with pytest.raises(error, match=message):
        kmint.patch_model(model, **options)
    assert model.config._attn_implementation != "kmint"
    assert not any("forward" in vars(module) for module in model.modules())


@torch.no_grad()
def test_batches_that_are_refused(device):
    model, prompts = kmint.patch_model(build("mistral", device)), prompts_around(30, device)
    with pytest.raises(NotImplementedError, match="custom one"):
        model(prompts[2][None], torch.ones(1, 1, 7, 7, dtype=torch.bool, device=device))
    with pytest.raises(ValueError, match="pad on the left"):
        model.generate(**families.padded(prompts, "right"), max_new_tokens=2)
