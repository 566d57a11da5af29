"""The shapes that a dataset can have, and the choice among them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from tuning.errors import TuningError, listed, unknown
from tuning.examples import Example
from tuning.handlers import readers
from tuning.handlers.cells import RenderedText
from tuning.handlers.context import Context
from tuning.handlers.encoder import Document
from tuning.handlers.fields import Fields
from tuning.handlers.pretokenized import read_pretokenized
from tuning.sources.chunk import Row
from tuning.spec.dataset import Columns, Shape

Roles = Mapping[str, tuple[str, ...]]
"""Each role, and the names that its column usually has."""


@dataclass(frozen=True)
class Form:
    """One set of columns that makes a shape."""

    shape: Shape
    read: Callable[[Fields, Context], Sequence[Document | Example]]
    trains: str
    required: Roles
    optional: Roles


def _named(*roles: str) -> Roles:
    return {role: (role,) for role in roles}


TOKEN_COLUMNS = ("labels", "completion_mask", "assistant_masks", "attention_mask", "seq_lengths")
_CHAT_EXTRAS = _named("system", "tools", "documents", "chat_template_kwargs")

# The first that fits wins.
FORMS = (
    Form(
        "pretokenized",
        read_pretokenized,
        "what its labels or masks say, else every token",
        _named("input_ids"),
        _named(*TOKEN_COLUMNS),
    ),
    Form(
        "chat",
        readers.read_chat,
        "the replies",
        {"messages": ("messages", "conversations", "conversation")},
        _CHAT_EXTRAS,
    ),
    Form(
        "prompt-completion",
        readers.read_prompt_completion,
        "the completion",
        _named("prompt", "completion"),
        {**_CHAT_EXTRAS, "system": ()},
    ),
    Form(
        "instruction",
        readers.read_instruction,
        "the replies",
        {"instruction": ("instruction",), "assistant": ("output", "response")},
        {"input": ("input", "context"), **_named("history"), **_CHAT_EXTRAS},
    ),
    Form(
        "instruction",
        readers.read_instruction,
        "the replies",
        {"user": ("question", "user", "instruction"), "assistant": ("answer", "assistant", "output", "response")},
        _CHAT_EXTRAS,
    ),
    Form(
        "input-output", readers.read_input_output, "the output", {"prompt": ("input",), "completion": ("output",)}, {}
    ),
    Form("text", readers.read_text, "every token", _named("text"), {}),
)


@dataclass(frozen=True)
class Layout:
    """The form chosen for a dataset, and the column for each role that it needs or that the user named."""

    form_index: int
    columns: dict[str, str]

    @property
    def form(self) -> Form:
        return FORMS[self.form_index]

    def fields(self, row: Row) -> Fields:
        """An optional column may first appear in any row. Where it is null or blank, it is absent."""
        columns, required = self._columns_among(tuple(row)), self.form.required
        return Fields(
            row, {role: name for role, name in columns.items() if role in required or not _is_blank(row.get(name))}
        )

    @cached_property
    def _columns_among(self) -> Callable[[tuple[str, ...]], dict[str, str]]:
        """Most rows have the columns of the row before."""
        return lru_cache(maxsize=16)(self.all_columns)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Layout, (self.form_index, self.columns)

    def all_columns(self, names: Iterable[str]) -> dict[str, str]:
        named = {role: _find(names, [name]) or name for role, name in self.columns.items()}
        return _with_usual_names(named, self.form.optional, names)


def choose_layout(rows: list[Row], shape: Shape | None, given: Mapping[str, str]) -> Layout:
    """From a dataset's first rows, and its `shape` and `columns` if it has them."""
    names = column_names(rows)
    named = {role: _find(names, [name]) or _no_column(name, names) for role, name in given.items()}
    if not shape and not named:
        _refuse_what_needs_a_decision(rows, names)
    if not named and shape in (None, "text") and "input_ids" not in names:
        named = _rendered_text(rows)
    if layout := _first_fit(shape, named, names) or (
        len(names) == 1 and _first_fit(shape, {"text": names[0]} | named, names)
    ):
        return layout
    raise TuningError(_no_fit(shape, named, names))


def confirm_layout(layout: Layout, rows: list[Row]) -> None:
    """A detected layout is chosen on the first rows. Later ones must not call for another, or for a decision."""
    names = column_names(rows)
    _refuse_what_needs_a_decision(rows, names)
    found = None if _rendered_text(rows) else _first_fit(None, {}, names)
    if found and found.form_index < layout.form_index:
        raise TuningError(
            f"rows with {listed(found.columns.values())} follow rows with only {listed(layout.columns.values())}. "
            "Make them two datasets, or set `shape` to ignore the other columns."
        )


def column_names(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _first_fit(shape: Shape | None, named: Mapping[str, str], names: list[str]) -> Layout | None:
    for index, form in enumerate(FORMS):
        columns = _with_usual_names(named, form.required, names)
        if shape in (None, form.shape) and form.required.keys() <= columns.keys() <= {*form.required, *form.optional}:
            return Layout(index, columns)
    return None


def _with_usual_names(named: Mapping[str, str], roles: Roles, names: Iterable[str]) -> dict[str, str]:
    free = [name for name in names if name not in named.values()]
    found = {role: name for role, usual in roles.items() if role not in named and (name := _find(free, usual))}
    return {**named, **found}


def _find(names: Iterable[str], wanted: Iterable[str]) -> str | None:
    """The first of `wanted` that is among `names`: as spelled, or else in another case."""
    spellings = {str(name).casefold(): name for name in names} | {name: name for name in names}
    return next(filter(None, (spellings.get(name) or spellings.get(name.casefold()) for name in wanted)), None)


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _rendered_text(rows: list[Row]) -> dict[str, str]:
    """The column that a template handler wrote last, unless several were written that make a shape together."""
    written = [name for name, value in rows[0].items() if isinstance(value, RenderedText)]
    layout = _first_fit(None, {}, written)
    return {} if not written or (layout and len(layout.columns) > 1) else {"text": written[-1]}


def _refuse_what_needs_a_decision(rows: list[Row], names: list[str]) -> None:
    if "input_ids" in names or _rendered_text(rows):
        return
    label, image = _find(names, ["label"]), _find(names, ["image", "images"])
    judged = label and not _find(names, ["text"]) and any(str(row.get(label)).lower() == "false" for row in rows)
    if (_find(names, ["chosen"]) and _find(names, ["rejected"])) or (judged and _first_fit(None, {}, names)):
        raise TuningError(
            f"the columns {listed(names)} look like preference data, which holds replies that must not be trained. "
            "Say what to train, as in `columns: {prompt: prompt, completion: chosen}` or "
            "`columns: {messages: chosen}`, or drop the bad replies in a handler and set `shape`."
        )
    if image and any(row.get(image) for row in rows):
        raise TuningError(
            f"the column {image!r} holds images, which aren't supported. To train the text alone, set `shape`."
        )


def _no_column(name: str, names: list[str]) -> str:
    raise TuningError(unknown("column", name, names))


def _no_fit(shape: Shape | None, named: Mapping[str, str], names: list[str]) -> str:
    problem = f"the shape {shape} doesn't fit" if shape else "no shape fits"
    roles = f", with the roles {listed(named)} given" if named else ""
    lines = [
        _columns_line(form, names)
        for form in FORMS
        if shape in (None, form.shape) and form.required.keys() <= Columns.model_fields.keys()
    ]
    remedy = (
        f"Add to the dataset's config a line such as {' or '.join(dict.fromkeys(lines))}."
        if lines
        else "It needs `input_ids`."
    )
    return f"{problem} the columns {listed(names)}{roles}. {remedy}"


def _columns_line(form: Form, names: list[str]) -> str:
    examples = [*(name if str(name).isidentifier() else repr(name) for name in names), "COLUMN", "COLUMN"]
    return f"`columns: {{{', '.join(f'{role}: {name}' for role, name in zip(form.required, examples, strict=False))}}}`"
