"""What is measured, each in a process of its own. Each prints its result as JSON."""

import json
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

LENGTH, BATCH_SIZE = 2048, 8


def trl(chats: str, model: str, folder: str, length: str) -> int:
    """TRL's own preparation. Returns the trained tokens."""
    import pyarrow.compute as pc
    from datasets import load_dataset
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    tokenizer = AutoTokenizer.from_pretrained(model)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    data = {"assistant_only_loss": True, "packing": True, "max_length": int(length), "dataset_num_proc": os.cpu_count()}
    prepared = SFTTrainer(
        LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)),
        SFTConfig(folder, use_cpu=True, bf16=False, **data),
        train_dataset=load_dataset("json", data_files=chats, cache_dir=folder, split="train"),
        processing_class=tokenizer,
    ).train_dataset
    Path(folder, "files.json").write_text(json.dumps([file["filename"] for file in prepared.cache_files]))
    return pc.sum(pc.not_equal(pc.list_flatten(prepared.data["labels"]), -100)).as_py()


def loaders(chats: str, model: str, cache: str, trl_folder: str) -> dict[str, float]:
    """Tokens a second, from a warm cache and from TRL's prepared dataset, through the same collator."""
    from datasets import Dataset, concatenate_datasets
    from torch.utils.data import DataLoader

    data = _open([chats], model, cache)
    files = json.loads(Path(trl_folder, "files.json").read_text())
    prepared = concatenate_datasets([Dataset.from_file(file) for file in files])
    theirs = DataLoader(prepared, BATCH_SIZE, shuffle=True, collate_fn=data.collator)
    return {"tuning": _speed(data.dataloader(BATCH_SIZE)), "trl": _speed(theirs)}


def coordinating(chats: str, model: str, cache: str, export: str) -> dict[str, float]:
    """Do as `tuning prepare` does. Returns the processor seconds from when the tokenizer is loaded."""
    from tuning import DataConfig
    from tuning.cli.loading import opened_without_model

    settings = {"packing": True, "max_seq_length": LENGTH, "cache_dir": cache}
    config = DataConfig(dataprocessor=settings, datasets=[{"data_paths": [chats]}])
    with opened_without_model(config, model, tokenizer=None) as data:
        from tuning.export.write import write_export

        before = _processor_seconds()
        write_export(data.pipeline, Path(export), 1)
        after = _processor_seconds()
    return {name: after[name] - before[name] for name in after}


def _processor_seconds() -> dict[str, float]:
    import psutil

    workers = sum(child.cpu_times().user + child.cpu_times().system for child in psutil.Process().children())
    return {"main": time.process_time(), "all": time.process_time() + workers}


def warm_start(chats: str, model: str, cache: str, started: str) -> dict[str, float]:
    """Take the first batch of prepared data. `started` is when the process was."""
    data = _open([chats], model, cache)
    next(iter(data.dataloader(BATCH_SIZE)))
    return {"seconds": time.time() - float(started)}


def first_batch(model: str, cache: str, started: str, state: str, *chats: str) -> dict[str, float]:
    """Of a stream, from the start or from a saved state. `started` is when the process was."""
    data = _open(chats, model, cache, streaming=True)
    collator = data.collator if state else None  # A resume is timed without the imports, which would hide it.
    imported, loader = time.time(), data.dataloader(BATCH_SIZE, collate_fn=collator)
    if state:
        loader.load_state_dict(json.loads(Path(state).read_text()))
    next(iter(loader))
    now, size = time.time(), len(json.dumps(loader.state_dict()))
    return {"seconds": now - float(started), "after_imports": now - imported, "state_bytes": size}


def whole_stream(chats: str, model: str, cache: str) -> int:
    """Keeps a state near its start and one near its end, beside the cache. Returns the cache's largest size."""
    loader, largest = _open([chats], model, cache, streaming=True).dataloader(BATCH_SIZE), 0
    wanted = {"start": 0.01, "end": 0.95}
    for step, _ in enumerate(loader):
        for name in [name for name, share in wanted.items() if loader.progress >= share]:
            Path(f"{cache}-{name}.json").write_text(json.dumps(loader.state_dict()))
            del wanted[name]
        if step % 100 == 0:
            largest = max(largest, _size(Path(cache)))
    return largest


def _open(paths: Iterable[str], model: str, cache: str, **settings: Any) -> Any:
    from transformers import AutoTokenizer

    from tuning import DataConfig, DataProcessor

    settings |= {"packing": True, "max_seq_length": LENGTH, "cache_dir": cache}
    config = DataConfig(dataprocessor=settings, datasets=[{"data_paths": [path]} for path in paths])
    return DataProcessor(config, AutoTokenizer.from_pretrained(model))


def _speed(loader: Iterable[Any]) -> float:
    start = time.perf_counter()
    return sum(batch["input_ids"].numel() for batch in loader) / (time.perf_counter() - start)


def _size(folder: Path) -> int:
    try:
        return sum(path.stat().st_size for path in folder.rglob("*.arrow"))
    except FileNotFoundError:  # It is being trimmed.
        return 0


if __name__ == "__main__":
    subjects = {
        subject.__name__: subject for subject in (trl, loaders, coordinating, warm_start, first_batch, whole_stream)
    }
    print(json.dumps(subjects[sys.argv[1]](*sys.argv[2:])))
