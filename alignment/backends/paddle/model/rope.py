from alignment.reference.model.rope import Yarn

__all__ = ["Yarn"]
