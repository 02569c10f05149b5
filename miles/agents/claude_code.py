"""The preset for Claude Code. Its flags and variables were checked against the version in claude-code.version."""

import sys
from pathlib import Path

from miles.errors import ConfigError

VERSION = Path(__file__).with_name("claude-code.version").read_text().strip()
_MODELS = ["ANTHROPIC_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL"]
_MODELS += [f"ANTHROPIC_DEFAULT_{name}_MODEL" for name in ("FABLE", "OPUS", "SONNET", "HAIKU")]
_DAY_MS = "86400000"


def command(words: list[str], *, is_confined: bool) -> list[str]:
    """`claude` is the install in miles' own environment, never one on PATH that holds a user's settings."""
    program, *arguments = words
    if program.startswith("-"):
        program, arguments = "claude", words
    if program == "claude":
        installed = Path(sys.prefix, "bin", "claude")
        if not installed.exists():
            raise ConfigError(
                "agent.harness=claude-code needs Claude Code in this environment. Install it with: "
                f"npm install --global --prefix {sys.prefix} @anthropic-ai/claude-code@{VERSION}"
            )
        program = str(installed.resolve())
    permissions = ["--permission-mode", "bypassPermissions"] if is_confined else []
    return [program, "--print", "--no-session-persistence", *permissions, *arguments]


def environment(model: str, context: int, max_new_tokens: int) -> dict[str, str]:
    return dict.fromkeys(_MODELS, model) | {
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_DISABLE_EXPERIMENTAL_BETAS": "1",
        "DISABLE_AUTOUPDATER": "1",
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(max_new_tokens),
        "IS_SANDBOX": "1",  # Or it refuses to skip its permission prompts as an image's root.
        # A call waits while the engines sleep. The attempt's own deadline is the one that counts.
        "API_TIMEOUT_MS": _DAY_MS,
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": _DAY_MS,
    }
