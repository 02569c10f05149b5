"""Tells an outage from a bad image. Docker and Podman give both the same exit status, so only their words can."""

import re

_NO_SUCH_IMAGE = re.compile(
    r"manifest unknown|name unknown|not found|does not exist|access to the resource is denied|no matching manifest"
    r"|no image found|invalid reference|must be lowercase|did not resolve to an alias",
    re.IGNORECASE,
)
_OUTAGE = re.compile(
    r"dial tcp|pinging container registry|failed to do request|i/o timeout|handshake timeout|deadline exceeded"
    r"|connection (?:refused|reset|timed out)|network is unreachable|temporary failure (?:resolving|in name)"
    r"|could not resolve host|too ?many ?requests|internal server error|bad gateway|service unavailable"
    r"|gateway time-?out|unexpected EOF(?! while)|cannot connect to (?:the docker daemon|podman)|no space left",
    re.IGNORECASE,
)


def is_outage(command: str, said: str) -> bool:
    """A pull is the image's fault only if it is told so. A build or a container can fail in any words."""
    return bool(_OUTAGE.search(said)) or (command == "pull" and not _NO_SUCH_IMAGE.search(said))
