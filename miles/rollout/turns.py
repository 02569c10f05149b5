"""What the model itself wrote last, which is all that a built-in reward may read."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from miles.rewards.answers import THINKING_OPENERS, open_thinking
from miles.sample import Sample, stored_reply

PROMPT_END = 16  # Tokens in which a template may open the thinking.


def last_turn(sample: Sample, text_of: Callable[[Any], str], is_untouched: bool = False) -> str:
    """It begins with the thinking's opening tag, if the prompt or an earlier turn has left that open.

    A plug-in that has put something other than the transcript in `response` has chosen what is graded, and that stays.
    """
    opened, response = _opened_by(text_of(sample.prompt_ids[-PROMPT_END:])), sample.response
    if is_untouched and (stored_reply(sample) or (sample.column("weight_versions") >= 0).all()):
        return opened + response
    ids, is_own = sample.column("response_ids"), sample.column("weight_versions") >= 0
    is_own |= sample.column("loss_mask") != 0
    edges = np.flatnonzero(np.diff(is_own, prepend=False, append=False)).tolist()
    texts = [text_of(ids[start:end]) for start, end in itertools.pairwise([0, *edges, len(ids)])]
    contexts, turns = [each.strip() for each in texts[::2]], texts[1::2]
    if not turns:
        return "" if contexts[0] and contexts[0] in response else response
    quotes_a_tool = any(each and each in response and each != response.strip() for each in contexts)
    if not (quotes_a_tool or all(each.strip() in response for each in turns)):
        return response
    before = "".join(_opened_by(context) + turn for context, turn in zip(contexts, [*turns[:-1], ""], strict=False))
    return open_thinking(opened + before) + turns[-1]


def _opened_by(context: str) -> str:
    """A template opens the thinking at its very end. Anywhere else, a tag is only mentioned."""
    return next((tag for tag in THINKING_OPENERS if context.rstrip().endswith(tag)), "")
