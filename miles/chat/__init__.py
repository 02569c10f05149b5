"""Between messages and a model's tokens, for episodes and for the agents' gateway."""
