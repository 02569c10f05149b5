"""Where a reply thinks."""

THINKING_OPENERS = ("<think>",)


def open_thinking(text: str) -> str:
    return "<think>" if text.rfind("<think>") > text.rfind("</think>") else ""
