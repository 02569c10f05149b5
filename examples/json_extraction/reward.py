import json

WEIGHTS = {"valid": 0.25, "name": 0.25, "city": 0.5}


def reward(sample):
    """A share for JSON that has just the label's fields, and a share for each right value."""
    try:
        found = json.loads(sample.response)
    except ValueError:
        found = None
    found = found if isinstance(found, dict) else {}
    parts = {"valid": found.keys() == sample.label.keys()}
    parts |= {field: found.get(field) == value for field, value in sample.label.items()}
    return {"reward": sum(WEIGHTS[name] * part for name, part in parts.items()), **parts}
