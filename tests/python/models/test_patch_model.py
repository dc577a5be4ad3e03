"""A patched model against the unpatched one in FP64, and against itself however it is run.

bench/on_policy/agreement.py compares it with an engine.
"""

import contextlib
import copy
import re
from pathlib import Path

import peft
import pytest
import standin
import torch
import transformers
from checks import same_bits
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
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradient = torch.cat([x.flatten() for x in torch.autograd.grad(loss, trained)])
    return logits.detach()[batch["attention_mask"].bool()], gradient


def assert_as_near_to_fp64(stock, device, **layout):
    batch, wide = families.padded(prompts_around(30, device), "right"), copy.deepcopy(stock).double()
    wide.set_experts_implementation("eager")
    patched = kmint.patch_model(copy.deepcopy(stock), **layout)
    results = (logits_and_gradient(model, batch) for model in (patched, stock, wide))
    for what, ours, theirs, exact in zip(("logits", "gradient"), *results, strict=True):
        ratio = (ours - exact).norm() / (theirs - exact).norm()
        print(f"{what}: {ratio:.2f} times the stock model's error")
        assert ratio < 1.25


@pytest.mark.parametrize(
    ("family", "tp", "ep"),
    [*((family, 1, 1) for family in FAMILIES), ("qwen3_moe", 4, 2), ("gpt_oss", 4, 2), ("qwen2", 2, 1)],
)
def test_logits_and_gradients_are_as_near_to_fp64_as_the_stock_models(device, family, tp, ep):
    assert_as_near_to_fp64(build(family, device), device, tp=tp, ep=ep)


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
    print("losses:", *(f"{x:.3f} ({y:.3f})" for x, y in zip(ours, theirs, strict=True)))
    assert ours == pytest.approx(theirs, abs=0.05)
    assert ours[-1] < ours[0] - 2


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss"])
def test_deterministic_algorithms_make_gradients_repeatable(family):
    model = kmint.patch_model(build(family, "cuda"))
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


def test_the_manuals_recipe(device, tmp_path):
    page = (Path(__file__).parents[3] / "docs" / "on-policy.md").read_text()
    recipe = re.search(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)[1]
    build("qwen3", device).save_pretrained(tmp_path)
    names, prompts = {"MODEL": tmp_path}, prompts_around(9, device)
    exec(recipe.replace(".cuda()", '.to("cuda")').replace('"cuda"', f'"{device}"'), names)
    batch, alone = families.padded(prompts, "left"), prompts[1][None]
    found = names["log_probabilities"](batch["input_ids"], batch["attention_mask"], 0.7)[1, -8:]
    assert same_bits(found, names["log_probabilities"](alone, None, 0.7)[0])
    found.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in names["model"].parameters())


def with_lora(model, targets, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, **options))


@pytest.mark.parametrize("patched_first", [False, True])
def test_a_new_lora_adapter_changes_no_bit(device, patched_first):
    model, (prompt, *_) = build("llama", device), prompts_around(5, device)
    wanted = families.alone(kmint.patch_model(copy.deepcopy(model), tp=2), prompt)
    if patched_first:
        model = with_lora(kmint.patch_model(model, tp=2), "all-linear")
    else:
        model = kmint.patch_model(with_lora(model, "all-linear"), tp=2)
    assert same_bits(families.alone(model, prompt), wanted)


@pytest.mark.parametrize(
    ("family", "targets", "parameters"),
    [("llama", "all-linear", None), ("qwen3_moe", ["q_proj"], ["experts.gate_up_proj", "experts.down_proj"])],
)
def test_loras_gradients_are_as_near_to_fp64_as_the_stock_models(device, family, targets, parameters):
    stock = with_lora(build(family, device), targets, target_parameters=parameters, init_lora_weights=False)
    assert_as_near_to_fp64(stock, device)


def train_as_one_of_two_ranks(rank, device, folder):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    torch.manual_seed(0)
    master = kmint.patch_model(build("qwen3_moe", device, torch.float32)).train()
    served, texts = copy.deepcopy(master).bfloat16(), [x[None] for x in prompts_around(30, device)[:2]]
    wanted = [served(text, labels=text, use_cache=False) for text in texts]
    (sum(result.loss for result in wanted) / 2).backward()

    # NCCL refuses ranks that share a GPU.
    torch.distributed.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=2)
    mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, device)
    for wrapper in "DDP", "FSDP2":
        model = copy.deepcopy(master)
        model.gradient_checkpointing_enable()
        wrapped = torch.nn.parallel.DistributedDataParallel(model) if wrapper == "DDP" else model
        for module in [*model.model.layers, model] if wrapper == "FSDP2" else []:
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        with kmint.batch_invariant():
            with torch.autocast(device, torch.bfloat16, enabled=wrapper == "DDP"):
                found = wrapped(texts[rank], labels=texts[rank], use_cache=False)
            found.loss.backward()
        assert same_bits(found.logits, wanted[rank].logits), wrapper
        for (name, ours), theirs in zip(model.named_parameters(), served.parameters(), strict=True):
            grad, exact = ours.grad, theirs.grad
            if wrapper == "FSDP2":
                grad, exact = grad.to_local(), exact.chunk(2)[rank]
            assert (grad - exact).norm() < 0.02 * grad.norm(), f"{wrapper}: {name}"
    torch.distributed.destroy_process_group()


def start_rank(rank, device, folder):
    """A spawned process lacks the stand-ins. A forked one could use neither CUDA nor autograd."""
    with standin.installed(pytest.MonkeyPatch()) if device == "cpu" else contextlib.nullcontext():
        train_as_one_of_two_ranks(rank, device, folder)


def test_ddp_and_fsdp2_on_two_ranks(device, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(start_rank, (device, tmp_path), nprocs=2)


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
