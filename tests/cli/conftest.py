import json
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from transformers import AutoConfig

from tests.support import numbered, write
from tuning.cli import main


@pytest.fixture
def tuning(monkeypatch, capsys):
    """Runs the command line in this process, which saves its imports. Gives the status, stdout and stderr."""

    def run(*words, **options):
        monkeypatch.setattr(sys, "argv", ["tuning", *map(str, words)])
        with pytest.raises(SystemExit) as exit_:
            main(**options)
        return exit_.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def prepare(tuning, tiny_model):
    def run(*words):
        status, _, errors = tuning("prepare", "--model", tiny_model, "--output-dir", "out", *words)
        assert status == 0, errors
        return pq.read_table("out/train_dataset").to_pylist(), json.loads(Path("out/manifest.json").read_text())

    return run


@pytest.fixture
def steady_model(short_model):
    """Without dropout, whose random stream would differ between topologies."""
    AutoConfig.from_pretrained(short_model, attention_dropout=0).save_pretrained("model")
    for path in Path(short_model).iterdir():
        if path.name != "config.json":
            Path("model", path.name).symlink_to(path)
    return "model"


@pytest.fixture
def mix():
    datasets = [
        {"data_paths": [numbered(f"{name}.jsonl", count, first)], "sampling": weight, "split": {"validation": 5}}
        for name, count, first, weight in [("a", 45, 1000, 2), ("b", 15, 2000, 1)]
    ]
    settings = {"streaming": True, "packing": True, "max_seq_length": 12, "sampling_unit": "tokens"}
    return write("mix.json", json.dumps({"dataprocessor": settings, "datasets": datasets}))
