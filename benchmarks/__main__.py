import os
import platform
import subprocess
import sys
from pathlib import Path

module_paths = sorted(Path(__file__).parent.glob("[a-z]*.py"))
available_names = [path.stem for path in module_paths if "\ndef main(" in path.read_text()]
selected_names = sys.argv[1:] or available_names
if unknown_names := set(selected_names) - set(available_names):
    sys.exit(
        f"Unknown benchmark: {', '.join(unknown_names)}. Available: {', '.join(available_names)}."
    )

print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
has_failure = False
for name in selected_names:  # Separate processes, so that none inherits memory or threads.
    print(f"\n## {name}", flush=True)
    code = f"from benchmarks.{name} import main; main()"
    has_failure |= subprocess.run([sys.executable, "-c", code]).returncode != 0
sys.exit(has_failure)
