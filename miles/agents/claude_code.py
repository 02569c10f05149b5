"""The preset for Claude Code."""

from miles.agents.harness import Harness

_MODELS = ["ANTHROPIC_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL"]
_MODELS += [f"ANTHROPIC_DEFAULT_{name}_MODEL" for name in ("FABLE", "OPUS", "SONNET", "HAIKU")]
_DAY_MS = "86400000"


def _arguments(given: list[str], is_confined: bool) -> list[str]:
    permissions = ["--permission-mode", "bypassPermissions"] if is_confined else []
    return ["--print", "--no-session-persistence", *permissions, *given]


def _environment(model: str, context: int, max_new_tokens: int) -> dict[str, str]:
    return dict.fromkeys(_MODELS, model) | {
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


HARNESS = Harness("claude-code", "@anthropic-ai/claude-code", "claude", "bin/claude", _arguments, _environment)
