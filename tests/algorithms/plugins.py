"""Advantage and loss plug-ins that the tests name."""

import math


def above_the_worst(samples):
    return [sample.reward - min(each.reward for each in samples) for sample in samples]


def by_token(samples):
    return [[token / 10 for token in sample.response_ids] for sample in samples]


def too_few(samples):
    return [1.0]


def not_finite(samples):
    return [math.nan] * len(samples)


def squared(tokens):
    return (tokens.logprobs - tokens.old_logprobs - tokens.advantages - 0.5) ** 2 + 0.1 * tokens.engine_logprobs


def already_reduced(tokens):
    return tokens.logprobs.mean()


def no_gradient(tokens):
    return tokens.old_logprobs


def needs_a_reference(tokens):
    return tokens.logprobs - tokens.reference_logprobs


def two_arguments(logprobs, advantages):
    return logprobs


async def waits(samples):
    return []


def by_trajectory(old, engine):
    weights = [(own - other).mean().exp().expand_as(own) for own, other in zip(old, engine, strict=True)]
    return weights, {"trajectories": len(old)}


def one_weight(old, engine):
    return old[0]
