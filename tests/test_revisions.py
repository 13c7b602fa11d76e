"""A checkpoint opens after a measure is corrected, but not after a change that wasn't declared."""

import json
from pathlib import Path

import pytest

from ctrlkit import CtrlkitError
from ctrlkit.attributes.counts import PlainWordCount
from ctrlkit.attributes.gauge import Gauge
from ctrlkit.store.manifest import MANIFEST, read_manifest, write_manifest

RELEASED = Path(__file__).parent / "checkpoints" / "0.1.0"
DIALS = json.loads((RELEASED / "corrected_dials.json").read_text())
"""The records that release 0.1.0 wrote for the attributes that have been corrected since."""


class Changed(PlainWordCount):
    def __init__(self, revision):
        self.revision = revision

    def measure(self, text):
        return len(text)


@pytest.fixture
def released(tmp_path):
    record = json.loads((RELEASED / "cie_full" / MANIFEST).read_text())
    (tmp_path / MANIFEST).write_text(json.dumps(record | {"attributes": DIALS, "files": {}}))
    return tmp_path


def test_a_released_checkpoint_opens_with_the_corrected_measures(released):
    dials = read_manifest(released).dials
    assert [dial.name for dial in dials] == [
        "plain_word_count",
        "sentence_count",
        "reading_grade",
        "sentiment",
    ]
    assert [list(dial.trained) for dial in dials] == [record["trained"] for record in DIALS]
    text, then = DIALS[0]["plugin"]["probes"][2]
    assert (then, dials[0].gauge.measure(text)) == (15, 12)


def test_only_a_higher_revision_excuses_a_change(released, tmp_path_factory):
    folder = tmp_path_factory.mktemp("today")
    write_manifest(read_manifest(released), folder)
    today = PlainWordCount.revision
    assert read_manifest(folder, [Changed(today + 1)]).dials[0].gauge.measure("a b") == 3
    for revision in (today, today - 1):
        with pytest.raises(CtrlkitError, match="measures differently"):
            read_manifest(folder, [Changed(revision)])


@pytest.mark.parametrize("revision", ["2", 1.5, -1, True])
def test_a_revision_is_a_whole_number(revision):
    with pytest.raises(CtrlkitError, match="whole number"):
        Gauge(Changed(revision))
