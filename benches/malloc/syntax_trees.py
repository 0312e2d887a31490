"""Parses, compiles and prints again some of Python's own library."""

import ast
import hashlib
import json
import sysconfig
from pathlib import Path

files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:110]
trees = {file.name: ast.parse(file.read_bytes()) for file in files}
digest = hashlib.sha256()
for name, tree in trees.items():
    digest.update(compile(tree, name, "exec").co_code + ast.unparse(tree).encode())
rows = [{"kind": type(node).__name__, "fields": node._fields} for tree in trees.values() for node in ast.walk(tree)]
print(digest.hexdigest(), len(json.loads(json.dumps(rows))))
