"""Which language a text is in."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from ctrlkit.libraries import Library

langdetect = Library("langdetect.detector_factory")

_ONLY_ENGLISH = re.compile(
    r"\b(?:the|and|you|your|what|how|why|who|which|where|when|with|this|that|are|does|about|from|should"
    r"|write|give|list|tell|explain|discuss|suggest|summari[sz]e|rewrite|translate)\b",
    re.IGNORECASE,
)
_SAMPLE = 1000


def languages() -> list[str]:
    return sorted(path.name for path in Path(langdetect.PROFILES_DIRECTORY).iterdir())


@cache
def _detectors() -> Any:
    """Seeded, and with its languages in one order, so that a verdict is the same in every process."""
    factory, folder = langdetect.DetectorFactory(), Path(langdetect.PROFILES_DIRECTORY)
    factory.load_json_profile([(folder / name).read_text("utf-8") for name in languages()])
    factory.set_seed(0)
    return factory


def language_of(text: str) -> str | None:
    detector = _detectors().create()
    detector.append(text)
    try:
        return detector.detect()
    except langdetect.LangDetectException:
        return None


def is_english(text: str) -> bool:
    """langdetect often mistakes a short question, so common words are looked for first."""
    sample = text[:_SAMPLE]
    return bool(_ONLY_ENGLISH.search(sample)) or language_of(sample) in ("en", None)
