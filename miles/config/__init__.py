"""The typed schema, its checks and the packaged recipes."""
