"""What goes into an enclave and what comes out. Each step is decided and logged.

To read this package, follow one run:

1. `plans.create` records the request, chooses the agent's version, and refuses early if it can.
2. `attestation.attest` checks the evidence of the enclave that was launched for it.
3. `release.release` asks every policy that binds the run, and permits sending the task and keys.
4. While the agent runs, `calls.decide` judges each outside call, `delegation.begin` each call to
   another agent, and `pieces.release_batch` whatever is streamed.
5. `release.conclude` judges the result, and `outputs.keep` stores what the agent wrote.
6. `run_records.finish` logs the last entry, and archives the record.

`sessions.call` takes steps 1 and 3 in one transaction, with an enclave that is already attested.
Later reads are decided again, by the policy of that day: see `run_content` and `downloads`.
"""
