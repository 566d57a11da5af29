import logging
import os
import sys

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from tests.support import GPT2, GRANITE, SMOL, write_jsonl
from tuning import DataConfig, DataProcessor
from tuning.handlers import registry


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch, caplog):
    """Each test works in its own folder, with its own cache and its own custom handlers."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TUNING_CACHE", str(tmp_path / ".cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    registry.find_handler("tokenize")
    monkeypatch.setattr(registry, "_HANDLERS", dict(registry._HANDLERS))
    caplog.set_level(logging.INFO, "tuning")


@pytest.fixture(scope="session")
def smol():
    return AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="session")
def granite():
    return AutoTokenizer.from_pretrained(GRANITE)


@pytest.fixture(scope="session")
def gpt2():
    """No chat template, and no pad token."""
    return AutoTokenizer.from_pretrained(GPT2)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory, smol):
    """The folder of a two-layer random model with SmolLM2's tokenizer. Its dropout makes the random stream matter."""
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(smol), attention_dropout=0.1, initializer_range=0.2, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    smol.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def processor(smol):
    """Makes a DataProcessor from datasets, each a path or a dict, and keys of `dataprocessor`."""

    def make(*datasets, tokenizer=smol, **settings):
        entries = [entry if isinstance(entry, dict) else {"data_paths": [entry]} for entry in datasets]
        return DataProcessor(DataConfig.model_validate({"dataprocessor": settings, "datasets": entries}), tokenizer)

    return make


@pytest.fixture
def examples(processor, smol):
    """The examples that `rows` give, in their own order. Keywords are the dataset's keys."""

    def make(rows, tokenizer=smol, settings=None, **keys):
        dataset = {"data_paths": [write_jsonl("rows.jsonl", rows)], **keys}
        return list(processor(dataset, tokenizer=tokenizer, shuffle=False, **(settings or {})).dataset("train"))

    return make
