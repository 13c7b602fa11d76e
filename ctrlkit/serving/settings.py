"""Where a server listens, who may use it, and its limits. No torch here, so a slip is reported at once."""

import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from ctrlkit.attributes.gauge import is_number
from ctrlkit.attributes.tokens import TokenCount
from ctrlkit.core.dial import Target
from ctrlkit.errors import CtrlkitError
from ctrlkit.store.manifest import Manifest

TOKENS = TokenCount.name


def is_loopback(host: str) -> bool:
    """By the name alone. What any other name resolves to is up to whoever owns it."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8000
    """0 takes any free port."""
    api_key: str | None = field(default=None, repr=False)
    name: str | None = None
    """The model's id. By default, the name of its folder."""
    max_body_bytes: int = 2**20
    max_prompt_tokens: int = 4096
    max_queue: int = 128
    """How many requests may wait for a place in the batch."""
    controls: Mapping[str, Target] = field(default_factory=dict)
    """The targets of a request that has no `controls` of its own."""
    stall_seconds: float = 30.0
    """While one step of decoding has taken longer, the health check fails and requests are refused."""
    cap_max_tokens: bool = False
    """Whether a request's `max_tokens` is a cap for the answer to finish within, rather than a cut."""

    def __post_init__(self) -> None:
        if self.api_key is None and not is_loopback(self.host):
            raise CtrlkitError(
                f"Other machines could reach '{self.host}', so it needs an API key. "
                "Set CTRLKIT_API_KEY or pass --api-key (api_key in Python)."
            )
        if self.api_key is not None and not re.fullmatch("[!-~]+", self.api_key):
            raise CtrlkitError("The API key must be ASCII letters, digits and punctuation, with no spaces.")
        if not isinstance(self.port, int) or not 0 <= self.port <= 65535:
            raise CtrlkitError(f"The port is {self.port!r}, but must be a whole number from 0 to 65535.")
        if not is_number(self.stall_seconds) or self.stall_seconds <= 0:
            raise CtrlkitError(f"stall_seconds is {self.stall_seconds!r}, but must be a number above 0.")
        for name, least in (("max_body_bytes", 1), ("max_prompt_tokens", 1), ("max_queue", 0)):
            value = getattr(self, name)
            if not isinstance(value, int) or value < least:
                raise CtrlkitError(f"{name} is {value!r}, but must be a whole number, {least} or more.")

    def check(self, manifest: Manifest) -> None:
        """That the model has the dials which these settings need."""
        manifest.goals(self.controls)
        if self.cap_max_tokens and TOKENS not in (dial.name for dial in manifest.dials):
            raise CtrlkitError(
                f"--cap-max-tokens needs a {TOKENS} dial. Run `ctrlkit train --attribute {TOKENS} --model "
                f"{manifest.tuned_model or manifest.base_model} --output DIR`, then add --with DIR."
            )
