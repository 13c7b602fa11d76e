"""`ctrlkit serve`."""

from importlib.util import find_spec
from typing import Any

import click

import ctrlkit
from ctrlkit.cli import options
from ctrlkit.engines.choice import check_engine
from ctrlkit.errors import CtrlkitError
from ctrlkit.serving.settings import Settings
from ctrlkit.store.combining import open_checkpoints


@click.command(context_settings={"show_default": True})
@click.argument("folder", metavar="DIR")
@options.pairs("--set controls", "NAME=VALUE", "A target (50, 40:60 or :100) for requests that name none.")
@options.option("--cap-max-tokens", bool, "Finish within a request's max_tokens. Needs a token_count dial.")
@click.option("--host", default=Settings.host, help="Any address but loopback needs an API key.")
@click.option("--port", default=Settings.port, help="0 takes any free port.")
@click.option("--api-key", envvar="CTRLKIT_API_KEY", show_envvar=True, help="What clients must send.")
@click.option("--name", help="The model's id.  [default: the folder's name]")
@click.option("--max-body-bytes", default=Settings.max_body_bytes, help="The largest request.")
@click.option("--max-prompt-tokens", default=Settings.max_prompt_tokens, help="The longest prompt.")
@click.option("--max-queue", default=Settings.max_queue, help="Requests that may wait for a full batch.")
@click.option(
    "--stall-seconds",
    default=Settings.stall_seconds,
    help="A longer step fails the health check.",
)
@options.others
@options.model
@options.engine
def serve(folder: str, others: Any, **given: Any) -> None:
    """Serve a checkpoint: an OpenAI-compatible API, and a page to try its dials on."""
    model_options = options.take(given, *options.FOR_MODEL)
    # Checked before torch is imported, so that a slip is reported at once.
    settings = Settings(**given)
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise CtrlkitError("Serving needs the `serve` extra. In ctrlkit's folder: pip install '.[serve]'")
    manifest, path = open_checkpoints([folder, *others])
    settings.check(manifest)
    check_engine(manifest, **model_options)

    from ctrlkit.serving.server import Server

    Server(ctrlkit.ControlledModel(manifest, path, **model_options), settings).run()
