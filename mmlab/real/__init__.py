"""What a real vLLM release does: its installation, its process and the harness inside it."""
