"""An episode in tokens: what the model samples is trained on, and what the tool adds is only read.

The reward reads the model's last turn, so the calculator's own output earns nothing.
"""

import operator
import re

import miles

CALL = re.compile(r"(\d{1,9}) *([-+*]) *(\d{1,9}) *=\s*$")
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
MAX_CALLS = 2


async def episode(sample: miles.Sample, context: miles.RolloutContext) -> miles.Sample:
    for _ in range(MAX_CALLS):
        call = CALL.search(await context.generate(sample, stop=["="]))
        if not call:
            return sample
        result = OPERATIONS[call[2]](int(call[1]), int(call[3]))
        # Only the new text is encoded. Encoding the whole transcript again could change the ids that were sampled.
        sample.append_context(context.tokenizer.encode(f" {result}", add_special_tokens=False))
    await context.generate(sample)
    return sample
