"""Random expert layers, and the same layers composed from dense products and in FP64."""

from dataclasses import dataclass

import torch

import kmint

E4M3 = torch.float8_e4m3fn


def blocks(size):
    return -(-size // 128)


def weight_and_scale(experts, n, k, kind, device):
    """`kind` is a 16-bit dtype, or FP8's scaling: "tensor", "row" or "block"."""
    weight = torch.randn(experts, n, k, device=device)
    if isinstance(kind, torch.dtype):
        return (weight / k**0.5).to(kind), None
    shape = {"tensor": (experts,), "row": (experts, n, 1), "block": (experts, blocks(n), blocks(k))}[kind]
    return weight.to(E4M3), (torch.rand(shape, device=device) + 0.5) / k**0.5


def quantized(x, kind, **options):
    if isinstance(kind, torch.dtype):
        return x, None
    return kmint.quantize_fp8(x, group_size=128 if kind == "block" else None, **options)


def dense(a, a_scale, weight, scale, bias, dtype):
    """One expert's product, by the dense op."""
    if scale is None:
        return kmint.linear(a, weight, bias, out_dtype=dtype, open_shape=True)
    layout = "nk" if scale.dim() == 2 else None
    return kmint.bmm_fp8(
        a, weight.T, a_scale, scale, dtype, bias=bias, open_shape=True, b_scale_layout=layout
    )


def dequantized(weight, scale):
    if scale is None:
        return weight.double()
    if scale.dim() == 2 and scale.shape != (len(weight), 1):
        scale = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(weight), : weight.shape[1]]
    return weight.double() * scale.double()


def item(tensor, index):
    return None if tensor is None else tensor[index]


def choices(tokens, experts, k, device, skew=0.0):
    """Routing weights and k distinct experts. With `skew`, low experts are chosen far more often."""
    scores = (
        torch.randn(tokens, experts, device=device) - skew * torch.arange(1, experts + 1, device=device).log()
    )
    values, chosen = scores.topk(k)
    return values.softmax(-1), chosen.int()


@dataclass
class Layer:
    kind: object
    gate_up: torch.Tensor
    down: torch.Tensor
    gate_up_scale: torch.Tensor | None
    down_scale: torch.Tensor | None
    gate_up_bias: torch.Tensor | None = None
    down_bias: torch.Tensor | None = None
    activation: str = "silu"

    @classmethod
    def random(cls, experts, hidden, intermediate, kind, device, bias=False, activation="silu"):
        gate_up, gate_up_scale = weight_and_scale(experts, 2 * intermediate, hidden, kind, device)
        down, down_scale = weight_and_scale(experts, hidden, intermediate, kind, device)
        biases = [torch.randn(experts, n, device=device) for n in (2 * intermediate, hidden) if bias]
        return cls(kind, gate_up, down, gate_up_scale, down_scale, *biases, activation=activation)

    def tokens(self, count):
        dtype = self.kind if isinstance(self.kind, torch.dtype) else torch.bfloat16
        return torch.randn(count, self.down.shape[1], device=self.down.device).to(dtype)

    def __call__(self, x, weights, experts, **options):
        names = ("gate_up_scale", "down_scale", "gate_up_bias", "down_bias", "activation")
        options.update({name: getattr(self, name) for name in names})
        return kmint.moe(x, self.gate_up, self.down, weights, experts, **options)

    def _weight(self, name, expert):
        return [item(getattr(self, name + suffix), expert) for suffix in ("", "_scale", "_bias")]

    def _per_choice(self, x, experts, apply):
        outputs = torch.zeros(*experts.shape, x.shape[1], dtype=torch.float64, device=x.device)
        for expert in range(len(self.down)):
            tokens, slots = (experts == expert).nonzero().T
            if len(tokens):
                outputs[tokens, slots] = apply(x[tokens], expert).double()
        return outputs

    def composed(self, x, weights, experts, input_scales=(None, None), ue8m0=False):
        """The documented formula from kmint's separate ops."""

        def apply(rows, expert):
            first = dense(
                *quantized(rows, self.kind, scale=input_scales[0], ue8m0=ue8m0),
                *self._weight("gate_up", expert),
                x.dtype,
            )
            hidden = kmint.act_and_mul(first, self.activation)
            return dense(
                *quantized(hidden, self.kind, scale=input_scales[1], ue8m0=ue8m0),
                *self._weight("down", expert),
                x.dtype,
            )

        outputs, sums = self._per_choice(x, experts, apply), torch.zeros_like(x, dtype=torch.float32)
        for slot in range(experts.shape[1]):
            # The product is exact in FP64, so this rounds as an FMA does but for about one sum in 2^29.
            fused = (weights[:, slot, None].double() * outputs[:, slot] + sums.double()).float()
            local = (experts[:, slot, None] >= 0) & (experts[:, slot, None] < len(self.down))
            sums = torch.where(local, fused, sums)
        return sums.to(x.dtype)

    def exact(self, x, weights, experts):
        """In FP64, with no rounding or quantising between the steps."""

        def linear(rows, weight, scale, bias):
            return torch.nn.functional.linear(
                rows, dequantized(weight, scale), None if bias is None else bias.double()
            )

        def apply(rows, expert):
            gate, up = linear(rows.double(), *self._weight("gate_up", expert)).chunk(2, -1)
            functions = torch.nn.functional
            active = (
                functions.silu(gate)
                if self.activation == "silu"
                else functions.gelu(gate, approximate="tanh")
            )
            return linear(active * up, *self._weight("down", expert))

        return (self._per_choice(x, experts, apply) * weights.double().unsqueeze(-1)).sum(1)
