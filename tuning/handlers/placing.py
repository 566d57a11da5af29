"""Give each of a row's images its place in the text, which the character IMAGE then marks."""

from typing import Any

from tuning.chat.conversation import IMAGE, Message
from tuning.chat.values import read_list
from tuning.errors import TuningError
from tuning.handlers.context import Context
from tuning.handlers.fields import Fields
from tuning.images.files import unwrapped

PLACEHOLDER = "<image>"


def images_of(fields: Fields) -> list[Any]:
    """Those of the row's image column."""
    value = fields.value("images") if "images" in fields else []
    if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]"):
        value = read_list(value, "images")
    return [image for image in map(unwrapped, value if isinstance(value, list) else [value]) if image is not None]


def placed_in_messages(messages: list[Message], fields: Fields, context: Context) -> tuple[list[Message], list[Any]]:
    """The messages with their marks, and the images in the order of those."""
    listed = images_of(fields) if "images" in fields else []
    parts = [part for message in messages if "images" in message for part in message["images"]]
    if parts or listed:
        context.encoder.required_expander()
    elif not _expects_images(fields, context):
        return messages, []
    placed = [{key: value for key, value in message.items() if key != "images"} for message in messages]
    asking = [message for message in placed if message["role"] != "assistant"]
    for message in () if parts else asking:
        message["content"] = message["content"].replace(PLACEHOLDER, IMAGE) if listed else _unmarked(message["content"])
    marks = sum(message["content"].count(IMAGE) for message in asking)
    if listed and not marks:
        if not (first := next((message for message in asking if message["role"] == "user"), None)):
            raise TuningError("the row has images, and no user turn for them to open.")
        first["content"], marks = IMAGE * len(listed) + first["content"], len(listed)
    images = _filled(parts, listed) if parts else listed
    _check_count(marks if images else 0, len(images))
    return placed, images


def placed_in_text(text: str, fields: Fields, context: Context) -> tuple[str, list[Any]]:
    """For text that no template renders. It gets the processor's token at once."""
    if not (listed := images_of(fields)):
        return _unmarked(text) if _expects_images(fields, context) else text, []
    token = context.encoder.required_expander().token
    if token != PLACEHOLDER and token in text:  # It is as a template wrote it.
        return text, listed
    if PLACEHOLDER not in text:
        text = PLACEHOLDER * len(listed) + text
    _check_count(text.count(PLACEHOLDER), len(listed))
    return text.replace(PLACEHOLDER, context.encoder.framed_image_token), listed


def _expects_images(fields: Fields, context: Context) -> bool:
    return fields.reads_images and context.encoder.expander is not None


def _unmarked(text: str) -> str:
    _check_count(text.count(PLACEHOLDER), 0)
    return text


def _filled(parts: list[Any], listed: list[Any]) -> list[Any]:
    """A part that holds no image takes the column's next, or the one at its `index`."""
    own = list(map(unwrapped, parts))
    blanks = [part for part, image in zip(parts, own, strict=True) if image is None]
    if not blanks and listed == own:
        return own
    _check_count(len(blanks), len(listed))
    order = [part.get("index", at) if isinstance(part, dict) else at for at, part in enumerate(blanks)]
    if sorted(order, key=str) != sorted(range(len(listed)), key=str):
        raise TuningError(f"the image parts must have each `index` from 0 to {len(listed) - 1} once; found {order}.")
    rest = (listed[at] for at in order)
    return [next(rest) if image is None else image for image in own]


def _check_count(placeholders: int, images: int) -> None:
    if placeholders != images:
        raise TuningError(
            f"the row has {placeholders} placeholder(s) for images, and {images} image(s). There must be one for each."
        )
