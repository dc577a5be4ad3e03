"""kmint inside vLLM. The hooks go in when a worker takes its device, before it builds the model."""

from typing import Any

from ..startup import Survey, checked_ops
from . import experts, linear
from .engine import VLLM

_ops: set[str] = set()


def start(setting: str) -> None:
    _ops.update(checked_ops(VLLM, setting))
    VLLM.install_one(_before_building)
    from vllm.envs import environment_variables

    # vLLM keys its cache of compiled graphs by this table. Without the entry, it would reuse a graph that
    # was traced with other ops.
    environment_variables["KMINT_OPS"] = lambda: ",".join(sorted(_ops))


@VLLM.hook(None, "v1.worker.worker_base:WorkerWrapperBase.init_device")
def _before_building(self: Any) -> None:
    """The other hooks' modules are imported only here, in the processes that have a GPU."""
    _before_building.original(self)
    VLLM.install(_ops)


@VLLM.hook(None, "v1.worker.gpu_worker:Worker.load_model")
def _after_loading(self: Any, *, load_dummy_weights: bool = False) -> None:
    _after_loading.original(self, load_dummy_weights=load_dummy_weights)
    survey = Survey(VLLM, _ops, self.model_config.dtype)
    for model in self.get_model(), self.get_draft_model():
        for module in model.modules() if model is not None else ():
            linear.adopt(survey, module)
            experts.adopt(survey, module)
    survey.finish()
