"""Words quantities, for every message and display."""


def size(count: float) -> str:
    """A number of bytes, in kB, MB or GB."""
    if count >= 999_500_000:
        return f"{count / 1e9:,.1f} GB"
    return f"{count / 1e6:.0f} MB" if count >= 999_500 else f"{count / 1e3:.0f} kB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
