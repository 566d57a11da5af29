"""Tell the user what came of a dataset's rows. A prepared dataset does so once, and a stream as its tally grows."""

from tuning.catalog.checks import run_checks
from tuning.catalog.losses import loss_findings
from tuning.catalog.summaries import count_notes, layout_notes
from tuning.catalog.tally import Tally
from tuning.findings import announce


def announce_layout(tally: Tally) -> None:
    for finding in layout_notes(tally):
        announce(finding)


def announce_counts(tally: Tally, when: str = "") -> None:
    """Announce the counts and the losses as they are now, and any likely mistake that is new."""
    for finding in [*count_notes(tally, when), *loss_findings(tally)]:
        announce(finding)
    announce_mistakes(tally)


def announce_mistakes(tally: Tally) -> None:
    """Announce what the checks find. Each finding is announced once, though its numbers may grow."""
    tally.announcer.announce(run_checks(tally))
