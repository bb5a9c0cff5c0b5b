"""Generated stories that refer back to their own names and numbers, so that context matters."""

import random

NAMES = ["Mira", "Tomas", "Ines", "Karl", "Noor", "Pavel", "Ruth", "Sam"]
THINGS = ["apples", "nails", "candles", "ropes", "eggs", "maps", "coins", "bells"]
COLOURS = ["red", "green", "old", "small", "heavy", "wet"]
PLACES = ["mill", "harbour", "school", "garden", "market", "bridge"]


def story(rng: random.Random) -> str:
    one, other = rng.sample(NAMES, 2)
    thing, colour, place = rng.choice(THINGS), rng.choice(COLOURS), rng.choice(PLACES)
    count = rng.randint(2, 99)
    later = [
        f"{other} asked {one} where the {thing} came from.",
        f"The {thing} were {colour}, and the {place} was {rng.choice(COLOURS)}.",
        f"Then {one} walked from the {place} to the {rng.choice(PLACES)}.",
        f"{other} counted {count} {thing} and gave them back to {one}.",
        f"Nobody at the {place} had seen {other}.",
    ]
    opening = f"{one} found {count} {colour} {thing} at the {place} and told {other}."
    return " ".join([opening, *rng.sample(later, rng.randint(2, 4))])


def stories(seed: int, count: int) -> str:
    rng = random.Random(seed)
    return "\n".join(story(rng) for _ in range(count))
