"""The folder that a run writes, and the check that it holds no other job."""

import json
from pathlib import Path
from typing import Any

from mpitrain import job_file
from mpitrain.errors import InputError
from mpitrain.files import write_text
from mpitrain.job import Job, flatten

# These have no bearing on what is learned, so a resumed run may change them.
_FREE_KEYS = ("checkpoint.", "log.", "slurm.", "tune.", "train.threads")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.job = path / "job.toml"
        self.metrics = path / "metrics.jsonl"
        self.checkpoints = path / "checkpoints"
        self.model = path / "model.h5"
        self.summary = path / "summary.json"

    def reconcile(self, job: Job) -> Job:
        """Refuse a folder that holds another job. Returns `job` with what its first start chose."""
        if not self.job.exists():
            for path in (self.metrics, self.checkpoints, self.model, self.summary):
                if path.exists():
                    raise InputError(f"{path} exists, but is not from a run: choose another --out")
            return job
        stored = job_file.load(self.job)
        if job.outer.period == "auto" and stored.outer.period != "auto":
            chosen = {"period": stored.outer.period, "delay": stored.outer.delay}
            outer = job.outer.changed(**chosen, wire=job.outer.wire or stored.outer.wire)
            job = job.model_copy(update={"outer": outer})
        before, now = flatten(stored.tables()), flatten(job.tables())
        for key in now | before:
            if before.get(key) != now.get(key) and not key.startswith(_FREE_KEYS):
                raise InputError(
                    f"{self.path} holds a different job: {key} is {before.get(key)!r} there and "
                    f"{now.get(key)!r} here; choose another --out"
                )
        return job

    def begin(self, job: Job) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot make the run folder {self.path}: {error.strerror}") from error
        write_text(self.job, job.toml())

    def read_summary(self) -> dict[str, Any] | None:
        """The summary, if the run has finished: it is written last."""
        return json.loads(self.summary.read_text()) if self.summary.exists() else None

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_text(self.summary, json.dumps(summary, indent=2) + "\n")
