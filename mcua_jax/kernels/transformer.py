"""The fast form of a transformer block: biases, activations and residuals are fused into the matrix products."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from mcua_jax.kernels import fused, ops
from mcua_jax.models.vit import Attention, Mlp, Tokens, Transformer, swiglu


class FastTransformer(Transformer):
    """Training sets `expects_gradient`, which picks the forms whose gradients are quickest."""

    expects_gradient = False

    @staticmethod
    def fits(block: Transformer) -> bool:
        known = Transformer, Attention, Mlp, nnx.Linear, nnx.LayerNorm
        return all(type(layer) in known for _, layer in nnx.iter_modules(block))

    def __call__(self, x: Tokens) -> Tokens:
        attention, mlp = self.attention, self.mlp
        qkv = self._norm_dense(self.norm1, attention.qkv, x)
        qkv = qkv.reshape(*x.shape[:2], 3, attention.heads, -1)
        mixed = ops.attend(qkv, self.expects_gradient).reshape(x.shape)
        x = _dense_residual(attention.proj, mixed, self.scale1, residual=x)
        hidden = self._norm_dense(self.norm2, mlp.fc1, x, gelu=not mlp.gated)
        hidden = swiglu(hidden) if mlp.gated else hidden
        x = _dense_residual(mlp.fc2, hidden, self.scale2, residual=x)
        return x if self.norm is None else _layer_norm(self.norm, x)

    def _norm_dense(self, norm: Any, dense: Any, x: Tokens, gelu: bool = False) -> Tokens:
        """`dense(norm(x))`. Moved into the weights, the norm's scale and shift get gradients with no pass over `x`."""
        if not self.expects_gradient:
            return fused.dense(_layer_norm(norm, x), dense.kernel[...], dense.bias[...], gelu=gelu)
        kernel = _kernel_to_scale(dense)
        bias = dense.bias[...] + (norm.bias[...][:, None] * kernel).sum(axis=0)
        kernel = norm.scale[...][:, None] * kernel
        return fused.dense(_standardise(x, norm.epsilon).astype(x.dtype), kernel, bias, gelu=gelu)


def _dense_residual(dense: Any, x: Tokens, scale: nnx.Param | None, residual: Tokens) -> Tokens:
    """`residual + scale * dense(x)`. Scaling the weights is less work than scaling the result."""
    factor = 1 if scale is None else scale[...]
    return fused.dense(x, _kernel_to_scale(dense) * factor, dense.bias[...] * factor, residual)


def _kernel_to_scale(dense: nnx.Linear) -> Float[Array, "inputs outputs"]:
    """Without the barrier, XLA fuses the optimiser's update into the scale's gradient, ten times as slowly."""
    return jax.lax.optimization_barrier(dense.kernel[...])


def _standardise(x: Tokens, epsilon: float) -> Tokens:
    centred = x.astype(jnp.float32) - x.mean(axis=-1, dtype=jnp.float32, keepdims=True)
    var = jnp.square(centred).mean(axis=-1, keepdims=True)
    return centred * jax.lax.rsqrt(var + epsilon)


def _layer_norm(norm: Any, x: Tokens) -> Tokens:
    """Keeps the type of `x`, where Flax's layer would either widen it or round its own scale."""
    return (_standardise(x, norm.epsilon) * norm.scale[...] + norm.bias[...]).astype(x.dtype)


FAST_FORMS: dict[type, Any] = {Transformer: FastTransformer}
