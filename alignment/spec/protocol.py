"""Prefixes of the log lines by which a worker speaks to the harness."""

PROGRESS = "align-progress: "
ERROR = "align-error: "  # followed by the message as a JSON string
