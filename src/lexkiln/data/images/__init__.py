"""Image data: finding the files, inferring their splits and classes, and decoding them."""
