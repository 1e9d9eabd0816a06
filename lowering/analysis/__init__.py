"""Facts about programs. An analysis changes nothing."""
