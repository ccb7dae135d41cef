"""From an environment and a behaviour to packed episodes."""
