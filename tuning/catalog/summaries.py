"""A dataset's tally in words: how its rows were read, how many there were, and what was lost."""

from collections.abc import Iterator

from tuning.catalog.tally import Tally
from tuning.errors import TuningError, first_few, listed
from tuning.findings import Finding
from tuning.transform.counts import Cause, Reason

# A loss above this share of the rows, or of the trained tokens, is a warning.
TOLERATED_LOSS = 0.01


def layout_notes(tally: Tally) -> Iterator[Finding]:
    """Which shape and columns were chosen, and which engine."""
    message = f"shape {tally.shape}, from {listed(tally.columns.values())}"
    if ignored := _ignored_columns(tally):
        message += f" ({'keeping' if tally.task.gives_prompts else 'ignoring'} {first_few(ignored)})"
    yield _note("layout", tally, f"{message}; training {what_trains(tally)}")
    if refusal := tally.counts.engine_refusal:
        message = f"using the Hugging Face tokenizer, not the faster fastokens, since {refusal}"
        yield _note("engine_refusal", tally, message)


def count_notes(tally: Tally, when: str = "") -> Iterator[Finding]:
    """How many rows went where. For a stream, `when` says which rows those are, as in " so far"."""
    rows = f"{tally.counts.rows:,} rows read{when}, {tally.train.rows:,} to train, {tally.validation.rows:,} held out"
    if tally.unused_rows:
        rows += f", {tally.unused_rows:,} unused"
    tokens = f"{tally.train.trained:,} of {tally.train.length:,} tokens trained"
    chunks = f"{tally.chunks - tally.new_chunks} of {tally.chunks} chunks from the cache"
    yield _note("counts", tally, f"{rows}; {tokens}; {chunks}")
    if declined := tally.counts.texts_declined:
        message = f"{declined:,} texts that fastokens can't take went to the Hugging Face tokenizer"
        yield _note("texts_declined", tally, message)


def loss_findings(tally: Tally) -> Iterator[Finding]:
    """What was dropped or cut, which is a warning if it is much. A bad row is always a warning."""
    if losses := _losses(tally):
        yield losses
    if skipped := tally.counts.dropped[Cause(Reason.BAD)]:
        yield Finding("bad_rows", tally.name, f"skipped {skipped:,} bad row(s). {_first_dropped(tally)}")


def nothing_left(tally: Tally, *, is_validation: bool = False) -> TuningError:
    """The error for a dataset none of whose rows can be used, or none of those in its validation data."""
    no_row = "no row of its validation data" if is_validation else "no row"
    losses = _losses(tally)
    message = f"dataset {tally.name!r}: {no_row} is left to use: {losses.text if losses else 'it has none'}."
    if first := _first_dropped(tally):
        message += f" {first}"
    return TuningError(message)


def what_trains(tally: Tally) -> str:
    """What is trained of each row, in words that follow "training"."""
    recipe, rule = tally.recipe, tally.rule
    if recipe.masks_by_response_template(rule.shape):
        return f"what follows {recipe.response_template!r}"
    if recipe.train_on == "all":
        return "every token"
    if recipe.train_on == "last_assistant" and rule.trains == "the replies":
        return "the last reply"
    return rule.trains


def shape_reason(tally: Tally) -> str:
    """Why the dataset has its shape, in words that follow the shape's name."""
    recipe, layout = tally.recipe, tally.layout
    if recipe.shape:
        return "as `shape` says"
    if recipe.columns:
        return "as `columns` says"
    if tally.has_images:
        return "since its rows have images"
    has_writing_handler = any(step.traits.writes_text or step.traits.tokenizes for step in recipe.steps)
    if has_writing_handler and (layout.given or tally.rule.shape == "pretokenized"):
        return "as its handlers leave it"
    if layout.given:
        return "as `dataset_text_field` says" if recipe.text_field else "since it has only one column"
    return "the first that its columns fit"


def _note(code: str, tally: Tally, message: str) -> Finding:
    return Finding(code, tally.name, message, is_warning=False)


def _ignored_columns(tally: Tally) -> list[str]:
    """The columns that play no role, and that neither the filter nor a template of `columns` mentions."""
    used = set(tally.columns.values())
    others = [name for name in tally.counts.column_names if name not in used]
    # In files that lack a role's usual column, one of the others may have played that role.
    required = tally.rule.roles.required
    alternatives = {name for role, name in tally.role_finder.roles_among(others).items() if role in required}
    return [name for name in others if name not in alternatives and not tally.recipe.mentions(name)]


def _losses(tally: Tally) -> Finding | None:
    counts = tally.counts
    lost_tokens = counts.trained_tokens_lost
    all_tokens = lost_tokens + tally.trained_tokens_made
    losses = [f"{rows:,} of {counts.rows:,} rows dropped {cause.key}" for cause, rows in counts.dropped.items()]
    if counts.examples_dropped:
        losses.append(f"{counts.examples_dropped:,} examples or pieces dropped from rows that were kept")
    if counts.examples_cut:
        losses.append(f"{counts.examples_cut:,} examples truncated, losing {counts.tokens_cut:,} tokens")
    if lost_tokens:
        limit = tally.recipe.max_seq_length
        losses.append(f"{lost_tokens:,} of {all_tokens:,} trained tokens lost, with max_seq_length {limit}")
    if not losses:
        return None

    # What the filter drops was asked for, so it is no loss to warn of.
    lost_rows = counts.dropped.total() - counts.dropped[Cause(Reason.FILTERED)]
    if lost_rows <= TOLERATED_LOSS * counts.rows and lost_tokens <= TOLERATED_LOSS * all_tokens:
        return _note("losses", tally, "; ".join(losses))
    reasons = [cause.reason for cause in counts.dropped]
    if lost_tokens:
        reasons.append(Reason.TOO_LONG)
    remedies = [reason.remedy for reason in dict.fromkeys(reasons) if reason.remedy]
    could_keep_turns = counts.chats and tally.task.is_sft and tally.recipe.on_long_row != "whole_turns"
    if Reason.TOO_LONG in reasons and could_keep_turns:
        remedies.append("For chats, `on_long_row: whole_turns` keeps the replies that fit, and cuts none in two")
    return Finding("losses", tally.name, "; ".join(losses), ". ".join(remedies))


def _first_dropped(tally: Tally) -> str | None:
    """A sentence on the first bad row or, if there is none, on the first row that matched another."""
    if reject := tally.rejects.first:
        return f"The first: {reject.place.at_once()}: {reject.reason}"
    if match := tally.matches.first:
        return f"The first, {match.place.at_once()}, matches {match.matches.at_once()}."
    return None
