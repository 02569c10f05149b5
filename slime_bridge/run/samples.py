"""Between the two kinds of sample."""

import asyncio
import copy
import functools
import itertools
import json
import logging
import math
import numbers
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import miles
from slime_bridge.dialect.helpers import load_tokenizer, metadata_of, set_settings
from slime_bridge.dialect.types import Sample
from slime_bridge.run.calls import Call, CallFailed, CallLog, Images, Sampled, find_by_text, find_sampled
from slime_bridge.run.images import as_pillow, read_images, with_parts, with_placeholders
from slime_bridge.run.route import ROUTE

log = logging.getLogger("miles.slime_bridge")

_ENCODED_AGAIN = (
    "A plug-in's tokens are not the ones that were sampled: it has decoded and encoded them again. "
    "Each turn is trained as it was sampled, and not as the plug-in gave it."
)
_UNEVEN = (
    "A plug-in's list of samples has several rewards or rollout_ids. "
    "It is trained as one trajectory, with the mean of the rewards."
)
_NOT_SAMPLED = (
    "A plug-in has tokens trained that /generate did not sample in that context. They are trained as given, with the "
    "weight version -1. If they come from a tool, give them 0 in loss_mask."
)
_NOT_SHOWN = (
    'A plug-in\'s sample has an image that the model was not shown. Post sample.multimodal_inputs["images"] as '
    "image_data, with the ids that GenerateState.processor makes. To do without, set multimodal_inputs to None and "
    "take the placeholders out of the prompt."
)


@dataclass
class Episode:
    """What one call of a generate function gave. If it was a list, the reward gets it whole."""

    samples: list[Sample]
    is_list: bool = False
    evaluation: bool = False
    scoring: asyncio.Future[str | None] | None = None

    def warn_if_uneven(self) -> None:
        rewards = {repr(sample.reward) for sample in self.samples if sample.reward is not None}
        if len(rewards) > 1 or len({sample.rollout_id for sample in self.samples}) > 1:
            _warn_once(_UNEVEN)


_origins: dict[int, tuple[Sample, Episode]] = {}  # By the id of ours, which has no place for a plug-in's attributes.
_tokenizer = functools.cache(load_tokenizer)  # Not the plug-ins', which is used on their thread.
_warn_once = functools.cache(log.warning)


def origin(args: Any, ours: miles.Sample) -> tuple[Sample, Episode]:
    """The sample that a plug-in made this one from. If there is none, as after a resume, an equal one."""
    if id(ours) not in _origins:
        _remember(ours, theirs := to_theirs(args, ours), Episode([theirs]))
    theirs, episode = _origins[id(ours)]
    if theirs.reward is None and ours.reward is not None:
        theirs.reward = ours.reward_parts | {args.reward_key: ours.reward} if args.reward_key else ours.reward
    return theirs, episode


def origins(args: Any, samples: Iterable[miles.Sample]) -> list[Sample]:
    return list({id(theirs): theirs for theirs, _ in (origin(args, ours) for ours in samples)}.values())


def follow_masks(args: Any, samples: Iterable[miles.Sample]) -> None:
    """A reward, a filter or the post-processing may take tokens out of the loss."""
    for ours in samples:
        theirs, _ = origin(args, ours)
        mask = theirs.loss_mask
        if theirs.remove_sample or (mask is not None and not any(mask)):
            ours.loss_mask = [0] * len(ours.loss_mask)
        elif mask is not None and len(mask) == len(ours.loss_mask):
            ours.loss_mask = [int(bool(a and b)) for a, b in zip(ours.loss_mask, mask, strict=True)]


def to_theirs(args: Any, ours: miles.Sample, evaluation: bool = False) -> Sample:
    size = args.n_samples_per_eval_prompt if evaluation else args.n_samples_per_prompt
    size = set_settings(args, ours.source).get("n_samples_per_eval_prompt", size)
    index = ours.group * size + ours.index
    prompt, label, metadata = copy.deepcopy((_prompt(args, ours), ours.label, metadata_of(args, ours)))
    theirs = Sample(ours.group, index, prompt=prompt, label=label, metadata=metadata, session_id=str(index))
    if ours.images:
        theirs.multimodal_inputs = {"images": list(map(as_pillow, ours.images)), "videos": None}
    if ours.status is not miles.Status.PENDING:
        theirs.tokens, theirs.status = ours.prompt_ids + ours.response_ids, Sample.Status(ours.status.value)
        theirs.response, theirs.response_length = ours.response, len(ours.response_ids)
        theirs.loss_mask, theirs.rollout_log_probs = list(ours.loss_mask), list(ours.logprobs)
        theirs.weight_versions = [str(version) for version in dict.fromkeys(ours.weight_versions) if version >= 0]
    return theirs


def to_ours(args: Any, episode: Episode, prompt: miles.Sample, logs: Sequence[CallLog]) -> list[miles.Sample]:
    """One trajectory. `prompt` is the sample that it began as."""
    made: list[tuple[Sample, list[miles.Sample]]] = []
    for theirs in episode.samples:
        if not isinstance(theirs, Sample):
            raise miles.MilesError(f"A plug-in gave {theirs!r:.80}. Return slime's Sample, or a list of them.")
        try:
            if theirs.status in (Sample.Status.ABORTED, Sample.Status.FAILED):
                raise CallFailed(f"The plug-in gave it the status {theirs.status.value}.")
            if not len(theirs.tokens) and not theirs.response:
                raise CallFailed("The plug-in gave it no tokens.")
            made.append((theirs, _pieces(args, theirs, _blank(args, theirs, prompt), logs, episode.evaluation)))
        except CallFailed as error:
            return [replace(prompt, status=miles.Status.FAILED, error=str(error))]
    found = [piece for _, pieces in made for piece in pieces]
    if prompt.images and not any(piece.images for piece in found) and any(map(_images_of, episode.samples)):
        raise miles.MilesError(_NOT_SHOWN)  # The plug-in was written for text, so no other episode would fare better.
    if any(_lacks_an_image(piece, theirs, prompt) for theirs, pieces in made for piece in pieces):
        return [replace(prompt, status=miles.Status.FAILED, error=_NOT_SHOWN)]
    for theirs, pieces in made:
        for piece in pieces:
            if theirs.reward is not None:
                give_reward(piece, score_of(args, theirs.reward, episode.evaluation))
            _remember(piece, theirs, episode)
    episode.warn_if_uneven()
    return found or [replace(prompt, status=miles.Status.FAILED, error="The plug-in gave no sample.")]


def score_of(args: Any, reward: Any, evaluation: bool = False) -> Any:
    """In the form that a reward of miles has."""
    if not isinstance(reward, dict):
        return reward
    key = (evaluation and args.eval_reward_key) or args.reward_key
    if key not in reward:
        raise miles.MilesError(f"A reward is a dict of {', '.join(map(str, reward))}. Name one with --reward-key.")
    return reward | {"reward": reward[key]}


def give_reward(ours: miles.Sample, score: Any) -> None:
    parts = finite_numbers(score if isinstance(score, dict) else {"reward": score})
    if isinstance(score, dict):
        ours.reward_notes = {str(name): text for name, text in score.items() if isinstance(text, str)}
    if "reward" in parts:
        ours.reward, ours.reward_parts = parts.pop("reward"), parts
    else:
        ours.fail(f"The plug-in gave it the reward {score!r:.80}, which is not a finite number.")


def finite_numbers(values: dict[Any, Any] | None) -> dict[str, float]:
    """Scalar tensors and arrays count too."""
    scalars = {
        name: each
        for name, each in (values or {}).items()
        if isinstance(each, numbers.Real) or getattr(each, "shape", None) == ()
    }
    return {str(name): float(each) for name, each in scalars.items() if math.isfinite(each)}


def _remember(ours: miles.Sample, theirs: Sample, episode: Episode) -> None:
    _origins[id(ours)] = theirs, episode
    weakref.finalize(ours, _origins.pop, id(ours))


def _prompt(args: Any, ours: miles.Sample) -> Any:
    """As slime's data set has it: text under `--apply-chat-template`, and otherwise messages if it has an image."""
    messages = [{"role": "user", "content": ours.prompt}] if isinstance(ours.prompt, str) else ours.prompt
    if not args.apply_chat_template:
        return [with_parts(message, ours.images) for message in messages] if ours.images else ours.prompt
    tokenizer, variables = _tokenizer(args.hf_checkpoint), args.apply_chat_template_kwargs or {}
    text = miles.render_chat(tokenizer, messages, ours.metadata.get("tools"), **variables)
    return with_placeholders(text, ours.images, tokenizer)


def _images_of(theirs: Sample) -> list[Any]:
    images = (theirs.multimodal_inputs or {}).get("images")
    return [] if images is None else list(images) if isinstance(images, list | tuple) else [images]


def _lacks_an_image(piece: miles.Sample, theirs: Sample, prompt: miles.Sample) -> bool:
    """Whether a sampled token follows the place of an image that its call did not have."""
    if len(piece.images) >= max(len(_images_of(theirs)), len(prompt.images)):
        return False
    versions = piece.weight_versions
    last = max((place for place, version in enumerate(versions) if version >= 0), default=0)
    appended = [token for token, version in zip(piece.response_ids[:last], versions, strict=False) if version < 0]
    return ROUTE.image_tokens.spare_pads(piece.prompt_ids + appended, piece.images) > 0


def _blank(args: Any, theirs: Sample, prompt: miles.Sample) -> miles.Sample:
    """All but the tokens. The metadata goes to files and grading processes, so it is made plain."""
    return replace(
        prompt,
        label=theirs.label,
        metadata=json.loads(json.dumps(theirs.metadata or {}, default=str, skipkeys=True)),
        response=theirs.response.removesuffix(_tokenizer(args.hf_checkpoint).eos_token or ""),
        status=miles.Status.TRUNCATED if theirs.status is Sample.Status.TRUNCATED else miles.Status.COMPLETED,
    )


def _pieces(
    args: Any, theirs: Sample, blank: miles.Sample, logs: Sequence[CallLog], evaluation: bool
) -> list[miles.Sample]:
    tokens, length, claimed = list(map(int, theirs.tokens)), theirs.response_length, theirs.rollout_log_probs
    mask = [1] * length if theirs.loss_mask is None else list(map(int, theirs.loss_mask))
    start = len(tokens) - length
    if start < 1 or len(mask) != length:
        raise miles.MilesError(
            f"A plug-in gave a sample with {len(tokens)} tokens, a response_length of {length} and a loss_mask of "
            f"{len(mask)}. tokens holds the prompt and the response, and the mask covers the response."
        )
    mask = [0] * length if theirs.remove_sample else mask
    claimed = claimed if len(claimed or ()) == length else None
    own_images = read_images(_images_of(theirs))
    sampled = find_sampled(tokens, start, claimed, theirs.weight_versions, own_images, logs)
    logprobs = [each.logprob if each else float(claimed[i]) if claimed else 0.0 for i, each in enumerate(sampled)]
    versions = [each.version if each else -1 for each in sampled]
    images = next((each.images for each in reversed(sampled) if each), own_images)
    whole = _piece(blank, Call(tokens[:start], tokens[start:], logprobs, versions, images), mask)
    trained = list(itertools.compress(sampled, mask))
    if evaluation or all(each and each.images == images[: len(each.images)] for each in trained):
        return [whole]
    if calls := _turns(whole, sampled, own_images, logs, _tokenizer(args.hf_checkpoint)):
        _warn_once(_ENCODED_AGAIN)
        return [_piece(blank, call, [1] * len(call.ids)) for call in calls]
    whole.images = list(own_images if len(own_images) > len(images) else images)
    if not claimed and (args.use_tis or args.use_rollout_logprobs):
        raise miles.MilesError(f"{_NOT_SAMPLED} With --use-tis or --use-rollout-logprobs they need rollout_log_probs.")
    _warn_once(_NOT_SAMPLED)
    return [whole]


def _turns(
    whole: miles.Sample, sampled: list[Sampled | None], images: Images, logs: Sequence[CallLog], tokenizer: Any
) -> list[Call] | None:
    """The calls whose text the trained tokens spell."""

    def decode(ids: Sequence[int]) -> str:  # Plug-ins strip white space, and add or drop special tokens.
        return "".join(tokenizer.decode(list(ids), skip_special_tokens=True).split())

    calls, end = [], 0
    for is_trained, run in itertools.groupby(whole.loss_mask):
        start, end = end, end + len(list(run))
        if not is_trained:
            continue
        before, ids = whole.prompt_ids + whole.response_ids[:start], whole.response_ids[start:end]
        if min(versions := whole.weight_versions[start:end]) >= 0 and (last := sampled[end - 1]):
            calls.append(Call(before, ids, whole.logprobs[start:end], versions, last.images))
        elif found := find_by_text(decode(before), decode(ids), images, logs, decode):
            calls += found
        else:
            return None
    return calls


def _piece(blank: miles.Sample, call: Call, mask: list[int]) -> miles.Sample:
    return replace(
        blank,
        prompt_ids=list(call.context),
        images=list(call.images),
        response_ids=list(call.ids),
        logprobs=list(call.logprobs),
        weight_versions=list(call.versions),
        loss_mask=mask,
    )
