"""Draw a small dataset of pictures, with a conversation about each: python examples/draw_sample.py FOLDER"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = ["red", "green", "blue", "orange"]
CORNERS = {"triangle": 3, "square": 4, "hexagon": 6}


def draw_sample(folder: Path, count: int = 24) -> Path:
    """The pictures are wide, since a model that cuts them into square tiles then needs only a few."""
    folder.mkdir(parents=True, exist_ok=True)
    chance, rows = random.Random(0), []
    for number in range(count):
        colour, shape, side = (chance.choice(list(options)) for options in (COLOURS, CORNERS, ["left", "right"]))
        picture = Image.new("RGB", (256, 64), "white")
        centre = chance.randint(30, 90) + 136 * (side == "right")
        ImageDraw.Draw(picture).regular_polygon((centre, 32, 26), CORNERS[shape], fill=colour)
        picture.save(folder / f"{number}.png")
        messages = [
            {"role": "user", "content": "<image>What do you see?"},
            {"role": "assistant", "content": f"One {colour} {shape}, on the {side}."},
        ]
        rows.append({"image": f"{number}.png", "messages": messages})
    (path := folder / "shapes.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


if __name__ == "__main__":
    print(draw_sample(Path(sys.argv[1])))
