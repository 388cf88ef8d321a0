from pathlib import Path

# Samples of public data sets, which are not part of the repository.
ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
SAMPLES = ROOT.parent / "shared" / "data"
