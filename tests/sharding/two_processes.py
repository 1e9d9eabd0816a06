"""One of two processes, with two devices each, that run ring attention: `python -m ... PORT RANK`."""

import functools
import sys

import jax
import numpy as np
from jaxlib import _jax


def main(port, rank):
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    # Gloo would listen on whatever address the host's name has, and JAX has no setting for that.
    _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.distributed.initialize(
        address,
        2,
        rank,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        initialization_timeout=120,
    )
    from intent import nn
    from tests.nn import dense

    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("seq",))
    spread = jax.NamedSharding(mesh, jax.P(None, None, "seq"))
    whole = dense.normal(*[(1, 2, 32, 4)] * 3)
    arrays = [jax.make_array_from_callback(x.shape, spread, x.__getitem__) for x in whole]
    options = {"mesh": mesh, "shard": {"Q": "seq", "K": "seq"}}

    found = dense.with_gradients(lambda *own: nn.attention(*own, mask_fn=nn.masks.causal(), options=options), *arrays)
    expected = dense.with_gradients(lambda *own: dense.attention(*own, np.tri(32, dtype=bool))[0], *whole)
    for own, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected)):
        assert len(own.addressable_shards) == 2
        for part in own.addressable_shards:
            dense.assert_close(part.data, np.asarray(other)[part.index])
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
