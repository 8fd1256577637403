"""What a reply consists of, in the order that the model wrote it. Each API translates these."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    """A tool call begins. `index` counts the reply's calls."""

    index: int
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """A piece of a call's JSON. The pieces directly follow the call's start, and any other event ends the call."""

    index: int
    text: str


Event = Text | Reasoning | CallStart | Arguments
