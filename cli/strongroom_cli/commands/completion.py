"""`completion`. The script calls `strongroom` at each Tab, so it never goes stale."""

from typing import Annotated, Literal

import typer

from strongroom_cli import output
from strongroom_cli.invocation import command


@command()
def completion(
    shell: Annotated[
        Literal["bash", "zsh", "fish", "powershell"],
        typer.Argument(metavar="bash|zsh|fish|powershell"),
    ],
) -> None:
    """Print a script for Tab completion of commands, options, profiles, agents and datasets.

    Examples:
        strongroom completion bash > ~/.local/share/bash-completion/completions/strongroom
        strongroom completion zsh > ~/.strongroom.zsh  # and source it in ~/.zshrc, after compinit
        strongroom completion fish > ~/.config/fish/completions/strongroom.fish
        strongroom completion powershell >> $PROFILE
    """
    from typer._completion_shared import get_completion_script

    variable = "_STRONGROOM_COMPLETE"
    output.say(get_completion_script(prog_name="strongroom", complete_var=variable, shell=shell))
