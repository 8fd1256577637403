"""`python -m dist_engine` is the same as the `dist-engine` command."""

from dist_engine.cli.main import main

if __name__ == "__main__":
    main()
