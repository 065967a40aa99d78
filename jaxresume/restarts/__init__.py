"""`train --restarts`: the policy, and the small process that applies it. No JAX."""
