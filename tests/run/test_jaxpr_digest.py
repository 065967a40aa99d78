"""What changes the digest of a traced function, and what does not."""

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxresume.run.resume import jaxpr_digest

X = jax.ShapeDtypeStruct((8, 8), jnp.float32)


def traced(source, file="one.py"):
    """The last function that `source` defines, or the value of its `f`."""
    names = {"jax": jax, "jnp": jnp, "np": np, "pl": pl, "everywhere": everywhere}
    exec(compile(source, file, "exec"), names)
    return jax.jit(names.get("f") or [*names.values()][-1]).trace(X)


def everywhere(*spec):
    return NamedSharding(Mesh(jax.devices(), "data"), PartitionSpec(*spec))


BACKWARD = """
@jax.custom_vjp
def inner(x): return x
inner.defvjp(lambda x: (x, None), lambda _, g: (g * EDIT,))
f = jax.grad(lambda x: inner(x).sum())
"""
KERNEL = """
def kernel(x_ref, out_ref):
    out_ref[...] = x_ref[...] * 2
    out_ref[0] = x_ref[EDIT]
def call(x):
    block = pl.BlockSpec((4, 8), lambda i: (i, 0))
    return pl.pallas_call(kernel, x, grid=2, in_specs=[block], out_specs=block)(x)
"""
LARGE = """
table = np.ones(1_000_000, "float32")
table[654_321] = EDIT
table = {}(table)
f = lambda x: x * table[x.astype(int)]
"""
EDITS = {
    "activation": ("f = lambda x: jax.nn.EDIT(x)", "relu", "tanh"),
    "last bit of a constant": ("f = lambda x: x * EDIT", "1.0000001", "1.0000002"),
    "order of operands": ("f = lambda x: jnp.subtract(EDIT)", "x, x.T", "x.T, x"),
    "order of results": ("f = lambda x: (EDIT)", "x, -x", "-x, x"),
    "axis": ("f = lambda x: x.sum(EDIT)", "0", "1"),
    "type": ("f = lambda x: x.astype(jnp.EDIT)", "float16", "bfloat16"),
    "precision": ("f = lambda x: jnp.dot(x, x, precision='EDIT')", "default", "highest"),
    "large array": (LARGE.format("jnp.asarray"), "2", "3"),
    "large NumPy array": ("f = lambda x: x[0, 0] * np.r_[np.ones(10**6), EDIT, 1]", "2", "3"),
    "array in bfloat16": ("a = jnp.full(8, EDIT, 'bfloat16'); f = lambda x: x * a", "2", "3"),
    "array in a jit": ("a = np.full(8, EDIT); f = lambda x: jax.jit(lambda y: y * a)(x)", "2", "3"),
    "key": ("k = jax.random.key(EDIT); f = lambda x: x + jax.random.normal(k)", "0", "1"),
    "scan": ("f = lambda x: jax.lax.scan(lambda c, r: (c + EDIT * r, r), x[0], x)", "2", "3"),
    "branch": ("f = lambda x: jax.lax.cond(x[0, 0] > 0, jnp.sin, jnp.EDIT, x)", "cos", "exp"),
    "remat": ("f = jax.grad(jax.checkpoint(lambda x: jnp.EDIT(x).sum()))", "cos", "exp"),
    "side of a search": ("f = lambda x: jnp.searchsorted(x[0], x, side='EDIT')", "left", "right"),
    "slice of a reference": ("f = lambda x: jax.new_ref(x)[EDIT]", ":4", "4:"),
    "backward rule": (BACKWARD, "2", "3"),
    "kernel": (KERNEL, "0", "1"),
    "kernel's slice": (KERNEL.replace("[0]", "[:2]"), ":2", "2:"),
    "kernel's blocks": (KERNEL.replace("EDIT", "0").replace("(i, 0)", "(EDIT, 0)"), "i", "1 - i"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_changes_the_digest_and_a_move_does_not(edit):
    source, *values = EDITS[edit]
    before, after = (source.replace("EDIT", value) for value in values)
    moved = "# A comment.\n\n" + before.replace("kernel", "body").replace("x_ref", "a_ref")
    digest = jaxpr_digest.digest(traced(before))
    assert jaxpr_digest.digest(traced(moved, "/else/where.py")) == digest
    assert jaxpr_digest.digest(traced(after)) != digest


@pytest.mark.parametrize(
    "source",
    [
        "def other(rows):\n c = jnp.cos(rows)\n s = jnp.sin(rows)\n return s - c",
        "def f(x):\n unused = x * 3\n return jnp.sin(x) - jnp.cos(x)",
        "def f(x):\n jax.debug.print('{}', x)\n return jnp.sin(x) - jnp.cos(x)",
        "f = lambda x: jax.jit(lambda y: jnp.sin(y))(x) - jax.named_call(jnp.cos, name='c')(x)",
        "f = lambda x: jax.ad_checkpoint.checkpoint_name(jnp.sin(x), 'a') - jnp.cos(x)",
        "f = lambda x: jax.lax.with_sharding_constraint(jnp.sin(x), everywhere()) - jnp.cos(x)",
    ],
)
def test_the_same_arithmetic_has_the_same_digest(source):
    plain = traced("f = lambda x: jnp.sin(x) - jnp.cos(x)")
    assert jaxpr_digest.digest(traced(source)) == jaxpr_digest.digest(plain)


def test_the_body_counts_with_jaxs_next_remat_too():
    source = "f = jax.grad(jax.checkpoint(lambda x: jnp.{}(x).sum()))"
    with jax._src.config.remat3(True):
        one, other = (jaxpr_digest.digest(traced(source.format(x))) for x in ("cos", "exp"))
    assert one != other


@pytest.mark.parametrize(
    "around",
    [
        "jax.lax.scan(lambda c, r: (body(c + r), r), x[0], x)[0]",
        "jax.lax.cond(x[0, 0] > 0, body, jnp.cos, x)",
        "jax.checkpoint(body)(x)",
    ],
)
def test_a_print_inside_a_loop_or_a_branch_does_not_count(around):
    source = f"def body(y):\n LINE\n return jnp.sin(y)\nf = jax.grad(lambda x: {around}.sum())"
    quiet, loud = (traced(source.replace("LINE", x)) for x in ("pass", "jax.debug.print('{}', y)"))
    assert jaxpr_digest.digest(quiet) == jaxpr_digest.digest(loud)


def test_a_host_callback_counts_by_its_arguments_and_not_by_its_address():
    source = "f = lambda x: jax.pure_callback(lambda y: y, x, {})"
    one, same, other = (traced(source.format(argument)) for argument in ("x", "x", "-x"))
    assert jaxpr_digest.digest(one) == jaxpr_digest.digest(same) != jaxpr_digest.digest(other)


def test_a_summary_tells_other_values_of_an_array_from_other_code():
    source = "a = np.full(8, {}, 'float32'); f = lambda x: jnp.{}(x * a)"
    edits = ((2, "sin"), (3, "sin"), (2, "cos"))
    one, values, code = (jaxpr_digest.summarise(traced(source.format(*x))) for x in edits)
    assert one.digest != values.digest
    assert one.without_arrays == values.without_arrays != code.without_arrays
    assert {*code.operations.split()} - {*one.operations.split()} == {"cos"}
