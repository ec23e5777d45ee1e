"""The protocol between a sealed broker and its stewards, for both ends, with no I/O.

A sealed broker is one that runs in an enclave. Whoever operates it has its stores, its network and
its clock. Stewards are services of parties who distrust that operator, and they give the broker
three things that it cannot get from its host:

1. Its master key. Each steward gives a share to one approved measurement (`steward`), and enough
   shares open the key (`council`).
2. Proof that its state is the latest. It sends nothing until enough stewards have cosigned a
   checkpoint that covers it (`rounds`), and a steward cosigns only what extends its last.
3. The time (`clock`).
"""
