"""Read the flags of TRL's config classes from a command line, and build those classes."""

import argparse
import dataclasses
from typing import Any, NoReturn

import torch
from transformers import HfArgumentParser
from trl import ModelConfig, SFTConfig

from tuning.errors import TuningError, unknown


class _Parser(HfArgumentParser):  # type: ignore[misc]
    """A parser that raises a TuningError, where argparse would print its long usage and exit."""

    def error(self, message: str) -> NoReturn:
        raise TuningError(f"{message}.")


def parse_trl_flags(words: list[str], own_flags: list[str]) -> dict[str, Any]:
    """Return the fields of SFTConfig and ModelConfig that `words` give, without any defaults.

    `own_flags` are the command's other flags, which may be suggested in place of an unknown one.
    """
    parser = _Parser([SFTConfig, ModelConfig], allow_abbrev=False)
    known_flags = list(own_flags)
    for action in parser._actions:
        known_flags += [flag for flag in action.option_strings if "_" not in flag]
        action.default = argparse.SUPPRESS
        # TRL's switches that default to None, such as --bf16, would insist on a value.
        is_switch = getattr(action.type, "__name__", "") == "string_to_bool"
        if is_switch or action.dest == "resume_from_checkpoint":
            action.nargs = "?"
            action.const = "true"

    given, unparsed = parser.parse_known_args(words)
    if unparsed:
        word = unparsed[0]
        if word.startswith("-"):
            raise TuningError(unknown("flag", word.partition("=")[0], known_flags))
        raise TuningError(f"stray word {word!r}.")
    return dict(vars(given))


def from_flags(config_class: Any, given: dict[str, Any]) -> Any:
    """Build one of TRL's config classes from those of the given flags that are its fields."""
    values = {field.name: given[field.name] for field in dataclasses.fields(config_class) if field.name in given}
    try:
        return config_class(**values)
    except (ValueError, ImportError) as error:
        raise TuningError(f"{config_class.__name__} refuses these flags: {error}") from error


def make_sft_config(given: dict[str, Any], *, has_validation: bool) -> SFTConfig:
    """Build the SFTConfig of the given flags and our defaults. Under a launcher, this connects the ranks."""
    return from_flags(SFTConfig, _our_defaults(given, has_validation) | given)


def _our_defaults(given: dict[str, Any], has_validation: bool) -> dict[str, Any]:
    """Return the defaults in which we differ from TRL: SIGTERM saves, held-out data is evaluated, no GPU is needed."""
    defaults: dict[str, Any] = {"enable_jit_checkpoint": given.get("save_strategy") != "no"}
    if "eval_steps" in given:
        defaults["eval_strategy"] = "steps"
    elif has_validation or given.get("do_eval"):
        defaults["eval_strategy"] = "epoch"
    else:
        defaults["eval_strategy"] = "no"
    if given.get("use_cpu") or not torch.accelerator.is_available():
        defaults.update(use_cpu=True, bf16=False)
    return defaults
