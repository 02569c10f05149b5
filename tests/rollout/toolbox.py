"""Tools for the tests."""

import asyncio
import enum
import sys
import threading
from dataclasses import dataclass
from typing import Literal

import miles

meeting, released = threading.Barrier(2), threading.Event()


def weather(city: str, days: int = 1) -> str:
    """Tells the weather.

    Args:
        city (str): Where,
            by name.
        days: How far ahead.
    """
    return f"Sunny for {days + 1}"


async def echo(text: str):
    return text


def broken(how: Literal["raise", "exit", "stop", "fatal"]):
    if how == "exit":
        sys.exit(3)
    raise {"raise": KeyError("sk-secret"), "stop": StopIteration("end"), "fatal": miles.MilesError("It is down.")}[how]


def hangs():
    released.wait(60)


async def sleeps():
    await asyncio.sleep(60)


def meets():
    """Returns only while another call of it runs too."""
    meeting.wait(30)
    return {"met": "é"}


def label(sample: miles.Sample):
    return sample.label


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Point:
    x: float


def draw(points: list[Point], colour: Colour, width: int | None = None):
    """Draws.

    :param colour: Of the line.
    """
    return f"{points[0].x} {colour.name}"


def untyped(a):
    pass


def starred(*words: str):
    pass


def unfit(lock: threading.Thread):
    pass
