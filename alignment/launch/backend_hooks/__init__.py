"""The hooks that come with each backend. They run after the user's own, in the side's interpreter."""
