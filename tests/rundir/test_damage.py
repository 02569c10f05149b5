"""Reading a checkpoint finds damage, and runs none of its code. The checkpoints are of format 1 unless sealed."""

import json
import os
import pickle

import pytest
import torch

from miles.cli import main
from miles.errors import DamagedCheckpoint
from miles.rundir.state import read_state, seal, write_state
from tests.support.damage import cut, zero
from tests.support.runs import weights_of

TENSORS = "trainer/__0_0.distcp"


@pytest.fixture
def checkpoint(project):
    return project / "runs/first/checkpoints/step_4"


def export(checkpoint):
    return main(["export", str(checkpoint), str(checkpoint.parents[3] / "out")])


def test_a_checkpoint_of_format_1_exports_from_a_folder_that_has_moved(project, checkpoint):
    assert export(checkpoint) == 0
    torch.testing.assert_close(weights_of(project / "out"), weights_of(project / "runs/first/hf"), rtol=0, atol=0)


@pytest.mark.parametrize("damage", [zero, cut, os.unlink])
@pytest.mark.parametrize("file", [TENSORS, "trainer/.metadata", "trainer/common.pt", "state.json"])
def test_a_damaged_file_is_named_and_nothing_is_exported(project, checkpoint, file, damage, capsys):
    damage(checkpoint / file)
    assert export(checkpoint) == 2
    assert f"The checkpoint is damaged: {checkpoint / file}" in capsys.readouterr().err
    assert not list(project.glob("*out"))


def test_one_wrong_bit_in_a_weight_is_found(project, checkpoint):
    data = bytearray((checkpoint / TENSORS).read_bytes())
    data[data.index(weights_of(project / "runs/first/hf")["model.norm.weight"].numpy().tobytes())] ^= 1
    (checkpoint / TENSORS).write_bytes(data)
    assert export(checkpoint) == 2


def test_a_sealed_checkpoint_finds_a_wrong_digit_and_a_lost_file(checkpoint):
    write_state(checkpoint, {"step": 4, "rollout": {"cursor": 9}})
    seal(checkpoint)
    state = (checkpoint / "state.json").read_text()
    (checkpoint / "state.json").write_text(state.replace("9", "8"))
    with pytest.raises(DamagedCheckpoint, match=r"state\.json is not as it was written"):
        read_state(checkpoint)
    (checkpoint / "state.json").write_text(state)
    assert read_state(checkpoint) == json.loads(state)
    (checkpoint / TENSORS).unlink()
    with pytest.raises(DamagedCheckpoint, match="distcp is missing"):
        read_state(checkpoint)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(("file", "save"), [(".metadata", pickle.dump), ("common.pt", torch.save)])
def test_a_pickle_in_a_checkpoint_does_not_run(project, checkpoint, file, save, monkeypatch, capsys):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # As users of Megatron often have it.
    monkeypatch.chdir(project)
    with (checkpoint / "trainer" / file).open("wb") as output:
        save(Touch(project / "ran"), output)
    assert export(checkpoint) == main(["eval", str(checkpoint)]) == 2
    main(["plan", "recipe.yaml", f"run.fork_from={checkpoint}"])
    assert not (project / "ran").exists() and f"trainer/{file} cannot be read" in capsys.readouterr().err


def test_a_runs_only_checkpoint_is_never_set_aside(project, checkpoint, capsys):
    checkpoint.with_name("step_2").rename(project / "elsewhere")
    cut(checkpoint / "state.json")
    metrics = (project / "runs/first/metrics.jsonl").read_text()
    assert main(["train", str(project / "runs/first"), "run.steps=5"]) == 2
    assert "no earlier one" in capsys.readouterr().err
    assert checkpoint.exists() and (project / "runs/first/metrics.jsonl").read_text() == metrics
