import jax

# Placement and sharding are tested on four devices.
jax.config.update("jax_num_cpu_devices", 4)
