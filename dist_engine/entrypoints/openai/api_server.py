"""The same as `dist-engine serve`."""

import sys

from dist_engine.cli.main import main

if __name__ == "__main__":
    main(["serve", *sys.argv[1:]])
