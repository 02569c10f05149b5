"""The tools that Anthropic defines and its clients run. They come with no schema, which only Claude has learned."""

from typing import Any


def _tool(description: str, required: list[str], **properties: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    return description, {"type": "object", "properties": properties, "required": required}


def _text(description: str) -> dict[str, Any]:
    return {"type": "string", "description": description}


def _files(description: str, *commands: str, **more: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    return _tool(
        description,
        ["command"],
        command={"type": "string", "enum": ["view", "create", "str_replace", "insert", *commands]},
        path=_text("The file or folder."),
        view_range={"type": "array", "items": {"type": "integer"}, "description": "view: the first and last line."},
        file_text=_text("create: all of the file's text."),
        old_str=_text("str_replace: text that occurs exactly once."),
        new_str=_text("str_replace: what takes its place."),
        insert_line={"type": "integer", "description": "insert: the line after which to insert, or 0."},
        insert_text=_text("insert: the new text."),
        **more,
    )


_BASH = _tool(
    "Runs a command in a shell that keeps its state between calls.",
    [],
    command=_text("The command."),
    restart={"type": "boolean", "description": "Starts a new shell, in place of a command."},
)
_EDITS = "Views, creates and edits files."
# By type: the description, and the schema of the input.
BUILT_IN = {
    **dict.fromkeys(("bash_20241022", "bash_20250124"), _BASH),
    **dict.fromkeys(("text_editor_20241022", "text_editor_20250124"), _files(_EDITS, "undo_edit")),
    **dict.fromkeys(("text_editor_20250429", "text_editor_20250728"), _files(_EDITS)),
    "memory_20250818": _files(
        "Keeps your notes as files under /memories.",
        "delete",
        "rename",
        old_path=_text("rename: the present path."),
        new_path=_text("rename: the new path."),
    ),
}
