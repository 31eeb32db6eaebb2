"""The dump format, and readers for other tools' files."""
