"""The entry point. It imports torch only once it can catch Ctrl-C, since that takes seconds."""

import sys

INTERRUPTED = 130  # the shell's status for Ctrl-C


def main(argv: list[str] | None = None) -> int:
    try:
        from safeops_bench import cli

        return cli.main(argv)
    except KeyboardInterrupt:
        print("safeops-bench: interrupted.", file=sys.stderr)
        return INTERRUPTED


if __name__ == "__main__":
    raise SystemExit(main())
