"""Refuse the keys that a config's task can't obey, each with the reason."""

from tuning.spec.dataset import DataSetConfig
from tuning.spec.model import mistake
from tuning.spec.settings import ProcessorConfig
from tuning.spec.yaml_file import Keys

_TASKS_OF_ROLE = {
    "chosen": ("dpo", "reward", "kto"),
    "rejected": ("dpo", "reward", "kto"),
    "label": ("kto",),
    "margin": ("reward",),
}


def refuse_keys_against_task(settings: ProcessorConfig, datasets: list[DataSetConfig]) -> None:
    """Raise a mistake for the first key that has no meaning for the task, or would give wrong examples."""
    task = settings.task
    for index, dataset in enumerate(datasets):
        for role, tasks in _TASKS_OF_ROLE.items():
            if role in dataset.columns.names and task not in tasks:
                message = f"the task {task} has no use for `{role}`. Remove it, or set `task` to {' or '.join(tasks)}."
                raise mistake(message, "datasets", index, "columns", role)
    if task == "sft":
        return

    if settings.packing:
        message = f"the task {task} can't be packed: its trainer takes each row of a batch for one sequence. Remove it."
        raise mistake(message, "dataprocessor", "packing")
    if task == "prompts" and settings.sampling_unit == "trained_tokens":
        raise mistake("a prompt has no trained tokens. Count rows or tokens.", "dataprocessor", "sampling_unit")
    _check_shared_keys(settings, task, ("dataprocessor",))
    for index, dataset in enumerate(datasets):
        keys = ("datasets", index)
        _check_shared_keys(dataset, task, keys)
        if dataset.shape == "vision" or dataset.columns.images:
            raise mistake(f"the examples of the task {task} hold only text. Only `sft` takes images.", *keys)
        if dataset.train_on == "all" or (task == "prompts" and dataset.train_on != "assistant"):
            raise mistake(f"the task {task} never scores a prompt. Remove this key.", *keys, "train_on")


def _check_shared_keys(holder: ProcessorConfig | DataSetConfig, task: str, keys: Keys) -> None:
    """Check the keys that both `dataprocessor` and a dataset may have."""
    if holder.response_template:
        message = f"in the task {task}, the columns say where a prompt ends. Remove this key."
        raise mistake(message, *keys, "response_template")
    if task == "prompts" and holder.on_long_row not in (None, "drop", "error"):
        raise mistake("a prompt is handed out whole. Choose drop or error.", *keys, "on_long_row")
    if holder.on_long_row in ("split", "whole_turns"):
        message = (
            f"the task {task} scores each answer as a whole, so it can't be split. Choose drop, truncate or error."
        )
        raise mistake(message, *keys, "on_long_row")
