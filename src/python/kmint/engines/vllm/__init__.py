"""kmint inside vLLM. The hooks go in when a worker takes its device, before it builds the model."""

import functools
from typing import Any

from ..choice import Choice
from ..startup import Survey, checked_choice
from . import all_reduce, attention, experts, four_bit, gate, linear, norms, rotary, routing, sampling
from .engine import VLLM

# These give a trainer's bits, which only the invariant mode can keep. In the normal mode they would displace
# vLLM's fusions of norms, gates and all-reduces.
_FOR_THE_INVARIANT_MODE = ("rms_norm", "act_and_mul", "rotary", "route", "sample")

_choice: Choice


def start(setting: str) -> None:
    global _choice
    _choice = checked_choice(VLLM, setting)
    VLLM.install_one(_before_building)
    from vllm.envs import environment_variables

    # vLLM keys its cache of compiled graphs by this table. Without the entry, it would reuse a graph that
    # was traced with other ops.
    environment_variables["KMINT_OPS"] = lambda: ",".join(sorted(_choice.ops))


@VLLM.hook(None, "v1.worker.worker_base:WorkerWrapperBase.init_device")
def _before_building(self: Any) -> None:
    """The other hooks' modules are imported only here, in the processes that have a GPU."""
    from vllm import envs

    _before_building.original(self)
    _choice.is_deterministic = envs.VLLM_BATCH_INVARIANT
    _choice.respect_gpu()
    if not _choice.is_deterministic:
        _choice.leave_unless_named(_FOR_THE_INVARIANT_MODE, "the normal mode")
        _choice.leave(["all_reduce"], "the normal mode, which fuses some with norms")
    kernels = self.vllm_config.kernel_config
    _choice.respect_backend("moe", "--moe-backend", kernels.moe_backend)
    for op in "linear", "linear_fp8":
        _choice.respect_backend(op, "--linear-backend", kernels.linear_backend)
    for scheme, backend in (kernels.linear_backend_per_quant or {}).items():
        if scheme.startswith("fp8"):
            _choice.respect_backend("linear_fp8", f"the backend for {scheme} is", backend)
    VLLM.install(_choice.ops)


@VLLM.hook(None, "v1.worker.gpu_worker:Worker.load_model")
def _after_loading(self: Any, *, load_dummy_weights: bool = False) -> None:
    _after_loading.original(self, load_dummy_weights=load_dummy_weights)
    survey = Survey(VLLM, _choice, self.model_config.dtype)
    adopt_rotary = functools.partial(rotary.adopt, self.model_config.max_model_len)
    adopters = (
        gate.adopt,
        four_bit.adopt,
        linear.adopt,
        experts.adopt,
        routing.adopt,
        norms.adopt,
        adopt_rotary,
    )
    for model, is_draft in (self.get_model(), False), (self.get_draft_model(), True):
        if model is not None:
            survey.visit(model, *adopters, functools.partial(attention.adopt, self.vllm_config, is_draft))
    sampling.adopt(survey, self.model_config)
    all_reduce.adopt(survey, self.parallel_config)
    survey.finish()
