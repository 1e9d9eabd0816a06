"""`intent tune`: timing a kernel's candidate plans."""
