"""A steward: a service run by a party that does not trust a sealed broker's operator.

Its decisions are in `strongroom_attestation.sealing.steward`. This package has its folder (`home`),
its connection to the broker (`service`), and its description of a release (`review`).
"""
