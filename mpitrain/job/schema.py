"""A job: everything that decides a run, apart from how many ranks it is given."""

from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import BeforeValidator, Field, SerializeAsAny, model_validator

from mpitrain import models
from mpitrain.data import DataConfig, Dataset
from mpitrain.errors import InputError
from mpitrain.inner import InnerConfig
from mpitrain.job.recovery import RecoveryConfig
from mpitrain.job.slurm import SlurmConfig
from mpitrain.models import ModelConfig
from mpitrain.ops.cuda.libraries import gpu_is_present
from mpitrain.outer import OuterConfig
from mpitrain.util.config import Count, KeyProblem, Positive, Table, Whole, flatten
from mpitrain.util.parts import running_code
from mpitrain.util.stored_keys import Earlier, Free

# The default rates are for training from scratch, and would wreck trained weights.
FINE_TUNING_SHARE = 0.01


def _earlier_precision(tables: dict[str, Any]) -> str:
    """What a job stored before `train.precision` existed trains in: the device alone decided."""
    device = tables.get("train", {}).get("device", "auto")
    is_built_in = tables.get("model", {}).get("kind", "gpt") in ("gpt", "mlp", "resnet")
    on_gpu = device == "cuda" or (device == "auto" and gpu_is_present())
    return "bfloat16" if is_built_in and on_gpu else "float32"


class TrainConfig(Table):
    steps: Count = 1200
    """Optimizer steps."""
    tokens: Annotated[float, Field(gt=0, le=1e18)] | None = None
    """In place of `steps`: train on this many tokens, over all the ranks."""
    epochs: Annotated[float, Field(gt=0, le=1e9)] | None = None
    """In place of `steps`: go through the training data this many times."""
    batch: Count = 8
    """Examples at a time, on each rank."""
    accumulate: Count = 1
    """Batches whose gradients are averaged in one step."""
    device: Annotated[Literal["auto", "cpu", "cuda"], Free()] = "auto"
    """`auto` takes a GPU if there is one; `cuda` is an error without one."""
    precision: Annotated[Literal["auto", "float32", "bfloat16"], Earlier(_earlier_precision)] = (
        "auto"
    )
    """What products multiply in. `auto` takes bfloat16 where it is faster."""
    threads: Annotated[Count | Literal["auto"], Free()] = "auto"
    """For each rank. `auto` is its share of the cores, at most `OMP_NUM_THREADS`."""
    deterministic: bool = False
    """Repeat bit for bit on a GPU too, and let no timing choose the precision."""
    validate_every: Annotated[Whole, Free()] = 0
    """Also validate every so many steps; 0 for only at the end."""

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.tokens and self.epochs:
            raise KeyProblem("tokens", "and train.epochs are both given: keep one")
        return self

    @property
    def is_measured_in_data(self) -> bool:
        """If so, each start works `steps` out again, for its number of ranks."""
        return bool(self.tokens or self.epochs)


class CheckpointConfig(Table):
    every_steps: Count | None = None
    """Save every so many steps, instead of by the clock."""
    every_minutes: Positive = 10.0
    """Save this often."""
    keep: Count = 3
    """How many of the newest checkpoints stay."""
    keep_every: Count | None = None
    """Checkpoints at multiples of this many steps are written, and never pruned."""
    snapshots: bool | str = True
    """Frequent snapshots on each node's own disk: `true` for its temporary folder, or a folder."""


class WatchdogConfig(Table):
    seconds: Annotated[float, Field(ge=1)] = 600.0
    """End the run when a rank has made no progress for this long."""


class LogConfig(Table):
    tensorboard: bool = False
    """Also write TensorBoard's event files, in the run's folder."""
    wandb: bool | str = False
    """Also log to Weights & Biases: `true`, or the project's name."""


def _model_of_its_kind(values: Any) -> Any:
    return models.parse_config(values) if isinstance(values, dict) else values


class Job(Table):
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the initial weights and every batch."""
    model: Annotated[SerializeAsAny[ModelConfig], BeforeValidator(_model_of_its_kind)] = Field(
        default_factory=lambda: models.parse_config({})
    )
    data: DataConfig
    train: TrainConfig = Field(default_factory=TrainConfig)
    inner: InnerConfig = Field(default_factory=InnerConfig)
    outer: OuterConfig = Field(default_factory=OuterConfig)
    checkpoint: Annotated[CheckpointConfig, Free()] = Field(default_factory=CheckpointConfig)
    watchdog: Annotated[WatchdogConfig, Free()] = Field(default_factory=WatchdogConfig)
    recovery: Annotated[RecoveryConfig, Free()] = Field(default_factory=RecoveryConfig)
    log: Annotated[LogConfig, Free()] = Field(default_factory=LogConfig)
    slurm: Annotated[SlurmConfig | None, Free()] = None
    # Read and checked by `mpitrain tune`.
    tune: Annotated[dict[str, Any] | None, Free()] = None

    @model_validator(mode="after")
    def _suit_inner_defaults(self) -> Self:
        """They stay defaults, so that they follow the keys that a search or a branch changes."""
        inner = self.inner
        defaults: dict[str, Any] = {"warmup": min(inner.warmup, self.train.steps // 2)}
        if inner.lr is not None:  # or it waits for the user's file
            trained = self.model.weights is not None
            share = FINE_TUNING_SHARE if trained else inner.share_at(self.model.stream_width)
            defaults["lr"] = float(f"{inner.lr * share:.6g}")
        self.__dict__["inner"] = inner = inner.model_copy()
        vars(inner).update({key: defaults[key] for key in defaults.keys() - inner.model_fields_set})
        return self

    @model_validator(mode="after")
    def _suit_outer_defaults(self) -> Self:
        self.__dict__["outer"] = self.outer.with_usual_growth(self.inner.outer_lr_growth)
        return self

    def with_code(self) -> Self:
        """Run the files that `[inner]` and `[outer]` name, to check their keys and fill them in."""
        if self.inner.loaded and self.outer.loaded:
            return self
        with running_code():
            return self.parse(self.given())

    def load_data(self) -> Dataset:
        """Text takes the tokenizer of the starting weights, unless the job names another."""
        return self.data.load(self.model.window, self.model.stored_tokenizer())

    def require_fit_to_start(self) -> None:
        """Refuse what makes no sense for a new run, though a stored one may have it."""
        train = self.train
        # A run's own job.toml has every key, with the steps that it worked out.
        is_stored = train.model_fields_set >= train.model_dump(exclude_none=True).keys()
        if not train.is_measured_in_data:
            self.require_warm_up_to_end()
        elif "steps" in train.model_fields_set and not is_stored:
            other = "tokens" if train.tokens else "epochs"
            raise InputError(f"train.steps and train.{other} are both given: keep one")

    def require_warm_up_to_end(self) -> None:
        if "warmup" in self.inner.model_fields_set and self.inner.warmup > self.train.steps:
            raise InputError(
                f"inner.warmup ({self.inner.warmup}) is longer than the run (train.steps = "
                f"{self.train.steps}), which would never reach inner.lr: lower it, or leave it out"
            )

    @classmethod
    def _suggest_key(cls, key: str) -> str:
        for name, field in cls.model_fields.items():
            if key in getattr(field.annotation, "model_fields", ()):
                return f"did you mean {name}.{key}?"
        return super()._suggest_key(key)

    def tables(self) -> dict[str, Any]:
        """Every key with its value, defaults included."""
        return self.model_dump(exclude_none=True)

    def given(self) -> dict[str, Any]:
        """The tables with only the keys that were given: the rest follow a change to these."""
        return self.model_dump(exclude_unset=True, exclude_none=True)

    def toml(self) -> str:
        return as_toml(self.tables())


def as_toml(tables: dict[str, Any]) -> str:
    # A search follows the order of its keys, and the writer would move sub-tables to the end.
    return tomli_w.dumps(tables | ({"tune": flatten(tables["tune"])} if "tune" in tables else {}))
