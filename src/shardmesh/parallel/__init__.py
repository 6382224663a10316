"""Every kind of sharding, behind one call. docs/architecture.md says where a new kind goes."""
