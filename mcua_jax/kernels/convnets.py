"""Fast forms of the convolutional modules.

Batch norm is fused into a convolution, which saves a pass over memory. With running statistics it is folded into the
weights of the one before it. With batch statistics, that one sums its own result, and the next applies the norm.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from jaxtyping import Array

from mcua_jax.kernels import fused, ops
from mcua_jax.kernels.fused import LazyMaps
from mcua_jax.kernels.shapes import Affine, Maps, Sums
from mcua_jax.models.densenet import DenseBlock, DenseLayer
from mcua_jax.models.layers import BatchNorm, Block, ConvUnit
from mcua_jax.models.resnet import BasicBlock, Bottleneck, Projection, Stem

_CHANNEL_TILE = 64


class FastConv(nnx.Conv):
    @staticmethod
    def fits(conv: nnx.Conv) -> bool:
        """Square, dense, padded as PyTorch's networks are, and with none of Flax's hooks replaced."""
        side, stride = conv.kernel_size[0], _stride(conv)
        is_square = conv.kernel_size == (side, side) and conv.strides in (stride, (stride, stride))
        is_dense = conv.input_dilation == conv.kernel_dilation == conv.feature_group_count == 1 and conv.mask is None
        margin = ops.padding_of(side, stride)
        same = ["SAME"] if stride == 1 and side % 2 else []
        valid = ["VALID"] if margin == 0 else []
        hooks = conv.conv_general_dilated, conv.promote_dtype, conv.preferred_element_type
        is_stock = hooks == (jax.lax.conv_general_dilated, dtypes.promote_dtype, None)
        return is_square and is_dense and is_stock and conv.padding in (margin, *same, *valid)

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        if inputs.ndim != 4 or out_sharding is not None:
            return super().__call__(inputs, out_sharding)
        kernel = self.kernel[...]
        x = inputs.astype(self.dtype or jnp.result_type(inputs, kernel))
        y = ops.convolve(x, kernel, _stride(self))
        return ops.add_bias(y, None if self.bias is None else self.bias[...])


def _stride(conv: nnx.Conv) -> int:
    strides = conv.strides or 1
    return strides if isinstance(strides, int) else strides[0]


class _Fused:
    """A fused form reads its layers' variables and never calls them, so they must be the layers that it expects.

    Training sets `expects_gradient`. Without it, some forms take a path whose gradient is right but slow.
    """

    expects_gradient = False

    @staticmethod
    def fits(module: nnx.Module) -> bool:
        def is_known(layer: nnx.Module) -> bool:
            if type(layer) is nnx.Conv:
                return FastConv.fits(layer)
            return type(layer) in (type(module), BatchNorm, Projection, DenseLayer, nnx.List)

        return all(is_known(layer) for _, layer in nnx.iter_modules(module))

    def conv_norm(
        self, conv: nnx.Conv, norm: BatchNorm, x: LazyMaps, residual: Maps | None = None, relu: bool = True
    ) -> LazyMaps:
        """`relu(norm(conv(x)) + residual)`. Where it can, it leaves the norm and the ReLU to the next convolution."""
        if x.maps.ndim != 4:
            raise ValueError(f"A fused layer takes [batch, height, width, channel], not the shape {x.maps.shape}.")
        kernel, stride = conv.kernel[...], _stride(conv)
        bias = 0 if conv.bias is None else conv.bias[...]
        if norm.use_running_average:
            affine = _affine(norm, None, x.maps, bias)
            return LazyMaps(fused.convolve(x, kernel, stride, affine, residual, relu))
        can_wait = relu and residual is None
        sums = None if can_wait or self.expects_gradient else fused.sums_alone(x, kernel, stride)
        if sums is not None:
            affine = _affine(norm, sums, x.maps, bias)
            return LazyMaps(fused.convolve(x, kernel, stride, affine, residual, relu))
        y, sums = fused.convolve_with_sums(x, kernel, stride)
        result = LazyMaps(y, _affine(norm, sums, y, bias))
        return result if can_wait else LazyMaps(result.compute(residual, relu))

    def shortcut_of(self, projection: Projection | None, x: Maps) -> Maps:
        if projection is None:
            return x
        return self.conv_norm(projection.conv, projection.norm, LazyMaps(x), relu=False).compute()


def _affine(norm: BatchNorm, sums: Sums | None, maps: Maps, bias: Array | float = 0) -> Affine:
    """The scale and shift that normalise `maps + bias`. Given the batch's `sums`, it updates the running statistics."""
    if sums is None:
        mean = norm.mean[...] - bias
        var = norm.var[...]
    else:
        count = math.prod(maps.shape[:-1])
        mean, mean_square = sums / count
        var = jnp.maximum(mean_square - mean**2, 0)
        unbiased_var = var * (count / max(count - 1, 1))
        norm.mean.set_value(norm.momentum * norm.mean[...] + (1 - norm.momentum) * (mean + bias))
        norm.var.set_value(norm.momentum * norm.var[...] + (1 - norm.momentum) * unbiased_var)
    assert norm.scale is not None and norm.bias is not None
    scale = norm.scale[...] * jax.lax.rsqrt(var + norm.epsilon)
    return jnp.stack([scale, norm.bias[...] - mean * scale])


class FastConvUnit(ConvUnit, _Fused):
    def __call__(self, x: Maps) -> Maps:
        return self.conv_norm(self.conv, self.norm, LazyMaps(x)).compute()


class FastBlock(Block):
    """Hands each `ConvUnit`'s norm on to the next."""

    @staticmethod
    def fits(block: Block) -> bool:
        return all(type(layer) is ConvUnit and _Fused.fits(layer) for layer in block.layers)

    def __call__(self, x: Maps) -> Maps:
        y = LazyMaps(x)
        for unit in self.layers:
            y = unit.conv_norm(unit.conv, unit.norm, y)
        return y.compute()


class FastStem(Stem, _Fused):
    def __call__(self, x: Maps) -> Maps:
        y = self.conv_norm(self.conv, self.norm, LazyMaps(x))
        return ops.max_pool(y.compute())


class FastBasicBlock(BasicBlock, _Fused):
    def __call__(self, x: Maps) -> Maps:
        y = self.conv_norm(self.conv1, self.norm1, LazyMaps(x))
        y = self.conv_norm(self.conv2, self.norm2, y, residual=self.shortcut_of(self.shortcut, x))
        return y.compute()


class FastBottleneck(Bottleneck, _Fused):
    def __call__(self, x: Maps) -> Maps:
        y = self.conv_norm(self.conv1, self.norm1, LazyMaps(x))
        y = self.conv_norm(self.conv2, self.norm2, y)
        y = self.conv_norm(self.conv3, self.norm3, y, residual=self.shortcut_of(self.shortcut, x))
        return y.compute()


class FastDenseBlock(DenseBlock, _Fused):
    """Every later layer normalises the same channels again, so their sums are taken once and kept."""

    def __call__(self, x: Maps) -> Maps:
        sums = None if self.norm.use_running_average else ops.sums(x)
        filled = x.shape[-1]
        # With no gradient to keep the earlier maps for, new channels are written in place.
        in_place = not self.expects_gradient
        if in_place:
            room = math.ceil(self.norm.num_features / _CHANNEL_TILE) * _CHANNEL_TILE
            x = fused.write_channels(jnp.zeros((*x.shape[:3], room), x.dtype), x, 0)
        for layer in self.layers:
            new_channels, sums = self._grow(layer, x, sums)
            x = fused.write_channels(x, new_channels, filled) if in_place else jnp.concatenate([x, new_channels], -1)
            filled += new_channels.shape[-1]
        x = LazyMaps(x, _affine(self.norm, sums, x)).compute(relu=self.conv is not None)
        # Averaging commutes with a 1x1 convolution, and going first leaves it a quarter of the work.
        return x if self.conv is None else self.conv(ops.average_pool(x))

    def _grow(self, layer: DenseLayer, x: Maps, sums: Sums | None) -> tuple[Maps, Sums | None]:
        y = LazyMaps(x, _affine(layer.norm1, sums, x))
        y = self.conv_norm(layer.conv1, layer.norm2, y)
        if sums is None:
            return fused.convolve(y, layer.conv2.kernel[...], stride=1), None
        new_channels, new_sums = fused.convolve_with_sums(y, layer.conv2.kernel[...], stride=1)
        return new_channels, jnp.concatenate([sums, new_sums], axis=-1)


FAST_FORMS: dict[type, Any] = {
    nnx.Conv: FastConv,
    ConvUnit: FastConvUnit,
    Block: FastBlock,
    Stem: FastStem,
    BasicBlock: FastBasicBlock,
    Bottleneck: FastBottleneck,
    DenseBlock: FastDenseBlock,
}
