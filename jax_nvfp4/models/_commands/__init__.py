"""What the commands of `jax-nvfp4` do with models. `jax_nvfp4/__main__.py` has their options."""
