"""Converts MediaWiki markup to prose.

The steps follow MediaWiki's own order. Comments and extension tags go first, because their content is not wikitext.
Tables and most templates follow. mwparserfromhell parses the rest: links, inline templates, headings and lists.
"""

import html
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import mwparserfromhell
from mwparserfromhell import nodes
from mwparserfromhell.wikicode import Wikicode

# MediaWiki expands templates to a depth of 100. The limit also keeps the time linear in the size of the page.
MAX_MARKUP_DEPTH = 100

_REMOVED_TAGS = (
    "ref|references|gallery|imagemap|timeline|score|graph|hiero|mapframe|maplink|templatedata|templatestyles|"
    "categorytree|inputbox|indicator|includeonly|section"
)
_LITERAL_TAGS = "nowiki|pre|source|syntaxhighlight|math|chem|ce"
_BLOCK_TAGS = "br|hr|p|div|center|blockquote|poem|ul|ol|li|dl|dt|dd|h[1-6]|tr|td|th|caption"
_INLINE_TAGS = (
    "a|abbr|b|bdi|bdo|big|cite|code|data|del|dfn|em|font|i|ins|kbd|mark|noinclude|onlyinclude|q|rb|rp|rt|ruby|s|samp|"
    "small|span|strike|strong|sub|sup|time|tt|u|var|wbr"
)
_OPAQUE_START = re.compile(rf"<!--|<({_REMOVED_TAGS}|{_LITERAL_TAGS})(?:\s[^<>]*|/)?>", re.IGNORECASE)
_BLOCK_TAG = re.compile(rf"</?(?:{_BLOCK_TAGS})(?:[\s/][^<>]*)?>", re.IGNORECASE)
_INLINE_TAG = re.compile(rf"</?(?:{_INLINE_TAGS}|{_REMOVED_TAGS}|{_LITERAL_TAGS})(?:[\s/][^<>]*)?>", re.IGNORECASE)
# `|}}` ends a template, not a table. A heading ends a table whose closing delimiter is supplied by a template.
_TABLE_DELIMITER = re.compile(
    r"(?P<start>\n[: \t]*\{\||<table\b[^<>]*>)|(?P<end>\n[ \t]*\|\}(?!\}(?!\}))|</table\s*>)|\n(?===)", re.IGNORECASE
)
_BRACKET_RUN = re.compile(r"\{\{+|\[\[+|\[(?=\w*:|//)|\}\}+|\]+")
_TEMPLATE_NAME_END = re.compile(r"[|}]")
_MAX_NAME_LENGTH = 40
_QUOTES = re.compile(r"''+")
_BEHAVIOR_SWITCH = re.compile(r"__(?:[A-Z_]{3,30}|目次\w{0,6}?)__")
_LITERAL_MARKER = re.compile(r"\x7f(\d+)\x7f")
_LINE_BREAK_MARKER = "\x1e"  # XML cannot contain this character.

_CANONICAL_HIDDEN_NAMESPACES = {"file", "image", "category"}
# A dump does not list the aliases of its file namespace, such as 画像, so files are also recognized by their suffix.
_MEDIA_SUFFIX = re.compile(r"\.(?:jpe?g|png|gif|svg|tiff?|webp|og[gav]|webm|mp3|wav|flac|midi?|pdf|djvu)$", re.I)
_LANGUAGE_CODE = re.compile(r"[a-z]{2,3}(?:-[a-z]+)*|simple")

# These templates display one of their positional parameters. Removing them would leave a gap in the sentence.
_DISPLAYED_PARAMETERS = {
    **dict.fromkeys(["nowrap", "nobr", "small", "smaller", "abbr", "em", "sub", "sup", "math", "mvar", "vanchor"], "1"),
    **dict.fromkeys(
        ["nihongo", "ill", "interlanguage link", "仮リンク", "読み仮名", "読み仮名 ruby不使用", "ruby"], "1"
    ),
    **dict.fromkeys(["ルビ", "en", "quote", "blockquote"], "1"),
    **dict.fromkeys(["lang", "langx", "transl", "transliteration"], "2"),
}
_PUNCTUATION_TEMPLATES = {"ndash": "–", "mdash": "—", "snd": " – ", "nbsp": " ", "'": "'", "'s": "'s", "=": "="}
_QUANTITY_TEMPLATES = {"convert", "cvt"}
_DISPLAYED_TEMPLATES = {*_DISPLAYED_PARAMETERS, *_PUNCTUATION_TEMPLATES, *_QUANTITY_TEMPLATES}
_RANGE_WORDS = {"-", "–", "to", "and", "or", "by", "x", "×"}
_REFERENCE_SECTIONS = {"references", "further reading", "external links", "see also"}
_REFERENCE_SECTIONS |= {"脚注", "出典", "参考文献", "外部リンク", "関連項目"}

_LEADING_PARENTHESIS_PUNCTUATION = re.compile(r"(?<=[(（])[ ,;、]+")
_TRAILING_PARENTHESIS_PUNCTUATION = re.compile(r"(?<![ ,;、])[ ,;、]++(?=[)）])")
_EMPTY_PARENTHESES = re.compile(r" \(\)| ?（）")


class MarkupTooDeepError(ValueError):
    """The page has more than MAX_MARKUP_DEPTH templates or links open at once."""


def convert_wikitext(wikitext: str, hidden_namespaces: Collection[str] = ()) -> str:
    """Return the headings, paragraphs and list items of a page as plain text.

    `hidden_namespaces` has the wiki's case-folded names for files and categories, whose links display no text.
    """
    text, literals = _extract_opaque_elements(wikitext.replace("\x7f", ""))
    text = _remove_tables(text)
    text = _INLINE_TAG.sub("", _BLOCK_TAG.sub(_LINE_BREAK_MARKER, text))
    text = "\n".join(map(_remove_emphasis, _BEHAVIOR_SWITCH.sub("", text).split("\n")))
    text = _remove_hidden_templates(text)
    # Tags and tables are gone, so these are text. The parser would rescan the page for the end of each one.
    text = text.replace("<", "&lt;").replace("{|", "&#123;|")
    wikicode = mwparserfromhell.parse(text, skip_style_tags=True)
    renderer = _Renderer({*hidden_namespaces, *_CANONICAL_HIDDEN_NAMESPACES})
    prose = "\n\n".join(_iter_blocks(renderer.render_sections(wikicode)))
    prose = _LITERAL_MARKER.sub(lambda marker: literals[int(marker[1])], prose)
    return prose.strip("\n")


def _extract_opaque_elements(text: str) -> tuple[str, list[str]]:
    """Remove comments and references, and replace code and formulas with markers that index the returned list."""
    pieces: list[str] = []
    literals: list[str] = []
    unclosed_tags: set[str] = set()  # Each is searched for only once, which keeps the time linear.
    position = 0
    while start := _OPAQUE_START.search(text, position):
        pieces.append(text[position : start.start()])
        position = start.end()
        tag = (start[1] or "").lower()
        if start[0].endswith("/>") or tag in unclosed_tags:
            continue
        end = re.compile(rf"</{tag}\s*>" if tag else r"-->|\Z", re.IGNORECASE).search(text, position)
        if end is None:
            unclosed_tags.add(tag)
            continue
        if tag in _LITERAL_TAGS.split("|"):
            content = text[position : end.start()].strip("\n")
            pieces.append(f"\x7f{len(literals)}\x7f")
            literals.append(html.unescape(content) if tag in ("nowiki", "pre") else content)
        position = end.end()
    return "".join([*pieces, text[position:]]), literals


def _remove_tables(text: str) -> str:
    """Remove wiki and HTML tables by their delimiters, as the parser leaves a table with irregular markup as text."""
    text = f"\n{text}"
    pieces = []
    position = 0
    depth = 0
    for delimiter in _TABLE_DELIMITER.finditer(text):
        if delimiter.lastgroup == "start":
            if depth == 0:
                pieces.append(text[position : delimiter.start()])
            depth += 1
        elif depth > 0:
            depth = depth - 1 if delimiter.lastgroup == "end" else 0
            position = delimiter.end() if delimiter.lastgroup == "end" else delimiter.start()
    if depth == 0:
        pieces.append(text[position:])
    return "\n".join(pieces)


def _remove_emphasis(line: str) -> str:
    """Remove the runs of apostrophes that mark italics (2), bold (3) or both (5)."""
    if "''" not in line:
        return line
    lengths = [len(run) for run in _QUOTES.findall(line)]
    italic_count = sum(length not in (3, 4) for length in lengths)
    bold_count = sum(length > 2 for length in lengths)
    if italic_count % 2 and bold_count % 2:  # as in ''Hamlet'''s, where one of the three is an apostrophe
        line = re.sub(r"(?<=[^\s'])'''(?!')", "&#39;", line, count=1)
    return _QUOTES.sub(lambda run: "'" if len(run[0]) in (4, 6) else "", line)


@dataclass
class _OpenBrackets:
    """A run of `count` unmatched opening brackets, whose content starts at `piece_index`."""

    closing_character: str
    count: int
    piece_index: int
    is_hidden: bool


def _remove_hidden_templates(text: str) -> str:
    """Remove the templates that add no prose, by matching runs of brackets as MediaWiki's preprocessor does.

    Parsing them would take most of the time, and the parser leaves those nested over 30 deep (cladograms) as text.
    Raises MarkupTooDeepError if more than MAX_MARKUP_DEPTH templates or links are open at once, closed later or not.
    """
    pieces: list[str] = []
    stack: list[_OpenBrackets] = []
    position = 0
    for run in _BRACKET_RUN.finditer(text):
        pieces.append(text[position : run.start()])
        position = run.end()
        character = run[0][0]
        count = len(run[0])
        if character in "{[":
            is_hidden = character == "{" and not _is_displayed(text[position : position + _MAX_NAME_LENGTH])
            stack.append(_OpenBrackets("}" if character == "{" else "]", count, len(pieces), is_hidden))
            pieces.append("")  # Its brackets are added when they are matched, so unmatched ones are removed.
            if len(stack) > MAX_MARKUP_DEPTH:
                raise MarkupTooDeepError(f"markup is nested more than {MAX_MARKUP_DEPTH} levels deep")
        else:
            _close_brackets(character, count, stack, pieces)
    return "".join([*pieces, text[position:]])


def _close_brackets(character: str, count: int, stack: list[_OpenBrackets], pieces: list[str]) -> None:
    """Match a run of `count` closing brackets with `stack`, and merge or remove the `pieces` of what it closes."""
    if character == "}" and any(opening.closing_character == "}" for opening in stack):
        while stack[-1].closing_character != "}":  # an unclosed link inside the template
            stack.pop()
    while stack and stack[-1].closing_character == character and count >= min(stack[-1].count, 2):
        opening = stack[-1]
        matched_count = min(count, opening.count, 2)
        # The parser would take a heading inside brackets to extend past them.
        content = "".join(pieces[opening.piece_index :]).replace("\n=", "\n&#61;")
        prefix = ("{" if character == "}" else "[") * matched_count
        pieces[opening.piece_index :] = ["" if opening.is_hidden else prefix + content + character * matched_count]
        count -= matched_count
        opening.count -= matched_count
        if opening.count == 0 or (opening.count == 1 and character == "}"):
            stack.pop()
            count -= min(count, opening.count)  # the third brace of a parameter
    if character == "]":
        pieces.append("&#93;" * count)


def _parse_template_name(template_content: str) -> str:
    return _TEMPLATE_NAME_END.split(template_content, 1)[0].replace("_", " ").strip().casefold()


def _is_displayed(template_content: str) -> bool:
    name = _parse_template_name(template_content)
    return name in _DISPLAYED_TEMPLATES or name.startswith("lang-")


@dataclass
class _Section:
    level: int
    heading: str
    pieces: list[str]


class _Renderer:
    """Renders parsed wikitext as the text that a reader of the page sees."""

    def __init__(self, hidden_namespaces: set[str]) -> None:
        self._hidden_namespaces = hidden_namespaces

    def render_sections(self, wikicode: Wikicode) -> list[_Section]:
        sections = [_Section(0, "", [])]
        for node in wikicode.nodes:
            if isinstance(node, nodes.Heading):
                sections.append(_Section(node.level, self._render_wikicode(node.title), []))
            else:
                sections[-1].pieces.append(self._render_node(node))
        return sections

    def _render_wikicode(self, wikicode: Wikicode) -> str:
        return "".join([self._render_node(node) for node in wikicode.nodes])

    def _render_node(self, node: nodes.Node) -> str:
        match node:
            case nodes.Text():
                return node.value
            case nodes.Wikilink():
                return self._render_link(node)
            case nodes.Template():
                return self._render_template(node)
            case nodes.HTMLEntity():
                return html.unescape(str(node))
            case nodes.ExternalLink() if not node.brackets:
                return self._render_wikicode(node.url)
            case nodes.ExternalLink() if node.title:
                return self._render_wikicode(node.title)
            case nodes.Tag() if node.wiki_markup == ":":  # It also separates a term from its definition.
                return " "
        return ""

    def _render_link(self, link: nodes.Wikilink) -> str:
        target = self._render_wikicode(link.title).strip()
        prefix, colon, _ = target.partition(":")
        if prefix and colon:
            if prefix.replace("_", " ").strip().casefold() in self._hidden_namespaces or _MEDIA_SUFFIX.search(target):
                return ""
            if link.text is None and _LANGUAGE_CODE.fullmatch(prefix):
                return ""
        return self._render_wikicode(link.text) if link.text else target.removeprefix(":")

    def _render_template(self, template: nodes.Template) -> str:
        name = _parse_template_name(str(template.name))
        if name in _QUANTITY_TEMPLATES:
            values = [
                self._render_wikicode(argument.value).strip() for argument in template.params if not argument.showkey
            ]
            is_range = len(values) > 3 and values[1] in _RANGE_WORDS
            return " ".join(values[: 4 if is_range else 2])
        parameter = "1" if name.startswith("lang-") else _DISPLAYED_PARAMETERS.get(name)
        if parameter and template.has(parameter):
            return self._render_wikicode(template.get(parameter).value).strip()
        return _PUNCTUATION_TEMPLATES.get(name, "")


def _iter_blocks(sections: list[_Section]) -> Iterator[str]:
    """Yield headings and paragraphs, omitting reference sections and the headings of sections without text."""
    pending_sections: list[_Section] = []  # the enclosing sections whose headings have not been yielded
    is_reference_section = False
    for section in sections:
        if section.level <= 2:
            is_reference_section = section.heading.strip().casefold() in _REFERENCE_SECTIONS
        if is_reference_section:
            continue
        pending_sections = [*(parent for parent in pending_sections if parent.level < section.level), section]
        if body := _clean_text("".join(section.pieces)):
            yield from filter(None, (_clean_text(parent.heading) for parent in pending_sections))
            yield body
            pending_sections = []


def _clean_text(text: str) -> str:
    """Remove the spaces, empty parentheses and table rows that removed templates leave behind."""
    lines = [line for line in text.split("\n") if not line.lstrip().startswith(("|", "!"))]
    text = re.sub(r"[ \t]{2,}|\t", " ", "\n".join(lines).replace(_LINE_BREAK_MARKER, "\n"))
    text = _TRAILING_PARENTHESIS_PUNCTUATION.sub("", _LEADING_PARENTHESIS_PUNCTUATION.sub("", text))
    text = "\n".join(line.strip() for line in _EMPTY_PARENTHESES.sub("", text).split("\n"))
    return re.sub(r"\n{3,}", "\n\n", text).strip()
