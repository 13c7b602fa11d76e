"""The models that are used when none is named."""

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
"""For fine-tuning and bootstrapping, which take a larger one too long on a CPU."""
DEFAULT_REFERENCE = "HuggingFaceTB/SmolLM2-360M-Instruct"
