"""Times our training step beside PyTorch's, for any case that gives a job and its data.

PyTorch works in a second process. In one, its OpenMP and CUDA libraries would displace ours.
"""

import argparse
import functools
import gc
import importlib
import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from benchmarks.timing import in_turns, mean_seconds, processor, table
from mpitrain.comm import hardware
from mpitrain.comm.cores import allowed_cores
from mpitrain.comm.world import everyone
from mpitrain.ops.cpu.mixed import has_instructions
from mpitrain.training import precision
from mpitrain.training.learner import Learner

# So low that nothing is learnt, which would leave denormal gradients.
RATE = 1e-7
# Enough for the median to pass over a few seconds of other work on the machine.
TURNS = 9
MODES = {"cpu": ["eager", "default"], "cuda": ["default", "reduce-overhead", "max-autotune"]}
MODE_NAMES = {
    "eager": "eager",
    "default": "compiled",
    "reduce-overhead": "compiled with graphs",
    "max-autotune": "autotuned",
}


def our_learner(case, **train):
    """Ready to step, in the precision that a run would take."""
    job, data = case.job_and_data()
    job = job.model_copy(update={"train": job.train.model_copy(update=train)})
    machine = hardware.claim(job.train, everyone())
    machine.start_threads(own_kernels=True)
    learner = Learner(job, data, machine.ops, everyone())
    precision.settle(job, learner, everyone())
    learner.reset()
    return learner


def _call_peer(name, *arguments):
    return getattr(importlib.import_module("benchmarks.step_peers"), name)(*arguments)


class Race:
    def __init__(self, pool, device, peer_device, modes, seconds):
        self._pool, self._peer_device, self._seconds = pool, peer_device, seconds
        both = ["float32", "bfloat16"] if has_instructions() else ["float32"]
        self._precisions = both if device == "cpu" else ["bfloat16"]
        self._peers = [(mode, each) for each in self._precisions for mode in modes]
        self._peer("start_over", 1)  # now, so that it inherits nothing that we set

    def on_cpu(self, cases, thread_counts):
        """The speed-up is that of the precision which `auto` takes, over the best of all peers."""
        several = len(self._precisions) > 1
        header = ["Model", "Threads", *(f"Ours, {each}" for each in self._precisions)]
        header += [f"PyTorch {MODE_NAMES[mode]}, {each}" for mode, each in self._peers]
        header += [f"Speed-up in {each}" for each in self._precisions if several]

        def row(case, threads):
            learner = our_learner(case, device="cpu", threads=threads)
            chosen = learner.ops.precision
            timers = {each: _timer(learner, each) for each in self._precisions}
            ours, theirs, _ = self._run(case, threads, timers)
            leads = [
                f"{min(theirs[peer] for peer in theirs if each in peer) / ours[each]:.2f}"
                for each in self._precisions
                if several
            ]
            lead = f"**{min(theirs.values()) / ours[chosen]:.2f}**" + f" ({chosen})" * several
            return [case, threads, *_milliseconds(ours), *_milliseconds(theirs), *leads, lead]

        print(f"Milliseconds a step on an {processor()}.\n")
        rows = itertools.starmap(row, itertools.product(cases, thread_counts))
        table(" | ".join([*header, "Speed-up over the best"]), rows)

    def on_gpu(self, cases, deterministic):
        header = ["Model", "GPU", "Ours, deterministic" if deterministic else "Ours"]
        header += [f"PyTorch {MODE_NAMES[mode]}" for mode, _ in self._peers]

        def row(case):
            gc.collect()  # the last row's model
            learner = our_learner(case, device="cuda", deterministic=deterministic)
            timers = {"ours": _timer(learner, "bfloat16")}
            ours, theirs, their_memory = self._run(case, 1, timers)
            memory = learner.ops.xp.get_default_memory_pool().used_bytes()
            lead = f"**{min(theirs.values()) / ours['ours']:.2f}**"
            gibibytes = f"{memory / 2**30:.1f} / {their_memory / 2**30:.1f}"
            times = [*_milliseconds(ours), *_milliseconds(theirs)]
            return [case, learner.ops.device.name, *times, lead, gibibytes]

        print("Milliseconds a step, in bfloat16.\n")
        table(" | ".join([*header, "Speed-up", "GiB, ours / theirs"]), map(row, cases))

    def _run(self, case, threads, timers):
        """Our seconds, the peers', and the GPU memory of the first peer."""
        self._peer("start_over", threads)
        memory = [self._peer("prepare", case, self._peer_device, *peer) for peer in self._peers]
        peers = {peer: functools.partial(self._peer, "seconds", *peer) for peer in self._peers}
        times = in_turns(timers | peers, self._seconds, TURNS)
        return *({name: times[name] for name in side} for side in (timers, peers)), memory[0]

    def _peer(self, *call):
        return self._pool.submit(_call_peer, *call).result()


def _timer(learner, each):
    def timer(calls):
        learner.ops.precision = each
        return mean_seconds(lambda: learner.step(0), learner.ops.synchronize, calls)

    return timer


def _milliseconds(seconds):
    return [f"{1e3 * each:.3g}" if each < 1 else f"{1e3 * each:,.0f}" for each in seconds.values()]


def main(description, cases_of_device):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=cases_of_device, default="cpu")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each rival in each row")
    parser.add_argument("--only", type=int, nargs="+", help="the cases to run, from 0")
    usual = sorted({1, min(2, len(allowed_cores()))})
    parser.add_argument("--threads", type=int, nargs="+", default=usual)
    parser.add_argument(
        "--modes", nargs="+", choices=MODE_NAMES, help="PyTorch's; compiling is slow"
    )
    parser.add_argument("--deterministic", action="store_true", help="for our side on a GPU")
    parser.add_argument("--peer-device", help="for PyTorch, to rehearse without a GPU")
    arguments = parser.parse_args()
    device, cases = arguments.device, cases_of_device[arguments.device]
    cases = [cases[n] for n in arguments.only] if arguments.only else cases
    modes = arguments.modes or MODES[device]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        race = Race(pool, device, arguments.peer_device or device, modes, arguments.seconds)
        if device == "cpu":
            race.on_cpu(cases, arguments.threads)
        else:
            race.on_gpu(cases, arguments.deterministic)
