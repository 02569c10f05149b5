import re


def reward(sample):
    """The first colour that the reply names must be the right one."""
    named = re.search("red|green|blue|yellow", sample.response.lower())
    return float(bool(named) and named[0] == sample.label)
