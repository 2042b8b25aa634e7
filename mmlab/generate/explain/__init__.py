"""Explains an answer by scoring it under each known fault. Only `result` works without torch."""
