"""What vLLM would do with a case: start-up, prompt, scheduler, memory and all checks."""
