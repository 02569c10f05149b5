"""Downloads a model's files from the Hugging Face hub, and says why when it cannot."""

import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from miles.errors import ConfigError

log = logging.getLogger(__name__)

# The commits that our own recipes, examples and figures were made with. A pin goes with its model's name alone.
PINS = {"HuggingFaceTB/SmolLM2-135M-Instruct": "12fd25f77366fa6b3b4b768ec3050bf629380bac"}
_PAUSES_S = (5, 15, 40, 80, 160)  # Five minutes in all, which is the window of the hub's limits.


def default_revision(name: str) -> str | None:
    """The hub's names ignore case."""
    return next((commit for pinned, commit in PINS.items() if pinned.casefold() == name.casefold()), None)


def download(name: str, revision: str | None, patterns: list[str], *, quiet: bool) -> Path:
    """The folder of the model's commit in the cache, with the files that match `patterns`."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # The hub's client reads it on import.
    import httpx

    revision, pauses = revision or default_revision(name), list(_PAUSES_S)
    while True:
        try:
            return _snapshot(name, revision, patterns, quiet)
        except (OSError, ValueError, httpx.HTTPError) as error:
            if not (_has_status(error, 429) and pauses):
                raise ConfigError(_explanation(name, revision, error)) from None
        log.warning("The hub is limiting this address's requests. Trying %s again in %d s.", name, pauses[0])
        time.sleep(pauses.pop(0))


def _snapshot(name: str, revision: str | None, patterns: list[str], quiet: bool) -> Path:
    import httpx
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import OfflineModeIsEnabled
    from huggingface_hub.utils import tqdm

    class Silent(tqdm):
        """A progress bar that shows nothing."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

    options: dict[str, Any] = {"revision": revision, "allow_patterns": patterns}
    try:
        return Path(snapshot_download(name, tqdm_class=Silent if quiet else None, **options))
    except (OfflineModeIsEnabled, httpx.ConnectError, httpx.TimeoutException) as error:
        try:  # huggingface_hub 1.33 falls back on its cache for a branch, but not for a commit.
            return Path(snapshot_download(name, local_files_only=True, **options))
        except OSError:
            raise error from None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _has_status(error: Exception, status: int) -> bool:
    """The client reports most refusals as a file that its cache lacks."""
    return any(getattr(getattr(each, "response", None), "status_code", None) == status for each in _causes(error))


def _explanation(name: str, revision: str | None, error: Exception) -> str:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    if isinstance(error, GatedRepoError):
        return f"model.path={name} is gated. Accept its terms on its page on the hub, and set HF_TOKEN to your token."
    if isinstance(error, RepositoryNotFoundError):
        return f"model.path={name} is neither a folder nor on the hub. Check the name. If it is private, set HF_TOKEN."
    if _has_status(error, 404):  # A mirror of the hub gives no more than that.
        return (
            f"model.path={name} has no revision {revision or 'main'} on the hub. "
            "Check the name, and set model.revision to one of its branches, tags or commits."
        )
    if _has_status(error, 429):
        return (
            f"model.path={name}: the hub's rate limit still holds after {sum(_PAUSES_S)} s. "
            "Set HF_TOKEN, which has a limit of its own, or try again later."
        )
    cause = str(error).strip().partition("\n")[0]
    return f"model.path={name} is not a folder, and the hub did not give it ({cause}). Check the name and the network."
