import os

import jax

# No test, nor any process that one starts, follows the user's own tuning.
os.environ["PORTAKERN_TUNING_FILE"] = "off"
os.environ["PORTAKERN_CUDA_CACHE"] = "off"

# Placement and sharding are tested on four devices.
jax.config.update("jax_num_cpu_devices", 4)
