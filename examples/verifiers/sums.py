"""A taskset in verifiers' own terms. It knows nothing of miles."""

import itertools
import re

import verifiers.v1 as vf

__all__ = ["Sums"]


class SumData(vf.TaskData):
    total: int


class Sum(vf.Task[SumData]):
    @vf.reward
    async def correct(self, task: SumData, trace: vf.Trace) -> float:
        return float(re.findall(r"\d+", trace.last_reply)[-1:] == [str(task.total)])


class Sums(vf.Taskset[Sum, vf.TasksetConfig]):
    def load(self):
        for a, b in itertools.combinations(range(1, 13), 2):
            yield Sum(SumData(prompt=f"What is {a} + {b}?", total=a + b), self.config.task)
