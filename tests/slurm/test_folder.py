import subprocess
import sys

import pytest

from miles.errors import ConfigError, MilesError
from miles.launch.slurm.folder import check_progress, open_slurm_folder
from miles.rundir.directory import RunDirectory


def count_starts(folder, saves, job="7", is_warned=True):
    """`saves` are the starts that write a checkpoint. A job that is not warned dies without its last check."""
    directory = RunDirectory(folder)
    open_slurm_folder(directory)
    for start in range(20):
        try:
            check_progress(directory, job, start)
        except MilesError:
            return start
        if start in saves:
            directory.checkpoint(start + 1).mkdir(parents=True)
        try:
            if is_warned:
                check_progress(directory, job, start + 1)
        except MilesError:
            return start + 1


@pytest.mark.parametrize("is_warned", [True, False])
@pytest.mark.parametrize(("saves", "starts"), [([], 4), ([0], 4), ([3], 7), ([2, 5, 8], 12), (range(20), None)])
def test_three_requeues_in_a_row_without_a_checkpoint_end_the_job(tmp_path, saves, starts, is_warned):
    assert count_starts(tmp_path, saves, is_warned=is_warned) == starts


def test_a_new_job_counts_afresh(tmp_path):
    count_starts(tmp_path, [2])
    assert count_starts(tmp_path, [], job="8") == 4


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(ConfigError, match="something other than a run"):
        open_slurm_folder(RunDirectory(tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_a_task_has_one_thread_until_it_holds_slurms_signals():
    """Another thread, such as one of NumPy's, would take the signal and end the task."""
    code = "import os, sys, miles.cli.submit; print(len(os.listdir('/proc/self/task')), 'numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["1", "False"]
