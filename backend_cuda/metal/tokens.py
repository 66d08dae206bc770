"""Split Metal source into tokens that can be edited in place, so that every line keeps its number."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_TOKEN = re.compile(
    r"""
      (?P<comment> //(?:\\\n|[^\n])* | /\*.*?\*/ )
    | (?P<space> \\\n | \n | [^\S\n]+ )
    | "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])*'
    | \.?\d(?:[eEpP][+-]|'\w|[\w.])*
    | \w+ | :: | -> | \#\# | && | (?:<<|>>|[-+*/%&|^=!<>])= | .
    """,
    re.VERBOSE | re.DOTALL,
)
_OPENERS = {")": "(", "]": "[", "}": "{"}
_CONTROL = ("if", "for", "while", "switch", "do")


@dataclass
class Token:
    """``word`` is what the user wrote, and ``text`` is what will be compiled."""

    word: str
    text: str
    line: int
    number: int
    touches: bool
    """Whether no space precedes it."""


class Run:
    """The tokens of one directive, or of all the code outside directives, less spaces and comments."""

    def __init__(self, tokens: list[Token]) -> None:
        self.tokens = tokens
        self.partner: dict[int, int] = {}
        """Each bracket's opposite."""
        self.around: list[int] = []
        """The innermost bracket that is open at each token, or -1."""
        stack = [-1]
        for i, token in enumerate(tokens):
            if self[stack[-1]] == _OPENERS.get(token.word):
                opener = stack.pop()
                self.partner[opener], self.partner[i] = i, opener
            self.around.append(stack[-1])
            if token.word in _OPENERS.values():
                stack.append(i)

    def __getitem__(self, i: int) -> str:
        return self.tokens[i].word if 0 <= i < len(self.tokens) else ""

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def is_directive(self) -> bool:
        return self[0] == "#"

    @property
    def body(self) -> int:
        """Where the code starts: for a macro, past its name and parameters."""
        if not self.is_directive:
            return 0
        return self.partner.get(3, 2) + 1 if self[3] == "(" and self.tokens[3].touches else 3

    def find(self, *words: str) -> Iterator[int]:
        return (i for i, token in enumerate(self.tokens) if token.word in words)

    def prefix(self, i: int, text: str) -> None:
        self.tokens[i].text = text + self.tokens[i].text

    def suffix(self, i: int, text: str) -> None:
        self.tokens[i].text += text

    def walk(self, i: int, step: int = 1) -> Iterator[int]:
        """Go from ``i`` to the end of the enclosing brackets, jumping over the insides of brackets on the way."""
        while self[i] and (self.partner.get(i, i) - i) * step >= 0:
            yield i
            i = self.partner.get(i, i) + step

    def past_angles(self, i: int, step: int = 1) -> int:
        """Step over the template arguments that start at ``i``, if any do."""
        into, out = ("<", ">")[::step]
        depth = 0
        for j in self.walk(i, step):
            depth += (self[j] == into) - (self[j] == out)
            if depth <= 0 or self[j] == ";":
                return j + step if self[j] == out and j != i else i
        return i

    def statement_end(self, i: int) -> int:
        """Return the last token of the statement that starts at ``i``."""
        if self[i] == "{":
            return self.partner.get(i, len(self) - 1)
        if self[i] == "do":
            return self.partner.get(self.statement_end(i + 1) + 2, len(self) - 1)
        if self[i] in _CONTROL:
            opener = i + 1 + (self[i + 1] == "constexpr")
            end = self.statement_end(self.partner.get(opener, len(self)) + 1)
            return self.statement_end(end + 2) if self[i] == "if" and self[end + 1] == "else" else end
        end = next((j for j in self.walk(i) if self[j] in (";", *_CONTROL)), len(self) - 1)
        return self.statement_end(end) if self[end] in _CONTROL else end


class Text:
    """A piece of source whose first line has the number ``line``."""

    def __init__(self, source: str, line: int, number: int = 0) -> None:
        self.all: list[Token] = []
        code: list[Token] = []
        directives: list[list[Token]] = []
        current = code
        for match in _TOKEN.finditer(source):
            word = match[0]
            text = " " + "\\\n" * word.count("\n") if match["comment"] else word
            token = Token(word, text, line, number, not source[match.start() - 1].isspace())
            self.all.append(token)
            line += word.count("\n")
            if word == "#" and current is code:
                directives.append(current := [])
            if word == "\n":
                current = code
            elif not match.lastgroup:
                current.append(token)
                number += 1
        self.code = Run(code)
        self.directives = [Run(each) for each in directives]
        self.macros = [each for each in self.directives if each[1] == "define"]
        self.runs = [self.code, *self.macros]
        self.next_line, self.next_number = line + 1, number

    def __str__(self) -> str:
        return "".join(token.text for token in self.all)
