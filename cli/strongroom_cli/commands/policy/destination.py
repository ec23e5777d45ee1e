import json
from pathlib import Path
from typing import Annotated

import typer

from strongroom._connection import pages
from strongroom_cli import output
from strongroom_cli.arguments.options import Repeated, listed, wrong_usage
from strongroom_cli.invocation import JSON, PROFILE, command, connect
from strongroom_proto.limits import check_name
from strongroom_proto.pem import pem, read_certificates
from strongroom_proto.v1 import destination_pb2 as pb


@command(PROFILE, JSON)
def add(
    name: str,
    url: Annotated[str, typer.Argument(help="The base URL, as the agent will call it.")],
    header: Annotated[
        Repeated,
        typer.Option(
            metavar="'NAME: VALUE'",
            help="A header to add to each call. Its value may use {secret:NAME}, {oauth} or {jwt}.",
        ),
    ] = None,
    method: Annotated[
        Repeated, typer.Option(help="An HTTP method that agents may use. [default: GET and POST]")
    ] = None,
    path: Annotated[
        Repeated, typer.Option(help="A path that agents may call, like '/models/*'. [default: any]")
    ] = None,
    pass_header: Annotated[
        Repeated, typer.Option(metavar="NAME", help="An extra header that agents may set.")
    ] = None,
    ca: Annotated[
        Path | None,
        typer.Option(help="Trust the CA certificates in this file instead of the system's."),
    ] = None,
    network: Annotated[
        Repeated,
        typer.Option(metavar="CIDR", help="A private network that the host name may resolve to."),
    ] = None,
    mcp: Annotated[
        bool,
        typer.Option(
            "--mcp",
            help="The destination is an MCP server. Its current list of tools is recorded, and "
            "only those can be called.",
        ),
    ] = False,
    oauth_url: Annotated[
        str, typer.Option(help="The OAuth token endpoint, for the client credentials flow.")
    ] = "",
    oauth_client: Annotated[
        str, typer.Option(metavar="ID", help="With --oauth-url: the client id.")
    ] = "",
    oauth_secret: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="With --oauth-url: the name of the client secret, from `secret add`.",
        ),
    ] = "",
    oauth_scope: Annotated[
        str, typer.Option(metavar="SCOPE", help="With --oauth-url: the scope to request.")
    ] = "",
    oauth_resource: Annotated[
        str,
        typer.Option(
            metavar="URI",
            help="With --oauth-url: the server that the token is for. MCP needs this.",
        ),
    ] = "",
    oauth_audience: Annotated[
        str,
        typer.Option(
            metavar="API", help="With --oauth-url: the API that the token is for. Auth0 needs this."
        ),
    ] = "",
) -> None:
    """Register a server that agents may call. Then permit calls with `grant --allow`.

    Examples:
        strongroom destination add pay https://pay.example.com --header 'X-Key: {secret:payments}'
        strongroom destination add crm https://crm.example.com/mcp --mcp --header 'X-Token: {jwt}'
    """
    given = pb.Destination(
        name=name,
        url=url,
        methods=listed(method),
        paths=path,
        pass_headers=listed(pass_header),
        ca=_certificates(ca) if ca else "",
        networks=listed(network),
        mcp=mcp,
    )
    headers = header or []
    if oauth_url or oauth_client or oauth_secret or oauth_scope or oauth_resource or oauth_audience:
        given.oauth.token_url, given.oauth.client_id = oauth_url, oauth_client
        given.oauth.secret, given.oauth.scope = oauth_secret.removeprefix("secret:"), oauth_scope
        given.oauth.resource, given.oauth.audience = oauth_resource, oauth_audience
        headers += ["Authorization: Bearer {oauth}"] * all(
            "{oauth}" not in header for header in headers
        )
    add_headers(given, headers)
    with connect() as broker:
        request = pb.CreateDestinationRequest(destination=given)
        _show(broker.destinations.CreateDestination(request).destination)


@command(PROFILE, JSON)
def list_() -> None:
    """List destinations.

    Examples:
        strongroom destination list
    """
    with connect() as broker:
        found = pages(
            broker.destinations.ListDestinations, pb.ListDestinationsRequest(page_size=10)
        )
        rows = [output.plain(destination) for page in found for destination in page.destinations]
    output.listing("destinations", rows, ["name", "id", "url", "mcp", "create_time"])


@command(PROFILE, JSON)
def show(name: str) -> None:
    """Show a destination, and its recorded tools if it is an MCP server.

    Examples:
        strongroom destination show crm
    """
    request = pb.ListDestinationsRequest(name=check_name(name, "destination"))
    with connect() as broker:
        _show(broker.destinations.ListDestinations(request).destinations[0])


@command(PROFILE, JSON)
def allow(name: str) -> None:
    """Permit a destination in the operator's policy, so that owners decide who may call it.

    `revoke --grant` undoes this.

    Examples:
        strongroom destination allow crm
    """
    with connect() as broker:
        made = broker.destinations.AllowDestination(pb.AllowDestinationRequest(name=name))
    output.answer(output.plain(made), made.cedar)


@command(PROFILE, JSON)
def remove(name: str) -> None:
    """Remove a destination. Grants that name it no longer permit calls to it.

    Examples:
        strongroom destination remove crm
    """
    with connect() as broker:
        broker.destinations.DeleteDestination(pb.DeleteDestinationRequest(name=name))
    output.answer({"name": name}, f"Removed the destination {name}.")


@command(PROFILE, JSON)
def jwks() -> None:
    """Print the public keys that a destination uses to verify {jwt} tokens.

    Examples:
        strongroom destination jwks > jwks.json
    """
    with connect() as broker:
        found = broker.destinations.GetJwks(pb.GetJwksRequest())
    output.notice(f"The issuer is {found.issuer}.")
    output.document(json.loads(found.jwks))


def add_headers(given: pb.Destination, headers: list[str]) -> None:
    for key, colon, value in (header.partition(":") for header in headers):
        if not colon:  # which may be a secret by itself, so it is not quoted
            raise wrong_usage("A --header is written 'NAME: VALUE'.")
        given.headers.add(name=key.strip(), value=value.strip())


def _certificates(path: Path) -> str:
    """Only these, so that a private key in the same file is never sent."""
    return "".join(map(pem, read_certificates(path)))


def _show(destination: pb.Destination) -> None:
    fields = output.plain(destination)
    flat = fields | {
        "methods": [] if destination.mcp else fields["methods"],
        "headers": [f"{header.name}: {header.value}" for header in destination.headers],
        "ca": "its own" * bool(destination.ca),
        "oauth": destination.oauth.token_url,
        "oauth_resource": destination.oauth.resource,
        "oauth_audience": destination.oauth.audience,
        "tools": None,
        "name_reused": destination.name_reused or None,
    }
    tools = (
        f"\n{tool.name}: {tool.description}\n  {tool.input_schema}" for tool in destination.tools
    )
    output.answer(fields, "\n".join([output.details(flat), *tools]))
