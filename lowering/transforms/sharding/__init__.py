"""One program as a part for each device, and the exchanges between the parts."""
