"""The grid of SGLang's deterministic Triton kernel for decode attention. The arithmetic stays SGLang's.

That mode cuts each request's keys into splits of at most 256. A graph must serve any lengths, so SGLang
launches 32 or more blocks for every request and KV head. Those of a short request are nearly all idle, and
those of a very long one too few. `splits.py` deals the batch's splits out to the blocks instead.
"""

import hashlib
from pathlib import Path
from typing import Any

from torch import Tensor

from ..startup import Survey
from .engine import SGLANG

# `splits.py` counts on how the kernel finds its work, which its parameters do not show. So the hook serves
# only the source file that has this SHA-256.
_KNOWN_SOURCE = "31726a138870f0f6637288e2644544d4"

_taken = False


def is_known(source: Path) -> bool:
    return hashlib.sha256(source.read_bytes()).hexdigest().startswith(_KNOWN_SOURCE)


@SGLANG.hook("attention_grid", "kernels.ops.attention.decode_attention:_decode_grouped_att_m_fwd")
def _first_stage(
    q: Tensor,
    k_buffer: Tensor,
    v_buffer: Tensor,
    att_out: Tensor,
    att_lse: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    num_kv_splits: Tensor,
    max_kv_splits: int,
    sm_scale_withk: float,
    logit_cap: float,
    xai_temperature_len: int = -1,
    has_mla: bool = False,
    use_pdl: bool = False,
    page_size: int = 1,
    score_mod: Any = None,
    aux_tensors: Any = None,
    tune_mla: bool = False,
    forced_kv_splits: int = 0,
    uneven_batch: Tensor | None = None,
) -> Any:
    """SGLang's function still chooses the kernel's constants, and only its launch is replaced."""
    arguments = dict(locals())
    # The first two need a key's position in its request, which a split by itself does not have.
    if score_mod is not None or xai_temperature_len > 0 or forced_kv_splits or not _taken:
        return NotImplemented
    from .splits import Dealer

    names = _first_stage.original.__globals__
    kernel = names["_fwd_grouped_kernel_stage1"]
    names["_fwd_grouped_kernel_stage1"] = Dealer(kernel, names["_device_core_count"](q.device.index or 0))
    try:
        return _first_stage.original(**arguments)
    finally:
        names["_fwd_grouped_kernel_stage1"] = kernel


def adopt(survey: Survey) -> None:
    from sglang.srt.runtime_context import attention_backends, get_exec

    global _taken
    _, decode_backend = attention_backends()
    if not get_exec().deterministic.enable_deterministic_inference or decode_backend != "triton":
        return
    if "attention_grid" in survey.ops and not is_known(Path(_first_stage.original.__code__.co_filename)):
        survey.leave("attention_grid", "another version of the kernel")
    else:
        _taken = survey.take("attention_grid")
