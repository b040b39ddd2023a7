"""A small GPT whose every parameter matters, and its logits without a cache."""

import numpy as np

from mpitrain.models.gpt import GPT, GPTConfig

CONTEXT = 13


def random_gpt(style, device):
    keys = {"style": style, "layers": 2, "heads": 3, "width": 24, "context": CONTEXT}
    model, random = GPT(GPTConfig.parse(keys), device, 50, batch=1), np.random.default_rng(0)
    for view in model.parameters.named().values():
        device.upload(0.3 * random.standard_normal(view.shape, np.float32), view)
    return model


def all_logits(model, tokens):
    window = np.zeros(CONTEXT, np.int32)
    window[: len(tokens)] = tokens
    logits = model.ops.to_host(model.forward(model.ops.xp.asarray(window)))
    return logits[: len(tokens), : model.vocabulary].copy()
