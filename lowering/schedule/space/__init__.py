"""For each kind of site, its ways and a first guess. None of them changes a result."""
