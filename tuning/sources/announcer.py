"""Say what was found out about a dataset's files, but not for each of thousands."""

import logging
from collections import Counter
from dataclasses import dataclass, field

from tuning.log import log

_ANNOUNCED = 5


@dataclass
class Announcer:
    dataset: str
    said: Counter[str] = field(default_factory=Counter)
    messages: set[str] = field(default_factory=set)

    def __call__(self, kind: str, message: str, level: int = logging.INFO) -> None:
        if self.said[kind] < _ANNOUNCED and message not in self.messages:
            self.messages.add(message)
            self.said[kind] += 1
            log.log(
                level,
                f"{self.dataset}: {message}" + ". Others like it go unmentioned" * (self.said[kind] == _ANNOUNCED),
            )
