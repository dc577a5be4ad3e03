"""kmint inside SGLang. The hooks go in once a rank has loaded its weights, before it captures any graph."""

from typing import Any

from ..._mode import batch_invariant
from ..startup import Survey, checked_ops
from . import attention, experts, gate, linear, mla, norms, sampling
from .engine import SGLANG

# With --rl-on-policy-target, SGLang rounds these as a certain trainer does.
_TRAINERS_OPS = {"rms_norm", "act_and_mul", "sample"}

_ops: set[str] = set()


def start(setting: str) -> None:
    _ops.update(checked_ops(SGLANG, setting))
    SGLANG.install_one(_after_loading)


@SGLANG.hook(None, "srt.model_executor.model_runner:ModelRunner.maybe_enable_batch_invariant_mode")
def _after_loading(self: Any) -> None:
    """SGLang calls this in both of its modes, and for a draft model too."""
    from sglang.srt.runtime_context import get_exec

    _after_loading.original(self)
    settings = get_exec().deterministic
    ops = _ops if settings.rl_on_policy_target is None else _ops - _TRAINERS_OPS
    SGLANG.install(ops)
    if settings.enable_deterministic_inference and "linear" in ops:
        # For the products that a model makes with PyTorch's functions, and not with SGLang's layers.
        batch_invariant(ops=["mm", "addmm"], allow_compile=True)

    survey = Survey(SGLANG, ops, self.model_config.dtype)
    fused = {gate.adopt(survey, module) for module in self.model.modules()}
    for module in self.model.modules():
        linear.adopt(survey, module, gated=module in fused)
        for part in experts, mla, norms:
            part.adopt(survey, module)
    sampling.adopt(survey, self.model_config, self.is_draft_worker)
    attention.adopt(survey)
    survey.finish()
