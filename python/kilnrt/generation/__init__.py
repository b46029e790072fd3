"""Text generation, as docs/generation.md describes it. Nothing here imports torch as it loads."""
