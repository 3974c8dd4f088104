"""Another name for verify_learning.py."""

import sys

from verify_learning import main

if __name__ == "__main__":
    sys.exit(main())
