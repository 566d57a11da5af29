"""The files that `decontaminate` names."""

from dataclasses import dataclass
from typing import Self

from tuning.errors import TuningError, first_few, listed, located, unknown
from tuning.sources.chunk import BadRow, Row
from tuning.sources.discovery import all_files
from tuning.sources.places import Place
from tuning.spec.dataset import DataSetConfig
from tuning.spec.settings import Decontaminate
from tuning.transform.cells import find_column, is_null
from tuning.transform.contamination import texts_in
from tuning.transform.overlap import FEWEST_WORDS, PhraseIndex


@dataclass(frozen=True)
class Benchmark:
    """The phrases that no training row may hold. Workers get only those, and not their places."""

    phrases: PhraseIndex
    places: list[Place]
    """The place of each of the benchmark's texts."""

    @classmethod
    def read(cls, config: Decontaminate) -> Self:
        """Read the files. A bad row is never skipped here, since what it was meant to keep out would be trained."""
        texts: list[str] = []
        places: list[Place] = []
        all_columns: dict[str, None] = {}
        for chunk in all_files(DataSetConfig(name="decontaminate", data_paths=config.data_paths)).chunks():
            for place, row in chunk.rows():
                if isinstance(row, BadRow):
                    raise TuningError(f"{place}: {row.reason}")
                all_columns |= dict.fromkeys(row)
                with located(place):
                    cells = _chosen_cells(row, config.columns)
                for text in texts_in(cells):
                    texts.append(text)
                    places.append(place)
        for name in config.columns:
            if not find_column(all_columns, name):
                raise TuningError(unknown("column", name, all_columns))
        phrases = PhraseIndex(texts, config.ngram)
        if not phrases:
            fewest = min(FEWEST_WORDS, config.ngram)
            where = f"the columns {listed(config.columns)}" if config.columns else "these files"
            raise TuningError(f"{where} have no text of {fewest} words or more, so no row could match. Check them.")
        return cls(phrases, places)

    def describe(self, phrase: int) -> tuple[Place, str]:
        """Where the phrase with this number stands, and its words."""
        text, words = self.phrases.describe(phrase)
        return self.places[text], words


def _chosen_cells(row: Row, columns: list[str]) -> Row:
    """The row's cells in those of `columns` that it has, or all its cells if no columns are named."""
    if not columns:
        return row
    present = [name for name, value in row.items() if not is_null(value)]
    chosen = {name: row[name] for column in columns if (name := find_column(present, column))}
    if not chosen:
        raise TuningError(
            f"the row has no value for {listed(columns)}, so nothing of it would be kept out of training. "
            f"Add one of its own to `columns`: {first_few(present)}."
        )
    return chosen
