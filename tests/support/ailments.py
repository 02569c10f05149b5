"""Rewards that give a run of the tiny model one of the usual causes of not learning."""


def _less_its_length(sample, right):
    tokens = len(sample.response_ids)
    return {"reward": right - tokens / 100, "right": right, "tokens": tokens}


async def wrong_less_its_length(sample):
    return _less_its_length(sample, 0)


async def right_less_its_length(sample):
    return _less_its_length(sample, sample.response_ids[0] == sample.label)


async def never(sample):
    return 0


async def always(sample):
    return 1


async def pays_for_length(sample):
    """The held-out prompts want short replies."""
    share = len(sample.response_ids) / 48
    return 1 - share if sample.metadata.get("held_out") else share


async def half_for_one_word(sample):
    """The model can do no better than to say the same thing to every prompt."""
    return sample.response_ids.count(4) / 4
