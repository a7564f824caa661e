"""The compiled programs of a step, and what feeds them. Programs are pure functions over pytrees.

An `Executor` has all of an engine's: its `ModelRunner` runs the forward pass on the paged cache, its `Sampler` draws
tokens, and its `Scorer` runs the policy at a prune point. `sizing` chooses their shapes, and `platform` their kernels.
"""
