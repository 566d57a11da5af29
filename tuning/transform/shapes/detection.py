"""Choose a dataset's layout from its first rows, and check that later rows don't call for another."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import replace

from tuning.errors import TuningError, listed
from tuning.spec.choices import Shape
from tuning.spec.column_names import IMAGE_ROLES, KTO_LABEL_NAMES, PREFERENCE_PAIRS
from tuning.transform.cells import column, find_column, is_blank
from tuning.transform.recipe import Layout, Recipe
from tuning.transform.rows import PlacedRow
from tuning.transform.shapes.hints import Hints
from tuning.transform.shapes.recognising import holds_messages, holds_turns
from tuning.transform.shapes.rules import SFT_RULES, RoleFinder, with_usual_names
from tuning.transform.tasks import SFT, Task

# How alike two names must be for one to be taken for a slip of the other.
_LIKE_A_SLIP = 0.8
# But for the label, the files of such an export look like those for SFT.
_COLUMNS_OF_KTO_EXPORT = ["input_ids", "labels", "label", "dataset"]


def column_names(rows: list[PlacedRow]) -> list[str]:
    """The names of all columns that any of the rows has, in the order in which they first appear."""
    return list(dict.fromkeys(name for row in rows for name in row.cells))


def settle_layout(rows: list[PlacedRow], recipe: Recipe, task: Task) -> Layout:
    """The layout for a chunk's rows, which have been through the handlers."""
    detector = _Detector(rows, task, recipe.filter)
    # `vision` says that there are images, and leaves the shape of the text to be detected.
    shape = None if recipe.shape == "vision" else recipe.shape
    names_text_columns = any(role != "images" for role in recipe.columns)

    layout = recipe.layout
    if layout is None:
        given = recipe.columns
        if recipe.text_field and not names_text_columns and shape in (None, "text"):
            given = given | detector.role_of_text_field(recipe.text_field)
        layout = detector.choose(shape, given)
    else:
        chosen_by_text_field = recipe.text_field and layout.given
        chosen_by_config = shape is not None or names_text_columns or chosen_by_text_field
        if not chosen_by_config:
            detector.refuse_if_another_fits(layout)
    _refuse_idle_options(recipe, task.rules[layout.rule_index].shape)
    return layout


def as_chat(row: PlacedRow, messages_column: str | None, recipe: Recipe) -> PlacedRow:
    """The row with the roles of a chat, for a handler that reads a conversation from this column or a usual one."""
    given = {"messages": messages_column} if messages_column else {}
    layout = _Detector([row], SFT, None).choose("chat", given)
    return replace(row, roles=RoleFinder(SFT_RULES, layout, recipe.may_read_image_column).roles_of(row.cells))


def _refuse_idle_options(recipe: Recipe, shape: Shape) -> None:
    """Refuse a key that this shape would ignore."""
    if any(step.traits.reads_options for step in recipe.steps):
        return  # A handler may have used it.
    if recipe.response_template and not recipe.inherits_response_template and shape != "text":
        idle = "response_template"
    elif recipe.system_prompt and shape in ("text", "pretokenized", "input-output"):
        idle = "system_prompt"
    elif (shape, recipe.train_on) in (
        ("text", "last_assistant"),
        ("pretokenized", "last_assistant"),
        ("pretokenized", "all"),
    ):
        idle = "train_on"
    else:
        return
    raise TuningError(f"`{idle}` has no effect on the shape {shape}. Remove it, or set `shape` or `columns`.")


class _Detector:
    """Tries a task's rules on the columns of some rows."""

    def __init__(self, rows: list[PlacedRow], task: Task, filter_: str | None) -> None:
        self._rows = rows
        self._task = task
        self._rules = task.rules
        self._filter = filter_
        self._names = column_names(rows)
        self._hints = Hints(rows, self._names)

    def choose(self, shape: Shape | None, given: Mapping[str, str]) -> Layout:
        """The first layout that fits the columns, and the `shape` and the roles that the config has `given`."""
        named = {role: column(self._names, name) for role, name in given.items() if role != "images"}
        images = {"images": self._image_column(given["images"])} if "images" in given else {}
        if not named and shape is None:
            self._refuse_preference_data()
        if not named and shape in (None, "text") and "input_ids" not in self._names:
            named = self._rendered_text()

        layout = self._first_fit(shape, named, self._names)
        if layout is None:
            # A lone column is plain text, whatever it is called.
            image_columns = with_usual_names(images, IMAGE_ROLES, self._names).values()
            others = [name for name in self._names if name not in image_columns]
            if len(others) == 1:
                layout = self._first_fit(shape, {"text": others[0]} | named, self._names)
        if layout is None and self._task.needed_roles:
            raise self._hints.no_fit_for_task(self._task.name, self._task.needed_roles, shape, named)
        if layout is None:
            raise self._hints.no_fit(shape, named)
        return replace(layout, columns=layout.columns | images)

    def refuse_if_another_fits(self, layout: Layout) -> None:
        """Refuse rows that fit a rule which comes before the one that earlier rows chose."""
        self._refuse_preference_data()
        if self._rendered_text():
            return
        found = self._first_fit(None, {}, self._names)
        if found and found.rule_index < layout.rule_index and found.columns != layout.columns:
            raise TuningError(
                f"rows with {listed(found.columns.values())} follow rows with only {listed(layout.columns.values())}. "
                "Make them two datasets, or set `shape` to ignore the other columns."
            )

    def role_of_text_field(self, text_field: str) -> dict[str, str]:
        """The role, if any, of the column that `dataset_text_field` names.

        For chats, fms-hf-tuning's users name the column that it would render them into, or that of the messages.
        """
        if "input_ids" in self._names:
            return {}
        name = find_column(self._names, text_field)
        first_value = self._rows[0].cells.get(name) if name else None
        is_chat = self._first_fit("chat", {}, self._names) is not None
        if is_chat and (not name or holds_messages(first_value)):
            return {}
        if isinstance(first_value, list):
            return {"messages": text_field}
        return {"text": text_field}

    def _first_fit(self, shape: Shape | None, named: Mapping[str, str], names: list[str]) -> Layout | None:
        """The layout of the first rule that finds all its required roles, and has a use for all that are named."""
        for number, rule in enumerate(self._rules):
            if shape not in (None, rule.shape):
                continue
            required, optional = rule.roles.required.keys(), rule.roles.optional.keys()
            columns = with_usual_names(named, rule.roles.required, names)
            if not required <= columns.keys() <= required | optional:
                continue
            if not rule.roles.holds_turns or any(self._holds_turns(columns, role) for role in rule.roles.holds_turns):
                return Layout(number, columns, list(named))
        return None

    def _image_column(self, name: str) -> str:
        """The first rows may have no images. So a missing column is an error only if its name is nearly another's."""
        if difflib.get_close_matches(name, self._names, cutoff=_LIKE_A_SLIP):
            return column(self._names, name)
        return find_column(self._names, name) or name

    def _rendered_text(self) -> dict[str, str]:
        """The role `text` for the last column that a template handler wrote, unless several make a shape together."""
        rendered = list(self._rows[0].rendered)
        if not rendered or not self._task.is_sft:
            return {}
        together = self._first_fit(None, {}, rendered)
        if together and len(together.columns) > 1:
            return {}
        return {"text": rendered[-1]}

    def _refuse_preference_data(self) -> None:
        """Refuse rows that seem to hold bad answers, unless the config shows that its writer knows of them."""
        if not self._task.is_sft:
            return
        if self._names == _COLUMNS_OF_KTO_EXPORT and not self._filter:
            raise self._hints.bad_answers("label")
        for usual_name in KTO_LABEL_NAMES:
            label = find_column(self._names, usual_name)
            is_filtered = re.search(rf"\b{usual_name}\b", self._filter or "", re.IGNORECASE)
            if label and not is_filtered and self._has_replies() and self._has_false_in(label):
                raise self._hints.bad_answers(label)

        if "input_ids" in self._names or self._rendered_text():
            return
        for better_name, worse_name in PREFERENCE_PAIRS.items():
            better = find_column(self._names, better_name)
            if better and find_column(self._names, worse_name) and not (self._filter and self._has_replies()):
                raise self._hints.pair_of_answers(better)

    def _has_false_in(self, name: str) -> bool:
        return any(str(row.cells.get(name)).strip().lower() == "false" for row in self._rows)

    def _holds_turns(self, columns: Mapping[str, str], role: str) -> bool:
        """Whether the first value in a role's column is turns. A completion's text is what the model is to write."""
        values = (row.cells.get(columns[role]) for row in self._rows)
        value = next((value for value in values if not is_blank(value)), None)
        if role == "completion" and isinstance(value, str):
            return False
        return holds_turns(value, only_messages=role in ("prompt", "completion", "chosen", "rejected"))

    def _has_replies(self) -> bool:
        """Whether the columns make a shape that has a prompt and an answer."""
        layout = self._first_fit(None, {}, [name for name in self._names if name != "input_ids"])
        return layout is not None and self._rules[layout.rule_index].shape != "text"
