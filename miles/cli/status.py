"""Show the running pools: their jobs, phases and progress, and who holds each device."""

import argparse

from miles.tracking.console import printable, write


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pool", nargs="?", metavar="POOL", help="a pool's name; by default, all on this machine")


def run(arguments: argparse.Namespace) -> None:
    import asyncio

    from miles.sharing.status import describe_pools

    name = arguments.pool and arguments.pool.removeprefix("pool.name=")
    write(printable(asyncio.run(describe_pools(name))) + "\n")
