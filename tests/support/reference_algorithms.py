"""Every algorithm in plain transformers and torch, one trajectory and one token at a time. It uses nothing from miles.

An algorithm is spelled out in `Formulas`, and not looked up by its name.
"""

import copy
import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from tests.support.reference import load_model


def standardised(reward, rewards):
    return (reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-6) if len(rewards) > 1 else 0.0


def centered(reward, rewards):
    return reward - statistics.mean(rewards)


def less_the_others(reward, rewards):
    return reward - (sum(rewards) - reward) / (len(rewards) - 1) if len(rewards) > 1 else 0.0


KL = {
    "k1": lambda d: d,
    "k2": lambda d: d**2 / 2,
    "k3": lambda d: (-d).exp() - 1 + d,
    "low_var_kl": lambda d: ((-d).exp() - 1 + d).clamp(-10, 10),
}


@dataclass
class Formulas:
    score: Callable = standardised
    penalty: Callable = lambda rows: 0.0
    loss: str | Callable = "clipped"
    divide_by: str | int = "trajectory"
    minibatches: int = 1
    low: float = 0.8
    high: float = 1.2
    dual: float = math.inf
    whiten: bool = False
    gamma: float | None = None
    lam: float = 1.0
    critic_lr: float | None = None
    value_clip: float = 0.2
    entropy: float = 0.0
    kl_loss: tuple = (0.0, "k3")
    kl_reward: tuple = (0.0, "k1")
    teacher: tuple | None = None  # A weight and a folder.
    importance: Callable = lambda ratio, stale: torch.where(stale, ratio.clamp(max=2), 1.0)
    rates: list = field(default_factory=list)  # Each step's share of the learning rate.


def train(folder, steps, formulas, temperature, lr, eps, weight_decay, clip_grad, load=load_model):
    """Trains on each step's rows, as in samples/step_N.jsonl. Returns the model and each step's metrics."""
    policy, start = load(folder), load(folder)
    teacher = formulas.teacher and load_model(formulas.teacher[1])
    critic = torch.nn.ModuleList([copy.deepcopy(start.model), torch.nn.Linear(start.config.hidden_size, 1, bias=False)])
    torch.nn.init.zeros_(critic[1].weight)
    optimizers = {model: _adamw(model, eps, weight_decay) for model in (policy, critic)}

    def update(model, rate, losses, part):
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        loss = _reduced(losses, [len(each["old"]) for each in part], formulas.divide_by)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip_grad).item()
        for group in optimizers[model].param_groups:
            group["lr"] = rate
        optimizers[model].step()
        return {"loss": loss.item(), "grad_norm": norm, "lr": rate}

    metrics = []
    for version, rows in enumerate(steps):
        trajectories, found = _trajectories(rows, formulas, version), defaultdict(list)
        with torch.no_grad():
            for each in trajectories:
                each["old"], each["ref"] = (_scores(m, each["rows"], temperature)[0] for m in (policy, start))
                each["teacher"] = teacher and _scores(teacher, each["rows"], temperature)[0]
                each["values"] = _values(critic, each["rows"]) if formulas.critic_lr else torch.zeros_like(each["old"])
            _set_advantages(trajectories, formulas)
        share, count = formulas.rates[version] if formulas.rates else 1.0, formulas.minibatches
        for number in range(count):
            part = trajectories[len(trajectories) * number // count : len(trajectories) * (number + 1) // count]
            losses = [_policy_losses(each, *_scores(policy, each["rows"], temperature), formulas) for each in part]
            results = {"train": update(policy, lr * share, losses, part)}
            if formulas.critic_lr:
                losses = [_value_losses(each, _values(critic, each["rows"]), formulas.value_clip) for each in part]
                results["critic"] = update(critic, formulas.critic_lr * share, losses, part)
            for prefix, result in results.items():
                for name, value in result.items():
                    found[f"{prefix}/{name}"].append(value)
        metrics.append({name: statistics.fmean(values) for name, values in found.items()})
    return policy, metrics


def _adamw(model, eps, weight_decay):
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, eps=eps)


def _trajectories(rows, formulas, version):
    groups, found = defaultdict(lambda: defaultdict(list)), []
    for row in rows:
        if row["status"] != "failed":
            groups[row["group"]][row["index"]].append(row)
    for group in groups.values():
        rewards = [(pieces[0]["reward"] or 0.0) - formulas.penalty(pieces) for pieces in group.values()]
        for reward, pieces in zip(rewards, group.values(), strict=True):
            engine, versions = (
                torch.cat([torch.tensor(row[key])[_mask(row)] for row in pieces])
                for key in ("logprobs", "weight_versions")
            )
            score = formulas.score(reward, rewards)
            found.append({"rows": pieces, "score": score, "engine": engine, "stale": versions < version})
    return found


def _mask(row):
    return torch.tensor(row["loss_mask"], dtype=torch.bool)


def _before_scored(module, row):
    """The module's output at each token that predicts a scored one."""
    ids = torch.tensor([row["prompt_ids"] + row["response_ids"]])
    return module(ids, use_cache=False)[0][0, len(row["prompt_ids"]) - 1 : -1][_mask(row)]


def _scores(model, rows, temperature):
    """The scored tokens' log-probabilities and entropies."""
    logprobs = (torch.cat([_before_scored(model, row) for row in rows]) / temperature).log_softmax(-1)
    targets = torch.cat([torch.tensor(row["response_ids"])[_mask(row)] for row in rows])
    return logprobs.gather(1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(1)


def _values(critic, rows):
    return critic[1](torch.cat([_before_scored(critic[0], row) for row in rows]))[:, 0]


def _set_advantages(trajectories, formulas):
    for each in trajectories:
        rewards = -formulas.kl_reward[0] * KL[formulas.kl_reward[1]](each["old"] - each["ref"])
        if formulas.gamma is None:
            each["advantages"] = rewards + each["score"]
            continue
        rewards[-1:] += each["score"]
        each["advantages"], later, next_value = torch.zeros_like(rewards), 0.0, 0.0
        for t in reversed(range(len(rewards))):
            error = rewards[t] + formulas.gamma * next_value - each["values"][t]
            each["advantages"][t] = later = error + formulas.gamma * formulas.lam * later
            next_value = each["values"][t]
        each["returns"] = each["advantages"] + each["values"]
    everything = torch.cat([each["advantages"] for each in trajectories])
    for each in trajectories:
        if formulas.whiten:
            each["advantages"] = (each["advantages"] - everything.mean()) / (everything.var() + 1e-8).sqrt()
        if formulas.teacher:
            each["advantages"] = each["advantages"] - formulas.teacher[0] * (each["old"] - each["teacher"])


def _policy_losses(each, logprobs, entropy, formulas):
    advantages, log_ratio = each["advantages"], logprobs - each["old"]
    ratio = (log_ratio.sum() / max(1, len(log_ratio)) if formulas.loss == "gspo" else log_ratio).exp()
    clipped = ratio.clamp(formulas.low, formulas.high)
    if callable(formulas.loss):
        losses = formulas.loss(logprobs, each)
    elif formulas.loss == "cispo":
        losses = -clipped.detach() * advantages * logprobs
    else:
        losses = torch.maximum(-ratio * advantages, -clipped * advantages)
        losses = torch.where((advantages < 0) & (ratio > formulas.dual), -min(formulas.dual, 1e9) * advantages, losses)
    losses = losses * formulas.importance((each["old"] - each["engine"]).exp(), each["stale"])
    return losses - formulas.entropy * entropy + formulas.kl_loss[0] * KL[formulas.kl_loss[1]](logprobs - each["ref"])


def _value_losses(each, values, clip):
    clipped = each["values"] + (values - each["values"]).clamp(-clip, clip)
    return torch.maximum((values - each["returns"]) ** 2, (clipped - each["returns"]) ** 2)


def _reduced(losses, lengths, divide_by):
    if divide_by == "token":
        return sum(each.sum() for each in losses) / sum(lengths)
    divisors = lengths if divide_by == "trajectory" else [divide_by] * len(lengths)
    return sum(each.sum() / max(1, divisor) for each, divisor in zip(losses, divisors, strict=True)) / len(losses)
