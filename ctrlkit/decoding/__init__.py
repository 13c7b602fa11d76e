"""The rules of decoding, written once for every engine: the policy, the search and streams."""
