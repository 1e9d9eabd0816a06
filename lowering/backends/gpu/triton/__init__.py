"""The general emitter for a GPU: it writes a stage as Triton source, which is then compiled or interpreted."""
