"""A decoder-only transformer, in three styles.

`llama` has RMS norms, SwiGLU and rotary positions, and keys for what varies within its family.
`gpt2` has layer norms, GELU, learned positions and biases. `modern` has layer norms, squared ReLU,
rotary positions, and RMS-normed queries and keys.
"""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

import numpy as np
import pydantic
from pydantic import Field

from mpitrain.data.base import Batch, Dataset
from mpitrain.models.base import Model, ModelConfig
from mpitrain.models.cache import KeyValueCache
from mpitrain.models.layers import CrossEntropy, grad_of, value_of
from mpitrain.models.rotary import RopeScaling
from mpitrain.models.transformer import DEVIATION, AddNorm, Block, BlockSpace, Design
from mpitrain.ops import Array, Ops
from mpitrain.ops.base import NORM_EPSILON, Heads
from mpitrain.ops.elementwise import add_scaled
from mpitrain.util.config import DERIVED, Count, KeyProblem, Positive
from mpitrain.util.stored_keys import Free
from mpitrain.weights import Weights

VOCABULARY_MULTIPLE = 64  # tensor cores want aligned rows of logits
ROTARY_BASE = 10_000.0
# The loss takes this many logits at a time, or enough rows for products to run at full speed.
LOGITS_AT_ONCE = {"cpu": 2**24, "cuda": 2**28}
FEWEST_ROWS = {"cpu": 512, "cuda": 2048}

Size = Annotated[int, Field(ge=1, le=2**20)]


class GPTConfig(ModelConfig):
    """`[model]` for a GPT. The keys from `kv_heads` to `norm_eps` belong to `style = "llama"`."""

    kind: str = "gpt"
    style: Literal["llama", "modern", "gpt2"] = Field("llama", description="The architecture.")
    layers: Annotated[int, Field(ge=1, le=1024)] = Field(2, description="Blocks, up to 1,024.")
    heads: Count = Field(2, description="Attention heads in a block.")
    width: Size = Field(64, description="Values for each token between the blocks.")
    context: Size = Field(64, description="Tokens in an example.")
    kv_heads: Count = Field(DERIVED, description="Heads of keys and values; `heads` by default.")
    head_size: Size = Field(DERIVED, description="Values in a head; `width / heads` by default.")
    hidden: Size = Field(DERIVED, description="The MLP's width; about 8/3 of `width` by default.")
    tied: bool = Field(DERIVED, description="Use the embeddings as the output layer (false).")
    qk_norm: bool = Field(DERIVED, description="RMS-norm each query and key, as in Qwen3 (true).")
    qkv_bias: bool = Field(DERIVED, description="Biases for queries, keys and values (false).")
    rope_theta: Positive = Field(DERIVED, description="The base of rotary positions (10,000).")
    rope_scaling: RopeScaling | None = Field(None, description="Slower rotary positions.")
    norm_eps: Positive = Field(DERIVED, description="What norms add to the mean square (1e-5).")
    recompute: Annotated[bool | None, Free()] = Field(
        None, description="Save memory by computing each block again in the backward pass."
    )

    @pydantic.model_validator(mode="after")
    def _fill_and_check(self) -> Self:
        size, left = divmod(self.width, self.heads)
        if left and not self.head_size:
            raise KeyProblem("heads", f"({self.heads}) must divide model.width ({self.width})")
        if self.style != "gpt2" and (self.head_size or size) % 2:
            key, rest = ("head_size", "") if self.head_size else ("width", "/ model.heads ")
            raise KeyProblem(
                key, f"{rest}must be even for rotary positions, not {self.head_size or size}"
            )
        usual = {
            "kv_heads": self.heads,
            "head_size": size,
            "hidden": 16 * -(-self.width // 6),
            "tied": False,
            "qk_norm": True,
            "qkv_bias": False,
            "rope_theta": ROTARY_BASE,
            "rope_scaling": None,
            "norm_eps": NORM_EPSILON,
        }
        if self.style == "llama":
            self._default(**usual)
            if self.heads % self.kv_heads:
                raise KeyProblem(
                    "kv_heads", f"({self.kv_heads}) must divide model.heads ({self.heads})"
                )
        elif given := [key for key in usual if getattr(self, key) is not None]:
            raise KeyProblem(given[0], f'is for style "llama", and model.style is "{self.style}"')
        return self

    @property
    def window(self) -> int:
        return self.context

    @property
    def stream_width(self) -> int:
        return self.width

    @property
    def design(self) -> Design:
        sizes = self.layers, self.width, self.context
        if self.style == "llama":
            return Design(
                *sizes, Heads(self.heads, self.kv_heads, self.head_size), self.hidden, "swiglu",
                centred=False, epsilon=self.norm_eps, qkv_bias=self.qkv_bias, tied=self.tied,
                qk_epsilon=self.norm_eps if self.qk_norm else None, qk_gains=self.qk_norm,
            )  # fmt: skip
        heads = Heads(self.heads, self.heads, self.width // self.heads)
        if self.style == "modern":
            return Design(*sizes, heads, 4 * self.width, "relu2", qk_epsilon=1e-6)
        return Design(*sizes, heads, 4 * self.width, "gelu", bias=True, qkv_bias=True)

    def rotary_speeds(self) -> np.ndarray:
        """The angle that each pair of a head's values turns by, from one position to the next."""
        size = self.design.heads.size
        exponents = np.arange(0, size, 2) / size
        if self.style == "modern":
            return ROTARY_BASE**-exponents
        # Rounded where `transformers` rounds, for the difference grows with the position.
        speeds = 1 / (self.rope_theta ** exponents.astype("f4").astype("f8")).astype("f4")
        return self.rope_scaling.slow(speeds) if self.rope_scaling else speeds

    def build(self, ops: Ops, data: Dataset | Weights, batch: int) -> "GPT":
        return GPT(self, ops, data.classes, batch)


class GPT(Model):
    accumulates = True

    def __init__(self, config: GPTConfig, ops: Ops, vocabulary: int, batch: int) -> None:
        super().__init__(ops)
        self.config, self.vocabulary, design = config, vocabulary, config.design
        width, context, add = config.width, config.context, self.parameters.add
        padded = vocabulary + -vocabulary % VOCABULARY_MULTIPLE

        shape = (vocabulary, width)
        self.tokens = add("tokens", shape, "table", deviation=DEVIATION, padded_rows=padded)
        self.head, self.positions, speeds = self.tokens, None, None
        if not design.tied:
            self.head = add("head", shape, "table", deviation=DEVIATION, padded_rows=padded)
        if config.style == "gpt2":
            self.positions = add("positions", (context, width), "table", deviation=DEVIATION)
        else:
            speeds = config.rotary_speeds()
        self.space = space = BlockSpace(
            self.parameters, design, batch, bool(config.recompute), speeds
        )
        self.blocks: list[Block] = []
        last_bias = None
        for layer in range(config.layers):
            self.blocks.append(Block(space, layer, last_bias))
            last_bias = self.blocks[-1].mlp.down.bias
        self.norm = AddNorm(space, "norm", space.kept(width), space.kept(width), last_bias)
        self.loss = CrossEntropy(space, vocabulary)
        self.parameters.allocate()

        self.stream = space.kept(width)
        device = "cuda" if ops.is_gpu else "cpu"
        pieces = -(-space.rows // max(FEWEST_ROWS[device], LOGITS_AT_ONCE[device] // padded))
        self._some_logits = ops.activations(-(-space.rows // pieces), padded)
        # Only the products can add to a gradient. The rest are small, and are set aside instead.
        small = [self.grads[self.parameters.spans["vector"]], grad_of(self.positions)]
        self._set_aside = [(g.reshape(-1), ops.zeros(g.size)) for g in small if g is not None]

    def new_cache(self) -> KeyValueCache:
        design = self.space.design
        return KeyValueCache(self.ops, design.layers, design.heads, design.context)

    def features(self, tokens: Array, cache: KeyValueCache | None = None) -> Array:
        """What the output layer reads, a row for each int32 token.

        The tokens are [batch, context] or, with a cache, any few that follow those in it.
        """
        stream, branch, positions = self.stream[: tokens.size], None, value_of(self.positions)
        if cache and positions is not None:
            positions = positions[cache.length :]
        self.ops.embed(tokens.reshape(-1), self.tokens.value, positions, stream)
        for block in self.blocks:
            stream, branch = block.forward(stream, branch, cache)
        if cache:
            cache.length += tokens.size
        return self.norm.forward(stream, branch)[1]

    def logits(self, features: Array) -> Array:
        """A new array, with padding columns."""
        logits = self.ops.activations(len(features), self.head.padded_rows)
        self.ops.linear(features, self.head.weight, None, logits)
        return logits

    def forward(self, tokens: Array) -> Array:
        """All the logits of [batch, context] tokens. Training never holds these."""
        self.parameters.refresh_weights()
        return self.logits(self.features(tokens))

    def _score(self, batch: Batch, share: float = 1.0) -> Iterator[tuple[slice, Array]]:
        """Compute the loss some rows at a time, and give those rows and their logits' gradient."""
        features, most = self.features(batch.inputs), len(self._some_logits)
        for first in range(0, len(features), most):
            rows = slice(first, first + most)
            logits = self._some_logits[: len(features) - first]
            self.ops.linear(features[rows], self.head.weight, None, logits)
            self.loss.forward(logits, batch.targets, first, share)
            yield rows, logits

    def loss_and_grad(self, batch: Batch, share: float = 1.0, add: bool = False) -> Array:
        """`grads` becomes `share` of the gradient, plus with `add` what the last call left."""
        ops, dstream, dfeatures = self.ops, self.stream, self.space.branch
        set_aside = self._set_aside if add else []
        for grad, earlier in set_aside:
            earlier[...] = grad
        if not add:
            self.parameters.refresh_weights()
            if self.head is not self.tokens:
                self.tokens.grad.fill(0)

        for rows, dlogits in self._score(batch, share):
            beta = float(add or rows.start > 0)
            ops.matmul(dlogits, self.norm.normed[rows], self.head.grad, transpose_a=True, beta=beta)
            ops.matmul(dlogits, self.head.weight, dfeatures[rows])
        with ops.late_column_sums():
            self.norm.backward(dfeatures, dstream, accumulate=False)
            for block in reversed(self.blocks):
                if self.space.recompute and block is not self.blocks[-1]:
                    block.recompute()
                block.backward(dstream, add)
        for block in self.blocks:
            block.attention.sum_gains_over_heads()
        ops.embed_grad(batch.inputs.reshape(-1), dstream, self.tokens.grad, grad_of(self.positions))

        for grad, earlier in set_aside:
            add_scaled(grad, earlier, 1)
        return self.loss.mean

    def evaluate(self, batch: Batch) -> dict[str, float]:
        self.parameters.refresh_weights()
        for _ in self._score(batch):
            pass
        return {"loss": self.loss.total()}
