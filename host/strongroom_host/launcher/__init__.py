"""What runs outside a sealed broker's enclave, on the operator's machine.

It builds the broker's image (`releases`), starts it (`service`), passes connections on to it
(`front`), and does for it what an enclave cannot (`host_calls`). It is trusted with nothing.
"""
