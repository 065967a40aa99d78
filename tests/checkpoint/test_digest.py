import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxresume.checkpoint import digest, snapshot

DTYPES = ["bool", "int8", "uint16", "int32", "bfloat16", "float16", "float32", "complex64"]
DTYPES += ["float8_e4m3fn", "int4", "float64"]


def text(leaf):
    return digest.begin(leaf)().text


def random_bits(dtype, shape=(4, 6, 2)):
    """Any bit pattern, so NaN payloads and subnormal numbers are among them."""
    dtype = jnp.dtype(dtype)
    high = {"bool": 2, "int4": 16}.get(dtype.name, 256)
    raw = np.random.default_rng(0).integers(0, high, np.prod(shape) * dtype.itemsize, np.uint8)
    return raw.view(dtype).reshape(shape)


def test_the_digest_is_frozen():
    assert text(np.arange(12, dtype=np.float32).reshape(3, 4)) == "893851ce3303a0f4"


@pytest.mark.parametrize("dtype", DTYPES)
def test_it_is_the_same_on_the_host_and_under_any_sharding(dtype, monkeypatch):
    monkeypatch.setattr(digest, "_SMALL", 0)
    monkeypatch.setattr(digest, "_CHUNK", 7)
    array, grid = random_bits(dtype, (8, 60, 2)), np.array(jax.devices()).reshape(2, 2)
    auto, explicit = (
        Mesh(grid, ("a", "b"), axis_types=(kind,) * 2)
        for kind in (AxisType.Auto, AxisType.Explicit)
    )
    shardings = [NamedSharding(auto, spec) for spec in (P(), P("b", "a"), P(None, ("a", "b")))]
    with jax.enable_x64(dtype == "float64"):
        for sharding in (*shardings, NamedSharding(explicit, P("a", None, "b"))):
            placed = snapshot.copy(jax.device_put(array, sharding))
            assert digest.begin(placed)() == digest.begin(array)()


@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "float32", "float64"])
def test_every_single_bit_and_every_swap_shows(dtype):
    array = random_bits(dtype, (3, 4))
    variants = [array, array.reshape(4, 3), array.view(f"i{array.itemsize}")]
    for bit in np.eye(array.nbytes * 8, dtype=bool):
        variants.append((array.view(np.uint8) ^ np.packbits(bit).reshape(3, -1)).view(array.dtype))
    for i, j in zip(*np.triu_indices(12, 1), strict=True):
        swapped = array.copy().ravel()
        swapped[[i, j]] = swapped[[j, i]]
        if swapped.tobytes() != array.tobytes():
            variants.append(swapped.reshape(3, 4))
    assert len(set(map(text, variants))) == len(variants)


def test_a_sharded_array_is_not_gathered():
    sharding = NamedSharding(Mesh(jax.devices(), ("a",)), P(None, "a"))
    array = jax.device_put(jnp.ones((64, 4096)), sharding)
    program = digest._on_devices.lower(array).compile().as_text()
    assert ("all-reduce" in program, "all-gather" in program) == (True, False)


@pytest.mark.parametrize("size", [4, 2**18])
def test_it_notices_values_that_are_not_finite_and_replicas_that_differ(size):
    ones = jnp.ones(size)
    assert [digest.begin(x)().finite for x in (ones, ones.at[1].set(jnp.inf))] == [True, False]
    everywhere = NamedSharding(Mesh(jax.devices(), ("a",)), P())
    copies = [jax.device_put(ones * (n == 3), device) for n, device in enumerate(jax.devices())]
    drifted = jax.make_array_from_single_device_arrays((size,), everywhere, copies)
    assert not digest.begin(drifted)().replicas_agree


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("small", [0, 2**18], ids=["by XLA", "by NumPy"])
def test_pieces_on_several_hosts_add_up_to_the_same(dtype, small, monkeypatch):
    array = random_bits(dtype, (4, 6, 10))
    expected = digest.begin(array)()
    monkeypatch.setattr(digest, "_SMALL", small)
    monkeypatch.setattr(digest, "_CHUNK", 7)
    parts = [
        digest.of_pieces(array.shape, [((i, j, 0), array[i : i + 2, j : j + 3]) for j in (0, 3)])
        for i in (0, 2)
    ]
    assert digest.joined(f"{array.dtype}[4, 6, 10]", parts) == expected
