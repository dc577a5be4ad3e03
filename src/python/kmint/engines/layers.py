"""Which linear, expert and attention layers kmint can serve, and with which kernels, whatever the engine."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._experts import moe
from .._linear import linear
from .choice import Choice
from .startup import Entry

HALF = (torch.bfloat16, torch.float16)
FP8 = torch.float8_e4m3fn
BLOCK = 128
MLA_WIDTHS = (576, 512)  # of an absorbed key and its value
ACTIVATIONS = ("silu", "gelu_tanh", "gpt_oss", "clamped_silu")


def can_route(experts: int, choices: int, groups: int | None = None) -> bool:
    """Whether these are within the limits of `route`."""
    return experts <= 1024 and choices <= 32 and (groups or 1) <= 32


def is_half(weight: Tensor) -> bool:
    """Whether a weight is plain BF16 or FP16. A quantised tensor subclass only reports such a dtype."""
    return weight.dtype in HALF and type(weight.data) is Tensor


def is_half_matrix(weight: Any) -> bool:
    """Hybrid models keep a convolution's 3-D weight in a linear layer, which they never call."""
    return isinstance(weight, Tensor) and weight.dim() == 2 and is_half(weight)


def is_four_bit(layer: torch.nn.Module) -> bool:
    """Whether kmint has packed a layer's weights while they loaded, or found why it could not."""
    return not vars(layer).keys().isdisjoint(("kmint_packed", "kmint_why_unpacked"))


def scaling_of(matrix: tuple[int, ...], scale: Tensor | None) -> str | None:
    """A manifest's name for the scales of one FP8 weight of `[N, K]`, or None if kmint takes none such."""
    if scale is None or not scale.is_floating_point() or scale.element_size() == 1:
        return None
    n, k = matrix
    if scale.numel() == 1 or scale.shape in ((n,), (n, 1), (1, n)):
        return "row"
    return "block" if scale.shape == (-(-n // BLOCK), -(-k // BLOCK)) else None


class Projection(NamedTuple):
    """A linear layer's weight, `[N, K]`, and its scales if it is FP8."""

    weight: Tensor
    scale: Tensor | None = None
    input_scale: Tensor | None = None  # a static one
    ue8m0: bool = False  # whether the input's dynamic scales are powers of two

    @property
    def op(self) -> str:
        return "linear" if self.scale is None else "linear_fp8"

    @property
    def scaling(self) -> str | None:
        return scaling_of(self.weight.shape, self.scale)

    @property
    def input_format(self) -> tuple[str | None, bool, int | None]:
        """Equal for two FP8 layers if they quantise an input to the same codes and scales."""
        return self.scaling, self.ue8m0, None if self.input_scale is None else self.input_scale.data_ptr()

    def can_fuse_gate(self) -> bool:
        return self.scaling != "block" or self.weight.shape[0] % (2 * BLOCK) == 0

    def entry(self, dtype: torch.dtype, activation: str | None = None) -> Entry:
        n, k = self.weight.shape
        if self.scale is None:
            return {"op": "gemm", "n": n, "k": k, "dtype": self.weight.dtype, "activation": activation}
        fp8 = {"weight_dtype": FP8, "scales": self.scaling, "static_scale": self.input_scale is not None}
        return {"op": "linear", "n": n, "k": k, "dtype": dtype, **fp8, "activation": activation}

    def apply(
        self,
        x: Tensor,
        bias: Tensor | None = None,
        *,
        x_scale: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
        out: Tensor | None = None,
        activation: str | None = None,
    ) -> Tensor:
        """The layer's result. An `x` that the engine has quantised comes with its `x_scale`."""
        scale = self.scale
        if scale is not None and self.scaling == "row":
            scale = scale.reshape(-1)
        return linear(
            x,
            self.weight,
            bias,
            weight_scale=scale,
            input_scale=self.input_scale if x_scale is None else x_scale,
            ue8m0=self.ue8m0 and x_scale is None,
            out_dtype=out_dtype,
            out=out,
            act_and_mul=activation,
        )


class Experts(NamedTuple):
    """An expert layer's weights, `[E, 2I, h]` and `[E, h, I]`, and their scales if they are FP8."""

    gate_up: Tensor
    down: Tensor
    gate_up_scale: Tensor | None
    down_scale: Tensor | None
    activation: str
    gate_up_input_scale: Tensor | None = None  # static ones
    down_input_scale: Tensor | None = None

    def _has_static_scales(self) -> bool:
        return all(
            s is not None and s.numel() == 1 for s in (self.gate_up_input_scale, self.down_input_scale)
        )

    def _scalings(self) -> set[str | None]:
        pairs = (self.gate_up, self.gate_up_scale), (self.down, self.down_scale)
        return {None if scale is None else scaling_of(weight.shape[1:], scale[0]) for weight, scale in pairs}

    def why_left(self) -> str | None:
        if self.activation not in ACTIVATIONS:
            return f"activation {self.activation}"
        if not is_half(self.gate_up) and self.gate_up.dtype != FP8:
            return f"{self.gate_up.dtype} weights"
        if self.gate_up.shape[1:] != (2 * self.down.shape[2], self.down.shape[1]):
            return "padded or ungated weights"
        if self.gate_up.dtype == FP8:
            scalings = self._scalings()
            if scalings not in ({"row"}, {"block"}) or ("block" in scalings and self.down.shape[2] % BLOCK):
                return f"scales of other blocks than whole ones of {BLOCK}"
        return None

    def entry(self, dtype: torch.dtype) -> Entry:
        experts, hidden, intermediate = self.down.shape
        entry: Entry = {"op": "moe", "experts": experts, "hidden": hidden, "intermediate": intermediate}
        if self.down.dtype == FP8:
            scales = "static" if self._has_static_scales() else self._scalings().pop()
            entry |= {"weight_dtype": FP8, "scales": scales}
        return entry | {"dtype": dtype, "activation": self.activation}

    def apply(self, x: Tensor, weights: Tensor, experts: Tensor, **options: Any) -> Tensor:
        """Without static scales, each token gets its own, where the engine might take one for the batch."""
        if self.down.dtype == FP8:
            options |= {"gate_up_scale": self.gate_up_scale, "down_scale": self.down_scale}
            if self._has_static_scales():
                options["gate_up_input_scale"] = self.gate_up_input_scale
                options["down_input_scale"] = self.down_input_scale
        return moe(
            x, self.gate_up.data, self.down.data, weights, experts, activation=self.activation, **options
        )


class Heads(NamedTuple):
    """What decides an attention layer's kernels."""

    key_width: int
    value_width: int
    dtype: torch.dtype
    cache_dtype: torch.dtype
    softcap: float | None

    def why_left(self, choice: Choice, is_mla: bool = False) -> str | None:
        widths = self.key_width, self.value_width
        if widths != MLA_WIDTHS if is_mla else max(widths) > 256:
            return f"heads of {self.key_width}"
        if self.dtype not in HALF or self.cache_dtype not in (self.dtype, FP8, torch.float8_e5m2):
            return f"a cache of {self.cache_dtype}"
        # Without determinism to gain, `all` takes only what keeps up with FlashAttention-3 in every phase.
        keeps_up = widths in ((64, 64), (128, 128)) and self.cache_dtype == self.dtype
        if not (keeps_up or choice.is_deterministic or "attention" in choice.named):
            return "faster in the normal mode; name it to take it"
        return None

    def entry(self) -> Entry:
        sizes = {"head_size": self.key_width, "value_size": self.value_width}
        dtypes = {"dtype": self.dtype, "cache_dtype": self.cache_dtype}
        return {"op": "paged_attention", **sizes, **dtypes, "softcap": bool(self.softcap)}
