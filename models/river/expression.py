"""Builds a river model from text such as `preprocessing.StandardScaler() | tree.SGTRegressor()`."""

import ast
import inspect
import pkgutil
from typing import Any


def parse_river_model(expression: str) -> Any:
    """Build a model from river's classes, literals, lists, `|` and `+`, without using `eval`."""
    try:
        return _evaluate_node(ast.parse(expression.strip(), mode="eval").body)
    except Exception as error:
        raise ValueError(f"cannot make a river model from {expression!r}: {error}") from error


def _evaluate_node(node: ast.expr) -> Any:
    match node:
        case ast.BinOp(left, ast.BitOr(), right):
            return _evaluate_node(left) | _evaluate_node(right)
        case ast.BinOp(left, ast.Add(), right):
            return _evaluate_node(left) + _evaluate_node(right)
        case ast.List(items):
            return [_evaluate_node(item) for item in items]
        case ast.Attribute() | ast.Name():
            return _evaluate_node(ast.Call(node, [], []))
        case ast.Call(name, arguments, keywords):
            model_class = _resolve_class(ast.unparse(name))
            options = {str(keyword.arg): _evaluate_node(keyword.value) for keyword in keywords}
            signature = inspect.signature(model_class)
            bound = signature.bind(*map(_evaluate_node, arguments), **options)
            if "seed" in signature.parameters:  # A restart must rebuild the same model.
                bound.arguments.setdefault("seed", 0)
            return model_class(*bound.args, **bound.kwargs)
    return ast.literal_eval(node)


def _resolve_class(name: str) -> type:
    try:
        resolved = pkgutil.resolve_name(f"river.{name.removeprefix('river.')}")
    except AttributeError, ValueError:
        resolved = None
    if not (isinstance(resolved, type) and resolved.__module__.startswith("river.")):
        raise ValueError(f"river has no class {name}; name one as in time_series.HoltWinters")
    return resolved
