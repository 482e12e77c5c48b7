"""Runs a kernel on each shard of a call, whether the mesh is explicit or automatic."""
