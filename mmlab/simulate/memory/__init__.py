"""One GPU's memory under a deployment: weights, overhead and the KV cache that is left."""
