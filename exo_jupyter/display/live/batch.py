"""The progress of many prompts."""

from exo_jupyter.display.markup.elements import View, bar, framed, joined, muted, text_bar


def batch_view(done: int, total: int, tokens: int, seconds: float) -> View:
    left = f"about {_duration(seconds * (total - done) / done)} left" if 0 < done < total else ""
    count = f"{done:,} of {total:,} prompts"
    details = joined(_duration(seconds), f"{tokens / seconds:,.0f} tokens/s" if tokens else "", left)
    html = f"<div>{bar(done, total)}{count} {muted(f'· {details}')}</div>"
    return framed([View(html, f"{text_bar(done, total)} {joined(count, details)}")])


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:,.0f} min"
