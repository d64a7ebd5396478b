"""Turns a user's `score_mod` or `mask_mod` into a program, with its derivatives."""

from jax_attn._mods.tracing import Traced, trace_mask, trace_score

__all__ = ["Traced", "trace_mask", "trace_score"]
