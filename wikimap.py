#!/usr/bin/env python3
"""wikimap: index a vault of notes, and remember what an agent has worked out about it.

The agent thinks; wikimap keeps the books. Structure is parsed now, for free. Meaning is saved
when an agent has worked it out, pinned to the hashes of its sources, and never served once they
change. No model, no network, no dependency.

    files --parse--> Document --refresh--> .wikimap/index.db --+--> search, graph, reading
    agent --append--> .wikimap/semantics.jsonl --fold----------+--> plans that edit files

    front end --Request--> Workspace --View--> handler --record--> Reply --> text or JSON

The index is a cache. The log and .wikimap/config.json are the user's data.

Contents. Each section opens with a banner and uses only the sections above it.

    Records     named records, the error type, limits
    Text        decode, hash, fold, tokenise; the budget
    Formats     bytes in, Document out: markdown, text, HTML, SVG, canvas, Office, PDF
    Vault       root, settings, ignore rules, walk, lock, safe writes, link resolution
    Index       schema, refresh, look-ups; all the SQL
    Log         semantics.jsonl: its lines, a class for each type of record, folding
    Memory      pins and their freshness; notes, questions, edges and vectors
    Search      parse, expand, score, fuse, excerpt; saved answers and doubts
    Links       links, paths, health, lint
    Topics      suggestions, sources of pages, clusters, the graph page
    Reading     outline, read, query, grep, context, maps
    Edits       plans, diffs and crash-safe application: mv, link add, write, migrate
    Agents      skills and install
    Workspace   opens, refreshes, heals and locks, for one request at a time
    Commands    each command's declaration, handler and renderer; the validator
    Front ends  the command line and MCP: each makes a Request and shows a Reply

A search takes less time than many imports do, so modules that few commands need are imported
where they are used, and patterns are compiled on first use.
"""

from __future__ import annotations

import gc
import json
import marshal
import math
import os
import posixpath
import re
import sqlite3
import sys
import time
import unicodedata
import zlib
from _thread import RLock
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict, deque
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from functools import cached_property, lru_cache
from itertools import accumulate, chain, groupby, islice, product, repeat, starmap
from operator import add, attrgetter, eq, ge, gt, itemgetter, le, lt, mul, ne

__version__ = "1.0.0"
__all__ = ["__version__", "main"]

# ==================================================================================================
# Records
# ==================================================================================================

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
    from contextlib import AbstractContextManager
    from typing import Any, Dict, Tuple, TypeVar
    from typing import NamedTuple as Record

    from typing_extensions import Self

    Json = Dict[str, Any]
    Names = Iterator[Tuple[str, str]]  # those by which links find a file, each with how
    Places = Sequence[Tuple[int, float]]  # offsets in a text's words, each with a weight
    Progress = Callable[[int, int], None]  # told how many files are done, and of how many
    T = TypeVar("T")
    E = TypeVar("E", bound="Entry")
    K = TypeVar("K", bound="KeyedEntry")
    Topical = TypeVar("Topical", "Note", "Question")
else:

    class Record(tuple):
        """A typing.NamedTuple that is cheap to define: the real one adds a third to a search."""

        def __init_subclass__(cls):
            cls._fields = tuple(cls.__annotations__)
            cls._defaults = {name: vars(cls)[name] for name in cls._fields if name in vars(cls)}
            for position, name in enumerate(cls._fields):
                setattr(cls, name, property(itemgetter(position)))

        def __new__(cls, *values, **named):
            if not named and len(values) == len(cls._fields):
                return tuple.__new__(cls, values)
            if len(values) > len(cls._fields):
                raise TypeError(f"{cls.__name__} has only {len(cls._fields)} fields")
            for name in cls._fields[len(values) :]:
                if name in named:
                    values += (named.pop(name),)
                elif name in cls._defaults:
                    values += (cls._defaults[name],)
                else:
                    raise TypeError(f"{cls.__name__} needs a value for {name}")
            if named:
                raise TypeError(f"{cls.__name__} has no field left for {', '.join(named)}")
            return tuple.__new__(cls, values)

        def __getnewargs__(self):
            return tuple(self)

        def _asdict(self):
            return dict(zip(self._fields, self))

        def _replace(self, **changes):
            changed = tuple.__new__(type(self), map(changes.pop, self._fields, self))
            if changes:
                raise TypeError(f"{type(self).__name__} has no field {', '.join(changes)}")
            return changed


class WikimapError(Exception):
    """A refusal or failure, worded for the user: the cause, then the next step."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


USAGE = 2  # the exit status of a command line that makes no sense


def describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        name = error.filename2 or error.filename  # of a rename, the one that the user knows
        return f"{error.strerror}: {name}" if name else error.strerror
    return str(error) or type(error).__name__


MIB = 1 << 20
MAX_FILE_BYTES = 256 * MIB  # a larger file is indexed by name
MAX_TEXT_BYTES = 32 * MIB  # the same, for text files and for the text taken out of any file
MAX_INFLATED_BYTES = 64 * MIB  # one PDF stream or Office part, once decompressed
MAX_WORK_BYTES = 256 * MIB  # all that is decompressed for one file
MAX_STEPS, MAX_STEPS_PER_BYTE = 1_000_000, 12  # tokens parsed: so many, and more as the file is big
MAX_NESTING = 64  # PDF objects, page trees and forms inside one another
MAX_XML_NESTING = 256  # elements of an Office part inside one another
MAX_WORD_CHARS = 64  # a longer word is indexed by its beginning
MAX_LABEL_CHARS = 200  # headings, titles and link labels
MAX_QUERY_TERMS = 64  # of a longer query, the rarest words are used
MAX_GREP_SECONDS = 5.0


class Section(Record):
    line: int  # in Document.text, from 1; the section runs to the next one
    level: int  # 1 to 6 for a heading; 0 where the name is ours: a page, a paragraph, the intro
    heading: str
    page: int = 0  # the number of the page or slide that it is


class Link(Record):
    kind: str  # wiki, md, img, tag or day; code and req are mentions, which point at no file
    target: str  # the decoded path or name; empty for a link within the document
    anchor: str
    label: str
    line: int  # in the source file
    start: int = 0  # where the target is written in the source text, for rewriting
    end: int = 0
    # How it is written: wiki; url, angle (<...>) or html; bare (a path without escapes, as in a
    # template tag); path (the same from the vault's root, in a canvas); or id.
    syntax: str = "wiki"
    quote: str = ""  # the quote of the YAML or JSON string that it stands in
    is_commented: bool = False  # within `%%`, where Obsidian follows it but no reader sees it


class Document(Record):
    """What a file says. It depends on the file's bytes and kind alone, never on its path."""

    text: str = ""  # the source of markdown and plain text; what a reader sees of other kinds
    sections: Sequence[Section] = ()
    title: str = ""
    links: Sequence[Link] = ()
    properties: Sequence[tuple[str, list[str]]] = ()
    tags: Sequence[str] = ()
    aliases: Sequence[str] = ()
    anchors: Sequence[tuple[str, int]] = ()  # each HTML or {#heading} id, with its source line
    origins: Sequence[int] = ()  # the source line of each line of text, where the two differ
    problem: str = ""  # why text is missing
    guess: str = ""  # the codec that it was read in, if that was a guess
    asides: Sequence[int] = ()  # the start and end, in turn, of each stretch that no reader sees
    muted: Sequence[int] = ()  # the same for scripts and the like, which are not even searched
    bookmarks: Sequence[Section] = ()  # of a PDF, whose sections are its pages

    def unmuted(self) -> str:
        """The text with spaces for what is muted; offsets and lines stay as they are."""
        bounds = [0, *self.muted, len(self.text)]
        pieces = [self.text[start:end] for start, end in zip(bounds, bounds[1:])]
        for at in range(1, len(pieces), 2):
            pieces[at] = "\n".join(" " * len(line) for line in pieces[at].split("\n"))
        return "".join(pieces)

    def by_bookmarks(self) -> Document:
        """The document as its outline divides it."""
        if not self.bookmarks:
            return self
        before = [self.sections[0]] if self.bookmarks[0].line > 1 else []
        return self._replace(sections=[*before, *self.bookmarks], bookmarks=())

    def said_and_unsaid(self) -> tuple[str, str]:
        """The text without its asides, on the same lines; and those."""
        text, bounds = self.unmuted(), [0, *self.asides, len(self.text)]
        pieces = [text[start:end] for start, end in zip(bounds, bounds[1:])]
        unsaid = pieces[1::2]
        pieces[1::2] = ["\n" * aside.count("\n") or " " for aside in unsaid]
        return "".join(pieces), " ".join(unsaid)

    def source_line(self, line: int) -> int:
        return self.origins[line - 1] if self.origins else line

    def text_line(self, source_line: int) -> int:
        """The first line of the text that comes from a line of the source, or from a later one."""
        return bisect_left(self.origins, source_line) + 1 if self.origins else source_line

    def line_count(self) -> int:
        ends = self.text.count("\n")
        return ends if self.text.endswith("\n") else ends + 1

    def section_at(self, line: int) -> int:
        """The position in `sections` of the one that holds a line of the text."""
        return max(0, bisect_left(self.sections, (line + 1,)) - 1)

    def headings_over(self, line: int) -> list[Section]:
        """The heading that a line stands under, and those above that, outermost first."""
        found: list[Section] = []
        for section in reversed(self.sections[: self.section_at(line) + 1]):
            if not section.level or (found and found[0].level == 1):
                break
            if not found or section.level < found[0].level:
                found.insert(0, section)
        return found

    def section_lines(self, position: int, nested: bool = False) -> tuple[int, int]:
        """A section's first and last line; with `nested`, its subsections belong to it."""
        section = self.sections[position]
        for following in range(position + 1, len(self.sections)):
            other = self.sections[following]
            if not (nested and 0 < section.level < other.level):
                return section.line, max(section.line, other.line - 1)
        return section.line, self.line_count()


class Stamp(Record):
    """What stat says of a file: if it is as it was, the file need not be read."""

    size: int
    mtime: int
    ctime: int
    inode: int  # files of one checkout can agree in all else, and change places with their folders


class Problem(Record):
    """Why a file or folder is not fully indexed."""

    path: str
    reason: str


class Guard(Record):
    """What must stay as it is for some sections of a file to say what they said."""

    heading: str = ""  # of the first; empty where the name is ours
    sections: int = 1
    text: str = ""  # their hash, white space and heading levels aside
    above: tuple[str, ...] = ()  # the headings that they stand under
    title: str = ""  # the file's first heading
    blocks: tuple[int, ...] = ()  # how many the intro, the first section and each of `above` have
    status: str = ""  # the properties that say whether the file is in force
    with_properties: bool = False  # the frontmatter is cited, and so is a part of the text
    # What is cited of them: its lines, and the same in characters that are not white space.
    lines: tuple[int, ...] = (1, 1)
    span: tuple[int, ...] = (0, 0)


class Pin(Record):
    """A file as it was when something was learned from it."""

    path: str
    sha: str  # the 1.x hash
    raw: str = ""  # the hash of the bytes, where the 1.x hash is blind to some of them
    guard: Guard | None = None  # if only a part of the file was used
    quote: str = ""  # of what was used, to compare with once it has changed


# ==================================================================================================
# Text
# ==================================================================================================


@lru_cache(maxsize=None)
def pattern(source: str) -> re.Pattern[str]:
    return re.compile(source)


def leading(source: str, text: str) -> str:
    """What a pattern matches at the start of a text, if anything."""
    match = pattern(source).match(text)
    return match[0] if match else ""


def sha256(data: bytes) -> str:
    import hashlib

    return hashlib.sha256(data).hexdigest()


def unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def text_hash(data: bytes) -> str:
    """The 1.x hash of a text file, which ignores line ends and the value of non-UTF-8 bytes."""
    return sha256(unix_lines(data.decode("utf-8", "replace")).encode())


def one_line(text: str, limit: int = MAX_LABEL_CHARS) -> str:
    text = " ".join(text.split())
    return text if len(text) <= limit else text[: limit - 1] + "…"


def inline(text: str) -> str:
    """Text that can neither start another line of a reply nor steer a terminal."""
    return pattern(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e]").sub("\ufffd", text)


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def line_range(first: int, last: int) -> str:
    return f"{first}-{last}" if last > first else str(first)


def unique(items: Iterable[T]) -> list[T]:
    return list(dict.fromkeys(items))


def split_commas(values: Iterable[str]) -> list[str]:
    return [item.strip() for value in values for item in value.split(",") if item.strip()]


def fitting(lines: Iterable[str], budget: float) -> list[str]:
    """As many of the first lines as fit a budget, their line ends included."""
    kept = []
    for line in lines:
        budget -= len(line) + 1
        if budget < 0:
            break
        kept.append(line)
    return kept


class Budget(Record):
    """How long a reply may be. Whoever prints it supplies the measure, so nothing is guessed."""

    limit: int  # characters; 0 for no cap
    size_of: Callable[[Any], int]

    def fits(self, reply: object) -> bool:
        return not self.limit or self.size_of(reply) <= self.limit

    def fullest(self, make: Callable[[int], T], least: int, most: int) -> T:
        """The reply that fits for the largest amount of something; for the least, if none does."""
        reply = make(most)
        if self.fits(reply):
            return reply
        best = make(least)
        while most - least > 1:
            middle = (least + most) // 2
            reply = make(middle)
            if self.fits(reply):
                least, best = middle, reply
            else:
                most = middle
        return best


compact_json = json.JSONEncoder(
    ensure_ascii=False, check_circular=False, separators=(",", ":")
).encode


def well_formed(text: str) -> str:
    """Text without lone surrogates, which JSON escapes can spell but UTF-8 cannot."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


# ---- Encodings -----------------------------------------------------------------------------------


class Encoding(Record):
    codec: str
    bom: bytes = b""
    is_guess: bool = False

    def decode(self, data: bytes) -> str:
        """The text of a file, with LF line ends."""
        return unix_lines(data[len(self.bom) :].decode(self.codec, "replace"))


class Legacy(Record):
    """How to tell that some bytes were meant in a legacy codec."""

    codec: str
    everyday: bytes  # a pattern for the bytes of a character in everyday use
    frequent: str  # the most frequent characters of its languages


BOMS = (
    Encoding("utf-8", b"\xef\xbb\xbf"),
    Encoding("utf-32-le", b"\xff\xfe\0\0"),
    Encoding("utf-32-be", b"\0\0\xfe\xff"),
    Encoding("utf-16-le", b"\xff\xfe"),
    Encoding("utf-16-be", b"\xfe\xff"),
)
LEGACY_CODECS = (
    Legacy("cp1252", rb"[\x80\x85\x91-\x97\x9c\xa0-\xff]", "éèàäöüßñçãáíóúêâôåøæ’‘“”–—€…«»°£"),
    Legacy(
        "cp949",
        rb"[\xa1\xb0-\xc8][\xa1-\xfe]",
        "이다는의에을를하가고지한로서기은사리도자시니대정수인어해일있들나으제전회요습합",
    ),
    Legacy(
        "cp932",
        rb"[\x81-\x83\x88-\x98][\x40-\xfc]",
        "のにはをたがでてとしれさいるすまかなもっらり、。ーンスルト日本会",
    ),
    Legacy(
        "gb18030",
        rb"[\xa1-\xa3\xb0-\xd7][\xa1-\xfe]",
        "的一是不了在人有我他这个们中来上大为和国地到以说时要就出会可也你对生能后文用，。",
    ),
    Legacy(
        "cp950",
        rb"[\xa1\xa4-\xc6][\x40-\xfe]",
        "的一是不了在人有我他這個們中來上大為和國地到以說時要就出會可也你對生能後文用，。",
    ),
    Legacy(
        "euc_jp", rb"[\xa1\xa4\xa5\xb0-\xcf][\xa1-\xfe]", "のにはをたがでてとしいるすま、。ーン"
    ),
    Legacy("cp1251", rb"[\xb8\xe0-\xff]", "оеаинтсрвл"),
)
# Pages that declare one of these are read by browsers as the larger set that contains it.
CODEC_SUPERSETS = {
    "ascii": "cp1252",
    "iso8859-1": "cp1252",
    "euc_kr": "cp949",
    "shift_jis": "cp932",
    "gb2312": "gb18030",
    "gbk": "gb18030",
    "big5": "cp950",
}
ENCODING_SAMPLE = 8192


DECLARED_CHARSET = (  # <meta charset="koi8-r">, or <?xml version="1.0" encoding="koi8-r"?>
    rb"""(?i)<(?:meta[^<>]*charset|\?xml[^<>]*encoding)=["']?([\w-]+)"""
)


def encoding_of(data: bytes, markup: bool = False, saved: str = "") -> Encoding:
    """By a BOM, as UTF-8, by the charset that `markup` declares, as saved, or else by a guess."""
    for encoding in BOMS:
        if data.startswith(encoding.bom):
            return encoding
    head = data[:ENCODING_SAMPLE]
    # English in UTF-16 is valid UTF-8 too, but half of its bytes are NUL.
    if is_utf8(data) and (b"\0" not in head or guess_codec(data) == "utf-8"):
        return Encoding("utf-8")
    stated = _declared_codec(head) if markup else ""
    if stated or saved:
        return Encoding(stated or saved)
    return Encoding(guess_codec(data), is_guess=True)


def decode(data: bytes) -> str:
    """Text that is no document, as 1.0.0 read it. A new kind of input is UTF-8 and needs none."""
    return encoding_of(data).decode(data)


def is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


def text_codec(name: str) -> str:
    """Python's name for an encoding of text files; empty if there is none of that name."""
    import codecs

    with suppress(LookupError, ValueError):
        codec = codecs.lookup(name).name
        is_for_text = "<a>".encode(codec).decode(codec, "replace") == "<a>"
        if is_for_text and "escape" not in codec and codec != "punycode":
            return codec
    return ""


def _declared_codec(head: bytes) -> str:
    declared = re.search(DECLARED_CHARSET, head)
    codec = text_codec(declared[1].decode()) if declared else ""
    if not codec or b"<a>".decode(codec, "replace") != "<a>":  # it could not have been read so
        return ""
    return CODEC_SUPERSETS.get(codec, codec)


def guess_codec(data: bytes) -> str:
    """The guess that 1.0.0 made. It is frozen: what it reads must stay as it was read.

    It can be wrong, so `update` reports it, and no edit writes anything but ASCII through it.
    """

    def fit(legacy: Legacy) -> float:
        """How much like real writing the sample is in a codec: 2 at best."""
        runs = re.findall(r"[^\x00-\x7f]+", sample.decode(legacy.codec, "replace"))
        # Western text has its accents between plain letters; other scripts come in runs.
        if legacy.codec == "cp1252":
            likely = [run for run in runs if len(run) <= 3]
        else:
            likely = [run for run in runs if len(run) > 1]
        points = 0
        for char in "".join(likely):
            if char == "\ufffd":
                points -= 2
            elif re.fullmatch(legacy.everyday, char.encode(legacy.codec, "replace")):
                points += 2 if char in legacy.frequent else 1
        return points / max(1, sum(map(len, runs)))

    head = data[:ENCODING_SAMPLE]
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 20 and min(even, odd) < max(even, odd) / 5:
        return "utf-16-be" if even > odd else "utf-16-le"
    text = data.decode("utf-8", "replace")
    damaged = text.count("\ufffd") - data.count("\ufffd".encode())
    sound = len(text) - len(text.encode("ascii", "ignore")) - damaged
    if sound >= 2 * damaged:  # UTF-8 with a few stray bytes
        return "utf-8"
    lines = (line for line in data.splitlines() if not line.isascii())
    sample = b"\n".join(islice(lines, 200))[:ENCODING_SAMPLE]
    return max(LEGACY_CODECS, key=fit).codec


# ---- Folding and words ---------------------------------------------------------------------------

# Marks that writers leave out at will (accents, Hebrew and Arabic vowels), and invisible ones.
OPTIONAL_MARKS = (
    (0x00AD, 0x00AD),
    (0x0300, 0x036F),
    (0x0591, 0x05BD),
    (0x05BF, 0x05BF),
    (0x05C1, 0x05C2),
    (0x0640, 0x0640),
    (0x064B, 0x065F),
    (0x0670, 0x0670),
    (0x093C, 0x093C),
    (0x200C, 0x200F),
    (0xFE00, 0xFE0F),
)
LETTER_VARIANTS = "łl øo đd ıi æae œoe ’' ىي یي کك ةه ךכ םמ ןנ ףפ ץצ ँं"
# Scripts written without spaces, and Hangul, whose words carry their particles.
# In turn, the first character of a block and the first after it.
UNSPACED_BOUNDS = (
    "\u0e00\u0f00\u1000\u10a0\u1780\u1800\u3005\u3006\u3041\u3100\u3400\ua000\uac00\ud7a4"
    "\U00020000\U00031350"
)
# `HTTP`, `Server2` and `IDs` in `HTTPServer2IDs`.
CAMEL_PART = r"[A-Z]{2,}s(?![a-z])|[A-Z]+(?![a-z])[0-9]*|[A-Z]?[a-z]+[0-9]*|[0-9]+"
SYMBOL_NAME = r"(?<![^ +#])(?:[A-Za-z]+\+\+|[A-Za-z]#)(?![A-Za-z+#])|[^ +#]+"  # C++, C#, or a word
MIN_PART_CHARS = 2.5  # on average; a word that falls into shorter parts is a hash or a key
REMEMBERED_CHUNKS = 300_000  # about 50 MB; more than the words of most vaults
LINE_MARK = b"\x01"  # stands for a line end while a text is split at white space
COLOUR_CODE = r"\x1b\[[0-9;]*m"  # of a terminal
# A bytes.translate table that turns `a-b (C++)` into `a b  C++ `. Other scripts pass unchanged.
ASCII_BREAKS = bytes(
    byte if byte > 127 or chr(byte).isalnum() or byte in b"+#\n" else 32 for byte in range(256)
)


@lru_cache(maxsize=None)
def _fold_table() -> dict[int, str]:
    table = {code: "" for first, last in OPTIONAL_MARKS for code in range(first, last + 1)}
    table.update((ord(pair[0]), pair[1:]) for pair in LETTER_VARIANTS.split())
    return table


def fold(text: str) -> str:
    """Text as it is searched: without case, accents, ligatures or width."""
    if text.isascii():
        return text.lower()
    plain = unicodedata.normalize("NFKD", text).casefold().translate(_fold_table())
    return composed(plain)


def composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def caseless(name: str) -> str:
    """A name as links compare it: accents count, case and normal form do not."""
    return name.lower() if name.isascii() else composed(name).casefold()


def letters_of(text: str) -> str:
    """What a heading has in common with its anchors, and a question with its retyping."""
    return "".join(filter(str.isalnum, fold(text)))


def is_unspaced(word: str) -> bool:
    return word >= "\u0e00" and bisect_right(UNSPACED_BOUNDS, word[0]) % 2 == 1


class _WordCharacters(dict):  # type: ignore[type-arg]
    """A str.translate table that folds word characters, and turns the others into spaces.

    Capitals that fold to ASCII stay capitals, so that camelCase can still be seen.
    """

    def __missing__(self, code: int) -> str:
        self[code] = kept = self._kept(chr(code))
        return kept

    @staticmethod
    def _is_in_words(char: str) -> bool:
        return unicodedata.category(char)[0] in "LNM" or char in "+#"

    def _kept(self, char: str) -> str:
        code, folded = ord(char), fold(char)
        if unicodedata.category(char) == "So":  # a symbol that says something is a word by itself
            if code >= 0x1F000 or 0x2600 <= code <= 0x27BF:  # an emoji
                return f" {char} "
            if folded.isalnum():  # such as ㎡
                return f" {folded} "
        if not (self._is_in_words(char) or code in _fold_table() or folded in "+#"):
            return " "
        kept = "".join(part if self._is_in_words(part) else " " for part in folded)
        return kept.upper() if char.isupper() and kept.isascii() else kept


_WORD_CHARACTERS = _WordCharacters()


def _by_script(text: str) -> Iterable[str]:
    """The stretches of unspaced script in a text, and those between them."""
    low, high = (bisect_right(UNSPACED_BOUNDS, char) for char in (min(text), max(text)))
    if low == high or not any(map(is_unspaced, text)):
        return [text]
    return _unspaced_pattern().split(text)


@lru_cache(maxsize=None)
def _unspaced_pattern() -> re.Pattern[str]:
    blocks = zip(UNSPACED_BOUNDS[::2], UNSPACED_BOUNDS[1::2])
    return re.compile(f"([{''.join(f'{first}-{chr(ord(end) - 1)}' for first, end in blocks)}]+)")


def runs_of(text: str) -> list[str]:
    """The words of a text, and its runs of unspaced script: folded, but for ASCII capitals."""
    text = composed(text).translate(_WORD_CHARACTERS)
    if not text.isascii() and max(text) >= "\u0e00":
        text = " ".join(_by_script(composed(text)))
    return pattern(SYMBOL_NAME).findall(text) if "+" in text or "#" in text else text.split()


def words_of_run(run: str) -> list[str]:
    """The indexed words for one run: itself and its camelCase parts, or its character pairs.

    The last character of an unspaced run is a word too, so that every character begins one.
    """
    if is_unspaced(run):
        return [*map(add, run, run[1:]), run[-1]]
    word = run[:MAX_WORD_CHARS].lower()
    if len(run) > MAX_WORD_CHARS:
        return [word]
    has_inner_capital = word[1:] != run[1:] and not run.isupper()
    if has_inner_capital and run.isascii():
        parts = pattern(CAMEL_PART).findall(run)
        if 1 < len(parts) <= len(word) / MIN_PART_CHARS:
            return [word, *map(str.lower, parts)]
    return [word]


class _SpacedWords(dict):  # type: ignore[type-arg]
    """Remembers the words of each chunk of UTF-8, each followed by a space."""

    def __missing__(self, chunk: bytes) -> str:
        text = chunk.decode()
        if chunk.isalnum() and (text[1:].islower() or text.isdigit()):
            spaced = text[:MAX_WORD_CHARS].lower() + " "
        elif chunk == LINE_MARK:
            spaced = "\n"
        else:
            spaced = ""
            for run in runs_of(text):
                spaced += " ".join(words_of_run(run)) + " "
        if len(self) > REMEMBERED_CHUNKS:
            self.clear()
        if len(chunk) <= MAX_WORD_CHARS:
            self[chunk] = spaced
        return spaced


_SPACED_WORDS = _SpacedWords()


def spaced_words(text: str) -> str:
    """The indexed words of a text, each followed by a space, on the lines that they came from."""
    if "\x1b[" in text:  # the colour codes of a pasted terminal log
        text = pattern(COLOUR_CODE).sub(" ", text)
    data = text.encode("utf-8", "replace").translate(ASCII_BREAKS)
    chunks = data.replace(b"\n", b" " + LINE_MARK + b" ").split()
    return "".join(map(_SPACED_WORDS.__getitem__, chunks))


def words_of(text: str) -> list[str]:
    return spaced_words(text).split()


def is_telling(word: str) -> bool:
    """Whether a word can stand as a reason. In any language the shortest ones say the least."""
    if word.isdigit():
        return False
    if is_unspaced(word):
        return len(word) >= 2
    return len(word) >= (4 if word.isascii() else 3)


def shared_prefix(first: Sequence[str], second: Sequence[str]) -> int:
    """How many characters, or items, two sequences begin with in common."""
    length = 0
    for one, other in zip(first, second):
        if one != other:
            break
        length += 1
    return length


def one_edit_apart(first: str, second: str) -> bool:
    """Whether one letter was added, dropped or replaced, or two neighbours swapped."""
    at = shared_prefix(first, second)
    one, other = first[at:], second[at:]
    if one == other:
        return False
    swapped = one[1:2] + one[:1] + one[2:]
    return one[1:] in (other, other[1:]) or other[1:] == one or swapped == other


def closest(name: str, options: Iterable[str], count: int = 3) -> list[str]:
    """The options most like a name, best first."""
    from difflib import get_close_matches

    by_folded = {fold(option): option for option in sorted(options, reverse=True)}
    return [by_folded[match] for match in get_close_matches(fold(name), by_folded, count, 0)]


# ---- The two-set Korean keyboard -----------------------------------------------------------------

# The keys of each initial, vowel and final, in Unicode's order of syllables.
KEYS_INITIAL = "r R s e E f a q Q t T d w W c z x v g"
KEYS_VOWEL = "k o i O j p u P h hk ho hl y n nj np nl b m ml l"
KEYS_FINAL = " r R rt s sw sg e f fr fa fq ft fx fv fg a q qt t T d w c z x v g"
# The keys of the lone letters U+3131 to U+3163.
KEYS_LETTER = "r R rt s sw sg e E f fr fa fq ft fx fv fg a q Q qt t T d w W c z x v g " + KEYS_VOWEL
FIRST_SYLLABLE, FIRST_LETTER = 0xAC00, 0x3131


def other_keyboard(typed: str) -> str:
    """What the same keys give in the other input mode: dkssud is 안녕. Empty if nothing."""
    return _hangul_of(typed) if typed.isascii() else _keys_of(typed)


def _hangul_of(typed: str) -> str:
    initials, vowels, finals = KEYS_INITIAL.split(), KEYS_VOWEL.split(), KEYS_FINAL.split(" ")
    any_vowel = "hk|ho|hl|nj|np|nl|ml|[koiOjpuPhynbml]"
    any_final = "|".join(sorted(finals, key=len, reverse=True))
    # A consonant before a vowel begins the next syllable, and is no final.
    syllable = f"([{''.join(initials)}])({any_vowel})({any_final})(?!{any_vowel})"
    keys = "".join(key if key in "REQTWOP" else key.lower() for key in typed)  # Shift matters there
    syllables = pattern(syllable).findall(keys)
    if "".join(chain.from_iterable(syllables)) != keys:
        return ""
    hangul = ""
    for initial, vowel, final in syllables:
        start = initials.index(initial) * len(vowels) + vowels.index(vowel)
        hangul += chr(FIRST_SYLLABLE + start * len(finals) + finals.index(final))
    return hangul


def _keys_of(hangul: str) -> str:
    initials, vowels, finals = KEYS_INITIAL.split(), KEYS_VOWEL.split(), KEYS_FINAL.split(" ")
    letters, keys = KEYS_LETTER.split(), ""
    for code in map(ord, hangul):
        start, final = divmod(code - FIRST_SYLLABLE, len(finals))
        initial, vowel = divmod(start, len(vowels))
        if 0 <= initial < len(initials):
            keys += initials[initial] + vowels[vowel] + finals[final]
        elif 0 <= code - FIRST_LETTER < len(letters):
            keys += letters[code - FIRST_LETTER]
        else:
            return ""
    return keys


# ==================================================================================================
# Formats
# ==================================================================================================

# Parsers are pure: the same bytes give the same Document, which is why the index can be keyed by
# content. A pattern here meets any text at all, so it must have only one way to match a stretch
# of it; and where it can, it starts with a fixed character, which Python finds fastest.

INTRO = "(intro)"
HIDDEN = "\x01"  # stands in for each character of code while the rest is scanned
URL_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]*:|//"  # `https:`, `mailto:`, or `//host`
URL_UNSAFE = r' ()<>"#?%:|`\\'  # in the path of a markdown link; the inside of a character class
MENTION_KINDS = ("req", "code")
OPTIONAL_KINDS = ("tag", "day")  # links to pages that need have no file
CONTENTS_MARKS = ("toc", "_toc_")  # to some programs, `[[toc]]` is a table of contents
CODE_ENDING = r"\.(?:kts?|swift|java|py|tsx?|gradle)\b"
REQUIREMENT_ID = r"REQ-(?<!\wREQ-)\d+\b"  # `REQ-12`, but not `PREREQ-12`


class LineFinder:
    """Turns offsets into line numbers; fast when they are asked for roughly in order."""

    def __init__(self, text: str) -> None:
        self._text, self._offset, self._line = text, 0, 1

    def line(self, offset: int) -> int:
        if offset >= self._offset:
            self._line += self._text.count("\n", self._offset, offset)
        else:
            self._line -= self._text.count("\n", offset, self._offset)
        self._offset = offset
        return self._line


class TextBuilder:
    """Collects the text and sections of a document that is not stored as lines of text."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.origins: list[int] = []
        self.sections: list[Section] = []
        self._size = 0

    def add(self, text: str, origin: int = 0) -> None:
        self._size += len(text) + 1
        if self._size > MAX_TEXT_BYTES:
            raise WikimapError(f"over the limit of {MAX_TEXT_BYTES // MIB} MiB of text")
        for line in unix_lines(text).split("\n"):
            if line.strip():
                self.lines.append(line.rstrip())
                if origin:
                    self.origins.append(origin)

    def open_section(self, heading: str, level: int = 0, page: int = 0) -> None:
        line = len(self.lines) + 1
        if self.sections and self.sections[-1].line == line:  # the last one stayed empty
            self.sections.pop()
        self.sections.append(Section(line, level, one_line(heading), page))

    def document(self, title: str = "", links: Sequence[Link] = ()) -> Document:
        text = well_formed("\n".join(self.lines))
        sections = with_intro([s for s in self.sections if s.line <= len(self.lines)])
        document = Document(text, sections, origins=self.origins)
        mentions = [m._replace(line=document.source_line(m.line)) for m in find_mentions(text)]
        title = one_line(well_formed(title)) or first_title(sections)
        return document._replace(title=title, links=[*links, *mentions])


def with_intro(sections: list[Section]) -> list[Section]:
    return sections if sections and sections[0].line == 1 else [Section(1, 0, INTRO), *sections]


def first_title(sections: Sequence[Section]) -> str:
    return next((section.heading for section in sections if section.level == 1), "")


def find_mentions(text: str) -> list[Link]:
    """The first mention of each requirement ID and of each source file name."""
    found: dict[tuple[str, str], int] = {}
    for match in pattern(REQUIREMENT_ID).finditer(text):
        found.setdefault(("req", match[0]), match.start())
    for match in pattern(CODE_ENDING).finditer(text):
        # Endings are rare, so find those, and read each name backwards from there.
        before = text[max(0, match.start() - MAX_LABEL_CHARS) : match.start()]
        name = leading(r"[A-Za-z0-9_./-]*", before[::-1])[::-1]
        if name[-1:] not in "./" and not name.startswith("//"):
            found.setdefault(("code", name + match[0]), match.start())
    lines = LineFinder(text)
    return [Link(kind, name, "", "", lines.line(at)) for (kind, name), at in found.items()]


def percent_decoded(text: str) -> str:
    if "%" not in text:
        return text
    from urllib.parse import unquote

    return unquote(text)


def entities_decoded(text: str) -> str:
    if "&" not in text:
        return text
    from html import unescape

    return unescape(pattern(r"&#[0-9]{9,}").sub("", text))  # int() refuses endless digits


# A URL up to its anchor or query: `a&#38;b.md` in `a&#38;b.md#top`, and all of `why?.md`.
URL_PATH = r"(?:&#\w+;|[^#?])*(?:\?[^#=]*\.[A-Za-z]+(?=#|\Z))?"
COMPUTED_URL = r"\{[{%]|\$\{|\A\{(?!\w+\}/)"  # {{ a }}, ${a} or {a}; but not {filename}/a.md


def url_link(kind: str, url: str, label: str, line: int, start: int, syntax: str) -> Link | None:
    """The link for a URL written at `start`, unless it leads out of the vault."""
    if not url or pattern(URL_SCHEME).match(url):
        return None
    if "{" in url and pattern(COMPUTED_URL).search(url):
        return None
    path = leading(URL_PATH, url)
    anchor = url[len(path) :].partition("#")[2]
    target = pattern(r"&#?\w+;").sub(lambda m: entities_decoded(m[0]), path)
    if "\\" in target:
        target = pattern(r"\\([!-/:-@\[-`{-~])").sub(r"\1", target)
    target, anchor, label = percent_decoded(target), percent_decoded(anchor), one_line(label)
    return Link(kind, target, anchor, label, line, start, start + len(path), syntax, "")


class TemplateLink(Record):
    source: str  # with the path as its group
    syntax: str
    is_rooted: bool = False  # it starts at the site's root, even without a slash
    is_in_code: bool = False  # it counts in a code block or a comment too


BASE_VARIABLE = r"(?i:[^{}]{0,40}(?:base_?(?:url|path)|site\.url|site_?root)[^{}]{0,40})"
TEMPLATE_PATH = r"""([^\s"'`()<>{}\[\]]{1,500})"""
TEMPLATE_STRING = r"""["'`]([^"'`{}\n]{1,500})["'`]"""
TEMPLATE_LINKS = (
    # Hugo: {{< relref "a.md" >}}, {{% ref a %}}, {{< figure src="a.png" >}}
    TemplateLink(rf"\{{\{{[<%]\s*(?:rel)?ref\s+(?:path=)?{TEMPLATE_STRING}", "bare"),
    TemplateLink(r"""\{\{[<%]\s*(?:rel)?ref\s+([^\s"'`=<>%{}]{1,500})\s*[>%]""", "bare"),
    TemplateLink(rf"\{{\{{[<%][^{{}}]{{0,300}}?\s(?:src|href|link)={TEMPLATE_STRING}", "html"),
    # Jekyll and Hexo: {% link _docs/a.md %}, {% post_url 2026-03-04-a %}
    TemplateLink(r"""\{%-?\s*link\s+["']?([^\s{}%"']+(?: [^\s{}%"'-]+){0,9})""", "bare", True),
    TemplateLink(rf"\{{%-?\s*post_(?:url|link)\s+{TEMPLATE_PATH}", "wiki"),
    # Includes: Jekyll's {% include_relative a.md %}, mdBook's {{#include a.rs}}, and VitePress's
    TemplateLink(r"\{%-?\s*include_relative\s+([^\s:{}%]{1,500})", "bare"),
    TemplateLink(r"\{(?<!\\\{)\{#(?:rustdoc_)?include ([^\s:{}]{1,500})", "bare", is_in_code=True),
    TemplateLink(r"(?:<!--\s*@include:|\n<<<) *([.@][^\s{}]{1,500}\.\w+)", "bare", is_in_code=True),
    # {{ "/a/" | relative_url }}, {{ "a" | relURL }}
    TemplateLink(
        rf"\{{\{{-?\s*{TEMPLATE_STRING}\s*\|\s*(?i:(?:relative_|absolute_|rel|abs)?url|prepend:)",
        "url",
        True,
    ),
    # {{ site.baseurl }}/a/, {{< baseurl >}}a/, ${BASE_URL}/a/
    TemplateLink(rf"\{{{BASE_VARIABLE}\}}\}}?{TEMPLATE_PATH}", "url", True),
    # {useBaseUrl("/a.png")}, {{ get_url(path="@/a.md") }}, {require("./a.png").default}
    TemplateLink(rf"\{{\s*(?:useBaseUrl|withBase)\({TEMPLATE_STRING}", "url", True),
    TemplateLink(rf"\{{\s*(?:require\(|get_url\(path=){TEMPLATE_STRING}", "bare"),
)


def path_link(text: str, start: int, end: int, line: int, syntax: str) -> Link | None:
    """The link for a path and its anchor, which are written without escapes."""
    target, _, anchor = text[start:end].partition("#")
    if pattern(URL_SCHEME).match(target) or not (target or anchor):
        return None
    return Link("md", target, anchor, "", line, start, start + len(target), syntax, "")


def template_links(text: str, prose: str, lines: LineFinder) -> Iterator[Link]:
    """`prose` is the text with its code hidden."""
    has_tags = "{" in prose or "{{#" in text or "@include" in text or "<<<" in text
    for source, syntax, is_rooted, is_in_code in TEMPLATE_LINKS if has_tags else ():
        for match in pattern(source).finditer(text if is_in_code else prose):
            line = lines.line(match.start(1))
            if syntax in ("url", "html"):
                link = url_link("md", match[1], "", line, match.start(1), syntax)
            else:
                link = path_link(text, *match.span(1), line, syntax)
            if not link or HIDDEN in link.target:
                continue
            if is_rooted and link.target and not link.target.startswith(("/", ".")):
                link = link._replace(target="/" + link.target)
            yield link


def in_order(links: Iterable[Link | None]) -> list[Link]:
    """As they stand in the text. Where two ways of reading find one link, the first counts."""
    by_start: dict[int, Link] = {}
    for link in filter(None, links):
        by_start.setdefault(link.start, link)
    return [by_start[start] for start in sorted(by_start)]


# ---- HTML and SVG --------------------------------------------------------------------------------

# All between a tag's name and its `>`, such as ` src="a>b.png" alt='a "b"' title=it's`. An
# apostrophe opens a string only after `=` and only if it is closed, so each is read in one way.
HTML_ATTRIBUTES = (
    r"""[^<>"']*(?:(?:"[^"]*"|(?:(?<==)|(?<== ))'[^'<>]*'|'(?!(?:(?<==')|(?<== '))[^'<>]*'))"""
    r"""[^<>"']*){0,200}?"""
)
HTML_TAG = rf"<(/?)([A-Za-z][\w:-]*)(?![\w:-])({HTML_ATTRIBUTES})>"
# a="b", a='b' or a=b
HTML_ATTRIBUTE = r"""(?<![\w:-])([\w:-]+)\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s"'>]+))"""
HTML_BLOCKS = frozenset(
    "address article aside blockquote br caption dd desc details div dl dt figcaption figure "
    "footer form h1 h2 h3 h4 h5 h6 header hr li main nav ol option p pre section summary table "
    "text title tr ul".split()
)
HTML_SPACERS = frozenset(("img", "button", "label", "tspan"))
ROW_CHARS = 400  # a table's row stays on one line up to here; a longer one is a page's layout
TABLE_COLUMNS = {str(count): count for count in range(1, 64)}  # that one cell may span
HTML_LINK_ATTRIBUTES = ("href", "xlink:href", "src", "srcset", "poster", "data", "to")
HTML_ATTRIBUTE_OWNERS = {"data": "object", "to": "link"}  # in other tags these are no links
HTML_HEADINGS = {f"h{level}": level for level in range(1, 7)}


def html_attributes(tag: re.Match[str]) -> dict[str, tuple[str, int]]:
    """Each attribute of a tag, as written, with its offset."""
    found = {}
    for match in pattern(HTML_ATTRIBUTE).finditer(tag.string, *tag.span(3)):
        group = match.lastindex or 0
        found[match[1].lower()] = match[group], match.start(group)
    return found


def html_links(tag: re.Match[str], lines: LineFinder) -> Iterator[Link | None]:
    name, attributes = tag[2].lower(), html_attributes(tag)
    kind = "img" if name in ("img", "image") else "md"
    label, line = entities_decoded(attributes.get("alt", ("", 0))[0]), lines.line(tag.start())
    for attribute in HTML_LINK_ATTRIBUTES:
        url, start = attributes.get(attribute, ("", 0))
        if attribute == "srcset" and not url.startswith("data:"):
            for choice in pattern(r"(?:^|,)\s*([^\s,]+)").finditer(url):
                yield url_link(kind, choice[1], label, line, start + choice.start(1), "html")
        elif HTML_ATTRIBUTE_OWNERS.get(attribute, name) == name:
            yield url_link(kind, url, label, line, start, "html")


def html_ids(text: str) -> list[tuple[str, int]]:
    """The anchors that a text names itself, each with its line."""
    matches: list[re.Match[str]] = []
    if "<" in text:  # id="top" or name=top
        matches += pattern(r"""=(?:(?<=\sid=)|(?<=\sname=))["']?([^\s"'<>]+)""").finditer(text)
    if "{" in text:  # {#top}, {: .wide #top } or {/* #top */}
        attributes = r"\{(?::|/\*)? ?(?:\.[\w-]+ )*#([^\s{}\\]+)(?:[\s\\][^{}\n]{0,200})?\}"
        matches += pattern(attributes).finditer(text)
    lines = LineFinder(text)
    return [(match[1], lines.line(match.start())) for match in matches]


class HtmlReader:
    """Gathers what a reader sees, a line for each block and for each source line within it."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.out = TextBuilder()
        self.links: list[Link] = []
        self.title = ""
        self._lines = LineFinder(source)
        self._pieces: list[str] = []
        self._origin = 0
        self._is_preformatted = False
        self._bars: int | None = None  # in a table's row: how many go before its next cell
        self._caption = ""  # the open heading or title tag; its text stays on one line

    def read(self) -> Document:
        at, markup = 0, pattern(rf"{HTML_TAG}|<!--|<!\[CDATA\[|\]\]>|<[!?][^<>]*>")
        tag = markup.search(self.source)
        while tag:
            self._text(self.source[at : tag.start()], at)
            at = self._end_of(tag)
            if tag[2]:
                self._tag(tag)
            tag = markup.search(self.source, at)
        self._text(self.source[at:], at)
        self._end_line()
        links = in_order([*self.links, *template_links(self.source, self.source, self._lines)])
        return self.out.document(self.title, links)._replace(anchors=html_ids(self.source))

    def _end_of(self, tag: re.Match[str]) -> int:
        """Where text resumes: past the whole of a comment, script or style."""
        name = (tag[2] or "").lower()
        if tag[0] == "<!--":
            closer = "-->"
        elif name in ("script", "style") and not tag[1] and not tag[0].endswith("/>"):
            closer = rf"(?i)</{name}\s*>"
        else:
            return tag.end()
        end = pattern(closer).search(self.source, tag.end())
        return end.end() if end else len(self.source)

    def _text(self, text: str, offset: int) -> None:
        for number, line in enumerate(text.split("\n")):
            is_joined = number and (self._caption or self._is_in_row())
            if number and not is_joined:
                self._end_line()
            if line.strip() and not self._origin:
                self._origin = self._lines.line(offset) + number
            self._pieces.append(" " + line if is_joined else line)

    def _is_in_row(self) -> bool:
        is_open = self._bars is not None and not self._is_preformatted
        is_short = len(self._pieces) < ROW_CHARS
        return is_open and is_short and sum(len(x.strip()) for x in self._pieces) < ROW_CHARS

    def _tag(self, tag: re.Match[str]) -> None:
        name, opens = tag[2].lower(), not tag[1]
        is_in_cell = name in ("p", "div", "br") and self._is_in_row()
        if name in HTML_SPACERS or is_in_cell or (name == "br" and self._caption):
            self._pieces.append(" ")
        elif name in ("td", "th") and opens:
            self._pieces.append(" | " * (self._bars or 0) or " ")
            self._bars = TABLE_COLUMNS.get(html_attributes(tag).get("colspan", ("", 0))[0], 1)
        elif name in HTML_BLOCKS:
            self._block_edge(name, opens)
        if opens and "=" in tag[3]:
            self.links += filter(None, html_links(tag, self._lines))
            if name == "img":
                self._text(html_attributes(tag).get("alt", ("", 0))[0] + " ", tag.start())

    def _block_edge(self, name: str, opens: bool) -> None:
        self._end_line()
        if name == "pre":
            self._is_preformatted = opens
        elif name in ("tr", "table"):
            self._bars = 0 if opens and name == "tr" else None
        is_caption = name in HTML_HEADINGS or name == "title"
        self._caption = name if opens and is_caption else ""

    def _end_line(self) -> None:
        text = entities_decoded("".join(self._pieces))
        text = text if self._is_preformatted else " ".join(text.split())
        if text and self._caption in HTML_HEADINGS:
            self.out.open_section(text, HTML_HEADINGS[self._caption])
        elif self._caption:
            self.title = self.title or text
        if text.strip("| "):
            self.out.add(text, self._origin)
        self._pieces, self._origin = [], 0


def parse_html(source: str) -> Document:
    return HtmlReader(source).read()


def parse_svg(source: str) -> Document:
    return parse_html(source)._replace(sections=[Section(1, 0, "(image)")], anchors=())


# ---- Frontmatter ---------------------------------------------------------------------------------

# Every value is a list of strings. Nested keys become `a.b`, also where a list holds the maps.

# `due date: `, `og:title: ` or `"a: b": `
YAML_KEY = r"""("[^"]*"|'[^']*'|[^\s:#"'\[{-](?:[^:#]|:(?=\S)|(?<=\S)#)*):(?:\s+|$)"""
# "a \"b\"" or 'it''s'
YAML_STRING = r""""(?:[^"\\]|\\[\s\S])*"|'(?:[^']|'')*'"""
YAML_PREFIX = r"(?:!!\w+(?:\s+|$))?(?:&([\w-]+)(?:\s+|$))?"  # a type, and a name for the value
# The start of `[a, b]` or `{a: b}`; but not of `[[a link]]`, `[a](b.md)` or `{{ a }}`.
YAML_FLOW_START = r"""\[(?!\[)(?!(?:"[^"]*"|'[^']*'|[^\[\]"'])*\]\s*[^\s,#\]}])|\{(?![{%])"""
TEXT_KEYS = ("aliases", "alias", "tags", "sources")  # here `- Rome: a history` is no map
WORD_LIST_KEYS = ("tags", "tag")  # Jekyll splits `tags: a b` at the space
TOML_STRING = r'''"""[\s\S]*?"""|\'\'\'[\s\S]*?\'\'\'|"(?:[^"\\\n]|\\.)*"|'[^'\n]*\''''
# `[table]`, `key = `, or a line of anything else.
TOML_LINE = r"""[ \t]*(?:\[\[?([^\[\]\n]+)\]\]?|([\w."'-][\w."' -]*)=[ \t]*|[^\n]*\n?)"""


class FlowSyntax(Record):
    """How a value such as `[a, {b: c}]` is written."""

    scalar: str
    key: str  # with what follows it


YAML_FLOW = FlowSyntax(
    scalar=rf"{YAML_STRING}|\[\[[^\[\],\n]*\]\](?=\s*[,\]}}])|(?:[^\s,\[\]{{}}]|\s+(?![\s#]))+",
    key=rf"({YAML_STRING}|[^:,\[\]{{}}]+):",
)
TOML_FLOW = FlowSyntax(rf"{TOML_STRING}|[^,\[\]{{}}#\n]+", r"""([\w."' -]+)=""")


def frontmatter_end(text: str) -> int:
    """The offset at which the body starts."""
    opener = pattern(r"(?:---|\+\+\+)[ \t]*\n").match(text)
    if not opener:
        return 0
    marks = r"\+\+\+" if text[0] == "+" else r"(?:---|\.\.\.)"
    closer = pattern(rf"\n{marks}[ \t]*(?:\n|\Z)").search(text, opener.end() - 1)
    return closer.end() if closer else 0


def parse_frontmatter(block: str) -> dict[str, list[str]]:
    lines = block.rstrip().split("\n")[1:-1]
    entries = _toml_entries("\n".join(lines)) if block[0] == "+" else YamlReader(lines).entries()
    properties: dict[str, list[str]] = {}
    for key, value in entries:
        values = properties.setdefault(key[:MAX_LABEL_CHARS], [])
        if value:
            values.append(value)
    return properties


def _subkey(parent: str, key: str) -> str:
    key = key.strip().strip("\"'")
    return f"{parent[:MAX_LABEL_CHARS]}.{key}" if parent else key


def _flow_entries(
    key: str, text: str, at: int, syntax: FlowSyntax
) -> tuple[list[tuple[str, str]], int]:
    """The keys and values of one value that starts at an offset, and where it ends."""
    found = []
    opened: list[tuple[str, str]] = []  # each open bracket, with the key that owns it
    gap, wants_key = pattern(r"(?:\s+|#[^\n]*)*"), False
    while at < len(text):
        name = wants_key and pattern(syntax.key).match(text, at)
        scalar = (opened or text[at] != "[") and pattern(syntax.scalar).match(text, at)
        if name:
            key, at, wants_key = _subkey(key, name[1]), name.end(), False
        elif scalar:
            found.append((key, _scalar(scalar[0])))
            at = scalar.end()
        else:
            if text[at] in "[{":
                opened.append((text[at], key))
            elif text[at] in "]}" and opened:
                opened.pop()
            if opened:
                key, wants_key = opened[-1][1], opened[-1][0] == "{"
            at += 1
        skipped = opened and gap.match(text, at)
        if not skipped:
            break
        at = skipped.end()
    return found, at


def _toml_entries(text: str) -> Iterator[tuple[str, str]]:
    table, line = "", pattern(TOML_LINE).match(text)
    while line and line[0]:
        at = line.end()
        if line[1]:
            table = line[1].strip()
        elif line[2]:
            entries, at = _flow_entries(_subkey(table, line[2]), text, at, TOML_FLOW)
            yield from entries or [(_subkey(table, line[2]), "")]
        line = pattern(TOML_LINE).match(text, at)


class YamlReader:
    """Reads the YAML that notes use, line by line, so that one bad line costs only itself."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._lines = deque(map(str.rstrip, lines))
        self._parents: list[tuple[int, str]] = []  # the open keys, each with its indent
        self._named: dict[str, list[str]] = {}  # by `&name`

    def entries(self) -> Iterator[tuple[str, str]]:
        while self._lines:
            line = self._lines.popleft()
            dashes = leading(r"(?:\s*-(?=\s|$))*", line)
            rest, margin = line[len(dashes) :].lstrip(), len(line) - len(line.lstrip())
            if not rest or rest.startswith("#"):
                continue
            # An item may stand at the indent of its key.
            parent_indent, parent = self._parent_of(margin + bool(dashes))
            entry = pattern(YAML_KEY).match(rest)
            indent = len(line) - len(rest)
            goes_on = self._lines and self._lines[0].startswith(" " * indent)
            if entry and (goes_on or not dashes or parent.lower() not in TEXT_KEYS):
                key = _subkey(parent, entry[1])
                self._parents.append((indent, key))
                yield key, ""
                yield from self._values(key, rest[entry.end() :], indent, is_item=False)
            elif parent:
                indent = margin if dashes else parent_indent
                yield from self._values(parent, rest, indent, is_item=bool(dashes))

    def _parent_of(self, indent: int) -> tuple[int, str]:
        while self._parents and (self._parents[-1][0] >= indent or self._parents[MAX_NESTING:]):
            self._parents.pop()
        return self._parents[-1] if self._parents else (0, "")

    def _unindented_rest(self, start: str) -> list[str]:
        """The next few lines, if they close a list or string that is still open."""
        closer = {"[": "]", '"': '"', "'": "'"}.get(start[0])
        for count, line in enumerate(islice(self._lines, 20), 1):
            if not closer or closer in start[1:] or pattern(YAML_KEY).match(line):
                break
            if closer in line:
                return [self._lines.popleft() for _ in range(count)]
        return []

    def _values(self, key: str, first: str, indent: int, is_item: bool) -> list[tuple[str, str]]:
        """Those that start with `first`. It takes the lines that are indented more."""
        prefix = first.startswith(("!", "&")) and pattern(YAML_PREFIX).match(first)
        name, first = (prefix[1], first[prefix.end() :]) if prefix else ("", first)
        if not first or first.startswith("#"):
            return []
        parts = [first]
        while self._lines and not self._lines[0][: indent + 1].strip(" \t]}"):
            if is_item and first[0] not in "|>\"'" and self._lines[0].lstrip().startswith("- "):
                break  # a list that is indented unevenly
            parts.append(self._lines.popleft().strip())
        parts += self._unindented_rest(" ".join(parts))
        text = "\n".join(filter(None, parts))
        is_word_list = key.lower() in WORD_LIST_KEYS and not is_item
        if pattern(r"[|>][-+\d]*(?:\s+#.*)?").fullmatch(first):  # a block of text
            values = [" ".join(filter(None, parts[1:]))]
        elif pattern(YAML_FLOW_START).match(text):
            return _flow_entries(key, text, 0, YAML_FLOW)[0]
        elif pattern(rf"(?:{YAML_STRING})\s*,").match(text):  # "a", "b" is no YAML, but is plain
            return _flow_entries(key, f"[{text}]", 0, YAML_FLOW)[0]
        elif text.startswith("*") and text[1:] in self._named:
            values = self._named[text[1:]]
        elif is_word_list and not pattern("[,\"'[{<]").search(text):
            values = _scalar(text).split()
        else:
            values = [_scalar(text)]
        if name and len(text) <= MAX_LABEL_CHARS:  # else each use could cost far more than its line
            self._named[name] = values
        return [(key, value) for value in values]


def _scalar(value: str) -> str:
    """What one value of YAML or TOML means, on one line."""
    value = value.strip()
    if "\n" in value:
        joined = pattern(r"\\\n\s*(?:\\(?= ))?").sub("", value)  # a line end may be escaped
        value = " ".join(filter(None, map(str.strip, joined.split("\n"))))
    if len(value) > 5 and value[:3] == value[-3:] and value[:3] in ('"""', "'''"):
        return unquoted(value[3:-3], value[0].strip("'")).strip()
    string = value[:1] in "\"'" and pattern(YAML_STRING).match(value)
    if string:
        return unquoted(string[0][1:-1], value[0])
    return "" if value in ("null", "Null", "NULL", "~") else value.partition(" #")[0].rstrip()


def unquoted(text: str, quote: str) -> str:
    """What the inside of a YAML or JSON string means."""

    def as_json(escape: re.Match[str]) -> str:  # which lacks \xE9 and \U0001F680
        return json.dumps(chr(int(escape[0][2:], 16)))[1:-1] if escape[0][2:] else escape[0]

    if quote == '"' and "\\" in text:
        with suppress(ValueError, OverflowError):
            spelled = pattern(r"\\(?:x\w\w|U\w{8}|.)").sub(as_json, text)
            return well_formed(json.loads(f'"{spelled}"', strict=False))
    return text.replace("''", "'") if quote == "'" else text


def quoted(text: str, quote: str) -> str:
    """A text as it must be written inside a YAML or JSON string."""
    if quote == '"':
        return compact_json(text)[1:-1]
    return text.replace("'", "''") if quote else text


def field_items(key: str, value: str) -> list[str]:
    """Of a `key:: value` line. Only names, and a row of links or tags, are a list."""
    item = r"#?\[\[[^\[\]]*\]\]|#[^\s,\[]+"
    if key.lower() in LIST_KEYS:
        items = pattern(rf"\s*({item}|[^,]+)").findall(value)
        return [name.strip().lstrip("#").strip("[]") for name in items]
    is_list = pattern(rf"(?:(?:{item})(?:[ ,]+|\Z))+").fullmatch(value)
    return pattern(item).findall(value) if is_list else [value]


def _listed(properties: dict[str, list[str]], *keys: str) -> list[str]:
    """The values of a list property, which may also be written `a, b`."""
    found = []
    for key, values in properties.items():
        if key.lower() in keys:
            found += values[0].split(",") if len(values) == 1 else values
    return [one_line(_unquoted_item(value)) for value in found if value.strip()]


def _unquoted_item(value: str) -> str:
    value = value.strip()
    is_quoted = len(value) > 2 and value[0] in "\"'" and value[0] == value[-1]
    return value[1:-1] if is_quoted else value


# ---- What properties say of a document -----------------------------------------------------------

RETIRED = ("deprecated", "superseded", "outdated", "obsolete", "archived", "withdrawn", "draft")
STATUS_KEYS = ("status", "state", "lifecycle")
DATE_KEYS = (  # the likeliest to say when it was last true first
    "updated modified lastmod last_modified_at last_modified last_updated last_reviewed_on "
    "date published created".split()
)
DATE = (  # 2026-3-1T9:30Z, or 2026-03-01 09:30:00 +0100
    r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)"
    r"(?:(?:[Tt]| +)(\d\d?):(\d\d)(?::(\d\d))?\S*(?: +(?:[-+]\d[\d:]*|Z|UTC))?)?"
)


def status_of(properties: Iterable[tuple[str, list[str]]]) -> str:
    """Which of RETIRED it is, if any: `status: Draft`, `draft: true`, `superseded_by: a`."""
    found = []
    for key, values in properties:
        key, first = key.lower(), "".join(values[:1]).lower()
        if key in ("tags", "tag"):
            found += [tag.lower().rpartition("/")[2].lstrip("#") for tag in split_commas(values)]
        elif key in STATUS_KEYS:
            found += [leading("[a-z]*", value.lower()) for value in values]
        elif first not in ("", "false", "no", "off", "0"):
            found.append(pattern("[-_ ]?by$").sub("", key))
    return next((status for status in RETIRED if status in found), "")


def _without_milliseconds(value: str) -> str:
    """As a time, if it is one in milliseconds, as Dendron has it."""
    is_time = len(value) == 13 and pattern("1[0-9]*").fullmatch(value)
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(int(value[:10]))) if is_time else value


def date_of(properties: Iterable[tuple[str, list[str]]]) -> str:
    """The day that a document gives as its own, as 2026-03-01."""
    values = {key.lower().replace("-", "_"): "".join(each[:1]) for key, each in properties}
    for key in DATE_KEYS:
        date = pattern(DATE).match(_without_milliseconds(values.get(key, "")))
        if date:
            return f"{date[1]}-{date[2]:0>2}-{date[3]:0>2}"
    return ""


# ---- Markdown ------------------------------------------------------------------------------------

LIST_MARKER = r"(?:[-*+]|\d{1,9}[.)])[ \t]"  # `- ` or `12. `
# A line such as "> - ```sh": what stands before the fence, the fence, and what follows it.
FENCE = rf"\n([ \t>]*(?:{LIST_MARKER}[ \t>]*)?)(`{{3,}}(?=[^`\n]*$)|~{{3,}})([^\n]*)"
# The start of a line that ends a paragraph: a blank one, a heading, a table's row or an item.
BLOCK_START = rf"[ \t>]*(?:\n|#{{1,6}} |\||{LIST_MARKER})"
RULE_LINE = r"\s*(?:[-=*_][-=*_ ]*|[ ])\n"  # `* * *`
# `code`, or ``code with ` in it``. It may run over eight more lines of its paragraph.
CODE_SPAN = rf"`(?<![\\`]`)(`*)(?!`)[^\n]*?(?:\n(?!{BLOCK_START})[^\n]*?){{0,8}}?(?<!`)`\1(?!`)"
# A line that is indented by four after a blank line or a heading, and is no list item.
INDENTED_CODE_START = r"\n(?:[ \t>]*|#[^\n]*)\n(?:> ?)*(?: {4}|\t)(?![ \t]*[-*+] )"
# `$$ a[i] $$`, which may have several lines, or `$a[i]$`; but not `$5 or $6`.
MATHS = r"\$(?<![\\$]\$)(?:\$(?:[^$\n]|\n(?!\n)){1,2000}\$\$|[^\s$][^$\n]{0,200}\$(?<!\s\$)(?!\d))"
ORG_CODE_BLOCK = (
    r"(?ims)^[ \t-]*#\+begin_(?:src|example)[^#]*(?:#(?!\+(?:begin|end)_)[^#]*)*#\+end_"
)
PLAIN_CODE_BLOCK = ORG_CODE_BLOCK + (
    # AsciiDoc: `[source,sh]`, then lines between two of `----`
    r"|^\[source[^\n]*\n----\n.{0,50000}?\n----"
    # reStructuredText: the indented lines after `::` or `.. code`
    r"|(?:::|^\.\. code[^\n]*)\n(?:\n|[ \t][^\n]*\n)*[ \t][^\n]*"
)
# `> - ## Title`, as what holds it, its marks and its text; or the `===` or `---` under a title.
HEADING = (
    rf"\n(?:([ \t>]*(?:{LIST_MARKER}[ \t>]*){{0,9}})(#{{1,6}})[ \t]([^\n]*)"
    r"| {0,3}(=+|--+)[ \t]*(?=\n|\Z))"
)
HEADING_ATTRIBUTES = r"\\?\{(?::|/\*)? ?(?:[#.][^\s{}]|[\w-]+=)[^{}]*\}\s*\Z"  # {#id}, {: .wide }
# `status:: open` as a line or an item, or `[status:: open]` within one.
INLINE_FIELD = (
    rf"(?m)^[ \t>]*(?:{LIST_MARKER})?\**(\w[\w .-]{{0,60}}?)\**::(?:[ \t]([^\n]*))?$"
    r"|(?<!\[)[\[(](\w[\w -]{0,60}):: ((?:\[\[[^\[\]\n]*\]\]|[^\[\]()\n]){1,200})[\])]"
)
PAGE_FIELDS = rf"\s*(?:(?:{LIST_MARKER})?[\w.-]+::[^\n]*\n?[ \t]*)*"  # those that open a page
LIST_KEYS = ("alias", "aliases", "tags", "tag")
# The scene of an Excalidraw drawing.
DRAWING = r"\n#+ Drawing\n+```(?:compressed-)?json\n[^`]*(?:`(?<!\n`)[^`]*)*"
MDX_STATEMENTS = r"\n\n(?:import|export)[ {][^\n]*(?:\n(?:\n(?=[ \t}\]]))?[^\n]+)*"
# Of those, one that takes in a page or a picture.
MDX_IMPORT = r"""["']((?:\.|[@~]\w*/)[^"'\n]*\.(?:mdx?|png|jpe?g|gif|webp|svg|pdf))[?"']"""
JSX_ATTRIBUTES = r"""(?:"[^"]*"|'[^'\n]*'|\{(?:[^{}]|\{[^{}]*\})*\}|[^<>"'{}]){0,2000}"""
JSX_TAG = rf"</?[A-Z][\w.]*(?:\s{JSX_ATTRIBUTES}|/)?>"
# `#ops/db` after white space, up to the next punctuation of any script but `-`, `_` and `/`.
INLINE_TAG = r"#(?<!\S#)([^\s\x00-,.:-@\[-^`{-~\u2010-\u2027\u3001-\u3011\uff01-\uff1f]+)"
# `[[note#part|a label [with] brackets]]`
WIKILINK = r"\[\[([^\[\]\n]{1,1000}(?:\[[^\[\]\n]*\][^\[\]\n]*){0,9})\]\]"
LINK_GAP = r"[ \t]*(?:\n[ \t>]*)?"  # between the parts of a link, which may be wrapped in a quote


def _wrapped_text(barred: str) -> str:
    """A pattern for text in which some characters stand only escaped, and no line is blank."""
    return rf"(?:[^{barred}\\\n]|\\[^\n]|\\?\n(?![ \t>]*\n)){{0,1000}}"


def _bare_url(depth: int) -> str:
    """A pattern for one piece of a URL: a character, an escape, or all within parentheses."""
    return r"[^\0 \t\n()\\]|\\[^ \t\n]" + (rf"|\((?:{_bare_url(depth - 1)})*\)" if depth else "")


LINK_TITLE = (  # ` "a title"` after a URL
    rf"""(?:(?=\s){LINK_GAP}(?:"{_wrapped_text('"')}"|'{_wrapped_text("'")}'"""
    rf"|\({_wrapped_text('()')}\)))?"
)
ANGLE_URL = r"<((?:[^<>\\\n]|\\.)*)>"
INLINE_LINK = (  # `](<a b.md>)` or `](a(1).md "title")`; its label is found backwards from there
    rf"\]\((?!https?:){LINK_GAP}(?:{ANGLE_URL}|(?![<>])((?:{_bare_url(4)}){{1,1000}}))"
    rf"{LINK_TITLE}{LINK_GAP}\)"
)
LINK_DEFINITION = (  # a line `[name]: <a b.md>` or `[name]: a.md "title"`; not a footnote's `[^1]:`
    rf"\n[ \t>]*(?:{LIST_MARKER}[ \t>]*)*\[(?!\^|\s*\])({_wrapped_text('][')})\]:{LINK_GAP}"
    rf"(?!https?:)(?:{ANGLE_URL}|([^\s<>]\S*)){LINK_TITLE}[ \t]*(?=\n|\Z)"
)
# What has an indented body that is not code: a list item, a footnote, or an MkDocs admonition.
CONTAINER_START = rf"[ \t]*(?:{LIST_MARKER}|\[\^|!!! |\?\?\?|=== )"
# What is in a page but is not what it says. Each is a pattern of its own, as that is faster.
DESTINATION = (  # `](a.md)`, `](a(1).md)`, `]({% link a.md %})`, also when wrapped
    r"\]\([^()\n]{0,2000}(?:(?:\([^()\n]*\)|\n(?!\n))[^()\n]{0,2000}){0,9}\)"
)
DEFINITION_LINE = r"\n[ \t>]*\[[^\[\]^\n]+\]:[ \t]*[^\s]+(?:[ \t]+[\"'(][^\n]*)?(?=[ \t]*(?:\n|\Z))"
TEMPLATE_TAG = r"\{\{[^{}]{0,500}\}\}|\{%(?:[^%{]|%(?!\})|\{(?!%)){0,500}%\}"  # {{ a }}, {% b %}
ASIDES = {  # by a text without which there is none
    "](": DESTINATION,
    "]:": DEFINITION_LINE,  # `[name]: a.md "title"`
    "|": r"\[\[[^\[\]|\n]+\|",  # the target in `[[target|label]]`
    "][": r"\[\[[^\[\]\n]+\](?=\[)",  # and in Org's `[[target][label]]`
    "%%": r"%%[^%]*(?:%[^%]+)*%%",  # Obsidian's comment
    "::": r"\n[ \t]*(?:id|collapsed|(?:created|updated)[-_]at):: [^\n]*",  # Logseq's own fields
    "{": TEMPLATE_TAG,
    "=": r"<[A-Za-z][\w-]*\s[^<>=]*=[^<>]*>",  # an HTML tag with attributes
}
VERBATIM_MARKS = (
    ("<pre", "</pre>"),
    ("<code", "</code>"),
    *((f"{{% {name}", f"{{% end{name} %}}") for name in ("raw", "comment", "highlight")),
)
LOOK_AROUND = 1000  # characters; how far a label or a string is looked for, so that cost is bounded


def _hidden(text: str, spans: Iterable[tuple[int, int]]) -> str:
    """The text with the given spans hidden; offsets stay as they are."""
    pieces: list[str] = []
    at = 0
    for start, end in spans:
        pieces += text[at:start], HIDDEN * (end - start)
        at = end
    return "".join([*pieces, text[at:]]) if pieces else text


def fenced_spans(text: str) -> Iterator[tuple[int, int]]:
    """Where the fenced code blocks are. An unclosed one ends with its quote, item or text."""
    if "```" not in text and "~~~" not in text:
        return
    padded, at = "\n" + text, 0
    while True:
        opener = pattern("(?m)" + FENCE).search(padded, at)
        if not opener:
            return
        prefix, fence = opener[1], opener[2]
        closing = rf"\n[ \t>]{{0,{len(prefix) + 3}}}{fence}{fence[0]}*[ \t]*(?=\n|\Z)"
        if ">" in prefix:
            closing += r"|(?=\n(?![ \t]*>))"
        closer = re.compile(closing).search(padded, opener.end())
        if not closer and prefix:
            closer = pattern(r"(?=\n\S)").search(padded, opener.end())
        at = closer.end() if closer else len(padded)
        yield opener.start(), at - 1


def _indent_of(line: str) -> int:
    return len(line[: len(line) - len(line.lstrip())].expandtabs(4))


def _indented_spans(text: str) -> Iterator[tuple[int, int]]:
    """The lines of indented code: four columns deeper than the list item that they are in."""
    if not pattern(INDENTED_CODE_START).search("\n\n" + text):
        return
    offset = 0
    margin = 0  # the column at which the open container's text starts
    may_start = True  # code cannot interrupt a paragraph
    for line in text.split("\n"):
        content = pattern(r"^(?: {0,3}> ?)+").sub("", line) if ">" in line[:4] else line
        container = pattern(CONTAINER_START).match(content)
        if not content.strip():
            may_start = True
        elif container:
            margin, may_start = max(len(container[0].expandtabs(4)), 2), False
        elif may_start and _indent_of(content) >= margin + 4:
            yield offset, offset + len(line)
        elif pattern("#{1,6} ").match(content):
            margin, may_start = 0, True
        else:
            is_apart = may_start or content.startswith("---")
            if is_apart and not _indent_of(content) and content[0] != HIDDEN:
                margin = 0
            may_start = False
        offset += len(line) + 1


def hidden_matches(source: str, text: str) -> str:
    return pattern(source).sub(lambda match: HIDDEN * len(match[0]), text)


def _enclosed_spans(text: str, opener: str, closer: str) -> Iterator[tuple[int, int]]:
    """One that opens within a line is closed in its paragraph, or is only text."""
    start, end, blank = text.find(opener), -1, -1
    while start >= 0:
        if end < start + len(opener):
            end = text.find(closer, start + len(opener))
        if end < 0:
            return
        before = text[max(0, start - 40) : start].rpartition("\n")[2]
        if blank < start:
            blank = text.find("\n\n", start) % (len(text) + 1)  # past the end, if there is none
        if before.strip(" \t>-*+") and blank + 2 <= end:
            start = text.find(opener, start + 1)
        else:
            yield start, end + len(closer)
            start = text.find(opener, end + len(closer))


def _hidden_maths(maths: re.Match[str]) -> str:
    """To CommonMark, `$5 [a](b.md) 6$` is a link between two dollar signs."""
    return (
        maths[0]
        if pattern(r"\]\([^()\s]*\.[a-z]{2,4}[)#]").search(maths[0])
        else HIDDEN * len(maths[0])
    )


def merged(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """In order, with those that touch or overlap made one."""
    found: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if found and start <= found[-1][1]:
            found[-1] = found[-1][0], max(end, found[-1][1])
        else:
            found.append((start, end))
    return found


def bounds_of(spans: Iterable[tuple[int, int]]) -> list[int]:
    """As for Document.asides."""
    return list(chain.from_iterable(merged(spans)))


def _script_spans(body: str, is_mdx: bool) -> list[tuple[int, int]]:
    """Scripts and styles, and MDX's imports and exports. A script's `src` stays a link."""
    spans = []
    for opener, closer in ("<script", "</script>"), ("<style", "</style>"):
        if closer in body:
            for start, end in _enclosed_spans(hidden_matches(CODE_SPAN, body), opener, closer):
                inside = body.find(">", start) + 1
                spans.append((inside if "src=" in body[start:inside] else start, end))
    if is_mdx:
        statements = pattern(MDX_STATEMENTS).finditer("\n\n" + body)
        spans += [(match.start(), match.end() - 2) for match in statements]
    return merged(spans)


class MarkdownScan:
    """One reading of a markdown text, shared by indexing and rewriting."""

    def __init__(self, text: str, plain: bool = False, is_mdx: bool = False) -> None:
        """In `plain` text there is no frontmatter. There, and in MDX, indents do not make code."""
        self.text, self._is_mdx = text, is_mdx
        self.body = 0 if plain else frontmatter_end(text)
        self._lines = LineFinder(text)
        # Each step hides what it finds from the next, and keeps every offset.
        body = text[self.body :]
        body = _hidden(body, fenced_spans(body))
        if plain:
            body = hidden_matches(PLAIN_CODE_BLOCK, body)
        elif not is_mdx and ("    " in body or "\t" in body):
            body = _hidden(body, _indented_spans(body))
        self.unfenced = text[: self.body] + body  # with code blocks hidden
        self._scripts = _script_spans(body, is_mdx)
        body = _hidden(body, self._scripts)
        if "`" in body:
            body = hidden_matches(CODE_SPAN, body)
        if "$" in body:
            body = pattern(MATHS).sub(_hidden_maths, body)
        self._comments = list(_enclosed_spans(body, "<!--", "-->"))
        if is_mdx:
            self._comments = merged([*self._comments, *_enclosed_spans(body, "{/*", "*/}")])
        body = _hidden(body, self._comments)
        for opener, closer in VERBATIM_MARKS:
            if closer in body:
                body = _hidden(body, _enclosed_spans(body, opener, closer))
        self.prose = text[: self.body] + body  # with all code, maths and HTML comments hidden

    def headings(self) -> list[Section]:
        found: list[Section] = []
        for match in pattern(HEADING).finditer("\n" + self.prose, self.body):
            start = match.start()  # the added newline makes this the line's offset in the text
            if match[2]:
                level, heading = len(match[2]), self.text[match.start(3) - 1 : match.end(3) - 1]
                unclosed = heading.rstrip().rstrip("#")
                if unclosed[-1:] in " \t":  # `# One #` is closed; `# C#` is not
                    heading = unclosed
                if match[1] and self._continues_text(start, match[1]):
                    continue
            else:  # an underline: the heading is the line above
                level, end = 1 if "=" in match[4] else 2, max(0, start - 1)
                start = self.prose.rfind("\n", 0, end) + 1
                heading = self.text[start:end] if self._is_paragraph(start) else ""
            if "{" in heading:
                heading = pattern(HEADING_ATTRIBUTES).sub("", heading)
            line = self._lines.line(start)
            if heading.strip() and not (found and found[-1].line == line):
                found.append(Section(line, level, one_line(heading), 0))
        return found

    def tags(self) -> list[str]:
        found = []
        for match in pattern(INLINE_TAG).finditer(self.prose, self.body):
            before = self.prose[max(0, match.start() - 200) : match.start()].rpartition("\n")[2]
            after = self.prose[match.end() : match.end() + 200].partition("\n")[0]
            in_maths = before.count("$") % 2 and after.count("$") % 2
            in_html = before.rfind("<") > before.rfind(">") and ">" in after
            if not (match[1].isdigit() or in_maths or in_html):
                found.append(match[1])
        return found

    def _continues_text(self, start: int, prefix: str) -> bool:
        """Whether a line that is indented by four goes on with the one above, whatever it holds."""
        indent = prefix.rpartition("> ")[2]
        if self._is_mdx or indent.strip() or len(indent.expandtabs(4)) < 4:
            return False
        above = self.prose.rfind("\n", 0, max(0, start - 1)) + 1
        return not pattern(BLOCK_START).match(self.prose, above)

    def fields(self) -> Iterator[tuple[str, str]]:
        """The properties that Logseq and Dataview keep in the body."""
        if ":: " not in self.prose:
            return
        opening_end = self.body + len(leading(PAGE_FIELDS, self.prose[self.body :]))
        for match in pattern(INLINE_FIELD).finditer(self.prose, self.body):
            group = 1 if match[1] else 3
            key, value = match[group].strip(), self.text[slice(*match.span(group + 1))].strip()
            names_block = match.start() >= opening_end and key.lower() in ("title", "alias")
            if (
                value.lower() in RETIRED
                and match[0][0] in " \t-[("
                and match.start() >= opening_end
            ):
                key = "block." + key  # it retires an item, and not the page
            if value and not names_block:
                yield from ((key, item) for item in field_items(key, value))

    def links(self) -> list[Link]:
        wrapped = template_links(self.text, self.prose, self._lines)
        plain = chain(self._inline_links(), self._definitions(), self._tags(), self._imports())
        links = in_order(chain(self._wikilinks(), plain, wrapped))
        if "%%" not in self.prose:
            return links
        comments = bounds_of(
            x.span() for x in pattern(ASIDES["%%"]).finditer(self.prose, self.body)
        )
        return [
            link._replace(is_commented=True) if bisect_right(comments, link.start) % 2 else link
            for link in links
        ]

    def _is_paragraph(self, start: int) -> bool:
        """Whether the line at an offset is plain text, and so can be underlined."""
        other_block = pattern(rf"{BLOCK_START}|\s*[>{HIDDEN}]|{RULE_LINE}| {{4}}")
        return start >= self.body and not other_block.match(self.unfenced, start)

    def _wikilinks(self) -> Iterator[Link]:
        for match in pattern(WIKILINK).finditer(self.prose):
            start = match.start(1)
            is_escaped = self.prose.endswith(("\\[[", "={[["), 0, start)  # or a component's array
            if is_escaped or self.prose.startswith("(http", match.end()):  # as in [[1]](http://…)
                continue
            address, bar, label = self.text[start : match.end(1)].partition("|")
            if bar:
                address = address.rstrip("\\")  # in a table the bar is escaped
            written, _, anchor = address.partition("#")
            target = written.strip()
            if not (target or anchor) or "[" in target or target.startswith(("http:", "https:")):
                continue
            start += written.find(target)
            end, line = start + len(target), self._lines.line(start)
            quote = self._quote_at(start) if start < self.body else ""
            target, label = unquoted(target, quote), one_line(label)
            yield Link("wiki", target, anchor.strip(), label, line, start, end, "wiki", quote)

    def _quote_at(self, offset: int) -> str:
        """The quote of the frontmatter string that holds an offset."""
        start = max(self.text.rfind("\n", 0, offset) + 1, offset - 2 * LOOK_AROUND)
        strings = pattern(rf"(?<!\w)(?:{YAML_STRING})")
        for string in strings.finditer(self.text, start, offset + 2 * LOOK_AROUND):
            if string.start() < offset < string.end():
                return string[0][0]
        return ""

    def _inline_links(self) -> Iterator[Link | None]:
        inner = -1  # where the last link opened: no link may hold another, though an image may
        for match in pattern(INLINE_LINK).finditer(self.prose):
            opener = self._opening_bracket(match.start())
            if opener < 0:
                continue
            is_image = self.prose[opener - 1 : opener] == "!" and not self._is_escaped(opener - 1)
            if is_image or opener > inner:
                label = self.text[opener + 1 : match.start()]
                yield self._url("img" if is_image else "md", match, 1, label, 0)
                inner = inner if is_image else opener

    def _is_escaped(self, offset: int) -> bool:
        before = self.prose[max(0, offset - 8) : offset]
        return (len(before) - len(before.rstrip("\\"))) % 2 == 1

    def _opening_bracket(self, closer: int) -> int:
        """The offset of the `[` that a `]` closes, or -1."""
        floor, at, depth = max(0, closer - LOOK_AROUND), closer, 1
        if self._is_escaped(closer):
            return -1
        while depth:  # a label may hold brackets of its own, as an image in a link does
            opener = self.prose.rfind("[", floor, at)
            if opener < 0 or "\n\n" in self.prose[opener:at]:
                return -1
            between = self.prose[opener:at].replace("\\\\", "")
            depth += between.count("]") - between.count("\\]") - (not self._is_escaped(opener))
            at = opener
        return at

    def _alt_texts(self) -> dict[str, str]:
        """The labels of images such as `![alt][name]` and `![name]`, by the name."""
        found: dict[str, str] = {}
        for image in pattern(r"!\[([^\[\]]*)\](?:\[([^\[\]]*)\])?").finditer(self.prose):
            name = caseless(image[2] or image[1])
            found[name] = one_line(f"{found.get(name, '')} {image[1]}")
        return found

    def _definitions(self) -> Iterator[Link | None]:
        if "]:" not in self.prose:
            return
        alt_texts = self._alt_texts()
        for match in pattern(LINK_DEFINITION).finditer("\n" + self.prose, self.body):
            above = self.prose.rfind("\n", 0, max(0, match.start() - 1)) + 1
            continues_paragraph = self.prose[above : match.start()][:1].isalnum()
            names_file = set("./#").intersection(match[2] or match[3] or "")
            if names_file or not continues_paragraph:
                alt = alt_texts.get(caseless(match[1]))
                yield self._url("md" if alt is None else "img", match, 2, alt or "", -1)

    def _url(
        self, kind: str, match: re.Match[str], group: int, label: str, shift: int
    ) -> Link | None:
        """The link for a match that has a <url> in `group` or a bare one in the next."""
        syntax, group = ("url", group + 1) if match[group] is None else ("angle", group)
        start = match.start(group) + shift
        if HIDDEN in (match[group][:1], match[group][-1:]) or match[group].startswith("[["):
            return None
        url = self.text[start : start + len(match[group])]  # `$a$` in it was taken for maths
        return url_link(kind, url, label, self._lines.line(start), start, syntax)

    def _tags(self) -> Iterator[Link | None]:
        if "href" in self.prose or "src" in self.prose or "<Link" in self.prose:
            for tag in pattern(HTML_TAG).finditer(self.prose, self.body):
                if "=" in tag[3] and not tag[1] and not self._is_escaped(tag.start()):
                    yield from html_links(tag, self._lines)

    def mentions(self) -> list[Link]:
        """Those outside code blocks. A code span is where a file's name usually stands."""
        if HIDDEN not in self.unfenced:
            return find_mentions(self.unfenced)
        return find_mentions(pattern(f"{HIDDEN}{HIDDEN}*").sub(self._newlines_of, self.unfenced))

    def _imports(self) -> Iterator[Link | None]:
        for start, end in self._scripts if self._is_mdx else ():
            for path in pattern(MDX_IMPORT).finditer(self.text, self.body + start, self.body + end):
                yield path_link(self.text, *path.span(1), self._lines.line(path.start()), "bare")

    def asides(self) -> list[tuple[int, int]]:
        """Link destinations, comments, and the tags of templates and components."""
        spans = [(self.body + start, self.body + end) for start, end in self._comments]
        for sign, source in ASIDES.items():
            if sign in self.prose:
                matches = pattern(source).finditer(self.prose, max(0, self.body - 1))
                spans += [match.span() for match in matches]
        return spans + [tag.span() for tag in self._components()]

    def _components(self) -> Iterable[re.Match[str]]:
        return pattern(JSX_TAG).finditer(self.prose, self.body) if self._is_mdx else ()

    def muted(self) -> list[tuple[int, int]]:
        """Scripts, styles, a drawing's scene, and all of a component's tag but its strings."""
        spans = [(self.body + start, self.body + end) for start, end in self._scripts]
        scene = (
            "json\n" in self.text and "excalidraw" in self.text and re.search(DRAWING, self.text)
        )
        if scene:
            spans.append(scene.span())
        for tag in self._components():
            strings = pattern(r'(?<==")[^"]*').finditer(self.prose, *tag.span())
            bounds = [tag.start(), *chain.from_iterable(x.span() for x in strings), tag.end()]
            spans += zip(bounds[::2], bounds[1::2])
        return spans

    def _newlines_of(self, code: re.Match[str]) -> str:
        return "\n" * self.text.count("\n", *code.span())


TITLE_DEPTH = 0.4  # of a page's words: a heading further down is a part's, or a footer's
BANNER_WORDS = 12  # may stand above a title however short the page is


def _heading_title(document: Document, body: int) -> str:
    """The first first-level heading, if it stands over the page and is no template's variable."""
    first = next((section for section in document.sections if section.level == 1), None)
    if not first or pattern(TEMPLATE_TAG).fullmatch(first.heading):
        return ""
    body_line = document.text.count("\n", 0, body)
    if not "".join(document.text.split("\n", first.line)[body_line : first.line - 1]).strip():
        return first.heading
    said = document.said_and_unsaid()[0].split("\n")
    above = len(" ".join(said[body_line : first.line - 1]).split())
    below = " ".join(said[first.line :])
    if above > max(BANNER_WORDS, TITLE_DEPTH * (above + len(below.split()))):
        return ""
    # Under a footer there is nothing but a row of links out of the vault.
    rest = document.text.split("\n", first.line)[-1].strip()
    is_footer = "\n" not in rest and rest.count("](http") > 1
    return "" if is_footer else first.heading


def with_properties(document: Document, properties: dict[str, list[str]]) -> Document:
    """With the title, tags and aliases that they give."""
    tags = []
    for item in _listed(properties, "tags", "tag", "taxonomies.tags"):
        tags += [tag.lstrip("#") for tag in item.split(" #")]
    titles = [values[0] for key, values in properties.items() if key.lower() == "title" and values]
    return document._replace(
        title=one_line(titles[0]) if titles else document.title,
        properties=list(properties.items()),
        tags=unique(map(caseless, filter(None, [*tags, *document.tags]))),
        aliases=unique(_listed(properties, "aliases", "alias")),
    )


def first_value(document: Document, *keys: str) -> str:
    """Of the first of some properties that a document has."""
    properties = {key.lower(): values for key, values in document.properties}
    return next(chain.from_iterable(properties.get(key, ()) for key in keys), "")


def parse_markdown(text: str, is_mdx: bool = False) -> Document:
    scan = MarkdownScan(text, is_mdx=is_mdx)
    properties = parse_frontmatter(text[: scan.body]) if scan.body else {}
    for key, value in scan.fields():
        properties.setdefault(key, []).append(value)
    document = Document(
        text,
        with_intro(scan.headings()),
        links=scan.links() + scan.mentions(),
        tags=scan.tags(),
        anchors=html_ids(text),
        asides=bounds_of(scan.asides()),
        muted=bounds_of(scan.muted()),
    )
    document = with_properties(document, properties)
    return document._replace(title=document.title or _heading_title(document, scan.body))


def parse_mdx(text: str) -> Document:
    return parse_markdown(text, is_mdx=True)


# ---- Plain text, Org, reStructuredText and AsciiDoc ----------------------------------------------

PARAGRAPH_BLOCK_LINES = 12  # plain text starts a new section at the first paragraph after these


def _paragraph_blocks(text: str) -> list[Section]:
    sections: list[Section] = []
    after_blank = True
    for number, line in enumerate(text.split("\n"), 1):
        is_due = not sections or number - sections[-1].line >= PARAGRAPH_BLOCK_LINES
        if after_blank and is_due and any(map(str.isalnum, line)):
            sections.append(Section(number, 0, one_line(line, 60)))
        after_blank = not any(map(str.isalnum, line))
    return sections


def _plain_document(scan: MarkdownScan, headings: list[Section], links: list[Link]) -> Document:
    """Without headings, it is divided by its paragraphs."""
    sections = headings or _paragraph_blocks(scan.text)
    title = sections[0].heading.lstrip("=*# ") if sections else ""
    asides = bounds_of(scan.asides())
    return Document(scan.text, with_intro(sections), title, links + scan.mentions(), asides=asides)


def parse_plain_text(text: str) -> Document:
    scan = MarkdownScan(text, plain=True)
    return _plain_document(scan, [], scan.links())


RST_RULE = r"([!-/:-@\[-`{-~])\1+"


def parse_rst(text: str) -> Document:
    """Each new way to underline is the next level. A heading that is overlined too is another."""
    lines, is_rule = ["", *map(str.rstrip, text.split("\n"))], pattern(RST_RULE).fullmatch
    headings: list[Section] = []
    levels: dict[tuple[str, bool], int] = {}
    for number in range(1, len(lines) - 1):
        above, title, below = lines[number - 1 : number + 2]
        if not (title and len(below) >= min(4, len(title)) and is_rule(below)) or is_rule(title):
            continue
        is_overlined = above == below and not (headings and headings[-1].line == number - 2)
        if is_overlined or ((not above or is_rule(above)) and not title[0].isspace()):
            level = levels.setdefault((below[0], is_overlined), len(levels) + 1)
            headings.append(Section(number, min(level, 6), one_line(title)))
    scan = MarkdownScan(text, plain=True)
    return _plain_document(scan, headings, scan.links())


ADOC_DELIMITER = r"(?:-{4,}|\.{4,}|/{4,}|\+{4,})$|```"  # of a block that holds no markup
ADOC_ANCHOR = (
    r"\[(?:\[\[?|#)([\w:.-]+)(?:,[^\[\]\n]*)?\]+\n?"  # [[id]] or [#id], over what it names
)


def parse_asciidoc(text: str) -> Document:
    headings, delimiter = [], ""
    for number, line in enumerate(map(str.rstrip, text.split("\n")), 1):
        heading = pattern(r"(={1,6}|#{1,6}) +(\S.*)").match(line)
        if delimiter:
            delimiter = "" if line == delimiter else delimiter
        elif heading:
            name = pattern(ADOC_ANCHOR).sub("", heading[2]).rstrip("= ")
            headings.append(Section(number, len(heading[1]), one_line(name)))
        else:
            delimiter = leading(ADOC_DELIMITER, line)
    scan, lines = MarkdownScan(text, plain=True), LineFinder(text)
    marks = list(pattern(ADOC_ANCHOR).finditer(scan.prose))
    starts = {mark.start(1) for mark in marks}
    document = _plain_document(scan, headings, [x for x in scan.links() if x.start not in starts])
    return document._replace(
        anchors=[
            (
                mark[1],
                lines.line(mark.end() - (mark.start() > 0 and text[mark.start() - 1] != "\n")),
            )
            for mark in marks
        ]
    )


ORG_HEADING = r"(?m)^(\*+) +([^\n]*)"
ORG_TAGS = r"\s(:(?:[\w@#%]+:)+)\s*\Z"
ORG_STATE = r"\A(?:TODO|DONE|NEXT|WAITING|DOING|LATER|NOW|CANCELL?ED) |\[(?:#\w|\d*/\d*|\d*%)\]"
ORG_PLAIN_LINK = r"(?<![^\s<(])(file:[^\s<>()\[\]]*\w)()"
LONGEST_ORG_HEADING = 100  # an outliner starts every paragraph with stars
ORG_FIELD = r"(?m)^[ \t]*(?:#\+(\w+)|:([\w-]+)):[ \t]+([^\n]*)"  # `#+title: A` or `:ID: 1`
ORG_DRAWER = r"(?i)(?:\A|\n)[ \t]*:(?:properties|logbook):[ \t]*(?:\n[ \t]*(?::|clock)[^\n]*)*"
ORG_KEYS = {"filetags": "tags", "roam_tags": "tags", "roam_aliases": "alias", "roam_alias": "alias"}
ORG_LINK = r"\[\[([^\[\]\n]{1,1000})\](?:\[([^\[\]]{0,1000})\])?\]"
# =code= or ~code~, and a line that is a comment or an example.
ORG_VERBATIM = r"(?m)(?<![^\s(])([=~])(?!\s)[^\n]{1,200}?(?<!\s)\1(?!\w)|^[ \t]*[#:] [^\n]*"


def _org_link(match: re.Match[str], line: int, places: Collection[str]) -> Link | None:
    """`[[file:a.org::*Heading][label]]`, `[[./a.png]]`, `[[id:1]]`, `[[*Heading]]` or a name."""
    scheme = leading("(?:file|id|roam):", match[1])
    target, _, anchor = match[1][len(scheme) :].partition("::")
    start, syntax = match.start(1) + len(scheme), "wiki"
    if not scheme and target in places:  # a name is first looked for in its own file
        return None
    if scheme in ("id:", "roam:"):
        syntax = "id"
    elif scheme == "file:" or target.startswith(("./", "../")):
        syntax = "bare"
    elif target.startswith(("*", "#")):
        target, anchor = "", target
    elif pattern(r"[a-z+-]+:\S").match(target):  # https:, mailto:, elisp: and the like
        return None
    anchor = anchor[1:] if anchor.startswith(("*", "#")) else ""  # else it is a text to search for
    kind = "md" if syntax == "bare" else "wiki"
    label = one_line(match[2] or "")
    return Link(kind, target, anchor, label, line, start, start + len(target), syntax, "")


def _org_properties(text: str, first_heading: int) -> dict[str, list[str]]:
    """Those of the file, and the ids of its headings."""
    properties: dict[str, list[str]] = defaultdict(list)
    for field in pattern(ORG_FIELD).finditer(text):
        key, value = (field[1] or field[2]).lower(), field[3].strip()
        if key in ORG_KEYS:
            items = pattern(r'"([^"]*)"|([^\s:]+)').findall(value)
            properties[ORG_KEYS[key]] += [in_quotes or word for in_quotes, word in items]
        elif key == "tags" and pattern(r"[({]").search(value):  # they are only declared
            continue
        elif field.start() < first_heading or key == "id":
            properties[key] += field_items(key, value.strip("<[]>") if key == "date" else value)
    return properties


def parse_org(text: str) -> Document:
    scan, lines = MarkdownScan(text, plain=True), LineFinder(text)
    headings, tags = [], []
    marks = list(pattern(ORG_HEADING).finditer(scan.unfenced))
    places = set(pattern(r"<<([^<>\n]+)>>").findall(text))
    for mark in marks:
        heading, *tagged = pattern(ORG_TAGS).split(mark[2])
        heading = one_line(pattern(ORG_STATE).sub("", heading), LOOK_AROUND)
        places.add(heading)
        heading = one_line(pattern(ORG_LINK).sub(lambda link: link[2] or link[1], heading))
        tags += "".join(tagged).split(":")
        if 0 < len(heading) <= LONGEST_ORG_HEADING:
            headings.append(Section(lines.line(mark.start()), min(len(mark[1]), 6), heading))
    prose = hidden_matches(ORG_VERBATIM, scan.unfenced)
    matches = chain(*(pattern(source).finditer(prose) for source in (ORG_LINK, ORG_PLAIN_LINK)))
    links = [_org_link(match, lines.line(match.start()), places) for match in matches]
    others = [link for link in scan.links() if link.syntax != "wiki"]
    tops = [section.heading for section in headings if section.level == 1]
    drawers = [drawer.span() for drawer in pattern(ORG_DRAWER).finditer(scan.unfenced)]
    ids = pattern(r"(?im)^[ \t]*:custom_id: +(\S+)").finditer(scan.unfenced)
    document = Document(
        text,
        with_intro(headings),
        title=tops[0] if len(tops) == 1 else "",
        links=in_order([*links, *others]) + scan.mentions(),
        tags=tags,
        anchors=[(name[1], lines.line(name.start())) for name in ids],
        asides=bounds_of([*scan.asides(), *drawers]),
    )
    first_heading = marks[0].start() if marks else len(text)
    return with_properties(document, _org_properties(scan.unfenced, first_heading))


# ---- Canvases and notebooks ----------------------------------------------------------------------
# Strings are found in the source, not in parsed JSON, so that links keep their offsets.

# `"text": "A \"card\""`, as its key and the inside of its string.
CANVAS_STRING = r'"(file|text|label|url|background)"\s*:\s*"([^"\\]*(?:\\.[^"\\]*)*)"'
# What spells one character in a JSON string: `\ud83d\ude80`, `\u00e9`, `\n`, or itself.
JSON_CHARACTER = r"\\u[dD][89abAB]..\\u[dD][c-fC-F]..|\\u....|\\.|[^\\]"
JSON_STRING = r'"([^"\\]*(?:\\.[^"\\]*)*)"'
CELL_SOURCE = rf'"source"\s*:\s*({JSON_STRING}|\[\s*(?:{JSON_STRING}\s*(?:,\s*)?)*\])'
OUTPUT_LINES = 20  # of what a notebook's cell printed, the first are read


def _checked_json(source: str) -> Any:
    try:
        return json.loads(source.strip() or "{}")
    except (ValueError, RecursionError):
        raise WikimapError("not valid JSON") from None


class JsonText:
    """A text that is written as one or more JSON strings."""

    def __init__(self, source: str, start: int, end: int, lines: LineFinder) -> None:
        self.text, self._lines = "", lines
        self._starts: list[int] = []  # where each character is spelled in the source
        self._ends: list[int] = []
        for string in pattern(JSON_STRING).finditer(source, start, end):
            sizes = map(len, pattern(JSON_CHARACTER).findall(string[1]))
            offsets = list(accumulate(sizes, initial=string.start(1)))
            self._starts += offsets[:-1]
            self._ends += offsets[1:]
            self.text += unquoted(string[1], '"')

    def source_line(self, offset: int) -> int:
        return self._lines.line(self._starts[min(offset, len(self._starts) - 1)])

    def links(self, scan: MarkdownScan) -> Iterator[Link]:
        for link in scan.links():
            start = self._starts[link.start]
            end = self._ends[link.end - 1] if link.end > link.start else start
            yield link._replace(line=self._lines.line(start), start=start, end=end, quote='"')


def parse_canvas(source: str) -> Document:
    _checked_json(source)
    out, lines = TextBuilder(), LineFinder(source)
    links: list[Link] = []
    for string in pattern(CANVAS_STRING).finditer(source):
        value, line, start = unquoted(string[2], '"'), lines.line(string.start()), string.start(2)
        if string[1] == "text":
            out.open_section(one_line(value.strip().partition("\n")[0].lstrip("# "), 60))
            links += JsonText(source, start - 1, string.end(), lines).links(MarkdownScan(value))
        elif string[1] in ("file", "background") and value:
            links.append(Link("wiki", value, "", "", line, start, string.end(2), "path", '"'))
        out.add(value, line)
    return out.document(links=links)


def _cell_output(cell: Json) -> list[str]:
    """Its text alone: pictures and widgets are data."""
    text = ""
    for output in cell.get("outputs") or ():
        data = output.get("data", {})
        forms = output.get("text"), data.get("text/markdown"), data.get("text/plain")
        error = f"{output['ename']}: {output.get('evalue')}" if "ename" in output else ""
        text += "".join(next(filter(None, forms), error)) + "\n"
    lines = text.split("\n", OUTPUT_LINES)[:OUTPUT_LINES]
    return [one_line(pattern(COLOUR_CODE).sub("", line)) for line in lines]


def parse_notebook(source: str) -> Document:
    out, lines = TextBuilder(), LineFinder(source)
    links: list[Link] = []
    places = pattern(CELL_SOURCE).finditer(source)
    notebook = _checked_json(source)
    if "worksheets" in notebook:
        raise WikimapError("in a notebook format from before 2015; Jupyter converts it")
    for cell in notebook.get("cells", ()):
        if not "".join(cell.get("source", "")):
            continue
        place = next(place for place in places if json.loads(place[1]) == cell["source"])
        written, headings, offset = JsonText(source, *place.span(1), lines), {}, 0
        if cell.get("cell_type") == "markdown":
            scan = MarkdownScan(written.text)
            headings = {section.line: section for section in scan.headings()}
            links += written.links(scan)
        for number, line in enumerate(written.text.split("\n"), 1):
            if number in headings:
                out.open_section(headings[number].heading, headings[number].level)
            out.add(line, written.source_line(offset))
            offset += len(line) + 1
        out.add("\n".join(_cell_output(cell)), written.source_line(offset))
    return out.document(links=links)


# ---- Office --------------------------------------------------------------------------------------


class Allowance:
    """How much more work one file may cause, so that a small hostile one fails fast."""

    def __init__(self, size: int) -> None:
        self._bytes = MAX_WORK_BYTES
        self._steps = MAX_STEPS + MAX_STEPS_PER_BYTE * size

    def spend(self, size: int) -> None:
        """Account for a decompressed stream or part."""
        self._bytes -= size
        if size > MAX_INFLATED_BYTES:
            raise WikimapError(f"a part inflates past the limit of {MAX_INFLATED_BYTES // MIB} MiB")
        if self._bytes < 0:
            raise WikimapError(
                f"its content inflates past the limit of {MAX_WORK_BYTES // MIB} MiB"
            )

    def step(self, count: int = 1) -> None:
        self._steps -= count
        if self._steps < 0:
            raise WikimapError("past the limit of parsing steps for a file of its size")


# Elements whose text no reader sees: copies for older programs, and what tracked changes took out.
UNSHOWN_ELEMENTS = frozenset(
    "Fallback rPh del moveFrom pPrChange rPrChange tcPrChange trPrChange".split()
)
PLACEHOLDER_TITLE = (  # what a program puts there when nobody gives one
    r"(?i)\A(?=.*powerpoint)(?=.*(?:pr.[sz]ent|презент|演示|簡報|프레젠|プレゼン))(?:\S+ ?){1,4}\Z"
    r"|\A(?:(?:microsoft )?word document|(?:document|presentation|book|slide|sheet) ?\d*|title)\Z"
    r"|\Auntitled\b|\Amicrosoft \w+ - |\.(?:docx?|pptx?|xlsx?|odt|rtf|txt|pdf|dvi|tex|indd|qxd)\Z"
)


def real_title(title: str) -> str:
    title = one_line(title)
    return title if title.isprintable() and not pattern(PLACEHOLDER_TITLE).search(title) else ""


class XmlEvent(Record):
    name: str  # a local name that opens; "/name" as it closes; empty for text
    attributes: dict[str, str]  # by local name; one with a prefix also as ":name"
    text: str


ATTACHED_KINDS = (
    "drawing chart chartEx chartUserShapes diagramData comments threadedComment".split()
)


class Package:
    """The zip of XML parts that an Office file or an EPUB is."""

    def __init__(self, data: bytes) -> None:
        import io
        import zipfile

        if data.startswith(b"\xd0\xcf\x11\xe0"):
            raise WikimapError("needs a password, or is in the old binary Office format")
        self._zip = zipfile.ZipFile(io.BytesIO(data))
        self._parts = {name.lower(): name for name in self._zip.namelist()}
        self._allowance = Allowance(len(data))

    def _blocks(self, part: str) -> Iterator[bytes]:
        entry = self._zip.getinfo(self._parts[part.lower()])
        if entry.compress_type not in (0, 8):  # the others cannot be inflated a little at a time
            raise WikimapError("compressed in a way that Office does not use")
        self._allowance.spend(entry.file_size)
        with self._zip.open(entry) as file:
            yield from iter(lambda: file.read(1 << 16), b"")

    def events(self, part: str) -> Iterator[XmlEvent]:
        """A part as a stream, without the copies that it keeps for older readers."""
        from xml.parsers import expat

        if part.lower() not in self._parts:
            return
        events: list[XmlEvent] = []
        open_names: list[str] = []

        def start(name: str, attributes: dict[str, str]) -> None:
            open_names.append(name.rpartition(":")[2])
            if len(open_names) > MAX_XML_NESTING:
                raise WikimapError(f"nested deeper than the limit of {MAX_XML_NESTING}")
            for key in [key for key in attributes if ":" in key]:
                local = key.rpartition(":")[2]
                attributes[":" + local] = attributes[key]
                attributes.setdefault(local, attributes[key])
            note(open_names[-1], attributes, "")

        def end(name: str) -> None:
            note("/" + open_names[-1], {}, "")
            open_names.pop()

        def note(name: str, attributes: dict[str, str], text: str) -> None:
            if UNSHOWN_ELEMENTS.isdisjoint(open_names):
                events.append(XmlEvent(name, attributes, text))

        def refuse_entities(*declaration: object) -> None:
            raise WikimapError("declares XML entities, of which the limit is 0")

        parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartElementHandler, parser.EndElementHandler = start, end
        parser.CharacterDataHandler = lambda text: note("", {"in": open_names[-1]}, text)
        parser.EntityDeclHandler = refuse_entities
        for block in self._blocks(part):
            parser.Parse(block)
            self._allowance.step(len(events) + block.count(b"<"))
            yield from events
            events.clear()
        parser.Parse(b"", True)
        yield from events

    def relations(self, part: str) -> dict[str, tuple[str, str]]:
        """The type and the part of each relation of a part, by id."""
        folder, name = posixpath.split(part)
        found = {}
        for event in self.events(posixpath.join(folder, "_rels", name + ".rels")):
            if event.name == "Relationship":
                target = posixpath.join(folder, percent_decoded(event.attributes.get("Target", "")))
                kind = event.attributes.get("Type", "").rpartition("/")[2]
                found[event.attributes.get("Id", "")] = kind, posixpath.normpath(target).lstrip("/")
        return found

    def related(self, part: str, *kinds: str) -> list[str]:
        return unique(target for kind, target in self.relations(part).values() if kind in kinds)

    def part(self, owner: str, kind: str, usual: str) -> str:
        """The part that another names as being of some kind; failing that, the usual one."""
        return next(iter(self.related(owner, kind)), usual)

    def main_part(self, usual: str) -> str:
        part = self.part("", "officeDocument", usual)
        if part.lower() not in self._parts:
            raise WikimapError(f"damaged (no {usual})")
        return part

    def paragraphs(self, *parts: str) -> Iterator[Paragraph]:
        for part in parts:
            yield from ParagraphReader().read(self.events(part))

    def read(self, part: str) -> bytes:
        return b"".join(self._blocks(part)) if part.lower() in self._parts else b""

    def title(self, part: str = "docProps/core.xml") -> str:
        events = self.events(part)
        return real_title(next((x.text for x in events if x.attributes.get("in") == "title"), ""))

    def figure_lines(self, part: str) -> Iterator[str]:
        """Of a drawing, diagram, chart or list of comments: its text, and a chart's series."""
        yield from (paragraph.text for paragraph in self.paragraphs(part))
        yield from _chart_rows(self.events(part))
        yield from _comment_lines(self.events(part))

    def attached_lines(self, owner: str) -> Iterator[str]:
        """Of all that lies on a slide or sheet, and on its drawings."""
        parts = self.related(owner, *ATTACHED_KINDS)
        for part in list(parts):
            parts += self.related(part, *ATTACHED_KINDS)
        for part in unique(parts):
            yield from self.figure_lines(part)


class Paragraph(Record):
    text: str
    style: str = ""  # Word's style id, or the type of a slide's placeholder
    outline: str = ""  # Word's outline level, from "0"
    figure: str = ""  # instead of text: the relation to a chart or diagram that stands here


# The last two are a fraction's lower half and an exponent, in an equation.
OFFICE_CHARACTERS = {
    "tab": " ",
    "br": "\n",
    "cr": "\n",
    "noBreakHyphen": "-",
    "den": "/",
    "sup": "^",
}
# The Symbol font, by its codes: those from 0x41, and some signs.
SYMBOL_LETTERS = "ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_ αβχδεφγηιϕκλμνοπθρστυϖωξψζ"
SYMBOL_FONT = dict([*enumerate(SYMBOL_LETTERS, 0x41), *zip(b"\xa3\xb3\xb1\xb4\xb0\xb9", "≤≥±×°≠")])
OUTLINE_LEVELS = {str(level): level + 1 for level in range(9)}  # Word counts from 0; 9 is body text


def table_row(cells: Iterable[str]) -> str:
    """Blank cells keep their place, and a bar within a cell is escaped, so that columns line up."""
    return " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells)


class OpenParagraph:
    def __init__(self, style: str = "") -> None:
        self.pieces: list[str] = []
        self.style, self.outline = style, ""
        self.run = ""  # how the open run is set, if that changes what it says

    def add(self, text: str) -> None:
        """Without a mark, 10³ would be 103, and a price that is struck out would join the next."""
        if self.run == "superscript" and self.pieces and self.pieces[-1][-1:].isdigit():
            text = "^" + text if pattern(r"[-−]?\d").match(text) else text
        self.pieces.append(f"~~{text}~~" if self.run == "strike" and text.strip() else text)


class ParagraphReader:
    """The paragraphs of Word or drawing markup. A table row is one, with `|` between its cells."""

    def __init__(self) -> None:
        self._open = [OpenParagraph()]  # a text box puts paragraphs inside a paragraph
        self._open_rows: list[list[str]] = []  # and a cell may hold a table
        self._covered = 0  # how many more columns the last cell of a row spans
        self._placeholder = ""  # the type of the shape whose first paragraph is still to come
        self._held: list[Paragraph] = []  # boxes and figures follow the paragraph that holds them

    def read(self, events: Iterable[XmlEvent]) -> Iterator[Paragraph]:
        for event in events:
            if event.name == "/p":
                closed = self._open.pop()
                self._finish(Paragraph("".join(closed.pieces), closed.style, closed.outline))
            elif event.name == "/tr":
                self._finish(Paragraph(table_row(self._open_rows.pop())))
                self._covered = 0
            else:
                self._take(event)
            if self._held and len(self._open) == 1:
                yield from self._held
                self._held = []

    def _take(self, event: XmlEvent) -> None:
        (name, attributes, text), paragraph = event, self._open[-1]
        value = attributes.get("val", "")
        if attributes.get("in") == "t":
            paragraph.add(text)
        elif name in ("r", "vertAlign"):
            paragraph.run = value
        elif name in ("strike", "dstrike") and value not in ("0", "false"):
            paragraph.run = "strike"
        elif name == "sym":
            code = leading("[0-9A-Fa-f]*", attributes.get("char", ""))[-2:] or "0"
            is_known = attributes.get("font") == "Symbol" and int(code, 16) in SYMBOL_FONT
            paragraph.pieces.append(SYMBOL_FONT[int(code, 16)] if is_known else " ")
        elif name in OFFICE_CHARACTERS:
            paragraph.pieces.append(OFFICE_CHARACTERS[name])
        elif name == "ph":
            self._placeholder = attributes.get("type", "")
        elif name == "pStyle":
            paragraph.style = value
        elif name == "outlineLvl":
            paragraph.outline = value
        elif name == "p":
            self._open.append(OpenParagraph(self._placeholder))
            self._placeholder = ""
        elif name in ("chart", "relIds"):
            self._held.append(
                Paragraph("", figure=attributes.get(":id") or attributes.get(":dm", ""))
            )
        elif name == "tr":
            self._open_rows.append([])
            self._covered = 0
        elif name == "tc" and self._open_rows:
            self._open_rows[-1] += [""] * (self._covered + 1)
            self._covered = 0
        elif name in ("gridSpan", "gridBefore"):
            self._covered = TABLE_COLUMNS.get(value, 1) - (name == "gridSpan")

    def _finish(self, paragraph: Paragraph) -> None:
        cells = self._open_rows[-1] if self._open_rows else []
        if cells:
            cells[-1] += " " + paragraph.text
        elif paragraph.text.strip(" |\n"):
            at = 0 if len(self._open) == 1 else len(self._held)
            self._held.insert(at, paragraph._replace(text=paragraph.text.strip()))


def _chart_rows(events: Iterable[XmlEvent]) -> Iterator[str]:
    """A row for each series, under one for its categories."""
    series: dict[str, dict[str, str]] = defaultdict(dict)  # by the role of the points, and index
    role = index = code = ""
    header: list[str] = []
    for name, attributes, text in events:
        if name in ("tx", "cat", "xVal", "val", "yVal", "strDim", "numDim"):
            role, code = name, ""
        elif attributes.get("in") == "formatCode":
            code = text
        elif name in ("numRef", "numLit"):
            code = "General"
        elif name in ("/tx", "/cat", "/xVal", "/val", "/yVal", "/strDim", "/numDim"):
            role = ""
        elif name == "pt":
            index = attributes.get("idx", "")
        elif role and attributes.get("in") in ("v", "pt") and text.strip():
            shown = shown_value(text, code) if code else text
            series[role][index] = f"{series[role].get(index, '')} {shown}"
        elif name in ("/ser", "/data", "/series", "/title"):
            labels = series["cat"] or series["xVal"] or series["strDim"]
            values = series["val"] or series["yVal"] or series["numDim"]
            points = sorted({*labels, *values}, key=lambda index: (len(index), index))
            if labels and header != [labels.get(point, "") for point in points]:
                header = [labels.get(point, "") for point in points]
                yield table_row(["", *header])
            numbers = [values.get(point, "") for point in points]
            yield table_row([" ".join(series["tx"].values()), *numbers])
            series.clear()


def _comment_lines(events: Iterable[XmlEvent]) -> Iterator[str]:
    """Those of cells, each after its cell's name, and those of slides in the older form."""
    cell = text = ""
    for name, attributes, piece in events:
        if name in ("comment", "threadedComment", "cm"):
            cell, text = attributes.get("ref", ""), ""
        elif attributes.get("in") == "text" or (cell and attributes.get("in") == "t"):
            text += piece
        elif name in ("/comment", "/threadedComment", "/cm"):
            is_copy = text.startswith("[Threaded comment]")  # for older programs
            if text.strip() and not is_copy:
                yield f"comment{' on ' + cell if cell else ''}: {' '.join(text.split())}"


def _heading_styles(package: Package, main: str) -> dict[str, int]:
    """The level of each style that makes a heading. Ids vary by language; names do not."""
    levels = {f"Heading{level}": level for level in range(1, 10)}
    named_levels = {"title": 1, **{f"heading {level}": level for level in range(1, 10)}}
    parents, style = {}, ""
    for name, attributes, _ in package.events(package.part(main, "styles", "word/styles.xml")):
        value = attributes.get("val", "")
        if name == "style":
            style = attributes.get("styleId", "")
        elif name == "name" and value.lower() in named_levels:
            levels[style] = named_levels[value.lower()]
        elif name == "outlineLvl" and value in OUTLINE_LEVELS:
            levels.setdefault(style, OUTLINE_LEVELS[value])
        elif name == "basedOn":
            parents[style] = value
    inherited = {style: levels[parent] for style, parent in parents.items() if parent in levels}
    return {**inherited, **levels}


def parse_docx(data: bytes) -> Document:
    package, out = Package(data), TextBuilder()
    main = package.main_part("word/document.xml")
    levels, relations = _heading_styles(package, main), package.relations(main)
    for text, style, outline, figure in package.paragraphs(main):
        level = OUTLINE_LEVELS.get(outline) or levels.get(style)
        if level:
            out.open_section(text, min(level, 6))
        if figure in relations:
            text = "\n".join(package.figure_lines(relations[figure][1]))
        out.add(text)
    for kind in "footnotes", "endnotes", "comments", "header", "footer":
        parts = package.related(main, kind) or [f"word/{kind}.xml"]
        out.open_section(f"({kind})")
        for text in unique(paragraph.text for paragraph in package.paragraphs(*parts)):
            out.add(text)
    return out.document(package.title())


def _slides(package: Package) -> list[str]:
    """Their parts, in the order in which they are shown."""
    main = package.main_part("ppt/presentation.xml")
    relations = package.relations(main)
    ids = [event.attributes.get(":id") for event in package.events(main) if event.name == "sldId"]
    return [relations[id_][1] for id_ in ids if id_ in relations]


def parse_pptx(data: bytes) -> Document:
    package, out = Package(data), TextBuilder()
    first_heading = ""
    for number, slide in enumerate(_slides(package), 1):
        paragraphs = list(package.paragraphs(slide))
        heading = next((p.text for p in paragraphs if p.style in ("title", "ctrTitle")), "")
        first_heading = first_heading or heading
        name = f"slide {number}: {heading}" if heading else f"slide {number}"
        out.open_section(name, level=2, page=number)
        paragraphs += map(Paragraph, package.attached_lines(slide))
        paragraphs += package.paragraphs(*package.related(slide, "notesSlide"))
        for paragraph in paragraphs:
            if paragraph.style != "sldNum":
                out.add(paragraph.text)
    return out.document(package.title() or first_heading)


def _shared_strings(events: Iterable[XmlEvent]) -> list[str]:
    strings, pieces = [], []
    for name, attributes, text in events:
        if attributes.get("in") == "t":
            pieces.append(text)
        elif name == "/si":
            strings.append("".join(pieces))
            pieces = []
    return strings


BUILT_IN_FORMATS = {  # by their ids; the signs of a currency and a date's order vary by country
    **dict(zip("1 2 3 4 9 10 11".split(), "0 0.00 #,##0 #,##0.00 0% 0.00% 0.00E+00".split())),
    **dict.fromkeys(map(str, (*range(14, 18), *range(27, 32), 36, *range(50, 59))), "yyyy-mm-dd"),
    **dict.fromkeys(("5", "6", "37", "38", "41", "42"), "#,##0;(#,##0)"),
    **dict.fromkeys(("7", "8", "39", "40", "43", "44"), "#,##0.00;(#,##0.00)"),
    **dict.fromkeys(("20", "32", "34"), "h:mm"),
    **dict.fromkeys(("21", "33", "35"), "h:mm:ss"),
    "12": "# ?/?",
    "13": "# ??/??",
    "18": "h:mm AM/PM",
    "19": "h:mm:ss AM/PM",
    "22": "yyyy-mm-dd h:mm",
    "45": "mm:ss",
    "46": "[h]:mm:ss",
    "47": "mm:ss.0",
    "48": "0.0E+0",
}
# The parts of a number format: "days", \d, padding, [Red] or [$€-407], and what stands for digits.
FORMAT_TOKEN = r'(?i)"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+(?:\.0+)?|.'
EXCEL_EPOCH, MAC_EXCEL_EPOCH = 693594, 695056  # the ordinals of 1899-12-30 and 1904-01-01
SECONDS_IN = {"h": 3600, "m": 60, "s": 1}
COMPARISONS = {":": eq, "=": eq, "<": lt, "<=": le, ">": gt, ">=": ge}
FORMAT_CONDITION = r"\[([<>=]+)(-?[\d.]+)\]"  # [<=9999]
NAME_CODES = {"mmmm": "%B", "mmm": "%b", "dddd": "%A", "ddd": "%a"}  # formats that show no date
CLOCK_CODE = r"(?i:\[(?:h+|m+|s+)\]|h+|s+(?:\.0+)?|am/pm|a/p)"  # `m` alone may be a month


def _literal(token: str) -> str:
    """What a part of a number format shows, if it stands for no number."""
    if token.startswith("["):
        return token[2:-1].partition("-")[0] if token.startswith("[$") else ""
    if token[0] in '"\\':
        return token[1:].rstrip('"')
    return "" if token[0] in "_*" else token


def _shown_clock(days: float, tokens: Sequence[str]) -> str:
    """A time of day or, if its first unit is in brackets, a duration."""
    decimals = max(token.count("0") if token[0] in "sS" else 0 for token in tokens)
    whole, fraction = divmod(round(days * 86400 * 10**decimals), 10**decimals)
    is_twelve_hour = not {"am/pm", "a/p"}.isdisjoint(map(str.lower, tokens))
    shown = ""
    for token in tokens:
        code = pattern(r"(\[?)(h+|m+|s+)\]?(\.0+)?").fullmatch(token.lower())
        if code:
            count = whole // SECONDS_IN[code[2][0]]
            if not code[1]:
                count %= 24 if code[2][0] == "h" else 60
            if is_twelve_hour and code[2][0] == "h":
                count = (count - 1) % 12 + 1
            shown += f"{count:0{len(code[2])}}" + (f".{fraction:0{decimals}}" if code[3] else "")
        elif token.lower() in ("am/pm", "a/p"):
            shown += "PM" if whole % 86400 >= 43200 else "AM"
        else:
            shown += _literal(token)
    return shown


def _shown_time(days: float, tokens: Sequence[str], epoch: int) -> str:
    """A date is given as 2026-03-01, since 3/1/26 is another day in another country."""
    from datetime import date

    has_clock = any(map(pattern(CLOCK_CODE).fullmatch, tokens))
    if has_clock and not any(map(pattern("(?i)y+|d+").fullmatch, tokens)):
        return "-" * (days < 0 and "-" not in tokens[:1]) + _shown_clock(abs(days), tokens)
    day = date.fromordinal(epoch + int(days + 0.5 / 86400))
    name = NAME_CODES.get("".join(token for token in tokens if token[0] != "[").lower())
    if name or not has_clock:
        return day.strftime(name) if name else day.isoformat()
    has_seconds = any(token[0] in "sS" for token in tokens)
    clock = ["hh", ":", "mm", ":", "ss"][: 5 if has_seconds else 3]
    return f"{day.isoformat()} {_shown_clock(days, clock)}"


def _shown_fraction(number: float, digits: str) -> str:
    """By `# ??/??`, or in parts of one size by `# ?/8`."""
    from fractions import Fraction

    whole, below = int(number) if " " in digits else 0, digits.partition("/")[2]
    part = Fraction(number - whole).limit_denominator(10 ** len(below) - 1)
    top, bottom = part.numerator, part.denominator
    if below.isdigit() and int(below):
        top, bottom = round((number - whole) * int(below)), int(below)
    return f"{whole or ''} {top}/{bottom}".strip() if top % bottom else str(whole + top // bottom)


def _shown_digits(number: float, tokens: Sequence[str]) -> str:
    """A number that is not negative, by a format such as `#,##0.0#`, `0.0E+00` or `000-0000`."""
    from decimal import ROUND_HALF_UP, Decimal

    digits = "".join(token for token in tokens if len(token) == 1)
    if "/" in digits:
        return _shown_fraction(number, digits)
    point = tokens.index(".") if "." in tokens else len(tokens)
    before, after = tokens[:point], leading("[0#?]*", "".join(tokens[point + 1 :]))
    if not {"e+", "e-"}.isdisjoint(map(str.lower, tokens)):
        return f"{number:.{len(after)}E}"
    thousands = len(digits) - len(digits.rstrip(","))  # each last comma divides by 1,000
    exact = Decimal(f"{number / 1000**thousands:.15g}")
    rounded = exact.quantize(Decimal(10) ** -len(after), ROUND_HALF_UP)
    is_grouped = "," in "".join(before).rstrip(",") and "," in before
    integer, _, decimals = format(rounded, ",f" if is_grouped else "f").partition(".")
    decimals = decimals.rstrip("0").ljust(after.count("0"), "0")
    rest, shown = integer.zfill(before.count("0")) if rounded or "0" in before else "", ""
    for token in reversed([] if is_grouped else before):  # between its digits may stand text
        if token in "0#?":
            rest, shown = rest[:-1], rest[-1:] + shown
        elif token != ",":
            shown = _literal(token) + shown
    return rest + shown + ("." + decimals if decimals else "")


def _section_for(number: float, code: str) -> tuple[list[str], bool]:
    """The tokens of the part of a format that applies, and whether that is for losses alone."""
    sections: list[list[str]] = [[]]
    for token in pattern(FORMAT_TOKEN).findall(code):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    if not pattern(FORMAT_CONDITION).search(code):  # then above, below and at zero
        is_loss = number < 0 and len(sections) > 1 and "@" not in sections[1]
        return sections[2 if number == 0 and len(sections) > 2 else is_loss], is_loss
    for tokens in sections:
        test = pattern(FORMAT_CONDITION).search("".join(tokens))
        if not test or COMPARISONS.get(test[1], ne)(number, float(test[2])):
            return tokens, False
    return [], False


def _shown_number(number: float, code: str, epoch: int) -> str:
    tokens, is_loss = _section_for(number, code)
    if any(pattern(f"{CLOCK_CODE}|[ymdYMD]+").fullmatch(token) for token in tokens):
        return _shown_time(number, tokens, epoch)
    places = [at for at, token in enumerate(tokens) if token.lower() in ("0", "#", "?", "general")]
    if "@" in tokens or not places:  # a format that hides the number must not lose it
        return f"{number:.15g}"
    first, last = places[0], places[-1] + 1
    first -= tokens[first - 1 : first] == ["."]
    last += len(leading(r"(?:/\d+|[,.\d])*", "".join(tokens[last:])))
    before, after = ("".join(map(_literal, part)) for part in (tokens[:first], tokens[last:]))
    size = abs(number) * 100 ** tokens.count("%")
    is_general = tokens[first].isalpha()
    shown = f"{size:.15g}" if is_general else _shown_digits(size, tokens[first:last])
    # Colour alone may mark a loss, and text has none.
    is_marked = is_loss and shown_value(str(-number), code) != (before + shown + after).strip()
    return ("-" if number < 0 and not is_marked else "") + before + shown + after


def shown_value(value: str, code: str, epoch: int = EXCEL_EPOCH) -> str:
    """A cell's number as its format shows it; failing that, as it is."""
    with suppress(ValueError, ArithmeticError):
        return _shown_number(float(value), code[:255], epoch).strip()
    return value


def _cell_formats(events: Iterable[XmlEvent]) -> dict[str, str]:
    """The number format of each cell style."""
    codes = dict(BUILT_IN_FORMATS)
    styles: list[str] = []
    for name, attributes, _ in events:
        if name == "numFmt":
            codes[attributes.get("numFmtId", "")] = attributes.get("formatCode", "")
        elif name == "cellXfs":  # those before it are the formats of named styles
            styles = []
        elif name == "xf":
            styles.append(attributes.get("numFmtId", ""))
        elif name == "/cellXfs":  # and those after it are conditional
            break
    return {str(style): codes.get(number, "") for style, number in enumerate(styles)}


def _column_of(cell: str) -> int:
    """1 for A7, 27 for AA7, and 0 for a cell that has no name."""
    column = 0
    for letter in leading("[A-Z]{0,3}", cell):
        column = 26 * column + ord(letter) - ord("A") + 1
    return column


KEPT_COLUMNS = 26  # beyond these, a column in which no row has anything is left out


class Workbook(Record):
    strings: list[str]
    formats: dict[str, str]  # by cell style
    epoch: int  # the ordinal of day 0

    def cell_text(self, cell: dict[str, str], value: str) -> str:
        kind = cell.get("t", "n")
        if kind == "n":
            return shown_value(value, self.formats.get(cell.get("s", "0"), ""), self.epoch)
        with suppress(ValueError, IndexError):
            if kind == "b":
                return "TRUE" if int(value) else "FALSE"
            if kind == "s":
                value = self.strings[int(value)]
        # Excel writes a control character as _x000D_, and the `_` of such a text as _x005F_.
        return pattern(r"_x(00[01].|005F)_").sub(lambda m: "_" if m[1] == "005F" else " ", value)

    def _cells(self, events: Iterable[XmlEvent]) -> Iterator[dict[int, str]]:
        """Those of each row that are not blank, by column."""
        cells: dict[int, str] = {}
        cell: dict[str, str] = {}
        column, value, formula = 0, "", ""
        for name, attributes, text in events:
            if name == "c":
                cell, value, formula = attributes, "", ""
                column = _column_of(cell.get("r", "")) or column + 1
            elif attributes.get("in") in ("v", "t"):
                value += text
            elif attributes.get("in") == "f":
                formula += text
            elif name == "/c" and value:
                cells[column] = self.cell_text(cell, value)
            elif name == "/c" and formula and cell.get("t") != "str":  # it was never worked out
                cells[column] = "=" + formula
            elif name == "/row":
                yield cells
                cells, column = {}, 0

    def rows(self, events: Iterable[XmlEvent]) -> Iterator[str]:
        rows = list(filter(None, self._cells(events)))
        used = set(chain.from_iterable(rows))
        columns = sorted(used.union(range(min(used, default=1), KEPT_COLUMNS + 1)))
        for cells in rows:
            shown = columns[: bisect_right(columns, max(cells))]
            yield table_row(cells.get(column, "") for column in shown)


def parse_xlsx(data: bytes) -> Document:
    package, out = Package(data), TextBuilder()
    main = package.main_part("xl/workbook.xml")
    relations = package.relations(main)
    listed = [event for event in package.events(main) if event.name in ("sheet", "workbookPr")]
    from_1904 = any(event.attributes.get("date1904") in ("1", "true") for event in listed)
    strings = package.part(main, "sharedStrings", "xl/sharedStrings.xml")
    workbook = Workbook(
        strings=_shared_strings(package.events(strings)),
        formats=_cell_formats(package.events(package.part(main, "styles", "xl/styles.xml"))),
        epoch=MAC_EXCEL_EPOCH if from_1904 else EXCEL_EPOCH,
    )
    for _, sheet, _ in listed:
        if sheet.get(":id") in relations:
            part = relations[sheet[":id"]][1]
            out.open_section(sheet.get("name", ""), 2)
            out.add(sheet.get("name", ""))
            for line in chain(workbook.rows(package.events(part)), package.attached_lines(part)):
                out.add(line)
    return out.document(package.title())


# ---- EPUB ----------------------------------------------------------------------------------------


def _chapters(package: Package, contents: str) -> list[str]:
    """Their parts, in the order in which they are read."""
    parts, order = {}, []
    for name, attributes, _ in package.events(contents):
        if name == "item":
            href = percent_decoded(attributes.get("href", ""))
            parts[attributes.get("id")] = posixpath.join(posixpath.dirname(contents), href)
        elif name == "itemref":
            order.append(attributes.get("idref"))
    return unique(posixpath.normpath(parts[name]) for name in order if name in parts)


def parse_epub(data: bytes) -> Document:
    package, out = Package(data), TextBuilder()
    roots = [x for x in package.events("META-INF/container.xml") if x.name == "rootfile"]
    if not roots:
        raise WikimapError("damaged (no META-INF/container.xml)")
    contents = roots[0].attributes.get("full-path", "")
    locked = {x.attributes.get("URI") for x in package.events("META-INF/encryption.xml")}
    for part in _chapters(package, contents):
        if part in locked:
            raise WikimapError("locked by its publisher (DRM)")
        source = unix_lines(package.read(part).decode("utf-8-sig", "replace"))
        head = pattern(r"(?i)</head\s*>").search(source)  # its title is the book's, as a rule
        chapter = parse_html(source[head.end() :] if head else source)
        starts = {section.line: section for section in chapter.sections if section.level}
        out.open_section(f"({stem_of(part)})")
        for number, line in enumerate(chapter.text.split("\n"), 1):
            if number in starts:
                out.open_section(starts[number].heading, starts[number].level)
            out.add(line)
    return out.document(package.title(contents))


# ---- PDF: syntax ---------------------------------------------------------------------------------
# Objects become Python values: a name is a str, a string is bytes, null is None.

PDF_REGULAR = r"[^\s\0()<>\[\]{}/%]"
PDF_TOKEN = (  # a reference `12 0 R`, a `/Name`, a number, or else one delimiter, comment or word
    rf"[\s\0]*(?:(\d{{1,10}})\s+\d+\s+R(?!{PDF_REGULAR})|(/{PDF_REGULAR}*)|([-+.\d]+)"
    rf"|(<<|>>|<[^<>]*>|%[^\r\n]*|{PDF_REGULAR}+|[^\s\0]|\Z))"
)
PDF_ESCAPES = {b"n": b"\n", b"r": b"\r", b"t": b"\t", b"b": b"\b", b"f": b"\f"}
PDF_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, zlib.error)


class PdfReference(Record):
    number: int


class PdfKeyword(Record):
    word: bytes


class PdfStream(Record):
    entries: Json
    start: int  # of its data in the file
    number: int
    generation: int


@lru_cache(maxsize=None)
def byte_pattern(source: str) -> re.Pattern[bytes]:
    return re.compile(source.encode("latin-1"), re.DOTALL)


def pdf_number(token: bytes) -> float:
    try:
        return float(token) if b"." in token or len(token) > 18 else int(token)
    except ValueError:  # such as --5 or 1.2.3, which readers put up with
        number = byte_pattern(r"-?\d*\.?\d+").search(token)
        return float(number[0]) if number else 0


def pdf_name(token: bytes) -> str:
    if b"#" in token:
        token = byte_pattern(r"#([0-9A-Fa-f]{2})").sub(lambda m: bytes([int(m[1], 16)]), token)
    return token[1:].decode("latin-1")


def pdf_hex(text: bytes) -> bytes:
    if text.strip(b"0123456789ABCDEFabcdef"):
        text = byte_pattern("[^0-9A-Fa-f]+").sub(b"", text)
    if len(text) % 2:
        text += b"0"
    return bytes.fromhex(text.decode())


def _pdf_escape(match: re.Match[bytes]) -> bytes:
    if match[1]:
        return bytes([int(match[1], 8) & 255])
    return PDF_ESCAPES.get(match[2], match[2] or b"")


def pdf_unescaped(text: bytes) -> bytes:
    if b"\\" not in text:
        return text
    return byte_pattern(r"\\(?:([0-7]{1,3})|\r\n?|\n|(.))").sub(_pdf_escape, text)


def pdf_literal(data: bytes, start: int) -> tuple[bytes, int]:
    """The string that starts just inside its parenthesis, and where it ends."""
    depth = 1
    for mark in byte_pattern(r"\\.|[()]").finditer(data, start):
        depth += (mark[0] == b"(") - (mark[0] == b")")
        if not depth:
            return pdf_unescaped(data[start : mark.start()]), mark.end()
    return b"", len(data)


def pdf_text(value: object) -> str:
    """A string that is meant for people: a title, a comment, a form's value."""
    if not isinstance(value, bytes):
        return ""
    if value.startswith((b"\xfe\xff", b"\xff\xfe", b"\xef\xbb\xbf")):
        return decode(value)
    return value.decode("latin-1").translate(
        dict(enumerate("•†‡…—–ƒ⁄‹›−‰„“”‘’‚™ﬁﬂŁŒŠŸŽıłœšž €", 128))
    )


class PdfParser:
    def __init__(self, data: bytes, at: int, allowance: Allowance) -> None:
        self.data, self.at, self._allowance = data, at, allowance
        self._token = byte_pattern(PDF_TOKEN).match

    def _next_token(self) -> re.Match[bytes] | None:
        match = self._token(self.data, self.at)
        while match and (match[4] or b"").startswith(b"%"):  # a comment
            match = self._token(self.data, match.end())
        return match

    def value(self, depth: int = 0) -> Any:
        """The next object. Anything else is a PdfKeyword, which is empty at the end."""
        self._allowance.step()
        match = self._next_token()
        if not match:
            return PdfKeyword(b"")
        self.at = match.end()
        reference, name, number, token = match.groups()
        if name:
            return pdf_name(name)
        if number:
            return pdf_number(number)
        if reference:
            return PdfReference(int(reference))
        if token == b"[":
            return self._items(depth)
        if token == b"<<":
            return self._entries(depth)
        if token == b"(":
            text, self.at = pdf_literal(self.data, self.at)
            return text
        if token.startswith(b"<"):
            return pdf_hex(token[1:-1])
        return {b"true": True, b"false": False, b"null": None}.get(token, PdfKeyword(token))

    def _entries(self, depth: int) -> Json:
        items = self._items(depth)
        return {key: value for key, value in zip(items[::2], items[1::2]) if isinstance(key, str)}

    def _items(self, depth: int) -> list[Any]:
        if depth >= MAX_NESTING:
            raise WikimapError(f"nested deeper than the limit of {MAX_NESTING}")
        items = []
        while True:
            item = self.value(depth + 1)
            if not isinstance(item, PdfKeyword):
                items.append(item)
            elif item.word in (b"]", b">>", b"", b"endobj"):
                return items


# ---- PDF: filters --------------------------------------------------------------------------------


def inflate(data: bytes) -> bytes:
    """As much of a zlib stream as is sound, up to just past the limit."""
    inflater, pieces, size = zlib.decompressobj(-15), [], 0
    body = data.lstrip(b"\r\n")[2:]  # without header or checksum, which writers get wrong
    with suppress(zlib.error):
        for at in range(0, len(body), 4096):
            pieces.append(inflater.decompress(body[at : at + 4096]))
            size += len(pieces[-1])
            if size > MAX_INFLATED_BYTES or inflater.eof:
                break
    return b"".join(pieces)


def lzw_decode(data: bytes, early: int = 1) -> bytes:
    clear, stop = 256, 257
    first_codes = [bytes([byte]) for byte in range(256)] + [b"", b""]
    table, out, previous = list(first_codes), bytearray(), b""
    bits = count = 0
    for byte in data:
        bits, count = bits << 8 | byte, count + 8
        width = min(12, (len(table) + early).bit_length())
        if count < width:
            continue
        count -= width
        code, bits = divmod(bits, 1 << count)
        if code == stop or code > len(table) or len(out) > MAX_INFLATED_BYTES:
            break
        if code == clear:
            table, previous = list(first_codes), b""
            continue
        # The one code that is not in the table yet is the one that is about to be added.
        entry = table[code] if code < len(table) else previous + previous[:1]
        if previous and len(table) < 4096:
            table.append(previous + entry[:1])
        out += entry
        previous = entry
    return bytes(out)


def run_length_decode(data: bytes) -> bytes:
    out, at = bytearray(), 0
    while at < len(data) and data[at] != 128 and len(out) <= MAX_INFLATED_BYTES:
        length = data[at]
        if length < 128:  # so many bytes, and one more, as they are
            out += data[at + 1 : at + 2 + length]
            at += 2 + length
        else:  # one byte, repeated
            out += data[at + 1 : at + 2] * (257 - length)
            at += 2
    return bytes(out)


def _predicted(method: int, left: int, up: int, corner: int) -> int:
    """A byte as one of PNG's four methods predicts it from its neighbours."""
    if method == 1:
        return left
    if method == 2:
        return up
    if method == 4:  # Paeth's
        return min(left, up, corner, key=lambda near: abs(left + up - corner - near))
    return (left + up) // 2


def undo_predictor(data: bytes, predictor: int, pixel: int, width: int) -> bytes:
    """Undo a PNG predictor (10 and up) or TIFF's (2); `pixel` and `width` are in bytes."""
    out, above = bytearray(), bytearray(min(width, len(data)))
    tag = 1 if predictor >= 10 else 0  # PNG starts each row with its method
    for start in range(0, len(data), tag + width):
        method = data[start] if tag else 1
        row = bytearray(data[start + tag : start + tag + width])
        if method:
            for at in range(len(row)):
                left, corner = (row[at - pixel], above[at - pixel]) if at >= pixel else (0, 0)
                row[at] = (row[at] + _predicted(method, left, above[at], corner)) & 255
        out += row
        above = row
    return bytes(out)


def apply_filter(name: str, data: bytes, options: Json, allowance: Allowance) -> bytes:
    if name in ("FlateDecode", "Fl"):
        data = inflate(data)
    elif name in ("LZWDecode", "LZW"):
        allowance.step(len(data))
        data = lzw_decode(data, int(options.get("EarlyChange", 1)))
    elif name in ("ASCII85Decode", "A85"):
        from base64 import a85decode

        allowance.step(len(data) // 4)
        data = a85decode(data.replace(b"<~", b"").partition(b"~")[0], ignorechars=b" \t\n\r\f\0")
    elif name in ("ASCIIHexDecode", "AHx"):
        data = pdf_hex(data.partition(b">")[0])
    elif name in ("RunLengthDecode", "RL"):
        allowance.step(len(data) // 4)
        data = run_length_decode(data)
    elif name != "Crypt":
        return b""  # an image's
    allowance.spend(len(data))
    if options.get("Predictor", 1) > 1:
        allowance.step(len(data))
        bits = int(options.get("Colors", 1) * options.get("BitsPerComponent", 8))
        width = max(1, (int(options.get("Columns", 1)) * bits + 7) // 8)
        data = undo_predictor(data, options["Predictor"], max(1, bits // 8), width)
    return data


# ---- PDF: encryption -----------------------------------------------------------------------------
# Only to open files that any viewer opens without asking: those with an empty user password.

PASSWORD_PADDING = bytes.fromhex("28bf4e5e4e758a4164004e56fffa01082e2e00b6d0683e802f0ca9fe6453697a")


def rc4(key: bytes, data: bytes) -> bytes:
    box, j = list(range(256)), 0
    for i in range(256):
        j = (j + box[i] + key[i % len(key)]) & 255
        box[i], box[j] = box[j], box[i]
    out, i, j = bytearray(data), 0, 0
    for at in range(len(out)):
        i = (i + 1) & 255
        j = (j + box[i]) & 255
        box[i], box[j] = box[j], box[i]
        out[at] ^= box[(box[i] + box[j]) & 255]
    return bytes(out)


class AesTables(Record):
    """AES in one direction. A round is the XOR of a 128-bit entry for each byte of the block."""

    box: list[int]
    rounds: list[list[int]]  # by position, then byte
    last: list[list[int]]  # the same for the last round, which does not mix


def _doubled(byte: int) -> int:
    """Twice a byte, in the field of AES."""
    return byte << 1 ^ 0x11B if byte & 0x80 else byte << 1


def _field_tables() -> tuple[list[int], dict[int, int]]:
    """The powers of 3, which generates the field, and their logarithms."""
    powers = [1]
    for _ in range(254):
        powers.append(powers[-1] ^ _doubled(powers[-1]))
    return powers, {power: exponent for exponent, power in enumerate(powers)}


def _substitution_box() -> list[int]:
    """Each byte's inverse, mixed with four of its rotations (FIPS 197, 5.1.1)."""
    powers, logs = _field_tables()
    box = [0x63]
    for byte in range(1, 256):
        twice = powers[-logs[byte] % 255] * 0x101  # side by side, so that a shift rotates
        box.append((twice ^ twice >> 4 ^ twice >> 5 ^ twice >> 6 ^ twice >> 7 ^ 0x63) & 255)
    return box


@lru_cache(maxsize=None)
def aes_tables(decrypt: bool) -> AesTables:
    (powers, logs), box = _field_tables(), _substitution_box()
    mix, direction = (2, 1, 1, 3), -1  # the factors of a column, and the way that rows shift
    if decrypt:
        box, mix, direction = list(map(box.index, range(256))), (14, 9, 13, 11), 1

    def times(byte: int, factor: int) -> int:
        return powers[(logs[byte] + logs[factor]) % 255] if byte else 0

    products = [bytes(times(byte, factor) for factor in mix) for byte in box]
    rounds, last = [], []
    for position in range(16):
        column, row = divmod(position, 4)
        shift = 32 * (3 - (column + direction * row) % 4)
        rotated = [product[4 - row :] + product[: 4 - row] for product in products]
        rounds.append([int.from_bytes(word, "big") << shift for word in rotated])
        last.append([byte << shift + 8 * (3 - row) for byte in box])
    return AesTables(box, rounds, last)


def _aes_round(tables: list[list[int]], block: bytes, key: int) -> int:
    for table, byte in zip(tables, block):
        key ^= table[byte]
    return key


def _expanded_key(key: bytes) -> bytes:
    """The round keys, one after another (FIPS 197, 5.2)."""
    box = aes_tables(False).box
    expanded, constant = key, 1
    while len(expanded) < 16 * (len(key) // 4 + 7):
        word = expanded[-4:]
        if len(expanded) % len(key) == 0:
            word = bytes((box[word[1]] ^ constant, box[word[2]], box[word[3]], box[word[0]]))
            constant = _doubled(constant)
        elif len(key) == 32 and len(expanded) % 16 == 0:
            word = bytes(box[byte] for byte in word)
        expanded += bytes(a ^ b for a, b in zip(word, expanded[-len(key) :]))
    return expanded


def aes_round_keys(key: bytes, decrypt: bool) -> list[int]:
    expanded = _expanded_key(key)
    blocks = [expanded[at : at + 16] for at in range(0, len(expanded), 16)]
    keys = [int.from_bytes(block, "big") for block in blocks]
    if decrypt:  # unmix the inner keys: a round backwards, after the other steps forwards
        for at in range(1, len(keys) - 1):
            moved = _aes_round(aes_tables(False).last, blocks[at], 0).to_bytes(16, "big")
            keys[at] = _aes_round(aes_tables(True).rounds, moved, 0)
        keys.reverse()
    return keys


def aes_cbc(key: bytes, vector: bytes, data: bytes, decrypt: bool) -> bytes:
    _, rounds, last = aes_tables(decrypt)
    first_key, *inner_keys, last_key = aes_round_keys(key, decrypt)
    out, previous = [], int.from_bytes(vector, "big")
    for at in range(0, len(data) - 15, 16):
        block = int.from_bytes(data[at : at + 16], "big")
        state = block ^ first_key ^ (0 if decrypt else previous)
        for round_key in inner_keys:
            state = _aes_round(rounds, state.to_bytes(16, "big"), round_key)
        state = _aes_round(last, state.to_bytes(16, "big"), last_key)
        out.append((state ^ previous if decrypt else state).to_bytes(16, "big"))
        previous = block if decrypt else state
    return b"".join(out)


def _salted_hash(salt: bytes, revision: int) -> bytes:
    """The hash of the empty password for AES-256 (ISO 32000-2, algorithm 2.B)."""
    import hashlib

    digest, rounds = hashlib.sha256(salt).digest(), 0
    while revision >= 6:
        scrambled = aes_cbc(digest[:16], digest[16:32], digest * 64, decrypt=False)
        digest = hashlib.new(
            ("sha256", "sha384", "sha512")[sum(scrambled[:16]) % 3], scrambled
        ).digest()
        rounds += 1
        if rounds >= 64 and scrambled[-1] <= rounds - 32:
            break
    return digest[:32]


def _md5(data: bytes) -> bytes:
    import hashlib

    return hashlib.md5(data).digest()


class PdfCipher:
    """The standard security handler."""

    def __init__(self, entries: Json, methods: dict[str, str], file_id: bytes) -> None:
        self.methods = methods  # for StmF and StrF: V2 (RC4), AESV2, AESV3 or None
        revision = entries.get("R", 0) if entries.get("Filter") == "Standard" else 0
        if revision >= 5:
            key = self._modern_key(entries, revision)
        else:
            key = self._legacy_key(entries, revision, file_id) if revision else b""
        if not key:
            raise WikimapError("needs a password")
        self.key = key

    @staticmethod
    def _modern_key(entries: Json, revision: int) -> bytes:
        user = entries["U"]
        if _salted_hash(user[32:40], revision) != user[:32]:
            return b""
        return aes_cbc(_salted_hash(user[40:48], revision), bytes(16), entries["UE"][:32], True)

    @staticmethod
    def _legacy_key(entries: Json, revision: int, file_id: bytes) -> bytes:
        """ISO 32000-2, algorithm 2; empty if algorithms 4 and 5 show that a password is needed."""
        size = 16 if entries.get("V") == 4 else max(5, entries.get("Length", 40) // 8)
        permissions = (entries["P"] % 2**32).to_bytes(4, "little")
        seed = PASSWORD_PADDING + entries["O"][:32] + permissions + file_id
        if revision >= 4 and entries.get("EncryptMetadata") is False:
            seed += b"\xff\xff\xff\xff"
        key = _md5(seed)
        if revision == 2:
            return key[:5] if rc4(key[:5], PASSWORD_PADDING) == entries["U"][:32] else b""
        for _ in range(50):
            key = _md5(key[:size])
        check = _md5(PASSWORD_PADDING + file_id)
        for turn in range(20):
            check = rc4(bytes(byte ^ turn for byte in key[:size]), check)
        return key[:size] if check == entries["U"][:16] else b""

    def decrypt(self, data: bytes, use: str, number: int, generation: int) -> bytes:
        method, key = self.methods[use], self.key
        if method in ("V2", "AESV2"):  # each object has a key of its own
            seed = key + (number % 2**24).to_bytes(3, "little")
            seed += (generation % 2**16).to_bytes(2, "little")
            if method == "AESV2":
                seed += b"sAlT"
            key = _md5(seed)[: len(key) + 5]
        if method == "V2":
            return rc4(key, data)
        if method not in ("AESV2", "AESV3"):
            return data
        plain = aes_cbc(key, data[:16], data[16:], decrypt=True)
        is_padded = plain and 0 < plain[-1] <= 16
        return plain[: -plain[-1]] if is_padded else plain

    def decrypt_strings(self, value: Any, number: int, generation: int) -> Any:
        if isinstance(value, bytes):
            return self.decrypt(value, "StrF", number, generation)
        if isinstance(value, list):
            return [self.decrypt_strings(item, number, generation) for item in value]
        if isinstance(value, dict):
            return {
                key: self.decrypt_strings(item, number, generation) for key, item in value.items()
            }
        return value


# ---- PDF: file structure -------------------------------------------------------------------------

PDF_OBJECT_HEADER = r"(?<!\d)(\d{1,10})[\s\0]{1,4}(\d{1,5})[\s\0]{0,4}obj"  # `12 0 obj`
# In a table: `3 2` (two entries follow, from object 3), or an entry `0000000017 00000 n`.
PDF_TABLE_LINE = r"(?<!\d)(\d{1,10}) +(\d{1,10})(?: +([nf]))?"


class PdfPlace(Record):
    offset: int  # in the file; or
    container: int = 0  # the object stream that holds it


class PdfFile:
    """The objects of a PDF: found by its cross-references or, if `scan`, by looking for them."""

    def __init__(self, data: bytes, allowance: Allowance, scan: bool) -> None:
        self.data, self.allowance = data, allowance
        self.trailer: Json = {}
        self.misplaced = False  # whether the cross-references have been caught lying
        self._places: dict[int, PdfPlace | None] = {}
        self._objects: dict[int, Any] = {}
        self._containers: dict[int, dict[int, tuple[bytes, int]]] = {}
        self._cipher: PdfCipher | None = None
        self._depth = 0
        containers = self._scan() if scan else self._read_cross_references()
        if self.trailer.get("Encrypt"):
            self._unlock(self.dictionary(self.trailer["Encrypt"]))
        for offset, container in containers:
            with suppress(*PDF_DAMAGE):
                for number in self._contained(container):
                    rival = self._places.get(number)
                    if not rival or rival.offset < offset:
                        self._places[number] = PdfPlace(offset, container)

    def _read_cross_references(self) -> list[tuple[int, int]]:
        pending = [PdfParser(self.data, self.data.rindex(b"startxref") + 9, self.allowance).value()]
        seen = set()
        while pending:
            offset = pending.pop(0)
            if offset not in seen:
                seen.add(offset)
                is_table = self.data[offset : offset + 32].lstrip().startswith(b"xref")
                trailer = self._read_table(offset) if is_table else self._read_table_stream(offset)
                self.trailer = {**trailer, **self.trailer}
                pending += [trailer[key] for key in ("XRefStm", "Prev") if trailer.get(key)]
        return []

    def _read_table(self, offset: int) -> Json:
        end, number = self.data.index(b"trailer", offset), 0
        for entry in byte_pattern(PDF_TABLE_LINE).finditer(self.data, offset, end):
            self.allowance.step()
            if entry[3] == b"n":
                self._places.setdefault(number, PdfPlace(int(entry[1]), 0))
            number = number + 1 if entry[3] else int(entry[1])
        return dict(PdfParser(self.data, end + 7, self.allowance).value())

    def _read_table_stream(self, offset: int) -> Json:
        stream = self._object_at(offset, None)
        data, (kind, place, rest) = self.stream(stream), stream.entries["W"]
        bounds = stream.entries.get("Index") or [0, stream.entries["Size"]]
        numbers = chain.from_iterable(range(a, a + n) for a, n in zip(bounds[::2], bounds[1::2]))
        for at, number in zip(range(0, len(data), kind + place + rest), numbers):
            self.allowance.step()
            entry = int.from_bytes(data[at : at + kind], "big") if kind else 1
            value = int.from_bytes(data[at + kind : at + kind + place], "big")
            self._places.setdefault(
                number, {1: PdfPlace(value, 0), 2: PdfPlace(0, value)}.get(entry)
            )
        return dict(stream.entries)

    def _scan(self) -> list[tuple[int, int]]:
        """Find every object and trailer; later ones win. Returns where object streams are."""
        containers, last = [], None
        marks = rf"{PDF_OBJECT_HEADER}|trailer|/Type\s*/(ObjStm|XRef|Catalog)"
        for mark in byte_pattern(marks).finditer(self.data):
            with suppress(*PDF_DAMAGE):
                if mark[1]:
                    last = mark.start(), int(mark[1])
                    self._places[last[1]] = PdfPlace(last[0], 0)
                elif not mark[3]:
                    self.trailer.update(PdfParser(self.data, mark.end(), self.allowance).value())
                elif last and mark[3] == b"ObjStm":
                    containers.append(last)
                elif last and mark[3] == b"XRef":
                    self.trailer.update(self._object_at(last[0], None).entries)
                elif last:
                    self.trailer["Root"] = PdfReference(last[1])
        return containers

    def _unlock(self, entries: Json) -> None:
        entries = {key: self.resolve(value) for key, value in entries.items()}
        methods = {"StmF": "V2", "StrF": "V2"}
        if entries.get("V", 0) >= 4:  # streams and strings each name a filter
            filters = self.dictionary(entries.get("CF"))
            for use in methods:
                methods[use] = self.dictionary(filters.get(entries.get(use, ""))).get("CFM", "None")
        file_id = next(iter(self.array(self.trailer.get("ID"))), b"")
        self._cipher = PdfCipher(entries, methods, file_id)
        self._objects.clear()  # they were read without the key
        self._containers.clear()

    def _object_at(self, offset: int, number: int | None) -> Any:
        header = byte_pattern(r"[\s\0]*" + PDF_OBJECT_HEADER).match(self.data, offset)
        if not header or number not in (None, int(header[1])):
            self.misplaced = True
            return None
        parser = PdfParser(self.data, header.end(), self.allowance)
        value, number, generation = parser.value(), int(header[1]), int(header[2])
        stream = byte_pattern(r"\s*stream *(?:\r\n|\r|\n)?").match(self.data, parser.at)
        if stream and isinstance(value, dict):
            return PdfStream(value, stream.end(), number, generation)
        return self._cipher.decrypt_strings(value, number, generation) if self._cipher else value

    def _contained(self, container: int) -> dict[int, tuple[bytes, int]]:
        """Where each object of an object stream is."""
        if container not in self._containers:
            self._containers[container] = {}
            stream = self.resolve(PdfReference(container))
            data, first = self.stream(stream), self.entry(stream, "First", 0)
            self.allowance.step(min(first, len(data)) // 2)
            numbers = list(map(int, data[:first].split()[: 2 * self.entry(stream, "N", 0)]))
            self._containers[container] = {
                n: (data, first + at) for n, at in zip(numbers[::2], numbers[1::2])
            }
        return self._containers[container]

    def _load(self, number: int) -> Any:
        place = self._places.get(number)
        if not place or not place.container:
            return place and self._object_at(place.offset, number)
        data, offset = self._contained(place.container)[number]
        return PdfParser(data, offset, self.allowance).value()

    def resolve(self, value: Any) -> Any:
        """The object that a value refers to; None if it is missing, broken or its own cause."""
        if not isinstance(value, PdfReference):
            return value
        if value.number not in self._objects and self._depth < MAX_NESTING:
            self._objects[value.number] = None
            self._depth += 1
            with suppress(*PDF_DAMAGE):
                self._objects[value.number] = self.resolve(self._load(value.number))
            self._depth -= 1
        return self._objects.get(value.number)

    def dictionary(self, value: Any) -> Json:
        value = self.resolve(value)
        value = value.entries if isinstance(value, PdfStream) else value
        return value if isinstance(value, dict) else {}

    def entry(self, owner: Any, key: str, default: Any = None) -> Any:
        value = self.resolve(self.dictionary(owner).get(key))
        return default if value is None else value

    def array(self, value: Any) -> list[Any]:
        """The resolved items of an array; a lone object counts as an array of one."""
        value = self.resolve(value)
        if value is None:
            return []
        items = value if isinstance(value, list) else [value]
        self.allowance.step(len(items))
        return [self.resolve(item) for item in items]

    def _stored_bytes(self, stream: PdfStream) -> bytes:
        """Writers get the length wrong, so it counts only if the end mark is there."""
        length = self.entry(stream, "Length")
        if isinstance(length, int) and length >= 0:
            end = stream.start + length
            if b"endstream" in self.data[end : end + 20]:
                return self.data[stream.start : end]
        end = self.data.find(b"endstream", stream.start)
        return self.data[stream.start : end] if end >= 0 else self.data[stream.start :]

    def stream(self, value: Any) -> bytes:
        stream = self.resolve(value)
        if not isinstance(stream, PdfStream):
            return b""
        data = self._stored_bytes(stream)
        self.allowance.spend(len(data))
        if self._cipher and stream.entries.get("Type") != "XRef":
            self.allowance.step(len(data))
            data = self._cipher.decrypt(data, "StmF", stream.number, stream.generation)
        parameters = chain(self.array(stream.entries.get("DecodeParms")), repeat(None))
        for name, given in zip(self.array(stream.entries.get("Filter")), parameters):
            options = {key: self.entry(given, key) for key in self.dictionary(given)}
            data = apply_filter(name, data, options, self.allowance)
        return data

    def pages(self) -> list[Json]:
        """Each page, with the resources that it inherits."""
        pages, seen = [], set()
        pending = [(self.entry(self.trailer.get("Root"), "Pages"), None)]
        while pending:
            value, resources = pending.pop()
            node = self.dictionary(value)
            if node and id(node) not in seen:
                seen.add(id(node))
                resources = node.get("Resources") or resources
                if "Kids" in node:
                    pending += [(kid, resources) for kid in reversed(self.array(node["Kids"]))]
                else:
                    pages.append({**node, "Resources": resources, "id": id(node)})
        return pages

    def stray_pages(self) -> list[Json]:
        """The pages of a file whose page tree is lost."""
        nodes = (self.dictionary(PdfReference(number)) for number in sorted(self._places))
        return [
            {"Resources": self.entry(n.get("Parent"), "Resources"), **n}
            for n in nodes
            if n.get("Type") == "Page"
        ]


# ---- PDF: from character codes to Unicode --------------------------------------------------------

UNMAPPED = "\ufffd"
ASCII_GLYPHS = (
    "space exclam quotedbl numbersign dollar percent ampersand quotesingle parenleft parenright "
    "asterisk plus comma hyphen period slash zero one two three four five six seven eight nine "
    "colon semicolon less equal greater question at"
)
OTHER_GLYPHS = (
    "bracketleft[ backslash\\ bracketright] asciicircum^ underscore_ grave` braceleft{ bar| "
    "braceright} asciitilde~ quoteleft‘ quoteright’ quotedblleft“ quotedblright” quotesinglbase‚ "
    "quotedblbase„ guillemotleft« guillemotright» guilsinglleft‹ guilsinglright› endash– emdash— "
    "bullet• ellipsis… dagger† daggerdbl‡ section§ paragraph¶ periodcentered· degree° minus− "
    "plusminus± multiply× divide÷ fraction⁄ copyright© registered® trademark™ cent¢ sterling£ "
    "yen¥ Euro€ currency¤ exclamdown¡ questiondown¿ ordfeminineª ordmasculineº perthousand‰ "
    "onehalf½ onequarter¼ threequarters¾ onesuperior¹ twosuperior² threesuperior³ germandblsß aeæ "
    "AEÆ oeœ OEŒ ethð EthÐ thornþ ThornÞ dotlessiı dotlessjȷ dcroatđ DcroatĐ florinƒ ffﬀ fiﬁ flﬂ "
    "ffiﬃ fflﬄ acute´ dieresis¨ circumflexˆ tilde˜ cedilla¸ caronˇ breve˘ ring˚ macron¯ ogonek˛ "
    "dotaccent˙ hungarumlaut˝ sfthyphen\xad nbspace\xa0 lessequal≤ greaterequal≥ notequal≠ "
    "approxequal≈ infinity∞ element∈ summation∑ integral∫ radical√ partialdiff∂ arrowright→ "
    "arrowleft← lambdaλ LambdaΛ sigma1ς asteriskmath∗"
)
GLYPH_ACCENTS = {
    "dieresis": "DIAERESIS",
    "ring": "RING ABOVE",
    "slash": "STROKE",
    "dotaccent": "DOT ABOVE",
    "hungarumlaut": "DOUBLE ACUTE",
    "commaaccent": "CEDILLA",
}
# The codes from 0xA1 of Adobe's standard encoding.
STANDARD_HIGH = (
    "¡¢£⁄¥ƒ§¤'“«‹›ﬁﬂ –†‡· ¶•‚„”»…‰ ¿ `´ˆ˜¯˘˙¨ ˚¸ ˝˛ˇ—                Æ ª    ŁØŒº     æ   ı  łøœß"
)
TEX_LIGATURES = {**dict(enumerate("ﬀﬁﬂﬃﬄ", 11)), **dict(enumerate("ﬀﬁﬂﬃﬄ", 27))}
# The predefined CMaps that Python has a codec for, by a part of their name.
CMAP_CODECS = (
    ("UCS2", "utf-16-be"),
    ("UTF16", "utf-16-be"),
    ("UTF32", "utf-32-be"),
    ("UTF8", "utf-8"),
    ("RKSJ", "cp932"),
    ("KSC", "cp949"),
    ("GB", "gb18030"),
    ("HKscs", "big5hkscs"),
    ("B5", "cp950"),
    ("EUC", "euc_jp"),
)


class CidCollection(Record):
    """Where one of Adobe's character collections follows ASCII and a national standard."""

    half_width: int  # the CID of its half-width space
    codec: str
    stretches: Sequence[tuple[int, int, int]]  # the first CID, its bytes, and how many follow


JIS_STRETCHES = (633, 0xA1A1, 108), (780, 0xA3B0, 62), (842, 0xA4A1, 169), (1125, 0xB0A1, 6353)
GB_STRETCHES = (96, 0xA1A1, 94), (262, 0xA3A1, 263), (940, 0xB0A1, 6763)
COLLECTIONS = {
    b"Japan1": CidCollection(231, "euc_jp", JIS_STRETCHES),
    b"Korea1": CidCollection(8094, "euc_kr", ((101, 0xA1A1, 163), (1086, 0xB0A1, 2350))),
    b"GB1": CidCollection(813, "gb2312", GB_STRETCHES),
    b"CNS1": CidCollection(13648, "", ()),
}


@lru_cache(maxsize=None)
def _glyph_table() -> dict[str, str]:
    table = {name: chr(code) for code, name in enumerate(ASCII_GLYPHS.split(), 32)}
    table.update((entry[:-1], entry[-1]) for entry in OTHER_GLYPHS.split(" "))
    for at, letter in enumerate("абвгдеёжзийклмнопрстуфхцчшщъыьэюя"):
        table.update({f"afii{10017 + at}": letter.upper(), f"afii{10065 + at}": letter})
    table.update((f"afii{57664 + at}", chr(0x05D0 + at)) for at in range(27))
    table.update((f"afii{57409 + at}", chr(0x0621 + at)) for at in range(50))
    return table


def glyph_text(name: str) -> str:
    """The text of a glyph name, by the rules of the Adobe Glyph List."""
    name = name.partition(".")[0]
    if "_" in name:
        return "".join(map(glyph_text, name.split("_")))
    if name in _glyph_table() or (len(name) == 1 and name.isalpha()):
        return _glyph_table().get(name, name)
    with suppress(ValueError, KeyError):
        if pattern(r"uni(?:[0-9A-Fa-f]{4})+").fullmatch(name):
            return bytes.fromhex(name[3:]).decode("utf-16-be")
        if pattern(r"u[0-9A-F]{4,6}").fullmatch(name):
            return well_formed(chr(int(name[1:], 16)))
        case = "CAPITAL" if name[:1].isupper() else "SMALL"
        with suppress(KeyError):
            return unicodedata.lookup(f"GREEK {case} LETTER {name}")
        return unicodedata.lookup(
            f"LATIN {case} LETTER {name[:1]} WITH {GLYPH_ACCENTS.get(name[1:], name[1:])}"
        )
    return UNMAPPED


def base_encoding(name: str) -> dict[int, str]:
    codec = {"WinAnsiEncoding": "cp1252", "MacRomanEncoding": "mac_roman"}.get(name)
    if codec:
        return dict(
            enumerate(bytes(range(32, 256)).decode(codec, "replace").replace("\xad", "-"), 32)
        )
    table = {code: chr(code) for code in range(32, 127)}
    if name == "Symbol":
        return {**table, **dict(enumerate(SYMBOL_LETTERS, 0x41)), 0xB7: "•"}
    return {**table, 0x27: "’", 0x60: "‘", **dict(enumerate(STANDARD_HIGH, 0xA1))}


@lru_cache(maxsize=None)
def collection_text(ordering: bytes) -> dict[int, str]:
    """The text of the everyday CIDs of an Adobe character collection."""
    if ordering not in COLLECTIONS:
        return {}
    half_width, codec, stretches = COLLECTIONS[ordering]
    table = {cid: chr(cid + 31) for cid in range(1, 95)}
    first_half_width = 1 if ordering == b"GB1" else 0  # GB1 keeps its space elsewhere
    table.update((half_width + at, chr(32 + at)) for at in range(first_half_width, 95))
    for cid, first, count in stretches:
        codes = (code for code in range(first, 0xFF00) if 0xA0 < code & 255 < 255)
        characters = (code.to_bytes(2, "big").decode(codec, "ignore") for code in codes)
        table.update(enumerate(islice(filter(None, characters), count), cid))
    return table


class CMap:
    """A CMap stream: how strings divide into codes, and each code's text or CID."""

    def __init__(self, data: bytes, allowance: Allowance) -> None:
        self.text: dict[int, str] = {}
        self.cids: dict[int, int] = {}
        self.spaces: list[tuple[bytes, bytes]] = []  # the lowest and highest code of each length
        self.parent = ""
        self._allowance = allowance
        parser = PdfParser(data, 0, allowance)
        operands: list[Any] = []
        while parser.at < len(data):
            value = parser.value()
            if isinstance(value, PdfKeyword):
                with suppress(*PDF_DAMAGE):
                    self._apply(value.word, operands)
                operands = []
            else:
                operands.append(value)

    def _apply(self, operator: bytes, operands: list[Any]) -> None:
        if operator == b"usecmap":
            self.parent = str(operands[-1])
        elif operator == b"endcodespacerange":
            self.spaces += [
                (low, high) for low, high in zip(operands[::2], operands[1::2]) if low + high
            ]
        elif operator in (b"endbfchar", b"endcidchar"):
            for code, meaning in zip(operands[::2], operands[1::2]):
                self._add(code, code, meaning)
        elif operator in (b"endbfrange", b"endcidrange"):
            for low, high, meaning in zip(operands[::3], operands[1::3], operands[2::3]):
                self._add(low, high, meaning)

    def _add(self, low: bytes, high: bytes, meaning: Any) -> None:
        lowest, highest = int.from_bytes(low[:4], "big"), int.from_bytes(high[:4], "big")
        codes = range(lowest, min(highest + 1, lowest + (1 << 16)))
        self._allowance.step(len(codes) // 4)
        if isinstance(meaning, int):
            self.cids.update(zip(codes, range(meaning, meaning + len(codes))))
        elif isinstance(meaning, list):
            self.text.update(zip(codes, map(self._text_of, meaning)))
        elif len(codes) == 1 or not meaning:
            self.text.update(dict.fromkeys(codes, self._text_of(meaning)))
        else:
            first = self._text_of(meaning)
            self.text.update(
                (code, first[:-1] + chr(ord(first[-1]) + at)) for at, code in enumerate(codes)
            )

    @staticmethod
    def _text_of(meaning: Any) -> str:
        if isinstance(meaning, str):
            return glyph_text(meaning)
        codec = "utf-16-be" if len(meaning) > 1 else "latin-1"
        return str(meaning[:MAX_WORD_CHARS].decode(codec, "replace"))


def truetype_cmaps(font: bytes, allowance: Allowance) -> dict[tuple[int, int], dict[int, int]]:
    """The glyph of each code in a TrueType font's cmap tables, by platform and encoding."""
    import struct

    tables = {}
    with suppress(struct.error, *PDF_DAMAGE):
        directory = font[12 : 12 + 16 * struct.unpack_from(">H", font, 4)[0]]
        offsets = {tag: offset for tag, _, offset, _ in struct.iter_unpack(">4sIII", directory)}
        start = offsets[b"cmap"]
        for at in range(min(16, struct.unpack_from(">H", font, start + 2)[0])):
            platform, encoding, offset = struct.unpack_from(">HHI", font, start + 4 + 8 * at)
            tables[platform, encoding] = dict(_truetype_glyphs(font, start + offset, allowance))
    return tables


def _truetype_segments(font: bytes, start: int, allowance: Allowance) -> Iterator[tuple[int, int]]:
    """Layout 4: four arrays that give the last code, first code, delta and offset of each run."""
    from struct import unpack_from

    def number(at: int) -> int:
        return int(unpack_from(">H", font, at)[0])

    size = number(start + 6)  # of each array; two spare bytes follow the first
    for at in range(start + 14, start + 14 + size, 2):
        offset_at = at + 3 * size + 2
        high, low, delta = number(at), number(at + size + 2), number(at + 2 * size + 2)
        offset = number(offset_at)
        allowance.step(max(1, high - low))
        for code in range(low, min(high + 1, 0xFFFF)):
            glyph = number(offset_at + offset + 2 * (code - low)) if offset else code
            yield code, (glyph + delta) & 0xFFFF if glyph else 0


def _truetype_glyphs(font: bytes, start: int, allowance: Allowance) -> Iterator[tuple[int, int]]:
    """Each code of one cmap table, with its glyph."""
    from struct import unpack_from

    layout, _, _, first, count = unpack_from(">5H", font, start)
    if layout == 0:  # a byte for each of 256 codes
        yield from enumerate(font[start + 6 : start + 262])
    elif layout == 4:
        yield from _truetype_segments(font, start, allowance)
    elif layout == 6:  # one run of codes
        yield from enumerate(unpack_from(f">{count}H", font, start + 10), first)
    elif layout == 12:  # runs of 32-bit codes
        for group in range(unpack_from(">I", font, start + 12)[0]):
            low, high, glyph = unpack_from(">3I", font, start + 16 + 12 * group)
            allowance.step(max(1, high - low))
            yield from zip(range(low, high + 1), range(glyph, 1 << 16))


def truetype_text(tables: dict[tuple[int, int], dict[int, int]]) -> dict[int, str]:
    """The text of each glyph that the font's Unicode tables name; the lowest code wins."""
    found: dict[int, str] = {}
    for (platform, encoding), glyphs in tables.items():
        if platform == 0 or (platform, encoding) in ((3, 1), (3, 10)):
            codes = sorted(glyphs, key=lambda code: (0x2E80 <= code < 0x2FE0, code), reverse=True)
            found.update(
                (glyphs[code], chr(code))
                for code in codes
                if glyphs[code] and 32 <= code < 0x110000
            )
    return found


# The text of the standard strings of a CFF font, by their number.
CFF_STANDARD = (
    " "
    + "".join(map(chr, range(32, 127))).replace("'", "’").replace("`", "‘")
    + STANDARD_HIGH.replace(" ", "")
    + "¹¬µ™Ð½±Þ¼÷¦°þ¾²®−ð×³©ÁÂÄÀÅÃÇÉÊËÈÍÎÏÌÑÓÔÖÒÕŠÚÛÜÙÝŸŽáâäàåãçéêëèíîïìñóôöòõšúûüùýÿž"
)
CFF_LIGATURES, CFF_STANDARD_COUNT = {266: "ﬀ", 267: "ﬃ", 268: "ﬄ"}, 391
CFF_DICT_TOKEN = (  # an integer of 2 or 4 bytes, a real number up to its end mark, 2 bytes, or 1
    r"\x1c..|\x1d....|\x1e.*?[\x0f\x1f/?O_o\x7f\x8f\x9f\xaf\xbf\xcf\xdf\xef\xff]|[\x0c\xf7-\xfe].|."
)


def _cff_index(font: bytes, at: int) -> tuple[list[bytes], int]:
    """The beginning of each item of an INDEX, and where it ends."""
    count, size = int.from_bytes(font[at : at + 2], "big"), font[at + 2]
    if not count:
        return [], at + 2
    base = at + 2 + (count + 1) * size  # offsets count from the byte before the data
    places = range(at + 3, base + 1, size)
    offsets = [base + int.from_bytes(font[place : place + size], "big") for place in places]
    items = [font[start : min(end, start + 1000)] for start, end in zip(offsets, offsets[1:])]
    return items, offsets[-1]


def _cff_offsets(top: bytes) -> dict[int, int]:
    """The last operand of each operator of the top DICT, as far as it is a positive integer."""
    found, value = {}, 0
    for token in byte_pattern(CFF_DICT_TOKEN).findall(top):
        if token[0] <= 21:
            found[token[0]] = value
        elif token[0] in (28, 29):
            value = int.from_bytes(token[1:], "big")
        else:
            value = (token[0] - 247) * 256 + token[1] + 108 if token[1:] else token[0] - 139
    return found


def cff_encoding(font: bytes) -> dict[int, str]:
    """The text of each code by a CFF font's own encoding. LookupError if it has none."""
    tops, at = _cff_index(font, _cff_index(font, font[2])[1])
    strings, offsets = _cff_index(font, at)[0], _cff_offsets(tops[0])
    charset, encoding = offsets.get(15, 0), offsets[16]
    if encoding < 2:
        raise LookupError("a predefined encoding")
    listed = font[encoding + 2 :][: font[encoding + 1] * (1 + font[encoding] % 2)]
    ranges = (range(first, first + more + 1) for first, more in zip(listed[::2], listed[1::2]))
    codes = list(chain.from_iterable(ranges) if font[encoding] % 2 else listed)[:256]
    names, at = ([] if charset > 2 else list(range(1, 257))), charset + 1
    while len(names) < len(codes):
        first, end = int.from_bytes(font[at : at + 2], "big"), at + 2 + font[charset]
        names += range(first, first + 1 + int.from_bytes(font[at + 2 : end][:2], "big"))
        at = end
    known = {**dict(enumerate(CFF_STANDARD)), **CFF_LIGATURES}
    known.update(
        enumerate((glyph_text(s.decode("latin-1")) for s in strings[:512]), CFF_STANDARD_COUNT)
    )
    return {code: known.get(name, UNMAPPED) for code, name in zip(codes, names)}


# ---- PDF: fonts ----------------------------------------------------------------------------------

RIGHT_TO_LEFT = "\u0590-\u065f\u066e-\u06ef\u06fa-\u08ff\ufb1d-\ufdff\ufe70-\ufefc"
# The widths of the printable ASCII characters, for the standard fonts that need not give them.
HELVETICA_WIDTHS = (
    "278 278 355 556 556 889 667 191 333 333 389 584 278 333 278 278 556 556 556 556 556 556 556 "
    "556 556 556 278 278 584 584 584 556 1015 667 667 722 722 667 611 778 722 278 500 667 556 833 "
    "722 778 667 778 722 667 611 722 667 944 667 667 611 278 278 278 469 556 333 556 556 500 556 "
    "556 278 556 556 222 222 500 222 833 556 556 556 556 333 500 278 556 500 722 500 500 500"
)
HELVETICA_BOLD_LOWER = (
    "556 611 556 611 556 333 611 611 278 278 556 278 889 611 611 611 611 389 556 333 611 556 778 "
    "556 556 500"
)
TIMES_WIDTHS = (
    "250 333 408 500 500 833 778 180 333 333 500 564 250 333 250 278 500 500 500 500 500 500 500 "
    "500 500 500 278 278 564 564 564 444 921 722 667 667 722 611 556 722 722 333 389 722 611 889 "
    "722 722 556 722 667 556 611 722 722 944 722 722 611 333 278 333 469 500 333 444 500 444 500 "
    "444 333 500 500 278 278 500 278 778 500 500 500 500 333 389 278 500 500 722 500 500 444"
)
TIMES_BOLD_LOWER = (
    "500 556 444 556 444 333 500 556 278 333 556 278 833 556 500 556 556 444 389 333 556 500 722 "
    "500 500 444"
)


class Glyph(Record):
    text: str
    width: float  # as a share of the font size
    is_space: bool  # the one-byte code 32, which word spacing widens


def visual_order(text: str) -> str:
    """A glyph's text as it stands on the page; whole lines are put back in reading order later."""
    return text[::-1] if len(text) > 1 and pattern(f"[{RIGHT_TO_LEFT}]").match(text) else text


class PdfFont:
    """Turns the strings shown in a font into glyphs. Subclasses know the two kinds of font."""

    is_vertical = False
    scale = 1.0  # of the font size; Type 3 fonts choose their own

    def __init__(self, pdf: PdfFile, entries: Json) -> None:
        self.pdf, self.entries = pdf, entries
        self.to_unicode = CMap(pdf.stream(entries.get("ToUnicode")), pdf.allowance)
        self._glyphs: dict[Any, Glyph] = {}

    def glyphs(self, string: bytes) -> list[Glyph]:
        known = self._glyphs
        return [known.get(code) or self._learn(code) for code in self.codes(string)]

    def _learn(self, code: Any) -> Glyph:
        number = code if isinstance(code, int) else int.from_bytes(code, "big")
        text = self.to_unicode.text.get(number)
        if text is None or pattern("[\0-\x08\x0e-\x1f\ue000-\uf8ff\ufffd-\uffff]").search(text):
            text = self.own_text(code)
        text = pattern("[\0-\x1f\x7f-\x9f\ud800-\uf8ff\ufffe\uffff]").sub(
            UNMAPPED, pattern(r"\s").sub(" ", text)
        )
        self._glyphs[code] = Glyph(visual_order(text), self.width(code, text), code in (32, b" "))
        return self._glyphs[code]

    def codes(self, string: bytes) -> Iterable[Any]:
        raise NotImplementedError

    def own_text(self, code: Any) -> str:
        """A code's text by the font's encoding, for want of a ToUnicode entry."""
        raise NotImplementedError

    def width(self, code: Any, text: str) -> float:
        raise NotImplementedError


class SimpleFont(PdfFont):
    """A font of one-byte codes."""

    def __init__(self, pdf: PdfFile, entries: Json) -> None:
        super().__init__(pdf, entries)
        self.name = str(pdf.entry(entries, "BaseFont", ""))
        self.descriptor = pdf.dictionary(entries.get("FontDescriptor"))
        self.widths = dict(
            enumerate(pdf.array(entries.get("Widths")), int(pdf.entry(entries, "FirstChar", 0)))
        )
        self.unit = 0.001
        if entries.get("Subtype") == "Type3":
            self.unit = abs(pdf.array(entries.get("FontMatrix", [0.001]))[0])
            drawn = sorted(filter(None, self.widths.values()))
            usual = self.unit * drawn[len(drawn) // 2] if drawn else 0.5
            self.scale = 1.0 if 0.2 < usual < 1.2 else 2 * usual

    def codes(self, string: bytes) -> Iterable[Any]:
        return string

    def own_text(self, code: Any) -> str:
        return self._encoding.get(code, UNMAPPED)

    @cached_property
    def _encoding(self) -> dict[int, str]:
        if "dings" in self.name.lower() or "dingbats" in self.name.lower():
            return dict.fromkeys(range(256), " ")
        encoding = name = self.pdf.entry(self.entries, "Encoding")
        if not isinstance(encoding, str):
            name = self.pdf.entry(encoding, "BaseEncoding", "")
        table, code = base_encoding(name) if name else self._built_in_encoding(), 0
        # A code, then the glyph names of that code and the following ones.
        for item in self.pdf.array(self.pdf.entry(encoding, "Differences")):
            if not isinstance(item, str):
                code = int(item)
                continue
            if item in (f"a{code}", f"char{code}", f"c{code}", f"C{code}", f"G{code:02X}"):
                table[code] = TEX_LIGATURES.get(code, chr(code % 256))  # the name says nothing
            else:
                table[code] = glyph_text(item)
            code += 1
        return table

    def _built_in_encoding(self) -> dict[int, str]:
        """The encoding in the font's own program: Type 1, CFF or TrueType."""
        program = self.pdf.stream(self.descriptor.get("FontFile")).partition(b"eexec")[0]
        listed = byte_pattern(rf"dup\s+(\d{{1,3}})\s*(/{PDF_REGULAR}+)\s+put").findall(program)
        if listed:  # lines such as `dup 65 /A put`
            return {int(code): glyph_text(pdf_name(name)) for code, name in listed}
        with suppress(*PDF_DAMAGE):
            return cff_encoding(self.pdf.stream(self.descriptor["FontFile3"]))
        if "FontFile2" in self.descriptor:
            return self._truetype_encoding()
        return base_encoding("Symbol" if "Symbol" in self.name else "")

    def _truetype_encoding(self) -> dict[int, str]:
        tables = truetype_cmaps(self.pdf.stream(self.descriptor["FontFile2"]), self.pdf.allowance)
        text, glyphs = truetype_text(tables), tables.get((3, 0)) or tables.get((1, 0))
        if text and glyphs:
            return {code & 255: text.get(glyph, UNMAPPED) for code, glyph in glyphs.items()}
        # A subset that numbers its glyphs in order of use has codes that mean nothing.
        is_renumbered = len(self.widths) < 224 and any(self.widths.get(code) for code in (1, 2, 3))
        return {} if is_renumbered else base_encoding("WinAnsiEncoding")

    def width(self, code: Any, text: str) -> float:
        if not self.widths:
            return self._standard_width(text)
        missing = self.pdf.entry(self.descriptor, "MissingWidth", 0)
        return float(self.widths.get(code, missing) or 0) * self.unit

    def _standard_width(self, text: str) -> float:
        if "Courier" in self.name:
            return 0.6
        regular, bold = HELVETICA_WIDTHS, HELVETICA_BOLD_LOWER
        if "Times" in self.name:
            regular, bold = TIMES_WIDTHS, TIMES_BOLD_LOWER
        widths = dict(enumerate(regular.split(), ord(" ")))
        if "Bold" in self.name:
            widths.update(enumerate(bold.split(), ord("a")))
        letters = unicodedata.normalize("NFKD", text)
        bare = [letter for letter in letters if not unicodedata.combining(letter)]
        return sum(int(widths.get(ord(letter), 500)) for letter in bare) / 1000


class CompositeFont(PdfFont):
    """A Type 0 font, whose codes of one or more bytes lead through a CMap to CIDs."""

    def __init__(self, pdf: PdfFile, entries: Json) -> None:
        super().__init__(pdf, entries)
        encoding = pdf.entry(entries, "Encoding")
        self.cmap = CMap(pdf.stream(encoding), pdf.allowance)
        name = encoding if isinstance(encoding, str) else self.cmap.parent
        self.is_vertical = name.endswith("V") or pdf.entry(encoding, "WMode") == 1
        self.codec = next((codec for part, codec in CMAP_CODECS if part in name), "")
        self.is_jis = name in ("H", "V")
        self.descendant = pdf.dictionary(
            next(iter(pdf.array(entries.get("DescendantFonts"))), None)
        )
        self.widths = self._read_widths(deque(pdf.array(self.descendant.get("W"))))
        self._split = byte_pattern(self._code_pattern()).findall

    def _read_widths(self, items: deque[Any]) -> dict[int, Any]:
        widths: dict[int, Any] = {}
        while len(items) > 1:
            first, second = int(items.popleft()), items.popleft()
            if isinstance(second, list):
                widths.update(enumerate(self.pdf.array(second), first))
            elif items:
                cids = range(first, int(second) + 1)[: 1 << 16]
                self.pdf.allowance.step(len(cids) // 16)
                widths.update(dict.fromkeys(cids, items.popleft()))
        return widths

    def _code_pattern(self) -> str:
        """A pattern for the bytes of one code."""
        if self.cmap.spaces:
            choices = []
            for low, high in self.cmap.spaces[:MAX_NESTING]:
                ranges = [f"[\\x{min(ends):02x}-\\x{max(ends):02x}]" for ends in zip(low[:4], high)]
                choices.append("".join(ranges) or ".")
            return "|".join([*choices, "."])
        return {
            "": "..",
            "utf-16-be": r"[\xd8-\xdb]...|..",
            "utf-32-be": "....",
            "utf-8": r".[\x80-\xbf]{0,3}",
            "cp932": r"[\x81-\x9f\xe0-\xfc].|.",
            "gb18030": r"[\x81-\xfe]\d..|[\x81-\xfe].|.",
        }.get(self.codec, r"[\x81-\xfe].|.")

    def codes(self, string: bytes) -> Iterable[Any]:
        return self._split(string)

    def _cid(self, code: bytes) -> int:
        number = int.from_bytes(code, "big")
        return self.cmap.cids.get(number, number)

    def own_text(self, code: Any) -> str:
        if self.is_jis:
            return bytes(byte | 0x80 for byte in code).decode("euc_jp", "replace")
        if self.codec or "Identity" in str(self.pdf.entry(self.entries, "ToUnicode", ""))[:9]:
            return str(code.decode(self.codec or "utf-16-be", "replace"))
        ordering = self.pdf.entry(self.descendant.get("CIDSystemInfo"), "Ordering")
        known = collection_text(ordering) if isinstance(ordering, bytes) else {}
        return known.get(self._cid(code)) or self._embedded_text.get(self._cid(code), UNMAPPED)

    @cached_property
    def _embedded_text(self) -> dict[int, str]:
        descriptor = self.pdf.dictionary(self.descendant.get("FontDescriptor"))
        program = self.pdf.stream(descriptor.get("FontFile2") or descriptor.get("FontFile3"))
        text = truetype_text(truetype_cmaps(program, self.pdf.allowance))
        table = self.pdf.stream(self.descendant.get("CIDToGIDMap"))[: 1 << 17]
        if not table:  # each CID is its own glyph
            return text
        glyphs = (high << 8 | low for high, low in zip(table[::2], table[1::2]))
        return {cid: text[glyph] for cid, glyph in enumerate(glyphs) if glyph in text}

    def width(self, code: Any, text: str) -> float:
        default = self.pdf.entry(self.descendant, "DW", 1000)
        if self.is_vertical:
            return 1.0
        if not (self.codec or self.is_jis):
            return float(self.widths.get(self._cid(code), default)) / 1000
        if len(text) == 1 and text.isascii():  # every collection starts with ASCII
            return float(self.widths.get(ord(text) - 31, 500)) / 1000
        return float(default) / 1000


# ---- PDF: pages ----------------------------------------------------------------------------------

# In `1 0 Td (a\)b) Tj <41> /F`: numbers, an operator, a string without inner parentheses, a hex
# string, a name; a comment; or the start of what needs the full parser.
# Numbers are taken in runs and parsed only for the few operators that need them.
CONTENT_TOKEN = (
    rf"[-+.\d][-+.\d\s]*|[A-Za-z'\"]{PDF_REGULAR}*|\([^()\\]*(?:\\.[^()\\]*){{0,2000}}\)"
    rf"|<<|<[^<>]*>|/{PDF_REGULAR}*|%[^\r\n]*|\("
)
# ` EI` with text after it, since the image's own bytes may hold those two letters by chance.
INLINE_IMAGE_END = r"[\s\0>]EI(?=\s[\t\n\r -~]{8}|\s[\t\n\r -~]*\Z|\Z)"
IDENTITY = (1.0, 0.0, 0.0, 1.0, 0.0, 0.0)
# Gaps between runs, as shares of the font size.
WORD_GAP = 0.13  # above any kerning, below any space
WIDE_GAP = 0.7  # parts words in any script
LEAP_BACK = -1.2  # further back than an accent goes: the pen has left for another column


class Run(Record):
    """Glyphs that stand together, measured on the page along their line and across it."""

    start: float
    end: float
    baseline: float
    size: float
    angle: int
    text: str


def multiply(m: Sequence[float], n: Sequence[float]) -> tuple[float, ...]:
    return (
        m[0] * n[0] + m[1] * n[2],
        m[0] * n[1] + m[1] * n[3],
        m[2] * n[0] + m[3] * n[2],
        m[2] * n[1] + m[3] * n[3],
        m[4] * n[0] + m[5] * n[2] + n[4],
        m[4] * n[1] + m[5] * n[3] + n[5],
    )


class TextState(Record):
    """The part of the graphics state that moves glyphs."""

    font: PdfFont | None = None
    size: float = 1.0
    char_space: float = 0.0
    word_space: float = 0.0
    stretch: float = 100.0
    leading: float = 0.0


class PageReader:
    """Runs a page's content, and keeps the runs of text that it shows."""

    def __init__(self, pdf: PdfFile, fonts: dict[int, PdfFont | None]) -> None:
        self.pdf, self.fonts = pdf, fonts
        self.runs: list[Run] = []
        self.has_image = False
        self.state = TextState()
        self.page_matrix: Sequence[float] = IDENTITY
        self.line_matrix: Sequence[float] = IDENTITY
        self.advance = 0.0  # of the pen from the start of the line, in text space
        self.resources: Json = {}
        self._saved: list[tuple[TextState, Sequence[float]]] = []
        self._marks: list[tuple[int, str | None]] = []  # open marked content: first run, ActualText
        self._forms: list[int] = []

    def run(self, content: bytes, resources: Json) -> None:
        outer, self.resources = self.resources, resources
        operands: list[Any] = []
        at: int | None = 0
        while at is not None:
            at = self._run_from(content, at, operands)
        self.resources = outer

    def _run_from(self, content: bytes, at: int, operands: list[Any]) -> int | None:
        """Run some tokens, up to one that needs its own parser. Says where to resume."""
        count, resume, skip_nonsense = 0, None, suppress(*PDF_DAMAGE)  # as viewers do
        for match in byte_pattern(CONTENT_TOKEN).finditer(content, at):
            token, count = match[0], count + 1
            if token in PDF_OPERATORS:
                with skip_nonsense:
                    PDF_OPERATORS[token](self, operands)
                operands.clear()
            elif token in (b"(", b"<<", b"ID"):
                resume = self._read_special(content, match, operands)
                break
            elif token >= b"A":  # a letter: some other operator
                operands.clear()
            elif not token.startswith(b"%"):
                operands.append(token)
            if count == 10_000:  # time to ask the allowance
                resume = match.end()
                break
        self.pdf.allowance.step(count)
        return resume

    def _read_special(self, content: bytes, match: re.Match[bytes], operands: list[Any]) -> int:
        if match[0] == b"ID":
            self.has_image = True
            end = byte_pattern(INLINE_IMAGE_END).search(content, match.end())
            return end.end() if end else len(content)
        parser = PdfParser(content, match.start(), self.pdf.allowance)
        value = parser.value()
        self.pdf.allowance.step((parser.at - match.start()) // 4)
        operands.append(b"<" + value.hex().encode() + b">" if isinstance(value, bytes) else value)
        return parser.at

    @staticmethod
    def numbers(operands: list[Any], count: int) -> list[float]:
        tokens = operands[-1].rsplit(None, count)[-count:]
        if len(tokens) < count:
            raise ValueError("too few operands")
        return list(map(pdf_number, tokens))

    def resource(self, kind: str, name: bytes) -> Any:
        return self.pdf.entry(self.resources.get(kind), pdf_name(name))

    def save(self, operands: list[Any]) -> None:
        self._saved.append((self.state, self.page_matrix))

    def restore(self, operands: list[Any]) -> None:
        self.state, self.page_matrix = self._saved.pop()

    def transform(self, operands: list[Any]) -> None:
        self.page_matrix = multiply(self.numbers(operands, 6), self.page_matrix)

    def set_line(self, matrix: Sequence[float]) -> None:
        self.line_matrix, self.advance = matrix, 0.0

    def move(self, x: float, y: float) -> None:
        a, b, c, d, e, f = self.line_matrix
        self.set_line((a, b, c, d, e + x * a + y * c, f + x * b + y * d))

    def move_and_lead(self, operands: list[Any]) -> None:
        x, y = self.numbers(operands, 2)
        self.state = self.state._replace(leading=-y)
        self.move(x, y)

    def set_number(self, field: str, operands: list[Any]) -> None:
        value: Any = self.numbers(operands, 1)[0]
        if value != getattr(self.state, field):
            self.state = self.state._replace(**{field: value})

    def set_font(self, operands: list[Any]) -> None:
        entries = self.pdf.dictionary(self.resource("Font", operands[-2]))
        key = id(entries) if entries else 0
        if key not in self.fonts:
            self.fonts[key] = None
            kind = CompositeFont if "DescendantFonts" in entries else SimpleFont
            with suppress(*PDF_DAMAGE):
                self.fonts[key] = kind(self.pdf, entries)
        self.state = TextState(self.fonts[key], self.numbers(operands, 1)[0], *self.state[2:])

    def show_on_next_line(self, operands: list[Any]) -> None:
        if len(operands) > 1:
            word_space, char_space = self.numbers(operands[:-1], 2)
            self.state = self.state._replace(word_space=word_space, char_space=char_space)
        self.move(0, -self.state.leading)
        self.show(operands[-1:])

    def show(self, operands: list[Any]) -> None:
        font, size, _, _, stretch, _ = self.state
        if not font:
            return
        a, b, c, d, e, f = multiply(self.line_matrix, self.page_matrix)
        if font.is_vertical:  # the line runs down the page
            a, b, c, d, stretch = -c, -d, a, b, 100
        length, angle = math.hypot(a, b), round(math.atan2(b, a) * 8)
        origin, baseline = (e * a + f * b) / length, (f * a - e * b) / length
        height = abs(size * font.scale * (a * d - b * c)) / length
        forwards = math.copysign(1, size * stretch)
        for token in operands:
            if token[0] not in b"(<":
                shift = sum(map(pdf_number, token.split())) * size * stretch / 100_000
                self.advance += shift if font.is_vertical else -shift
                continue
            string = pdf_unescaped(token[1:-1]) if token[:1] == b"(" else pdf_hex(token[1:-1])
            for text, width, gap in self._spans(font, string):
                start = forwards * (origin + self.advance * length)
                end = start + forwards * width * stretch / 100 * length
                self.runs.append(Run(start, end, baseline, height, angle, text))
                self.advance += (width + gap) * stretch / 100

    def _spans(self, font: PdfFont, string: bytes) -> Iterator[tuple[str, float, float]]:
        """The text, width and following gap of a string, or of each glyph if they stand apart."""
        _, size, char_space, word_space, _, _ = self.state
        glyphs, least = font.glyphs(string), WORD_GAP * abs(size)
        char_space = -char_space if font.is_vertical else char_space
        self.pdf.allowance.step(len(glyphs) // 4)
        if word_space < 0:  # a space that is squeezed to nothing is how some writers kern
            for at, glyph in enumerate(glyphs):
                if glyph.is_space and glyph.width * abs(size) + word_space + char_space < least:
                    glyphs[at] = glyph._replace(text="")
        # Others make their spaces with wide character spacing.
        groups = [[glyph] for glyph in glyphs] if char_space > least else [glyphs]
        for group in filter(None, groups):
            texts, widths, spaces = zip(*group)
            spacing = (len(group) - 1) * char_space + sum(spaces) * word_space
            yield "".join(texts), sum(widths) * size + spacing, char_space

    def open_mark(self, operands: list[Any]) -> None:
        properties = operands[-1] if len(operands) > 1 else {}
        if isinstance(properties, bytes):
            properties = self.resource("Properties", properties)
        actual = self.pdf.entry(properties, "ActualText")
        self._marks.append((len(self.runs), None if actual is None else pdf_text(actual)))

    def close_mark(self, operands: list[Any]) -> None:
        first, actual = self._marks.pop()
        if actual is not None and len(self.runs) > first:
            runs = self.runs[first:]
            start, end = min(run.start for run in runs), max(run.end for run in runs)
            self.runs[first:] = [runs[0]._replace(start=start, end=end, text=visual_order(actual))]

    def draw(self, operands: list[Any]) -> None:
        form = self.resource("XObject", operands[-1])
        if self.pdf.entry(form, "Subtype") != "Form":
            self.has_image = True
        elif form.number not in self._forms:
            if len(self._forms) >= MAX_NESTING:
                raise WikimapError(f"nested deeper than the limit of {MAX_NESTING}")
            self.pdf.allowance.step(20)
            content = self.pdf.stream(form)
            if b"BT" in content or b"Do" in content:
                outer = self.state, self.page_matrix, self._saved
                self.page_matrix = multiply(
                    self.pdf.array(form.entries.get("Matrix")) or IDENTITY, self.page_matrix
                )
                self._saved = []
                self._forms.append(form.number)
                self.run(
                    content, self.pdf.dictionary(form.entries.get("Resources")) or self.resources
                )
                self._forms.pop()
                self.state, self.page_matrix, self._saved = outer


PDF_OPERATORS: dict[bytes, Callable[[PageReader, list[Any]], None]] = {
    b"q": PageReader.save,
    b"Q": PageReader.restore,
    b"cm": PageReader.transform,
    b"BT": lambda page, operands: page.set_line(IDENTITY),
    b"Tm": lambda page, operands: page.set_line(page.numbers(operands, 6)),
    b"Td": lambda page, operands: page.move(*page.numbers(operands, 2)),
    b"TD": PageReader.move_and_lead,
    b"T*": lambda page, operands: page.move(0, -page.state.leading),
    b"Tc": lambda page, operands: page.set_number("char_space", operands),
    b"Tw": lambda page, operands: page.set_number("word_space", operands),
    b"Tz": lambda page, operands: page.set_number("stretch", operands),
    b"TL": lambda page, operands: page.set_number("leading", operands),
    b"Tf": PageReader.set_font,
    b"Tj": PageReader.show,
    b"TJ": PageReader.show,
    b"'": PageReader.show_on_next_line,
    b'"': PageReader.show_on_next_line,
    b"BMC": PageReader.open_mark,
    b"BDC": PageReader.open_mark,
    b"EMC": PageReader.close_mark,
    b"Do": PageReader.draw,
}


# ---- PDF: from runs to lines of text -------------------------------------------------------------

SPACING_ACCENTS = dict(
    zip(
        "`´ˆ˜¯˘˙¨˚˝ˇ¸˛",
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327\u0328",
    )
)
HAN_AND_KANA = "\u2e80-\u2fdf\u3001-\u30ff\u3400-\u9fff\ufe10-\ufe4f\uff01-\uff60"
COMPATIBILITY_FORMS = "[\u2e80-\u2fdf\ufb00-\ufdff\ufe10-\ufe4f\ufe70-\ufefc]+"


def _is_overprint(run: Run, line: Sequence[Run]) -> bool:
    """Whether a run is drawn again just beside itself, which is a way of making it bold."""
    near = 0.3 * min(run.size / 2, run.end - run.start)
    if not line or run.start >= line[-1].end - near:
        return False
    return any(run.text == old.text and abs(run.start - old.start) < near for old in line[-40:])


def _is_on_line(run: Run, last: Run) -> bool:
    drop = abs(run.baseline - last.baseline)
    return run.angle == last.angle and drop <= 0.55 * max(run.size, last.size)


def _is_within_ligature(run: Run, last: Run) -> bool:
    """Some writers draw a space back inside a ligature, to stand for its second letter."""
    is_drawn_back = last.start < run.start < last.end - 0.1 * run.size
    return is_drawn_back and bool(pattern("(?:f[filt]|t[it]|Th|[ﬀ-ﬆ])$").search(last.text[-2:]))


def group_lines(runs: Iterable[Run]) -> Iterator[list[Run]]:
    """Runs in the order that they were drawn, which is how writers give the reading order."""
    line: list[Run] = []
    for run in runs:
        if line and not _is_on_line(run, line[-1]):
            yield line
            line = []
        if line and run.text.startswith(" ") and _is_within_ligature(run, line[-1]):
            run = run._replace(text=run.text[1:])
        if run.text and not _is_overprint(run, line):
            line.append(run)
    if line:
        yield line


def _word_gap(line: list[Run]) -> float:
    """The gap that parts two words: wider in a line whose letters are spaced out."""
    pairs = ((a, b) for a, b in zip(line, line[1:]) if len(a.text) == len(b.text) == 1)
    gaps = sorted(
        (b.start - a.end) / (b.size or 1) for a, b in pairs if (a.text + b.text).isalpha()
    )
    if len(gaps) < max(3, sum(len(run.text) for run in line) / 2):
        return WORD_GAP
    usual = gaps[len(gaps) // 2]
    return usual + WORD_GAP if WORD_GAP / 2 < usual < 0.45 else WORD_GAP


def _is_word_break(left: Run, right: Run, gap: float, word_gap: float) -> bool:
    if gap < LEAP_BACK or gap > WIDE_GAP:
        return True
    if gap > word_gap:  # justified Chinese and Japanese have gaps, but no spaces
        return not pattern(f"[{HAN_AND_KANA}]{{2}}").match(left.text[-1] + right.text[0])
    # A footnote's number is small and raised, and no part of a word; an exponent's is.
    smaller, larger = sorted((left.size, right.size))
    is_raised = abs(left.baseline - right.baseline) > 0.25 * smaller and smaller < 0.85 * larger
    return is_raised and len(left.text + right.text) > 3


def _accented(before: str, after: str) -> tuple[str, str] | None:
    """Two texts that overlap, if one ends or begins with an accent that TeX set over a letter."""
    if before[-1:] in SPACING_ACCENTS and after[0].isalpha():
        letter = after[0].replace("ı", "i")
        return before[:-1], letter + SPACING_ACCENTS[before[-1]] + after[1:]
    if after[0] in SPACING_ACCENTS and before[-1:].isalpha():
        return before, SPACING_ACCENTS[after[0]] + after[1:]
    return None


def _joined_runs(line: list[Run], has_rtl: bool) -> str:
    word_gap, pieces, end = _word_gap(line), [line[0].text], line[0].end
    for left, right in zip(line, line[1:]):
        gap, text = (right.start - end) / (max(left.size, right.size) or 1), right.text
        accented = gap < -0.1 and _accented(pieces[-1], text)
        if accented:
            pieces[-1], text = accented
        elif not (has_rtl and gap < 0) and _is_word_break(left, right, gap, word_gap):
            pieces.append(" ")
        pieces.append(text)
        end = right.end if gap < LEAP_BACK and not has_rtl else max(end, right.end)
    return " ".join("".join(pieces).split())


def line_text(line: list[Run]) -> str:
    shown = "".join(run.text for run in line)
    has_rtl = not shown.isascii() and bool(pattern(f"[{RIGHT_TO_LEFT}]").search(shown))
    if has_rtl:  # writers draw such lines in any order, so go by where the runs stand
        line = sorted(line, key=lambda run: run.start + run.end)
    text = _joined_runs(line, has_rtl)
    if text.isascii():
        return text
    if has_rtl:
        text = reading_order(text)
    text = pattern("\xad[-\u2010]|[-\u2010]\xad").sub("\xad", text)  # a soft hyphen that is drawn
    text = pattern(COMPATIBILITY_FORMS).sub(lambda m: unicodedata.normalize("NFKC", m[0]), text)
    return composed(text)


def reading_order(shown: str) -> str:
    """A line with right-to-left script, given from left to right, in the order that it is read."""
    rtl, ltr = f"[{RIGHT_TO_LEFT}]", f"[^\\W{RIGHT_TO_LEFT}]"

    def read_backwards(text: str) -> str:
        # What is read from left to right even there: a number such as 1948-1949, or Latin words.
        forwards = rf"\d+(?:[-.,:/]\d+)*(?![\w.,:/]| [A-Za-z])|{ltr}(?:[^{RIGHT_TO_LEFT}]*{ltr})?"
        return pattern(forwards).sub(lambda match: match[0][::-1], text[::-1])

    if len(pattern(rtl).findall(shown)) >= len(pattern(ltr).findall(shown)) / 2:
        return read_backwards(shown)
    return pattern(rf"{rtl}(?:[^A-Za-z]*{rtl})?").sub(lambda match: read_backwards(match[0]), shown)


def _is_compound(first: str, second: str, vocabulary: Collection[str]) -> bool:
    """Whether a hyphen at a line end belongs to the word, going by the document's other words."""
    if first + second in vocabulary:
        return False
    are_words = all(len(part) > 3 and part in vocabulary for part in (first, second))
    return are_words or f"{first}-{second}" in vocabulary


def _cut_word(before: str, line: str) -> str:
    """The start of a word that a hyphen at the end of `before` cuts, if `line` has the rest."""
    cut = pattern(r"([^\W\d_]{2,40}).\Z").search(before[-42:])
    if not cut:
        return ""
    in_capitals = cut[1].isupper() and line[:2].isalpha() and line[:2].isupper()
    return cut[1] if line[:1].islower() or in_capitals else ""


def rejoin(lines: Iterable[str], vocabulary: Collection[str]) -> list[str]:
    """Mend the words that line ends cut: at a hyphen, or anywhere in Chinese and Japanese."""
    joined: list[str] = []
    previous = ""
    for line in lines:
        first = previous.endswith(("-", "\xad", "\u2010")) and _cut_word(joined[-1], line)
        if first:
            word, _, rest = line.partition(" ")
            second = leading(r"\w*", word).lower()
            if joined[-1][-1] != "-" or not _is_compound(first.lower(), second, vocabulary):
                joined[-1] = joined[-1][:-1]
            joined[-1] += word
            if rest:
                joined.append(rest)
        elif _flows_on(previous, line) and len(joined[-1]) < 2000:
            joined[-1] += line
        else:
            joined.append(line)
        previous = line
    return [line.replace("\xad", "") for line in joined]


def _flows_on(previous: str, line: str) -> bool:
    """Whether unspaced text goes on: after a full line, or down a column of single glyphs."""
    if not previous or line.isascii() or previous.endswith("。"):
        return False
    if not pattern(f"[{HAN_AND_KANA}]{{2}}").match(previous[-1] + line[0]):
        return False
    is_column = len(previous) <= 2 and len(line) <= 2
    return is_column or len(previous) >= 16


class Page(Record):
    lines: list[str]
    problem: str
    heights: Sequence[float] = ()  # of its first lines, above the foot of the page


def _annotation_lines(pdf: PdfFile, page: Json) -> Iterator[str]:
    """What people typed onto a page: form values and comments."""
    for annotation in pdf.array(page.get("Annots")):
        kind = pdf.entry(annotation, "Subtype")
        if kind == "Widget":
            value = pdf.entry(annotation, "V") or pdf.entry(pdf.entry(annotation, "Parent"), "V")
            yield from (one_line(pdf_text(item), 10_000) for item in pdf.array(value))
        elif kind not in ("Link", "Popup"):
            yield one_line(pdf_text(pdf.entry(annotation, "Contents")), 10_000)


def read_page(pdf: PdfFile, page: Json, fonts: dict[int, PdfFont | None]) -> Page:
    reader, typed = PageReader(pdf, fonts), []
    with suppress(*PDF_DAMAGE):
        content = b"\n".join(map(pdf.stream, pdf.array(page.get("Contents"))))
        reader.run(content, pdf.dictionary(page.get("Resources")))
        typed = unique(_annotation_lines(pdf, page))
    grouped = list(group_lines(reader.runs))
    shown = list(map(line_text, grouped))
    # In a line that is largely unmapped, what seems to be mapped is chance.
    sound = [line for line in shown if line.count(UNMAPPED) <= 0.4 * len(line)]
    lines = [" ".join(line.replace(UNMAPPED, " ").split()) for line in sound + typed]
    lines = list(filter(None, lines))
    if sum(map(len, sound)) < sum(map(len, shown)) / 2:
        return Page(lines, "its fonts do not say what their glyphs mean")
    heights = [runs[0].baseline for runs, line in zip(grouped, shown) if line]
    return Page(lines, "no text layer (a scan?)" if reader.has_image and not lines else "", heights)


def _read_pages(data: bytes, allowance: Allowance, scan: bool) -> tuple[PdfFile, list[Page]]:
    pdf, pages = PdfFile(data, allowance, scan), []
    fonts: dict[int, PdfFont | None] = {}
    for page in pdf.pages() or (pdf.stray_pages() if scan else []):
        if pdf.misplaced and not scan:
            break
        try:
            pages.append(read_page(pdf, page, fonts))
        except WikimapError as error:  # a limit: keep the pages before it
            pages.append(Page([], f"{error}; read no further"))
            break
    return pdf, pages


def _read_or_repair(data: bytes, allowance: Allowance) -> tuple[PdfFile, list[Page]]:
    """Go by the cross-references; if they fail or lie, look for the objects instead."""
    with suppress(*PDF_DAMAGE):
        pdf, pages = _read_pages(data, allowance, scan=False)
        if pages and not pdf.misplaced:
            return pdf, pages
    try:
        return _read_pages(data, allowance, scan=True)
    except PDF_DAMAGE:
        raise WikimapError("damaged beyond repair") from None


class Bookmark(Record):
    title: str
    level: int
    page: int
    top: float  # the height on the page that it leads to


def _named_places(pdf: PdfFile, catalog: Json) -> dict[Any, Any]:
    places: dict[Any, Any] = dict(pdf.dictionary(catalog.get("Dests")))
    pending, seen = [pdf.entry(catalog.get("Names"), "Dests")], set()
    while pending:
        node = pdf.dictionary(pending.pop())
        if node and id(node) not in seen:
            seen.add(id(node))
            names = pdf.array(node.get("Names"))
            places.update(zip(names[::2], names[1::2]))
            pending += pdf.array(node.get("Kids"))
    return places


PDF_TOP_OPERAND = {"XYZ": 3, "FitH": 2, "FitBH": 2, "FitR": 5}  # by the kind of a destination


def _bookmarks(pdf: PdfFile) -> Iterator[Bookmark]:
    catalog = pdf.dictionary(pdf.trailer.get("Root"))
    pending, seen = [(pdf.entry(catalog.get("Outlines"), "First"), 1)], set()
    if not pending[0][0]:
        return
    numbers = {page["id"]: number for number, page in enumerate(pdf.pages(), 1)}
    named = _named_places(pdf, catalog)
    while pending:
        value, level = pending.pop()
        item = pdf.dictionary(value)
        if not item or id(item) in seen:
            continue
        seen.add(id(item))
        pending += (item.get("Next"), level), (item.get("First"), level + 1)
        place = pdf.entry(item, "Dest") or pdf.entry(item.get("A"), "D")
        if isinstance(place, (str, bytes)):
            place = named.get(place)
        place = pdf.array(pdf.entry(place, "D") or place)
        title = one_line(well_formed(pdf_text(pdf.entry(item, "Title"))).replace("\0", ""))
        if title and len(place) > 1 and id(place[0]) in numbers:
            top = place[PDF_TOP_OPERAND.get(place[1], len(place)) :][:1]
            height = top[0] if top and isinstance(top[0], (int, float)) else math.inf
            yield Bookmark(title, min(level, 6), numbers[id(place[0])], height)


def _bookmarked_line(bookmark: Bookmark, lines: Sequence[str], heights: Sequence[float]) -> int:
    """The position of the line that has its title; failing that, of the first below its height."""
    below = next((at for at, y in enumerate(heights) if y <= bookmark.top + 2), len(lines))
    title = letters_of(bookmark.title).lstrip("0123456789")
    titled = [at for at, line in enumerate(lines) if letters_of(line).lstrip("0123456789") == title]
    return min(titled, key=lambda at: abs(at - below)) if title and titled else below


def _bookmarked_sections(pdf: PdfFile, pages: list[Page], document: Document) -> list[Section]:
    lines, found = document.text.split("\n"), []
    numbers = [section.page for section in document.sections]
    with suppress(WikimapError, *PDF_DAMAGE):  # the text is worth having without them
        for bookmark in _bookmarks(pdf):
            position = bisect_left(numbers, bookmark.page)  # its own page may have no text
            if position < len(numbers):
                first, last = document.section_lines(position)
                if numbers[position] == bookmark.page:
                    pdf.allowance.step(last - first)
                    heights = pages[bookmark.page - 1].heights
                    offset = _bookmarked_line(bookmark, lines[first - 1 : last], heights)
                    first = min(first + offset, last + 1, len(lines))
                found.append(Section(first, bookmark.level, bookmark.title, bookmark.page))
    return sorted(found, key=attrgetter("line"))


def parse_pdf(data: bytes) -> Document:
    header = data.find(b"%PDF-", 0, 1024)
    if header < 0:
        raise WikimapError("not a PDF")
    pdf, pages = _read_or_repair(data[header:], Allowance(len(data)))
    # Words as they stand inside lines, where no line end has cut them.
    inner = (line.partition(" ")[2].rpartition(" ")[0] for page in pages for line in page.lines)
    vocabulary = set(pattern(r"\w+(?:-\w+)?").findall(" ".join(inner).lower()))
    out = TextBuilder()
    for number, page in enumerate(pages, 1):
        out.open_section(f"page {number}", page=number)
        out.add("\n".join(rejoin(page.lines, vocabulary)))
    document = out.document(real_title(pdf_text(pdf.entry(pdf.trailer.get("Info"), "Title"))))
    return document._replace(
        problem=_page_problems(pages, bool(out.lines)),
        bookmarks=_bookmarked_sections(pdf, pages, document),
    )


def _page_problems(pages: list[Page], has_text: bool) -> str:
    counts = Counter(page.problem for page in pages if page.problem)
    if not has_text:
        return "; ".join(counts) or ("no text" if pages else "damaged (no pages)")
    return "; ".join(
        f"{count} of {plural(len(pages), 'page')}: {problem}" for problem, count in counts.items()
    )


# ---- The table of formats ------------------------------------------------------------------------


class Format(Record):
    """How a kind of file is read, and what the rest of the program may assume of it."""

    kind: str  # as `type:` knows it
    from_text: Callable[[str], Document] | None = None
    from_bytes: Callable[[bytes], Document] | None = None
    is_markup: bool = False  # it may declare its own charset
    is_typed: bool = False  # its text is its source, as someone typed it
    is_note: bool = False  # it is written in the vault, rather than brought there as a source
    is_image: bool = False  # it is found by its name and alt texts, and is no page of the wiki
    has_anchors: bool = False  # a link may name a place in it
    has_pages: bool = False  # its sections are pages, and a viewer knows anchors that we do not


def parse_image(data: bytes) -> Document:
    return Document(sections=[Section(1, 0, "(image)")])


MARKDOWN = Format("md", parse_markdown, is_typed=True, is_note=True, has_anchors=True)
PLAIN_TEXT = Format("text", parse_plain_text, is_typed=True)
HTML = Format("html", parse_html, is_markup=True, has_anchors=True)
PICTURE = Format("image", from_bytes=parse_image, is_image=True)
UNINDEXED = Format("")
FORMATS = {
    **dict.fromkeys(".md .markdown .mdown .mkd .mkdn .mdwn .mdoc .qmd .rmd".split(), MARKDOWN),
    ".mdx": MARKDOWN._replace(from_text=parse_mdx),
    ".txt": PLAIN_TEXT,
    ".org": PLAIN_TEXT._replace(from_text=parse_org, is_note=True, has_anchors=True),
    ".rst": PLAIN_TEXT._replace(from_text=parse_rst),
    **dict.fromkeys((".adoc", ".asciidoc"), PLAIN_TEXT._replace(from_text=parse_asciidoc)),
    **dict.fromkeys((".html", ".htm", ".xhtml"), HTML),
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".gif", ".webp"), PICTURE),
    ".svg": Format("image", parse_svg, is_markup=True, is_image=True),
    ".canvas": Format("canvas", parse_canvas, is_note=True),
    ".ipynb": Format("ipynb", parse_notebook, is_note=True, has_anchors=True),
    ".pdf": Format("pdf", from_bytes=parse_pdf, has_anchors=True, has_pages=True),
    ".docx": Format("docx", from_bytes=parse_docx),
    ".pptx": Format("pptx", from_bytes=parse_pptx),
    ".xlsx": Format("xlsx", from_bytes=parse_xlsx),
    ".epub": Format("epub", from_bytes=parse_epub),
}
IMAGE_EXTENSIONS = frozenset(name for name, entry in FORMATS.items() if entry.is_image)
USUAL_EXTENSIONS = {FORMATS[name].kind: name for name in reversed(FORMATS)}  # the first of a kind
KINDS = sorted(USUAL_EXTENSIONS)


def extension_of(path: str) -> str:
    dot = path.rfind(".")
    return path[dot:].lower() if dot > path.rfind("/") + 1 else ""


def format_of(path: str) -> Format:
    return FORMATS.get(extension_of(path), UNINDEXED)


def stem_of(path: str) -> str:
    name = path.rpartition("/")[2]
    return name[: len(name) - len(extension_of(name))]


def name_only(problem: str) -> Document:
    return Document(sections=[Section(1, 0, INTRO)], problem=problem)


def parse_document(data: bytes, extension: str, saved_codec: str = "") -> Document:
    """Never fails: a file that cannot be read is known by its name, and says why."""
    entry = FORMATS[extension]
    try:
        if entry.from_bytes:
            document = entry.from_bytes(data)
            is_blank = not (document.text or document.problem or entry.is_image)
            return name_only("no text") if is_blank else document
        if len(data) > MAX_TEXT_BYTES:
            return name_only(f"over the limit of {MAX_TEXT_BYTES // MIB} MiB of text")
        encoding = encoding_of(data, entry.is_markup, saved_codec)
        text = encoding.decode(data)
        if text.count("\0", 0, ENCODING_SAMPLE) > 2 or not entry.from_text:
            return name_only("binary data, not text")
        document = entry.from_text(text.replace("\0", "\ufffd"))
        return document._replace(guess=encoding.codec) if encoding.is_guess else document
    except WikimapError as error:
        return name_only(str(error))
    except Exception as error:  # whatever a damaged file sets off, it costs only that file
        return name_only(f"damaged ({type(error).__name__})")


def pin_of(path: str, data: bytes, raw: str = "") -> Pin:
    """The pin for a file's bytes, whose hash is `raw` if that is known."""
    raw = raw or sha256(data)
    entry = FORMATS.get(extension_of(path))
    if not entry or entry.from_bytes:
        return Pin(path, raw, "")
    if not is_utf8(data):
        return Pin(path, text_hash(data), raw)
    return Pin(path, text_hash(data) if b"\r" in data else raw, "")


# ---- Places in a document ------------------------------------------------------------------------

# What a heading's link or tag does not show: `](url)`, `[[target|` and `<b>`.
HEADING_MARKUP = r"\]\([^()]*\)|\[\[[^\[\]|]*\||<[^<>]*>"


BLOCK_ID = r"(?m)(?:^|(?<=[\s\]]))\^([^\s^]+)[ \t]*$"


def slug_of(heading: str) -> str:
    """As GitHub and most site generators make an anchor."""
    shown = pattern(HEADING_MARKUP).sub("", heading).lower()
    return pattern(r"[^\w -]").sub("", shown).strip().replace(" ", "-")


class Anchors:
    """Finds the places in one document that links can name, each in about constant time."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self._exact: dict[str, int] = {}
        self._pages: dict[int, int] = {}
        for position, section in enumerate(document.sections):
            self._exact.setdefault(section.heading, position)
            self._pages.setdefault(section.page, position)
        for name, line in document.anchors:
            self._exact.setdefault(name, document.section_at(document.text_line(line)))

    @cached_property
    def _by_letters(self) -> dict[str, list[int]]:
        """The sections that a name fits, as their heading is written or as it is shown."""
        found = defaultdict(list)
        for position, section in enumerate(self.document.sections):
            shown = pattern(HEADING_MARKUP).sub("", section.heading)
            for letters in {letters_of(section.heading), letters_of(shown)}:
                found[letters].append(position)
        return found

    @cached_property
    def ends(self) -> list[int]:
        """For each section, the position of the first later one that is not within it."""
        sections = self.document.sections
        ends = [len(sections)] * len(sections)
        opened: list[int] = []
        for position, section in enumerate(sections):
            while opened and not 0 < sections[opened[-1]].level < section.level:
                ends[opened.pop()] = position
            opened.append(position)
        return ends

    @cached_property
    def has_generated_headings(self) -> bool:
        """Whether a site's generator writes some, so that it has anchors that we cannot know."""
        generated = pattern(rf"<!--.*-->|{TEMPLATE_TAG}").fullmatch
        return any(generated(section.heading) for section in self.document.sections[1:])

    def _headed(self, name: str, start: int, end: int, skipped: int = 0) -> int | None:
        positions = self._by_letters.get(letters_of(name), [])
        at = bisect_left(positions, start) + skipped
        return positions[at] if at < len(positions) and positions[at] < end else None

    def _nested(self, names: Iterable[str]) -> int | None:
        """The section that some headings lead to, each inside the one before."""
        found, start, end = None, 0, len(self.document.sections)
        for name in names:
            found = self._headed(name, start, end)
            repeated = pattern(r"(.*)-(\d{1,6})").fullmatch(name)  # GitHub numbers the repeats
            if repeated and found is None:
                found = self._headed(repeated[1], start, end, int(repeated[2]))
            if found is None:
                return None
            start, end = found + 1, self.ends[found]
        return found

    def heading(self, anchor: str) -> int | None:
        """The position of the section that `Head`, `Head#Sub`, `a-slug` or `page=3` names."""
        numbered = pattern(r"(?:page|slide)=0*([1-9]\d{0,8})(?:&.*)?").fullmatch(anchor)
        if numbered and int(numbered[1]) in self._pages:
            return self._pages[int(numbered[1])]
        if anchor in self._exact:
            return self._exact[anchor]
        return self._nested(filter(None, anchor.split("#")))

    @cached_property
    def blocks(self) -> dict[str, re.Match[str]]:
        """The first mark of each `^block` id."""
        marks = list(pattern(BLOCK_ID).finditer(self.document.text))
        return {mark[1].lower(): mark for mark in reversed(marks)}

    def block(self, name: str) -> tuple[int, int] | None:
        """The first and last line of the paragraph, item or table that has a `^block` id."""
        mark = self.blocks.get(name.lower())
        if not mark:
            return None
        lines = self.document.text[: mark.end()].split("\n")
        first = last = len(lines) - 1
        stands_alone = lines[last].strip() == mark[0].strip()  # then it names the whole block above
        while stands_alone and first and not lines[first - 1].strip():
            first -= 1
        while first and lines[first - 1].strip() and not lines[first - 1].startswith("#"):
            if not stands_alone and pattern(rf"\s*{LIST_MARKER}").match(lines[first]):
                break
            first -= 1
        return first + 1, last + 1


# ---- Units of meaning ----------------------------------------------------------------------------
# A reply quotes whole units: a paragraph, a list item, a table's row, a few lines of code; or, of a
# long paragraph, some sentences. They are found when a reply needs them, in a stretch of lines.

WHOLE_CHARS = 260  # a paragraph up to this long is never cut
SHORTEST_SENTENCE = 50  # characters; a shorter one stays with its neighbour
LONGEST_SENTENCE = 500  # a longer one is cut between words
CODE_LINES = 6  # in one unit
WRAPPED_CHARS = 40  # an extracted line this long that ends no sentence goes on in the next
# The end of a sentence with the space after it, but not of `e.g.`, `Dr.` or `1.`.
SENTENCE_END = (
    r"(?:[!?]|\.(?<!\b[a-z]\.[a-z]\.)(?<!\b[A-Z][a-z]\.)(?<!^\d\.)(?<!\s\d\.)(?<!\bvs\.))"
    r"[\"')*_”’]*\s+(?![a-z\s])|[。！？][」』）]*\s*"
)
# A sentence that begins with one of these leans on the one before, and would mislead without it.
LEANING_WORDS = frozenset(
    "it its they their them this these that those such he she both but however otherwise instead "
    "so then thus therefore "
    "이 이는 이를 이러한 이것은 이렇게 그 그러나 그러면 하지만 따라서".split()
)
# The start of a line: its quote marks and indentation, and its list marker if it has one.
LINE_START = rf"([ \t>]*)({LIST_MARKER})?"
BARE_TABLE_RULE = r"\n[ \t>]*:?-+:? *\|[-|: ]*(?=\n)"  # `--- | ---`, with no bar at its start
PROSE, ITEM, ROW, CODE, PROPERTY = "prose", "item", "row", "code", "property"


class Unit(Record):
    start: int  # offsets in the document's text
    end: int
    first: int  # its lines
    last: int
    kind: str
    block: int  # where the paragraph that it is a part of starts
    lead: Unit | None  # what introduces it: a list's opening line or parent item, a table's header
    size: int  # of what a reader sees


class Lines:
    """A document's text by line, from 1."""

    def __init__(self, document: Document, is_typed: bool) -> None:
        self.document, self.text, self.is_typed = document, document.text, is_typed
        self._lines, self._unmuted = self.text.split("\n"), document.unmuted()
        self.offsets = [0, *accumulate(map(add, map(len, self._lines), repeat(1)))]
        self.body = self.line_at(frontmatter_end(self.text)) if is_typed else 1  # after properties

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, line: int) -> str:
        return self._lines[line - 1]

    def line_at(self, offset: int) -> int:
        return min(bisect_right(self.offsets, offset), len(self._lines))

    def between(self, first: int, last: int) -> str:
        return "\n".join(self._lines[first - 1 : last])

    @cached_property
    def _fences(self) -> list[int]:
        if not self.is_typed:
            return []
        return list(chain.from_iterable(fenced_spans(self.text)))

    def is_code(self, line: int) -> bool:
        return bisect_right(self._fences, self.offsets[line - 1]) % 2 == 1

    def is_fence(self, line: int) -> bool:
        """Whether a line of code is its block's first or last, and not a fence within it."""
        place = bisect_right(self._fences, self.offsets[line - 1])
        start, end = self._fences[place - 1 : place + 1]
        is_last = end < self.offsets[line] and self[line].lstrip("> \t").startswith(("```", "~~~"))
        return start == self.offsets[line - 1] or is_last

    def code_margin(self, line: int) -> int:
        """How far the fence over a line of code is indented."""
        fence = self._fences[bisect_right(self._fences, self.offsets[line - 1]) - 1]
        return len(leading(r"[> \t]*", self[self.line_at(fence)]))

    @cached_property
    def _bare_rows(self) -> set[int]:
        """The lines of the tables whose rows do not start with a bar."""
        rows = set()
        for rule in pattern(BARE_TABLE_RULE).finditer(self.text):
            line = self.line_at(rule.start())
            while line <= len(self) and "|" in self[line] and line not in rows:
                rows.add(line)
                line += 1
        return rows

    def is_row(self, line: int) -> bool:
        if not self.is_typed:
            return " | " in self[line]
        text = self[line]
        return "|" in text and (text.lstrip("> \t").startswith("|") or line in self._bare_rows)

    def without_asides(self, start: int, end: int, keep_inline: bool = False) -> str:
        """A stretch of the text with spaces for its comments, and HIDDEN for its other asides."""
        asides, at = self.document.asides, start
        text = self._unmuted
        pieces: list[str] = []
        for place in range(bisect_right(asides, start) // 2 * 2, bisect_left(asides, end), 2):
            is_comment = text.startswith(("<!--", "%%", "{/*", "\n", " ", ":"), asides[place])
            if is_comment or not keep_inline:
                first, last = max(start, asides[place]), min(end, asides[place + 1])
                filler = " " if is_comment else HIDDEN
                lines = text[first:last].split("\n")
                pieces += text[at:first], "\n".join(filler * len(line) for line in lines)
                at = last
        return "".join(pieces) + text[at:end]


def announces(text: str) -> bool:
    """Whether it ends with a colon, even in bold, and so opens what follows."""
    return text.rstrip("*_").endswith((":", "："))


class UnitReader:
    """Finds the units in some lines of one section."""

    def __init__(self, lines: Lines, first: int, last: int, whole: int = WHOLE_CHARS) -> None:
        self.units: list[Unit] = []
        self._lines, self._whole = lines, whole
        self._base = lines.offsets[first - 1]
        self._said = lines.without_asides(self._base, lines.offsets[last] - 1)
        self._open: list[int] = []  # the lines of the block that is being read
        self._kind, self._indent = PROSE, 0
        self._leads: list[tuple[int, Unit]] = []  # the open items and their opening, by indent
        self._header = self._header_above(first)
        for number, line in enumerate(self._said.split("\n"), first):
            self._take(number, line)
        self._close()

    def said(self, start: int, end: int) -> str:
        return self._said[start - self._base : end - self._base]

    def _header_above(self, line: int) -> Unit | None:
        """Of a table that the lines begin in the middle of."""
        top = line
        while top > 1 and self._lines.is_row(top - 1):
            top -= 1
        if top == line:
            return None
        start = self._lines.offsets[top - 1]
        size = len(self._lines[top])
        return Unit(start, start + size, top, top, ROW, start, None, size)

    def _kind_of(self, number: int, line: str, marker: str | None) -> str:
        """Empty for a line that says nothing: a blank one, a rule, a fence, a lone tag."""
        if self._lines.is_code(number):
            return CODE if line.strip("> \t") and not self._lines.is_fence(number) else ""
        said = pattern(r"</?\w+ ?/?>").sub("", line) if "<" in line else line
        if not pattern(r"[^\W_]").search(said):
            return ""
        if number < self._lines.body:
            return PROPERTY
        if self._lines.is_row(number):
            return ROW
        return ITEM if marker else PROSE

    def _goes_on(self, kind: str) -> bool:
        """Whether a line of some kind belongs to the open block."""
        if not self._open:
            return False
        if kind == CODE:
            return self._kind == CODE and len(self._open) < CODE_LINES
        if kind != PROSE or self._kind not in (PROSE, ITEM):
            return False
        above = self._lines[self._open[-1]]
        is_wrapped = len(above) >= WRAPPED_CHARS and above[-1] not in ".!?:。！？"
        return self._lines.is_typed or is_wrapped

    def _take(self, number: int, line: str) -> None:
        start = pattern(LINE_START).match(line)
        prefix, marker = start.groups() if start else ("", None)
        kind = self._kind_of(number, line, marker) if line else ""
        if not self._goes_on(kind):
            self._close()
            indent = prefix.replace("> ", "").replace(">", "")
            self._kind, self._indent = kind, len(indent.expandtabs(4))
        if kind:
            self._open.append(number)
        if self._header and not self._lines.is_row(number):
            self._header = None

    def _lead(self) -> Unit | None:
        if self._kind == ROW and self._header:
            return self._header
        # An opening line leads the items at its own indent; an item, only what is indented more.
        while self._leads and self._kind != CODE:
            indent, lead = self._leads[-1]
            is_opening = lead.kind == PROSE and self._kind != PROSE
            if indent < self._indent or (is_opening and indent == self._indent):
                break
            self._leads.pop()
        if not self._leads or self._kind == PROPERTY:
            return None
        lead = self._leads[-1][1]
        is_opening = announces(self.said(lead.start, lead.end))
        is_needed = is_opening or lead.kind == ITEM or self._kind == ITEM
        return lead if is_needed and self._kind != ROW else None

    def _close(self) -> None:
        if not self._open:
            return
        start, end = self._lines.offsets[self._open[0] - 1], self._lines.offsets[self._open[-1]] - 1
        self._open, lead = [], self._lead()
        parts = []
        for first, last in self._parts(start, end):
            lines = self._lines.line_at(first), self._lines.line_at(last - 1)
            size = len(" ".join(self.said(first, last).replace(HIDDEN, "").split()))
            parts.append(Unit(first, last, *lines, self._kind, start, lead, size))
        self.units += parts
        if self._kind == ROW:
            self._header = self._header or parts[0]
        elif self._kind == PROSE:
            self._leads.append((self._indent, parts[-1]))  # its end opens a list
        elif self._kind == ITEM:
            self._leads.append((self._indent, parts[0]))

    def _parts(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        """A block whole or, if it is long, by its sentences."""
        text = self.said(start, end).rstrip()
        cuts = [0]
        if self._kind in (PROSE, ITEM, PROPERTY) and len(text) - text.count(HIDDEN) > self._whole:
            for stop in pattern(SENTENCE_END).finditer(text):
                if _is_fit_cut(text, cuts[-1], stop.end()):
                    cuts.append(stop.end())
        longest = LONGEST_SENTENCE if self._kind in (PROSE, ITEM) else 2 * LONGEST_SENTENCE
        for first, last in zip(cuts, [*cuts[1:], len(text)]):
            while (
                last - first - text.count(HIDDEN, first, min(last, first + 9 * longest)) > longest
            ):
                space = text.rfind(" ", first + longest // 2, first + longest)
                cut = space + 1 if space > 0 else first + longest
                yield start + first, start + first + len(text[first:cut].rstrip())
                first = cut
            yield start + first, start + first + len(text[first:last].rstrip())


def _is_fit_cut(text: str, start: int, cut: int) -> bool:
    """Whether a sentence that starts a unit, and the one after it, can each stand alone."""
    if min(cut - start, len(text) - cut) < SHORTEST_SENTENCE:
        return False
    is_leaning = leading(r"\w+", text[cut : cut + 12]).lower() in LEANING_WORDS
    return not is_leaning or cut - start > WHOLE_CHARS


class Markup(Record):
    sign: str  # without which it is not looked for
    source: str
    shown: str = r"\1"


SILENT_TAGS = "a|b|i|p|u|br|button|code|div|em|figure|img|kbd|mark|small|span|strong|sub|sup"
# Markup that says nothing. The order matters: an image may stand in a link.
MARKUP = (
    # ![[icon.svg]]
    Markup("![[", r"(?i)!\[\[[^\[\]]*\.(?:png|jpe?g|gif|webp|svg)\b[^\[\]]*\]\]", "(image)"),
    Markup("[[", r"!?\[\[(?:[^\[\]|]*(?:\||\]\[))?([^\[\]]*)\]\]"),  # [[target|label]]
    Markup("![", rf"!\[([^\[\]]*){DESTINATION}"),  # ![alt](a.png)
    Markup("](", rf"\[((?:[^\[\]]|\[[^\[\]]*\]){{0,500}}){DESTINATION}"),  # [label](a.md)
    Markup("][", r"(?<![\w\]])!?\[([^\[\]]+)\]\[[^\[\]]*\]"),  # [label][name]
    Markup("**", r"(?<![\w*])\*\*(?=[^\s*])([^*]{1,500})(?<=\S)\*\*"),  # **bold**
    Markup("<", rf"</?(?:{SILENT_TAGS})\b(?!-)[^<>]*>", ""),
    Markup("^", r"(?m)\s\^[A-Za-z0-9-]+$", ""),  # a block's id
    Markup("[!", r"(?m)^\[!(\w+)\][-+]? +(\S.*)", r"[\1: \2]"),  # > [!note] Its title
    Markup("[!", r"\[!(\w+)\][-+]?", r"[\1]"),
    Markup("<!--", r"<!--(.{0,200}?)-->"),  # in a heading, where a site's generator may show it
    Markup("{", r"\{(?::| ?#| \.| id=)[^{}]*\}", ""),  # {#id}, {: .note}
)


CODE_STAND_IN = 0xF0000  # a private-use character for each code span, while markup is taken out


def plain_prose(markdown: str) -> str:
    """Some lines of one block as a reader sees them, on one line."""
    spans: dict[int, str] = {}

    def set_aside(span: re.Match[str]) -> str:
        spans[CODE_STAND_IN + len(spans)] = span[0]
        return chr(CODE_STAND_IN + len(spans) - 1)

    text = "\n".join(line.lstrip("> \t") for line in markdown.split("\n"))
    text = pattern("`[^`]{1,500}`").sub(set_aside, text)
    for markup in MARKUP:
        if markup.sign in text:
            text = pattern(markup.source).sub(markup.shown, text)
    return " ".join(text.translate(spans).split())


# ---- Guarded sections ----------------------------------------------------------------------------
# A note that cites a part of a file holds while that part is the same, and nothing has been put
# where a page says that it no longer applies: in its headings, near its top, or in its properties.

QUOTE_CHARS = 1200
CUT = "…"  # a line of a quote that stands for what is left out
STATUS_LIKE = (  # in the name of a property
    r"(?i)^title$|stat(?:us|e)|stage|lifecycle|deprecat|supersed|replac|obsolet|outdated|archiv"
    r"|withdraw|draft|retire|expir|valid"
)
HEADING_MARKS = rf"^[\s>]*(?:{LIST_MARKER}[\s>]*(?=#))?[#*=]+\s|\s#+\s*$"
UNDERLINE = r"\s*([^\w\s])\1*\s*"
SAME_SECTION = 0.5  # of a quote's words, for a section under another heading to be taken for it


class Breach(Record):
    """A guard that has failed."""

    guard: str  # file, text, headings, blocks or status
    detail: str
    section: int | None = None  # the position of the one to read


class GuardedDocument:
    """Makes the guards for parts of a document, and checks those that were made earlier."""

    def __init__(self, document: Document, is_typed: bool) -> None:
        self.document, self.lines = document, Lines(document, is_typed)
        self._block_counts: dict[int, int] = {}
        self._named: dict[str, list[int]] = defaultdict(list)
        self._above: list[tuple[int, ...]] = []  # the positions of each section's ancestors
        chain: tuple[int, ...] = ()
        for position, section in enumerate(document.sections):
            self._named[self._name(position)].append(position)
            chain = tuple(at for at in chain if 0 < document.sections[at].level < section.level)
            self._above.append(chain)
            chain += (position,)
        headed = (at for at, section in enumerate(document.sections) if section.level)
        self._first = next(headed, None)

    def _name(self, position: int) -> str:
        section = self.document.sections[position]
        return section.heading if section.level and not section.page else ""

    def bounds(self, position: int, guard: Guard) -> tuple[int, int]:
        """The first and last line of the sections that a guard covers, if they start there."""
        final = min(position + guard.sections, len(self.document.sections)) - 1
        first = self.document.sections[position].line
        if not guard.with_properties:
            first = max(first, self.lines.body)
        return first, self.document.section_lines(final)[1]

    @cached_property
    def _plain(self) -> list[str]:
        """Each line, from 0, with single spaces and without what gives a heading its level."""
        lines = self.document.text.split("\n")
        for section in self.document.sections if self.lines.is_typed else ():
            if section.level:
                heading, below = lines[section.line - 1], lines[section.line : section.line + 1]
                lines[section.line - 1] = pattern(HEADING_MARKS).sub("", heading)
                if below and pattern(UNDERLINE).fullmatch(below[0]):
                    lines[section.line] = ""
        return [" ".join(line.split()) for line in lines]

    @cached_property
    def _ends(self) -> list[int]:
        """How many characters that are not white space there are up to the end of each line."""
        return [0, *accumulate(len(line) - line.count(" ") for line in self._plain)]

    def _digest(self, position: int, guard: Guard) -> str:
        first, last = self.bounds(position, guard)
        return sha256(" ".join(filter(None, self._plain[first - 1 : last])).encode())[:16]

    def _block_count(self, position: int | None) -> int:
        """Of a section's own paragraphs, quotes, tables and code blocks. List items are none."""
        if position is None:
            return 0
        if position not in self._block_counts:
            first, last = self.bounds(position, Guard())
            first += bool(self.document.sections[position].level)
            kinds = [self._line_kind(line) for line in range(first, last + 1)]
            runs = [kind for kind, _ in groupby(kinds)]
            # A line of prose straight after an item goes on with that item.
            starts = [b for a, b in zip(["", *runs], runs) if (a, b) != (ITEM, PROSE)]
            self._block_counts[position] = sum(kind not in ("", ITEM) for kind in starts)
        return self._block_counts[position]

    def _line_kind(self, line: int) -> str:
        """The same for the lines of one block; empty between blocks."""
        text = self.lines[line]
        if self.lines.is_code(line):
            return CODE
        if not self._plain[line - 1].strip("> "):
            return ""
        if pattern(rf"[\s>]*{LIST_MARKER}|\s\s|\t").match(text):
            return ITEM
        if self.lines.is_row(line):
            return ROW
        if not self.lines.is_typed:  # extracted text has no blank lines
            return str(line)
        return leading(r"\s?(?:[><]|!!!|:::)", text) or PROSE

    def _watched(self, position: int) -> list[int | None]:
        """The sections in which a notice would stand, as for Guard.blocks."""
        intro = None if self.document.sections[0].level else 0
        return [intro, self._first, *self._above[position]]

    @cached_property
    def _status(self) -> str:
        found = [
            f"{key.lower()}: {', '.join(values)}"
            for key, values in self.document.properties
            if values and pattern(STATUS_LIKE).search(key)
        ]
        found += ["#" + tag for tag in self.document.tags if tag.rpartition("/")[2] in RETIRED]
        return "; ".join(sorted(found))

    def _surroundings(self, position: int) -> Guard:
        sections = self.document.sections
        return Guard(
            heading=self._name(position),
            above=tuple(sections[at].heading for at in self._above[position]),
            title=self.document.title if self._first is None else sections[self._first].heading,
            blocks=tuple(map(self._block_count, self._watched(position))),
            status=self._status,
        )

    # Making

    def guard(self, first: int, last: int) -> Guard:
        """For the sections that hold some lines of the text."""
        position = self.document.section_at(first)
        guard = self._surroundings(position)._replace(
            sections=self.document.section_at(last) - position + 1,
            with_properties=first < self.lines.body,
        )
        before = self._ends[self.bounds(position, guard)[0] - 1]
        guard = guard._replace(
            text=self._digest(position, guard),
            span=(self._ends[first - 1] - before, self._ends[last] - before),
        )
        lines = tuple(map(self.document.source_line, self.cited(position, guard)))
        return guard._replace(lines=lines)

    def quote(self, position: int, guard: Guard) -> str:
        """The guarded sections or, if they are long, the cited lines and what fits around them."""
        top, bottom = self.bounds(position, guard)
        first, last = self.cited(position, guard)
        offsets = self.lines.offsets
        spare = max(0, QUOTE_CHARS - (offsets[last] - offsets[first - 1]))
        start = min(offsets[first - 1] - spare // 2, offsets[bottom] - QUOTE_CHARS)
        first = min(first, max(top, bisect_left(offsets, start) + 1))
        last = max(first, min(bottom, bisect_right(offsets, offsets[first - 1] + QUOTE_CHARS) - 1))
        text = self.lines.between(first, last).strip("\n")
        head = [CUT] if first > top else []
        tail = [CUT] if last < bottom or len(text) > QUOTE_CHARS else []
        return "\n".join([*head, text[:QUOTE_CHARS], *tail])

    # Checking

    def cited(self, position: int, guard: Guard) -> tuple[int, int]:
        """The lines of the text that a guard cites, if its sections are there and the same."""
        top, bottom = self.bounds(position, guard)
        start, end = (self._ends[top - 1] + offset for offset in guard.span)
        first = max(1, min(bottom, bisect_right(self._ends, start)))
        return first, max(first, min(bottom, bisect_left(self._ends, end)))

    def find(self, guard: Guard, quote: str) -> int | None:
        """The position of the section that a guard was made for, even if it has changed."""
        named = self._named.get(guard.heading, [])
        same = {at for at in named if self._digest(at, guard) == guard.text}
        if not (same or (named and guard.heading)):
            return self._most_like(quote)

        def unlikeness(position: int) -> tuple[bool, bool, int]:
            line = self.document.source_line(self.document.sections[position].line)
            is_elsewhere = self._surroundings(position).above != guard.above
            return is_elsewhere, position not in same, abs(line - guard.lines[0])

        return min(named, key=unlikeness)

    @cached_property
    def _section_words(self) -> list[set[str]]:
        spans = map(self.document.section_lines, range(len(self.document.sections)))
        return [set(self.lines.between(*span).split()) for span in spans]

    def _most_like(self, quote: str) -> int | None:
        words = set(quote.split()) - {CUT}
        shared = [len(words & own) for own in self._section_words]
        return shared.index(max(shared)) if max(shared) > SAME_SECTION * len(words) else None

    def breaches(self, position: int | None, guard: Guard) -> list[Breach]:
        """Every guard that fails, since a review must not end at the first."""
        name = f"“{guard.heading}”" if guard.heading else "the cited text"
        if position is None:
            return [Breach("text", f"{name} is gone")]
        now, found = self._surroundings(position), []
        if now.heading != guard.heading or self._digest(position, guard) != guard.text:
            found.append(Breach("text", f"{name} changed", position))
        old, new = (" › ".join(unique([each.title, *each.above])) for each in (guard, now))
        if (guard.title, guard.above) != (now.title, now.above):
            found.append(Breach("headings", f"the headings over it were “{old}”, and are “{new}”"))
        for at, before, count in zip(self._watched(position), guard.blocks, now.blocks):
            if at is not None and count > before and not 0 <= at - position < guard.sections:
                part = f"“{self._name(at)}”" if self._name(at) else "the intro"
                found.append(Breach("blocks", f"{part} gained a block", at))
        if now.status != guard.status:
            old, new = (f"“{one_line(x.status)}”" if x.status else "none" for x in (guard, now))
            found.append(Breach("status", f"its status was {old}, and is {new}"))
        return unique(found)


# ==================================================================================================
# Vault
# ==================================================================================================

STATE_FOLDER = ".wikimap"
INDEX_FILE = ".wikimap/index.db"
LOG_FILE = ".wikimap/semantics.jsonl"
CONFIG_FILE = ".wikimap/config.json"
LOCK_FILE = ".wikimap/lock"
ATTRIBUTES_FILE = ".wikimap/.gitattributes"
JOURNAL_FILE = ".wikimap/journal.json"
LOCAL_FOLDER = ".wikimap/local"  # for what must not leave this copy
IGNORE_FILE = ".wikimapignore"
DEFAULT_MAP = "MAP.md"
FALLBACK_MAP = ".wikimap/MAP.md"
MAP_TITLE, MAP_NOTICE = "# Wiki Map", "auto-generated by wikimap"
TEMPORARY_SUFFIX = ".wikimap-tmp"
GIT_FILES = {
    ".wikimap/.gitignore": f"index.db*\nlock\njournal.json\nMAP.md\n*{TEMPORARY_SUFFIX}\n",
    ATTRIBUTES_FILE: "semantics.jsonl merge=union eol=lf\n",
    f"{LOCAL_FOLDER}/.gitignore": "*\n",
}
TEMPORARY_NAME = rf"(?:\.(\d{{1,9}})-[0-9a-f]{{8}})?\{TEMPORARY_SUFFIX}"  # with its process's id
# What programs keep beside a file: ours, macOS's attributes, and the locks of Office and Emacs.
SIDE_FILE = rf"(?:{TEMPORARY_NAME}|\._[^/]*|~\$[^/]*\.(?i:docx|xlsx|pptx)|\.#[^/]*)"
SKILL_NAMES = ("wikimap", "graphify-to-wikimap")
LOCK_WAIT_SECONDS = 600

# ---- Dialects ------------------------------------------------------------------------------------
# Other programs keep vaults by other rules. A marker file says that a folder, with all below it, is
# a site of one of them. Parsers know nothing of this: a dialect reads a Document a second time.


class Site(Record):
    """A folder that has a marker, and what the marker says."""

    folder: str = ""  # empty, or ending with a slash
    name: str = ""  # of its dialect
    settings: dict[str, str] | None = None  # as SITE_SETTINGS finds them
    redirects: dict[str, list[str]] | None = None  # the old addresses, by the new one

    @property
    def dialect(self) -> Dialect:
        return DIALECTS[self.name]

    def setting(self, name: str) -> str:
        return self.settings.get(name, "") if self.settings else ""

    def roots(self) -> list[str]:
        """The folders whose files may be served from its root, the likeliest first."""
        names = [self.setting("content"), *self.dialect.contents.split()]
        return unique([*(self.folder + name for name in names if name), self.folder[:-1]])

    def served(self, path: str) -> str:
        """A path without an extension, with its names as they stand in a URL."""
        folder, rest = path[: len(self.folder)], path[len(self.folder) :]
        for source, replacement in self.dialect.served:
            rest = pattern(source).sub(replacement, rest)
        return folder + rest

    def lead_of(self, url: str) -> str:
        """The start of a URL that stands for the root: its base path, or an alias such as `@`."""
        base, route = self.setting("base"), self.setting("route")
        for lead in base + route, base:
            if lead and (url + "/").startswith(lead + "/"):
                return lead
        return leading(ROOT_ALIAS, url) if self.dialect.is_served else ""


NO_SITE = Site()
ROOT_ALIAS = r"(?:@site|[@~]|\{\w+\})(?=/)|@(?=\w+/)"  # @site/a, ~/a, {filename}/a, @assets/a
INDEX_STEMS = ("index", "_index", "readme")  # such a page is served as its folder
PAGE_ENDING = r"(?i)(?:(?:\A|/)index)?(?:\.html?)?/?\Z"  # which a URL may have or lack
SITE_SETTINGS = {  # as any generator's settings may spell them
    "base": r"(?im)^[^#/\n]*?\b(?:base_?url|base|site_url|base_?path|path_?prefix)"
    r"""["']?\s*[:=] *["']?(?:https?://[^/\s]+)?((?:/[\w.~-]+)+)""",
    "content": r"(?m)^[ \t\"']*(?:docs_dir|contentDir|srcDir|src|source|source_dir|input)"
    r"""["']? *[:=] *["']?(?:\./)?(\w[\w-]*(?:/\w[\w-]*)*)(?![\w.:-])""",
    "route": r"""routeBasePath: *["']/?(\w[\w/-]*\w)""",
    "language": r"""(?im)^defaultContentLanguage *[:=] *["']?([\w-]+)""",
    "posts/": r"""(?m)^permalink: *["']?(\S*:[^\s"']+)""",
    "day": r'(?m)^[^;\n]*:journal/page-title-format +"([^"\n]{1,40})"',
}
SECTION_PERMALINKS = (  # a folder's name and the form of its URLs, in Hugo and in Jekyll
    r"""(?m)^[ \t]*(?!permalink)(\w+) *[:=] *["']?(/[^\s"':]*:[a-z][^\s"']*)""",
    r"""(?m)^  (\w+):\n(?:    .*\n){0,9}?    permalink: *["']?([^\s"']+)""",
)
SITE_PATH = r"""(/[^\s"',:#]*|(?<![\w./-])[\w./-]+\.md)"""
REDIRECTS = (  # each has the old address and the new, or the same backwards
    (rf"""(?m)^[ \t"']*{SITE_PATH}["']?[ \t:=]+["']?{SITE_PATH}""", False),
    (
        rf"""\b(?:from|source)[ "':=]+{SITE_PATH}[\s"',]+(?:to|destination)[ "':=]+{SITE_PATH}""",
        False,
    ),
    (rf"""\bto[ "':=]+{SITE_PATH}[\s"',]+from[ "':=\[]+{SITE_PATH}""", True),
)
REDIRECT_FILES = ("_redirects", "public/_redirects", "static/_redirects", "netlify.toml")
POST_NAME = r"(?:(\d{4})-(\d\d)-(\d\d)-)?(.*)"
LANGUAGE = r"[a-z]{2}(?:-[a-z]{2,4})?"
POST_PERMALINK = "/:categories/:year/:month/:day/:title"


def served_folder(path: str) -> str:
    """The folder that a page is, where URLs are pretty: `a/b` for `a/b.md` and `a/b/index.md`."""
    folder, stem = posixpath.dirname(path), stem_of(path)
    return folder if stem.lower().partition(".")[0] in INDEX_STEMS else posixpath.join(folder, stem)


def bare_address(url: str) -> str:
    return pattern(PAGE_ENDING).sub("", url, 1).strip("/")


def _permalink(site: Site, path: str, document: Document, root: str) -> str:
    """The URL that a page's properties or its site's settings give it; empty if neither does."""
    folder, _, name = served_folder(path)[len(root) :].strip("/").rpartition("/")
    above, is_post, _ = f"/{folder}/".partition("/_posts/")
    section, _, below = ("posts" if is_post else folder.lstrip("_")).partition("/")
    form = first_value(document, *(("permalink", "url", "path") if site.name else ("permalink",)))
    if not form or pattern(URL_SCHEME).match(form):
        is_listing = stem_of(path).startswith("_index")
        form = "" if is_listing else site.setting(section + "/") or POST_PERMALINK * bool(is_post)
    post = pattern(POST_NAME).match(name)
    if not (form and post):
        return ""
    date = pattern(DATE).match(first_value(document, "date"))
    year, month, day = (date or post).groups("")[:3]
    title = slug_of(document.title) if site.name == "hugo" else post[4]
    slug, properties = first_value(document, "slug"), dict(document.properties)
    categories = properties.get("categories") or properties.get("category", [])
    values = {
        **dict.fromkeys(("name", "filename", "contentbasename"), site.served(name)),
        **dict.fromkeys(("section", "collection"), section),
        "sections": folder,
        "year": year,
        "month": month.zfill(2),
        "day": day.zfill(2),
        "slug": slug or title,
        "title": title if site.name == "hugo" else slug or title,
        "path": f"{below}/{name}",
        "categories": "/".join([above * bool(is_post), *" ".join(categories).split()]),
        "output_ext": ".html",
    }
    form = pattern(r"\{\{ ?page\.fileSlug ?\}\}").sub(":name", form)
    url = pattern(r":([a-z_]+)").sub(lambda word: values.get(word[1], ""), form)
    return "" if "{" in url else pattern("/+").sub("/", "/" + url)


def _addresses(site: Site, path: str, document: Document) -> Names:
    """Where a page is served and where it was, each after the folder that is `/`.

    If that is not where its file is, also the folder that its own relative URLs start from.
    """
    content = next(root for root in site.roots() if is_under(path, root))
    root, place = site.served(content), served_folder(path)
    language = site.name == "hugo" and pattern(rf"\.({LANGUAGE})\Z").search(stem_of(path))
    if language:  # `a.fr.md` is served as `/fr/a/`
        place = served_folder(path.replace(language[0] + ".", "."))
        if language[1] != (site.setting("language") or "en"):
            root = f"{root}/{language[1]}"
            place = root + place[len(content) :]

    def from_root(url: str) -> str:
        return posixpath.join(root, bare_address(url)).rstrip("/")

    own, addresses, permalink = site.served(place), [], _permalink(site, path, document, content)
    slug = first_value(document, "slug", *["id"] * (site.name == "docusaurus"))
    if permalink:
        addresses.append(from_root(permalink))
    elif slug:  # to some generators it is the last name, and to others the whole path
        if not slug.startswith("/"):
            addresses.append(posixpath.join(posixpath.dirname(own), bare_address(slug)))
        addresses.append(from_root(slug))
    elif site.name or stem_of(path) == "_index":
        addresses.append(own)
    yield from ((address, "url") for address in addresses)
    if site.name and (permalink or slug):
        is_folder = (
            permalink.endswith(("/", "/index.html")) if permalink else site.dialect.is_pretty
        )
        yield (addresses[0] if is_folder else posixpath.dirname(addresses[0])) + "/", "start"
    olds = list(dict(document.properties).get("redirect_from", ()))
    for alias in document.aliases:
        if alias.startswith("/") or (site.name and "/" in alias):
            olds.append(alias)
        elif site.name == "hugo":
            yield posixpath.join(posixpath.dirname(own), alias), "redirect"
    for address in addresses if site.redirects else ():
        for start in unique([root, site.folder]):
            olds += (site.redirects or {}).get(caseless(address[len(start) :].strip("/")), ())
    for old in olds:
        yield from ((from_root(old), "redirect"), (site.folder + bare_address(old), "redirect"))


DAY_FORMAT = "MMM do, yyyy"  # of a journal's title, unless the graph has its own
DAY_CODE = r"yyyy|M+|do|d+|E+"
DAY_CODES = {"yyyy": "%Y", "MMMM": "%B", "MMM": "%b", "MM": "%m", "dd": "%d", "EEEE": "%A"}


def _day_title(stem: str, form: str) -> str:
    """That of the journal `2026_03_04`; empty for another page."""
    from datetime import date

    try:
        day = date.fromisoformat(stem.replace("_", "-") if len(stem) == 10 else "")
    except ValueError:
        return ""
    ending = "th" if 3 < day.day < 21 else {1: "st", 2: "nd", 3: "rd"}.get(day.day % 10, "th")
    plain = {"M": str(day.month), "d": str(day.day), "do": f"{day.day}{ending}"}

    def shown(code: re.Match[str]) -> str:
        return plain.get(code[0]) or day.strftime(DAY_CODES.get(code[0], "%a"))

    return pattern(DAY_CODE).sub(shown, form)


def _logseq_names(site: Site, path: str, document: Document) -> Names:
    stem = stem_of(path)
    day = _day_title(stem, site.setting("day") or DAY_FORMAT)
    name = percent_decoded(stem.replace("___", "/"))
    has_title = any(key.lower() == "title" for key, _ in document.properties)
    yield day or (has_title and document.title) or name, "page"
    for other in [name, name.replace(".", "/"), _day_title(stem, DAY_FORMAT), *document.aliases]:
        yield other, "title"


BLOCK_REFERENCE = r"\(\(([0-9a-f]{8}-[0-9a-f-]{27})\)\)"


def _logseq_links(site: Site, document: Document) -> Iterator[Link]:
    """A tag is a link too, and so is `((id))`. A tag or a day is a page even without a file."""
    text, lines = document.text, LineFinder(document.text)
    form = re.escape(site.setting("day") or DAY_FORMAT).replace("yyyy", "[0-9]{4}")
    is_day = pattern(pattern(DAY_CODE).sub("[0-9A-Za-z]{1,9}", form)).fullmatch
    prose = hidden_matches(ORG_CODE_BLOCK, text)
    for link in document.links:
        if link.kind == "wiki" and text.endswith("#[[", 0, link.start):
            link = link._replace(kind="tag")
        elif link.kind == "wiki" and is_day(link.target):
            link = link._replace(kind="day")
        if not prose.startswith((HIDDEN, "(("), link.start):
            yield link
    prose = hidden_matches(WIKILINK, hidden_matches(ORG_CODE_BLOCK, MarkdownScan(text).prose))
    tags = list(pattern(INLINE_TAG).finditer(prose))
    for field in pattern(r"(?m)^[ \t-]*tags::([^\n]*)").finditer(prose):
        item = rf"(?<=[:,]) *([^\s,#{HIDDEN}](?:[^,#{HIDDEN}]*[^\s,#{HIDDEN}])?)"
        tags += pattern(item).finditer(prose, *field.span(1))
    for tag in tags:
        yield Link("tag", tag[1], "", "", lines.line(tag.start()), *tag.span(1), "wiki", "")
    for block in pattern(BLOCK_REFERENCE).finditer(prose):
        yield Link("wiki", block[1], "", "", lines.line(block.start()), *block.span(1), "id", "")


NAMED_VAULT = r"dendron://([^/]*)/"
DENDRON_SIGNS = {"#": "tags.", "@": "user."}  # `#a.b` is a link to the note `tags.a.b`
DENDRON_TAG = r"(?<!\S)([#@])([^\W\d][\w-]*(?:\.[\w-]+)*)"
# The inside of `[[label|note#anchor]]`
LABEL_FIRST = r"(?:([^\[\]|\n]*)\|)? *((?: *[^\[\]#\s])*) *(?:#([^\[\]\n]*))?\]\]"


def _dendron_links(site: Site, document: Document) -> Iterator[Link]:
    """The label comes first, and an anchor may be a range: `[[label|note#a,1:#*]]`."""
    for link in document.links:
        parts = link.kind == "wiki" and pattern(LABEL_FIRST).match(document.text, link.start)
        if not parts:
            yield link
        elif not pattern(r"https?:|.*\*").match(parts[2]):
            anchor = pattern(r"[,:*>].*|\^(?:begin|end)\b").sub("", parts[3] or "")
            label, (start, end) = one_line(parts[1] or ""), parts.span(2)
            yield link._replace(target=parts[2], anchor=anchor, label=label, start=start, end=end)
    scan, lines = MarkdownScan(document.text), LineFinder(document.text)
    for tag in pattern(DENDRON_TAG).finditer(hidden_matches(WIKILINK, scan.prose), scan.body):
        target = DENDRON_SIGNS[tag[1]] + tag[2]
        yield Link("tag", target, "", "", lines.line(tag.start()), *tag.span(), "wiki", "")


ZETTEL_ID = r"(?:(?=[a-z]*\d)[0-9a-z]{4,}|[a-z]{4})(?=[ _-])"  # 202601020304, or zk's `w3xy`


def _title_names(site: Site, path: str, document: Document) -> Names:
    """The id that starts a file's name, its title, and that as a slug."""
    for name in leading(ZETTEL_ID, stem_of(path)), document.title, slug_of(document.title):
        yield name, "title"
    yield from ((alias, "title") for alias in document.aliases)


def _hugo_links(site: Site, document: Document) -> Iterator[Link]:
    """It runs its tags in code too."""
    starts = {link.start for link in document.links}
    tags = template_links(document.text, document.text, LineFinder(document.text))
    yield from document.links
    yield from (link for link in tags if link.syntax == "bare" and link.start not in starts)


class Dialect(Record):
    markers: str = ""  # any one of these; `a+b` needs both, and `*` is a script's extension
    own: str = ""  # the folders that the program keeps for itself, or generates
    names: Callable[[Site, str, Document], Names] = _addresses
    links: Callable[[Site, Document], Iterator[Link]] | None = None
    is_label_first: bool = False
    contents: str = ""  # the folders that are served as `/`
    served: Sequence[tuple[str, Any]] = ()  # replacements that turn a path into a URL
    is_pretty: bool = False  # `a/b.md` is `/a/b/`, and relative URLs start there

    @property
    def is_served(self) -> bool:
        return bool(self.contents)


SLUGGED = ((".+", lambda path: path[0].lower()), (" ", "-"))
DATED = (r"(?<![^/])(\d{4})-(\d\d)-(\d\d)-", r"\1/\2/\3/")
UNNUMBERED = (r"(?<![^/])\d+[-_. ]+(?=[^\d/])", "")
DIALECTS = {  # of two in one folder, the first counts
    "": Dialect(),
    "dendron": Dialect("dendron.yml", ".backup", links=_dendron_links, is_label_first=True),
    "logseq": Dialect(
        "logseq/config.edn logseq+pages logseq+journals", "logseq", _logseq_names, _logseq_links
    ),
    "zettelkasten": Dialect(".zk .marksman.toml .ztr-directory", ".zk", _title_names),
    "mkdocs": Dialect(
        "mkdocs.yml mkdocs.yaml zensical.toml", "site", contents="docs", is_pretty=True
    ),
    "zola": Dialect(
        "config.toml+content+templates zola.toml",
        "public",
        contents="content static",
        served=(*SLUGGED, (r"\d{4}-\d\d-\d\d[-_](?=[^/]*\Z)", ""), (r"[_.](?=[^/]*\Z)", "-")),
        is_pretty=True,
    ),
    "hugo": Dialect(
        "hugo.toml hugo.yaml hugo.json config.toml+content config.yaml+content "
        "config/_default/hugo.toml config/_default/config.toml config/_default/hugo.yaml",
        "public resources/_gen",
        links=_hugo_links,
        contents="content content/en static assets",
        served=(*SLUGGED, (r"[^\w/.+~@#-]", "")),
        is_pretty=True,
    ),
    "astro": Dialect(
        "astro.config.*",
        "dist .astro",
        contents="src/content/docs src/pages src/content public src",
        served=(*SLUGGED, (r"[^\w/-]", "")),
        is_pretty=True,
    ),
    "docusaurus": Dialect(
        "docusaurus.config.*",
        "build .docusaurus",
        contents="docs blog src/pages static",
        served=(
            (r"\Aversioned_docs/version-", "docs/"),
            DATED,
            UNNUMBERED,
            (r"(/[^/]+)\1\Z", r"\1"),
        ),
    ),
    "jekyll": Dialect(
        "_config.yml _config.yaml",
        "_site .jekyll-cache",
        contents="source",
        served=((r"(?<![^/])_", ""),),
    ),
    "eleventy": Dialect(
        ".eleventy.js eleventy.config.* gatsby-config.* pelicanconf.py",
        "_site .cache",
        contents="content src src/pages static public",
        is_pretty=True,
    ),
    "vitepress": Dialect(
        ".vitepress/config.* .vitepress .vuepress/config.* .vuepress",
        ".vitepress/dist .vitepress/cache .vuepress/dist .vuepress/.temp",
        contents="public .vuepress/public",
    ),
    "mdbook": Dialect("book.toml", "book", contents="src"),
    "site": Dialect(
        "_quarto.yml next.config.* nuxt.config.* svelte.config.* rspress.config.* mint.json "
        "docs.json .gitbook.yaml _sidebar.md conf.py+index.rst conf.py+index.md retype.yml",
        "_site _book _build .quarto",
        contents="content content/docs pages src/pages src/routes app docs public static",
        served=(UNNUMBERED, (r"/\+?page\Z", "")),
    ),
}


@lru_cache(maxsize=None)
def _markers() -> dict[str, list[tuple[int, str, list[str]]]]:
    """By the first name in each: its rank, its dialect, and the paths that must be there."""
    found = defaultdict(list)
    for rank, (name, dialect) in enumerate(DIALECTS.items()):
        for marker, script in product(dialect.markers.split(), ("js", "mjs", "cjs", "ts", "mts")):
            paths = marker.replace("*", script).split("+")
            found[paths[0].partition("/")[0]].append((rank, name, paths))
    return found


def _redirects(text: str, base: str) -> dict[str, list[str]]:
    def address(url: str) -> str:
        url = url[len(base) :] if url.startswith(base + "/") else url
        return bare_address(url[:-3] if url.endswith(".md") else url)

    found = defaultdict(list)
    for source, is_backwards in REDIRECTS:
        for pair in pattern(source).findall(text):
            old, new = reversed(pair) if is_backwards else pair
            found[caseless(address(new))].append(address(old))
    return found


def site_at(vault: Vault, place: str, names: Collection[str]) -> Site | None:
    """If a folder, in which there are some names, has a marker."""
    markers = [marker for name in _markers() if name in names for marker in _markers()[name]]
    for _, name, paths in sorted(markers, key=itemgetter(0)):
        if all(vault.exists(place + path) for path in paths):
            text = vault.settings_text(place + paths[0])
            found = ((key, pattern(source).search(text)) for key, source in SITE_SETTINGS.items())
            settings = {key: match[1] for key, match in found if match}
            for source in SECTION_PERMALINKS:
                settings.update((x + "/", form) for x, form in pattern(source).findall(text))
            if "route" in settings:
                settings["route"] = "/" + settings["route"]
            if not DIALECTS[name].is_served:
                return Site(place, name, {"day": settings.get("day", "")})
            text = "\n".join([text, *(vault.settings_text(place + x) for x in REDIRECT_FILES)])
            return Site(place, name, settings, _redirects(text, settings.get("base", "")))
    return None


def site_of(sites: dict[str, Site], path: str) -> Site:
    """The innermost one that holds a file. `sites` are by their folders."""
    while sites and path:
        path = path[: path.rfind("/", 0, -1) + 1]
        if path in sites:
            return sites[path]
    return NO_SITE


def links_in(site: Site, entry: Format, document: Document) -> Sequence[Link]:
    read_again = entry.is_typed and site.dialect.links
    if not read_again:
        return document.links
    return sorted(read_again(site, document), key=lambda x: (x.kind in MENTION_KINDS, x.start))


def obsidian_exclusions(vault: Vault) -> list[re.Pattern[str]]:
    """Its "excluded files": beginnings of paths, and /patterns/ too plain to take for ever."""
    found = []
    with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
        for rule in json.loads(vault.settings_text(".obsidian/app.json"))["userIgnoreFilters"]:
            if not (len(rule) > 2 and rule[0] == rule[-1] == "/"):
                found.append(re.compile(f"(?i)^(?=.){re.escape(rule) or '$'}"))
            elif not re.search(r"\)[*+{]", rule) and len(re.findall("[*+{?|]", rule)) <= 4:
                with suppress(re.error, OverflowError):
                    found.append(re.compile(rule[1:-1], re.IGNORECASE))
    return found


# ---- Ignore rules --------------------------------------------------------------------------------

ALWAYS_IGNORED = frozenset(
    ".obsidian .git .wikimap graphify-out node_modules .claude .github __pycache__ .venv "
    "venv .trash".split()
)
MANIFESTS = frozenset(
    "package.json pyproject.toml setup.py go.mod Cargo.toml pom.xml build.gradle build.gradle.kts "
    "composer.json Gemfile Package.swift pubspec.yaml mix.exs CMakeLists.txt".split()
)
BUILD_FOLDERS = frozenset(
    "build dist target vendor Pods _build .build .tox .nox .next .nuxt .gradle .dart_tool "
    ".mypy_cache .pytest_cache .ruff_cache htmlcov".split()
)


class Rule(Record):
    matches: Callable[[str], object]  # given a vault path
    ignores: bool  # false for a `!` rule
    folders_only: bool = False


ANY_FOLDERS = "(?:.*/)?"  # what `**/` stands for


def _with_stars(stretches: Sequence[str], star: str) -> str:
    """One pattern for some stretches of a glob, with a star between each two.

    Each inner stretch is taken where it first fits, and never tried elsewhere. That loses no
    match, and keeps `*a*a*a*a*b` from trying every way to divide a name.
    """
    first, *rest = stretches
    source = first
    for number, stretch in enumerate(rest[:-1]):
        if ANY_FOLDERS in stretch:  # it can end in several places, so it must stay free
            source += star + stretch
        else:
            source += f"(?=(?P<s{number}>{star}?{stretch}))(?P=s{number})"
    return source + star + rest[-1] if rest else source


def vault_rules(lines: Iterable[str]) -> list[Rule]:
    """Rules as 1.x reads them (`*` crosses `/`), plus `!` and git's anchoring by a leading `/`."""
    rules = []
    for line in (composed(line.strip()) for line in lines):
        if not line.strip("!") or line.startswith("#"):
            continue
        ignores = not line.startswith("!")
        name = (line if ignores else line[1:]).rstrip("/")
        if line.lstrip("!").startswith("/"):
            rules += git_rules([line], "")
        elif any(char in name for char in "/*?["):
            rules.append(_fnmatch_rule(name, ignores))
        else:
            rules.append(Rule(re.compile(rf"(?:^|/){re.escape(name)}\Z").search, ignores))
    return rules


def _fnmatch_rule(glob: str, ignores: bool) -> Rule:
    """The stars are joined here, since Python 3.8's own fnmatch can take for ever over them."""
    from fnmatch import translate

    stretches = [""]
    for token in pattern(r"(?s)\*+|\[!?\]?[^\]]*\]|.").findall(glob):
        if token.startswith("*"):
            stretches.append("")
        else:
            stretches[-1] += token
    sources = [translate(stretch)[: -len(r"\Z")] for stretch in stretches]
    return Rule(re.compile(_with_stars(sources, ".*"), re.DOTALL).fullmatch, ignores)


# The parts of a .gitignore pattern: `**/`, a last `/**`, `*`, `[a-z]`, `\#`, or any character.
GIT_TOKEN = (
    r"(?s)(?<![^/])(?:\*\*+/)+|(?<![^/])\*\*+\Z|\*+"
    r"|\[[!^]?(?:\[:\w+:\]|\\.|[^\\])(?:\[:\w+:\]|\\.|[^\]\\])*\]|\\.|."
)
GIT_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "blank": r" \t",
    "cntrl": r"\0-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r" \t\n\r",
    "upper": "A-Z",
    "xdigit": "0-9A-Fa-f",
}


def _bytewise(text: str) -> str:
    """With a character for each byte, as git's `?` matches one byte."""
    return text if text.isascii() else composed(text).encode("utf-8", "replace").decode("latin-1")


def _git_class(token: str) -> str:
    is_negated, members = token[1] in "!^", ""
    inside = token[1 + is_negated : -1]
    for name, low, high in pattern(r"(?s)\[:(\w+):\]|\\?(.)(?:-\\?(.))?").findall(inside):
        if name and name not in GIT_CLASSES:
            return "(?!)"
        members += GIT_CLASSES[name] if name else f"\\x{ord(low):02x}-\\x{ord(max(low, high)):02x}"
    return f"(?!/)[{'^' * is_negated}{members}]"


def _git_source(glob: str) -> str:
    stretches = ["" if "/" in glob else ANY_FOLDERS]  # a bare name matches at any depth
    for token in pattern(GIT_TOKEN).findall(glob[1:] if glob.startswith("/") else glob):
        if token.startswith("**") and token.endswith("/"):
            stretches[-1] += ANY_FOLDERS
        elif (
            token.startswith("**")
            and stretches[-1][-1:] in ("", "/")
            and glob.endswith("/" + token)
        ):
            stretches[-1] += "(?:.+)"
        elif token.startswith("*"):
            stretches.append("")
        elif token in ("[", "\\"):  # never closed, so git matches nothing
            return "(?!)"
        elif token.startswith("["):
            stretches[-1] += _git_class(token)
        else:
            stretches[-1] += "[^/]" if token == "?" else re.escape(token[-1])
    return _with_stars(stretches, "[^/]*")


def git_rules(lines: Iterable[str], folder: str, above: str = "", flags: int = 0) -> list[Rule]:
    """Those of a .gitignore in a folder of the vault, or of one that the way `above` leads from.

    Both are empty or end with a slash.
    """

    def rule(line: str) -> Rule:
        glob = line[1:] if line.startswith("!") else line
        is_folder = glob.endswith("/")
        source = re.escape(_bytewise(folder)) + _git_source(
            _bytewise(glob[:-1] if is_folder else glob)
        )
        matches = re.compile(source, re.DOTALL | re.ASCII | flags).fullmatch
        return Rule(lambda path: matches(_bytewise(above + path)), glob == line, is_folder)

    trimmed = (leading(r"(?s)(?: *(?:\\.?|[^\\ ]))*", line) for line in lines)  # but for `\ `
    return [rule(line) for line in trimmed if line and not line.startswith("#")]


def verdict(rules: Sequence[Rule], path: str, is_folder: bool) -> bool | None:
    """Whether the last rule that matches ignores the path; None if none matches."""
    path = composed(path)
    for rule in reversed(rules):
        if (is_folder or not rule.folders_only) and rule.matches(path):
            return rule.ignores
    return None


def never_indexed(folder: str) -> Collection[str]:
    """The names in a folder that no rule takes back: programs' own files, and ours."""
    ours = [IGNORE_FILE]
    if folder.endswith(".agents/skills/"):  # where `install --project` puts our skills
        ours += SKILL_NAMES
    return ALWAYS_IGNORED.union(ours)


def _text_of_file(location: str) -> str:
    """Empty unless it is a regular file that can be read."""
    with suppress(OSError):
        if os.path.isfile(location):
            with open(location, "rb") as file:
                return unix_lines(file.read().decode("utf-8-sig", "replace"))
    return ""


def _tracked_paths(data: bytes) -> Iterator[bytes]:
    """The names in git's index file, of version 2, 3 or 4."""
    version, at, path = data[7], 12, b""
    for _ in range(int.from_bytes(data[8:12], "big")):
        start = at + (64 if data[at + 60] & 0x40 else 62)
        if version == 4:  # each name first says how much of the one before to take off
            dropped = data[start] & 0x7F
            while data[start] & 0x80:
                start += 1
                dropped = (dropped + 1) << 7 | data[start] & 0x7F
            end = data.index(0, start + 1)
            path, at = path[: len(path) - dropped] + data[start + 1 : end], end + 1
        else:
            end = data.index(0, start)
            path, at = data[start:end], at + (end - at + 8) // 8 * 8
        yield path


class Checkout:
    """A git work tree. Its files are read, since running git would run what its settings name."""

    def __init__(self, top: str, root: str) -> None:
        self.top, self._root = top, root
        self.store = os.path.join(top, ".git")
        pointer = _text_of_file(self.store)  # a further work tree's, or a submodule's
        if pointer.startswith("gitdir:"):
            self.store = os.path.join(top, pointer[len("gitdir:") :].strip())
        common = _text_of_file(os.path.join(self.store, "commondir")).strip()
        self._common = os.path.join(self.store, common)

    @staticmethod
    def around(root: str) -> Checkout | None:
        folder = root
        while not os.path.lexists(os.path.join(folder, ".git")):
            if os.path.dirname(folder) == folder:
                return None
            folder = os.path.dirname(folder)
        return Checkout(folder, root)

    @cached_property
    def _tracked(self) -> list[str]:
        with suppress(OSError, ValueError, IndexError):
            location = os.path.join(self.store, "index")
            if os.path.isfile(location):
                with open(location, "rb") as file:
                    paths = _tracked_paths(file.read())
                    return sorted(composed(path.decode("utf-8", "replace")) + "/" for path in paths)
        return []

    def tracks(self, path: str) -> bool:
        """Whether git has a vault path, or anything under it. It then never ignores that."""
        wanted = os.path.relpath(os.path.join(self._root, path), self.top).replace(os.sep, "/")
        wanted = composed(wanted) + "/"
        at = bisect_left(self._tracked, wanted)
        return at < len(self._tracked) and self._tracked[at].startswith(wanted)

    def is_sparse(self) -> bool:
        return self._setting("sparsecheckout") == "true"

    @cached_property
    def _user_folder(self) -> str:
        return os.path.join(
            os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git"
        )

    @cached_property
    def _config(self) -> str:
        files = os.path.join(self._user_folder, "config"), os.path.expanduser("~/.gitconfig")
        own = os.path.join(self._common, "config"), os.path.join(self.store, "config.worktree")
        return "\n".join(map(_text_of_file, (*files, *own)))

    def _setting(self, name: str) -> str:
        values = pattern(rf'(?im)^\s*{name}\s*=\s*"?([^"#;\n]*)').findall(self._config)
        return values[-1].strip() if values else ""

    @property
    def flags(self) -> int:
        return re.IGNORECASE if self._setting("ignorecase") == "true" else 0

    def rules(self, folder: str) -> list[Rule]:
        """Those from outside the vault's .gitignore files, for its root or for a tree within it."""
        way = "" if folder else os.path.relpath(self._root, self.top).replace(os.sep, "/")
        names = [name for name in way.split("/") if name not in ("", ".")]
        excludes = os.path.expanduser(self._setting("excludesfile"))
        sources = [
            (os.path.join(self.top, excludes or os.path.join(self._user_folder, "ignore")), 0),
            (os.path.join(self._common, "info", "exclude"), 0),
            *((os.path.join(self.top, *names[:at], ".gitignore"), at) for at in range(len(names))),
        ]
        inward, outer = [], []
        for location, depth in sources:
            lines = _text_of_file(location).split("\n")
            inward += git_rules(lines, folder, "/".join([*names[depth:], ""]), self.flags)
            outer += git_rules(lines, "/".join([*names[:depth], ""]), flags=self.flags)
        # A vault that git ignores whole, as in a home folder's repository, is no part of that.
        is_ignored = any(verdict(outer, way, True) for way in accumulate(names, posixpath.join))
        return [] if is_ignored else inward


class FolderRules(Record):
    folder: str  # empty, or ending with a slash
    own: list[Rule]  # of .wikimapignore and --ignore
    git: list[Rule]  # all of git's that reach down to here
    checkout: Checkout | None = None  # the work tree that it is in
    is_excluded: bool = False  # by git, and entered only for the files in it that git tracks
    site: Site = NO_SITE

    def git_excludes(self, name: str, is_folder: bool) -> bool:
        return self.is_excluded or bool(verdict(self.git, self.folder + name, is_folder))

    def _is_programs_own(self, name: str) -> bool:
        path = (self.folder + name)[len(self.site.folder) :]
        is_content = is_under(self.site.setting("content"), path)
        return path in self.site.dialect.own.split() and not is_content

    def why(self, name: str, is_folder: bool, has_manifest: bool) -> str:
        """Which rule leaves out a name in this folder, if one does."""
        ours = verdict(self.own, self.folder + name, is_folder)
        if ours:
            return f"{IGNORE_FILE} or --ignore"
        if ours is None and has_manifest and is_folder and name in BUILD_FOLDERS:
            return "the rule for build folders"
        if ours is None and is_folder and self.site.name and self._is_programs_own(name):
            return f"the rule for the folders of {self.site.name}"
        if not self.git_excludes(name, is_folder):
            return ""
        return "" if self.checkout and self.checkout.tracks(self.folder + name) else ".gitignore"


# ---- The folder on disk --------------------------------------------------------------------------


class Settings(Record):
    map_path: str = DEFAULT_MAP  # empty: no map
    gitignore: bool = False
    follow_symlinks: bool = False
    encoding: str = ""  # of the text files that are not UTF-8 and do not say; empty: guess
    formats: tuple[tuple[str, str], ...] = ()  # extensions, each with the kind that it is read as

    def read_as(self, path: str) -> str:
        """The extension whose format a file is read in."""
        extension = extension_of(path)
        for mapped, kind in self.formats:
            if mapped == extension and format_of(path).kind != kind:
                return USUAL_EXTENSIONS[kind]
        return extension


def checked_format(extension: str, kind: object, remedy: str = "give") -> tuple[str, str]:
    kind = "md" if kind == "markdown" else kind
    if not pattern(r"\.?[^\s./\\]+").fullmatch(extension) or kind not in KINDS:
        raise WikimapError(
            f"cannot read {extension} as “{kind}”; {remedy} an extension and one of "
            f"{', '.join(KINDS)}, as in .csv=text"
        )
    return "." + extension.lstrip(".").lower(), str(kind)


def checked_encoding(name: str, remedy: str = "give") -> str:
    codec = text_codec(name)
    # Without a BOM these would take the byte order of the machine, and add a BOM to every edit.
    if codec in ("", "utf-16", "utf-32", "utf-8-sig"):
        raise WikimapError(
            f"cannot use the encoding {name}; {remedy} one such as cp1250, koi8-r or utf-16-le"
        )
    return codec


class Root(Record):
    folder: str
    is_vault: bool  # false if it is merely the current folder, which only `update` may index


def find_root(given: str | None, cwd: str) -> Root:
    """The given folder, or else the nearest vault at or above the current one."""
    if given:
        if not os.path.isdir(os.path.join(cwd, given)):
            raise WikimapError(f"{given} is not a folder; give --root the folder of your notes")
        return Root(os.path.realpath(os.path.join(cwd, given)), is_vault=True)
    folder = cwd
    while not os.path.isdir(os.path.join(folder, STATE_FOLDER)):
        if os.path.dirname(folder) == folder:
            return Root(os.path.realpath(cwd), is_vault=False)
        folder = os.path.dirname(folder)
    return Root(os.path.realpath(folder), is_vault=True)


def is_under(path: str, folder: str) -> bool:
    """Whether a vault path is a folder or is in it, in any letter case. Empty is the root."""
    return not folder or (caseless(path) + "/").startswith(caseless(folder) + "/")


def is_inside(location: str, folder: str) -> bool:
    """The same for resolved paths on disk."""
    return os.path.join(location, "").startswith(os.path.join(folder, ""))


def read_file(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except (FileNotFoundError, NotADirectoryError):
        return None


def write_target(location: str, base: str, name: str = "the project") -> str:
    """Where a write would land, if that is inside a folder and in no repository's own files.

    Every write to a path that someone else may have prepared is decided here.
    """
    real, base = os.path.realpath(location), os.path.realpath(base)
    if real == base or not is_inside(real, base):
        raise WikimapError(f"{location} leads outside {name}, to {real}; nothing is written there")
    if ".git" in caseless(real[len(base) :]).split(os.sep):
        raise WikimapError(f"{location} leads into git's own files; nothing is written there")
    return real


def refuse_symlink(location: str) -> None:
    """A file of ours is replaced whole, so a link in its place could cost someone another file."""
    if os.path.islink(location):
        raise WikimapError(f"{location} is a symlink, and is not written through; delete it first")


def _replace(temporary: str, path: str) -> None:
    """Windows refuses while any program has the file open, as a virus scanner briefly does."""
    for _ in range(10 if sys.platform == "win32" else 0):
        with suppress(PermissionError):
            return os.replace(temporary, path)
        time.sleep(0.05)
    return os.replace(temporary, path)


def replace_file(path: str, data: bytes, mode: int | None = None, durable: bool = True) -> None:
    """Write a file whole or not at all. It keeps its mode and owner unless a mode is given."""
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    temporary = os.path.join(folder, f".{os.getpid()}-{os.urandom(4).hex()}{TEMPORARY_SUFFIX}")
    try:
        with open(temporary, "xb") as file:
            with suppress(FileNotFoundError, PermissionError):
                old = os.stat(path)
                os.chmod(temporary, old.st_mode & 0o7777)
                if sys.platform != "win32":
                    os.chown(temporary, old.st_uid, old.st_gid)
            if mode is not None:
                os.chmod(temporary, mode)
            file.write(data)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        _replace(temporary, path)
    except BaseException:
        with suppress(OSError):
            os.chmod(temporary, 0o600)  # Windows deletes no file that is read-only
            os.unlink(temporary)
        raise


def is_abandoned(location: str) -> bool:
    """Whether a temporary file of ours has outlived the process that was writing it."""
    name = pattern(TEMPORARY_NAME).fullmatch(os.path.basename(location))
    if not name or os.lstat(location).st_mtime < time.time() - LOCK_WAIT_SECONDS:
        return bool(name)
    if sys.platform == "win32" or not name[1]:  # Windows deletes no file that is still open
        return sys.platform == "win32"
    try:
        os.kill(int(name[1]), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def sync_folder(path: str) -> None:
    """Make new names in a folder last. Not every system can."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class VaultLock:
    """Lets in one thread of one process at a time. It may be nested, and dies with the process."""

    def __init__(self) -> None:
        self._threads = RLock()  # the system's lock on the file does not tell threads apart
        self._is_held = False

    @contextmanager
    def holding(self, location: str) -> Iterator[None]:
        with self._threads:
            if self._is_held:
                yield
                return
            os.makedirs(os.path.dirname(location), exist_ok=True)
            descriptor = os.open(location, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                _take_lock(descriptor)
                self._is_held = True
                yield
            finally:
                self._is_held = False
                os.close(descriptor)


_LOCKS: dict[str, VaultLock] = {}  # by root, since a process may open one vault many times


def _take_lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        for _ in range(1 + LOCK_WAIT_SECONDS * 20):
            with suppress(OSError):
                msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
                return
            time.sleep(0.05)
        raise WikimapError("another wikimap holds the vault's lock; try again when it has ended")
    import fcntl

    fcntl.lockf(descriptor, fcntl.LOCK_EX)  # unlike flock, not inherited by our workers


CONSENT_HINT = "if that is your own doing, allow it with `wikimap update --follow-symlinks`"
PLACEHOLDERS = (".{}.icloud", "{}.cloud", "{}.cloudf", "{}.nextcloud", "{}.owncloud")
IN_PLACE_NS = 5 * 10**9  # a file that was written here, and not unpacked, has its two times as near


class Consent:
    """What this user has allowed in this copy of a vault: to follow links that lead out of it.

    Any file can be committed or packed, so a record that allows anything bears a seal.
    """

    def __init__(self, root: str) -> None:
        self._root, self._state = root, os.path.join(root, STATE_FOLDER)
        user = 0 if sys.platform == "win32" else os.getuid()
        self._file = os.path.join(root, *LOCAL_FOLDER.split("/"), f"consent-{user}")
        self._lock = os.path.join(root, *LOCK_FILE.split("/"))
        self._granted: bool | None = None

    def seal(self) -> str:
        """Only this copy has it: git cannot set a file's time, and no archive can set an inode."""
        try:
            lock, root = os.lstat(self._lock), os.stat(self._root)
        except OSError:
            return ""
        return f"{root.st_ino} {lock.st_ino} {lock.st_mtime_ns}"

    @property
    def is_state_elsewhere(self) -> bool:
        return os.path.realpath(self._state) != self._state

    def _line(self, follows: bool) -> str:
        seal = self.seal() if follows or self.is_state_elsewhere else ""
        return f"follow links: {'yes' if follows else 'no'} {seal}\n"

    def recorded(self) -> bool | None:
        """None if this copy has no record."""
        text = _text_of_file(self._file) if self.seal() else ""
        return next((follows for follows in (False, True) if text == self._line(follows)), None)

    def record(self, follows: bool) -> None:
        refuse_symlink(self._file)
        location = write_target(self._file, self._state, STATE_FOLDER)
        replace_file(location, self._line(follows).encode(), durable=False)

    def grant(self, follows: bool) -> None:
        """For this request, until it can be recorded."""
        self._granted = follows

    def given(self) -> bool | None:
        """None if the user has never used this copy."""
        answer = self.recorded() if self._granted is None else self._granted
        return self._given_to_the_release() if answer is None else answer

    def _given_to_the_release(self) -> bool | None:
        """1.0.0 kept no record, but it made its lock here and then wrote the setting here."""
        if os.path.lexists(os.path.dirname(self._file)) or not os.path.isfile(self._lock):
            return None
        checkout = Checkout.around(self._root)
        if checkout and checkout.tracks(STATE_FOLDER if self.is_state_elsewhere else LOCK_FILE):
            return None
        location = os.path.join(self._root, *CONFIG_FILE.split("/"))
        with suppress(OSError, ValueError, AttributeError):
            lock, config = os.lstat(self._lock), os.lstat(location)
            is_here = all(abs(x.st_ctime_ns - x.st_mtime_ns) < IN_PLACE_NS for x in (lock, config))
            if is_here and config.st_mtime_ns >= lock.st_mtime_ns:
                return json.loads(_text_of_file(location)).get("follow_symlinks") is True
        return False


class Vault:
    """A folder of documents. Paths are relative to it and use `/`."""

    def __init__(self, root: str, notify: Callable[[str], None]) -> None:
        self.root = root
        self.notify = notify  # tells the user something, beside the answer
        self.consent = Consent(root)
        self._lock = _LOCKS.setdefault(root, VaultLock())

    def on_disk(self, path: str) -> str:
        return os.path.join(self.root, *path.split("/"))

    def exists(self, path: str) -> bool:
        return os.path.lexists(self.on_disk(path))

    def read(self, path: str) -> bytes | None:
        """None unless we may read it, and it is a regular file: reading a pipe would never end."""
        location = self.on_disk(path)
        if not os.path.isfile(location):
            return None
        if not self.may_read(path):
            self.notify(f"{path} leads out of the vault, so it is not read; {CONSENT_HINT}")
            return None
        return read_file(location)

    def read_lines(self, path: str) -> list[str]:
        return decode(self.read(path) or b"").split("\n")

    def settings_text(self, path: str) -> str:
        """Of another program's settings; empty if there are none that we may read."""
        location = self.on_disk(path)
        return _text_of_file(location) if os.path.isfile(location) and self.may_read(path) else ""

    def stamp(self, path: str) -> Stamp | None:
        try:
            status = os.stat(self.on_disk(path))
        except OSError:
            return None
        return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)

    def relative(self, location: str) -> str | None:
        """The vault path of an absolute one, if that is inside the vault."""
        folder, name = os.path.split(os.path.normpath(location))
        with suppress(ValueError):  # another drive, or a NUL
            path = os.path.relpath(os.path.join(os.path.realpath(folder), name), self.root)
            if path.split(os.sep)[0] != os.pardir:
                return path.replace(os.sep, "/")
        return None

    def spelling(self, path: str) -> str:
        """A path with each name that is there already, in any case or form, as it is on disk."""
        found: list[str] = []
        for name in path.split("/"):
            names = []
            with suppress(OSError, ValueError):
                names = os.listdir(self.on_disk("/".join(found)))
            twins = [other for other in names if caseless(other) == caseless(name)]
            twins.sort(key=lambda other: (other != name, composed(other) != composed(name), other))
            found.append(twins[0] if twins else name)
        return "/".join(found)

    # What may be read and written

    def _base_of(self, path: str) -> str:
        """The folder that a path must stay in. With consent, ours may be kept elsewhere."""
        if not path.startswith(STATE_FOLDER + "/"):
            return self.root
        if self.consent.is_state_elsewhere and self.consent.given() is None:
            raise WikimapError(f"{STATE_FOLDER} is a link to another folder; {CONSENT_HINT}")
        return os.path.realpath(self.on_disk(STATE_FOLDER))

    def may_read(self, path: str) -> bool:
        """Without consent, no link leads out of the vault, or to a program's own files in it."""
        base, location = self._base_of(path), self.on_disk(path)
        real = os.path.realpath(location)
        if path.startswith(STATE_FOLDER + "/"):
            is_plain = is_inside(real, base)
        else:
            is_hidden = any(name.startswith(".") for name in real[len(base) :].split(os.sep))
            is_same = caseless(real) == caseless(os.path.normpath(location))
            is_plain = is_inside(real, base) and (is_same or not is_hidden)
        return is_plain or bool(self.consent.given())

    def writable(self, path: str) -> str:
        """Where a path is on disk, once it is certain that writing there stays in the vault."""
        real = write_target(self.on_disk(path), self._base_of(path), "the vault")
        if path.startswith(STATE_FOLDER + "/"):
            refuse_symlink(self.on_disk(path))
        elif is_inside(caseless(real), caseless(os.path.realpath(self.on_disk(STATE_FOLDER)))):
            raise WikimapError(f"{path} leads into {STATE_FOLDER}; choose another path")
        return real

    def write(self, path: str, data: bytes, durable: bool = True) -> None:
        replace_file(self.writable(path), data, durable=durable)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Keep every other writer out. This also marks the folder as a vault."""
        given = self.consent.given()  # first, since a new lock file would look like the release's
        with self._lock.holding(self.writable(LOCK_FILE)):
            if self.consent.recorded() is None:
                self.consent.record(bool(given))
            for path, text in GIT_FILES.items():
                if not self.exists(path):
                    self.write(path, text.encode(), durable=False)
            yield

    def _config(self) -> Json:
        try:
            config = json.loads("\n".join(self.read_lines(CONFIG_FILE)).strip() or "{}")
        except ValueError as error:
            raise WikimapError(f"{CONFIG_FILE} is not JSON ({error}); mend or delete it") from None
        if not isinstance(config, dict):
            raise WikimapError(f"{CONFIG_FILE} must hold a JSON object; mend or delete it")
        return config

    @cached_property
    def settings(self) -> Settings:
        config, values = self._config(), {**Settings()._asdict(), "formats": {}}
        for name, default in values.items():
            values[name] = config.get(name, default)
            if not isinstance(values[name], type(default)):
                example = json.dumps(default)
                raise WikimapError(f"{name} in {CONFIG_FILE} must be a value like {example}")
        if values["encoding"]:
            values["encoding"] = checked_encoding(values["encoding"], f"in {CONFIG_FILE}, write")
        remedy = f"in {CONFIG_FILE}, write"
        formats = (checked_format(name, kind, remedy) for name, kind in values["formats"].items())
        return Settings(**{**values, "formats": tuple(sorted(formats))})

    def save_settings(self, settings: Settings) -> None:
        if settings != self.settings:
            with self.lock():
                config = {**self._config(), **settings._asdict(), "formats": dict(settings.formats)}
                for name in "encoding", "formats":
                    if not config[name]:  # so that the file stays as 1.0.0 writes it
                        del config[name]
                self.write(CONFIG_FILE, json.dumps(config, indent=2).encode() + b"\n")
            self.settings = settings

    def remove_abandoned(self, paths: Iterable[str]) -> None:
        """Some temporary files, and those in our own folder, if a killed process left them."""
        names = os.listdir(self.on_disk(STATE_FOLDER))
        for path in [*paths, *(f"{STATE_FOLDER}/{name}" for name in names)]:
            with suppress(OSError, WikimapError):
                if is_abandoned(self.on_disk(path)):
                    refuse_symlink(self.on_disk(path))
                    os.unlink(self.writable(path))

    def is_gone(self, path: str) -> bool:
        """Whether a file has certainly been deleted, and is not merely out of reach just now."""
        folder = ""
        for name in path.split("/"):
            try:
                names = set(map(caseless, os.listdir(self.on_disk(folder))))
            except NotADirectoryError:
                return True
            except (OSError, ValueError):
                return False
            if caseless(name) not in names:
                has_stand_in = any(form.format(caseless(name)) in names for form in PLACEHOLDERS)
                checkout = Checkout.around(self.root)
                # An empty folder may be a drive that is not mounted, or a submodule not fetched.
                return bool(names) and not has_stand_in and not (checkout and checkout.is_sparse())
            folder = posixpath.join(folder, name)
        return False

    def is_generated_map(self, path: str) -> bool:
        """Whether a file is a map that we or 1.x wrote, and so may be replaced."""
        location = self.on_disk(path)
        if os.path.isfile(location) and not os.path.islink(location) and self.may_read(path):
            with suppress(OSError), open(location, "rb") as file:
                head = file.read(300).decode("utf-8-sig", "replace")
                return head.startswith(MAP_TITLE) and MAP_NOTICE in head
        return False


class IgnoreRules:
    """Decides what is left out of the index, for the walk and for paths that are yet to be."""

    def __init__(self, vault: Vault, patterns: Sequence[str] = ()) -> None:
        self._vault = vault
        self._own = vault_rules([*vault.read_lines(IGNORE_FILE), *patterns])
        self._known: dict[tuple[str, str], FolderRules] = {}

    def entering(
        self, above: FolderRules | None, folder: str, place: str, names: Collection[str]
    ) -> FolderRules:
        """The rules in a folder, whose own files are now in `place`. Both end with a slash."""
        rules, site = self._with_gits(above, folder, place), site_at(self._vault, place, names)
        if site:
            return rules._replace(site=site._replace(folder=folder))
        return rules._replace(site=above.site) if above else rules

    def _with_gits(self, above: FolderRules | None, folder: str, place: str) -> FolderRules:
        vault, rules = self._vault, FolderRules(folder, self._own, [])
        if not vault.settings.gitignore:
            return rules
        if above:
            is_excluded = above.git_excludes(folder[len(above.folder) : -1], True)
            rules = above._replace(folder=folder, is_excluded=is_excluded, site=NO_SITE)
        if not above or vault.exists(place + ".git"):  # no rule reaches into another repository
            checkout = Checkout.around(vault.root)
            if above:
                checkout = Checkout(vault.on_disk(place), vault.root)
            git = checkout.rules(folder) if checkout else []
            rules = FolderRules(folder, self._own, git, checkout)
        if os.path.islink(vault.on_disk(place + ".gitignore")):  # git does not follow one
            return rules
        lines = vault.read_lines(place + ".gitignore")
        flags = rules.checkout.flags if rules.checkout else 0
        return rules._replace(git=rules.git + git_rules(lines, folder, flags=flags))

    def _has_manifest(self, folder: str) -> bool:
        return any(self._vault.exists(folder + name) for name in MANIFESTS)

    def why(
        self, path: str, is_folder: bool = False, now: Callable[[str], str] | None = None
    ) -> str:
        """Why a path is not indexed, if it is not. Before a move, `now` says where a folder is."""
        rules, folder = None, ""
        for name in path.split("/"):
            place = posixpath.join(now(folder.rstrip("/")), "") if now else folder
            if (folder, place) not in self._known:
                self._known[folder, place] = self.entering(rules, folder, place, _markers())
            rules = self._known[folder, place]
            if name in never_indexed(folder) or pattern(SIDE_FILE).fullmatch(name):
                return "the rule for programs' own files"
            has_manifest = name in BUILD_FOLDERS and self._has_manifest(place)
            reason = rules.why(name, is_folder or folder + name != path, has_manifest)
            if reason:
                return reason
            folder += name + "/"
        return ""


class Walk:
    """One pass over the vault: its files with their stamps, and what was passed over."""

    def __init__(self, vault: Vault, patterns: Sequence[str] = ()) -> None:
        self.files: dict[str, tuple[int, ...]] = {}  # plain Stamps: this loop must be fast
        self.ignored: list[str] = []  # by the user's rules
        self.skipped: Counter[str] = Counter()  # by reason
        self.unreadable: list[Problem] = []
        self.side_files: list[str] = []
        self.sites: dict[str, Site] = {}  # by folder
        self._vault = vault
        self._rules = IgnoreRules(vault, patterns)
        self._entered = {vault.root}
        self._pending: deque[tuple[str, FolderRules | None]] = deque([("", None)])
        while self._pending:
            self._visit(*self._pending.popleft())

    def digest(self) -> str:
        """If this is as it was, so is every name and stamp."""
        names = [*self.files, "", *self.ignored, "", *(path for path, _ in self.unreadable)]
        checksum = zlib.crc32("\0".join([*names, self.conventions()]).encode())
        return f"{checksum} {hash(tuple(self.files.values()))}"

    def conventions(self) -> str:
        """All that a file's reading depends on, besides its path and bytes, as JSON."""
        settings = self._vault.settings
        return json.dumps([settings.encoding, settings.formats, sorted(self.sites.values())])

    def _visit(self, folder: str, above: FolderRules | None) -> None:
        try:
            entries = {entry.name: entry for entry in os.scandir(self._vault.on_disk(folder))}
            # A listing on Windows has no inodes, and asking for each would be slow.
            home = os.stat(self._vault.on_disk(folder)).st_ino if sys.platform == "win32" else 0
        except OSError as error:
            if not folder:
                raise
            self._cannot_read(folder, error)
            return
        rules = self._rules.entering(above, folder, folder, entries)
        if rules.site.name:
            self.sites[rules.site.folder] = rules.site
        self._drop_ours(folder, entries)
        self._drop_misnamed(folder, entries)
        self._drop_ignored(rules, entries)
        files = self.files
        # Of two symlinks to one folder, the same must win in every walk.
        for name in sorted(entries) if self._vault.settings.follow_symlinks else list(entries):
            entry = entries.pop(name)  # with its stat result, so that the memory is used again
            try:
                if entry.is_file(follow_symlinks=False) or self._is_linked_file(entry, folder):
                    status = entry.stat()
                    inode = status.st_ino or home
                    files[folder + name] = (
                        status.st_size,
                        status.st_mtime_ns,
                        status.st_ctime_ns,
                        inode,
                    )
                else:
                    self._enter_or_skip(entry, rules)
            except OSError as error:
                self._cannot_read(folder + name, error)

    def _cannot_read(self, path: str, error: OSError) -> None:
        self.unreadable.append(Problem(path, error.strerror or "unreadable"))

    def _may_follow(self, entry: os.DirEntry[str], folder: str) -> bool:
        if not self._vault.settings.follow_symlinks:
            return False
        if self._vault.may_read(folder + entry.name):
            return True
        self._vault.notify(f"links that lead out of the vault are not followed; {CONSENT_HINT}")
        return False

    def _is_linked_file(self, entry: os.DirEntry[str], folder: str) -> bool:
        return entry.is_symlink() and self._may_follow(entry, folder) and entry.is_file()

    def _enter_or_skip(self, entry: os.DirEntry[str], rules: FolderRules) -> None:
        is_link = entry.is_symlink()
        is_allowed = not is_link or self._may_follow(entry, rules.folder)
        if is_allowed and entry.is_dir() and (not is_link or self._is_first_visit(entry)):
            self._pending.append((rules.folder + entry.name + "/", rules))
        else:
            self.skipped["symlink" if is_link else "special file"] += 1

    def _is_first_visit(self, link: os.DirEntry[str]) -> bool:
        """False for a link to a folder that is reached another way, which could loop."""
        real = os.path.realpath(link.path)
        if any(is_inside(real, other) or is_inside(other, real) for other in self._entered):
            return False
        self._entered.add(real)
        return True

    def _drop_ours(self, folder: str, entries: dict[str, os.DirEntry[str]]) -> None:
        for name in never_indexed(folder):
            entries.pop(name, None)
        names = "/" + "/".join(entries) + "/"
        if "/." in names or "/~" in names:
            for name in pattern(f"/({SIDE_FILE})(?=/)").findall(names):
                if not entries[name[0]].is_dir():
                    self.side_files.append(folder + name[0])
                    del entries[name[0]]
        for path in folder + DEFAULT_MAP, self._vault.settings.map_path:
            name = path[len(folder) :]
            if path.startswith(folder) and name in entries and self._vault.is_generated_map(path):
                del entries[name]

    def _drop_misnamed(self, folder: str, entries: dict[str, os.DirEntry[str]]) -> None:
        """A name that is not UTF-8 can be neither stored nor printed."""
        names = "".join(entries)
        if well_formed(names) != names:
            for name in [name for name in entries if well_formed(name) != name]:
                self.unreadable.append(Problem(folder + well_formed(name), "the name is not UTF-8"))
                del entries[name]

    def _drop_ignored(self, rules: FolderRules, entries: dict[str, os.DirEntry[str]]) -> None:
        has_manifest = any(name in entries for name in MANIFESTS)
        if not (rules.own or rules.git or has_manifest or rules.site.name):
            return
        for name, entry in list(entries.items()):
            is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
            if rules.why(name, is_folder, has_manifest):
                self.ignored.append(rules.folder + name)
                del entries[name]


# ---- Link resolution -----------------------------------------------------------------------------


class Resolution(Record):
    path: str
    # relative, served (from the page as a folder), root, name, ambiguous (one of several of that
    # name), stem or alias; or by a name that its dialect gives it: page, title, id or redirect.
    how: str
    base: str = ""  # the folder that its path or address was followed from
    address: str = ""  # if it was found as it is served, rather than by its path


SITE_ENDINGS = ("/index.md", ".html", "/index.html", ".mdx", "/index.mdx", "/_index.md")
BY_PATH = ("wiki", "path")  # the syntaxes that are no URL
ANY_KEY = "/"  # of a link that names a folder's page, which a file of any name may be


def name_key(name: str) -> str:
    """What a link and every file that it could mean have in common."""
    return caseless(name.rstrip("/").rpartition("/")[2].partition(".")[0])


def link_key(target: str) -> str:
    target = target.replace("\\", "/")
    is_folder = target.endswith((".", "./", "index.html")) or target == "/"
    return ANY_KEY if is_folder else name_key(target)


def names_of(path: str, document: Document, site: Site) -> list[tuple[str, str, str]]:
    """The keys under which links find a file, each with its name and how; both empty for a path."""
    folder, _, name = path.rpartition("/")
    names = [(name_key(name), "", "")]
    if stem_of(name) in ("index", "_index"):  # a site serves it under the name of its folder
        names.append((name_key(folder), "", ""))
    others = [(alias, "alias") for alias in document.aliases]
    is_page = format_of(path).is_typed or (site.dialect.is_served and format_of(path).has_anchors)
    if is_page and not format_of(path).has_pages and (site.name or document.properties):
        others += site.dialect.names(site, path, document)
    if site.name == "logseq" or name.endswith(".org"):
        others += [(id_, "id") for id_ in dict(document.properties).get("id", ())]
    if name.endswith(".org"):  # for `roam:`, which no move can upset either
        others += [(title, "id") for title in (document.title, *document.aliases)]
    for other, how in others:
        if other or how == "url":  # where its links start is looked up by the file's own name
            names.append((name_key(name if how == "start" else other), other, how))
    return unique(names)


def _shortest_first(paths: Iterable[str]) -> list[str]:
    return sorted(sorted(paths), key=len)


def _joined(base: str, rest: str) -> str:
    place = f"{base}/{rest}".lstrip("/")
    if "/." in "/" + place or "//" in place or place.endswith("/"):
        place = posixpath.normpath(place)
    return "" if place == "." else place


class Resolver:
    """Says where a link points. `lookup` gives the path, name and how of each name with a key."""

    def __init__(
        self, lookup: Callable[[str], Iterable[tuple[str, str, str]]], sites: dict[str, Site]
    ) -> None:
        self._lookup, self.sites = lookup, sites
        self._loaded: set[str] = set()
        self._known: set[str] = set()
        # By each caseless tail of the path; the whole of it also with a leading slash.
        self._paths: dict[str, list[str]] = defaultdict(list)
        self._others: dict[tuple[str, str], list[str]] = defaultdict(list)  # by how, and name
        self._own_starts: dict[str, str] = {}  # of the pages that are served elsewhere
        self._by_name: dict[tuple[str, str], Resolution | None] = {}

    @classmethod
    def over(cls, files: dict[str, Sequence[str]]) -> Resolver:
        """A resolver for the given paths, each with its aliases."""
        names = defaultdict(list)
        for path, aliases in files.items():
            for key, name, how in names_of(path, Document(aliases=aliases), NO_SITE):
                names[key].append((path, name, how))
        return cls(names.__getitem__, {})

    def changed(
        self, gone: Collection[str], added: dict[str, Document], sites: dict[str, Site]
    ) -> Resolver:
        """A resolver for the vault as it will be."""
        names = defaultdict(list)
        for path, document in added.items():
            for key, name, how in names_of(path, document, site_of(sites, path)):
                names[key].append((path, name, how))
        lookup = self._lookup
        return Resolver(
            lambda key: [x for x in lookup(key) if x[0] not in gone] + names[key], sites
        )

    def _load(self, key: str) -> None:
        if key in self._loaded:
            return
        self._loaded.add(key)
        for path, name, how in self._lookup(key):
            if how == "start":
                self._own_starts[path] = name.strip("/")
            elif how:
                self._others[how, caseless(name)].append(path)
            elif path not in self._known:
                self._known.add(path)
                tail = "/" + caseless(path)
                while tail:
                    self._paths[tail].append(path)
                    tail = tail.partition("/")[2]

    def resolve(self, source: str, target: str, syntax: str, key: str = "") -> Resolution | None:
        """By its path from the root or the source's folder; else by name. `key` saves time."""
        if not target:
            return Resolution(source, "relative", "", "")
        key = key or link_key(target)
        self._load(key)
        target, site = target.replace("\\", "/"), site_of(self.sites, source)
        if syntax == "id":
            return self._called(source, target, "id")
        if syntax == "wiki" and site.name:
            found = self._called(source, target, "page") or self._in_named_vault(target)
            if found:
                return found
        if syntax == "wiki" and key == caseless(target) and key + ".md" in self._paths:
            return self._by_bare_name(source.rpartition("/")[0], target)
        found = self._by_place(site, source, target, syntax)
        if found or syntax == "path" or (target + "/").startswith(("/", "./", "../")):
            return found
        if syntax != "wiki" and site.lead_of(target) == "@":  # an alias that only settings explain
            target = target.partition("/")[2]
        found = self._anywhere(target, syntax)
        if syntax == "wiki" and site.name and not (found and found.how in ("name", "ambiguous")):
            return self._called(source, target, "title") or found
        return found

    def _called(self, source: str, name: str, how: str) -> Resolution | None:
        """The nearest file of the same site to which its dialect gives a name."""
        paths = self._others.get((how, caseless(name)), ())
        site = site_of(self.sites, source)
        paths = [path for path in paths if how == "id" or site_of(self.sites, path) == site]
        nearest = min(paths, key=lambda path: (-shared_prefix(path, source), path), default="")
        return Resolution(nearest, how) if nearest else None

    def _in_named_vault(self, target: str) -> Resolution | None:
        vault = pattern(NAMED_VAULT).match(target)
        if not vault:
            return None
        paths = self._named(target[vault.end() :], (".md",))
        paths = [path for path in paths if vault[1] in path.split("/")] or paths
        return Resolution(paths[0], "name" if len(paths) == 1 else "ambiguous") if paths else None

    def _by_bare_name(self, folder: str, name: str) -> Resolution | None:
        """The same order for the commonest link, [[Name]]. It takes a tenth off a large build."""
        for place, how in (f"{name}.md", "root"), (f"{folder}/{name}.md", "relative"):
            rivals = self._paths.get("/" + caseless(place))
            if rivals:
                return Resolution(place if place in rivals else min(rivals), how, "", "")
        return self._anywhere(name, "wiki")

    def _by_place(self, site: Site, source: str, target: str, syntax: str) -> Resolution | None:
        """From each folder that it may start in: as a file's path, and as a page's address."""
        is_url = syntax not in BY_PATH
        endings = self._endings(target) + (SITE_ENDINGS if is_url else ())
        starts = list(self._starts(site, source, target, syntax))
        language = site.name == "hugo" and syntax == "bare" and extension_of(stem_of(source))
        if language:  # from `a.fr.md`, `b.md` is `b.fr.md` if there is one
            own = [
                (base, pattern(r"(\.md)?\Z").sub(language + ".md", rest, 1), how)
                for base, rest, how in starts
            ]
            starts = own + starts
        is_address = is_url and syntax != "bare" and (site.dialect.is_served or target[0] == "/")
        for base, rest, how in starts:
            path = self._at(_joined(base, rest), endings)
            if is_address and not (path and extension_of(rest)):
                address = bare_address(_joined(site.served(base), rest))
                self._load(name_key(address))
                page = self._called(source, address, "url")
                if page:
                    return Resolution(page.path, how, base, address or "/")
            if path:
                return Resolution(path, how, base, "")
        for base, rest, _ in starts if is_address else ():
            page = self._called(source, bare_address(_joined(site.served(base), rest)), "redirect")
            if page:
                return page._replace(base=base)
        return None

    def served_start(self, page: str) -> str:
        """The folder that a page's relative URLs start from, once it is served."""
        self._load(name_key(page))
        return self._own_starts.get(page, served_folder(page))

    def _starts(
        self, site: Site, source: str, target: str, syntax: str
    ) -> Iterator[tuple[str, str, str]]:
        """In order: a folder that a link may start in, the way from there, and how that is."""
        folder, is_url = source.rpartition("/")[0], syntax not in BY_PATH
        lead, roots = site.lead_of(target) if is_url else "", site.roots()
        if syntax == "bare":  # Hugo looks in the page's own language first
            own = leading(rf"{re.escape(site.folder)}content/{LANGUAGE}(?=/)", source)
            roots = [own, *roots] if own else roots
        if is_url and (lead or target.startswith("/")):
            # A site's root may be any folder above the page.
            roots = [*roots, "", *accumulate(folder.split("/"), posixpath.join)]
            for rest in unique([target[len(lead) :], target]):
                yield from ((root, rest, "root") for root in roots)
        if target.startswith("/"):
            yield "", target, "root"
            return
        starts = [(folder, target, "relative")]
        if (
            is_url
            and syntax != "bare"
            and site.dialect.is_served
            and not format_of(target).is_typed
        ):
            start = self.served_start(source)
            is_as_written = syntax == "html" or extension_of(target) in ("", ".html")
            is_first = is_as_written and (site.dialect.is_pretty or source in self._own_starts)
            starts.insert(0 if is_first else 1, (start, target, "served"))
        if not (target + "/").startswith(("./", "../")):
            # A browser starts from the page; Obsidian starts from the root.
            starts.insert(len(starts) if is_url else 0, ("", target, "root"))
            starts += [(root, target, "root") for root in roots if syntax == "bare"]
        yield from starts

    @staticmethod
    def _endings(target: str) -> tuple[str, ...]:
        return ("", ".md") if extension_of(target) else (".md", "")

    def _at(self, place: str, endings: Iterable[str]) -> str:
        """The file at a place, given one of some endings; of rivals, the one in the same case."""
        self._load(name_key(place))
        place = place and "/" + place
        wanted = caseless(place)
        for ending in endings:
            rivals = self._paths.get(wanted + ending)
            if rivals:
                exact = (place + ending)[1:]
                return exact if exact in rivals else min(rivals)
        return ""

    def _named(self, name: str, endings: Iterable[str]) -> list[str]:
        """The files whose path ends with a name. Those in dot-folders yield to the others."""
        found = (self._paths.get(caseless(name) + ending) for ending in endings)
        paths = _shortest_first(next(filter(None, found), ()))
        return [path for path in paths if "/." not in "/" + posixpath.dirname(path)] or paths

    def _anywhere(self, name: str, syntax: str) -> Resolution | None:
        if (name, syntax) not in self._by_name:
            self._by_name[name, syntax] = self._first_named(name, syntax)
        return self._by_name[name, syntax]

    def _first_named(self, name: str, syntax: str) -> Resolution | None:
        self._load(name_key(name))
        bundles = ("/index.md", "/_index.md") if syntax == "bare" else ()
        found = self._named(name, self._endings(name) + bundles)
        if found:
            return Resolution(found[0], "name" if len(found) == 1 else "ambiguous", "", "")
        if syntax != "wiki":
            return None
        # Last, what 1.x follows and Obsidian does not: another format's stem, or an alias.
        found, aliased = self._named(name, FORMATS), self._others.get(("alias", caseless(name)))
        if found:
            return Resolution(found[0], "stem")
        return Resolution(_shortest_first(aliased)[0], "alias") if aliased else None

    def candidates(self, name: str) -> list[str]:
        """Every file that a user could mean by a name."""
        self._load(name_key(name))
        whole = self._at(_joined("", name), ("", ".md"))
        if whole:
            return [whole]
        others = (self._others.get((how, caseless(name))) for how in ("page", "alias", "title"))
        return self._named(name, ("", *FORMATS)) or sorted(set(next(filter(None, others), ())))


def reaches(found: Resolution | None, path: str) -> bool:
    """Whether a link gets to a file in a way that its program follows and no twin can upset."""
    return bool(found and found.path == path and found.how not in ("ambiguous", "stem", "alias"))


def shortest_link(resolver: Resolver, source: str, dest: str) -> str:
    """What a wikilink to a file should say. Empty if the file's name cannot stand in one."""
    bare = dest[:-3] if dest.endswith(".md") else dest
    site = site_of(resolver.sites, dest)
    pages = [name for _, name, how in names_of(dest, Document(), site) if how == "page"]
    for name in [*pages, posixpath.basename(bare), bare, dest, "/" + dest]:
        is_plain = not pattern(r"[#|\[\]\n]").search(name)
        if is_plain and reaches(resolver.resolve(source, name, "wiki"), dest):
            return name
    return ""


# ==================================================================================================
# Index
# ==================================================================================================

# The index holds nothing that the files and the log do not, so it is never migrated: one that is
# damaged, foreign or of another version is built again. Contents are stored by their hash, so a
# renamed or copied file is not parsed twice.

INDEX_ID = 0x776D6170  # "wmap", in the database's header
READER_VERSION = 5  # raise it whenever a parser or the tokeniser changes
# 1.x adds its own tables to an index.db that it finds, so none of these has one of its names.
SCHEMA = """
CREATE TABLE state (key TEXT PRIMARY KEY, value);
CREATE TABLE seen (path TEXT PRIMARY KEY, size INT, mtime INT, ctime INT, inode INT) WITHOUT ROWID;
CREATE TABLE file (
    id INTEGER PRIMARY KEY, path TEXT UNIQUE, kind TEXT, title TEXT, words INT, problem TEXT,
    sha TEXT, raw TEXT, content TEXT, tags TEXT
);
CREATE INDEX file_by_sha ON file (sha);
CREATE INDEX file_by_content ON file (content);
CREATE TABLE detail (
    id INTEGER PRIMARY KEY, checksum INT, aliases TEXT, headings TEXT, properties TEXT,
    guess TEXT, status TEXT
);
CREATE INDEX retired ON detail (status) WHERE status != '';
CREATE INDEX guessed ON detail (guess) WHERE guess != '';
CREATE TABLE alt_text (id INTEGER PRIMARY KEY, labels TEXT);
CREATE TABLE content (key TEXT UNIQUE, packed BLOB);
CREATE TABLE name (key TEXT, file INT, name TEXT, how TEXT, PRIMARY KEY (key, file, name, how))
    WITHOUT ROWID;
CREATE INDEX name_by_file ON name (file);
CREATE TABLE link (
    source INT, place INT, kind TEXT, target TEXT, anchor TEXT, label TEXT, line INT, syntax TEXT,
    is_commented INT, key TEXT, dest INT, how TEXT, PRIMARY KEY (source, place)
) WITHOUT ROWID;
CREATE INDEX link_by_key ON link (key);
CREATE INDEX link_by_dest ON link (dest);
-- How many files have each word in their text, and how many of their other rows have it.
CREATE TABLE word (word TEXT PRIMARY KEY, files INT, names INT) WITHOUT ROWID;
-- Where each line of the log starts, under each subject that it bears on.
CREATE TABLE line (subject TEXT, start INT, version TEXT, PRIMARY KEY (subject, start))
    WITHOUT ROWID;
CREATE TABLE entry (
    id INTEGER PRIMARY KEY, type TEXT, identity TEXT UNIQUE, rank TEXT, body TEXT, unit BLOB
);
CREATE INDEX entry_by_type ON entry (type, rank);
-- The files that each note cites, and whether it held when they last had this content.
CREATE TABLE citation (entry INT, path TEXT, content TEXT, holds INT, PRIMARY KEY (entry, path))
    WITHOUT ROWID;
CREATE INDEX citation_by_path ON citation (path);
CREATE VIRTUAL TABLE posting USING fts5 (
    text, name, content='', columnsize=0, tokenize="ascii tokenchars '+#'"
);
CREATE VIRTUAL TABLE occurrence USING fts5vocab (posting, instance);
CREATE VIRTUAL TABLE vocabulary USING fts5vocab (posting, col);
CREATE VIRTUAL TABLE note_posting USING fts5 (
    words, columnsize=0, tokenize="porter ascii tokenchars '+#'"
);
"""
# A file has a row of postings for each field: row = id * FIELDS + field.
BODY, NAMES, HEADINGS, UNSAID, LABELS = range(5)
FIELDS = 5
DANGLING, MENTIONS = 0, {"req": -1, "code": -2}  # the values of link.dest that are no file's id
RACY_NS = 2 * 10**9  # a file this young may change again without its stamp showing it
BATCH_FILES, BATCH_BYTES = 64, MIB // 2  # what a worker is given at once
UNREAD = "unread "  # begins the content key of a file that could not be read
BACKGROUND_FILES = 2000  # fewer are checked sooner than we can fork; on 6,500 it saves a sixth
PARALLEL_BYTES = MIB  # for less, starting the workers costs more than they save
GC_THRESHOLD = 100_000  # we make many objects and few cycles, so Python need seldom look for them
LAST_CHARACTER = "\U0010ffff"


class IndexDamaged(Exception):
    """The index contradicts itself, and must be built again."""


class IndexUnavailable(OSError):
    """The index is sound, but cannot be used: the disk is full, say, or read-only."""


class File(Record):
    id: int
    path: str
    kind: str  # empty for a file that links can reach but that is not indexed
    title: str
    words: int
    problem: str
    sha: str
    raw: str
    content: str  # the key of its Document
    tags: str  # one a line

    @property
    def format(self) -> Format:
        usual = format_of(self.path)
        return usual if usual.kind == self.kind else FORMATS[USUAL_EXTENSIONS[self.kind]]

    def pin(self) -> Pin:
        return Pin(self.path, self.sha, self.raw)


class Reference(Record):
    """A link with both of its ends."""

    source: str
    kind: str
    target: str
    anchor: str
    line: int
    syntax: str
    dest: str  # empty if it reaches no file
    how: str
    is_commented: bool


class Postings(Record):
    """Every occurrence of a word, in order: its row, and its offset in that row's words."""

    rows: list[int]
    offsets: list[int]


class Changes(Record):
    changed: int
    deleted: int
    walk: Walk


class Guess(Record):
    path: str
    encoding: str


class Hub(Record):
    path: str
    title: str
    sources: int  # how many files link to it


class Salvage(Record):
    """What only a foreign index holds: 1.x's map setting, and the notes and edges of 0.5.x."""

    map_path: str | None
    notes: list[Json]
    edges: list[Json]


class Folded(Record):
    """A record of the log, as it stands."""

    id: int  # where its line starts
    type: str
    identity: str
    rank: str  # by which those of its type are in order
    fields: Json
    unit: bytes  # a vector's numbers, scaled to length 1
    texts: Sequence[str]  # up to two, to search
    cited: Sequence[str]  # paths


class LogState(Record):
    """How much of the log has been folded."""

    version: str = ""  # if the file has this, nothing has changed
    size: int = 0
    checksum: int = 0  # of that many bytes; if they still have it, lines were only added
    counts: dict[str, int] | None = None  # of lines, by type; the unreadable ones have none


class Stored(Record):
    document: Document
    line_words: list[int]  # how many words each line of the text has, its asides aside


# ---- Preparing files, in worker processes --------------------------------------------------------


class Job(Record):
    path: str
    size: int
    known: Sequence[str]  # the keys of the indexed contents that have the same size
    settings: Settings
    site: Site


class Content(Record):
    key: str  # the same for the same bytes in the same format
    pin: Pin
    data: bytes
    problem: str = ""  # why there is no data


class Prepared(Record):
    """A file, ready to be inserted."""

    file: File
    names: Sequence[tuple[str, str, str]] = ()
    packed: bytes = b""  # empty: the index has this content already, or there is none
    fields: Sequence[str] = ()
    links: bytes = marshal.dumps([])  # rows from _link_row; so packed, they reach us sooner
    detail: Sequence[object] = (0, "", "", "", "", "")


def pack(stored: Stored) -> bytes:
    shape = compact_json([stored.line_words, *stored.document[1:]])
    return zlib.compress(f"{shape}\n{stored.document.text}".encode(), 1)


def unpack(packed: bytes) -> Stored:
    try:
        shape, _, text = zlib.decompress(packed).decode().partition("\n")
    except zlib.error as error:
        raise IndexDamaged from error
    line_words, sections, title, links, *rest, bookmarks = json.loads(shape)
    sections, links = list(starmap(Section, sections)), list(starmap(Link, links))
    rest.append(list(starmap(Section, bookmarks)))
    return Stored(Document(text, sections, title, links, *rest), line_words)


def name_token(name: str) -> str:
    """A word that stands for a whole name, however that is spaced. No text has such a word."""
    letters = letters_of(name)
    return f"#{zlib.crc32(letters.encode()):x}" if letters else ""


def whole_names(path: str, document: Document) -> list[str]:
    """What one would type to mean just this document: `1859-try-trait.md` is `try trait` too."""
    folder, stem = posixpath.basename(posixpath.dirname(path)), stem_of(path)
    if stem.lower() in ("index", "_index", "readme") and folder:
        stem = folder
    unnumbered = pattern(r"\A[\d.-]*\d[ _.-]+").sub("", stem)
    return [stem, unnumbered, document.title, *document.aliases]


def fields_of(path: str, document: Document) -> list[str]:
    """The words of a file's BODY, NAMES, HEADINGS and UNSAID."""
    folder, _, name = path.rpartition("/")
    names = "\n".join([stem_of(name) if document.text else name, document.title, *document.aliases])
    tokens = unique(map(name_token, unique(whole_names(path, document))))
    headings = [section.heading for section in document.by_bookmarks().sections if section.level]
    said, unsaid = document.said_and_unsaid()
    return [
        spaced_words(said),
        "".join(unique(spaced_words(names).split("\n"))) + " ".join(tokens),
        spaced_words(" ".join([*headings, *document.tags, folder])),
        spaced_words(unsaid),
    ]


def checksum_of(fields: Sequence[str]) -> int:
    return zlib.crc32("".join(fields).encode())


def _link_row(place: int, link: Link) -> tuple[object, ...]:
    """Only an image is found by the labels of links to it: for text they proved to be no help."""
    kind, target, anchor, label, line, _, _, syntax, _, is_commented = link
    if label and (extension_of(target) not in IMAGE_EXTENSIONS or label.replace("x", "").isdigit()):
        label = ""
    key = None if kind in MENTION_KINDS else link_key(target)
    return place, kind, target, anchor, label, line, syntax, is_commented, key


def prepare(file: File, document: Document, site: Site) -> Prepared:
    fields = fields_of(file.path, document)
    line_words = list(map(str.count, fields[BODY].split("\n"), repeat(" ")))
    names, tags = names_of(file.path, document, site), "\n".join(document.tags)
    title = next((name for _, name, how in names if how == "page"), document.title)
    title = one_line(title) or stem_of(file.path)
    sections = chain(document.sections, document.bookmarks)
    headings = "\n".join([section.heading for section in sections if section.heading != INTRO])
    aliases, properties = "\n".join(document.aliases), compact_json(dict(document.properties))
    status = status_of(document.properties)
    words = sum(line_words) + fields[UNSAID].count(" ")  # so a page of links is no short text
    return Prepared(
        file._replace(title=title, words=words, problem=document.problem, tags=tags),
        names,
        pack(Stored(document, line_words)),
        fields,
        marshal.dumps(list(starmap(_link_row, enumerate(links_in(site, file.format, document))))),
        (checksum_of(fields), aliases, headings, properties, document.guess, status),
    )


def read_content(root: str, path: str, size: int, settings: Settings) -> Content:
    try:
        with open(f"{root}/{path}", "rb", buffering=0) as file:
            if size <= MAX_FILE_BYTES:
                data = file.read()
                raw = sha256(data)
                key = settings.read_as(path) + raw[:32] + settings.encoding
                return Content(key, pin_of(path, data, raw), data, "")
            import hashlib

            digest = hashlib.sha256()
            for block in iter(lambda: file.read(MIB), b""):
                digest.update(block)
    except OSError as error:
        return Content(UNREAD + path, Pin(path, ""), b"", f"cannot be read ({error.strerror})")
    raw = digest.hexdigest()
    return Content(raw[:32], Pin(path, raw), b"", f"over the limit of {MAX_FILE_BYTES // MIB} MiB")


def prepare_file(root: str, job: Job) -> Prepared:
    path, extension = job.path, job.settings.read_as(job.path)
    if extension not in FORMATS:
        names = names_of(path, Document(), NO_SITE)
        return Prepared(File(0, path, "", path, 0, "", "", "", "", ""), names)
    key, pin, data, problem = read_content(root, path, job.size, job.settings)
    file = File(0, path, FORMATS[extension].kind, "", 0, "", pin.sha, pin.raw, key, "")
    if key in job.known:
        return Prepared(file)
    if problem:
        return prepare(file, name_only(problem), job.site)
    return prepare(file, parse_document(data, extension, job.settings.encoding), job.site)


def prepare_batch(root: str, batch: Sequence[Job]) -> list[Prepared]:
    return [prepare_file(root, job) for job in batch]


def _weight(job: Job) -> int:
    """About how much work a file is, in bytes of text."""
    extension = job.settings.read_as(job.path)
    return job.size // (50 if extension in IMAGE_EXTENSIONS else 1) if extension in FORMATS else 0


def _batches(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    batch, total = [], 0
    for job in jobs:
        batch.append(job)
        total += _weight(job)
        if len(batch) >= BATCH_FILES or total >= BATCH_BYTES:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def _start_worker() -> None:
    """A worker leaves Ctrl-C to its parent, and does not outlive it."""
    import multiprocessing
    import signal
    import threading

    def watch_parent() -> None:
        parent = multiprocessing.parent_process()
        if parent:
            parent.join()
            os._exit(1)

    gc.set_threshold(GC_THRESHOLD)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch_parent, daemon=True).start()


def worker_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 8)


@contextmanager
def _without_main_script() -> Iterator[None]:
    """A worker that is spawned runs the main script again, which may not expect that."""
    script = sys.modules["__main__"]
    if __name__ != "__main__":
        sys.modules["__main__"] = type(script)("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script


def prepare_all(root: str, jobs: Sequence[Job]) -> Iterator[list[Prepared]]:
    """Prepared batches, in order: from all cores if that pays and works, else from this one."""
    batches, workers = deque(_batches(jobs)), worker_count()
    if workers > 1 and len(batches) > 1 and sum(map(_weight, jobs)) >= PARALLEL_BYTES:
        from concurrent.futures import ProcessPoolExecutor

        no_workers = suppress(OSError, RuntimeError, ImportError)
        with no_workers, ProcessPoolExecutor(workers, initializer=_start_worker) as pool:
            running: deque[Any] = deque()
            while batches:  # only a few at a time, so that memory stays bounded
                with _without_main_script():
                    for batch in islice(batches, len(running), 2 * workers + 1):
                        running.append(pool.submit(prepare_batch, root, batch))
                yield running.popleft().result()
                batches.popleft()
    for batch in batches:
        yield prepare_batch(root, batch)


# ---- SQLite --------------------------------------------------------------------------------------


# SQLite has one error for a full disk and for a broken table, so only its words tell them apart.
DAMAGE_SIGNS = ("no such", "malformed", "vtable constructor", "fts5", "file format", "to UTF-8")


def _our_error(error: sqlite3.DatabaseError) -> Exception:
    if "no such module" in str(error):
        return WikimapError(
            f"this Python's SQLite ({sqlite3.sqlite_version}) lacks FTS5; "
            "use a Python from python.org or from your system's packages"
        )
    if isinstance(error, sqlite3.OperationalError):
        is_damage = any(sign in str(error) for sign in DAMAGE_SIGNS)
        return IndexDamaged(error) if is_damage else IndexUnavailable(0, str(error))
    if type(error) in (sqlite3.DatabaseError, sqlite3.IntegrityError):
        return IndexDamaged(error)
    return error  # a mistake of ours


@contextmanager
def _our_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        raise _our_error(error) from error


class Database:
    """A connection to SQLite that raises only our errors. Without a location it is in memory."""

    def __init__(self, location: str = "", mode: str = "rwc") -> None:
        path = location.replace("%", "%25").replace("?", "%3f").replace("#", "%23")
        path = path.replace(os.sep, "/")
        if not path.startswith("/"):  # such as C:/notes
            path = "/" + path
        uri = f"file://{path}?mode={mode}" if location else ":memory:"
        with _our_errors():
            self._db = sqlite3.connect(
                uri, timeout=LOCK_WAIT_SECONDS, isolation_level=None, uri=True
            )

    def close(self) -> None:
        self._db.close()

    def run(self, query: str, *values: object) -> list[Any]:
        """The rows of a query, if it has any."""
        try:  # as _our_errors does, but this runs thousands of times
            return self._db.execute(query, values).fetchall()
        except sqlite3.DatabaseError as error:
            raise _our_error(error) from error

    def run_for(self, query: str, rows: Iterable[Sequence[object]]) -> None:
        with _our_errors():
            self._db.executemany(query, rows)

    def column(self, query: str, *values: object) -> list[Any]:
        return [row[0] for row in self.run(query, *values)]

    def value(self, query: str, *values: object) -> Any:
        """The first value of the first row; None if there is no row."""
        rows = self.run(query, *values)
        return rows[0][0] if rows else None

    def among(self, query: str, values: Iterable[object]) -> list[Any]:
        """The rows of a query whose `IN ()` is filled with the values, however many."""
        remaining, rows = iter(values), []
        for some in iter(lambda: list(islice(remaining, 500)), []):  # old SQLite takes 999 at most
            rows += self.run(query.replace("()", f"({','.join('?' * len(some))})"), *some)
        return rows

    def foreign_rows(self, table: str) -> list[Json] | None:
        """Rows by their columns' names; None if there is no such plain table that can be read."""
        is_plain = "SELECT 1 FROM sqlite_master WHERE name = ? AND type = 'table' AND rootpage > 0"
        with suppress(sqlite3.DatabaseError):  # a view could be made never to end
            if self._db.execute(is_plain, (table,)).fetchall():
                cursor = self._db.execute(f"SELECT * FROM {table}")
                names = [column[0] for column in cursor.description]
                return [dict(zip(names, row)) for row in cursor]
        return None

    def roll_back(self) -> None:
        with _our_errors():
            self._db.rollback()

    def copy_to(self, other: Database) -> None:
        with _our_errors():
            self._db.backup(other._db)

    def create_schema(self, version: int = 0) -> None:
        marks = f"PRAGMA application_id = {INDEX_ID}; PRAGMA user_version = {version};"
        with _our_errors():
            self._db.executescript(f"BEGIN IMMEDIATE; {SCHEMA} {marks} COMMIT;")


# ---- Opening -------------------------------------------------------------------------------------


INDEX_FILES = [INDEX_FILE + suffix for suffix in ("", "-journal", "-wal", "-shm")]


def _index_version(vault: Vault) -> int:
    """It is this copy's alone: an index that came with the vault could say anything of a file."""
    return zlib.crc32(f"{SCHEMA} {os.stat(vault.root).st_ino}".encode(), READER_VERSION) >> 1


def _has_index(vault: Vault) -> bool:
    is_linked = any(os.path.islink(vault.on_disk(path)) for path in INDEX_FILES)
    return (
        not is_linked and vault.may_read(INDEX_FILE) and os.path.isfile(vault.on_disk(INDEX_FILE))
    )


def _open_existing(vault: Vault, mode: str) -> Database | None:
    """The index, if there is one and it is ours."""
    if not _has_index(vault):
        return None
    db = Database(vault.on_disk(INDEX_FILE), mode)
    with suppress(IndexDamaged, IndexUnavailable):
        marks = db.value("PRAGMA application_id"), db.value("PRAGMA user_version")
        if marks == (INDEX_ID, _index_version(vault)):
            return db
    db.close()
    return None


def _salvage(vault: Vault) -> Salvage:
    with closing(Database(vault.on_disk(INDEX_FILE), "ro")) as db:
        settings = {row.get("key"): str(row.get("value")) for row in db.foreign_rows("meta") or ()}
        # Later versions keep only a copy of the log there, and a deleted log must stay deleted.
        if db.foreign_rows("embeds") is not None:
            return Salvage(settings.get("map_path"), [], [])
        notes, edges = db.foreign_rows("notes"), db.foreign_rows("edges")
        return Salvage(settings.get("map_path"), notes or [], edges or [])


def discard_index(vault: Vault) -> None:
    with vault.lock():
        for path in INDEX_FILES:
            with suppress(FileNotFoundError):
                os.unlink(vault.on_disk(path))


def stored_database(vault: Vault, rescue: Callable[[Vault, Salvage], None]) -> Database:
    """The vault's own; a new one if it is missing, or if it is foreign and has been rescued."""
    db = _open_existing(vault, "rw")
    if db:
        return db
    with vault.lock():
        db = _open_existing(vault, "rw")  # another process may have made it meanwhile
        if db:
            return db
        if _has_index(vault):
            rescue(vault, _salvage(vault))
        discard_index(vault)
        db = Database(vault.writable(INDEX_FILE))
        return _prepared(db, lambda db: db.create_schema(_index_version(vault)))


def copied_database(vault: Vault, empty: bool) -> Database:
    """A copy in memory, for a vault that must not or cannot be written to."""
    stored = None if empty else _open_existing(vault, "ro")
    if not stored:
        return _prepared(Database(), Database.create_schema)
    with closing(stored):
        return _prepared(Database(), stored.copy_to)


def _prepared(db: Database, fill: Callable[[Database], None]) -> Database:
    try:
        fill(db)
    except BaseException:
        db.close()
        raise
    return db


# ---- Look-ups ------------------------------------------------------------------------------------


class Index:
    """An open index. Between writes it reads one snapshot, whatever other processes do.

    That snapshot keeps other writers waiting, so an Index lives no longer than one request.
    """

    def __init__(
        self, vault: Vault, db: Database, cache: dict[str, Stored], is_copy: bool = False
    ) -> None:
        self.vault = vault
        self.is_copy = is_copy
        self.is_checked = False  # against the files, since it was opened
        self.side_files: Sequence[str] = ()  # that the check met
        self._db = db
        self._cache = cache  # by content key, so it cannot go stale
        self._stemmer: Database | None = None
        self._is_writing = False

    def begin(self) -> None:
        self._db.run("PRAGMA synchronous = NORMAL")  # a cache need not survive a power cut whole
        self._db.run("PRAGMA temp_store = MEMORY")
        self._db.run("BEGIN")

    def close(self) -> None:
        self._db.close()
        if self._stemmer:
            self._stemmer.close()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """One transaction under the vault's lock. Within another, it is a part of that."""
        if self._is_writing:
            yield
            return
        self._db.run("COMMIT")  # a reader that waits for the lock would block its holder
        with nullcontext() if self.is_copy else self.vault.lock():
            checked = self._checked_at()
            self._db.run("BEGIN IMMEDIATE")
            try:
                self._is_writing = True
                yield
                self._db.run("COMMIT")
            finally:
                self._is_writing = False
                self._db.roll_back()
                self._mark_checked(checked)  # writing has moved the mtime that holds it
                self._db.run("BEGIN")

    def is_sound(self) -> bool:
        return bool(self._db.value("PRAGMA quick_check(1)") == "ok")

    # What the index knows of itself

    def _state(self, key: str) -> Any:
        return self._db.value("SELECT value FROM state WHERE key = ?", key)

    def _set_state(self, key: str, value: object) -> None:
        self._db.run("REPLACE INTO state VALUES (?, ?)", key, value)

    def is_built(self) -> bool:
        return self._state("files") is not None

    def file_count(self) -> int:
        return int(self._state("files") or 0)

    def word_counts(self) -> array[int]:
        """The length of every file's text in words, by id."""
        return array("I", self._state("lengths") or b"")

    def _patterns(self) -> list[str]:
        """Those of the last `update --ignore`."""
        return list(json.loads(self._state("patterns") or "[]"))

    def ignore_rules(self) -> IgnoreRules:
        return IgnoreRules(self.vault, self._patterns())

    def ignored_paths(self) -> list[str]:
        return list(json.loads(self._state("ignored") or "[]"))

    def map_version(self) -> str | None:
        """Of the map as it was last written; None once anything that it shows has changed."""
        return self._state("map") or None

    def set_map_version(self, version: str | None) -> None:
        self._set_state("map", version)

    # Keeping up with the files. The index is current if a walk has the digest that it stored, and
    # no file has a change that its stamp cannot show.

    def _checked_at(self) -> int:
        """When the files were last compared with the index.

        It is kept as the index file's mtime, so that two builds can have the same bytes.
        """
        stamp = self.vault.stamp(INDEX_FILE)
        return stamp.mtime if stamp else 0

    def _mark_checked(self, when: int) -> None:
        if not self.is_copy:
            with suppress(OSError):
                os.utime(self.vault.on_disk(INDEX_FILE), ns=(when, when))

    def _unproven(self) -> list[tuple[str, int, str]]:
        """The path, size and content key of each file that was young, or unreadable, when seen."""
        query = """
            SELECT path, size, content FROM seen CROSS JOIN file USING (path)
            WHERE max(mtime, ctime) >= ? AND kind != ''
            UNION SELECT path, size, content FROM file CROSS JOIN seen USING (path)
            WHERE content BETWEEN ? AND ?"""
        return self._db.run(query, self._checked_at() - RACY_NS, UNREAD, UNREAD + LAST_CHARACTER)

    def _hidden_changes(self, unproven: Iterable[tuple[str, int, str]]) -> list[str]:
        root, settings = self.vault.root, self.vault.settings
        return [
            path
            for path, size, content in unproven
            if os.path.isfile(self.vault.on_disk(path))
            and read_content(root, path, size, settings).key != content
        ]

    def refresh(
        self,
        patterns: Sequence[str] | None = None,
        progress: Progress | None = None,
        misread: Iterable[str] = (),
    ) -> Changes:
        """Bring the index in line with the files.

        `patterns` are ignored besides the vault's own; they hold until others are given. The
        `misread` files are known to have changed, whatever their stamps say.
        """
        began = time.time_ns()
        patterns = self._patterns() if patterns is None else list(patterns)
        walk, unproven = Walk(self.vault, patterns), self._unproven()
        hidden, digest = [*self._hidden_changes(unproven), *misread], walk.digest()
        changes = Changes(0, 0, walk)
        if hidden or digest != self._state("listing") or patterns != self._patterns():
            with self.writing():
                is_anew = self._state("conventions") != walk.conventions()
                self._set_state("conventions", walk.conventions())
                refresh = Refresh(self, self._db, walk, is_anew)
                changes = refresh.run(hidden, progress)
                self._set_state("lengths", refresh.lengths.tobytes())
                self._set_state(
                    "files", self._db.value("SELECT count(*) FROM file WHERE content > ''")
                )
                self._set_state("patterns", json.dumps(patterns))
                self._set_state("ignored", json.dumps(sorted(walk.ignored)))
                self._set_state("unreadable", json.dumps(sorted(walk.unreadable)))
                self._set_state("listing", digest)
                self.set_map_version(None)
        if unproven or changes.changed:
            self._mark_checked(began)
        self.is_checked, self.side_files = True, walk.side_files
        return changes

    def check_in_background(self) -> Callable[[], bool] | None:
        """Start the walk on another core, where that is possible and pays.

        The function that is returned waits, and says whether the index is current.
        """
        if self.file_count() < BACKGROUND_FILES:
            return None
        began, patterns, digest = time.time_ns(), self._patterns(), self._state("listing")
        has_same_digest = forked(lambda: Walk(self.vault, patterns).digest() == digest)
        if not has_same_digest:
            return None

        def is_current() -> bool:
            try:
                unproven = self._unproven()
                hidden = self._hidden_changes(unproven)
            finally:
                is_same = has_same_digest()
            if hidden or not is_same:
                return False
            if unproven:
                self._mark_checked(began)
            return True

        return is_current

    # Files

    def file(self, path: str) -> File | None:
        rows = self._db.run("SELECT * FROM file WHERE path = ?", well_formed(path))
        return File(*rows[0]) if rows else None

    def files(self, unindexed: bool = False) -> list[File]:
        query = "SELECT * FROM file WHERE kind != '' OR ? ORDER BY path"
        return list(starmap(File, self._db.run(query, unindexed)))

    def files_by_id(self, ids: Iterable[int]) -> dict[int, File]:
        rows = self._db.among("SELECT * FROM file WHERE id IN ()", ids)
        return {row[0]: File(*row) for row in rows}

    def paths(self, ids: Iterable[int]) -> dict[int, str]:
        return dict(self._db.among("SELECT id, path FROM file WHERE id IN ()", ids))

    def paths_starting(self, start: str) -> list[str]:
        """Some of the files with a name or alias whose key begins in some way."""
        start = well_formed(start)
        query = "SELECT path FROM name JOIN file ON id = file WHERE key BETWEEN ? AND ? LIMIT 200"
        return unique(self._db.column(query, start, start + LAST_CHARACTER))

    def files_at(self, paths: Iterable[str]) -> dict[str, File]:
        rows = self._db.among("SELECT * FROM file WHERE kind != '' AND path IN ()", paths)
        return {file.path: file for file in starmap(File, rows)}

    def files_hashed(self, start: str) -> list[File]:
        """Those whose 1.x hash begins in some way."""
        query = "SELECT * FROM file WHERE sha BETWEEN ? AND ?"
        return list(starmap(File, self._db.run(query, start, start + LAST_CHARACTER)))

    def problems(self) -> list[Problem]:
        rows = self._db.run("SELECT path, problem FROM file WHERE problem != ''")
        return sorted(starmap(Problem, rows + json.loads(self._state("unreadable") or "[]")))

    def guesses(self) -> list[Guess]:
        query = "SELECT path, guess FROM detail JOIN file USING (id) WHERE guess != ''"
        return sorted(starmap(Guess, self._db.run(query)))

    def unread_extensions(self, count: int) -> dict[str, int]:
        """The commonest among the files that are not indexed."""
        paths = self._db.column("SELECT path FROM file WHERE content = ''")
        return dict(Counter(sorted(filter(None, map(extension_of, paths)))).most_common(count))

    def statuses(self) -> dict[int, str]:
        """Of the files that say that they are not current."""
        return dict(self._db.run("SELECT id, status FROM detail WHERE status != ''"))

    def stamp(self, path: str) -> Stamp | None:
        rows = self._db.run("SELECT size, mtime, ctime, inode FROM seen WHERE path = ?", path)
        return Stamp(*rows[0]) if rows else None

    def mtimes(self) -> dict[str, int]:
        return dict(self._db.run("SELECT path, mtime FROM seen"))

    def newest_files(self, count: int) -> list[File]:
        query = "SELECT path FROM seen ORDER BY mtime DESC, path LIMIT ?"
        files = map(self.file, self._db.column(query, 4 * count))  # some are not indexed
        return [file for file in files if file and file.kind][:count]

    def listing(self) -> list[tuple[str, str, str]]:
        """The path, title and tags of every indexed file, as plain rows for speed."""
        return sorted(self._db.run("SELECT path, title, tags FROM file WHERE kind != ''"))

    def load(self, file: File, keep: bool = True) -> Stored:
        stored = self._cache.get(file.content)
        if not stored:
            packed = self._db.value("SELECT packed FROM content WHERE key = ?", file.content)
            if not packed:
                raise IndexDamaged
            stored = unpack(packed)
            if keep:
                self._cache[file.content] = stored
        return stored

    def document(self, file: File) -> Document:
        """For a pass over many files, which would fill the memory if they were kept."""
        return self.load(file, keep=False).document

    def aliases(self) -> dict[int, list[str]]:
        rows = self._db.run("SELECT id, aliases FROM detail WHERE aliases != ''")
        return {file: aliases.split("\n") for file, aliases in rows}

    def names_in(self, ids: Iterable[int]) -> dict[int, list[str]]:
        """The title, aliases and headings of each of some files."""
        names = "title || x'0a' || aliases || x'0a' || headings"
        rows = self._db.among(
            f"SELECT id, {names} FROM file JOIN detail USING (id) WHERE id IN ()", ids
        )
        return {file: text.split("\n") for file, text in rows}

    def properties(self, having: str = "") -> dict[int, dict[str, list[str]]]:
        """The properties of each file that may have a key, or of all files; keys caseless."""
        wanted = f'%"{having}":%' if having else "{%"
        rows = self._db.run("SELECT id, properties FROM detail WHERE properties LIKE ?", wanted)
        return _caseless_properties(rows)

    def properties_of(self, ids: Iterable[int]) -> dict[int, dict[str, list[str]]]:
        rows = self._db.among("SELECT id, properties FROM detail WHERE id IN ()", ids)
        return _caseless_properties(rows)

    def labels(self, image: int) -> list[str]:
        """The alt texts of the links to an image."""
        labels = self._db.value("SELECT labels FROM alt_text WHERE id = ?", image)
        return labels.split("\n") if labels else []

    def filtered(self, name: str, value: str) -> set[int]:
        """The files whose title (or an alias), path, heading, tag or type has a folded value."""
        columns = {
            "title": "title || x'0a' || aliases",
            "path": "path",
            "heading": "headings",
            "tag": "tags",
            "type": "kind",
        }
        query = f"SELECT id, {columns[name]} FROM file JOIN detail USING (id) WHERE kind != ''"
        return {file for file, text in self._db.run(query) if value in fold(text)}

    # Words

    def postings(self, word: str) -> Postings:
        """Of one word, or, if it ends with `*`, of all that start that way."""
        source, values = "occurrence WHERE term = ?", [word]
        if word.endswith("*"):
            source = "(SELECT * FROM occurrence WHERE term >= ? AND term <= ? ORDER BY doc, offset)"
            values = [word[:-1], word[:-1] + LAST_CHARACTER]
        # As text that JSON parses in C, they reach Python several times faster than as rows.
        query = f"SELECT group_concat(doc), group_concat(offset) FROM {source}"
        [(rows, offsets)] = self._db.run(query, *values)
        return Postings(*json.loads(f"[[{rows or ''}],[{offsets or ''}]]"))

    def holders(self, words: Iterable[str], as_prefix: bool = False) -> set[int]:
        """The files that have all of some words in one field."""
        query = " AND ".join(_fts_term(word, as_prefix) for word in words)
        return {row // FIELDS for row in self._db.column("SELECT rowid FROM posting(?)", query)}

    def frequencies(self, words: Iterable[str]) -> dict[str, int]:
        """How many files have each word; words that none has are left out."""
        return dict(self._db.among("SELECT word, max(files, 1) FROM word WHERE word IN ()", words))

    def words_starting(self, prefix: str) -> dict[str, int]:
        query = "SELECT word, max(files, 1) FROM word WHERE word BETWEEN ? AND ?"
        return dict(self._db.run(query, prefix, prefix + LAST_CHARACTER))

    def words_containing(
        self, parts: Sequence[str], shortest: int = 0, longest: int = MAX_WORD_CHARS
    ) -> dict[str, int]:
        """The words of about the same script as the parts that contain one of them."""
        block = ord(parts[0][0]) & ~0xFF
        query = f"""
            SELECT word, max(files, 1) FROM word WHERE word BETWEEN ? AND ?
            AND ({" OR ".join(["instr(word, ?)"] * len(parts))}) AND length(word) BETWEEN ? AND ?"""
        values = chr(block or ord("0")), chr(block + 0x100), *parts, shortest, longest
        return dict(self._db.run(query, *values))

    def stems(self, words: Sequence[str]) -> list[str]:
        """The English stem of each word, by SQLite's own Porter stemmer."""
        if not self._stemmer:
            self._stemmer = Database()
            tokenizer = "porter ascii tokenchars '+#'"
            self._stemmer.run(f'CREATE VIRTUAL TABLE word USING fts5 (w, tokenize="{tokenizer}")')
            self._stemmer.run("CREATE VIRTUAL TABLE stem USING fts5vocab (word, instance)")
        self._stemmer.run("BEGIN")
        self._stemmer.run("INSERT INTO word VALUES (?)", " ".join(words))
        stems = self._stemmer.column("SELECT term FROM stem ORDER BY offset")
        self._stemmer.roll_back()
        return stems

    # Links

    def sites(self) -> dict[str, Site]:
        conventions = json.loads(self._state("conventions") or "[[]]")
        return {site.folder: site for site in starmap(Site, conventions[-1])}

    def resolver(self) -> Resolver:
        query = "SELECT path, name, how FROM name JOIN file ON id = file WHERE key = ?"
        return Resolver(lambda key: self._db.run(query, well_formed(key)), self.sites())

    def _references(self, condition: str, *values: object) -> list[Reference]:
        query = f"""
            SELECT origin.path, link.kind, target, anchor, line, syntax, ifnull(file.path, ''), how,
                is_commented
            FROM link CROSS JOIN file AS origin ON origin.id = source
            LEFT JOIN file ON file.id = dest
            WHERE {condition} ORDER BY origin.path, place"""
        return list(starmap(Reference, self._db.run(query, *values)))

    def links_from(self, file: File) -> list[Reference]:
        return self._references("source = ?", file.id)

    def links_to(self, file: File) -> list[Reference]:
        return self._references("dest = ?", file.id)

    def dangling_links(self) -> list[Reference]:
        links = self._references("dest = ?", DANGLING)
        links = [link for link in links if link.kind not in OPTIONAL_KINDS]
        return [link for link in links if link.target.lower() not in CONTENTS_MARKS]

    def doubtful_links(self, commented: bool = False) -> list[Reference]:
        """The links that resolve, but that have an anchor, rivals or only an alias."""
        is_doubtful = "anchor != '' OR how IN ('ambiguous', 'alias')"
        return self._references(f"dest > 0 AND is_commented <= ? AND ({is_doubtful})", commented)

    def links_to_unindexed(self) -> list[Reference]:
        return self._references("dest IN (SELECT id FROM file WHERE content = '')")

    def link_pairs(self) -> list[tuple[int, int]]:
        """The ids of source and destination, once for each pair of different files."""
        query = "SELECT DISTINCT dest, source FROM link WHERE dest > 0 AND dest != source"
        return [(source, dest) for dest, source in self._db.run(query)]

    def most_linked(self, count: int) -> list[Hub]:
        query = """
            SELECT path, title, sources FROM file JOIN (
                SELECT dest, count(DISTINCT source) AS sources FROM link
                WHERE dest > 0 AND dest != source GROUP BY dest
            ) ON id = dest WHERE kind NOT IN ('', 'image') ORDER BY sources DESC, path LIMIT ?"""
        return list(starmap(Hub, self._db.run(query, count)))

    def pages_without_links(self, inbound: bool, outbound: bool) -> list[str]:
        """The documents, images aside, that no other file links to, or that link to no other."""
        # A `+` keeps SQLite from choosing the index on that column, which is the slower one here.
        query = """
            SELECT path FROM file WHERE kind NOT IN ('', 'image')
            AND NOT (? AND EXISTS (SELECT 1 FROM link WHERE dest = id AND +source != id))
            AND NOT (? AND EXISTS (SELECT 1 FROM link WHERE source = id
                AND +dest > 0 AND +dest != id))"""
        return sorted(self._db.column(query, inbound, outbound))

    def sources_using(self, keys: Iterable[str]) -> set[int]:
        """The files that have a link with one of some name keys."""
        return {row[0] for row in self._db.among("SELECT source FROM link WHERE key IN ()", keys)}

    def requirements(self) -> dict[str, list[str]]:
        """The files that mention each requirement ID."""
        found = defaultdict(list)
        for mention in self._references("dest = ?", MENTIONS["req"]):
            found[mention.target].append(mention.source)
        return dict(found)

    # The folded log

    def log_state(self) -> LogState:
        return LogState(*json.loads(self._state("log") or "[]"))

    def set_log_state(self, state: LogState) -> None:
        self._set_state("log", json.dumps(state))
        self.set_map_version(None)

    def line_counts(self) -> dict[str, int]:
        return self.log_state().counts or {}

    def clear_log(self) -> None:
        for table in "line", "entry", "citation", "note_posting":
            self._db.run(f"DELETE FROM {table}")

    def add_lines(self, lines: Iterable[tuple[str, int, str]]) -> None:
        """Each is a subject, where a line about it starts, and that line's version."""
        self._db.run_for("INSERT OR IGNORE INTO line VALUES (?, ?, ?)", lines)

    def lines_about(self, subjects: Iterable[str]) -> set[int]:
        rows = self._db.among("SELECT start FROM line WHERE subject IN ()", subjects)
        return {start for (start,) in rows}

    def versions(self, subjects: Iterable[str]) -> dict[str, str]:
        """The latest of the lines about each."""
        query = "SELECT subject, max(version) FROM line WHERE subject IN () GROUP BY subject"
        return dict(self._db.among(query, subjects))

    def replace_entries(self, identities: Iterable[str], entries: Sequence[Folded]) -> None:
        db = self._db
        old = db.among("SELECT id FROM entry WHERE identity IN ()", identities)
        db.run_for("DELETE FROM entry WHERE id = ?", old)
        db.run_for("DELETE FROM citation WHERE entry = ?", old)
        db.run_for("DELETE FROM note_posting WHERE rowid IN (2 * ?1, 2 * ?1 + 1)", old)
        rows = ((*each[:4], json.dumps(each.fields), each.unit) for each in entries)
        db.run_for("INSERT INTO entry VALUES (?, ?, ?, ?, ?, ?)", rows)
        texts = (row for each in entries for row in enumerate(each.texts, 2 * each.id))
        words = ((row, spaced_words(text)) for row, text in texts)
        db.run_for("INSERT INTO note_posting (rowid, words) VALUES (?, ?)", words)
        cited = ((each.id, path) for each in entries for path in unique(each.cited))
        db.run_for("INSERT INTO citation (entry, path) VALUES (?, ?)", cited)

    def entries(self, kind: str, having: str = "") -> list[Json]:
        """Of one type, oldest first; if some ASCII is given, only those that may have it."""
        query = "SELECT body FROM entry WHERE type = ? AND body LIKE ? ORDER BY rank, id"
        return list(json.loads("[" + ",".join(self._db.column(query, kind, f"%{having}%")) + "]"))

    def entries_by_id(self, ids: Iterable[int]) -> dict[int, Json]:
        rows = self._db.among("SELECT id, body FROM entry WHERE id IN ()", ids)
        return {row: json.loads(body) for row, body in rows}

    def entries_named(self, kind: str, identity: str, as_prefix: bool = False) -> list[Json]:
        """Two at most, which shows that a beginning is not unique."""
        query = "SELECT body FROM entry WHERE identity BETWEEN ? AND ? AND +type = ? LIMIT 2"
        last = identity + LAST_CHARACTER if as_prefix else identity
        return list(map(json.loads, self._db.column(query, identity, last, kind)))

    def entry_number(self, identity: str) -> int:
        """Its place among those of its type, from 1."""
        query = """
            SELECT count(*) FROM entry AS own JOIN entry USING (type)
            WHERE own.identity = ? AND (entry.rank, entry.id) <= (own.rank, own.id)"""
        return int(self._db.value(query, identity))

    def entries_with(self, word: str, as_prefix: bool = False) -> tuple[set[int], set[int]]:
        """The entries that have a form of a word in their first text, and in their second."""
        rows = self._db.column("SELECT rowid FROM note_posting(?)", _fts_term(word, as_prefix))
        return {row // 2 for row in rows if not row % 2}, {row // 2 for row in rows if row % 2}

    def vectors(self) -> list[tuple[Json, bytes]]:
        """Their other fields and their numbers, oldest first."""
        query = "SELECT body, unit FROM entry WHERE type = 'embed' ORDER BY rank, id"
        return [(json.loads(body), unit) for body, unit in self._db.run(query)]

    # What notes cite. The verdicts serve only to count notes; one that is served is checked anew.

    def entries_citing(self, path: str, count: int) -> list[int]:
        """The latest in the log."""
        query = "SELECT entry FROM citation WHERE path = ? ORDER BY entry DESC LIMIT ?"
        return self._db.column(query, path, count)

    def entries_to_check(self) -> list[int]:
        """Those whose files have changed since their verdict; for a lost file, any file has."""
        query = """
            SELECT DISTINCT entry FROM citation LEFT JOIN file USING (path)
            WHERE citation.content IS NOT ifnull(file.content, ?)"""
        return self._db.column(query, self._state("listing"))

    def store_verdicts(self, verdicts: dict[int, tuple[bool, Collection[str]]]) -> None:
        """By entry: whether it holds, and the paths on which that rests."""
        self._db.run_for("DELETE FROM citation WHERE entry = ?", zip(verdicts))
        listing = self._state("listing")
        self._db.run_for(
            """INSERT INTO citation
            VALUES (?1, ?2, ifnull((SELECT content FROM file WHERE path = ?2), ?3), ?4)""",
            (
                (entry, path, listing, holds)
                for entry, (holds, paths) in verdicts.items()
                for path in paths
            ),
        )

    def verdict_counts(self) -> dict[int, int]:
        query = "SELECT holds, count(*) FROM (SELECT holds FROM citation GROUP BY entry) GROUP BY 1"
        return dict(self._db.run(query))

    def newest_holding(self, kind: str, count: int) -> list[Json]:
        query = """
            SELECT body FROM entry WHERE type = ?
            AND EXISTS (SELECT 1 FROM citation WHERE citation.entry = id AND holds)
            ORDER BY rank DESC, id DESC LIMIT ?"""
        return list(map(json.loads, self._db.column(query, kind, count)))


def _caseless_properties(rows: Iterable[tuple[int, str]]) -> dict[int, dict[str, list[str]]]:
    return {file: {caseless(k): v for k, v in json.loads(text).items()} for file, text in rows}


def _fts_term(word: str, as_prefix: bool) -> str:
    return f'"{word}"*' if as_prefix else f'"{word}"'


def forked(test: Callable[[], bool]) -> Callable[[], bool] | None:
    """Run a test in a child process, if we can. The function that is returned waits for it."""
    threading = sys.modules.get("threading")  # a process with threads must not fork
    if (
        sys.platform == "win32"
        or worker_count() < 2
        or (threading and threading.active_count() > 1)
    ):
        return None
    try:
        child = os.fork()
    except OSError:
        return None
    if child:
        return lambda: os.waitpid(child, 0)[1] == 0
    has_passed = False
    try:
        has_passed = test()
    finally:
        os._exit(0 if has_passed else 1)


# ---- Refreshing ----------------------------------------------------------------------------------


class WordWriter:
    """Keeps the postings, and the table of words, in step with the files."""

    def __init__(self, db: Database, is_first_build: bool) -> None:
        self.db = db
        self.is_first_build = is_first_build  # then SQLite counts the words, at the end
        self._in_texts: Counter[str] = Counter()
        self._in_names: Counter[str] = Counter()

    def write(self, rows: Iterable[tuple[int, str]], delete: bool = False) -> None:
        """Add or delete rows of words. FTS5 is fastest when their numbers only ever rise."""
        command, values = "delete" if delete else None, []
        for row, words in rows:
            if not words:
                continue
            if row % FIELDS == BODY:
                values.append((command, row, words, ""))
                counts = self._in_texts
            else:
                values.append((command, row, "", words))
                counts = self._in_names
            if delete:
                counts.subtract(set(words.split()))
            elif not self.is_first_build:
                counts.update(set(words.split()))
        self.db.run_for(
            "INSERT INTO posting (posting, rowid, text, name) VALUES (?, ?, ?, ?)", values
        )

    def finish(self) -> None:
        if self.is_first_build:
            self.db.run(
                """REPLACE INTO word
                SELECT term, sum(doc * (col = 'text')), sum(doc * (col = 'name'))
                FROM vocabulary GROUP BY term"""
            )
            return
        words = sorted({*self._in_texts, *self._in_names})
        changes = [(word, self._in_texts[word], self._in_names[word]) for word in words]
        self.db.run_for(
            """INSERT INTO word VALUES (?, ?, ?) ON CONFLICT (word)
            DO UPDATE SET files = files + excluded.files, names = names + excluded.names""",
            ((word, files, names) for word, files, names in changes if files or names),
        )
        self.db.run_for(
            "DELETE FROM word WHERE word = ? AND files <= 0 AND names <= 0",
            ((word,) for word, files, names in changes if min(files, names) < 0),
        )


class LinkWriter:
    """Keeps names and links in step. Links wait until every name is known."""

    def __init__(self, db: Database, sites: dict[str, Site]) -> None:
        self.db, self._sites = db, sites
        self._names: set[tuple[str, int, str, str]] = set()  # those that came or went
        self._waiting: list[tuple[int, str, bytes]] = []  # source id and path, links
        self._ids: dict[str, int] = {}  # of the files that resolving has met
        self.relabelled: set[int] = set()  # the files that gained or lost a link with a label

    def add(self, files: Sequence[tuple[int, Prepared]]) -> None:
        names = [(key, id_, name, how) for id_, new in files for key, name, how in new.names]
        self.db.run_for("INSERT INTO name VALUES (?, ?, ?, ?)", names)
        self._names.symmetric_difference_update(names)
        self._waiting += [(id_, prepared.file.path, prepared.links) for id_, prepared in files]

    def remove(self, file: File) -> None:
        names = self.db.run("SELECT * FROM name WHERE file = ?", file.id)
        self.db.run("DELETE FROM name WHERE file = ?", file.id)
        self._names.symmetric_difference_update(names)
        labelled = "SELECT dest FROM link WHERE source = ? AND label != ''"
        self.relabelled.update(self.db.column(labelled, file.id))
        self.db.run("DELETE FROM link WHERE source = ?", file.id)

    def finish(self) -> None:
        """Insert the new links, and resolve again the old ones whose name came or went."""
        query = """
            SELECT dest, source, path, place, link.kind, target, anchor, label, line, syntax,
                is_commented, key
            FROM link JOIN file ON id = source WHERE key IN ()"""
        keys = sorted({ANY_KEY, *(name[0] for name in self._names)}) if self._names else []
        for dest, source, path, *link in self.db.among(query, keys):
            self._waiting.append((source, path, marshal.dumps([link])))
            self.relabelled.add(dest)
        self.db.run_for(f"REPLACE INTO link VALUES ({', '.join('?' * 12)})", self._resolved())

    def _named(self, condition: str = "", *values: str) -> dict[str, list[tuple[str, str, str]]]:
        """As a Resolver looks them up."""
        names = defaultdict(list)
        query = f"SELECT key, path, name, how, id FROM name JOIN file ON id = file {condition}"
        for key, path, name, how, file_id in self.db.run(query, *values):
            self._ids[path] = file_id
            names[key].append((path, name, how))
        return names

    def _resolved(self) -> Iterator[tuple[object, ...]]:
        if len(self._waiting) > 8 * BATCH_FILES:  # one query then beats one for each name
            resolver = Resolver(self._named().__getitem__, self._sites)
        else:
            resolver = Resolver(lambda key: self._named("WHERE key = ?", key)[key], self._sites)
        for source, path, links in self._waiting:
            for link in marshal.loads(links):
                _, kind, target, _, label, _, syntax, _, key = link
                found = key is not None and resolver.resolve(path, target, syntax, key)
                if not found:
                    yield source, *link, MENTIONS.get(kind, DANGLING), ""
                    continue
                dest = self._ids[found.path] if target else source
                if label:
                    self.relabelled.add(dest)
                yield source, *link, dest, found.how


def _storable(stamps: dict[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    """SQLite's integers end in the years 1677 and 2262, and some systems' inodes go beyond them."""
    most = 2**63 - 1
    if max(map(abs, chain.from_iterable(stamps.values())), default=0) <= most:
        return stamps
    return {
        path: (*(max(-most, min(most, number)) for number in stamp[:3]), stamp[3] % most)
        for path, stamp in stamps.items()
    }


class Refresh:
    """One transaction that applies a walk's differences to the index."""

    def __init__(self, index: Index, db: Database, walk: Walk, is_anew: bool) -> None:
        """With `is_anew`, the conventions have changed, and every file is read by the new ones."""
        self.index, self.db, self.walk, self.is_anew = index, db, walk, is_anew
        self.words = WordWriter(db, is_first_build=not index.file_count())
        self.links = LinkWriter(db, walk.sites)
        self.lengths = index.word_counts() or array("I", [0])  # no file has the id 0
        self.released: set[str] = set()  # the contents that may have lost their last file
        self.seen = {row[0]: row[1:] for row in db.run("SELECT * FROM seen")}

    def run(self, hidden: Iterable[str], progress: Progress | None) -> Changes:
        """`hidden` are the files to read although their stamps are as they were."""
        found = _storable(self.walk.files)
        gone = sorted(filter(None, map(self.index.file, self.seen.keys() - found.keys())))
        restamped = {path for path in found if self.seen.get(path) != found[path]}
        suspects = sorted(found if self.is_anew else restamped | (found.keys() & hidden))
        jobs = self._jobs({path: found[path][0] for path in suspects})
        if len(jobs) > BATCH_FILES:
            self._prepare_for_bulk()
        for file in gone:
            self._remove(file)
            self._forget(file)
        changed = done = 0
        for batch in prepare_all(self.index.vault.root, jobs):
            changed += self._store(batch)
            done += len(batch)
            if progress:
                progress(done, len(jobs))
        stamps = ((path, *found[path]) for path in suspects)
        self.db.run_for("REPLACE INTO seen VALUES (?, ?, ?, ?, ?)", stamps)
        self._finish()
        return Changes(changed, sum(bool(file.kind) for file in gone), self.walk)

    def _jobs(self, sizes: dict[str, int]) -> list[Job]:
        known = defaultdict(list)
        query = "SELECT size, content FROM seen JOIN file USING (path) WHERE size IN ()"
        for size, key in self.db.among(query, set(sizes.values())):
            known[size].append(key)
        settings, sites = self.index.vault.settings, self.walk.sites
        return [
            Job(path, size, known.get(size, ()), settings, site_of(sites, path))
            for path, size in sizes.items()
        ]

    def _prepare_for_bulk(self) -> None:
        self.db.run("PRAGMA cache_size = -32000")
        # Fewer, larger segments are faster to write. Not every SQLite has this setting.
        with suppress(IndexDamaged, IndexUnavailable):
            self.db.run("INSERT INTO posting (posting, rank) VALUES ('hashsize', ?)", 16 * MIB)

    def _store(self, batch: Sequence[Prepared]) -> int:
        """Replace the files of a batch whose content changed. Returns how many are indexed."""
        changed, count = [], 0
        for prepared in batch:
            file = prepared.file
            old = self.index.file(file.path) if file.path in self.seen else None
            is_same = old and old.content == file.content
            if is_same and not self.is_anew:
                continue
            count += bool(file.kind and not is_same)
            if file.kind and not prepared.packed:  # renamed or copied: we have its content
                site = site_of(self.walk.sites, file.path)
                prepared = prepare(file, self.index.document(file), site)
            if old:
                self._remove(old)
                changed.append((old.id, prepared))
            else:
                changed.append((len(self.lengths), prepared))
                self.lengths.append(0)
        self._insert(sorted(changed, key=itemgetter(0)))
        return count

    def _insert(self, files: Sequence[tuple[int, Prepared]]) -> None:
        rows = [(id_, *new.file[1:]) for id_, new in files]
        self.db.run_for(f"INSERT INTO file VALUES ({', '.join('?' * 10)})", rows)
        details = [(id_, *new.detail) for id_, new in files]
        self.db.run_for("INSERT INTO detail VALUES (?, ?, ?, ?, ?, ?, ?)", details)
        contents = [(new.file.content, new.packed) for _, new in files if new.packed]
        self.db.run_for("INSERT OR IGNORE INTO content VALUES (?, ?)", contents)
        self.links.add(files)
        self.words.write(row for id_, new in files for row in enumerate(new.fields, id_ * FIELDS))
        for id_, new in files:
            self.lengths[id_] = new.file.words

    def _remove(self, file: File) -> None:
        """Take out all that came from a file's content. Its id and labels stay."""
        if file.kind:
            fields = fields_of(file.path, self.index.document(file))
            # FTS5 must be told the very words that it was given, and Unicode tables do change.
            checksum = self.db.value("SELECT checksum FROM detail WHERE id = ?", file.id)
            if checksum != checksum_of(fields):
                raise IndexDamaged
            self.words.write(enumerate(fields, file.id * FIELDS), delete=True)
            self.released.add(file.content)
        self.links.remove(file)
        for table in "file", "detail":
            self.db.run(f"DELETE FROM {table} WHERE id = ?", file.id)

    def _forget(self, file: File) -> None:
        self._set_labels(file.id, "")
        self.db.run("DELETE FROM seen WHERE path = ?", file.path)
        self.lengths[file.id] = 0

    def _set_labels(self, file_id: int, labels: str) -> None:
        old, row = "\n".join(self.index.labels(file_id)), file_id * FIELDS + LABELS
        if labels != old:
            self.words.write([(row, spaced_words(old))], delete=True)
            self.words.write([(row, spaced_words(labels))])
            self.db.run("REPLACE INTO alt_text VALUES (?, ?)", file_id, labels)

    def _finish(self) -> None:
        self.links.finish()
        images = "SELECT id FROM file WHERE kind = 'image' AND id IN ()"
        labels = "SELECT DISTINCT label FROM link WHERE dest = ? AND label != '' ORDER BY label"
        for (image,) in sorted(self.db.among(images, self.links.relabelled)):
            self._set_labels(image, "\n".join(self.db.column(labels, image)))
        self.words.finish()
        self.db.run_for(
            """DELETE FROM content WHERE key = ?
            AND NOT EXISTS (SELECT 1 FROM file WHERE content = key)""",
            zip(sorted(self.released)),
        )


# ---- What a user means by a name -----------------------------------------------------------------

MAX_NAME_PARTS = 8  # how many commas, or `#`s, are tried as being part of a file's name
# `:10`, `:10-40` or `:10-`, and perhaps `+500`: without so many characters at the start.
LINE_RANGE = r":(\d{1,9})(?:(-)(\d{0,9}))?(?:\+(\d{1,9}))?\Z"


class Finder:
    """Finds the files and folders that a user names, who stands in some folder of the disk."""

    def __init__(self, index: Index, cwd: str) -> None:
        self.index, self.vault, self.cwd = index, index.vault, cwd

    def on_disk(self, given: str) -> str:
        return os.path.join(self.cwd, given)

    def from_here(self, given: str) -> str | None:
        """The vault path of a path from the user's folder, if that is inside the vault."""
        return self.vault.relative(self.on_disk(given))

    def candidates(self, name: str, unindexed: bool = False) -> list[File]:
        """By vault path, or path from here; failing those, all of that name or alias."""

        def files_at(paths: Iterable[str]) -> list[File]:
            files = filter(None, map(self.index.file, paths))
            return [file for file in files if file.kind or unindexed]

        slashed = name.replace("\\", "/")
        exact = files_at([name, posixpath.normpath(slashed), self.from_here(name) or name])
        return exact[:1] or files_at(self.index.resolver().candidates(slashed))

    def _begun(self, name: str) -> list[File]:
        """The documents whose name or path begins in some way."""
        start = "/" + caseless(name.replace("\\", "/"))
        files = filter(None, map(self.index.file, self.index.paths_starting(name_key(start))))
        return [file for file in files if file.kind and start in "/" + caseless(file.path)]

    def file(self, name: str, unindexed: bool = False, may_be_begun: bool = False) -> File:
        """Only a command that reads should take a beginning: a slip would cost others too much."""
        found = self.candidates(name, unindexed)
        if not found and may_be_begun and name_key(name):
            found = self._begun(name)
        if len(found) == 1:
            return found[0]
        if found:
            paths = [file.path for file in found]
            listed = ", ".join(paths if len(paths) <= 8 else [*paths[:8], "…"])
            raise WikimapError(f"{name} could be {listed}; give its path")
        slashed = name.replace("\\", "/")
        near = closest(slashed, set(self.index.paths_starting(name_key(slashed)[:3])) - {slashed})
        hint = f"did you mean {' or '.join(near)}?" if near else "find it with `wikimap search`"
        raise WikimapError(f"{name} is not an indexed document; {hint}")

    def address(self, address: str, may_be_begun: bool = False) -> tuple[File, str]:
        """A document, and the `#part` or `:lines` after it. Its own name may hold `#` or `:`."""
        cuts = [match.start() for match in pattern(f"#|{LINE_RANGE}").finditer(address)]
        shortest, *longer = [*cuts[:MAX_NAME_PARTS], len(address)]
        for cut in reversed(longer):
            found = self.candidates(address[:cut])
            if len(found) == 1:
                return found[0], address[cut:]
        return self.file(address[:shortest], may_be_begun=may_be_begun), address[shortest:]

    def path(self, given: str, from_here: bool = False) -> str:
        """A path that need not exist yet. One that starts with ./ or ../ is from here."""
        slashed = given.replace("\\", "/")
        here = self.from_here(slashed)
        if here and (from_here or os.path.isabs(given) or slashed.startswith(("./", "../"))):
            return here
        path = posixpath.normpath(slashed)
        if os.path.isabs(given) or path.split("/")[0] == "..":
            raise WikimapError(f"{given} is outside the vault; choose a path inside it")
        return path

    def folder(self, name: str | None) -> str:
        """Empty for the whole vault."""
        path = self.path(name) if name else "."
        return "" if path == "." else path


# ==================================================================================================
# Log
# ==================================================================================================
# One JSON object a line. 1.x knows the types note, edge and embed, and keeps the lines of others.
# People edit the file and git merges it, so a line may hold anything: one that we cannot read is
# kept as it is, and so is every field that we do not know.
#
# A change is a new line, and a merge may put lines in any order, so their place counts only where
# their times are the same. The lines of one record share a lineage, and the latest version counts,
# wherever a move has taken it. Then, of the records with one identity, the latest counts.

# ---- Fields --------------------------------------------------------------------------------------


def utc_time(nanoseconds: int) -> str:
    """As the log has times, which are compared as text."""
    seconds, rest = divmod(nanoseconds, 10**9)
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds)) + f".{rest // 1000:06}+00:00"


def now() -> str:
    return utc_time(time.time_ns())


def next_version(version: str) -> str:
    """One just after another, whatever the clock says, and before any that is of a later time."""
    usual = f"{version.partition(' ')[0]} {now()}"
    return usual if usual > version else f"{version} {now()}"


def text_of(fields: Json, name: str, default: str = "") -> str:
    value = fields.get(name)
    return well_formed(value) if isinstance(value, str) else default


def texts_of(fields: Json, name: str) -> list[str]:
    """A field that should be a list of strings, however it was edited."""
    value = fields.get(name)
    items = value if isinstance(value, list) else [value]
    return [well_formed(item) for item in items if isinstance(item, str)]


class Text:
    """Declares a field of an entry that holds text."""

    def __init__(self, default: str = "") -> None:
        self.default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, entry: Entry, owner: type) -> str:
        return text_of(entry.fields, self.name, self.default)


class Texts:
    """Declares one that holds a list of texts."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, entry: Entry, owner: type) -> list[str]:
        return texts_of(entry.fields, self.name)


class PinFields(Record):
    """The names under which an object holds a pin."""

    path: str = "path"
    sha: str = "sha"
    raw: str = "raw"

    def read(self, fields: Json) -> Pin:
        return Pin(text_of(fields, self.path), text_of(fields, self.sha), text_of(fields, self.raw))

    def written(self, fields: Json, pin: Pin) -> Json:
        fields = {**fields, self.path: pin.path, self.sha: pin.sha, self.raw: pin.raw}
        if not pin.raw:
            del fields[self.raw]
        return fields


SHORT_HASH = 12  # characters; enough to tell the versions of a vault's files apart
PIN = PinFields()
ENDS = PinFields("src", "src_sha", "src_raw"), PinFields("dst", "dst_sha", "dst_raw")


def _read_guard(fields: object, sha: str) -> Guard | None:
    """None if it is unsound, or if a version that knows no guards has repinned its file."""
    if not isinstance(fields, dict) or fields.get("of") != sha[:SHORT_HASH]:
        return None
    values: list[Any] = []
    for name, default in Guard()._asdict().items():
        value = fields.get(name, default)
        value = tuple(value) if isinstance(value, list) else value
        items = value if isinstance(value, tuple) else ()
        kinds = set(map(type, items)) - {str if name == "above" else int}
        if type(value) is not type(default) or kinds:
            return None
        values.append(well_formed(value) if isinstance(value, str) else value)
    guard = Guard(*values)
    return guard if len(guard.lines) == len(guard.span) == 2 and guard.sections > 0 else None


def read_source(fields: Json) -> Pin:
    path, sha, raw = (text_of(fields, name) for name in PIN)
    return Pin(path, sha, raw, _read_guard(fields.get("section"), sha), text_of(fields, "quote"))


def written_source(fields: Json, pin: Pin) -> Json:
    fields = PIN.written(fields, pin)
    fields.pop("section", None)
    fields.pop("quote", None)
    if pin.guard:
        named = zip(Guard._fields, pin.guard, Guard())
        section = {name: value for name, value, usual in named if value != usual}
        fields["section"] = {**section, "of": pin.sha[:SHORT_HASH]}
    return {**fields, "quote": pin.quote} if pin.quote else fields


def vector_fault(vector: object) -> str:
    """What is wrong with a vector, if anything."""
    if not isinstance(vector, list) or not vector:
        return "must be a non-empty JSON list of numbers, such as [0.1, 0.2]"
    if not set(map(type, vector)) <= {int, float}:
        return "must hold only numbers"
    with suppress(OverflowError):
        if math.isfinite(math.hypot(*vector)):
            return ""
    return "must not hold NaN or infinite numbers"


# ---- Record types --------------------------------------------------------------------------------
# To add a type, add its class here. Reading, folding, pruning and carrying name none of them.

RECORD_TYPES: dict[str, type[Entry]] = {}
NOTE_KINDS = ("conclusion", "thought", "entity")
TIES = ("supersedes", "supports", "contradicts", "answers")
TIE_MARKS = {  # what folding writes on the other record
    "supersedes": "superseded_by",
    "contradicts": "contradicted_by",
    "answers": "answered_by",
}
DEFAULT_RELATION = "conceptually_related_to"


class Folding:
    """The state that a log amounts to, while it is worked out."""

    def __init__(self) -> None:
        self.latest: dict[str, Entry] = {}  # by identity
        self.amendments: dict[str, Json] = defaultdict(dict)  # by key


class Carry(Record):
    """What an edit makes of the pins and the paths that records hold."""

    pin: Callable[[Pin], Pin]
    path: Callable[[str], str]


class Entry:
    """A record, as a view of its line's fields. This class itself stands for an unknown type."""

    type_name = ""
    required: Sequence[str] = ()  # the fields that must hold text
    created = Text()

    def __init_subclass__(cls) -> None:
        if cls.type_name:
            RECORD_TYPES[cls.type_name] = cls

    def __init__(self, fields: Json) -> None:
        self.fields = fields
        self.start = 0  # of its line, once it has been read from the log

    @classmethod
    def of(cls, **fields: object) -> Self:
        return cls({"type": cls.type_name, **fields})

    def changed(self, **fields: object) -> Self:
        return type(self)({**self.fields, **fields})

    def is_sound(self) -> bool:
        return all(isinstance(self.fields.get(name), str) for name in self.required)

    def about(self) -> Sequence[str]:
        """What it is about, if a later record of its type about the same takes its place."""
        return ()

    def identity(self) -> str:
        return json.dumps([self.type_name, *self.about()]) if self.about() else ""

    def lineage(self) -> str:
        """What all the versions of one record share. Empty if it has no other versions."""
        given = text_of(self.fields, "lineage")
        if given or not self.about():
            return given
        origin = [self.identity(), self.created or [pin.sha for pin in self.pins()]]
        return sha256(json.dumps(origin).encode())[:SHORT_HASH]

    @cached_property
    def version(self) -> str:
        """Its time. `order` stands in where that alone would not put it after what it follows."""
        return max(text_of(self.fields, name) for name in ("created", "repinned", "order"))

    def rank(self) -> str:
        """Its place among the records of its type."""
        return self.version

    def subjects(self) -> list[str]:
        """Lines that share none of these, even through others, can be folded apart."""
        return unique(filter(None, [self.identity(), self.lineage()]))

    def pins(self) -> list[Pin]:
        """It is fresh while all of these hold."""
        return []

    def with_pins(self, pins: Sequence[Pin]) -> Self:
        return self

    def carried(self, carry: Carry) -> Self:
        """As it must be once files have moved, or had only their links edited."""
        pins = list(map(carry.pin, self.pins()))
        return self if pins == self.pins() else self.with_pins(pins)

    def successor(self, changed: Self) -> Self:
        """A changed copy as its next version, which keeps its lineage if it has moved."""
        if changed.lineage() == self.lineage():
            return changed
        return changed.changed(lineage=self.lineage())

    def searched(self) -> Sequence[str]:
        """Up to two texts by whose words a search finds it."""
        return ()

    # Folding takes three passes over the records, oldest first.

    def enter(self, state: Folding) -> None:
        if self.identity():
            state.latest[self.identity()] = self

    def amend(self, state: Folding) -> None:
        """Take in what other lines have changed."""
        if self.fields.get("removed"):
            del state.latest[self.identity()]

    def tie(self, state: Folding) -> None:
        """Mark the records that it names."""


class KeyedEntry(Entry):
    """One that users name by a key, and can amend."""

    question = Text()
    purpose = Text()  # if one was given
    answered_by = Texts()  # worked out in folding

    @cached_property
    def key(self) -> str:
        """1.x notes have none, so it follows from what never changes."""
        key = text_of(self.fields, "key")
        if key:
            return key
        lasting = [self.fields.get(name) for name in ("question", "insight", "created")]
        return self.type_name[0] + sha256(json.dumps(lasting).encode())[:7]

    def identity(self) -> str:
        return self.key

    def lineage(self) -> str:
        return self.key

    def rank(self) -> str:
        return self.created

    def amend(self, state: Folding) -> None:
        self.fields.update(state.amendments[self.key], key=self.key)
        super().amend(state)


class SourcedEntry(Entry):
    """One that has `sources`: a list of pins."""

    def is_sound(self) -> bool:
        sources = self.fields.get("sources")
        if not isinstance(sources, list) or not all(isinstance(pin, dict) for pin in sources):
            return False
        texts = [pin.get(name) for pin in sources for name in (PIN.path, PIN.sha)]
        return super().is_sound() and all(isinstance(text, str) for text in texts)

    def pins(self) -> list[Pin]:
        return list(map(read_source, self.fields["sources"]))

    def with_pins(self, pins: Sequence[Pin]) -> Self:
        olds = self.fields.get("sources", [])
        if len(olds) != len(pins):
            olds = repeat({})
        return self.changed(sources=list(map(written_source, olds, pins)))


class PairEntry(Entry):
    """One about two documents, which are kept in the order of their paths."""

    required = ("src", "dst", "src_sha", "dst_sha")

    @classmethod
    def between(cls, first: Pin, second: Pin, **fields: str) -> Self:
        if first.path == second.path:
            raise WikimapError(f"both ends are {first.path}; give two different documents")
        return cls.of(src="", dst="", **fields, created=now()).with_pins([first, second])

    def about(self) -> Sequence[str]:
        return [*sorted((self.fields["src"], self.fields["dst"])), text_of(self.fields, "relation")]

    def pins(self) -> list[Pin]:
        return [end.read(self.fields) for end in ENDS]

    def with_pins(self, pins: Sequence[Pin]) -> Self:
        fields = self.fields
        for end, pin in zip(ENDS, sorted(pins, key=attrgetter("path"))):
            fields = end.written(fields, pin)
        return type(self)(fields)


class NoteEntry(KeyedEntry, SourcedEntry):
    """An answer. It may have each of TIES as a list of keys."""

    type_name = "note"
    required = ("question", "insight")
    insight = Text()
    kind = Text(NOTE_KINDS[0])
    tags = Texts()
    weighed = Texts()  # short hashes of the best results for its question, when it was pinned
    superseded_by = Texts()  # this and the next are worked out in folding
    contradicted_by = Texts()

    @classmethod
    def new(cls, question: str, insight: str, pins: Sequence[Pin], **more: object) -> NoteEntry:
        note = cls.of(question=question, insight=insight, created=now()).with_pins(pins)
        given = {name: value for name, value in more.items() if value}
        return note.changed(key=note.key, **given)

    @property
    def pinned_at(self) -> str:
        return text_of(self.fields, "repinned") or self.created

    def ties(self) -> dict[str, list[str]]:
        return {tie: texts_of(self.fields, tie) for tie in TIES if texts_of(self.fields, tie)}

    def repinned(self, pins: Sequence[Pin]) -> NoteEntry:
        dropped = ("id", "replaced_by", "weighed", *TIE_MARKS.values())
        own = {name: value for name, value in self.fields.items() if name not in dropped}
        return NoteEntry(own).with_pins(pins).changed(repinned=now())

    def subjects(self) -> list[str]:
        tied = (key for tie in TIE_MARKS for key in texts_of(self.fields, tie))
        return [self.key, *tied]

    def searched(self) -> Sequence[str]:
        if self.superseded_by:
            return ()
        return " ".join([self.question, *self.tags]), self.insight

    def amend(self, state: Folding) -> None:
        super().amend(state)
        successors = texts_of(self.fields, "replaced_by")
        standing = [key for key in successors if not state.amendments[key].get("removed")]
        self.fields.update(superseded_by=standing)

    def tie(self, state: Folding) -> None:
        for tie, mark in TIE_MARKS.items():
            for other in filter(None, map(state.latest.get, texts_of(self.fields, tie))):
                other.fields[mark] = unique([*texts_of(other.fields, mark), self.key])


class QuestionEntry(KeyedEntry):
    """Something that the vault could not answer. Its sources are paths, and pin nothing."""

    type_name = "question"
    required = ("key", "question")
    sources = Texts()
    detail = Text()

    @classmethod
    def new(cls, question: str, sources: Sequence[str], detail: str = "") -> QuestionEntry:
        entry = cls.of(question=question, created=now())
        entry = entry.changed(key=entry.key, sources=list(sources))
        return entry.changed(detail=detail) if detail else entry

    @property
    def is_buried(self) -> bool:
        return bool(self.fields.get("buried"))

    def carried(self, carry: Carry) -> QuestionEntry:
        return self.changed(sources=list(map(carry.path, self.sources))) if self.sources else self

    def searched(self) -> Sequence[str]:
        return () if self.is_buried else [self.question]


class Amendment(Entry):
    """A change to a note or question.

    `replaced_by` keeps a note superseded even once its successor has been pruned.
    """

    type_name = "amend"
    required = ("key",)
    key = Text()

    @classmethod
    def new(cls, key: str, **change: object) -> Amendment:
        return cls.of(key=key, created=now(), **change)

    def identity(self) -> str:
        return self.key  # so that it is pruned with its note

    def subjects(self) -> list[str]:
        return [self.key, *texts_of(self.fields, "replaced_by")]

    def enter(self, state: Folding) -> None:
        for name in "tags", "buried", "removed", "replaced_by":
            if name in self.fields:
                state.amendments[self.key][name] = self.fields[name]


class EdgeEntry(PairEntry):
    """A connection that no link states."""

    type_name = "edge"
    relation = Text(DEFAULT_RELATION)
    rationale = Text()
    origin = Text()

    def repinned(self, pins: Sequence[Pin], rationale: str) -> EdgeEntry:
        edge = self.changed(rationale=rationale) if rationale else self
        return self.successor(edge.with_pins(pins).changed(repinned=now()))

    def carried(self, carry: Carry) -> EdgeEntry:
        """Once its two pages are merged, it has nothing left to say."""
        src, dst = (carry.pin(pin).path for pin in self.pins())
        return self.retracted() if src == dst else super().carried(carry)

    def retracted(self) -> EdgeEntry:
        """Without its hashes, so that 1.x, which knows no retraction, finds it stale."""
        blank = [Pin(pin.path, "") for pin in self.pins()]
        return self.repinned(blank, "").changed(removed=True)


class Rejection(PairEntry):
    """A suggested link that was turned down."""

    type_name = "rejection"


class VectorEntry(Entry):
    """A document's embedding."""

    type_name = "embed"
    required = ("path", "sha")
    digest = Text()  # of its line, in place of its numbers, once those are stored apart

    @classmethod
    def new(cls, pin: Pin, vector: Sequence[float]) -> VectorEntry:
        return cls.of().with_pins([pin]).changed(created=now(), vec=vector)

    @property
    def vector(self) -> list[float]:
        return list(self.fields["vec"])

    def is_sound(self) -> bool:
        return super().is_sound() and not vector_fault(self.fields.get("vec"))

    def about(self) -> Sequence[str]:
        return [self.fields["path"]]

    def pins(self) -> list[Pin]:
        return [PIN.read(self.fields)]

    def with_pins(self, pins: Sequence[Pin]) -> VectorEntry:
        return VectorEntry(PIN.written(self.fields, pins[0]))


class PageEntry(SourcedEntry):
    """What a page was written from. Its own hash serves only to follow it when it is renamed."""

    type_name = "page"
    required = ("path",)

    @classmethod
    def new(cls, page: Pin, sources: Sequence[Pin]) -> PageEntry:
        return cls.of(path=page.path, sha=page.sha, created=now()).with_pins(sources)

    @property
    def page(self) -> Pin:
        return Pin(self.fields["path"], text_of(self.fields, "sha"))

    def about(self) -> Sequence[str]:
        return [self.page.path]

    def carried(self, carry: Carry) -> PageEntry:
        page = carry.pin(self.page)
        return super().carried(carry).changed(path=page.path, sha=page.sha)


class PurposeEntry(Entry):
    """A topic of the user's own."""

    type_name = "purpose"
    required = ("name",)
    name = Text()
    description = Text()

    @classmethod
    def new(cls, name: str, description: str) -> PurposeEntry:
        return cls.of(name=name, description=description, created=now())

    def about(self) -> Sequence[str]:
        return [caseless(self.name)]

    def retracted(self) -> PurposeEntry:
        return self.new(self.name, self.description).changed(removed=True)


class Relinking(Entry):
    """An edit that changed only links, by the short hashes of its files before and after.

    The edit carries every record that it sees. This is for those that a merge brings later.
    """

    type_name = "relinked"
    before = Texts()
    after = Texts()

    @classmethod
    def new(cls, changes: Sequence[tuple[Pin, Pin]]) -> Relinking:
        before, after = ([pin.sha[:SHORT_HASH] for pin in pins] for pins in zip(*changes))
        return cls.of(created=now(), before=before, after=after)

    def about(self) -> Sequence[str]:
        return [self.created]


class Pruning(Entry):
    """Stands for a record that was pruned, since a merge can bring its line back."""

    type_name = "pruned"
    required = ("lineage", "order")

    @classmethod
    def new(cls, entry: Entry) -> Pruning:
        """It outranks the record's carried copies, but not a repin made on another branch."""
        return cls.of(lineage=entry.lineage(), order=entry.version.partition(" ")[0] + " ~")


def entry_of(fields: object) -> Entry | None:
    """None unless it has a type, and all that its type needs."""
    if not isinstance(fields, dict) or not isinstance(fields.get("type"), str):
        return None
    entry = RECORD_TYPES.get(fields["type"], Entry)(fields)
    return entry if entry.is_sound() else None


def latest_versions(entries: Iterable[Entry]) -> list[Entry]:
    """Of each record, oldest first. The entries are given in the order of their lines."""
    versions: dict[str, str] = defaultdict(str)
    ordered = list(entries)
    for entry in ordered:
        identity = entry.identity()
        entry.version = entry.version or versions[identity]  # a vector of 1.x has no time
        versions[identity] = max(versions[identity], entry.version)
    ordered.sort(key=attrgetter("version"))
    latest: dict[object, Entry] = {}
    for entry in ordered:
        lineage = entry.lineage() or entry
        latest.pop(lineage, None)
        latest[lineage] = entry
    return list(latest.values())


def fold_log(entries: Iterable[Entry]) -> list[Entry]:
    """The state that a log amounts to. Amendments and ties are written into the entries."""
    state = Folding()
    for entry in latest_versions(entries):
        entry.enter(state)
    for entry in list(state.latest.values()):
        entry.amend(state)
    for entry in state.latest.values():
        entry.tie(state)
    return list(state.latest.values())


# ---- Lines ---------------------------------------------------------------------------------------


def _is_wide(head: bytes) -> bool:
    """Whether a log that begins so was saved by an editor as UTF-16 or UTF-32."""
    return head.startswith((b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff", b"{\0", b"\0{\0"))


def log_bytes(vault: Vault) -> bytes:
    data = vault.read(LOG_FILE) or b""
    if _is_wide(data[:4]):
        data = decode(data).encode()
    return data[3:] if data.startswith(b"\xef\xbb\xbf") else data


def lines_from(data: bytes, start: int = 0) -> Iterator[tuple[int, bytes]]:
    """Those of a log that are not blank, each with its offset."""
    for line in byte_pattern(r"[^\r\n]+").finditer(data, start):
        if not line[0].isspace():
            yield line.start(), line[0]


def log_lines(vault: Vault) -> list[bytes]:
    return [line for line in log_bytes(vault).splitlines() if line.strip()]


def parse_line(data: bytes) -> Entry | None:
    """A crash can leave NULs before a line, and a merge or a paste a BOM or a no-break space."""
    try:
        return entry_of(json.loads(decode(data.lstrip(b"\0")).strip("\ufeff\xa0")))
    except (ValueError, RecursionError):
        return None


def line_of(entry: Entry) -> bytes:
    line = json.dumps(entry.fields, ensure_ascii=False)
    for char in "\x85\u2028\u2029":  # 1.x would split the line at these
        line = line.replace(char, f"\\u{ord(char):04x}")
    return line.encode("utf-8", "backslashreplace")


def _write_log(vault: Vault, lines: Iterable[bytes]) -> None:
    vault.write(LOG_FILE, b"".join(line + b"\n" for line in lines))


def _append_line(location: str, line: bytes) -> bool:
    """False if the log's encoding does not allow it."""
    with open(location, "a+b", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        if _is_wide(file.read(4)):
            return False
        file.seek(max(0, size - 1))
        data = line + b"\n"
        if file.read() not in (b"", b"\n"):  # a torn line is left on a line of its own
            data = b"\n" + data
        try:
            while data:
                data = data[file.write(data) :]
            os.fsync(file.fileno())
        except OSError:
            file.truncate(size)
            raise
    return True


def append_entries(vault: Vault, entries: Sequence[Entry]) -> None:
    """Add to the log and flush it. A batch goes through a new file, so all is saved or nothing."""
    lines = list(map(line_of, entries))
    if not lines:
        return
    with vault.lock():
        if len(lines) > 1 or not _append_line(vault.writable(LOG_FILE), lines[0]):
            _write_log(vault, log_lines(vault) + lines)
        sync_folder(vault.on_disk(STATE_FOLDER))


def drop_from_log(vault: Vault, doomed: Collection[str]) -> None:
    """Rewrite the log without the records of some identities, and without replaced vectors."""
    lines = [(line, parse_line(line)) for line in log_lines(vault)]
    latest = latest_versions(entry for _, entry in lines if entry)
    standing = {entry.identity(): entry for entry in latest}
    dropped = {entry.lineage(): entry for entry in latest if entry.identity() in doomed}
    dropped.pop("", None)

    def stays(entry: Entry) -> bool:
        if isinstance(entry, VectorEntry):  # the bulk of a log, and of no use once replaced
            return standing.get(entry.identity()) is entry
        return entry.lineage() not in dropped if entry.lineage() else entry.identity() not in doomed

    kept = [line for line, entry in lines if not entry or stays(entry)]
    _write_log(vault, kept + [line_of(Pruning.new(entry)) for entry in dropped.values()])


def carried_entries(vault: Vault, carry: Carry) -> list[Entry]:
    """The next version of each record that an edit touches. Older programs need these too."""
    latest = latest_versions(filter(None, map(parse_line, log_lines(vault))))
    standing, copies = {entry.identity(): entry for entry in latest}, []
    for entry in latest:
        copy = entry.carried(carry)
        # One that a later record has replaced must move with that, or it would count again.
        counts = standing[entry.identity()] is entry or copy.identity() != entry.identity()
        if counts and copy.fields != entry.fields:
            copies.append(entry.successor(copy).changed(order=next_version(entry.version)))
    return copies


def rescue(vault: Vault, salvage: Salvage) -> None:
    """Save what a foreign index holds before it is replaced, unless the vault has its own."""
    if salvage.map_path is not None and not vault.exists(CONFIG_FILE):
        vault.save_settings(Settings(map_path="" if salvage.map_path == "-" else salvage.map_path))
    if not (salvage.notes or salvage.edges) or vault.exists(LOG_FILE):
        return
    lines = []
    for kind, rows in (NoteEntry, salvage.notes), (EdgeEntry, salvage.edges):
        for row in rows:
            fields = {"type": kind.type_name, **row}
            fields.pop("id", None)
            with suppress(ValueError, TypeError, KeyError):
                fields["sources"] = json.loads(fields["sources"])
            lines.append(json.dumps(fields, default=repr).encode())
    _write_log(vault, lines)
    counts = f"{plural(len(salvage.notes), 'note')} and {plural(len(salvage.edges), 'edge')}"
    vault.notify(f"moved {counts} from an old index to {LOG_FILE}")


# ==================================================================================================
# Memory
# ==================================================================================================
# Nothing is marked stale in the log. Freshness is worked out on each reading, from the pins and
# the files as they are, so undoing an edit or switching branches brings a note back.

SMALL_LOG_BYTES = MIB  # a smaller log is checked by its content, not only by its stamp
SHORTEST_KEY = 4  # characters that may stand for a whole key
SOUGHT_WORDS, MOST_TRIED = 4, 50  # a lost section is looked for by so many words, in so many files
DIFF_CONTEXT_CHARS = 100  # of a line that has not changed
CONTRADICTS = "contradicts"
CHANGED, GONE = Breach("file", "the file changed"), Breach("file", "the file is gone")
OUT_OF_REACH = Breach("file", "the file is out of reach, so it cannot be checked")
LFS_POINTER = b"version https://git-lfs."


class Located(Record):
    """What has become of a pinned file, or of the part of it that is cited."""

    path: str  # where it is now
    breaches: Sequence[Breach] = ()
    lines: Sequence[int] = ()  # the first and last that are cited, while it holds

    @property
    def holds(self) -> bool:
        return not self.breaches

    def citation(self) -> str:
        return f"{self.path}:{line_range(*self.lines)}" if self.lines else self.path


class Reason(Record):
    """Why a note is stale."""

    source: str
    guard: str
    detail: str


class Note(Record):
    id: int  # its place among the notes; unlike the key, it changes when the log does
    key: str
    question: str
    insight: str
    created: str
    kind: str
    tags: list[str]
    ties: dict[str, list[str]]  # the keys that it supersedes, supports, contradicts and answers
    superseded_by: list[str]
    sources: list[str]  # where they are now
    citations: list[str]  # the same, with the lines of each part that is cited
    changed: list[str]  # the sources that are not as they were pinned
    reasons: list[Reason]
    fresh: bool
    topic: str | None = None
    purpose: str | None = None  # if one was given, or asked for


class Freshness(Record):
    fresh: int
    stale: int


class Question(Record):
    key: str
    question: str
    created: str
    sources: list[str]
    detail: str
    status: str  # open, answered or buried
    answered_by: list[str]
    topic: str | None = None
    purpose: str | None = None


class Edge(Record):
    src: str
    dst: str
    relation: str
    rationale: str
    origin: str
    fresh: bool


class Vectors(Record):
    fresh: dict[str, bytes]  # by path: 32-bit floats, scaled to length 1
    stale: list[str]


def pin_holds(pin: Pin, current: Pin | None) -> bool:
    return bool(current and pin.sha and pin.sha == current.sha and pin.raw in ("", current.raw))


def unit_vector(vector: Sequence[float]) -> array[float]:
    length = math.hypot(*vector) or 1
    return array("f", [value / length for value in vector])


def dimensions(unit: bytes) -> int:
    return len(unit) // 4


class LogCache:
    """Keeps the index's folded copy of the log in step, at the cost of the lines that are new."""

    def __init__(self, index: Index) -> None:
        self.index, self.vault = index, index.vault
        self._vectors: dict[str, tuple[Json, bytes]] = {}  # by the digest of their lines

    def sync(self) -> None:
        if self._version() != self.index.log_state().version:
            with self.index.writing():
                self._fold(self._version(), log_bytes(self.vault))

    def _version(self) -> str:
        stamp = self.vault.stamp(LOG_FILE)
        if not stamp:
            return ""
        if stamp.size < SMALL_LOG_BYTES:
            return f"{stamp.size} {zlib.crc32(self.vault.read(LOG_FILE) or b'')} {stamp.mtime}"
        return str(tuple(stamp))

    def _kept_state(self, data: bytes) -> LogState:
        """What has been folded, if the log has only grown since; else that is thrown away."""
        state = self.index.log_state()
        is_at_line_end = b"\n" in data[max(0, state.size - 1) : state.size + 1]
        if is_at_line_end and zlib.crc32(memoryview(data)[: state.size]) == state.checksum:
            return state
        stored = self.index.vectors()  # they are most of a large log, so they are not parsed again
        self._vectors = {VectorEntry(fields).digest: (fields, unit) for fields, unit in stored}
        self.index.clear_log()
        return LogState()

    def _read(self, start: int, line: bytes) -> Entry | None:
        digest = sha256(line)[:24] if b'"vec"' in line else ""
        entry = None if digest in self._vectors else parse_line(line)
        if isinstance(entry, VectorEntry):
            fields = entry.changed(vec=None, digest=digest or str(start)).fields
            digest = VectorEntry(fields).digest
            self._vectors[digest] = fields, unit_vector(entry.vector).tobytes()
        if digest in self._vectors:
            entry = VectorEntry(dict(self._vectors[digest][0]))
        if entry:
            entry.start = start
        return entry

    def _with_earlier(self, data: bytes, entries: list[Entry]) -> list[Entry]:
        """Some new entries, after all the earlier ones that share a subject with them."""
        seen: set[str] = set()
        found = {entry.start: entry for entry in entries}
        while entries:
            subjects = {subject for entry in entries for subject in entry.subjects()} - seen
            seen |= subjects
            starts = self.index.lines_about(subjects) - found.keys()
            entries = list(filter(None, (self._read(*next(lines_from(data, x))) for x in starts)))
            found.update((entry.start, entry) for entry in entries)
        return [found[start] for start in sorted(found)]

    def _folded(self, entry: Entry) -> Folded:
        unit = self._vectors[entry.digest][1] if isinstance(entry, VectorEntry) else b""
        texts = entry.searched()
        cited = [pin.path for pin in entry.pins()] if texts else []
        if isinstance(entry, NoteEntry) and texts and not cited:
            cited = [""]  # so that it is counted
        named = entry.start, entry.type_name, entry.identity(), entry.rank()
        return Folded(*named, entry.fields, unit, texts, cited)

    def _fold(self, version: str, data: bytes) -> None:
        state = self._kept_state(data)
        read = list(starmap(self._read, lines_from(data, state.size)))
        counts = Counter(state.counts)
        counts.update(text_of(entry.fields, "type") if entry else "" for entry in read)
        new = list(filter(None, read))
        entries = self._with_earlier(data, new) if state.size else new
        lines = [(subject, x.start, x.version) for x in new for subject in x.subjects()]
        self.index.add_lines(sorted(lines))
        replaced = {entry.identity() for entry in entries} if state.size else ()
        folded = sorted(map(self._folded, fold_log(entries)), key=attrgetter("id"))
        self.index.replace_entries(replaced, folded)
        checksum = zlib.crc32(memoryview(data)[state.size :], state.checksum)
        self.index.set_log_state(LogState(version, len(data), checksum, counts))


class Memory:
    """What the log says, and how much of it is still true."""

    def __init__(self, index: Index) -> None:
        self.index, self.vault = index, index.vault
        self._located: dict[Pin, Located] = {}
        self._guarded: dict[str, GuardedDocument] = {}  # by content key
        self._read: set[str] = set()  # the files that have been compared with the index
        self.misread: set[str] = set()  # those of them that differ
        self._is_gone = lru_cache(maxsize=None)(self.vault.is_gone)
        self._new_keys: set[str] = set()
        self.sync()

    def sync(self) -> None:
        LogCache(self.index).sync()

    def in_order(self, entries: Sequence[Entry]) -> list[Entry]:
        """New entries, each after the lines that it follows, even if a faster clock timed those."""
        versions, ordered = self.index.versions({entry.identity() for entry in entries}), []
        for entry in entries:
            previous = versions.get(entry.identity(), "")
            if entry.version <= previous:
                entry = entry.changed(order=next_version(previous))
            versions[entry.identity()] = entry.version
            ordered.append(entry)
        return ordered

    def with_free_key(self, entry: K) -> K:
        """Of 20,000 keys two are likely to be the same, and one record would replace the other."""
        while entry.key in self._new_keys or self.index.versions([entry.key]):
            entry = entry.changed(key=entry.key[0] + sha256(entry.key.encode())[:7])
        self._new_keys.add(entry.key)
        return entry

    def mention_unreadable_lines(self) -> None:
        count = self.index.line_counts().get("")
        if count:
            self.vault.notify(f"{plural(count, 'line')} of {LOG_FILE} kept, but not understood")

    # Pins

    def guarded(self, file: File) -> GuardedDocument:
        if file.content not in self._guarded:
            document = self.index.document(file)
            self._guarded[file.content] = GuardedDocument(document, file.format.is_typed)
        return self._guarded[file.content]

    def locate(self, pins: Sequence[Pin]) -> list[Located]:
        unknown = unique(pin for pin in pins if pin not in self._located)
        files = self.index.files_at({pin.path for pin in unknown})
        for pin in unknown:
            file = files.get(pin.path) or self._renamed(pin) or self._only_passing(pin)
            self._located[pin] = self._checked(pin, file) if file else self._missing(pin)
        return [self._located[pin] for pin in pins]

    def path_now(self, pin: Pin) -> str:
        return self.locate([pin])[0].path

    def _missing(self, pin: Pin) -> Located:
        """A file that has twins by now has merely been renamed, we cannot tell to which."""
        is_plain = {"", ".", ".."}.isdisjoint(pin.path.split("/"))
        is_gone = not is_plain or self._is_gone(pin.path)
        return Located(pin.path, [GONE if is_gone and not self._twins(pin) else OUT_OF_REACH])

    def _checked(self, pin: Pin, file: File) -> Located:
        if not self._is_as_indexed(file):
            return Located(file.path, [CHANGED])
        breaches = [CHANGED]
        if pin.guard and not pin_holds(pin, file.pin()):
            guarded = self.guarded(file)
            position = guarded.find(pin.guard, pin.quote)
            breaches = guarded.breaches(position, pin.guard)
            if position is not None and not breaches:
                lines = map(guarded.document.source_line, guarded.cited(position, pin.guard))
                return Located(file.path, (), tuple(lines))
        if self._is_same(pin, file):
            return Located(file.path, (), pin.guard.lines if pin.guard else ())
        return Located(file.path, [OUT_OF_REACH] if self._is_stand_in(file) else breaches)

    @cached_property
    def _relinked(self) -> dict[str, set[str]]:
        found = defaultdict(set)
        for entry in self.entries(Relinking):
            for before, after in zip(entry.before, entry.after):
                found[before].add(after)
        return found

    def equivalents(self, sha: str) -> set[str]:
        """The short hashes of a content, and of what edits of its links have made of it."""
        found: set[str] = set()
        new = {sha[:SHORT_HASH]}
        while new:
            found |= new
            new = {after for before in new for after in self._relinked.get(before, ())} - found
        return found

    def _is_same(self, pin: Pin, file: File) -> bool:
        if pin.sha[:SHORT_HASH] == file.sha[:SHORT_HASH]:
            return pin_holds(pin, file.pin())
        return not file.raw and file.sha[:SHORT_HASH] in self.equivalents(pin.sha)

    def _is_stand_in(self, file: File) -> bool:
        """It cannot be read, or holds what a cloud drive or Git LFS leaves until it is fetched."""
        stamp = self.index.stamp(file.path)
        if not (file.sha and stamp and stamp.size):
            return True
        return stamp.size < 200 and (self.vault.read(file.path) or b"").startswith(LFS_POINTER)

    def _twins(self, pin: Pin) -> list[File]:
        hashes = [start for start in self.equivalents(pin.sha) if len(start) == SHORT_HASH]
        files = chain.from_iterable(map(self.index.files_hashed, hashes))
        return [file for file in files if self._is_same(pin, file)]

    def _renamed(self, pin: Pin) -> File | None:
        """A file that was renamed outside the tool, if exactly one has the pinned content."""
        twins = self._twins(pin)
        return twins[0] if len(twins) == 1 else None

    def _only_passing(self, pin: Pin) -> File | None:
        """Of a file that is gone, the only other that passes its guard. Rare words lead to it."""
        if not pin.guard:
            return None
        words = words_of(pin.quote)[:-1]  # the last may be cut
        counts = self.index.frequencies(words)
        if not words or len(counts) < len(set(words)):
            return None
        rarest = sorted(counts, key=lambda word: (counts[word], word))[:SOUGHT_WORDS]
        holders = set.intersection(*(self.index.holders([word]) for word in rarest))
        files = self.index.files_by_id(holders).values() if len(holders) <= MOST_TRIED else ()
        passing = [file for file in files if self._checked(pin, file).holds]
        return passing[0] if len(passing) == 1 else None

    def _is_misread(self, path: str) -> bool:
        if path not in self._read:
            self._read.add(path)
            file = self.index.file(path)
            stamp = os.path.isfile(self.vault.on_disk(path)) and self.vault.stamp(path)
            if not (
                file
                and stamp
                and read_content(self.vault.root, path, stamp.size, Settings()).pin == file.pin()
            ):
                self.misread.add(path)
        return path in self.misread

    def _is_as_indexed(self, file: File) -> bool:
        """Even when the index was taken on trust, nothing stale is served."""
        if self.index.is_checked or self.vault.stamp(file.path) == self.index.stamp(file.path):
            return True
        return not self._is_misread(file.path)

    # Records

    def entries(self, kind: type[E], having: str = "") -> list[E]:
        """Those of one type that count, oldest first; perhaps only those that may have a word."""
        return list(map(kind, self.index.entries(kind.type_name, having)))

    def _located_entries(self, kind: type[E], having: str = "") -> list[E]:
        entries = self.entries(kind, having)
        self.locate([pin for entry in entries for pin in entry.pins()])  # in one query
        return entries

    def _named(self, key: str, kinds: Iterable[type[K]], as_prefix: bool = False) -> list[K]:
        named = self.index.entries_named
        return [kind(x) for kind in kinds for x in named(kind.type_name, key, as_prefix)]

    def keyed(self, key: str, *kinds: type[K]) -> K:
        """The note or question with a key, or with a unique beginning of one."""
        key = well_formed(key)
        found = self._named(key, kinds) or self._named(key, kinds, len(key) >= SHORTEST_KEY)
        if len(found) != 1:
            names = [kind.type_name for kind in kinds]
            raise WikimapError(
                f"no {' or '.join(names)} has the key {key}; see `wikimap {names[0]}s --all`"
            )
        return found[0]

    def note_from(self, entry: NoteEntry, number: int = 0) -> Note:
        places = self.locate(entry.pins())
        reasons = [Reason(x.path, why.guard, why.detail) for x in places for why in x.breaches]
        return Note(
            id=number,
            key=entry.key,
            question=entry.question,
            insight=entry.insight,
            created=entry.created,
            kind=entry.kind,
            tags=entry.tags,
            ties=entry.ties(),
            superseded_by=entry.superseded_by,
            sources=unique(place.path for place in places),
            citations=unique(place.citation() for place in places),
            changed=unique(reason.source for reason in reasons),
            reasons=unique(reasons),
            fresh=not reasons,
            purpose=entry.purpose or None,
        )

    def is_dead(self, entry: Entry) -> bool:
        """Stale, and not merely because a source is out of reach."""
        return any(set(place.breaches) - {OUT_OF_REACH} for place in self.locate(entry.pins()))

    def served(self, entry: NoteEntry, number: int = 0) -> Note:
        """Its sources are read, since on some systems an edit can leave a stamp as it was."""
        pins = entry.pins()
        for pin, place in zip(pins, self.locate(pins)):
            if place.holds and self._is_misread(place.path):
                self._located[pin] = Located(place.path, [CHANGED])
        return self.note_from(entry, number)

    def notes_keyed(self, keys: Iterable[str]) -> list[Note]:
        """Those of them that have not been removed."""
        return [self.served(entry) for key in keys for entry in self._named(key, [NoteEntry])]

    def notes(self) -> list[Note]:
        """Newest first."""
        numbered = enumerate(self._located_entries(NoteEntry), 1)
        return [self.served(entry, number) for number, entry in numbered][::-1]

    def current_notes(self) -> list[Note]:
        return [note for note in self.notes() if not note.superseded_by]

    def note_freshness(self) -> Freshness:
        """Of the current notes. Only those whose files have changed are looked at again."""
        if self.index.entries_to_check():
            with self.index.writing():
                rows = self.index.entries_by_id(self.index.entries_to_check())
                pins = {row: NoteEntry(fields).pins() for row, fields in rows.items()}
                self.locate(list(chain.from_iterable(pins.values())))  # in one query
                self.index.store_verdicts({row: self._verdict(pins[row]) for row in pins})
        counts = self.index.verdict_counts()
        return Freshness(counts.get(True, 0), counts.get(False, 0))

    def _verdict(self, pins: Sequence[Pin]) -> tuple[bool, Collection[str]]:
        places = self.locate(pins)
        paths = [pin.path for pin in pins] + [place.path for place in places]
        return all(place.holds for place in places), unique(paths) or [""]

    def _is_answered(self, keys: Iterable[str]) -> bool:
        """Whether one of some notes is fresh, or has been superseded by one that is."""
        seen, notes = set(keys), self.notes_keyed(keys)
        while notes and not any(note.fresh and not note.superseded_by for note in notes):
            successors = {key for note in notes for key in note.superseded_by} - seen
            seen |= successors
            notes = self.notes_keyed(successors)
        return bool(notes)

    def question_from(self, entry: QuestionEntry) -> Question:
        status = "buried" if entry.is_buried else "open"
        return Question(
            key=entry.key,
            question=entry.question,
            created=entry.created,
            sources=entry.sources,
            detail=entry.detail,
            status="answered" if self._is_answered(entry.answered_by) else status,
            answered_by=entry.answered_by,
            purpose=entry.purpose or None,
        )

    def questions(self) -> list[Question]:
        """Newest first."""
        return list(map(self.question_from, reversed(self.entries(QuestionEntry))))

    def _ends(self, entry: PairEntry) -> tuple[str, str, bool]:
        """Its documents as they are named now, in order, and whether it is fresh."""
        src, dst = sorted(self.locate(entry.pins()), key=attrgetter("path"))
        return src.path, dst.path, src.holds and dst.holds and src.path != dst.path

    def edge_entries(self, having: str = "") -> list[tuple[Edge, EdgeEntry]]:
        """Newest first. Renames can make several entries one edge."""
        found = []
        for entry in reversed(self._located_entries(EdgeEntry, having)):
            src, dst, fresh = self._ends(entry)
            found.append(
                (Edge(src, dst, entry.relation, entry.rationale, entry.origin, fresh), entry)
            )
        return found

    def edges(self, having: str = "") -> list[Edge]:
        """Of the entries for one edge, the newest counts."""
        found: dict[tuple[str, ...], Edge] = {}
        for edge, _ in self.edge_entries(having):
            found.setdefault((edge.src, edge.dst, edge.relation), edge)
        return list(found.values())

    def fresh_edges(self) -> list[Edge]:
        return [edge for edge in self.edges() if edge.fresh]

    def edge_freshness(self) -> Freshness:
        counts = Counter(edge.fresh for edge in self.edges())
        return Freshness(counts[True], counts[False])

    @cached_property
    def contradictions(self) -> list[Edge]:
        """The stale ones too."""
        return [edge for edge in self.edges(CONTRADICTS) if edge.relation.lower() == CONTRADICTS]

    def rejected_pairs(self) -> set[tuple[str, str]]:
        pairs = map(self._ends, self._located_entries(Rejection))
        return {(src, dst) for src, dst, fresh in pairs if fresh}

    def purposes(self) -> list[PurposeEntry]:
        return sorted(self.entries(PurposeEntry), key=lambda entry: caseless(entry.name))

    @cached_property
    def pages(self) -> dict[str, list[Pin]]:
        """The sources that each pinned page was written from."""
        entries = self.entries(PageEntry)
        places = self.locate([entry.page for entry in entries])
        return {place.path: entry.pins() for place, entry in zip(places, entries)}

    def changed_sources(self, page: str) -> list[str]:
        places = self.locate(self.pages.get(page, ()))
        return [place.path for place in places if set(place.breaches) - {OUT_OF_REACH}]

    def vectors(self) -> Vectors:
        stored = self.index.vectors()
        places = self.locate([PIN.read(fields) for fields, _ in stored])
        fresh = {place.path: unit for place, (_, unit) in zip(places, stored) if place.holds}
        return Vectors(fresh, sorted({place.path for place in places} - fresh.keys()))


# ---- What a page names as its sources ------------------------------------------------------------


class Cited(Record):
    name: str  # as the page's `sources` property has it
    path: str  # empty if no file has that name


def is_raw(path: str) -> bool:
    return caseless(path).startswith("raw/")


def cited_by(resolver: Resolver, page: str, values: Iterable[str]) -> list[Cited]:
    """What the values of a page's `sources` property name, web addresses aside."""
    names = []
    for value in values:
        links = MarkdownScan(value).links()
        names += [link.target for link in links]
        if not links and "://" not in value:
            names.append(value)
    return [Cited(name, _source_path(resolver, page, name)) for name in unique(names)]


def _source_path(resolver: Resolver, page: str, name: str) -> str:
    """A page about a source often has the source's name, so a raw file comes first."""
    raw = [path for path in resolver.candidates(name) if is_raw(path)]
    if len(raw) == 1:
        return raw[0]
    found = resolver.resolve(page, name, "wiki")
    return found.path if found and found.path != page else ""


# ---- Notes and questions -------------------------------------------------------------------------


class NoteDraft(Record):
    question: str  # if empty, that of what it answers or supersedes
    insight: str
    sources: Sequence[Pin]
    kind: str
    tags: Sequence[str]
    ties: dict[str, list[str]]  # keys, or their beginnings
    purpose: str


class Tie(Record):
    tie: str
    key: str
    question: str | None  # None if the other has been removed


class SourceChange(Record):
    """A cited text, or a part of its file that has gained a block, then and now."""

    source: str  # its address now
    then: str | None  # None where no quote is kept
    now: str
    diff: list[str]


class TiedNote(Record):
    details: Note
    outgoing: list[Tie]
    incoming: list[Tie]
    changes: list[SourceChange]


class NoteList(Record):
    notes: list[Note]
    hidden: int  # stale or superseded
    pruned: int = 0
    omitted: int = 0


class QuestionList(Record):
    questions: list[Question]
    hidden: int  # answered or buried
    omitted: int = 0


def required_text(text: str, name: str) -> str:
    if not text.strip():
        raise WikimapError(f"{name} is missing or empty")
    return well_formed(text)


def clean_tags(given: Iterable[str]) -> list[str]:
    tags = (tag.strip().lstrip("#") for item in given for tag in item.split(","))
    return unique(caseless(tag) for tag in tags if tag)


def new_note(memory: Memory, draft: NoteDraft) -> list[Entry]:
    """A note, and an amendment of each one that it supersedes."""
    question, ties = draft.question, {}
    for tie, keys in draft.ties.items():
        kinds = (QuestionEntry, NoteEntry) if tie == "answers" else (NoteEntry,)
        others: list[KeyedEntry] = [memory.keyed(key, *kinds) for key in keys]
        ties[tie] = unique(other.key for other in others)
        if others and not question and tie in ("answers", "supersedes"):
            question = others[0].question
    if draft.kind not in NOTE_KINDS:
        raise WikimapError(f"kind must be one of {', '.join(NOTE_KINDS)}")
    if not draft.sources:
        raise WikimapError("a note needs sources: the documents that it rests on")
    note = NoteEntry.new(
        required_text(question, "question"),
        required_text(draft.insight, "insight"),
        unique(draft.sources),
        kind=draft.kind,
        tags=clean_tags(draft.tags),
        purpose=draft.purpose,
        **ties,
    )
    note = memory.with_free_key(note)
    replaced = note.ties().get("supersedes", [])
    return [note, *(Amendment.new(key, replaced_by=note.key) for key in replaced)]


def cited_pin(file: File, guarded: GuardedDocument, lines: Sequence[int] = ()) -> Pin:
    """For the sections that hold some lines of a file's text; without lines, for all of it."""
    text = guarded.document.text
    if not lines or not text.strip():
        return file.pin()._replace(quote=text.strip("\n") if len(text) <= QUOTE_CHARS else "")
    guard = guarded.guard(*lines)
    quote = guarded.quote(guarded.document.section_at(lines[0]), guard)
    return file.pin()._replace(guard=guard, quote=quote)


def _cited_now(guarded: GuardedDocument, position: int, guard: Guard) -> tuple[int, int]:
    """The lines that were cited, if their sections are the same; else all of those sections."""
    top, bottom = guarded.bounds(position, guard)
    if any(breach.guard == "text" for breach in guarded.breaches(position, guard)):
        return min(top, bottom), bottom
    return guarded.cited(position, guard)


def _pinned_again(memory: Memory, pin: Pin, key: str) -> Pin:
    remedy = f"repin with --sources, or `note rm {key}`"
    file = memory.index.file(memory.path_now(pin))
    if not file or not file.sha:
        raise WikimapError(f"its source {memory.path_now(pin)} is gone; {remedy}")
    guarded = memory.guarded(file)
    if not pin.guard:
        return cited_pin(file, guarded)
    position = guarded.find(pin.guard, pin.quote)
    if position is None:
        raise WikimapError(f"the section that {key} cites is no longer in {file.path}; {remedy}")
    return cited_pin(file, guarded, _cited_now(guarded, position, pin.guard))


def repinned_note(memory: Memory, note: NoteEntry, sources: Sequence[Pin]) -> NoteEntry:
    """A copy pinned to the given sources, or to its own as they are now."""
    return note.repinned(
        unique(sources or [_pinned_again(memory, x, note.key) for x in note.pins()])
    )


def changed_tags(tags: Sequence[str], added: Sequence[str], removed: Sequence[str]) -> list[str]:
    return [tag for tag in clean_tags([*tags, *added]) if tag not in clean_tags(removed)]


def _quote_diff(quote: str, now: str) -> list[str]:
    """What has changed of a quote. Where it was cut, the lines beyond it are no change."""
    from difflib import SequenceMatcher

    old, new = ([line for line in text.split("\n") if line.strip()] for text in (quote, now))
    is_headless, is_tailless = old[:1] == [CUT], old[-1:] == [CUT]
    old = old[is_headless : len(old) - is_tailless]
    before, after = ([" ".join(line.split()) for line in each] for each in (old, new))
    lines = []
    for kind, start, end, first, last in SequenceMatcher(None, before, after).get_opcodes():
        if kind != "equal" and is_headless and start == 0:
            first = max(first, last - end)
        elif kind != "equal" and is_tailless and end == len(old):
            last = min(last, first + end - start)
        if kind == "equal":
            same = ["  " + one_line(line, DIFF_CONTEXT_CHARS) for line in new[first:last]]
            lines += same if len(same) <= 3 else [same[0], "  " + CUT, same[-1]]
        else:
            lines += ["- " + line for line in old[start:end]]
            lines += ["+ " + line for line in new[first:last]]
    return lines if any(line[0] != " " for line in lines) else []


def _source_changes(memory: Memory, pin: Pin) -> Iterator[SourceChange]:
    path, breaches, _ = memory.locate([pin])[0]
    file = memory.index.files_at([path]).get(path)
    for breach in breaches:
        if breach.guard in ("headings", "status"):  # its reason says all
            continue
        source, text = path, ""
        if file and breach.section is not None and pin.guard:
            guarded = memory.guarded(file)
            lines = guarded.bounds(breach.section, pin.guard if breach.guard == "text" else Guard())
            source = Located(path, (), list(map(guarded.document.source_line, lines))).citation()
            text = guarded.lines.between(*lines).strip("\n")
        elif file and pin.quote and not pin.guard:
            text = memory.guarded(file).document.text.strip("\n")
        then = pin.quote if pin.quote and breach.guard != "blocks" else None
        diff = fitting(_quote_diff(then, text), 4 * QUOTE_CHARS) if then else []
        yield SourceChange(source, then, text[: 2 * QUOTE_CHARS], diff)


def tied_note(memory: Memory, key: str) -> TiedNote:
    entry = memory.keyed(key, NoteEntry)
    note = memory.served(entry, memory.index.entry_number(entry.key))
    outgoing, incoming = [], []
    for tie, keys in note.ties.items():
        for other_key in keys:
            question = None
            with suppress(WikimapError):
                question = memory.keyed(other_key, NoteEntry, QuestionEntry).question
            outgoing.append(Tie(tie, other_key, question))
    for other in reversed(memory.entries(NoteEntry, note.key if note.key.isascii() else "")):
        ties = [tie for tie, keys in other.ties().items() if note.key in keys]
        incoming += [Tie(tie, other.key, other.question) for tie in ties]
    changes = [change for pin in entry.pins() for change in _source_changes(memory, pin)]
    return TiedNote(note, outgoing, incoming, changes)


def notes_citing(notes: Sequence[Note], finder: Finder, name: str) -> list[Note]:
    """A source that is gone can still be named by its path."""
    citing = [note for note in notes if name in note.sources]
    if citing:
        return citing
    path = finder.file(name).path
    return [note for note in notes if path in note.sources]


def note_list(
    notes: Sequence[Note], kind: str | None, tags: Sequence[str], stale: bool
) -> NoteList:
    wanted = set(clean_tags(tags))
    chosen = [note for note in notes if kind in (None, note.kind) and wanted <= set(note.tags)]
    shown = [note for note in chosen if stale or (note.fresh and not note.superseded_by)]
    return NoteList(shown, hidden=len(chosen) - len(shown))


def question_list(questions: Sequence[Question], closed: bool) -> QuestionList:
    shown = [question for question in questions if closed or question.status == "open"]
    return QuestionList(shown, hidden=len(questions) - len(shown))


def open_question(memory: Memory, text: str) -> Question | None:
    for question in memory.questions():
        if question.status == "open" and fold(question.question) == fold(text):
            return question
    return None


# ---- Edges ---------------------------------------------------------------------------------------


class EdgeList(Record):
    edges: list[Edge]
    hidden: int  # stale
    pruned: int = 0
    omitted: int = 0


def new_edge(src: File, dst: File, relation: str, rationale: str, origin: str) -> EdgeEntry:
    return EdgeEntry.between(
        src.pin(),
        dst.pin(),
        relation=relation or DEFAULT_RELATION,
        rationale=required_text(rationale, "rationale"),
        origin=origin,
    )


def question_key(question: str) -> str:
    """What a question has in common with its retyping. To a program, `-d` is not `-D`."""
    signs = pattern(r"(?<![\w-])-[A-Z]\b|[$€£¥₩]").findall(question)
    return " ".join([*map(str.lower, runs_of(question)), *signs])


def rival_answers(notes: Iterable[Note]) -> list[list[Note]]:
    """The groups of fresh notes that have one question and different answers, as after a merge."""
    by_question = defaultdict(list)
    for note in notes:
        if note.fresh and not note.superseded_by:
            by_question[question_key(note.question)].append(note)
    found = []
    for group in by_question.values():
        keys = {note.key for note in group}
        apart = [note for note in group if keys.isdisjoint(note.ties.get("supports", ()))]
        if len({" ".join(fold(note.insight).split()).rstrip(".") for note in apart}) > 1:
            found.append(apart)
    return found


def _edge_entries(
    memory: Memory, src: str, dst: str, relation: str | None
) -> list[tuple[Edge, EdgeEntry]]:
    """Between two paths, newest first: of one relation, or of all."""
    ends = sorted((src, dst))
    found = [
        (edge, entry)
        for edge, entry in memory.edge_entries()
        if [edge.src, edge.dst] == ends and relation in (None, edge.relation)
    ]
    if not found:
        raise WikimapError(f"no edge joins {ends[0]} and {ends[1]}; see `wikimap edges --all`")
    return found


def repinned_edges(
    memory: Memory, src: File, dst: File, relation: str | None, rationale: str
) -> list[EdgeEntry]:
    """A new rationale replaces the old."""
    found = _edge_entries(memory, src.path, dst.path, relation)
    newest = {edge.relation: entry for edge, entry in reversed(found)}
    return [entry.repinned([src.pin(), dst.pin()], rationale) for entry in newest.values()]


def edge_list(memory: Memory, stale: bool) -> EdgeList:
    edges = memory.edges()
    shown = [edge for edge in edges if stale or edge.fresh]
    return EdgeList(shown, hidden=len(edges) - len(shown))


# ---- Vectors -------------------------------------------------------------------------------------


class Coverage(Record):
    total_docs: int
    embedded: int
    stale: list[str]
    missing: list[str]
    dims: int | None  # the commonest
    omitted: int = 0


class Neighbour(Record):
    path: str
    cosine: float


class Neighbours(Record):
    results: list[Neighbour]


def checked_vector(vector: Any) -> list[float]:
    fault = vector_fault(vector)
    if fault:
        raise WikimapError(f"the vector {fault}")
    if not any(vector):
        raise WikimapError("the vector is all zeros, and so has no direction")
    return list(vector)


def mention_mixed_dimensions(memory: Memory, new: Iterable[VectorEntry]) -> None:
    by_path = {path: dimensions(unit) for path, unit in memory.vectors().fresh.items()}
    by_path.update((entry.pins()[0].path, len(entry.vector)) for entry in new)
    sizes = sorted(set(by_path.values()))
    if len(sizes) > 1:
        memory.vault.notify(
            f"the stored vectors differ in dimensions {sizes}; use one model for all"
        )


def vector_coverage(memory: Memory) -> Coverage:
    fresh, stale = memory.vectors()
    paths = {file.path for file in memory.index.files()}
    sizes = Counter(dimensions(fresh[path]) for path in sorted(fresh)).most_common(1)
    return Coverage(
        total_docs=len(paths),
        embedded=len(fresh),
        stale=sorted(paths.intersection(stale)),
        missing=sorted(paths.difference(fresh, stale)),
        dims=sizes[0][0] if sizes else None,
    )


def cosines_with(memory: Memory, vector: Sequence[float]) -> dict[str, float]:
    """How alike each fresh vector of the same length is to one."""
    from struct import Struct

    query, layout = tuple(unit_vector(vector)), Struct(f"{len(vector)}f")
    found, other_sizes = {}, []
    for path, unit in memory.vectors().fresh.items():
        if len(unit) != layout.size:
            other_sizes.append(dimensions(unit))
        elif any(unit):  # for unit vectors the cosine follows from the distance, which C finds
            found[path] = 1 - math.dist(query, layout.unpack(unit)) ** 2 / 2
    if other_sizes:
        sizes = " or ".join(map(str, sorted(set(other_sizes))))
        memory.vault.notify(
            f"dimensions differ: this vector has {len(vector)}, so "
            f"{plural(len(other_sizes), 'stored vector')} with {sizes} could not be compared"
        )
    return found


def rounded_cosine(cosine: float) -> float:
    return round(cosine, 4) + 0.0  # and never -0.0


def nearest_documents(memory: Memory, vector: Sequence[float], count: int) -> Neighbours:
    cosines = cosines_with(memory, vector)
    ranked = sorted(cosines, key=lambda path: (-round(cosines[path], 6), path))[: count or None]
    return Neighbours([Neighbour(path, rounded_cosine(cosines[path])) for path in ranked])


# ---- Pruning and carrying ------------------------------------------------------------------------


def prune(memory: Memory, kind: type[Entry]) -> int:
    """Delete the records of one type that are certainly stale. Returns how many there were."""
    vault = memory.vault
    if vault.exists(JOURNAL_FILE):  # its files are half way, and their pins are yet to follow
        vault.notify(f"nothing is pruned while an edit is unfinished; see {JOURNAL_FILE}")
        return 0
    entries = memory.entries(kind)
    stale = [x for x in entries if not all(place.holds for place in memory.locate(x.pins()))]
    doomed = {entry.identity() for entry in stale if memory.is_dead(entry)}
    if len(doomed) < len(stale):
        kept = plural(len(stale) - len(doomed), kind.type_name)
        vault.notify(
            f"kept {kept} with a source that is out of reach; `{kind.type_name} rm` drops one"
        )
    if doomed:
        drop_from_log(vault, doomed)
        memory.sync()
    return len(doomed)


def retracted_edges(
    finder: Finder, memory: Memory, names: Sequence[str], relation: str | None
) -> list[EdgeEntry]:
    """An end that is gone can still be named by its path."""
    known = {path for edge in memory.edges() for path in (edge.src, edge.dst)}
    src, dst = (name if name in known else finder.file(name).path for name in names)
    return [entry.retracted() for _, entry in _edge_entries(memory, src, dst, relation)]


class Repin(Record):
    """A file whose links an edit rewrites. What was true of it stays true."""

    before: Pin
    after: Pin
    document: Callable[[], GuardedDocument]  # as it will be
    line: Callable[[int], int] | None = None  # where each will be, if text is added or moved


def _carried_guard(memory: Memory, pin: Pin, guard: Guard, repin: Repin) -> Pin:
    """A pin that holds, for the same lines of the same sections once their links are edited."""
    file, after = memory.index.files_at([repin.before.path])[repin.before.path], repin.document()
    before = memory.guarded(file)
    position = before.find(guard, pin.quote)
    if position is None or not (repin.line or position < len(after.document.sections)):
        return pin
    first, last = _cited_now(before, position, guard)
    if repin.line:
        moved = list(map(repin.line, range(first, last + 1)))
        lines = [min(moved), max(moved)]
    else:
        shift = after.document.sections[position].line - before.document.sections[position].line
        lines = [first + shift, last + shift]
    new, position = cited_pin(file, after, lines), after.document.section_at(lines[0])
    if pin_holds(pin, repin.before):
        return repin.after._replace(guard=new.guard, quote=new.quote)
    # Its file's hash is an old one, and stays so: an older program must still find it stale.
    return (
        pin._replace(guard=new.guard, quote=new.quote) if after.breaches(position, guard) else pin
    )


def carry_pins(memory: Memory, moved: Callable[[str], str], repins: Sequence[Repin]) -> list[Entry]:
    """The entries that make fresh pins follow an edit. Stale ones follow its move, and stay so."""
    edited = {repin.before.path: repin for repin in repins}

    @lru_cache(maxsize=None)
    def carried(pin: Pin) -> Pin:
        [place] = memory.locate([pin])
        repin = edited.get(place.path)
        if repin and place.holds and pin.guard:
            pin = _carried_guard(memory, pin, pin.guard, repin)
        elif repin and place.holds:
            quote = pin.quote and repin.document().document.text.strip("\n")
            pin = repin.after._replace(quote=quote)
        is_touched = repin or moved(place.path) != place.path
        return pin._replace(path=moved(place.path)) if is_touched else pin

    if not memory.vault.exists(LOG_FILE):
        return []
    entries = carried_entries(memory.vault, Carry(carried, moved))
    changes = [(repin.before, repin.after) for repin in repins if not repin.before.raw]
    return [*entries, Relinking.new(changes)] if changes else entries


# ==================================================================================================
# Search
# ==================================================================================================
# A query word stands for a family of indexed words, and a family is scored as one term. Nothing
# here lists words: how much a word matters comes from the vault. For one phrasing and one file,
#
#     weight(term)  = idf ** RARITY_POWER * burstiness * a discount for short words
#     uses(term)    = uses in the text / length factor + weighted uses in names and headings,
#                     each use counted by how close a relative of the query word it is;
#                     the text is what a reader sees, and its asides count only UNSAID_WEIGHT
#     document      = sum of weight(term) * saturated(uses(term))                  which is BM25
#                   + sum over query neighbours of worth * saturated(times they stand together)
#                   + sum over feedback words of their weight * saturated(uses)
#     passage       = the best of all windows of PASSAGE_WORDS words:
#                     sum of weight(term) * passage_saturated(uses there and in the file's name)
#                     + worth of the neighbours there,
#                     all divided by (PASSAGE_BASE + words in the file) ** PASSAGE_LUCK
#     score         = (document / the best document / 2 + passage / the best passage / 2
#                      + a bonus if the query is the file's name) * a factor if it is retired
#
# Only the RERANKED best files by BM25 get neighbours, feedback and a passage. The scores of several
# phrasings, and of a vector, are summed. The weights were tuned together on the sets named in
# golden/README.md, which also says what each signal is worth. Each has a test that it decides.


# ---- Parsing -------------------------------------------------------------------------------------

# `word`, `"a phrase"`, `tag:word` or `title:"a phrase"`
QUERY_PART = r'(?:(title|path|heading|tag|type|not):(?=\S))?(?:"([^"]*)"(?!\w)|(\S+))'


class Keyword(Record):
    """What stands between spaces or quotes in a query."""

    text: str
    is_phrase: bool


class Query(Record):
    text: str
    keywords: list[Keyword]
    filters: list[tuple[str, str]]
    where: set[int] | None = None  # the files that --where allows


def parse_query(text: str) -> Query:
    keywords, filters = [], []
    for name, phrase, word in pattern(QUERY_PART).findall(text):
        value = " ".join((phrase or word).split())
        if name and value:
            filters.append((name, value))
        elif value:
            keywords.append(Keyword(value, bool(phrase)))
    if not any(words_of(keyword.text) for keyword in keywords):  # such as `=>`: look for just that
        keywords = [Keyword(keyword.text, True) for keyword in keywords]
    return Query(text, unique(keywords), filters)


def files_with_phrase(index: Index, phrase: str) -> set[int]:
    """The files whose name or text has a phrase, whatever its case and spacing."""
    wanted, words = fold(phrase), [words_of_run(run)[0] for run in runs_of(phrase)]

    def has_phrase(file: File) -> bool:
        names = stem_of(file.path), file.title, *index.labels(file.id)
        text = fold("\n".join([*names, index.document(file).text]))
        return wanted in text or (" " in wanted and wanted in " ".join(text.split()))

    if not words:
        return {file.id for file in index.files() if has_phrase(file)}
    each = (index.holders([word], as_prefix=True) for word in unique(words)[:MAX_QUERY_TERMS])
    holders = index.files_by_id(set.intersection(*each))  # its words may be in different fields
    return {file.id for file in holders.values() if has_phrase(file)}


def _files_with_word(index: Index, text: str) -> set[int]:
    """Those with a word in any of its forms; if the text is no single word, with just that."""
    words = words_of(text)
    if not text.isalnum() or len(words) != 1:
        return files_with_phrase(index, text)
    forms = [word for word, weight in relatives(index, words[0]).items() if weight >= SAME_STEM]
    return {file for word in forms for file in index.holders([word])}


def allowed_files(index: Index, query: Query) -> set[int] | None:
    """The files that pass every filter; None if there are no filters."""
    if not query.filters:
        return query.where
    allowed = index.filtered("path", "") if query.where is None else set(query.where)
    for name, value in query.filters:
        if name == "type" and value.lower() not in KINDS:
            raise WikimapError(f"there is no type:{value}; the types are {', '.join(KINDS)}")
        if name == "not":
            allowed -= _files_with_word(index, value)
        else:
            passing = index.filtered(name, fold(value.lstrip("#") if name == "tag" else value))
            if name == "path" and not passing:
                index.vault.notify(unknown_folder(index, value))
            allowed &= passing
    return allowed


# ---- Filters on properties -----------------------------------------------------------------------

# `status:draft`, `review date <= 2026-03-01`, `title:"a, b"` or a bare `due`: a key, and perhaps an
# operator and a value. That runs to a comma, or to where another key and its operator start.
CONDITION = (
    r"[\s,]*([^:=<>!,\s][^:=<>!,]*)(?:(?=,|\Z)|(>=|<=|!=|[:=<>])\s*(?![\s=<>])"
    r'((?:"[^"]*"|(?!\s(?!\d+:)[\w.-]+(?:!=|[:=<>]))[^,])+))'
)
NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
AGO = r"-(\d{1,4})([hdwmy])"  # `-7d`: so many hours, days, weeks, months or years before now
UNIT_HOURS = {"h": 1, "d": 24, "w": 24 * 7, "m": 24 * 30, "y": 24 * 365}
YAML_BOOLEANS = {"yes": "true", "on": "true", "no": "false", "off": "false"}


def comparable(value: str) -> tuple[str, Any]:
    """A value as what it is: a date, a number or text."""
    date = pattern(DATE).fullmatch(_without_milliseconds(value))
    if date:
        return "date", tuple(int(part) for part in date.groups() if part)
    if pattern(NUMBER).fullmatch(value):
        return "number", float(value)
    link = pattern(r"\[\[([^|#]*)(?:[|#].*)?\]\]").fullmatch(value)
    text = fold(link[1] if link else value)
    return "text", YAML_BOOLEANS.get(text, text)


class Condition(Record):
    key: str
    operator: str  # empty: the key need only have a value
    value: str

    def holds(self, values: Sequence[str]) -> bool:
        if self.operator == "!=":
            return not self._replace(operator=":").holds(values)
        return any(map(self._matches, values))

    def _matches(self, value: str) -> bool:
        if not self.operator:
            return True
        if self.operator == ":" and self.key in ("title", "path"):
            return fold(self.value) in fold(value)
        if self.operator in (":", "=") and self.key in ("tag", "tags"):  # `ops` covers `ops/db`
            return is_under(fold(value), fold(self.value).lstrip("#") or "#")
        (kind, have), (wanted_kind, wanted) = comparable(value), comparable(self.value)
        if kind != wanted_kind:
            return False
        if kind == "date":  # a time of day counts only if both give one
            have, wanted = have[: len(wanted)], wanted[: len(have)]
        return bool(COMPARISONS[self.operator](have, wanted))


def local_time(nanoseconds: float) -> str:
    """Empty for a time that this system cannot name."""
    with suppress(OverflowError, OSError, ValueError):
        return time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(nanoseconds / 10**9))
    return ""


def _absolute(value: str) -> str:
    """A time ago as a time: to the day, or to the second if it is given in hours."""
    ago = pattern(AGO).fullmatch(value)
    if not ago:
        return value
    then = local_time(time.time_ns() - int(ago[1]) * UNIT_HOURS[ago[2]] * 3600 * 10**9)
    return then if ago[2] == "h" else then[:10]


def parse_conditions(text: str) -> list[Condition]:
    """Conditions are parted by commas, or by a space where the next one plainly starts."""
    conditions, at = [], 0
    while text[at:].strip(", \t\n"):
        match = pattern(CONDITION).match(text, at)
        if not match:
            rest = text[at:].strip(", ")
            raise WikimapError(f"cannot read the condition “{rest}”; write one like score>5")
        key, operator, value = (part.strip().strip('"') for part in match.groups(""))
        if "<" in operator or ">" in operator:
            value = _absolute(value)
        conditions.append(Condition(caseless(key), operator, value))
        at = match.end()
    return conditions


def unknown_folder(index: Index, name: str) -> str:
    """Say that no document is in a folder, and name the nearest that have some."""
    folders: set[str] = set()
    for folder in {posixpath.dirname(path) for path, _, _ in index.listing()} - {""}:
        folders.update(accumulate(folder.split("/"), posixpath.join))
    hint = f"nearest: {', '.join(closest(name, folders))}" if folders else "there are no folders"
    return f"no document is in {name}; {hint}"


class Catalogue:
    """The fields of every document but images: its properties, path, title, tags and `modified`."""

    def __init__(self, index: Index) -> None:
        self.index, self._aliases = index, index.aliases()
        properties, mtimes = index.properties(), index.mtimes()
        self.properties: dict[File, dict[str, list[str]]] = {}
        for file in index.files():
            if not file.format.is_image:
                tags = file.tags.split("\n") if file.tags else []
                fields = self.properties[file] = properties.get(file.id, {})
                fields.update(path=[file.path], title=[file.title], tag=tags, tags=tags)
                # A property of that name outlives a clone, as a file's own time does not.
                fields["modified"] = fields.get("modified") or [local_time(mtimes[file.path])]

    def _values(self, file: File, key: str) -> Sequence[str]:
        values = self.properties[file].get(key, [])
        return values + self._aliases.get(file.id, []) if key == "title" else values

    def where(self, conditions: Sequence[Condition]) -> list[File]:
        return [
            file
            for file in self.properties
            if all(condition.holds(self._values(file, condition.key)) for condition in conditions)
        ]

    def unknown(self, conditions: Sequence[Condition], keys: Iterable[str] = ()) -> list[str]:
        """A line for each key or path that no document has, with the nearest that some do."""
        known = set(chain.from_iterable(self.properties.values()))
        asked = unique([*(condition.key for condition in conditions), *keys])
        found = [
            f"no document has the property {key}; nearest: {', '.join(closest(key, known))}"
            for key in asked
            if known and key not in known
        ]
        for condition in conditions:
            if (condition.key, condition.operator) == ("path", ":") and not self.where([condition]):
                found.append(unknown_folder(self.index, condition.value))
            elif condition.key == "modified" and not pattern(r"\d{4}|\Z").match(condition.value):
                found.append("modified takes a date such as 2026-12-01, or -7d for 7 days ago")
        return found


def files_where(index: Index, filters: Sequence[str]) -> set[int] | None:
    """The files that `--where` allows; None if it is not given."""
    if not filters:
        return None
    conditions, catalogue = parse_conditions(", ".join(filters)), Catalogue(index)
    unknown = catalogue.unknown(conditions)
    if unknown:
        raise WikimapError(unknown[0])
    allowed = {file.id for file in catalogue.where(conditions)}
    if not allowed:
        index.vault.notify(f"no document passes the filter {', '.join(filters)}")
    return allowed


# ---- Word families -------------------------------------------------------------------------------

# How much an indexed word counts towards the query word that it resembles.
SAME_STEM = 0.85  # `cancelled` for `cancelling`
SAME_ROOT = 0.6  # most of both agrees: `authentication` for `authenticator`
CONTAINS = 0.3  # it begins with the whole word: `authentication` for `auth`
SAME_START = 0.15  # five letters agree: `contract` for `control`
SPLIT_WORD = 0.7  # each of two words that were typed without their space
LONE_CHARACTER = 0.4  # beside the pairs of a run: each Han character, a Hangul word's first one
WORD_ENDING = 0.5  # the last pair of a Hangul word, which is mostly a particle
MAX_RELATIVES = 24  # the closest and commonest; each costs a look-up
SHORTEST_TYPO = 5  # letters; a shorter word is one slip away from too many others
# Arabic and Hebrew join articles, prepositions and verb prefixes to the front of a word.
PROCLITICS = {
    0x6: "ال و وال ب بال ل لل ف فال ك كال ي ت ا ن س سي ست",
    0x5: "ה ו ב ל מ ש כ וה שה מה וב ול שב כש י ת נ א",
}


def _likeness(word: str, other: str) -> float:
    """By how they begin, which in most languages is how a word's forms and compounds agree."""
    shared, (shorter, longer) = shared_prefix(word, other), sorted((len(word), len(other)))
    if any(map(str.isdigit, word)):  # a code is no form of another code
        return CONTAINS if shared == len(word) else 0.0
    # There is a stemmer for English alone; elsewhere, an ending is taken to be two letters.
    is_inflected = not word.isascii() and shared >= max(3, longer - 2)
    if is_inflected or shared >= max(4, 0.7 * shorter, 0.5 * longer):
        return SAME_ROOT
    if shared == len(word) and shared >= 4:
        return CONTAINS
    return SAME_START if shared >= 5 else 0.0


def _prefixed_relatives(index: Index, word: str, clitics: Sequence[str]) -> dict[str, float]:
    """The words that have the same core behind any clitic, give or take an ending."""
    found: dict[str, float] = {}
    cores = [word[len(clitic) :] for clitic in clitics if word.startswith(clitic)]
    for core, clitic in product(cores, clitics):
        if len(core) < 3:
            continue
        for other in index.words_starting(clitic + core[:3]):
            bare = other[len(clitic) :]
            shared = shared_prefix(bare, core)
            if len(core) - shared <= 2 and len(bare) - shared <= 3:
                weight = SAME_STEM if bare == core else SAME_ROOT
                found[other] = max(found.get(other, 0), weight)
    return found


def _suffixed_relatives(index: Index, word: str) -> dict[str, float]:
    if not word.isascii():
        return {other: _likeness(word, other) for other in index.words_starting(word[:3])}
    [stem] = index.stems([word])
    # A stem's last letter need not be in its forms: `policy` has the stem `polici`.
    start = word[: min(4, max(2, len(stem) - 1))]
    found = {other: _likeness(word, other) for other in index.words_starting(start)}
    likely = [x for x in found if x.startswith(stem[:-1]) and len(x) <= 2 * len(stem) + 2]
    for other, its_stem in zip(likely, index.stems(likely)):
        if its_stem == stem:
            found[other] = SAME_STEM
    return found


def _unspaced_relatives(word: str) -> dict[str, float]:
    if len(word) > 1:
        return {word: 1.0}
    if is_hangul(word):  # a syllable is likelier to be meant as a word than as the start of one
        return {word: 1 - CONTAINS, word + "*": CONTAINS}
    return {word + "*": 1.0}


def relatives(index: Index, word: str) -> dict[str, float]:
    """The indexed words that count towards a query word. `x*` is every word that starts with x."""
    if is_unspaced(word):
        return _unspaced_relatives(word)
    if len(word) < 3 or word.isdigit():
        return dict.fromkeys(index.frequencies([word]), 1.0)
    if "\u05d0" <= word < "\u0700":
        found = _prefixed_relatives(index, word, ["", *PROCLITICS[ord(word[0]) >> 8].split()])
    else:
        found = _suffixed_relatives(index, word)
    if word in found:
        found[word] = 1.0
    counts = index.frequencies(other for other in found if found[other])
    best = sorted(counts, key=lambda other: (-found[other], -counts[other], other))
    return {other: found[other] for other in best[:MAX_RELATIVES]}


def is_hangul(word: str) -> bool:
    return "\uac00" <= word < "\ud7a4"


def _without_typo(index: Index, word: str) -> str:
    """The commonest indexed word that is one slip away."""
    if len(word) < SHORTEST_TYPO or not word.isalpha():
        return ""
    halves = word[: (len(word) - 1) // 2], word[len(word) // 2 + 1 :]  # one of them is intact
    near = index.words_containing(halves, len(word) - 1, len(word) + 1)
    slips = [other for other in sorted(near) if one_edit_apart(word, other)]
    return max(slips, key=near.__getitem__, default="")


def _two_words(index: Index, word: str) -> Sequence[str]:
    """The two indexed words that lack their space, if there are such."""
    splits = [(word[:at], word[at:]) for at in range(3, len(word) - 2)]
    counts = index.frequencies(chain.from_iterable(splits))
    sound = [split for split in splits if split[0] in counts and split[1] in counts]
    return max(sound, key=lambda split: min(map(counts.__getitem__, split)), default=())


def _retyped_as_hangul(index: Index, typed: str) -> str:
    if len(typed) < 4 or index.frequencies([typed.lower()]):
        return ""
    hangul = other_keyboard(typed)
    is_present = len(hangul) > 1 and index.frequencies([hangul[:2]])
    return hangul if is_present and not index.words_starting(typed.lower()) else ""


def _retyped(index: Index, typed: str) -> str:
    """A word typed in the wrong keyboard mode, if it is absent and what it would be is not."""
    if not typed.isalpha():
        return ""
    if typed.isascii():
        return _retyped_as_hangul(index, typed)
    keys = other_keyboard(typed).lower()
    if len(typed) < 2 or len(keys) < 3 or not index.frequencies([keys]):
        return ""
    is_korean = all(map(is_hangul, typed)) and index.frequencies([typed[:2]])
    return "" if is_korean else keys


class Sought(Record):
    """One word of a keyword, with what it is searched as."""

    word: str
    family: dict[str, float]
    weight: float = 1.0
    is_main: bool = True  # false for a lone character that only adds to the score


class Reading(Record):
    """How a part of the query is understood."""

    sought: list[Sought]
    text: str  # as it is searched
    is_repaired: bool = False


def _read_unspaced(index: Index, run: str) -> Reading:
    if len(run) == 1:
        return Reading([Sought(run, relatives(index, run))], run)
    sought = [Sought(pair, relatives(index, pair)) for pair in words_of_run(run)[:-1]]
    lone = [char for char in run if char >= "\u3400"]
    if is_hangul(run):
        lone = [run[0]]
        if len(sought) > 1:
            sought[-1] = sought[-1]._replace(weight=WORD_ENDING)
    sought += [Sought(char, relatives(index, char), LONE_CHARACTER, False) for char in lone]
    return Reading(sought, run)


def _read_word(index: Index, word: str, may_repair: bool) -> Reading:
    family = relatives(index, word)
    if not may_repair or max(family.values(), default=0) >= SAME_STEM:
        return Reading([Sought(word, family)], word)
    meant = _without_typo(index, word)
    if meant:
        return Reading([Sought(meant, {**family, **relatives(index, meant)})], meant, True)
    parts = () if family else _two_words(index, word)
    if parts:
        sought = [Sought(part, relatives(index, part), SPLIT_WORD) for part in parts]
        return Reading(sought, " ".join(parts), True)
    if len(word) >= 2 and not any(other.startswith(word) for other in family):
        # Last, it may be a part of longer words, as 1.x takes every query word to be.
        inside = index.words_containing([word]) if len(word) > 2 else index.words_starting(word)
        family.update(dict.fromkeys(_commonest(inside), SAME_ROOT))
    return Reading([Sought(word, family)], word)


def _commonest(counts: dict[str, int]) -> list[str]:
    return sorted(counts, key=lambda word: (-counts[word], word))[:MAX_RELATIVES]


def _read_version_start(index: Index, number: str) -> Reading:
    """The first number of a version, which may be joined to a name: v1.2, python3.11."""
    named = {
        word: count
        for word, count in index.words_containing([number]).items()
        if word.endswith(number) and word[: -len(number)].isalpha()
    }
    family = {**relatives(index, number), **dict.fromkeys(_commonest(named), SAME_STEM)}
    return Reading([Sought(number, family)], number)


def _read_run(index: Index, run: str, may_repair: bool) -> list[Reading]:
    if is_unspaced(run):
        return [_read_unspaced(index, run)]
    whole, *parts = words_of_run(run)
    words = parts if parts and not index.frequencies([whole]) else [whole]
    readings = []
    for word in words:
        reading = _read_word(index, word, may_repair)
        # `C` is a name, but `a`, `I` and the `s` of `it's` count only if there is nothing else.
        if len(word) == 1 and word.isalpha() and (not run.isupper() or run == "I"):
            reading = Reading([Sought(word, reading.sought[0].family, 0.0, False)], word)
        readings.append(reading)
    return readings


def read_keyword(index: Index, keyword: Keyword, may_repair: bool) -> Reading:
    typed = composed(keyword.text).strip("?!.,")
    retyped = _retyped(index, typed) if may_repair else ""
    readings: list[Reading] = []
    for run in runs_of(retyped or keyword.text):
        if not readings and run.isdigit() and typed.startswith(run + "."):
            readings.append(_read_version_start(index, run))
        else:
            readings += _read_run(index, run, may_repair)
    return Reading(
        sought=[sought for reading in readings for sought in reading.sought],
        text=" ".join(reading.text for reading in readings),
        is_repaired=bool(retyped) or any(reading.is_repaired for reading in readings),
    )


# ---- Scoring -------------------------------------------------------------------------------------

# A term's weight
RARITY_POWER = 0.8  # under 1, so that one odd word of a question does not outweigh all the others
BURST_POWER = 0.5  # favours a word that comes in bursts, as subjects do and function words do not
FULL_WORD_LETTERS = 6  # a shorter word is likelier to be a function word, even if it is rare here
SHORT_WORD_POWER = 0.75  # how steep that discount is: three letters count 0.6
# The document
SATURATION = 2.0  # BM25's k1: at this many uses, a term has half of what it can give
LENGTH_DISCOUNT = 0.85  # BM25's b: how far a long text must have more uses to score the same
NAME_WEIGHT = 3.0  # a word in the file's name, title or aliases, against one use in the text
HEADING_WEIGHT = 1.5  # the same, for headings, tags and folders
LABEL_WEIGHT = 0.5  # the same, for the alt texts of an image
UNSAID_WEIGHT = 0.1  # the same, for all its uses in link destinations, comments and template tags
NEAR_WORDS = 4  # how far apart two neighbours of the query may stand in the text
NEAR_WEIGHT = 0.3  # what they then add, as a share of the lighter one's weight
JOINED_WEIGHT = 1.5  # the same for the parts of an identifier, which must follow one another
# The passage
RERANKED = 40  # files; a right answer is seldom lower by BM25, and each costs a look at its words
PASSAGE_WORDS = 80  # about a paragraph
PASSAGE_WEIGHT = 1.0  # against the document
PASSAGE_LUCK = 0.12  # the longer a document, the likelier that some passage matches by chance
PASSAGE_BASE = 200  # words; under about this length, luck makes little difference
# Feedback: the words that the best passages share are often what the question meant
FEEDBACK_FILES = 4  # whose passages are compared
FEEDBACK_POWER = 4  # a file's say falls steeply with its score
FEEDBACK_SHARE = 0.15  # of the files: a word in more is no feedback
FEEDBACK_WORDS = 12
FEEDBACK_WEIGHT = 0.3  # of the best such word, against a word of the query
# The file itself
ALL_NAMED_BONUS = 0.5  # if its names have every one of two or three keywords
WHOLE_NAME_BONUS = 1.2  # instead, if the query is its name: as much as any other file can have
RETIRED_FACTOR = 0.85  # if it is deprecated, a draft or the like, unless the query says so
# The query
SHORT_QUERY_TERMS = (
    3  # up to here a query is keywords, and all are wanted; beyond, it is a question
)
COMMON_SHARE, COMMON_FILES = 0.5, 50  # a word in more files than both is left out of a question
# A question is weak if its best passage's share of its weight, times the best file's lead over the
# fifth, is under this. Most questions that then miss are under it, and about a third of the rest.
WEAK_CONFIDENCE = 0.27
LEAD_PLACE = 5
UNRIVALLED_LEAD = 0.6  # where there is no fifth


def term_weight(word: str, files: float, uses: float, total: int) -> float:
    """Inverse document frequency, and two more signs that a word is not a mere function word."""
    weight: float = math.log(1 + (total - files + 0.5) / (files + 0.5)) ** RARITY_POWER
    if files:
        by_chance = total * (1 - math.exp(-uses / total))  # the files that so many uses would reach
        weight *= (1 + math.log(max(1.0, by_chance / files))) ** BURST_POWER
    if word.isalpha() and not is_unspaced(word):
        weight *= min(1.0, len(word) / FULL_WORD_LETTERS) ** SHORT_WORD_POWER
    return weight


def saturated(uses: float) -> float:
    """BM25's curve: one use gives 1, and each further one adds less."""
    return (SATURATION + 1) * uses / (uses + SATURATION)


def passage_saturated(uses: float) -> float:
    """A flatter one, since within a passage more terms matter more than more uses of one."""
    return 2 * uses / (uses + 1)


class Corpus:
    """The index, as all the phrasings of one search see it."""

    def __init__(self, index: Index) -> None:
        self.index, self.size, self.lengths = index, max(1, index.file_count()), index.word_counts()
        self._mean_length = max(1.0, sum(self.lengths) / self.size)
        self.postings = lru_cache(maxsize=None)(index.postings)
        self._terms: dict[tuple[str, float], Term] = {}

    def length_factor(self, file: int) -> float:
        return 1 - LENGTH_DISCOUNT + LENGTH_DISCOUNT * self.lengths[file] / self._mean_length

    def term(self, sought: Sought) -> Term:
        key = sought.word, sought.weight
        if key not in self._terms:
            self._terms[key] = Term(self, sought)
        return self._terms[key]

    def best(self, scores: dict[int, float], count: int) -> list[int]:
        """The files with the highest scores. Ties go by path, since ids depend on history."""
        floor = sorted(scores.values())[-count] if 0 < count < len(scores) else -math.inf
        paths = self.index.paths([file for file, score in scores.items() if score >= floor])
        return sorted(paths, key=lambda file: (-scores[file], paths[file]))[: count or None]

    def put_excluded_last(self, scores: dict[int, float]) -> None:
        """Scale down those that the user has told Obsidian to leave out of its own search."""
        rules = obsidian_exclusions(self.index.vault)
        paths = self.index.paths(scores) if rules else {}
        excluded = {file for file, path in paths.items() if any(x.search(path) for x in rules)}
        if 0 < len(excluded) < len(scores):
            least = min(score for file, score in scores.items() if file not in excluded)
            factor = min(1.0, 0.9 * least / (max(scores[file] for file in excluded) or 1))
            scores.update((file, scores[file] * factor) for file in excluded)


class Term:
    """A word's family, with where it occurs and how much it tells."""

    def __init__(self, corpus: Corpus, sought: Sought) -> None:
        self.word, self.family = sought.word, sought.family
        self.postings = [(corpus.postings(word), weight) for word, weight in sought.family.items()]
        self.uses: dict[int, float] = {}  # by file, weighted by field and length
        self.named: dict[int, float] = {}  # the files that have it in their name
        self._unsaid: dict[int, float] = {}
        self._places: dict[int, list[tuple[int, float]]] = {}
        files = occurrences = 0.0
        for postings, closeness in self.postings:  # the closest relative comes first
            known = len(self.uses)
            said = self._add_uses(corpus, postings, closeness)
            files += closeness * (len(self.uses) - known)
            occurrences += closeness * said
        if not files:  # then its rarity goes by the asides
            files = occurrences = sum(self._unsaid.values())
        for file, closeness in self._unsaid.items():
            self.uses[file] = self.uses.get(file, 0.0) + closeness * UNSAID_WEIGHT
        self.weight = sought.weight * term_weight(self.word, files, occurrences, corpus.size)

    def _add_uses(self, corpus: Corpus, postings: Postings, closeness: float) -> int:
        """Returns how many of them are not in asides."""
        uses, said = self.uses, len(postings.rows)
        for row, count in Counter(postings.rows).items():
            file, field = divmod(row, FIELDS)
            if field == BODY:
                value = count / corpus.length_factor(file)
            elif field == UNSAID:
                self._unsaid.setdefault(file, closeness)
                said -= count
                continue
            elif field == NAMES:  # a title mostly repeats the name, so once is enough
                value = NAME_WEIGHT
                self.named.setdefault(file, closeness)
            else:
                value = min(count, 2) * (HEADING_WEIGHT if field == HEADINGS else LABEL_WEIGHT)
            uses[file] = uses.get(file, 0.0) + closeness * value
        return said

    def _is_itself(self, other: str, closeness: float) -> bool:
        """Whether a relative is a form of the word or holds it, and not just begins like it."""
        is_form = closeness >= (SAME_STEM if self.word.isascii() else SAME_ROOT)
        is_root = closeness >= SAME_ROOT and self.word.startswith(other)
        return is_form or is_root or self.word in other

    @cached_property
    def holders(self) -> Collection[int]:
        """The files that have the word itself."""
        rows = [
            postings.rows
            for other, (postings, closeness) in zip(self.family, self.postings)
            if self._is_itself(other, closeness)
        ]
        if len(rows) == len(self.postings):
            return self.uses
        return {row // FIELDS for row in set(chain.from_iterable(rows))}

    def places(self, file: int) -> Places:
        """Each offset in a file's text at which the family occurs, with its closeness."""
        if file not in self.uses:
            return ()
        if file not in self._places:
            row, found = file * FIELDS + BODY, []
            for (rows, offsets), closeness in self.postings:
                own = offsets[bisect_left(rows, row) : bisect_right(rows, row)]
                found += [(at, closeness) for at in own]
            self._places[file] = sorted(found)
        return self._places[file]


class Match(Record):
    """A keyword, and the files that have it."""

    keyword: Keyword
    terms: list[Term]  # none if it is too common to search for
    files: Collection[int]
    df: int  # how many files have it as it was typed
    repaired: str


def _rarest_keywords(index: Index, keywords: Sequence[Keyword]) -> Sequence[Keyword]:
    if len(keywords) <= MAX_QUERY_TERMS:
        return keywords
    words = {keyword: words_of(keyword.text) or [""] for keyword in keywords}
    counts = index.frequencies(set(chain.from_iterable(words.values())))

    def rarity(keyword: Keyword) -> float:
        return min(counts.get(word, math.inf) for word in words[keyword])

    return sorted(keywords, key=rarity)[:MAX_QUERY_TERMS]


def _worth_searching(corpus: Corpus, sought: Sequence[Sought]) -> dict[str, Sought]:
    """The words of a query without those that most files have, unless there are no others."""
    wanted = [entry for entry in sought if entry.weight]
    if len(sought) > SHORT_QUERY_TERMS:
        counts = corpus.index.frequencies(entry.word for entry in wanted)
        limit = max(COMMON_FILES, COMMON_SHARE * corpus.size)
        wanted = [entry for entry in wanted if counts.get(entry.word, 0) <= limit]
    if not any(entry.family for entry in wanted):
        wanted += [Sought(entry.word, entry.family) for entry in sought if entry.family]
    chosen: dict[str, Sought] = {}
    for entry in sorted(wanted, key=lambda entry: -entry.weight)[: 4 * MAX_QUERY_TERMS]:
        chosen.setdefault(entry.word, entry)
    return chosen


def _having(terms: Sequence[Term]) -> Collection[int]:
    """The files that have a keyword: all of its words, or a good share of its character pairs."""
    if len(terms) == 1:
        return terms[0].holders
    enough: float = len(terms)
    if any(is_unspaced(term.word) for term in terms):  # a long run is several words, in any order
        enough = min(len(terms) / 2, 2 + len(terms) / 8)
    counts = Counter(chain.from_iterable(term.holders for term in terms))
    return {file for file, count in counts.items() if count >= enough}


def _match(index: Index, keyword: Keyword, reading: Reading, terms: list[Term]) -> Match | None:
    """None for a keyword with nothing in it to search for."""
    repaired = reading.text if reading.is_repaired else ""
    if keyword.is_phrase:
        files: Collection[int] = files_with_phrase(index, keyword.text)
    elif terms:
        files = _having(terms)
    elif any(entry.weight for entry in reading.sought):
        words = [entry.word for entry in reading.sought]
        df = min(map(index.frequencies(words).get, words, repeat(0)))
        return Match(keyword, [], (), df, repaired)
    else:
        return None
    return Match(keyword, terms, files, 0 if repaired else len(files), repaired)


def match_keywords(corpus: Corpus, keywords: Sequence[Keyword]) -> tuple[list[Term], list[Match]]:
    """All the terms to score by, and what each keyword matches."""
    index, may_repair = corpus.index, len(keywords) < MAX_QUERY_TERMS / 2  # not in a pasted text
    readings = {
        keyword: read_keyword(index, keyword, may_repair and not keyword.is_phrase)
        for keyword in _rarest_keywords(index, keywords)
    }
    chosen = _worth_searching(corpus, [x for each in readings.values() for x in each.sought])
    matches = []
    for keyword, reading in readings.items():
        kept = [chosen[entry.word] for entry in reading.sought if entry.word in chosen]
        terms = [corpus.term(entry) for entry in kept if entry.is_main]
        matches.append(_match(index, keyword, reading, terms))
    return list(map(corpus.term, chosen.values())), list(filter(None, matches))


class Pair(Record):
    """Two terms that follow one another in the query."""

    first: Term
    second: Term
    gaps: Sequence[int]  # how many words after the first the second may stand
    worth: float

    def places(self, file: int) -> list[int]:
        """Where the first has the second near it."""
        firsts = self.first.places(file)
        if not firsts:
            return []
        starts = {at - gap for at, _ in self.second.places(file) for gap in self.gaps}
        return [at for at, _ in firsts if at in starts]


def _pairs(matches: Iterable[Match]) -> list[Pair]:
    sequence = [(term, match) for match in matches for term in match.terms]
    pairs = []
    for (first, match), (second, other) in zip(sequence, sequence[1:]):
        if first is second:
            continue
        weight = min(first.weight, second.weight)
        if match is other and not is_unspaced(first.word):
            pairs.append(Pair(first, second, [1], JOINED_WEIGHT * weight))
        else:
            gaps = [-1, *range(1, NEAR_WORDS + 1)]
            pairs.append(Pair(first, second, gaps, NEAR_WEIGHT * weight))
    return pairs


class Window(Record):
    """A file's best stretch of PASSAGE_WORDS words."""

    score: float
    start: int  # an offset in the file's words


class TermUse(Record):
    weight: float
    uses: float


class Explanation(Record):
    document: float
    passage: float
    feedback: float
    terms: dict[str, TermUse]


class Phrasing:
    """One wording of a question, scored against every file."""

    def __init__(self, corpus: Corpus, query: Query, is_alone: bool) -> None:
        self.corpus, self.query = corpus, query
        self.terms, self.matches = match_keywords(corpus, query.keywords)
        self._searched = [match for match in self.matches if match.terms or match.keyword.is_phrase]
        self.allowed = self._allowed_files()
        # The parts of the score, by file.
        self.documents = self._bm25()
        self.windows: dict[int, Window] = {}
        self.feedback: dict[int, float] = {}
        if self.terms and self.documents:
            self._rerank()
        self.scores = self._combined()
        if is_alone and len(self.terms) > 1:  # rewrites are better than feedback
            self.feedback = self._feedback()
            self.scores = self._combined()
        self.named = self._called_by_name()
        self.is_weak = not self.named and self._is_weak()
        self._add_standing()

    def _allowed_files(self) -> set[int] | None:
        """By the filters; and by the phrases, as far as any file has them."""
        allowed = allowed_files(self.corpus.index, self.query)
        phrases = [set(m.files) for m in self.matches if m.keyword.is_phrase and m.files]
        if not phrases:
            return allowed
        having = set.intersection(*phrases) or set.union(*phrases)
        return having if allowed is None else allowed & having

    def _bm25(self) -> dict[int, float]:
        scores: dict[int, float] = {}
        for term in self.terms:
            for file, uses in term.uses.items():
                scores[file] = scores.get(file, 0.0) + term.weight * saturated(uses)
        if self.allowed is None:
            return scores
        if self.terms:
            return {file: scores[file] for file in self.allowed.intersection(scores)}
        # Only filters, or a phrase without words: all that pass are equal.
        is_found = not self.query.keywords or any(match.files for match in self.matches)
        return dict.fromkeys(self.allowed, 1.0) if is_found else {}

    def _rerank(self) -> None:
        """Look at where the words stand in the best files."""
        pairs = _pairs(self.matches)
        for file in self.corpus.best(self.documents, RERANKED):
            together = [(pair.worth, pair.places(file)) for pair in pairs]
            self.documents[file] += sum(worth * saturated(len(at)) for worth, at in together)
            self.windows[file] = self._best_window(file, together)

    def _best_window(self, file: int, together: Iterable[tuple[float, list[int]]]) -> Window:
        """Windows overlap by half, so each word is in two."""
        step = PASSAGE_WORDS // 2
        gains: dict[int, float] = defaultdict(float)
        by_name = 0.0  # what every window has, from the file's name
        for term in self.terms:
            uses: dict[int, float] = defaultdict(float)
            for at, closeness in term.places(file):
                uses[at // step] += closeness
                uses[at // step - 1] += closeness
            named = term.named.get(file, 0.0)
            base = term.weight * passage_saturated(named)
            by_name += base
            for window, count in uses.items():
                gains[window] += term.weight * passage_saturated(count + named) - base
        for worth, places in together:
            for window in {at // step - back for at in places for back in (0, 1)}:
                gains[window] += worth
        best = max(gains, key=gains.__getitem__, default=0)
        return Window(by_name + gains[best], max(0, best * step))

    def _combined(self) -> dict[int, float]:
        """Each file's score, from 0 to 1."""
        documents = dict(self.documents)
        for file, gain in self.feedback.items():
            documents[file] += gain
        passages = {
            file: window.score / (PASSAGE_BASE + self.corpus.lengths[file]) ** PASSAGE_LUCK
            for file, window in self.windows.items()
        }
        whole = 1 + PASSAGE_WEIGHT
        best = max(documents.values(), default=0) * whole or 1
        best_passage = max(passages.values(), default=0) * whole or 1
        scores = {file: score / best for file, score in documents.items()}
        for file, score in passages.items():
            scores[file] += PASSAGE_WEIGHT * score / best_passage
        return scores

    def _best(self, count: int) -> list[int]:
        return self.corpus.best({file: self.scores[file] for file in self.windows}, count)

    def _shared_words(self) -> dict[str, float]:
        """The words, besides the query's, that the best passages share, with their support."""
        index = self.corpus.index
        support: dict[str, list[float]] = defaultdict(list)
        for file in index.files_by_id(self._best(FEEDBACK_FILES)).values():
            start = max(0, self.windows[file.id].start - PASSAGE_WORDS // 2)
            words = words_between(index.load(file), start, start + 2 * PASSAGE_WORDS)
            say = self.scores[file.id] ** FEEDBACK_POWER
            for word, count in Counter(words).items():
                support[word].append(say * passage_saturated(count))
        for term in self.terms:
            for word in term.family:
                support.pop(word, None)
        return {
            word: math.fsum(says)
            for word, says in support.items()
            if len(says) > 1 and len(word) > 1
        }

    def _feedback(self) -> dict[int, float]:
        """What each file gains for having the rare words that the best passages share."""
        corpus, support = self.corpus, self._shared_words()
        counts = corpus.index.frequencies(support)
        rare = [word for word in counts if counts[word] < FEEDBACK_SHARE * corpus.size]
        worth = {word: support[word] * math.log(corpus.size / counts[word]) for word in rare}
        best = sorted(worth, key=lambda word: (-worth[word], word))[:FEEDBACK_WORDS]
        gains: dict[int, float] = defaultdict(float)
        for word in best:
            rows = corpus.postings(word).rows
            weight = term_weight(word, counts[word], len(rows), corpus.size)
            weight *= FEEDBACK_WEIGHT * worth[word] / worth[best[0]]
            for file in self.windows:
                uses = bisect_left(rows, file * FIELDS + UNSAID) - bisect_left(rows, file * FIELDS)
                gains[file] += weight * saturated(uses / corpus.length_factor(file))
        return gains

    def _called_by_name(self) -> set[int]:
        """The files whose whole name the query is."""
        token = name_token(" ".join(keyword.text for keyword in self.query.keywords))
        if not token:
            return set()
        files = {row // FIELDS for row in self.corpus.postings(token).rows}
        return files if self.allowed is None else files & self.allowed

    def _add_standing(self) -> None:
        """What a file is called, and whether it is current, rather than what it says."""
        main = [term for match in self.matches for term in match.terms]
        if 1 < len(main) <= SHORT_QUERY_TERMS:
            for file in self.windows.keys() - self.named:
                if all(term.named.get(file, 0) >= SAME_STEM for term in main):
                    self.scores[file] += ALL_NAMED_BONUS
        for file in self.named:
            self.scores[file] = self.scores.get(file, 0.0) + WHOLE_NAME_BONUS
        asked = {word for term in self.terms for word in term.family}
        for file, status in self.corpus.index.statuses().items():
            if file in self.scores and status not in asked:
                self.scores[file] *= RETIRED_FACTOR
        self.corpus.put_excluded_last(self.scores)

    def coverage(self, file: int) -> tuple[int, int]:
        """How many of the keywords that were searched for a file has, and how many there are."""
        return sum(file in match.files for match in self._searched), len(self._searched)

    @property
    def is_partial(self) -> bool:
        """Whether files were found, but none with every keyword."""
        having = sorted((match.files for match in self._searched), key=len)
        if not having or not self.documents:
            return False
        found = (file for file in having[0] if file in self.documents)
        return not any(all(file in files for files in having) for file in found)

    def _is_weak(self) -> bool:
        """Whether the best passage has little of the query, or hardly stands out from the rest."""
        if not self.scores:
            return True
        if not self.terms:
            return False
        ranked = self._best(LEAD_PLACE)
        if sum(len(match.terms) for match in self.matches) <= SHORT_QUERY_TERMS:
            found, keywords = self.coverage(ranked[0])
            return found < keywords
        share = self.windows[ranked[0]].score / sum(term.weight for term in self.terms)
        lead = UNRIVALLED_LEAD
        if len(ranked) == LEAD_PLACE:
            lead = 1 - self.scores[ranked[-1]] / self.scores[ranked[0]]
        return share * lead < WEAK_CONFIDENCE

    def explanation(self, file: int) -> Explanation:
        return Explanation(
            document=round(self.documents.get(file, 0.0), 2),
            passage=round(self.windows.get(file, Window(0.0, 0)).score, 2),
            feedback=round(self.feedback.get(file, 0.0), 2),
            terms={
                term.word: TermUse(round(term.weight, 2), round(term.uses[file], 2))
                for term in self.terms
                if file in term.uses
            },
        )


def words_between(stored: Stored, start: int, end: int) -> list[str]:
    """A stretch of a document's words, found without splitting all of its text into words."""
    starts = [0, *accumulate(stored.line_words)]
    first, last = bisect_right(starts, start) - 1, bisect_left(starts, end)
    said, _ = stored.document.said_and_unsaid()
    words = words_of("\n".join(said.split("\n", last)[first:last]))
    return words[start - starts[first] : end - starts[first]]


# ---- Fusing --------------------------------------------------------------------------------------


class Scope(Record):
    """What a search may find."""

    files: set[int] | None = None  # None: all
    admits: Callable[[KeyedEntry], bool] | None = None  # else a note goes by its sources


class Ranking(Record):
    corpus: Corpus
    phrasings: list[Phrasing]
    parts: list[dict[int, float]]  # the scores by each phrasing, and then by the vector
    scores: dict[int, float]
    scope: Scope

    @property
    def is_weak(self) -> bool:
        return all(phrasing.is_weak for phrasing in self.phrasings)

    def best(self, count: int) -> list[File]:
        ids = self.corpus.best(self.scores, count)
        return list(map(self.corpus.index.files_by_id(ids).__getitem__, ids))


def _queries(texts: Sequence[str]) -> list[Query]:
    """The phrasings of a search. An argument that has only filters holds for all of them."""
    texts = list(map(well_formed, texts))
    queries, shared = [], []
    for query in map(parse_query, texts):
        if query.keywords:
            queries.append(query)
        else:
            shared += query.filters
    if queries:
        return [query._replace(filters=query.filters + shared) for query in queries]
    if not shared:
        raise WikimapError('the query is empty; try: wikimap search "a question"')
    return [Query(" ".join(texts), [], shared)]


def _vector_scores(index: Index, cosines: dict[str, float], query: Query) -> dict[int, float]:
    """The nearest files, scaled from the nearest down to those that are no nearer than most."""
    nearest = sorted(cosines, key=lambda path: (-cosines[path], path))[:RERANKED]
    high, low = cosines[nearest[0]], cosines[nearest[-1]]
    if len(nearest) < RERANKED or low == high:  # too few to say what is usual
        low = min(0.0, low)
    allowed, scores = allowed_files(index, query), {}
    for file in filter(None, map(index.file, nearest)):
        if cosines[file.path] > low and (allowed is None or file.id in allowed):
            scores[file.id] = (cosines[file.path] - low) / (high - low)
    return scores


def rank(
    index: Index,
    texts: Sequence[str],
    scope: Scope | None = None,
    cosines: dict[str, float] | None = None,
) -> Ranking:
    """Fuse the phrasings, and the cosines of a vector, by summing their scaled scores."""
    corpus, scope = Corpus(index), scope or Scope()
    queries = [query._replace(where=scope.files) for query in _queries(texts)]
    phrasings = [Phrasing(corpus, query, is_alone=len(queries) == 1) for query in queries]
    parts = [phrasing.scores for phrasing in phrasings]
    if cosines:
        parts.append(_vector_scores(index, cosines, queries[0]))
    scores = dict(parts[0])
    for part in parts[1:]:
        for file, score in part.items():
            scores[file] = scores.get(file, 0.0) + score
    if len(parts) > 1:
        corpus.put_excluded_last(scores)
    return Ranking(corpus, phrasings, parts, scores, scope)


# ---- Excerpts ------------------------------------------------------------------------------------
# Each unit near the query's words gets odds of holding the answer: the exponential of the weighted
# sum of its Cues. Over all the results, those odds are made to sum to 1. A reply then takes units
# in the order of their chance for each character, for as long as that is worth the reading. So a
# clear winner gets its passage, doubt spreads the room, and nothing is printed just to fill it.

SPOT_WORDS = 40  # a term this far from a unit is worth half as much to it as one right beside it
SECTIONS_READ = 8  # of the best result; fewer of one that scores less
SECTIONS_POWER = 3  # how steeply fewer
SECTION_LINES = 120  # of a longer section, only so many around each spot are read
UNIT_WORDS = 30  # about how long a unit is, for how rare a term is among a document's units
UNIT_OVERHEAD = 40  # characters that citing a unit costs, which keeps scraps from seeming cheap
WHOLE_QUERY = 0.9  # this share counts as all of it, which allows for other forms of its words
BRIDGE_CHARS = 160  # a unit this short between two that are shown is shown too
SEQUEL_CHARS = 160  # of what follows a unit that ends with a colon
LONGEST_LINE = 3000  # -C gives no longer one whole


class Cues(Record):
    """Signs that a unit holds the answer. A share is of the weight of the query's terms."""

    own: float  # the share that it has
    heaviest: float  # the share of its heaviest term; several terms say more than one as heavy
    near: float  # the share that it lacks but that stands near it, less with the distance
    above: float  # the share that it lacks but that its headings or its lead have
    named: float  # the share that it lacks but that the document's name has
    telling: float  # `own`, with terms weighted by how rare they are in this document
    telling_near: float  # `near` and `above`, weighted so
    heading_fit: float  # how much of its own heading is words of the query
    is_code: float  # 1 for code and properties, which seldom answer a question by themselves
    length: float  # the logarithm of its document's length: the more units, the less for each
    rank: float  # the logarithm of its document's score against the best one's


# Fitted by maximum likelihood; golden/README.md says to what.
CUE_WEIGHTS = Cues(
    own=12.4,
    heaviest=-6.5,
    near=4.8,
    above=2.0,
    named=4.0,
    telling=4.3,
    telling_near=2.4,
    heading_fit=2.0,
    is_code=-2.6,
    length=-0.5,
    rank=6.0,
)


class Candidate(Record):
    odds: float
    unit: Unit
    excerpter: Excerpter
    share: float = 1.0  # of the query, which it has with its headings and its lead


class Excerpt(Record):
    """Units that follow one another."""

    line: int  # in the source
    end: int
    place: str  # the headings over it
    text: str  # verbatim
    lines: Sequence[str]  # as a reader sees it
    section: int  # its position


class Presence(Record):
    """A term in one document."""

    share: float
    telling: float  # its share, if terms are weighted by how rare they are here too
    named: float
    offsets: list[int]
    closeness: list[float]  # at each

    def between(self, start: int, end: int) -> float:
        """The closeness of its closest relative among some of the document's words."""
        first, last = bisect_left(self.offsets, start), bisect_left(self.offsets, end)
        return max(self.closeness[first:last]) if first < last else 0.0

    def near(self, start: int, end: int, bounds: tuple[int, int]) -> float:
        """The same for the last one before them and the first after, within some bounds."""
        before, after = bisect_left(self.offsets, start) - 1, bisect_left(self.offsets, end)
        found = 0.0
        if before >= 0 and self.offsets[before] >= bounds[0]:
            found = self.closeness[before] * 0.5 ** ((start - self.offsets[before]) / SPOT_WORDS)
        if after < len(self.offsets) and self.offsets[after] < bounds[1]:
            fading = 0.5 ** ((self.offsets[after] - end) / SPOT_WORDS)
            found = max(found, self.closeness[after] * fading)
        return found


def term_shares(phrasings: Sequence[Phrasing]) -> dict[Term, float]:
    """Each phrasing has an equal part of the whole."""
    shares: dict[Term, float] = defaultdict(float)
    for phrasing in phrasings:
        whole = sum(term.weight for term in phrasing.terms) * len(phrasings)
        for term in phrasing.terms:
            shares[term] += term.weight / whole
    return shares


def _opening_first(candidates: list[Candidate]) -> list[Candidate]:
    """Whoever asks for a page by name asks what it is about, so no unit is likelier than that."""
    opening = next((each for each in candidates if each.unit.kind == PROSE), None)
    if not opening:
        return candidates
    odds = max(each.odds for each in candidates)
    others = [each for each in candidates if each is not opening]
    return [opening._replace(odds=odds, share=1.0), *others]


class Excerpter:
    """Finds the units of one result that may hold the answer, and quotes them."""

    def __init__(self, index: Index, file: File, shares: dict[Term, float], rank: float) -> None:
        """`rank` is its score against the best result's."""
        self.file, self._rank, self._terms = file, max(rank, 0.01), shares
        self.document, line_words = index.load(file)
        if status_of(self.document.properties):  # where files tie, a live one's units come first
            self._rank *= RETIRED_FACTOR
        self.lines = Lines(self.document, file.format.is_typed)
        self._starts = [0, *accumulate(line_words)]  # the offset of each line's first word
        self._present = self._presences(shares)
        self._following: dict[Unit, Unit] = {}  # the next unit in its section

    def _presences(self, shares: dict[Term, float]) -> list[Presence]:
        found, units = [], self.file.words / UNIT_WORDS
        for term, share in shares.items():
            places = term.places(self.file.id)
            if places:
                offsets, closeness = map(list, zip(*places))
                telling = share * math.log(1 + units / (len(places) + 0.5))
                named = term.named.get(self.file.id, 0.0)
                found.append(Presence(share, telling, named, offsets, closeness))
        whole = sum(each.telling for each in found)
        return [each._replace(telling=each.telling / whole) for each in found]

    @property
    def has_terms(self) -> bool:
        return bool(self._present)

    # Where to look

    def _spots(self) -> list[int]:
        """The lines around which most of the query is found, best first; then the body's start."""
        scores: dict[int, float] = defaultdict(float)
        centres: dict[int, int] = {}
        for term in sorted(self._present, key=lambda term: -term.telling):
            best: dict[int, float] = {}
            for at, closeness in zip(term.offsets, term.closeness):
                for window in at // SPOT_WORDS, at // SPOT_WORDS - 1:
                    centres.setdefault(window, at)
                    best[window] = max(closeness, best.get(window, 0.0))
            for window, closeness in best.items():
                scores[window] += (term.share + term.telling) * closeness
        windows = sorted(scores, key=lambda window: (-scores[window], window))
        return [*(bisect_right(self._starts, centres[each]) for each in windows), self.lines.body]

    def _text_lines(self, position: int) -> tuple[int, int]:
        """A section's lines without its heading."""
        first, last = self.document.section_lines(position)
        return first + bool(self.document.sections[position].level), last

    def _stretch_at(self, line: int) -> tuple[int, int]:
        """The lines to read for a spot: those under its heading or, if there are none, the next."""
        for position in range(self.document.section_at(line), len(self.document.sections)):
            first, last = self._text_lines(position)
            start = first if line < self.lines.body else max(first, self.lines.body)
            if start <= last and self._starts[last] > self._starts[start - 1]:
                break
        else:
            return line, line  # there is nothing but the heading
        cuts = map(self._block_start, range(first + SECTION_LINES, last, SECTION_LINES))
        for cut in cuts:  # always the same ones, so that no two stretches overlap
            if cut > line:
                return first, cut - 1
            first = cut
        return first, last

    def _block_start(self, line: int) -> int:
        """The line itself, or a near one above it that follows a blank line."""
        above = range(line, line - SECTION_LINES // 4, -1)
        return next((at for at in above if not self.lines[at - 1].strip()), line)

    def _reader(self, first: int, last: int, whole: int = WHOLE_CHARS) -> UnitReader:
        reader = UnitReader(self.lines, first, last, whole)
        self._following.update(zip(reader.units, reader.units[1:]))
        return reader

    def _unsaid_unit(self) -> Unit | None:
        """The first line that has a term in a link's destination or a comment, to show as it is."""
        words = [re.escape(word) for term in self._terms for word in term.family]
        match = words and re.search(rf"(?i)(?<![^\W_])(?:{'|'.join(words)})", self.document.text)
        if not match or bisect_right(self.document.asides, match.start()) % 2 == 0:
            return None
        line = self.lines.line_at(match.start())
        start = max(self.lines.offsets[line - 1], match.start() - WHOLE_CHARS // 2)
        end = min(self.lines.offsets[line] - 1, start + WHOLE_CHARS)
        return Unit(start, end, line, line, CODE, start, None, end - start)

    def _stretches(self, spots: Iterable[int], count: int) -> list[tuple[int, int]]:
        """Around the first spots, until there are so many."""
        stretches: dict[tuple[int, int], None] = {}
        for line in spots:
            if len(stretches) == count:
                break
            if not any(first <= line <= last for first, last in stretches):
                stretches[self._stretch_at(line)] = None
        return list(stretches)

    def _weighed(self, stretches: Iterable[tuple[int, int]], whole: int) -> list[Candidate]:
        """Their units, but for properties that have none of the query, if there is more."""
        found = {}
        for first, last in stretches:
            reader = self._reader(first, last, whole)
            for unit, cues in zip(reader.units, self._cues(reader)):
                odds = math.exp(sum(map(mul, cues, CUE_WEIGHTS)))
                found[unit.start] = Candidate(odds, unit, self, cues.own + cues.above)
        telling = [each for each in found.values() if each.share or each.unit.kind != PROPERTY]
        return telling or list(found.values())

    def candidates(self, breadth: float, whole: int) -> list[Candidate]:
        """In the likeliest sections; with more `breadth`, in more of them."""
        terms = self._terms.items()
        in_name = sum(share * term.named.get(self.file.id, 0) for term, share in terms)
        unsaid = None if self._present or in_name else self._unsaid_unit()
        if unsaid:
            return [Candidate(self._rank**CUE_WEIGHTS.rank, unsaid, self)]
        count = max(1, round(breadth * SECTIONS_READ * self._rank**SECTIONS_POWER))
        if in_name < WHOLE_QUERY:
            return self._weighed(self._stretches(self._spots(), count), whole)
        stretches = self._stretches([self.lines.body, *self._spots()], count + 1)
        return _opening_first(self._weighed(stretches, whole))

    # How likely each unit is

    def _words_of(self, first: int, last: int) -> tuple[int, int]:
        return self._starts[first - 1], self._starts[last]

    def _word_spans(self, reader: UnitReader) -> Iterator[tuple[int, int]]:
        """The offsets in the document's words at which each unit starts and ends."""
        end = 0
        for unit, following in zip(reader.units, [*reader.units[1:], None]):
            start = self._starts[unit.first - 1] if unit.start == unit.block else end
            end = self._starts[unit.last]
            if following and following.block == unit.block:
                end = start + spaced_words(reader.said(unit.start, following.start)).count(" ")
            yield start, end

    def _cues(self, reader: UnitReader) -> Iterator[Cues]:
        if not reader.units:
            return
        spans = list(self._word_spans(reader))
        bounds = spans[0][0], spans[-1][1]
        over = self.document.headings_over(reader.units[0].first)
        headings = [self._words_of(section.line, section.line) for section in over] or [(0, 0)]
        in_headings = [max(starmap(term.between, headings)) for term in self._present]
        own_words = max(1, headings[-1][1] - headings[-1][0])
        fit = min(1.0, sum(term.between(*headings[-1]) for term in self._present) / own_words)
        length, rank = math.log(self.file.words + UNIT_WORDS), math.log(self._rank)
        for unit, span in zip(reader.units, spans):
            shares = self._shares_in(unit, span, bounds, in_headings)
            yield Cues(*shares, fit, unit.kind in (CODE, PROPERTY), length, rank)

    def _shares_in(
        self, unit: Unit, span: tuple[int, int], bounds: tuple[int, int], in_headings: list[float]
    ) -> tuple[float, float, float, float, float, float, float]:
        """The first seven Cues."""
        own = heaviest = near = above = named = telling = telling_near = 0.0
        lead = self._words_of(unit.lead.first, unit.lead.last) if unit.lead else None
        for term, over in zip(self._present, in_headings):
            has = term.between(*span)
            own += term.share * has
            telling += term.telling * has
            heaviest = max(heaviest, term.share * has)
            if has < 1:
                beside = max(has, term.near(*span, bounds))
                over = max(has, over, term.between(*lead) if lead else 0)
                near += term.share * (beside - has)
                above += term.share * (over - has)
                named += term.share * term.named * (1 - has)
                telling_near += term.telling * (max(beside, over) - has)
        return own, heaviest, near, above, named, telling, telling_near

    # Quoting

    def next_to(self, unit: Unit) -> Unit | None:
        return self._following.get(unit)

    def _sequel(self, unit: Unit) -> Iterator[Unit]:
        """The start of the list or code that a unit announces."""
        if not announces(self.document.text[unit.start : unit.end]):
            return
        following, size = self._following.get(unit), 0
        while following and (not size or following.lead == unit):
            size += following.size
            if size > SEQUEL_CHARS and size > following.size:
                return
            yield following
            following = self._following.get(following)

    def _completed(self, units: Sequence[Unit]) -> list[Unit]:
        """With what they need to be understood, and without small holes. Best first."""
        needed = []
        for unit in units:
            needed += [unit, *filter(None, [unit.lead]), *self._sequel(unit)]
        chosen = dict.fromkeys(needed)
        for unit in needed:
            between = self._following.get(unit)
            if not between or between.kind == PROPERTY:  # those do not read on from one another
                continue
            if between.size <= BRIDGE_CHARS and self._following.get(between) in chosen:
                chosen[between] = None
        return list(chosen)

    def excerpts(self, units: Sequence[Unit]) -> list[Excerpt]:
        """Of some units, best first."""
        order = {unit: place for place, unit in enumerate(self._completed(units))}
        runs: list[list[Unit]] = []
        for unit in sorted(order, key=attrgetter("start")):
            if runs and self._following.get(runs[-1][-1]) == unit:
                runs[-1].append(unit)
            else:
                runs.append([unit])
        runs.sort(key=lambda run: min(map(order.__getitem__, run)))
        return list(map(self.quoted, runs))

    def quoted(self, run: Sequence[Unit]) -> Excerpt:
        lines = []
        for _, parts in groupby(run, attrgetter("block")):
            lines += self._shown(list(parts))
        following = self._following.get(run[-1])
        is_listed = run[-1].kind == ITEM or (run[-1].kind == ROW and run[-1].lead)
        if (
            is_listed
            and following
            and following.kind == run[-1].kind
            and following.block != run[-1].block
        ):
            lines.append("…")  # lest a part of a list or table be taken for all of it
        text = self.document.text[run[0].start : run[-1].end]
        return self.excerpt(run[0].first, run[-1].last, text, lines)

    def alone(self, unit: Unit) -> Excerpt:
        """One unit, shown after its lead: "Never do this" changes what an item says."""
        excerpt = self.quoted([unit])
        if not unit.lead:
            return excerpt
        return excerpt._replace(lines=[*self._shown([unit.lead]), "…", *excerpt.lines])

    def _shown(self, parts: Sequence[Unit]) -> list[str]:
        """Some units of one block, as a reader sees them."""
        first, last = parts[0], parts[-1]
        text = self.document.text[first.start : last.end]
        if first.kind == CODE:
            margin = min(len(line) - len(line.lstrip("> \t")) for line in text.split("\n"))
            if self.lines.is_code(first.first):  # the rest of the indent is the code's own
                margin = min(margin, self.lines.code_margin(first.first))
            return ["    " + line[margin:] for line in text.split("\n")]
        if self.lines.is_typed:
            text = plain_prose(self.lines.without_asides(first.start, last.end, keep_inline=True))
        else:
            text = " ".join(text.split())
        following = self._following.get(last)
        if following and following.block == last.block:
            text += " …"
        if first.start != first.block:
            return ["… " + text]
        is_nested = first.lead and first.lead.kind == ITEM
        return ["  " + text if is_nested else text]

    def excerpt(self, first: int, last: int, text: str, lines: Sequence[str]) -> Excerpt:
        document, position = self.document, self.document.section_at(first)
        headings = [section.heading for section in document.headings_over(first)]
        if len(headings) > 1 and headings[0] == self.file.title:
            del headings[0]
        if not headings and document.sections[position].heading != INTRO:
            headings = [document.sections[position].heading]  # a page, or a paragraph's first words
        elif not headings and letters_of(self.file.title) != letters_of(stem_of(self.file.path)):
            headings = [self.file.title]
        place = " › ".join(one_line(plain_prose(heading), 60) for heading in headings)
        line, end = document.source_line(first), document.source_line(last)
        return Excerpt(line, end, place, text, lines, position)

    def pointer(self, unit: Unit) -> Excerpt:
        """A unit's place, with the least text that stands for it: its heading, if it has one."""
        section = self.document.sections[self.document.section_at(unit.first)]
        if not section.level:
            return self.quoted([unit])
        return self.excerpt(unit.first, unit.last, self.lines[section.line], ())

    def around(self, unit: Unit, count: int) -> Excerpt:
        """A unit's best line with whole lines around it, as far as they are not very long."""

        def share_in(line: int) -> float:
            words = self._words_of(line, line)
            return sum(term.share * term.between(*words) for term in self._present)

        def is_short(line: int) -> bool:
            return 1 <= line <= len(self.lines) and len(self.lines[line]) <= LONGEST_LINE

        first = last = focus = max(range(unit.first, unit.last + 1), key=share_in)
        if not is_short(focus):
            return self.quoted([unit])
        while first > focus - count and is_short(first - 1):
            first -= 1
        while last < focus + count and is_short(last + 1):
            last += 1
        text = self.lines.between(first, last).rstrip("\n")
        own = self.excerpt(focus, focus, text, text.split("\n"))
        end = self.document.source_line(first + text.count("\n"))
        return own._replace(line=self.document.source_line(first), end=end)

    def whole_section(self, position: int) -> Excerpt:
        first, last = self.document.section_lines(position)
        start = max(self._text_lines(position)[0], min(self.lines.body, last))
        units = self._reader(start, last).units if start <= last else []
        lines = self.quoted(units).lines if units else ()
        return self.excerpt(first, last, self.lines.between(first, last).rstrip(), lines)


class Spending(Record):
    """How much a reply reads out, when no budget is given."""

    floor: float  # the chance for each character under which a unit is not worth reading
    room: int  # characters, after which no further unit is added


CONFIDENT = Spending(1e-5, 2300)
DOUBTFUL = Spending(3e-5, 900)  # a weak reply is mostly read to choose the next words
DOUBTFUL_CHARS = 1700  # and it gets no further unit beyond this, as it is printed
RETRIED = Spending(1e-5, 2700)  # with several phrasings there is no further step
UNSTINTED = Spending(1e-8, MAX_TEXT_BYTES)  # within a budget; still nothing that is plainly idle
UNSTINTED_BREADTH = 8  # as for a budget of so many times the usual room


class Gleaning:
    """The units of all the results, in the order in which a reply takes them."""

    def __init__(
        self, ranking: Ranking, files: Sequence[File], limit: int | None, whole: int = WHOLE_CHARS
    ) -> None:
        """`limit` is the budget, if one is given."""
        self.spending, breadth = CONFIDENT, 1.0
        if limit is not None:
            self.spending = UNSTINTED
            breadth = max(1.0, limit / CONFIDENT.room) if limit else UNSTINTED_BREADTH
        elif len(ranking.phrasings) > 1:
            self.spending = RETRIED
        elif ranking.is_weak:
            self.spending = DOUBTFUL
        self.excerpters: dict[File, Excerpter] = {}
        self.best: dict[File, Unit] = {}
        self._candidates: list[Candidate] = []
        shares, top = term_shares(ranking.phrasings), max(ranking.scores.values(), default=0) or 1
        for file in files:
            rank = ranking.scores.get(file.id, 0) / top
            self.excerpters[file] = Excerpter(ranking.corpus.index, file, shares, rank)
            found = self.excerpters[file].candidates(breadth, whole)
            self._candidates += found
            if found:
                self.best[file] = max(found, key=attrgetter("odds")).unit

    def _rivals_of(self, likeliest: Candidate) -> list[Candidate]:
        """Once a unit has the whole query, the only one needed that has none of it is the next."""
        if likeliest.share < WHOLE_QUERY or self.spending is UNSTINTED:
            return self._candidates
        following = likeliest.excerpter.next_to(likeliest.unit)
        return [each for each in self._candidates if each.share or each.unit is following]

    def worthwhile(self) -> list[Candidate]:
        """The likeliest and the first result's best, whatever their length. No text comes twice."""
        if not self._candidates:
            return []
        whole = sum(each.odds for each in self._candidates)

        def worth(candidate: Candidate) -> float:
            return candidate.odds / whole / (candidate.unit.size + UNIT_OVERHEAD)

        likeliest = max(self._candidates, key=attrgetter("odds"))
        winner = self._candidates[0].excerpter
        of_winner = (each for each in self._candidates if each.excerpter is winner)
        certain = [likeliest, max(of_winner, key=attrgetter("odds"))]
        chosen: dict[str, Candidate] = {}
        spent = 0
        for candidate in [*certain, *sorted(self._rivals_of(likeliest), key=worth, reverse=True)]:
            is_spent = worth(candidate) < self.spending.floor or spent > self.spending.room
            if is_spent and candidate not in certain:
                break
            text = candidate.excerpter.document.text[candidate.unit.start : candidate.unit.end]
            if text not in chosen:
                chosen[text] = candidate
                spent += candidate.unit.size + UNIT_OVERHEAD
        return list(chosen.values())


def excerpts_by_file(chosen: Iterable[Candidate]) -> dict[File, list[Excerpt]]:
    units = defaultdict(list)
    for candidate in chosen:
        units[candidate.excerpter].append(candidate.unit)
    return {excerpter.file: excerpter.excerpts(own) for excerpter, own in units.items()}


def cut_around(line: str, column: int, width: int) -> str:
    start = max(0, min(column - width // 3, len(line) - width))
    return line[start : start + width]


# ---- Saved notes ---------------------------------------------------------------------------------
# A note is near a query by the share of the query's weight that it has, and must share a subject
# too. No score tells a re-asking from a question that differs in one word ("annual" leave for
# "parental" leave), so that is decided by comparing the two wordings.

MAX_NOTES, MAX_RELATED = 3, 2
NOTES_EXAMINED = 30  # the best by their words; only for these are the sources looked at
NOTES_OF_A_FILE = 200  # the latest that cite the top result, among which its section is sought
NOTE_COVERAGE = 0.45  # the score that a note needs to answer
NEAR_COVERAGE = 0.35  # and to be related
BESIDE_SHARE = 0.1  # or this share of the query, if it cites the best result or a quoted section
NOTE_RIVALRY = 0.7  # and the share that it needs of the best note's score
SUBJECT_BONUS, MOST_SUBJECTS = 0.07, 4  # for each further subject that it shares, up to so many
SOURCE_BONUS, TOP_RESULTS = 0.12, 3  # for a source that is among so many best results
SECTION_BONUS = 0.2  # more, if the reply quotes the section that it cites
INSIGHT_WORTH = 0.85  # of a word that is in the insight, but not in the question
UNKNOWN_WORTH = 0.4  # of a word that is in no note or document: it is likely the asker's own
SHORT_WORTH = 0.5  # of a word that is too short to be telling
NAMED_PENALTY = 2  # a word that names a document is a subject, so lacking it counts this often
COMMON_NOTE_SHARE, COMMON_NOTE_HOLDERS = 0.12, 10  # a word with more holders than both is common
ASSUMED_HOLDERS, ASSUMED_OTHERS = 2, 20  # so that in a tiny vault not every word looks rare
LONG_WORD = 7  # letters; such a word is a subject wherever it stands
SAME_WORDING = 0.55  # of a query's words: if a question has so many, any that the note lacks tells
CLOSE_WORDING = 0.7  # and beyond this, even one that its answer has
MOST_NEW_WORDS = 3  # that a re-asking may have for each telling one that the note has too
MOST_COMPARED_WORDS, MOST_DIFFERING = 200, 4
# Words that put a question without being a part of what it asks. In a language that is not listed,
# every word tells, so a note is more often only related.
ASKING_WORDS = frozenset(
    "a about actually again am an and any are as at be been by can could did didn do does doesn "
    "doing don exactly for from get gets had has have how i if in into is isn it its just know ll "
    "m me must my need needed of or our please re really s should so some still tell that the "
    "their them then there these they this those to us ve want was way we were what which will "
    "with would you your".split()
)
NEGATIONS = frozenset("no not t never without cannot non none nor 안 못 не нет".split())
SMALL_WORDS = frozenset("all on one only out up when where while".split())  # tell only if swapped
DIRECTIONS = ("from", "to", "into", "for", "than", "before", "after")
# Asking words do tell where two questions take different sides: `can I` is not `must I`.
CONTRASTS = (
    ("can could may", "must need needed", "should", "did"),
    ("am is are will", "was were"),
    ("when", "how where", "why", "who"),
)
SIGNS = r"(?<![\w-])--?[A-Za-z][\w-]*|[$€£¥₩]|\b[A-Z]{2}\b"  # `-D`, `€`, `US`: lost in folding


class NoteTerm(Record):
    term: Term
    weight: float
    in_question: set[int]  # the entries of the notes that have it there
    in_insight: set[int]
    is_common: bool


class Difference(Record):
    """The telling words that only one of two questions has."""

    asked: list[str]
    saved: list[str]


class Doubt(Record):
    """A reason not to take a note or a result at its word."""

    kind: str  # contradiction, source-changed, newer-document or other-answer
    other: str  # the path or the key of the other side
    text: str


class FoundNote(Record):
    question: str
    insight: str
    created: str
    sources: list[str]
    key: str
    kind: str
    citations: list[str]
    differs: Difference | None = None  # if it is only related
    doubts: list[Doubt] | None = None


class StaleNote(Record):
    """It gives its key and what changed, and never its answer."""

    key: str
    question: str
    changed: list[str]
    reasons: list[Reason]


class OpenQuestion(Record):
    key: str
    question: str


class Recalled(Record):
    """What the log has to say about a query."""

    notes: list[FoundNote]
    related_notes: list[FoundNote]
    stale_notes: list[StaleNote] | None = None
    open_questions: list[OpenQuestion] | None = None

    def first(self, count: int) -> Recalled:
        stale, questions = self.stale_notes or [], self.open_questions or []
        related = self.related_notes[: max(0, count - len(self.notes))]
        return Recalled(
            self.notes[:count], related, stale[:count] or None, questions[:count] or None
        )

    def size(self) -> int:
        return sum(len(entries or ()) for entries in self)


class Nearness(Record):
    """How a note, or a saved question, stands to a query."""

    score: float
    entry: KeyedEntry
    differs: Difference | None  # None if its question is this question
    is_asked: bool = False  # and the query asks all of that, in the note's own words


def _note_term(corpus: Corpus, term: Term, note_count: int) -> NoteTerm:
    word, total = term.word, corpus.size + note_count
    in_question, in_insight = corpus.index.entries_with(word)
    if len(word) > 4 and word.isalpha() and not (in_question or in_insight):
        start = word[: max(5, len(word) * 3 // 5)]  # a form that the stemmer does not know
        in_question, in_insight = corpus.index.entries_with(start, as_prefix=True)
    holders = len(term.holders) + len(in_question | in_insight)
    weight = term_weight(word, max(holders, ASSUMED_HOLDERS), 0, total + ASSUMED_OTHERS)
    if not holders:
        weight *= UNKNOWN_WORTH
    if not is_telling(word):
        weight *= SHORT_WORTH
    is_common = holders > max(COMMON_NOTE_HOLDERS, COMMON_NOTE_SHARE * total)
    return NoteTerm(term, weight, in_question, in_insight, is_common)


def _note_share(terms: Sequence[NoteTerm], entry: int) -> float:
    found = whole = 0.0
    for term in terms:
        whole += term.weight
        if entry in term.in_question:
            found += term.weight
        elif entry in term.in_insight:
            found += term.weight * INSIGHT_WORTH
        elif term.term.named:
            whole += term.weight * (NAMED_PENALTY - 1)
    return found / whole


def _is_subject(found: NoteTerm, row: int, entry: KeyedEntry, sources: set[int]) -> bool:
    """Whether a word is what a note is about, rather than one that any question has."""
    term, places = found.term, (row in found.in_question) + (row in found.in_insight)
    if not places:
        return False
    if len(term.word) > 1 and not sources.isdisjoint(term.named):
        return not found.is_common or is_telling(term.word)
    if found.is_common:
        return False
    if not isinstance(entry, NoteEntry):  # a question has no answer or source to confirm it
        return term.word not in ASKING_WORDS
    if not is_telling(term.word):
        is_acronym = term.word.upper() in runs_of(f"{entry.question} {entry.insight}")
        return is_acronym or term.word in entry.tags
    return places == 2 or len(term.word) >= LONG_WORD or not sources.isdisjoint(term.holders)


class Wording:
    """The words of a question, to compare with another's."""

    def __init__(self, index: Index, text: str) -> None:
        self.words = [run.lower() for run in runs_of(text)][:MOST_COMPARED_WORDS]
        self.is_negated = not NEGATIONS.isdisjoint(self.words)
        is_asking = sum(word in ASKING_WORDS for word in self.words) > 1
        self.is_sentence = is_asking or text.endswith(("?", "？"))
        self.signs = set(pattern(SIGNS).findall("" if text.isupper() else text))
        self._text = " ".join(self.words)
        self._stems = dict(zip(self.words, index.stems(self.words)))
        self._stem_set = set(self._stems.values())

    def _has(self, word: str, stem: str) -> bool:
        if is_hangul(word):  # without its particle or ending
            return word[: max(2, len(word) - 2)] in self._text
        if is_unspaced(word):
            return word in self._text
        if stem in self._stem_set:
            return True
        is_inflected = not word.isascii() and word.isalpha()
        return is_inflected and any(_likeness(word, other) >= SAME_ROOT for other in self.words)

    def beyond(self, other: Wording) -> list[str]:
        """Its words that another lacks."""
        return [word for word, stem in self._stems.items() if not other._has(word, stem)]

    def share_in(self, other: Wording) -> float:
        """Of its words. Where they have no spaces between them, of its characters."""
        unspaced = "".join(word for word in self.words if is_unspaced(word) and not is_hangul(word))
        if unspaced:
            return sum(char in other._text for char in unspaced) / len(unspaced)
        return 1 - len(self.beyond(other)) / max(1, len(self._stems))

    def qualified(self, qualifiers: Collection[str]) -> set[str]:
        """The stems of the words that come straight after one of some others."""
        pairs = zip(self.words, self.words[1:])
        return {
            self._stems[word] for before, word in pairs if before in qualifiers and _tells(word)
        }

    def roles(self) -> dict[str, str]:
        """The stem of the first telling word after each of DIRECTIONS."""
        found, direction = {}, ""
        for word in self.words:
            if word in DIRECTIONS:
                direction = word
            elif direction and _tells(word):
                found[direction], direction = self._stems[word], ""
        return found

    def is_reverse_of(self, other: Wording) -> bool:
        """As `from miles to metres` is of `from metres to miles`, or `A sees B` of `B sees A`."""
        own, others = self.roles(), other.roles()
        for word in own.keys() & others.keys():
            if (
                own[word] != others[word]
                and other._has("", own[word])
                and self._has("", others[word])
            ):
                return True
        order, other_order = (
            [each._stems[word] for word in each.words if _tells(word)] for each in (self, other)
        )
        begins_alike = self.is_sentence and self.words[:1] == other.words[:1]
        return begins_alike and order != other_order and sorted(order) == sorted(other_order)

    def contrast(self, other: Wording) -> Difference | None:
        """Words that would not tell by themselves, but of which each has another."""
        if self.signs - other.signs and other.signs - self.signs:
            return Difference(sorted(self.signs - other.signs), sorted(other.signs - self.signs))
        for sides in CONTRASTS:
            own, others = (
                {side: word for side in sides for word in side.split() if word in each.words}
                for each in (self, other)
            )
            if own and others and own.keys().isdisjoint(others):
                return Difference(list(own.values()), list(others.values()))
        return None


def _tells(word: str) -> bool:
    """Here `off`, `iOS` and `2` tell, though they could not be a subject."""
    return word not in ASKING_WORDS and word not in NEGATIONS


class Comparison:
    """A query beside a saved question that is near it."""

    def __init__(self, index: Index, query: str, entry: KeyedEntry) -> None:
        self.asked, self.saved = Wording(index, query), Wording(index, entry.question)
        self.added = list(filter(_tells, self.asked.beyond(self.saved)))
        self.dropped = list(filter(_tells, self.saved.beyond(self.asked)))
        whole = Wording(index, " ".join(entry.searched()))
        self.new = list(filter(_tells, self.asked.beyond(whole)))  # not even in its answer
        self.shared = len(set(filter(_tells, self.asked.words))) - len(self.new)
        self.is_alike = self.asked.share_in(self.saved) >= SAME_WORDING
        self.contrast = self.asked.contrast(self.saved) if self.is_alike else None

    def differs(self) -> Difference:
        negation = ["not"] if self.asked.is_negated != self.saved.is_negated else []
        asked, saved = (negation, []) if self.asked.is_negated else ([], negation)
        if self.contrast and not (negation or self.added or self.dropped):
            return self.contrast
        return Difference(
            (asked + self.added)[:MOST_DIFFERING], (saved + self.dropped)[:MOST_DIFFERING]
        )

    def is_other_question(self) -> bool:
        """Whether it says the same but for a word that tells."""
        asked, saved = self.asked, self.saved
        if asked.qualified(self.new) & saved.qualified(self.dropped) or asked.is_reverse_of(saved):
            return True
        if not (asked.is_sentence or self.new):  # keywords, all of which the note has
            return bool(self.is_alike and self.added and self.dropped)
        if not self.is_alike:  # in other words, unless those are nearly all that it says
            return len(self.new) > MOST_NEW_WORDS * self.shared
        if self.contrast or (asked.is_negated != saved.is_negated and asked.is_sentence):
            return True
        is_close = asked.share_in(saved) > CLOSE_WORDING
        is_swapped = self.added and self.dropped and is_close
        is_broader = asked.is_sentence and self.dropped and not self.added and is_close
        is_narrower = not SMALL_WORDS.issuperset(self.new)
        return bool(is_narrower or is_swapped or is_broader)


def _searched_text(phrasing: Phrasing) -> str:
    """Without filters, and with its typos mended."""
    mended = {match.keyword: match.repaired for match in phrasing.matches}
    return " ".join(mended.get(keyword) or keyword.text for keyword in phrasing.query.keywords)


class Recall:
    """Finds the notes and open questions for a query, given the units that its reply quotes."""

    def __init__(self, memory: Memory, ranking: Ranking, quoted: Iterable[Candidate]) -> None:
        self.memory, self.index, self.ranking = memory, memory.index, ranking
        self._top = [file.path for file in ranking.best(TOP_RESULTS)]
        self._sections: dict[str, set[tuple[int, ...]]] = defaultdict(set)  # their lines, by path
        for _, unit, excerpter, _ in quoted:
            document = excerpter.document
            lines = document.section_lines(document.section_at(unit.first))
            self._sections[excerpter.file.path].add(tuple(map(document.source_line, lines)))

    def _is_quoted(self, entry: KeyedEntry, paths: Collection[str]) -> bool:
        """Whether the reply quotes, in one of some files, a section that a note cites."""
        for path, _, lines in self.memory.locate(entry.pins()):
            first, last = lines or (0, math.inf)
            if path in paths and any(a <= last and first <= b for a, b in self._sections[path]):
                return True
        return False

    def _allowed_sources(self, entry: KeyedEntry, phrasing: Phrasing) -> set[int] | None:
        """The ids of its sources; None if the query's filters let none of them pass."""
        paths = [place.path for place in self.memory.locate(entry.pins())]
        ids = {file.id for file in self.index.files_at(paths).values()}
        admits = self.ranking.scope.admits
        if admits and not admits(entry):
            return None
        is_filtered = phrasing.query.filters or not (admits or phrasing.query.where is None)
        return None if is_filtered and ids.isdisjoint(phrasing.allowed or ()) else ids

    def _scored(self, phrasing: Phrasing) -> Iterator[tuple[float, KeyedEntry]]:
        note_count = self.index.line_counts().get(NoteEntry.type_name, 0)
        searched = unique(chain.from_iterable(match.terms for match in phrasing.matches))
        terms = [_note_term(phrasing.corpus, term, note_count) for term in searched]
        rows = set().union(*(term.in_question | term.in_insight for term in terms))
        shares = {row: _note_share(terms, row) for row in rows}
        best = sorted(shares, key=lambda row: (-shares[row], -row))[:NOTES_EXAMINED]
        for row, fields in self.index.entries_by_id(best).items():
            entry = entry_of(fields)
            if not isinstance(entry, KeyedEntry):
                continue
            sources = self._allowed_sources(entry, phrasing)
            if sources is None:
                continue
            subjects = sum(_is_subject(term, row, entry, sources) for term in terms)
            score = shares[row] + SUBJECT_BONUS * min(MOST_SUBJECTS, subjects - 1)
            paths = {place.path for place in self.memory.locate(entry.pins())}
            is_quoted = self._is_quoted(entry, self._top)
            score += SOURCE_BONUS * (not paths.isdisjoint(self._top)) + SECTION_BONUS * is_quoted
            is_beside = is_quoted or not paths.isdisjoint(self._top[:1])
            if question_key(entry.question) == question_key(phrasing.query.text):
                yield score + 1, entry
            elif subjects and score >= NEAR_COVERAGE:
                yield score, entry
            elif is_beside and shares[row] >= BESIDE_SHARE:
                yield min(score, NEAR_COVERAGE), entry

    def _nearness(self, phrasing: Phrasing, score: float, entry: KeyedEntry) -> Nearness:
        if question_key(entry.question) == question_key(phrasing.query.text):
            return Nearness(score, entry, None, is_asked=True)
        compared = Comparison(self.index, _searched_text(phrasing), entry)
        if score < NOTE_COVERAGE or compared.is_other_question():
            return Nearness(score, entry, compared.differs())
        # Words of the asker's own may be synonyms, if they lead to the very text that it cites.
        if set(compared.new) - SMALL_WORDS:
            is_same = self._is_quoted(entry, self._top[:1])
            return Nearness(score, entry, None if is_same else compared.differs())
        is_asked = compared.asked.is_sentence or not any(compared.differs())
        return Nearness(score, entry, None, is_asked)

    def _beside_top(self) -> Iterator[Nearness]:
        """The notes that cite a section that the best result quotes, whatever their words."""
        phrasing = self.ranking.phrasings[0]
        rows = [
            row
            for path in self._top[:1]
            for row in self.index.entries_citing(path, NOTES_OF_A_FILE)
        ]
        entries = map(NoteEntry, self.index.entries_by_id(rows).values())
        # A long file that is cited whole is no section.
        beside = [entry for entry in entries if all(pin.quote for pin in entry.pins())]
        beside = [entry for entry in beside if self._is_quoted(entry, self._top[:1])]
        beside = list(filter(self.ranking.scope.admits, beside))
        for entry in sorted(beside, key=attrgetter("created"))[-MAX_RELATED:]:
            compared = Comparison(self.index, _searched_text(phrasing), entry)
            yield Nearness(0.0, entry, compared.differs())

    def _near(self) -> list[Nearness]:
        """Those with this question first, then by their scores; each once."""
        found: list[Nearness] = []
        refused: set[str] = set()
        for phrasing in self.ranking.phrasings:
            own = [self._nearness(phrasing, *scored) for scored in self._scored(phrasing)]
            if phrasing is self.ranking.phrasings[0]:  # a rewrite may drop the word that tells
                refused = {x.entry.key for x in own if x.differs and x.score >= NOTE_COVERAGE}
            found += [x for x in own if x.differs or x.entry.key not in refused]
        found += self._beside_top()
        found.sort(key=lambda x: (not x.differs, x.score, x.entry.created, x.entry.key))
        best = {near.entry.key: near for near in found}
        return [near for near in reversed(found) if best[near.entry.key] is near]

    def recalled(self) -> tuple[Recalled, bool]:
        """With whether a note answers the question beyond doubt."""
        counts = self.index.line_counts()
        if not (counts.get(NoteEntry.type_name) or counts.get(QuestionEntry.type_name)):
            return Recalled([], []), False
        near = self._near()
        notes = [(x, self.memory.served(x.entry)) for x in near if isinstance(x.entry, NoteEntry)]
        floor = NOTE_RIVALRY * min(1.0, notes[0][0].score) if notes else 0
        same = [(x, note) for x, note in notes if not x.differs and x.score >= floor]
        fresh = [(x, note) for x, note in same if note.fresh][:MAX_NOTES]
        related = [(x, note) for x, note in notes if note.fresh and x.differs][:MAX_RELATED]
        answers = [self._found(*each, [note for _, note in notes]) for each in fresh]
        is_answered = bool(fresh) and self._is_settled(fresh[0][0], answers)
        stale = [StaleNote(x.key, x.question, x.changed, x.reasons) for _, x in same if not x.fresh]
        recalled = Recalled(
            answers,
            [] if is_answered else [self._found(*each, []) for each in related],
            stale[:MAX_NOTES] or None,
            self._open_questions(near, answers)[:MAX_NOTES] or None,
        )
        return recalled, is_answered

    def _is_settled(self, near: Nearness, answers: Iterable[FoundNote]) -> bool:
        """Not if its file has changed and another part of that now matches better."""
        pins = near.entry.pins()
        files = self.index.files_at(pin.path for pin in pins)
        edited = {x.path for x in pins if x.path in files and x.sha != files[x.path].sha}
        rivals = edited.intersection(self._top[:1])
        is_overtaken = rivals and not self._is_quoted(near.entry, rivals)
        return near.is_asked and not is_overtaken and not any(x.doubts for x in answers)

    def _open_questions(
        self, near: Iterable[Nearness], answers: Iterable[FoundNote]
    ) -> list[OpenQuestion]:
        answered = {question_key(note.question) for note in answers}
        entries = [x.entry for x in near if x.score >= NOTE_COVERAGE]
        entries = [x for x in entries if question_key(x.question) not in answered]
        questions = [self.memory.question_from(x) for x in entries if isinstance(x, QuestionEntry)]
        return [OpenQuestion(x.key, x.question) for x in questions if x.status == "open"]

    def _found(self, near: Nearness, note: Note, others: Sequence[Note]) -> FoundNote:
        doubts = [*_rival_doubts(note, others), *_tie_doubts(self.memory, note)]
        doubts += edge_doubts(self.memory, note.sources)
        doubts += [x for page in note.sources for x in _source_doubts(self.memory, page, page)]
        if not near.differs:
            doubts += _newer_documents(self.memory, self.ranking, note)
        named = note.question, note.insight, note.created, note.sources, note.key, note.kind
        return FoundNote(*named, note.citations, near.differs, doubts or None)


# ---- Doubts --------------------------------------------------------------------------------------

WEIGHED_RESULTS = 10  # whose hashes a note keeps
MOST_WEIGHED_NOTES = 50  # of a batch; each costs a search, and the others go by files' times
CHECKOUT_SECONDS = 60  # a file this close in time to a clone's own is taken to have come with it
MOST_DOUBTS = 3  # of one kind


def _rival_doubts(note: Note, others: Iterable[Note]) -> Iterator[Doubt]:
    for group in rival_answers(others):
        for other in group[:MOST_DOUBTS] if note in group else ():
            if other.insight != note.insight:
                advice = "keep one, and `note rm` the other"
                yield Doubt("other-answer", other.key, f"{other.key} answers otherwise; {advice}")


def _tie_doubts(memory: Memory, note: Note) -> Iterator[Doubt]:
    keys = [*note.ties.get(CONTRADICTS, ()), *memory.keyed(note.key, NoteEntry).contradicted_by]
    others = [other for other in memory.notes_keyed(unique(keys)) if not other.superseded_by]
    for other in others[:MOST_DOUBTS]:
        says = one_line(other.insight) if other.fresh else "withheld, as it is stale"
        text = f"contradicted by {other.key} ({one_line(other.question)}): {says}"
        yield Doubt("contradiction", other.key, text)


def edge_doubts(memory: Memory, paths: Collection[str]) -> list[Doubt]:
    doubts = []
    for edge in memory.contradictions:
        if edge.fresh and (edge.src in paths) != (edge.dst in paths):
            other = edge.dst if edge.src in paths else edge.src
            text = f"contradicted by {other}: {one_line(edge.rationale)}"
            doubts.append(Doubt("contradiction", other, text))
    return doubts[:MOST_DOUBTS]


def _source_doubts(memory: Memory, page: str, called: str) -> Iterator[Doubt]:
    for source in memory.changed_sources(page)[:MOST_DOUBTS]:
        what = "has changed" if memory.index.file(source) else "has gone"
        text = f"its source {source} {what} since {called} was written"
        yield Doubt("source-changed", source, text)


def file_doubts(memory: Memory, path: str) -> list[Doubt] | None:
    return [*edge_doubts(memory, [path]), *_source_doubts(memory, path, "this page")] or None


def with_weighed(index: Index, note: K) -> K:
    """A clone forgets when files changed, so a note keeps what a search found when it was saved."""
    if not parse_query(note.question).keywords:
        return note
    words = " ".join(runs_of(note.question)) or note.question  # and no filter that it may spell
    best = rank(index, [words]).best(WEIGHED_RESULTS)
    hashes = [file.sha[:SHORT_HASH] for file in best] + [x.sha[:SHORT_HASH] for x in note.pins()]
    return note.changed(weighed=unique(hashes))


def _outranking(ranking: Ranking, paths: Collection[str]) -> list[File]:
    files = ranking.best(TOP_RESULTS)
    return files[: next((at for at, file in enumerate(files) if file.path in paths), len(files))]


def _is_later(memory: Memory, file: File, entry: NoteEntry) -> bool:
    """By the file's time, for a note that has no hashes to go by."""
    stamp, clone = memory.index.stamp(file.path), memory.vault.stamp(ATTRIBUTES_FILE)
    if not stamp or utc_time(stamp.mtime) <= entry.pinned_at:
        return False
    is_from_elsewhere = clone and utc_time(clone.mtime) > entry.pinned_at
    return not (
        clone and is_from_elsewhere and stamp.mtime < clone.mtime + CHECKOUT_SECONDS * 10**9
    )


def _newer_documents(memory: Memory, ranking: Ranking, note: Note) -> Iterator[Doubt]:
    """Those that came or changed after a note was pinned, and now outrank its sources."""
    entry, rivals = memory.keyed(note.key, NoteEntry), _outranking(ranking, note.sources)
    if entry.weighed:
        known = set().union(*map(memory.equivalents, entry.weighed))
        rivals = [file for file in rivals if file.sha[:SHORT_HASH] not in known]
        if rivals:  # the hashes are of the results for its own wording
            weighed = with_weighed(memory.index, entry).weighed[: WEIGHED_RESULTS // 2]
            rivals = [file for file in rivals if file.sha[:SHORT_HASH] in weighed]
    else:
        rivals = [file for file in rivals if _is_later(memory, file, entry)]
    for file in rivals:
        text = f"{file.path} is newer than this note and outranks its source"
        yield Doubt("newer-document", file.path, f"{text}; if the note still holds, `note repin`")


# ---- Pages and their sources ---------------------------------------------------------------------

COMPILED_SHARE = 0.6  # of what a source has of a query, which its page needs to rank above it
COMPILED_LEAD = 1.02
COMPILED_RESULTS = 12  # among which pages are looked for


def _query_share(shares: dict[Term, float], file: File) -> float:
    return sum(share for term, share in shares.items() if file.id in term.holders)


def with_pages_first(memory: Memory, ranking: Ranking) -> Ranking:
    """A page ranks above a source that it was compiled from, until one of its sources changes."""
    files, scores = ranking.best(COMPILED_RESULTS), dict(ranking.scores)
    shares, resolver = term_shares(ranking.phrasings), memory.index.resolver()
    named = memory.index.properties_of(file.id for file in files)
    for page in reversed(files):  # so that pages of one source keep their order
        cited = cited_by(resolver, page.path, named[page.id].get("sources", ()))
        paths = {source.path for source in cited}
        paths.update(place.path for place in memory.locate(memory.pages.get(page.path, ())))
        sources = [file for file in files if file.path in paths and not file.format.is_note]
        sources += [file for file in files if file.path in paths and is_raw(file.path)]
        for source in sources if not memory.changed_sources(page.path) else ():
            if _query_share(shares, page) >= COMPILED_SHARE * _query_share(shares, source):
                lead = COMPILED_LEAD + ranking.scores[page.id] / 1000
                scores[page.id] = max(scores[page.id], lead * ranking.scores[source.id])
    return ranking._replace(scores=scores)


# ---- The reply -----------------------------------------------------------------------------------


# How many results there are without -n. Any of the most that is quoted is given too.
FEWEST_RESULTS = 3  # of a weak reply
USUAL_RESULTS, MOST_RESULTS = 5, 8  # those between, if they are as good as tied
TIED_SHARE = 0.9  # of the best score
NEARBY_RESULTS, NEARBY_NAMES = 15, 5  # for a weak reply, so many names are taken from so many files


class Display(Record):
    results: int | None = None
    context: int | None = None
    full: bool = False
    compact: bool = False
    explain: bool = False
    limit: int | None = None  # the budget, if one is given

    @property
    def is_even(self) -> bool:
        """Whether every result gets the same, rather than by its chance."""
        return self.full or self.compact or self.context is not None


class Marks(Record):
    """What a terminal colours."""

    paths: Sequence[str]  # where they begin a line
    matches: re.Pattern[str] | Collection[str]  # a pattern, or indexed words


class Hit(Record):
    path: str
    line: int  # of the section that holds the best block
    heading: str
    score: float
    matched: list[str]  # verbatim blocks, best first
    matched_lines: list[int]
    date: str  # its own, or else its file's
    shown: Shown
    status: str | None = None  # if it says that it is not current
    page: int | None = None
    content: str | None = None  # the whole section
    omitted_chars: int | None = None  # of that
    explain: list[Explanation] | None = None
    sources: str | None = None  # how many of the fused rankings have it near their top: `2/3`
    partial: str | None = None  # how many of the keywords it has, if not all: `1/2`
    cosine: float | None = None
    doubts: list[Doubt] | None = None


class Shown(Record):
    """A result as text has it."""

    best: Excerpt  # which its first line points at
    excerpts: Sequence[Excerpt]  # none, if that line is all that it gets


class KeywordCount(Record):
    term: str
    df: int
    repaired: str | None = None


class Asked(Record):
    """How one phrasing fared."""

    query: str
    partial: bool
    weak: bool
    terms: list[KeywordCount]


class Found(Record):
    query: str | list[str]
    partial: bool
    weak: bool
    terms: list[KeywordCount]  # of the first phrasing
    details: Recalled
    hybrid: bool
    results: list[Hit]
    marks: Marks
    answered: bool | None = None  # by a note, so that the results are only pointed at
    nearby: list[str] | None = None  # titles and headings to rewrite a weak query with
    fused: bool | None = None
    queries: list[Asked] | None = None
    omitted: int | None = None


def date_and_status(index: Index, file: File) -> tuple[str, str | None]:
    properties, stamp = index.load(file).document.properties, index.stamp(file.path)
    date = date_of(properties) or local_time(stamp.mtime if stamp else 0)[:10]
    return date, status_of(properties) or None


def marks_of(ranking: Ranking, files: Iterable[File]) -> Marks:
    words: set[str] = set()
    for term in term_shares(ranking.phrasings):
        words.update(word for word, closeness in term.family.items() if closeness >= SAME_ROOT)
    return Marks([file.path for file in files], words)


def nearby_names(ranking: Ranking, shown: Collection[str]) -> list[str]:
    """The vault's own words for what a query may mean, besides those that the reply shows."""
    index, shares = ranking.corpus.index, term_shares(ranking.phrasings)
    worth = {word: shares[term] * near for term in shares for word, near in term.family.items()}
    scores: dict[str, float] = {}
    for file, names in index.names_in(ranking.corpus.best(ranking.scores, NEARBY_RESULTS)).items():
        for name in names:
            share = sum(worth.get(word, 0) for word in set(words_of(name)))
            if share and len(name) < 60:
                scores[name] = max(scores.get(name, 0), share * ranking.scores[file])
    if not scores:  # then names that at least begin as its words do
        words = [keyword.text for each in ranking.phrasings for keyword in each.query.keywords]
        for word in filter(is_telling, words[:MAX_QUERY_TERMS]):
            stems = map(stem_of, index.paths_starting(caseless(word)[:3]))
            scores.update(dict.fromkeys(closest(word, stems, 2), 0.0))
    new = [name for name in scores if not any(name in text for text in shown)]
    best = sorted(new, key=lambda name: (-scores[name], name))
    return unique(map(plain_prose, best[:NEARBY_NAMES]))


class Results:
    """Makes the results of a search, for any choice of units."""

    def __init__(
        self, memory: Memory, ranking: Ranking, display: Display, cosines: dict[str, float]
    ) -> None:
        self._memory, self._ranking = memory, ranking
        self._display, self._cosines = display, cosines
        self._has_words = any(each.query.keywords for each in ranking.phrasings)
        files = ranking.best(MOST_RESULTS if display.results is None else display.results)
        whole = 0 if display.is_even else WHOLE_CHARS
        self._gleaning = Gleaning(ranking, files, None if display.is_even else display.limit, whole)
        self.likeliest = self._gleaning.worthwhile() if self._has_words else []
        self.chosen = [] if display.is_even else self.likeliest
        self.spending = self._gleaning.spending
        self.files = files if display.results is not None else self._usual(files)
        self._hits = {file: self._hit(file) for file in self.files}

    def _usual(self, files: Sequence[File]) -> list[File]:
        if self._display.is_even or not files:
            return list(files)
        scores, quoted = self._ranking.scores, {each.excerpter.file for each in self.chosen}
        tied = [file for file in files if scores[file.id] >= TIED_SHARE * scores[files[0].id]]
        wanted = quoted.union(files[:FEWEST_RESULTS])
        if not self._ranking.is_weak:
            wanted.update(files[:USUAL_RESULTS], tied)
        return [file for file in files if file in wanted]

    def _best_of(self, file: File) -> Excerpt:
        excerpter, unit = self._gleaning.excerpters[file], self._gleaning.best.get(file)
        if file.format.is_image and not excerpter.has_terms:  # found by its name or alt texts
            labels = list(filter(None, self._ranking.corpus.index.labels(file.id)))[:1]
            return Excerpt(1, 1, "", "".join(labels), labels, 0)
        if not unit or not self._has_words:
            return excerpter.excerpt(1, 1, "", ())
        if self._display.context is not None and not self._display.compact:
            return excerpter.around(unit, self._display.context)
        if self._display.is_even:
            return excerpter.alone(unit)
        return excerpter.pointer(unit)

    def _hit(self, file: File) -> Hit:
        """With its best unit, which text shows only if every result gets the same."""
        ranking, excerpter = self._ranking, self._gleaning.excerpters[file]
        best, document = self._best_of(file), excerpter.document
        section, (first, last) = (
            document.sections[best.section],
            document.section_lines(best.section),
        )
        date, status = date_and_status(ranking.corpus.index, file)
        line = document.source_line(first)
        hit = Hit(
            path=file.path,
            line=line,
            heading=section.heading,
            score=round(ranking.scores[file.id], 3) if self._has_words else 1,
            matched=[best.text] if best.text else [],
            matched_lines=[best.line if best.lines else line] if best.text else [],
            date=date,
            shown=Shown(best, [best] if self._display.is_even or file.format.is_image else ()),
            status=status,
            page=section.page if file.format.has_pages and section.page else None,
            doubts=file_doubts(self._memory, file.path),
        )
        if self._display.full:
            hit = hit._replace(content=excerpter.lines.between(first, last).rstrip())
        return self._with_reasons(hit, file)

    def _with_reasons(self, hit: Hit, file: File) -> Hit:
        phrasings = self._ranking.phrasings
        if self._display.explain:
            hit = hit._replace(explain=[each.explanation(file.id) for each in phrasings])
        if file.path in self._cosines:
            hit = hit._replace(cosine=rounded_cosine(self._cosines[file.path]))
        if len(phrasings) > 1:
            count = max(1, sum(file.id in top for top in self._tops))
            return hit._replace(sources=f"{count}/{len(self._tops)}")
        found, keywords = phrasings[0].coverage(file.id)
        return hit._replace(partial=f"{found}/{keywords}") if found < keywords else hit

    @cached_property
    def _tops(self) -> list[list[int]]:
        return [self._ranking.corpus.best(part, RERANKED // 2) for part in self._ranking.parts]

    def hits(self, results: int, units: int) -> list[Hit]:
        """So many of the first results, and of the chosen units."""
        quoted, hits = excerpts_by_file(self.chosen[:units]), []
        for file in self.files[:results]:
            hit = self._hits[file]
            if file in quoted:
                hit = _with_excerpts(hit, self._gleaning.excerpters[file].document, quoted[file])
            hits.append(hit)
        return hits


def _with_excerpts(hit: Hit, document: Document, excerpts: Sequence[Excerpt]) -> Hit:
    section = document.sections[excerpts[0].section]
    return hit._replace(
        line=document.source_line(section.line),
        heading=section.heading,
        page=hit.page and section.page,
        matched=[excerpt.text for excerpt in excerpts],
        matched_lines=[excerpt.line for excerpt in excerpts],
        shown=Shown(excerpts[0], excerpts),
    )


def _asked(phrasing: Phrasing) -> Asked:
    terms = [
        KeywordCount(one_line(caseless(match.keyword.text)), match.df, match.repaired or None)
        for match in phrasing.matches
    ]
    return Asked(phrasing.query.text, phrasing.is_partial, phrasing.is_weak, terms)


def _without_results(ranking: Ranking, recalled: Recalled, marks: Marks, is_hybrid: bool) -> Found:
    asked = list(map(_asked, ranking.phrasings))
    found = Found(*asked[0], recalled, is_hybrid, [], marks)
    if len(asked) == 1:
        return found
    return found._replace(
        query=[each.query for each in asked],
        partial=all(each.partial for each in asked),
        weak=ranking.is_weak,
        fused=True,
        queries=asked,
    )


def _cut_content(hit: Hit, chars: int) -> Hit:
    if not hit.content or len(hit.content) <= chars:
        return hit
    return hit._replace(content=hit.content[:chars], omitted_chars=len(hit.content) - chars)


def _bare(hit: Hit) -> Hit:
    """Only where it is, with its heading as a pointer has it."""
    hit = _cut_content(hit, 0)._replace(shown=Shown(hit.shown.best, ()), doubts=None)
    return hit._replace(matched=[hit.heading], matched_lines=[hit.line])


def _with_units(found: Found, results: Results, count: int, budget: Budget) -> Found:
    """So many results, with as many of the chosen units as fit."""

    def reply(units: int) -> Found:
        omitted = len(results.files) - count
        return found._replace(results=results.hits(count, units), omitted=omitted or None)

    return budget.fullest(reply, 1, max(1, len(results.chosen)))


def _within(found: Found, results: Results, budget: Budget) -> Found:
    """The best result with its first unit, then the other results, then more of their text."""

    def reply(hits: list[Hit]) -> Found:
        return found._replace(results=hits, omitted=len(results.files) - len(hits) or None)

    def cut_to(chars: int, count: int) -> Found:
        return reply([_cut_content(hit, chars) for hit in results.hits(count, 1)])

    count = len(results.files)
    if budget.limit:
        count = len(budget.fullest(lambda count: cut_to(WHOLE_CHARS, count), 0, count).results)
    if not count:  # rather than nothing, say where the best one is
        bare = [_bare(hit) for hit in results.hits(1, 0)]
        return budget.fullest(lambda count: reply(bare[:count]), 0, 1)
    if results.chosen or not budget.limit:
        return _with_units(found, results, count, budget)
    return budget.fullest(lambda chars: cut_to(chars, count), WHOLE_CHARS, budget.limit)


def _leaving_room(found: Found, budget: Budget) -> Found:
    """Under a tight budget, related notes yield to the results, and then all notes but one."""
    if budget._replace(limit=math.ceil(budget.limit / 2)).fits(found):
        return found
    needed = found.details._replace(related_notes=[])
    return budget.fullest(lambda count: found._replace(details=needed.first(count)), 1, MAX_NOTES)


def search(
    memory: Memory,
    texts: Sequence[str],
    scope: Scope,
    vector: Sequence[float] | None,
    display: Display,
    budget: Budget,
) -> Found:
    cosines = cosines_with(memory, vector) if vector else {}
    ranking = with_pages_first(memory, rank(memory.index, texts, scope, cosines))
    results = Results(memory, ranking, display, cosines)
    recalled, is_answered = Recall(memory, ranking, results.likeliest).recalled()
    found = _without_results(ranking, recalled, marks_of(ranking, results.files), bool(cosines))
    if is_answered and display.limit is None and not display.is_even:
        count = FEWEST_RESULTS if display.results is None else len(results.files)
        return found._replace(results=results.hits(count, 0), weak=False, answered=True)
    if found.weak:
        shown = [f"{hit.path} {hit.shown.best.place}" for hit in results.hits(MOST_RESULTS, 0)]
        found = found._replace(nearby=nearby_names(ranking, shown) or None)
    if results.spending is DOUBTFUL and results.chosen:
        # What the log adds takes no room from the passages.
        limit = DOUBTFUL_CHARS + budget.size_of(found)
        limit -= budget.size_of(found._replace(details=Recalled([], [])))
        return _with_units(found, results, len(results.files), budget._replace(limit=limit))
    return _within(_leaving_room(found, budget), results, budget)


# ==================================================================================================
# Links
# ==================================================================================================

# ---- Links and paths -----------------------------------------------------------------------------


class Outlink(Record):
    target: str  # the file's path; as it is written, if it reaches none
    kind: str
    line: int
    resolved: bool


class Backlink(Record):
    source: str
    kind: str
    line: int
    text: str  # of that line, as a reader sees it


class Inferred(Record):
    other: str
    relation: str
    origin: str
    rationale: str


class Links(Record):
    target: str
    outlinks: list[Outlink]
    backlinks: list[Backlink]
    inferred: list[Inferred]
    omitted: int = 0


class Requirement(Record):
    target: str
    docs: list[str]  # that mention it
    kind: str = "req"
    omitted: int = 0


class Hop(Record):
    path: str
    via: str | None  # None for the first


class Route(Record):
    src: str
    dst: str
    found: bool
    hops: int | None
    chain: list[Hop]


BACKLINK_CHARS = 140


def _line_of(index: Index, link: Reference) -> str:
    """The line that a link stands in; of a long one, the part around the link."""
    file = index.file(link.source)
    document = index.document(file) if file else Document()
    number = document.text_line(link.line)
    line = "".join(document.text.split("\n", number)[number - 1 : number])
    column = max(0, line.find(posixpath.basename(link.target)))
    if file and file.format.is_typed:
        start = line.rfind("[", 0, column + 1)
        column, line = len(plain_prose(line[: max(0, start)])), plain_prose(line)
    shown = cut_around(line, column, BACKLINK_CHARS)
    return ("" if line.startswith(shown) else "…") + shown + ("" if line.endswith(shown) else "…")


def links_of(memory: Memory, file: File) -> Links:
    """Of the links of one kind between two files, the first. Those within a file are left out."""
    outlinks: dict[tuple[str, str], Outlink] = {}
    for link in memory.index.links_from(file):
        if link.target:
            outlink = Outlink(link.dest or link.target, link.kind, link.line, bool(link.dest))
            outlinks.setdefault((outlink.target, link.kind), outlink)
    backlinks: dict[tuple[str, str], Backlink] = {}
    for link in memory.index.links_to(file):
        if link.target and (link.source, link.kind) not in backlinks:
            text = _line_of(memory.index, link)
            backlinks[link.source, link.kind] = Backlink(link.source, link.kind, link.line, text)
    inferred = []
    for edge in memory.fresh_edges():
        if file.path in (edge.src, edge.dst):
            other = edge.dst if edge.src == file.path else edge.src
            inferred.append(Inferred(other, edge.relation, edge.origin, edge.rationale))
    return Links(file.path, list(outlinks.values()), list(backlinks.values()), inferred)


class LinkGraph:
    """The indexed files, joined by their links and by fresh edges."""

    def __init__(self, memory: Memory, images: bool = False) -> None:
        self.memory = memory
        files = [file for file in memory.index.files() if images or not file.format.is_image]
        self.files = {file.path: file for file in files}
        self.links = self._links()
        self.edges = {
            (edge.src, edge.dst): edge
            for edge in memory.fresh_edges()
            if edge.src in self.files and edge.dst in self.files
        }
        self.neighbours: dict[str, set[str]] = {path: set() for path in self.files}
        for first, second in chain(self.links, self.edges):
            self.neighbours[first].add(second)
            self.neighbours[second].add(first)

    def _links(self) -> set[tuple[str, str]]:
        paths = {file.id: path for path, file in self.files.items()}
        pairs = self.memory.index.link_pairs()
        return {(paths[a], paths[b]) for a, b in pairs if a in paths and b in paths}

    def degree(self, path: str) -> int:
        return len(self.neighbours[path])

    def reach(self, start: str, depth: float = math.inf) -> dict[str, str]:
        """Each file within some hops, nearest first, with the file that it was reached from."""
        previous, frontier = {start: ""}, [start]
        while frontier and depth > 0:
            reached = len(previous)
            for path in frontier:
                for other in sorted(self.neighbours[path]):
                    previous.setdefault(other, path)
            frontier, depth = list(previous)[reached:], depth - 1
        return previous

    def via(self, first: str, second: str) -> str:
        """How a step is taken, as 1.x writes it."""
        for source, dest, arrow in (first, second, "—[{}]→"), (second, first, "←[{}]—"):
            if (source, dest) in self.links:
                links = self.memory.index.links_from(self.files[source])
                return arrow.format(next(link.kind for link in links if link.dest == dest))
        edge = self.edges[min(first, second), max(first, second)]
        return f"↔[{edge.relation}|{edge.origin}]"


def shortest_path(memory: Memory, start: File, end: File) -> Route:
    graph = LinkGraph(memory, images=True)
    previous = graph.reach(start.path)
    if end.path not in previous:
        return Route(start.path, end.path, found=False, hops=None, chain=[])
    hops, path = [], end.path
    while previous[path]:
        hops.append(Hop(path, graph.via(previous[path], path)))
        path = previous[path]
    return Route(start.path, end.path, True, len(hops), [Hop(start.path, None), *reversed(hops)])


# ---- Broken links --------------------------------------------------------------------------------

LIKELY_REPAIR = 0.74  # how alike a name must be to a broken link's to be offered
CONTAINED_LIKENESS = 0.82  # what it counts that one name holds the other
MAX_REPAIRS = 3
IGNORED_FOLDERS_SEEN = 500  # under each ignored path; it may be a whole dependency tree


class Unresolved(Record):
    link: Reference  # the first of those in one file that name the same target
    lines: list[int]


class LinkFault(Record):
    link: str
    in_: str
    line: int
    lines: list[int]
    candidates: list[str] | None = None


class LinkFaults(Record):
    broken: list[LinkFault]
    unindexed: list[LinkFault]
    omitted: int = 0


def written(link: Reference) -> str:
    return f"[[{link.target}]]" if link.syntax == "wiki" else link.target


def names_a_path(link: Link | Reference) -> bool:
    """Whether a link says where its target is. A bare wikilink may mean any folder."""
    return link.syntax != "wiki" or "/" in link.target


def place_on_disk(vault: Vault, source: str, target: str) -> str:
    """The path that a link names, if something that the index does not hold is there."""
    relative = posixpath.join(posixpath.dirname(source), target)
    for path in unique((relative.lstrip("/"), target.lstrip("/"))):
        for ending in "", ".md":
            if vault.exists(posixpath.normpath(path) + ending):
                return posixpath.normpath(path) + ending
    return ""


def files_under(vault: Vault, paths: Iterable[str]) -> Iterator[str]:
    """The regular files that some paths are or hold, within reason."""
    for path in paths:
        if vault.may_read(path) and os.path.isfile(vault.on_disk(path)):
            yield path
        elif vault.may_read(path):
            for folder, folders, names in islice(
                os.walk(vault.on_disk(path)), IGNORED_FOLDERS_SEEN
            ):
                folders[:] = sorted(set(folders) - ALWAYS_IGNORED)
                way = path + folder[len(vault.on_disk(path)) :].replace(os.sep, "/")
                files = (name for name in names if os.path.isfile(os.path.join(folder, name)))
                yield from (f"{way}/{well_formed(name)}" for name in sorted(files))


def _ignored_names(index: Index) -> set[str]:
    """The caseless names of the files that the user's rules ignore."""
    paths = [index.vault.settings.map_path, *index.ignored_paths()]
    paths += files_under(index.vault, index.ignored_paths())
    return {caseless(posixpath.basename(path)) for path in paths}


def unresolved_links(index: Index) -> tuple[list[Unresolved], list[Unresolved]]:
    """The broken links, and those to something that is on disk but is not indexed."""
    dangling = [link for link in index.dangling_links() if not link.is_commented]
    ignored = _ignored_names(index) if dangling else set()

    @lru_cache(maxsize=None)
    def is_on_disk(folder: str, target: str, is_path: bool) -> bool:
        if caseless(target) in ignored or caseless(target) + ".md" in ignored:
            return True
        return is_path and bool(place_on_disk(index.vault, folder + "/", target))

    broken, unindexed = [], index.links_to_unindexed()
    for link in dangling:
        if is_on_disk(link.source.rpartition("/")[0], link.target, names_a_path(link)):
            unindexed.append(link)
        else:
            broken.append(link)
    return _once_each(broken), _once_each(unindexed)


def _once_each(links: Iterable[Reference]) -> list[Unresolved]:
    found: dict[tuple[str, str], Unresolved] = {}
    for link in sorted(links, key=lambda link: (link.source, link.line)):
        found.setdefault((link.source, written(link)), Unresolved(link, [])).lines.append(link.line)
    return list(found.values())


class AlikeNames:
    """Finds the files whose names are like one, by their letter triples."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths: dict[str, list[str]] = defaultdict(list)
        self._names: dict[str, list[str]] = defaultdict(list)
        self._known: dict[str, list[str]] = {}
        for path in paths:
            self._paths[fold(stem_of(path))].append(path)
        for name in self._paths:
            for triple in self._triples(name):
                self._names[triple].append(name)

    @staticmethod
    def _triples(name: str) -> list[str]:
        return unique(f" {name} "[at : at + 3] for at in range(len(name)))

    def _alike(self, name: str) -> list[str]:
        from difflib import SequenceMatcher

        # Comparing is slow, so only the few names that share most of its rarest triples are.
        rarest = sorted((self._names.get(triple, []) for triple in self._triples(name)), key=len)
        shared = Counter(chain.from_iterable(names[:200] for names in rarest[:24]))
        others = {other for other, _ in shared.most_common(8)} | (self._paths.keys() & {name})
        likeness = {}
        for other in others:
            likeness[other] = SequenceMatcher(None, name, other).ratio()
            short, long = sorted((name, other), key=len)
            if len(short) >= max(4, len(long) / 3) and re.search(rf"\b{re.escape(short)}", long):
                likeness[other] = max(likeness[other], CONTAINED_LIKENESS)
        likely = [other for other in sorted(others) if likeness[other] >= LIKELY_REPAIR]
        return sorted(likely, key=lambda other: -likeness[other])

    def paths(self, name: str, source: str) -> list[str]:
        if name not in self._known:
            self._known[name] = self._alike(name)
        found: list[str] = []
        for other in self._known[name]:
            at = bisect_left(self._paths[other], source)  # the nearest are beside it in order
            paths = self._paths[other][max(0, at - MAX_REPAIRS) : at + MAX_REPAIRS + 1]
            paths = [path for path in paths if path != source]
            found += sorted(paths, key=lambda path: -shared_prefix(path, source))
        return found


def _sort_of(path: str) -> str:
    """What can stand in for a file: any page for a page, any image for an image, else its like."""
    entry = format_of(path)
    if entry.is_image:
        return "image"
    return "page" if entry.from_text else extension_of(path)


class RepairHints:
    """Finds the files that a broken link may have meant."""

    def __init__(self, files: Iterable[File]) -> None:
        self._files: dict[str, list[str]] = defaultdict(list)
        self._sorts: dict[str, AlikeNames] = {}
        for file in files:
            self._files[_sort_of(file.path)].append(file.path)

    def _names_of(self, link: Reference) -> Iterator[tuple[str, str]]:
        """What a link's last part may be: a file's stem and extension, or a page's whole name."""
        last = fold(link.target.rstrip("/").rpartition("/")[2])
        extension = extension_of(last) if extension_of(last)[1:].isalnum() else ""
        yield stem_of(last) if extension else last, extension
        if extension and extension not in FORMATS and link.syntax == "wiki":
            yield last, ""

    def candidates(self, link: Reference) -> list[str]:
        """The likeliest names first; of the files with one name, the nearest to the link."""
        found: list[str] = []
        for name, extension in self._names_of(link):
            sort = (
                _sort_of("a" + extension)
                if extension
                else "image"
                if link.kind == "img"
                else "page"
            )
            if sort not in self._sorts:
                self._sorts[sort] = AlikeNames(self._files[sort])
            found += self._sorts[sort].paths(name, link.source)
        return found[:MAX_REPAIRS]


def link_faults(index: Index) -> LinkFaults:
    def fault(each: Unresolved, candidates: list[str] | None) -> LinkFault:
        link = each.link
        return LinkFault(written(link), link.source, link.line, unique(each.lines), candidates)

    broken, unindexed = unresolved_links(index)
    hints = RepairHints(index.files(unindexed=True) if broken else ())
    for links in broken, unindexed:
        counts = Counter(caseless(written(each.link)) for each in links)
        links.sort(key=lambda x: (-counts[caseless(written(x.link))], caseless(written(x.link))))
    return LinkFaults(
        broken=[fault(each, hints.candidates(each.link)) for each in broken],
        unindexed=[fault(each, None) for each in unindexed],
    )


# ---- Health --------------------------------------------------------------------------------------


class IndexHealth(Record):
    files: int
    pending: int  # changed since they were indexed
    deleted: int


class LogHealth(Record):
    lines: int
    malformed: int
    by_type: dict[str, int]
    unknown_types: int


class LinkHealth(Record):
    broken: int
    unindexed: int
    orphans: int


class Staleness(Record):
    notes: int
    edges: int
    embeds: int


class Ailment(Record):
    problem: str
    next: str  # what to do about it


class Checkup(Record):
    index_: IndexHealth
    semantics: LogHealth
    links: LinkHealth
    stale: Staleness
    healthy: bool
    problems: list[Ailment]


def unlinked_pages(memory: Memory, inbound: bool = True, outbound: bool = True) -> list[str]:
    """The pages with no link in, none out, or, as 1.x means by orphans, neither."""
    joined = {path for edge in memory.fresh_edges() for path in (edge.src, edge.dst)}
    pages = memory.index.pages_without_links(inbound, outbound)
    return [path for path in pages if path not in joined]


def _log_health(index: Index) -> LogHealth:
    by_type = index.line_counts()
    lines, malformed = sum(by_type.values()), by_type.pop("", 0)
    unknown = sum(count for kind, count in by_type.items() if kind not in RECORD_TYPES)
    return LogHealth(lines, malformed, by_type, unknown)


def checkup(memory: Memory, index: IndexHealth, known: Sequence[Ailment]) -> Checkup:
    """All that `doctor` reports. `known` are the problems that the caller has found."""
    log, (broken, unindexed) = _log_health(memory.index), unresolved_links(memory.index)
    links = LinkHealth(len(broken), len(unindexed), len(unlinked_pages(memory)))
    notes = memory.current_notes()
    stale = Staleness(
        notes=sum(not note.fresh for note in notes),
        edges=memory.edge_freshness().stale,
        embeds=sum(bool(memory.index.file(path)) for path in memory.vectors().stale),
    )
    problems = list(known)
    rules = [rule for rule, check in CHECKS.items() if check.severity == "warning"]
    warnings = Counter(finding.rule for finding in lint(memory, rules))
    for count, noun, step in (
        (log.malformed, "unreadable log line", f"mend {LOG_FILE}"),
        (warnings.pop("broken-link", 0), "broken link", "wikimap fix-links"),
        *((n, f"{rule} warning", f"wikimap lint --rule {rule}") for rule, n in warnings.items()),
        (stale.notes, "stale note", "wikimap notes --all; note repin or note rm"),
        (stale.edges, "stale edge", "wikimap edges --all; edge repin, or --prune"),
        (stale.embeds, "stale vector", "wikimap embed status; embed set"),
    ):
        if count:
            problems.append(Ailment(plural(count, noun), step))
    rivals = [" and ".join(note.key for note in group[:3]) for group in rival_answers(notes)]
    if rivals:
        problem = f"{plural(len(rivals), 'question')} with different answers"
        problems.append(Ailment(f"{problem} ({one_line('; '.join(rivals))})", "note show; note rm"))
    return Checkup(index, log, links, stale, not problems, problems)


# ---- Near duplicates -----------------------------------------------------------------------------

ALIKE_SHARE = 0.8  # of their three-word phrases, for two texts to be near duplicates
SKETCH_SIZE = 48  # phrases by which a text is compared
SKETCH_KEYS = 4  # of those, by which its likely twins are found; and how many twins each key keeps
MIN_DUPLICATE_WORDS = 30  # shorter texts are alike by chance
TEMPLATE_PAGES, TEMPLATE_SHARE = 12, 1 / 200  # a line on more pages than both is a template's
SIGNPOST_PAGES = ("index", "log", "overview")  # they list other pages; their links say little
WIKI_FOLDER, WIKI_INDEX, WIKI_LOG = "wiki", "wiki/index.md", "wiki/log.md"


def is_content_page(path: str) -> bool:
    return stem_of(path).lower() not in SIGNPOST_PAGES and not is_raw(path)


def without_urls(text: str) -> str:
    return pattern(r"https?://\S+").sub("", text) if "://" in text else text


def _sketch(text: str) -> list[int]:
    """The smallest hashes of a text's three-word phrases: a fair sample of them all."""
    words = list(map(zlib.crc32, spaced_words(text).encode().split()))
    if len(words) < MIN_DUPLICATE_WORDS:
        return []
    triples = zip(words, words[1:], words[2:])
    phrases = {(a * 0x9E3779B1 + b * 0x85EBCA77 + c) & 0xFFFFFFFF for a, b, c in triples}
    return sorted(phrases)[:SKETCH_SIZE]


def _is_alike(sketch: list[int], other: list[int]) -> bool:
    shared = set(sketch).intersection(other)
    if len(shared) < ALIKE_SHARE * max(len(sketch), len(other)):
        return False
    sample = sorted({*sketch, *other})[:SKETCH_SIZE]
    return len(shared.intersection(sample)) >= ALIKE_SHARE * len(sample)


def _alike_groups(texts: Iterable[tuple[T, str]]) -> list[list[T]]:
    """Groups of near duplicates. Each text is compared with a few that share a smallest hash."""
    buckets: dict[int, list[tuple[list[int], list[T]]]] = defaultdict(list)
    groups: list[list[T]] = []
    for place, text in texts:
        sketch = _sketch(text)
        keys = sketch[:SKETCH_KEYS]
        for other, group in chain.from_iterable(buckets[key] for key in keys):
            if _is_alike(sketch, other):
                group.append(place)
                break
        else:
            groups.append([place])
            for key in keys:
                buckets[key] = [*buckets[key], (sketch, groups[-1])][-SKETCH_KEYS:]
    return [group for group in groups if len(group) > 1]


class Duplicates:
    """The pages and paragraphs that are nearly the same, apart from what templates put there."""

    def __init__(self, index: Index) -> None:
        files = [file for file in index.files() if file.format.is_typed]
        texts = {file.path: index.document(file).text for file in files if not is_raw(file.path)}
        lines = (set(text.split("\n")) for text in texts.values())
        counts = Counter(map(hash, chain.from_iterable(lines)))
        most = max(TEMPLATE_PAGES, TEMPLATE_SHARE * len(files))
        self._template = {line for line, count in counts.items() if count > most} - {hash("")}
        self._texts = {path: self._own_text(text) for path, text in texts.items()}
        self.pages = _alike_groups(self._texts.items())

    def _own_text(self, text: str) -> str:
        """A page's text, with its frontmatter and its template's lines left blank."""
        body = frontmatter_end(text)
        lines = ["" if hash(line) in self._template else line for line in text[body:].split("\n")]
        return "\n" * text.count("\n", 0, body) + without_urls("\n".join(lines))

    def paragraphs(self) -> Iterator[tuple[tuple[str, int], str]]:
        """Each long one with its path and line, but for code, and for pages that are copies."""
        copies = {path for group in self.pages for path in group[1:]}
        for path, text in self._texts.items():
            if path in copies:
                continue
            lines = LineFinder(text)
            for paragraph in pattern(r"[^\n]+(?:\n[^\n]+)*").finditer(text):
                is_long = len(paragraph[0].encode()) > 4 * MIN_DUPLICATE_WORDS
                if is_long and "```" not in paragraph[0]:
                    yield (path, lines.line(paragraph.start())), paragraph[0]


# ---- Lint ----------------------------------------------------------------------------------------


class Finding(Record):
    path: str
    line: int
    message: str
    target: str = ""  # what it is about, besides its own file
    rule: str = ""
    severity: str = ""


class LintReport(Record):
    findings: list[Finding]
    counts: dict[str, int]  # by rule
    warnings: int
    known: int | None = None  # from a baseline, and so left out
    omitted: int = 0


class Inspection:
    """What the checks of one run share."""

    def __init__(self, memory: Memory) -> None:
        self.memory, self.index, self._sites = memory, memory.index, memory.index.sites()

    @cached_property
    def doubtful_links(self) -> list[Reference]:
        return self.index.doubtful_links()

    @cached_property
    def duplicates(self) -> Duplicates:
        return Duplicates(self.index)

    @cached_property
    def broken(self) -> list[LinkFault]:
        return link_faults(self.index).broken

    def is_unwritten_page(self, fault: LinkFault) -> bool:
        """To Logseq, a page is there as soon as a link names it."""
        return fault.link.startswith("[[") and site_of(self._sites, fault.in_).name == "logseq"


def other_lines(lines: Sequence[int]) -> str:
    return f" (also at {one_line(', '.join(map(str, lines[1:])), 40)})" if len(lines) > 1 else ""


def _broken_links(vault: Inspection) -> Iterator[Finding]:
    for fault in vault.broken:
        message = f"{fault.link} leads nowhere{other_lines(fault.lines)}"
        if fault.candidates:
            message += f"; did you mean {fault.candidates[0]}?"
        if not vault.is_unwritten_page(fault):
            yield Finding(fault.in_, fault.line, message, fault.link)


def _unwritten_pages(vault: Inspection) -> Iterator[Finding]:
    for fault in filter(vault.is_unwritten_page, vault.broken):
        yield Finding(fault.in_, fault.line, f"{fault.link} has no file", fault.link)


def _anchor_fault(file: File, anchors: Anchors, anchor: str) -> str:
    if anchor.startswith("^"):
        return "" if anchor[1:].lower() in anchors.blocks else f"{file.path} has no block #{anchor}"
    # Browsers know #top, sites name their footnotes, and a PDF has places that we do not read.
    if pattern(r"top\Z|fn(?:ref)?[:-]").match(anchor):
        return ""
    if file.format.has_pages and "page=" not in anchor:
        return ""
    is_live = anchors.heading(anchor) is not None or anchors.has_generated_headings
    return "" if is_live else f"{file.path} has no heading #{anchor}"


def _dead_anchors(vault: Inspection) -> Iterator[Finding]:
    anchored = [link for link in vault.doubtful_links if link.anchor]
    anchored.sort(key=attrgetter("dest", "anchor"))  # so that each is looked up once
    for dest, links in groupby(anchored, attrgetter("dest")):
        file = vault.index.file(dest)
        if not (file and file.format.has_anchors and file.words):
            continue
        anchors = Anchors(vault.index.document(file))
        for anchor, same in groupby(links, attrgetter("anchor")):
            fault = _anchor_fault(file, anchors, anchor)
            if fault:
                yield from (Finding(x.source, x.line, fault, f"{dest}#{anchor}") for x in same)


def _ambiguous_names(vault: Inspection) -> Iterator[Finding]:
    rivals = lru_cache(maxsize=None)(vault.index.resolver().candidates)
    for link in vault.doubtful_links:
        if link.how == "ambiguous":
            others = [path for path in rivals(link.target)[:3] if path != link.dest][:2]
            message = f"{written(link)} reaches {link.dest}, but could mean {', '.join(others)}"
            if len(rivals(link.target)) > 3:
                message += f" and {len(rivals(link.target)) - 3} more"
            yield Finding(link.source, link.line, message, written(link))


def _alias_links(vault: Inspection) -> Iterator[Finding]:
    for link in vault.doubtful_links:
        if link.how == "alias":
            better = f"[[{stem_of(link.dest)}|{link.target}]]"
            message = f"Obsidian does not follow the alias {written(link)}; write {better}"
            yield Finding(link.source, link.line, message, written(link))


def _contradictions(vault: Inspection) -> Iterator[Finding]:
    for edge in vault.memory.contradictions:
        if edge.fresh:
            yield Finding(
                edge.src,
                1,
                f"contradicts {edge.dst}: {one_line(edge.rationale)}",
                f"{edge.src} {edge.dst}",
            )


def _stale_contradictions(vault: Inspection) -> Iterator[Finding]:
    for edge in vault.memory.contradictions:
        if not edge.fresh:
            message = (
                f"contradicted {edge.dst} until one of them changed: {one_line(edge.rationale)}"
            )
            yield Finding(
                edge.src,
                1,
                f"{message}; review, then `edge repin` or `edge rm`",
                f"{edge.src} {edge.dst}",
            )


def _duplicate_pages(vault: Inspection) -> Iterator[Finding]:
    for first, *copies in vault.duplicates.pages:
        yield from (Finding(path, 1, f"nearly the same as {first}", first) for path in copies)


def _duplicate_paragraphs(vault: Inspection) -> Iterator[Finding]:
    for (first, first_line), *copies in _alike_groups(vault.duplicates.paragraphs()):
        message = f"nearly the same as {first}:{first_line}"
        yield from (Finding(path, line, message, first) for path, line in copies if path != first)


def _unlinked(vault: Inspection, inbound: bool) -> Iterator[Finding]:
    for path in unlinked_pages(vault.memory, inbound, outbound=not inbound):
        if format_of(path).kind == "md" and is_content_page(path):
            yield Finding(path, 1, "no page links here" if inbound else "links to no other page")


MOST_NAMESAKES = 3  # more pages of one name follow a pattern, as translations do


def _thing_named(name: str) -> str:
    """What `The Slack-Waters` has in common with `slack water`."""
    words = pattern(r"\A(?:the|an?) ").sub("", " ".join(map(str.lower, runs_of(name))))
    return pattern(r"(?<=\w{3})(?:ies|y|(?<=[sxh])es|(?<!s)s)\b| ").sub("", words)


def _duplicate_names(vault: Inspection) -> Iterator[Finding]:
    """A page about a source may be called as its subject is, so those are compared apart."""
    aliases, types = vault.index.aliases(), vault.index.properties("type")
    owners: dict[tuple[str, bool], dict[str, str]] = defaultdict(dict)
    for file in vault.index.files():
        is_source = "source" in types.get(file.id, {}).get("type", ())
        if file.kind == "md" and is_content_page(file.path) and file.words:
            for name in [file.title, *aliases.get(file.id, ())]:
                owners[_thing_named(name), is_source].setdefault(file.path, name)
    pairs = {}
    for (thing, _), named in owners.items():
        first, *others = named
        if thing and not thing.isdigit() and len(named) <= MOST_NAMESAKES:
            pairs.update({(path, first): named[path] for path in others})
    for (path, first), name in pairs.items():
        yield Finding(path, 1, f"“{name}” names {first} too; if they are one, `merge`", first)


def is_wiki_page(path: str) -> bool:
    is_book = caseless(path) in (WIKI_INDEX, WIKI_LOG)
    return is_under(path, WIKI_FOLDER) and format_of(path).kind == "md" and not is_book


def _unlisted_pages(vault: Inspection) -> Iterator[Finding]:
    listing = vault.index.file(vault.index.vault.spelling(WIKI_INDEX))
    if listing:
        listed = {link.dest for link in vault.index.links_from(listing)}
        for page in vault.index.files():
            if is_wiki_page(page.path) and page.path not in listed:
                message = f"missing from {listing.path}; the next `write` adds it"
                yield Finding(page.path, 1, message, listing.path)


class Check(Record):
    severity: str  # a warning fails `lint`; info does not
    find: Callable[[Inspection], Iterable[Finding]]
    is_listed: bool = True  # else text only counts its findings, unless asked


CHECKS = {
    "broken-link": Check("warning", _broken_links),
    "dead-anchor": Check("warning", _dead_anchors),
    "ambiguous-name": Check("warning", _ambiguous_names),
    "alias-only": Check("warning", _alias_links),
    "contradiction": Check("warning", _contradictions),
    "stale-contradiction": Check("info", _stale_contradictions),
    "not-in-index": Check("info", _unlisted_pages),
    "duplicate-name": Check("info", _duplicate_names),
    "duplicate-page": Check("info", _duplicate_pages),
    "duplicate-paragraph": Check("info", _duplicate_paragraphs),
    "unwritten-page": Check("info", _unwritten_pages, is_listed=False),
    "orphan": Check("info", lambda vault: _unlinked(vault, inbound=True), is_listed=False),
    "no-outlinks": Check("info", lambda vault: _unlinked(vault, inbound=False), is_listed=False),
}
FINDING_IDENTITY = ("path", "rule", "target")


def chosen_rules(chosen: Sequence[str], skipped: Sequence[str]) -> list[str]:
    for rule in (*chosen, *skipped):
        if rule not in CHECKS:
            raise WikimapError(f"no rule {rule}; the rules are {', '.join(CHECKS)}", USAGE)
    return [rule for rule in CHECKS if rule in (chosen or CHECKS) and rule not in skipped]


def lint(memory: Memory, rules: Iterable[str]) -> list[Finding]:
    inspection, findings = Inspection(memory), []
    for rule in rules:
        found = sorted(CHECKS[rule].find(inspection))
        findings += [each._replace(rule=rule, severity=CHECKS[rule].severity) for each in found]
    return findings


def findings_in(
    finder: Finder, findings: list[Finding], names: Sequence[str], where: Sequence[str]
) -> list[Finding]:
    """Those in some files or folders, if any are named, that pass a filter."""
    places = []
    for name in names:
        place = finder.folder(name)
        if not finder.vault.exists(place):
            place = finder.from_here(name) or place
        places.append(place if finder.vault.exists(place) else finder.file(name).path)
    if places:
        findings = [x for x in findings if any(is_under(x.path, place) for place in places)]
    allowed = files_where(finder.index, where)
    if allowed is None:
        return findings
    paths = set(finder.index.paths(allowed).values())
    return [finding for finding in findings if finding.path in paths]


def identity_of(finding: Finding) -> tuple[str, ...]:
    return tuple(getattr(finding, name) for name in FINDING_IDENTITY)


def known_findings(location: str) -> Counter[tuple[str, ...]]:
    try:
        rows = json.loads(_text_of_file(location))["findings"]
        return Counter(tuple(text_of(row, name) for name in FINDING_IDENTITY) for row in rows)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise WikimapError(f"{location} is no baseline; delete it, and one is made") from None


def lint_report(
    findings: Sequence[Finding], known: Counter[tuple[str, ...]] | None = None
) -> LintReport:
    new, spare = [], Counter(known)
    for finding in findings:
        spare[identity_of(finding)] -= 1
        if spare[identity_of(finding)] < 0:
            new.append(finding)
    counts, warnings = Counter(x.rule for x in new), sum(x.severity == "warning" for x in new)
    return LintReport(new, counts, warnings, None if known is None else len(findings) - len(new))


# ==================================================================================================
# Topics
# ==================================================================================================


# ---- Suggested links -----------------------------------------------------------------------------

# Two documents score the cosine of their most telling words, plus something for each that names
# the other, for requirement IDs that they share, and for being near in the folders.

PROFILE_WORDS = 40  # a document is compared by this many of its most telling words
PROFILE_PADDING = (
    2.8  # rarest words' worth of added length: two stubs that share a word are no twins
)
SHARED_WORD_SHARE = 0.25  # of the documents: a word in more is no reason to link two
WORD_FAN_OUT = 16  # a word brings together at most this many documents, so the cost is linear
KEPT_CANDIDATES = 30  # for each document
MENTION_WEIGHT = 0.45  # for a sure mention, against a cosine of 0 to 1; half again if it is mutual
SINGLE_MENTION_DOUBT = 0.3  # what a name that is used once loses; used twice, half of that
NAME_SURENESS = 1.5  # a name two thirds as rare as the rarest word is sure to mean its file
MAX_NAMESAKES = 3  # a name that more files share is a mention of none
REQUIREMENT_WEIGHT = 0.3  # for each shared ID, up to two
FOLDER_WEIGHT = {"same": 0.04, "sibling": 0.01, "far": 0.0}  # only enough to break ties

NOT_PROSE = (
    # `[[a]]`, `[a]`, `[a](b)`, `[a]: b`, an address, `%% a comment %%`
    r"\[\[[^\[\]\n]*\]\]|\[[^\[\]\n]*\](?:\([^()\n]*\)|:[^\n]*)?|https?://\S+|%%[^%]*%%"
    # `<a href=b>a</a>`, any other HTML tag, `#tag`
    r"|<a [^<>]*>[^<>]*</a>|</?[A-Za-z][^<>\n]*>|#[^\s#]+"
)


class Mention(Record):
    line: int
    start: int
    end: int


class Naming(Record):
    strength: float  # how sure it is that the name means the file, from 0 to 1
    name: str


class Profile(Record):
    weights: dict[str, float]  # a unit vector of tf-idf, cut to its largest parts
    mentions: dict[str, Naming]  # by the path mentioned
    requirements: set[str]


class MentionPlace(Record):
    in_: str
    line: int
    text: str
    target: str


class Suggestion(Record):
    a: str
    b: str
    score: float
    dir: str
    signals: list[str]
    mentions: list[MentionPlace]
    wikilinks: list[str] | None = None  # to `a` from `b`, and the other way


class Suggestions(Record):
    doc: str | None
    candidates: list[Suggestion]
    omitted: int


def linkable_text(text: str) -> str:
    """The text with all hidden but the prose in which a mention could become a link."""
    scan = MarkdownScan(text)
    prose = HIDDEN * scan.body + scan.prose[scan.body :]
    return hidden_matches(
        NOT_PROSE, _hidden(prose, merged(scan.asides())) if "{" in text else prose
    )


def name_pattern(name: str) -> str:
    words = "[ _-]".join(map(re.escape, pattern(r"[^\s_-]+").findall(composed(name))))
    if not words:
        return ""
    # After `!` a link would be an embed. Elsewhere the name must not be part of a word or path.
    if is_unspaced(name[-1:]):
        return f"(?<!!)(?i:{words})"
    return rf"(?<![\w/.!@\\-])(?i:{words}s?)(?![\w/-]|\.\w|::)"


def find_mention(text: str, names: Iterable[str], rivals: Iterable[str] = ()) -> Mention | None:
    """The first place, outside headings, code and links, where a text uses one of some names.

    `rivals` are longer names of other things, within which it does not count.
    """
    prose, headings = linkable_text(text), {s.line for s in MarkdownScan(text).headings()}
    for rival in filter(None, map(name_pattern, rivals)):
        prose = hidden_matches(rival, prose)
    sources = filter(None, map(name_pattern, sorted(names, key=len, reverse=True)))
    lines = LineFinder(text)
    for match in re.finditer("|".join(sources) or "(?!)", prose):
        if lines.line(match.start()) not in headings:
            return Mention(lines.line(match.start()), *match.span())
    return None


def mention_names(file: File, aliases: Iterable[str]) -> list[str]:
    return unique([stem_of(file.path), file.title, *aliases])


def folder_relation(first: str, second: str) -> str:
    one, other = first.rpartition("/")[0], second.rpartition("/")[0]
    if one == other:
        return "same"
    above_one, above_other = one.rpartition("/")[0], other.rpartition("/")[0]
    return "sibling" if above_one in (other, above_other) or above_other == one else "far"


def name_words(spaced: str) -> list[str]:
    """The words by which a name is found in a text, where a particle may follow it."""
    words = spaced.split()
    return words[:-1] if len(words) > 1 and is_unspaced(words[-1]) else words


class KnownName(Record):
    words: list[str]
    name: str
    path: str
    strength: float  # how sure a use of it is to mean this file, from 0 to 1


class Profiler:
    """Works out what each document is about, and which others it mentions by name."""

    def __init__(self, index: Index, files: dict[str, File], max_df: int | None) -> None:
        self.index, self.files, self.aliases = index, files, index.aliases()
        self.top_idf = math.log(len(files) + 2)
        self.frequencies = index.words_starting("")
        limit = max_df or max(4, int(SHARED_WORD_SHARE * len(files)))
        self.idfs = {  # of the words that can count as shared
            word: max(0.1, self.top_idf - math.log(count))
            for word, count in self.frequencies.items()
            if 1 < count <= limit and is_telling(word)
        }
        self.names = self._names_by_rarest_word()
        self.profile = lru_cache(maxsize=None)(self._profile)

    def names_of(self, file: File) -> list[str]:
        return mention_names(file, self.aliases.get(file.id, ()))

    def _owners(self) -> dict[str, dict[str, str]]:
        """For the words of each name, the files that have it, and how each writes it."""
        named = [(path, name) for path, file in self.files.items() for name in self.names_of(file)]
        spaced = spaced_words("\n".join(name.replace("\n", " ") for _, name in named)).split("\n")
        owners: dict[str, dict[str, str]] = defaultdict(dict)
        for (path, name), phrase in zip(named, spaced):
            shortest = 3 if name.isascii() else 2
            if phrase and len(name) >= shortest and any(map(str.isalpha, name)):
                owners[phrase].setdefault(path, name)
        return owners

    def _names_by_rarest_word(self) -> dict[str, list[KnownName]]:
        names: dict[str, list[KnownName]] = defaultdict(list)
        for phrase, owned in self._owners().items():
            if len(owned) > MAX_NAMESAKES:
                continue
            words = name_words(phrase)
            counts = [self.frequencies.get(word, 1) for word in words]
            # Further words make a name rarer than its rarest word, if less than chance would.
            idfs = [max(0.0, self.top_idf - math.log(count)) for count in counts]
            rarity = max(idfs) / 2 + sum(idfs) / 2 + (len(words) - 1) / 4
            strength = min(1.0, NAME_SURENESS * rarity / self.top_idf) / len(owned)
            rarest = words[counts.index(min(counts))]
            names[rarest] += [
                KnownName(words, name, path, strength) for path, name in owned.items()
            ]
        return names

    def _mentions(self, path: str, prose: str, used: Counter[str]) -> dict[str, Naming]:
        found: dict[str, Naming] = {}
        for rarest in used.keys() & self.names.keys():
            for words, name, other, strength in self.names[rarest]:
                if other == path or not all(map(used.__contains__, words)):
                    continue
                repeats = prose.count(f" {' '.join(words)} ") if len(words) > 1 else used[rarest]
                if repeats:
                    naming = Naming(strength * (1 - SINGLE_MENTION_DOUBT / repeats), name)
                    found[other] = max(found.get(other, naming), naming)
        strongest = sorted(found, key=lambda other: (-found[other].strength, other))
        return {other: found[other] for other in strongest[:KEPT_CANDIDATES]}

    def _profile(self, path: str) -> Profile:
        file, idfs = self.files[path], self.idfs
        document = self.index.document(file)
        prose = " " + spaced_words(linkable_text(document.text).replace("\n", " "))
        used = Counter(prose.split())
        mentions = self._mentions(path, prose, used)
        used.update(words_of(f"{stem_of(path)} {file.title}"))
        shared = [word for word in used if word in idfs]
        ranked = sorted([(-(1 + math.log(used[word])) * idfs[word], word) for word in shared])
        length = math.hypot(*map(itemgetter(0), ranked), PROFILE_PADDING * self.top_idf)
        weights = {word: -weight / length for weight, word in ranked[:PROFILE_WORDS]}
        requirements = {link.target for link in document.links if link.kind == "req"}
        return Profile(weights, mentions, requirements)


class Suggester:
    """Ranks the pairs of documents that no link joins."""

    def __init__(self, memory: Memory, max_df: int | None) -> None:
        self.index, self.graph = memory.index, LinkGraph(memory)
        self.rejected = memory.rejected_pairs()
        self.profiler = Profiler(self.index, self.graph.files, max_df)
        self.profile = self.profiler.profile

    def _open_partners(self, path: str, shares: dict[str, float], count: int) -> list[str]:
        """The files that share most with one or that it mentions, unless linked or turned down."""
        closed = {path, *self.graph.neighbours[path]}
        nearest = sorted(shares, key=shares.__getitem__, reverse=True)
        best = [other for other in nearest[: count + len(closed)] if other not in closed][:count]
        others = best + [other for other in self.profile(path).mentions if other not in closed]
        if not self.rejected:
            return others
        return [other for other in others if tuple(sorted((path, other))) not in self.rejected]

    def score(self, first: str, second: str) -> float:
        words, mentions, requirements = self.profile(first)
        other_words, other_mentions, other_requirements = self.profile(second)
        shared = words.keys() & other_words.keys()
        evidence = math.fsum([words[word] * other_words[word] for word in shared])
        if second in mentions or first in other_mentions:
            unnamed = Naming(0.0, "")
            weaker, stronger = sorted(
                (mentions.get(second, unnamed), other_mentions.get(first, unnamed))
            )
            evidence += MENTION_WEIGHT * (stronger.strength + weaker.strength / 2)
        if requirements:
            evidence += REQUIREMENT_WEIGHT * min(2, len(requirements & other_requirements))
        return evidence + FOLDER_WEIGHT[folder_relation(first, second)] if evidence else 0.0

    def _clues(self, path: str) -> list[tuple[str, float]]:
        profile = self.profile(path)
        return [*profile.weights.items(), *((id_, 1.0) for id_ in sorted(profile.requirements))]

    def all_pairs(self) -> set[tuple[str, str]]:
        holders = defaultdict(list)
        for path in self.graph.files:
            for clue, weight in self._clues(path):
                holders[clue].append((weight, path))
        for entries in holders.values():
            entries[:] = sorted(entries, reverse=True)[:WORD_FAN_OUT]
        pairs: set[tuple[str, str]] = set()
        for path in self.graph.files:
            shares: dict[str, float] = defaultdict(float)
            for clue, weight in self._clues(path):
                for other_weight, other in holders[clue]:
                    shares[other] += weight * other_weight
            others = self._open_partners(path, shares, KEPT_CANDIDATES)
            pairs.update([(path, other) if path < other else (other, path) for other in others])
        return pairs

    def pairs_with(self, file: File) -> set[tuple[str, str]]:
        """The same search for one document, through the index instead of every profile."""
        if file.path not in self.graph.files:
            return set()
        files = {other.id: other for other in self.graph.files.values()}
        names = [(name, 1.0) for name in self.profiler.names_of(file)]
        shares: dict[str, float] = defaultdict(float)
        for clue, weight in self._clues(file.path) + names:
            phrase = " ".join(name_words(spaced_words(clue)))
            holders = [files[id_] for id_ in self.index.holders([phrase]) & files.keys()]
            for other in holders:  # roughly what its profile would say: rare words, in a short text
                shares[other.path] += (
                    weight / math.log(2 + len(holders)) / math.log(20 + other.words)
                )
        count = 3 * KEPT_CANDIDATES // 2  # more than usual, as those shares are rough
        others = self._open_partners(file.path, dict(sorted(shares.items())), count)
        return {(file.path, other) for other in others}

    def suggestion(self, first: str, second: str, score: float) -> Suggestion:
        one, other = self.profile(first), self.profile(second)
        relation = folder_relation(first, second)
        shared = sorted(
            one.weights.keys() & other.weights.keys(),
            key=lambda word: (-one.weights[word] * other.weights[word], word),
        )
        mentions = [*self._mention(first, second), *self._mention(second, first)]
        signals = [f'mention:"{place.text}" in {place.in_}:{place.line}' for place in mentions]
        signals += [f"req:{id_}" for id_ in sorted(one.requirements & other.requirements)[:3]]
        signals += [f"term:{word}" for word in shared[:4]]
        if relation != "far":
            signals.append(f"dir:{relation}")
        return Suggestion(first, second, round(score, 3), relation, signals, mentions)

    def _mention(self, path: str, other: str) -> Iterator[MentionPlace]:
        naming = self.profile(path).mentions.get(other)
        if naming:
            document = self.index.document(self.graph.files[path])
            found = find_mention(document.text, [naming.name])
            if found:
                text = document.text[found.start : found.end]
                yield MentionPlace(path, document.source_line(found.line), text, other)


def suggest(memory: Memory, file: File | None, count: int, max_df: int | None) -> Suggestions:
    suggester = Suggester(memory, max_df)
    pairs = suggester.pairs_with(file) if file else suggester.all_pairs()
    scored = sorted((-suggester.score(*pair), pair) for pair in pairs)
    ranked = [(-score, pair) for score, pair in scored if score]
    shown = [suggester.suggestion(*pair, score) for score, pair in ranked[: count or None]]
    return Suggestions(file.path if file else None, shown, len(ranked) - len(shown))


def with_wikilinks(index: Index, suggestions: Suggestions) -> Suggestions:
    resolver = index.resolver()

    def link(source: str, dest: str) -> str:
        return f"[[{shortest_link(resolver, source, dest) or dest}]]"

    candidates = [
        pair._replace(wikilinks=[link(pair.b, pair.a), link(pair.a, pair.b)])
        for pair in suggestions.candidates
    ]
    return suggestions._replace(candidates=candidates)


# ---- Sources of pages ----------------------------------------------------------------------------


def cited_sources(index: Index) -> dict[str, list[Cited]]:
    properties, resolver = index.properties("sources"), index.resolver()
    pages = sorted(index.paths(properties).items(), key=itemgetter(1))
    found = {
        page: cited_by(resolver, page, properties[id_].get("sources", ())) for id_, page in pages
    }
    return {page: cited for page, cited in found.items() if cited}


def page_sources(memory: Memory) -> dict[str, set[str]]:
    """The sources of each page, whether pinned or only named."""
    sources: dict[str, set[str]] = defaultdict(set)
    for page, cited in cited_sources(memory.index).items():
        sources[page].update(source.path or source.name for source in cited)
    for page, pins in memory.pages.items():
        sources[page].update(place.path for place in memory.locate(pins))
    return dict(sources)


class ChangedSource(Record):
    source: str
    pages: list[str]


class LostSource(Record):
    page: str
    source: str


class IngestQueue(Record):
    folder: str | None  # of the raw files; None in a vault that has none
    uncited: list[str]
    changed: list[ChangedSource]
    lost: list[LostSource]
    unpinned: list[str]
    unchanged: int
    omitted: int = 0


class Ingest:
    """Works out which raw files need reading, and which pages need another look."""

    def __init__(self, memory: Memory) -> None:
        self.files = {file.path: file for file in memory.index.files(unindexed=True)}
        self.named = cited_sources(memory.index)
        self.pinned = {  # by page and source: whether the source may be as it was read
            page: {x.path: x.path not in memory.changed_sources(page) for x in memory.locate(pins)}
            for page, pins in sorted(memory.pages.items())
            if page in self.files
        }

    def _raw_files(self, folder: str | None) -> list[str]:
        if folder is not None:
            paths = [path for path in self.files if is_under(path, folder)]
            return [path for path in paths if not stem_of(path).startswith(".")]
        # A plain vault: its sources are the documents that are not notes.
        files = [file for file in self.files.values() if file.kind]
        return [file.path for file in files if not (file.format.is_note or file.format.is_image)]

    def _changed(self) -> dict[str, list[str]]:
        pages = defaultdict(list)
        for page, sources in self.pinned.items():
            for path, holds in sources.items():
                if path in self.files and not holds:
                    pages[path].append(page)
        return pages

    def _lost(self) -> list[LostSource]:
        lost = []
        for page, sources in self.pinned.items():
            gone = [path for path, holds in sources.items() if not holds and path not in self.files]
            lost += [LostSource(page, path) for path in gone]
        for page, cited in self.named.items():
            listed = set(map(name_key, self.pinned.get(page, ())))
            for name, path in cited:
                if not path and name_key(name) not in listed:
                    lost.append(LostSource(page, name))
        return lost

    def _is_pinned(self, page: str) -> bool:
        """Whether a page is pinned to every file that its property names."""
        paths = {source.path for source in self.named[page]} - {""}
        return page in self.pinned and paths <= self.pinned[page].keys()

    def queue(self, folder: str | None) -> IngestQueue:
        if folder is None and any(map(is_raw, self.files)):
            folder = "raw"
        pinned, changed = set(chain.from_iterable(self.pinned.values())), self._changed()
        cited = pinned | {source.path for source in chain.from_iterable(self.named.values())}
        return IngestQueue(
            folder,
            uncited=[path for path in self._raw_files(folder) if path not in cited],
            changed=list(starmap(ChangedSource, sorted(changed.items()))),
            lost=self._lost(),
            unpinned=[page for page in self.named if not self._is_pinned(page)],
            unchanged=len(pinned.intersection(self.files).difference(changed)),
        )


def ingest_queue(memory: Memory, folder: str) -> IngestQueue:
    if folder and not os.path.isdir(memory.vault.on_disk(folder)):
        raise WikimapError(unknown_folder(memory.index, folder))
    return Ingest(memory).queue(folder or None)


def pinned_from_property(finder: Finder, page: File) -> PageEntry:
    cited = cited_sources(finder.index).get(page.path)
    if not cited:
        raise WikimapError(f"{page.path} has no `sources` property that names a file; add one")
    return PageEntry.new(page.pin(), [finder.file(path or name).pin() for name, path in cited])


# ---- Relevance, clusters and insights ------------------------------------------------------------

# How relevant one page is to another, by the weights of the LLM Wiki pattern.
LINK_WEIGHT = 3.0  # for each direction in which they link
SOURCE_WEIGHT = 4.0  # for each source that they share
NEIGHBOUR_WEIGHT = 1.5  # times the Adamic-Adar index: shared neighbours, the less linked the better
AFFINITY = {  # by their `type` properties
    ("concept", "concept"): 0.8,
    ("concept", "entity"): 1.2,
    ("concept", "query"): 1.0,
    ("concept", "source"): 1.0,
    ("concept", "synthesis"): 1.2,
    ("entity", "entity"): 0.8,
    ("entity", "query"): 0.8,
    ("entity", "source"): 1.0,
    ("entity", "synthesis"): 1.0,
    ("query", "source"): 0.8,
    ("query", "synthesis"): 1.0,
    ("source", "synthesis"): 1.0,
    ("synthesis", "synthesis"): 0.8,
}
OTHER_AFFINITY = 0.5
NO_TOPIC = "general"
# A cluster is sparse with less than both. Its pages then hang together by little more than a tree.
SPARSE_COHESION, SPARSE_DEGREE = 0.15, 2.5
# An index page has so many neighbours, and so many times as many as the usual page.
INDEX_DEGREE, INDEX_FACTOR = 20, 6
SHARED_BY = 0.25  # of a cluster's pages, for a word to be something that they share
LABEL_SAMPLE, LABEL_CHARS = 24, 4000  # a cluster is named from so much of so many of its pages
LABEL_TEXT_WORTH = 0.5  # of a word in a page's text, against one in its name
CENTRAL_PAGES = 3
MAX_LABEL_RARITY = 3.0  # beyond this, a word's rarity makes it no better a label
# What makes a link surprising, in points.
CROSSING_POINTS, FEW_CROSSINGS = 3, 3  # it is one of few between two clusters; enough to be listed
DISTANT_TYPES = (("concept", "source"), ("source", "synthesis"), ("entity", "query"))  # 2; others 1
RIM_POINTS, RIM_LINKS = 2, 2  # it joins a hub to a page with no more links than this
BRIDGE_CLUSTERS = 3  # that a page's links must reach for it to be a bridge


class Signals(Record):
    links: float
    sources: float
    neighbours: float
    affinity: float


class RelatedPage(Record):
    path: str
    title: str
    score: float
    signals: Signals


class RelatedPages(Record):
    doc: str
    related: list[RelatedPage]
    omitted: int = 0


class Cluster(Record):
    label: str
    cohesion: float  # the share of its pairs of pages that are linked
    sparse: bool
    central: list[str]
    docs: list[str]


class Clusters(Record):
    modularity: float
    clusters: list[Cluster]  # largest first
    unlinked: int  # how many of them are a single page
    omitted: int = 0


class Node(Record):
    path: str
    title: str
    cluster: int


class Stroke(Record):
    source: str
    target: str
    weight: float


class Drawing(Record):
    nodes: list[Node]
    edges: list[Stroke]


class Insight(Record):
    """About a link (`a`, `b`), a page (`path`) or a cluster (`label`)."""

    reason: str
    next: str  # what to do about it
    a: str | None = None
    b: str | None = None
    score: int | None = None
    path: str | None = None
    label: str | None = None
    central: list[str] | None = None


class InsightReport(Record):
    surprising: list[Insight]
    bridges: list[Insight]
    isolated: list[Insight]
    sparse: list[Insight]
    counts: dict[str, int]  # of each of those
    omitted: int = 0


def _local_moves(graph: list[dict[int, float]]) -> list[int]:
    """Louvain's first phase: each node joins the community that gains most, until none moves."""
    strengths = [math.fsum(links.values()) + links.get(node, 0) for node, links in enumerate(graph)]
    community, totals, twice = list(range(len(graph))), list(strengths), math.fsum(strengths) or 1
    pending = deque(sorted(community, key=strengths.__getitem__))
    queued = set(pending)
    while pending:
        node = pending.popleft()
        queued.remove(node)
        pulls: dict[int, float] = defaultdict(float, {community[node]: 1e-9})  # on a tie, it stays
        for other, weight in graph[node].items():
            if other != node:
                pulls[community[other]] += weight
        totals[community[node]] -= strengths[node]
        best = max(pulls, key=lambda group: pulls[group] - totals[group] * strengths[node] / twice)
        totals[best] += strengths[node]
        if best != community[node]:
            community[node] = best
            woken = [
                other for other in graph[node] if other not in queued and community[other] != best
            ]
            pending.extend(woken)
            queued.update(woken)
    return community


def louvain(size: int, edges: Sequence[tuple[int, int, float]]) -> list[int]:
    """The community of each node. Nodes are visited in a fixed order, so it is repeatable."""
    membership = list(range(size))
    while True:
        graph: list[dict[int, float]] = [defaultdict(float) for _ in range(size)]
        for first, second, weight in edges:
            first, second = membership[first], membership[second]
            graph[first][second] += weight
            if first != second:
                graph[second][first] += weight
        moved = _local_moves(graph)
        numbers = {group: number for number, group in enumerate(unique(moved))}
        if len(numbers) == size:
            return membership
        membership, size = [numbers[moved[group]] for group in membership], len(numbers)


def modularity(membership: Sequence[int], edges: Sequence[tuple[int, int, float]]) -> float:
    total = math.fsum(weight for _, _, weight in edges) or 1
    strengths: dict[int, float] = defaultdict(float)
    for first, second, weight in edges:
        strengths[membership[first]] += weight
        strengths[membership[second]] += weight
    inside = math.fsum(
        weight for first, second, weight in edges if membership[first] == membership[second]
    )
    return inside / total - math.fsum(
        (strength / 2 / total) ** 2 for strength in strengths.values()
    )


class WikiGraph(LinkGraph):
    """The link graph, weighted by how relevant each page is to another."""

    def __init__(self, memory: Memory) -> None:
        super().__init__(memory)
        self.sources = page_sources(memory)
        typed = memory.index.properties("type")
        self.types = {
            path: "".join(typed[file.id].get("type", ())[:1]).lower()
            for path, file in self.files.items()
            if file.id in typed
        }

    def types_of(self, first: str, second: str) -> tuple[str, str]:
        one, other = sorted((self.types.get(first, ""), self.types.get(second, "")))
        return one, other

    def signals(self, first: str, second: str) -> Signals:
        directions = ((first, second) in self.links) + ((second, first) in self.links)
        if second in self.neighbours[first]:  # a saved edge counts as one direction
            directions = max(1, directions)
        sources = self.sources.get(first, set()) & self.sources.get(second, set())
        common = self.neighbours[first] & self.neighbours[second]
        return Signals(
            LINK_WEIGHT * directions,
            SOURCE_WEIGHT * len(sources),
            NEIGHBOUR_WEIGHT * math.fsum([1 / math.log(self.degree(path)) for path in common]),
            AFFINITY.get(self.types_of(first, second), OTHER_AFFINITY),
        )

    def related(self, path: str) -> RelatedPages:
        """The pages within two links of one, and those that share a source with it."""
        own, near = self.sources.get(path, set()), self.neighbours.get(path, set())
        others = near.union(*(self.neighbours[other] for other in near))
        others.update(page for page in self.sources.keys() & self.files if self.sources[page] & own)
        scored = {other: self.signals(path, other) for other in others - {path}}
        pages = []
        for other in sorted(scored, key=lambda other: (-sum(scored[other]), other)):
            score = round(sum(scored[other]), 3)
            signals = Signals(*(round(value, 3) for value in scored[other]))
            pages.append(RelatedPage(other, self.files[other].title, score, signals))
        return RelatedPages(path, pages)

    @cached_property
    def weights(self) -> dict[tuple[str, str], float]:
        pairs = sorted(
            (path, other)
            for path, others in self.neighbours.items()
            for other in others
            if path < other
        )
        return {pair: round(sum(self.signals(*pair)), 3) for pair in pairs}

    @cached_property
    def partition(self) -> tuple[float, list[list[str]]]:
        """The modularity, and the pages of each community, largest first."""
        numbers = {path: number for number, path in enumerate(self.files)}
        edges = [(numbers[a], numbers[b], weight) for (a, b), weight in self.weights.items()]
        membership, groups = louvain(len(numbers), edges), defaultdict(list)
        for path, group in zip(self.files, membership):
            groups[group].append(path)
        communities = sorted(groups.values(), key=lambda docs: (-len(docs), docs[0]))
        return modularity(membership, edges), communities

    @cached_property
    def cluster_of(self) -> dict[str, int]:
        return {path: number for number, docs in enumerate(self.partition[1]) for path in docs}

    @cached_property
    def clusters(self) -> list[Cluster]:
        clusters = []
        for docs in self.partition[1]:
            members = set(docs)
            inner = {path: len(self.neighbours[path] & members) for path in docs}
            cohesion = sum(inner.values()) / max(1, len(docs) * (len(docs) - 1))
            ranked = sorted(docs, key=lambda path: -inner[path])
            is_thin = cohesion < SPARSE_COHESION and cohesion * (len(docs) - 1) < SPARSE_DEGREE
            is_sparse = len(docs) >= 3 and is_thin
            clusters.append(
                Cluster(
                    self._label(ranked), round(cohesion, 4), is_sparse, ranked[:CENTRAL_PAGES], docs
                )
            )
        return clusters

    def cluster_report(self) -> Clusters:
        unlinked = sum(len(cluster.docs) == 1 for cluster in self.clusters)
        return Clusters(round(self.partition[0], 4), self.clusters, unlinked)

    @cached_property
    def index_pages(self) -> set[str]:
        """Those that list pages, or that many pages name, so that their links say little."""
        degrees = sorted(filter(None, map(self.degree, self.files))) or [0]
        most = max(INDEX_DEGREE, INDEX_FACTOR * degrees[len(degrees) // 2])
        return {
            path for path in self.files if self.degree(path) >= most or not is_content_page(path)
        }

    def _word_shares(self, pages: Sequence[str]) -> dict[str, float]:
        """About what share of some pages has each word. Names and tags count for more."""
        sample = pages[:: len(pages) // LABEL_SAMPLE + 1]
        shares: dict[str, float] = defaultdict(float)
        havers: Counter[str] = Counter()
        for file in map(self.files.__getitem__, sample):
            text = self.memory.index.document(file).said_and_unsaid()[0]
            said = set(words_of(without_urls(text[frontmatter_end(text) :][:LABEL_CHARS])))
            folder = posixpath.basename(posixpath.dirname(file.path))
            named = set(words_of(f"{stem_of(file.path)} {file.title} {file.tags} {folder}"))
            for word in said | named:
                shares[word] += (LABEL_TEXT_WORTH * (word in said) + (word in named)) / len(sample)
                havers[word] += 1
        least = max(2, SHARED_BY * len(sample))
        return {word: share for word, share in shares.items() if havers[word] >= least}

    @cached_property
    def _usual_shares(self) -> dict[str, float]:
        return self._word_shares(list(self.files))

    def _label(self, ranked: Sequence[str]) -> str:
        """Its central page, and the words that are much more usual in its pages than elsewhere."""
        index = self.memory.index
        central = next((path for path in ranked if is_content_page(path)), ranked[0])
        title = one_line(self.files[central].title, 60)
        if len(ranked) < 3:
            return title
        shares = self._word_shares(sorted(ranked))
        counts = index.frequencies(word for word in shares if is_telling(word) and word.isalpha())

        def distinction(word: str) -> float:
            usual = counts[word] / (index.file_count() + 1)
            excess = shares[word] - max(self._usual_shares.get(word, 0), LABEL_TEXT_WORTH * usual)
            return excess * min(MAX_LABEL_RARITY, 0.5 - math.log(usual))

        words = dict.fromkeys((word[:4] for word in words_of(title)), "")
        for word in sorted(counts, key=lambda word: (-distinction(word), word))[:10]:
            if distinction(word) > SHARED_BY and word not in ASKING_WORDS:
                words.setdefault(word[:4], word)  # one form of a word is enough
        shared = ", ".join(list(filter(None, words.values()))[:3])
        return f"{title} ({shared})" if shared else title

    def topic_of(self, sources: Iterable[str]) -> str:
        """The label of the cluster that holds most of some sources."""
        numbers = Counter(self.cluster_of[path] for path in sources if self.neighbours.get(path))
        if not numbers:
            return NO_TOPIC
        return self.clusters[min(numbers, key=lambda number: (-numbers[number], number))].label

    def by_topic(self, entries: Iterable[Topical]) -> list[Topical]:
        filed = [entry._replace(topic=self.topic_of(entry.sources)) for entry in entries]
        return sorted(filed, key=lambda entry: (entry.topic == NO_TOPIC, entry.topic))

    def drawing(self, centre: File | None, depth: int) -> Drawing:
        """The whole graph, or one page's neighbourhood."""
        if centre and centre.path not in self.files:
            raise WikimapError(f"{centre.path} is an image, and the graph holds only pages")
        paths = set(self.reach(centre.path, depth) if centre else self.files)
        nodes = [
            Node(path, self.files[path].title, self.cluster_of[path]) for path in sorted(paths)
        ]
        edges = [Stroke(*ends, weight) for ends, weight in self.weights.items() if paths >= {*ends}]
        return Drawing(nodes, edges)


class Insights:
    """What stands out in the graph, each with its reason and a next step."""

    def __init__(self, graph: WikiGraph) -> None:
        self.graph = graph
        self.pages = [path for path in graph.files if is_content_page(path)]
        self._pairs = [pair for pair in graph.weights if graph.index_pages.isdisjoint(pair)]
        self._hub_degree = max([8, *map(graph.degree, chain.from_iterable(self._pairs))]) / 2
        self._crossings = Counter(map(self._clusters_of, self._pairs))

    def _clusters_of(self, paths: Iterable[str]) -> frozenset[int]:
        return frozenset(map(self.graph.cluster_of.__getitem__, paths))

    def _oddities(self, pair: tuple[str, str]) -> Iterator[tuple[int, str]]:
        """Why one would not expect a link, with points for each reason."""
        graph, ends, types = self.graph, self._clusters_of(pair), self.graph.types_of(*pair)
        if len(ends) == 2:
            one, other = (graph.clusters[graph.cluster_of[path]].label for path in pair)
            count = self._crossings[ends]
            share = "the only link" if count == 1 else f"one of {count} links"
            points = CROSSING_POINTS if count <= FEW_CROSSINGS else 0
            yield points, f"{share} between the clusters “{one}” and “{other}”"
        if all(types) and types[0] != types[1]:
            yield 2 if types in DISTANT_TYPES else 1, f"joins the types {types[0]} and {types[1]}"
        low, high = sorted(map(graph.degree, pair))
        if low <= RIM_LINKS and high >= self._hub_degree:
            yield RIM_POINTS, "joins a page on the rim to a hub"

    def surprising(self) -> list[Insight]:
        """By their points; then the fewer links join the same clusters, the sooner."""
        step, found = "read both; if the tie is real, `edge add` why", []
        for pair in self._pairs:
            oddities = list(self._oddities(pair))
            score = sum(points for points, _ in oddities)
            if score >= CROSSING_POINTS:
                reason = "; ".join(why for _, why in oddities)
                insight = Insight(reason, step, a=pair[0], b=pair[1], score=score)
                found.append(((-score, self._crossings[self._clusters_of(pair)]), insight))
        return [insight for _, insight in sorted(found, key=itemgetter(0))]

    def bridges(self) -> list[Insight]:
        step = "keep it current: readers cross between topics here"
        lists, neighbours = self.graph.index_pages, self.graph.neighbours
        pages = [path for path in self.pages if path not in lists]
        spans = {path: len(self._clusters_of(neighbours[path] - lists)) for path in pages}
        return [
            Insight(f"its links reach {spans[path]} clusters", step, path=path)
            for path in sorted(spans, key=lambda path: -spans[path])
            if spans[path] >= BRIDGE_CLUSTERS
        ]

    def isolated(self) -> list[Insight]:
        step, degree = "find it neighbours with `suggest --doc`", self.graph.degree
        paths = sorted((path for path in self.pages if degree(path) <= 1), key=degree)
        return [Insight(plural(degree(path), "link"), step, path=path) for path in paths]

    def sparse(self) -> list[Insight]:
        step, found = "link its pages to each other, or write an overview", []
        for cluster in self.graph.clusters:
            if cluster.sparse:
                reason = f"{len(cluster.docs):,} pages with cohesion {cluster.cohesion:.3f}"
                found.append(Insight(reason, step, label=cluster.label, central=cluster.central))
        return found

    def report(self) -> InsightReport:
        found = self.surprising(), self.bridges(), self.isolated(), self.sparse()
        return InsightReport(*found, counts=dict(zip(InsightReport._fields, map(len, found))))


# ---- Purposes ------------------------------------------------------------------------------------
# A purpose starts as the words of its name, description and examples. It then takes on the words
# of the pages that are most clearly its own, so that a page need not repeat the description.

LEARNING_ROUNDS, SEED_PAGES = 2, 6  # each round learns from so many more pages
LEARNED_WORDS = 100
LEARNED_WEIGHT = 1.5  # of what the pages say, against the description
EXAMPLE_PAGES = 30  # of those that name their purpose, so many are learned from
NAMED_USES = 5.0  # what a word in a page's name adds to the logarithm of its uses
LINKED_SHARE = 0.35  # of a page's likeness is that of the pages that it is linked with
NEAR_PURPOSE = 0.042  # about a cosine; below this, a page is `general`
USUAL_RARITY, LEAST_RARITY = 0.55, 2.0  # of a text's words: a share of the greatest, or this


def unit_weights(weights: dict[str, float], most: int | None = None) -> dict[str, float]:
    """The largest, scaled to length 1."""
    kept = sorted(weights, key=lambda word: (-weights[word], word))[:most]
    length = math.hypot(*map(weights.__getitem__, kept)) or 1
    return {word: weights[word] / length for word in kept}


class Purpose(Record):
    name: str
    description: str
    pages: list[str]
    notes: int
    questions: int  # that are open


class PurposeList(Record):
    purposes: list[Purpose]


def new_purpose(name: str, description: str) -> PurposeEntry:
    name = one_line(required_text(name, "name"))
    if caseless(name) == NO_TOPIC:
        raise WikimapError(f"{NO_TOPIC} is for what has no purpose; choose another name")
    return PurposeEntry.new(name, one_line(required_text(description, "description"), 2000))


class Purposes:
    """Files each page, note and question under the purpose that it is most like."""

    def __init__(self, memory: Memory) -> None:
        self.memory, self.index = memory, memory.index
        self.entries = {caseless(entry.name): entry for entry in memory.purposes()}
        self._corpus = Corpus(memory.index)
        self._top_rarity = math.log(self._corpus.size + 1)
        self._uses = lru_cache(maxsize=None)(self._uses_of)
        self._page_words = lru_cache(maxsize=None)(self._words_of_page)
        self._profiles: dict[str, dict[str, float]] = {}  # as they stand once `pages` is known

    def named(self, name: str) -> str:
        """A purpose's name as it was saved."""
        key = caseless(one_line(name))
        if key not in self.entries and key != NO_TOPIC:
            names = ", ".join([*(entry.name for entry in self.entries.values()), NO_TOPIC])
            raise WikimapError(f"no purpose {name}; there are {names}; `purpose add` makes one")
        return self._given([key])

    def _given(self, names: Iterable[str]) -> str:
        """The first of some names that is a purpose's; empty if none is."""
        for key in (caseless(name.strip("[]# ")) for name in names):
            if key in self.entries or key == NO_TOPIC:
                return self.entries[key].name if key in self.entries else NO_TOPIC
        return ""

    # Words

    def _rarity(self, word: str, files: int) -> float:
        rarity = self._top_rarity - math.log(max(1, files))
        return rarity if is_telling(word) else rarity / 4

    def _weighted(self, uses: dict[str, float]) -> dict[str, float]:
        counts = self.index.frequencies(uses)
        return {word: uses[word] * self._rarity(word, counts.get(word, 1)) for word in uses}

    def _words_of_text(self, text: str) -> dict[str, float]:
        counts = Counter(words_of(text))
        return unit_weights(self._weighted({word: math.log1p(n) for word, n in counts.items()}))

    def _words_of_page(self, page: int) -> dict[str, float]:
        file = self.index.files_by_id([page])[page]
        fields = fields_of(file.path, self.index.document(file))
        uses = {word: math.log1p(n) for word, n in Counter(fields[BODY].split()).items()}
        for word in set(fields[NAMES].split()):
            uses[word] = uses.get(word, 0) + NAMED_USES
        counts = self.index.frequencies(uses)  # a word of this page alone is like no other's
        return unit_weights(self._weighted({x: uses[x] for x in uses if counts.get(x, 0) > 1}))

    def _uses_of(self, word: str) -> dict[int, float]:
        """A word's part in each page's unit vector, whose length is judged by the page's own."""
        uses: dict[int, float] = defaultdict(float)
        for row, count in Counter(self._corpus.postings(word).rows).items():
            page, field = divmod(row, FIELDS)
            if field in (BODY, NAMES):
                uses[page] += math.log1p(count) if field == BODY else NAMED_USES
        rarity = self._rarity(word, len(uses)) / max(LEAST_RARITY, USUAL_RARITY * self._top_rarity)
        lengths = self._corpus.lengths
        return {page: n * rarity / (60 + lengths[page]) ** 0.45 for page, n in uses.items()}

    def _described(self, entry: PurposeEntry) -> dict[str, float]:
        """The words of its name and description, each in all the forms that the vault has."""
        families, weights = {}, {}
        for word in words_of(f"{entry.name} {entry.description}"):
            kin = relatives(self.index, word) if is_telling(word) else {}
            families[word] = [word, *(other for other in kin if kin[other] >= SAME_STEM)]
            files = sum(self.index.frequencies(unique(families[word])).values())
            weights[word] = self._rarity(word, files)
        weights = unit_weights(weights)
        return {form: weights[word] for word in weights for form in families[word]}

    def scope(self, name: str, where: set[int] | None) -> Scope:
        """What falls under a purpose, of what a filter allows."""
        name = self.named(name)
        ids = {file.id for file, purpose in self.pages.items() if purpose == name}

        def admits(entry: KeyedEntry) -> bool:
            paths = [place.path for place in self.memory.locate(entry.pins())]
            sources = {file.id for file in self.index.files_at(paths).values()}
            return self.of_entry(entry) == name and (where is None or bool(where & sources))

        return Scope(ids if where is None else ids & where, admits)

    def filed(self, items: Iterable[Topical], kind: type[KeyedEntry], name: str) -> list[Topical]:
        """Those of some notes or questions that fall under a purpose."""
        name = self.named(name)
        keys = {entry.key for entry in self.memory.entries(kind) if self.of_entry(entry) == name}
        return [item._replace(purpose=name) for item in items if item.key in keys]

    def report(self, name: str | None) -> PurposeList:
        """All of them, or one."""
        notes = [x for x in self.memory.entries(NoteEntry) if not x.superseded_by]
        questions = self.memory.entries(QuestionEntry)
        questions = [x for x in questions if self.memory.question_from(x).status == "open"]
        note_counts, question_counts = (Counter(map(self.of_entry, x)) for x in (notes, questions))
        descriptions = {entry.name: entry.description for entry in self.entries.values()}
        rows = []
        for each in [self.named(name)] if name else [*descriptions, NO_TOPIC]:
            paths = [file.path for file, purpose in self.pages.items() if purpose == each]
            counts = note_counts[each], question_counts[each]
            rows.append(Purpose(each, descriptions.get(each, ""), paths, *counts))
        return PurposeList(rows)

    @staticmethod
    def _learned(
        described: dict[str, float], examples: list[dict[str, float]], seeds: list[dict[str, float]]
    ) -> dict[str, float]:
        """A word counts by how many have it. One of a single page counts only in an example."""
        totals: dict[str, float] = defaultdict(float)
        havers: Counter[str] = Counter(chain(*examples))
        for words in [*examples, *seeds]:
            havers.update(words.keys())
            for word, weight in words.items():
                totals[word] += weight
        shared = {word: totals[word] * math.sqrt(n - 1) for word, n in havers.items() if n > 1}
        profile = defaultdict(float, described)
        for word, weight in unit_weights(shared, LEARNED_WORDS).items():
            profile[word] += LEARNED_WEIGHT * weight
        # What is learned takes nothing from the description.
        return {word: max(x, described.get(word, 0)) for word, x in unit_weights(profile).items()}

    # Pages

    @cached_property
    def _neighbours(self) -> dict[int, dict[int, float]]:
        """Each with its share, which is the less the more pages it is linked with."""
        linked = defaultdict(set)
        for source, dest in self.index.link_pairs():
            linked[source].add(dest)
            linked[dest].add(source)
        found = {}
        for page, others in linked.items():
            weights = {other: len(linked[other]) ** -0.5 for other in sorted(others)}
            total = math.fsum(weights.values())
            found[page] = {other: weight / total for other, weight in weights.items()}
        return found

    def _likenesses(self, profile: dict[str, float]) -> dict[int, float]:
        own: dict[int, float] = defaultdict(float)
        for word, weight in profile.items():
            for page, use in self._uses(word).items():
                own[page] += weight * use
        blended = dict(own)
        for page, others in self._neighbours.items():
            around = math.fsum(own.get(other, 0) * share for other, share in others.items())
            blended[page] = (1 - LINKED_SHARE) * own.get(page, 0) + LINKED_SHARE * around
        return blended

    def _examples(self, given: dict[int, str], name: str) -> list[dict[str, float]]:
        pages = [page for page, purpose in given.items() if purpose == name][:EXAMPLE_PAGES]
        entries = [
            *self.memory.entries(NoteEntry, '"purpose"'),
            *self.memory.entries(QuestionEntry),
        ]
        entries = [entry for entry in entries if self._given([entry.purpose]) == name]
        texts = [" ".join(entry.searched()) for entry in entries[-EXAMPLE_PAGES:]]
        return [*map(self._page_words, pages), *map(self._words_of_text, texts)]

    @cached_property
    def pages(self) -> dict[File, str]:
        files = [file for file in self.index.files() if not file.format.is_image]
        properties = self.index.properties("purpose")
        given = {x.id: self._given(properties.get(x.id, {}).get("purpose", ())) for x in files}
        described = {entry.name: self._described(entry) for entry in self.entries.values()}
        examples = {name: self._examples(given, name) for name in described}
        seeds: dict[str, list[int]] = {}
        found: dict[int, tuple[str, float]] = {}
        for number in range(1 + LEARNING_ROUNDS):
            for name, words in described.items():
                pages = list(map(self._page_words, seeds.get(name, [])[: number * SEED_PAGES]))
                self._profiles[name] = self._learned(words, examples[name], pages)
            likenesses = {name: self._likenesses(self._profiles[name]) for name in described}
            for page in (file.id for file in files if not given[file.id]):
                found[page] = nearest_purpose(
                    {name: x.get(page, 0) for name, x in likenesses.items()}
                )
            clearest = sorted(found, key=lambda page: -round(found[page][1], 6))
            seeds = {name: [x for x in clearest if found[x][0] == name] for name in described}
        return {file: given[file.id] or found[file.id][0] for file in files}

    # Notes and questions

    @cached_property
    def _by_path(self) -> dict[str, str]:
        return {file.path: purpose for file, purpose in self.pages.items()}

    def of_entry(self, entry: KeyedEntry) -> str:
        """By its words, and by the purposes of the pages that it cites."""
        given = self._given([entry.purpose])
        if given or not self.entries:
            return given or NO_TOPIC
        paths = entry.sources if isinstance(entry, QuestionEntry) else []
        paths += [place.path for place in self.memory.locate(entry.pins())]
        cited = Counter(map(self._by_path.get, paths))
        words = self._words_of_text(f"{entry.question} {text_of(entry.fields, 'insight')}")
        likenesses = {
            name: math.fsum(weight * profile.get(word, 0) for word, weight in words.items())
            + 2 * NEAR_PURPOSE * cited[name] / max(1, len(paths))
            for name, profile in self._profiles.items()
        }
        return nearest_purpose(likenesses)[0]


def nearest_purpose(likenesses: dict[str, float]) -> tuple[str, float]:
    """With its lead over the next."""
    ranked = sorted((-round(likeness, 6), name) for name, likeness in likenesses.items())
    if not ranked or -ranked[0][0] < NEAR_PURPOSE:
        return NO_TOPIC, 0.0
    return ranked[0][1], (ranked[1][0] if ranked[1:] else 0) - ranked[0][0]


# ---- The graph as a page -------------------------------------------------------------------------

GRAPH_NOTICE = f"<!-- {MAP_NOTICE} -->"
# The data goes in as JSON and reaches the screen by textContent and fillText alone, so no title
# is ever read as markup. The layout pulls linked pages together around their cluster's place.
GRAPH_PAGE = """<!doctype html>
NOTICE
<html lang="en"><meta charset="utf-8"><title>Wiki graph</title>
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
body { margin: 0; display: flex; height: 100vh; font: 14px system-ui, sans-serif; color: #222 }
canvas { flex: 1; min-width: 0; height: 100%; cursor: grab; touch-action: none }
aside { width: 280px; padding: 12px; overflow: auto; background: #f5f5f3; overflow-wrap: anywhere }
input { width: 100%; box-sizing: border-box; padding: 6px; font: inherit }
h2 { font-size: 16px; margin: 12px 0 2px } p { margin: 0 0 8px; color: #666 }
button { display: block; width: 100%; margin: 2px 0; padding: 3px 8px; font: inherit;
  text-align: left; background: none; border: 0; border-left: 8px solid; cursor: pointer }
button:hover { background: #e4e4e0 }
</style>
<canvas id="view" aria-label="Graph of pages"></canvas>
<aside><input id="find" type="search" placeholder="Find a page" aria-label="Find a page">
<h2 id="name"></h2><p id="about"></p><div id="list"></div></aside>
<script type="application/json" id="data">DATA</script>
<script>
const $ = id => document.getElementById(id), data = JSON.parse($("data").textContent);
const canvas = $("view"), pen = canvas.getContext("2d"), nodes = data.nodes, GAP = 26;
const byPath = new Map(nodes.map(node => [node.path, Object.assign(node, {near: []})]));
const edges = data.edges.map(edge => [byPath.get(edge.source), byPath.get(edge.target)]);
for (const [a, b] of edges) { a.near.push(b); b.near.push(a); }
nodes.sort((a, b) => b.near.length - a.near.length);
const groups = new Map(), view = {x: 0, y: 0, zoom: 1};
for (const node of nodes) {
  const key = node.near.length ? node.cluster : -1;
  if (!groups.has(key)) groups.set(key, {key, members: []});
  (node.group = groups.get(key)).members.push(node);
  node.colour = key < 0 ? "#aaa" : `hsl(${(210 + key * 137.5) % 360} 60% ${42 + key % 3 * 7}%)`;
  node.radius = Math.min(15, 3 + Math.sqrt(node.near.length));
}
const clusters = [...groups.values()].sort((a, b) => b.members.length - a.members.length);
let chosen = null, lit = null, drag = null;

function placeClusters() {
  let turn = 0;
  clusters.forEach((group, at) => {
    group.radius = GAP * (0.75 * Math.sqrt(group.members.length) + 0.3);
    const overlaps = other => Math.hypot(group.x - other.x, group.y - other.y)
      < group.radius + other.radius + GAP / 2;
    turn = at < 60 ? 0 : turn;
    do {
      const distance = GAP * Math.sqrt(turn), angle = 2.4 * turn++;
      group.x = 1.2 * distance * Math.cos(angle); group.y = distance * Math.sin(angle) / 1.2;
    } while (clusters.slice(0, at).some(overlaps));
    group.members.forEach((node, rank) => {
      node.x = group.x + 0.7 * GAP * Math.sqrt(rank) * Math.cos(2.4 * rank);
      node.y = group.y + 0.7 * GAP * Math.sqrt(rank) * Math.sin(2.4 * rank);
    });
  });
}
function relax(heat) {
  for (const [a, b] of edges) {
    if (a.group !== b.group) continue;
    const dx = b.x - a.x, dy = b.y - a.y, length = Math.hypot(dx, dy) || 1;
    const pull = heat * 0.2 * Math.min(GAP, length - GAP) / length;
    a.x += dx * pull / a.near.length; a.y += dy * pull / a.near.length;
    b.x -= dx * pull / b.near.length; b.y -= dy * pull / b.near.length;
  }
  const cells = new Map(), reach = 1.4 * GAP;
  for (const a of nodes) {
    const cell = Math.floor(a.x / reach) * 8192 + Math.floor(a.y / reach);
    for (const step of [-8193, -8192, -8191, -1, 0, 1, 8191, 8192, 8193])
      for (const b of cells.get(cell + step) || []) {
        const dx = a.x - b.x, dy = a.y - b.y, length = Math.hypot(dx, dy) || 1;
        const push = 0.2 * Math.max(0, reach - length) / length;
        a.x += dx * push; a.y += dy * push; b.x -= dx * push; b.y -= dy * push;
      }
    if (cells.has(cell)) cells.get(cell).push(a); else cells.set(cell, [a]);
  }
}
function fit(some) {
  const span = axis => some.reduce(([low, high], node) =>
    [Math.min(low, node[axis]), Math.max(high, node[axis])], [Infinity, -Infinity]);
  const [left, right] = span("x"), [top, bottom] = span("y");
  view.x = (left + right) / 2; view.y = (top + bottom) / 2;
  view.zoom = Math.min(3, (canvas.clientWidth - 140) / (right - left + GAP),
    (canvas.clientHeight - 50) / (bottom - top + GAP));
}
const screenX = node => (node.x - view.x) * view.zoom + canvas.clientWidth / 2;
const screenY = node => (node.y - view.y) * view.zoom + canvas.clientHeight / 2;
const size = node => Math.max(1.5, node.radius * Math.min(1.3, view.zoom));
function strokeEdges(some, colour) {
  pen.strokeStyle = colour;
  for (const [a, b] of some) {
    pen.beginPath(); pen.moveTo(a.sx, a.sy); pen.lineTo(b.sx, b.sy); pen.stroke();
  }
}
function drawLabels(shown) {
  const taken = [];
  pen.font = "12px system-ui, sans-serif"; pen.textAlign = "center";
  pen.lineWidth = 3; pen.lineJoin = "round"; pen.strokeStyle = "#fff"; pen.fillStyle = "#222";
  for (const node of shown.slice(0, view.zoom < 0.5 ? 60 : 500)) {
    const text = node.title.length > 30 ? node.title.slice(0, 29) + "…" : node.title;
    const half = pen.measureText(text).width / 2 + 4, x = node.sx, y = node.sy + size(node) + 11;
    if (taken.some(t => Math.abs(t.x - x) < t.half + half && Math.abs(t.y - y) < 16)) continue;
    taken.push({x, y, half}); pen.strokeText(text, x, y); pen.fillText(text, x, y);
  }
}
function draw() {
  const width = canvas.clientWidth, height = canvas.clientHeight, ratio = devicePixelRatio;
  canvas.width = width * ratio; canvas.height = height * ratio; pen.scale(ratio, ratio);
  for (const node of nodes) { node.sx = screenX(node); node.sy = screenY(node); }
  const isShown = node => node.sx > 0 && node.sy > 0 && node.sx < width && node.sy < height;
  const faint = lit || edges.length > 3000;
  strokeEdges(edges.filter(ends => ends.every(isShown)), faint ? "#00000009" : "#00000016");
  if (chosen) strokeEdges(chosen.near.map(other => [chosen, other]), "#0007");
  const shown = nodes.filter(isShown);
  for (const node of shown) {
    pen.globalAlpha = !lit || lit.has(node) ? 1 : 0.15; pen.fillStyle = node.colour;
    pen.beginPath(); pen.arc(node.sx, node.sy, size(node), 0, 7); pen.fill();
  }
  pen.globalAlpha = 1;
  drawLabels(lit ? [...lit].filter(isShown) : shown);
}
function panel(name, about, rows) {
  $("name").textContent = name;
  $("about").textContent = about + (rows.length > 300 ? " (the first 300 are listed)" : "");
  $("list").replaceChildren(...rows.slice(0, 300).map(([text, colour, onclick]) => {
    const button = Object.assign(document.createElement("button"), {textContent: text, onclick});
    button.style.borderColor = colour;
    return button;
  }));
  draw();
}
const pageRow = node =>
  [node.title, node.colour, () => { fit([node, ...node.near]); choose(node); }];
const label = group => group.key < 0 ? "Unlinked" : data.labels[group.key];
function showPages(name, pages) {
  chosen = null; lit = new Set(pages);
  panel(name, `${pages.length} pages`, pages.map(pageRow));
}
function choose(node) {
  chosen = node; lit = node && new Set([node, ...node.near]);
  if (node)
    return panel(node.title, `${node.path} · ${node.near.length} links`, node.near.map(pageRow));
  panel("Clusters", `${nodes.length} pages, ${edges.length} links. Drag, scroll or click a page.`,
    clusters.map(group => [`${label(group)} (${group.members.length})`, group.members[0].colour,
      () => { fit(group.members); showPages(label(group), group.members); }]));
}
$("find").oninput = () => {
  const text = $("find").value.trim().toLowerCase();
  const has = node => `${node.title} ${node.path}`.toLowerCase().includes(text);
  const rank = node => node.title.toLowerCase() === text ? 0 : 1;
  if (text) showPages("Found", nodes.filter(has).sort((a, b) => rank(a) - rank(b)));
  else choose(null);
};
$("find").onkeydown = event => event.key === "Enter" && $("list").firstChild?.click();
canvas.onpointerdown = event => { drag = {x: event.clientX, y: event.clientY, moved: 0}; };
onpointermove = event => {
  if (!drag) return;
  const dx = event.clientX - drag.x, dy = event.clientY - drag.y;
  view.x -= dx / view.zoom; view.y -= dy / view.zoom;
  drag = {x: event.clientX, y: event.clientY, moved: drag.moved + Math.hypot(dx, dy)};
  draw();
};
onpointerup = event => {
  const away = node => Math.hypot(node.sx - event.clientX, node.sy - event.clientY) - size(node);
  if (drag && drag.moved < 4)
    choose(nodes.filter(node => away(node) < 6).sort((a, b) => away(a) - away(b))[0] || null);
  drag = null;
};
canvas.onwheel = event => {
  event.preventDefault();
  const zoom = Math.min(20, Math.max(0.01, view.zoom * Math.exp(-event.deltaY / 400)));
  view.x += (event.clientX - canvas.clientWidth / 2) * (1 / view.zoom - 1 / zoom);
  view.y += (event.clientY - canvas.clientHeight / 2) * (1 / view.zoom - 1 / zoom);
  view.zoom = zoom;
  draw();
};
onresize = draw;
placeClusters();
const rounds = Math.min(200, Math.ceil(300000 / (nodes.length + 1)));
for (let round = rounds; round > 0; round--) relax(round / rounds);
fit(nodes);
choose(byPath.get(data.centre) || null);
</script></html>
"""


def graph_page(graph: WikiGraph, drawing: Drawing, centre: File | None) -> str:
    data = {
        "nodes": [node._asdict() for node in drawing.nodes],
        "edges": [edge._asdict() for edge in drawing.edges],
        "labels": {node.cluster: graph.clusters[node.cluster].label for node in drawing.nodes},
        "centre": centre.path if centre else None,
    }
    script = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")  # no `</script>`
    return GRAPH_PAGE.replace("NOTICE", GRAPH_NOTICE).replace("DATA", script)


# ==================================================================================================
# Reading
# ==================================================================================================

DEFAULT_BUDGET = 6000
RAISE_BUDGET = "raise --budget (0: no cap)"


# ---- Outline and read ----------------------------------------------------------------------------

LEAST_READ_CHARS = 20  # of each selection, whatever the budget, so that reading on always advances


class Heading(Record):
    heading: str
    level: int
    line: int
    end: int  # with its subsections
    chars: int
    page: int | None = None  # of a bookmark


class Outline(Record):
    path: str
    title: str
    chars: int
    problem: str
    sections: list[Heading]
    omitted: int


class Selection(Record):
    file: File
    document: Document
    first: int  # lines of the document's text
    last: int
    skipped: int = 0  # characters of the first, which have been read already
    is_whole: bool = False  # no part of the file was named


class PageStart(Record):
    page: int
    line: int


class Passage(Record):
    path: str
    heading: str
    line: int
    end: int
    text: str
    omitted_chars: int
    next: str | None  # the address of the rest
    problem: str
    pages: list[PageStart] | None = None  # those that start in the text


class Passages(Record):
    passages: list[Passage]


def outline(index: Index, file: File, count: int) -> Outline:
    """The sections of a document. If there are too many, the deepest are left out first."""
    document = index.document(file)
    has_bookmarks, document = bool(document.bookmarks), document.by_bookmarks()
    offsets = [0, *accumulate(len(line) + 1 for line in document.text.split("\n"))]
    sections = document.sections if document.text else ()
    by_level = sorted(range(len(sections)), key=lambda position: sections[position].level)
    headings = []
    for position in sorted(by_level[: count or None]):
        section, (first, last) = sections[position], document.section_lines(position, nested=True)
        line, end = document.source_line(first), document.source_line(last)
        chars = offsets[last] - offsets[first - 1]
        page = section.page if has_bookmarks else None
        headings.append(Heading(section.heading, section.level, line, end, chars, page))
    omitted = len(sections) - len(headings)
    return Outline(file.path, file.title, len(document.text), file.problem, headings, omitted)


def _numbered_lines(file: File, document: Document, numbers: re.Match[str]) -> Selection:
    """The text that comes from a LINE_RANGE of the source."""
    start, dash, end, skip = numbers.groups("")
    origins = document.origins or range(1, document.line_count() + 1)
    first = bisect_left(origins, int(start)) + 1
    last = len(origins) if dash and not end else bisect_right(origins, int(end or start))
    lines, skipped = document.text.split("\n"), int(skip or 0)
    while first <= last and skipped > len(lines[first - 1]):
        skipped -= len(lines[first - 1]) + 1
        first += 1
    if first > last:
        ending = f"it ends at line {origins[-1]}" if origins else "it is empty"
        raise WikimapError(f"{file.path} has no text in lines {numbers[0][1:]}; {ending}")
    return Selection(file, document, first, last, skipped)


def _block_lines(file: File, document: Document, block: str) -> tuple[int, int]:
    lines = Anchors(document).block(block)
    if lines:
        return lines
    blocks = closest("^" + block, pattern(r"(?m)\^[A-Za-z0-9-]+$").findall(document.text), 5)
    hint = f"nearest: {', '.join(blocks)}" if blocks else "it has none"
    raise WikimapError(f"{file.path} has no block ^{block}; {hint}")


def _page_lines(file: File, document: Document, first: int, last: int | None) -> tuple[int, int]:
    """Without `last`, to the end."""
    final = max(section.page for section in document.sections)
    if last is None:
        last = max(first, final)
    if not 0 < first <= last:
        raise WikimapError("pages count from 1, and a range goes upwards, as in #page=2-4")
    positions = [at for at, each in enumerate(document.sections) if first <= each.page <= last]
    if not positions:
        asked = f"page {first}" if first == last else f"pages {first}-{last}"
        ending = f"its last page with text is {final}" if final else "it has no pages"
        raise WikimapError(f"{file.path} has no text on {asked}; {ending}")
    return document.section_lines(positions[0])[0], document.section_lines(positions[-1])[1]


def _heading_begun(file: File, document: Document, anchor: str) -> int:
    """The position of the one section whose heading begins in some way."""
    headings = [section.heading for section in document.sections]
    start = "" if "=" in anchor else letters_of(anchor)  # `page=x` is no heading's beginning
    begun = [at for at, each in enumerate(headings) if start and letters_of(each).startswith(start)]
    if len(begun) == 1:
        return begun[0]
    nearest = closest(anchor, [headings[at] for at in begun] or headings, 5)
    fault = "several headings that begin with" if begun else "no heading"
    raise WikimapError(f"{file.path} has {fault} “{anchor}”; nearest: {'; '.join(nearest)}")


def _heading_lines(file: File, document: Document, anchor: str) -> tuple[int, int]:
    pages = pattern(r"(?:page|slide)=(\d{1,9})(?:-(\d{0,9}))?").fullmatch(anchor)
    if pages and pages[2] is not None:
        return _page_lines(file, document, int(pages[1]), int(pages[2]) if pages[2] else None)
    position = Anchors(document).heading(anchor)
    if position is None and pages:
        return _page_lines(file, document, int(pages[1]), int(pages[1]))  # which says what it has
    if position is None and document.bookmarks:
        return _heading_lines(file, document.by_bookmarks(), anchor)
    if position is None:
        position = _heading_begun(file, document, anchor)
    return document.section_lines(position, nested=True)


def select(finder: Finder, address: str, may_be_begun: bool = True) -> Selection:
    """The lines that DOC, DOC#Heading, DOC#^block, DOC#page=3 or DOC:10-40 names."""
    file, part = finder.address(address, may_be_begun)
    document = finder.index.load(file).document
    numbers = pattern(LINE_RANGE).match(part)
    if part in ("", "#") or (numbers and not document.text):  # an image is cited as `a.png:1`
        return Selection(file, document, 1, document.line_count(), is_whole=True)
    if numbers:
        return _numbered_lines(file, document, numbers)
    if part.startswith("#^"):
        return Selection(file, document, *_block_lines(file, document, part[2:]))
    return Selection(file, document, *_heading_lines(file, document, part[1:]))


def select_each(finder: Finder, lists: Iterable[str]) -> list[Selection]:
    """The addresses in some comma-separated lists. A path or heading may itself hold commas."""
    found = []
    for listed in lists:
        parts = listed.split(",")
        while parts:
            for size in range(min(len(parts), MAX_NAME_PARTS), 1, -1):
                with suppress(WikimapError):
                    found.append(select(finder, ",".join(parts[:size]).strip(), False))
                    break
            else:
                size = 1
                if parts[0].strip():
                    found.append(select(finder, parts[0].strip(), False))
            del parts[:size]
    return found


def cited_files(finder: Finder, lists: Iterable[str]) -> list[File]:
    return [selection.file for selection in select_each(finder, lists)]


def cited_pins(finder: Finder, memory: Memory, lists: Iterable[str]) -> list[Pin]:
    return [
        cited_pin(x.file, memory.guarded(x.file), () if x.is_whole else (x.first, x.last))
        for x in select_each(finder, lists)
    ]


def _address_from(selection: Selection, line: int, column: int) -> str:
    """Of the rest of a selection. That may start within a line, which in HTML may be a page."""
    file, document = selection.file, selection.document
    start, end = document.source_line(line), document.source_line(selection.last)
    before = document.text.split("\n", line)[document.text_line(start) - 1 : line - 1]
    skipped = sum(len(text) + 1 for text in before) + column
    return f"{file.path}:{start}-{end}+{skipped}" if skipped else f"{file.path}:{start}-{end}"


def _passage(selection: Selection, whole: str, chars: int) -> Passage:
    """The selected text, cut at the last line end within some characters, if it has one."""
    file, document, first, _, skipped, _ = selection
    text, rest = whole, None
    if len(whole) > chars:
        line_end = whole.rfind("\n", 0, chars + 1)
        if line_end >= 0:
            text = whole[:line_end]
            rest = _address_from(selection, first + text.count("\n") + 1, 0)
        else:
            text = whole[:chars]
            rest = _address_from(selection, first, skipped + chars)
    last = first + text.count("\n")
    pages = [
        PageStart(x.page, x.line) for x in document.sections if x.page and first <= x.line <= last
    ]
    return Passage(
        pages=pages or None,
        path=file.path,
        heading=document.sections[document.section_at(first)].heading,
        line=document.source_line(first),
        end=document.source_line(last),
        text=text,
        omitted_chars=len(whole) - len(text),
        next=rest,
        problem=file.problem,
    )


def read_passages(finder: Finder, addresses: Sequence[str], budget: Budget) -> Passages:
    """Short selections come whole, and the long ones share alike what is left of the budget."""
    selections = [select(finder, address) for address in addresses]
    texts = []
    for _, document, first, last, skipped, _ in selections:
        texts.append("\n".join(document.text.split("\n")[first - 1 : last])[skipped:])

    def cut_to(chars: int) -> Passages:
        return Passages(list(map(_passage, selections, texts, repeat(chars))))

    return budget.fullest(cut_to, min(budget.limit, LEAST_READ_CHARS), max(map(len, texts)))


# ---- Queries by property -------------------------------------------------------------------------


class Row(Record):
    path: str
    title: str
    properties: dict[str, list[str]]


class Table(Record):
    total: int
    results: list[Row]
    omitted: int = 0
    unknown: tuple[str, ...] | None = None  # what was asked for, but is in no document


class ValueCount(Record):
    value: str
    documents: int


class Tally(Record):
    key: str
    total: int  # of the documents that were counted
    counts: list[ValueCount]
    omitted: int = 0
    unknown: tuple[str, ...] | None = None


def query_notes(index: Index, text: str, order: str, fields: Sequence[str]) -> Table:
    """The documents whose properties meet every condition. `-key` sorts downwards."""
    catalogue, conditions = Catalogue(index), parse_conditions(text)
    key, shown = caseless(order.lstrip("-")), unique(map(caseless, fields))
    unknown = catalogue.unknown(conditions, filter(None, [key, *shown]))
    rows = [Row(f.path, f.title, catalogue.properties[f]) for f in catalogue.where(conditions)]
    ordered = [row for row in rows if row.properties.get(key)]
    ordered.sort(key=lambda row: comparable(row.properties[key][0]), reverse=order.startswith("-"))
    ordered += [row for row in rows if not row.properties.get(key)]
    if not shown:  # then what was asked about
        asked = unique([*(condition.key for condition in conditions), key])
        shown = [name for name in asked if name not in ("", "path", "title")]
    results = [_with_only(row, shown) for row in ordered]
    return Table(len(rows), results, unknown=tuple(unknown) or None)


def _with_only(row: Row, keys: Iterable[str]) -> Row:
    values = row.properties
    return row._replace(properties={key: values[key] for key in keys if values.get(key)})


def count_values(index: Index, text: str, key: str) -> Tally:
    """A property's values, commonest first. Those that a filter cannot tell apart are one."""
    catalogue, conditions, key = Catalogue(index), parse_conditions(text), caseless(key)
    files = catalogue.where(conditions)
    spellings: dict[str, list[str]] = defaultdict(list)
    for file in files:
        values = {fold(value): value for value in catalogue.properties[file].get(key, ())}
        for folded, value in values.items():
            spellings[folded].append(value)
    counts = [ValueCount(values[0], len(values)) for _, values in sorted(spellings.items())]
    counts.sort(key=lambda count: -count.documents)
    return Tally(
        key, len(files), counts, unknown=tuple(catalogue.unknown(conditions, [key])) or None
    )


# ---- Grep ----------------------------------------------------------------------------------------

GREP_BATCH = 500  # documents; the time limit is for each batch
GREP_LINE_CHARS = 240


class GrepOptions(Record):
    ignore_case: bool = False
    is_fixed: bool = False
    whole_words: bool = False
    context: int = 0
    only_files: bool = False


class NearLine(Record):
    line: int
    text: str


class GrepHit(Record):
    path: str
    heading: str
    line: int
    text: str
    context: list[NearLine] | None = None


class FileCount(Record):
    path: str
    lines: int


class GrepHits(Record):
    hits: list[GrepHit]
    total: int  # lines
    omitted: int
    files: list[FileCount] | None = None  # instead of the hits
    unknown: tuple[str, ...] | None = None
    marks: Marks | None = None


# Does the work of _matching_lines for a parent that has no alarm.
GREP_PROGRAM = """
import pickle, sys
expression, texts = pickle.load(sys.stdin.buffer)
found = (enumerate(map(expression.search, lines), 1) for lines in texts)
columns = [{number: match.start() for number, match in each if match} for each in found]
pickle.dump(columns, sys.stdout.buffer)
"""


def _matching_lines(
    expression: re.Pattern[str], texts: Sequence[Sequence[str]]
) -> list[dict[int, int]]:
    """For the lines of each text, the column of the match in each that has one.

    A pattern may never end, so it runs under an alarm or, where there is none, in a process.
    """
    import signal
    import threading

    def give_up(*_: object) -> Any:
        raise WikimapError(
            f"the pattern ran past the limit of {MAX_GREP_SECONDS:g} s; simplify it, or use -F"
        )

    if sys.platform != "win32" and threading.current_thread() is threading.main_thread():
        previous = signal.signal(signal.SIGALRM, give_up)
        signal.setitimer(signal.ITIMER_REAL, MAX_GREP_SECONDS)
        try:
            found = (enumerate(map(expression.search, lines), 1) for lines in texts)
            return [{number: match.start() for number, match in each if match} for each in found]
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous)
    import pickle
    import subprocess

    child, work = (
        [sys.executable, "-I", "-S", "-c", GREP_PROGRAM],
        pickle.dumps((expression, texts)),
    )
    try:
        done = subprocess.run(child, input=work, capture_output=True, timeout=MAX_GREP_SECONDS)
    except subprocess.TimeoutExpired:
        give_up()
    return list(pickle.loads(done.stdout))


def _grep_lines(document: Document) -> list[str]:
    lines = composed(document.text).split("\n")
    return lines if lines[-1] else lines[:-1]


def _grep_hits(
    file: File, document: Document, columns: dict[int, int], context: int
) -> Iterator[GrepHit]:
    """A line near two hits is given once, with the first."""
    lines, given = _grep_lines(document), set(columns)
    for number, column in columns.items():
        around = range(max(1, number - context), min(len(lines), number + context) + 1)
        near = [
            NearLine(document.source_line(other), lines[other - 1][:GREP_LINE_CHARS])
            for other in around
            if other not in given
        ]
        given.update(around)
        heading = document.sections[document.section_at(number)].heading
        shown = cut_around(lines[number - 1], column, GREP_LINE_CHARS)
        line = document.source_line(number)
        yield GrepHit(file.path, heading, line, shown, near if context else None)


def _expression(source: str, options: GrepOptions) -> re.Pattern[str]:
    source = composed(re.escape(source) if options.is_fixed else source)
    if options.whole_words:
        flags = leading(r"(?:\(\?[a-zA-Z]+\))*", source)  # such as (?i), which must come first
        source = rf"{flags}(?<!\w)(?:{source[len(flags) :]})(?!\w)"
    try:
        return re.compile(source, re.IGNORECASE if options.ignore_case else 0)
    except (re.error, OverflowError, RecursionError) as error:
        raise WikimapError(f"not a regular expression ({error}); for plain text use -F") from None


def _grepped(
    index: Index, files: Sequence[File], expression: re.Pattern[str]
) -> Iterator[tuple[File, Document, dict[int, int]]]:
    for start in range(0, len(files), GREP_BATCH):
        batch = files[start : start + GREP_BATCH]
        documents = list(map(index.document, batch))
        found = _matching_lines(expression, list(map(_grep_lines, documents)))
        yield from filter(itemgetter(2), zip(batch, documents, found))


def grep(
    index: Index,
    source: str,
    options: GrepOptions,
    folder: str,
    allowed: set[int] | None,
    count: int,
) -> GrepHits:
    expression = _expression(source, options)
    files = [file for file in index.files() if is_under(file.path, folder)]
    if folder and not files:
        return GrepHits([], 0, 0, unknown=(unknown_folder(index, folder),))
    if allowed is not None:
        files = [file for file in files if file.id in allowed]
    hits: list[GrepHit] = []
    counts = []
    for file, document, columns in _grepped(index, files, expression):
        counts.append(FileCount(file.path, len(columns)))
        if not options.only_files:
            room = count - len(hits) if count else None
            hits += islice(_grep_hits(file, document, columns, options.context), room)
    total = sum(each.lines for each in counts)
    marks = Marks([each.path for each in counts], expression)
    if options.only_files:
        shown = counts[: count or None]
        return GrepHits([], total, len(counts) - len(shown), shown, marks=marks)
    return GrepHits(hits, total, total - len(hits), marks=marks)


# ---- Context -------------------------------------------------------------------------------------

EXCERPT_SHARE = 0.75  # of the budget goes to the best units, before any section is made whole
LINKED_DOCUMENTS = 3


class Cutting(Record):
    """A section, or the best parts of it."""

    path: str
    heading: str
    line: int
    end: int
    text: str  # verbatim, with a line `…` for each gap
    whole: bool
    date: str
    shown: Sequence[Excerpt]
    status: str | None = None
    linked: bool | None = None  # it is here because a better one links to it, or contradicts it
    doubts: list[Doubt] | None = None  # about its file, if it is the first from there


class Context(Record):
    details: Recalled
    sections: list[Cutting]  # best first
    weak: bool
    omitted: int  # the notes that are left out, and the sections that are not whole
    marks: Marks
    nearby: list[str] | None = None


class ContextBuilder:
    """Fills a budget with one cutting for each section."""

    def __init__(self, memory: Memory, ranking: Ranking, context: Context, budget: Budget) -> None:
        self._memory, self._ranking, self._index = memory, ranking, memory.index
        self._context, self._budget = context, budget
        self._excerpters: dict[str, Excerpter] = {}
        self._cuttings: list[Cutting] = []

    def _cutting(self, file: File, excerpts: Sequence[Excerpt], whole: bool = False) -> Cutting:
        excerpts = sorted(excerpts, key=attrgetter("line"))
        date, status = date_and_status(self._index, file)
        return Cutting(
            path=file.path,
            heading=self._index.load(file).document.sections[excerpts[0].section].heading,
            line=excerpts[0].line,
            end=excerpts[-1].end,
            text="\n…\n".join(excerpt.text for excerpt in excerpts),
            whole=whole,
            date=date,
            shown=excerpts,
            status=status,
        )

    def _cuttings_of(self, chosen: Sequence[Candidate]) -> list[Cutting]:
        sections: dict[tuple[File, int], list[Excerpt]] = {
            (each.excerpter.file, each.excerpter.document.section_at(each.unit.first)): []
            for each in chosen
        }
        for file, excerpts in excerpts_by_file(chosen).items():
            for excerpt in excerpts:
                sections.setdefault((file, excerpt.section), []).append(excerpt)
        return [self._cutting(file, excerpts) for (file, _), excerpts in sections.items()]

    def _with(self, cuttings: list[Cutting]) -> Context:
        omitted = self._context.omitted + sum(not cutting.whole for cutting in cuttings)
        firsts = {cutting.path: cutting for cutting in reversed(cuttings)}
        sections = [
            x._replace(doubts=file_doubts(self._memory, x.path)) if firsts[x.path] is x else x
            for x in cuttings
        ]
        return self._context._replace(sections=sections, omitted=omitted)

    def _try(self, cuttings: list[Cutting]) -> None:
        if self._budget.fits(self._with(cuttings)):
            self._cuttings = cuttings

    def add_best(self, chosen: Sequence[Candidate]) -> None:
        self._excerpters.update((each.excerpter.file.path, each.excerpter) for each in chosen)
        part = self._budget._replace(limit=math.ceil(EXCERPT_SHARE * self._budget.limit))

        def with_units(count: int) -> Context:
            return self._with(self._cuttings_of(chosen[:count]))

        self._try(part.fullest(with_units, min(1, len(chosen)), len(chosen)).sections)
        if chosen and not self._cuttings:  # there is an answer, but no room for it
            self._context = self._context._replace(omitted=self._context.omitted + 1)

    def _linked(self) -> list[File]:
        """The other documents that the cuttings link to, best for the question first."""
        paths: set[str] = set()
        for cutting in self._cuttings:
            links = self._index.links_from(self._excerpters[cutting.path].file)
            paths.update(link.dest for link in links if cutting.line <= link.line <= cutting.end)
        paths -= {cutting.path for cutting in self._cuttings}
        files = [file for file in map(self._index.file, sorted(paths)) if file and file.words]
        allowed = self._ranking.phrasings[0].query.where
        files = [file for file in files if allowed is None or file.id in allowed]
        return sorted(files, key=lambda file: -self._ranking.scores.get(file.id, 0))

    def _add_one_of_each(self, files: Sequence[File]) -> None:
        gleaning = Gleaning(self._ranking, files[:LINKED_DOCUMENTS], None)
        for file, unit in gleaning.best.items():
            self._excerpters[file.path] = gleaning.excerpters[file]
            cutting = self._cutting(file, gleaning.excerpters[file].excerpts([unit]))
            self._try([*self._cuttings, cutting._replace(linked=True)])

    def add_opposed(self) -> None:
        """The other side of each contradiction, whatever the filters say."""
        paths = unique(cutting.path for cutting in self._cuttings)
        cited = [path for note in self._context.details.notes for path in note.sources]
        doubts = [doubt for path in paths + cited for doubt in edge_doubts(self._memory, [path])]
        others = unique(doubt.other for doubt in doubts if doubt.other not in paths)
        self._add_one_of_each([file for file in map(self._index.file, others) if file])

    def add_linked(self) -> None:
        self._add_one_of_each(self._linked())

    def make_whole(self) -> None:
        """Grow each cutting to its section, best first, if there is room."""
        for place, cutting in enumerate(self._cuttings):
            excerpter, position = self._excerpters[cutting.path], cutting.shown[0].section
            first, last = excerpter.document.section_lines(position)
            size = excerpter.lines.offsets[last] - excerpter.lines.offsets[first - 1]
            if size < 2 * (self._budget.limit or math.inf):  # else it is not worth reading through
                whole = self._cutting(excerpter.file, [excerpter.whole_section(position)], True)
                whole = whole._replace(linked=cutting.linked)
                self._try([*self._cuttings[:place], whole, *self._cuttings[place + 1 :]])

    def context(self) -> Context:
        return self._with(self._cuttings)


def build_context(
    memory: Memory, questions: Sequence[str], scope: Scope, budget: Budget
) -> Context:
    """Notes first. Then the units that a search would give, and then their whole sections."""
    ranking = with_pages_first(memory, rank(memory.index, questions, scope))
    files = ranking.best(MOST_RESULTS)
    gleaning = Gleaning(ranking, files, budget.limit)
    gleaning.spending = CONFIDENT  # the same notes as a search finds
    recalled, _ = Recall(memory, ranking, gleaning.worthwhile()).recalled()
    gleaning.spending = UNSTINTED._replace(floor=CONFIDENT.floor / 10)  # whole sections follow
    nearby = nearby_names(ranking, [file.path for file in files]) if ranking.is_weak else []
    bare = Context(recalled, [], ranking.is_weak, 0, marks_of(ranking, files), nearby or None)

    def with_notes(count: int) -> Context:
        shown = recalled.first(count)
        return bare._replace(details=shown, omitted=recalled.size() - shown.size())

    context = budget.fullest(with_notes, 0, MAX_NOTES + MAX_RELATED)
    builder = ContextBuilder(memory, ranking, context, budget)
    builder.add_best(gleaning.worthwhile())
    builder.add_opposed()
    builder.add_linked()
    builder.make_whole()
    return builder.context()


# ---- MAP.md --------------------------------------------------------------------------------------

MAP_FOLDERS, MAP_ROWS, MAP_EXAMPLES = 40, 12, 5
MAP_LABEL_CHARS = 70


def as_text(text: str, limit: int = MAP_LABEL_CHARS) -> str:
    """Someone's words, made safe to put into markdown."""
    shown = "".join(filter(str.isprintable, one_line(text, limit)))
    # Also the first of `%%`, which opens a comment, and a `_` that could open emphasis.
    return pattern(r"[\\`*\[\]<>#|$&]|%(?=%)|(?<![^\W_])_").sub(r"\\\g<0>", shown)


def as_code(text: str) -> str:
    shown = "".join(char if char.isprintable() else "?" for char in one_line(text, 120))
    return "`" + shown.replace("`", "?") + "`"


def percent_encoded(text: str, unsafe: str) -> str:
    """`unsafe` is the inside of a character class."""

    def escaped(char: re.Match[str]) -> str:
        return "".join(f"%{byte:02X}" for byte in char[0].encode())

    return pattern(f"[\0-\x1f\x7f-\x9f{unsafe}]").sub(escaped, text)


def _map_section(heading: str, rows: Sequence[str], total: int = 0, command: str = "") -> list[str]:
    """Some rows out of a total, and the command that lists the others."""
    lines = [f"- {row}" for row in rows]
    if total > len(rows):
        lines.append(f"- … {total - len(rows):,} more: `wikimap {command}`")
    return ["", f"## {heading}", "", *lines] if lines else []


def folder_groups(paths: Sequence[str], most: int, base: int = 0) -> dict[str, list[int]]:
    """The positions of paths by folder, with folders cut to the greatest depth that has few."""
    by_folder = defaultdict(list)
    for position, path in enumerate(paths):
        by_folder[path[: path.rfind("/") + 1]].append(position)
    depth = max((folder.count("/") for folder in by_folder), default=0)
    while len(by_folder) > most and depth > base + 1:
        depth, finer, by_folder = depth - 1, by_folder, defaultdict(list)
        for folder, positions in finer.items():
            by_folder["".join(part + "/" for part in folder.split("/")[:-1][:depth])] += positions
    return dict(sorted(by_folder.items()))


class MapWriter:
    """The text of MAP.md. Every list is capped, so that a huge vault has a small map too."""

    def __init__(self, memory: Memory, location: str) -> None:
        self.memory, self.index = memory, memory.index
        self._up = "../" * location.count("/")
        self.listing = self.index.listing()

    def link(self, path: str, title: str = "") -> str:
        return f"[{as_text(title or stem_of(path))}]({self._up}{percent_encoded(path, URL_UNSAFE)})"

    def text(self) -> str:
        words = sum(self.index.word_counts())
        hubs = [
            f"{self.link(hub.path, hub.title)} ← {plural(hub.sources, 'link')}"
            for hub in self.index.most_linked(MAP_ROWS)
        ]
        recent = [self.link(file.path, file.title) for file in self.index.newest_files(10)]
        edges, notes = self.memory.edge_freshness(), self.memory.note_freshness()
        joins = list(map(self._join, self.memory.fresh_edges()[:MAP_ROWS]))
        newest = map(NoteEntry, self.index.newest_holding(NoteEntry.type_name, MAP_ROWS))
        questions = [as_text(note.question) for note in newest]
        lines = [
            MAP_TITLE,
            "",
            f"> {MAP_NOTICE}; do not edit. Refresh: `wikimap update`",
            f"> {plural(len(self.listing), 'file')} · ~{words:,} words",
            *self._directories(),
            *self._purposes(),
            *_map_section("Hubs (most backlinks)", hubs),
            *_map_section("Recently changed", recent),
            *self._tags(),
            *self._requirements(),
            *self._saved("Inferred connections", joins, edges, "edges"),
            *self._saved("Semantic notes", questions, notes, "notes"),
            *self._health(notes.stale, edges.stale),
        ]
        return "\n".join(lines) + "\n"

    def _directories(self) -> list[str]:
        groups, rows = folder_groups([path for path, _, _ in self.listing], MAP_FOLDERS), []
        largest = sorted(groups, key=lambda folder: -len(groups[folder]))[:MAP_FOLDERS]
        for folder in sorted(largest):
            members = groups[folder]
            titles = [as_text(one_line(self.listing[at][1], 40)) for at in members[:MAP_EXAMPLES]]
            if len(members) > MAP_EXAMPLES:
                titles.append("…")
            rows.append(f"{as_code(folder or './')} ({len(members)}): {' · '.join(titles)}")
        return _map_section("Directories", rows, len(groups), "map --print --budget 0")

    def _purposes(self) -> list[str]:
        rows = [
            f"{as_code(entry.name)}: {as_text(entry.description, 2 * MAP_LABEL_CHARS)}"
            for entry in self.memory.purposes()
        ]
        return _map_section(
            "Purposes (`search --purpose`)", rows[:MAP_FOLDERS], len(rows), "purposes"
        )

    def _tags(self) -> list[str]:
        counts = Counter(filter(None, "\n".join(row[2] for row in self.listing).split("\n")))
        rows = [f"{as_code(tag)} ({count})" for tag, count in counts.most_common(2 * MAP_ROWS)]
        return _map_section("Tags", rows, len(counts), "query --count-by tags")

    def _requirements(self) -> list[str]:
        shared = sorted(
            (-len(docs), id_) for id_, docs in self.index.requirements().items() if len(docs) > 1
        )
        rows = [f"{id_} ({-count} docs): `wikimap links {id_}`" for count, id_ in shared[:MAP_ROWS]]
        return _map_section("Cross-document requirement IDs", rows, len(shared), "grep REQ-")

    def _join(self, edge: Edge) -> str:
        ends = f"{self.link(edge.src)} ↔ {self.link(edge.dst)}"
        return f"{ends}: {as_text(edge.relation)} ({as_text(edge.origin)})"

    @staticmethod
    def _saved(title: str, newest: Sequence[str], counts: Freshness, command: str) -> list[str]:
        if not any(counts):
            return []
        heading = f"{title} ({counts.fresh} fresh / {counts.stale} stale)"
        return _map_section(heading, newest or ["none is fresh"], counts.fresh, command)

    def _health(self, stale_notes: int, stale_edges: int) -> list[str]:
        broken, unindexed = unresolved_links(self.index)
        elsewhere = "links to unindexed files (on disk, not in the index)"
        rows = [
            self._count("orphan docs (no links in or out)", unlinked_pages(self.memory), as_code),
            self._count("broken links (target missing)", broken, self._place),
            self._count(elsewhere, unindexed, self._place),
            f"stale semantics: {plural(stale_notes, 'note')}, {plural(stale_edges, 'edge')}",
        ]
        return _map_section("Health", rows)

    @staticmethod
    def _place(each: Unresolved) -> str:
        return f"{as_code(written(each.link))} in {as_code(each.link.source)}"

    @staticmethod
    def _count(label: str, items: Sequence[T], show: Callable[[T], str]) -> str:
        examples = f", such as {', '.join(map(show, items[:3]))}" if items else ""
        return f"{label}: {len(items)}{examples}"


# ---- The map for an agent ------------------------------------------------------------------------

UNINFORMATIVE_PROPERTIES = ("title", "cssclasses", "cssclass", "permalink", "publish")
MAP_DETAILS = 6  # properties, sections and links for each note
CHARS_PER_FOLDER = 130  # of the room: about two lines, as folders get half of it


class Overview(Record):
    folder: str
    view: str  # details, notes or folders
    documents: int
    left_out: int
    text: str


def _note_line(file: File, folder: str) -> str:
    name = inline(file.path[len(folder) + 1 :] if folder else file.path)
    if fold(file.title) == fold(stem_of(file.path)):
        return name
    return f"{name} — {one_line(file.title, MAP_LABEL_CHARS)}"


def _detail_row(name: str, items: Sequence[str]) -> str:
    row = f"  {name}: {' · '.join(items[:MAP_DETAILS])}"
    return f"{row} (+{len(items) - MAP_DETAILS})" if len(items) > MAP_DETAILS else row


def _detailed_lines(index: Index, file: File, folder: str) -> str:
    document = index.document(file)
    properties = [
        f"{key}={one_line(', '.join(values), 40)}"
        for key, values in document.properties
        if values and key not in UNINFORMATIVE_PROPERTIES
    ]
    sections = [one_line(each.heading, 40) for each in document.sections if each.level == 2]
    linked = [link.dest for link in index.links_from(file) if link.dest not in ("", file.path)]
    details = {
        "properties": properties,
        "sections": sections,
        "links": unique(map(stem_of, linked)),
    }
    rows = [_detail_row(name, items) for name, items in details.items() if items]
    return "\n".join([_note_line(file, folder), *map(inline, rows)])


class FolderMap:
    """The views of a folder, from the fullest to the briefest."""

    def __init__(self, memory: Memory, folder: str) -> None:
        index = self.index = memory.index
        self.folder = folder
        everything = [file for file in index.files() if is_under(file.path, folder)]
        if folder and not everything:
            raise WikimapError(unknown_folder(index, folder))
        self.files = [file for file in everything if not file.format.is_image]
        name = one_line(folder, 80) + "/" if folder else "vault"
        self._head = f"{name}: {plural(len(self.files), 'document')}"
        if len(self.files) < len(everything):
            self._head += f", and {plural(len(everything) - len(self.files), 'image')} (not listed)"
        if memory.purposes() and not folder:
            self._head += "; purposes: " + inline(
                one_line(", ".join(x.name for x in memory.purposes()))
            )

    def _overview(self, view: str, lines: Iterable[str], left_out: int = 0) -> Overview:
        text = "\n".join([self._head, *lines])
        return Overview(self.folder, view, len(self.files), left_out, text)

    def fullest(self, budget: Budget) -> Overview:
        if self.folder:
            details = (_detailed_lines(self.index, file, self.folder) for file in self.files)
            lines = fitting(details, budget.limit or math.inf)  # reads no more files than could fit
            if len(lines) == len(self.files) and budget.fits(self._overview("details", lines)):
                return self._overview("details", lines)
        lines = [_note_line(file, self.folder) for file in self.files]
        if self.folder:
            lines.append(f"… properties, sections and links left out; {RAISE_BUDGET}")
        if budget.fits(self._overview("notes", lines)):
            return self._overview("notes", lines)
        return budget.fullest(self._summary, 0, budget.limit)

    @cached_property
    def _most_linked(self) -> list[str]:
        inbound = Counter(dest for _, dest in self.index.link_pairs())
        ranked = sorted(self.files, key=lambda file: -inbound[file.id])
        return [f"  {_note_line(file, '')} ← {inbound[file.id]}" for file in ranked]

    def _summary(self, room: int) -> Overview:
        """Folders in half of the room, then the most linked notes."""
        depth = self.folder.count("/") + 1 if self.folder else 0
        groups = folder_groups([file.path for file in self.files], room // CHARS_PER_FOLDER, depth)
        largest = sorted(groups, key=lambda name: -len(groups[name]))
        rows = fitting(
            (f"  {inline(name) or './'} ({len(groups[name])})" for name in largest), room / 2
        )
        lines = ["Folders:", *sorted(rows)]
        if len(rows) < len(groups):
            lines.append(f"  … {len(groups) - len(rows)} smaller folders")
        lines.append("Most linked:")
        kept = fitting(chain(lines, self._most_linked), room)
        left_out = len(self.files) - max(0, len(kept) - len(lines))
        kept.append(f"… {plural(left_out, 'document')} left out; use --folder F, or {RAISE_BUDGET}")
        return self._overview("folders", kept, left_out)


# ==================================================================================================
# Edits
# ==================================================================================================

SET_ASIDE_JOURNAL = f"{LOCAL_FOLDER}/journal-of-another-copy.json"
TRASH_FOLDER = ".trash"
GRAPHIFY_FOLDER, GRAPHIFY_IGNORE, GRAPHIFY_ANSWERS = "graphify-out", ".graphifyignore", "memory"


class Rewrite(Record):
    path: str  # before any move
    before: bytes | None  # None for a new file
    after: bytes


class Move(Record):
    """Of a file or a folder."""

    old: str
    new: str

    def of(self, path: str) -> str:
        """Where a path is afterwards."""
        if (path + "/").startswith(self.old + "/"):
            return self.new + path[len(self.old) :]
        return path

    def backwards(self) -> Move:
        return Move(self.new, self.old)


class Plan(Record):
    """One change to the vault. The move is made first, and then the other parts in this order."""

    title: str
    rewrites: Sequence[Rewrite] = ()
    move: Move | None = None
    links_only: bool = False  # the rewrites touch only links, so fresh pins stay fresh
    entries: Sequence[Entry] = ()  # for the log
    removals: Sequence[str] = ()

    def is_empty(self) -> bool:
        return not (self.rewrites or self.move or self.entries or self.removals)

    def moved(self, path: str) -> str:
        return self.move.of(path) if self.move else path


class Proposal(Record):
    """A plan, and what the user is told of it."""

    plan: Plan
    details: object  # a record of the command's own
    remarks: Sequence[str] = ()


COMPARED_LINES = 1000  # difflib's time grows with the square of their number


def _changed_runs(old: Sequence[str], new: Sequence[str]) -> Iterator[tuple[int, int, int, int]]:
    """The start and end, in the old lines and in the new, of each stretch that differs."""
    from difflib import SequenceMatcher

    head = shared_prefix(old, new)
    tail = shared_prefix(old[head:][::-1], new[head:][::-1])
    before, after = old[head : len(old) - tail], new[head : len(new) - tail]
    if len(before) * len(after) <= COMPARED_LINES**2:
        for kind, *bounds in SequenceMatcher(None, before, after).get_opcodes():
            if kind != "equal":
                start, end, first, last = (head + bound for bound in bounds)
                yield start, end, first, last
    elif len(before) == len(after):  # as when links are rewritten
        yield from ((at, at + 1, at, at + 1) for at in range(len(old)) if old[at] != new[at])
    else:
        yield head, len(old) - tail, head, len(new) - tail


def _hunk_range(start: int, end: int) -> str:
    return str(end) if end - start == 1 else f"{start + (end > start)},{end - start}"


def _hunks(old: Sequence[str], new: Sequence[str]) -> Iterator[str]:
    """As in a unified diff, with one line around each change."""
    groups: list[list[tuple[int, int, int, int]]] = []
    for run in _changed_runs(old, new):
        if groups and run[0] - groups[-1][-1][1] <= 2:
            groups[-1].append(run)
        else:
            groups.append([run])
    for group in groups:
        above, below = min(1, group[0][0]), min(1, len(old) - group[-1][1])
        at, stop = group[0][0] - above, group[-1][1] + below
        new_range = _hunk_range(group[0][2] - above, group[-1][3] + below)
        yield f"@@ -{_hunk_range(at, stop)} +{new_range} @@\n"
        for start, end, first, last in group:
            yield from (" " + line for line in old[at:start])
            yield from ("-" + line for line in old[start:end])
            yield from ("+" + line for line in new[first:last])
            at = end
        yield from (" " + line for line in old[at:stop])


def plan_diff(plan: Plan, saved_codec: str) -> str:
    lines: list[str] = []
    if plan.move:
        lines += inline(f"rename from {plan.move.old}"), inline(f"rename to {plan.move.new}")
    for path, before, after in plan.rewrites:
        lines.append("--- /dev/null" if before is None else inline(f"--- a/{path}"))
        lines.append(inline(f"+++ b/{plan.moved(path)}"))
        old, new = _diff_lines(before or b"", saved_codec), _diff_lines(after, saved_codec)
        for line in _hunks(old, new):
            lines.append(line.rstrip("\n"))
            if not line.endswith("\n"):
                lines.append("\\ No newline at end of file")
    lines += [inline(f"delete {path}") for path in plan.removals]
    return "\n".join(lines)


def _diff_lines(data: bytes, saved_codec: str) -> list[str]:
    text = encoding_of(data, markup=True, saved=saved_codec).decode(data)
    return pattern(r"[^\n]*\n|[^\n]+").findall(text)


# ---- Applying a plan -----------------------------------------------------------------------------
# The whole plan goes into a journal before any of it is done, and each step may safely be done
# twice. So whatever cuts an edit short, the next one can finish it.


# What Windows refuses: `a:b`, `a.`, a very long name, `con.md`.
UNPORTABLE_NAME = r'(?i).*[<>:"|?*\\].*|.*[. ]|.{200,}|(?:con|prn|aux|nul|com\d|lpt\d)(?:\..*)?'
DETOUR = ".renaming"  # some file systems ignore a rename that changes only the letter case


def is_portable(path: str) -> bool:
    return path.isprintable() and not any(map(pattern(UNPORTABLE_NAME).fullmatch, path.split("/")))


def editable(vault: Vault, path: str, may_trash: bool = False) -> str:
    """Where a document is on disk, if it is one that we may change."""
    names, barred = path.lower().split("/"), ALWAYS_IGNORED - {TRASH_FOLDER if may_trash else ""}
    if {"", ".", ".."}.isdisjoint(names) and barred.isdisjoint(names):
        real = vault.writable(path)
        if barred.isdisjoint(real[len(vault.root) :].lower().split(os.sep)):
            return real
    raise WikimapError(f"{path} is not a place for a document; choose a path inside the vault")


def _check_place(vault: Vault, path: str) -> None:
    if sys.platform == "win32" and not is_portable(path):
        raise WikimapError(f"Windows does not allow the name {path}; nothing was written")
    folder = os.path.dirname(editable(vault, path, may_trash=True))
    while not os.path.lexists(folder):
        folder = os.path.dirname(folder)
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise WikimapError(
            f"cannot write {path}: {folder} is not a writable folder; nothing was written"
        )
    if any(len(os.fsencode(part)) > 255 for part in path.split("/")):
        raise WikimapError(f"{one_line(path)} is too long a name; nothing was written")


def _check_ready(vault: Vault, plan: Plan) -> None:
    """Refuse now whatever could be known to stop the edit half way."""
    for path, before, _ in plan.rewrites:
        if vault.read(path) != before:
            raise WikimapError(
                f"{path} changed while the edit was planned; nothing was written; run it again"
            )
        if before is not None and not os.access(editable(vault, path), os.W_OK):
            raise WikimapError(f"{path} is read-only; nothing was written")
        _check_place(vault, path)
    for path in plan.move or ():
        _check_place(vault, path)


class PendingRewrite(Record):
    path: str  # before any move
    expected: str | None  # the hash of the bytes that may be replaced; None for a new file
    after: bytes


class Journal(Record):
    """A plan, as it waits on disk until all of it is done."""

    plan: Plan  # without its rewrites, whose old bytes need not be kept
    rewrites: Sequence[PendingRewrite]
    inode: int  # of what is to move, to tell it from a file that takes its place afterwards

    @staticmethod
    def of(plan: Plan, vault: Vault) -> Journal:
        rewrites = [PendingRewrite(path, _hash_of(old), new) for path, old, new in plan.rewrites]
        stamp = vault.stamp(plan.move.old) if plan.move else None
        return Journal(plan._replace(rewrites=()), rewrites, stamp.inode if stamp else 0)

    def is_move_due(self, vault: Vault) -> bool:
        move = self.plan.move
        stamp = vault.stamp(move.old) if move and _is_listed(vault, move.old) else None
        return bool(move and stamp and (stamp.inode == self.inode or not vault.exists(move.new)))

    def encoded(self, seal: str) -> bytes:
        fields = {
            "seal": seal,
            "title": self.plan.title,
            # Latin-1 gives each byte a character, so that JSON can hold any file.
            "rewrites": [(path, old, new.decode("latin-1")) for path, old, new in self.rewrites],
            "move": self.plan.move,
            "inode": self.inode,
            "records": [entry.fields for entry in self.plan.entries],
            "removals": self.plan.removals,
        }
        return json.dumps(fields).encode()

    @staticmethod
    def decoded(data: bytes) -> Journal:
        fields = json.loads(data)
        plan = Plan(
            title=str(fields["title"]),
            move=Move(*fields["move"]) if fields["move"] else None,
            entries=list(map(Entry, fields["records"])),
            removals=fields["removals"],
        )
        rewrites = [
            PendingRewrite(path, old, new.encode("latin-1"))
            for path, old, new in fields["rewrites"]
        ]
        return Journal(plan, rewrites, fields["inode"])


def _repin(path: str, before: bytes, after: bytes, settings: Settings) -> Repin:
    @lru_cache(maxsize=None)
    def document() -> GuardedDocument:
        extension = settings.read_as(path)
        parsed = parse_document(after, extension, settings.encoding)
        return GuardedDocument(parsed, FORMATS[extension].is_typed)

    return Repin(pin_of(path, before), pin_of(path, after), document)


def _with_carried_pins(memory: Memory, plan: Plan) -> Plan:
    """They are worked out now, while it can still be seen which pins hold."""
    repins = []
    for path, before, after in plan.rewrites if plan.links_only else ():
        repins.append(_repin(path, before or b"", after, memory.vault.settings))
    is_moving = plan.move and not is_under(plan.move.new, TRASH_FOLDER)
    carried = carry_pins(memory, plan.moved, repins) if repins or is_moving else []
    return plan._replace(entries=[*carried, *memory.in_order(plan.entries)])


def apply_plan(memory: Memory, plan: Plan) -> None:
    vault = memory.vault
    with vault.lock():
        journal = Journal.of(_with_carried_pins(memory, plan), vault)
        _check_ready(vault, plan)
        if vault.exists(JOURNAL_FILE):  # ours would have been finished by now
            os.replace(vault.on_disk(JOURNAL_FILE), vault.writable(SET_ASIDE_JOURNAL))
        vault.write(JOURNAL_FILE, journal.encoded(vault.consent.seal()))
        sync_folder(vault.on_disk(STATE_FOLDER))
        try:
            if plan.move:  # the step that a system is likeliest to refuse
                _move(vault, *plan.move)
        except OSError as error:
            os.unlink(vault.on_disk(JOURNAL_FILE))
            raise WikimapError(
                f"`{plan.title}` failed ({error.strerror}); nothing was changed"
            ) from None
        finish_edit(vault, journal)


def unfinished_edit(vault: Vault) -> Journal | None:
    """Only one that this copy began. Another's journal could tell us to write anything."""
    if not vault.exists(JOURNAL_FILE):
        return None
    data, seal = vault.read(JOURNAL_FILE) or b"", vault.consent.seal()
    if not (seal and data.startswith(json.dumps({"seal": seal})[:-1].encode())):
        vault.notify(f"{JOURNAL_FILE} was not written by this copy, and is not carried out")
        return None
    try:
        return Journal.decoded(data)
    except (ValueError, TypeError, KeyError, AttributeError):
        raise WikimapError(
            f"{JOURNAL_FILE} is damaged; check the documents with `fix-links`, then delete it"
        ) from None


def finish_edit(vault: Vault, journal: Journal) -> None:
    """Carry out what is left of a journal's plan."""
    plan = journal.plan
    try:
        if plan.move and journal.is_move_due(vault):
            _move(vault, *plan.move)
        elif plan.move and not vault.exists(plan.move.new) and vault.exists(plan.move.new + DETOUR):
            _move(vault, plan.move.new + DETOUR, plan.move.new)
        for path, expected, after in journal.rewrites:
            _rewrite(vault, plan.moved(path), expected, after)
        _update_log(vault, plan.entries)
        for path in plan.removals:
            _remove_artifact(vault, path)
    except OSError as error:
        raise WikimapError(
            f"`{plan.title}` stopped half way ({describe(error)}); no document is torn; "
            f"remove the cause and run it again, or give it up by deleting {JOURNAL_FILE}"
        ) from None
    os.unlink(vault.on_disk(JOURNAL_FILE))


def _hash_of(data: bytes | None) -> str | None:
    return None if data is None else sha256(data)


def _rewrite(vault: Vault, path: str, expected: str | None, after: bytes) -> None:
    current = vault.read(path)
    if _hash_of(current) == expected:
        replace_file(editable(vault, path), after)
        sync_folder(os.path.dirname(vault.on_disk(path)))
    elif current != after:
        vault.notify(f"{path} was edited meanwhile and is left as it is; check it with `fix-links`")


def _is_listed(vault: Vault, path: str) -> bool:
    """Whether a path exists in this very letter case, even where the file system ignores case."""
    return vault.exists(path) and vault.spelling(path) == path


def _is_taken(vault: Vault, old: str, new: str) -> bool:
    """By another file or folder, in any letter case or Unicode form."""
    there = vault.spelling(new)
    return vault.exists(there) and there != old


def _move(vault: Vault, old: str, new: str) -> None:
    editable(vault, old)
    editable(vault, new, may_trash=True)
    if _is_taken(vault, old, new):
        raise FileExistsError(0, f"{new} now exists")
    os.makedirs(os.path.dirname(vault.on_disk(new)), exist_ok=True)
    os.rename(vault.on_disk(old), vault.on_disk(new))
    if caseless(old) == caseless(new) and _is_listed(vault, old) and not vault.exists(new + DETOUR):
        os.rename(vault.on_disk(old), vault.on_disk(new + DETOUR))
        os.rename(vault.on_disk(new + DETOUR), vault.on_disk(new))
    for path in old, new:
        sync_folder(os.path.dirname(vault.on_disk(path)))


def _update_log(vault: Vault, entries: Sequence[Entry]) -> None:
    saved = set(log_lines(vault)) if entries else set()  # by an earlier try
    append_entries(vault, [entry for entry in entries if line_of(entry) not in saved])


def _remove_artifact(vault: Vault, path: str) -> None:
    """The only deletion of anything that is not ours, so it checks again what it is given."""
    import shutil

    folder, name = posixpath.split(path)
    is_inside = posixpath.basename(folder) == GRAPHIFY_FOLDER and name not in ("", ".", "..")
    if not is_inside and name not in (GRAPHIFY_FOLDER, GRAPHIFY_IGNORE):
        raise WikimapError(f"{path} is no artifact of graphify; delete {JOURNAL_FILE}")
    location = os.path.join(vault.writable(folder) if folder else vault.root, name)
    if os.path.isdir(location) and not os.path.islink(location):
        shutil.rmtree(location)
    elif os.path.lexists(location):
        os.unlink(location)


# ---- Changing text without changing its other bytes ----------------------------------------------


class Splice(Record):
    start: int
    end: int
    text: str


class SourceText:
    """A file's text with LF line ends, decoded so that every place maps back to its bytes."""

    def __init__(self, path: str, data: bytes, settings: Settings) -> None:
        self.path, self.data, self._settings = path, data, settings
        self.format = FORMATS.get(settings.read_as(path), UNINDEXED)
        encoding = encoding_of(data, self.format.is_markup, settings.encoding)
        self.codec, self.bom, self.is_guess = encoding
        # Either handler lets what is not valid text come back as the bytes that it was.
        is_wide = self.codec.startswith(("utf-16", "utf-32"))
        self._errors = "surrogatepass" if is_wide else "surrogateescape"
        try:
            self._raw = self._decoded(data)
        except UnicodeError:
            raise WikimapError(
                f"{path} is not sound {self.codec}, so it cannot be edited safely"
            ) from None
        self.text = unix_lines(self._raw)
        ending = pattern(r"\r\n?|\n").search(self._raw)
        self.newline = ending[0] if ending else "\n"

    def _decoded(self, data: bytes) -> str:
        return data[len(self.bom) :].decode(self.codec, self._errors)

    def _size(self, start: int, end: int) -> int:
        return len(self._raw[start:end].encode(self.codec, self._errors))

    def document(self) -> Document:
        return self.format.from_text(self.text) if self.format.from_text else Document()

    def links(self, resolver: Resolver) -> list[Link]:
        found = links_in(site_of(resolver.sites, self.path), self.format, self.document())
        return [link for link in found if link.kind not in MENTION_KINDS]

    def can_hold(self, text: str) -> bool:
        if self.is_guess:
            return text.isascii()
        return text.encode(self.codec, "ignore").decode(self.codec) == text

    def _narrowed(self, splice: Splice) -> Splice:
        """A splice without the ends that it leaves as they are, whose bytes can then stay."""
        old, new = self.text[splice.start : splice.end], splice.text
        head = shared_prefix(old, new)
        tail = shared_prefix(old[head:][::-1], new[head:][::-1])
        new = new[head : len(new) - tail]
        if self.can_hold(new):
            return Splice(splice.start + head, splice.end - tail, new)
        if self.is_guess:
            raise WikimapError(
                f"{self.path} is only guessed to be in {self.codec}, so it cannot hold "
                f"“{one_line(splice.text, 60)}”; save it as UTF-8, or run `update --encoding CODEC`"
            )
        raise WikimapError(
            f"{self.path} is in {self.codec}, which cannot hold “{one_line(splice.text, 60)}”; "
            "save it as UTF-8 first"
        )

    def edited(self, splices: Iterable[Splice]) -> SourceText:
        return SourceText(self.path, self.spliced(splices), self._settings)

    def spliced(self, splices: Iterable[Splice]) -> bytes:
        """The file's bytes, with some stretches of its text replaced and all else copied."""
        # Where `text` has one character for the two of a CRLF.
        pairs = [crlf.start() - n for n, crlf in enumerate(pattern("\r\n").finditer(self._raw))]
        pieces = [self.bom]
        expected: list[str] = []
        chars, offset = 0, len(self.bom)  # how far the raw text, and the bytes, have been used
        for start, end, text in map(self._narrowed, sorted(splices)):
            start += bisect_left(pairs, start)
            end += bisect_left(pairs, end)
            text = text.replace("\n", self.newline)
            kept = self._size(chars, start)
            pieces += self.data[offset : offset + kept], text.encode(self.codec)
            expected += self._raw[chars:start], text
            chars, offset = end, offset + kept + self._size(start, end)
        data = b"".join(pieces) + self.data[offset:]
        # The sizes are wrong where a codec can spell one character in two ways.
        with suppress(UnicodeError):
            if self._decoded(data) == "".join(expected) + self._raw[chars:]:
                return data
        raise WikimapError(
            f"{self.path} cannot be edited safely in {self.codec}; save it as UTF-8 first"
        )


def source_of(vault: Vault, path: str) -> SourceText:
    data = vault.read(path)
    if data is None:
        raise WikimapError(f"{path} has just gone; run the command again")
    return SourceText(path, data, vault.settings)


class Drafts:
    """The new texts of some files, while an edit is planned."""

    def __init__(self, vault: Vault) -> None:
        self._vault = vault
        self._before: dict[str, bytes | None] = {}
        self._drafts: dict[str, SourceText] = {}

    def __getitem__(self, path: str) -> SourceText:
        """Empty for a file that is yet to be."""
        if path not in self._drafts:
            self._before[path] = self._vault.read(path)
            self._drafts[path] = SourceText(path, self._before[path] or b"", self._vault.settings)
        return self._drafts[path]

    def edit(self, path: str, splices: Sequence[Splice]) -> None:
        if splices:
            self._drafts[path] = self[path].edited(splices)

    def replace(self, path: str, text: str) -> None:
        """A file that is there keeps its encoding and line ends."""
        self.edit(path, [Splice(0, len(self[path].text), text)])

    def rewrites(self) -> list[Rewrite]:
        found = [Rewrite(path, self._before[path], x.data) for path, x in self._drafts.items()]
        return [rewrite for rewrite in found if rewrite.after != (rewrite.before or b"")]


def blank_line_after(text: str) -> str:
    """What to add to a text so that a new block can follow."""
    if not text or text.endswith("\n\n"):
        return ""
    return "\n" if text.endswith("\n") else "\n\n"


def _yaml_item(value: str) -> str:
    is_plain = pattern(r"[^\W\d][\w ./-]*(?<! )").fullmatch(value)
    is_keyword = value.lower() in ("true", "false", "null", *YAML_BOOLEANS)
    return value if is_plain and not is_keyword else compact_json(value)


def values_splice(page: SourceText, key: str, added: Sequence[str]) -> Splice:
    """Add to a list property in its own style; or make it, in the style of the page's others."""
    text, end = page.text, frontmatter_end(page.text)
    names = "alias(?:es)?" if key == "aliases" else key + "?" * key.endswith("s")
    if not end and leading(PAGE_FIELDS, text).strip():
        field = re.search(rf"(?im)^\W*{names}::.*", leading(PAGE_FIELDS, text))
        listed = ", ".join(f"[[{value}]]" if "," in value else value for value in added)
        if field:
            return Splice(field.end(), field.end(), ", " + listed)
        return Splice(0, 0, f"{'alias' if key == 'aliases' else key}:: {listed}\n")
    is_toml = bool(end) and text[0] == "+"
    spell, sign = (compact_json, " =") if is_toml else (_yaml_item, ":")
    listed = ", ".join(map(spell, added))
    entry = pattern(rf"(?im)^({names}) *[:=] *(.*(?:\n[ \t\]].*|\n- .*)*)").search(text, 0, end)
    if not end:
        return Splice(0, 0, f"---\n{key}: [{listed}]\n---\n")
    if not entry:
        at = text.find("\n") + 1 if is_toml else text.rfind("\n", 0, end - 1) + 1
        return Splice(at, at, f"{key}{sign} [{listed}]\n")
    item = pattern(r"\A(?:#.*)?\n *-(?=\s|\Z)").search(entry[2])
    if item:
        dash = item[0].rpartition("\n")[2]
        return Splice(entry.end(), entry.end(), "".join(f"\n{dash} {spell(x)}" for x in added))
    olds = _listed(parse_frontmatter(text[:end]), entry[1].lower())
    if olds and pattern(r"\[(?!\[).*[^\s,]\]").fullmatch(entry[2]):
        return Splice(entry.end() - 1, entry.end() - 1, ", " + listed)
    value = entry[2].partition("\n")[0] if is_toml and entry[2][:1] != "[" else entry[2]
    whole = ", ".join(map(spell, [*olds, *added]))
    return Splice(entry.end(1), entry.start(2) + len(value), f"{sign} [{whole}]")


def relative_path(source: str, dest: str) -> str:
    """The way from a file's folder to a path. posixpath.relpath would ask the current folder."""
    here, there = source.split("/")[:-1], dest.split("/")
    shared = shared_prefix(here, there)
    return "/".join([".."] * (len(here) - shared) + there[shared:]) or "."


# ---- mv ------------------------------------------------------------------------------------------


MAX_WARNINGS = 10


def _destination(vault: Vault, old: str, given: str, into_folder: bool) -> str:
    """As for the shell's mv, a folder means into it. A note's extension may be left out."""
    is_file = not os.path.isdir(vault.on_disk(old))
    if into_folder or (is_file and os.path.isdir(vault.on_disk(vault.spelling(given)))):
        return posixpath.normpath(posixpath.join(given, posixpath.basename(old)))
    if (
        is_file
        and vault.settings.read_as(old) in FORMATS
        and vault.settings.read_as(given) not in FORMATS
    ):
        return given + old[-len(extension_of(old)) :]
    return given


def _asked_move(finder: Finder, old_name: str, new_name: str) -> Move:
    """Both names are vault paths, unless the first is there only as a path from here."""
    vault = finder.vault
    is_here = bool(finder.from_here(old_name)) and os.path.lexists(finder.on_disk(old_name))
    from_here = is_here and not vault.exists(finder.path(old_name))
    old = vault.spelling(finder.path(old_name, from_here))
    if not vault.exists(old):
        old = finder.file(old_name, unindexed=True).path
    given = finder.path(new_name, from_here)
    folder, name = posixpath.split(_destination(vault, old, given, new_name.endswith(("/", "\\"))))
    return Move(old, posixpath.join(vault.spelling(folder), name))


def _check_move(index: Index, move: Move) -> None:
    vault, (old, new) = index.vault, move
    for path in move:
        editable(vault, path)
        folder = vault.on_disk(posixpath.dirname(path))
        if caseless(os.path.realpath(folder)) != caseless(os.path.normpath(folder)):
            raise WikimapError(f"{path} is reached through a symlink; give its real path")
    if pattern("[\0-\x1f\ud800-\udfff]").search(new) or os.path.islink(vault.on_disk(old)):
        raise WikimapError(
            f"cannot move {old} to {new}: a symlink, or a name with control characters"
        )
    if new == old or _is_taken(vault, old, new):
        raise WikimapError(f"{new} already exists, in some letter case; choose a path that is free")
    if new.startswith(old + "/"):
        raise WikimapError(f"cannot move {old} into itself")
    before, after = (FORMATS.get(vault.settings.read_as(path), UNINDEXED) for path in move)
    is_alike = before.kind == after.kind and before.is_markup == after.is_markup
    if not (is_alike or os.path.isdir(vault.on_disk(old))):
        raise WikimapError(f"{new} would be read as another format than {old}; keep the extension")
    _check_place(vault, new)


def _unwritten_ending(link: Link, path: str) -> str:
    """The end of a file's path that a link to it leaves out, such as `.md`."""
    last = link.target.replace("\\", "/").rstrip("/").rpartition("/")[2]
    for ending in ("", ".md", *SITE_ENDINGS, extension_of(path)):
        if caseless("/" + path).endswith(caseless(f"/{last}{ending}")):
            return ending
    if extension_of(last) == extension_of(path):
        return ""
    return ".md" if link.syntax == "wiki" else "/index.md"


def _dotted(relative: str) -> str:
    return relative if (relative + "/").startswith(("./", "../")) else "./" + relative


def _from_root(target: str, old: Resolution, site: Site, name: str) -> str:
    """A path or address from a site's root, after what the target had for that; empty if none."""
    lead = site.lead_of(target)
    for root in [old.base, *site.roots(), ""]:
        root = site.served(root) if old.address else root
        if is_under(name, root):
            rest = name[len(root) :].lstrip("/")
            if lead != "@" or target.startswith("@/"):
                return f"{lead}/{rest}"
            # `@assets` is an alias for that folder alone.
            return "@" + rest if rest.startswith(target[1:].partition("/")[0] + "/") else ""
    return ""


def _in_old_style(link: Link, old: Resolution, site: Site, source: str, name: str) -> str:
    """A path written as a link's target was: from a site's root, from the page, or by name."""
    target, is_url = link.target.replace("\\", "/"), link.syntax not in BY_PATH
    if is_url and site.lead_of(target) and old.how in ("name", "ambiguous"):
        is_beside = posixpath.dirname(name) == posixpath.dirname(old.path)
        renamed = posixpath.join(posixpath.dirname(target), posixpath.basename(name))
        return renamed if is_beside else _dotted(relative_path(source, name))
    if target.startswith("/") or (is_url and old.how == "root" and site.lead_of(target)):
        return _from_root(target, old, site, name) or _dotted(relative_path(source, name))
    folder = old.base if old.how == "served" else posixpath.dirname(source)
    relative = relative_path(
        posixpath.join(site.served(folder) if old.address else folder, ""), name
    )
    if target.startswith("./") or (target.startswith("../") and not is_url):
        return _dotted(relative)
    if is_url and old.how in ("relative", "served"):
        # An import takes a path without dots for a package.
        return _dotted(relative) if link.syntax == "bare" and target.startswith(".") else relative
    is_by_name = link.syntax == "wiki" or (is_url and old.how != "root")
    if target.startswith("dendron://") or (is_by_name and "/" not in target):
        return leading(NAMED_VAULT, target) + posixpath.basename(name)
    return name[len(old.base) :].lstrip("/") if is_under(name, old.base) else name


def _as_served(
    link: Link, old: Resolution, site: Site, source: str, dest: str, address: str
) -> str:
    url = _in_old_style(link, old, site, source, address)
    ending = link.target[len(pattern(PAGE_ENDING).sub("", link.target, 1)) :]
    if ending.endswith("html"):
        is_folder = served_folder(dest) == posixpath.dirname(dest) or url.endswith((".", "/"))
        is_pretty = site.dialect.is_pretty and "index" in ending
        ending = "/index.html" if is_folder or is_pretty else ".html"
    return url.rstrip("/") + ending or "/"


def spellings(
    link: Link,
    old: Resolution,
    site: Site,
    source: str,
    dest: str,
    names: Sequence[tuple[str, ...]],
) -> Iterator[str]:
    """The ways to write a link to `dest`, which has some names; the most like the old way first."""
    for _, name, how in names:
        if old.how in ("page", "title") and how in ("page", "title"):
            yield name
        elif how == "url" and old.address:
            yield _as_served(link, old, site, source, dest, name)
    target, ending = link.target.replace("\\", "/"), _unwritten_ending(link, old.path)
    if ending and not dest.lower().endswith(ending):
        ending = extension_of(dest) if format_of(dest).kind == "md" else ""
    slash = "/" if ending and target.endswith("/") else ""
    for name, tail in (dest[: len(dest) - len(ending)], slash), (dest, ""):
        yield _in_old_style(link, old._replace(address=""), site, source, name) + tail
        yield name + tail
        yield _dotted(relative_path(source, name)) + tail


class Relinker:
    """Works out what each link must become for a move to leave it pointing where it did."""

    def __init__(
        self, index: Index, move: Move, changed: dict[str, Document] | None = None
    ) -> None:
        """`changed` are the pages that get another title or other aliases, as they will be."""
        self.index, self.move = index, move
        self.files, self.cited = index.files(unindexed=True), cited_sources(index)
        self.before, changed = index.resolver(), changed or {}
        renamed = [x for x in self.files if self._is_moved(x.path) or x.path in changed]
        self._olds = {file.path: self._document(file) for file in renamed}
        self._news = {**{move.of(path): old for path, old in self._olds.items()}, **changed}
        sites = (x._replace(folder=move.of(x.folder)) for x in self.before.sites.values())
        self.after = self.before.changed(self._olds, self._news, {x.folder: x for x in sites})
        self._new_names = lru_cache(maxsize=None)(self._names_afterwards)

    def _is_moved(self, path: str) -> bool:
        return self.move.of(path) != path

    def _document(self, file: File | None) -> Document:
        """Only what its names come from, since a whole folder may move."""
        whole = self.index.document(file) if file and file.kind else Document()
        return Document(title=whole.title, properties=whole.properties, aliases=whole.aliases)

    def _names_afterwards(self, path: str) -> list[tuple[str, str, str]]:
        new = self.move.of(path)
        document = self._news.get(new) or self._document(self.index.file(path))
        return names_of(new, document, site_of(self.after.sites, new))

    def relink(self, drafts: Drafts, path: str) -> None:
        source = drafts[path]
        links, splices = source.links(self.before), list(self._source_splices(source))
        for link in links:
            target = self._new_target(path, link)
            if target != link.target:
                splices.append(Splice(link.start, link.end, spelled(link, target, source)))
        drafts.edit(path, splices)
        # Read the result as the index will: a name can hold something that breaks its link.
        if splices and not self._keeps_aims(path, links, drafts[path].links(self.before)):
            raise WikimapError(
                f"a link in {path} cannot name {self.move.new}; choose a plainer name"
            )

    def drafts(self) -> Drafts:
        drafts = Drafts(self.index.vault)
        for file in self.affected():
            self.relink(drafts, file.path)
        return drafts

    def _linking_by_name(self) -> set[int]:
        """The files with a link that could mean a name that comes or goes."""
        keys = {ANY_KEY}
        for path, document in self._olds.items():
            names = names_of(path, document, site_of(self.before.sites, path))
            keys.update(key for key, _, _ in names + self._new_names(path))
        return self.index.sources_using(keys)

    def affected(self) -> Iterator[File]:
        """Those too; the files that move; and those that may name what the index does not hold."""
        ids = self._linking_by_name()
        paths = {link.source for link in self.index.dangling_links() if names_a_path(link)}
        for page, cited in self.cited.items():
            if any(self._is_moved(source.path) for source in cited):
                paths.add(page)
        for file in self.files:
            may_change = file.id in ids or file.path in paths or file.path in self._olds
            if may_change and file.format.from_text and not file.problem:
                yield file

    def _keeps_aims(self, path: str, olds: Sequence[Link], news: Sequence[Link]) -> bool:
        for old, new in zip(olds, news):
            wanted = self.before.resolve(path, old.target, old.syntax)
            reached = self.after.resolve(self.move.of(path), new.target, new.syntax)
            if wanted and not (reached and reached.path == self.move.of(wanted.path)):
                return False
        return len(olds) == len(news)

    def _source_splices(self, page: SourceText) -> Iterator[Splice]:
        """A plain name in the `sources` property is no link, but it follows a move all the same."""
        entry = pattern(r"(?im)^sources:.*(?:\n[ \t-].*)*")
        block = entry.search(page.text, 0, frontmatter_end(page.text))
        for name, path in self.cited.get(page.path, ()):
            if block and self._is_moved(path):
                yield from _renamed_values(block, name, self.move.of(path))

    def _new_target(self, path: str, link: Link) -> str:
        if not link.target:
            return ""
        old, source = self.before.resolve(path, link.target, link.syntax), self.move.of(path)
        if not old:
            return self._new_target_on_disk(path, link)
        if self._may_stay(path, link, old):
            return link.target
        dest, site = self.move.of(old.path), site_of(self.after.sites, source)
        if old.how == "redirect":  # a setting that names the old path has led there
            old = old._replace(how="root" if link.target[0] == "/" else "served", address="/")
        if old.how == "root" and self._is_moved(site_of(self.before.sites, path).folder):
            old = old._replace(base=self.move.of(old.base))
        if old.how == "served":
            old = old._replace(base=self.after.served_start(source))
        names = self._new_names(old.path) if site.name or old.address else ()
        for target in spellings(link, old, site, source, dest, names):
            found = self.after.resolve(source, target, link.syntax)
            is_as_lucky = (
                old.how in ("stem", "ambiguous") and found and found[:2] == (dest, old.how)
            )
            if reaches(found, dest) or is_as_lucky:
                return target
        return dest  # `relink` will find that this does not do

    def _may_stay(self, path: str, link: Link, old: Resolution) -> bool:
        """Whether a link still gets there as it is, and by no more luck than before."""
        dest = self.move.of(old.path)
        new = self.after.resolve(self.move.of(path), link.target, link.syntax)
        if not new or new.path != dest:
            return False
        if old.address:
            is_same_start = new.how == old.how and (new.how != "root" or new.base == old.base)
            return bool(new.address and is_same_start)
        if old.how in ("page", "title", "id", "redirect"):
            return new.how == old.how
        if posixpath.basename(dest) != posixpath.basename(old.path) and old.how != "alias":
            return False  # it would show the old name, if only in its letter case
        if link.target.startswith("dendron://"):
            return True
        if "/" not in link.target and (link.syntax == "wiki" or old.how in ("name", "ambiguous")):
            return True
        return dest == old.path and (old.how not in ("relative", "served") or new.how == old.how)

    def _new_target_on_disk(self, path: str, link: Link) -> str:
        """A link to a folder, an ignored file or a file outside the vault keeps its aim too."""
        place = names_a_path(link) and place_on_disk(self.index.vault, path, link.target)
        if not place or not (self._is_moved(place) or self._is_moved(path)):
            return link.target
        target = self.move.of(place)
        joined = posixpath.normpath(posixpath.join(posixpath.dirname(path), link.target))
        if place in (joined, joined + ".md"):
            target = relative_path(self.move.of(path), target)
        elif link.target.startswith("/"):
            target = "/" + target
        return _with_ends_of(link.target, target)


def _with_ends_of(old: str, target: str) -> str:
    """A new target that begins and ends as the old one did: `./`, no `.md`, a slash."""
    if target.endswith(".md") and not old.endswith(".md"):
        target = target[:-3]
    if old.startswith("./") and not target.startswith("."):
        target = "./" + target
    return target + "/" if old.endswith("/") else target


def _renamed_values(block: re.Match[str], name: str, path: str) -> Iterator[Splice]:
    """Make each value in some YAML that is a name name another path, as fully as it did."""
    new = path if "/" in name else posixpath.basename(path)
    if not extension_of(name):
        new = new[: len(new) - len(extension_of(new))]
    # The name as a whole item, in quotes or not: `[a, name]`, `- "name"`; but not `[[name]]`.
    value = rf"""(?<=[\s\[,])(?<!\[\[)(["']?){re.escape(name)}\1(?=\s*[,\]\n]|\s*\Z)"""
    for match in re.finditer(value, block[0]):
        quote = match[1]
        if not quote and not pattern(r"\w[\w ./-]*").fullmatch(new):
            quote = '"'
        start, end = block.start() + match.start(), block.start() + match.end()
        yield Splice(start, end, quote + quoted(new, quote) + quote)


def _unsafe_characters(link: Link, old: str) -> str:
    """What to escape in a URL: what its syntax needs, and what its old spelling escaped."""
    unsafe = URL_UNSAFE
    if " " in old or (link.syntax == "angle" and "%20" not in old):
        unsafe = unsafe.replace(" ", "")
    if link.syntax != "url" and "%28" not in old:
        unsafe = unsafe.replace("()", "")
    return unsafe + "&'" if link.syntax == "html" else unsafe


def _as_tag(old: str, target: str) -> str:
    """Dendron's tag holds its sign, and Logseq's stands after it. Either may become a wikilink."""
    if old[0] not in DENDRON_SIGNS:
        return target if pattern(INLINE_TAG).fullmatch("#" + target) else f"[[{target}]]"
    tag = old[0] + target[len(DENDRON_SIGNS[old[0]]) :]
    is_tag = target.startswith(DENDRON_SIGNS[old[0]]) and pattern(DENDRON_TAG).fullmatch(tag)
    return tag if is_tag else f"[[{target}]]"


def spelled(link: Link, target: str, source: SourceText) -> str:
    """A new target, escaped as the old one was. Path segments that stay keep their spelling."""
    old = source.text[link.start : link.end]
    if link.target.startswith("/") and not old.startswith(("/", "\\", "%", "&")):
        target = target.lstrip("/")  # what stands before it has the slash
    if link.kind == "tag" and not source.text.endswith("[[", 0, link.start):
        return _as_tag(old, target)
    if link.syntax in (*BY_PATH, "bare"):
        return quoted(target, link.quote)
    unsafe = _unsafe_characters(link, old)
    if pattern("(?i)%[89a-f][0-9a-f]").search(old) or not source.can_hold(target):
        unsafe += "\x80-" + LAST_CHARACTER
    kept: dict[str, str] = {}
    if link.target.count("/") == old.count("/"):
        kept.update(zip(link.target.split("/"), old.split("/")))
    return "/".join(kept.get(part) or percent_encoded(part, unsafe) for part in target.split("/"))


def _ignore_warnings(index: Index, move: Move) -> Iterator[str]:
    """What a move would take out of the index, or let into it."""
    rules = index.ignore_rules()
    for old in [file.path for file in index.files()] + index.ignored_paths():
        new = move.of(old)
        if new == old:
            continue
        is_folder = os.path.isdir(index.vault.on_disk(old))
        before, after = rules.why(old, is_folder), rules.why(new, is_folder, move.backwards().of)
        if after and not before:
            yield f"warning: {new} will be ignored by {after}"
        elif before and not after:
            yield f"warning: {new} will no longer be ignored"


def _asks_for(finder: Finder, old_name: str, new_name: str, move: Move) -> bool:
    """Whether the arguments of `mv` meant a move before it was made, and mean no other file now."""
    now = {file.path for file in finder.candidates(old_name, unindexed=True)}
    if now:  # only its alias, or a name that it has kept, can still mean the moved file
        is_old = now == {move.new}
    else:
        by_name = Resolver.over({move.old: ()}).candidates(old_name.replace("\\", "/"))
        is_old = bool(by_name) or move.old in (finder.path(old_name), finder.from_here(old_name))
    spellings = {move.new, move.new[: len(move.new) - len(extension_of(move.new))]}
    if posixpath.basename(move.old) == posixpath.basename(move.new):
        spellings.add(posixpath.dirname(move.new) or ".")
    return is_old and not spellings.isdisjoint((finder.path(new_name), finder.from_here(new_name)))


class Leftover(Record):
    """A place where the old path is still spelled, in something that is no link to us."""

    path: str
    line: int
    text: str


SETTINGS_FOLDERS = (".github", ".claude")  # never indexed, but people write paths there


class OldSpellings:
    """The last net of a move: the old path in settings, code, prose and links of unknown kinds."""

    def __init__(self, relinker: Relinker, rewrites: Iterable[Rewrite]) -> None:
        self._relinker, self._move = relinker, relinker.move
        self._vault, old = relinker.index.vault, relinker.move.old
        self._rewritten = {rewrite.path: rewrite.after for rewrite in rewrites}
        self._is_folder = os.path.isdir(self._vault.on_disk(old))
        self._extension = "" if self._is_folder else extension_of(old)
        bare, self._new = (path[: len(path) - len(self._extension)] for path in self._move)
        site = site_of(relinker.before.sites, old)
        served = site.served(served_folder(old) if format_of(old).is_typed else bare)
        self._places = ["/" + caseless(place) for place in unique([bare, served]) if place]
        names = unique(re.escape(place.rpartition("/")[2]) for place in self._places)
        self._name = re.compile(rf"(?i)(?:{'|'.join(names)})(?![\w-])")

    def found(self) -> Iterator[Leftover]:
        index = self._relinker.index
        paths = [file.path for file in self._relinker.files if not file.format.from_bytes]
        paths += files_under(self._vault, [*index.ignored_paths(), *SETTINGS_FOLDERS])
        for path in paths:
            stamp = self._vault.stamp(path)
            with suppress(OSError, WikimapError):
                if stamp and stamp.size <= MAX_TEXT_BYTES:
                    data = self._rewritten.get(path) or read_file(self._vault.on_disk(path)) or b""
                    if b"\0" not in data[:ENCODING_SAMPLE] and self._vault.may_read(path):
                        yield from self._in_file(path, data)

    def _in_file(self, path: str, data: bytes) -> Iterator[Leftover]:
        text = unix_lines(data.decode("utf-8-sig", "replace"))
        names = [x for x in self._name.finditer(text) if self._is_old_path(path, x)]
        if not names:
            return
        lines, kept, last = LineFinder(text), self._kept_links(path, data), 0
        for name in names:
            line = lines.line(name.start())
            if line != last and bisect_right(kept, name.start()) % 2 == 0:
                start = max(text.rfind("\n", 0, name.start()) + 1, name.start() - 60)
                shown = text[start : name.end() + 40].partition("\n")[0]
                yield Leftover(self._move.of(path), line, one_line(shown))
                last = line

    def _kept_links(self, path: str, data: bytes) -> list[int]:
        """The bounds of those that lead somewhere afterwards."""
        after, settings = self._relinker.after, self._vault.settings
        if not self._relinker.index.files_at([path]):
            return []
        return bounds_of(
            (link.start, link.end)
            for link in SourceText(path, data, settings).links(self._relinker.before)
            if after.resolve(self._move.of(path), link.target, link.syntax)
        )

    def _is_old_path(self, path: str, name: re.Match[str]) -> bool:
        """Whether the old name stands as a path, and as none that is there afterwards."""
        text, start, end = name.string, name.start(), name.end()
        before = leading(r"[\w./@~-]*", text[max(0, start - MAX_LABEL_CHARS) : start][::-1])[::-1]
        after = leading(r"(?:\.\w+)*/?[\w-]?", text[end : end + 40])
        is_page = bool(before and self._extension) and after == ".html"
        has_extension = is_page or (bool(after) and after.lower() == self._extension)
        if before[-1:] not in ("", "/") or not (has_extension or self._is_folder or after in "/"):
            return False
        if not self._fits(before + name[0]):
            return False
        if has_extension:
            return not self._is_there_afterwards(path, before + name[0] + after)
        if before.strip("/") or after.startswith("/"):
            return True
        # A word alone is a path only as a whole value, in settings or a table of contents.
        around = text[max(0, start - 40) : start].rpartition("\n")[2], text[end : end + 1]
        is_quoted = around[0].rstrip("/").endswith(("'", '"', "<", "`")) and around[1] in "'\">`"
        is_item = pattern(r"\s*(?:- )?(?:\w+: )?/?").fullmatch(around[0]) and around[1] in "\n"
        return format_of(path).kind != "md" and bool(is_quoted or is_item)

    def _fits(self, written: str) -> bool:
        """Whether a path ends as the old one does. A URL may have anything before two names."""
        way = "/" + caseless(written.lstrip("./@~"))
        tail = "/" + "/".join(way.split("/")[-2:]) if written.startswith("/") else way
        if way.count("/") > 1 and is_under(way[1:], self._new):
            return False
        return any(way.endswith(place) or place.endswith(tail) for place in self._places)

    def _is_there_afterwards(self, path: str, written: str) -> bool:
        for base in posixpath.dirname(self._move.of(path)), "":
            place = posixpath.normpath(f"{base}/{written}".lstrip("/"))
            is_other = self._vault.exists(place) and not is_under(place, self._move.old)
            if is_other or place == self._move.new:
                return True
        return False


class Moved(Record):
    old: str
    new: str
    unchecked: list[Problem]  # files and folders whose links could not be read
    leftovers: list[Leftover]


def _unchecked(index: Index) -> list[Problem]:
    """All that may hold links, as PDFs and Office files do not, and has not been read."""
    return [x for x in index.problems() if format_of(x.path).from_text or not extension_of(x.path)]


def _unchecked_warnings(unchecked: Iterable[Problem]) -> list[str]:
    return [f"warning: the links in {path} were not checked: {why}" for path, why in unchecked]


def _leftover_warnings(leftovers: Iterable[Leftover]) -> list[str]:
    return [f"warning: the old path is still in {x.path}:{x.line}: {x.text}" for x in leftovers]


def propose_move(finder: Finder, old_name: str, new_name: str, finished: Plan | None) -> Proposal:
    """`finished` is an interrupted edit that has just been finished, and may be this very one."""
    if finished and finished.move and _asks_for(finder, old_name, new_name, finished.move):
        return Proposal(Plan(finished.title), Moved(*finished.move, [], []))
    if "#" in old_name and "#" in new_name and not finder.vault.exists(finder.path(old_name)):
        file, part = finder.address(old_name)
        if part.startswith("#"):
            return propose_heading(finder, file, part[1:], new_name, finished)
    index, move = finder.index, _asked_move(finder, old_name, new_name)
    _check_move(index, move)
    relinker = Relinker(index, move)
    rewrites = relinker.drafts().rewrites()
    plan = Plan(f"mv {move.old} {move.new}", rewrites, move, links_only=True)
    unchecked, leftovers = _unchecked(index), list(OldSpellings(relinker, rewrites).found())
    remarks = list(islice(_ignore_warnings(index, move), MAX_WARNINGS))
    remarks += _unchecked_warnings(unchecked) + _leftover_warnings(leftovers)
    return Proposal(plan, Moved(*move, unchecked, leftovers), remarks)


# ---- Headings and anchors ------------------------------------------------------------------------

# Between a link's target and its anchor: `#`, `?a=b#`, or Org's `::*`.
ANCHOR_MARK = r"(?:::)?\*|::#| *#|\?[^#\s]*#"


class Mended(Record):
    old: str
    new: str


def anchor_splice(link: Link, anchor: str, source: SourceText) -> Splice:
    """To give a link another anchor, or none."""
    mark = link.anchor and pattern(ANCHOR_MARK).match(source.text, link.end)
    if link.syntax in ("url", "angle", "html"):
        anchor = percent_encoded(anchor, r'()<>"%|\\' + " " * (link.syntax != "angle"))
    anchor = quoted(anchor, link.quote)
    if not mark:
        sign = "::*" if extension_of(source.path) == ".org" else "#"
        return Splice(link.end, link.end, anchor and sign + anchor)
    rest = source.text[mark.end() : mark.end() + LOOK_AROUND]
    size = len(leading(rf" *{re.escape(link.anchor)}|[^\s)\]|>\"']*", rest))
    return Splice(mark.end() if anchor else link.end, mark.end() + size, anchor)


def anchor_for(link: Link, site: Site, anchors: Anchors, position: int) -> str:
    """An anchor for a section in the style of a link: its heading as it reads, or as a slug."""
    document = anchors.document
    chain = [
        section.heading for section in document.headings_over(document.sections[position].line)
    ]
    if link.syntax == "wiki":
        has_hyphen = bool(pattern(r"[^\sA-Z-]+-[^\sA-Z]+").fullmatch(link.anchor))
        is_slug = site.dialect.is_label_first or has_hyphen
    else:
        is_slug = " " not in link.anchor and link.anchor == link.anchor.lower()
    # Obsidian allows none of these signs in an anchor, and ignores them in the heading.
    names = [" ".join(pattern(r"[#|^\[\]\\%]").sub(" ", name).split()) for name in chain]
    nested = ["#".join(names[-depth:]) for depth in range(link.anchor.count("#") + 1, 8)]
    slugs = [slug_of(chain[-1]) + f"-{number}" * bool(number) for number in range(100)]
    for anchor in [*slugs, *nested] if is_slug else [*nested, *slugs]:
        if anchor and anchors.heading(anchor) == position:
            return anchor
    raise WikimapError(f"no link can name the heading “{chain[-1]}”; choose a plainer one")


def mend_anchors(
    drafts: Drafts,
    relinker: Relinker,
    dest: str,
    anchors: Anchors,
    aim: Callable[[str], int | None],
) -> None:
    """`aim` gives the section that an anchor into a file must now name; None to leave it."""
    for file in relinker.affected():
        source, splices = drafts[file.path], []
        site = site_of(relinker.after.sites, file.path)
        for link in source.links(relinker.before):
            found = link.anchor and relinker.after.resolve(file.path, link.target, link.syntax)
            position = aim(link.anchor) if found and found.path == dest else None
            if position is not None and anchors.document.sections[position].level:
                splices.append(
                    anchor_splice(link, anchor_for(link, site, anchors, position), source)
                )
            elif position is not None and link.target:
                splices.append(anchor_splice(link, "", source))
        drafts.edit(file.path, splices)


def _heading_splices(source: SourceText, section: Section, heading: str) -> list[Splice]:
    lines = Lines(source.document(), is_typed=True)
    start, words = lines.offsets[section.line - 1], map(re.escape, section.heading.split())
    marks = leading(rf"[\s>]*(?:{LIST_MARKER}[\s>]*)*(?:[#*=]+\s+)?", lines[section.line])
    old = re.search(r"\s+".join(words), lines[section.line][len(marks) :])
    if not old:
        return []
    splices = [Splice(start + len(marks) + old.start(), start + len(marks) + old.end(), heading)]
    for line in section.line - 1, section.line + 1:  # reStructuredText's rules must be as long
        if (
            extension_of(source.path) == ".rst"
            and line
            and pattern(RST_RULE).fullmatch(lines[line])
        ):
            end = lines.offsets[line] - 1
            splices.append(Splice(end, end, lines[line][0] * (len(heading) - len(lines[line]))))
    return splices


def propose_heading(
    finder: Finder, file: File, old: str, new_name: str, finished: Plan | None
) -> Proposal:
    """Rename a heading, and every link to it."""
    index, (other, part) = finder.index, finder.address(file.path * (new_name[0] == "#") + new_name)
    heading, title = one_line(part[1:]), f"mv {file.path}#{old} {part}"
    if finished and finished.title == title:
        return Proposal(Plan(title), Moved(f"{file.path}#{old}", file.path + part, [], []))
    if other != file or not heading or not file.format.is_typed:
        raise WikimapError(
            'a heading is renamed within one text file, as in mv "DOC#Old" "DOC#New"'
        )
    before = Anchors(index.document(file))
    position = before.heading(old)
    if position is None or not before.document.sections[position].level:
        nearest = closest(old, [x.heading for x in before.document.sections if x.level], 5)
        raise WikimapError(f"{file.path} has no heading “{old}”; nearest: {'; '.join(nearest)}")
    section, source = before.document.sections[position], source_of(index.vault, file.path)
    after = Anchors(source.edited(_heading_splices(source, section, heading)).document())
    expected = list(before.document.sections)
    expected[position] = section._replace(heading=heading)
    if list(after.document.sections) != expected:
        raise WikimapError(f"“{heading}” would not be read as that heading; choose a plainer one")
    ids = {name for name, _ in before.document.anchors}

    def aim(anchor: str) -> int | None:
        """Also where the new heading comes before another of its name."""
        was = None if anchor in ids or anchor.startswith("^") else before.heading(anchor)
        is_respelled = was == position and heading != section.heading
        return was if is_respelled or after.heading(anchor) != was else None

    relinker = Relinker(index, Move(file.path, file.path), {file.path: after.document})
    drafts = relinker.drafts()
    mend_anchors(drafts, relinker, file.path, after, aim)
    section = drafts[file.path].document().sections[position]
    drafts.edit(file.path, _heading_splices(drafts[file.path], section, heading))
    unchecked = _unchecked(index)
    details = Moved(f"{file.path}#{old}", f"{file.path}#{heading}", unchecked, [])
    plan = Plan(title, drafts.rewrites(), links_only=True)
    return Proposal(plan, details, _unchecked_warnings(unchecked))


# ---- link retarget -------------------------------------------------------------------------------


def _bare_target(target: str) -> str:
    target = caseless(percent_decoded(target.strip()))
    return target[:-3] if target.endswith(".md") else target


class Retargeting:
    """Points the faulty links that are spelled in one way at a document, or a part of it."""

    def __init__(self, finder: Finder, old: str, new: str) -> None:
        self._index, self._resolver = finder.index, finder.index.resolver()
        old, new = (pattern(r"\A!?\[\[(.*)\]\]\Z").sub(r"\1", name) for name in (old, new))
        self._target, _, self._anchor = old.partition("#")
        self._named = {file.path for file in finder.candidates(self._target)}
        self._dest, self._part = None, new  # without a document, each link keeps its own
        if not new.startswith("#"):
            is_whole = "#" not in new or finder.candidates(new, unindexed=True)
            self._dest, self._part = (
                (finder.file(new, True), "") if is_whole else finder.address(new)
            )
        self._anchors = lru_cache(maxsize=None)(lambda file: Anchors(self._index.document(file)))

    def _is_meant(self, link: Link | Reference, dest: str, how: str) -> bool:
        is_spelled = _bare_target(link.target) == _bare_target(self._target)
        if not self._anchor:
            return is_spelled and (not dest or how in ("alias", "ambiguous"))
        if letters_of(link.anchor) != letters_of(percent_decoded(self._anchor)):
            return False
        if not (is_spelled or dest in self._named or not self._target):
            return False
        file = self._index.file(dest)
        return not file or bool(file.kind and _anchor_fault(file, self._anchors(file), link.anchor))

    def sources(self) -> list[str]:
        links = self._index.dangling_links() + self._index.doubtful_links(commented=True)
        return sorted({x.source for x in links if self._is_meant(x, x.dest, x.how)})

    def _new_target(self, source: str, link: Link, dest: File) -> str:
        site = site_of(self._resolver.sites, source)
        is_page_url = link.syntax in ("url", "html") and not extension_of(link.target.rstrip("/"))
        how = "root" if link.target.startswith("/") else "relative"
        if link.syntax == "wiki":
            how = "page" if site.name == "logseq" else "name"
        elif how == "relative" and is_page_url and site.dialect.is_pretty:
            how = "served"
        # As if it had led to a file of its own name.
        path = link.target.rstrip("/") + ".md" * (
            extension_of(link.target) != extension_of(dest.path)
        )
        base = next((root for root in site.roots() if is_under(dest.path, root)), "")
        base = self._resolver.served_start(source) if how == "served" else base
        old = Resolution(path, how, base, "/" * (is_page_url and site.dialect.is_served))
        document = self._index.document(dest) if dest.kind else Document()
        names = names_of(dest.path, document, site_of(self._resolver.sites, dest.path))
        for target in spellings(link, old, site, source, dest.path, names):
            if reaches(self._resolver.resolve(source, target, link.syntax), dest.path):
                return target
        raise WikimapError(f"the link in {source}:{link.line} cannot name {dest.path}")

    def _new_anchor(self, source: str, link: Link, dest: File) -> str:
        anchor, anchors = self._part[1:], self._anchors(dest)
        position = anchors.heading(anchor)
        if _anchor_fault(dest, anchors, anchor):
            raise WikimapError(f"{_anchor_fault(dest, anchors, anchor)}; see `wikimap outline`")
        is_id = anchor.startswith("^") or anchor in dict(anchors.document.anchors)
        if position is None or is_id or dest.format.has_pages:
            return anchor
        return anchor_for(link, site_of(self._resolver.sites, source), anchors, position)

    def splices(self, source: SourceText) -> Iterator[Splice]:
        for link in source.links(self._resolver):
            found = self._resolver.resolve(source.path, link.target, link.syntax)
            now, how = found[:2] if found else ("", "")
            dest = self._dest or self._index.file(now)
            if not (dest and self._is_meant(link, now, how)):
                continue
            if not reaches(found, dest.path) or not (link.target or self._part):
                target = self._new_target(source.path, link, dest)
                yield Splice(link.start, link.end, spelled(link, target, source))
            if self._part or self._anchor:
                anchor = self._part and self._new_anchor(source.path, link, dest)
                yield anchor_splice(link, anchor, source)


def propose_retarget(finder: Finder, old: str, new: str, finished: Plan | None) -> Proposal:
    title = f"link retarget {old} {new}"
    if finished and finished.title == title:
        return Proposal(Plan(title), Mended(old, new))
    retargeting, drafts = Retargeting(finder, old, new), Drafts(finder.vault)
    for path in retargeting.sources():
        count = len(drafts[path].document().links)
        drafts.edit(path, list(retargeting.splices(drafts[path])))
        if len(drafts[path].document().links) < count:
            raise WikimapError(f"a link in {path} cannot name {new}; rename that first")
    if not drafts.rewrites():
        raise WikimapError(f"no faulty link is spelled {old}; `fix-links` and `lint` list them")
    return Proposal(Plan(title, drafts.rewrites(), links_only=True), Mended(old, new))


# ---- link add ------------------------------------------------------------------------------------

RELATED_HEADINGS = ("related", "related pages", "related docs", "see also")


class AddedLinks(Record):
    added: list[str]


def _end_of_list(text: str, first: int, last: int) -> tuple[int, bool]:
    """The offset at which a section's own text ends, and whether that is with a list item."""
    lines = text.split("\n")
    own = "\n".join(lines[first - 1 : last])
    footer = pattern(r"\n\n(?:---|\*\*\*|\[\^|%%)")  # a rule, a footnote or a comment
    own = footer.split(own)[0].rstrip()
    end = len("\n".join(lines[: first + own.count("\n")]))
    return end, bool(pattern(rf"\s*{LIST_MARKER}").match(own.rpartition("\n")[2]))


def _list_splice(text: str, names: Sequence[str], heading: str) -> Splice:
    """Items for the list of related pages, whose section is made if there is none."""
    document, items = parse_markdown(text), "\n".join(f"- [[{name}]]" for name in names)
    heading = one_line(heading.lstrip("# "))
    wanted = (caseless(heading),) if heading else RELATED_HEADINGS
    for position, section in enumerate(document.sections):
        if section.level and caseless(section.heading) in wanted:
            end, is_list = _end_of_list(text, *document.section_lines(position))
            return Splice(end, end, f"\n{items}" if is_list else f"\n\n{items}")
    added = f"{blank_line_after(text)}## {heading or 'Related'}\n\n{items}\n"
    return Splice(len(text), len(text), added)


def _mention_splices(source: SourceText, mention: Mention, site: Site, name: str) -> list[Splice]:
    """What to put before and after some words, to make them a wikilink."""
    is_in_table = "|" in linkable_text(source.text.split("\n")[mention.line - 1])
    bar = "\\|" if is_in_table else "|"
    if caseless(source.text[mention.start : mention.end]) == caseless(name):
        opener, closer = "[[", "]]"
    elif site.dialect.is_label_first:
        opener, closer = "[[", f"{bar}{name}]]"
    elif site.name == "logseq":
        opener, closer = "[", f"]([[{name}]])"
    else:
        opener, closer = f"[[{name}{bar}", "]]"
    return [Splice(mention.start, mention.start, opener), Splice(mention.end, mention.end, closer)]


def _inline_splices(index: Index, source: SourceText, target: File, name: str) -> list[Splice]:
    """For the first words that name a document."""
    mention = find_mention(source.text, mention_names(target, index.aliases().get(target.id, ())))
    if not mention:
        raise WikimapError(
            f"{source.path} has no prose that names {target.title}; leave out --inline"
        )
    return _mention_splices(source, mention, site_of(index.sites(), source.path), name)


def _linked_paths(resolver: Resolver, page: SourceText) -> set[str]:
    found = (resolver.resolve(page.path, link.target, link.syntax) for link in page.links(resolver))
    return {resolution.path for resolution in found if resolution}


def _with_links(
    index: Index, source: SourceText, targets: Sequence[File], heading: str, inline: bool
) -> SourceText:
    resolver, names = index.resolver(), []
    for target in targets:
        names.append(shortest_link(resolver, source.path, target.path))
        if not names[-1]:
            raise WikimapError(f"a wikilink cannot name {target.path}; rename it with `wikimap mv`")
    edited = source
    if inline:  # one at a time, since two names may share their words
        for target, name in zip(targets, names):
            edited = edited.edited(_inline_splices(index, edited, target, name))
    else:
        edited = source.edited([_list_splice(source.text, names, heading)])
    wanted = _linked_paths(resolver, source).union(target.path for target in targets)
    if _linked_paths(resolver, edited) != wanted:
        raise WikimapError(
            f"a link added to {source.path} would land in code; close its open code fence first"
        )
    return edited


def propose_links(
    index: Index, page: File, targets: Sequence[File], heading: str, inline: bool
) -> Proposal:
    """Link a note to those of the targets that it does not link to yet."""
    if page.kind != "md" or page.problem or page in targets:
        raise WikimapError(
            f"cannot link {page.path}: it must be a markdown note, and not its own target"
        )
    source = source_of(index.vault, page.path)
    linked = _linked_paths(index.resolver(), source)
    new, remarks, rewrites = [], [], []
    for target in unique(targets):
        if target.path in linked:
            remarks.append(f"{page.path} already links to {target.path}")
        else:
            new.append(target)
    if new:
        edited = _with_links(index, source, new, heading, inline)
        rewrites.append(Rewrite(page.path, source.data, edited.data))
    plan = Plan(f"link add {page.path}", rewrites, links_only=True)
    return Proposal(plan, AddedLinks([target.path for target in new]), remarks)


def _pages_mentioning(index: Index, names: Iterable[str]) -> list[File]:
    """Those that may, and that are written by hand: not sources, nor the wiki's index and log."""
    phrases = filter(None, (name_words(spaced_words(name)) for name in names))
    ids = set(chain.from_iterable(index.holders(words, as_prefix=True) for words in phrases))
    pages = [file for file in index.files_by_id(ids).values() if file.kind == "md"]
    pages = [file for file in pages if caseless(file.path) not in (WIKI_INDEX, WIKI_LOG)]
    return sorted((x for x in pages if not (x.problem or is_raw(x.path))), key=attrgetter("path"))


def _first_mention_splices(
    resolver: Resolver, source: SourceText, mention: Mention, dest: str
) -> list[Splice]:
    """None if a link comes before the mention, so that a second run changes nothing."""
    links, site = source.links(resolver), site_of(resolver.sites, source.path)
    for link in links:
        found = resolver.resolve(source.path, link.target, link.syntax)
        if (
            found
            and found.path == dest
            and frontmatter_end(source.text) <= link.start < mention.start
        ):
            return []
    name = shortest_link(resolver, source.path, dest)
    if name and (not site.dialect.is_served or any(link.kind == "wiki" for link in links)):
        return _mention_splices(source, mention, site, name)
    url = percent_encoded(relative_path(source.path, dest), URL_UNSAFE)
    return [
        Splice(mention.start, mention.start, "["),
        Splice(mention.end, mention.end, f"]({url})"),
    ]


def propose_mentions(index: Index, target: File) -> Proposal:
    """Link the first mention of a document on every other page."""
    aliases, resolver, drafts = index.aliases(), index.resolver(), Drafts(index.vault)
    names, remarks = mention_names(target, aliases.get(target.id, ())), []
    holds_name = re.compile("|".join(filter(None, map(name_pattern, names))) or "(?!)")
    others = (name for x in index.files() for name in mention_names(x, aliases.get(x.id, ())))
    longer = [name for name in others if holds_name.search(name) and not holds_name.fullmatch(name)]
    for page in _pages_mentioning(index, names):
        text = drafts[page.path].text
        rivals = [name for name in longer if caseless(name.split()[-1]) in caseless(text)]
        mention = page != target and find_mention(text, names, rivals)
        try:
            if mention:
                splices = _first_mention_splices(resolver, drafts[page.path], mention, target.path)
                drafts.edit(page.path, splices)
        except WikimapError as error:
            remarks.append(f"warning: {error}")
    plan = Plan(f"link add --mentions {target.path}", drafts.rewrites(), links_only=True)
    return Proposal(plan, AddedLinks([target.path] if plan.rewrites else []), remarks)


# ---- The wiki's index and log --------------------------------------------------------------------

INDEX_START, INDEX_END = "<!-- wikimap:index:start -->", "<!-- wikimap:index:end -->"
DESCRIPTION_CHARS = 160
WIKI_LAYOUT = {
    "purpose.md": """\
# Purpose

What this wiki is for, the questions that it should answer, and what it leaves out.

Its pages are listed in the [index](wiki/index.md).
""",
    "schema.md": """\
# Schema

Sources go in `raw/`, and are never edited. Pages go in `wiki/`, are named in kebab-case, and are
listed in the [index](wiki/index.md). Each has the properties `type`, `title`, `description`, `tags`
and `sources`, and links to the pages that it bears on.

| Type | Folder | Is about |
| --- | --- | --- |
| source | `wiki/sources/` | One raw file |
| entity | `wiki/entities/` | A person, place, organisation or thing |
| concept | `wiki/concepts/` | An idea or a method |
| synthesis | `wiki/synthesis/` | What several sources say together |
| query | `wiki/queries/` | A question, and its answer |
""",
    "raw/.gitkeep": "\n",
    WIKI_INDEX: f"""\
# Index

See also the [purpose](../purpose.md), the [schema](../schema.md) and the [log](log.md).

{INDEX_START}
{INDEX_END}
""",
    WIKI_LOG: "# Log\n",
}


class LaidOut(Record):
    kept: list[str]  # the files that were there already


def propose_layout(vault: Vault) -> Proposal:
    drafts, kept = Drafts(vault), []
    for name, text in WIKI_LAYOUT.items():
        path = vault.spelling(name)
        there = posixpath.dirname(path) if name.endswith(".gitkeep") else path
        if vault.exists(there):
            kept.append(there)
        else:
            drafts.replace(path, text)
    remarks = [f"{path} is there already, and is kept" for path in kept]
    return Proposal(Plan("init", drafts.rewrites()), LaidOut(kept), remarks)


def description_of(document: Document) -> str:
    """As a property gives it; else the first sentence."""
    text = first_value(document, "description", "summary")
    if not text:
        prose = (block.text for block in blocks_of(document) if block.text[0] not in "|`~<%$!")
        text = pattern(SENTENCE_END).sub(r"\g<0>\0", next(prose, "").lstrip("-* "), 1)
    return plain_prose(text.partition("\0")[0])


class Bookkeeper:
    """Keeps the wiki's index and log, where it has them, in step with an edit of its pages."""

    def __init__(
        self, index: Index, drafts: Drafts, written: dict[str, Document], gone: Collection[str] = ()
    ) -> None:
        self._index, self._drafts, self._written, self._gone = index, drafts, written, gone
        self.resolver = index.resolver().changed({*written, *gone}, written, index.sites())

    def _book(self, name: str) -> str:
        """Its path; empty if it is not there, or is not ours to write."""
        path = self._index.vault.spelling(name)
        is_there = path in self._written or self._index.files_at([path])
        return path if is_there and not _place_fault(self._index, path, ()) else ""

    def _link(self, source: str, dest: str) -> str:
        name, url = shortest_link(self.resolver, source, dest), relative_path(source, dest)
        return (
            f"[[{name}]]"
            if name
            else f"[{as_text(stem_of(dest))}]({percent_encoded(url, URL_UNSAFE)})"
        )

    def _listing(self, source: str) -> str:
        files = [
            x for x in self._index.files() if is_wiki_page(x.path) and x.path not in self._gone
        ]
        pages = {file.path: self._index.document(file) for file in files}
        pages.update((path, page) for path, page in self._written.items() if is_wiki_page(path))
        rows = defaultdict(list)
        for path in sorted(pages, key=lambda path: (caseless(stem_of(path)), path)):
            description = as_text(description_of(pages[path]), DESCRIPTION_CHARS)
            row = " — ".join(filter(None, [f"- {self._link(source, path)}", description]))
            rows[as_text(first_value(pages[path], "type").capitalize()) or "Other"].append(row)
        kinds = sorted(rows, key=lambda kind: (kind == "Other", kind))
        return "".join(f"\n## {kind}\n\n" + "\n".join(rows[kind]) + "\n" for kind in kinds)

    def keep_index(self) -> None:
        path = self._book(WIKI_INDEX)
        if not path:
            return
        text = self._drafts[path].text
        block = f"{INDEX_START}\n{self._listing(path)}\n{INDEX_END}"
        end = text.rfind(INDEX_END)
        start = text.rfind(INDEX_START, 0, max(0, end))
        if start >= 0:
            self._drafts.edit(path, [Splice(start, end + len(INDEX_END), block)])
        else:
            self._drafts.edit(
                path, [Splice(len(text), len(text), f"{blank_line_after(text)}{block}\n")]
            )

    def add_entry(self, action: str, pages: Sequence[str], sources: Sequence[str]) -> None:
        path = self._book(WIKI_LOG)
        if not (path and pages):
            return
        titles = ", ".join(self._written[page].title or stem_of(page) for page in pages)
        lines = [f"## [{local_time(time.time_ns())[:10]}] {action} | {as_text(titles)}", ""]
        if sources:
            lines.append("- Sources: " + ", ".join(map(as_code, sources)))
        lines.append("- Pages: " + ", ".join(self._link(path, page) for page in pages))
        text = self._drafts[path].text
        entry = blank_line_after(text) + "\n".join(lines) + "\n"
        self._drafts.edit(path, [Splice(len(text), len(text), entry)])


def log_additions(old: str, new: str) -> str:
    """The entries of a new text of the log that the old one lacks. The log only grows."""
    if new.startswith(old.rstrip("\n") + "\n"):
        return new[len(old) :] if old.endswith("\n") else new[len(old.rstrip("\n")) :]
    head, *entries = pattern(r"(?m)^(?=## )").split(new[frontmatter_end(new) :])
    known = {" ".join(part.split()) for part in [*old.split("\n"), *re.split("(?m)^(?=## )", old)]}
    lines = [line for line in head.split("\n") if " ".join(line.split()) not in known]
    parts = [
        "\n".join(lines),
        *(entry for entry in entries if " ".join(entry.split()) not in known),
    ]
    added = "\n\n".join(part.strip("\n") for part in parts if part.strip())
    return added and f"{blank_line_after(old)}{added}\n"


# ---- merge ---------------------------------------------------------------------------------------

MERGED_KEYS = ("sources", "tags", "aliases", "related")


class Block(Record):
    """A paragraph, table or block of code; or an item of a list, with all that is under it."""

    heading: Section | None
    line: int
    text: str

    @property
    def key(self) -> str:
        return " ".join(self.text.split())

    @property
    def is_item(self) -> bool:
        return bool(pattern(LIST_MARKER).match(self.text))


def own_headings(document: Document) -> list[Section]:
    """Those that stand in no quote or item."""
    lines, is_held = document.text.split("\n"), pattern(rf"[\s>]|{LIST_MARKER}").match
    return [x for x in document.sections if x.level and not is_held(lines[x.line - 1])]


def blocks_of(document: Document) -> list[Block]:
    lines, headings = Lines(document, is_typed=True), {x.line: x for x in own_headings(document)}
    body = frontmatter_end(document.text)
    fields = leading(PAGE_FIELDS, document.text[body:]).rstrip(" \t")
    blocks: list[Block] = []
    heading, last = None, -1  # the last line of the open block
    for number in range(lines.line_at(body + len(fields)), len(lines) + 1):
        line, is_code = lines[number], lines.is_code(number)
        is_underline = number - 1 in headings and pattern(UNDERLINE).fullmatch(line)
        if number in headings:
            heading, last = headings[number], -1
        elif line.strip() and not is_underline:
            is_inside = is_code and last > 0 and lines.is_code(last) and lines.is_code(number - 1)
            goes_on = last == number - 1 and not pattern(LIST_MARKER).match(line)
            if is_inside or goes_on or (last > 0 and line[0] in " \t"):
                blocks[-1] = blocks[-1]._replace(text=lines.between(blocks[-1].line, number))
            else:
                blocks.append(Block(heading, number, line))
            last = number
    return [block for block in blocks if any(map(str.isalnum, block.text))]


def _section_end(
    lines: Lines, headings: Sequence[Section], heading: Section | None, nested: bool
) -> int:
    """The offset after the last text under a heading, or above the first."""
    start, level = (heading.line, heading.level) if heading else (0, 0)
    later = [x.line for x in headings if x.line > start and not (nested and x.level > level)]
    return len(lines.text[: lines.offsets[later[0] - 1] if later else None].rstrip())


def _paragraph_splices(old: Document, into: Document) -> list[Splice]:
    """What `into` lacks of `old`: under the same heading, or in a new section beside its like."""
    lines, headings, blocks = Lines(into, is_typed=True), own_headings(into), blocks_of(into)
    known, old_lines = {block.key for block in blocks}, Lines(old, is_typed=True)
    by_name = {letters_of(section.heading): section for section in reversed(headings)}
    old_title, title = (
        next((x for x in own_headings(d)[:1] if x.level == 1), None) for d in (old, into)
    )
    ends_in_list = {block.heading: block.is_item for block in blocks}
    added: dict[int, list[str]] = defaultdict(list)  # own text before new sections, by offset
    sections: dict[int, list[str]] = defaultdict(list)
    lacking = defaultdict(list)
    for block in blocks_of(old):
        if block.key not in known:
            lacking[block.heading].append(block)
    for heading in [None, *own_headings(old)]:
        twin = by_name.get(letters_of(heading.heading)) if heading else None
        if twin or heading in (None, old_title):
            pieces = added[_section_end(lines, headings, twin or title, nested=False)]
            is_list = ends_in_list.get(twin or title, False) and not pieces
        elif heading:
            above = (
                by_name.get(letters_of(x.heading)) for x in old.headings_over(heading.line)[::-1]
            )
            pieces = sections[_section_end(lines, headings, next(filter(None, above), None), True)]
            is_marked = old_lines[heading.line].startswith("##")
            pieces.append(
                "\n\n" + (old_lines[heading.line] if is_marked else f"## {heading.heading}")
            )
            is_list = False
        for block in lacking[heading]:
            pieces.append(("\n" if is_list and block.is_item else "\n\n") + block.text)
            is_list = block.is_item
    texts = {at: "".join(added[at] + sections[at]) for at in {*added, *sections}}
    return [Splice(at, at, text if at else text.lstrip("\n")) for at, text in texts.items() if text]


def _footnote_splices(old: str, into: str) -> Iterator[Splice]:
    """Give other labels to those that both pages define, each in its own way."""
    theirs, ours = (dict(pattern(r"(?m)^\[\^([^\]\s]+)\]:(.*)").findall(x)) for x in (old, into))
    for mark in pattern(r"\[\^([^\]\s]+)(?=\])").finditer(MarkdownScan(old).prose):
        label = mark[1]
        if theirs.get(label) != ours.get(label, theirs.get(label)):
            while label in ours or label in theirs:
                label += "b"
            yield Splice(*mark.span(1), label)


def _lacking_values(key: str, old: Document, into: Document, name: str) -> list[str]:
    def values(document: Document) -> list[str]:
        properties = dict(document.properties)
        if key == "aliases":
            return list(document.aliases)
        listed = (each for other, each in properties.items() if other.lower() == key)
        return _listed(properties, "tags", "tag") if key == "tags" else list(chain(*listed))

    wanted = values(old) + ([stem_of(name), old.title] if key == "aliases" else [])
    known = {caseless(value) for value in ["", *values(into)]}
    return list({caseless(x): x for x in wanted[::-1] if caseless(x) not in known}.values())[::-1]


def _line_finder(old: Document, merged: Document) -> Callable[[int], int]:
    """For each line of a page, where it stands in the merged one; or the nearest block does."""
    places = defaultdict(list)
    for block in blocks_of(merged):
        places[block.key].append(block)
    blocks = [block for block in blocks_of(old) if block.key in places]
    ends = [block.line + block.text.count("\n") for block in blocks]
    names = [block.heading and letters_of(block.heading.heading) for block in blocks]

    def line_of(line: int) -> int:
        if not blocks:
            return 1
        at = min(bisect_left(ends, line), len(blocks) - 1)
        if at and line < blocks[at].line and old.section_at(line) < old.section_at(blocks[at].line):
            at -= old.section_at(line) == old.section_at(ends[at - 1])  # a blank line that ends one
        twins = places[blocks[at].key]
        same = [x for x in twins if (x.heading and letters_of(x.heading.heading)) == names[at]]
        twin = (same or twins)[0]
        return twin.line + max(0, min(line - blocks[at].line, twin.text.count("\n")))

    return line_of


def _trash_path(vault: Vault, path: str) -> str:
    bare, number = f"{TRASH_FOLDER}/{path[: -len(extension_of(path)) or None]}", 1
    while True:
        place = vault.spelling(bare + f" {number}" * (number > 1) + extension_of(path))
        if not vault.exists(place):
            return place
        number += 1


class Merged(Record):
    from_: str
    into: str
    trash: str
    leftovers: list[Leftover]


class Merger:
    """Folds one page into another."""

    def __init__(self, memory: Memory, old: File, into: File) -> None:
        self._memory, self._index, self._old, self._into = memory, memory.index, old, into
        self._before = {file.path: self._index.document(file) for file in (old, into)}
        ids = [x for page in self._before.values() for x in dict(page.properties).get("id", ())]
        was, page = self._before.values()
        named = page._replace(
            aliases=[*page.aliases, *_lacking_values("aliases", was, page, old.path)],
            properties=[*page.properties, ("id", ids)],
        )
        self._relinker = Relinker(self._index, Move(old.path, into.path), {into.path: named})
        self._drafts = self._relinker.drafts()

    def _fold(self) -> None:
        drafts, old, into = self._drafts, self._old.path, self._into.path
        drafts.edit(old, list(_footnote_splices(drafts[old].text, drafts[into].text)))
        drafts.edit(into, _paragraph_splices(drafts[old].document(), drafts[into].document()))
        for key in MERGED_KEYS:
            values = _lacking_values(key, drafts[old].document(), drafts[into].document(), old)
            own_names = caseless(stem_of(into)), caseless(self._into.title)
            values = [
                x for x in values if key == "tags" or caseless(x).strip("[]") not in own_names
            ]
            if values:
                drafts.edit(into, [values_splice(drafts[into], key, values)])

    def _mend_anchors(self) -> None:
        """Those for a heading that only the old page had lead to where its text has gone."""
        old, merged = (Anchors(self._drafts[x.path].document()) for x in (self._old, self._into))
        line_of = _line_finder(old.document, merged.document)

        def aim(anchor: str) -> int | None:
            was = old.heading(anchor)
            if was is None or anchor.startswith("^") or merged.heading(anchor) is not None:
                return None
            return merged.document.section_at(line_of(old.document.sections[was].line))

        mend_anchors(self._drafts, self._relinker, self._into.path, merged, aim)

    def _entries(
        self, rewrites: Iterable[Rewrite], finders: dict[str, Callable[[int], int]]
    ) -> list[Entry]:
        """Notes and edges follow the text. The page now rests on the sources of both."""
        memory, into = self._memory, self._into.path
        settings, merged, repins = memory.vault.settings, self._drafts[into].data, []
        for path, before, after in rewrites:
            if path != into and caseless(path) not in (WIKI_INDEX, WIKI_LOG):
                repins.append(_repin(path, before or b"", after, settings))
        for path, line_of in finders.items():
            repin = _repin(into, memory.vault.read(path) or b"", merged, settings)
            repins.append(repin._replace(before=repin.before._replace(path=path), line=line_of))
        entries = carry_pins(memory, self._relinker.move.of, repins)
        pins = [pin for path in finders for pin in memory.pages.get(path, ())]
        sources = {memory.path_now(pin): pin for pin in pins}
        if sources:
            entries.append(PageEntry.new(pin_of(into, merged), list(sources.values())))
        return entries

    def proposal(self, title: str) -> Proposal:
        drafts, old, into = self._drafts, self._old.path, self._into.path
        body = drafts[into].document()
        self._fold()
        merged = drafts[into].document()
        finders = {
            old: _line_finder(drafts[old].document(), merged),
            into: _line_finder(body, merged),
        }
        self._mend_anchors()
        keeper = Bookkeeper(self._index, drafts, {into: drafts[into].document()}, gone=[old])
        keeper.keep_index()
        keeper.add_entry("merge", [into], [old])
        rewrites = [rewrite for rewrite in drafts.rewrites() if rewrite.path != old]
        move = Move(old, _trash_path(self._index.vault, old))
        plan = Plan(title, rewrites, move, entries=self._entries(rewrites, finders))
        leftovers = OldSpellings(self._relinker, drafts.rewrites()).found()
        kept = [x for x in leftovers if caseless(x.path) != WIKI_LOG]
        remarks = _unchecked_warnings(_unchecked(self._index)) + _leftover_warnings(kept)
        untaken = dict(self._before[old].properties).keys() - dict(merged.properties).keys()
        untaken -= {"title", "alias", "tag", *MERGED_KEYS}
        if untaken:
            remarks.append(f"left in {move.new}: the properties {', '.join(sorted(untaken))}")
        return Proposal(plan, Merged(old, into, move.new, kept), remarks)


def propose_merge(
    finder: Finder, memory: Memory, old_name: str, into_name: str, finished: Plan | None
) -> Proposal:
    title, into = f"merge {old_name} {into_name}", finder.file(into_name)
    if finished and finished.move and finished.title == title:
        return Proposal(Plan(title), Merged(finished.move.old, into.path, finished.move.new, []))
    old = finder.file(old_name)
    if old == into:
        raise WikimapError(f"both names mean {into.path}; give two different pages")
    for page in old, into:
        fault = page.problem or _place_fault(memory.index, page.path, ())
        if fault or page.kind != "md":
            raise WikimapError(f"cannot merge {page.path}: {fault or 'it is not markdown'}")
    return Merger(memory, old, into).proposal(title)


# ---- write ---------------------------------------------------------------------------------------

BLOCK_OPENER = r"(?i)\s*---\s*(FILE|REVIEW)\s*:(.*)---\s*"  # `---FILE: wiki/a.md---`
BLOCK_CLOSER = r"(?i)\s*---\s*END\s*(FILE|REVIEW)\s*---\s*"  # `---END FILE---`


class StreamBlock(Record):
    kind: str  # FILE or REVIEW
    name: str
    lines: list[str]


class WrittenPages(Record):
    warnings: list[str]
    questions: list[str]


class Stream:
    """The whole blocks of a model's output, and a warning for all else that it holds."""

    def __init__(self, text: str) -> None:
        self.blocks: dict[str, list[StreamBlock]] = {"FILE": [], "REVIEW": []}
        self.warnings: list[str] = []
        self._open: StreamBlock | None = None
        self._fence = ""  # the open code fence, in which marks are text
        self._stray_lines = 0
        for line in unix_lines(text).split("\n"):
            self._take(line)
        if self._fence:
            self._drop_open("its code fence is never closed")
        self._drop_open("the stream is cut off inside its block")
        if self._stray_lines:
            self.warnings.append(f"{plural(self._stray_lines, 'line')} outside any block ignored")

    def _take(self, line: str) -> None:
        opener, closer = (
            pattern(BLOCK_OPENER).fullmatch(line),
            pattern(BLOCK_CLOSER).fullmatch(line),
        )
        if opener and not self._fence:
            self._drop_open("it is never closed")
            self._open = StreamBlock(opener[1].upper(), opener[2].strip(), [])
        elif not self._open:
            self._stray_lines += bool(line.strip())
        elif closer and not self._fence and closer[1].upper() == self._open.kind:
            self.blocks[self._open.kind].append(self._open)
            self._open = None
        else:
            if opener:
                name = opener[2].strip()
                self.warnings.append(f"{name}: taken as text, in a code fence of {self._open.name}")
            self._open.lines.append(line)
            self._fence = _fence_after(line, self._fence)

    def _drop_open(self, cause: str) -> None:
        if self._open:
            self.warnings.append(f"{self._open.name}: not written, as {cause}")
        self._open = None


def _fence_after(line: str, fence: str) -> str:
    """The code fence that is open after a line, given the one that was open before it."""
    if fence:
        closes = line.strip().startswith(fence) and not line.strip().strip(fence[0])
        return "" if closes else fence
    opener = pattern(FENCE).match("\n" + line)
    return opener[2] if opener and ">" not in opener[1] else ""


def _name_fault(path: str) -> str:
    if not path.lower().endswith(".md"):
        return "only markdown (.md) is written"
    if ".md/" in path.lower():
        return "a page cannot be a folder"
    parts = path.split("/")
    if any(part[:1] in ("", ".") or part.lower() in ALWAYS_IGNORED for part in parts):
        return "the path is absolute, leaves the vault, or is in a dot-folder or an ignored one"
    if not is_portable(path):
        return "the name is not valid on every system"
    return ""


def _place_fault(index: Index, path: str, protected: Collection[str]) -> str:
    vault, location = index.vault, index.vault.on_disk(path)
    if is_raw(path) or caseless(path) in protected:
        return "it is a source, or in raw/, and sources are never written"
    is_other_thing = vault.exists(path) and not os.path.isfile(location)
    if is_other_thing or caseless(os.path.realpath(location)) != caseless(location):
        return "the path leads through a symlink, or to something that is not a file"
    return "it is the generated map" if vault.is_generated_map(path) else ""


def _protected_paths(
    memory: Memory, pages: Iterable[StreamBlock], sources: Iterable[File]
) -> set[str]:
    """Every source: the given ones, those of the vault's pages, and those of the incoming ones."""
    paths = {file.path for file in sources}.union(*page_sources(memory).values())
    resolver = memory.index.resolver()
    for _, path, lines in pages:
        values = dict(parse_markdown("\n".join(lines)).properties).get("sources", ())
        paths.update(source.path for source in cited_by(resolver, path, values))
    return set(map(caseless, paths))


def _page_path(vault: Vault, name: str, earlier: Iterable[str]) -> str:
    """As it is spelled already, on disk or by an earlier page, in any case or Unicode form."""
    names = vault.spelling(name).split("/")
    for page in earlier:
        others = page.split("/")
        shared = shared_prefix(caseless(page).split("/"), caseless(name).split("/"))
        names[:shared] = others[:shared]
    return "/".join(names)


def _page_texts(memory: Memory, stream: Stream, sources: Sequence[File]) -> dict[str, str]:
    """Those that a model may make. The stream gets a warning for each of the others."""
    index, rules = memory.index, memory.index.ignore_rules()
    protected = _protected_paths(memory, stream.blocks["FILE"], sources)
    pages: dict[str, str] = {}
    for _, name, lines in stream.blocks["FILE"]:
        name, text = name[2:] if name.startswith("./") else name, "\n".join(lines) + "\n"
        fault = _name_fault(name)
        path = name if fault else _page_path(memory.vault, name, pages)
        fault = fault or _place_fault(index, path, protected)
        is_renamed = composed(posixpath.basename(path)) != composed(posixpath.basename(name))
        if is_renamed and memory.vault.exists(path):  # a model may mean a new page by it
            fault = fault or "a page has that name in another letter case"
        if fault or not text.strip():
            fault = fault or "its block is empty"
            stream.warnings.append(f"{name or '(no path)'}: not written: {fault}")
            continue
        if path in pages and _is_log(path):
            text = pages[path] + log_additions(pages[path], text)
        elif path in pages:
            stream.warnings.append(f"{path}: given twice; the last block is used")
        elif rules.why(path):
            stream.warnings.append(f"{path} will be ignored by {rules.why(path)}")
        pages[path] = text
    return pages


def _is_log(path: str) -> bool:
    return caseless(path) in (WIKI_LOG, posixpath.basename(WIKI_LOG))


def _draft_page(drafts: Drafts, resolver: Resolver, path: str, text: str) -> None:
    """The log keeps its entries, and a page the sources that it named, if those are still there."""
    old = drafts[path]
    if _is_log(path) and old.text.strip():
        drafts.edit(path, [Splice(len(old.text), len(old.text), log_additions(old.text, text))])
        return
    drafts.replace(path, text)
    olds, news = (dict(x.document().properties).get("sources", ()) for x in (old, drafts[path]))
    named, lost = {source.path for source in cited_by(resolver, path, news)} | {""}, []
    for value in unique(olds):
        paths = {source.path for source in cited_by(resolver, path, [value])}
        if value not in news and (paths - named or not paths):  # a web address names no file
            lost.append(value)
    if lost:
        drafts.edit(path, [values_splice(drafts[path], "sources", lost)])


def _page_warnings(resolver: Resolver, page: SourceText) -> Iterator[str]:
    for name, path in cited_by(
        resolver, page.path, dict(page.document().properties).get("sources", ())
    ):
        if not path:
            yield f"{page.path}: its source {name} does not exist"
    for link in page.links(resolver):
        found = resolver.resolve(page.path, link.target, link.syntax)
        is_named = link.syntax == "wiki" and "/" not in link.target
        if found and is_named and is_raw(found.path) and link.start >= frontmatter_end(page.text):
            rivals = [path for path in resolver.candidates(link.target) if not is_raw(path)]
            if rivals:
                better = shortest_link(resolver, page.path, rivals[0])
                yield f"{page.path}: [[{link.target}]] reaches {found.path}; write [[{better}]]"


def _page_entries(
    memory: Memory, pages: Iterable[SourceText], sources: Sequence[File]
) -> Iterator[PageEntry]:
    """A page keeps the sources that it had, each as it was when it was read."""
    for page in pages:
        pins = {memory.path_now(pin): pin for pin in memory.pages.get(page.path, ())}
        pins.update((file.path, file.pin()) for file in sources)
        if pins:
            yield PageEntry.new(pin_of(page.path, page.data), list(pins.values()))


def _review_questions(memory: Memory, blocks: Iterable[StreamBlock]) -> Iterator[QuestionEntry]:
    asked = {(each.question, each.detail) for each in memory.questions()}
    for _, name, lines in blocks:
        kind, bar, title = map(str.strip, name.partition("|"))
        question, detail = f"{kind}: {title}" if bar else kind or "review", "\n".join(lines).strip()
        if (question, detail) not in asked:
            asked.add((question, detail))
            pages = split_commas(pattern(r"(?im)^PAGES:(.*)").findall(detail))
            yield memory.with_free_key(QuestionEntry.new(question, pages, detail))


def propose_pages(memory: Memory, text: str, sources: Sequence[File]) -> Proposal:
    """Save the FILE blocks of a stream as pages, and its REVIEW blocks as open questions."""
    stream, drafts, resolver = Stream(text), Drafts(memory.vault), memory.index.resolver()
    texts = _page_texts(memory, stream, sources)
    if not texts and not stream.blocks["REVIEW"]:
        usage = "no page to write: give ---FILE: path--- … ---END FILE--- blocks on stdin"
        raise WikimapError("; ".join([usage, *stream.warnings]))
    for path, page in texts.items():
        _draft_page(drafts, resolver, path, page)
    pages = [path for path in texts if caseless(path) != WIKI_INDEX and not _is_log(path)]
    changed = [rewrite.path for rewrite in drafts.rewrites() if rewrite.path in pages]
    keeper = Bookkeeper(memory.index, drafts, {path: drafts[path].document() for path in texts})
    cited = [file.path for file in sources]
    for path in pages:
        stream.warnings += unique(_page_warnings(keeper.resolver, drafts[path]))
        named = dict(drafts[path].document().properties).get("sources", ())
        cited += [] if sources else [source.path for source in cited_by(resolver, path, named)]
    if texts:
        keeper.keep_index()
        keeper.add_entry("ingest" if any(cited) else "write", changed, unique(filter(None, cited)))
    reviews = list(_review_questions(memory, stream.blocks["REVIEW"]))
    plan = Plan(
        title="write " + one_line(", ".join(texts)),
        rewrites=drafts.rewrites(),
        entries=[*reviews, *_page_entries(memory, map(drafts.__getitem__, pages), sources)],
    )
    questions = [review.question for review in reviews]
    remarks = [f"warning: {warning}" for warning in stream.warnings]
    remarks += [f"open question: {question}" for question in questions]
    return Proposal(plan, WrittenPages(stream.warnings, questions), remarks)


# ---- Leaving graphify ----------------------------------------------------------------------------


class GraphImport(Record):
    edges: list[EdgeEntry]  # those that the log does not have yet
    inferred: int  # the inferred links between two different files
    mapped: int  # those whose files are both indexed documents


class Migration(Record):
    edges: int
    deleted: list[str]
    kept: list[str]  # the folders of saved answers


def _read_graph(location: str) -> tuple[dict[str, Json], list[Json]]:
    """Its nodes by id, and its links, which some versions of graphify call edges."""
    try:
        with open(location, "rb") as file:
            graph = json.loads(decode(file.read()))
        lists = [graph[key] for key in ("links", "edges") if key in graph] or [graph["links"]]
        nodes = {str(node["id"]): node for node in graph["nodes"]}
        return nodes, list(map(dict, chain.from_iterable(lists)))
    except OSError as error:
        cause = error.strerror
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        cause = f"not a graphify graph: {type(error).__name__} {error}"
    raise WikimapError(f"cannot read {location} ({cause})")


class SourceFiles:
    """Finds the document that each source_file means. It may be from any folder, on any machine."""

    def __init__(self, index: Index, base: str, names: Iterable[str]) -> None:
        self.index, self.base = index, base  # the folder that graphify was run in
        paths = {name: posixpath.normpath(name.replace("\\", "/")) for name in names if name}
        # All absolute paths had one root: the one that explains most of them.
        roots = Counter(root for path in paths.values() for root in self._possible_roots(path))
        self.root = min(roots, key=lambda root: (-roots[root], len(root), root), default="/")
        self.found = {name: self._find(path) for name, path in paths.items()}

    def _possible_roots(self, path: str) -> list[str]:
        cuts = [at + 1 for at, char in enumerate(path) if char == "/"]
        is_absolute = pattern(r"/|[A-Za-z]:/").match(path)
        return [path[:cut] for cut in cuts if is_absolute and self._at(path[cut:])]

    def _at(self, path: str) -> File | None:
        files = (
            self.index.file(posixpath.join(folder, path)) for folder in (self.base, "", "wiki")
        )
        return next((file for file in files if file and file.kind), None)

    def _find(self, path: str) -> File | None:
        roots = [self.root] if path.startswith(self.root) else self._possible_roots(path)
        if roots:
            return self._at(path[len(roots[0]) :])
        here = self.index.vault.on_disk(self.base).replace(os.sep, "/").rstrip("/") + "/"
        parts = path.split("/")
        for cut in range(len(parts)):  # it may be relative to a folder above
            above = "/".join(["", *parts[:cut], ""])
            file = here.endswith(above) and self._at("/".join(parts[cut:]))
            if file:
                return file
        named = self.index.resolver().candidates(path)  # or to one below
        below = [other for other in named if other.endswith("/" + path)]
        return self._at(below[0]) if len(below) == 1 else None


def _inferred_links(
    nodes: dict[str, Json], links: Iterable[Json]
) -> Iterator[tuple[Json, Json, str]]:
    """The ends and relation of each inferred link that is not known to stay within one file."""
    for link in links:
        ids = str(link.get("_src", link.get("source"))), str(link.get("_tgt", link.get("target")))
        one, other = (nodes.get(id_, {"source_file": f"unknown node {id_}"}) for id_ in ids)
        names = {text_of(node, "source_file") for node in (one, other)}
        if text_of(link, "confidence").upper() == "INFERRED" and len(names - {""}) == 2:
            yield one, other, text_of(link, "relation") or DEFAULT_RELATION


def _reasons_by_pair(
    inferred: Iterable[tuple[Json, Json, str]], files: dict[str, File | None]
) -> dict[tuple[File, File], list[tuple[str, str]]]:
    """The relation and the wording of each link, by the two documents that it joins."""
    pairs = defaultdict(list)
    for one, other, relation in inferred:
        first, second = files.get(one["source_file"]), files.get(other["source_file"])
        if first and second and first != second:
            labels = [text_of(node, "label", str(node["id"])) for node in (one, other)]
            pair = (first, second) if first.path < second.path else (second, first)
            pairs[pair].append((relation, f" --{relation}→ ".join(labels)))
    return pairs


def import_graph(memory: Memory, location: str) -> GraphImport:
    """One edge for each pair of documents that graphify inferred a link between."""
    nodes, links = _read_graph(location)
    inferred = list(_inferred_links(nodes, links))
    base = (memory.vault.relative(location) or "").rpartition(GRAPHIFY_FOLDER)[0].rstrip("/")
    names = [text_of(node, "source_file") for node in nodes.values()]
    pairs = _reasons_by_pair(inferred, SourceFiles(memory.index, base, names).found)
    known = {(edge.src, edge.dst, edge.relation) for edge in memory.edges()}
    edges = []
    for (first, second), found in pairs.items():
        relations, reasons = zip(*found)
        [(relation, _)] = Counter(relations).most_common(1)
        if (first.path, second.path, relation) not in known:
            rationale = " | ".join(reasons[:3])
            edges.append(new_edge(first, second, relation, rationale, "graphify-import"))
    return GraphImport(edges, len(inferred), sum(map(len, pairs.values())))


def _graphify_artifacts(vault: Vault) -> Iterator[str]:
    for location, folders, files in os.walk(vault.root):
        folder = os.path.relpath(location, vault.root).replace(os.sep, "/") + "/"
        folder = "" if folder == "./" else folder
        if GRAPHIFY_IGNORE in files:
            yield folder + GRAPHIFY_IGNORE
        is_symlink = os.path.islink(os.path.join(location, GRAPHIFY_FOLDER))
        if GRAPHIFY_FOLDER in folders and not is_symlink:
            yield folder + GRAPHIFY_FOLDER
        folders[:] = sorted(set(folders) - ALWAYS_IGNORED)


def _imported_edges(memory: Memory, graphs: Iterable[str]) -> list[EdgeEntry]:
    """It refuses if any graph would be lost: the next step is to delete them."""
    edges = {}
    for location in unique(map(os.path.realpath, graphs)):
        try:
            found = import_graph(memory, location)
            if found.inferred and not found.mapped:
                raise WikimapError(f"no inferred link in {location} joins two indexed documents")
        except WikimapError as error:
            raise WikimapError(
                f"{error}; nothing was deleted; to give up that graph, add --no-import"
            ) from None
        for edge in found.edges:
            edges[edge.identity()] = edge
        if found.mapped < found.inferred:
            lost = plural(found.inferred - found.mapped, "inferred link")
            memory.vault.notify(f"{lost} in {location} left out: an end is no indexed document")
    return list(edges.values())


def _artifact_parts(vault: Vault, path: str) -> tuple[list[str], list[str]]:
    """What to delete of an artifact, and the names of that inside it. Saved answers stay."""
    names = sorted(os.listdir(vault.on_disk(path))) if path.endswith(GRAPHIFY_FOLDER) else []
    if GRAPHIFY_ANSWERS not in names:
        return [path], names
    names.remove(GRAPHIFY_ANSWERS)
    return [f"{path}/{name}" for name in names], names


def propose_migration(memory: Memory, graph: str | None, skip_import: bool) -> Proposal:
    vault, removals, kept = memory.vault, [], []
    graphs = [graph] if graph else []
    for path in _graphify_artifacts(vault):
        doomed, names = _artifact_parts(vault, path)
        removals += doomed
        if doomed != [path]:
            kept.append(f"{path}/{GRAPHIFY_ANSWERS}")
        # Output without its graph stops the migration, unless the graph was given.
        if "graph.json" in names or (names and not graph):
            if not (skip_import or vault.may_read(f"{path}/graph.json")):
                raise WikimapError(f"{path}/graph.json leads out of the vault; {CONSENT_HINT}")
            graphs.append(vault.on_disk(f"{path}/graph.json"))
    edges = [] if skip_import else _imported_edges(memory, graphs)
    plan = Plan("migrate", entries=edges, removals=removals)
    remarks = [f"{plural(len(edges), 'edge')} from graphify's inferred links"]
    if plan.is_empty():
        remarks = ["no graphify artifacts found"]
    remarks += [f"graphify's saved answers are kept in {path}/" for path in kept]
    return Proposal(plan, Migration(len(edges), removals, kept), remarks)


# ---- Generated files -----------------------------------------------------------------------------


def _is_users_file(vault: Vault, path: str) -> bool:
    return vault.exists(path) and not vault.is_generated_map(path)


def map_location(vault: Vault) -> str:
    """Where the map goes: nowhere if it is off, and aside if a user's file is in its place."""
    path = vault.settings.map_path
    return FALLBACK_MAP if path and _is_users_file(vault, path) else path


def checked_map_path(vault: Vault, given: str) -> str:
    path = posixpath.normpath(given.replace("\\", "/"))
    if os.path.isabs(given):
        inside = vault.relative(given)
        if not inside:
            raise WikimapError(f"{given} is outside the vault; choose a path inside it")
        path = inside
    vault.writable(path)
    is_ours = path.startswith(STATE_FOLDER + "/") and extension_of(path) != ".md"
    if is_ours or stem_of(path).startswith("."):
        raise WikimapError(f"{path} is no place for the map; choose another --map-path")
    return path


def change_settings(vault: Vault, settings: Settings) -> None:
    """Save new settings. A map that they move or turn off is deleted, if it is ours."""
    if settings == vault.settings:
        return
    old, new = map_location(vault), settings.map_path
    if new not in (vault.settings.map_path, DEFAULT_MAP, "") and _is_users_file(vault, new):
        raise WikimapError(f"{new} exists and is not a generated map; choose another --map-path")
    vault.save_settings(settings)
    if old and old != map_location(vault) and vault.is_generated_map(old):
        os.unlink(vault.writable(old))


def save_map(memory: Memory, force: bool = False) -> str:
    """Write the map if its content has changed. Returns what happened, in words."""
    vault, index, path = memory.vault, memory.index, map_location(memory.vault)
    if not path:
        return "map off"
    old, outcome = b"", "unchanged"
    with suppress(PermissionError):
        old = vault.read(checked_map_path(vault, path)) or b""
    if force or index.map_version() != f"{path} {zlib.crc32(old)}":
        with index.writing():
            new = MapWriter(memory, path).text().encode()
            try:
                if new != old:
                    vault.write(path, new, durable=False)
                    outcome = "updated"
            except PermissionError as error:  # as on Windows, while another program has it open
                return f"{path} not updated ({error.strerror})"
            index.set_map_version(f"{path} {zlib.crc32(new)}")
    if path != vault.settings.map_path:
        outcome += f" ({vault.settings.map_path} is yours, so ours goes there)"
    return f"{path} {outcome}"


def save_baseline(location: str, findings: Iterable[Finding]) -> None:
    """As `lint --json` has them, without what changes as lines shift."""
    rows = [
        compact_json(dict(zip(FINDING_IDENTITY, x))) for x in sorted(map(identity_of, findings))
    ]
    text = '{"findings": [\n' + ",\n".join(rows) + "\n]}\n"
    replace_file(os.path.realpath(location), text.encode())


def save_graph_page(location: str, page: str) -> None:
    """It may replace an earlier one, or an empty file."""
    refuse_symlink(location)
    if os.path.lexists(location):
        old = read_file(location) if os.path.isfile(location) else None
        if old is None or (old and GRAPH_NOTICE.encode() not in old[:100]):
            raise WikimapError(
                f"{location} exists and is not a graph page of ours; choose another name"
            )
    replace_file(os.path.realpath(location), page.encode())


# ==================================================================================================
# Agents
# ==================================================================================================

# ---- Skills --------------------------------------------------------------------------------------
# A copied wikimap.py must install these alone. skills/ has the same text, and a test compares them.

SEARCH_SKILL = """\
---
name: wikimap
description: Search, read and remember across a folder of notes or documents (markdown, Obsidian,
  HTML, PDF, Office). Use it before grep or opening files whenever a question may be answered by
  the user's notes, docs, specs or wiki, after editing them, and to save what you worked out.
---

# wikimap

Run `wikimap`; if it is not on PATH, run `python3 THIS_SKILL_FOLDER/run.py` instead. Work inside
the vault or pass `--root DIR`. Run `wikimap update` once; after that every command sees the files
as they are. All commands take `--json` and `--help`.

## Answer a question

1. Search the user's own words. The reply is whole passages, then a line for each other result; if
   a passage answers, stop. Prefer a live page to one marked `DEPRECATED` or `DRAFT`.
   ```sh
   wikimap search "do I get my money back after a storm?"
   ```
2. A `NOTE` is a saved answer whose cited sections have not changed. Compare its question with
   yours, and use it only if they are the same. `RELATED` answers another question, and says what
   differs. Check each `DOUBT` before you answer, and tell the user. For a `STALE` note, run
   `note show KEY`, then `note repin KEY` or save a new note with `--supersedes KEY`.
3. Only if the reply says `weak`, search again with two rewrites in the documents' likely words,
   such as those that it lists:
   ```sh
   wikimap search "do I get my money back after a storm?" "weather refund" "cancelled sailing fare"
   ```
4. Read lines or a section, not a file. The beginning of a name or heading will do; a PDF takes
   `#page=2-4`. For more text at once, raise `--budget`, or use `context`.
   ```sh
   wikimap read refund-policy:10-20 "refund-policy#Weather"
   wikimap outline refund-policy
   wikimap context "refund after a weather cancellation" --budget 4000
   ```
5. Cite `path:line`. If the answer took work, save it with every place that it rests on. Give lines
   or `DOC#Heading`: a note on a whole file goes stale with any edit.
   ```sh
   wikimap note add --question "Is a storm refunded?" --insight "Yes." --sources refund-policy:22-24
   ```
6. If the vault could not answer, say so and record it. A note with `--answers KEY` closes it.
   ```sh
   wikimap question add "Are hotel costs covered after a cancellation?"
   ```

## Look around

`query`'s filters also work as `--where` on `search`, `context`, `grep` and `lint`. A search may
hold `title:` `path:` `heading:` `tag:` `type:` `not:`. `grep` takes `-l` `-c` `-w` `-C`.

```sh
wikimap map --print --folder specs
wikimap links refund-policy
wikimap related refund-policy
wikimap query "modified>-7d" --sort -modified
wikimap query --count-by tags
wikimap grep -il "REQ-[0-9]+" --where status:approved
```

## After editing documents

Update, then judge each suggestion: link it, or reject it. Move files with `mv`, which keeps every
link. Edits show a diff until you add `--apply`.

```sh
wikimap update
wikimap suggest --doc storm-day
wikimap link add storm-day refund-policy --inline --apply
wikimap suggest --reject storm-day booking-flow
wikimap mv runbooks/storm-day.md runbooks/storms.md
```

## Keep a wiki healthy

`init` lays one out, `sources` lists what to compile, `write` saves pages, `lint` finds faults, and
`merge` and `link retarget` mend them. `purposes` lists the user's topics, for `--purpose`. Before
you compile sources into pages, read [references/llm-wiki.md](references/llm-wiki.md).
"""

WIKI_REFERENCE = """\
# Compiling sources into a wiki

You do the thinking; wikimap does the bookkeeping. Every edit shows a diff until you add `--apply`.
Edit no file by hand.

## Start

```sh
wikimap init --apply
```

| Path | Holds |
| --- | --- |
| `purpose.md`, `schema.md` | What the wiki is for, and its page types and rules. Read them first. |
| `raw/` | Sources. Put them there, and never edit them. |
| `wiki/index.md` | A line for each page, by type. `write` keeps the marked block. |
| `wiki/log.md` | An entry for each change. `write` appends it. |
| `wiki/entities/`, `concepts/`, `sources/`, `synthesis/`, `queries/` | Pages, in kebab-case |

A page's frontmatter has `type` (entity, concept, source, synthesis or query), `title`,
`description` (its line in the index), `tags` and `sources` (the raw files that it rests on). Give
no page the name of a raw file, since `[[name]]` could then mean either.

## Ingest

1. List the work: sources that no page cites, and pages whose sources changed or are gone.
   ```sh
   wikimap sources
   ```
2. `read` a source, and `search` for the pages that it bears on. Extend those before you add one.
3. Pipe whole pages to `wikimap write --sources raw/FILE`, which pins them to that source. Link each
   to another. Check the diff and its warnings, then repeat with `--apply`. A page that you send
   again keeps its earlier sources. A REVIEW block becomes an open question.
   ```text
   ---FILE: wiki/concepts/slack-water.md---
   ---
   type: concept
   description: The still time between two tides.
   sources: [raw/tides.pdf]
   ---
   # Slack water
   The still time between two [[tide|tides]].
   ---END FILE---
   ---REVIEW: contradiction | How long does slack water last?---
   PAGES: wiki/concepts/slack-water.md
   The pilot's guide says ten minutes; the new source says thirty.
   ---END REVIEW---
   ```

## Review and repair

```sh
wikimap lint
wikimap insights
wikimap questions --by-topic
```

| `lint` finds | Run |
| --- | --- |
| `duplicate-name`, `duplicate-page` | `merge FROM INTO`; `write` it again if it repeats itself |
| A faulty link or anchor | `link retarget OLD NEW`, or `write` the missing page |
| `orphan`, `no-outlinks` | `link add --mentions DOC`, or `link add DOC TARGET` |
| `contradiction` | Settle it, as below |

Rename with `mv OLD NEW`, and a heading with `mv "DOC#Old" "DOC#New"`: every link follows.

When two pages disagree, save it: `edge add --src A --dst B --relation contradicts --rationale WHY`.
`search` and `lint` then report it. To settle it, `write` the page that is wrong, or have both say
that the sources differ. Then `edge rm --src A --dst B`, and close its question with `note add
--answers KEY --insight TEXT --sources PAGE`.

## Purposes

These are the user's own topics. Each page, note and question falls under the one that it is most
like, or `general`; a `purpose` property, or `--purpose` on saving, decides outright.

```sh
wikimap purpose add fares --description "Ticket prices, refunds and vouchers."
wikimap purposes fares
wikimap search "storm" --purpose fares
```
"""

MIGRATION_SKILL = """\
---
name: graphify-to-wikimap
description: Move a vault from graphify to wikimap, keeping its inferred links and saved answers.
  Use when the user wants to replace graphify, or a folder has graphify-out and should use wikimap.
---

# From graphify to wikimap

Run `wikimap`; if it is not on PATH, run `python3 THIS_SKILL_FOLDER/../wikimap/run.py` instead.

1. Show the user the plan, and apply it once they agree. It imports graphify's inferred links as
   edges, and only then deletes `graphify-out/` and `.graphifyignore`.
   ```sh
   wikimap migrate
   wikimap migrate --apply
   ```
   If it refuses, find the graph and pass `--graph FILE`. Add `--no-import` only if the user agrees
   to lose the links. Before applying, copy what still matters of `.graphifyignore` into
   `.wikimapignore`.
2. `graphify-out/memory/` is kept, since saved answers cannot be rebuilt. Save each that still holds
   with `note add`, and ask before you delete the folder.
3. Agent rules: remove the `## graphify` sections of `CLAUDE.md`, `AGENTS.md` and `GEMINI.md`, and
   hooks that call graphify in `.claude/settings.json`. Then:
   ```sh
   wikimap install --agents-md
   ```
4. Git hooks: remove the blocks from `# graphify-hook-start` to `# graphify-hook-end` (post-commit)
   and from `# graphify-checkout-hook-start` to `# graphify-checkout-hook-end` (post-checkout).
   ```sh
   wikimap install --hook
   ```
5. Leftovers: ask about `.graphifyinclude`, `.graphify_*` files, and an output folder renamed with
   `GRAPHIFY_OUT`. The user's own documents that mention graphify are content: leave them.
6. Git: stage the deletions, drop graphify's lines from `.gitignore`, and track `.wikimap/`, which
   ignores its own cache. Finish with:
   ```sh
   wikimap doctor
   ```
"""

SKILL_FILES = {
    "wikimap/SKILL.md": SEARCH_SKILL,
    "wikimap/references/llm-wiki.md": WIKI_REFERENCE,
    "graphify-to-wikimap/SKILL.md": MIGRATION_SKILL,
}
LAUNCHER = '''\
"""Runs wikimap.py through an import, so that Python compiles it once and not on every run."""
import sys

from wikimap import main

if __name__ == "__main__":
    sys.exit(main())
'''
AGENT_FOLDERS = {"claude": ".claude/skills", "agents": ".agents/skills"}
AGENTS_START, AGENTS_END = "<!-- wikimap:start -->", "<!-- wikimap:end -->"
AGENTS_RULES = """\
## wikimap: search these documents before you open them

Run it as `wikimap`, or as `python3 ~/.agents/skills/wikimap/run.py`. Start with `wikimap update`.

- Ask in the user's words: `wikimap search "QUESTION"`. Only on `weak`, add two rewrites after it.
- If its passages are not enough, read a part, not a file: `wikimap read DOC:10-40 "DOC#Heading"`.
- Save what took work: `wikimap note add --question Q --insight A --sources a.md:10-14,b.md:7`.
- Use a saved `NOTE` only if its question is yours, and check each `DOUBT`.
- Record what the documents cannot answer: `wikimap question add "QUESTION"`.
- After edits, update and judge `wikimap suggest --doc DOC`. Move files with `wikimap mv`.
"""


class Step(Record):
    """What `install` did about one file."""

    path: str
    action: str


def _put(path: str, data: bytes, mode: int | None = None) -> Step:
    old = read_file(path)
    if old == data:
        return Step(path, "unchanged")
    replace_file(os.path.realpath(path), data, mode)
    return Step(path, "created" if old is None else "updated")


def _is_our_text(data: bytes, text: str) -> bool:
    """Git or an editor may have given it other line ends, or a BOM."""
    return unix_lines(data.decode("utf-8-sig", "replace")) == text


def _install_skill_file(path: str, text: str, force: bool) -> Step:
    """Users edit their skills, so one that differs is replaced only on request, with a backup."""
    old = read_file(path)
    if old is None or _is_our_text(old, text):
        return _put(path, old or text.encode())
    if not force:
        return Step(path, "kept: it differs from ours; --force replaces it and keeps a backup")
    backup, number = path + ".bak", 1
    while os.path.islink(backup) or read_file(backup) not in (None, old):
        number += 1
        backup = f"{path}.bak{number}"
    replace_file(backup, old)
    return _put(path, text.encode())._replace(action=f"replaced; yours is now {backup}")


INSTALLED_FILES = ("wikimap/wikimap.py", "wikimap/run.py", *SKILL_FILES)


def check_project_skills(folder: str, project: str) -> None:
    """A project may be a clone. Links in a home folder are the user's own, and are followed."""
    for name in (*INSTALLED_FILES, "wikimap/__pycache__"):
        path = os.path.join(folder, *name.split("/"))
        write_target(path, project)
        refuse_symlink(path)
    for name in SKILL_NAMES:  # which could lead to a folder that has files of those names
        refuse_symlink(os.path.join(folder, name))


def install_skills(folder: str, force: bool) -> list[Step]:
    import py_compile

    program, source = os.path.join(folder, "wikimap", "wikimap.py"), read_file(__file__)
    if source is None:
        raise WikimapError(
            "cannot find our own source to copy; run install from wikimap.py as a file"
        )
    steps = [
        _put(program, source),
        _put(os.path.join(folder, "wikimap", "run.py"), LAUNCHER.encode()),
    ]
    with suppress(FileExistsError):  # it refuses to write through a symlink
        py_compile.compile(program, quiet=2)
    for name, text in SKILL_FILES.items():
        steps.append(_install_skill_file(os.path.join(folder, *name.split("/")), text, force))
    return steps


def uninstall_skills(folder: str) -> list[Step]:
    """Remove our files, but none that the user has changed or added."""
    import shutil

    steps = []
    for name in INSTALLED_FILES:
        path = os.path.join(folder, *name.split("/"))
        old = read_file(path)
        if old is not None and name in SKILL_FILES and not _is_our_text(old, SKILL_FILES[name]):
            steps.append(Step(path, "kept: it differs from ours"))
        elif old is not None:
            os.unlink(path)
            steps.append(Step(path, "removed"))
    shutil.rmtree(os.path.join(folder, "wikimap", "__pycache__"), ignore_errors=True)
    for name in ("wikimap/references", *SKILL_NAMES):
        with suppress(OSError):
            os.rmdir(os.path.join(folder, name))
    return steps


def agent_rules_path(project: str) -> str:
    """AGENTS.md is often a link to CLAUDE.md, and may be, but to nothing other than a page."""
    path = os.path.join(project, "AGENTS.md")
    if extension_of(write_target(path, project)) != ".md":
        refuse_symlink(path)
    return path


def skill_folders(base: str, target: str) -> list[str]:
    chosen = [folder for name, folder in AGENT_FOLDERS.items() if target in (name, "all")]
    return [os.path.join(base, *folder.split("/")) for folder in chosen]


def _rules_span(source: SourceText) -> tuple[int, int] | None:
    """Where our block of AGENTS.md is, with its marks."""
    text = source.text
    end = text.find(AGENTS_END, max(0, text.find(AGENTS_START)))
    start = text.rfind(AGENTS_START, 0, max(0, end))
    if start >= 0:
        return start, end + len(AGENTS_END)
    if AGENTS_START in text:
        raise WikimapError(f"{source.path} has {AGENTS_START} without {AGENTS_END}; mend it first")
    return None


def add_agent_rules(path: str) -> list[Step]:
    """Add or refresh our block. Every other byte stays."""
    source = SourceText(path, read_file(path) or b"", Settings())
    text, span = source.text, _rules_span(source)
    block = f"{AGENTS_START}\n{AGENTS_RULES}{AGENTS_END}"
    if span:
        return [_put(path, source.spliced([Splice(*span, block)]))]
    if text:  # one blank line, which is what removing the block takes away
        block = ("\n" if text.endswith("\n") else "\n\n") + block
    return [_put(path, source.spliced([Splice(len(text), len(text), block + "\n")]))]


def remove_agent_rules(path: str) -> list[Step]:
    source = SourceText(path, read_file(path) or b"", Settings())
    span = _rules_span(source)
    if not span:
        return []
    start, end = span
    if source.text.endswith("\n\n", 0, start):
        start -= 1
    if source.text.startswith("\n", end):
        end += 1
    rest = source.spliced([Splice(start, end, "")])
    if rest or os.path.islink(path):
        return [_put(path, rest)]
    os.unlink(path)
    return [Step(path, "removed")]


# ---- The git hook --------------------------------------------------------------------------------

PEER_HOOK = (  # 1.x's block has no end mark: it is this comment, and the command on the next line
    r"(?m)^# wikimap: keep the index fresh after every commit\n(?:(?=.*wikimap).* update.*\n?)?"
)
SHELL_SHEBANG = r"#![^\n]*\b(?:ba|da|k|z|a)?sh\b[^\n]*(?:\n|\Z)"  # `#!/usr/bin/env bash`
NEW_HOOK = "#!/bin/sh\n"
DISPLACED_HOOK = ".before-wikimap"
# A hook may go by its own name and look beside itself, so it is called by that name, from a
# folder of links to its neighbours.
HOOK_LINKS = "wikimap-hooks"
CHAINING_HOOK = f"""\
{NEW_HOOK}[ -x "$0{DISPLACED_HOOK}" ] || exit 0
hooks=$(cd "$(dirname "$0")" && pwd) links=$(git rev-parse --git-common-dir)/{HOOK_LINKS}
mkdir -p "$links" && ln -sf "$hooks"/* "$links"/ 2>/dev/null
ln -sf "$hooks/post-commit{DISPLACED_HOOK}" "$links/post-commit" && exec "$links/post-commit" "$@"
"""
RELEASED_CHAINING_HOOK = (
    f'{NEW_HOOK}if [ -x "$0{DISPLACED_HOOK}" ]; then exec "$0{DISPLACED_HOOK}" "$@"; fi\n'
)


HOOK_PROGRAM = (
    "import sys; sys.path[0] = sys.argv.pop(1); sys.exit(__import__(sys.argv.pop(1)).main())"
)


class Repository(Record):
    top: str  # of the work tree
    store: str  # the .git folder that all work trees share
    hooks: str


def find_repository(root: str) -> Repository:
    import subprocess

    def ask(*question: str) -> str:
        try:
            reply = subprocess.run(
                ["git", "rev-parse", *question], cwd=root, capture_output=True, check=True
            )
        except (OSError, subprocess.CalledProcessError):
            raise WikimapError(
                f"{root} is not in a git work tree, or git is missing; run `git init`"
            ) from None
        return os.path.normpath(os.path.join(root, os.fsdecode(reply.stdout[:-1])))

    top, store = os.path.realpath(ask("--show-toplevel")), ask("--git-common-dir")
    hooks = ask("--git-path", "hooks")
    if is_inside(hooks, top) and not is_inside(hooks, store):  # a folder that a commit can link
        write_target(os.path.join(os.path.realpath(hooks), "any"), top)
    return Repository(top, os.path.realpath(store), os.path.realpath(hooks))


def _hook_command(repository: Repository, root: str) -> str:
    """Git runs a hook at the top of a work tree, so a relative root serves every one of them."""
    from shlex import join, quote

    script = os.path.realpath(__file__)
    module, extension = os.path.splitext(os.path.basename(script))
    words = [sys.executable]
    if is_inside(script, repository.top):  # keep __pycache__ out of the user's commits
        words += "-X", "pycache_prefix=" + os.path.join(repository.store, "wikimap-cache")
    if extension == ".py" and "." not in module:  # an import starts from cached bytecode
        words += "-c", HOOK_PROGRAM, os.path.dirname(script), module
    else:
        words.append(script)
    command = join([*words, "--root", root, "update"]) + " </dev/null >/dev/null 2>&1 || true"
    if any(is_inside(repository.hooks, own) for own in (repository.top, repository.store)):
        return command
    # Other repositories share these hooks, and most of them are no vaults.
    return f"if [ -d {quote(root + '/' + STATE_FOLDER)} ]; then {command}; fi"


class Hook:
    """The post-commit hook of a vault's repository, which has a marked block for each vault."""

    def __init__(self, vault: Vault) -> None:
        self._vault, self._repository = vault, find_repository(vault.root)
        self.path = os.path.join(self._repository.hooks, "post-commit")
        self._root = "./" + os.path.relpath(vault.root, self._repository.top).replace(os.sep, "/")
        self._start = f"# wikimap:start {json.dumps(self._root)}\n"
        self._end = f"# wikimap:end {json.dumps(self._root)}\n"
        old = (read_file(self.path) or b"").decode("utf-8", "surrogateescape")
        block = f"(?s){re.escape(self._start)}.*?{re.escape(self._end)}"
        self._rest = pattern(PEER_HOOK).sub("", re.sub(block, "", old))  # all that is not ours
        self._has_block = self._rest != old and not os.path.islink(self.path)
        if self._rest == RELEASED_CHAINING_HOOK:
            self._rest = CHAINING_HOOK

    def _write(self, script: str, mode: int | None = None) -> Step:
        return _put(self.path, script.encode("utf-8", "surrogateescape"), mode)

    def install(self) -> list[Step]:
        """The block goes first, where no `exit` can pass it by.

        A hook that we cannot safely edit is moved aside, and called from ours.
        """
        text, steps = self._rest or NEW_HOOK, []
        is_script = pattern(SHELL_SHEBANG).match(self._rest) and not os.path.islink(self.path)
        is_enabled = self._has_block or os.access(self.path, os.X_OK)
        if os.path.lexists(self.path) and not (is_script and is_enabled):
            steps.append(self._displace())
            text = CHAINING_HOOK
        shebang, _, rest = text.partition("\n")
        command = _hook_command(self._repository, self._root)
        script = f"{shebang}\n{self._start}{command}\n{self._end}{rest}"
        mode = None if os.access(self.path, os.X_OK) else 0o755
        with self._vault.lock():  # which also marks the folder as a vault
            return [*steps, self._write(script, mode)]

    def _displace(self) -> Step:
        aside = self.path + DISPLACED_HOOK
        if os.path.lexists(aside):
            raise WikimapError(f"{aside} is in the way; merge it with {self.path} first")
        os.rename(self.path, aside)
        return Step(aside, "your hook is now here, and ours calls it")

    def uninstall(self) -> list[Step]:
        if not self._has_block:
            return []
        if self._rest == CHAINING_HOOK and os.path.lexists(self.path + DISPLACED_HOOK):
            import shutil

            shutil.rmtree(os.path.join(self._repository.store, HOOK_LINKS), ignore_errors=True)
            os.replace(self.path + DISPLACED_HOOK, self.path)
            return [Step(self.path, "your own hook is back")]
        if self._rest == NEW_HOOK:
            os.unlink(self.path)
            return [Step(self.path, "removed")]
        return [self._write(self._rest)]


# ==================================================================================================
# Workspace
# ==================================================================================================
# A command never opens the index itself. It is given a View, and may be run a second time if the
# index turns out to be damaged or out of date before it has changed anything.

CACHED_DOCUMENTS = 500  # between requests; a search looks at a few dozen
SKIPPED_EXTENSIONS = 5  # how many `update` names
# How a reader's index is compared with the files.
CHECK_FIRST, CHECK_MEANWHILE, NO_CHECK = "first", "meanwhile", "not"


class Edit(Record):
    applied: bool
    empty: bool
    changed: list[str]
    details: object
    remarks: Sequence[str]
    diff: str


class Update(Record):
    indexed: int
    changed: int
    deleted: int
    seconds: float
    skipped: dict[str, int]  # by reason
    problems: list[Problem]
    guessed: list[Guess]
    notes: Freshness
    edges: Freshness
    map: str  # what became of it
    extensions: dict[str, int]  # the commonest of the other formats


def shown_edit(proposal: Proposal, is_applied: bool, saved_codec: str) -> Edit:
    plan = proposal.plan
    changed, diff = [plan.moved(x.path) for x in plan.rewrites], plan_diff(plan, saved_codec)
    return Edit(is_applied, plan.is_empty(), changed, proposal.details, proposal.remarks, diff)


class View:
    """The vault as one request sees it, and the ways in which that may change it."""

    def __init__(self, memory: Memory, cwd: str) -> None:
        self.memory, self.index, self.vault = memory, memory.index, memory.vault
        self.finder = Finder(memory.index, cwd)
        self.finished: Plan | None = None  # an interrupted edit that this request has finished
        self.has_changed = False  # the log or the documents; then the request is never run again

    def save(self, entries: Sequence[Entry]) -> None:
        """The view goes on showing the log as it was before."""
        if entries:
            append_entries(self.vault, self.memory.in_order(entries))
            self.has_changed = True

    def prune(self, kind: type[Entry]) -> int:
        count = prune(self.memory, kind)
        if count:
            self.has_changed = True
        return count

    def edit(self, proposal: Proposal, apply: bool) -> Edit:
        """The one way to change documents: show a plan and, if asked, carry it out."""
        plan = proposal.plan
        if apply and not plan.is_empty():
            self.has_changed = True
            apply_plan(self.memory, plan)
        return shown_edit(proposal, apply, self.vault.settings.encoding)


class Workspace:
    """A vault, for as long as the process lives. It serves one request at a time.

    Between requests it holds no file open, so other processes can write to the index, or replace
    it, meanwhile. What it keeps is keyed by content, and so is never stale.
    """

    def __init__(self, root: str | None, cwd: str, progress: Progress | None = None) -> None:
        """Without a `root`, it is the vault at or above `cwd`."""
        self._given, self._progress = (root, cwd), progress
        self._turn = RLock()
        self._documents: dict[str, Stored] = {}
        self._notices: list[str] = []
        self._vault: Vault | None = None

    @cached_property
    def root(self) -> Root:
        return find_root(*self._given)

    @property
    def vault(self) -> Vault:
        if not self._vault:
            self._vault = Vault(self.root.folder, self.notify)
        return self._vault

    def notify(self, notice: str) -> None:
        if notice not in self._notices:  # work that is run again says the same again
            self._notices.append(notice)

    @contextmanager
    def turn(self) -> Iterator[list[str]]:
        """Hold the workspace for one request. The list gathers what the user should be told."""
        with self._turn:
            self._notices = []
            self._vault = None  # so that the settings are read again
            if len(self._documents) > CACHED_DOCUMENTS:
                self._documents.clear()
            yield self._notices

    # Opening and healing

    def _require_vault(self) -> None:
        if not self.root.is_vault:
            raise WikimapError(
                "no vault here or above; run `wikimap update` in your notes, or pass --root"
            )
        if not os.path.isdir(self.root.folder):  # moved or unmounted since the last request
            raise WikimapError(f"{self.root.folder} is no longer a folder; put the vault back")

    @contextmanager
    def _index(self, db: Database, is_copy: bool = False) -> Iterator[Index]:
        with closing(Index(self.vault, db, self._documents, is_copy)) as index:
            index.begin()
            yield index

    def _stored_index(self) -> AbstractContextManager[Index]:
        return self._index(stored_database(self.vault, rescue))

    def _copied_index(self, empty: bool) -> AbstractContextManager[Index]:
        return self._index(copied_database(self.vault, empty), is_copy=True)

    def _memory_of(self, index: Index, check: bool) -> Memory:
        if check or not index.is_built():
            index.refresh(progress=self._progress)
        return Memory(index)

    @contextmanager
    def _memory(self, check: bool) -> Iterator[Memory]:
        """From the stored index or, if that cannot be brought up to date, from a copy."""
        with ExitStack() as opened:
            try:
                memory = self._memory_of(opened.enter_context(self._stored_index()), check)
            except OSError as error:
                if not os.access(self.root.folder, os.R_OK):
                    raise
                opened.close()
                self._mention_unsaved(error)
                memory = self._memory_of(opened.enter_context(self._copied_index(False)), check)
            yield memory

    def _mention_unsaved(self, error: OSError) -> None:
        self.notify(f"cannot save the index ({describe(error)}), so this answer took longer")

    @contextmanager
    def _rebuilt_memory(self) -> Iterator[Memory]:
        """Without the stored index, even in a vault where that cannot be deleted."""
        try:
            discard_index(self.vault)
            opening = self._stored_index()
        except OSError as error:
            self._mention_unsaved(error)
            opening = self._copied_index(empty=True)
        with opening as index:
            yield self._memory_of(index, check=True)

    def _viewing(self, work: Callable[[View], T], cwd: str, check: bool = True) -> tuple[T, bool]:
        """What some work gives, and whether it changed anything. A damaged index is built anew."""
        view = None
        try:
            with self._memory(check) as memory:
                view = View(memory, cwd)
                result = work(view)
                if check and memory.misread and not view.has_changed:
                    memory.index.refresh(misread=memory.misread)
                    view = View(Memory(memory.index), cwd)
                    result = work(view)
                return result, view.has_changed
        except IndexDamaged:
            if view and view.has_changed:
                discard_index(self.vault)
                raise
        with self._rebuilt_memory() as memory:
            view = View(memory, cwd)
            return work(view), view.has_changed

    def _settle(self) -> None:
        """After a change, bring the index and the map up to date. The change stands regardless."""

        def tidy(view: View) -> None:
            self.vault.remove_abandoned(view.index.side_files)
            save_map(view.memory)

        try:
            self._viewing(tidy, self.root.folder)
        except (OSError, WikimapError) as error:
            self.notify(f"saved, but the map is not up to date ({describe(error)})")

    # What a request can do

    def read(self, work: Callable[[View], T], cwd: str, check: str = CHECK_FIRST) -> T:
        self._require_vault()
        if check == CHECK_MEANWHILE:
            # Whatever goes wrong here is met again below, where it is dealt with.
            with suppress(OSError, IndexDamaged), self._stored_index() as index:
                is_current = index.check_in_background()
                if is_current:
                    try:
                        memory = Memory(index)
                        result = work(View(memory, cwd))
                    finally:
                        is_answered = is_current()
                    if is_answered and not memory.misread:
                        return result
        return self._viewing(work, cwd, check != NO_CHECK)[0]

    def write(self, work: Callable[[View], T], cwd: str) -> T:
        """It holds the lock from its first look at the files, on which its pins and plans rest."""
        self._require_vault()
        with self.vault.lock():
            result, has_changed = self._viewing(work, cwd)
            if has_changed:
                self._settle()
            return result

    def edit(self, work: Callable[[View], T], cwd: str, apply: bool) -> T:
        """An interrupted edit is finished first, since a plan must not rest on half of one."""
        self._require_vault()
        if not apply:
            if unfinished_edit(self.vault):
                self.notify("an edit was interrupted; any edit with --apply finishes it first")
            return self.read(work, cwd)
        with self.vault.lock():
            journal = unfinished_edit(self.vault)
            if not journal:
                return self.write(work, cwd)
            finish_edit(self.vault, journal)
            self.notify(f"finished the interrupted `{journal.plan.title}`")
            self._settle()

            def afterwards(view: View) -> T:
                view.finished = journal.plan
                return work(view)

            return self.write(afterwards, cwd)

    def lay_out(self, apply: bool) -> Edit:
        """A wiki. Showing the plan does not make the folder a vault, but applying it does."""
        if not apply:
            return shown_edit(propose_layout(self.vault), False, "")
        self.root = self.root._replace(is_vault=True)
        return self.edit(
            lambda view: view.edit(propose_layout(self.vault), True), self.root.folder, True
        )

    def update(self, changes: Json, patterns: Sequence[str]) -> Update:
        """Change some settings, and bring all up to date. This makes a folder a vault."""
        if "follow_symlinks" in changes:
            self.vault.consent.grant(changes["follow_symlinks"])
            with self.vault.lock():
                self.vault.consent.record(changes["follow_symlinks"])
        try:
            return self._update(changes, patterns)
        except IndexDamaged:
            discard_index(self.vault)
            return self._update(changes, patterns)

    def _update(self, changes: Json, patterns: Sequence[str]) -> Update:
        began = time.perf_counter()
        with self._stored_index() as index:  # first, since a foreign index may hold a setting
            change_settings(self.vault, self.vault.settings._replace(**changes))
            changed, deleted, walk = index.refresh(patterns, self._progress)
            memory = Memory(index)
            memory.mention_unreadable_lines()
            self.vault.remove_abandoned(walk.side_files)
            outcome = save_map(memory)
            has_others = len(walk.files) > index.file_count()
            skipped = {
                "other format": len(walk.files) - index.file_count(),
                "ignored": len(walk.ignored),
                **dict(sorted(walk.skipped.items())),
                "unreadable": len(walk.unreadable),
            }
            return Update(
                indexed=index.file_count(),
                changed=changed,
                deleted=deleted,
                seconds=round(time.perf_counter() - began, 3),
                skipped={reason: count for reason, count in skipped.items() if count},
                problems=index.problems(),
                guessed=index.guesses(),
                notes=memory.note_freshness(),
                edges=memory.edge_freshness(),
                map=outcome,
                extensions=index.unread_extensions(SKIPPED_EXTENSIONS) if has_others else {},
            )

    def examine(self) -> Checkup:
        """It works on a copy of the index, and writes nothing."""
        self._require_vault()
        with suppress(IndexDamaged), self._copied_index(empty=False) as index:
            if index.is_sound():
                return self._checkup(index)
        with self._copied_index(empty=True) as index:
            return self._checkup(index)

    def _checkup(self, index: Index) -> Checkup:
        was_built, files = index.is_built(), index.file_count()
        pending, deleted, _ = index.refresh(progress=self._progress)
        journal, known = unfinished_edit(self.vault), []
        if journal:
            problem = f"`{journal.plan.title}` was interrupted"
            known.append(Ailment(problem, "run it again with --apply"))
        if not was_built:
            known.append(Ailment("there is no sound index", "wikimap update"))
        elif pending or deleted:
            known.append(Ailment(plural(pending + deleted, "changed file"), "wikimap update"))
        return checkup(Memory(index), IndexHealth(files, pending, deleted), known)


# ==================================================================================================
# Commands
# ==================================================================================================
# To add a command, add its handler here under `@command`, with its renderer above it. The handler
# turns a Request into a record, which is what --json prints; the renderer turns that into lines.
# Each of those is printed as one line, whatever it holds.

# ---- Declaring a command -------------------------------------------------------------------------

TEXT_ROWS = 40  # how much of a list the text shows, unless -n says otherwise
GROUPS = INDEXING, FINDING, REMEMBERING, LINKING, EDITING, AGENTS = (
    "Index",
    "Find and read",
    "Remember",
    "Links",
    "Edit",
    "Agents",
)
# What a command reads, and so what its handler is given.
FILES = "a View of the files as they are, unless --no-refresh"
FILES_QUICKLY = "the same, but the files may be checked while it runs, and it may be run again"
PLANS = "a View of the files as they are, for an edit of documents"
NOTHING = "the Workspace"
# What a remote caller, such as an MCP client, may do with an option.
LOCAL, OFFERED, REQUIRED, IMPLIED = "not give", "give", "must give", "always has it set"


class Option(Record):
    names: str  # such as "-n", "-i --ignore-case", or "doc" for a positional one
    form: str  # flag, text, number, texts (repeats), pair, or maybe (a value that may be left out)
    help: str
    remote: str = LOCAL
    default: object = None
    choices: Sequence[str] = ()
    required: bool = False
    is_obvious: bool = False  # a tool list, which an agent reads whole, leaves out its help
    takes_dashes: bool = False  # a lone `--word` is a value for it, not a mistyped option

    @property
    def key(self) -> str:
        return self.names.split()[-1].lstrip("-").replace("-", "_")

    @property
    def is_positional(self) -> bool:
        return not self.names.startswith("-")

    def initial(self) -> object:
        return {"texts": [], "flag": False}.get(self.form, self.default)

    def obvious(self) -> Option:
        return self._replace(is_obvious=True)


def needed(name: str, help: str, form: str = "text") -> Option:
    return Option(name, form, help, REQUIRED, required=True)


def flag(names: str, help: str, remote: str = LOCAL) -> Option:
    return Option(names, "flag", help, remote)


def obvious_flag(names: str, help: str) -> Option:
    """One that remote callers are offered, and whose name says what it does."""
    return Option(names, "flag", help, OFFERED, is_obvious=True)


def count_option(default: int | None, what: str = "entries") -> Option:
    help = f"at most this many {what}; 0: all"
    return Option("-n", "number", help, OFFERED, default, is_obvious=True)


def budget_option(default: int | None) -> Option:
    help = "at most this many characters; 0: no cap"
    return Option("--budget", "number", help, OFFERED, default, is_obvious=True)


DOC = needed("doc", "a path, unique name or alias").obvious()
KEY = needed("key", "as `notes` or `questions` shows it").obvious()
ROWS = count_option(None)
FOLDER = Option("--folder", "text", "only this folder", OFFERED, is_obvious=True)
WHERE = Option("--where", "texts", "a filter, as for query", OFFERED).obvious()
PURPOSE = Option("--purpose", "text", "only what falls under this purpose", OFFERED).obvious()
GLOBAL_OPTIONS = (
    Option("--root", "text", "the vault (default: $WIKIMAP_ROOT, else the nearest above)"),
    flag("--json", "reply in JSON"),
    flag("--no-refresh", "trust the index instead of checking the files first"),
    flag("-h --help", "show this help"),
    flag("--version", "show the version"),
)


class Arguments:
    """The checked values of a command's options, as attributes."""

    def __init__(self, values: Json) -> None:
        vars(self).update(values)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def never(args: Arguments) -> bool:
    return False


def always(args: Arguments) -> bool:
    return True


class Command(Record):
    name: str
    summary: str
    run: Callable[[Any, Request], Any]
    group: str
    show: Callable[[Any, Arguments], Iterable[str]]
    example: str = ""  # its arguments
    options: Sequence[Option] = ()
    reads: str = FILES
    writes: Callable[[Arguments], object] = never
    reads_stdin: Callable[[Arguments], object] = never
    fails: Callable[[Any, Arguments], object] | None = None  # whether a result makes it exit 1
    rows: int | None = None  # if -n cuts the lists of its result: what text shows without it
    is_tool: bool = False  # remote callers are offered it
    is_destructive: bool = False  # as a tool, it takes away rather than adds
    advice: str = ""  # for its help, and for an agent that reads the tool list


COMMANDS: dict[str, Command] = {}


def command(name: str, summary: str, **declared: Any) -> Callable[[T], T]:
    """Declare the function below to be a command's handler. `declared` are fields of Command."""

    def register(run: Any) -> Any:
        COMMANDS[name] = Command(name, summary, run, **declared)
        return run

    return register


# ---- Running one ---------------------------------------------------------------------------------


class Request(Record):
    """All that a command may know of its caller."""

    command: Command
    args: Arguments
    cwd: str
    stdin: str
    size_of: Callable[[Any], int]  # of a result, as this caller will be shown it

    def budget(self, default: int = 0) -> Budget:
        return Budget(default if self.args.budget is None else self.args.budget, self.size_of)


class Reply(Record):
    result: Any  # a record; None if there is nothing to show
    notices: list[str]
    status: int
    error: Exception | None = None


def whole_number(value: Any) -> Any:
    """To JSON Schema, 3.0 is an integer."""
    return int(value) if type(value) is float and value.is_integer() else value


def _checked_value(option: Option, value: Any, name: str) -> Any:
    if option.form in ("texts", "pair"):
        items = value if isinstance(value, list) else [value]
        return [_checked_value(option._replace(form="text"), item, name) for item in items]
    if option.form == "flag":
        is_valid, wanted = isinstance(value, bool), "true or false"
    elif option.form == "number":
        value = whole_number(value)
        is_valid, wanted = type(value) is int and 0 <= value < 10**15, "a whole number from 0"
    elif option.choices:
        is_valid, wanted = value in option.choices, "one of " + ", ".join(option.choices)
    else:
        is_valid, wanted = isinstance(value, str), "text"
    if not is_valid:
        raise WikimapError(f"{name} must be {wanted}", USAGE)
    return value


def checked_arguments(
    command: Command, options: Iterable[Option], given: Json, name_of: Callable[[Option], str]
) -> Arguments:
    """The one validator. A front end says which options it offers, and what it calls them."""
    values = {option.key: option.initial() for option in (*GLOBAL_OPTIONS, *command.options)}
    offered = {option.key: option for option in options}
    unknown = sorted(given.keys() - offered.keys())
    if unknown:
        names = ", ".join(offered)
        raise WikimapError(f"there is no argument {unknown[0]}; there are: {names}", USAGE)
    for key, option in offered.items():
        if given.get(key) not in (None, []):
            values[key] = _checked_value(option, given[key], name_of(option))
        elif option.required:
            raise WikimapError(f"{command.name} needs {name_of(option)}", USAGE)
    return Arguments(values)


def capped(result: Any, limit: int | None) -> Any:
    """A record with each of its lists cut to a length, and a count of what that left out."""
    if not limit or not hasattr(result, "omitted"):
        return result
    lists = {name: value for name, value in result._asdict().items() if type(value) is list}
    omitted = sum(len(items[limit:]) for items in lists.values())
    return result._replace(**{name: lists[name][:limit] for name in lists}, omitted=omitted)


def _result_of(workspace: Workspace, request: Request) -> Any:
    command, args = request.command, request.args

    def work(view: View) -> Any:
        return command.run(view, request)

    if command.reads == NOTHING:
        return command.run(workspace, request)
    if command.reads == PLANS:
        return workspace.edit(work, request.cwd, apply=bool(command.writes(args)))
    if command.writes(args):
        return workspace.write(work, request.cwd)
    if args.no_refresh:
        return workspace.read(work, request.cwd, NO_CHECK)
    check = CHECK_MEANWHILE if command.reads == FILES_QUICKLY else CHECK_FIRST
    return workspace.read(work, request.cwd, check)


def execute(workspace: Workspace, request: Request) -> Reply:
    command, args = request.command, request.args
    with workspace.turn() as notices:
        try:
            result = _result_of(workspace, request)
        except Exception as error:  # a server must outlive any request
            return Reply(None, notices, failure_of(error).status, error)
    if command.rows is not None:
        result = capped(result, args.n)
    return Reply(result, notices, 1 if command.fails and command.fails(result, args) else 0)


def failure_of(error: Exception) -> WikimapError:
    """Any failure, as one line for the user."""
    if isinstance(error, WikimapError):
        return error
    if isinstance(error, OSError):
        return WikimapError(
            f"{describe(error)}; check the path, its permissions and the free disk space"
        )
    if isinstance(error, IndexDamaged):
        return WikimapError("the index is damaged; run the command again, and it is rebuilt")
    return WikimapError(f"unexpected {error!r}; delete {INDEX_FILE}, and report it if it recurs")


# ---- What many commands share --------------------------------------------------------------------


class Done(Record):
    text: str


def show_text(result: Any, args: Arguments) -> list[str]:
    return [result.text]


def more(omitted: int | None, how: str = "-n 0 shows all") -> list[str]:
    return [f"… {omitted:,} more; {how}"] if omitted else []


def titled(title: str, rows: Iterable[str]) -> list[str]:
    lines = ["  " + row for row in rows]
    return [f"{title}:", *lines] if lines else []


def quoted_lines(text: str) -> list[str]:
    """Someone's own lines, none of which can then be taken for one of ours."""
    return [f"  > {line}".rstrip() for line in unix_lines(text).split("\n")]


def size_of_lines(lines: Iterable[str]) -> int:
    return sum(len(line) + 1 for line in lines)


def parsed_json(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise WikimapError(f"{what} is not JSON ({error})") from None


def require(request: Request, *keys: str) -> None:
    """For options that only a batch can do without."""
    missing = [f"--{key}" for key in keys if not getattr(request.args, key)]
    if missing:
        raise WikimapError(f"{request.command.name} needs {' and '.join(missing)}", USAGE)


def batch_entries(stdin: str, build: Callable[[Json], Sequence[E]]) -> list[E]:
    """The entries for each JSON line, whose fields are named as the command's options are."""
    entries: list[E] = []
    for number, line in enumerate(stdin.split("\n"), 1):
        if not line.strip():
            continue
        try:
            fields = parsed_json(line, "it")
            if not isinstance(fields, dict):
                raise WikimapError("it is not a JSON object")
            entries += build(fields)
        except WikimapError as error:
            raise WikimapError(f"line {number}: {error}; nothing was saved") from None
    if not entries:
        raise WikimapError("stdin is empty; give one JSON object a line")
    return entries


def given_vector(request: Request, given: str | None) -> list[float]:
    text = request.stdin if given in (None, "-") else given
    if not text or not text.strip():
        raise WikimapError("no vector; give --vector '[0.1, 0.2]', or --stdin")
    return checked_vector(parsed_json(text, "the vector"))


# ---- update, map, doctor -------------------------------------------------------------------------


def _first_ten(title: str, rows: Sequence[str]) -> list[str]:
    return titled(title, rows[:10]) + more(len(rows[10:]), "`update --json` lists all")


def show_update(update: Update, args: Arguments) -> Iterator[str]:
    counts = f"({update.changed:,} changed, {update.deleted:,} deleted) in {update.seconds:.2f}s"
    parts = [f"wikimap: {plural(update.indexed, 'file')} indexed {counts}"]
    if update.skipped:
        parts.append("skipped " + ", ".join(f"{n:,} {why}" for why, n in update.skipped.items()))
    for kind, (fresh, stale) in ("notes", update.notes), ("edges", update.edges):
        if fresh or stale:
            parts.append(f"{kind}: {fresh} fresh, {stale} stale")
    yield " | ".join([*parts, update.map])
    if update.extensions and (update.changed or vars(args)["as"]):
        listed = ", ".join(f"{count:,} {name}" for name, count in update.extensions.items())
        yield f"other formats: {listed}; --as .EXT=text indexes one"
    yield from _first_ten("not fully indexed", [f"{path}: {why}" for path, why in update.problems])
    guesses = [f"{path}: read as {encoding}" for path, encoding in update.guessed]
    yield from _first_ten("encoding guessed; if it is wrong, set --encoding", guesses)


def _changed_settings(vault: Vault, args: Arguments) -> Json:
    """Where an option is given both ways, turning it off wins."""
    changes: Json = {}
    if args.map_path:
        changes["map_path"] = checked_map_path(vault, args.map_path)
    if args.no_map:
        changes["map_path"] = ""
    if args.gitignore or args.no_gitignore:
        changes["gitignore"] = not args.no_gitignore
    if args.follow_symlinks or args.no_follow_symlinks:
        changes["follow_symlinks"] = not args.no_follow_symlinks
    if args.encoding or args.no_encoding:
        changes["encoding"] = "" if args.no_encoding else checked_encoding(args.encoding)
    if vars(args)["as"]:
        formats = dict(vault.settings.formats)
        for extension, has_sign, kind in (x.partition("=") for x in split_commas(vars(args)["as"])):
            if has_sign and not kind:
                formats.pop(checked_format(extension, "text")[0], None)
            else:
                formats.update([checked_format(extension, kind)])
        changes["formats"] = tuple(sorted(formats.items()))
    return changes


@command(
    "update",
    "Index what has changed, and rewrite the map.",
    group=INDEXING,
    example="--ignore drafts",
    options=(
        Option("--ignore", "texts", "also ignore this pattern, until the next update"),
        Option("--map-path", "text", "write the map here (saved)"),
        flag("--no-map", "write no map (saved)"),
        flag("--gitignore", "honour .gitignore files (saved)"),
        flag("--no-gitignore", "stop honouring them (saved)"),
        flag("--follow-symlinks", "index what symlinks lead to (saved)"),
        flag("--no-follow-symlinks", "stop following them (saved)"),
        Option("--encoding", "text", "of text that is not UTF-8, such as cp1250 (saved)"),
        flag("--no-encoding", "guess it again (saved)"),
        Option(
            "--as", "texts", "read an extension as a type, as in .csv=text; .csv= undoes (saved)"
        ),
    ),
    reads=NOTHING,
    writes=always,
    show=show_update,
)
def run_update(workspace: Workspace, request: Request) -> Update:
    args = request.args
    if args.no_map and args.map_path:
        raise WikimapError("give --map-path or --no-map, not both", USAGE)
    return workspace.update(_changed_settings(workspace.vault, args), args.ignore)


def _prints_map(args: Arguments) -> bool:
    return bool(args.print or args.folder is not None or args.budget is not None)


@command(
    "map",
    "An overview, or a folder's.",
    group=INDEXING,
    example="--print --folder specs",
    options=(
        flag(
            "--print",
            f"print it, within {DEFAULT_BUDGET:,} characters; else rewrite MAP.md",
            IMPLIED,
        ),
        FOLDER,
        budget_option(None),
    ),
    writes=lambda args: not _prints_map(args),
    show=lambda result, args: result.text.split("\n"),
    is_tool=True,
)
def run_map(view: View, request: Request) -> Overview | Done:
    if not _prints_map(request.args):
        return Done(inline(save_map(view.memory, force=True)))
    folder = view.finder.folder(request.args.folder)
    return FolderMap(view.memory, folder).fullest(request.budget(DEFAULT_BUDGET))


def show_doctor(checkup: Checkup, args: Arguments) -> Iterator[str]:
    index, log, links, stale, is_healthy, problems = checkup
    yield f"index: {index.files:,} files, {index.pending:,} pending, {index.deleted:,} deleted"
    yield (
        f"log:   {log.lines:,} lines, {log.malformed} unreadable, "
        f"{log.unknown_types} of unknown types"
    )
    yield (
        f"links: {links.broken:,} broken, {links.unindexed:,} to unindexed files, "
        f"{links.orphans:,} orphans"
    )
    yield f"stale: {stale.notes} notes, {stale.edges} edges, {stale.embeds} vectors"
    yield "verdict: " + ("healthy" if is_healthy else plural(len(problems), "problem"))
    yield from (f"  - {problem}; next: {step}" for problem, step in problems)


@command(
    "doctor",
    "Check the index, the log and the links. Writes nothing.",
    group=INDEXING,
    example="--strict",
    options=(flag("--strict", "exit 1 if there are problems"),),
    reads=NOTHING,
    fails=lambda checkup, args: args.strict and not checkup.healthy,
    show=show_doctor,
)
def run_doctor(workspace: Workspace, request: Request) -> Checkup:
    return workspace.examine()


# ---- Searching and reading -----------------------------------------------------------------------

WEAK_HINT = "weak match: search again, adding two rewrites in the documents' likely words"
STILL_WEAK = "weak match, even so: the vault may not say"


def _weakness(found: Found | Context, is_retried: bool) -> Iterator[str]:
    if found.weak:
        yield STILL_WEAK if is_retried else WEAK_HINT
    if found.nearby:
        yield "near titles and headings: " + " · ".join(found.nearby)


def _doubt_lines(doubts: Iterable[Doubt] | None) -> list[str]:
    return [f"DOUBT: {doubt.text}" for doubt in doubts or ()]


def _difference_line(differs: Difference) -> str:
    sides = ("you ask", differs.asked), ("it asks", differs.saved)
    named = [f"{who} about {', '.join(words)}" for who, words in sides if words]
    return "  another question: " + ("; ".join(named) or "its words are in another order")


def _reason_lines(reasons: Iterable[Reason]) -> list[str]:
    return [f"  {reason.source}: {reason.detail}" for reason in reasons]


def _found_notes(recalled: Recalled) -> Iterator[str]:
    for note in recalled.notes + recalled.related_notes:
        label = "RELATED" if note.differs else "NOTE"
        yield f"{label} {note.key} ({note.created[:10]}) {note.question}"
        if note.differs:
            yield _difference_line(note.differs)
        yield from quoted_lines(note.insight)
        yield "  sources: " + ", ".join(note.citations)
        yield from _doubt_lines(note.doubts)
    for stale in recalled.stale_notes or ():
        yield f"STALE {stale.key} {stale.question}"
        yield from _reason_lines(stale.reasons)
        yield f"  withheld; review it with `note show {stale.key}`"
    for key, question in recalled.open_questions or ():
        yield f"OPEN {key} {question}"
        yield f"  no answer is saved; close it with `note add --answers {key}`"


def _citation(path: str, excerpt: Excerpt, remarks: Iterable[str | None]) -> str:
    """It begins with an address that `read` and `note add` take."""
    place = f" [{excerpt.place}]" if excerpt.place else ""
    lines = line_range(excerpt.line, excerpt.end)
    if pattern(r"\s|NOTE|RELATED|STALE|OPEN|DOUBT|weak match").match(path):  # as our own lines do
        path = "./" + path
    return f"{path}:{lines}{place} ({', '.join(filter(None, remarks))})"


def _excerpt_lines(excerpts: Sequence[Excerpt]) -> Iterator[str]:
    """Section by section, the best first; within one, in the document's order."""
    sections = unique(excerpt.section for excerpt in excerpts)
    section = sections[0]
    for excerpt in sorted(excerpts, key=lambda each: (sections.index(each.section), each.line)):
        if excerpt.section != section:
            section = excerpt.section
            yield f"  [{excerpt.place or 'intro'}]"
        lines = list(excerpt.lines)
        if lines and len(excerpts) > 1:  # else the citation has said which
            numbers = line_range(excerpt.line, excerpt.end) + ":"
            if lines[0].startswith(" "):  # its indent means something
                lines.insert(0, numbers)
            else:
                lines[0] = f"{numbers} {lines[0]}"
        yield from ("  " + line for line in lines)


def _hit_remarks(hit: Hit, found: Found, args: Arguments) -> Iterator[str | None]:
    yield hit.status and hit.status.upper()
    yield hit.date
    if hit.partial and len(found.terms) <= SHORT_QUERY_TERMS:
        yield f"{hit.partial} words"  # of a question, no result has every word
    if hit.cosine is not None:
        yield f"cosine {hit.cosine}"
    if args.explain:
        yield f"score {hit.score}"


def _explanation_line(why: Explanation) -> str:
    terms = ", ".join(f"{word} {weight}×{uses}" for word, (weight, uses) in why.terms.items())
    parts = f"document {why.document}, passage {why.passage}, feedback {why.feedback}"
    return f"  why: {parts}; weight×uses: {terms}"


def _hit_lines(hit: Hit, found: Found, args: Arguments) -> Iterator[str]:
    best, excerpts = hit.shown
    head = _citation(hit.path, best, _hit_remarks(hit, found, args))
    if args.compact:
        head = " ".join([head, *map(str.strip, best.lines if excerpts else ())])
    yield head
    yield from _doubt_lines(hit.doubts)
    if args.compact:
        return
    if hit.content is not None:
        yield from (f"  {line}" for line in hit.content.split("\n") if line.strip())
    elif excerpts:
        yield from _excerpt_lines(excerpts)
    if hit.omitted_chars:
        yield f"  … {hit.omitted_chars:,} more characters; {RAISE_BUDGET}"
    yield from map(_explanation_line, hit.explain or ())


def _keyword_lines(found: Found) -> Iterator[str]:
    terms = [term for asked in found.queries or () for term in asked.terms] or found.terms
    yield from unique(f"“{x.term}” was searched as “{x.repaired}”" for x in terms if x.repaired)
    absent = unique(term.term for term in terms if not term.df and not term.repaired)
    if absent:
        yield f"in no document: {one_line(', '.join(absent))}"


def _scope(view: View, args: Arguments) -> Scope:
    where = files_where(view.index, args.where)
    return Purposes(view.memory).scope(args.purpose, where) if args.purpose else Scope(where)


def show_search(found: Found, args: Arguments) -> Iterator[str]:
    yield from _found_notes(found.details)
    if found.answered and found.results:
        yield "if that is not your question, --budget 2500 quotes these:"
    elif not found.answered:
        yield from _weakness(found, is_retried=bool(found.fused))
        yield from _keyword_lines(found)
    for hit in found.results:
        yield from _hit_lines(hit, found, args)
    yield from more(found.omitted, RAISE_BUDGET)
    if not (found.results or found.omitted or found.answered):
        yield "no results"


@command(
    "search",
    "Find the passages that answer a question.",
    group=FINDING,
    example='"refund after a storm"',
    options=(
        needed(
            "query",
            'phrasings; may hold "a phrase", title: path: heading: tag: type: not:',
            "texts",
        )._replace(takes_dashes=True),
        count_option(None, f"results (default: {FEWEST_RESULTS} to {MOST_RESULTS})"),
        WHERE._replace(is_obvious=False),
        PURPOSE,
        Option("-C --context", "number", "each result's best line, with lines around it"),
        obvious_flag("--full", "each result's whole section"),
        obvious_flag("--compact", "each result's best sentence"),
        Option("--hybrid", "maybe", "blend in a query vector (JSON; left out or -: from stdin)"),
        budget_option(None),
        flag("--explain", "show the parts of each score"),
    ),
    reads=FILES_QUICKLY,
    reads_stdin=lambda args: args.hybrid == "-",
    show=show_search,
    is_tool=True,
    advice="Use a NOTE only if its question is yours. Rewrite only if weak.",
)
def run_search(view: View, request: Request) -> Found:
    args = request.args
    vector = given_vector(request, args.hybrid) if args.hybrid else None
    display = Display(args.n, args.context, args.full, args.compact, args.explain, args.budget)
    return search(view.memory, args.query, _scope(view, args), vector, display, request.budget())


def show_context(context: Context, args: Arguments) -> Iterator[str]:
    yield from _found_notes(context.details)
    yield from _weakness(context, is_retried=len(args.question) > 1)
    for cutting in context.sections:
        remarks = [cutting.status and cutting.status.upper(), cutting.date]
        remarks += "linked" if cutting.linked else None, None if cutting.whole else "excerpt"
        yield _citation(cutting.path, cutting.shown[0]._replace(end=cutting.end), remarks)
        yield from _doubt_lines(cutting.doubts)
        yield from _excerpt_lines(cutting.shown)
    if context.omitted:
        yield f"… {plural(context.omitted, 'section')} not given whole; {RAISE_BUDGET}"
    elif not context.sections:
        yield "no results"


@command(
    "context",
    "Notes and whole sections for a question.",
    group=FINDING,
    example='"refund after a storm" --budget 4000',
    options=(
        needed("question", "one or more phrasings", "texts")._replace(takes_dashes=True).obvious(),
        WHERE,
        PURPOSE,
        budget_option(DEFAULT_BUDGET),
    ),
    show=show_context,
    is_tool=True,
)
def run_context(view: View, request: Request) -> Context:
    args = request.args
    return build_context(view.memory, args.question, _scope(view, args), request.budget())


def show_outline(outline: Outline, args: Arguments) -> Iterator[str]:
    problem = f": {outline.problem}" if outline.problem else ""
    yield f"{outline.path} ({outline.chars:,} characters){problem}"
    for heading, level, line, end, chars, page in outline.sections:
        indent = "  " * max(0, level - 1)
        yield f"{indent}{heading}  {line}-{end} ({chars:,})" + (f" page {page}" if page else "")
    yield from more(outline.omitted)


@command(
    "outline",
    "A document's headings, with lines and sizes.",
    group=FINDING,
    example="refund-policy",
    options=(DOC, count_option(80, "headings")),
    show=show_outline,
    is_tool=True,
)
def run_outline(view: View, request: Request) -> Outline:
    file = view.finder.file(request.args.doc, may_be_begun=True)
    return outline(view.index, file, request.args.n)


def show_read(read: Passages, args: Arguments) -> Iterator[str]:
    for passage in read.passages:
        yield f"== {passage.path}:{passage.line}-{passage.end} [{passage.heading}]"
        lines = passage.text.split("\n")
        for page, line in reversed(passage.pages or ()):
            if line > passage.line:  # the citation names the first
                lines.insert(line - passage.line, f"[page {page}]")
        if "".join(lines):
            yield from "\n".join(lines).strip("\n").split("\n")
        if passage.problem:
            yield f"({passage.problem})"
        if passage.next:
            rest = f'{passage.omitted_chars:,} more characters; read "{passage.next}"'
            yield f"… {rest}, or {RAISE_BUDGET}"


@command(
    "read",
    "The text of part of a document, in any format.",
    group=FINDING,
    example='"refund-policy#Weather cancellations"',
    options=(
        needed("doc", "DOC, DOC#Heading, DOC#^block, DOC:10-40 or DOC#page=2-4", "texts"),
        budget_option(2 * DEFAULT_BUDGET),
    ),
    show=show_read,
    is_tool=True,
)
def run_read(view: View, request: Request) -> Passages:
    return read_passages(view.finder, request.args.doc, request.budget())


def show_query(result: Table | Tally, args: Arguments) -> Iterator[str]:
    if isinstance(result, Tally):
        lines = [f"{count:5}  {one_line(value)}" for value, count in result.counts]
    else:
        lines = []
        for row in result.results:
            cells = [f"{key}={one_line(', '.join(v), 80)}" for key, v in row.properties.items()]
            lines.append("  ".join([row.path, *cells]))
    yield from [*(result.unknown or ()), *lines] or ["no document matches"]
    yield from more(result.omitted)


@command(
    "query",
    "List or count documents by their properties.",
    group=FINDING,
    example='"status:approved" --fields tags',
    options=(
        Option(
            "filter",
            "texts",
            "such as status:draft, owner!=kim, modified>-7d, tag:ops, path:x",
            OFFERED,
        ),
        Option("--sort", "text", "a property; -name sorts downwards", OFFERED),
        Option("--fields", "texts", "the properties to show", OFFERED).obvious(),
        Option("--count-by", "text", "a property, or tags", OFFERED),
        count_option(50, "notes or values"),
    ),
    rows=0,
    show=show_query,
    is_tool=True,
)
def run_query(view: View, request: Request) -> Table | Tally:
    args, text = request.args, ", ".join(request.args.filter)
    if args.count_by:
        return count_values(view.index, text, args.count_by)
    if not (args.filter or args.sort):
        raise WikimapError("query needs a filter, --sort or --count-by", USAGE)
    return query_notes(view.index, text, args.sort or "", split_commas(args.fields))


def _grep_hit_lines(hit: GrepHit) -> Iterator[str]:
    near = hit.context or ()
    yield from (f"  {line}: {text}".rstrip() for line, text in near if line < hit.line)
    yield f"{hit.path}:{hit.line} [{hit.heading}] {hit.text}"
    yield from (f"  {line}: {text}".rstrip() for line, text in near if line >= hit.line)


def show_grep(found: GrepHits, args: Arguments) -> Iterator[str]:
    for position, hit in enumerate(found.hits):
        if position and args.context:
            yield "--"  # as grep does, or the lines after one hit run into those before the next
        yield from _grep_hit_lines(hit)
    for path, lines in found.files or ():
        yield f"{path}:{lines}" if args.count else path
    yield from more(found.omitted) if found.total else found.unknown or ["no matches"]


@command(
    "grep",
    "Match a Python regex, in PDF and Office too.",
    group=FINDING,
    example='-i "req-[0-9]+"',
    options=(
        needed("pattern", "a Python regular expression").obvious(),
        obvious_flag("-i --ignore-case", "ignore case"),
        obvious_flag("-F --fixed-strings", "the pattern is plain text"),
        obvious_flag("-w --word-regexp", "match only whole words"),
        obvious_flag("-l --files-with-matches", "list the files, not their lines"),
        obvious_flag("-c --count", "the same, with how many lines match in each"),
        Option("-C --context", "number", "lines around each match", OFFERED, is_obvious=True),
        FOLDER,
        WHERE,
        count_option(TEXT_ROWS, "lines or files"),
    ),
    show=show_grep,
    is_tool=True,
)
def run_grep(view: View, request: Request) -> GrepHits:
    args = request.args
    options = GrepOptions(
        ignore_case=args.ignore_case,
        is_fixed=args.fixed_strings,
        whole_words=args.word_regexp,
        context=args.context or 0,
        only_files=args.files_with_matches or args.count,
    )
    folder, allowed = view.finder.folder(args.folder), files_where(view.index, args.where)
    return grep(view.index, args.pattern, options, folder, allowed, args.n)


# ---- Notes and questions -------------------------------------------------------------------------

BATCH = flag("--stdin --batch", "read many as JSON lines from stdin; all are saved or none")
SOURCES = Option("--sources", "texts", "DOC:10-14, DOC#Heading, or all of a DOC", OFFERED)
BY_TOPIC = flag("--by-topic", "group by the cluster of their sources")
GIVEN_PURPOSE = PURPOSE._replace(help="file it under this purpose")
STALE = (
    obvious_flag("--all", "stale ones too"),
    flag("--prune", "delete the stale ones from the log"),
)


class Saved(Record):
    key: str
    text: str
    keys: list[str] | None = None  # of every new note
    tags: list[str] | None = None


def _saved(view: View, entry: Amendment | KeyedEntry, outcome: str) -> Saved:
    view.save([entry])
    return Saved(entry.key, f"{entry.key} {outcome}")


def _purpose_named(view: View, name: str | None) -> str:
    return Purposes(view.memory).named(name) if name else ""


def _note_draft(view: View, fields: Json) -> NoteDraft:
    return NoteDraft(
        question=text_of(fields, "question"),
        insight=text_of(fields, "insight"),
        sources=cited_pins(view.finder, view.memory, texts_of(fields, "sources")),
        kind=fields.get("kind") or NOTE_KINDS[0],
        tags=texts_of(fields, "tag") + texts_of(fields, "tags"),
        ties={tie: texts_of(fields, tie) for tie in TIES},
        purpose=_purpose_named(view, text_of(fields, "purpose")),
    )


def _weighed(view: View, entries: Sequence[E]) -> list[E]:
    if len(entries) > MOST_WEIGHED_NOTES:
        return list(entries)
    return [with_weighed(view.index, x) if isinstance(x, NoteEntry) else x for x in entries]


def _pinned_to(note: NoteEntry) -> str:
    names = []
    for path, _, _, guard, _ in note.pins():
        heading = f" [{guard.heading}]" if guard and guard.heading else ""
        names.append(f"{path}:{line_range(*guard.lines)}{heading}" if guard else f"all of {path}")
    return ", ".join(names)


@command(
    "note add",
    "Save an answer that took work.",
    group=REMEMBERING,
    example='--question "Is a storm refunded?" --insight "Yes." --sources refund-policy:22-24',
    options=(
        Option("--question", "text", "what was asked", REQUIRED).obvious(),
        Option("--insight", "text", "the answer", REQUIRED).obvious(),
        SOURCES._replace(remote=REQUIRED),
        Option("--kind", "text", "what it is", OFFERED, choices=NOTE_KINDS),
        Option("--tag", "texts", "a tag", OFFERED, is_obvious=True),
        Option("--supersedes", "texts", "a note's key", OFFERED),
        Option("--supports", "texts", "the key of what it supports"),
        Option("--contradicts", "texts", "the key of what it contradicts"),
        Option("--answers", "texts", "a question's key", OFFERED),
        GIVEN_PURPOSE,
        BATCH,
    ),
    writes=always,
    reads_stdin=attrgetter("batch"),
    show=show_text,
    is_tool=True,
    advice="It is served until a cited section changes.",
)
def run_note_add(view: View, request: Request) -> Saved:
    def build(fields: Json) -> list[Entry]:
        return new_note(view.memory, _note_draft(view, fields))

    args = request.args
    if args.batch:
        entries = batch_entries(request.stdin, build)
    else:
        require(request, "insight", "sources")
        if args.question is None and not (args.answers or args.supersedes):
            require(request, "question")
        entries = build(vars(args))
    notes = [entry for entry in entries if isinstance(entry, NoteEntry)]
    view.save(_weighed(view, entries))
    if args.batch:
        pinned = plural(sum(len(note.pins()) for note in notes), "source")
        text = f"{len(notes)} notes saved ({pinned} pinned)"
    else:
        text = f"note {notes[0].key} saved, pinned to {_pinned_to(notes[0])}"
    return Saved(notes[0].key, text, [note.key for note in notes])


def _note_lines(note: Note) -> Iterator[str]:
    state = "fresh" if note.fresh else "STALE"
    if note.superseded_by:
        state = "superseded"
    head = f"{note.key} [{state} {note.kind}] {note.created[:10]} {note.question}"
    yield " #".join([head, *note.tags])
    yield from quoted_lines(note.insight)
    yield "  sources: " + ", ".join(note.citations)
    yield from _reason_lines(note.reasons)


def _under_topics(
    entries: Iterable[Topical], show: Callable[[Topical], Iterable[str]]
) -> Iterator[str]:
    for topic, group in groupby(entries, attrgetter("topic")):
        if topic:
            yield f"## {topic}"
        yield from chain.from_iterable(map(show, group))


def _listing_end(
    listing: NoteList | QuestionList | EdgeList, noun: str, hidden_as: str, pruned: int = 0
) -> Iterator[str]:
    yield from more(listing.omitted) if listing[0] else [f"no {noun}"]
    if listing.hidden:
        yield f"{listing.hidden} {hidden_as}; --all shows them"
    if pruned:
        yield f"stale {noun} pruned: {pruned}"


def show_notes(listing: NoteList, args: Arguments) -> Iterator[str]:
    yield from _under_topics(listing.notes, _note_lines)
    yield from _listing_end(listing, "notes", "stale or superseded", listing.pruned)


@command(
    "notes",
    "List the saved notes.",
    group=REMEMBERING,
    example="--tag fares",
    options=(
        *STALE,
        Option("--kind", "text", "only this kind", choices=NOTE_KINDS),
        Option("--tag", "texts", "only with this tag"),
        Option("--source", "text", "only those that cite this document"),
        PURPOSE,
        BY_TOPIC,
        ROWS,
    ),
    writes=attrgetter("prune"),
    rows=TEXT_ROWS // 2,
    show=show_notes,
    is_tool=True,
)
def run_notes(view: View, request: Request) -> NoteList:
    args = request.args
    view.memory.mention_unreadable_lines()
    pruned = view.prune(NoteEntry) if args.prune else 0
    notes = view.memory.notes()
    if args.source:
        notes = notes_citing(notes, view.finder, args.source)
    if args.purpose:
        notes = Purposes(view.memory).filed(notes, NoteEntry, args.purpose)
    if args.by_topic:
        notes = WikiGraph(view.memory).by_topic(notes)
    return note_list(notes, args.kind, args.tag, stale=args.all)._replace(pruned=pruned)


def _change_lines(change: SourceChange) -> list[str]:
    if change.diff:
        return titled(f"{change.source}, then (-) and now (+)", change.diff)
    if change.then is not None:
        return [f"{change.source}: what changed is not in the lines that were quoted"]
    if change.now:
        return titled(f"{change.source} now reads", filter(str.strip, change.now.split("\n")))
    return [f"{change.source}: there is no quote to compare with; cite a section to keep one"]


def show_note(note: TiedNote, args: Arguments) -> Iterator[str]:
    yield from _note_lines(note.details)
    for tie, key, question in note.outgoing:
        yield f"  {tie} → {key} {question or '(removed)'}"
    for tie, key, question in note.incoming:
        yield f"  ← {key} {tie} this: {question}"
    for change in note.changes:
        yield from _change_lines(change)
    if not note.details.fresh:
        yield "if it still holds, `note repin`; else `note add --supersedes`, or `note rm`"


@command(
    "note show",
    "A note, and what changed in its sources.",
    group=REMEMBERING,
    example="KEY",
    options=(KEY,),
    show=show_note,
    is_tool=True,
)
def run_note_show(view: View, request: Request) -> TiedNote:
    return tied_note(view.memory, request.args.key)


@command(
    "note tag",
    "Change a note's tags.",
    group=REMEMBERING,
    example="KEY fares weather",
    options=(
        KEY,
        Option("tags", "texts", "its tags from now on"),
        Option("--tag", "texts", "the same"),
        Option("--add", "texts", "add a tag"),
        Option("--remove", "texts", "remove a tag"),
        flag("--clear", "remove all"),
    ),
    writes=always,
    show=show_text,
)
def run_note_tag(view: View, request: Request) -> Saved:
    args = request.args
    note, given = view.memory.keyed(args.key, NoteEntry), args.tags + args.tag
    if not (given or args.add or args.remove or args.clear):
        raise WikimapError("give the new tags, or --add, --remove or --clear", USAGE)
    tags = changed_tags(given if given or args.clear else note.tags, args.add, args.remove)
    saved = _saved(view, Amendment.new(note.key, tags=tags), f"tags: {', '.join(tags) or 'none'}")
    return saved._replace(tags=tags)


@command(
    "note repin",
    "Confirm or narrow notes after review.",
    group=REMEMBERING,
    example="KEY --sources refund-policy#Weather",
    options=(KEY._replace(form="texts"), SOURCES.obvious()),
    writes=always,
    show=show_text,
    is_tool=True,
)
def run_note_repin(view: View, request: Request) -> Saved:
    memory, args = view.memory, request.args
    notes = {note.key: note for note in (memory.keyed(key, NoteEntry) for key in args.key)}
    pins, lines, changed = cited_pins(view.finder, memory, args.sources), [], []
    for note in _weighed(view, [repinned_note(memory, note, pins) for note in notes.values()]):
        old = notes[note.key]
        if (note.pins(), note.weighed) == (old.pins(), old.weighed) and note.weighed:
            lines.append(f"{note.key} is fresh as it is")
        else:
            left = {pin.path for pin in old.pins()} - {pin.path for pin in note.pins()}
            remark = f" (no longer to {', '.join(sorted(left))})" if left and pins else ""
            lines.append(f"{note.key} repinned to {_pinned_to(note)}{remark}")
            changed.append(note)
    view.save(changed)
    return Saved(next(iter(notes)), "; ".join(lines), list(notes))


@command(
    "note rm",
    "Retract a note.",
    is_destructive=True,
    group=REMEMBERING,
    example="KEY",
    options=(KEY,),
    writes=always,
    show=show_text,
    is_tool=True,
)
def run_note_rm(view: View, request: Request) -> Saved:
    note = view.memory.keyed(request.args.key, NoteEntry)
    return _saved(view, Amendment.new(note.key, removed=True), "removed")


@command(
    "question add",
    "Record what the vault could not answer.",
    group=REMEMBERING,
    example='"Are hotel costs covered?"',
    options=(
        Option("text", "texts", "the question"),
        Option("--question", "text", "the question", REQUIRED).obvious(),
        Option("--sources", "texts", "the documents that it is about", OFFERED).obvious(),
        GIVEN_PURPOSE,
    ),
    writes=always,
    show=show_text,
    is_tool=True,
)
def run_question_add(view: View, request: Request) -> Saved:
    args = request.args
    text = required_text(" ".join(args.text) or args.question or "", "question")
    known = open_question(view.memory, text)
    if known:
        return Saved(known.key, f"{known.key} is already open")
    sources = unique(file.path for file in cited_files(view.finder, args.sources))
    entry = view.memory.with_free_key(QuestionEntry.new(text, sources))
    if args.purpose:
        entry = entry.changed(purpose=_purpose_named(view, args.purpose))
    return _saved(view, entry, "saved")


def _question_lines(question: Question) -> Iterator[str]:
    status = " ".join([question.status, *question.answered_by])
    if question.status != "answered" and question.answered_by:
        status = f"{question.status} again, as {' '.join(question.answered_by)} is stale"
    yield f"{question.key} [{status}] {question.created[:10]} {question.question}"
    if question.detail:
        yield from quoted_lines(one_line(question.detail))


def show_questions(listing: QuestionList, args: Arguments) -> Iterator[str]:
    yield from _under_topics(listing.questions, _question_lines)
    yield from _listing_end(listing, "questions", "answered or buried")


@command(
    "questions",
    "List the open questions.",
    group=REMEMBERING,
    example="--by-topic",
    options=(flag("--all", "answered and buried ones too"), PURPOSE, BY_TOPIC, ROWS),
    rows=TEXT_ROWS,
    show=show_questions,
    is_tool=True,
)
def run_questions(view: View, request: Request) -> QuestionList:
    questions = view.memory.questions()
    if request.args.purpose:
        questions = Purposes(view.memory).filed(questions, QuestionEntry, request.args.purpose)
    listing = question_list(questions, closed=request.args.all)
    if request.args.by_topic:
        return listing._replace(questions=WikiGraph(view.memory).by_topic(listing.questions))
    return listing


@command(
    "question bury",
    "Set a question aside.",
    group=REMEMBERING,
    example="KEY",
    options=(KEY, flag("--undo", "open it again")),
    writes=always,
    show=show_text,
)
def run_question_bury(view: View, request: Request) -> Saved:
    question, undo = view.memory.keyed(request.args.key, QuestionEntry), request.args.undo
    outcome = "is open again" if undo else "buried; --undo brings it back"
    return _saved(view, Amendment.new(question.key, buried=not undo), outcome)


@command(
    "question rm",
    "Retract a question.",
    group=REMEMBERING,
    example="KEY",
    options=(KEY,),
    writes=always,
    show=show_text,
)
def run_question_rm(view: View, request: Request) -> Saved:
    question = view.memory.keyed(request.args.key, QuestionEntry)
    return _saved(view, Amendment.new(question.key, removed=True), "removed")


# ---- Purposes ------------------------------------------------------------------------------------

PURPOSE_NAME = needed("name", "what you call it")


@command(
    "purpose add",
    "Name a topic of your own, under which pages, notes and questions are filed.",
    group=REMEMBERING,
    example='fares --description "Ticket prices, refunds and vouchers."',
    options=(PURPOSE_NAME, needed("--description", "a sentence, in the documents' likely words")),
    writes=always,
    show=show_text,
)
def run_purpose_add(view: View, request: Request) -> Done:
    entry = new_purpose(request.args.name, request.args.description)
    view.save([entry])
    return Done(f"purpose {entry.name} saved; `purposes` shows what falls under it")


def show_purposes(listing: PurposeList, args: Arguments) -> Iterator[str]:
    for name, description, pages, notes, questions in listing.purposes:
        counts = plural(len(pages), "page"), plural(notes, "note"), plural(questions, "question")
        yield f"{name}: {', '.join(counts)}"
        yield from quoted_lines(description) if description else ()
        if args.name:
            shown = pages[: (TEXT_ROWS if args.n is None else args.n) or None]
            yield from ("  " + path for path in shown)
            yield from more(len(pages) - len(shown))
    if len(listing.purposes) == 1 and not args.name:
        yield "no purposes; `purpose add NAME --description TEXT` makes one"


@command(
    "purposes",
    "The user's topics, or the pages of one.",
    group=REMEMBERING,
    example="fares",
    options=(
        Option("name", "text", "list this one's pages", OFFERED).obvious(),
        ROWS._replace(remote=LOCAL),
    ),
    show=show_purposes,
    is_tool=True,
)
def run_purposes(view: View, request: Request) -> PurposeList:
    return Purposes(view.memory).report(request.args.name)


@command(
    "purpose rm",
    "Retract a purpose. What fell under it is filed anew.",
    group=REMEMBERING,
    example="fares",
    options=(PURPOSE_NAME,),
    writes=always,
    show=show_text,
)
def run_purpose_rm(view: View, request: Request) -> Done:
    purposes = Purposes(view.memory)
    entry = purposes.entries.get(caseless(purposes.named(request.args.name)))
    if not entry:
        raise WikimapError(f"{NO_TOPIC} is for what has no purpose, and cannot be removed")
    view.save([entry.retracted()])
    return Done(f"purpose {entry.name} removed")


# ---- Edges and vectors ---------------------------------------------------------------------------

EDGE = (
    Option("--src", "text", "one document", REQUIRED, is_obvious=True),
    Option("--dst", "text", "the other document", REQUIRED, is_obvious=True),
    Option("--relation", "text", "such as depends_on or contradicts", OFFERED),
    Option("--rationale", "text", "why they are related", REQUIRED).obvious(),
    BATCH,
)
VECTOR = Option("--vector", "text", "a JSON list of numbers"), flag("--stdin", "read it from stdin")


class SavedCount(Record):
    saved: int
    text: str


def _save_edges(
    view: View, request: Request, make: Callable[[File, File, Json], list[EdgeEntry]], verb: str
) -> SavedCount:
    def build(fields: Json) -> list[EdgeEntry]:
        src, dst = (required_text(text_of(fields, end), end) for end in ("src", "dst"))
        return make(view.finder.file(src), view.finder.file(dst), fields)

    if request.args.batch:
        edges = batch_entries(request.stdin, build)
    else:
        require(request, "src", "dst")
        edges = build(vars(request.args))
    view.save(edges)
    return SavedCount(len(edges), f"{plural(len(edges), 'edge')} {verb}")


@command(
    "edge add",
    "Save a connection that no link states.",
    group=REMEMBERING,
    example='--src storm-day --dst refund-policy --rationale "Storms cause refunds."',
    options=EDGE,
    writes=always,
    reads_stdin=attrgetter("batch"),
    show=show_text,
    is_tool=True,
)
def run_edge_add(view: View, request: Request) -> SavedCount:
    def make(src: File, dst: File, fields: Json) -> list[EdgeEntry]:
        relation, rationale = text_of(fields, "relation"), text_of(fields, "rationale")
        return [new_edge(src, dst, relation, rationale, origin="claude")]  # as 1.x calls any agent

    return _save_edges(view, request, make, "saved")


@command(
    "edge repin",
    "Mark a stale edge as still true.",
    group=REMEMBERING,
    example="--src storm-day --dst refund-policy",
    options=EDGE,
    writes=always,
    reads_stdin=attrgetter("batch"),
    show=show_text,
)
def run_edge_repin(view: View, request: Request) -> SavedCount:
    def make(src: File, dst: File, fields: Json) -> list[EdgeEntry]:
        relation = None if fields.get("relation") is None else text_of(fields, "relation")
        return repinned_edges(view.memory, src, dst, relation, text_of(fields, "rationale"))

    return _save_edges(view, request, make, "repinned")


@command(
    "edge rm",
    "Retract the edges between two documents.",
    group=REMEMBERING,
    example="--src storm-day --dst refund-policy",
    options=(*EDGE[:2], Option("--relation", "text", "only of this relation")),
    writes=always,
    show=show_text,
)
def run_edge_rm(view: View, request: Request) -> SavedCount:
    args = request.args
    require(request, "src", "dst")
    edges = retracted_edges(view.finder, view.memory, [args.src, args.dst], args.relation)
    view.save(edges)
    return SavedCount(len(edges), f"{plural(len(edges), 'edge')} removed")


def show_edges(listing: EdgeList, args: Arguments) -> Iterator[str]:
    for edge in listing.edges:
        state = "fresh" if edge.fresh else "STALE"
        yield f"[{state}|{edge.origin}] {edge.src} ↔ {edge.dst}: {edge.relation}"
        yield from quoted_lines(edge.rationale)
    yield from _listing_end(listing, "edges", "stale", listing.pruned)


@command(
    "edges",
    "List the saved edges.",
    group=REMEMBERING,
    example="--all",
    options=(*STALE, ROWS),
    writes=attrgetter("prune"),
    rows=TEXT_ROWS,
    show=show_edges,
)
def run_edges(view: View, request: Request) -> EdgeList:
    view.memory.mention_unreadable_lines()
    pruned = view.prune(EdgeEntry) if request.args.prune else 0
    return edge_list(view.memory, stale=request.args.all)._replace(pruned=pruned)


@command(
    "embed set",
    "Save a document's vector, which you compute.",
    group=REMEMBERING,
    example="refund-policy --vector [0.1,0.9]",
    options=(Option("doc", "text", DOC.help), *VECTOR, BATCH._replace(names="--batch")),
    writes=always,
    reads_stdin=lambda args: args.batch or args.stdin or args.vector == "-",
    show=show_text,
)
def run_embed_set(view: View, request: Request) -> SavedCount:
    def build(fields: Json) -> list[VectorEntry]:
        vector = checked_vector(fields.get("vec", fields.get("vector")))
        name = text_of(fields, "doc") or required_text(text_of(fields, "path"), "path")
        return [VectorEntry.new(view.finder.file(name).pin(), vector)]

    args = request.args
    if args.batch or (args.stdin and not args.doc):
        vectors = batch_entries(request.stdin, build)
    elif args.doc:
        vectors = build({"doc": args.doc, "vec": given_vector(request, args.vector)})
    else:
        raise WikimapError("embed set needs a document, or --batch", USAGE)
    mention_mixed_dimensions(view.memory, vectors)
    view.save(vectors)
    text = f"{plural(len(vectors), 'vector')} saved ({len(vectors[0].vector)} dimensions)"
    return SavedCount(len(vectors), text)


def show_embed_status(coverage: Coverage, args: Arguments) -> Iterator[str]:
    size = f" ({coverage.dims} dimensions)" if coverage.dims else ""
    yield f"embedded: {coverage.embedded:,} of {coverage.total_docs:,} documents{size}"
    yield from titled("stale", coverage.stale)
    yield from titled("missing", coverage.missing)
    yield from more(coverage.omitted)


@command(
    "embed status",
    "Which documents have a fresh vector.",
    group=REMEMBERING,
    options=(ROWS,),
    rows=10,
    show=show_embed_status,
)
def run_embed_status(view: View, request: Request) -> Coverage:
    return vector_coverage(view.memory)


def show_semsearch(nearest: Neighbours, args: Arguments) -> list[str]:
    lines = [f"{cosine:7.4f}  {path}" for path, cosine in nearest.results]
    return lines or ["no fresh vector to compare with; see `embed status`"]


@command(
    "semsearch",
    "Rank documents by their likeness to a vector.",
    group=REMEMBERING,
    example="--vector [0.1,0.9]",
    options=(*VECTOR, count_option(10, "results")),
    reads_stdin=lambda args: args.stdin or args.vector == "-",
    show=show_semsearch,
)
def run_semsearch(view: View, request: Request) -> Neighbours:
    vector = given_vector(request, request.args.vector)
    return nearest_documents(view.memory, vector, request.args.n)


# ---- Links and topics ----------------------------------------------------------------------------

LINT_CHARS = 7600  # of text, unless -n says otherwise
PLACES = 3  # that are named for one target, unless -n says otherwise


def _outlink_line(link: Outlink) -> str:
    is_broken = not link.resolved and link.kind not in MENTION_KINDS
    return f"[{link.kind}] {link.target}" + (" (unresolved)" if is_broken else "")


def show_links(links: Links | Requirement, args: Arguments) -> Iterator[str]:
    yield f"== {links.target}"
    if isinstance(links, Requirement):
        yield from links.docs or ["no document mentions it"]
    else:
        backlinks = [f"[{x.kind}] {x.source}:{x.line}  {x.text}".rstrip() for x in links.backlinks]
        inferred = [f"[{x.relation}|{x.origin}] {x.other}: {x.rationale}" for x in links.inferred]
        lines = titled("outlinks", map(_outlink_line, links.outlinks))
        lines += titled("backlinks", backlinks) + titled("inferred", inferred)
        yield from lines or ["no links"]
    yield from more(links.omitted)


@command(
    "links",
    "Links, backlinks and edges, or mentions of an ID.",
    group=LINKING,
    example="refund-policy",
    options=(needed("target", "a document, or an ID such as REQ-12").obvious(), ROWS),
    rows=TEXT_ROWS,
    show=show_links,
    is_tool=True,
)
def run_links(view: View, request: Request) -> Links | Requirement:
    target = request.args.target
    if pattern(REQUIREMENT_ID).fullmatch(target):
        return Requirement(target, view.index.requirements().get(target, []))
    return links_of(view.memory, view.finder.file(target, unindexed=True))


def show_path(route: Route, args: Arguments) -> list[str]:
    if route.hops is None:
        return [f"no path joins {route.src} and {route.dst}"]
    steps = [f"  {hop.via} {hop.path}" for hop in route.chain[1:]]
    return [route.src, *steps, plural(route.hops, "hop")]


@command(
    "path",
    "The shortest chain of links and edges between two documents.",
    group=LINKING,
    example="booking-flow refund-policy",
    options=(needed("src", DOC.help), needed("dst", DOC.help)),
    show=show_path,
)
def run_path(view: View, request: Request) -> Route:
    src, dst = view.finder.file(request.args.src), view.finder.file(request.args.dst)
    return shortest_path(view.memory, src, dst)


def show_related(pages: RelatedPages, args: Arguments) -> Iterator[str]:
    for page in pages.related:
        signals = page.signals._asdict().items()
        shares = ", ".join(f"{name} {value / page.score:.0%}" for name, value in signals if value)
        yield f"{page.score:5.1f}  {page.path}  ({shares})"
    if not pages.related:
        yield "nothing is linked to it or shares its sources; try `suggest --doc`"
    yield from more(pages.omitted)


@command(
    "related",
    "The pages closest to one, by links and sources.",
    group=LINKING,
    example="refund-policy",
    options=(DOC, count_option(10, "pages")),
    rows=0,
    show=show_related,
    is_tool=True,
)
def run_related(view: View, request: Request) -> RelatedPages:
    page = view.finder.file(request.args.doc)
    return WikiGraph(view.memory).related(page.path)


class Rejected(Record):
    rejected: tuple[str, str]


def show_suggest(result: Suggestions | Rejected, args: Arguments) -> Iterator[str]:
    if isinstance(result, Rejected):
        yield f"{' ↔ '.join(result.rejected)} will not be suggested until one of them changes"
        return
    for pair in result.candidates:
        first, second = pair.wikilinks or (pair.a, pair.b)
        names = second if result.doc else f"{first} ↔ {second}"
        yield f"{names}  ({pair.score})"
        yield "  " + ", ".join(pair.signals)
    yield from more(result.omitted) if result.candidates else ["no suggestions"]


@command(
    "suggest",
    "Documents that should probably be linked.",
    group=LINKING,
    example="--doc storm-day",
    options=(
        Option("--doc", "text", "only pairs with this document", OFFERED).obvious(),
        count_option(10, "pairs"),
        Option("--max-df", "number", "use only terms that at most this many documents have"),
        flag("--wikilink", "show them as [[links]]"),
        Option("--reject", "pair", "remember that two documents do not belong together"),
    ),
    writes=attrgetter("reject"),
    show=show_suggest,
    is_tool=True,
)
def run_suggest(view: View, request: Request) -> Suggestions | Rejected:
    args = request.args
    if args.reject:
        first, second = map(view.finder.file, args.reject)
        view.save([Rejection.between(first.pin(), second.pin())])
        return Rejected((first.path, second.path))
    page = view.finder.file(args.doc) if args.doc else None
    suggestions = suggest(view.memory, page, args.n, args.max_df)
    return with_wikilinks(view.index, suggestions) if args.wikilink else suggestions


def _places(places: Sequence[str], most: int | None) -> str:
    rest = f" and {len(places) - most:,} more" if most and places[most:] else ""
    return ", ".join(places[:most]) + rest


def _fault_lines(title: str, faults: Sequence[LinkFault], args: Arguments) -> Iterator[str]:
    """By their targets, commonest first."""
    groups = [list(group) for _, group in groupby(faults, lambda fault: caseless(fault.link))]
    shown = groups[: TEXT_ROWS if args.n is None else None]
    rows: list[str] = []
    for group in shown:
        places = [f"{fault.in_}:{line}" for fault in group for line in fault.lines]
        hint = f" → {' or '.join(group[0].candidates)}?" if group[0].candidates else ""
        rows += (
            f"{group[0].link} ({len(places):,}){hint}",
            "  in " + _places(places, PLACES if args.n is None else None),
        )
    yield from titled(title, rows)
    yield from more(len(groups) - len(shown))


def show_fix_links(faults: LinkFaults, args: Arguments) -> Iterator[str]:
    yield from _fault_lines("broken links", faults.broken, args)
    yield "`link retarget OLD NEW` mends all of one target" if faults.broken else "no broken links"
    yield from _fault_lines("on disk, but not indexed", faults.unindexed, args)
    yield from more(faults.omitted)


@command(
    "fix-links",
    "List broken links, with likely targets. Never edits.",
    group=LINKING,
    options=(ROWS,),
    rows=0,
    show=show_fix_links,
)
def run_fix_links(view: View, request: Request) -> LinkFaults:
    return link_faults(view.index)


def _finding_line(group: Sequence[Finding], most: int | None) -> str:
    first, others = group[0], [f"{finding.path}:{finding.line}" for finding in group[1:]]
    also = f"; also in {_places(others, most)}" if others else ""
    return f"{first.path}:{first.line}: {first.rule}: {first.message}{also}"


def show_lint(report: LintReport, args: Arguments) -> list[str]:
    """A line for each rule and target, the commonest first."""
    summary = plural(report.warnings, "warning")
    if report.counts:
        summary += f" (all findings: {', '.join(f'{x} {n:,}' for x, n in report.counts.items())})"
    if report.known:
        summary += f"; {report.known:,} known from the baseline"
    is_whole, asked = args.n is not None, split_commas(args.rule + args.rules)
    by_rule: dict[str, dict[str, list[Finding]]] = defaultdict(lambda: defaultdict(list))
    for finding in report.findings:
        if is_whole or finding.rule in asked or CHECKS[finding.rule].is_listed:
            by_rule[finding.rule][caseless(finding.target) or finding.path].append(finding)
    each = None if is_whole else TEXT_ROWS // max(2, len(by_rule))  # so that none hides another
    ranked = (sorted(targets.values(), key=len, reverse=True) for targets in by_rule.values())
    groups = [group for targets in ranked for group in targets[:each]]

    def lines_with(count: int) -> list[str]:
        lines = [_finding_line(group, None if is_whole else PLACES - 1) for group in groups[:count]]
        omitted = sum(report.counts.values()) - sum(map(len, groups[:count]))
        return [*lines, *more(omitted, "-n 0 shows all, and --rule picks a rule"), summary]

    return Budget(0 if is_whole else LINT_CHARS, size_of_lines).fullest(lines_with, 0, len(groups))


@command(
    "lint",
    "Find broken links, contradictions and duplicates.",
    group=LINKING,
    example="specs --skip orphan",
    options=(
        Option("path", "texts", "only findings in these files or folders", OFFERED).obvious(),
        Option("--rule", "texts", "only these: " + ", ".join(CHECKS), OFFERED).obvious(),
        Option("--rules", "texts", "the same"),
        Option("--skip", "texts", "all rules but these"),
        Option("--baseline", "text", "leave out the findings in this file; made if it is missing"),
        WHERE,
        ROWS,
    ),
    rows=0,
    fails=lambda report, args: report.warnings,
    show=show_lint,
    is_tool=True,
)
def run_lint(view: View, request: Request) -> LintReport:
    args = request.args
    rules = chosen_rules(split_commas(args.rule + args.rules), split_commas(args.skip))
    findings = findings_in(view.finder, lint(view.memory, rules), args.path, args.where)
    if not args.baseline:
        return lint_report(findings)
    location = view.finder.on_disk(args.baseline)
    if os.path.lexists(location):
        return lint_report(findings, known_findings(location))
    save_baseline(location, findings)
    view.vault.notify(f"{args.baseline} is new, and holds these findings; the next run passes")
    return lint_report(findings)


def show_clusters(report: Clusters, args: Arguments) -> Iterator[str]:
    unlinked = plural(report.unlinked, "page")
    yield f"modularity {report.modularity}; {unlinked} without links; --json lists every member"
    total = len(report.clusters) + report.omitted
    if args.n != 0:  # the single pages, which come last, are only counted
        total -= report.unlinked
    shown = report.clusters[:total]
    for cluster in shown:
        size = plural(len(cluster.docs), "page")
        remark = " (sparse)" if cluster.sparse else ""
        yield f"{cluster.label}: {size}, cohesion {cluster.cohesion:.3f}{remark}"
        yield "  central: " + " · ".join(one_line(stem_of(path), 60) for path in cluster.central)
    yield from more(total - len(shown))


@command(
    "clusters",
    "The vault's topics: groups of pages that link to each other.",
    group=LINKING,
    options=(ROWS,),
    rows=TEXT_ROWS // 2,
    show=show_clusters,
)
def run_clusters(view: View, request: Request) -> Clusters:
    return WikiGraph(view.memory).cluster_report()


def show_insights(report: InsightReport, args: Arguments) -> Iterator[str]:
    for kind, title in (
        ("surprising", "Surprising connections"),
        ("bridges", "Bridge pages"),
        ("isolated", "Isolated pages"),
        ("sparse", "Sparse clusters"),
    ):
        found: list[Insight] = getattr(report, kind)
        rows = [f"{x.path or x.label or f'{x.a} ↔ {x.b}'}: {x.reason}" for x in found]
        if found:
            yield from titled(
                f"{title} ({report.counts[kind]:,})", [*rows, f"next: {found[0].next}"]
            )
    yield from more(report.omitted) if any(report.counts.values()) else ["nothing stands out"]


@command(
    "insights",
    "Surprising links, bridges and gaps.",
    group=LINKING,
    options=(count_option(5, "of each"),),
    rows=0,
    show=show_insights,
    is_tool=True,
)
def run_insights(view: View, request: Request) -> InsightReport:
    return Insights(WikiGraph(view.memory)).report()


class Pinned(Record):
    pinned: list[str]


def show_sources(queue: IngestQueue | Pinned, args: Arguments) -> Iterator[str]:
    if isinstance(queue, Pinned):
        yield from (f"{page} is pinned to its sources" for page in queue.pinned)
        return
    changed = [f"{source} → {', '.join(pages)}" for source, pages in queue.changed]
    lost = [f"{page}: {source}" for page, source in queue.lost]
    yield from titled("cited by no page", queue.uncited)
    yield from titled("changed since their pages were written", changed)
    yield from titled("pages that lost a source", lost)
    yield from titled("unpinned pages (`sources --pin PAGE` pins one)", queue.unpinned)
    yield from more(queue.omitted)
    yield f"{plural(queue.unchanged, 'source')} unchanged"


@command(
    "sources",
    "Uncited raw files, and pages whose sources changed.",
    group=LINKING,
    example="specs",
    options=(
        Option(
            "folder", "text", "where the raw files are (default: raw)", OFFERED, is_obvious=True
        ),
        Option("--pin", "texts", "pin a page to its `sources` property as it is now"),
        ROWS,
    ),
    writes=attrgetter("pin"),
    rows=TEXT_ROWS,
    show=show_sources,
    is_tool=True,
)
def run_sources(view: View, request: Request) -> IngestQueue | Pinned:
    finder, args = view.finder, request.args
    if not args.pin:
        return ingest_queue(view.memory, finder.folder(args.folder))
    entries = [pinned_from_property(finder, finder.file(name)) for name in args.pin]
    view.save(entries)
    return Pinned([entry.page.path for entry in entries])


def show_graph(drawing: Drawing, args: Arguments) -> list[str]:
    size = f"{plural(len(drawing.nodes), 'page')}, {plural(len(drawing.edges), 'link')}"
    if args.html:
        return [f"wrote {args.html} ({size})"]
    return [f"{size}; --html FILE draws them, --json lists them"]


@command(
    "graph",
    "The graph of pages, as JSON or as an offline page to look at.",
    group=LINKING,
    example="--html graph.html",
    options=(
        Option("--html", "text", "write the page to this file"),
        Option("--doc", "text", "only this page's neighbourhood"),
        Option("--depth", "number", "its size in hops", default=1),
    ),
    show=show_graph,
)
def run_graph(view: View, request: Request) -> Drawing:
    args, graph = request.args, WikiGraph(view.memory)
    centre = view.finder.file(args.doc) if args.doc else None
    drawing = graph.drawing(centre, args.depth)
    if args.html:
        save_graph_page(view.finder.on_disk(args.html), graph_page(graph, drawing, centre))
    return drawing


# ---- Editing and installing ----------------------------------------------------------------------

APPLY = (
    flag("--apply", "write the change; without it, only show it"),
    budget_option(2 * DEFAULT_BUDGET),
)


def show_edit(edit: Edit, args: Arguments) -> list[str]:
    diff, files = edit.diff.split("\n") if edit.diff else [], plural(len(edit.changed), "file")
    if edit.empty:
        outcome = "nothing to change"
    elif edit.applied:
        outcome = f"applied; {files} rewritten"
    else:
        outcome = f"dry run: nothing was written; add --apply ({files} to rewrite)"

    def lines_with(count: int) -> list[str]:
        rest = more(len(diff) - count, "--budget 0 shows every line of the diff")
        return [*diff[:count], *rest, *edit.remarks, outcome]

    return Budget(args.budget, size_of_lines).fullest(lines_with, 0, len(diff))


@command(
    "mv",
    "Move a note, attachment or folder, or rename a heading, and keep every link.",
    group=EDITING,
    example="runbooks/storm-day.md runbooks/storms.md",
    options=(
        needed("old", "what to move, or DOC#Heading"),
        needed("new", "its new path, or DOC#New"),
        *APPLY,
    ),
    reads=PLANS,
    writes=attrgetter("apply"),
    show=show_edit,
)
def run_mv(view: View, request: Request) -> Edit:
    args = request.args
    return view.edit(propose_move(view.finder, args.old, args.new, view.finished), args.apply)


@command(
    "link add",
    "Link a note to other documents.",
    group=EDITING,
    example="storm-day refund-policy --inline",
    options=(
        DOC,
        Option("targets", "texts", "what to link to"),
        flag("--mentions", "instead, link the first mention of DOC on every other page"),
        Option("--section", "text", "under this heading (default: Related)"),
        flag("--inline", "turn the first mention into the link"),
        *APPLY,
    ),
    reads=PLANS,
    writes=attrgetter("apply"),
    show=show_edit,
)
def run_link_add(view: View, request: Request) -> Edit:
    args, page = request.args, view.finder.file(request.args.doc)
    if bool(args.targets) == args.mentions:
        raise WikimapError("link add needs either TARGETS or --mentions", USAGE)
    if args.mentions:
        return view.edit(propose_mentions(view.index, page), args.apply)
    targets = [view.finder.file(name, unindexed=True) for name in args.targets]
    proposal = propose_links(view.index, page, targets, args.section or "", args.inline)
    return view.edit(proposal, args.apply)


@command(
    "link retarget",
    "Point every broken link or dead anchor of one spelling at a document.",
    group=EDITING,
    example='"Storm Days" storm-day',
    options=(
        needed("old", "as `fix-links` or `lint` shows it: a name, a path or DOC#Heading"),
        needed("new", "DOC, DOC#Heading, or #Heading in the same document"),
        *APPLY,
    ),
    reads=PLANS,
    writes=attrgetter("apply"),
    show=show_edit,
)
def run_link_retarget(view: View, request: Request) -> Edit:
    args = request.args
    return view.edit(propose_retarget(view.finder, args.old, args.new, view.finished), args.apply)


@command(
    "merge",
    "Fold a duplicate page into another, with its links, notes and edges.",
    group=EDITING,
    example="2023-cancellation-rules refund-policy",
    options=(
        needed("from", "the page that goes to .trash/"),
        needed("into", "the page that stays"),
        *APPLY,
    ),
    reads=PLANS,
    writes=attrgetter("apply"),
    show=show_edit,
)
def run_merge(view: View, request: Request) -> Edit:
    args = request.args
    proposal = propose_merge(view.finder, view.memory, vars(args)["from"], args.into, view.finished)
    return view.edit(proposal, args.apply)


@command(
    "init",
    "Lay out a wiki: purpose, schema, raw/, index and log. Overwrites nothing.",
    group=EDITING,
    example="--apply",
    options=APPLY,
    reads=NOTHING,
    writes=attrgetter("apply"),
    show=show_edit,
)
def run_init(workspace: Workspace, request: Request) -> Edit:
    return workspace.lay_out(request.args.apply)


@command(
    "write",
    "Save the pages in a ---FILE: path--- … ---END FILE--- stream on stdin.",
    group=EDITING,
    example="--sources refund-policy < pages.txt",
    options=(Option("--sources", "texts", "pin the pages to these documents"), *APPLY),
    reads=PLANS,
    writes=attrgetter("apply"),
    reads_stdin=always,
    show=show_edit,
)
def run_write(view: View, request: Request) -> Edit:
    sources = cited_files(view.finder, request.args.sources)
    return view.edit(propose_pages(view.memory, request.stdin, sources), request.args.apply)


@command(
    "migrate",
    "Import graphify's inferred links, then delete its artifacts.",
    group=EDITING,
    example="--apply",
    options=(
        Option("--graph", "text", "its graph.json, if that is elsewhere"),
        flag("--no-import", "delete without importing"),
        *APPLY,
    ),
    reads=PLANS,
    writes=attrgetter("apply"),
    show=show_edit,
)
def run_migrate(view: View, request: Request) -> Edit:
    args = request.args
    graph = view.finder.on_disk(args.graph) if args.graph else None
    return view.edit(propose_migration(view.memory, graph, args.no_import), args.apply)


class Imported(Record):
    edges: int
    inferred: int
    mapped: int
    text: str


@command(
    "import-graphify",
    "Save a graphify graph's inferred links as edges.",
    group=EDITING,
    example="graph.json",
    options=(needed("file", "its graph.json"),),
    writes=always,
    show=show_text,
)
def run_import_graphify(view: View, request: Request) -> Imported:
    places = view.finder.on_disk(request.args.file), view.vault.on_disk(request.args.file)
    found = import_graph(view.memory, next(filter(os.path.exists, places), places[0]))
    view.save(found.edges)
    text = (
        f"{plural(len(found.edges), 'new edge')} saved; {found.mapped} of "
        f"{plural(found.inferred, 'inferred link')} between files join indexed documents"
    )
    return Imported(len(found.edges), found.inferred, found.mapped, text)


class Installed(Record):
    files: list[Step]


def show_install(installed: Installed, args: Arguments) -> list[str]:
    lines = [f"{step.path}: {step.action}" for step in installed.files]
    return lines or ["nothing of ours is installed there"]


@command(
    "install",
    "Install the agent skills, the AGENTS.md rules or the git hook.",
    group=AGENTS,
    example="--project --target claude",
    options=(
        Option(
            "--target",
            "text",
            "whose skills folder",
            default="all",
            choices=(*AGENT_FOLDERS, "all"),
        ),
        flag("--project", "in the current folder, not in your home"),
        flag("--agents-md", "instead, put rules in ./AGENTS.md"),
        flag("--hook", "instead, update after every git commit"),
        flag("--force", "replace a SKILL.md that differs, keeping a backup"),
        flag("--uninstall", "remove what the same options install"),
    ),
    reads=NOTHING,
    writes=always,
    show=show_install,
)
def run_install(workspace: Workspace, request: Request) -> Installed:
    args = request.args
    if args.hook:
        if args.agents_md:
            workspace.notify("--hook does only its own job; run --agents-md by itself")
        hook = Hook(workspace.vault)
        return Installed(hook.uninstall() if args.uninstall else hook.install())
    if args.agents_md:
        path = agent_rules_path(request.cwd)
        return Installed(remove_agent_rules(path) if args.uninstall else add_agent_rules(path))
    folders = skill_folders(request.cwd if args.project else os.path.expanduser("~"), args.target)
    for folder in folders if args.project else ():
        check_project_skills(folder, request.cwd)
    steps = []
    for folder in folders:
        steps += uninstall_skills(folder) if args.uninstall else install_skills(folder, args.force)
    return Installed(steps)


# ==================================================================================================
# Front ends
# ==================================================================================================
# Each makes a Request and shows a Reply. Only here is it known whether that is as text or as JSON.

# ---- The two forms of a result -------------------------------------------------------------------


def to_json(value: Any) -> Any:
    """Records become objects.

    A field whose default is None is left out while it is None; the fields of the record in
    `details` stand among its owner's; `shown` and `marks` are for text alone; and `in_` is `in`,
    which Python does not allow as a name.
    """
    if hasattr(value, "_fields"):
        fields = {}
        for name, item in zip(value._fields, value):
            if name == "details":
                fields.update(to_json(item))
            elif name not in ("shown", "marks") and (
                item is not None or name not in value._defaults
            ):
                fields[name.rstrip("_")] = to_json(item)
        return fields
    if isinstance(value, (list, tuple)):
        return list(map(to_json, value))
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    return value


def as_json(result: Any) -> str:
    """JSON escapes the low control characters by itself."""
    text = compact_json(to_json(result))
    return pattern(r"[\x7f-\x9f]").sub(lambda char: f"\\u{ord(char[0]):04x}", text)


def text_form(command: Command, args: Arguments) -> Callable[[Any], str]:
    """Without -n, JSON lists are whole, as in 1.x, but text shows only some rows."""
    rows = command.rows if command.rows and args.n is None else None
    return lambda result: "\n".join(map(inline, command.show(capped(result, rows), args)))


PATH_COLOUR, MATCH_COLOUR, NO_COLOUR = "\x1b[35m", "\x1b[1;31m", "\x1b[0m"  # as grep has them


def coloured(text: str, marks: Marks) -> str:
    """Printable text, with colours for the paths that begin its lines and for what matched."""

    def painted(match: re.Match[str]) -> str:
        words = marks.matches
        is_match = isinstance(words, re.Pattern) or any(map(words.__contains__, words_of(match[0])))
        return f"{MATCH_COLOUR}{match[0]}{NO_COLOUR}" if match[0] and is_match else match[0]

    matches = marks.matches if isinstance(marks.matches, re.Pattern) else pattern(r"[^\W_]+")
    paths, lines = set(marks.paths), []
    for line in text.split("\n"):
        address = pattern(r"(.+?)(:[\d-]+(?: |\Z)|\Z)").match(line)
        if address and address[1] in paths:
            rest = matches.sub(painted, line[address.end() :])
            line = f"{PATH_COLOUR}{address[1]}{NO_COLOUR}{address[2]}{rest}"
        elif line.startswith(" "):  # the other lines are ours, not a document's
            line = matches.sub(painted, line)
        lines.append(line)
    return "\n".join(lines)


def request_for(
    command: Command, args: Arguments, cwd: str, form: Callable[[Any], str], stdin: str = ""
) -> Request:
    return Request(command, args, cwd, stdin, size_of=lambda result: len(form(result)) + 1)


def emit(stream: Any, text: str) -> None:
    """Write a line in UTF-8, whatever the locale."""
    if not stream:  # as under pythonw, or when it was closed
        return
    if hasattr(stream, "buffer"):
        stream.flush()
        stream.buffer.write(text.encode("utf-8", "replace") + b"\n")
    else:
        stream.write(text + "\n")
    stream.flush()


# ---- Tools: the commands as remote callers see them ----------------------------------------------

JSON_TYPES = {"flag": "boolean", "number": "integer", "text": "string", "texts": "array"}


def _remote_options(command: Command) -> list[Option]:
    return [
        option._replace(required=option.remote == REQUIRED)
        for option in command.options
        if option.remote in (OFFERED, REQUIRED)
    ]


def _remote_arguments(command: Command, options: Iterable[Option], given: Json) -> Arguments:
    args = checked_arguments(command, options, given, attrgetter("key"))
    implied = {option.key: True for option in command.options if option.remote == IMPLIED}
    return Arguments({**vars(args), **implied})


def _is_writer(command: Command) -> bool:
    """No option that is offered to remote callers makes a reader write."""
    return bool(command.writes(_remote_arguments(command, (), {})))


def _schema_of(option: Option) -> Json:
    schema: Json = {"type": JSON_TYPES[option.form]}
    if option.form == "texts":
        schema["items"] = {"type": "string"}
    if option.choices:
        schema["enum"] = option.choices
    elif not option.is_obvious:
        schema["description"] = option.help
    return schema


class Toolbox:
    """Some vaults, and the tools that may be called on them."""

    def __init__(self, workspaces: Sequence[Workspace], cwd: str, read_only: bool) -> None:
        self._workspaces = {each.root.folder: each for each in workspaces}
        self._cwd = cwd
        offered = [command for command in COMMANDS.values() if command.is_tool]
        self.tools = {
            command.name.replace(" ", "_"): command
            for command in offered
            if not (read_only and _is_writer(command))
        }

    def vault_names(self) -> list[str]:
        """Those that a call may choose from; none if there is no choice."""
        return list(map(os.path.basename, self._workspaces)) if len(self._workspaces) > 1 else []

    def described(self, name: str) -> Json:
        command = self.tools[name]
        options = _remote_options(command)
        schema: Json = {"type": "object", "properties": {x.key: _schema_of(x) for x in options}}
        if self.vault_names():
            schema["properties"]["vault"] = {"type": "string"}
        required = [option.key for option in options if option.required]
        if required:
            schema["required"] = required
        hints = {"readOnlyHint": not _is_writer(command), "openWorldHint": False}
        if _is_writer(command):
            hints["destructiveHint"] = command.is_destructive
        description = f"{command.summary} {command.advice}".strip()
        return {
            "name": name,
            "description": description,
            "inputSchema": schema,
            "annotations": hints,
        }

    def _workspace(self, name: object) -> Workspace:
        roots = list(self._workspaces)
        if name is None:
            return self._workspaces[roots[0]]
        if isinstance(name, str) and os.path.isabs(name):
            name = os.path.realpath(name)
        found = [root for root in roots if name in (root, os.path.basename(root))]
        if len(found) != 1:
            named = ", ".join(roots)
            raise WikimapError(f"vault must be one of the folders named at start-up: {named}")
        return self._workspaces[found[0]]

    def call(self, name: str, arguments: Json) -> str:
        """The text of a tool's result, and then its notices. It raises what the command raised."""
        command = self.tools[name]
        given = json.loads(well_formed(compact_json(arguments)))
        workspace = self._workspace(given.pop("vault", None))
        args = _remote_arguments(command, _remote_options(command), given)
        form = text_form(command, args)
        reply = execute(workspace, request_for(command, args, self._cwd, form))
        if reply.error:
            raise reply.error
        return "\n".join([form(reply.result), *map(inline, reply.notices)])


# ---- MCP -----------------------------------------------------------------------------------------

HANDSHAKE_REVISIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
STATELESS_REVISION = "2026-07-28"  # each request says who asks, and there is no handshake
MCP_META = "io.modelcontextprotocol/"
MCP_SERVER = {"name": "wikimap", "version": __version__}
MCP_ABOUT = {
    "capabilities": {"tools": {}},
    "instructions": "Search this vault of documents before opening its files. Read sections, not "
    "files, and save answers that took work with note_add.",
}
PARSE_ERROR = -32700
BAD_REQUEST = -32600
NO_SUCH_METHOD = -32601
BAD_PARAMS = -32602
BAD_REVISION = -32022


class RpcError(Exception):
    def __init__(self, code: int, message: str, **more: object) -> None:
        super().__init__(message)
        self.reply = {"code": code, "message": message, **more}


class McpServer:
    """JSON-RPC, a message or a batch of them at a time."""

    def __init__(self, toolbox: Toolbox) -> None:
        self.toolbox = toolbox

    def answer(self, line: bytes) -> Json | list[Json] | None:
        try:
            message = json.loads(line.decode("utf-8-sig"))
        except (ValueError, RecursionError):
            return {"jsonrpc": "2.0", "error": RpcError(PARSE_ERROR, "not JSON").reply}
        if isinstance(message, list) and message:
            return list(filter(None, map(self._answer_one, message)))
        return self._answer_one(message)

    def _answer_one(self, message: Any) -> Json | None:
        if not isinstance(message, dict):
            message = {}
        if isinstance(message.get("method"), str):
            if "id" not in message:  # a notification
                return None
        elif "result" in message or "error" in message:  # a response
            return None
        request_id = whole_number(message.get("id"))
        if type(request_id) not in (int, str):
            request_id = None
        try:
            outcome = {"result": self._result(message, request_id)}
        except RpcError as error:
            outcome = {"error": error.reply}
        named = {} if request_id is None else {"id": request_id}  # MCP allows no null
        return {"jsonrpc": "2.0", **named, **outcome}

    def _result(self, message: Json, request_id: object) -> Json:
        method, params = message.get("method"), message.get("params")
        if request_id is None or not isinstance(method, str) or message.get("jsonrpc") != "2.0":
            raise RpcError(BAD_REQUEST, "not a JSON-RPC 2.0 request")
        if params is None:
            params = {}
        if not isinstance(params, dict):
            raise RpcError(BAD_PARAMS, "params must be an object")
        meta = params.get("_meta")
        if isinstance(meta, dict) and MCP_META + "protocolVersion" in meta:
            return self._stateless_result(method, params, meta)
        return self._handshake_result(method, params)

    def _handshake_result(self, method: str, params: Json) -> Json:
        if method == "initialize":
            revision = params.get("protocolVersion")
            if revision not in HANDSHAKE_REVISIONS:
                revision = HANDSHAKE_REVISIONS[-1]
            return {"protocolVersion": revision, "serverInfo": MCP_SERVER, **MCP_ABOUT}
        return {} if method == "ping" else self._tools_result(method, params)

    def _stateless_result(self, method: str, params: Json, meta: Json) -> Json:
        revision = meta[MCP_META + "protocolVersion"]
        if revision != STATELESS_REVISION:
            data = {"supported": [STATELESS_REVISION], "requested": revision}
            raise RpcError(BAD_REVISION, "unsupported protocol version", data=data)
        if not isinstance(meta.get(MCP_META + "clientCapabilities"), dict):
            raise RpcError(BAD_PARAMS, f"_meta lacks {MCP_META}clientCapabilities")
        if method == "server/discover":
            result: Json = {"supportedVersions": [STATELESS_REVISION], **MCP_ABOUT}
        else:
            result = self._tools_result(method, params)
        if method != "tools/call":
            result.update(ttlMs=0, cacheScope="private")
        return {**result, "resultType": "complete", "_meta": {MCP_META + "serverInfo": MCP_SERVER}}

    def _tools_result(self, method: str, params: Json) -> Json:
        if method == "tools/list":
            tools = list(map(self.toolbox.described, self.toolbox.tools))
            vaults = ", ".join(self.toolbox.vault_names())
            if vaults:  # said once, since an agent reads the whole list
                tools[0]["description"] += f" In every tool, vault may be one of: {vaults}."
            return {"tools": tools}
        if method != "tools/call":
            raise RpcError(NO_SUCH_METHOD, f"no method {method}")
        name, arguments = text_of(params, "name"), params.get("arguments")
        if name not in self.toolbox.tools:
            raise RpcError(BAD_PARAMS, f"no tool {params.get('name')}")
        if not isinstance(arguments, (dict, type(None))):
            raise RpcError(BAD_PARAMS, "arguments must be an object")
        try:
            text, has_failed = self.toolbox.call(name, arguments or {}), False
        except Exception as error:  # one bad call must not end the server
            text, has_failed = inline(str(failure_of(error))), True
        return {"content": [{"type": "text", "text": well_formed(text)}], "isError": has_failed}


def served_workspaces(own: Workspace, others: Iterable[str], cwd: str) -> list[Workspace]:
    roots = [own.root.folder] if own.root.is_vault else []
    roots += [find_root(other, cwd).folder for other in others]
    if not roots:
        raise WikimapError(
            "no vault here or above; start the server as `wikimap mcp --root FOLDER`"
        )
    return [Workspace(root, cwd) for root in unique(roots)]


@command(
    "mcp",
    "Serve the vault to an MCP client over stdio.",
    group=AGENTS,
    example="--read-only",
    options=(
        Option("--vault", "texts", "another vault that calls may name"),
        flag("--read-only", "offer no tool that saves anything"),
    ),
    reads=NOTHING,
    show=lambda result, args: (),
)
def run_mcp(workspace: Workspace, request: Request) -> None:
    workspaces = served_workspaces(workspace, request.args.vault, request.cwd)
    server = McpServer(Toolbox(workspaces, request.cwd, request.args.read_only))
    for line in sys.stdin.buffer:
        reply = server.answer(line) if line.strip() else None
        if reply:
            emit(sys.stdout, json.dumps(reply, separators=(",", ":")))


# ---- The command line ----------------------------------------------------------------------------
# argparse would add a sixth to a search's time, and would take `-quokka` or `--sort -due` amiss.

LONG_OPTION = r"--[a-z][\w-]*(?:=.*)?"  # `--limit`, or `--limit=5`


class CommandLine:
    """Sorts the words of a command line into a command and the values given for its options."""

    def __init__(self, argv: Iterable[str]) -> None:
        self.command: Command | None = None
        self.given: Json = {}
        self._words = deque(argv)
        self._positional: list[str] = []
        self._dashed: list[str] = []  # those of them that look like a mistyped option
        while self._words:
            self._take(self._words.popleft())
        if self._dashed and not self._is_dashed_text():
            hint = "text that starts with a dash goes after --"
            raise self._misuse(f"no option {self._dashed[0]} ({hint})")

    def _options(self) -> Sequence[Option]:
        return (*GLOBAL_OPTIONS, *self.command.options) if self.command else GLOBAL_OPTIONS

    def _misuse(self, problem: str) -> WikimapError:
        name = f"{self.command.name} " if self.command else ""
        return WikimapError(f"{problem}; see `wikimap {name}--help`", USAGE)

    def _is_dashed_text(self) -> bool:
        """`search --quokka` is a query, but `search --limit 5 refund` is a mistake."""
        takes_dashes = any(option.takes_dashes for option in self._options())
        return takes_dashes and len(self._positional) == 1

    def _take(self, word: str) -> None:
        option, attached = self._named_option(word)
        if option:
            self._take_option(option, attached)
        elif word == "--" and self.command:
            self._positional += self._words
            self._words.clear()
        elif self._are_flags(word):
            self._words.extendleft("-" + letter for letter in word[1:])
        elif pattern(LONG_OPTION).fullmatch(word):
            if not self.command:
                raise self._misuse(f"no option {word}")
            self._dashed.append(word)
            self._positional.append(word)
        elif self.command:
            self._positional.append(word)
        else:
            self.command = self._take_command(word)

    def _named_option(self, word: str) -> tuple[Option | None, str | None]:
        """The option that a word names or begins, and its value if attached: --x=5, -n5."""
        if not word.startswith("-"):
            return None, None
        options = {name: option for option in self._options() for name in option.names.split()}
        name, equals, value = word.partition("=")
        option = options.get(name)
        if not option and len(name) > 2:
            begun = {options[full] for full in options if full.startswith(name)}
            option = begun.pop() if len(begun) == 1 else None
        if option:
            return option, value if equals else None
        short = options.get(word[:2])
        is_number = short and short.form == "number" and word[2:].isdigit()
        return (short, word[2:]) if is_number else (None, None)

    def _are_flags(self, word: str) -> bool:
        """Whether a word is several of the command's short flags, as -iF is."""
        if not self.command or len(word) < 3 or not word.startswith("-"):
            return False
        flags = [
            option.names.split()[0] for option in self.command.options if option.form == "flag"
        ]
        return all("-" + letter in flags for letter in word[1:])

    def _take_option(self, option: Option, attached: str | None) -> None:
        if option.form == "flag":
            if attached is not None:
                raise self._misuse(f"{option.names} takes no value")
            self.given[option.key] = True
        elif option.form == "maybe":
            self.given[option.key] = attached or self._take_json()
        elif option.form == "pair":
            self.given[option.key] = [self._value(option, attached), self._value(option, None)]
        elif option.form == "texts":
            self.given.setdefault(option.key, []).append(self._value(option, attached))
        else:
            value = self._value(option, attached)
            is_number = option.form == "number" and pattern("[0-9]{1,15}").fullmatch(value)
            self.given[option.key] = int(value) if is_number else value

    def _value(self, option: Option, attached: str | None) -> str:
        if attached is not None:
            return attached
        following = self._words[0] if self._words else ""
        if not self._words or (following.startswith("--") and self._named_option(following)[0]):
            wanted = "two values" if option.form == "pair" else "a value"
            raise self._misuse(f"{option.names} needs {wanted}")
        return self._words.popleft()

    def _take_json(self) -> str:
        """The next word if it is JSON or `-`; else `-`, which means stdin."""
        following = self._words[0] if self._words else ""
        if following == "-" or following.lstrip().startswith(("[", "{")):
            return self._words.popleft()
        return "-"

    def _take_command(self, first: str) -> Command:
        if first in COMMANDS:
            return COMMANDS[first]
        family = [name.partition(" ")[2] for name in COMMANDS if name.startswith(first + " ")]
        if not family:
            raise self._misuse(
                f"no command {first} (did you mean {closest(first, COMMANDS, 1)[0]}?)"
            )
        for word in self._words:
            if word in family:
                self._words.remove(word)
                return COMMANDS[f"{first} {word}"]
        status = 0 if "-h" in self._words or "--help" in self._words else USAGE
        raise WikimapError(
            f"usage: wikimap {first} {{{','.join(family)}}}; each has --help", status
        )

    def arguments(self, command: Command) -> Arguments:
        given, words = dict(self.given), list(self._positional)
        for option in command.options:
            if option.is_positional and option.form == "texts":
                given[option.key], words = words, []
            elif option.is_positional and words:
                given[option.key] = words.pop(0)
        if words:
            raise self._misuse(f"unexpected argument {words[0]}")
        try:
            return checked_arguments(command, self._options(), given, _label_of)
        except WikimapError as error:
            raise self._misuse(str(error)) from None


def _label_of(option: Option) -> str:
    return option.key.upper() if option.is_positional else option.names.replace(" ", ", ")


def _option_line(option: Option) -> str:
    label, help = _label_of(option), option.help
    if not option.is_positional:
        values = {"flag": "", "number": " N", "pair": " A B", "maybe": " [JSON]"}
        label += values.get(option.form, " " + ("|".join(option.choices) or "TEXT"))
        if option.form == "texts":
            help += "; may be repeated"
    if option.default is not None:
        help += f" (default: {option.default})"
    return f"  {label:24} {help}"


def _usage_word(option: Option) -> str:
    word = _label_of(option) + ("..." if option.form == "texts" else "")
    return word if option.required else f"[{word}]"


def help_text(command: Command | None) -> str:
    if command:
        words = [_usage_word(option) for option in command.options if option.is_positional]
        lines = [" ".join(["usage: wikimap", command.name, *words, "[options]"]), ""]
        lines += [f"{command.summary} {command.advice}".strip(), ""]
        lines += map(_option_line, command.options)
        example = f"wikimap {command.name} {command.example}".strip()
    else:
        lines = ["usage: wikimap COMMAND [options]", ""]
        lines.append("Index a vault of notes, search it, and remember what was worked out.")
        for group in GROUPS:
            members = [each for each in COMMANDS.values() if each.group == group]
            lines += ["", f"{group}:", *(f"  {each.name:16} {each.summary}" for each in members)]
        example = 'wikimap --root notes search "a question"'
    lines += ["", "Options of every command:", *map(_option_line, GLOBAL_OPTIONS)]
    return "\n".join([*lines, "", "Example:", "  " + example])


def show_progress(done: int, total: int) -> None:
    if total > 8 * BATCH_FILES and sys.stderr.isatty():
        line = f"indexing {done:,} of {total:,} files"
        if done == total:
            line = " " * len(line) + "\r"
        print("\r" + line, end="", file=sys.stderr, flush=True)


def _read_stdin(command: Command) -> str:
    if not sys.stdin or sys.stdin.isatty():
        raise WikimapError(f"{command.name} reads stdin here; pipe the input to it")
    return decode(sys.stdin.buffer.read()) if hasattr(sys.stdin, "buffer") else sys.stdin.read()


def _current_folder() -> str:
    """It may have been deleted. A path from there must then lead nowhere, and no other fail."""
    try:
        return os.getcwd()
    except OSError:
        return os.devnull


def _wants_colour(args: Arguments) -> bool:
    is_refused = args.json or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return not is_refused and bool(sys.stdout) and sys.stdout.isatty()


def _run_command(command: Command, args: Arguments) -> int:
    # Stdin is read before any lock is taken, so that a slow writer keeps nobody else waiting.
    stdin = _read_stdin(command) if command.reads_stdin(args) else ""
    root = args.root or os.environ.get("WIKIMAP_ROOT")
    cwd, form = _current_folder(), as_json if args.json else text_form(command, args)
    request = request_for(command, args, cwd, form, stdin)
    reply = execute(Workspace(root, cwd, show_progress), request)
    for notice in reply.notices:
        emit(sys.stderr, inline(f"wikimap: {notice}"))
    if reply.error:
        raise reply.error
    if reply.result is not None:
        text, marks = form(reply.result), getattr(reply.result, "marks", None)
        emit(sys.stdout, coloured(text, marks) if marks and _wants_colour(args) else text)
    return reply.status


def _run(argv: Sequence[str]) -> int:
    line = CommandLine(argv)
    if "version" in line.given:
        emit(sys.stdout, f"wikimap {__version__}")
    elif "help" in line.given:
        emit(sys.stdout, help_text(line.command))
    elif line.command:
        return _run_command(line.command, line.arguments(line.command))
    else:
        emit(sys.stderr, help_text(None))
        return USAGE
    return 0


def _report(error: Exception) -> int:
    if os.environ.get("WIKIMAP_DEBUG") and not isinstance(error, WikimapError):
        raise error
    failure = failure_of(error)
    message = inline("wikimap: " + str(failure).replace("\n", " "))
    emit(sys.stderr if failure.status else sys.stdout, message)
    return failure.status


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line (by default the process's own) and return its exit status."""
    thresholds = gc.get_threshold()
    gc.set_threshold(GC_THRESHOLD)
    try:
        if argv is None and sys.getfilesystemencoding() == "ascii":
            # In this locale Python would misread every other name and argument.
            os.execv(sys.executable, [sys.executable, "-X", "utf8", __file__, *sys.argv[1:]])
        return _run(sys.argv[1:] if argv is None else argv)
    except BrokenPipeError:  # the reader has seen enough; keep the last flush from complaining
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        emit(sys.stderr, "wikimap: interrupted")
        return 130
    except Exception as error:
        return _report(error)
    finally:
        if argv is None:  # the process is about to end; a last search for cycles would add 5%
            gc.freeze()
        else:
            gc.set_threshold(*thresholds)


if __name__ == "__main__":
    sys.exit(main())
