"""The ways to spread a model over ranks, and which of them can resume which checkpoint."""

from enum import StrEnum
from pathlib import Path
from typing import Any

from accelerate.utils import parse_flag_from_env
from transformers import Trainer, TrainingArguments
from transformers.trainer import OPTIMIZER_NAME

from tuning.errors import TuningError


class Backend(StrEnum):
    """Each has a format of its own for the optimizer's state. The values are for messages."""

    PLAIN = "one process or DDP"
    FSDP = "FSDP"
    DEEPSPEED = "DeepSpeed"


# The files by which a checkpoint shows its backend. One that holds only the model has none of them.
_MARKS = {Backend.PLAIN: OPTIMIZER_NAME, Backend.FSDP: "pytorch_model_fsdp*", Backend.DEEPSPEED: "global_step*"}
_START_ANEW = "start a new run with its weights as the model (see docs/clusters.md)"


def backend_asked_for(args: TrainingArguments) -> Backend:
    """Return the backend that the arguments or `accelerate launch` name. On the CPU, accelerate ignores that."""
    if args.deepspeed_plugin is not None:
        return Backend.DEEPSPEED
    if args.fsdp or parse_flag_from_env("ACCELERATE_USE_FSDP"):
        return Backend.FSDP
    return Backend.PLAIN


def backend_in_use(trainer: Trainer) -> Backend:
    """Return the backend that a trainer really has."""
    if trainer.is_deepspeed_enabled:
        return Backend.DEEPSPEED
    if trainer.is_fsdp_enabled:
        return Backend.FSDP
    return Backend.PLAIN


def backend_that_saved(checkpoint: Path) -> Backend | None:
    """Return the backend whose optimizer state a checkpoint holds, or None if it holds only the model."""
    for backend, pattern in _MARKS.items():
        if any(checkpoint.glob(pattern)):
            return backend
    return None


def describe_shards(args: TrainingArguments) -> dict[str, Any]:
    """Return what a checkpoint notes of the way in which DeepSpeed has cut it up."""
    if args.deepspeed_plugin is None:
        return {}
    return {"zero": {"stage": args.deepspeed_plugin.zero_stage, "ranks": args.world_size}}


def check_backend(checkpoint: Path, saved: dict[str, Any], backend: Backend, args: TrainingArguments) -> None:
    """Refuse a checkpoint that `backend` can't load. `saved` is our entry in its trainer state."""
    saved_by = backend_that_saved(checkpoint)
    if saved_by is backend is Backend.DEEPSPEED:
        _check_shards(saved, args)
    if saved_by in (None, backend):
        return
    # Beside its own files, DeepSpeed may have saved the whole weights. A plain run can go on from those.
    if saved_by is Backend.DEEPSPEED and backend is Backend.PLAIN and any(checkpoint.glob("*.safetensors")):
        return
    raise TuningError(
        f"it was saved with {saved_by}, and can't be loaded with {backend}. Resume with {saved_by}, or {_START_ANEW}."
    )


def _check_shards(saved: dict[str, Any], args: TrainingArguments) -> None:
    """DeepSpeed loads only shards that are cut as its own are, or that were converted to its universal form."""
    then, now = saved.get("zero"), describe_shards(args)["zero"]
    is_universal = args.deepspeed_plugin.deepspeed_config.get("checkpoint", {}).get("load_universal")
    if then is None or then == now or is_universal:
        return
    if {then["stage"], now["stage"]} == {0}:  # Stage 0 cuts nothing up.
        return
    if {then["stage"], now["stage"]} == {1, 2} and then["ranks"] == now["ranks"]:  # These two save the same.
        return
    raise TuningError(
        f"it was saved with ZeRO {then['stage']} on {then['ranks']} rank(s), and DeepSpeed can't load that with ZeRO "
        f"{now['stage']} on {now['ranks']}. Resume as it was saved, or {_START_ANEW}."
    )
