"""The flags that name the tests' plug-ins."""

THEIRS = "tests.slime_bridge.their_plugins"
REWARD = f"--custom-rm-path {THEIRS}.reward"


def generate(name):
    return f"--custom-generate-function-path {THEIRS}.{name} {REWARD}"
