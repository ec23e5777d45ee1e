"""A receipt as a broker that lies would sign it."""

import base64
import hashlib
import json

from strongroom_attestation.log import merkle
from strongroom_attestation.receipt.logged import citations


def forged(site, receipt, lie):
    """What a broker that holds the log's key could sign."""
    receipt = json.loads(receipt)
    entries, cited = [json.loads(it["entry"]) for it in receipt["entries"]], receipt["cited"]

    def cite(text):
        cited[digest := hashlib.sha256(text.encode()).hexdigest()] = text
        return digest

    lie(entries, cite)
    texts = [
        json.dumps(it | {"index": n, "after": n - 1 if n else None}) for n, it in enumerate(entries)
    ]
    leaves = [merkle.leaf_hash(it.encode()) for it in texts]

    def root(start, end):
        tree = merkle.Tree()
        for leaf in leaves[start:end]:
            tree.add(leaf)
        return tree.root()

    def proof(index):
        return [
            base64.b64encode(root(*it)).decode()
            for it in merkle.inclusion_ranges(index, len(texts))
        ]

    with site.opened() as opened:
        receipt["checkpoint"] = opened.keys.committed.log_key.sign(
            opened.keys.committed.log_signer, len(texts), root(0, len(texts))
        )
    receipt["entries"] = [
        {"index": n, "entry": it, "proof": proof(n)} for n, it in enumerate(texts)
    ]
    return json.dumps(receipt | {"cited": {it: cited[it] for it in citations(entries)}}).encode()
