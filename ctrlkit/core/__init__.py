"""Dials, requests, results and the text of an answer as it grows. No torch."""
