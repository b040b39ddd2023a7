"""Writes `model.h5`: a trained model, with all that is needed to use it when its data is gone."""

import hashlib
from pathlib import Path

import numpy as np

from mpitrain.data import Dataset
from mpitrain.files import create_hdf5
from mpitrain.job import Job
from mpitrain.models import Model
from mpitrain.weights.model_h5 import KIND, VERSION


def save(path: Path, model: Model, job: Job, data: Dataset) -> None:
    groups = {"params": model.parameters.named(), "buffers": model.named_buffers()}
    with create_hdf5(path, KIND, VERSION) as file:
        file.attrs.update(job=job.toml(), classes=data.classes, input_shape=data.shape)
        if data.tokenizer:
            file["tokenizer"] = np.frombuffer(data.tokenizer.definition.encode(), np.uint8)
        if data.names:
            file["class_names"] = list(data.names)
        for group, arrays in groups.items():
            for name, array in arrays.items():
                file[f"{group}/{name}"] = model.ops.to_host(array)


def params_sha256(model: Model) -> str:
    """Of the parameters' float32 bytes, in the order of their names."""
    digest = hashlib.sha256()
    for _, array in sorted(model.parameters.named().items()):
        digest.update(model.ops.to_host(array).data)
    return digest.hexdigest()
