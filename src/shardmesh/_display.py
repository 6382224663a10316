"""Tables as plain text."""

from rich.console import Console


def plain_text(renderable: object) -> str:
    """What rich shows, with no colour and no wrapping."""
    console = Console(width=1000, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        console.print(renderable)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())
