import asyncio

from miles.files import commit_file
from miles.rundir import sample_file
from miles.rundir.sample_file import sample_lines, stage_samples
from miles.sample import pack, stored_reply
from tests.support.batches import make_groups, with_draws
from tests.support.depots import running_depot, store


def test_depots_write_the_drivers_own_file_from_stored_replies_arrays_and_lists(tmp_path, monkeypatch):
    monkeypatch.setattr(sample_file, "_BLOCK_SAMPLES", 2)
    groups, path = with_draws(make_groups(1)), tmp_path / "step_1.jsonl"
    groups[1].samples[0].metadata = {"no pickle": lambda: 0}
    groups[2].samples[0].response = 'é\u2028"'
    expected = b"".join(sample_lines(groups))
    list(map(pack, groups[0].samples))

    async def staged():
        async with running_depot() as first, running_depot() as second:
            stored = [store(second, groups[2].samples[0], "a"), store(first, groups[3].samples[1], "b")]
            await stage_samples(path, groups, [first, second])
            assert all(map(stored_reply, stored))

    asyncio.run(staged())
    commit_file(path)
    assert path.read_bytes() == expected
