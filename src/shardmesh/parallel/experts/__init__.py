"""Expert parallelism: routed experts stay on their ranks, and tokens travel to them."""
