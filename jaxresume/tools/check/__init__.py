"""`train --check`: find what a launch would refuse, without training or writing anything."""
