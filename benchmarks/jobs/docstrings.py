"""Real text that needs no download: the docstrings of the Python that runs the job.

They are copyright the Python Software Foundation, under the PSF License.
"""

import ast
import random
import sysconfig
from pathlib import Path

TOPICS = {
    "concurrency": "asyncio concurrent multiprocessing threading.py queue.py subprocess.py",
    "protocols": "email http urllib imaplib.py smtplib.py ftplib.py ipaddress.py mailbox.py",
    "numbers": "_pydecimal.py statistics.py fractions.py random.py numbers.py calendar.py",
    "tools": "unittest logging doctest.py pdb.py bdb.py inspect.py pydoc.py traceback.py",
}


def load(held_out):
    """Each function's name, first sentence and topic: the rows to train on, and the rest."""
    library, rows = Path(sysconfig.get_path("stdlib")), {}
    for label, names in enumerate(TOPICS.values()):
        for name in names.split():
            for path in sorted((library / name).glob("*.py")) or [library / name]:
                for node in ast.walk(ast.parse(path.read_bytes())):
                    if isinstance(node, ast.FunctionDef) and not node.name.startswith("__"):
                        paragraph = (ast.get_docstring(node) or "").split("\n\n")[0]
                        text = " ".join(paragraph.split()).split(". ")[0]
                        if len(text) > 20:
                            rows[text] = {"name": node.name, "text": text, "label": label}
    rows = list(rows.values())
    random.Random(0).shuffle(rows)
    return rows[held_out:], rows[:held_out]
