"""Lists the values of a JSON Schema's `format` that an answer can be held to."""

_HEX = "[0-9a-fA-F]"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_DAYS = "(0[1-9]|1[0-9]|2[0-9])"
_MONTH_AND_DAY = f"((0[1-9]|1[0-2])-{_DAYS}|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
DATE = f"[0-9]{{4}}-{_MONTH_AND_DAY}"


def _uuid(version: str, variant: str) -> dict[str, object]:
    return {"pattern": f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}$"}


def _base64(letter: str) -> dict[str, object]:
    return {"pattern": f"^({letter}{{4}})*({letter}[AQgw]==|{letter}{{2}}[AEIMQUYcgkosw048]=)?$"}


# llguidance knows these.
STANDARD = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")

# Those that pydantic adds, each with the keywords that say the same. Most only say what a string is for.
PYDANTIC: dict[str, dict[str, object]] = {
    **{name: {} for name in ("path", "file-path", "directory-path", "password", "binary", "regex")},
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "base64": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "fraction": {"pattern": "^-?[0-9]+(/[1-9][0-9]*)?$"},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
}

# The name of a property can only be held to a pattern.
OF_NAMES: dict[str, dict[str, object]] = PYDANTIC | {
    "uuid": _uuid(_HEX, _HEX),
    "date": {"pattern": f"^{DATE}$"},
    "ipv4": {"pattern": rf"^{_OCTET}(\.{_OCTET}){{3}}$"},
}
