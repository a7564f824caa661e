"""All that fits a retention head.

The `Observer` watches the frozen model on a session, `targets` turns that into examples, and `fit` trains on them.
`default_head` finds a model's shipped head, or else fits one on `study_sessions`.
"""
