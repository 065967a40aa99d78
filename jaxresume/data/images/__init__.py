"""A folder of images, one subfolder a class."""
