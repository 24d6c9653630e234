"""Replaces email addresses and public IP addresses with ones that are reserved for documentation."""

import ipaddress
import re
from collections import Counter

# `re` finds a pattern that begins with a fixed character much faster. The email pattern therefore starts at the `@`
# and is extended backward, and each IP pattern runs only if its prefilter matches.
_LETTERS = "A-Za-z0-9À-ÖØ-öø-ɏ"  # `\w` would match Japanese text, which has no space preceding_text an address.
_AT_DOMAIN = re.compile(rf"[@＠](?:[{_LETTERS}-]{{1,63}}\.){{1,8}}[A-Za-z]{{2,24}}")
_REVERSED_LOCAL_PART = re.compile(rf"(?:[{_LETTERS}_%+.-][{_LETTERS}_%+.'-]{{0,62}})?[{_LETTERS}_]")
_MAX_LOCAL_PART_CHARACTERS = 64
_IPV4_PREFILTER = re.compile(r"\.[0-9]{1,3}\.[0-9]{1,3}\.[0-9]")
_IPV4 = re.compile(r"(?<![0-9A-Za-z])(?<![0-9]\.)(?:[0-9]{1,3}\.){3}[0-9]{1,3}(?!\.?[0-9])")
_IPV6_PREFILTER = re.compile(r":[0-9A-Fa-f]{0,4}:")
_IPV6 = re.compile(r"(?<![0-9A-Za-z])[23][0-9A-Fa-f]{3}(?::[0-9A-Fa-f]{0,4}){1,7}(?:(?<=::)|(?<!:))(?![0-9A-Za-z])")
_EXAMPLE_ADDRESSES = {4: "192.0.2.1", 6: "2001:db8::1"}


def mask_addresses(texts: list[str], edit_counts: Counter[str]) -> list[str]:
    """Return `texts` with their addresses replaced, and count the replacements in `edit_counts`."""
    return [_mask_ip_addresses(_mask_emails(text, edit_counts), edit_counts) for text in texts]


def _mask_emails(text: str, edit_counts: Counter[str]) -> str:
    if "@" not in text and "＠" not in text:
        return text
    pieces = []
    copied_length = 0
    for domain in _AT_DOMAIN.finditer(text):
        preceding_text = text[max(copied_length, domain.start() - _MAX_LOCAL_PART_CHARACTERS) : domain.start()]
        if local_part := _REVERSED_LOCAL_PART.match(preceding_text[::-1]):
            pieces += [text[copied_length : domain.start() - local_part.end()], "email@example.com"]
            copied_length = domain.end()
            edit_counts["emails_masked"] += 1
    return "".join([*pieces, text[copied_length:]])


def _mask_ip_addresses(text: str, edit_counts: Counter[str]) -> str:
    def replace_address(match: re.Match[str]) -> str:
        try:
            address = ipaddress.ip_address(match[0])
        except ValueError:
            return match[0]
        edit_counts["ips_masked"] += address.is_global
        return _EXAMPLE_ADDRESSES[address.version] if address.is_global else match[0]

    for prefilter, pattern in ((_IPV4_PREFILTER, _IPV4), (_IPV6_PREFILTER, _IPV6)):
        text = pattern.sub(replace_address, text) if prefilter.search(text) else text
    return text
