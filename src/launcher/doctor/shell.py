"""What a shell script would run, worked out from its syntax tree. Nothing is executed."""

import ast
import operator
import re
from dataclasses import dataclass, field
from functools import cache

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from launcher.doctor.placeholders import placeholder, unknowns

_PER_TASK = ("SLURM_PROCID", "SLURM_NODEID", "SLURM_LOCALID", "SLURMD_NODENAME", "HOSTNAME")
_FROM_OUTSIDE = re.compile(
    r"(SLURM|SBATCH|PBS|LSB|OMPI|PMI|BASH)\w*|E?UID|USER|HOME|PWD|PATH|RANDOM|PPID|OPTARG|CUDA_VISIBLE_DEVICES|\d+|\W"
)
_HANDS_ON = re.compile(r"--export=(?!ALL$)|--export$|(env|docker|podman|apptainer|singularity)$")
_COUNTER = re.compile(r"\b(\w+) *(?:\+\+|\+= *\d)|\b(\w+) *= *(?:\$\(\(|\$\[|\$\(expr |`expr )? *\$?\{?\2\}? *\+")
_SRUN_SWITCH = re.compile(r"-[luKQv]|--(label|unbuffered|exclusive|overlap|pty|exact|kill-on-bad-exit)")
_OTHER_BRANCHES = ("elif_clause", "else_clause", "case_item")
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
}
_LONGEST_VALUE, _DEEPEST_SHELL = 10_000, 4
_BREAK = "\ue002"  # where an unquoted expansion splits into words


@dataclass(frozen=True)
class Word:
    """A word after expansion. What is known only at run time stays in it as a placeholder."""

    text: str
    line: int


@dataclass
class Command:
    """One command that the script would run."""

    words: list[Word]
    variables: dict[str, Word]
    """Its environment: those that are exported, or set in front of it."""
    srun: list[Word] | None = None
    """srun's own options, if it starts this command on each node."""
    is_in_function: bool = False


@dataclass
class Script:
    """All that a `Shell` has seen, in the order of the script."""

    commands: list[Command] = field(default_factory=list)
    assignments: list[tuple[str, Word]] = field(default_factory=list)
    syntax_errors: list[int] = field(default_factory=list)
    comment_lines: set[int] = field(default_factory=set)
    sources_files: bool = False


@cache
def _parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))


def _source(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def _arithmetic(node: ast.AST) -> int:
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return node.value
    if isinstance(node, ast.BinOp):
        return int(_OPERATORS[type(node.op)](_arithmetic(node.left), _arithmetic(node.right)))
    raise ValueError


class Shell:
    """Walks a script as bash would run it, into a `Script`. Each `bash -c` or `eval` gets a Shell of its own."""

    def __init__(
        self,
        script: Script,
        variables: dict[str, Word],
        srun: list[Word] | None = None,
        first_line: int = 1,
        depth: int = 0,
    ) -> None:
        self.script = script
        self.variables = dict(variables)
        self.srun = srun
        self.first_line = first_line
        self.depth = depth
        self.arrays: dict[str, list[Word]] = {}
        self.exported, self.exports_all = set(variables), False
        self.text, self.is_in_function = "", False

    def run(self, text: str) -> None:
        self.text = text
        self._visit(_parser().parse(text.encode(errors="replace")).root_node)

    def _line(self, node: Node) -> int:
        return self.first_line + node.start_point[0]

    def _visit(self, node: Node) -> None:
        if node.is_error or node.is_missing:
            self.script.syntax_errors.append(self._line(node))
        match node.type:
            case "variable_assignment":
                self._assign(node)
            case "command":
                self._command(node)
            case "comment" if self.depth == 0:
                self.script.comment_lines.add(self._line(node))
            case "unset_command":
                for child in node.named_children:
                    self.variables.pop(_source(child), None)
            case "declaration_command":
                if re.match(r"export\b|(declare|typeset) +-\w*x", _source(node)):
                    self.exported.update(_source(child).partition("=")[0] for child in node.named_children)
                self._visit_all(node.children)
            case "function_definition":
                outer, self.is_in_function = self.is_in_function, True
                self._visit_all(node.children)
                self.is_in_function = outer
            case "subshell":
                before = dict(self.variables), dict(self.arrays), set(self.exported)
                self._visit_all(node.children)
                self.variables, self.arrays, self.exported = before
            case "if_statement" | "case_statement":
                self._branches(node)
            case "for_statement" | "c_style_for_statement" | "while_statement":
                self._loop(node)
            case _:
                self._visit_all(node.children)

    def _visit_all(self, nodes: list[Node]) -> None:
        for node in nodes:
            self._visit(node)

    def _branches(self, node: Node) -> None:
        """Each starts from the same values, and the last that sets a variable wins."""
        variables, arrays = self.variables, self.arrays
        first = [each for each in node.children if each.type not in _OTHER_BRANCHES]
        others = [[each] for each in node.children if each.type in _OTHER_BRANCHES]
        merged_variables, merged_arrays = dict(variables), dict(arrays)
        for branch in (first, *others):
            self.variables, self.arrays = dict(variables), dict(arrays)
            self._visit_all(branch)
            merged_variables |= {name: each for name, each in self.variables.items() if each is not variables.get(name)}
            merged_arrays |= {name: each for name, each in self.arrays.items() if each is not arrays.get(name)}
        self.variables, self.arrays = merged_variables, merged_arrays

    def _loop(self, node: Node) -> None:
        """What it counts or runs through has another value each time."""
        variable, body = node.child_by_field_name("variable"), node.child_by_field_name("body")
        counters = [found[1] or found[2] for found in _COUNTER.finditer(_source(node))]
        for name in [*counters, *([_source(variable)] if variable else [])]:
            self.variables[name] = Word(placeholder("unknown", name), self._line(node))
        self._visit_all([body] if body and node.type == "c_style_for_statement" else node.children)

    def _command(self, node: Node) -> None:
        """Its words are expanded before the assignments in front of it, which hold for it alone."""
        parts = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
        words = [word for part in parts for word in self._words(part)]
        in_front = [child for child in node.children if child.type == "variable_assignment"]
        names = {_source(assignment).partition("=")[0] for assignment in in_front}
        before, exported = {name: self.variables[name] for name in names & self.variables.keys()}, set(self.exported)
        for assignment in in_front:
            self._assign(assignment)
        self.exported |= names
        self._dispatch(words, self.srun)
        if in_front and words:
            others = {name: word for name, word in self.variables.items() if name not in names}
            self.variables, self.exported = others | before, exported

    def _environment(self) -> dict[str, Word]:
        return {name: word for name, word in self.variables.items() if self.exports_all or name in self.exported}

    def _assign(self, node: Node) -> None:
        target, value = node.child_by_field_name("name"), node.child_by_field_name("value")
        name, appends = _source(target) if target else "", any(child.type == "+=" for child in node.children)
        if value and value.type == "array":
            words = [word for child in value.named_children if child.type != "comment" for word in self._words(child)]
            earlier = self.arrays.get(name, []) if appends else []
            self.arrays[name] = (earlier + words)[:1000]
            text = words[0].text if words else ""
        else:
            text = (self._lookup(name) if appends else "") + (self._expand(value, quoted=True) if value else "")
        self.variables[name] = Word(text[:_LONGEST_VALUE], self._line(node))
        self.script.assignments.append((name, self.variables[name]))

    def _lookup(self, name: str) -> str:
        if name in self.variables:
            return self.variables[name].text
        if name in _PER_TASK:
            return placeholder("batch" if self.srun is None else "task", name)
        is_set_before_the_call = self.is_in_function and f"{name}=" in self.text
        may_be_set = is_set_before_the_call or _FROM_OUTSIDE.fullmatch(name)
        return placeholder("unknown" if may_be_set else "unset", name if name.isidentifier() else "")

    def _words(self, node: Node) -> list[Word]:
        if (whole := re.fullmatch(r'"?\$\{(\w+)\[[@*]\]\}"?', _source(node))) and whole[1] in self.arrays:
            return self.arrays[whole[1]]
        return [Word(text, self._line(node)) for text in self._expand(node, quoted=False).split(_BREAK) if text]

    def _expand(self, node: Node, quoted: bool) -> str:
        source = _source(node)
        if node.type in ("raw_string", "ansi_c_string"):
            return source.removeprefix("$")[1:-1]
        if node.type in ("simple_expansion", "expansion", "command_substitution", "arithmetic_expansion"):
            value = source[: len(source) - len(source.lstrip())] + self._substitute(node, source.strip())
            return value if quoted else re.sub(r"\s+", _BREAK, value)
        if node.type not in ("string", "concatenation", "command_name"):
            return re.sub(r"\\(.)", r"\1", source)
        # Literal text lies between the children.
        inside, raw, pieces, at = node.type == "string", node.text or b"", [], 0
        for child in (child for child in node.named_children if child.type != "string_content"):
            pieces += [
                raw[at : child.start_byte - node.start_byte].decode(errors="replace"),
                self._expand(child, quoted or inside),
            ]
            at = child.end_byte - node.start_byte
        pieces.append(raw[at:].decode(errors="replace"))
        if inside:
            pieces[0] = pieces[0].replace('"', "", 1)
            pieces[-1] = pieces[-1].removesuffix('"')
        pieces[::2] = [re.sub(r'\\([$`"\\])', r"\1", piece.replace("\\\n", "")) for piece in pieces[::2]]
        return "".join(pieces)[:_LONGEST_VALUE]

    def _substitute(self, node: Node, source: str) -> str:
        if match := re.fullmatch(r"\$\(\((.*)\)\)|\$\(\s*expr (.*)\)", source, re.DOTALL):
            return self._calculate(match[1] or match[2] or "")
        if node.type == "command_substitution":
            program = re.match(r"(?:\$\(|`)\s*(hostname|date)\b", source)
            return (
                placeholder("batch" if self.srun is None else "task", program[1]) if program else placeholder("unknown")
            )
        match = re.fullmatch(r"\$\{?(\w+|\W)(:?[-=?].*?)?\}?", source, re.DOTALL)
        if match is None:
            return placeholder("unknown")
        value = self._lookup(match[1])
        is_an_argument = match[1].isdigit() and unknowns(value) and not self.is_in_function
        is_unset = unknowns(value, "unset") or (match[1] == "CUDA_VISIBLE_DEVICES" and match[1] not in self.variables)
        if match[2] and (is_unset or is_an_argument):
            default = match[2].lstrip(":")
            is_literal = default[0] != "?" and "$" not in default
            value = default[1:].strip("\"'") if is_literal else placeholder("unknown", match[1])
            if default[0] == "=":
                self.variables[match[1]] = Word(value, self._line(node))
        return value

    def _calculate(self, expression: str) -> str:
        filled = re.sub(
            r"\$?\{?([A-Za-z_]\w*)\}?",
            lambda match: self._lookup(match[1]),
            expression.replace("\\", "").replace('"', ""),
        )
        try:
            return str(_arithmetic(ast.parse(filled.strip(), mode="eval").body))
        except (SyntaxError, ValueError, KeyError, ZeroDivisionError, MemoryError):
            return "".join(placeholder("unset", name) for name in unknowns(filled, "unset")) or placeholder("unknown")

    def _dispatch(self, words: list[Word], srun: list[Word] | None) -> None:
        names = [word.text.rpartition("/")[2] for word in words]
        if not names:
            return
        if names[0] in ("source", ".") and not any("activate" in word.text for word in words):
            self.script.sources_files = True  # which may set any variable
        self.exports_all |= names[0] == "set" and any(re.fullmatch(r"-[a-z]*a[a-z]*|allexport", each) for each in names)
        if names[0] == "read":
            self.variables |= {
                word.text: Word(placeholder("unknown", word.text), word.line)
                for word in words[1:]
                if word.text.isidentifier()
            }
        if "srun" in names[:3] and srun is None:
            words = words[names.index("srun") + 1 :]
            start = next((at for at in range(len(words)) if _starts_command(words, at)), len(words))
            self._dispatch(words[start:], words[:start])
            return
        inner = _inner_script(names)
        self.script.commands.append(Command(words[:inner], self._environment(), srun, self.is_in_function))
        if (inner or names[0] == "eval") and self.depth < _DEEPEST_SHELL:
            body = words[inner : inner + 1] if inner else words[1:]
            line = body[0].line if body else self.first_line
            # eval runs in this shell. srun --export, env and containers hand on variables in ways of their own.
            is_handed_on = any(_HANDS_ON.match(each.text) for each in [*(srun or ()), *words[:inner]])
            seen = self._environment() if inner and not is_handed_on else self.variables
            Shell(self.script, seen, srun, line, self.depth + 1).run(" ".join(word.text for word in body))


def _inner_script(names: list[str]) -> int | None:
    """The place of the word that `bash -c` runs."""
    for at in range(1, len(names) - 1):
        if re.fullmatch(r"-\w*c", names[at]) and {"bash", "sh"} & {*names[:at]}:
            return at + 1
    return None


def _starts_command(words: list[Word], at: int) -> bool:
    """Whether this is the first of srun's words that is neither an option nor an option's value."""
    before = words[at - 1].text if at else ""
    is_a_value = re.fullmatch(r"--[\w-]+|-\w", before) and not _SRUN_SWITCH.fullmatch(before)
    is_empty = unknowns(words[at].text, "unset") and at < len(words) - 1
    return not (words[at].text.startswith("-") or is_a_value or is_empty)


def read_script(text: str, variables: dict[str, str]) -> Script:
    script = Script()
    Shell(script, {name: Word(value, 1) for name, value in variables.items()}).run(text)
    return script
