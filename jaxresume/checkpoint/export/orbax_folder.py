"""Write a bare Orbax pytree piece by piece. Orbax's own save needs every array in memory at once.

Leaves are marked as NumPy arrays, which ties the checkpoint to no devices.
"""

import json
import time
from collections import Counter

from jaxresume.checkpoint import zarr_io
from jaxresume.checkpoint.reading import items, nodes
from jaxresume.checkpoint.reading.entries import Keys, Layout, Pieces
from jaxresume.errors import Refused
from jaxresume.storage import files
from jaxresume.storage.files import Path

_HANDLER = "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler"
_CONSTANTS = {type(None): "None", dict: "Dict", list: "List", tuple: "Tuple", str: "string"}


def write(path: Path, layout: Layout, pieces: Pieces) -> None:
    for name, count in Counter(map(_stored_name, layout.paths())).items():
        if count > 1:
            raise Refused(f"Orbax would store two leaves as {name}. Write a .safetensors file.")
    began = time.time_ns()
    files.make_folder(path)
    arrays = {
        name: zarr_io.create(path, _stored_name(entry.keys), entry)
        for name, entry in layout.arrays.items()
    }
    written = dict.fromkeys(arrays, 0)
    for name, piece in pieces:
        if piece.size:
            zarr_io.write(path, arrays[name], written[name], piece)
            written[name] += piece.size
    documents = _metadata(layout)
    documents[items.STEP_METADATA] = {
        "item_handlers": _HANDLER,
        "init_timestamp_nsecs": began,
        "commit_timestamp_nsecs": time.time_ns(),
    }
    for name, document in documents.items():
        files.make_folder((path / name).parent)
        files.write(path / name, json.dumps(document).encode())
    files.write(path / items.COMMITTED, b"Exported by jaxresume.\n")


def _metadata(layout: Layout) -> dict[str, object]:
    arrays, constants = layout.arrays.values(), layout.constants.items()
    kinds = {entry.keys: "scalar" if entry.scalar else "np.ndarray" for entry in arrays}
    kinds.update({keys: _CONSTANTS[type(value)] for keys, value in constants})
    # A list of NNX layers has a named child too. Orbax can read such a node only as a dict.
    dicts = {keys[:at] for keys in kinds for at, key in enumerate(keys) if isinstance(key, str)}
    tree = {str(tuple(map(str, keys))): _node(keys, kind, dicts) for keys, kind in kinds.items()}
    documents: dict[str, object] = {
        items.TREE_METADATA: {
            "tree_metadata": tree,
            "use_ocdbt": False,
            "use_zarr3": True,
            "store_array_data_equal_to_fill_value": True,
        }
    }
    if strings := {_stored_name(keys): x for keys, x in constants if isinstance(x, str)}:
        documents[nodes.STRINGS] = strings
    if any(entry.key_impl for entry in arrays):
        described = (
            {
                "param_name": _stored_name(entry.keys),
                "write_shape": entry.shape,
                "chunk_shape": entry.shape,
                "ext_metadata": {"random_key_impl": entry.key_impl} if entry.key_impl else None,
            }
            for entry in arrays
        )
        documents[nodes.KEY_TYPES] = {
            "array_metadatas": [{"array_metadata": array} for array in described]
        }
    return documents


def _node(keys: Keys, kind: str, dicts: set[Keys]) -> dict[str, object]:
    stored = kind in ("np.ndarray", "scalar", "string")
    return {
        "key_metadata": [
            {"key": str(key), "key_type": nodes.DICT_KEY if keys[:at] in dicts else nodes.LIST_KEY}
            for at, key in enumerate(keys)
        ],
        "value_metadata": {"value_type": kind, "skip_deserialize": not stored},
    }


def _stored_name(keys: Keys) -> str:
    return ".".join(map(str, keys))
