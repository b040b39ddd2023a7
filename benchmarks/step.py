"""A whole GPT training step beside PyTorch's, eager and compiled, on the same cores or GPU."""

from typing import NamedTuple

from benchmarks import step_race
from mpitrain.job import job_file


class Case(NamedTuple):
    style: str
    inner: str
    layers: int
    heads: int
    width: int
    context: int
    batch: int
    vocabulary: int = 256

    def __str__(self):
        shape = f"{self.layers} × {self.width}, {self.heads} heads, {self.batch} × {self.context}"
        vocabulary = f", vocabulary {self.vocabulary:,}" if self.vocabulary != 256 else ""
        return f"`{self.style}`, {self.inner}, {shape}{vocabulary}"

    def job_and_data(self):
        shape = ("style", "layers", "heads", "width", "context")
        keys = [f"model.{key}={getattr(self, key)}" for key in shape]
        keys += [f"train.batch={self.batch}", f"inner.kind={self.inner}"]
        job = job_file.load("quickstart", [*keys, f"inner.lr={step_race.RATE}"])
        data = job.data.load(self.context)
        data.classes = self.vocabulary
        return job, data


CASES = {
    "cpu": [
        Case("llama", "muon", 2, 2, 64, 64, 8),  # the quickstart
        Case("llama", "muon", 4, 4, 256, 256, 8),
        Case("gpt2", "adamw", 4, 4, 256, 256, 8),
        Case("llama", "adamw", 2, 6, 372, 150, 5),
        # No kernel was tuned to these, but for width 768.
        Case("gpt2", "adamw", 3, 5, 135, 100, 7),
        Case("modern", "adamw", 2, 3, 102, 1000, 2),
        Case("modern", "muon", 1, 7, 490, 96, 3, 5003),
        Case("gpt2", "adamw", 2, 12, 768, 256, 2),
        Case("modern", "adamw", 2, 8, 512, 512, 2, 8192),
    ],
    # GPT-2's vocabulary is rounded up, as ours does by itself, so that PyTorch gains by it too.
    "cuda": [
        Case("gpt2", "adamw", 12, 12, 768, 1024, 16, 50304),
        Case("llama", "muon", 12, 12, 768, 1024, 16, 50304),
        Case("gpt2", "adamw", 6, 6, 384, 256, 64),
        Case("modern", "muon", 6, 6, 384, 256, 64),
        Case("gpt2", "adamw", 1, 2, 32, 16, 2),  # so small that only the launches count
    ],
}


if __name__ == "__main__":
    step_race.main(__doc__, CASES)
