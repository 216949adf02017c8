"""Write the quickstart's data: café orders from model-written templates, each with its JSON."""

import json
import random
from pathlib import Path

DRINKS = ["latte", "espresso", "cappuccino", "mocha", "americano", "flat white", "green tea", "chai", "hot chocolate"]
COUNTS = {"one": 1, "two": 2, "three": 3, "four": 4, "five": 5}
OPENINGS = ["Can I get {}?", "I'd like {}.", "{}, please.", "Could you make {}?", "We'll have {}.", "Hi! {}, thanks."]
PLACES = {" to go": True, " to take away": True, " for here": False, " to drink in": False}


def orders(total: int) -> dict[str, str]:
    chance = random.Random(0)
    rows: dict[str, str] = {}
    while len(rows) < total:
        drink, count, place = chance.choice(DRINKS), chance.choice(list(COUNTS)), chance.choice(list(PLACES))
        size = chance.choice(["small", "medium", "large"])
        prompt = chance.choice(OPENINGS).format(f"{count} {size} {drink}{'' if count == 'one' else 's'}{place}")
        order = {"drink": drink, "size": size, "count": COUNTS[count], "to_go": PLACES[place]}
        rows[prompt[0].upper() + prompt[1:]] = json.dumps(order)
    return rows


if __name__ == "__main__":
    lines = [json.dumps({"prompt": prompt, "response": response}) + "\n" for prompt, response in orders(336).items()]
    (Path(__file__).parents[1] / "recipes/data/cafe_orders.jsonl").write_text("".join(lines))
