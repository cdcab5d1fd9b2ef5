"""The safeops-bench command: `suites` lists the `cases`, and `harness` checks and times them."""
