"""From JAX's programs, its *jaxprs*, to the IR. Each imported primitive keeps JAX's meaning."""
