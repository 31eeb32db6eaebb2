"""Recording single operations inside a trainer. `descent` pairs two sides' records."""
