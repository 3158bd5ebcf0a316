"""`python -m rsjax.native` compiles the kernels of an installed rsjax."""

import sys
from pathlib import Path

from rsjax.native.build import BuildError, build

try:
    print(f"Built {build(Path(__file__).parent)}")
except (BuildError, OSError) as error:
    sys.exit(f"The native kernels were not built: {error}")
