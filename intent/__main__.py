"""`python -m intent`."""

from intent.cli import main

if __name__ == "__main__":
    main()
