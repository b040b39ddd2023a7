"""Compares a model's gradients with finite differences of its loss.

Each parameter is moved along a few directions, by several step sizes. Rounding spoils the short
steps and a ReLU's kinks the long ones, so a gradient is called wrong only if it lies well outside
what the steps that agree best with each other allow.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from mpitrain import ops
from mpitrain.data import Batch
from mpitrain.errors import Failure
from mpitrain.job import Job
from mpitrain.models import Model
from mpitrain.models.plain import Plain

EXAMPLES = 4
TOLERANCE = 0.02
# Where training starts, zeros and symmetries hide mistakes: a zero gain zeroes all behind it.
_JITTER = 0.1
_LONGEST_STEP, _STEP_RATIO, _STEPS = 0.1, 3, 7
_SAFETY = 4


class Finding(NamedTuple):
    """The loss's slope along one direction of one parameter."""

    name: str
    claimed: float
    measured: float
    uncertainty: float  # of `measured`
    scale: float  # the length of the gradient

    @property
    def error(self) -> float:
        return abs(self.claimed - self.measured) / self.scale if self.scale else 0.0

    @property
    def is_wrong(self) -> bool:
        allowed = TOLERANCE * self.scale + _SAFETY * self.uncertainty
        return not abs(self.claimed - self.measured) <= allowed

    @property
    def verdict(self) -> str:
        if self.is_wrong:
            return "WRONG"
        return "ok" if _SAFETY * self.uncertainty < self.scale / 4 else "too flat to judge"


def check_job(job: Job) -> str:
    """A report on the job's model, at a few of its training examples."""
    data = job.data.load(job.model.window)
    device = ops.choose(job.train.device)[0]
    size = min(job.train.batch, EXAMPLES)
    model = job.model.build(device, data, size)
    if model.uses_only_ops and device.dtype != np.float32:  # too coarse for differences
        model = job.model.build(ops.host(), data, size)
    model.initialize(job.seed)
    batch = Batch(*map(model.ops.xp.asarray, data.batch(job.seed, 0, 0, 1, size)))
    return report(check(model, batch))


def report(findings: list[Finding]) -> str:
    """A line for each parameter. Raises a Failure if any is wrong."""
    if wrong := [finding for finding in findings if finding.is_wrong]:
        lines = [
            f"  {each.name}: the loss has slope {each.measured:.4g} "
            f"in a direction where the gradient gives {each.claimed:.4g}"
            for each in wrong
        ]
        names = ", ".join(each.name for each in wrong)
        raise Failure("\n".join([f"the gradient is wrong for {names}", *lines]))
    width = max(len("parameter"), *(len(each.name) for each in findings))
    judged = sum(each.verdict == "ok" for each in findings)
    return "\n".join(
        [
            f"{'parameter':{width}}  {'|gradient|':>10}  {'error':>7}",
            *(f"{f.name:{width}}  {f.scale:10.3g}  {f.error:7.2%}  {f.verdict}" for f in findings),
            f"Gradients match finite differences for {judged} of {len(findings)} parameters.",
        ]
    )


def check(model: Model, batch: Batch) -> list[Finding]:
    """The worst finding for each parameter. Disturbs the model's parameters."""
    device, random = model.ops, np.random.default_rng(0)
    for view in model.parameters.named().values():
        values = np.array(device.to_host(view))
        size = math.sqrt(np.mean(np.square(values))) or _JITTER
        values += _JITTER * size * random.standard_normal(values.shape, np.float32)
        device.upload(values, view)
    buffers = model.buffers.copy()

    def gradients() -> dict[str, np.ndarray]:
        model.buffers[...] = buffers
        model.loss_and_grad(batch)
        named = model.parameters.named_grads()
        return {name: device.to_host(grad).astype(np.float64) for name, grad in named.items()}

    def loss() -> float:
        model.buffers[...] = buffers
        if isinstance(model, Plain):
            return model.exact_loss(batch)
        return float(model.loss_and_grad(batch)[0])

    grads = gradients()
    rounding = _rounding(loss(), loss())
    for name, again in gradients().items():
        if not np.isfinite(again).all():
            raise Failure(f"the gradient of {name} is not finite")
        if np.linalg.norm(again - grads[name]) > TOLERANCE * np.linalg.norm(again) + rounding:
            raise Failure(
                f"the gradient of {name} changes from one call to the next: "
                "loss_and_grad must overwrite grads, not add to them"
            )
    return [
        max(_findings(model, name, grad, loss, rounding), key=lambda f: (f.is_wrong, f.error))
        for name, grad in grads.items()
    ]


def _rounding(loss: float, again: float) -> float:
    """How far off a loss may be. One that float32 cannot hold was worked out in float64."""
    if not math.isfinite(loss):
        raise Failure(f"the loss is {loss} where training starts")
    if not math.isclose(loss, again, rel_tol=1e-5):
        raise Failure(
            f"the same batch gave a loss of {loss:.7g} and then {again:.7g}: "
            "turn off dropout and other noise to check gradients"
        )
    precision = np.finfo(np.float32 if float(np.float32(loss)) == loss else np.float64).eps
    return float(precision) * max(1, abs(loss)) + abs(loss - again)


def _findings(
    model: Model, name: str, grad: np.ndarray, loss: Callable[[], float], rounding: float
) -> Iterator[Finding]:
    view, upload = model.parameters.named()[name], model.ops.upload
    start = np.array(model.ops.to_host(view))
    longest = _LONGEST_STEP * max(1, float(abs(start).max()))
    for direction in _directions(grad):
        claimed, slopes = np.vdot(grad, direction), []
        steps = longest / _STEP_RATIO ** np.arange(_STEPS)
        for step in steps:
            ends = [(start + sign * step * direction).astype(np.float32) for sign in (1, -1)]
            losses = []
            for end in ends:
                upload(end, view)
                losses.append(loss())
            # Rounding to float32 bends the step a little, and the gradient accounts for that part.
            bent = np.vdot(grad, np.subtract(*ends, dtype=np.float64)) - 2 * step * claimed
            slopes.append((losses[0] - losses[1] - bent) / (2 * step))
        upload(start, view)
        doubts = np.nan_to_num(abs(np.diff(slopes)), nan=np.inf) + rounding / steps[1:]
        best = int(doubts.argmin())
        measured = slopes[best + 1]
        scale = max(np.linalg.norm(grad), abs(measured))
        yield Finding(name, float(claimed), float(measured), float(doubts[best]), float(scale))


def _directions(grad: np.ndarray) -> Iterator[np.ndarray]:
    """Unit vectors. The gradient's own shows a wrong size, and the others what it leaves out."""
    random = np.random.default_rng(1).standard_normal(grad.shape)
    for direction in (grad, random, random * (grad == 0)):
        if length := np.linalg.norm(direction):
            yield direction / length
