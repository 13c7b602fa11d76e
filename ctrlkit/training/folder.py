"""A fine-tuning run's folder, with the checkpoints that it resumes from."""

import shutil
from pathlib import Path

from ctrlkit.errors import CtrlkitError
from ctrlkit.store.output import Identity, Output, differences


class RunFolder(Output):
    def confirm(self, identity: Identity) -> Identity:
        """Checks that this process sees the folder that the first claimed, and has the same run in mind."""
        if (saved := self.begun()) is None:
            raise CtrlkitError(
                f"This process can't see the run in {self.path}. Give an --output that every machine shares."
            )
        if changed := differences(saved, identity):
            raise CtrlkitError(
                f"This process and the first have different {changed}. Give every machine the same command, "
                "files and plugins."
            )
        return saved

    def latest_checkpoint(self) -> Path | None:
        saved = self.work.glob("checkpoint-*")
        return max(saved, key=lambda path: int(path.name.rpartition("-")[2]), default=None)

    def stage(self, name: str) -> None:
        (self.scratch / name).mkdir()

    def keep_checkpoint(self, name: str) -> None:
        older = list(self.work.glob("checkpoint-*"))
        with self.writing(self.work / name) as aside:
            (self.scratch / name).rename(aside)
        for checkpoint in older:
            shutil.rmtree(checkpoint)
