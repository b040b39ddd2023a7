"""Generates text from a trained GPT."""

import numpy as np

from mpitrain.models.gpt import GPT


def generate(model: GPT, prompt: list[int], count: int, temperature: float, seed: int) -> list[int]:
    """`count` tokens that follow `prompt`."""
    single = GPT(model.config, model.ops, model.vocabulary, batch=1)
    single.params[...] = model.params
    random, tokens = np.random.default_rng(seed), list(prompt)
    window = np.zeros(model.config.context, np.int32)
    for _ in range(count):
        recent = tokens[-len(window) :]
        window[: len(recent)] = recent
        row = single.forward(model.ops.xp.asarray(window))[len(recent) - 1]
        logits = model.ops.to_host(row)[: model.vocabulary].astype(np.float64)
        tokens.append(int(np.argmax(logits / temperature + random.gumbel(size=len(logits)))))
    return tokens[len(prompt) :]


def short_sample(model: object, data: object, seed: int) -> str | None:
    """A few lines for a run's summary, if the model is one of text."""
    if not isinstance(model, GPT):
        return None
    return bytes(generate(model, [ord("\n")], 240, 0.8, seed)).decode(errors="replace").strip()
