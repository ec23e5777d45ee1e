"""What is registered: identities, agents, datasets, secrets, destinations and collateral."""
