import pytest
from transformers import (
    AutoProcessor,
)

from tests.support import SMOL_VLM


@pytest.fixture(scope="session")
def smol_vlm():
    """SmolVLM's processor, with tiles so small that an image takes no time."""
    return AutoProcessor.from_pretrained(SMOL_VLM, size={"longest_edge": 64}, max_image_size={"longest_edge": 32})


@pytest.fixture(params=["smol_vlm", "llava"])
def vision(request):
    return request.getfixturevalue(request.param)
