"""What the commands that take a config have in common."""

import argparse
import os

from miles.config.reference import help_text


def add_config_arguments(parser: argparse.ArgumentParser, first: str, meaning: str) -> None:
    parser.usage = f"{parser.prog} [{first}] [key=value ...]"
    parser.add_argument("words", nargs="*", metavar=f"{first}, key=value", help=f"{meaning}, then Hydra overrides")
    parser.epilog = help_text()


def split_words(words: list[str]) -> tuple[str | None, list[str]]:
    """The recipe, if the first word is one, and the overrides."""
    if words and (os.path.exists(os.path.expanduser(words[0])) or not ("=" in words[0] or words[0].startswith("~"))):
        return words[0], words[1:]
    return None, words
