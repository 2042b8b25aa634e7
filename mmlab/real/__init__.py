"""Runs a real vLLM release: its installation, its process and the harness inside it."""
