"""fms-hf-tuning's flags, translated into ours and TRL's. The words have hyphens already."""

import difflib
import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

from tuning.errors import TuningError, unknown
from tuning.log import log

TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}

_RENAMED = {
    "--r": "--lora-r",
    "--target-modules": "--lora-target-modules",
    "--modules-to-save": "--lora-modules-to-save",
}
_NOT_DATA_WORK = {
    "an acceleration plug-in": (
        *("--auto-gptq", "--bnb-qlora", "--fused-lora", "--fast-kernels", "--fast-moe", "--multipack"),
        "--padding-free huggingface",
    ),
    "a trainer controller": ("--trainer-controller-config-file",),
    "a tracker (TRL has --report-to)": ("--trackers",),
    "padding the embeddings": ("--embedding-size-multiple-of",),
    "prompt tuning": ("--peft-method pt", "--prompt-tuning-init", "--prompt-tuning-init-text", "--num-virtual-tokens"),
}
_LIKE_A_SLIP = 0.85
_ONLY_DATA = "--do-dataprocessing-only"


class _Flag(NamedTuple):
    name: str
    values: list[str]
    words: list[str]

    @property
    def is_on(self) -> bool:
        match self.values:
            case []:
                return True
            case [value] if value.lower() in TRUTH:
                return TRUTH[value.lower()]
        raise TuningError(f"{self.name} takes true or false; found {' '.join(self.values)!r}.")


def translated(words: list[str]) -> list[str]:
    return [word for flag in _flags(words) for word in _in_our_words(flag)]


def as_command(words: list[str], prepare_flags: Collection[str]) -> list[str]:
    """fms-hf-tuning has one command. To prepare only, its users add a flag to the line that trains."""
    flags = list(_flags(words))
    others = [flag for flag in flags if flag.name != _ONLY_DATA]
    if not any(flag.is_on for flag in flags if flag.name == _ONLY_DATA):
        return ["train", *(word for flag in others for word in flag.words)]
    if idle := [flag.name for flag in others if flag.name and flag.name not in prepare_flags]:
        for name in idle:  # The others can't be checked without loading TRL.
            if difflib.get_close_matches(name, prepare_flags, cutoff=_LIKE_A_SLIP):
                raise TuningError(unknown("flag", name, prepare_flags))
        log.warning(f"only the data is prepared, so these flags have no effect: {', '.join(idle)}")
    return ["prepare", *(word for flag in others if flag.name not in idle for word in flag.words)]


def _flags(words: list[str]) -> Iterator[_Flag]:
    """Each with the values that follow it. The words before the first come under no name."""
    starts = [at for at, word in enumerate(words) if word.startswith("--") and word[2:3].isalpha()]
    for start, end in itertools.pairwise([0, *starts, len(words)]):
        if own := words[start:end]:
            name, equals, value = own[0].partition("=")
            yield _Flag(name, [value] * bool(equals) + own[1:], own) if start in starts else _Flag("", own, own)


def _in_our_words(flag: _Flag) -> list[str]:
    _refuse_what_is_not_data_work(flag)
    match flag.name, [value.lower() for value in flag.values]:
        case "--peft-method", ["lora"]:
            return ["--use-peft"]
        case "--peft-method", ["none"]:
            return []
        case "--peft-method", _:
            raise TuningError(f"--peft-method takes lora or none; found {' '.join(flag.values)!r}.")
        case "--use-flash-attn", _:
            return ["--attn-implementation", "flash_attention_2"] * flag.is_on
        case "--torch-dtype", values:
            return ["--dtype", *(value.removeprefix("torch.") for value in values)]
        case "--add-special-tokens", [_, *_]:
            return [f"{flag.name}={token}" for token in flag.values]
    return [_RENAMED[flag.name], *flag.values] if flag.name in _RENAMED else flag.words


def _refuse_what_is_not_data_work(flag: _Flag) -> None:
    for kind, refused in _NOT_DATA_WORK.items():
        for spelling in {flag.name, " ".join([flag.name, *flag.values[:1]])}.intersection(refused):
            raise TuningError(f"{spelling} is fms-hf-tuning's flag for {kind}, which is not data work. Leave it out.")
