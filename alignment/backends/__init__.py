"""Training on one stack. These modules run in that stack's interpreter, never in the harness."""
