"""A steward: the service that a party who distrusts a sealed broker's operator runs for itself.

Its decisions are in `strongroom_attestation.sealing.steward`. Here are its folder (`home`), its
connection (`service`), and what it tells a person about a release (`review`).
"""
