"""Measure preparation and the loader against TRL's, inspecting against preparing, and streaming at two sizes."""

import argparse
import itertools
import json
import os
import shutil
import statistics
import tempfile
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from benchmarks.corpus import write_chats, write_tenfold
from benchmarks.measure import Run, measure
from benchmarks.subjects import LENGTH

PARTS = ("preparing", "inspecting", "streaming")
SUBJECTS = "benchmarks.subjects"


@dataclass
class Bench:
    folder: Path
    chats: Path
    model: str

    @cached_property
    def tenfold(self) -> Path:
        return write_tenfold(self.chats, self.folder / "tenfold.jsonl")

    def preparing(self) -> None:
        cache, trl_folder = self.folder / "prepared", self.folder / "trl"
        theirs, ours = measure(SUBJECTS, "trl", self.chats, self.model, trl_folder), self._prepare(self.chats, cache)
        manifest = json.loads((self.folder / "export" / "manifest.json").read_text())
        show(
            "Tokens, ours over TRL's",
            manifest["datasets"][self.chats.stem]["tokens"] / 1e6,
            theirs.result / 1e6,
            "million",
        )
        show("Preparing, TRL's time over ours", theirs.seconds, ours.seconds, "s")
        show("Peak memory, ours over TRL's", ours.peak / 1e6, theirs.peak / 1e6, "MB")
        speeds = measure(SUBJECTS, "loaders", self.chats, self.model, cache, trl_folder).result
        show("Loading, our speed over TRL's", speeds["tuning"] / 1e6, speeds["trl"] / 1e6, "million tokens/s")
        large = self._prepare(self.tenfold, self.folder / "large")
        show("Ten times the data, time", large.seconds, ours.seconds, "s")
        show("Ten times the data, private memory", large.private / 1e6, ours.private / 1e6, "MB")
        shutil.rmtree(self.folder / "large")

    def inspecting(self) -> None:
        """Every fortieth chat is the benchmark to keep out. Each figure is the median of runs that take turns."""
        with self.chats.open("rb") as lines, (held := self.folder / "held.jsonl").open("wb") as file:
            file.writelines(itertools.islice(lines, 0, None, 40))
        export = ("prepare", "--output-dir", self.folder / "export")
        runs = {
            "prepare": (export, {}),
            "inspect": (("inspect", "--html", self.folder / "page.html"), {}),
            "deduplicate": (export, {"deduplicate": True}),
            "decontaminate": (export, {"decontaminate": {"data_paths": [str(held)]}}),
        }
        rounds = [{name: self._cold(*run) for name, run in runs.items()} for _ in range(3)]
        seconds = {name: statistics.median(one[name] for one in rounds) for name in runs}
        for name in list(runs)[1:]:
            show(f"Time of {name}, over that of a plain prepare", seconds[name], seconds["prepare"], "s")

    def _cold(self, command: tuple[object, ...], settings: dict[str, object]) -> float:
        with tempfile.TemporaryDirectory(dir=self.folder) as cache:
            processor = {"packing": True, "max_seq_length": LENGTH, "cache_dir": cache, **settings}
            config = Path(cache, "config.json")
            config.write_text(json.dumps({"dataprocessor": processor, "datasets": [{"data_paths": str(self.chats)}]}))
            return measure("tuning", *command, "--data-config", config, "--model", self.model, watch=False).seconds

    def streaming(self) -> None:
        cold, three = self._first_batch([self.tenfold]), self._first_batch(self._thirds())
        print(f"First streamed batch: {cold['seconds']:.1f} s from the start of the process")
        print(f"With three datasets: {three['seconds']:.1f} s, and a state of {three['state_bytes']:,} bytes")
        small, large = (
            measure(SUBJECTS, "whole_stream", path, self.model, self.folder / path.stem)
            for path in (self.chats, self.tenfold)
        )
        show("Streaming ten times the data, peak memory", large.peak / 1e6, small.peak / 1e6, "MB")
        show("Streaming ten times the data, cache", large.result / 1e6, small.result / 1e6, "MB")
        end, start = (self._first_batch([self.tenfold], f"{self.folder}/tenfold-{at}.json") for at in ("end", "start"))
        show("A cold resume after the imports, end over start", end["after_imports"], start["after_imports"], "s")

    def _prepare(self, chats: Path, cache: Path) -> Run:
        data = ["--data-path", chats, "--packing", "--max-seq-length", LENGTH, "--cache-dir", cache]
        return measure("tuning", "prepare", *data, "--model", self.model, "--output-dir", self.folder / "export")

    def _first_batch(self, chats: list[Path], state: str = "") -> dict[str, float]:
        with tempfile.TemporaryDirectory(dir=self.folder) as cache:
            os.sync()  # Writing out the data that was just made is no part of a start.
            return measure(SUBJECTS, "first_batch", self.model, cache, time.time(), state, *chats, watch=False).result

    def _thirds(self) -> list[Path]:
        paths = [self.folder / f"third-{number}.jsonl" for number in range(3)]
        for number, path in enumerate(paths):
            with self.tenfold.open("rb") as lines, path.open("wb") as file:
                file.writelines(itertools.islice(lines, number, None, 3))
        return paths


def show(what: str, above: float, below: float, unit: str) -> None:
    print(f"{what}: {above / below:.2f} ({above:,.1f} / {below:,.1f} {unit})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--chats", type=Path, help="JSON Lines of `messages`. By default 75 MB are made.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="TRL must accept its template.")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        from transformers import AutoTokenizer

        # Saved, so that no measurement waits for the network.
        AutoTokenizer.from_pretrained(flags.model).save_pretrained(model := f"{name}/tokenizer")
        bench = Bench(
            Path(name), flags.chats.absolute() if flags.chats else write_chats(Path(name, "chats.jsonl")), model
        )
        for part in [flags.only] if flags.only else PARTS:
            getattr(bench, part)()


if __name__ == "__main__":
    main()
