"""`prepare`, `eval`, `sample` and `export` on small and large inputs; GPT-2 beside transformers.

    python -m benchmarks.text [tokenizer] [memory] [commands] [gpt2] [logits] [--folder DIR]

Times and peak memory are of whole commands in fresh processes, start-up included, on all cores.
The inputs take 3 GB in the folder. All but `memory` and `commands` download
openai-community/gpt2.
"""

import argparse
import itertools
import multiprocessing
import os
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import text_inputs as inputs

GPT2 = "openai-community/gpt2"


def apart(function, *arguments):
    """A child inherits its parent's peak memory, so the parent must never grow."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(*arguments):
    """The seconds and peak megabytes of one command."""
    command, started = [*inputs.MPITRAIN, *map(str, arguments)], time.perf_counter()
    with tempfile.TemporaryFile() as log:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=log, stderr=log).pid, 0)
        seconds = time.perf_counter() - started
        log.seek(0)
        assert status == 0, log.read().decode()
    return seconds, usage.ru_maxrss * 1024 / inputs.MEGABYTE


def writing(folder, *arguments):
    shutil.rmtree(folder / "out", ignore_errors=True)
    return measure(*arguments, "--out", folder / "out")


def row(label, seconds, megabytes, note=""):
    print(f"{label:<44}{seconds:7.2f} s {megabytes:6.0f} MB  {note}", flush=True)


def tokenizer_alone(megabytes):
    """Its fastest call, on text already in memory, at its best batch size, ids left unread."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained(GPT2)

    def seconds(texts, batch):
        started = time.perf_counter()
        for first in range(0, len(texts), batch):
            tokenizer.encode_batch_fast(texts[first : first + batch], add_special_tokens=False)
        return time.perf_counter() - started

    trial = list(inputs.documents(4 * inputs.MEGABYTE))
    seconds(trial, 256)
    best = min((16, 128, 1024), key=lambda batch: seconds(trial, batch))
    return seconds(list(inputs.documents(megabytes * inputs.MEGABYTE)), best)


def tokenizer(folder):
    own = apart(tokenizer_alone, 100)
    print(f"{'the tokenizer alone, 100 MB':<44}{own:7.2f} s")
    for megabytes, suffix in [(10, "txt"), (100, "txt"), (100, "jsonl")]:
        path = apart(inputs.corpus, folder, megabytes, suffix)
        seconds, peak = writing(folder, "prepare", path, "--tokenizer", GPT2)
        share = f"{own / seconds:.0%} of the tokenizer's speed" if megabytes == 100 else ""
        row(f"prepare {path.name}, GPT-2's tokenizer", seconds, peak, share)


def memory(folder):
    for suffix, megabytes in itertools.product(["txt", "jsonl", "parquet"], [100, 1000]):
        path = apart(inputs.corpus, folder, megabytes, suffix)
        row(f"prepare {path.name}, bytes", *writing(folder, "prepare", path))


def compile_kernels(folder, model):
    measure("eval", model, "--data", apart(inputs.corpus, folder, 0.05), "--most-tokens", 1)
    measure("sample", model, "--tokens", 2)


def commands(folder):
    runs = {size: inputs.run_folder(folder, size) for size in inputs.SHAPES}
    compile_kernels(folder, runs["1M"])
    for size, megabytes in [("1M", 0.05), ("1M", 0.5), ("10M", 0.05)]:
        path = apart(inputs.corpus, folder, megabytes)
        label = f"eval, {size} parameters, {megabytes * inputs.MEGABYTE:,.0f} tokens"
        row(label, *measure("eval", runs[size], "--data", path))
    for size, tokens in [("1M", 500), ("1M", 5000), ("10M", 500)]:
        # An untrained model would soon draw the token that ends a document.
        timed = measure("sample", runs[size], "--tokens", tokens, "--top-k", 1)
        row(f"sample, {size} parameters, {tokens:,} tokens", *timed)
    for size, run in runs.items():
        row(f"export, {size} parameters", *writing(folder, "export", run))


def both_gpt2s():
    import torch
    from threadpoolctl import threadpool_limits
    from transformers import AutoModelForCausalLM

    from mpitrain import ops
    from mpitrain.models.gpt import GPT, GPTConfig
    from mpitrain.weights import open_weights

    weights, theirs = open_weights(GPT2), AutoModelForCausalLM.from_pretrained(GPT2)
    ours = GPT(GPTConfig.parse(weights.model), ops.host(), weights.classes, batch=1)
    weights.load_into(ours)
    threadpool_limits(torch.get_num_threads(), user_api="blas")
    text = "".join(inputs.documents(12_100_000))
    passages = [text[start : start + 9000] for start in range(0, len(text), 3_000_000)]
    return ours, theirs, [weights.tokenizer.encode(passage)[:1024] for passage in passages]


def compare_logits():
    import copy

    import numpy as np
    import torch

    ours, theirs, passages = both_gpt2s()
    exact, differences = copy.deepcopy(theirs).double(), {}
    for tokens in passages:
        mine = torch.from_numpy(ours.forward(np.array(tokens, np.int32))[:, : ours.vocabulary])
        with torch.inference_mode():
            single, double = (model(torch.tensor([tokens])).logits[0] for model in (theirs, exact))
        pairs = {
            "logits, mpitrain and transformers": (mine, single),
            "log-probabilities, the same": (mine.log_softmax(1), single.log_softmax(1)),
            "logits, mpitrain and float64": (mine, double),
            "logits, transformers and float64": (single, double),
        }
        for name, (a, b) in pairs.items():
            differences.setdefault(name, []).extend((a - b).abs().amax(1).tolist())
    for name, rows in differences.items():
        over = f"{sum(row > 1e-3 for row in rows)} of {len(rows):,} rows over 1e-3"
        print(f"{name:<36} median {np.median(rows):.1e}, most {max(rows):.1e}, {over}", flush=True)


def compare_decoding(count=64):
    import numpy as np
    import torch

    from mpitrain.inference.decoding import Decoder
    from mpitrain.inference.sampling import Choice, generate

    ours, theirs, (tokens, *_) = both_gpt2s()

    def with_mpitrain():
        stream = generate(Decoder(ours), tokens[:16], Choice(0), np.random.default_rng(0))
        return list(itertools.islice(stream, count))

    def with_transformers():
        limits = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
        return theirs.generate(torch.tensor([tokens[:16]]), **limits)[0, 16:].tolist()

    best, made = {}, {}
    for work in [with_mpitrain, with_transformers] * 3:
        started = time.perf_counter()
        made[work] = work()
        best[work] = max(best.get(work, 0), count / (time.perf_counter() - started))
    for work, speed in best.items():
        print(f"greedy decoding {work.__name__.replace('_', ' ')}: {speed:.1f} tokens a second")
    print("the same tokens:", made[with_mpitrain] == made[with_transformers], flush=True)


def logits(_):
    apart(compare_logits)


def gpt2(folder):
    apart(compare_decoding)
    compile_kernels(folder, GPT2)
    path = apart(inputs.corpus, folder, 0.05)
    row("eval, GPT-2, 4,096 tokens", *measure("eval", GPT2, "--data", path, "--most-tokens", 4096))
    row("sample, GPT-2, 100 tokens", *measure("sample", GPT2, "--tokens", 100, "--top-k", 1))
    row("export, GPT-2", *writing(folder, "export", GPT2))


def main():
    parts = {part.__name__: part for part in (tokenizer, memory, commands, gpt2, logits)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--folder", type=Path, default=Path("runs/text-benchmark"))
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.parts or parts:
        parts[name](arguments.folder)


if __name__ == "__main__":
    main()
