"""One rank's model, optimizer and data, and the step that they take."""

from collections.abc import Callable, Sequence
from typing import Any

from mpitrain.comm.nccl import NcclReducer
from mpitrain.comm.reducer import Reducer
from mpitrain.comm.world import World
from mpitrain.data import Batch, Dataset
from mpitrain.inner import OPTIMIZERS
from mpitrain.job.schema import Job
from mpitrain.models import Model
from mpitrain.ops import Array, Ops
from mpitrain.ops.elementwise import add_scaled, divide
from mpitrain.outer.rounds import Rounds
from mpitrain.runs import format_1
from mpitrain.training.memory import is_built_in
from mpitrain.weights import Weights


def starting_weights(job: Job) -> Weights | None:
    if job.model.weights is None:
        return None
    return format_1.named(job.model.open_weights(), getattr(job.model, "file", None))


def build_model(
    job: Job, data: Dataset, ops: Ops, batch: int, weights: Weights | None = None
) -> tuple[Model, Weights | None]:
    """The job's model, not yet initialised, and its weights, which are known to fit it.

    `weights` stand in for the job's own, as a checkpoint does on resuming.
    """
    if not (weights := weights or starting_weights(job)):
        return job.model.build(ops, data, batch), None
    weights.check_table(job.model.model_dump())
    weights.adopt(data)
    model = job.model.build(ops, data, batch)
    weights.check_shapes({name: view.shape for name, view in model.named_arrays().items()})
    model.files = weights.files | model.files
    return model, weights


class Learner:
    """Whoever changes the parameters between two steps must then call their `refresh_weights`."""

    def __init__(
        self, job: Job, data: Dataset, ops: Ops, world: World, weights: Weights | None = None
    ) -> None:
        self.job, self.data, self.ops, self.world = job, data, ops, world
        train = job.train
        self.model, self.weights = build_model(job, data, ops, train.batch, weights)
        self._batch_size = train.batch * train.accumulate
        self.read_on_from({"steps": 0, "examples": 0}, 0)
        self.optimizer = job.inner.build(self.model.parameters)
        self.loss = ops.zeros(1)
        # Our optimizers write the weights with the values. A user's code may change either alone.
        self._keeps_weights = is_built_in(job.model) and type(self.optimizer) in OPTIMIZERS.values()

        # A recorded step always reads the same memory, so each batch is copied there.
        example = self._draw(0)
        self.targets_per_step = example.targets.size
        self._staged = Batch(*(ops.zeros(array.shape, array.dtype) for array in example))
        pieces = [ops.xp.split(array, train.accumulate) for array in self._staged]
        self._pieces = [Batch(*piece) for piece in zip(*pieces, strict=True)]
        # A model that adds to its own gradient needs no second one.
        self._adder: Any = self.model if self.model.accumulates else None
        sets_aside = train.accumulate > 1 and not self._adder
        self._earlier_grads = ops.zeros(self.model.grads.size if sets_aside else 0)

        self._take_gradient = self._recorded(self._gradient)
        self._update = self._recorded(self.optimizer.update)
        self._take_gradient_and_update = self._recorded(self._gradient, self.optimizer.update)

    def step(
        self,
        step: int,
        averagers: Sequence[Reducer | NcclReducer] = (),
        rounds: Rounds | None = None,
    ) -> float:
        """One step of training, counted from zero. Returns its learning rate."""
        # Draw this rank's batch.
        for host, staged in zip(self._draw(step), self._staged, strict=True):
            self.ops.upload(host, staged)
        self.model.begin_step(self.job.seed, step, self.world.rank)

        # Take the gradient, average it within the island (or over all ranks, under sync), clip
        # it and update the parameters. With nothing to average, a GPU replays that as one graph.
        rate = self.job.inner.rate(step, self.job.train.steps)
        self.optimizer.prepare(step, rate)
        if averagers or self.data.masked:
            self._take_gradient()
            self._count_only_targets(step)
            for averager in averagers:
                self.ops.cast(averager.mean(self.model.grads), self.model.grads)
            self._update()
        else:
            self._take_gradient_and_update()

        # Land the mean that was travelling if it is due, and send the next if the round ends.
        if rounds:
            self.step_rounds(rounds, rate)
        return rate

    def step_rounds(self, rounds: Rounds, rate: float) -> None:
        turn = rounds.next_turn
        rounds.step(rate)
        if turn.writes and self._keeps_weights:
            for span in turn.spans or [(0, self.model.params.size)]:
                self.model.parameters.refresh_weights(*span)

    def reset(self) -> None:
        """Go to where training starts."""
        if self.job.model.weights is None:
            self.model.initialize(self.job.seed)
        if self.weights:
            self.weights.load_into(self.model)
        self.model.parameters.refresh_weights()
        self.optimizer.reset()

    def position(self, step: int) -> dict[str, int]:
        """The steps and examples drawn before `step`, with those of the run that this continues."""
        steps = step - self._first_step
        examples = steps * self._batch_size * self.world.size
        return {
            "steps": self._first_position["steps"] + steps,
            "examples": self._first_position["examples"] + examples,
            # Of those, how many were drawn by the run that made the starting weights.
            "inherited": self._first_position.get("inherited", 0),
        }

    def read_on_from(self, position: dict[str, Any], step: int) -> None:
        """Have `step` draw the batch that comes after `position`."""
        self._first_position, self._first_step = position, step

    def state(self) -> dict[str, Array]:
        """The live arrays that a checkpoint holds."""
        inner = {f"inner.{name}": array for name, array in self.optimizer.state.items()}
        return {"params": self.model.params, "buffers": self.model.buffers} | inner

    def _draw(self, step: int) -> Batch:
        at, world = self.position(step), self.world
        return self.data.batch(
            self.job.seed, at["steps"], world.rank, world.size, self._batch_size, at["examples"]
        )

    def _count_only_targets(self, step: int) -> None:
        """Weigh every target alike, however few of this step's fell to a batch or a rank."""
        if self.data.masked:
            drawn, count = self.position(step)["examples"], self._batch_size * self.world.size
            share = self.data.share_of_targets(self.job.seed, drawn, count)
            for array in (self.loss, self.model.grads):
                divide(array, array, share)

    def _gradient(self) -> None:
        *earlier, last = self._pieces
        grads, weight = self.model.grads, 1 / len(self._pieces)
        self.loss.fill(0)
        if self._adder:
            for n, piece in enumerate(self._pieces):
                add_scaled(self.loss, self._adder.loss_and_grad(piece, weight, add=n > 0), weight)
            return
        for n, piece in enumerate(earlier):
            add_scaled(self.loss, self.model.loss_and_grad(piece), weight)
            if n == 0:
                divide(self._earlier_grads, grads, 1)
            else:
                add_scaled(self._earlier_grads, grads, 1)
        add_scaled(self.loss, self.model.loss_and_grad(last), weight)
        if earlier:
            add_scaled(grads, self._earlier_grads, 1)
            divide(grads, grads, len(self._pieces))

    def _recorded(self, *parts: Callable[[], None]) -> Callable[[], None]:
        def work() -> None:
            with self.model.parameters.with_fresh_weights(self._keeps_weights):
                for part in parts:
                    part()

        only_ops = self.model.uses_only_ops and self.optimizer.uses_only_ops
        return self.ops.capture(work) if only_ops else work
