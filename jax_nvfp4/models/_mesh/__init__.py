"""A model over a mesh. Each device runs the whole decoder, on a narrower model that is its part of the real one.

parts.py         what each device gets of a layer and of the vocabulary
placement.py     how the parts and the cache lie in arrays over the mesh
collectives.py   what the devices exchange in the forward pass

`_engine/per_device.py` runs a program on the parts.
"""
