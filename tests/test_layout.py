import ast
from pathlib import Path

import stepwiser_jax

ORDER = (
    "main arguments commands api serving pipeline status workflow planning config stages report search judging "
    "sampling training model ops data tasks method store runtime"
)


def imported(tree):
    tree.body = [
        node
        for node in tree.body
        if not (isinstance(node, ast.If) and "TYPE_CHECKING" in ast.dump(node.test))
    ]
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would escape this test"
            yield from (f"{node.module}.{name.name}" for name in node.names)
        elif isinstance(node, ast.Import):
            yield from (name.name for name in node.names)


def test_imports_point_down():
    rank, package = ORDER.split().index, Path(stepwiser_jax.__file__).parent
    edges = {
        (path.relative_to(package).parts[0].removesuffix(".py"), name.split(".")[1])
        for path in package.rglob("*.py")
        for name in imported(ast.parse(path.read_text()))
        if name.startswith("stepwiser_jax.") and path != package / "__init__.py"
    }
    assert ("stages", "runtime") in edges
    assert [(part, other) for part, other in edges if rank(part) > rank(other)] == []
