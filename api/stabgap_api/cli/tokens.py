"""`stabgap token`"""

from typing import Annotated, Literal
from urllib.parse import quote

import typer

from stabgap.errors import StabgapError
from stabgap_api.cli.output import complain, local_time, print_json, print_table, say
from stabgap_api.cli.session import AsJson, connected, get
from stabgap_api.cli.start import dashboard_link

token = typer.Typer()
Name = Annotated[str, typer.Argument(help="Whose it is; their experiments bear it.")]


@token.callback(invoke_without_command=True)
def show(
    context: typer.Context,
    link: Annotated[bool, typer.Option("--link", help="The dashboard's link, with it.")] = False,
) -> None:
    """Print the service's own token, or manage named ones."""
    if context.invoked_subcommand:
        return
    from stabgap.connection import recorded_url
    from stabgap_service.settings import load_settings

    value = load_settings().access_token()
    if not link:
        print(value)
    elif url := recorded_url():
        print(dashboard_link(url, value))
    else:
        raise StabgapError("no service is running; start `stabgap serve`.")


@token.command()
def create(
    name: Name,
    role: Annotated[
        Literal["user", "admin", "reader"],
        typer.Option(help="A user changes only their own experiments, and a reader none."),
    ] = "user",
    may_send_code: Annotated[
        bool,
        typer.Option(
            "--may-send-code", help="Let it use --code, which runs with all the service's rights."
        ),
    ] = False,
) -> None:
    """Make a named token and print it."""
    asked = {"name": name, "role": role, "may_send_code": may_send_code}
    with connected(create=True) as client:
        made = client.request("POST", "/v1/tokens", json=asked).json()
    print(made["token"])
    complain("this token is not stored, and cannot be shown again.", "note")


@token.command("list")
def list_(as_json: AsJson = False) -> None:
    """List the named tokens."""
    with connected() as client:
        found = get(client, "/v1/tokens")["items"]
    if as_json:
        print_json(found)
    elif found:
        rows = [
            (
                t["name"],
                t["role"],
                "yes" if t["may_send_code"] else "no",
                local_time(t["created_at"]),
            )
            for t in found
        ]
        print_table(["name", "role", "may send code", "created"], rows)
    else:
        say("No named tokens.")


@token.command()
def revoke(name: Name) -> None:
    """End a named token. Its experiments go on."""
    with connected() as client:
        client.request("DELETE", f"/v1/tokens/{quote(name, safe='')}")
    say(f"Revoked the token of {name}.")
