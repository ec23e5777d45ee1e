"""Who may do what: grants, policies, reviews, approvals and destinations."""
