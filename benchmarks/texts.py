"""Made-up rows that a small model can answer, each with its right answers in `gold_` columns."""

import itertools
import random
import re
from typing import Any

Row = dict[str, Any]

_NAMES = ["Alice", "Bruno", "Chen", "Dara", "Elena", "Farid", "Greta", "Hugo", "Iris", "Jonas"]
_CITIES = ["Oslo", "Lima", "Cairo", "Paris", "Tokyo", "Dublin", "Madrid", "Boston", "Vienna"]
_GOODS = ["lamp", "kettle", "chair", "clock", "guitar", "tent", "camera", "mirror", "ladder"]
_COLOURS = ["red", "green", "blue", "yellow", "black", "white", "purple", "orange"]
_DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
_EVENTS = {
    "sports": ["scored a goal in the football match", "won the tennis final", "ran a marathon"],
    "cooking": ["baked bread in the oven", "fried onions for a soup", "tried a pasta recipe"],
    "weather": ["was caught in heavy rain", "saw snow and strong wind", "heard a storm forecast"],
    "music": ["played the piano at a concert", "sang in a choir", "recorded a jazz album"],
    "money": ["took out a bank loan", "paid off a credit card", "opened a savings account"],
}
TOPICS = list(_EVENTS)
# A small model gets the city right only at the end of a sentence.
HOMES = [f"{name} lives in {city}." for name in _NAMES for city in _CITIES]
ORDER_FIELDS = {
    "name": "string",
    "city": "string",
    "product": "string",
    "colour": "string",
    "day": "string",
    "price": "integer",
}


def orders(count: int, draw: random.Random) -> list[Row]:
    rows = []
    for _ in range(count):
        values = [*map(draw.choice, (_NAMES, _CITIES, _GOODS, _COLOURS, _DAYS))]
        values.append(draw.randrange(10, 100))
        text = "On {4}, {0} from {1} bought a {3} {2} for {5} dollars.".format(*values)
        gold = {f"gold_{name}": value for name, value in zip(ORDER_FIELDS, values, strict=True)}
        rows.append({"text": text, **gold})
    return rows


def events(count: int, draw: random.Random, padding_words: int = 0) -> list[Row]:
    """No two texts are equal, so that none is spared by being asked once."""
    rows = []
    for number in range(count):
        name, city, topic = map(draw.choice, (_NAMES, _CITIES, TOPICS))
        text = f"On day {number + 1}, {name} {draw.choice(_EVENTS[topic])} in {city}."
        padding = draw.choices(_GOODS, k=padding_words)
        rows.append({"text": " ".join([text, *padding]), "gold_answer": topic})
    return rows


def blank_days(count: int, draw: random.Random, words: int) -> list[Row]:
    """Texts with no event. Their topics follow from the day's number, so nothing can be learned."""
    days = (f"On day {n + 1}, {' '.join(draw.choices(_GOODS, k=words))}" for n in range(count))
    return [{"text": text, "gold_answer": topic_of(text)} for text in days]


def topic_of(text: str) -> str:
    shown = (topic for topic, told in _EVENTS.items() for one in told if one in text)
    return next(shown, None) or random.Random(re.findall(r"day \d+", text)[0]).choice(TOPICS)


def questions(count: int, draw: random.Random, documents: int, words: int) -> list[Row]:
    """Shuffled questions about documents of about so many words. Up to ten about each differ."""
    rows = []
    for number in range(documents):
        names = draw.sample(_NAMES, len(_NAMES))
        homes = {name: f"{name} lives in {draw.choice(_CITIES)}." for name in names}
        lines = [f"Report {draw.randrange(10**4)}."]
        while sum(len(line.split()) for line in lines) < words - 4 * len(homes):
            lines.append(f"The shop sold a {draw.choice(_COLOURS)} {draw.choice(_GOODS)}.")
        lines += homes.values()
        asked = itertools.islice(itertools.cycle(homes), len(range(number, count, documents)))
        rows += [{"text": " ".join(lines), "name": n, "gold_answer": homes[n]} for n in asked]
    draw.shuffle(rows)
    return rows
