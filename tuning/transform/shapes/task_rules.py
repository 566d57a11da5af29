"""The shapes of the tasks other than SFT. In each list, the first rule that fits a dataset's columns wins."""

from dataclasses import replace

from tuning.spec import column_names
from tuning.spec.column_names import NamesByRole
from tuning.transform.shapes import answers, prompts
from tuning.transform.shapes.rules import Reader, ShapeRule


def _pair_rules(read: Reader, optional: NamesByRole) -> tuple[ShapeRule, ...]:
    return tuple(
        ShapeRule(shape, replace(roles, optional={**roles.optional, **optional}), read, "on both answers")
        for shape, roles in column_names.PAIRS
    )


DPO_RULES = _pair_rules(answers.read_pair, {})
REWARD_RULES = _pair_rules(answers.read_pair_with_margin, column_names.MARGIN_ROLE)
KTO_RULES = (
    *_pair_rules(answers.read_pair_as_two, {}),
    *(ShapeRule(shape, roles, answers.read_labelled, "on the answer") for shape, roles in column_names.LABELLED),
)

_NOTHING = "on replies that the trainer will generate"
PROMPT_RULES = (
    ShapeRule("pretokenized", column_names.EXPORTED_PROMPT, prompts.read_exported_prompt, _NOTHING),
    *(ShapeRule(shape, roles, prompts.read_prompt, _NOTHING) for shape, roles in column_names.PROMPTS),
)
