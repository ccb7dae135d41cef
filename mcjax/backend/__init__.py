"""Everything that depends on the hardware, the compiler or the version of JAX."""
