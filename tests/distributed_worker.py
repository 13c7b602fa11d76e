"""Several trainings in one launch, since starting the processes costs more than training a tiny model.

Reads `jobs.json`, and writes what this process saw of each job to `seen-RANK.json`.
"""

import contextlib
import json
import os
import sys
from pathlib import Path
from unittest.mock import patch

import ctrlkit
from ctrlkit.store.runs import RUN
from ctrlkit.training import processes
from ctrlkit.training.folder import RunFolder
from ctrlkit.training.learner import Learner
from ctrlkit.training.trainer import Progress


class Killed(Exception):
    pass


def run(options, stop_after=None, locked=False):
    """`stop_after` is a step to fail after. `locked` has another run hold the folder."""
    seen = {"norms": [], "folder": [], "signals": [], "sharded": False}
    forward = Learner.forward

    def log(self, args, state, control, logs, **_):
        if "grad_norm" in logs:
            seen["norms"].append(logs["grad_norm"])
        if stop_after and state.global_step > stop_after:
            raise Killed

    def watch(self, **inputs):
        seen["signals"] = sorted({*seen["signals"], str(inputs["signal"].dtype)})
        seen["sharded"] |= any(not each.numel() for each in self.network.lm.parameters())
        return forward(self, **inputs)

    def noting(name):
        original = getattr(RunFolder, name)
        return patch.object(RunFolder, name, lambda *given: seen["folder"].append(name) or original(*given))

    with contextlib.ExitStack() as stack:
        if locked and not processes.rank():
            stack.enter_context(RunFolder(Path(options["output"]), RUN).claimed())
        stack.enter_context(patch.object(Progress, "on_log", log))
        stack.enter_context(patch.object(Learner, "forward", watch))
        for name in ("claimed", "keep_checkpoint", "publishing"):
            stack.enter_context(noting(name))
        try:
            ctrlkit.train(**options)
        except (ctrlkit.CtrlkitError, Killed) as error:
            seen["error"] = f"{type(error).__name__}: {error}"
    return seen


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    results = {}
    for name, job in json.loads(Path("jobs.json").read_text()).items():
        sys.stderr.write(f"Process {processes.rank()} starts {name}\n")
        results[name] = run(**job)
    Path(f"seen-{processes.rank()}.json").write_text(json.dumps(results))
