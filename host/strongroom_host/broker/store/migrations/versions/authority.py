"""The authority takes the place of most tables. `app.upgrade` makes this step, as it needs keys."""

revision = "authority"
down_revision = "names"
