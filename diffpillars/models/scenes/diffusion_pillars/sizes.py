"""The sizes of picture that DiffusionPillars' networks can handle."""

from diffpillars.errors import InputError
from diffpillars.images import Size

SIZE_STEP = 16  # the backbone's coarsest stride
MAX_ASPECT = 4


def check_shape(size: Size) -> None:
    """Raises if a picture is too long for the model."""
    if not 1 / MAX_ASPECT <= size.height / size.width <= MAX_ASPECT:
        raise InputError(
            f"a picture's sides may differ at most fourfold, got {size.width} x {size.height}"
        )


def working_size(size: Size, width: int) -> Size:
    """The size at which a picture is handled, if its width becomes `width`."""
    check_shape(size)
    return Size(max(round(width * size.height / size.width / SIZE_STEP), 1) * SIZE_STEP, width)
