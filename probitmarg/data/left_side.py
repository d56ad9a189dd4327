"""The left side of a formula: an outcome, or counts in any of their usual spellings."""

import ast
from dataclasses import dataclass

from probitmarg.data.syntax import name_in, parse
from probitmarg.errors import ProbitmargError

SPELLINGS = "'y ~ x', 'events / trials ~ x', 'events + others ~ x' or 'cbind(events, others) ~ x'"


@dataclass(frozen=True)
class LeftSide:
    """The code of the outcome or the events, and that of the other outcomes or of the trials."""

    events: str
    others: str | None = None
    trials: str | None = None

    @classmethod
    def of(cls, text: str) -> LeftSide:
        """Apart from one outer + or /, the left side is arithmetic, as it is in R."""
        match tree := parse(text).tree:
            case ast.BinOp(left=events, op=ast.Div(), right=trials):
                return cls(ast.unparse(events), trials=ast.unparse(trials))
            case ast.BinOp(left=events, op=ast.Add(), right=others) if not _is_sum(events, text):
                return cls(ast.unparse(events), ast.unparse(others))
            case ast.Call(func=ast.Name(id="cbind"), args=[events, others], keywords=[]):
                return cls(ast.unparse(events), ast.unparse(others))
            case ast.BinOp(op=ast.Add()) | ast.Tuple():
                pass
            case ast.Call(func=function) if name_in(function) == "cbind":
                pass
            case ast.BinOp(op=ast.BitOr(), right=ast.Call(func=ast.Name(id="trials"))):
                pass
            case _:
                return cls(text.strip() if isinstance(tree, ast.Call) else ast.unparse(tree))
        raise ProbitmargError(f"{text.strip()!r} is not an outcome. Write {SPELLINGS}.")

    @property
    def codes(self) -> list[str]:
        return [code for code in (self.events, self.others, self.trials) if code is not None]


def _is_sum(node: ast.expr, text: str) -> bool:
    """Whether this is an unbracketed sum, as the first two of a + b + c are."""
    rest = text.strip().encode()[node.end_col_offset :].lstrip()
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add) and rest[:1] != b")"
