import argparse
import sys
from pathlib import Path

from scripts.manual import openapi
from scripts.manual.pages import stale

parser = argparse.ArgumentParser(prog="scripts/generate-docs")
parser.add_argument("--check", action="store_true", help="change nothing, and fail if any is stale")
check = parser.parse_args().check

folder = Path("docs/reference")
pages = stale(folder) | openapi.stale(folder)
if check and pages:
    sys.exit(f"Stale: {', '.join(map(str, pages))}. Run: scripts/generate-docs")
for page, text in pages.items():
    page.write_text(text, encoding="utf-8")
