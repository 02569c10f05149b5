"""What a plan allows, but would mislead if it went unsaid."""

from collections.abc import Iterator

import numpy as np

from miles.plan.inputs import Prompts


def prompt_cautions(prompts: Prompts) -> Iterator[str]:
    sets = {"data.path": prompts.training} | {f"eval.path ({each.name})": each.prompts for each in prompts.evaluation}
    for key, found in sets.items():
        if found and found.dropped:
            yield f"{key}: {found.dropped} prompts are too long, and are left out. See data.max_prompt_tokens."
    for each in prompts.evaluation:
        if each.settings.temperature == 0 and (count := each.settings.samples_per_prompt) > 1:
            yield f'"{each.name}" is evaluated greedily, so its {count} samples are alike. Set eval.temperature=null.'
        if (
            prompts.training
            and each.settings.path
            and (count := int(np.isin(each.prompts.questions, prompts.training.questions).sum()))
        ):
            yield (
                f'{count:,} of the {len(each.prompts):,} prompts of the evaluation set "{each.name}" are also in the '
                "training data, so its score is not a held-out one. Remove them from one side, or use eval.holdout."
            )
