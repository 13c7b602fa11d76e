"""What the judge is asked, and how its reply is read. The wording is ctrlkit's own, not the paper's."""

import json
import re

from jinja2 import Environment, PackageLoader

from ctrlkit.attributes.sentences import without_reasoning
from ctrlkit.core.messages import Prompt, as_messages

_TEMPLATE = Environment(loader=PackageLoader("ctrlkit.evaluation", "judge")).get_template("prompt.jinja")
_VERDICT = re.compile(r"(?:^|\bverdict)[\W_]*(?:answer[ _])?(a|b|tie)[\s.!*_`\"'\])]*\Z", re.IGNORECASE)


def judge_prompt(prompt: Prompt, first: str, second: str) -> str:
    """As JSON strings, neither answer can pass for the end of itself or for our own instructions."""
    material = {"conversation": as_messages(prompt), "answer_A": first, "answer_B": second}
    return _TEMPLATE.render(material=json.dumps(material, ensure_ascii=False, indent=1))


def read_verdict(reply: str) -> str | None:
    """`a`, `b` or `tie`. It must end the reply, since an earlier verdict may be a quotation."""
    found = _VERDICT.search(without_reasoning(reply).strip())
    return found[1].lower() if found else None
