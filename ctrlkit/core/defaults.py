"""The models that are used when none is named."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_REFERENCE = "HuggingFaceTB/SmolLM2-360M-Instruct"
