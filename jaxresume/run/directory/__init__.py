"""The stored run: its attempts, their journals and requests. Nothing here imports JAX."""
