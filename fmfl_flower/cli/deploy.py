"""`fmfl deploy`: a real federation across hosts."""

import subprocess
from pathlib import Path
from typing import Annotated

import typer

from fmfl_flower.errors import FmflError

commands = typer.Typer()
deploy = typer.Typer(help="Run a real federation across hosts, with Docker.", no_args_is_help=True)
commands.add_typer(deploy, name="deploy")

DEFAULT_FOLDER = Path("federation")
Folder = Annotated[Path, typer.Option("--dir", help="The federation's folder.")]
Name = Annotated[str, typer.Argument(help="The silo's name in the books.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change one setting. Can be repeated."),
]
Base = Annotated[
    str | None,
    typer.Option(
        envvar="FMFL_BASE",
        help="The image to build on: a Debian with Python. `local` makes one with no registry.",
    ),
]


@deploy.command()
def demo(
    folder: Folder = DEFAULT_FOLDER,
    overrides: Overrides = None,
    base: Base = None,
    gpu: Annotated[bool, typer.Option("--gpu", help="Give the containers the GPU.")] = False,
    keep: Annotated[bool, typer.Option("--keep", help="Leave the containers running.")] = False,
) -> None:
    """Make keys and demo data, start three silos and their server, and run the job."""
    from fmfl_flower.deploy import operate
    from fmfl_flower.deploy.demo import create_demo, demo_settings
    from fmfl_flower.deploy.folder import require_vacant
    from fmfl_flower.deploy.image import build_image

    # The build takes minutes, so mistakes are looked for first.
    demo_settings(overrides or ())
    require_vacant(folder)
    build_image(base)
    federation = create_demo(folder, overrides or (), gpu=gpu)
    try:
        operate.up(federation)
        _show(operate.run(federation))
    finally:
        if not keep:
            operate.down(federation)


@deploy.command()
def image(base: Base = None) -> None:
    """Build the image that serves every role."""
    from fmfl_flower.deploy.image import build_image

    typer.echo(f"Built {build_image(base)}.")


@deploy.command()
def create(
    address: Annotated[str, typer.Option(help="HOST or HOST:PORT, as the silos reach this host.")],
    source: Annotated[
        str | None, typer.Argument(metavar="[PRESET|FILE]", help="The settings of its runs.")
    ] = None,
    validation: Annotated[
        Path | None, typer.Option(exists=True, help="The server's own data, with every class.")
    ] = None,
    overrides: Overrides = None,
    folder: Folder = DEFAULT_FOLDER,
) -> None:
    """Create a federation: its certificate, settings and compose file."""
    from fmfl_flower.deploy.credentials import Address
    from fmfl_flower.deploy.folder import create_federation
    from fmfl_flower.settings import load_settings

    given = [f"validation.path={validation.resolve()}"] if validation else []
    settings = load_settings(source, [*(overrides or ()), *given])
    federation = create_federation(folder, Address.parse(address), settings)
    typer.echo(f"Created {federation.folder}. Enrol each silo with: fmfl deploy add NAME")


@deploy.command()
def add(
    name: Name,
    public_key: Annotated[
        Path | None, typer.Option(help="The silo's own key. Without it the bundle gets a new one.")
    ] = None,
    size: Annotated[
        int | None, typer.Option(min=1, help="Its number of examples. By default, as it claims.")
    ] = None,
    agreed_cost: Annotated[
        float, typer.Option(min=1e-6, max=1e6, help="Its cost of taking part, relative to others'.")
    ] = 1.0,
    out: Annotated[Path | None, typer.Option(help="The bundle's folder.")] = None,
    folder: Folder = DEFAULT_FOLDER,
) -> None:
    """Enrol a silo, and write the bundle that it starts from. A run may be going."""
    from fmfl_flower.deploy.bundle import add_silo
    from fmfl_flower.deploy.credentials import read_public_key
    from fmfl_flower.deploy.folder import Federation
    from fmfl_flower.ledger.records import Enrolment

    bundle = add_silo(
        Federation(folder),
        name,
        public_key=read_public_key(public_key) if public_key else None,
        enrolment=Enrolment(size=size, agreed_cost=agreed_cost),
        out=out,
    )
    typer.echo(f"Send {bundle} to {name}, which starts it with: ./silo up")
    typer.echo(
        "It first puts its private key in the bundle as link/node.key."
        if public_key
        else "The bundle holds the silo's private key: send it securely, and keep no copy."
    )


@deploy.command()
def revoke(name: Name, folder: Folder = DEFAULT_FOLDER) -> None:
    """Shut a silo's key out for good. Its books stay."""
    from fmfl_flower.deploy.folder import Federation

    Federation(folder).revoke(name)
    typer.echo(f"Revoked {name}'s key.")


@deploy.command("list")
def members(folder: Folder = DEFAULT_FOLDER) -> None:
    """List the silos that are enrolled, and those whose keys were revoked."""
    from fmfl_flower.deploy.folder import Federation

    roster = Federation(folder).roster
    for name in roster.silos:
        typer.echo(name)
    for name in sorted(set(roster.revoked.values()) - roster.silos.keys()):
        typer.echo(f"{name} (revoked)")


@deploy.command()
def up(folder: Folder = DEFAULT_FOLDER, base: Base = None) -> None:
    """Start the SuperLink and its gateway, building the image if this host lacks it."""
    from fmfl_flower.deploy import operate
    from fmfl_flower.deploy.folder import Federation
    from fmfl_flower.deploy.image import ensure_image

    federation = Federation(folder)
    ensure_image(base)
    operate.up(federation)
    typer.echo(f"Silos can connect to {federation.roster.address}.")


@deploy.command()
def run(
    overrides: Overrides = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the latest run's last whole round.")
    ] = False,
    timeout: Annotated[int, typer.Option(min=1, help="Seconds that a round may take.")] = 3600,
    wait: Annotated[int, typer.Option(min=0, help="Seconds to wait for all silos at first.")] = 120,
    folder: Folder = DEFAULT_FOLDER,
) -> None:
    """Run a job on a federation that is up, and follow it to its end."""
    from fmfl_flower.deploy import operate
    from fmfl_flower.deploy.folder import Federation

    try:
        out = operate.run(
            Federation(folder), overrides or (), resume=resume, timeout=timeout, wait=wait
        )
    except KeyboardInterrupt:
        typer.echo("The run goes on in its container. `fmfl deploy down` stops it.", err=True)
        raise typer.Exit(130) from None
    _show(out)


@deploy.command()
def down(folder: Folder = DEFAULT_FOLDER) -> None:
    """Stop the containers. Keys, registrations and books stay, and a run can be resumed."""
    from fmfl_flower.deploy import operate
    from fmfl_flower.deploy.folder import Federation

    operate.down(Federation(folder))


@deploy.command()
def keygen(
    path: Annotated[Path, typer.Argument(help="The key's file.")] = Path("node.key"),
) -> None:
    """As a silo, make your own key, so that the operator sees only its public half."""
    from fmfl_flower.deploy.credentials import write_node_key

    public = path.with_name(f"{path.name}.pub")
    if public.exists():
        raise FmflError(f"{public} already exists, and a key is never overwritten.")
    public.write_text(write_node_key(path) + "\n")
    typer.echo(f"Send {public} to the operator. Keep {path}: it goes in your bundle's link/.")


@deploy.command()
def check(bundle: Annotated[Path, typer.Argument(help="The silo's bundle.")] = Path()) -> None:
    """As a silo, test your settings, data, model, GPU, link, clock and key. Exits 1 on a fault."""
    if not (bundle / "silo").is_file():
        raise FmflError(f"{bundle.resolve()} is not a silo's bundle.")
    raise typer.Exit(subprocess.call(["sh", bundle.resolve() / "silo", "check"]))


def _show(run_folder: Path) -> None:
    from rich.console import Console

    from fmfl_flower.app.display import print_summary
    from fmfl_flower.ledger.summary import summarise

    terminal = Console()
    console = terminal if terminal.is_terminal else Console(width=140)
    print_summary(summarise(run_folder), run_folder, console)
