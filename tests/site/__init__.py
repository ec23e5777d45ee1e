"""A real broker in a folder of its own, and short ways to use it through its public entries."""

from tests.forks import COMMAND
from tests.site.helpers import LONG_AGO, eventually, fails, free_port, gone, on_a_loop, unique
from tests.site.home import Home
from tests.site.processes import BEST_JAIL, WITHOUT_CGROUPS, Processes
from tests.site.projects import SCRIPT_AGENT, pinned, project, write_files
from tests.site.state import State
from tests.site.use import Use

__all__ = [
    "BEST_JAIL",
    "COMMAND",
    "LONG_AGO",
    "SCRIPT_AGENT",
    "WITHOUT_CGROUPS",
    "Site",
    "eventually",
    "fails",
    "free_port",
    "gone",
    "on_a_loop",
    "pinned",
    "project",
    "unique",
    "write_files",
]


class Site(Home, Processes, State, Use):
    """`Home` has the attributes. The other parts only add methods, and call one another's."""
