"""Tells, without running it, whether what a function yields or returns can never end."""

import ast
import builtins
import contextlib
import functools
import inspect
import itertools
from types import CodeType, FunctionType, ModuleType
from typing import Any

from feedline.code import bytecode

_DEPTH = 4  # Functions that call functions, which may call them again.


def is_endless(function: Any, depth: int = _DEPTH) -> bool:
    """False if it cannot be told."""
    while isinstance(function, functools.partial):
        function = function.func
    if isinstance(function, type):
        function = inspect.getattr_static(function, "__iter__", None)
    elif not inspect.isroutine(function):
        function = inspect.getattr_static(type(function), "__call__", None)
    function = function.__func__ if inspect.ismethod(function) else function
    return isinstance(function, FunctionType) and _is_endless(function, depth)


def _is_endless(function: FunctionType, depth: int) -> bool:
    is_generator = inspect.isgeneratorfunction(function)
    if is_generator and not bytecode.may_return(function.__code__):
        return True
    if not depth or (tree := _definition(function.__code__)) is None:
        return False
    if isinstance(tree, ast.Lambda):
        return _goes_on(tree.body, function, depth)
    returns = [node for node in ast.walk(tree) if isinstance(node, ast.Return)]
    for statement in tree.body:  # Not those within a `with` or a `try`, which an error may end.
        match statement:
            case ast.For(iter=value) if not returns:
                if any(isinstance(node, ast.Break) for node in ast.walk(statement)):
                    continue
            case ast.Expr(ast.YieldFrom(value)) if not returns:
                pass
            case ast.Return(ast.expr() as value) if len(returns) == 1 and not is_generator:
                pass
            case _:
                continue
        if _goes_on(value, function, depth):
            return True
    return False


def _goes_on(value: ast.expr, within: FunctionType, depth: int) -> bool:
    if isinstance(value, ast.GeneratorExp):
        return _goes_on(value.generators[0].iter, within, depth)
    if not isinstance(value, ast.Call):
        return False
    called = _named(value.func, within)
    if called is itertools.repeat:
        is_starred = any(isinstance(argument, ast.Starred) for argument in value.args)
        return len(value.args) == 1 and not (value.keywords or is_starred)
    if called is map or called is zip:  # They end with the shortest.
        inputs = value.args[1:] if called is map else value.args
        return bool(inputs) and all(_goes_on(each, within, depth) for each in inputs)
    if called is enumerate or called is iter:
        return len(value.args) == 1 and _goes_on(value.args[0], within, depth)
    return called is itertools.count or called is itertools.cycle or is_endless(called, depth - 1)


def _named(name: ast.expr, within: FunctionType) -> Any:
    """A global, a builtin, a variable of a closure, or what a module that is one has."""
    code = within.__code__
    if isinstance(name, ast.Attribute):
        module = _named(name.value, within)
        return vars(module).get(name.attr) if isinstance(module, ModuleType) else None
    if not isinstance(name, ast.Name) or name.id in code.co_varnames + code.co_cellvars:
        return None
    if name.id in code.co_freevars:
        return bytecode.closure(within).get(name.id)
    return within.__globals__.get(name.id, vars(builtins).get(name.id))


@functools.cache
def _definition(code: CodeType) -> ast.FunctionDef | ast.Lambda | None:
    with contextlib.suppress(OSError, SyntaxError, ValueError):  # It may have no source.
        (found,) = (
            node
            for node in ast.walk(ast.parse("".join(inspect.findsource(code)[0])))
            if isinstance(node, ast.FunctionDef | ast.Lambda)
            and getattr(node, "name", "<lambda>") == code.co_name
            and [*getattr(node, "decorator_list", ()), node][0].lineno == code.co_firstlineno
        )
        return found
    return None
