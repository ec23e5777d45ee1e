"""Makes the operating system look the same to Python under every backend.

Gramine is not quite Linux, a jail allows less than Linux, and the host can lie to both. These
modules replace the standard library's calls where an agent would notice. Each replacement either
answers as Linux would, or raises on every backend. They do not confine the agent: the jail does.
"""
