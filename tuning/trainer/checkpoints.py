"""Checkpoints that can be resumed from. A run that was killed may have left its newest one half written."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel
from transformers.trainer import TRAINER_STATE_NAME

from tuning.errors import TuningError, described
from tuning.log import log


def checkpoints(output_dir: Path) -> list[Path]:
    """Newest first."""
    found = [path for path in output_dir.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=lambda path: -int(path.name.partition("-")[2]))


def find_checkpoint(wanted: bool | str | os.PathLike[str], output_dir: Path) -> tuple[Path, dict[str, Any]]:
    """The checkpoint and its trainer state. `wanted` is a checkpoint, a folder of them, or True for `output_dir`."""
    folder = output_dir if isinstance(wanted, bool) else Path(wanted)
    # An output folder has a trainer state too, but is no checkpoint.
    for checkpoint in checkpoints(folder) or [folder] * (folder.resolve() != output_dir.resolve()):
        if state := _trainer_state(checkpoint):
            return checkpoint, state
        if checkpoint != folder:
            log.warning(f"skipping {checkpoint}, which is incomplete")
    raise TuningError(f"found no whole checkpoint in {folder}. Check the path, or start without resuming.")


@contextmanager
def fitting(checkpoint: str | None) -> Iterator[None]:
    """Around the loading of a checkpoint's weights or optimizer."""
    try:
        yield
    except (ValueError, RuntimeError) as error:
        raise TuningError(
            f"can't load {checkpoint}. Resume with the model and the LoRA settings that saved it. {described(error)}"
        ) from error


@contextmanager
def under_own_names(model: Any) -> Iterator[None]:
    """Around the saving of a checkpoint.

    transformers saves some models, such as LLaVA and Mixtral, with the names that their weights once had. The trainer
    doesn't translate those back, and would resume with the weights that it started with.
    """
    if isinstance(model, PreTrainedModel):
        model.save_pretrained = partial(model.save_pretrained, save_original_format=False)
    try:
        yield
    finally:
        vars(model).pop("save_pretrained", None)


def checked_load(model: Any, result: Any) -> Any:
    """What `load_state_dict` found, of which the trainer would only warn. A tied weight isn't missing."""
    if unplaced := result.unexpected_keys:
        raise ValueError(f"the model has no place for {len(unplaced)} of its weights, such as {unplaced[0]}")
    weights = dict(model.named_parameters(remove_duplicate=False))
    loaded = {id(weights[name]) for name in weights.keys() - set(result.missing_keys)}
    return result._replace(missing_keys=[name for name in result.missing_keys if id(weights.get(name)) not in loaded])


def _trainer_state(checkpoint: Path) -> dict[str, Any] | None:
    """It is written last, so a checkpoint is whole if it is."""
    try:
        return dict(json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes()))
    except (OSError, ValueError):
        return None
