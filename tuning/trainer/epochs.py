"""The trainer runs all epochs as one long one. This gives "epoch" back its meaning in logs, saves and evaluations."""

from typing import Any

from transformers import DefaultFlowCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments


class DataEpochs(TrainerCallback):  # type: ignore[misc]
    _epoch = 0

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        loader = kwargs["train_dataloader"]
        self._epoch, state.epoch = loader.position.epoch, loader.progress

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        before = self._epoch
        self.on_train_begin(args, state, control, **kwargs)
        # After the last step, the trainer's own epoch ends.
        if self._epoch > before and state.global_step < state.max_steps:
            DefaultFlowCallback().on_epoch_end(args, state, control)
