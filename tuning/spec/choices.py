"""The values that keys choose among. They stand apart, so that a worker needn't import pydantic."""

from typing import Literal

Shape = Literal["pretokenized", "vision", "chat", "prompt-completion", "instruction", "input-output", "text"]
TaskName = Literal["sft", "dpo", "reward", "kto", "prompts"]
TrainOn = Literal["assistant", "last_assistant", "all"]
LongRowPolicy = Literal["truncate", "whole_turns", "split", "drop", "error"]
BadRowPolicy = Literal["error", "skip"]
TextUnit = Literal["file", "paragraph", "line"]
ChangedDataPolicy = Literal["error", "continue", "restart"]
