"""Prints the results of Optax, PyTorch and optaxclip that the README and the manual quote."""

import importlib.util
import math

import jax
import jax.numpy as jnp
import optax

import optaxclip as oc


def step(tx: optax.GradientTransformation, grads: jax.Array, **extra: float) -> jax.Array:
    return optax.with_extra_args_support(tx).update(grads, tx.init(grads), grads, **extra)[0]


def pytorch() -> None:
    import torch

    print("PyTorch")
    for values, p in (([math.inf, 1.0], 2), ([3e-6, 4e-6], 2), ([3.0, 4.0], -1)):
        param = torch.zeros(2, requires_grad=True)
        param.grad = torch.tensor(values)
        torch.nn.utils.clip_grad_norm_(param, 1e-6, p)
        print(f"  {values}, limit 1e-6, ord {p}: {param.grad.numpy()}")


def main() -> None:
    for label, library, norm in (("Optax", optax, optax.tree.norm), ("ours", oc, oc.tree_norm)):
        print(label)
        for values, dtype, limit in (
            ([300, 400], "float16", 1.0),
            ([3e20, 4e20], "float32", 1.0),
            ([0, 0], "float32", 0.0),
        ):
            clipped = step(library.clip_by_global_norm(limit), jnp.array(values, dtype))
            print(f"  {dtype} {values}, limit {limit}: {clipped}")
        print("  norm of 1000 bfloat16 ones:", norm([jnp.ones(1, jnp.bfloat16)] * 1000))
        for name in ("adaptive_grad_clip", "clip_by_block_rms"):
            tx = getattr(library, name)(1.0)
            slope = jax.grad(lambda x, tx=tx: step(tx, x).sum())(jnp.zeros(2))
            print(f"  derivative of {name} at zero: {slope}")

    clip, scaled = oc.clip_by_global_norm(1.0), 1024 * jnp.array([0.3, 0.4])
    print("Clipped, then unscaled:", step(optax.chain(clip, oc.unscale()), scaled, loss_scale=1024))
    parts = jnp.array([[4.0, 0.0], [0.0, 1.0]])
    print("Clipped, then averaged:", (step(clip, parts[0]) + step(clip, parts[1])) / 2)
    print("Averaged, then clipped:", step(clip, parts.mean(0)))
    if importlib.util.find_spec("torch"):
        pytorch()


if __name__ == "__main__":
    main()
