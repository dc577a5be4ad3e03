"""kmint as the kernels of vLLM's FP8 linear layers. Their base classes prepare the weights."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.model_executor.kernels.linear.fp8.base import Fp8LinearKernel
from vllm.model_executor.kernels.linear.fp8.block_base import Fp8BlockLinearKernel

from ..._fp8 import bmm_fp8
from ..layers import Projection


class KmintKernel:
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, None]:
        return True, None

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class KmintFp8LinearKernel(KmintKernel, Fp8LinearKernel):  # type: ignore[misc]
    """Scales per tensor or per channel. An input without a static scale gets one per row."""

    def projection(self, layer: Any) -> Projection:
        weight, weight_scale, input_scale, _ = self._get_layer_params(layer)
        return Projection(weight.t(), weight_scale, input_scale)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Any:
        if self._get_layer_params(layer)[3] is not None:  # only vLLM's quantiser bounds the scales
            return super().apply_weights(layer, x, bias)
        return self.projection(layer).apply(x, bias, out_dtype=self.config.out_dtype)

    def apply_scaled_mm(self, **operands: Any) -> Tensor:
        a, b, a_scale, b_scale = (operands[name] for name in ("A", "B", "As", "Bs"))
        result = bmm_fp8(a, b, a_scale, b_scale.reshape(-1), operands["out_dtype"], bias=operands["bias"])
        return result.view(operands["output_shape"])


class KmintFp8BlockLinearKernel(KmintKernel, Fp8BlockLinearKernel):  # type: ignore[misc]
    """Scales per block of 128 x 128."""

    def __init__(self, config: Any, make_vllms_kernel: Callable[[], Any]) -> None:
        super().__init__(config)
        self.make_vllms_kernel = make_vllms_kernel

    def process_weights_after_loading(self, layer: Any) -> None:
        """vLLM chooses a kernel before the layer is complete, so only now is it known whether kmint fits.

        It does not fit E8M0 scales, nor an `is_bmm` layer, whose model reads the weights in the layout of
        vLLM's kernel. The layer's method already holds this object, which therefore turns into that kernel.
        """
        if getattr(layer, "is_bmm", False) or self.projection(layer).scaling is None:
            theirs = self.make_vllms_kernel()
            self.__class__, self.__dict__ = type(theirs), vars(theirs)
            self.process_weights_after_loading(layer)
        else:
            super().process_weights_after_loading(layer)

    def projection(self, layer: Any) -> Projection:
        parameters = self._get_layer_params(layer)
        return Projection(parameters.weight, parameters.block_scale, ue8m0=self.config.activation_scale_ue8m0)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None, **_: Any) -> Tensor:
        return self.projection(layer).apply(x, bias, out_dtype=self.config.out_dtype)

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:  # noqa: N803
        return Projection(B, Bs).apply(A, x_scale=As, out_dtype=self.config.out_dtype)
