"""The passes that only vector code needs."""
