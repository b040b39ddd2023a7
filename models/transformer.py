"""A transformer's block, forward and backward."""

import functools
import math
from typing import Literal, NamedTuple

from mpitrain.models.cache import KeyValueCache
from mpitrain.models.layers import Linear, Workspace, grad_of, value_of
from mpitrain.models.parameters import Parameter, Parameters
from mpitrain.models.rotary import rotary_turns
from mpitrain.ops import Array
from mpitrain.ops.base import NORM_EPSILON, Activation, HeadNorm, Heads

DEVIATION = 0.02


class Design(NamedTuple):
    """The switches that a `[model]` table sets. Each is independent of the others."""

    layers: int
    width: int
    context: int
    heads: Heads
    hidden: int
    activation: Activation | Literal["swiglu"]
    centred: bool = True  # layer norms rather than RMS norms
    epsilon: float = NORM_EPSILON
    bias: bool = False
    qkv_bias: bool = False
    qk_epsilon: float | None = None  # of the queries' and keys' norm, if they have one
    qk_gains: bool = False
    tied: bool = True

    @property
    def outward_deviation(self) -> float:
        """Each branch's output starts small, so that the stream does not grow with depth."""
        return DEVIATION / math.sqrt(2 * self.layers)


class BlockSpace(Workspace):
    """What the blocks share. With `recompute`, that includes nearly all their activations."""

    def __init__(
        self, parameters: Parameters, design: Design, batch: int, recompute: bool, speeds: Array
    ) -> None:
        super().__init__(parameters, batch * design.context)
        self.design, self.batch, self.recompute, self._speeds = design, batch, recompute, speeds
        self.attention = self.ops.attention(batch, design.context, design.heads)
        self.branch = self.kept(design.width)

    @functools.cached_property
    def turns(self) -> Array | None:
        """For rotary positions. Made on first use, so that counting memory stays cheap."""
        if self._speeds is None:
            return None
        return self.ops.xp.asarray(rotary_turns(self.design.context, self._speeds))

    def within_block(self, purpose: str, columns: int) -> Array:
        """Activations that a block's backward pass finds as its forward pass left them."""
        return self.scratch(purpose, columns) if self.recompute else self.kept(columns)


class AddNorm:
    """Adds the last branch to the residual stream, and normalises the sum for the next.

    The gradient of that branch's last bias, `branch_bias`, comes from the same pass.
    """

    def __init__(
        self,
        space: BlockSpace,
        name: str,
        stream: Array,
        normed: Array,
        branch_bias: Parameter | None,
    ) -> None:
        self.ops, self.design, add = space.ops, space.design, space.parameters.add
        self.gain = add(f"{name}.weight", (self.design.width,), "vector", mean=1)
        self.bias = add(f"{name}.bias", self.gain.shape, "vector") if self.design.bias else None
        self.stream, self.normed, self.branch_bias = stream, normed, branch_bias
        self.stats = self.ops.zeros((space.rows, 2))

    def forward(self, stream: Array, branch: Array | None) -> tuple[Array, Array]:
        total, normed = self.stream[: len(stream)], self.normed[: len(stream)]
        self.ops.add_norm(
            stream, branch, self.gain.value, value_of(self.bias), total, normed, self.stats,
            self.design.epsilon, self.design.centred,
        )  # fmt: skip
        return total, normed

    def repeat(self) -> tuple[Array, Array]:
        gain, bias = self.gain.value, value_of(self.bias)
        self.ops.repeat_norm(self.stream, gain, bias, self.normed, self.stats)
        return self.stream, self.normed

    def backward(self, dnormed: Array, dstream: Array, accumulate: bool = True) -> None:
        self.ops.norm_grad(
            dnormed, self.stream, self.gain.value, self.stats, dstream, self.gain.grad,
            grad_of(self.bias), accumulate, self.design.centred, grad_of(self.branch_bias),
        )  # fmt: skip


class SelfAttention:
    def __init__(self, space: BlockSpace, name: str, layer: int) -> None:
        self.ops, self.space, self.layer, design = space.ops, space, layer, space.design
        self.heads = queries, keys, size = design.heads
        width, columns, outward = design.width, design.heads.columns, design.outward_deviation
        self.project = Linear(
            space, f"{name}.qkv", width, columns, deviation=DEVIATION, bias=design.qkv_bias
        )
        self.merge = Linear(
            space, f"{name}.out", queries * size, width, deviation=outward, bias=design.bias
        )
        self.qkv, self.dqkv = space.within_block("qkv", columns), space.scratch("dqkv", columns)
        self.mixed = space.within_block("mixed", queries * size)
        self.dmixed = (
            space.branch if queries * size == width else space.scratch("d", queries * size)
        )
        self.stats = self.ops.zeros((space.batch, queries, design.context))
        self.scales = self.ops.zeros((space.rows, queries + keys)) if design.qk_epsilon else None
        self.gains = self.normed = None
        if design.qk_gains:
            self.gains = space.parameters.add(
                f"{name}.qk_norm.weight", (2 * size,), "vector", mean=1
            )
            self.normed = space.within_block("normed heads", (queries + keys) * size)
            self.dgains_by_head = self.ops.zeros((queries + keys, size))

    def _norm(self, rows: int) -> HeadNorm | None:
        if (epsilon := self.space.design.qk_epsilon) is None:
            return None
        normed = None if self.normed is None else self.normed[:rows]
        return HeadNorm(epsilon, self.scales, value_of(self.gains), normed)

    def forward(self, x: Array, cache: KeyValueCache | None) -> Array:
        qkv, mixed, space = self.project.forward(x, self.qkv), self.mixed[: len(x)], self.space
        if space.turns is not None:
            turns = space.turns[cache.length :] if cache else space.turns
            self.ops.rotate(qkv, turns, self.heads, self._norm(len(x)))
        if cache:
            cache.attend(self.layer, qkv, mixed)
        else:
            space.attention.forward(qkv, mixed, self.stats)
        return self.merge.forward(mixed, space.branch)

    def backward(self, dout: Array, add: bool) -> Array:
        space = self.space
        self.merge.backward(dout, self.dmixed, sum_bias=False, add=add)
        space.attention.backward(self.qkv, self.mixed, self.stats, self.dmixed, self.dqkv)
        if space.turns is not None:
            norm = self._norm(len(dout))
            self.ops.rotate_grad(self.qkv, space.turns, self.heads, norm, self.dqkv)
        if self.gains:
            self.ops.sum_rows(self.normed, self.dgains_by_head.reshape(-1))
        return self.project.backward(self.dqkv, space.branch, add=add)

    def sum_gains_over_heads(self) -> None:
        """Ends `backward`, once its column sums have come."""
        if self.gains:
            queries, _, size = self.heads
            self.ops.sum_rows(self.dgains_by_head[:queries], self.gains.grad[:size])
            self.ops.sum_rows(self.dgains_by_head[queries:], self.gains.grad[size:])


class FeedForward:
    """With SwiGLU, `up` holds the gates' rows and then the values'."""

    def __init__(self, space: BlockSpace, name: str) -> None:
        self.ops, self.branch, design = space.ops, space.branch, space.design
        self.activation, width, hidden, bias = (
            design.activation,
            design.width,
            design.hidden,
            design.bias,
        )
        wide, outward = hidden * (2 if self.activation == "swiglu" else 1), design.outward_deviation
        self.up = Linear(space, f"{name}.up", width, wide, deviation=DEVIATION, bias=bias)
        self.down = Linear(space, f"{name}.down", hidden, width, deviation=outward, bias=bias)
        self.before = space.within_block("before", wide)
        self.after = space.within_block("after", hidden)

    def widen(self, x: Array) -> Array:
        after = self.after[: len(x)]
        if self.activation == "swiglu":
            self.ops.swiglu(self.up.forward(x, self.before), after)
        else:
            self.up.forward_and_activate(self.activation, x, self.before, after)
        return after

    def forward(self, x: Array) -> Array:
        return self.down.forward(self.widen(x), self.branch)

    def backward(self, dout: Array, add: bool) -> Array:
        # Each activation has served by the time that its gradient overwrites it.
        self.down.backward(dout, None, sum_bias=False, add=add)
        weight, dwide = self.down.matrix.weight, self.after
        if self.activation == "swiglu":
            self.ops.matmul(dout, weight, dwide)
            self.ops.swiglu_grad(self.before, dwide)
            return self.up.backward(self.before, self.branch, add=add)
        dbias = grad_of(self.up.bias)
        self.ops.matmul_activate_grad(self.activation, dout, weight, self.before, dwide, dbias)
        return self.up.backward(dwide, self.branch, sum_bias=False, add=add)


class Block:
    """`branch_bias` is the last bias of the block before."""

    def __init__(self, space: BlockSpace, layer: int, branch_bias: Parameter | None) -> None:
        name, width, within = f"blocks.{layer}", space.design.width, space.within_block
        # This norm's sum is all that `recompute` starts from, so it is always the block's own.
        arrays = space.kept(width), within("for attention", width)
        self.attention_norm = AddNorm(space, f"{name}.attention_norm", *arrays, branch_bias)
        self.attention = SelfAttention(space, f"{name}.attention", layer)
        arrays = within("stream after attention", width), within("for the MLP", width)
        self.mlp_norm = AddNorm(space, f"{name}.mlp_norm", *arrays, self.attention.merge.bias)
        self.mlp = FeedForward(space, f"{name}.mlp")

    def forward(
        self, stream: Array, branch: Array | None, cache: KeyValueCache | None
    ) -> tuple[Array, Array]:
        """A branch is handed on unadded, for the next norm to add in the same pass."""
        stream, normed = self.attention_norm.forward(stream, branch)
        stream, normed = self.mlp_norm.forward(stream, self.attention.forward(normed, cache))
        return stream, self.mlp.forward(normed)

    def recompute(self) -> None:
        """As much of the forward pass as the backward pass reads."""
        stream, normed = self.attention_norm.repeat()
        _, normed = self.mlp_norm.forward(stream, self.attention.forward(normed, None))
        self.mlp.widen(normed)

    def backward(self, dstream: Array, add: bool) -> None:
        """With `add`, the matrices' gradients are added to those that they have."""
        self.mlp_norm.backward(self.mlp.backward(dstream, add), dstream)
        self.attention_norm.backward(self.attention.backward(dstream, add), dstream)
