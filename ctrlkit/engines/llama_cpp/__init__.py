"""llama.cpp as a runner under the local decode loop."""
