"""kmint inside SGLang. Most hooks go in once a rank has loaded its weights, before it captures any graph."""

import functools
from typing import Any

from ..._mode import batch_invariant
from ..choice import Choice
from ..startup import Survey, checked_choice
from . import all_reduce, attention, experts, four_bit, gate, linear, mla, norms, rotary, sampling
from .engine import SGLANG

# With --rl-on-policy-target, SGLang rounds these as a certain trainer does.
_ROUNDED_AS_A_TRAINER = ("rms_norm", "act_and_mul", "rotary", "sample")

# SGLang's layers and models also call PyTorch directly. In the deterministic mode, each op takes these
# operators too, in place of SGLang's own invariant kernels.
_PYTORCH_OPERATORS = {"linear": ("mm", "addmm"), "sample": ("log_softmax",)}

_choice: Choice


def start(setting: str) -> None:
    global _choice
    _choice = checked_choice(SGLANG, setting)
    SGLANG.install(ops=())  # the plug-in's own hooks


def _respect_settings(choice: Choice) -> None:
    from sglang.srt.runtime_context import get_exec, get_server_args

    typed = get_server_args()  # as the user gave them, before SGLang resolved any "auto"
    choice.respect_gpu()
    choice.respect_backend("linear", "--bf16-gemm-backend", typed.bf16_gemm_backend)
    choice.respect_backend("linear_fp8", "--fp8-gemm-backend", typed.fp8_gemm_runner_backend)
    choice.respect_backend("moe", "--moe-runner-backend", typed.moe_runner_backend)
    settings = get_exec().deterministic
    choice.is_deterministic = settings.enable_deterministic_inference
    if not choice.is_deterministic:
        choice.leave(["all_reduce"], "the normal mode, which fuses some with norms")
        choice.leave_unless_named(["rotary"], "the normal mode, where it gains nothing")
    if get_exec().kernel.enable_fused_qk_norm_rope:
        choice.leave(["rotary"], "--enable-fused-qk-norm-rope")
    if settings.rl_on_policy_target is not None:
        choice.leave(_ROUNDED_AS_A_TRAINER, "--rl-on-policy-target")
    if choice.is_deterministic and typed.enable_torch_compile:
        choice.notes.add("with --enable-torch-compile, SGLang is not deterministic, with or without kmint")


def plug_in(runner: Any, choice: Choice) -> Survey:
    """Installs the hooks, and surveys the model of a `ModelRunner`."""
    _respect_settings(choice)
    SGLANG.install(choice.ops)
    if choice.is_deterministic:
        operators = [name for op, names in _PYTORCH_OPERATORS.items() if op in choice.ops for name in names]
        batch_invariant(ops=operators, allow_compile=True)

    survey = Survey(SGLANG, choice, runner.model_config.dtype)
    adopters = gate.adopt, four_bit.adopt, linear.adopt, experts.adopt, mla.adopt, norms.adopt, rotary.adopt
    survey.visit(runner.model, *adopters, functools.partial(attention.adopt, runner))
    sampling.adopt(survey, runner.model_config, runner.is_draft_worker)
    all_reduce.adopt(survey)
    return survey


@SGLANG.hook(None, "srt.model_executor.model_runner:ModelRunner.load_model")
def _before_loading(self: Any) -> Any:
    SGLANG.install(_choice.ops & {"linear_4bit", "moe_4bit"})
    return NotImplemented


@SGLANG.hook(None, "srt.model_executor.model_runner:ModelRunner.configure_kv_cache_dtype")
def _after_loading(self: Any) -> None:
    """SGLang calls this in both of its modes, and for a draft model too. By then it has wrapped the layers
    for LoRA and registered its own invariant operators."""
    _after_loading.original(self)
    plug_in(self, _choice).finish()
