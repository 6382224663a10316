"""Every use of a private PyTorch API, by topic, so that a new PyTorch release has one place to break."""
