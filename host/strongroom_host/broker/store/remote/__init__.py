"""The stores as a sealed broker has them: through its launcher, since an enclave has no disk.

The launcher may answer anything. That gives it no more than a database's writer has already.
"""
