"""At a release, lists the public API in tests/api.txt: `python tools/write_api.py`.

Until the next release, a test compares the API with that list, and each break must be in the
changelog.
"""

import ast
import enum
import inspect
import itertools
import re
import textwrap
import types
import typing
from pathlib import Path

import typer

import pullback as pb
from pullback.cli.commands import app
from pullback.functional.reduction import ValuesAndIndices
from pullback.functional.runtime import DeviceInfo
from pullback.nn.module import IncompatibleKeys
from pullback.onnx.loading import OnnxModule
from pullback.tracing.callable_graph import CallableGraph
from pullback.tracing.jitted import Jitted
from pullback.tracing.profiling import KernelRun, Profile

LISTING = Path(__file__).parent.parent / "tests" / "api.txt"
MODULES = (
    "ir",
    "plans",
    "nn",
    "optim",
    "onnx",
    "torch",
    "distributed",
    "align",
    "autograd",
    "distributions",
    "func",
    "linalg",
)
RESULTS = {
    "device_info()[0]": DeviceInfo,
    "max(dim=0)": ValuesAndIndices,
    "nn.Module.load_state_dict()": IncompatibleKeys,
    "trace()": CallableGraph,
    "jit()": Jitted,
    "profile()": Profile,
    "profile().kernels[0]": KernelRun,
    "onnx.load()": OnnxModule,
}
"""Classes that public functions return, but which have no public name."""
ONLY = {
    pb.dtype: ("is_floating_point", "itemsize"),
    pb.ir.Op: ("create", "input_names", "name", "options", "output_names"),
    pb.ir.Node: ("inputs", "op", "outputs"),
    pb.ir.TensorIr: ("dtype", "id", "shape"),
    pb.ir.Graph: ("constants", "inputs", "nodes", "outputs", "result", "to_dot", "validate"),
}
"""Classes whose other members are for pullback's own use."""
# Special methods that every class has in some form, so that listing them would say nothing.
COMMON = "init new post_init init_subclass repr str dir setattr delattr reduce deepcopy get"


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith("pullback")


def keywords(parameter, function):
    """The names behind `**options: Unpack[...]`, or else the parameter itself."""
    kind = parameter.annotation
    if parameter.kind is parameter.VAR_KEYWORD and isinstance(kind, str):
        kind = eval(kind, vars(inspect.getmodule(function)))
    if parameter.kind is not parameter.VAR_KEYWORD or typing.get_origin(kind) is not typing.Unpack:
        return [parameter.replace(annotation=parameter.empty)]
    names = typing.get_args(kind)[0].__annotations__
    return [inspect.Parameter(name, parameter.KEYWORD_ONLY, default=...) for name in names]


def signature(function, is_method=False):
    parameters = list(inspect.signature(function).parameters.values())[is_method:]
    bare = [found for parameter in parameters for found in keywords(parameter, function)]
    bare = [x for x in bare if not x.name.startswith("_")]
    return str(inspect.Signature(bare)).replace("Ellipsis", "...")


def attributes(kind):
    """Those that the class declares, or that its methods set."""
    yield from vars(kind).get("__annotations__", ())
    for method in filter(inspect.isfunction, vars(kind).values()):
        if inspect.unwrap(method).__code__.co_filename != inspect.getfile(kind):
            continue  # It is generated, or a function of tensors.
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(method)))):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                yield from [node.attr] * (ast.unparse(node.value) == "self")


def is_listed(name):
    special = re.fullmatch("__(.+)__", name)
    return special[1] not in COMMON.split() if special else not name.startswith("_")


def members(kind, public):
    """Each member's name and signature, less those that a public base lists."""
    inherited = {parent for base in kind.__mro__[1:] if base in public for parent in base.__mro__}
    own = [base for base in kind.__mro__ if is_ours(base) and base not in inherited]
    found = {name: "" for base in own for name in attributes(base) if not name.startswith("_")}
    for name in (name for base in own for name in vars(base) if is_listed(name)):
        member = getattr(kind, name, None)  # Names that only give advice are not there.
        if inspect.isroutine(member) and is_ours(member):
            has_options = name == "__call__" or not name.startswith("_")
            found[name] = signature(member, inspect.isfunction(member)) if has_options else ""
        elif hasattr(kind, name) and not name.startswith("_"):
            found[name] = ""
    return found


def member_lines(path, kind, public):
    found = members(kind, public)
    return [f"{path}.{name}{found[name]}" for name in ONLY.get(kind, sorted(found))]


def op_line(path, kind):
    """Where the names of its inputs or outputs follow from its options, they are left out."""
    names = kind.input_names, kind.output_names
    inputs, outputs = (", ".join(part) if isinstance(part, tuple) else "..." for part in names)
    return f"{path}{signature(kind)}: {inputs} -> {outputs}"


def class_line(path, kind, public):
    bases = [f" < {base.__name__}" for base in kind.__mro__[1:] if base in public]
    made = (
        ""
        if issubclass(kind, BaseException | enum.Enum | int) or kind is pb.Tensor
        else signature(kind)
    )
    return path + made + "".join(bases[:1])


def exports(module):
    """Each public object by its full name."""
    for name in sorted(module.__all__):
        thing = getattr(module, name)
        if not isinstance(thing, types.ModuleType):
            yield f"{module.__name__}.{name}".removeprefix("pullback."), thing
        elif name not in MODULES:
            yield from exports(thing)


def command_lines(path, command):
    for parameter in command.params:
        default = "" if parameter.required else f"={parameter.default}"
        yield f"{path} {'/'.join(parameter.opts)}{default}"
    for name, inner in getattr(command, "commands", {}).items():
        yield f"{path} {name}"
        yield from command_lines(f"{path} {name}", inner)


def public_objects():
    modules = [pb, *(getattr(pb, name) for name in MODULES)]
    return {path: thing for module in modules for path, thing in exports(module)}


def lines():
    objects = public_objects()
    public = {thing for thing in objects.values() if isinstance(thing, type)}
    for path, thing in objects.items():
        if not isinstance(thing, type):
            yield path + (signature(thing) if callable(thing) else "")
        elif pb.ir.Op in thing.__mro__[1:]:
            yield op_line(path, thing)
        else:
            yield class_line(path, thing, public)
            yield from member_lines(path, thing, public)
    for path, kind in RESULTS.items():
        yield from member_lines(path, kind, public)
    yield from command_lines("$ pullback", typer.main.get_command(app))


def listing():
    return "".join(f"{line}\n" for line in lines())


def parse(line):
    """A line's name, its parameters as text, and what follows them."""
    name, parameters, rest = re.fullmatch(
        r"(\$[^=]*|[\w.]+(?:\(\S*?\)\S*\.\w+)?)(?:\((.*)\))?(.*)", line
    ).groups()
    return name, re.findall(r"(?:\([^)]*\)|'[^']*'|[^, ])+", parameters or ""), rest


def takes_the_same_calls(old, new):
    """Whether the parameters `new` take every call that `old` do, and mean the same by it."""

    def positional(parameters):
        return list(itertools.takewhile(lambda x: not x.startswith("*"), parameters))

    new = [name if (name := x.partition("=")[0]) in old else x for x in new]  # It gains a default.
    added = [x for x in new if x not in old]
    return (
        positional(new)[: len(positional(old))] == positional(old)
        and {*old} - {"*"} <= {*new}
        and all("=" in x or x.startswith("*") for x in added)
    )


def breaks(released, current):
    """The names in the lines `released` on which a program can no longer rely."""
    now = {name: (parameters, rest) for name, parameters, rest in map(parse, current)}
    return [
        name
        for name, parameters, rest in map(parse, released)
        if name not in now
        or rest != now[name][1]
        or not takes_the_same_calls(parameters, now[name][0])
    ]


if __name__ == "__main__":
    LISTING.write_text(listing(), encoding="utf-8")
