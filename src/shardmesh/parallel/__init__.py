"""Every kind of sharding, behind one call."""
