"""`python -m raykg` is the `raykg` command."""

from raykg.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
