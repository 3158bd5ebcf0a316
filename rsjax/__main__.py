"""``python -m rsjax``."""

from rsjax.cli import main

if __name__ == "__main__":
    main(prog_name="rsjax")
