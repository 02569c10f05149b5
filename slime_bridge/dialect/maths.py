"""Finds a reply's final answer, and says whether it equals the label."""

import functools
import json
import re
import signal
import subprocess
import sys
import threading
from typing import Any

import miles

_DEADLINE_S = 30
_lock = threading.Lock()


def extract_answer(text: str) -> str | None:
    """What the last `\\boxed{...}` holds."""
    if not (boxes := list(re.finditer(r"\\(?:boxed|fbox)\s*\{", text))):
        return None
    start, depth = boxes[-1].end(), 1
    for brace in re.finditer(r"\\.|[{}]", text[start:]):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[start : start + brace.start()]
    return None


def grade_answer_verl(solution: str, ground_truth: Any) -> bool:
    return is_equivalent(extract_answer(solution), ground_truth)


def compute_score(solution_str: str, ground_truth: Any, strict_box_verify: bool = False) -> dict[str, Any]:
    """DAPO's reward, for the last `Answer:` line, or else the boxed answer. If strict, for a box's very text."""
    if strict_box_verify:
        answer = extract_answer(solution_str[-100:])
        return _verdict(answer == str(ground_truth), answer)
    end = re.sub(r"<\|\w+\|>|</s>", "", solution_str[-300:])
    lines = re.findall(r"(?i)answer\s*:\s*([^\n]+)", end)
    answer = (extract_answer(lines[-1]) or lines[-1].strip(" \t$*").removesuffix(".")) if lines else extract_answer(end)
    return _verdict(is_equivalent(answer, ground_truth), answer or "[INVALID]")


def _verdict(is_right: bool, answer: str | None) -> dict[str, Any]:
    return {"score": 1.0 if is_right else -1.0, "acc": is_right, "pred": answer}


def is_equivalent(answer: str | None, label: Any) -> bool:
    """A check can take for ever. A grading process has `reward.timeout_s`, and a plug-in's thread asks a process."""
    if isinstance(label, list):
        return any(is_equivalent(answer, each) for each in label)
    if label is None:
        raise ValueError("There is no label to compare the answer with. Give --label-key.")
    wanted = extract_answer(str(label)) or str(label)
    if not answer or not wanted.strip() or answer.strip() == wanted.strip():
        return bool(answer and wanted.strip())
    if threading.current_thread() is threading.main_thread():
        return _verify(answer, wanted)
    with _lock:
        if _checker().poll() is not None:
            _checker.cache_clear()
        checker = _checker()
        assert checker.stdin and checker.stdout
        print(json.dumps([answer, wanted]), file=checker.stdin, flush=True)
        if verdict := checker.stdout.readline():
            return bool(json.loads(verdict))
        checker.communicate()
    raise TimeoutError(f"The answer {answer!r:.80} was not compared with {wanted!r:.80} within {_DEADLINE_S} s.")


def _verify(answer: str, wanted: str) -> bool:
    return bool(miles.grade("math", f"\\boxed{{{answer}}}", wanted))


@functools.cache
def _checker() -> subprocess.Popen[str]:
    command = [sys.executable, "-P", __file__]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True)


def _serve() -> None:
    """Ends when its input closes, or at the alarm."""
    _verify("x + x", "2x")
    for line in sys.stdin:
        signal.alarm(_DEADLINE_S)
        print(json.dumps(_verify(*json.loads(line))), flush=True)
        signal.alarm(0)


if __name__ == "__main__":
    _serve()
