"""A process that follows metrics.jsonl and passes it to TensorBoard or W&B, so that neither can hold up the driver.

Its argument is an `Order`, as JSON. It ends when `ending` appears, which holds the job's exit status.
"""

import contextlib
import json
import os
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from miles.files import write_text
from miles.tracking.masking import read_masked

_POLL_S = 0.2
_SETTLE_S = 60.0  # wandb 0.32 holds a step in memory for about 20 s, and a kill would lose it.

Metrics = dict[str, float]


@dataclass(frozen=True)
class Order:
    """What a sink's process is to send, and where.

    `first_step` and those after it are new, whatever an earlier job sent under their numbers.
    """

    sink: str
    options: dict[str, Any]
    folder: str
    first_step: int
    ending: str


class TensorBoard:
    """A sink that writes TensorBoard's event files in the run's folder."""

    def __init__(self, folder: Path, first_step: int) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._event, self._writer = event_pb2.Event, EventFileWriter(str(folder / "tensorboard"))
        # Readers drop what they have from this step on.
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._writer.add_event(self._event(wall_time=time.time(), step=first_step, session_log=start))

    def log(self, step: int, metrics: Metrics) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
        self._writer.add_event(self._event(wall_time=time.time(), step=step, summary={"value": values}))
        self._writer.flush()

    def close(self, status: int) -> None:
        self._writer.close()


class WeightsAndBiases:
    """A sink that logs to a W&B run."""

    def __init__(self, folder: Path, first_step: int, project: str, offline: bool, run_id: str) -> None:
        os.environ["WANDB_ERROR_REPORTING"] = "false"  # Read as wandb is imported.
        import wandb

        entity, _, project = project.rpartition("/")
        self._run = wandb.init(
            entity=entity or None,
            project=project,
            id=run_id,
            name=os.environ.get("WANDB_NAME") or folder.name,
            dir=folder,
            config=read_masked(folder / "config.yaml"),
            allow_val_change=True,
            resume="allow",
            mode="offline" if offline else None,
            # These would describe this process and upload the working folder's changes, and the user asked for metrics.
            settings=wandb.Settings(
                console="off",
                save_code=False,
                disable_git=True,
                x_disable_meta=True,
                x_disable_stats=True,
                x_disable_machine_info=True,
                x_save_requirements=False,
            ),
        )
        # W&B's own step cannot go back, so it would drop the steps that a resume does again.
        self._run.define_metric("step", hidden=True)
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: Metrics) -> None:
        self._run.log(metrics | {"step": step})

    def close(self, status: int) -> None:
        self._run.finish(exit_code=status)


_SINKS: dict[str, Callable[..., TensorBoard | WeightsAndBiases]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
}


def _follow(path: Path, ending: Path) -> Iterator[list[dict[str, Any]]]:
    """The records that have been added, each time that there are some."""
    offset = 0
    while True:
        is_last = ending.exists()
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(offset)
            while lines := [line for line in file.readlines(1 << 20) if line.endswith(b"\n")]:
                offset += sum(map(len, lines))
                yield [json.loads(line) for line in lines if line.strip()]
                file.seek(offset)
        if is_last:
            return
        time.sleep(_POLL_S)


def _last_sent(cursor: Path, options: dict[str, Any]) -> int:
    """A sink that is new to the run, or that failed or was killed, catches up."""
    with contextlib.suppress(OSError, ValueError):
        sent = json.loads(cursor.read_bytes())
        if sent["options"] == options:
            return int(sent["step"])
    return -1


def _note_sent(cursor: Path, options: dict[str, Any], step: int) -> None:
    write_text(cursor, json.dumps({"options": options, "step": step}))


def serve(order: Order) -> None:
    folder, ending = Path(order.folder), Path(order.ending)
    cursor = folder / order.sink / "sent.json"
    first = min(order.first_step, _last_sent(cursor, order.options) + 1)
    cursor.parent.mkdir(exist_ok=True)
    _note_sent(cursor, order.options, first - 1)
    sink = _SINKS[order.sink](folder, first, **order.options)
    unsettled: deque[tuple[float, int]] = deque()
    for records in _follow(folder / "metrics.jsonl", ending):
        for record in (record for record in records if record["step"] >= first):
            step = record.pop("step")
            sink.log(step, {name: value for name, value in record.items() if value is not None})
            unsettled.append((time.monotonic() + _SETTLE_S, step))
        settled = None
        while unsettled and unsettled[0][0] < time.monotonic():
            settled = unsettled.popleft()[1]
        if settled is not None:
            _note_sent(cursor, order.options, settled)
    sink.close(int(ending.read_text()))
    if unsettled:
        _note_sent(cursor, order.options, unsettled[-1][1])


if __name__ == "__main__":
    try:
        serve(Order(**json.loads(sys.argv[1])))
    except Exception:
        key = os.environ.get("WANDB_API_KEY", "").strip()
        sys.exit(traceback.format_exc().replace(key, "<WANDB_API_KEY>") if key else traceback.format_exc())
