#!/usr/bin/env python3
"""wikimap: index a vault of notes, and remember what an agent has worked out about it.

The agent thinks; wikimap keeps the books. Structure is parsed now, for free. Meaning is saved
when an agent has worked it out, pinned to the hashes of its sources, and never served once they
change. No model, no network, no dependency.

    files --parse--> Document --refresh--> .wikimap/index.db --+--> search, graph, reading
    agent --append--> .wikimap/semantics.jsonl --fold----------+--> plans that edit files

The index is a cache. The log and .wikimap/config.json are the user's data.

Contents. Each section opens with a banner and uses only the sections above it.

    Records     named records, the error type, limits
    Text        decode, hash, fold, tokenise
    Formats     bytes in, Document out: markdown, text, HTML, SVG, canvas, Office, PDF
    Vault       root, settings, ignore rules, walk, lock, safe writes, link resolution
    Index       schema, refresh, look-ups; all the SQL
    Semantics   the log of notes, questions, edges and vectors, and their freshness
    Search      parse, expand, score, fuse, excerpt
    Graph       links, paths, checks, suggestions, clusters
    Reading     outline, read, query, grep, context, maps
    Edits       plans, diffs and crash-safe application: mv, link add, write, migrate
    Agents      skills and install
    Commands    one table, from which the command line, --json and MCP derive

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
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property, lru_cache
from itertools import accumulate, chain, groupby, islice, repeat, starmap
from operator import add, attrgetter, itemgetter

__version__ = "1.0.0"
__all__ = ["__version__", "main"]

# ==================================================================================================
# Records
# ==================================================================================================

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
    from typing import Any, Dict, Tuple, TypeVar
    from typing import NamedTuple as Record

    Json = Dict[str, Any]
    Places = Sequence[Tuple[int, float]]  # offsets in a text's words, each with a weight
    Progress = Callable[[int, int], None]  # told how many files are done, and of how many
    T = TypeVar("T")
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
    kind: str  # wiki, md or img; code and req are mentions, which point at no file
    target: str  # the decoded path or name; empty for a link within the document
    anchor: str
    label: str
    line: int  # in the source file
    start: int = 0  # where the target is written in the source text, for rewriting
    end: int = 0
    syntax: str = "wiki"  # how it is written: wiki, url, angle (<...>), html or path (canvas)
    quote: str = ""  # the quote of the YAML or JSON string that it stands in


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
        return max(0, bisect_right([section.line for section in self.sections], line) - 1)

    def section_lines(self, position: int, nested: bool = False) -> tuple[int, int]:
        """A section's first and last line; with `nested`, its subsections belong to it."""
        section = self.sections[position]
        for following in range(position + 1, len(self.sections)):
            other = self.sections[following]
            if not (nested and 0 < section.level < other.level):
                return section.line, other.line - 1
        return section.line, self.line_count()


class Stamp(Record):
    """What stat says of a file: if it is as it was, the file need not be read."""

    size: int
    mtime: int
    ctime: int


class Problem(Record):
    """Why a file or folder is not fully indexed."""

    path: str
    reason: str


class Pin(Record):
    """A file as it was when something was learned from it."""

    path: str
    sha: str  # the 1.x hash
    raw: str = ""  # the hash of the bytes, where the 1.x hash is blind to some of them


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


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def unique(items: Iterable[T]) -> list[T]:
    return list(dict.fromkeys(items))


def fitting(lines: Iterable[str], budget: float) -> list[str]:
    """As many of the first lines as fit a budget, their line ends included."""
    kept = []
    for line in lines:
        budget -= len(line) + 1
        if budget < 0:
            break
        kept.append(line)
    return kept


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
        text = pattern(r"\x1b\[[0-9;]*m").sub(" ", text)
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
URL_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]*:|//"  # `https:`, `mailto:`, or `//host`
URL_UNSAFE = r' ()<>"#?%:|`\\'  # in the path of a markdown link; the inside of a character class
MENTION_KINDS = ("req", "code")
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


def url_link(kind: str, url: str, label: str, line: int, start: int, syntax: str) -> Link | None:
    """The link for a URL written at `start`, unless it leads out of the vault."""
    if not url or pattern(URL_SCHEME).match(url):
        return None
    path = leading(URL_PATH, url)
    anchor = url[len(path) :].partition("#")[2]
    target = pattern(r"&#?\w+;").sub(lambda m: entities_decoded(m[0]), path)
    if "\\" in target:
        target = pattern(r"\\([!-/:-@\[-`{-~])").sub(r"\1", target)
    target, anchor, label = percent_decoded(target), percent_decoded(anchor), one_line(label)
    return Link(kind, target, anchor, label, line, start, start + len(path), syntax, "")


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
HTML_SPACERS = frozenset(("td", "th", "img", "button", "label", "tspan"))
HTML_LINK_ATTRIBUTES = ("href", "xlink:href", "src", "srcset", "poster", "data")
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
        elif attribute != "data" or name == "object":
            yield url_link(kind, url, label, line, start, "html")


def html_ids(text: str) -> list[tuple[str, int]]:
    """The anchors that a text names itself, each with its line."""
    matches: list[re.Match[str]] = []
    if "<" in text:  # id="top" or name=top
        matches += pattern(r"""=(?:(?<=\sid=)|(?<=\sname=))["']?([^\s"'<>]+)""").finditer(text)
    if "{" in text:  # {#top}
        matches += pattern(r"\{#([^\s{}]+)\}").finditer(text)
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
        return self.out.document(self.title, self.links)._replace(anchors=html_ids(self.source))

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
            if number and not self._caption:
                self._end_line()
            if line.strip() and not self._origin:
                self._origin = self._lines.line(offset) + number
            self._pieces.append(" " + line if number and self._caption else line)

    def _tag(self, tag: re.Match[str]) -> None:
        name, opens = tag[2].lower(), not tag[1]
        if name in HTML_SPACERS or (name == "br" and self._caption):
            self._pieces.append(" ")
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
        is_caption = name in HTML_HEADINGS or name == "title"
        self._caption = name if opens and is_caption else ""

    def _end_line(self) -> None:
        text = entities_decoded("".join(self._pieces))
        text = text if self._is_preformatted else " ".join(text.split())
        if text and self._caption in HTML_HEADINGS:
            self.out.open_section(text, HTML_HEADINGS[self._caption])
        elif self._caption:
            self.title = self.title or text
        self.out.add(text, self._origin)
        self._pieces, self._origin = [], 0


def parse_html(source: str) -> Document:
    return HtmlReader(source).read()


def parse_svg(source: str) -> Document:
    return parse_html(source)._replace(sections=[Section(1, 0, "(image)")], anchors=())


# ---- Frontmatter ---------------------------------------------------------------------------------

# `  due date: ` or `"a: b": `, as its indent and its key.
YAML_KEY = r"""(\s*)("[^"]*"|'[^']*'|[^\s:#"'-][^:]*):(?:\s+|$)"""
# "a \"b\"" or 'it''s'
YAML_STRING = r""""(?:[^"\\]|\\.)*"|'(?:[^']|'')*'"""


def frontmatter_end(text: str) -> int:
    """The offset at which the body starts."""
    opener = pattern(r"---[ \t]*\n").match(text)
    closer = opener and pattern(r"\n(?:---|\.\.\.)[ \t]*(?:\n|\Z)").search(text, opener.end() - 1)
    return closer.end() if closer else 0


def parse_frontmatter(block: str) -> dict[str, list[str]]:
    """The YAML that notes use. Every value is a list of strings; nested keys become `a.b`."""
    properties: dict[str, list[str]] = {}
    lines = deque(map(str.rstrip, block.rstrip().split("\n")[1:-1]))
    parents: list[tuple[int, str]] = []
    values: list[str] = []
    while lines:
        line = lines.popleft()
        entry = pattern(YAML_KEY).match(line)
        if entry:
            indent = len(entry[1])
            while parents and (parents[-1][0] >= indent or len(parents) > MAX_NESTING):
                parents.pop()
            key = entry[2].rstrip().strip("\"'")[:MAX_LABEL_CHARS]
            parents.append((indent, f"{parents[-1][1]}.{key}" if parents else key))
            values = properties.setdefault(parents[-1][1], [])
            values += _yaml_values(line[entry.end() :], indent, lines)
        elif line.lstrip().startswith("- "):
            values.append(_yaml_scalar(line.lstrip()[2:]))
    return {key: list(filter(None, values)) for key, values in properties.items()}


def _yaml_values(first: str, indent: int, following: deque[str]) -> list[str]:
    """The values that start with `first`; takes the lines that continue it."""
    if not first or first.startswith("#"):
        return []
    parts = [first]
    while following and not following[0][: indent + 1].strip(" \t]"):
        parts.append(following.popleft().strip())
    if first[0] in "|>":  # a block of text
        return [" ".join(filter(None, parts[1:]))]
    value = " ".join(parts).strip()
    if value[0] in "\"'" and pattern(rf"(?:{YAML_STRING})\s*,").match(value):
        return _yaml_items(value)  # "a", "b" is not YAML, but plain enough
    if value.startswith("[") and not value.startswith("[["):
        return _yaml_items(value[1:].rsplit("]", 1)[0])
    return [_yaml_scalar(value)]


def _yaml_items(listed: str) -> list[str]:
    return list(map(_yaml_scalar, pattern(rf"\s*({YAML_STRING}|[^,]+)").findall(listed)))


def _yaml_scalar(value: str) -> str:
    value = value.strip()
    string = value[:1] in "\"'" and pattern(YAML_STRING).match(value)
    if string:
        return unquoted(string[0][1:-1], value[0])
    return "" if value in ("null", "~") else value.partition(" #")[0].rstrip()


def unquoted(text: str, quote: str) -> str:
    """What the inside of a YAML or JSON string means."""
    if quote == '"' and "\\" in text:
        with suppress(ValueError):
            return well_formed(json.loads(f'"{text}"'))
    return text.replace("''", "'") if quote == "'" else text


def quoted(text: str, quote: str) -> str:
    """A text as it must be written inside a YAML or JSON string."""
    if quote == '"':
        return compact_json(text)[1:-1]
    return text.replace("'", "''") if quote else text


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


# ---- Markdown and plain text ---------------------------------------------------------------------

HIDDEN = "\x01"  # stands in for each character of code while the rest is scanned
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
PLAIN_CODE_BLOCK = (
    # Org: from `#+begin_src` to `#+end_`
    r"(?ims)^[ \t]*#\+begin_(?:src|example)[^#]*(?:#(?!\+(?:begin|end)_)[^#]*)*#\+end_"
    # AsciiDoc: `[source,sh]`, then lines between two of `----`
    r"|^\[source[^\n]*\n----\n.{0,50000}?\n----"
    # reStructuredText: the indented lines after `::` or `.. code`
    r"|(?:::|^\.\. code[^\n]*)\n(?:\n|[ \t][^\n]*\n)*[ \t][^\n]*"
)
# `## Title`, as its marks and its text; or the `===` or `---` under a title.
HEADING = r"\n {0,3}(?:(#{1,6})[ \t]([^\n]*)|(=+|--+)[ \t]*(?=\n|\Z))"
# `#ops/db` after white space, up to the next punctuation of any script but `-`, `_` and `/`.
INLINE_TAG = r"#(?<!\S#)([^\s\x00-,.:-@\[-^`{-~\u2010-\u2027\u3001-\u3011\uff01-\uff1f]+)"
# `[[note#part|a label [with] brackets]]`
WIKILINK = r"\[\[([^\[\]\n]{1,1000}(?:\[[^\[\]\n]*\][^\[\]\n]*){0,9})\]\]"
LINK_TITLE = r"""(?:\s+(?:"[^"\n]*"|'[^'\n]*'|\([^()\n]*\)))?"""  # ` "a title"` after a URL
INLINE_LINK = (  # `](<a b.md>)` or `](a(1).md "title")`; its label is found backwards from there
    r"\]\((?!https?:)[ \t]*(?:\n[ \t]*)?(?:<([^<>\n]*)>|((?:[^\s()\\]|\\.|\([^\s()]*\)){1,1000}))"
    rf"{LINK_TITLE}[ \t]*\)"
)
LINK_DEFINITION = (  # a line `[name]: <a b.md>` or `[name]: a.md "title"`; not a footnote's `[^1]:`
    r"\n[ >]{0,4}\[([^\[\]^\n][^\[\]\n]*)\]:[ \t]*(?:\n[ \t]*)?(?!https?:)(?:<([^<>\n]*)>|(\S+))"
    rf"{LINK_TITLE}[ \t]*(?=\n|\Z)"
)
# What has an indented body that is not code: a list item, a footnote, or an MkDocs admonition.
CONTAINER_START = rf"[ \t]*(?:{LIST_MARKER}|\[\^|!!! |\?\?\?|=== )"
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
    """Where the fenced code blocks are. An unclosed one ends with its quote, or with the text."""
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
            if may_start and not _indent_of(content) and content[0] != HIDDEN:
                margin = 0
            may_start = False
        offset += len(line) + 1


def hidden_matches(source: str, text: str) -> str:
    return pattern(source).sub(lambda match: HIDDEN * len(match[0]), text)


def _enclosed_spans(text: str, opener: str, closer: str) -> Iterator[tuple[int, int]]:
    start = text.find(opener)
    while start >= 0:
        end = text.find(closer, start + len(opener))
        if end < 0:
            return
        yield start, end + len(closer)
        start = text.find(opener, end + len(closer))


class MarkdownScan:
    """One reading of a markdown text, shared by indexing and rewriting."""

    def __init__(self, text: str, plain: bool = False) -> None:
        """In `plain` text there is no frontmatter, and indentation does not make code."""
        self.text = text
        self.body = 0 if plain else frontmatter_end(text)
        self._lines = LineFinder(text)
        # Each step hides what it finds from the next, and keeps every offset.
        body = text[self.body :]
        body = _hidden(body, fenced_spans(body))
        if plain:
            body = hidden_matches(PLAIN_CODE_BLOCK, body)
        elif "    " in body or "\t" in body:
            body = _hidden(body, _indented_spans(body))
        self.unfenced = text[: self.body] + body  # with code blocks hidden
        if "`" in body:
            body = hidden_matches(CODE_SPAN, body)
        if "$" in body:
            body = hidden_matches(MATHS, body)
        for opener, closer in ("<!--", "-->"), ("<pre", "</pre>"), ("<code", "</code>"):
            if closer in body:
                body = _hidden(body, _enclosed_spans(body, opener, closer))
        self.prose = text[: self.body] + body  # with all code, maths and HTML comments hidden

    def headings(self) -> list[Section]:
        found: list[Section] = []
        for match in pattern(HEADING).finditer("\n" + self.prose, self.body):
            start = match.start()  # the added newline makes this the line's offset in the text
            if match[1]:
                level, heading = len(match[1]), self.text[match.start(2) - 1 : match.end(2) - 1]
                unclosed = heading.rstrip().rstrip("#")
                if unclosed[-1:] in " \t":  # `# One #` is closed; `# C#` is not
                    heading = unclosed
            else:  # an underline: the heading is the line above
                level, end = 1 if "=" in match[3] else 2, max(0, start - 1)
                start = self.prose.rfind("\n", 0, end) + 1
                heading = self.text[start:end] if self._is_paragraph(start) else ""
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

    def links(self) -> list[Link]:
        found = chain(self._wikilinks(), self._inline_links(), self._definitions(), self._tags())
        return sorted(filter(None, found), key=attrgetter("start"))

    def _is_paragraph(self, start: int) -> bool:
        """Whether the line at an offset is plain text, and so can be underlined."""
        other_block = pattern(rf"{BLOCK_START}|\s*[>{HIDDEN}]|{RULE_LINE}| {{4}}")
        return start >= self.body and not other_block.match(self.unfenced, start)

    def _wikilinks(self) -> Iterator[Link]:
        for match in pattern(WIKILINK).finditer(self.prose):
            start = match.start(1)
            is_escaped = self.prose[start - 3 : start - 2] == "\\"
            if is_escaped or self.prose.startswith("(http", match.end()):  # as in [[1]](http://…)
                continue
            address, bar, label = self.text[start : match.end(1)].partition("|")
            if bar:
                address = address.rstrip("\\")  # in a table the bar is escaped
            written, _, anchor = address.partition("#")
            target = written.strip()
            if not (target or anchor) or "[" in target:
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
        for match in pattern(INLINE_LINK).finditer(self.prose):
            opener = self._opening_bracket(match.start())
            if opener >= 0:
                kind = "img" if self.prose[opener - 1 : opener] == "!" else "md"
                yield self._url(kind, match, 1, self.text[opener + 1 : match.start()], 0)

    def _opening_bracket(self, closer: int) -> int:
        """The offset of the `[` that a `]` closes, or -1."""
        floor, at = max(0, closer - LOOK_AROUND), closer
        for _ in range(8):  # a label may hold brackets of its own, as an image in a link does
            at = self.prose.rfind("[", floor, at)
            if at < 0 or "\n\n" in self.prose[at:closer]:
                break
            if self.prose.count("[", at, closer) > self.prose.count("]", at, closer):
                return -1 if self.prose[at - 1 : at] == "\\" else at
        return -1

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
        if HIDDEN in match[group] or match[group].startswith("[["):
            return None
        return url_link(kind, match[group], label, self._lines.line(start), start, syntax)

    def _tags(self) -> Iterator[Link | None]:
        if "href" in self.prose or "src" in self.prose:
            for tag in pattern(HTML_TAG).finditer(self.prose, self.body):
                if "=" in tag[3]:
                    yield from html_links(tag, self._lines)

    def mentions(self) -> list[Link]:
        """Those outside code blocks. A code span is where a file's name usually stands."""
        if HIDDEN not in self.unfenced:
            return find_mentions(self.unfenced)
        return find_mentions(pattern(f"{HIDDEN}{HIDDEN}*").sub(self._newlines_of, self.unfenced))

    def _newlines_of(self, code: re.Match[str]) -> str:
        return "\n" * self.text.count("\n", *code.span())


def parse_markdown(text: str) -> Document:
    scan = MarkdownScan(text)
    properties = parse_frontmatter(text[: scan.body]) if scan.body else {}
    sections = with_intro(scan.headings())
    tags = []
    for item in _listed(properties, "tags", "tag"):
        tags += [tag.lstrip("#") for tag in item.split(" #")]
    titles = [values[0] for key, values in properties.items() if key.lower() == "title" and values]
    return Document(
        text,
        sections,
        title=one_line(titles[0] if titles else "") or first_title(sections),
        links=scan.links() + scan.mentions(),
        properties=list(properties.items()),
        tags=unique(map(caseless, filter(None, tags + scan.tags()))),
        aliases=unique(_listed(properties, "aliases", "alias")),
        anchors=html_ids(text),
    )


PARAGRAPH_BLOCK_LINES = 12  # plain text starts a new section at the first paragraph after these


def parse_plain_text(text: str) -> Document:
    sections: list[Section] = []
    after_blank = True
    for number, line in enumerate(text.split("\n"), 1):
        is_due = not sections or number - sections[-1].line >= PARAGRAPH_BLOCK_LINES
        if after_blank and is_due and any(map(str.isalnum, line)):
            sections.append(Section(number, 0, one_line(line, 60)))
        after_blank = not any(map(str.isalnum, line))
    scan = MarkdownScan(text, plain=True)
    title = sections[0].heading.lstrip("=*# ") if sections else ""
    return Document(text, with_intro(sections), title, scan.links() + scan.mentions())


# ---- Canvas --------------------------------------------------------------------------------------

# `"text": "A \"card\""`, as its key and the inside of its string.
CANVAS_STRING = r'"(file|text|label|url|background)"\s*:\s*"([^"\\]*(?:\\.[^"\\]*)*)"'
# What spells one character in a JSON string: `\ud83d\ude80`, `\u00e9`, `\n`, or itself.
JSON_CHARACTER = r"\\u[dD][89abAB]..\\u[dD][c-fC-F]..|\\u....|\\.|[^\\]"


def parse_canvas(source: str) -> Document:
    """Strings are found in the source, not in parsed JSON, so that links keep their offsets."""
    try:
        json.loads(source.strip() or "{}")
    except (ValueError, RecursionError):
        raise WikimapError("not valid JSON") from None
    out, lines, links = TextBuilder(), LineFinder(source), []
    for string in pattern(CANVAS_STRING).finditer(source):
        value, line, start = unquoted(string[2], '"'), lines.line(string.start()), string.start(2)
        if string[1] == "text":
            out.open_section(one_line(value.strip().partition("\n")[0].lstrip("# "), 60))
            offsets = [0, *accumulate(map(len, pattern(JSON_CHARACTER).findall(string[2])))]
            for link in MarkdownScan(value).links():
                first, last = start + offsets[link.start], start + offsets[link.end]
                links.append(link._replace(line=line, start=first, end=last, quote='"'))
        elif string[1] in ("file", "background") and value:
            links.append(Link("wiki", value, "", "", line, start, string.end(2), "path", '"'))
        out.add(value, line)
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


class XmlEvent(Record):
    name: str  # a local name that opens; "/name" as it closes; empty for text
    attributes: dict[str, str]  # by local name; one with a prefix also as ":name"
    text: str


class Package:
    """The zip of XML parts that an Office file is."""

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
            if "Fallback" not in open_names and "rPh" not in open_names:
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

    def title(self) -> str:
        events = self.events("docProps/core.xml")
        return "".join(event.text for event in events if event.attributes.get("in") == "title")


class Paragraph(Record):
    text: str
    style: str  # Word's style id, or the type of a slide's placeholder
    outline: str  # Word's outline level, from "0"


OFFICE_CHARACTERS = {"tab": " ", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}


OUTLINE_LEVELS = {str(level): level + 1 for level in range(9)}  # Word counts from 0; 9 is body text


class ParagraphReader:
    """The paragraphs of Word or drawing markup. A table row is one, with `|` between its cells."""

    def __init__(self) -> None:
        self._open_texts: list[list[str]] = [[]]  # a text box puts paragraphs inside a paragraph
        self._open_rows: list[list[str]] = []  # and a cell may hold a table
        self._style = self._outline = ""

    def read(self, events: Iterable[XmlEvent]) -> Iterator[Paragraph]:
        for event in events:
            if event.name == "/p":
                yield from self._finish("".join(self._open_texts.pop()))
            elif event.name == "/tr":
                yield from self._finish(" | ".join(self._open_rows.pop()))
            else:
                self._take(event)

    def _take(self, event: XmlEvent) -> None:
        name, attributes, text = event
        if attributes.get("in") == "t":
            self._open_texts[-1].append(text)
        elif name in OFFICE_CHARACTERS:
            self._open_texts[-1].append(OFFICE_CHARACTERS[name])
        elif name in ("pStyle", "ph"):
            self._style = attributes.get("val") or attributes.get("type", "")
        elif name == "outlineLvl":
            self._outline = attributes.get("val", "")
        elif name == "p":
            self._open_texts.append([])
        elif name == "tr":
            self._open_rows.append([])
        elif name == "tc" and self._open_rows:
            self._open_rows[-1].append("")

    def _finish(self, text: str) -> Iterator[Paragraph]:
        cells = self._open_rows[-1] if self._open_rows else []
        if cells:
            cells[-1] = " ".join(f"{cells[-1]} {text}".split())
        elif text.strip(" |\n"):
            yield Paragraph(text.strip(), self._style, self._outline)
        self._style = self._outline = ""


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
    levels = _heading_styles(package, main)
    for text, style, outline in package.paragraphs(main):
        level = OUTLINE_LEVELS.get(outline) or levels.get(style)
        if level:
            out.open_section(text, min(level, 6))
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
        attached = package.related(slide, "diagramData", "chart", "notesSlide")
        paragraphs = list(package.paragraphs(slide, *attached))
        heading = next((p.text for p in paragraphs if p.style in ("title", "ctrTitle")), "")
        first_heading = first_heading or heading
        name = f"slide {number}: {heading}" if heading else f"slide {number}"
        out.open_section(name, level=2, page=number)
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


BUILT_IN_DATE_FORMATS = (*range(14, 18), 22, *range(27, 32), 36, *range(50, 59))
FORMAT_LITERAL = r'"[^"]*"|\[[^\]]*\]|\\.'  # in a number format: "days", [Red] or \d
EXCEL_EPOCH, MAC_EXCEL_EPOCH = 693594, 695056  # the ordinals of 1899-12-30 and 1904-01-01


def _date_styles(events: Iterable[XmlEvent]) -> set[str]:
    """The cell styles that show a number as a date."""
    date_formats = set(map(str, BUILT_IN_DATE_FORMATS))
    cell_formats: list[str] = []
    for name, attributes, _ in events:
        number = attributes.get("numFmtId", "")
        if name == "numFmt":
            code = pattern(FORMAT_LITERAL).sub("", attributes.get("formatCode", "")[:255].lower())
            if "y" in code or "d" in code:
                date_formats.add(number)
            else:
                date_formats.discard(number)
        elif name == "cellXfs":  # those before it are the formats of named styles
            cell_formats = []
        elif name == "xf":
            cell_formats.append(number)
    return {str(style) for style, number in enumerate(cell_formats) if number in date_formats}


class Workbook(Record):
    strings: list[str]
    date_styles: set[str]
    epoch: int  # the ordinal of day 0

    def cell_text(self, cell: dict[str, str], value: str) -> str:
        from datetime import date

        with suppress(ValueError, IndexError, OverflowError):
            if cell.get("t") == "s":
                return self.strings[int(value)]
            if cell.get("t") == "b":
                return "TRUE" if int(value) else "FALSE"
            if cell.get("t", "n") == "n" and cell.get("s") in self.date_styles:
                return date.fromordinal(self.epoch + int(float(value))).isoformat()
            if cell.get("t", "n") == "n":
                return f"{float(value):.15g}"
        return value

    def rows(self, events: Iterable[XmlEvent]) -> Iterator[str]:
        cells: list[str] = []
        cell: dict[str, str] = {}
        value = ""
        for name, attributes, text in events:
            if name == "c":
                cell, value = attributes, ""
            elif attributes.get("in") in ("v", "t"):
                value += text
            elif name == "/c" and value:
                cells.append(one_line(self.cell_text(cell, value), 32767))
            elif name == "/row":
                yield " | ".join(cells)
                cells = []


def parse_xlsx(data: bytes) -> Document:
    package, out = Package(data), TextBuilder()
    main = package.main_part("xl/workbook.xml")
    relations = package.relations(main)
    listed = [event for event in package.events(main) if event.name in ("sheet", "workbookPr")]
    from_1904 = any(event.attributes.get("date1904") in ("1", "true") for event in listed)
    strings = package.part(main, "sharedStrings", "xl/sharedStrings.xml")
    workbook = Workbook(
        strings=_shared_strings(package.events(strings)),
        date_styles=_date_styles(package.events("xl/styles.xml")),
        epoch=MAC_EXCEL_EPOCH if from_1904 else EXCEL_EPOCH,
    )
    for _, sheet, _ in listed:
        if sheet.get(":id") in relations:
            out.open_section(sheet.get("name", ""), 2)
            out.add(sheet.get("name", ""))
            for row in workbook.rows(package.events(relations[sheet[":id"]][1])):
                out.add(row)
    return out.document(package.title())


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
                    pages.append({**node, "Resources": resources})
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
# The codes from 0xA1 of Adobe's standard encoding, and those from 0x41 of the Symbol font.
STANDARD_HIGH = (
    "¡¢£⁄¥ƒ§¤'“«‹›ﬁﬂ –†‡· ¶•‚„”»…‰ ¿ `´ˆ˜¯˘˙¨ ˚¸ ˝˛ˇ—                Æ ª    ŁØŒº     æ   ı  łøœß"
)
SYMBOL_LETTERS = "ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_ αβχδεφγηιϕκλμνοπθρστυϖωξψζ"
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


def group_lines(runs: Iterable[Run]) -> Iterator[list[Run]]:
    """Runs in the order that they were drawn, which is how writers give the reading order."""
    line: list[Run] = []
    for run in runs:
        if line and not _is_on_line(run, line[-1]):
            yield line
            line = []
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
    shown = [line_text(line) for line in group_lines(reader.runs)]
    # In a line that is largely unmapped, what seems to be mapped is chance.
    sound = [line for line in shown if line.count(UNMAPPED) <= 0.4 * len(line)]
    lines = [" ".join(line.replace(UNMAPPED, " ").split()) for line in sound + typed]
    lines = list(filter(None, lines))
    if sum(map(len, sound)) < sum(map(len, shown)) / 2:
        return Page(lines, "its fonts do not say what their glyphs mean")
    return Page(lines, "no text layer (a scan?)" if reader.has_image and not lines else "")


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
    title = pdf_text(pdf.entry(pdf.trailer.get("Info"), "Title"))
    if not title.isprintable() or pattern(r"(?i)untitled|\.[a-z]{3,4}$").search(title):
        title = ""  # what the writing program put there
    return out.document(title)._replace(problem=_page_problems(pages, bool(out.lines)))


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
    ".md": MARKDOWN,
    **dict.fromkeys((".txt", ".rst", ".org", ".adoc"), PLAIN_TEXT),
    **dict.fromkeys((".html", ".htm"), HTML),
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".gif", ".webp"), PICTURE),
    ".svg": Format("image", parse_svg, is_markup=True, is_image=True),
    ".canvas": Format("canvas", parse_canvas, is_note=True),
    ".pdf": Format("pdf", from_bytes=parse_pdf, has_anchors=True, has_pages=True),
    ".docx": Format("docx", from_bytes=parse_docx),
    ".pptx": Format("pptx", from_bytes=parse_pptx),
    ".xlsx": Format("xlsx", from_bytes=parse_xlsx),
}
IMAGE_EXTENSIONS = frozenset(name for name, entry in FORMATS.items() if entry.is_image)
KINDS = sorted({entry.kind for entry in FORMATS.values()})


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


def _headed(document: Document, positions: Iterable[int], name: str) -> list[int]:
    """The sections that a name fits, as their heading is written or as it is shown."""
    wanted, found = letters_of(name), []
    for position in positions:
        heading = document.sections[position].heading
        if wanted in (letters_of(heading), letters_of(pattern(HEADING_MARKUP).sub("", heading))):
            found.append(position)
    return found


def _nested_heading(document: Document, names: Iterable[str]) -> int | None:
    """The section that some headings lead to, each inside the one before."""
    found, end = None, len(document.sections)
    for name in names:
        inside = range(0 if found is None else found + 1, end)
        matches = _headed(document, inside, name)
        repeated = pattern(r"(.*)-(\d{1,3})").fullmatch(name)  # GitHub numbers the repeats
        if repeated and not matches:
            matches = _headed(document, inside, repeated[1])[int(repeated[2]) :]
        if not matches:
            return None
        found = matches[0]
        end = document.section_at(document.section_lines(found, nested=True)[1]) + 1
    return found


def find_heading(document: Document, anchor: str) -> int | None:
    """The position of the section that `Head`, `Head#Sub`, `a-slug` or `page=3` names."""
    numbered = pattern(r"(?:page|slide)=0*([1-9]\d{0,8})(?:&.*)?").fullmatch(anchor)
    for position, section in enumerate(document.sections):
        if section.heading == anchor or (numbered and section.page == int(numbered[1])):
            return position
    for name, line in document.anchors:
        if name == anchor:
            return document.section_at(document.text_line(line))
    return _nested_heading(document, filter(None, anchor.split("#")))


def find_block(document: Document, block: str) -> tuple[int, int] | None:
    """The first and last line of the paragraph, item or table that has a `^block` id."""
    mark = re.search(rf"(?im)(?:^|(?<=[\s\]]))\^{re.escape(block)}[ \t]*$", document.text)
    if not mark:
        return None
    lines = document.text[: mark.end()].split("\n")
    first = last = len(lines) - 1
    stands_alone = lines[last].strip() == mark[0].strip()  # then it names the whole block above
    while stands_alone and first and not lines[first - 1].strip():
        first -= 1
    while first and lines[first - 1].strip() and not lines[first - 1].startswith("#"):
        if not stands_alone and pattern(rf"\s*{LIST_MARKER}").match(lines[first]):
            break
        first -= 1
    return first + 1, last + 1


# ==================================================================================================
# Vault
# ==================================================================================================

STATE_FOLDER = ".wikimap"
INDEX_FILE = ".wikimap/index.db"
LOG_FILE = ".wikimap/semantics.jsonl"
CONFIG_FILE = ".wikimap/config.json"
LOCK_FILE = ".wikimap/lock"
IGNORE_FILE = ".wikimapignore"
DEFAULT_MAP = "MAP.md"
FALLBACK_MAP = ".wikimap/MAP.md"
MAP_TITLE, MAP_NOTICE = "# Wiki Map", "auto-generated by wikimap"
TEMPORARY_SUFFIX = ".wikimap-tmp"
GIT_FILES = {
    ".wikimap/.gitignore": f"index.db*\nlock\njournal.json\nMAP.md\n*{TEMPORARY_SUFFIX}\n",
    ".wikimap/.gitattributes": "semantics.jsonl merge=union eol=lf\n",
}
SKILL_NAMES = ("wikimap", "graphify-to-wikimap")
LOCK_WAIT_SECONDS = 600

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


def _rule_lines(lines: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Each pattern, and whether it ignores (rather than takes back) what it matches."""
    for line in lines:
        line = composed(line.strip())
        if not line.strip("!") or line.startswith("#"):
            continue
        if line.startswith("!"):
            yield line[1:], False
        else:
            yield line, True


def vault_rules(lines: Iterable[str]) -> list[Rule]:
    """Rules as 1.x reads them (`*` crosses `/`), plus `!` and git's anchoring by a leading `/`."""
    rules = []
    for line, ignores in _rule_lines(lines):
        name = line.rstrip("/")
        if line.startswith("/"):
            rules.append(_git_rule(line, ignores, ""))
        elif any(char in name for char in "/*?["):
            rules.append(_fnmatch_rule(name, ignores))
        else:
            rules.append(Rule(re.compile(rf"(?:^|/){re.escape(name)}\Z").search, ignores))
    return rules


def git_rules(lines: Iterable[str], folder: str) -> list[Rule]:
    """The rules of the .gitignore in a folder, which is empty or ends with a slash."""
    return [_git_rule(line, ignores, folder) for line, ignores in _rule_lines(lines)]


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
GIT_TOKEN = r"(?<![^/])(?:\*\*/)+|(?<=/)\*\*\Z|\*+|\[[!^]?\]?[^\]]*\]|\\.|."


def _git_rule(line: str, ignores: bool, folder: str) -> Rule:
    glob = line.rstrip("/")
    stretches = [re.escape(composed(folder))]
    if "/" not in glob:  # a bare name matches at any depth
        stretches[0] += ANY_FOLDERS
    for token in pattern(GIT_TOKEN).findall(glob.lstrip("/")):
        if token.startswith("**/"):
            stretches[-1] += ANY_FOLDERS
        elif token == "**" and stretches[-1].endswith("/"):
            stretches[-1] += ".+"
        elif token.startswith("*"):
            stretches.append("")
        elif token.startswith("[") and len(token) > 2:
            members = re.escape(token[1:-1].lstrip("!^")).replace("\\-", "-")
            negation = "^" if token[1] in "!^" else ""
            stretches[-1] += f"(?!/)[{negation}{members}]"
        elif token == "?":
            stretches[-1] += "[^/]"
        else:
            stretches[-1] += re.escape(token[-1])
    try:
        matches = re.compile(_with_stars(stretches, "[^/]*"), re.DOTALL).fullmatch
    except re.error:  # such as [z-a], which matches nothing in git either
        return Rule(lambda path: False, ignores)
    return Rule(matches, ignores, folders_only=line.endswith("/"))


def verdict(rules: Sequence[Rule], path: str, is_folder: bool) -> bool | None:
    """Whether the last rule that matches ignores the path; None if none matches."""
    path = composed(path)
    for rule in reversed(rules):
        if (is_folder or not rule.folders_only) and rule.matches(path):
            return rule.ignores
    return None


def never_indexed(folder: str) -> Collection[str]:
    """The names in a folder that no rule takes back: programs' own files, and ours."""
    ours = [TEMPORARY_SUFFIX, IGNORE_FILE]
    if folder.endswith(".agents/skills/"):  # where `install --project` puts our skills
        ours += SKILL_NAMES
    return ALWAYS_IGNORED.union(ours)


class FolderRules(Record):
    folder: str  # empty, or ending with a slash
    own: list[Rule]  # of .wikimapignore and --ignore
    git: list[Rule]  # of each .gitignore from the root down to here

    def why(self, name: str, is_folder: bool, has_manifest: bool) -> str:
        """Which rule leaves out a name in this folder, if one does."""
        ours = verdict(self.own, self.folder + name, is_folder)
        if ours:
            return f"{IGNORE_FILE} or --ignore"
        if ours is None and has_manifest and is_folder and name in BUILD_FOLDERS:
            return "the rule for build folders"
        return ".gitignore" if verdict(self.git, self.folder + name, is_folder) else ""


# ---- The folder on disk --------------------------------------------------------------------------


class Settings(Record):
    map_path: str = DEFAULT_MAP  # empty: no map
    gitignore: bool = False
    follow_symlinks: bool = False
    encoding: str = ""  # of the text files that are not UTF-8 and do not say; empty: guess


def checked_encoding(name: str) -> str:
    codec = text_codec(name)
    # Without a BOM these would take the byte order of the machine, and add a BOM to every edit.
    if codec in ("", "utf-16", "utf-32", "utf-8-sig"):
        raise WikimapError(
            f"cannot use the encoding {name}; give `update --encoding`, or {CONFIG_FILE}, "
            "one such as cp1250, koi8-r, utf-16-le or utf-8"
        )
    return codec


def find_root(given: str | None) -> tuple[str, bool]:
    """The vault's folder, and whether it is known to be one rather than merely current."""
    given = given or os.environ.get("WIKIMAP_ROOT")
    if given:
        if not os.path.isdir(given):
            raise WikimapError(f"{given} is not a folder; give --root the folder of your notes")
        return os.path.realpath(given), True
    folder = os.getcwd()
    while not os.path.isdir(os.path.join(folder, STATE_FOLDER)):
        if os.path.dirname(folder) == folder:
            return os.path.realpath(os.getcwd()), False
        folder = os.path.dirname(folder)
    return os.path.realpath(folder), True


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


def replace_file(path: str, data: bytes, mode: int | None = None, durable: bool = True) -> None:
    """Write a file whole or not at all. It keeps its mode and owner unless a mode is given."""
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    temporary = os.path.join(folder, TEMPORARY_SUFFIX)
    with suppress(FileNotFoundError):
        os.unlink(temporary)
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
        os.replace(temporary, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise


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

        for _ in range(LOCK_WAIT_SECONDS * 20):
            with suppress(OSError):
                msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
                return
            time.sleep(0.05)
        raise WikimapError("another wikimap holds the vault's lock; try again when it has ended")
    import fcntl

    fcntl.lockf(descriptor, fcntl.LOCK_EX)  # unlike flock, not inherited by our workers


class Vault:
    """A folder of documents. Paths are relative to it and use `/`."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.notices: list[str] = []  # for the user, beside the answer
        self._lock = _LOCKS.setdefault(root, VaultLock())

    def on_disk(self, path: str) -> str:
        return os.path.join(self.root, *path.split("/"))

    def exists(self, path: str) -> bool:
        return os.path.lexists(self.on_disk(path))

    def read(self, path: str) -> bytes | None:
        return read_file(self.on_disk(path))

    def read_lines(self, path: str) -> list[str]:
        if not os.path.isfile(self.on_disk(path)):  # reading a pipe would never end
            return []
        return decode(self.read(path) or b"").split("\n")

    def stamp(self, path: str) -> Stamp | None:
        try:
            status = os.stat(self.on_disk(path))
        except OSError:
            return None
        return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def relative(self, given: str) -> str | None:
        """The vault path of a path from the current folder, if that is inside the vault."""
        folder, name = os.path.split(os.path.abspath(given))
        with suppress(ValueError):  # another drive, or a NUL
            path = os.path.relpath(os.path.join(os.path.realpath(folder), name), self.root)
            if path.split(os.sep)[0] != os.pardir:
                return path.replace(os.sep, "/")
        return None

    def writable(self, path: str) -> str:
        """Where a path is on disk, once it is certain that writing there stays in the vault."""
        base = self.root
        if path.startswith(STATE_FOLDER + "/"):  # a user may keep that folder elsewhere
            base = os.path.realpath(self.on_disk(STATE_FOLDER))
        real = os.path.realpath(self.on_disk(path))
        if real == base or not is_inside(real, base):
            raise WikimapError(f"{path} is outside the vault; wikimap writes only inside it")
        return real

    def write(self, path: str, data: bytes, durable: bool = True) -> None:
        replace_file(self.writable(path), data, durable=durable)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Keep every other writer out. This also marks the folder as a vault."""
        with self._lock.holding(self.writable(LOCK_FILE)):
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
        config, values = self._config(), Settings()._asdict()
        for name, default in values.items():
            values[name] = config.get(name, default)
            if not isinstance(values[name], type(default)):
                example = json.dumps(default)
                raise WikimapError(f"{name} in {CONFIG_FILE} must be a value like {example}")
        if values["encoding"]:
            values["encoding"] = checked_encoding(values["encoding"])
        return Settings(**values)

    def save_settings(self, settings: Settings) -> None:
        if settings != self.settings:
            with self.lock():
                config = {**self._config(), **settings._asdict()}
                if not settings.encoding:  # so that the file stays as 1.0.0 writes it
                    del config["encoding"]
                self.write(CONFIG_FILE, json.dumps(config, indent=2).encode() + b"\n")
            self.settings = settings

    def is_generated_map(self, path: str) -> bool:
        """Whether a file is a map that we or 1.x wrote, and so may be replaced."""
        if os.path.isfile(self.on_disk(path)) and not os.path.islink(self.on_disk(path)):
            with suppress(OSError), open(self.on_disk(path), "rb") as file:
                head = file.read(300).decode("utf-8-sig", "replace")
                return head.startswith(MAP_TITLE) and MAP_NOTICE in head
        return False


class IgnoreRules:
    """Decides what is left out of the index, for the walk and for paths that are yet to be."""

    def __init__(self, vault: Vault, patterns: Sequence[str] = ()) -> None:
        self._vault = vault
        self._own = vault_rules([*vault.read_lines(IGNORE_FILE), *patterns])
        self._known: dict[tuple[str, str], FolderRules] = {}

    def entering(self, above: FolderRules | None, folder: str, place: str) -> FolderRules:
        """The rules in a folder, whose own files are now in `place`. Both end with a slash."""
        git = above.git if above else []
        if self._vault.settings.gitignore:
            git = git + git_rules(self._vault.read_lines(place + ".gitignore"), folder)
        return FolderRules(folder, self._own, git)

    def _has_manifest(self, folder: str) -> bool:
        return any(self._vault.exists(folder + name) for name in MANIFESTS)

    def why(self, path: str, is_folder: bool = False, now: Callable[[str], str] = str) -> str:
        """Why a path is not indexed, if it is not. After a move, `now` says where a folder is."""
        rules, folder = None, ""
        *above, name = path.split("/")
        for part, is_above in [*zip(above, repeat(True)), (name, False)]:
            place = posixpath.join(now(folder.rstrip("/")), "")
            if (folder, place) not in self._known:
                self._known[folder, place] = self.entering(rules, folder, place)
            rules = self._known[folder, place]
            has_manifest = part in BUILD_FOLDERS and self._has_manifest(place)
            reason = rules.why(part, is_above or is_folder, has_manifest)
            if reason or part in never_indexed(folder):
                return reason or "wikimap"
            folder += part + "/"
        return ""


class Walk:
    """One pass over the vault: its files with their stamps, and what was passed over."""

    def __init__(self, vault: Vault, patterns: Sequence[str] = ()) -> None:
        self.files: dict[str, tuple[int, int, int]] = {}  # plain Stamps: this loop must be fast
        self.ignored: list[str] = []  # by the user's rules
        self.skipped: Counter[str] = Counter()  # by reason
        self.unreadable: list[Problem] = []
        self._vault = vault
        self._rules = IgnoreRules(vault, patterns)
        self._entered = {vault.root}
        self._pending: deque[tuple[str, FolderRules | None]] = deque([("", None)])
        while self._pending:
            self._visit(*self._pending.popleft())

    def digest(self) -> str:
        """If this is as it was, so is every name and stamp."""
        names = zlib.crc32("\0".join([*self.files, "", *self.ignored]).encode())
        return f"{names} {hash(tuple(self.files.values()))} {self._vault.settings.encoding}"

    def changed_since(self, when: int) -> list[str]:
        return [
            path for path, (_, mtime, ctime) in self.files.items() if mtime >= when or ctime >= when
        ]

    def _visit(self, folder: str, above: FolderRules | None) -> None:
        try:
            entries = {entry.name: entry for entry in os.scandir(self._vault.on_disk(folder))}
        except OSError as error:
            if not folder:
                raise
            self._cannot_read(folder, error)
            return
        rules = self._rules.entering(above, folder, folder)
        self._drop_ours(folder, entries)
        self._drop_misnamed(folder, entries)
        self._drop_ignored(rules, entries)
        files, follow = self.files, self._vault.settings.follow_symlinks
        # Of two symlinks to one folder, the same must win in every walk.
        names = sorted(entries) if follow else list(entries)
        for name in names:
            entry = entries.pop(name)  # with its stat result, so that the memory is used again
            try:
                if (follow or not entry.is_symlink()) and entry.is_file():
                    status = entry.stat()
                    files[folder + name] = status.st_size, status.st_mtime_ns, status.st_ctime_ns
                else:
                    self._enter_or_skip(entry, rules)
            except OSError as error:
                self._cannot_read(folder + name, error)

    def _cannot_read(self, path: str, error: OSError) -> None:
        self.unreadable.append(Problem(path, error.strerror or "unreadable"))

    def _enter_or_skip(self, entry: os.DirEntry[str], rules: FolderRules) -> None:
        follow = self._vault.settings.follow_symlinks
        if entry.is_dir(follow_symlinks=follow) and self._is_first_visit(entry):
            self._pending.append((rules.folder + entry.name + "/", rules))
        else:
            self.skipped["symlink" if entry.is_symlink() else "special file"] += 1

    def _is_first_visit(self, folder: os.DirEntry[str]) -> bool:
        """False for a symlink to a folder that is reached another way, which could loop."""
        if not folder.is_symlink():
            return True
        real = os.path.realpath(folder.path)
        if any(is_inside(real, other) or is_inside(other, real) for other in self._entered):
            return False
        self._entered.add(real)
        return True

    def _drop_ours(self, folder: str, entries: dict[str, os.DirEntry[str]]) -> None:
        for name in never_indexed(folder):
            entries.pop(name, None)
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
        if not (rules.own or rules.git or has_manifest):
            return
        for name, entry in list(entries.items()):
            is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()
            if rules.why(name, is_folder, has_manifest):
                self.ignored.append(rules.folder + name)
                del entries[name]


# ---- Link resolution -----------------------------------------------------------------------------


class Resolution(Record):
    path: str
    how: str  # relative, root, name, ambiguous (one of several of that name), stem or alias


SITE_ENDINGS = ("/index.md", ".html", "/index.html")


def name_key(name: str) -> str:
    """What a link and every file that it could mean have in common."""
    return caseless(name.rstrip("/").rpartition("/")[2].partition(".")[0])


def link_key(source: str, target: str) -> str:
    target = target.replace("\\", "/")
    if target.endswith((".", "./")):  # a folder, named from within
        target = posixpath.normpath(posixpath.join(posixpath.dirname(source), target))
    return name_key(target)


def names_of(path: str, aliases: Iterable[str]) -> list[tuple[str, str]]:
    """The keys under which links find a file, each with the alias that it is for, if any."""
    folder, _, name = path.rpartition("/")
    names = [(name_key(name), "")]
    if stem_of(name) == "index":  # a site serves it under the name of its folder
        names.append((name_key(folder), ""))
    names += [(name_key(alias), alias) for alias in aliases]
    return unique(names)


def _shortest_first(paths: Iterable[str]) -> list[str]:
    return sorted(sorted(paths), key=len)


class Resolver:
    """Says where a link points. `lookup` gives the path and alias of each name with a key."""

    def __init__(self, lookup: Callable[[str], Iterable[tuple[str, str]]]) -> None:
        self._lookup = lookup
        self._loaded: set[str] = set()
        self._known: set[str] = set()
        # By each caseless tail of the path; the whole of it also with a leading slash.
        self._paths: dict[str, list[str]] = defaultdict(list)
        self._aliases: dict[str, list[str]] = defaultdict(list)
        self._by_name: dict[tuple[str, bool], Resolution | None] = {}

    @classmethod
    def over(cls, files: dict[str, Sequence[str]]) -> Resolver:
        """A resolver for the given paths, each with its aliases."""
        names = defaultdict(list)
        for path, aliases in files.items():
            for key, alias in names_of(path, aliases):
                names[key].append((path, alias))
        return cls(names.__getitem__)

    def _load(self, key: str) -> None:
        if key in self._loaded:
            return
        self._loaded.add(key)
        for path, alias in self._lookup(key):
            if alias:
                self._aliases[caseless(alias)].append(path)
            elif path not in self._known:
                self._known.add(path)
                tail = "/" + caseless(path)
                while tail:
                    self._paths[tail].append(path)
                    tail = tail.partition("/")[2]

    def resolve(self, source: str, target: str, syntax: str, key: str = "") -> Resolution | None:
        """By its path from the root or the source's folder; else by name. `key` saves time."""
        if not target:
            return Resolution(source, "relative")
        self._load(key or link_key(source, target))
        target, folder = target.replace("\\", "/"), source.rpartition("/")[0]
        is_url = syntax not in ("wiki", "path")
        endings = ("", ".md") if extension_of(target) else (".md", "")
        for base, how in self._bases(folder, target, is_url):
            found = self._at(f"{base}/{target}", endings + SITE_ENDINGS if is_url else endings)
            if found:
                return Resolution(found, how)
        if syntax == "path" or (target + "/").startswith(("/", "./", "../")):
            return None
        if (target, is_url) not in self._by_name:
            self._by_name[target, is_url] = self._anywhere(target, endings, is_url)
        return self._by_name[target, is_url]

    @staticmethod
    def _bases(folder: str, target: str, is_url: bool) -> Sequence[tuple[str, str]]:
        """The folders that a path is tried from, in order."""
        root, own = ("", "root"), (folder, "relative")
        if target.startswith("/"):
            if is_url and folder:  # a site's root may be any folder above the page
                above = accumulate(folder.split("/"), posixpath.join)
                return [root, *((base, "root") for base in above)]
            return [root]
        if (target + "/").startswith(("./", "../")):
            return [own]
        # A browser starts from the page; Obsidian starts from the root.
        return [own, root] if is_url else [root, own]

    def _at(self, place: str, endings: Iterable[str]) -> str:
        """The file at a place, given one of some endings; of rivals, the one in the same case."""
        if "/." in place or "//" in place or place.endswith("/"):
            place = posixpath.normpath(place.lstrip("/"))
        place = "" if place == "." else "/" + place.lstrip("/")
        wanted = caseless(place)
        for ending in endings:
            rivals = self._paths.get(wanted + ending)
            if rivals:
                exact = (place + ending)[1:]
                return exact if exact in rivals else min(rivals)
        return ""

    def _named(self, name: str, endings: Iterable[str]) -> list[str]:
        """The files whose path ends with a name."""
        found = (self._paths.get(caseless(name) + ending) for ending in endings)
        return _shortest_first(next(filter(None, found), ()))

    def _anywhere(self, name: str, endings: Iterable[str], is_url: bool) -> Resolution | None:
        found = self._named(name, endings)
        if found:
            return Resolution(found[0], "name" if len(found) == 1 else "ambiguous")
        if is_url:
            return None
        # Last, what 1.x follows and Obsidian does not: another format's stem, or an alias.
        found, aliased = self._named(name, FORMATS), self._aliases.get(caseless(name))
        if found:
            return Resolution(found[0], "stem")
        return Resolution(_shortest_first(aliased)[0], "alias") if aliased else None

    def candidates(self, name: str) -> list[str]:
        """Every file that a user could mean by a name."""
        self._load(name_key(name))
        whole = self._at("/" + name, ("", ".md"))
        if whole:
            return [whole]
        aliased = self._aliases.get(caseless(name), ())
        return self._named(name, ("", *FORMATS)) or sorted(set(aliased))


# ==================================================================================================
# Index
# ==================================================================================================

INDEX_ID = 0x776D6170  # "wmap", in the database's header
READER_VERSION = 1  # raise it whenever a parser or the tokeniser changes
# 1.x adds its own tables to an index.db that it finds, so none of these has one of its names.
SCHEMA = """
CREATE TABLE state (key TEXT PRIMARY KEY, value);
CREATE TABLE seen (path TEXT PRIMARY KEY, size INT, mtime INT, ctime INT) WITHOUT ROWID;
CREATE TABLE file (
    id INTEGER PRIMARY KEY, path TEXT UNIQUE, kind TEXT, title TEXT, words INT, problem TEXT,
    sha TEXT, raw TEXT, content TEXT, tags TEXT
);
CREATE INDEX file_by_sha ON file (sha);
CREATE INDEX file_by_content ON file (content);
CREATE TABLE detail (
    id INTEGER PRIMARY KEY, checksum INT, aliases TEXT, headings TEXT, properties TEXT, guess TEXT
);
CREATE INDEX guessed ON detail (guess) WHERE guess != '';
CREATE TABLE alt_text (id INTEGER PRIMARY KEY, labels TEXT);
CREATE TABLE content (key TEXT UNIQUE, packed BLOB);
CREATE TABLE name (key TEXT, file INT, alias TEXT, PRIMARY KEY (key, file, alias)) WITHOUT ROWID;
CREATE TABLE link (
    source INT, place INT, kind TEXT, target TEXT, anchor TEXT, label TEXT, line INT, syntax TEXT,
    key TEXT, dest INT, how TEXT, PRIMARY KEY (source, place)
) WITHOUT ROWID;
CREATE INDEX link_by_key ON link (key);
CREATE INDEX link_by_dest ON link (dest);
-- How many files have each word in their text, and how many of their other rows have it.
CREATE TABLE word (word TEXT PRIMARY KEY, files INT, names INT) WITHOUT ROWID;
CREATE TABLE entry (id INTEGER PRIMARY KEY, type TEXT, body TEXT);
CREATE TABLE vector (digest TEXT, path TEXT, sha TEXT, raw TEXT, unit BLOB);
CREATE VIRTUAL TABLE posting USING fts5 (
    text, name, content='', columnsize=0, tokenize="ascii tokenchars '+#'"
);
CREATE VIRTUAL TABLE occurrence USING fts5vocab (posting, instance);
CREATE VIRTUAL TABLE vocabulary USING fts5vocab (posting, col);
CREATE VIRTUAL TABLE note_posting USING fts5 (
    words, content='', columnsize=0, tokenize="porter ascii tokenchars '+#'"
);
"""
INDEX_VERSION = zlib.crc32(SCHEMA.encode(), READER_VERSION) >> 1
# A file has a row of postings for each field: row = id * FIELDS + field.
BODY, NAMES, HEADINGS, LABELS = range(4)
FIELDS = 4
DANGLING, MENTIONS = 0, {"req": -1, "code": -2}  # the values of link.dest that are no file's id
RACY_NS = 2 * 10**9  # a file this young may change again without its stamp showing it
BATCH_FILES, BATCH_BYTES = 64, MIB // 2
BACKGROUND_FILES = 2000  # fewer are checked sooner than a process is forked
PARALLEL_BYTES = MIB  # for less, starting the workers costs more than they save
GC_THRESHOLD = 100_000  # we make many objects and few cycles, so Python need seldom look for them
LAST_CHARACTER = "\U0010ffff"


class IndexDamaged(Exception):
    """The index contradicts itself, and must be built again."""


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


class Postings(Record):
    """Every occurrence of a word, in order: its row, and its offset in that row's words."""

    rows: list[int]
    offsets: list[int]


class Changes(Record):
    changed: int
    deleted: int
    walk: Walk


class Stored(Record):
    document: Document
    line_words: list[int]  # how many words each line of the text has


# ---- Preparing files, in worker processes --------------------------------------------------------


class Job(Record):
    path: str
    size: int
    known: Sequence[str]  # the keys of the indexed contents that have the same size
    encoding: str  # the saved one


class Content(Record):
    key: str  # the same for the same bytes in the same format
    pin: Pin
    data: bytes
    problem: str = ""  # why there is no data


class Prepared(Record):
    """A file, ready to be inserted."""

    file: File
    names: Sequence[tuple[str, str]] = ()
    packed: bytes = b""  # empty: the index has this content already, or there is none
    fields: Sequence[str] = ()
    links: bytes = marshal.dumps([])  # rows from _link_row; so packed, a build's worth is small
    detail: Sequence[object] = (0, "", "", "", "")


def pack(stored: Stored) -> bytes:
    shape = compact_json([stored.line_words, *stored.document[1:]])
    return zlib.compress(f"{shape}\n{stored.document.text}".encode(), 1)


def unpack(packed: bytes) -> Stored:
    try:
        shape, _, text = zlib.decompress(packed).decode().partition("\n")
    except zlib.error as error:
        raise IndexDamaged from error
    line_words, sections, title, links, *rest = json.loads(shape)
    sections, links = list(starmap(Section, sections)), list(starmap(Link, links))
    return Stored(Document(text, sections, title, links, *rest), line_words)


def fields_of(path: str, document: Document) -> list[str]:
    """The words of a file's BODY, NAMES and HEADINGS."""
    folder, _, name = path.rpartition("/")
    names = "\n".join([stem_of(name) if document.text else name, document.title, *document.aliases])
    headings = [section.heading for section in document.sections if section.level]
    return [
        spaced_words(document.text),
        "".join(unique(spaced_words(names).split("\n"))),
        spaced_words(" ".join([*headings, *document.tags, folder])),
    ]


def checksum_of(fields: Sequence[str]) -> int:
    return zlib.crc32("".join(fields).encode())


def _link_row(path: str, place: int, link: Link) -> tuple[object, ...]:
    """Only an image is found by the labels of links to it: for text they proved to be no help."""
    kind, target, anchor, label, line, _, _, syntax, _ = link
    if label and (extension_of(target) not in IMAGE_EXTENSIONS or label.replace("x", "").isdigit()):
        label = ""
    key = None if kind in MENTION_KINDS else link_key(path, target)
    return place, kind, target, anchor, label, line, syntax, key


def prepare(file: File, document: Document) -> Prepared:
    fields = fields_of(file.path, document)
    line_words = list(map(str.count, fields[BODY].split("\n"), repeat(" ")))
    title, tags = document.title or stem_of(file.path), "\n".join(document.tags)
    headings = "\n".join([s.heading for s in document.sections if s.heading != INTRO])
    properties = compact_json(dict(document.properties))
    return Prepared(
        file._replace(title=title, words=sum(line_words), problem=document.problem, tags=tags),
        names_of(file.path, document.aliases),
        pack(Stored(document, line_words)),
        fields,
        marshal.dumps([_link_row(file.path, *each) for each in enumerate(document.links)]),
        (checksum_of(fields), "\n".join(document.aliases), headings, properties, document.guess),
    )


def read_content(root: str, path: str, size: int, encoding: str = "") -> Content:
    try:
        with open(f"{root}/{path}", "rb", buffering=0) as file:
            if size <= MAX_FILE_BYTES:
                data = file.read()
                raw = sha256(data)
                key = extension_of(path) + raw[:32] + encoding
                return Content(key, pin_of(path, data, raw), data, "")
            import hashlib

            digest = hashlib.sha256()
            for block in iter(lambda: file.read(MIB), b""):
                digest.update(block)
    except OSError as error:
        return Content(f"unread {path}", Pin(path, ""), b"", f"cannot be read ({error.strerror})")
    raw = digest.hexdigest()
    return Content(raw[:32], Pin(path, raw), b"", f"over the limit of {MAX_FILE_BYTES // MIB} MiB")


def prepare_file(root: str, job: Job) -> Prepared:
    path, extension = job.path, extension_of(job.path)
    if extension not in FORMATS:
        return Prepared(File(0, path, "", path, 0, "", "", "", "", ""), names_of(path, ()))
    key, pin, data, problem = read_content(root, path, job.size, job.encoding)
    file = File(0, path, FORMATS[extension].kind, "", 0, "", pin.sha, pin.raw, key, "")
    if key in job.known:
        return Prepared(file)
    return prepare(
        file, name_only(problem) if problem else parse_document(data, extension, job.encoding)
    )


def prepare_batch(root: str, batch: Sequence[Job]) -> list[Prepared]:
    return [prepare_file(root, job) for job in batch]


def _weight(job: Job) -> int:
    """About how much work a file is, in bytes of text."""
    extension = extension_of(job.path)
    return job.size // (50 if extension in IMAGE_EXTENSIONS else 1) if extension in FORMATS else 0


def _batches(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    """Neighbours share their words, which a worker then knows; so large builds batch more."""
    scale = min(4, 1 + sum(map(_weight, jobs)) // (16 * BATCH_BYTES))
    batch, total = [], 0
    for job in jobs:
        batch.append(job)
        total += _weight(job)
        if len(batch) >= scale * BATCH_FILES or total >= scale * BATCH_BYTES:
            yield batch
            batch, total = [], 0
    yield from [batch] if batch else []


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


def prepare_all(root: str, jobs: Sequence[Job]) -> Iterator[list[Prepared]]:
    """Prepared batches, in order: from all cores if that pays and works, else from this one."""
    batches, workers = deque(_batches(jobs)), worker_count()
    if workers > 1 and len(batches) > 1 and sum(map(_weight, jobs)) >= PARALLEL_BYTES:
        from concurrent.futures import ProcessPoolExecutor

        no_workers = suppress(OSError, RuntimeError, ImportError)
        with no_workers, ProcessPoolExecutor(workers, initializer=_start_worker) as pool:
            running: deque[Any] = deque()
            while batches:  # only a few at a time, so that memory stays bounded
                for batch in islice(batches, len(running), 2 * workers + 1):
                    running.append(pool.submit(prepare_batch, root, batch))
                yield running.popleft().result()
                batches.popleft()
    for batch in batches:
        yield prepare_batch(root, batch)


# ---- Opening -------------------------------------------------------------------------------------


def _connect(location: str, mode: str = "rwc") -> sqlite3.Connection:
    path = location.replace("%", "%25").replace("?", "%3f").replace("#", "%23").replace(os.sep, "/")
    uri = f"file://{'' if path.startswith('/') else '/'}{path}?mode={mode}"
    return sqlite3.connect(uri, timeout=LOCK_WAIT_SECONDS, isolation_level=None, uri=True)


def _is_ours(db: sqlite3.Connection) -> bool:
    marks = [
        db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version")
    ]
    return marks == [INDEX_ID, INDEX_VERSION]


def _create_schema(db: sqlite3.Connection) -> None:
    marks = f"PRAGMA application_id = {INDEX_ID}; PRAGMA user_version = {INDEX_VERSION};"
    try:
        db.executescript(f"BEGIN IMMEDIATE; {SCHEMA} {marks} COMMIT;")
    except sqlite3.OperationalError as error:
        if "no such module" not in str(error):
            raise
        raise WikimapError(
            f"this Python's SQLite ({sqlite3.sqlite_version}) lacks FTS5; "
            "use a Python from python.org or from your system's packages"
        ) from None


def is_damage(error: Exception) -> bool:
    """Whether an error means a broken index, rather than, say, a full disk."""
    signs = ("no such", "malformed", "vtable constructor", "fts5", "file format", "decode to UTF-8")
    if isinstance(error, sqlite3.OperationalError):
        return any(sign in str(error) for sign in signs)
    return (
        isinstance(error, (IndexDamaged, sqlite3.IntegrityError))
        or type(error) is sqlite3.DatabaseError
    )


def _open_existing(vault: Vault, mode: str) -> sqlite3.Connection | None:
    """The index, if there is one and it is ours."""
    location = vault.on_disk(INDEX_FILE)
    if not os.path.isfile(location) or os.path.islink(location):
        return None
    db = _connect(location, mode)
    with suppress(sqlite3.DatabaseError):
        if _is_ours(db):
            return db
    db.close()
    return None


def _foreign_rows(db: sqlite3.Connection, query: str) -> list[Json]:
    try:
        cursor = db.execute(query)
        return [dict(zip((column[0] for column in cursor.description), row)) for row in cursor]
    except sqlite3.DatabaseError:
        return []


def _salvage(vault: Vault) -> None:
    """Save what only a foreign index holds: the map setting, and the notes and edges of 0.5.x."""
    db = _connect(vault.on_disk(INDEX_FILE), "ro")
    try:
        setting = _foreign_rows(db, "SELECT value FROM meta WHERE key = 'map_path'")
        # Later versions keep only a copy of the log there, and a deleted log must stay deleted.
        is_copy = _foreign_rows(db, "SELECT 1 FROM sqlite_master WHERE name = 'embeds'")
        notes = _foreign_rows(db, "SELECT * FROM notes ORDER BY id")
        edges = _foreign_rows(db, "SELECT * FROM edges ORDER BY id")
    finally:
        db.close()
    if setting and not vault.exists(CONFIG_FILE):
        path = str(setting[0]["value"])
        vault.save_settings(Settings(map_path="" if path == "-" else path))
    if (notes or edges) and not is_copy and not vault.exists(LOG_FILE):
        for note in notes:
            with suppress(ValueError, TypeError, KeyError):
                note["sources"] = json.loads(note["sources"])
        records = [{"type": "note", **row} for row in notes] + [
            {"type": "edge", **row} for row in edges
        ]
        lines = [
            json.dumps({k: v for k, v in r.items() if k != "id"}, default=repr) for r in records
        ]
        vault.write(LOG_FILE, "".join(line + "\n" for line in lines).encode())
        counts = f"{plural(len(notes), 'note')} and {plural(len(edges), 'edge')}"
        vault.notices.append(f"moved {counts} from an old index to {LOG_FILE}")


def discard_index(vault: Vault) -> None:
    with vault.lock():
        for suffix in "", "-journal", "-wal", "-shm":
            with suppress(FileNotFoundError):
                os.unlink(vault.on_disk(INDEX_FILE + suffix))


def open_index(vault: Vault) -> Index:
    """The vault's index; a new one if it is missing, foreign or of another version."""
    db = _open_existing(vault, "rw")
    if not db:
        with vault.lock():
            db = _open_existing(vault, "rw")
            if not db:
                if os.path.isfile(vault.on_disk(INDEX_FILE)):
                    _salvage(vault)
                discard_index(vault)
                db = _connect(vault.on_disk(INDEX_FILE))
                _create_schema(db)
    return Index(vault, db)


def borrow_index(vault: Vault, empty: bool = False) -> Index:
    """A copy of the index in memory, for a vault that must not or cannot be written to."""
    db = sqlite3.connect(":memory:", isolation_level=None)
    stored = None if empty else _open_existing(vault, "ro")
    if stored:
        try:
            stored.backup(db)
        finally:
            stored.close()
    else:
        _create_schema(db)
    return Index(vault, db, is_copy=True)


# ---- Look-ups ------------------------------------------------------------------------------------


class Index:
    """An open index. Between writes it reads one snapshot, whatever other processes do."""

    def __init__(self, vault: Vault, db: sqlite3.Connection, is_copy: bool = False) -> None:
        self.vault = vault
        self.db = db
        self.is_copy = is_copy
        self.is_checked = False  # against the files, by this process
        self._stored: dict[str, Stored] = {}
        db.execute("PRAGMA synchronous = NORMAL")
        db.execute("PRAGMA temp_store = MEMORY")
        db.execute("BEGIN")

    def close(self) -> None:
        self.db.close()
        if "_stemmer" in vars(self):
            self._stemmer.close()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """One transaction under the vault's lock."""
        self.db.execute("COMMIT")  # a reader that waits for the lock would block its holder
        with nullcontext() if self.is_copy else self.vault.lock():
            checked = self.checked_at()
            self.db.execute("BEGIN IMMEDIATE")
            try:
                yield
                self.db.execute("COMMIT")
            finally:
                self.db.rollback()
                self.mark_checked(checked)
                self.db.execute("BEGIN")

    def checked_at(self) -> int:
        """When the files were last compared with the index.

        It is kept as the index file's mtime, so that two builds can have the same bytes.
        """
        stamp = self.vault.stamp(INDEX_FILE)
        return stamp.mtime if stamp else 0

    def mark_checked(self, when: int) -> None:
        if not self.is_copy:
            with suppress(OSError):
                os.utime(self.vault.on_disk(INDEX_FILE), ns=(when, when))

    def _value(self, query: str, *values: object) -> Any:
        row = self.db.execute(query, values).fetchone()
        return row and row[0]

    def column(self, query: str, *values: object) -> list[Any]:
        return [row[0] for row in self.db.execute(query, values)]

    def among(self, query: str, values: Iterable[object]) -> Iterator[Any]:
        """The rows of a query whose `IN ()` is filled with the values, however many."""
        remaining = iter(values)
        for some in iter(lambda: list(islice(remaining, 500)), []):
            yield from self.db.execute(query.replace("()", f"({','.join('?' * len(some))})"), some)

    def state(self, key: str) -> Any:
        return self._value("SELECT value FROM state WHERE key = ?", key)

    def set_state(self, key: str, value: object) -> None:
        self.db.execute("REPLACE INTO state VALUES (?, ?)", (key, value))

    def is_sound(self) -> bool:
        return bool(self._value("PRAGMA quick_check(1)") == "ok")

    # Files

    def file(self, path: str) -> File | None:
        row = self.db.execute("SELECT * FROM file WHERE path = ?", (well_formed(path),)).fetchone()
        return File(*row) if row else None

    def files(self, unindexed: bool = False) -> list[File]:
        rows = self.db.execute(
            "SELECT * FROM file WHERE kind != '' OR ? ORDER BY path", (unindexed,)
        )
        return [File(*row) for row in rows]

    def files_by_id(self, ids: Iterable[int]) -> dict[int, File]:
        return {row[0]: File(*row) for row in self.among("SELECT * FROM file WHERE id IN ()", ids)}

    def paths(self, ids: Iterable[int]) -> dict[int, str]:
        return dict(self.among("SELECT id, path FROM file WHERE id IN ()", ids))

    def hashes(self, paths: Iterable[str]) -> dict[str, Pin]:
        query = "SELECT path, sha, raw FROM file WHERE kind != '' AND path IN ()"
        return {row[0]: Pin(*row) for row in self.among(query, paths)}

    def pins_with_sha(self, sha: str) -> list[Pin]:
        return [
            Pin(*row)
            for row in self.db.execute("SELECT path, sha, raw FROM file WHERE sha = ?", (sha,))
        ]

    def find(self, name: str, unindexed: bool = False) -> File:
        """The file that a user means: by vault path, path from here, unique name or alias."""
        slashed = name.replace("\\", "/")
        for path in name, posixpath.normpath(slashed), self.vault.relative(name):
            file = path and self.file(path)
            if file and (file.kind or unindexed):
                return file
        files = filter(None, map(self.file, self.resolver().candidates(slashed)))
        found = [file for file in files if file.kind or unindexed]
        if not found:
            raise WikimapError(f"{name} is not an indexed document; {self._hint(slashed)}")
        if len(found) > 1:
            paths = ", ".join(file.path for file in found[:8]) + ", …" * (len(found) > 8)
            raise WikimapError(f"{name} could be {paths}; give its path")
        return found[0]

    def _hint(self, name: str) -> str:
        start = well_formed(name_key(name)[:3])
        query = "SELECT path FROM name JOIN file ON id = file WHERE key BETWEEN ? AND ? LIMIT 200"
        near = closest(name, set(self.column(query, start, start + LAST_CHARACTER)) - {name})
        return f"did you mean {' or '.join(near)}?" if near else "find it with `wikimap search`"

    def file_count(self) -> int:
        return int(self.state("files") or 0)

    def word_counts(self) -> array[int]:
        """The length of every file's text in words, by id."""
        return array("I", self.state("lengths") or b"")

    def problems(self) -> list[tuple[str, str]]:
        return self.db.execute(
            "SELECT path, problem FROM file WHERE problem != '' ORDER BY path"
        ).fetchall()

    def ignored_paths(self) -> list[str]:
        return list(json.loads(self.state("ignored") or "[]"))

    def ignore_rules(self) -> IgnoreRules:
        return IgnoreRules(self.vault, json.loads(self.state("patterns") or "[]"))

    def guesses(self) -> list[tuple[str, str]]:
        query = "SELECT path, guess FROM detail JOIN file USING (id) WHERE guess != ''"
        return sorted(self.db.execute(query))

    def stamps(self, since: int | None = None) -> dict[str, tuple[int, int, int]]:
        query = "SELECT * FROM seen WHERE ? IS NULL OR mtime >= ? OR ctime >= ?"
        return {row[0]: row[1:] for row in self.db.execute(query, (since,) * 3)}

    def stamp(self, path: str) -> Any:
        return self.db.execute(
            "SELECT size, mtime, ctime FROM seen WHERE path = ?", (path,)
        ).fetchone()

    def newest_files(self, count: int) -> list[File]:
        paths = self.column("SELECT path FROM seen ORDER BY mtime DESC, path LIMIT ?", 4 * count)
        return [file for file in map(self.file, paths) if file and file.kind][:count]

    def listing(self) -> list[tuple[str, str, str]]:
        """The path, title and tags of every indexed file."""
        return sorted(self.db.execute("SELECT path, title, tags FROM file WHERE kind != ''"))

    def load(self, file: File, keep: bool = True) -> Stored:
        stored = self._stored.get(file.content)
        if not stored:
            packed = self._value("SELECT packed FROM content WHERE key = ?", file.content)
            if not packed:
                raise IndexDamaged
            stored = unpack(packed)
            if keep:
                self._stored[file.content] = stored
        return stored

    def document(self, file: File) -> Document:
        return self.load(file, keep=False).document

    def aliases(self) -> dict[int, list[str]]:
        rows = self.db.execute("SELECT id, aliases FROM detail WHERE aliases != ''")
        return {file: aliases.split("\n") for file, aliases in rows}

    def properties(self, *having: str) -> dict[int, dict[str, list[str]]]:
        """The properties of each file that may have one of some keys, or of all; keys caseless."""
        tests = " OR ".join(["properties LIKE ?"] * len(having)) or "properties != ''"
        rows = self.db.execute(
            f"SELECT id, properties FROM detail WHERE {tests}", [f'%"{key}":%' for key in having]
        )
        return {file: {caseless(k): v for k, v in json.loads(text).items()} for file, text in rows}

    def labels(self, image: int) -> list[str]:
        """The alt texts of the links to an image."""
        labels = self._value("SELECT labels FROM alt_text WHERE id = ?", image)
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
        rows = self.db.execute(
            f"SELECT id, {columns[name]} FROM file JOIN detail USING (id) WHERE kind != ''"
        )
        return {file for file, text in rows if value in fold(text)}

    # Words

    def postings(self, word: str) -> Postings:
        """Of one word, or, if it ends with `*`, of all that start that way."""
        source, values = "occurrence WHERE term = ?", [word]
        if word.endswith("*"):
            source = "(SELECT * FROM occurrence WHERE term >= ? AND term <= ? ORDER BY doc, offset)"
            values = [word[:-1], word[:-1] + LAST_CHARACTER]
        rows, offsets = self.db.execute(
            f"SELECT group_concat(doc), group_concat(offset) FROM {source}", values
        ).fetchone()
        return Postings(*json.loads(f"[[{rows or ''}],[{offsets or ''}]]"))

    def holders(self, words: Iterable[str], as_prefix: bool = False) -> set[int]:
        """The files that have all of some words in one field."""
        query = " AND ".join(f'"{word}"' + "*" * as_prefix for word in words)
        return {row // FIELDS for row in self.column("SELECT rowid FROM posting(?)", query)}

    def frequencies(self, words: Iterable[str]) -> dict[str, int]:
        """How many files have each word; words that none has are left out."""
        return dict(self.among("SELECT word, max(files, 1) FROM word WHERE word IN ()", words))

    def words_starting(self, prefix: str) -> dict[str, int]:
        query = "SELECT word, max(files, 1) FROM word WHERE word BETWEEN ? AND ?"
        return dict(self.db.execute(query, (prefix, prefix + LAST_CHARACTER)))

    def words_containing(
        self, parts: Sequence[str], shortest: int = 0, longest: int = MAX_WORD_CHARS
    ) -> dict[str, int]:
        """The words of about the same script as the parts that contain one of them."""
        block = ord(parts[0][0]) & ~0xFF
        query = f"""
            SELECT word, max(files, 1) FROM word WHERE word BETWEEN ? AND ?
            AND ({" OR ".join(["instr(word, ?)"] * len(parts))}) AND length(word) BETWEEN ? AND ?"""
        values = chr(block or ord("0")), chr(block + 0x100), *parts, shortest, longest
        return dict(self.db.execute(query, values))

    def stems(self, words: Sequence[str]) -> list[str]:
        """The English stem of each word, by SQLite's own Porter stemmer."""
        self._stemmer.execute("INSERT INTO word VALUES (?)", (" ".join(words),))
        stems = [row[0] for row in self._stemmer.execute("SELECT term FROM stem ORDER BY offset")]
        self._stemmer.execute("DELETE FROM word")
        return stems

    @cached_property
    def _stemmer(self) -> sqlite3.Connection:
        db = sqlite3.connect(":memory:")
        db.execute(
            """CREATE VIRTUAL TABLE word USING fts5 (w, tokenize="porter ascii tokenchars '+#'")"""
        )
        db.execute("CREATE VIRTUAL TABLE stem USING fts5vocab (word, instance)")
        return db

    # Links

    def resolver(self, ids: dict[str, int] | None = None, everything: bool = False) -> Resolver:
        """It notes the ids of the files that it meets. For many links, ask for `everything`."""
        query = "SELECT key, path, alias, id FROM name JOIN file ON id = file"
        loaded = defaultdict(list)
        for row in self.db.execute(query) if everything else ():
            loaded[row[0]].append(row)

        def lookup(key: str) -> Iterator[tuple[str, str]]:
            rows = (
                loaded[key]
                if everything
                else self.db.execute(query + " WHERE key = ?", (well_formed(key),))
            )
            for _, path, alias, file_id in rows:
                if ids is not None:
                    ids[path] = file_id
                yield path, alias

        return Resolver(lookup)

    def _references(self, condition: str, *values: object) -> list[Reference]:
        query = f"""
            SELECT origin.path, link.kind, target, anchor, line, syntax, ifnull(file.path, ''), how
            FROM link CROSS JOIN file AS origin ON origin.id = source
            LEFT JOIN file ON file.id = dest
            WHERE {condition} ORDER BY origin.path, place"""
        return [Reference(*row) for row in self.db.execute(query, values)]

    def links_from(self, file: File) -> list[Reference]:
        return self._references("source = ?", file.id)

    def links_to(self, file: File) -> list[Reference]:
        return self._references("dest = ?", file.id)

    def dangling_links(self) -> list[Reference]:
        return self._references("dest = ?", DANGLING)

    def doubtful_links(self) -> list[Reference]:
        """The links that resolve, but that have an anchor, rivals or only an alias."""
        return self._references("dest > 0 AND (anchor != '' OR how IN ('ambiguous', 'alias'))")

    def links_to_unindexed(self) -> list[Reference]:
        return self._references("dest IN (SELECT id FROM file WHERE content = '')")

    def link_pairs(self) -> list[tuple[int, int]]:
        """The ids of source and destination, once for each pair of different files."""
        query = "SELECT DISTINCT dest, source FROM link WHERE dest > 0 AND dest != source"
        return [(source, dest) for dest, source in self.db.execute(query)]

    def most_linked(self, count: int) -> list[tuple[str, str, int]]:
        """The path and title of the files that most files link to, and how many do."""
        query = """
            SELECT path, title, sources FROM file JOIN (
                SELECT dest, count(DISTINCT source) AS sources FROM link
                WHERE dest > 0 AND dest != source GROUP BY dest
            ) ON id = dest WHERE kind NOT IN ('', 'image') ORDER BY sources DESC, path LIMIT ?"""
        return self.db.execute(query, (count,)).fetchall()

    def pages_without_links(self, inbound: bool, outbound: bool) -> list[str]:
        """The documents, images aside, that no other file links to, or that link to no other."""
        query = """
            SELECT path FROM file WHERE kind NOT IN ('', 'image')
            AND NOT (? AND EXISTS (SELECT 1 FROM link WHERE dest = id AND +source != id))
            AND NOT (? AND EXISTS (SELECT 1 FROM link WHERE source = id
                AND +dest > 0 AND +dest != id))"""
        return sorted(self.column(query, inbound, outbound))

    def sources_using(self, keys: Iterable[str]) -> set[int]:
        """The files that have a link with one of some name keys."""
        return {row[0] for row in self.among("SELECT source FROM link WHERE key IN ()", keys)}

    def requirements(self) -> dict[str, list[str]]:
        """The files that mention each requirement ID."""
        found = defaultdict(list)
        for mention in self._references("dest = ?", MENTIONS["req"]):
            found[mention.target].append(mention.source)
        return dict(found)

    # The folded log

    def entries(self, kind: str) -> list[Any]:
        bodies = self.column("SELECT body FROM entry WHERE type = ? ORDER BY id", kind)
        return list(json.loads("[" + ",".join(bodies) + "]"))

    def entries_by_id(self, ids: Iterable[int]) -> dict[int, Any]:
        return {
            row: json.loads(body)
            for row, body in self.among("SELECT id, body FROM entry WHERE id IN ()", ids)
        }

    def notes_with(self, word: str, as_prefix: bool = False) -> list[int]:
        """The rows that have a word of the same stem: 2 * entry id, plus 1 for the insight."""
        return self.column("SELECT rowid FROM note_posting(?)", f'"{word}"' + "*" * as_prefix)

    def store_entries(self, entries: Iterable[tuple[str, object, Sequence[str]]]) -> None:
        """Replace the folded log. An entry is its type, its JSON value and its texts to search."""
        self.db.execute("DELETE FROM entry")
        self.db.execute("INSERT INTO note_posting (note_posting) VALUES ('delete-all')")
        for row, (kind, value, texts) in enumerate(entries):
            self.db.execute("INSERT INTO entry VALUES (?, ?, ?)", (row, kind, json.dumps(value)))
            for field, text in enumerate(texts):
                self.db.execute(
                    "INSERT INTO note_posting (rowid, words) VALUES (?, ?)",
                    (2 * row + field, spaced_words(text)),
                )
        self.set_state("map", None)

    def vector_lines(self) -> dict[str, Pin]:
        """The pin of each stored vector, by the digest of its line in the log."""
        return {
            row[0]: Pin(*row[1:])
            for row in self.db.execute("SELECT digest, path, sha, raw FROM vector ORDER BY rowid")
        }

    def vectors(self) -> list[tuple[Pin, bytes]]:
        return [
            (Pin(*row[:3]), row[3])
            for row in self.db.execute("SELECT path, sha, raw, unit FROM vector")
        ]

    def store_vectors(self, kept: Collection[str], new: Iterable[tuple[str, Pin, bytes]]) -> None:
        rows = self.db.execute("SELECT rowid, digest FROM vector").fetchall()
        self.db.executemany(
            "DELETE FROM vector WHERE rowid = ?",
            [(row,) for row, digest in rows if digest not in kept],
        )
        self.db.executemany(
            "INSERT INTO vector VALUES (?, ?, ?, ?, ?)",
            ((digest, *pin, unit) for digest, pin, unit in new),
        )


# ---- Refreshing ----------------------------------------------------------------------------------


def refresh(
    index: Index, patterns: Sequence[str] | None = None, progress: Progress | None = None
) -> Changes:
    """Bring the index in line with the files.

    `patterns` are ignored besides the vault's own; they hold until others are given.
    """
    began = time.time_ns()
    patterns = json.loads(index.state("patterns") or "[]") if patterns is None else list(patterns)
    walk = Walk(index.vault, patterns)
    young = walk.changed_since(index.checked_at() - RACY_NS)
    hidden = [path for path in young if _has_hidden_change(index, path, walk.files[path])]
    if index.state("encoding") != index.vault.settings.encoding:
        hidden = list(walk.files)
    state = {
        "encoding": index.vault.settings.encoding,
        "patterns": json.dumps(patterns),
        "ignored": json.dumps(sorted(walk.ignored)),
        "listing": walk.digest(),
    }
    changes = Changes(0, 0, walk)
    if hidden or any(index.state(key) != state[key] for key in state):
        with index.writing():
            changes = Refresh(index).run(walk, hidden, progress)
            for key, value in {**state, "map": None}.items():
                index.set_state(key, value)
    if young:
        index.mark_checked(began)
    index.is_checked = True
    return changes


def check_in_background(index: Index) -> Callable[[], bool] | None:
    """Start a look at a large vault's files on another core, where that is possible.

    The function that is returned waits, and says whether the index is certainly current.
    """
    threading = sys.modules.get("threading")  # a process with threads must not fork
    if sys.platform == "win32" or (threading and threading.active_count() > 1):
        return None
    if index.file_count() < BACKGROUND_FILES or worker_count() < 2:
        return None
    patterns, listing = json.loads(index.state("patterns")), index.state("listing")
    began = time.time_ns()
    try:
        child = os.fork()
    except OSError:
        return None
    if not child:
        is_same = False
        try:
            is_same = Walk(index.vault, patterns).digest() == listing
        finally:
            os._exit(not is_same)

    def is_current() -> bool:
        try:
            young = index.stamps(since=index.checked_at() - RACY_NS)
            has_hidden = any(_has_hidden_change(index, *each) for each in young.items())
        finally:
            is_same = os.waitpid(child, 0)[1] == 0
        if young and is_same and not has_hidden:
            index.mark_checked(began)
        return is_same and not has_hidden

    return is_current


def _has_hidden_change(index: Index, path: str, stamp: tuple[int, int, int]) -> bool:
    """Whether a file's bytes differ from the indexed ones although its stamp does not."""
    file = index.stamp(path) == stamp and index.file(path)
    if not file or not file.kind:
        return False
    return (
        read_content(index.vault.root, path, stamp[0], index.vault.settings.encoding).key
        != file.content
    )


class WordWriter:
    """Keeps the postings, and the table of words, in step with the files."""

    def __init__(self, index: Index) -> None:
        self.db = index.db
        self.is_first_build = not index.file_count()  # then SQLite counts the words, at the end
        self._in_texts: Counter[str] = Counter()
        self._in_names: Counter[str] = Counter()

    def write(self, rows: Iterable[tuple[int, str]], delete: bool = False) -> None:
        """Add or delete rows of words. FTS5 is fastest when their numbers only ever rise."""
        command, values = "delete" if delete else None, []
        for row, words in rows:
            is_text = row % FIELDS == BODY
            if words:
                values.append((command, row, words * is_text, words * (not is_text)))
            if not self.is_first_build:
                counts = self._in_texts if is_text else self._in_names
                (counts.subtract if delete else counts.update)(set(words.split()))
        self.db.executemany(
            "INSERT INTO posting (posting, rowid, text, name) VALUES (?, ?, ?, ?)", values
        )

    def finish(self) -> None:
        if self.is_first_build:
            self.db.execute(
                """REPLACE INTO word
                SELECT term, sum(doc * (col = 'text')), sum(doc * (col = 'name'))
                FROM vocabulary GROUP BY term"""
            )
        words = sorted({*self._in_texts, *self._in_names})
        changes = [(word, self._in_texts[word], self._in_names[word]) for word in words]
        self.db.executemany(
            """INSERT INTO word VALUES (?, ?, ?) ON CONFLICT (word)
            DO UPDATE SET files = files + excluded.files, names = names + excluded.names""",
            (change for change in changes if change[1] or change[2]),
        )
        self.db.executemany(
            "DELETE FROM word WHERE word = ? AND files <= 0 AND names <= 0",
            (change[:1] for change in changes if change[1] < 0 or change[2] < 0),
        )


class LinkWriter:
    """Keeps names and links in step. Links wait until every name is known."""

    def __init__(self, index: Index) -> None:
        self.index, self.db = index, index.db
        self._names: set[tuple[str, int, str]] = set()  # those that came or went
        self._waiting: list[tuple[int, str, bytes]] = []  # source id and path, links
        self.relabelled: set[int] = set()  # the files that gained or lost a link with a label

    def add(self, files: Sequence[tuple[int, Prepared]]) -> None:
        names = [(key, id_, alias) for id_, prepared in files for key, alias in prepared.names]
        self.db.executemany("INSERT INTO name VALUES (?, ?, ?)", names)
        self._names.symmetric_difference_update(names)
        self._waiting += [(id_, prepared.file.path, prepared.links) for id_, prepared in files]

    def remove(self, file: File, aliases: Sequence[str]) -> None:
        names = [(key, file.id, alias) for key, alias in names_of(file.path, aliases)]
        self.db.executemany("DELETE FROM name WHERE key = ? AND file = ? AND alias = ?", names)
        self._names.symmetric_difference_update(names)
        labelled = "SELECT dest FROM link WHERE source = ? AND label != ''"
        self.relabelled.update(self.index.column(labelled, file.id))
        self.db.execute("DELETE FROM link WHERE source = ?", (file.id,))

    def finish(self) -> None:
        """Insert the new links, and resolve again the old ones whose name came or went."""
        query = """
            SELECT dest, source, path, place, link.kind, target, anchor, label, line, syntax, key
            FROM link JOIN file ON id = source WHERE key IN ()"""
        keys = sorted({key for key, _, _ in self._names})
        for dest, source, path, *link in list(self.index.among(query, keys)):
            self._waiting.append((source, path, marshal.dumps([link])))
            self.relabelled.add(dest)
        self.db.executemany(f"REPLACE INTO link VALUES ({', '.join('?' * 11)})", self._resolved())

    def _resolved(self) -> Iterator[tuple[object, ...]]:
        ids: dict[str, int] = {}
        resolver = self.index.resolver(ids, everything=len(self._waiting) > 8 * BATCH_FILES)
        for source, path, links in self._waiting:
            for link in marshal.loads(links):
                _, kind, target, _, label, _, syntax, key = link
                found = key is not None and resolver.resolve(path, target, syntax, key)
                if not found:
                    yield source, *link, MENTIONS.get(kind, DANGLING), ""
                    continue
                dest = ids[found.path] if target else source
                if label:
                    self.relabelled.add(dest)
                yield source, *link, dest, found.how


class Refresh:
    """One transaction that applies a walk's differences to the index."""

    def __init__(self, index: Index) -> None:
        self.index, self.db = index, index.db
        self.words, self.links = WordWriter(index), LinkWriter(index)
        self.lengths = index.word_counts() or array("I", [0])
        self.released: set[str] = set()  # the contents that may have lost their last file

    def run(self, walk: Walk, hidden: Iterable[str], progress: Progress | None) -> Changes:
        found, stamps = walk.files, self.index.stamps()
        gone = sorted(filter(None, map(self.index.file, stamps.keys() - found.keys())))
        suspects = sorted({path for path in found if stamps.get(path) != found[path]}.union(hidden))
        jobs = self._jobs({path: found[path][0] for path in suspects})
        if len(jobs) > BATCH_FILES:
            self._prepare_for_bulk()
        for file in gone:
            self._remove(file)
            self._forget(file)
        changed = done = 0
        for batch in prepare_all(self.index.vault.root, jobs):
            changed += self._store(batch, stamps)
            done += len(batch)
            if progress:
                progress(done, len(jobs))
        self.db.executemany(
            "REPLACE INTO seen VALUES (?, ?, ?, ?)", ((path, *found[path]) for path in suspects)
        )
        self._finish()
        return Changes(changed, sum(1 for file in gone if file.kind), walk)

    def _jobs(self, sizes: dict[str, int]) -> list[Job]:
        known = defaultdict(list)
        query = "SELECT size, content FROM seen JOIN file USING (path) WHERE size IN ()"
        for size, key in self.index.among(query, set(sizes.values())):
            known[size].append(key)
        encoding = self.index.vault.settings.encoding
        return [Job(path, size, known.get(size, ()), encoding) for path, size in sizes.items()]

    def _prepare_for_bulk(self) -> None:
        self.db.execute("PRAGMA cache_size = -32000")
        with suppress(sqlite3.OperationalError):  # fewer, larger segments are faster to write
            self.db.execute(
                "INSERT INTO posting (posting, rank) VALUES ('hashsize', ?)", (16 * MIB,)
            )

    def _store(self, batch: Sequence[Prepared], seen: Collection[str]) -> int:
        """Replace the files of a batch whose content changed. Returns how many are indexed."""
        changed = []
        for prepared in batch:
            file = prepared.file
            old = self.index.file(file.path) if file.path in seen else None
            if old and old.content == file.content:
                continue
            if file.kind and not prepared.packed:  # renamed or copied: we have its content
                prepared = prepare(file, self.index.document(file))
            if old:
                self._remove(old)
            else:
                self.lengths.append(0)
            changed.append((old.id if old else len(self.lengths) - 1, prepared))
        self._insert(sorted(changed, key=itemgetter(0)))
        return sum(1 for _, prepared in changed if prepared.file.kind)

    def _insert(self, files: Sequence[tuple[int, Prepared]]) -> None:
        insert = self.db.executemany
        insert(
            f"INSERT INTO file VALUES ({', '.join('?' * 10)})",
            [(id_, *new.file[1:]) for id_, new in files],
        )
        insert(
            "INSERT INTO detail VALUES (?, ?, ?, ?, ?, ?)",
            [(id_, *new.detail) for id_, new in files],
        )
        contents = [(new.file.content, new.packed) for _, new in files if new.packed]
        insert("INSERT OR IGNORE INTO content VALUES (?, ?)", contents)
        self.links.add(files)
        self.words.write(row for id_, new in files for row in enumerate(new.fields, id_ * FIELDS))
        for id_, new in files:
            self.lengths[id_] = new.file.words

    def _remove(self, file: File) -> None:
        """Take out all that came from a file's content. Its id and labels stay."""
        document = self.index.document(file) if file.kind else Document()
        if file.kind:
            fields = fields_of(file.path, document)
            # FTS5 must be told the very words that it was given, and Unicode tables do change.
            if [checksum_of(fields)] != self.index.column(
                "SELECT checksum FROM detail WHERE id = ?", file.id
            ):
                raise IndexDamaged
            self.words.write(enumerate(fields, file.id * FIELDS), delete=True)
            self.released.add(file.content)
        self.links.remove(file, document.aliases)
        for table in "file", "detail":
            self.db.execute(f"DELETE FROM {table} WHERE id = ?", (file.id,))

    def _forget(self, file: File) -> None:
        self._set_labels(file.id, "")
        self.db.execute("DELETE FROM seen WHERE path = ?", (file.path,))
        self.lengths[file.id] = 0

    def _set_labels(self, file_id: int, labels: str) -> None:
        old, row = "\n".join(self.index.labels(file_id)), file_id * FIELDS + LABELS
        if labels != old:
            self.words.write([(row, spaced_words(old))], delete=True)
            self.words.write([(row, spaced_words(labels))])
            self.db.execute("REPLACE INTO alt_text VALUES (?, ?)", (file_id, labels))

    def _finish(self) -> None:
        index = self.index
        self.links.finish()
        images = index.among(
            "SELECT id FROM file WHERE kind = 'image' AND id IN ()", self.links.relabelled
        )
        labels = "SELECT DISTINCT label FROM link WHERE dest = ? AND label != '' ORDER BY label"
        for (image,) in sorted(images):
            self._set_labels(image, "\n".join(index.column(labels, image)))
        self.words.finish()
        self.db.executemany(
            """DELETE FROM content WHERE key = ?
            AND NOT EXISTS (SELECT 1 FROM file WHERE content = key)""",
            zip(sorted(self.released)),
        )
        index.set_state("lengths", self.lengths.tobytes())
        index.set_state("files", index.column("SELECT count(*) FROM file WHERE content > ''")[0])


# ==================================================================================================
# Semantics
# ==================================================================================================
# The log has one JSON object a line. 1.x knows the types note, edge and embed, and keeps the rest:
#
#   question   {key, question, created, sources: [path], detail?}
#   amend      {key, created, and one of: tags, buried, removed, or replaced_by: a key. That last
#              one keeps a note superseded even once its successor has been pruned.}
#   rejection  {src, dst, src_sha, dst_sha, created}: a suggested link that was turned down
#   page       {path, sha, sources: [{path, sha}], created}: what a page was written from

NOTE_KINDS = ("conclusion", "thought", "entity")
TIES = ("supersedes", "supports", "contradicts", "answers")
DEFAULT_RELATION = "conceptually_related_to"
REQUIRED_TEXT = {
    "note": ("question", "insight"),
    "edge": ("src", "dst", "src_sha", "dst_sha"),
    "embed": ("path", "sha"),
    "question": ("key", "question"),
    "amend": ("key",),
    "rejection": ("src", "dst", "src_sha", "dst_sha"),
    "page": ("path",),
}
AMENDMENTS = ("tags", "buried", "removed", "replaced_by")
SMALL_LOG_BYTES = MIB  # a smaller log is checked by its content, not only by its stamp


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
    changed: list[str]  # the sources that are not as they were pinned

    @property
    def fresh(self) -> bool:
        return not self.changed


class Question(Record):
    key: str
    question: str
    created: str
    sources: list[str]
    detail: str
    status: str  # open, answered or buried
    answered_by: list[str]


class Edge(Record):
    src: str
    dst: str
    relation: str
    rationale: str
    origin: str
    fresh: bool


class Line(Record):
    """A line of the log. Its record is empty if it is not one that we can read."""

    data: bytes
    record: Json


# ---- Reading and writing the log -----------------------------------------------------------------


def now() -> str:
    seconds, micros = divmod(time.time_ns() // 1000, 10**6)
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds)) + f".{micros:06}+00:00"


def _is_wide(head: bytes) -> bool:
    """Whether a log that begins so was saved by an editor as UTF-16 or UTF-32."""
    return head.startswith((b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff", b"{\0", b"\0{\0"))


def log_lines(vault: Vault) -> list[bytes]:
    data = vault.read(LOG_FILE) or b""
    data = decode(data).encode() if _is_wide(data[:4]) else data
    data = data[3:] if data.startswith(b"\xef\xbb\xbf") else data
    return [line for line in data.splitlines() if line.strip()]


def parse_line(data: bytes) -> Json:
    """The record on a line; empty unless it has a type and all that its type needs."""
    try:
        record = json.loads(decode(data.lstrip(b"\0")).strip("\ufeff\xa0"))
    except (ValueError, RecursionError):
        return {}
    if not isinstance(record, dict) or not isinstance(record.get("type"), str):
        return {}
    kind, sources = record["type"], record.get("sources")
    is_sound = all(isinstance(record.get(field), str) for field in REQUIRED_TEXT.get(kind, ()))
    if kind in ("note", "page"):
        is_sound = is_sound and isinstance(sources, list) and all(map(_is_pin, sources))
    elif kind == "embed":
        is_sound = is_sound and not vector_fault(record.get("vec"))
    return record if is_sound else {}


def _is_pin(value: object) -> bool:
    return isinstance(value, dict) and all(
        isinstance(value.get(field), str) for field in ("path", "sha")
    )


def read_log(vault: Vault) -> list[Line]:
    return [Line(data, parse_line(data)) for data in log_lines(vault)]


def encode_record(record: Json) -> bytes:
    line = json.dumps(record, ensure_ascii=False)
    for char in "\x85\u2028\u2029":  # 1.x would split the line at these
        line = line.replace(char, f"\\u{ord(char):04x}")
    return line.encode("utf-8", "backslashreplace")


def log_bytes(lines: Iterable[bytes]) -> bytes:
    return b"".join(line + b"\n" for line in lines)


def _append_line(location: str, line: bytes) -> bool:
    """False if the log's encoding does not allow it. A torn line is left on a line of its own."""
    with open(location, "a+b", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        if _is_wide(file.read(4)):
            return False
        file.seek(max(0, size - 1))
        data = log_bytes([line] if file.read() in (b"", b"\n") else [b"", line])
        try:
            while data:
                data = data[file.write(data) :]
            os.fsync(file.fileno())
        except OSError:
            file.truncate(size)
            raise
    return True


def append_records(vault: Vault, records: Sequence[Json]) -> None:
    """Add to the log and flush it. A batch goes through a new file, so all is saved or nothing."""
    lines = list(map(encode_record, records))
    with vault.lock():
        if len(lines) > 1 or not _append_line(vault.writable(LOG_FILE), lines[0]):
            vault.write(LOG_FILE, log_bytes(log_lines(vault) + lines))
        sync_folder(vault.on_disk(STATE_FOLDER))


# ---- Records and their pins ----------------------------------------------------------------------


def text_of(record: Json, field: str, default: str = "") -> str:
    value = record.get(field)
    return well_formed(value) if isinstance(value, str) else default


def texts_of(record: Json, field: str) -> list[str]:
    """A field that should be a list of strings, however it was edited."""
    value = record.get(field)
    return [
        well_formed(x)
        for x in (value if isinstance(value, list) else [value])
        if isinstance(x, str)
    ]


def key_of(record: Json) -> str:
    """A note's or question's key. 1.x notes have none, so it follows from what never changes."""
    identity = json.dumps([record.get(field) for field in ("question", "insight", "created")])
    return text_of(record, "key") or record["type"][0] + sha256(identity.encode())[:7]


def pins_of(record: Json) -> list[Pin]:
    if "src_sha" in REQUIRED_TEXT.get(record["type"], ()):
        return [
            Pin(*(text_of(record, end + part) for part in ("", "_sha", "_raw")))
            for end in ("src", "dst")
        ]
    pinned = (
        [record]
        if record["type"] == "embed"
        else record["sources"]
        if record["type"] in ("note", "page")
        else []
    )
    return [Pin(*(text_of(pin, part) for part in Pin._fields)) for pin in pinned]


def with_pins(record: Json, pins: Sequence[Pin]) -> Json:
    """A copy of a record with other pins. The fields that we do not know stay."""

    def pinned(old: Json, pin: Pin, names: Sequence[str] = Pin._fields) -> Json:
        new = {**old, **dict(zip(names, pin))}
        return {name: value for name, value in new.items() if name != names[2] or value}

    if record["type"] == "embed":
        return pinned(record, pins[0])
    if record["type"] in ("note", "page"):
        olds = record.get("sources") or []
        olds = olds if len(olds) == len(pins) else [{}] * len(pins)
        return {**record, "sources": list(map(pinned, olds, pins))}
    for end, pin in zip(("src", "dst"), sorted(pins)):
        record = pinned(record, pin, (end, end + "_sha", end + "_raw"))
    return record


def pin_holds(pin: Pin, current: Pin | None) -> bool:
    return bool(current and pin.sha and pin.sha == current.sha and pin.raw in ("", current.raw))


def identity_of(record: Json) -> tuple[str, ...]:
    """What a record is about: of those with one identity, the last line counts."""
    kind = record["type"]
    if kind in ("note", "question", "amend"):
        return ("key", key_of(record))
    if kind in ("edge", "rejection"):
        return (kind, *sorted((record["src"], record["dst"])), text_of(record, "relation"))
    return (kind, record["path"])


def fold_records(records: Iterable[Json]) -> list[Json]:
    """The state that a log amounts to, oldest first, with amendments and ties applied."""
    latest: dict[tuple[str, ...], Json] = {}
    amendments: dict[str, Json] = defaultdict(dict)
    for record in records:
        if record.get("type") == "amend":
            amendments[record["key"]].update({k: record[k] for k in AMENDMENTS if k in record})
        elif record.get("type") in ("note", "question"):
            latest[identity_of(record)] = {**record, "key": key_of(record)}
        elif record.get("type") in REQUIRED_TEXT:
            latest.pop(identity_of(record), None)
            latest[identity_of(record)] = record
    state = [
        {**r, **amendments.get(r["key"], {})} if kind == "key" else r
        for (kind, *_), r in latest.items()
    ]
    state = [record for record in state if not record.get("removed")]
    keyed = {record["key"]: record for record in state if record["type"] in ("note", "question")}
    notes = [record for record in keyed.values() if record["type"] == "note"]
    for number, note in enumerate(notes, 1):
        successors = [
            key for key in texts_of(note, "replaced_by") if not amendments[key].get("removed")
        ]
        note.update(id=number, superseded_by=successors)
    for note in notes:
        for tie, field in ("supersedes", "superseded_by"), ("answers", "answered_by"):
            for other in keyed.keys() & texts_of(note, tie):
                keyed[other][field] = unique([*texts_of(keyed[other], field), note["key"]])
    return state


# ---- Vectors -------------------------------------------------------------------------------------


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


def checked_vector(vector: Any) -> list[float]:
    fault = vector_fault(vector) or ("" if any(vector) else "is all zeros, and so has no direction")
    if fault:
        raise WikimapError(f"the vector {fault}")
    return list(vector)


def unit_vector(vector: Sequence[float]) -> array[float]:
    length = math.hypot(*vector)
    return array("f", [value / length for value in vector] if length else vector)


# ---- The state of the log ------------------------------------------------------------------------


class Memory:
    """What the log says, and how much of it is still true. The index caches the folded log."""

    def __init__(self, index: Index) -> None:
        self.index, self.vault = index, index.vault
        self._located: dict[Pin, tuple[str, bool]] = {}
        self.sync()

    def sync(self) -> None:
        """Fold the log again if it has changed. Call it after the index has changed, too."""
        self._located.clear()
        if self._log_version() != self.index.state("log"):
            with self.index.writing():
                self.index.set_state("log", self._log_version())
                self._fold()

    def _log_version(self) -> str | None:
        stamp = self.vault.stamp(LOG_FILE)
        if stamp and stamp.size < SMALL_LOG_BYTES:
            return f"{stamp.size} {zlib.crc32(self.vault.read(LOG_FILE) or b'')} {stamp.mtime}"
        return str(tuple(stamp)) if stamp else None

    def _fold(self) -> None:
        """Vectors are most of a large log, so a line whose vector is stored is not parsed again."""
        stored, records = self.index.vector_lines(), []
        latest: dict[str, tuple[str, Pin, bytes]] = {}
        types: Counter[str] = Counter()
        for data in log_lines(self.vault):
            digest = sha256(data)[:24]
            record: Json = {"type": "embed"} if digest in stored else parse_line(data)
            types[text_of(record, "type")] += 1
            if digest in stored:
                latest[stored[digest].path] = digest, stored[digest], b""
            elif record.get("type") == "embed":
                pin = pins_of(record)[0]
                latest[pin.path] = digest, pin, unit_vector(record["vec"]).tobytes()
            else:
                records.append(record)
        self.index.store_vectors(
            {entry[0] for entry in latest.values()},
            (entry for entry in latest.values() if entry[2]),
        )
        self.index.store_entries(
            (r["type"], r, self._searched_texts(r)) for r in fold_records(records)
        )
        self.index.set_state("log types", json.dumps(types))

    @staticmethod
    def _searched_texts(record: Json) -> list[str]:
        if record["type"] != "note" or record["superseded_by"]:
            return []
        return [
            " ".join([text_of(record, "question"), *texts_of(record, "tags")]),
            text_of(record, "insight"),
        ]

    def line_counts(self) -> dict[str, int]:
        """How many lines each type has. Unreadable lines are under the empty type."""
        return dict(json.loads(self.index.state("log types") or "{}"))

    def save(self, records: Sequence[Json]) -> None:
        if records:
            append_records(self.vault, records)
            self.sync()

    def locate(self, pins: Sequence[Pin]) -> list[tuple[str, bool]]:
        """Where each pinned file is now, and whether it is as it was."""
        unknown = [pin for pin in pins if pin not in self._located]
        current = self.index.hashes({pin.path for pin in unknown})
        for pin in unknown:
            found = current.get(pin.path)
            if not found:  # renamed outside the tool, if exactly one file has that content
                twins = [
                    other for other in self.index.pins_with_sha(pin.sha) if pin_holds(pin, other)
                ]
                found = twins[0] if len(twins) == 1 else None
            holds = bool(found and pin_holds(pin, found) and self._is_as_indexed(found))
            self._located[pin] = found.path if found else pin.path, holds
        return [self._located[pin] for pin in pins]

    def _is_as_indexed(self, pin: Pin) -> bool:
        """Even when the index was taken on trust, nothing stale is served."""
        if self.index.is_checked or self.vault.stamp(pin.path) == self.index.stamp(pin.path):
            return True
        return self._pin_on_disk(pin.path) == pin

    def is_outdated(self, record: Json) -> bool:
        """Stale, and not merely because a source that has not changed is ignored just now."""
        pins = pins_of(record)
        for pin, (path, holds) in zip(pins, self.locate(pins)):
            is_in_vault = self.vault.relative(self.vault.on_disk(path)) == path
            if not holds and not (is_in_vault and pin_holds(pin, self._pin_on_disk(path))):
                return True
        return False

    def _pin_on_disk(self, path: str) -> Pin | None:
        stamp = os.path.isfile(self.vault.on_disk(path)) and self.vault.stamp(path)
        return read_content(self.vault.root, path, stamp.size).pin if stamp else None

    def note_from(self, record: Json) -> Note:
        places = self.locate(pins_of(record))
        return Note(
            id=record["id"],
            key=record["key"],
            question=text_of(record, "question"),
            insight=text_of(record, "insight"),
            created=text_of(record, "created"),
            kind=text_of(record, "kind", NOTE_KINDS[0]),
            tags=texts_of(record, "tags"),
            ties={tie: texts_of(record, tie) for tie in TIES if texts_of(record, tie)},
            superseded_by=record["superseded_by"],
            sources=[path for path, _ in places],
            changed=[path for path, holds in places if not holds],
        )

    def _entries(self, kind: str) -> list[Json]:
        records = self.index.entries(kind)
        self.locate([pin for record in records for pin in pins_of(record)])  # in one query
        return records

    def notes(self) -> list[Note]:
        """Newest first."""
        notes = map(self.note_from, self._entries("note"))
        return sorted(notes, key=lambda note: (note.created, note.id), reverse=True)

    def mention_unreadable_lines(self) -> None:
        count = self.line_counts().get("")
        if count:
            self.vault.notices.append(
                f"{plural(count, 'line')} of {LOG_FILE} kept, but not understood"
            )

    def current_notes(self) -> list[Note]:
        return [note for note in self.notes() if not note.superseded_by]

    def questions(self) -> list[Question]:
        found = []
        for record in reversed(self.index.entries("question")):
            answers = texts_of(record, "answered_by")
            status = "answered" if answers else "buried" if record.get("buried") else "open"
            key, question, created, detail = (
                text_of(record, f) for f in ("key", "question", "created", "detail")
            )
            found.append(
                Question(
                    key, question, created, texts_of(record, "sources"), detail, status, answers
                )
            )
        return found

    def keyed(self, key: str, *kinds: str) -> Json:
        """The note or question with a key, or with a unique beginning of one."""
        records = [record for kind in kinds for record in self.index.entries(kind)]
        found = [r for r in records if r["key"] == key] or [
            r for r in records if len(key) > 3 and r["key"].startswith(key)
        ]
        if len(found) != 1:
            raise WikimapError(
                f"no {' or '.join(kinds)} has the key {key}; see `wikimap {kinds[0]}s --all`"
            )
        return dict(found[0])

    def edge_records(self, kind: str = "edge") -> list[tuple[Edge, Json]]:
        """Each edge between files as they are named now, with its record; newest first."""
        found: dict[tuple[str, ...], tuple[Edge, Json]] = {}
        for record in reversed(self._entries(kind)):
            (src, src_holds), (dst, dst_holds) = sorted(self.locate(pins_of(record)))
            texts = (
                text_of(record, "relation", DEFAULT_RELATION),
                text_of(record, "rationale"),
                text_of(record, "origin"),
            )
            found.setdefault(
                (src, dst, texts[0]),
                (Edge(src, dst, *texts, fresh=src_holds and dst_holds and src != dst), record),
            )
        return list(found.values())

    def edges(self) -> list[Edge]:
        return [edge for edge, _ in self.edge_records()]

    def fresh_edges(self) -> list[Edge]:
        return [edge for edge in self.edges() if edge.fresh]

    def rejected_pairs(self) -> set[tuple[str, str]]:
        return {(edge.src, edge.dst) for edge, _ in self.edge_records("rejection") if edge.fresh}

    def pages(self) -> dict[str, list[Pin]]:
        """The sources that each pinned page was written from."""
        pages = {}
        for record in self._entries("page"):
            [(path, _)] = self.locate([Pin(record["path"], text_of(record, "sha"), "")])
            pages[path] = pins_of(record)
        return pages

    def vectors(self) -> tuple[dict[str, bytes], list[str]]:
        """The fresh unit vectors by path, and the paths whose vector is stale."""
        stored = self.index.vectors()
        places = self.locate([pin for pin, _ in stored])
        fresh = {path: unit for (path, holds), (_, unit) in zip(places, stored) if holds}
        return fresh, sorted({path for path, _ in places} - fresh.keys())

    def cosines(self, vector: Sequence[float]) -> dict[str, float]:
        """How alike each fresh vector of the same length is to one."""
        from struct import Struct

        query, layout = tuple(unit_vector(vector)), Struct(f"{len(vector)}f")
        found, other_sizes = {}, []
        for path, unit in self.vectors()[0].items():
            if len(unit) != layout.size:
                other_sizes.append(len(unit) // 4)
            elif any(unit):  # for unit vectors the cosine follows from the distance, which C finds
                found[path] = 1 - math.dist(query, layout.unpack(unit)) ** 2 / 2
        if other_sizes:
            sizes = " or ".join(map(str, sorted(set(other_sizes))))
            self.vault.notices.append(
                f"dimensions differ: this vector has {len(vector)}, so "
                f"{plural(len(other_sizes), 'stored vector')} with {sizes} could not be compared"
            )
        return found


# ---- Changing the log ----------------------------------------------------------------------------


def required_text(fields: Json, name: str) -> str:
    if not text_of(fields, name).strip():
        raise WikimapError(f"{name} is missing or empty")
    return text_of(fields, name)


def clean_tags(tags: Iterable[str]) -> list[str]:
    return unique(
        filter(
            None, (caseless(tag.strip().lstrip("#")) for item in tags for tag in item.split(","))
        )
    )


def note_record(memory: Memory, fields: Json, sources: Sequence[File]) -> Json:
    """A new note. `fields` are named as the flags of `note add` are."""
    ties = {}
    for tie in TIES:
        kinds = ("question", "note") if tie == "answers" else ("note",)
        others = [memory.keyed(key, *kinds) for key in texts_of(fields, tie)]
        if others:
            ties[tie] = unique(other["key"] for other in others)
        if others and tie in ("answers", "supersedes") and not fields.get("question"):
            fields = {**fields, "question": others[0]["question"]}
    kind, tags = fields.get("kind") or NOTE_KINDS[0], clean_tags(texts_of(fields, "tags"))
    if kind not in NOTE_KINDS:
        raise WikimapError(f"kind must be one of {', '.join(NOTE_KINDS)}")
    if not sources:
        raise WikimapError("a note needs sources: the documents that it rests on")
    record = {
        "type": "note",
        "question": required_text(fields, "question"),
        "insight": required_text(fields, "insight"),
        "created": now(),
    }
    record = with_pins(record, [file.pin() for file in unique(sources)])
    return {
        **record,
        "key": key_of(record),
        "kind": kind,
        **({"tags": tags} if tags else {}),
        **ties,
    }


def repinned_note(memory: Memory, key: str, sources: Sequence[File]) -> Json:
    """A copy of a note, pinned to the given sources or to its own as they are now."""
    record = memory.keyed(key, "note")
    pins = [file.pin() for file in unique(sources)]
    for path in [] if pins else memory.note_from(record).sources:
        file = memory.index.file(path)
        if not file or not file.sha:
            raise WikimapError(
                f"its source {path} is gone; repin with --sources, or `note rm {key}`"
            )
        pins.append(file.pin())
    saved = {
        name: value
        for name, value in record.items()
        if name not in ("id", "superseded_by", "answered_by", "replaced_by")
    }
    return {**with_pins(saved, pins), "repinned": now()}


def question_record(question: str, sources: Sequence[str], detail: str = "") -> Json:
    record: Json = {
        "type": "question",
        "question": required_text({"question": question}, "question"),
        "created": now(),
    }
    return {
        **record,
        "key": key_of(record),
        "sources": list(sources),
        **({"detail": detail} if detail else {}),
    }


def amendment(key: str, **change: object) -> Json:
    return {"type": "amend", "key": key, "created": now(), **change}


def pair_record(kind: str, first: File, second: File, **fields: str) -> Json:
    if first.path == second.path:
        raise WikimapError(f"both ends are {first.path}; give two different documents")
    return with_pins(
        {"type": kind, "src": "", "dst": "", **fields, "created": now()},
        [first.pin(), second.pin()],
    )


def edge_record(first: File, second: File, fields: Json, origin: str = "claude") -> Json:
    relation = text_of(fields, "relation") or DEFAULT_RELATION
    return pair_record(
        "edge",
        first,
        second,
        relation=relation,
        rationale=required_text(fields, "rationale"),
        origin=origin,
    )


def repinned_edges(memory: Memory, first: File, second: File, fields: Json) -> list[Json]:
    ends = sorted((first.path, second.path))
    records = [
        r
        for edge, r in memory.edge_records()
        if [edge.src, edge.dst] == ends and fields.get("relation") in (None, edge.relation)
    ]
    if not records:
        raise WikimapError(f"no edge joins {ends[0]} and {ends[1]}; see `wikimap edges --all`")
    reason = {"rationale": fields["rationale"]} if fields.get("rationale") else {}
    return [
        {**with_pins(record, [first.pin(), second.pin()]), **reason, "repinned": now()}
        for record in records
    ]


def page_record(page: Pin, sources: Sequence[Pin]) -> Json:
    return with_pins(
        {"type": "page", "path": page.path, "sha": page.sha, "created": now()}, sources
    )


def prune(memory: Memory, kind: str) -> int:
    """Rewrite the log without the stale notes or edges, and without outdated edges and vectors."""
    doomed = {
        identity_of(record) for record in memory.index.entries(kind) if memory.is_outdated(record)
    }
    if not doomed:
        return 0
    lines = read_log(memory.vault)
    identities = [identity_of(r) if r.get("type") in REQUIRED_TEXT else () for _, r in lines]
    last = {identity: at for at, identity in enumerate(identities)}
    kept = [
        line.data
        for at, (line, identity) in enumerate(zip(lines, identities))
        if identity not in doomed
        and (identity[:1] not in (("edge",), ("embed",)) or last[identity] == at)
    ]
    memory.vault.write(LOG_FILE, log_bytes(kept))
    memory.sync()
    return len(doomed)


def carried_log(
    memory: Memory, moved: Callable[[str], str], edited: dict[str, tuple[Pin, Pin]]
) -> bytes | None:
    """The log as it must be once files have moved or had only their links edited.

    `edited` has each such file's pin before and after. None if the log can stay as it is.
    """

    def carried(pin: Pin) -> Pin:
        is_touched = pin.path in edited or moved(pin.path) != pin.path
        path = pin.path if is_touched else memory.locate([pin])[0][0]
        if path in edited and pin_holds(pin, edited[path][0]):
            pin = edited[path][1]
        return pin if moved(path) == path else pin._replace(path=moved(path))

    def updated(record: Json) -> Json:
        pins = pins_of(record)
        if list(map(carried, pins)) != pins:
            record = with_pins(record, list(map(carried, pins)))
        if record["type"] == "page":
            page = carried(Pin(record["path"], text_of(record, "sha"), ""))
            return {**record, "path": page.path, "sha": page.sha}
        if record["type"] == "question" and texts_of(record, "sources"):
            return {**record, "sources": list(map(moved, texts_of(record, "sources")))}
        return record

    lines = read_log(memory.vault)
    records = [
        updated(line.record) if line.record.get("type") in REQUIRED_TEXT else line.record
        for line in lines
    ]
    if records == [line.record for line in lines]:
        return None
    return log_bytes(
        line.data if new == line.record else encode_record(new) for line, new in zip(lines, records)
    )


# ==================================================================================================
# Search
# ==================================================================================================
# A query word stands for a family of indexed words, and a family is scored as one term. Documents
# are ranked by BM25, and the best of them again by their best passage and by the words that the
# very best have in common. Nothing here lists words: how much a word matters comes from the vault.

# ---- Parsing -------------------------------------------------------------------------------------

QUERY_PART = r'(?:(title|path|heading|tag|type|not):(?=\S))?(?:"([^"]*)"(?!\w)|(\S+))'


class Keyword(Record):
    """What stands between spaces or quotes in a query."""

    text: str
    is_phrase: bool


class Query(Record):
    text: str
    keywords: list[Keyword]
    filters: list[tuple[str, str]]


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
    holders = index.files_by_id(index.holders(words[:MAX_QUERY_TERMS], as_prefix=True))
    return {file.id for file in holders.values() if has_phrase(file)}


def allowed_files(index: Index, filters: Sequence[tuple[str, str]]) -> set[int] | None:
    """The files that pass every filter; None if there are no filters."""
    allowed = index.filtered("path", "") if filters else set()
    for name, value in filters:
        if name == "type" and value.lower() not in KINDS:
            raise WikimapError(f"there is no type:{value}; the types are {', '.join(KINDS)}")
        if name != "not":
            allowed &= index.filtered(name, fold(value.lstrip("#") if name == "tag" else value))
        elif value.isalnum() and len(words_of(value)) == 1:
            family = [
                word
                for word, weight in relatives(index, words_of(value)[0]).items()
                if weight >= SAME_STEM
            ]
            allowed -= {file for word in family for file in index.holders([word])}
        else:
            allowed -= files_with_phrase(index, value)
    return allowed if filters else None


# ---- Word families -------------------------------------------------------------------------------

# How much an indexed word counts towards the query word that it resembles.
SAME_STEM, SAME_ROOT, CONTAINS, SAME_START = 0.85, 0.6, 0.3, 0.15
MAX_RELATIVES = 24
LONE_CHARACTER = 0.4  # beside the pairs of a run: each Han character, a Hangul word's first one
WORD_ENDING = 0.5  # the last pair of a Hangul word, which is mostly a particle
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
    is_inflected = not word.isascii() and shared >= max(3, longer - 2)
    if is_inflected or shared >= max(4, 0.7 * shorter, 0.5 * longer):
        return SAME_ROOT
    return CONTAINS if shared == len(word) >= 4 else SAME_START if shared >= 5 else 0.0


def _prefixed_relatives(index: Index, word: str, clitics: Sequence[str]) -> dict[str, float]:
    found: dict[str, float] = {}
    for core in [word[len(c) :] for c in clitics if word.startswith(c) and len(word) - len(c) >= 3]:
        for clitic in clitics:
            for other in index.words_starting(clitic + core[:3]):
                bare = other[len(clitic) :]
                shared = shared_prefix(bare, core)
                if len(core) - shared <= 2 and len(bare) - shared <= 3:
                    found[other] = max(
                        found.get(other, 0), SAME_STEM if bare == core else SAME_ROOT
                    )
    return found


def _suffixed_relatives(index: Index, word: str) -> dict[str, float]:
    stem = index.stems([word])[0] if word.isascii() else ""
    start = word[: min(4, max(2, len(stem) - 1))] if stem else word[:3]
    found = {other: _likeness(word, other) for other in index.words_starting(start)}
    forms = [x for x in found if stem and x.startswith(stem[:-1]) and len(x) <= 2 * len(stem) + 2]
    found.update((form, SAME_STEM) for form, its in zip(forms, index.stems(forms)) if its == stem)
    return {other: weight for other, weight in found.items() if weight or other == word}


def relatives(index: Index, word: str) -> dict[str, float]:
    """The indexed words that count towards a query word. `x*` is every word that starts with x."""
    if is_unspaced(word):
        if len(word) > 1:
            return {word: 1.0}
        return {word: 1 - CONTAINS, word + "*": CONTAINS} if is_hangul(word) else {word + "*": 1.0}
    if len(word) < 3 or word.isdigit():
        return dict.fromkeys(index.frequencies([word]), 1.0)
    if "\u05d0" <= word < "\u0700":
        found = _prefixed_relatives(index, word, ["", *PROCLITICS[ord(word[0]) >> 8].split()])
    else:
        found = _suffixed_relatives(index, word)
    if word in found:
        found[word] = 1.0
    counts = index.frequencies(found)
    best = sorted(found, key=lambda other: (-found[other], -counts[other], other))
    return {other: found[other] for other in best[:MAX_RELATIVES]}


def is_hangul(word: str) -> bool:
    return "\uac00" <= word < "\ud7a4"


def _respelling(index: Index, word: str, has_relatives: bool) -> str:
    """The likeliest word that an absent one is a slip for, or two words that lack their space."""
    if len(word) >= 5 and word.isalpha():
        ends = word[: (len(word) - 1) // 2], word[len(word) // 2 + 1 :]  # one of them is intact
        near = index.words_containing(ends, len(word) - 1, len(word) + 1)
        slips = [other for other in sorted(near) if one_edit_apart(word, other)]
        if slips:
            return max(slips, key=near.__getitem__)
    splits = [(word[:at], word[at:]) for at in range(3, len(word) - 2)] if not has_relatives else []
    counts = index.frequencies(chain.from_iterable(splits))
    sound = [split for split in splits if all(part in counts for part in split)]
    return (
        " ".join(max(sound, key=lambda split: min(map(counts.__getitem__, split)))) if sound else ""
    )


def _retyped(index: Index, typed: str) -> str:
    """A word typed in the wrong keyboard mode, if it is absent and what it would be is not."""
    if typed.isascii():
        is_absent = len(typed) >= 4 and not index.frequencies([typed.lower()])
        other = other_keyboard(typed) if is_absent else ""
        is_present = len(other) > 1 and index.frequencies([other[:2]])
        return other if is_present and not index.words_starting(typed.lower()) else ""
    other = other_keyboard(typed).lower()
    if len(typed) < 2 or len(other) < 3 or not index.frequencies([other]):
        return ""
    return "" if all(map(is_hangul, typed)) and index.frequencies([typed[:2]]) else other


class Sought(Record):
    """One word of a keyword, with what it is searched as."""

    word: str
    family: dict[str, float]
    weight: float
    is_main: bool = True  # false for a lone character that only adds to the score


def _sought_unspaced(index: Index, run: str) -> list[Sought]:
    pairs = words_of_run(run)[:-1] or [run]
    weights = [
        WORD_ENDING if is_hangul(run) and 0 < at == len(pairs) - 1 else 1.0
        for at in range(len(pairs))
    ]
    lone = (
        ""
        if len(run) == 1
        else run[0]
        if is_hangul(run)
        else [char for char in run if char >= "\u3400"]
    )
    sought = [
        Sought(pair, relatives(index, pair), weight, True) for pair, weight in zip(pairs, weights)
    ]
    return sought + [Sought(char, relatives(index, char), LONE_CHARACTER, False) for char in lone]


def _sought_word(index: Index, word: str, may_repair: bool) -> tuple[list[Sought], str]:
    family = relatives(index, word)
    if not may_repair or max(family.values(), default=0) >= SAME_STEM:
        return [Sought(word, family, 1.0, True)], ""
    repair = _respelling(index, word, bool(family))
    if " " in repair:
        return [Sought(part, relatives(index, part), 0.7, True) for part in repair.split()], repair
    if repair:
        return [Sought(repair, {**family, **relatives(index, repair)}, 1.0, True)], repair
    if len(word) >= 2 and not any(other.startswith(word) for other in family):
        inside = index.words_containing([word]) if len(word) > 2 else index.words_starting(word)
        family.update(dict.fromkeys(_commonest(inside), SAME_ROOT))
    return [Sought(word, family, 1.0, True)], ""


def _commonest(counts: dict[str, int]) -> list[str]:
    return sorted(counts, key=lambda word: (-counts[word], word))[:MAX_RELATIVES]


def _version_start(index: Index, number: str) -> Sought:
    """The first number of a version, which may be joined to a name: v1.2, python3.11."""
    named = index.words_containing([number])
    named = {
        word: named[word]
        for word in named
        if word.endswith(number) and word[: -len(number)].isalpha()
    }
    return Sought(
        number, {**relatives(index, number), **dict.fromkeys(_commonest(named), SAME_STEM)}, 1.0
    )


def sought_words(index: Index, keyword: Keyword, may_repair: bool) -> tuple[list[Sought], str]:
    """The words to search for a keyword, and how it was respelled, if it was."""
    typed = composed(keyword.text).strip("?!.,")
    retyped = _retyped(index, typed) if may_repair and typed.isalpha() else ""
    sought, shown, is_repaired = [], [], bool(retyped)
    for run in runs_of(retyped or keyword.text):
        words = words_of_run(run)
        if is_unspaced(run):
            sought += _sought_unspaced(index, run)
            shown.append(run)
            continue
        for word in words[:1] if len(words) < 2 or index.frequencies(words[:1]) else words[1:]:
            found, repair = _sought_word(index, word, may_repair)
            if len(word) == 1 and word.isalpha() and (not run.isupper() or run == "I"):
                found = [entry._replace(is_main=False, weight=0.0) for entry in found]
            elif not sought and word.isdigit() and typed.startswith(word + "."):
                found = [_version_start(index, word)]
            sought += found
            shown.append(repair or word)
            is_repaired = is_repaired or bool(repair)
    return sought, " ".join(shown) if is_repaired else ""


# ---- Scoring -------------------------------------------------------------------------------------

SATURATION, LENGTH_DISCOUNT = 2.0, 0.85  # BM25's k1 and b
FIELD_WEIGHTS = {NAMES: 3.0, HEADINGS: 1.5, LABELS: 0.5}  # against one use in the text
COMMON_SHARE, COMMON_FILES = 0.5, 50  # a word in more files than both is left out of a long query
RERANKED = 40
PASSAGE_WORDS = 80
PASSAGE_LUCK = 0.12  # the longer a document, the likelier that some passage matches by chance
NEAR_WORDS, NEAR_WEIGHT = 4, 0.3  # for neighbours in the query that stay neighbours in the text
JOINED_WEIGHT = 1.5  # the same, for the parts of an identifier
FEEDBACK_FILES, FEEDBACK_WORDS, FEEDBACK_WEIGHT = 4, 12, 0.3
FEEDBACK_SHARE = 0.15  # of the files: a word in more is no feedback
SHORT_QUERY_TERMS = 3
WEAK_CONFIDENCE = 0.21


class Term:
    """A word's family, with where it occurs and how much it tells."""

    def __init__(self, corpus: Corpus, sought: Sought) -> None:
        self.word, self.family = sought.word, sought.family
        self.postings = [(corpus.postings(word), weight) for word, weight in sought.family.items()]
        self.counts: dict[int, float] = {}  # by file: its uses, weighted by field and length
        self.named: dict[int, float] = {}  # the files that have it in their name
        self.weight = sought.weight * self._count(corpus)
        self._places: dict[int, list[tuple[int, float]]] = {}

    def _count(self, corpus: Corpus) -> float:
        """Fill in the counts, and return the term's weight."""
        counts, lengths, slope = self.counts, corpus.lengths, LENGTH_DISCOUNT / corpus.mean_length
        files = uses = 0.0
        for postings, weight in self.postings:  # the closest relative comes first
            known = len(counts)
            for row, count in Counter(postings.rows).items():
                file, field = divmod(row, FIELDS)
                if field == BODY:
                    value = weight * count / (1 - LENGTH_DISCOUNT + slope * lengths[file])
                else:
                    value = weight * FIELD_WEIGHTS[field] * min(count, 1 if field == NAMES else 2)
                    if field == NAMES:
                        self.named.setdefault(file, weight)
                counts[file] = counts.get(file, 0.0) + value
            files += weight * (len(counts) - known)
            uses += weight * len(postings.rows)
        return term_weight(self.word, files, uses, corpus.size)

    @cached_property
    def holders(self) -> Collection[int]:
        """The files that have the word itself, and not merely one that begins like it."""
        word, rows = self.word, []
        for other, (postings, weight) in zip(self.family, self.postings):
            is_form = weight >= (SAME_STEM if word.isascii() else SAME_ROOT)
            if is_form or word in other or (word.startswith(other) and weight >= SAME_ROOT):
                rows.append(postings.rows)
        if len(rows) == len(self.postings):
            return self.counts
        return {row // FIELDS for row in set(chain.from_iterable(rows))}

    def places(self, file: int) -> list[tuple[int, float]]:
        """Each offset in a file's text at which the family occurs, with its weight."""
        if file not in self._places:
            row, found = file * FIELDS + BODY, []
            for (rows, offsets), weight in self.postings if file in self.counts else ():
                found += [
                    (at, weight) for at in offsets[bisect_left(rows, row) : bisect_right(rows, row)]
                ]
            self._places[file] = sorted(found)
        return self._places[file]


def term_weight(word: str, files: float, uses: float, total: int) -> float:
    """Inverse document frequency, and two more signs that a word is not a mere function word.

    A word of substance comes in bursts, in fewer files than chance would put it; and it is long.
    """
    rarity = math.log(1 + (total - files + 0.5) / (files + 0.5)) ** 0.8
    by_chance = total * (1 - math.exp(-uses / total))
    burst = math.sqrt(1 + math.log(max(1.0, by_chance / files))) if files else 1.0
    length = min(1.0, len(word) / 6) ** 0.75 if word.isalpha() and not is_unspaced(word) else 1.0
    return float(rarity * burst * length)


def saturated(count: float) -> float:
    """BM25's curve: each further use of a word adds less."""
    return (SATURATION + 1) * count / (count + SATURATION)


class Corpus:
    """The index, as all the phrasings of one search see it."""

    def __init__(self, index: Index) -> None:
        self.index, self.size, self.lengths = index, max(1, index.file_count()), index.word_counts()
        self.mean_length = max(1.0, sum(self.lengths) / self.size)
        self.postings = lru_cache(maxsize=None)(index.postings)
        self._terms: dict[tuple[str, float], Term] = {}

    def length_factor(self, file: int) -> float:
        return 1 - LENGTH_DISCOUNT + LENGTH_DISCOUNT * self.lengths[file] / self.mean_length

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


class Match(Record):
    """A keyword, and the files that have it."""

    keyword: Keyword
    terms: list[Term]  # none if it is too common to search for
    files: Collection[int]
    df: int
    repaired: str


def _rarest_keywords(index: Index, keywords: Sequence[Keyword]) -> Sequence[Keyword]:
    if len(keywords) <= MAX_QUERY_TERMS:
        return keywords
    words = {keyword: words_of(keyword.text) or [""] for keyword in keywords}
    counts = index.frequencies(set(chain.from_iterable(words.values())))
    rarity = {
        keyword: min(counts.get(word, math.inf) for word in words[keyword]) for keyword in words
    }
    return sorted(keywords, key=rarity.__getitem__)[:MAX_QUERY_TERMS]


def _worth_searching(
    sought: Sequence[Sought], counts: dict[str, int], size: int
) -> dict[str, Sought]:
    """The words of a query without those that most files have, unless there are no others."""
    is_long = len(sought) > SHORT_QUERY_TERMS
    limit = max(COMMON_FILES, COMMON_SHARE * size) if is_long else math.inf
    wanted = [entry for entry in sought if entry.weight and counts.get(entry.word, 0) <= limit]
    if not any(entry.family for entry in wanted):
        wanted += [entry._replace(weight=1.0, is_main=True) for entry in sought if entry.family]
    chosen: dict[str, Sought] = {}
    for entry in sorted(wanted, key=lambda entry: -entry.weight)[: 4 * MAX_QUERY_TERMS]:
        chosen.setdefault(entry.word, entry)
    return chosen


def match_keywords(corpus: Corpus, keywords: Sequence[Keyword]) -> tuple[list[Term], list[Match]]:
    """All the terms to score by, and what each keyword matches."""
    index, may_repair = corpus.index, len(keywords) < MAX_QUERY_TERMS / 2
    keywords = _rarest_keywords(index, keywords)
    found = [sought_words(index, each, may_repair and not each.is_phrase) for each in keywords]
    everything = [entry for sought, _ in found for entry in sought]
    counts = index.frequencies(entry.word for entry in everything)
    chosen = _worth_searching(everything, counts, corpus.size)
    matches = []
    for keyword, (sought, repaired) in zip(keywords, found):
        kept = [chosen[entry.word] for entry in sought if entry.word in chosen]
        terms = [corpus.term(entry) for entry in kept if entry.is_main]
        if terms or keyword.is_phrase:
            files = files_with_phrase(index, keyword.text) if keyword.is_phrase else _having(terms)
            matches.append(Match(keyword, terms, files, 0 if repaired else len(files), repaired))
        elif any(entry.weight for entry in sought):
            df = min(counts.get(entry.word, 0) for entry in sought)
            matches.append(Match(keyword, [], (), df, repaired))
    return list(map(corpus.term, chosen.values())), matches


class Passage(Record):
    score: float
    start: int  # an offset in the file's words


class Phrasing:
    """One wording of a question, scored against every file."""

    def __init__(self, corpus: Corpus, query: Query) -> None:
        self.corpus, self.query = corpus, query
        self.terms, self.matches = match_keywords(corpus, query.keywords)
        self.allowed = allowed_files(corpus.index, query.filters)
        phrases = [set(m.files) for m in self.matches if m.keyword.is_phrase and m.files]
        if phrases:
            having = set.intersection(*phrases) or set.union(*phrases)
            self.allowed = having if self.allowed is None else self.allowed & having
        self.documents = self._score_documents()  # BM25, by file
        self.passages: dict[int, Passage] = {}
        self.feedback: dict[int, float] = {}
        for file in corpus.best(self.documents, RERANKED) if self.terms else ():
            self.passages[file] = self._best_passage(file)

    def _score_documents(self) -> dict[int, float]:
        scores: dict[int, float] = {}
        for term in self.terms:
            peak = term.weight * (SATURATION + 1)
            for file, count in term.counts.items():
                scores[file] = scores.get(file, 0.0) + peak * count / (count + SATURATION)
        if self.allowed is None or (
            self.query.keywords and not self.terms and not any(m.files for m in self.matches)
        ):
            return scores
        return {
            file: scores.get(file, 1.0) for file in self.allowed if file in scores or not self.terms
        }

    @cached_property
    def _neighbours(self) -> list[tuple[Term, Term, int, float]]:
        """Each two terms that follow one another, how far apart they may be, and their worth."""
        sequence = [(term, match) for match in self.matches for term in match.terms]
        pairs = []
        for (first, match), (second, other) in zip(sequence, sequence[1:]):
            is_joined = match is other and not is_unspaced(first.word)
            reach, weight = (1, JOINED_WEIGHT) if is_joined else (NEAR_WORDS, NEAR_WEIGHT)
            if first is not second:
                pairs.append((first, second, reach, weight * min(first.weight, second.weight)))
        return pairs

    def _best_passage(self, file: int) -> Passage:
        """Passages overlap by half. Neighbouring terms also add to the document's score."""
        step = PASSAGE_WORDS // 2
        scores: dict[int, float] = defaultdict(float)
        floor = 0.0  # what the file's name gives to every passage
        for term in self.terms:
            counts: dict[int, float] = defaultdict(float)
            for at, weight in term.places(file):
                counts[at // step] += weight
                counts[at // step - 1] += weight
            named = term.named.get(file, 0.0)
            base = 2 * term.weight * named / (named + 1)
            floor += base
            for passage, count in counts.items():
                scores[passage] += 2 * term.weight * (count + named) / (count + named + 1) - base
        for first, second, reach, worth in self._neighbours:
            near = _followed_by(first.places(file), second.places(file), reach)
            self.documents[file] += worth * saturated(len(near))
            for passage in {at // step - back for at in near for back in (0, 1)}:
                scores[passage] += worth
        best = max(scores, key=scores.__getitem__, default=0)
        return Passage(floor + scores[best], max(0, best * step))

    @cached_property
    def scores(self) -> dict[int, float]:
        """Each file's score as a document and by its best passage, each scaled to its maximum."""
        documents = {
            **self.documents,
            **{file: self.documents[file] + gain for file, gain in self.feedback.items()},
        }
        passages = {
            file: p.score / (200 + self.corpus.lengths[file]) ** PASSAGE_LUCK
            for file, p in self.passages.items()
        }
        top, top_passage = (
            2 * max(documents.values(), default=1),
            2 * max(passages.values(), default=0) or 1,
        )
        scores = {file: score / top for file, score in documents.items()}
        for file, score in passages.items():
            scores[file] += score / top_passage
        return scores

    def _shared_words(self) -> dict[str, float]:
        """The words, besides the query's, that the best passages share, with their support."""
        index, scores = self.corpus.index, self.scores
        best = self.corpus.best({file: scores[file] for file in self.passages}, FEEDBACK_FILES)
        support: dict[str, list[float]] = defaultdict(list)
        for file in index.files_by_id(best).values():
            start = max(0, self.passages[file.id].start - PASSAGE_WORDS // 2)
            words = words_between(index.load(file), start, start + 2 * PASSAGE_WORDS)
            for word, count in Counter(words).items():
                support[word].append(scores[file.id] ** 4 * count / (count + 1))
        asked = {word for term in self.terms for word in term.family}
        shared = (word for word in support if len(support[word]) > 1 and len(word) > 1)
        return {word: math.fsum(support[word]) for word in shared if word not in asked}

    def add_feedback(self) -> None:
        """Favour the files that have the rare words which the best passages share."""
        corpus, support = self.corpus, self._shared_words()
        counts = corpus.index.frequencies(support)
        rare = [word for word in counts if counts[word] < FEEDBACK_SHARE * corpus.size]
        worth = {word: support[word] * math.log(corpus.size / counts[word]) for word in rare}
        best = sorted(worth, key=lambda word: (-worth[word], word))[:FEEDBACK_WORDS]
        for word in best:
            rows = corpus.postings(word).rows
            weight = term_weight(word, counts[word], len(rows), corpus.size)
            weight *= FEEDBACK_WEIGHT * worth[word] / worth[best[0]]
            for file in self.passages:
                uses = bisect_left(rows, (file + 1) * FIELDS) - bisect_left(rows, file * FIELDS)
                gain = weight * saturated(uses / corpus.length_factor(file))
                self.feedback[file] = self.feedback.get(file, 0.0) + gain
        del self.scores

    @cached_property
    def _searched(self) -> list[Match]:
        return [match for match in self.matches if match.terms or match.keyword.is_phrase]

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

    @cached_property
    def is_weak(self) -> bool:
        """Whether the best passage has little of the query, or hardly stands out from the rest."""
        scores = self.scores
        if not scores or not self.terms:
            return not scores
        ranked = self.corpus.best({file: scores[file] for file in self.passages}, 5)
        main = [term for match in self.matches for term in match.terms]
        if len(main) <= SHORT_QUERY_TERMS:
            found, keywords = self.coverage(ranked[0])
            return found < keywords
        share = self.passages[ranked[0]].score / sum(term.weight for term in self.terms)
        lead = 1 - scores[ranked[4]] / scores[ranked[0]] if len(ranked) == 5 else 0.6
        return share * lead < WEAK_CONFIDENCE

    def explanation(self, file: int) -> Json:
        terms = {
            term.word: {"weight": round(term.weight, 2), "uses": round(term.counts[file], 2)}
            for term in self.terms
            if file in term.counts
        }
        return {
            "document": round(self.documents.get(file, 0.0), 2),
            "passage": round(self.passages.get(file, Passage(0.0, 0)).score, 2),
            "feedback": round(self.feedback.get(file, 0.0), 2),
            "terms": terms,
        }


def _followed_by(first: Places, second: Places, reach: int) -> list[int]:
    """Where one term has the other within reach after it or, if the reach is loose, before."""
    gaps = [1] if reach == 1 else [-1, *range(1, reach + 1)]
    starts = {at - gap for at, _ in second for gap in gaps} if first else set()
    return [at for at, _ in first if at in starts]


def _having(terms: Sequence[Term]) -> Collection[int]:
    """The files that have a keyword: all of its words, or a good share of its character pairs."""
    if len(terms) == 1:
        return terms[0].holders
    is_run = any(is_unspaced(term.word) for term in terms)
    enough = min(len(terms) / 2, 2 + len(terms) / 8) if is_run else len(terms)
    return {
        file
        for file, count in Counter(chain.from_iterable(t.holders for t in terms)).items()
        if count >= enough
    }


def words_between(stored: Stored, start: int, end: int) -> list[str]:
    """A stretch of a document's words, found without splitting all of its text into words."""
    starts = [0, *accumulate(stored.line_words)]
    first, last = bisect_right(starts, start) - 1, bisect_left(starts, end)
    words = words_of("\n".join(stored.document.text.split("\n", last)[first:last]))
    return words[start - starts[first] : end - starts[first]]


class Ranking(Record):
    corpus: Corpus
    phrasings: list[Phrasing]
    parts: list[dict[int, float]]  # the scores by each phrasing, and then by the vector
    scores: dict[int, float]

    @property
    def is_weak(self) -> bool:
        return all(phrasing.is_weak for phrasing in self.phrasings)

    def best(self, count: int) -> list[File]:
        ids = self.corpus.best(self.scores, count)
        return list(map(self.corpus.index.files_by_id(ids).__getitem__, ids))


def _queries(texts: Sequence[str]) -> list[Query]:
    """The phrasings of a search. An argument that has only filters holds for all of them."""
    parsed = [parse_query(well_formed(text)) for text in texts]
    shared = [each for query in parsed if not query.keywords for each in query.filters]
    queries = [query._replace(filters=query.filters + shared) for query in parsed if query.keywords]
    if not queries and not shared:
        raise WikimapError('the query is empty; try: wikimap search "a question"')
    return queries or [Query(" ".join(query.text for query in parsed), [], shared)]


def _vector_scores(index: Index, cosines: dict[str, float], query: Query) -> dict[int, float]:
    """The nearest files, scaled from the nearest down to those that are no nearer than most."""
    nearest = sorted(cosines, key=lambda path: (-cosines[path], path))[:RERANKED]
    high, low = cosines[nearest[0]], cosines[nearest[-1]]
    low = low if len(nearest) == RERANKED and low < high else min(0.0, low)
    allowed = allowed_files(index, query.filters)
    files = [file for file in map(index.find, nearest) if allowed is None or file.id in allowed]
    return {f.id: (cosines[f.path] - low) / (high - low) for f in files if cosines[f.path] > low}


def rank(index: Index, texts: Sequence[str], cosines: dict[str, float] | None = None) -> Ranking:
    """Fuse the phrasings, and the cosines of a vector, by summing their scaled scores."""
    corpus, queries = Corpus(index), _queries(texts)
    phrasings = [Phrasing(corpus, query) for query in queries]
    if len(phrasings) == 1 and len(phrasings[0].terms) > 1:  # rewrites are better than feedback
        phrasings[0].add_feedback()
    parts = [phrasing.scores for phrasing in phrasings]
    parts += [_vector_scores(index, cosines, queries[0])] if cosines else []
    scores = dict(parts[0])
    for part in parts[1:]:
        for file, score in part.items():
            scores[file] = scores.get(file, 0.0) + score
    return Ranking(corpus, phrasings, parts, scores)


# ---- Excerpts ------------------------------------------------------------------------------------

EXCERPT_CHARS = 510  # for each result on average; the likelier a result, the larger its share
MIN_EXCERPT_CHARS, MAX_EXCERPT_CHARS = 40, 3000
SHARE_POWER = 8  # a result with 0.9 of the best score is under half as likely
EXCERPT_LINE_CHARS = 240  # a longer line is taken sentence by sentence
CONTEXT_RESULTS, CONTEXT_LINES = 3, 2
# What a term gives to a piece when it stands nearby (halving with distance) or in its heading.
NEARBY_WORTH, NEARBY_WORDS, HEADING_WORTH = 0.8, 40, 0.4
LOCAL_RARITY = 0.3
FAINT_SHARE = 0.15  # of the best piece's score: a piece with less is not worth its characters
SENTENCE = r".{20,300}?(?:[.!?;] |[。！？]|$)|.{1,200}\S{0,100}"


class Piece(Record):
    """A line, or a sentence of a long one."""

    line: int
    start: int  # its columns
    end: int
    first_word: int  # its offsets in the document's words
    end_word: int


class Block(Record):
    first: int  # lines of the document's text
    last: int
    focus: int  # the line that matches best
    text: str


def cut_around(line: str, column: int, width: int) -> str:
    start = max(0, min(column - width // 3, len(line) - width))
    return line[start : start + width]


def excerpt_shares(scores: Sequence[float], total: float) -> list[int]:
    """Divide characters among results by how likely each is to be the one that is wanted."""
    odds = [(score / scores[0]) ** SHARE_POWER for score in scores]
    spare = max(0.0, total - MIN_EXCERPT_CHARS * len(scores)) / (sum(odds) or 1)
    return [min(MAX_EXCERPT_CHARS, MIN_EXCERPT_CHARS + int(spare * share)) for share in odds]


class Excerpter:
    """Picks the parts of a document that best show why it was found."""

    def __init__(self, index: Index, file: File, ranking: Ranking) -> None:
        self.document, line_words = index.load(file)
        self.lines = self.document.text.split("\n")
        self.starts = [0, *accumulate(line_words)]  # the offset of each line's first word
        self.section_lines = [section.line for section in self.document.sections]
        self.section_lines.append(len(self.lines) + 1)
        self.body_line = self.document.text.count("\n", 0, frontmatter_end(self.document.text)) + 1
        terms = unique(term for phrasing in ranking.phrasings for term in phrasing.terms)
        found = [(term.weight, term.places(file.id)) for term in terms]
        # A term that is all over this document says little about where to look in it.
        self.terms = [(weight / len(at) ** LOCAL_RARITY, at) for weight, at in found if at]

    def _spots(self, count: int) -> list[int]:
        """The offsets around which most of the query is found; without any, the body's start."""
        scores: dict[int, float] = defaultdict(float)
        centres: dict[int, int] = {}
        for weight, places in sorted(self.terms, key=itemgetter(0), reverse=True):
            best: dict[int, float] = {}
            for at, closeness in places:
                for window in at // NEARBY_WORDS, at // NEARBY_WORDS - 1:
                    centres.setdefault(window, at)
                    best[window] = max(closeness, best.get(window, 0.0))
            for window, closeness in best.items():
                scores[window] += weight * closeness
        windows = sorted(scores, key=lambda window: (-scores[window], window))
        spots = unique(centres[window] for window in windows)[:count]
        return spots or [self.starts[self.body_line - 1]]

    def _pieces(self, line: int) -> Iterator[Piece]:
        text, word = self.lines[line - 1], self.starts[line - 1]
        if len(text) > EXCERPT_LINE_CHARS:
            for sentence in pattern(SENTENCE).finditer(text):
                first, word = word, word + spaced_words(sentence[0]).count(" ")
                yield Piece(line, *sentence.span(), first, word)
        elif text.strip():
            yield Piece(line, 0, len(text), word, self.starts[line])

    def _candidates(self, chars: int) -> list[Piece]:
        """The pieces around the best spots, in order. More room is worth a wider look."""
        spots = sorted(self._spots(2 + chars // 100))
        reach = min(2 * NEARBY_WORDS, 10 + chars // 12)
        lines: set[int] = set()
        for at in spots:
            first, last = (bisect_right(self.starts, max(0, at + d)) for d in (-reach, reach))
            lines.update(range(first, min(last, len(self.lines), first + 4 * reach) + 1))
        return [
            piece
            for piece in chain.from_iterable(map(self._pieces, sorted(lines)))
            if bisect_left(spots, piece.first_word - reach)
            < bisect_right(spots, piece.end_word + reach)
        ]

    def _score(self, piece: Piece) -> tuple[float, bool]:
        """A piece's worth, and whether a term is in the piece itself."""
        line, _, _, first, end = piece
        position = bisect_right(self.section_lines, line)
        section = self.document.sections[position - 1]
        section_start = self.starts[section.line - 1]
        section_end = self.starts[self.section_lines[position] - 1]
        heading_end = self.starts[section.line] if section.level else section_start
        score, has_term = 0.0, False
        for weight, places in self.terms:
            best, at = 0.0, bisect_left(places, (first,))
            for offset, closeness in places[max(0, at - 1) : at + 3]:
                if first <= offset < end:
                    best, has_term = max(best, closeness), True
                elif section_start <= offset < section_end:
                    distance = first - offset if offset < first else offset - end
                    best = max(best, closeness * NEARBY_WORTH * 0.5 ** (distance / NEARBY_WORDS))
                if offset >= end:
                    break
            if best < HEADING_WORTH:
                at = bisect_left(places, (section_start,))
                if at < len(places) and places[at][0] < heading_end:
                    best = max(best, HEADING_WORTH * places[at][1])
            score += weight * best
        if first < heading_end or line < self.body_line:  # the result names its heading anyway
            score *= 0.6
        return score, has_term

    def blocks(self, chars: int, context: int) -> list[Block]:
        """Verbatim blocks of about `chars` in all, best first.

        The best piece comes with as much of some lines of context as fits.
        """
        scores = {piece: self._score(piece) for piece in self._candidates(chars)}
        ranked = sorted(scores, key=lambda piece: -scores[piece][0])
        if not ranked:
            return []
        best = next((piece for piece in ranked if scores[piece][1]), ranked[0])
        around = [piece for piece in ranked if context and abs(piece.line - best.line) <= context]
        floor = FAINT_SHARE * scores[best][0]
        chosen: list[Piece] = []
        for piece in unique([best, *around, *(p for p in ranked if scores[p][0] > floor)]):
            size = piece.end - piece.start + 2
            if size <= chars or not chosen:
                chosen.append(piece)
                chars -= size
        order = {piece: place for place, piece in enumerate(chosen)}
        groups = [(min(group, key=order.__getitem__), group) for group in self._grouped(chosen)]
        groups.sort(key=lambda entry: order[entry[0]])
        return [self._block(group[0], group[-1], focus) for focus, group in groups]

    def with_lines(self, block: Block, count: int) -> Block:
        """A one-piece block with whole lines around it, as far as they are not long."""
        first = last = block.focus
        while (
            first > max(1, block.focus - count) and len(self.lines[first - 2]) <= MAX_EXCERPT_CHARS
        ):
            first -= 1
        while (
            last < min(len(self.lines), block.focus + count)
            and len(self.lines[last]) <= MAX_EXCERPT_CHARS
        ):
            last += 1
        if not count or len(self.lines[block.focus - 1]) > MAX_EXCERPT_CHARS:
            return block
        return Block(first, last, block.focus, "\n".join(self.lines[first - 1 : last]).rstrip("\n"))

    def _grouped(self, pieces: Iterable[Piece]) -> list[list[Piece]]:
        """Pieces in runs that have nothing but white space between them."""
        groups: list[list[Piece]] = []
        for piece in sorted(pieces):
            if groups and self._follows(groups[-1][-1], piece):
                groups[-1].append(piece)
            else:
                groups.append([piece])
        return groups

    def _follows(self, before: Piece, piece: Piece) -> bool:
        if piece.line == before.line:
            return piece.start == before.end
        if (
            piece.start
            or before.end < len(self.lines[before.line - 1])
            or piece.line > before.line + 3
        ):
            return False
        return not "".join(self.lines[before.line : piece.line - 1]).strip()

    def _block(self, first: Piece, last: Piece, focus: Piece) -> Block:
        lines = self.lines[first.line - 1 : last.line]
        lines[-1] = lines[-1][: last.end]
        lines[0] = lines[0][first.start :]
        return Block(first.line, last.line, focus.line, "\n".join(lines))


# ---- Saved notes ---------------------------------------------------------------------------------

MAX_NOTES = 3
NOTES_EXAMINED = 30
NOTE_COVERAGE = 0.45  # of the query's weight, for a note to answer it; each sign below adds to it
TELLING_BONUS, SOURCE_BONUS = 0.07, 0.12  # for each telling word; for a source that is a top result
INSIGHT_WORTH, UNKNOWN_WORTH = 0.85, 0.4  # of a word found in the insight alone; or found nowhere


class NoteTerm(Record):
    term: Term
    weight: float
    in_question: set[int]  # the entries of the notes that have it there
    in_insight: set[int]
    is_common: bool


def _note_term(corpus: Corpus, term: Term, note_count: int) -> NoteTerm:
    word, total = term.word, corpus.size + note_count
    rows = corpus.index.notes_with(word)
    if len(word) > 4 and word.isalpha() and not rows:
        rows = corpus.index.notes_with(word[: max(5, len(word) * 3 // 5)], as_prefix=True)
    holders = len(term.holders) + len({row // 2 for row in rows})
    weight = term_weight(word, max(holders, 2), 0, total + 20) * (1 if holders else UNKNOWN_WORTH)
    return NoteTerm(
        term,
        weight if is_telling(word) else weight / 2,
        {row // 2 for row in rows if not row % 2},
        {row // 2 for row in rows if row % 2},
        holders > max(10, 0.12 * total),
    )


def _note_share(terms: Sequence[NoteTerm], entry: int) -> float:
    """A word that names some document is a subject, and so counts double when the note lacks it."""
    found = lacking = 0.0
    for term in terms:
        worth = 1 if entry in term.in_question else INSIGHT_WORTH * (entry in term.in_insight)
        found += term.weight * worth
        lacking += term.weight * (1 - worth) * (2 if term.term.named and not worth else 1)
    return found / (found + lacking)


def _is_subject(found: NoteTerm, entry: int, note: Note, sources: Collection[int]) -> bool:
    """Whether a word is what a note is about, rather than one that any question has."""
    term, places = found.term, (entry in found.in_question) + (entry in found.in_insight)
    if places and any(file in term.named for file in sources) and len(term.word) > 1:
        return not found.is_common or is_telling(term.word)
    if found.is_common or not places:
        return False
    if not is_telling(term.word):
        is_acronym = term.word.upper() in runs_of(f"{note.question} {note.insight}")
        return is_acronym or term.word in note.tags
    return places == 2 or len(term.word) > 6 or any(file in term.holders for file in sources)


def _phrasing_notes(
    memory: Memory, phrasing: Phrasing, top: Collection[int]
) -> Iterator[tuple[float, Note]]:
    note_count = memory.line_counts().get("note", 0)
    searched = unique(term for match in phrasing.matches for term in match.terms)
    terms = [_note_term(phrasing.corpus, term, note_count) for term in searched]
    shares = {
        entry: _note_share(terms, entry) for t in terms for entry in t.in_question | t.in_insight
    }
    best = sorted(shares, key=lambda entry: (-shares[entry], -entry))[:NOTES_EXAMINED]
    for entry, record in memory.index.entries_by_id(best).items():
        note = memory.note_from(record)
        sources = {file.id for file in map(memory.index.file, note.sources) if file}
        if phrasing.query.filters and not sources.intersection(phrasing.allowed or ()):
            continue
        subjects = sum(_is_subject(term, entry, note, sources) for term in terms)
        is_verbatim = letters_of(note.question) == letters_of(phrasing.query.text)
        if subjects or is_verbatim:
            bonus = TELLING_BONUS * min(4, subjects - 1) + SOURCE_BONUS * bool(
                sources.intersection(top)
            )
            yield shares[entry] + bonus + is_verbatim, note


def matching_notes(memory: Memory, ranking: Ranking) -> list[Note]:
    """The notes that answer a query, best first; stale ones too, but none that is superseded."""
    if not memory.line_counts().get("note"):
        return []
    top = ranking.corpus.best(ranking.scores, 3)
    found = [entry for p in ranking.phrasings for entry in _phrasing_notes(memory, p, top)]
    found.sort(key=lambda entry: (-entry[0], -entry[1].id))
    floor = max(NOTE_COVERAGE, 0.7 * min(1.0, found[0][0])) if found else 0
    return list({note.key: note for score, note in found if score >= floor}.values())


def note_summary(note: Note) -> Json:
    """A stale note gives its key and what changed, and never its answer."""
    if not note.fresh:
        return {"key": note.key, "question": note.question, "changed": note.changed}
    return {
        field: getattr(note, field)
        for field in ("question", "insight", "created", "sources", "key", "kind")
    }


def found_notes(memory: Memory, ranking: Ranking) -> Json:
    notes = matching_notes(memory, ranking)
    stale = [note_summary(note) for note in notes if not note.fresh][:MAX_NOTES]
    return {
        "notes": [note_summary(note) for note in notes if note.fresh][:MAX_NOTES],
        **({"stale_notes": stale} if stale else {}),
    }


# ---- The reply -----------------------------------------------------------------------------------


class Display(Record):
    results: int = 8
    budget: int | None = None  # for the whole reply; None: the usual share for each result
    context: int | None = None
    full: bool = False
    compact: bool = False
    explain: bool = False
    # For the budget: the printed size of a result, or of a reply without any; and about how much
    # of a result's size is neither its path nor its excerpts.
    size_of: Callable[[Json], int] = len
    frame: int = 140


def _shown_blocks(excerpter: Excerpter, display: Display, place: int, chars: int) -> list[Block]:
    if display.compact or display.context is not None:
        context = 0 if display.compact else display.context or 0
        return [excerpter.with_lines(block, context) for block in excerpter.blocks(0, 0)]
    if display.full:
        return excerpter.blocks(min(chars, EXCERPT_LINE_CHARS), 0)
    if place < CONTEXT_RESULTS:
        return excerpter.blocks(chars, CONTEXT_LINES)
    return excerpter.blocks(chars, 0)


def _result(ranking: Ranking, file: File, display: Display, place: int, chars: int) -> Json:
    index = ranking.corpus.index
    excerpter = Excerpter(index, file, ranking)
    document, has_words = excerpter.document, any(p.query.keywords for p in ranking.phrasings)
    blocks = _shown_blocks(excerpter, display, place, chars) if has_words else []
    position = document.section_at(blocks[0].focus if blocks else 1)
    first, last = document.section_lines(position)
    result: Json = {
        "path": file.path,
        "line": document.source_line(first),
        "heading": document.sections[position].heading,
        "score": round(ranking.scores[file.id], 3) if has_words else 1,
        "matched": [block.text for block in blocks],
        "matched_lines": [document.source_line(block.first) for block in blocks],
    }
    if file.kind == "image" and not excerpter.terms:  # it was found by its name or alt texts
        labels = [label for label in index.labels(file.id) if label][: 1 if display.compact else 3]
        result.update(matched=labels, matched_lines=[1] * len(labels))
    if file.kind == "pdf" and result["heading"] != INTRO:
        result["page"] = int(result["heading"].split()[1])
    if display.full:
        content = "\n".join(excerpter.lines[first - 1 : last]).rstrip()
        result["content"] = content[: chars if display.budget else None]
        if len(result["content"]) < len(content):
            result["omitted_chars"] = len(content) - chars
    if display.explain:
        result["explain"] = [phrasing.explanation(file.id) for phrasing in ranking.phrasings]
    return result


def _results(
    ranking: Ranking, files: Sequence[File], display: Display, room: float | None
) -> list[Json]:
    if room is not None:
        total = (room - sum(len(file.path) + display.frame for file in files)) / 1.15
    else:
        each = MAX_EXCERPT_CHARS if display.budget == 0 else EXCERPT_CHARS
        total = max(3, len(files)) * each
    shares = excerpt_shares([ranking.scores[file.id] for file in files], total)
    is_fused = len(ranking.phrasings) > 1
    tops = [set(ranking.corpus.best(part, RERANKED // 2)) for part in ranking.parts if is_fused]
    results = []
    for place, (file, chars) in enumerate(zip(files, shares)):
        result = _result(ranking, file, display, place, chars)
        found, keywords = ranking.phrasings[0].coverage(file.id)
        if is_fused:
            result["sources"] = f"{max(1, sum(file.id in top for top in tops))}/{len(tops)}"
        elif found < keywords:
            result["partial"] = f"{found}/{keywords}"
        results.append(result)
    return results


def _within(results: list[Json], display: Display, room: float) -> list[Json]:
    """The first results that fit. Rather than none, the best one comes without its excerpts."""
    sizes = list(accumulate(map(display.size_of, results)))
    kept = results[: bisect_right(sizes, room)]
    bare = [{**result, "matched": [], "matched_lines": []} for result in results[:1]]
    return kept or [result for result in bare if display.size_of(result) <= room]


def _phrasing_summary(phrasing: Phrasing) -> Json:
    terms = []
    for match in phrasing.matches:
        term = {"term": one_line(caseless(match.keyword.text)), "df": match.df}
        terms.append({**term, "repaired": match.repaired} if match.repaired else term)
    return {
        "query": phrasing.query.text,
        "partial": phrasing.is_partial,
        "weak": phrasing.is_weak,
        "terms": terms,
    }


def search(
    memory: Memory, texts: Sequence[str], display: Display, vector: Sequence[float] | None = None
) -> Json:
    cosines = memory.cosines(vector) if vector else {}
    ranking = rank(memory.index, texts, cosines)
    summaries = list(map(_phrasing_summary, ranking.phrasings))
    reply = {**summaries[0], **found_notes(memory, ranking), "hybrid": bool(cosines)}
    if len(summaries) > 1:
        reply.update(query=[each["query"] for each in summaries], fused=True, queries=summaries)
        reply.update({key: all(each[key] for each in summaries) for key in ("partial", "weak")})
    files, room = ranking.best(display.results), None
    if display.budget:
        room = display.budget - display.size_of({**reply, "results": []}) - 45
    most = None if room is None else max(1, room // (display.frame + EXCERPT_LINE_CHARS // 2))
    results = _results(ranking, files[:most], display, room)
    for result in results:
        if result["path"] in cosines:
            result["cosine"] = rounded_cosine(cosines[result["path"]])
    results = results if room is None else _within(results, display, room)
    omitted = {"omitted": len(files) - len(results)} if len(results) < len(files) else {}
    return {**reply, "results": results, **omitted}


def rounded_cosine(cosine: float) -> float:
    return round(cosine, 4) + 0.0  # and never -0.0


# ==================================================================================================
# Graph
# ==================================================================================================

# ---- Links and paths -----------------------------------------------------------------------------


def links_of(memory: Memory, file: File) -> Json:
    outlinks: dict[tuple[str, str], Json] = {}
    for link in memory.index.links_from(file):
        if link.target:
            entry = {
                "target": link.dest or link.target,
                "kind": link.kind,
                "line": link.line,
                "resolved": bool(link.dest),
            }
            outlinks.setdefault((link.dest or link.target, link.kind), entry)
    backlinks: dict[tuple[str, str], Json] = {}
    for link in memory.index.links_to(file):
        if link.target:
            backlinks.setdefault(
                (link.source, link.kind),
                {"source": link.source, "kind": link.kind, "line": link.line},
            )
    inferred = [
        {
            "other": edge.dst if edge.src == file.path else edge.src,
            "relation": edge.relation,
            "origin": edge.origin,
            "rationale": edge.rationale,
        }
        for edge in memory.fresh_edges()
        if file.path in (edge.src, edge.dst)
    ]
    return {
        "target": file.path,
        "outlinks": list(outlinks.values()),
        "backlinks": list(backlinks.values()),
        "inferred": inferred,
    }


class LinkGraph:
    """The indexed files, joined by their links and by fresh edges."""

    def __init__(self, memory: Memory, images: bool = False) -> None:
        self.memory = memory
        self.files = {
            file.path: file for file in memory.index.files() if images or file.kind != "image"
        }
        paths = {file.id: path for path, file in self.files.items()}
        self.links = {
            (paths[a], paths[b]) for a, b in memory.index.link_pairs() if a in paths and b in paths
        }
        self.edges = {
            (e.src, e.dst): e
            for e in memory.fresh_edges()
            if e.src in self.files and e.dst in self.files
        }
        self.neighbours: dict[str, set[str]] = {path: set() for path in self.files}
        for first, second in chain(self.links, self.edges):
            self.neighbours[first].add(second)
            self.neighbours[second].add(first)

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


def shortest_path(memory: Memory, start: File, end: File) -> Json:
    graph = LinkGraph(memory, images=True)
    previous = graph.reach(start.path)
    steps: list[Json] = []
    path = end.path if end.path in previous else ""
    while path:
        steps.insert(
            0, {"path": path, "via": graph.via(previous[path], path) if previous[path] else None}
        )
        path = previous[path]
    return {
        "src": start.path,
        "dst": end.path,
        "found": bool(steps),
        "hops": len(steps) - 1 if steps else None,
        "chain": steps,
    }


# ---- Checks --------------------------------------------------------------------------------------

SIGNPOST_PAGES = ("index", "log", "overview")  # they list other pages; their links say little
LIKELY_REPAIR = 0.74  # how alike a name must be to a broken link's to be offered
ALIKE_SHARE = 0.8  # of their three-word phrases, for two texts to be near duplicates
SKETCH_SIZE = 48
MIN_DUPLICATE_WORDS = 30
TEMPLATE_PAGES = 12  # a line that more pages than this have comes from a template


class Finding(Record):
    path: str
    line: int
    message: str


class Unresolved(Record):
    link: Reference  # the first of those in one file that name the same target
    lines: list[int]


def written(link: Reference) -> str:
    return f"[[{link.target}]]" if link.syntax == "wiki" else link.target


def place_on_disk(vault: Vault, source: str, target: str) -> str:
    """The path that a link names, if something that the index does not hold is there."""
    relative = posixpath.join(posixpath.dirname(source), target)
    for path in unique((relative.lstrip("/"), target.lstrip("/"))):
        for ending in "", ".md":
            if vault.exists(posixpath.normpath(path) + ending):
                return posixpath.normpath(path) + ending
    return ""


def _ignored_names(index: Index) -> set[str]:
    """The caseless names of the files that the user's rules ignore, within reason."""
    names = {posixpath.basename(index.vault.settings.map_path)}
    for path in json.loads(index.state("ignored") or "[]"):
        names.add(posixpath.basename(path))
        for _, folders, files in islice(os.walk(index.vault.on_disk(path)), 500):
            folders[:] = sorted(set(folders) - ALWAYS_IGNORED)
            names.update(files)
    return set(map(caseless, names))


def unresolved_links(index: Index) -> tuple[list[Unresolved], list[Unresolved]]:
    """The broken links, and those to something that is on disk but is not indexed."""
    dangling = index.dangling_links()
    ignored = _ignored_names(index) if dangling else set()

    @lru_cache(maxsize=None)
    def is_on_disk(folder: str, target: str, syntax: str) -> bool:
        if caseless(target) in ignored or caseless(target) + ".md" in ignored:
            return True
        is_path = syntax != "wiki" or "/" in target
        return is_path and bool(place_on_disk(index.vault, folder + "/", target))

    broken: list[Reference] = []
    unindexed = index.links_to_unindexed()
    for link in dangling:
        is_there = is_on_disk(link.source.rpartition("/")[0], link.target, link.syntax)
        (unindexed if is_there else broken).append(link)
    return _once_each(broken), _once_each(unindexed)


def _once_each(links: Iterable[Reference]) -> list[Unresolved]:
    found: dict[tuple[str, str], Unresolved] = {}
    for link in sorted(links, key=lambda link: (link.source, link.line)):
        found.setdefault((link.source, written(link)), Unresolved(link, [])).lines.append(link.line)
    return list(found.values())


class RepairHints:
    """Finds the files that a broken link may have meant, by the letter triples of their names."""

    def __init__(self, files: Iterable[File]) -> None:
        self._paths: dict[str, list[str]] = defaultdict(list)
        self._names: dict[str, list[str]] = defaultdict(list)
        self._known: dict[str, list[str]] = {}
        for file in files:
            self._paths[fold(stem_of(file.path))].append(file.path)
        for name in self._paths:
            for triple in self._triples(name):
                self._names[triple].append(name)

    @staticmethod
    def _triples(name: str) -> list[str]:
        return unique(f" {name} "[at : at + 3] for at in range(len(name)))

    def _alike(self, name: str) -> list[str]:
        from difflib import SequenceMatcher

        rarest = sorted((self._names.get(triple, []) for triple in self._triples(name)), key=len)
        shared = Counter(chain.from_iterable(names[:200] for names in rarest[:24]))
        scored = []
        for other in unique(
            [name] * (name in self._paths) + [other for other, _ in shared.most_common(8)]
        ):
            short, long = sorted((name, other), key=len)
            contained = len(short) >= max(4, len(long) / 3) and short in long
            scored.append(
                (-max(SequenceMatcher(None, name, other).ratio(), 0.82 * contained), other)
            )
        return [other for score, other in sorted(scored) if -score >= LIKELY_REPAIR]

    def candidates(self, link: Reference) -> list[str]:
        last = link.target.rstrip("/").rpartition("/")[2]
        name = fold(stem_of(last) if extension_of(last)[1:].isalnum() else last)
        if name not in self._known:
            self._known[name] = self._alike(name)
        nearest = (
            sorted(self._paths[other], key=lambda path: -shared_prefix(path, link.source))
            for other in self._known[name]
        )
        return list(
            islice((path for path in chain.from_iterable(nearest) if path != link.source), 3)
        )


def link_repairs(index: Index) -> Json:
    def entry(link: Reference, lines: list[int]) -> Json:
        return {"link": written(link), "in": link.source, "line": link.line, "lines": unique(lines)}

    broken, unindexed = unresolved_links(index)
    hints = RepairHints(index.files(unindexed=True) if broken else ())
    return {
        "broken": [{**entry(*each), "candidates": hints.candidates(each.link)} for each in broken],
        "unindexed": [entry(*each) for each in unindexed],
    }


def unlinked_pages(memory: Memory, inbound: bool = True, outbound: bool = True) -> list[str]:
    """The pages with no link in, none out, or, as 1.x means by orphans, neither."""
    joined = {path for edge in memory.fresh_edges() for path in (edge.src, edge.dst)}
    pages = memory.index.pages_without_links(inbound, outbound)
    return [path for path in pages if path not in joined]


def health_of(memory: Memory) -> Json:
    """The counts that `doctor` reports."""
    types, (broken, unindexed) = memory.line_counts(), unresolved_links(memory.index)
    stale_vectors = [path for path in memory.vectors()[1] if memory.index.file(path)]
    return {
        "semantics": {
            "lines": sum(types.values()),
            "malformed": types.get("", 0),
            "by_type": {kind: count for kind, count in types.items() if kind},
            "unknown_types": sum(
                count for kind, count in types.items() if kind and kind not in REQUIRED_TEXT
            ),
        },
        "links": {
            "broken": len(broken),
            "unindexed": len(unindexed),
            "orphans": len(unlinked_pages(memory)),
        },
        "stale": {
            "notes": sum(not note.fresh for note in memory.current_notes()),
            "edges": sum(not edge.fresh for edge in memory.edges()),
            "embeds": len(stale_vectors),
        },
    }


def _dead_anchors(memory: Memory) -> Iterator[Finding]:
    anchored = sorted(
        (link for link in memory.index.doubtful_links() if link.anchor),
        key=lambda link: (link.dest, link.anchor),
    )
    for dest, links in groupby(anchored, lambda link: link.dest):
        file = memory.index.file(dest)
        if not file or file.kind not in ("md", "html", "pdf") or not file.words:
            continue
        document = memory.index.document(file)
        for anchor, same in groupby(links, lambda link: link.anchor):
            if anchor.startswith("^"):
                is_live = bool(find_block(document, anchor[1:]))
            else:
                is_exempt = anchor == "top" or (file.kind == "pdf" and "page=" not in anchor)
                is_live = is_exempt or find_heading(document, anchor) is not None
            kind = "block" if anchor.startswith("^") else "heading"
            yield from (
                Finding(x.source, x.line, f"{dest} has no {kind} #{anchor}")
                for x in same
                if not is_live
            )


def other_lines(lines: Sequence[int]) -> str:
    return f" (also at {one_line(', '.join(map(str, lines[1:])), 40)})" if lines[1:] else ""


def _broken_links(memory: Memory) -> Iterator[Finding]:
    for link in link_repairs(memory.index)["broken"]:
        hint = f"; did you mean {link['candidates'][0]}?" if link["candidates"] else ""
        message = f"{link['link']} leads nowhere{other_lines(link['lines'])}{hint}"
        yield Finding(link["in"], link["line"], message)


def _ambiguous_names(memory: Memory) -> Iterator[Finding]:
    rivals = lru_cache(maxsize=None)(memory.index.resolver().candidates)
    for link in memory.index.doubtful_links():
        if link.how == "ambiguous":
            others = [path for path in rivals(link.target) if path != link.dest]
            also = ", ".join(others[:2]) + f" and {len(others) - 2} more" * (len(others) > 2)
            yield Finding(
                link.source,
                link.line,
                f"{written(link)} reaches {link.dest}, but could mean {also}",
            )


def _alias_links(memory: Memory) -> Iterator[Finding]:
    for link in memory.index.doubtful_links():
        if link.how == "alias":
            better = f"[[{stem_of(link.dest)}|{link.target}]]"
            yield Finding(
                link.source,
                link.line,
                f"Obsidian does not follow the alias {written(link)}; write {better}",
            )


def _contradictions(memory: Memory) -> Iterator[Finding]:
    for edge in memory.fresh_edges():
        if edge.relation.lower() == "contradicts":
            yield Finding(edge.src, 1, f"contradicts {edge.dst}: {one_line(edge.rationale)}")


def _unlinked(memory: Memory, inbound: bool) -> Iterator[Finding]:
    for path in unlinked_pages(memory, inbound, outbound=not inbound):
        if extension_of(path) == ".md" and is_content_page(path):
            yield Finding(path, 1, "no page links here" if inbound else "links to no other page")


def is_raw(path: str) -> bool:
    return caseless(path).startswith("raw/")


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
        for other, group in (entry for key in sketch[:4] for entry in buckets[key]):
            if _is_alike(sketch, other):
                group.append(place)
                break
        else:
            groups.append([place])
            for key in sketch[:4]:
                buckets[key] = [*buckets[key][-3:], (sketch, groups[-1])]
    return [group for group in groups if len(group) > 1]


class Duplicates:
    """The pages and paragraphs that are nearly the same, apart from what templates put there."""

    def __init__(self, index: Index) -> None:
        files = [file for file in index.files() if file.kind in ("md", "text")]
        self._texts = {f.path: index.document(f).text for f in files if not is_raw(f.path)}
        lines = (set(text.split("\n")) for text in self._texts.values())
        counts = Counter(map(hash, chain.from_iterable(lines)))
        most = max(TEMPLATE_PAGES, len(files) // 200)
        self._template = {line for line, count in counts.items() if count > most} - {hash("")}
        self._texts = {path: self._own_text(text) for path, text in self._texts.items()}
        self.pages = _alike_groups(self._texts.items())

    def _own_text(self, text: str) -> str:
        """A page's text, with its frontmatter and its template's lines left blank."""
        body = frontmatter_end(text)
        lines = ["" if hash(line) in self._template else line for line in text[body:].split("\n")]
        return "\n" * text.count("\n", 0, body) + without_urls("\n".join(lines))

    def paragraphs(self) -> Iterator[tuple[tuple[str, int], str]]:
        copies = {path for group in self.pages for path in group[1:]}
        for path, text in self._texts.items():
            lines = LineFinder(text)
            for paragraph in pattern(r"[^\n]+(?:\n[^\n]+)*").finditer(
                "" if path in copies else text
            ):
                if (
                    len(paragraph[0].encode()) > 4 * MIN_DUPLICATE_WORDS
                    and "```" not in paragraph[0]
                ):
                    yield (path, lines.line(paragraph.start())), paragraph[0]


_duplicates = lru_cache(maxsize=1)(Duplicates)  # two checks share the work


def _duplicate_pages(memory: Memory) -> Iterator[Finding]:
    for first, *copies in _duplicates(memory.index).pages:
        yield from (Finding(path, 1, f"nearly the same as {first}") for path in copies)


def _duplicate_paragraphs(memory: Memory) -> Iterator[Finding]:
    for (first, first_line), *copies in _alike_groups(_duplicates(memory.index).paragraphs()):
        message = f"nearly the same as {first}:{first_line}"
        yield from (Finding(path, line, message) for path, line in copies if path != first)


class Check(Record):
    severity: str  # a warning fails `lint`; info does not
    find: Callable[[Memory], Iterable[Finding]]


CHECKS = {
    "broken-link": Check("warning", _broken_links),
    "dead-anchor": Check("warning", _dead_anchors),
    "ambiguous-name": Check("warning", _ambiguous_names),
    "alias-only": Check("warning", _alias_links),
    "contradiction": Check("warning", _contradictions),
    "duplicate-page": Check("info", _duplicate_pages),
    "duplicate-paragraph": Check("info", _duplicate_paragraphs),
    "orphan": Check("info", lambda memory: _unlinked(memory, inbound=True)),
    "no-outlinks": Check("info", lambda memory: _unlinked(memory, inbound=False)),
}


def lint(memory: Memory, chosen: Sequence[str], skipped: Sequence[str]) -> Json:
    unknown = [rule for rule in (*chosen, *skipped) if rule not in CHECKS]
    if unknown:
        raise WikimapError(f"no rule {unknown[0]}; the rules are {', '.join(CHECKS)}", USAGE)
    findings = []
    for rule, (severity, find) in CHECKS.items():
        if rule in (chosen or CHECKS) and rule not in skipped:
            found = sorted(find(memory))
            findings += [{**each._asdict(), "rule": rule, "severity": severity} for each in found]
    return {
        "findings": findings,
        "counts": dict(Counter(finding["rule"] for finding in findings)),
        "warnings": sum(finding["severity"] == "warning" for finding in findings),
    }


# ---- Suggested links -----------------------------------------------------------------------------

PROFILE_WORDS = 40  # a document is compared by this many of its most telling words
WORD_FAN_OUT = 16  # a word brings together at most this many documents, so the cost is linear
KEPT_CANDIDATES = 30  # for each document
MENTION_WEIGHT, REQUIREMENT_WEIGHT = 0.45, 0.3  # against a cosine of 0 to 1
FOLDER_WEIGHT = {"same": 0.04, "sibling": 0.01, "far": 0.0}


NOT_PROSE = (  # links and other brackets, addresses, comments, HTML tags and tags
    r"\[\[[^\[\]\n]*\]\]|\[[^\[\]\n]*\](?:\([^()\n]*\)|:[^\n]*)?|https?://\S+|%%[^%]*%%"
    r"|<a [^<>]*>[^<>]*</a>|</?[A-Za-z][^<>\n]*>|#[^\s#]+"
)


class Mention(Record):
    line: int
    start: int
    end: int


class Profile(Record):
    weights: dict[str, float]  # a unit vector of tf-idf, cut to its largest parts
    mentions: dict[str, tuple[float, str]]  # by the path mentioned: the strength, and the name
    requirements: set[str]


def linkable_text(text: str) -> str:
    """The text with all hidden but the prose in which a mention could become a link."""
    scan = MarkdownScan(text)
    prose = HIDDEN * scan.body + scan.prose[scan.body :]
    return hidden_matches(NOT_PROSE, prose)


def find_mention(text: str, names: Iterable[str]) -> Mention | None:
    """The first place, outside headings, code and links, where a text uses one of some names."""
    prose, headings = linkable_text(text), {s.line for s in MarkdownScan(text).headings()}
    for name in sorted(names, key=len, reverse=True):
        words = "[ _-]".join(map(re.escape, pattern(r"[^\s_-]+").findall(composed(name)))) or "(?!)"
        source = (
            f"(?<!!){words}"
            if is_unspaced(name[-1:])
            else rf"(?<![\w/.!\\-]){words}s?(?![\w/-]|\.\w)"
        )
        lines = LineFinder(text)
        for match in re.finditer(source, prose, re.IGNORECASE):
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
        limit = max_df or max(4, len(files) // 4)
        self.idfs = {  # of the words that can count as shared
            word: max(0.1, self.top_idf - math.log(count))
            for word, count in self.frequencies.items()
            if 1 < count <= limit and is_telling(word)
        }
        self.names = self._names_by_rarest_word()
        self.profile = lru_cache(maxsize=None)(self._profile)

    def names_of(self, file: File) -> list[str]:
        return mention_names(file, self.aliases.get(file.id, ()))

    def _names_by_rarest_word(self) -> dict[str, list[KnownName]]:
        named = [(path, name) for path, file in self.files.items() for name in self.names_of(file)]
        spaced = spaced_words("\n".join(name.replace("\n", " ") for _, name in named)).split("\n")
        owners: dict[str, dict[str, str]] = defaultdict(dict)
        for (path, name), phrase in zip(named, spaced):
            is_wordy = len(name) >= (3 if name.isascii() else 2) and any(map(str.isalpha, name))
            if phrase and is_wordy:
                owners[phrase].setdefault(path, name)
        names: dict[str, list[KnownName]] = defaultdict(list)
        for phrase, owned in owners.items():
            words = name_words(phrase)
            counts = [self.frequencies.get(word, 1) for word in words]
            # Further words make a name rarer than its rarest word, if less than chance would.
            idfs = [max(0.0, self.top_idf - math.log(count)) for count in counts]
            rarity = max(idfs) / 2 + sum(idfs) / 2 + (len(words) - 1) / 4
            strength = min(1.0, 1.5 * rarity / self.top_idf) / len(owned)
            if len(owned) <= 3:  # a name that many files share is a mention of none
                rarest = words[counts.index(min(counts))]
                names[rarest] += [
                    KnownName(words, name, path, strength) for path, name in owned.items()
                ]
        return names

    def _mentions(self, path: str, prose: str, used: Counter[str]) -> dict[str, tuple[float, str]]:
        found: dict[str, tuple[float, str]] = {}
        for rarest in used.keys() & self.names.keys():
            for words, name, other, strength in self.names[rarest]:
                if other != path and all(map(used.__contains__, words)):
                    repeats = prose.count(f" {' '.join(words)} ") if words[1:] else used[rarest]
                    if repeats:
                        found[other] = max(
                            found.get(other, (0.0, "")), (strength * (1 - 0.3 / repeats), name)
                        )
        return dict(
            sorted(found.items(), key=lambda item: (-item[1][0], item[0]))[:KEPT_CANDIDATES]
        )

    def _profile(self, path: str) -> Profile:
        file, idfs = self.files[path], self.idfs
        document = self.index.document(file)
        prose = " " + spaced_words(linkable_text(document.text).replace("\n", " "))
        used = Counter(prose.split())
        mentions = self._mentions(path, prose, used)
        used.update(words_of(f"{stem_of(path)} {file.title}"))
        ranked = sorted(
            [(-(1 + math.log(used[word])) * idfs[word], word) for word in used if word in idfs]
        )
        # The added length keeps two stubs that share one word from looking like twins.
        length = math.hypot(*map(itemgetter(0), ranked), 2.8 * self.top_idf)
        weights = {word: -weight / length for weight, word in ranked[:PROFILE_WORDS]}
        return Profile(
            weights, mentions, {link.target for link in document.links if link.kind == "req"}
        )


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
        return [
            other
            for other in others
            if not self.rejected or (min(path, other), max(path, other)) not in self.rejected
        ]

    def score(self, first: str, second: str) -> float:
        words, mentions, requirements = self.profile(first)
        other_words, other_mentions, other_requirements = self.profile(second)
        evidence = math.fsum(
            [words[word] * other_words[word] for word in words.keys() & other_words.keys()]
        )
        if second in mentions or first in other_mentions:
            both = mentions.get(second, (0.0,))[0], other_mentions.get(first, (0.0,))[0]
            evidence += MENTION_WEIGHT * (max(both) + min(both) / 2)
        if requirements:
            evidence += REQUIREMENT_WEIGHT * min(2, len(requirements & other_requirements))
        return evidence and evidence + FOLDER_WEIGHT[folder_relation(first, second)]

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
        files = {other.id: other for other in self.graph.files.values()}
        shares: dict[str, float] = defaultdict(float)
        for clue, weight in self._clues(file.path) + [
            (name, 1.0) for name in self.profiler.names_of(file)
        ]:
            phrase = " ".join(name_words(spaced_words(clue)))
            holders = [files[id_] for id_ in self.index.holders([phrase]) & files.keys()]
            for other in holders:
                shares[other.path] += (
                    weight / math.log(2 + len(holders)) / math.log(20 + other.words)
                )
        others = self._open_partners(
            file.path, dict(sorted(shares.items())), 3 * KEPT_CANDIDATES // 2
        )
        return {(file.path, other) for other in others}

    def candidate(self, first: str, second: str, score: float) -> Json:
        one, other = self.profile(first), self.profile(second)
        relation = folder_relation(first, second)
        shared = sorted(
            (-one.weights[word] * other.weights[word], word)
            for word in one.weights.keys() & other.weights.keys()
        )
        mentions = [*self._mention(first, second), *self._mention(second, first)]
        signals = ['mention:"{text}" in {in}:{line}'.format(**found) for found in mentions]
        signals += [f"req:{id_}" for id_ in sorted(one.requirements & other.requirements)[:3]]
        signals += [f"term:{word}" for _, word in shared[:4]]
        signals += [f"dir:{relation}"] if relation != "far" else []
        return {
            "a": first,
            "b": second,
            "score": round(score, 3),
            "dir": relation,
            "signals": signals,
            "mentions": mentions,
        }

    def _mention(self, path: str, other: str) -> Iterator[Json]:
        mentions = self.profile(path).mentions
        if other in mentions:
            document = self.index.document(self.graph.files[path])
            found = find_mention(document.text, [mentions[other][1]])
            if found:
                line, text = (
                    document.source_line(found.line),
                    document.text[found.start : found.end],
                )
                yield {"in": path, "line": line, "text": text, "target": other}


def suggest(memory: Memory, file: File | None, count: int, max_df: int | None) -> Json:
    suggester = Suggester(memory, max_df)
    if file:
        pairs = suggester.pairs_with(file) if file.path in suggester.graph.files else set()
    else:
        pairs = suggester.all_pairs()
    ranked = [
        entry for entry in sorted((-suggester.score(*pair), pair) for pair in pairs) if entry[0]
    ]
    candidates = [suggester.candidate(*pair, -score) for score, pair in ranked[: count or None]]
    return {
        "doc": file.path if file else None,
        "candidates": candidates,
        "omitted": len(ranked) - len(candidates),
    }


# ---- Sources of pages ----------------------------------------------------------------------------


class Cited(Record):
    name: str  # as the page's `sources` property has it
    path: str  # empty if no file has that name


def cited_by(resolver: Resolver, page: str, values: Iterable[str]) -> list[Cited]:
    """What the values of a page's `sources` property name, web addresses aside."""
    names = []
    for value in values:
        links = MarkdownScan(value).links()
        names += [link.target for link in links] if links or "://" in value else [value]
    return [Cited(name, _source_path(resolver, page, name)) for name in unique(names)]


def cited_sources(index: Index) -> dict[str, list[Cited]]:
    properties, resolver = index.properties("sources"), index.resolver()
    pages = sorted(index.paths(properties).items(), key=itemgetter(1))
    found = {
        page: cited_by(resolver, page, properties[id_].get("sources", ())) for id_, page in pages
    }
    return {page: cited for page, cited in found.items() if cited}


def _source_path(resolver: Resolver, page: str, name: str) -> str:
    """A page about a source often has the source's name, so a raw file comes first."""
    raw = [path for path in resolver.candidates(name) if is_raw(path)]
    found = resolver.resolve(page, name, "wiki")
    return raw[0] if len(raw) == 1 else found.path if found and found.path != page else ""


def page_sources(memory: Memory) -> dict[str, set[str]]:
    """The sources of each page, whether pinned or only named."""
    sources: dict[str, set[str]] = defaultdict(set)
    for page, cited in cited_sources(memory.index).items():
        sources[page].update(source.path or source.name for source in cited)
    for page, pins in memory.pages().items():
        sources[page].update(path for path, _ in memory.locate(pins))
    return dict(sources)


def _raw_files(files: Iterable[File], folder: str | None) -> list[str]:
    if folder is None:  # a plain vault: its sources are the documents that are not notes
        return [file.path for file in files if file.kind not in ("", "md", "image", "canvas")]
    paths = (file.path for file in files if is_under(file.path, folder))
    return [path for path in paths if not stem_of(path).startswith(".")]


def ingest_queue(memory: Memory, folder: str | None) -> Json:
    """Which raw files need reading, and which pages need another look."""
    files = {file.path: file for file in memory.index.files(unindexed=True)}
    folder = "raw" if folder is None and any(map(is_raw, files)) else folder
    pinned = {
        page: dict(memory.locate(pins))
        for page, pins in sorted(memory.pages().items())
        if page in files
    }
    changed, lost, unpinned = defaultdict(list), [], []
    for page, sources in pinned.items():
        for path, holds in sources.items():
            if path not in files:
                lost.append({"page": page, "source": path})
            elif not holds:
                changed[path].append(page)
    cited = set(chain.from_iterable(pinned.values()))
    unchanged = len(cited.intersection(files).difference(changed))
    for page, named in cited_sources(memory.index).items():
        cited.update(source.path for source in named)
        known = {name_key(path) for path in pinned.get(page, ())}
        lost += [
            {"page": page, "source": x.name}
            for x in named
            if not x.path and name_key(x.name) not in known
        ]
        if page not in pinned or any(x.path and x.path not in pinned[page] for x in named):
            unpinned.append(page)
    return {
        "folder": folder,
        "uncited": [path for path in _raw_files(files.values(), folder) if path not in cited],
        "changed": [{"source": path, "pages": pages} for path, pages in sorted(changed.items())],
        "lost": lost,
        "unpinned": unpinned,
        "unchanged": unchanged,
    }


def pinned_from_property(memory: Memory, page: File) -> Json:
    cited = cited_sources(memory.index).get(page.path)
    if not cited:
        raise WikimapError(f"{page.path} has no `sources` property that names a file; add one")
    return page_record(
        page.pin(), [memory.index.find(source.path or source.name).pin() for source in cited]
    )


# ---- Relevance, clusters and insights ------------------------------------------------------------

LINK_WEIGHT, SOURCE_WEIGHT, NEIGHBOUR_WEIGHT = 3.0, 4.0, 1.5
AFFINITY = {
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
DISTANT_TYPES = (("concept", "source"), ("source", "synthesis"), ("entity", "query"))
SPARSE_COHESION = 0.15
LABEL_SAMPLE = 24  # a cluster is named from this many of its pages


class Cluster(Record):
    label: str
    cohesion: float  # the share of its pairs of pages that are linked
    sparse: bool
    central: list[str]
    docs: list[str]


def _local_moves(graph: list[dict[int, float]]) -> list[int]:
    """Louvain's first phase: each node joins the community that gains most, until none moves."""
    strengths = [math.fsum(links.values()) + links.get(node, 0) for node, links in enumerate(graph)]
    community, totals, twice = list(range(len(graph))), list(strengths), math.fsum(strengths) or 1
    pending = deque(sorted(community, key=strengths.__getitem__))
    queued = set(pending)
    while pending:
        node = pending.popleft()
        queued.remove(node)
        pulls: dict[int, float] = defaultdict(float, {community[node]: 1e-9})
        for other, weight in graph[node].items():
            pulls[community[other]] += weight * (other != node)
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

    def signals(self, first: str, second: str) -> dict[str, float]:
        directions = ((first, second) in self.links) + ((second, first) in self.links)
        common = self.neighbours[first] & self.neighbours[second]
        return {
            "links": LINK_WEIGHT * (directions or second in self.neighbours[first]),
            "sources": SOURCE_WEIGHT
            * len(self.sources.get(first, set()) & self.sources.get(second, set())),
            "neighbours": NEIGHBOUR_WEIGHT
            * math.fsum([1 / math.log(self.degree(path)) for path in common]),
            "affinity": AFFINITY.get(self.types_of(first, second), OTHER_AFFINITY),
        }

    def related(self, path: str) -> list[Json]:
        own, near = self.sources.get(path, set()), self.neighbours.get(path, set())
        others = near.union(*(self.neighbours[other] for other in near))
        others.update(
            page for page, sources in self.sources.items() if sources & own and page in self.files
        )
        scored = [(other, self.signals(path, other)) for other in sorted(others - {path})]
        scored.sort(key=lambda entry: -sum(entry[1].values()))
        return [
            {
                "path": other,
                "title": self.files[other].title,
                "score": round(sum(signals.values()), 3),
                "signals": {name: round(value, 3) for name, value in signals.items()},
            }
            for other, signals in scored
        ]

    @cached_property
    def weights(self) -> dict[tuple[str, str], float]:
        pairs = sorted(
            (path, other)
            for path, others in self.neighbours.items()
            for other in others
            if path < other
        )
        return {pair: round(sum(self.signals(*pair).values()), 3) for pair in pairs}

    @cached_property
    def partition(self) -> tuple[float, list[list[str]]]:
        """The modularity, and the pages of each community, largest first."""
        numbers = {path: number for number, path in enumerate(self.files)}
        edges = [
            (numbers[first], numbers[second], weight)
            for (first, second), weight in self.weights.items()
        ]
        membership, groups = louvain(len(numbers), edges), defaultdict(list)
        for path, group in zip(self.files, membership):
            groups[group].append(path)
        return modularity(membership, edges), sorted(
            groups.values(), key=lambda docs: (-len(docs), docs[0])
        )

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
            is_sparse = len(docs) >= 3 and cohesion < SPARSE_COHESION
            clusters.append(
                Cluster(self._label(ranked), round(cohesion, 4), is_sparse, ranked[:3], docs)
            )
        return clusters

    def _label(self, ranked: Sequence[str]) -> str:
        """The words that are much more usual in a cluster's pages and names than elsewhere."""
        index, central = self.memory.index, self.files[ranked[0]]
        if len(ranked) < 3:
            return central.title
        sample = unique([*ranked[:4], *ranked[:: len(ranked) // LABEL_SAMPLE + 1]])
        shares: dict[str, float] = defaultdict(float)  # of the pages; names count again
        for place, file in enumerate(map(self.files.__getitem__, sample)):
            text = index.document(file).text
            for word in set(words_of(without_urls(text[frontmatter_end(text) :][:4000]))):
                shares[word] += 0.5 / (len(sample) + 2)
            for word in set(words_of(f"{stem_of(file.path)} {file.title}")):
                shares[word] += 1 / (len(sample) + 2) + (0.5 / (1 + place) if place < 3 else 0)
        frequencies = index.frequencies(
            word for word in shares if is_telling(word) and word.isalpha()
        )

        def distinction(word: str) -> float:
            usual = frequencies[word] / (index.file_count() + 1)
            return (shares[word] - usual / 2) * min(3.0, 0.5 - math.log(usual))

        words: dict[str, str] = {}
        for word in sorted(frequencies, key=lambda word: (-distinction(word), word))[:10]:
            words.setdefault(word[:4], word)  # one form of a word is enough
        return ", ".join(list(words.values())[:3]) or central.title

    def topic_of(self, sources: Iterable[str]) -> str:
        """The label of the cluster that holds most of some sources."""
        numbers = Counter(self.cluster_of[path] for path in sources if self.neighbours.get(path))
        return (
            self.clusters[min(numbers, key=lambda n: (-numbers[n], n))].label
            if numbers
            else "general"
        )

    def drawing(self, centre: File | None, depth: int) -> Json:
        """The nodes and edges of the whole graph, or of one page's neighbourhood."""
        if centre and centre.path not in self.files:
            raise WikimapError(f"{centre.path} is an image, and the graph holds only pages")
        paths = set(self.reach(centre.path, depth) if centre else self.files)
        return {
            "nodes": [
                {"path": path, "title": self.files[path].title, "cluster": self.cluster_of[path]}
                for path in sorted(paths)
            ],
            "edges": [
                {"source": a, "target": b, "weight": weight}
                for (a, b), weight in self.weights.items()
                if a in paths and b in paths
            ],
        }


class Insights:
    """What stands out in the graph, each with its reason and a next step."""

    def __init__(self, graph: WikiGraph) -> None:
        self.graph = graph
        self.pages = [path for path in graph.files if is_content_page(path)]
        self._hub_degree = max([8, *map(graph.degree, graph.files)]) / 2
        self._crossings = Counter(self._clusters_of(pair) for pair in graph.weights)

    def _clusters_of(self, paths: Iterable[str]) -> frozenset[int]:
        return frozenset(map(self.graph.cluster_of.__getitem__, paths))

    def _oddities(self, pair: tuple[str, str]) -> Iterator[tuple[int, str]]:
        """Why one would not expect a link, with points for each reason."""
        graph, ends, types = self.graph, self._clusters_of(pair), self.graph.types_of(*pair)
        if len(ends) == 2:
            one, other = (graph.clusters[graph.cluster_of[path]].label for path in pair)
            count = self._crossings[ends]
            share = "the only link" if count == 1 else f"one of {count} links"
            yield 3, f"{share} between the clusters “{one}” and “{other}”"
        if all(types) and types[0] != types[1]:
            yield 2 if types in DISTANT_TYPES else 1, f"joins the types {types[0]} and {types[1]}"
        low, high = sorted(map(graph.degree, pair))
        if low <= 2 and high >= self._hub_degree:
            yield 2, "joins a page on the rim to a hub"

    def surprising(self) -> list[Json]:
        found = []
        for pair in self.graph.weights:
            oddities = list(self._oddities(pair)) if all(map(is_content_page, pair)) else []
            score, reason = sum(points for points, _ in oddities), "; ".join(x for _, x in oddities)
            if score >= 3:
                entry = {"a": pair[0], "b": pair[1], "score": score, "reason": reason}
                found.append(((-score, self._crossings[self._clusters_of(pair)]), entry))
        return [entry for _, entry in sorted(found, key=itemgetter(0))]

    def bridges(self) -> list[Json]:
        spans = {path: len(self._clusters_of(self.graph.neighbours[path])) for path in self.pages}
        paths = sorted((path for path in spans if spans[path] >= 3), key=lambda path: -spans[path])
        return [
            {"path": path, "reason": f"its links reach {spans[path]} clusters"} for path in paths
        ]

    def isolated(self) -> list[Json]:
        degree = self.graph.degree
        paths = sorted((path for path in self.pages if degree(path) <= 1), key=degree)
        return [{"path": path, "reason": plural(degree(path), "link")} for path in paths]

    def sparse(self) -> Iterator[Json]:
        for label, cohesion, is_sparse, central, docs in self.graph.clusters:
            if is_sparse:
                reason = f"{len(docs):,} pages with cohesion {cohesion:.3f}"
                yield {"label": label, "central": central, "reason": reason}

    def report(self) -> Json:
        kinds = {
            "surprising": (self.surprising(), "read both; if the tie is real, `edge add` why"),
            "bridges": (self.bridges(), "keep it current: readers cross between topics here"),
            "isolated": (self.isolated(), "find it neighbours with `suggest --doc`"),
            "sparse": (self.sparse(), "link its pages to each other, or write an overview"),
        }
        return {
            kind: [{**entry, "next": step} for entry in found]
            for kind, (found, step) in kinds.items()
        }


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


def graph_page(graph: WikiGraph, drawing: Json, centre: File | None) -> str:
    labels = {node["cluster"]: graph.clusters[node["cluster"]].label for node in drawing["nodes"]}
    data = json.dumps(
        {**drawing, "labels": labels, "centre": centre and centre.path}, separators=(",", ":")
    )
    return GRAPH_PAGE.replace("NOTICE", GRAPH_NOTICE).replace("DATA", data.replace("<", "\\u003c"))


# ==================================================================================================
# Reading
# ==================================================================================================

DEFAULT_BUDGET = 6000
RAISE_BUDGET = "raise --budget (0: no cap)"


# ---- Outline and read ----------------------------------------------------------------------------


def outline(index: Index, file: File, count: int) -> Json:
    """The sections of a document. If there are too many, the deepest are left out first."""
    document = index.document(file)
    offsets = [0, *accumulate(len(line) + 1 for line in document.text.split("\n"))]
    sections: list[Json] = []
    for position, section in enumerate(document.sections) if document.text else ():
        first, last = document.section_lines(position, nested=True)
        lines = {"line": document.source_line(first), "end": document.source_line(last)}
        sections.append(
            {
                "heading": section.heading,
                "level": section.level,
                **lines,
                "chars": offsets[last] - offsets[first - 1],
            }
        )
    kept = sorted(
        sorted(range(len(sections)), key=lambda at: sections[at]["level"])[: count or None]
    )
    return {
        "path": file.path,
        "title": file.title,
        "chars": len(document.text),
        "problem": file.problem,
        "sections": [sections[at] for at in kept],
        "omitted": len(sections) - len(kept),
    }


CITATION_CHARS, SEQUEL_CHARS = 22, 85  # around a passage, besides its path: above it, and if cut


class Selection(Record):
    file: File
    first: int  # lines of the document's text
    last: int


def _split_address(index: Index, address: str) -> tuple[File, str]:
    """The document and what follows it. A file's own name may hold `#` or `:`."""
    cuts = [match.start() for match in pattern(r"#|:\d{1,9}(?:-\d{0,9})?\Z").finditer(address)]
    for cut in (len(address), *reversed(cuts[1:8])) if cuts else ():
        with suppress(WikimapError):
            return index.find(address[:cut]), address[cut:]
    cut = cuts[0] if cuts else len(address)
    return index.find(address[:cut]), address[cut:]


def select(index: Index, address: str) -> Selection:
    """The lines that DOC, DOC#Heading, DOC#^block, DOC#page=3 or DOC:10-40 names."""
    file, part = _split_address(index, address)
    document = index.load(file).document
    last = document.section_lines(len(document.sections) - 1)[1]
    if part in ("", "#"):
        return Selection(file, 1, last)
    if part.startswith(":"):
        start, dash, end = part[1:].partition("-")
        numbers = document.origins or range(1, last + 1)
        first = bisect_left(numbers, int(start)) + 1
        final = last if dash and not end else bisect_right(numbers, int(end or start))
        if first > final:
            ending = f"it ends at line {numbers[-1]}" if numbers else "it is empty"
            raise WikimapError(f"{file.path} has no text in lines {part[1:]}; {ending}")
        return Selection(file, first, final)
    if part.startswith("#^"):
        lines = find_block(document, part[2:])
        if not lines:
            blocks = ", ".join(
                closest(part[1:], pattern(r"(?m)\^[A-Za-z0-9-]+$").findall(document.text), 5)
            )
            raise WikimapError(
                f"{file.path} has no block {part[1:]}; "
                + (f"nearest: {blocks}" if blocks else "it has none")
            )
        return Selection(file, *lines)
    position = find_heading(document, part[1:])
    if position is None:
        nearest = "; ".join(
            closest(part[1:], (section.heading for section in document.sections), 5)
        )
        raise WikimapError(f"{file.path} has no heading “{part[1:]}”; nearest: {nearest}")
    return Selection(file, *document.section_lines(position, nested=True))


def passage_of(index: Index, selection: Selection, budget: float) -> Json:
    """The selected text, as far as it fits; `next` is the address of the rest."""
    file, first, last = selection
    document = index.load(file).document
    lines = document.text.split("\n")[first - 1 : last]
    kept = fitting(lines, budget) if len(lines) > 1 or len(lines[0]) > budget else lines
    end, text = first + max(1, len(kept)) - 1, "\n".join(kept) if kept else lines[0][: int(budget)]
    omitted = len("\n".join(lines)) - len(text)
    rest = (
        f"{file.path}:{document.source_line(first + len(kept))}-{document.source_line(last)}"
        if omitted
        else None
    )
    return {
        "path": file.path,
        "heading": document.sections[document.section_at(first)].heading,
        "line": document.source_line(first),
        "end": document.source_line(end),
        "text": text,
        "omitted_chars": omitted,
        "next": rest,
        "problem": file.problem,
    }


def read_passages(index: Index, addresses: Sequence[str], budget: int) -> list[Json]:
    """Short selections come whole, and the long ones share what is left of the budget."""
    selections = [select(index, address) for address in addresses]
    passages = [passage_of(index, selection, math.inf) for selection in selections]
    citations = sum(len(each["path"]) + len(each["heading"]) + CITATION_CHARS for each in passages)
    left = budget - citations
    shortest_first = sorted(range(len(passages)), key=lambda at: len(passages[at]["text"]))
    for done, at in enumerate(shortest_first if budget else ()):
        share = left // (len(passages) - done)
        if len(passages[at]["text"]) > share:
            left -= min(share, len(passages[at]["path"]) + SEQUEL_CHARS)
            share -= len(passages[at]["path"]) + SEQUEL_CHARS
            passages[at] = passage_of(index, selections[at], max(share, min(budget, 20)))
        left -= len(passages[at]["text"])
    return passages


# ---- Queries by property -------------------------------------------------------------------------

CONDITION = (  # a key, and perhaps an operator and a value that runs to the next condition
    r"[\s,]*([^:=<>!,\s][^:=<>!,]*)(?:(?=,|\Z)|(>=|<=|!=|[:=<>])\s*(?![\s=<>])"
    r'((?:"[^"]*"|(?!\s(?!\d+:)[\w.-]+(?:!=|[:=<>]))[^,])+))'
)
DATE = r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:[T ](\d\d?):(\d\d)(?::(\d\d))?\S*)?"


def comparable(value: str) -> tuple[str, Any]:
    """A value as what it is: a date, a number or text."""
    date = pattern(DATE).fullmatch(value)
    if date:
        return "date", tuple(int(part) for part in date.groups() if part)
    if pattern(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?").fullmatch(value):
        return "number", float(value)
    link = pattern(r"\[\[([^|#]*)(?:[|#].*)?\]\]").fullmatch(value)
    return "text", fold(link[1] if link else value)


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
        if self.operator in ":=" and self.key in ("tag", "tags"):
            return (fold(value) + "/").startswith(fold(self.value).lstrip("#") + "/")
        (kind, have), (wanted_kind, wanted) = comparable(value), comparable(self.value)
        if kind != wanted_kind:
            return False
        if kind == "date":  # a time of day counts only if both give one
            have, wanted = have[: len(wanted)], wanted[: len(have)]
        order = "=" if have == wanted else "<" if have < wanted else ">"
        return order in self.operator.replace(":", "=")


def parse_conditions(text: str) -> list[Condition]:
    """Conditions are parted by commas, or by a space where the next one plainly starts."""
    conditions, at = [], 0
    while text[at:].strip(", \t\n"):
        match = pattern(CONDITION).match(text, at)
        if not match:
            rest = text[at:].strip(", ")
            raise WikimapError(f"cannot read the condition “{rest}”; write one like score>5")
        key, operator, value = (part.strip().strip('"') for part in match.groups(""))
        conditions.append(Condition(caseless(key), operator, value))
        at = match.end()
    return conditions


def query_notes(index: Index, text: str, order: str, fields: Sequence[str]) -> list[Json]:
    """The documents whose properties meet every condition. `-key` sorts downwards."""
    conditions, properties, aliases = parse_conditions(text), index.properties(), index.aliases()
    order_key = caseless(order.lstrip("-"))
    shown = unique(map(caseless, fields)) or [
        key
        for key in unique([*(c.key for c in conditions), order_key])
        if key not in ("", "path", "title")
    ]
    found = []
    for file in index.files():
        tags = file.tags.split("\n") if file.tags else []
        values = {
            **properties.get(file.id, {}),
            "path": [file.path],
            "title": [file.title],
            "tag": tags,
            "tags": tags,
        }
        searched = {**values, "title": [file.title, *aliases.get(file.id, ())]}
        if file.kind != "image" and all(c.holds(searched.get(c.key, ())) for c in conditions):
            found.append((file, values))
    ordered = [entry for entry in found if entry[1].get(order_key)]
    ordered.sort(
        key=lambda entry: comparable(entry[1][order_key][0]), reverse=order.startswith("-")
    )
    return [
        {
            "path": file.path,
            "title": file.title,
            "properties": {key: values[key] for key in shown if values.get(key)},
        }
        for file, values in ordered + [entry for entry in found if not entry[1].get(order_key)]
    ]


# ---- Grep ----------------------------------------------------------------------------------------

GREP_BATCH = 500  # documents; the time limit is for each batch
GREP_LINE_CHARS = 240


def _matching_lines(
    expression: re.Pattern[str], texts: Sequence[str]
) -> list[list[tuple[int, int]]]:
    """For each text, the number of each line that matches and where in it the match starts."""
    found = []
    for text in texts:
        lines = (text[:-1] if text.endswith("\n") else text).split("\n") if text else []
        found.append(
            [
                (number, match.start())
                for number, match in enumerate(map(expression.search, lines), 1)
                if match
            ]
        )
    return found


def _within_time(function: Callable[..., T], *arguments: object) -> T:
    """Call a function that may never end: under an alarm, or where there is none in a process."""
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
            return function(*arguments)
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous)
    import multiprocessing

    with multiprocessing.Pool(1) as pool:
        call = pool.apply_async(function, arguments)
        call.wait(MAX_GREP_SECONDS)
        return call.get() if call.ready() else give_up()


def grep(index: Index, source: str, ignore_case: bool, folder: str, count: int) -> Json:
    try:
        expression = re.compile(composed(source), re.IGNORECASE if ignore_case else 0)
    except (re.error, OverflowError, RecursionError) as error:
        raise WikimapError(f"not a regular expression ({error}); for plain text use -F") from None
    files = [file for file in index.files() if is_under(file.path, folder)]
    hits: list[Json] = []
    total = 0
    for start in range(0, len(files), GREP_BATCH):
        batch = files[start : start + GREP_BATCH]
        documents = [index.document(file) for file in batch]
        texts = [composed(document.text) for document in documents]
        for file, document, text, matches in zip(
            batch, documents, texts, _within_time(_matching_lines, expression, texts)
        ):
            total += len(matches)
            matches = matches[: count - len(hits)] if count else matches
            lines = text.split("\n") if matches else []
            for number, column in matches:
                heading = document.sections[document.section_at(number)].heading
                shown = cut_around(lines[number - 1], column, GREP_LINE_CHARS)
                hits.append(
                    {
                        "path": file.path,
                        "heading": heading,
                        "line": document.source_line(number),
                        "text": shown,
                    }
                )
    return {"hits": hits, "total": total, "omitted": total - len(hits)}


# ---- Context -------------------------------------------------------------------------------------

CONTEXT_DOCUMENTS = 9
SCRAP_CHARS = 20
CONTEXT_FRAME = 140  # characters for what surrounds the pieces of a reply
EXCERPT_SHARE = 0.85  # of the budget goes to excerpts before any section is made whole


class ContextBuilder:
    """Fills a budget with one cited piece for each section: all of it, or its best blocks."""

    def __init__(self, index: Index, budget: float) -> None:
        self.index, self.left = index, budget
        self._pieces: dict[tuple[File, int], Json] = {}  # by file and section
        self._blocks: dict[tuple[File, int], list[Block]] = {}

    def afford(self, entry: Json, instead_of: Json | None = None) -> bool:
        cost = len(compact_json(entry)) - (len(compact_json(instead_of)) if instead_of else -1)
        if cost > self.left:
            return False
        self.left -= cost
        return True

    def _put(
        self, file: File, position: int, blocks: list[Block], whole: bool, linked: bool
    ) -> bool:
        document = self.index.load(file).document
        piece = {
            "path": file.path,
            "heading": document.sections[position].heading,
            "line": document.source_line(blocks[0].first),
            "end": document.source_line(blocks[-1].last),
            "text": "\n…\n".join(block.text for block in blocks),
            "whole": whole,
            **({"linked": True} if linked else {}),
        }
        others = (other for key, other in self._pieces.items() if key != (file, position))
        if any(other["text"] == piece["text"] for other in others):
            return True
        is_kept = self.afford(piece, self._pieces.get((file, position)))
        if is_kept:
            self._pieces[file, position], self._blocks[file, position] = piece, blocks
        return is_kept

    def add_block(self, file: File, block: Block) -> None:
        """A block that runs over a heading is shared out between its sections."""
        document = self.index.load(file).document
        lines = enumerate(block.text.split("\n"), block.first)
        for position, group in groupby(lines, lambda line: document.section_at(line[0])):
            numbers, texts = zip(*group)
            part = Block(numbers[0], numbers[-1], numbers[0], "\n".join(texts).rstrip())
            blocks = sorted([*self._blocks.get((file, position), ()), part])
            if position == document.section_at(block.focus) or len(part.text) > MIN_EXCERPT_CHARS:
                self._put(file, position, blocks, whole=False, linked=False)

    def add_section(self, file: File, line: int, linked: bool = False) -> bool:
        document = self.index.load(file).document
        position = document.section_at(line)
        first, last = document.section_lines(position)
        text = "\n".join(document.text.split("\n", last)[first - 1 : last]).rstrip()
        return self._put(file, position, [Block(first, last, line, text)], True, linked)

    def make_whole(self) -> int:
        """Grow each piece to its section, best first. Returns how many there was no room for."""
        return sum(
            not self.add_section(file, blocks[0].first)
            for (file, _), blocks in list(self._blocks.items())
        )

    def pieces(self) -> list[Json]:
        """Documents in the order that they came in; their sections in their own order."""
        files = unique(file for file, _ in self._pieces)
        keys = sorted(self._pieces, key=lambda key: (files.index(key[0]), key[1]))
        return [self._pieces[key] for key in keys]


def build_context(memory: Memory, questions: Sequence[str], budget: int) -> Json:
    """Notes first. Then the best excerpts, grown to whole sections as far as the budget goes."""
    index, ranking = memory.index, rank(memory.index, questions)
    builder = ContextBuilder(index, (budget or math.inf) - CONTEXT_FRAME)
    found = found_notes(memory, ranking)
    notes = {key: list(filter(builder.afford, listed)) for key, listed in found.items()}
    omitted = sum(len(found[key]) - len(notes[key]) for key in found)
    room = min(builder.left, 4 * DEFAULT_BUDGET)
    files = ranking.best(max(1, min(CONTEXT_DOCUMENTS, int(room) // 600)))
    shares = excerpt_shares([ranking.scores[file.id] for file in files], EXCERPT_SHARE * room)
    for file, share in zip(files, shares):
        for place, block in enumerate(Excerpter(index, file, ranking).blocks(share, CONTEXT_LINES)):
            if not place or len(block.text) > SCRAP_CHARS:  # a scrap is not worth citing
                builder.add_block(file, block)
    omitted += builder.make_whole()
    for file in _linked_from(index, builder.pieces(), ranking):
        for block in Excerpter(index, file, ranking).blocks(0, 0):
            omitted += not builder.add_section(file, block.focus, linked=True)
    return {**notes, "sections": builder.pieces(), "weak": ranking.is_weak, "omitted": omitted}


def _linked_from(index: Index, pieces: Sequence[Json], ranking: Ranking) -> list[File]:
    """The few other documents that some pieces link to, best for the question first."""
    linked: set[str] = set()
    for piece in pieces:
        links = index.links_from(index.find(piece["path"]))
        linked.update(
            link.dest for link in links if link.dest and piece["line"] <= link.line <= piece["end"]
        )
    files = filter(None, map(index.file, sorted(linked - {piece["path"] for piece in pieces})))
    return sorted(
        (file for file in files if file.words), key=lambda file: -ranking.scores.get(file.id, 0)
    )[:3]


# ---- MAP.md --------------------------------------------------------------------------------------

MAP_FOLDERS, MAP_ROWS, MAP_EXAMPLES = 40, 12, 5
MAP_LABEL_CHARS = 70


def as_text(text: str) -> str:
    """Someone's words, made safe to put into markdown."""
    shown = "".join(char for char in one_line(text, MAP_LABEL_CHARS) if char.isprintable())
    return pattern(r"[\\`*\[\]<>#|$&]|%(?=%)|(?<![^\W_])_").sub(r"\\\g<0>", shown)


def as_code(text: str) -> str:
    return (
        "`"
        + "".join(
            char if char.isprintable() and char != "`" else "?" for char in one_line(text, 120)
        )
        + "`"
    )


def percent_encoded(text: str, unsafe: str) -> str:
    """`unsafe` is the inside of a character class."""
    return pattern(f"[\0-\x1f\x7f-\x9f{unsafe}]").sub(
        lambda m: "".join(f"%{byte:02X}" for byte in m[0].encode()), text
    )


def _map_section(heading: str, rows: Sequence[str], total: int = 0, command: str = "") -> list[str]:
    more = [f"- … {total - len(rows):,} more: `wikimap {command}`"] if total > len(rows) else []
    return ["", f"## {heading}", "", *(f"- {row}" for row in rows), *more] if rows or total else []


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
            f"{self.link(path, title)} ← {plural(count, 'link')}"
            for path, title, count in self.index.most_linked(MAP_ROWS)
        ]
        lines = [
            MAP_TITLE,
            "",
            f"> {MAP_NOTICE}; do not edit. Refresh: `wikimap update`",
            f"> {plural(len(self.listing), 'file')} · ~{words:,} words",
            *self._directories(),
            *_map_section("Hubs (most backlinks)", hubs),
            *_map_section(
                "Recently changed",
                [self.link(f.path, f.title) for f in self.index.newest_files(10)],
            ),
            *self._tags(),
            *self._requirements(),
            *self._semantics_and_health(),
        ]
        return "\n".join(lines) + "\n"

    def _directories(self) -> list[str]:
        groups, rows = folder_groups([row[0] for row in self.listing], MAP_FOLDERS), []
        for folder in sorted(sorted(groups, key=lambda folder: -len(groups[folder]))[:MAP_FOLDERS]):
            titles = [
                as_text(one_line(self.listing[at][1], 40)) for at in groups[folder][:MAP_EXAMPLES]
            ]
            more = " · …" * (len(groups[folder]) > MAP_EXAMPLES)
            rows.append(
                f"{as_code(folder or './')} ({len(groups[folder])}): {' · '.join(titles)}{more}"
            )
        return _map_section("Directories", rows, len(groups), "map --print --budget 0")

    def _tags(self) -> list[str]:
        counts = Counter(filter(None, "\n".join(row[2] for row in self.listing).split("\n")))
        rows = [f"{as_code(tag)} ({count})" for tag, count in counts.most_common(2 * MAP_ROWS)]
        return _map_section("Tags", rows, len(counts), "query tag --fields tags")

    def _requirements(self) -> list[str]:
        shared = sorted(
            (-len(docs), id_) for id_, docs in self.index.requirements().items() if len(docs) > 1
        )
        rows = [f"{id_} ({-count} docs): `wikimap links {id_}`" for count, id_ in shared[:MAP_ROWS]]
        return _map_section("Cross-document requirement IDs", rows, len(shared), "grep REQ-")

    def _semantics_and_health(self) -> list[str]:
        edges, notes = self.memory.edges(), self.memory.current_notes()
        joins = [
            f"{self.link(e.src)} ↔ {self.link(e.dst)}: {as_text(e.relation)} ({as_text(e.origin)})"
            for e in edges
            if e.fresh
        ]
        questions = [as_text(note.question) for note in notes if note.fresh]
        stale_edges, stale_notes = len(edges) - len(joins), len(notes) - len(questions)
        lines = []
        if edges:
            heading = f"Inferred connections ({len(joins)} fresh / {stale_edges} stale)"
            lines += _map_section(
                heading, joins[:MAP_ROWS] or ["none is fresh"], len(joins), "edges"
            )
        if notes:
            heading = f"Semantic notes ({len(questions)} fresh / {stale_notes} stale)"
            lines += _map_section(
                heading, questions[:MAP_ROWS] or ["none is fresh"], len(questions), "notes"
            )
        broken, unindexed = unresolved_links(self.index)
        health = [
            self._count("orphan docs (no links in or out)", unlinked_pages(self.memory), as_code),
            self._count("broken links (target missing)", broken, self._place),
            self._count(
                "links to unindexed files (on disk, not in the index)", unindexed, self._place
            ),
            f"stale semantics: {plural(stale_notes, 'note')}, {plural(stale_edges, 'edge')}",
        ]
        return lines + _map_section("Health", health)

    @staticmethod
    def _place(each: Unresolved) -> str:
        return f"{as_code(written(each.link))} in {as_code(each.link.source)}"

    @staticmethod
    def _count(label: str, items: Sequence[T], show: Callable[[T], str]) -> str:
        return f"{label}: {len(items)}" + (
            f", such as {', '.join(map(show, items[:3]))}" if items else ""
        )


# ---- The map for an agent ------------------------------------------------------------------------

MAP_FOOTER_CHARS = 90
UNINFORMATIVE_PROPERTIES = ("title", "cssclasses", "cssclass", "permalink", "publish")


def _note_line(file: File, folder: str) -> str:
    is_named = fold(file.title) == fold(stem_of(file.path))
    return file.path[len(folder) + 1 if folder else 0 :] + (
        "" if is_named else f" — {one_line(file.title, MAP_LABEL_CHARS)}"
    )


def _detailed_lines(index: Index, file: File, folder: str) -> str:
    document = index.document(file)
    details = {
        "properties": [
            f"{k}={one_line(', '.join(v), 40)}"
            for k, v in document.properties
            if v and k not in UNINFORMATIVE_PROPERTIES
        ],
        "sections": [
            one_line(section.heading, 40) for section in document.sections if section.level == 2
        ],
        "links": unique(
            stem_of(link.dest)
            for link in index.links_from(file)
            if link.dest not in ("", file.path)
        ),
    }
    rows = [
        f"  {name}: {' · '.join(items[:6])}" + f" (+{len(items) - 6})" * (len(items) > 6)
        for name, items in details.items()
        if items
    ]
    return "\n".join([_note_line(file, folder), *rows])


def vault_map(index: Index, folder: str, budget: int) -> Json:
    """The fullest view of a folder that fits: its notes in detail, a line each, or a summary."""
    everything = [file for file in index.files() if is_under(file.path, folder)]
    if folder and not everything:
        raise WikimapError(f"no indexed document is in {folder}; see `wikimap map --print`")
    files = [file for file in everything if file.kind != "image"]
    head = f"{one_line(folder, 80) + '/' if folder else 'vault'}: {plural(len(files), 'document')}"
    if len(files) < len(everything):
        head += f", and {plural(len(everything) - len(files), 'image')} (not listed)"
    room = (budget or math.inf) - len(head) - MAP_FOOTER_CHARS
    lines = fitting((_note_line(file, folder) for file in files), room)
    view, left_out = "notes", 0
    if len(lines) < len(files):
        lines, listed = _summary_lines(index, files, folder, room)
        view, left_out = "folders", len(files) - listed
        lines.append(
            f"… {plural(left_out, 'document')} left out; use --folder F, or {RAISE_BUDGET}"
        )
    elif folder:
        detailed = fitting((_detailed_lines(index, file, folder) for file in files), room)
        if len(detailed) == len(files):
            view, lines = "details", detailed
        else:
            lines.append(f"… properties, sections and links left out; {RAISE_BUDGET}")
    text = "\n".join([head, *lines])
    return {
        "folder": folder,
        "view": view,
        "documents": len(files),
        "left_out": left_out,
        "text": text,
    }


def _summary_lines(
    index: Index, files: Sequence[File], folder: str, room: float
) -> tuple[list[str], int]:
    """Folders in half of the room, then the most linked notes; and how many notes those are."""
    depth = folder.count("/") + 1 if folder else 0
    groups = folder_groups([file.path for file in files], int(room / 130), depth)
    largest = sorted(groups, key=lambda name: -len(groups[name]))
    rows = fitting((f"  {name or './'} ({len(groups[name])})" for name in largest), room / 2 - 40)
    lines = ["Folders:", *sorted(rows)]
    if len(rows) < len(groups):
        lines.append(f"  … {len(groups) - len(rows)} smaller folders")
    lines.append("Most linked:")
    inbound = Counter(dest for _, dest in index.link_pairs())
    ranked = sorted(files, key=lambda file: -inbound[file.id])
    notes = (f"  {_note_line(file, '')} ← {inbound[file.id]}" for file in ranked)
    kept = fitting(chain(lines, notes), room)
    return kept, max(0, len(kept) - len(lines))


# ==================================================================================================
# Edits
# ==================================================================================================

JOURNAL_FILE = ".wikimap/journal.json"
GRAPHIFY_FOLDER, GRAPHIFY_IGNORE, GRAPHIFY_ANSWERS = "graphify-out", ".graphifyignore", "memory"


class Rewrite(Record):
    path: str  # before any move
    before: bytes | None  # None for a new file
    after: bytes


class Plan(Record):
    """One change to the vault. Its parts are carried out in this order."""

    title: str
    rewrites: Sequence[Rewrite] = ()
    move: tuple[str, str] | None = None  # of a file or a folder
    links_only: bool = False  # the rewrites touch only links, so fresh pins stay fresh
    records: Sequence[Json] = ()  # for the log
    removals: Sequence[str] = ()

    def is_empty(self) -> bool:
        return not (self.rewrites or self.move or self.records or self.removals)


def moved_path(path: str, move: Sequence[str] | None) -> str:
    return (
        move[1] + path[len(move[0]) :] if move and (path + "/").startswith(move[0] + "/") else path
    )


def plan_diff(plan: Plan, saved_codec: str) -> str:
    from difflib import unified_diff

    lines: list[str] = []
    if plan.move:
        lines += f"rename from {plan.move[0]}", f"rename to {plan.move[1]}"
    for path, before, after in plan.rewrites:
        old_name = "/dev/null" if before is None else f"a/{path}"
        new_name = f"b/{moved_path(path, plan.move)}"
        old, new = _diff_lines(before or b"", saved_codec), _diff_lines(after, saved_codec)
        for line in unified_diff(old, new, old_name, new_name, n=1):
            lines.append(line.rstrip("\n"))
            if not line.endswith("\n"):
                lines.append("\\ No newline at end of file")
    lines += [f"delete {path}" for path in plan.removals]
    return "\n".join(lines)


def _diff_lines(data: bytes, saved_codec: str) -> list[str]:
    text = encoding_of(data, markup=True, saved=saved_codec).decode(data)
    return pattern(r"[^\n]*\n|[^\n]+").findall(text)


# ---- Applying a plan -----------------------------------------------------------------------------
# The whole plan goes into a journal before any of it is done, and each step may safely be done
# twice. So whatever cuts an edit short, the next one can finish it.


def editable(vault: Vault, path: str) -> str:
    """Where a document is on disk, if it is one that we may change."""
    parts = path.split("/")
    if {"", ".", ".."}.intersection(parts) or ALWAYS_IGNORED.intersection(map(str.lower, parts)):
        raise WikimapError(f"{path} is not a place for a document; choose a path inside the vault")
    return vault.writable(path)


def _check_ready(vault: Vault, plan: Plan) -> None:
    for path, before, _ in plan.rewrites:
        if vault.read(path) != before:
            raise WikimapError(
                f"{path} changed while the edit was planned; nothing was written; run it again"
            )
        if before is not None and not os.access(editable(vault, path), os.W_OK):
            raise WikimapError(f"{path} is read-only; nothing was written")
    for path in [rewrite.path for rewrite in plan.rewrites] + list(plan.move or ()):
        folder = os.path.dirname(editable(vault, path))
        while not os.path.lexists(folder):
            folder = os.path.dirname(folder)
        if not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
            raise WikimapError(
                f"cannot write {path}: {folder} is not a writable folder; nothing was written"
            )
        if any(len(os.fsencode(part)) > 255 for part in path.split("/")):
            raise WikimapError(f"{one_line(path)} is too long a name; nothing was written")


def apply_plan(memory: Memory, plan: Plan) -> None:
    vault = memory.vault
    with vault.lock():
        _check_ready(vault, plan)
        journal = {
            **plan._asdict(),
            "rewrites": [
                (path, _hash_of(before), after.decode("latin-1"))
                for path, before, after in plan.rewrites
            ],
            "pins": [
                (pin_of(path, before), pin_of(path, after))
                for path, before, after in plan.rewrites
                if plan.links_only and before is not None
            ],
        }
        vault.write(JOURNAL_FILE, json.dumps(journal).encode())
        sync_folder(vault.on_disk(STATE_FOLDER))
        finish_edit(memory)


def unfinished_edit(vault: Vault) -> Json | None:
    data = vault.read(JOURNAL_FILE)
    if data is None:
        return None
    with suppress(ValueError, TypeError, KeyError):
        journal = json.loads(data)
        return {field: journal[field] for field in (*Plan._fields, "pins")}
    raise WikimapError(
        f"{JOURNAL_FILE} is damaged; check the documents with `fix-links`, then delete it"
    )


def finish_edit(memory: Memory) -> str:
    """Carry out what is left of the journal's plan. Returns its title, if there was one."""
    vault, journal = memory.vault, unfinished_edit(memory.vault)
    if not journal:
        return ""
    move = journal["move"]
    try:
        has_moved = move and not _is_listed(vault, move[0])
        for path, before, after in journal["rewrites"]:
            _rewrite(
                vault,
                moved_path(path, move) if has_moved else path,
                before,
                after.encode("latin-1"),
            )
        if move and not has_moved:
            _move(vault, *move)
        _update_log(memory, journal)
        for path in journal["removals"]:
            _remove_artifact(vault, path)
    except OSError as error:
        raise WikimapError(
            f"`{journal['title']}` stopped half way ({error.strerror}); no document is torn; "
            f"remove the cause and run it again, or give it up by deleting {JOURNAL_FILE}"
        ) from None
    os.unlink(vault.on_disk(JOURNAL_FILE))
    return str(journal["title"])


def _hash_of(data: bytes | None) -> str | None:
    return None if data is None else sha256(data)


def _rewrite(vault: Vault, path: str, expected: str | None, after: bytes) -> None:
    current = vault.read(path)
    if _hash_of(current) == expected:
        replace_file(editable(vault, path), after)
        sync_folder(os.path.dirname(vault.on_disk(path)))
    elif current != after:
        vault.notices.append(
            f"{path} was edited meanwhile and is left as it is; check it with `fix-links`"
        )


def _is_listed(vault: Vault, path: str) -> bool:
    """Whether a name exists in this very letter case, even where the file system ignores case."""
    folder, name = os.path.split(vault.on_disk(path))
    return vault.exists(path) and composed(name) in map(composed, os.listdir(folder))


def _is_taken(vault: Vault, old: str, new: str) -> bool:
    is_itself = caseless(old) == caseless(new) and not _is_listed(vault, new)
    return vault.exists(new) and not is_itself


def _move(vault: Vault, old: str, new: str) -> None:
    for path in old, new:
        editable(vault, path)
    if _is_taken(vault, old, new):
        raise FileExistsError(0, f"{new} now exists")
    os.makedirs(os.path.dirname(vault.on_disk(new)), exist_ok=True)
    os.rename(vault.on_disk(old), vault.on_disk(new))
    for path in old, new:
        sync_folder(os.path.dirname(vault.on_disk(path)))


def _update_log(memory: Memory, journal: Json) -> None:
    edited = {before[0]: (Pin(*before), Pin(*after)) for before, after in journal["pins"]}
    log = (
        carried_log(memory, lambda path: moved_path(path, journal["move"]), edited)
        if edited or journal["move"]
        else None
    )
    if log is not None:
        memory.vault.write(LOG_FILE, log)
    saved = set(log_lines(memory.vault)) if journal["records"] else set()
    memory.save([record for record in journal["records"] if encode_record(record) not in saved])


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

    def __init__(self, path: str, data: bytes, saved_codec: str = "") -> None:
        self.path, self.data, self.format = path, data, FORMATS[extension_of(path)]
        self._saved_codec = saved_codec
        self.codec, self.bom, self.is_guess = encoding_of(data, self.format.is_markup, saved_codec)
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

    def links(self) -> list[Link]:
        found = self.format.from_text(self.text).links if self.format.from_text else ()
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
        return SourceText(self.path, self.spliced(splices), self._saved_codec)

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
    return SourceText(path, data, vault.settings.encoding)


def wiki_names(path: str) -> list[str]:
    """The ways to write a wikilink to a file, shortest first."""
    name = path[:-3] if path.endswith(".md") else path
    return unique([posixpath.basename(name), name, path, "/" + path])


def reaches(found: Resolution | None, path: str) -> bool:
    """Whether a link gets to a file in a way that Obsidian follows and that no twin can upset."""
    return bool(found and found.path == path and found.how in ("relative", "root", "name"))


def relative_path(source: str, dest: str) -> str:
    """The way from a file's folder to a path. posixpath.relpath would ask the current folder."""
    here, there = source.split("/")[:-1], dest.split("/")
    shared = shared_prefix(here, there)
    return "/".join([".."] * (len(here) - shared) + there[shared:]) or "."


# ---- mv ------------------------------------------------------------------------------------------


def vault_path(vault: Vault, given: str, from_here: bool) -> str:
    """A path that need not exist yet. One that starts with ./ or ../ is from the current folder."""
    slashed = given.replace("\\", "/")
    here = vault.relative(slashed)
    if here and (from_here or os.path.isabs(given) or slashed.startswith(("./", "../"))):
        return here
    path = posixpath.normpath(slashed)
    if os.path.isabs(given) or path.split("/")[0] == "..":
        raise WikimapError(f"{given} is outside the vault; choose a path inside it")
    return path


def _case_twin(index: Index, path: str) -> str:
    """The file that a path would be on a system that ignores letter case."""
    found = index.resolver().candidates(path)
    return next((other for other in found if caseless(other) == caseless(path)), "")


def move_ends(index: Index, old_name: str, new_name: str) -> tuple[str, str]:
    """The vault paths that the arguments of `mv` mean, checked."""
    vault = index.vault
    old = vault_path(vault, old_name, from_here=False)
    from_here = (
        not vault.exists(old) and bool(vault.relative(old_name)) and os.path.lexists(old_name)
    )
    old = vault_path(vault, old_name, from_here)
    is_folder = os.path.isdir(vault.on_disk(old))
    if not is_folder and not _is_listed(vault, old):
        old = index.find(old_name, unindexed=True).path
    new = vault_path(vault, new_name, from_here)
    if new_name.endswith(("/", "\\")) or (not is_folder and os.path.isdir(vault.on_disk(new))):
        new = posixpath.normpath(posixpath.join(new, posixpath.basename(old)))
    elif not is_folder and extension_of(old) in FORMATS and extension_of(new) not in FORMATS:
        new += old[-len(extension_of(old)) :]
    for path in old, new:
        editable(vault, path)
    if pattern("[\0-\x1f\ud800-\udfff]").search(new) or os.path.islink(vault.on_disk(old)):
        raise WikimapError(
            f"cannot move {old} to {new}: a symlink, or a name with control characters"
        )
    if _is_taken(vault, old, new) or _case_twin(index, new) not in ("", old):
        raise WikimapError(f"{new} already exists, in some letter case; choose a path that is free")
    if new.startswith(old + "/"):
        raise WikimapError(f"cannot move {old} into itself")
    if not is_folder and FORMATS.get(extension_of(old)) != FORMATS.get(extension_of(new)):
        raise WikimapError(f"{new} would be read as another format than {old}; keep the extension")
    return old, new


def _unwritten_ending(link: Link, path: str) -> str:
    """The end of a file's path that a link to it leaves out, such as `.md`."""
    last = link.target.replace("\\", "/").rstrip("/").rpartition("/")[2]
    for ending in ("", ".md", *SITE_ENDINGS, extension_of(path)):
        if caseless("/" + path).endswith(caseless(f"/{last}{ending}")):
            return ending
    return ".md" if link.syntax == "wiki" else "/index.md"


def spellings(link: Link, old: Resolution, source: str, dest: str) -> Iterator[str]:
    """The ways to write a link to `dest`, the most like the old way first."""
    target, ending = link.target.replace("\\", "/"), _unwritten_ending(link, old.path)
    site = old.path[: max(0, len(old.path) - len(target.strip("/")) - len(ending))]
    if ending and not dest.lower().endswith(ending):
        ending = ".md" if dest.lower().endswith(".md") else ""
    slash = "/" if ending and target.endswith("/") else ""
    is_url = link.syntax not in ("wiki", "path")
    for name, tail in (dest[: len(dest) - len(ending)], slash), (dest, ""):
        relative = relative_path(source, name)
        dotted = relative if (relative + "/").startswith(("./", "../")) else "./" + relative
        if target.startswith("/"):
            yield "/" + (name[len(site) :] if name.startswith(site) else name) + tail
        elif target.startswith("./") or (target.startswith("../") and not is_url):
            yield dotted + tail
        elif is_url and old.how == "relative":
            yield relative + tail
        elif "/" not in target and (link.syntax == "wiki" or (is_url and old.how != "root")):
            yield posixpath.basename(name)
        yield from (name + tail, dotted + tail)


class Relinker:
    """Works out what each link must become for a move to leave it pointing where it did."""

    def __init__(self, index: Index, move: tuple[str, str]) -> None:
        self.index, self.move = index, move
        self.files, aliases = index.files(unindexed=True), index.aliases()
        self.before, self.cited = index.resolver(), cited_sources(index)
        self.after = Resolver.over({self.moved(f.path): aliases.get(f.id, ()) for f in self.files})

    def moved(self, path: str) -> str:
        return moved_path(path, self.move)

    def affected(self) -> list[File]:
        """The files that move, and those with a link that could mean a name that comes or goes."""
        aliases = self.index.aliases()
        moving = [file for file in self.files if self.moved(file.path) != file.path]
        keys = {
            key
            for f in moving
            for path in (f.path, self.moved(f.path))
            for key, _ in names_of(path, aliases.get(f.id, ()))
        }
        ids = self.index.sources_using(keys) | {file.id for file in moving}
        near = {
            link.source
            for link in self.index.dangling_links()
            if link.syntax != "wiki" or "/" in link.target
        }
        near.update(
            page
            for page, cited in self.cited.items()
            if any(self.moved(x.path) != x.path for x in cited)
        )
        return [
            f
            for f in self.files
            if (f.id in ids or f.path in near)
            and f.kind
            and not f.problem
            and FORMATS[extension_of(f.path)].from_text
        ]

    def rewrite(self, path: str) -> Rewrite | None:
        source, new_path = source_of(self.index.vault, path), self.moved(path)
        links, splices = source.links(), []
        for link in links:
            old = source.text[link.start : link.end]
            target = self._new_target(path, link) if link.target else link.target
            if target != link.target:
                splices.append(Splice(link.start, link.end, spelled(link, target, old, source)))
        splices += self._source_splices(source)
        if not splices:
            return None
        after = source.edited(splices)
        # Read the result as the index will: a name can hold something that breaks its link.
        now_links = after.links()
        wanted = [self.before.resolve(path, link.target, link.syntax) for link in links]
        reached = [self.after.resolve(new_path, link.target, link.syntax) for link in now_links]
        if len(wanted) != len(reached) or any(
            old and (not new or new.path != self.moved(old.path))
            for old, new in zip(wanted, reached)
        ):
            raise WikimapError(
                f"a link in {path} cannot name {self.move[1]}; choose a plainer name"
            )
        return Rewrite(path, source.data, after.data)

    def _source_splices(self, page: SourceText) -> Iterator[Splice]:
        """A plain name in the `sources` property is no link, but it follows a move all the same."""
        block = pattern(r"(?im)^sources:.*(?:\n[ \t-].*)*").search(
            page.text, 0, frontmatter_end(page.text)
        )
        if not block:
            return
        for name, path in self.cited.get(page.path, ()):
            new = self.moved(path) if "/" in name else posixpath.basename(self.moved(path))
            new = new if extension_of(name) else new[: len(new) - len(extension_of(new))]
            value = rf"""(?<=[\s\[,])(?<!\[\[)(["']?){re.escape(name)}\1(?=\s*[,\]\n]|\s*\Z)"""
            for match in re.finditer(value, block[0]) if self.moved(path) != path else ():
                quote = match[1] or ("" if pattern(r"\w[\w ./-]*").fullmatch(new) else '"')
                start, end = (block.start() + at for at in match.span())
                yield Splice(start, end, quote + quoted(new, quote) + quote)

    def _new_target(self, path: str, link: Link) -> str:
        old, source = self.before.resolve(path, link.target, link.syntax), self.moved(path)
        if not old:
            return self._new_target_on_disk(path, link)
        if self._may_stay(path, link, old):
            return link.target
        dest = self.moved(old.path)
        for target in spellings(link, old, source, dest):
            found = self.after.resolve(source, target, link.syntax)
            if reaches(found, dest) or (
                old.how in ("stem", "ambiguous") and found == (dest, old.how)
            ):
                return target
        return dest  # `rewrite` will find that this does not do

    def _may_stay(self, path: str, link: Link, old: Resolution) -> bool:
        """Whether a link still gets there as it is, and by no more luck than before."""
        dest, new = (
            self.moved(old.path),
            self.after.resolve(self.moved(path), link.target, link.syntax),
        )
        is_renamed = posixpath.basename(dest) != posixpath.basename(old.path)
        if not new or new.path != dest or (is_renamed and old.how != "alias"):
            return False
        if "/" not in link.target and (link.syntax == "wiki" or old.how in ("name", "ambiguous")):
            return True
        return dest == old.path and (old.how != "relative" or new.how == "relative")

    def _new_target_on_disk(self, path: str, link: Link) -> str:
        """A link to a folder, an ignored file or a file outside the vault keeps its aim too."""
        place = (
            place_on_disk(self.index.vault, path, link.target)
            if link.syntax != "wiki" or "/" in link.target
            else ""
        )
        if not place or (self.moved(place), self.moved(path)) == (place, path):
            return link.target
        joined = posixpath.normpath(posixpath.join(posixpath.dirname(path), link.target))
        is_relative, is_rooted = place in (joined, joined + ".md"), link.target.startswith("/")
        target = (
            relative_path(self.moved(path), self.moved(place))
            if is_relative
            else "/" * is_rooted + self.moved(place)
        )
        target = (
            target[:-3] if place.endswith(".md") and not link.target.endswith(".md") else target
        )
        is_dotted = link.target.startswith("./") and not target.startswith(".")
        return "./" * is_dotted + target + "/" * link.target.endswith("/")


def spelled(link: Link, target: str, old: str, source: SourceText) -> str:
    """A new target, escaped as the old one was. Path segments that stay keep their spelling."""
    if link.syntax in ("wiki", "path"):
        return quoted(target, link.quote)
    was_raw = " " in old or (link.syntax == "angle" and "%20" not in old)
    unsafe = URL_UNSAFE.replace(" ", "") if was_raw else URL_UNSAFE
    unsafe = unsafe.replace("()", "") if link.syntax != "url" and "%28" not in old else unsafe
    if pattern("(?i)%[89a-f][0-9a-f]").search(old) or not source.can_hold(target):
        unsafe += "\x80-" + LAST_CHARACTER
    kept = (
        dict(zip(link.target.split("/"), old.split("/")))
        if link.target.count("/") == old.count("/")
        else {}
    )
    return "/".join(
        kept.get(part) or percent_encoded(part, unsafe + "&'" * (link.syntax == "html"))
        for part in target.split("/")
    )


def plan_move(index: Index, old_name: str, new_name: str) -> Plan:
    move = move_ends(index, old_name, new_name)
    relinker = Relinker(index, move)
    rewrites = filter(None, (relinker.rewrite(file.path) for file in relinker.affected()))
    return Plan(f"mv {move[0]} {move[1]}", list(rewrites), move, links_only=True)


MAX_WARNINGS = 10


def move_warnings(index: Index, move: tuple[str, str]) -> list[str]:
    """What a move would take out of the index, or let into it."""
    rules, back = index.ignore_rules(), (move[1], move[0])
    warnings = []
    for old in [file.path for file in index.files()] + index.ignored_paths():
        new = moved_path(old, move)
        if new == old:
            continue
        is_folder = os.path.isdir(index.vault.on_disk(old))
        before = rules.why(old, is_folder)
        after = rules.why(new, is_folder, now=lambda folder: moved_path(folder, back))
        if after and not before:
            warnings.append(f"{new} will be ignored by {after}")
        elif before and not after:
            warnings.append(f"{new} will no longer be ignored")
    return warnings[:MAX_WARNINGS]


# ---- link add ------------------------------------------------------------------------------------

RELATED_HEADINGS = ("related", "related pages", "related docs", "see also")


def shortest_link(resolver: Resolver, source: str, dest: str) -> str:
    """Empty if the file's name cannot stand in a wikilink."""
    for name in wiki_names(dest):
        if reaches(resolver.resolve(source, name, "wiki"), dest) and not pattern(
            r"[#|\[\]\n]"
        ).search(name):
            return name
    return ""


def _list_splice(text: str, names: Sequence[str], heading: str | None) -> Splice:
    """Items for the list of related pages, whose section is made if there is none."""
    document, items = parse_markdown(text), "\n".join(f"- [[{name}]]" for name in names)
    heading = heading and one_line(heading.lstrip("# "))
    wanted = (caseless(heading),) if heading else RELATED_HEADINGS
    for position, section in enumerate(document.sections):
        if section.level and caseless(section.heading) in wanted:
            first, last = document.section_lines(position)
            lines = text.split("\n")
            own = "\n".join(lines[first - 1 : last])
            footer = pattern(r"\n\n(?:---|\*\*\*|\[\^|%%)").search(own)  # not part of the list
            own = own[: footer.start() if footer else None].rstrip()
            end = sum(len(line) + 1 for line in lines[: first + own.count("\n")]) - 1
            is_list = pattern(rf"\s*{LIST_MARKER}").match(own.rpartition("\n")[2])
            return Splice(end, end, ("\n" if is_list else "\n\n") + items)
    gap = "" if not text or text.endswith("\n\n") else "\n" if text.endswith("\n") else "\n\n"
    return Splice(len(text), len(text), f"{gap}## {heading or 'Related'}\n\n{items}\n")


def _inline_splices(index: Index, source: SourceText, target: File, name: str) -> list[Splice]:
    """What to put before and after the first words that name a document, to make them a link."""
    names = mention_names(target, index.aliases().get(target.id, ()))
    mention = find_mention(source.text, names)
    if not mention:
        raise WikimapError(
            f"{source.path} has no prose that names {target.title}; leave out --inline"
        )
    if caseless(source.text[mention.start : mention.end]) == caseless(name):
        opener = "[["
    elif "|" in linkable_text(source.text.split("\n")[mention.line - 1]):  # in a table
        opener = f"[[{name}\\|"
    else:
        opener = f"[[{name}|"
    return [Splice(mention.start, mention.start, opener), Splice(mention.end, mention.end, "]]")]


def plan_links(
    index: Index, page: File, targets: Sequence[File], heading: str | None, inline: bool
) -> tuple[Plan, list[str]]:
    """The plan, and the targets that it adds: those that the page does not link to yet."""
    if page.kind != "md" or page.problem or page in targets:
        raise WikimapError(
            f"cannot link {page.path}: it must be a markdown note, and not its own target"
        )
    resolver, source = index.resolver(), source_of(index.vault, page.path)

    def linked(text: SourceText) -> set[str]:
        found = (resolver.resolve(page.path, link.target, link.syntax) for link in text.links())
        return {resolution.path for resolution in found if resolution}

    before = linked(source)
    new, edited = [target for target in unique(targets) if target.path not in before], source
    names = [shortest_link(resolver, page.path, target.path) for target in new]
    if not all(names):
        raise WikimapError(
            f"a wikilink cannot name {new[names.index('')].path}; rename it with `wikimap mv`"
        )
    for target, name in zip(new, names) if inline else ():
        edited = edited.edited(_inline_splices(index, edited, target, name))
    if new and not inline:
        edited = source.edited([_list_splice(source.text, names, heading)])
    if linked(edited) != before.union(target.path for target in new):
        raise WikimapError(
            f"a link added to {page.path} would land in code; close its open code fence first"
        )
    rewrites = [Rewrite(page.path, source.data, edited.data)] if new else []
    return Plan(f"link add {page.path}", rewrites, links_only=True), [target.path for target in new]


# ---- write ---------------------------------------------------------------------------------------

BLOCK_OPENER = r"(?i)\s*---\s*(FILE|REVIEW)\s*:(.*)---\s*"
BLOCK_CLOSER = r"(?i)\s*---\s*END\s*(FILE|REVIEW)\s*---\s*"
UNPORTABLE_NAME = r'(?i).*[<>:"|?*\\].*|.*[. ]|.{200,}|(?:con|prn|aux|nul|com\d|lpt\d)(?:\..*)?'


class StreamBlock(Record):
    kind: str  # FILE or REVIEW
    name: str
    lines: list[str]


def parse_stream(stream: str) -> tuple[list[StreamBlock], list[str]]:
    """The whole blocks of a model's output, and a warning for all else that it holds."""
    blocks, warnings, stray, fence = [], [], 0, ""
    block: StreamBlock | None = None
    for line in unix_lines(stream).split("\n"):
        opener, closer = (pattern(mark).fullmatch(line) for mark in (BLOCK_OPENER, BLOCK_CLOSER))
        if opener and not fence:
            warnings += [f"{block.name}: not written, as it is never closed"] if block else []
            block = StreamBlock(opener[1].upper(), opener[2].strip(), [])
        elif block and closer and not fence and closer[1].upper() == block.kind:
            blocks.append(block)
            block = None
        elif block:
            if opener:
                warnings.append(
                    f"{opener[2].strip()}: taken as text, in a code fence of {block.name}"
                )
            block.lines.append(line)
            fence = _fence_after(line, fence)
        else:
            stray += bool(line.strip())
    if block:
        cause = (
            "its code fence is never closed" if fence else "the stream is cut off inside its block"
        )
        warnings.append(f"{block.name}: not written, as {cause}")
    if stray:
        warnings.append(f"{plural(stray, 'line')} outside any block ignored")
    return blocks, warnings


def _fence_after(line: str, fence: str) -> str:
    """The code fence that is open after a line, given the one that was open before it."""
    if fence:
        return "" if line.strip().startswith(fence) and not line.strip().strip(fence[0]) else fence
    opener = pattern(FENCE).match("\n" + line)
    return opener[2] if opener and ">" not in opener[1] else ""


def page_path_fault(vault: Vault, path: str, protected: Collection[str]) -> str:
    """Why a model may not write to a path, if it may not."""
    parts = path.split("/")
    if not path.lower().endswith(".md"):
        return "only markdown (.md) is written"
    if ".md/" in path.lower():
        return "a page cannot be a folder"
    if any(not part or part.startswith(".") or part.lower() in ALWAYS_IGNORED for part in parts):
        return "the path is absolute, leaves the vault, or is in a dot-folder or an ignored one"
    if not path.isprintable() or any(pattern(UNPORTABLE_NAME).fullmatch(part) for part in parts):
        return "the name is not valid on every system"
    if is_raw(path) or caseless(path) in protected:
        return "it is a source, or in raw/, and sources are never written"
    location = vault.on_disk(path)
    if caseless(os.path.realpath(location)) != caseless(location) or (
        vault.exists(path) and not os.path.isfile(location)
    ):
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


def _page_rewrites(
    memory: Memory, blocks: Sequence[StreamBlock], sources: Sequence[File], warnings: list[str]
) -> list[Rewrite]:
    protected = _protected_paths(memory, blocks, sources)
    pages: dict[str, Rewrite] = {}
    for _, name, lines in blocks:
        path, text = name[2:] if name.startswith("./") else name, "\n".join(lines) + "\n"
        fault = page_path_fault(memory.vault, path, protected)
        if not fault and composed(_case_twin(memory.index, path)) not in ("", composed(path)):
            fault = "a page has that name in another letter case"
        if fault or not text.strip():
            warnings.append(f"{path or '(no path)'}: not written: {fault or 'its block is empty'}")
            continue
        if caseless(path) in pages:
            warnings.append(f"{path}: given twice; the last block is used")
        before = memory.vault.read(path)
        old = SourceText(path, before or b"", memory.vault.settings.encoding)
        pages[caseless(path)] = Rewrite(path, before, old.spliced([Splice(0, len(old.text), text)]))
    return list(pages.values())


def plan_pages(memory: Memory, stream: str, sources: Sequence[File]) -> tuple[Plan, list[str]]:
    """The plan for a stream of FILE and REVIEW blocks, and the warnings about what it leaves."""
    blocks, warnings = parse_stream(stream)
    files, reviews = ([b for b in blocks if b.kind == kind] for kind in ("FILE", "REVIEW"))
    pages = _page_rewrites(memory, files, sources, warnings)
    if not pages and not reviews:
        usage = "no page to write: give ---FILE: path--- … ---END FILE--- blocks on stdin"
        raise WikimapError("; ".join([usage, *warnings]))
    rules = memory.index.ignore_rules()
    for page in pages:
        if rules.why(page.path):
            warnings.append(f"{page.path} will be ignored by {rules.why(page.path)}")
    records, pinned = _review_questions(memory, reviews), memory.pages()
    for path, _, after in pages:
        # A page keeps the sources that it had, each as it was when it was read.
        pins = {memory.locate([pin])[0][0]: pin for pin in pinned.get(path, ())}
        pins.update((file.path, file.pin()) for file in sources)
        records += [page_record(pin_of(path, after), list(pins.values()))] if pins else []
    title = "write " + one_line(", ".join(page.path for page in pages))
    return Plan(
        title, [page for page in pages if page.before != page.after], records=records
    ), warnings


def _review_questions(memory: Memory, blocks: Sequence[StreamBlock]) -> list[Json]:
    asked, records = {(each.question, each.detail) for each in memory.questions()}, []
    for _, name, lines in blocks:
        kind, bar, title = (part.strip() for part in name.partition("|"))
        question, detail = f"{kind}: {title}" if bar else kind or "review", "\n".join(lines).strip()
        pages = ",".join(pattern(r"(?im)^PAGES:(.*)").findall(detail)).split(",")
        if (question, detail) not in asked:
            asked.add((question, detail))
            records.append(
                question_record(question, [p.strip() for p in pages if p.strip()], detail)
            )
    return records


# ---- Leaving graphify ----------------------------------------------------------------------------


class GraphImport(Record):
    records: list[Json]
    inferred: int  # the inferred links between two different files
    mapped: int  # those whose files are both indexed documents


def _read_graph(location: str) -> tuple[dict[str, Json], list[Json]]:
    try:
        with open(location, "rb") as file:
            graph = json.loads(decode(file.read()))
        lists = [graph[key] for key in ("links", "edges") if key in graph]
        if not lists:
            raise KeyError("links")
        return {str(node["id"]): node for node in graph["nodes"]}, [
            dict(link) for link in chain(*lists)
        ]
    except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
        cause = (
            error.strerror
            if isinstance(error, OSError)
            else f"not a graphify graph: {type(error).__name__} {error}"
        )
        raise WikimapError(f"cannot read {location} ({cause})") from None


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
        here, parts = (
            self.index.vault.on_disk(self.base).replace(os.sep, "/").rstrip("/"),
            path.split("/"),
        )
        for cut in range(len(parts)):  # it may be relative to a folder above
            file = (not cut or here.endswith("/" + "/".join(parts[:cut]))) and self._at(
                "/".join(parts[cut:])
            )
            if file:
                return file
        below = [
            other for other in self.index.resolver().candidates(path) if other.endswith("/" + path)
        ]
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


def import_graph(memory: Memory, location: str) -> GraphImport:
    """One edge for each pair of documents that graphify inferred a link between."""
    nodes, links = _read_graph(location)
    inferred = list(_inferred_links(nodes, links))
    base = (memory.vault.relative(location) or "").rpartition(GRAPHIFY_FOLDER)[0].rstrip("/")
    files = SourceFiles(
        memory.index, base, (text_of(n, "source_file") for n in nodes.values())
    ).found
    pairs: dict[tuple[File, ...], list[tuple[str, str]]] = defaultdict(list)
    for one, other, relation in inferred:
        ends = set(filter(None, (files.get(node["source_file"]) for node in (one, other))))
        if len(ends) == 2:
            labels = [text_of(node, "label", str(node["id"])) for node in (one, other)]
            pair = tuple(sorted(ends, key=lambda file: file.path))
            pairs[pair].append((relation, f" --{relation}→ ".join(labels)))
    known, records = {edge[:3] for edge in memory.edges()}, []
    for (first, second), found in pairs.items():
        relation = Counter(relation for relation, _ in found).most_common(1)[0][0]
        fields = {"relation": relation, "rationale": " | ".join(reason for _, reason in found[:3])}
        if (first.path, second.path, relation) not in known:
            records.append(edge_record(first, second, fields, "graphify-import"))
    return GraphImport(records, len(inferred), sum(map(len, pairs.values())))


def _graphify_artifacts(vault: Vault) -> Iterator[str]:
    for location, folders, files in os.walk(vault.root):
        folder = os.path.relpath(location, vault.root).replace(os.sep, "/") + "/"
        folder = "" if folder == "./" else folder
        if GRAPHIFY_IGNORE in files:
            yield folder + GRAPHIFY_IGNORE
        if GRAPHIFY_FOLDER in folders and not os.path.islink(
            vault.on_disk(folder + GRAPHIFY_FOLDER)
        ):
            yield folder + GRAPHIFY_FOLDER
        folders[:] = sorted(set(folders) - ALWAYS_IGNORED)


def plan_migration(memory: Memory, graph: str | None, skip_import: bool) -> tuple[Plan, list[str]]:
    """The plan, and the folders of saved answers that it keeps."""
    vault, removals, kept, graphs = memory.vault, [], [], [graph] if graph else []
    for path in _graphify_artifacts(vault):
        names = sorted(os.listdir(vault.on_disk(path))) if path.endswith(GRAPHIFY_FOLDER) else []
        doomed = [f"{path}/{name}" for name in names if name != GRAPHIFY_ANSWERS]
        removals += doomed if GRAPHIFY_ANSWERS in names else [path]
        kept += [f"{path}/{name}" for name in names if name == GRAPHIFY_ANSWERS]
        if "graph.json" in names or (doomed and not graph):
            graphs.append(vault.on_disk(f"{path}/graph.json"))
    records: dict[tuple[str, ...], Json] = {}
    for location in () if skip_import else unique(map(os.path.realpath, graphs)):
        try:
            found = import_graph(memory, location)
            if found.inferred and not found.mapped:
                raise WikimapError(f"no inferred link in {location} joins two indexed documents")
        except WikimapError as error:
            raise WikimapError(
                f"{error}; nothing was deleted; to give up that graph, add --no-import"
            ) from None
        records.update((identity_of(record), record) for record in found.records)
        if found.mapped < found.inferred:
            lost = plural(found.inferred - found.mapped, "inferred link")
            vault.notices.append(f"{lost} in {location} left out: an end is no indexed document")
    return Plan("migrate", records=list(records.values()), removals=removals), kept


# ---- Generated files -----------------------------------------------------------------------------


def map_location(vault: Vault) -> str:
    """Where the map goes: nowhere if it is off, and aside if a user's file is in its place."""
    path = vault.settings.map_path
    return (
        FALLBACK_MAP if path and vault.exists(path) and not vault.is_generated_map(path) else path
    )


def checked_map_path(vault: Vault, path: str) -> str:
    path = (
        vault_path(vault, path, from_here=False)
        if os.path.isabs(path)
        else posixpath.normpath(path.replace("\\", "/"))
    )
    vault.writable(path)
    if (
        ".git" in path.lower().split("/")
        or stem_of(path).startswith(".")
        or (path.startswith(STATE_FOLDER + "/") and extension_of(path) != ".md")
    ):
        raise WikimapError(f"{path} is no place for the map; choose another --map-path")
    return path


def change_settings(vault: Vault, settings: Settings) -> None:
    """Save new settings. A map that they move or turn off is deleted, if it is ours."""
    if settings == vault.settings:
        return
    old, new = map_location(vault), settings.map_path
    if (
        new not in (vault.settings.map_path, DEFAULT_MAP, "")
        and vault.exists(new)
        and not vault.is_generated_map(new)
    ):
        raise WikimapError(f"{new} exists and is not a generated map; choose another --map-path")
    vault.save_settings(settings)
    if old and old != map_location(vault) and vault.is_generated_map(old):
        os.unlink(vault.writable(old))


def save_map(memory: Memory, force: bool = False) -> str:
    """Write the map if its content has changed. Returns what happened, in words."""
    vault, index, path = memory.vault, memory.index, map_location(memory.vault)
    if not path:
        return "map off"
    old, outcome = vault.read(checked_map_path(vault, path)) or b"", "unchanged"
    if force or index.state("map") != f"{path} {zlib.crc32(old)}":
        with index.writing():
            new = MapWriter(memory, path).text().encode()
            if new != old:
                vault.write(path, new, durable=False)
                outcome = "updated"
            index.set_state("map", f"{path} {zlib.crc32(new)}")
    return f"{path} {outcome}" + f" ({vault.settings.map_path} is yours, so ours goes there)" * (
        path != vault.settings.map_path
    )


def save_graph_page(location: str, page: str) -> None:
    old = read_file(location) if os.path.isfile(location) else None
    if os.path.lexists(location) and (
        old is None or (old and GRAPH_NOTICE.encode() not in old[:100])
    ):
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

1. Search the user's own words. Filters: `title:` `path:` `heading:` `tag:` `type:` `not:`.
   ```sh
   wikimap search "do I get my money back after a storm?"
   ```
2. A `NOTE` is a saved answer whose sources have not changed: use it. For a `STALE` one, read the
   source that it names, then `note repin KEY` or save a new note with `--supersedes KEY`.
3. Only if the reply says `weak`, search again with two rewrites in the documents' likely words:
   ```sh
   wikimap search "do I get my money back after a storm?" "weather refund" "cancelled sailing fare"
   ```
4. Read a section, not a file. `context` searches and reads in one call.
   ```sh
   wikimap outline refund-policy
   wikimap read "refund-policy#Weather cancellations"
   wikimap context "refund after a weather cancellation" --budget 4000
   ```
5. Cite `path:line`. If the answer took work, save it with every source that it rests on:
   ```sh
   wikimap note add --question "Is a storm refunded?" --insight "Yes." --sources refund-policy
   ```
6. If the vault could not answer, say so and record it. A note with `--answers KEY` closes it.
   ```sh
   wikimap question add "Are hotel costs covered after a cancellation?"
   ```

## Look around

```sh
wikimap map --print --folder specs
wikimap links refund-policy
wikimap related refund-policy
wikimap query "status:approved"
wikimap grep -i "REQ-[0-9]+"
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

`sources` lists raw files to compile and pages to revisit, `write` saves pages, `lint` finds broken
links and duplicates, and `clusters` and `insights` show topics and gaps. Before you compile
sources into pages, read [references/llm-wiki.md](references/llm-wiki.md).
"""

WIKI_REFERENCE = """\
# Compiling sources into a wiki

You do the thinking; wikimap does the bookkeeping.

## Layout

| Path | Holds |
| --- | --- |
| `purpose.md`, `schema.md` | What the wiki is for, and its page types and rules. Read them first. |
| `raw/` | Sources. Never edit them. |
| `wiki/index.md` | A line for each page, grouped by type: `- [[slug]] — description` |
| `wiki/log.md` | An entry for each change: `## [YYYY-MM-DD] ingest`, a bar, then the title |
| `wiki/overview.md` | The whole subject on one page |
| `wiki/entities/`, `concepts/`, `sources/`, `synthesis/`, `queries/` | Pages, in kebab-case |

A page's frontmatter has `type` (entity, concept, source, synthesis or query), `title`, `tags`,
`sources` (the raw files that it rests on), `created` and `updated`.

## Ingest

1. List the work: sources that no page cites, and pages whose sources changed or are gone.
   ```sh
   wikimap sources
   ```
2. `read` a source, and `search` for the pages that it bears on.
3. Pipe whole pages to `wikimap write --sources raw/FILE`. Check the diff and its warnings, then
   repeat with `--apply`. Each page is pinned to those sources. A REVIEW block becomes an open
   question.
   ```text
   ---FILE: wiki/concepts/slack-water.md---
   ---
   type: concept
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
4. Update the index and the log. Pin a page that you wrote another way with `sources --pin PAGE`.

## Review

```sh
wikimap lint
wikimap insights
wikimap clusters
wikimap questions --by-topic
wikimap graph --html graph.html
```

When two pages disagree, save it with `edge add --relation contradicts`. `lint` then reports it
until one of them changes.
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
- Read a section, not a file: `wikimap outline DOC`, then `wikimap read "DOC#Heading"`.
- Save what took work: `wikimap note add --question Q --insight A --sources a.md,b.md`.
- Record what the documents cannot answer: `wikimap question add "QUESTION"`.
- After edits, update and judge `wikimap suggest --doc DOC`. Move files with `wikimap mv`.
"""


class Step(Record):
    """What `install` did about one file."""

    path: str
    action: str


def _put(path: str, data: bytes, mode: int | None = None) -> Step:
    old = read_file(path)
    if old != data:
        replace_file(os.path.realpath(path), data, mode)
    return Step(path, "unchanged" if old == data else "created" if old is None else "updated")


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
    while read_file(backup) not in (None, old):
        number += 1
        backup = f"{path}.bak{number}"
    replace_file(backup, old)
    return _put(path, text.encode())._replace(action=f"replaced; yours is now {backup}")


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
    py_compile.compile(program, quiet=2)
    for name, text in SKILL_FILES.items():
        steps.append(_install_skill_file(os.path.join(folder, *name.split("/")), text, force))
    return steps


def uninstall_skills(folder: str) -> list[Step]:
    """Remove our files, but none that the user has changed or added."""
    import shutil

    steps = []
    for name in ("wikimap/wikimap.py", "wikimap/run.py", *SKILL_FILES):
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


def set_agent_rules(path: str, wanted: bool) -> list[Step]:
    """Add, refresh or remove our block of AGENTS.md. Every other byte stays."""
    source = SourceText(path, read_file(path) or b"")
    text, block = source.text, f"{AGENTS_START}\n{AGENTS_RULES}{AGENTS_END}"
    end = text.find(AGENTS_END, max(0, text.find(AGENTS_START)))
    start = text.rfind(AGENTS_START, 0, max(0, end))
    if start < 0 and AGENTS_START in text:
        raise WikimapError(f"{path} has {AGENTS_START} without {AGENTS_END}; mend it first")
    end += len(AGENTS_END)
    if wanted:
        gap = "" if not text else "\n" if text.endswith("\n") else "\n\n"
        splice = (
            Splice(start, end, block)
            if start >= 0
            else Splice(len(text), len(text), f"{gap}{block}\n")
        )
        return [_put(path, source.spliced([splice]))]
    if start < 0:
        return []
    rest = source.spliced(
        [Splice(start - text.endswith("\n\n", 0, start), end + text.startswith("\n", end), "")]
    )
    if rest or os.path.islink(path):
        return [_put(path, rest)]
    os.unlink(path)
    return [Step(path, "removed")]


# ---- The git hook --------------------------------------------------------------------------------

PEER_HOOK = (  # 1.x's block has no end mark: it is this comment, and the command on the next line
    r"(?m)^# wikimap: keep the index fresh after every commit\n(?:(?=.*wikimap).* update.*\n?)?"
)
SHELL_SHEBANG = r"#![^\n]*\b(?:ba|da|k|z|a)?sh\b[^\n]*(?:\n|\Z)"
NEW_HOOK = "#!/bin/sh\n"
DISPLACED_HOOK = ".before-wikimap"
CHAINING_HOOK = (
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
        return os.path.realpath(os.path.join(root, os.fsdecode(reply.stdout[:-1])))

    return Repository(ask("--show-toplevel"), ask("--git-common-dir"), ask("--git-path", "hooks"))


def _hook_command(repository: Repository, root: str) -> str:
    """Git runs a hook at the top of a work tree, so a relative root serves every one of them."""
    from shlex import quote

    script = os.path.realpath(__file__)
    folder, (module, extension) = (
        os.path.dirname(script),
        os.path.splitext(os.path.basename(script)),
    )
    words = (
        [sys.executable, "-c", HOOK_PROGRAM, folder, module]
        if extension == ".py" and "." not in module
        else [sys.executable, script]
    )
    if is_inside(script, repository.top):  # keep __pycache__ out of the user's commits
        words[1:1] = "-X", "pycache_prefix=" + os.path.join(repository.store, "wikimap-cache")
    command = (
        " ".join(map(quote, [*words, "--root", root, "update"]))
        + " </dev/null >/dev/null 2>&1 || true"
    )
    if any(is_inside(repository.hooks, own) for own in (repository.top, repository.store)):
        return command
    # Other repositories share these hooks, and most of them are no vaults.
    return f"if [ -d {quote(root + '/' + STATE_FOLDER)} ]; then {command}; fi"


def set_hook(vault: Vault, wanted: bool) -> list[Step]:
    """Add, refresh or remove this vault's block of the post-commit hook.

    The block goes first, where no `exit` can pass it by. A hook that we cannot safely edit is
    moved aside, and called from ours.
    """
    repository = find_repository(vault.root)
    path = os.path.join(repository.hooks, "post-commit")
    root = "./" + os.path.relpath(vault.root, repository.top).replace(os.sep, "/")
    start, end = (f"# wikimap:{mark} {json.dumps(root)}\n" for mark in ("start", "end"))
    old = (read_file(path) or b"").decode("utf-8", "surrogateescape")
    text = pattern(PEER_HOOK).sub("", re.sub(f"(?s){re.escape(start)}.*?{re.escape(end)}", "", old))
    if not wanted:
        return _without_hook(path, text) if text != old else []
    is_script = pattern(SHELL_SHEBANG).match(text) and not os.path.islink(path)
    is_enabled = text != old or os.access(path, os.X_OK)
    steps = []
    if os.path.lexists(path) and not (is_script and is_enabled):
        steps.append(_displace_hook(path))
        text = CHAINING_HOOK
    shebang, _, rest = (text or NEW_HOOK).partition("\n")
    script = f"{shebang}\n{start}{_hook_command(repository, root)}\n{end}{rest}"
    mode = None if os.access(path, os.X_OK) else 0o755
    with vault.lock():  # which also marks the folder as a vault
        return [*steps, _put(path, script.encode("utf-8", "surrogateescape"), mode)]


def _displace_hook(path: str) -> Step:
    if os.path.lexists(path + DISPLACED_HOOK):
        raise WikimapError(f"{path}{DISPLACED_HOOK} is in the way; merge it with {path} first")
    os.rename(path, path + DISPLACED_HOOK)
    return Step(path + DISPLACED_HOOK, "your hook is now here, and ours calls it")


def _without_hook(path: str, rest: str) -> list[Step]:
    if rest == CHAINING_HOOK and os.path.lexists(path + DISPLACED_HOOK):
        os.replace(path + DISPLACED_HOOK, path)
        return [Step(path, "your own hook is back")]
    if rest == NEW_HOOK:
        os.unlink(path)
        return [Step(path, "removed")]
    return [_put(path, rest.encode("utf-8", "surrogateescape"))]


# ==================================================================================================
# Commands
# ==================================================================================================
# A handler turns arguments into a reply, which is what --json prints. A renderer turns the reply
# into lines of text. The table at the end ties them to names, options and help.

TEXT_ROWS = 40  # how much of a list the text shows, unless -n says otherwise

# ---- One run of a command ------------------------------------------------------------------------


class Arguments:
    """A command's options, as attributes."""

    def __init__(self, values: Json) -> None:
        vars(self).update(values)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: object) -> None: ...


class Session:
    """Opens the vault, the index and the log as a handler asks for them."""

    def __init__(self, args: Arguments, stdin: str = "") -> None:
        self.args, self.stdin = args, stdin
        self.has_written = False  # so that a command is not run again after healing the index
        self._index: Index | None = None
        self._is_healing = self._may_check_later = False
        self._check: Callable[[], bool] | None = None

    @cached_property
    def vault(self) -> Vault:
        return Vault(find_root(self.args.root)[0])

    def require_vault(self) -> None:
        if not find_root(self.args.root)[1]:
            raise WikimapError(
                "no vault here or above; run `wikimap update` in your notes, or pass --root"
            )

    def open(self) -> Index:
        """The index as it is stored."""
        self._index = open_index(self.vault)
        return self._index

    def borrow(self) -> Index:
        """A copy of the index, through which nothing is written."""
        self._index = borrow_index(self.vault, empty=self._is_healing)
        return self._index

    @cached_property
    def memory(self) -> Memory:
        self.require_vault()
        try:
            return self._refreshed(self.open())
        except (OSError, sqlite3.OperationalError) as error:
            if is_damage(error) or not os.access(self.vault.root, os.R_OK):
                raise
            self._finish_check()
            self.close()
            self.vault.notices.append(
                f"cannot save the index ({describe(error)}), so this answer took longer"
            )
            return self._refreshed(self.borrow())

    def _refreshed(self, index: Index) -> Memory:
        self._check = check_in_background(index) if self._may_check_later else None
        if not (self._check or self.args.no_refresh) or index.state("files") is None:
            refresh(index, progress=show_progress)
        return Memory(index)

    def _finish_check(self) -> bool:
        """Whether the check on another core, if there is one, finds the index current."""
        check, self._check, self._may_check_later = self._check, None, False
        return not check or check()

    def beside_check(self, query: Callable[[], T]) -> T:
        """Answer while another core checks the files; and again, if they turn out to differ."""
        self._may_check_later = not self.args.no_refresh
        try:
            reply = query()
        finally:
            is_current = self._finish_check()
        if is_current:
            return reply
        self.close()
        self.vault.notices.clear()
        return query()

    @property
    def index(self) -> Index:
        return self.memory.index

    def close(self) -> None:
        if self._index:
            self._index.close()
        self._index = None
        vars(self).pop("memory", None)

    def healed(self, work: Callable[[], T]) -> T:
        """Do some work; if the index turns out to be damaged, build it anew and do it again."""
        try:
            return work()
        except (IndexDamaged, sqlite3.DatabaseError) as error:
            if not is_damage(error) or self.has_written:
                raise
        is_copy = bool(self._index and self._index.is_copy) or self.args.command == "doctor"
        self.close()
        self._is_healing = True
        if not is_copy:
            with suppress(PermissionError):
                discard_index(self.vault)
        return work()

    def settle(self) -> None:
        """After a write, bring the index and the map up to date."""

        def update() -> None:
            refresh(self.index)
            self.memory.sync()
            save_map(self.memory)

        self.has_written = False
        try:
            self.healed(update)
        except (OSError, sqlite3.OperationalError, WikimapError) as error:
            self.vault.notices.append(f"saved, but the map is not up to date ({describe(error)})")
        self.has_written = True

    def save(self, records: Sequence[Json]) -> None:
        if records:
            append_records(self.vault, records)
            self.settle()

    def edit(self, make_plan: Callable[[], tuple[Plan, Json]]) -> Json:
        """The one way to edit documents: plan, show, and with --apply carry out."""
        finished = finish_edit(self.memory) if self.args.apply else ""
        if finished:
            self.vault.notices.append(f"finished the interrupted `{finished}`")
            self.settle()
        elif unfinished_edit(self.vault):
            self.vault.notices.append(
                "an edit was interrupted; any editing command with --apply finishes it first"
            )
        try:
            plan, details = make_plan()
        except WikimapError:
            if finished != f"mv {getattr(self.args, 'old', '')} {getattr(self.args, 'new', '')}":
                raise
            plan, details = Plan(finished), {}  # the very move that has just been finished
        if self.args.apply and not plan.is_empty():
            self.has_written = True
            apply_plan(self.memory, plan)
            self.settle()
        changed = [moved_path(rewrite.path, plan.move) for rewrite in plan.rewrites]
        return {
            "applied": self.args.apply,
            "empty": plan.is_empty(),
            "changed": changed,
            **details,
            "diff": plan_diff(plan, self.vault.settings.encoding),
        }

    def documents(self, names: Iterable[str]) -> list[File]:
        """The documents in some comma-separated lists. A path may itself hold commas."""
        found = []
        for listed in names:
            parts = listed.split(",")
            while parts:
                size = next(
                    (
                        n
                        for n in range(min(len(parts), 8), 1, -1)
                        if self._is_document(",".join(parts[:n]).strip())
                    ),
                    1,
                )
                name, parts = ",".join(parts[:size]).strip(), parts[size:]
                found += [self.index.find(name)] if name else []
        return found

    def _is_document(self, name: str) -> bool:
        with suppress(WikimapError):
            return bool(self.index.find(name))
        return False

    def folder(self, name: str | None) -> str:
        path = vault_path(self.vault, name or ".", from_here=False) if name and name != "." else "."
        return "" if path == "." else path

    def batch(self, build: Callable[[Json], list[Json]]) -> list[Json]:
        """The records for the options or, with --batch, for each JSON line of stdin."""
        if not self.args.batch:
            return build(vars(self.args))
        records = []
        for number, line in enumerate(self.stdin.split("\n"), 1):
            try:
                fields = parsed_json(line, "it") if line.strip() else None
                if line.strip() and not isinstance(fields, dict):
                    raise WikimapError("it is not a JSON object")
                records += [] if fields is None else build(fields)
            except WikimapError as error:
                raise WikimapError(f"line {number}: {error}; nothing was saved") from None
        if not records:
            raise WikimapError("stdin is empty; give one JSON object a line")
        return records

    def vector(self, given: str | None) -> list[float]:
        text = self.stdin if given in (None, "-") else given
        if not text or not text.strip():
            raise WikimapError("no vector; give --vector '[0.1, 0.2]', or --stdin")
        return checked_vector(parsed_json(text, "the vector"))


def parsed_json(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise WikimapError(f"{what} is not JSON ({error})") from None


def describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    return str(error) or type(error).__name__


def show_progress(done: int, total: int) -> None:
    if total > 8 * BATCH_FILES and sys.stderr.isatty():
        line = f"indexing {done:,} of {total:,} files"
        print(
            "\r" + (line if done < total else " " * len(line) + "\r"),
            end="",
            file=sys.stderr,
            flush=True,
        )


def capped(reply: Json, args: Arguments, *keys: str, rows: int = TEXT_ROWS) -> Json:
    """Cut a reply's lists to -n. Without it, JSON stays whole and text shows some rows."""
    limit = (0 if args.json else rows) if args.n is None else args.n
    omitted = sum(max(0, len(reply[key]) - limit) for key in keys) if limit else 0
    return {**reply, **{key: reply[key][: limit or None] for key in keys}, "omitted": omitted}


def more(reply: Json, how: str = "-n 0 shows all") -> list[str]:
    return [f"… {reply['omitted']:,} more; {how}"] if reply.get("omitted") else []


def titled(title: str, rows: Iterable[str]) -> list[str]:
    lines = ["  " + row for row in rows]
    return [f"{title}:", *lines] if lines else []


def indented(text: str) -> str:
    return "  " + text.replace("\n", "\n  ")


def split_commas(values: Iterable[str]) -> list[str]:
    return [item.strip() for value in values for item in value.split(",") if item.strip()]


# ---- update, map, doctor -------------------------------------------------------------------------


def _new_settings(vault: Vault, args: Arguments) -> Settings:
    if args.no_map and args.map_path:
        raise WikimapError("give --map-path or --no-map, not both", USAGE)
    map_path, gitignore, follow_symlinks, encoding = vault.settings
    if args.no_map or args.map_path:
        map_path = "" if args.no_map else checked_map_path(vault, args.map_path)
    if args.no_encoding or args.encoding:
        encoding = "" if args.no_encoding else checked_encoding(args.encoding)
    return Settings(
        map_path,
        (gitignore or args.gitignore) and not args.no_gitignore,
        (follow_symlinks or args.follow_symlinks) and not args.no_follow_symlinks,
        encoding,
    )


def _freshness(entries: Sequence[Note | Edge]) -> Json:
    fresh = sum(entry.fresh for entry in entries)
    return {"fresh": fresh, "stale": len(entries) - fresh}


def run_update(session: Session, args: Arguments) -> Json:
    began, vault = time.perf_counter(), session.vault
    index = session.open()  # first, since a foreign index may hold a setting
    change_settings(vault, _new_settings(vault, args))
    changed, deleted, walk = refresh(index, args.ignore, show_progress)
    memory = Memory(index)
    memory.mention_unreadable_lines()
    outcome, problems = save_map(memory), sorted([*index.problems(), *walk.unreadable])
    skipped = {
        "other format": len(walk.files) - index.file_count(),
        "ignored": len(walk.ignored),
        **dict(sorted(walk.skipped.items())),
        "unreadable": len(walk.unreadable),
    }
    return {
        "indexed": index.file_count(),
        "changed": changed,
        "deleted": deleted,
        "seconds": round(time.perf_counter() - began, 3),
        "skipped": {reason: count for reason, count in skipped.items() if count},
        "problems": [{"path": path, "reason": reason} for path, reason in problems],
        "guessed": [{"path": path, "encoding": codec} for path, codec in index.guesses()],
        "notes": _freshness(memory.current_notes()),
        "edges": _freshness(memory.edges()),
        "map": outcome,
    }


def show_update(reply: Json, args: Arguments) -> Iterator[str]:
    counts = "({changed:,} changed, {deleted:,} deleted) in {seconds:.2f}s".format(**reply)
    parts = [f"wikimap: {plural(reply['indexed'], 'file')} indexed {counts}"]
    if reply["skipped"]:
        parts.append("skipped " + ", ".join(f"{n:,} {why}" for why, n in reply["skipped"].items()))
    for kind in "notes", "edges":
        if any(reply[kind].values()):
            parts.append(kind + ": {fresh} fresh, {stale} stale".format(**reply[kind]))
    yield " | ".join([*parts, reply["map"]])
    problems = ["{path}: {reason}".format(**problem) for problem in reply["problems"]]
    yield from titled("not fully indexed", problems[:10])
    yield from more({"omitted": len(problems[10:])}, "`update --json` lists all")
    guesses = ["{path}: read as {encoding}".format(**guess) for guess in reply["guessed"]]
    yield from titled("encoding guessed; if it is wrong, set --encoding", guesses[:10])
    yield from more({"omitted": len(guesses[10:])}, "`update --json` lists all")


def run_map(session: Session, args: Arguments) -> Json:
    if args.print or args.folder is not None or args.budget is not None:
        budget = DEFAULT_BUDGET if args.budget is None else args.budget
        return vault_map(session.index, session.folder(args.folder), budget)
    return {"text": save_map(session.memory, force=True)}


def _problems(report: Json, index: Json | None, journal: Json | None) -> Iterator[tuple[str, str]]:
    """Each problem in a report, with the next step. `index` is None if there is no sound one."""
    if journal:
        yield f"`{journal['title']}` was interrupted", "run it again with --apply"
    if index is None:
        yield "there is no sound index", "wikimap update"
    counted = (
        (index and index["pending"] + index["deleted"], "changed file", "wikimap update"),
        (report["semantics"]["malformed"], "unreadable log line", f"mend {LOG_FILE}"),
        (report["links"]["broken"], "broken link", "wikimap fix-links"),
        (report["stale"]["notes"], "stale note", "wikimap notes --all; note repin or note rm"),
        (report["stale"]["edges"], "stale edge", "wikimap edges --all; edge repin, or --prune"),
        (report["stale"]["embeds"], "stale vector", "wikimap embed status; embed set"),
    )
    yield from ((plural(count, noun), step) for count, noun, step in counted if count)


def run_doctor(session: Session, args: Arguments) -> Json:
    session.require_vault()
    index = session.borrow()
    if not index.is_sound():
        raise IndexDamaged
    indexed = index.state("files")
    pending, deleted, _ = refresh(index, progress=show_progress)
    counts = {"files": indexed or 0, "pending": pending, "deleted": deleted}
    report = health_of(Memory(index))
    found = _problems(report, None if indexed is None else counts, unfinished_edit(session.vault))
    problems = [{"problem": problem, "next": step} for problem, step in found]
    return {"index": counts, **report, "healthy": not problems, "problems": problems}


def show_doctor(reply: Json, args: Arguments) -> Iterator[str]:
    yield "index: {files:,} files, {pending:,} pending, {deleted:,} deleted".format(
        **reply["index"]
    )
    yield "log:   {lines:,} lines, {malformed} unreadable, {unknown_types} of unknown types".format(
        **reply["semantics"]
    )
    yield "links: {broken:,} broken, {unindexed:,} to unindexed files, {orphans:,} orphans".format(
        **reply["links"]
    )
    yield "stale: {notes} notes, {edges} edges, {embeds} vectors".format(**reply["stale"])
    yield "verdict: " + (
        "healthy" if reply["healthy"] else plural(len(reply["problems"]), "problem")
    )
    yield from ("  - {problem}; next: {next}".format(**problem) for problem in reply["problems"])


# ---- Searching and reading -----------------------------------------------------------------------


def run_search(session: Session, args: Arguments) -> Json:
    vector = session.vector(args.hybrid) if args.hybrid else None

    def size_of(part: Json) -> int:
        lines = show_search(part, args) if "results" in part else _hit_lines(part, args.compact)
        return len(compact_json(part) if args.json else "\n".join(lines)) + 1

    options = args.n, args.budget, args.context, args.full, args.compact, args.explain
    display = Display(*options, size_of, 140 if args.json else 60)
    return session.beside_check(lambda: search(session.memory, args.query, display, vector))


CITATION = "== {path}:{line}-{end} [{heading}]"
HIT_REMARKS = {"partial": "terms", "sources": "phrasings", "cosine": "cosine"}
WEAK_HINT = "weak match: add one or two rewrites, in the words that the documents might use"


def _found_notes(reply: Json) -> Iterator[str]:
    for note in reply["notes"]:
        yield f"NOTE {note['key']} ({note['created'][:10]}) {note['question']}"
        yield indented(f"{note['insight']}\nsources: {', '.join(note['sources'])}")
    for note in reply.get("stale_notes", ()):
        yield f"STALE {note['key']} {note['question']}"
        yield f"  withheld, as {', '.join(note['changed'])} changed; review it, then `note repin`"


def _hit_lines(hit: Json, compact: bool) -> Iterator[str]:
    remarks = [f"score {hit['score']}"]
    remarks += [f"{hit[key]} {what}" for key, what in HIT_REMARKS.items() if key in hit]
    head = "{path}:{line}  [{heading}]".format(**hit) + f"  ({', '.join(remarks)})"
    blocks = sorted(zip(hit["matched_lines"], hit["matched"]), key=itemgetter(0))
    if compact:
        yield "  ".join([head, *(f"{line}: {text}" for line, text in blocks)])
        return
    yield head
    for number, text in [(hit["line"], hit["content"])] if "content" in hit else blocks:
        first, *rest = text.split("\n")
        yield f"{number:5}| {first}"
        yield from (f"     | {line}" for line in rest if line.strip())
    if hit.get("omitted_chars"):
        yield f"       … {hit['omitted_chars']:,} more characters; {RAISE_BUDGET}"
    if "explain" in hit:
        yield "       why: " + compact_json(hit["explain"])


def show_search(reply: Json, args: Arguments) -> Iterator[str]:
    yield from _found_notes(reply)
    terms = [term for query in reply.get("queries", [reply]) for term in query["terms"]]
    repaired = [term for term in terms if "repaired" in term]
    yield from unique("“{term}” was searched as “{repaired}”".format(**term) for term in repaired)
    for hit in reply["results"]:
        yield from _hit_lines(hit, args.compact)
    yield from more(reply, RAISE_BUDGET) or ([] if reply["results"] else ["no results"])
    absent = unique(term["term"] for term in terms if not term["df"] and term not in repaired)
    if absent:
        yield f"in no document: {one_line(', '.join(absent))}"
    if reply["weak"]:
        yield WEAK_HINT


def show_context(reply: Json, args: Arguments) -> Iterator[str]:
    yield from _found_notes(reply)
    for piece in reply["sections"]:
        remark = " (linked)" if "linked" in piece else "" if piece["whole"] else " (excerpt)"
        yield from (CITATION.format(**piece) + remark, piece["text"])
    if reply["omitted"]:
        yield f"… {plural(reply['omitted'], 'section')} not given whole; {RAISE_BUDGET}"
    elif not reply["sections"]:
        yield "no results"
    if reply["weak"]:
        yield WEAK_HINT


def show_outline(reply: Json, args: Arguments) -> Iterator[str]:
    problem = f": {reply['problem']}" if reply["problem"] else ""
    yield f"{reply['path']} ({reply['chars']:,} characters){problem}"
    for section in reply["sections"]:
        indent = "  " * max(0, section["level"] - 1)
        yield indent + "{heading}  {line}-{end} ({chars:,})".format(**section)
    yield from more(reply)


def show_read(reply: Json, args: Arguments) -> Iterator[str]:
    for passage in reply["passages"]:
        yield CITATION.format(**passage)
        yield from filter(
            None, (passage["text"].strip("\n"), passage["problem"] and f"({passage['problem']})")
        )
        if passage["omitted_chars"]:
            rest = '… {omitted_chars:,} more characters; read "{next}", or '.format(**passage)
            yield rest + RAISE_BUDGET


def run_query(session: Session, args: Arguments) -> Json:
    results = query_notes(
        session.index, ", ".join(args.filter), args.sort or "", split_commas(args.fields)
    )
    return capped({"total": len(results), "results": results}, args, "results")


def show_query(reply: Json, args: Arguments) -> Iterator[str]:
    for note in reply["results"]:
        yield "  ".join(
            [
                note["path"],
                *(
                    f"{key}={one_line(', '.join(values), 80)}"
                    for key, values in note["properties"].items()
                ),
            ]
        )
    yield from more(reply) if reply["results"] else ["no document matches"]


def run_grep(session: Session, args: Arguments) -> Json:
    source = re.escape(args.pattern) if args.fixed_strings else args.pattern
    return grep(session.index, source, args.ignore_case, session.folder(args.folder), args.n)


def show_grep(reply: Json, args: Arguments) -> Iterator[str]:
    yield from ("{path}:{line} [{heading}] {text}".format(**hit) for hit in reply["hits"])
    yield from more(reply) if reply["hits"] else ["no matches"]


# ---- Notes, questions, edges and vectors ---------------------------------------------------------


def run_note_add(session: Session, args: Arguments) -> Json:
    def build(fields: Json) -> list[Json]:
        fields = {**fields, "tags": texts_of(fields, "tag") + texts_of(fields, "tags")}
        return [note_record(session.memory, fields, session.documents(texts_of(fields, "sources")))]

    missing = [name for name in ("insight", "sources") if not getattr(args, name)]
    if args.question is None and not args.answers and not args.supersedes:
        missing.append("question")
    if missing and not args.batch:
        raise WikimapError(f"note add needs --{' and --'.join(missing)}", USAGE)
    records = session.batch(build)
    replaced = [(old, new["key"]) for new in records for old in new.get("supersedes", ())]
    session.save(records + [amendment(old, replaced_by=new) for old, new in replaced])
    keys = [record["key"] for record in records]
    pinned = sum(len(record["sources"]) for record in records)
    what = f"{len(keys)} notes saved" if args.batch else f"note {keys[0]} saved"
    return {"key": keys[0], "keys": keys, "text": f"{what} ({plural(pinned, 'source')} pinned)"}


def _saved(session: Session, record: Json, outcome: str) -> Json:
    session.save([record])
    return {"key": record["key"], "text": f"{record['key']} {outcome}"}


def run_note_repin(session: Session, args: Arguments) -> Json:
    note = session.memory.keyed(args.key, "note")
    record = repinned_note(session.memory, args.key, session.documents(args.sources))
    if pins_of(record) == pins_of(note):
        return {"key": note["key"], "text": f"{note['key']} is fresh as it is"}
    return _saved(session, record, "repinned")


def run_note_tag(session: Session, args: Arguments) -> Json:
    note = session.memory.keyed(args.key, "note")
    if not (args.tags or args.tag or args.add or args.remove or args.clear):
        raise WikimapError("give the new tags, or --add, --remove or --clear", USAGE)
    base = args.tags + args.tag or ([] if args.clear else texts_of(note, "tags"))
    tags = [tag for tag in clean_tags(base + args.add) if tag not in clean_tags(args.remove)]
    return {
        **_saved(session, amendment(note["key"], tags=tags), f"tags: {', '.join(tags) or 'none'}"),
        "tags": tags,
    }


def run_remove(session: Session, args: Arguments) -> Json:
    record = session.memory.keyed(args.key, args.command.split()[0])
    return _saved(session, amendment(record["key"], removed=True), "removed")


def run_note_show(session: Session, args: Arguments) -> Json:
    memory = session.memory
    note, notes = memory.note_from(memory.keyed(args.key, "note")), memory.notes()
    questions = {other.key: other.question for other in notes}
    questions.update((question.key, question.question) for question in memory.questions())
    outgoing = [
        {"tie": tie, "key": key, "question": questions.get(key)}
        for tie, keys in note.ties.items()
        for key in keys
    ]
    incoming = [
        {"tie": tie, "key": other.key, "question": other.question}
        for other in notes
        for tie, keys in other.ties.items()
        if note.key in keys
    ]
    return {**note._asdict(), "fresh": note.fresh, "outgoing": outgoing, "incoming": incoming}


def _note_lines(note: Json) -> Iterator[str]:
    state = "superseded" if note["superseded_by"] else "fresh" if note["fresh"] else "STALE"
    yield " ".join(
        [
            note["key"],
            f"[{state} {note['kind']}]",
            note["created"][:10],
            note["question"],
            *("#" + tag for tag in note["tags"]),
        ]
    )
    yield indented(note["insight"])
    yield "  sources: " + ", ".join(
        path + " (changed)" * (path in note["changed"]) for path in note["sources"]
    )


def show_note(reply: Json, args: Arguments) -> Iterator[str]:
    yield from _note_lines(reply)
    yield from (
        f"  {tie['tie']} → {tie['key']} {tie['question'] or '(removed)'}"
        for tie in reply["outgoing"]
    )
    yield from ("  ← {key} {tie} this: {question}".format(**tie) for tie in reply["incoming"])


def _by_topic(session: Session, entries: list[Json]) -> list[Json]:
    if not session.args.by_topic:
        return entries
    graph = WikiGraph(session.memory)
    filed = [{**entry, "topic": graph.topic_of(entry["sources"])} for entry in entries]
    return sorted(filed, key=lambda entry: (entry["topic"] == "general", entry["topic"]))


def _under_topics(entries: Iterable[Json], show: Callable[[Json], Iterable[str]]) -> Iterator[str]:
    for topic, group in groupby(entries, lambda entry: entry.get("topic")):
        if topic:
            yield f"## {topic}"
        yield from chain.from_iterable(map(show, group))


def _pruned(session: Session, kind: str) -> int:
    session.memory.mention_unreadable_lines()
    count = prune(session.memory, kind) if session.args.prune else 0
    if count:
        session.settle()
    return count


def run_notes(session: Session, args: Arguments) -> Json:
    pruned, tags = _pruned(session, "note"), set(clean_tags(args.tag))
    notes = session.memory.notes()
    cited = {path for note in notes for path in note.sources}
    source = (
        args.source
        if args.source in cited or not args.source
        else session.index.find(args.source).path
    )
    notes = [
        n
        for n in notes
        if args.kind in (None, n.kind) and tags <= set(n.tags) and source in (None, *n.sources)
    ]
    shown = [
        {**note._asdict(), "fresh": note.fresh}
        for note in notes
        if args.all or (note.fresh and not note.superseded_by)
    ]
    reply = {
        "notes": _by_topic(session, shown),
        "pruned": pruned,
        "hidden": len(notes) - len(shown),
    }
    return capped(reply, args, "notes", rows=20)


def _listing_end(reply: Json, noun: str, hidden_as: str) -> Iterator[str]:
    yield from more(reply) if reply[noun] else [f"no {noun}"]
    if reply["hidden"]:
        yield f"{reply['hidden']} {hidden_as}; --all shows them"
    if reply.get("pruned"):
        yield f"stale {noun} pruned: {reply['pruned']}"


def show_notes(reply: Json, args: Arguments) -> Iterator[str]:
    yield from _under_topics(reply["notes"], _note_lines)
    yield from _listing_end(reply, "notes", "stale or superseded")


def run_question_add(session: Session, args: Arguments) -> Json:
    text = " ".join(args.text) or args.question or ""
    for question in session.memory.questions():
        if question.status == "open" and fold(question.question) == fold(text):
            return {"key": question.key, "text": f"{question.key} is already open"}
    return _saved(
        session,
        question_record(text, [file.path for file in session.documents(args.sources)]),
        "saved",
    )


def run_question_bury(session: Session, args: Arguments) -> Json:
    key = session.memory.keyed(args.key, "question")["key"]
    outcome = "is open again" if args.undo else "buried; --undo brings it back"
    return _saved(session, amendment(key, buried=not args.undo), outcome)


def run_questions(session: Session, args: Arguments) -> Json:
    questions = session.memory.questions()
    shown = [question._asdict() for question in questions if args.all or question.status == "open"]
    return capped(
        {"questions": _by_topic(session, shown), "hidden": len(questions) - len(shown)},
        args,
        "questions",
    )


def show_questions(reply: Json, args: Arguments) -> Iterator[str]:
    def lines(question: Json) -> Iterator[str]:
        status = " ".join([question["status"], *question["answered_by"]])
        yield f"{question['key']} [{status}] {question['created'][:10]} {question['question']}"
        if question["detail"]:
            yield indented(one_line(question["detail"]))

    yield from _under_topics(reply["questions"], lines)
    yield from _listing_end(reply, "questions", "answered or buried")


def run_edge(session: Session, args: Arguments) -> Json:
    is_new = args.command == "edge add"

    def build(fields: Json) -> list[Json]:
        first, second = (session.index.find(required_text(fields, end)) for end in ("src", "dst"))
        return (
            [edge_record(first, second, fields)]
            if is_new
            else repinned_edges(session.memory, first, second, fields)
        )

    if not args.batch and not (args.src and args.dst):
        raise WikimapError(f"{args.command} needs --src and --dst", USAGE)
    records = session.batch(build)
    session.save(records)
    return {
        "saved": len(records),
        "text": f"{plural(len(records), 'edge')} {'saved' if is_new else 'repinned'}",
    }


def run_edges(session: Session, args: Arguments) -> Json:
    pruned = _pruned(session, "edge")
    edges = session.memory.edges()
    shown = [edge._asdict() for edge in edges if args.all or edge.fresh]
    return capped(
        {"edges": shown, "pruned": pruned, "hidden": len(edges) - len(shown)}, args, "edges"
    )


def show_edges(reply: Json, args: Arguments) -> Iterator[str]:
    for edge in reply["edges"]:
        state = "fresh" if edge["fresh"] else "STALE"
        yield "[{}|{origin}] {src} ↔ {dst}: {relation}".format(state, **edge)
        yield indented(edge["rationale"])
    yield from _listing_end(reply, "edges", "stale")


def run_embed_set(session: Session, args: Arguments) -> Json:
    def build(fields: Json) -> list[Json]:
        vector = (
            checked_vector(fields.get("vec", fields.get("vector")))
            if args.batch
            else session.vector(args.vector)
        )
        file = session.index.find(text_of(fields, "doc") or required_text(fields, "path"))
        return [{**with_pins({"type": "embed"}, [file.pin()]), "vec": vector}]

    args.batch = args.batch or (args.stdin and not args.doc)
    if not args.batch and not args.doc:
        raise WikimapError("embed set needs a document, or --batch", USAGE)
    records = session.batch(build)
    session.save(records)
    sizes = sorted({len(unit) // 4 for unit in session.memory.vectors()[0].values()})
    if len(sizes) > 1:
        session.vault.notices.append(
            f"the stored vectors differ in dimensions {sizes}; use one model for all"
        )
    return {
        "saved": len(records),
        "text": f"{plural(len(records), 'vector')} saved ({len(records[0]['vec'])} dimensions)",
    }


def run_embed_status(session: Session, args: Arguments) -> Json:
    (fresh, stale), paths = session.memory.vectors(), [file.path for file in session.index.files()]
    sizes = Counter(len(fresh[path]) // 4 for path in sorted(fresh)).most_common(1)
    stale, missing = (
        sorted(set(stale).intersection(paths)),
        sorted(set(paths).difference(fresh, stale)),
    )
    reply = {
        "total_docs": len(paths),
        "embedded": len(fresh),
        "stale": stale,
        "missing": missing,
        "dims": sizes[0][0] if sizes else None,
    }
    return capped(reply, args, "stale", "missing", rows=10)


def show_embed_status(reply: Json, args: Arguments) -> Iterator[str]:
    size = f" ({reply['dims']} dimensions)" if reply["dims"] else ""
    yield "embedded: {embedded:,} of {total_docs:,} documents".format(**reply) + size
    yield from titled("stale", reply["stale"]) + titled("missing", reply["missing"]) + more(reply)


def run_semsearch(session: Session, args: Arguments) -> Json:
    cosines = session.memory.cosines(session.vector(args.vector))
    ranked = sorted(cosines, key=lambda path: (-round(cosines[path], 6), path))[: args.n or None]
    return {"results": [{"path": path, "cosine": rounded_cosine(cosines[path])} for path in ranked]}


def show_semsearch(reply: Json, args: Arguments) -> list[str]:
    return ["{cosine:7.4f}  {path}".format(**hit) for hit in reply["results"]] or [
        "no fresh vector to compare with; see `embed status`"
    ]


# ---- Links and the graph -------------------------------------------------------------------------


def run_links(session: Session, args: Arguments) -> Json:
    if pattern(REQUIREMENT_ID).fullmatch(args.target):
        docs = session.index.requirements().get(args.target, [])
        return capped({"target": args.target, "kind": "req", "docs": docs}, args, "docs")
    return capped(
        links_of(session.memory, session.index.find(args.target, unindexed=True)),
        args,
        "outlinks",
        "backlinks",
        "inferred",
    )


def show_links(reply: Json, args: Arguments) -> Iterator[str]:
    yield f"== {reply['target']}"
    if "docs" in reply:
        yield from reply["docs"] or ["no document mentions it"]
    else:
        for_link = (
            "[{kind}] {target}".format(**x)
            + " (unresolved)" * (not x["resolved"] and x["kind"] not in MENTION_KINDS)
            for x in reply["outlinks"]
        )
        lines = titled("outlinks", for_link) + titled(
            "backlinks", ("[{kind}] {source}:{line}".format(**x) for x in reply["backlinks"])
        )
        yield from lines + titled(
            "inferred",
            ("[{relation}|{origin}] {other}: {rationale}".format(**x) for x in reply["inferred"]),
        ) or ["no links"]
    yield from more(reply)


def show_path(reply: Json, args: Arguments) -> list[str]:
    steps = [
        f"  {step['via']} {step['path']}" if step["via"] else step["path"]
        for step in reply["chain"]
    ]
    return (
        [*steps, plural(reply["hops"], "hop")]
        if steps
        else ["no path joins {src} and {dst}".format(**reply)]
    )


def show_fix_links(reply: Json, args: Arguments) -> Iterator[str]:
    def row(link: Json) -> str:
        hint = f" → {' or '.join(link['candidates'])}?" if link.get("candidates") else ""
        return "{in}:{line}: {link}".format(**link) + other_lines(link["lines"]) + hint

    yield from titled("broken links", map(row, reply["broken"])) or ["no broken links"]
    yield from titled("on disk, but not indexed", map(row, reply["unindexed"]))
    yield from more(reply)


def run_suggest(session: Session, args: Arguments) -> Json:
    if args.reject:
        first, second = map(session.index.find, args.reject)
        with session.vault.lock():
            session.save([pair_record("rejection", first, second)])
        return {"rejected": [first.path, second.path]}
    reply = suggest(
        session.memory, session.index.find(args.doc) if args.doc else None, args.n, args.max_df
    )
    resolver = session.index.resolver()
    for pair in reply["candidates"] if args.wikilink else ():
        ends = ((pair["b"], pair["a"]), (pair["a"], pair["b"]))
        pair["wikilinks"] = [
            f"[[{shortest_link(resolver, source, dest) or dest}]]" for source, dest in ends
        ]
    return reply


def show_suggest(reply: Json, args: Arguments) -> Iterator[str]:
    if "rejected" in reply:
        yield "{} ↔ {} will not be suggested until one of them changes".format(*reply["rejected"])
        return
    for pair in reply["candidates"]:
        first, second = pair.get("wikilinks") or (pair["a"], pair["b"])
        yield f"{second if reply['doc'] else f'{first} ↔ {second}'}  ({pair['score']})"
        yield "  " + ", ".join(pair["signals"])
    yield from more(reply) if reply["candidates"] else ["no suggestions"]


def run_related(session: Session, args: Arguments) -> Json:
    file, graph = session.index.find(args.doc), WikiGraph(session.memory)
    return capped({"doc": file.path, "related": graph.related(file.path)}, args, "related")


def show_related(reply: Json, args: Arguments) -> Iterator[str]:
    for page in reply["related"]:
        shares = (
            f"{name} {value / page['score']:.0%}"
            for name, value in page["signals"].items()
            if value
        )
        yield f"{page['score']:5.1f}  {page['path']}  ({', '.join(shares)})"
    yield from (
        more(reply)
        if reply["related"]
        else ["nothing is linked to it or shares its sources; try `suggest --doc`"]
    )


def run_clusters(session: Session, args: Arguments) -> Json:
    graph = WikiGraph(session.memory)
    clusters = [cluster._asdict() for cluster in graph.clusters]
    shown = (
        clusters
        if args.json or args.n == 0
        else [cluster for cluster in clusters if len(cluster["docs"]) > 1]
    )
    reply = {
        "modularity": round(graph.partition[0], 4),
        "clusters": shown,
        "unlinked": sum(len(c["docs"]) == 1 for c in clusters),
    }
    return capped(reply, args, "clusters", rows=20)


def show_clusters(reply: Json, args: Arguments) -> Iterator[str]:
    unlinked = plural(reply["unlinked"], "page")
    yield f"modularity {reply['modularity']}; {unlinked} without links; --json lists every member"
    for cluster in reply["clusters"]:
        size, remark = plural(len(cluster["docs"]), "page"), " (sparse)" * cluster["sparse"]
        yield f"{cluster['label']}: {size}, cohesion {cluster['cohesion']:.3f}{remark}"
        yield "  central: " + " · ".join(one_line(stem_of(path), 60) for path in cluster["central"])
    yield from more(reply)


def run_insights(session: Session, args: Arguments) -> Json:
    insights = Insights(WikiGraph(session.memory)).report()
    return capped(
        {**insights, "counts": {key: len(found) for key, found in insights.items()}},
        args,
        *insights,
    )


def show_insights(reply: Json, args: Arguments) -> Iterator[str]:
    kinds = (
        ("surprising", "Surprising connections", "{a} ↔ {b}"),
        ("bridges", "Bridge pages", "{path}"),
        ("isolated", "Isolated pages", "{path}"),
        ("sparse", "Sparse clusters", "{label}"),
    )
    for key, title, subject in kinds:
        rows = [f"{subject}: {{reason}}".format(**entry) for entry in reply[key]]
        yield from titled(
            f"{title} ({reply['counts'][key]:,})",
            rows + [f"next: {entry['next']}" for entry in reply[key][:1]],
        )
    yield from more(reply) if any(reply["counts"].values()) else ["nothing stands out"]


def run_lint(session: Session, args: Arguments) -> Json:
    reply = lint(session.memory, split_commas(args.rule + args.rules), split_commas(args.skip))
    if args.n is None and not args.json:  # a few of each rule, so that no rule hides another
        each = TEXT_ROWS // max(2, len(reply["counts"]))
        shown = [
            x
            for _, group in groupby(reply["findings"], itemgetter("rule"))
            for x in islice(group, each)
        ]
        shown = shown[: len(fitting(map(_finding_line, shown), 7400))]
        return {**reply, "findings": shown, "omitted": len(reply["findings"]) - len(shown)}
    return capped(reply, args, "findings")


def _finding_line(finding: Json) -> str:
    return "{path}:{line}: {rule}: {message}".format(**finding)


def show_lint(reply: Json, args: Arguments) -> Iterator[str]:
    yield from map(_finding_line, reply["findings"])
    yield from more(reply, "-n 0 shows all, and --rule picks a rule")
    counts = ", ".join(f"{rule} {count:,}" for rule, count in reply["counts"].items())
    yield plural(reply["warnings"], "warning") + (f" (all findings: {counts})" if counts else "")


def run_sources(session: Session, args: Arguments) -> Json:
    if args.pin:
        with session.vault.lock():
            records = [
                pinned_from_property(session.memory, session.index.find(page)) for page in args.pin
            ]
            session.save(records)
        return {"pinned": [record["path"] for record in records]}
    folder = session.folder(args.folder) if args.folder else None
    if folder and not os.path.isdir(session.vault.on_disk(folder)):
        raise WikimapError(f"{folder} is not a folder of the vault; see `wikimap map --print`")
    return capped(
        ingest_queue(session.memory, folder or None), args, "uncited", "changed", "lost", "unpinned"
    )


def show_sources(reply: Json, args: Arguments) -> Iterator[str]:
    if "pinned" in reply:
        yield from (f"{page} is pinned to its sources" for page in reply["pinned"])
        return
    yield from titled("cited by no page", reply["uncited"])
    yield from titled(
        "changed since their pages were written",
        (f"{x['source']} → {', '.join(x['pages'])}" for x in reply["changed"]),
    )
    yield from titled(
        "pages that lost a source", ("{page}: {source}".format(**x) for x in reply["lost"])
    )
    yield from titled("unpinned pages (`sources --pin PAGE` pins one)", reply["unpinned"])
    yield from [*more(reply), f"{plural(reply['unchanged'], 'source')} unchanged"]


def run_graph(session: Session, args: Arguments) -> Json:
    graph, centre = WikiGraph(session.memory), session.index.find(args.doc) if args.doc else None
    drawing = graph.drawing(centre, args.depth)
    if args.html:
        save_graph_page(args.html, graph_page(graph, drawing, centre))
    return drawing


def show_graph(reply: Json, args: Arguments) -> list[str]:
    size = f"{plural(len(reply['nodes']), 'page')}, {plural(len(reply['edges']), 'link')}"
    return [
        f"wrote {args.html} ({size})"
        if args.html
        else f"{size}; --html FILE draws them, --json lists them"
    ]


# ---- Editing and installing ----------------------------------------------------------------------


def run_mv(session: Session, args: Arguments) -> Json:
    def plan() -> tuple[Plan, Json]:
        plan = plan_move(session.index, args.old, args.new)
        old, new = plan.move or ("", "")
        remarks = [f"warning: {text}" for text in move_warnings(session.index, (old, new))]
        return plan, {"old": old, "new": new, "remarks": remarks}

    return session.edit(plan)


def run_link_add(session: Session, args: Arguments) -> Json:
    def plan() -> tuple[Plan, Json]:
        page, targets = (
            session.index.find(args.doc),
            [session.index.find(name, unindexed=True) for name in args.targets],
        )
        plan, added = plan_links(session.index, page, targets, args.section, args.inline)
        linked = unique(target.path for target in targets if target.path not in added)
        return plan, {
            "added": added,
            "remarks": [f"{page.path} already links to {path}" for path in linked],
        }

    return session.edit(plan)


def run_write(session: Session, args: Arguments) -> Json:
    def plan() -> tuple[Plan, Json]:
        plan, warnings = plan_pages(session.memory, session.stdin, session.documents(args.sources))
        questions = [record["question"] for record in plan.records if record["type"] == "question"]
        remarks = [f"warning: {warning}" for warning in warnings] + [
            f"open question: {text}" for text in questions
        ]
        return plan, {"warnings": warnings, "questions": questions, "remarks": remarks}

    return session.edit(plan)


def run_migrate(session: Session, args: Arguments) -> Json:
    def plan() -> tuple[Plan, Json]:
        plan, kept = plan_migration(session.memory, args.graph, args.no_import)
        remarks = [
            f"{plural(len(plan.records), 'edge')} from graphify's inferred links"
            if not plan.is_empty()
            else "no graphify artifacts found"
        ]
        remarks += [f"graphify's saved answers are kept in {path}/" for path in kept]
        return plan, {
            "edges": len(plan.records),
            "deleted": plan.removals,
            "kept": kept,
            "remarks": remarks,
        }

    return session.edit(plan)


def show_edit(reply: Json, args: Arguments) -> Iterator[str]:
    lines = reply["diff"].split("\n") if reply["diff"] else []
    shown = fitting(lines, args.budget or math.inf)
    yield from shown + more(
        {"omitted": len(lines) - len(shown)}, "--budget 0 shows every line of the diff"
    )
    yield from reply.get("remarks", ())
    if reply["empty"]:
        yield "nothing to change"
    else:
        files = plural(len(reply["changed"]), "file")
        yield (
            f"applied; {files} rewritten"
            if reply["applied"]
            else f"dry run: nothing was written; add --apply ({files} to rewrite)"
        )


def run_import_graphify(session: Session, args: Arguments) -> Json:
    in_vault = session.vault.on_disk(args.file)
    found = import_graph(
        session.memory,
        args.file if os.path.exists(args.file) or not os.path.exists(in_vault) else in_vault,
    )
    session.save(found.records)
    text = (
        f"{plural(len(found.records), 'new edge')} saved; {found.mapped} of "
        f"{plural(found.inferred, 'inferred link')} between files join indexed documents"
    )
    return {
        "edges": len(found.records),
        "inferred": found.inferred,
        "mapped": found.mapped,
        "text": text,
    }


def run_install(session: Session, args: Arguments) -> Json:
    if args.hook and args.agents_md:
        session.vault.notices.append("--hook does only its own job; run --agents-md by itself")
    if args.hook:
        steps = set_hook(session.vault, not args.uninstall)
    elif args.agents_md:
        steps = set_agent_rules(os.path.abspath("AGENTS.md"), not args.uninstall)
    else:
        base = os.getcwd() if args.project else os.path.expanduser("~")
        folders = [
            os.path.join(base, *folder.split("/"))
            for name, folder in AGENT_FOLDERS.items()
            if args.target in (name, "all")
        ]
        steps = [
            step
            for f in folders
            for step in (uninstall_skills(f) if args.uninstall else install_skills(f, args.force))
        ]
    return {"files": [step._asdict() for step in steps]}


def show_install(reply: Json, args: Arguments) -> list[str]:
    return ["{path}: {action}".format(**step) for step in reply["files"]] or [
        "nothing of ours is installed there"
    ]


def show_text(reply: Json, args: Arguments) -> list[str]:
    return [reply["text"]]


# ---- The table -----------------------------------------------------------------------------------


class Option(Record):
    names: str  # such as "-n", "-i --ignore-case", or "doc" for a positional one
    form: str  # flag, text, number, texts (repeats), pair, or maybe (a value that may be left out)
    help: str
    default: object = None
    choices: Sequence[str] = ()
    required: bool = False

    @property
    def key(self) -> str:
        return self.names.split()[-1].lstrip("-").replace("-", "_")

    @property
    def is_positional(self) -> bool:
        return not self.names.startswith("-")

    def shape(self) -> str:
        name = self.key.upper() + ("..." if self.form == "texts" else "")
        return name if self.required else f"[{name}]"

    def initial(self) -> object:
        return [] if self.form == "texts" else False if self.form == "flag" else self.default


class Command(Record):
    name: str
    summary: str
    example: str  # its arguments
    run: Callable[[Session, Arguments], Json]
    show: Callable[[Json, Arguments], Iterable[str]]
    options: Sequence[Option] = ()
    writes: bool = False  # always; others do so only with --apply or --prune
    tool: str = ""  # the options that MCP offers, if it offers the command
    advice: str = ""  # for its help, and for an agent that reads the tool list


def needed(name: str, help: str, form: str = "text") -> Option:
    return Option(name, form, help, None, (), True)


def flag(names: str, help: str) -> Option:
    return Option(names, "flag", help, None, (), False)


def count_option(default: int | None, what: str = "entries") -> Option:
    return Option("-n", "number", f"at most this many {what}; 0: all", default, (), False)


def budget_option(default: int | None) -> Option:
    return Option(
        "--budget", "number", "at most this many characters; 0: no cap", default, (), False
    )


DOC = needed("doc", "a path, unique name or alias")
KEY = needed("key", "as `notes` or `questions` shows it")
ROWS = count_option(None)
FOLDER = Option("--folder", "text", "only this folder")
SOURCES = Option("--sources", "texts", "the documents that it rests on")
BATCH = flag("--batch", "read many as JSON lines from stdin; all are saved or none")
BY_TOPIC = flag("--by-topic", "group by the cluster of their sources")
VECTOR = Option("--vector", "text", "a JSON list of numbers"), flag("--stdin", "read it from stdin")
STALE = flag("--all", "stale ones too"), flag("--prune", "delete the stale ones from the log")
EDITING = (
    flag("--apply", "write the change; without it, only show it"),
    budget_option(2 * DEFAULT_BUDGET),
)
EDGE = (
    Option("--src", "text", "one document"),
    Option("--dst", "text", "the other document"),
    Option("--relation", "text", "such as depends_on or contradicts"),
    Option("--rationale", "text", "why they are related"),
    flag("--stdin --batch", BATCH.help),
)
GLOBAL_OPTIONS = (
    Option("--root", "text", "the vault (default: $WIKIMAP_ROOT, else the nearest above)"),
    flag("--json", "reply in JSON"),
    flag("--no-refresh", "trust the index instead of checking the files first"),
    flag("-h --help", "show this help"),
    flag("--version", "show the version"),
)


def command_table() -> dict[str, Command]:
    return {command.name: command for group in COMMAND_GROUPS.values() for command in group}


COMMAND_GROUPS: dict[str, Sequence[Command]] = {
    "Index": (
        Command(
            "update",
            "Index what has changed, and rewrite the map.",
            "--ignore drafts",
            run_update,
            show_update,
            (
                Option("--ignore", "texts", "also ignore this pattern, until the next update"),
                Option("--map-path", "text", "write the map here (saved)"),
                flag("--no-map", "write no map (saved)"),
                flag("--gitignore", "honour .gitignore files (saved)"),
                flag("--no-gitignore", "stop honouring them (saved)"),
                flag("--follow-symlinks", "index what symlinks lead to (saved)"),
                flag("--no-follow-symlinks", "stop following them (saved)"),
                Option("--encoding", "text", "of text that is not UTF-8, such as cp1250 (saved)"),
                flag("--no-encoding", "guess it again (saved)"),
            ),
        ),
        Command(
            "map",
            "An overview of the vault or a folder.",
            "--print --folder specs",
            run_map,
            show_text,
            (
                flag(
                    "--print",
                    f"print it, within {DEFAULT_BUDGET:,} characters; else rewrite MAP.md",
                ),
                FOLDER,
                budget_option(None),
            ),
            tool="folder budget",
        ),
        Command(
            "doctor",
            "Check the index, the log and the links. Writes nothing.",
            "--strict",
            run_doctor,
            show_doctor,
            (flag("--strict", "exit 1 if there are problems"),),
        ),
    ),
    "Find and read": (
        Command(
            "search",
            "Find the file, section and line that answer a question.",
            '"refund after a storm"',
            run_search,
            show_search,
            (
                needed(
                    "query",
                    'phrasings; may hold "a phrase", title: path: heading: tag: type: not:',
                    "texts",
                ),
                count_option(8, "results"),
                Option("-C --context", "number", "lines of context for every result"),
                flag("--full", "give each result's whole section"),
                flag("--compact", "one line for each result"),
                Option(
                    "--hybrid", "maybe", "blend in a query vector (JSON; left out or -: from stdin)"
                ),
                budget_option(None),
                flag("--explain", "show the parts of each score"),
            ),
            tool="query n budget",
            advice="Saved notes come first. Ask in plain words; add rewrites only on a weak match.",
        ),
        Command(
            "context",
            "Saved notes and the best sections for a question, cited, in one call.",
            '"refund after a storm" --budget 4000',
            lambda session, args: build_context(session.memory, args.question, args.budget),
            show_context,
            (
                needed("question", "one or more phrasings", "texts"),
                budget_option(DEFAULT_BUDGET),
            ),
            tool="question budget",
        ),
        Command(
            "outline",
            "A document's headings, with line ranges and sizes.",
            "refund-policy",
            lambda session, args: outline(session.index, session.index.find(args.doc), args.n),
            show_outline,
            (
                DOC,
                count_option(80, "headings"),
            ),
            tool="doc n",
        ),
        Command(
            "read",
            "The text of a section, block, page or line range, in any format.",
            '"refund-policy#Weather cancellations"',
            lambda session, args: {"passages": read_passages(session.index, args.doc, args.budget)},
            show_read,
            (
                needed("doc", "DOC, DOC#Heading, DOC#^block, DOC:10-40 or DOC#page=3", "texts"),
                budget_option(2 * DEFAULT_BUDGET),
            ),
            tool="doc budget",
        ),
        Command(
            "query",
            "List notes by their frontmatter properties.",
            '"status:approved" --fields tags',
            run_query,
            show_query,
            (
                needed(
                    "filter",
                    "such as: status:draft, score>5, due<2026-03-01, tag:ops, title:x, path:y",
                    "texts",
                ),
                Option("--sort", "text", "a property to sort by; -name sorts downwards"),
                Option("--fields", "texts", "the properties to show"),
                count_option(50, "notes"),
            ),
            tool="filter sort fields n",
        ),
        Command(
            "grep",
            "Match a regular expression against each line of all documents, PDF and Office too.",
            '-i "req-[0-9]+"',
            run_grep,
            show_grep,
            (
                needed("pattern", "a Python regular expression"),
                flag("-i --ignore-case", "ignore case"),
                flag("-F --fixed-strings", "the pattern is plain text"),
                FOLDER,
                count_option(TEXT_ROWS, "lines"),
            ),
            tool="pattern ignore_case fixed_strings folder n",
        ),
    ),
    "Remember": (
        Command(
            "note add",
            "Save an answer that took work.",
            '--question "Is a storm refunded?" --insight "Yes." --sources refund-policy',
            run_note_add,
            show_text,
            (
                Option("--question", "text", "what was asked"),
                Option("--insight", "text", "the answer"),
                SOURCES,
                Option("--kind", "text", "what it is", choices=NOTE_KINDS),
                Option("--tag", "texts", "a tag"),
                *(Option(f"--{tie}", "texts", f"the key of what it {tie}") for tie in TIES),
                flag("--stdin --batch", BATCH.help),
            ),
            writes=True,
            tool="question! insight! sources! kind tag supersedes answers",
            advice="Search serves it until one of its sources changes.",
        ),
        Command(
            "notes",
            "List the saved notes.",
            "--tag fares",
            run_notes,
            show_notes,
            (
                *STALE,
                Option("--kind", "text", "only this kind", choices=NOTE_KINDS),
                Option("--tag", "texts", "only with this tag"),
                Option("--source", "text", "only those that cite this document"),
                BY_TOPIC,
                ROWS,
            ),
            tool="all n",
        ),
        Command(
            "note show",
            "One note, with its ties in both directions.",
            "KEY",
            run_note_show,
            show_note,
            (KEY,),
        ),
        Command(
            "note tag",
            "Change a note's tags.",
            "KEY fares weather",
            run_note_tag,
            show_text,
            (
                KEY,
                Option("tags", "texts", "its tags from now on"),
                Option("--tag", "texts", "the same"),
                Option("--add", "texts", "add a tag"),
                Option("--remove", "texts", "remove a tag"),
                flag("--clear", "remove all"),
            ),
            writes=True,
        ),
        Command(
            "note repin",
            "Mark a stale note as still true, after reading its changed sources.",
            "KEY",
            run_note_repin,
            show_text,
            (KEY, SOURCES),
            writes=True,
        ),
        Command("note rm", "Retract a note.", "KEY", run_remove, show_text, (KEY,), writes=True),
        Command(
            "question add",
            "Record a question that the vault could not answer.",
            '"Are hotel costs covered?"',
            run_question_add,
            show_text,
            (
                Option("text", "texts", "the question"),
                Option("--question", "text", "the question"),
                Option("--sources", "texts", "the documents that it is about"),
            ),
            writes=True,
            tool="question! sources",
        ),
        Command(
            "questions",
            "List the open questions.",
            "--by-topic",
            run_questions,
            show_questions,
            (flag("--all", "answered and buried ones too"), BY_TOPIC, ROWS),
            tool="n",
        ),
        Command(
            "question bury",
            "Set a question aside.",
            "KEY",
            run_question_bury,
            show_text,
            (KEY, flag("--undo", "open it again")),
            writes=True,
        ),
        Command(
            "question rm", "Retract a question.", "KEY", run_remove, show_text, (KEY,), writes=True
        ),
        Command(
            "edge add",
            "Save a connection between two documents that no link states.",
            '--src storm-day --dst refund-policy --rationale "Storms cause refunds."',
            run_edge,
            show_text,
            EDGE,
            writes=True,
            tool="src! dst! relation rationale!",
        ),
        Command(
            "edge repin",
            "Mark a stale edge as still true.",
            "--src storm-day --dst refund-policy",
            run_edge,
            show_text,
            EDGE,
            writes=True,
        ),
        Command("edges", "List the saved edges.", "--all", run_edges, show_edges, (*STALE, ROWS)),
        Command(
            "embed set",
            "Save a document's vector, which you compute.",
            "refund-policy --vector [0.1,0.9]",
            run_embed_set,
            show_text,
            (Option("doc", "text", DOC.help), *VECTOR, BATCH),
            writes=True,
        ),
        Command(
            "embed status",
            "Which documents have a fresh vector.",
            "",
            run_embed_status,
            show_embed_status,
            (ROWS,),
        ),
        Command(
            "semsearch",
            "Rank documents by their likeness to a vector.",
            "--vector [0.1,0.9]",
            run_semsearch,
            show_semsearch,
            (*VECTOR, count_option(10, "results")),
        ),
    ),
    "Links": (
        Command(
            "links",
            "A document's links, backlinks and saved edges, or the documents that mention an ID.",
            "refund-policy",
            run_links,
            show_links,
            (needed("target", "a document, or an ID such as REQ-12"), ROWS),
            tool="target n",
        ),
        Command(
            "path",
            "The shortest chain of links and edges between two documents.",
            "booking-flow refund-policy",
            lambda session, args: shortest_path(
                session.memory, session.index.find(args.src), session.index.find(args.dst)
            ),
            show_path,
            (needed("src", DOC.help), needed("dst", DOC.help)),
        ),
        Command(
            "related",
            "The pages closest to one, by links, shared sources, neighbours and type.",
            "refund-policy",
            run_related,
            show_related,
            (DOC, count_option(10, "pages")),
            tool="doc n",
        ),
        Command(
            "suggest",
            "Pairs of documents that probably should be linked, with reasons.",
            "--doc storm-day",
            run_suggest,
            show_suggest,
            (
                Option("--doc", "text", "only pairs with this document"),
                count_option(10, "pairs"),
                Option(
                    "--max-df", "number", "use only terms that at most this many documents have"
                ),
                flag("--wikilink", "show them as [[links]]"),
                Option("--reject", "pair", "remember that two documents do not belong together"),
            ),
            tool="doc n",
        ),
        Command(
            "fix-links",
            "List broken links, with likely targets. Never edits.",
            "",
            lambda session, args: capped(link_repairs(session.index), args, "broken", "unindexed"),
            show_fix_links,
            (ROWS,),
        ),
        Command(
            "lint",
            "Find broken links, dead anchors, orphans, contradictions and duplicates.",
            "--skip orphan",
            run_lint,
            show_lint,
            (
                Option("--rule", "texts", "only these: " + ", ".join(CHECKS)),
                Option("--rules", "texts", "the same"),
                Option("--skip", "texts", "all rules but these"),
                ROWS,
            ),
            tool="rule n",
        ),
        Command(
            "clusters",
            "The vault's topics: groups of pages that link to each other.",
            "",
            run_clusters,
            show_clusters,
            (ROWS,),
        ),
        Command(
            "insights",
            "Surprising links, bridge pages, isolated pages and sparse clusters.",
            "",
            run_insights,
            show_insights,
            (count_option(5, "of each"),),
            tool="n",
        ),
        Command(
            "sources",
            "Raw files that no page cites, and pages whose sources changed or are gone.",
            "specs",
            run_sources,
            show_sources,
            (
                Option("folder", "text", "where the raw files are (default: raw)"),
                Option("--pin", "texts", "pin a page to its `sources` property as it is now"),
                ROWS,
            ),
            tool="folder n",
        ),
        Command(
            "graph",
            "The graph of pages, as JSON or as an offline page to look at.",
            "--html graph.html",
            run_graph,
            show_graph,
            (
                Option("--html", "text", "write the page to this file"),
                Option("--doc", "text", "only this page's neighbourhood"),
                Option("--depth", "number", "its size in hops", 1),
            ),
        ),
    ),
    "Edit": (
        Command(
            "mv",
            "Move a note, attachment or folder, and keep every link.",
            "runbooks/storm-day.md runbooks/storms.md",
            run_mv,
            show_edit,
            (needed("old", "what to move"), needed("new", "its new path"), *EDITING),
        ),
        Command(
            "link add",
            "Link a note to other documents.",
            "storm-day refund-policy --inline",
            run_link_add,
            show_edit,
            (
                DOC,
                needed("targets", "what to link to", "texts"),
                Option("--section", "text", "under this heading (default: Related)"),
                flag("--inline", "turn the first mention into the link"),
                *EDITING,
            ),
        ),
        Command(
            "write",
            "Save the pages in a ---FILE: path--- … ---END FILE--- stream on stdin.",
            "--sources refund-policy < pages.txt",
            run_write,
            show_edit,
            (Option("--sources", "texts", "pin the pages to these documents"), *EDITING),
        ),
        Command(
            "migrate",
            "Import graphify's inferred links, then delete its artifacts.",
            "--apply",
            run_migrate,
            show_edit,
            (
                Option("--graph", "text", "its graph.json, if that is elsewhere"),
                flag("--no-import", "delete without importing"),
                *EDITING,
            ),
        ),
        Command(
            "import-graphify",
            "Save a graphify graph's inferred links as edges.",
            "graph.json",
            run_import_graphify,
            show_text,
            (needed("file", "its graph.json"),),
            writes=True,
        ),
    ),
    "Agents": (
        Command(
            "install",
            "Install the agent skills, the AGENTS.md rules or the git hook.",
            "--project --target claude",
            run_install,
            show_install,
            (
                Option("--target", "text", "whose skills folder", "all", (*AGENT_FOLDERS, "all")),
                flag("--project", "in the current folder, not in your home"),
                flag("--agents-md", "instead, put rules in ./AGENTS.md"),
                flag("--hook", "instead, update after every git commit"),
                flag("--force", "replace a SKILL.md that differs, keeping a backup"),
                flag("--uninstall", "remove what the same options install"),
            ),
        ),
        Command(
            "mcp",
            "Serve the vault to an MCP client over stdio.",
            "--read-only",
            lambda session, args: McpServer(args).serve(),
            lambda reply, args: (),
            (
                Option("--vault", "texts", "another vault that calls may name"),
                flag("--read-only", "offer no tool that saves anything"),
            ),
        ),
    ),
}
COMMANDS = command_table()


def execute(command: Command, session: Session) -> Json:
    """Run a command. One that writes holds the lock from its first look at the files."""
    args = session.args
    is_writer = command.writes or any(map(vars(args).get, ("apply", "prune", "pin", "reject")))
    if is_writer:
        session.require_vault()
    if is_writer or "apply" in vars(args):
        args.no_refresh = False  # pins and plans must rest on the files as they are
    try:
        with session.vault.lock() if is_writer else nullcontext():
            return session.healed(lambda: command.run(session, args))
    finally:
        session.close()


def failure_of(error: Exception) -> WikimapError:
    """Any failure, as one line for the user."""
    if isinstance(error, WikimapError):
        return error
    if isinstance(error, (OSError, sqlite3.OperationalError)):
        return WikimapError(
            f"{describe(error)}; check the path, its permissions and the free disk space"
        )
    if is_damage(error):
        return WikimapError("the index is damaged; run the command again, and it is rebuilt")
    return WikimapError(f"unexpected {error!r}; delete {INDEX_FILE}, and report it if it recurs")


def printable(text: str) -> str:
    """Text without the control characters with which a document could steer a terminal."""
    return pattern(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]").sub("\ufffd", text)


def rendered(command: Command, reply: Json, args: Arguments) -> str:
    if args.json:
        return pattern(r"[\x7f-\x9f]").sub(
            lambda match: f"\\u{ord(match[0]):04x}", compact_json(reply)
        )
    return printable("\n".join(command.show(reply, args)))


# ---- MCP -----------------------------------------------------------------------------------------

HANDSHAKE_REVISIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
STATELESS_REVISION = "2026-07-28"
MCP_META = "io.modelcontextprotocol/"
MCP_INSTRUCTIONS = (
    "Search this vault of documents before opening its files. Read sections, not files, and save "
    "answers that took work with note_add."
)
PLAIN_ARGUMENTS = ("n", "budget", "ignore_case", "folder", "tag", "src", "dst")  # need no help
JSON_TYPES = {"flag": "boolean", "number": "integer", "text": "string", "texts": "array"}
PARSE_ERROR, BAD_REQUEST, NO_SUCH_METHOD, BAD_PARAMS, BAD_REVISION = (
    -32700,
    -32600,
    -32601,
    -32602,
    -32022,
)


class RpcError(Exception):
    def __init__(self, code: int, message: str, **more: object) -> None:
        super().__init__(message)
        self.reply = {"code": code, "message": message, **more}


def tool_options(command: Command) -> dict[str, Option]:
    """The options that a tool offers; a `!` in the table makes one required."""
    options = {option.key: option for option in command.options}
    names = command.tool.split()
    return {
        n.rstrip("!"): options[n[:-1]]._replace(required=True) if n.endswith("!") else options[n]
        for n in names
    }


def tool_value(option: Option, value: Any) -> Any:
    """A tool call's argument, checked as the command line would check it."""
    if option.form == "texts":
        items = value if isinstance(value, list) else [value]
        return [tool_value(option._replace(form="text"), item) for item in items]
    if option.form == "text" and isinstance(value, str) and value in (option.choices or [value]):
        return well_formed(value)
    if option.form == "number" and type(value) is int and 0 <= value < 10**15:
        return value
    if option.form == "flag" and isinstance(value, bool):
        return value
    forms = {"text": "text", "number": "a whole number from 0", "flag": "true or false"}
    raise WikimapError(f"{option.key} must be {' or '.join(option.choices) or forms[option.form]}")


class McpServer:
    """JSON-RPC over stdio, a message a line. Each call is a fresh run of its command."""

    def __init__(self, args: Arguments) -> None:
        root, is_known = find_root(args.root)
        self.roots = unique([*([root] if is_known else []), *(find_root(x)[0] for x in args.vault)])
        if not self.roots:
            raise WikimapError(
                "no vault here or above; start the server as `wikimap mcp --root FOLDER`"
            )
        offered = (
            command
            for command in COMMANDS.values()
            if command.tool and not (command.writes and args.read_only)
        )
        self.tools = {command.name.replace(" ", "_"): command for command in offered}

    def serve(self) -> Json:
        for line in sys.stdin.buffer:
            reply = self.answer(line) if line.strip() else None
            if reply:
                emit(sys.stdout, json.dumps(reply, separators=(",", ":")))
        return {}

    def answer(self, line: bytes) -> Json | list[Json] | None:
        try:
            message = json.loads(line.decode("utf-8-sig"))
        except (ValueError, RecursionError):
            return {"jsonrpc": "2.0", "id": None, "error": RpcError(PARSE_ERROR, "not JSON").reply}
        if isinstance(message, list) and message:
            return list(filter(None, map(self._answer_one, message)))
        return self._answer_one(message)

    def _answer_one(self, message: Any) -> Json | None:
        message = message if isinstance(message, dict) else {}
        has_method, has_id = (
            isinstance(message.get("method"), str),
            type(message.get("id")) in (int, str),
        )
        if (has_method and "id" not in message) or (
            not has_method and message.keys() & {"result", "error"}
        ):
            return None  # a notification, or a response
        try:
            if not (has_method and has_id and message.get("jsonrpc") == "2.0"):
                raise RpcError(BAD_REQUEST, "not a JSON-RPC 2.0 request")
            params = {} if message.get("params") is None else message["params"]
            if not isinstance(params, dict):
                raise RpcError(BAD_PARAMS, "params must be an object")
            outcome = {"result": self._result(message["method"], params)}
        except RpcError as error:
            outcome = {"error": error.reply}
        return {"jsonrpc": "2.0", "id": message["id"] if has_id else None, **outcome}

    def _result(self, method: str, params: Json) -> Json:
        meta = params["_meta"] if isinstance(params.get("_meta"), dict) else {}
        server = {"name": "wikimap", "version": __version__}
        about = {"capabilities": {"tools": {}}, "instructions": MCP_INSTRUCTIONS}
        if MCP_META + "protocolVersion" not in meta:
            if method == "initialize":
                wanted = params.get("protocolVersion")
                return {
                    "protocolVersion": wanted
                    if wanted in HANDSHAKE_REVISIONS
                    else HANDSHAKE_REVISIONS[-1],
                    "serverInfo": server,
                    **about,
                }
            return {} if method == "ping" else self._tools_result(method, params)
        if meta[MCP_META + "protocolVersion"] != STATELESS_REVISION:
            data = {
                "supported": [STATELESS_REVISION],
                "requested": meta[MCP_META + "protocolVersion"],
            }
            raise RpcError(BAD_REVISION, "unsupported protocol version", data=data)
        if not isinstance(meta.get(MCP_META + "clientCapabilities"), dict):
            raise RpcError(BAD_PARAMS, f"_meta lacks {MCP_META}clientCapabilities")
        result = (
            {"supportedVersions": [STATELESS_REVISION], **about}
            if method == "server/discover"
            else self._tools_result(method, params)
        )
        caching = {} if method == "tools/call" else {"ttlMs": 0, "cacheScope": "private"}
        return {
            **result,
            **caching,
            "resultType": "complete",
            "_meta": {MCP_META + "serverInfo": server},
        }

    def _tools_result(self, method: str, params: Json) -> Json:
        if method == "tools/list":
            return {
                "tools": [self._described(name, command) for name, command in self.tools.items()]
            }
        if method != "tools/call":
            raise RpcError(NO_SUCH_METHOD, f"no method {method}")
        command, arguments = self.tools.get(text_of(params, "name")), params.get("arguments")
        if not command or not isinstance(arguments, (dict, type(None))):
            raise RpcError(
                BAD_PARAMS,
                "arguments must be an object" if command else f"no tool {params.get('name')}",
            )
        try:
            text, failed = self._call(command, dict(arguments or {})), False
        except Exception as error:  # one bad call must not end the server
            text, failed = str(failure_of(error)), True
        return {"content": [{"type": "text", "text": well_formed(text)}], "isError": failed}

    def _described(self, name: str, command: Command) -> Json:
        properties: Json = {}
        for key, option in tool_options(command).items():
            described = {"description": option.help} if key not in PLAIN_ARGUMENTS else {}
            items = {"items": {"type": "string"}} if option.form == "texts" else {}
            properties[key] = {
                "type": JSON_TYPES[option.form],
                **items,
                **({"enum": option.choices} if option.choices else described),
            }
        if len(self.roots) > 1:
            properties["vault"] = {"type": "string"}
        required = [key for key, option in tool_options(command).items() if option.required]
        return {
            "name": name,
            "description": f"{command.summary} {command.advice}".strip() + self._vaults_hint(name),
            "inputSchema": {
                "type": "object",
                "properties": properties,
                **({"required": required} if required else {}),
            },
            "annotations": {
                "readOnlyHint": not command.writes,
                **({"destructiveHint": False} if command.writes else {}),
                "openWorldHint": False,
            },
        }

    def _vaults_hint(self, name: str) -> str:
        names = ", ".join(map(os.path.basename, self.roots))
        return (
            f" In every tool, vault may be one of: {names}."
            if name == "search" and len(self.roots) > 1
            else ""
        )

    def _root(self, name: object) -> str:
        found = [
            root
            for root in self.roots
            if name in (None, root, os.path.basename(root))
            or (isinstance(name, str) and os.path.isabs(name) and os.path.realpath(name) == root)
        ]
        if not found or (name is not None and len(found) > 1):
            raise WikimapError(
                f"vault must be one of the folders named at start-up: {', '.join(self.roots)}"
            )
        return found[0]

    def _call(self, command: Command, arguments: Json) -> str:
        values = {option.key: option.initial() for option in (*GLOBAL_OPTIONS, *command.options)}
        values.update(
            command=command.name, root=self._root(arguments.pop("vault", None)), print=True
        )
        options = tool_options(command)
        for key in sorted(arguments.keys() - options.keys()):
            raise WikimapError(f"there is no argument {key}; there are: {', '.join(options)}")
        for key, option in options.items():
            if arguments.get(key) not in (None, []):
                values[key] = tool_value(option, arguments[key])
            elif option.required:
                raise WikimapError(f"{key} is required")
        session = Session(Arguments(values))
        return "\n".join(
            [rendered(command, execute(command, session), session.args), *session.vault.notices]
        )


# ---- The command line ----------------------------------------------------------------------------
# argparse would take a tenth of a search's time to start, and would read `-foo` as a mistake.


def _usage_error(command: Command | None, problem: str) -> WikimapError:
    return WikimapError(
        f"{problem}; see `wikimap {command.name + ' ' if command else ''}--help`", USAGE
    )


def _named_option(word: str, command: Command | None) -> tuple[Option | None, str | None]:
    """The option that a word names or begins, and its value if that is attached (--x=5, -n5)."""
    offered = *GLOBAL_OPTIONS, *(command.options if command else ())
    options = {name: option for option in offered for name in option.names.split()}
    name, equals, value = word.partition("=")
    begun = {options[full] for full in options if name[2:] and full.startswith(name)}
    if name in options or len(begun) == 1:
        return options.get(name) or begun.pop(), value if equals else None
    short = options.get(word[:2])
    if short and short.form == "number" and word[2:].isdigit():
        return short, word[2:]
    return None, None


def _take_value(
    option: Option, attached: str | None, words: deque[str], command: Command | None
) -> Any:
    if option.form == "flag":
        if attached is not None:
            raise _usage_error(command, f"{option.names} takes no value")
        return True
    if option.form == "maybe":
        return attached or (
            words.popleft()
            if words and (words[0] == "-" or words[0].lstrip().startswith(("[", "{")))
            else "-"
        )
    values = [] if attached is None else [attached]
    while len(values) < (2 if option.form == "pair" else 1):
        if not words or (words[0].startswith("--") and _named_option(words[0], command)[0]):
            raise _usage_error(
                command,
                f"{option.names} needs {'two values' if option.form == 'pair' else 'a value'}",
            )
        values.append(words.popleft())
    if option.form == "number" and not (
        values[0].isascii() and values[0].isdigit() and len(values[0]) < 16
    ):
        raise _usage_error(command, f"{option.names} needs a whole number from 0, not {values[0]}")
    if option.choices and values[0] not in option.choices:
        raise _usage_error(command, f"{option.names} must be one of {', '.join(option.choices)}")
    return (
        int(values[0])
        if option.form == "number"
        else values
        if option.form == "pair"
        else values[0]
    )


def _take_command(first: str, words: deque[str]) -> Command:
    family = [name.partition(" ")[2] for name in COMMANDS if name.startswith(first + " ")]
    second = next((word for word in words if word in family), "")
    if second:
        words.remove(second)
    if family and not second:
        asks_help = {"-h", "--help"}.intersection(words)
        raise WikimapError(
            f"usage: wikimap {first} {{{','.join(family)}}}; each has --help",
            0 if asks_help else USAGE,
        )
    if not family and first not in COMMANDS:
        raise _usage_error(
            None, f"no command {first} (did you mean {closest(first, COMMANDS, 1)[0]}?)"
        )
    return COMMANDS[f"{first} {second}".strip()]


def parse_arguments(argv: Iterable[str]) -> tuple[Command | None, Arguments]:
    words = deque(argv)
    positional: list[str] = []
    values: Json = {option.key: option.initial() for option in GLOBAL_OPTIONS}
    command: Command | None = None
    dashed = ""
    while words:
        word = words.popleft()
        option, attached = _named_option(word, command) if word.startswith("-") else (None, None)
        if option:
            value = _take_value(option, attached, words, command)
            values[option.key] = [*values[option.key], value] if option.form == "texts" else value
        elif word == "--" and command:
            positional += words
            words.clear()
        elif command and command.name == "grep" and word in ("-iF", "-Fi"):
            words.extendleft(("-i", "-F"))
        elif pattern(r"--[a-z][\w-]*(?:=.*)?").fullmatch(word) and (
            positional or not command or command.name not in ("search", "context")
        ):
            raise _usage_error(
                command, f"no option {word} (text that starts with a dash goes after --)"
            )
        elif command:
            dashed = word if pattern(r"--[a-z][\w-]*(?:=.*)?").fullmatch(word) else dashed
            positional.append(word)
        else:
            command = _take_command(word, words)
            values.update(
                {option.key: option.initial() for option in command.options}, command=command.name
            )
    if command and dashed and len(positional) > 1:  # `--quokka` alone is a query
        raise _usage_error(
            command, f"no option {dashed} (text that starts with a dash goes after --)"
        )
    if command and not values["help"] and not values["version"]:
        _assign_positional(command, positional, values)
    return command, Arguments(values)


def _assign_positional(command: Command, words: list[str], values: Json) -> None:
    for option in command.options:
        if option.is_positional and words:
            values[option.key], words = (
                (words, []) if option.form == "texts" else (words[0], words[1:])
            )
        elif option.is_positional and option.required:
            raise _usage_error(command, f"{command.name} needs {option.key.upper()}")
    if words:
        raise _usage_error(command, f"unexpected argument {words[0]}")


def _option_line(option: Option) -> str:
    value = {"flag": "", "number": " N", "pair": " A B", "maybe": " [JSON]"}.get(
        option.form, " " + ("|".join(option.choices) or "TEXT")
    )
    label = option.key.upper() if option.is_positional else option.names.replace(" ", ", ") + value
    repeats = "; may be repeated" * (option.form == "texts" and not option.is_positional)
    return f"  {label:24} {option.help}{repeats}" + f" (default: {option.default})" * (
        option.default is not None
    )


def help_text(command: Command | None) -> str:
    if command:
        shapes = [option.shape() for option in command.options if option.is_positional]
        lines = [" ".join(["usage: wikimap", command.name, *shapes, "[options]"]), ""]
        lines += [f"{command.summary} {command.advice}".strip(), ""]
        lines += map(_option_line, command.options)
        example = f"wikimap {command.name} {command.example}".strip()
    else:
        lines = ["usage: wikimap COMMAND [options]", ""]
        lines.append("Index a vault of notes, search it, and remember what was worked out.")
        for title, group in COMMAND_GROUPS.items():
            lines += ["", f"{title}:", *(f"  {each.name:16} {each.summary}" for each in group)]
        example = 'wikimap --root notes search "a question"'
    lines += ["", "Options of every command:", *map(_option_line, GLOBAL_OPTIONS)]
    return "\n".join([*lines, "", "Example:", "  " + example])


def emit(stream: Any, text: str) -> None:
    """Write a line in UTF-8, whatever the locale."""
    if hasattr(stream, "buffer"):
        stream.flush()
        stream.buffer.write(text.encode("utf-8", "replace") + b"\n")
    elif stream:
        stream.write(text + "\n")
    if stream:
        stream.flush()


def _read_stdin(args: Arguments) -> str:
    """Read before any lock is taken, so that a slow writer keeps nobody else waiting."""
    given = vars(args)
    if not (
        given.get("batch")
        or given.get("stdin")
        or "-" in (given.get("hybrid"), given.get("vector"))
        or args.command == "write"
    ):
        return ""
    if not sys.stdin or sys.stdin.isatty():
        raise WikimapError(f"{args.command} reads stdin here; pipe the input to it")
    return decode(sys.stdin.buffer.read()) if hasattr(sys.stdin, "buffer") else sys.stdin.read()


def _run(argv: Sequence[str]) -> int:
    command, args = parse_arguments(argv)
    if args.version or args.help or not command:
        is_asked = args.version or args.help
        emit(
            sys.stdout if is_asked else sys.stderr,
            f"wikimap {__version__}" if args.version else help_text(command),
        )
        return 0 if is_asked else USAGE
    session = Session(args, _read_stdin(args))
    try:
        reply = execute(command, session)
    finally:
        for notice in session.vault.notices if "vault" in vars(session) else ():
            emit(sys.stderr, printable(f"wikimap: {notice}"))
    if reply:
        emit(sys.stdout, rendered(command, reply, args))
    is_failed = (
        reply.get("warnings")
        if command.name == "lint"
        else vars(args).get("strict") and not reply["healthy"]
    )
    return int(bool(is_failed))


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line (by default the process's own) and return its exit status."""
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
        if os.environ.get("WIKIMAP_DEBUG") and not isinstance(error, WikimapError):
            raise
        failure = failure_of(error)
        emit(
            sys.stderr if failure.status else sys.stdout,
            printable("wikimap: " + " ".join(str(failure).split("\n"))),
        )
        return failure.status
    finally:
        if argv is None:  # the process is about to end: spare it a last search for cycles
            gc.freeze()


if __name__ == "__main__":
    sys.exit(main())
