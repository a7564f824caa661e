import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from intentkv_jax.policies.selection import select


@given(st.lists(st.sampled_from([-np.inf, 0.0, 1.0, 2.5, np.inf]), min_size=1, max_size=30), st.data())
def test_drops_the_lowest_scores_and_the_oldest_among_equals(scores, data):
    logical = data.draw(st.permutations(range(len(scores))))
    drop = data.draw(st.integers(1, len(scores)))
    order = sorted(range(len(scores)), key=lambda i: (scores[i], logical[i]))
    assert np.flatnonzero(select(np.array(scores), np.array(logical), drop)).tolist() == sorted(order[:drop])
