"""The passes that some back ends run and others do not: most are for a matrix unit, or for blocks in registers."""
