"""Break each method, classifier and metric on purpose, and list the faults that no test notices.

A fault flips a sign, doubles a product or a quotient, or leaves out a call or an in-place change.
One pass notes which tests reach each place. Each fault is then switched on in a fork of its own.
Other arguments go to pytest, and choose the tests.
"""

import argparse
import ast
import builtins
import importlib
import operator
import os
import pickle
import re
import signal
import sys
import time
from collections import defaultdict
from importlib.machinery import SourceFileLoader
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol

LIBRARY = Path(__file__).resolve().parents[1] / "library" / "stabgap"
BROKEN = re.compile(
    r"methods/(?!_|base|task|memory)|evaluation/(classifiers/|score_metrics|scoring|metrics)"
)
TESTS = ["tests/methods", "tests/training", "tests/evaluation"]
SECONDS = 15
"""Of tests for one fault, the likeliest first."""
FORMS = {
    "Add": (operator.add, operator.sub),
    "Sub": (operator.sub, operator.add),
    "Mult": (operator.mul, lambda a, b: 2 * a * b),
    "Div": (operator.truediv, lambda a, b: 2 * a / b),
    "USub": (operator.neg, lambda a: a),
    "Dropped": (lambda: True, lambda: False),
}


class Faults(ast.NodeTransformer):
    """Rewrites a module so that each operation asks whether it is the one to go wrong."""

    def __init__(self):
        self.places, self.reached, self.active = [], set(), None

    def apply(self, number, kind, *operands):
        self.reached.add(number)
        return FORMS[kind][number == self.active](*operands)

    def install(self):
        builtins._fault, get_code = self.apply, SourceFileLoader.get_code

        def rewritten(loader, name):
            self.file = loader.path.removeprefix(f"{LIBRARY}/")
            if not BROKEN.match(self.file):
                return get_code(loader, name)
            self.source = Path(loader.path).read_text()
            tree = ast.fix_missing_locations(self.visit(ast.parse(self.source)))
            return compile(tree, loader.path, "exec")

        SourceFileLoader.get_code = rewritten

    def visit_BinOp(self, node):
        self.generic_visit(node)
        kind = type(node.op).__name__
        return self._asking(node, kind, node.left, node.right) if kind in FORMS else node

    def visit_UnaryOp(self, node):
        self.generic_visit(node)
        signed = isinstance(node.op, ast.USub) and not isinstance(node.operand, ast.Constant)
        return self._asking(node, "USub", node.operand) if signed else node

    def visit_Expr(self, node):
        return self.visit_AugAssign(node) if isinstance(node.value, ast.Call) else node

    def visit_AugAssign(self, node):
        return ast.If(self._asking(node, "Dropped"), [self.generic_visit(node)], [])

    def _asking(self, node, kind, *operands):
        text = " ".join(ast.get_source_segment(self.source, node).split())
        self.places.append(f"{self.file}:{node.lineno} {kind}: {text[:90]}")
        constants = [ast.Constant(len(self.places) - 1), ast.Constant(kind)]
        return ast.Call(ast.Name("_fault", ast.Load()), [*constants, *operands], [])


def forked(action):
    """Its result, or None if it crashed."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            with os.fdopen(writing, "wb") as pipe:
                pickle.dump(action(), pipe)
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        content = pipe.read()
    os.waitpid(child, 0)
    return pickle.loads(content) if content else None


def passes(item):
    return not any(report.failed for report in runtestprotocol(item, log=False))


class Search:
    def __init__(self, faults, only):
        self.faults, self.only, self.unnoticed = faults, re.compile(only), 0

    def pytest_runtestloop(self, session):
        self.items, places = session.items, self.faults.places
        seconds, reaching = forked(self.survey)
        noticed = defaultdict(set)
        chosen = [number for number, place in enumerate(places) if self.only.search(place)]
        for number in chosen:
            name = Path(places[number].partition(":")[0]).stem.strip("_")
            tests = sorted(
                reaching[number],
                key=lambda n: (
                    seconds[n]
                    * (0.1 if n in noticed[name] else 1)
                    * (0.2 if name in self.items[n].nodeid else 1)
                ),
            )
            if (test := forked(lambda n=number, tests=tests: self.first_failure(n, tests))) != -1:
                noticed[name].add(test)
                continue
            self.unnoticed += 1
            print(f"\n{places[number]} ({len(tests)} tests reach it)", end="", flush=True)
        print(f"\n{self.unnoticed} of {len(chosen)} faults went unnoticed")
        return True

    def survey(self):
        """Each test's time, and the passing tests that reach each place."""
        from support.tiny_runs import history

        seconds, reaching = {}, defaultdict(list)
        for n, item in enumerate(self.items):
            history.cache_clear()  # or a test would seem not to reach what it reads
            self.faults.reached, started = set(), time.monotonic()
            for number in self.faults.reached if passes(item) else ():
                reaching[number].append(n)
            seconds[n] = time.monotonic() - started
        return seconds, reaching

    def first_failure(self, number, tests):
        self.faults.active, deadline = number, time.process_time() + SECONDS
        signal.setitimer(signal.ITIMER_PROF, 5 * SECONDS)  # a fault can loop for ever
        for n in tests:
            if not passes(self.items[n]):
                return n
            if time.process_time() > deadline:
                break
        return -1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern of places, such as 'lucir.py:4'")
    options, rest = parser.parse_known_args()
    os.environ["OMP_NUM_THREADS"] = "1"  # a fork has only one
    (faults := Faults()).install()
    for slow in ("torch._dynamo", "timm", "sklearn.cluster", "sklearn.datasets"):
        importlib.import_module(slow)  # once, and not in every fork
    search = Search(faults, options.only)
    pytest.main([*(rest or TESTS), "-q", "-m", "not slow", "--tb=no"], plugins=[search])
    sys.exit(search.unnoticed > 0)
