"""An episode in which the environment answers with an image."""

from tests.support.vision import noise


async def look_again(sample, context):
    await context.turn(sample)
    context.add_user_message(sample, ["t9 ", noise(sample.index, 16 + 8 * sample.index, 24), " t10"])
    await context.turn(sample)
    return sample


async def in_tokens(sample, context):
    await context.generate(sample)
    context.append_image(sample, noise(sample.index, 16 + 8 * sample.index, 24))
    sample.append_context([3])
    await context.generate(sample)
    return sample
