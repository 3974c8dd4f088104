"""`python -m worldmodel`."""

import os
import sys

from worldmodel.cli.main import main

if __name__ == "__main__":
    # -m puts the working directory first on the path, where a user's environments.py would hide ours.
    if sys.path and sys.path[0] in ("", os.getcwd()):  # noqa: PTH109
        sys.path.append(sys.path.pop(0))
    sys.exit(main())
