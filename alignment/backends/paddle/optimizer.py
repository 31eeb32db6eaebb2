from alignment.reference.optimizer import AdamW

__all__ = ["AdamW"]
