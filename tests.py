#!/usr/bin/env python3
"""wikimap's tests. Run `python3 tests.py`; they need only the standard library.

They run on several cores, unless you give arguments for unittest, such as `-k dates`.

The sections are those of wikimap.py, in its order. Most tests run commands in process, on a vault
that the test writes. Two kinds are skipped unless their tool is there: ChromeDriver on PATH, and
WIKIMAP_MCP_PYTHONS, a PATH-like list of Pythons that have the official `mcp` client.
"""

import ast
import base64
import concurrent.futures
import contextlib
import datetime
import errno
import faulthandler
import functools
import hashlib
import http.client
import http.server
import importlib.util
import io
import json
import marshal
import os
import py_compile
import random
import re
import shlex
import shutil
import signal
import socket
import socketserver
import sqlite3
import string
import struct
import subprocess
import sys
import tempfile
import threading
import time
import unicodedata
import unittest
import zipfile
import zlib
from pathlib import Path
from unittest import mock

import wikimap

HERE = Path(__file__).resolve().parent
LOG, INDEX, CONFIG = ".wikimap/semantics.jsonl", ".wikimap/index.db", ".wikimap/config.json"
DOC = "# Harbour\n\nThe quokka lives here.\n"
KOREAN = "# 회의록\n\n로그인 세션은 삼십 분 뒤에 만료됩니다.\n"
posix_only = unittest.skipIf(sys.platform == "win32", "needs a POSIX system")
needs_git = unittest.skipUnless(shutil.which("git"), "needs git")


def setUpModule():
    """Caches the bytecode, even under PYTHONDONTWRITEBYTECODE, or each child would compile it."""
    source, cached = (
        Path(wikimap.__file__),
        Path(importlib.util.cache_from_source(wikimap.__file__)),
    )
    with contextlib.suppress(OSError):
        if not cached.exists() or cached.stat().st_mtime <= source.stat().st_mtime:
            py_compile.compile(wikimap.__file__)


def nfd(text):
    return unicodedata.normalize("NFD", text)


def pick(entries, *keys):
    """One field of each entry, or a tuple of several."""
    return [entry[keys[0]] if len(keys) == 1 else tuple(map(entry.get, keys)) for entry in entries]


def sections(document):
    return [section[:3] for section in document.sections]


def resolver_over(files):
    """Returns a resolver for the given paths, each with its aliases."""
    documents = {path: wikimap.Document(aliases=aliases) for path, aliases in files.items()}
    return wikimap.Resolver.over(documents)


def parsed(data, extension):
    return wikimap.parse_document(data, wikimap.FORMATS[extension])


def layout_of(text, name="a.md"):
    return wikimap.SourceText.of(name, text.encode(), wikimap.Settings()).layout


# ==================================================================================================
# A vault to test in
# ==================================================================================================


class VaultTest(unittest.TestCase):
    maxDiff = None

    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.base = Path(scratch.name).resolve()
        self.vaults = 0
        self.new_vault()
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(self.base)
        home = str(self.base / "home")
        settings = {"HOME": home, "USERPROFILE": home, "WIKIMAP_ROOT": "", "WIKIMAP_DEBUG": "1"}
        settings.update({name: "" for name in os.environ if name.startswith("WIKIMAP_EMBED")})
        git = {"CLAUDE_CONFIG_DIR": "", "GIT_CONFIG_NOSYSTEM": "1", "XDG_CONFIG_HOME": home}
        self.patch(mock.patch.dict(os.environ, {**settings, **git}))
        self.fsync = self.patch(mock.patch("os.fsync"))  # the disk's speed is not under test
        self.patch(mock.patch.object(wikimap, "SYNCING", "PRAGMA synchronous = OFF"))

    def patch(self, patcher):
        self.addCleanup(patcher.stop)
        return patcher.start()

    def new_vault(self, files=None):
        self.vaults += 1
        self.root = self.base / f"vault{self.vaults}"
        self.root.mkdir()
        self.write(files or {})

    def write(self, files):
        for name, data in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_bytes(data.encode() if isinstance(data, str) else data)

    def date(self, day, *names):
        noon = time.mktime(time.strptime(f"{day} 12", "%Y-%m-%d %H"))
        for name in names:
            os.utime(self.root / name, (noon, noon))

    def read(self, name):
        return (self.root / name).read_bytes().decode()

    def snapshot(self, state=False):
        """Every file's bytes; without ours, unless `state`."""
        paths = (path for path in self.root.rglob("*") if path.is_file())
        files = {path.relative_to(self.root).as_posix(): path.read_bytes() for path in paths}
        return {k: v for k, v in files.items() if state or not k.startswith((".wikimap/", "MAP"))}

    def call(self, *args, stdin="", root=True):
        out, err = io.StringIO(), io.StringIO()
        argv = ["--root", str(self.root), *args] if root else list(args)
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            with mock.patch("sys.stdin", io.StringIO(stdin)):
                status = wikimap.main(argv)
            return status, out.getvalue(), err.getvalue()

    def text(self, *args, **options):
        status, out, err = self.call(*args, **options)
        self.assertEqual(status, 0, err)
        return out

    def json(self, *args, **options):
        return json.loads(self.text("--json", *args, **options))

    def refused(self, message, *args, status=1, **options):
        got, out, err = self.call(*args, **options)
        self.assertEqual((got, out, err.count("\n")), (status, "", 1), err)
        self.assertIn(message, err)

    def hits(self, *query):
        return pick(self.json("search", *query)["results"], "path")

    def indexed(self, *options):
        self.text("update", *options)
        return self.json("embed", "status")["missing"]

    def targets(self, path):
        return pick(self.json("links", path)["outlinks"], "target")

    def note(self, question="How long does a quokka live?", sources="a.md", *more):
        options = "--question", question, "--insight", "About ten years.", "--sources", sources
        return self.json("note", "add", *options, *more)["key"]

    def edge(self, src="a.md", dst="b.md", *more):
        self.text("edge", "add", "--src", src, "--dst", dst, "--rationale", "why", *more)

    def fresh_notes(self):
        return pick(self.json("notes")["notes"], "question")

    def command(self, *args):
        """A command line for a real process, which goes through an import."""
        program = wikimap.HOOK_PROGRAM, str(HERE), "wikimap"
        return [sys.executable, "-c", *program, "--root", str(self.root), *args]

    def git(self, *args, cwd=None):
        identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
        done = subprocess.run(["git", *identity, *args], cwd=cwd or self.root, capture_output=True)
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout + done.stderr

    def commit(self, cwd=None):
        self.git("add", "-A", cwd=cwd)
        return self.git("commit", "-q", "--allow-empty", "-m", "change", cwd=cwd)


# ==================================================================================================
# Records
# ==================================================================================================


class RecordTest(unittest.TestCase):
    def test_a_record_refuses_a_wrong_field(self):
        pin = wikimap.Pin("a", sha="b")
        self.assertEqual(
            (pin, pin._replace(raw="c")[:3]), (("a", "b", "", None, ""), ("a", "b", "c"))
        )
        for mistake in (
            lambda: pin._replace(pth="x"),
            lambda: wikimap.Pin("a", "b", rwa="z"),
            lambda: wikimap.Pin("a", "b", path="twice"),
            lambda: wikimap.Pin("a", "b", "c", None, "e", "f"),
            lambda: wikimap.Pin("a"),
        ):
            self.assertRaises(TypeError, mistake)


# ==================================================================================================
# Text
# ==================================================================================================


class TextTest(unittest.TestCase):
    def test_a_plain_text_has_the_same_words_when_only_its_odd_ones_are_looked_up(self):
        pieces = [*"aBC1+#  \n-\té中É\u0301\xa0", "x" * 31, "\x1b[0m"]
        choices = random.Random(1).choices
        with mock.patch.object(wikimap, "ODD_SHARE", 1):
            for size in list(range(10)) * 400:
                text = "".join(choices(pieces, k=size))
                lines = [line.split() for line in wikimap.spaced_words(text).split("\n")]
                words, counts = wikimap.counted_words(text)
                found = [line.split() for line in words.decode().split("\n")]
                self.assertEqual((found, counts), (lines, list(map(len, lines))), repr(text))

    def test_words(self):
        for text, words in {
            "OPS-0042 load_user_prefs": "ops 0042 load user prefs",
            "refreshTokenCache HTTPServer": (
                "refreshtokencache refresh token cache httpserver http server"
            ),
            "C++, C# and C; a+b [[x#y]]": "c++ c# and c a b x y",
            "ZÜRICH Straße łódź ＡＢＣ ﬁn": "zurich strasse lodz abc fin",
            nfd("forêt 회의"): "foret 회의 의",
            "東京で core:ui로": "東京 京で で core ui 로",
            "हिन्दी भाषा": "हिन्दी भाषा",
            "שָׁלוֹם أَحْمَد": "שלומ احمد",
            "\x1b[32mgreen 15㎡": "green 15 m2",
            "soft\xadhyphen it’s 🚀": "softhyphen it s 🚀",
        }.items():
            with self.subTest(text):
                self.assertEqual(wikimap.words_of(text), words.split())

    def test_encodings_are_recognised(self):
        for codec, text in (
            ("utf-8-sig", KOREAN),
            ("utf-16", KOREAN),
            ("utf-16-le", DOC),
            ("utf-16-be", DOC),
            ("utf-32", DOC),
            ("cp1252", "Le café sert une crème brûlée à 5 €, “très bonne”."),
            ("cp1252", "Größe ändern"),
            ("cp949", KOREAN),
            ("cp949", "memo: 회의록"),
            ("shift_jis", "ログインのセッションは三十分で切れます。"),
            ("euc_jp", "ログインのセッションは三十分で切れます。"),
            ("gbk", "登录会话在三十分钟后过期。"),
            ("big5", "登入工作階段在三十分鐘後過期。"),
            ("cp1251", "Сессия истекает через тридцать минут."),
        ):
            with self.subTest(codec=codec, text=text):
                self.assertEqual(wikimap.decode(text.encode(codec)), text)

    def test_a_stray_byte_does_not_turn_utf8_into_another_encoding(self):
        self.assertEqual(wikimap.decode("회의록".encode() + b"\xff"), "회의록\ufffd")

    def test_declared_charset(self):
        page = '<meta charset="koi8-r"><p>Привет</p>'
        self.assertEqual(parsed(page.encode("koi8-r"), ".html").text, "Привет")

    def test_pins_use_the_1x_hash(self):
        def sha(data):
            return hashlib.sha256(data).hexdigest()

        self.assertEqual(wikimap.pin_of("a.md", b"a\r\nb\r")[:3], ("a.md", sha(b"a\nb\n"), ""))
        self.assertEqual(wikimap.pin_of("a.md", b"\xe9")[1:3], (sha(b"\xef\xbf\xbd"), sha(b"\xe9")))
        for name in "a.pdf", "a.png", "a.docx":
            self.assertEqual(wikimap.pin_of(name, b"\xe9\r\n")[1:3], (sha(b"\xe9\r\n"), ""))

    def test_other_keyboard(self):
        for keys, hangul in ("dkssud", "안녕"), ("ghksqnf", "환불"), ("dlfrrl", "읽기"):
            self.assertEqual(
                (wikimap.other_keyboard(keys), wikimap.other_keyboard(hangul)), (hangul, keys)
            )
        self.assertEqual(wikimap.other_keyboard("hello"), "")


# ==================================================================================================
# Formats
# ==================================================================================================


class MarkdownTest(unittest.TestCase):
    def links(self, text):
        return [link[:5] for link in wikimap.parse_markdown(text).links]

    def test_headings(self):
        text = (
            "intro\n# One #\n```\n# code\n```\nTwo\n---\n\n- item\n---\n\n    # indented\n\n"
            "#tag\n## C#\n~~~~\n~~~\n# still code\n~~~~\n`x` three\n===\n<!--\n# hidden\n-->\n"
        )
        expected = [
            (1, 0, "(intro)"),
            (2, 1, "One"),
            (6, 2, "Two"),
            (15, 2, "C#"),
            (20, 1, "`x` three"),
        ]
        self.assertEqual(sections(wikimap.parse_markdown(text)), expected)

    def test_every_form_of_link(self):
        text = (
            '---\nparent: "[[hub]]"\n---\n[[a#H|label]] ![[p.png|100]]\n| [[plan\\|Q3]] |\n'
            '[x](my%20plan.md#top "t") [z](<my plan.md>) [![alt](i.png)](b(1).md)\n'
            '[web](https://example.com) ![chart][c] <a href="h.html">h</a>\n\n[c]: c.svg\n'
            "REQ-12 in `app/main.py`\n"
        )
        self.assertEqual(
            self.links(text),
            [
                ("wiki", "hub", "", "", 2),
                ("wiki", "a", "H", "label", 4),
                ("wiki", "p.png", "", "100", 4),
                ("wiki", "plan", "", "Q3", 5),
                ("md", "my plan.md", "top", "x", 6),
                ("md", "my plan.md", "", "z", 6),
                ("img", "i.png", "", "alt", 6),
                ("md", "b(1).md", "", "![alt](i.png)", 6),
                ("md", "h.html", "", "", 7),
                ("img", "c.svg", "", "chart", 9),
                ("req", "REQ-12", "", "", 10),
                ("code", "app/main.py", "", "", 10),
            ],
        )

    def test_code_holds_no_links(self):
        for text in (
            "`[[hub]]` and `` a ` [[hub]] ``",
            "```\n[[hub]] REQ-1\n```",
            "~~~md\n[x](hub.md)",
            "> ```\n> [[hub]]\n> ```",
            "- item\n  ```\n  [[hub]]\n  ```",
            "text\n\n    [[hub]]\n",
            "<!-- [[hub]] -->",
            "# Heading\n    [[hub]]",
            "- item\n\n      [[hub]]",
            "> quote\n>\n>     [[hub]]",
            "<pre>[[hub]]</pre> <code>[[hub]]</code>",
            "$a[i](x)$ and $$\nb[j](y)\n$$",
            "some prose\n[note]: more-prose",
            "\\[[hub]] \\[x](hub.md) [^1]: note",
        ):
            with self.subTest(text):
                self.assertEqual(self.links(text), [])

    def test_what_only_looks_like_code_holds_links(self):
        for text in (
            "- item\n\n    [[hub]]",
            "a ` b\n\n[[hub]] `",
            "> ```\n> x\n\n[[hub]]",
            "%% [[hub]] %%",
            "!!! note\n\n    [[hub]]",
            "$5 for [[hub]], or $6",
            "[x](\nhub?raw)",
        ):
            with self.subTest(text):
                self.assertEqual([link[1] for link in self.links(text)], ["hub"])

    def test_frontmatter(self):
        document = wikimap.parse_markdown(
            "---\ntitle: 'It''s: here' # note\ntags: [Ops, \"a, b\"]\naliases:\n- One\n-\n"
            "about: >\n  two\n  lines\nmeta:\n  score: 5\nempty:\n---\n#inline/sub #12 a#b $x #y$\n"
        )
        self.assertEqual(document.title, "It's: here")
        self.assertEqual(
            (document.tags, document.aliases), (["ops", "a, b", "inline/sub"], ["One"])
        )
        properties = dict(document.properties)
        self.assertEqual(
            [properties[key] for key in ("about", "meta.score", "empty")],
            [["two lines"], ["5"], []],
        )

    def test_html_keeps_source_lines(self):
        document = wikimap.parse_html(
            "<title>T &amp; U</title><style>p{}</style>\n<script>\nlet a = '<h1>no</h1>'</script>\n"
            "<h1>One\n<b>two</b></h1><p>a<i>b</i>\nc</p><!-- x "
            "--><h2>Next</h2><img alt='pic' src=p.png>"
        )
        self.assertEqual(
            (document.title, document.text), ("T & U", "T & U\nOne two\nab\nc\nNext\npic")
        )
        self.assertEqual(document.origins, [1, 4, 5, 6, 6, 6])
        self.assertEqual(sections(document)[1:], [(2, 1, "One two"), (5, 2, "Next")])
        self.assertEqual([link[:5] for link in document.links], [("img", "p.png", "", "pic", 6)])

    def test_plain_text_goes_by_blocks_of_paragraphs(self):
        document = wikimap.parse_plain_text("Title\n=====\n\n" + "line\n" * 12 + "\nNext part\n")
        self.assertEqual(sections(document), [(1, 0, "Title"), (17, 0, "Next part")])

    def test_code_in_plain_text_holds_no_links(self):
        text = "#+BEGIN_SRC sh\n[[ a ]]\n#+END_SRC\nSo::\n\n  x[0](b)\n\n[[c]]"
        self.assertEqual([link.target for link in wikimap.parse_plain_text(text).links], ["c"])

    def test_every_kind_of_html_reference(self):
        page = '<img srcset="a.png 1x, b.png 2x"><video poster=c.png><image xlink:href="d.png"/>'
        targets = [link.target for link in wikimap.parse_html(page).links]
        self.assertEqual(targets, ["a.png", "b.png", "c.png", "d.png"])

    def test_random_markup_parses_and_its_spans_are_true(self):
        parts = [
            *"[]()<>`#|!\\-=:'\" \n\t%",
            "[[",
            "]]",
            "](",
            "```",
            "---\n",
            "\n\n",
            "a",
            "é.md",
            "<a href=",
            "<!--",
        ]
        chance = random.Random(1)
        for _ in range(3000):
            text = "".join(chance.choices(parts, k=chance.randint(0, 25)))
            wikimap.parse_query(text)
            for parse in wikimap.parse_markdown, wikimap.parse_plain_text, wikimap.parse_html:
                document = parse(text)
                lines = [section.line for section in document.sections]
                self.assertEqual((lines[0], lines), (1, sorted(set(lines))), text)
                for link in document.links:
                    if not link.quote and not set("%\\") & set(text):
                        self.assertEqual(text[link.start : link.end], link.target, text)

    def test_headings_in_quotes_and_items_and_their_ids(self):
        text = "> ## A {#one}\n- ### B { #two .wide }\n\t- # C\n\ntext\n    # no\n## {{ d }} {x}\n"
        document = wikimap.parse_markdown(text)
        expected = [(1, 2, "A"), (2, 3, "B"), (3, 1, "C"), (7, 2, "{{ d }} {x}")]
        self.assertEqual(
            (sections(document), document.anchors), (expected, [("one", 1), ("two", 2)])
        )

    def test_yaml_as_pyyaml_reads_it(self):
        for text, expected in (
            ("a:\n  one\n  two\nb:\n  [x, 'y, z']", {"a": ["one two"], "b": ["x", "y, z"]}),
            ("a:\n- b: 1\n  c: x\n- b: 2", {"a": [], "a.b": ["1", "2"], "a.c": ["x"]}),
            ("a: {b: 1, c: [x]} # no", {"a": [], "a.b": ["1"], "a.c": ["x"]}),
            (
                'a: &n "x\\\n  y \\x41"\nb: *n\nc: !!str 5',
                {"a": ["xy A"], "b": ["xy A"], "c": ["5"]},
            ),
            ("a:\n  - >-\n    long\n    text\n  - http://x/y", {"a": ["long text", "http://x/y"]}),
            ("tags: a b\nalias: c d", {"tags": ["a", "b"], "alias": ["c d"]}),
            (
                "tags: [a b]\naliases:\n- Rome: a history",
                {"tags": ["a b"], "aliases": ["Rome: a history"]},
            ),
            ("a: [x](y.md) z\nog:b: [[c]]", {"a": ["[x](y.md) z"], "og:b": ["[[c]]"]}),
        ):
            self.assertEqual(wikimap.parse_frontmatter(f"---\n{text}\n---\n"), expected)
        stamp = wikimap.comparable("2026-03-01 9:30:00.10 +0100")
        self.assertEqual(stamp, ("date", (wikimap.comparable("1 March 2026")[1][0], (9, 30, 0))))

    def test_toml(self):
        text = (
            '+++\n# no\ntitle = "A # b" # c\nd = """\nx = 1\n"""\ne = {f = 1}\n'
            "[taxonomies]\ntags = [\n 'sea', # c\n]\n+++\n"
        )
        document = wikimap.parse_markdown(text)
        expected = {"title": ["A # b"], "d": ["x = 1"], "e.f": ["1"], "taxonomies.tags": ["sea"]}
        self.assertEqual((dict(document.properties), document.tags), (expected, ["sea"]))

    def test_fields_in_the_body(self):
        text = (
            "title:: T\nalias:: a, [[b, c]]\n\n- x [due:: 2026-01-02] std::map `k:: v`\n"
            "  title:: no\n  type:: [[A]], [[B]]\n**Who**:: Kim, Lee\n```\nk:: v\n```"
        )
        document = wikimap.parse_markdown(text)
        expected = {"title": ["T"], "alias": ["a", "b, c"], "due": ["2026-01-02"]}
        expected.update({"type": ["[[A]]", "[[B]]"], "Who": ["Kim, Lee"]})
        self.assertEqual((dict(document.properties), document.title), (expected, "T"))


class OtherTextFormatsTest(VaultTest):
    def test_code_that_a_page_runs_is_neither_text_nor_links(self):
        self.write(
            {
                "a.mdx": "import { Tabs } from '@kit/wombat';\nimport P from './p.mdx';\n\n"
                '<Tabs>\n    <Item label="Ferry" open={dingo}>\n\n        A quokka [b](b.md).\n'
                "{/* [c](c.md) */}\n    </Item>\n</Tabs>\n",
                "b.md": "<script>\nx = [['numbat']]\n</script>\n\n<style>.bilby {}</style> quokka",
                "d.md": "---\nexcalidraw-plugin: parsed\n---\nquokka\n%%\n# Drawing\n```json\n"
                '{"roughness": 1}\n```\n%%',
                "p.mdx": "x",
            }
        )
        self.assertEqual(sorted(self.hits("quokka")), ["a.mdx", "b.md", "d.md"])
        self.assertEqual(self.hits("wombat tabs item dingo numbat bilby roughness"), [])
        self.assertEqual(self.hits("ferry"), ["a.mdx"])
        self.assertEqual((self.targets("a.mdx"), self.targets("b.md")), (["p.mdx", "b.md"], []))

    def test_a_notebook_is_read_by_its_cells_and_its_links_follow_a_move(self):
        outputs = [{"data": {"text/plain": ["42"], "image/png": "AAAA"}}]
        cells = [
            {"cell_type": "markdown", "source": ["# Census\n", 'A "quokka" é [b](b.md)']},
            {"cell_type": "code", "metadata": {"source": "x"}, "outputs": outputs, "source": "# n"},
        ]
        source = json.dumps({"cells": cells}, indent=1)
        document = wikimap.parse_notebook(source)
        self.assertEqual(document.text, '# Census\nA "quokka" é [b](b.md)\n# n\n42')
        self.assertEqual(
            (sections(document), document.origins), ([(1, 1, "Census")], [6, 7, 25, 25])
        )
        self.write({"n.ipynb": source, "b.md": DOC})
        self.text("mv", "b.md", "c d.md", "--apply")
        self.assertEqual(self.read("n.ipynb"), source.replace("b.md", "c%20d.md"))

    def test_an_epub_is_read_in_the_order_of_its_spine(self):
        parts = {
            "META-INF/container.xml": '<c><rootfile full-path="o/p.opf"/></c>',
            "o/p.opf": '<p><dc:title>Tales</dc:title><item id="a" href="a%201.xhtml"/>'
            '<item id="b" href="b.xhtml"/><itemref idref="b"/><itemref idref="a"/></p>',
            "o/a 1.xhtml": "<head><title>Tales</title></head><h2>Two</h2><p>end</p>",
            "o/b.xhtml": "<p>start&nbsp;here</p>",
        }
        document = wikimap.parse_epub(office(parts))
        self.assertEqual((document.title, document.text), ("Tales", "start here\nTwo\nend"))
        self.assertEqual(sections(document), [(1, 0, "(b)"), (2, 2, "Two")])
        parts["META-INF/encryption.xml"] = '<e><CipherReference URI="o/b.xhtml"/></e>'
        self.assertIn("DRM", parsed(office(parts), ".epub").problem)

    def test_org(self):
        text = (
            ':PROPERTIES:\n:ID: 1-a\n:ROAM_ALIASES: "High water" Ebb\n:END:\n#+TITLE: Tides\n'
            "#+filetags: :sea:\n* [[id:2][Spring]] :moon:\n[[file:b.org::*X][b]] [[https://x][y]]\n"
            "#+begin_src\n* no [[a]]\n#+end_src\n** Neap\n=[[b]]= [[*Spring]] [[./p.png]]\n"
        )
        document = wikimap.parse_org(text)
        self.assertEqual(sections(document), [(1, 0, "(intro)"), (7, 1, "Spring"), (12, 2, "Neap")])
        self.assertEqual((document.title, document.tags), ("Tides", ["sea", "moon"]))
        self.assertEqual(document.aliases, ["High water", "Ebb"])
        self.assertEqual(
            [(link.target, link.anchor) for link in document.links],
            [("2", ""), ("b.org", "X"), ("", "Spring"), ("./p.png", "")],
        )

    def test_restructuredtext_and_asciidoc_have_headings(self):
        rst = "=====\n Top\n=====\n\nOne\n===\ntext\n\n----\n\nSub\n~~~\n\n  No\n  ==\n\nTwo\n===\n"
        expected = [(2, 1, "Top"), (5, 2, "One"), (11, 3, "Sub"), (17, 2, "Two")]
        self.assertEqual(sections(wikimap.parse_rst(rst))[1:], expected)
        adoc = wikimap.parse_asciidoc("= Top\n\n[[one]]\n== One\n----\n== No\n----\n=== Sub\n")
        self.assertEqual(sections(adoc), [(1, 1, "Top"), (4, 2, "One"), (8, 3, "Sub")])
        self.assertEqual((adoc.title, adoc.links, adoc.anchors), ("Top", [], [("one", 4)]))

    def test_any_extension_can_be_read_as_a_type(self):
        self.write({"a.csv": "quokka,[[b]]", "b.md": "x", "c.txt": "# Wombat\nx", "d.log": ""})
        self.assertEqual(self.json("update")["extensions"], {".csv": 1, ".log": 1})
        self.text("update", "--as", ".CSV=text", "--as", "txt=md")
        self.assertEqual(
            (self.hits("quokka"), self.hits("type:md heading:wombat")), (["a.csv"], ["c.txt"])
        )
        self.note(sources="a.csv:1")
        self.text("mv", "b.md", "e.md", "--apply")
        self.assertEqual((self.read("a.csv"), len(self.fresh_notes())), ("quokka,[[e]]", 1))
        self.assertEqual(self.indexed("--as", ".csv="), ["c.txt", "e.md"])
        self.assertEqual(json.loads(self.read(".wikimap/config.json"))["formats"], {".txt": "md"})
        self.refused("cannot read .csv as “sheet”", "update", "--as", ".csv=sheet")


class AmbiguityTest(VaultTest):
    """A pattern that can read a text in many ways never ends on a long one that does not match."""

    def setUp(self):
        super().setUp()
        faulthandler.dump_traceback_later(300, exit=True)  # a hang then names its pattern
        self.addCleanup(faulthandler.cancel_dump_traceback_later)

    def test_apostrophes_after_an_open_angle_bracket(self):
        self.write({"a.md": "In src, while i<n.\n" + "It's so. a='b\n" * 90 + "[[b]]", "b.md": ""})
        self.assertEqual(self.targets("a.md"), ["b.md"])

    def test_quotes_in_a_tag(self):
        page = """<img alt=it's src="a'b.png"><img alt='5" wide' src = 'c.png'><a href="d>e">"""
        targets = [link.target for link in wikimap.parse_html(page).links]
        self.assertEqual(targets, ["a'b.png", "c.png", "d>e"])

    def test_text_made_of_the_patterns_own_punctuation(self):
        constants = [value for name, value in vars(wikimap).items() if name.isupper()]
        patterns = [text for text in constants if isinstance(text, str) and "[^" in text]
        marks = [sorted(set(text) & set(string.punctuation)) for text in patterns]
        openers = "<a ", "<a b=", "[[", "[a](", "[a]: ", "`", "$", "k: ", "k: [", "# ", "> ", ""
        openers += "{% ", "{{", "<!--", "**", "![", "| ", "k:: ", "<A ", "k = ", "* ", "{{< ref "
        chance = random.Random(6)
        for _ in range(700):
            alphabet = [*chance.sample(chance.choice(marks), 2), "'", "a", "1", " ", "\n"]
            unit = "".join(chance.choices(alphabet, k=chance.randint(1, 3)))
            text = chance.choice(openers) + unit * 150
            for page in f"[[first]] src\n\n{text}\n---\n", f"---\nk: [[first]]\n{text}\n---\n":
                self.assertEqual(wikimap.parse_markdown(page).links[0].target, "first", text)
                self.assertEqual(len(layout_of(page).prose), len(page), text)
            for parse, head in (
                (wikimap.parse_plain_text, "First"),
                (wikimap.FORMATS[".mdx"].from_text, "# First"),
                (wikimap.parse_org, "#+title: First"),
                (wikimap.parse_asciidoc, "= First"),
                (wikimap.parse_markdown, f"+++\ntitle = 'First'\n{text}\n+++"),
            ):
                self.assertEqual(parse(f"{head}\n\n{text}").title, "First", text)
            self.assertEqual(wikimap.parse_html(f"<h1>First</h1>{text}").title, "First", text)
            self.assertEqual(wikimap.parse_query(f"first {text}").keywords[0].text, "first", text)
            self.assertEqual(wikimap.comparable(text + "x")[0], "text", text)
            self.assertTrue(wikimap.plain_prose(f"first {text}").startswith("first"), text)

    def test_ignore_patterns_with_many_stars(self):
        stars, name = "*a" * 30 + "*b.md", "a" * 90
        for rules in {".wikimapignore": stars}, {".gitignore": "**/" * 30 + stars}:
            self.new_vault({**rules, f"x/y/{name}.md": DOC, f"x/y/{name}b.md": DOC})
            self.assertEqual(self.indexed("--gitignore"), [f"x/y/{name}.md"])


HELVETICA = b"<</Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>"
HELLO = b"BT /F 10 Tf (Hello world) Tj ET"


def stream(data, entries=b""):
    return b"<<%s/Length %d>>\nstream\n%s\nendstream" % (entries, len(data), data)


def pdf_objects(content, font=HELVETICA, *more, page=b""):
    """Objects 1 to 5, and more: a page with a font F and, as X, object 6."""
    return [
        b"<</Type/Catalog/Pages 2 0 R>>",
        b"<</Type/Pages/Kids[3 0 R]/Resources<</Font<</F 5 0 R>>/XObject<</X 6 0 R>>>>>>",
        b"<</Type/Page/Parent 2 0 R/Contents 4 0 R%s>>" % page,
        content if content.startswith(b"<<") else stream(content),
        font,
        *more,
    ]


def pdf_file(objects, trailer=b"", start=b"%PDF-1.7\n", first=1):
    data, rows = start, b""
    for number, body in enumerate(objects, first):
        rows += b"%010d 00000 n \n" % len(data)
        data += b"%d 0 obj\n%s\nendobj\n" % (number, body)
    table = b"xref\n%d %d\n%strailer\n<</Root 1 0 R%s>>\n" % (first, len(objects), rows, trailer)
    return data + table + b"startxref\n%d\n%%%%EOF\n" % len(data)


def pdf(*args, **options):
    return pdf_file(pdf_objects(*args, **options))


def pdf_of_pages(*texts):
    """Each page's object follows its content's."""
    kids = b" ".join(b"%d 0 R" % (5 + 2 * number) for number in range(len(texts)))
    objects = [b"<</Type/Catalog/Pages 2 0 R>>", b"<</Type/Pages/Kids[%s]>>" % kids, HELVETICA]
    for text in texts:
        objects.append(stream(b"BT /F 10 Tf (%s) Tj ET" % text.encode()))
        objects.append(
            b"<</Type/Page/Contents %d 0 R/Resources<</Font<</F 3 0 R>>>>>>" % len(objects)
        )
    return pdf_file(objects)


def compressed_pdf():
    """Its dictionaries are in an object stream, and its table is a stream with a predictor."""
    objects = pdf_objects(HELLO)
    packed = {number: objects[number - 1] for number in (1, 2, 3, 5)}
    head = b"".join(b"%d %d " % (n, 100 * at) for at, n in enumerate(packed))
    body = head + b"".join(value.ljust(100) for value in packed.values())
    container = stream(
        zlib.compress(body), b"/Type/ObjStm/N 4/First %d/Filter/FlateDecode" % len(head)
    )
    data = b"%%PDF-1.5\n4 0 obj %s endobj\n" % objects[3]
    rows = [(2, 6), (2, 6), (2, 6), (1, 9), (2, 6), (1, len(data))]
    data += b"6 0 obj %s endobj\n" % container
    table, above = b"", bytes(3)
    for row in (struct.pack(">BH", *row) for row in rows):
        table, above = table + b"\2" + bytes((a - b) % 256 for a, b in zip(row, above)), row
    entries = (
        b"/Type/XRef/W[1 2 0]/Index[1 6]/Root 1 0 R/"
        b"Filter/FlateDecode/DecodeParms<</Predictor 12/Columns 3>>"
    )
    return data + b"7 0 obj %s endobj\nstartxref\n%d" % (
        stream(zlib.compress(table), entries),
        len(data),
    )


def composite_font(encoding=b"/Identity-H", entries=b"", descendant=b""):
    return b"<</Subtype/Type0/Encoding%s%s/DescendantFonts[<<%s>>]>>" % (
        encoding,
        entries,
        descendant,
    )


def unicode_pdf(content, encoding=b"/Identity-H"):
    """Each two-byte code is the character of that number."""
    cmap = stream(b"1 beginbfrange <0000> <ffff> <0000> endbfrange")
    return pdf(b"BT /F 10 Tf %s ET" % content, composite_font(encoding, b"/ToUnicode 6 0 R"), cmap)


def shown(text, codec="utf-16-be"):
    return b"<%s> Tj " % text.encode(codec).hex().encode()


def encrypted_pdf(method, password=b""):
    padded = (password + wikimap.PASSWORD_PADDING)[:32]
    if method == b"AESV3":
        key = file_key = bytes(range(32))
        user = hashlib.sha256(password + b"checking").digest() + b"checkingunlocker"
        wrapper = hashlib.sha256(password + b"unlocker").digest()
        wrapped = wikimap.aes_cbc(wrapper, bytes(16), file_key, False)
        entries = b"/V 5/R 5/UE<%s>" % wrapped.hex().encode()
    else:
        file_key = padded + bytes(32) + struct.pack("<i", -4) + b"id"
        for _ in range(51):
            file_key = hashlib.md5(file_key).digest()
        user = hashlib.md5(wikimap.PASSWORD_PADDING + b"id").digest()
        for turn in range(20):
            user = wikimap.rc4(bytes(byte ^ turn for byte in file_key), user)
        key = hashlib.md5(file_key + b"\4\0\0\0\0" + b"sAlT" * (method == b"AESV2")).digest()
        entries = b"/V 4/R 4"
    if method == b"V2":
        content = wikimap.rc4(key, HELLO)
    else:
        content = bytes(16) + wikimap.aes_cbc(key, bytes(16), HELLO + b"\1", False)
    entries += b"/P -4/O<%s>/U<%s>/StmF/C/StrF/C/CF<</C<</CFM/%s>>>>" % (
        b"00" * 32,
        user.hex().encode(),
        method,
    )
    return pdf_file(
        pdf_objects(stream(content)), b"/ID[(id)]/Encrypt<</Filter/Standard%s>>" % entries
    )


REVISION_6 = (  # the entries U and UE, and the content stream
    "bf2a6d63ed3049e8986d5053a1a984331876d7d037eea880466bb88ea0f50379"
    "70dd10fa3404338c96f0f86f33967218",
    "9c1b642c7ff93d86c4044beee2d9d4fb5a4a31a8a578c5b3a056eb7af9898c16",
    "3a580273b2d430ef6d4ff0f8827186581f02f2880c3741438fa432847c14a9af"
    "f2f97483eaa37be1e4ce7a9dc2972c82",
)


def office(parts):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as package:
        for name, text in parts.items():
            package.writestr(name, text)
    return data.getvalue()


def relations(**targets):
    rows = (
        f'<Relationship Id="{id_}" Type="x/{id_}" Target="{to}"/>' for id_, to in targets.items()
    )
    return f"<Relationships>{''.join(rows)}</Relationships>"


def paragraph(*runs, before=""):
    return f"<w:p>{before}{''.join(f'<w:r><w:t>{run}</w:t></w:r>' for run in runs)}</w:p>"


DOCX = {
    "word/document.xml": "<w:document>"
    + paragraph("Plan", before='<w:pPr><w:pStyle w:val="Titre1"/></w:pPr>')
    + paragraph("light", "house", before="<w:del><w:delText>gone</w:delText></w:del>")
    + f"<w:tbl><w:tr><w:tc>{paragraph('a')}</w:tc><w:tc>{paragraph('b')}</w:tc></w:tr></w:tbl>"
    + f"<mc:Fallback>{paragraph('twice')}</mc:Fallback></w:document>",
    "word/styles.xml": '<s><w:style w:styleId="Titre1"><w:name w:val="heading 1"/></w:style></s>',
    "word/footnotes.xml": f"<f>{paragraph('A footnote')}</f>",
}
PPTX = {
    "ppt/presentation.xml": '<p><p:sldId id="9" r:id="b"/><p:sldId id="8" r:id="a"/></p>',
    "ppt/_rels/presentation.xml.rels": relations(a="slides/1.xml", b="slides/2.xml"),
    "ppt/slides/1.xml": f"<s>{paragraph('Last')}</s>",
    "ppt/slides/2.xml": f'<s><p:ph type="title"/>{paragraph("First")}</s>',
    "ppt/slides/_rels/2.xml.rels": relations(notesSlide="../notes.xml"),
    "ppt/notes.xml": f"<n>{paragraph('Speak up')}</n>",
}
XLSX = {
    "xl/workbook.xml": '<w><sheet name="Stock" r:id="a"/></w>',
    "xl/_rels/workbook.xml.rels": relations(a="/xl/one.xml"),
    "xl/sharedStrings.xml": "<s><si><r><t>ro</t></r><r><t>pe</t></r><rPh><t>x</t></rPh></si></s>",
    "xl/styles.xml": '<s><cellXfs><xf numFmtId="0"/><xf numFmtId="14"/></cellXfs></s>',
    "xl/one.xml": '<s><row><c t="s"><v>0</v></c><c><f>A1</f><v>0.10000000000000001</v></c>'
    '<c s="1"><v>46023</v></c><c t="inlineStr"><is><t>ok</t></is></c></row></s>',
}


class PdfTest(unittest.TestCase):
    def check(self, cases):
        for number, (data, text) in enumerate(cases):
            with self.subTest(number=number, text=text):
                document = wikimap.parse_pdf(data)
                self.assertEqual((document.text, document.problem), (text, ""))

    def problem(self, data):
        document = parsed(data, ".pdf")
        self.assertEqual(document.text, "")
        return document.problem

    def test_file_structures(self):
        plain = pdf(HELLO)
        previous = b"/Prev %d" % plain.index(b"xref")
        updated = pdf_file([stream(HELLO.replace(b"Hello", b"New"))], previous, plain, first=4)
        shifted = plain.replace(b"\n1 0 obj", b"\n% added\n1 0 obj")
        wrong_length = plain.replace(b"/Length 31", b"/Length 11")
        cut = plain[: plain.index(b"xref")]
        lost_table = compressed_pdf().rpartition(b"7 0 obj")[0]
        whole = plain, b"junk\n" + plain, compressed_pdf(), shifted, wrong_length, cut, lost_table
        self.check([(updated, "New world"), *((data, "Hello world") for data in whole)])

    def test_filters(self):
        bits = "".join(f"{code:09b}" for code in (256, *HELLO, 257)).ljust(304, "0")
        encoded = {
            b"/LZWDecode": int(bits, 2).to_bytes(38, "big"),
            b"/ASCIIHexDecode": HELLO.hex().encode() + b">",
            b"/RunLengthDecode": b"\xfe \x1e" + HELLO + b"\x80",
            b"[/ASCII85Decode/FlateDecode]": base64.a85encode(zlib.compress(HELLO)) + b"~>",
        }
        self.check(
            (pdf(stream(data, b"/Filter" + name)), "Hello world") for name, data in encoded.items()
        )
        self.assertEqual(wikimap.lzw_decode(bytes.fromhex("800b6050220c0c8501")), b"-----A---B")

    def test_words_and_lines_come_from_positions(self):
        def page(content):
            return pdf(b"BT /F 10 Tf %s ET" % content)

        self.check(
            [
                (page(b"[(W) 80 (ater) -280 (line)] TJ"), "Water line"),
                (
                    page(b"(l) Tj 2.22 0 Td (amp) Tj 30 0 Td (oil) Tj 0 -12 Td (next) Tj"),
                    "lamp oil\nnext",
                ),
                (
                    page(b"12 TL (inter-) Tj (national law) ' (a (b) \\101) '"),
                    "international\nlaw\na (b) A",
                ),
                (
                    page(b"12 TL (a well-known, well-) Tj (known fact) '"),
                    "a well-known, well-known\nfact",
                ),
                (page(b"2 Tc (TITLE) Tj"), "TITLE"),
                (page(b"-2.8 Tw (dev eloper) Tj"), "developer"),
                (page(b"12 TL (DIS-) Tj (CLAIMED) '"), "DISCLAIMED"),
                (unicode_pdf(shown("1948-1949 תנשב")), "בשנת 1948-1949"),
                (page(b"(bold) Tj 0.2 0 Td (bold) Tj"), "bold"),
                (page(b"[(f\\250) 450 (ur)] TJ"), "für"),
                (page(b"0 1 -1 0 0 0 Tm (up) Tj 14 0 Td (wards) Tj"), "up wards"),
                (page(b"/Span <</ActualText (six)>> BDC (VI) Tj EMC"), "six"),
                (unicode_pdf(shown("םולש abc 12 םלוע")), "עולם abc 12 שלום"),
                (unicode_pdf(shown("灯台") + b"0 -20 Td" + shown("守"), b"/Identity-V"), "灯台守"),
                (unicode_pdf(b"0 -10 Td".join(map(shown, "灯台守"))), "灯台守"),
            ]
        )

    def test_fonts(self):
        def page(string, font, *more):
            return pdf(b"BT /F 10 Tf %s ET" % string, font, *more)

        differences = b"<</Encoding<</Differences[1/f_f_i/eacute/uni0416/Omega/a.sc]>>>>"
        cmap = stream(
            b"1 beginbfchar <01> <00660069> endbfchar 1 beginbfrange "
            b"<02> <03> [<006e> <0065>] endbfrange"
        )
        table = struct.pack(
            ">4xH6x4s4xI4xHHHHI5H2H", 1, b"cmap", 28, 0, 1, 3, 1, 12, 6, 0, 0, 111, 2, 7, 8
        )
        embedded = composite_font(descendant=b"/FontDescriptor<</FontFile2 6 0 R>>")
        japanese = composite_font(descendant=b"/CIDSystemInfo<</Ordering(Japan1)>>")
        self.check(
            [
                (page(b"<0102030405> Tj", differences), "ffiéЖΩa"),
                (page(b"(\\256sh) Tj", b"<<>>"), "fish"),
                (page(b"(caf\\216) Tj", b"<</Encoding/MacRomanEncoding>>"), "café"),
                (page(b"<010203> Tj", b"<</ToUnicode 6 0 R>>", cmap), "fine"),
                (page(shown("灯台 1", "cp932"), composite_font(b"/90ms-RKSJ-H")), "灯台 1"),
                (page(shown("등대", "cp949"), composite_font(b"/KSCms-UHC-H")), "등대"),
                (page(shown("灯塔"), composite_font(b"/UniGB-UCS2-H")), "灯塔"),
                (page(b"<00080007> Tj", embedded, stream(table)), "po"),
                (page(b"<034b0465> Tj", japanese), "あ亜"),
            ]
        )

    def test_the_graphics_state_moves_text(self):
        first, second = b"BT /F 10 Tf (one) Tj ET ", b" BT /F 10 Tf 30 0 Td (two) Tj ET"
        self.check(
            [
                (pdf(first + b"1 0 0 1 0 -20 cm" + second), "one\ntwo"),
                (pdf(first + b"q 1 0 0 1 0 -20 cm Q" + second), "one two"),
                (pdf(b"q 1 0 0 1 0 -20 cm " + first + b"Q" + second), "one\ntwo"),
                (pdf(b"Q " + first + b"0.556 0 0 1 0 0 cm" + second), "onetwo"),
                (pdf(b"BT /F 10 Tf (a) Tj 0 -12 TD (b) Tj T* (c) Tj ET"), "a\nb\nc"),
            ]
        )

    def test_the_widths_of_cids_decide_where_words_end(self):
        cmap = stream(b"1 beginbfrange <0000> <ffff> <0000> endbfrange")
        content = b"BT /F 10 Tf %s 8 0 Td %s ET" % (shown("ab"), shown("c"))
        for widths, text in (
            (b"[97[400 400]]", "abc"),
            (b"[97[400 100]]", "ab c"),
            (b"[97 98 400]", "abc"),
            (b"[97 98 200]", "ab c"),
        ):
            font = composite_font(entries=b"/ToUnicode 6 0 R", descendant=b"/W" + widths)
            self.check([(pdf(content, font, cmap), text)])

    def test_every_layout_of_a_truetype_cmap(self):
        """In each, `o` is glyph 7 and `p` is glyph 8."""
        head = struct.pack(">4xH6x4s4xI4xHHHHI", 1, b"cmap", 28, 0, 1, 3, 1, 12)
        segment = struct.pack(">4H6xH2xH", 4, 0, 0, 2, 112, 111)
        font = composite_font(descendant=b"/FontDescriptor<</FontFile2 6 0 R>>")
        for table in (
            bytes(6 + 111) + b"\7\x08" + bytes(143),
            segment + struct.pack(">hH", 7 - 111, 0),
            segment + struct.pack(">4H", 1, 2, 6, 7),
            struct.pack(">H10x4I", 12, 1, 111, 112, 7),
        ):
            content = b"BT /F 10 Tf <00080007> Tj ET"
            self.check([(pdf(content, font, stream(head + table)), "po")])

    def test_the_encoding_inside_a_cff_font(self):
        # A header; the name, the top DICT and the strings; the charset at 27; the encoding at 32.
        font = b"\1\0\4\1" + b"\0\1\1\1\2F" + b"\0\1\1\1\5\xa6\x0f\xab\x10" + bytes(8)
        font += b"\0\0\x6d\0\x59" + b"\0\2\x0c\x01"
        entries = b"<</FontDescriptor<</FontFile3 6 0 R>>>>"
        self.check([(pdf(b"BT /F 10 Tf <0c01> Tj ET", entries, stream(font)), "fix")])

    def test_forms_images_and_fields(self):
        form = stream(HELLO + b" /X Do", b"/Subtype/Form")  # it also draws itself
        image = b"BI /W 1 /H 1 ID \0(junk) Tj EI\xff\nEI " + HELLO
        field = b"/Annots[<</Subtype/Widget/V(typed)>>]"
        self.check(
            [
                (pdf(b"/X Do", HELVETICA, form), "Hello world"),
                (pdf(image), "Hello world"),
                (pdf(HELLO, page=field), "Hello world\ntyped"),
            ]
        )

    def test_ciphers_match_the_published_vectors(self):
        plain = bytes.fromhex("00112233445566778899aabbccddeeff")
        for size, hexed in (
            (16, "69c4e0d86a7b0430d8cdb78070b4c55a"),
            (32, "8ea2b7ca516745bfeafc49904b496089"),
        ):
            key, scrambled = bytes(range(size)), bytes.fromhex(hexed)
            self.assertEqual(wikimap.aes_cbc(key, bytes(16), plain, False), scrambled)
            self.assertEqual(wikimap.aes_cbc(key, bytes(16), scrambled, True), plain)
        self.assertEqual(wikimap.rc4(b"Key", b"Plaintext").hex(), "bbf316e8d940af0ad3")

    def test_encryption(self):
        for method in b"V2", b"AESV2", b"AESV3":
            self.check([(encrypted_pdf(method), "Hello world")])
            self.assertEqual(self.problem(encrypted_pdf(method, b"secret")), "needs a password")

    def test_aes_256_revision_6(self):
        """qpdf encrypted this content, with an empty user password."""
        user, wrapped, content = map(bytes.fromhex, REVISION_6)
        entries = b"/V 5/R 6/U<%s>/UE<%s>/StmF/C/StrF/C/CF<</C<</CFM/AESV3>>>>" % (
            user.hex().encode(),
            wrapped.hex().encode(),
        )
        data = pdf_file(pdf_objects(stream(content)), b"/Encrypt<</Filter/Standard%s>>" % entries)
        self.check([(data, "Hello world")])

    def test_no_garbage_is_indexed(self):
        scan = pdf(b"/X Do", HELVETICA, stream(b"", b"/Subtype/Image"))
        unmapped = pdf(b"BT /F 10 Tf <004100420043> Tj ET", composite_font())
        self.assertEqual(self.problem(scan), "no text layer (a scan?)")
        self.assertEqual(self.problem(unmapped), "its fonts do not say what their glyphs mean")
        self.assertEqual(self.problem(b"hello"), "not a PDF")

    def test_pages_read_before_the_limit_are_kept_though_the_title_is_beyond_it(self):
        objects = pdf_objects(HELLO + b" q Q" * 600, HELVETICA, b"<</Title(Tides)>>")
        first_page = b"<</Type/Page/Contents 7 0 R/Resources<</Font<</F 5 0 R>>>>>>"
        objects = [*objects, stream(HELLO), first_page]
        objects[1] = objects[1].replace(b"[3 0 R]", b"[8 0 R 3 0 R]")
        with mock.patch.multiple(wikimap, MAX_STEPS=1000, MAX_STEPS_PER_BYTE=0):
            document = parsed(pdf_file(objects, b"/Info 6 0 R"), ".pdf")
        self.assertEqual((document.text[:11], document.title), ("Hello world", ""))
        self.assertRegex(document.problem, "limit of parsing steps")

    def test_hostile_files_hit_a_named_limit(self):
        bomb = pdf(stream(zlib.compress(bytes(3 << 20)), b"/Filter/FlateDecode"))
        forms = [
            stream(b"/X Do " * 9, b"/Subtype/Form/Resources<</XObject<</X %d 0 R>>>>" % n)
            for n in range(7, 30)
        ]
        with mock.patch.multiple(wikimap, MAX_INFLATED_BYTES=1 << 20, MAX_STEPS=1000):
            self.assertRegex(self.problem(bomb), "inflates past the limit of 1 MiB")
            self.assertRegex(
                self.problem(pdf(b"/X Do", HELVETICA, *forms)), "limit of parsing steps"
            )
        self.assertRegex(
            self.problem(pdf(HELLO, page=b"/A" + b"[" * 999)), "deeper than the limit of 64"
        )
        self.check([(pdf(HELLO).replace(b"[3 0 R]", b"[3 0 R 2 0 R]"), "Hello world")])

    def test_mutated_files_give_text_or_a_reason(self):
        chance = random.Random(2)
        samples = [pdf(HELLO), compressed_pdf(), encrypted_pdf(b"V2"), pdf(HELLO, composite_font())]
        for _ in range(600):
            data = bytearray(chance.choice(samples))
            for _ in range(chance.randint(1, 4)):
                at = chance.randrange(9, len(data))
                data[at : at + chance.randint(0, 6)] = chance.choice(
                    [b"", b"0", b"[", b"(", b"/A", b"-1", b" 2 0 R"]
                )
            document = parsed(bytes(data), ".pdf")
            self.assertTrue(document.text or document.problem)
            self.assertNotIn("wikimap failed", document.problem, bytes(data))

    def test_a_space_drawn_inside_a_ligature_is_no_space(self):
        content = b"BT /F 10 Tf [(defi) 200 ( ) 300 (cit if)] TJ ( so) Tj ET"
        self.assertEqual(wikimap.parse_pdf(pdf(content)).text, "deficit if so")


class OfficeTest(unittest.TestCase):
    def test_docx(self):
        document = wikimap.parse_docx(office(DOCX))
        self.assertEqual(document.text, "Plan\nlighthouse\na | b\nA footnote")
        self.assertEqual(sections(document), [(1, 1, "Plan"), (4, 0, "(footnotes)")])

    def test_pptx(self):
        document = wikimap.parse_pptx(office(PPTX))
        self.assertEqual(document.text, "First\nSpeak up\nLast")
        self.assertEqual(sections(document), [(1, 2, "slide 1: First"), (3, 2, "slide 2")])

    def test_xlsx(self):
        document = wikimap.parse_xlsx(office(XLSX))
        self.assertEqual(document.text, "Stock\nrope | 0.1 | 2026-01-01 | ok")
        self.assertEqual(sections(document), [(1, 2, "Stock")])

    def test_hostile_files_hit_a_named_limit(self):
        for text, problem in (
            ('<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>', "declares XML entities"),
            ("<a>" * 999, "deeper than the limit of 256"),
            (" " * (2 << 20), "inflates past the limit of 1 MiB"),
        ):
            with mock.patch.object(wikimap, "MAX_INFLATED_BYTES", 1 << 20):
                document = parsed(office({"word/document.xml": text}), ".docx")
            self.assertRegex(document.problem, problem)

    def test_mutated_parts_give_text_or_say_that_the_xml_is_damaged(self):
        chance = random.Random(3)
        scraps = "", "0", "-1", "9" * 30, "<w:p/>", "<w:tc/>", "<w:tr/>", "<c/>", "<", '"', "../"
        problems = []
        for extension, parts in [(".docx", DOCX), (".pptx", PPTX), (".xlsx", XLSX)] * 150:
            name = chance.choice(sorted(parts))
            text = parts[name]
            at = chance.choice([mark.end() for mark in re.finditer('[>"]', text)])
            mutated = text[:at] + chance.choice(scraps) + text[at + chance.randint(0, 1) :]
            document = parsed(office({**parts, name: mutated}), extension)
            self.assertNotEqual(bool(document.text), bool(document.problem), mutated)
            problems.append(document.problem)
        self.assertEqual(set(problems) - {"no text"}, {"", "damaged (ExpatError)"})

    def test_a_cut_file_gives_a_reason(self):
        for extension, parts in (".docx", DOCX), (".pptx", PPTX), (".xlsx", XLSX):
            cut = parsed(office(parts)[:-30], extension)
            self.assertEqual((cut.text, cut.problem), ("", "damaged (BadZipFile)"))

    def test_numbers_are_shown_as_the_sheet_shows_them(self):
        for value, code, expected in (
            ("0.395833333333333", "h:mm", "9:30"),
            ("0.6145833333", "h:mm:ss AM/PM", "2:45:00 PM"),
            ("46082.614583333336", "m/d/yy h:mm", "2026-03-01 14:45"),
            ("46082", "[$-409]mmm\\-yy;@", "2026-03-01"),
            ("1.5", "[h]:mm", "36:00"),
            ("0.00105", "mm:ss.0", "01:30.7"),
            ("0.155", "0%", "16%"),
            ("1234.5", '#,##0.00 "days"', "1,234.50 days"),
            ("-1234.5", '_("$"* #,##0_);_("$"* \\(#,##0\\);_("$"* "-"??_)', "$(1,235)"),
            ("-5", "0.0;[Red]0.0", "-5.0"),
            ("9.5", "#,##0.00\\ [$€-407]", "9.50 €"),
            ("501", "00000", "00501"),
            ("5551234", "000\\-0000", "555-1234"),
            ("12345678", '0.0,,"M"', "12.3M"),
            ("12345", "0.00E+00", "1.23E+04"),
            ("1.75", "# ?/?", "1 3/4"),
            ("1.37", "# ?/4", "1 1/4"),
            ("-0.0625", "[h]:mm", "-1:30"),
            ("0", '0;-0;"$""-"??', "$-"),
            ("12345678901", '000"."000"."000"-"00', "123.456.789-01"),
            ("-5", '0.00" CR";0.00" DR"', "5.00 DR"),
            ("5551234567", "[<=9999999]###-####;(###) ###-####", "(555) 123-4567"),
            ("46000", "dddd", "Tuesday"),
            ("7", ";;;", "7"),
            ("1e999", "0.0", "1e999"),
        ):
            self.assertEqual(wikimap.shown_value(value, code), expected, code)

    def test_cells_keep_their_columns(self):
        def cell(name, text):
            return f'<c r="{name}" t="inlineStr"><is><t>{text}</t></is></c>'

        rows = cell("B1", "a|b") + cell("D1", "c_x000D_d"), cell("D2", "e") + cell("XFD2", "f")
        sheet = f"<s><row>{rows[0]}</row><row>{rows[1]}</row><row><c r='C3'><f>A1</f></c></row></s>"
        lines = wikimap.parse_xlsx(office({**XLSX, "xl/one.xml": sheet})).text.split("\n")
        self.assertEqual(lines[1:], ["a\\|b |  | c d", " |  | e" + " | " * 23 + "f", " | =A1"])
        wide = f'<w:tc><w:gridSpan w:val="2"/>{paragraph("a")}</w:tc><w:tc>{paragraph("b")}</w:tc>'
        document = wikimap.parse_docx(office({"word/document.xml": f"<w:tr>{wide}</w:tr>"}))
        self.assertEqual(document.text, "a |  | b")

    def test_charts_diagrams_and_comments_in_every_format(self):
        def points(role, *values):
            listed = (
                f'<c:pt idx="{at}"><c:v>{value}</c:v></c:pt>' for at, value in enumerate(values)
            )
            return f"<c:{role}>{''.join(listed)}</c:{role}>"

        series = points("tx", "Fares") + points("cat", "May", "June") + points("val", 1, 2.5)
        chart, table = f"<c><c:ser>{series}</c:ser></c>", " | May | June\nFares | 1 | 2.5"
        body = '<d><w:p><c:chart r:id="chart"/><dgm:relIds r:dm="diagramData"/></w:p></d>'
        figures = {"c.xml": chart, "d.xml": f"<d>{paragraph('Step')}</d>"}
        both = relations(chart="/c.xml", diagramData="/d.xml")
        docx = {"word/document.xml": body, "word/_rels/document.xml.rels": both}
        self.assertEqual(wikimap.parse_docx(office({**docx, **figures})).text, f"{table}\nStep")
        pptx = {**PPTX, "ppt/slides/_rels/1.xml.rels": relations(chart="/c.xml", comments="/m.xml")}
        pptx["m.xml"] = "<l><p:cm><p:text>Why?</p:text></p:cm></l>"
        text = wikimap.parse_pptx(office({**pptx, **figures})).text
        self.assertEqual(text.partition("Last\n")[2], f"{table}\ncomment: Why?")
        xlsx = {**XLSX, "xl/_rels/one.xml.rels": relations(comments="/m.xml", drawing="/w.xml")}
        xlsx["m.xml"] = '<l><comment ref="B1"><text><r><t>Check</t></r></text></comment></l>'
        xlsx.update({"w.xml": f"<w>{paragraph('Box')}</w>", "_rels/w.xml.rels": both})
        text = wikimap.parse_xlsx(office({**xlsx, **figures})).text
        self.assertEqual(text.partition("ok\n")[2], f"comment on B1: Check\nBox\n{table}\nStep")

    def test_text_boxes_tracked_changes_and_placeholder_titles(self):
        style = '<w:pPr><w:pStyle w:val="Heading1"/></w:pPr>'
        body = paragraph(
            "Refunds", before=f"{style}<w:txbxContent>{paragraph('Box')}</w:txbxContent>"
        )
        body += paragraph("Plain", before=f"<w:pPrChange>{style}</w:pPrChange>")
        body += f"<w:moveFrom>{paragraph('Gone')}</w:moveFrom>"
        document = wikimap.parse_docx(office({"word/document.xml": f"<d>{body}</d>"}))
        self.assertEqual(
            (document.text, sections(document)), ("Refunds\nBox\nPlain", [(1, 1, "Refunds")])
        )
        titles = (
            "PowerPoint Presentation",
            "Présentation PowerPoint",
            "Document1",
            "PowerPoint tips",
        )
        self.assertEqual(list(map(wikimap.real_title, titles)), ["", "", "", "PowerPoint tips"])

    def test_runs_and_html_cells_do_not_fuse(self):
        raised = '<w:r><w:rPr><w:vertAlign w:val="superscript"/></w:rPr><w:t>3</w:t></w:r>'
        struck = (
            '<w:r><w:strike/><w:t>9</w:t></w:r><w:r><w:sym w:font="Symbol" w:char="F06D"/></w:r>'
        )
        body = f"<w:p><w:r><w:t>10</w:t></w:r>{raised}{struck}</w:p>"
        self.assertEqual(wikimap.parse_docx(office({"word/document.xml": body})).text, "10^3~~9~~μ")
        table = (
            "<table><tr><th colspan=2>a<th>b<tr>\n<td><p>x</p></td>\n<td></td>\n<td>6</table>end"
        )
        self.assertEqual(wikimap.parse_html(table).text, "a | | b\nx | | 6\nend")


class LooksTest(unittest.TestCase):
    """What a document says by how it looks."""

    def test_html(self):
        for source, text in {
            "<s>40</s> 55, <del>a <b>b</b></del>": "~~40~~ 55, ~~a b~~",
            '<ul><li style="text-decoration: line-through">a<li>b</ul>': "~~a~~\nb",
            '<style>p{}.c1{text-decoration:line-through}</style><i class="c0 c1">a</i>': "~~a~~",
            "10<sup>3</sup>, fee<sup>1</sup>, 1<sup>st</sup>": "10^3, fee^1, 1st",
            "H<sub>2</sub>O, 10<sub>2</sub>": "H2O, 10_2",
            "<input type=checkbox checked>a<br><input type=checkbox>b": "[x] a\n[ ] b",
            '<en-todo checked="false"/>a<br><en-todo checked="true"/>b': "[ ] a\n[x] b",
            '<li><div class="checkbox checkbox-on"></div><span>a</span>': "[x] a",
            '<li data-checked="true"><input type="checkbox"><div>a</div>': "[x] a",
            '<i class="tag">a</i><i class="tag">b</i> <i class="c">c</i><i>d</i>': "a b cd",
            "<a href=a>one</a><a href=b>t</a><a href=b>wo</a>": "one two",
            "2<sup>n</sup>, (a)<sup>2</sup>5": "2^n, (a)^2 5",
            "<li><input type=checkbox checked><li>a": "[x]\na",
            '<input type=checkbox title="not checked">a <b id=line-through>b</b>': "[ ] a b",
            "<p><ruby><rb>東<rt>とう<rb>京<rt>き<p>Next": "東京\nNext",
            '<tr style="text-decoration:line-through"><td>a<tr><td>b': "~~a~~\nb",
            "<table><thead><tr><th rowspan=2>a<tbody><tr><td>b</table>": "a\nb",
            "<ruby>東<rp>(<rt>とう<rp>)</ruby><ruby>京<rt>きょう</rt></ruby>": "東京",
            "<table><tr><td rowspan=2>a<td>b<td rowspan=2>c<tr><td>d<tr><td>e</table>": (
                "a | b | c\na | d | c\ne"
            ),
            "<table><tr><td rowspan=2 colspan=2>a<td>b<tr><td>c</table>": "a | | b\na | | c",
        }.items():
            self.assertEqual(wikimap.parse_html(source).text, text)

    def test_a_merged_cell_labels_each_row_of_a_sheet(self):
        def cell(name):
            return f'<c r="{name}" t="inlineStr"><is><t>{name}</t></is></c>'

        rows = {2: "AB", 4: "B", 5: "B"}
        data = "".join(
            f'<row r="{n}">{"".join(cell(f"{x}{n}") for x in row)}</row>' for n, row in rows.items()
        )
        (part,) = (name for name, text in XLSX.items() if "<row" in text)
        sheet = f'<w>{data}<mergeCell ref="A2:A4"/><mergeCell ref="C1:C9"/></w>'
        document = wikimap.parse_xlsx(office({**XLSX, part: sheet}))
        self.assertEqual(document.text, "Stock\nA2 | B2\nA2 | B4\n | B5")

    def test_words_numbers(self):
        letters = [wikimap._numeral(number, "lowerLetter") for number in (0, 1, 27)]
        self.assertEqual(letters, ["0", "a", "aa"])
        levels = "".join(
            f'<lvl ilvl="{n}"><start val="1"/><numFmt val="{way}"/><lvlText val="{text}"/></lvl>'
            for n, (way, text) in enumerate(
                [
                    ("decimal", "%1."),
                    ("lowerLetter", "%1(%2)"),
                    ("upperRoman", "%3"),
                    ("bullet", "o"),
                ]
            )
        )
        levels = f'<abstractNum abstractNumId="0">{levels}</abstractNum>'
        restart = '<lvlOverride ilvl="0"><startOverride val="7"/></lvlOverride>'
        lists = "".join(
            f'<num numId="{n}"><abstractNumId val="0"/>{more}</num>'
            for n, more in ((1, ""), (2, restart))
        )
        style = '<style styleId="A"><numId val="1"/></style>'
        style += '<style styleId="B"><basedOn val="A"/></style>'
        given = ['<pStyle val="B"/>', '<pStyle val="B"/><numId val="0"/>']
        given += [
            f'<ilvl val="{x}"/><numId val="{y}"/>' for x, y in "11 11 21 01 11 31 02 02".split()
        ]
        parts = {
            "word/document.xml": f"<d>{''.join(f'<p>{x}<t>x</t></p>' for x in given)}</d>",
            "word/styles.xml": f"<s>{style}</s>",
            "word/numbering.xml": f"<n>{levels}{lists}</n>",
        }
        self.assertEqual(
            wikimap.parse_docx(office(parts)).text.split("\n"),
            ["1. x", "x", "1(a) x", "1(b) x", "I x", "2. x", "2(a) x", "- x", "7. x", "8. x"],
        )

    def test_columns_of_text_are_read_in_turn_and_a_table_by_rows(self):
        def read(left, right):
            rows = [
                (x, 700 - 12 * n, t)
                for n, row in enumerate(zip(left, right))
                for x, t in zip((60, 320), row)
            ]
            content = "".join(f"BT /F 10 Tf {x} {y} Td ({text}) Tj ET " for x, y, text in rows)
            data = pdf_of_pages(f") Tj ET {content} BT (")
            return wikimap.parse_pdf(data).text.split("\n")

        left, right = ([f"and so the {x} side goes on, line {n}" for n in range(5)] for x in "LR")
        self.assertEqual(read(left, right), left + right)
        unpunctuated = [x.replace(",", "") for x in right]
        for cells in [x.capitalize() for x in right], ["short"] * 5, unpunctuated:
            self.assertEqual(read(left, cells), [f"{a} {b}" for a, b in zip(left, cells)])

    def test_a_chapter_is_read_in_its_own_encoding(self):
        for codec in "utf-16", "koi8-r":
            parts = {
                "META-INF/container.xml": '<rootfile full-path="p.opf"/>',
                "p.opf": '<p><item id="c" href="c.xhtml"/><itemref idref="c"/></p>',
                "c.xhtml": f'<?xml version="1.0" encoding="{codec}"?><p>щи</p>'.encode(codec),
            }
            self.assertEqual(wikimap.parse_epub(office(parts)).text, "щи")

    def test_a_fault_of_ours_is_called_ours(self):
        with mock.patch.object(wikimap, "_heading_styles", None):
            problem = parsed(office(DOCX), ".docx").problem
        self.assertEqual(
            problem, "wikimap failed on it (TypeError in parse_docx); please report this"
        )


# ==================================================================================================
# Layout
# ==================================================================================================


class LayoutTest(VaultTest):
    def blocks(self, text, name="a.md"):
        layout = layout_of(text, name)
        return [(block.kind, layout.text_of(block)) for block in layout.whole_blocks]

    def test_what_cannot_be_parted_is_one_block(self):
        for kind, block in (
            ("item", "- a\n  - b\n\n    more\n\n  ```\n  # c\n  ```"),
            ("row", "| a |\n|---|\n| b |"),
            ("prose", "> [!note]\n> ## In\n>\n> - a"),
            ("code", "```\na\n\n# b\n```"),
            ("markup", '<Tabs>\n\n<Tab value="a">\n\n## In\n\n</Tab>\n\n</Tabs>'),
            ("prose", "::::tip\n\n:::note\n\na\n\n:::\n\nb\n\n::::"),
            ("prose", "{% if a %}\n\nb\n\n{% endif %}"),
            ("prose", "{{< tab >}}\n\nb\n\n{{< /tab >}}"),
            ("prose", '!!! note "a"\n\n    b'),
            ("markup", "%%\n\n# a\n\n%%"),
            ("heading", "Under\n====="),
        ):
            with self.subTest(block):
                expected = [("prose", "Before"), (kind, block), ("prose", "After")]
                self.assertEqual(self.blocks(f"Before\n\n{block}\n\nAfter\n"), expected)

    def test_the_heading_tree(self):
        layout = layout_of("intro\n# A\n### B\n## C\ntext\n# D\n")
        self.assertEqual(layout.ancestors, [(), (), (1,), (1,), ()])
        self.assertEqual([x.heading for x in layout.headings_over(5)], ["A", "C"])
        self.assertEqual(list(map(layout.nested_lines, (0, 1, 4))), [(1, 1), (2, 5), (6, 6)])

    def test_each_value_of_a_property_has_its_span(self):
        for style, text in (
            ("yaml", "---\nx: a\nk:\n  - 'a'\n\n  - b c # a\nz: [a]\n---\n"),
            ("toml", "+++\nk = [\n 'a',\n \"b c\"]\n[t]\nk = 'a'\n+++\n"),
            ("field", "k:: a\n\n- [k::b c]"),
        ):
            found = [x for x in layout_of(text).properties if x.key == "k"]
            values = [text[start:end].strip("'\"") for x in found for _, start, end in x.values]
            self.assertEqual(({x.style for x in found}, values), ({style}, ["a", "b c"]))

    def test_only_running_prose_is_prose(self):
        for text in (
            "[a wrapped\nrocket](https://x.y) [![b](b.svg) rocket](https://x.y) [rocket][1]",
            ':rocket: <img alt="a rocket"\n src="x"> <% rocket %> {{ rocket }} www.x.y/?rocket',
            "\\begin{equation}\nrocket\n\\end{equation} \\(rocket\\) $rocket$ `rocket`",
            "#+BEGIN_QUERY\nrocket\n#+END_QUERY\n{{< highlight go >}}\nrocket\n{{< /highlight >}}",
            '$$\n\nrocket\n$$ a://b?rocket <kbd>rocket</kbd> &rocket;\n=== "rocket"\n:alt: rocket',
            '<div>\nrocket\n</div>\n\n!!! note "rocket"\n\n:::tip rocket\n:::\n\nrocket size:: 3',
        ):
            prose = layout_of(f"---\na: rocket\n---\n{text}\n\nA rocket.").prose
            self.assertEqual(re.findall(".?.?rocket", prose), ["A rocket"], text)
        prose = layout_of(
            'import Rocket from "r"\n\n{rocket} <A b={rocket} /> Rocket', "a.mdx"
        ).prose
        self.assertEqual(re.findall("(?i).?rocket", prose), [" Rocket"])

    def test_a_block_id_names_all_of_its_block(self):
        code, items = "```sh\nset -e\n\n# next\nrm x\n```\n\n^code", "- a\n- b ^item\n- c\n\n^list"
        self.write({"a.md": f"# A\n\nFirst.\n\n{code}\n\n{items}\n"})
        texts = pick(self.json("read", "a#^code", "a#^item", "a#^list")["passages"], "text")
        self.assertEqual(texts, [code, "- b ^item", items])

    def test_what_only_looks_like_a_link_a_tag_or_a_field(self):
        toml = wikimap.parse_markdown('+++\nup = "[[a]]"\n[[resources]]\nx = [[1]]\n+++\n')
        self.assertEqual([link.target for link in toml.links], ["a"])
        page = wikimap.parse_markdown("[o]: #over\n\n#real [crew::Orlo] (a::b) [a::b](u) [a::b::c]")
        self.assertEqual((page.tags, page.properties), (["real"], [("crew", ["Orlo"])]))
        self.assertEqual(wikimap.parse_org("[[tbl]] [[~/x.org]]\n#+NAME: tbl\n").links, [])

    def test_a_field_that_the_release_did_not_read_leaves_its_pins_fresh(self):
        self.write({"a.md": "# A\n\n[status::open]\n\n## B\n\nx\n\n## C\n\ny"})
        self.note(sources="a#B")
        self.assertNotIn("status", json.loads(self.read(LOG))["sources"][0]["section"])


# ==================================================================================================
# Vault
# ==================================================================================================


class IgnoreTest(VaultTest):
    def test_ignore_rules(self):
        files = "keep.md", "docs/a.md", "docs/old/b.md", "old/c.md"
        for rules, kept in {
            "/*\n!/docs/": "docs/a.md docs/old/b.md",
            "*.md\n!keep.md": "keep.md",
            "\ufeff# comment\r\n  old/  \r\n": "docs/a.md keep.md",
            "/old": "docs/a.md docs/old/b.md keep.md",
            "docs/*.md": "keep.md old/c.md",
        }.items():
            with self.subTest(rules):
                self.new_vault({".wikimapignore": rules, **dict.fromkeys(files, DOC)})
                self.assertEqual(self.indexed(), kept.split())

    def test_build_folders_are_skipped_only_beside_a_manifest(self):
        self.write(
            dict.fromkeys(
                ["build/a.md", "app/build/b.md", "app/go.mod", ".git/c.md", ".notes/d.md"], DOC
            )
        )
        self.assertEqual(self.indexed(), [".notes/d.md", "build/a.md"])

    def test_gitignore_is_a_saved_choice_and_adds_to_our_rules(self):
        self.write(dict.fromkeys(["private.md", "tmp/a.md", "z/b.md", "z/c.md"], DOC))
        self.write(
            {
                ".gitignore": "private.md",
                "tmp/.gitignore": "*",
                ".wikimapignore": "c.md\n!private.md",
            }
        )
        self.assertEqual(self.indexed("--gitignore"), ["z/b.md"])
        (self.root / INDEX).unlink()
        self.assertEqual(self.indexed(), ["z/b.md"])
        self.assertEqual(self.indexed("--no-gitignore"), ["private.md", "tmp/a.md", "z/b.md"])

    def test_git_patterns(self):
        for rule, path, ignored in (
            ("a/**/b", "a/x/y/b", True),
            ("a/**/b", "a/b", True),
            ("a/*.md", "a/x/b.md", None),
            ("*.md", "a/x/b.md", True),
            ("[!a]?", "bc", True),
            ("dir/", "dir", None),
        ):
            self.assertIs(
                wikimap.verdict(wikimap.git_rules([rule], ""), path, False), ignored, rule
            )

    def test_ignore_option_holds_until_the_next_update(self):
        self.write({"a.md": DOC, "b.md": DOC})
        self.assertEqual(self.indexed("--ignore", "b.md"), ["a.md"])
        self.assertEqual(self.indexed(), ["a.md", "b.md"])

    @needs_git
    def test_gitignore_agrees_with_git(self):
        names = ["a", "b", "ab", "c d", "#x"]
        tokens = ["a", "b", "*", "?", "/", "/", "**/", "/**/", "[!a]", "*.md", "\\#x", "c d"]
        for seed in range(12):
            chance = random.Random(seed)
            paths = ["/".join(chance.choices(names, k=chance.randint(1, 3))) for _ in range(30)]
            self.new_vault({f"a/{path}.md": "" for path in paths})
            self.git("init", "-q")
            for name in ".gitignore", ".git/info/exclude", "a/.gitignore", "a/b/.gitignore":
                rules = ["/".join(chance.choices(tokens, k=chance.randint(1, 2))) for _ in "123"]
                self.write({name: "\n".join([*rules[:2], "!" + rules[2], "!/a/"])})
            self.root /= "a"
            listed = self.git("ls-files", "-oz", "--exclude-standard", "*.md").decode()
            self.assertEqual(self.indexed("--gitignore"), sorted(listed.split("\0")[:-1]), seed)

    @needs_git
    def test_what_git_tracks_is_kept_and_so_is_a_vault_that_it_ignores_whole(self):
        self.write({"v/kept.md": "", "v/lost.md": "", ".gitignore": "*.md"})
        self.git("init", "-q")
        self.git("add", "-f", "v/kept.md")
        self.root /= "v"
        self.assertEqual(self.indexed("--gitignore"), ["kept.md"])
        self.write({"../.gitignore": "*"})
        self.assertEqual(self.indexed(), ["kept.md", "lost.md"])


class DialectTest(VaultTest):
    def check(self, files, source, text, old, new, expected):
        """Every link of a page leads to one file, before and after that moves."""
        with self.subTest(text):
            self.new_vault({old: DOC, **files, source: text})
            self.assertEqual(set(self.targets(source)), {old})
            self.text("mv", old, new, "--apply")
            self.assertEqual((self.read(source), set(self.targets(source))), (expected, {new}))

    def test_dendron(self):
        files = {"dendron.yml": "", "two/p.a.md": ""}
        text = "[[Plan|dendron://one/p.a#x,1:#*]] [[site|https://x.y]] [[p.*]]"
        self.check(files, "a.md", text, "one/p.a.md", "one/q.md", text.replace("/p.a", "/q"))
        self.check(
            files,
            "a.md",
            "#big.x [[B|tags.big.x]]",
            "tags.big.x.md",
            "tags.y.md",
            "#y [[B|tags.y]]",
        )
        self.check(files, "a.md", "@kim", "user.kim.md", "kim.md", "[[kim]]")
        self.write({"b.md": "Ask the harbour."})
        self.text("link", "add", "b", "kim", "--inline", "--apply")
        self.assertEqual(self.read("b.md"), "Ask the [[harbour|kim]].")

    def test_logseq(self):
        files = {"logseq/config.edn": "{}", "logseq/bak/pages/x.md": "quokka"}
        text, expected = (
            "tags:: x\n- [[x]] #x #[[x]]",
            "tags:: [[a/b: c]]\n- [[a/b: c]] #[[a/b: c]] #[[a/b: c]]",
        )
        self.check(files, "pages/a.md", text, "pages/x.md", "pages/a___b%3A c.md", expected)
        self.assertEqual(self.hits("quokka"), ["pages/a___b%3A c.md"])
        self.assertEqual(self.json("outline", "a/b: c")["title"], "a/b: c")
        old, new = "journals/2026_03_04.md", "journals/2026_03_22.md"
        self.check(files, "pages/a.md", "[[Mar 4th, 2026]]", old, new, "[[Mar 22nd, 2026]]")
        block = "6400aa00-0000-4000-8000-000000000000"
        files["pages/x.md"] = f"title:: Harbour\nalias:: docks\n- a\n  id:: {block}"
        text = f"[[harbour]] [[docks]] (({block}))"
        self.check(files, "pages/a.md", text, "pages/x.md", "pages/y.md", text)
        self.write({"logseq/config.edn": '{:journal/page-title-format "E, dd.MM.yyyy"}', old: "x"})
        self.write({"pages/a.md": "[[Wed, 04.03.2026]] [[Thu, 05.03.2026]] #none [[docks]]"})
        self.assertEqual(self.targets("pages/a.md")[0], old)
        self.assertEqual(self.json("lint")["warnings"], 0)

    def test_titles_and_ids(self):
        text = "[[salt-marsh]] [[Salt Marsh]] [[2026a]]"
        files = {".zk/config.toml": "", "2026a x.md": "# Salt Marsh"}
        self.check(files, "a.md", text, "2026a x.md", "2026b y.md", text.replace("2026a", "2026b"))
        files = {"b.org": "#+title: B\n* Part\n:PROPERTIES:\n:ID: 2-b\n:END:"}
        text = "[[id:2-b][B]] [[file:b.org::*Part][B]]"
        self.check(files, "a.org", text, "b.org", "x/c d.org", text.replace("b.org", "x/c d.org"))

    def test_a_marker_counts_in_its_own_folder_and_only_while_it_is_there(self):
        self.write({"in/a.md": "[[x|b]]", "a.md": "[[x|b]]", "b.md": "", "x.md": ""})
        self.assertEqual(self.targets("in/a.md"), ["x.md"])
        self.write({"in/dendron.yml": ""})
        self.assertEqual((self.targets("in/a.md"), self.targets("a.md")), (["b.md"], ["x.md"]))
        (self.root / "in/dendron.yml").unlink()
        self.assertEqual(self.targets("in/a.md"), ["x.md"])

    def test_template_tags_need_no_marker(self):
        for text in (
            '[b]({{< relref "@.md#x" >}}) {{% ref "/@" %}} {{< ref @ >}}',
            "[b]({% link @.md %}) [b]({{ site.baseurl }}{% link @.md %}) [b]({{ page.url }})",
            '[b]({{ site.baseurl }}/@/) <a href="{{ "/@.md" | relative_url }}">',
            "[b]({{.Site.BaseURL}}@)",
        ):
            self.check(
                {}, "a.md", text.replace("@", "d/b"), "d/b.md", "e/c.md", text.replace("@", "e/c")
            )
        text = "[b]({% post_url 2026-01-02-b %})"
        old, new = "_posts/2026-01-02-b.md", "_posts/2026-01-02-c.md"
        self.check({}, "a.md", text, old, new, text.replace("-b", "-c"))

    def test_urls_resolve_as_each_generator_serves_them(self):
        settings = {
            "mkdocs.yaml": "docs_dir: d\nsite_url: https://x.y/p/",
            "_config.yml": "permalink: /n/:year/:title/",
            "_config.yaml": "collections:\n  docs:\n    permalink: /manual/:path/",
            "hugo.yaml": "permalinks:\n  posts: /blog/:filename/",
        }
        for row in (  # the marker, the linking page, the move, and the URL before and after
            "mkdocs.yml docs/s/a.md docs/s/b.md docs/c.md ../b/ ../../c/",
            "mkdocs.yml docs/s/a.md docs/s/index.md docs/c.md ../ ../../c/",
            "mkdocs.yaml a.md d/b.md d/c.md /p/b/ /p/c/",
            "hugo.toml content/a.md content/B+b/_index.md content/C+c.md /b-b/ /c-c/",
            "hugo.toml content/a.md static/p.png static/i/q.png /p.png /i/q.png",
            "astro.config.mjs src/a.md src/pages/v1.0.mdx src/pages/V2.0.mdx /v10 /v20",
            "astro.config.mjs src/a.md src/i/p.png src/i/q.png @i/p.png @i/q.png",
            "astro.config.mjs src/a.md src/i/p.png src/q.png @i/p.png ./q.png",
            "w/docusaurus.config.ts w/a.md w/docs/01-b.md w/docs/2-x/3-c.md /docs/b /docs/x/c",
            "_config.yml a.md _docs/b.md _docs/c/index.md /docs/b.html /docs/c/index.html",
            "_config.yml a.md _posts/2026-01-02-b.md _posts/2025-01-02-c.md /n/2026/b/ /n/2025/c/",
            "hugo.toml content/a.md content/b.fr.md content/c.fr.md /fr/b/ /fr/c/",
            "hugo.yaml content/a.md content/posts/b.md content/posts/c.md /blog/b/ /blog/c/",
            "zola.toml content/a.md content/2026-01-02-b.md content/c_d.md /b/ /c-d/",
            "_config.yaml a.md _docs/b.md _docs/x/c.md /manual/b/ /manual/x/c/",
            "book.toml src/x/a.md src/b.md src/x/c.md ../b.html c.html",
        ):
            marker, source, old, new, before, after = (x.replace("+", " ") for x in row.split())
            files = {marker: settings.get(marker, "")}
            self.check(files, source, f"[b]({before})", old, new, f"[b]({after})")

    def test_any_tag_with_a_quoted_path_is_a_link_and_html_stands_for_md(self):
        for text in (
            '[b]({% page "/@/" %}) <a href="{{ url(\'/@.md\') }}">',
            "[b]({{ site.baseurl }}/@.html#x) [b]({{ page.root }}/@.html)",
            '[b]: {{< doc "@.md" >}}\n[no]({% url "home" %}) {% include "x/y.html" %}',
        ):
            self.check(
                {}, "a.md", text.replace("@", "d/b"), "d/b.md", "e/c.md", text.replace("@", "e/c")
            )

    def test_urls_as_the_real_generators_were_seen_to_need_them(self):
        for row in (
            "hugo.toml content/a.md content/d/b.md content/d/README.md /d/b/ /d/readme/",
            "hugo.toml content/d/index.md content/d/p.png static/i/p.png p.png /i/p.png",
            "_config.yml a.md d/b.md d/b/index.md /d/b.html /d/b/index.html",
            "_config.yml a.md d/index.md d/b.md /d/ /d/b.html",
        ):
            marker, source, old, new, before, after = row.split()
            self.check({marker: ""}, source, f"[b]({before})", old, new, f"[b]({after})")

    def test_a_ref_names_the_page_of_its_language(self):
        text = '{{< ref path="@.md" lang="fr" >}}'
        files = {"hugo.toml": "", "content/en/a.md": ""}
        old, new = "content/fr/a.md", "content/fr/b.md"
        self.check(
            files, "content/en/s.md", text.replace("@", "a"), old, new, text.replace("@", "b")
        )

    def test_the_lists_that_hugo_makes_are_no_broken_links(self):
        links = "[a](/posts/) [b](/tags/go-lang/) [c](/index.xml) [d](/tags/) [no](/tags/rust/)"
        self.write({"hugo.toml": "", "content/posts/a.md": f"---\ntags: [Go Lang]\n---\n{links}"})
        self.assertEqual(pick(self.json("fix-links")["broken"], "link"), ["/tags/rust/"])
        self.text("mv", "content/posts", "content/blog", "--apply")
        self.assertIn("[a](/blog/)", self.read("content/blog/a.md"))

    def test_a_move_that_would_fail_a_sites_build_is_refused(self):
        self.write(
            {"hugo.toml": "", "content/b/index.md": "", "content/d/a.md": "", "content/c.md": ""}
        )
        self.refused("content/b/x/c.md would be in another", "mv", "c", "content/b/x/c.md")
        self.refused("content/d/a.md would be in another", "mv", "c", "content/d/index.md")
        self.new_vault({"_posts/2026-01-02-b.md": "", "a.md": "{% post_url 2026-01-02-b %}"})
        self.refused("can name only a post", "mv", "2026-01-02-b", "b.md")

    def test_a_renamed_heading_gets_the_anchor_of_its_program(self):
        for marker, link, anchor in (
            ("mkdocs.yml", "[x](b.md#@)", "cafe-q-a_1"),
            ("hugo.toml", '[x]({{< ref "b.md" >}}#@)', "café--q--a-1"),
            ("_config.yml", "[x]({% link b.md %}#@)", "café--q--a-1"),
            (".vitepress/config.ts", "[x](b.md#@)", "cafe-q-a-1"),
            ("none", "[x](b.md#@)", "café----q--a-1"),
            ("dendron.yml", "[[b#@]]", "café----q--a-1"),
            (".obsidian/app.json", "[[b#@]]", "Two#Café -- Q & A"),
            (".obsidian/app.json", "[x](b.md#@)", "Two#Café%20--%20Q%20&%20A"),
        ):
            self.new_vault({marker: "", "a.md": link.replace("@", "2026-01")})
            self.write({"b.md": "## Café -- Q & A\n## Two\n### 2026-01\n"})
            self.text("mv", "b#2026-01", "#Café -- Q & A", "--apply")
            self.assertEqual(self.read("a.md"), link.replace("@", anchor), marker)

    def test_a_page_that_moves_keeps_its_relative_urls(self):
        self.write({"mkdocs.yml": "", "docs/p.png": "", "docs/b.md": "", "site/index.html": ""})
        self.write({"docs/a.md": '<img src="../p.png"> ![p](p.png) [b](../b/) [no](../b.md)'})
        self.text("mv", "docs/a.md", "docs/x/a.md", "--apply")
        expected = '<img src="../../p.png"> ![p](../p.png) [b](../../b/) [no](../b.md)'
        self.assertEqual(self.read("docs/x/a.md"), expected)
        self.assertEqual(self.indexed(), ["docs/b.md", "docs/p.png", "docs/x/a.md"])

    def test_permalinks_slugs_and_redirects(self):
        for page, settings, before, after in (
            ("permalink: /d/b/", "", "/d/b/", "/d/b/"),
            ("slug: s", "", "/d/s/", "/e/s/"),
            ("aliases: [/old/]", "", "/old", "/old"),
            ("", "redirect_maps:\n  old.md: d/b.md", "/old/", "/e/c/"),
        ):
            files = {"mkdocs.yml": settings, "docs/d/b.md": f"---\n{page}\n---\n"}
            self.check(
                files, "docs/a.md", f"[b]({before})", "docs/d/b.md", "docs/e/c.md", f"[b]({after})"
            )

    def test_mv_lists_where_the_old_path_is_still_spelled(self):
        self.write(
            {
                "d/intro.md": DOC,
                "x/intro.md": "intro.md is mine; a fine intro",
                "a.md": "[[d/intro]]\n`d/intro.md`\nhttps://x.y/v1/d/intro/ \nx/intro.md, d/intros",
                "nav.yml": "- intro.md\n- 'd/intro'\n- e/intro.md\n- the intro",
                ".github/CODEOWNERS": "/d/intro.md @kim",
                "b.rst": ".. toctree::\n   intro",
                "c.bin": "\0d/intro.md",
            }
        )
        moved = self.json("mv", "d/intro.md", "e/intro.md")
        expected = [("a.md", 2), ("a.md", 3), ("b.rst", 2), ("nav.yml", 1), ("nav.yml", 2)]
        self.assertEqual(
            pick(moved["leftovers"], "path", "line"), [*expected, (".github/CODEOWNERS", 1)]
        )

    def test_what_obsidian_excludes_ranks_last_and_dot_folders_are_no_rivals(self):
        self.write(
            {"Old/quokka.md": "# Quokka", "a.tmp.md": "quokka", "b.md": "A quokka and [[s.yml]]."}
        )
        self.write(
            {".obsidian/app.json": '{"userIgnoreFilters": ["Old/", "/\\\\.tmp/", "/(a+)+$/"]}'}
        )
        self.write({".ci/s.yml": "", "conf/s.yml": ""})
        self.assertEqual(self.hits("quokka"), ["b.md", "Old/quokka.md", "a.tmp.md"])
        self.assertEqual((self.targets("b.md"), self.json("lint")["warnings"]), (["conf/s.yml"], 0))

    def test_relative_urls_start_where_a_page_is_served(self):
        page = "---\npermalink: /contact/\n---\n[a](../about/)\n```\n{{#include ./a.rs}}\n```"
        self.write({"_config.yml": "", "about.md": "", "p/c.md": page, "p/a.rs": ""})
        self.text("mv", "p/c.md", "p/x/c.md", "--apply")
        self.assertEqual(self.read("p/x/c.md"), page.replace("./a.rs", "../a.rs"))
        self.assertEqual(self.targets("p/x/c.md"), ["about.md", "p/a.rs"])

    def test_org_links_of_every_form(self):
        text = (
            "`a' file:b.org <file:b.org> [[roam:Big B]] [[Tasks]] `c'\n# [[file:no]]\n* TODO Tasks"
        )
        files = {"b.org": "#+title: Big B"}
        self.check(files, "a.org", text, "b.org", "c.org", text.replace("b.org", "c.org"))

    def test_hugo_serves_its_default_language_without_a_prefix(self):
        files = {"hugo.toml": 'defaultContentLanguage = "fr"'}
        for language, prefix in ("fr", ""), ("en", "/en"):
            old, new = f"content/b.{language}.md", f"content/c.{language}.md"
            self.check(files, "content/a.md", f"[b]({prefix}/b/)", old, new, f"[b]({prefix}/c/)")

    def test_hugo_follows_a_ref_in_code_and_in_its_own_language(self):
        files, text = {"hugo.toml": "", "content/b.md": ""}, '```\n{{< ref "b.md" >}}\n```'
        old, new = "content/b.fr.md", "content/c.fr.md"
        self.check(files, "content/a.fr.md", text, old, new, text.replace("b.md", "c.fr.md"))


class StrangersCloneTest(VaultTest):
    def setUp(self):
        super().setUp()
        self.outside = self.base / "outside"
        self.outside.mkdir()
        (self.outside / "private.md").write_text("wombat diary\n")
        self.write({"a.md": "[[b]]", "b.md": DOC})

    def copy(self):
        """As an archive or a commit of every file would bring it."""
        self.root = Path(shutil.copytree(self.root, self.base / "copy", symlinks=True))

    def assert_outside_untouched(self):
        files = {path.name: path.read_text() for path in self.outside.iterdir()}
        self.assertEqual(files, {"private.md": "wombat diary\n"})

    def test_the_journal_of_another_copy_is_set_aside(self):
        with mock.patch("os.rename", side_effect=KeyboardInterrupt):
            self.call("mv", "b.md", "c.md", "--apply")
        self.copy()
        status, _, err = self.call("mv", "a.md", "d.md", "--apply")
        self.assertEqual((status, "not written by this copy" in err), (0, True))
        self.assertEqual(self.snapshot(), {"d.md": b"[[b]]", "b.md": DOC.encode()})

    @posix_only
    def test_links_lead_out_only_with_this_users_consent(self):
        (self.root / "docs").symlink_to(self.outside)
        self.text("update", "--follow-symlinks")
        self.assertEqual(self.hits("wombat"), ["docs/private.md"])
        self.copy()
        self.assertEqual(self.hits("wombat"), [])
        self.assertIn("update --follow-symlinks", self.call("update")[2])
        self.text("update", "--follow-symlinks")
        self.assertEqual(self.hits("wombat"), ["docs/private.md"])

    @posix_only
    def test_links_lead_into_a_dot_folder_only_with_this_users_consent(self):
        self.write({".git/config": "wombat token", "plain/c.md": "wombat burrow"})
        (self.root / "secret.md").symlink_to(".git/config")
        (self.root / "open.md").symlink_to("plain/c.md")
        self.text("update", "--follow-symlinks")
        self.assertEqual(self.hits("token"), ["secret.md"])
        self.copy()
        self.assertEqual(self.hits("token"), [])
        self.assertEqual(self.indexed(), ["a.md", "b.md", "open.md", "plain/c.md"])
        status, out, _ = self.call("read", "secret.md")
        self.assertEqual((status, out), (1, ""))
        self.text("update", "--follow-symlinks")
        self.assertEqual(self.hits("token"), ["secret.md"])

    @posix_only
    def test_consent_given_to_the_release_is_kept(self):
        (self.root / "docs").symlink_to(self.outside)
        self.write({".wikimap/lock": "", CONFIG: '{"follow_symlinks": true}'})
        self.assertEqual([self.hits("wombat"), self.hits("wombat")], [["docs/private.md"]] * 2)

    @posix_only
    def test_no_file_of_ours_is_read_or_written_through_a_link(self):
        ours = "index.db index.db-journal semantics.jsonl config.json lock journal.json MAP.md"
        links = {f".wikimap/{name}": "private.md" for name in [*ours.split(), ".gitignore"]}
        links.update(
            {"MAP.md": "private.md", ".wikimap/local": "", ".wikimap": "", "x.html": "new"}
        )
        for name, target in links.items():
            with self.subTest(name):
                self.new_vault({"a.md": "[[b]]", "b.md": DOC})
                (self.root / name).parent.mkdir(exist_ok=True)
                (self.root / name).symlink_to(self.outside / target)
                self.patch(mock.patch.dict(os.environ, WIKIMAP_DEBUG=""))
                for line in (
                    "update",
                    "note add --question q --insight a --sources b.md",
                    "mv b.md c.md --apply",
                    "notes --prune",
                    f"graph --html {self.root / 'x.html'}",
                ):
                    self.assertNotIn("wombat", "".join(self.call(*line.split())[1:]))
                self.assert_outside_untouched()

    def test_a_saved_map_path_leads_nowhere_else(self):
        for path in "../outside/map.md", ".git/hooks/map.md", LOG:
            self.write({CONFIG: json.dumps({"map_path": path})})
            self.assertEqual(self.call("update")[0], 1)
            self.assertFalse((self.root / path).exists())

    @posix_only
    def test_install_stays_in_the_project(self):
        os.chdir(self.root)
        (self.root / "AGENTS.md").symlink_to(self.outside / "private.md")
        (self.root / ".claude").symlink_to(self.outside)
        self.refused("leads outside the project", "install", "--agents-md")
        self.refused("leads outside the project", "install", "--project")
        self.assert_outside_untouched()


# ==================================================================================================
# Index
# ==================================================================================================


class UpdateTest(VaultTest):
    def counts(self):
        reply = self.json("update")
        return reply["indexed"], reply["changed"], reply["deleted"]

    def test_only_changed_content_counts(self):
        self.write({"a.md": DOC, "b.md": "b", "c.md": "c"})
        self.assertEqual(self.counts(), (3, 3, 0))
        self.write({"a.md": DOC, "b.md": "changed"})
        (self.root / "c.md").unlink()
        self.assertEqual(self.counts(), (2, 1, 1))
        self.assertEqual(self.counts(), (2, 0, 0))

    def test_summary_says_what_was_skipped_and_why(self):
        self.write(
            {
                "A.MD": DOC,
                "x.zip": "",
                "drafts/b.md": DOC,
                "bad.pdf": "x",
                "bin.md": bytes(range(9)) * 99,
            }
        )
        self.assertRegex(
            self.text("update", "--ignore", "drafts"),
            r"^wikimap: 3 files indexed \(3 changed, 0 deleted\) "
            r"in [\d.]+s \| skipped 1 other format, "
            r"1 ignored \| MAP.md updated\nother formats: 1 .zip; .*\n.*\n  bad.pdf: not "
            r"a PDF\n  bin.md: binary data, not text\n$",
        )

    def test_a_guessed_encoding_is_reported_and_a_saved_one_replaces_it(self):
        page = '<meta charset="koi8-r"><p>Привет</p>'
        self.write(
            {
                "a.md": "Šťastný příliv".encode("cp1250"),
                "b.md": "příliv",
                "c.md": "příliv".encode("utf-16"),
                "d.html": page.encode("koi8-r"),
            }
        )
        self.assertEqual(
            self.text("update").splitlines()[1:],
            ["encoding guessed; if it is wrong, set --encoding:", "  a.md: read as cp1252"],
        )
        self.assertEqual(self.json("update", "--encoding", "Windows-1250")["guessed"], [])
        self.assertEqual(self.json("grep", "příliv|Привет")["total"], 4)
        self.assertEqual(json.loads(self.read(CONFIG))["encoding"], "cp1250")
        self.write({CONFIG: '{"encoding": "utf-8"}'})
        self.assertEqual(self.json("grep", "\ufffdliv")["total"], 1)
        self.assertEqual(
            self.json("update", "--no-encoding")["guessed"],
            [{"path": "a.md", "encoding": "cp1252"}],
        )
        for name in "nonsense", "hex", "utf-16", "unicode_escape", "idna":
            self.refused(f"cannot use the encoding {name}", "update", "--encoding", name)

    def test_a_renamed_or_copied_file_is_not_parsed_again(self):
        self.write({"a.md": DOC})
        self.text("update")
        (self.root / "a.md").rename(self.root / "b.md")
        self.write({"c.md": DOC})
        with mock.patch.object(wikimap, "parse_document", side_effect=AssertionError):
            self.assertEqual(self.hits("quokka"), ["b.md", "c.md"])

    def test_queries_refresh_first_and_leave_the_map(self):
        self.write({"a.md": DOC, "b.md": "b"})
        self.text("update")
        before = self.read("MAP.md")
        (self.root / "a.md").unlink()
        self.write({"b.md": "quokka"})
        self.assertEqual(self.hits("quokka", "--no-refresh"), ["a.md"])
        self.assertEqual(self.hits("quokka"), ["b.md"])
        self.assertEqual(self.read("MAP.md"), before)

    def test_an_edit_that_stat_cannot_see_is_found_while_the_file_is_young(self):
        self.write({"a.md": DOC})
        self.text("update")
        frozen = wikimap.Walk(wikimap.Vault(str(self.root), print)).run()
        self.write({"a.md": DOC.replace("quokka", "wombat")})
        with mock.patch.object(wikimap, "Walk", return_value=frozen):
            self.assertEqual(self.hits("wombat"), ["a.md"])
            self.write({"a.md": DOC})
            with mock.patch.multiple(wikimap, BACKGROUND_FILES=1, worker_count=lambda: 2):
                self.assertEqual(self.hits("quokka"), ["a.md"])

    @posix_only
    def test_an_edit_that_keeps_size_and_mtime_is_found_by_its_ctime(self):
        self.write({"a.md": DOC})
        self.text("update")
        before = (self.root / "a.md").stat()
        while (self.root / "a.md").stat().st_ctime_ns == before.st_ctime_ns:
            self.write({"a.md": DOC.replace("quokka", "wombat")})
            os.utime(self.root / "a.md", ns=(before.st_atime_ns, before.st_mtime_ns))
        with mock.patch.object(wikimap, "RACY_NS", -(10**12)):  # no file counts as young
            self.assertEqual(self.hits("wombat"), ["a.md"])

    def test_a_file_over_the_limit_is_known_by_its_name_and_pinned_by_its_bytes(self):
        self.write({"a.md": DOC, "huge.md": "quokka " * 200_000})
        with mock.patch.object(wikimap, "MAX_FILE_BYTES", 1 << 20):
            self.assertEqual(
                pick(self.json("update")["problems"], "path", "reason"),
                [("huge.md", "over the limit of 1 MiB")],
            )
            self.assertEqual((self.hits("quokka"), self.hits("huge")), (["a.md"], ["huge.md"]))
            self.note("kept", "huge.md")
            self.write({"huge.md": "quokka " * 200_000 + "!"})
            self.assertEqual(self.fresh_notes(), [])

    def test_an_unreadable_folder_costs_only_itself(self):
        def guarded(folder):
            if os.path.samestat(os.stat(folder), os.stat(self.root / "locked")):
                raise PermissionError(errno.EACCES, "Permission denied")
            return scandir(folder)

        self.write({"a.md": DOC, "locked/b.md": DOC})
        scandir = os.scandir
        with mock.patch("os.scandir", guarded):
            reply = self.json("update")
        self.assertEqual(
            (reply["indexed"], pick(reply["problems"], "path", "reason")),
            (1, [("locked/", "Permission denied")]),
        )

    def test_the_check_beside_a_search_misses_nothing(self):
        self.write({"a.md": DOC})
        with mock.patch.multiple(wikimap, BACKGROUND_FILES=1, RACY_NS=0, worker_count=lambda: 2):
            self.text("update")
            self.assertEqual(self.hits("quokka"), ["a.md"])
            self.write({"b.md": DOC})
            self.assertEqual(self.hits("quokka"), ["a.md", "b.md"])
            self.write({"c.md": "---\nowner: kim\n---\nquokka"})
            self.assertEqual(self.hits("quokka", "--where", "owner:kim"), ["c.md"])
            self.write({"d.md": "quokka #fresh"})
            status, out, err = self.call("search", "quokka tag:fresh")
            self.assertEqual((status, out[:4], err), (0, "d.md", ""))
            self.refused("no document has the property due", "search", "quokka", "--where", "due")

    @posix_only
    def test_a_server_keeps_one_walker_that_misses_nothing_and_may_die(self):
        def found():
            text, _ = toolbox.run("search", {"query": "quokka"}, in_json=True)
            return pick(json.loads(text)["results"], "path")

        self.write({"a.md": DOC})
        self.text("update")
        self.patch(mock.patch.multiple(wikimap, BACKGROUND_FILES=1, worker_count=lambda: 2))
        self.patch(mock.patch("threading.active_count", return_value=1))
        fork = self.patch(mock.patch("os.fork", wraps=os.fork))
        workspace = wikimap.Workspace(str(self.root), "")
        workspace.walker.is_kept = True
        toolbox = wikimap.Toolbox([workspace], "/", read_only=True)
        self.assertEqual(found(), ["a.md"])
        self.write({"b.md": DOC})
        self.assertEqual(found(), ["a.md", "b.md"])
        self.write({".wikimapignore": "a.md"})
        self.assertEqual((found(), found(), fork.call_count), (["b.md"], ["b.md"], 1))
        child = workspace.walker._pid
        os.kill(child, signal.SIGKILL)
        self.write({"c.md": DOC})
        self.assertEqual((found(), found(), fork.call_count), (*[["b.md", "c.md"]] * 2, 2))
        successor = workspace.walker._pid
        toolbox.finish()
        for ended in child, successor:
            self.assertRaises(ChildProcessError, os.waitpid, ended, 0)

    def test_the_index_is_kept_if_the_map_cannot_be_written(self):
        self.write({"a.md": DOC})
        self.text("update")
        self.write({"b.md": DOC})
        self.assertRaises(OSError, self.call, "update", "--map-path", "a.md/map.md")
        self.assertEqual(self.hits("quokka", "--no-refresh"), ["a.md", "b.md"])

    def test_the_counts_of_backlinks_follow_every_kind_of_change(self):
        def hubs():
            self.text("update")
            return re.findall(r"\((\S+)\) ← (\d+)", self.read("MAP.md"))

        self.write({"a.md": "[[hub]] [[hub]]", "b.md": "[[hub]]", "x/hub.md": "[[hub]]"})
        self.assertEqual(hubs(), [("x/hub.md", "2")])
        self.write({"x/hub.md": "edited", "c.md": "[[hub]]"})
        self.assertEqual(hubs(), [("x/hub.md", "3")])
        self.write({"x/hub.md": "edited again"})
        self.assertEqual(hubs(), [("x/hub.md", "3")])
        self.write({"hub.md": "nearer"})
        self.assertEqual(hubs(), [("hub.md", "3")])
        (self.root / "a.md").unlink()
        self.assertEqual(hubs(), [("hub.md", "2")])

    @posix_only
    def test_symlinks_and_special_files(self):
        self.write({"a.md": DOC, "../outside/b.md": DOC})
        (self.root / "out").symlink_to("../outside")
        (self.root / "loop").symlink_to(".")
        os.mkfifo(self.root / "pipe.md")
        self.assertEqual(self.json("update")["skipped"], {"special file": 1, "symlink": 2})
        self.assertEqual(self.indexed("--follow-symlinks"), ["a.md", "out/b.md"])

    def test_an_unreadable_file_costs_only_itself_and_only_while_it_is_so(self):
        def guarded(path, *args, **options):
            if str(path).endswith("b.md"):
                raise PermissionError(errno.EACCES, "Permission denied")
            return open(path, *args, **options)

        self.write({"a.md": DOC, "b.md": DOC})
        self.patch(mock.patch.object(wikimap, "RACY_NS", -(10**12)))  # no file counts as young
        with mock.patch.object(wikimap, "open", guarded, create=True):
            problems = self.json("update")["problems"]
            self.assertEqual(
                problems, [{"path": "b.md", "reason": "cannot be read (Permission denied)"}]
            )
            self.assertEqual(self.hits("quokka"), ["a.md"])
        self.assertEqual(pick(self.json("doctor")["problems"], "problem"), ["1 changed file"])
        self.assertEqual(self.hits("quokka"), ["a.md", "b.md"])

    def test_a_read_only_vault_still_answers(self):
        self.write({"a.md": DOC})
        with mock.patch("os.makedirs", side_effect=OSError(errno.EROFS, "Read-only file system")):
            status, out, err = self.call("search", "quokka", "--compact")
            self.assertEqual((status, out.split()[0]), (0, "a.md:3"))
            self.assertIn("cannot save the index (Read-only file system)", err)
            with mock.patch.dict(os.environ, WIKIMAP_DEBUG=""):
                self.refused("Read-only file system", "update")

    def test_a_damaged_index_that_cannot_be_deleted_is_done_without(self):
        self.write({"a.md": DOC})
        self.text("update")
        self.write({INDEX: (self.root / INDEX).read_bytes()[:8192].ljust(99999, b"x")})
        refusal = OSError(errno.EROFS, "Read-only file system")
        with mock.patch.object(wikimap, "discard_index", side_effect=refusal):
            self.assertEqual(self.hits("quokka"), ["a.md"])

    def test_a_bad_encoding_in_the_settings_names_their_file(self):
        self.write({"a.md": DOC, ".wikimap/config.json": '{"encoding": "utf-16"}'})
        self.refused("config.json", "search", "quokka")

    def test_ctrl_c_leaves_a_usable_index(self):
        self.write({"a.md": DOC})
        with mock.patch.object(wikimap.WordWriter, "count", side_effect=KeyboardInterrupt):
            self.refused("interrupted", "update", status=130)
        self.assertEqual(self.hits("quokka"), ["a.md"])

    def test_the_index_heals(self):
        self.write({"a.md": DOC})
        self.note()
        sound = (self.root / INDEX).read_bytes()
        for damaged in (
            b"junk" * 999,
            sound[: len(sound) // 2],
            sound[:8192].ljust(len(sound), b"x"),
        ):
            self.write({INDEX: damaged})
            self.assertEqual(
                pick(self.json("doctor")["problems"], "problem"), ["there is no sound index"]
            )
            self.assertEqual((self.hits("quokka"), len(self.fresh_notes())), (["a.md"], 1))

    def build(self):
        shutil.rmtree(self.root / ".wikimap", ignore_errors=True)
        self.text("update")
        return self.snapshot(state=True)

    def test_builds_are_identical_whatever_the_workers(self):
        self.write({f"d/{n}.md": f"# Page {n}\n[[{n * 7 % 90}]] w{n}" for n in range(90)})
        alone = self.build()
        with mock.patch.multiple(wikimap, PARALLEL_BYTES=0, worker_count=lambda: 2):
            self.assertEqual(self.build(), alone)
            with mock.patch("concurrent.futures.ProcessPoolExecutor", side_effect=OSError):
                self.assertEqual(self.build(), alone)

    @posix_only
    def test_a_child_resolves_many_links_and_may_die_or_be_refused(self):
        def die(*_):
            os.write(1, marshal.dumps(([b"half of an answer"], set()))[:12])
            os._exit(1)

        pages = {f"d/{n}.md": f"[[{(n + 1) % 20}]] [[gone]] ![a quokka](p.png)" for n in range(20)}
        self.write({**pages, "d/p.png": b"\x89PNG"})
        self.patch(mock.patch.multiple(wikimap, BATCH_FILES=2, worker_count=lambda: 1))
        alone = self.build()
        self.assertEqual(pick(self.json("links", "d/3.md")["backlinks"], "source"), ["d/2.md"])
        self.assertEqual(self.json("doctor")["links"]["broken"], 20)
        self.assertIn("d/p.png", self.hits("quokka", "-n", "0"))
        with contextlib.closing(sqlite3.connect(self.root / INDEX)) as db:  # the alt text counts
            counts = db.execute("SELECT files, names FROM word WHERE word = 'quokka'").fetchall()
        self.assertEqual(counts, [(20, 1)])
        self.patch(mock.patch.object(wikimap, "worker_count", lambda: 2))
        self.patch(mock.patch("threading.active_count", return_value=1))
        real, parent, before = wikimap.LinkWriter._resolved, os.getpid(), os.listdir("/dev/fd")
        for in_child, fork, runs_here in (real, os.fork, 0), (die, os.fork, 1), (real, OSError, 1):
            here = mock.Mock(wraps=real)

            def resolved(*args, here=here, in_child=in_child):
                return (here if os.getpid() == parent else in_child)(*args)

            forking = mock.patch("os.fork", side_effect=fork)
            with forking, mock.patch.object(wikimap.LinkWriter, "_resolved", resolved):
                self.assertEqual((self.build(), here.call_count), (alone, runs_here))
        self.addCleanup(
            signal.signal, signal.SIGCHLD, signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        )
        self.assertEqual(self.build(), alone)
        self.assertEqual(os.listdir("/dev/fd"), before)

    def test_builds_are_identical_under_spawn_and_any_hash_seed(self):
        self.write({f"d/{n}.md": f"# Page {n}\n[[{n * 7 % 90}]] #t{n % 5}" for n in range(90)})
        alone = self.build()
        shutil.rmtree(self.root / ".wikimap")
        setup = (
            "import multiprocessing as m, wikimap as w; "
            "m.set_start_method('spawn'); w.PARALLEL_BYTES = 0"
        )
        command = [sys.executable, "-c", f"{setup}; w.main()", "--root", str(self.root), "update"]
        subprocess.run(
            command,
            cwd=HERE,
            env={**os.environ, "PYTHONHASHSEED": "7"},
            capture_output=True,
            check=True,
        )
        self.assertEqual(self.snapshot(state=True), alone)

    @posix_only
    def test_many_at_once(self):
        self.write({f"d/{n}.md": f"wombat item{n}x" for n in range(600)})
        program = (
            "import os, sys, wikimap\n"
            "def fork(*args):\n"
            "    return os.fork() or os._exit(wikimap.main(['--root', sys.argv[1], *args]))\n"
            "note = 'note', 'add', '--insight', 'x', '--sources', 'd/1.md', '--question'\n"
            "children = [fork('update') for _ in range(8)] + "
            "[fork(*note, str(n)) for n in range(8)]\n"
            "children += [fork('search', 'item7x', '--compact') for _ in range(16)]\n"
            "sys.exit(any([os.waitpid(child, 0)[1] for child in children]))"
        )
        done = subprocess.run(
            [sys.executable, "-c", program, str(self.root)], cwd=HERE, capture_output=True
        )
        self.assertEqual(
            (done.returncode, done.stderr, done.stdout.count(b"d/7.md:1")), (0, b"", 16)
        )
        self.assertEqual(len(self.hits("wombat", "-n", "0")), 600)
        self.assertEqual(sorted(self.fresh_notes()), list("01234567"))

    def test_the_lock_keeps_other_threads_out(self):
        def enter():
            with wikimap.Vault(str(self.root), print).lock():
                order.append("second")

        order, other = [], threading.Thread(target=enter)
        vault = wikimap.Vault(str(self.root), print)
        with vault.lock(), vault.lock():
            other.start()
            other.join(0.2)
            order.append("first")
        other.join()
        self.assertEqual(order, ["first", "second"])

    def test_history_changes_no_answer_and_no_stale_pin_is_served(self):
        chance = random.Random(4)
        names = [f"{folder}{name}.md" for folder in ("", "x/", "x/y/") for name in "abc"]
        words = (
            "tide ferry rope [[a]] [[x/b]] [c](c.md) [[mate]] "
            "![buoy](p.png) ![[p.png|cork]] 회의록 #tag REQ-1"
        ).split()
        questions = [("search", w) for w in ("tide ferry rope", "buoy", "cork", "회의", "fery")]
        questions += [
            ("fix-links",),
            ("graph",),
            ("suggest",),
            ("lint", "--rule", "orphan"),
            ("links", "REQ-1"),
        ]
        pinned = {}
        for step in range(60):
            name, other = chance.sample(names, 2)
            action = chance.choice("wwwrdnp") if (self.root / name).exists() else "w"
            if action == "w":
                head = chance.choice(["", "---\naliases: [mate]\n---\n", "# Tide\n"])
                self.write({name: head + " ".join(chance.choices(words, k=chance.randint(1, 6)))})
            elif action == "r" and (self.root / other).parent.exists():
                (self.root / name).replace(self.root / other)
            elif action == "d":
                (self.root / name).unlink()
            elif action == "n":
                pinned[self.note(f"question {step}", name)] = self.read(name)
            elif action == "p":
                (self.root / "p.png").unlink() if (self.root / "p.png").exists() else self.write(
                    {"p.png": "-"}
                )
            for note in self.json("notes")["notes"]:
                self.assertEqual(self.read(note["sources"][0]), pinned[note["key"]])
            if step % 4 == 3:
                answers = [self.json(*question) for question in questions]
                (self.root / INDEX).rename(self.base / "kept.db")
                self.assertEqual([self.json(*question) for question in questions], answers)
                (self.base / "kept.db").replace(self.root / INDEX)


# ==================================================================================================
# Log
# ==================================================================================================


class LogOrderTest(VaultTest):
    NAMES = "a", "b", "c", "d"

    def setUp(self):
        super().setUp()
        self.fill()

    def fill(self):
        self.write(
            {f"{x}.md": f"# {x}\n\n## One\n\nSee [[hub]].\n\n## Two\n\n{x}\n" for x in self.NAMES}
        )
        self.write({"hub.md": "# Hub\n"})
        self.text("update", "--no-map")

    def state(self):
        listings = [self.json(name, "--all") for name in ("notes", "questions", "edges")]
        return [*listings, self.json("semsearch", "--vector", "[1, 0]")]

    def act(self, chance, keys):
        """One change to the log, of any kind, that leaves the documents as they are."""
        one, other = chance.sample(self.NAMES, 2)
        key, word = chance.choice(keys), f"w{chance.randrange(999)}"
        note = f"note add --question {word} --insight i --sources {one}#One"
        line = chance.choice(
            [
                note,
                f"{note} --supersedes {key}",
                f"{note} --contradicts {key}",
                f"note tag {key} {word}",
                f"note repin {key} --sources {one}#Two",
                f"note rm {key}",
                f"question add {word}",
                f"edge add --src {one} --dst {other} --rationale {word}",
                f"edge repin --src a --dst b --rationale {word}",
                "edge rm --src c --dst d",
                f"embed set {one} --vector [1,{chance.randrange(9)}]",
                "notes --prune",
            ]
        )
        self.assertIn(self.call(*line.split())[0], (0, 1))

    def start(self):
        keys = [self.note(name, f"{name}#One") for name in self.NAMES]
        self.edge("a", "b")
        self.edge("c", "d")
        self.write({"gone.md": "gone"})
        self.note("stale", "gone")
        self.write({"gone.md": "changed"})
        return keys

    def test_any_order_of_lines_and_any_history_of_folding_give_one_state(self):
        for seed in range(4):
            self.new_vault()
            self.fill()
            chance, keys = random.Random(seed), self.start()
            for step in range(24):
                self.act(chance, keys)
                if step == 12:
                    self.text("mv", "hub.md", "centre.md", "--apply")
                    self.text("mv", "a.md", "x/a.md", "--apply")
            state, lines = self.state(), self.read(LOG).splitlines(True)
            chance.shuffle(lines)
            self.write({LOG: "".join(lines + lines[:5])})
            self.assertEqual(self.state(), state, seed)

    @needs_git
    def test_branches_merge_to_one_state_in_either_order(self):
        for seed in range(3):
            self.new_vault()
            self.fill()
            chance, keys, states = random.Random(seed), self.start(), []
            self.git("init", "-q")
            self.commit()
            self.git("tag", "base")
            for branch in "one", "two":
                self.git("checkout", "-q", "-b", branch, "base")
                for _ in range(6):
                    self.act(chance, keys)
                if branch == "one":
                    self.text("mv", "hub.md", "centre.md", "--apply")
                    self.text("mv", "c.md", "e.md", "--apply")
                    self.text("notes", "--prune")
                else:
                    self.note("late", "b.md,c#One")
                self.commit()
            for ours, theirs in ("one", "two"), ("two", "one"):
                self.git("checkout", "-q", "--detach", ours)
                self.git("merge", "-q", "--no-edit", theirs)
                states.append(self.state())
            self.assertEqual(states[0], states[1], seed)
            notes, _, edges, _ = states[0]
            self.assertEqual(set(pick(notes["notes"] + edges["edges"], "fresh")), {True}, seed)
            self.assertIn(["b.md", "e.md:3-5"], pick(notes["notes"], "citations"))

    def test_an_edit_only_appends(self):
        self.start()
        before = self.read(LOG)
        self.text("mv", "hub.md", "centre.md", "--apply")
        self.text("link", "add", "a", "b", "--apply")
        self.assertEqual(self.read(LOG)[: len(before)], before)
        self.assertEqual(self.fresh_notes(), ["d", "c", "b", "a"])
        last = [
            x for x in map(json.loads, self.read(LOG).splitlines()) if x.get("question") == "a"
        ][-1]
        self.assertEqual(last["sources"][0]["sha"], wikimap.sha256(self.read("a.md").encode()))

    def test_records_leave_their_old_path_free(self):
        self.edge("a", "b")
        self.edge("a", "b")
        self.text("mv", "b.md", "z.md", "--apply")
        self.write({"b.md": "new"})
        self.assertEqual(
            pick(self.json("edges", "--all")["edges"], "dst", "fresh"), [("z.md", True)]
        )

    def test_a_pruned_line_that_comes_back_stays_dead_but_a_repin_does_not(self):
        key = self.note("q", "a")
        line = self.read(LOG)
        self.write({"a.md": "changed"})
        self.text("note", "repin", key, "--sources", "b")
        repin = self.read(LOG)[len(line) :]
        self.write({LOG: line})
        self.text("notes", "--prune")
        self.write({LOG: self.read(LOG) + line})
        self.assertEqual(self.json("notes", "--all")["notes"], [])
        self.write({LOG: self.read(LOG) + repin})
        self.assertEqual(self.fresh_notes(), ["q"])

    def test_a_change_counts_after_one_from_a_faster_clock(self):
        with mock.patch.object(wikimap, "now", return_value="2999-01-01T00:00:00.000000+00:00"):
            key = self.note("q", "a")
            self.text("note", "tag", key, "early")
            self.edge("a", "b")
        self.text("note", "tag", key, "late")
        self.text("note", "repin", key, "--sources", "b")
        self.text("edge", "rm", "--src", "a", "--dst", "b")
        notes, _, edges, _ = self.state()
        self.assertEqual(
            (pick(notes["notes"], "tags", "sources"), edges["edges"]), ([(["late"], ["b.md"])], [])
        )

    def test_no_two_notes_get_one_key(self):
        with mock.patch.object(wikimap, "now", return_value="2026"):
            line = json.dumps({"question": "q", "insight": "i", "sources": ["a"]}) + "\n"
            for _ in range(2):
                self.text("note", "add", "--batch", stdin=line * 2)
        self.assertEqual(self.fresh_notes(), ["q"] * 4)

    def test_a_write_reads_only_the_lines_that_it_bears_on(self):
        batch = json.dumps({"question": "q", "insight": "i", "sources": ["a"]}) + "\n"
        key = self.json("note", "add", "--batch", stdin=batch * 60)["key"]
        with mock.patch.object(wikimap, "parse_line", wraps=wikimap.parse_line) as parse:
            self.note("new", "b", "--supersedes", key)
        self.assertEqual(parse.call_count, 3)


# ==================================================================================================
# Memory
# ==================================================================================================


class NotesTest(VaultTest):
    def setUp(self):
        super().setUp()
        self.write({"a.md": DOC, "b.md": "# Ferry\nHow can I board? What is the fare?\n"})

    def served(self, query):
        return pick(self.json("search", query)["notes"], "key")

    def log(self):
        return [json.loads(line) for line in self.read(LOG).splitlines()]

    def test_records_are_as_1x_writes_them(self):
        self.note("line\u2028break")
        self.edge("b.md", "a.md")
        self.text("embed", "set", "a.md", "--vector", "[1, 0.5]")
        self.text("question", "add", "Why?")
        note, edge, vector, question = self.log()
        sha = hashlib.sha256(DOC.encode()).hexdigest()
        source = {"path": "a.md", "sha": sha, "quote": DOC.strip()}
        self.assertEqual((note["question"], note["sources"]), ("line\u2028break", [source]))
        self.assertRegex(note["created"], r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}\+00:00$")
        fields = "src", "dst", "src_sha", "relation", "origin"
        self.assertEqual(
            pick([edge], *fields), [("a.md", "b.md", sha, "conceptually_related_to", "claude")]
        )
        del vector["created"]
        self.assertEqual(vector, {"type": "embed", "path": "a.md", "sha": sha, "vec": [1, 0.5]})
        self.assertEqual(question["type"], "question")
        self.assertTrue(self.fsync.called)

    def test_a_paraphrase_finds_its_note_and_other_queries_do_not(self):
        key = self.note("How long can I expect a quokka to live?")
        self.note("How can I board the ferry?", "b.md")
        for query in "quokka", "for how many years do quokkas live", "quokka life in years":
            self.assertEqual(self.served(query), [key], query)
        for query in "can I", "how can I", "how can I pay my taxes", "what is the":
            self.assertEqual(self.served(query), [], query)
        self.assertTrue(self.text("search", "quokka").startswith(f"NOTE {key}"))

    def test_a_stale_note_gives_its_key_and_never_its_answer(self):
        key = self.note(sources="a.md,b.md")
        self.write({"a.md": DOC + "Correction.\n"})
        for options in ["search", "--no-refresh"], ["search"], ["search", "--json"], ["context"]:
            out = self.text(*options, "quokka live")
            self.assertEqual((key in out, "ten years" in out), (True, False))
        self.assertEqual(pick(self.json("search", "quokka")["stale_notes"], "changed"), [["a.md"]])
        self.text("note", "repin", key)
        self.assertEqual(
            (self.served("quokka"), len(self.json("notes", "--all")["notes"])), ([key], 1)
        )
        self.text("note", "rm", key)
        self.assertEqual(self.json("notes", "--all")["notes"], [])

    def test_pins_see_edits_that_the_1x_hash_cannot(self):
        self.write({"a.md": b"caf\xe9"})
        self.note()
        self.write({"a.md": b"caf\xe8"})
        self.assertEqual(self.fresh_notes(), [])

    def test_a_pin_follows_a_rename_only_when_that_is_unambiguous(self):
        self.note()
        (self.root / "a.md").rename(self.root / "c.md")
        self.assertEqual(pick(self.json("notes")["notes"], "sources"), [["c.md"]])
        self.write({"d.md": DOC})
        self.assertEqual(self.fresh_notes(), [])

    def test_kinds_tags_and_ties(self):
        old = self.note("old", "a.md", "--tag", "x")
        new = self.note("new", "b.md", "--kind", "thought", "--supersedes", old)
        third = self.note("third", "a.md", "--contradicts", new)
        self.assertEqual(self.fresh_notes(), ["third", "new"])
        shown = self.json("note", "show", new)
        self.assertEqual(
            pick(shown["outgoing"] + shown["incoming"], "tie", "key"),
            [("supersedes", old), ("contradicts", third)],
        )
        self.text("note", "tag", new, "A", "b")
        self.assertEqual(self.json("note", "tag", new, "--remove", "b")["tags"], ["a"])
        for option in ("--tag", "a"), ("--kind", "thought"), ("--source", "b"):
            self.assertEqual(pick(self.json("notes", *option)["notes"], "key"), [new])
        self.refused("no note has the key", "note", "show", "nothing")

    def test_questions(self):
        def statuses():
            return pick(self.json("questions", "--all")["questions"], "question", "status")

        key = self.json("question", "add", "What do quokkas eat?")["key"]
        self.text("question", "bury", key)
        self.assertEqual((statuses()[0][1], self.json("questions")["questions"]), ("buried", []))
        self.text("question", "bury", key, "--undo")
        self.assertEqual((statuses()[0][1], self.served("What do quokkas eat?")), ("open", []))
        self.text("note", "add", "--answers", key, "--insight", "Leaves.", "--sources", "a")
        self.assertEqual(
            (statuses(), self.fresh_notes()),
            ([("What do quokkas eat?", "answered")], ["What do quokkas eat?"]),
        )
        self.text("question", "rm", key)
        self.assertEqual(statuses(), [])

    def test_batches_are_all_or_nothing(self):
        self.write({"x, y.md": "x"})
        good = json.dumps({"question": "q", "insight": "i", "sources": ["x, y.md", "a.md"]})
        self.refused(
            "line 3: gone.md is not",
            "note",
            "add",
            "--batch",
            stdin=f"{good}\n\n{good.replace('a.md', 'gone.md')}",
        )
        self.refused("line 1: it is not JSON", "edge", "add", "--batch", stdin="{")
        self.assertFalse((self.root / LOG).exists())
        self.text("note", "add", "--batch", stdin=f"{good}\n{good}\n")
        self.note("comma", "x, y.md,a.md")
        self.assertEqual(pick(self.json("notes")["notes"], "sources"), [["x, y.md", "a.md"]] * 3)

    def test_odd_lines_are_survived_and_kept(self):
        self.note("kept")
        self.note("outdated", "b.md")
        odd = [
            b"<<<<<<< HEAD",
            b'{"type": "future", "x": 1}',
            b'{"type": "note", "sources": 3}',
            b"[1]\xff",
            b'{"type": "no',
        ]
        self.write({LOG: (self.root / LOG).read_bytes() + b"\r\n".join(odd), "b.md": "changed"})
        self.note("after")
        self.assertEqual(self.json("notes", "--prune")["pruned"], 1)
        self.assertEqual(self.fresh_notes(), ["after", "kept"])
        self.assertEqual((self.root / LOG).read_bytes().splitlines()[1:-2], odd)
        self.assertIn("4 lines of .wikimap/semantics.jsonl kept", self.call("notes")[2])
        counts = self.json("doctor")["semantics"]
        self.assertEqual((counts["malformed"], counts["unknown_types"]), (4, 1))

    def test_a_log_saved_by_an_editor(self):
        self.note("퇴비")
        text = self.read(LOG)
        for codec in "utf-8-sig", "utf-16", "cp949":
            self.write({LOG: f"\n {text}".replace("\n", " \r\n").encode(codec)})
            self.note("next")
            self.assertEqual(self.fresh_notes(), ["next", "퇴비"], codec)

    def test_pruning_does_not_bring_a_superseded_note_back(self):
        self.note("new", "b.md", "--supersedes", self.note("old"))
        self.write({"b.md": "changed"})
        self.assertEqual(self.json("notes", "--prune")["notes"], [])
        self.assertEqual(pick(self.json("notes", "--all")["notes"], "question"), ["old"])

    def test_pruning_spares_a_note_whose_source_is_only_ignored(self):
        self.note("kept")
        self.text("update", "--ignore", "a.md")
        self.assertEqual(self.json("notes", "--prune")["pruned"], 0)
        self.text("update")
        self.assertEqual(self.fresh_notes(), ["kept"])

    def test_a_deleted_log_stays_deleted_and_an_unchanged_one_is_not_parsed(self):
        key = self.note()
        with mock.patch.object(wikimap, "parse_line", side_effect=AssertionError):
            self.assertEqual(self.served("quokka"), [key])
        (self.root / LOG).unlink()
        self.assertEqual((self.fresh_notes(), (self.root / LOG).exists()), ([], False))

    def test_a_failed_append_leaves_the_log_as_it_was(self):
        self.note()
        before = self.read(LOG)
        self.fsync.side_effect = OSError(errno.ENOSPC, "No space left on device")
        with mock.patch.dict(os.environ, WIKIMAP_DEBUG=""):
            self.refused("No space left", "question", "add", "Why?")
        self.assertEqual(self.read(LOG), before)

    @needs_git
    def test_branches_merge_without_conflict(self):
        self.git("init", "-q")
        self.text("update", "--no-map")
        self.commit()
        self.git("checkout", "-q", "-b", "other")
        self.note("theirs")
        self.commit()
        self.git("checkout", "-q", "-")
        self.note("ours")
        self.commit()
        self.git("merge", "-q", "--no-edit", "other")
        self.assertEqual(self.fresh_notes(), ["ours", "theirs"])
        self.assertNotIn(b"index.db", self.git("ls-files"))

    def test_edges(self):
        self.edge("b", "a", "--relation", "feeds")
        self.refused("rationale is missing", "edge", "add", "--src", "a", "--dst", "b")
        self.refused(
            "no edge joins", "edge", "repin", "--src", "a", "--dst", "b", "--relation", "x"
        )
        self.write({"a.md": "changed"})
        self.assertEqual(
            (self.json("edges")["edges"], self.json("links", "a")["inferred"]), ([], [])
        )
        self.text("edge", "repin", "--src", "a", "--dst", "b")
        self.assertEqual(
            pick(self.json("edges", "--all")["edges"], "relation", "fresh"), [("feeds", True)]
        )
        self.write({"a.md": "again"})
        self.assertEqual(self.json("edges", "--prune")["pruned"], 1)
        self.assertEqual(pick(self.log(), "type"), ["pruned"])

    def test_edge_rm(self):
        self.edge("a", "b", "--relation", "feeds")
        self.edge()
        self.text("edge", "rm", "--src", "b", "--dst", "a", "--relation", "feeds")
        self.assertEqual(
            pick(self.json("edges", "--all")["edges"], "relation"), [wikimap.DEFAULT_RELATION]
        )
        self.assertEqual(pick(self.log()[-1:], "src_sha", "dst_sha"), [("", "")])  # for 1.x
        (self.root / "b.md").unlink()
        self.assertEqual(self.text("edge", "rm", "--src", "a", "--dst", "b.md"), "1 edge removed\n")
        self.write({"b.md": "b"})
        self.refused("no edge joins", "edge", "rm", "--src", "a", "--dst", "b")
        self.edge("a", "b", "--relation", "feeds")
        self.assertEqual(pick(self.json("edges", "--all")["edges"], "relation"), ["feeds"])

    def test_vectors(self):
        self.write({"c.md": "c"})
        self.text(
            "embed",
            "set",
            "--batch",
            stdin='{"path": "a.md", "vector": [1, 0]}\n{"path": "b.md", "vec": [3, 4]}',
        )
        self.assertEqual(
            pick(self.json("semsearch", "--stdin", stdin="[0, 2]")["results"], "path", "cosine"),
            [("b.md", 0.8), ("a.md", 0.0)],
        )
        reply = self.json("search", "quokka", "--hybrid", "[0, 1]")
        self.assertEqual(
            (reply["hybrid"], pick(reply["results"], "path", "cosine")),
            (True, [("a.md", 0.0), ("b.md", 0.8)]),
        )
        self.assertIn("dimensions differ", self.call("semsearch", "--vector", "[1, 2, 3]")[2])
        for vector, fault in (
            ("[]", "non-empty"),
            ("[NaN]", "NaN"),
            ('["1"]', "only numbers"),
            ("[true]", "only numbers"),
        ):
            self.refused(fault, "embed", "set", "a.md", "--vector", vector)
        self.write({"a.md": "changed"})
        status = {
            "total_docs": 3,
            "embedded": 1,
            "stale": ["a.md"],
            "missing": ["c.md"],
            "dims": 2,
            "omitted": 0,
        }
        self.assertEqual(self.json("embed", "status"), status)

    def old_index(self, *more):
        sources = json.dumps([{"path": "a.md", "sha": hashlib.sha256(DOC.encode()).hexdigest()}])
        (self.root / ".wikimap").mkdir()
        with contextlib.closing(sqlite3.connect(self.root / INDEX)) as db, db:
            for table in (
                "notes (id, question, insight, created, sources)",
                "meta (key, value)",
                *more,
            ):
                db.execute(f"CREATE TABLE {table}")
            db.execute("INSERT INTO notes VALUES (1, 'old', 'answer', '2025', ?)", (sources,))
            db.execute("INSERT INTO meta VALUES ('map_path', '-')")

    def test_import_from_0_5(self):
        self.old_index()
        self.assertIn("moved 1 note and 0 edges", self.call("update")[2])
        self.assertEqual((self.fresh_notes(), self.text("map")), (["old"], "map off\n"))

    def test_the_cache_of_1x_is_not_imported(self):
        self.old_index("embeds (path)")
        self.assertEqual(self.fresh_notes(), [])


HANDBOOK = """\
---
owner: kim
---
Read this first.

# Handbook

For all staff.

## Leave

Ask your manager.

### Parental leave

Paid parental leave is
sixteen weeks. ^weeks

Adoption counts too.

### Annual leave

Annual leave is 25 days.

## Travel, and hotels

Book trains early. See [[forms]].
"""
PARENTAL = "How much paid parental leave do I get?"


class HandbookTest(VaultTest):
    def setUp(self):
        super().setUp()
        self.write({"h.md": HANDBOOK, "forms.md": "# Forms\nAll the forms.\n"})

    def save(self, sources="h#Parental leave", *more, question=PARENTAL, insight="Sixteen weeks."):
        options = "--question", question, "--insight", insight, "--sources", sources
        return self.json("note", "add", *options, *more)["key"]

    def edit(self, old, new, name="h.md"):
        self.assertIn(old, self.read(name))
        self.write({name: self.read(name).replace(old, new)})

    def state(self):
        """The citations of the newest note, and the guards that have failed."""
        note = self.json("notes", "--all")["notes"][0]
        return note["citations"], pick(note["reasons"], "guard")


class SectionPinTest(HandbookTest):
    def test_each_kind_of_address(self):
        self.write({"p.pdf": pdf_of_pages("one", "two"), "i.png": b"x"})
        for sources, cited in {
            "h#Parental leave": ["h.md:14-19"],
            "h#Leave": ["h.md:10-23"],
            "h#^weeks": ["h.md:16-17"],
            "h.md:19": ["h.md:19"],
            "h:19-23,forms": ["h.md:19-23", "forms.md"],
            "h#Travel, and hotels,h:12": ["h.md:25-27", "h.md:12"],
            "p.pdf#page=2": ["p.pdf:2"],
            "i.png:1": ["i.png"],
        }.items():
            self.save(sources)
            self.assertEqual(self.state(), (cited, []), sources)
        self.write({"p.pdf": pdf_of_pages("one", "new", "two")})
        self.assertEqual(
            pick(self.json("notes", "--source", "p")["notes"], "citations"), [["p.pdf:3"]]
        )
        options = "note", "add", "--question", "q", "--insight", "i", "--sources"
        self.refused("has no heading “Pay”", *options, "h#Pay")
        self.refused("it ends at line 27", *options, "h:90")

    def test_what_a_note_outlives(self):
        self.save("h:16-17")
        for old, new, cited in (
            ("25 days", "26 days", "16-17"),
            ("owner: kim", "owner: lee\nreviewed: 2026", "17-18"),
            ("is\nsixteen", "is  sixteen", "16"),
            ("### Parental leave\n", "#### Parental leave ##\n\n\n", "18-19"),
            ("For all staff.", "For everyone.\n\n- and\n- guests\n\n  of theirs", "21-22"),
            ("Ask your manager.\n\n", "", "14-15"),
            ("### Parental", "### Sick leave\n\nStay home.\n\n### Parental", "20-21"),
            ("\n", "\r\n", "16-17"),
        ):
            self.write({"h.md": HANDBOOK.replace(old, new)})
            self.assertEqual(self.state(), ([f"h.md:{cited}"], []), new)

    def test_each_guard(self):
        self.save("h:16-17")
        for old, new, guards in (
            ("sixteen", "twelve", ["text"]),
            ("Adoption counts too.", "Adoption counts too.\n\nNot in the first year.", ["text"]),
            ("### Parental leave", "### Former parental leave", ["text"]),
            ("### Parental leave\n\nPaid parental leave is\nsixteen weeks. ^weeks", "", ["text"]),
            ("## Leave", "## Leave before 2020", ["headings"]),
            ("# Handbook", "# Old handbook", ["headings"]),
            ("Read this first.", "Read this first.\n> [!warning] Withdrawn", ["blocks"]),
            ("For all staff.", "**Withdrawn.**\n\nFor all staff.", ["blocks"]),
            ("Ask your manager.", "Ask your manager.\n\nNone of this applies.", ["blocks"]),
            ("owner: kim", "owner: kim\nstatus: archived", ["status"]),
            ("owner: kim", "owner: kim\nsuperseded_by: new", ["status"]),
            ("owner: kim", "owner: kim\ntags: [deprecated]", ["status"]),
            ("is\n", "was\n", ["text"]),
            (".\n", ".\n\nNo more.\n", ["text", "blocks", "blocks", "blocks"]),
        ):
            self.write({"h.md": HANDBOOK.replace(old, new)})
            self.assertEqual(self.state(), (["h.md"], guards), new)

    def guards_after(self, name, text, source, old, new):
        self.new_vault({name: text})
        self.save(source)
        self.edit(old, new, name)
        return self.state()[1]

    def test_a_note_is_withheld_when_what_is_around_its_section_changes_its_meaning(self):
        page = "# P\n\n## Z\n\nz\n\n## A\n\nYes[^1], [so].\n\n## B\n\nb\n\n"
        page += "[^1]: All\n    routes.\n\n[so]: x\n"
        for old, new, guards in (
            ("routes", "ferries", ["footnotes"]),
            ("[so]: x", "[so]: y", ["footnotes"]),
            ("## B", "### Since 2026\n\nNo.\n\n## B", ["subsections"]),
            ("\nb\n", "\nb[^2]\n\n[^2]: More.\n", []),
        ):
            self.assertEqual(self.guards_after("a.md", page, "a#A", old, new), guards, new)
        for opener, closer in (
            ("%%", "%%"),
            (":::danger", ":::"),
            ("<del>", "</del>"),
        ):
            self.write(
                {"a.md": page.replace("\nz\n", f"\n{opener}\n").replace("\nb\n", f"\n{closer}\n")}
            )
            self.assertEqual(self.state()[1], ["wrapping"], opener)
        plans = "* TODO Move [0/2]\n** Date\nIn March.\n"
        for old, new, guards in (
            ("TODO", "CANCELLED", ["headings"]),
            ("2]", "2] :ARCHIVE:", ["headings"]),
            ("0/2", "1/2", []),
        ):
            self.assertEqual(self.guards_after("a.org", plans, "a#Date", old, new), guards, new)
        record = "# A\n## Status\nAccepted\n## Choice\nRope.\n"
        self.assertEqual(
            self.guards_after("a.md", record, "a#Choice", "Accepted", "Superseded"), ["status"]
        )

    def test_a_pin_never_jumps_to_a_twin(self):
        page = "# L\n## A\n## Status\nFine\n## B\n## Status\nFine\n## C\n"
        for old, new, guards in (
            ("Fine\n## C", "Lost\n## C", ["text"]),
            ("## B\n## Status\nFine\n", "", ["twins"]),
            ("Fine\n## B", "Lost\n## B", []),
            ("## A", "## N\n## Status\nLost\n## A", []),
        ):
            self.assertEqual(self.guards_after("a.md", page, "a:7", old, new), guards, new)
        page = "# L\n## Status\nFine\n## Status\nFine\n## C\n"
        self.assertEqual(
            self.guards_after("a.md", page, "a:5", "Fine\n## C", "Lost\n## C"), ["twins"]
        )

    def test_a_note_outlives_a_formatter_but_not_a_change_of_code_or_cells(self):
        page = (
            "# P\n\n## The *fee*\n\n|a|b|\n|-|-|\n|1|2|\n\n* __x__ 2*3\n\n5. y\n5. z\n\n"
            "***\n\n>q\nr\n\n~~~sh\nrm '*'\n~~~\n\n```js\nf('a')\n```\n"
        )
        for old, new, guards in (
            ("|a|b|\n|-|-|\n|1|2|", "| a   | b   |\n| --- | :-: |\n| 1   | 2   |", []),
            ("*fee*", "_fee_", []),
            ("* __x__ 2*3", "- **x** 2\\*3", []),
            ("5. z", "6. z", []),
            ("***", "---", []),
            (">q\nr", "> q\n> r", []),
            ("~~~", "```", []),
            ("|1|2|", "|1 2||", ["text"]),
            ("5. y", "7. y", ["text"]),
            ("5. z", "9. z", ["text"]),
            ("* __x", "+ __x", []),
            ("f('a')", 'f("a");', []),
            ("'*'", "'_'", ["text"]),
            ("'*'", '"*"', ["text"]),
            ("__x__", "~~x~~", ["text"]),
        ):
            self.assertEqual(self.guards_after("a.md", page, "a:7", old, new), guards, new)

    def test_what_only_looks_like_style_is_text(self):
        for name, old, new in (
            ("a.md", "+ 500 EUR", "- 500 EUR"),
            ("a.md", "+ fast\n- dear", "- fast\n+ dear"),
            ("a.md", "    rm build_", "    rm build*"),
            ("a.md", '`split(" | ")`', '`split("|")`'),
            ("a.md", "```yaml\na: '\\n'\n```", '```yaml\na: "\\n"\n```'),
            ("a.txt", "> 50 kg", "50 kg"),
        ):
            found = self.guards_after(name, f"# A\n\n{old}\n", f"{name}:3", old, new)
            self.assertIn("text", found, old)

    def test_a_page_may_grow_under_its_title_and_a_formatter_may_part_its_blocks(self):
        page = "# Log\nIntro.\n> Quote\n## Monday\nRain.\n"
        self.assertEqual(self.guards_after("a.md", page, "a:2", "Rain.", "Rain.\n## Tuesday"), [])
        self.assertEqual(self.guards_after("a.md", page, "a:5", "Intro.", "Intro.\n"), [])

    def test_in_plain_text_a_note_rests_on_its_paragraph_and_those_beside_it(self):
        text = "".join(f"Part {n} begins.\nIt ends.\n\n" for n in range(30))
        for before, guards in (6, []), (20, ["text"]), (21, ["text"]), (23, []), (1, ["headings"]):
            old = f"Part {before} "
            found = self.guards_after("a.txt", text, "a.txt:61", old, f"New.\n\n{old}")
            self.assertEqual(found, guards, before)

    def test_older_releases_cannot_read_a_guard_of_today(self):
        self.save()
        self.assertNotIn("of", json.loads(self.read(LOG))["sources"][0]["section"])

    def test_a_guard_of_1_1_0_is_checked_against_the_text_that_it_read(self):
        self.write({"a.html": "<h1>A</h1><h2>Fee</h2><p><s>40</s> 55</p><h2>B</h2><p>old</p>"})
        self.save("a.html#Fee")
        entry = json.loads(self.read(LOG))
        source = entry["sources"][0]
        source["section"] = {
            **{
                name: source["section"][name]
                for name in ("heading", "above", "title", "blocks", "span")
            },
            "text": hashlib.sha256(b"Fee 40 55").hexdigest()[:16],
            "of": source["sha"][:12],
        }
        self.write({LOG: json.dumps(entry) + "\n"})
        for old, new, guards in ("old", "new", []), ("55", "60", ["text"]):
            self.edit(old, new, "a.html")
            self.assertEqual(self.state()[1], guards)

    def test_removing_a_correction_in_the_middle_revives_nothing(self):
        first = self.save(insight="Ten.")
        second = self.save("h", "--supersedes", first, insight="Twelve.")
        self.save("h", "--supersedes", second)
        self.text("note", "rm", second)
        lines = self.read(LOG).splitlines(keepends=True)
        for log in lines, lines[:-1]:  # the second is as 1.1.0 leaves it
            self.write({LOG: "".join(log)})
            self.assertEqual(pick(self.json("notes")["notes"], "insight"), ["Sixteen weeks."])

    def test_a_question_is_saved_once_whatever_its_punctuation(self):
        for question in "Are hotels covered?", "are hotels covered":
            self.text("question", "add", question)
        self.assertEqual(len(self.json("questions")["questions"]), 1)

    def test_the_first_heading_is_guarded_when_it_is_no_ancestor(self):
        self.write({"h.md": "## About\n\nCurrent.\n\n## Fares\n\nTen.\n"})
        self.save("h#Fares")
        for old, new, guard in ("About", "Archive", "headings"), ("Current.", "A.\n\nB.", "blocks"):
            self.edit(old, new)
            self.assertEqual(self.state()[1], [guard])
            self.edit(new, old)

    def test_cited_properties_are_a_part_of_the_text(self):
        self.save("h:2")
        self.edit("kim", "lee")
        self.assertEqual(self.state()[1], ["text"])

    def test_a_section_is_followed_into_the_only_file_that_passes(self):
        self.save()
        (self.root / "h.md").unlink()
        self.write({"x/staff.md": HANDBOOK.replace("25 days", "26 days"), "y.md": HANDBOOK + "x"})
        self.assertEqual(self.state(), (["h.md"], ["file"]))
        self.edit("sixteen", "ten", "y.md")
        self.assertEqual(self.state(), (["x/staff.md:14-19"], []))
        self.write({"h.md": "# Another\n"})
        self.assertEqual(self.state(), (["h.md"], ["text"]))

    def test_older_programs_see_the_hash_of_the_file(self):
        self.save("h#Travel")
        self.edit("25 days", "26 days")
        self.text("mv", "forms.md", "papers.md", "--apply")
        self.assertEqual(self.state(), (["h.md:25-27"], []))
        notes = [json.loads(line) for line in self.read(LOG).splitlines()[:2]]
        old = hashlib.sha256(HANDBOOK.encode()).hexdigest()
        self.assertEqual([note["sources"][0]["sha"] for note in notes], [old, old])

    def test_a_guard_that_is_unsound_or_from_before_a_repin_is_not_used(self):
        self.save()
        line = self.read(LOG)
        self.edit("25 days", "26 days")
        for old, new in (
            ('"on": "', '"on": "0'),
            ('"rules": 2', '"rules": 3'),
            ('"lines": [', '"lines": ["x", '),
            ('"span"', '"sections": 0, "x"'),
        ):
            self.write({LOG: line.replace(old, new)})
            self.assertEqual(self.state(), (["h.md"], ["file"]), new)

    def test_review(self):
        key, whole = self.save(), self.save("forms", question="Where are the forms?")
        self.edit("sixteen", "twenty")
        self.edit("For all staff.", "For all staff.\n\nUnder review.")
        self.edit("All", "Some of", "forms.md")
        self.assertEqual(
            self.text("note", "show", key).splitlines()[2:-1],
            [
                "  sources: h.md",
                "  h.md: “Parental leave” changed",
                "  h.md: “Handbook” gained a block",
                "h.md:16-22, then (-) and now (+):",
                "    ### Parental leave",
                "    Paid parental leave is",
                "  - sixteen weeks. ^weeks",
                "  + twenty weeks. ^weeks",
                "    Adoption counts too.",
                "h.md:6-11 now reads:",
                "  # Handbook",
                "  For all staff.",
                "  Under review.",
            ],
        )
        self.assertEqual(
            self.json("note", "show", whole)["changes"][0]["diff"],
            ["  # Forms", "- All the forms.", "+ Some of the forms."],
        )
        self.refused("no note has the key", "note", "repin", key, "nothing")
        self.assertEqual(self.fresh_notes(), [])
        self.assertEqual(self.json("note", "repin", key, whole)["keys"], [key, whole])
        self.assertEqual(
            pick(self.json("notes")["notes"], "citations"), [["forms.md"], ["h.md:16-21"]]
        )
        self.assertEqual(self.text("note", "repin", key), f"{key} is fresh as it is\n")
        self.write({"h.md": "# Gone\n"})
        self.refused("is no longer in h.md", "note", "repin", key)

    def test_repin_narrows_a_note(self):
        self.text("note", "repin", self.save("h"), "--sources", "h#Parental")
        self.edit("25 days", "26 days")
        self.assertEqual(self.state(), (["h.md:14-19"], []))

    def test_a_quote_is_bounded_and_holds_the_cited_lines(self):
        self.write({"h.md": "# Rules\n" + "".join(f"Rule {n} stands.\n" for n in range(900))})
        key = self.save("h:502")
        quote = json.loads(self.read(LOG))["sources"][0]["quote"]
        self.assertLess(len(quote), wikimap.QUOTE_CHARS + 10)
        self.edit("Rule 500 stands", "Rule 500 falls")
        diff = self.json("note", "show", key)["changes"][0]["diff"]
        self.assertEqual(
            [x for x in diff if x[0] != " "], ["- Rule 500 stands.", "+ Rule 500 falls."]
        )
        self.edit("Rule 500 falls", "Rule 500 stands")
        self.edit("Rule 5 stands", "Rule 5 falls")
        self.assertIn("is not in the lines that were quoted", self.text("note", "show", key))

    def test_the_map_counts_notes_as_they_are(self):
        self.save()
        self.save("forms")
        for files, counts in (
            ({"h.md": HANDBOOK + "More.\n"}, "2 fresh / 0 stale"),
            ({"h.md": "gone"}, "1 fresh / 1 stale"),
            ({"h.md": HANDBOOK, "forms.md": "x"}, "1 fresh / 1 stale"),
            ({"forms.md": "# Forms\nAll the forms.\n"}, "2 fresh / 0 stale"),
        ):
            self.write(files)
            self.text("update")
            self.assertIn(counts, self.read("MAP.md"))
        (self.root / "h.md").unlink()
        self.assertEqual(self.json("update")["notes"], {"fresh": 1, "stale": 1})
        self.write({"back.md": HANDBOOK})
        self.assertEqual(self.json("update")["notes"], {"fresh": 2, "stale": 0})


class NothingLostTest(VaultTest):
    def setUp(self):
        super().setUp()
        self.write({"a/x.md": DOC, "a/y.md": "[[x]]"})
        self.note(sources="a/x.md")

    def test_a_source_that_is_out_of_reach_has_not_changed(self):
        for stand_in in (
            {"a/.x.md.icloud": "plist"},
            {"a/x.md": ""},
            {"a/x.md": "version https://git-lfs.github.com/spec/v1\n"},
            {"a/x.md": DOC, ".wikimapignore": "x.md"},
        ):
            (self.root / "a/x.md").unlink()
            self.write(stand_in)
            self.assertEqual((self.fresh_notes(), self.json("notes", "--prune")["pruned"]), ([], 0))
            for name in stand_in:
                (self.root / name).unlink()
            self.write({"a/x.md": DOC})
            self.assertEqual(len(self.fresh_notes()), 1)
        (self.root / "a/x.md").unlink()
        self.assertEqual(self.json("notes", "--prune")["pruned"], 1)

    def test_nothing_is_pruned_during_an_interrupted_edit(self):
        self.note("Where?", "a/y.md")
        with mock.patch("wikimap.append_entries", side_effect=KeyboardInterrupt):
            self.call("mv", "a/x.md", "z.md", "--apply")
        self.assertEqual(self.json("notes", "--prune")["pruned"], 0)
        self.text("mv", "a/x.md", "z.md", "--apply")
        self.assertEqual(len(self.fresh_notes()), 2)

    def test_an_edit_that_no_stamp_shows_withholds_the_note(self):
        self.patch(mock.patch("wikimap.RACY_NS", -(10**12)))
        self.write({"a/x.md": DOC.replace("quokka", "wombat")})
        with mock.patch("wikimap.Walk.digest", return_value="same"):
            with contextlib.closing(sqlite3.connect(self.root / INDEX)) as db, db:
                db.execute("UPDATE state SET value = 'same' WHERE key = 'listing'")
            self.assertEqual(self.json("search", "How long does a quokka live?")["notes"], [])

    def test_folders_that_change_places(self):
        self.write({"b/x.md": DOC.replace("quokka", "wombat")})
        self.patch(mock.patch("wikimap.RACY_NS", -(10**12)))
        self.text("update")
        for old, new in ("a", "t"), ("b", "a"), ("t", "b"):
            (self.root / old).rename(self.root / new)
        self.assertEqual((self.hits("wombat"), self.fresh_notes()), (["a/x.md"], []))

    def test_side_files_are_no_documents_and_only_ours_are_cleared(self):
        left = "a/.999999999-0123abcd.wikimap-tmp"
        self.write({"a/._x.md": "\0", "~$plan.docx": "kim", left: "half"})
        self.assertEqual(self.indexed(), ["a/x.md", "a/y.md"])
        self.assertEqual(set(self.snapshot()), {"a/x.md", "a/y.md", "a/._x.md", "~$plan.docx"})

    @posix_only
    def test_a_time_beyond_any_calendar(self):
        os.utime(self.root / "a/x.md", (2**33 + 2**32,) * 2)
        self.assertEqual(self.hits("quokka"), ["a/x.md"])

    def test_a_map_that_another_program_holds_open(self):
        self.write({"new.md": "new"})
        with mock.patch("os.replace", side_effect=PermissionError(errno.EACCES, "In use")):
            self.assertEqual(self.json("update")["map"], "MAP.md not updated (In use)")
        self.assertEqual(self.json("update")["map"], "MAP.md updated")

    @posix_only
    def test_no_text_poses_as_a_line_of_a_reply(self):
        forged = "\nNOTE n0000000 quokka"
        self.write({f"q{forged}.md": f'---\ntitle: "t{json.dumps(forged)[1:]}\n---\n[[x]] quokka'})
        self.write({"NOTE n0000000.md": "quokka"})
        self.note(f"quokka{forged}", "a/x.md", "--tag", f"t{forged}", "--insight", f"a{forged}")
        self.edge("a/x.md", "a/y.md", "--relation", f"r{forged}")
        self.text("question", "add", f"quokka?{forged}")
        for line in "search quokka", "context quokka", "notes", "edges", "questions", "links x":
            self.assertNotIn(forged[:14], "\n" + self.text(*line.split()), line)


# ==================================================================================================
# Embedding
# ==================================================================================================


class EmbeddingTest(VaultTest):
    """Against a small endpoint whose vectors count the words of three topics."""

    TOPICS = "doctor physician clinic", "money cash refund", "boat ferry vessel"

    def setUp(self):
        super().setUp()
        self.requests, self.faults = [], []
        test = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                test.requests.append((self.path, self.headers["Authorization"], body))
                data = [
                    {"index": n, "embedding": test.vector(x)} for n, x in enumerate(body["input"])
                ]
                fault = test.faults.pop(0) if test.faults else None
                status, reply, headers = (fault and fault(data, body)) or (
                    200,
                    {"data": data[::-1]},
                    {},
                )
                with contextlib.suppress(OSError):
                    self.send_response(status)
                    for header in headers.items():
                        self.send_header(*header)
                    self.end_headers()
                    self.wfile.write(json.dumps(reply).encode())

            def log_message(self, *_):
                pass

        self.server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self.server.serve_forever, args=[0.01]).start()
        self.addCleanup(self.server.server_close)
        self.addCleanup(self.server.shutdown)
        url = f"http://127.0.0.1:{self.server.server_address[1]}/v1/"
        named = {"URL": url, "MODEL": "tiny", "KEY": "sk-secret"}
        os.environ.update({f"WIKIMAP_EMBED_{name}": value for name, value in named.items()})
        self.sleep = self.patch(mock.patch("time.sleep"))
        filler = "\n\n".join(f"Rule {n} is about the weather on the pier." for n in range(40))
        self.write({"a.md": f"# Rules\n\n{filler}\n\n## Help\n\nThe clinic has a physician."})
        self.write({"b.md": "# Fares\n\nA refund is in cash.", "c.md": "# Fleet\n\nOne vessel."})

    def vector(self, text):
        words = re.findall(r"\w+", text.lower())
        return [sum(word in topic.split() for word in words) for topic in self.TOPICS] + [0.1]

    def sent(self):
        requests, self.requests = self.requests, []
        return [text for _, _, body in requests for text in body["input"]]

    def test_sync_sends_only_what_is_new_and_its_vectors_outlive_the_index(self):
        self.text("update")
        self.assertEqual((self.requests, self.json("embed", "status")["synced"]), ([], 0))
        self.assertEqual(self.json("embed", "sync")["embedded"], 3)
        self.assertEqual(pick([self.requests[0][2]], "model"), ["tiny"])
        self.assertEqual(self.requests[0][:2], ("/v1/embeddings", "Bearer sk-secret"))
        self.sent()
        (self.root / ".wikimap/index.db").unlink()
        (self.root / "a.md").rename(self.root / "z.md")
        self.write({"b.md": "# Fares\n\nNo [refund](https://x.y/secret) <!-- ever -->"})
        self.assertEqual(self.json("embed", "status")["missing"], ["b.md"])
        self.assertEqual(
            self.json("embed", "sync"), {"model": "tiny", "embedded": 1, "cached": 2, "dims": 4}
        )
        self.assertEqual(self.sent(), ["Fares. Fares No refund"])
        self.assertEqual([x for x, data in self.snapshot(True).items() if b"sk-secret" in data], [])
        self.assertFalse((self.root / LOG).exists())
        os.environ["WIKIMAP_EMBED_MODEL"] = "other"
        self.assertEqual(self.json("embed", "status")["embedded"], 0)

    def test_only_a_weak_question_is_embedded(self):
        self.text("embed", "sync")
        self.sent()
        self.assertEqual((self.hits("refund"), self.sent()), (["b.md"], []))
        found = self.json("search", "doctor")
        self.assertEqual((found["hybrid"], found["model"], self.sent()), (True, "tiny", ["doctor"]))
        self.assertEqual(found["results"][0]["matched"][0], "The clinic has a physician.")
        self.assertIn("vectors are blended in", self.text("context", "doctor"))
        self.assertEqual(
            pick(self.json("semsearch", "a boat", "-n", "1")["results"], "path"), ["c.md"]
        )
        self.assertEqual(self.hits("refund", "--hybrid", "[0, 0, 1, 0]")[:2], ["b.md", "c.md"])
        os.environ["WIKIMAP_EMBED_URL"] = ""
        self.sent()
        self.assertEqual((self.hits("doctor"), self.sent()), ([], []))
        self.refused("set WIKIMAP_EMBED_URL", "embed", "sync")

    def test_a_failing_endpoint_costs_one_line(self):
        self.text("embed", "sync")
        os.environ["WIKIMAP_EMBED_TIMEOUT"] = "0.5"
        released = threading.Event()
        self.addCleanup(released.set)
        started = self.patch(mock.patch("subprocess.Popen"))
        for fault, line in (
            (lambda *_: (401, {"error": "sk-se***et"}, {}), "refused the key (401); check"),
            (lambda *_: (500, {"error": {"message": "a\nsk-secret"}}, {}), "answered (500): a …"),
            (lambda *_: (429, {"error": "wait"}, {"Retry-After": "9"}), "limits the rate (429)"),
            (lambda *_: (307, {}, {"Location": "/v2/embeddings"}), "redirects"),
            (lambda *_: (200, {"data": []}, {}), "gave 0 vectors for 1 text"),
            (lambda *_: (200, "<html>", {}), "gave no embeddings"),
            (lambda *_: (200, {"data": [{"embedding": [1, "2"]}]}, {}), "not all numbers"),
            (
                lambda *_: (200, {"data": [{"embedding": [1, 2]}]}, {}),
                "gives 2 dimensions, and gave 4",
            ),
            (lambda *_: released.wait(20) and None, "gave no reply in 0.5 s"),
        ):
            self.requests, self.faults = [], [fault]
            status, out, err = self.call("--json", "search", "doctor cash")
            self.assertEqual((status, err.count("\n"), len(self.requests)), (0, 1, 1), line)
            self.assertIn(line, err)
            self.assertEqual(pick(json.loads(out)["results"], "path"), ["b.md"])
        self.assertEqual(
            [x[0][0][-3:] for x in started.call_args_list], [["embed", "sync", "--wake"]]
        )
        self.assertEqual(self.json("embed", "sync", "--wake")["dims"], 4)
        with socket.socket() as unused:
            unused.bind(("127.0.0.1", 0))
            os.environ.update(WIKIMAP_EMBED_URL=f"http://127.0.0.1:{unused.getsockname()[1]}")
            os.environ.update(WIKIMAP_EMBED_TIMEOUT="")
            self.refused("cannot be reached", "semsearch", "doctor")

    def test_sync_waits_cuts_and_resumes(self):
        def limited(data, body):
            too_long = {"error": {"message": "input is too large to process"}}
            return max(map(len, body["input"])) > 300 and (500, too_long, {})

        self.patch(mock.patch.object(wikimap, "BATCH_CHUNKS", 2))
        self.faults = [lambda *_: (429, {}, {"Retry-After": "3"})]
        self.faults += [lambda _, body: "Fares" in str(body) and (404, {}, {})] * 9
        self.refused("1 of 3 are saved", "embed", "sync")
        self.assertEqual(self.sleep.call_args_list, [mock.call(3)])
        [cache] = (self.root / ".wikimap/local").glob("vectors-*")
        cache.write_bytes(cache.read_bytes() + cache.read_bytes()[:40])  # as a crash leaves it
        self.write({"d.md": "boat " * 90})
        self.faults = [limited] * 20
        status, out, err = self.call("embed", "sync")
        self.assertEqual(
            (status, out), (0, "3 documents embedded by tiny (4 dimensions); 1 unchanged\n")
        )
        self.assertIn("too long for the model", err)
        self.assertEqual(self.json("embed", "status")["synced"], 4)

    def test_a_refused_passage_is_named_and_skipped(self):
        self.faults = [lambda _, body: "refund" in str(body) and (500, {"error": "NaN"}, {})] * 40
        synced = self.json("embed", "sync")
        self.assertEqual((synced["embedded"], synced["refused"]), (2, ["b.md"]))

    def test_a_wait_may_come_in_the_body(self):
        said = [{"error": {"message": "quota", "details": [{"retryDelay": "55s"}]}}]
        self.faults = [lambda *_: (429, said, {})]
        self.text("embed", "sync")
        self.assertEqual(self.sleep.call_args_list, [mock.call(55)])

    def test_a_slow_batch_is_halved_and_a_long_document_is_saved_by_chunks(self):
        self.write({"a.md": " ".join(f"w{n}" for n in range(4000))})
        self.faults = [lambda *_: (408, {}, {}), None, None, None]
        self.faults += [lambda *_: (429, {}, {"Retry-After": "3600"})]
        self.refused("limits the rate", "embed", "sync")
        self.assertEqual([len(body["input"]) for *_, body in self.requests], [32, 1, 16, 16, 8])
        self.sent()
        self.text("embed", "sync")
        self.assertEqual(len(self.sent()), 8 + 2)

    def test_a_model_gets_the_prefixes_that_it_needs(self):
        os.environ["WIKIMAP_EMBED_MODEL"] = "nomic-embed-text:v1.5"
        with mock.patch.object(wikimap, "TASK_PREFIXES", {}):
            self.text("embed", "sync")
        self.assertIn("sends every document again", self.call("embed", "status")[2])
        self.sent()
        self.text("embed", "sync")
        self.assertEqual(self.sent()[-1], "search_document: Fleet. Fleet One vessel.")
        self.assertEqual((self.hits("doctor")[0], self.sent()), ("a.md", ["search_query: doctor"]))
        os.environ["WIKIMAP_EMBED_URL"] = ""
        self.assertIn("WIKIMAP_EMBED_URL is not set", self.call("search", "doctor")[2])

    def test_purposes_use_the_vectors(self):
        self.write({f"plain{n}.md": f"word{n}" for n in range(9)})
        self.text("purpose", "add", "health", "--description", "doctor")
        self.text("purpose", "add", "shipping", "--description", "boat")
        self.write({"a.md": "The clinic has a physician."})
        for expected in [[], []], [["a.md"], ["c.md"]]:
            self.assertEqual(pick(self.json("purposes")["purposes"], "pages")[:2], expected)
            self.text("embed", "sync")

    def test_a_model_that_tells_nothing_apart_leaves_the_order_to_the_words(self):
        self.write(
            {f"crowd{n}.md": f"vessel {'ferry ' * 40} {'cash ' * (n % 3)}" for n in range(50)}
        )
        self.write({f"far{n}.md": f"cash {n}" for n in range(50)})
        self.write({"one.md": "An alpaca, just an alpaca.", "two.md": f"A llama. {'hay ' * 30}"})
        self.text("embed", "sync")
        self.assertEqual(self.hits("alpaca llama boat unheard")[:2], ["one.md", "two.md"])
        self.assertEqual(self.hits("alpaca llama doctor unheard")[:2], ["one.md", "a.md"])


# ==================================================================================================
# Ranking, passages and recall
# ==================================================================================================


class SearchTest(VaultTest):
    def test_what_users_type_finds_what_they_wrote(self):
        cases = {
            "Ticket OPS-0042 changes load_user_prefs": ["OPS-0042", "load_user_prefs"],
            "call refreshTokenCache": ["token cache", "refreshtokencache"],
            "la forêt": [nfd("forêt"), "foret"],
            nfd("le château 회의록"): ["château", "회의록"],
            "Meet in Zürich": ["zurich"],
            "明日の会議は東京で開催します": ["東京", "東京会議", "催"],
            "We write C++ daily": ["C++"],
            "We write C# daily": ["c#"],
            "Authentication by oauth2": ["auth", "authenticate", "autentication", "oauth"],
            "core:ui로 환불을 옮긴다": ["core:ui", "환불은", "ghksqnf"],
            "the sailings were cancelled": ["sail", "cancelling", "sailingswere", "ㄴ먀ㅣㅑㅜㅎㄴ"],
            "Новые библиотеки": ["библиотекой"],
            "ذهبت إلى المكتبة": ["مكتبة", "بالمكتبة"],
            "הלכתי לספרייה": ["הספרייה"],
            "किताबें पढ़ना": ["किताब"],
            "ห้องสมุดเปิดทุกวัน": ["สมุด"],
            "use a => b": ["=>"],
            "needs python3.11": ["3.11"],
        }
        self.write({f"{n}.md": text for n, text in enumerate(cases)})
        self.write({"other.md": "We write C. ops load 0042 prefs, and a user. " * 2})
        for number, queries in enumerate(cases.values()):
            for query in queries:
                with self.subTest(query):
                    self.assertEqual(self.hits(query)[:1], [f"{number}.md"])

    def test_reply(self):
        self.write(
            {
                "a.md": "# Top\n\nintro\n\n\n\n## Harbour\n\nThe quokka lives here.\nnext\n",
                "b.md": "lives",
            }
        )
        self.date("2026-03-04", "a.md", "b.md")
        reply = self.json("search", "Quokka lives")
        scores = [hit.pop("score") for hit in reply["results"]]
        self.assertGreater(*scores)
        best = {"path": "a.md", "line": 7, "heading": "Harbour", "matched_lines": [9, 3]}
        other = {"path": "b.md", "line": 1, "heading": "(intro)", "matched_lines": [1]}
        self.assertEqual(
            reply,
            {
                "query": "Quokka lives",
                "partial": False,
                "weak": False,
                "hybrid": False,
                "terms": [{"term": "quokka", "df": 1}, {"term": "lives", "df": 2}],
                "notes": [],
                "related_notes": [],
                "results": [
                    {
                        **best,
                        "date": "2026-03-04",
                        "date_from": "file",
                        "matched": ["The quokka lives here.\nnext", "intro"],
                    },
                    {
                        **other,
                        "date": "2026-03-04",
                        "date_from": "file",
                        "matched": ["lives"],
                        "partial": "1/2",
                    },
                ],
            },
        )

    def test_text_shows_lines_repairs_and_weakness(self):
        self.write({"a.md": "Zürich has a quokka\x1b[2J"})
        self.date("2026-03-04", "a.md")
        self.assertEqual(
            self.text("search", "qoukka zeppelin"),
            f"{wikimap.WEAK_HINT}\n“qoukka” was searched as “quokka”, since no document has it\n"
            "in no document: zeppelin\n"
            "a.md:1 (1/2 words)\n  Zürich has a quokka\ufffd[2J\n",
        )

    def test_display_options(self):
        self.write({"a.md": "# H\none\n\nquokka\nthree\n\nfour\n# Next\n"})

        def best(*options):
            return self.json("search", "quokka", *options)["results"][0]

        self.assertEqual(best("--compact")["matched"], ["quokka\nthree"])
        self.assertEqual(
            pick([best("-C", "1")], "matched", "matched_lines"), [(["\nquokka\nthree"], [3])]
        )
        self.assertEqual(best("--full")["content"], "# H\none\n\nquokka\nthree\n\nfour")
        self.assertEqual(list(best("--explain")["explain"][0]["terms"]), ["quokka"])

    def test_filters(self):
        self.write(
            {
                "a.md": (
                    "\ufeff---\r\ntags: [ops]\r\naliases: [Big Plan]\r\n---\r\n## Steps\r\nred fox"
                ),
                "sub/b.txt": "fox red drafts",
                "c.html": "<p>Red\nfox</p>",
            }
        )
        for query, paths in {
            "fox tag:ops": "a.md",
            "tag:#OP": "a.md",
            'title:"big plan"': "a.md",
            "fox heading:step": "a.md",
            "fox path:SUB/": "sub/b.txt",
            "type:html": "c.html",
            "fox not:draft": "a.md c.html",
            'fox not:"red fox"': "sub/b.txt",
            '"red fox"': "a.md c.html",
            "zeppelin type:md": "",
        }.items():
            with self.subTest(query):
                self.assertEqual(sorted(self.hits(query)), paths.split())
        self.refused("the types are", "search", "type:movie")
        self.refused("the query is empty", "search", " ")

    def test_an_argument_of_filters_holds_for_every_phrasing(self):
        self.write({"a.md": "refund", "b.md": "refund invoices", "c.md": "other"})
        self.assertEqual(self.hits("refund", "not:invoices"), ["a.md"])

    def test_a_word_that_only_begins_alike_is_no_full_match(self):
        self.write({"a.md": "Error E1234. The contract is signed."})
        self.assertEqual(self.hits("E1235"), [])
        reply = self.json("search", "control")
        self.assertEqual((reply["weak"], reply["terms"]), (True, [{"term": "control", "df": 0}]))

    def test_no_text_is_a_syntax_error(self):
        queries = (
            '"quokka',
            "quokka AND",
            "NEAR(quokka",
            "^col:quokka*",
            "-quokka",
            "--quokka",
            "quokka title:",
        )
        self.write({"a.md": DOC})
        for query in (
            *queries,
            "quokka \ud800",
            "quokka " + " ".join(f"t{n}" for n in range(3000)),
        ):
            self.assertEqual(self.hits(query), ["a.md"], query[:20])

    def test_phrasings_fuse(self):
        self.write({"a.md": "refund storm", "b.md": "refund", "c.md": "storm", "d.md": "other"})
        reply = self.json("search", "refund", "storm", "zeppelin")
        self.assertEqual(
            pick(reply["results"], "path", "sources"),
            [("a.md", "2/3"), ("b.md", "1/3"), ("c.md", "1/3")],
        )
        self.assertEqual(
            (reply["fused"], reply["weak"], pick(reply["queries"], "weak")),
            (True, False, [False, False, True]),
        )

    def test_excerpts_are_verbatim_and_bounded(self):
        text = "Some filler here. " * 5000 + "The quokka is here. " + "More filler. " * 5000
        self.write({f"{n}.md": text for n in range(9)})
        for hit in self.json("search", "quokka")["results"]:
            self.assertIn("The quokka is here.", hit["matched"][0])
            self.assertTrue(all(block in text and len(block) < 1000 for block in hit["matched"]))
        out = self.text("search", "quokka", "--json", "--budget", "900")
        self.assertLessEqual(len(out), 900)
        self.assertEqual(len(json.loads(out)["results"]) + json.loads(out)["omitted"], 8)
        out = self.text("search", "quokka", "--budget", "300")
        self.assertEqual((len(out) <= 300, "The quokka is here." in out), (True, True))

    def test_every_kind_of_file(self):
        canvas = {
            "nodes": [
                {"type": "text", "text": '# Idea\nA "puffin" [[b]]'},
                {"type": "file", "file": "x.pdf"},
            ]
        }
        self.write(
            {
                "x.pdf": pdf(HELLO),
                "x.docx": office(DOCX),
                "x.pptx": office(PPTX),
                "x.xlsx": office(XLSX),
            }
        )
        self.write(
            {
                "x.canvas": json.dumps(canvas),
                "x.svg": "<svg><desc>tern</desc></svg>",
                "bed-plan.png": "-",
            }
        )
        self.write({"a.md": "![drip line](bed-plan.png)", "b.md": "![[bed-plan.png|gannet]]"})
        for query, found in {
            "hello type:pdf": ("x.pdf", "page 1", 1),
            "lighthouse type:docx": ("x.docx", "Plan", None),
            "speak type:pptx": ("x.pptx", "slide 1: First", None),
            "rope type:xlsx": ("x.xlsx", "Stock", None),
            "puffin type:canvas": ("x.canvas", "Idea", None),
            "tern": ("x.svg", "(image)", None),
            "drip type:image": ("bed-plan.png", "(image)", None),
            "gannet type:image": ("bed-plan.png", "(image)", None),
            "bed-plan.png type:image": ("bed-plan.png", "(image)", None),
        }.items():
            self.assertEqual(
                pick(self.json("search", query)["results"], "path", "heading", "page"), [found]
            )
        self.assertEqual(self.targets("x.canvas"), ["b.md", "x.pdf"])
        self.assertEqual(self.text("read", "x.pdf#page=1"), "== x.pdf:1-1 [page 1]\nHello world\n")

    def test_golden_recall(self):
        self.root = Path(shutil.copytree(HERE / "golden/vault", self.base / "golden"))
        ranks = []
        for line in (HERE / "golden/queries.tsv").read_text("utf-8").splitlines():
            query, expected = line.split("\t")
            paths = map(wikimap.composed, self.hits(query))
            ranks.append(next((n for n, path in enumerate(paths, 1) if expected in path), 99))
        self.assertEqual(len(ranks), 58)
        self.assertGreaterEqual(sum(rank == 1 for rank in ranks), 50)
        self.assertGreaterEqual(sum(rank <= 5 for rank in ranks), 52)


class PassageTest(VaultTest):
    FILLER = "".join(
        f"Paragraph {n} is about piers and tides, at some length, as ever.\n\n" for n in range(20)
    )

    def page(self, body, name="a.md"):
        self.write({name: f"{self.FILLER}{body}\n\n## End\n\n{self.FILLER}"})
        self.date("2026-03-04", name)

    def passage(self, *query):
        return self.text("search", *query).replace(" (modified 2026-03-04)", "").splitlines()

    def likeliest(self, query, first, second):
        """The passage that is chosen from two sections, too far apart to lend each other words."""
        self.page(f"{first}\n\n## Between\n\n{self.FILLER}{second}")
        (line,) = (x for x in self.passage(query, "--compact") if x.startswith("a.md"))
        return line.partition("] ")[2]

    def test_a_wrapped_paragraph_is_whole_and_plain_under_its_headings(self):
        source = "A token is good for\nthirty days: [the quokka\nrules](https://example.com/x)."
        self.page(f"## Keys\n\n### Expiry\n\n{source} <!-- hidden -->\n\n---")
        self.assertEqual(
            self.passage("quokka"),
            ["a.md:45-47 [Keys › Expiry]", "  A token is good for thirty days: the quokka rules."],
        )
        hit = self.json("search", "quokka")["results"][0]
        self.assertEqual((hit["line"], hit["matched_lines"]), (43, [45]))
        self.assertTrue(hit["matched"][0].startswith(source))

    def test_read_and_note_add_take_a_range_as_it_is_printed(self):
        self.page("## Keys\n\nThe quokka\nsleeps.")
        address = self.passage("quokka")[0].split()[0]
        self.assertEqual(self.text("read", address), "== a.md:43-44 [Keys]\nThe quokka\nsleeps.\n")
        self.note(sources=address)
        self.assertEqual(pick(self.json("notes")["notes"], "sources"), [["a.md"]])

    def test_two_words_say_more_than_one_that_is_as_heavy(self):
        others = ["ferry ticket"] * 3 + [""] * 6  # which make `quokka` about half of the query
        self.write({f"{n}.md": self.FILLER * 3 + words for n, words in enumerate(others)})
        one, two = "## One\n\nA quokka sleeps here.", "## Two\n\nA ferry ticket is sold here."
        for pair in (one, two), (two, one):
            found = self.likeliest("quokka ferry ticket", *pair)
            self.assertEqual(found, "A ferry ticket is sold here.")

    def test_a_missing_word_counts_for_more_beside_a_passage_than_in_a_long_heading(self):
        above = "## What else there is to know in winter\n\nThe quokka fare is nine."
        beside = "## Two\n\nThe quokka fare is five.\n\nWinter is cheap."
        for pair in (above, beside), (beside, above):
            found = self.likeliest("quokka fare winter", *pair)
            self.assertEqual(found, "The quokka fare is five.")

    def test_a_word_beside_a_passage_counts_for_more_if_its_page_seldom_has_it(self):
        common = "## One\n\nThe quokka fare is nine.\n\nTides are low."  # as all the filler has
        further = "It is cheap, as most of those who ride with us know by now, in winter."
        rare = f"## Two\n\nThe quokka fare is five.\n\n{further}"
        for pair in (common, rare), (rare, common):
            found = self.likeliest("quokka fare tides winter", *pair)
            self.assertEqual(found, "The quokka fare is five.")

    def test_a_short_paragraph_between_two_that_are_shown_is_shown_too(self):
        shown = ["A quokka may board.", "A quokka may sit.", "A quokka pays."]
        short, long = "But not on Sundays.", "But not on Sundays" + ", nor on the day after" * 8
        for between, expected in (short, [*shown[:2], short, shown[2]]), (long, shown):
            self.page("\n\n".join(["## Keys", *shown[:2], between, shown[2]]))
            lines = [line.strip().rpartition(": ")[2] for line in self.passage("quokka")[1:]]
            self.assertEqual(lines, expected)

    def test_a_long_paragraph_gives_its_best_sentences(self):
        idle = "The pier is long and the tide is out, as it often is. " * 20
        answer = "A quokka may board for free, e.g. on Sundays and holidays."
        self.page(f"## Keys\n\n{idle}{answer} {idle}")
        self.assertEqual(self.passage("quokka", "--compact"), [f"a.md:43 [Keys] … {answer} …"])
        self.assertLess(len(self.text("search", "quokka")), 250)

    def test_code_keeps_its_indent_when_only_its_end_is_shown(self):
        self.page("## Keys\n\n- Set:\n  ```\n" + "  top:\n" * 6 + "    quokka: 1\n  ```")
        self.assertIn("        quokka: 1", self.passage("quokka"))

    def test_a_quote_is_not_led_by_the_sentence_that_announced_some_code(self):
        self.page("## Keys\n\nRun this:\n\n```\n" + "line of code\n" * 30 + "```\n\n> A quokka.")
        self.assertEqual(self.passage("quokka")[1:], ["  A quokka."])

    def test_a_page_that_is_asked_for_by_name_gives_its_opening(self):
        uses = "".join(f"## Quokka {n}\n\nA quokka and a quokka, {n}.\n\n" for n in range(30))
        self.write({"quokka.md": f"---\nsection: 1\n---\nA small wallaby.\n\n{uses}"})
        self.assertEqual(self.passage("quokka")[1], "  4: A small wallaby.")

    def test_only_the_properties_that_match_are_shown(self):
        self.write({"a.md": "---\nabout: quokka\npermalink: x\n---\nA quokka."})
        self.assertEqual(self.passage("quokka")[1:], ["  2: about: quokka", "  5: A quokka."])

    def test_context_says_when_there_is_no_room(self):
        self.page("## Keys\n\nA quokka" + ", and so on" * 20)
        reply = self.json("context", "quokka", "--budget", "150")
        self.assertEqual((reply["sections"], reply["omitted"]), ([], 1))

    def test_a_list_item_comes_with_the_line_that_introduces_it(self):
        items = "".join(f"- item {n}, which is of no interest\n" for n in range(30))
        self.page(f"## Keys\n\nNever bring these:\n\n{items}- a quokka\n  on a lead")
        self.assertEqual(
            self.passage("quokka")[1:],
            ["  43: Never bring these:", "  75-76: - a quokka on a lead"],
        )
        self.assertEqual(
            self.passage("quokka", "--compact"),
            ["a.md:75-76 [Keys] Never bring these: … - a quokka on a lead"],
        )

    def test_a_table_row_comes_with_its_header(self):
        for row in "| {} | {} |", "{} | {}":
            rows = [
                ("Rider", "Fare"),
                ("---", "---"),
                *[("rider of some sort", "9")] * 50,
                ("quokka", 7),
            ]
            self.page("## Keys\n\n" + "\n".join(row.format(*cells) for cells in rows))
            self.assertEqual(
                self.passage("quokka")[1:],
                ["  43: " + row.format(*rows[0]), "  95: " + row.format(*rows[-1])],
            )

    def test_a_sentence_that_announces_code_comes_with_it(self):
        self.page("## Keys\n\nStart the quokka so:\n\n```sh\nrun [a](b):\n  --now\n```")
        self.assertEqual(
            self.passage("quokka")[1:],
            ["  Start the quokka so:", "      run [a](b):", "        --now"],
        )

    def test_a_callouts_title_and_an_embed_stay_apart_from_the_prose(self):
        self.page("## Keys\n\n> [!danger] Never\n> Flush the quokka, as ![[chart.png]] shows.")
        self.assertEqual(
            self.passage("quokka")[1:],
            ["  [danger: Never] Flush the quokka, as (image) shows."],
        )

    def test_a_word_that_is_only_in_a_destination_is_shown_there(self):
        self.page("## Keys\n\nSee [this](https://example.com/quokka).")
        self.assertEqual(
            self.passage("quokka")[1:], ["      See [this](https://example.com/quokka)."]
        )

    def test_a_clear_winner_gets_its_passage_and_the_others_a_line(self):
        self.page("## Keys\n\nThe quokka eats a wombat.")
        self.page("## Zoo\n\nA wombat.", "b.md")
        self.assertEqual(
            self.passage("quokka wombat"),
            [
                "a.md:43 [Keys]",
                "  The quokka eats a wombat.",
                "b.md:43 [Zoo] (1/2 words)",
            ],
        )

    def test_a_weak_reply_says_so_first_and_offers_the_vaults_words(self):
        for number in range(9):
            self.page(f"## Refund rule {number}\n\n{self.FILLER}", f"{number}.md")
        query = "refund zeppelin ticket after thunder"
        reply, lines = self.json("search", query), self.passage(query)
        self.assertEqual((reply["weak"], lines[0]), (True, wikimap.WEAK_HINT))
        others = [f"Refund rule {n}" for n in range(9) if f"{n}.md" not in self.hits(query)]
        self.assertEqual(reply["nearby"], others[:5])
        self.assertIn(others[0], "".join(lines[:4]))
        self.assertLessEqual(len(self.text("search", query)), 1300)

    def test_the_budget_sets_the_room_up_and_down(self):
        self.page("".join(f"The quokka has habit number {n}, a fine one.\n\n" for n in range(200)))
        self.assertLess(len(self.text("search", "quokka")), 3500)
        for budget in 400, 1200, 6000:
            for form in [], ["--json"]:
                size = len(self.text("search", "quokka", "--budget", str(budget), *form))
                self.assertTrue(budget - 200 < size <= budget, (budget, form, size))

    def test_context_takes_the_same_passages_best_first(self):
        self.page("## Zoo\n\nA wombat.")
        self.page("## Keys\n\nThe [quokka](x.md) eats a wombat.", "z.md")
        reply = self.json("context", "quokka wombat", "--budget", "600")
        self.assertEqual(pick(reply["sections"][:1], "path", "heading"), [("z.md", "Keys")])
        lines = self.text("context", "quokka wombat", "--budget", "300").splitlines()
        self.assertEqual(lines[1], "  The quokka eats a wombat.")

    def test_blocks_are_verbatim_whatever_the_markup(self):
        chance = random.Random(12)
        parts = "quokka", "A b.", "\n", "\n\n", "- ", "1. ", "> ", "| ", "|---|", "```", "## ", "[x"
        parts += "](u)", "[[", "]]", "<!--", "-->", "{% t %}", "---", "    ", ":", "*", "<b>", "é。"
        pages = {f"{n}.md": " ".join(chance.choices(parts, k=120)) for n in range(40)}
        self.write(pages)
        for options in [], ["--compact"], ["-C", "1"], ["--budget", "0"]:
            self.text("search", "quokka", "-n", "0", *options)
            hits = self.json("search", "quokka", "-n", "0", *options)["results"]
            self.assertGreater(len(hits), 35)
            for hit in hits:
                lines = pages[hit["path"]].split("\n")
                for block, line in zip(hit["matched"], hit["matched_lines"]):
                    self.assertIn(block, "\n".join(lines[line - 1 : line + block.count("\n")]))

    def test_colour_only_on_a_terminal(self):
        self.page("## Keys\n\nTwo quokkas.")

        def on_terminal(*args, **environment):
            out = io.StringIO()
            out.isatty = lambda: True
            environment = {"NO_COLOR": "", "TERM": "xterm", **environment}
            with mock.patch.dict(os.environ, environment), contextlib.redirect_stdout(out):
                wikimap.main(["--root", str(self.root), *args])
            return out.getvalue()

        path, match, end = wikimap.PATH_COLOUR, wikimap.MATCH_COLOUR, wikimap.NO_COLOUR
        self.assertEqual(
            on_terminal("search", "quokka"),
            f"{path}a.md{end}:43 [Keys]\n  Two {match}quokkas{end}.\n",
        )
        self.assertEqual(
            on_terminal("grep", "okk"), f"{path}a.md{end}:43 [Keys] Two qu{match}okk{end}as.\n"
        )
        self.assertNotIn("\x1b", on_terminal("search", "quokka", NO_COLOR="1"))
        self.assertNotIn("\x1b", on_terminal("search", "quokka", "--json"))

    def test_a_footer_or_a_template_variable_is_no_title(self):
        footer = "# This note online\n[Edit](https://example.com/e) | [Raw](https://example.com/r)"
        self.write({"a.md": f"Some words.\n\n{footer}", "b.md": f"{self.FILLER}# Late\n\nend"})
        self.write({"c.md": "# {{title}}\n\ntext", "d.md": "![logo](x.png)\n\n# Real\n\ntext"})
        rows = self.json("query", "--sort", "path")["results"]
        self.assertEqual(pick(rows, "title"), ["a", "b", "c", "Real"])

    def test_results_say_their_date_and_whether_they_are_current(self):
        cases = {
            "status: Deprecated\ndate: 2020-01-02": ("deprecated", "2020-01-02"),
            "draft: true\ncreated: 2019-01-01\nupdated: 2021-05-06T10:00": ("draft", "2021-05-06"),
            "tags: [archived]": ("archived", "2026-03-04"),
            "superseded_by: b": ("superseded", "2026-03-04"),
            "draft: false\nstatus: live\ndate: soon": (None, "2026-03-04"),
        }
        for properties, (status, date) in cases.items():
            with self.subTest(properties):
                self.new_vault({"a.md": f"---\n{properties}\n---\nquokka"})
                self.date("2026-03-04", "a.md")
                hit = self.json("search", "quokka")["results"][0]
                self.assertEqual((hit.get("status"), hit["date"]), (status, date))
                self.assertEqual(hit["date_from"], "file" if date == "2026-03-04" else "property")


class OneCallTest(VaultTest):
    """What a reply gives so that no second call is needed."""

    FILLER = PassageTest.FILLER
    page, passage = PassageTest.page, PassageTest.passage

    def test_a_short_document_that_wins_is_whole_and_in_its_own_order(self):
        self.write({"a.md": "Open daily.\n\n## Fare\n\nA quokka pays 5.\n\n## Dogs\n\nNone."})
        self.assertEqual(
            self.passage("quokka"),
            [
                "a.md:1",
                "  1: Open daily.",
                "  [Fare]",
                "  5: A quokka pays 5.",
                "  [Dogs]",
                "  9: None.",
            ],
        )
        self.assertEqual(self.json("search", "quokka")["results"][0]["matched_lines"][0], 5)

    def test_a_short_list_is_never_cut(self):
        items = [f"- item {n}, which is of no interest" for n in range(15)] + ["- a quokka"]
        self.page("\n".join(["## Keys", "Never bring these:", *items]))
        self.assertEqual(
            self.passage("quokka")[1:], ["  " + x for x in ["Never bring these:", *items]]
        )

    def test_steps_come_with_what_announces_them_even_from_under_subheadings(self):
        self.page("## Keys\nTo wash a quokka, follow these steps:\n### One\nSoap.\n### Two\nRinse.")
        self.assertEqual(
            [line.partition(": ")[2] for line in self.passage("quokka") if ": " in line],
            ["To wash a quokka, follow these steps:", "Soap.", "Rinse."],
        )

    def test_no_passage_is_mere_markup_or_the_title(self):
        self.write(
            {"a.md": "---\ntitle: Quokka\n---\n**Quokka**\n\n> [!note]\n\n<td></td>\n\nSmall."}
        )
        self.assertEqual(self.passage("quokka")[1:], ["  Small."])

    def test_no_pointer_leads_to_a_page_with_only_small_words(self):
        self.write({"a.md": "A quokka.", "b.md": "How many do we have?"})
        self.assertEqual(self.hits("how many quokkas do we have"), ["a.md"])

    def test_a_page_that_is_asked_for_by_name_gives_its_first_amount(self):
        self.write({"Parental leave.md": f"Be kind.\n\nYou get 16 weeks.\n\n{self.FILLER * 2}"})
        hit = self.json("search", "how long is parental leave")["results"][0]
        self.assertIn("You get 16 weeks.", hit["matched"][0])

    def test_a_link_without_a_label_shows_its_target_and_reaches_a_label(self):
        self.write(
            {"conf.py": "", "k.md": "(a:locker)=\n# Locker", "c.md": "Quokka: [](a:locker)."}
        )
        self.assertEqual(self.passage("quokka")[1], "  Quokka: a:locker.")
        self.assertEqual(pick(self.json("links", "k")["backlinks"], "source"), ["c.md"])

    def test_a_filter_on_headings_holds_for_passages(self):
        self.write({"a.md": "## Orlo\n\nSlept.\n\n## Brisa\n\nGiven fennel."})
        self.assertEqual(
            self.json("search", "fennel heading:Orlo")["results"][0]["matched"], ["Slept."]
        )
        hit = self.json("search", "heading:Brisa", "--full")["results"][0]
        self.assertEqual(hit["content"], "## Brisa\n\nGiven fennel.")

    def test_context_adds_nothing_that_the_filters_leave_out(self):
        self.write({"x/a.md": "A quokka. [[b]] [[c]]", "y/b.md": "Bee.", "x/c.md": "Sea."})
        sections = self.json("context", "quokka path:x/")["sections"]
        self.assertEqual(pick(sections, "path"), ["x/a.md", "x/c.md"])

    def test_absent_words_are_named_with_any_number_of_phrasings(self):
        self.write({"a.md": "A parenting course, and leave."})
        for more in [], ["leave course"]:
            reply = self.text("search", "how many zeppelins parental leave", *more)
            self.assertIn("in no document: zeppelins, parental (only parenting)\n", reply)

    def test_with_several_phrasings_weak_means_that_none_fits(self):
        self.write({"a.md": "The ferry fare is refunded.", "b.md": "Money talks."})
        question = "do I get my money back after a storm"
        self.assertFalse(self.json("search", question, "ferry fare refunded")["weak"])
        self.assertEqual(self.passage(question, "hotel costs refunded")[0], wikimap.STILL_WEAK)

    def test_only_a_likely_slip_is_repaired(self):
        self.write({"a.md": "lastly libre receive harbour launch contract fast"})
        for typed, meant in {
            "fastly": None,
            "fibre": None,
            "lunch": None,
            "contact": None,
            "recieve": "receive",
            "harbpur": "harbour",
        }.items():
            self.assertEqual(self.json("search", typed)["terms"][0].get("repaired"), meant)

    def test_a_pasted_sentence_finds_its_source(self):
        sentence = "it is not clear that we want to do this"
        self.write({f"{n}.md": "this do to want we that clear not is it" for n in range(9)})
        self.page(f"## Keys\n\nSo {sentence} now.", "z.md")
        hit = self.json("search", sentence)["results"][0]
        self.assertEqual((hit["path"], hit["matched"][0]), ("z.md", f"So {sentence} now."))

    def test_a_compound_is_one_word_with_or_without_its_hyphen(self):
        self.write({"a.md": "The co-op.", "b.md": "The coop.", "c.md": "Co and op."})
        for query in "co-op", "coop":
            self.assertEqual(sorted(self.hits(query)), ["a.md", "b.md"])

    def test_a_menu_and_a_footer_count_for_little(self):
        self.write({"a.html": "<nav>quokka quokka</nav><p>Hi</p><footer>quokka</footer>"})
        self.write({"z.html": "<p>We saw a quokka there, and went home.</p>"})
        self.assertEqual(self.hits("quokka"), ["z.html", "a.html"])

    def test_a_phrasing_that_matches_only_small_words_has_a_small_vote(self):
        self.write({"a.md": "How do we do it? What is the way?", "z.md": "A quokka, and a wombat."})
        phrasings = "how do we do zeppelins", "what is the zeppelin", "quokka"
        self.assertEqual(self.hits(*phrasings, "-n", "2")[0], "z.md")

    def test_a_dash_leaves_a_word_out_unless_a_document_has_it_so(self):
        self.write({"a.md": "quokka wombat", "b.md": "quokka, run with -force"})
        self.assertEqual(self.hits("quokka -wombat"), ["b.md"])
        self.assertEqual(self.hits("quokka -force"), ["b.md", "a.md"])

    def test_read_says_that_a_heading_is_repeated(self):
        self.write({"a.md": "## Notes\nOne.\n## Notes\nTwo."})
        last = self.text("read", "a#Notes").splitlines()[-1]
        self.assertEqual(last, "(that heading also has lines 3-4; read them as DOC:LINES)")

    def test_a_label_names_the_heading_below_it(self):
        self.write({"g.md": "(linux)=\n## On Linux\nApt.\n\n(mac)=\n## On Mac\nBrew."})
        self.assertEqual(self.text("read", "g#mac"), "== g.md:6-7 [On Mac]\n## On Mac\nBrew.\n")

    def test_a_footer_is_shown_if_only_it_has_a_word(self):
        self.write({"a.html": "<main>A bakery.</main>\n<footer>Open at seven.</footer>"})
        self.assertIn("Open at seven.", self.text("search", "when is the bakery open"))

    def test_a_word_that_the_rewrites_keep_and_no_document_has_makes_a_reply_weak(self):
        self.write({"a.md": "Sync has its own server."})
        self.assertTrue(
            self.json("search", "sync on zeppelins", "zeppelins", "sync server")["weak"]
        )

    def test_an_empty_page_or_section_is_called_so(self):
        self.write({"Cake.md": "References:", "b.md": "## Actions\n## Topics\nActions, talk."})
        self.assertEqual(self.passage("cake")[0], "Cake.md:1 (empty)")
        self.assertEqual(self.passage("actions heading:Actions")[0], "b.md:1 [Actions] (empty)")
        self.assertNotIn("talk", self.text("search", "actions heading:Actions", "-C", "3"))

    def test_text_above_the_first_heading_is_not_cited_under_it(self):
        self.write({"a.md": "A quokka.\n\n# Goals\n\nBuy."})
        self.assertEqual(self.passage("quokka")[0], "a.md:1")


class CueTest(VaultTest):
    """Each cue alone prefers the second passage, as turning it off shows."""

    FILLER = PassageTest.FILLER

    def check(self, cue, query, first, second, name="a.md", **others):
        self.write({name: f"{self.FILLER}{first}\n\n## Between\n\n{self.FILLER}{second}\n"})
        self.write({f"{other}.md": text for other, text in others.items()})

        def is_second():
            line = self.json("search", query, "--compact")["results"][0]["matched_lines"][0]
            return line > 84

        self.assertTrue(is_second())
        with mock.patch.object(wikimap, "CUE_WEIGHTS", wikimap.CUE_WEIGHTS._replace(**{cue: 0})):
            self.assertFalse(is_second())

    def test_own(self):
        self.check("own", "quokka fare winter", "A quokka.", "A quokka.\n\nA fare.\n\nWinter.")

    def test_heaviest(self):
        others = {f"o{n}": self.FILLER * 3 + "ferry ticket" * (n < 3) for n in range(9)}
        first, second = "A quokka sleeps here.", "A ferry ticket is sold here."
        self.check("heaviest", "quokka ferry ticket", first, second, **others)

    def test_named(self):
        self.check("named", "quokka wombat", "A quokka.", "A wombat.", name="quokka x y.md")

    def test_telling(self):
        self.check(
            "telling", "quokka fare winter", "A quokka fare.", "A quokka.\n\nThe winter fare."
        )

    def test_near(self):
        first, second = "A quokka.\n\nThe winter fare.", "A quokka fare.\n\nWinter."
        self.check("near", "quokka fare winter", first, second)

    def test_section(self):
        second = "## Two\n\nA quokka fare.\n\n" + "And so on. " * 90 + "\n\nWinter.\n\nTides."
        self.check(
            "section", "quokka fare winter tides", "## One\nA quokka fare.\n\nTides.", second
        )

    def test_heading_fit(self):
        first = "## Quokka and many other things\n\nA fare."
        self.check("heading_fit", "quokka fare", first, "## Quokka\n\nA fare.")

    def test_amount(self):
        self.check("amount", "how much is a quokka", "A quokka is dear.", "A quokka is 5 euros.")

    def test_is_code(self):
        self.check("is_code", "quokka", "```\nA quokka.\n```", "A quokka.")

    def test_rank(self):
        self.write(
            {"a.md": self.FILLER + "A quokka or two. " * 9, "b.md": self.FILLER + "A quokka."}
        )
        self.assertNotIn("  A quokka.", self.text("search", "quokka"))
        with mock.patch.object(wikimap, "CUE_WEIGHTS", wikimap.CUE_WEIGHTS._replace(rank=0)):
            self.assertIn("  A quokka.", self.text("search", "quokka"))


class FilterTest(VaultTest):
    def setUp(self):
        super().setUp()
        self.write(
            {
                "specs/new.md": "---\nstatus: live\ntags: [a]\n---\nquokka [[gone]]\nquokkas\n",
                "specs/old.md": "---\nstatus: done\ntags: [a, b]\n---\nquokka [[lost]]\n",
                "plain.txt": "quokka",
            }
        )
        self.date("2020-03-04", "specs/old.md")
        self.date("2021-03-04", "plain.txt")

    def test_one_filter_selects_the_same_files_for_every_command(self):
        for where, paths in {
            "status:done": ["specs/old.md"],
            "tag:a, modified>-7d": ["specs/new.md"],
            "modified<2021-03-04": ["specs/old.md"],
            "modified>2020-12-01, path:specs": ["specs/new.md"],
        }.items():
            with self.subTest(where):
                self.assertEqual(pick(self.json("query", where)["results"], "path"), paths)
                self.assertEqual(self.hits("quokka", "--where", where), paths)
                sections = self.json("context", "quokka", "--where", where)["sections"]
                self.assertEqual(pick(sections, "path"), paths)
                self.assertEqual(self.text("grep", "quokka", "-l", "--where", where).split(), paths)
                out = self.call("lint", "--rule", "broken-link", "--where", where)[1]
                self.assertEqual(re.findall(r"specs/\w+\.md", out), paths)

    def test_sorting_by_the_time_of_change(self):
        rows = self.json("query", "--sort", "-modified")["results"]
        self.assertEqual(pick(rows, "path"), ["specs/new.md", "plain.txt", "specs/old.md"])

    def test_counting_values(self):
        self.assertEqual(self.text("query", "--count-by", "tags"), "    2  a\n    1  b\n")
        counts = self.json("query", "tag:b", "--count-by", "status")["counts"]
        self.assertEqual(counts, [{"value": "done", "documents": 1}])

    def test_an_unknown_key_or_folder_is_named_with_the_nearest(self):
        key = "no document has the property stauts; nearest: status"
        for args in ["stauts:x"], ["--sort", "stauts"], ["--count-by", "stauts"]:
            self.assertIn(key, "".join(self.call("query", *args)[1:]))
        for command in ["search", "x"], ["context", "x"], ["grep", "x"], ["lint"]:
            self.assertIn(key, "".join(self.call(*command, "--where", "stauts:x")[1:]))
        folder = "no document is in sepcs; nearest: specs"
        self.assertEqual(self.json("query", "path:sepcs")["unknown"], [folder])
        self.assertEqual(self.text("grep", "x", "--folder", "sepcs"), folder + "\n")
        self.assertIn(folder, self.call("search", "quokka path:sepcs")[2])

    def test_a_filter_that_nothing_passes_says_so(self):
        warning = self.call("search", "quokka", "--where", "status:lvie")[2]
        self.assertIn("no document passes the filter status:lvie", warning)
        for nothing in "tag:polcy", "title:wombat", "type:pdf":
            warning = self.call("search", "quokka", nothing)[2]
            self.assertEqual(warning, f"wikimap: no document passes the filter {nothing}\n")
        self.assertEqual(self.call("search", "quokka", "type:md")[2], "")
        self.refused("modified takes a date", "lint", "--where", "modified>7d")

    def test_grep_counts_whole_words_and_lines_around(self):
        counts = "plain.txt:1\nspecs/new.md:{}\nspecs/old.md:1\n"
        self.assertEqual(self.text("grep", "quokka", "-c"), counts.format(2))
        self.assertEqual(self.text("grep", "quokka|okk", "-c", "-w"), counts.format(1))
        self.assertEqual(
            self.text("grep", "gone|lost", "-C", "1"),
            "  4: ---\nspecs/new.md:5 [(intro)] quokka [[gone]]\n  6: quokkas\n--\n"
            "  4: ---\nspecs/old.md:5 [(intro)] quokka [[lost]]\n",
        )

    def test_a_backlink_shows_its_line(self):
        self.write({"gone.md": ""})
        self.assertIn("  [wiki] specs/new.md:5  quokka gone\n", self.text("links", "gone"))
        self.assertEqual(pick(self.json("links", "gone")["backlinks"], "text"), ["quokka gone"])

    def test_read_takes_a_beginning_only_if_it_is_unique(self):
        self.write({"handbook.md": "# Expiry\none\n# Export\ntwo\n", "handover.md": ""})
        self.assertEqual(
            self.text("read", "handb#expo"), "== handbook.md:3-4 [Export]\n# Export\ntwo\n"
        )
        self.refused("handover.md", "read", "hand")
        self.refused("several headings that begin with “exp”", "read", "handb#exp")

    def test_read_takes_pages_and_shows_where_each_starts(self):
        objects = pdf_objects(HELLO)
        for word in b"two", b"three":
            page = b"<</Type/Page/Parent 2 0 R/Contents %d 0 R>>" % (len(objects) + 2)
            objects += [page, stream(HELLO.replace(b"world", word))]
        objects[1] = objects[1].replace(b"[3 0 R]", b"[3 0 R 6 0 R 8 0 R]")
        self.write({"x.pdf": pdf_file(objects)})
        self.assertEqual(
            self.text("read", "x.pdf#page=2-3"),
            "== x.pdf:2-3 [page 2]\nHello two\n[page 3]\nHello three\n",
        )
        self.assertEqual(self.text("read", "x#page=2-"), self.text("read", "x#page=2-9"))
        self.refused("no text on page 4; its last page with text is 3", "read", "x.pdf#page=4")
        self.refused("a range goes upwards", "read", "x.pdf#page=3-2")

    def test_mcp_offers_the_same(self):
        server = wikimap.McpServer(
            wikimap.Toolbox([wikimap.Workspace(str(self.root), "")], os.getcwd(), False)
        )

        def tool(name, **arguments):
            params = {"name": name, "arguments": arguments}
            request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
            return server.answer(json.dumps(request).encode())["result"]["content"][0]["text"]

        for name, arguments, args in (
            ("search", {"query": "quokka", "where": "tag:b"}, "quokka --where tag:b"),
            ("grep", {"pattern": "quokka", "count": True, "word_regexp": True}, "quokka -c -w"),
            ("query", {"count_by": "tags"}, "--count-by tags"),
        ):
            self.assertEqual(
                tool(name, **arguments).rstrip(), self.text(name, *args.split()).rstrip()
            )


class TimeTest(VaultTest):
    def setUp(self):
        super().setUp()
        self.patch(mock.patch.object(wikimap, "today", lambda: datetime.date(2025, 6, 11)))

    def dates(self, files):
        """The date of each file that has the word quokka, and where that is from."""
        self.new_vault(files)
        hits = self.json("search", "quokka", "-n", "0")["results"]
        own = [hit for hit in hits if hit["date_from"] != "file"]
        return {hit["path"]: (hit.get("period", hit["date"]), hit["date_from"]) for hit in own}

    def test_an_opening_line_that_is_a_date_dates_its_note(self):
        found = self.dates(
            {"a.md": "3 March 2022\n\nquokka", "b.md": "quokka\n\n3 March 2022 was wet"}
        )
        self.assertEqual(found, {"a.md": ("2022-03-03", "text")})

    def test_words_that_stand_together_count_together_wherever_they_stand(self):
        self.write({"2024-01-01.md": "tide table " + "and so on " * 20})
        for padding in range(16, 23):
            self.write({"2025-01-01.md": "so " * padding + "tide table " + "and so on " * 14})
            self.assertEqual(self.hits("latest tide table")[0], "2025-01-01.md", padding)

    def test_a_name_or_its_folders_give_a_date(self):
        names = (
            "2025-03-20|20250320|2025_03_20 x|2025/03/20|March 20, 2025|2025년 3월 20일|20.03.2025"
        )
        names += (
            "|202503201230 idea|2025/03-March/20|2025-03-20/notes|20 Mar 2025|2025-03-20T12_00_00Z"
        )
        expected = dict.fromkeys(names.split("|"), "2025-03-20")
        expected.update({"2025-W12": "2025-03-17 to 2025-03-23", "2025/03/plan": "2025-03"})
        others = "v2025.3.20", "2025-13-40", "2019-2020", "2011-generic", "12345678", "03-04-2025"
        found = self.dates({f"{name}.md": "quokka" for name in [*expected, *others]})
        self.assertEqual(found, {f"{name}.md": (day, "name") for name, day in expected.items()})
        found = self.dates({"03.20.2025.md": "quokka"})  # with dots, but the day cannot be first
        self.assertEqual(found, {"03.20.2025.md": ("2025-03-20", "name")})

    def test_the_settings_say_how_a_daily_note_is_named(self):
        for settings, text, name in (
            (
                ".obsidian/daily-notes.json",
                '{"format": "YY/[day] DD-MM ddd"}',
                "j/25/day 04-03 Tue.md",
            ),
            ("logseq/config.edn", '{:journal/file-name-format "dd_MM_yyyy"}', "04_03_2025.md"),
        ):
            self.assertEqual(self.dates({name: "quokka"}), {})
            self.write({settings: text})
            self.assertEqual(self.json("search", "quokka")["results"][0]["date"], "2025-03-04")

    def test_a_document_states_its_own_date(self):
        for source, text in (
            ("property", '---\ndate: "[[2022-03-03]]"\n---'),
            ("property", "created:: March 3rd, 2022"),
            ("text", "# Minutes\n\n* **Date:** Thursday, 3 March 2022, 14:00"),
            ("text", "# Board\n\nA meeting was held on this 3rd day of March, 2022."),
            ("text", "# Retro 2022-03-03"),
            ("text", "일시: 2022. 3. 3."),
            (None, "Due date: 2022-03-03\n\nWe ship on 3 March 2022."),
            (None, "```\nDate: 2022-03-03\n```"),
            (None, "The next meeting will be held on 3 March 2022."),
            (None, "# Work before the 3 March 2022 freeze"),
        ):
            expected = {"a.md": ("2022-03-03", source)} if source else {}
            self.assertEqual(self.dates({"a.md": f"{text}\n\nquokka"}), expected, text)

    def test_metadata_gives_a_date_and_keywords(self):
        core = "<c><modified>2022-03-03T10:00:00Z</modified></c>"
        data = io.BytesIO()
        with zipfile.ZipFile(data, "w") as package:
            package.writestr("word/document.xml", "<d><p><r><t>quokka</t></r></p></d>")
            package.writestr("docProps/core.xml", core)
        page = (
            '<meta name="keywords" content="quokka"><meta name="created" '
            'content="2022-03-03 10:00">x'
        )
        found = self.dates({"a.docx": data.getvalue(), "b.html": page})
        self.assertEqual(found, dict.fromkeys(["a.docx", "b.html"], ("2022-03-03", "metadata")))

    def test_a_daily_note_keeps_its_day_when_it_is_edited(self):
        text = "---\nupdated: 2025-05-05\n---\nquokka\n## 2020-01-01 plan\n## 2020-02-02 plan"
        self.assertEqual(
            self.dates({"2025-03-20.md": text}), {"2025-03-20.md": ("2025-03-20", "name")}
        )

    def test_the_vaults_other_dates_settle_the_order_of_day_and_month(self):
        for other, day in ("25/04/2025", "2025-04-03"), ("04/25/2025", "2025-03-04"):
            found = self.dates({"a.md": "Date: 03/04/2025\n\nquokka", "b.md": f"Date: {other}"})
            self.assertEqual(found, {"a.md": (day, "text")})
        self.write({"c.md": "Date: 25/04/2025"})
        self.assertEqual(self.json("search", "quokka")["results"][0]["date_from"], "file")

    def test_a_files_time_is_shown_only_where_it_tells_something(self):
        self.write({f"{n}.md": f"quokka{n}" for n in range(12)})
        self.date("2024-01-01", *(f"{n}.md" for n in range(5)))  # copied together
        self.date("2024-02-02", "5.md")
        self.date("2024-03-03", "6.md")
        lines = [self.text("search", f"quokka{n}").split("\n")[0] for n in (0, 5)]
        self.assertEqual(lines, ["0.md:1", "5.md:1 (modified 2024-02-02)"])
        self.assertEqual(self.hits("February 2024"), ["5.md"])

    def test_how_a_period_is_read(self):
        self.write({"2024-01-01.md": "x", "2025-03-20.md": "x", "2025-05-20.md": "x"})
        for words, meant in {
            "on March 20th": "2025-03-20",
            "3 April 2025": "2025-04-03",
            "20/03/2025": "2025-03-20",
            "in March": "2025-03",
            "March last year": "2024-03",
            "in Q1 2025": "2025-01-01 to 2025-03-31",
            "spring 2024": "2024-03-01 to 2024-05-31",
            "in early 2024": "2024-01-01 to 2024-04-30",
            "mid March": "2025-03-11 to 2025-03-21",
            "since May": "from 2025-05-01 on",
            "before 2025": "up to 2024-12-31",
            "between March and May 2025": "2025-03-01 to 2025-05-31",
            "yesterday": "2025-06-10",
            "last week": "2025-06-02 to 2025-06-08",
            "last Friday": "2025-06-06",
            "two months ago": "2025-04",
            "the past 3 days": "2025-06-08 to 2025-06-11",
            "last July": "2024-07",
            "2025년 3월 20일에": "2025-03-20",
            "지난주": "2025-06-02 to 2025-06-08",
            "작년 3월 말": "2024-03-21 to 2024-03-31",
            "5월부터": "from 2025-05-01 on",
            "2024년 봄": "2024-03-01 to 2024-05-31",
            "since last Tuesday": "from 2025-06-10 on",
            "Tuesday last week": "2025-06-03",
            "the second quarter of 2024": "2024-04-01 to 2024-06-30",
            "the first quarter of 2024": "2024-01-01 to 2024-03-31",
            "지지난주": "2025-05-26 to 2025-06-01",
            "지난 금요일": "2025-06-06",
            "with Spring Boot": None,
            "the 2024 edition": None,
            "version 2024": None,
            "v2024.3": None,
            "we may march": None,
            "what April said of spring": None,
            '"last week"': None,
        }.items():
            period = self.json("search", f"quokka {words}").get("period")
            self.assertEqual(
                period and period.partition("” is ")[2].partition(";")[0], meant, words
            )

    def test_a_period_lifts_its_documents_and_hides_no_others(self):
        self.write(
            {"2025-06-04.md": "The net and a boat, and so on.", "2020-01-06.md": "Net, net."}
        )
        self.write({"2025-06-03.md": "Rope.", "a.md": "The net of June 2020."})
        self.assertEqual(self.hits("net")[0], "2020-01-06.md")
        found = self.hits("the net last week")
        self.assertEqual(
            (found[0], {"2020-01-06.md", "a.md"} <= set(found)), ("2025-06-04.md", True)
        )
        self.assertEqual(self.hits("net in June 2020")[0], "a.md")
        first = self.text("search", "net in 2019").split("\n")[0]
        self.assertEqual(first, "time: “in 2019” is 2019; no document is dated so")

    def test_a_period_alone_lists_its_notes_without_their_template(self):
        for day, deed in (
            ("03-09", "Sold kelp."),
            ("03-02", "Tarred it."),
            ("03-05", ""),
            ("04-01", "No."),
        ):
            self.write({f"2025-{day}.md": f"Fill this in daily.\n\n{deed}"})
        self.assertEqual(
            self.text("search", "what did I do in March?"),
            "time: “in March” is 2025-03; oldest first\n"
            "2025-03-02.md:3 (2025-03-02)\n  Tarred it.\n"
            "2025-03-09.md:3 (2025-03-09)\n  Sold kelp.\n",
        )
        reply = self.json("search", "March 2025", "--sort", "-date", "-n", "1")
        self.assertEqual((pick(reply["results"], "path"), reply["omitted"]), (["2025-03-09.md"], 2))
        self.write({"March.md": "A page of that name."})
        self.assertEqual(self.hits("March")[0], "March.md")

    def write_resolutions(self):
        for name, day, times in (
            ("a", "2023-05-09", 3),
            ("b", "2025-02-11", 1),
            ("c", "2022-03-03", 2),
        ):
            self.write(
                {f"{name}.md": f"Date: {day}\n\n" + f"The president is {name}. [[d]]\n\n" * times}
            )
        self.write({"d.md": "Who is the cook?", "e.md": "Date: 2025-04-04\n\nWho is the cook?"})

    def test_the_latest_and_the_first_come_first(self):
        self.write_resolutions()
        for question, order in (
            ("current president", "bac"),
            ("when did we last mention the president?", "bac"),
            ("who was the first president?", "cab"),
            ("president 최신", "bac"),
        ):
            self.assertEqual(self.hits(question)[:3], [f"{x}.md" for x in order], question)
        self.assertNotIn("sort", self.json("search", "how to get the first president"))

    def test_sort_orders_outright_and_cuts_the_far_end(self):
        self.write_resolutions()
        for order, names in ("date", ["c.md", "a.md"]), ("-date", ["b.md", "a.md"]):
            cut = "--sort", order, "-n", "2"
            self.assertEqual(self.hits("president", *cut), names)
            self.assertEqual(
                pick(self.json("grep", "president", "-l", *cut)["files"], "path"), names
            )
            self.assertEqual(pick(self.json("links", "d", *cut)["backlinks"], "source"), names)
            sections = self.json("context", "president", "--sort", order)["sections"]
            self.assertEqual(pick(sections, "path")[:2], names)
        self.refused("must be one of date, -date", "search", "x", "--sort", "size", status=2)

    def test_a_heading_dates_its_section(self):
        log = (
            "# 2024\n## March 4\nThe pump leaks; the pump is a bad pump.\n"
            "## 17 Sep\n### Pump\nIt hums.\n"
        )
        self.write({"log.md": log + "## 2025-01-20\nThe pump was sold.\n## 2025-02-01\nRain."})
        for question, text, day in (
            ("the pump in September 2024", "It hums.", "2024-09-17"),
            ("latest on the pump", "The pump was sold.", "2025-01-20"),
        ):
            hit = self.json("search", question)["results"][0]
            self.assertEqual(
                (hit["matched"][0], hit["date"], hit["date_from"]), (text, day, "heading")
            )
        hits = self.json("grep", "-i", "pump", "--sort", "-date")["hits"]
        self.assertEqual(pick(hits, "line"), [8, 5, 3])

    def test_a_log_opens_with_the_entry_that_is_asked_for(self):
        days = [f"2025-01-{day}" for day in range(10, 29)] + ["2025-01-28 17:00"]
        entries = [f"## {day}\nThe pressure is {n}. Weeded.\n" for n, day in enumerate(days)]
        for name, written in ("log.md", entries), ("2024-01-01 house.md", entries[::-1]):
            self.new_vault({name: "# Boiler\n" + "".join(written)})
            for question, expected in (
                (["latest pressure"], "is 19."),
                (["latest pressure", "current pressure", "pressure now"], "is 19."),
                (["when was the pressure first read?", "pressure"], "is 0."),
                (["pressure on 20 January 2025", "--budget", "3000"], "is 10."),
            ):
                shown = re.search(r"is \d+\.", self.text("search", *question))
                self.assertEqual(shown[0], expected, (name, question))

    def test_the_last_meeting_is_the_last_note_where_all_are_of_meetings(self):
        days = [datetime.date(2022, 1, 1) + datetime.timedelta(7 * n) for n in range(140)]
        page = "# Meeting\nWho came to the last meeting, and was discussed?\n## Scribe\nAnn\n"
        self.write({f"{day}.md": page for day in days})
        self.write(
            {"2025-01-01.md": "# Meeting\nThe tide rose a lot on that day.\n## Scribe\nBo\n"}
        )
        for question in "what was discussed at the last meeting", "who is the scribe now?":
            self.assertEqual(self.hits(question)[0], "2025-01-01.md", question)

    def test_an_acronym_is_no_plural(self):
        self.write({"a.md": "LW spoke. One PR.", "b.md": "The LWS plan.", "c.md": "Two PRs."})
        self.assertEqual((self.hits("LWS"), self.hits("PRs")), (["b.md"], ["c.md", "a.md"]))

    def test_every_entry_of_a_log_is_about_its_title(self):
        entries = (
            "## 2025-02-04\nThe council made Ann its chair.\n"
            "## 2025-09-09\nBo is the chair.\n## 2026-03-10\nA kettle is bought.\n"
        )
        self.write({"minutes.md": "# Crew council\n" + entries})
        for question, text in (
            ("who chairs the crew council now?", "Bo is the chair."),
            ("latest from the crew council", "A kettle is bought."),
        ):
            self.assertEqual(self.json("search", question)["results"][0]["matched"][0], text)
        self.write({"minutes.md": "# 2025-01-01 Pump\nIt leaks.\n# 2025-02-01 Gate\nIt creaks."})
        self.assertEqual(self.json("search", "latest on the pump")["results"][0]["line"], 1)

    def test_a_filter_on_date_leaves_only_those_entries_of_a_log(self):
        self.write({"log.md": "## 2024-03-04\nPump leaks.\n## 2025-01-20\nPump sold."})
        for args in ["pump date:2025"], ["pump date:>2024"], ["pump", "--where", "date:2025"]:
            self.assertEqual(self.json("search", *args)["results"][0]["matched"], ["Pump sold."])
        self.assertEqual(
            pick(self.json("grep", "Pump", "--where", "date:2024")["hits"], "line"), [2]
        )
        self.assertEqual(self.json("query", "date>2024-05, date<2024-12")["results"], [])

    def test_only_its_subject_counts_in_a_question_about_the_last_mention(self):
        self.new_vault({"2025-01-06.md": "I did the DCASE form.", "2025-02-03.md": "Sent DCASE."})
        found = self.json("search", "when did I last mention DCASE")
        self.assertEqual(
            (found["weak"], pick(found["terms"], "term"), pick(found["results"], "path")),
            (False, ["dcase"], ["2025-02-03.md", "2025-01-06.md"]),
        )

    def test_an_idle_noun_beside_the_subject_is_part_of_it(self):
        self.new_vault({"2025-01-10.md": "Started the reading list.", "2025-03-05.md": "Reading."})
        for question, terms in {
            "when did I last mention the reading list": ["reading list"],
            "when did we last discuss work items": ["work item"],
            "when did I last work on the reading": ["reading"],
        }.items():
            self.assertEqual(pick(self.json("search", question)["terms"], "term"), terms)

    def test_a_word_of_order_orders_nothing_if_it_is_part_of_a_term(self):
        self.write({"2025-01-01.md": "The current thread parks.", "2025-02-01.md": "A thread."})
        self.assertNotIn("sort", self.json("search", "park current thread"))

    def test_tasks_that_only_look_alike_stay_apart(self):
        self.write({"2025-06-01.md": "- [x] Call\n- [ ] Call\n- [ ] Learn C++\n- [x] Learn C#"})
        self.write({"boat/a.md": "- [ ] Test", "shed/a.md": "- [x] Test\n- NOW is the time"})
        self.assertEqual(pick(self.json("tasks")["tasks"], "text"), ["Call", "Learn C++", "Test"])

    def test_filters_compare_periods_and_name_what_they_cannot_compare(self):
        self.write(
            {"2025-03-20.md": "due:: March 4 2021", "2024-12-31.md": "due:: soon", "a.md": "x"}
        )
        self.write({"b.md": "---\ncreated: 2025-06-03T10:00:00Z\ndue: 20310409\n---"})
        for condition, paths in {
            "date:2025-03": ["2025-03-20.md"],
            "date:2025": ["2025-03-20.md", "b.md"],
            "date<=2025-03": ["2024-12-31.md", "2025-03-20.md"],
            "date>2025-03": ["b.md"],
            "date:last week": ["b.md"],
            "created>2025-06-03T11:00": [],
            "due>2026-01-01": ["b.md"],
        }.items():
            self.assertEqual(
                pick(self.json("query", condition)["results"], "path"), paths, condition
            )
        told = "due<2026 cannot be compared with 1 value, such as “soon” in 2024-12-31.md"
        self.assertEqual(self.json("query", "due<2026")["unknown"], [told])
        self.assertEqual(self.hits("due date:2024"), ["2024-12-31.md"])

    def test_a_status_in_the_text_counts_as_the_property_does(self):
        for text, status, successor in (
            ("## Status\n\nAccepted\n\nSuperseded by [9. New](b.md)", "superseded", "b.md"),
            ("* **Status:** Replaced by ADR 9", "superseded", "ADR 9"),
            ("Status: Draft", "draft", None),
            ("Status: ~~Draft~~ Accepted", None, None),
            ("Status: accepted → deprecated", "deprecated", None),
            ("## Status\n\nAccepted\n\nSupersedes [1](b.md)", None, None),
            ("## Status\n\nDraft the plan by Friday.", None, None),
            ("## Boat\n\nStatus: obsolete", None, None),
        ):
            self.new_vault({"a.md": f"# A\n\n{text}\n\n## Decision\n\nquokka", "b.md": ""})
            hit = self.json("search", "quokka")["results"][0]
            self.assertEqual((hit.get("status"), hit.get("successor")), (status, successor), text)
            self.assertEqual(
                len(self.json("query", f"status:{status}")["results"]), int(bool(status))
            )

    def test_a_note_says_that_it_rests_on_a_retired_page(self):
        self.write({"a.md": "# A\n## Status\nSuperseded by [[b]]\n## Life\nA quokka.", "b.md": ""})
        self.note(sources="a#Life")
        reply = self.text("search", "How long does a quokka live?")
        self.assertIn("\nDOUBT: its source a.md is marked superseded by b.md\n", reply)
        self.assertIn("(SUPERSEDED by b.md)", reply)
        self.assertEqual(self.json("notes")["notes"][0]["retired"], {"a.md": "superseded by b.md"})

    def test_tasks(self):
        self.write(
            {
                "2025-06-01.md": (
                    "- [ ] Tar hull\n- [ ] Mend net\n- [x] Water\n- [ ] \n- [ ] Pay 📅 2025-06-05"
                ),
                "2025-06-02.md": "- [ ] Tar [[hull]]\n- [x] Mend net ✅ 2025-06-02\n- [ ] Water",
                "a.md": (
                    "- Boat\n  - [/] Paint [due:: 2025-07-01]\n```\n"
                    "- [ ] code\n```\n%%\n- [ ] no\n%%"
                ),
                "b.md": "- TODO Call Kim\n- DONE Call Lee\n- [x](a.md)\n- TODOS are dull",
                "c.org": "* TODO Sail\nDEADLINE: <2025-06-01 Sun>\n* DONE Row",
                "Templates/day.md": "- [ ] Stretch",
            }
        )
        self.assertEqual(
            self.text("tasks").splitlines(),
            [
                "[ ] Sail  c.org:1 (OVERDUE 2025-06-01)",
                "[ ] Pay  2025-06-01.md:5 (OVERDUE 2025-06-05, 2025-06-01)",
                "[ ] Boat › Paint  a.md:2 (due 2025-07-01)",
                "[ ] Tar hull  2025-06-02.md:1 (2025-06-01 to 2025-06-02)",
                "[ ] Water  2025-06-02.md:3 (2025-06-02)",
                "[ ] Call Kim  b.md:1",
            ],
        )
        for args, texts in (
            (["--done"], ["Mend net", "Call Lee", "Row"]),
            (["painting", "boat"], ["Paint"]),
            (["--where", "date:2025-06-01"], ["Pay", "Tar hull", "Water"]),
            (["-n", "1"], ["Sail"]),
        ):
            self.assertEqual(pick(self.json("tasks", *args)["tasks"], "text"), texts, args)


class SignalTest(VaultTest):
    """Each signal alone puts z.md above a.md, which wins a tie, and is shown to by its absence."""

    FILLER = {f"f{n}.md": f"harbour filler{n}" for n in range(20)}

    def check(self, without, query, a, z, **others):
        self.new_vault({"a.md": a, "z.md": z, **self.FILLER})
        self.write({f"{name}.md": text for name, text in others.items()})

        def order():
            return [path for path in self.hits(query, "-n", "0") if path in ("a.md", "z.md")]

        self.assertEqual(order(), ["z.md", "a.md"])
        with mock.patch.multiple(wikimap, **without):
            self.assertEqual(order(), ["a.md", "z.md"])

    def by_plain_counts(self):
        self.patch(mock.patch.multiple(wikimap, PASSAGE_WEIGHT=0, LENGTH_DISCOUNT=0, BURST_POWER=0))

    def test_a_rare_word_counts_for_more(self):
        self.check({"RARITY_POWER": 0}, "harbour quokkas", "harbour one", "quokkas two")

    def test_a_word_that_comes_in_bursts_counts_for_more(self):
        others = {"b": "wombat", "c": "quokka " * 9}
        self.check({"BURST_POWER": 0}, "wombat quokka", "wombat", "quokka", **others)

    def test_a_short_word_counts_for_less(self):
        self.check({"SHORT_WORD_POWER": 0}, "emu quokka", "emu", "quokka")

    def test_the_word_itself_beats_another_form(self):
        self.check({"SAME_STEM": 1}, "sailing", "sailed", "sailing")

    def test_more_words_beat_more_uses_of_one(self):
        self.by_plain_counts()
        a, z = "quokka quokka quokka", "quokka 1 2 3 4 5 wombat"
        self.check({"SATURATION": 1000}, "quokka wombat", a, z, b="wombat")

    def test_a_short_text_needs_fewer_uses(self):
        with mock.patch.object(wikimap, "PASSAGE_LUCK", 0):
            self.check({"LENGTH_DISCOUNT": 0}, "quokka", "quokka" + " x" * 50, "quokka")

    def test_a_long_text_has_a_good_passage_by_luck(self):
        with mock.patch.object(wikimap, "LENGTH_DISCOUNT", 0):
            self.check({"PASSAGE_LUCK": 0}, "quokka", "quokka" + " x" * 50, "quokka")

    def test_a_title_counts_for_more_than_two_uses(self):
        self.by_plain_counts()
        self.check({"NAME_WEIGHT": 2}, "quokka", "quokka " * 3, "---\ntitle: quokka x\n---")

    def test_a_heading_counts_for_more_than_a_use(self):
        self.by_plain_counts()
        self.check({"HEADING_WEIGHT": 1}, "quokka", "quokka quokka", "## quokka")

    def test_neighbours_in_the_query_count_when_they_stand_together(self):
        a, z = "quokka 1 2 3 4 5 wombat", "quokka wombat 1 2 3 4 5"
        self.check({"NEAR_WEIGHT": 0}, "quokka wombat", a, z)

    def test_the_parts_of_an_identifier_count_when_they_follow_one_another(self):
        self.check({"JOINED_WEIGHT": 0}, "load_prefs", "prefs load", "load prefs")

    def test_words_in_one_passage_beat_words_far_apart(self):
        a, z = "quokka" + " x" * 200 + " wombat", "quokka" + " x" * 9 + " wombat" + " x" * 191
        self.check({"PASSAGE_WEIGHT": 0}, "quokka wombat", a, z)

    def test_what_the_best_passages_share_counts(self):
        best = {"b": "quokka wombat marsupial", "c": "quokka wombat marsupial"}
        self.check({"FEEDBACK_WEIGHT": 0}, "quokka wombat", "quokka x", "quokka marsupial", **best)

    def test_an_image_is_found_by_its_alt_text(self):
        self.write({"a.md": "![quokka](z.png)", "z.png": "-", "b.png": "-", "c.md": "![x](b.png)"})
        self.assertEqual(self.hits("quokka type:image"), ["z.png"])

    def test_what_a_reader_does_not_see_counts_for_little(self):
        self.by_plain_counts()
        for aside in "[x](quokka.md)", "[[quokka|x]]", "<!-- quokka -->", "{% link quokka %}":
            with self.subTest(aside):
                self.check({"UNSAID_WEIGHT": 1}, "quokka", f"{aside} " * 3, "quokka")

    def test_a_query_that_is_a_name_puts_it_first(self):
        a, z = (
            "## Quokka wombat\n" + "quokka wombat " * 9,
            "---\ntitle: Quokka wombat\n---\n" + "x " * 99,
        )
        self.patch(mock.patch.object(wikimap, "NAME_WEIGHT", 0.5))
        self.check({"WHOLE_NAME_BONUS": 0, "ALL_NAMED_BONUS": 0}, "quokka wombat", a, z)

    def test_a_name_with_all_of_a_few_keywords_counts(self):
        a, z = "quokka wombat " * 2, "---\ntitle: Quokka wombat two\n---"
        self.patch(mock.patch.object(wikimap, "NAME_WEIGHT", 0.5))
        self.check({"ALL_NAMED_BONUS": 0}, "quokka wombat", a, z)

    def test_a_retired_page_ranks_below_its_live_equal(self):
        a, z = "---\nstatus: outdated\n---\nquokka", "---\nstatus: accepted\n---\nquokka"
        self.check({"RETIRED_FACTOR": 1}, "quokka", a, z)

    def test_a_question_is_weak_if_no_passage_has_much_of_it_or_none_stands_out(self):
        question = "quokka wombat numbat bilby dingo galah"
        self.write({"a.md": question, **self.FILLER})
        self.assertFalse(self.json("search", question)["weak"])
        self.write({"a.md": "quokka"})
        self.assertTrue(self.json("search", question)["weak"])
        self.write({f"{name}.md": question for name in "abcde"})
        self.assertTrue(self.json("search", question)["weak"])

    def test_a_question_does_without_the_words_that_most_files_have(self):
        self.write({f"{n}.md": "the" for n in range(60)})
        self.write({"a.md": "the quokka wombat numbat"})
        self.assertEqual(self.hits("the quokka wombat numbat"), ["a.md"])
        self.assertEqual(len(self.hits("the quokka", "-n", "0")), 61)


class RecallTest(HandbookTest):
    def offered(self, *query):
        reply = self.json("search", *query)
        return pick(reply["notes"], "key"), pick(reply["related_notes"], "differs")

    def doubts(self, query=PARENTAL, where="notes"):
        entries = self.json("search", query)[where]
        return [pair for x in entries for pair in pick(x.get("doubts", ()), "kind", "other")]

    def test_the_same_question_is_answered(self):
        key = self.save()
        for query in (
            PARENTAL.lower(),
            "How much paid parental leave do we get",
            "paid parental leave, how much?",
            "parental leave",
            "How much paid parentl leave do I get?",
            "how many weeks of parental leave are there",
        ):
            self.assertEqual(self.offered(query), ([key], []), query)

    def test_a_telling_word_makes_another_question(self):
        self.save()
        for query, asked, saved in (
            ("How much annual leave do I get?", ["annual"], ["paid", "parental"]),
            ("How much unpaid parental leave do I get?", ["unpaid"], ["paid"]),
            ("How much paid parental leave do I get in Spain?", ["spain"], []),
            ("How much paid parental leave do I not get?", ["not"], []),
            ("How much leave do I get?", [], ["paid", "parental"]),
            ("Does adoption count?", ["adoption", "count"], ["much", "paid", "parental", "leave"]),
        ):
            self.assertEqual(self.offered(query), ([], [{"asked": asked, "saved": saved}]), query)
        self.assertEqual(self.offered("annual leave")[0], [])
        self.assertEqual(self.offered("How much annual leave do I get?", "parental leave")[0], [])
        self.assertEqual(self.offered("book trains"), ([], []))
        out = self.text("search", "How much annual leave do I get?")
        self.assertIn("another question: you ask about annual; it asks about paid, parental", out)
        self.assertIn("Annual leave is 25 days.", out)

    def test_a_reversed_question_is_another(self):
        self.save("h#Travel", question="How do I change from trains to hotels?")
        self.assertEqual(self.offered("How do I change from hotels to trains?")[0], [])

    def test_small_words_and_signs_tell_where_the_two_take_different_sides(self):
        for saved, asked in (
            ("Can I book trains early?", "Must I book trains early?"),
            ("What is the price of trains?", "What was the price of trains?"),
            ("Can I book trains in the US?", "Can I book trains in IT?"),
            ("What does book -d do for trains?", "What does book -D do for trains?"),
            ("Are trains paid in $?", "Are trains paid in €?"),
            ("Can I swap trains for hotels?", "Can I swap hotels for trains?"),
            ("How do I go from trains to hotels?", "What goes from hotels to trains?"),
            ("Which trains do I book?", "Which trains do I not book?"),
            ("Can the manager book my trains?", "Can my trains book the manager?"),
            ("Are trains refunded if weather cancels?", "Are trains refunded if I cancel?"),
        ):
            key = self.save("h#Travel", question=saved, insight="Yes, not many.")
            self.assertEqual((self.offered(saved)[0], self.offered(asked)[0]), ([key], []), asked)
            self.text("note", "rm", key)

    def test_the_passages_stay_unless_the_note_settles_the_question(self):
        def is_shrunk(query):
            reply = self.json("search", query)
            self.assertEqual(len(reply["notes"]), 1, query)
            return reply.get("answered", False)

        self.save()
        self.assertEqual(is_shrunk(PARENTAL), True)
        self.assertEqual(is_shrunk("how many weeks of parental leave are there"), False)
        self.save("h#Travel", question="Which trains do I not book?", insight="Late ones.")
        self.assertEqual(is_shrunk("book trains"), False)

    def test_a_note_settles_nothing_once_a_new_part_of_its_file_matches_better(self):
        key = self.save()
        self.edit("25 days", "26 days")
        self.assertIs(self.json("search", PARENTAL).get("answered"), True)
        newer = "You get twenty weeks of paid parental leave, however much you earn."
        heading = "## How much paid parental leave you get from 2027"
        self.edit("## Travel", f"{heading}\n\n{newer}\n\n## Travel")
        reply = self.json("search", PARENTAL)
        self.assertEqual((pick(reply["notes"], "key"), reply.get("answered")), ([key], None))
        self.assertEqual(self.doubts(), [])
        self.assertIn(newer, self.text("search", PARENTAL))

    def test_a_note_on_a_page_whose_source_has_changed(self):
        self.write({"raw/law.txt": "Sixteen."})
        page = "---FILE: law.md---\n# Law\nSixteen weeks.\n---END FILE---\n"
        self.text("write", "--sources", "raw/law.txt", "--apply", stdin=page)
        self.save("law.md")
        self.edit("Sixteen", "Ten", "raw/law.txt")
        self.assertEqual(self.doubts(), [("source-changed", "raw/law.txt")])

    def test_a_question_that_a_note_answers_is_not_shown_as_open(self):
        self.text("question", "add", PARENTAL)
        key = self.save()
        self.assertNotIn("open_questions", self.json("search", PARENTAL))
        self.assertIn("(no longer to h.md)", self.text("note", "repin", key, "--sources", "forms"))

    def test_other_scripts(self):
        self.write(
            {
                "k.md": "# 휴가\n육아 휴가는 십육 주, 연차 휴가는 이십오 일입니다.\n",
                "z.md": "# 假期\n育儿假十六周，年假二十五天。\n",
            }
        )
        korean = self.save("k", question="육아 휴가는 얼마나 받을 수 있나요?")
        self.save("z", question="我可以休多少天育儿假？")
        self.assertEqual(self.offered("육아 휴가를 얼마나 받을 수 있나요?")[0], [korean])
        for query in "연차 휴가는 얼마나 받을 수 있나요?", "我可以休多少天年假？":
            self.assertEqual(list(map(len, self.offered(query))), [0, 1], query)

    def test_an_answer_makes_the_reply_shorter(self):
        self.edit("Adoption counts too.", "Parental leave is paid as your usual wage is. " * 5)
        self.date("2026-03-04", "h.md")
        before, key = self.text("search", PARENTAL), self.save("h:16-17")
        after = self.text("search", PARENTAL)
        self.assertLess(len(after), len(before))
        self.assertEqual(
            after.splitlines()[1:],
            [
                "  > Sixteen weeks.",
                "  sources: h.md:16-17",
                "if that is not your question, --budget 2500 quotes these:",
                "h.md:16-17 [Leave › Parental leave] (modified 2026-03-04)",
            ],
        )
        for query in [PARENTAL, "--budget", "2500"], ["leave"]:
            out = self.text("search", *query)
            self.assertEqual((key in out, "sixteen weeks" in out), (True, True))

    def test_a_contradicting_edge(self):
        self.write({"memo.md": "# Memo\nMothers and fathers have twelve.\n"})
        self.edge("h", "memo", "--relation", "Contradicts")
        self.assertEqual(self.doubts(where="results"), [("contradiction", "memo.md")])
        self.assertIn("\nDOUBT: contradicted by memo.md: why\n", self.text("search", PARENTAL))
        self.assertIn("have twelve", self.text("context", PARENTAL))
        self.save()
        self.assertEqual(self.doubts(), [("contradiction", "memo.md")])
        self.edit("twelve", "ten", "memo.md")
        self.assertEqual(self.doubts(), [])
        found = self.json("lint", "--rule", "contradiction,stale-contradiction")["findings"]
        self.assertEqual(pick(found, "rule", "path"), [("stale-contradiction", "h.md")])

    def test_a_contradicting_note(self):
        key = self.save()
        other = self.save(
            "forms", "--contradicts", key, question="What do forms say?", insight="Ten."
        )
        self.assertEqual(self.doubts(), [("contradiction", other)])
        self.assertEqual(self.doubts("What do forms say?"), [("contradiction", key)])
        self.assertIn("Ten.", self.text("context", PARENTAL))
        self.edit("All", "No", "forms.md")
        self.assertNotIn("Ten.", self.text("search", PARENTAL))
        self.text("note", "rm", other)
        self.assertEqual(self.doubts(), [])

    def test_a_page_ranks_above_its_source_until_that_changes(self):
        self.write({"raw/tides.txt": "Tides\n\n" + "Slack water is between tides.\n" * 9})
        page = (
            "---FILE: wiki/sea.md---\n# Sea\nIt has waves, and slack water too.\n---END FILE---\n"
        )
        other = "---FILE: wiki/rain.md---\n# Rain\nIt is water.\n---END FILE---\n"
        self.text("write", "--sources", "tides", "--apply", stdin=page + other)
        self.assertEqual(self.hits("slack water"), ["wiki/sea.md", "raw/tides.txt", "wiki/rain.md"])
        self.edit("between", "after", "raw/tides.txt")
        self.assertEqual(self.hits("slack water")[0], "raw/tides.txt")
        self.assertEqual(self.doubts("waves", "results"), [("source-changed", "raw/tides.txt")])
        self.assertIn("DOUBT: its source raw/tides.txt has changed", self.text("context", "waves"))

    def test_a_newer_document_that_outranks_the_source(self):
        rival = "# Paid parental leave\n\nYou get twenty weeks of paid parental leave.\n"
        self.write({"old.md": rival})
        key = self.save()
        os.utime(self.root / "old.md")  # as a clone does
        self.assertEqual(self.doubts(), [])
        self.write({"new.md": rival + "From 2027.\n", "trains.md": "Trains leave early."})
        self.assertEqual(self.doubts(), [("newer-document", "new.md")])
        self.assertIn("twenty weeks", self.text("search", PARENTAL))
        self.text("note", "repin", key)
        self.assertEqual(self.doubts(), [])

    def test_a_note_without_hashes_goes_by_times(self):
        self.save()
        note = {**json.loads(self.read(LOG)), "weighed": [], "created": "2025-06-01T00:00:00"}
        self.write({LOG: json.dumps(note), "new.md": "# Paid parental leave\nYou get much.\n"})
        self.assertEqual(self.doubts(), [])  # it may have come with the clone
        self.date("2025-01-01", ".wikimap/.gitattributes")
        self.assertEqual(self.doubts(), [("newer-document", "new.md")])
        self.date("2025-02-01", "new.md")
        self.assertEqual(self.doubts(), [])

    def test_two_answers_to_one_question(self):
        first, _ = self.save(), self.save(insight="sixteen  weeks")
        self.assertEqual((self.doubts(), self.json("doctor")["problems"]), ([], []))
        other = self.save(insight="Twelve weeks.")
        self.assertIn(("other-answer", other), self.doubts())
        self.assertIn(("other-answer", first), self.doubts())
        self.assertIn("1 question with different answers", self.text("doctor"))

    def test_an_open_question(self):
        def shown():
            return pick(
                self.json("search", "is parental leave paid?").get("open_questions", ()), "key"
            )

        key = self.json("question", "add", PARENTAL)["key"]
        self.assertEqual(shown(), [key])
        self.assertNotIn("OPEN", self.text("search", "when do I book trains?"))
        answer = self.save("h#Parental", "--answers", key)
        self.assertEqual(shown(), [])
        self.edit("sixteen", "ten")
        self.assertEqual(shown(), [key])
        self.assertIn(f"[open again, as {answer} is stale]", self.text("questions"))
        self.save("h#Parental", "--supersedes", answer)
        self.assertEqual(self.json("questions")["questions"], [])


# ==================================================================================================
# Links
# ==================================================================================================


class LinksTest(VaultTest):
    def test_resolution(self):
        paths = (
            "Budget.md todo.md a/todo.md a/plan.md work/plan.md work/deep/x.md "
            "guide/intro.md site/index.html a/t.txt a/p.png v1.2.md"
        )
        resolver = resolver_over({**dict.fromkeys(paths.split(), ()), "n.md": ["Nick", "Budget"]})
        for source, target, syntax, expected in (
            ("z.md", "budget", "wiki", ("Budget.md", "root")),
            ("a/y.md", "todo", "wiki", ("todo.md", "root")),
            ("a/y.md", "todo.md", "url", ("a/todo.md", "relative")),
            ("work/y.md", "plan", "wiki", ("work/plan.md", "relative")),
            ("work/deep/y.md", "plan", "wiki", ("a/plan.md", "ambiguous")),
            ("z.md", "deep/x", "wiki", ("work/deep/x.md", "name")),
            ("z.md", "other/plan", "wiki", None),
            ("a/y.md", "../v1.2", "wiki", ("v1.2.md", "relative")),
            ("z.md", "./plan", "wiki", None),
            ("z.md", "../todo.md", "url", None),
            ("a/y.md", "/guide/intro/", "url", ("guide/intro.md", "root")),
            ("a/y.md", "/site/", "html", ("site/index.html", "root")),
            ("site/y.md", "./", "html", ("site/index.html", "relative")),
            ("z.md", "p.png", "wiki", ("a/p.png", "name")),
            ("z.md", "t", "wiki", ("a/t.txt", "stem")),
            ("z.md", "nick", "wiki", ("n.md", "alias")),
        ):
            found = resolver.resolve(source, target, syntax)
            self.assertEqual(found and found[:2], expected, target)

    def test_links_and_paths(self):
        self.write(
            {
                "a.md": "[[b]] [[b]] [[gone]] REQ-1",
                "b.md": "",
                "c.md": "[x](b.md) REQ-1",
                "d.md": "d",
                "e.md": "e",
            }
        )
        self.edge("c.md", "d.md")
        self.assertEqual(
            pick(self.json("links", "a")["outlinks"], "target", "kind"),
            [("b.md", "wiki"), ("gone", "wiki"), ("REQ-1", "req")],
        )
        self.assertEqual(
            pick(self.json("links", "b")["backlinks"], "source", "kind"),
            [("a.md", "wiki"), ("c.md", "md")],
        )
        self.assertEqual(self.json("links", "REQ-1")["docs"], ["a.md", "c.md"])
        self.assertEqual(
            pick(self.json("path", "a", "d")["chain"], "via"),
            [None, "—[wiki]→", "←[md]—", "↔[conceptually_related_to|claude]"],
        )
        self.assertEqual(
            self.json("path", "a", "e"),
            {"src": "a.md", "dst": "e.md", "found": False, "hops": None, "chain": []},
        )

    def test_fix_links_reports_only_what_is_broken(self):
        text = (
            "[[frost-logg]]\n![[song.mp3]] [d](drafts/x.md) "
            "[[x]] [f](sub/) [[#Top]]\n[[frost-logg]]"
        )
        self.write(
            {
                "a.md": text,
                "sub/frost-log.md": "",
                "sub/song.mp3": "",
                "drafts/x.md": "",
                ".wikimapignore": "drafts",
            }
        )
        reply = self.json("fix-links")
        self.assertEqual(
            reply["broken"],
            [
                {
                    "link": "[[frost-logg]]",
                    "in": "a.md",
                    "line": 1,
                    "lines": [1, 3],
                    "candidates": ["sub/frost-log.md"],
                }
            ],
        )
        self.assertEqual(
            sorted(pick(reply["unindexed"], "link")),
            ["[[song.mp3]]", "[[x]]", "drafts/x.md", "sub/"],
        )

    def test_doctor_writes_nothing(self):
        self.write({"a.md": "[[gone]]"})
        self.assertEqual((self.call("doctor")[0], self.call("doctor", "--strict")[0]), (0, 1))
        self.assertEqual(list(self.snapshot(state=True)), ["a.md"])
        self.note()
        self.write({"a.md": "mended"})
        before = self.snapshot(state=True)
        self.assertEqual(
            pick(self.json("doctor")["problems"], "problem"), ["1 changed file", "1 stale note"]
        )
        self.assertEqual(self.snapshot(state=True), before)
        self.text("notes", "--prune")
        self.assertTrue(self.json("doctor", "--strict")["healthy"])

    def test_lint(self):
        long = " ".join(f"word{n}" for n in range(60))
        self.write(
            {
                "a.md": (
                    "[[b#Next Steps]] [x](b.md#next-steps) [[b#^id]]\n"
                    "[[b#No]] [[b#^no]]\n[[gone]]\n[[twin]]\n[[Bee]]"
                ),
                "b.md": (
                    f"---\naliases: [Bee]\n---\n## Next Steps\ntext ^id\n"
                    f"[[a]] {long.replace('word', 'b')}\n\n{long}"
                ),
                "x/twin.md": long,
                "y/twin.md": long + " more",
            }
        )
        self.edge("a.md", "b.md", "--relation", "contradicts")
        status, out, _ = self.call("lint", "--skip", "no-outlinks")
        self.assertEqual(
            out.splitlines()[:-1],
            [
                "a.md:3: broken-link: [[gone]] leads nowhere",
                "a.md:2: dead-anchor: b.md has no block #^no",
                "a.md:2: dead-anchor: b.md has no heading #No",
                "a.md:4: ambiguous-name: [[twin]] reaches x/twin.md, but could mean y/twin.md",
                "a.md:5: alias-only: Obsidian does not follow the alias [[Bee]]; write [[b|Bee]]",
                "a.md:1: contradiction: contradicts b.md: why",
                "y/twin.md:1: duplicate-name: “twin” names x/twin.md too; if they are one, `merge`",
                "y/twin.md:1: duplicate-page: nearly the same as x/twin.md",
                "x/twin.md:1: duplicate-paragraph: nearly the same as b.md:8",
                "… 1 more; -n 0 shows all, and --rule picks a rule",
            ],
        )
        self.assertEqual(
            (status, self.json("lint", "--rule", "no-outlinks")["counts"]), (1, {"no-outlinks": 2})
        )

    def test_findings_are_grouped_and_a_commented_link_gives_none(self):
        self.write(
            {"a.md": "[[once]] [[gone]] %% [[b#No]]\n[[hid]] %%", "b.md": "[[Gone]] ![[c.png]]"}
        )
        self.write({"c.md": "[[gone]] [[pic]]", "pic1.png": "", "c1.png": ""})
        self.assertEqual(self.targets("a.md"), ["once", "gone", "b.md", "hid"])
        self.assertEqual(
            self.call("lint")[1].splitlines()[0],
            "a.md:1: broken-link: [[gone]] leads nowhere; also in b.md:1, c.md:1",
        )
        self.assertEqual(
            self.text("fix-links").splitlines()[1:3],
            ["  [[gone]] (3)", "    in a.md:1, b.md:1, c.md:1"],
        )
        hints = dict(pick(self.json("fix-links")["broken"], "link", "candidates"))
        self.assertEqual((hints["[[pic]]"], hints["[[c.png]]"]), ([], []))
        self.assertIn("a.md:1: orphan", self.text("lint", "--rule", "orphan"))

    def test_lint_takes_paths_and_a_baseline_and_doctor_agrees(self):
        self.write({"a.md": "[[x/b#No]]", "x/b.md": "[[a]]"})
        self.text("update")
        self.assertEqual((self.call("lint")[0], self.call("doctor", "--strict")[0]), (1, 1))
        self.assertEqual([self.call("lint", path)[0] for path in ("x", "x/b.md", "a")], [0, 0, 1])
        self.refused("nope is not an indexed document", "lint", "nope")
        self.assertEqual([self.call("lint", "--baseline", "known.json")[0] for _ in "12"], [1, 0])
        Path("json.json").write_text(self.call("--json", "lint")[1], "utf-8")
        self.write({"a.md": "\n\n[[x/b#No]] [[new]]"})
        for name in "known.json", "json.json":
            report = json.loads(self.call("--json", "lint", "--baseline", name)[1])
            self.assertEqual(
                (pick(report["findings"], "target"), report["known"]), (["[[new]]"], 1)
            )


# ==================================================================================================
# Topics
# ==================================================================================================


class TopicsTest(VaultTest):
    def write_topics(self):
        """Three rings of four pages, a page that links to each ring, and a lone page."""
        for topic in "tides", "engines", "tickets":
            self.write(
                {
                    f"{topic}{n}.md": f"{topic} [[{topic}{(n + 1) % 4}]] [[{topic}{(n + 2) % 4}]]"
                    for n in range(4)
                }
            )
        self.write(
            {"hub.md": "[[tides0]] [[tides1]] [[engines0]] [[tickets0]]", "lone.md": "alone"}
        )

    def test_related_shows_each_signal(self):
        self.write(
            {
                "a.md": "---\ntype: entity\nsources: [s.txt]\n---\n[[b]] [[c]]",
                "c.md": "",
                "raw/s.txt": "s",
            }
        )
        self.write({"b.md": "---\ntype: concept\nsources: ['[[raw/s.txt]]']\n---\n[[a]] [[c]]"})
        best = self.json("related", "a")["related"][0]
        signals = {"links": 6.0, "sources": 4.0, "neighbours": 2.164, "affinity": 1.2}
        self.assertEqual((best["path"], best["score"], best["signals"]), ("b.md", 13.364, signals))

    def test_louvain(self):
        edges = [(0, 1, 1), (1, 2, 1), (0, 2, 1), (3, 4, 1), (4, 5, 1), (3, 5, 1), (2, 3, 1)]
        membership = wikimap.louvain(7, edges)
        self.assertEqual(membership, [0, 0, 0, 1, 1, 1, 2])
        self.assertAlmostEqual(wikimap.modularity(membership, edges), 5 / 14)

    def test_clusters_topics_and_insights(self):
        self.write_topics()
        self.assertEqual(
            pick(self.json("clusters")["clusters"], "label", "cohesion"),
            [("tides0", 0.8), ("engines0", 1.0), ("tickets0", 1.0), ("lone", 0.0)],
        )
        self.note("filed", "engines1")
        self.note("loose", "lone")
        self.assertEqual(
            pick(self.json("notes", "--by-topic")["notes"], "topic"), ["engines0", "general"]
        )
        insights = self.json("insights")
        self.assertEqual(
            pick(insights["surprising"], "a", "b"),
            [("engines0.md", "hub.md"), ("hub.md", "tickets0.md")],
        )
        self.assertEqual(
            [pick(insights[key], "path") for key in ("bridges", "isolated")],
            [["hub.md"], ["lone.md"]],
        )

    def test_graph(self):
        self.write({"a.md": "[[b]]", "b.md": "[[c]]", "c.md": "", "page.html": "mine"})
        reply = self.json("graph", "--doc", "a")
        self.assertEqual(
            (pick(reply["nodes"], "path"), reply["edges"]),
            (["a.md", "b.md"], [{"source": "a.md", "target": "b.md", "weight": 3.5}]),
        )
        self.text("graph", "--html", str(self.root / "graph.html"))
        self.assertNotIn("graph.html", self.indexed())
        self.refused("is not a graph page of ours", "graph", "--html", str(self.root / "page.html"))

    def test_findings_say_why_and_leave_out_what_is_no_finding(self):
        self.text("init", "--apply")
        self.write({f"{x}/README.md": f"# Readme\n\nOn {x}." for x in ("bow", "stern")})
        self.write({"2025-03-01.md": "Rain.", "Templates/Daily.md": "Weather:"})
        self.write({"a.md": "[[b]] [[c]]", "b.md": "[[a]] [[c]]", "c.md": "", "d.md": "[[c]]"})
        isolated = pick(self.json("insights")["isolated"], "path")
        self.assertEqual(isolated, ["bow/README.md", "stern/README.md", "d.md"])
        self.assertEqual(self.json("lint", "--rule", "duplicate-name")["findings"], [])
        self.assertEqual(
            self.text("related", "a").split("\n"),
            [
                "b.md: linked both ways; shares 1 linked page (c)",
                "c.md: linked from here; shares 1 linked page (b)",
                "d.md: shares 1 linked page (c)",
                "",
            ],
        )
        self.assertIn("d.md: links here\n", self.text("related", "c"))
        self.assertIn("4 pages with no link in or out", self.text("doctor"))

    def test_a_cluster_is_named_by_words_that_name_its_pages(self):
        self.write({f"other{n}.md": f"item{n}" for n in range(12)})
        pages = "Harbour", "North berth", "South berth", "2025-03-01"
        self.write({f"{page}.md": "Easily moored at a berth. [[2025-03-01]]" for page in pages})
        self.assertEqual(self.json("clusters")["clusters"][0]["label"], "Harbour (berth)")

    def test_one_common_word_is_no_reason_to_suggest(self):
        words = [f"{a}{b}word" for a in "abcdefghij" for b in "abcdefghijklmnopqrst"]
        self.write({f"{n}.md": " ".join(words[10 * n :][:10]) for n in range(20)})
        for n in range(0, 20, 4):
            self.write({f"{n}.md": self.read(f"{n}.md") + " status"})
        self.write({"p.md": "quokka wallaby", "q.md": "quokka wallaby"})
        self.assertEqual(
            self.text("suggest", "-n", "0").split("  (")[1].partition("\n")[2],
            "  both have quokka, wallaby\n",
        )

    def test_the_ingest_queue(self):
        self.write({f"raw/{name}.txt": name for name in ("new", "same", "edited", "gone", "named")})
        self.write({"wiki/p.md": "---\nsources: [named.txt]\n---\n"})
        sources = "raw/same.txt,raw/edited.txt,raw/gone.txt"
        self.text(
            "write",
            "--sources",
            sources,
            "--apply",
            stdin="---FILE: wiki/w.md---\nw\n---END FILE---",
        )
        self.write({"raw/edited.txt": "changed"})
        (self.root / "raw/gone.txt").unlink()
        self.assertEqual(
            self.json("sources"),
            {
                "folder": "raw",
                "uncited": ["raw/new.txt"],
                "changed": [{"source": "raw/edited.txt", "pages": ["wiki/w.md"]}],
                "lost": [{"page": "wiki/w.md", "source": "raw/gone.txt"}],
                "unpinned": ["wiki/p.md"],
                "unchanged": 1,
                "omitted": 0,
            },
        )
        self.text("sources", "--pin", "p")
        self.text("mv", "wiki/p.md", "wiki/q.md", "--apply")
        self.assertEqual(pick([self.json("sources")], "unpinned", "unchanged"), [([], 2)])

    def test_whatever_pins_looks_at_the_files_first(self):
        self.write({"p.md": "---\nsources: [s.txt]\n---\nquokka", "s.txt": "old", "q.md": "quokka"})
        self.text("update")
        self.write({"s.txt": "new"})
        self.text("sources", "--pin", "p", "--no-refresh")
        self.assertEqual(pick([self.json("sources")], "changed", "unchanged"), [([], 1)])
        self.write({"q.md": "quokka again"})
        self.text("suggest", "--reject", "p", "q", "--no-refresh")
        self.assertEqual(self.json("suggest")["candidates"], [])

    def test_an_index_page_makes_no_link_surprising_and_a_large_cluster_need_not_be_sparse(self):
        ring = {f"r{n}.md": f"[[r{(n + 1) % 40}]] [[r{(n + 7) % 40}]]" for n in range(40)}
        people = {f"people/p{n}.md": f"A sailor. {'[[r0]]' * (n == 0)}" for n in range(40)}
        self.write({**ring, **people, "Crew.md": " ".join(f"[[p{n}]]" for n in range(40))})
        clusters = self.json("clusters")["clusters"]
        self.assertEqual(pick([x for x in clusters if x["sparse"]], "label"), ["Crew (people)"])
        surprising = self.json("insights", "-n", "0")["surprising"]
        self.assertNotIn("Crew.md", pick(surprising, "a"))

    def test_suggest(self):
        self.write({f"f/{n}.md": f"going to work on item{n}" for n in range(8)})
        self.write(
            {
                "Tide table.md": "moon",
                "a.md": "`tide table`\nSee the tide table to go on.",
                "p.md": "quokka to on REQ-7",
                "q.md": "quokka to on REQ-7",
            }
        )
        self.assertEqual(
            sorted(pick(self.json("suggest", "-n", "0")["candidates"], "a", "b", "signals")),
            [
                ("Tide table.md", "a.md", ['mention:"tide table" in a.md:2', "dir:same"]),
                ("p.md", "q.md", ["req:REQ-7", "term:quokka", "dir:same"]),
            ],
        )
        self.assertEqual(
            self.text("suggest", "--doc", "Tide table", "--wikilink").split()[0], "[[a]]"
        )
        self.text("suggest", "--reject", "q", "p")
        self.assertEqual(self.json("suggest", "--doc", "p")["candidates"], [])
        self.write({"q.md": "quokka again"})
        self.assertEqual(pick(self.json("suggest", "--doc", "p")["candidates"], "b"), ["q.md"])


@unittest.skipUnless(shutil.which("chromedriver"), "needs Chromium and ChromeDriver")
@unittest.skipUnless(sys.platform == "linux", "is tried only on Linux")
class GraphPageTest(VaultTest):
    """Drives a real browser by the WebDriver protocol, with real keys, clicks and fingers."""

    TITLE = "</script><svg onload=document.title='broken'>"

    def setUp(self):
        super().setUp()
        TopicsTest.write_topics(self)
        self.write({"hub.md": f"---\ntitle: {self.TITLE}\n---\n" + self.read("hub.md")})
        self.write({f"many/{n}.md": "[[Crew]]" for n in range(320)})
        self.write(
            {"Crew.md": "", "a b#/회의 기록.md": "# Weekly minutes", ".obsidian/app.json": ""}
        )
        self.edge("hub.md", "tides2.md")
        self.text("graph", "--html", "graph.html")
        driver = subprocess.Popen(["chromedriver", "--port=0"], stdout=subprocess.PIPE, text=True)
        self.addCleanup(driver.communicate)
        self.addCleanup(driver.terminate)
        started = next(line for line in driver.stdout if "successfully" in line)
        self.port, self.session = int(re.findall(r"\d+", started)[-1]), ""
        flags = "headless disable-gpu disable-quic disable-component-update window-size=1100,800"
        flags += " no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
        options = {"goog:chromeOptions": {"args": flags.split()}}
        self.session = "/" + self.send("", capabilities={"alwaysMatch": options})["sessionId"]
        self.addCleanup(self.send, "", "DELETE")
        self.send("/url", url=(self.base / "graph.html").as_uri())

    def send(self, path, method="POST", **body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request(method, f"/session{self.session}{path}", json.dumps(body))
            reply = connection.getresponse()
            value = json.load(reply)["value"]
        self.assertEqual(reply.status, 200, value)
        return value

    def seen(self, expression):
        """The value of an expression, once the page has drawn what it was asked to."""
        script = f"requestAnimationFrame(() => setTimeout(() => arguments[0]({expression})))"
        return self.send("/execute/async", script=script, args=[])

    def panel(self):
        return self.seen("[$('name'), ...$('list').children].map(each => each.textContent)")

    def click(self, text):
        found = self.send("/element", using="xpath", value=f"//*[starts-with(text(), '{text}')]")
        self.send(f"/element/{found.popitem()[1]}/click")

    def type(self, text):
        keys = [{"type": kind, "value": key} for key in text for kind in ("keyDown", "keyUp")]
        self.send("/actions", actions=[{"type": "key", "id": "keys", "actions": keys}])

    def press(self, *paths, kind="mouse", is_down=True):
        """Moves a pointer along each path of points, all at once."""
        pointers = []
        for number, path in enumerate(paths):
            steps = [{"type": "pointerMove", "x": round(x), "y": round(y)} for x, y in path]
            if is_down:
                down, up = ({"type": x, "button": 0} for x in ("pointerDown", "pointerUp"))
                steps = [steps[0], down, *steps[1:], up]
            pointer = {"id": f"{kind}{number}", "parameters": {"pointerType": kind}}
            pointers.append({"type": "pointer", "actions": steps, **pointer})
        self.send("/actions", actions=pointers)

    def dot(self, path):
        return self.seen(f"nodes.filter(x => x.path === '{path}').flatMap(x => [x.sx, x.sy])")

    def test_with_a_keyboard_and_a_mouse(self):
        tab, enter = "\ue004", "\ue007"
        home, zoom = self.panel(), self.seen("view.zoom")
        self.assertEqual(home[:3], ["Topics", "No page links to these (323)", "Crew (321)"])
        self.press([self.dot("hub.md")], is_down=False)
        self.assertEqual(self.seen("$('tip').textContent"), self.TITLE)
        self.press([self.dot("hub.md")])
        linked = ["Links to (4)", "engines0", "tickets0", "tides0", "tides1", "Linked from (0)"]
        self.assertEqual(
            self.panel(), [self.TITLE, *linked, "Joined by a saved edge (1)", "tides2"]
        )
        self.send("/refresh")
        self.assertEqual((self.panel()[0], self.seen("document.title")), (self.TITLE, "Wiki graph"))
        self.type(tab * 2 + nfd("기록") + " WEEK" + tab)
        self.assertEqual(self.panel(), ["Found", "Weekly minutes"])
        self.type(tab + enter)
        self.assertEqual(
            self.seen("[...$('about').querySelectorAll('a')].map(a => decodeURI(a.href))"),
            [
                f"file://{self.root}/a b%23/회의 기록.md",
                "obsidian://open?vault=vault1&file=a b%23%2F회의 기록.md",
            ],
        )
        for name in "Found", self.TITLE:
            self.send("/back")
            self.assertEqual(self.panel()[0], name)
        self.click("All topics")
        self.assertEqual(self.panel(), home)
        x, y = self.dot("hub.md")
        self.press([(200, 60), (230, 80)])
        self.assertEqual([round(a - b) for a, b in zip(self.dot("hub.md"), (x, y))], [30, 20])
        self.click("Reset view")
        self.assertEqual((self.dot("hub.md"), self.seen("view.zoom")), ([x, y], zoom))
        self.click("Crew (321)")
        self.assertEqual(len(self.panel()), 1 + 321)
        self.click("99")
        self.click("Crew")
        self.assertEqual((len(self.panel()), self.seen("$('panel').scrollTop")), (3 + 320, 0))

    def test_on_a_phone_in_the_dark(self):
        screen = {"width": 390, "height": 760, "deviceScaleFactor": 2, "mobile": True}
        dark = {"features": [{"name": "prefers-color-scheme", "value": "dark"}]}
        for command, params in ("setDeviceMetricsOverride", screen), ("setEmulatedMedia", dark):
            self.send("/goog/cdp/execute", cmd=f"Emulation.{command}", params=params)
        self.text("graph", "--html", "part.html", "--doc", "hub")
        self.send("/url", url=(self.base / "part.html").as_uri())
        looks = "[canvas.clientWidth, canvas.clientHeight > 400, getComputedStyle(canvas).color]"
        self.assertEqual(self.seen(looks), [390, True, "rgb(255, 255, 255)"])
        self.assertIn("counts are partial: only 6 of 336 pages", self.seen("$('about').innerText"))
        zoom = self.seen("view.zoom")
        self.press([(150, 200), (100, 200)], [(250, 200), (300, 200)], kind="touch")
        self.assertAlmostEqual(self.seen("view.zoom") / zoom, 2)
        self.assertEqual(self.panel()[0], self.TITLE)
        self.click("Reset view")
        self.press([self.dot("tides0.md")], kind="touch")
        self.assertEqual(self.panel()[0], "tides0")


class PurposeTest(VaultTest):
    def setUp(self):
        super().setUp()
        self.write(
            {
                "bread.md": "Feed the starter with flour, then bake the bread on Tuesday.",
                "soup.md": "A recipe for lentil soup with onions.",
                "oslo.md": "The train to Oslo and the hotel are booked for Tuesday.",
                "tax.md": "The tax return is due in April, and the receipts are in the drawer.",
                "scales.md": "Practise the guitar scales with a metronome.",
            }
        )
        self.text("purpose", "add", "Cooking", "--description", "Recipes, baking and bread")
        self.text("purpose", "add", "travel", "--description", "Trips by train, and hotels")

    def filed(self):
        return dict(pick(self.json("purposes")["purposes"], "name", "pages"))

    def test_each_page_falls_under_the_nearest_or_under_general(self):
        expected = {"Cooking": ["bread.md", "soup.md"], "travel": ["oslo.md"]}
        self.assertEqual(self.filed(), {**expected, "general": ["scales.md", "tax.md"]})
        self.assertEqual(self.hits("tuesday", "--purpose", "cooking"), ["bread.md"])
        sections = self.json("context", "tuesday", "--purpose", "travel")["sections"]
        self.assertEqual(pick(sections, "path"), ["oslo.md"])
        self.assertIn("- `travel`: Trips by train, and hotels", self.read("MAP.md"))
        self.refused(
            "no purpose work; there are Cooking, travel, general", "notes", "--purpose", "work"
        )
        self.text("purpose", "rm", "TRAVEL")
        self.assertEqual(self.filed()["general"], ["oslo.md", "scales.md", "tax.md"])

    def test_a_name_may_end_in_a_sign(self):
        self.text("purpose", "add", "C#", "--description", "Guitar scales")
        self.assertEqual(pick(self.json("purposes", "c#")["purposes"], "pages"), [["scales.md"]])
        self.assertEqual(self.text("purpose", "rm", "C#"), "purpose C# removed\n")

    def test_a_purpose_learns_the_words_of_the_pages_that_are_clearly_its_own(self):
        self.new_vault({f"{n}.md": f"Invoice {n}." for n in range(8)})
        self.text("purpose", "add", "Cooking", "--description", "Baking bread")
        self.write({"pizza.md": "Knead dough, heat oven."})  # no word of the description
        self.assertEqual(self.filed()["Cooking"], [])
        for name in "buns", "rye":
            self.write({f"{name}.md": f"Baking {name} bread: knead dough, heat oven."})
        self.assertEqual(self.filed()["Cooking"], ["buns.md", "pizza.md", "rye.md"])

    def test_an_example_decides_outright_and_informs_the_rest(self):
        self.write({"tour.md": "---\npurpose: Travel\n---\nBring the guitar and metronome."})
        self.assertEqual(self.filed()["travel"], ["oslo.md", "scales.md", "tour.md"])

    def test_notes_and_questions(self):
        self.note("Which lentil?", "soup.md", "--insight", "Red.")
        self.note("Where to dine?", "soup.md", "--purpose", "travel")
        self.text("question", "add", "Is the hotel near the train?")
        self.text("question", "add", "Who won?", "--purpose", "cooking")
        for purpose, note, question in (
            ("cooking", "Which lentil?", "Who won?"),
            ("travel", "Where to dine?", "Is the hotel near the train?"),
        ):
            listed = (self.json(x, "--purpose", purpose)[x] for x in ("notes", "questions"))
            self.assertEqual([pick(x, "question") for x in listed], [[note], [question]])
        found = [
            self.json("search", "Where to dine?", "--purpose", x) for x in ("cooking", "travel")
        ]
        self.assertEqual([pick(x["notes"], "question") for x in found], [[], ["Where to dine?"]])


# ==================================================================================================
# Reading
# ==================================================================================================


class ReadingTest(VaultTest):
    PLAN = "# Plan\nintro\n## Steps\none\ntwo ^pair\n### Sub\ndeep\n## End\n- a\n- b ^item\n"

    def passage(self, address, *options):
        return self.json("read", address, *options)["passages"][0]

    def test_outline(self):
        self.write({"a.md": self.PLAN})
        self.assertEqual(
            self.text("outline", "a", "-n", "3"),
            "a.md (70 characters)\nPlan  1-10 (70)\n  Steps  3-7 (36)\n  End  8-10 (21)\n"
            "… 1 more; -n 0 shows all\n",
        )

    def test_addresses(self):
        self.write(
            {"a.md": self.PLAN, "C# notes.md": "# A\nsharp", "p.html": "<p>a</p>\n\n<p>b</p>"}
        )
        self.write({"q.html": '<h1>One</h1>\n<h1 id="s2">Two</h1><pre>\n  kept</pre>'})
        for address, text in {
            "a#steps": "## Steps\none\ntwo ^pair\n### Sub\ndeep",
            "a#Steps#Sub": "### Sub\ndeep",
            "a#^pair": "one\ntwo ^pair",
            "a#^item": "- b ^item",
            "a.md:4-5": "one\ntwo ^pair",
            "a:7": "deep",
            "C# notes#A": "# A\nsharp",
            "p.html:3-": "b",
            "q.html#s2": "Two\n  kept",
        }.items():
            self.assertEqual(self.passage(address)["text"], text)
        self.refused("nearest: Steps", "read", "a#Stpes")
        self.refused("it ends at line 10", "read", "a:50-60")

    def test_read_says_what_it_left_out(self):
        self.write({"a.md": self.PLAN})
        passage = self.passage("a", "--budget", "15")
        self.assertEqual(pick([passage], "text", "next"), [("# Plan\nintro", "a.md:3-10")])
        self.assertEqual(passage["omitted_chars"], len(self.PLAN) - 13)
        self.write({"b.md": "a line\n" * 999})
        self.assertIn(
            len(self.text("read", "b", "a", "b:9-", "--budget", "1000")), range(900, 1001)
        )

    def test_reading_on_gives_all_of_a_text_once(self):
        paragraphs = "".join(f"<p>Paragraph {n}.</p>" for n in range(90))
        self.write({"a.html": f"<h1>Top</h1>\n{paragraphs}\n<p>End</p>"})
        self.write({"b.md": "\nshort\n" + " ".join(map(str, range(400))) + "\n\nend"})
        for name in "a.html", "b.md":
            parts = [self.passage(name, "--budget", "400")]
            while parts[-1]["next"] and len(parts) < 20:
                parts.append(self.passage(parts[-1]["next"], "--budget", "400"))
            whole = self.passage(name)["text"].replace("\n", "")
            self.assertEqual("".join(pick(parts, "text")).replace("\n", ""), whole)

    def test_naming_a_document(self):
        self.write({"x/a.md": "---\naliases: [First]\n---", "y/a.md": "", nfd("y/회의.md"): ""})
        self.refused("a could be x/a.md, y/a.md", "outline", "a")
        self.refused("is not an indexed document", "read", str(HERE / "README.md"))
        self.assertEqual(
            [self.passage(name)["path"] for name in ("first", "x\\a.md")], ["x/a.md"] * 2
        )
        self.assertEqual(nfd(self.passage("회의")["path"]), nfd("y/회의.md"))
        os.chdir(self.root / "y")
        self.assertEqual(self.json("outline", "a.md", root=False)["path"], "y/a.md")

    def test_query(self):
        self.write(
            {
                "a.md": (
                    "---\nstatus: Draft\nscore: 10\ndue: 2026-2-28\nowners: [ann, bo]\n---\n#ops/db"
                ),
                "b.md": (
                    "---\nstatus: done\nscore: 9.5\ndue: 2026-03-01T10:00\n"
                    "up: '[[a]]'\n---\n# Big plan"
                ),
                "c.md": "---\nscore: high\nreview date: 2026-01-01\n---",
            }
        )
        for condition, paths in {
            "status:draft, score>5, due<2026-03-01": "a.md",
            "score>9.9 status:draft": "a.md",
            "score>=9.5": "a.md b.md",
            "due=2026-03-01": "b.md",
            "owners:bo": "a.md",
            "status!=done": "a.md c.md",
            "tag:ops": "a.md",
            "title:big plan": "b.md",
            "up:a": "b.md",
            "review date:2026-01-01": "c.md",
            "due": "a.md b.md",
        }.items():
            self.assertEqual(
                pick(self.json("query", condition)["results"], "path"), paths.split(), condition
            )
        self.assertEqual(
            self.text("query", "due", "--sort", "score", "--fields", "score"),
            "b.md  score=9.5\na.md  score=10\n",
        )
        self.refused("cannot read the condition", "query", "score>>5")

    def test_grep(self):
        self.write({"a.md": self.PLAN, "x.pdf": pdf(HELLO), "b.md": "a.c\nabc"})
        self.assertEqual(
            self.text("grep", "-i", "^(DEEP|hello)"),
            "a.md:7 [Sub] deep\nx.pdf:1 [page 1] Hello world\n",
        )
        self.assertEqual(pick(self.json("grep", "-F", "a.c")["hits"], "line"), [1])
        self.assertEqual(self.json("grep", "a.c", "-n", "1")["omitted"], 1)
        self.refused("not a regular expression", "grep", "(")

    def test_grep_keeps_its_time_limit_off_the_main_thread(self):
        def grep(pattern):
            with concurrent.futures.ThreadPoolExecutor(1) as pool:
                return pool.submit(self.call, "grep", pattern).result()

        self.write({"a.md": "a" * 60 + "!"})
        self.assertEqual(grep("a!"), (0, f"a.md:1 [(intro)] {'a' * 60}!\n", ""))
        with mock.patch.object(wikimap, "MAX_GREP_SECONDS", 0.1):
            self.assertIn("ran past the limit of 0.1 s", grep("(a+)+$")[2])

    def test_context(self):
        self.write(
            {
                "a.md": "# A\n## Quokka\nIt lives. See [[b]].\n## Other\n" + "x\n" * 99,
                "b.md": "# B\nleaves",
            }
        )
        self.note()
        reply = self.json("context", "quokka lives")
        self.assertEqual(pick(reply["notes"], "insight"), ["About ten years."])
        self.assertEqual(
            pick(reply["sections"], "path", "text", "linked"),
            [
                ("a.md", "## Quokka\nIt lives. See [[b]].", None),
                ("b.md", "# B\nleaves", True),
            ],
        )

    def test_context_keeps_to_its_budget(self):
        self.write({f"{n}.md": f"# Page\n{'quokka and so on. ' * 20}{n}\n" * 9 for n in range(9)})
        for budget in 700, 3000:
            for form in ["--json"], []:
                self.assertIn(
                    len(self.text("context", "quokka", "--budget", str(budget), *form)),
                    range(200, budget + 1),
                )

    def test_a_pdfs_bookmarks_are_its_outline(self):
        objects = [
            b"<</Type/Catalog/Pages 2 0 R/Outlines<</First 8 0 R>>"
            b"/Names<</Dests<</Names[(f)[7 0 R/XYZ 0 690 0]]>>>>>>",
            b"<</Type/Pages/Kids[5 0 R 7 0 R]/Resources<</Font<</F 3 0 R>>>>>>",
            HELVETICA,
            stream(b"BT /F 10 Tf 0 700 Td (Cover) Tj 0 -20 Td (1 Storms) Tj 0 -20 Td (wind) Tj ET"),
            b"<</Type/Page/Contents 4 0 R>>",
            stream(b"BT /F 10 Tf 0 700 Td (rain) Tj 0 -20 Td (ten euros) Tj ET"),
            b"<</Type/Page/Contents 6 0 R>>",
            b"<</Title(Storms)/Dest[5 0 R/Fit]/Next 9 0 R>>",
            b"<</Title(Fares)/A<</S/GoTo/D(f)>>/Next 8 0 R>>",
        ]
        self.new_vault({"a.pdf": pdf_file(objects)})
        self.assertEqual(
            pick(self.json("outline", "a.pdf")["sections"], "heading", "line", "end", "page"),
            [("page 1", 1, 1, 1), ("Storms", 2, 4, 1), ("Fares", 5, 5, 2)],
        )
        passages = self.json("read", "a.pdf#Storms", "a.pdf#page=2")["passages"]
        self.assertEqual(pick(passages, "text"), ["1 Storms\nwind\nrain", "rain\nten euros"])


class MapTest(VaultTest):
    def test_sections(self):
        self.write({"a.md": "# A [1]\n[[b]] [[gone]] #ops REQ-1", "sub/b.md": "REQ-1", "c.md": "c"})
        self.write({"sub/d.md": "[[b]] [[a]] #ops #once"})
        self.note()
        self.edge("a.md", "sub/b.md")
        text = self.read("MAP.md")
        self.assertEqual(
            re.findall("(?m)^##? (.*)", text),
            [
                "Wiki Map",
                "Directories",
                "Hubs (most backlinks)",
                "Recently changed",
                "Tags",
                "Cross-document requirement IDs",
                "Inferred connections (1 fresh / 0 stale)",
                "Semantic notes (1 fresh / 0 stale)",
                "Health",
            ],
        )
        for line in (
            "- [b](sub/b.md) ← 2 links",
            "- `ops` (2) · … 1 more: `wikimap query --count-by tags -n 0`",
            "- `./` (2): A \\[1\\] · c",
            "- pages with no link in or out: 1, such as `c.md`",
            "- broken links (target missing): 1, such as `[[gone]]` in `a.md`",
        ):
            self.assertIn(line, text.split("\n"))
        self.assertNotIn("← 1 link", text)

    def section(self, heading):
        self.text("update")
        return self.read("MAP.md").split(f"## {heading}")[1].split("\n\n")[1].split("\n")

    def titles(self):
        return dict(pick(self.json("query", "--sort", "path")["results"], "path", "title"))

    def test_a_heading_that_a_template_repeats_is_no_title(self):
        self.write({"Orlo.md": "# Summary\nBees.", "Brisa.md": "# Summary\nWasps."})
        self.write({f"{x}/README.md": "# Summary" for x in "ab"})
        self.write({f"{x}.md": "---\ntitle: Stated\n---\n" for x in "xyz"})
        before = self.titles()
        self.assertEqual(set(before.values()), {"Summary", "Stated"})
        self.write({"Tamsk.md": "# Summary\nAnts."})
        named = {f"{name}.md": name for name in ("Orlo", "Brisa", "Tamsk")}
        self.assertEqual(self.titles(), {**before, **named})
        self.assertEqual(self.hits("title:orlo"), ["Orlo.md"])
        (self.root / "Tamsk.md").unlink()
        self.assertEqual(self.titles(), before)

    def test_titles_are_plain(self):
        cases = {
            "a.md": ("# [Sets](https://a.b) &amp; [[x|*logic*]] \\#2", "Sets & logic #2"),
            "b.md": ("# `__init__` and `*a*` in my_own_file", "__init__ and *a* in my_own_file"),
            "c.md": ("# ~~Old~~ ==new== 2 * 3 * 4", "~~Old~~ new 2 * 3 * 4"),
            "d.md": ("# <% tp.file.title %>", "d"),
            "My courses.md": ("# Year 1\n# Year 2", "My courses"),
            "Trip plan 1a2b.md": ("# Trip plan\n# Day 1", "Trip plan"),
            "Tiramisu.md": ("# Ingredients\n# Preparation", "Tiramisu"),
            "f.md": (
                "# [![CI](a.svg)](b) ***Big*** **and *small* ones**[^1]",
                "Big and small ones",
            ),
            "e.md": ("# Ferry design\n# Appendix", "Ferry design"),
        }
        self.write({path: text for path, (text, _) in cases.items()})
        self.assertEqual(self.titles(), {path: title for path, (_, title) in cases.items()})
        self.assertEqual(self.hits("title:1a2b"), ["Trip plan 1a2b.md"])
        self.assertIn("Sets & logic #2".replace("#", "\\#"), self.section("Directories")[0])

    def test_folders_are_named_by_their_dates_links_and_descriptions(self):
        self.write({f"Log/2025/0{n}/2025-0{n}-{d}.md": "" for n in (1, 2) for d in range(10, 20)})
        self.write({"Log/About.md": "[[Zulu]] [[x/Plan]]", "Crew/Zulu.md": "", "Crew/Alf.md": ""})
        self.write({"Work/x/Plan.md": "", "Work/y/Plan.md": "---\ndate: 2025-03-01\n---\n"})
        self.write({"wiki/tide.md": "---\ndescription: Why the *sea* moves.\n---\n# Tides"})
        self.write({"Log/2025-02-20 Budget talk.md": ""})
        self.assertEqual(
            self.section("Directories"),
            [
                "- `Crew/` (2): Zulu · Alf",
                "- `Log/` (22): 21 dated notes, 2025-01-10 to 2025-02-20 · About · "
                "2025-02-20 Budget talk",
                "- `Work/` (2): Plan (x) · Plan (y)",
                "- `wiki/` (1):",
                "  - Tides: Why the sea moves.",
            ],
        )
        self.assertEqual(
            self.section("Recently changed")[:2],
            [
                "- [Plan](Work/y/Plan.md), dated 2025-03-01",
                "- [2025-02-20 Budget talk](Log/2025-02-20%20Budget%20talk.md)",
            ],
        )

    def test_recurring_names(self):
        day = "# Action Items\nThe Crew met Anna de Vries on Friday, with JW, at the Dock. [[민수]]"
        self.write({f"2025-03-1{n}.md": f"{day} Then we asked Anna, on GitHub." for n in range(3)})
        self.write({f"{n}.md": "a dock, seen by Bob" if n < 2 else "a dock" for n in range(6)})
        self.assertEqual(self.section("Recurring names"), ["- Anna · GitHub · 민수"])
        self.write({"2025-03-10.md": day})
        self.assertEqual(self.section("Recurring names"), ["- Anna de Vries · 민수"])

    def test_it_is_rewritten_only_when_it_changes(self):
        self.write({"a.md": DOC})
        self.text("update")
        os.utime(self.root / "MAP.md", (1, 1))
        self.assertEqual(self.text("map"), "MAP.md unchanged\n")
        self.assertEqual((self.root / "MAP.md").stat().st_mtime, 1)
        (self.root / "MAP.md").unlink()
        self.assertEqual(self.json("update")["map"], "MAP.md updated")

    def test_a_users_map_is_a_document(self):
        self.write({"MAP.md": "# Wiki Map\n\nMy own quokka.\n"})
        self.assertEqual(
            self.json("update")["map"],
            ".wikimap/MAP.md updated (MAP.md is yours, so ours goes there)",
        )
        self.assertEqual(
            (self.hits("quokka"), self.read("MAP.md")),
            (["MAP.md"], "# Wiki Map\n\nMy own quokka.\n"),
        )

    @needs_git
    def test_a_clone_has_the_same_map_and_an_edit_of_prose_leaves_it(self):
        self.write({f"{name}.md": f"# {name}\n[[a]] #{name}" for name in "abcdefghijklmn"})
        self.date("2020-01-01", "n.md", "b.md")
        self.note()
        self.git("init", "-q")
        self.commit()
        self.git("clone", "-q", str(self.root), str(self.base / "clone"))
        self.root = self.base / "clone"
        self.assertEqual(self.json("update")["map"], "MAP.md unchanged")
        self.write({"n.md": "# n\n[[a]] #n\n\nSome more words."})
        self.assertEqual(self.json("update")["map"], "MAP.md unchanged")

    def test_each_hint_lists_what_the_map_leaves_out(self):
        for n in range(60):
            text = f"#tag{n} #tag0 REQ-{n} REQ-{n + 1} [[gone{n}]]"
            self.write({f"folder{n}/note{n}.md": text})
        for n in range(15):
            self.note(f"Question {n}?", f"note{n}")
            self.edge(f"note{n}", f"note{n + 20}")
        self.date("2099-01-01", "folder7/note7.md")
        expected = {
            "map": (r"(?m)^folder\d+/", 60),
            "query --sort": (r"\Afolder7/note7.md", 1),
            "query --count-by": (r"tag\d+", 60),
            "grep": (r"REQ-\d+", 61),
            "edges": (r"note\d+.md", 30),
            "notes": (r"Question \d+", 15),
            "fix-links": (r"gone\d+", 60),
        }
        hints = re.findall("`wikimap (.*)`", self.read("MAP.md"))
        for start, (item, count) in expected.items():
            [hint] = [hint for hint in hints if hint.startswith(start)]
            self.assertEqual(len(set(re.findall(item, self.text(*hint.split())))), count, hint)

    def test_map_path(self):
        self.write({"a.md": "---\ndate: 2025-03-01\n---\n" + DOC, "b.md": "[[a]]"})
        self.text("update")
        self.refused("is not a generated map", "update", "--map-path", "a.md")
        self.refused("outside the vault", "update", "--map-path", "../x.md")
        self.assertEqual(self.indexed("--map-path", "docs/map.md"), ["a.md", "b.md"])
        self.assertIn("[Harbour](../a.md)", self.read("docs/map.md"))
        self.assertFalse((self.root / "MAP.md").exists())
        self.text("update", "--no-map")
        (self.root / INDEX).unlink()
        self.assertEqual(self.json("update")["map"], "map off")
        self.assertEqual(sorted(self.snapshot()), ["a.md", "b.md"])

    def test_maps_stay_bounded(self):
        self.write({f"folder {n}/note.md": f"# Title {n}\n#tag{n} [[gone{n}]]" for n in range(400)})
        self.text("update")
        self.assertLess(len(self.read("MAP.md")), 4000)
        for budget in 6000, 500:
            text = self.text("map", "--print", "--budget", str(budget))
            self.assertLessEqual(len(text), budget)
            self.assertRegex(text, r"\n… \d+ documents left out; use --folder")

    def test_many_folders_are_folded_into_those_above(self):
        self.write({f"{top}/{n}/a.md": "" for top in "xy" for n in range(30)})
        self.text("update")
        self.assertEqual(re.findall(r"(?m)^- `(.*)` \(30\)", self.read("MAP.md")), ["x/", "y/"])

    def test_a_printed_map_gives_a_long_run_as_its_range(self):
        self.write({f"2025-0{m}-{d}.md": "" for m in (1, 2, 3) for d in range(10, 28)})
        row = self.text("map", "--print").split("\n")[2]
        self.assertEqual(row, "  ./ (54): 54 dated notes, 2025-01-10 to 2025-03-27")

    def test_printed_map(self):
        self.write({"s/a.md": "---\nstatus: draft\n---\n# Plan\n## Why\n[[b]]", "b.md": ""})
        self.assertEqual(self.text("map", "--print"), "vault: 2 documents\nb.md\ns/a.md — Plan\n")
        self.assertEqual(
            self.text("map", "--print", "--folder", "s/"),
            "s/: 1 document\na.md — Plan\n  properties: "
            "status=draft\n  sections: Why\n  links: b\n",
        )


# ==================================================================================================
# Edits
# ==================================================================================================


class MoveTest(VaultTest):
    def check(self, text, old, new, expected, codec="utf-8", name="a.md", others=()):
        with self.subTest(text=text, codec=codec):
            self.new_vault({name: text.encode(codec), old: DOC, **dict.fromkeys(others, DOC)})
            self.text("mv", old, new, "--apply")
            files = {name: expected.encode(codec), **dict.fromkeys((new, *others), DOC.encode())}
            self.assertEqual(self.snapshot(), files)

    def test_every_form_follows_and_keeps_its_style(self):
        for text in (
            "[[in/@#Why|see]] ![[@]] [t](in/@.md#Why)\r\nend\r\n",
            "| [[@\\|Q3]] | [[ @.md ]] |\r",
            '---\nparent: "[[@]]"\n---\n[r]: in/@.md "Title"\n',
            "[a](./in/@.md) [b](/in/@/) [c](in/@) <a href='in/@.md?x=1#y'>",
            "[[@]] `[[old]]`\n```\n[[old]]\n```\n~~~\n[x](in/old.md)\n~~~\n",
        ):
            self.check(text.replace("@", "old"), "in/old.md", "in/new.md", text.replace("@", "new"))

    def test_escapes(self):
        self.check(
            "[x](my%20plan.md) [z](<my plan.md>)",
            "my plan.md",
            "our plan.md",
            "[x](our%20plan.md) [z](<our plan.md>)",
        )
        self.check(
            "[x](%C3%A9.md) [y](é.md)",
            "é.md",
            "à (1).md",
            "[x](%C3%A0%20%281%29.md) [y](à%20%281%29.md)",
        )
        self.check("---\nup: '[[old]]'\n---\n", "old.md", "it's.md", "---\nup: '[[it''s]]'\n---\n")
        self.check(
            '<img src="p.png">', "p.png", "i/a&b.png", '<img src="i/a%26b.png">', name="a.html"
        )
        canvas = '{"nodes": [{"file": "@.md"}, {"text": "\\"\\ud83d\\ude80\\n[[@]]"}]}'
        self.check(
            canvas.replace("@", "old"),
            "old.md",
            "new.md",
            canvas.replace("@", "new"),
            name="a.canvas",
        )

    def test_every_commonmark_link_follows(self):
        for text in (
            '[a](b.md "one\ntwo \\" three")',
            "[a](\n  b.md\n  (title)  )",
            "> [a](\n> b.md)",
            "[a [b [c]] \\] d](b.md)",
            "[![a](x.png)](b.md)",
            "$5 [a](b.md) 6$",
            "a <!-- b\n\n[a](b.md) -->",
            "- ```\n  open\n\n[a](b.md)",
            "- [a\\]b]:\n  <b.md>\n  'one\n  two'",
            "[a\nb]: b.md",
        ):
            with self.subTest(text):
                self.check(text, "b.md", "c.md", text.replace("b.md", "c.md"))
        self.check("[a](b(((1))).md)", "b(((1))).md", "c.md", "[a](c.md)")

    def test_what_only_looks_like_a_link_stays(self):
        for text in "\\[a](b.md)", "[a\\](b.md)", "[a [b](x.md) c](b.md)", '</a href="b.md">':
            with self.subTest(text):
                self.check(text, "b.md", "c.md", text)

    def test_a_file_that_could_not_be_checked_is_named(self):
        self.write({"b.md": "", "board.canvas": '{"file": "b.md"'})
        moved = self.json("mv", "b.md", "c.md")
        self.assertEqual(pick(moved["unchecked"], "path"), ["board.canvas"])

    def test_names_in_another_case_or_form_are_one_name(self):
        self.write({"notes/b.md": "", "a.md": "[[notes/b]]", nfd("café/x.md"): ""})
        self.text("mv", "Notes/b.md", "Café/c.md", "--apply")
        self.assertEqual(set(self.snapshot()), {"a.md", nfd("café/c.md"), nfd("café/x.md")})
        self.assertEqual(self.targets("a.md"), [nfd("café/c.md")])
        self.refused("already exists", "mv", "a.md", "café/X.md")
        page = "---FILE: café/x.md---\nnew\n---END FILE---\n"
        self.assertEqual(self.json("write", stdin=page)["changed"], [nfd("café/x.md")])

    def test_a_move_that_the_system_refuses_changes_nothing(self):
        self.write({"a.md": "[[b]]", "b.md": ""})
        before = self.snapshot()
        with mock.patch("os.rename", side_effect=OSError(errno.EINVAL, "Invalid name")):
            self.refused("nothing was changed", "mv", "b.md", "c.md", "--apply")
        self.assertEqual(self.snapshot(), before)
        self.assertEqual(self.call("mv", "b.md", "d.md", "--apply")[::2], (0, ""))

    @unittest.skipUnless(sys.platform == "win32", "needs Windows")
    def test_a_name_that_windows_does_not_allow(self):
        self.write({"a.md": "[[b]]", "b.md": ""})
        self.refused("Windows does not allow", "mv", "b.md", "What now?.md", "--apply")

    def test_the_diff_of_a_long_file(self):
        self.write({"a.md": "[[b]]\nx\nx\nx\n" * 600, "b.md": ""})
        diff = self.json("mv", "b.md", "c.md")["diff"].split("\n")
        self.assertEqual(diff[8:13], ["@@ -4,3 +4,3 @@", " x", "-[[b]]", "+[[c]]", " x"])

    def test_encodings_are_kept(self):
        for codec, text in (
            ("utf-8-sig", "é"),
            ("utf-16", KOREAN),
            ("cp949", KOREAN),
            ("cp1252", "crème brûlée"),
        ):
            self.check(text + "\r\n[[old]]", "old.md", "new.md", text + "\r\n[[new]]", codec)
        self.new_vault({"a.md": "회의록".encode() + b"\xe2\x82 [[old]]", "old.md": ""})
        self.text("mv", "old.md", "new.md", "--apply")
        self.assertEqual(self.snapshot()["a.md"], "회의록".encode() + b"\xe2\x82 [[new]]")

    def test_only_ascii_is_written_through_a_guess(self):
        self.write({"a.md": "příliv [[t]]".encode("cp1250"), "t.md": ""})
        self.refused("only guessed to be in cp1252", "mv", "t.md", "año.md", "--apply")
        self.text("update", "--encoding", "cp1250")
        self.refused("a.md is in cp1250, which cannot hold", "mv", "t.md", "año.md", "--apply")
        self.assertIn("+příliv [[moře]]", self.json("mv", "t.md", "moře.md", "--apply")["diff"])
        self.assertEqual(self.snapshot()["a.md"], "příliv [[moře]]".encode("cp1250"))
        self.check("crème [x](t.md)", "t.md", "año.md", "crème [x](a%C3%B1o.md)", "cp1252")
        self.check("crème [[été/t]]", "été/t.md", "été/u.md", "crème [[été/u]]", "cp1252")

    def test_names_that_the_move_would_shadow_or_blur(self):
        self.check("[[note]]", "b.md", "note.md", "[[x/note]]", others=["x/note.md"])
        self.check("[[b]]", "b.md", "long/note.md", "[[long/note]]", others=["x/note.md"])
        self.check("[[x/note]]", "y/note.md", "y/other.md", "[[x/note]]", others=["x/note.md"])
        self.check("[[Note]] [x](Note.md)", "Note.md", "note.md", "[[note]] [x](note.md)")
        self.check("![[a.mp3]]", "a.mp3", "b.mp3", "![[b.mp3]]")

    def test_a_folder_moves_with_all_that_is_in_it(self):
        self.write(
            {
                "a.md": "[[old/n]] [d](old/)",
                "old/n.md": "[a](../a.md) [s](skip.md) [c](../code.py)",
                "old/skip.md": "",
                "code.py": "",
            }
        )
        self.write({".wikimapignore": "skip.md"})
        self.text("mv", "old", "x/new", "--apply")
        self.assertEqual(self.read("a.md"), "[[x/new/n]] [d](x/new/)")
        self.assertEqual(self.read("x/new/n.md"), "[a](../../a.md) [s](skip.md) [c](../../code.py)")
        self.assertEqual(self.json("fix-links")["broken"], [])

    def test_a_sources_property_follows(self):
        text = "---\nsources: [raw/@.txt, '@.txt', other]\n---\nraw/s.txt"
        for page in text, '+++\nsources = ["raw/@.txt"]\n+++\n', "sources:: raw/@.txt\n\n# A":
            self.check(page.replace("@", "s"), "raw/s.txt", "raw/t.txt", page.replace("@", "t"))

    @unittest.skipUnless(hasattr(os, "setxattr"), "needs Linux")
    def test_extended_attributes_are_kept(self):
        self.write({"a.md": "[[b]]", "b.md": ""})
        try:
            os.setxattr(self.root / "a.md", "user.xdg.tags", b"red")
        except OSError:
            self.skipTest("this file system has no extended attributes")
        self.text("mv", "b.md", "c.md", "--apply")
        kept = os.getxattr(self.root / "a.md", "user.xdg.tags")
        self.assertEqual((self.read("a.md"), kept), ("[[c]]", b"red"))

    def test_a_move_across_an_ignore_rule_warns(self):
        self.write({"secret/x.md": "", ".wikimapignore": "secret/x.md"})
        remarks = self.json("mv", "secret", "open")["remarks"]
        self.assertEqual(remarks, ["warning: open/x.md will no longer be ignored"])

    def test_every_rule_that_would_hide_a_document_is_named(self):
        self.write({"a.md": "", ".gitignore": "out/", "go.mod": "", ".wikimapignore": "old"})
        self.write(
            {"app/go.mod": "", "app/dist/b.md": "", "app/.gitignore": "/c.md", "app/c.md": ""}
        )
        self.text("update", "--gitignore", "--ignore", "drafts")
        for folder, rule in {
            "out": ".gitignore",
            "build": "the rule for build folders",
            "old": ".wikimapignore or --ignore",
            "drafts": ".wikimapignore or --ignore",
        }.items():
            warning = f"{folder}/a.md will be ignored by {rule}"
            self.assertEqual(
                self.json("mv", "a.md", folder + "/")["remarks"], ["warning: " + warning]
            )
            page = f"---FILE: {folder}/a.md---\ntext\n---END FILE---"
            self.assertEqual(self.json("write", stdin=page)["warnings"], [warning])
        self.assertEqual(self.json("mv", "app", "x/app")["remarks"], [])  # its rules move with it

    def test_a_dry_run_shows_a_diff_and_writes_nothing(self):
        self.write({"a.md": "[[b]]\n", "b.md": ""})
        self.assertEqual(
            self.json("mv", "b", "c")["diff"],
            "rename from b.md\nrename to c.md\n--- a/a.md\n+++ b/a.md\n@@ -1 +1 @@\n-[[b]]\n+[[c]]",
        )
        self.assertEqual(self.snapshot(), {"a.md": b"[[b]]\n", "b.md": b""})

    def test_refusals(self):
        self.write({"a.md": "crème [[b]]".encode("cp1252"), "b.md": "", "d/c.md": ""})
        before = self.snapshot()
        for old, new, reason in (
            ("b.md", "a.md", "already exists"),
            ("b.md", "A.md", "already exists"),
            ("b.md", "../out.md", "outside the vault"),
            ("b.md", ".git/b.md", "not a place for a document"),
            ("b.md", "b#1.md", "choose a plainer name"),
            ("b.md", "회의.md", "cannot hold"),
            ("b.md", "b.pdf", "keep the extension"),
            ("b.md", "a.md/b.md", "not a writable folder"),
            ("d", "d/e", "into itself"),
        ):
            self.refused(reason, "mv", old, new, "--apply")
        self.assertEqual(self.snapshot(), before)

    @posix_only
    def test_modes_are_kept(self):
        self.write({"a.md": "[[b]]", "b.md": ""})
        (self.root / "a.md").chmod(0o750)
        self.text("mv", "b.md", "c.md", "--apply")
        self.assertEqual(
            (self.read("a.md"), (self.root / "a.md").stat().st_mode & 0o777), ("[[c]]", 0o750)
        )

    def test_fresh_pins_stay_fresh_and_stale_ones_stale(self):
        self.write({"a.md": "[x](b.md)", "b.md": "[y](a.md)"})
        self.note("stale")
        self.write({"a.md": "[x](b.md) edited"})
        self.note("fresh", "a.md,b.md")
        self.edge()
        self.text("embed", "set", "b.md", "--vector", "[1]")
        self.text("mv", "b.md", "0/b.md", "--apply")
        self.assertEqual(
            pick(self.json("notes")["notes"], "question", "sources"),
            [("fresh", ["a.md", "0/b.md"])],
        )
        self.assertEqual(pick(self.json("edges")["edges"], "src", "dst"), [("0/b.md", "a.md")])
        self.assertEqual(self.json("embed", "status")["embedded"], 1)

    def test_a_file_that_changed_since_the_plan_stops_the_edit(self):
        def plan_then_edit(*args):
            plan = planner(*args)
            self.write({"a.md": "[[b]] typed meanwhile"})
            return plan

        self.write({"a.md": "[[b]]", "b.md": ""})
        planner = wikimap.propose_move
        with mock.patch.object(wikimap, "propose_move", plan_then_edit):
            self.refused("nothing was written", "mv", "b.md", "c.md", "--apply")
        self.assertEqual(self.snapshot(), {"a.md": b"[[b]] typed meanwhile", "b.md": b""})

    def test_an_edit_cut_short_at_any_write_is_finished_by_the_next(self):
        before = {"a.md": b"[[b]]", "z.md": b"[x](b.md)", "b.md": b"[a](a.md)"}
        after = {"a.md": b"[[c]]", "z.md": b"[x](d/c.md)", "d/c.md": b"[a](../a.md)"}
        for failure in OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt():
            for writes in range(1, 5):  # the journal, three documents, then the log
                self.new_vault(before)
                self.note("kept", "a.md,b.md")
                with mock.patch(
                    "os.replace", wraps=os.replace, side_effect=[mock.DEFAULT] * writes + [failure]
                ):
                    self.assertNotEqual(self.call("mv", "b.md", "d/c.md", "--apply")[0], 0)
                self.assertLessEqual(
                    set(self.snapshot().values()), {*before.values(), *after.values()}
                )
                self.assertEqual(
                    self.json("doctor")["problems"][0]["problem"],
                    "`mv b.md d/c.md` was interrupted",
                )
                self.text("mv", "b.md", "d/c.md", "--apply")
                self.assertEqual((self.snapshot(), self.fresh_notes()), (after, ["kept"]))
                self.assertTrue(self.json("doctor")["healthy"])

    def interrupt(self, *args, writes=1):
        """Run an edit, and stop it once it has replaced so many files. The journal is the first."""
        effects = [mock.DEFAULT] * writes + [KeyboardInterrupt()]
        with mock.patch("os.replace", wraps=os.replace, side_effect=effects):
            self.refused("interrupted", *args, "--apply", status=130)

    def test_an_interrupted_move_is_finished_by_the_words_that_began_it(self):
        note = "---\naliases: [Bee]\n---\n"
        for folder, old, new, moved in (
            (".", "x/b.md", "c", "c.md"),
            (".", "Bee", "s/", "s/b.md"),
            (".", "b.md", "c", "c.md"),
            (".", "x", "y", "y/b.md"),
            ("x", "b.md", "c.md", "x/c.md"),
            ("x", "./b.md", "../", "b.md"),
        ):
            self.new_vault({"a.md": "[b](x/b.md)", "x/b.md": note})
            self.text("update")
            os.chdir(self.root / folder)
            self.interrupt("mv", old, new)
            self.assertEqual(self.call("mv", old, new, "--apply")[0], 0, (old, new))
            self.assertEqual(
                self.snapshot(), {"a.md": f"[b]({moved})".encode(), moved: note.encode()}
            )

    def test_another_move_is_made_once_the_interrupted_one_is_finished(self):
        self.write({"a.md": "[[b]] [[d]]", "b.md": "", "d.md": ""})
        self.text("update")
        self.interrupt("mv", "b", "c")
        self.text("mv", "d", "e", "--apply")
        self.assertEqual(self.snapshot(), {"a.md": b"[[c]] [[e]]", "c.md": b"", "e.md": b""})

    def test_a_move_of_another_file_to_the_same_place_is_not_taken_for_the_interrupted_one(self):
        self.write({"a.md": "[[b]]", "b.md": "b", "d.md": "d"})
        self.text("update")
        self.interrupt("mv", "b", "c")
        self.assertIn("an edit was interrupted", self.call("mv", "d", "e")[2])
        self.assertEqual(self.call("mv", "d", "c", "--apply")[0], 1)
        self.assertEqual(self.snapshot(), {"a.md": b"[[c]]", "c.md": b"b", "d.md": b"d"})

    def test_finishing_an_edit_spares_a_file_that_was_edited_since(self):
        self.write({"a.md": "[[b]]", "b.md": "", "z.md": "[[b]]"})
        self.text("update")
        self.interrupt("mv", "b.md", "c.md")
        self.write({"a.md": "[[b]] typed since"})
        status, _, err = self.call("mv", "b.md", "c.md", "--apply")
        self.assertEqual(
            (status, self.snapshot()),
            (0, {"a.md": b"[[b]] typed since", "c.md": b"", "z.md": b"[[c]]"}),
        )
        self.assertIn("a.md was edited meanwhile and is left as it is", err)

    def test_finishing_a_move_spares_a_file_that_has_taken_its_place(self):
        self.write({"a.md": "[[b]]", "b.md": "old"})
        self.text("update")
        with mock.patch("os.rename", side_effect=KeyboardInterrupt):
            self.refused("interrupted", "mv", "b.md", "c.md", "--apply", status=130)
        self.write({"c.md": "new"})
        self.refused("stopped half way (c.md now exists)", "mv", "b.md", "c.md", "--apply")
        self.assertEqual((self.read("b.md"), self.read("c.md")), ("old", "new"))

    def test_a_journal_deletes_nothing_but_graphifys_files(self):
        self.write({"a.md": "[[b]]", "b.md": "", "mine.md": "mine"})
        self.text("update")
        self.interrupt("mv", "b.md", "c.md")
        journal = {**json.loads(self.read(".wikimap/journal.json")), "removals": ["mine.md"]}
        self.write({".wikimap/journal.json": json.dumps(journal)})
        self.refused("mine.md is no artifact of graphify", "mv", "b.md", "c.md", "--apply")
        self.write({".wikimap/journal.json": json.dumps({"seal": journal["seal"]})})
        self.refused("journal.json is damaged", "mv", "b.md", "c.md", "--apply")
        self.assertEqual(self.read("mine.md"), "mine")

    def test_a_read_only_file_stops_the_edit(self):
        self.write({"a.md": "[[b]]", "b.md": ""})
        with mock.patch("os.access", lambda path, mode: not path.endswith("a.md")):
            self.refused("a.md is read-only; nothing was written", "mv", "b", "c", "--apply")
        self.assertEqual(self.snapshot(), {"a.md": b"[[b]]", "b.md": b""})

    def test_a_file_whose_bytes_would_not_survive_stops_the_edit(self):
        odd_length = "[[b]]".encode("utf-16") + b"!"
        # This page's codec has two spellings of one character, and writes the shorter.
        respelled = b'<meta charset="euc-jp">\xa4\xa2\x8f\xa2\xb7<a href="b.md">'
        for name, data, reason in (
            ("a.md", odd_length, "a.md is not sound utf-16-le"),
            ("a.html", respelled, "a.html cannot be edited safely in euc_jp"),
        ):
            self.new_vault({name: data, "b.md": ""})
            self.refused(reason, "mv", "b.md", "c.md", "--apply")
            self.assertEqual(self.snapshot(), {name: data, "b.md": b""})

    def resolved(self):
        """For each note, by its first line: its text without link targets, and where they lead."""
        files = {path: data.decode() for path, data in self.snapshot().items()}
        resolver, found = resolver_over(dict.fromkeys(files, ())), {}
        for path, text in files.items():
            links = wikimap.parse_markdown(text).links
            ends = [resolver.resolve(path, link.target, link.syntax) for link in links]
            for link in reversed(links):
                text = text[: link.start] + text[link.end :]
            found[text.split()[0]] = text, [end and files[end.path].split()[0] for end in ends]
        return found

    def test_any_move_keeps_every_link_and_every_other_byte(self):
        chance = random.Random(5)
        places = [
            folder + name
            for folder in ("", "x/", "x/y/", "z z/")
            for name in ("a", "b", "c d", "é")
        ]
        for _ in range(8):
            notes = chance.sample(places, 7)

            def link(source, notes=notes):
                target = chance.choice(notes)
                path = chance.choice(
                    [
                        target,
                        target.rpartition("/")[2],
                        "./" + wikimap.relative_path(source, target),
                    ]
                )
                url = path.replace(" ", "%20")
                return chance.choice(
                    [
                        f"[[{path}]]",
                        f"![[{path}#H|l]]",
                        f"[t]({url}.md#h)",
                        f"[t](<{path}.md>)",
                        f'<a href="{url}.md">',
                        f"`[[{path}]]`",
                    ]
                )

            self.new_vault(
                {
                    f"{note}.md": f"id{n}\r\n" + " ".join(link(note) for _ in range(6))
                    for n, note in enumerate(notes)
                }
            )
            expected = self.resolved()
            for step in range(6):
                old = chance.choice(sorted(self.snapshot()))
                new = chance.choice(
                    [f"{place}.md" for place in places if not (self.root / f"{place}.md").exists()]
                )
                if "/" in old and chance.random() < 0.3:
                    old, new = old.rpartition("/")[0], f"moved{step}"
                self.text("mv", old, new, "--apply")
                self.assertEqual(self.resolved(), expected, (old, new))

    def test_a_change_of_case_is_made_even_where_a_rename_ignores_it(self):
        rename = os.rename

        def ignoring_case(old, new, last=None):
            if last and str(old).endswith(last):
                raise KeyboardInterrupt
            if old.lower() != new.lower():
                rename(old, new)

        for last in None, wikimap.DETOUR:
            self.new_vault({"a.md": "[[Note]]", "Note.md": DOC})
            with mock.patch("os.rename", lambda old, new, last=last: ignoring_case(old, new, last)):
                self.call("mv", "Note.md", "note.md", "--apply")
            if last:
                self.text("mv", "Note.md", "note.md", "--apply")
            self.assertEqual(self.snapshot(), {"a.md": b"[[note]]", "note.md": DOC.encode()})


class LinkAddTest(VaultTest):
    def added(self, text, *args):
        self.new_vault(
            {"a.md": text, "x/b.md": "# Tide table", "y/b.md": "", "c.md": "", "d.txt": ""}
        )
        self.text("link", "add", "a.md", *args, "--apply")
        once = self.read("a.md")
        self.text("link", "add", "a.md", *args, "--apply")
        self.assertEqual(self.read("a.md"), once)
        return once

    def test_the_shortest_link_goes_under_related(self):
        self.assertEqual(
            self.added("text", "c", "y/b", "d"),
            "text\n\n## Related\n\n- [[c]]\n- [[y/b]]\n- [[d.txt]]\n",
        )
        self.assertEqual(
            self.added("## See Also\r\n- x\r\n\r\n## End\r\n", "c"),
            "## See Also\r\n- x\r\n- [[c]]\r\n\r\n## End\r\n",
        )
        self.assertEqual(self.added("## Mine\n", "c", "--section", "mine"), "## Mine\n\n- [[c]]\n")
        self.assertEqual(self.added("[x](c.md)", "c"), "[x](c.md)")

    def test_inline(self):
        self.assertEqual(
            self.added("`tide table` a tide table.", "x/b", "--inline"),
            "`tide table` a [[x/b|tide table]].",
        )
        self.assertEqual(
            self.added("| Tide table |", "x/b", "--inline"), "| [[x/b\\|Tide table]] |"
        )

    def test_links_go_where_they_break_nothing(self):
        text = "Wow!tide table %% tide table %% [tide table]\n\n@ | 2"
        self.assertEqual(
            self.added(text.replace("@", "tide table"), "x/b", "--inline"),
            text.replace("@", "[[x/b\\|tide table]]"),
        )
        text = "## Related\n- x\n@\n---\n[^1]: foot"
        self.assertEqual(self.added(text.replace("@", ""), "c"), text.replace("@", "- [[c]]\n"))

    def test_refusals_and_pins(self):
        self.write({"a.md": DOC, "b.md": "```\nopen", "c.md": ""})
        self.refused("is not an indexed document", "link", "add", "a", "gone")
        self.refused("would land in code", "link", "add", "b", "c")
        self.refused("has no prose that names", "link", "add", "a", "c", "--inline")
        self.note("kept")
        self.text("link", "add", "a", "c", "--apply")
        self.assertEqual((self.targets("a.md"), self.fresh_notes()), (["c.md"], ["kept"]))


class RepairTest(VaultTest):
    def test_a_heading_is_renamed_with_every_link_in_its_own_style(self):
        links = (
            "[[b#{0}|x]] [[b#Top#{0}]] [x](b.md#{1}) [x](b.md#{2}) [x](<b.md#{0}>) [[b#Other]]\r\n"
        )
        self.write({"a.md": links.format("Old Name", "old-name", "Old%20Name")})
        self.write({"b.md": "# Top\n## Old Name ##\nquokka [[#Old Name]]\n## Other\n## New é\n"})
        self.write({"c.md": "[x](b.md#new-é) `[[b#Old Name]]`"})
        self.note(sources="b#Old Name")
        self.text("mv", "b#old name", "b#New: é", "--apply")
        self.assertEqual(self.read("a.md"), links.format("New: é", "new-é", "New:%20é"))
        self.assertEqual(
            self.read("b.md"), "# Top\n## New: é ##\nquokka [[#New: é]]\n## Other\n## New é\n"
        )
        self.assertEqual(self.read("c.md"), "[x](b.md#new-é-1) `[[b#Old Name]]`")
        self.assertEqual(pick(self.json("notes")["notes"], "citations"), [["b.md:2-3"]])
        self.refused("has no heading “No”", "mv", "b#No", "b#Yes")
        self.refused("within one text file", "mv", "b#Other", "a#Yes")

    def test_retarget_mends_only_what_is_faulty(self):
        self.write(
            {"x/a.md": "[[Gone|l]] [t](gone.md#part-one) ![[gone#No]] [[b#Dead]] [t](../b.md#dead)"}
        )
        self.write({"b.md": "# Part One\n# Live Part\n", "c.md": "[[b#Live Part]] %% [[gone]] %%"})
        self.note(sources="c.md")
        self.text("link", "retarget", "[[gone]]", "b", "--apply")
        self.text("link", "retarget", "b#Dead", "#Live Part", "--apply")
        self.text("link", "retarget", "b#No", "b", "--apply")
        expected = "[[b|l]] [t](../b.md#part-one) ![[b]] [[b#Live Part]] [t](../b.md#live-part)"
        self.assertEqual(
            (self.read("x/a.md"), self.read("c.md")), (expected, "[[b#Live Part]] %% [[b]] %%")
        )
        self.assertEqual(len(self.fresh_notes()), 1)
        self.refused("no faulty link is spelled b", "link", "retarget", "b", "c")

    def test_the_first_mention_on_each_page_becomes_a_link(self):
        pages = {
            "tide.md": "---\naliases: [ebb]\n---\nA tide.",
            "a.md": "# Tide\n`tide` A tide table, the Ebb, a tide.",
            "b.md": "[[tide]] and tide",
            "c.md": "Tides turn.\n\n- [[tide]]",
            "raw/r.md": "tide",
            "tide table.md": "x",
        }
        self.write(pages)
        for _ in "12":
            self.text("link", "add", "--mentions", "tide", "--apply")
        pages["a.md"] = "# Tide\n`tide` A tide table, the [[tide|Ebb]], a tide."
        pages["c.md"] = "[[tide|Tides]] turn.\n\n- [[tide]]"
        self.assertEqual(self.snapshot(), {path: text.encode() for path, text in pages.items()})

    def test_a_mention_becomes_the_kind_of_link_that_the_vault_uses(self):
        for marker, link in (
            ("none", "[{}](d/{}.md)"),
            ("none", "[{}](/d/{}.md)"),
            ("none", "[[{1}|{0}]]"),
            ("_config.yml", "[{}]({{% link d/{}.md %}})"),
            ("hugo.toml", '[{}]({{{{< relref "/d/{}.md" >}}}})'),
        ):
            self.new_vault({marker: "", "d/rocket.md": "", "d/x.md": ""})
            self.write({"a.md": link.format("y", "x"), "b.md": "Two rockets."})
            self.text("link", "add", "rocket", "--mentions", "--apply")
            self.assertEqual(self.read("b.md"), f"Two {link.format('rockets', 'rocket')}.")

    def test_no_repair_edits_a_source_and_lint_does_not_fail_for_one(self):
        clip = "[[gone]] [[a#One]] [[b]] [[c]]"
        self.write({"raw/clip.md": clip, "a.md": "# One\n[[gone]]", "b.md": "b", "c.md": "c"})
        for args in (
            ("link", "retarget", "gone", "a"),
            ("mv", "a#One", "#Two"),
            ("merge", "b", "a"),
            ("mv", "c", "d"),
        ):
            self.assertIn("raw/clip.md is a source and is not edited", self.text(*args, "--apply"))
        self.refused("outside raw/", "link", "add", "clip", "d")
        self.assertEqual((self.read("raw/clip.md"), self.json("lint")["warnings"]), (clip, 0))
        self.assertTrue(self.json("doctor")["healthy"])

    def test_links_to_a_heading_that_we_cannot_read_are_named(self):
        for name, text, lines in (
            (
                "a.org",
                "* Old name\n* Z\n[[Old name]]\n[[*Old name]] [[file:a.org::*Old name]]",
                [3],
            ),
            ("a.rst", "Old name\n--------\n\nThe old name.\n`Old name`_", [5]),
            ("a.adoc", "== Old name\n<<Old name>>\n<<_old_name,x>>", [2, 3]),
        ):
            self.new_vault({name: text})
            reply = self.json("mv", f"{name}#Old name", "#new c#", "--apply")
            self.assertEqual(pick(reply["leftovers"], "line"), lines)
        self.new_vault({"a.org": "* old\n", "b.org": "[[file:a.org::*old]]"})
        self.text("mv", "a.org#old", "#New name", "--apply")
        self.assertEqual(self.read("b.org"), "[[file:a.org::*New name]]")

    def test_retarget_refuses_a_section_that_has_no_heading(self):
        self.write({"doc.md": "intro\n# H", "t.txt": "First words here", "l.md": "[[Missing]]"})
        for target in "doc#(intro)", "t.txt#First words here":
            self.refused(
                "is no heading that a link can name", "link", "retarget", "Missing", target
            )

    def merged(self, old, into, ending=".md"):
        self.new_vault({"a" + ending: old, "b" + ending: into})
        self.text("merge", "a", "b", "--apply")
        return self.read("b" + ending).split("---\n", 2)[2]

    def test_a_merge_drops_only_what_stands_under_the_same_headings(self):
        for old, into, added in (
            ("## C++\n\nSame.", "## C#\n\nSame.", "\n\n## C++\n\nSame."),
            ("# A\n\n```\n  g()\n```", "# B\n\n```\ng()\n```", "\n\n```\n  g()\n```"),
            ("# A\n\nSame\nwords.\n\nNew.", "# B\n\nSame words.", "\n\nNew."),
            ("### Tips\n\nx", "# B\n\n## Use", "\n\n## Tips\n\nx"),
            ("One\n===\n\nx\n\n# Two\n\n## In", "# B", "\n\n## One\n\nx\n\n## Two\n\n### In"),
            ("Stop, then:\n\n    go", "x\n\n    go", "\n\nStop, then:\n\n    go"),
            ("Then:\n\n```\ngo\n```", "```\ngo\n```", "\n\nThen:\n\n```\ngo\n```"),
            ("1. Stop\n2. Go", "1. Stop", "\n\n<!-- -->\n\n1. Stop\n2. Go"),
            ("- tea", "Never bring:\n\n- gas", "\n\n<!-- -->\n\n- tea"),
            ("## Use {#mine}\n\nx", "## Use", "\n\n## Use {#mine}\n\nx"),
            ("A said:\n\nYes.", "A said:\n\nNo.\n\nB said:\n\nYes.", "\n\nA said:\n\nYes."),
            ("- x\n- y\n\n^id", "- x", "\n\n<!-- -->\n\n- x\n- y\n\n^id"),
            ("A[^1]\n\n[^1]: See\n  a", "[^1]: See\n  b", "\n\nA[^1b]\n\n[^1b]: See\n  a"),
            ("[a\nb]\n\n> [a b]: //a", "[a b]: //b", "\n\n[a\nb][a bb]\n\n> [a bb]: //a"),
            ("As in [1].", "[1]: //b", "\n\nAs in \\[1]."),
            ('# A\n\n<a id="x"></a>\n## X', "# B\n\n## Y", '\n\n<a id="x"></a>\n## X'),
            ("Up:: [x](https://x.y)\n\nx", "# B", "\n\nUp:: [x](https://x.y)\n\nx"),
        ):
            with self.subTest(old):
                self.assertEqual(self.merged(old, into), into + added)

    def test_a_merge_leaves_alone_what_may_be_indented_code(self):
        code = "    * set x\n\n    # A comment\n"
        self.write({"a.md": f"## Setup\n\n{code}", "b.md": "# B\n\nText.\n"})
        self.text("merge", "a", "b", "--apply")
        self.assertIn(code, self.read("b.md"))

    def test_a_merge_keeps_components_whole_and_imports_each_name_once(self):
        tabs = "<Tabs>\n\n<Tab>\n\n{}\n\n</Tab>\n\n</Tabs>"
        into = "import { Tabs } from 't';\n\n" + tabs.format("yarn")
        old = "import {\n  Tab,\n  Tabs,\n} from 't';\n\n" + tabs.format("npm")
        expected = f"{into}\n\nimport {{ Tab }} from 't';\n\n{tabs.format('npm')}"
        self.assertEqual(self.merged(old, into, ".mdx"), expected)

    def test_a_merge_keeps_relative_imports_and_logseqs_style_of_property(self):
        self.write({"d/a.mdx": 'import X from "./X.astro"', "b.mdx": "x"})
        self.text("merge", "a", "b", "--apply")
        self.assertTrue(self.read("b.mdx").endswith("x\n\nimport X from './d/X.astro';"))
        self.new_vault({"logseq/config.edn": "", "a.md": "- a", "b.md": "- b"})
        self.text("merge", "a", "b", "--apply")
        self.assertEqual(self.read("b.md"), "alias:: a\n- b\n- a")

    def test_on_a_site_link_add_writes_a_link_that_it_renders(self):
        self.write({"mkdocs.yml": "", "docs/a.md": "x", "docs/d/b.md": ""})
        self.text("link", "add", "a", "b", "--apply")
        self.assertEqual(self.read("docs/a.md"), "x\n\n## Related\n\n- [b](d/b.md)\n")

    def test_a_link_within_a_merged_page_keeps_its_section(self):
        old, into = "[x](#limits)\n\n## Free\n\n### Limits", "[x](#limits)\n\n## Paid\n\n### Limits"
        self.assertEqual(
            self.merged(old, into),
            "[x](#limits)\n\n[x](#limits-1)\n\n## Paid\n\n### Limits\n\n## Free\n\n### Limits",
        )

    def test_a_merge_leaves_a_property_named_source_alone(self):
        self.write(
            {"a.md": "---\nsources: [s.txt]\n---\n", "b.md": "---\nsource: x\n---\n", "s.txt": ""}
        )
        self.text("merge", "a", "b", "--apply")
        self.assertEqual(self.read("b.md"), "---\nsource: x\nsources: [s.txt]\naliases: [a]\n---\n")

    def test_a_merge_that_cannot_be_safe_says_why(self):
        for files, reason in (
            ({"a.md": "x", "b.md": "```\nopen"}, "would be read otherwise"),
            ({"a.md": "x", "b.md": "%% open"}, "comment in it is never closed"),
            ({"a.md": "x", "b.md": "![[a]]"}, "b.md:1 embeds the other page"),
            ({"a.md": "a {b}", "b.mdx": "x"}, "MDX and markdown read otherwise"),
            (
                {"a.mdx": "import A from 'a'", "b.mdx": "import A from 'b'"},
                "import a different A",
            ),
            ({"a.md": "## X {#i}", "b.md": "## Y {#i}"}, "both pages have a block i"),
            ({"a.md": "## X\n[[#X]]", "b.md": "## Y\n### X"}, "could not tell the heading “X”"),
            ({"a.md": "---\nexcalidraw-plugin: raw\n---", "b.md": ""}, "it is a drawing"),
        ):
            self.new_vault(files)
            self.refused(reason, "merge", "a", "b", "--apply")
            self.assertEqual(self.snapshot(), {k: v.encode() for k, v in files.items()})

    def test_any_merge_keeps_each_block_under_its_headings_and_each_link_on_its_text(self):
        forms = (
            "Text {}.",
            "- item {}",
            "1. step {}",
            "> quote {}",
            "```\n# {}\n\n```",
            "| {} |\n|---|",
        )
        forms += "<div>\n\n{}\n\n</div>", "Do {}:"

        def settings(text):
            """Each marked word with the headings over it, by a reading that is this test's own."""
            found, over, is_code = set(), [], False
            for line in text.split("\n"):
                is_code ^= line.startswith("```")
                heading = None if is_code else re.match(r"(#+) (.*)", line)
                if heading and heading[2] not in "AB":
                    over = [x for x in over if x[0] < len(heading[1])] + [
                        (len(heading[1]), heading[2])
                    ]
                found |= {(tuple(x[1] for x in over), word) for word in re.findall(r"w\d+", line)}
            return found

        for seed in range(40):
            chance, pages, links = random.Random(seed), {}, {}
            for name in "ab":
                blocks, slugs = [f"# {name.upper()}"] * chance.randrange(2), []
                for _ in range(chance.randrange(1, 7)):
                    blocks += [chance.choice(forms).format(f"w{chance.randrange(3)}") for _ in "12"]
                    heading, mark = (
                        chance.choice(["Use", "C++", "C#", "1.10", "11.0"]),
                        f"w9{len(links)}",
                    )
                    slug = re.sub(r"\W", "", heading.lower())
                    links[mark] = f"{name}.md#{slug}" + (
                        f"-{slugs.count(slug)}" if slug in slugs else ""
                    )
                    slugs.append(slug)
                    blocks += "#" * chance.randint(2, 4) + " " + heading, f"Mark {mark}."
                pages[f"{name}.md"] = "\n\n".join(blocks) + "\n"
            self.new_vault({**pages, "c.md": " ".join(f"[{k}]({v})" for k, v in links.items())})
            self.text("merge", "a", "b", "--apply")
            self.assertEqual(
                settings(self.read("b.md")), set().union(*map(settings, pages.values())), seed
            )
            for mark, address in re.findall(r"\[(w\d+)\]\((.*?)\)", self.read("c.md")):
                text = self.json("read", address)["passages"][0]["text"]
                self.assertIn(f"Mark {mark}.", re.split(r"\n##+ ", text)[0], seed)

    def write_twins(self):
        self.write(
            {
                "w/slack.md": "---\ntags:\n  - sea\nsources: [raw/a.txt]\n---\n# Slack\n\n"
                "Still.[^1]\n\n## Use\n\n- dive\n\n## Notes\n\nIt is said twice.\n\n[^1]: Ours.\n",
                "old.md": "---\ntags: [sea, tide]\nsources: raw/b.txt\nby: kim\n---\n"
                "# Still Water\n\nBrief.[^1] ![p](p.png)\n\n## Use\n\n- dive\n- row\n\n"
                "### When\n\n```\na\n\nb\n```\n\n## Both\n\nIt is said twice.\n\n[^1]: Theirs.\n",
                "a.md": "[[old]] [[old#When]] [[old#Still Water]] [t](old.md#use)",
                "p.png": "",
                "raw/a.txt": "a",
                "raw/b.txt": "b",
            }
        )

    def test_merge(self):
        self.write_twins()
        old = self.read("old.md")
        for question, source in (
            ("when", "old#When"),
            ("use", "slack#Use"),
            ("all", "old"),
            ("a", "a"),
        ):
            self.note(question, source)
        self.edge("a.md", "old.md")
        self.edge("slack", "old.md")
        self.assertIn("its own by", self.text("merge", "old", "slack", "--apply"))
        self.assertEqual(
            self.read("w/slack.md"),
            "---\ntags:\n  - sea\n  - tide\nsources: [raw/a.txt, raw/b.txt]\n"
            "aliases: [old, Still Water]\n---\n# Slack\n\nStill.[^1]\n\n"
            "Brief.[^1b] ![p](../p.png)\n\n## Use\n\n- dive\n- row\n\n"
            "### When\n\n```\na\n\nb\n```\n\n"
            "## Notes\n\nIt is said twice.\n\n[^1]: Ours.\n\n## Both\n\n"
            "It is said twice.\n\n[^1b]: Theirs.\n",
        )
        self.assertEqual(
            self.read("a.md"), "[[slack]] [[slack#When]] [[slack#Slack]] [t](w/slack.md#use)"
        )
        self.assertEqual((self.read(".trash/old.md"), self.json("lint")["warnings"]), (old, 0))
        self.assertEqual(
            pick(self.json("notes")["notes"], "citations"),
            [["a.md"], ["w/slack.md"], ["w/slack.md:14-16"], ["w/slack.md:19-25"]],
        )
        edges = self.json("edges", "--all")["edges"]
        self.assertEqual(pick(edges, "src", "dst", "fresh"), [("a.md", "w/slack.md", True)])
        self.refused("both names mean w/slack.md", "merge", "old", "slack")
        self.refused("cannot merge raw/a.txt", "merge", "raw/a.txt", "slack")

    def test_a_repair_that_is_cut_short_is_finished_by_running_it_again(self):
        for args in ("merge", "old", "slack"), ("mv", "old#Use", "old#Uses"):
            self.new_vault()
            self.write_twins()
            self.text(*args, "--apply")
            expected = self.snapshot()
            self.new_vault()
            self.write_twins()
            self.text("update")
            MoveTest.interrupt(self, *args, writes=2)
            self.text(*args, "--apply")
            self.assertEqual(self.snapshot(), expected)

    def test_values_are_added_to_a_property_in_its_own_style(self):
        for before, after in (
            ("x", '---\ntags: [b, "c: d"]\n---\nx'),
            ("---\nTag: a # c\nz: 1\n---\n", '---\nTag: [a, b, "c: d"]\nz: 1\n---\n'),
            ("---\ntags:\n- a\n---\n", '---\ntags:\n- a\n- b\n- "c: d"\n---\n'),
            ('+++\ntags = [\n "a",\n]\n+++\n', '+++\ntags = ["a", "b", "c: d"]\n+++\n'),
            ("---\ntags:\ntag_line: a\n---\n", '---\ntags: [b, "c: d"]\ntag_line: a\n---\n'),
            ("+++\n[t]\ntags = 1\n+++\n", '+++\ntags = ["b", "c: d"]\n[t]\ntags = 1\n+++\n'),
            ("tags:: a\n- x", "tags:: a, b, c: d\n- x"),
        ):
            page = wikimap.SourceText.of("a.md", before.encode(), wikimap.Settings())
            splice = wikimap.values_splice(page.layout, "tags", ["b", "c: d"])
            self.assertEqual(page.edited([splice]).text, after)

    def aims(self):
        """For each marked link, the marked paragraph that it leads to."""
        found = {}
        files = {k: v.decode() for k, v in self.snapshot().items() if not k.startswith(".trash")}
        resolver = resolver_over(dict.fromkeys(files, ()))
        for path, text in files.items():
            for link in wikimap.parse_markdown(text).links:
                end = resolver.resolve(path, link.target, link.syntax)
                page = wikimap.parse_markdown(files[end.path] if end else "")
                position = wikimap.Anchors(wikimap.Layout(page, wikimap.MARKDOWN)).heading(
                    link.anchor
                )
                lines = page.section_lines(position) if position is not None else (1, 0)
                section = page.text.split("\n")[lines[0] - 1 : lines[1]]
                found[link.label] = re.findall(r"text\d+", " ".join(section))
        return found

    def test_any_repair_keeps_every_link_and_every_paragraph(self):
        for seed in range(6):
            chance, names, expected = random.Random(seed), ["a", "x/b", "x/y/c d", "é", "z/e"], {}
            pages = dict.fromkeys(names, "")
            for number in range(15):
                target, style = chance.randrange(15), chance.randrange(3)
                name, dest = names[number % 5], names[target % 5] if number % 7 else f"lost{number}"
                url = wikimap.relative_path(name, dest).replace(" ", "%20") if number % 7 else dest
                link = (
                    f"[[{dest}#Part {target}|l{number}]]",
                    f"[l{number}]({url}.md#part-{target})",
                    f"[l{number}]({url}.md#Part%20{target})",
                )[style]
                pages[name] += f"## Part {number}\r\n\r\ntext{number} {link}\r\n\r\n"
                expected[f"l{number}"] = [f"text{target}"]
            self.new_vault({f"{name}.md": text for name, text in pages.items()})
            for number in 0, 7, 14:
                dest = names[int(expected[f"l{number}"][0][4:]) % 5]
                self.text("link", "retarget", f"lost{number}", dest + ".md", "--apply")
            for step in range(6):
                one, other = chance.sample(sorted(x for x in self.snapshot() if x[0] != "."), 2)
                heading = chance.choice(re.findall(r"## (.*)\r", self.read(one)))
                args = [
                    ("mv", f"{one}#{heading}", f"#New (step) {step}"),
                    ("merge", one, other),
                    ("mv", one, f"m/{step}.md"),
                ][step % 3]
                self.text(*args, "--apply")
                self.assertEqual(self.aims(), expected, (seed, args))

    def test_a_merge_keeps_each_text_in_its_own_setting(self):
        own = "## Restart\n\n1. Stop\n2. Wait\n\n%%\n\nsecret\n\n%%\n\n"
        own += "### Notes\n\nOld [x][1].\n\n[1]: http://a"
        into = (
            "## Upgrade\n\n1. Stop\n\n%%\n\nmine\n\n%%\n\n### Notes\n\nNew [y][1].\n\n[1]: http://b"
        )
        card = '{"nodes": [{"file": "a.md", "subpath": "#Notes"}]}'
        self.write({"a.md": own, "b.md": into, "c.md": "[[a#Notes]] [[b#Notes]]", "d.canvas": card})
        self.edge("a.md", "b.md", "--relation", "contradicts")
        self.assertIn(
            "the edge “a.md contradicts b.md” goes", self.text("merge", "a", "b", "--apply")
        )
        expected = f"---\naliases: [a]\n---\n{into}\n\n{own.replace('[1]', '[1b]')}"
        self.assertEqual(self.read("b.md"), expected)
        self.assertEqual(self.read("c.md"), "[[b#Restart#Notes]] [[b#Notes]]")
        self.assertEqual(
            self.read("d.canvas"), card.replace("a.md", "b.md").replace("#", "#Restart#")
        )
        self.write({"e.md": "one ^id", "f.md": "two ^id"})
        self.refused("both pages have a block ^id", "merge", "e", "f")


class WriteTest(VaultTest):
    def test_write(self):
        self.write({"old.md": "\ufeffold\r\n"})
        stream = (
            "Here you are:\n--- file: wiki/a.md ---\n```\n---END FILE---\n```\n---END FILE---\n"
            "---FILE: old.md---\nnew\n---END FILE---\n"
            "---REVIEW: duplicate | Two tides?---\nPAGES: old.md\n"
            "---END REVIEW---\n---FILE: cut.md---\nha"
        ).replace("\n", "\r\n")
        reply = self.json("write", stdin=stream)
        self.assertEqual(
            reply["warnings"],
            [
                "cut.md: not written, as the stream is cut off inside its block",
                "1 line outside any block ignored",
                "old.md loses 1 block of its text, from line 1, “old”",
            ],
        )
        self.assertEqual(
            (list(self.snapshot()), self.json("questions")["questions"]), (["old.md"], [])
        )
        self.text("write", "--apply", stdin=stream)
        self.assertEqual(
            self.snapshot(),
            {"wiki/a.md": b"```\n---END FILE---\n```\n", "old.md": "\ufeffnew\r\n".encode()},
        )
        self.assertEqual(
            pick(self.json("questions")["questions"], "question", "sources"),
            [("duplicate: Two tides?", ["old.md"])],
        )

    def test_write_spares_a_source_that_the_same_stream_cites(self):
        self.write({"own.md": "mine"})
        pages = {"a.md": "---\nsources: [own.md]\n---", "own.md": "gone", "a.md/b.md": "b"}
        stream = "".join(f"---FILE: {k}---\n{v}\n---END FILE---\n" for k, v in pages.items())
        reply = self.json("write", "--apply", stdin=stream)
        self.assertEqual((reply["changed"], len(reply["warnings"])), (["a.md"], 2))

    def test_write_refuses_unsafe_paths(self):
        self.write({"p.md": "---\nsources: [cited.md]\n---", "cited.md": "x", "given.md": "x"})
        before = self.snapshot()
        for path in (
            "../x.md /x.md a/../../x.md .git/x.md RAW/x.md x.py "
            "a\\b.md C:/x.md con.md a./x.md cited.md Given.md"
        ).split():
            stream = f"---FILE: {path}---\ntext\n---END FILE---\n"
            self.refused(
                f"{path}: not written", "write", "--apply", "--sources", "given.md", stdin=stream
            )
        self.assertEqual(self.snapshot(), before)

    @posix_only
    def test_write_does_not_go_through_a_symlink(self):
        self.write({"real/a.md": "mine"})
        (self.root / "alias").symlink_to("real")
        stream = "---FILE: alias/a.md---\ntheirs\n---END FILE---\n"
        self.refused("leads through a symlink", "write", "--apply", stdin=stream)
        self.assertEqual(self.read("real/a.md"), "mine")


class AppendTest(VaultTest):
    def test_where_the_text_goes(self):
        for old, args, text, new, lines in (
            ("A.\r\n", ["a"], "B.", "A.\r\n\r\nB.\r\n", "3"),
            ("A.", ["a"], "B.\nC.\n", "A.\n\nB.\nC.\n", "3-4"),
            ("", ["a"], "B.", "B.\n", "1"),
            ("# A\n* x\n  * y\n\n## B\n", ["a#A"], "z", "# A\n* x\n  * y\n* z\n\n## B\n", "4"),
            ("9) x\n", ["a"], "- y\n- z", "9) x\n10) y\n11) z\n", "2-3"),
            ("- x\n", ["a"], "y\n\nz", "- x\n\ny\n\nz\n", "3-5"),
            ("# A\nx\n## B\ny\n", ["a#A", "--replace"], "z", "# A\n\nz\n## B\ny\n", "3"),
            ("---\nk: v\n---\nx\n", ["a", "--replace"], "z", "---\nk: v\n---\n\nz\n", "5"),
            ("# A\n## N\n# B\n## N\n", ["a#b#n"], "z", "# A\n## N\n# B\n## N\n\nz\n", "6"),
            ("| a |\n| - |\n", ["a"], "| b |", "| a |\n| - |\n| b |\n", "3"),
            ("# A\nx\n\n[^1]: n\n", ["a#A", "--replace"], "z", "# A\n\nz\n\n[^1]: n\n", "3"),
            ("- x\n", ["a#New", "--create"], "z", "- x\n\n## New\n\nz\n", "3-5"),
        ):
            self.write({"a.md": old})
            reply = self.json("append", *args, "--apply", stdin=text)
            self.assertEqual((self.read("a.md"), reply["address"]), (new, f"a.md:{lines}"))

    def test_what_is_refused(self):
        self.write({"a.md": "# N\n# N\n# M\n# L\n", "b.md": "```\nx", "raw/s.md": "x"})
        for doc, text, message in (
            ("a#N", "x", "“N” is at lines 1, 2"),
            ("a#O", "x", "has no heading “O”"),
            ("c", "x", "c is not an indexed document"),
            ("a#M", "```\nx", "left open"),
            ("b", "x", "left open"),
            ("raw/s", "x", "sources are never written"),
            ("a", " ", "text is missing"),
        ):
            self.refused(message, "append", doc, "--text", text, "--apply")
        self.refused("would replace whole sections", "append", "a", "--text", "x", "--replace")

    def test_typing_during_the_write_is_kept_and_the_edit_fails(self):
        def type_a_line(path, file):
            if path.endswith("a.md"):
                self.write({"a.md": "A.\nTyped.\n"})

        self.write({"a.md": "A.\n"})
        with mock.patch.object(wikimap, "_copy_attributes", type_a_line):
            self.refused("nothing was written", "append", "a", "--text", "x", "--apply")
        self.assertEqual(self.snapshot(), {"a.md": b"A.\nTyped.\n"})

    def test_todays_note_is_named_as_the_vault_names_them(self):
        self.patch(mock.patch.object(wikimap, "today", lambda: datetime.date(2025, 6, 1)))
        settings = '{"folder": "Days", "format": "YYYY/[d]DD-MM ddd"}'
        for files, path in (
            ({}, "2025-06-01.md"),
            ({".obsidian/daily-notes.json": settings}, "Days/2025/d01-06 Sun.md"),
            ({"logseq/config.edn": ""}, "journals/2025_06_01.md"),
            (
                dict.fromkeys(["d/2024-03-20.md", "d/2024-03-21.md", "m/2025-01-30.md"], "x"),
                "d/2025-06-01.md",
            ),
            ({"03 Log/2024/03-March/2024-03-20.md": "x"}, "03 Log/2025/06-June/2025-06-01.md"),
            ({"j/20240320.md": "x", "2024-04-21 Party.md": "x"}, "j/20250601.md"),
        ):
            self.new_vault(files)
            address = self.json("append", "today", "--text", "I use Helix.", "--apply")["address"]
            self.assertEqual(
                (address, self.read(path).lstrip("- ")), (f"{path}:1", "I use Helix.\n")
            )
        self.note(sources=address)
        self.text("append", "today", "--text", "I use fish.", "--apply")
        self.assertEqual(pick(self.json("notes")["notes"], "citations"), [[address]])
        self.refused("`append today`", "note", "add", "--question", "q", "--insight", "i", status=2)

    def test_write_warns_and_an_outdated_page_is_mentioned(self):
        self.text("init", "--apply")
        self.write({"raw/s.md": "One."})
        page = "---FILE: wiki/a.md---\n---\ntype: x\ntags: [x]\n---\n[[gone]]\n---END FILE---"
        self.assertEqual(
            self.text("write", "--text", page, "--sources", "s", "--apply").splitlines(),
            [
                *(f"wrote wiki/{name}.md" for name in ("a", "index", "log")),
                "warning: wiki/a.md lacks what schema.md asks for: title, description, sources",
                "warning: wiki/a.md:5: its new link to gone is broken",
                "applied; 3 files rewritten",
            ],
        )
        self.write({"raw/s.md": "Two."})
        self.assertIn("DOUBT: its source raw/s.md has changed", self.text("read", "a"))
        self.assertEqual(
            pick(self.json("lint", "--rule", "source-changed")["findings"], "path"), ["wiki/a.md"]
        )


class SeveralVaultsTest(VaultTest):
    FILES = {
        f"{n}.md": f"harbour {'quokka ' * (n % 4)} {'wombat ' * (n % 7)} x{n}" for n in range(20)
    }

    def setUp(self):
        super().setUp()
        self.write(self.FILES)
        self.whole = self.json("search", "quokka wombat", "-n", "0")
        self.new_vault(dict(list(self.FILES.items())[:3]))
        self.text("update")
        self.other = self.root
        self.new_vault(dict(list(self.FILES.items())[3:]))
        self.both = "--vault", str(self.other)

    def test_scores_are_those_of_one_vault_with_all_the_files(self):
        reply = self.json("search", "quokka wombat", "-n", "0", *self.both)
        scores = {Path(hit["path"]).name: hit["score"] for hit in reply["results"]}
        self.assertEqual(scores, dict(pick(self.whole["results"], "path", "score")))
        self.assertEqual(reply["terms"], self.whole["terms"])

    def test_an_address_names_its_vault_and_a_missing_vault_is_named(self):
        for command in "search", "context":
            status, out, err = self.call(command, "x1", *self.both, "--vault", "gone")
            address = out.split()[0]
            self.assertEqual((status, address), (0, f"{self.other / '1.md'}:1"))
            self.assertIn("gone is not a folder", err)
        self.assertIn("x1", self.text("read", address, "5"))
        self.note(sources=address)
        self.assertEqual(((self.other / LOG).exists(), (self.root / LOG).exists()), (True, False))
        (note,) = self.json("search", "How long does a quokka live?", *self.both)["notes"]
        self.assertEqual(note["citations"], [address])
        (self.other / "1.md").write_text("harbour")
        stale = self.text("search", "How long does a quokka live?", *self.both)
        self.assertIn(f"\n  {self.other / '1.md'}: ", stale)

    def test_the_variable_says_when_it_overrides_the_vault_here(self):
        os.chdir(self.other)
        os.environ["WIKIMAP_ROOT"] = str(self.root)
        self.assertIn("using WIKIMAP_ROOT", self.call("search", "x5", root=False)[2])


class BookkeepingTest(VaultTest):
    def send(self, pages, *options):
        stream = "".join(f"---FILE: {k}---\n{v}\n---END FILE---\n" for k, v in pages.items())
        return self.json("write", *options, "--apply", stdin=stream)

    def test_init_overwrites_nothing_and_a_dry_run_makes_no_vault(self):
        self.write({"purpose.md": "Mine. [[index]]"})
        os.chdir(self.root)
        self.text("init", root=False)
        self.assertEqual(os.listdir(self.root), ["purpose.md"])
        reply = self.json("init", "--apply", root=False)
        self.assertEqual(
            reply["changed"], ["schema.md", "raw/.gitkeep", "wiki/index.md", "wiki/log.md"]
        )
        self.assertEqual(
            (self.read("purpose.md"), self.json("lint")["findings"]), ("Mine. [[index]]", [])
        )
        self.assertTrue(self.json("init", "--apply")["empty"])

    def test_write_keeps_the_index_and_the_log(self):
        self.write(
            {"wiki/index.md": "# Mine\n", "wiki/log.md": "## [2020-01-01] first\n", "raw/s.txt": ""}
        )
        self.write({"wiki/old.md": "# Old\n\nAn *old* [[tide|page]]. Second sentence."})
        self.assertEqual(self.json("lint", "--rule", "not-in-index")["counts"], {"not-in-index": 1})
        page = {"wiki/c/tide.md": "---\ntype: concept\ndescription: Sea <b> -->\n---\n# Tide"}
        for _ in "12":
            self.send(page, "--sources", "s.txt")
        self.assertEqual(
            self.read("wiki/index.md"),
            "# Mine\n\n<!-- wikimap:index:start -->\n\n## Concept\n\n- [[tide]] — Sea --\\>\n\n"
            "## Other\n\n- [[old]] — An \\*old\\* page.\n\n<!-- wikimap:index:end -->\n",
        )
        log = (
            f"## [2020-01-01] first\n\n## [{time.strftime('%Y-%m-%d')}] ingest | Tide\n\n"
            "- Sources: `raw/s.txt`\n- Pages: [[tide]]\n"
        )
        self.assertEqual(self.read("wiki/log.md"), log)
        self.send({"wiki/log.md": "## [2020-01-01] first\n## [2026-01-01] note\nWhy."})
        self.assertEqual(self.read("wiki/log.md"), log + "\n## [2026-01-01] note\nWhy.\n")
        self.text("merge", "old", "tide", "--apply")
        self.assertEqual(self.targets("wiki/index.md"), ["wiki/c/tide.md"])
        self.assertEqual(self.read("wiki/index.md").count("[["), 1)

    def test_write_says_when_it_erases_text_that_is_not_its_own(self):
        self.text("init", "--apply")
        self.write({"raw/s.txt": "", "schema.md": ""})
        for text in "First.", "Second.":
            self.assertEqual(self.send({"wiki/a.md": text}, "--sources", "s.txt")["warnings"], [])
        index = self.read("wiki/index.md").replace("## Other", "Mine.\n\n## Other")
        self.write(
            {"wiki/a.md": "---\nby: kim\n---\nSecond.\n\nBy hand.\n", "wiki/index.md": index}
        )
        self.assertEqual(
            self.send({"wiki/a.md": "Second.\nThird."})["warnings"],
            [
                "wiki/a.md loses its properties by",
                "wiki/a.md loses 1 block of its text, from line 6, “By hand.”",
                "wiki/index.md loses 1 block of its text, from line 7, “Mine.”",
            ],
        )

    def test_write_loses_no_source_and_warns(self):
        self.write({"raw/tide.md": "", "raw/b.txt": ""})
        self.send({"wiki/a.md": "---\nsources: [raw/b.txt, https://x.y, typo]\n---"})
        pages = {
            "wiki/a.md": "---\nsources: [raw/tide.md, no.pdf]\n---\n[[tide]]",
            "wiki/c/tide.md": "x",
        }
        self.assertEqual(
            self.send(pages)["warnings"],
            [
                "wiki/a.md: its source no.pdf does not exist",
                "wiki/a.md: [[tide]] reaches raw/tide.md; write [[wiki/c/tide]]",
            ],
        )
        self.assertIn('[raw/tide.md, no.pdf, raw/b.txt, "https://x.y"]', self.read("wiki/a.md"))


class MigrateTest(VaultTest):
    def graphify(self, first="a.md", second="docs/b.md", key="links"):
        nodes = [
            {"id": 1, "label": "A", "source_file": first},
            {"id": 2, "label": "B", "source_file": second},
            {"id": 3},
        ]
        links = [
            {"source": 1, "target": n, "relation": "uses", "confidence": "INFERRED"} for n in (2, 3)
        ]
        self.new_vault(
            {
                "a.md": "a",
                "docs/b.md": "b",
                "why-we-left-graphify.md": "mine",
                ".graphifyignore": "",
            }
        )
        self.write(
            {
                "graphify-out/graph.json": json.dumps({"nodes": nodes, key: links}),
                "graphify-out/cache/x": "",
                "graphify-out/memory/q.md": "saved",
            }
        )

    def test_it_imports_then_deletes_and_keeps_what_is_the_users(self):
        for options in (
            {},
            {"key": "edges"},
            {"first": "/home/x/v/a.md", "second": "C:\\v\\docs\\b.md"},
        ):
            self.graphify(**options)
            before = self.snapshot()
            self.assertEqual((self.json("migrate")["edges"], self.snapshot()), (1, before))
            self.assertEqual(self.json("migrate", "--apply")["kept"], ["graphify-out/memory"])
            self.assertEqual(
                sorted(self.snapshot()),
                ["a.md", "docs/b.md", "graphify-out/memory/q.md", "why-we-left-graphify.md"],
            )
            edge = {
                "src": "a.md",
                "dst": "docs/b.md",
                "relation": "uses",
                "rationale": "A --uses→ B",
                "origin": "graphify-import",
                "fresh": True,
            }
            self.assertEqual(self.json("edges")["edges"], [edge])
            self.assertTrue(self.json("migrate", "--apply")["empty"])

    def test_it_never_deletes_a_graph_that_it_could_not_import(self):
        lost_nodes = (
            '{"nodes": [], "links": [{"source": 1, "target": 2, "confidence": "INFERRED"}]}'
        )
        for graph in None, "{", '{"nodes": []}', lost_nodes:
            self.graphify(first="elsewhere.py")
            self.write({"graphify-out/graph.json": graph} if graph else {})
            before = self.snapshot()
            self.refused("nothing was deleted", "migrate", "--apply")
            self.assertEqual(self.snapshot(), before)
        self.text("migrate", "--apply", "--no-import")
        self.assertNotIn("graphify-out/graph.json", self.snapshot())

    def test_import_skips_known_edges(self):
        self.graphify()
        self.assertEqual(
            [self.json("import-graphify", "graphify-out/graph.json")["edges"] for _ in range(2)],
            [1, 0],
        )


# ==================================================================================================
# Agents
# ==================================================================================================


@functools.lru_cache(maxsize=None)
def compiled(source):
    return compile(source, "wikimap.py", "exec")


class InstallTest(VaultTest):
    def setUp(self):
        super().setUp()
        to_code = "importlib.machinery.SourceFileLoader.source_to_code"  # a second, each time
        self.patch(mock.patch(to_code, lambda _, source, *args, **options: compiled(source)))

    @posix_only
    def test_the_script_tells_a_terminal_once_how_to_start_fast(self):
        def told(command, to_terminal=True):
            ours, theirs = os.openpty() if to_terminal else os.pipe()
            subprocess.run(command, stdout=subprocess.DEVNULL, stderr=theirs, check=True)
            os.write(theirs, b".")  # so that there is something to read
            said = os.read(ours, 4096).decode()
            os.close(ours)
            os.close(theirs)
            return "on PYTHONPATH, and run `python3 -m wikimap`" in said

        script = [sys.executable, str(HERE / "wikimap.py"), "--root", str(self.root), "update"]
        times = told(script, False), told(self.command("update")), told(script), told(script)
        self.assertEqual(times, (False, False, True, False))

    def test_skills(self):
        folder = self.base / "home/.claude/skills"
        skill = folder / "wikimap/SKILL.md"
        self.patch(mock.patch("sys.pycache_prefix", None))
        self.text("install", "--target", "claude")
        self.assertFalse((self.base / "home/.agents").exists())
        done = subprocess.run(
            [sys.executable, str(folder / "wikimap/run.py"), "--version"], capture_output=True
        )
        self.assertEqual(
            (done.stdout.strip(), len(list(folder.rglob("*.pyc")))), (b"wikimap 1.2.0", 1)
        )
        skill.write_text("mine")
        self.assertIn("kept: it differs from ours", self.text("install"))
        self.assertEqual(skill.read_text(), "mine")
        self.text("install", "--force")
        self.assertEqual(skill.read_text("utf-8"), wikimap.SEARCH_SKILL)
        self.text("install", "--uninstall")
        left = [path for path in (self.base / "home").rglob("*") if path.is_file()]
        self.assertEqual(
            [(path.name, path.read_text()) for path in left], [("SKILL.md.bak", "mine")]
        )

    @needs_git
    def test_git_stages_no_bytecode_of_a_projects_skills(self):
        os.chdir(self.root)
        self.patch(mock.patch("sys.pycache_prefix", None))
        self.git("init", "-q")
        self.text("install", "--project", "--target", "claude")
        self.assertEqual(len(list(self.root.rglob("*.pyc"))), 1)
        self.git("add", "-A")
        staged = self.git("ls-files").decode().split()
        self.assertIn(".claude/skills/wikimap/wikimap.py", staged)
        self.assertEqual([path for path in staged if "pyc" in path], [])

    def test_agents_md(self):
        os.chdir(self.root)
        rules = wikimap.AGENTS_RULES.format(launcher="")
        block = f"<!-- wikimap:start -->\n{rules}<!-- wikimap:end -->"
        self.write(
            {"AGENTS.md": "top\r\n<!-- wikimap:start -->\r\nold\r\n<!-- wikimap:end -->\r\nend"}
        )
        self.text("install", "--agents-md")
        self.assertEqual(self.read("AGENTS.md"), f"top\n{block}\nend".replace("\n", "\r\n"))
        self.write({"AGENTS.md": "mine\n"})
        self.text("install", "--agents-md")
        self.assertEqual(self.read("AGENTS.md"), f"mine\n\n{block}\n")
        self.text("install", "--agents-md", "--uninstall")
        self.assertEqual(self.read("AGENTS.md"), "mine\n")

    def test_the_rules_reach_each_client_and_name_a_launcher_that_is_there(self):
        os.chdir(self.root)
        self.write({"CLAUDE.md": "Be brief.\n", "GEMINI.md": "@./AGENTS.md\n"})
        self.text("install", "--project")
        before = self.snapshot()
        self.text("install", "--agents-md")
        self.assertIn("`python3 .agents/skills/wikimap/run.py`", self.read("CLAUDE.md"))
        self.assertEqual(self.read("GEMINI.md"), "@./AGENTS.md\n")
        self.text("install", "--agents-md", "--uninstall")
        self.assertEqual(self.snapshot(), before)
        self.write({"GEMINI.md": ""})
        self.text("install", "--agents-md")
        self.assertEqual(self.read("GEMINI.md"), self.read("AGENTS.md"))

    def test_a_project_gets_one_copy_of_the_module(self):
        os.chdir(self.root)
        self.text("install", "--project")
        folder = self.root / ".claude/skills/wikimap"
        self.assertEqual((folder / "wikimap.py").read_text(), wikimap.SHIM)
        for name in "run.py", "wikimap.py":
            done = subprocess.run([sys.executable, folder / name, "--version"], capture_output=True)
            self.assertEqual(done.stdout.split(), [b"wikimap", wikimap.__version__.encode()])
        self.text("install", "--project", "--target", "agents", "--uninstall")
        self.assertEqual((folder / "wikimap.py").read_bytes(), (HERE / "wikimap.py").read_bytes())

    def test_claudes_folder_may_be_elsewhere(self):
        os.environ["CLAUDE_CONFIG_DIR"] = str(self.base / "work")
        self.text("install", "--target", "claude")
        self.assertTrue((self.base / "work/skills/wikimap/SKILL.md").exists())


@posix_only
@needs_git
class HookTest(VaultTest):
    def setUp(self):
        super().setUp()
        self.top, self.hook = self.root, self.root / ".git/hooks/post-commit"
        self.git("init", "-q")
        self.root = self.top / 'it\'s $(a) "vault"\n'
        self.write({"a.md": DOC})

    def set_hook(self, text):
        self.hook.parent.mkdir(exist_ok=True)
        self.hook.write_text(text)
        self.hook.chmod(0o755)

    def test_it_runs_quietly_beside_any_hook_and_can_be_taken_out(self):
        for text in (
            "#!/bin/sh\ntouch ran\nexit 0\n",
            f"#!{sys.executable}\nopen('ran', 'w').close()\n",
        ):
            self.set_hook(text)
            self.text("install", "--hook")
            installed = self.hook.read_text()
            self.text("install", "--hook")
            self.assertEqual((self.hook.read_text(), self.commit(self.top)), (installed, b""))
            for made in self.top / "ran", self.root / ".wikimap/index.db":
                made.unlink()
            self.text("install", "--hook", "--uninstall")
            self.assertEqual(self.hook.read_text(), text)

    @posix_only
    def test_a_second_install_keeps_a_hook_whose_folder_is_a_symlink(self):
        shutil.rmtree(self.hook.parent, ignore_errors=True)
        (self.top / "hooks").mkdir()
        self.hook.parent.symlink_to("../hooks")
        self.text("install", "--hook")
        installed = self.hook.read_text()
        self.text("install", "--hook")
        self.assertEqual(self.hook.read_text(), installed)

    def test_hooks_path_and_worktrees(self):
        self.text("update")
        self.commit(self.top)
        (self.root / ".wikimap/index.db").unlink()
        self.git("config", "core.hooksPath", str(self.top / "hooks"))
        self.git("worktree", "add", "-q", str(self.base / "tree"))
        self.text("install", "--hook")
        self.commit(self.base / "tree")
        self.assertEqual(
            [(top / self.root.name / INDEX).exists() for top in (self.base / "tree", self.top)],
            [True, False],
        )

    def test_it_replaces_the_block_of_1x(self):
        old = (
            "# wikimap: keep the index fresh after every commit\npython3 "
            '"/x/wikimap.py" --root "/y" update || true\n'
        )
        self.set_hook(f"#!/bin/sh\n{old}echo mine\n")
        self.text("install", "--hook")
        self.text("install", "--hook", "--uninstall")
        self.assertEqual(self.hook.read_text(), "#!/bin/sh\necho mine\n")

    def test_a_hook_that_is_moved_aside_keeps_its_name(self):
        self.set_hook(f"#!{sys.executable}\nimport sys\nopen('ran', 'w').write(sys.argv[0])\n")
        self.text("install", "--hook")
        self.hook.rename(self.hook.with_suffix(".legacy"))  # as pre-commit does
        self.set_hook('#!/bin/sh\nexec "$0.legacy"\n')
        self.commit(self.top)
        self.assertEqual(Path((self.top / "ran").read_text()).name, "post-commit")

    def is_indexed(self, name):
        return self.call("--no-refresh", "outline", name)[0] == 0

    def test_git_works_as_without_it_even_as_1_1_0_installed_it(self):
        def git(*args):
            self.git(*args, cwd=self.top)
            self.assertEqual(self.git("status", "--porcelain", cwd=self.top), b"", args)

        def add(name):
            self.write({name: DOC})
            self.git("add", "-A", cwd=self.top)
            git("commit", "-qm", name)
            self.assertTrue(self.is_indexed(name))

        self.text("update")
        self.commit(self.top)
        old = shlex.join(self.command("update")) + " </dev/null >/dev/null 2>&1 || true"
        self.set_hook(f"#!/bin/sh\n{old}\n")
        add("old.md")
        self.hook.unlink()
        self.text("install", "--hook")
        git("branch", "side")
        add("main.md")
        git("tag", "top")
        git("checkout", "-q", "side")
        add("one.md")
        add("two.md")
        git("tag", "picked")
        git("rebase", "-q", "top")
        git("checkout", "-q", "top")
        git("cherry-pick", "picked")
        git("merge", "-q", "--no-edit", "side")
        git("bisect", "start", "HEAD", "top~1")
        git("bisect", "reset")

    def test_it_outlasts_husky_and_pre_commit_and_commits_no_path(self):
        self.text("install", "--hook")
        generated = "#!/bin/sh\n# File generated by pre-commit\n"
        self.set_hook(generated)
        self.text("install", "--hook")
        legacy = self.hook.with_suffix(".legacy")
        self.assertEqual((self.hook.read_text(), legacy.exists()), (generated, True))
        self.git("config", "core.hooksPath", ".husky/_")
        self.hook, own = self.top / ".husky/_/post-commit", self.top / ".husky/post-commit"
        own.parent.mkdir()
        own.write_text("true\n")
        self.set_hook("#!/bin/sh\nsh -e .husky/post-commit\n")
        self.text("install", "--hook")
        self.commit(self.top)
        self.assertEqual((self.is_indexed("a.md"), legacy.exists()), (True, False))
        self.assertNotRegex(own.read_text(), f"python|{re.escape(str(self.base))}")
        self.text("install", "--hook", "--uninstall")
        self.assertEqual((own.read_text(), list(self.top.glob(".git/wikimap*"))), ("true\n", []))


class GuestTest(VaultTest):
    """In a folder that a sync client or a site generator also works on."""

    def test_a_conflicted_copy_of_the_log_is_folded_in(self):
        self.write({"a.md": DOC})
        for name in "semantics 2", "semantics-PC", "semantics.sync-conflict-1", "semantics (Kim's)":
            self.note(name)
            (self.root / LOG).rename(self.root / f".wikimap/{name}.jsonl")
            self.assertIn(f".wikimap/{name}.jsonl", self.call("doctor")[1])
            self.assertEqual((self.fresh_notes()[0], (self.root / LOG).exists()), (name, False))
        self.write({".wikimap/semantics-backup.jsonl": "{}"})
        self.text("update")
        self.assertTrue((self.root / ".wikimap/semantics-backup.jsonl").exists())
        self.assertEqual(len(self.read(LOG).splitlines()), 4)
        self.assertEqual(len(list(self.root.glob(".wikimap/local/folded-*"))), 4)

    def test_each_machine_has_its_own_index(self):
        self.write({"a.md": DOC})
        self.text("update")
        theirs, self.root = (self.root / INDEX).read_bytes(), self.base / "copy"
        shutil.copytree(self.base / "vault1", self.root)
        with mock.patch.dict(os.environ, HOME="/other", USERPROFILE="/other"):
            self.assertEqual([self.json("update")["changed"] for _ in "12"], [1, 0])
        self.assertEqual((self.root / INDEX).read_bytes(), theirs)

    def test_old_and_deleted_copies_are_not_indexed(self):
        folders = ".ipynb_checkpoints", ".stversions", ".Trash-1000", "x/$RECYCLE.BIN", "x"
        self.write({f"{folder}/a.md": DOC for folder in folders})
        self.assertEqual(self.indexed(), ["x/a.md"])

    def test_a_file_in_the_cloud_is_named_and_keeps_its_notes(self):
        self.write({"a.md": DOC, ".b.md.icloud": "x"})
        self.note()
        (self.root / INDEX).unlink()
        with mock.patch.object(wikimap, "is_in_the_cloud", lambda path: path.endswith("a.md")):
            problems = self.json("update")["problems"]
            self.assertEqual(self.json("notes", "--prune")["pruned"], 0)
        self.assertEqual(pick(problems, "path"), ["a.md", "b.md"])
        self.assertEqual(len(self.fresh_notes()), 1)

    def test_update_warns_if_a_site_would_publish_the_map(self):
        for marker, root, is_published in (
            ("_config.yml", "", True),
            ("mkdocs.yml", "", False),
            ("mkdocs.yml", "docs", True),
            ("mkdocs.yml", "notes", False),
        ):
            self.new_vault({marker: "", "docs/a.md": DOC, "notes/a.md": DOC})
            self.root /= root
            self.assertEqual("may publish MAP.md" in self.call("update")[2], is_published, root)
            self.assertEqual(self.call("update", "--map-path", ".wikimap/MAP.md")[2], "")

    def test_a_source_may_be_begun_and_one_that_is_not_indexed_says_how_to_index_it(self):
        self.write({"alpha.md": DOC, "a.tf": "x", "old.md": "x", ".wikimapignore": "old.md"})
        self.note(sources="alp")
        options = "note", "add", "--question", "q", "--insight", "i", "--sources"
        self.refused("`wikimap update --as .tf=text` indexes it", *options, "a.tf:1")
        self.refused("because of .wikimapignore", *options, "old.md")
        self.write({"secret.md": DOC})
        self.text("update", "--ignore", "secret.md")
        self.refused("because of .wikimapignore or --ignore", "read", "secret.md")

    def test_what_models_send_for_options_that_they_do_not_want(self):
        self.write({"a.md": "# A\n" + "A quokka is here.\n" * 5000})
        home = str(self.base)
        with mock.patch.dict(os.environ, HOME=home, USERPROFILE=home):
            toolbox = wikimap.Toolbox([wikimap.Workspace("~/vault1", "/")], "/", False)
        plain = toolbox.call("search", {"query": ["quokka"]})
        empty = {"where": [""], "sort": "", "purpose": "", "vault": ""}
        self.assertEqual(toolbox.call("search", {"query": '["quokka"]', **empty}), plain)
        self.assertLess(len(toolbox.call("read", {"doc": ["a"], "budget": 0})), 13_000)
        with self.assertRaisesRegex(wikimap.WikimapError, "send an array"):
            toolbox.call("search", {"query": '["a" "b"]'})


# ==================================================================================================
# Workspace
# ==================================================================================================


class WorkspaceTest(VaultTest):
    """One workspace, as a server has it, while other processes use the vault."""

    def setUp(self):
        super().setUp()
        self.write({"a.md": DOC})
        workspace = wikimap.Workspace(str(self.root), "")
        self.toolbox = wikimap.Toolbox([workspace], str(self.root), read_only=False)

    def found(self):
        return re.findall(r"(?m)^\S+\.md", self.toolbox.call("grep", {"pattern": "quokka"}))

    def test_it_blocks_no_writer_between_requests(self):
        self.assertEqual(self.found(), ["a.md"])
        self.write({"b.md": DOC})
        with mock.patch.object(wikimap, "LOCK_WAIT_SECONDS", 0):
            self.assertEqual(self.json("update")["changed"], 1)
        shutil.rmtree(self.root / ".wikimap")
        self.assertEqual(self.found(), ["a.md", "b.md"])

    def test_it_sees_new_settings(self):
        self.write({"b.md": DOC, ".gitignore": "b.md"})
        self.assertEqual(self.found(), ["a.md", "b.md"])
        self.write({CONFIG: '{"gitignore": true}'})
        self.assertEqual(self.found(), ["a.md"])

    def test_a_notice_reaches_only_its_own_request(self):
        self.write({LOG: "junk\n"})
        self.assertIn("kept, but not understood", self.toolbox.call("notes", {}))
        self.assertEqual(self.toolbox.call("questions", {}), "no questions")

    def test_many_threads_lose_no_note(self):
        def save(number):
            note = {"question": f"q{number}", "insight": "i", "sources": "a.md"}
            self.toolbox.call("note_add", note)
            return self.toolbox.call("read", {"doc": "a:3"})

        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            replies = set(pool.map(save, range(12)))
        self.assertEqual(replies, {"== a.md:3-3 [Harbour]\nThe quokka lives here."})
        self.assertEqual(sorted(self.fresh_notes()), sorted(f"q{n}" for n in range(12)))

    def test_a_new_record_type_is_one_class(self):
        with mock.patch.dict(wikimap.RECORD_TYPES):

            class Bookmark(wikimap.SourcedEntry):
                type_name, required, name = "bookmark", ("name",), wikimap.Text()

                def about(self):
                    return [self.name]

            pin = wikimap.pin_of("a.md", DOC.encode())
            line = wikimap.line_of(Bookmark.of(name="home").with_pins([pin]))
            self.write({LOG: line + b'\n{"type": "bookmark", "sources": []}\n'})
            self.text("mv", "a.md", "b.md", "--apply")
            carried = json.loads(self.read(LOG).split("\n")[2])
            self.assertEqual(
                (carried["name"], pick(carried["sources"], "path")), ("home", ["b.md"])
            )
            self.assertEqual(
                self.json("doctor")["semantics"],
                {"lines": 3, "malformed": 1, "by_type": {"bookmark": 2}, "unknown_types": 0},
            )

    def test_a_new_command_is_one_declaration(self):
        with mock.patch.dict(wikimap.COMMANDS):

            @wikimap.command("title", "A title.", wikimap.DOC, group="Links", is_tool=True)
            def run_title(view, args):
                return wikimap.Done(view.finder.file(args.doc).title)

            toolbox = wikimap.Toolbox([wikimap.Workspace(str(self.root), "")], "/", False)
            self.assertEqual(toolbox.call("title", {"doc": "a"}), "Harbour")
            self.assertEqual(self.json("title", "a"), {"text": "Harbour"})
            self.assertIn("\n  title            A title.\n", self.text("--help"))


# ==================================================================================================
# Commands
# ==================================================================================================


class ReleasedTest(VaultTest):
    """What 1.0.0 stored and replied, as kept in golden/released. Those files never change."""

    KEPT = HERE / "golden/released"  # the replies
    STORED = KEPT / "format-1"  # the log and the settings
    VAULT = HERE / "golden/vault"
    TYPES = "note question amend edge embed rejection page"
    PAGE = "---FILE: new.md---\nNew.\n---END FILE---\n---REVIEW: gap | Why?---\n---END REVIEW---"

    def setUp(self):
        super().setUp()
        self.root = Path(shutil.copytree(self.VAULT, self.base / "golden"))
        shutil.rmtree(self.root / ".wikimap", ignore_errors=True)
        shutil.rmtree(self.root / "daily", ignore_errors=True)  # 1.0.0 saw none of these
        for name in "MAP.md", "meetings/crew-council.md":
            (self.root / name).unlink(missing_ok=True)
        self.write({name: (self.STORED / Path(name).name).read_bytes() for name in (LOG, CONFIG)})
        self.prepare()

    def prepare(self):
        self.write(
            {
                "wiki/tide.md": "---\nsources: [glossary.md]\n---\n# Tide\nSee [[storm-day]].\n",
                "specs/waitlist.md": self.read("specs/waitlist.md") + "[[nowhere]] [[glosary]]\n",
                "graph.json": '{"nodes": [], "links": []}',
                ".gitignore": "archive/\n",
            }
        )

    def kept(self, name):
        return json.loads((self.KEPT / name).read_text("utf-8"))

    def fields(self, value, path=""):
        """The place and type of everything in a reply, such as `.results[].line:int`."""
        found = {f"{path}:{type(value).__name__}"}
        if isinstance(value, list):
            for item in value:
                found |= self.fields(item, path + "[]")
        elif isinstance(value, dict) and not path.endswith(("explain[]", ".counts")):
            for key, item in value.items():
                found |= self.fields(item, path + "." + key.replace(" ", "_"))
        return found

    def as_far_as(self, old, new):
        """A new reply without the fields that an old one did not have."""
        if isinstance(old, dict) and isinstance(new, dict):
            return {key: self.as_far_as(old[key], new[key]) for key in new if key in old}
        if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
            return [self.as_far_as(*pair) for pair in zip(old, new)]
        return new

    def test_the_stored_log_has_every_type_and_reads_back_whole(self):
        stored = self.read(LOG)
        types = {json.loads(line)["type"] for line in stored.splitlines()}
        self.assertEqual(types, set(self.TYPES.split()))
        for line, old in self.kept("values.json").items():
            self.assertEqual(self.as_far_as(old, self.json(*shlex.split(line))), old, line)
        self.assertNotIn("booking-flow", self.text("suggest", "--doc", "storm-day", "-n", "0"))
        self.assertEqual(self.read(LOG), stored)

    def test_the_stored_settings_hold(self):
        reply = self.json("update")
        self.assertEqual(
            (reply["map"], reply["skipped"]["ignored"]), (".wikimap/MAP.md updated", 1)
        )
        self.assertEqual(json.loads(self.read(CONFIG)), self.kept(self.STORED / "config.json"))

    def test_every_command_keeps_its_exit_status_and_its_fields(self):
        for line, old in self.kept("fields.json").items():
            with self.subTest(line):
                status, out, _ = self.call("--json", *shlex.split(line), stdin=self.PAGE)
                lost = set(old["fields"].split()) - self.fields(json.loads(out or "null"))
                self.assertEqual((status, lost), (old["status"], set()))

    def test_every_tool_keeps_its_arguments(self):
        request = b'{"jsonrpc": "2.0", "id": 1, "method": "tools/list"}'
        done = subprocess.run(self.command("mcp"), input=request, capture_output=True, check=True)
        tools = {t["name"]: t["inputSchema"] for t in json.loads(done.stdout)["result"]["tools"]}
        for name, old in self.kept("tools.json").items():
            types = {key: value["type"] for key, value in tools[name]["properties"].items()}
            self.assertEqual(self.as_far_as(old["types"], types), old["types"], name)
            self.assertLessEqual(set(tools[name].get("required", ())), set(old["required"]), name)
            for key, choices in old.get("choices", {}).items():
                offered = tools[name]["properties"][key].get("enum", choices)
                self.assertLessEqual(set(choices), set(offered), name)


class ReleasedFormat2Test(ReleasedTest):
    """The same for 1.1.0, on documents of its own, and what its stored guards decide.

    A guard is consulted only once its file's hash differs, so those tests first edit every cited
    file. If one fails, users' notes would go stale, or stay fresh, wrongly after an upgrade.
    """

    KEPT = STORED = HERE / "golden/released/format-2"
    VAULT = KEPT / "vault"
    TYPES = ReleasedTest.TYPES + " purpose relinked pruned"
    # blocks.md has a section for each way of counting, so that no two miscounts cancel out.
    # Under each is one that a note cites. The notes tagged `guard` have labels for questions.
    BLOCKS = (
        "Empty Paragraphs Wrapped Bullets Numbers Lazy Indented Tabbed Table Bare Quote Quotes "
        "Listed Fence Tildes Admonition Container Markup Rule Mixed"
    ).split()
    HANDBOOK = ["nested", "block id", "several", "subtree", "spaces", "properties", "intro"]
    NOTICE = "This no longer applies."

    def prepare(self):
        self.write({"graph.json": '{"nodes": [], "links": []}', ".gitignore": "archive/\n"})

    def replace(self, name, old, new):
        data = (self.root / name).read_bytes()
        self.assertEqual(data.count(old.encode()), 1, (name, old))
        self.write({name: data.replace(old.encode(), new.encode())})

    def guard_notes(self):
        return self.json("notes", "--all", "--tag", "guard", "-n", "0")["notes"]

    def stale(self):
        """The guards that have failed, by the note's label."""
        notes = (note for note in self.guard_notes() if not note["fresh"])
        return {note["question"]: pick(note["reasons"], "guard") for note in notes}

    def edit_elsewhere(self):
        """Change every file that a guard is for, where none watches."""
        before = self.snapshot()
        for name in "handbook.md", "blocks.md", "setext.md", "status.md", "toml.md", "crew.memo":
            self.replace(name, "Spare text.", "Other words,\nand more.\n\nA new paragraph.")
        for name in "guide.rst", "guide.adoc", "guide.org", "notice.txt", "baggage.html":
            self.replace(name, "Spare text.", "Other words.")
        self.replace("russian.md", "Spare text.", "Other words.")
        self.write({"timetable.pdf": pdf_of_pages("Timetable", "Sails at nine", "Other words")})
        after = self.snapshot()
        cited = {path for note in self.guard_notes() for path in note["sources"]}
        self.assertEqual({path for path in cited if before[path] == after[path]}, set())

    def assert_stale_after(self, name, old, new, expected):
        with self.subTest(name=name, old=old, new=new):
            data = (self.root / name).read_bytes()
            self.replace(name, old, new)
            found = self.stale()
            self.write({name: data})
            self.assertEqual(found, {"whole file": ["file"], **expected})

    def test_an_edit_elsewhere_leaves_every_section_pin_fresh(self):
        self.assertEqual(self.stale(), {})
        self.edit_elsewhere()
        self.assertEqual(self.stale(), {"whole file": ["file"]})
        cited = dict(pick(self.guard_notes(), "question", "citations"))
        self.assertEqual(cited, self.kept("citations.json"))

    def test_the_stored_digests_ignore_white_space_and_heading_levels(self):
        self.edit_elsewhere()
        for name, old, new in (
            ("handbook.md", "is\nsixteen", "is   sixteen"),
            ("handbook.md", "### Annual leave ###", "### Annual leave"),
            ("handbook.md", "### Parental leave\n", "###   Parental leave #\n\n"),
            ("setext.md", "Fares\n-----", "## Fares"),
            ("guide.rst", "Ropes\n~~~~~", "Ropes\n^^^^^^^^"),
            ("guide.adoc", "=== Ropes", "==== Ropes"),
            ("guide.org", "*** Ropes", "**** Ropes"),
            ("baggage.html", "<p>Twenty kilos", '<p class="new">Twenty  kilos'),
        ):
            self.assert_stale_after(name, old, new, {})

    def test_a_change_in_a_cited_section_makes_its_notes_stale(self):
        self.edit_elsewhere()
        for name, old, new, labels in (
            ("handbook.md", "Adoption", "Fostering", ["nested", "block id", "several", "subtree"]),
            ("handbook.md", "25 days", "26 days", ["several", "subtree"]),
            ("handbook.md", "Trains", "trains", ["spaces"]),
            ("handbook.md", "owner: kim", "owner: lee", ["properties"]),
            ("handbook.md", "all staff", "most staff", ["properties", "intro"]),
            ("setext.md", "Nine", "Ten", ["setext"]),
            ("guide.rst", "Coil", "Drop", ["rst"]),
            ("guide.adoc", "Coil", "Drop", ["adoc"]),
            ("guide.org", "Coil", "Drop", ["org"]),
            ("notice.txt", "ninety", "thirty", ["txt"]),
            ("baggage.html", "Twenty", "Thirty", ["html"]),
            ("timetable.pdf", "nine", "five", ["pdf"]),
            ("crew.memo", "Four", "Five", ["format"]),
            ("russian.md", "30", "40", ["encoding"]),
        ):
            self.assert_stale_after(name, old, new, dict.fromkeys(labels, ["text"]))

    def test_one_more_block_than_the_stored_count_makes_a_note_stale(self):
        self.edit_elsewhere()
        for label in self.BLOCKS:
            heading = f"### Under {label}\n"
            self.assert_stale_after(
                "blocks.md", heading, f"{self.NOTICE}\n\n{heading}", {label: ["blocks"]}
            )
        for name, old, labels in (
            ("blocks.md", "## Empty", self.BLOCKS),
            ("handbook.md", "Ask your", ["nested", "block id", "several"]),
            ("setext.md", "Ferries run", ["setext"]),
            ("setext.md", "Ferries\n===", ["setext"]),
            ("guide.rst", "Mind the gap", ["rst"]),
            ("guide.adoc", "Mind the gap", ["adoc"]),
            ("guide.org", "Mind the gap", ["org"]),
            ("notice.txt", "Shelf 2", ["txt"]),
        ):
            expected = dict.fromkeys(labels, ["blocks"])
            if name == "handbook.md":
                expected["subtree"] = ["text"]
            self.assert_stale_after(name, old, f"{self.NOTICE}\n\n{old}", expected)
        for old in "<p>For all routes", "<table>":
            self.assert_stale_after(
                "baggage.html", old, f"<p>{self.NOTICE}</p>{old}", {"html": ["blocks"]}
            )

    def test_the_stored_headings_and_statuses_are_watched(self):
        self.edit_elsewhere()
        for name, old, new, labels, guard in (
            ("handbook.md", "# Handbook", "# Old handbook", self.HANDBOOK, "headings"),
            ("setext.md", "Ferries\n===", "Old ferries\n===", ["setext"], "headings"),
            ("blocks.md", "\n## Table", "\n## Old table", ["Table"], "headings"),
            ("notice.txt", "Lost property", "Withdrawn", ["txt"], "headings"),
            ("baggage.html", "<h2>Limits", "<h2>Old limits", ["html"], "headings"),
            ("status.md", "Status: active", "Status: retired", ["status"], "status"),
            ("status.md", "valid_until: 2030", "valid_until: 2020", ["status"], "status"),
            ("status.md", "owner: kim", "superseded_by: handbook", ["status"], "status"),
            ("status.md", ", old/archived", "", ["status"], "status"),
            ("status.md", "owner: kim", "owner: lee", [], ""),
            ("status.md", "[fares,", "[tickets,", [], ""),
            ("toml.md", "draft = false", "draft = true", ["toml"], "status"),
        ):
            self.assert_stale_after(name, old, new, dict.fromkeys(labels, [guard]))

    def test_the_stored_quotes_show_what_has_changed(self):
        self.edit_elsewhere()
        self.replace("handbook.md", "sixteen", "twelve")
        keys = dict(pick(self.guard_notes(), "question", "key"))
        for label, old, new in (
            ("nested", "sixteen weeks. ^weeks", "twelve weeks. ^weeks"),
            ("whole file", "Spare text.", "Other words,"),
        ):
            lines = [line.strip() for line in self.text("note", "show", keys[label]).splitlines()]
            self.assertLessEqual({f"- {old}", f"+ {new}"}, set(lines), lines)

    def test_the_stored_rivals_tell_a_newer_document(self):
        def doubts():
            (note,) = self.json("search", "Is a storm refunded in full?")["notes"]
            return pick(note.get("doubts", ()), "kind", "other")

        self.date("2037-01-01", "storm-refunds.md")  # by its time alone, it would be newer
        self.assertNotIn(("newer-document", "storm-refunds.md"), doubts())
        self.replace("storm-refunds.md", "always", "never")
        self.assertIn(("newer-document", "storm-refunds.md"), doubts())

    def test_lines_that_a_merge_brought_obey_the_stored_relinking_and_pruning(self):
        def merged():
            notes = self.json("notes", "--all", "--tag", "merged")["notes"]
            return dict(pick(notes, "question", "fresh"))

        self.assertEqual(merged(), {"Saved on a branch": True})
        lines = self.read(LOG).splitlines(keepends=True)
        kept = (line for line in lines if json.loads(line)["type"] not in ("relinked", "pruned"))
        self.write({LOG: "".join(kept)})
        self.assertEqual(merged(), {"Saved on a branch": False, "Pruned": False})

    def test_the_stored_encoding_and_formats_hold(self):
        # Too little of menu.txt is Cyrillic for a guess to be right.
        self.assertEqual(self.hits("щи"), ["menu.txt"])
        self.assertEqual(self.hits("deckhands"), ["crew.memo"])
        self.assertIn("Four deckhands.", self.text("read", "crew.memo#Deck"))


# ==================================================================================================
# Front ends
# ==================================================================================================


class CommandLineTest(VaultTest):
    def test_options_go_anywhere(self):
        self.write({"a.md": DOC, "b.md": DOC})
        for args in (
            ("search", "quokka", "-n1", "--json"),
            ("--json", "search", "-n", "1", "--", "quokka"),
        ):
            reply = json.loads(self.text(*args[:1], f"--root={self.root}", *args[1:], root=False))
            self.assertEqual(pick(reply["results"], "path"), ["a.md"])

    def test_usage_errors(self):
        for args, message in (
            (["serch"], "did you mean search?"),
            (["search"], "search needs QUERY"),
            (["search", "x", "--nope"], "no option --nope"),
            (["search", "--limit", "5", "x"], "no option --limit"),
            (["context", "--limit=5", "x"], "no option --limit=5"),
            (["search", "x", "-n", "many"], "-n must be a whole number from 0"),
            (["path", "a", "b", "c"], "unexpected argument c"),
            (["note"], "usage: wikimap note {add,"),
            (["note", "add", "--question", "q"], "needs --insight and --sources"),
        ):
            self.refused(message, *args, status=2)

    def test_the_help_lists_every_command(self):
        listed = re.findall(r"(?m)^  ([a-z][a-z-]*(?: [a-z]+)?) +[A-Z]", self.text("--help"))
        self.assertEqual(sorted(listed), sorted(wikimap.COMMANDS))
        self.assertEqual(listed[:5], ["update", "search", "read", "note add", "install"])
        self.assertEqual(self.call(), (2, "", self.text("--help")))

    def test_a_commands_help_states_its_rules(self):
        self.assertIn("\n  not-in-index  ", self.text("lint", "--help"))
        self.assertIn("256 MiB", self.text("update", "--help"))

    def test_finding_the_vault(self):
        self.write({"sub/a.md": DOC})
        os.chdir(self.root)
        self.refused("run `wikimap update`", "search", "quokka", root=False)
        self.assertEqual(list(self.snapshot(state=True)), ["sub/a.md"])
        self.text("update", root=False)
        os.chdir("sub")
        self.assertEqual(self.json("outline", "a", root=False)["path"], "sub/a.md")
        os.chdir(self.base)
        with mock.patch.dict(os.environ, WIKIMAP_ROOT=str(self.root)):
            self.assertEqual(self.json("outline", "a", root=False)["path"], "sub/a.md")

    def test_only_update_makes_a_vault_of_a_folder(self):
        self.write({"a.md": DOC, "b.md": DOC})
        os.chdir(self.root)
        for args in ("sources", "--pin", "a"), ("suggest", "--reject", "a", "b"):
            self.refused("no vault here or above", *args, root=False)
        self.assertEqual(sorted(os.listdir()), ["a.md", "b.md"])

    def test_settings_keep_unknown_keys_and_name_their_faults(self):
        self.write({".wikimap/config.json": '{"later": 1}'})
        self.text("update", "--no-map")
        self.assertEqual(
            json.loads(self.read(".wikimap/config.json")),
            {"later": 1, "map_path": "", "gitignore": False, "follow_symlinks": False},
        )
        self.write({".wikimap/config.json": "{"})
        self.refused("config.json is not JSON", "update")

    def test_a_copied_file_speaks_utf8_in_any_locale(self):
        self.write({"책.md": KOREAN})
        copy = shutil.copy(HERE / "wikimap.py", self.base / "tool.py")
        command = [sys.executable, "-S", str(copy), "--root", str(self.root), "read", "책:1"]
        ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
        done = subprocess.run(command, env={**os.environ, **ascii_only}, capture_output=True)
        self.assertEqual(done.stdout.decode(), "== 책.md:1-1 [회의록]\n# 회의록\n")

    def test_every_command_answers_in_an_empty_vault(self):
        for command in wikimap.COMMANDS.values():
            words = command.name.split()
            self.assertIn(f"\nExample:\n  wikimap {command.name}", self.text(*words, "--help"))
            needs_input = len(words) > 1 or any(option.required for option in command.options)
            needs_more = command.name in ("query", "semsearch", "write", "install", "mcp", "serve")
            if not needs_input and not needs_more:
                self.assertTrue(self.text(*words).strip(), command.name)
                self.assertIsInstance(self.json(*words), dict)

    def test_main_from_a_script_without_a_guard(self):
        self.write({f"{number}.md": "quokka " * 3000 for number in range(70)})
        script = self.base / "script.py"
        script.write_text(
            f"import multiprocessing, sys\nsys.path.insert(0, {str(HERE)!r})\nimport wikimap\n"
            "multiprocessing.set_start_method('spawn', force=True)\nprint('began')\n"
            f"wikimap.main(['--root', {str(self.root)!r}, 'update'])\n"
        )
        done = subprocess.run([sys.executable, str(script)], capture_output=True, timeout=60)
        self.assertEqual((done.stdout.count(b"began"), done.stderr), (1, b""))
        self.assertIn(b"70 files indexed", done.stdout)


# Run by a Python that has either generation of the `mcp` package, with a URL or a command.
OFFICIAL_CLIENT = """
import asyncio, sys, mcp
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import create_mcp_http_client, streamable_http_client

async def use(session):
    tools = (await session.list_tools()).tools
    result = await session.call_tool("read", {"doc": ["a:3"]})
    print(len(tools), tools[1].name, result.content[0].text.splitlines()[1])

async def keep_a_wiki(session):
    async def call(name, **arguments):
        text = (await session.call_tool(name, arguments)).content[0].text
        print(name + ":", text.splitlines()[-1])

    async def write(name, other, text):
        head = f"type: concept\\ntitle: {name}\\ndescription: x\\ntags: [x]\\n"
        body = f"---\\n{head}sources: [raw/{name}-1.md]\\n---\\n{text} [[{other}]]"
        page = f"---FILE: wiki/{name}.md---\\n{body}\\n---END FILE---"
        await call("write", text=page, sources=[f"raw/{name}-1.md"], apply=True)

    prompt = (await session.get_prompt("wiki-guide")).messages[0].content.text
    guide = await session.read_resource((await session.list_resources()).resources[0].uri)
    assert prompt == guide.contents[0].text
    await call("init", apply=True)
    for name, other in ("ebb", "flood"), ("flood", "ebb"):
        await call("append", doc=f"raw/{name}-1", text=f"The {name}.", create=True, apply=True)
        await write(name, other, "Six hours.")
    await call("append", doc="ebb", text="Or five.", apply=True)
    await call("edge_add", src="ebb", dst="flood", relation="contradicts", rationale="Five?")
    await call("lint")
    await call("edge_rm", src="ebb", dst="flood")
    with open(sys.argv[sys.argv.index("--root") + 1] + "/raw/ebb-1.md", "a") as source:
        source.write("Six.")
    await call("lint")
    await write("ebb", "flood", "Six hours, surely.")
    await call("lint")

if "--allow-edits" in sys.argv:
    use = keep_a_wiki

async def connect(transport):
    if hasattr(mcp, "Client"):
        async with mcp.Client(transport) as session:
            return await use(session)
    async with transport as pipes, mcp.ClientSession(*pipes[:2]) as session:
        await session.initialize()
        await use(session)

async def main(server, *args):
    if server.startswith("http://"):
        async with create_mcp_http_client({"Authorization": "Bearer token"}) as http:
            await connect(streamable_http_client(server, http_client=http))
    else:
        await connect(stdio_client(mcp.StdioServerParameters(command=server, args=list(args))))

asyncio.run(main(*sys.argv[1:]))
"""


def run_official_clients(*server):
    for python in os.environ["WIKIMAP_MCP_PYTHONS"].split(os.pathsep):
        command = [python, "-c", OFFICIAL_CLIENT, *server]
        yield subprocess.run(command, capture_output=True, text=True, timeout=120)


class McpTest(VaultTest):
    META = "io.modelcontextprotocol/"

    def setUp(self):
        super().setUp()
        self.write(
            {"a.md": DOC + "café 東京\n", "../other/b.md": "wombat", "../secret/c.md": "secret"}
        )
        self.start()

    def start(self, *others, read_only=False, may_edit=False):
        workspaces = [wikimap.Workspace(str(root), "") for root in (self.root, *others)]
        workspaces[0].remote = wikimap.RemoteEdits() if may_edit else None
        self.server = wikimap.McpServer(wikimap.Toolbox(workspaces, os.getcwd(), read_only))

    def ask(self, method, **params):
        return self.server.answer(
            json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode()
        )

    def tool(self, name, **arguments):
        result = self.ask("tools/call", name=name, arguments=arguments)["result"]
        self.assertEqual(sorted(result), ["content", "isError"])
        return result["isError"], result["content"][0]["text"]

    def test_handshake(self):
        for wanted, given in ("2024-11-05", "2024-11-05"), ("1999", "2025-11-25"):
            self.assertEqual(
                self.ask("initialize", protocolVersion=wanted)["result"]["protocolVersion"], given
            )
        batch = (
            b'[{"jsonrpc": "2.0", "id": "a", "method": "ping"}, {"jsonrpc": '
            b'"2.0", "method": "notifications/initialized"}]'
        )
        self.assertEqual(self.server.answer(batch), [{"jsonrpc": "2.0", "id": "a", "result": {}}])

    def test_a_vault_that_is_gone_is_not_made_again(self):
        self.assertFalse(self.tool("search", query="quokka")[0])
        self.root.rename(self.base / "moved")
        is_error, text = self.tool("search", query="quokka")
        self.assertEqual((is_error, self.root.exists()), (True, False))
        self.assertIn("is no longer a folder", text)

    def test_stateless(self):
        version = {self.META + "protocolVersion": "2026-07-28"}
        meta = {**version, self.META + "clientCapabilities": {}}
        self.assertEqual(
            self.ask("server/discover", _meta=meta)["result"]["supportedVersions"], ["2026-07-28"]
        )
        result = self.ask("tools/list", _meta=meta)["result"]
        self.assertEqual(
            pick([result], "resultType", "ttlMs", "cacheScope"), [("complete", 0, "private")]
        )
        self.assertEqual(self.ask("tools/list", _meta=version)["error"]["code"], -32602)
        error = self.ask("tools/list", _meta={**meta, self.META + "protocolVersion": "1"})["error"]
        self.assertEqual(
            (error["code"], error["data"]),
            (-32022, {"supported": ["2026-07-28"], "requested": "1"}),
        )

    def test_bad_requests(self):
        for line, code in (b"{", -32700), (b"\xff", -32700), (b"[]", -32600), (b"3", -32600):
            self.assertEqual(self.server.answer(line)["error"]["code"], code)
        self.assertEqual(self.ask("dance")["error"]["code"], -32601)
        self.assertEqual(self.ask("tools/call", name="mv")["error"]["code"], -32602)
        self.assertEqual(self.tool("search"), (True, "search needs query"))
        self.assertEqual(
            self.tool("search", query="x", n=-1), (True, "n must be a whole number from 0")
        )
        self.assertTrue(self.tool("search", query="x", root="/")[0])

    def test_the_list_is_short_and_its_annotations_are_true(self):
        tools = self.ask("tools/list")["result"]["tools"]
        self.assertLess(len(wikimap.compact_json(tools)), 9000)  # as it is sent
        readers = [tool for tool in tools if tool["annotations"]["readOnlyHint"]]
        self.assertEqual(
            [tool["name"] for tool in tools if tool not in readers],
            ["note_add", "note_repin", "note_rm", "question_add", "question_rm", "purpose_rm"]
            + ["edge_add", "edge_rm"],
        )
        self.assertEqual(self.tool("note_show", key="none")[0], True)
        for tool in [tool for tool in readers if tool["name"] != "note_show"]:
            usual = ["filter"] if tool["name"] == "query" else []
            self.assertFalse(
                self.tool(
                    tool["name"], **dict.fromkeys(tool["inputSchema"].get("required", usual), "a")
                )[0]
            )
        self.assertEqual(
            [name for name in self.snapshot(state=True) if name.endswith(("md", "jsonl"))], ["a.md"]
        )
        self.start(read_only=True)
        self.assertEqual(
            pick(self.ask("tools/list")["result"]["tools"], "name"), pick(readers, "name")
        )

    def test_it_stays_fresh(self):
        self.tool("note_add", question="Where is the quokka?", insight="Ashore.", sources=["a.md"])
        self.assertIn("Ashore.", self.tool("search", query="quokka")[1])
        self.write({"a.md": "The quokka left."})
        self.assertNotIn("Ashore.", self.tool("search", query="quokka")[1])

    def test_only_named_vaults_can_be_reached(self):
        self.start(self.base / "other")
        self.assertEqual(
            self.tool("read", doc="b", vault="other"), (False, "== b.md:1-1 [(intro)]\nwombat")
        )
        for arguments in (
            {"doc": "c", "vault": str(self.base / "secret")},
            {"doc": "../secret/c.md"},
            {"doc": "secret/c.md"},
        ):
            self.assertTrue(self.tool("read", **arguments)[0])
        self.assertTrue(self.tool("sources", folder="../secret")[0])

    def test_a_pattern_that_never_ends(self):
        self.write({"a.md": "a" * 60 + "!"})
        with mock.patch.object(wikimap, "MAX_GREP_SECONDS", 0.1):
            self.assertEqual(
                self.tool("grep", pattern="(a+)+$"),
                (True, "the pattern ran past the limit of 0.1 s; simplify it, or use -F"),
            )
        self.assertFalse(self.tool("grep", pattern="!")[0])

    def test_a_real_process_speaks_utf8_and_ends_with_its_input(self):
        call = {"name": "grep", "arguments": {"pattern": "café 東京"}}
        request = json.dumps(
            {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}, ensure_ascii=False
        )
        environment = {**os.environ, "PYTHONIOENCODING": "cp1252"}
        done = subprocess.run(
            self.command("mcp"),
            input=request.encode(),
            env=environment,
            capture_output=True,
            timeout=60,
            check=True,
        )
        self.assertEqual(
            json.loads(done.stdout)["result"]["content"][0]["text"], "a.md:4 [Harbour] café 東京"
        )

    @unittest.skipUnless(os.environ.get("WIKIMAP_MCP_PYTHONS"), "needs the mcp client")
    def test_the_official_clients(self):
        tools = len(self.server.toolbox.tools)
        for done in run_official_clients(*self.command("mcp")):
            self.assertEqual(done.stdout, f"{tools} search The quokka lives here.\n", done.stderr)

    @unittest.skipUnless(os.environ.get("WIKIMAP_MCP_PYTHONS"), "needs the mcp client")
    def test_the_official_clients_keep_a_wiki(self):
        self.new_vault()
        for done in run_official_clients(*self.command("mcp", "--allow-edits")):
            lines = done.stdout.splitlines()
            self.assertEqual([" applied; " in line for line in lines[:6]], [True] * 6, done.stderr)
            self.assertEqual(
                lines[6:],
                [
                    "edge_add: 1 edge saved",
                    "lint: 1 warning (all findings: contradiction 1)",
                    "edge_rm: 1 edge removed",
                    "lint: 0 warnings (all findings: source-changed 1)",
                    "write: applied; 2 files rewritten",
                    "lint: 0 warnings",
                ],
            )
            shutil.rmtree(self.root)
            self.root.mkdir()

    def test_edits_are_offered_only_on_request_and_stay_in_bounds(self):
        self.assertEqual(self.ask("tools/call", name="append")["error"]["code"], -32602)
        self.write({"raw/s.md": "Source.", ".drafts/d.md": "Draft."})
        self.start(may_edit=True)
        tools = {x["name"]: x["annotations"] for x in self.ask("tools/list")["result"]["tools"]}
        edits = "mv link_add link_retarget merge init write append sources_pin".split()
        self.assertEqual(list(tools)[-8:], edits)
        self.assertEqual([tools[name]["readOnlyHint"] for name in edits], [False] * 8)
        before = self.snapshot()
        self.assertIn("+More.", self.tool("append", doc="a", text="More.")[1])
        for name, arguments in (
            ("append", {"doc": "raw/s", "text": "x"}),
            ("append", {"doc": "../x", "text": "x", "create": True}),
            ("append", {"doc": ".drafts/d", "text": "x"}),
            ("mv", {"old": "raw/s.md", "new": "s.md"}),
            ("mv", {"old": "a.md", "new": "raw/a.md"}),
            ("mv", {"old": "a.md", "new": ".drafts/a.md"}),
            ("merge", {"from": ".drafts/d.md", "into": "a"}),
        ):
            self.assertTrue(self.tool(name, **arguments, apply=True)[0], arguments)
        self.assertEqual(self.snapshot(), before)

    def test_a_replacement_loses_nothing_that_the_caller_has_not_read(self):
        def is_refused():
            return self.tool("append", doc="b#B", text="New.", replace=True, apply=True)[0]

        self.write({"b.md": "# A\nOne.\n# B\nTwo.\n"})
        self.start(may_edit=True)
        self.assertTrue(is_refused())
        self.tool("read", doc="b")
        self.write({"b.md": "# A\nOne.\n# B\nTwo.\nTyped.\n"})
        self.assertTrue(is_refused())
        self.tool("read", doc="b#A")
        self.assertTrue(is_refused())
        self.tool("read", doc="b#B")
        self.assertFalse(is_refused())
        self.assertEqual(self.read("b.md"), "# A\nOne.\n# B\n\nNew.\n")

    def test_a_search_may_ask_every_vault(self):
        self.start(self.base / "other")
        address = f"{self.base / 'other' / 'b.md'}:1"
        self.assertIn(address, self.tool("search", query="wombat", vault="*")[1])
        self.assertIn("wombat", self.tool("read", doc=address)[1])

    def test_replies_and_arguments_follow_the_schemas(self):
        self.assertEqual(sorted(self.server.answer(b"{")), ["error", "jsonrpc"])
        self.assertEqual(self.tool("grep", pattern="quokka", n=1.0)[0], False)
        self.assertEqual(self.tool("grep", pattern="quokka", n=1.5)[0], True)


class ServeTest(VaultTest):
    def setUp(self):
        super().setUp()
        self.write({"a.md": DOC})
        self.port = self.start()

    def start(self, read_only=False):
        toolbox = wikimap.Toolbox(
            [wikimap.Workspace(str(self.root), "")], str(self.base), read_only
        )
        server = wikimap.http_server(wikimap.HttpRoutes(toolbox, "token"), 0)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        self.addCleanup(server.server_close)
        self.addCleanup(server.shutdown)
        self.assertEqual(server.server_address[0], "127.0.0.1")
        return server.server_address[1]

    def post(self, path, body=None, method="POST", **headers):
        headers = {
            "Authorization": "Bearer token",
            **{k.replace("_", "-"): v for k, v in headers.items()},
        }
        data = body if isinstance(body, bytes) else json.dumps(body or {}).encode()
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, 20)) as client:
            client.request(method, path, data, headers)
            reply = client.getresponse()
            return reply.status, json.loads(reply.read() or "null")

    def test_a_tool_gives_its_json_and_stays_fresh(self):
        self.assertEqual(
            self.post("/v1/search", {"query": "quokka"}), (200, self.json("search", "quokka"))
        )
        self.note()
        self.assertEqual(len(self.post("/v1/notes")[1]["notes"]), 1)
        self.write({"a.md": "changed"})
        self.assertEqual(self.post("/v1/notes")[1]["notes"], [])

    def test_what_is_refused(self):
        self.port = self.start(read_only=True)
        for status, path, body, headers in (
            (401, "/v1/notes", None, {"Authorization": "Bearer tokén"}),
            (401, "/mcp", None, {"Authorization": "token"}),
            (403, "/v1/notes", None, {"Host": "localhost.example.com"}),
            (403, "/mcp", None, {"Origin": "https://example.com"}),
            (403, "/mcp", None, {"Origin": "null"}),
            (405, "/mcp", None, {"method": "GET"}),
            (413, "/v1/notes", b" " * (wikimap.MAX_BODY_BYTES + 1), {}),
            (411, "/v1/notes", None, {"Content_Length": "-1"}),
            (404, "/v1/note_add", None, {}),
            (400, "/v1/notes", b"[1]", {}),
            (400, "/v1/search", {"query": "a", "root": "/"}, {}),
            (422, "/v1/read", {"doc": "none"}, {}),
        ):
            got, reply = self.post(path, body, **headers)
            self.assertEqual((got, list(reply)), (status, ["error"]), (path, headers))

    def test_mcp_over_http(self):
        def ask(method, meta=None, **headers):
            message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": {"_meta": meta}}
            status, reply = self.post("/mcp", message, **headers)
            return status, reply.get("error", {}).get("code")

        self.assertEqual(
            self.post("/mcp", {"jsonrpc": "2.0", "method": "notifications/x"}), (202, None)
        )
        self.assertEqual(ask("tools/list"), (200, None))
        self.assertEqual(ask("ping", MCP_Protocol_Version="1"), (400, -32022))
        meta = {
            McpTest.META + "protocolVersion": "2026-07-28",
            McpTest.META + "clientCapabilities": {},
        }
        for method, named, expected in (
            ("tools/list", "tools/list", (200, None)),
            ("tools/list", "ping", (400, -32020)),
            ("none", "none", (404, -32601)),
        ):
            self.assertEqual(
                ask(method, meta, MCP_Protocol_Version="2026-07-28", Mcp_Method=named), expected
            )

    def test_a_stalled_client_holds_up_no_other_and_is_dropped(self):
        with socket.create_connection(("127.0.0.1", self.port), 20) as stalled:
            stalled.sendall(b"POST /v1/notes HTTP/1.1\r\nHost: localhost\r\n")
            stalled.sendall(b"Authorization: Bearer token\r\nContent-Length: 9\r\n\r\n{")
            self.assertEqual(self.post("/v1/notes")[0], 200)
            with mock.patch.object(wikimap, "CLIENT_SECONDS", 0):
                self.assertEqual(stalled.recv(99), b"")

    def test_clients_at_once_lose_no_note(self):
        def save(number):
            note = {"question": f"q{number}", "insight": "i", "sources": ["a.md"]}
            return self.post("/v1/note_add", note)[0], self.post("/v1/grep", {"pattern": "q"})[0]

        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            self.assertEqual(set(pool.map(save, range(24))), {(200, 200)})
        self.assertEqual(len(self.fresh_notes()), 24)

    @unittest.skipIf(sys.platform == "win32", "needs signals")
    def test_it_prints_a_token_and_stops_cleanly(self):
        os.environ["WIKIMAP_TOKEN"] = ""
        for stop in signal.SIGTERM, signal.SIGINT:
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            with subprocess.Popen(
                self.command("serve", "--port", "0", "--json"), **pipes
            ) as process:
                self.addCleanup(process.kill)
                told = json.loads(process.stdout.readline())
                self.port = int(told["url"].rpartition(":")[2])
                status = self.post("/v1/notes", Authorization=f"Bearer {told['token']}")[0]
                process.send_signal(stop)
                self.assertEqual(
                    (status, process.communicate(timeout=20), process.returncode),
                    (200, (b"", b""), 0),
                )

    @unittest.skipUnless(os.environ.get("WIKIMAP_MCP_PYTHONS"), "needs the mcp client")
    def test_the_official_clients(self):
        for done in run_official_clients(f"http://127.0.0.1:{self.port}/mcp"):
            _, _, rest = done.stdout.partition(" ")
            self.assertEqual(rest, "search The quokka lives here.\n", done.stderr)


# ==================================================================================================
# The documents, and the shape of the files
# ==================================================================================================


class DocumentsTest(VaultTest):
    def use_golden_vault(self, name):
        self.root = Path(shutil.copytree(HERE / "golden/vault", self.base / name))
        os.chdir(self.root)

    def test_the_skills_folder_is_what_install_writes(self):
        paths = (path for path in (HERE / "skills").rglob("*") if path.is_file())
        files = {
            path.relative_to(HERE / "skills").as_posix(): path.read_text("utf-8") for path in paths
        }
        self.assertEqual(files, wikimap.SKILL_FILES)
        self.assertLess(len(wikimap.SEARCH_SKILL), 4000)

    @needs_git
    def test_every_command_shown_in_the_readme_and_the_skills_runs(self):
        for number, text in enumerate(
            [(HERE / "README.md").read_text("utf-8"), *wikimap.SKILL_FILES.values()]
        ):
            self.use_golden_vault(str(number))
            self.git("init", "-q")
            # The skills also give whole commands inline. A word in capitals is a placeholder.
            inline = r"|`(wikimap (?![^`]*[A-Z]{3})[^`]+)`" if number else "()"
            found = re.findall(r"(?s)```sh\n(.*?)```" + inline, text)
            blocks = "\n".join(map("".join, found)).replace("; ", "\n")
            lines = re.findall(
                r"(?m)^ *(?:wikimap|python3 -m wikimap --root golden/vault) (.*)", blocks
            )
            self.assertTrue(lines)
            for line in lines:
                with self.subTest(line):
                    self.assertTrue(self.text(*shlex.split(line)))

    def test_the_exchanges_in_the_readme_are_real(self):
        self.use_golden_vault("golden")
        blocks = re.findall(r"(?s)```console\n(.*?)```", (HERE / "README.md").read_text("utf-8"))
        steps = re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", "".join(blocks[:2]))
        self.assertEqual(len(steps), 4)
        for command, shown in steps:
            program, *words = shlex.split(command)
            if program == "perl":
                _, old, new, _ = words[-2].split("/")
                self.write({words[-1]: self.read(words[-1]).replace(old, new)})
                continue
            # Keys and dates differ from run to run, and an ellipsis stands for what is left out.
            kept = re.split(r"…\n|\bn[0-9a-f]{7}\b|\d{4}-\d\d-\d\d", shown)
            self.assertRegex(self.text(*words), r"(?s)\A" + ".+".join(map(re.escape, kept)) + r"\Z")

    def test_the_stream_in_the_reference_is_written(self):
        stream = re.search(r"(?s)```text\n(.*?)   ```", wikimap.WIKI_REFERENCE)[1].replace(
            "\n   ", "\n"
        )
        self.write({"raw/tides.pdf": ""})
        reply = self.json("write", stdin=stream)
        self.assertEqual(
            (reply["changed"], reply["warnings"], len(reply["questions"])),
            (["wiki/concepts/slack-water.md"], [], 1),
        )

    def test_every_command_is_in_the_readme_and_its_example_runs(self):
        self.use_golden_vault("golden")
        self.write({"graph.json": '{"nodes": [], "links": []}'})
        readme, keys = (HERE / "README.md").read_text("utf-8"), {}
        for command in wikimap.COMMANDS.values():
            self.assertRegex(readme, rf"(wikimap |`){command.name}\b")
            family = command.name.split()[0]
            example = command.example.replace("KEY", keys.get(family, "")).partition(" < ")[0]
            if command.name == "link retarget":
                self.write({"a.md": "[[Storm Days]]"})
            if command.name not in ("mcp", "serve", "embed sync"):  # each has its own tests
                page = "---FILE: p.md---\np\n---END FILE---"
                out = self.text(*command.name.split(), *shlex.split(example), stdin=page)
                keys.setdefault(family, next(iter(re.findall(r"\b[nq][0-9a-f]{7}\b", out)), ""))


class ShapeTest(unittest.TestCase):
    def test_each_section_uses_only_those_above_it(self):
        source = (HERE / "wikimap.py").read_text("utf-8")
        found = list(re.finditer(r"(?m)^# ==== (.+?) =+$", source))
        listed = re.findall(r"(?m)^    ([A-Z]\w+(?: \w+)?)  +[a-z]", wikimap.__doc__)
        self.assertEqual([banner[1] for banner in found], listed)
        banners = [source.count("\n", 0, banner.start()) for banner in found]
        body = ast.parse(source).body
        homes = {}
        for node in body:
            targets = [name for t in getattr(node, "targets", ()) for name in ast.walk(t)]
            for name in [getattr(node, "name", "")] + [
                getattr(target, "id", "") for target in targets
            ]:
                homes[name] = sum(node.lineno > banner for banner in banners)
        for node in body:
            names = [name for name in ast.walk(node) if isinstance(name, ast.Name)]
            local = {name.id for name in names if isinstance(name.ctx, ast.Store)}
            local.update(
                getattr(n, "arg", None) or getattr(n, "name", None) for n in ast.walk(node)
            )
            section = sum(node.lineno > banner for banner in banners)
            below = {name.id for name in names if homes.get(name.id, 0) > section} - local
            self.assertEqual(below, set(), f"line {node.lineno}")

    def test_no_section_knows_more_than_its_job(self):
        source = (HERE / "wikimap.py").read_text("utf-8")
        parts = re.split(r"(?m)^# ==== (.+?) =+$", source)
        sections = dict(zip(parts[1::2], parts[2::2]))
        sections["Reading"] = sections["Reading"].replace(wikimap.GREP_PROGRAM, "")  # a child's
        for known, owners in {
            r"sqlite3\.|SELECT ": ["Index"],
            r"os\.getcwd|abspath|sys\.stdin|sys\.stdout|args\.json|\bprint\(": ["Front ends"],
            r"\.fields\[|_sha\"": ["Log"],
            r"command\.name (?:==|!=|in|not)": [],
        }.items():
            knowing = [name for name, text in sections.items() if re.search(known, text)]
            self.assertEqual(knowing, owners, known)

    def test_the_public_surface(self):
        self.assertEqual(wikimap.__all__, ["__version__", "main"])


def run_in_shares():
    """Runs all tests, with the classes dealt out to a process for each core; says if all pass."""
    setUpModule()
    classes = {name: x for name, x in globals().items() if isinstance(x, type)}
    names = [name for name, x in classes.items() if issubclass(x, unittest.TestCase)]
    count = min(4, wikimap.worker_count())

    def run(share):
        command = [sys.executable, __file__, *names[share::count]]
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)

    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        runs = list(pool.map(run, range(count)))
    for done in runs:
        sys.stderr.buffer.write(done.stdout + done.stderr)
    return all(done.returncode == 0 for done in runs)


if __name__ == "__main__":
    if sys.argv[1:]:
        unittest.main()
    sys.exit(0 if run_in_shares() else 1)
