"""What goes into an enclave and what comes out. Each step is decided and logged."""
