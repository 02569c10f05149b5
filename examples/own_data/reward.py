import re


def reward(sample):
    """1 if the first word of the reply is the team that the label names."""
    words = re.findall(r"[a-z]+", sample.response.lower())
    return float(words[:1] == [sample.label.lower()])
