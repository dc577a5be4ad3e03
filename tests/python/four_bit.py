"""Random 4-bit weights, and the formulas that expand them."""

from dataclasses import dataclass

import torch

import kmint

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
# (format, group, whether it has zero points). A group of 0 is all of K.
KINDS = {
    "int4-32": ("int4", 32, False),
    "int4-128": ("int4", 128, False),
    "int4-all": ("int4", 0, False),
    "zeros-32": ("int4", 32, True),
    "zeros-64": ("int4", 64, True),
    "zeros-128": ("int4", 128, True),
    "zeros-all": ("int4", 0, True),
    "mxfp4": ("mxfp4", 32, False),
    "nvfp4": ("nvfp4", 16, False),
}


@dataclass
class Quantized:
    format: str
    codes: torch.Tensor  # [..., N, K], a byte each
    scales: torch.Tensor
    zeros: torch.Tensor | None = None

    @classmethod
    def random(cls, device, kind, *shape, dtype=torch.bfloat16):
        name, group, has_zeros = KINDS[kind]
        groups = (*shape[:-1], shape[-1] // group if group else 1)

        def integers(low, high, size):
            return torch.randint(low, high, size, device=device, dtype=torch.uint8)

        if name == "mxfp4":
            scales = integers(118, 123, groups)
        else:
            scales = torch.randn(groups, device=device) / 64
            scales = scales.to(dtype if name == "int4" else torch.float8_e4m3fn)
        return cls(name, integers(0, 16, shape), scales, integers(0, 16, groups) if has_zeros else None)

    @property
    def bytes(self):
        return self.codes[..., ::2] | self.codes[..., 1::2] << 4

    def packed(self, **options):
        return kmint.pack_weight(self.bytes, self.scales, format=self.format, zeros=self.zeros, **options)

    def expanded(self, dtype):
        """FP32 holds each product exactly, or overflows where 16 bits do too."""
        codes = self.codes.unflatten(-1, (self.scales.shape[-1], -1))
        scales = self.scales.float()
        if self.format == "int4":
            values = codes.float() - (8 if self.zeros is None else self.zeros.unsqueeze(-1))
        else:
            values = torch.tensor([*E2M1, *(-x for x in E2M1)], device=codes.device)[codes.int()]
        if self.format == "mxfp4":
            powers = torch.tensor([2.0 ** (s - 127) for s in range(255)] + [torch.nan], device=codes.device)
            scales = powers[self.scales.int()]
        return (values * scales.unsqueeze(-1)).flatten(-2).to(dtype)
