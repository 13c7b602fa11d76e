"""Runs a command in a child process that stops at a chosen change to the disk, rather than at a time."""

import multiprocessing
import os
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout

from ctrlkit.cli import main
from ctrlkit.store.output import Kind, Output

# Each child is forked from one process that has imported these and started no threads.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        *("ctrlkit.cli", "ctrlkit.training.sweep.run", "ctrlkit.data.building.run", "ctrlkit.export.run"),
        *("transformers.models.llama.modeling_llama", "matplotlib.backends.backend_agg", "torch._dynamo"),
    ]
)
_CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "open"}
LISTED = Kind("a list of files", lambda path: (path / "list").read_text().split(), "list")


def _child(folder, work, step, kill, pipe):
    changes = []

    def watch(event, details):
        if event not in _CHANGES or (event == "open" and not details[2] & (os.O_WRONLY | os.O_RDWR)):
            return
        # A descriptor that is wrapped in a file object is no change: its path was seen when it was opened.
        if not isinstance(details[0], int) and os.path.abspath(str(details[0])).startswith(str(folder)):
            if len(changes) == step:
                pipe.send(None)
                os.kill(os.getpid(), signal.SIGKILL) if kill else pipe.recv()
            changes.append((event, os.path.basename(details[0]), details[1] if event == "open" else None))

    os.chdir(folder)
    sys.modules["torch"].set_num_threads(1)
    with open(os.devnull, "w") as quiet, redirect_stdout(quiet), redirect_stderr(quiet):
        sys.addaudithook(watch)
        try:
            work() if callable(work) else main(work, standalone_mode=False)
            pipe.send((None, changes))
        except Exception as error:
            pipe.send((f"{type(error).__name__}: {error}", changes))


class Child:
    """Made, it has run `work` to its end, or up to change number `step`, where it is killed or waits."""

    def __init__(self, folder, work, step=None, kill=False):
        self._pipe, theirs = CONTEXT.Pipe()
        self._process = CONTEXT.Process(target=_child, args=(folder, work, step, kill, theirs))
        self._process.start()
        theirs.close()
        self.error, self.changes = None, []
        self._listen()
        if kill:
            self._process.join()

    def finish(self):
        if self.stopped:
            self._pipe.send(None)
            self._listen()
        return self

    def _listen(self):
        outcome = self._pipe.recv()
        self.stopped = outcome is None
        if outcome:
            self.error, self.changes = outcome
            self._process.join()


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def replace_listed():
    output = Output("out", LISTED, overwrite=True)
    with output.claimed(), output.publishing() as ready:
        for name, text in {"list": "a c list", "a": "new", "c": "new"}.items():
            (ready / name).write_text(text)
