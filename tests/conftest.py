import gc
import json
import os
from pathlib import Path

import pytest
from click.testing import CliRunner

from ctrlkit.cli import main

if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers already use every core.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """Each fine-tuning run collects garbage several times, which would walk all that has been imported."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    # Extension modules report as leaks whatever is still frozen at exit.
    gc.unfreeze()


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    import tiny

    return tiny.make_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def run(base, tmp_path_factory):
    """A tiny model that has learned word_count from scratch, with feedback."""
    import tiny

    return tiny.train_toy(base, tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="session")
def model(run):
    import tiny

    return tiny.open_toy(run)


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """A tiny model that speaks the toy language, and has no dials."""
    import tiny

    return tiny.pretrain(tiny.make_base(tmp_path_factory.mktemp("pretrained")))


@pytest.fixture(scope="session")
def guide(pretrained, tmp_path_factory):
    import tiny

    return tiny.train_guide(pretrained, tmp_path_factory.mktemp("guide"))


@pytest.fixture
def brief_guides(monkeypatch):
    """For tests of the machinery round a guide, not of what it learns."""
    for name, value in {
        "lessons.ANSWER_TOKENS": 12,
        "calibrating.ANSWER_TOKENS": 4,
        "calibrating.TRIALS": 1,
        "fitting._LEAST_STEPS": 4,
    }.items():
        monkeypatch.setattr(f"ctrlkit.training.guide.{name}", value)


@pytest.fixture(scope="module")
def live(run):
    from live import serving

    with serving(run, name="toys/one", max_prompt_tokens=200, max_body_bytes=20_000) as live:
        yield live


@pytest.fixture(scope="module")
def client(live):
    from calling import client_of

    with client_of(live) as client:
        yield client


@pytest.fixture
def cli():
    """Runs a command, and fails on a traceback or an unexpected exit status."""

    def invoke(*arguments, fails=False, **options):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)
        assert bool(result.exit_code) == fails, result.output
        return result

    return invoke


@pytest.fixture
def jsonl(tmp_path):
    def write(rows, name="rows.jsonl"):
        Path(tmp_path, name).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        return tmp_path / name

    return write


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write
