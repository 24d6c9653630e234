"""The device mesh, collectives, tensor-parallel layers, parameter sharding and the Ray adapter."""
