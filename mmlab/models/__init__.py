"""How models turn media into tokens: by their own processor, or by a formula for their family."""
