"""The one session that attaches to a trainer. It needs only the standard library, numpy and that framework."""
