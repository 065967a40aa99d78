"""Token stores, and the records that are cut or packed from them."""
