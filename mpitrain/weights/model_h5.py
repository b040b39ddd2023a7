"""Reads a run's `model.h5`, which `mpitrain.model_file` writes."""

import tomllib
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from mpitrain.data.tokenizer import from_definition
from mpitrain.errors import InputError
from mpitrain.files import open_hdf5
from mpitrain.weights.base import Weights

KIND, VERSION = "model", 1
NAME = "model.h5"


def read(path: Path) -> Weights:
    def read_arrays() -> Iterator[tuple[str, np.ndarray]]:
        with open_hdf5(path, KIND, VERSION) as file:
            for name, dataset in _datasets(file).items():
                yield name, dataset[...]

    with open_hdf5(path, KIND, VERSION) as file:
        definition = file["tokenizer"][()].tobytes().decode() if "tokenizer" in file else None
        try:
            job = tomllib.loads(file.attrs["job"])
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"the job in {path} is damaged: {error}") from error
        return Weights(
            source=str(path),
            job={"model": job["model"]} | job,
            classes=int(file.attrs["classes"]),
            input_shape=tuple(map(int, file.attrs["input_shape"])),
            shapes={name: dataset.shape for name, dataset in _datasets(file).items()},
            read_arrays=read_arrays,
            read_tokenizer=lambda: from_definition(definition, path) if definition else None,
            class_names=file["class_names"].asstr()[...].tolist() if "class_names" in file else (),
        )


def _datasets(file: h5py.File) -> dict[str, h5py.Dataset]:
    found: dict[str, h5py.Dataset] = {}
    for group in ("params", "buffers"):
        if group in file:
            file[group].visititems(found.__setitem__)
    # A slash in a name makes a group on the way.
    return {name: each for name, each in found.items() if isinstance(each, h5py.Dataset)}
