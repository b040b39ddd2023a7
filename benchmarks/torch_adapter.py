"""What `mpitrain.torch.Rounds` adds to a PyTorch step, under the default rule.

    mpiexec -n 2 python -m benchmarks.torch_adapter [MODEL...]

Rounds with the adapter alternate with as many steps without it. "End to end" is the median ratio of
such pairs. "Accounted" is less noisy: the time inside `rounds.step()` plus the CPU time of the
thread that moves the transfer. Here the ranks' own cores also do a network's copying.
"""

import sys
import time
from statistics import median

import torch
from torch import nn

import mpitrain.torch

PERIOD = 12


def mlp(inputs, width, batch):
    layers = nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(width, 10)), torch.randn(batch, inputs), (batch,)


def convnet(batch):
    blocks = [
        nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2))
        for a, b in [(1, 16), (16, 32), (32, 64)]
    ]
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(64 * 9, 10))
    return model.to(memory_format=torch.channels_last), torch.randn(batch, 1, 28, 28), (batch,)


def transformer(layers, width, batch, context):
    block = nn.TransformerEncoderLayer(width, width // 32, 4 * width, 0, batch_first=True)
    blocks = nn.TransformerEncoder(block, layers, enable_nested_tensor=False)
    model = nn.Sequential(nn.Embedding(256, width), blocks, nn.Linear(width, 256))
    return model, torch.randint(256, (batch, context)), (batch * context,)


# What to build, and how many pairs of rounds to time.
MODELS = {
    "tiny-mlp": (lambda: mlp(64, 64, 32), 200),
    "mlp": (lambda: mlp(784, 256, 128), 60),
    "convnet": (lambda: convnet(32), 20),
    "small-transformer": (lambda: transformer(2, 64, 8, 64), 25),
    "large-transformer": (lambda: transformer(8, 512, 4, 128), 2),
}


def measure(name):
    build, pairs = MODELS[name]
    model, inputs, targets_shape = build()
    targets = torch.randint(10, targets_shape)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    rounds = mpitrain.torch.Rounds(model, period=PERIOD)

    def step():
        nn.functional.cross_entropy(model(inputs).flatten(0, -2), targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    def timed_round(after_step):
        rounds.world.barrier()
        added, start = time.thread_time() - time.process_time(), time.perf_counter()
        for _ in range(PERIOD):
            step()
            since = time.perf_counter()
            after_step()
            added += time.perf_counter() - since
        seconds = time.perf_counter() - start
        added += time.process_time() - time.thread_time()
        return [max(both) for both in zip(*rounds.world.gather((seconds, added)), strict=True)]

    step()
    # One short of a round's end, so that a timed round sends first and holds its whole transfer.
    for _ in range(3 * PERIOD - 1):
        rounds.step()
    timings = [(timed_round(lambda: None)[0], *timed_round(rounds.step)) for _ in range(pairs)]
    rounds.finish()
    plain, _, added = map(median, zip(*timings, strict=True))
    end_to_end = median(merged / alone - 1 for alone, merged, _ in timings)
    count = sum(parameter.numel() for parameter in model.parameters())
    return (
        f"| {name} | {count:,} | {plain / PERIOD * 1e3:.2f} ms | {added / PERIOD * 1e3:.3f} ms "
        f"| {added / plain:.1%} | {end_to_end:+.1%} |"
    )


if __name__ == "__main__":
    rank, *_ = mpitrain.torch.init()
    torch.set_num_threads(1)  # so that other threads' time is the transfer's alone
    if rank == 0:
        print(
            "| Model | Parameters | Step | Added | Accounted | End to end |",
            "|---" * 6 + "|",
            sep="\n",
        )
    for name in sys.argv[1:] or MODELS:
        row = measure(name)
        if rank == 0:
            print(row, flush=True)
