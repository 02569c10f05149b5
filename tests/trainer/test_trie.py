import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from miles.trainer.trie import build_trie, distribute

SEQUENCES = st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=9), max_size=12)
quick = settings(derandomize=True, deadline=None, max_examples=100)


def arrays(sequences):
    return [np.array(sequence, np.int32) for sequence in sequences]


def groups(count, prompt, replies, length):
    return arrays([g] * prompt + [r] * length for g in range(count) for r in range(replies))


def sizes(sequences, *args):
    ranks = distribute(sequences, True, *args)
    return [[len(build_trie([sequences[i] for i in members], True)[0]) for members in bins] for bins in ranks]


@quick
@given(SEQUENCES, st.booleans())
def test_each_node_sees_exactly_its_own_prefix(sequences, share):
    trie, paths = build_trie(arrays(sequences), share)
    prefixes = [tuple(sequence[: n + 1]) for sequence in sequences for n in range(len(sequence))]
    assert len(trie) == len(set(prefixes) if share else prefixes)
    trie = trie.padded(4)
    for sequence, path in zip(sequences, paths, strict=True):
        for position, node in enumerate(path):
            seen = [j for j in range(len(trie)) if j <= node < trie.ends[j]]
            assert trie.tokens[seen].tolist() == sequence[: position + 1]
            assert trie.positions[node] == position


@quick
@given(SEQUENCES, st.integers(1, 20), st.integers(1, 3), st.integers(1, 2))
def test_each_sequence_is_placed_once_and_only_a_single_path_exceeds_the_budget(sequences, budget, ranks, stages):
    sequences = arrays(sequences)
    placed = distribute(sequences, True, budget, ranks, stages)
    assert len(placed) == ranks and len({len(bins) for bins in placed}) == 1 and placed[0]
    assert sorted(i for bins in placed for members in bins for i in members) == list(range(len(sequences)))
    for members in (members for bins in placed for members in bins):
        trie, _ = build_trie([sequences[i] for i in members], True)
        assert len(trie) <= budget or (trie.ends == len(trie)).all()


def test_groups_that_fit_are_not_cut():
    assert sizes(groups(3, 400, 8, 24), 1000, 1, 1) == [[592, 592, 592]]


def test_a_group_over_the_budget_repeats_only_its_prompt():
    assert sizes(groups(1, 100, 8, 50), 300, 1, 1) == [[300, 300]]


def test_ranks_get_equal_shares_even_of_one_group():
    assert sizes(groups(1, 40, 8, 100), 10_000, 2, 1) == [[440], [440]]
    assert sizes(groups(8, 40, 4, 10), 10_000, 4, 1) == [[160]] * 4


def test_a_pipeline_gets_a_micro_batch_for_each_stage():
    assert sizes(groups(4, 40, 4, 10), 10_000, 1, 2) == [[160, 160]]


def slowest_and_mean(sequences, key_cost, seen_as):
    """A step's cost if all ranks wait for each micro-batch, and if none ever waited."""
    ranks = distribute(sequences, True, 16384, 8, 1, key_cost)
    tries = [[build_trie([sequences[i] for i in members], True)[0] for members in bins] for bins in ranks]
    costs = np.array([[len(trie) + seen_as * trie.positions.sum() for trie in own] for own in tries])
    return costs.max(0).sum(), costs.mean(0).sum()


def test_micro_batches_that_run_together_cost_alike():
    rng, key_cost = np.random.default_rng(0), 1 / 7700  # Qwen3-30B-A3B's.
    lengths = np.minimum(8192, rng.lognormal(8, 0.7, (32, 8))).astype(int)
    sequences = arrays([g] * 200 + [r] * length for g, group in enumerate(lengths) for r, length in enumerate(group))
    slowest, mean = slowest_and_mean(sequences, key_cost, key_cost)
    assert slowest < 1.15 * mean and slowest < slowest_and_mean(sequences, 0, key_cost)[0]


def test_a_long_path_weighs_more_than_its_tokens():
    sequences = arrays([[0] * 800, *([n] * 100 for n in range(1, 17))])
    assert sizes(sequences, 10_000, 2, 1) == [[1200], [1200]]
    assert sizes(sequences, 10_000, 2, 1, 0.01) == [[800], [1600]]
