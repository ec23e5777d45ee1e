"""What crosses the enclave's wall. Most of it is measured: see docs/reference/formats.md."""

__all__: list[str] = []  # internal: any release may change what is in it
