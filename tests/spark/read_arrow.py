"""Prints the rows of an Arrow IPC stream as one JSON array, after a full validation."""

import json
import sys

import pyarrow.ipc

table = pyarrow.ipc.open_stream(sys.argv[1]).read_all()
table.validate(full=True)
print(json.dumps(table.to_pylist()))
