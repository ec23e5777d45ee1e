"""Who may do what: grants, requests, proposals, approvals and a restore's holds."""
