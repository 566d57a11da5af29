"""What came of a dataset's rows: as figures for a manifest, and as lines for the user."""

from typing import Any

import numpy as np

from tuning.errors import listed
from tuning.examples import Ints
from tuning.handlers.pipeline import TOO_LONG, WITHOUT_MARKER, WITHOUT_REPLY
from tuning.handlers.shapes import Layout
from tuning.log import log
from tuning.store import StoreBuilder

# A loss above this share of the rows, or of the trained tokens, is a warning.
TOLERATED_LOSS = 0.01

_REMEDIES = {
    TOO_LONG: "Raise max_seq_length, or choose another `on_long_row`.",
    WITHOUT_MARKER: "Check that `response_template` is spelled as in the text, spaces and line breaks included.",
    WITHOUT_REPLY: "Look for empty rows, and for conversations with no reply to train.",
}


def summarize(builder: StoreBuilder, layout: Layout, index: np.ndarray, examples: dict[str, Ints]) -> dict[str, Any]:
    rows = {split: int(index["rows"][numbers].sum()) for split, numbers in examples.items()}
    unused = int(index["rows"].sum()) - sum(rows.values())
    losses = ("examples_cut", "tokens_cut", "examples_dropped", "trained_tokens_lost")
    return {
        "shape": layout.form.shape,
        "columns": layout.all_columns(builder.column_names),
        "rows": {"read": builder.counts["rows"], **rows, "unused": unused, "dropped": dict(builder.dropped)},
        "tokens": int(index["length"][examples["train"]].sum()),
        "trained_tokens": int(index["trained"][examples["train"]].sum()),
        "masked": bool(index["masked"].any()),
        "stop_tokens": sorted(builder.stops),
        **{name: builder.counts[name] for name in losses},
    }


def announce(name: str, builder: StoreBuilder, layout: Layout, summary: dict[str, Any]) -> None:
    used, rows = summary["columns"].values(), summary["rows"]
    ignored = [column for column in builder.column_names if column not in used]
    others = f" (ignoring {listed(ignored)})" if ignored else ""
    log.info(f"{name}: shape {layout.form.shape}, from {listed(used)}{others}; training {_trains(builder, layout)}")
    log.info(
        f"{name}: {rows['read']:,} rows read, {rows['train']:,} to train, {rows['validation']:,} held out; "
        f"{summary['trained_tokens']:,} of {summary['tokens']:,} tokens trained; "
        f"{len(builder.files) - builder.chunks_processed} of {len(builder.files)} chunks from the cache"
    )
    if losses := describe_losses(builder):
        (log.warning if _loses_much(builder) else log.info)(f"{name}: {losses}")
    for caution in _cautions(builder, summary):
        log.warning(f"{name}: {caution}")


def _trains(builder: StoreBuilder, layout: Layout) -> str:
    options = builder.recipe.options
    if options.response_template:
        return f"what follows {options.response_template!r}"
    by_option = {"all": "every token", "last_assistant": layout.form.trains.replace("the replies", "the last reply")}
    return by_option.get(options.train_on, layout.form.trains)


def describe_losses(builder: StoreBuilder) -> str:
    """With remedies, if much is lost."""
    counts, lost = builder.counts, builder.counts["trained_tokens_lost"]
    losses = [f"{count:,} of {counts['rows']:,} rows dropped {reason}" for reason, count in builder.dropped.items()]
    if counts["examples_dropped"]:
        losses.append(f"{counts['examples_dropped']:,} examples or pieces dropped from rows that were kept")
    if counts["examples_cut"]:
        losses.append(f"{counts['examples_cut']:,} examples truncated, losing {counts['tokens_cut']:,} tokens")
    if lost:
        whole = lost + builder.trained_tokens
        losses.append(f"{lost:,} of {whole:,} trained tokens lost, with max_seq_length {builder.recipe.max_seq_length}")
    reasons = [*builder.dropped, *[TOO_LONG] * bool(lost)] if _loses_much(builder) else []
    remedies = dict.fromkeys(
        _REMEDIES.get(reason, "Check that the handler is meant to drop so many.") for reason in reasons
    )
    return " ".join([f"{'; '.join(losses)}.", *remedies]) if losses else ""


def _loses_much(builder: StoreBuilder) -> bool:
    lost = builder.counts["trained_tokens_lost"]
    many_rows = builder.dropped.total() > TOLERATED_LOSS * builder.counts["rows"]
    return many_rows or lost > TOLERATED_LOSS * (lost + builder.trained_tokens)


def _cautions(builder: StoreBuilder, summary: dict[str, Any]) -> list[str]:
    recipe, cautions = builder.recipe, []
    if unused := summary["rows"]["unused"]:
        cautions.append(f"{unused:,} rows are unused, as its `split` or `sampling` says")
    if any(step.name == "apply_tokenizer_chat_template" for step in recipe.steps) and not summary["masked"]:
        cautions.append(
            "apply_tokenizer_chat_template gives plain text, so user turns are trained too. "
            "To train only the replies, remove that handler, or set `response_template`."
        )
    is_chat = summary["shape"] in ("chat", "instruction")
    if is_chat and not summary["stop_tokens"]:
        cautions.append("no reply ends in a trained stop token, so the model won't learn to stop. Check the template")
    source = str(recipe.encoder.tokenizer.chat_template)
    unread = {name for name in recipe.options.chat_template_kwargs if is_chat and name not in source} | builder.unread
    return cautions + [f"the chat template doesn't read {name!r}, so the model won't see it" for name in sorted(unread)]
