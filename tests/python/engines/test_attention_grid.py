"""SGLang's own decode attention, from its pinned source, with its splits dealt out by kmint and without."""

import importlib.util
import sys
from types import SimpleNamespace as Object

import pytest
import torch
from checks import same_bits
from pinned import needs_sources, site_of

from kmint.engines.sglang import SGLANG, attention
from kmint.engines.startup import OPS, Survey

pytestmark = needs_sources

SMS, TILE = 1, 64  # few blocks and short splits, so that each block takes several


@pytest.fixture
def decode(monkeypatch):
    """SGLang's module, without the rest of SGLang, and with the hook taken."""
    settings = Object(deterministic=Object(enable_deterministic_inference=True))
    stand_ins = {
        "kernels.arch": Object(current_arch=lambda: Object(is_sm=lambda *_: True)),
        "kernels.ops.attention.score_mod": Object(
            relative_bias_score_mod=None, unpack_aux_tensors=lambda *_: (None, 0, 0, 0)
        ),
        "srt.environ": Object(envs=None),
        "srt.runtime_context": Object(
            get_exec=lambda: settings, attention_backends=lambda: ("fa3", "triton")
        ),
        "srt.utils": Object(
            get_device_core_count=lambda _: SMS,
            is_hip=bool,
            is_gfx95_supported=bool,
            is_gfx1250_supported=bool,
        ),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setitem(sys.modules, f"sglang.{name}", stand_in)
    path = site_of(SGLANG) / "sglang/kernels/ops/attention/decode_attention.py"
    spec = importlib.util.spec_from_file_location("decode_attention", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)

    monkeypatch.setattr(attention._first_stage, "original", module._decode_grouped_att_m_fwd)
    monkeypatch.setattr(attention, "_taken", False)
    survey = Survey(SGLANG, set(OPS), torch.float16)
    attention.adopt(survey)
    assert survey.taken == {"attention_grid": 1}
    return module


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("lengths", "heads", "kv_heads", "width", "options"),
    [
        pytest.param([1, 700, 64, 0, 65, 130], 4, 2, 64, {}, id="uneven"),
        pytest.param([300], 8, 2, 128, {"logit_cap": 5.0, "use_pdl": True}, id="alone"),
        pytest.param([3] * 33 + [100], 2, 1, 32, {}, id="many"),
        pytest.param([200, 17], 20, 1, 576, {"has_mla": True}, id="mla"),
        pytest.param([150, 90], 4, 2, 64, {"page_size": 4}, id="pages"),
        pytest.param([96, 96], 4, 2, 64, {"whole_length": 1000}, id="window"),
    ],
)
def test_every_split_has_sglangs_bits(decode, lengths, heads, kv_heads, width, options):
    def first_stage(function):
        parts = torch.zeros(len(lengths), heads, most, value_width, device="cuda")
        logs = torch.zeros(parts.shape[:3], device="cuda")
        operands = query, keys, values, parts, logs, starts, slots, splits
        assert function(*operands, most, width**-0.5, **{"logit_cap": 0.0} | options) is None
        return parts, logs

    options, lengths, most = dict(options), torch.tensor(lengths, device="cuda"), 40
    # Under a sliding window, the count of splits still follows the whole request.
    splits = (-(-lengths.clamp(min=options.pop("whole_length", 1)) // TILE)).int()
    starts = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    slots = torch.randperm(1024, device="cuda")[: int(starts[-1])]
    value_width = min(width, 512)
    query = torch.randn(len(lengths), heads, width, device="cuda", dtype=torch.float16)
    keys, values = torch.randn(2, 1024, kv_heads, width, device="cuda", dtype=torch.float16)
    values = values[..., :value_width]

    expected = first_stage(decode._decode_grouped_att_m_fwd)
    assert expected[0][lengths > 0, :, 0].all()
    assert all(map(same_bits, first_stage(attention._first_stage.replacement), expected))


@pytest.mark.usefixtures("decode")
@pytest.mark.parametrize("options", [{"score_mod": print}, {"xai_temperature_len": 8}], ids=str)
def test_the_pinned_kernel_is_taken_unless_scores_depend_on_position(options):
    assert attention._first_stage.replacement(*[None] * 11, **options) is NotImplemented
