"""Functions for the batches of language models."""

from feedline.text.causal import causal_lm

__all__ = ["causal_lm"]
