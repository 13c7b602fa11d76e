import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_langchain_and_litellm_get_answers_and_misses_and_contact_nothing_else(live, model):
    script = Path(__file__).with_name("other_clients.py")
    output = subprocess.check_output([sys.executable, script, live.url], text=True)
    met = model.generate("Why is the sky blue?", {"word_count": 15})
    short = model.generate("the cat?", {"word_count": 15}, max_tokens=3).text
    assert json.loads(output.splitlines()[-1]) == {
        "langchain": [[met.text, ",".join(met.missed)], [short, "word_count"]],
        "langchain stream": [short, ["word_count"]],
        "litellm": [[[met.text], met.missed], [[short, short], ["word_count"]]],
        "litellm stream": short,
        "elsewhere": [],
    }
