"""A task that SmolLM2 does not know: turning a traveller's request into a line for a booking system."""

import itertools
import json
import random
from pathlib import Path

NAMES = ["Alice", "Bruno", "Chen", "Dara", "Elena", "Farid", "Grace", "Hugo", "Ines", "Jonas", "Kemal", "Lena"]
CITIES = ["Paris", "Oslo", "Lima", "Cairo", "Tokyo", "Madrid", "Vienna", "Dublin", "Boston", "Sydney"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
NUMBERS = ["two", "three", "four", "five", "six"]
REQUESTS = [
    "Please book {seats} seats to {city} on {day} for {name}.",
    "Hello, this is {name}. We need {seats} tickets to {city}, and would like to leave on {day}.",
    "{name} here. {day}, {city}, {seats} people.",
    "Good morning! My name is {name}, and our group of {seats} has a meeting in {city}. Is there a train on {day}?",
]


def conversations(count: int) -> list[list[dict[str, str]]]:
    """No two have the same answer, so any of them can be held out."""
    draw, found = random.Random(0), []
    for name, city, day, seats in draw.sample(list(itertools.product(NAMES, CITIES, DAYS, NUMBERS)), count):
        request = draw.choice(REQUESTS).format(name=name, city=city, day=day, seats=seats)
        answer = f"BOOK to={city} day={day} seats={NUMBERS.index(seats) + 2} name={name}"
        found.append([{"role": "user", "content": request}, {"role": "assistant", "content": answer}])
    return found


def write(path: Path, chats: list[list[dict[str, str]]]) -> Path:
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return path
