"""The preset for Codex."""

from miles.agents.harness import Harness

# npm's `codex` is a script that starts this build, which needs neither Node.js nor a C library.
_BUILD = "lib/node_modules/@openai/codex/node_modules/@openai/codex-linux-x64/vendor/x86_64-unknown-linux-musl"
# No variable sets these in Codex, and the gateway's address is known only inside the sandbox.
_LAUNCH = (
    'exec "$0" exec -m "$MILES_MODEL" -c "model_context_window=$MILES_CONTEXT" '
    '-c "model_providers.miles.base_url=$OPENAI_BASE_URL" "$@"'
)
_SETTINGS = {
    "model_provider": "miles",
    "model_providers.miles.name": "miles",
    "model_providers.miles.env_key": "OPENAI_API_KEY",
    # A call waits while the engines sleep. The attempt's own deadline is the one that counts.
    "model_providers.miles.stream_idle_timeout_ms": "86400000",
    "model_providers.miles.stream_max_retries": "0",  # Or it samples again after each reply that ran out of tokens.
    # What would call its maker.
    "analytics.enabled": "false",
    "feedback.enabled": "false",
    "otel.metrics_exporter": "none",
    "check_for_update_on_startup": "false",
    "features.plugins": "false",
    "features.apps": "false",
    # What the gateway refuses.
    "web_search": "disabled",
    "features.view_image": "false",
}


def _arguments(given: list[str], is_confined: bool) -> list[str]:
    settings = [word for name, value in _SETTINGS.items() for word in ("-c", f"{name}={value}")]
    permissions = ["--dangerously-bypass-approvals-and-sandbox"] if is_confined else []
    own = given[1:] if given[:1] == ["exec"] else given
    return [
        *settings,
        *(flag for flag in ("--skip-git-repo-check", "--ephemeral", *permissions) if flag not in own),
        *own,
    ]


def _environment(model: str, context: int, _: int) -> dict[str, str]:
    return {"MILES_MODEL": model, "MILES_CONTEXT": str(context)}


HARNESS = Harness(
    "codex",
    "@openai/codex",
    "codex",
    f"{_BUILD}/bin/codex",
    _arguments,
    _environment,
    launcher=("sh", "-c", _LAUNCH),
    helpers=(f"{_BUILD}/codex-package.json", f"{_BUILD}/codex-path", f"{_BUILD}/codex-resources"),
)
