"""The arguments that `eval`, `sample` and `export` share."""

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mpitrain.weights import Weights


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a run folder, a model.h5, an export, or a GPT-2's folder or Hugging Face hub name",
    )
    parser.add_argument(
        "--tokenizer", metavar="NAME", help="for a model that was trained on bare ids"
    )


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", type=str.lower, choices=["auto", "cpu", "cuda"], default="auto", help="(auto)"
    )


def open_model(arguments: argparse.Namespace) -> "Weights":
    from mpitrain.data.tokenizer import load_tokenizer
    from mpitrain.weights import open_weights

    weights = open_weights(arguments.model)
    if arguments.tokenizer:
        weights.name_tokenizer(load_tokenizer(arguments.tokenizer))
    return weights
