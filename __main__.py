"""The entry point for `python -m beamtwin`."""

from .cli.main import main

if __name__ == "__main__":
    main()
