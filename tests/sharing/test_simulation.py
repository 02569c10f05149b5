import pytest

from benchmarks.pool_simulated import LONG_TAIL, SHORT_TOOLS, compare


def test_simulated_jobs_finish_sooner_in_a_pool_and_idle_less():
    figures = compare(LONG_TAIL, jobs=2, devices=4)
    assert 1.5 < figures["gain"] <= 2 and figures["idle"] < figures["idle_in_turn"]


@pytest.mark.parametrize("groups", [2, 8])
def test_tools_that_are_quicker_than_a_switch_do_not_make_engines_thrash(groups):
    figures = compare(SHORT_TOOLS, jobs=2, devices=1, groups_per_engine=groups)
    assert figures["switching"] < 0.15 and figures["gain"] > 0.9
