"""`extends`, `--set`, variables in paths, and the keys of `training` that decide the data."""

from pathlib import Path

import pytest

from tests.support import write
from tuning import DataConfig, TuningError

BASE = """\
x-usual: &usual {split: {train: 0.9, validation: 0.1}}
model: base-model
datapreprocessor: {packing: true, max_seq_length: 64, chat_template_kwargs: {a: 1, b: 2}}
training: {learning_rate: 1e-4, lora_target_modules: [q, k], output_dir: data}
datasets:
  - {data_paths: data/maths.v2.jsonl, sampling: 1, <<: *usual}
  - {name: web, data_paths: [web.jsonl], sampling: 2, data_handlers: [{name: h, arguments: {n: 1}}]}
"""


@pytest.fixture
def load():
    write("shared/base.yaml", BASE)
    write("shared/data/maths.v2.jsonl", "")
    return lambda text="", *overrides: DataConfig.from_file(
        write("runs/run.yaml", f"extends: ../shared/base.yaml\n{text}"), overrides
    )


def test_mappings_merge_datasets_merge_by_name_and_paths_start_from_their_own_file(load):
    write("runs/new.jsonl", ""), write("runs/data/maths.v2.jsonl", "")
    config = load("""
dataprocessor: {max_seq_length: null, chat_template_kwargs: {b: 3}}
training: {lora_target_modules: [v], save_strategy: no, run-name: 007}
datasets:
  - {data_paths: new.jsonl, sampling: 4}
  - {name: maths.v2, split: {seed: 7}}
""")
    maths, web, new = config.datasets
    assert [(one.name, one.sampling) for one in config.datasets] == [("maths.v2", 1), ("web", 2), ("new", 4)]
    assert (maths.split.validation, maths.split.seed) == (0.1, 7)
    assert [Path(one.data_paths[0]).resolve() for one in (maths, new)] == [
        Path("shared/data/maths.v2.jsonl").resolve(),
        Path("runs/new.jsonl").resolve(),
    ]
    assert web.data_paths == ["web.jsonl"]
    settings = config.dataprocessor
    assert (settings.packing, settings.max_seq_length, settings.chat_template_kwargs) == (True, None, {"a": 1, "b": 3})
    assert config.training == {
        "learning_rate": 1e-4,
        "lora_target_modules": ["v"],
        "output_dir": "data",
        "save_strategy": "no",
        "run_name": "007",
    }


def test_a_later_base_wins_and_an_empty_section_wipes_nothing(load):
    write("shared/other.yaml", "model: other\ndataprocessor:\n  # packing: false\n")
    config = DataConfig.from_file(write("run.yaml", "extends: [shared/base.yaml, shared/other.yaml]"))
    assert (config.model, config.dataprocessor.packing) == ("other", True)


@pytest.mark.parametrize(
    ("base", "own", "message"),
    [
        (BASE.replace("64", "1"), "", r"base.yaml, line 3, datapreprocessor.max_seq_length: .*greater"),
        (
            BASE.replace("sampling: 2", "sampling: -2"),
            "datasets: {name: web}",
            r"base.yaml, line 7, datasets\[1\].samp",
        ),
        (BASE, "datasets:\n- name: web\n  smpling: 1", r"run.yaml, line 4, datasets\[0\].smpling: .*mean 'sampling'"),
        (BASE, "datasets: [{name: wbe, sampling: 1}]", r"run.yaml, line 2, datasets\[0\].data_paths: this key is req"),
        (BASE, "datasets: [{name: web}, {name: web, data_paths: a}]", "two datasets are called 'web'"),
        (BASE, "training: {max_length: 1}", r"run.yaml, line 2, training.max_length: .*greater"),
        (BASE, "training: {packing: true}\ndataprocessor: {packing: false}", "line 2, training.packing: .* given too"),
        (BASE, "extend: a", "Did you mean 'extends'"),
        ("extends: ../runs/run.yaml", "", r"extend each other: runs/run.yaml > .*base.yaml > .*run.yaml"),
        ("extends: gone.yaml", "", r"base.yaml, line 1, extends: can't read .*gone.yaml"),
        ("extends: {a: b}", "", "expected the path of a config"),
        ("", "", "base.yaml holds no keys"),
    ],
)
def test_a_mistake_is_given_the_file_and_line_where_it_was_written(load, base, own, message):
    write("shared/base.yaml", base)
    with pytest.raises(TuningError, match=message):
        load(own)


def test_files_that_each_extend_the_next_twice_are_refused_quickly():
    for number in range(40):
        write(f"{number}.yaml", f"extends: [{number + 1}.yaml, {number + 1}.yaml]")
    write("40.yaml", "model: a")
    with pytest.raises(TuningError, match="at most 100 files"):
        DataConfig.from_file("0.yaml")


def test_set_overrides_any_key(load):
    config = load(
        "",
        "datasets.maths.v2.sampling=3",
        "datasets.maths.v2.data_paths=other.jsonl",
        "datasets.maths.v2.split={validation: 5}",
        "datasets.web.data_handlers.0.arguments.n=2e-1",
        "datasets.web.columns.text=007",
        "datasets.web.response_template=### Answer: # now",
        "datasets.web.system_prompt=[INST] a=b",
        "datasets.web.filter=n > 1",
        "dataprocessor.packing=false",
        "training.max-length=32",
        "training.learning_rate=null",
        "training.save_strategy=no",
        "model=mine",
    )
    maths, web = config.datasets
    assert (maths.name, maths.sampling, maths.data_paths) == ("maths.v2", 3, ["other.jsonl"])
    assert (maths.split.train, maths.split.validation) == (None, 5)
    assert web.data_handlers[0].arguments == {"n": 0.2}
    assert (web.columns.text, web.response_template, web.system_prompt) == ("007", "### Answer: # now", "[INST] a=b")
    assert (config.dataprocessor.packing, config.dataprocessor.max_seq_length, config.model) == (False, 32, "mine")
    assert (config.training["learning_rate"], config.training["save_strategy"]) == (None, "no")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("datasets.wbe.sampling=1", "--set datasets.wbe.sampling: unknown dataset 'wbe'. Did you mean 'web'"),
        ("datasets.web.sampling=-1", "--set datasets.web.sampling: .*greater"),
        ("dataprocessor.pakcing=true", "--set dataprocessor.pakcing: .*mean 'packing'"),
        ("datasets.web.data_handlers.1.name=a", "numbered 0 to 0"),
        ("dataprocessor.packing", "--set takes KEY=VALUE"),
    ],
)
def test_a_mistake_in_set_names_that_flag(load, override, message):
    with pytest.raises(TuningError, match=message):
        load("", override)


def test_a_default_name_holds_no_secret_of_a_url():
    assert DataConfig.from_path("https://me:PW@example.org/a.jsonl?sig=X").datasets[0].name == "a"


def test_only_the_start_of_a_path_reads_the_environment(monkeypatch):
    monkeypatch.setenv("DATA", "/big/disk")
    monkeypatch.setenv("EMPTY", "")
    write("base.yaml", "datasets:\n- name: replaced\n  data_paths: ${UNSET}/a.jsonl")
    text = """
extends: ${EMPTY:-.}/base.yaml
model: ${UNSET:-org/model}
training: {output_dir: "${DATA}/out", run_name: "${DATA}"}
datasets:
  - {name: replaced, data_paths: b.jsonl}
  - {data_paths: ["${DATA}/maths.jsonl", "https://example.org/${DATA}"], system_prompt: "${DATA}"}
"""
    config = DataConfig.from_file(write("run.yaml", text))
    maths = config.datasets[1]
    assert (maths.name, maths.data_paths) == ("maths", ["/big/disk/maths.jsonl", "https://example.org/${DATA}"])
    assert (config.model, maths.system_prompt) == ("org/model", "${DATA}")
    assert config.training == {"output_dir": "/big/disk/out", "run_name": "${DATA}"}
    with pytest.raises(TuningError, match=r"base.yaml, line 3, datasets\[0\].data_paths.*UNSET isn't set"):
        DataConfig.from_file("base.yaml")


@pytest.mark.parametrize(
    ("text", "seeds"),
    [
        ("training: {seed: 1}", (1, 1)),
        ("training: {seed: 1, data_seed: 2}", (1, 2)),
        ("training: {seed: 1}\ndataprocessor: {seed: 2}", (1, 2)),
    ],
)
def test_the_seed_of_training_seeds_the_data_as_the_flag_does(load, text, seeds):
    config = load(text)
    assert (config.training["seed"], config.dataprocessor.seed) == seeds


def test_a_seed_of_the_data_holds_when_another_layer_seeds_the_training():
    write("base.yaml", "training: {seed: 1, data_seed: 2}\ndatasets: [{data_paths: a.jsonl}]")
    extending = DataConfig.from_file(write("run.yaml", "extends: base.yaml\ntraining: {seed: 3}"))
    for config in (extending, DataConfig.from_file("base.yaml", ["training.seed=3"])):
        assert (config.training["seed"], config.dataprocessor.seed) == (3, 2)
    assert DataConfig.from_file("base.yaml", ["training.seed=3", "training.data_seed=null"]).dataprocessor.seed == 3


def test_fms_shortcuts_add_to_the_handlers_and_the_split_of_a_base(load):
    maths, web = load("datasets: [{name: web, rename_columns: {a: b}}, {name: maths.v2, shuffle: false}]").datasets
    assert [handler.name for handler in web.data_handlers] == ["rename_columns", "h"]
    assert maths.split.shuffle is False


def test_set_replaces_a_mapping_whole_and_reads_values_as_a_file_does(load):
    config = load(
        "training: {lr_scheduler_kwargs: {a: 1}, fsdp_config: {a: 1}}",
        "training.lr_scheduler_kwargs={b: 2}",
        "training.fsdp-config.b=2",
        "datasets.web.data_handlers.0.arguments.context=5",
        "datasets.web.chat_template_kwargs.system=false",
        "datasets.web.columns={text: 007}",
    )
    web = config.datasets[1]
    assert (config.training["lr_scheduler_kwargs"], config.training["fsdp_config"]) == ({"b": 2}, {"a": 1, "b": 2})
    assert web.data_handlers[0].arguments == {"n": 1, "context": 5}
    assert (web.chat_template_kwargs, web.columns.text) == ({"system": False}, "007")


def test_set_reaches_a_single_value_as_item_0():
    write("run.yaml", "datasets: {name: a, data_paths: a.jsonl, data_handlers: {name: h}}")
    overrides = ["datasets.a.data_paths.0=b.jsonl", "datasets.a.data_handlers.0.arguments.n=2"]
    [dataset] = DataConfig.from_file("run.yaml", overrides).datasets
    assert (dataset.data_paths, dataset.data_handlers[0].arguments) == (["b.jsonl"], {"n": 2})


def test_the_model_and_the_paths_of_training_may_start_from_the_home_folder(load, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    config = load("model: ~/base\ntraining: {save_model_dir: '${UNSET:-~}/final'}")
    assert (config.model, config.training["save_model_dir"]) == ("/home/me/base", "/home/me/final")
