"""Chats to measure on."""

import json
import random
import sysconfig
from collections.abc import Iterator
from pathlib import Path

SIZE = 75_000_000


def write_chats(path: Path) -> Path:
    """From the paragraphs of the installed Python files: code and prose, none of it twice."""
    rng, paragraphs, size = random.Random(0), _paragraphs(), 0
    with path.open("w", encoding="utf-8") as file:
        while size < SIZE:
            messages = []
            for _ in range(rng.randint(1, 3)):
                request, *reply = (next(paragraphs) for _ in range(rng.randint(2, 4)))
                messages += [{"role": "user", "content": request}, {"role": "assistant", "content": "\n\n".join(reply)}]
            size += file.write(json.dumps({"messages": messages}) + "\n")
    return path


def _paragraphs() -> Iterator[str]:
    seen = set()
    for path in sorted(Path(sysconfig.get_path("purelib")).rglob("*.py")):
        for paragraph in path.read_text("utf-8", "replace").split("\n\n"):
            text = "\n".join(line.strip() for line in paragraph.strip().splitlines())
            if 40 < len(text) < 1000 and text not in seen:
                seen.add(text)
                yield text


def write_tenfold(chats: Path, path: Path) -> Path:
    """Each copy of a chat starts differently, so that the cache knows none of them."""
    with path.open("w", encoding="utf-8") as file:
        for copy in range(10):
            with chats.open(encoding="utf-8") as lines:
                file.writelines(line.replace('"content": "', f'"content": "{copy}. ', 1) for line in lines)
    return path
