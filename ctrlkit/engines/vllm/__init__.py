"""vLLM as the engine. The search runs here, and each branch is one of its requests."""
