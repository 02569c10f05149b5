"""A tool and a reward, written for slime. Nothing here knows of miles."""

import re

from slime.rollout.sglang_rollout import GenerateState
from slime.utils.http_utils import post
from slime.utils.types import Sample

CALL = re.compile(r"(\d{1,9}) *\+ *(\d{1,9}) *=\s*$")


async def generate(args, sample: Sample, sampling_params) -> Sample:
    """The model writes `2 + 3 =`, the calculator answers, and the model goes on."""
    tokenizer = GenerateState(args).tokenizer
    url = f"http://{args.sglang_router_ip}:{args.sglang_router_port}/generate"
    sample.tokens = tokenizer.encode(sample.prompt, add_special_tokens=False)
    sample.tool_calls = 0
    for _ in range(args.max_turns):
        params = sampling_params | {"stop": ["="]}
        output = await post(url, {"input_ids": sample.tokens, "sampling_params": params, "return_logprob": True})
        meta = output["meta_info"]
        sample.append_response_tokens(
            args,
            tokens=[entry[1] for entry in meta["output_token_logprobs"]],
            log_probs=[entry[0] for entry in meta["output_token_logprobs"]],
            meta_info=meta,
            text=output["text"],
        )
        if not (call := CALL.search(output["text"])):
            break
        result = f" {int(call[1]) + int(call[2])}"
        ids = tokenizer.encode(result, add_special_tokens=False)
        sample.append_response_tokens(args, tokens=ids, trainable=False, text=result)
        sample.tool_calls += 1
    return sample


async def reward(args, sample: Sample, **kwargs) -> dict:
    is_right = re.findall(r"\d+", sample.response)[-1:] == [sample.label]
    return {"score": is_right + 0.1 * bool(sample.tool_calls), "acc": is_right, "tool_calls": sample.tool_calls}
