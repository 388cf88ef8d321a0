import sys

from diffpillars.cli import main

sys.exit(main())
