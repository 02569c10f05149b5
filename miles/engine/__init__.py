"""SGLang servers: how one is launched and called, and the pool in front of them."""
