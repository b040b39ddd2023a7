"""The built-in models."""

from collections.abc import Mapping
from typing import Any

from mpitrain.errors import InputError, suggestion
from mpitrain.models.base import Model, ModelConfig
from mpitrain.models.gpt import GPTConfig

__all__ = ["KINDS", "Model", "ModelConfig", "parse_config"]

KINDS: dict[str, type[ModelConfig]] = {"gpt": GPTConfig}


def parse_config(values: Mapping[str, Any]) -> ModelConfig:
    """Check a `[model]` table against the keys of its kind."""
    kind = str(values.get("kind", "gpt")).lower()
    if kind not in KINDS:
        raise InputError(f"model.kind cannot be {kind!r}; {suggestion(kind, KINDS)}")
    return KINDS[kind].parse({**values, "kind": kind}, "model")
