"""The jail around an enclave: no network, no host files, and limits."""
