"""From a transformers model to the methods that src/kilnrt/generate runs."""
