"""Makes a kernel trap where it would read or write outside a buffer, or divide by zero."""

import re
from concurrent.futures import ProcessPoolExecutor
from itertools import count
from multiprocessing import get_context

from hoistcheck.codegen import executable

_ACCESS = re.compile(
    r"(?m)^.*\b(?P<op>vector|memref)\.(?P<masked>masked)?(?:load|store) (?:%\w+, )?"
    r"(?P<buffer>%\w+)\[(?P<at>%\w+)\](?:, (?P<mask>%\w+))?.* : (?P<type>memref<.*?>+)"
    r"(?:, vector<(?P<lanes>\d+)x.*)?$"
)
_MASK = re.compile(r"(%\w+) = vector.create_mask (%\w+)")
_DIVISION = re.compile(r"(?m)^.* = arith.(?:div|rem)ui %\w+, (%\w+) : index$")


def check_bounds(monkeypatch, slack=0):
    """Puts assertions into every kernel that is written from now on. `slack` is in elements."""
    render = executable.render

    def checked(template, **values):
        if template == "executable":
            values["body"] = _with_assertions(str(values["body"]), slack)
        return render(template, **values)

    monkeypatch.setattr(executable, "render", checked)


def in_child(function, *arguments):
    """A trap ends the child, which raises BrokenProcessPool here."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _require(test):
    return f'scf.if {test} {{\n}} else {{\nllvm.call_intrinsic "llvm.trap"() : () -> ()\n}}'


def _with_assertions(body, slack):
    masks, numbers = dict(_MASK.findall(body)), count()

    def access(found):
        n, lanes = f"%check{next(numbers)}", found["lanes"] or 1
        valid = masks[found["mask"]] if found["masked"] else f"{n}_lanes"
        spare = slack if "?" in found["type"] and "load" in found[0] else 0
        return f"""{n}_lanes = arith.constant {lanes} : index
        {n}_spare = arith.constant {spare} : index
        {n}_count = arith.minsi {valid}, {n}_lanes : index
        {n}_size = memref.dim {found["buffer"]}, %origin : {found["type"]}
        {n}_room = arith.addi {n}_size, {n}_spare : index
        {n}_end = arith.addi {found["at"]}, {n}_count : index
        {n}_starts = arith.cmpi ult, {found["at"]}, {n}_size : index
        {n}_ends = arith.cmpi ule, {n}_end, {n}_room : index
        {n} = arith.andi {n}_starts, {n}_ends : i1
        {_require(n)}
        {found[0]}"""

    def division(found):
        n = f"%check{next(numbers)}"
        test = f"{n} = arith.cmpi ne, {found[1]}, %origin : index"
        return f"{test}\n{_require(n)}\n{found[0]}"

    checked, accesses = _ACCESS.subn(access, body)
    assert accesses == len(re.findall(r"\.(?:masked)?(?:load|store) ", body))
    return _DIVISION.sub(division, checked)
