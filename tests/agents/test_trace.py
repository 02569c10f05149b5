import hashlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from miles.agents.gateway.trace import Trace
from miles.errors import MilesError
from miles.sample import Sample
from tests.support.chat import byte_tokenizer

TOKENS = st.lists(st.integers(3, 5), max_size=4)


def add(trace, context, ids):
    reply = Sample("", prompt_ids=list(context))
    reply.append_sampled(ids, [-1.0] * len(ids), [len(trace.calls)] * len(ids))
    trace.add("openai", "stop", reply)


def trained(samples):
    """Each scored token, with its call and all that comes before it."""
    return sorted(
        (sample.weight_versions[i], sample.prompt_ids + sample.response_ids[: i + 1])
        for sample in samples
        for i, is_scored in enumerate(sample.loss_mask)
        if is_scored
    )


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 5), TOKENS, TOKENS.filter(bool)), min_size=1, max_size=10))
def test_each_sampled_token_is_trained_once_in_its_true_context(calls):
    trace, paths, expected = Trace(), [[1]], []
    for number, (earlier, dropped, added, ids) in enumerate(calls):
        path = paths[earlier % len(paths)]
        context = path[: max(1, len(path) - dropped)] + added
        add(trace, context, ids)
        paths.append(context + ids)
        expected += [(number, context + ids[: i + 1]) for i in range(len(ids))]
    assert trained(trace.samples(Sample(""))) == sorted(expected)


def test_turns_that_extend_each_other_are_one_sample_and_a_rewritten_one_is_a_branch():
    trace = Trace()
    add(trace, [1, 9], [3, 4])
    add(trace, [1, 9, 3, 4, 9], [5])
    add(trace, [1, 9, 34, 9], [6])  # As when 3 and 4 are encoded again as one token.
    add(trace, [1, 9, 34, 9, 6, 9], [7])
    first, second = trace.samples(Sample("", index=5))
    assert (first.prompt_ids, first.response_ids, first.loss_mask) == ([1, 9], [3, 4, 9, 5], [1, 1, 0, 1])
    assert (second.prompt_ids, second.response_ids, second.index) == ([1, 9, 34, 9], [6, 9, 7], 5)
    assert [call.input_ids for call in trace.calls] == [[1, 9], [9], [34, 9], [9]]


def test_a_trace_leaves_memory_only_once_it_is_on_disk(tmp_path):
    trace, tokenizer = Trace(), byte_tokenizer()
    add(trace, tokenizer.encode("Hi"), tokenizer.encode("Ho"))
    (tmp_path / "file").touch()
    with pytest.raises((OSError, MilesError)):
        trace.seal(tmp_path / "file" / "trace.json", tokenizer, {})
    assert trace.calls
    trace.seal(tmp_path / "trace.json", tokenizer, {"ending": "finished"})
    saved = json.loads((tmp_path / "trace.json").read_text())
    assert saved.pop("digest") == hashlib.sha256(json.dumps(saved).encode()).hexdigest()
    assert (saved["calls"][0]["input"], saved["calls"][0]["output"], trace.calls) == ("Hi", "Ho", [])
