"""HTML in which every string is text, unless it was built here."""

import html


class Markup(str):
    """Safe to put in a page as it is."""


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """`class_` stands for `class`, and `aria_label` for `aria-label`. None is left out."""
    listed = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(_plain(value))}"'
        for key, value in attributes.items()
    )
    inner = "".join(
        child if isinstance(child, Markup) else html.escape(str(child))
        for child in children
        if child is not None
    )
    return Markup(f"<{name}{listed}>{inner}</{name}>")


def _plain(value: object) -> str:
    return f"{value:.1f}" if isinstance(value, float) else str(value)
