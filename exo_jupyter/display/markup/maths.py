"""Finds formulas in a model's Markdown, and tells which may be typeset.

MathJax can make links, set styles that fetch, load extensions and define macros for the whole page. So a
formula reaches it only if every command in it is on the list below.
"""

import re

from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

_LONGEST = 2000  # characters; it also bounds the search for a closing delimiter
_BODY = rf"([^`]{{1,{_LONGEST}}}?)"  # inline code wins over a formula that would hold it
_DISPLAYED = re.compile(rf"\$\${_BODY}\$\$|\\\[{_BODY}\\\]")
# Pandoc's rule, which leaves "$5 and $10" alone: no space inside the dollars, and no digit after them.
_INLINE = re.compile(rf"\\\({_BODY}\\\)|\$(?!\s)([^$`\n]{{1,{_LONGEST}}})(?<![\s\\])\$(?!\d)")

_COMMAND = re.compile(r"\\(?:(?:begin|end)\{([a-zA-Z]+)\*?\}|([a-zA-Z]+|.|$))", re.DOTALL)
_ENVIRONMENTS = (
    "align aligned array bmatrix Bmatrix cases equation gather gathered matrix pmatrix split vmatrix"
)
_NAMES = """
alpha beta gamma delta epsilon varepsilon zeta eta theta vartheta iota kappa lambda mu nu xi pi varpi rho
varrho sigma varsigma tau upsilon phi varphi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi
Psi Omega frac dfrac tfrac cfrac sqrt binom choose over sum prod coprod int iint iiint oint lim limsup liminf
limits sup inf max min arg det dim exp gcd ker lg ln log deg Pr sin cos tan cot sec csc arcsin arccos arctan
sinh cosh tanh mod bmod pmod operatorname times div cdot pm mp ast star circ bullet oplus otimes odot cap cup
bigcap bigcup bigoplus bigotimes setminus wedge vee land lor neg lnot not le leq ge geq leqslant geqslant lt
gt ne neq ll gg approx sim simeq cong equiv propto prec succ preceq succeq in notin ni subset subseteq supset
supseteq perp parallel mid nmid vdash models forall exists emptyset varnothing infty partial nabla hbar ell Re
Im aleph angle triangle square prime dagger top bot therefore because to gets mapsto implies iff rightarrow
leftarrow leftrightarrow Rightarrow Leftarrow Leftrightarrow longrightarrow Longrightarrow xrightarrow uparrow
downarrow rightleftharpoons dots ldots cdots vdots ddots left right middle big Big bigg Bigg bigl bigr Bigl
Bigr langle rangle lfloor rfloor lceil rceil lvert rvert lVert rVert vert Vert lbrace rbrace backslash colon
hat widehat bar vec dot ddot tilde widetilde overline underline overrightarrow overbrace underbrace overset
underset stackrel substack boxed cancel text textbf textit textrm texttt mathrm mathbf mathit mathsf mathtt
mathbb mathcal mathscr mathfrak boldsymbol displaystyle textstyle quad qquad hline
"""
_ALLOWED_ENVIRONMENTS = frozenset(_ENVIRONMENTS.split())
_ALLOWED_COMMANDS = frozenset([*_NAMES.split(), *"\\{}|,;:! %&#_$\n"])


def is_plain(formula: str) -> bool:
    """Whether it is mathematics and nothing else."""
    return all(
        environment in _ALLOWED_ENVIRONMENTS or command in _ALLOWED_COMMANDS
        for environment, command in _COMMAND.findall(formula)
    )


def inline_rule(state: StateInline, silent: bool) -> bool:
    displayed = _DISPLAYED.match(state.src, state.pos, state.posMax)
    found = displayed or _INLINE.match(state.src, state.pos, state.posMax)
    if not found:
        return False
    if not silent:
        token = state.push("formula", "", 0)
        token.content, token.markup, token.block = found[1] or found[2], found[0], bool(displayed)
    state.pos = found.end()
    return True


def block_rule(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A formula on lines of its own, where a leading `-` or a lone `=` would otherwise be Markdown."""

    def line(number: int) -> str:
        return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]].rstrip()

    closer = {"$$": "$$", "\\[": "\\]"}.get(line(start))
    if not closer:
        return False
    last = next((n for n in range(start + 1, end) if line(n) in (closer, "") or line(n) == line(start)), None)
    if last is None or line(last) != closer:
        return False
    if not silent:
        lines = [line(number) for number in range(start, last + 1)]
        token = state.push("formula", "", 0)
        token.content, token.markup = "\n".join(lines[1:-1]), "\n".join(lines)
        state.line = last + 1
    return True
