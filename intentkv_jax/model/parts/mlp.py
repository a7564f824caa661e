"""The gated feed-forward network, SwiGLU (Shazeer, 2020)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from intentkv_jax.model.mesh import all_reduce
from intentkv_jax.model.parts.base import Context, Hidden, Params, add_bias, apply_linear, project
from intentkv_jax.model.parts.weight import Cut, Weight, linear


@dataclass(frozen=True)
class MLP:
    width: int
    bias: bool = False

    @property
    def divided(self) -> dict[str, int]:
        return {"MLP's width": self.width}

    def weights(self, hidden: int, module: str = "mlp") -> dict[str, Weight]:
        rows = {f"{module}.gate_proj": self.width, f"{module}.up_proj": self.width}
        gate_up = linear("gate_up", rows, hidden, Cut(0, (self.width, self.width)), self.bias)
        return gate_up | linear("down", {f"{module}.down_proj": hidden}, self.width, Cut(1, (self.width,)), self.bias)

    def partial_sum(self, params: Params, x: Hidden) -> Hidden:
        """This device's term of the result, without the bias."""
        gate, up = jnp.split(apply_linear(params["gate_up"], x), 2, axis=-1)
        return project(jax.nn.silu(gate) * up, params["down"]["weight"])

    def __call__(self, params: Params, x: Hidden, context: Context) -> Hidden:
        return add_bias(params["down"], all_reduce(self.partial_sum(params, x)))
