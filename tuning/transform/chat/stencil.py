"""Step 4 of finding the replies: carry spans over from the skeleton's rendering to the real one.

The skeleton's rendering is cut into *pieces*: frames at the even indices, and stand-ins at the odd ones. With the real
texts in place of the stand-ins, the pieces must add up to exactly the real rendering, or the row is refused. For the
example of `stand_ins`:

    index       0        1      2            3        4
    skeleton    <user>   ⟨0⟩    <end><bot>   ⟨1⟩      <end>
    real        <user>   Hi     <end><bot>   Hello!   <end>
    starts at   0        6      8            18       24

Frames are the same in both renderings, so each end of a span is stored as a frame and an offset into it. The reply
runs from offset 10 of piece 2 to offset 5 of piece 4. In the real rendering, that is from 8 + 10 to 24 + 5.

An alias (see `aliases`) is cut out and filled in as a stand-in is.
"""

import bisect
import itertools
import json

from tuning.transform.chat.conversation import Span
from tuning.transform.chat.stand_ins import Slot, StandInSpan
from tuning.transform.chat.template import unsuited


class Stencil:
    """The frames of a skeleton's rendering, and spans in it, which can be laid over any row of the same form."""

    def __init__(
        self,
        rendering: str,
        stand_ins: list[StandInSpan],
        aliases: list[StandInSpan],
        slots: list[Slot],
        spans: list[Span],
    ) -> None:
        # Aliases are numbered from -1 down, so that one list can start with the texts and end with the details.
        marks = sorted([*stand_ins, *(alias._replace(number=-1 - alias.number) for alias in aliases)])
        edges = [0]
        for found in marks:
            edges += [found.start, found.end]
        edges.append(len(rendering))
        self._pieces = [rendering[start:end] for start, end in itertools.pairwise(edges)]
        self._numbers = [found.number for found in marks]
        self._detail_count = max((alias.number + 1 for alias in aliases), default=0)
        self._slots = slots
        frame_starts = edges[:-1:2]
        self._spans = [
            (_frame_and_offset(frame_starts, start), _frame_and_offset(frame_starts, end)) for start, end in spans
        ]
        for frame, offset in itertools.chain.from_iterable(self._spans):
            is_past_frame = offset > len(self._pieces[frame]) and frame + 1 < len(self._pieces)
            if is_past_frame and self._numbers[frame // 2] < 0:
                raise unsuited("starts or ends a reply inside an alias")

    def spans_in(self, text: str, texts: list[str], details: list[str]) -> list[Span]:
        """Return the spans as positions in `text`, the real rendering.

        `texts` are what the stand-ins replaced, and `details` what the aliases did.
        """
        if len(details) < self._detail_count:
            raise unsuited("writes a number that can't be told from an alias")
        if details:
            texts = texts + details[::-1]
        # This runs for every row, and nearly every template writes the texts unchanged, so that is tried first.
        pieces = self._pieces.copy()
        pieces[1::2] = [texts[number] for number in self._numbers]
        if "".join(pieces) != text:
            pieces[1::2] = self._texts_as_written(text, texts, has_aliases=bool(details))
            if "".join(pieces) != text:
                raise unsuited("treats the text of a message specially, so that the replies can't be found")

        starts = [0, *itertools.accumulate(map(len, pieces))]
        spans = []
        for (start_frame, start_offset), (end_frame, end_offset) in self._spans:
            spans.append((starts[start_frame] + start_offset, starts[end_frame] + end_offset))
        return spans

    def _texts_as_written(self, rendering: str, texts: list[str], *, has_aliases: bool) -> list[str]:
        """Return what the real rendering has in the place of each stand-in.

        A template may escape a reply's answer or reasoning, but must lose none of it. With aliases, only JSON's
        escaping is taken, since any other difference may be what the template does for one of the details.
        """
        all_written = []
        start = len(self._pieces[0])
        frames_after = range(2, len(self._pieces), 2)
        for number, frame_index in zip(self._numbers, frames_after, strict=True):
            text = texts[number]
            frame = self._pieces[frame_index]
            written = _match_plain_or_json(rendering, start, text, frame)
            if written is None and has_aliases:
                raise unsuited("treats a tool or an argument specially")
            if written is None:
                slot = self._slots[number]
                rest_of_skeleton = "".join(self._pieces[frame_index:])
                written = _read_up_to_frame(rendering, start, frame, rest_of_skeleton)
                must_be_whole = slot.kind in ("text", "reasoning")
                if written is None or (must_be_whole and not _loses_nothing(text, written)):
                    raise unsuited(f"changes the {slot.kind} of message {slot.message + 1}, or treats it specially")
            all_written.append(written)
            start += len(written) + len(frame)
        return all_written


def _frame_and_offset(frame_starts: list[int], position: int) -> tuple[int, int]:
    """Return the index among the pieces of the last frame that starts by `position`, and the offset from it."""
    frame = bisect.bisect_right(frame_starts, position) - 1
    return 2 * frame, position - frame_starts[frame]


def _match_plain_or_json(rendering: str, start: int, text: str, frame: str) -> str | None:
    """Return `text` as it stands at `start`, unchanged or escaped for JSON, with `frame` after it. Else return None."""
    if rendering.startswith(text + frame, start):
        return text
    for ensure_ascii in (False, True):
        escaped = json.dumps(text, ensure_ascii=ensure_ascii)[1:-1]
        if rendering.startswith(escaped + frame, start):
            return escaped
    return None


def _read_up_to_frame(rendering: str, start: int, frame: str, rest_of_skeleton: str) -> str | None:
    """Return what stands between `start` and the next `frame`, for a text whose escaping is unknown.

    The text's end is certain only if no text quotes the frame, so that the frame occurs as often in the rest of the
    rendering as in the rest of the skeleton. Otherwise, this returns None.
    """
    if not frame or rendering.count(frame, start) != rest_of_skeleton.count(frame):
        return None
    return rendering[start : rendering.index(frame, start)]


def _loses_nothing(text: str, written: str) -> bool:
    """Return whether every character of `text`, apart from whitespace, is in `written`, in the same order."""
    position = -1
    for character in "".join(text.split()):
        position = written.find(character, position + 1)
        if position < 0:
            return False
    return True
