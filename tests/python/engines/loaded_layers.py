"""4-bit layers as an engine has loaded them, before it repacks their weights."""

import torch
from checks import randn
from sglang_parts import instance

import kmint

GROUP, BF16 = 32, torch.bfloat16
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def words(nibbles, order=range(8)):
    """Each eight along the last dimension as an int32."""
    shifts = 4 * torch.arange(8, device=nibbles.device)
    return (nibbles.unflatten(-1, (-1, 8))[..., list(order)] << shifts).sum(-1).int()


def int4(device, layout, *shape):
    """A checkpoint's tensors by name, and the weight of `[..., N, K]` that they stand for."""
    codes, scales = (
        torch.randint(16, shape, device=device),
        randn(device, *shape[:-1], shape[-1] // GROUP) / 32,
    )
    zeros = torch.randint(16, scales.shape, device=device) if layout == "awq" else torch.tensor(8)
    steps = codes.unflatten(-1, (-1, GROUP)) - zeros.to(device)[..., None]
    if layout == "awq":
        tensors = {
            "qweight": words(codes.mT, AWQ_ORDER),
            "qzeros": words(zeros.mT, AWQ_ORDER),
            "scales": scales.mT,
        }
    elif layout == "gptq":
        tensors = {"qweight": words(codes).mT, "scales": scales.mT}
    else:
        tensors = {"weight_packed": words(codes), "weight_scale": scales}
        tensors = {name: x.mT if len(shape) == 3 else x for name, x in tensors.items()}
    return tensors, (steps.to(BF16) * scales[..., None]).flatten(-2)


def fp4(device, layout, *shape, parts=2):
    """A checkpoint's tensors by name, and their packed weight. Each part has its own global scale."""
    codes = torch.randint(256, (*shape[:-1], shape[-1] // 2), device=device, dtype=torch.uint8)
    if layout in ("deepseek", "mxfp4"):
        scales = torch.randint_like(codes[..., ::16], 120, 123)
        tensors = {"weight_packed": codes, "weight_scale": scales}
        if layout == "deepseek":
            tensors = {
                "weight": codes.view(torch.int8),
                "weight_scale_inv": scales.view(torch.float8_e8m0fnu),
            }
        return tensors, kmint.pack_weight(codes, scales, format="mxfp4")
    scales = torch.randint_like(codes[..., ::8], 40, 60).view(torch.float8_e4m3fn)
    factors = 0.5 + torch.rand(*shape[:-2], parts, device=device)
    rows = factors.repeat_interleave(shape[-2] // parts, -1)
    tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": factors.squeeze(-1)}
    if layout == "nvfp4":
        tensors = {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": factors.squeeze(-1)}
        rows = 1 / rows
    return tensors, kmint.pack_weight(codes, scales, format="nvfp4", global_scale=rows)


def layer_of(tensors, *kinds, **attributes):
    parameters = {
        name: torch.nn.Parameter(x.contiguous(), requires_grad=False) for name, x in tensors.items()
    }
    return instance(*kinds, "Layer", params_dtype=BF16, **parameters, **attributes)
