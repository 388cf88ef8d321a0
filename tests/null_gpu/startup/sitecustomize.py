"""`python -m tests.null_gpu --values` puts this on the path, so every Python process runs it."""

from tests.null_gpu import values

values.install()
