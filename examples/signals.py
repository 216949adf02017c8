"""Draws the pictures of `recipe=images_smolvlm`: a colour stands for a direction, and a shape for a distance.

python examples/signals.py FOLDER              # PNG files, and rows.jsonl that names them
python examples/signals.py FOLDER --inline     # rows.jsonl alone, with the pictures as data URLs
"""

import argparse
import base64
import io
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

DIRECTIONS = {"red": "north", "green": "east", "blue": "south", "orange": "west"}
DISTANCES = {"circle": 10, "triangle": 20, "square": 30}
QUESTION = "What does this signal say?"


def draw(chance: random.Random, size: tuple[int, int] = (96, 96)) -> tuple[Image.Image, str]:
    """A picture and its meaning."""
    colour, shape = chance.choice(list(DIRECTIONS)), chance.choice(list(DISTANCES))
    picture = Image.new("RGB", size, (chance.randint(200, 255),) * 3)
    radius = chance.randint(min(size) // 5, min(size) // 3)
    x, y = (chance.randint(radius, side - radius) for side in size)
    if shape == "circle":
        ImageDraw.Draw(picture).circle((x, y), radius, fill=colour)
    else:
        ImageDraw.Draw(picture).regular_polygon((x, y, radius), 3 if shape == "triangle" else 4, fill=colour)
    return picture, f"The {colour} {shape} says: go {DIRECTIONS[colour]} for {DISTANCES[shape]} miles."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=184)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--inline", action="store_true")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    chance, lines = random.Random(options.seed), []
    for number in range(options.rows):
        picture, meaning = draw(chance)
        picture.quantize(2).save(content := io.BytesIO(), "PNG")
        if options.inline:
            image = f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"
        else:
            (options.folder / (image := f"{number}.png")).write_bytes(content.getvalue())
        lines.append(json.dumps({"prompt": QUESTION, "response": meaning, "image": image}) + "\n")
    (options.folder / "rows.jsonl").write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()
