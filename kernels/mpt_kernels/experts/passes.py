"""The experts' forward and backward passes, written over the grouped ops that each backend provides.

The experts' outputs are never saved, since they are k times the size of the layer's input. A routing weight's gradient
is `grad . output`, which equals `(grad @ down) . hidden + grad . bias`, and the backward pass has those terms anyway.
"""

from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mpt_kernels.experts.operands import ClampedGLU, ExpertLinear, Pairs, Product


class Totals(NamedTuple):
    """Where the gradients of an `ExpertLinear`'s tensors are added. A frozen or absent tensor has None."""

    weight: Tensor | None
    bias: Tensor | None
    lora_a: Tensor | None
    lora_b: Tensor | None


@dataclass(frozen=True)
class Experts:
    """The operands of one call that do not depend on the tokens."""

    ops: ModuleType
    gate_up: ExpertLinear
    down: ExpertLinear
    activation: ClampedGLU | None

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return *self.gate_up.tensors, *self.down.tensors

    def forward(self, pairs: Pairs, x: Tensor, weights: Tensor, keep: bool) -> tuple[Tensor, Tensor | None]:
        """The result, and with `keep` the activation's input."""
        hidden, gate_up = self.activations(pairs, x, keep)
        product, update = self._forward_terms(pairs, self.down, hidden, by_token=False)
        outputs = self.ops.project(pairs, product, update, self.down.bias)
        return self.ops.combine(pairs, outputs, weights), gate_up

    def activations(self, pairs: Pairs, x: Tensor, keep: bool) -> tuple[Tensor, Tensor | None]:
        """The activation's output, and with `keep` its input."""
        product, update = self._forward_terms(pairs, self.gate_up, x, by_token=True)
        return self.ops.project_gated(pairs, product, update, self.gate_up.bias, self.activation, keep)

    def down_backward(
        self, pairs: Pairs, grad: Tensor, gate_up: Tensor, weights: Tensor, totals: Totals
    ) -> tuple[Tensor, Tensor]:
        """Adds to `down`'s totals, and returns the gradients of the activation's input and of the routing weights."""
        product, update = self._backward_terms(pairs, self.down, grad, by_token=True)
        d_gate_up, weighted_hidden, d_weights = self.ops.activation_backward(
            pairs, self.ops.project(pairs, product, update), gate_up, weights, self.activation, grad, self.down.bias
        )
        self._add_gradients(pairs, self.down, totals, product, update, weighted_hidden, by_token=False)
        if totals.bias is not None:
            self.ops.add_row_sums(pairs, totals.bias, grad, weights)
        return d_gate_up, d_weights

    def gate_up_backward(self, pairs: Pairs, grad: Tensor, x: Tensor, totals: Totals, for_x: bool) -> Tensor | None:
        """Adds to `gate_up`'s totals, and returns the gradient of `x` if it is wanted."""
        product, update = self._backward_terms(pairs, self.gate_up, grad, by_token=False)
        self._add_gradients(pairs, self.gate_up, totals, product, update, x, by_token=True)
        if totals.bias is not None:
            self.ops.add_row_sums(pairs, totals.bias, grad, None)
        if not for_x:
            return None
        return self.ops.combine(pairs, self.ops.project(pairs, product, update), None)

    def _forward_terms(
        self, pairs: Pairs, linear: ExpertLinear, inputs: Tensor, by_token: bool
    ) -> tuple[Product, Product | None]:
        """The products that add up to a layer's output: its weight's, and LoRA's if it has any."""
        product = Product(inputs, linear.weight, by_token)
        if linear.lora_b is None:
            return product, None
        return product, Product(self._low_rank_inputs(pairs, linear, inputs, by_token), linear.lora_b)

    def _backward_terms(
        self, pairs: Pairs, linear: ExpertLinear, grad: Tensor, by_token: bool
    ) -> tuple[Product, Product | None]:
        """The products that add up to the gradient of a layer's input."""
        product = Product(grad, linear.weight, by_token, backward=True)
        if linear.lora_a is None or linear.lora_b is None:
            return product, None
        d_low = self.ops.project(pairs, product._replace(matrices=linear.lora_b), scale=linear.lora_scale)
        return product, Product(d_low, linear.lora_a, backward=True)

    def _low_rank_inputs(self, pairs: Pairs, linear: ExpertLinear, inputs: Tensor, by_token: bool) -> Tensor:
        assert linear.lora_a is not None
        return self.ops.project(pairs, Product(inputs, linear.lora_a, by_token), scale=linear.lora_scale)

    def _add_gradients(
        self,
        pairs: Pairs,
        linear: ExpertLinear,
        totals: Totals,
        product: Product,
        update: Product | None,
        inputs: Tensor,
        by_token: bool,
    ) -> None:
        """`product` and `update` come from `_backward_terms`. `inputs` and `by_token` are the forward pass's."""
        if totals.weight is not None:
            self.ops.add_outer_products(pairs, totals.weight, product.inputs, product.by_token, inputs, by_token)
        if totals.lora_a is not None and update is not None:
            self.ops.add_outer_products(pairs, totals.lora_a, update.inputs, False, inputs, by_token)
        if totals.lora_b is not None:
            low = self._low_rank_inputs(pairs, linear, inputs, by_token)
            self.ops.add_outer_products(pairs, totals.lora_b, product.inputs, product.by_token, low, False)


class ExpertsFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, layer: Experts, pairs: Pairs, recompute: bool, x: Tensor, weights: Tensor, *tensors: Tensor | None
    ) -> Tensor:
        """`tensors` are the layer's own. Autograd sees only tensors that are passed directly."""
        out, gate_up = layer.forward(pairs, x, weights, keep=not recompute)
        ctx.save_for_backward(x, weights, gate_up, *pairs.tensors)
        ctx.used_share = pairs.used_share
        ctx.layer = layer
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, gate_up, ids, offsets, rows = ctx.saved_tensors
        layer, pairs = ctx.layer, Pairs(ids, offsets, rows, ctx.used_share)
        for_x, _, *for_tensors = ctx.needs_input_grad[3:]
        totals = [_total(tensor) if wanted else None for tensor, wanted in zip(layer.tensors, for_tensors, strict=True)]
        gate_up_totals, down_totals = Totals(*totals[:4]), Totals(*totals[4:])
        if gate_up is None:
            gate_up = layer.activations(pairs, x, keep=True)[1]
        d_gate_up, d_weights = layer.down_backward(pairs, grad.contiguous(), gate_up, weights, down_totals)
        del gate_up  # The next step holds the largest buffer.
        dx = layer.gate_up_backward(pairs, d_gate_up, x, gate_up_totals, for_x)
        # Autograd still runs the hooks of a tensor whose gradient went to `main_grad`, which the optimizer counts.
        d_tensors = [
            None if total is getattr(tensor, "main_grad", None) else total
            for tensor, total in zip(layer.tensors, totals, strict=True)
        ]
        return None, None, None, dx, d_weights, *d_tensors


def _total(tensor: Tensor) -> Tensor:
    main_grad = getattr(tensor, "main_grad", None)
    return torch.zeros_like(tensor, dtype=torch.float32) if main_grad is None else main_grad
