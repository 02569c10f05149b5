import json


def reward(sample):
    """Reads what bridge.py printed. A reward of None leaves the sample out."""
    attempt = sample.metadata.get("agent", {})
    try:
        result = json.loads(sample.response) if attempt.get("exit_status") == 0 else None
    except ValueError:
        result = None
    if result is None and attempt.get("ending") in ("context_overflow", "max_turns"):  # The model's own doing.
        return 0.0
    return result or {"reward": None, "error": f"The episode failed. See stderr in {attempt['trace']}."}
