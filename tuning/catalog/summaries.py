"""A dataset's tally in words: how its rows were read, and how many there were."""

from collections.abc import Iterator

from tuning.catalog.tally import Tally
from tuning.errors import first_few, listed
from tuning.findings import Finding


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
