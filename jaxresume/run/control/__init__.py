"""What interrupts a run: signals, hangs, and the hosts' agreement on them."""
