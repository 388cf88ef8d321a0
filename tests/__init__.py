from pathlib import Path

# Samples of public data sets, which are not part of the repository.
SAMPLES = Path(__file__).parents[2] / "shared" / "data"
