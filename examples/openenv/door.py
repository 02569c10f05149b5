import re


def observe(observation):
    return observation["text"]


def act(reply):
    found = re.search(r"left|right|\d+", reply.lower())
    return {"word": found[0]} if found else None
