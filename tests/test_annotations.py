import jax.numpy as jnp
import pytest
from jaxtyping import TypeCheckError

from intentkv_jax.model.rope import rotate
from pallas_kernels import Backend, gather_pages


def test_a_call_whose_shapes_contradict_its_annotations_fails():
    angles = jnp.ones((1, 1, 2))
    with pytest.raises(TypeCheckError):
        rotate(jnp.ones((3, 2, 4)), (angles, angles))  # It would broadcast.
    with pytest.raises(TypeCheckError):
        gather_pages(jnp.ones((4, 3, 16, 8)), jnp.ones(2, int), Backend())
