"""PaddleFormers' own model classes and loader, trained by the loop of the `paddle` backend."""
