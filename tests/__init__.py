import os
from pathlib import Path

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
# Samples of public data sets, which are not part of the repository. samples.md lists them.
SAMPLES = Path(os.environ.get("DIFFPILLARS_SAMPLES") or ROOT.parent / "shared" / "data").resolve()
