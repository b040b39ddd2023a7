"""`model.h5`: a trained model, with the job that describes it."""

import hashlib
from pathlib import Path

from mpitrain.files import create_hdf5
from mpitrain.job import Job
from mpitrain.models import Model

VERSION = 1


def save(path: Path, model: Model, job: Job, classes: int) -> None:
    groups = {"params": model.parameters.named(), "buffers": model.named_buffers()}
    with create_hdf5(path, "model", VERSION) as file:
        file.attrs.update(job=job.toml(), classes=classes)
        for group, arrays in groups.items():
            for name, array in arrays.items():
                file[f"{group}/{name}"] = model.ops.to_host(array)


def params_sha256(model: Model) -> str:
    """Of the parameters' float32 bytes, in the order of their names."""
    digest = hashlib.sha256()
    for _, array in sorted(model.parameters.named().items()):
        digest.update(model.ops.to_host(array).data)
    return digest.hexdigest()
