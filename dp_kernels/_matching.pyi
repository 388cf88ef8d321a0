import numpy as np
from numpy.typing import ArrayLike

def match(
    truth_index: ArrayLike,
    detection_index: ArrayLike,
    overlap: ArrayLike,
    similarity: ArrayLike,
    truth_roles: ArrayLike,
    detection_roles: ArrayLike,
    scores: ArrayLike,
    forgiven: ArrayLike,
    /,
) -> tuple[np.ndarray, np.ndarray]: ...
