"""How a model sees: an image's size and tokens, their places among the ids, and the tower. `forward` needs torch."""
