import copy
import pickle

import numpy as np

from miles.routing import Routing
from miles.rundir.sample_file import sample_lines
from miles.sample import Group, Sample

FIRST = Routing(np.array([5, 6, 7]), np.array([[1], [2], [3]]))


def test_rows_end_where_the_tokens_were_cut_or_rewritten():
    assert [len(FIRST.along(tokens)) for tokens in ([5, 6, 7, 8], [5, 6], [5, 9, 7], [])] == [3, 2, 1, 0]


def test_routing_goes_with_a_sample_but_not_into_the_samples_file():
    sample = Sample("")
    sample.routing = FIRST
    for copied in (copy.deepcopy(sample), pickle.loads(pickle.dumps(sample))):
        assert copied.routing.experts.tolist() == [[1], [2], [3]]
    group = Group(0, [sample])
    assert "routing" not in b"".join(sample_lines([group])).decode()
