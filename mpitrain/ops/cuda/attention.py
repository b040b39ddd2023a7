"""Causal attention: cuDNN's flash attention, or plain kernels at the shapes that it refuses."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from mpitrain.ops.base import Array, Attention
from mpitrain.ops.cuda import dnn
from mpitrain.ops.cuda.device import Device
from mpitrain.ops.cuda.source import lanes, pack, runs

_THREADS = 128


class PlainAttention(Attention):
    def __init__(self, device: Device, batch: int, context: int, heads: int, size: int) -> None:
        self._device, self._shape, self._scale = device, (batch, heads, context, size), size**-0.5

    def forward(self, qkv: Array, out: Array, stats: Array) -> None:
        self._launch("attend", qkv, out, stats)

    def backward(self, qkv: Array, out: Array, stats: Array, dout: Array, dqkv: Array) -> None:
        expected = self._device.scratch("attention", stats.size)
        self._launch("query_grad", qkv, out, stats, dout, dqkv, expected)
        self._launch("key_value_grad", qkv, stats, dout, dqkv, expected)

    def _launch(self, name: str, *arrays: Array) -> None:
        batch, heads, context, size = self._shape
        count, team = pack(size, *arrays), lanes(runs(size, 8))
        kernel = self._device.kernel(
            f"attention.{name}", CONTEXT=context, HEADS=heads, SIZE=size, PACK=count, LANES=team
        )
        kernel((batch * heads, runs(context * team, _THREADS)), _THREADS, *arrays, self._scale)


class FlashAttention(PlainAttention):
    """Both kinds keep each query's log-sum-exp in `stats`, so each pass can fall back alone."""

    def forward(self, qkv: Array, out: Array, stats: Array) -> None:
        if graph := self._forward:
            graph.run([*_thirds(qkv), out.data.ptr, stats.data.ptr])
        else:
            super().forward(qkv, out, stats)

    def backward(self, qkv: Array, out: Array, stats: Array, dout: Array, dqkv: Array) -> None:
        if graph := self._backward:
            graph.run([*_thirds(qkv), out.data.ptr, stats.data.ptr, dout.data.ptr, *_thirds(dqkv)])
        else:
            super().backward(qkv, out, stats, dout, dqkv)

    @functools.cached_property
    def _forward(self) -> dnn.Graph | None:
        return self._build(self._describe_forward)

    @functools.cached_property
    def _backward(self) -> dnn.Graph | None:
        return self._build(self._describe_backward)

    def _build(self, describe: Callable[[Any], list[Any]]) -> dnn.Graph | None:
        try:
            if self._shape[3] % 8:
                raise dnn.Refusal("model.width / model.heads is not a multiple of 8")
            return dnn.Graph(self._device, describe)
        except dnn.Refusal as error:
            cause = str(error).strip().partition("\n")[0]
            warnings.warn(f"attention will be slow, without cuDNN: {cause}", stacklevel=1)
            return None

    def _describe_forward(self, graph: Any) -> list[Any]:
        q, k, v = (self._heads(graph, side_by_side=3) for _ in range(3))
        out, stats = graph.sdpa(
            q=q, k=k, v=v, generate_stats=True, attn_scale=self._scale, use_causal_mask=True
        )
        out.set_output(True).set_dim(list(self._shape)).set_stride(self._strides(1))
        stats.set_output(True).set_data_type(dnn.library().data_type.FLOAT)
        return [q, k, v, out, stats]

    def _describe_backward(self, graph: Any) -> list[Any]:
        batch, heads, context, _ = self._shape
        if context % 128 and dnn.library().backend_version() <= 91500:
            # cudnn-frontend then uploads a mask from memory that it frees before a graph's replay.
            raise dnn.Refusal("a model.context that 128 does not divide needs cuDNN 9.16")
        q, k, v = (self._heads(graph, side_by_side=3) for _ in range(3))
        out, dout = (self._heads(graph, side_by_side=1) for _ in range(2))
        stats = graph.tensor(
            dim=[batch, heads, context, 1],
            stride=[heads * context, context, 1, 1],
            data_type=dnn.library().data_type.FLOAT,
        )
        grads = graph.sdpa_backward(
            q=q, k=k, v=v, o=out, dO=dout, stats=stats, attn_scale=self._scale,
            use_causal_mask=True, use_deterministic_algorithm=self._device.deterministic,
        )  # fmt: skip
        for grad in grads:
            grad.set_output(True).set_dim(list(self._shape)).set_stride(self._strides(3))
        return [q, k, v, out, stats, dout, *grads]

    def _heads(self, graph: Any, side_by_side: int) -> Any:
        kind = dnn.library().data_type.BFLOAT16
        return graph.tensor(
            dim=list(self._shape), stride=self._strides(side_by_side), data_type=kind
        )

    def _strides(self, side_by_side: int) -> list[int]:
        """Of [batch, heads, context, size], where a token's row holds several such tensors."""
        _, heads, context, size = self._shape
        row = side_by_side * heads * size
        return [context * row, size, row, 1]


def _thirds(qkv: Array) -> list[int]:
    return [qkv.data.ptr + third * qkv.shape[1] // 3 * qkv.itemsize for third in range(3)]
