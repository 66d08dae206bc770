"""The few rewrites that no header can do. None moves a token to another line."""

import re
from collections.abc import Iterator

from backend_cuda.metal.tokens import Run, Text, Token

_REAL = re.compile(r"((?:\d*\.\d+|\d+\.)(?:e[+-]?\d+)?|\d+e[+-]?\d+|0x[\da-f.]+p[+-]?\d+)(h|bf|)", re.IGNORECASE)
_SWIZZLE = re.compile(r"[xyzw]{2,4}|[rgba]{2,4}")
_ASSIGNMENT = re.compile(r"(<<|>>|[-+*/%&|^])?=")
_CLANG_UNROLL = re.compile(r"clang +loop +unroll(?:_count)? *\( *(\w+) *\)")
_DECLARATOR_ENDS = ("*", "&", "&&", "=", ";", ",", "(", "[", "{", "}", ">")
_SPACES = ("device", "constant", "thread", "threadgroup")
_SPELLINGS = {"device": "", "thread": "", "KERNEL": "KERNEL_"}  # KERNEL is the compiler's name for the entry point.
_LIBRARY = re.compile(
    r"<metal_(stdlib|math|common|integer|relational|geometric|limits|types|type_traits|array|atomic|compute"
    r"|simdgroup|simdgroup_matrix|quadgroup)>"
)
_ABSENT = {
    r"(texture|depth)(1d|2d|3d|cube|_buffer)\w*": "textures need Apple's hardware",
    r"(float|half)[234]x[234]": "matrix types other than simdgroup_matrix are not provided",
}

Problem = tuple[int, str]
"""A line, and what is wrong there."""


def translate(*texts: Text) -> list[Problem]:
    """Turn Metal's dialect into C++, and return what has no translation."""
    fields = {name for text in texts for name in _fields(text.code)}
    problems: list[Problem] = []
    for text in texts:
        for directive in text.directives:
            problems += _directive(directive)
        for run in text.runs:
            for i, token in enumerate(run.tokens):
                if run[i - 1] not in (".", "->"):
                    problems += _word(run, i)
                elif _SWIZZLE.fullmatch(token.word) and token.word not in fields:
                    components = ", ".join(str("xyzwrgba".index(letter) % 4) for letter in token.word)
                    token.text = f"template {'part' if _ASSIGNMENT.fullmatch(run[i + 1]) else 'pick'}<{components}>()"
    return problems


def drop_twins(run: Run, start: int = 0) -> None:
    """Keep the first of the definitions in a header that differ only in address spaces. C++ sees them as one."""
    seen: dict[tuple[str, ...], list[str]] = {}
    for i in run.walk(start):
        if run[i] not in ("{", ";"):
            continue
        end = run.partner.get(i, i)
        end += run[end + 1] == ";"
        words = [run[j] for j in range(start, end + 1)]
        if seen.setdefault(tuple(word for word in words if word not in _SPACES), words) != words:
            _replace(run.tokens[start : end + 1], "")
        elif run[i] == "{" and "(" not in words[: i - start]:
            drop_twins(run, i + 1)
        start = end + 1


def respell(name: str) -> str:
    """Return a name from outside the text as the translation spells it."""
    return _SPELLINGS.get(name, name)


def rank_conditionals(text: Text) -> None:
    """Give ``c ? a : b`` Metal's result type where one side is a half. See ``Arm`` in ``kernels/metal/numbers.cuh``."""
    for run in text.runs:
        for i in run.find("?"):
            open_questions = 0
            for j in run.walk(i):
                open_questions += (run[j] == "?") - (run[j] == ":")
                if not open_questions:
                    run.prefix(_condition_start(run, i), " metal::inner::Chosen{} = ")
                    run.suffix(i, " metal::inner::Arm{} = ")
                    run.suffix(j, " metal::inner::Arm{} = ")
                    break


def _condition_start(run: Run, question: int) -> int:
    start = question
    while start > run.body and start - 1 != run.around[question]:
        last = start - 1
        first = run.partner.get(last, last)
        if run[last] in (";", ",", "}", "?", ":", "return", "else", "case") or _ASSIGNMENT.fullmatch(run[last]):
            break
        if run[last] == ")" and run[first - 1] in ("if", "for", "while", "constexpr"):
            break
        start = min(first, run.past_angles(last, -1) + 1) if run[start] in ("(", "::") else first
    return start


def _fields(run: Run) -> Iterator[str]:
    """Name whatever a struct declares, since a field called ``xy`` is no swizzle."""
    for i in run.find("struct", "class", "union"):
        body = next((j for j in run.walk(i) if run[j] in ("{", ";", ",", ">")), i)
        if run[body] == "{":
            yield from (run[j] for j in run.walk(body + 1))


def _directive(run: Run) -> Iterator[Problem]:
    rest = run.tokens[2:]
    if run[1] == "include":
        if not _LIBRARY.fullmatch(name := "".join(token.word for token in rest)):
            yield run.tokens[0].line, f"#include {name} has no CUDA counterpart"
        _replace(run.tokens, "")
    elif run[1] == "pragma" and _CLANG_UNROLL.match(pragma := " ".join(token.word for token in rest)):
        _replace(rest, _unroll(pragma))


def _replace(tokens: list[Token], text: str) -> None:
    for token in tokens:
        token.text, text = text, ""


def _unroll(pragma: str) -> str:
    counts = {"full": "", "enable": "", "disable": "1"}
    return _CLANG_UNROLL.sub(lambda match: f"unroll {counts.get(match[1], match[1])}", pragma)


def _word(run: Run, i: int) -> Iterator[Problem]:
    token, word = run.tokens[i], run[i]
    if word in _SPELLINGS:
        token.text = _SPELLINGS[word]
    elif word == "constant":
        around = (*_specifiers(run, i - 1, -1), *_specifiers(run, i + 1, 1))
        token.text = "" if run[i - 1] == ")" or any(run[j] == "const" for j in around) else "const"
    elif word == "threadgroup" and run[i - 1] != "[":
        last = max(_specifiers(run, i + 1, 1), default=i)
        if run.is_directive and last == len(run) - 1:
            yield token.line, "a macro hides whether `threadgroup` qualifies a variable or a pointer"
        # Kernels read their threadgroup arrays through vector pointers.
        token.text = "__attribute__((aligned(16))) __shared__" if _declares_storage(run, i, last) else ""
    elif word == "char" and not {run[i - 1], run[i + 1]} & {"signed", "unsigned"}:
        token.text = "int8_t"  # A plain char is unsigned on Arm hosts.
    elif run[i - 2] == "_Pragma":
        token.text = _unroll(word)
    elif real := _REAL.fullmatch(word):
        token.text = {"": "{}f", "h": "half({}f)", "bf": "bfloat({}f)"}[real[2].lower()].format(real[1])
    elif run[i + 1] in ("<", "(") or run[i + 1].isidentifier():
        yield from ((token.line, f"`{word}`: {why}") for name, why in _ABSENT.items() if re.fullmatch(name, word))


def _specifiers(run: Run, i: int, step: int) -> Iterator[int]:
    """Go over the types, qualifiers and names beside a qualifier."""
    while run[i] and run[i] not in (")", "]"):
        if (past := run.past_angles(i, step)) != i:
            yield past - step
            i = past
        elif run[i] in _DECLARATOR_ENDS or run[i] == "<":
            return
        else:
            yield i
            i += step


def _declares_storage(run: Run, i: int, last: int) -> bool:
    words = {run[j] for j in (*_specifiers(run, i - 1, -1), *range(i, last + 1))}
    is_statement = run[run.around[i]] in ("", "{") and last > i and not words & {"typedef", "auto"}
    return is_statement and run[i - 1] != "=" and run[last + 1] in ("[", ";", ",", "=")
