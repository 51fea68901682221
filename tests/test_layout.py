import ast
from pathlib import Path

import stepwiser_jax

ORDER = (
    "main arguments commands api pipeline workflow planning config stages report search judging "
    "sampling training model data tasks method runtime"
)


def test_imports_point_down():
    rank, package = ORDER.split().index, Path(stepwiser_jax.__file__).parent
    edges = {
        (path.relative_to(package).parts[0].removesuffix(".py"), f"{node.module}.{name.name}".split(".")[1])
        for path in package.rglob("[!_]*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("stepwiser_jax")
        for name in node.names
    }
    assert ("stages", "runtime") in edges
    assert [(part, imported) for part, imported in edges if rank(part) > rank(imported)] == []
