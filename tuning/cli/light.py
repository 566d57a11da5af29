"""Load transformers for its tokenizers alone."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_torch() -> Iterator[None]:
    """transformers imports torch wherever it is installed, which takes longer than tokenizing most datasets.

    It then believes for good that there is none, so this is only for a process that will build no model.
    """
    if "torch" in sys.modules or "transformers" in sys.modules:
        yield
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    logging.getLogger("transformers").addFilter(lambda record: "PyTorch was not found" not in record.getMessage())
    try:
        yield
    finally:
        del sys.modules["torch"]
