"""From a logical program to another: derivatives, batching, sharding, and types that back ends lack."""
