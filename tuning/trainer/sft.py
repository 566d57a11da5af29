"""An SFTTrainer that takes its batches from a DataProcessor, and resumes exactly."""

import copy
import math
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import PeftModel
from transformers.trainer import SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_utils import EvalLoopOutput, TrainOutput
from transformers.utils import GENERATION_CONFIG_NAME
from trl import SFTConfig, SFTTrainer

from tuning.errors import TuningError, located
from tuning.examples import UNTRAINED
from tuning.loader import Loader
from tuning.log import log
from tuning.order.deal import Stop
from tuning.processor import DataProcessor
from tuning.trainer.checkpoints import checkpoints, find_checkpoint, fitting
from tuning.trainer.epochs import DataEpochs
from tuning.trainer.options import check_data_options
from tuning.trainer.setup import check_setup
from tuning.trainer.stopping import add_stop_tokens

# Our entry among the `stateful_callbacks` of trainer_state.json.
STATE_KEY = "tuning"


class StatefulSFTTrainer(SFTTrainer):  # type: ignore[misc]
    """Other keywords, such as `peft_config`, `callbacks` and `data_collator`, go to SFTTrainer."""

    def __init__(self, model: Any, args: SFTConfig, data: DataProcessor, **keywords: Any) -> None:
        for name in sorted(keywords.keys() & {"train_dataset", "eval_dataset", "formatting_func"}):
            raise TuningError(f"{name} has no place here: the data config describes the data. Leave it out.")
        check_data_options(args, data)
        data.sequence("train")
        if args.eval_strategy != "no" or args.eval_on_start:
            data.sequence("validation")
        self.data = data
        self._max_steps_asked, self._max_steps_planned = args.max_steps, args.max_steps
        self._resumed: dict[str, Any] | None = None
        self._loader: Loader | None = None
        self._eval_sums: list[torch.Tensor] = []
        # SFTTrainer insists on datasets, though it is never asked to read them.
        self._placeholder = Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})
        super().__init__(
            model,
            _without_data_options(args, packing=data.packed and keywords.get("data_collator") is None),
            train_dataset=self._placeholder,
            eval_dataset=self._placeholder,
            **{
                "processing_class": data.tokenizer,
                **keywords,
                "callbacks": [DataEpochs(), *(keywords.get("callbacks") or [])],
            },
        )
        check_setup(self, data, own_collator=keywords.get("data_collator") is not None)
        add_stop_tokens(self.model.generation_config, data)

    def train(
        self, resume_from_checkpoint: bool | str | os.PathLike[str] | None = None, *args: Any, **kwargs: Any
    ) -> TrainOutput:
        """True resumes from the newest whole checkpoint in `output_dir`."""
        loader = self._dataloader("train", self.args.train_batch_size, epochs=None)
        output_dir, checkpoint, steps_done, self._resumed = Path(self.args.output_dir or ""), None, 0, None
        if resume_from_checkpoint:
            checkpoint, state = find_checkpoint(resume_from_checkpoint, output_dir)
            steps_done, self._resumed = state["global_step"], state["stateful_callbacks"].get(STATE_KEY)
            self._restore_cursor(loader, checkpoint)
            if not (checkpoint / SCHEDULER_NAME).exists() and not self.is_deepspeed_enabled:
                log.warning(f"{checkpoint} holds only the model, so the optimizer and its schedule start afresh")
        elif checkpoints(output_dir):
            log.warning(
                f"{output_dir} holds checkpoints of an earlier run, which a later resume may take for this run's"
            )
        self._plan(loader, steps_done)
        self._loader = loader
        output: TrainOutput = super().train(checkpoint and str(checkpoint), *args, **kwargs)
        return output

    def get_train_dataloader(self) -> Loader:
        # It has no length: with one, the trainer would skip or repeat examples when the batch size changes.
        return self._loader if self._loader is not None else self._dataloader("train", self.args.train_batch_size, None)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if eval_dataset is not None and eval_dataset is not self._placeholder:
            return super().get_eval_dataloader(eval_dataset)
        return self._dataloader("validation", self.args.eval_batch_size, epochs=1)

    def _dataloader(self, split: str, batch_size: int, epochs: int | None) -> Loader:
        args = self.args
        return self.data.dataloader(
            batch_size,
            split,
            args.process_index,
            args.world_size,
            args.dataloader_num_workers,
            epochs,
            collate_fn=self.data_collator,
            pin_memory=args.dataloader_pin_memory and args.device.type == "cuda",
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context,
        )

    def _restore_cursor(self, loader: Loader, checkpoint: Path) -> None:
        if self.args.ignore_data_skip:
            log.info(f"resuming from {checkpoint}, and starting the data over")
            return
        with located(checkpoint):
            if self._resumed is None:
                raise TuningError("it has no cursor, so it is no checkpoint of this trainer. Set --ignore-data-skip.")
            loader.load_state_dict(self._resumed)
        log.info(f"resuming from {checkpoint}, after {loader.position.drawn:,} examples")

    def _plan(self, loader: Loader, steps_done: int) -> None:
        """Turn epochs into steps, from where the data stands: the batch size may have changed since it was saved."""
        step_size, drawn = self.get_total_train_batch_size(self.args), loader.position.drawn
        if self.args.max_steps != self._max_steps_planned:  # The caller has changed it since.
            self._max_steps_asked = self.args.max_steps
        if self._max_steps_asked > 0:
            end = drawn + max(0, self._max_steps_asked - steps_done) * step_size
        else:
            end = self.data.sequence("train").mix.end_of(self.args.num_train_epochs, loader.position)
        loader.stop = Stop(drawn=end)
        self.args.max_steps = self._max_steps_planned = steps_done + math.ceil((end - drawn) / step_size)
        if not self.args.max_steps:
            raise TuningError("there is nothing to train. Set num_train_epochs or max_steps above 0.")
        if end == drawn:
            log.warning("this run has finished already. To train further, raise num_train_epochs or max_steps")

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        super().save_model(output_dir, *args, **kwargs)
        if self.args.should_save and isinstance(self.model, PeftModel):  # An adapter is saved without it.
            self.model.generation_config.to_json_file(Path(output_dir or self.args.output_dir, GENERATION_CONFIG_NAME))

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        if self.args.should_save:  # One that is written over must not look whole meanwhile.
            (folder / TRAINER_STATE_NAME).unlink(missing_ok=True)
        self.state.stateful_callbacks[STATE_KEY] = {
            **self.get_train_dataloader().state_dict(),
            # What has been summed for the next log entry.
            "loss": self.accelerator.reduce(self._tr_loss.clone(), "mean").item(),
            "last_logged_step": self._globalstep_last_logged,
            "metrics": dict(self._metrics["train"]),
            "num_tokens": self._total_train_tokens,
        }
        super()._save_checkpoint(model, trial)
        del self.state.stateful_callbacks[STATE_KEY]  # It is true of this step only.

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        with fitting(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        with fitting(checkpoint):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_callback_state(self) -> None:
        self.state.stateful_callbacks.pop(STATE_KEY, None)  # It belongs to no callback.
        super()._load_callback_state()

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if saved := self._resumed:
            self._tr_loss.fill_(saved["loss"])
            self._total_loss_scalar = -saved["loss"]  # `train_loss` covers only the steps of this call.
            self._globalstep_last_logged = saved["last_logged_step"]
            self._metrics["train"] = defaultdict(list, saved["metrics"])
            self._total_train_tokens = saved["num_tokens"]
        super()._run_epoch(*args, **kwargs)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        loss, *outputs = super().prediction_step(model, inputs, *args, **kwargs)
        tokens = inputs["labels"][..., 1:].ne(UNTRAINED).sum().to(loss.device)
        self._eval_sums.append(torch.stack([loss.float() * tokens, tokens]))
        return loss, *outputs

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> EvalLoopOutput:
        """The loss is per trained token. The stock mean of batch means would count a filler, and vary with batches."""
        self._eval_sums = []
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        loss, tokens = self.accelerator.reduce(torch.stack(self._eval_sums).sum(0), "sum").tolist()
        return output._replace(metrics={**(output.metrics or {}), f"{metric_key_prefix}_loss": loss / max(tokens, 1)})


def _without_data_options(args: SFTConfig, *, packing: bool) -> SFTConfig:
    """A copy that has TRL prepare nothing. `packing` then only tells it how to set up its collator for the model."""
    changed = copy.copy(args)
    changed.dataset_kwargs = {"skip_prepare_dataset": True}
    changed.packing, changed.assistant_only_loss, changed.max_length = packing, False, None
    changed.chat_template_path = None
    return changed
