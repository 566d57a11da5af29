"""Let TRL's preference losses run on a step in which the ranks have batches of unequal size, or only a filler.

They gather values from all ranks, for their metrics and for KTO's KL estimate, and take the batches for equal.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object


class _OnePerRank(NamedTuple):
    """A sum or a mean from each rank that has examples. TRL's losses go on to call one of these methods."""

    values: torch.Tensor
    batch_sizes: torch.Tensor

    def sum(self) -> torch.Tensor:
        return self.values.sum()

    def nansum(self) -> torch.Tensor:
        return self.values.nansum()

    def mean(self) -> torch.Tensor:
        """Return the mean over all examples, of which each value is the mean over one rank's."""
        return (self.values * self.batch_sizes).sum() / self.batch_sizes.sum()


@contextmanager
def gathering_only_examples(accelerator: Accelerator, batch_sizes: list[int]) -> Iterator[None]:
    """Within the block, gathering takes tensors of any size, and leaves out the ranks whose batch size is 0."""
    if len(set(batch_sizes)) == 1:
        yield
        return

    def gather(tensor: torch.Tensor) -> torch.Tensor | _OnePerRank:
        of_ranks = zip(gather_object([tensor.detach().cpu()]), batch_sizes, strict=True)
        parts = [part.to(tensor.device) for part, size in of_ranks if size]
        if tensor.ndim:
            return torch.cat(parts)
        return _OnePerRank(torch.stack(parts), torch.tensor(list(filter(None, batch_sizes)), device=tensor.device))

    accelerator.gather = accelerator.gather_for_metrics = gather
    try:
        yield
    finally:
        del accelerator.gather, accelerator.gather_for_metrics  # This uncovers the methods of its class again.
