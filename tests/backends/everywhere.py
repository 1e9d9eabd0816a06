"""One kernel on every back end of a machine that has only a CPU."""

BACKENDS = ("reference", "xla", "native", "gpu", "tpu")


def on(backend, kernel, **options):
    return kernel.options(backend=backend, interpret=backend in ("gpu", "tpu"), precision="highest", **options)
