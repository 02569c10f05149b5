from pathlib import Path


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(exist_ok=True, parents=True)
    (partial := path.with_name(f".partial-{path.name}.tmp")).write_text(text, "utf-8")
    partial.replace(path)
