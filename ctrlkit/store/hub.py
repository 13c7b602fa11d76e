"""Where a checkpoint is: a folder, or the Hugging Face Hub."""

import json
import logging
import os
import re
from pathlib import Path
from typing import Any

from ctrlkit.errors import CtrlkitError, explaining
from ctrlkit.libraries import Library
from ctrlkit.store.card import FOLDER_PLACEHOLDER
from ctrlkit.store.manifest import GUIDE, MANIFEST, check_files, read_record
from ctrlkit.store.output import UNFINISHED

logger = logging.getLogger(__name__)
client = Library("huggingface_hub")

CARD = "README.md"
_SCHEME = "hf://"
_ID = re.compile(r"(\w[\w.-]*)/\w[\w.-]*(@[\w./-]+)?", re.ASCII)


def locate(source: str | os.PathLike[str], revision: str | None = None, token: str | None = None) -> Path:
    """The folder that `source` names, fetched first if `source` is a Hub id."""
    if isinstance(source, str) and is_hub_id(source):
        return download(source, revision, token)
    folder = Path(source).expanduser()
    if (folder / MANIFEST).is_file():
        if revision:
            raise CtrlkitError(f"{folder} is a folder, which has no revisions. Leave out `revision`.")
        return folder
    if (folder / UNFINISHED).is_dir():
        raise CtrlkitError(f"The run in {folder} hasn't finished. Repeat its `ctrlkit train` with --resume.")
    cause = f"{folder} has no {MANIFEST}" if folder.exists() else f"{folder} doesn't exist"
    raise CtrlkitError(f"{cause}. Give a folder that `ctrlkit train` wrote, or hf://OWNER/NAME for the Hub.")


def is_hub_id(source: str) -> bool:
    """`OWNER/NAME` is a path if OWNER is here or is `runs`, so that a slip in one never reaches the Hub."""
    found = _ID.fullmatch(source)
    return source.startswith(_SCHEME) or bool(found and found[1] != "runs" and not Path(found[1]).exists())


def download(source: str, revision: str | None = None, token: str | None = None) -> Path:
    """Fetches `ctrlkit.json`, then only the files that it lists. Offline, it gives the cached copy."""
    repo_id, _, pinned = source.removeprefix(_SCHEME).partition("@")
    remedy = "Check the spelling and your connection, and run `hf auth login` if it is private."
    with explaining(f"{source} is not a folder here, and can't be fetched from the Hub", remedy):
        fetched = client.snapshot_download(
            repo_id, revision=revision or pinned or None, token=token, allow_patterns=[MANIFEST]
        )
        folder = Path(str(fetched))
        if not (folder / MANIFEST).is_file():
            raise CtrlkitError(
                f"{repo_id} has no {MANIFEST}, so it isn't a ctrlkit checkpoint. To give that model dials, "
                f"run `ctrlkit train --model {repo_id}`."
            )
        # A snapshot's folder is named after its commit, so every file comes from the same one.
        names = [MANIFEST, CARD, *read_record(folder)["files"]]
        client.snapshot_download(repo_id, revision=folder.name, token=token, allow_patterns=names)
    return folder


def push(
    folder: Path, repo_id: str, *, private: bool = True, overwrite: bool = False, token: str | None = None
) -> str:
    """Uploads the files that `ctrlkit.json` lists and the card, in one commit. Returns the address."""
    record = read_record(folder)
    check_files(folder, record)
    _handle_local_base(record, private)
    api = client.HfApi(token=token)
    remedy = "Check the id and your connection, and run `hf auth login` with a token that may write."
    with explaining(f"Can't push to {repo_id}", remedy):
        address = api.create_repo(repo_id.removeprefix(_SCHEME), private=private, exist_ok=True)
        repo_id, found = address.repo_id, api.model_info(address.repo_id)
        if private and not found.private:
            raise CtrlkitError(
                f"{repo_id} already exists and is public. Pass --public (private=False in Python) to "
                "publish there, or choose another name."
            )
        if not overwrite and any(file.rfilename != ".gitattributes" for file in found.siblings or ()):
            raise CtrlkitError(
                f"{repo_id} already holds files. Pass --overwrite (overwrite=True in Python) to commit "
                "over them, or choose another name."
            )
        if found.private and not private:
            logger.warning("%s was already private, and stays so. Its settings can change that.", repo_id)
        contents: dict[str, Path | bytes] = {name: folder / name for name in record["files"]}
        contents[MANIFEST] = (json.dumps(record, indent=2, sort_keys=True) + "\n").encode()
        if (card := folder / CARD).is_file():
            contents[CARD] = card.read_bytes().replace(FOLDER_PLACEHOLDER.encode(), repo_id.encode())
        operations = [client.CommitOperationAdd(name, content) for name, content in contents.items()]
        api.create_commit(repo_id, operations, commit_message="Upload a ctrlkit checkpoint")
    return str(address)


def _handle_local_base(record: dict[str, Any], private: bool) -> None:
    """A base model's path is of no use elsewhere. Full weights don't need it, so only its name goes."""
    base = Path(record.get("tuned_model") or record["base_model"])
    if not base.is_absolute():
        return
    if not record["adapter"] and record["method"] != GUIDE:
        record["base_model"] = record["training"]["settings"]["model"] = base.name
    elif private:
        logger.warning("This checkpoint will load only on machines that have its base model in %s.", base)
    else:
        raise CtrlkitError(
            f"This checkpoint's base model is the folder {base}, so nobody else could load it. Train from a "
            "Hub id or with --full, or push it privately."
        )
