"""Residual heads: the learned part of a policy, how one is stored, and how the default's is fitted."""
